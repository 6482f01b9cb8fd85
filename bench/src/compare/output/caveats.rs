//! Describes the failures in a report, and the conditions that limit its conclusions.

use crate::compare::report::{ComparisonReport, ConfigurationEntry, PairwiseComparison, ProgramReport};
use crate::runner::outcome::{RunFailure, RunOutcome};
use stillpoint_report::units::format_count;

/// A confidence interval whose bounds differ by more than this factor could hide a relevant difference.
const WIDE_INTERVAL_RATIO: f64 = 1.2;

/// Returns one sentence for each distinct failure in `program`, which names all affected configurations.
fn describe_program_failures(program: &ProgramReport) -> Vec<String> {
    // Each failure message with its configurations, in order of first occurrence.
    let mut groups: Vec<(String, Vec<String>)> = Vec::new();
    let mut add_failure = |failure: &RunFailure, label: String| {
        let message = failure.to_string();
        match groups.iter_mut().find(|(group_message, _)| *group_message == message) {
            Some((_, labels)) => labels.push(label),
            None => groups.push((message, vec![label])),
        }
    };
    for entry in &program.entries {
        if let RunOutcome::Failed(failure) = &entry.outcome
            && !failure.is_pending()
        {
            add_failure(failure, entry.configuration.clone());
        }
        if let Some(RunOutcome::Failed(failure)) = &entry.audit {
            add_failure(failure, format!("{} in the audit", entry.configuration));
        }
    }
    groups
        .iter()
        .map(|(message, labels)| format!("{} under {}: {message}.", program.display_name, labels.join(", ")))
        .collect()
}

/// Returns one sentence for each skipped peer, output mismatch and failure.
pub fn describe_failures(report: &ComparisonReport) -> Vec<String> {
    let mut sentences: Vec<_> =
        report.skipped_peers.iter().map(|reason| format!("Skipped {reason}.")).collect();
    for characteristics in &report.characteristics {
        if let Some(mismatch) = &characteristics.output_mismatch {
            sentences.push(format!("{}: outputs differ: {mismatch}.", characteristics.program));
        }
    }
    sentences.extend(report.programs.iter().flat_map(describe_program_failures));
    sentences
}

/// Lists the programs that have an entry satisfying `predicate`. An entry is the result of one configuration
/// with one heap limit. Unless all of a program's Stillpoint entries match, its name is followed by the one
/// matching configuration or by the number of matches.
fn list_matching_programs(
    report: &ComparisonReport,
    predicate: impl Fn(&ConfigurationEntry) -> bool,
) -> Option<String> {
    let configuration_count =
        report.configurations.iter().filter(|configuration| configuration.is_stillpoint()).count();
    let mut items = Vec::new();
    for characteristics in &report.characteristics {
        let name = &characteristics.program;
        let row_count = configuration_count * report.iter_program_reports(characteristics).count();
        let entries = report.iter_program_reports(characteristics).flat_map(|program| &program.entries);
        let matching_entries: Vec<_> = entries.filter(|entry| predicate(entry)).collect();
        match matching_entries[..] {
            [] => {}
            _ if matching_entries.len() >= row_count => items.push(name.clone()),
            [entry] => items.push(format!("{name} ({})", entry.configuration)),
            _ => items.push(format!("{name} (in {} of its rows)", matching_entries.len())),
        }
    }
    (!items.is_empty()).then(|| items.join(", "))
}

fn describe_runs_without_marking(report: &ComparisonReport) -> Option<String> {
    let programs = list_matching_programs(report, |entry| {
        // "markings" counts the completed markings of the whole heap, concurrent or stop-the-world.
        let marking_counts =
            entry.get_measurements().and_then(|measurements| measurements.get_samples("markings"));
        marking_counts.is_some_and(|counts| counts.contains(&0.0))
    })?;
    Some(format!(
        "Some runs never traced the old generation, so they do not show what that costs: {programs}."
    ))
}

/// Warns if a time ratio over all programs is not statistically significant and has a wide confidence interval,
/// since a real difference is then still possible.
fn describe_wide_intervals(report: &ComparisonReport) -> Option<String> {
    let is_inconclusive = |comparison: &PairwiseComparison| {
        let time = &comparison.ratios.time;
        time.within_noise && time.high / time.low > WIDE_INTERVAL_RATIO
    };
    let advice = "The noise is large enough to hide a real difference: use more runs, or a quieter machine.";
    (!report.was_host_busy() && report.ranking.overall.iter().any(is_inconclusive)).then(|| advice.to_owned())
}

/// Returns one sentence for each condition that limits the conclusions.
pub fn collect_caveats(report: &ComparisonReport) -> Vec<String> {
    let mut sentences = report.changes.as_ref().map_or_default(|changes| changes.setup_differences.clone());
    if report.missing_run_count > 0 {
        let missing_runs = format_count(report.missing_run_count, "timed run");
        sentences.push(format!("The experiment lacks {missing_runs}. Run it again to resume."));
    }
    if report.builds.len() > 1 {
        sentences.push("The build or the machine changed during the experiment.".to_owned());
    }
    if report.builds.iter().any(|build| build.host.is_debug_build) {
        sentences.push("This is a debug build, whose assertions slow the collector.".to_owned());
    }
    sentences.extend(describe_runs_without_marking(report));
    sentences.extend(describe_wide_intervals(report));
    sentences
}
