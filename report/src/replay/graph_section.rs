//! The section that steps through each run's object graph.

use super::graph_layout::GraphLayout;
use super::narration::Transition;
use super::{RecordedRun, render_data, render_stepper, to_embedded_json};
use crate::units::format_bytes;
use maud::{Markup, html};
use serde::Serialize;
use stillpoint::replay::{Action, ObjectInfo, Snapshot, Step, StepLimit, StepLog};

#[derive(Serialize)]
struct NarratedStep<'a> {
    text: String,
    #[serde(flatten)]
    step: &'a Step,
}

/// The data that `object_graph.mjs` reads.
#[derive(Serialize)]
struct GraphData<'a> {
    objects: &'a [ObjectInfo],
    layout: GraphLayout,
    steps: Vec<NarratedStep<'a>>,
}

fn narrate_steps<'a>(infos: &[ObjectInfo], steps: &'a [Step]) -> Vec<NarratedStep<'a>> {
    let mut before = Snapshot::default();
    let narrate_step = |step| {
        let after = before.apply_step(step);
        let text = Transition { infos, before: &before, step, after: &after }.to_sentence();
        before = after;
        NarratedStep { text, step }
    };
    steps.iter().map(narrate_step).collect()
}

/// Serializes as many of the first steps as fit in `max_bytes`, within a factor of 2. Returns their number too.
fn serialize_steps(log: &StepLog, max_bytes: usize) -> (String, usize) {
    let mut steps = &log.steps[..];
    loop {
        let object_count = steps.iter().flat_map(|step| step.objects.keys()).max().map_or(0, |id| id + 1);
        let objects = &log.objects[..object_count];
        let layout = GraphLayout::compute(objects, steps);
        let json = to_embedded_json(&GraphData { objects, layout, steps: narrate_steps(objects, steps) });
        if json.len() <= max_bytes {
            return (json, steps.len());
        }
        steps = &steps[..steps.len() / 2];
    }
}

/// Returns a clause that states why no more steps were recorded.
fn describe_limit(limit: StepLimit) -> String {
    match limit {
        StepLimit::Objects(count) => format!("the program creates more than {count} objects"),
        StepLimit::Fields(count) => format!("the objects have more than {count} reference fields"),
        StepLimit::StackBytes(bytes) => format!("the stack exceeds {}", format_bytes(bytes as f64)),
        StepLimit::Steps => "the run takes too many steps".to_owned(),
        StepLimit::Threads => "the program runs on more than one thread".to_owned(),
    }
}

/// Returns whether `log` is worth showing. The start of a large program is not, unless it reaches a collection.
fn has_useful_steps(log: &StepLog) -> bool {
    let is_collection = |step: &Step| matches!(step.action, Action::BeginCollection(..));
    !log.objects.is_empty() && (log.exceeded_limit.is_none() || log.steps.iter().any(is_collection))
}

fn render_run(run: &RecordedRun, max_bytes: usize) -> Markup {
    let log = &run.replay.step_log;
    let limit_clause = log.exceeded_limit.map(describe_limit);
    let (json, step_count) =
        if has_useful_steps(log) { serialize_steps(log, max_bytes) } else { Default::default() };
    if step_count == 0 {
        let cause = limit_clause.unwrap_or_else(|| "the program has no objects to draw".to_owned());
        return html! { p.note { (run.label) ": no steps are shown, because " (cause) "." } };
    }
    let truncation_cause =
        if step_count < log.steps.len() { Some("the page is full".to_owned()) } else { limit_clause };
    html! {
        article.steps {
            h3 { (run.label) }
            (render_stepper("step", step_count))
            p.sentence aria-live="polite" {}
            div.graph { svg {} }
            dl.rows {}
            @if let Some(cause) = truncation_cause { p.note { "The steps end early, because " (cause) "." } }
            (render_data(json))
        }
    }
}

pub(super) fn render_section(runs: &[RecordedRun], max_run_bytes: usize) -> Markup {
    html! {
        section #objects {
            h2 { "Objects" small { "one step at a time" } }
            div.runs {
                @for run in runs { (render_run(run, max_run_bytes)) }
            }
            @if runs.iter().any(|run| has_useful_steps(&run.replay.step_log)) {
                p.legend {
                    span { b.chip.white { "A" } " not reached" }
                    span { b.chip.gray { "A" } " reached" }
                    span { b.chip.black { "A" } " scanned" }
                    span { b.chip { "A" } " not in a trace" }
                    span { b.chip.forwarded { "A" } " holds a forwarding address" }
                    span { b.chip.garbage { "A" } " garbage" }
                }
                p.note {
                    "Dashed arrows are ambiguous roots, which are red if they are stale. Dotted arrows are fields that still \
                     point at a forwarding address."
                }
            }
        }
    }
}
