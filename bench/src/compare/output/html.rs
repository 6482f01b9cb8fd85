//! Renders a report as a single HTML page.

use super::{
    caveats, conclusions, heap_tables, latency_tables, overview_charts, program_charts, retention_tables,
    summary, timing_tables,
};
use crate::compare::report::{ComparisonReport, HeapLimit, ProgramReport, WorkloadCharacteristics};
use maud::{Markup, html};
use stillpoint_report::page::{Legend, render_page};
use stillpoint_report::table::Table;
use stillpoint_report::units::format_bytes;

/// The number of conclusions that are visible below the headline. The rest are collapsed, since they would
/// push the charts off the first screen.
const MAX_VISIBLE_CONCLUSIONS: usize = 6;

/// Builds the tables of a program's section, without empty tables and columns.
fn build_program_tables(
    report: &ComparisonReport,
    programs: &[ProgramReport],
) -> impl Iterator<Item = Table> {
    let tables = [
        timing_tables::build_time_table(programs, &report.ranking.baseline),
        timing_tables::build_cpu_time_table(programs),
        timing_tables::build_collection_table(programs),
        timing_tables::build_reclamation_table(programs),
        latency_tables::build_pause_table(programs),
        latency_tables::build_request_table(programs),
    ];
    tables.into_iter().filter_map(Table::compact)
}

fn describe_heap(heap: HeapLimit) -> String {
    format!("In {}, {} times the minimum", format_bytes(heap.bytes as f64), heap.multiple)
}

/// Renders the tables and the charts of one program in one heap.
fn render_heap_results(report: &ComparisonReport, legend: &Legend, program: &ProgramReport) -> Markup {
    // The section's heading names the program, so the tables omit that column.
    let first_column = 1;
    html! {
        @for table in build_program_tables(report, std::slice::from_ref(program)) {
            (legend.render_table(&table, first_column))
        }
        div.charts { (program_charts::render_single_heap_charts(program)) }
    }
}

fn render_program_section(
    report: &ComparisonReport,
    legend: &Legend,
    characteristics: &WorkloadCharacteristics,
) -> Markup {
    let heap_reports: Vec<_> = report.iter_program_reports(characteristics).collect();
    html! {
        section {
            h2 { (characteristics.program) " " small { (characteristics.description) } }
            @if let [program] = heap_reports[..] {
                @if let Some(heap) = program.heap { p.note { (describe_heap(heap)) } }
                (render_heap_results(report, legend, program))
            } @else {
                div.charts { (program_charts::render_heap_sweep_charts(&heap_reports)) }
                @for program in &heap_reports {
                    details {
                        summary { (program.heap.map_or("With no limit".to_owned(), describe_heap)) }
                        (render_heap_results(report, legend, program))
                    }
                }
            }
        }
    }
}

fn render_list_items(sentences: &[String]) -> Markup {
    html! { @for sentence in sentences { li { (sentence) } } }
}

fn render_summary(report: &ComparisonReport, legend: &Legend) -> Markup {
    let sentences = conclusions::collect_conclusions(report);
    let (headline, details) = match sentences.split_first() {
        Some((headline, details)) => (headline.as_str(), details),
        None => ("Nothing could be compared.", &[][..]),
    };
    let (visible, collapsed) = details.split_at(details.len().min(MAX_VISIBLE_CONCLUSIONS));
    let failures = caveats::describe_failures(report);
    let caveats = caveats::collect_caveats(report);
    html! {
        h1 { (headline) }
        section.overview {
            (summary::render_split_chart(report))
            dl {
                @for row in summary::build_definition_table(report).rows {
                    dt { (legend.render_swatch(&row[0])) }
                    dd { (row[1]) }
                }
            }
        }
        ul { (render_list_items(visible)) }
        @if !collapsed.is_empty() {
            details { summary { "More conclusions" } ul { (render_list_items(collapsed)) } }
        }
        @if !failures.is_empty() { ul.problems { (render_list_items(&failures)) } }
        @if !caveats.is_empty() { ul.caveats { (render_list_items(&caveats)) } }
    }
}

fn render_reading_guide(report: &ComparisonReport) -> Markup {
    html! {
        section {
            h2 { "How to read this" }
            dl {
                dt { "Within noise" }
                dd {
                    "Runs of the same round are paired. All differences in time on this page are tested together, \
                     at a false discovery rate of 5%, so an interval that just misses zero can still be noise."
                }
                @for table in build_program_tables(report, &report.programs).filter(|table| !table.note.is_empty()) {
                    dt { (table.title) }
                    dd { (table.note) }
                }
            }
        }
    }
}

/// Renders the conclusions and an overview, followed by each program's tables and charts.
pub fn render_html(report: &ComparisonReport) -> String {
    let legend =
        Legend(report.configurations.iter().map(|configuration| configuration.label.clone()).collect());
    let mut overview_tables = vec![
        timing_tables::build_change_table(report),
        heap_tables::build_time_by_heap_table(report),
        timing_tables::build_breakdown_table(report),
        timing_tables::build_work_table(report),
        heap_tables::build_characteristics_table(report),
        heap_tables::build_minimum_heap_table(report),
    ];
    overview_tables.extend(retention_tables::build_tables(&report.programs));
    let body = html! {
        section {
            (legend.render())
            div.overview { (overview_charts::render_charts(report)) }
            p.note { (conclusions::describe_method(report)) }
        }
        (legend.render_table_sections(overview_tables))
        @for characteristics in &report.characteristics {
            (render_program_section(report, &legend, characteristics))
        }
        (render_reading_guide(report))
    };
    render_page("stillpoint compare", render_summary(report, &legend), body)
}
