//! The charts of one program, with one series for each configuration.

use crate::compare::measurements::Measurements;
use crate::compare::report::ProgramReport;
use maud::{Markup, html};
use stillpoint_report::chart::{AxisSpacing, Chart, LabelFormatter, PERCENTILE_AXIS, Series, SeriesStyle};
use stillpoint_report::units::{format_bytes, format_percent, format_seconds};

const TIME_AXIS: (AxisSpacing, LabelFormatter) = (AxisSpacing::Linear, format_seconds);
const LOG_TIME_AXIS: (AxisSpacing, LabelFormatter) = (AxisSpacing::Log(10.0), format_seconds);

/// Renders `chart` with one series for each configuration for which `get_points` returns points.
fn render_entry_series(
    program: &ProgramReport,
    chart: Chart,
    get_points: impl Fn(&Measurements) -> Option<Vec<(f64, f64)>>,
) -> Markup {
    let mut series = Vec::new();
    for (color_index, entry) in program.entries.iter().enumerate() {
        if let Some(points) = entry.get_measurements().and_then(&get_points) {
            series.push(Series { color_index, points });
        }
    }
    chart.render(&series)
}

fn render_pause_timeline(program: &ProgramReport) -> Markup {
    let chart = Chart {
        title: "Pauses",
        subtitle: "over the median run",
        x_axis: TIME_AXIS,
        y_axis: TIME_AXIS,
        series_style: SeriesStyle::Stems,
    };
    render_entry_series(program, chart, |measurements| {
        let pauses = &measurements.get_nonempty_pauses()?.timeline.pauses;
        Some(
            pauses
                .iter()
                .map(|pause| (pause.start_ns as f64 / 1e9, pause.duration_ns as f64 / 1e9))
                .collect(),
        )
    })
}

/// Plots the heap occupancy: the bytes in use before and after each collection.
fn render_occupancy_timeline(program: &ProgramReport) -> Markup {
    let chart = Chart {
        title: "Heap in use",
        subtitle: "over the median run",
        x_axis: TIME_AXIS,
        y_axis: (AxisSpacing::Bytes, format_bytes),
        series_style: SeriesStyle::Line,
    };
    render_entry_series(program, chart, |measurements| {
        let mut points = Vec::new();
        for occupancy in &measurements.get_nonempty_pauses()?.timeline.occupancy {
            let start_s = occupancy.start_ns as f64 / 1e9;
            points.push((start_s, occupancy.before_bytes as f64));
            points.push((start_s, occupancy.after_bytes as f64));
        }
        Some(points)
    })
}

fn render_pause_distribution(program: &ProgramReport) -> Markup {
    let chart = Chart {
        title: "Pause length",
        subtitle: "by percentile, over all runs",
        x_axis: PERCENTILE_AXIS,
        y_axis: TIME_AXIS,
        series_style: SeriesStyle::Line,
    };
    render_entry_series(program, chart, |measurements| {
        Some(measurements.get_nonempty_pauses()?.all_us.to_chart_points())
    })
}

fn render_mmu_curve(program: &ProgramReport) -> Markup {
    let chart = Chart {
        title: "Minimum mutator utilization",
        subtitle: "by window",
        x_axis: LOG_TIME_AXIS,
        y_axis: (AxisSpacing::Linear, format_percent),
        series_style: SeriesStyle::Line,
    };
    render_entry_series(program, chart, |measurements| {
        Some(measurements.get_nonempty_pauses()?.mmu_curve.clone())
    })
}

fn render_request_distributions(program: &ProgramReport) -> Markup {
    let create_chart = |title| Chart {
        title,
        subtitle: "of requests, by percentile",
        x_axis: PERCENTILE_AXIS,
        y_axis: LOG_TIME_AXIS,
        series_style: SeriesStyle::Line,
    };
    // Simple latency is from a request's start to its end. Metered latency adds the wait in an emulated queue.
    let simple_chart = render_entry_series(program, create_chart("Simple latency"), |measurements| {
        Some(measurements.request_us.as_ref()?.simple.to_chart_points())
    });
    let metered_chart = render_entry_series(program, create_chart("Metered latency"), |measurements| {
        Some(measurements.request_us.as_ref()?.metered.to_chart_points())
    });
    html! { (simple_chart) (metered_chart) }
}

/// Renders the charts of a program in one heap.
pub fn render_single_heap_charts(program: &ProgramReport) -> Markup {
    html! {
        (render_pause_timeline(program))
        (render_occupancy_timeline(program))
        (render_pause_distribution(program))
        (render_mmu_curve(program))
        (render_request_distributions(program))
    }
}

/// Plots the time that `get_seconds` selects against the heap limit.
fn render_heap_sweep_chart(
    heap_reports: &[&ProgramReport],
    title: &str,
    get_seconds: fn(&Measurements) -> Option<f64>,
) -> Markup {
    let build_series = |configuration_index| {
        let points = heap_reports.iter().filter_map(|program| {
            let heap_bytes = program.get_heap_bytes()?;
            let seconds = get_seconds(program.get_measurements(configuration_index)?)?;
            Some((heap_bytes as f64, seconds))
        });
        Series { color_index: configuration_index, points: points.collect() }
    };
    let configuration_count = heap_reports.first().map_or(0, |program| program.entries.len());
    let series: Vec<_> = (0..configuration_count).map(build_series).collect();
    let chart = Chart {
        title,
        subtitle: "by heap limit",
        x_axis: (AxisSpacing::Log(2.0), format_bytes),
        y_axis: TIME_AXIS,
        series_style: SeriesStyle::Dots,
    };
    chart.render(&series)
}

/// Renders the charts of a program as a function of the heap limit. `heap_reports` has one element per limit.
pub fn render_heap_sweep_charts(heap_reports: &[&ProgramReport]) -> Markup {
    let render_chart = |title, get_seconds| render_heap_sweep_chart(heap_reports, title, get_seconds);
    html! {
        (render_chart("Wall time", |measurements| Some(measurements.wall_s.mean)))
        (render_chart("Mutator time", |measurements| measurements.get_mean("mutator_cpu_s")))
        (render_chart("Collector time", |measurements| measurements.get_mean("collector_cpu_s")))
        (render_chart("Longest pause", |measurements| Some(measurements.pauses.as_ref()?.all_us.max / 1e6)))
    }
}
