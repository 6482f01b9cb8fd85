//! Bump allocation through the holes of the blocks that a single allocator holds.
//!
//! The cursor acquires memory from the mature space in *spans*: either one block with holes, or contiguous
//! free blocks. No other allocator uses a span until it is released.

use super::MatureSpace;
use crate::memory::{AddressRange, coalesce_ranges};
use std::collections::VecDeque;

#[derive(Default)]
pub(crate) struct HoleCursor {
    /// The unallocated part of the current hole.
    current_hole: AddressRange,
    /// The later holes of the current span, in address order.
    remaining_holes: VecDeque<AddressRange>,
    /// Every span that has been acquired since the last reset.
    owned_spans: Vec<AddressRange>,
}

impl HoleCursor {
    /// Allocates between `min_bytes` and `max_bytes`, skipping the holes that are too short. If `max_bytes`
    /// is `usize::MAX`, allocates all of the first hole that is long enough.
    pub fn allocate_range(
        &mut self,
        mature_space: &mut MatureSpace,
        min_bytes: usize,
        max_bytes: usize,
    ) -> Option<AddressRange> {
        debug_assert!(min_bytes <= max_bytes);
        while self.current_hole.len() < min_bytes {
            match self.remaining_holes.pop_front() {
                Some(hole) if hole.start == self.current_hole.end => self.current_hole.end = hole.end,
                Some(hole) => self.current_hole = hole,
                None => {
                    // A caller that takes whole holes will call again, so it gets the smallest span that
                    // fits.
                    let desired_bytes = if max_bytes == usize::MAX { min_bytes } else { max_bytes };
                    let span = mature_space.acquire_span(min_bytes, desired_bytes)?;
                    mature_space.for_each_hole(&span, |hole| self.remaining_holes.push_back(hole));
                    self.owned_spans.push(span);
                }
            }
        }
        let start = self.current_hole.start;
        let end = start + self.current_hole.len().min(max_bytes);
        self.current_hole.start = end;
        Some(start..end)
    }

    /// Takes back `unused_range`, which must be a suffix of the latest allocation, so that it can be merged
    /// with the next hole.
    pub fn return_unused(&mut self, unused_range: AddressRange) -> &mut Self {
        debug_assert!(unused_range.is_empty() || unused_range.end == self.current_hole.start);
        self.current_hole.start -= unused_range.len();
        self
    }

    /// Moves to a hole of `object_bytes` without allocating it. Returns whether there is one.
    pub fn try_reserve(&mut self, mature_space: &mut MatureSpace, object_bytes: usize) -> bool {
        self.allocate_range(mature_space, object_bytes, object_bytes)
            .map(|range| self.return_unused(range))
            .is_some()
    }

    pub fn get_owned_spans(&self) -> &[AddressRange] {
        &self.owned_spans
    }

    /// Resets the cursor, and transfers the ownership of its spans to the caller.
    pub fn take_spans(&mut self) -> Vec<AddressRange> {
        std::mem::take(self).owned_spans
    }

    /// Resets the cursor, and releases its spans. Everything in them that is not old by now becomes free.
    pub fn release_spans(&mut self, mature_space: &mut MatureSpace) {
        for span in coalesce_ranges(self.take_spans()) {
            mature_space.release_span(span);
        }
    }
}
