//! The free memory of a *region*, a reserved address range of the heap, and which parts of it are resident.
//!
//! Each address below the high-water mark `top` is used, reserved for eden, free and resident, or free and
//! *released*: returned to the operating system, but still accessible. The *extent* is the region up to
//! `top`. To *commit* memory is to make it accessible.

use crate::memory::{
    AddressRange, AddressRangeSet, HUGE_PAGE_BYTES, PAGE_BYTES, is_range_aligned, is_subrange,
};
use crate::object::{HeapMemory, HeapRegion};
use std::sync::Arc;

pub(super) struct PagePool {
    heap_memory: Arc<HeapMemory>,
    pub region: Arc<HeapRegion>,
    /// Free memory that has been touched since it was last released.
    resident_ranges: AddressRangeSet,
    /// Free memory that is zero and not resident.
    released_ranges: AddressRangeSet,
    /// Everything from this address on is also free, zero and not resident.
    top: usize,
    /// The size of the address ranges that are reserved for eden, which are neither free nor used.
    eden_range_bytes: usize,
}

impl PagePool {
    pub fn new(heap_memory: Arc<HeapMemory>, range: AddressRange) -> Self {
        Self {
            heap_memory,
            top: range.start,
            region: HeapRegion::new(range).into(),
            resident_ranges: AddressRangeSet::default(),
            released_ranges: AddressRangeSet::default(),
            eden_range_bytes: 0,
        }
    }

    /// Returns the prefix of the region outside which everything is free.
    pub fn get_used_address_range(&self) -> AddressRange {
        self.region.range.start..self.top
    }

    pub fn get_used_bytes(&self) -> usize {
        let free_bytes = self.resident_ranges.total_bytes() + self.released_ranges.total_bytes();
        self.get_used_address_range().len() - free_bytes - self.eden_range_bytes
    }

    pub fn get_resident_free_bytes(&self) -> usize {
        self.resident_ranges.total_bytes()
    }

    /// Commits the region up to `end`. Returns whether that succeeded.
    pub fn try_commit_up_to(&self, end: usize) -> bool {
        self.region.try_commit_up_to(&self.heap_memory, end)
    }

    /// Whether all of `range` is free and resident.
    pub fn is_resident(&self, range: &AddressRange) -> bool {
        self.resident_ranges.contains_range(range)
    }

    /// Takes `range`, which must be free and committed. Returns the length of its prefix that may be
    /// non-zero.
    pub fn take_range(&mut self, range: &AddressRange) -> usize {
        debug_assert!(range.start <= self.top);
        debug_assert!(is_subrange(&self.region.range, range));
        debug_assert!(is_range_aligned(range, PAGE_BYTES));
        self.top = self.top.max(range.end);
        self.released_ranges.remove_range(range);
        let resident_end = self.resident_ranges.remove_range(range).unwrap_or(range.start);
        resident_end - range.start
    }

    /// Takes between `min_bytes` and `max_bytes` of contiguous resident memory.
    pub fn take_resident_range(&mut self, min_bytes: usize, max_bytes: usize) -> Option<AddressRange> {
        debug_assert!(min_bytes <= max_bytes);
        self.resident_ranges.take_best_fit(min_bytes, max_bytes)
    }

    /// Takes between `min_bytes` and `max_bytes` of contiguous memory that is zero: released memory if
    /// possible, and otherwise memory from the top.
    pub fn take_zeroed_range(&mut self, min_bytes: usize, max_bytes: usize) -> Option<AddressRange> {
        debug_assert!(min_bytes <= max_bytes);
        if let Some(range) = self.released_ranges.take_best_fit(min_bytes, max_bytes) {
            return Some(range);
        }
        let start = self.top;
        let end =
            [start + max_bytes, start + min_bytes].into_iter().find(|&end| self.try_commit_up_to(end))?;
        self.top = end;
        Some(start..end)
    }

    /// Like [`Self::take_zeroed_range`], for whole huge pages. Touching a range that shares a huge page with released
    /// memory would make that memory resident too, without its being counted.
    fn take_zeroed_huge_pages(&mut self, min_bytes: usize, max_bytes: usize) -> Option<AddressRange> {
        let [min_bytes, max_bytes] =
            [min_bytes.next_multiple_of(HUGE_PAGE_BYTES), max_bytes & !(HUGE_PAGE_BYTES - 1)];
        if min_bytes > max_bytes {
            return None;
        }
        let range = self.take_zeroed_range(min_bytes + HUGE_PAGE_BYTES, max_bytes + HUGE_PAGE_BYTES)?;
        let start = range.start.next_multiple_of(HUGE_PAGE_BYTES);
        let end = (range.end & !(HUGE_PAGE_BYTES - 1)).min(start + max_bytes);
        for margin in [range.start..start, end..range.end].into_iter().filter(|margin| !margin.is_empty()) {
            self.add_released_range(margin);
        }
        Some(start..end)
    }

    /// Reserves addresses for eden. Returns them, and whether they are resident. Eden itself accounts for the
    /// part that it touches.
    pub fn reserve_for_eden(&mut self, min_bytes: usize, max_bytes: usize) -> Option<(AddressRange, bool)> {
        let (range, is_resident) = match self.take_resident_range(min_bytes, min_bytes) {
            Some(range) => (range, true),
            None => {
                let aligned_range = self.take_zeroed_huge_pages(min_bytes, max_bytes);
                (aligned_range.or_else(|| self.take_zeroed_range(min_bytes, max_bytes))?, false)
            }
        };
        self.eden_range_bytes += range.len();
        Some((range, is_resident))
    }

    /// Ends eden's reservation of `range`. The part below `touched_end`, which eden has touched, now counts
    /// as used, and the rest is free.
    pub fn reclaim_from_eden(&mut self, range: AddressRange, touched_end: usize) {
        debug_assert!(is_subrange(&self.get_used_address_range(), &range));
        debug_assert!(range.start <= touched_end && touched_end <= range.end);
        self.eden_range_bytes -= range.len();
        if touched_end < range.end {
            self.add_released_range(touched_end..range.end);
        }
    }

    /// Records that `range` is free and not resident. Returns it merged with the adjacent released ranges.
    /// If the result reaches `top`, then `top` drops to its start, and its end is `usize::MAX`.
    fn add_released_range(&mut self, range: AddressRange) -> AddressRange {
        debug_assert!(is_subrange(&self.get_used_address_range(), &range));
        let merged_range = self.released_ranges.insert(range);
        if merged_range.end < self.top {
            return merged_range;
        }
        let highest_range = self.released_ranges.take_highest(usize::MAX);
        debug_assert_eq!(highest_range.as_ref(), Some(&merged_range));
        self.top = merged_range.start;
        merged_range.start..usize::MAX
    }

    /// Counts all of the extent as used.
    pub fn mark_all_used(&mut self) {
        assert_eq!(self.eden_range_bytes, 0);
        self.resident_ranges = AddressRangeSet::default();
        self.released_ranges = AddressRangeSet::default();
    }

    /// Frees `range`, which then counts as resident.
    pub fn free_range(&mut self, range: AddressRange) {
        if !range.is_empty() {
            debug_assert!(is_subrange(&self.get_used_address_range(), &range));
            debug_assert!(is_range_aligned(&range, PAGE_BYTES));
            self.resident_ranges.insert(range);
        }
    }

    /// Returns whether a commit has failed since the previous call.
    pub fn take_commit_failure(&mut self) -> bool {
        self.region.take_commit_failure()
    }

    /// Releases all free memory, and decommits the part of it above the top.
    pub fn decommit_free_memory(&mut self) {
        while self.release_to_os(usize::MAX) {}
        self.region.decommit_from(&self.heap_memory, self.top);
    }

    /// Releases up to `max_bytes` of the highest resident free memory to the operating system. Returns
    /// whether there was any.
    pub fn release_to_os(&mut self, max_bytes: usize) -> bool {
        let Some(range) = self.resident_ranges.take_highest(max_bytes) else { return false };
        let released_range = self.add_released_range(range.clone());
        // Touching one block may have faulted in its whole huge page. So this extends to the huge page
        // boundaries, as far as the adjacent memory counts as released.
        let start = released_range.start.max(range.start & !(HUGE_PAGE_BYTES - 1));
        let end = released_range.end.min(range.end.next_multiple_of(HUGE_PAGE_BYTES));
        self.heap_memory.reservation.release_to_os(start..end);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::BLOCK_BYTES;
    use crate::space::create_test_heap_memory;

    #[test]
    fn eden_shares_no_huge_page_with_released_memory() {
        let heap_memory = create_test_heap_memory(64 << 20);
        let mut pool = PagePool::new(heap_memory.clone(), heap_memory.block_range.clone());
        let block = pool.take_zeroed_range(BLOCK_BYTES, BLOCK_BYTES).unwrap();
        let (eden, _) = pool.reserve_for_eden(HUGE_PAGE_BYTES + BLOCK_BYTES, 3 * HUGE_PAGE_BYTES).unwrap();
        assert_eq!(eden, block.start + HUGE_PAGE_BYTES..block.start + 4 * HUGE_PAGE_BYTES);
        assert_eq!(pool.get_used_bytes(), BLOCK_BYTES);
        assert_eq!(pool.take_zeroed_range(BLOCK_BYTES, usize::MAX / 2), Some(block.end..eden.start));
    }
}
