//! The test for a young object, where young objects lie in the holes between old ones.

use crate::memory::{AddressRange, BLOCK_BYTES, HeapBitmap};
use crate::object::HeapMemory;

/// The blocks that hold young objects. Most references to old objects point into other blocks. This map
/// stays in the cache and rejects those, whereas the live bitmap of a large heap would miss the cache.
pub(super) struct YoungBlockMap {
    /// The start of the first block that holds a young object.
    base_address: usize,
    /// One flag for each block from `base_address` on.
    has_young_objects: Vec<bool>,
}

impl YoungBlockMap {
    /// `young_ranges` must be in address order.
    pub fn from_ranges(young_ranges: &[AddressRange]) -> Self {
        debug_assert!(young_ranges.is_sorted_by_key(|range| range.start));
        let start = young_ranges.first().map_or(0, |range| range.start);
        let end = young_ranges.last().map_or(0, |range| range.end);
        let base_address = start & !(BLOCK_BYTES - 1);
        let mut has_young_objects = vec![false; (end - base_address).div_ceil(BLOCK_BYTES)];
        for range in young_ranges {
            let first_block = (range.start - base_address) / BLOCK_BYTES;
            let end_block = (range.end - base_address).div_ceil(BLOCK_BYTES);
            has_young_objects[first_block..end_block].fill(true);
        }
        Self { base_address, has_young_objects }
    }

    pub fn to_filter<'a>(&'a self, heap_memory: &'a HeapMemory) -> YoungObjectFilter<'a> {
        YoungObjectFilter {
            base_address: self.base_address,
            has_young_objects: &self.has_young_objects,
            live_bitmap: heap_memory.get_live_bitmap(),
            aged_bitmap: &heap_memory.aged_bitmap,
        }
    }
}

/// Accepts the addresses that lie in a block of a [`YoungBlockMap`] and have a clear live bit.
#[derive(Clone, Copy)]
pub(super) struct YoungObjectFilter<'a> {
    base_address: usize,
    has_young_objects: &'a [bool],
    pub live_bitmap: &'a HeapBitmap,
    pub aged_bitmap: &'a HeapBitmap,
}

impl YoungObjectFilter<'_> {
    #[inline(always)]
    pub fn is_in_young_block(&self, word: usize) -> bool {
        let block_index = word.wrapping_sub(self.base_address) / BLOCK_BYTES;
        self.has_young_objects.get(block_index) == Some(&true)
    }

    #[inline(always)]
    pub fn is_young(&self, word: usize) -> bool {
        self.is_in_young_block(word) && !self.live_bitmap.is_set(word)
    }
}
