//! Renders a [`SafepointReport`] as a single HTML page.

use super::report::{ConfigurationResult, SafepointReport};
use super::tables::CONTROL_LABEL;
use maud::{Markup, html};
use stillpoint_report::chart::{AxisSpacing, Chart, LabelFormatter, PERCENTILE_AXIS, Series, SeriesStyle};
use stillpoint_report::page::{Legend, render_page};
use stillpoint_report::units::{format_count, format_percent, format_seconds};

const LOG_TIME_AXIS: (AxisSpacing, LabelFormatter) = (AxisSpacing::Log(10.0), format_seconds);

/// Plots time to safepoint for `group`, which has all poll configurations at one thread count, and for
/// their control: native threads that only poll a flag, which show the host's jitter.
fn render_distribution_chart(group: &[ConfigurationResult]) -> Markup {
    let distributions = group.iter().map(|configuration| &configuration.safepoints.time_to_safepoint_us);
    let series: Vec<_> = distributions
        .chain([&group[0].control_us])
        .enumerate()
        .map(|(color_index, distribution)| Series { color_index, points: distribution.to_chart_points() })
        .collect();
    let subtitle = format!("by percentile, with {}", format_count(group[0].control_thread_count, "thread"));
    let chart = Chart {
        title: "Time to safepoint",
        subtitle: &subtitle,
        x_axis: PERCENTILE_AXIS,
        y_axis: LOG_TIME_AXIS,
        series_style: SeriesStyle::Line,
    };
    chart.render(&series)
}

impl SafepointReport {
    /// Plots one program's throughput against its time to safepoint, for each poll configuration in `group`.
    fn render_trade_off_chart(&self, group: &[ConfigurationResult], program_index: usize) -> Markup {
        let name = &group[0].programs[program_index].name;
        let mut series = Vec::new();
        for (color_index, configuration) in group.iter().enumerate() {
            let Some(overhead) = self.find_overhead(name, configuration.poll) else { continue };
            let relative_throughput = 1.0 / (1.0 + overhead.percent / 100.0);
            let p99_s = configuration.programs[program_index].probes.time_to_safepoint_us.p99 / 1e6;
            series.push(Series { color_index, points: vec![(p99_s, relative_throughput)] });
        }
        let subtitle =
            format!("of {name} against code without polls, by the 99th percentile of its time to safepoint");
        let chart = Chart {
            title: "Throughput",
            subtitle: &subtitle,
            x_axis: LOG_TIME_AXIS,
            y_axis: (AxisSpacing::Ratio, format_percent),
            series_style: SeriesStyle::Dots,
        };
        chart.render(&series)
    }

    /// Renders the distributions with their controls, the cost of polls, and the tables.
    pub fn to_html(&self) -> String {
        // All groups have the same poll configurations and programs.
        let first_group = self.group_by_thread_count().next().unwrap_or_default();
        let program_count = first_group.first().map_or(0, |configuration| configuration.programs.len());
        let poll_labels = first_group.iter().map(|configuration| configuration.poll.to_string());
        let legend = Legend(poll_labels.chain([CONTROL_LABEL.to_owned()]).collect());

        let header = html! {
            h1 { (self.describe_slowest_case().unwrap_or_default()) }
            ul { @for note in self.collect_notes() { li { (note) } } }
        };
        let body = html! {
            section {
                (legend.render())
                div.overview {
                    @for group in self.group_by_thread_count() { (render_distribution_chart(group)) }
                }
                div.charts {
                    @for program_index in 0..program_count {
                        (self.render_trade_off_chart(first_group, program_index))
                    }
                }
            }
            (legend.render_table_sections(self.build_tables()))
        };
        render_page("stillpoint safepoints", header, body)
    }
}
