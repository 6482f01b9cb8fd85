//! Implements `--timeout`: a watchdog thread interrupts the program, and exits the process if that has no effect.

use super::signal_guard::OutputGuard;
use crate::failure::{CommandError, EXIT_TIMEOUT};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;
use stillpoint::Backtrace;
use stillpoint_launcher::Program;

/// How long an interrupted program may take to stop. It never stops if it has no polls, or is blocked in a write.
const INTERRUPT_GRACE_PERIOD: Duration = Duration::from_secs(1);

pub struct Watchdog {
    timeout: Duration,
    /// Dropped when the run ends, which wakes the thread.
    completion_sender: Sender<()>,
    /// Returns whether it interrupted the program.
    thread: JoinHandle<bool>,
}

/// Creates the error for a run that exceeded `timeout`. `backtrace` shows where it stopped, and may be empty.
pub fn create_timeout_error(timeout: Duration, backtrace: &Backtrace) -> CommandError {
    let mut message = format!("timed out after {}", humantime::format_duration(timeout));
    if !backtrace.frames.is_empty() {
        message += &format!("\nwasm backtrace:{backtrace}");
    }
    CommandError::new(EXIT_TIMEOUT, message)
}

/// The body of the watchdog thread. Returns whether it interrupted `program`.
fn enforce_timeout(
    timeout: Duration,
    program: &Program,
    output_guard: Option<OutputGuard>,
    completion_receiver: &Receiver<()>,
) -> bool {
    let is_running_after =
        |duration| completion_receiver.recv_timeout(duration) == Err(RecvTimeoutError::Timeout);
    if !is_running_after(timeout) {
        return false;
    }
    program.interrupt();
    if is_running_after(INTERRUPT_GRACE_PERIOD) {
        if let Some(output_guard) = output_guard
            && let Err(error) = output_guard.finish()
        {
            error.print_and_get_status();
        }
        let error = create_timeout_error(timeout, &Backtrace::default());
        std::process::exit(error.print_and_get_status());
    }
    true
}

impl Watchdog {
    /// Starts the watchdog thread. If that thread has to exit the process, it first completes the run's
    /// output files through `output_guard`.
    pub fn start(
        timeout: Duration,
        program: Arc<Program>,
        output_guard: Option<OutputGuard>,
    ) -> std::io::Result<Self> {
        let (completion_sender, completion_receiver) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("timeout".into())
            .spawn(move || enforce_timeout(timeout, &program, output_guard, &completion_receiver))?;
        Ok(Self { timeout, completion_sender, thread })
    }

    /// Stops the watchdog at the end of the run. Returns the timeout if it expired.
    pub fn stop(self) -> Option<Duration> {
        drop(self.completion_sender);
        let has_expired = self.thread.join().expect("the watchdog thread does not panic");
        has_expired.then_some(self.timeout)
    }
}
