//! Formats estimates and ratios for reports.

use super::{MeanEstimate, RatioEstimate};
use stillpoint_report::units::{format_change, format_percent, format_seconds};

/// Formats the confidence interval of `ratio`.
pub fn format_interval(ratio: &RatioEstimate) -> String {
    format!("{} to {}", format_change(ratio.low), format_change(ratio.high))
}

/// Classifies a ratio of two times.
pub fn get_verdict(ratio: &RatioEstimate) -> &'static str {
    if ratio.within_noise {
        "within noise"
    } else if ratio.ratio < 1.0 {
        "faster"
    } else {
        "slower"
    }
}

/// Formats a mean time with its relative margin of error.
pub fn format_time_estimate(estimate: &MeanEstimate) -> String {
    let relative_margin = estimate.high / estimate.mean - 1.0;
    format!("{} ±{:>4}", format_seconds(estimate.mean), format_percent(relative_margin))
}

/// Formats `ratio` as a change, in parentheses if it is within noise.
pub fn format_change_with_significance(ratio: &RatioEstimate) -> String {
    let change = format_change(ratio.ratio);
    if ratio.within_noise { format!("({change})") } else { change }
}
