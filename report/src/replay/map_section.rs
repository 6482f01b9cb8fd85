//! The section with the heap maps of all runs, on one allocation clock.
//!
//! A *frame* is one map of one run. A *moment* is a position of the slider, and selects a frame of each run.

use super::narration::format_reason;
use super::{RecordedRun, render_data, render_stepper, to_embedded_json};
use crate::chart::get_color_class;
use crate::units::{format_bytes, format_count};
use maud::{Markup, html};
use serde::Serialize;
use std::collections::BTreeSet;
use stillpoint::replay::{HeapMap, MappedCollection, Replay, SpaceMap};

/// The CSS class and the meaning of each color and symbol.
const LEGEND: [(&str, &str); 10] = [
    ("young", "young"),
    ("old", "old"),
    ("marked", "old and marked"),
    ("hole", "holes"),
    ("free", "free"),
    ("tlab", "current TLAB"),
    ("dirty", "dirty card"),
    ("pinned", "pinned"),
    ("candidate", "to be evacuated"),
    ("evacuated", "evacuated"),
];

/// The data that `heap_map.mjs` reads for each frame.
#[derive(Serialize)]
struct Frame<'a> {
    allocated_bytes: u64,
    text: String,
    captions: Vec<String>,
    #[serde(flatten)]
    map: &'a HeapMap,
}

#[derive(Serialize)]
struct Moment {
    text: String,
    allocated_bytes: u64,
    frame_indices: Vec<usize>,
}

fn describe_space(space: &SpaceMap) -> String {
    let [size, cell_size] = [space.size_bytes, space.cell_bytes].map(|bytes| format_bytes(bytes as f64));
    let mut caption = format!("{size} in cells of {cell_size}");
    if space.dirty_card_count > 0 {
        caption += &format!(", {}", format_count(space.dirty_card_count, "dirty card"));
    }
    caption
}

impl<'a> Frame<'a> {
    fn new(allocated_bytes: u64, event: String, map: &'a HeapMap) -> Self {
        let text = format!("{event}: {} in use.", format_bytes(map.used_bytes as f64));
        Self { allocated_bytes, text, captions: map.spaces.iter().map(describe_space).collect(), map }
    }

    fn from_collection(collection: &'a MappedCollection) -> [Self; 2] {
        let name = format!(
            "collection {} ({})",
            collection.index + 1,
            collection.kind.to_string().replace(" collection", "")
        );
        let [moved, promoted] =
            [collection.moved_bytes, collection.promoted_bytes].map(|bytes| format_bytes(bytes as f64));
        let before = format!("Before {name}, {}", format_reason(collection.reason));
        let after = format!("After {name}, which moved {moved} and promoted {promoted}");
        [
            Self::new(collection.allocated_bytes, before, &collection.before),
            Self::new(collection.allocated_bytes, after, &collection.after),
        ]
    }
}

/// Returns the frames of `replay`, with every `stride`th collection of each kind.
fn list_frames(replay: &Replay, stride: usize) -> Vec<Frame<'_>> {
    let is_sampled = |(index, collection): &(usize, &MappedCollection)| {
        let earlier_collections = replay.collections[..*index].iter();
        earlier_collections.filter(|earlier| earlier.kind == collection.kind).count().is_multiple_of(stride)
    };
    let collections = replay.collections.iter().enumerate().filter(is_sampled);
    let final_frame =
        Frame::new(replay.allocated_bytes, "At the end of the run".to_owned(), &replay.final_map);
    collections.flat_map(|(_, collection)| Frame::from_collection(collection)).chain([final_frame]).collect()
}

/// Returns the densest sample of the frames of `replay` that fits in `max_bytes`, with its JSON.
fn sample_frames(replay: &Replay, max_bytes: usize) -> (Vec<Frame<'_>>, String) {
    let mut stride = 1;
    loop {
        let frames = list_frames(replay, stride);
        let json = to_embedded_json(&frames);
        if json.len() <= max_bytes || stride > replay.collections.len() {
            return (frames, json);
        }
        stride = (stride * json.len()).div_ceil(max_bytes);
    }
}

/// Merges the runs' frames by their allocation clock. Frames with equal clocks advance together.
fn list_moments(runs: &[&[Frame]]) -> Vec<Moment> {
    let list_times = |frames: &&[Frame]| {
        let groups = frames.chunk_by(|first, second| first.allocated_bytes == second.allocated_bytes);
        Vec::from_iter(groups.flat_map(|group| group.iter().map(|frame| frame.allocated_bytes).zip(0usize..)))
    };
    let times_by_run: Vec<_> = runs.iter().map(list_times).collect();
    let to_moment = |&time: &(u64, usize)| {
        let find_frame =
            |times: &Vec<_>| times.partition_point(|&frame_time| frame_time <= time).saturating_sub(1);
        Moment {
            text: format!("{} allocated", format_bytes(time.0 as f64)),
            allocated_bytes: time.0,
            frame_indices: times_by_run.iter().map(find_frame).collect(),
        }
    };
    BTreeSet::from_iter(times_by_run.iter().flatten()).into_iter().map(to_moment).collect()
}

pub(super) fn render_section(runs: &[RecordedRun], max_run_bytes: usize) -> Markup {
    let samples: Vec<_> = runs.iter().map(|run| sample_frames(&run.replay, max_run_bytes)).collect();
    let moments = list_moments(&Vec::from_iter(samples.iter().map(|(frames, _)| &frames[..])));
    let frames = samples.iter().flat_map(|(frames, _)| frames);
    let max_used_bytes = frames.map(|frame| frame.map.used_bytes).max().unwrap_or(0);
    html! {
        section #maps {
            h2 { "Heap" small { "before and after each collection" } }
            p.note { "Bytes in use (objects, and the memory taken for TLABs), up to " (format_bytes(max_used_bytes as f64)) ", by bytes allocated" }
            svg.timeline viewBox="0 0 1000 100" preserveAspectRatio="none" {
                @for index in 0..runs.len() { polyline class=(get_color_class(index)) {} }
                line y1="0" y2="100" {}
            }
            (render_stepper("map", moments.len()))
            (render_data(to_embedded_json(&moments)))
            p.legend {
                @for (class, meaning) in LEGEND { span { i class={ "key " (class) } {} (meaning) } }
            }
            div.runs {
                @for (index, (run, (frames, json))) in runs.iter().zip(samples).enumerate() {
                    article.map {
                        h3 { i class={ "swatch " (get_color_class(index)) } {} (run.label) }
                        p.sentence aria-live="polite" {}
                        div.spaces {}
                        @if frames.len() / 2 < run.replay.collection_count {
                            p.note { "The page has a sample of " (frames.len() / 2) " of the " (run.replay.collection_count) " collections." }
                        }
                        (render_data(json))
                    }
                }
            }
        }
    }
}
