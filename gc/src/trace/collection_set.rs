//! The collection set: the sparse blocks that a cycle tries to evacuate, and the slots that point into them.
//!
//! Marking sets one bit for each word of an object. If the object begins in such a *candidate* block, its first
//! bit is set here instead of in the mark bitmap. The object therefore stays white to the barrier, so every
//! store of a reference to it reaches the marker, which records the slot.
//!
//! The slots of roots are never recorded. A block that a root points into is *pinned*, and is not evacuated.

use super::candidate_metadata::EvacuationCandidateMetadata;
use crate::memory::{
    AddressRange, BLOCK_BYTES, CARD_BYTES, HeapBitmap, OBJECT_ALIGNMENT, is_in_range, iter_set_bits,
};
use crate::object::{FieldSlot, Object};

/// A block with more incoming slots than this is pinned. That bounds the pause time to update them, and
/// their memory to half of the block.
const MAX_RECORDED_SLOTS: usize = 2048;
/// The entry of `candidate_indices` for a block that is not a candidate. It is never a valid index.
const NO_CANDIDATE: u32 = u32::MAX;

pub(crate) struct EvacuationCandidate {
    pub block_range: AddressRange,
    /// It has one 64-bit word of mark bits for each card of the block.
    pub metadata: EvacuationCandidateMetadata<FieldSlot, { BLOCK_BYTES / CARD_BYTES }, MAX_RECORDED_SLOTS>,
}

impl EvacuationCandidate {
    /// Returns the index of the bit in `metadata` for the object at `address`.
    #[inline]
    fn get_bit_index(&self, address: usize) -> usize {
        debug_assert!(is_in_range(&self.block_range, address));
        address % BLOCK_BYTES / OBJECT_ALIGNMENT
    }

    pub fn is_marked(&self, object: Object) -> bool {
        self.metadata.is_marked(self.get_bit_index(object.0))
    }

    /// Marks the object that occupies `object_range`. Returns whether this thread was the one to mark it.
    pub fn try_mark_object(&self, mark_bitmap: &HeapBitmap, object_range: &AddressRange) -> bool {
        let is_newly_marked = self.metadata.try_mark(self.get_bit_index(object_range.start));
        if is_newly_marked {
            mark_bitmap.set_range(&(object_range.start + OBJECT_ALIGNMENT..object_range.end));
        }
        is_newly_marked
    }

    /// Iterates over the start of each card, with the first bits of the marked objects on that card.
    fn iter_start_bits(&self) -> impl Iterator<Item = (usize, u64)> {
        self.block_range.clone().step_by(CARD_BYTES).zip(self.metadata.iter_mark_words())
    }

    /// Iterates over the marked objects that begin in the block, in address order.
    pub fn iter_marked_objects(&self) -> impl Iterator<Item = Object> {
        self.iter_start_bits().flat_map(|(card_start, start_bits)| {
            iter_set_bits(start_bits)
                .map(move |bit_index| Object(card_start + bit_index as usize * OBJECT_ALIGNMENT))
        })
    }

    /// Leaves the objects in place, and copies their first bits to `mark_bitmap`, so that they are marked
    /// like any other objects.
    pub fn cancel_evacuation(&self, mark_bitmap: &HeapBitmap) {
        for (card_start, start_bits) in self.iter_start_bits() {
            mark_bitmap.store_word(card_start, mark_bitmap.load_word(card_start) | start_bits);
        }
    }
}

#[derive(Default)]
pub(crate) struct CollectionSet {
    /// A stack: the last candidate is evacuated first.
    candidates: Vec<EvacuationCandidate>,
    /// For each block from `first_block_number` on, its index in `candidates`. The index is out of bounds if
    /// the block never was a candidate, or has been popped.
    candidate_indices: Vec<u32>,
    /// The lowest candidate's address divided by [`BLOCK_BYTES`].
    first_block_number: usize,
}

impl CollectionSet {
    /// The last of `blocks` is evacuated first.
    pub fn new(blocks: &[AddressRange]) -> Self {
        let block_numbers = blocks.iter().map(|block| block.start / BLOCK_BYTES);
        let first_block_number = block_numbers.clone().min().unwrap_or(0);
        let end_block_number = block_numbers.max().map_or(0, |last_block_number| last_block_number + 1);
        let mut candidate_indices = vec![NO_CANDIDATE; end_block_number - first_block_number];
        let mut candidates = Vec::with_capacity(blocks.len());
        for (index, block) in (0..).zip(blocks) {
            debug_assert!(block.start.is_multiple_of(BLOCK_BYTES) && block.len() == BLOCK_BYTES);
            let entry = &mut candidate_indices[block.start / BLOCK_BYTES - first_block_number];
            debug_assert_eq!(*entry, NO_CANDIDATE, "{block:x?} is listed twice");
            *entry = index;
            candidates.push(EvacuationCandidate {
                block_range: block.clone(),
                metadata: EvacuationCandidateMetadata::new(),
            });
        }
        Self { candidates, candidate_indices, first_block_number }
    }

    /// Returns the candidate whose block contains `address`, which may be any value.
    #[inline(always)]
    pub fn find_candidate(&self, address: usize) -> Option<&EvacuationCandidate> {
        let block_offset = (address / BLOCK_BYTES).wrapping_sub(self.first_block_number);
        let index = *self.candidate_indices.get(block_offset)?;
        self.candidates.get(index as usize)
    }

    pub fn get_candidates(&self) -> &[EvacuationCandidate] {
        &self.candidates
    }

    /// Returns the candidate to evacuate next.
    pub fn peek_next(&self) -> Option<&EvacuationCandidate> {
        self.candidates.last()
    }

    /// Removes the next candidate, once it has been evacuated or its evacuation has been cancelled.
    pub fn pop(&mut self) {
        debug_assert!(!self.candidates.is_empty());
        self.candidates.pop();
    }
}
