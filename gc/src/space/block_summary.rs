//! The state of one block, and a summary of its 64 words of the live bitmap.
//!
//! The live bitmap covers every word of the old objects, so a hole is a range of clear bits. A hole is
//! *usable* if allocation will use it, and *wasted* otherwise.

use crate::memory::{AddressRange, BLOCK_BYTES, CARD_BYTES, OBJECT_ALIGNMENT};
use crate::object::HeapMemory;

/// A shorter hole is a *small hole*. A TLAB steps through such holes cheaply, but the other allocators skip them
/// unless the heap is fragmented or full.
pub(crate) const MIN_HOLE_BYTES: usize = CARD_BYTES / 2;
/// A block with less than this in its holes is not used for allocation: finding its holes, and summarizing it
/// again afterward, would cost too much.
pub(super) const MIN_RECYCLABLE_BYTES: usize = BLOCK_BYTES / 8;
/// The shortest hole that is ever used by those allocators: a header and one more word.
const MIN_SMALL_HOLE_BYTES: usize = 2 * OBJECT_ALIGNMENT;

const _: () = assert!(BLOCK_BYTES <= u16::MAX as usize, "a summary stores sizes in 16 bits");

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum BlockState {
    #[default]
    Free,
    /// Owned by an allocator, recyclable (with usable holes) or full. The value is the *sweep parity* at the
    /// time of the summary. Each sweep inverts the parity, so a block with the other value is unswept.
    InUse(bool),
}

#[derive(Clone, Copy, Default)]
pub(super) struct BlockSummary {
    pub state: BlockState,
    /// Whether small holes count as usable.
    uses_small_holes: bool,
    live_bytes: u16,
    hole_count: u16,
    /// The total size of the holes that are to be used for allocation.
    usable_bytes: u16,
    /// The size of the longest of those holes.
    longest_hole_bytes: u16,
}

/// Returns the bytes that a TLAB can expect to allocate in `hole_count` holes of `free_bytes` in total.
pub(super) fn compute_yield_bytes(free_bytes: usize, hole_count: usize, hole_cost_bytes: usize) -> usize {
    free_bytes.saturating_sub(hole_count * hole_cost_bytes)
}

impl BlockSummary {
    /// Returns the summary of a free block that has just been given an owner.
    pub fn new_owned(sweep_parity: bool) -> Self {
        Self { state: BlockState::InUse(sweep_parity), usable_bytes: BLOCK_BYTES as u16, ..Self::default() }
    }

    /// Summarizes the live bits of `block`, and prepares its holes for allocation.
    pub fn from_live_bitmap(
        heap_memory: &HeapMemory,
        block: AddressRange,
        sweep_parity: bool,
        uses_small_holes: bool,
    ) -> Self {
        let free_summary = Self { usable_bytes: BLOCK_BYTES as u16, ..Self::default() };
        if heap_memory.get_live_bitmap().is_clear(&block) {
            heap_memory.prepare_hole(&block);
            return free_summary;
        }
        let summary = Self { uses_small_holes, ..Self::new_owned(sweep_parity) };
        let mut usable_bytes = 0;
        let mut longest_hole_bytes = 0;
        summary.for_each_hole(heap_memory, &block, |hole| {
            usable_bytes += hole.len();
            longest_hole_bytes = longest_hole_bytes.max(hole.len());
        });
        // Reference counting may have freed the block's last object since the test above.
        if usable_bytes == BLOCK_BYTES {
            return free_summary;
        }
        if usable_bytes < MIN_RECYCLABLE_BYTES && !uses_small_holes {
            usable_bytes = 0;
            longest_hole_bytes = 0;
        }
        let (live_bytes, hole_count) = heap_memory.get_live_bitmap().count_set_bytes_and_holes(&block);
        Self {
            live_bytes: live_bytes as u16,
            hole_count: hole_count as u16,
            usable_bytes: usable_bytes as u16,
            longest_hole_bytes: longest_hole_bytes as u16,
            ..summary
        }
    }

    /// Visits the usable holes of `block` in address order, after clearing the bits that dead objects have
    /// left in the bitmap of object starts. The holes may have grown since the block was summarized.
    pub fn for_each_hole(
        self,
        heap_memory: &HeapMemory,
        block: &AddressRange,
        mut visit: impl FnMut(AddressRange),
    ) {
        debug_assert!(block.start.is_multiple_of(BLOCK_BYTES) && block.len() == BLOCK_BYTES);
        let prepare_and_visit = |hole| {
            heap_memory.prepare_hole(&hole);
            visit(hole)
        };
        let live_bitmap = heap_memory.get_live_bitmap();
        if self.uses_small_holes {
            let is_live = false;
            let holes = live_bitmap.iter_ranges(block.clone(), is_live);
            holes.filter(|hole| hole.len() >= MIN_SMALL_HOLE_BYTES).for_each(prepare_and_visit);
        } else {
            live_bitmap.iter_long_holes(block).for_each(prepare_and_visit);
        }
    }

    pub fn live_bytes(self) -> usize {
        self.live_bytes.into()
    }

    pub fn hole_count(self) -> usize {
        self.hole_count.into()
    }

    pub fn compute_yield_bytes(self, hole_cost_bytes: usize) -> usize {
        compute_yield_bytes(BLOCK_BYTES - self.live_bytes(), self.hole_count(), hole_cost_bytes)
    }

    /// Returns the summary for an owner that uses every hole.
    pub fn with_all_holes_usable(self) -> Self {
        Self { usable_bytes: BLOCK_BYTES as u16 - self.live_bytes, ..self }
    }

    pub fn usable_bytes(self) -> usize {
        self.usable_bytes.into()
    }

    pub fn longest_hole_bytes(self) -> usize {
        self.longest_hole_bytes.into()
    }

    /// Returns the free bytes that are not usable.
    pub fn get_wasted_bytes(self) -> usize {
        BLOCK_BYTES - self.live_bytes() - self.usable_bytes()
    }
}
