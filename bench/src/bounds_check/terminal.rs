//! Renders a [`BoundsReport`] as text.
//!
//! A *gap* is the interval between two consecutive clock reads by a program. A *control* is a run that only
//! reads the clock, to measure the host's jitter. The *scale* multiplies each workload's live data, stack
//! depths, array lengths and amount of work.

use super::bounds::{BOUND_CHECKS, BoundCheck};
use super::metrics::compute_median;
use super::report::{BoundsReport, WorkloadEntry};
use std::fmt::{self, Display};
use stillpoint_report::table::Table;
use stillpoint_report::terminal::{render_paragraph, render_table};
use stillpoint_report::units::{format_count, format_seconds};

/// The maximum number of workloads in each table. The JSON output has all of them.
const MAX_LISTED_WORKLOADS: usize = 3;
/// The width in columns at which a workload's description wraps.
const DESCRIPTION_WIDTH: usize = 80;

/// A workload, and the two values that a table compares: a metric and its bound, or the longest gap and pause.
struct WorkloadRow<'a> {
    entry: &'a WorkloadEntry,
    values: [f64; 2],
    /// The sort key. The workloads with the highest severity are listed.
    severity: f64,
}

/// Appends the most severe of `rows` to `table`. A wrapped description continues in additional rows.
fn push_worst_rows(table: &mut Table, mut rows: Vec<WorkloadRow>, format_value: fn(f64) -> String) {
    rows.sort_by(|left, right| right.severity.total_cmp(&left.severity));
    for WorkloadRow { entry, values, .. } in rows.into_iter().take(MAX_LISTED_WORKLOADS) {
        let mut leading_cells = [entry.seed.to_string(), format_value(values[0]), format_value(values[1])];
        for line in textwrap::wrap(&entry.description, DESCRIPTION_WIDTH) {
            // After the first line, the leading cells are empty.
            let cells = std::mem::take(&mut leading_cells).into_iter().chain([line.into_owned()]);
            table.push_row(&[], cells);
        }
    }
}

impl BoundsReport {
    /// Returns the workloads that exceed the bound of `check`, each with its metric and its bound.
    fn find_violations(&self, check: &BoundCheck) -> Vec<WorkloadRow<'_>> {
        let mut violations = Vec::new();
        for (entry, metrics) in self.iter_measured() {
            let (metric, bound) = (check.get_metric_and_bound)(metrics, &entry.bounds);
            if metric > bound {
                let severity = if bound > 0.0 { metric / bound } else { metric };
                violations.push(WorkloadRow { entry, values: [metric, bound], severity });
            }
        }
        violations
    }

    fn describe_method(&self) -> String {
        let debug_note =
            if self.host.is_debug_build { " This is a debug build, whose collector is slower." } else { "" };
        let options =
            if self.options.is_empty() { "default options".to_owned() } else { self.options.join(" ") };
        format!(
            "{} at scale {}, with {options}; the pause goal is {}. Each metric is the median of {}, on {} of \
             {}.{debug_note}",
            format_count(self.workloads.len(), "workload"),
            self.scale,
            format_seconds(self.pause_goal_s),
            format_count(self.run_count, "run"),
            format_count(self.host.core_count, "core"),
            self.host.processor,
        )
    }

    fn describe_jitter(&self) -> Option<String> {
        let max_gap_s = self.control_gaps_s.iter().copied().reduce(f64::max)?;
        let median_gap_s = compute_median(self.control_gaps_s.iter().copied());
        Some(format!(
            "The machine's own jitter: a program that only reads the clock for the same duration saw a gap of up \
             to {} ({} at the median of {}).",
            format_seconds(max_gap_s),
            format_seconds(median_gap_s),
            format_count(self.control_gaps_s.len(), "control"),
        ))
    }

    /// Builds a table with a row for each of [`BOUND_CHECKS`]: its name, the number of workloads that satisfy
    /// the bound, and the bound's formula.
    fn build_summary_table(&self) -> Table {
        let mut table = Table::new("Bounds", "metric|within bound|upper bound", "");
        let measured_count = self.iter_measured().count();
        for check in BOUND_CHECKS {
            let passed_count = measured_count - self.find_violations(check).len();
            let cells = [format!("{passed_count} of {measured_count}"), check.bound_description.to_owned()];
            table.push_row(&[check.name], cells);
        }
        table
    }

    fn build_violation_table(&self, check: &BoundCheck) -> Table {
        let mut table = Table::new(check.name, "seed|measured|bound|workload", "");
        push_worst_rows(&mut table, self.find_violations(check), check.format_value);
        table
    }

    /// Lists the workloads whose longest gap differs the most from their longest pause.
    fn build_discrepancy_table(&self) -> Table {
        let title = "Largest differences between clock gap and pause";
        let note = "A longer gap comes from consecutive pauses, a delay that no event records, or the machine's \
                    jitter. A longer pause occurred in code that the program does not time.";
        let rows = self.iter_measured().map(|(entry, metrics)| WorkloadRow {
            entry,
            values: [metrics.longest_gap_s, metrics.longest_pause_s],
            severity: (metrics.longest_gap_s - metrics.longest_pause_s).abs(),
        });
        let mut table = Table::new(title, "seed|gap|pause|workload", note);
        push_worst_rows(&mut table, rows.collect(), format_seconds);
        table
    }

    fn render_introduction(&self) -> String {
        let mut text = render_paragraph(&self.describe_method());
        if let Some(jitter) = self.describe_jitter() {
            text += &render_paragraph(&jitter);
        }
        text
    }

    fn render_failures(&self) -> String {
        self.iter_failures()
            .map(|(entry, failure)| {
                render_paragraph(&format!("Seed {} {failure}: {}", entry.seed, entry.description))
            })
            .collect()
    }
}

impl Display for BoundsReport {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut tables = vec![self.build_summary_table()];
        tables.extend(BOUND_CHECKS.iter().map(|check| self.build_violation_table(check)));
        tables.push(self.build_discrepancy_table());

        let mut sections = vec![self.render_introduction()];
        sections.extend(tables.iter().filter(|table| !table.rows.is_empty()).map(render_table));
        sections.push(self.render_failures());

        let trimmed_sections: Vec<_> =
            sections.iter().filter(|section| !section.is_empty()).map(|section| section.trim_end()).collect();
        writeln!(formatter, "{}", trimmed_sections.join("\n\n"))
    }
}
