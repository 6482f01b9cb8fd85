//! Matches the host's interrupts with the calls that they target.
//!
//! An interrupt identifies its target call by index, and the interrupted thread compares that with the index
//! of its current call. So a call only increments counters, and needs no fence or lock to reject an interrupt
//! whose target has already ended.
//!
//! The host interrupts through an *interrupt handle*. That targets the outermost call in progress, and also
//! the first call after the handle's creation, even if that call has not started yet.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Counts a thread's outermost calls. Only that thread writes the counters. Relaxed: another thread can know
/// that a call has started only by synchronizing with a later write of the calling thread, which also makes
/// the increment visible.
#[derive(Default)]
pub(crate) struct CallCounter {
    started_count: AtomicU64,
    /// Excludes successful calls of a module's start function; see `run_start_function`.
    ended_count: AtomicU64,
}

impl CallCounter {
    #[inline]
    pub fn record_call_start(&self) {
        self.started_count.store(self.started_count.load(Relaxed) + 1, Relaxed);
    }

    #[inline]
    pub fn record_call_end(&self) {
        self.ended_count.store(self.get_ended_count() + 1, Relaxed);
    }

    #[inline]
    pub fn get_ended_count(&self) -> u64 {
        self.ended_count.load(Relaxed)
    }

    /// Runs `call`, which invokes a start function. If it succeeds it does not count as ended, so an
    /// interrupt handle that was created before it still targets the next call.
    pub fn run_start_function<T, E>(&self, call: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let initial_ended_count = self.get_ended_count();
        let value = call()?;
        self.ended_count.store(initial_ended_count, Relaxed);
        Ok(value)
    }
}

/// The calls that the host has interrupted.
#[derive(Default)]
pub(crate) struct InterruptTargets {
    /// The value of `started_count` at the latest interrupt. It identifies the last call that had started,
    /// whether or not that had ended.
    interrupted_call_index: u64,
    /// The value of `ended_count` at the creation of the newest interrupt handle that has been used. It
    /// identifies the first call after that creation.
    first_call_index: Option<u64>,
}

impl InterruptTargets {
    /// Records an interrupt through a handle that was created when `ended_count` was `first_call_index`.
    pub fn record_interrupt(&mut self, call_counter: &CallCounter, first_call_index: u64) {
        self.interrupted_call_index = call_counter.started_count.load(Relaxed);
        self.first_call_index = self.first_call_index.max(Some(first_call_index));
    }

    /// Returns whether the call in progress on the thread that owns `call_counter` is a target.
    pub fn contains_current_call(&self, call_counter: &CallCounter) -> bool {
        self.interrupted_call_index == call_counter.started_count.load(Relaxed)
            || self.first_call_index == Some(call_counter.get_ended_count())
    }
}
