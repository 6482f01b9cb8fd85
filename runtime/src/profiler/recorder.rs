//! Aggregates an engine's samples by call stack, and schedules its heap walks. A *heap walk* stops the world
//! and traces the live objects.

use super::allocation_sampler::{sample_allocation, take_unreported_bytes};
use super::calibration::add_live_samples;
use super::cpu_sampler::{ThreadActivity, take_sample};
use super::recent_roots::{RecentRoots, StackCopy};
use super::thread_state::ThreadProfilerState;
use super::{Estimate, Profile, Stack};
use crate::diagnostics::Frame;
use crate::heap_inspection::{HeapSnapshot, NamedRoots, ObjectGraph, RetainerPaths, TypeNameResolver};
use crate::vm::calls::trampolines::ExitFrame;
use crate::vm::engine::Runtime;
use crate::vm::hooks::ProfilerHooks;
use crate::vm::instance::InstanceData;
use crate::vm::safepoint::ThreadRegistry;
use crate::vm::stack::walk::iter_sampled_offsets;
use crate::vm::threads::mutator::MutatorThread;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use stillpoint_gc::HeapInspector;
use stillpoint_jit::InstalledCode;

/// The interval at which a worker drains the CPU samples, and checks whether a heap walk is due.
const DRAIN_INTERVAL: Duration = Duration::from_millis(10);
/// After a heap walk, the program runs for this multiple of the walk's duration, which bounds the overhead.
const WALK_INTERVAL_FACTOR: u32 = 8;
/// The next heap walk starts earlier if the heap's used bytes grow by `1 / WALK_GROWTH_DIVISOR` of their
/// value at the last walk.
const WALK_GROWTH_DIVISOR: usize = 2;

/// Once all stacks together have this many frames, new stacks are truncated, which bounds the profiler's memory.
const MAX_TOTAL_FRAMES: usize = 1 << 22;
/// The number of innermost frames that a truncated stack keeps.
const TRUNCATED_STACK_FRAMES: usize = 4;

/// An engine's sampling profiler.
pub(crate) struct Profiler {
    records: Mutex<ProfileRecords>,
    /// Whether a heap walk is in progress. Relaxed: it only excludes the time of a heap walk from the CPU
    /// samples.
    is_walking: AtomicBool,
}

#[derive(Default)]
struct ProfileRecords {
    frames: Vec<Frame>,
    frame_indices: FxHashMap<Frame, usize>,
    /// The frame indices of a code address, including inlined frames. It is cleared before any code can be freed.
    frames_by_address: FxHashMap<usize, Vec<usize>>,
    stacks: Vec<Stack>,
    stack_indices: FxHashMap<Vec<usize>, usize>,
    /// The sum of the depths of `stacks`.
    total_frame_count: usize,
    /// The number of CPU samples.
    cpu_sample_count: u64,
    /// The stack index of each allocation sample, and its *weight*: the objects and bytes that it represents.
    allocation_samples: Vec<(usize, Estimate)>,
    /// For each heap walk, its time since the engine was created and the live bytes that it found.
    live_bytes: Vec<(Duration, u64)>,
    peak: Option<HeapPeak>,
    /// The bytes that all threads have allocated, as of each thread's last `take_unreported_bytes`.
    allocated_bytes: usize,
    /// Recent copies of stack roots, from which a heap walk recovers a peak of live data that has just ended.
    recent_roots: RecentRoots,
    /// `None` before the first heap walk.
    next_walk: Option<WalkTrigger>,
}

/// The next heap walk is due when either threshold is exceeded.
#[derive(Clone, Copy)]
struct WalkTrigger {
    time: Instant,
    used_bytes: usize,
}

/// The objects that one heap walk has reached.
struct HeapWalkResult {
    graph: ObjectGraph,
    retainer_paths: RetainerPaths,
}

impl HeapWalkResult {
    fn from_roots(heap: &HeapInspector, roots: &NamedRoots) -> Self {
        let mut graph = ObjectGraph::default();
        let retainer_paths =
            RetainerPaths::walk_heap(heap, roots, &mut graph).expect("only a memory-bounded walk can fail");
        Self { graph, retainer_paths }
    }
}

/// The heap walk that has found the most live bytes so far.
struct HeapPeak {
    snapshot: Arc<HeapSnapshot>,
    /// The length of [`ProfileRecords::allocation_samples`] at the time of the walk.
    sample_count: usize,
    /// The indices of the allocation samples whose objects were live.
    live_sample_indices: Vec<usize>,
}

impl ProfileRecords {
    /// Walks the heap of a stopped world, records its live bytes at `time`, and keeps the result in `peak` if
    /// no earlier walk found more live bytes.
    fn record_heap_walk(
        &mut self,
        runtime: &Runtime,
        registry: &ThreadRegistry,
        heap: &HeapInspector,
        time: Duration,
    ) {
        // SAFETY: the heap, the stores and the threads all belong to `runtime`.
        let mut roots = unsafe { NamedRoots::from_stopped_world(heap, &registry.stores, &registry.threads) };
        let mut walk = HeapWalkResult::from_roots(heap, &roots);
        let live_bytes = walk.retainer_paths.get_total_bytes();
        let peak_bytes = self.peak.as_ref().map_or(0, |peak| peak.snapshot.bytes());

        for thread in &registry.threads {
            self.allocated_bytes += take_unreported_bytes(thread);
        }
        let pause_count = runtime.heap.get_pause_count();
        // SAFETY: the copies were taken from this engine's heap, whose world is stopped.
        let former_roots = unsafe {
            self.recent_roots.find_former_roots(heap, &walk.graph, pause_count, self.allocated_bytes)
        };
        // If a structure that has just died would make a new peak, walk again with its roots restored.
        if former_roots.dead_bytes > 0
            && live_bytes + former_roots.dead_bytes as u64 > peak_bytes
            && let Some(thread) = registry.threads.first()
        {
            for (pc, object) in former_roots.objects {
                // Any thread will do, since it only resolves `pc` to a function name.
                roots.add_local_root(thread, pc, object);
            }
            // Free the first graph before building the second.
            drop(walk);
            walk = HeapWalkResult::from_roots(heap, &roots);
            // `time` gets two entries: first with the dead structure, and then without it.
            self.live_bytes.push((time, walk.retainer_paths.get_total_bytes()));
        }
        self.live_bytes.push((time, live_bytes));

        let HeapWalkResult { graph, retainer_paths } = walk;
        if retainer_paths.get_total_bytes() >= peak_bytes {
            let live_sample_indices = heap
                .list_tracked_objects()
                .into_iter()
                .filter_map(|(object, sample_index)| graph.contains(object).then_some(sample_index))
                .collect();
            let name_resolver = TypeNameResolver::from_stores(&registry.stores);
            let snapshot = Arc::new(HeapSnapshot::new(graph, retainer_paths, roots, name_resolver));
            let sample_count = self.allocation_samples.len();
            self.peak = Some(HeapPeak { snapshot, sample_count, live_sample_indices });
        }
    }

    /// Returns the index of `frame` in `frames`, and inserts it if it is new.
    fn intern_frame(&mut self, frame: Frame) -> usize {
        *self.frame_indices.entry(frame).or_insert_with_key(|frame| {
            self.frames.push(frame.clone());
            self.frames.len() - 1
        })
    }

    /// Returns the frame index of each of `bytecode_offsets`, which are in the module of `code`.
    fn intern_frames(
        &mut self,
        code: &InstalledCode,
        bytecode_offsets: impl Iterator<Item = u32>,
    ) -> Vec<usize> {
        let module = &InstanceData::from_code(code).module;
        bytecode_offsets.map(|offset| self.intern_frame(module.symbolize_offset(offset))).collect()
    }

    /// Adds `address` to `frames_by_address`, if it is new and is in compiled code.
    fn symbolize_address(&mut self, thread: &MutatorThread, address: usize) {
        if self.frames_by_address.contains_key(&address) {
            return;
        }
        let Some(code) = thread.find_code(address) else { return };
        let bytecode_offsets = iter_sampled_offsets(code, address);
        let frames = self.intern_frames(code, bytecode_offsets);
        self.frames_by_address.insert(address, frames);
    }

    /// Returns the index of the stack that consists of `frames`, followed by the frames at `addresses` in the code
    /// of `thread`.
    fn intern_stack(&mut self, thread: &MutatorThread, mut frames: Vec<usize>, addresses: &[usize]) -> usize {
        for &address in addresses {
            self.symbolize_address(thread, address);
            if let Some(address_frames) = self.frames_by_address.get(&address) {
                frames.extend(address_frames);
            }
        }
        if self.total_frame_count > MAX_TOTAL_FRAMES && !self.stack_indices.contains_key(&frames) {
            // Copying, unlike `truncate`, frees the excess capacity.
            frames = frames.iter().copied().take(TRUNCATED_STACK_FRAMES).collect();
        }
        *self.stack_indices.entry(frames).or_insert_with_key(|frames| {
            self.total_frame_count += frames.len();
            self.stacks.push(Stack { frames: frames.clone(), ..Stack::default() });
            self.stacks.len() - 1
        })
    }

    /// Adds the buffered CPU samples of `thread` to their stacks.
    fn drain_thread_samples(&mut self, thread: &MutatorThread) {
        let Some(state) = ThreadProfilerState::from_thread(thread) else { return };
        state.cpu_samples.drain(|activity, time, addresses| {
            let mut frames = Vec::new();
            if activity != ThreadActivity::Program {
                let synthetic_frame = Frame { function: format!("({activity})"), offset: 0, source: None };
                frames.push(self.intern_frame(synthetic_frame));
            }
            let stack_index = self.intern_stack(thread, frames, addresses);
            self.stacks[stack_index].time += time;
            self.cpu_sample_count += 1;
        });
    }
}

impl Profiler {
    pub fn new() -> Self {
        crate::sys::profiling_timer::install_handler(take_sample);
        Self { records: Mutex::default(), is_walking: false.into() }
    }

    /// Returns the profiler of `runtime`, if it has one. Async-signal-safe.
    pub fn from_runtime(runtime: &Runtime) -> Option<&Self> {
        (runtime.profiler.as_deref()? as &dyn Any).downcast_ref()
    }

    /// Starts the worker task that drains the CPU samples, and walks the heap when that is due.
    pub fn start_background_task(runtime: &Arc<Runtime>) {
        let task_runtime = runtime.clone();
        let run_step = move || {
            let profiler = Self::from_runtime(&task_runtime)?;
            profiler.drain_all_samples(&task_runtime);
            // Without a collector, the code has no stack maps and may have no polls.
            if profiler.is_walk_due(&task_runtime) && task_runtime.options.has_collector {
                let calling_mutator = None;
                profiler.walk_heap(&task_runtime, calling_mutator);
            }
            Some(Instant::now() + DRAIN_INTERVAL)
        };
        let max_worker_count = 1;
        runtime.workers.add_task(max_worker_count, run_step).schedule_at(Instant::now() + DRAIN_INTERVAL);
    }

    fn is_walk_due(&self, runtime: &Runtime) -> bool {
        let next_walk = self.records.lock().next_walk;
        next_walk.is_none_or(|trigger| {
            Instant::now() > trigger.time || runtime.heap.get_used_bytes() > trigger.used_bytes
        })
    }

    /// Returns whether a heap walk is in progress. Async-signal-safe.
    pub(super) fn is_walking(&self) -> bool {
        self.is_walking.load(Relaxed)
    }

    fn drain_all_samples(&self, runtime: &Runtime) {
        // The thread registry lock prevents any thread's code from being freed.
        let registry = runtime.safepoints.lock_thread_registry();
        for thread in &registry.threads {
            self.records.lock().drain_thread_samples(thread);
        }
    }

    /// Stores the copy of the calling thread's roots that `capture` returns. `capture` receives the bytes that
    /// all threads have reported allocating.
    pub(super) fn record_roots(
        &self,
        thread: &MutatorThread,
        capture: impl FnOnce(usize) -> Option<StackCopy>,
    ) {
        let mut records = self.records.lock();
        records.allocated_bytes += take_unreported_bytes(thread);
        if let Some(copy) = capture(records.allocated_bytes) {
            records.recent_roots.push(copy);
        }
    }

    /// Records an allocation sample that represents `weight`, and returns its index. The object was allocated
    /// at `bytecode_offsets` in `code`, which was called from `caller_addresses`. There is one bytecode
    /// offset for each level of inlining. Both lists are innermost first.
    pub(super) fn record_allocation(
        &self,
        thread: &MutatorThread,
        code: &InstalledCode,
        bytecode_offsets: impl Iterator<Item = u32>,
        caller_addresses: &[usize],
        weight: Estimate,
    ) -> usize {
        let mut records = self.records.lock();
        let frames = records.intern_frames(code, bytecode_offsets);
        let site_offset = frames.first().map(|&frame_index| records.frames[frame_index].offset);
        let stack_index = records.intern_stack(thread, frames, caller_addresses);
        let module = &InstanceData::from_code(code).module.decoded;
        let stack = &mut records.stacks[stack_index];
        if stack.allocated_type_name.is_none()
            && let Some(site_offset) = site_offset
            && let Some(type_id) = module.find_type_allocated_at(site_offset)
        {
            stack.allocated_type_name = Some(TypeNameResolver::from_module(module).format_type_name(type_id));
        }
        stack.allocated += weight;
        records.allocation_samples.push((stack_index, weight));
        records.allocation_samples.len() - 1
    }

    /// Drains every thread's samples, and returns the profile so far.
    pub fn build_profile(&self, runtime: &Runtime) -> Profile {
        self.drain_all_samples(runtime);
        let records = self.records.lock();
        let mut stacks = records.stacks.clone();
        if let Some(peak) = &records.peak {
            for &(stack_index, weight) in &records.allocation_samples[..peak.sample_count] {
                stacks[stack_index].allocated_by_peak += weight;
            }
            let live_samples =
                peak.live_sample_indices.iter().map(|&index| records.allocation_samples[index]);
            add_live_samples(&mut stacks, &peak.snapshot, live_samples);
        }
        Profile {
            frames: records.frames.clone(),
            stacks,
            cpu_sample_count: records.cpu_sample_count,
            live_bytes: records.live_bytes.clone(),
            peak: records.peak.as_ref().map(|peak| peak.snapshot.clone()),
        }
    }

    /// Stops the world, and walks the heap. `caller` is the calling thread, if that is a mutator outside a
    /// safe region.
    pub fn walk_heap(&self, runtime: &Runtime, caller: Option<&MutatorThread>) {
        runtime.inspect_heap_at_safepoint(caller, |registry, heap| {
            let start_time = Instant::now();
            let used_bytes = runtime.heap.get_used_bytes();
            if used_bytes > ObjectGraph::MAX_HEAP_BYTES || registry.stores.is_empty() {
                return;
            }
            self.is_walking.store(true, Relaxed);
            let mut records = self.records.lock();
            let engine_uptime = start_time - runtime.heap.get_recorder().get_start_time();
            records.record_heap_walk(runtime, registry, heap, engine_uptime);
            // The used bytes rise and fall with each collection, so the threshold is never lowered.
            let previous_threshold = records.next_walk.map_or(0, |trigger| trigger.used_bytes);
            records.next_walk = Some(WalkTrigger {
                time: Instant::now() + start_time.elapsed() * WALK_INTERVAL_FACTOR,
                used_bytes: previous_threshold.max(used_bytes + used_bytes / WALK_GROWTH_DIVISOR),
            });
            self.is_walking.store(false, Relaxed);
        });
    }
}

impl ProfilerHooks for Profiler {
    fn create_thread_state(&self) -> Box<dyn Any + Send> {
        Box::new(ThreadProfilerState::default())
    }

    fn on_allocation(&self, thread: &MutatorThread, exit_frame: &ExitFrame, address: usize, bytes: usize) {
        sample_allocation(self, thread, exit_frame, address, bytes);
    }

    fn on_out_of_memory(&self, thread: &MutatorThread) {
        self.walk_heap(thread.get_runtime(), Some(thread));
    }

    /// Drains the last samples of `thread`, and discards everything that refers to compiled code, which may
    /// be freed when the thread exits. The caller holds the thread registry lock.
    fn on_thread_exit(&self, thread: &MutatorThread) {
        let mut records = self.records.lock();
        records.drain_thread_samples(thread);
        records.frames_by_address.clear();
        records.allocated_bytes += take_unreported_bytes(thread);
        records.recent_roots.clear();
    }
}
