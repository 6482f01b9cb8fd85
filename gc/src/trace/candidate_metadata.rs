//! The state that concurrent markers record for one *candidate*, a block that is selected for evacuation: its
//! marked objects, and the slots that point into it.
//!
//! The atomics are relaxed: they publish no other data, and only a pause acts on them.

// Imported through the parent, so that the model checker can run this file on its own atomics and locks.
use super::Mutex;
use super::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

const BITS_PER_WORD: usize = u64::BITS as usize;

/// Holds `WORD_COUNT` words of mark bits, with one bit for each address in the block at which an object can
/// start. A `Slot` is the location of a reference. The block is *pinned*, and so not evacuated, once more
/// than `MAX_SLOT_COUNT` slots have been recorded.
pub struct EvacuationCandidateMetadata<Slot, const WORD_COUNT: usize, const MAX_SLOT_COUNT: usize> {
    mark_bits: [AtomicU64; WORD_COUNT],
    recorded_slots: Mutex<Vec<Slot>>,
    is_pinned: AtomicBool,
}

impl<Slot, const WORD_COUNT: usize, const MAX_SLOT_COUNT: usize>
    EvacuationCandidateMetadata<Slot, WORD_COUNT, MAX_SLOT_COUNT>
{
    pub fn new() -> Self {
        Self {
            mark_bits: std::array::from_fn(|_| AtomicU64::new(0)),
            recorded_slots: Mutex::new(Vec::new()),
            is_pinned: AtomicBool::new(false),
        }
    }

    /// Returns the word that holds a mark bit, and the mask of that bit.
    fn locate_bit(&self, bit_index: usize) -> (&AtomicU64, u64) {
        (&self.mark_bits[bit_index / BITS_PER_WORD], 1 << (bit_index % BITS_PER_WORD))
    }

    pub fn is_marked(&self, bit_index: usize) -> bool {
        let (word, mask) = self.locate_bit(bit_index);
        word.load(Relaxed) & mask != 0
    }

    /// Sets a mark bit. Returns whether this thread was the one to set it.
    pub fn try_mark(&self, bit_index: usize) -> bool {
        let (word, mask) = self.locate_bit(bit_index);
        !self.is_marked(bit_index) && word.fetch_or(mask, Relaxed) & mask == 0
    }

    pub fn iter_mark_words(&self) -> impl Iterator<Item = u64> {
        self.mark_bits.iter().map(|word| word.load(Relaxed))
    }

    /// Records that `slot` points into the block, unless the block is pinned.
    pub fn record_slot(&self, slot: Slot) {
        if self.is_pinned() {
            return;
        }
        let mut slots = self.recorded_slots.lock();
        if slots.len() < MAX_SLOT_COUNT {
            slots.push(slot);
        } else {
            self.pin_block();
            *slots = Vec::new();
        }
    }

    pub fn take_slots(&self) -> Vec<Slot> {
        std::mem::take(&mut self.recorded_slots.lock())
    }

    /// Prevents the block from being evacuated.
    pub fn pin_block(&self) {
        self.is_pinned.store(true, Relaxed);
    }

    pub fn is_pinned(&self) -> bool {
        self.is_pinned.load(Relaxed)
    }
}
