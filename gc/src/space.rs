//! The spaces that hold long-lived objects.
//!
//! The [`MatureSpace`] consists of 32 KiB blocks that are swept, and of large objects on pages of their own.
//! A [`BumpSpace`] has no holes, because its collector copies or slides every object.

mod block_space;
mod block_summary;
mod bump_space;
mod compaction;
mod evacuation;
mod hole_cursor;
mod hole_finder;
mod hole_nursery;
mod large_object_space;
mod mature_space;
mod page_pool;
mod prefaulter;

pub(crate) use block_summary::MIN_HOLE_BYTES;
pub(crate) use bump_space::BumpSpace;
pub(crate) use compaction::SlidingCompactor;
pub(crate) use evacuation::evacuate_collection_set;
pub(crate) use hole_cursor::HoleCursor;
pub(crate) use hole_nursery::HoleNursery;
pub(crate) use mature_space::MatureSpace;
pub(crate) use prefaulter::Prefaulter;

use crate::memory::AddressRange;

/// The addresses of a space, for a map of the heap.
#[derive(Clone)]
pub(crate) struct Space {
    pub name: &'static str,
    pub range: AddressRange,
    /// The length of the prefix of `range` that is in use.
    pub used_bytes: usize,
}

impl Space {
    pub fn get_used_range(&self) -> AddressRange {
        self.range.start..self.range.start + self.used_bytes
    }
}

#[cfg(test)]
pub(crate) fn create_test_heap_memory(limit_bytes: usize) -> std::sync::Arc<crate::object::HeapMemory> {
    let region_sizes = MatureSpace::compute_region_sizes(limit_bytes);
    let is_deterministic = false;
    crate::object::HeapMemory::new(region_sizes, limit_bytes, is_deterministic).unwrap().into()
}
