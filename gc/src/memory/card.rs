//! A single card, and the race between the barrier that dirties it and the marker that cleans it.
//!
//! Each block of 64 cards has a *summary* byte, the union of its cards' bits. A card and a summary each have
//! one dirty bit for each consumer, so the young collector and the marker *clean* (clear their own bit)
//! independently. The marker's bit is what CMS calls the mod-union table.
//!
//! The barrier sets the card and then the summary. A cleaner clears the summary and then the card. So a
//! card that is dirtied during cleaning is either found by that cleaning or keeps its summary bit.

// Imported through the parent, so that the model checker in `runtime/tests/model.rs` can run this file on its
// own atomics.
use super::atomic::AtomicU8;
use super::atomic::Ordering::{AcqRel, Relaxed};

/// The card may hold a reference to a young object.
pub const DIRTY_FOR_YOUNG: u8 = 1;
/// No further store needs to be reported to the marker: either it will rescan the card, or the card holds
/// only young objects.
pub const DIRTY_FOR_MARKER: u8 = 2;
pub const DIRTY_FOR_ALL: u8 = DIRTY_FOR_YOUNG | DIRTY_FOR_MARKER;

/// Returns the store filter's bound for a card whose dirty bits are `state`: a store may need recording only
/// if the stored value lies less than this far above the filter's base. All young objects lie within
/// `young_span_bytes` of that base.
pub fn compute_filter_bound(state: u8, young_span_bytes: usize, is_marking: bool) -> usize {
    debug_assert!(state <= DIRTY_FOR_ALL);
    if is_marking && state & DIRTY_FOR_MARKER == 0 {
        usize::MAX
    } else if state & DIRTY_FOR_YOUNG == 0 {
        young_span_bytes
    } else {
        0
    }
}

/// A card's entry in the card table, and the summary of its block.
#[derive(Clone, Copy)]
pub struct Card<'a> {
    pub entry: &'a AtomicU8,
    pub summary: &'a AtomicU8,
}

impl Card<'_> {
    #[inline]
    pub fn load_state(self) -> u8 {
        self.entry.load(Relaxed)
    }

    /// Sets the bits of `dirty_mask`, unless they are set already. Testing first avoids contention for
    /// cache lines, but then nothing orders the mutator's store with a cleaner's read of the field. So a
    /// cleaner runs a handshake before it reads.
    #[inline]
    pub fn record_store(self, dirty_mask: u8) {
        if dirty_mask & !self.load_state() != 0 {
            self.mark_dirty(dirty_mask);
        }
    }

    /// Sets the bits of `dirty_mask` in the card, and then in its summary.
    #[inline]
    pub fn mark_dirty(self, dirty_mask: u8) {
        debug_assert!(dirty_mask <= DIRTY_FOR_ALL);
        // AcqRel: both updates pair with the `fetch_and` in `try_clear_marker_bit`.
        self.entry.fetch_or(dirty_mask, AcqRel);
        self.summary.fetch_or(dirty_mask, AcqRel);
    }

    /// Records that the card holds a reference to a young object. The world must be stopped.
    #[inline]
    pub fn remember_young_reference(self) {
        for byte in [self.entry, self.summary] {
            let state = byte.load(Relaxed);
            // Adjacent slots share a card. Without this test, each would wait for the previous store.
            if state & DIRTY_FOR_YOUNG == 0 {
                byte.store(state | DIRTY_FOR_YOUNG, Relaxed);
            }
        }
    }

    /// Returns the bits of the consumers that will find this card: those set in both it and its summary.
    pub fn get_dirty_mask(self) -> u8 {
        self.load_state() & self.summary.load(Relaxed)
    }
}

/// Clears [`DIRTY_FOR_MARKER`] in a card or a summary, and returns whether it was set.
#[inline]
fn try_clear_marker_bit(byte: &AtomicU8) -> bool {
    // AcqRel: pairs with `Card::mark_dirty`, and keeps the cards from being read before their summary is
    // cleared.
    byte.load(Relaxed) & DIRTY_FOR_MARKER != 0
        && byte.fetch_and(!DIRTY_FOR_MARKER, AcqRel) & DIRTY_FOR_MARKER != 0
}

/// Cleans up to 64 `cards` for the marker while mutators run. Returns one bit for each card that was dirty.
#[inline]
pub fn clean_for_marker(summary: &AtomicU8, cards: &[AtomicU8]) -> u64 {
    debug_assert!(cards.len() <= u64::BITS as usize);
    if !try_clear_marker_bit(summary) {
        return 0;
    }
    let mut dirty_cards = 0;
    for (index, card) in cards.iter().enumerate() {
        dirty_cards |= u64::from(try_clear_marker_bit(card)) << index;
    }
    dirty_cards
}
