//! Renders a profile as one HTML page.

use super::ProfileReport;
use super::flame_graph::{StackSample, render_flame_graph};
use crate::chart::{AxisSpacing, Chart, Series, SeriesStyle};
use crate::page::{Legend, render_page};
use crate::units::{format_bytes, format_seconds};
use maud::{Markup, html};
use stillpoint::profile::Stack;

const ALLOCATION_COLOR_INDEX: usize = 0;
const TIME_COLOR_INDEX: usize = 1;

impl<'a> ProfileReport<'a> {
    /// Returns the function names of `stack`, outermost first.
    fn list_function_names(&self, stack: &'a Stack) -> Vec<&'a str> {
        self.resolve_frames(&stack.frames).rev().map(|frame| frame.function.as_str()).collect()
    }

    fn render_time_flame_graph(&self) -> Markup {
        let to_sample = |stack: &'a Stack| StackSample {
            names: self.list_function_names(stack),
            weight: stack.time.as_secs_f64(),
        };
        let samples = self.profile.stacks.iter().map(to_sample).collect();
        render_flame_graph("CPU time", TIME_COLOR_INDEX, format_seconds, samples)
    }

    /// Each stack in this graph ends with the type that it allocates.
    fn render_allocation_flame_graph(&self) -> Markup {
        let to_sample = |stack: &'a Stack| {
            let mut names = self.list_function_names(stack);
            names.extend(stack.allocated_type_name.as_deref());
            StackSample { names, weight: stack.allocated.bytes }
        };
        let samples = self.profile.stacks.iter().map(to_sample).collect();
        render_flame_graph("Allocation", ALLOCATION_COLOR_INDEX, format_bytes, samples)
    }

    fn render_live_data_chart(&self) -> Markup {
        let heap_walks = self.profile.live_bytes.iter();
        let points = heap_walks.map(|&(time, live_bytes)| (time.as_secs_f64(), live_bytes as f64)).collect();
        let chart = Chart {
            title: "Live data",
            subtitle: "at each walk of the heap, by the time since the start",
            x_axis: (AxisSpacing::Linear, format_seconds),
            y_axis: (AxisSpacing::Bytes, format_bytes),
            series_style: SeriesStyle::Dots,
        };
        chart.render(&[Series { color_index: ALLOCATION_COLOR_INDEX, points }])
    }

    /// Renders a page with flame graphs, a chart of live data over time, and the tables. `max_rows` limits the tables
    /// as in [`Self::to_text`].
    pub fn to_html(&self, program_name: &str, max_rows: usize) -> String {
        // The legend only renders the tables. It is empty because no cell needs a color swatch.
        let legend = Legend(Vec::new());
        let [heap_table, live_site_table, function_table, all_site_table] = self.build_tables(max_rows);
        let heading = html! {
            h1 { "Where " (program_name) " spends time and memory" }
            ul {
                @for note in self.collect_notes() {
                    li { (note) }
                }
            }
        };
        let body = html! {
            div.long-names {
                (self.render_time_flame_graph())
                (legend.render_table_sections([function_table]))
                @if !self.profile.live_bytes.is_empty() {
                    section { (self.render_live_data_chart()) }
                }
                (legend.render_table_sections([heap_table, live_site_table]))
                (self.render_allocation_flame_graph())
                (legend.render_table_sections([all_site_table]))
            }
        };
        render_page("stillpoint profile", heading, body)
    }
}
