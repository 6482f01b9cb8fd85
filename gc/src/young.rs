//! Young generations: where new objects are allocated, and how the survivors become old.
//!
//! | Type | Nursery | Survivors |
//! | --- | --- | --- |
//! | [`Eden`] | one contiguous range | copied by a Cheney scan |
//! | [`NonMovingYoungGeneration`] | holes of the mature space | stay in place, with sticky mark bits |
//! | [`PinningYoungGeneration`] | holes of the mature space | copied, unless an ambiguous root pins them |
//!
//! The survival rate can jump from 0% to 100% between two collections, so no nursery size keeps every
//! pause short. Instead, a collection that exhausts its pause budget *aborts*. Every young generation
//! lies in the mature space, so the plan can then promote all of its objects in place without reading them.
//!
//! An *aged* object has survived one collection and is still young. To *tenure* an object is to promote it.

mod cheney_scan;
mod eden;
mod in_place;
mod large_arrays;
mod pinning;
mod scavenge;
mod sticky_marks;
mod to_space;
mod undo_log;
mod young_object_filter;

pub(crate) use eden::Eden;
pub(crate) use in_place::NonMovingYoungGeneration;
pub(crate) use large_arrays::{LargeArrayMarks, YoungLargeArrays};
pub(crate) use pinning::PinningYoungGeneration;
pub(crate) use scavenge::{ScavengerWorkerState, copy_reachable_objects};

use crate::events::ObjectTotals;
use crate::memory::AddressRange;
use crate::mutator::{AllocationRequest, Hole};
use crate::object::{FinalizerTable, HeapMemory, Object};
use crate::policy::ArraySurvival;
use crate::space::{MatureSpace, Prefaulter, Space};
use crate::trace::{PauseBudget, PromotionMarker, ResolvedRoots};
use crate::workers::WorkerPool;
use parking_lot::Mutex;
use std::ops::Range;

/// The bytes of dirty cards that are charged to the pause budget, and scanned, at a time.
const CARD_BATCH_BYTES: usize = 32 << 10;

/// Splits `card_ranges` into batches of about [`CARD_BATCH_BYTES`], and returns the indices of each batch.
fn split_card_batches(card_ranges: &[AddressRange]) -> impl Iterator<Item = Range<usize>> {
    let mut batch_start = 0;
    let mut batch_bytes = 0;
    card_ranges.iter().zip(1..).filter_map(move |(card_range, batch_end)| {
        batch_bytes += card_range.len();
        if batch_bytes < CARD_BATCH_BYTES && batch_end < card_ranges.len() {
            return None;
        }
        let batch = batch_start..batch_end;
        batch_start = batch_end;
        batch_bytes = 0;
        Some(batch)
    })
}

/// The survivors of one young collection, by destination.
#[derive(Clone, Copy, Default)]
pub(crate) struct SurvivalStats {
    /// The survivors that are still young.
    pub aged_bytes: usize,
    /// The part of `aged_bytes` that has not moved.
    pub aged_in_place_bytes: usize,
    pub promoted_bytes: usize,
    /// The part of `promoted_bytes` that had already survived one collection.
    pub promoted_survivor_bytes: usize,
    /// The part of `promoted_bytes` that was traced or pinned, and has not moved.
    pub promoted_in_place_bytes: usize,
    /// The survivors that were copied, whether they stay young or were promoted.
    pub moved_bytes: usize,
    /// The objects that ambiguous roots kept from moving.
    pub pinned: ObjectTotals,
    /// The part of `promoted_bytes` that was promoted in place without a trace, dead objects included.
    pub untraced_promoted_bytes: usize,
    /// The part of `promoted_bytes` that is in large arrays.
    pub promoted_large_array_bytes: usize,
    pub arrays: ArraySurvival,
}

impl SurvivalStats {
    /// Returns the bytes of small objects that survived for the first time.
    pub fn get_nursery_survivor_bytes(&self) -> usize {
        debug_assert!(self.promoted_survivor_bytes + self.promoted_large_array_bytes <= self.promoted_bytes);
        self.aged_bytes + self.promoted_bytes - self.promoted_survivor_bytes - self.promoted_large_array_bytes
    }
}

/// The inputs and the shared state of one young collection.
pub(crate) struct YoungCollectionContext<'a, 'b> {
    pub heap_memory: &'a HeapMemory,
    pub mature_space: &'a mut MatureSpace,
    pub promotion_marker: &'a mut PromotionMarker<'b>,
    pub finalizers: &'a mut FinalizerTable,
    pub roots: &'a ResolvedRoots,
    pub large_array_marks: &'a LargeArrayMarks<'a>,
    pub budget: &'a PauseBudget,
    pub scavenger_state: &'a mut ScavengerWorkerState,
    /// The pool that shares the work, if the collection is parallel.
    pub workers: Option<&'a WorkerPool>,
    /// The result of [`YoungGeneration::get_young_ranges`] at the start of the collection.
    pub young_ranges: &'a [AddressRange],
    /// Whether every survivor must be promoted.
    pub should_tenure_all: bool,
    /// Whether a nursery in holes must return all its blocks to the mature space, instead of retaining some for
    /// the next nursery. Eden ignores it. Implies `should_tenure_all`.
    pub should_release_blocks: bool,
}

impl YoungCollectionContext<'_, '_> {
    /// Runs the finalizers of the dead young objects. The headers of the collected objects must still be
    /// readable. A nonmoving trace sets the live bits of every survivor, so that all of them appear old.
    /// `stays_young` identifies those that are not.
    fn run_finalizers(&mut self, stays_young: impl Fn(Object) -> bool) {
        let find_survivor = |object: Object| {
            if self.heap_memory.is_old(object.0) || self.large_array_marks.is_marked(object) {
                Some(object)
            } else {
                object.load_header().get_forwarded_object()
            }
        };
        let is_old = |object: Object| self.heap_memory.is_old(object.0) && !stays_young(object);
        self.finalizers.process_young_entries(find_survivor, is_old);
    }
}

/// The requirements on the next nursery.
pub(crate) struct NurseryRequirements<'a> {
    /// The size that the sizing policy has chosen.
    pub nursery_bytes: usize,
    /// The size of a small object that must fit, or 0.
    pub requested_bytes: usize,
    /// The bytes that the next collection is likely to promote. `None` if that collection is too far off
    /// to prefault memory for.
    pub expected_promotion_bytes: Option<usize>,
    pub prefaulter: &'a Prefaulter,
}

/// A young generation. Running mutators call the `&self` methods, and only a pause calls the others.
pub(crate) trait YoungGeneration: Send + Sync {
    /// See `Plan::allocate_tlab`.
    fn allocate_tlab(
        &self,
        mature_space: &Mutex<MatureSpace>,
        request: AllocationRequest,
        later_holes: &mut Vec<Hole>,
    ) -> Option<AddressRange>;

    fn moves_survivors(&self) -> bool {
        true
    }

    /// Returns the bytes that mutators have taken from the nursery.
    fn get_allocated_bytes(&self) -> usize;

    /// Returns the size of the young objects that have survived one collection.
    fn get_survivor_bytes(&self) -> usize;

    /// Returns all memory that holds young objects, in address order. Old objects may lie among them.
    fn get_young_ranges(&self) -> Vec<AddressRange>;

    /// Returns the spaces that the generation has reserved in the mature space.
    fn list_spaces(&self) -> Vec<Space> {
        Vec::new()
    }

    /// Returns one range that contains all objects of this generation.
    fn get_young_bounds(&self) -> AddressRange;

    /// Returns the bytes of this generation that the mature space's footprint omits: 0 for a nursery in holes.
    fn get_footprint_bytes(&self) -> usize;

    /// Returns the part of the mature space's allocated bytes that belongs to this generation. The plan
    /// subtracts it to get the size of the old generation.
    fn get_charged_bytes(&self) -> usize;

    /// Collects this generation. Returns `None` if the collection aborts for lack of budget or of
    /// memory, in which case every reference has its original value.
    fn collect_garbage(&mut self, context: &mut YoungCollectionContext) -> Option<SurvivalStats>;

    /// Returns this generation's memory to `mature_space`. Every object that is to survive must be old.
    fn release_to_mature_space(&mut self, mature_space: &mut MatureSpace);

    /// Sets up the next nursery. Returns the nursery size that the available memory allows, or `None` if
    /// an object of `requirements.requested_bytes` does not fit.
    fn prepare_nursery(
        &mut self,
        mature_space: &mut MatureSpace,
        requirements: &NurseryRequirements,
    ) -> Option<usize>;
}
