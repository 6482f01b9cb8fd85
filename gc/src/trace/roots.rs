//! A root set whose ambiguous words have been resolved to objects.

use super::{ObjectFinder, PauseBudget};
use crate::memory::WORD_BYTES;
use crate::mutator::RootSet;
use crate::object::{Object, RootSlot};

/// A heap walk is charged this fraction (1/N) of its bytes, because stepping over an object is much cheaper
/// than tracing it.
const WALK_COST_DIVISOR: usize = 8;

pub(crate) struct ResolvedRoots {
    pub exact: Vec<RootSlot>,
    /// The objects that ambiguous words point into, in address order and without duplicates.
    pub ambiguous: Vec<Object>,
    pub frame_count: usize,
}

impl ResolvedRoots {
    /// Resolves the ambiguous words of `roots`. The result is incomplete if `budget` is exhausted.
    pub fn from_root_set(roots: RootSet, finder: ObjectFinder, budget: &PauseBudget) -> Self {
        debug_assert!(finder.young_ranges.is_sorted_by_key(|range| range.start));
        let may_walk = |walk_bytes: usize| budget.try_spend(WORD_BYTES + walk_bytes / WALK_COST_DIVISOR);
        let mut ambiguous: Vec<_> = roots
            .ambiguous
            .iter()
            .filter_map(|root| finder.find_object_bounded(root.word, may_walk))
            .collect();
        ambiguous.sort_unstable();
        ambiguous.dedup();
        Self { exact: roots.exact, ambiguous, frame_count: roots.frame_count }
    }

    /// Iterates over the values of the exact roots, and then the addresses of the ambiguous roots' objects.
    pub fn iter_references(&self) -> impl Iterator<Item = usize> {
        let exact_references = self.exact.iter().map(|slot| slot.load());
        exact_references.chain(self.ambiguous.iter().map(|object| object.0))
    }
}
