//! Summaries of latency histograms, for reports.

use serde::{Deserialize, Serialize};
use stillpoint::Latencies;

/// The number of points of `LatencyDistribution::histogram` (*steps*) for each halving of the *tail*, the
/// fraction of samples above a percentile. With 2, the percentiles are 0, 29, 50, 65, 75 and so on.
const STEPS_PER_HALVING: f64 = 2.0;
/// One minus the confidence level of an upper bound on a quantile.
const SIGNIFICANCE_LEVEL: f64 = 0.05;
/// The footnote for the results of [`LatencyDistribution::parenthesize_if_undersampled`].
pub const UNDERSAMPLED_NOTE: &str = "A percentile in parentheses has too few samples to be bounded.";

/// The percentiles of an HDR histogram of latencies, in microseconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LatencyDistribution {
    /// The number of samples.
    pub count: u64,
    /// The median.
    pub p50: f64,
    /// The 90th percentile.
    pub p90: f64,
    /// The 99th percentile.
    pub p99: f64,
    /// The 99.9th percentile.
    pub p999: f64,
    /// The maximum.
    pub max: f64,
    /// Pairs of a percentile and its latency, from 0 to 100 in steps that shrink toward the tail.
    pub histogram: Vec<(f64, f64)>,
}

impl LatencyDistribution {
    /// Computes the percentiles of `latencies`.
    pub fn from_latencies(latencies: &Latencies) -> Self {
        let count = latencies.summary().count;
        // The steps continue until the tail contains less than one sample.
        let tail_fractions = (0..)
            .map(|step| 0.5f64.powf(f64::from(step) / STEPS_PER_HALVING))
            .take_while(|tail_fraction| tail_fraction * count as f64 >= 1.0);
        let mut histogram = Vec::new();
        for tail_fraction in tail_fractions.chain([0.0]) {
            let quantile = 1.0 - tail_fraction;
            histogram.push((quantile * 100.0, latencies.quantile_us(quantile)));
        }
        Self {
            count,
            p50: latencies.quantile_us(0.5),
            p90: latencies.quantile_us(0.9),
            p99: latencies.quantile_us(0.99),
            p999: latencies.quantile_us(0.999),
            max: latencies.quantile_us(1.0),
            histogram,
        }
    }

    /// Averages each percentile over `runs`. The result has the smallest sample count of any run, and only the
    /// histogram steps that every run has.
    pub fn compute_mean(runs: &[&Self]) -> Self {
        let Some(shortest_run) = runs.iter().min_by_key(|run| run.histogram.len()) else {
            return Self::default();
        };
        let average = |get_value: &dyn Fn(&Self) -> f64| {
            runs.iter().map(|run| get_value(run)).sum::<f64>() / runs.len() as f64
        };
        let max = average(&|run| run.max);
        let mut histogram = Vec::new();
        for (index, &(percentile, _)) in shortest_run.histogram.iter().enumerate() {
            if percentile < 100.0 {
                histogram.push((percentile, average(&|run| run.histogram[index].1)));
            }
        }
        histogram.push((100.0, max));
        Self {
            count: runs.iter().map(|run| run.count).fold(shortest_run.count, u64::min),
            p50: average(&|run| run.p50),
            p90: average(&|run| run.p90),
            p99: average(&|run| run.p99),
            p999: average(&|run| run.p999),
            max,
            histogram,
        }
    }

    /// Returns `text`, the formatted value of `quantile`, in parentheses if there are too few samples for a
    /// 95% upper confidence bound on it.
    pub fn parenthesize_if_undersampled(&self, quantile: f64, text: String) -> String {
        if can_bound_quantile(self.count, quantile) { text } else { format!("({text})") }
    }

    /// Returns the histogram as chart points. The x value is the inverse of the fraction of samples in the
    /// tail, such as 100 for the 99th percentile, and at most the sample count. The y value is the latency in
    /// seconds.
    pub fn to_chart_points(&self) -> Vec<(f64, f64)> {
        if self.count == 0 {
            return Vec::new();
        }
        let to_point = |&(percentile, latency_us): &(f64, f64)| {
            let inverse_tail_fraction = 100.0 / (100.0 - percentile);
            (inverse_tail_fraction.min(self.count as f64), latency_us / 1e6)
        };
        self.histogram.iter().map(to_point).collect()
    }
}

/// Returns whether `sample_count` samples give a 95% upper confidence bound on `quantile`. With fewer, even the
/// maximum sample is below the true quantile with a probability of more than 5%.
pub fn can_bound_quantile(sample_count: u64, quantile: f64) -> bool {
    quantile.powf(sample_count as f64) <= SIGNIFICANCE_LEVEL
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_constant_distribution(sample_count: usize, latency_ns: u64) -> LatencyDistribution {
        let mut latencies = Latencies::default();
        for _ in 0..sample_count {
            latencies.record(latency_ns);
        }
        LatencyDistribution::from_latencies(&latencies)
    }

    #[test]
    fn mean_averages_each_percentile_and_keeps_the_smallest_count() {
        let short_run = create_constant_distribution(4, 100);
        let long_run = create_constant_distribution(8, 300);
        let mean = LatencyDistribution::compute_mean(&[&long_run, &short_run]);
        assert_eq!(mean.count, 4);
        // The mean of 100 ns and 300 ns, in microseconds.
        assert_eq!(mean.p50, 0.2);
        assert_eq!(mean.max, 0.2);
        assert_eq!(mean.to_chart_points().last().map(|&(x, _)| x), Some(4.0));
        assert!(mean.histogram.iter().all(|&(_, latency_us)| latency_us == 0.2));
    }

    #[test]
    fn minimum_sample_counts_match_wilks_formula() {
        for (quantile, min_count) in [(0.5, 5), (0.95, 59), (0.99, 299), (0.999, 2995)] {
            assert!(!can_bound_quantile(min_count - 1, quantile), "{quantile}");
            assert!(can_bound_quantile(min_count, quantile), "{quantile}");
        }
    }
}
