//! Termination signals. A command may clean up first, and is then terminated by the signal's default action.

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;
use signal_hook::low_level::emulate_default_handler;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all-zero bytes are a valid `sigaction`, and with a null new action the call only writes to `action`.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Returns the signals to catch. A signal that was inherited as ignored, as under `nohup`, stays ignored.
pub fn get_termination_signals() -> impl Iterator<Item = i32> {
    [SIGHUP, SIGINT, SIGTERM].into_iter().filter(|&signal| !is_ignored(signal))
}

/// Makes a write past `ulimit -f` fail with `EFBIG`, instead of terminating the process with `SIGXFSZ`. The
/// engine can install such a handler too, but some subcommands create no engine.
pub fn catch_sigxfsz() -> io::Result<()> {
    // Any handler has that effect, so the flag that this one sets is never read.
    flag::register(SIGXFSZ, Arc::default()).map(drop)
}

/// Terminates the process as the default action of `signal` would.
pub fn terminate_by_signal(signal: i32) {
    emulate_default_handler(signal).expect("termination signals have a known default action");
}

/// Defers termination by a signal until `work` returns. The flag that is passed to `work` is set when a signal
/// arrives, and asks it to return early.
pub fn run_with_deferred_signals<T>(work: impl FnOnce(&AtomicBool) -> T) -> io::Result<T> {
    const NO_SIGNAL: usize = 0;
    let caught_signal = Arc::new(AtomicUsize::new(NO_SIGNAL));
    let cancel_flag = Arc::new(AtomicBool::new(false));
    let is_finished = Arc::new(AtomicBool::new(false));
    for signal in get_termination_signals() {
        flag::register_usize(signal, caught_signal.clone(), signal as usize)?;
        flag::register(signal, cancel_flag.clone())?;
        // Once `is_finished` is set, the handler itself terminates the process.
        flag::register_conditional_default(signal, is_finished.clone())?;
    }
    let result = work(&cancel_flag);
    // SeqCst: a handler stores `caught_signal` and then loads `is_finished`, and this thread does the reverse, so
    // at least one of the two sees the other's store.
    is_finished.store(true, SeqCst);
    let signal = caught_signal.load(SeqCst);
    if signal != NO_SIGNAL {
        terminate_by_signal(signal as i32);
    }
    Ok(result)
}
