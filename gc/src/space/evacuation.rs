//! Evacuation: emptying sparse blocks, as many in each pause as its budget allows.
//!
//! 1. The initial mark selects the *candidate* blocks, which form the *collection set*, and nothing more is
//!    allocated in them.
//! 2. The marker records the slots that point into each candidate; see [`CollectionSet`]. A candidate that a
//!    root or too many slots point into is *pinned*, and is not evacuated.
//! 3. Once a remark has found marking complete, it copies a block's objects out and updates the block's
//!    slots.
//! 4. If candidates remain, the cycle continues, and so does the recording. The next remark evacuates more.
//!
//! An evacuated object keeps its forwarding address until the sweep. Only dead objects still point to it, and
//! no ambiguous root can revive those: after an evacuation, `ObjectFinder` ignores unmarked old objects that
//! may hold references.

use super::{HoleCursor, MatureSpace};
use crate::memory::{AddressRange, CACHE_LINE_BYTES, CARD_BYTES, is_in_range};
use crate::object::{FieldSlot, HeapMemory, Object, ObjectHeader, write_filler_object};
use crate::replay::Action;
use crate::trace::{CollectionSet, PauseBudget};
use std::sync::atomic::Ordering::Relaxed;

/// The fixed cost of a candidate in the pause budget: the size of its mark bits.
const WORK_BYTES_PER_CANDIDATE: usize = CARD_BYTES;
/// The cost of updating a recorded slot, which is a cache miss.
const WORK_BYTES_PER_SLOT: usize = CACHE_LINE_BYTES;

/// Processes at least one candidate, and more while `budget` lasts. Returns the bytes moved. Marking must be
/// complete, and every object must be old.
pub(crate) fn evacuate_collection_set(
    mature_space: &mut MatureSpace,
    collection_set: &mut CollectionSet,
    budget: &PauseBudget,
) -> usize {
    let heap_memory = mature_space.heap_memory.clone();
    let mut cursor = HoleCursor::default();
    let mut moved_bytes = 0;
    // The copies may use the evacuation reserve: the part of the heap limit that other allocations cannot use.
    let reserve_bytes = std::mem::take(&mut mature_space.evacuation_reserve_bytes);
    while let Some(candidate) = collection_set.peek_next() {
        let object_ranges: Vec<AddressRange> = if candidate.metadata.is_pinned() {
            Vec::new()
        } else {
            candidate
                .iter_marked_objects()
                .map(|object| heap_memory.shapes.get_object_range(object))
                .collect()
        };
        let live_bytes = object_ranges.iter().map(AddressRange::len).sum();
        let mut slots = candidate.metadata.take_slots();
        if live_bytes > 0
            && let Some(copies) = cursor.allocate_range(mature_space, live_bytes, live_bytes)
        {
            let block = &candidate.block_range;
            let mut destination = copies.start;
            for object_range in object_ranges {
                let copy = evacuate_object(&heap_memory, &object_range, block, destination);
                destination += object_range.len();
                record_slots_of_copy(&heap_memory, collection_set, copy, block, &mut slots);
            }
            debug_assert_eq!(destination, copies.end);
            let is_black = true;
            heap_memory.publish_old_objects(&copies, is_black);
            update_slots(&slots, block);
            heap_memory.has_evacuated.store(true, Relaxed);
            moved_bytes += live_bytes;
            if let Some(observer) = heap_memory.observer.get() {
                observer.on_block_evacuated(block);
            }
            heap_memory.report_step(|| Action::Evacuate);
        } else {
            candidate.cancel_evacuation(heap_memory.get_mark_bitmap());
        }
        collection_set.pop();
        if !budget.try_spend(WORK_BYTES_PER_CANDIDATE + live_bytes + slots.len() * WORK_BYTES_PER_SLOT) {
            break;
        }
    }
    cursor.release_spans(mature_space);
    mature_space.evacuation_reserve_bytes = reserve_bytes;
    moved_bytes
}

/// Copies an object that begins in `block` to `destination`, and frees the original. Returns the copy.
fn evacuate_object(
    heap_memory: &HeapMemory,
    object_range: &AddressRange,
    block: &AddressRange,
    destination: usize,
) -> Object {
    debug_assert!(is_in_range(block, object_range.start));
    debug_assert!(!is_in_range(block, destination));
    let object = Object(object_range.start);
    let copy = object.copy_to(destination, object_range.len());
    object.store_header(ObjectHeader::from_forwarding_address(copy));
    heap_memory.get_mark_bitmap().clear_range(object_range);
    // The object may extend into the next block, which may be in use. That block's holes, the clear ranges of
    // the live bitmap, must still match its `BlockSummary`. So the part of the object that lies there keeps
    // its live bits, and becomes a filler.
    let end_in_block = object_range.end.min(block.end);
    heap_memory.get_live_bitmap().clear_range(&(object_range.start..end_in_block));
    write_filler_object(end_in_block..object_range.end);
    copy
}

/// Records the slots of `copy` that point into candidates, because the marker recorded only the original's.
///
/// Those that point into `block`, which is being evacuated, go directly to `block_slots`: `record_slot` would
/// pin the block once it has more than `MAX_SLOT_COUNT` slots, which must not happen while its objects are
/// moving.
fn record_slots_of_copy(
    heap_memory: &HeapMemory,
    collection_set: &CollectionSet,
    copy: Object,
    block: &AddressRange,
    block_slots: &mut Vec<FieldSlot>,
) {
    heap_memory.shapes.for_each_slot(copy, |slot| {
        let reference = slot.load();
        if is_in_range(block, reference) {
            block_slots.push(slot);
        } else if let Some(candidate) = collection_set.find_candidate(reference) {
            candidate.metadata.record_slot(slot);
        }
    });
}

/// Redirects those of `slots` that point into the evacuated `block` to the copies.
fn update_slots(slots: &[FieldSlot], block: &AddressRange) {
    for slot in slots {
        let reference = slot.load();
        // A slot may have been overwritten since it was recorded, or may be listed twice.
        if is_in_range(block, reference)
            && let Some(copy) = Object(reference).load_header().get_forwarded_object()
        {
            slot.store(copy.0);
        }
    }
}
