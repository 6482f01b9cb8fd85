//! Large arrays, which start out young like any other object but never move.
//!
//! Programs allocate them faster than a marker could keep up with. So a young collection frees those that it does not
//! reach, as G1 does with its humongous objects. Keeping an array young costs no copy, only a
//! visit to each reference to it, so it is promoted once collections have made a fixed number of those visits.
//!
//! The barrier treats such an array as old, so its references to young objects are on dirty cards. A collection
//! *withholds* those cards, and scans them only if it reaches the array.

use super::CARD_BATCH_BYTES;
use crate::memory::card::DIRTY_FOR_YOUNG;
use crate::memory::{AddressRange, CARD_BYTES, is_in_range};
use crate::mutator::LARGE_OBJECT_THRESHOLD_BYTES;
use crate::object::{FieldSlot, HEADER_BYTES, HeapMemory, Object};
use crate::policy::ArraySurvival;
use crate::policy::constants::MAX_YOUNG_ARRAY_VISITS;
use crate::replay::Action;
use crate::space::MatureSpace;
use crate::trace::{PauseBudget, ResolvedRoots};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

struct YoungLargeArray {
    /// The address range that the array occupies as a large object.
    extent: AddressRange,
    /// Whether the array has survived a young collection.
    has_survived: bool,
    has_references: bool,
    /// The array is promoted by the first collection that begins with this at 0.
    remaining_visit_count: usize,
}

/// The young large arrays, in address order.
#[derive(Default)]
pub(crate) struct YoungLargeArrays(Mutex<Vec<YoungLargeArray>>);

/// The marks of the young large arrays during one collection.
#[derive(Default)]
pub(crate) struct LargeArrayMarks<'a> {
    arrays: &'a [YoungLargeArray],
    /// A range that contains all of `arrays`, as a fast filter.
    address_bounds: AddressRange,
    /// For each of `arrays`, the number of references to it that have been visited. An array with any is marked. Relaxed:
    /// the first increment decides which thread marks an array, and no data depends on it.
    visit_counts: Vec<AtomicUsize>,
    /// For each of `arrays`, its withheld cards, until it is marked.
    withheld_cards: Vec<Mutex<Vec<AddressRange>>>,
    /// The withheld cards of marked arrays, which are yet to be scanned.
    released_cards: Mutex<Vec<AddressRange>>,
    should_tenure_all: bool,
}

impl YoungLargeArrays {
    /// An array that `has_references` may need scanning in every collection, so it survives only one while young.
    pub fn add_array(&self, extent: AddressRange, has_references: bool) {
        debug_assert!(extent.len() > LARGE_OBJECT_THRESHOLD_BYTES);
        let mut arrays = self.0.lock();
        let index = arrays.partition_point(|array| array.extent.start < extent.start);
        debug_assert!(index == 0 || arrays[index - 1].extent.end <= extent.start);
        debug_assert!(arrays.get(index).is_none_or(|next| extent.end <= next.extent.start));
        let remaining_visit_count = if has_references { 1 } else { MAX_YOUNG_ARRAY_VISITS };
        arrays.insert(
            index,
            YoungLargeArray { extent, has_survived: false, has_references, remaining_visit_count },
        );
    }

    /// Returns the extents of the arrays, in address order.
    pub fn get_address_ranges(&self) -> Vec<AddressRange> {
        self.0.lock().iter().map(|array| array.extent.clone()).collect()
    }

    /// Returns the size of the arrays that have survived a collection, and that of the new ones.
    pub fn get_aged_and_new_bytes(&self) -> [usize; 2] {
        let mut aged_bytes = 0;
        let mut new_bytes = 0;
        for array in self.0.lock().iter() {
            if array.has_survived {
                aged_bytes += array.extent.len();
            } else {
                new_bytes += array.extent.len();
            }
        }
        [aged_bytes, new_bytes]
    }

    /// Runs `trace` and, unless it aborts by returning `None`, frees the arrays that it has not marked.
    /// Returns the result of `trace`, the extents of the arrays that the caller must promote, and the totals.
    pub fn collect_with_tracer<T>(
        &mut self,
        mature_space: &mut MatureSpace,
        should_tenure_all: bool,
        roots: &ResolvedRoots,
        trace: impl FnOnce(&mut MatureSpace, &LargeArrayMarks) -> Option<T>,
    ) -> Option<(T, Vec<AddressRange>, ArraySurvival)> {
        let arrays = self.0.get_mut();
        let address_bounds = match (arrays.first(), arrays.last()) {
            (Some(first), Some(last)) => first.extent.start..last.extent.end,
            _ => 0..0,
        };
        let visit_counts = arrays.iter().map(|_| AtomicUsize::new(0)).collect();
        let withheld_cards = arrays.iter().map(|_| Mutex::default()).collect();
        let marks = LargeArrayMarks {
            arrays,
            address_bounds,
            visit_counts,
            withheld_cards,
            released_cards: Mutex::default(),
            should_tenure_all,
        };
        let trace_result = trace(mature_space, &marks)?;

        // Only two consecutive collections scan a frame that does not run, so the next must promote what a root refers to.
        let root_references = roots.iter_references().filter(|&reference| marks.may_contain(reference));
        for index in root_references.filter_map(|reference| marks.find_array_index(reference)) {
            marks.visit_counts[index].store(MAX_YOUNG_ARRAY_VISITS, Relaxed);
        }
        let mut visit_counts = marks.visit_counts.into_iter();
        let mut promoted_extents = Vec::new();
        let mut survival = ArraySurvival::default();
        arrays.retain_mut(|array| {
            let visit_count = visit_counts.next().map_or(0, AtomicUsize::into_inner);
            if visit_count == 0 {
                survival.freed_bytes += array.extent.len();
                mature_space.free_large_object(&array.extent);
                return false;
            }
            if array.remaining_visit_count == 0 || should_tenure_all {
                survival.promoted_bytes += if array.has_references { array.extent.len() } else { 0 };
                promoted_extents.push(array.extent.clone());
                return false;
            }
            array.has_survived = true;
            array.remaining_visit_count = array.remaining_visit_count.saturating_sub(visit_count);
            true
        });
        debug_assert!(!should_tenure_all || arrays.is_empty());
        Some((trace_result, promoted_extents, survival))
    }

    /// Removes all arrays and returns their extents, for the caller to promote.
    pub fn take_all(&mut self) -> Vec<AddressRange> {
        self.0.get_mut().drain(..).map(|array| array.extent).collect()
    }
}

impl LargeArrayMarks<'_> {
    /// Cleans the cards of `regions` that may refer to young objects, and returns those of old objects. Returns `None` if
    /// there are too many for `budget`. No array may be marked yet.
    pub fn take_young_cards(
        &self,
        heap_memory: &HeapMemory,
        regions: &[AddressRange],
        budget: &PauseBudget,
    ) -> Option<Vec<AddressRange>> {
        let mut card_ranges = Vec::new();
        let take_range = |mut range: AddressRange| {
            let mut old_bytes = 0;
            let first_index = self.arrays.partition_point(|array| array.extent.end <= range.start);
            let end = range.end;
            let overlapping_arrays =
                self.arrays[first_index..].iter().take_while(|array| array.extent.start < end);
            for (YoungLargeArray { extent, .. }, cards) in
                overlapping_arrays.zip(&self.withheld_cards[first_index..])
            {
                if range.start < extent.start {
                    old_bytes += card_ranges.push_mut(range.start..extent.start).len();
                }
                // The cards of an array of numbers are stale.
                if heap_memory.shapes.is_reference_array(Object(extent.start)) {
                    cards.lock().push(range.start.max(extent.start + HEADER_BYTES)..end.min(extent.end));
                }
                range.start = extent.end.next_multiple_of(CARD_BYTES);
            }
            if !range.is_empty() {
                old_bytes += card_ranges.push_mut(range).len();
            }
            old_bytes
        };
        let is_complete = budget.take_dirty_cards(heap_memory, regions, DIRTY_FOR_YOUNG, take_range);
        if !card_ranges.is_empty() {
            heap_memory.report_step(|| Action::TakeYoungCards);
        }
        is_complete.then_some(card_ranges)
    }

    /// Takes the slots of some withheld cards whose array has since been marked, and charges `budget` for them. Returns
    /// `None` if there are none, or if the budget is exhausted.
    pub fn take_reached_slots(
        &self,
        budget: &PauseBudget,
    ) -> Option<impl Iterator<Item = FieldSlot> + use<>> {
        let mut released_cards = self.released_cards.lock();
        let mut range = released_cards.pop()?;
        // The budget checks its deadline only between two calls.
        if range.len() > CARD_BATCH_BYTES {
            released_cards.push(range.start + CARD_BATCH_BYTES..range.end);
            range.end = range.start + CARD_BATCH_BYTES;
        }
        budget.try_spend(range.len()).then(|| FieldSlot::iter_range(range))
    }

    /// Marks the young large array that `reference` points at, if any. Returns whether there is one and
    /// it stays young.
    #[inline(always)]
    pub fn mark_reference(&self, reference: usize) -> bool {
        self.may_contain(reference) && self.mark_reference_slow(reference)
    }

    /// Returns `false` if `word` certainly points at no young large array.
    #[inline(always)]
    pub fn may_contain(&self, word: usize) -> bool {
        is_in_range(&self.address_bounds, word)
    }

    #[cold]
    fn mark_reference_slow(&self, reference: usize) -> bool {
        let Some(index) = self.find_array_index(reference) else { return false };
        if self.visit_counts[index].fetch_add(1, Relaxed) == 0 {
            self.released_cards.lock().append(&mut self.withheld_cards[index].lock());
        }
        !self.should_tenure_all && self.arrays[index].remaining_visit_count > 0
    }

    pub fn is_marked(&self, object: Object) -> bool {
        self.find_array_index(object.0).is_some_and(|index| self.visit_counts[index].load(Relaxed) > 0)
    }

    fn find_array_index(&self, address: usize) -> Option<usize> {
        self.arrays.binary_search_by_key(&address, |array| array.extent.start).ok()
    }
}
