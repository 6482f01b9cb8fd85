//! A young generation that copies although its roots are ambiguous (Bartlett 1988).
//!
//! 1. An object that an ambiguous word points into is *pinned*: it survives in place, as with sticky mark bits.
//! 2. The other survivors are copied, to a survivor space of free blocks or to the mature space.
//!
//! The nursery lies in the holes of the mature space, so pinned objects can never fill it, however deep
//! the stack is. When the heap is too full for the copies, every survivor is promoted in place.

use super::scavenge::run_scavenge;
use super::to_space::SurvivorSpaces;
use super::young_object_filter::YoungBlockMap;
use super::{
    NonMovingYoungGeneration, NurseryRequirements, SurvivalStats, YoungCollectionContext, YoungGeneration,
};
use crate::config::HeapScan;
use crate::events::ObjectTotals;
use crate::memory::card::DIRTY_FOR_ALL;
use crate::memory::{AddressRange, BLOCK_BYTES, coalesce_ranges, is_in_range};
use crate::mutator::{AllocationRequest, Hole};
use crate::object::HeapMemory;
use crate::replay::Action;
use crate::space::MatureSpace;
use parking_lot::Mutex;
use std::sync::Arc;

/// A survivor space takes at least 1/8 of the nursery's size. Without that many contiguous free blocks,
/// every survivor is promoted.
const MIN_SURVIVOR_SPACE_DIVISOR: usize = 8;
/// A survivor space takes at most 1/2 of the nursery's size. Survivors that do not fit are promoted.
const MAX_SURVIVOR_SPACE_DIVISOR: usize = 2;
/// The nursery prefers holes of at least this size, because promoted copies fill the shorter ones.
const PREFERRED_NURSERY_HOLE_BYTES: usize = BLOCK_BYTES / 4;

pub(crate) struct PinningYoungGeneration {
    /// Owns the nursery, and collects it when there is no memory for copies.
    nonmoving_generation: NonMovingYoungGeneration,
    /// The objects that have survived one collection. They start at a block boundary.
    survivor_range: AddressRange,
}

/// Returns the blocks that `survivor_range` lies in.
fn round_up_to_blocks(survivor_range: &AddressRange) -> AddressRange {
    debug_assert!(survivor_range.start.is_multiple_of(BLOCK_BYTES));
    survivor_range.start..survivor_range.end.next_multiple_of(BLOCK_BYTES)
}

/// Sets the live bits of the young small objects that ambiguous roots point into, so that they are not copied, and
/// dirties their cards, so that the card scan forwards their fields. `survivor_range` holds the aged copies.
///
/// A new object stays young. Most are temporaries, and promoting one would also promote all that it refers to.
fn pin_objects(context: &mut YoungCollectionContext, survivor_range: &AddressRange) -> SurvivalStats {
    let YoungCollectionContext { heap_memory, roots, should_tenure_all, .. } = *context;
    let is_young = |address| is_in_range(&heap_memory.block_range, address) && !heap_memory.is_old(address);
    let has_survived =
        |address| is_in_range(survivor_range, address) || heap_memory.aged_bitmap.is_set(address);
    let mut survival = SurvivalStats::default();
    // The promoted objects come first, because the marker would take any other object with live bits for old.
    for is_promoting in [true, false] {
        for &object in &roots.ambiguous {
            if !is_young(object.0) || is_promoting != (should_tenure_all || has_survived(object.0)) {
                continue;
            }
            let extent = heap_memory.shapes.get_object_range(object);
            survival.pinned += ObjectTotals { objects: 1, bytes: extent.len() };
            heap_memory.get_live_bitmap().set_range_nonatomic(&extent);
            if is_promoting {
                survival.promoted_bytes += extent.len();
                survival.promoted_survivor_bytes += usize::from(has_survived(object.0)) * extent.len();
                heap_memory.aged_bitmap.clear_range(&extent);
                let promotion_marker = &mut *context.promotion_marker;
                promotion_marker.mark_black(&extent);
                heap_memory
                    .shapes
                    .for_each_slot(object, |slot| promotion_marker.shade_slot(slot, slot.load()));
            } else {
                survival.aged_bytes += extent.len();
                heap_memory.aged_bitmap.set_range_nonatomic(&extent);
            }
            heap_memory.cards.iter_cards(extent).for_each(|card| card.remember_young_reference());
        }
    }
    survival
}

impl PinningYoungGeneration {
    pub fn new(heap_memory: Arc<HeapMemory>) -> Self {
        Self {
            nonmoving_generation: NonMovingYoungGeneration::new(
                heap_memory,
                HeapScan::Exact,
                PREFERRED_NURSERY_HOLE_BYTES,
            ),
            survivor_range: 0..0,
        }
    }

    /// Returns free blocks for the next survivor space, or an empty range if all survivors are to be
    /// promoted.
    fn acquire_survivor_space(context: &mut YoungCollectionContext, nursery_bytes: usize) -> AddressRange {
        let min_bytes = nursery_bytes / MIN_SURVIVOR_SPACE_DIVISOR;
        let max_bytes = (nursery_bytes / MAX_SURVIVOR_SPACE_DIVISOR).next_multiple_of(BLOCK_BYTES);
        if !context.should_tenure_all
            && let Some(blocks) = context.mature_space.acquire_free_blocks(min_bytes, max_bytes)
        {
            return blocks;
        }
        let start = context.heap_memory.block_range.start;
        start..start
    }

    /// Pins the objects that ambiguous roots point into, and copies the other survivors. Unless the collection
    /// aborts, sets `survivor_range` to the objects that stay young.
    fn pin_and_scavenge(
        context: &mut YoungCollectionContext,
        nursery_bytes: usize,
        survivor_range: &mut AddressRange,
    ) -> Option<SurvivalStats> {
        let heap_memory = context.heap_memory;
        let pinned = pin_objects(context, survivor_range);
        heap_memory.report_step(|| Action::Pin);
        let to_range = Self::acquire_survivor_space(context, nursery_bytes);
        let young_blocks = YoungBlockMap::from_ranges(context.young_ranges);
        let from_space = young_blocks.to_filter(heap_memory);
        let survivor_spaces =
            SurvivorSpaces { from_range: survivor_range.clone(), to_range: to_range.clone() };
        let survival = run_scavenge(context, from_space, survivor_spaces);

        let Some(survival) = survival else {
            context.mature_space.release_span(to_range);
            return None;
        };
        debug_assert!(survival.aged_bytes <= to_range.len());
        let aged_range = to_range.start..to_range.start + survival.aged_bytes;
        context.mature_space.release_unused_span(round_up_to_blocks(&aged_range).end..to_range.end);
        // The barrier skips stores to dirty cards, and stores to young objects need no barrier.
        heap_memory.cards.set_young_cards(&aged_range, DIRTY_FOR_ALL);
        *survivor_range = aged_range;
        Some(SurvivalStats {
            pinned: pinned.pinned,
            aged_bytes: survival.aged_bytes + pinned.aged_bytes,
            aged_in_place_bytes: pinned.aged_bytes,
            promoted_bytes: survival.promoted_bytes + pinned.promoted_bytes,
            promoted_survivor_bytes: survival.promoted_survivor_bytes + pinned.promoted_survivor_bytes,
            promoted_in_place_bytes: pinned.promoted_bytes,
            ..survival
        })
    }
}

impl YoungGeneration for PinningYoungGeneration {
    fn allocate_tlab(
        &self,
        mature_space: &Mutex<MatureSpace>,
        request: AllocationRequest,
        later_holes: &mut Vec<Hole>,
    ) -> Option<AddressRange> {
        self.nonmoving_generation.allocate_tlab(mature_space, request, later_holes)
    }

    fn get_allocated_bytes(&self) -> usize {
        self.nonmoving_generation.get_allocated_bytes()
    }

    fn get_survivor_bytes(&self) -> usize {
        self.survivor_range.len() + self.nonmoving_generation.get_survivor_bytes()
    }

    fn get_young_ranges(&self) -> Vec<AddressRange> {
        let nursery_ranges = self.nonmoving_generation.get_young_ranges();
        coalesce_ranges([nursery_ranges, vec![self.survivor_range.clone()]].concat())
    }

    fn get_young_bounds(&self) -> AddressRange {
        self.nonmoving_generation.get_young_bounds()
    }

    fn get_footprint_bytes(&self) -> usize {
        // The nursery and the survivor space lie in blocks that the mature space's footprint includes.
        0
    }

    fn get_charged_bytes(&self) -> usize {
        self.nonmoving_generation.get_charged_bytes() + round_up_to_blocks(&self.survivor_range).len()
    }

    fn collect_garbage(&mut self, context: &mut YoungCollectionContext) -> Option<SurvivalStats> {
        let from_survivor_range = self.survivor_range.clone();
        let nursery_bytes = self.nonmoving_generation.target_nursery_bytes;
        let young_bytes = self.get_allocated_bytes() + self.get_survivor_bytes();
        let can_copy_all = context.mature_space.sweep_until_available(young_bytes) >= young_bytes;
        let survival = if can_copy_all {
            self.nonmoving_generation.collect_with_tracer(context, |context| {
                Self::pin_and_scavenge(context, nursery_bytes, &mut self.survivor_range)
            })?
        } else {
            // Promote every survivor in place, and return the nursery's blocks to the mature space.
            context.should_tenure_all = true;
            context.should_release_blocks = true;
            let survival = self.nonmoving_generation.collect_garbage(context)?;
            self.survivor_range = 0..0;
            survival
        };
        context.mature_space.release_span(round_up_to_blocks(&from_survivor_range));
        Some(survival)
    }

    fn release_to_mature_space(&mut self, mature_space: &mut MatureSpace) {
        self.nonmoving_generation.release_to_mature_space(mature_space);
        let survivor_range = std::mem::take(&mut self.survivor_range);
        mature_space.release_span(round_up_to_blocks(&survivor_range));
    }

    fn prepare_nursery(
        &mut self,
        mature_space: &mut MatureSpace,
        requirements: &NurseryRequirements,
    ) -> Option<usize> {
        self.nonmoving_generation.prepare_nursery(mature_space, requirements)
    }
}
