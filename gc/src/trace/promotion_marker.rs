//! The marking that promotion requires while a marking cycle is in progress.
//!
//! The marker does not scan an object that is promoted black. So the old objects that it refers to must be
//! shaded when it is promoted, unless the SATB snapshot already covers them.

use super::{GrayItem, Marker, MarkingCycle};
use crate::barrier::MarkingPhase;
use crate::memory::AddressRange;
use crate::object::{FieldSlot, HeapMemory, Object};

/// Objects that are promoted without being scanned go on the worklist in chunks of this size, so that several
/// markers can share them.
const RESCAN_CHUNK_BYTES: usize = 256 << 10;

/// Accumulates one thread's marking work. The default value, for when no cycle is in progress, does nothing.
#[derive(Default)]
pub(crate) struct PromotionMarker<'a> {
    active_cycle: Option<(&'a MarkingCycle, Marker<'a>)>,
    /// Whether to shade the old objects that promoted objects refer to. False under SATB with no evacuation.
    should_shade: bool,
    gray_items: Vec<GrayItem>,
    /// The slots of promoted objects that point into *candidates*, the blocks selected for evacuation.
    candidate_slots: Vec<FieldSlot>,
}

/// Splits `range` into gray items of at most [`RESCAN_CHUNK_BYTES`] each.
fn split_into_rescan_chunks(range: AddressRange) -> impl DoubleEndedIterator<Item = GrayItem> {
    let end = range.end;
    range
        .step_by(RESCAN_CHUNK_BYTES)
        .map(move |start| GrayItem::from_card_range(start..end.min(start + RESCAN_CHUNK_BYTES)))
}

impl<'a> PromotionMarker<'a> {
    pub fn new(cycle: &'a MarkingCycle) -> Self {
        let active_cycle = cycle.create_marker().map(|marker| (cycle, marker));
        Self { active_cycle, should_shade: cycle.should_trace_new_references(), ..Self::default() }
    }

    /// Returns an empty promotion marker for the same cycle, for use by another thread.
    pub fn fork_for_worker(&self) -> Self {
        match &self.active_cycle {
            Some((cycle, _)) => Self::new(cycle),
            None => Self::default(),
        }
    }

    pub fn merge_from(&mut self, mut other: Self) {
        self.gray_items.append(&mut other.gray_items);
        self.candidate_slots.append(&mut other.candidate_slots);
    }

    /// Sets the mark bits of `promoted_range` if a cycle is in progress. The world must be stopped.
    #[inline(always)]
    pub fn mark_black(&self, promoted_range: &AddressRange) {
        if let Some((_, marker)) = &self.active_cycle {
            marker.mark_bitmap.set_range_nonatomic(promoted_range);
        }
    }

    /// Records that `slot` of a promoted object holds `reference`, which is not to a young object.
    #[inline(always)]
    pub fn shade_slot(&mut self, slot: FieldSlot, reference: usize) {
        if let Some((_, marker)) = &self.active_cycle
            && self.should_shade
            && marker.needs_shading(reference)
        {
            self.gray_items.push(GrayItem::Object(Object(reference)));
            if marker.find_candidate(reference).is_some() {
                self.candidate_slots.push(slot);
            }
        }
    }

    /// Passes the gray objects and the recorded slots to the marker, and counts `promoted_bytes` as black. An
    /// aborted collection does not call this, because the slots of its copies are free memory again.
    pub fn flush_to_marker(self, promoted_bytes: usize) {
        let Some((cycle, marker)) = self.active_cycle else {
            debug_assert!(self.gray_items.is_empty() && self.candidate_slots.is_empty());
            return;
        };
        for slot in self.candidate_slots {
            if let Some(candidate) = marker.find_candidate(slot.load()) {
                candidate.metadata.record_slot(slot);
            }
        }
        cycle.worklist.push_packet(self.gray_items);
        cycle.record_black_allocation(promoted_bytes);
    }

    /// Promotes the young objects in `ranges`, which take `total_bytes`, in place, without scanning them. If they become black, the marker
    /// scans them later as necessary.
    ///
    /// They may stay white only if `are_stores_recorded`, which means that the marker has been told of every
    /// store whose stored value refers to one of them.
    pub fn publish_unscanned_objects(
        self,
        heap_memory: &HeapMemory,
        ranges: &[AddressRange],
        total_bytes: usize,
        are_stores_recorded: bool,
    ) {
        let may_stay_white = |cycle: &MarkingCycle| {
            are_stores_recorded
                && cycle.barrier.uses_incremental_update()
                && cycle.phase == Some(MarkingPhase::Open)
        };
        let blackening_cycle = match self.active_cycle {
            Some((cycle, _)) if !may_stay_white(cycle) => Some(cycle),
            _ => None,
        };
        let is_black = blackening_cycle.is_some();
        for range in ranges {
            heap_memory.publish_old_objects(range, is_black);
        }
        let Some(cycle) = blackening_cycle else { return };
        cycle.record_black_allocation(total_bytes);
        if cycle.should_trace_new_references() {
            let chunks = ranges
                .iter()
                .filter(|range| {
                    !heap_memory.large_object_range.contains(&range.start)
                        || heap_memory.shapes.is_reference_array(Object(range.start))
                })
                .cloned()
                .flat_map(split_into_rescan_chunks);
            // The marker takes the last item first, and a chunk is fastest to scan right after the one before
            // it.
            cycle.worklist.push_packet(chunks.rev().collect());
        }
    }
}
