//! Computes the metrics of a run's last iteration from the engine's statistics and events. The metric
//! names are the keys in stored results, JSON and CSV.
//!
//! A run is one process, which executes the program in one or more *iterations*. All but the last are the
//! *warm-up*. Only `code_bytes`, `stack_map_bytes`, `mean_object_bytes` and `peak_heap_bytes` include it.

use super::timeline::Timeline;
use std::collections::BTreeMap;
use stillpoint::events::CollectionKind;
use stillpoint_launcher::RunStats;

/// The window of `mmu_50ms`, the only point of the minimum mutator utilization curve that tables show.
const MMU_WINDOW_NS: u64 = 50_000_000;

/// Metric values by name. A metric that is undefined for a run is absent.
pub type Metrics = BTreeMap<String, f64>;

struct MetricSources<'a> {
    /// The totals over all iterations.
    stats: &'a RunStats,
    /// The pauses and collections of the last iteration.
    timeline: &'a Timeline,
}

impl MetricSources<'_> {
    /// Returns the amount by which the last iteration increased the total that `get_total` reads.
    fn get_last_iteration_delta(&self, get_total: impl Fn(&RunStats) -> f64) -> Option<f64> {
        let warm_up_total = self.stats.warm_up.as_ref().map_or(0.0, |warm_up| get_total(&warm_up.stats));
        Some(get_total(self.stats) - warm_up_total)
    }

    /// Returns the time between the program's calls to the imports `bench.start` and `bench.end`, if any.
    fn get_bench_seconds(&self) -> Option<f64> {
        self.stats.bench_s?;
        self.get_last_iteration_delta(|stats| stats.bench_s.unwrap_or(0.0))
    }

    fn count_collections(&self, kinds: &[CollectionKind]) -> Option<f64> {
        // `occupancy` has one entry for each collection: its kind, and the bytes in use before and after it.
        let collections = self.timeline.occupancy.iter();
        Some(collections.filter(|collection| kinds.contains(&collection.kind)).count() as f64)
    }

    /// Returns the fraction of the surviving young bytes that were pinned instead of copied.
    fn compute_pinned_share(&self) -> Option<f64> {
        let pinned_bytes = self.get_last_iteration_delta(|stats| stats.engine.pinned.bytes as f64)?;
        (pinned_bytes > 0.0).then(|| pinned_bytes / (pinned_bytes + self.timeline.copied_bytes as f64))
    }

    /// Returns the mean bytes in use after a collection. Each collection is weighted by the bytes allocated
    /// since the previous one instead of by time, so the mean does not depend on the collector's speed.
    fn compute_mean_used_bytes(&self) -> Option<f64> {
        let Timeline { allocated_bytes, weighted_used_bytes, .. } = *self.timeline;
        (allocated_bytes > 0.0).then(|| weighted_used_bytes / allocated_bytes)
    }

    /// Returns the minimum mutator utilization, which is undefined if the run is shorter than the window.
    fn compute_mmu(&self) -> Option<f64> {
        let run_ns = self.get_last_iteration_delta(|stats| stats.run_s)? * 1e9;
        (MMU_WINDOW_NS as f64 <= run_ns).then(|| self.timeline.compute_mmu(MMU_WINDOW_NS))
    }
}

type MetricReader = fn(&MetricSources) -> Option<f64>;

/// The metrics that all collectors share, in the order of the CSV columns.
const METRIC_READERS: &[(&str, MetricReader)] = &[
    ("run_s", |run| run.get_last_iteration_delta(|stats| stats.run_s)),
    ("bench_s", |run| run.get_bench_seconds()),
    ("mutator_cpu_s", |run| run.get_last_iteration_delta(|stats| stats.engine.mutator_cpu_s)),
    ("collector_cpu_s", |run| run.get_last_iteration_delta(|stats| stats.engine.collector_cpu_s)),
    ("compile_s", |run| run.get_last_iteration_delta(|stats| stats.engine.compile_s)),
    ("code_bytes", |run| Some(run.stats.engine.code_bytes as f64)),
    ("stack_map_bytes", |run| Some(run.stats.engine.stack_map_bytes as f64)),
    ("allocated_bytes", |run| run.get_last_iteration_delta(|stats| stats.engine.allocated_bytes as f64)),
    ("mean_object_bytes", |run| run.stats.engine.mean_object_bytes),
    // The fraction of newly allocated bytes that survived their first collection.
    ("survival", |run| run.timeline.compute_survival_rate()),
    ("moved_bytes", |run| run.get_last_iteration_delta(|stats| stats.engine.moved_bytes as f64)),
    ("traced_bytes", |run| run.get_last_iteration_delta(|stats| stats.engine.work.traced_bytes as f64)),
    ("swept_bytes", |run| run.get_last_iteration_delta(|stats| stats.engine.work.swept_bytes as f64)),
    ("cards", |run| run.get_last_iteration_delta(|stats| stats.engine.work.cards as f64)),
    ("frames", |run| run.get_last_iteration_delta(|stats| stats.engine.work.frames as f64)),
    ("pinned_objects", |run| run.get_last_iteration_delta(|stats| stats.engine.pinned.objects as f64)),
    ("pinned_bytes", |run| run.get_last_iteration_delta(|stats| stats.engine.pinned.bytes as f64)),
    ("pinned_share", |run| run.compute_pinned_share()),
    ("promoted_bytes", |run| run.get_last_iteration_delta(|stats| stats.engine.promoted_bytes as f64)),
    ("young_collections", |run| run.get_last_iteration_delta(|stats| stats.engine.collections.young as f64)),
    // Completed concurrent marking cycles, each of which ends in a remark pause.
    ("cycles", |run| run.count_collections(&[CollectionKind::Remark])),
    // Stop-the-world collections of the whole heap that the collector's policy scheduled.
    ("old_collections", |run| run.count_collections(&[CollectionKind::Old])),
    // Stop-the-world collections of the whole heap that were requested, or forced by memory exhaustion.
    ("full_collections", |run| run.count_collections(&[CollectionKind::Full])),
    // Completed markings of the whole heap: the sum of the previous three metrics.
    ("markings", |run| {
        run.count_collections(&[CollectionKind::Remark, CollectionKind::Old, CollectionKind::Full])
    }),
    // Switches between the precise and the conservative collector.
    ("mode_switches", |run| run.get_last_iteration_delta(|stats| stats.engine.mode_switches as f64)),
    ("peak_heap_bytes", |run| Some(run.stats.engine.peak_heap_bytes as f64)),
    ("mean_used_bytes", |run| run.compute_mean_used_bytes()),
    ("pauses", |run| Some(run.timeline.pauses.len() as f64)),
    // The total time of stop-the-world pauses and of assists, in which one mutator does or awaits GC work.
    ("paused_s", |run| run.get_last_iteration_delta(|stats| stats.engine.paused_s)),
    // The total time of stop-the-world pauses only.
    ("stopped_s", |run| Some(run.timeline.stopped_ns as f64 / 1e9)),
    // The minimum mutator utilization over windows of 50 ms.
    ("mmu_50ms", |run| run.compute_mmu()),
];

/// Returns the names of the metrics that all collectors share.
pub fn iter_names() -> impl Iterator<Item = &'static str> {
    METRIC_READERS.iter().map(|&(name, _)| name)
}

/// Computes the shared metrics and the collector-specific counters of the last iteration.
pub fn compute_metrics(stats: &RunStats, timeline: &Timeline) -> Metrics {
    let sources = MetricSources { stats, timeline };
    let mut metrics = Metrics::new();
    for (name, read_metric) in METRIC_READERS {
        if let Some(value) = read_metric(&sources) {
            metrics.insert(name.to_string(), value);
        }
    }
    for name in stats.engine.counters.0.keys() {
        let get_total =
            |stats: &RunStats| stats.engine.counters.0.get(name).map_or(0.0, |&total| total as f64);
        if let Some(value) = sources.get_last_iteration_delta(get_total) {
            metrics.insert(name.to_string(), value);
        }
    }
    metrics
}

#[cfg(test)]
mod tests {
    use super::*;
    use stillpoint_launcher::WarmUpStats;

    #[test]
    fn metrics_exclude_warm_up_and_pinned_share_is_relative_to_survivors() {
        let mut warm_up = WarmUpStats::default();
        warm_up.stats.run_s = 5.0;
        warm_up.stats.engine.pinned.bytes = 90;
        let mut stats = RunStats { run_s: 7.0, warm_up: Some(warm_up.into()), ..RunStats::default() };
        stats.engine.pinned.bytes = 100;
        let timeline = Timeline { copied_bytes: 30, ..Timeline::default() };

        let metrics = compute_metrics(&stats, &timeline);
        assert_eq!(metrics["run_s"], 2.0);
        assert_eq!(metrics["pinned_share"], 0.25);
        assert_eq!(metrics.get("bench_s"), None);
    }

    #[test]
    fn collector_counters_exclude_warm_up() {
        let mut warm_up = WarmUpStats::default();
        // The counter names are arbitrary. The second counter first appears after the warm-up.
        warm_up.stats.engine.counters.0 = [("steps".into(), 4)].into();
        let mut stats = RunStats { warm_up: Some(warm_up.into()), ..RunStats::default() };
        stats.engine.counters.0 = [("steps".into(), 10), ("bytes_lost".into(), 3)].into();

        let metrics = compute_metrics(&stats, &Timeline::default());
        assert_eq!(metrics["steps"], 6.0);
        assert_eq!(metrics["bytes_lost"], 3.0);
    }

    #[test]
    fn mean_used_bytes_is_weighted_by_allocation() {
        let mut timeline = Timeline::default();
        for (allocated, used_after) in [(1, 800), (3, 400)] {
            let event = serde_json::json!({
                "start_ns": 0, "duration_ns": 0, "event": "collection", "kind": "young", "used_before": 900,
                "used_after": used_after, "footprint": 0, "allocated": allocated, "moved": 0, "promoted": 0,
                "pinned": { "objects": 0, "bytes": 0 },
            });
            timeline.on_event(&serde_json::from_value(event).unwrap());
        }
        assert_eq!(compute_metrics(&RunStats::default(), &timeline)["mean_used_bytes"], 500.0);
    }
}
