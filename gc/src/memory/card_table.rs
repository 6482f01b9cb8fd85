//! The card table: one byte for each card of the heap, and one summary byte for each block.
//!
//! A block has 64 cards. Its summary is the union of their dirty bits, so a search for dirty cards skips
//! clean blocks. The young collector and the marker each have their own dirty bit, and *clean* a card by
//! clearing it.

use super::card::{self, Card, DIRTY_FOR_ALL, DIRTY_FOR_MARKER, DIRTY_FOR_YOUNG};
use super::{AddressRange, BLOCK_BYTES, CARD_BYTES, Reservation, ReservationPurpose, fill_bytes_relaxed};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const CARDS_PER_BLOCK: usize = BLOCK_BYTES / CARD_BYTES;
/// The number of cards or summaries in one word of their table.
const ENTRIES_PER_WORD: usize = size_of::<u64>();
const CARD_WORDS_PER_BLOCK: usize = CARDS_PER_BLOCK / ENTRIES_PER_WORD;

/// Repeats `byte` in every byte of a word.
#[inline(always)]
fn broadcast_byte(byte: u8) -> u64 {
    0x0101_0101_0101_0101 * u64::from(byte)
}

/// Packs the eight bytes of `word`, each of which is 0 or 1, into eight bits.
#[inline(always)]
fn pack_bytes_into_bits(word: u64) -> u64 {
    debug_assert_eq!(word & !broadcast_byte(1), 0);
    // The product gathers the low bit of each byte in the highest byte.
    word.wrapping_mul(0x0102_0408_1020_4080) >> (u64::BITS - u8::BITS)
}

pub(crate) struct CardTable {
    cards: Reservation,
    summaries: Reservation,
    heap_base: usize,
    /// The bits that are cleared together with [`DIRTY_FOR_YOUNG`]. Relaxed: only pauses access it.
    unused_bits: AtomicU8,
}

impl CardTable {
    pub fn new(heap_range: &AddressRange) -> io::Result<Self> {
        debug_assert!(heap_range.start.is_multiple_of(BLOCK_BYTES));
        let card_count = heap_range.len().div_ceil(CARD_BYTES);
        // At this address the bias is zero, so the barrier need not add it.
        let unbiased_address = heap_range.start / CARD_BYTES;
        Ok(Self {
            cards: Reservation::new_readable_near(unbiased_address, card_count, ReservationPurpose::HEAP)?,
            summaries: Reservation::new_readable(
                heap_range.len().div_ceil(BLOCK_BYTES),
                ReservationPurpose::HEAP,
            )?,
            heap_base: heap_range.start,
            unused_bits: DIRTY_FOR_MARKER.into(),
        })
    }

    /// Sets whether no marking cycle depends on the marker's bits until the end of the next pause. The young
    /// collector then clears those bits with its own, so that they do not accumulate.
    pub fn set_marker_bits_unused(&self, are_unused: bool) {
        self.unused_bits.store(if are_unused { DIRTY_FOR_MARKER } else { 0 }, Relaxed);
    }

    /// Makes the cards and the summaries of `range` writable.
    pub fn commit_range(&self, range: &AddressRange) -> io::Result<()> {
        for (table, bytes_per_entry) in [(&self.cards, CARD_BYTES), (&self.summaries, BLOCK_BYTES)] {
            let table_start = table.get_address_range().start;
            let get_entry_address = |address| table_start + (address - self.heap_base) / bytes_per_entry;
            table.commit_range(get_entry_address(range.start)..get_entry_address(range.end))?;
        }
        Ok(())
    }

    /// Returns the value to add to `address / CARD_BYTES` to get the address of that card's entry.
    pub fn get_biased_base(&self) -> usize {
        self.cards.get_address_range().start.wrapping_sub(self.heap_base / CARD_BYTES)
    }

    #[inline]
    pub fn get_card(&self, address: usize) -> Card<'_> {
        let offset = address - self.heap_base;
        Card {
            entry: &self.cards.as_atomic_bytes()[offset / CARD_BYTES],
            summary: &self.summaries.as_atomic_bytes()[offset / BLOCK_BYTES],
        }
    }

    /// Iterates over the cards that overlap `range`.
    pub fn iter_cards(&self, range: AddressRange) -> impl Iterator<Item = Card<'_>> {
        let first_card_start = range.start & !(CARD_BYTES - 1);
        (first_card_start..range.end).step_by(CARD_BYTES).map(|address| self.get_card(address))
    }

    /// Stores the dirty bits `state` in the cards that lie entirely within `range`, which must hold no old
    /// object.
    ///
    /// The barrier skips dirty cards, so dirtying these filters out stores into young objects. The summaries
    /// are not updated, so the cards must be cleared again before any part of `range` becomes old.
    pub fn set_young_cards(&self, range: &AddressRange, state: u8) {
        debug_assert!(state <= DIRTY_FOR_ALL);
        // An empty range need not lie in the heap.
        if range.is_empty() {
            return;
        }
        let cards = self.get_entries(range);
        if !cards.is_empty() {
            // SAFETY: the cards are committed together with `range`, and are shared only as atomics.
            unsafe { fill_bytes_relaxed(cards.as_ptr() as *mut u8, state, cards.len()) };
        }
    }

    /// Returns the entries of the cards that lie entirely within `range`.
    #[inline]
    pub fn get_entries(&self, range: &AddressRange) -> &[AtomicU8] {
        let start_index = (range.start - self.heap_base).div_ceil(CARD_BYTES);
        let end_index = (range.end - self.heap_base) / CARD_BYTES;
        self.cards.as_atomic_bytes().get(start_index..end_index).unwrap_or_default()
    }

    /// Returns the indices of the blocks that overlap `region`.
    fn get_block_indices(&self, region: &AddressRange) -> Range<usize> {
        (region.start - self.heap_base) / BLOCK_BYTES..(region.end - self.heap_base).div_ceil(BLOCK_BYTES)
    }

    /// Clears `dirty_bit` within `regions`, and visits each range of cards in which it was set. The world
    /// must be stopped.
    ///
    /// Calls `should_continue` before each dirty block, and returns whether all of `regions` was cleaned.
    pub fn clean_in_pause(
        &self,
        regions: &[AddressRange],
        dirty_bit: u8,
        mut should_continue: impl FnMut() -> bool,
        mut visit: impl FnMut(AddressRange),
    ) -> bool {
        debug_assert!(matches!(dirty_bit, DIRTY_FOR_YOUNG | DIRTY_FOR_MARKER));
        // No other thread accesses the tables, so they can be read a word at a time.
        let word_mask = broadcast_byte(dirty_bit);
        let cleared_bits =
            if dirty_bit == DIRTY_FOR_YOUNG { dirty_bit | self.unused_bits.load(Relaxed) } else { dirty_bit };
        let summaries = self.summaries.as_atomic_bytes();
        for region in regions {
            let block_indices = self.get_block_indices(region);
            let word_indices =
                block_indices.start / ENTRIES_PER_WORD..block_indices.end.div_ceil(ENTRIES_PER_WORD);
            let summary_words = &self.summaries.as_atomic_words()[word_indices.clone()];
            let candidate_block_indices = summary_words
                .iter()
                .zip(word_indices)
                .filter(|(word, _)| word.load(Relaxed) & word_mask != 0)
                .flat_map(|(_, word_index)| {
                    word_index * ENTRIES_PER_WORD..(word_index + 1) * ENTRIES_PER_WORD
                });
            for block_index in candidate_block_indices {
                let summary = summaries[block_index].load(Relaxed);
                if summary & dirty_bit == 0 {
                    continue;
                }
                if !should_continue() {
                    return false;
                }
                summaries[block_index].store(summary & !cleared_bits, Relaxed);
                let dirty_cards = self.clean_block_in_pause(block_index, dirty_bit, cleared_bits);
                self.visit_dirty_ranges(block_index, dirty_cards, &mut visit);
            }
        }
        true
    }

    /// Clears `cleared_bits` in the cards of one block. Returns one bit for each card that had `dirty_bit`.
    #[inline(always)]
    fn clean_block_in_pause(&self, block_index: usize, dirty_bit: u8, cleared_bits: u8) -> u64 {
        let word_mask = broadcast_byte(dirty_bit);
        let words =
            &self.cards.as_atomic_words()[block_index * CARD_WORDS_PER_BLOCK..][..CARD_WORDS_PER_BLOCK];
        let mut dirty_cards = 0;
        for (word_index, word) in words.iter().enumerate() {
            let states = word.load(Relaxed);
            word.store(states & !broadcast_byte(cleared_bits), Relaxed);
            let dirty_bits = pack_bytes_into_bits((states & word_mask) >> dirty_bit.ilog2());
            dirty_cards |= dirty_bits << (word_index * ENTRIES_PER_WORD);
        }
        dirty_cards
    }

    /// Cleans `region` for the marker while mutators run, and visits each range of cards that was dirty.
    /// Stops after `max_dirty_block_count` dirty blocks, and returns the address at which to resume.
    pub fn clean_concurrently(
        &self,
        region: &AddressRange,
        max_dirty_block_count: usize,
        mut visit: impl FnMut(AddressRange),
    ) -> usize {
        let mut dirty_block_count = 0;
        for block_index in self.get_block_indices(region) {
            if dirty_block_count == max_dirty_block_count {
                return self.heap_base + block_index * BLOCK_BYTES;
            }
            let cards = &self.cards.as_atomic_bytes()[block_index * CARDS_PER_BLOCK..][..CARDS_PER_BLOCK];
            let summary = &self.summaries.as_atomic_bytes()[block_index];
            let dirty_cards = card::clean_for_marker(summary, cards);
            dirty_block_count += usize::from(dirty_cards != 0);
            self.visit_dirty_ranges(block_index, dirty_cards, &mut visit);
        }
        region.end
    }

    /// Visits the addresses of each sequence of set bits in `dirty_cards`, which has one bit for each card
    /// of the block.
    #[inline]
    fn visit_dirty_ranges(
        &self,
        block_index: usize,
        mut dirty_cards: u64,
        visit: &mut impl FnMut(AddressRange),
    ) {
        while dirty_cards != 0 {
            let first_card = dirty_cards.trailing_zeros() as usize;
            let card_count = (dirty_cards >> first_card).trailing_ones() as usize;
            // The carry of the addition clears the lowest sequence of set bits.
            dirty_cards &= dirty_cards.wrapping_add(1 << first_card);
            let start = self.heap_base + block_index * BLOCK_BYTES + first_card * CARD_BYTES;
            visit(start..start + card_count * CARD_BYTES);
        }
    }
}
