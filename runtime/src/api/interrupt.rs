//! Interrupting a store's calls.

use crate::vm::store::SharedStore;
use std::sync::Weak;

/// A handle with which any thread can interrupt one store. [`crate::Store::interrupt_handle`] creates one.
#[derive(Clone)]
pub struct InterruptHandle {
    pub(crate) store: Weak<SharedStore>,
    /// The index of the first call that the handle can interrupt: the number of the store's outermost calls
    /// that had ended when the handle was created.
    pub(crate) first_call_index: u64,
}

impl InterruptHandle {
    /// Makes the store's current call fail with [`crate::Trap::Interrupt`], and terminates the threads that
    /// the store has spawned.
    ///
    /// - If no call is running, and none has run since the handle was created, the store's next call fails
    ///   instead. Any other interrupt between calls fails no call. One handle can therefore be reused for many
    ///   calls, and a new handle is guaranteed to interrupt the next call. A clone behaves like its original.
    /// - Instantiation can be interrupted in the start function. An instantiation that succeeds does not
    ///   count as the next call.
    /// - The outermost call and all calls nested in it fail, even if a host function ignores their errors.
    /// - A call that is about to return may still succeed.
    pub fn interrupt(&self) {
        if let Some(store) = self.store.upgrade() {
            store.thread_group.interrupt_from_host(self.first_call_index);
        }
    }
}
