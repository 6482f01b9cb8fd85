//! The part of the barrier that dirties cards. The card table has two consumers:
//!
//! - The young collector must know of each young object that is stored in an old one, or it would not find
//!   that reference.
//! - Under incremental update, the marker must know of each white object that is stored in a black one, or
//!   deleting the other references to the white object would hide it.
//!
//! A card has one dirty bit for each consumer. It is *fully dirty* if no store could have to set another bit.
//!
//! A store of any other object needs no dirty card. But the card barrier is fastest on a card that has both bits,
//! so it *saturates* a bounded number of frequently written cards between two pauses, whatever is stored.
//! Beyond that budget, moving references among old objects costs the young collector
//! nothing.

use super::WriteBarrier;
use crate::memory::card::{DIRTY_FOR_ALL, DIRTY_FOR_MARKER, DIRTY_FOR_YOUNG};
use crate::memory::{AddressRange, CARD_BYTES, is_in_range, is_range_aligned, is_subrange};
use crate::mutator::{Mutator, World};
use crate::object::{FieldSlot, REFERENCE_BYTES};
use std::sync::atomic::Ordering::Relaxed;

/// The origin of the references that are stored in a range of fields.
#[derive(Clone, Copy)]
pub enum StoreSource {
    /// Every field receives this reference.
    Uniform(usize),
    /// They are copied from the fields of one object that begin at this address. No other thread may be storing
    /// to those fields, because a bulk store dirties its cards only afterward.
    PrivateFields(usize),
    /// Each reference must be examined.
    Unknown,
}

impl StoreSource {
    /// Returns the source for a copy from the fields at `address`, by the calling thread of `world`.
    #[inline]
    pub fn from_copy(world: &(impl World + ?Sized), address: usize) -> Self {
        if world.shares_objects() { Self::Unknown } else { Self::PrivateFields(address) }
    }
}

impl WriteBarrier {
    /// Whether an old card may get both dirty bits at any time. Under SATB, the marker's bit would hide stores
    /// from the barrier, and with one generation no young collection would clean the card.
    #[inline]
    pub(super) fn saturates_cards(&self) -> bool {
        self.kind.uses_incremental_update() && self.has_young_generation
    }

    /// The card barrier for a store of `value` to `field`.
    #[inline]
    pub(super) fn saturate_or_record_store(&self, mutator: &Mutator, field: AddressRange, value: usize) {
        let required_mask = if self.needs_barrier(&field) { self.get_dirty_mask(value) } else { 0 };
        let is_sampled = mutator.saturation_sampler.take_sample();
        let should_saturate = if self.get_marker_dirty_mask() == 0 {
            // Between marking cycles, the marker's bit costs nothing on a card that must be dirty anyway.
            is_sampled || required_mask != 0
        } else {
            // A closing cycle ends only because each dirty card stands for a white object.
            let is_cycle_open = self.young_dirty_mask.load(Relaxed) as u8 & DIRTY_FOR_MARKER != 0;
            is_sampled && is_cycle_open
        };
        let dirty_mask = if should_saturate { DIRTY_FOR_ALL } else { required_mask };
        self.heap_memory.cards.get_card(field.start).record_store(dirty_mask);
    }

    /// Returns [`DIRTY_FOR_MARKER`] while the marker consumes cards, and otherwise 0.
    #[inline]
    fn get_marker_dirty_mask(&self) -> u8 {
        let does_marker_use_cards =
            self.kind.uses_incremental_update() && self.stored_marks_address.load(Relaxed) != 0;
        u8::from(does_marker_use_cards) * DIRTY_FOR_MARKER
    }

    /// Returns the dirty bits that a store of `reference` must set.
    #[inline]
    pub(super) fn get_dirty_mask(&self, reference: usize) -> u8 {
        let heap_memory = &*self.heap_memory;
        if !is_in_range(&heap_memory.heap_range, reference) {
            0
        } else if !heap_memory.is_old(reference) {
            self.young_dirty_mask.load(Relaxed) as u8
        } else if self.get_marker_dirty_mask() != 0 && !heap_memory.get_mark_bitmap().is_set(reference) {
            DIRTY_FOR_MARKER
        } else {
            0
        }
    }

    /// Returns the dirty bits that any store might currently have to set.
    #[inline]
    fn get_max_dirty_mask(&self) -> u8 {
        self.young_dirty_mask.load(Relaxed) as u8 | self.get_marker_dirty_mask()
    }

    /// Dirties the cards for the references that have just been written to `fields`.
    #[inline]
    pub fn record_stores(&self, mutator: &Mutator, fields: AddressRange, source: StoreSource) {
        let has_both_bits = |address| self.heap_memory.cards.get_card(address).load_state() == DIRTY_FOR_ALL;
        // Most bulk stores are short and go into a young array, whose cards have both dirty bits set.
        let is_already_recorded = fields.is_empty()
            || (fields.len() <= CARD_BYTES && has_both_bits(fields.start) && has_both_bits(fields.end - 1));
        if !is_already_recorded && self.get_max_dirty_mask() != 0 && self.needs_barrier(&fields) {
            self.record_bulk_store(mutator, fields, source);
        }
    }

    /// Avoids examining the references in `fields` if their `source` shows which cards can need dirtying.
    #[inline(never)]
    fn record_bulk_store(&self, mutator: &Mutator, fields: AddressRange, source: StoreSource) {
        let cards = &self.heap_memory.cards;
        match source {
            StoreSource::Uniform(reference) => match self.get_dirty_mask(reference) {
                0 => {}
                dirty_mask => cards.iter_cards(fields).for_each(|card| card.record_store(dirty_mask)),
            },
            // Only young references matter, and an old object holds those only on dirty cards.
            StoreSource::PrivateFields(source_start)
                if self.get_marker_dirty_mask() == 0 && self.is_old_field(source_start) =>
            {
                let first_card_start = source_start & !(CARD_BYTES - 1);
                let source_end = source_start + fields.len();
                for card_start in (first_card_start..source_end).step_by(CARD_BYTES) {
                    if cards.get_card(card_start).load_state() & DIRTY_FOR_YOUNG != 0 {
                        let to_target = |address: usize| {
                            fields.start + (address.clamp(source_start, source_end) - source_start)
                        };
                        self.record_each_store(
                            mutator,
                            to_target(card_start)..to_target(card_start + CARD_BYTES),
                        );
                    }
                }
            }
            StoreSource::PrivateFields(_) | StoreSource::Unknown => self.record_each_store(mutator, fields),
        }
    }

    /// Examines the references in `fields` card by card, and skips the rest of a card once it is fully dirty.
    fn record_each_store(&self, mutator: &Mutator, fields: AddressRange) {
        debug_assert!(is_range_aligned(&fields, REFERENCE_BYTES));
        debug_assert!(is_subrange(&self.heap_memory.heap_range, &fields));
        let max_dirty_mask = self.get_max_dirty_mask();
        // Neighboring elements are often equal, so the last reference that dirtied nothing is cached.
        let mut last_ignored_reference = 0;
        let mut address = fields.start;
        while address < fields.end {
            let card = self.heap_memory.cards.get_card(address);
            let next_card_start = (address | (CARD_BYTES - 1)) + 1;
            let end = fields.end.min(next_card_start);
            let (filter_base, filter_bound) = mutator.store_filter.get_base_and_bound(card.load_state());
            let mut is_fully_dirty = max_dirty_mask & !card.load_state() == 0;
            while !is_fully_dirty && address < end {
                let reference = FieldSlot(address).load();
                address += REFERENCE_BYTES;
                // The range test is the barrier's inline test, which rejects most references cheaply.
                if reference != last_ignored_reference && reference.wrapping_sub(filter_base) < filter_bound {
                    match self.get_dirty_mask(reference) {
                        0 => last_ignored_reference = reference,
                        dirty_mask => card.record_store(dirty_mask),
                    }
                    is_fully_dirty = max_dirty_mask & !card.load_state() == 0;
                }
            }
            address = end;
        }
    }

    /// Dirties every card of `fields`, in place of a call of [`Self::record_stores`] that a stack overflow
    /// may have interrupted.
    pub fn dirty_all_cards(&self, fields: AddressRange) {
        if self.needs_barrier(&fields) {
            for card in self.heap_memory.cards.iter_cards(fields) {
                card.mark_dirty(self.get_max_dirty_mask());
            }
        }
    }
}
