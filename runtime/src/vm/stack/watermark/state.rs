//! The boundaries on one stack that let a collector skip or defer frames.
//!
//! The stack grows downward, so each `*_start` address covers the frames from there to the stack's *end*, its
//! highest address. A `*_record` parameter is the address of a frame record.
//!
//! ```text
//! innermost ........ unchanged_start ........ old_only_start ........ end
//! may have executed  have not executed since the last pause
//!                                             and refer to no young object
//! ```

use std::ops::Range;

pub(crate) struct WatermarkState {
    /// The frames from here on have not executed since the last pause.
    pub unchanged_start: usize,
    /// The frames from here on also refer to no young object.
    pub old_only_start: usize,
    /// The frames from here on have not executed since they were enqueued for the marker.
    enqueued_start: usize,
    /// The enqueued frames that have not been scanned yet, innermost last.
    pub unscanned_ranges: Vec<Range<usize>>,
}

impl WatermarkState {
    pub fn new(stack_end: usize) -> Self {
        Self {
            unchanged_start: stack_end,
            old_only_start: stack_end,
            enqueued_start: stack_end,
            unscanned_ranges: Vec::new(),
        }
    }

    /// Records the end of a pause, with the innermost frame at `innermost_record`. `leaves_young_objects` is
    /// false if the pause has promoted every survivor.
    pub fn reset_after_pause(&mut self, innermost_record: usize, leaves_young_objects: bool) {
        // The referent of a root stays young through at most one pause. The frames from `unchanged_start` on have not
        // changed through this pause and the previous one, so they refer only to old objects.
        self.old_only_start = if leaves_young_objects { self.unchanged_start } else { innermost_record };
        self.unchanged_start = innermost_record;
    }

    /// Enqueues the part of `frames` that has executed since it was last enqueued, or all of it if
    /// `begins_cycle`, which is true at the initial mark.
    pub fn enqueue_for_marking(&mut self, frames: Range<usize>, begins_cycle: bool) {
        if begins_cycle {
            self.enqueued_start = frames.end;
            self.unscanned_ranges = Vec::new();
        }
        let changed_frames = frames.start..self.enqueued_start;
        if !changed_frames.is_empty() {
            self.unscanned_ranges.push(changed_frames);
        }
        self.enqueued_start = frames.start;
    }

    /// Removes and returns the innermost range of unscanned frames below `end_record`.
    pub fn take_unscanned_below(&mut self, end_record: usize) -> Option<Range<usize>> {
        let innermost_range = self.unscanned_ranges.last_mut()?;
        if innermost_range.start >= end_record {
            return None;
        }
        let taken_range = innermost_range.start..innermost_range.end.min(end_record);
        innermost_range.start = taken_range.end;
        self.unscanned_ranges.pop_if(|remainder| Range::is_empty(remainder));
        Some(taken_range)
    }

    /// Records that the frames below `frame_record` may execute. None of them may be unscanned.
    pub fn advance_to(&mut self, frame_record: usize) {
        debug_assert!(self.unscanned_ranges.last().is_none_or(|frames| frames.start >= frame_record));
        self.unchanged_start = self.unchanged_start.max(frame_record);
        self.old_only_start = self.old_only_start.max(frame_record);
        self.enqueued_start = self.enqueued_start.max(frame_record);
    }
}
