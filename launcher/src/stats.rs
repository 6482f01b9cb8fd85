//! The cumulative statistics of a program's runs.

use crate::request_latency::RequestLatency;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// The statistics that `--stats` writes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunStats {
    /// Seconds from the start of instantiation to the end of the program.
    pub run_s: f64,
    /// Seconds between the program's calls to `bench.start` and `bench.end`, if it made any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bench_s: Option<f64>,
    /// The engine's metrics.
    #[serde(flatten)]
    pub engine: stillpoint::Stats,
    /// The latency of the requests since the warm-up, if there were any. The program delimits a request with
    /// calls to `stillpoint.request_start` and `stillpoint.request_end`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_us: Option<RequestLatency>,
    /// The part of these statistics that precedes the last iteration, if there were several iterations.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warm_up: Option<Box<WarmUpStats>>,
}

/// The statistics of the warm-up: every iteration (run of the program, see `--iterations`) but the last.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WarmUpStats {
    /// The duration of each warm-up iteration, in seconds.
    pub iterations_s: Vec<f64>,
    /// The end time of the warm-up, in nanoseconds since `Engine::get_start_time`, like the timestamps of the
    /// engine's events.
    pub end_ns: u64,
    /// The statistics at the end of the warm-up.
    #[serde(flatten)]
    pub stats: RunStats,
}

/// Accumulates the duration of time intervals.
#[derive(Default)]
pub(crate) struct Stopwatch {
    start_time: Option<Instant>,
    completed_time: Option<Duration>,
}

impl Stopwatch {
    pub fn start(&mut self) {
        self.start_time = Some(Instant::now());
    }

    /// Ends the current interval, and returns whether there was one.
    pub fn stop(&mut self) -> bool {
        let Some(start_time) = self.start_time.take() else { return false };
        *self.completed_time.get_or_insert_default() += start_time.elapsed();
        true
    }

    /// Returns the total duration of the completed intervals, or `None` if there are none.
    pub fn get_completed_seconds(&self) -> Option<f64> {
        self.completed_time.map(|time| time.as_secs_f64())
    }

    /// Returns the total duration of the completed intervals and of the interval in progress.
    pub fn get_elapsed_seconds(&self) -> f64 {
        let current_seconds = self.start_time.map_or(0.0, |start_time| start_time.elapsed().as_secs_f64());
        self.get_completed_seconds().unwrap_or(0.0) + current_seconds
    }
}
