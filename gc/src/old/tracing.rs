//! A mark-sweep old generation: the mature space, its marking cycle and its pacer.
//!
//! 1. When the pacer calls for a marking, the initial mark shades the roots. If the heap is fragmented and
//!    objects may move, it also selects sparse blocks to evacuate, the *collection set*.
//! 2. Workers or assisting mutators mark while the program runs.
//! 3. A remark finishes the marking and evacuates the selected blocks. If marking exceeds the pause budget, the
//!    remark *fails*. Mutators then assist with the rest, and the next remark follows at once, with a larger minimum
//!    budget. So the cycle ends however fast the program creates work.
//! 4. The mark bitmap becomes the live bitmap, and the mature space is swept lazily.
//!
//! An `Old` or `Full` collection instead marks the whole heap in one pause, and discards any cycle in
//! progress. A `Full` one also sweeps eagerly, and compacts the blocks if objects may move.

mod pauses;

use super::{ConcurrentCollector, ConcurrentWorkState, OldGeneration};
use crate::barrier::MarkingPhase;
use crate::collection::{CollectionContext, CollectionResult};
use crate::components::CommonComponents;
use crate::config::Marking;
use crate::error::HeapError;
use crate::events::{CollectionKind, CollectionReason, CpuTime};
use crate::memory::AddressRange;
use crate::mutator::{Mutator, RootSet};
use crate::policy::constants::{MIN_ASSIST_RATE, TRACING_DEAD_PROMOTION_COST};
use crate::policy::{self, CollectionCause, CycleProgress, MarkingStatus, Pacer};
use crate::space::MatureSpace;
use crate::trace::{ConcurrentWorkResult, MarkingCycle, PromotionMarker};
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Instant;

pub(crate) struct TracingOldGeneration {
    common: Arc<CommonComponents>,
    mature_space: Mutex<MatureSpace>,
    marking_cycle: MarkingCycle,
    pacer: Pacer,
    /// The old bytes that the last marking retained.
    retained_bytes: usize,
    /// The number of consecutive remarks that have not completed the marking.
    failed_remark_count: u32,
    /// The number of evacuations that have been cancelled, less one for each later one that was completed.
    failed_evacuation_count: u32,
    /// Whether something other than growth triggered the latest marking.
    is_proactive_cycle: bool,
    cycle_start_time: Instant,
    /// The collector's total CPU time outside pauses, at `cycle_start_time`.
    cpu_time_at_cycle_start: CpuTime,
    /// The total concurrent work at `cycle_start_time`.
    work_bytes_at_cycle_start: usize,
}

impl TracingOldGeneration {
    pub fn new(common: Arc<CommonComponents>) -> Self {
        let CommonComponents { config, heap_memory, .. } = &*common;
        let pacer = Pacer::new(heap_memory.limit_bytes, config.marking);
        let mature_space = MatureSpace::new(heap_memory.clone(), &pacer, config.verify);
        common.prefaulter.region.get_or_init(|| mature_space.get_block_region());
        let max_marker_count = common.get_max_marker_count();
        Self {
            mature_space: Mutex::new(mature_space),
            marking_cycle: MarkingCycle::new(
                heap_memory.clone(),
                config.barrier,
                config.scan_heap,
                max_marker_count,
            ),
            pacer,
            retained_bytes: 0,
            failed_remark_count: 0,
            failed_evacuation_count: 0,
            is_proactive_cycle: false,
            cycle_start_time: Instant::now(),
            cpu_time_at_cycle_start: CpuTime::default(),
            work_bytes_at_cycle_start: 0,
            common,
        }
    }

    /// Returns the size of the old objects.
    fn get_occupancy_bytes(&self, mature_space: &MatureSpace) -> usize {
        self.retained_bytes
            + mature_space.get_allocated_bytes().saturating_sub(mature_space.young_charged_bytes)
    }

    fn observe_cycle(&self, occupancy_bytes: usize) -> CycleProgress {
        let worklist = &self.marking_cycle.worklist;
        let work_bytes = worklist.get_work_bytes() - self.work_bytes_at_cycle_start;
        CycleProgress { occupancy_bytes, marked_bytes: worklist.marked_bytes(), work_bytes }
    }

    fn should_close_cycle(&self) -> bool {
        self.marking_cycle.phase == Some(MarkingPhase::Open)
            && self.pacer.should_close_cycle(self.observe_cycle(self.get_used_bytes()))
    }

    /// Makes the new objects in `bounds` old while mutators run. During a cycle they become black, so under incremental
    /// update their referents are shaded.
    pub fn publish_old_objects(&self, bounds: AddressRange) {
        let heap_memory = &self.common.heap_memory;
        debug_assert!(heap_memory.block_range.contains(&bounds.start) && !bounds.is_empty());
        let is_marking = self.marking_cycle.is_in_progress();
        if !is_marking {
            return heap_memory.publish_old_objects(&bounds, is_marking);
        }
        let is_old = false;
        let new_ranges = Vec::from_iter(heap_memory.get_live_bitmap().iter_ranges(bounds.clone(), is_old));
        heap_memory.publish_old_objects(&bounds, is_marking);
        let mut promotion_marker = PromotionMarker::new(&self.marking_cycle);
        if !self.marking_cycle.barrier.uses_satb() {
            for (object, _) in
                new_ranges.iter().flat_map(|range| heap_memory.shapes.iter_objects(range.clone()))
            {
                heap_memory
                    .shapes
                    .for_each_slot(object, |field| promotion_marker.shade_slot(field, field.load()));
            }
        }
        promotion_marker.flush_to_marker(new_ranges.iter().map(AddressRange::len).sum());
    }
}

impl ConcurrentCollector for TracingOldGeneration {
    fn get_mature_space(&self) -> &Mutex<MatureSpace> {
        &self.mature_space
    }

    fn get_marking_cycle(&self) -> &MarkingCycle {
        &self.marking_cycle
    }

    fn get_marking_status(&self) -> MarkingStatus {
        if self.marking_cycle.is_in_progress() {
            let is_ready = self.marking_cycle.is_ready_for_remark();
            return if is_ready { MarkingStatus::ReadyForRemark } else { MarkingStatus::InProgress };
        }
        let mature_space = self.mature_space.lock();
        let reason = self
            .pacer
            .find_marking_reason(self.get_occupancy_bytes(&mature_space), mature_space.is_fragmented());
        // A marking needs a clear mark bitmap, and sweeping clears it. Only a stop-the-world marking has the
        // time to finish the sweep first.
        let can_mark = mature_space.is_swept() || self.common.config.marking == Marking::Stw;
        MarkingStatus::Idle(reason.filter(|_| can_mark))
    }

    fn get_work_state(&self) -> ConcurrentWorkState {
        if !self.marking_cycle.is_in_progress() {
            ConcurrentWorkState::Idle
        } else if self.marking_cycle.is_ready_for_remark() {
            ConcurrentWorkState::NeedsPause
        } else {
            ConcurrentWorkState::Running
        }
    }

    fn compute_assist_rate(&self, pending_promotion_bytes: usize) -> usize {
        // Between cycles, the thread that holds the lock may be releasing memory to the OS, which is not worth waiting for.
        let mature_space = if self.marking_cycle.is_in_progress() {
            Some(self.mature_space.lock())
        } else {
            self.mature_space.try_lock()
        };
        let Some(mature_space) = mature_space else { return 0 };
        let occupancy_bytes = self.get_occupancy_bytes(&mature_space) + pending_promotion_bytes;
        if self.marking_cycle.is_in_progress() {
            let min_rate = if self.failed_remark_count > 0 { MIN_ASSIST_RATE } else { 0 };
            let rate = self.pacer.compute_assist_rate(self.observe_cycle(occupancy_bytes)).max(min_rate);
            return if self.marking_cycle.is_ready_for_remark() { 0 } else { rate };
        }
        // The next cycle cannot begin until the sweep is complete.
        let is_sweep_urgent = !mature_space.is_swept()
            && self.common.config.marking != Marking::Stw
            && (self.pacer.find_marking_reason(occupancy_bytes, mature_space.is_fragmented()).is_some()
                || mature_space.get_available_bytes() < self.pacer.compute_runway_bytes());
        if is_sweep_urgent { MIN_ASSIST_RATE } else { 0 }
    }

    fn do_concurrent_work(
        &self,
        steps_per_check: usize,
        should_continue: &mut dyn FnMut() -> bool,
        scan_frames: &dyn Fn() -> bool,
    ) -> ConcurrentWorkResult {
        let get_regions = || self.mature_space.lock().get_used_address_ranges();
        self.marking_cycle.do_concurrent_work(steps_per_check, should_continue, scan_frames, get_regions)
    }

    fn process_stack_roots(&self, roots: &RootSet) {
        self.marking_cycle.shade_roots(roots);
    }
}

impl OldGeneration for TracingOldGeneration {
    fn get_pacer(&self) -> &Pacer {
        &self.pacer
    }

    fn get_used_bytes(&self) -> usize {
        self.get_occupancy_bytes(&self.mature_space.lock())
    }

    fn get_dead_promotion_cost(&self) -> f64 {
        TRACING_DEAD_PROMOTION_COST
    }

    fn needs_old_reference_arrays(&self) -> bool {
        // An evacuation records the addresses of fields, which a young collection could not remove. And a remark that promotes
        // an array has to scan all of it, so a closing cycle might never end.
        let cycle = &self.marking_cycle;
        cycle.is_evacuating()
            || (cycle.phase == Some(MarkingPhase::Closing) && cycle.should_trace_new_references())
    }

    fn needs_pause(&self, is_promoting: bool) -> bool {
        if !is_promoting {
            return self.failed_remark_count > 0 && self.marking_cycle.is_ready_for_remark();
        }
        match self.get_marking_status() {
            MarkingStatus::Idle(reason) => reason.is_some(),
            MarkingStatus::InProgress => self.should_close_cycle(),
            MarkingStatus::ReadyForRemark => true,
        }
    }

    fn select_collection(&self, cause: CollectionCause) -> (CollectionKind, CollectionReason) {
        policy::select_collection(cause, self.get_marking_status(), self.common.config.marking)
    }

    fn flush_buffers(&mut self, mutators: &[&Mutator]) {
        self.marking_cycle.flush_to_worklist(mutators);
    }

    fn set_young_extent(&mut self, charged_bytes: usize, other_bytes: usize, bounds: AddressRange) {
        self.pacer.set_young_bytes(charged_bytes + other_bytes);
        self.mature_space.get_mut().young_charged_bytes = charged_bytes;
        self.marking_cycle.set_young_bounds(bounds);
    }

    fn collect_garbage(&mut self, context: &CollectionContext) -> Result<CollectionResult, HeapError> {
        self.pacer.record_allocation(
            context.allocated_bytes,
            context.mutator_time,
            context.hole_count,
            context.get_stack_bytes(),
        );
        let kind = context.kind;
        let mut result = CollectionResult { kind: Some(kind), ..CollectionResult::default() };
        match kind {
            CollectionKind::Young => {
                self.update_after_young_collection(context);
                result.kind = None;
            }
            CollectionKind::InitialMark => self.run_initial_mark(context),
            CollectionKind::Remark => return self.run_remark(context),
            CollectionKind::Old | CollectionKind::Full => {
                result.moved_bytes = self.collect_whole_heap(context)
            }
        }
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::old::create_test_components;

    /// A worker sleeps until the next pause if the state is `NeedsPause`, and then mutators do the rest of the marking.
    #[test]
    fn a_cycle_needs_no_pause_while_cards_are_yet_to_be_precleaned() {
        let mut old_generation =
            TracingOldGeneration::new(create_test_components(crate::config::Mode::Precise));
        old_generation.marking_cycle.phase = Some(MarkingPhase::Open);
        old_generation.marking_cycle.enter_closing_phase();
        assert!(old_generation.marking_cycle.worklist.is_drained());
        assert!(old_generation.get_work_state() == ConcurrentWorkState::Running);

        let result = old_generation.do_concurrent_work(1, &mut || true, &|| false);
        assert!(result == ConcurrentWorkResult::NeedsHandshake);
        assert!(old_generation.get_work_state() == ConcurrentWorkState::Running);
        old_generation.marking_cycle.on_handshake_complete();
        assert!(old_generation.get_work_state() == ConcurrentWorkState::NeedsPause);
    }
}
