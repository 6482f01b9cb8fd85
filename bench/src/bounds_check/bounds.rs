//! The bounds that a workload must satisfy, each paired with the metric that it limits.

use super::metrics::WorkloadMetrics;
use crate::workload::Workload;
use serde::Serialize;
use std::time::Duration;
use stillpoint::{DEFAULT_PAUSE_GOAL, RAISED_PAUSE_GOAL};
use stillpoint_report::units::{format_bytes, format_seconds};

const MIB: f64 = (1 << 20) as f64;

// The descriptions in `BOUND_CHECKS` restate these values.

/// The bound on a single pause, as a multiple of the highest pause goal.
const PAUSE_GOAL_FACTOR: f64 = 2.0;
/// The bound on a *gap*, the interval between two consecutive clock reads by the program, as a multiple of the
/// usual pause goal. It is larger than [`PAUSE_GOAL_FACTOR`] because a gap includes the host's jitter.
const GAP_GOAL_FACTOR: f64 = 5.0;
/// The resident bytes allowed for each byte of peak live data.
const RSS_PER_LIVE_BYTE: f64 = 2.5;
/// The resident bytes allowed regardless of the live data.
const BASE_RSS_BYTES: f64 = 64.0 * MIB;
/// The time allowed for a marking cycle regardless of the live data. A program can exit during any cycle, so an
/// unfinished cycle is a violation only if it has lasted longer than even a slow marker would need.
const BASE_CYCLE_S: f64 = 0.1;
/// The additional time allowed for a marking cycle, for each MiB of peak live data.
const CYCLE_S_PER_LIVE_MIB: f64 = 0.01;

/// The upper bounds on the fields of [`WorkloadMetrics`] that have the same names.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct WorkloadBounds {
    longest_pause_s: f64,
    longest_gap_s: f64,
    peak_rss_bytes: f64,
    /// The number of stop-the-world collections of the whole heap that are requested or forced by exhaustion.
    full_collections: f64,
    #[serde(rename = "unended_cycle_s")]
    unfinished_cycle_s: f64,
}

impl WorkloadBounds {
    pub fn for_workload(workload: &Workload, pause_goal: Option<Duration>) -> Self {
        let live_bytes = workload.compute_peak_live_bytes() as f64;
        let stack_bytes = workload.estimate_touched_stack_bytes() as f64;
        Self {
            longest_pause_s: PAUSE_GOAL_FACTOR * pause_goal.unwrap_or(RAISED_PAUSE_GOAL).as_secs_f64(),
            longest_gap_s: GAP_GOAL_FACTOR * pause_goal.unwrap_or(DEFAULT_PAUSE_GOAL).as_secs_f64(),
            peak_rss_bytes: RSS_PER_LIVE_BYTE * live_bytes + BASE_RSS_BYTES + stack_bytes,
            full_collections: 0.0,
            unfinished_cycle_s: BASE_CYCLE_S + CYCLE_S_PER_LIVE_MIB * live_bytes / MIB,
        }
    }
}

/// One bound, and its presentation in the report.
pub struct BoundCheck {
    pub name: &'static str,
    /// The bound's formula, as the report prints it.
    pub bound_description: &'static str,
    /// Selects the measured value and its bound.
    pub get_metric_and_bound: fn(&WorkloadMetrics, &WorkloadBounds) -> (f64, f64),
    pub format_value: fn(f64) -> String,
}

pub const BOUND_CHECKS: &[BoundCheck] = &[
    BoundCheck {
        name: "Longest pause",
        bound_description: "2 × the pause goal, or 4 ms by default",
        get_metric_and_bound: |metrics, bounds| (metrics.longest_pause_s, bounds.longest_pause_s),
        format_value: format_seconds,
    },
    BoundCheck {
        name: "Longest gap",
        bound_description: "5 × the pause goal, on the program's own clock",
        get_metric_and_bound: |metrics, bounds| (metrics.longest_gap_s, bounds.longest_gap_s),
        format_value: format_seconds,
    },
    BoundCheck {
        name: "Resident memory",
        bound_description: "2.5 × live data + 64 MiB + the stack that the program touches",
        get_metric_and_bound: |metrics, bounds| (metrics.peak_rss_bytes, bounds.peak_rss_bytes),
        format_value: format_bytes,
    },
    BoundCheck {
        name: "Full collections",
        bound_description: "0",
        get_metric_and_bound: |metrics, bounds| (metrics.full_collections, bounds.full_collections),
        format_value: |count| count.to_string(),
    },
    BoundCheck {
        name: "Unfinished marking cycle",
        bound_description: "100 ms + 10 ms for each live MiB, for a cycle in progress at exit",
        get_metric_and_bound: |metrics, bounds| (metrics.unfinished_cycle_s, bounds.unfinished_cycle_s),
        format_value: format_seconds,
    },
];
