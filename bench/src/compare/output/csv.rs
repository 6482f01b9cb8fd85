//! Renders a report as one CSV table, with a row for each combination of program, heap and configuration.

use super::retention_tables::get_function_name;
use crate::compare::measurements::Measurements;
use crate::compare::report::{
    self, ComparisonReport, ConfigurationEntry, ProgramReport, WorkloadCharacteristics,
};
use crate::results::audit::AuditSummary;
use crate::runner::metrics;
use crate::statistics::{MeanEstimate, RatioEstimate};
use std::fmt::Display;
use stillpoint_launcher::distribution::LatencyDistribution;
use stillpoint_report::csv::{self, escape_text, format_optional};

/// A row under construction. All rows have the same columns, and an absent value is an empty cell.
#[derive(Default)]
struct CsvRow {
    /// The heading and the value of each column.
    columns: Vec<(String, String)>,
}

impl CsvRow {
    fn add_column(&mut self, heading: impl Display, value: Option<impl ToString>) {
        self.columns.push((heading.to_string(), format_optional(value)));
    }

    fn add_estimate_columns(&mut self, heading: &str, estimate: Option<&MeanEstimate>) {
        self.add_column(heading, estimate.map(|estimate| estimate.mean));
        self.add_column(format_args!("{heading}_low"), estimate.map(|estimate| estimate.low));
        self.add_column(format_args!("{heading}_high"), estimate.map(|estimate| estimate.high));
    }

    fn add_ratio_columns(&mut self, prefix: &str, estimate: Option<RatioEstimate>) {
        self.add_column(format_args!("{prefix}ratio"), estimate.map(|estimate| estimate.ratio));
        self.add_column(format_args!("{prefix}ratio_low"), estimate.map(|estimate| estimate.low));
        self.add_column(format_args!("{prefix}ratio_high"), estimate.map(|estimate| estimate.high));
        self.add_column(format_args!("{prefix}within_noise"), estimate.map(|estimate| estimate.within_noise));
    }

    fn add_percentile_columns(&mut self, prefix: &str, latency: Option<&LatencyDistribution>) {
        self.add_column(format_args!("{prefix}_p50_us"), latency.map(|latency| latency.p50));
        self.add_column(format_args!("{prefix}_p99_us"), latency.map(|latency| latency.p99));
        self.add_column(format_args!("{prefix}_p999_us"), latency.map(|latency| latency.p999));
        self.add_column(format_args!("{prefix}_max_us"), latency.map(|latency| latency.max));
    }

    /// Adds one column with the mean of each engine metric in `names`.
    fn add_metric_columns<'a>(
        &mut self,
        names: impl Iterator<Item = &'a str>,
        measurements: Option<&Measurements>,
    ) {
        for name in names {
            self.add_column(
                escape_text(name),
                measurements.and_then(|measurements| measurements.get_mean(name)),
            );
        }
    }

    fn add_timing_columns(&mut self, entry: &ConfigurationEntry) {
        let measurements = entry.get_measurements();
        self.add_estimate_columns("wall_s", measurements.map(|measurements| &measurements.wall_s));
        // The first ratio is against the baseline configuration, and `change_` is against earlier results.
        self.add_ratio_columns("", entry.versus_baseline.map(|ratios| ratios.time));
        self.add_ratio_columns("change_", entry.change.map(|ratios| ratios.time));
        // `cold_s` is the process's wall time without its second and later iterations.
        self.add_estimate_columns(
            "cold_s",
            measurements.and_then(|measurements| measurements.cold_s.as_ref()),
        );
        self.add_column("cpu_s", measurements.map(|measurements| measurements.cpu_s.mean));
        self.add_column("peak_rss_bytes", measurements.map(|measurements| measurements.peak_rss_bytes.mean));

        // The costs are lower bounds, as fractions of the time without collection.
        let cost = measurements.and_then(|measurements| measurements.collector_cost.as_ref());
        self.add_estimate_columns("collector_cost_wall", cost.map(|cost| &cost.wall));
        self.add_estimate_columns("collector_cost_cpu", cost.map(|cost| &cost.cpu));

        let pauses = measurements.and_then(|measurements| measurements.pauses.as_ref());
        self.add_column("remark_max_us", pauses.map(|pauses| pauses.remark_us.max));
        self.add_percentile_columns("pause", pauses.map(|pauses| &pauses.all_us));

        // `simple` is from a request's start to its end. `metered` adds the wait in an emulated queue.
        let requests = measurements.and_then(|measurements| measurements.request_us.as_ref());
        self.add_percentile_columns("request", requests.map(|requests| &requests.simple));
        self.add_percentile_columns("metered", requests.map(|requests| &requests.metered));

        self.add_metric_columns(metrics::iter_names(), measurements);
    }

    fn add_audit_columns(&mut self, audit: Option<&AuditSummary>) {
        // `worst` is the safepoint with the most false retention. Its `semi_conservative` totals include what
        // ambiguous roots reach, and `fully_conservative` also what a conservative scan of objects reaches.
        let worst = audit.and_then(|audit| audit.worst_safepoint);
        let fully_conservative = worst.and_then(|worst| worst.fully_conservative);
        self.add_column("exact_bytes", worst.map(|worst| worst.exact.bytes));
        self.add_column("semi_conservative_bytes", worst.map(|worst| worst.semi_conservative.bytes));
        self.add_column("fully_conservative_bytes", fully_conservative.map(|totals| totals.bytes));
        // The bytes that false retention adds to the peak live data. Without an audited safepoint, they are
        // unknown instead of zero.
        self.add_column("peak_excess_bytes", worst.and(audit).map(AuditSummary::get_peak_excess_bytes));

        // A retainer is a code location whose frames hold ambiguous roots that cause false retention.
        let largest_retainer = audit.and_then(|audit| audit.retainers.first());
        self.add_column("holder", largest_retainer.map(get_function_name).map(escape_text));
        self.add_column(
            "floating_garbage_bytes",
            audit.map(|audit| audit.floating_garbage.max_unreachable_bytes),
        );
    }

    /// Creates the row of one entry, without the collector-specific counters.
    fn from_entry(
        characteristics: &WorkloadCharacteristics,
        program: &ProgramReport,
        configuration_index: usize,
    ) -> Self {
        let entry = &program.entries[configuration_index];
        let failure = entry.outcome.as_failure();
        let status = match failure {
            Some(failure) => failure.kind.to_string(),
            None if characteristics.output_mismatch.is_some() => "outputs differ".to_owned(),
            None => "ok".to_owned(),
        };
        let mut row = Self::default();
        row.add_column("program", Some(escape_text(&program.program)));
        row.add_column("configuration", Some(escape_text(&entry.configuration)));
        row.add_column("heap_multiple", program.heap.map(|heap| heap.multiple));
        row.add_column("heap_bytes", program.get_heap_bytes());
        row.add_column("status", Some(status));
        row.add_column("detail", failure.map(|failure| escape_text(&failure.detail)));
        row.add_timing_columns(entry);
        row.add_column("minimum_heap_bytes", characteristics.get_configuration_minimum(configuration_index));
        row.add_column("program_allocated_bytes_per_s", characteristics.allocated_bytes_per_s);
        row.add_column("program_object_bytes", characteristics.mean_object_bytes);
        row.add_column("program_survival", characteristics.survival_rate);
        row.add_audit_columns(entry.get_audit());
        row
    }
}

/// Renders the means of all metrics. The suffix of each column name gives its unit.
pub fn render_csv(report: &ComparisonReport) -> String {
    let counter_names = report::collect_counter_names(&report.programs);
    let mut rows = Vec::new();
    for characteristics in &report.characteristics {
        for program in report.iter_program_reports(characteristics) {
            for (configuration_index, entry) in program.entries.iter().enumerate() {
                let mut row = CsvRow::from_entry(characteristics, program, configuration_index);
                row.add_metric_columns(counter_names.iter().copied(), entry.get_measurements());
                rows.push(row.columns);
            }
        }
    }
    csv::format_rows(&rows)
}
