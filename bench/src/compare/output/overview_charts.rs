//! The charts that show all programs together.
//!
//! A heap point is a heap limit, expressed as a multiple of each program's minimum heap.

use super::entry_table::ALL_PROGRAMS_LABEL;
use crate::compare::report::{
    ComparisonReport, ConfigurationEntry, MetricRatios, PairwiseComparison, ProgramReport, ResultChanges,
    WorkloadCharacteristics,
};
use crate::statistics::RatioEstimate;
use crate::statistics::format::format_interval;
use maud::{Markup, html};
use stillpoint_report::chart::{AxisSpacing, Chart, Series, SeriesStyle};
use stillpoint_report::dot_plot::{Dot, DotPlotRow, render_dot_plot};
use stillpoint_report::units::{format_change, format_factor, format_percent, format_seconds};

/// Renders the time-space trade-off of each configuration.
fn render_time_by_heap(report: &ComparisonReport) -> Markup {
    let build_series = |configuration_index: usize| {
        let points = report.ranking.heap_points.iter().filter_map(|point| {
            let normalized_time = point.normalized_times.get(configuration_index).copied().flatten()?;
            Some((point.multiple, normalized_time))
        });
        Series { color_index: configuration_index, points: points.collect() }
    };
    let series: Vec<_> = (0..report.configurations.len()).map(build_series).collect();
    let chart = Chart {
        title: "Time by heap size",
        subtitle: "relative to each program's best time, by multiple of the minimum heap; geometric mean",
        x_axis: (AxisSpacing::Log(2.0), format_factor),
        y_axis: (AxisSpacing::Ratio, format_factor),
        series_style: SeriesStyle::Dots,
    };
    chart.render(&series)
}

/// Creates a dot at the collector's CPU time divided by the sum of the mutator's and the collector's.
fn create_collector_share_dot(color_index: usize, entry: &ConfigurationEntry) -> Option<Dot> {
    let measurements = entry.get_measurements()?;
    let mutator_s = measurements.get_mean("mutator_cpu_s")?;
    let collector_s = measurements.engine_metrics.get("collector_cpu_s")?;
    let compute_share = |time_s: f64| time_s / (time_s + mutator_s);
    Some(Dot {
        color_index,
        value: compute_share(collector_s.mean),
        interval: (compute_share(collector_s.low), compute_share(collector_s.high)),
        is_hollow: false,
        tooltip: format!("{}: {}", entry.configuration, format_seconds(collector_s.mean)),
    })
}

/// Creates a dot at the longest pause, with an interval that starts at the median pause.
fn create_pause_dot(color_index: usize, entry: &ConfigurationEntry) -> Option<Dot> {
    let pauses_us = &entry.get_measurements()?.get_nonempty_pauses()?.all_us;
    let median_s = pauses_us.p50 / 1e6;
    let max_s = pauses_us.max / 1e6;
    let tooltip =
        format!("{}: {} to {}", entry.configuration, format_seconds(median_s), format_seconds(max_s));
    Some(Dot { color_index, value: max_s, interval: (median_s, max_s), is_hollow: false, tooltip })
}

/// Selects the heap in which the overview shows a program: the unlimited heap, in which peers also run, if it
/// was measured, and otherwise the median of the heap limits.
fn select_representative_heap<'a>(
    report: &'a ComparisonReport,
    characteristics: &'a WorkloadCharacteristics,
) -> Option<&'a ProgramReport> {
    let heap_reports: Vec<_> = report.iter_program_reports(characteristics).collect();
    let unlimited = heap_reports.iter().find(|program| program.heap.is_none());
    let middle = heap_reports.get(heap_reports.len().saturating_sub(1) / 2);
    unlimited.or(middle).copied()
}

/// The data that the dot plots share.
struct Overview<'a> {
    report: &'a ComparisonReport,
    /// Each program in its representative heap.
    programs: Vec<&'a ProgramReport>,
    /// The comparisons with the baseline configuration over all programs, in that heap.
    overall: &'a [PairwiseComparison],
    /// A subtitle suffix that names the heap. It is empty if the heap is unlimited, or is the only limited one.
    heap_suffix: String,
}

impl<'a> Overview<'a> {
    fn new(report: &'a ComparisonReport) -> Self {
        let programs: Vec<_> = report
            .characteristics
            .iter()
            .filter_map(|characteristics| select_representative_heap(report, characteristics))
            .collect();
        let multiple = programs.iter().find_map(|program| Some(program.heap?.multiple));
        let heap_point = report.ranking.heap_points.iter().find(|point| Some(point.multiple) == multiple);
        Self {
            report,
            programs,
            overall: heap_point.map_or(&report.ranking.overall, |point| &point.overall),
            heap_suffix: heap_point
                .map_or_default(|point| format!(" at {}× the minimum heap", point.multiple)),
        }
    }

    /// Builds one row for each program. `create_dot` receives each entry and its configuration index.
    fn build_rows(&self, create_dot: impl Fn(usize, &ConfigurationEntry) -> Option<Dot>) -> Vec<DotPlotRow> {
        let mut rows = Vec::new();
        for &program in &self.programs {
            let entries = program.entries.iter().enumerate();
            let dots = entries.filter_map(|(index, entry)| create_dot(index, entry)).collect();
            rows.push(DotPlotRow { name: program.mark_name(&program.program), is_total: false, dots });
        }
        rows
    }

    /// Creates the dot of the configuration `label`. It is hollow if `ratio` is within noise.
    fn create_ratio_dot(&self, label: &str, ratio: RatioEstimate) -> Option<Dot> {
        Some(Dot {
            color_index: self
                .report
                .configurations
                .iter()
                .position(|configuration| configuration.label == label)?,
            value: ratio.ratio,
            interval: (ratio.low, ratio.high),
            is_hollow: ratio.within_noise,
            tooltip: format!("{label}: {} ({})", format_change(ratio.ratio), format_interval(&ratio)),
        })
    }

    /// Plots `get_ratio` of each program and configuration. If there are several programs, a last row shows
    /// `overall_dots`.
    fn render_ratio_plot(
        &self,
        title: &str,
        subtitle: &str,
        get_ratio: impl Fn(&ConfigurationEntry) -> Option<RatioEstimate>,
        overall_dots: Vec<Dot>,
    ) -> Markup {
        let mut rows =
            self.build_rows(|_, entry| self.create_ratio_dot(&entry.configuration, get_ratio(entry)?));
        if self.programs.len() > 1 {
            let averaged_count = self.programs.iter().filter(|program| !program.is_set_apart).count();
            rows.insert(
                averaged_count,
                DotPlotRow { name: ALL_PROGRAMS_LABEL.to_owned(), is_total: true, dots: overall_dots },
            );
        }
        render_dot_plot(title, subtitle, (AxisSpacing::Ratio, format_change), &rows)
    }

    fn render_change_plot(&self, changes: &ResultChanges) -> Markup {
        let subtitle =
            format!("wall time against the results in {}{}", changes.earlier_name, self.heap_suffix);
        let overall_dots = changes
            .overall
            .iter()
            .filter_map(|(label, ratios)| self.create_ratio_dot(label, ratios.time))
            .collect();
        self.render_ratio_plot(
            "Change from earlier results",
            &subtitle,
            |entry| Some(entry.change?.time),
            overall_dots,
        )
    }

    /// Plots the ratio to the baseline that `select_ratio` selects.
    fn render_baseline_plot(
        &self,
        title: &str,
        select_ratio: fn(MetricRatios) -> Option<RatioEstimate>,
    ) -> Markup {
        let baseline = &self.report.ranking.baseline;
        let subtitle =
            format!("against {baseline}{}; 95% intervals, hollow if within noise", self.heap_suffix);
        let overall_dots = self
            .overall
            .iter()
            .filter_map(|comparison| {
                self.create_ratio_dot(&comparison.configuration, select_ratio(comparison.ratios)?)
            })
            .collect();
        self.render_ratio_plot(title, &subtitle, |entry| select_ratio(entry.versus_baseline?), overall_dots)
    }

    fn render_collector_share_plot(&self) -> Markup {
        let subtitle = format!("as a share of mutator plus collector CPU time{}", self.heap_suffix);
        let rows = self.build_rows(create_collector_share_dot);
        render_dot_plot("Collector time", &subtitle, (AxisSpacing::Linear, format_percent), &rows)
    }

    fn render_pause_plot(&self) -> Markup {
        let subtitle = format!("from the median to the longest{}", self.heap_suffix);
        let rows = self.build_rows(create_pause_dot);
        render_dot_plot("Pauses", &subtitle, (AxisSpacing::Log(10.0), format_seconds), &rows)
    }
}

pub fn render_charts(report: &ComparisonReport) -> Markup {
    let overview = Overview::new(report);
    html! {
        @if let Some(changes) = &report.changes { (overview.render_change_plot(changes)) }
        (render_time_by_heap(report))
        (overview.render_baseline_plot("Wall time", |ratios| Some(ratios.time)))
        (overview.render_baseline_plot("Peak resident memory", |ratios| Some(ratios.memory)))
        (overview.render_baseline_plot("Mutator time", |ratios| ratios.mutator_cpu))
        (overview.render_collector_share_plot())
        (overview.render_pause_plot())
    }
}
