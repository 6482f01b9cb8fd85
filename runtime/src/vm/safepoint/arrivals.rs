//! Measures when each thread arrives at a safepoint, and finds the code that delays a late one.
//!
//! The poll at which a late thread stops lies after the slow code, often in another function. So before the requester
//! of a stop first yields its core, it signals the threads that are still running, and each notes where it is. A
//! prompt stop sends no signal, so sampling does not change the typical time to safepoint.

use crate::sys::sampling_signal;
use crate::sys::x64::SignalContext;
use crate::vm::calls::faults::CURRENT_MUTATOR;
use crate::vm::safepoint::PollRequest;
use crate::vm::threads::mutator::MutatorThread;
use std::cell::Cell;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

/// One thread's part in the measurement. The atomics are relaxed: the thread writes them while it is running, and the
/// requester reads them after the thread's next entry into a safe region, or reads a stale thread ID, which only loses a sample.
#[derive(Default)]
pub(crate) struct ArrivalState {
    /// When the thread last stopped at a poll. The requester takes it while the thread is stopped.
    pub poll_time: Cell<Option<Instant>>,
    /// The kernel's ID of the thread that makes the current call, or 0 unless late threads are sampled.
    system_thread_id: AtomicI32,
    /// An address in the instruction at which the thread was sampled, or 0.
    sampled_pc: AtomicUsize,
}

impl ArrivalState {
    /// Makes the calling thread the one to signal.
    pub fn register_current_thread(&self) {
        self.system_thread_id.store(sampling_signal::get_current_thread_id(), Relaxed);
    }

    pub(super) fn request_sample(&self) {
        let thread_id = self.system_thread_id.load(Relaxed);
        if thread_id != 0 {
            sampling_signal::send_to_thread(thread_id);
        }
    }

    pub(super) fn take_sample(&self) -> Option<usize> {
        Some(self.sampled_pc.swap(0, Relaxed)).filter(|&pc| pc != 0)
    }
}

/// Records where the interrupted thread is, if a stop is still waiting for it. Async-signal-safe.
pub(crate) fn sample_late_thread(registers: SignalContext) {
    // SAFETY: `CURRENT_MUTATOR` is set only for the duration of a call that borrows the thread.
    let Some(thread): Option<&MutatorThread> = (unsafe { CURRENT_MUTATOR.get().as_ref() }) else { return };
    if !thread.status.is_running() || !thread.status.is_requested(PollRequest::Stop) {
        return;
    }
    // SAFETY: an exit frame is fully initialized before `thread.exit_frame` points to it, and remains valid while it does.
    let pc = match unsafe { thread.exit_frame.get().as_ref() } {
        // One byte before a return address is within the call of the runtime.
        Some(exit_frame) => thread.get_caller_frame(exit_frame).pc - 1,
        None => registers.get_pc(),
    };
    thread.arrival.sampled_pc.store(pc, Relaxed);
}
