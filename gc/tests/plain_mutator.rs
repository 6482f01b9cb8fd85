//! Tests of the collectors with a mutator in plain Rust. Unlike compiled code, it can omit a barrier or a
//! root, and it controls every word of its stack.
//!
//! A `Mode` selects a collector. `verify` checks the heap around collections, and poisons freed memory, so a
//! node that still holds its value has not been freed.

use std::cell::Cell;
use std::time::Duration;
use stillpoint_gc::workers::WorkerPool;
use stillpoint_gc::{
    AmbiguousRoot, Barrier, Heap, HeapConfig, HeapError, HeapId, HeapScan, Mode, Mutator, ObjectHeader,
    ObjectLayout, RootSet, RootSlot, RootSource, ShapeDescriptor, ShapeId, StackScan, StoreSource,
    WORD_BYTES, World, WorldStopped,
};
use strum::VariantArray;

/// `Precise` and `MostlyCopying` copy young objects. `Conservative` and `PreciseNonmoving` move nothing.
const GENERATIONAL_MODES: [Mode; 4] =
    [Mode::Precise, Mode::Conservative, Mode::MostlyCopying, Mode::PreciseNonmoving];
/// `Card` is incremental update. `Hybrid` shades both the overwritten and the stored reference.
const MARKING_BARRIERS: [Barrier; 3] = [Barrier::Card, Barrier::Satb, Barrier::Hybrid];

// A node has a header, a reference to the next node, and a number.
const NEXT_OFFSET: usize = WORD_BYTES;
const VALUE_OFFSET: usize = 2 * WORD_BYTES;
const NODE_BYTES: usize = 3 * WORD_BYTES;

// Whether a store runs the write barrier.
const WITH_BARRIER: bool = true;
const WITHOUT_BARRIER: bool = false;

/// Defines a shape without a supertype. The heap does not interpret its tag.
fn define_shape(heap: &Heap, layout: &ObjectLayout) -> ShapeId {
    heap.define_shapes(&[ShapeDescriptor { layout, parent: None, tag: 0 }]).unwrap()[0]
}

/// A runtime with one thread, whose stack has four words.
struct TestRuntime {
    heap: Heap,
    node_shape: ShapeId,
    mutator: Mutator,
    /// The roots. "Root N" is the word at index N, and 0 is null.
    stack: [Cell<usize>; 4],
}

impl RootSource for TestRuntime {
    fn report_non_stack_roots(&self, stack_scan: StackScan, roots: &mut RootSet) {
        for word in &self.stack {
            match stack_scan {
                StackScan::Exact => {
                    // SAFETY: under an exact scan the stack holds only references, and it outlives the pause.
                    let slot = unsafe { RootSlot::from_address(word.as_ptr() as usize) };
                    roots.exact.push(slot);
                }
                StackScan::Ambiguous | StackScan::LiveWords => {
                    roots.ambiguous.push(AmbiguousRoot { word: word.get(), frame_pc: 0 });
                }
            }
        }
    }
}

// SAFETY: the calling thread is the heap's only thread, so there is no other to stop or to wait for.
unsafe impl World for TestRuntime {
    fn get_heap_id(&self) -> HeapId {
        self.heap.get_id()
    }

    fn stop_the_world(&self, is_needed: &dyn Fn() -> bool, work: &mut dyn FnMut(&WorldStopped)) {
        if is_needed() {
            let mutators = [&self.mutator];
            // SAFETY: this is the heap's only mutator, and `self` reports its roots.
            let stopped_world = unsafe { WorldStopped::new(&mutators, self) };
            work(&stopped_world);
        }
    }

    fn run_handshake(&self) {}

    fn poll_safepoint(&self) {}

    fn run_in_safe_region(&self, work: &mut dyn FnMut()) {
        work();
    }
}

fn load_word(address: usize) -> usize {
    // SAFETY: the tests read only within the heap's reservation.
    unsafe { (address as *const usize).read() }
}

fn load_next(node: usize) -> usize {
    load_word(node + NEXT_OFFSET)
}

fn load_value(node: usize) -> usize {
    load_word(node + VALUE_OFFSET)
}

impl TestRuntime {
    fn new(config: HeapConfig) -> Self {
        let max_thread_count = 0;
        let heap = Heap::new(&config, WorkerPool::new(max_thread_count)).unwrap();
        let layout = ObjectLayout::Struct { size_bytes: NODE_BYTES, reference_offsets: vec![NEXT_OFFSET] };
        let node_shape = define_shape(&heap, &layout);
        Self { heap, node_shape, mutator: Mutator::default(), stack: Default::default() }
    }

    fn with_verification(mode: Mode) -> Self {
        Self::new(HeapConfig { mode, verify: true, ..HeapConfig::default() })
    }

    fn allocate_node(&self, value: usize) -> usize {
        let array_length = 0;
        let header = ObjectHeader::new(self.node_shape, array_length);
        // SAFETY: the mutator is this thread's, and the shape is a struct shape of this heap.
        let node = unsafe { self.heap.allocate_zeroed(self, &self.mutator, header) }.unwrap().to_address();
        // SAFETY: a node has a number at this offset.
        unsafe { ((node + VALUE_OFFSET) as *mut usize).write(value) };
        node
    }

    fn store_next(&self, node: usize, next: usize, with_barrier: bool) {
        let field = node + NEXT_OFFSET;
        // SAFETY: a node has a reference at this offset.
        let store = || unsafe { (field as *mut usize).write(next) };
        if with_barrier {
            // SAFETY: the field is a reference field in this heap, and the mutator is this thread's.
            unsafe {
                self.heap.store_with_barrier(
                    &self.mutator,
                    field..field + WORD_BYTES,
                    StoreSource::Uniform(next),
                    store,
                )
            };
        } else {
            store();
        }
    }

    fn load_root(&self, index: usize) -> usize {
        self.stack[index].get()
    }

    /// Replaces the list that follows the node in root 0 with a new list of at least `min_bytes`.
    fn replace_list(&self, min_bytes: usize) {
        self.store_next(self.load_root(0), 0, WITH_BARRIER);
        for value in 0..min_bytes.div_ceil(NODE_BYTES) {
            let node = self.allocate_node(value);
            self.store_next(node, load_next(self.load_root(0)), WITH_BARRIER);
            self.store_next(self.load_root(0), node, WITH_BARRIER);
        }
    }

    /// Returns the nodes that follow the node in root 0.
    fn get_list_nodes(&self) -> Vec<usize> {
        let mut nodes = Vec::new();
        let mut node = load_next(self.load_root(0));
        while node != 0 {
            nodes.push(node);
            node = load_next(node);
        }
        nodes
    }

    /// Unlinks all but one in `period` of the list's nodes, after the first `prefix_length`. Returns the
    /// nodes that the list had before.
    fn unlink_nodes(&self, prefix_length: usize, period: usize) -> Vec<usize> {
        let nodes = self.get_list_nodes();
        let retained_nodes: Vec<usize> = nodes[prefix_length..].iter().copied().step_by(period).collect();
        for &[node, next] in retained_nodes.array_windows() {
            self.store_next(node, next, WITH_BARRIER);
        }
        nodes
    }

    /// Begins a marking cycle with old nodes in roots 0 and 1. The node in root `source_index` has the only
    /// reference to a third old node, whose value is 42.
    fn begin_cycle(&self, source_index: usize) -> Result<(), HeapError> {
        self.stack[0].set(self.allocate_node(0));
        self.stack[1].set(self.allocate_node(1));
        self.store_next(self.load_root(source_index), self.allocate_node(42), WITH_BARRIER);
        self.heap.collect_all(self)?;
        self.heap.begin_marking(self)
    }

    /// Runs the interleaving that loses an object without a barrier. After [`Self::begin_cycle`] and
    /// `step_count` marking steps, it moves the reference to the third node from root `source_index` to the
    /// other root's node. Each step scans one gray object, and the first scans the node in root 1.
    fn move_reference_to_scanned_object(
        &self,
        step_count: usize,
        source_index: usize,
        with_barrier: bool,
    ) -> Result<(), HeapError> {
        self.begin_cycle(source_index)?;
        for _ in 0..step_count {
            self.heap.mark_one_step(self);
        }
        let source = self.load_root(source_index);
        let destination = self.load_root(1 - source_index);
        self.store_next(destination, load_next(source), with_barrier);
        self.store_next(source, 0, with_barrier);
        Ok(())
    }

    /// Drains the marker's work, so that the next young collection is also the remark.
    fn end_cycle(&self) -> Result<(), HeapError> {
        while self.heap.mark_one_step(self) {}
        self.heap.collect_young(self)?;
        assert!(!self.heap.is_marking());
        Ok(())
    }
}

/// Returns each generational mode with each marking barrier, under `verify`.
fn list_configurations() -> impl Iterator<Item = HeapConfig> {
    GENERATIONAL_MODES.into_iter().flat_map(|mode| {
        MARKING_BARRIERS.map(|barrier| HeapConfig { mode, barrier, verify: true, ..HeapConfig::default() })
    })
}

#[test]
fn verifier_reports_the_broken_tricolor_invariant_before_any_object_is_freed() {
    for config in list_configurations() {
        let invariant = if config.barrier == Barrier::Card { "strong" } else { "weak" };
        let runtime = TestRuntime::new(config);
        let (step_count, source_index) = (1, 0);
        runtime.move_reference_to_scanned_object(step_count, source_index, WITHOUT_BARRIER).unwrap();
        let error = runtime.heap.collect_young(&runtime).unwrap_err().to_string();
        assert!(error.contains(&format!("the {invariant} tricolor invariant")), "{error}");
    }
}

#[test]
fn satb_allows_a_black_to_white_reference_while_a_gray_object_protects_the_target() {
    let runtime =
        TestRuntime::new(HeapConfig { barrier: Barrier::Satb, verify: true, ..HeapConfig::default() });
    let source_index = 0;
    runtime.begin_cycle(source_index).unwrap();
    // This blackens the node in root 1. The node in root 0 stays gray, and keeps its reference.
    runtime.heap.mark_one_step(&runtime);
    runtime.store_next(runtime.load_root(1), load_next(runtime.load_root(0)), WITH_BARRIER);
    runtime.heap.collect_young(&runtime).unwrap();
    assert!(runtime.heap.is_marking());
}

#[test]
fn mostly_copying_pins_ambiguous_referents_and_copies_other_survivors() {
    let runtime = TestRuntime::with_verification(Mode::MostlyCopying);
    let pinned_node = runtime.allocate_node(1);
    let child = runtime.allocate_node(2);
    runtime.store_next(pinned_node, child, WITH_BARRIER);
    runtime.stack[0].set(pinned_node + VALUE_OFFSET);
    runtime.heap.collect_young(&runtime).unwrap();
    let child_copy = load_next(pinned_node);
    assert_ne!(child_copy, child);
    assert_eq!([pinned_node, child_copy].map(load_value), [1, 2]);

    // An object can be pinned in the survivor space too.
    runtime.stack[1].set(child_copy);
    runtime.heap.collect_young(&runtime).unwrap();
    assert_eq!(load_next(pinned_node), child_copy);
    assert_eq!(load_value(child_copy), 2);
    let stats = runtime.heap.get_recorder().get_stats();
    // The first collection has left `pinned_node` young, so the second has pinned it again.
    assert_eq!(stats.pinned.objects, 3);
    assert_eq!(stats.pinned.bytes, 3 * NODE_BYTES);
    assert_eq!(stats.moved_bytes, NODE_BYTES as u64);
}

/// A dead node still holds the old address of an evacuated node. If an ambiguous root revived the dead node,
/// the collector would follow that dangling reference.
#[test]
fn stale_ambiguous_root_does_not_retain_a_dead_object_that_refers_to_an_evacuated_one() {
    // With this pause goal, one remark evacuates only some of the sparse blocks.
    let runtime = TestRuntime::new(HeapConfig {
        mode: Mode::MostlyCopying,
        verify: true,
        nursery: Some(16 << 20),
        pause_goal: Some(Duration::from_micros(200)),
        ..HeapConfig::default()
    });
    let heap = &runtime.heap;
    let prefix_length = 5000;
    runtime.stack[0].set(runtime.allocate_node(0));
    runtime.replace_list(30 << 20);
    heap.collect_all(&runtime).unwrap();
    // The new head is in the prefix, whose blocks stay full. A root in an evacuation candidate (a sparse block
    // chosen for evacuation) would leave extra work for the remark.
    runtime.stack[0].set(runtime.get_list_nodes()[prefix_length / 2]);
    // Keeping only every eighth node makes the blocks after the prefix sparse.
    runtime.unlink_nodes(prefix_length, 8);
    // A full collection would compact them.
    heap.begin_marking(&runtime).unwrap();
    while heap.is_marking() {
        while heap.mark_one_step(&runtime) {}
        heap.collect_young(&runtime).unwrap();
    }
    let nodes_before = runtime.unlink_nodes(prefix_length, 2);
    heap.begin_marking(&runtime).unwrap();
    while heap.mark_one_step(&runtime) {}
    heap.collect_young(&runtime).unwrap();

    let nodes_after = runtime.get_list_nodes();
    // Every second node after the prefix has been unlinked.
    let to_index_before = |index_after: usize| 2 * index_after - prefix_length;
    let evacuated_index = (prefix_length..nodes_after.len() - 1)
        .find(|&index| nodes_after[index] != nodes_before[to_index_before(index)])
        .map(to_index_before)
        .expect("the remark has evacuated a block");
    let dead_predecessor = nodes_before[evacuated_index - 1];
    assert!(heap.is_marking());
    runtime.stack[1].set(dead_predecessor);
    heap.collect_all(&runtime).unwrap();
    assert_ne!(load_next(dead_predecessor), nodes_before[evacuated_index], "the dead node must be freed");
}

#[test]
fn nonmoving_survivor_ages_in_place_and_is_promoted_by_its_second_collection() {
    for mode in [Mode::Conservative, Mode::PreciseNonmoving] {
        let runtime = TestRuntime::with_verification(mode);
        let [parent, first_child, rooted_node] = [0, 1, 2].map(|value| runtime.allocate_node(value));
        let count_promoted_nodes =
            || runtime.heap.get_recorder().get_stats().promoted_bytes as usize / NODE_BYTES;
        runtime.store_next(parent, first_child, WITH_BARRIER);
        runtime.stack[0].set(parent);
        runtime.stack[1].set(rooted_node);
        runtime.heap.collect_young(&runtime).unwrap();
        assert_eq!(count_promoted_nodes(), 0);

        // The parent is promoted by the first collection that its new child survives.
        let second_child = runtime.allocate_node(3);
        runtime.store_next(parent, second_child, WITH_BARRIER);
        runtime.heap.collect_young(&runtime).unwrap();
        assert_eq!(count_promoted_nodes(), 2);
        // The first child is no longer referenced, so it has been freed and poisoned.
        assert_ne!(load_value(first_child), 1);
        assert_eq!(load_value(rooted_node), 2);

        runtime.heap.collect_young(&runtime).unwrap();
        assert_eq!(count_promoted_nodes(), 3);
        assert_eq!(load_value(second_child), 3);
    }
}

#[test]
fn empty_survivor_space_does_not_make_promotion_exceed_the_heap_limit() {
    let limit_bytes = 2 << 20;
    let runtime = TestRuntime::new(HeapConfig {
        mode: Mode::MostlyCopying,
        limit: Some(limit_bytes),
        nursery: Some(limit_bytes / 2),
        ..HeapConfig::default()
    });
    runtime.stack[0].set(runtime.allocate_node(0));
    // The first list becomes garbage. If everything survived, the whole heap would be traced instead.
    runtime.replace_list(limit_bytes / 10);
    runtime.replace_list(limit_bytes / 5);
    for _ in 0..2 {
        runtime.heap.collect_young(&runtime).unwrap();
        let footprint_bytes = runtime.heap.get_footprint_bytes();
        assert!(footprint_bytes <= limit_bytes, "the footprint is {footprint_bytes} bytes");
    }
}

/// The two survivor spaces alternate, so the third collection overwrites the survivors of the first.
#[test]
fn lookup_in_a_survivor_space_does_not_affect_its_next_objects() {
    let runtime = TestRuntime::new(HeapConfig { nursery: Some(1 << 20), ..HeapConfig::default() });
    let find_object = |word: usize| {
        let mut address = None;
        runtime.stop_the_world(&|| true, &mut |stopped_world| {
            let inspector = runtime.heap.create_inspector(stopped_world);
            address = inspector.find_containing_object(word).map(|object| object.to_address());
        });
        address
    };
    let mut survivor_addresses = Vec::new();
    for size_bytes in [NODE_BYTES, NODE_BYTES, 2 * NODE_BYTES] {
        let layout = ObjectLayout::Struct { size_bytes, reference_offsets: Vec::new() };
        let array_length = 0;
        let header = ObjectHeader::new(define_shape(&runtime.heap, &layout), array_length);
        for root in &runtime.stack {
            // SAFETY: the mutator is this thread's, and the shape is a struct shape of this heap.
            let object = unsafe { runtime.heap.allocate_zeroed(&runtime, &runtime.mutator, header) };
            root.set(object.unwrap().to_address());
        }
        runtime.heap.collect_young(&runtime).unwrap();
        for address in runtime.stack.iter().map(Cell::get) {
            assert_eq!(find_object(address + size_bytes - WORD_BYTES), Some(address));
        }
        survivor_addresses.extend(runtime.stack.iter().map(Cell::get).min());
    }
    assert_eq!(survivor_addresses[0], survivor_addresses[2]);
}

#[test]
fn survivors_that_die_young_do_not_grow_the_heap() {
    let nursery_bytes = 256 << 10;
    let runtime = TestRuntime::new(HeapConfig {
        mode: Mode::MostlyCopying,
        nursery: Some(nursery_bytes),
        ..HeapConfig::default()
    });
    runtime.stack[0].set(runtime.allocate_node(0));
    for _ in 0..500 {
        runtime.replace_list(6 << 10);
        runtime.heap.collect_young(&runtime).unwrap();
    }
    let footprint_bytes = runtime.heap.get_footprint_bytes();
    let prefaulted_bytes = 2 << 20;
    assert!(
        footprint_bytes <= 4 * nursery_bytes + prefaulted_bytes,
        "the footprint is {footprint_bytes} bytes"
    );
}

/// A `switchable` heap can change between `Precise` and `Conservative`. Only `Precise` uses eden, so after the
/// switch the list fits only if eden's memory is released.
#[test]
fn inactive_eden_is_released_before_the_heap_runs_out_of_memory() {
    let limit_bytes = 2 << 20;
    let runtime = TestRuntime::new(HeapConfig {
        switchable: true,
        limit: Some(limit_bytes),
        nursery: Some(limit_bytes / 4),
        ..HeapConfig::default()
    });
    runtime.heap.switch_mode(&runtime, Mode::Conservative).unwrap();
    runtime.stack[0].set(runtime.allocate_node(0));
    runtime.replace_list(limit_bytes / 8 * 7);
    assert!(runtime.heap.get_footprint_bytes() <= limit_bytes);
}

/// A rooted node's number field holds an address inside another node.
#[test]
fn number_field_retains_an_object_only_under_a_conservative_heap_scan() {
    for scan_heap in [HeapScan::Exact, HeapScan::Conservative] {
        let runtime = TestRuntime::new(HeapConfig {
            mode: Mode::Conservative,
            scan_heap,
            verify: true,
            ..HeapConfig::default()
        });
        let unreferenced_node = runtime.allocate_node(42);
        runtime.stack[0].set(runtime.allocate_node(unreferenced_node + 1));
        // A young collection, a marking in one pause, and a marking cycle.
        runtime.heap.collect_young(&runtime).unwrap();
        runtime.heap.collect_all(&runtime).unwrap();
        runtime.heap.begin_marking(&runtime).unwrap();
        runtime.end_cycle().unwrap();
        let is_retained = load_value(unreferenced_node) == 42;
        assert_eq!(is_retained, scan_heap == HeapScan::Conservative);
    }
}

#[test]
fn mode_switch_during_a_marking_cycle_loses_no_object() {
    for config in list_configurations() {
        let new_mode = match config.mode {
            Mode::Precise => Mode::Conservative,
            Mode::Conservative => Mode::Precise,
            _ => continue,
        };
        let runtime = TestRuntime::new(HeapConfig { switchable: true, ..config });
        let (step_count, source_index) = (1, 0);
        runtime.move_reference_to_scanned_object(step_count, source_index, WITH_BARRIER).unwrap();
        runtime.stack[2].set(runtime.allocate_node(3));
        runtime.heap.switch_mode(&runtime, new_mode).unwrap();
        assert!(runtime.heap.is_marking());
        assert_eq!(runtime.heap.get_mode(), new_mode);
        runtime.store_next(runtime.load_root(2), runtime.allocate_node(4), WITH_BARRIER);
        runtime.end_cycle().unwrap();
        let values = [1, 2].map(|index| load_value(load_next(runtime.load_root(index))));
        assert_eq!(values, [42, 4]);
    }
}

#[test]
fn verifier_reports_an_old_to_young_reference_on_a_clean_card() {
    for mode in GENERATIONAL_MODES {
        let runtime = TestRuntime::with_verification(mode);
        runtime.stack[0].set(runtime.allocate_node(0));
        runtime.heap.collect_all(&runtime).unwrap();
        runtime.store_next(runtime.load_root(0), runtime.allocate_node(1), WITHOUT_BARRIER);
        let error = runtime.heap.collect_young(&runtime).unwrap_err().to_string();
        // The offset is `NEXT_OFFSET`.
        assert!(
            error.contains("offset 8 of the object") && error.contains("barrier is missing"),
            "{mode}: {error}"
        );
    }
}

#[test]
fn verifier_reports_a_reference_to_an_object_that_was_freed_for_lack_of_a_root() {
    for mode in GENERATIONAL_MODES {
        let runtime = TestRuntime::with_verification(mode);
        runtime.stack[0].set(runtime.allocate_node(0));
        let unrooted_node = runtime.allocate_node(1);
        runtime.heap.collect_young(&runtime).unwrap();
        assert_ne!(load_value(unrooted_node), 1, "freed memory must be poisoned");
        runtime.store_next(runtime.load_root(0), unrooted_node, WITH_BARRIER);
        let error = runtime.heap.collect_young(&runtime).unwrap_err().to_string();
        assert!(error.contains("free memory"), "{mode}: {error}");
    }
}

#[test]
fn ambiguous_root_retains_an_object_only_if_it_points_inside_it() {
    for offset in [0, 1, VALUE_OFFSET, NODE_BYTES - 1, NODE_BYTES, 100 * WORD_BYTES] {
        let runtime = TestRuntime::with_verification(Mode::Conservative);
        // The node under test is not the first in its TLAB, so finding it takes a walk.
        runtime.allocate_node(1);
        let node = runtime.allocate_node(2);
        runtime.stack[0].set(node + offset);
        // The first collection finds the node young, and the second promotes it and marks it as old.
        runtime.heap.collect_young(&runtime).unwrap();
        runtime.heap.collect_all(&runtime).unwrap();
        let is_retained = load_value(node) == 2;
        assert_eq!(is_retained, offset < NODE_BYTES, "offset {offset}");
    }
}

/// Retiring a shape schedules its ID to be freed once a marking has shown that no object has it.
#[test]
fn retired_shape_is_reused_only_after_its_last_object_is_freed() {
    for &mode in Mode::VARIANTS.iter().filter(|mode| mode.collects()) {
        let runtime = TestRuntime::with_verification(mode);
        let define_shape = || define_shape(&runtime.heap, &ObjectLayout::ReferenceArray);
        let run_full_collections = || {
            for _ in 0..3 {
                runtime.heap.collect_all(&runtime).unwrap();
            }
        };
        // Like a stale ambiguous word, this root retains an object that no mutator will use.
        runtime.stack[0].set(runtime.allocate_node(0));
        // SAFETY: the test allocates and uses no node after this.
        unsafe { runtime.heap.retire_shape(runtime.node_shape) };
        run_full_collections();
        assert_ne!(define_shape(), runtime.node_shape, "{mode}");
        runtime.stack[0].set(0);
        run_full_collections();
        assert_eq!(define_shape(), runtime.node_shape, "{mode}");
    }
}

#[test]
#[should_panic(expected = "another heap")]
fn collection_panics_if_the_world_belongs_to_another_heap() {
    let runtime = TestRuntime::with_verification(Mode::Precise);
    let other_runtime = TestRuntime::with_verification(Mode::Precise);
    let _ = runtime.heap.collect_all(&other_runtime);
}
