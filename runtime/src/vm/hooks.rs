//! The calls from the VM into the layers above it. The fast paths of calls, allocation and throws make none.
//!
//! An `exit` parameter is the exit frame of the runtime call in progress.

use crate::diagnostics::TypeSummary;
use crate::vm::calls::trampolines::ExitFrame;
use crate::vm::safepoint::ThreadRegistry;
use crate::vm::threads::mutator::MutatorThread;
use std::any::Any;
use stillpoint_gc::{NameResolver, Object};

/// The functions that add details from the heap to an error. The first two are called on a running thread.
pub(crate) struct InspectionHooks {
    /// Formats the payload of an uncaught exception.
    pub describe_payload: fn(&MutatorThread, Object) -> String,
    /// Sums the live objects of the thread's store by type, largest total first, for an out-of-memory error.
    /// It stops the world.
    pub summarize_live_types: fn(&MutatorThread) -> Vec<TypeSummary>,
    /// Returns the names of types, fields and roots for the collector. Every thread of the registry must stay stopped
    /// while the result lives.
    pub create_name_resolver: unsafe fn(&ThreadRegistry) -> Box<dyn NameResolver + '_>,
}

/// The events that the VM reports to a profiler, if the engine has one.
pub(crate) trait ProfilerHooks: Any + Send + Sync {
    /// Returns the value for [`MutatorThread::profiler_state`] of a new thread.
    fn create_thread_state(&self) -> Box<dyn Any + Send>;

    /// Called after the runtime call of `exit` has allocated `bytes` at `address`.
    fn on_allocation(&self, thread: &MutatorThread, exit: &ExitFrame, address: usize, bytes: usize);

    /// Called when the running `thread` has run out of memory. It may stop the world.
    fn on_out_of_memory(&self, thread: &MutatorThread);

    /// Called before `thread` is removed from the thread registry, which the caller has locked.
    fn on_thread_exit(&self, thread: &MutatorThread);
}

impl MutatorThread {
    /// Reports to the profiler, if any, that the runtime call of `exit` has allocated one or more objects at
    /// `address`. `get_bytes` returns their total size. The thread must be running.
    #[inline]
    pub fn report_allocation(&self, exit: &ExitFrame, address: usize, get_bytes: impl FnOnce() -> usize) {
        debug_assert!(self.status.is_running());
        if self.profiler_state.is_some()
            && let Some(profiler) = &self.get_runtime().profiler
        {
            profiler.on_allocation(self, exit, address, get_bytes());
        }
    }
}
