//! The remark: the pause that rescans roots and dirty cards as the barrier requires, and finishes the marking
//! if the pause budget allows.

use super::MarkingCycle;
use crate::memory::AddressRange;
use crate::memory::card::DIRTY_FOR_MARKER;
use crate::mutator::{StackScan, WorldStopped};
use crate::trace::{GrayItem, MARK_STEPS_PER_CHECK, PauseBudget};

/// The bytes that one marking step is charged to the pause budget: about the size of a small object.
const WORK_BYTES_PER_MARK_STEP: usize = 32;

impl MarkingCycle {
    /// Runs a remark, with the dirty cards of `regions`. Every object must be old. Returns whether marking is
    /// complete.
    pub fn run_remark(
        &mut self,
        stopped_world: &WorldStopped,
        stack_scan: StackScan,
        regions: &[AddressRange],
        budget: &PauseBudget,
    ) -> bool {
        if self.is_marking_complete {
            // The previous remark left only frames to scan, and they reached no white object. The frames that
            // have run since are not rescanned, and may point into the collection set, so no object can move.
            self.cancel_evacuation();
            return true;
        }
        if self.should_trace_new_references() {
            let is_initial_mark = false;
            stopped_world.root_source.defer_frames_to_marker(is_initial_mark);
            let no_frames = None;
            self.shade_roots(&stopped_world.collect_roots(stack_scan, no_frames));
        }
        let has_taken_all_cards =
            !self.barrier.uses_incremental_update() || self.shade_dirty_cards(regions, budget);
        let is_drained = self.drain_within_budget(budget);
        let is_heap_traced = has_taken_all_cards && is_drained;
        let are_frames_scanned = self.scan_frames_in_pause(stopped_world, stack_scan, budget);
        let has_only_frames_left = is_heap_traced && !are_frames_scanned;
        self.marked_bytes_before_frame_scan = has_only_frames_left.then(|| self.worklist.marked_bytes());
        self.enter_closing_phase();
        is_heap_traced && are_frames_scanned && self.drain_within_budget(budget)
    }

    /// Moves the marker's dirty cards in `regions` to the worklist. Returns whether `budget` covered all of
    /// them.
    fn shade_dirty_cards(&self, regions: &[AddressRange], budget: &PauseBudget) -> bool {
        let mut gray_items = Vec::new();
        let is_complete = budget.take_dirty_cards(&self.heap_memory, regions, DIRTY_FOR_MARKER, |range| {
            gray_items.push(GrayItem::from_card_range(range.clone()));
            range.len()
        });
        self.push_dirty_cards(gray_items);
        is_complete
    }

    /// Marks until the worklist is drained or `budget` is exhausted. Returns whether it is drained.
    fn drain_within_budget(&self, budget: &PauseBudget) -> bool {
        let marker = self.create_marker().expect("a marking cycle is in progress");
        let try_spend_on_steps = || budget.try_spend(MARK_STEPS_PER_CHECK * WORK_BYTES_PER_MARK_STEP);
        while !self.worklist.is_drained() && try_spend_on_steps() {
            marker.run_marking_slice(MARK_STEPS_PER_CHECK, try_spend_on_steps);
        }
        self.worklist.is_drained()
    }
}
