//! The lower-bound overhead (LBO) of Cai et al. (2022).
//!
//! The *distilled* time of a run is its total time minus the time that is attributable to the collector. It
//! still includes barriers and polls, so even the smallest distilled time exceeds the time with a zero-cost
//! collector. The excess of the total time over that smallest distilled time is therefore a lower bound on
//! the cost of collection. The minimum is taken only over *variants*: configurations that differ in nothing
//! but collector options.

use super::measurements::{CollectorCost, Measurements};
use super::report::ConfigurationEntry;
use crate::runner::configuration::Configuration;
use crate::statistics::{MeanEstimate, RatioEstimate};
use std::iter::zip;

/// The total and the distilled time of each run, both in wall time or both in CPU time.
struct DistilledTimes {
    total_s: Vec<f64>,
    distilled_s: Vec<f64>,
}

impl DistilledTimes {
    fn from_wall_time(measurements: &Measurements) -> Option<Self> {
        let total_s = measurements.wall_s.samples.clone();
        // "stopped_s" is the total stop-the-world time, which excludes assists.
        let stopped_s = measurements.get_samples("stopped_s")?;
        let distilled_s = zip(&total_s, stopped_s).map(|(total, stopped)| total - stopped).collect();
        Some(Self { total_s, distilled_s })
    }

    fn from_cpu_time(measurements: &Measurements) -> Option<Self> {
        let mutator_s = measurements.get_samples("mutator_cpu_s")?;
        let collector_s = measurements.get_samples("collector_cpu_s")?;
        let total_s = zip(mutator_s, collector_s).map(|(mutator, collector)| mutator + collector).collect();
        Some(Self { total_s, distilled_s: mutator_s.to_vec() })
    }

    /// Estimates the overhead relative to the smallest distilled time.
    ///
    /// The minimum of noisy times is biased low, so the distilled time of one of `variants` is used only if
    /// it is significantly below that of `self`: the speedup's confidence interval must lie above 1.
    fn estimate_overhead(&self, variants: &[Self]) -> MeanEstimate {
        let significant_speedups = variants.iter().filter_map(|variant| {
            let speedup = RatioEstimate::from_paired_samples(&[(&self.distilled_s, &variant.distilled_s)])?;
            (speedup.low > 1.0).then_some((variant, speedup.low))
        });
        let fastest = significant_speedups
            .max_by(|(_, left), (_, right)| left.total_cmp(right))
            .map_or(self, |(variant, _)| variant);
        let overheads =
            zip(&self.total_s, &fastest.distilled_s).map(|(total, distilled)| total / distilled - 1.0);
        MeanEstimate::from_samples(overheads.collect())
    }
}

/// Computes the cost of the configuration at `index`, or `None` if it lacks a required metric.
fn compute_lower_bound(
    configurations: &[Configuration],
    entries: &[ConfigurationEntry],
    index: usize,
) -> Option<CollectorCost> {
    let measurements = entries[index].get_measurements()?;
    let mut variants = Vec::new();
    // If the collector never ran, a difference from a variant is not a cost of collection.
    if measurements.get_mean("pauses")? > 0.0 {
        let settings = configurations[index].get_non_collector_settings();
        for (configuration, entry) in zip(configurations, entries) {
            if configuration.get_non_collector_settings() == settings {
                variants.extend(entry.get_measurements());
            }
        }
    }
    let estimate_overhead = |distill: fn(&Measurements) -> Option<DistilledTimes>| {
        let variant_times: Vec<_> = variants.iter().copied().filter_map(distill).collect();
        Some(distill(measurements)?.estimate_overhead(&variant_times))
    };
    Some(CollectorCost {
        wall: estimate_overhead(DistilledTimes::from_wall_time)?,
        cpu: estimate_overhead(DistilledTimes::from_cpu_time)?,
    })
}

/// Sets `collector_cost` in `entries`, which are those of one program at one heap size. Their order is that
/// of `configurations`, followed by any peers.
pub fn compute_lower_bounds(configurations: &[Configuration], entries: &mut [ConfigurationEntry]) {
    debug_assert!(entries.len() >= configurations.len());
    for index in 0..configurations.len() {
        let cost = compute_lower_bound(configurations, entries, index);
        if let Some(measurements) = entries[index].outcome.as_measured_mut() {
            measurements.collector_cost = cost;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runner::session::RunResult;

    fn create_run(mutator_s: f64, collector_s: f64) -> RunResult {
        // Of the count "pauses", it only matters whether it is zero.
        let metrics = ["stopped_s", "collector_cpu_s", "pauses"].map(|name| (name.into(), collector_s));
        let mut run = RunResult { metrics: metrics.into(), ..RunResult::default() };
        run.metrics.insert("mutator_cpu_s".into(), mutator_s);
        run.usage.wall_s = mutator_s + collector_s;
        run
    }

    /// Returns the cost in percent of each of `cases`. A case is a configuration, given by the name of the one
    /// option that it sets, its mutator times in two runs, and its collector time.
    fn compute_cost_percents<const N: usize>(cases: [(&str, [f64; 2], f64); N]) -> [f64; N] {
        let configurations = cases.map(|(option, _, _)| Configuration::default().with_option(option, None));
        let mut entries = cases.map(|(_, mutator_times_s, collector_s)| {
            let runs = mutator_times_s.map(|mutator_s| create_run(mutator_s, collector_s));
            ConfigurationEntry::new("", Ok(Measurements::from_runs(&runs.each_ref())))
        });
        compute_lower_bounds(&configurations, &mut entries);
        entries.map(|entry| {
            let cost = entry.get_measurements().unwrap().collector_cost.as_ref().unwrap();
            assert_eq!(cost.wall.samples, cost.cpu.samples);
            (cost.wall.mean * 100.0).round()
        })
    }

    #[test]
    fn cost_is_relative_to_smallest_distilled_time_among_variants() {
        // `barrier` has the largest total time, but a smaller distilled time than `gc`. `tier` is not a
        // collector option, so that configuration is not a variant of the others.
        let cases = [("gc", [9.0; 2], 1.0), ("barrier", [8.0; 2], 4.0), ("tier", [2.0; 2], 0.5)];
        assert_eq!(compute_cost_percents(cases), [25.0, 50.0, 25.0]);
    }

    #[test]
    fn noise_and_idle_collector_add_no_cost() {
        // The lower mean time of `barrier` is within noise, and the last two configurations never collect.
        let cases = [("gc", [10.0, 10.0], 1.0), ("barrier", [5.0, 12.0], 0.0), ("poll", [20.0; 2], 0.0)];
        assert_eq!(compute_cost_percents(cases), [10.0, 0.0, 0.0]);
    }
}
