//! The resource limits of a store: a deadline, and quotas for linear memory and table elements.

use crate::api::error::Result;
use crate::api::store::Store;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

impl<T> Store<T> {
    /// Makes every call that is running at `deadline`, or starts after it, fail with
    /// [`Trap::Interrupt`](crate::Trap::Interrupt), and terminates the store's spawned threads at that time.
    ///
    /// The deadline applies until it is replaced, and `None` removes it. The first deadline in an engine starts
    /// a timer thread, which exits when the engine is freed.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.engine().runtime().check_not_forked()?;
        Ok(self.thread.store.set_deadline(deadline)?)
    }

    /// Limits the total size of the linear memories created in this store to `max_bytes`. Beyond the limit,
    /// `memory.grow` returns -1 and creating a memory fails.
    pub fn limit_memory(&mut self, max_bytes: u64) {
        // Relaxed: the limit publishes no other data.
        self.thread.store.memory_quota.limit.store(max_bytes, Relaxed);
    }

    /// Limits the total number of elements in this store's tables to `max_elements`. Beyond the limit,
    /// `table.grow` returns -1 and creating a table fails.
    pub fn limit_tables(&mut self, max_elements: u64) {
        // Relaxed: the limit publishes no other data.
        self.thread.store.table_quota.limit.store(max_elements, Relaxed);
    }
}
