//! The large object space. Each object has whole pages of its own and never moves. When it dies, its pages
//! can be released to the operating system, so the gap costs only address space.
//!
//! Allocation is first fit in address order, because that bounds the address space that gaps can take. If at
//! most `M` bytes are in use, in objects of at least `m` bytes, then an object of `s` bytes always fits below
//! `M * (2 + log2(s / m))` (Robson 1977). Best fit has no such bound. The space's reserved address range, its
//! *region*, is that large if the process can spare it, and then no sequence of allocations makes free memory
//! unusable.
//!
//! The mark and live bitmaps cover only the first word of a large object, which is its *coverage*.

use super::page_pool::PagePool;
use crate::memory::{AddressRange, AddressRangeSet, PAGE_BYTES, is_subrange, limits};
use crate::mutator::LARGE_OBJECT_THRESHOLD_BYTES;
use crate::object::{HeapMemory, poison_range};
use std::sync::Arc;

pub(super) struct LargeObjectSpace {
    heap_memory: Arc<HeapMemory>,
    /// Tracks which free pages are resident, and commits the region.
    pub pool: PagePool,
    /// The addresses of the region that no object occupies, whether or not they are resident.
    free_ranges: AddressRangeSet,
    /// The old objects that the current sweep has kept, or that were registered after it began.
    swept_objects: Vec<AddressRange>,
    unswept_objects: Vec<AddressRange>,
    /// The size of the pages of the objects that have become old since the last marking ended.
    pub allocated_bytes: usize,
    /// Whether a freed object is overwritten with `poison_range`.
    should_poison: bool,
}

/// Returns the pages of the object that occupies `object_range`.
fn round_up_to_pages(object_range: &AddressRange) -> AddressRange {
    debug_assert!(object_range.start.is_multiple_of(PAGE_BYTES));
    object_range.start..object_range.end.next_multiple_of(PAGE_BYTES)
}

/// Returns the address space to reserve for large objects in a heap of `limit_bytes`: the bound of first fit,
/// or as much of it as the process can spare, and never less than twice `limit_bytes`.
pub(super) fn compute_region_size(limit_bytes: usize) -> usize {
    let size_doublings =
        limit_bytes.div_ceil(LARGE_OBJECT_THRESHOLD_BYTES).next_power_of_two().ilog2() as usize;
    let first_fit_bound = limit_bytes * (2 + size_doublings);
    first_fit_bound.min(limits::get_spare_address_space()).max(2 * limit_bytes)
}

impl LargeObjectSpace {
    pub fn new(heap_memory: Arc<HeapMemory>, should_poison: bool) -> Self {
        let pool = PagePool::new(heap_memory.clone(), heap_memory.large_object_range.clone());
        let mut free_ranges = AddressRangeSet::default();
        free_ranges.insert(heap_memory.large_object_range.clone());
        Self {
            heap_memory,
            pool,
            free_ranges,
            swept_objects: Vec::new(),
            unswept_objects: Vec::new(),
            allocated_bytes: 0,
            should_poison,
        }
    }

    /// Returns the lowest free pages that can hold `size_bytes`.
    fn find_first_fit(&self, size_bytes: usize) -> Option<AddressRange> {
        let page_bytes = size_bytes.next_multiple_of(PAGE_BYTES);
        let start = self.free_ranges.find_first_fit(page_bytes)?;
        Some(start..start + page_bytes)
    }

    /// Sweeps until there are free, committed pages for an object of `size_bytes`. Returns whether there are.
    pub fn can_fit_object(&mut self, size_bytes: usize) -> bool {
        loop {
            if let Some(pages) = self.find_first_fit(size_bytes)
                && self.pool.try_commit_up_to(pages.end)
            {
                return true;
            }
            if !self.sweep_step() {
                return false;
            }
        }
    }

    /// Returns the addresses for an object of `size_bytes`, and the length of their prefix that may be
    /// non-zero. The object is young until it is passed to [`Self::register_old_object`].
    pub fn allocate_object(&mut self, size_bytes: usize) -> Option<(AddressRange, usize)> {
        // Sweeping costs less than the page faults that it may save, so it continues until the pages of the
        // first fit are resident.
        let pages = loop {
            let first_fit = self.find_first_fit(size_bytes);
            let is_resident = first_fit.as_ref().is_some_and(|pages| self.pool.is_resident(pages));
            if is_resident || !self.sweep_step() {
                break first_fit?;
            }
        };
        if !self.pool.try_commit_up_to(pages.end) {
            return None;
        }
        self.free_ranges.remove_range(&pages);
        let unzeroed_bytes = self.pool.take_range(&pages).min(size_bytes);
        Some((pages.start..pages.start + size_bytes, unzeroed_bytes))
    }

    /// Registers an object that has become old, so that sweeps will visit it.
    pub fn register_old_object(&mut self, object_range: &AddressRange) {
        debug_assert!(is_subrange(&self.pool.get_used_address_range(), object_range));
        self.allocated_bytes += round_up_to_pages(object_range).len();
        self.swept_objects.push(object_range.clone());
    }

    pub fn free_object(&mut self, object_range: &AddressRange) {
        debug_assert!(is_subrange(&self.pool.get_used_address_range(), object_range));
        let coverage = self.heap_memory.get_bitmap_coverage(object_range.clone());
        self.heap_memory.start_bitmap.clear_range(&coverage);
        if self.should_poison {
            poison_range(object_range);
        }
        let pages = round_up_to_pages(object_range);
        self.free_ranges.insert(pages.clone());
        self.pool.free_range(pages);
    }

    pub fn begin_sweep(&mut self) {
        self.unswept_objects.append(&mut self.swept_objects);
        self.allocated_bytes = 0;
    }

    /// Sweeps one object. Returns `false` if the sweep was already finished.
    pub fn sweep_step(&mut self) -> bool {
        let Some(object_range) = self.unswept_objects.pop() else { return false };
        let coverage = self.heap_memory.get_bitmap_coverage(object_range.clone());
        // The bitmaps have been swapped: the live bitmap holds the latest marks, and the mark bitmap is stale.
        self.heap_memory.get_mark_bitmap().clear_range(&coverage);
        if self.heap_memory.get_live_bitmap().is_set(object_range.start) {
            self.swept_objects.push(object_range);
        } else {
            self.free_object(&object_range);
        }
        true
    }

    pub fn is_swept(&self) -> bool {
        self.unswept_objects.is_empty()
    }
}
