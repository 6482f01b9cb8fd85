//! The tables and notes of a [`SafepointReport`], and its rendering as text.
//!
//! A *probe* is a safepoint that is requested only to be timed. A *last arrival* is a thread and the code
//! location at which it stopped after all other threads. *Reaching* is the time from when all polls are armed
//! until that thread stops.

use super::report::{ProgramSummary, SafepointReport, SafepointSummary};
use std::fmt;
use stillpoint::events::Location;
use stillpoint_launcher::distribution::{LatencyDistribution, UNDERSAMPLED_NOTE};
use stillpoint_report::table::{Table, format_cell};
use stillpoint_report::terminal::{join_sections, render_document, render_paragraphs};
use stillpoint_report::units::{
    format_count, format_microseconds, format_percent, format_significant_digits,
};

/// The maximum length of a name in characters. Mangled names can have hundreds.
const MAX_NAME_WIDTH: usize = 40;
const ELLIPSIS: &str = "...";
/// A control thread that takes longer than this to observe a flag must have been descheduled.
const BUSY_THRESHOLD_US: f64 = 500.0;
/// The maximum number of last arrivals that are listed for each program. The JSON output has all of them.
const MAX_LISTED_ARRIVALS: usize = 3;
/// After the first, an arrival is listed only if it accounts for at least this fraction of the safepoints.
const MIN_LISTED_ARRIVAL_SHARE: f64 = 0.1;
/// A note gives the mean number of running threads if it differs from `--threads` by more than this fraction.
const THREAD_COUNT_TOLERANCE: f64 = 0.1;
pub(super) const CONTROL_LABEL: &str = "(control)";

/// Shortens `name` to [`MAX_NAME_WIDTH`]. It keeps the end, which distinguishes paths and qualified names.
fn truncate_name(name: &str) -> String {
    let excess_chars = name.chars().count().saturating_sub(MAX_NAME_WIDTH);
    if excess_chars == 0 {
        return name.to_owned();
    }
    ELLIPSIS.chars().chain(name.chars().skip(excess_chars + ELLIPSIS.len())).collect()
}

fn format_percentile_cells(thread_count: usize, distribution: &LatencyDistribution) -> [String; 7] {
    let format_percentile = |quantile, value_us| {
        distribution.parenthesize_if_undersampled(quantile, format_significant_digits(value_us))
    };
    [
        thread_count.to_string(),
        distribution.count.to_string(),
        format_percentile(0.5, distribution.p50),
        format_percentile(0.9, distribution.p90),
        format_percentile(0.99, distribution.p99),
        format_percentile(0.999, distribution.p999),
        format_significant_digits(distribution.max),
    ]
}

fn format_phase_cells(summary: &SafepointSummary) -> [String; 5] {
    let format_phase = |phase: &LatencyDistribution| {
        format!("{} / {}", format_significant_digits(phase.p50), format_significant_digits(phase.p99))
    };
    [
        format_phase(&summary.time_to_safepoint_us),
        format_phase(&summary.arming_us),
        format_phase(&summary.waiting_us),
        format_phase(&summary.resuming_us),
        format_significant_digits(summary.time_to_safepoint_us.max),
    ]
}

fn format_location(location: &Location) -> String {
    format!("{} at {:#x}", truncate_name(&location.function), location.offset)
}

fn format_arrival_rows(summary: &SafepointSummary) -> Vec<[String; 5]> {
    let mut rows = Vec::new();
    for arrival in summary.last_arrivals.iter().take(MAX_LISTED_ARRIVALS) {
        let share = arrival.stop_count as f64 / summary.time_to_safepoint_us.count as f64;
        if rows.is_empty() || share >= MIN_LISTED_ARRIVAL_SHARE {
            rows.push([
                arrival.thread_index.to_string(),
                format_cell(arrival.delayed_by.as_ref(), format_location),
                arrival.location.as_ref().map_or("outside Wasm code".to_owned(), format_location),
                format_percent(share),
                format_significant_digits(arrival.waited_us / arrival.stop_count as f64),
            ]);
        }
    }
    rows
}

impl SafepointReport {
    fn build_overall_table(&self) -> Table {
        let note =
            "The control stops native threads that only poll a flag: it shows the machine's own jitter.";
        let header = "poll|threads|stops|p50|p90|p99|p99.9|max";
        let mut table = Table::new("Time to safepoint, in microseconds", header, note);
        for group in self.group_by_thread_count() {
            let thread_count = group[0].thread_count;
            for configuration in group {
                let cells =
                    format_percentile_cells(thread_count, &configuration.safepoints.time_to_safepoint_us);
                table.push_row(&[&configuration.poll.to_string()], cells);
            }
            table.push_row(
                &[CONTROL_LABEL],
                format_percentile_cells(group[0].control_thread_count, &group[0].control_us),
            );
        }
        table.with_parenthesis_note(UNDERSAMPLED_NOTE)
    }

    /// Builds a table with the rows that `format_rows` returns for the probes and for the collections of each
    /// program in each configuration. `header` names the columns after those that identify the summary.
    fn build_program_table<R: IntoIterator<Item: IntoIterator<Item = String>>>(
        &self,
        title: &'static str,
        header: &str,
        note: &'static str,
        format_rows: impl Fn(&SafepointSummary) -> R,
    ) -> Table {
        let mut table = Table::new(title, &format!("program|poll|threads|stops for|{header}"), note);
        for configuration in &self.configurations {
            let poll = configuration.poll.to_string();
            let thread_count = configuration.thread_count.to_string();
            for program in &configuration.programs {
                let name = truncate_name(&program.name);
                let summaries =
                    [("probes", Some(&program.probes)), ("collections", program.collections.as_ref())];
                for (cause, summary) in summaries {
                    let Some(summary) = summary else { continue };
                    for cells in format_rows(summary) {
                        table.push_row(&[&name, &poll, &thread_count, cause], cells);
                    }
                }
            }
        }
        table
    }

    fn build_phase_table(&self) -> Table {
        let note = "Microseconds at the median and at the 99th percentile. A collection counts if it had to wait for \
                    a thread.";
        let header = "to safepoint|arming|reaching|resuming|max";
        self.build_program_table("By program and phase", header, note, |summary| {
            [format_phase_cells(summary)]
        })
    }

    fn build_last_arrival_table(&self) -> Table {
        let note = "The thread that stopped last and the poll that it stopped at, with the share of the stops in which \
                    it did, and their mean time to safepoint in microseconds.";
        let running_note =
            "Running is the code that it was sampled in while the stop waited for it, so look there.";
        self.build_program_table(
            "Who arrived last",
            "thread|running|stopped at|share|mean",
            note,
            format_arrival_rows,
        )
        .with_column_notes(&[("running", running_note)])
    }

    fn build_poll_cost_table(&self) -> Table {
        let note = "How much longer one instance runs with polls that are never taken than without any.";
        let mut table = Table::new("Cost of polls", "program|poll|cost|95% interval|rounds|verdict", note);
        for cost in &self.poll_costs {
            let verdict = match &cost.estimate {
                Ok(estimate) if estimate.is_within_noise() => "within noise".to_owned(),
                Ok(_) => String::new(),
                Err(reason) => format!("not measured: {reason}"),
            };
            let estimate = cost.estimate.as_ref().ok();
            let cells = [
                format_cell(estimate, |estimate| format!("{:+.1}%", estimate.percent)),
                format_cell(estimate, |estimate| format!("{:+.1}% to {:+.1}%", estimate.low, estimate.high)),
                format_cell(estimate, |estimate| estimate.round_count.to_string()),
                verdict,
            ];
            table.push_row(&[&truncate_name(&cost.program), &cost.poll.to_string()], cells);
        }
        table
    }

    pub(super) fn build_tables(&self) -> [Table; 4] {
        [
            self.build_overall_table(),
            self.build_phase_table(),
            self.build_last_arrival_table(),
            self.build_poll_cost_table(),
        ]
    }

    /// Returns the answer in one sentence: the longest median time to safepoint, and the code that caused it if known.
    pub(super) fn describe_slowest_case(&self) -> Option<String> {
        let get_median_us = |program: &ProgramSummary| program.probes.time_to_safepoint_us.p50;
        let cases = self.configurations.iter().flat_map(|configuration| {
            configuration.programs.iter().map(move |program| (configuration, program))
        });
        let (configuration, program) =
            cases.max_by(|(_, left), (_, right)| get_median_us(left).total_cmp(&get_median_us(right)))?;
        let delay = program.probes.last_arrivals.first().and_then(|arrival| arrival.delayed_by.as_ref());
        Some(format!(
            "The longest median time to safepoint was {}, in {} with the poll `{}` and {}{}.",
            format_microseconds(get_median_us(program)),
            truncate_name(&program.name),
            configuration.poll,
            format_count(configuration.control_thread_count, "thread"),
            delay.map_or_default(|location| format!(
                "; the late thread was running {}",
                format_location(location)
            )),
        ))
    }

    /// Returns one sentence for each condition that affects the interpretation of the tables.
    pub(super) fn collect_notes(&self) -> Vec<String> {
        let mut notes = vec![format!("The process could use {}.", format_count(self.core_count, "core"))];
        let idle_stop_count: u64 =
            self.configurations.iter().map(|configuration| configuration.safepoints.idle_stop_count).sum();
        if idle_stop_count > 0 {
            notes.push(format!(
                "Stops that found no thread running Wasm code are left out: {idle_stop_count}."
            ));
        }
        for group in self.group_by_thread_count() {
            let thread_count = group[0].thread_count;
            let mut add_note = |text: &str| notes.push(format!("With --threads {thread_count}, {text}."));
            let running_sum: f64 =
                group.iter().map(|configuration| configuration.safepoints.mean_running_threads).sum();
            let mean_running = running_sum / group.len() as f64;
            if (mean_running / thread_count as f64 - 1.0).abs() > THREAD_COUNT_TOLERANCE {
                add_note(&format!("a stop found {mean_running:.1} threads running on average"));
            }
            if mean_running.round() >= self.core_count as f64 {
                add_note("no core is left for the requesting thread, so stops wait for the scheduler");
            } else if group[0].control_us.p99 > BUSY_THRESHOLD_US {
                add_note("even the control waited for a core: the machine is busy");
            }
        }
        notes
    }
}

impl fmt::Display for SafepointReport {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let headline = render_paragraphs(self.describe_slowest_case().as_slice());
        formatter.write_str(&join_sections([
            headline,
            render_document(self.build_tables(), &[self.collect_notes()]),
        ]))
    }
}
