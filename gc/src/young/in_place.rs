//! A young generation in the holes of the mature space, whose survivors never move.
//!
//! 1. Mutators allocate in the holes of a [`HoleNursery`].
//! 2. A collection sets the live bits of the survivors; see [`sticky_marks`].
//! 3. The gaps between the survivors are the holes of the next nursery.
//! 4. The objects that survived for the first time lose their live bits again, and so stay young. They are
//!    *aged*, and the aged bitmap covers them.
//!
//! The generation retains its blocks from one collection to the next, so they stay in the cache, and a
//! block without survivors costs a collection only one look at its bitmap.

use super::{NurseryRequirements, SurvivalStats, YoungCollectionContext, YoungGeneration, sticky_marks};
use crate::config::HeapScan;
use crate::memory::card::DIRTY_FOR_ALL;
use crate::memory::{AddressRange, CARD_BYTES, HUGE_PAGE_BYTES, coalesce_ranges, subtract_ranges};
use crate::mutator::{AllocationRequest, Hole};
use crate::object::{ExactScanner, HeapMemory};
use crate::space::{HoleNursery, MatureSpace};
use crate::trace::ObjectFinder;
use parking_lot::Mutex;
use std::sync::Arc;

pub(crate) struct NonMovingYoungGeneration {
    heap_memory: Arc<HeapMemory>,
    heap_scan: HeapScan,
    hole_nursery: HoleNursery,
    /// The blocks that hold objects that have survived one collection, in address order.
    aged_spans: Vec<AddressRange>,
    /// The size of those objects.
    aged_bytes: usize,
    /// The size that was requested for the current nursery.
    pub(super) target_nursery_bytes: usize,
}

impl NonMovingYoungGeneration {
    /// See [`HoleNursery::new`] for `preferred_hole_bytes`.
    pub fn new(heap_memory: Arc<HeapMemory>, heap_scan: HeapScan, preferred_hole_bytes: usize) -> Self {
        Self {
            hole_nursery: HoleNursery::new(heap_memory.clone(), preferred_hole_bytes),
            heap_memory,
            heap_scan,
            aged_spans: Vec::new(),
            aged_bytes: 0,
            target_nursery_bytes: 0,
        }
    }

    /// Collects with `trace`, which must set the live bits of every survivor that stays in the nursery's
    /// blocks, or return `None` to abort.
    pub(super) fn collect_with_tracer(
        &mut self,
        context: &mut YoungCollectionContext,
        trace: impl FnOnce(&mut YoungCollectionContext) -> Option<SurvivalStats>,
    ) -> Option<SurvivalStats> {
        debug_assert!(context.should_tenure_all || !context.should_release_blocks);
        let heap_memory = &*self.heap_memory;
        self.hole_nursery.clean_young_cards(context.young_ranges);
        let Some(survival) = trace(context) else {
            // The objects that were to stay young have live bits but no marks, and must be promoted like the others.
            for span in self.hole_nursery.get_owned_spans() {
                heap_memory.get_live_bitmap().subtract_bitmap(&heap_memory.aged_bitmap, &span);
            }
            return None;
        };
        debug_assert!(!context.should_tenure_all || survival.aged_bytes == 0);
        context.run_finalizers(|object| self.heap_memory.aged_bitmap.is_set(object.0));
        if context.should_release_blocks {
            self.release_to_mature_space(context.mature_space);
        } else {
            self.retain_blocks(context.mature_space, survival);
        }
        Some(survival)
    }

    /// Finds the holes between the survivors, and makes the aged objects young again.
    fn retain_blocks(&mut self, mature_space: &mut MatureSpace, survival: SurvivalStats) {
        let heap_memory = &*self.heap_memory;
        let aged_bitmap = &heap_memory.aged_bitmap;
        // Either this collection or the previous one may have set aged bits.
        let may_have_aged_bits = survival.aged_in_place_bytes > 0 || self.aged_bytes > 0;
        // A block with an aged object must stay in the young generation, even if it has no usable hole.
        let mut aged_blocks = Vec::new();
        self.hole_nursery.retain_reusable_blocks(
            mature_space,
            self.target_nursery_bytes,
            survival.promoted_in_place_bytes,
            |block| {
                // The intersection also clears the aged bits of the objects that have died.
                let has_aged_objects =
                    may_have_aged_bits && aged_bitmap.intersect_with(heap_memory.get_live_bitmap(), block);
                if has_aged_objects {
                    aged_blocks.push(block.clone());
                }
                has_aged_objects
            },
        );
        self.aged_spans = coalesce_ranges(aged_blocks);
        for span in &self.aged_spans {
            heap_memory.get_live_bitmap().subtract_bitmap(aged_bitmap, span);
        }
        self.aged_bytes = survival.aged_in_place_bytes;
    }
}

impl YoungGeneration for NonMovingYoungGeneration {
    fn allocate_tlab(
        &self,
        mature_space: &Mutex<MatureSpace>,
        request: AllocationRequest,
        later_holes: &mut Vec<Hole>,
    ) -> Option<AddressRange> {
        let remaining_bytes = self.hole_nursery.get_remaining_bytes();
        if remaining_bytes == 0 && !request.has_collected {
            return None;
        }
        let desired_bytes = request.desired_bytes.min(remaining_bytes).max(request.min_bytes);
        let request = AllocationRequest { desired_bytes, ..request };
        let range = match self.hole_nursery.allocate_tlab(request, self.aged_bytes > 0, later_holes) {
            Ok(range) => range,
            Err(_) => {
                let mature_space = &mut *mature_space.lock();
                let allocated_before = mature_space.get_allocated_bytes();
                let range = self.hole_nursery.allocate_overflow(mature_space, request);
                mature_space.young_charged_bytes += mature_space.get_allocated_bytes() - allocated_before;
                range?
            }
        };
        // The barrier skips stores to dirty cards, and stores to young objects need no barrier.
        let long_holes = later_holes.iter().filter(|[start, end]| end - start >= CARD_BYTES);
        for hole in long_holes.map(|&[start, end]| start..end).chain([range.clone()]) {
            self.heap_memory.cards.set_young_cards(&hole, DIRTY_FOR_ALL);
            // A search for an object in this hole walks forward from this bit.
            self.heap_memory.start_bitmap.set_bit(hole.start);
        }
        Some(range)
    }

    fn moves_survivors(&self) -> bool {
        false
    }

    fn get_allocated_bytes(&self) -> usize {
        self.hole_nursery.get_allocated_bytes()
    }

    fn get_survivor_bytes(&self) -> usize {
        self.aged_bytes
    }

    fn get_young_ranges(&self) -> Vec<AddressRange> {
        let mut ranges = self.hole_nursery.get_allocated_ranges();
        // Where no TLAB has been, there is free memory among the aged objects.
        let is_aged = true;
        let unswept_parts = subtract_ranges(&self.aged_spans, &ranges);
        ranges.extend(
            unswept_parts
                .into_iter()
                .flat_map(|part| self.heap_memory.aged_bitmap.iter_ranges(part, is_aged)),
        );
        coalesce_ranges(ranges)
    }

    fn get_young_bounds(&self) -> AddressRange {
        self.heap_memory.block_range.clone()
    }

    fn get_footprint_bytes(&self) -> usize {
        0
    }

    fn get_charged_bytes(&self) -> usize {
        self.hole_nursery.charged_bytes()
    }

    fn collect_garbage(&mut self, context: &mut YoungCollectionContext) -> Option<SurvivalStats> {
        let heap_scan = self.heap_scan;
        self.collect_with_tracer(context, |context| match heap_scan {
            HeapScan::Exact => sticky_marks::trace_survivors(ExactScanner, context),
            HeapScan::Conservative => {
                let finder =
                    ObjectFinder { heap_memory: context.heap_memory, young_ranges: context.young_ranges };
                sticky_marks::trace_survivors(finder, context)
            }
        })
    }

    fn release_to_mature_space(&mut self, mature_space: &mut MatureSpace) {
        // An aborted collection may have set aged bits in any block.
        for span in self.hole_nursery.release_blocks(mature_space) {
            self.heap_memory.aged_bitmap.clear_card_range(&span);
        }
        self.aged_spans = Vec::new();
        self.aged_bytes = 0;
    }

    fn prepare_nursery(
        &mut self,
        mature_space: &mut MatureSpace,
        requirements: &NurseryRequirements,
    ) -> Option<usize> {
        let NurseryRequirements { nursery_bytes, requested_bytes, prefaulter, .. } = *requirements;
        let [_, blocks_before] = mature_space.get_used_address_ranges();
        self.target_nursery_bytes = nursery_bytes.max(requested_bytes);
        let available_bytes =
            self.hole_nursery.prepare_nursery(mature_space, self.target_nursery_bytes, requested_bytes);
        let [_, blocks_after] = mature_space.get_used_address_ranges();
        // The mutator faults in the first new huge page itself.
        prefaulter.enqueue_range((blocks_before.end + 1).next_multiple_of(HUGE_PAGE_BYTES)..blocks_after.end);
        if let Some(promotion_bytes) = requirements.expected_promotion_bytes
            && let Some(blocks) = mature_space.take_blocks_to_prefault(promotion_bytes)
        {
            prefaulter.enqueue_range(blocks);
        }
        available_bytes
    }
}
