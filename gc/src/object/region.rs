//! A region of the heap, of which a prefix is *committed* (made accessible) on demand.

use super::HeapMemory;
use crate::memory::{AddressRange, HUGE_PAGE_BYTES, is_range_aligned};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A commit exceeds the required size by this fraction (1/N). Each commit waits for all page faults in
/// progress, so growing geometrically keeps commits rare.
const COMMIT_AHEAD_DIVISOR: usize = 2;

pub(crate) struct HeapRegion {
    pub range: AddressRange,
    /// The end address of the committed prefix. Relaxed: the kernel orders a commit with the accesses that
    /// follow it.
    committed_end: AtomicUsize,
    /// Whether a commit has failed since `take_commit_failure` was last called. Its lock is also held while
    /// the committed range grows or shrinks, and while prefaulting relies on that range.
    has_commit_failed: Mutex<bool>,
}

impl HeapRegion {
    /// `range` must consist of whole huge pages.
    pub fn new(range: AddressRange) -> Self {
        debug_assert!(is_range_aligned(&range, HUGE_PAGE_BYTES));
        Self { committed_end: range.start.into(), has_commit_failed: false.into(), range }
    }

    /// Commits the region up to `end` if necessary. Returns whether it can be used that far.
    #[inline]
    pub fn try_commit_up_to(&self, heap_memory: &HeapMemory, end: usize) -> bool {
        end <= self.committed_end.load(Relaxed)
            || (end <= self.range.end && self.grow_committed_range(heap_memory, end))
    }

    #[cold]
    fn grow_committed_range(&self, heap_memory: &HeapMemory, required_end: usize) -> bool {
        debug_assert!(self.range.start <= required_end && required_end <= self.range.end);
        let mut has_commit_failed = self.has_commit_failed.lock();
        let try_commit = |min_end: usize| {
            let old_end = self.committed_end.load(Relaxed);
            let new_end = min_end.next_multiple_of(HUGE_PAGE_BYTES).min(self.range.end);
            let is_committed = heap_memory.commit_range(old_end.min(new_end)..new_end).is_ok();
            if is_committed {
                self.committed_end.fetch_max(new_end, Relaxed);
            }
            is_committed
        };
        // Commit ahead, but not past the heap limit. If that fails, commit only what is required.
        let extra_bytes = (required_end - self.range.start) / COMMIT_AHEAD_DIVISOR;
        let limit_end = self.range.start + heap_memory.limit_bytes;
        let preferred_end = (required_end + extra_bytes).min(limit_end).max(required_end);
        let has_grown = try_commit(preferred_end) || try_commit(required_end);
        *has_commit_failed |= !has_grown;
        has_grown
    }

    /// Faults in the pages of `range`, unless it is no longer committed.
    pub fn prefault_range(&self, heap_memory: &HeapMemory, range: AddressRange) {
        // The lock keeps the range committed.
        let _guard = self.has_commit_failed.lock();
        if range.end <= self.committed_end.load(Relaxed) {
            heap_memory.prefault_range(range);
        }
    }

    /// Returns whether a commit has failed since the previous call.
    pub fn take_commit_failure(&self) -> bool {
        std::mem::take(&mut self.has_commit_failed.lock())
    }

    /// Releases the huge pages at and above `start` to the operating system. They stay committed.
    pub fn release_from(&self, heap_memory: &HeapMemory, start: usize) {
        debug_assert!(start >= self.range.start);
        let unused_range = start.next_multiple_of(HUGE_PAGE_BYTES)..self.committed_end.load(Relaxed);
        heap_memory.reservation.release_to_os(unused_range);
    }

    /// Like [`Self::release_from`], but also decommits the pages, so that they no longer count against the
    /// process's limits. None of them may be in use.
    pub fn decommit_from(&self, heap_memory: &HeapMemory, start: usize) {
        self.release_from(heap_memory, start);
        let _guard = self.has_commit_failed.lock();
        let new_end = start.next_multiple_of(HUGE_PAGE_BYTES);
        let old_end = self.committed_end.load(Relaxed);
        if new_end >= old_end {
            return;
        }
        // SAFETY: the memory is free, and is not accessed again until `try_commit_up_to` has succeeded for
        // it.
        if unsafe { heap_memory.reservation.make_inaccessible(new_end..old_end) }.is_ok() {
            self.committed_end.store(new_end, Relaxed);
        }
    }
}
