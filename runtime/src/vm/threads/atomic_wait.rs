//! `memory.atomic.wait` and `memory.atomic.notify`. A waiting thread is in a safe region, and can be
//! interrupted.

use crate::vm::error::Result;
use crate::vm::threads::mutator::MutatorThread;
use parking_lot::Mutex;
use std::ptr;
use std::time::{Duration, Instant};

/// The result of `memory.atomic.wait`. The discriminants are the values that the instruction returns.
pub(crate) enum WaitResult {
    Woken,
    NotEqual,
    TimedOut,
}

/// A waiting thread, which does not return from [`WaitQueue::wait`] while it is in the queue.
struct Waiter {
    address: usize,
    thread: *const MutatorThread,
}

// SAFETY: `thread` is dereferenced only to test for cancellation and to wake it, which any thread may do.
unsafe impl Send for Waiter {}

/// The threads that are waiting on one memory, in order of arrival.
#[derive(Default)]
pub(crate) struct WaitQueue {
    waiters: Mutex<Vec<Waiter>>,
    /// Held while dequeued threads are woken, so that none of them can return and be freed meanwhile.
    wake_lock: Mutex<()>,
}

impl WaitQueue {
    /// Blocks the running `thread` on `address` if `has_expected_value`. A negative `timeout_ns` means no
    /// timeout.
    pub fn wait(
        &self,
        thread: &MutatorThread,
        address: usize,
        has_expected_value: impl FnOnce() -> bool,
        timeout_ns: i64,
    ) -> Result<WaitResult> {
        let _safe_region = thread.enter_safe_region();
        {
            // The lock covers the comparison, so another thread cannot both change the value and notify
            // between the comparison and the enqueueing.
            let mut waiters = self.waiters.lock();
            if !has_expected_value() {
                return Ok(WaitResult::NotEqual);
            }
            waiters.push(Waiter { address, thread });
        }
        let timeout = u64::try_from(timeout_ns).ok().map(Duration::from_nanos);
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let is_this_thread = |waiter: &Waiter| ptr::eq(waiter.thread, thread);
        let is_dequeued = || !self.waiters.lock().iter().any(is_this_thread);
        let sleep_result = thread.sleep_until(deadline, is_dequeued);

        // The waiter is removed even after an interrupt.
        let _wake_guard = self.wake_lock.lock();
        let was_still_queued =
            self.waiters.lock().extract_if(.., |waiter| is_this_thread(waiter)).count() > 0;
        sleep_result?;
        Ok(if was_still_queued { WaitResult::TimedOut } else { WaitResult::Woken })
    }

    /// Wakes up to `max_count` threads that wait on `address`, and returns their number. `thread` is the
    /// running caller.
    pub fn notify(&self, thread: &MutatorThread, address: usize, max_count: usize) -> usize {
        let _safe_region = thread.enter_safe_region();
        let _wake_guard = self.wake_lock.lock();
        // SAFETY: each waiter's thread is still inside `wait`, which takes `wake_lock` before it returns.
        let get_thread = |waiter: &Waiter| unsafe { &*waiter.thread };
        // A *cancelled* thread is a spawned one that has been interrupted and will exit. It must not consume
        // a notification.
        let should_wake =
            |waiter: &mut Waiter| waiter.address == address && !get_thread(waiter).is_cancelled();
        let dequeued_waiters: Vec<_> =
            self.waiters.lock().extract_if(.., should_wake).take(max_count).collect();
        for waiter in &dequeued_waiters {
            get_thread(waiter).wake();
        }
        dequeued_waiters.len()
    }
}
