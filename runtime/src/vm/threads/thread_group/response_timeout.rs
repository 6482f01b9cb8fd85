//! The timeout for waiting on a thread whose code has no polls (under `--poll none`), and which may therefore
//! never respond.

use crate::sys::cpu_clock::CpuClock;
use crate::vm::threads::mutator::MutatorThread;
use std::time::{Duration, Instant};

/// The CPU time that each thread gets to respond, by exiting or by entering a safe region. It is far more
/// than a trap or an unwind takes. Unlike wall-clock time, it does not elapse while a busy machine leaves the
/// thread unscheduled.
const CPU_TIMEOUT: Duration = Duration::from_millis(10);
/// The limit on the whole wait, since a thread that is blocked in the host uses no CPU time.
const WALL_CLOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// The sleep between two tests of the condition.
const CHECK_INTERVAL: Duration = Duration::from_micros(20);

/// The timeout of one wait for one or more spawned threads.
pub(super) struct ThreadResponseTimeout {
    start_time: Instant,
}

impl ThreadResponseTimeout {
    pub fn start() -> Self {
        Self { start_time: Instant::now() }
    }

    /// Waits until `is_done`. Returns false if the wait for `thread` times out first.
    pub fn wait_until(&self, thread: &MutatorThread, is_done: impl Fn() -> bool) -> bool {
        let get_cpu_time = || thread.cpu_clock.get().map_or(Duration::ZERO, CpuClock::get_cpu_time);
        let max_cpu_time = get_cpu_time() + CPU_TIMEOUT;
        while !is_done() {
            if get_cpu_time() > max_cpu_time || self.start_time.elapsed() > WALL_CLOCK_TIMEOUT {
                return false;
            }
            std::thread::sleep(CHECK_INTERVAL);
        }
        true
    }
}
