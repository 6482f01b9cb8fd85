//! Per-thread timers that raise `SIGPROF` for each millisecond of CPU time. They never wake a blocked thread.

use crate::sys::x64::SignalContext;
use libc::{c_int, c_void, siginfo_t};
use std::cell::RefCell;
use std::sync::OnceLock;
use std::time::Duration;
use std::{io, mem, ptr};
use stillpoint_jit::OwnerProcess;

/// The timer's period. The kernel checks it only at its own ticks, and reports missed periods as overruns.
const SAMPLE_PERIOD: Duration = Duration::from_millis(1);

/// Receives the interrupted registers and the CPU time that the signal represents. It must be
/// async-signal-safe.
type SampleCallback = fn(SignalContext, Duration);
static SAMPLE_CALLBACK: OnceLock<SampleCallback> = OnceLock::new();

struct ThreadTimer {
    id: libc::timer_t,
    /// The process that created the timer. The child of a `fork` inherits no timer, so `id` is invalid
    /// wherever `process.has_forked()` is true.
    process: OwnerProcess,
}

thread_local!(static TIMER: RefCell<Option<ThreadTimer>> = const { RefCell::new(None) });

unsafe extern "C" fn handle_sigprof(_signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info` and `context`.
    unsafe {
        if let Some(callback) = SAMPLE_CALLBACK.get()
            && (*info).si_code == libc::SI_TIMER
        {
            // A timer's `si_overrun` is at the offset where other signals have `si_uid`.
            let overrun_count = (*info).si_uid();
            callback(SignalContext::new(context), SAMPLE_PERIOD * overrun_count.saturating_add(1));
        }
    }
}

/// Passes every later `SIGPROF` of the process to `callback`. Only the first call has any effect.
pub(crate) fn install_handler(callback: SampleCallback) {
    SAMPLE_CALLBACK.get_or_init(|| {
        // SAFETY: `handle_sigprof` is async-signal-safe.
        unsafe { super::signals::install_sampling_handler(libc::SIGPROF, handle_sigprof) };
        callback
    });
}

fn check_status(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

impl ThreadTimer {
    /// Unblocks `SIGPROF` on the calling thread, and starts a timer on that thread's CPU clock.
    fn start(process: OwnerProcess) -> io::Result<Self> {
        let period = libc::timespec { tv_sec: 0, tv_nsec: SAMPLE_PERIOD.subsec_nanos().into() };
        let schedule = libc::itimerspec { it_interval: period, it_value: period };
        // SAFETY: all-zero is a valid `sigset_t` and `sigevent`, and every pointer argument is to a live
        // local.
        unsafe {
            let mut signals: libc::sigset_t = mem::zeroed();
            libc::sigaddset(&mut signals, libc::SIGPROF);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &signals, ptr::null_mut());

            let mut event: libc::sigevent = mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = libc::SIGPROF;
            event.sigev_notify_thread_id = libc::gettid();
            let mut id = ptr::null_mut();
            check_status(libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut id))?;
            // Constructed first, so that the timer is deleted if it cannot be set.
            let timer = Self { id, process };
            check_status(libc::timer_settime(id, 0, &schedule, ptr::null_mut()))?;
            Ok(timer)
        }
    }
}

impl Drop for ThreadTimer {
    fn drop(&mut self) {
        if !self.process.has_forked() {
            // SAFETY: `start` created the timer in this process, and it is deleted once.
            unsafe { libc::timer_delete(self.id) };
        }
    }
}

/// Starts the calling thread's timer unless it has one. The timer runs until the thread exits.
pub(crate) fn start_thread_timer(process: OwnerProcess) -> io::Result<()> {
    let start_if_missing = |thread_timer: &RefCell<Option<ThreadTimer>>| {
        if thread_timer.borrow().as_ref().is_none_or(|timer| timer.process.has_forked()) {
            thread_timer.replace(Some(ThreadTimer::start(process)?));
        }
        Ok(())
    };
    TIMER.try_with(start_if_missing).map_err(io::Error::other)?
}
