//! A space without holes: the survivors lie contiguously at its start, and new objects follow them.

use super::Space;
use crate::memory::{AddressRange, OBJECT_ALIGNMENT};
use crate::mutator::{AllocationRequest, Nursery};
use crate::object::{HeapMemory, HeapRegion, poison_range};
use std::sync::Arc;

/// When a commit fails, the size is reduced by this fraction (1/N) before the next attempt. Small steps end
/// close to the largest size that the system allows.
const COMMIT_RETRY_DIVISOR: usize = 8;

pub(crate) struct BumpSpace {
    heap_memory: Arc<HeapMemory>,
    /// The space's addresses, of which a prefix is committed on demand.
    region: HeapRegion,
    /// The end of the objects that the last collection left in this space.
    survivors_end: usize,
    /// The bump allocator for the memory after `survivors_end`.
    nursery: Nursery,
}

impl BumpSpace {
    /// Creates an empty space, which has no capacity until [`Self::open_for_allocation`]. `range` must
    /// consist of whole huge pages.
    pub fn new(heap_memory: Arc<HeapMemory>, range: AddressRange) -> Self {
        Self {
            heap_memory,
            survivors_end: range.start,
            region: HeapRegion::new(range),
            nursery: Nursery::default(),
        }
    }

    pub fn get_address_range(&self) -> AddressRange {
        self.region.range.clone()
    }

    pub fn describe_space(&self, name: &'static str, used_bytes: usize) -> Space {
        Space { name, range: self.get_address_range(), used_bytes }
    }

    /// Returns the survivors and the memory that has been allocated after them.
    pub fn get_allocated_range(&self) -> AddressRange {
        self.region.range.start..self.survivors_end + self.nursery.get_used_bytes()
    }

    /// Returns the size of the survivors plus that of the nursery.
    pub fn get_capacity_bytes(&self) -> usize {
        self.survivors_end + self.nursery.get_capacity_bytes() - self.region.range.start
    }

    /// Commits the largest size up to `requested_bytes` that the system allows for each of `spaces`, and
    /// returns that size. It never reduces the size below what any of the spaces has allocated.
    pub fn try_commit_up_to<const N: usize>(spaces: [&mut Self; N], requested_bytes: usize) -> usize {
        let min_bytes = spaces.iter().map(|space| space.get_allocated_range().len()).max().unwrap_or(0);
        let mut size_bytes = requested_bytes;
        while size_bytes > min_bytes && !spaces.iter().all(|space| space.try_commit_prefix(size_bytes)) {
            size_bytes = min_bytes.max(size_bytes - size_bytes.div_ceil(COMMIT_RETRY_DIVISOR));
            for space in &spaces {
                space.region.decommit_from(&space.heap_memory, space.region.range.start + size_bytes);
            }
        }
        size_bytes
    }

    fn try_commit_prefix(&self, size_bytes: usize) -> bool {
        self.region.try_commit_up_to(&self.heap_memory, self.region.range.start + size_bytes)
    }

    pub fn allocate_tlab(&self, request: AllocationRequest) -> Option<AddressRange> {
        self.nursery.allocate_range(request)
    }

    /// After a collection, frees everything except the first `survivor_bytes`.
    pub fn truncate_to(&mut self, survivor_bytes: usize, should_poison: bool) {
        debug_assert!(survivor_bytes.is_multiple_of(OBJECT_ALIGNMENT));
        debug_assert!(survivor_bytes <= self.region.range.len());
        let survivors_end = self.region.range.start + survivor_bytes;
        if should_poison {
            poison_range(&(survivors_end..self.get_allocated_range().end));
        }
        self.survivors_end = survivors_end;
        self.nursery = Nursery::default();
    }

    /// Lets mutators allocate until the space holds `capacity_bytes`, which must be committed.
    pub fn open_for_allocation(&mut self, capacity_bytes: usize) {
        debug_assert!(capacity_bytes <= self.region.range.len());
        self.survivors_end = self.get_allocated_range().end;
        let nursery_end = self.region.range.start + (capacity_bytes & !(OBJECT_ALIGNMENT - 1));
        self.nursery = Nursery::new(Some(self.survivors_end..nursery_end));
    }

    /// Releases the memory after the first `retained_bytes` to the operating system. No object may lie there.
    pub fn trim_free_memory(&self, retained_bytes: usize) {
        self.region.release_from(&self.heap_memory, self.region.range.start + retained_bytes);
    }
}
