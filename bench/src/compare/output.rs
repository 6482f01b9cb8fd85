//! Renders a [`ComparisonReport`] as text, JSON, CSV or HTML.

mod caveats;
mod conclusions;
mod csv;
mod entry_table;
mod heap_tables;
mod html;
mod latency_tables;
mod overview_charts;
mod program_charts;
mod retention_tables;
mod summary;
mod timing_tables;

pub use self::csv::render_csv;
pub use html::render_html;

use super::report::ComparisonReport;
use stillpoint_report::table::Table;
use stillpoint_report::terminal::{join_sections, render_paragraphs, render_tables};

/// Renders the answer first: the headline, what was compared, and the other conclusions. Then come `tables`, the
/// results of the options that were given, the caveats and the method.
fn render_with_tables(report: &ComparisonReport, tables: Vec<Table>) -> String {
    let conclusions = conclusions::collect_conclusions(report);
    let (headline, other_conclusions) = conclusions.split_at(conclusions.len().min(1));
    let requested_tables = [
        timing_tables::build_work_table(report),
        heap_tables::build_time_by_heap_table(report),
        timing_tables::build_change_table(report),
    ];
    join_sections([
        render_paragraphs(headline),
        render_tables([summary::build_definition_table(report), summary::build_split_table(report)]),
        render_paragraphs(other_conclusions),
        render_paragraphs(&caveats::describe_failures(report)),
        render_tables(
            tables
                .into_iter()
                .chain(requested_tables)
                .chain(retention_tables::build_tables(&report.programs)),
        ),
        render_paragraphs(&caveats::collect_caveats(report)),
        render_paragraphs(&[conclusions::describe_method(report)]),
    ])
}

/// Renders the conclusions, and one table of times.
pub fn render_text(report: &ComparisonReport) -> String {
    let time_table = if report.programs.len() > 1 {
        summary::build_program_table(report)
    } else {
        timing_tables::build_overall_time_table(report)
    };
    render_with_tables(report, vec![time_table])
        + "Add --details for pauses, CPU time and collections, or --html FILE for charts.\n"
}

/// Renders the conclusions, and every table.
pub fn render_detailed_text(report: &ComparisonReport) -> String {
    let programs = &report.programs;
    let tables = vec![
        timing_tables::build_overall_time_table(report),
        timing_tables::build_breakdown_table(report),
        timing_tables::build_cpu_time_table(programs),
        timing_tables::build_collection_table(programs),
        timing_tables::build_reclamation_table(programs),
        latency_tables::build_pause_table(programs),
        latency_tables::build_request_table(programs),
        heap_tables::build_characteristics_table(report),
        heap_tables::build_minimum_heap_table(report),
    ];
    render_with_tables(report, tables)
}

/// Renders all metrics and samples, with the conclusions and the caveats.
pub fn render_json(report: &ComparisonReport) -> String {
    let mut json = serde_json::json!(report);
    json["conclusions"] = conclusions::collect_conclusions(report).into();
    json["caveats"] = caveats::collect_caveats(report).into();
    format!("{json}\n")
}
