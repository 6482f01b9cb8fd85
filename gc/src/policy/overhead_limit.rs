//! The GC overhead limit: when a heap is out of memory although each collection still frees memory.
//!
//! As the live data nears the heap limit, each collection traces all of it to free less and less. The rule
//! uses the *mark/cons ratio*, the bytes traced for each byte allocated, rather than time, so a program fails
//! at the same point on any machine.

use super::constants::{MAX_CONSECUTIVE_VIOLATIONS, MAX_MARK_CONS_RATIO};

#[derive(Default)]
pub(crate) struct GcOverheadLimit {
    /// The bytes allocated since the last call of [`Self::record_whole_heap_collection`].
    allocated_bytes: usize,
    consecutive_violation_count: usize,
}

impl GcOverheadLimit {
    pub fn record_allocation(&mut self, allocated_bytes: usize) {
        self.allocated_bytes += allocated_bytes;
    }

    /// Records that a failed allocation has caused a collection of the whole heap, which retained
    /// `live_bytes`. Returns whether the heap is out of memory. If it is, the count of violations restarts,
    /// in case the program recovers from the error.
    pub fn record_whole_heap_collection(&mut self, live_bytes: usize) -> bool {
        let is_violation = std::mem::take(&mut self.allocated_bytes) < live_bytes / MAX_MARK_CONS_RATIO;
        self.consecutive_violation_count =
            if is_violation { self.consecutive_violation_count % MAX_CONSECUTIVE_VIOLATIONS + 1 } else { 0 };
        self.consecutive_violation_count == MAX_CONSECUTIVE_VIOLATIONS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_consecutive_violations_exceed_the_limit() {
        let mut overhead_limit = GcOverheadLimit::default();
        // With 7 * 16 bytes live, allocating 6 bytes is a violation, and allocating 7 resets the count.
        let results = [6, 6, 6, 7, 6, 6, 6, 6, 6].map(|allocated_bytes| {
            overhead_limit.record_allocation(allocated_bytes);
            overhead_limit.record_whole_heap_collection(7 * 16)
        });
        assert_eq!(results, [false, false, false, false, false, false, false, true, false]);
    }
}
