//! Selects the cards that a thread saturates although its store does not need that.
//!
//! Every [`SAMPLING_INTERVAL_STORES`]-th store to a card that is not saturated selects its card, up to a budget
//! between two pauses. Frequently written cards are therefore selected first.

use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};

/// This many stores on the barrier's out-of-line path cost about as much as saturating a card and scanning it.
const SAMPLING_INTERVAL_STORES: isize = 128;
/// The number of cards that the threads together may select between two pauses. Scanning them takes the next young
/// collection about a tenth of the default pause goal.
const BUDGET_CARDS: usize = 1024;

#[repr(C)]
pub(crate) struct SaturationSampler {
    /// Compiled code decrements this at each store to a card that is not saturated. It is negative once such a
    /// store has been selected.
    pub countdown: AtomicIsize,
    remaining_card_count: AtomicUsize,
}

impl Default for SaturationSampler {
    fn default() -> Self {
        Self { countdown: SAMPLING_INTERVAL_STORES.into(), remaining_card_count: BUDGET_CARDS.into() }
    }
}

impl SaturationSampler {
    /// Gives this thread its share of the budget, as one of `thread_count` threads.
    pub fn reset_budget(&self, thread_count: usize) {
        self.set_remaining_card_count(BUDGET_CARDS / thread_count);
    }

    fn set_remaining_card_count(&self, card_count: usize) {
        self.remaining_card_count.store(card_count, Relaxed);
        self.countdown.store(if card_count > 0 { SAMPLING_INTERVAL_STORES } else { isize::MAX }, Relaxed);
    }

    /// Returns whether the current store has been selected. If so, deducts its card from the budget.
    #[inline]
    pub fn take_sample(&self) -> bool {
        let is_selected = self.countdown.load(Relaxed) < 0;
        if is_selected {
            self.set_remaining_card_count(self.remaining_card_count.load(Relaxed) - 1);
        }
        is_selected
    }
}
