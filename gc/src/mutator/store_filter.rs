//! The per-thread bounds that the write barrier's fast path compares a stored value against.

use crate::memory::AddressRange;
use crate::memory::card::{self, DIRTY_FOR_ALL};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A store takes the barrier's slow path if `value - base < bounds[card state]`, compared as unsigned. The
/// *card state* is the two dirty bits of the field's card: one for the young collector, and one for the marker.
///
/// So a single, rarely taken branch filters out both stores into young objects, whose cards are kept dirty,
/// and stores of references to old objects between marking cycles. Two separate branches would each be hard
/// to predict.
#[repr(C)]
pub(crate) struct StoreFilter {
    /// An address just below the young objects.
    pub base: AtomicUsize,
    /// [`card::compute_filter_bound`] for each state of a card.
    pub bounds: [AtomicUsize; DIRTY_FOR_ALL as usize + 1],
}

impl Default for StoreFilter {
    /// Returns a filter that is correct in every collector state, for a thread that no pause has updated yet.
    fn default() -> Self {
        let filter = Self { base: 0.into(), bounds: Default::default() };
        let young_bounds = 0..usize::MAX;
        let is_marking = true;
        filter.update_bounds(&young_bounds, is_marking);
        filter
    }
}

impl StoreFilter {
    /// Recomputes `base` and `bounds`. `young_bounds` is an address range that contains every young object.
    pub fn update_bounds(&self, young_bounds: &AddressRange, is_marking: bool) {
        debug_assert!(young_bounds.start <= young_bounds.end);
        // Compiled code leaves the base in a register, where a conservative scan must not mistake it for a
        // reference to the first young object. While marking, the bound `usize::MAX` filters out only the
        // value `base - 1`, which is not a reference.
        let base = young_bounds.start.saturating_sub(1);
        let young_span_bytes = young_bounds.end - base;
        self.base.store(base, Relaxed);
        for (card_state, bound) in (0..).zip(&self.bounds) {
            bound.store(card::compute_filter_bound(card_state, young_span_bytes, is_marking), Relaxed);
        }
    }

    /// Returns the range of values that may need recording on a card in `card_state`, as a base and a length.
    /// The range may wrap around.
    #[inline]
    pub fn get_base_and_bound(&self, card_state: u8) -> (usize, usize) {
        let base = self.base.load(Relaxed);
        let bound = self.bounds[usize::from(card_state & DIRTY_FOR_ALL)].load(Relaxed);
        (base, bound)
    }
}
