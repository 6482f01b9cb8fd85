//! Summarizes a report in a few sentences.

use super::retention_tables::{compute_share_of_live, describe_retained_types, get_function_name};
use super::summary::find_leading_breakdown;
use crate::compare::breakdown::TimeBreakdown;
use crate::compare::report::{
    ComparisonReport, MetricRatios, PairwiseComparison, ProgramReport, ResultChanges,
};
use crate::results::audit::AuditSummary;
use crate::statistics::RatioEstimate;
use crate::statistics::format::{format_interval, get_verdict};
use stillpoint_report::units::{
    format_bytes, format_change, format_count, format_factor, format_microseconds, format_percent,
};

/// `describe_breakdown` mentions the sizes of the moving and the non-moving nursery if they differ by more than
/// this factor.
const NOTABLE_NURSERY_RATIO: f64 = 1.5;
/// The headline calls two times similar if the whole interval of their ratio is this close to 1.
const SIMILAR_TIME_MARGIN: f64 = 0.2;
/// False retention up to this fraction of the peak live data does not affect the required heap size.
const NEGLIGIBLE_EXCESS_FRACTION: f64 = 0.01;
/// False retention up to this size is negligible however small the live data is.
const NEGLIGIBLE_EXCESS_BYTES: usize = 64 << 10;

/// Returns the verb phrase that compares two times, such as "took 5% more time than".
fn describe_time_ratio(ratio: f64) -> String {
    if ratio >= 1.0 {
        format!("took {} more time than", format_percent(ratio - 1.0))
    } else {
        format!("took {} less time than", format_percent(1.0 - ratio))
    }
}

/// Returns the headline of a comparison of `conservative` with `precise`. It has no measured figure, and gives no
/// direction to a small difference, so that it does not change with the noise of a run.
fn describe_main_finding(breakdown: &TimeBreakdown) -> String {
    let TimeBreakdown { total, mutator, collector, root_finding, .. } = breakdown;
    let margin_range = 1.0 - SIMILAR_TIME_MARGIN..=1.0 + SIMILAR_TIME_MARGIN;
    let is_similar = margin_range.contains(&total.low) && margin_range.contains(&total.high);
    if !is_similar && total.within_noise {
        return "The runs were too noisy to show whether conservative or precise collection is faster."
            .to_owned();
    }
    let is_faster = !is_similar && total.ratio < 1.0;
    let time = if is_similar {
        format!("a time within {} of precise collection's", format_percent(SIMILAR_TIME_MARGIN))
    } else {
        format!("{} time than precise collection", if is_faster { "less" } else { "more" })
    };
    let (effect, sign) = if is_faster { ("saving", -1.0) } else { ("cost", 1.0) };
    let get_size = |factor: &RatioEstimate| sign * factor.ratio.ln();
    let not_moving = "not moving objects";
    let main_cause = [(mutator, not_moving), (collector, not_moving), (root_finding, "how it finds roots")]
        .into_iter()
        .max_by(|(left, _), (right, _)| get_size(left).total_cmp(&get_size(right)))
        .filter(|(factor, _)| !factor.within_noise && get_size(factor) > 0.0)
        .map_or_default(|(_, cause)| format!(", and its largest {effect} came from {cause}"));
    format!("Conservative collection took {time}{main_cause}.")
}

/// Gives the time ratio of each program that no mean includes.
fn describe_adversarial_programs(
    report: &ComparisonReport,
    comparison: &PairwiseComparison,
) -> Option<String> {
    let describe_program = |program: &ProgramReport| {
        let time = program.find_entry(&comparison.configuration)?.versus_baseline?.time;
        Some(format!("{} on {}", format_change_with_noise_note(&time), program.display_name))
    };
    let clauses = Vec::from_iter(
        report.programs.iter().filter(|program| program.is_set_apart).filter_map(describe_program),
    );
    let list = (!clauses.is_empty()).then(|| clauses.join(", "))?;
    Some(format!("These figures leave out adversarial programs, where the change in time was {list}."))
}

fn describe_winner(fastest_two: &PairwiseComparison) -> String {
    let fastest = &fastest_two.reference;
    let second = &fastest_two.configuration;
    let time = &fastest_two.ratios.time;
    if time.within_noise {
        format!("No clear winner: the two fastest, {fastest} and {second}, are within noise of each other.")
    } else {
        let saving = format_percent(1.0 - 1.0 / time.ratio);
        format!("{fastest} won, with {saving} less time than the runner-up, {second}.")
    }
}

fn describe_time_comparison(subject: &str, time: &RatioEstimate, reference: &str) -> String {
    let interval = format_interval(time);
    if time.within_noise {
        let excludes_no_change = time.low > 1.0 || time.high < 1.0;
        let note = if excludes_no_change {
            ", but one of the report's many intervals may miss zero by chance"
        } else {
            ""
        };
        format!("{subject} is within noise of {reference} ({interval}{note})")
    } else {
        format!("{subject} {} {reference} ({interval})", describe_time_ratio(time.ratio))
    }
}

fn describe_memory(memory: &RatioEstimate, minimum_heap_ratio: Option<f64>) -> String {
    let mut text = if memory.within_noise {
        "Its peak resident memory is within noise".to_owned()
    } else {
        format!("Its peak resident memory was {} as much", format_factor(memory.ratio))
    };
    if let Some(ratio) = minimum_heap_ratio {
        text += &format!(", and its minimum heap {}", format_factor(ratio));
    }
    text + "."
}

/// Counts the programs and heaps in which the compared configuration is faster, slower or within noise.
fn describe_verdict_counts(report: &ComparisonReport, comparison: &PairwiseComparison) -> String {
    let verdicts: Vec<_> = report
        .iter_averaged_programs()
        .filter_map(|program| {
            Some(get_verdict(&program.find_entry(&comparison.configuration)?.versus_baseline?.time))
        })
        .collect();
    let mut clauses = Vec::new();
    for category in ["faster", "slower", "within noise"] {
        let count = verdicts.iter().filter(|&&verdict| verdict == category).count();
        if count > 0 {
            clauses.push(format!("{category} on {count}"));
        }
    }
    let heap_note = if verdicts.len() > comparison.program_count { " in several heaps" } else { "" };
    format!(" over {}{heap_note}: {}", format_count(comparison.program_count, "program"), clauses.join(", "))
}

fn describe_baseline_comparison(report: &ComparisonReport, comparison: &PairwiseComparison) -> String {
    let MetricRatios { time, memory, .. } = &comparison.ratios;
    let mut text = describe_time_comparison(&comparison.configuration, time, &comparison.reference);
    if report.programs.len() > 1 {
        text += &describe_verdict_counts(report, comparison);
    }
    text += ".";
    if let Some((program, residual_ratio)) = &comparison.dominant_program
        && !time.within_noise
    {
        let residual_change = format_change(*residual_ratio);
        text += &format!(
            " Most of the time difference comes from {program}: without it the change is {residual_change}."
        );
    }
    let sentences = [text, describe_memory(memory, comparison.minimum_heap_ratio)];
    Vec::from_iter(sentences.into_iter().chain(describe_adversarial_programs(report, comparison))).join(" ")
}

/// Describes the time ratio in the smallest and in the largest heap, unless both are within noise. It ignores a
/// heap limit at which the two configurations finished fewer programs than `comparison` covers.
fn describe_heap_size_trend(report: &ComparisonReport, comparison: &PairwiseComparison) -> Option<String> {
    let PairwiseComparison { configuration, reference, program_count, .. } = comparison;
    // A heap point is a heap limit, expressed as a multiple of each program's minimum heap.
    let points = report.ranking.heap_points.iter().filter_map(|point| {
        let heap_comparison = point.overall.iter().find(|candidate| {
            candidate.configuration == *configuration && candidate.program_count == *program_count
        })?;
        Some((point.multiple, heap_comparison.ratios.time))
    });
    let [(first_multiple, first_time), .., (last_multiple, last_time)] = Vec::from_iter(points)[..] else {
        return None;
    };
    if first_time.within_noise && last_time.within_noise {
        return None;
    }
    let first_change = format_change_with_noise_note(&first_time);
    let last_change = format_change_with_noise_note(&last_time);
    Some(format!(
        "Against {reference}, the time of {configuration} goes from {first_change} at {first_multiple}× to \
         {last_change} at {last_multiple}× the minimum heap."
    ))
}

fn format_change_with_noise_note(ratio: &RatioEstimate) -> String {
    let noise_note = if ratio.within_noise { " (within noise)" } else { "" };
    format!("{}{noise_note}", format_change(ratio.ratio))
}

fn describe_changes(changes: &ResultChanges) -> Vec<String> {
    if changes.overall.is_empty() {
        return vec![format!("Nothing here has a counterpart in `{}`.", changes.earlier_name)];
    }
    let reference = format!("its results in `{}`", changes.earlier_name);
    let describe_change = |(label, ratios): &(String, MetricRatios)| {
        let time_sentence = describe_time_comparison(label, &ratios.time, &reference);
        let minimum_heap_ratio = None;
        format!("{time_sentence}. {}", describe_memory(&ratios.memory, minimum_heap_ratio))
    };
    changes.overall.iter().map(describe_change).collect()
}

/// Attributes the time difference between the precise and the conservative collector to its three causes.
fn describe_breakdown(breakdown: &TimeBreakdown) -> String {
    let TimeBreakdown { precise_label, conservative_label, .. } = breakdown;
    let mutator_change = format_change_with_noise_note(&breakdown.mutator);
    let collector_change = format_change_with_noise_note(&breakdown.collector);
    let roots_change = format_change_with_noise_note(&breakdown.root_finding);
    let mut text = format!(
        "From {precise_label} to {conservative_label}, not moving objects changes the time by {mutator_change} in \
         the mutator and by {collector_change} in the collector, and finding roots conservatively by {roots_change}."
    );
    text.extend(describe_nursery_policy(breakdown).map(|sentence| format!(" {sentence}")));
    text
}

fn describe_nursery_policy(breakdown: &TimeBreakdown) -> Option<String> {
    let ratio = breakdown.nursery_ratio.filter(|ratio| ratio.max(1.0 / ratio) > NOTABLE_NURSERY_RATIO)?;
    Some(format!(
        "Part of the difference is policy: the non-moving nursery was {} the size.",
        format_factor(ratio)
    ))
}

fn describe_longest_pauses(report: &ComparisonReport) -> Option<String> {
    let mut clauses = Vec::new();
    for configuration in &report.configurations {
        let max_pause_us = report
            .iter_configuration_entries(&configuration.label)
            .filter_map(|entry| Some(entry.get_measurements()?.pauses.as_ref()?.all_us.max))
            .fold(0.0, f64::max);
        if max_pause_us > 0.0 {
            clauses.push(format!("{} under {}", format_microseconds(max_pause_us), configuration.label));
        }
    }
    (!clauses.is_empty()).then(|| format!("The longest pause was {}.", clauses.join(", ")))
}

/// Returns whether false retention adds a negligible amount to the peak of the live data.
fn has_negligible_excess(audit: &AuditSummary) -> bool {
    let relative_limit_bytes = (audit.peak_exact_bytes as f64 * NEGLIGIBLE_EXCESS_FRACTION) as usize;
    audit.get_peak_excess_bytes() <= relative_limit_bytes.max(NEGLIGIBLE_EXCESS_BYTES)
}

fn describe_false_retention(report: &ComparisonReport) -> Option<String> {
    let mut audits: Vec<_> =
        report.iter_entries().filter_map(|(program, entry)| Some((program, entry.get_audit()?))).collect();
    if audits.is_empty() {
        return None;
    }
    audits.retain(|(_, audit)| audit.safepoint_count > 0);
    let Some((worst_program, worst_audit)) =
        audits.iter().max_by_key(|(_, audit)| audit.get_peak_excess_bytes())
    else {
        let text =
            "False retention was not measured, since no audited run collected with conservative roots.";
        return Some(text.to_owned());
    };

    let threshold = format!(
        "{} or {}",
        format_percent(NEGLIGIBLE_EXCESS_FRACTION),
        format_bytes(NEGLIGIBLE_EXCESS_BYTES as f64)
    );
    let audit_count = audits.len();
    let negligible_count = audits.iter().filter(|(_, audit)| has_negligible_excess(audit)).count();
    if negligible_count == audit_count {
        return Some(format!(
            "Ambiguous words added no more than {threshold} to the peak of the live data in any audited run."
        ));
    }

    let excess_bytes = worst_audit.get_peak_excess_bytes();
    let share = compute_share_of_live(excess_bytes, worst_audit.peak_exact_bytes);
    let mut text = format!(
        "At worst, ambiguous words added {}{} to a peak of {} of live data, in {}",
        format_bytes(excess_bytes as f64),
        share.map_or_default(|share| format!(" ({})", format_percent(share))),
        format_bytes(worst_audit.peak_exact_bytes as f64),
        worst_program.display_name,
    );
    if let Some(retainer) = worst_audit.retainers.first() {
        text += &format!("; frames of {} retained the most", get_function_name(retainer));
        text.extend(describe_retained_types(retainer).take(1).map(|types| format!(", chiefly {types}")));
    }
    text += ".";
    if negligible_count > 0 {
        text += &format!(
            " In {negligible_count} of the {audit_count} audited runs they added no more than {threshold}."
        );
    }
    Some(text)
}

/// Returns the sentences that say which configuration is fastest and by how much. The first is the headline.
pub fn collect_conclusions(report: &ComparisonReport) -> Vec<String> {
    if report.characteristics.iter().any(|program| program.output_mismatch.is_some()) {
        return vec!["The runs did not print the same output, so their times cannot be compared.".to_owned()];
    }
    if report.was_host_busy() {
        let percentage = format_percent(report.background_cpu_fraction);
        let headline = format!(
            "No verdict on time: the machine was busy, and {percentage} of its cores' time went to other work."
        );
        return [headline].into_iter().chain(describe_false_retention(report)).collect();
    }
    let ranking = &report.ranking;
    let mut sentences = report.changes.as_ref().map_or_default(describe_changes);
    let mut comparisons = Vec::from_iter(&ranking.overall);
    let leading_breakdown = find_leading_breakdown(report);
    if let Some(breakdown) = leading_breakdown {
        sentences.push(describe_main_finding(breakdown));
        // The control only serves the split.
        comparisons.retain(|comparison| comparison.configuration != breakdown.control_label);
    } else {
        sentences.extend(ranking.fastest_two.as_ref().map(describe_winner));
    }
    sentences.extend(comparisons.iter().map(|comparison| describe_baseline_comparison(report, comparison)));
    sentences
        .extend(comparisons.iter().filter_map(|comparison| describe_heap_size_trend(report, comparison)));
    match leading_breakdown {
        Some(breakdown) => sentences.extend(describe_nursery_policy(breakdown)),
        None => sentences.extend(ranking.breakdowns.iter().map(describe_breakdown)),
    }
    sentences.extend(describe_longest_pauses(report));
    sentences.extend(describe_false_retention(report));
    sentences
}

/// Describes the methodology, the build and the host.
pub fn describe_method(report: &ComparisonReport) -> String {
    let ComparisonReport { run_count, warmup_rounds, iteration_count, .. } = report;
    let mut text = format!(
        "Means of {run_count} interleaved runs after {warmup_rounds} for warm-up, with 95% intervals."
    );
    if *iteration_count == 1 {
        text += " Times are of the whole process.";
    } else {
        text += &format!(" Times are of the last of {iteration_count} iterations in one process.");
    }
    let has_single_heap = report.programs.len() == report.characteristics.len();
    if has_single_heap && let Some(heap) = report.programs.first().and_then(|program| program.heap) {
        text += &format!(" Each heap is {} times the minimum that all configurations run in.", heap.multiple);
    }
    if let Some(build) = report.builds.last()
        && let Some([_, last_date]) = &report.dates
    {
        let cores = format_count(build.host.core_count, "core");
        // The first ten characters of an RFC 3339 timestamp are the date.
        text += &format!(
            " Stillpoint {}, on {cores} of {}, {last_date:.10}.",
            build.version, build.host.processor
        );
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_insignificant_interval_that_excludes_zero_is_explained() {
        let has_explanation = |(low, high): (f64, f64)| {
            let time =
                RatioEstimate { ratio: low.midpoint(high), low, high, p_value: 0.04, within_noise: true };
            describe_time_comparison("conservative", &time, "precise").contains("may miss zero")
        };
        assert_eq!([(1.01, 1.2), (0.8, 0.99), (0.9, 1.1)].map(has_explanation), [true, true, false]);
    }
}
