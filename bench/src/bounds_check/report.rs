//! The results of checking generated workloads against the collectors' bounds on pause time and memory use.
//! The JSON output is the serialization of these types.

use super::bounds::WorkloadBounds;
use super::metrics::WorkloadMetrics;
use crate::runner::host::HostInfo;
use crate::runner::outcome::{RunFailure, RunOutcome};
use serde::Serialize;

/// The metrics and the bounds of every workload. Its `Display` implementation renders tables.
#[derive(Debug, Serialize)]
pub struct BoundsReport {
    pub(super) host: HostInfo,
    /// The engine options of every run, as command-line arguments.
    pub(super) options: Vec<String>,
    pub(super) pause_goal_s: f64,
    /// The multiplier for each workload's live data, stack depths, array lengths and amount of work.
    pub(super) scale: f64,
    #[serde(rename = "runs")]
    pub(super) run_count: usize,
    /// For each control run, the longest interval between two consecutive clock reads. A control run only reads
    /// the clock in a loop, so it measures the host's jitter.
    pub(super) control_gaps_s: Vec<f64>,
    pub(super) workloads: Vec<WorkloadEntry>,
}

#[derive(Debug, Serialize)]
pub struct WorkloadEntry {
    pub seed: u64,
    pub description: String,
    pub peak_live_bytes: u64,
    /// The estimated stack memory that the workload touches. It is added to the bound on peak RSS.
    pub stack_bytes: u64,
    pub bounds: WorkloadBounds,
    #[serde(flatten)]
    pub outcome: RunOutcome<WorkloadMetrics>,
}

impl BoundsReport {
    pub(super) fn iter_measured(&self) -> impl Iterator<Item = (&WorkloadEntry, &WorkloadMetrics)> {
        self.workloads.iter().filter_map(|entry| Some((entry, entry.outcome.as_measured()?)))
    }

    pub(super) fn iter_failures(&self) -> impl Iterator<Item = (&WorkloadEntry, &RunFailure)> {
        self.workloads.iter().filter_map(|entry| Some((entry, entry.outcome.as_failure()?)))
    }

    /// Returns an error message if any run failed or returned a wrong checksum. A violated bound is only
    /// reported, and is not a failure.
    pub fn describe_failure(&self) -> Option<String> {
        let (entry, failure) = self.iter_failures().next()?;
        let failure_count = self.iter_failures().count();
        let workload_count = self.workloads.len();
        Some(format!("{failure_count} of {workload_count} workloads failed; seed {} {failure}", entry.seed))
    }

    /// Returns all metrics and bounds as indented JSON.
    pub fn to_json(&self) -> String {
        format!("{:#}\n", serde_json::json!(self))
    }
}
