//! Schedules probes at random intervals, until a sampling budget is exhausted.
//!
//! A *probe* is a safepoint that is requested only to be timed. It gives a *sample* if it finds a thread
//! running.

use std::ops::Range;
use std::time::{Duration, Instant};

/// The range of the delay between probes. It is random so that probes do not synchronize with the program.
const PROBE_INTERVAL_US: Range<u64> = 50..450;
/// Sampling is aborted if no probe finds a running thread for this long.
pub(super) const NO_PROGRESS_TIMEOUT: Duration = Duration::from_secs(10);

/// The limits of sampling, which ends at whichever is reached first.
#[derive(Clone, Copy, Debug)]
pub struct SamplingBudget {
    /// The maximum number of samples.
    pub max_samples: u64,
    /// The maximum duration. It applies only once there is at least one sample.
    pub max_duration: Duration,
}

pub(super) struct ProbeSchedule {
    budget: SamplingBudget,
    start_time: Instant,
    last_sample_count: u64,
    /// The time at which `last_sample_count` last changed.
    last_progress_time: Instant,
}

impl ProbeSchedule {
    pub fn new(budget: SamplingBudget) -> Self {
        let start_time = Instant::now();
        Self { budget, start_time, last_sample_count: 0, last_progress_time: start_time }
    }

    /// Sleeps until the next probe is due and returns `true`, or returns `false` if sampling is over.
    /// `sample_count` is the number of samples so far.
    pub fn wait_for_next_probe(&mut self, sample_count: u64) -> bool {
        if sample_count != self.last_sample_count {
            self.last_sample_count = sample_count;
            self.last_progress_time = Instant::now();
        }
        let is_budget_exhausted = sample_count >= self.budget.max_samples
            || (sample_count > 0 && self.start_time.elapsed() >= self.budget.max_duration);
        if is_budget_exhausted || self.last_progress_time.elapsed() >= NO_PROGRESS_TIMEOUT {
            return false;
        }
        std::thread::sleep(Duration::from_micros(fastrand::u64(PROBE_INTERVAL_US)));
        true
    }
}
