//! Lazy sweeping for a nursery: a mutator finds the holes of its own TLAB, just before it fills them.

use crate::memory::{
    AddressRange, CARD_BYTES, OBJECT_ALIGNMENT, find_containing_range, get_word_mask, iter_block_parts,
    iter_set_bits, iter_word_masks,
};
use crate::mutator::Hole;
use crate::object::HeapMemory;
use std::sync::atomic::{
    Ordering::{Acquire, Relaxed},
    fence,
};

/// Finds the memory that no object occupies, in blocks that no TLAB has covered since the last collection.
#[derive(Clone, Copy)]
pub(super) struct HoleFinder<'a> {
    pub heap_memory: &'a HeapMemory,
    /// Whether the aged bitmap must be read as well as the live bitmap.
    pub has_aged_objects: bool,
    /// The spans that are known to hold no object, in address order. Reading their bitmaps would mostly miss the cache.
    pub empty_spans: &'a [AddressRange],
}

impl HoleFinder<'_> {
    #[inline(always)]
    fn load_free_bits(self, card_start: usize) -> u64 {
        let aged_bits =
            if self.has_aged_objects { self.heap_memory.aged_bitmap.load_word(card_start) } else { 0 };
        !(self.heap_memory.get_live_bitmap().load_word(card_start) | aged_bits)
    }

    /// Returns the first free address in `range`, or else its end.
    pub fn find_free_address(self, range: &AddressRange) -> usize {
        if find_containing_range(self.empty_spans, range.start).is_some() {
            return range.start;
        }
        let find_in_card = |(card_start, mask): (usize, u64)| {
            let bit_index = iter_set_bits(self.load_free_bits(card_start) & mask).next()?;
            Some(card_start + bit_index as usize * OBJECT_ALIGNMENT)
        };
        iter_word_masks(range).find_map(find_in_card).unwrap_or(range.end)
    }

    pub fn is_free(self, range: &AddressRange) -> bool {
        iter_word_masks(range).all(|(card_start, mask)| self.load_free_bits(card_start) & mask == mask)
    }

    /// Appends the holes of `range` to `holes`, and clears the object starts that dead objects have left in them.
    pub fn sweep_range(self, range: &AddressRange, holes: &mut Vec<Hole>) {
        let mut open_hole_start = None;
        for (block, part) in iter_block_parts(range) {
            if find_containing_range(self.empty_spans, block.start).is_some() {
                self.heap_memory.start_bitmap.clear_range(&part);
                open_hole_start.get_or_insert(part.start);
            } else {
                open_hole_start = self.sweep_part_of_block(&part, open_hole_start, holes);
            }
        }
        holes.extend(open_hole_start.map(|start| [start, range.end]));
    }

    /// Appends the holes that end within `part`. `open_hole_start` is that of a hole that reaches its start. Returns the start
    /// of a hole that reaches its end.
    fn sweep_part_of_block(
        self,
        part: &AddressRange,
        mut open_hole_start: Option<usize>,
        holes: &mut Vec<Hole>,
    ) -> Option<usize> {
        let cards = part.start & !(CARD_BYTES - 1)..part.end.next_multiple_of(CARD_BYTES);
        let live_words = self.heap_memory.get_live_bitmap().get_words(&cards);
        let aged_words =
            if self.has_aged_objects { self.heap_memory.aged_bitmap.get_words(&cards) } else { live_words };
        let start_words = self.heap_memory.start_bitmap.get_words(&cards);
        let all_words = live_words.iter().zip(aged_words).zip(start_words);
        for (card_index, ((live_word, aged_word), start_word)) in all_words.enumerate() {
            let occupied_bits = live_word.load(Relaxed) | aged_word.load(Relaxed);
            // Pairs with the release fence in `DecrementProcessor::free_object`: reference counting frees objects
            // while mutators run.
            fence(Acquire);
            let card_start = cards.start + card_index * CARD_BYTES;
            let start_bits = start_word.load(Relaxed);
            if occupied_bits | start_bits == 0 && open_hole_start.is_some() {
                continue;
            }
            let free_bits = !occupied_bits & get_word_mask(card_start, part);
            if start_bits & free_bits != 0 {
                start_word.fetch_and(!free_bits, Relaxed);
            }
            // A set bit is alternately the start and the end of a hole.
            let boundary_bits = free_bits ^ (free_bits << 1 | u64::from(open_hole_start.is_some()));
            let mut boundaries = iter_set_bits(boundary_bits)
                .map(|bit_index| card_start + bit_index as usize * OBJECT_ALIGNMENT);
            open_hole_start = open_hole_start.or_else(|| boundaries.next());
            while let Some((start, end)) = open_hole_start.zip(boundaries.next()) {
                holes.push([start, end]);
                open_hole_start = boundaries.next();
            }
        }
        open_hole_start
    }
}
