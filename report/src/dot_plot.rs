//! Dot plots: a row for each name, with a dot and its interval for each series.

use crate::chart::{AxisScale, AxisSpacing, LabelFormatter, format_tick_label, get_color_class};
use maud::{Markup, html};

// The layout, in SVG units. The row names are to the left of the axis, and the tick labels are below the rows.
const PLOT_WIDTH: f64 = 540.0;
const AXIS_PIXEL_RANGE: (f64, f64) = (175.0, 510.0);
const TICK_LABEL_HEIGHT: f64 = 22.0;
const ROW_PADDING: f64 = 12.0;
/// The height of a *lane*: the horizontal strip of a row in which one dot is drawn.
const LANE_HEIGHT: f64 = 7.0;
/// A row has at least the height of this many lanes, so that its name fits.
const MIN_LANE_COUNT: usize = 2;
/// The number of characters of a row's name that fit beside the axis.
const MAX_NAME_CHARS: usize = 20;
/// The axis covers each interval only up to this factor from its dot, so that one wide interval does not compress
/// the others. An interval that extends beyond the axis is dashed. An [`AxisSpacing::Log`] axis has no such limit.
const MAX_INTERVAL_FACTOR: f64 = 1.3;

/// The value of one series in a row.
pub struct Dot {
    /// The index of the series, which selects the color.
    pub color_index: usize,
    /// The position of the dot.
    pub value: f64,
    /// The lower and upper ends of the interval.
    pub interval: (f64, f64),
    /// Whether only the dot's outline is drawn.
    pub is_hollow: bool,
    /// The tooltip.
    pub tooltip: String,
}

/// A labeled row of dots.
pub struct DotPlotRow {
    /// The row's label.
    pub name: String,
    /// Whether the row summarizes the other rows.
    pub is_total: bool,
    /// At most one dot for each series.
    pub dots: Vec<Dot>,
}

/// Keeps the last [`MAX_NAME_CHARS`] characters of `name`, since the end of a long path is its most specific part.
fn truncate_name(name: &str) -> String {
    match name.char_indices().rev().nth(MAX_NAME_CHARS - 1) {
        Some((start, _)) if start > 0 => format!("…{}", &name[start..]),
        _ => name.to_owned(),
    }
}

/// Creates a scale that covers the dots of `rows`, their intervals up to `MAX_INTERVAL_FACTOR`, and
/// `baseline`, the value at which a vertical reference line is drawn.
fn create_scale(spacing: AxisSpacing, rows: &[DotPlotRow], baseline: Option<f64>) -> AxisScale {
    let max_factor = if matches!(spacing, AxisSpacing::Log(_)) { f64::MAX } else { MAX_INTERVAL_FACTOR };
    let clip_interval = |dot: &Dot| {
        let (lower, upper) = dot.interval;
        [lower.max(dot.value / max_factor), upper.min(dot.value * max_factor)]
    };
    let interval_ends = rows.iter().flat_map(|row| &row.dots).flat_map(clip_interval);
    AxisScale::new(spacing, interval_ends.chain(baseline), AXIS_PIXEL_RANGE)
}

/// Renders `dot` and its interval at the vertical position `y`.
fn render_dot(dot: &Dot, scale: &AxisScale, y: f64) -> Markup {
    let (lower, upper) = dot.interval;
    let is_clipped = !scale.contains(lower) || !scale.contains(upper);
    html! {
        g class=(get_color_class(dot.color_index)) {
            title { (dot.tooltip) }
            path.line.cut[is_clipped] d={ "M" (scale.to_pixel(lower)) " " (y) "H" (scale.to_pixel(upper)) } {}
            circle.hollow[dot.is_hollow] cx=(scale.to_pixel(dot.value)) cy=(y) r="3.2" {}
        }
    }
}

/// Renders `rows` on one horizontal axis. The result is empty if no row has a dot.
pub fn render_dot_plot(
    title: &str,
    subtitle: &str,
    (spacing, format_label): (AxisSpacing, LabelFormatter),
    rows: &[DotPlotRow],
) -> Markup {
    let lane_count = rows.iter().map(|row| row.dots.len()).max().unwrap_or(0);
    if lane_count == 0 {
        return html! {};
    }
    let row_height = ROW_PADDING + LANE_HEIGHT * lane_count.max(MIN_LANE_COUNT) as f64;
    let bottom = row_height * rows.len() as f64;
    let baseline = matches!(spacing, AxisSpacing::Ratio).then_some(1.0);
    let scale = create_scale(spacing, rows, baseline);
    html! {
        figure {
            figcaption { b { (title) } " " (subtitle) }
            svg.dots viewBox={ "0 0 " (PLOT_WIDTH) " " (bottom + TICK_LABEL_HEIGHT) } role="img" aria-label=(title) {
                @for row_index in (0..rows.len()).step_by(2) {
                    rect.band y=(row_height * row_index as f64) width=(PLOT_WIDTH) height=(row_height) rx="4" {}
                }
                @for &tick in &scale.ticks {
                    @let x = scale.to_pixel(tick);
                    path.grid d={ "M" (x) " 0V" (bottom) } {}
                    text x=(x) y=(bottom + 15.0) { (format_tick_label(format_label, tick)) }
                }
                @if let Some(baseline) = baseline {
                    path.origin d={ "M" (scale.to_pixel(baseline)) " 0V" (bottom) } {}
                }
                @for (row_index, DotPlotRow { name, is_total, dots }) in rows.iter().enumerate() {
                    @let center_y = row_height * (row_index as f64 + 0.5);
                    text.name.total[*is_total] x="8" y=(center_y + 4.0) { (truncate_name(name)) }
                    @for (lane_index, dot) in dots.iter().enumerate() {
                        @let lanes_from_center = lane_index as f64 - (dots.len() - 1) as f64 / 2.0;
                        (render_dot(dot, &scale, center_y + LANE_HEIGHT * lanes_from_center))
                    }
                }
            }
        }
    }
}

/// Renders the dot of each of `rows` as one line of text, on a common logarithmic axis whose value 1 is marked.
pub fn render_text_dots(rows: &[&Dot]) -> Vec<String> {
    /// The width of the axis, in characters.
    const COLUMN_COUNT: usize = 31;
    let bounds = rows.iter().flat_map(|dot| [dot.interval.0.ln(), dot.interval.1.ln()]);
    let low = bounds.clone().fold(0.0, f64::min);
    let high = bounds.fold(f64::MIN_POSITIVE, f64::max);
    let to_column =
        |value: f64| ((value.ln() - low) / (high - low) * (COLUMN_COUNT - 1) as f64).round() as usize;
    let render_row = |dot: &&Dot| {
        let mut characters = [' '; COLUMN_COUNT];
        characters[to_column(dot.interval.0)..=to_column(dot.interval.1)].fill('─');
        characters[to_column(1.0)] = '│';
        characters[to_column(dot.value)] = if dot.is_hollow { '○' } else { '●' };
        String::from_iter(characters)
    };
    rows.iter().map(render_row).collect()
}
