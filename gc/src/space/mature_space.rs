//! The mature space: the block space and the large object space under one heap limit.
//!
//! Memory comes first from what is free and resident, then from sweeping, and only then from *fresh* pages,
//! which are not resident, because the first touch of a page costs more than either. Once the space is
//! fragmented, holes come first.
//!
//! The holes are the clear ranges of the live bitmap. Eden borrows its addresses from the block space, but is
//! not part of the footprint. An allocator *acquires* a *span*, a range of whole blocks, and owns it until it
//! releases the span back to this space. That is distinct from releasing free memory to the operating system.

use super::SlidingCompactor;
use super::Space;
use super::block_space::{BlockSpace, SpanSearch};
use super::block_summary::BlockSummary;
use super::large_object_space::{self, LargeObjectSpace};
use crate::memory::card::DIRTY_FOR_MARKER;
use crate::memory::{AddressRange, BLOCK_BYTES, HUGE_PAGE_BYTES, OBJECT_ALIGNMENT, PAGE_BYTES};
use crate::object::{FinalizerTable, HeapMemory, HeapRegion, RegionSizes};
use crate::policy::Pacer;
use crate::trace::ResolvedRoots;
use std::sync::Arc;

/// The bytes that are released to the operating system at a time, so that no pause waits long for a release.
const RELEASE_STEP_BYTES: usize = HUGE_PAGE_BYTES;
/// This much free memory stays resident for the next allocations.
const MIN_RESIDENT_FREE_BYTES: usize = 6 << 20;
/// The maximum target for prefaulting. It is rounded up to a huge page, and the result must not exceed
/// [`MIN_RESIDENT_FREE_BYTES`], or the pages could be released again.
const MAX_PREFAULT_TARGET_BYTES: usize = MIN_RESIDENT_FREE_BYTES - HUGE_PAGE_BYTES;
/// The space can count as fragmented only if its holes exceed this fraction (1/N) of the footprint.
const FRAGMENTATION_THRESHOLD_DIVISOR: usize = 8;
/// This fraction (1/N) of the heap limit is reserved for evacuated copies, so that a fragmented heap can be repaired.
const EVACUATION_RESERVE_DIVISOR: usize = 16;
/// The maximum bytes of sparse blocks that one cycle selects for evacuation. It bounds the time that the
/// initial mark takes to select them.
const MAX_COLLECTION_SET_BYTES: usize = 64 << 20;

pub(crate) struct MatureSpace {
    pub heap_memory: Arc<HeapMemory>,
    block_space: BlockSpace,
    large_object_space: LargeObjectSpace,
    /// The part of the heap limit that the footprint may not use, because eden's nursery and survivors take
    /// it. While the plan sizes a nursery, it also includes the pages of a large object that must fit.
    eden_reserved_bytes: usize,
    /// The part of the heap limit that only an evacuation may use. Without it, a full and fragmented heap
    /// could not be defragmented.
    pub(super) evacuation_reserve_bytes: usize,
    /// The footprint that the space is expected to reach before the next sweep.
    target_footprint_bytes: usize,
    /// The size that the footprint and eden together should not exceed. Beyond it, the space may count as
    /// fragmented.
    soft_limit_bytes: usize,
    /// The largest size that the footprint and eden together have had so far.
    peak_footprint_bytes: usize,
    /// The part of the allocated bytes that the young generation holds.
    pub young_charged_bytes: usize,
    /// Whether the latest allocation that needed fresh pages was a large object.
    is_large_object_space_growing: bool,
}

impl MatureSpace {
    /// Returns the sizes of the *regions*, the address ranges to reserve, for a heap of `limit_bytes`. Those
    /// of the blocks and of the large objects both exceed the limit, because freed memory leaves gaps in them,
    /// which cost only address space.
    pub fn compute_region_sizes(limit_bytes: usize) -> RegionSizes {
        RegionSizes {
            // Only the plans without a mature space, such as `semispace`, use the contiguous region.
            contiguous_bytes: 0,
            block_bytes: limit_bytes + limit_bytes / 2 + HUGE_PAGE_BYTES,
            large_object_bytes: large_object_space::compute_region_size(limit_bytes),
        }
    }

    pub fn new(heap_memory: Arc<HeapMemory>, pacer: &Pacer, should_poison: bool) -> Self {
        Self {
            block_space: BlockSpace::new(heap_memory.clone(), should_poison),
            large_object_space: LargeObjectSpace::new(heap_memory.clone(), should_poison),
            heap_memory,
            eden_reserved_bytes: 0,
            evacuation_reserve_bytes: 0,
            target_footprint_bytes: pacer.compute_deadline_bytes(),
            soft_limit_bytes: pacer.compute_soft_limit_bytes(),
            peak_footprint_bytes: 0,
            young_charged_bytes: 0,
            is_large_object_space_growing: false,
        }
    }

    /// Sets the part of the heap limit that the space must leave for eden, and for a large object that is about to be
    /// allocated.
    pub fn reserve_for_young(&mut self, reserved_bytes: usize) {
        self.eden_reserved_bytes = reserved_bytes;
    }

    /// Releases the free memory that no longer fits in the heap limit beside the reserves.
    pub fn enforce_heap_limit(&mut self) {
        while self.trim_free_memory(self.get_available_bytes()) {}
    }

    /// Sets aside part of the heap limit for evacuated copies if `can_evacuate`, and otherwise releases that part.
    pub fn reserve_for_evacuation(&mut self, can_evacuate: bool) {
        self.evacuation_reserve_bytes =
            if can_evacuate { self.heap_memory.limit_bytes / EVACUATION_RESERVE_DIVISOR } else { 0 };
    }

    pub fn get_evacuation_reserve_bytes(&self) -> usize {
        self.evacuation_reserve_bytes
    }

    /// Returns the addresses that may hold objects: those of the large objects, and then those of the blocks.
    pub fn get_used_address_ranges(&self) -> [AddressRange; 2] {
        [
            self.large_object_space.pool.get_used_address_range(),
            self.block_space.pool.get_used_address_range(),
        ]
    }

    pub fn list_spaces(&self) -> Vec<Space> {
        let HeapMemory { block_range, large_object_range, .. } = &*self.heap_memory;
        let [large_object_bytes, block_bytes] = self.get_used_address_ranges().map(|range| range.len());
        vec![
            Space { name: "blocks", range: block_range.clone(), used_bytes: block_bytes },
            Space {
                name: "large objects",
                range: large_object_range.clone(),
                used_bytes: large_object_bytes,
            },
        ]
    }

    /// Returns the size of the blocks and pages that are not entirely free. This is what the heap limit
    /// bounds.
    pub fn get_footprint_bytes(&self) -> usize {
        self.block_space.pool.get_used_bytes() + self.large_object_space.pool.get_used_bytes()
    }

    fn get_footprint_with_eden_bytes(&self) -> usize {
        self.get_footprint_bytes() + self.eden_reserved_bytes
    }

    /// Returns the bytes that have been allocated since the last marking ended, minus those that
    /// `release_span` has freed again.
    pub fn get_allocated_bytes(&self) -> usize {
        self.block_space.allocated_bytes + self.large_object_space.allocated_bytes
    }

    /// Returns the free bytes in the blocks that are not entirely free.
    pub fn get_hole_bytes(&self) -> usize {
        self.block_space.wasted_bytes + self.block_space.usable_bytes
    }

    /// Returns the bytes in holes that allocation skips, because they are too short or their block has too
    /// little free space.
    pub fn get_wasted_bytes(&self) -> usize {
        self.block_space.wasted_bytes
    }

    /// Whether the space is fragmented, or exceeds `target_footprint_bytes` with over 1/8 of its footprint in
    /// holes that allocation skips.
    pub fn needs_evacuation(&self) -> bool {
        let footprint_bytes = self.get_footprint_bytes();
        let exceeds_target = footprint_bytes > self.target_footprint_bytes;
        let is_wasteful = self.get_wasted_bytes() > footprint_bytes / FRAGMENTATION_THRESHOLD_DIVISOR;
        (exceeds_target && is_wasteful) || self.is_fragmented()
    }

    /// Whether the space exceeds its soft limit, and holes are a significant part of it.
    pub fn is_fragmented(&self) -> bool {
        self.get_footprint_with_eden_bytes() > self.soft_limit_bytes
            && self.get_hole_bytes() > self.get_footprint_bytes() / FRAGMENTATION_THRESHOLD_DIVISOR
    }

    fn get_resident_free_bytes(&self) -> usize {
        self.block_space.pool.get_resident_free_bytes()
            + self.large_object_space.pool.get_resident_free_bytes()
    }

    /// Returns the heap limit, minus the reserves for eden and for evacuation.
    fn get_max_footprint_bytes(&self) -> usize {
        self.heap_memory.limit_bytes.saturating_sub(self.eden_reserved_bytes + self.evacuation_reserve_bytes)
    }

    /// Returns the bytes by which the footprint may still grow.
    pub fn get_available_bytes(&self) -> usize {
        self.get_max_footprint_bytes().saturating_sub(self.get_footprint_bytes())
    }

    /// Sweeps until `required_bytes` are available or the sweep is finished. Returns the available bytes.
    pub fn sweep_until_available(&mut self, required_bytes: usize) -> usize {
        while self.get_available_bytes() < required_bytes && self.sweep_step() {}
        self.get_available_bytes()
    }

    /// Takes a span: either one block with a hole of at least `min_bytes`, or free blocks of up to about
    /// `desired_bytes`.
    pub fn acquire_span(&mut self, min_bytes: usize, desired_bytes: usize) -> Option<AddressRange> {
        self.search_for_span(min_bytes, desired_bytes, &mut SpanSearch::for_one_span())
    }

    /// Like [`Self::acquire_span`], for an allocator that uses every hole. Also returns the summary of the span's
    /// first block.
    pub(super) fn acquire_nursery_span(
        &mut self,
        min_bytes: usize,
        desired_bytes: usize,
        search: &mut SpanSearch,
    ) -> Option<(AddressRange, BlockSummary)> {
        // In a full heap any hole is accepted, because the search for one of `min_bytes` would sweep the whole heap.
        let min_bytes = if self.get_available_bytes() < BLOCK_BYTES { OBJECT_ALIGNMENT } else { min_bytes };
        let span = self.search_for_span(min_bytes, desired_bytes, search)?;
        let summary = self.block_space.claim_all_holes(&span);
        Some((span, summary))
    }

    fn search_for_span(
        &mut self,
        min_bytes: usize,
        desired_bytes: usize,
        search: &mut SpanSearch,
    ) -> Option<AddressRange> {
        let max_footprint_bytes = self.get_max_footprint_bytes();
        let previous_resident_bytes = self.get_resident_bytes();
        // Each large object that the sweep frees leaves more of the limit for blocks.
        let span = loop {
            let block_limit_bytes =
                max_footprint_bytes.saturating_sub(self.large_object_space.pool.get_used_bytes());
            let prefers_holes = self.is_fragmented();
            let span = self.block_space.acquire_span(
                min_bytes,
                desired_bytes,
                block_limit_bytes,
                prefers_holes,
                search,
            );
            if span.is_some() || !self.large_object_space.sweep_step() {
                break span;
            }
        };
        let is_large_object = false;
        self.record_growth(previous_resident_bytes, is_large_object);
        span
    }

    /// Takes contiguous free blocks of at least `min_bytes` and at most `max_bytes`.
    pub fn acquire_free_blocks(&mut self, min_bytes: usize, max_bytes: usize) -> Option<AddressRange> {
        self.block_space.acquire_free_blocks(min_bytes, max_bytes.min(self.get_available_bytes()))
    }

    /// Reserves whole blocks for eden, which do not count toward the footprint. Returns them, and whether
    /// they are resident. Fails while the space exceeds its soft limit, because each eden that is promoted in place
    /// would add to its holes.
    pub fn reserve_for_eden(&mut self, min_bytes: usize, max_bytes: usize) -> Option<(AddressRange, bool)> {
        if self.get_footprint_bytes() > self.soft_limit_bytes {
            return None;
        }
        self.block_space.pool.reserve_for_eden(min_bytes, max_bytes)
    }

    /// Takes back `range`, which was reserved for eden. Everything in it that is not old becomes free.
    /// `touched_end` is the end of the part that eden has used, and the rest must not be resident.
    pub fn reclaim_from_eden(&mut self, range: AddressRange, touched_end: usize) {
        self.block_space.reclaim_from_eden(range, touched_end);
    }

    /// Withdraws sparse blocks from allocation, and returns them in the reverse of the order in which to evacuate them.
    /// Their holes are unusable during the cycle, which needs some free memory to finish. So they take at most 3/4 of the
    /// memory beyond `occupancy_bytes`, the size of the old objects. Each of `failure_count` recently cancelled
    /// evacuations quarters the amount, which bounds the growth that failures cause.
    pub fn take_sparse_blocks(&mut self, occupancy_bytes: usize, failure_count: u32) -> Vec<AddressRange> {
        let max_bytes = MAX_COLLECTION_SET_BYTES
            .min(self.heap_memory.limit_bytes.saturating_sub(occupancy_bytes) / 4 * 3);
        // More than the excess would leave too few holes for the cycle, so the footprint would grow instead.
        let excess_bytes =
            self.get_footprint_bytes().checked_sub(self.target_footprint_bytes).unwrap_or(max_bytes);
        let block_count = max_bytes.min(excess_bytes).div_ceil(BLOCK_BYTES);
        self.block_space.take_sparse_blocks(block_count.div_ceil(4usize.saturating_pow(failure_count)))
    }

    /// Visits the holes of `span`, which has just been acquired, in address order.
    pub fn for_each_hole(&self, span: &AddressRange, visit: impl FnMut(AddressRange)) {
        self.block_space.for_each_hole(span, visit);
    }

    /// Under `--verify`, overwrites everything in `span` that is not live, as releasing it would.
    pub fn poison_holes(&self, span: &AddressRange) {
        self.block_space.poison_holes(span);
    }

    /// Releases `span`, which must have been acquired since the last marking ended. Everything in it that is
    /// not old becomes free.
    pub fn release_span(&mut self, span: AddressRange) {
        if !span.is_empty() {
            self.block_space.release_span(span);
        }
    }

    /// Releases `span`, which [`Self::acquire_free_blocks`] has returned in this pause, and which is unwritten.
    pub fn release_unused_span(&mut self, span: AddressRange) {
        self.block_space.release_unused_span(span);
    }

    /// Takes pages for a large object. Returns its addresses, and the length of their prefix that may be
    /// non-zero. The object must be registered as old, or freed, before a marking ends.
    pub fn allocate_large_object(&mut self, size_bytes: usize) -> Option<(AddressRange, usize)> {
        let previous_resident_bytes = self.get_resident_bytes();
        let page_bytes = size_bytes.next_multiple_of(PAGE_BYTES);
        while self.get_available_bytes() < page_bytes && self.large_object_space.sweep_step() {}
        if self.get_available_bytes() < page_bytes {
            return None;
        }
        let allocation = self.large_object_space.allocate_object(size_bytes);
        let is_large_object = true;
        self.record_growth(previous_resident_bytes, is_large_object);
        allocation
    }

    /// Registers a large object that has become old, so that sweeps will visit it.
    pub fn register_old_large_object(&mut self, object_range: &AddressRange) {
        self.large_object_space.register_old_object(object_range);
    }

    pub fn free_large_object(&mut self, object_range: &AddressRange) {
        self.large_object_space.free_object(object_range);
    }

    /// Sweeps as far as necessary to determine whether a large object of `size_bytes` can be allocated.
    pub fn can_fit_large_object(&mut self, size_bytes: usize) -> bool {
        let page_bytes = size_bytes.next_multiple_of(PAGE_BYTES);
        self.sweep_until_available(page_bytes) >= page_bytes
            && self.large_object_space.can_fit_object(size_bytes)
    }

    /// Returns the footprint, plus the free memory that has not been released to the operating system.
    pub fn get_resident_bytes(&self) -> usize {
        self.get_footprint_bytes() + self.get_resident_free_bytes()
    }

    /// Updates the peak after an allocation. Resident free memory also counts against the heap limit, so if
    /// the allocation took fresh pages, this releases excess free memory to make up for them.
    fn record_growth(&mut self, previous_resident_bytes: usize, is_large_object: bool) {
        self.peak_footprint_bytes = self.peak_footprint_bytes.max(self.get_footprint_with_eden_bytes());
        if self.get_resident_bytes() <= previous_resident_bytes {
            return;
        }
        self.is_large_object_space_growing = is_large_object;
        // If a large object needed fresh pages, the resident free memory did not fit it, so only the usual
        // amount is kept. Blocks may be acquired in a pause, which has no time to release more than the limit
        // requires.
        let retained_bytes =
            if is_large_object { self.get_resident_free_limit() } else { self.get_available_bytes() };
        while self.get_resident_bytes() > previous_resident_bytes && self.trim_free_memory(retained_bytes) {}
    }

    /// Begins a lazy sweep with the current live bitmap. Discards the lists of holes. No allocator may go on
    /// using a span that it acquired earlier.
    pub fn begin_sweep(&mut self, pacer: &Pacer) {
        self.target_footprint_bytes = pacer.compute_deadline_bytes();
        self.soft_limit_bytes = pacer.compute_soft_limit_bytes();
        self.block_space.begin_sweep();
        self.large_object_space.begin_sweep();
    }

    pub fn is_swept(&self) -> bool {
        self.large_object_space.is_swept() && self.block_space.is_swept()
    }

    /// Sweeps one large object or a few blocks. Returns `false` if the sweep was already finished.
    pub fn sweep_step(&mut self) -> bool {
        self.large_object_space.sweep_step() || self.block_space.sweep_step()
    }

    pub fn finish_sweep(&mut self) {
        while self.sweep_step() {}
        debug_assert!(self.is_swept());
    }

    /// Returns the free bytes that may stay resident, because they do not raise the resident size
    /// above `peak_footprint_bytes`.
    fn get_resident_free_limit(&self) -> usize {
        let max_resident_bytes = self.peak_footprint_bytes.min(self.soft_limit_bytes);
        let headroom_bytes = max_resident_bytes.saturating_sub(self.get_footprint_with_eden_bytes());
        headroom_bytes.max(MIN_RESIDENT_FREE_BYTES).min(self.get_available_bytes())
    }

    /// Returns the free memory that should be released to the operating system.
    pub fn get_excess_free_bytes(&self) -> usize {
        self.get_resident_free_bytes().saturating_sub(self.get_resident_free_limit())
    }

    /// Returns whether there is memory to sweep, or to release to the operating system.
    pub fn has_background_work(&self) -> bool {
        !self.is_swept() || self.get_excess_free_bytes() > 0
    }

    /// Releases some of the excess free memory, or of any free memory if the heap `is_idle`. Returns whether there was any.
    pub fn trim_step(&mut self, is_idle: bool) -> bool {
        self.trim_free_memory(if is_idle { 0 } else { self.get_resident_free_limit() })
    }

    /// If more than `retained_bytes` of free memory are resident, releases up to [`RELEASE_STEP_BYTES`] to
    /// the operating system. Returns whether it released any.
    fn trim_free_memory(&mut self, retained_bytes: usize) -> bool {
        let excess_bytes = self.get_resident_free_bytes().saturating_sub(retained_bytes);
        if excess_bytes == 0 {
            return false;
        }
        let release_bytes = excess_bytes.min(RELEASE_STEP_BYTES).next_multiple_of(BLOCK_BYTES);
        // The space that is not growing releases its memory first.
        let pools = if self.is_large_object_space_growing {
            [&mut self.block_space.pool, &mut self.large_object_space.pool]
        } else {
            [&mut self.large_object_space.pool, &mut self.block_space.pool]
        };
        pools.into_iter().any(|pool| pool.release_to_os(release_bytes))
    }

    /// If a commit has failed in either region since the previous call, decommits the unused memory of both.
    pub fn decommit_unused_memory(&mut self) {
        let has_block_commit_failed = self.block_space.pool.take_commit_failure();
        let has_large_object_commit_failed = self.large_object_space.pool.take_commit_failure();
        if has_block_commit_failed || has_large_object_commit_failed {
            self.finish_sweep();
            self.block_space.pool.decommit_free_memory();
            self.large_object_space.pool.decommit_free_memory();
        }
    }

    pub fn get_block_region(&self) -> Arc<HeapRegion> {
        self.block_space.pool.region.clone()
    }

    /// Returns fresh blocks to prefault, if the resident free blocks total less than `promotion_bytes`, the
    /// bytes that the next collection is expected to promote.
    pub fn take_blocks_to_prefault(&mut self, promotion_bytes: usize) -> Option<AddressRange> {
        if self.is_fragmented() {
            return None;
        }
        let max_bytes = self.get_available_bytes().saturating_sub(self.get_resident_free_bytes());
        self.block_space.take_blocks_to_prefault(promotion_bytes.min(MAX_PREFAULT_TARGET_BYTES), max_bytes)
    }

    /// Slides the marked objects of the block space together, and returns the bytes moved. Marking must be
    /// complete and every object old, and no blocks may be reserved for eden.
    pub fn compact_blocks(&mut self, roots: &ResolvedRoots, finalizers: &mut FinalizerTable) -> usize {
        debug_assert!(self.is_swept());
        let heap_memory = &*self.heap_memory;
        let [large_object_extent, block_extent] = self.get_used_address_ranges();
        let compactor =
            SlidingCompactor::compute_destinations(heap_memory, block_extent.clone(), &roots.ambiguous);
        finalizers.process_old_entries(|object| compactor.get_forwarded_object(object));
        let (compacted_ranges, moved_bytes) = compactor.move_objects(&roots.exact, &[large_object_extent]);

        // The cards that are dirty for the marker are stale, and the compactor has overwritten the bitmap of
        // object starts. A search for an object walks forward from a recorded start, so one start for each
        // block keeps that walk short.
        let should_continue = || true;
        let ignore_dirty_range = |_: AddressRange| {};
        heap_memory.cards.clean_in_pause(
            std::slice::from_ref(&block_extent),
            DIRTY_FOR_MARKER,
            should_continue,
            ignore_dirty_range,
        );
        heap_memory.start_bitmap.clear_range(&block_extent);
        for (_, object_range) in
            compacted_ranges.into_iter().flat_map(|range| heap_memory.shapes.iter_objects(range))
        {
            if object_range.start / BLOCK_BYTES != object_range.end / BLOCK_BYTES {
                heap_memory.record_object_start(&object_range);
            }
        }
        // Every block counts as in use until the next sweep finds the free ones.
        self.block_space.mark_all_owned();
        moved_bytes
    }
}
