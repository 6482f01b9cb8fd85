//! The roots of a stopped world, each with a name for the start of a retaining path.

use crate::vm::instance::InstanceData;
use crate::vm::store::StoreRoots;
use crate::vm::threads::mutator::MutatorThread;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use stillpoint_gc::{HeapInspector, Object, RootSet, StackScan};

/// The `pc` that stands for the runtime's own frames. No compiled code is there.
const RUNTIME_FRAME_PC: usize = 0;

/// A list of roots. A heap walk attributes an object to the first root that reaches it, so the longest-lived
/// roots come first: a store's globals and tables, then the handles, globals and tables that the host has
/// created, and locals last.
///
/// `T` is what the value of a root is resolved to.
pub(crate) struct NamedRoots<T = Object> {
    pub names: Vec<String>,
    /// Each root's object, with the index of the root's name.
    pub objects: Vec<(usize, T)>,
    /// For each name, the address of the instance whose roots have that name, if they belong to one.
    owner_addresses: Vec<Option<usize>>,
    /// The instances of the stores, in ascending order of address.
    pub instances: Vec<Arc<InstanceData>>,
}

impl NamedRoots {
    /// # Safety
    /// `stores` and `threads` must belong to the engine of `heap`, so that they are stopped.
    pub unsafe fn from_stopped_world<'a>(
        heap: &HeapInspector,
        stores: impl IntoIterator<Item = &'a Arc<StoreRoots>>,
        threads: impl IntoIterator<Item = &'a Arc<MutatorThread>>,
    ) -> Self {
        let mut roots = Self::new();
        // SAFETY: the closure is only called with the values of roots of `heap`.
        let resolve_reference = |reference| unsafe { heap.resolve_reference(reference) };
        roots.add_store_roots(stores, resolve_reference);
        // `stack_scan` is `None` if the heap never collects, and its stacks then cannot be scanned.
        if let Some(scan) = heap.stack_scan {
            let resolve_ambiguous_word = |word| heap.find_containing_object(word);
            for thread in threads {
                // SAFETY: by the caller's contract, `thread` belongs to the engine of `heap`.
                unsafe { roots.add_thread_roots(thread, scan, resolve_reference, resolve_ambiguous_word) };
            }
        }
        roots
    }
}

impl<T> NamedRoots<T> {
    pub fn new() -> Self {
        Self { names: Vec::new(), objects: Vec::new(), owner_addresses: Vec::new(), instances: Vec::new() }
    }

    /// Adds the roots of `stores` for whose values `resolve_reference` returns an object.
    pub fn add_store_roots<'a>(
        &mut self,
        stores: impl IntoIterator<Item = &'a Arc<StoreRoots>>,
        resolve_reference: impl Fn(usize) -> Option<T> + Copy,
    ) {
        for store in stores {
            for instance in store.instances.lock().iter() {
                self.add_instance_roots(instance, resolve_reference);
                self.instances.push(instance.clone());
            }
            let mut host_slots = Vec::new();
            store.report_host_roots(&mut host_slots);
            let host_objects = host_slots.iter().filter_map(|slot| resolve_reference(slot.load()));
            self.add_roots(None, || "the host".to_owned(), host_objects);
        }
        self.instances.sort_by_key(Arc::as_ptr);
    }

    /// Adds `object` as a root in the frame at `pc`, whose code must still be installed in `thread`'s engine.
    pub fn add_local_root(&mut self, thread: &MutatorThread, pc: usize, object: T) {
        let name_index = self.add_frame_name(thread, pc);
        self.objects.push((name_index, object));
    }

    /// Returns the instance to which the roots with the name at `name_index` belong.
    pub fn find_owner(&self, name_index: usize) -> Option<&InstanceData> {
        let address = self.owner_addresses[name_index]?;
        let index =
            self.instances.binary_search_by_key(&address, |instance| Arc::as_ptr(instance).addr()).ok()?;
        Some(&self.instances[index])
    }

    /// Adds a name for roots of `owner`, and returns its index.
    fn add_name(&mut self, owner: Option<&InstanceData>, name: String) -> usize {
        self.owner_addresses.push(owner.map(|instance| std::ptr::from_ref(instance).addr()));
        self.names.push(name);
        self.names.len() - 1
    }

    /// Adds the name for the roots in the frame at `pc`, and returns its index. The locals of an inlined function
    /// count as its caller's.
    fn add_frame_name(&mut self, thread: &MutatorThread, pc: usize) -> usize {
        let Some(code) = thread.find_code(pc) else { return self.add_name(None, "the runtime".to_owned()) };
        let instance = InstanceData::from_code(code);
        let function_name = instance.module.decoded.get_function_name(code.artifact.unit.function);
        self.add_name(Some(instance), format!("a local of {function_name}"))
    }

    /// Adds `objects` under one name. `format_name` is called only if there are any.
    fn add_roots(
        &mut self,
        owner: Option<&InstanceData>,
        format_name: impl FnOnce() -> String,
        objects: impl IntoIterator<Item = T>,
    ) {
        let name_index = self.names.len();
        let initial_count = self.objects.len();
        self.objects.extend(objects.into_iter().map(|object| (name_index, object)));
        if self.objects.len() > initial_count {
            self.add_name(owner, format_name());
        }
    }

    fn add_instance_roots(
        &mut self,
        instance: &InstanceData,
        resolve_reference: impl Fn(usize) -> Option<T>,
    ) {
        let module = &instance.module.decoded;
        for (global, index) in instance.globals.iter().zip(0..) {
            if global.ty.value_type.is_traced() {
                let object = resolve_reference(instance.read_global(index) as usize);
                self.add_roots(
                    Some(instance),
                    || format!("global {}", module.get_global_name(index)),
                    object,
                );
            }
        }
        for (table, index) in instance.tables.iter().zip(0..) {
            self.add_roots(
                Some(instance),
                || format!("table {}", module.get_table_name(index)),
                table.elements.get_array().and_then(|array| resolve_reference(array.to_address())),
            );
        }
        // `heap_globals` is the array in which a module with very many reference globals keeps most of them.
        let element_arrays = instance.element_segments.iter().chain([&instance.heap_globals]);
        let arrays = element_arrays
            .filter(|elements| elements.get_size() > 0)
            .filter_map(|elements| resolve_reference(elements.get_array()?.to_address()));
        self.add_roots(Some(instance), || "the module".to_owned(), arrays);
    }

    /// Adds the roots in the frames of `thread`, outermost first.
    ///
    /// # Safety
    /// `thread` must be stopped.
    pub unsafe fn add_thread_roots(
        &mut self,
        thread: &MutatorThread,
        scan: StackScan,
        resolve_reference: impl Fn(usize) -> Option<T>,
        resolve_ambiguous_word: impl Fn(usize) -> Option<T>,
    ) {
        let first_index = self.objects.len();
        let mut name_indices_by_pc = FxHashMap::default();
        let mut add_frame_roots = |pc: usize, frame_roots: &RootSet| {
            let exact_objects = frame_roots.exact.iter().filter_map(|slot| resolve_reference(slot.load()));
            let ambiguous_objects =
                frame_roots.ambiguous.iter().filter_map(|root| resolve_ambiguous_word(root.word));
            for object in exact_objects.chain(ambiguous_objects) {
                let name_index =
                    *name_indices_by_pc.entry(pc).or_insert_with(|| self.add_frame_name(thread, pc));
                self.objects.push((name_index, object));
            }
        };
        let runtime_roots = RootSet { exact: thread.runtime_roots.borrow().clone(), ..RootSet::default() };
        add_frame_roots(RUNTIME_FRAME_PC, &runtime_roots);
        // SAFETY: by the caller's contract, `thread` is stopped.
        let walker = unsafe { thread.create_stack_walker() };
        walker.visit_roots_by_frame(thread.get_innermost_frame_record(), scan, add_frame_roots);
        self.objects[first_index..].reverse();
    }
}
