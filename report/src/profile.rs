//! Renders a profile as tables for a terminal, or as an HTML page with flame graphs.
//!
//! The profiler walks the heap periodically. The *peak* is the walk that found the most live bytes.

mod flame_graph;
mod html;
mod tables;

use crate::terminal::render_document;
use crate::units::{format_bytes, format_count, format_seconds};
use stillpoint::profile::Profile;
use stillpoint::{Frame, TypeSummary};

/// With fewer CPU samples, the error in a share of the time can exceed five percentage points.
const MIN_RELIABLE_SAMPLES: u64 = 400;

/// A report of where one run has spent its CPU time and memory.
pub struct ProfileReport<'a> {
    profile: &'a Profile,
    /// The types that were live at the heap's peak, largest first.
    peak_types: Vec<TypeSummary>,
}

impl<'a> ProfileReport<'a> {
    /// Analyzes `profile`. This takes time proportional to the number of objects at the peak.
    pub fn from_profile(profile: &'a Profile) -> Self {
        Self { profile, peak_types: profile.peak.as_ref().map_or_default(|peak| peak.types()) }
    }

    /// Renders the tables as text. Each has at most `max_rows` rows, except that the function table has twice as many.
    pub fn to_text(&self, max_rows: usize) -> String {
        render_document(self.build_tables(max_rows), &[self.collect_notes()])
    }

    /// Returns the frame at each of `indices`.
    fn resolve_frames(&self, indices: &'a [usize]) -> impl DoubleEndedIterator<Item = &'a Frame> + use<'a> {
        let frames = &self.profile.frames;
        indices.iter().map(move |&index| &frames[index])
    }

    /// Returns the sentences that summarize the run's totals and its peak.
    fn collect_notes(&self) -> Vec<String> {
        let Profile { stacks, cpu_sample_count, live_bytes, .. } = self.profile;
        let total_seconds = stacks.iter().fold(0.0, |total, stack| total + stack.time.as_secs_f64());
        let time = format_seconds(total_seconds);
        let allocated = format_bytes(stacks.iter().map(|stack| stack.allocated.bytes).sum());
        let samples = format_count(*cpu_sample_count as usize, "sample");
        let caveat = if *cpu_sample_count < MIN_RELIABLE_SAMPLES {
            ", so the shares of time are imprecise"
        } else {
            ""
        };
        let mut notes = vec![format!(
            "The program allocated about {allocated} in {time} of CPU time. That was {samples}{caveat}."
        )];
        if let Some(&(peak_time, peak_bytes)) = live_bytes.iter().max_by_key(|&&(_, bytes)| bytes) {
            let walks = format_count(live_bytes.len(), "walk");
            let size = format_bytes(peak_bytes as f64);
            let time = format_seconds(peak_time.as_secs_f64());
            notes.push(format!(
                "The peak is the largest of {walks} of the heap: {size} was live after {time}."
            ));
        }
        notes
    }
}
