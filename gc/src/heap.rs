//! The heap's public interface, which connects a plan to the threads that use it.
//!
//! A *mode* is a choice of collector.

mod allocation;
mod array_operations;
mod assist;
mod background;
mod collection;
mod inspection;
mod replay;

pub use inspection::HeapInspector;

use crate::barrier::StoreSource;
use crate::components::CommonComponents;
use crate::config::{HeapConfig, Mode};
use crate::error::HeapError;
use crate::mutator::{FastPaths, HeapId, Mutator, RootSet, StackScan, World};
use crate::object::{Object, REFERENCE_BYTES, ShapeDescriptor, ShapeId};
use crate::plan::Collector;
use crate::recorder::EventRecorder;
use crate::stats::WorkTotals;
use crate::workers::{BackgroundTask, WorkerPool};
use parking_lot::RwLock;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// A *retired* shape is one that the runtime no longer uses. Only a collection can *unload* it, which frees
/// its entry in the shape table. Even in a small heap, the entries of retired shapes must exceed this many
/// bytes to justify a collection.
const MIN_SHAPE_UNLOAD_BYTES: usize = 1 << 20;

/// A garbage-collected heap.
pub struct Heap {
    common: Arc<CommonComponents>,
    /// Whether any mode that the heap can be in scans stacks conservatively.
    has_ambiguous_roots: bool,
    /// A pause locks this for writing. A mutator's slow path and a *slice* (one short run) of concurrent work
    /// lock it for reading, and never across a safepoint.
    collector: RwLock<Collector>,
    /// Signals slices of concurrent work to end. Relaxed: it is a hint, and the lock of `collector` orders
    /// the work itself.
    is_pause_pending: AtomicBool,
    /// The number of pauses that have begun. Threads that fail to allocate at the same time compare it, so
    /// that they cause only one pause. Relaxed: it changes only while the world is stopped.
    pause_count: AtomicU64,
    /// The worker task that marks, sweeps and prefaults between pauses, if the heap has one.
    background_task: OnceLock<BackgroundTask>,
    /// The first error that the verifier has found. No later collection can be trusted.
    corruption_error: OnceLock<HeapError>,
}

impl Heap {
    /// Reserves a heap. `workers` take part in its pauses, and do its concurrent work after
    /// [`Heap::start_background_work`].
    pub fn new(config: &HeapConfig, workers: Arc<WorkerPool>) -> io::Result<Self> {
        let common = Arc::new(CommonComponents::new(
            config,
            crate::plan::get_factory(config.mode).compute_region_sizes,
            workers,
        )?);
        Ok(Self {
            collector: RwLock::new(Collector::new(common.clone())?),
            common,
            has_ambiguous_roots: config.has_ambiguous_roots(),
            is_pause_pending: AtomicBool::new(false),
            pause_count: AtomicU64::new(0),
            background_task: OnceLock::new(),
            corruption_error: OnceLock::new(),
        })
    }

    /// Returns the id that this heap's [`World`] must report.
    pub fn get_id(&self) -> HeapId {
        HeapId(Arc::as_ptr(&self.common) as usize)
    }

    fn assert_same_heap(&self, world: &dyn World) {
        assert_eq!(self.get_id(), world.get_heap_id(), "`world` belongs to another heap");
    }

    /// Returns whether `fields` is empty, or is an aligned range within this heap.
    #[inline]
    fn is_valid_field_range(&self, fields: &Range<usize>) -> bool {
        let heap_range = &self.common.heap_memory.heap_range;
        let is_aligned =
            fields.start.is_multiple_of(REFERENCE_BYTES) && fields.end.is_multiple_of(REFERENCE_BYTES);
        fields.is_empty() || (is_aligned && heap_range.start <= fields.start && fields.end <= heap_range.end)
    }

    /// Returns the current mode.
    pub fn get_mode(&self) -> Mode {
        self.collector.read().mode
    }

    /// Returns the heap's resident memory, free space included. The heap limit bounds this.
    pub fn get_footprint_bytes(&self) -> usize {
        self.collector.read().plan.get_footprint_bytes()
    }

    /// Returns the heap limit in bytes.
    pub fn get_limit(&self) -> usize {
        self.common.heap_memory.limit_bytes
    }

    /// Returns an error, permanently, once the verifier has found a broken invariant on any thread.
    #[inline]
    pub fn check_not_corrupt(&self) -> Result<(), HeapError> {
        match self.corruption_error.get() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Returns the recorder of the heap's events and statistics.
    pub fn get_recorder(&self) -> &EventRecorder {
        &self.common.recorder
    }

    /// Returns the work that the collector has done so far.
    pub fn get_work_totals(&self) -> WorkTotals {
        self.common.heap_memory.work.load()
    }

    /// Describes the object layout, the allocation fast path and the write barrier for a compiler.
    pub fn describe_fast_paths(&self) -> FastPaths {
        FastPaths::new(&self.common.heap_memory, self.common.barrier.describe_fast_path())
    }

    /// Defines a shape for each of `descriptors`, or returns `None` if the shape table is full. The IDs ascend,
    /// and no other shape's ID lies between them.
    pub fn define_shapes(&self, descriptors: &[ShapeDescriptor]) -> Option<Vec<ShapeId>> {
        self.common.heap_memory.shapes.define_shapes(descriptors)
    }

    /// Schedules `shape` to be freed once a marking has shown that no object has it.
    ///
    /// # Safety
    /// No mutator may allocate or use an object of this shape again.
    pub unsafe fn retire_shape(&self, shape: ShapeId) {
        // Without a collector, nothing reads the shape of a dead object.
        let can_free_immediately = !self.common.config.mode.collects();
        self.common.heap_memory.shapes.retire_shape(shape, can_free_immediately);
    }

    /// Returns whether the shapes retired since the last marking take more memory than the heap's objects, so
    /// that a collection is worth its cost.
    pub fn should_unload_shapes(&self) -> bool {
        let retired_bytes = self.common.heap_memory.shapes.get_newly_retired_bytes();
        retired_bytes > self.get_used_bytes().max(MIN_SHAPE_UNLOAD_BYTES)
    }

    /// Returns the tag of the shape of `object`.
    ///
    /// # Safety
    /// `object` must belong to this heap.
    #[inline]
    pub unsafe fn get_shape_tag(&self, object: Object) -> u32 {
        self.common.heap_memory.shapes.get_tag(object)
    }

    /// Registers `finalizer` to run in the pause that finds `object` dead. It must be brief, and must not use
    /// the heap.
    ///
    /// # Safety
    /// `object` must belong to this heap, and have been allocated since the calling thread's last safepoint.
    pub unsafe fn register_finalizer(&self, object: Object, finalizer: Box<dyn FnOnce() + Send>) {
        debug_assert!(self.common.heap_memory.heap_range.contains(&object.0));
        self.common.finalizers.lock().register_finalizer(object, finalizer);
    }

    /// Runs `store`, which writes references from `source` to `fields`, inside the write barrier.
    ///
    /// # Safety
    /// `fields` must be reference fields of an object in this heap. `mutator` must belong to the calling
    /// thread, which must not reach a safepoint during the call.
    #[inline]
    pub unsafe fn store_with_barrier(
        &self,
        mutator: &Mutator,
        fields: Range<usize>,
        source: StoreSource,
        store: impl FnOnce(),
    ) {
        debug_assert!(self.is_valid_field_range(&fields));
        // SAFETY: the caller guarantees that `mutator` is its own, and that it reaches no safepoint, so no
        // pause is in progress.
        let flush_buffers = || unsafe { self.flush_barrier_buffers(mutator) };
        self.common.barrier.store_with_barrier(mutator, fields, source, store, flush_buffers);
    }

    /// Runs the part of the barrier that precedes stores to `fields`, without taking a lock. Returns `false`
    /// if the thread's log buffer, in which reference counting records overwritten values, is full. The
    /// stores must then use [`Self::store_with_barrier`].
    ///
    /// # Safety
    /// As for [`Self::store_with_barrier`].
    #[inline]
    pub unsafe fn try_log_fields(&self, mutator: &Mutator, fields: Range<usize>) -> bool {
        debug_assert!(self.is_valid_field_range(&fields));
        self.common.barrier.try_log_fields(mutator, fields).is_empty()
    }

    /// Runs the part of the barrier that follows stores to `fields`, without taking a lock. Together with
    /// [`Self::try_log_fields`] that is the whole barrier, while the word at
    /// [`overwritten_marks_cell`](crate::fast_paths::BarrierSlowPath::overwritten_marks_cell) is zero,
    /// which means that no SATB marking is in progress.
    ///
    /// # Safety
    /// As for [`Self::store_with_barrier`].
    #[inline]
    pub unsafe fn record_stores(&self, mutator: &Mutator, fields: Range<usize>, source: StoreSource) {
        debug_assert!(self.is_valid_field_range(&fields));
        self.common.barrier.record_stores(mutator, fields, source);
    }

    /// Dirties every card of `fields`, in case a stack overflow interrupted a barrier after its store.
    ///
    /// # Safety
    /// `fields` must have been fields of an object in this heap, and the calling thread must be running.
    pub unsafe fn redo_barrier(&self, fields: Range<usize>) {
        debug_assert!(self.is_valid_field_range(&fields));
        self.common.barrier.dirty_all_cards(fields);
    }

    fn flush_satb_queue(&self, mutator: &Mutator) {
        if let Some(collector) = self.collector.read().plan.get_concurrent_collector() {
            collector.get_marking_cycle().flush_satb_queue(mutator);
        }
    }

    /// Flushes the SATB queue of `mutator`, and replaces its log buffer if that is full.
    ///
    /// # Safety
    /// `mutator` must belong to this heap and to the calling thread, and no pause may be in progress.
    pub unsafe fn flush_barrier_buffers(&self, mutator: &Mutator) {
        self.flush_satb_queue(mutator);
        // A program that stores without allocating never requests a pause, so its field log would keep
        // growing. The background task therefore checks whether the log's size calls for a pause.
        let has_log_grown = self.common.barrier.refill_log_buffer(mutator);
        if has_log_grown {
            self.wake_background_task();
        }
    }

    /// Passes the collector the roots of frames that a pause left for concurrent scanning, when their thread
    /// is about to return into them. `scan_frames` receives the kind of scan to use, and the function to call
    /// with the roots.
    ///
    /// # Safety
    /// The calling thread must be running, and the roots must belong to this heap.
    pub unsafe fn process_unscanned_frames(&self, scan_frames: impl FnOnce(StackScan, &dyn Fn(&RootSet))) {
        let collector = self.collector.read();
        let concurrent_collector =
            collector.plan.get_concurrent_collector().expect("only such a plan defers frames");
        scan_frames(collector.get_stack_scan(), &|roots| concurrent_collector.process_stack_roots(roots));
    }

    /// Flushes and retires the buffers of a thread that stops using the heap.
    ///
    /// # Safety
    /// `mutator` must belong to this heap and be out of use, and no pause may be in progress.
    pub unsafe fn detach_mutator(&self, mutator: &Mutator) {
        self.flush_satb_queue(mutator);
        // Relaxed: no other thread uses `mutator`.
        mutator.log_buffer.store(std::ptr::null_mut(), Relaxed);
        self.collector.read().report_allocated_objects(&mutator.tlab);
        let allocated_bytes = mutator.tlab.retire();
        self.get_recorder().record_allocated_bytes(allocated_bytes);
        self.common.detached_allocated_bytes.fetch_add(allocated_bytes, Relaxed);
    }
}
