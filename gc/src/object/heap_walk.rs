//! Finding old objects, and their fields, from interior addresses.
//!
//! Promotion in place only sets live bits, so it takes very little time for any number of objects. The start
//! of an object is found lazily, by walking forward from a known start. There are three sources of those:
//!
//! - a bit in the start bitmap, to which each walk adds the objects that it passes;
//! - the beginning of a range of set bits in the live bitmap, which covers every word of a small old object;
//! - the spanning object table, which maps a block to the object that covers the block's first word, if that
//!   object is longer than a block.

use super::{FieldSlot, HeapMemory, Object, ObjectScanner, REFERENCE_BYTES};
use crate::memory::{
    AddressRange, BLOCK_BYTES, CACHE_LINE_BYTES, CARD_BYTES, get_bit_mask, is_in_range, is_range_aligned,
    is_subrange, iter_set_bits, prefetch,
};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

/// How many ranges of dirty cards are prefetched ahead of the scan, to overlap their cache misses with it.
const CARD_PREFETCH_DISTANCE: usize = 3;

impl HeapMemory {
    /// Records the start of the object that occupies `object_range`.
    #[inline]
    pub fn record_object_start(&self, object_range: &AddressRange) {
        self.record_object_starts(object_range, get_bit_mask(object_range.start));
    }

    /// Records `start_bits`, the starts of some objects on one card. The last of them occupies `object_range`.
    #[inline]
    fn record_object_starts(&self, object_range: &AddressRange, start_bits: u64) {
        debug_assert!(is_in_range(&self.heap_range, object_range.start));
        self.start_bitmap.set_bits_in_word(object_range.start, start_bits);
        if object_range.end - object_range.start > BLOCK_BYTES {
            self.record_spanning_object(object_range);
        }
    }

    /// Clears the object starts that dead objects have left in `hole`, whose live bits have been seen clear.
    #[inline]
    pub fn prepare_hole(&self, hole: &AddressRange) {
        // Pairs with the release fence in `DecrementProcessor::free_object`: reference counting frees objects
        // between two sweeps.
        fence(Acquire);
        self.start_bitmap.clear_range(hole);
    }

    /// Enters an object in the spanning object table, for each block whose first word it covers.
    #[cold]
    fn record_spanning_object(&self, object_range: &AddressRange) {
        let first_block_index = (object_range.start - self.heap_range.start).div_ceil(BLOCK_BYTES);
        let end_block_index = (object_range.end - self.heap_range.start).div_ceil(BLOCK_BYTES);
        for entry in &self.spanning_object_table.as_atomic_words()[first_block_index..end_block_index] {
            entry.store(object_range.start as u64, Relaxed);
        }
    }

    /// *Publishes* the objects in `objects` that are not old: makes them old, and also black if `is_black`. The range must
    /// have no free memory. Mutators and markers may be running.
    pub fn publish_old_objects(&self, objects: &AddressRange, is_black: bool) {
        debug_assert!(is_subrange(&self.mature_range, objects));
        if !self.get_live_bitmap().is_set(objects.start) {
            self.record_object_start(&self.shapes.get_object_range(Object(objects.start)));
        }
        self.notify_promotion(objects);
        let coverage = self.get_bitmap_coverage(objects.clone());
        if is_black {
            self.get_mark_bitmap().set_range_except(&coverage, self.get_live_bitmap());
        }
        // Pairs with the acquire fences in this file: a thread that sees an object as live also sees its
        // contents, its recorded start and its marks.
        fence(Release);
        self.get_live_bitmap().set_range(&coverage);
    }

    /// Returns the old object that contains `address`, which must lie in the heap.
    #[inline]
    pub fn find_old_object(&self, address: usize) -> Option<Object> {
        self.find_old_object_bounded(address, |_walk_bytes| true)
    }

    /// Like [`Self::find_old_object`], but returns `None` if `may_walk` rejects the number of bytes that
    /// would have to be walked.
    #[inline]
    pub fn find_old_object_bounded(
        &self,
        address: usize,
        may_walk: impl FnOnce(usize) -> bool,
    ) -> Option<Object> {
        debug_assert!(is_in_range(&self.heap_range, address));
        let live_bitmap = self.get_live_bitmap();
        let block_index = (address - self.heap_range.start) / BLOCK_BYTES;
        if let Some(object) = self.find_spanning_object(block_index, address) {
            return Some(object);
        }
        if is_in_range(&self.large_object_range, address) {
            // A large object that begins within this block covers the first word of the next block.
            return self.find_spanning_object(block_index + 1, address);
        }
        if !is_in_range(&self.block_range, address) || !live_bitmap.is_set(address) {
            return None;
        }
        // Pairs with the fence in `publish_old_objects`.
        fence(Acquire);
        let walk_start =
            live_bitmap.find_previous_boundary(&self.start_bitmap, address).max(self.block_range.start);
        may_walk(address - walk_start).then(|| self.walk_to_object(walk_start, address))
    }

    /// Returns the old object that is recorded as covering the first word of a block, if it contains
    /// `address`.
    #[inline]
    fn find_spanning_object(&self, block_index: usize, address: usize) -> Option<Object> {
        // The entry may be stale. But if a live object starts at `start` and extends over `address`, that
        // object is the result.
        let start = self.spanning_object_table.as_atomic_words()[block_index].load(Relaxed) as usize;
        if start == 0
            || start > address
            || !self.start_bitmap.is_set(start)
            || !self.get_live_bitmap().is_set(start)
        {
            return None;
        }
        // Pairs with the fence in `publish_old_objects`.
        fence(Acquire);
        let object = Object(start);
        (address < self.shapes.get_object_range(object).end).then_some(object)
    }

    /// Walks the contiguous objects from `start`, and returns the one that contains `address`. Records the
    /// start of each, so that no later walk repeats this one. The frames of a recursion often point to adjacent objects.
    #[inline]
    pub fn walk_to_object(&self, start: usize, address: usize) -> Object {
        debug_assert!(start <= address);
        let mut object = Object(start);
        // The starts in the current card, which are written together.
        let mut start_bits = 0;
        loop {
            let object_range = self.shapes.get_object_range(object);
            start_bits |= get_bit_mask(object.0);
            let is_found = address < object_range.end;
            if is_found || object_range.start / CARD_BYTES != object_range.end / CARD_BYTES {
                self.record_object_starts(&object_range, std::mem::take(&mut start_bits));
            }
            if is_found {
                return object;
            }
            object = Object(object_range.end);
        }
    }

    /// Returns the start of the first old object that has a live bit in `range`, or else `range.end`.
    #[inline]
    fn find_first_old_object_start(&self, range: AddressRange) -> usize {
        let is_set = true;
        let live_address = self.get_live_bitmap().find_next_bit(range.clone(), is_set);
        if live_address == range.end {
            return range.end;
        }
        // If objects are being published concurrently, the first live word found need not start an object.
        self.find_old_object(live_address).map_or(range.end, |object| object.0)
    }

    /// Visits the reference slots within `range` of the old objects that satisfy `should_scan`.
    #[expect(
        clippy::redundant_closure,
        reason = "a `&mut` closure is called through a shim that is not inlined"
    )]
    #[inline(always)]
    pub fn for_each_old_slot_in_range<S: ObjectScanner>(
        &self,
        range: &AddressRange,
        should_scan: impl Fn(Object) -> bool,
        mut visit: impl FnMut(FieldSlot),
    ) {
        let live_bitmap = self.get_live_bitmap();
        let mut address = match self.find_old_object(range.start) {
            Some(object) => object.0,
            None => self.find_first_old_object_start(range.clone()),
        };
        while address < range.end {
            // Pairs with the fences in `publish_old_objects` and `Heap::allocate_large_array`, so that a
            // concurrent marker sees a fully initialized object.
            fence(Acquire);
            let object = Object(address);
            let header = object.load_header();
            let shape = self.shapes.get(header.get_shape_id());
            if should_scan(object) {
                shape.for_each_slot_in_range::<S>(
                    object,
                    header,
                    range,
                    #[inline(always)]
                    |slot| visit(slot),
                );
            }
            address += shape.get_object_bytes(header);
            if address >= range.end {
                // A scan of the range that follows can start its walk at this object.
                self.start_bitmap.set_bit(object.0);
                return;
            }
            if !live_bitmap.is_set(address) {
                address = self.find_first_old_object_start(address..range.end);
            }
        }
    }

    /// Visits the reference slots of old objects in `card_ranges` whose values satisfy `is_match`. The world
    /// must be stopped.
    ///
    /// Most words do not match, so the values are tested first, and objects are looked up only for matches.
    #[inline(always)]
    pub fn for_each_old_slot_on_cards<S: ObjectScanner>(
        &self,
        card_ranges: &[AddressRange],
        is_match: impl Fn(usize) -> bool,
        mut visit: impl FnMut(FieldSlot),
    ) {
        let live_bitmap = self.get_live_bitmap();
        let prefetch_first_card = |range: &AddressRange| {
            (range.start..range.start + CARD_BYTES).step_by(CACHE_LINE_BYTES).for_each(prefetch);
            live_bitmap.prefetch_word(range.start);
            self.start_bitmap.prefetch_word(range.start);
        };
        card_ranges.iter().take(CARD_PREFETCH_DISTANCE).for_each(prefetch_first_card);
        for (index, range) in card_ranges.iter().enumerate() {
            debug_assert!(is_range_aligned(range, CARD_BYTES));
            if let Some(upcoming_range) = card_ranges.get(index + CARD_PREFETCH_DISTANCE) {
                prefetch_first_card(upcoming_range);
            }
            // The object that contains the previous match, which often contains the next one too.
            let mut object_range = 0..0;
            for card_start in range.clone().step_by(CARD_BYTES) {
                // One bit for each word of the card. Only old words are read, because another thread may be
                // copying objects into the holes. The live bitmap has only the first bit of a large object,
                // so all words of its cards are read.
                let old_words = if is_in_range(&self.large_object_range, card_start) {
                    u64::MAX
                } else {
                    live_bitmap.load_word(card_start)
                };
                let get_slot =
                    |word_index: u32| FieldSlot(card_start + word_index as usize * REFERENCE_BYTES);
                let add_match = |matches, word_index| {
                    matches | u64::from(is_match(get_slot(word_index).load())) << word_index
                };
                let matching_words = if old_words == u64::MAX {
                    (0..u64::BITS).fold(0, add_match)
                } else {
                    iter_set_bits(old_words).fold(0, add_match)
                };
                for slot in iter_set_bits(matching_words).map(get_slot) {
                    if !is_in_range(&object_range, slot.0) {
                        let Some(object) = self.find_old_object(slot.0) else { continue };
                        self.start_bitmap.set_bit(object.0);
                        object_range = self.shapes.get_object_range(object);
                    }
                    let shape = self.shapes.get(Object(object_range.start).load_header().get_shape_id());
                    if shape.is_reference_slot::<S>(slot.0 - object_range.start) {
                        visit(slot);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::object::write_filler_object;

    /// A scan of a deep stack would otherwise walk half a card for each frame.
    #[test]
    fn no_object_is_walked_twice() {
        let heap_memory = crate::space::create_test_heap_memory(1 << 20);
        let objects = heap_memory.block_range.start..heap_memory.block_range.start + 24 * 100;
        heap_memory.commit_range(objects.start..objects.start + BLOCK_BYTES).unwrap();
        objects.clone().step_by(24).for_each(|start| write_filler_object(start..start + 24));
        heap_memory.get_live_bitmap().set_range(&objects);

        let mut walk_lengths = Vec::new();
        for start in objects.step_by(24).rev() {
            let object = heap_memory.find_old_object_bounded(start + 8, |walk_bytes| {
                walk_lengths.push(walk_bytes);
                true
            });
            assert_eq!(object, Some(Object(start)));
        }
        assert_eq!(walk_lengths, [&[24 * 99 + 8][..], &[8; 99]].concat());
    }
}
