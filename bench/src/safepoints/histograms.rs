//! HDR histograms of the phases of safepoints, and counts of which thread arrived last.

use super::report::{LastArrival, SafepointSummary};
use std::cmp::Reverse;
use std::collections::HashMap;
use stillpoint::Latencies;
use stillpoint::events::{Location, Safepoint};
use stillpoint_launcher::distribution::LatencyDistribution;

/// The safepoints at which one thread arrived last, at one location.
#[derive(Default)]
struct ArrivalTotals {
    stop_count: u64,
    /// The sum of their times to safepoint.
    waited_ns: u64,
    /// Where the thread was first sampled.
    delayed_by: Option<Location>,
}

#[derive(Default)]
pub(super) struct SafepointHistograms {
    /// The number of safepoints that found at least one thread running.
    pub sample_count: u64,
    /// The number of safepoints that found no thread running.
    idle_stop_count: u64,
    /// The sum over all safepoints of the number of running threads.
    running_thread_sum: u64,
    /// The sum of `arming` and `waiting`.
    time_to_safepoint: Latencies,
    arming: Latencies,
    /// The time from the end of arming until the last thread stopped.
    waiting: Latencies,
    resuming: Latencies,
    /// Totals by the index of the thread that stopped last, its code location, and the function in which it was
    /// sampled. Keeping only the slowest
    /// safepoint would mostly identify whichever thread happened to be descheduled.
    last_arrivals: HashMap<(usize, Option<Location>, Option<String>), ArrivalTotals>,
}

impl SafepointHistograms {
    pub fn record_safepoint(&mut self, safepoint: &Safepoint) {
        // With no running thread to wait for, a safepoint is immediate and gives no information about polls.
        if safepoint.running == 0 {
            self.idle_stop_count += 1;
            return;
        }
        let time_to_safepoint_ns = safepoint.arming_ns + safepoint.waiting_ns;
        self.sample_count += 1;
        self.running_thread_sum += safepoint.running as u64;
        self.time_to_safepoint.record(time_to_safepoint_ns);
        self.arming.record(safepoint.arming_ns);
        self.waiting.record(safepoint.waiting_ns);
        self.resuming.record(safepoint.resuming_ns);

        let sampled_function = safepoint.delayed_by.as_ref().map(|location| location.function.clone());
        let arrival_key =
            (safepoint.slowest_thread.unwrap_or(0), safepoint.slowest_location.clone(), sampled_function);
        let totals = self.last_arrivals.entry(arrival_key).or_default();
        totals.stop_count += 1;
        totals.delayed_by = totals.delayed_by.take().or_else(|| safepoint.delayed_by.clone());
        totals.waited_ns += time_to_safepoint_ns;
    }

    /// Returns the summary, or `None` if no safepoint found a thread running.
    pub fn summarize(&self) -> Option<SafepointSummary> {
        let mut last_arrivals = Vec::new();
        for ((thread_index, location, _), totals) in &self.last_arrivals {
            last_arrivals.push(LastArrival {
                thread_index: *thread_index,
                location: location.clone(),
                delayed_by: totals.delayed_by.clone(),
                stop_count: totals.stop_count,
                waited_us: totals.waited_ns as f64 / 1e3,
            });
        }
        last_arrivals.sort_by_key(|arrival| Reverse((arrival.stop_count, arrival.waited_us as u64)));
        let most_frequent = last_arrivals.first()?;
        let slowest_location = most_frequent.delayed_by.clone().or_else(|| most_frequent.location.clone());
        Some(SafepointSummary {
            idle_stop_count: self.idle_stop_count,
            mean_running_threads: self.running_thread_sum as f64 / self.sample_count as f64,
            time_to_safepoint_us: LatencyDistribution::from_latencies(&self.time_to_safepoint),
            arming_us: LatencyDistribution::from_latencies(&self.arming),
            waiting_us: LatencyDistribution::from_latencies(&self.waiting),
            resuming_us: LatencyDistribution::from_latencies(&self.resuming),
            last_arrivals,
            slowest_location,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_arrivals_are_sorted_by_frequency_before_latency() {
        let mut histograms = SafepointHistograms::default();
        for (thread_index, waiting_ns) in [(1, 2000), (0, 900_000), (1, 3000)] {
            histograms.record_safepoint(&Safepoint {
                running: 2,
                waiting_ns,
                slowest_location: Some(Location { function: format!("f{thread_index}"), offset: 0 }),
                slowest_thread: Some(thread_index),
                ..Safepoint::default()
            });
        }
        let summary = histograms.summarize().unwrap();
        let arrivals: Vec<_> = summary
            .last_arrivals
            .iter()
            .map(|arrival| (arrival.thread_index, arrival.stop_count, arrival.waited_us))
            .collect();
        assert_eq!(arrivals, [(1, 2, 5.0), (0, 1, 900.0)]);
        assert_eq!(summary.slowest_location.unwrap().function, "f1");
    }
}
