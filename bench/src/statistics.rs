//! Confidence intervals, and the significance test that distinguishes a difference from noise.
//!
//! Ratios are estimated on logarithms, so a mean over programs is a geometric mean and every program has
//! the same weight. The ratios of one report are tested together by [`apply_fdr_correction`], which controls
//! the false discovery rate. A *round* runs each configuration once, and gives one sample for each.

pub mod format;

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

/// The probability that a confidence interval excludes the true value, and the false discovery rate.
const SIGNIFICANCE_LEVEL: f64 = 0.05;
/// The number of samples that a variance, and therefore a confidence interval, requires.
pub const MIN_SAMPLE_COUNT: usize = 2;
/// The lower limit for a standard error or a variance. Equal samples give zero, which [`StudentsT`] rejects.
const MIN_DISPERSION: f64 = 1e-100;

/// One program's samples for the numerator and for the denominator of a ratio, each indexed by round.
pub type SamplePair<'a> = (&'a [f64], &'a [f64]);

/// A sample mean, with its 95% confidence interval from Student's t-distribution.
#[derive(Clone, Debug, Serialize)]
pub struct MeanEstimate {
    pub mean: f64,
    pub low: f64,
    pub high: f64,
    /// The samples, indexed by round.
    pub samples: Vec<f64>,
}

/// Returns the distribution of the sample mean around the true mean. Requires at least two `samples`.
fn compute_sampling_distribution(samples: &[f64]) -> StudentsT {
    let sample_count = samples.len() as f64;
    let standard_error = (samples.std_dev() / sample_count.sqrt()).max(MIN_DISPERSION);
    StudentsT::new(0.0, standard_error, sample_count - 1.0).expect("there are at least two samples")
}

/// Returns the half-width of the two-sided confidence interval.
fn compute_margin_of_error(error_distribution: &StudentsT) -> f64 {
    error_distribution.inverse_cdf(1.0 - SIGNIFICANCE_LEVEL / 2.0)
}

impl MeanEstimate {
    /// Estimates a time, a size or a count. These are non-negative, so a negative lower bound, which few or
    /// noisy `samples` can give, is clamped to zero.
    pub fn from_samples(samples: Vec<f64>) -> Self {
        let mean = (&samples).mean();
        let has_variance = samples.iter().any(|&sample| sample != samples[0]);
        let margin = if has_variance {
            compute_margin_of_error(&compute_sampling_distribution(&samples))
        } else {
            0.0
        };
        Self { mean, low: (mean - margin).max(0.0), high: mean + margin, samples }
    }
}

/// The ratio of two measurements, with its 95% confidence interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct RatioEstimate {
    pub ratio: f64,
    pub low: f64,
    pub high: f64,
    /// The probability that noise alone gives a ratio at least this far from 1.
    pub p_value: f64,
    /// True until [`apply_fdr_correction`] finds the ratio significant.
    pub within_noise: bool,
}

impl RatioEstimate {
    /// Estimates the geometric mean of the ratios of `programs` with a paired t-test. Each round gives
    /// one sample, so a slowdown that affects both its numerator and its denominator cancels out. Returns
    /// `None` if `programs` is empty or a sample is zero.
    pub fn from_paired_samples(programs: &[SamplePair]) -> Option<Self> {
        let log_ratios = programs.iter().map(|&(numerators, denominators)| {
            Vec::from_iter(std::iter::zip(numerators, denominators).map(|(left, right)| (left / right).ln()))
        });
        Self::from_independent_terms(log_ratios, programs.len())
    }

    /// Estimates the geometric mean of the ratios of `programs` with Welch's t-test, for numerators and
    /// denominators that were measured independently.
    pub fn from_unpaired_samples(programs: &[SamplePair]) -> Option<Self> {
        let signed_logs = programs.iter().flat_map(|&(numerators, denominators)| {
            [(numerators, 1.0), (denominators, -1.0)]
                .map(|(samples, sign)| Vec::from_iter(samples.iter().map(|sample| sign * sample.ln())))
        });
        Self::from_independent_terms(signed_logs, programs.len())
    }

    /// Estimates the ratio whose logarithm is the sum of the means of `terms`, divided by `program_count`.
    ///
    /// Programs are measured at different times, so the noise of each is independent, and adds degrees of freedom.
    fn from_independent_terms(terms: impl Iterator<Item = Vec<f64>>, program_count: usize) -> Option<Self> {
        let (mut sum, mut variance, mut satterthwaite_divisor) = (0.0, 0.0, 0.0);
        for samples in terms {
            let variance_of_mean = ((&samples).variance() / samples.len() as f64).max(MIN_DISPERSION);
            sum += (&samples).mean();
            variance += variance_of_mean;
            satterthwaite_divisor += variance_of_mean.powi(2) / (samples.len() as f64 - 1.0);
        }
        // The Welch-Satterthwaite equation.
        let degrees_of_freedom = variance.powi(2) / satterthwaite_divisor;
        let [log_ratio, standard_error] = [sum, variance.sqrt()].map(|total| total / program_count as f64);
        let error_distribution = StudentsT::new(0.0, standard_error, degrees_of_freedom).ok()?;
        log_ratio.is_finite().then(|| {
            let margin = compute_margin_of_error(&error_distribution);
            Self {
                ratio: log_ratio.exp(),
                low: (log_ratio - margin).exp(),
                high: (log_ratio + margin).exp(),
                p_value: 2.0 * error_distribution.sf(log_ratio.abs()),
                within_noise: true,
            }
        })
    }
}

/// Returns the geometric mean of `values`, or `None` if there are none or the mean is not finite.
pub fn compute_geometric_mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mean = values.into_iter().geometric_mean();
    mean.is_finite().then_some(mean)
}

/// Clears `within_noise` in those `ratios` that the Benjamini-Hochberg procedure finds significant.
///
/// If each ratio were tested separately, about half of all reports on twelve programs would find that a
/// configuration differs from itself on some program.
pub fn apply_fdr_correction(mut ratios: Vec<&mut RatioEstimate>) {
    ratios.sort_by(|left, right| left.p_value.total_cmp(&right.p_value));
    let threshold_per_rank = SIGNIFICANCE_LEVEL / ratios.len() as f64;
    let significant_count = (1..=ratios.len())
        .rfind(|&rank| ratios[rank - 1].p_value <= threshold_per_rank * rank as f64)
        .unwrap_or(0);
    for ratio in &mut ratios[..significant_count] {
        ratio.within_noise = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use fastrand::Rng;

    /// Simulates six rounds of two configurations, with 50% drift between rounds and 4% jitter within one.
    fn simulate_ratio(rng: &mut Rng, slowdown: f64) -> RatioEstimate {
        let drifts: Vec<_> = (0..6).map(|_| 1.0 + rng.f64() / 2.0).collect();
        let mut simulate_times = |factor: f64| -> Vec<_> {
            drifts.iter().map(|drift| factor * drift * (1.0 + 0.02 * (rng.f64() + rng.f64()))).collect()
        };
        let numerators = simulate_times(slowdown);
        let denominators = simulate_times(1.0);
        RatioEstimate::from_paired_samples(&[(&numerators, &denominators)]).unwrap()
    }

    /// Simulates 1,000 reports on twelve programs, of which only the first has a slowdown. Counts the
    /// reports with a significant ratio among the first `checked_program_count` programs.
    fn count_reports_with_differences(first_slowdown: f64, checked_program_count: usize) -> usize {
        let mut rng = Rng::with_seed(7);
        let mut report_count = 0;
        for _ in 0..1000 {
            let slowdowns = (0..12).map(|index| if index == 0 { first_slowdown } else { 1.0 });
            let mut ratios: Vec<_> = slowdowns.map(|slowdown| simulate_ratio(&mut rng, slowdown)).collect();
            apply_fdr_correction(ratios.iter_mut().collect());
            if ratios[..checked_program_count].iter().any(|ratio| !ratio.within_noise) {
                report_count += 1;
            }
        }
        report_count
    }

    #[test]
    fn mean_interval_matches_t_table() {
        // The standard error is sqrt(1/2), and t is 2.776 at four degrees of freedom.
        let estimate = MeanEstimate::from_samples(vec![1.0, 2.0, 3.0, 4.0, 5.0]);
        assert!((estimate.low - 1.037).abs() < 1e-3, "{estimate:?}");
        assert!((estimate.high - 4.963).abs() < 1e-3, "{estimate:?}");
    }

    #[test]
    fn ratio_intervals_have_95_percent_coverage() {
        let mut rng = Rng::with_seed(3);
        for true_ratio in [1.3, 1.0, 0.7] {
            let ratios = (0..2000).map(|_| simulate_ratio(&mut rng, true_ratio));
            let covered_count = ratios.filter(|ratio| (ratio.low..ratio.high).contains(&true_ratio)).count();
            assert!((1860..1940).contains(&covered_count), "{true_ratio}: {covered_count}");
        }
    }

    #[test]
    fn unpaired_samples_use_welch_interval() {
        // The mean logarithms differ by 2, with a standard error of sqrt(2/3). At four degrees of freedom,
        // t is 2.776.
        let numerators = [2.0, 3.0, 4.0].map(f64::exp);
        let denominators = [0.0, 1.0, 2.0].map(f64::exp);
        let ratio = RatioEstimate::from_unpaired_samples(&[(&numerators, &denominators)]).unwrap();
        assert_eq!(
            [ratio.low, ratio.ratio, ratio.high].map(|value| (value.ln() * 1000.0).round()),
            [-267.0, 2000.0, 4267.0]
        );
    }

    #[test]
    fn each_program_adds_degrees_of_freedom() {
        // Each program's mean logarithm has a variance of 1, with one degree of freedom. Their mean has a standard
        // error of 1/2, and t is 2.776 at four degrees of freedom.
        let numerators = [0.0, 2.0].map(f64::exp);
        let ratio = RatioEstimate::from_paired_samples(&[(&numerators[..], &[1.0; 2][..]); 4]).unwrap();
        assert_eq!(
            [ratio.low, ratio.ratio, ratio.high].map(|value| (value.ln() * 1000.0).round()),
            [-388.0, 1000.0, 2388.0]
        );
    }

    #[test]
    fn intervals_over_programs_of_unequal_noise_have_95_percent_coverage() {
        let mut rng = Rng::with_seed(5);
        let covers_true_ratio = |_: &usize| {
            let mut simulate_times = |noise: f64| [(); 4].map(|()| (noise * (rng.f64() + rng.f64())).exp());
            let noise_levels = (1..=12).map(|index| f64::from(index) / 20.0);
            let times =
                Vec::from_iter(noise_levels.map(|noise| [simulate_times(noise), simulate_times(noise)]));
            let programs = Vec::from_iter(times.iter().map(|[left, right]| (&left[..], &right[..])));
            let ratio = RatioEstimate::from_paired_samples(&programs).unwrap();
            (ratio.low..ratio.high).contains(&1.0)
        };
        let covered_count = (0..2000).filter(covers_true_ratio).count();
        assert!((1860..1940).contains(&covered_count), "{covered_count}");
    }

    #[test]
    fn lower_bound_is_clamped_to_zero() {
        assert_eq!(MeanEstimate::from_samples(vec![1.0, 3.0]).low, 0.0);
    }

    #[test]
    fn fdr_correction_limits_false_positives() {
        assert!(count_reports_with_differences(1.0, 12) < 80);
    }

    #[test]
    fn pairing_detects_difference_much_smaller_than_drift() {
        assert!(count_reports_with_differences(1.05, 1) > 950);
    }

    #[test]
    fn equal_samples_are_not_significant() {
        let mut ratio = RatioEstimate::from_paired_samples(&[(&[2.0; 3], &[2.0; 3])]).unwrap();
        apply_fdr_correction(vec![&mut ratio]);
        assert!(ratio.within_noise);
        assert_eq!((ratio.low, ratio.high), (1.0, 1.0));
    }

    #[test]
    fn programs_have_equal_weight_regardless_of_duration() {
        let ratio = RatioEstimate::from_paired_samples(&[(&[400.0; 2], &[100.0; 2]), (&[1.0; 2], &[1.0; 2])])
            .unwrap();
        assert!((ratio.ratio - 2.0).abs() < 1e-9);
    }
}
