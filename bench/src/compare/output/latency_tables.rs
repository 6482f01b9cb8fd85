//! The tables of pause times and of request latency.

use super::entry_table::build_entry_table;
use crate::compare::report::ProgramReport;
use stillpoint_launcher::distribution::{LatencyDistribution, UNDERSAMPLED_NOTE};
use stillpoint_report::table::{Table, format_cell};
use stillpoint_report::units::{format_microseconds, format_percent};

fn format_percentile(distribution: &LatencyDistribution, quantile: f64, value_us: f64) -> String {
    distribution.parenthesize_if_undersampled(quantile, format_microseconds(value_us))
}

pub fn build_pause_table(programs: &[ProgramReport]) -> Table {
    let note = "Pauses are counted per run; their lengths are over all runs.";
    let column_notes = [
        ("remark", "Remark is the longest pause that ended a marking cycle."),
        ("MMU", "MMU is the smallest share of any 50 ms in which the program ran."),
    ];
    build_entry_table("Pauses", "pauses|median|p99|longest|remark|MMU", note, programs, |entry| {
        let measurements = entry.get_measurements()?;
        let pauses = measurements.pauses.as_ref()?;
        let pauses_per_run = pauses.all_us.count as f64 / measurements.wall_s.samples.len() as f64;
        let distribution = (pauses.all_us.count > 0).then_some(&pauses.all_us);
        let max_remark_us = (pauses.remark_us.count > 0).then_some(pauses.remark_us.max);
        Some(vec![
            format!("{pauses_per_run:.0}"),
            format_cell(distribution, |pauses_us| format_percentile(pauses_us, 0.5, pauses_us.p50)),
            format_cell(distribution, |pauses_us| format_percentile(pauses_us, 0.99, pauses_us.p99)),
            format_cell(distribution, |pauses_us| format_microseconds(pauses_us.max)),
            format_cell(max_remark_us, format_microseconds),
            format_cell(measurements.get_mean("mmu_50ms"), format_percent),
        ])
    })
    .with_column_notes(&column_notes)
    .with_parenthesis_note(UNDERSAMPLED_NOTE)
}

fn format_request_cells(distribution: &LatencyDistribution) -> [String; 4] {
    [
        format_percentile(distribution, 0.5, distribution.p50),
        format_percentile(distribution, 0.99, distribution.p99),
        format_percentile(distribution, 0.999, distribution.p999),
        format_microseconds(distribution.max),
    ]
}

pub fn build_request_table(programs: &[ProgramReport]) -> Table {
    let note = "Each percentile's mean over the runs. Metered latency adds the queueing time of requests that \
                arrive at even intervals, so a pause delays all those behind it.";
    let header = "requests|median|p99|p99.9|longest|metered median|p99|p99.9|longest";
    build_entry_table("Request latency", header, note, programs, |entry| {
        let latency = entry.get_measurements()?.request_us.as_ref()?;
        // `simple` is from a request's start to its end, without the queueing time.
        let mut cells = vec![latency.simple.count.to_string()];
        cells.extend(format_request_cells(&latency.simple));
        cells.extend(format_request_cells(&latency.metered));
        Some(cells)
    })
    .with_parenthesis_note(UNDERSAMPLED_NOTE)
}
