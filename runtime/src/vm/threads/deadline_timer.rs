//! The timer that enforces the deadlines of all of an engine's stores.
//!
//! A *deadline* is the time at which a store's threads are interrupted.

use crate::vm::store::SharedStore;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Instant;
use stillpoint_gc::workers::{BackgroundTask, WorkerPool};

/// The stores that have a deadline, ordered by that and then by their address.
type DeadlineQueue = Mutex<BTreeMap<(Instant, usize), Weak<SharedStore>>>;

pub(crate) struct DeadlineTimer {
    queue: Arc<DeadlineQueue>,
    /// A dedicated thread, so that no compilation delays a deadline. It starts with the first deadline.
    pool: Arc<WorkerPool>,
    /// Runs `enforce_first_deadline` on `pool`.
    task: BackgroundTask,
}

/// Interrupts the first store in `queue` if its deadline has passed. Returns that deadline as the time of the
/// next check, so after an expired one the next entry is checked at once.
fn enforce_first_deadline(queue: &DeadlineQueue) -> Option<Instant> {
    let mut entries = queue.lock();
    let entry = entries.first_entry()?;
    let (deadline, _) = *entry.key();
    if deadline <= Instant::now() {
        let store = entry.remove();
        drop(entries);
        if let Some(store) = store.upgrade() {
            store.thread_group.enforce_deadline();
        }
    }
    Some(deadline)
}

impl DeadlineTimer {
    pub fn new() -> Self {
        let queue = Arc::<DeadlineQueue>::default();
        let thread_count = 1;
        let pool = WorkerPool::new(thread_count);
        let task_queue = queue.clone();
        let task = pool.add_task(thread_count, move || enforce_first_deadline(&task_queue));
        Self { queue, pool, task }
    }

    /// Schedules an interrupt of `store` at `deadline`.
    pub fn schedule_deadline(&self, store: &Arc<SharedStore>, deadline: Instant) -> io::Result<()> {
        let thread_count = self.pool.start_threads(1);
        if thread_count == 0 {
            return Err(io::Error::other("cannot start the thread that enforces deadlines"));
        }
        self.queue.lock().insert((deadline, Arc::as_ptr(store).addr()), Arc::downgrade(store));
        self.task.schedule_at(deadline);
        Ok(())
    }

    pub fn cancel_deadline(&self, store: &SharedStore, deadline: Instant) {
        self.queue.lock().remove(&(deadline, std::ptr::from_ref(store).addr()));
    }

    /// Stops the timer's thread.
    pub fn shut_down(&self) {
        self.pool.shut_down();
    }
}
