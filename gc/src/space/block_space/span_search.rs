//! The choice of the blocks that an allocator gets next.

use super::{BlockSpace, OCCUPANCY_CLASS_COUNT, SWEEP_STEP_BYTES};
use crate::memory::{AddressRange, BLOCK_BYTES};
use crate::space::block_summary::{BlockState, BlockSummary, MIN_HOLE_BYTES, MIN_RECYCLABLE_BYTES};
use std::collections::VecDeque;

/// A hole of this size is as good for bump allocation as a free block. Shorter ones are used before more is
/// swept only if the recyclable blocks have [`SWEEP_STEP_BYTES`] in holes.
const PREFERRED_HOLE_BYTES: usize = BLOCK_BYTES / 4;
/// The maximum number of sweep steps to find one span, if non-resident blocks are available instead. This
/// bounds the latency of an allocation.
const MAX_SWEEP_STEPS_PER_SPAN: usize = 2;
/// That maximum for all the spans of one nursery, which a pause acquires. It is higher because a single span of
/// non-resident blocks can fill the nursery, and its survivors then keep those blocks in use.
const MAX_SWEEP_STEPS_PER_NURSERY: usize = 32;
/// The maximum number of blocks to examine in a size class whose holes may or may not be long enough.
const MAX_PROBE_COUNT: usize = 16;
/// The occupancy classes whose small holes are used in preference to free blocks in a fragmented heap: those
/// under three quarters live.
const REUSABLE_OCCUPANCY_CLASS_COUNT: usize = 3;

/// The state of a search for spans.
pub(in crate::space) struct SpanSearch {
    /// The bytes that each hole takes off a block's yield, if the allocator uses every hole.
    hole_cost_bytes: Option<usize>,
    remaining_sweep_steps: usize,
}

impl SpanSearch {
    pub fn for_one_span() -> Self {
        Self { hole_cost_bytes: None, remaining_sweep_steps: MAX_SWEEP_STEPS_PER_SPAN }
    }

    /// Creates a search for all the spans of one nursery.
    pub fn for_nursery(hole_cost_bytes: usize) -> Self {
        Self { hole_cost_bytes: Some(hole_cost_bytes), remaining_sweep_steps: MAX_SWEEP_STEPS_PER_NURSERY }
    }
}

impl BlockSpace {
    /// Takes a span that has a hole of at least `min_bytes`. A span of free blocks has up to `desired_bytes`,
    /// rounded up to whole blocks, and is limited so that the blocks in use total at most `limit_bytes`.
    ///
    /// The sources are tried in this order, and the search restarts after each sweep step:
    ///
    /// 1. If `prefers_holes` (the heap is fragmented), any block with a hole that is long enough. Otherwise, a recyclable
    ///    block with a hole of at least `PREFERRED_HOLE_BYTES`.
    /// 2. Free blocks that are resident.
    /// 3. A recyclable block whose holes are shorter than [`PREFERRED_HOLE_BYTES`], unless sweeping is likely
    ///    to find longer ones.
    /// 4. A bounded amount of sweeping.
    /// 5. For a nursery, a block of small holes that yields enough. If
    ///    `prefers_holes`, one that yields anything comes first.
    /// 6. Free blocks that are not resident: they were never used, or were returned to the OS.
    /// 7. The rest of the sweep, then the small holes, and finally an exhaustive search.
    pub fn acquire_span(
        &mut self,
        min_bytes: usize,
        desired_bytes: usize,
        limit_bytes: usize,
        prefers_holes: bool,
        search: &mut SpanSearch,
    ) -> Option<AddressRange> {
        debug_assert!(min_bytes > 0);
        let min_span_bytes = min_bytes.next_multiple_of(BLOCK_BYTES);
        let SpanSearch { hole_cost_bytes, ref mut remaining_sweep_steps } = *search;
        loop {
            let available_bytes = limit_bytes.saturating_sub(self.pool.get_used_bytes()) & !(BLOCK_BYTES - 1);
            let can_take_free_blocks = min_span_bytes <= available_bytes;
            let max_span_bytes =
                desired_bytes.max(min_bytes).next_multiple_of(BLOCK_BYTES).min(available_bytes);

            if prefers_holes && let Some(block) = self.take_any_recyclable_block(min_bytes, hole_cost_bytes) {
                return Some(block);
            }
            if let Some(block) =
                self.take_recyclable_block(min_bytes.max(PREFERRED_HOLE_BYTES), MAX_PROBE_COUNT)
            {
                return Some(block);
            }
            if can_take_free_blocks
                && let Some(span) = self.pool.take_resident_range(min_span_bytes, max_span_bytes)
            {
                return Some(self.mark_span_owned(span));
            }
            let should_use_non_preferred_holes =
                self.usable_bytes >= SWEEP_STEP_BYTES || self.is_swept() || *remaining_sweep_steps == 0;
            if should_use_non_preferred_holes
                && let Some(block) = self.take_recyclable_block(min_bytes, MAX_PROBE_COUNT)
            {
                return Some(block);
            }
            if *remaining_sweep_steps > 0 && self.sweep_step() {
                *remaining_sweep_steps -= 1;
                continue;
            }
            if let Some(block) = hole_cost_bytes
                .and_then(|cost_bytes| self.take_small_hole_block(cost_bytes, MIN_RECYCLABLE_BYTES))
            {
                return Some(block);
            }
            if can_take_free_blocks
                && let Some(span) = self.pool.take_zeroed_range(min_span_bytes, max_span_bytes)
            {
                return Some(self.mark_span_owned(span));
            }
            if !self.sweep_step() && !self.enable_small_holes(OCCUPANCY_CLASS_COUNT) {
                let max_probe_count = usize::MAX;
                return self.take_recyclable_block(min_bytes, max_probe_count);
            }
        }
    }

    /// Takes a block whose longest hole is the best fit for `min_bytes`, so that the sparsest blocks can become empty. Resorts
    /// to small holes if they may be long enough.
    fn take_any_recyclable_block(
        &mut self,
        min_bytes: usize,
        hole_cost_bytes: Option<usize>,
    ) -> Option<AddressRange> {
        let mut size_classes = min_bytes.ilog2() as usize..self.recyclable_blocks.len();
        if let Some(block) = size_classes
            .find_map(|size_class| self.take_from_size_class(size_class, min_bytes, MAX_PROBE_COUNT))
        {
            return Some(block);
        }
        if let Some(cost_bytes) = hole_cost_bytes {
            let min_yield_bytes = 1;
            return self.take_small_hole_block(cost_bytes, min_yield_bytes);
        }
        if min_bytes < MIN_HOLE_BYTES && self.enable_small_holes(REUSABLE_OCCUPANCY_CLASS_COUNT) {
            return self.take_recyclable_block(min_bytes, MAX_PROBE_COUNT);
        }
        None
    }

    /// Takes one of the sparsest blocks that have only small holes, if it yields `min_yield_bytes` when each costs `hole_cost_bytes`.
    fn take_small_hole_block(
        &mut self,
        hole_cost_bytes: usize,
        min_yield_bytes: usize,
    ) -> Option<AddressRange> {
        let index = self.small_hole_blocks.iter_mut().find_map(|block_indices| {
            let probe_count = block_indices.len().min(MAX_PROBE_COUNT);
            (0..probe_count).find_map(|_| {
                let index = block_indices.pop_back()?;
                let summary = self.summaries[index];
                if summary.get_wasted_bytes() >= MIN_RECYCLABLE_BYTES / 2
                    && summary.compute_yield_bytes(hole_cost_bytes) >= min_yield_bytes
                {
                    return Some(index);
                }
                block_indices.push_front(index);
                None
            })
        })?;
        self.wasted_bytes -= self.summaries[index].get_wasted_bytes();
        Some(self.get_block_range(index))
    }

    /// Makes the small holes of one block usable, from the sparsest of the first `class_count` occupancy
    /// classes. Returns whether there was such a block.
    fn enable_small_holes(&mut self, class_count: usize) -> bool {
        let Some(index) = self.small_hole_blocks[..class_count].iter_mut().find_map(VecDeque::pop_back)
        else {
            return false;
        };
        let uses_small_holes = true;
        let summary = BlockSummary::from_live_bitmap(
            &self.heap_memory,
            self.get_block_range(index),
            self.sweep_parity,
            uses_small_holes,
        );
        let old_summary = std::mem::replace(&mut self.summaries[index], summary);
        self.wasted_bytes = self.wasted_bytes + summary.get_wasted_bytes() - old_summary.get_wasted_bytes();
        match summary.state {
            BlockState::Free => self.pool.free_range(self.get_block_range(index)),
            BlockState::InUse(_) => self.add_recyclable_block(index),
        }
        true
    }

    /// Takes a block with a hole of at least `min_bytes` from the highest non-empty size class. Examines at
    /// most `max_probe_count` blocks, the most recently added first.
    fn take_recyclable_block(&mut self, min_bytes: usize, max_probe_count: usize) -> Option<AddressRange> {
        let size_class = self.recyclable_blocks.iter().rposition(|indices| !indices.is_empty())?;
        let may_fit = size_class >= min_bytes.ilog2() as usize;
        may_fit.then(|| self.take_from_size_class(size_class, min_bytes, max_probe_count))?
    }

    fn take_from_size_class(
        &mut self,
        size_class: usize,
        min_bytes: usize,
        max_probe_count: usize,
    ) -> Option<AddressRange> {
        let block_indices = &mut self.recyclable_blocks[size_class];
        let distance_from_end = block_indices
            .iter()
            .rev()
            .take(max_probe_count)
            .position(|&index| self.summaries[index].longest_hole_bytes() >= min_bytes)?;
        let index = block_indices.swap_remove_back(block_indices.len() - 1 - distance_from_end)?;
        let summary = self.summaries[index];
        debug_assert!(summary.state == BlockState::InUse(self.sweep_parity));
        self.usable_bytes -= summary.usable_bytes();
        self.allocated_bytes += summary.usable_bytes();
        self.wasted_bytes -= summary.get_wasted_bytes();
        Some(self.get_block_range(index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::space::create_test_heap_memory;

    /// Acquires a span of free blocks, or a block with a hole of `size_bytes`, in a heap that is not fragmented.
    fn acquire_span(
        block_space: &mut BlockSpace,
        size_bytes: usize,
        limit_bytes: usize,
    ) -> Option<AddressRange> {
        let prefers_holes = false;
        block_space.acquire_span(
            size_bytes,
            size_bytes,
            limit_bytes,
            prefers_holes,
            &mut SpanSearch::for_one_span(),
        )
    }

    /// Returns an unswept space of `used_bytes`, in which `get_live_bits` gives the bits of the card at each offset.
    fn create_unswept_space(used_bytes: usize, get_live_bits: impl Fn(usize) -> u64) -> BlockSpace {
        let heap_memory = create_test_heap_memory(2 * used_bytes);
        let should_poison = false;
        let mut block_space = BlockSpace::new(heap_memory.clone(), should_poison);
        let blocks = block_space.acquire_free_blocks(used_bytes, used_bytes).unwrap();
        for offset in (0..used_bytes).step_by(crate::memory::CARD_BYTES) {
            heap_memory.get_mark_bitmap().store_word(blocks.start + offset, get_live_bits(offset));
        }
        heap_memory.swap_live_and_mark_bitmaps();
        block_space.begin_sweep();
        block_space
    }

    #[test]
    fn sweep_frees_empty_blocks_recycles_partial_blocks_and_skips_full_blocks() {
        let heap_memory = create_test_heap_memory(1 << 20);
        let should_poison = false;
        let mut block_space = BlockSpace::new(heap_memory.clone(), should_poison);
        let span = acquire_span(&mut block_space, 3 * BLOCK_BYTES, usize::MAX).unwrap();
        let [full_block, empty_block, partial_block] = [0, 1, 2].map(|index| {
            let start = span.start + index * BLOCK_BYTES;
            start..start + BLOCK_BYTES
        });

        // The partial block gets holes of 5,000 and of 8 bytes.
        let mark_bitmap = heap_memory.get_mark_bitmap();
        mark_bitmap.set_range_nonatomic(&full_block);
        mark_bitmap.set_range_nonatomic(&(partial_block.start + 5000..partial_block.end - 8));
        heap_memory.swap_live_and_mark_bitmaps();
        block_space.begin_sweep();
        while block_space.sweep_step() {}
        assert_eq!(block_space.pool.get_used_bytes(), 2 * BLOCK_BYTES);
        assert_eq!(block_space.usable_bytes, 5000);
        assert_eq!(block_space.wasted_bytes, 8);

        // Two blocks are in use, so with a limit of two blocks only the hole of 5,000 bytes is available.
        assert_eq!(acquire_span(&mut block_space, 5008, 2 * BLOCK_BYTES), None);
        let recycled_block = acquire_span(&mut block_space, 5000, 2 * BLOCK_BYTES).unwrap();
        let mut holes = Vec::new();
        block_space.for_each_hole(&recycled_block, |hole| holes.push((hole.start, hole.len())));
        assert_eq!(holes, [(partial_block.start, 5000)]);
        assert_eq!(acquire_span(&mut block_space, 5008, 3 * BLOCK_BYTES), Some(empty_block));
    }

    /// Each span is one block of small holes, and sweeping never finds a better one.
    #[test]
    fn the_search_for_a_nursery_sweeps_a_bounded_part_of_the_heap() {
        let mut block_space = create_unswept_space(64 << 20, |_| 0x00ff_00ff_00ff_00ff);
        let prefers_holes = false;
        let mut search = SpanSearch::for_nursery(0);
        for _ in 0..100 {
            block_space.acquire_span(1, BLOCK_BYTES, usize::MAX, prefers_holes, &mut search).unwrap();
        }
        assert_eq!(block_space.unswept_indices.len() * BLOCK_BYTES, 32 << 20);
    }

    /// Otherwise the footprint would grow by one nursery after each marking.
    #[test]
    fn a_nursery_takes_the_holes_after_full_blocks_and_no_non_resident_blocks() {
        const USED_BYTES: usize = 16 << 20;
        let get_live_bits = |offset| if offset < USED_BYTES / 2 { u64::MAX } else { 1 };
        let mut block_space = create_unswept_space(USED_BYTES, get_live_bits);
        let prefers_holes = false;
        block_space
            .acquire_span(1, 4 << 20, usize::MAX, prefers_holes, &mut SpanSearch::for_nursery(0))
            .unwrap();
        assert_eq!(block_space.pool.get_used_bytes(), USED_BYTES);
    }
}
