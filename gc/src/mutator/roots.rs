//! The roots of a stopped world, and the subsets of its stack frames that can be scanned separately.
//!
//! A frame cannot change until its thread returns into it. So a runtime that keeps a watermark on each stack,
//! as in ZGC's concurrent stack processing (JEP 376), lets a pause skip the frames that have not run, and
//! lets the marker scan those frames while their thread runs.

use crate::object::{AmbiguousRoot, RootSlot};

/// The method of finding roots on the stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackScan {
    /// From the stack maps.
    Exact,
    /// Every word is an ambiguous root, including the saved registers that may hold a reference.
    Ambiguous,
    /// Like `Ambiguous`, but only the words that a frame's compiled code may still read. The retention audit
    /// uses them in place of exact roots, with [`FrameSelection::All`].
    LiveWords,
}

/// A set of roots.
#[derive(Default)]
pub struct RootSet {
    /// Slots that hold references. No slot appears twice.
    pub exact: Vec<RootSlot>,
    /// Words that may or may not be references.
    pub ambiguous: Vec<AmbiguousRoot>,
    /// The number of stack frames that were scanned for them.
    pub frame_count: usize,
}

/// A subset of the frames of every stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameSelection {
    /// Every frame.
    All,
    /// The frames that may refer to young objects.
    MayReferenceYoung,
    /// The frames that a pause has *deferred* (left for the marker to scan while mutators run), and that the
    /// marker has not scanned yet.
    Unscanned,
}

/// The provider of a stopped world's roots. An implementation without watermarks reports all roots in
/// [`Self::report_non_stack_roots`], and needs none of the other methods.
pub trait RootSource {
    /// Adds the roots that are not in a stack frame to `roots`.
    fn report_non_stack_roots(&self, stack_scan: StackScan, roots: &mut RootSet);

    /// Adds the roots in `_frames` to `_roots`.
    fn report_frame_roots(&self, _frames: FrameSelection, _stack_scan: StackScan, _roots: &mut RootSet) {}

    /// Returns the total size of `_frames`, without walking them.
    fn get_frame_bytes(&self, _frames: FrameSelection) -> usize {
        0
    }

    /// Adds frames to [`FrameSelection::Unscanned`]: all frames if `_is_initial_mark`, and otherwise those
    /// that have run since the previous call.
    fn defer_frames_to_marker(&self, _is_initial_mark: bool) {}

    /// Empties [`FrameSelection::Unscanned`].
    fn mark_all_frames_scanned(&self) {}

    /// Called at the end of a pause, so that the runtime tracks which frames run from now on. If
    /// `_has_young_survivors`, the pause leaves some objects young, and they will be old after the next
    /// pause.
    fn reset_watermarks(&self, _has_young_survivors: bool) {}
}
