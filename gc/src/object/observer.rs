//! The interface through which the collectors report their steps to the recorder of a replay.
//!
//! No hot loop tests for an observer. Each has a variant that takes one step at a time, which is selected on entry.

use super::{HeapMemory, Object};
use crate::memory::AddressRange;
use crate::replay::{Action, QueueKind};

/// An item of a collector's queue.
#[derive(Clone, Copy)]
pub(crate) enum PendingWork {
    /// The object that contains this address.
    Object(usize),
    /// Consecutive cards from this address on.
    Cards(usize),
}

/// A step that has just been taken, with the state that the observer cannot read from the heap.
pub(crate) struct CollectorStep<'a> {
    pub action: Action,
    /// The addresses of the objects that the action was done to.
    pub subject_range: AddressRange,
    /// The new contents of a queue, beginning with the item that is taken next.
    pub queue: Option<(QueueKind, Vec<PendingWork>)>,
    /// For each buffer of a Cheney scan, the range from the scan pointer to the free pointer.
    pub unscanned_ranges: Vec<AddressRange>,
    pub counts: Option<&'a dyn ReferenceCounts>,
}

impl From<Action> for CollectorStep<'_> {
    fn from(action: Action) -> Self {
        Self { action, subject_range: 0..0, queue: None, unscanned_ranges: Vec::new(), counts: None }
    }
}

pub(crate) trait ReferenceCounts {
    /// Returns the count of the old `object`, and its trial count if it is a candidate of trial deletion.
    fn get_counts(&self, object: Object) -> (u8, Option<u8>);
}

pub(crate) trait CollectorObserver: Send + Sync {
    fn is_recording_steps(&self) -> bool;

    fn on_step(&self, heap_memory: &HeapMemory, step: CollectorStep);

    /// Called before a compaction moves anything. `find_new_address` returns `None` for a dead object.
    fn on_compaction(&self, find_new_address: &dyn Fn(Object) -> Option<Object>);

    fn on_block_evacuated(&self, block: &AddressRange);
}

impl HeapMemory {
    /// Returns whether the collectors must report their steps.
    #[inline]
    pub fn is_recording_steps(&self) -> bool {
        self.observer.get().is_some_and(|observer| observer.is_recording_steps())
    }

    /// Reports the result of `describe_step`, if steps are being recorded.
    pub fn report_step<'a, S: Into<CollectorStep<'a>>>(&self, describe_step: impl FnOnce() -> S) {
        if let Some(observer) = self.observer.get().filter(|observer| observer.is_recording_steps()) {
            observer.on_step(self, describe_step().into());
        }
    }
}
