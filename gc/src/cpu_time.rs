//! CPU time by activity, measured with each thread's own CPU clock.

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::ops::{Add, Sub};
use std::time::{Duration, Instant};

const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;
const NANOSECONDS_PER_MICROSECOND: i64 = 1000;

/// The minimum CPU time between two queries of the system (kernel-mode) time. The kernel updates that only at
/// a timer tick, so more frequent system calls would gain nothing.
const KERNEL_TICK_NS: u64 = 1_000_000;

/// Reading a thread's CPU clock is a system call, which takes a fifth as long as compiling a small function.
/// So within this time after a query, a reading adds the elapsed wall time instead, as if the thread had run
/// throughout. This is therefore also the maximum error of a reading.
const MAX_EXTRAPOLATION: Duration = Duration::from_micros(50);

/// CPU time, summed over threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuTime {
    /// User and system time together.
    pub total_ns: u64,
    /// The system time. Linux estimates it from timer ticks, so only sums of many samples are meaningful.
    pub system_ns: u64,
}

#[derive(Clone, Copy, Default)]
struct ClockReading {
    time: CpuTime,
    /// The value of `time.total_ns` when `time.system_ns` was last queried.
    system_query_ns: u64,
    /// When the CPU clock was last queried, and its value then.
    last_query: Option<(Instant, u64)>,
}

thread_local! {
    /// This thread's latest reading of its clock.
    static LAST_READING: Cell<ClockReading> = Cell::default();
    /// The part of this thread's time that has been charged to any counter.
    static CHARGED_TIME: Cell<CpuTime> = Cell::default();
}

fn read_thread_system_ns() -> u64 {
    // SAFETY: all zeros is a valid `rusage`, and `getrusage` only writes to it.
    let system_time = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_stime
    };
    (system_time.tv_sec * NANOSECONDS_PER_SECOND + system_time.tv_usec * NANOSECONDS_PER_MICROSECOND) as u64
}

impl CpuTime {
    fn read_thread_clock() -> Self {
        let mut reading = LAST_READING.get();
        let now = Instant::now();
        let clock_ns = match reading.last_query {
            Some((query_time, query_ns)) if now - query_time < MAX_EXTRAPOLATION => {
                query_ns + (now - query_time).as_nanos() as u64
            }
            _ => {
                let clock = clock_gettime(ClockId::ThreadCPUTime);
                let clock_ns = (clock.tv_sec * NANOSECONDS_PER_SECOND + clock.tv_nsec) as u64;
                reading.last_query = Some((now, clock_ns));
                clock_ns
            }
        };
        // The previous reading may have been extrapolated too far.
        let total_ns = clock_ns.max(reading.time.total_ns);
        reading.time.total_ns = total_ns;
        if total_ns >= reading.system_query_ns + KERNEL_TICK_NS {
            reading.time.system_ns = read_thread_system_ns();
            reading.system_query_ns = total_ns;
        }
        LAST_READING.set(reading);
        reading.time
    }

    /// Returns this thread's CPU time since its last call of this function, or since
    /// [`CpuTimeCounter::run_timed`] last began or ended. Starting from that earlier reading saves a system
    /// call, which would take a tenth as long as the shortest pauses.
    pub(crate) fn measure_since_last_reading() -> Self {
        let previous = LAST_READING.get().time;
        Self::read_thread_clock() - previous
    }

    /// Returns the total time in seconds.
    pub fn as_seconds(self) -> f64 {
        self.total_ns as f64 / NANOSECONDS_PER_SECOND as f64
    }
}

impl Add for CpuTime {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { total_ns: self.total_ns + other.total_ns, system_ns: self.system_ns + other.system_ns }
    }
}

impl Sub for CpuTime {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        let total_ns = self.total_ns.saturating_sub(earlier.total_ns);
        let system_ns = self.system_ns.saturating_sub(earlier.system_ns).min(total_ns);
        Self { total_ns, system_ns }
    }
}

/// The CPU time that has been spent on one activity.
#[derive(Default)]
pub struct CpuTimeCounter(Mutex<CpuTime>);

impl CpuTimeCounter {
    /// Runs `work` and charges this thread's CPU time for it to this counter, excluding the time that
    /// nested calls charge to any counter.
    pub fn run_timed<R>(&self, work: impl FnOnce() -> R) -> R {
        let start = CpuTime::read_thread_clock();
        let charged_before = CHARGED_TIME.get();
        let result = work();
        let inclusive_time = CpuTime::read_thread_clock() - start;
        let nested_time = CHARGED_TIME.replace(charged_before + inclusive_time) - charged_before;
        let exclusive_time = inclusive_time - nested_time;
        let mut total = self.0.lock();
        *total = *total + exclusive_time;
        result
    }

    /// Returns the time charged by the calls of [`Self::run_timed`] that have returned.
    pub fn get_total(&self) -> CpuTime {
        *self.0.lock()
    }
}

/// An engine's CPU time counters, one for each activity.
#[derive(Default)]
pub struct CpuTimeCounters {
    /// Running the program, including its allocation and its barriers.
    pub mutator: CpuTimeCounter,
    /// Stopping the world, and collecting while it is stopped.
    pub pauses: CpuTimeCounter,
    /// The collector's work between pauses, by workers and in assists.
    pub concurrent: CpuTimeCounter,
    /// Validating and compiling.
    pub compiler: CpuTimeCounter,
}

#[cfg(test)]
mod tests {
    use super::*;

    const NANOSECONDS_PER_MILLISECOND: u64 = 1_000_000;

    /// Spins on the thread's CPU clock, so the time consumed is independent of the system load.
    fn consume_cpu_time(milliseconds: u64) {
        let end_ns = CpuTime::read_thread_clock().total_ns + milliseconds * NANOSECONDS_PER_MILLISECOND;
        while CpuTime::read_thread_clock().total_ns < end_ns {}
    }

    #[test]
    fn counters_sum_exclusive_time_across_threads_and_exclude_sleep() {
        const UNIT_MS: u64 = 100;
        let CpuTimeCounters { mutator, pauses, concurrent, .. } = &CpuTimeCounters::default();
        // `mutator` is charged one unit, `pauses` one on each of two threads, and `concurrent` three. Nested
        // calls, the wait for the other thread and the sleep must add nothing to the enclosing counter.
        mutator.run_timed(|| {
            consume_cpu_time(UNIT_MS);
            pauses.run_timed(|| {
                std::thread::scope(|scope| {
                    scope.spawn(|| pauses.run_timed(|| consume_cpu_time(UNIT_MS)));
                });
                concurrent.run_timed(|| consume_cpu_time(3 * UNIT_MS));
                consume_cpu_time(UNIT_MS);
            });
            std::thread::sleep(Duration::from_millis(UNIT_MS));
        });
        let count_units =
            |counter: &CpuTimeCounter| counter.get_total().total_ns / (UNIT_MS * NANOSECONDS_PER_MILLISECOND);
        assert_eq!([mutator, pauses, concurrent].map(count_units), [1, 2, 3]);
    }
}
