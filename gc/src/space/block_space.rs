//! Blocks of small objects, and the lazy sweeping that finds their holes, as in Immix.
//!
//! ```text
//!            acquire           release, or a sweep
//! free ───────────────► owned ─────────────────────► free, recyclable or full
//! recyclable ─────────►
//! ```
//!
//! An *owned* block belongs to one allocator, such as a nursery. Any other block in use is *recyclable* if it
//! has usable holes, and otherwise *full*. Memory is acquired as a *span*: either one recyclable block, or
//! contiguous free blocks. A *small hole* is shorter than `MIN_HOLE_BYTES`, and only a nursery uses it
//! except as a last resort or in a fragmented heap.
//!
//! The live bitmap covers every word of the old objects, and a hole is a range of clear bits in it. So the
//! new objects in a block look like a hole until they are old, and the block has a single owner until then.
//! Sweeping a block and releasing it are the same operation: reading its 64 words of the live bitmap into a
//! summary. An object may extend into the next block.
//!
//! A plan that counts references may also clear an object's live bits at any time. A summary then merely
//! understates the holes.

mod span_search;

pub(super) use span_search::SpanSearch;

use super::block_summary::{BlockState, BlockSummary, MIN_HOLE_BYTES};
use super::page_pool::PagePool;
use crate::memory::{AddressRange, BLOCK_BYTES, HUGE_PAGE_BYTES, is_range_aligned, is_subrange};
use crate::object::{HeapMemory, poison_range};
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

/// The size of the blocks that one sweep step covers.
const SWEEP_STEP_BYTES: usize = 1 << 20;

/// A block whose holes are too short or too few to be recyclable is classified by how many whole quarters of
/// it are live.
const OCCUPANCY_CLASS_COUNT: usize = 4;
/// A block with at most this many live bytes is *sparse*, so evacuating it frees at least as much as it
/// copies.
const MAX_SPARSE_LIVE_BYTES: usize = BLOCK_BYTES / 2;
/// The occupancy classes that lie below [`MAX_SPARSE_LIVE_BYTES`].
const SPARSE_OCCUPANCY_CLASS_COUNT: usize = OCCUPANCY_CLASS_COUNT * MAX_SPARSE_LIVE_BYTES / BLOCK_BYTES;

pub(super) struct BlockSpace {
    heap_memory: Arc<HeapMemory>,
    /// The free blocks.
    pub pool: PagePool,
    /// By block index, which counts from the start of the block region.
    summaries: Vec<BlockSummary>,
    /// The indices of the recyclable blocks, by size class: the base-2 logarithm of the longest hole.
    recyclable_blocks: [VecDeque<usize>; BLOCK_BYTES.ilog2() as usize],
    /// The bytes in the holes of `recyclable_blocks` that allocation will use.
    pub usable_bytes: usize,
    /// The indices of the blocks whose holes are too short or too few to be recyclable, by occupancy class.
    small_hole_blocks: [VecDeque<usize>; OCCUPANCY_CLASS_COUNT],
    unswept_indices: Range<usize>,
    /// Inverted by each sweep. A block that is in use with the other parity has yet to be swept.
    sweep_parity: bool,
    /// The bytes that have become old since the last marking ended, plus the usable bytes of the blocks that
    /// are currently owned.
    pub allocated_bytes: usize,
    /// The free bytes that allocation will not use, such as small holes, in the blocks that have been swept
    /// and have no owner.
    pub wasted_bytes: usize,
    should_poison: bool,
}

impl BlockSpace {
    pub fn new(heap_memory: Arc<HeapMemory>, should_poison: bool) -> Self {
        Self {
            pool: PagePool::new(heap_memory.clone(), heap_memory.block_range.clone()),
            heap_memory,
            summaries: Vec::new(),
            recyclable_blocks: Default::default(),
            usable_bytes: 0,
            small_hole_blocks: Default::default(),
            unswept_indices: 0..0,
            sweep_parity: false,
            allocated_bytes: 0,
            wasted_bytes: 0,
            should_poison,
        }
    }

    fn get_block_indices(&self, span: &AddressRange) -> Range<usize> {
        debug_assert!(is_range_aligned(span, BLOCK_BYTES), "{span:x?} is not a range of whole blocks");
        debug_assert!(is_subrange(&self.heap_memory.block_range, span));
        let base = self.heap_memory.block_range.start;
        (span.start - base) / BLOCK_BYTES..(span.end - base) / BLOCK_BYTES
    }

    fn get_address_range(&self, indices: Range<usize>) -> AddressRange {
        let base = self.heap_memory.block_range.start;
        base + indices.start * BLOCK_BYTES..base + indices.end * BLOCK_BYTES
    }

    fn get_block_range(&self, index: usize) -> AddressRange {
        self.get_address_range(index..index + 1)
    }

    /// Counts every hole of `span`, which has just been acquired, as allocated. Returns the previous summary of its first block.
    pub fn claim_all_holes(&mut self, span: &AddressRange) -> BlockSummary {
        let index = self.get_block_indices(span).start;
        let summary = self.summaries[index];
        self.summaries[index] = summary.with_all_holes_usable();
        self.allocated_bytes += summary.get_wasted_bytes();
        summary
    }

    /// Adds a block to the list of its size class, if it has usable holes.
    fn add_recyclable_block(&mut self, index: usize) {
        let summary = self.summaries[index];
        debug_assert!(summary.state == BlockState::InUse(self.sweep_parity));
        if summary.usable_bytes() > 0 {
            self.usable_bytes += summary.usable_bytes();
            let size_class = summary.longest_hole_bytes().ilog2() as usize;
            self.recyclable_blocks[size_class].push_back(index);
        }
    }

    /// Takes contiguous free blocks of at least `min_bytes` and at most `max_bytes`.
    pub fn acquire_free_blocks(&mut self, min_bytes: usize, max_bytes: usize) -> Option<AddressRange> {
        let min_span_bytes = min_bytes.next_multiple_of(BLOCK_BYTES);
        let max_span_bytes = max_bytes & !(BLOCK_BYTES - 1);
        if min_span_bytes > max_span_bytes {
            return None;
        }
        let span = self
            .pool
            .take_resident_range(min_span_bytes, max_span_bytes)
            .or_else(|| self.pool.take_zeroed_range(min_span_bytes, max_span_bytes))?;
        Some(self.mark_span_owned(span))
    }

    /// Records that all of `span` is allocated to an owner, and returns it.
    fn mark_span_owned(&mut self, span: AddressRange) -> AddressRange {
        let indices = self.get_block_indices(&span);
        if self.summaries.len() < indices.end {
            self.summaries.resize(indices.end, BlockSummary::default());
        }
        self.summaries[indices].fill(BlockSummary::new_owned(self.sweep_parity));
        self.allocated_bytes += span.len();
        span
    }

    /// Visits the holes of `span`, which has just been acquired, in address order.
    pub fn for_each_hole(&self, span: &AddressRange, mut visit: impl FnMut(AddressRange)) {
        let summary = self.summaries[self.get_block_indices(span).start];
        debug_assert!(summary.state == BlockState::InUse(self.sweep_parity));
        if summary.usable_bytes() == BLOCK_BYTES {
            debug_assert!(self.heap_memory.start_bitmap.is_clear(span), "{span:x?} has a stale object start");
            visit(span.clone());
        } else {
            // A span that is not entirely free is a single block.
            summary.for_each_hole(&self.heap_memory, span, visit);
        }
    }

    /// Takes `span` back from its owner. Everything in it that is not old becomes free.
    pub fn release_span(&mut self, span: AddressRange) {
        let is_sweep = false;
        self.summarize_blocks(self.get_block_indices(&span), is_sweep);
    }

    /// Takes back `span`, whose blocks were free when they were acquired and have not been written since.
    pub fn release_unused_span(&mut self, span: AddressRange) {
        let indices = self.get_block_indices(&span);
        self.summaries[indices].fill(BlockSummary::default());
        self.allocated_bytes -= span.len();
        self.pool.free_range(span);
    }

    /// Takes back `range`, which was reserved for eden. Eden has used only the part below `touched_end`, so
    /// its old objects all lie there.
    pub fn reclaim_from_eden(&mut self, range: AddressRange, touched_end: usize) {
        self.pool.reclaim_from_eden(range.clone(), touched_end);
        let span = self.mark_span_owned(range.start..touched_end);
        self.release_span(span);
    }

    /// If poisoning is enabled, overwrites everything in `span` that is not live.
    #[inline]
    pub fn poison_holes(&self, span: &AddressRange) {
        if self.should_poison {
            let is_live = false;
            for hole in self.heap_memory.get_live_bitmap().iter_ranges(span.clone(), is_live) {
                poison_range(&hole);
            }
        }
    }

    /// Summarizes the blocks at `indices`, and classifies each as free, recyclable or full. If `is_sweep`,
    /// this applies only to the blocks that have yet to be swept, and also clears their mark bits.
    fn summarize_blocks(&mut self, indices: Range<usize>, is_sweep: bool) {
        // Consecutive free blocks go to the pool together.
        let mut free_indices = indices.start..indices.start;
        for index in indices {
            let old_summary = self.summaries[index];
            let block = self.get_block_range(index);
            if is_sweep {
                if old_summary.state != BlockState::InUse(!self.sweep_parity) {
                    continue;
                }
                self.heap_memory.get_mark_bitmap().clear_range(&block);
            }
            debug_assert!(old_summary.state != BlockState::Free, "{block:x?} is released twice");
            self.poison_holes(&block);
            let uses_small_holes = false;
            let summary =
                BlockSummary::from_live_bitmap(&self.heap_memory, block, self.sweep_parity, uses_small_holes);
            self.summaries[index] = summary;
            self.heap_memory.work.swept_bytes.add(BLOCK_BYTES);
            if !is_sweep {
                // Acquiring the block added all its usable bytes to `allocated_bytes`. Only those that have
                // become old since stay allocated.
                self.allocated_bytes = (self.allocated_bytes + summary.live_bytes())
                    .saturating_sub(old_summary.live_bytes() + old_summary.usable_bytes());
            }
            self.wasted_bytes += summary.get_wasted_bytes();

            // Small holes in which no object has fitted are not tried again until the next sweep.
            let may_retry_small_holes = is_sweep || summary.live_bytes() > old_summary.live_bytes();
            if summary.state == BlockState::Free {
                if free_indices.end != index {
                    self.pool.free_range(self.get_address_range(free_indices));
                    free_indices = index..index;
                }
                free_indices.end += 1;
            } else if summary.usable_bytes() > 0 {
                self.add_recyclable_block(index);
            } else if summary.get_wasted_bytes() >= MIN_HOLE_BYTES && may_retry_small_holes {
                let occupancy_class = OCCUPANCY_CLASS_COUNT * summary.live_bytes() / BLOCK_BYTES;
                self.small_hole_blocks[occupancy_class].push_back(index);
            }
        }
        self.pool.free_range(self.get_address_range(free_indices));
    }

    /// Withdraws up to `max_block_count` sparse blocks from allocation until the next sweep. Returns them
    /// with the sparsest last.
    pub fn take_sparse_blocks(&mut self, max_block_count: usize) -> Vec<AddressRange> {
        let summaries = &self.summaries;
        let mut taken_indices = Vec::new();
        // Blocks with shorter holes are less useful for allocation, so they are taken first.
        let small_hole_lists = &mut self.small_hole_blocks[..SPARSE_OCCUPANCY_CLASS_COUNT];
        for block_indices in small_hole_lists.iter_mut().chain(&mut self.recyclable_blocks) {
            block_indices.retain(|&index| {
                let is_taken = taken_indices.len() < max_block_count
                    && summaries[index].live_bytes() <= MAX_SPARSE_LIVE_BYTES;
                taken_indices.extend(is_taken.then_some(index));
                !is_taken
            });
        }
        for &index in &taken_indices {
            self.usable_bytes -= summaries[index].usable_bytes();
            self.wasted_bytes -= summaries[index].get_wasted_bytes();
        }
        taken_indices.sort_unstable_by_key(|&index| Reverse(summaries[index].live_bytes()));
        taken_indices.into_iter().map(|index| self.get_block_range(index)).collect()
    }

    /// Marks every block that is in use as unswept. The previous sweep must be finished.
    pub fn begin_sweep(&mut self) {
        debug_assert!(self.is_swept());
        for block_indices in self.recyclable_blocks.iter_mut().chain(&mut self.small_hole_blocks) {
            block_indices.clear();
        }
        self.unswept_indices = 0..self.summaries.len();
        self.sweep_parity = !self.sweep_parity;
        self.usable_bytes = 0;
        self.allocated_bytes = 0;
        self.wasted_bytes = 0;
    }

    /// Sweeps the next [`SWEEP_STEP_BYTES`] of blocks. Returns `false` if the sweep was already finished.
    pub fn sweep_step(&mut self) -> bool {
        let start_index = self.unswept_indices.start;
        let end_index = self.unswept_indices.end.min(start_index + SWEEP_STEP_BYTES / BLOCK_BYTES);
        self.unswept_indices.start = end_index;
        let is_sweep = true;
        self.summarize_blocks(start_index..end_index, is_sweep);
        start_index < end_index
    }

    pub fn is_swept(&self) -> bool {
        self.unswept_indices.is_empty()
    }

    /// After a compaction, counts every block below the pool's high-water mark as in use, until the next
    /// sweep finds the free ones.
    pub fn mark_all_owned(&mut self) {
        self.pool.mark_all_used();
        let extent = self.pool.get_used_address_range();
        self.summaries.truncate(self.get_block_indices(&extent).end);
        self.mark_span_owned(extent);
    }

    /// If fewer than `target_bytes` are free and resident, counts up to `max_bytes` of non-resident blocks
    /// as resident, and returns them for the caller to prefault.
    pub fn take_blocks_to_prefault(&mut self, target_bytes: usize, max_bytes: usize) -> Option<AddressRange> {
        let missing_bytes = target_bytes.saturating_sub(self.pool.get_resident_free_bytes());
        let prefault_bytes =
            missing_bytes.next_multiple_of(HUGE_PAGE_BYTES).min(max_bytes & !(BLOCK_BYTES - 1));
        if prefault_bytes == 0 || !self.is_swept() {
            return None;
        }
        let blocks = self.pool.take_zeroed_range(BLOCK_BYTES, prefault_bytes)?;
        self.pool.free_range(blocks.clone());
        Some(blocks)
    }
}
