//! The parts of a report's first screen: what was compared, the split of the headline's ratio, and a row for each program.

use super::entry_table::{ALL_PROGRAMS_LABEL, NOISE_NOTE, with_set_apart_note};
use crate::compare::breakdown::TimeBreakdown;
use crate::compare::report::{ComparisonReport, ProgramReport};
use crate::results::ConfigurationInfo;
use crate::runner::outcome::RunOutcome;
use crate::statistics::RatioEstimate;
use crate::statistics::format::{format_change_with_significance, format_interval};
use maud::{Markup, html};
use stillpoint::Mode;
use stillpoint_report::chart::AxisSpacing;
use stillpoint_report::dot_plot::{Dot, DotPlotRow, render_dot_plot, render_text_dots};
use stillpoint_report::table::{Table, format_cell};
use stillpoint_report::units::{format_change, format_seconds};

fn describe_mode(mode: Mode) -> &'static str {
    match mode {
        Mode::Precise => "finds roots exactly, from stack maps, and copies young objects",
        Mode::Conservative => "takes any stack word for a possible root, so it moves nothing",
        Mode::PreciseNonmoving => "the control: finds roots exactly, but moves nothing",
        Mode::MostlyCopying => {
            "takes any stack word for a possible root, and copies the young objects that none pins"
        }
        Mode::Semispace => "copies all live objects at each collection",
        Mode::MarkCompact => "marks all live objects, and slides them together",
        Mode::MarkSweep => "marks all live objects, and reuses the holes between them",
        Mode::ConservativeMarkSweep => "marks and sweeps, and takes any stack word for a possible root",
        Mode::Refcount => "copies young objects, and counts the references to old ones",
        Mode::None => "never collects",
    }
}

/// Describes the collector of `configuration`, and lists its other options.
fn define_configuration(configuration: &ConfigurationInfo) -> String {
    let options =
        Vec::from_iter(configuration.options.iter().filter(|option| !option.starts_with("--gc=")).cloned());
    let subject = match &configuration.settings {
        Some(settings) => {
            let mode = settings.get("gc").map_or(Ok(Mode::default()), |values| values.concat().parse());
            mode.map_or("", describe_mode)
        }
        None => &configuration.engine,
    };
    if options.is_empty() { subject.to_owned() } else { format!("{subject}; {}", options.join(" ")) }
}

pub fn build_definition_table(report: &ComparisonReport) -> Table {
    let mut table = Table::new("What was compared", "configuration|definition", "");
    for configuration in &report.configurations {
        table.push_row(&[&configuration.label], [define_configuration(configuration)]);
    }
    table
}

/// Returns the breakdown that the report leads with, if its only configurations of Stillpoint are the three of one.
pub fn find_leading_breakdown(report: &ComparisonReport) -> Option<&TimeBreakdown> {
    let stillpoint_count =
        report.configurations.iter().filter(|configuration| configuration.is_stillpoint()).count();
    let has_mismatch = report.characteristics.iter().any(|program| program.output_mismatch.is_some());
    report.ranking.breakdowns.first().filter(|_| stillpoint_count == 3 && !has_mismatch)
}

/// Returns the name, the ratio and the meaning of each factor of `breakdown`, and then of their product.
fn list_factors(breakdown: &TimeBreakdown) -> [(&'static str, RatioEstimate, &'static str); 4] {
    [
        ("roots", breakdown.root_finding, "scanning stacks conservatively"),
        ("mutator", breakdown.mutator, "not moving objects: between pauses"),
        ("collector", breakdown.collector, "not moving objects: in pauses"),
        ("total", breakdown.total, "the three multiplied"),
    ]
}

fn create_dot(color_index: usize, ratio: RatioEstimate) -> Dot {
    let tooltip = format!("{} ({})", format_change(ratio.ratio), format_interval(&ratio));
    Dot {
        color_index,
        value: ratio.ratio,
        interval: (ratio.low, ratio.high),
        is_hollow: ratio.within_noise,
        tooltip,
    }
}

const SPLIT_TITLE: &str = "Time of conservative collection against precise, by cause";

pub fn build_split_table(report: &ComparisonReport) -> Table {
    let note = "Each is a change in total wall time, and │ marks no change. Roots compares conservative with the control, and \
                the next two compare the control with precise.";
    let mut table = Table::new(SPLIT_TITLE, "cause|meaning|change|95% interval|chart", note);
    if let Some(breakdown) = find_leading_breakdown(report) {
        let factors = list_factors(breakdown);
        let dots = factors.map(|(_, ratio, _)| create_dot(0, ratio));
        for ((name, ratio, meaning), chart) in factors.into_iter().zip(render_text_dots(&dots.each_ref())) {
            table.push_row(
                &[name, meaning],
                [format_change_with_significance(&ratio), format_interval(&ratio), chart],
            );
        }
    }
    table.with_parenthesis_note(NOISE_NOTE)
}

/// Renders the chart of [`build_split_table`] as SVG.
pub fn render_split_chart(report: &ComparisonReport) -> Markup {
    let Some(breakdown) = find_leading_breakdown(report) else { return html! {} };
    let labels = report.configurations.iter().map(|configuration| &configuration.label);
    let color_index = labels.take_while(|&label| *label != breakdown.conservative_label).count();
    let factors = list_factors(breakdown);
    let to_row = |(name, ratio, _): (&str, RatioEstimate, _)| DotPlotRow {
        name: format!("{name} {}", format_change(ratio.ratio)),
        is_total: name == "total",
        dots: vec![create_dot(color_index, ratio)],
    };
    let subtitle = "with 95% intervals; hollow if within noise";
    html! {
        div {
            (render_dot_plot(SPLIT_TITLE, subtitle, (AxisSpacing::Ratio, format_change), &factors.map(to_row)))
            dl { @for (name, _, meaning) in factors { dt { (name) } dd { (meaning) } } }
        }
    }
}

fn format_program_cell(program: &ProgramReport, label: &str) -> String {
    let Some(entry) = program.find_entry(label) else { return String::new() };
    match (&entry.outcome, entry.versus_baseline) {
        (RunOutcome::Failed(failure), _) => failure.kind.to_string(),
        (_, Some(ratios)) => format_change_with_significance(&ratios.time),
        (RunOutcome::Measured(measurements), None) => format_seconds(measurements.wall_s.mean),
    }
}

/// Builds a table with a row for each program and heap, and a column for each configuration.
pub fn build_program_table(report: &ComparisonReport) -> Table {
    let mut table =
        Table::new("Time by program", "program", "Percentages are changes from the baseline's time.");
    let labels =
        Vec::from_iter(report.configurations.iter().map(|configuration| configuration.label.as_str()));
    table.header.extend(labels.iter().map(|&label| label.to_owned()));
    let push_programs = |table: &mut Table, is_set_apart: bool| {
        for program in report.programs.iter().filter(|program| program.is_set_apart == is_set_apart) {
            let cells = labels.iter().map(|label| format_program_cell(program, label));
            table.push_row(&[&program.mark_name(&program.display_name)], cells);
        }
    };
    push_programs(&mut table, false);
    let format_mean = |&label: &&str| {
        let comparison = report.ranking.overall.iter().find(|comparison| comparison.configuration == label);
        let change =
            format_cell(comparison, |comparison| format_change_with_significance(&comparison.ratios.time));
        if label == report.ranking.baseline { "baseline".to_owned() } else { change }
    };
    table.push_row(&[ALL_PROGRAMS_LABEL], labels.iter().map(format_mean));
    push_programs(&mut table, true);
    with_set_apart_note(table.with_parenthesis_note(NOISE_NOTE))
}
