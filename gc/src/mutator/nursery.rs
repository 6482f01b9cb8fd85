//! Allocation from the nursery.
//!
//! The nursery may be eden, a semispace, or blocks of the mature space. In each case it is a sorted list of
//! address ranges, from which mutators allocate by compare-and-swap on a single cursor.

use crate::memory::{AddressRange, coalesce_ranges};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The cursor's low bits hold a byte offset into a range, which may be up to 2 TiB long. Its remaining bits
/// hold the index of that range.
const CURSOR_OFFSET_BITS: u32 = 41;

#[derive(Default)]
pub(crate) struct Nursery {
    ranges: Vec<AddressRange>,
    /// For each range, the total size of that range and all preceding ones.
    cumulative_bytes: Vec<usize>,
    /// Relaxed: an allocation publishes no data, and `ranges` never changes.
    cursor: AtomicUsize,
}

/// A mutator's request for memory.
#[derive(Clone, Copy)]
pub(crate) struct AllocationRequest {
    /// The size of the object that is being allocated.
    pub min_bytes: usize,
    /// The size of that object plus a new TLAB.
    pub desired_bytes: usize,
    /// Whether the mutator has just run a collection for this object.
    pub has_collected: bool,
}

/// The reason that an allocation from the nursery failed.
pub(crate) enum AllocationFailure {
    /// Every range has been used up.
    Exhausted,
    /// The next free memory is too short for the object.
    DoesNotFit,
}

impl Nursery {
    pub fn new(ranges: impl IntoIterator<Item = AddressRange>) -> Self {
        let ranges = coalesce_ranges(ranges.into_iter().collect());
        let mut cumulative_bytes = Vec::with_capacity(ranges.len());
        let mut total_bytes = 0;
        for range in &ranges {
            total_bytes += range.len();
            cumulative_bytes.push(total_bytes);
        }
        Self { ranges, cumulative_bytes, cursor: AtomicUsize::new(0) }
    }

    /// Returns the bytes that have been allocated from the nursery.
    pub fn get_used_bytes(&self) -> usize {
        let (index, offset) = Self::decode_cursor(self.cursor.load(Relaxed));
        match self.ranges.get(index) {
            Some(range) => self.cumulative_bytes[index] - range.len() + offset,
            None => self.get_capacity_bytes(),
        }
    }

    /// Returns the index of the current range, and the byte offset into it.
    fn decode_cursor(cursor: usize) -> (usize, usize) {
        (cursor >> CURSOR_OFFSET_BITS, cursor & ((1 << CURSOR_OFFSET_BITS) - 1))
    }

    /// Allocates between `request.min_bytes` and `request.desired_bytes` from the current range.
    pub fn allocate_range(&self, request: AllocationRequest) -> Option<AddressRange> {
        debug_assert!(request.min_bytes <= request.desired_bytes);
        let select_end = |rest: &AddressRange| {
            (rest.len() >= request.min_bytes).then_some(rest.start + request.desired_bytes)
        };
        self.allocate_prefix(select_end).ok()
    }

    /// Allocates the rest of the current range, but only up to the address that `select_end` returns for it.
    pub fn allocate_prefix(
        &self,
        select_end: impl Fn(&AddressRange) -> Option<usize>,
    ) -> Result<AddressRange, AllocationFailure> {
        loop {
            let cursor = self.cursor.load(Relaxed);
            let (index, offset) = Self::decode_cursor(cursor);
            let range = self.ranges.get(index).ok_or(AllocationFailure::Exhausted)?;
            debug_assert!(offset < range.len());
            let rest = range.start + offset..range.end;
            let prefix = rest.start..rest.end.min(select_end(&rest).ok_or(AllocationFailure::DoesNotFit)?);
            let next_cursor = if prefix.end == range.end {
                (index + 1) << CURSOR_OFFSET_BITS
            } else {
                cursor + prefix.len()
            };
            if self.cursor.compare_exchange_weak(cursor, next_cursor, Relaxed, Relaxed).is_ok() {
                return Ok(prefix);
            }
        }
    }

    pub fn get_capacity_bytes(&self) -> usize {
        self.cumulative_bytes.last().copied().unwrap_or(0)
    }

    /// Returns the memory that has been allocated, in address order. It can be walked as a sequence of
    /// objects once every TLAB is *retired*, which covers its unused part with a filler.
    pub fn get_allocated_ranges(&self) -> Vec<AddressRange> {
        let (index, offset) = Self::decode_cursor(self.cursor.load(Relaxed));
        let used_prefix = self.ranges.get(index).map(|range| range.start..range.start + offset);
        let partial_range = used_prefix.filter(|range| !range.is_empty());
        self.ranges[..index].iter().cloned().chain(partial_range).collect()
    }
}
