//! The pause goal, and the limits that it sets on a pause.

use super::CostModel;
use super::constants::{
    COLLECTOR_TIME_ALLOWANCE, DEFAULT_PAUSE_GOAL, MAX_COLLECTOR_TIME_FRACTION, MAX_PAUSE_WORK_BYTES,
    NOMINAL_NANOSECONDS_PER_BYTE, PAUSE_DEADLINE_FACTOR, RAISED_PAUSE_GOAL,
};
use std::time::Duration;

/// The goal of the next pause. The default goal is raised while it is too expensive, and the user's never is.
#[derive(Clone, Copy)]
pub struct PauseGoal {
    explicit_goal: Option<Duration>,
    cost_model: CostModel,
    /// The collector's recent time beyond [`MAX_COLLECTOR_TIME_FRACTION`].
    excess_time: Duration,
}

impl PauseGoal {
    /// `explicit_goal` is the user's, if there is one.
    pub fn new(explicit_goal: Option<Duration>, cost_model: CostModel) -> Self {
        Self { explicit_goal, cost_model, excess_time: Duration::ZERO }
    }

    /// Records that mutators have run for `mutator_time`, and waited for `collector_time` in pauses and assists.
    pub fn record_interval(&mut self, mutator_time: Duration, collector_time: Duration) {
        let allowed_time = (mutator_time + collector_time).mul_f64(MAX_COLLECTOR_TIME_FRACTION);
        // The upper bound lets the goal fall again soon after a long, expensive phase.
        self.excess_time = (self.excess_time + collector_time)
            .saturating_sub(allowed_time)
            .min(2 * COLLECTOR_TIME_ALLOWANCE);
    }

    /// Returns whether the default goal is raised.
    pub fn is_raised(&self) -> bool {
        self.explicit_goal.is_none() && self.excess_time > COLLECTOR_TIME_ALLOWANCE
    }

    /// Returns the goal.
    fn get_duration(&self) -> Duration {
        self.explicit_goal.unwrap_or(if self.is_raised() { RAISED_PAUSE_GOAL } else { DEFAULT_PAUSE_GOAL })
    }

    /// Returns the time after which a pause must stop working.
    pub fn get_time_limit(&self) -> Duration {
        self.get_duration().mul_f64(PAUSE_DEADLINE_FACTOR)
    }

    /// Returns the maximum work of a pause. If the price of work is calibrated, that is the most that could fit in
    /// the goal, and the time limit usually ends the pause first.
    pub fn get_work_limit(&self) -> usize {
        self.compute_work_within(self.get_time_limit())
    }

    fn compute_work_within(&self, time_limit: Duration) -> usize {
        let work_bytes = match self.cost_model {
            CostModel::Calibrated => {
                let default_time_limit = DEFAULT_PAUSE_GOAL.mul_f64(PAUSE_DEADLINE_FACTOR);
                time_limit.div_duration_f64(default_time_limit) * MAX_PAUSE_WORK_BYTES as f64
            }
            CostModel::Nominal => time_limit.as_nanos() as f64 / NOMINAL_NANOSECONDS_PER_BYTE as f64,
        };
        (work_bytes as usize).min(MAX_PAUSE_WORK_BYTES)
    }

    /// Returns the work and the time by which a young collection may exceed the limits before it aborts, if there are
    /// any. An abort promotes a whole nursery of mostly dead objects, so the default goal is raised to avoid one.
    pub fn get_abort_margin(&self) -> Option<(usize, Duration)> {
        // The trace stops at the raised goal itself, which leaves as much time again for the rollback.
        let extra_bytes = self.compute_work_within(RAISED_PAUSE_GOAL).saturating_sub(self.get_work_limit());
        let extra_time = RAISED_PAUSE_GOAL.saturating_sub(self.get_time_limit());
        (self.explicit_goal.is_none() && !self.is_raised()).then_some((extra_bytes, extra_time))
    }
}
