//! Renders replays as one page: the object graph step by step, and a map of the heap at each collection.
//!
//! Rust computes the layout and every sentence. The scripts in `replay/` only draw the state that a slider selects.

mod graph_layout;
mod graph_section;
mod map_section;
mod narration;
mod object_names;

use crate::page::render_page_with_scripts;
use crate::units::{format_bytes, format_count};
use maud::{Markup, PreEscaped, html};
use serde::Serialize;
use stillpoint::replay::Replay;

/// The data of all runs takes at most this much of a page, in each of its two sections.
const MAX_SECTION_BYTES: usize = 8 << 20;

const SCRIPTS: [&str; 3] = [
    include_str!("replay/stepper.mjs"),
    include_str!("replay/object_graph.mjs"),
    include_str!("replay/heap_map.mjs"),
];

/// One run of the program. Its strings must be safe to print.
pub struct RecordedRun {
    /// The name of its configuration.
    pub label: String,
    /// What its collector did.
    pub replay: Replay,
    /// Why the run ended early, if it did.
    pub failure: Option<String>,
}

/// The runs of one program.
pub struct ReplayReport {
    /// The name of the program, which must be safe to print.
    pub program_name: String,
    /// The program's text, if the page is to show it.
    pub source: Option<&'static str>,
    /// The runs, which are shown side by side.
    pub runs: Vec<RecordedRun>,
}

/// Serializes `data` so that no string in it can end the script element that contains it.
fn to_embedded_json(data: &impl Serialize) -> String {
    serde_json::to_string(data).expect("a replay has only string and integer keys").replace('<', "\\u003c")
}

fn render_data(json: String) -> Markup {
    html! { script type="application/json" { (PreEscaped(json)) } }
}

/// Renders a slider over `position_count` positions, with buttons that move it by one.
fn render_stepper(label: &str, position_count: usize) -> Markup {
    html! {
        div.stepper {
            button data-delta="-1" aria-label={ "Previous " (label) } { "◀" }
            button data-delta="1" aria-label={ "Next " (label) } { "▶" }
            input type="range" min="1" max=(position_count) value="1" autocomplete="off" aria-label=(label);
            output {}
        }
    }
}

impl RecordedRun {
    fn summarize(&self) -> String {
        let collections = format_count(self.replay.collection_count, "collection");
        format!(
            "{}: {collections}, {} allocated.",
            self.label,
            format_bytes(self.replay.allocated_bytes as f64)
        )
    }
}

impl ReplayReport {
    /// Returns one line for each run.
    pub fn to_summary(&self) -> String {
        self.runs.iter().map(|run| run.summarize() + "\n").collect()
    }

    /// Renders the page, which stays under 20 MB.
    pub fn to_html(&self) -> String {
        let max_run_bytes = MAX_SECTION_BYTES / self.runs.len().max(1);
        let heading = html! {
            h1 { "What the collector did to the heap of " (self.program_name) }
            ul {
                @for run in &self.runs {
                    li {
                        (run.summarize())
                        @if let Some(failure) = &run.failure { " " span.failure { "Ended early: " (failure) "." } }
                    }
                }
            }
        };
        let graph_section = graph_section::render_section(&self.runs, max_run_bytes);
        let map_section = map_section::render_section(&self.runs, max_run_bytes);
        let has_complete_steps = self.runs.iter().all(|run| run.replay.step_log.exceeded_limit.is_none());
        let body = html! {
            style { (PreEscaped(include_str!("replay/replay.css"))) }
            @if has_complete_steps { (graph_section) (map_section) } @else { (map_section) (graph_section) }
            @if let Some(source) = self.source {
                section { h2 { "The program" } pre.scroll { (source) } }
            }
        };
        render_page_with_scripts("stillpoint visualize", heading, body, &SCRIPTS)
    }
}
