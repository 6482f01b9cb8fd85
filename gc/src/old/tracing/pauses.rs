//! The steps of a tracing old generation that run while the world is stopped.

use super::TracingOldGeneration;
use crate::check::check_marking_is_complete;
use crate::collection::{CollectionContext, CollectionResult, select_verifiable_roots};
use crate::config::{Barrier, Marking};
use crate::error::HeapError;
use crate::events::{CollectionKind, CollectionReason, EventPayload};
use crate::memory::BLOCK_BYTES;
use crate::object::Object;
use crate::old::OldGeneration;
use crate::space::evacuate_collection_set;
use crate::trace::{CollectionSet, Marker};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// Stores into the collection set create work without allocating, so assists cannot make a remark catch up with them.
/// Evacuation is cancelled after this many consecutive failures.
const MAX_FAILED_REMARKS_WHILE_EVACUATING: u32 = 3;
/// The work that a remark may do even if the young collection has used up the pause. It doubles with each failure.
const MIN_REMARK_WORK_BYTES: usize = BLOCK_BYTES;

fn is_proactive(reason: CollectionReason) -> bool {
    matches!(
        reason,
        CollectionReason::Periodic
            | CollectionReason::Idle
            | CollectionReason::Requested
            | CollectionReason::Timeout
    )
}

impl TracingOldGeneration {
    /// Returns whether a cycle may evacuate. A switchable heap may change to the non-moving collector during
    /// the cycle. The `Blind` barrier reports no store, so the slots that point into the collection set would
    /// be unknown.
    fn can_evacuate(&self, context: &CollectionContext) -> bool {
        context.may_move_objects
            && !self.common.config.switchable
            && self.marking_cycle.barrier != Barrier::Blind
    }

    /// Between cycles, tells the pacer how much memory is in unusably short holes or in the evacuation
    /// reserve. During a cycle, closes it if the pacer calls for that.
    pub(super) fn update_after_young_collection(&mut self, context: &CollectionContext) {
        let can_evacuate = self.can_evacuate(context);
        let mature_space = self.mature_space.get_mut();
        if can_evacuate && !self.marking_cycle.is_in_progress() && mature_space.is_swept() {
            let unavailable_bytes =
                mature_space.get_wasted_bytes() + mature_space.get_evacuation_reserve_bytes();
            let non_live_bytes = mature_space.heap_memory.limit_bytes.saturating_sub(self.retained_bytes);
            self.pacer.set_unavailable_bytes(unavailable_bytes.min(non_live_bytes / 2));
        }
        if self.should_close_cycle() {
            self.marking_cycle.enter_closing_phase();
        }
    }

    pub(super) fn run_initial_mark(&mut self, context: &CollectionContext) {
        debug_assert!(!self.marking_cycle.is_in_progress());
        debug_assert_ne!(self.common.config.marking, Marking::Stw);
        let occupancy_bytes = self.get_used_bytes();
        let limit_bytes = self.common.heap_memory.limit_bytes;
        let can_evacuate = self.can_evacuate(context);
        let mature_space = self.mature_space.get_mut();
        // Sweeping clears the mark bitmap. The sweep is already complete, unless the cycle was requested
        // explicitly.
        mature_space.finish_sweep();
        mature_space.reserve_for_evacuation(can_evacuate);
        if can_evacuate && (mature_space.needs_evacuation() || context.stress_step.is_some()) {
            self.marking_cycle.collection_set = CollectionSet::new(
                &mature_space.take_sparse_blocks(occupancy_bytes, self.failed_evacuation_count),
            );
        }
        let free_bytes = mature_space.get_available_bytes() + mature_space.get_hole_bytes();
        self.pacer.set_unavailable_bytes(limit_bytes.saturating_sub(occupancy_bytes + free_bytes));
        self.pacer.on_cycle_start(occupancy_bytes);

        self.marking_cycle.run_initial_mark(context.stopped_world, context.stack_scan, context.budget);
        self.is_proactive_cycle = is_proactive(context.reason);
        self.cycle_start_time = Instant::now();
        self.cpu_time_at_cycle_start = self.common.workers.cpu_time.concurrent.get_total();
        self.work_bytes_at_cycle_start = self.marking_cycle.worklist.get_work_bytes();
    }

    /// Ends the cycle, if the budget covers the rest of the marking and of the evacuation. Otherwise the
    /// result's `kind` is `None`.
    pub(super) fn run_remark(&mut self, context: &CollectionContext) -> Result<CollectionResult, HeapError> {
        debug_assert!(self.marking_cycle.is_in_progress());
        let CollectionContext { stopped_world, stack_scan, budget, .. } = *context;
        let common = self.common.clone();
        let occupancy_bytes = self.get_used_bytes();
        if self.failed_remark_count >= MAX_FAILED_REMARKS_WHILE_EVACUATING
            || self.pacer.should_cancel_evacuation(self.observe_cycle(occupancy_bytes))
        {
            self.failed_evacuation_count += u32::from(self.marking_cycle.is_evacuating());
            self.marking_cycle.cancel_evacuation();
        }
        budget.guarantee_work(MIN_REMARK_WORK_BYTES << self.failed_remark_count.min(u32::BITS));
        let mature_space = self.mature_space.get_mut();
        let regions = mature_space.get_used_address_ranges();
        if !self.marking_cycle.run_remark(stopped_world, stack_scan, &regions, budget) {
            self.failed_remark_count += 1;
            return Ok(CollectionResult::default());
        }
        self.failed_remark_count = 0;
        let evacuated_bytes =
            evacuate_collection_set(mature_space, &mut self.marking_cycle.collection_set, budget);
        let result =
            CollectionResult { moved_bytes: evacuated_bytes, evacuated_bytes, ..CollectionResult::default() };
        if self.marking_cycle.is_evacuating() {
            self.pacer.on_evacuation_step(budget.get_work_counters().total_bytes);
            return Ok(result);
        }

        self.failed_evacuation_count =
            self.failed_evacuation_count.saturating_sub(u32::from(evacuated_bytes > 0));
        if common.config.verify {
            let young_ranges = &[];
            let is_marking = true;
            let all_roots = context.collect_all_roots(&common.heap_memory, young_ranges);
            let roots = select_verifiable_roots(&common.heap_memory, &all_roots, is_marking);
            check_marking_is_complete(&common.heap_memory, stopped_world.names, roots.into_iter())?;
        }
        self.pacer.on_cycle_end(occupancy_bytes);
        let (traced_bytes, allocated_black_bytes) = self.end_cycle(context);
        let cpu = common.workers.cpu_time.concurrent.get_total() - self.cpu_time_at_cycle_start;
        let event = EventPayload::Marking { traced: traced_bytes, cpu };
        common.recorder.record_event(self.cycle_start_time, context.start_time, event);
        self.run_finalizers();
        common.heap_memory.swap_live_and_mark_bitmaps();
        self.begin_sweep(traced_bytes + allocated_black_bytes, traced_bytes, context);
        Ok(CollectionResult { kind: Some(CollectionKind::Remark), ..result })
    }

    /// Ends the cycle, complete or not. Returns the bytes that it has traced, and those allocated black.
    fn end_cycle(&mut self, context: &CollectionContext) -> (usize, usize) {
        debug_assert!(self.marking_cycle.is_in_progress());
        let heap_memory = &self.common.heap_memory;
        // Relaxed: the flag changes only while the world is stopped.
        if heap_memory.has_evacuated.swap(false, Relaxed) {
            let find_new_address = |object: Object| {
                if heap_memory.is_old(object.0) {
                    Some(object)
                } else {
                    object.load_header().get_forwarded_object()
                }
            };
            self.common.finalizers.lock().process_old_entries(find_new_address);
        }
        context.stopped_world.root_source.mark_all_frames_scanned();
        self.failed_remark_count = 0;
        self.marking_cycle.end_cycle()
    }

    /// Marks the whole heap in this pause. A `Full` collection also compacts the blocks if objects may
    /// move. Returns the bytes moved.
    pub(super) fn collect_whole_heap(&mut self, context: &CollectionContext) -> usize {
        let common = self.common.clone();
        let heap_memory = &*common.heap_memory;
        // The roots are resolved before the mark bits are cleared. After an evacuation, an unmarked object
        // may hold dangling references, so an ambiguous root must not retain it.
        let young_ranges = &[];
        let roots = context.collect_roots_to_trace(heap_memory, young_ranges);
        if self.marking_cycle.is_in_progress() {
            self.end_cycle(context);
            for extent in self.mature_space.get_mut().get_used_address_ranges() {
                heap_memory.get_mark_bitmap().clear_range(&extent);
            }
        }
        self.mature_space.get_mut().finish_sweep();
        let can_evacuate = false;
        self.mature_space.get_mut().reserve_for_evacuation(can_evacuate);
        self.is_proactive_cycle = is_proactive(context.reason);

        let marker = Marker::new(heap_memory, &self.marking_cycle.worklist, common.config.scan_heap);
        marker.shade_roots(roots.iter_references());
        marker.drain_worklist(common.select_marking_workers(self.get_used_bytes()));
        let (live_bytes, _) = self.marking_cycle.end_cycle();

        let should_compact = context.kind == CollectionKind::Full && context.may_move_objects;
        let moved_bytes = if should_compact {
            self.mature_space.get_mut().compact_blocks(&roots, &mut common.finalizers.lock())
        } else {
            self.run_finalizers();
            0
        };
        heap_memory.swap_live_and_mark_bitmaps();
        self.begin_sweep(live_bytes, live_bytes, context);
        moved_bytes
    }

    /// Runs the finalizers of the unmarked old objects.
    fn run_finalizers(&self) {
        let mark_bitmap = self.common.heap_memory.get_mark_bitmap();
        self.common
            .finalizers
            .lock()
            .process_old_entries(|object| mark_bitmap.is_set(object.0).then_some(object));
    }

    /// Begins a sweep for the objects that reference counting has freed without a marking. `live_bytes` is
    /// the size of all old objects. Of those, `retained_bytes` have survived the counting of an epoch, and
    /// the rest were promoted since. Every object must be old, and no cycle in progress.
    pub(in crate::old) fn sweep_without_marking(
        &mut self,
        live_bytes: usize,
        retained_bytes: usize,
        context: &CollectionContext,
    ) {
        self.is_proactive_cycle = is_proactive(context.reason);
        self.mature_space.get_mut().finish_sweep();
        self.begin_sweep(live_bytes, retained_bytes, context);
    }

    /// Updates the pacer and begins a sweep. Of the `retained_bytes`, `traced_bytes` were found reachable. The sweep is
    /// lazy, except in a `Full` collection or under `verify`.
    fn begin_sweep(&mut self, retained_bytes: usize, traced_bytes: usize, context: &CollectionContext) {
        debug_assert!(!self.marking_cycle.is_in_progress());
        let mature_space = self.mature_space.get_mut();
        self.retained_bytes = retained_bytes;
        self.pacer.set_unavailable_bytes(mature_space.get_evacuation_reserve_bytes());
        self.pacer.on_marking_complete(retained_bytes, traced_bytes, self.is_proactive_cycle);
        mature_space.begin_sweep(&self.pacer);
        if context.kind == CollectionKind::Full || self.common.config.verify {
            mature_space.finish_sweep();
        }
        if context.kind == CollectionKind::Full {
            mature_space.decommit_unused_memory();
        }
    }
}
