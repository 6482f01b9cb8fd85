//! The tables of program characteristics, minimum heaps, and time by heap size.
//!
//! A heap point is a heap limit, expressed as a multiple of each program's minimum heap.

use crate::compare::report::{ComparisonReport, HeapPoint};
use crate::runner::outcome::RunOutcome;
use stillpoint_report::table::{Table, format_cell};
use stillpoint_report::units::{format_bytes, format_change, format_percent};

pub fn build_characteristics_table(report: &ComparisonReport) -> Table {
    let column_notes = [
        ("allocation", "Allocation is per second of mutator time."),
        ("survival", "Survival is the share of new bytes that outlive a nursery of 4 MiB."),
        ("minimum heap", "The minimum heap is the smallest that every configuration runs in."),
    ];
    let mut table = Table::new("Programs", "program|allocation|object size|survival|minimum heap", "")
        .with_column_notes(&column_notes);
    for characteristics in &report.characteristics {
        let cells = [
            format_cell(characteristics.allocated_bytes_per_s, |rate| format!("{}/s", format_bytes(rate))),
            format_cell(characteristics.mean_object_bytes, |bytes| format_bytes(bytes.round())),
            format_cell(characteristics.survival_rate, format_percent),
            format_cell(characteristics.minimum_heap_bytes, |bytes| format_bytes(bytes as f64)),
        ];
        table.push_row(&[&characteristics.program], cells);
    }
    table
}

fn format_minimum_heap(outcome: &RunOutcome<u64>) -> String {
    match outcome {
        RunOutcome::Measured(bytes) => format_bytes(*bytes as f64),
        RunOutcome::Failed(failure) => failure.kind.to_string(),
    }
}

pub fn build_minimum_heap_table(report: &ComparisonReport) -> Table {
    let note = "The smallest --heap that each configuration runs in, to within 5% and never below 1 MiB.";
    let mut table = Table::new("Minimum heap", "program", note);
    table.header.extend(report.configurations.iter().map(|configuration| configuration.label.clone()));
    for characteristics in &report.characteristics {
        let minimums = &characteristics.configuration_minimums;
        if minimums.iter().any(Option::is_some) {
            let cells = minimums.iter().map(|minimum| format_cell(minimum.as_ref(), format_minimum_heap));
            table.push_row(&[&characteristics.program], cells);
        }
    }
    table
}

/// Formats a configuration's time at `point` against each program's best time over all configurations and heap points.
fn format_heap_point_cell(point: &HeapPoint, configuration_index: usize) -> String {
    format_cell(point.normalized_times[configuration_index], format_change)
}

pub fn build_time_by_heap_table(report: &ComparisonReport) -> Table {
    let note = "At each multiple of the minimum heap: the change in wall time from each program's best in any \
                configuration and heap, as a geometric mean.";
    let mut table = Table::new("Time by heap size", "configuration", note)
        .with_cell_note(str::is_empty, "It is blank where a program did not finish.");
    let heap_points = &report.ranking.heap_points;
    if heap_points.is_empty() {
        return table;
    }
    table.header.extend(heap_points.iter().map(|point| format!("{}×", point.multiple)));
    for (index, configuration) in report.configurations.iter().enumerate() {
        if configuration.is_stillpoint() {
            let cells = heap_points.iter().map(|point| format_heap_point_cell(point, index));
            table.push_row(&[&configuration.label], cells);
        }
    }
    table
}
