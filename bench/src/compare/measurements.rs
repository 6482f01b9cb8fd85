//! Aggregates the runs of one program under one configuration, with one heap limit.
//!
//! A *run* is one process, which executes the program in one or more *iterations*. Each run is from a different
//! *round* of the experiment.

use crate::runner::session::RunResult;
use crate::runner::timeline::{Pause, Timeline};
use crate::statistics::{MIN_SAMPLE_COUNT, MeanEstimate};
use serde::Serialize;
use std::collections::BTreeMap;
use stillpoint::events::CollectionKind;
use stillpoint::{Latencies, Percentiles};
use stillpoint_launcher::RequestLatency;
use stillpoint_launcher::distribution::LatencyDistribution;

/// The shortest window of the minimum mutator utilization curve. The longest is the run's duration.
const MIN_MMU_WINDOW_S: f64 = 1e-4;
/// The resolution of that curve, whose windows are spaced logarithmically.
const MMU_WINDOWS_PER_DECADE: f64 = 10.0;

/// Lower bounds on the overhead of collection, as fractions of the *distilled* time: a run's time minus the
/// part that is attributable to the collector.
#[derive(Clone, Debug, Serialize)]
pub struct CollectorCost {
    pub wall: MeanEstimate,
    pub cpu: MeanEstimate,
}

#[derive(Clone, Debug, Serialize)]
pub struct PauseSummary {
    /// The distribution of all pauses, pooled over the runs.
    pub all_us: LatencyDistribution,
    /// The distribution of the pauses that ended a marking cycle.
    pub remark_us: Percentiles,
    /// Pairs of a window in seconds and its minimum mutator utilization, in the run with the median time.
    #[serde(rename = "utilisation")]
    pub mmu_curve: Vec<(f64, f64)>,
    /// The downsampled timeline of the run with the median time.
    pub timeline: Timeline,
}

#[derive(Clone, Debug, Serialize)]
pub struct Measurements {
    /// The wall time of the last iteration if there are several, and otherwise of the whole process.
    pub wall_s: MeanEstimate,
    /// The CPU time of the same interval as `wall_s`.
    pub cpu_s: MeanEstimate,
    /// The wall time of the process minus that of the second and later iterations. It is `None` if there is
    /// only one iteration.
    pub cold_s: Option<MeanEstimate>,
    pub peak_rss_bytes: MeanEstimate,
    /// The engine's metrics that are defined in every run.
    #[serde(flatten)]
    pub engine_metrics: BTreeMap<String, MeanEstimate>,
    /// Set later, by `compute_lower_bounds`. It stays `None` for a peer, or if a required metric is missing.
    pub collector_cost: Option<CollectorCost>,
    #[serde(rename = "pause_detail")]
    pub pauses: Option<PauseSummary>,
    /// The latency of the requests that the program delimits, if any, with each percentile averaged over the
    /// runs.
    pub request_us: Option<RequestLatency>,
}

/// Returns the sample for `wall_s`. `run.iterations_s` is empty if the run had only one iteration.
fn get_wall_seconds(run: &RunResult) -> f64 {
    run.iterations_s.last().copied().unwrap_or(run.usage.wall_s)
}

fn get_cpu_seconds(run: &RunResult) -> f64 {
    if run.iterations_s.is_empty() {
        return run.usage.cpu_s;
    }
    ["mutator_cpu_s", "collector_cpu_s", "compile_s"].iter().filter_map(|&name| run.metrics.get(name)).sum()
}

fn get_cold_seconds(run: &RunResult) -> Option<f64> {
    let (_, later_iterations_s) = run.iterations_s.split_first()?;
    Some(run.usage.wall_s - later_iterations_s.iter().sum::<f64>())
}

fn estimate_mean(runs: &[&RunResult], get_sample: impl Fn(&RunResult) -> f64) -> MeanEstimate {
    MeanEstimate::from_samples(runs.iter().map(|run| get_sample(run)).collect())
}

/// Estimates the mean of a value that can be undefined. Returns `None` unless all `runs` have it.
fn estimate_optional_mean(
    runs: &[&RunResult],
    get_sample: impl Fn(&RunResult) -> Option<f64>,
) -> Option<MeanEstimate> {
    let samples = runs.iter().map(|run| get_sample(run)).collect::<Option<_>>()?;
    Some(MeanEstimate::from_samples(samples))
}

fn compute_mean_request_latency(runs: &[&RunResult]) -> Option<RequestLatency> {
    // `simple` is from a request's start to its end. `metered` adds the wait in an emulated queue.
    let mut simple = Vec::new();
    let mut metered = Vec::new();
    for run in runs {
        let latency = run.request_us.as_ref()?;
        simple.push(&latency.simple);
        metered.push(&latency.metered);
    }
    Some(RequestLatency {
        simple: LatencyDistribution::compute_mean(&simple),
        metered: LatencyDistribution::compute_mean(&metered),
    })
}

impl Measurements {
    /// Aggregates `runs`, of which there must be at least [`MIN_SAMPLE_COUNT`].
    pub fn from_runs(runs: &[&RunResult]) -> Self {
        debug_assert!(runs.len() >= MIN_SAMPLE_COUNT);
        let mut engine_metrics = BTreeMap::new();
        for name in runs[0].metrics.keys() {
            if let Some(estimate) = estimate_optional_mean(runs, |run| run.metrics.get(name).copied()) {
                engine_metrics.insert(name.clone(), estimate);
            }
        }
        Self {
            wall_s: estimate_mean(runs, get_wall_seconds),
            cpu_s: estimate_mean(runs, get_cpu_seconds),
            cold_s: estimate_optional_mean(runs, get_cold_seconds),
            peak_rss_bytes: estimate_mean(runs, |run| run.usage.peak_rss_bytes as f64),
            engine_metrics,
            collector_cost: None,
            pauses: PauseSummary::from_runs(runs),
            request_us: compute_mean_request_latency(runs),
        }
    }

    /// Returns the bytes allocated per young collection, if the runs averaged at least one.
    pub fn get_mean_nursery_bytes(&self) -> Option<f64> {
        let allocated_bytes = self.get_mean("allocated_bytes")?;
        let collection_count = self.get_mean("young_collections")?;
        (collection_count >= 1.0).then(|| allocated_bytes / collection_count)
    }

    /// Returns the samples of an engine metric, indexed by round.
    pub fn get_samples(&self, metric_name: &str) -> Option<&[f64]> {
        Some(&self.engine_metrics.get(metric_name)?.samples)
    }

    pub fn get_mean(&self, metric_name: &str) -> Option<f64> {
        Some(self.engine_metrics.get(metric_name)?.mean)
    }

    /// Returns the pause summary, or `None` if no pause was recorded.
    pub fn get_nonempty_pauses(&self) -> Option<&PauseSummary> {
        self.pauses.as_ref().filter(|pauses| pauses.all_us.count > 0)
    }
}

fn compute_mmu_curve(timeline: &Timeline, duration_s: f64) -> Vec<(f64, f64)> {
    (0..)
        .map(|step| MIN_MMU_WINDOW_S * 10f64.powf(f64::from(step) / MMU_WINDOWS_PER_DECADE))
        .take_while(|&window_s| window_s <= duration_s)
        .map(|window_s| (window_s, timeline.compute_mmu((window_s * 1e9) as u64)))
        .collect()
}

impl PauseSummary {
    /// Returns `None` unless all `runs` have a timeline.
    fn from_runs(runs: &[&RunResult]) -> Option<Self> {
        let mut timelines = Vec::new();
        for run in runs {
            timelines.push((get_wall_seconds(run), run.timeline.as_ref()?));
        }
        timelines.sort_by(|(left_s, _), (right_s, _)| left_s.total_cmp(right_s));
        let (median_wall_s, median_timeline) = timelines[timelines.len() / 2];

        let mut all_pauses = Latencies::default();
        let mut remark_pauses = Latencies::default();
        for &Pause { duration_ns, kind, .. } in timelines.iter().flat_map(|(_, timeline)| &timeline.pauses) {
            all_pauses.record(duration_ns);
            if kind == Some(CollectionKind::Remark) {
                remark_pauses.record(duration_ns);
            }
        }
        Some(Self {
            all_us: LatencyDistribution::from_latencies(&all_pauses),
            remark_us: remark_pauses.summary(),
            mmu_curve: compute_mmu_curve(median_timeline, median_wall_s),
            timeline: median_timeline.downsample(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wall_time_is_last_iteration_and_cold_time_includes_only_first() {
        let metrics = [("mutator_cpu_s", 0.75), ("collector_cpu_s", 0.5), ("compile_s", 0.25)];
        let mut run = RunResult {
            iterations_s: vec![4.0, 2.0, 1.0],
            metrics: metrics.map(|(name, value)| (name.into(), value)).into(),
            ..RunResult::default()
        };
        run.usage.wall_s = 7.5;
        run.usage.cpu_s = 9.0;
        let measurements = Measurements::from_runs(&[&run, &run]);
        assert_eq!(measurements.wall_s.mean, 1.0);
        assert_eq!(measurements.cpu_s.mean, 1.5);
        assert_eq!(measurements.cold_s.unwrap().mean, 4.5);

        run.iterations_s.clear();
        let measurements = Measurements::from_runs(&[&run, &run]);
        assert_eq!(measurements.wall_s.mean, 7.5);
        assert_eq!(measurements.cpu_s.mean, 9.0);
        assert!(measurements.cold_s.is_none());
    }
}
