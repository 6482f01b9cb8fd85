//! Derives the time ranges of concurrent marking from events. Only a cycle that completes has its own event, so an
//! aborted cycle is inferred from the collection that replaces it.
//!
//! `CollectionKind::Old` is a scheduled stop-the-world collection of the whole
//! heap. `CollectionKind::Full` is one that was requested, or forced by memory exhaustion.

use super::get_end_ns;
use std::ops::Range;
use stillpoint::events::{CollectionKind, Event, EventPayload};

/// The start time in nanoseconds of the marking cycle that is in progress, if any.
#[derive(Default)]
pub(super) struct MarkingCycle(Option<u64>);

impl MarkingCycle {
    /// Returns the time range of the marking that `event` completes or aborts, if any.
    pub fn on_event(&mut self, event: &Event) -> Option<Range<u64>> {
        match &event.payload {
            EventPayload::Marking { .. } => self.finish(get_end_ns(event)),
            EventPayload::Collection(collection) => match collection.kind {
                CollectionKind::InitialMark => {
                    self.0 = Some(get_end_ns(event));
                    None
                }
                CollectionKind::Old | CollectionKind::Full => self.finish(event.start_ns),
                CollectionKind::Young | CollectionKind::Remark => None,
            },
            _ => None,
        }
    }

    /// Ends the cycle in progress at `end_ns`, and returns its time range.
    pub fn finish(&mut self, end_ns: u64) -> Option<Range<u64>> {
        let start_ns = self.0.take()?;
        Some(start_ns..end_ns.max(start_ns))
    }
}
