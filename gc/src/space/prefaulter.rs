//! Prefaulting: taking page faults on a worker before the memory is needed.
//!
//! The first fault on a huge page can take longer than a whole pause should. Prefaulting is only an
//! optimization: a page that it misses is faulted in by its first use.

use crate::memory::{AddressRange, HUGE_PAGE_BYTES};
use crate::object::{HeapMemory, HeapRegion};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

/// The worker also commits the region (makes it accessible) this far beyond the pages that it prefaults. A
/// commit waits for every page fault in progress, so a mutator or a pause should not have to make one.
const COMMIT_AHEAD_BYTES: usize = 64 << 20;

pub(crate) struct Prefaulter {
    /// The ranges to prefault, each at most a huge page long. `None` in a heap that has no background work.
    queue: Option<Mutex<VecDeque<AddressRange>>>,
    /// The reserved address range that the queued ranges lie in: that of the mature space's blocks. It is set
    /// when the old generation is created. While it is unset, ranges are dequeued without being prefaulted.
    pub region: OnceLock<Arc<HeapRegion>>,
}

impl Prefaulter {
    /// Unless `is_enabled`, the prefaulter ignores every request.
    pub fn new(is_enabled: bool) -> Self {
        Self { queue: is_enabled.then(Mutex::default), region: OnceLock::new() }
    }

    /// Queues `range`, which is committed and is expected to be used soon after the ranges queued so far.
    pub fn enqueue_range(&self, range: AddressRange) {
        let Some(queue) = &self.queue else { return };
        let end = range.end;
        let chunks = range.step_by(HUGE_PAGE_BYTES).map(|start| start..end.min(start + HUGE_PAGE_BYTES));
        queue.lock().extend(chunks);
    }

    pub fn has_work(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| !queue.lock().is_empty())
    }

    /// Faults in the next queued huge page. Returns `false` if the queue is empty.
    pub fn prefault_next_page(&self, heap_memory: &HeapMemory) -> bool {
        let Some(queue) = &self.queue else { return false };
        let Some(range) = queue.lock().pop_front() else { return false };
        if let Some(region) = self.region.get() {
            let commit_end =
                (range.end + COMMIT_AHEAD_BYTES).min(region.range.start + heap_memory.limit_bytes);
            region.try_commit_up_to(heap_memory, commit_end);
            region.prefault_range(heap_memory, range);
        }
        true
    }
}
