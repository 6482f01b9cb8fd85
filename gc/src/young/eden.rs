//! Eden and two survivor spaces, as in Ungar's generation scavenging (1984).
//!
//! ```text
//! | survivor space 0 | survivor space 1 | eden |
//! ```
//!
//! Mutators allocate in eden. A collection copies the survivors of eden to the empty survivor space and
//! promotes those of the occupied one, and then the survivor spaces swap roles.
//!
//! The three subspaces lie in one address range that the mature space reserves for them, so one
//! comparison identifies a young object. Each is touched only as far as it is used, so no survivor ratio
//! has to be tuned. After an aborted collection the objects are promoted in place: the mature space keeps
//! the range, and the next nursery gets a new one.

use super::scavenge::run_scavenge;
use super::to_space::SurvivorSpaces;
use super::{NurseryRequirements, SurvivalStats, YoungCollectionContext, YoungGeneration};
use crate::memory::card::DIRTY_FOR_ALL;
use crate::memory::{
    AddressRange, BLOCK_BYTES, CARD_BYTES, HUGE_PAGE_BYTES, OBJECT_ALIGNMENT, coalesce_ranges,
};
use crate::mutator::{AllocationRequest, Hole, LARGE_OBJECT_THRESHOLD_BYTES, Nursery};
use crate::object::{HeapMemory, poison_range};
use crate::space::{MatureSpace, Space};
use parking_lot::Mutex;
use std::sync::Arc;

/// Eden is the last subspace, so that promotion in place leaves the unused addresses in one piece.
const EDEN_INDEX: usize = 2;
/// The empty survivor space is prefaulted for up to this many bytes more than survived last time.
const SURVIVOR_PREFAULT_MARGIN_BYTES: usize = HUGE_PAGE_BYTES / 2;

pub(crate) struct Eden {
    heap_memory: Arc<HeapMemory>,
    /// The maximum size that each of `subspaces` may need.
    max_subspace_bytes: [usize; 3],
    /// The two survivor spaces, and eden. All are empty while no address range is reserved.
    subspaces: [AddressRange; 3],
    /// For each subspace, the end of the pages that have been touched or soon will be.
    touched_ends: [usize; 3],
    nursery: Nursery,
    /// The objects in the occupied survivor space.
    survivor_range: AddressRange,
    /// The index in `subspaces` of the empty survivor space.
    empty_survivor_index: usize,
    /// The part of the heap limit that the subspaces take: their touched pages, without those that a collection has only
    /// begun to fill.
    footprint_bytes: usize,
    /// Whether a completed collection overwrites the collected ranges with `poison_range`.
    should_poison: bool,
}

impl Eden {
    /// Returns the sizes of the subspaces for a nursery of up to `max_nursery_bytes`, of which up to
    /// `max_survivor_bytes` stay young.
    pub fn compute_subspace_sizes(max_nursery_bytes: usize, max_survivor_bytes: usize) -> [usize; 3] {
        let granularity = if max_nursery_bytes < HUGE_PAGE_BYTES { BLOCK_BYTES } else { HUGE_PAGE_BYTES };
        [max_survivor_bytes, max_survivor_bytes, max_nursery_bytes]
            .map(|bytes| bytes.min(max_nursery_bytes).next_multiple_of(granularity))
    }

    pub fn new(heap_memory: Arc<HeapMemory>, max_subspace_bytes: [usize; 3], should_poison: bool) -> Self {
        debug_assert_eq!(max_subspace_bytes[0], max_subspace_bytes[1]);
        debug_assert!(max_subspace_bytes.iter().all(|bytes| bytes.is_multiple_of(BLOCK_BYTES)));
        Self {
            heap_memory,
            max_subspace_bytes,
            subspaces: Default::default(),
            touched_ends: [0; 3],
            nursery: Nursery::default(),
            survivor_range: 0..0,
            empty_survivor_index: 0,
            footprint_bytes: 0,
            should_poison,
        }
    }

    /// Reserves addresses for the subspaces. The nursery is the prefix of eden that is in use, so eden gets
    /// room for a nursery of `nursery_bytes` to double in size, up to its maximum.
    fn reserve_address_range(&mut self, mature_space: &mut MatureSpace, nursery_bytes: usize) -> Option<()> {
        debug_assert!(self.subspaces.iter().all(AddressRange::is_empty));
        let [survivor_space_bytes, _, max_eden_bytes] = self.max_subspace_bytes;
        let doubled_bytes = (2 * nursery_bytes).max(LARGE_OBJECT_THRESHOLD_BYTES);
        let min_eden_bytes = max_eden_bytes.min(doubled_bytes.next_multiple_of(BLOCK_BYTES));
        let eden_offset = 2 * survivor_space_bytes;
        let (AddressRange { start, end }, is_resident) =
            mature_space.reserve_for_eden(eden_offset + min_eden_bytes, eden_offset + max_eden_bytes)?;
        debug_assert!(start.is_multiple_of(BLOCK_BYTES) && end.is_multiple_of(BLOCK_BYTES));
        debug_assert!(self.heap_memory.block_range.start <= start && end <= self.heap_memory.block_range.end);

        let second_survivor_start = start + survivor_space_bytes;
        let eden_start = start + eden_offset;
        self.subspaces = [start..second_survivor_start, second_survivor_start..eden_start, eden_start..end];
        self.touched_ends =
            self.subspaces.clone().map(|subspace| if is_resident { subspace.end } else { subspace.start });
        Some(())
    }

    /// Records that the first `used_bytes` of a subspace are in use, and returns the newly touched pages.
    fn extend_touched_range(&mut self, subspace_index: usize, used_bytes: usize) -> AddressRange {
        let AddressRange { start, end } = self.subspaces[subspace_index];
        let old_end = self.touched_ends[subspace_index];
        debug_assert!(start <= old_end && old_end <= end);
        let used_end = start + used_bytes;
        let new_end =
            if used_end <= old_end { old_end } else { used_end.next_multiple_of(HUGE_PAGE_BYTES).min(end) };
        self.touched_ends[subspace_index] = new_end;
        old_end..new_end
    }

    fn get_touched_bytes(&self) -> usize {
        self.subspaces
            .iter()
            .zip(self.touched_ends)
            .map(|(subspace, touched_end)| touched_end - subspace.start)
            .sum()
    }

    /// Releases the touched pages beyond the first `used_bytes` of each subspace to the operating system.
    fn release_unused_pages(&mut self, used_bytes: [usize; 3]) {
        for ((subspace, touched_end), used_bytes) in
            self.subspaces.iter().zip(&mut self.touched_ends).zip(used_bytes)
        {
            let unused_range = (subspace.start + used_bytes).next_multiple_of(BLOCK_BYTES)..*touched_end;
            if !unused_range.is_empty() {
                let clean_state = 0;
                self.heap_memory.cards.set_young_cards(&unused_range, clean_state);
                // The mature space will take these blocks back as free ones, which have no object starts.
                self.heap_memory.start_bitmap.clear_range(&unused_range);
                *touched_end = unused_range.start;
                self.heap_memory.reservation.release_to_os(unused_range);
            }
        }
    }
}

impl YoungGeneration for Eden {
    fn allocate_tlab(
        &self,
        _: &Mutex<MatureSpace>,
        request: AllocationRequest,
        _: &mut Vec<Hole>,
    ) -> Option<AddressRange> {
        let range = self.nursery.allocate_range(request)?;
        debug_assert!(range.len() >= request.min_bytes);
        debug_assert!(
            self.subspaces[EDEN_INDEX].start <= range.start && range.end <= self.subspaces[EDEN_INDEX].end
        );
        // The barrier skips stores to dirty cards, so the cards of young objects are dirtied. Eden holds no old
        // object, so that includes the cards that the range shares with its neighbors.
        let card_range = range.start & !(CARD_BYTES - 1)..range.end.next_multiple_of(CARD_BYTES);
        self.heap_memory.cards.set_young_cards(&card_range, DIRTY_FOR_ALL);
        // The bitmap of object starts must be valid in case the range is promoted in place.
        self.heap_memory.start_bitmap.clear_range(&range);
        self.heap_memory.start_bitmap.set_bit(range.start);
        Some(range)
    }

    fn get_allocated_bytes(&self) -> usize {
        self.nursery.get_used_bytes()
    }

    fn get_survivor_bytes(&self) -> usize {
        self.survivor_range.len()
    }

    fn get_young_ranges(&self) -> Vec<AddressRange> {
        coalesce_ranges([self.nursery.get_allocated_ranges(), vec![self.survivor_range.clone()]].concat())
    }

    fn list_spaces(&self) -> Vec<Space> {
        let describe_subspace = |(index, name): (usize, _)| {
            let range = self.subspaces[index].clone();
            Space { name, used_bytes: self.touched_ends[index] - range.start, range }
        };
        [(EDEN_INDEX, "eden"), (0, "survivor space 0"), (1, "survivor space 1")].map(describe_subspace).into()
    }

    fn get_young_bounds(&self) -> AddressRange {
        self.subspaces[0].start..self.subspaces[EDEN_INDEX].end
    }

    fn get_footprint_bytes(&self) -> usize {
        self.footprint_bytes
    }

    fn get_charged_bytes(&self) -> usize {
        0
    }

    fn collect_garbage(&mut self, context: &mut YoungCollectionContext) -> Option<SurvivalStats> {
        debug_assert!(self.empty_survivor_index < EDEN_INDEX);
        let to_range = self.subspaces[self.empty_survivor_index].clone();
        debug_assert!(self.survivor_range.is_empty() || !to_range.contains(&self.survivor_range.start));
        let survivor_spaces = SurvivorSpaces {
            from_range: self.survivor_range.clone(),
            to_range: if context.should_tenure_all { 0..0 } else { to_range.clone() },
        };
        let survival = run_scavenge(context, self.get_young_bounds(), survivor_spaces);
        let touched_bytes = match survival {
            Some(survival) => survival.aged_bytes,
            // An aborted collection has copied at most as much as the budget granted.
            None => context.budget.get_work_counters().total_bytes,
        };
        let previously_touched_bytes = self.touched_ends[self.empty_survivor_index] - to_range.start;
        self.extend_touched_range(self.empty_survivor_index, touched_bytes);
        let survival = survival?;
        debug_assert!(survival.aged_bytes <= to_range.len());
        debug_assert!(!context.should_tenure_all || survival.aged_bytes == 0);

        // The predicate selects the survivors that stay young despite a live bit. A young copy has no live bit.
        context.run_finalizers(|_| false);
        if self.should_poison {
            context.young_ranges.iter().for_each(poison_range);
        }
        self.nursery = Nursery::default();
        // A lookup of an ambiguous word may have recorded starts, which would be wrong for the space's next objects.
        self.heap_memory.start_bitmap.clear_range(&self.survivor_range);
        self.survivor_range = to_range.start..to_range.start + survival.aged_bytes;
        self.empty_survivor_index = 1 - self.empty_survivor_index;
        let card_range = to_range.start..self.survivor_range.end.next_multiple_of(CARD_BYTES);
        self.heap_memory.cards.set_young_cards(&card_range, DIRTY_FOR_ALL);
        self.footprint_bytes += survival.aged_bytes.saturating_sub(previously_touched_bytes);
        Some(survival)
    }

    fn release_to_mature_space(&mut self, mature_space: &mut MatureSpace) {
        let subspaces = std::mem::take(&mut self.subspaces);
        let touched_ends = std::mem::take(&mut self.touched_ends);
        for (subspace, touched_end) in subspaces.into_iter().zip(touched_ends).rev() {
            debug_assert!(subspace.start <= touched_end && touched_end <= subspace.end);
            if !subspace.is_empty() {
                let clean_state = 0;
                self.heap_memory.cards.set_young_cards(&(subspace.start..touched_end), clean_state);
                mature_space.reclaim_from_eden(subspace, touched_end);
            }
        }
        self.nursery = Nursery::default();
        self.survivor_range = 0..0;
        self.footprint_bytes = 0;
    }

    fn prepare_nursery(
        &mut self,
        mature_space: &mut MatureSpace,
        requirements: &NurseryRequirements,
    ) -> Option<usize> {
        let NurseryRequirements { requested_bytes, prefaulter, .. } = *requirements;
        debug_assert!(requested_bytes <= LARGE_OBJECT_THRESHOLD_BYTES);
        let target_bytes = requirements.nursery_bytes.max(requested_bytes);
        let survivor_bytes = self.survivor_range.len();
        if self.subspaces[EDEN_INDEX].len() < target_bytes && survivor_bytes == 0 {
            self.release_to_mature_space(mature_space);
            self.reserve_address_range(mature_space, target_bytes)?;
        }
        let eden = self.subspaces[EDEN_INDEX].clone();

        // Half of the available memory is the copy reserve. If the copies need more, the collection aborts.
        let available_bytes = mature_space
            .sweep_until_available(2 * target_bytes + survivor_bytes)
            .saturating_sub(survivor_bytes);
        let affordable_bytes = (available_bytes / 2).max(requested_bytes.min(available_bytes));
        let nursery_bytes = target_bytes.min(eden.len()).min(affordable_bytes) & !(OBJECT_ALIGNMENT - 1);
        self.nursery = Nursery::new(std::iter::once(eden.start..eden.start + nursery_bytes));

        let new_eden_pages = self.extend_touched_range(EDEN_INDEX, nursery_bytes);
        // Pages that the subspaces do not need now may stay resident, as long as the copy reserve remains.
        let is_memory_short = self.get_touched_bytes() + HUGE_PAGE_BYTES + nursery_bytes > available_bytes;
        if is_memory_short {
            let mut used_bytes = [survivor_bytes, survivor_bytes, nursery_bytes];
            used_bytes[self.empty_survivor_index] = 0;
            self.release_unused_pages(used_bytes);
        } else if let Some(promotion_bytes) = requirements.expected_promotion_bytes {
            // A pause should take no page fault, even if much more survives than last time.
            let expected_survivor_bytes = survivor_bytes + nursery_bytes.min(SURVIVOR_PREFAULT_MARGIN_BYTES);
            let new_survivor_pages =
                self.extend_touched_range(self.empty_survivor_index, expected_survivor_bytes);
            prefaulter.enqueue_range(new_survivor_pages);
            let promotion_bytes =
                promotion_bytes.min(available_bytes.saturating_sub(self.get_touched_bytes()));
            if let Some(blocks) = mature_space.take_blocks_to_prefault(promotion_bytes) {
                prefaulter.enqueue_range(blocks);
            }
            // The mutator faults in the first huge page of eden itself.
            prefaulter
                .enqueue_range(new_eden_pages.start.max(eden.start + HUGE_PAGE_BYTES)..new_eden_pages.end);
        }
        self.footprint_bytes =
            if is_memory_short { nursery_bytes + survivor_bytes } else { self.get_touched_bytes() };
        (nursery_bytes >= requested_bytes).then_some(nursery_bytes)
    }
}
