//! The tables of wall time, CPU time and collector activity.

use super::entry_table::{ALL_PROGRAMS_LABEL, NOISE_NOTE, build_entry_table, with_set_apart_note};
use crate::compare::breakdown::TimeBreakdown;
use crate::compare::measurements::Measurements;
use crate::compare::report::{self, ComparisonReport, ConfigurationEntry, MetricRatios, ProgramReport};
use crate::runner::outcome::RunOutcome;
use crate::statistics::MeanEstimate;
use crate::statistics::format::{
    format_change_with_significance, format_interval, format_time_estimate, get_verdict,
};
use stillpoint_report::table::{Table, format_cell};
use stillpoint_report::units::{format_bytes, format_change, format_percent, format_seconds};

/// The name prefix of a collector-specific counter whose unit is bytes.
const BYTE_COUNTER_PREFIX: &str = "bytes_";
/// From this mean count upward, the fractional part is not shown.
const MIN_ROUNDED_COUNT: f64 = 10.0;

/// Formats the change in wall time, its confidence interval and its verdict: faster, slower or within noise.
fn format_comparison_cells(ratios: Option<&MetricRatios>) -> [String; 3] {
    let Some(MetricRatios { time, .. }) = ratios else { return Default::default() };
    [format_change(time.ratio), format_interval(time), get_verdict(time).to_owned()]
}

fn format_time_row(entry: &ConfigurationEntry, baseline_label: &str) -> Vec<String> {
    let measurements = match &entry.outcome {
        RunOutcome::Measured(measurements) => measurements,
        // The failure goes in the verdict column.
        RunOutcome::Failed(failure) => {
            return vec![String::new(), String::new(), String::new(), failure.kind.to_string()];
        }
    };
    let [change, interval, verdict] = format_comparison_cells(entry.versus_baseline.as_ref());
    vec![
        format_time_estimate(&measurements.wall_s),
        change,
        interval,
        if entry.configuration == baseline_label { "baseline".to_owned() } else { verdict },
        format_cell(measurements.cold_s.as_ref(), format_time_estimate),
        format_cell(measurements.engine_metrics.get("bench_s"), format_time_estimate),
        format_bytes(measurements.peak_rss_bytes.mean),
        format_cell(entry.versus_baseline, |ratios| format_change_with_significance(&ratios.memory)),
    ]
}

pub fn build_time_table(programs: &[ProgramReport], baseline_label: &str) -> Table {
    // The "bench region" is the metric "bench_s": the time between a program's calls to the imports
    // `bench.start` and `bench.end`.
    let header = "wall|change|95% interval|verdict|cold|bench region|peak RSS|RSS change";
    build_entry_table("Time and memory", header, "", programs, |entry| {
        [format_time_row(entry, baseline_label)]
    })
    .with_column_notes(&[("cold", "Cold is the start of the process and its first iteration.")])
    .with_parenthesis_note(NOISE_NOTE)
}

/// Builds the table of [`build_time_table`], and appends the geometric means if there are several programs
/// or heaps.
pub fn build_overall_time_table(report: &ComparisonReport) -> Table {
    let mut table = build_time_table(&report.programs, &report.ranking.baseline);
    if report.programs.len() > 1 {
        for comparison in &report.ranking.overall {
            // The columns of absolute values are empty.
            let [wall, cold, bench_region, peak_rss]: [String; 4] = Default::default();
            let [change, interval, verdict] = format_comparison_cells(Some(&comparison.ratios));
            let memory_change = format_change_with_significance(&comparison.ratios.memory);
            let cells = [wall, change, interval, verdict, cold, bench_region, peak_rss, memory_change];
            table.push_row(&[ALL_PROGRAMS_LABEL, &comparison.configuration], cells);
        }
    }
    table
}

fn format_overhead(overhead: &MeanEstimate) -> String {
    format!("{} ±{:>4}", format_percent(overhead.mean), format_percent(overhead.high - overhead.mean))
}

pub fn build_cpu_time_table(programs: &[ProgramReport]) -> Table {
    let header = "CPU|mutator|collector|compiler|GC cost|GC CPU|code|stack maps";
    let note = "Times are from the threads' own clocks.";
    let cost_note = "GC cost and GC CPU are lower bounds on what collection adds to wall time and to CPU time, with \
                     their 95% intervals.";
    build_entry_table("CPU time", header, note, programs, |entry| {
        let measurements = entry.get_measurements()?;
        let cost = measurements.collector_cost.as_ref();
        Some(vec![
            format_seconds(measurements.cpu_s.mean),
            format_cell(measurements.get_mean("mutator_cpu_s"), format_seconds),
            format_cell(measurements.get_mean("collector_cpu_s"), format_seconds),
            format_cell(measurements.get_mean("compile_s"), format_seconds),
            format_cell(cost, |cost| format_overhead(&cost.wall)),
            format_cell(cost, |cost| format_overhead(&cost.cpu)),
            format_cell(measurements.get_mean("code_bytes"), format_bytes),
            format_cell(measurements.get_mean("stack_map_bytes"), format_bytes),
        ])
    })
    .with_column_notes(&[("GC cost", cost_note)])
}

fn format_mean_count(count: f64) -> String {
    if count < MIN_ROUNDED_COUNT && count.fract() > 0.0 {
        format!("{count:.1}")
    } else {
        format!("{count:.0}")
    }
}

/// Returns the fraction of allocated bytes that were promoted, if there were young collections.
fn compute_promotion_rate(measurements: &Measurements) -> Option<f64> {
    // This is `None` if the runs averaged less than one young collection.
    measurements.get_mean_nursery_bytes()?;
    Some(measurements.get_mean("promoted_bytes")? / measurements.get_mean("allocated_bytes")?)
}

pub fn build_collection_table(programs: &[ProgramReport]) -> Table {
    let note = "The collections of each kind in one run.";
    let column_notes = [
        ("cycles", "A cycle traces the old generation concurrently."),
        ("nursery", "Nursery is the bytes allocated for each young collection."),
        (
            "promoted",
            "Promoted is the bytes that became old over those allocated; objects from a warm-up iteration can raise it.",
        ),
        ("pinned", "Pinned is the share of the surviving young bytes that ambiguous words kept from moving."),
    ];
    // The metric "cycles" counts concurrent marking cycles. "old_collections" and "full_collections" count the
    // scheduled and the forced stop-the-world collections of the whole heap. "paused_s" includes assists.
    let header = "young|cycles|in one pause|full|nursery|promoted|paused|pinned";
    build_entry_table("Collections", header, note, programs, |entry| {
        let measurements = entry.get_measurements()?;
        Some(vec![
            format_cell(measurements.get_mean("young_collections"), format_mean_count),
            format_cell(measurements.get_mean("cycles"), format_mean_count),
            format_cell(measurements.get_mean("old_collections"), format_mean_count),
            format_cell(measurements.get_mean("full_collections"), format_mean_count),
            format_cell(measurements.get_mean_nursery_bytes(), format_bytes),
            format_cell(compute_promotion_rate(measurements), format_percent),
            format_seconds(measurements.get_mean("paused_s")?),
            format_cell(measurements.get_mean("pinned_share"), format_percent),
        ])
    })
    .with_column_notes(&column_notes)
}

/// Builds the table of counted work. It has rows only for the configurations that have `--deterministic`.
pub fn build_work_table(report: &ComparisonReport) -> Table {
    let note =
        "The collector's work in one run. With one thread and a given heap, it is the same on any machine.";
    let is_deterministic = |label: &str| {
        let configuration = report.configurations.iter().find(|configuration| configuration.label == label);
        configuration
            .and_then(|info| info.settings.as_ref())
            .is_some_and(|settings| settings.contains_key("deterministic"))
    };
    build_entry_table(
        "Counted work",
        "wall|traced|copied|swept|cards|frames",
        note,
        &report.programs,
        |entry| {
            let measurements = entry.get_measurements().filter(|_| is_deterministic(&entry.configuration))?;
            let mut cells = vec![format_seconds(measurements.wall_s.mean)];
            for name in ["traced_bytes", "moved_bytes", "swept_bytes"] {
                cells.push(format_bytes(measurements.get_mean(name)?));
            }
            for name in ["cards", "frames"] {
                cells.push(format_mean_count(measurements.get_mean(name)?));
            }
            Some(cells)
        },
    )
}

fn format_counter(name: &str, value: f64) -> String {
    if name.starts_with(BYTE_COUNTER_PREFIX) { format_bytes(value) } else { format!("{value:.0}") }
}

/// Builds the table of collector-specific counters, such as the bytes that reference counting freed. It has no
/// rows unless some collector has counters.
pub fn build_reclamation_table(programs: &[ProgramReport]) -> Table {
    let note = "In use is the size of all objects after a collection, as a mean weighted by allocation. A program has \
                the same live data under each collector, so the one with less frees its garbage more promptly. The \
                other columns are collector-specific counters.";
    let counter_names = report::collect_counter_names(programs);
    let mut header = "in use".to_owned();
    for name in &counter_names {
        header += "|";
        header += &name.trim_start_matches(BYTE_COUNTER_PREFIX).replace('_', " ");
    }
    build_entry_table("Freeing", &header, note, programs, |entry| {
        if counter_names.is_empty() {
            return None;
        }
        let measurements = entry.get_measurements()?;
        let mut cells = vec![format_bytes(measurements.get_mean("mean_used_bytes")?)];
        for name in &counter_names {
            cells.push(format_cell(measurements.get_mean(name), |value| format_counter(name, value)));
        }
        Some(cells)
    })
}

fn push_breakdown_rows(table: &mut Table, program_name: &str, breakdowns: &[TimeBreakdown]) {
    for breakdown in breakdowns {
        let cells = [
            format_change_with_significance(&breakdown.total),
            format_change_with_significance(&breakdown.mutator),
            format_change_with_significance(&breakdown.collector),
            format_change_with_significance(&breakdown.root_finding),
            format_cell(breakdown.nursery_ratio, format_change),
        ];
        table.push_row(&[program_name, &breakdown.conservative_label], cells);
    }
}

pub fn build_breakdown_table(report: &ComparisonReport) -> Table {
    let note = "Change in wall time from precise to conservative, in steps that multiply. The first two are to \
                precise-nonmoving, which changes only the heap: outside its pauses (allocation, barriers and \
                locality), and in them. The third changes only the roots.";
    let nursery_note = "Nursery is the change in the nursery's size; --nursery holds it equal.";
    let header = "program|configuration|against precise|mutator|collector|roots|nursery";
    let mut table = Table::new("Moving and root finding", header, note);
    for program in &report.programs {
        push_breakdown_rows(&mut table, &program.mark_name(&program.display_name), &program.breakdowns);
    }
    if report.programs.len() > 1 {
        push_breakdown_rows(&mut table, ALL_PROGRAMS_LABEL, &report.ranking.breakdowns);
    }
    with_set_apart_note(
        table.with_column_notes(&[("nursery", nursery_note)]).with_parenthesis_note(NOISE_NOTE),
    )
}

fn format_change_row(ratios: &MetricRatios) -> Vec<String> {
    let mut cells = Vec::from(format_comparison_cells(Some(ratios)));
    cells.push(format_cell(ratios.mutator_cpu.as_ref(), format_change_with_significance));
    cells.push(format_change_with_significance(&ratios.memory));
    cells
}

pub fn build_change_table(report: &ComparisonReport) -> Table {
    let note = "Against the other results, in equal heaps. The runs of the two were not interleaved, so a change in \
                the machine's speed between them shows here too.";
    let header = "wall|95% interval|verdict|mutator|peak RSS";
    let mut table =
        build_entry_table("Change from earlier results", header, note, &report.programs, |entry| {
            entry.change.as_ref().map(format_change_row)
        });
    if let Some(changes) = &report.changes
        && report.programs.len() > 1
    {
        for (label, ratios) in &changes.overall {
            table.push_row(&[ALL_PROGRAMS_LABEL, label], format_change_row(ratios));
        }
    }
    table.with_parenthesis_note(NOISE_NOTE)
}
