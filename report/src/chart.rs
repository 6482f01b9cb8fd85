//! Renders charts as SVG: axis scales, tick labels and series.

use maud::{Markup, html};

/// The number of series colors that `page.css` defines.
const COLOR_COUNT: usize = 12;

// The size of a chart and the edges of its plot area, in SVG units. The margins hold the tick labels.
const CHART_WIDTH: f64 = 290.0;
const CHART_HEIGHT: f64 = 190.0;
const PLOT_LEFT: f64 = 50.0;
const PLOT_RIGHT: f64 = CHART_WIDTH - 22.0;
const PLOT_TOP: f64 = 10.0;
const PLOT_BOTTOM: f64 = CHART_HEIGHT - 24.0;

// The maximum number of intervals between ticks, before the ends of an axis are rounded outward.
const MAX_LINEAR_INTERVALS: f64 = 5.0;
const MAX_LOG_INTERVALS: f64 = 4.0;
/// A ratio axis whose values are all within these bounds has evenly spaced ticks, instead of powers of two.
const EVEN_RATIO_RANGE: (f64, f64) = (0.5, 2.5);
/// The minimum span from which the tick step of a ratio axis is computed, so that equal values have a nonzero step.
const MIN_RATIO_SPAN: f64 = 0.02;
/// The maximum tick step of a ratio axis, which keeps its first tick positive.
const MAX_RATIO_STEP: f64 = 0.5;
/// Absorbs the rounding error in the logarithm of an exact power.
const EXPONENT_TOLERANCE: f64 = 1e-9;
/// Prevents a division by zero on an axis that has a single tick.
const MIN_AXIS_SPAN: f64 = 1e-12;

/// Returns the CSS class that colors the series at `index`.
pub fn get_color_class(index: usize) -> String {
    format!("c{}", index % COLOR_COUNT)
}

/// The scale of an axis, and the placement of its ticks.
#[derive(Clone, Copy)]
pub enum AxisSpacing {
    /// Linear from zero, with a tick step of 1, 2 or 5 times a power of ten.
    Linear,
    /// Linear from zero, with a tick step that is a power of two.
    Bytes,
    /// Logarithmic, with ticks at powers of this base.
    Log(f64),
    /// Logarithmic, for ratios around 1.
    Ratio,
}

/// Formats a value for an axis label.
pub type LabelFormatter = fn(f64) -> String;

/// An axis of percentiles. Each value is the inverse of the fraction of samples beyond the percentile, such
/// as 100 for the 99th.
pub const PERCENTILE_AXIS: (AxisSpacing, LabelFormatter) =
    (AxisSpacing::Log(10.0), |inverse_tail_fraction| {
        format!("{:.4}%", 100.0 - 100.0 / inverse_tail_fraction)
    });

/// Maps values to pixels.
pub struct AxisScale {
    is_log: bool,
    value_range: (f64, f64),
    pixel_range: (f64, f64),
    /// The values that have a label, in ascending order.
    pub ticks: Vec<f64>,
}

/// Rounds `min_step` up to 1, 2 or 5 times a power of ten.
fn round_tick_step(min_step: f64) -> f64 {
    let decade = 10f64.powf(min_step.log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|multiplier| multiplier * decade);
    steps.find(|&step| step >= min_step).unwrap_or(10.0 * decade)
}

/// Returns the integers from the floor of `start` to the ceiling of `end`.
fn iter_covering_integers(start: f64, end: f64) -> impl Iterator<Item = f64> {
    (start.floor() as i32..=end.ceil() as i32).map(f64::from)
}

/// Returns the multiples of `step` that cover `min_value..=max_value`.
fn compute_even_ticks(min_value: f64, max_value: f64, step: f64) -> Vec<f64> {
    iter_covering_integers(min_value / step, max_value / step).map(|index| index * step).collect()
}

/// Returns powers of `base`, with evenly spaced exponents, that cover `min_value..=max_value`.
fn compute_power_ticks(min_value: f64, max_value: f64, base: f64) -> Vec<f64> {
    let first_exponent = (min_value.log(base) + EXPONENT_TOLERANCE).floor();
    let exponent_span = (max_value.log(base) - EXPONENT_TOLERANCE - first_exponent).ceil().max(1.0);
    let exponent_step = (exponent_span / MAX_LOG_INTERVALS).ceil();
    iter_covering_integers(0.0, exponent_span / exponent_step)
        .map(|index| base.powf(first_exponent + index * exponent_step))
        .collect()
}

fn compute_ticks(spacing: AxisSpacing, min_value: f64, max_value: f64) -> Vec<f64> {
    let min_linear_step = max_value / MAX_LINEAR_INTERVALS;
    match spacing {
        AxisSpacing::Linear => compute_even_ticks(0.0, max_value, round_tick_step(min_linear_step)),
        AxisSpacing::Bytes => compute_even_ticks(0.0, max_value, min_linear_step.log2().ceil().exp2()),
        AxisSpacing::Log(base) => compute_power_ticks(min_value, max_value, base),
        AxisSpacing::Ratio if min_value < EVEN_RATIO_RANGE.0 || max_value > EVEN_RATIO_RANGE.1 => {
            compute_power_ticks(min_value, max_value, 2.0)
        }
        AxisSpacing::Ratio => {
            let span = (max_value - min_value).max(MIN_RATIO_SPAN);
            let step = round_tick_step(span / MAX_LOG_INTERVALS).min(MAX_RATIO_STEP);
            compute_even_ticks(min_value, max_value, step)
        }
    }
}

impl AxisScale {
    /// Creates a scale that covers the positive `values`, and maps its two ends to `pixel_range`.
    pub fn new(spacing: AxisSpacing, values: impl Iterator<Item = f64>, pixel_range: (f64, f64)) -> Self {
        let positive_values: Vec<f64> = values.filter(|&value| value > 0.0).collect();
        let min_value = positive_values.iter().copied().reduce(f64::min).unwrap_or(1.0);
        let max_value = positive_values.iter().copied().reduce(f64::max).unwrap_or(1.0);
        let ticks = compute_ticks(spacing, min_value, max_value);
        Self {
            is_log: matches!(spacing, AxisSpacing::Log(_) | AxisSpacing::Ratio),
            value_range: (ticks[0], ticks[ticks.len() - 1]),
            pixel_range,
            ticks,
        }
    }

    /// Returns whether `value` is within the scale's range.
    pub fn contains(&self, value: f64) -> bool {
        let (min_value, max_value) = self.value_range;
        (min_value..=max_value).contains(&value)
    }

    /// Returns the position of `value`, rounded to a tenth of a pixel. A value outside the range is clamped.
    pub fn to_pixel(&self, value: f64) -> f64 {
        let (min_value, max_value) = self.value_range;
        let (start_pixel, end_pixel) = self.pixel_range;
        let transform = |value: f64| if self.is_log { value.ln() } else { value };
        let offset = transform(value.clamp(min_value, max_value)) - transform(min_value);
        let span = (transform(max_value) - transform(min_value)).max(MIN_AXIS_SPAN);
        let pixel = start_pixel + (end_pixel - start_pixel) * offset / span;
        (pixel * 10.0).round() / 10.0
    }
}

/// Formats `tick` with `format_label`. A tick is a round number, so trailing zeros are removed.
pub fn format_tick_label(format_label: LabelFormatter, tick: f64) -> String {
    let text = format_label(tick);
    let unit_start = text.find([' ', '%', '×']).unwrap_or(text.len());
    let (mut number, unit) = text.split_at(unit_start);
    if number.contains('.') {
        number = number.trim_end_matches('0').trim_end_matches('.');
    }
    format!("{number}{unit}")
}

/// The way in which the points of a series are drawn.
#[derive(Clone, Copy, PartialEq)]
pub enum SeriesStyle {
    /// A line through the points.
    Line,
    /// A vertical line from the x axis to each point, which ends in a dot.
    Stems,
    /// A line through the points, with a dot at each.
    Dots,
}

/// The points that are drawn in one color.
pub struct Series {
    /// The index of the series in the legend, which selects the color.
    pub color_index: usize,
    /// Pairs of x and y.
    pub points: Vec<(f64, f64)>,
}

/// The caption, axes and style of a chart.
pub struct Chart<'a> {
    /// The bold part of the caption.
    pub title: &'a str,
    /// The rest of the caption.
    pub subtitle: &'a str,
    /// The spacing and label format of the horizontal axis.
    pub x_axis: (AxisSpacing, LabelFormatter),
    /// The spacing and label format of the vertical axis.
    pub y_axis: (AxisSpacing, LabelFormatter),
    /// How each series is drawn.
    pub series_style: SeriesStyle,
}

impl Chart<'_> {
    /// Returns the SVG path data for the lines of `series`.
    fn format_path(&self, series: &Series, x_scale: &AxisScale, y_scale: &AxisScale) -> String {
        let mut path = String::new();
        for (index, &(x_value, y_value)) in series.points.iter().enumerate() {
            let x = x_scale.to_pixel(x_value);
            let y = y_scale.to_pixel(y_value);
            path += &match self.series_style {
                SeriesStyle::Stems => format!("M{x} {PLOT_BOTTOM}V{y}"),
                _ if index == 0 => format!("M{x} {y}"),
                _ => format!("L{x} {y}"),
            };
        }
        path
    }

    /// Renders `all_series` as a figure. The result is empty if there are no points.
    pub fn render(&self, all_series: &[Series]) -> Markup {
        let iter_points = || all_series.iter().flat_map(|series| &series.points);
        if iter_points().next().is_none() {
            return html! {};
        }
        let (x_spacing, format_x_label) = self.x_axis;
        let (y_spacing, format_y_label) = self.y_axis;
        let x_scale = AxisScale::new(x_spacing, iter_points().map(|&(x, _)| x), (PLOT_LEFT, PLOT_RIGHT));
        let y_scale = AxisScale::new(y_spacing, iter_points().map(|&(_, y)| y), (PLOT_BOTTOM, PLOT_TOP));
        html! {
            figure {
                figcaption { b { (self.title) } " " (self.subtitle) }
                svg viewBox={ "0 0 " (CHART_WIDTH) " " (CHART_HEIGHT) } role="img" aria-label=(self.title) {
                    @for &tick in &y_scale.ticks {
                        @let y = y_scale.to_pixel(tick);
                        path.grid d={ "M" (PLOT_LEFT) " " (y) "H" (PLOT_RIGHT) } {}
                        text.end x=(PLOT_LEFT - 6.0) y=(y + 3.5) { (format_tick_label(format_y_label, tick)) }
                    }
                    @for &tick in &x_scale.ticks {
                        @let x = x_scale.to_pixel(tick);
                        path.grid d={ "M" (x) " " (PLOT_BOTTOM) "v4" } {}
                        text x=(x) y=(PLOT_BOTTOM + 16.0) { (format_tick_label(format_x_label, tick)) }
                    }
                    @for series in all_series {
                        g class=(get_color_class(series.color_index)) {
                            path.line.stems[self.series_style == SeriesStyle::Stems]
                                d=(self.format_path(series, &x_scale, &y_scale)) {}
                            @if self.series_style != SeriesStyle::Line {
                                @for &(x, y) in &series.points {
                                    circle cx=(x_scale.to_pixel(x)) cy=(y_scale.to_pixel(y)) r="2.4" {}
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_cover_positive_values_and_every_value_maps_into_the_pixel_range() {
        for spacing in [AxisSpacing::Linear, AxisSpacing::Bytes, AxisSpacing::Log(10.0), AxisSpacing::Ratio] {
            for values in [&[][..], &[0.0], &[1.0], &[0.97, 1.2], &[1e-7, 3e9], &[0.5, 2.5]] {
                let scale = AxisScale::new(spacing, values.iter().copied(), (0.0, 100.0));
                assert!(scale.ticks.len() <= 10, "{:?}", scale.ticks);
                let (min_value, max_value) = scale.value_range;
                for &value in values {
                    assert!((0.0..=100.0).contains(&scale.to_pixel(value)), "{value}");
                    assert!(value == 0.0 || (min_value * 0.999..=max_value * 1.001).contains(&value));
                }
            }
        }
    }
}
