//! Finalizes (writes and closes) a run's output files, such as that of `--stats`, when a termination signal
//! arrives.
//!
//! The Wasm program is not interrupted, since it may be blocked in a read. A separate thread finalizes the
//! outputs while the program keeps running, and then terminates the process with the signal's default action.

use crate::failure::CommandError;
use crate::signals::{get_termination_signals, terminate_by_signal};
use signal_hook::iterator::Signals;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

/// Signals that arrive within this interval of the first count as one request, because the `timeout` command
/// of coreutils signals both a process and its process group.
const SIGNAL_DEBOUNCE_INTERVAL: Duration = Duration::from_millis(500);

/// Writes and closes the outputs. It may be called while the program is still running.
pub type OutputFinalizer = Box<dyn FnOnce() -> Result<(), CommandError> + Send>;

/// Runs an [`OutputFinalizer`] exactly once, either at the end of the run or on a signal.
#[derive(Clone)]
pub struct OutputGuard(Arc<Mutex<Option<OutputFinalizer>>>);

/// Takes and runs `finalizer`, unless it has already run.
fn run_finalizer(finalizer: &mut Option<OutputFinalizer>) -> Result<(), CommandError> {
    match finalizer.take() {
        Some(finalize) => finalize(),
        None => Ok(()),
    }
}

impl OutputGuard {
    /// Installs the signal handlers before calling `open_outputs`, so that every file it creates is finalized.
    pub fn new(
        open_outputs: impl FnOnce() -> Result<OutputFinalizer, CommandError>,
    ) -> Result<Self, CommandError> {
        let signals = Signals::new(get_termination_signals())?;
        let guard = Self(Arc::default());
        // The lock makes the signal thread wait until the finalizer is stored.
        let mut finalizer = guard.lock();
        let signal_thread_guard = guard.clone();
        std::thread::Builder::new()
            .name("signals".into())
            .spawn(move || signal_thread_guard.wait_for_signal(signals))?;
        *finalizer = Some(open_outputs()?);
        drop(finalizer);
        Ok(guard)
    }

    fn lock(&self) -> MutexGuard<'_, Option<OutputFinalizer>> {
        self.0.lock().expect("writing outputs does not panic")
    }

    /// Finalizes the outputs, unless another thread has already done so.
    pub fn finish(self) -> Result<(), CommandError> {
        run_finalizer(&mut self.lock())
    }

    fn wait_for_signal(self, mut signals: Signals) {
        let Some(signal) = signals.forever().next() else { return };
        // An output may be a pipe that nobody reads, so a second signal terminates the process immediately.
        let _ = std::thread::Builder::new().spawn(move || {
            std::thread::sleep(SIGNAL_DEBOUNCE_INTERVAL);
            signals.pending().for_each(drop);
            signals.forever().for_each(terminate_by_signal);
        });
        // The lock is held until the process terminates, so that the main thread cannot exit with another status.
        let mut finalizer = self.lock();
        if let Err(error) = run_finalizer(&mut finalizer) {
            error.print_and_get_status();
        }
        terminate_by_signal(signal);
    }
}
