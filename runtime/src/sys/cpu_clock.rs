//! A system thread's CPU time.

use std::time::Duration;

/// The CPU-time clock of one system thread. Any thread may read it.
pub(crate) struct CpuClock(libc::clockid_t);

impl CpuClock {
    pub fn for_current_thread() -> Self {
        let mut clock = libc::CLOCK_MONOTONIC;
        // SAFETY: the calling thread exists, and `clock` can be written.
        unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
        Self(clock)
    }

    /// Returns the CPU time that the thread has used, or zero once the thread has exited.
    pub fn get_cpu_time(&self) -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is writable, and the clock of an exited thread only makes the call fail.
        unsafe { libc::clock_gettime(self.0, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}
