//! The policy for the old generation: when a marking cycle begins, and how much a mutator must assist.
//!
//! Each threshold is a size of the old objects, the *occupancy*. The *runway* is the growth that the live bytes allow.
//!
//! ```text
//! live ........ trigger ........ first assist ........ deadline
//! |<-------------------------- runway ----------------------->|
//! ```
//!
//! A cycle has at most as much work as there are old bytes at its deadline. Its *schedule* is the straight line along
//! which that work would be done exactly at the deadline, at the *assist rate*. The rate is fixed, so a mutator that
//! finds the cycle behind its schedule pays in proportion to its allocation, and never waits for the cycle to end.

use super::constants::{
    BACKGROUND_MARKING_DIVISOR, CACHED_NURSERY_BYTES, HEADROOM_PER_LIVE_BYTE, IDLE_TIMEOUT,
    MAX_CONCURRENT_LIVE_FRACTION, MIN_ASSIST_RATE, MIN_HEADROOM_BYTES, WORK_BYTES_PER_HOLE,
};
use super::{CostModel, scale_bytes};
use crate::config::Marking;
use crate::events::CollectionReason;
use std::time::Duration;

/// The observation of a marking cycle that is in progress.
#[derive(Clone, Copy, Debug)]
pub struct CycleProgress {
    /// The size of the old objects, and of those that are certain to become old.
    pub occupancy_bytes: usize,
    /// The bytes that the cycle has found to be live.
    pub marked_bytes: usize,
    /// The work that the cycle has done, including rescans.
    pub work_bytes: usize,
}

/// What has happened since the last marking ended or the current cycle began.
#[derive(Clone, Copy, Default)]
struct Interval {
    start_occupancy_bytes: usize,
    allocated_bytes: usize,
    mutator_time: Duration,
    hole_count: usize,
}

/// The state of the policy between pauses.
#[derive(Clone)]
pub struct Pacer {
    limit_bytes: usize,
    marking: Marking,
    /// The bytes that the last marking found reachable.
    traced_bytes: usize,
    /// The decaying maximum of `traced_bytes`. The runway starts from it, because the live data may grow that large
    /// again.
    peak_bytes: usize,
    /// The size of the stacks, which a marking reads too.
    stack_bytes: usize,
    /// The memory that the young generation takes.
    young_bytes: usize,
    /// The bytes below the limit that old objects cannot use for now, such as holes that await evacuation.
    unavailable_bytes: usize,
    /// The bytes that became old during the last cycle.
    last_growth_bytes: usize,
    /// The work of the last remark, if that has left blocks to evacuate.
    evacuation_step_bytes: Option<usize>,
    interval: Interval,
}

impl Pacer {
    /// Creates the policy for an empty heap of `limit_bytes`.
    pub fn new(limit_bytes: usize, marking: Marking) -> Self {
        Self {
            limit_bytes,
            marking,
            traced_bytes: 0,
            peak_bytes: 0,
            stack_bytes: 0,
            young_bytes: 0,
            unavailable_bytes: 0,
            last_growth_bytes: 0,
            evacuation_step_bytes: None,
            interval: Interval::default(),
        }
    }

    fn get_available_bytes_above(&self, occupancy_bytes: usize) -> usize {
        self.limit_bytes.saturating_sub(occupancy_bytes + self.unavailable_bytes)
    }

    /// Returns the memory that both generations may take beyond `live_bytes`. It is proportional to a marking's work, so that
    /// the cost for each promoted byte is constant.
    fn compute_headroom_bytes(&self, live_bytes: usize) -> usize {
        MIN_HEADROOM_BYTES + scale_bytes(live_bytes + self.stack_bytes, HEADROOM_PER_LIVE_BYTE)
    }

    /// Returns the runway for `live_bytes`: the headroom that the young generation does not take, but at least half of it.
    /// A third of the memory below the limit is left for the nursery and its copies.
    pub fn compute_runway_above(&self, live_bytes: usize) -> usize {
        let headroom_bytes = self.compute_headroom_bytes(live_bytes);
        let runway_bytes = headroom_bytes.saturating_sub(self.young_bytes).max(headroom_bytes / 2);
        runway_bytes.min(self.get_available_bytes_above(live_bytes) / 3 * 2)
    }

    /// Returns the runway of the next cycle.
    pub fn compute_runway_bytes(&self) -> usize {
        self.compute_runway_above(self.peak_bytes)
    }

    /// Returns the occupancy by which the next cycle is to end.
    pub fn compute_deadline_bytes(&self) -> usize {
        self.peak_bytes + self.compute_runway_bytes()
    }

    /// Returns the maximum nursery size. The nursery adds to the footprint, and all of it may be promoted at once.
    /// `footprint_bytes` is the memory of the old generation, holes included.
    pub fn compute_max_nursery_bytes(&self, occupancy_bytes: usize, footprint_bytes: usize) -> usize {
        let spare_bytes = self.compute_soft_limit_bytes().saturating_sub(footprint_bytes);
        let max_bytes = (CACHED_NURSERY_BYTES + self.compute_headroom_bytes(self.peak_bytes) / 4)
            .min(spare_bytes.max(CACHED_NURSERY_BYTES))
            .min(self.get_available_bytes_above(occupancy_bytes) / 4);
        // Only pauses evacuate, so it is the nursery that makes allocation proportional to that work.
        self.evacuation_step_bytes.map_or(max_bytes, |work_bytes| max_bytes.min(work_bytes / MIN_ASSIST_RATE))
    }

    /// Returns the size of the young large arrays beyond which they are promoted. Dead old objects may be all that
    /// retains them, which only a marking can find out.
    pub fn compute_max_aged_array_bytes(&self) -> usize {
        CACHED_NURSERY_BYTES + self.compute_headroom_bytes(self.peak_bytes)
    }

    /// Returns the footprint, holes and nursery included, beyond which the heap may count as fragmented.
    pub fn compute_soft_limit_bytes(&self) -> usize {
        self.peak_bytes + self.compute_headroom_bytes(self.peak_bytes) / 4 * 5
    }

    /// Returns whether marking should wait until the heap is full.
    pub fn is_heap_nearly_full(&self) -> bool {
        self.traced_bytes > scale_bytes(self.limit_bytes, MAX_CONCURRENT_LIVE_FRACTION)
    }

    /// Returns the occupancy at which the next marking should begin: early enough for the minimum assist rate, and for
    /// a worker to finish as the last one did. A cycle gets at most half of the runway, because it may retain all that is
    /// promoted meanwhile, and the next cycle then needs the other half.
    pub fn compute_trigger_bytes(&self) -> usize {
        let deadline_bytes = self.compute_deadline_bytes();
        let assisted_bytes = deadline_bytes / MIN_ASSIST_RATE;
        let cycle_growth_bytes = match self.marking {
            Marking::Stw => 0,
            Marking::Incremental => assisted_bytes,
            Marking::Concurrent => assisted_bytes.max(self.last_growth_bytes + assisted_bytes / 2),
        };
        deadline_bytes - cycle_growth_bytes.min((deadline_bytes - self.traced_bytes) / 2)
    }

    /// Returns why a marking is due at `occupancy_bytes`, if it is. `is_fragmented` is whether holes have made the
    /// footprint exceed the soft limit.
    pub fn find_marking_reason(
        &self,
        occupancy_bytes: usize,
        is_fragmented: bool,
    ) -> Option<CollectionReason> {
        let Interval { start_occupancy_bytes, mutator_time, hole_count, .. } = self.interval;
        let growth_bytes = occupancy_bytes.saturating_sub(start_occupancy_bytes);
        let work_bytes = self.traced_bytes + self.stack_bytes;
        if self.is_heap_nearly_full() {
            None
        } else if occupancy_bytes >= self.compute_trigger_bytes() {
            Some(CollectionReason::OldGenerationGrowth)
        } else if hole_count * WORK_BYTES_PER_HOLE > work_bytes + CACHED_NURSERY_BYTES
            || (is_fragmented && growth_bytes > self.compute_runway_bytes() / 4)
        {
            // A few dead objects can split much free memory into short holes, or retain whole blocks.
            Some(CollectionReason::Fragmentation)
        } else {
            // Old objects may die without any promotion. Only a worker has the time to look for them.
            let interval =
                CostModel::Nominal.compute_cost(occupancy_bytes * BACKGROUND_MARKING_DIVISOR, Duration::ZERO);
            let is_due = mutator_time > interval.max(IDLE_TIMEOUT) && occupancy_bytes > MIN_HEADROOM_BYTES;
            (is_due && self.marking == Marking::Concurrent).then_some(CollectionReason::Periodic)
        }
    }

    /// Returns the deadline of the current cycle, and its runway. The deadline rises once `marked_bytes`
    /// exceed the peak, but only as far as the occupancy at the start. A marker that follows a queue marks all that
    /// passes through it, and would never reach the deadline. A cycle that began late still gets a quarter of the
    /// runway.
    fn compute_cycle_deadline(&self, marked_bytes: usize) -> (usize, usize) {
        let start_bytes = self.interval.start_occupancy_bytes;
        let live_bytes = self.peak_bytes.max(marked_bytes.min(start_bytes));
        let runway_bytes = self.compute_runway_above(live_bytes);
        let min_growth_bytes = (runway_bytes / 4).min(self.get_available_bytes_above(start_bytes) / 2);
        ((live_bytes + runway_bytes).max(start_bytes + min_growth_bytes), runway_bytes)
    }

    /// Returns whether the cycle must *close*: promote every object black, so that its work stops growing.
    pub fn should_close_cycle(&self, progress: CycleProgress) -> bool {
        let (deadline_bytes, runway_bytes) = self.compute_cycle_deadline(progress.marked_bytes);
        progress.occupancy_bytes + runway_bytes / 4 >= deadline_bytes
    }

    /// Returns the bytes of work that each allocated byte owes, which is 0 unless the cycle is behind its schedule.
    pub fn compute_assist_rate(&self, progress: CycleProgress) -> usize {
        let (deadline_bytes, _) = self.compute_cycle_deadline(progress.marked_bytes);
        let start_bytes = self.interval.start_occupancy_bytes;
        // Each byte that is promoted during the cycle may have to be scanned too.
        let max_work_bytes = deadline_bytes + self.stack_bytes;
        let rate = max_work_bytes.div_ceil((deadline_bytes - start_bytes).max(1)).max(MIN_ASSIST_RATE);
        let remaining_bytes = deadline_bytes as isize - progress.occupancy_bytes as isize;
        let is_behind = max_work_bytes as isize - progress.work_bytes as isize
            > remaining_bytes.saturating_mul(rate as isize)
            || progress.work_bytes < self.interval.allocated_bytes / BACKGROUND_MARKING_DIVISOR;
        if is_behind { rate } else { 0 }
    }

    /// Returns whether the cycle should stop evacuating. Each store of a reference into an evacuated block creates
    /// work, so that may at most double the cycle's work.
    pub fn should_cancel_evacuation(&self, progress: CycleProgress) -> bool {
        progress.work_bytes
            > 2 * (self.interval.start_occupancy_bytes + self.stack_bytes) + MIN_HEADROOM_BYTES
    }

    /// Records what has happened since the previous pause. Mutators have allocated `allocated_bytes` in `hole_count`
    /// holes, beyond those of an unfragmented heap, and their stacks now take `stack_bytes`.
    pub fn record_allocation(
        &mut self,
        allocated_bytes: usize,
        mutator_time: Duration,
        hole_count: usize,
        stack_bytes: usize,
    ) {
        self.interval.allocated_bytes += allocated_bytes;
        self.interval.mutator_time += mutator_time;
        self.interval.hole_count += hole_count;
        self.stack_bytes = stack_bytes;
    }

    /// Records the memory that the young generation takes.
    pub fn set_young_bytes(&mut self, young_bytes: usize) {
        self.young_bytes = young_bytes;
    }

    /// Records the bytes below the limit that old objects cannot use.
    pub fn set_unavailable_bytes(&mut self, unavailable_bytes: usize) {
        self.unavailable_bytes = unavailable_bytes;
    }

    /// Records that a cycle has begun.
    pub fn on_cycle_start(&mut self, occupancy_bytes: usize) {
        self.interval = Interval { start_occupancy_bytes: occupancy_bytes, ..Interval::default() };
    }

    /// Records that a remark has done `work_bytes`, and has left blocks to evacuate.
    pub fn on_evacuation_step(&mut self, work_bytes: usize) {
        self.evacuation_step_bytes = Some(work_bytes);
    }

    /// Records that a cycle has ended, before its garbage is freed.
    pub fn on_cycle_end(&mut self, occupancy_bytes: usize) {
        self.last_growth_bytes = occupancy_bytes.saturating_sub(self.interval.start_occupancy_bytes);
    }

    /// Records that a marking has retained `retained_bytes`, of which it found `traced_bytes` reachable. If it
    /// `is_proactive`, meaning that growth did not trigger it, the peak is over. Otherwise that decays by 1/8.
    pub fn on_marking_complete(&mut self, retained_bytes: usize, traced_bytes: usize, is_proactive: bool) {
        debug_assert!(traced_bytes <= retained_bytes);
        let decayed_peak_bytes = if is_proactive { 0 } else { self.peak_bytes - self.peak_bytes / 8 };
        self.peak_bytes = traced_bytes.max(decayed_peak_bytes);
        self.traced_bytes = traced_bytes;
        self.evacuation_step_bytes = None;
        self.on_cycle_start(retained_bytes);
    }

    /// Returns the bytes that the last marking found reachable.
    pub fn get_traced_bytes(&self) -> usize {
        self.traced_bytes
    }
}
