//! Precleaning: cleaning and scanning the cards that have the marker's dirty bit while mutators run, so that
//! few remain for the remark.
//!
//! A *round* cleans every card, a few blocks at a time, and then runs a handshake with every mutator. Only
//! then are the cleaned cards scanned. A mutator that saw a card as dirty skipped its barrier, and its store
//! may not have been visible yet. Without the handshake, the card would be clean, the marker would read the
//! old value, and the new value would be lost.

use super::GrayItem;
use crate::memory::{AddressRange, BLOCK_BYTES, CARD_BYTES};
use crate::object::HeapMemory;

/// Precleaning ends when a round finds fewer ranges of dirty cards than this, which a remark can handle.
const CONVERGENCE_CARD_RANGE_COUNT: usize = 64;
/// Precleaning also ends after this many rounds, because mutators may dirty cards as fast as they are
/// cleaned.
const MAX_ROUND_COUNT: usize = 4;
/// The maximum number of blocks whose summaries one step reads, because a pause may have to wait for a step. A
/// block's *summary* is one byte, the union of its cards' dirty bits.
const MAX_VISITED_BLOCKS_PER_STEP: usize = 16 << 10;
/// The maximum number of dirty blocks that one step cleans. Each costs far more than reading a summary.
const MAX_CLEANED_BLOCKS_PER_STEP: usize = 64;

#[derive(Default)]
pub(super) struct CardPrecleaner {
    /// The number of rounds completed since the last call of `reset_rounds`.
    round_count: usize,
    /// The address at which the current round resumes.
    next_address: usize,
    /// Cards that have been cleaned, but that must not be scanned until after a handshake.
    cleaned_cards: Vec<GrayItem>,
    /// The number of ranges of dirty cards that the current round has found.
    dirty_range_count: usize,
    /// Whether a round has ended and its handshake has not completed. No step may run until it has.
    pub needs_handshake: bool,
    /// Whether the round that has ended last is the final one before the next remark.
    pub is_last_round: bool,
}

impl CardPrecleaner {
    /// Cleans the next few blocks of `regions`, which must be in address order, or else ends the round.
    pub fn run_step(&mut self, heap_memory: &HeapMemory, regions: &[AddressRange]) {
        debug_assert!(!self.needs_handshake);
        debug_assert!(regions.is_sorted_by_key(|region| region.start));
        let Some(region) = regions.iter().find(|region| self.next_address.max(region.start) < region.end)
        else {
            return self.end_round();
        };
        let start = self.next_address.max(region.start);
        let end = region.end.min(start + MAX_VISITED_BLOCKS_PER_STEP * BLOCK_BYTES);
        self.next_address =
            heap_memory.cards.clean_concurrently(&(start..end), MAX_CLEANED_BLOCKS_PER_STEP, |range| {
                heap_memory.work.cards.add(range.len() / CARD_BYTES);
                self.cleaned_cards.push(GrayItem::from_card_range(range));
                self.dirty_range_count += 1;
            });
    }

    fn end_round(&mut self) {
        let has_converged = self.dirty_range_count < CONVERGENCE_CARD_RANGE_COUNT;
        self.round_count += 1;
        self.next_address = 0;
        self.dirty_range_count = 0;
        self.needs_handshake = true;
        self.is_last_round = has_converged || self.round_count >= MAX_ROUND_COUNT;
    }

    /// Takes the cards that have been cleaned so far. Every mutator must have passed a handshake since then,
    /// or be stopped.
    pub fn take_cards(&mut self) -> Vec<GrayItem> {
        std::mem::take(&mut self.cleaned_cards)
    }

    pub fn reset_rounds(&mut self) {
        self.round_count = 0;
        self.is_last_round = false;
        self.next_address = 0;
        self.dirty_range_count = 0;
    }
}
