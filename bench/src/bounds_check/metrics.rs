//! Extracts the metrics that the bounds check uses from a run of a workload, and verifies the run's checksum.

use crate::runner::outcome::{RunFailure, RunFailureKind};
use crate::runner::session::RunResult;
use crate::workload::WorkloadResults;
use serde::Serialize;
use statrs::statistics::{Data, Median};
use stillpoint::events::{CollectionKind, Event, EventPayload};

/// Tracks marking cycles in a run's events, to detect one that never finishes.
#[derive(Default)]
pub struct MarkingCycleTracker {
    /// The start time of the cycle in progress.
    cycle_start_ns: Option<u64>,
    /// The start time of the latest collection. An unfinished cycle's age is measured at this time instead
    /// of at exit, since the program may have done nothing afterward that would trigger the remark.
    last_collection_ns: u64,
}

impl MarkingCycleTracker {
    pub fn on_event(&mut self, event: &Event) {
        let EventPayload::Collection(collection) = &event.payload else { return };
        self.last_collection_ns = event.start_ns;
        match collection.kind {
            CollectionKind::InitialMark => {
                self.cycle_start_ns.get_or_insert(event.start_ns);
            }
            // A remark completes the cycle. A stop-the-world collection of the whole heap, whether scheduled
            // (`Old`) or forced (`Full`), aborts it.
            CollectionKind::Remark | CollectionKind::Old | CollectionKind::Full => self.cycle_start_ns = None,
            CollectionKind::Young => {}
        }
    }

    fn get_unfinished_cycle_seconds(&self) -> f64 {
        self.cycle_start_ns.map_or(0.0, |start_ns| (self.last_collection_ns - start_ns) as f64 / 1e9)
    }
}

/// The metrics of one run of a workload, or their medians over several runs.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct WorkloadMetrics {
    /// The wall-clock time from the start of instantiation to the end of the program.
    pub run_s: f64,
    pub allocated_bytes: f64,
    pub longest_pause_s: f64,
    /// The longest interval between two consecutive clock reads by the program.
    pub longest_gap_s: f64,
    pub peak_rss_bytes: f64,
    /// The number of stop-the-world collections of the whole heap that were requested or forced by exhaustion.
    pub full_collections: f64,
    /// The age at the last collection of a marking cycle that never finished, or zero.
    #[serde(rename = "unended_cycle_s")]
    pub unfinished_cycle_s: f64,
}

/// Parses the checksum and the longest gap that `stillpoint run` printed, one to a line.
fn parse_results(output: &str, expected_checksum: u64) -> Result<WorkloadResults, RunFailure> {
    let numbers: Result<Vec<i64>, _> = output.lines().map(str::parse).collect();
    let Ok(&[checksum, gap_ns]) = numbers.as_deref() else {
        return Err(RunFailure::new(RunFailureKind::OutputMismatch, format_args!("{output:?}")));
    };
    if checksum.cast_unsigned() != expected_checksum {
        let detail = format!("{checksum}, not {expected_checksum}");
        return Err(RunFailure::new(RunFailureKind::WrongChecksum, detail));
    }
    Ok(WorkloadResults::new(checksum, gap_ns))
}

pub fn compute_median(samples: impl IntoIterator<Item = f64>) -> f64 {
    Data::new(Vec::from_iter(samples)).median()
}

impl WorkloadMetrics {
    pub fn from_run(
        run: &RunResult,
        cycle_tracker: &MarkingCycleTracker,
        expected_checksum: u64,
    ) -> Result<Self, RunFailure> {
        let timeline = run.timeline.as_ref().expect("every Stillpoint run has a timeline");
        let longest_pause_ns = timeline.pauses.iter().map(|pause| pause.duration_ns).max().unwrap_or(0);
        let results = parse_results(&run.output.tail, expected_checksum)?;
        Ok(Self {
            run_s: run.metrics["run_s"],
            allocated_bytes: run.metrics["allocated_bytes"],
            longest_pause_s: longest_pause_ns as f64 / 1e9,
            longest_gap_s: results.longest_gap.as_secs_f64(),
            peak_rss_bytes: run.usage.peak_rss_bytes as f64,
            full_collections: run.metrics["full_collections"],
            unfinished_cycle_s: cycle_tracker.get_unfinished_cycle_seconds(),
        })
    }

    /// Takes the median of each metric separately, so that one slowdown of the host causes no violation.
    pub fn compute_medians(runs: &[Self]) -> Self {
        debug_assert!(!runs.is_empty());
        let compute_field_median = |get_field: fn(&Self) -> f64| compute_median(runs.iter().map(get_field));
        Self {
            run_s: compute_field_median(|run| run.run_s),
            allocated_bytes: compute_field_median(|run| run.allocated_bytes),
            longest_pause_s: compute_field_median(|run| run.longest_pause_s),
            longest_gap_s: compute_field_median(|run| run.longest_gap_s),
            peak_rss_bytes: compute_field_median(|run| run.peak_rss_bytes),
            full_collections: compute_field_median(|run| run.full_collections),
            unfinished_cycle_s: compute_field_median(|run| run.unfinished_cycle_s),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_checksum_is_distinguished_from_malformed_output() {
        assert_eq!(parse_results("55\n1200", 55).unwrap().longest_gap.as_nanos(), 1200);
        assert_eq!(
            parse_results("54\n1200", 55).unwrap_err().to_string(),
            "gave a wrong checksum (54, not 55)"
        );
        assert_eq!(parse_results("55", 55).unwrap_err().kind, RunFailureKind::OutputMismatch);
    }
}
