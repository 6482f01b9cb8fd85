//! The control measurement of the host's jitter.
//!
//! It stops native threads that only poll a flag, on the same schedule as the *probes*, the safepoints that are
//! requested only to be timed. No safepoint mechanism can be much faster, so the latency that the control shows
//! is not attributable to the engine.

use super::schedule::{ProbeSchedule, SamplingBudget};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use stillpoint::Latencies;
use stillpoint::events::to_nanoseconds;
use stillpoint_launcher::distribution::LatencyDistribution;

/// The time for which a waiting thread spins before it yields its core, as in the runtime's safepoint waits.
const SPIN_TIMEOUT: Duration = Duration::from_micros(15);

/// The state that the thread that requests stops shares with the polling threads. All accesses are relaxed,
/// since these fields publish no other data.
#[derive(Default)]
struct ControlFlags {
    is_stop_requested: AtomicBool,
    stopped_count: AtomicUsize,
    is_finished: AtomicBool,
}

/// Spins until `condition` holds. After [`SPIN_TIMEOUT`], it yields so that the awaited thread can run.
fn wait_until(condition: impl Fn() -> bool) {
    let start_time = Instant::now();
    while !condition() {
        if start_time.elapsed() > SPIN_TIMEOUT {
            std::thread::yield_now();
        }
    }
}

impl ControlFlags {
    fn run_poll_loop(&self) {
        while !self.is_finished.load(Relaxed) {
            if self.is_stop_requested.load(Relaxed) {
                self.stopped_count.fetch_add(1, Relaxed);
                wait_until(|| !self.is_stop_requested.load(Relaxed));
                self.stopped_count.fetch_sub(1, Relaxed);
            }
        }
    }

    /// Stops and resumes the polling threads. Returns the time from the request until the last one stopped.
    fn stop_all_threads(&self, thread_count: usize) -> Duration {
        let request_time = Instant::now();
        self.is_stop_requested.store(true, Relaxed);
        wait_until(|| self.stopped_count.load(Relaxed) == thread_count);
        let time_to_stop = request_time.elapsed();
        self.is_stop_requested.store(false, Relaxed);
        wait_until(|| self.stopped_count.load(Relaxed) == 0);
        time_to_stop
    }

    fn sample_stops(&self, thread_count: usize, budget: SamplingBudget, latencies: &mut Latencies) {
        // The first stop waits for the threads to start, so it is not recorded.
        self.stop_all_threads(thread_count);
        let mut schedule = ProbeSchedule::new(budget);
        let mut sample_count = 0;
        while schedule.wait_for_next_probe(sample_count) {
            latencies.record(to_nanoseconds(self.stop_all_threads(thread_count)));
            sample_count += 1;
        }
    }
}

/// Returns the distribution of the time to stop `thread_count` polling threads.
pub(super) fn measure_jitter(
    thread_count: usize,
    budget: SamplingBudget,
) -> stillpoint::Result<LatencyDistribution> {
    let flags = ControlFlags::default();
    let mut latencies = Latencies::default();
    std::thread::scope(|scope| {
        let spawn_result = (0..thread_count).try_for_each(|_| {
            std::thread::Builder::new().spawn_scoped(scope, || flags.run_poll_loop()).map(drop)
        });
        if spawn_result.is_ok() {
            flags.sample_stops(thread_count, budget, &mut latencies);
        }
        // The scope joins all threads that started, so they must exit even if a later spawn failed.
        flags.is_finished.store(true, Relaxed);
        spawn_result
    })?;
    Ok(LatencyDistribution::from_latencies(&latencies))
}
