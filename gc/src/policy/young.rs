//! The policy for the young generation: the nursery's size, when objects are tenured (promoted), and whether a
//! collection is parallel.
//!
//! A collection that exhausts the pause budget *aborts*, and promotes everything in place. So this policy does not
//! bound a pause. It keeps collections cheap and aborts rare.

use super::backoff::Backoff;
use super::constants::{
    CACHED_NURSERY_BYTES, IN_PLACE_DEAD_PROMOTION_COST, MAX_AGED_SURVIVAL_FRACTION, MAX_NURSERY_BYTES,
    MIN_NURSERY_BYTES, MIN_PARALLEL_WORK_BYTES, TARGET_BUDGET_FRACTION, TARGET_TRACING_TIME_FRACTION,
};
use super::{CostModel, PauseGoal, scale_bytes};
use crate::memory::OBJECT_ALIGNMENT;
use std::time::Duration;

/// When an object is promoted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenuring {
    /// When it survives its second collection.
    Aging,
    /// When it survives its first collection.
    Early,
    /// At the next pause, in place and without a trace. The old generation then finds the dead objects.
    Pretenuring,
}

/// What a young collection has found among the large arrays.
#[derive(Clone, Copy, Debug, Default)]
pub struct ArraySurvival {
    /// The arrays of references that have been promoted, so that scanning them has saved nothing.
    pub promoted_bytes: usize,
    /// The arrays of any kind and age that have died.
    pub freed_bytes: usize,
}

/// The observation of one young collection that has traced the nursery, or tried to.
#[derive(Clone, Copy, Debug, Default)]
pub struct TraceObservation {
    /// The bytes that had been allocated in the nursery.
    pub allocated_bytes: usize,
    /// The cost of allocating them: the time for which mutators have run.
    pub mutator_time: Duration,
    /// The work on roots, cards and survivors.
    pub work_bytes: usize,
    /// The cost of that work.
    pub trace_time: Duration,
    /// The part of `allocated_bytes` that has survived. `None` if the collection has aborted.
    pub survived_bytes: Option<usize>,
    /// The bytes that had survived the previous collection and were still young.
    pub aged_bytes: usize,
    /// The part of `aged_bytes` that has survived again.
    pub aged_survived_bytes: usize,
    /// The large arrays, which are not part of the nursery.
    pub arrays: ArraySurvival,
    /// Whether the survivors have stayed where they were allocated.
    pub was_in_place: bool,
    /// Whether workers were asked to take part.
    pub was_parallel: bool,
}

/// The state of the policy between collections.
#[derive(Clone)]
pub struct YoungPolicy {
    /// The size of a nursery that is traced.
    nursery_bytes: usize,
    min_nursery_bytes: usize,
    max_nursery_bytes: usize,
    aging_backoff: Backoff,
    tracing_backoff: Backoff,
    last_work_bytes: usize,
    /// Whether parallel collections had the lower price at the last comparison. Neither a wide object graph nor an
    /// idle core can be predicted, so the other choice is retried when `thread_backoff` ends.
    prefers_parallel: bool,
    thread_backoff: Backoff,
    /// The seconds for each byte of work in the last long collection that made the preferred choice.
    preferred_price: Option<f64>,
}

impl YoungPolicy {
    /// Creates the policy for a heap of `limit_bytes`. `fixed_nursery_bytes` is `None` for a nursery that adapts.
    pub fn new(limit_bytes: usize, fixed_nursery_bytes: Option<usize>) -> Self {
        let max_nursery_bytes = fixed_nursery_bytes.unwrap_or(MAX_NURSERY_BYTES.min(limit_bytes / 8));
        let min_nursery_bytes = fixed_nursery_bytes.unwrap_or(MIN_NURSERY_BYTES.min(max_nursery_bytes));
        Self {
            nursery_bytes: CACHED_NURSERY_BYTES.clamp(min_nursery_bytes, max_nursery_bytes),
            min_nursery_bytes,
            max_nursery_bytes,
            aging_backoff: Backoff::default(),
            tracing_backoff: Backoff::default(),
            last_work_bytes: 0,
            prefers_parallel: false,
            thread_backoff: Backoff::default(),
            preferred_price: None,
        }
    }

    /// Returns the maximum size that the nursery can ever have.
    pub fn get_max_nursery_bytes(&self) -> usize {
        self.max_nursery_bytes
    }

    /// Returns the size of the next nursery, if the old generation allows `max_bytes`.
    pub fn compute_nursery_bytes(&self, max_bytes: usize, is_pretenuring: bool) -> usize {
        let nursery_bytes = if is_pretenuring { CACHED_NURSERY_BYTES } else { self.nursery_bytes };
        nursery_bytes.min(max_bytes).clamp(self.min_nursery_bytes, self.max_nursery_bytes)
            & !(OBJECT_ALIGNMENT - 1)
    }

    /// Returns the tenuring of the next nursery. A nursery of a fixed size is always traced.
    pub fn get_tenuring(&self) -> Tenuring {
        if self.tracing_backoff.is_in_progress() && self.min_nursery_bytes < self.max_nursery_bytes {
            Tenuring::Pretenuring
        } else if self.aging_backoff.is_in_progress() {
            Tenuring::Early
        } else {
            Tenuring::Aging
        }
    }

    /// Returns whether the next collection should use the workers.
    pub fn should_run_parallel(&self) -> bool {
        self.last_work_bytes >= MIN_PARALLEL_WORK_BYTES
            && self.prefers_parallel == self.thread_backoff.is_in_progress()
    }

    /// Records that a nursery was promoted without an attempt to trace it.
    pub fn record_pretenured_nursery(&mut self) {
        self.tracing_backoff.count_down();
    }

    /// Adapts to `trace`. A dead object costs the old generation `dead_promotion_cost` bytes of work for each of its
    /// bytes.
    pub fn record_trace(&mut self, trace: &TraceObservation, goal: &PauseGoal, dead_promotion_cost: f64) {
        self.update_thread_choice(trace);
        let Some(survived_bytes) = trace.survived_bytes else {
            self.set_nursery_bytes(self.nursery_bytes.min(trace.allocated_bytes) / 2);
            if trace.aged_bytes > 0 {
                self.aging_backoff.record_trial(true);
            }
            return self.tracing_backoff.record_trial(true);
        };
        if self.aging_backoff.is_in_progress() {
            self.aging_backoff.count_down();
        } else if trace.aged_bytes > 0 {
            // The few objects that fit in the smallest nursery are not worth a decision.
            let min_wasted_bytes =
                scale_bytes(trace.aged_bytes, MAX_AGED_SURVIVAL_FRACTION).max(MIN_NURSERY_BYTES);
            self.aging_backoff.record_trial(trace.aged_survived_bytes > min_wasted_bytes);
        }
        // A nursery that was collected early does not represent a full one, but its arrays may still be worth
        // a decision.
        let min_sample_bytes = self.nursery_bytes.min(CACHED_NURSERY_BYTES) / 2;
        let is_nursery_full = trace.allocated_bytes >= min_sample_bytes;
        if is_nursery_full {
            self.set_nursery_bytes(compute_next_nursery_bytes(trace, goal));
        } else if trace.arrays.promoted_bytes + trace.arrays.freed_bytes < min_sample_bytes {
            return;
        }
        // Tracing pays if it saves the old generation more than it costs, or if a larger nursery may change that.
        let dead_bytes = trace.allocated_bytes.saturating_sub(survived_bytes) + trace.arrays.freed_bytes;
        let is_profitable = if trace.was_in_place {
            // Unlike copying, this trace does nothing that the marker could not do while the program runs.
            let marker_work_bytes = scale_bytes(dead_bytes, IN_PLACE_DEAD_PROMOTION_COST);
            trace.trace_time <= CostModel::Nominal.compute_cost(marker_work_bytes, Duration::ZERO)
        } else {
            survived_bytes + trace.arrays.promoted_bytes <= scale_bytes(dead_bytes, dead_promotion_cost)
        };
        let is_growing = is_nursery_full
            && self.nursery_bytes >= scale_bytes(trace.allocated_bytes, 1.0 / TARGET_BUDGET_FRACTION);
        // Growth only postpones the decision. If it reset the backoff, a program whose objects all survive would
        // retry tracing for ever, because each abort shrinks the nursery again.
        if is_profitable || !is_growing {
            self.tracing_backoff.record_trial(!is_profitable);
        }
    }

    fn set_nursery_bytes(&mut self, nursery_bytes: usize) {
        self.nursery_bytes = nursery_bytes.clamp(self.min_nursery_bytes, self.max_nursery_bytes);
    }

    fn update_thread_choice(&mut self, trace: &TraceObservation) {
        self.last_work_bytes = trace.work_bytes;
        if trace.work_bytes < MIN_PARALLEL_WORK_BYTES {
            return;
        }
        let price = trace.trace_time.as_secs_f64() / trace.work_bytes as f64;
        if trace.was_parallel == self.prefers_parallel {
            self.preferred_price =
                Some(self.preferred_price.map_or(price, |average| average.midpoint(price)));
            self.thread_backoff.count_down();
        } else if !self.thread_backoff.is_in_progress() {
            if self.preferred_price.is_some_and(|preferred_price| price < preferred_price) {
                self.prefers_parallel = trace.was_parallel;
                self.preferred_price = Some(price);
                self.thread_backoff = Backoff::default();
            }
            self.thread_backoff.record_trial(true);
        }
    }
}

/// Returns the nursery size that the completed `trace` suggests, which is within a factor of 2 of its own.
///
/// The two bounds make opposite assumptions. For throughput, the survivors are taken to be as many in any nursery.
/// For the pause, they are taken to be proportional to its size.
fn compute_next_nursery_bytes(trace: &TraceObservation, goal: &PauseGoal) -> usize {
    let time_fraction = trace.trace_time.div_duration_f64(trace.mutator_time);
    let efficient_bytes =
        scale_bytes(trace.allocated_bytes, (time_fraction / TARGET_TRACING_TIME_FRACTION).min(2.0));
    let budget_fraction = f64::max(
        trace.trace_time.div_duration_f64(goal.get_time_limit()),
        trace.work_bytes as f64 / goal.get_work_limit() as f64,
    );
    let budgeted_bytes =
        scale_bytes(trace.allocated_bytes, (TARGET_BUDGET_FRACTION / budget_fraction).min(2.0));
    efficient_bytes.max(CACHED_NURSERY_BYTES).min(budgeted_bytes).max(trace.allocated_bytes / 2)
}
