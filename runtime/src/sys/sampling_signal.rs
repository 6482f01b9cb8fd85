//! `SIGURG`, with which one thread asks another where it is. Unhandled, that signal would be ignored.

use crate::sys::x64::SignalContext;
use libc::{c_int, c_void, siginfo_t};
use std::sync::OnceLock;

/// Receives the interrupted registers. It must be async-signal-safe.
type SampleCallback = fn(SignalContext);
static SAMPLE_CALLBACK: OnceLock<SampleCallback> = OnceLock::new();

thread_local! {
    static THREAD_ID: libc::pid_t = rustix::thread::gettid().as_raw_pid();
}

unsafe extern "C" fn handle_sigurg(_signal: c_int, _info: *mut siginfo_t, context: *mut c_void) {
    if let Some(callback) = SAMPLE_CALLBACK.get() {
        // SAFETY: the kernel passes a valid `context`.
        callback(unsafe { SignalContext::new(context) });
    }
}

/// Passes every later `SIGURG` of the process to `callback`. Only the first call has any effect.
pub(crate) fn install_handler(callback: SampleCallback) {
    SAMPLE_CALLBACK.get_or_init(|| {
        // SAFETY: `handle_sigurg` is async-signal-safe.
        unsafe { super::signals::install_sampling_handler(libc::SIGURG, handle_sigurg) };
        callback
    });
}

pub(crate) fn get_current_thread_id() -> libc::pid_t {
    THREAD_ID.with(|&thread_id| thread_id)
}

/// Sends the signal to a thread of this process. It has no effect if that thread has exited.
pub(crate) fn send_to_thread(thread_id: libc::pid_t) {
    // SAFETY: the call has no pointer arguments.
    unsafe { libc::tgkill(libc::getpid(), thread_id, libc::SIGURG) };
}
