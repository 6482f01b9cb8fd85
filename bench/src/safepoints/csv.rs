//! Renders a [`SafepointReport`] as CSV, with a row for each combination of program, poll configuration and
//! thread count.
//!
//! The *probes* are the safepoints that were requested only to be timed. An *idle* stop found no thread
//! running, and counts only in `idle_stops`, not in `stops`. `mean_running` is the mean number of running
//! threads at a request. The `slowest_` columns give the code location at which a thread most often stopped
//! last, and the `cost_` columns give the slowdown that polls cause. *Reaching* is the time from arming the
//! polls until the last thread stopped. The *control* is the time to stop native threads that only poll a flag.

use super::report::{ConfigurationResult, ProgramSummary, SafepointReport};
use stillpoint_launcher::distribution::LatencyDistribution;
use stillpoint_report::csv::{self, escape_text, format_optional};

impl SafepointReport {
    /// Returns the heading and the value of each column.
    fn build_csv_row(
        &self,
        configuration: &ConfigurationResult,
        program: &ProgramSummary,
    ) -> Vec<(String, String)> {
        let probes = &program.probes;
        let slowest = probes.slowest_location.as_ref();
        let overhead = self.find_overhead(&program.name, configuration.poll);
        let scalar_columns = [
            ("program", escape_text(&program.name)),
            ("poll", configuration.poll.kind.to_string()),
            ("strip_mine", format_optional(configuration.poll.strip_mine)),
            ("threads", configuration.thread_count.to_string()),
            ("cores", self.core_count.to_string()),
            ("stops", probes.time_to_safepoint_us.count.to_string()),
            ("idle_stops", probes.idle_stop_count.to_string()),
            ("mean_running", probes.mean_running_threads.to_string()),
            ("slowest_function", format_optional(slowest.map(|location| escape_text(&location.function)))),
            ("slowest_offset", format_optional(slowest.map(|location| location.offset))),
            ("cost_percent", format_optional(overhead.map(|overhead| overhead.percent))),
            ("cost_low_percent", format_optional(overhead.map(|overhead| overhead.low))),
            ("cost_high_percent", format_optional(overhead.map(|overhead| overhead.high))),
        ];
        let mut columns = Vec::from(scalar_columns.map(|(heading, value)| (heading.to_owned(), value)));

        let distributions = [
            ("time_to_safepoint", &probes.time_to_safepoint_us),
            ("arming", &probes.arming_us),
            ("reaching", &probes.waiting_us),
            ("resuming", &probes.resuming_us),
            ("control", &configuration.control_us),
        ];
        for (name, LatencyDistribution { p50, p90, p99, p999, max, .. }) in distributions {
            for (percentile, value_us) in
                [("p50", p50), ("p90", p90), ("p99", p99), ("p999", p999), ("max", max)]
            {
                columns.push((format!("{name}_{percentile}_us"), value_us.to_string()));
            }
        }
        columns
    }

    /// Renders the report as CSV, with a header row.
    pub fn to_csv(&self) -> String {
        let mut rows = Vec::new();
        for configuration in &self.configurations {
            for program in &configuration.programs {
                rows.push(self.build_csv_row(configuration, program));
            }
        }
        csv::format_rows(&rows)
    }
}
