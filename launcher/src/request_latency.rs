//! The latency of requests, which a program delimits with calls to `stillpoint.request_start` and `request_end`.
//!
//! When a program serves requests back to back, a pause affects only one of them, although real requests
//! would have queued behind it. *Metered* latency emulates that queue, as the DaCapo Chopin benchmark suite
//! does: requests are assumed to arrive at uniform intervals, and a request that starts after its arrival has
//! been waiting since then.

use crate::distribution::LatencyDistribution;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;
use stillpoint::events::to_nanoseconds;
use stillpoint::{Error, Latencies, Linker};

/// The number of requests in each chunk of the log. Reallocating one large vector would itself add latency.
const CHUNK_LENGTH: usize = 4096;

/// The start time and the end time of a request, in nanoseconds.
type RequestSpan = (u64, u64);

/// The distributions of request latency, in microseconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RequestLatency {
    /// The time from each request's start to its end.
    pub simple: LatencyDistribution,
    /// The time to each request's end from its start or its arrival in the emulated queue, whichever is earlier.
    pub metered: LatencyDistribution,
}

impl RequestLatency {
    /// Returns `None` if `spans` is empty.
    fn from_spans(mut spans: Vec<RequestSpan>) -> Option<Self> {
        spans.sort_unstable();
        let &(first_start_ns, _) = spans.first()?;
        let &(last_start_ns, _) = spans.last()?;
        let interval_count = (spans.len() - 1).max(1);
        let arrival_interval_ns = (last_start_ns - first_start_ns) as f64 / interval_count as f64;
        let mut simple = Latencies::default();
        let mut metered = Latencies::default();
        for (index, (start_ns, end_ns)) in spans.into_iter().enumerate() {
            let arrival_ns = first_start_ns + (arrival_interval_ns * index as f64) as u64;
            simple.record(end_ns - start_ns);
            metered.record(end_ns - start_ns.min(arrival_ns));
        }
        Some(Self {
            simple: LatencyDistribution::from_latencies(&simple),
            metered: LatencyDistribution::from_latencies(&metered),
        })
    }
}

/// The spans of the requests that all threads have completed.
pub(crate) struct RequestLog {
    /// The instant that the spans are relative to.
    engine_start_time: Instant,
    /// `None` until recording is enabled.
    span_chunks: Mutex<Option<Vec<Vec<RequestSpan>>>>,
}

impl RequestLog {
    pub fn new(engine_start_time: Instant) -> Self {
        Self { engine_start_time, span_chunks: Mutex::default() }
    }

    pub fn enable(&self) {
        self.span_chunks.lock().get_or_insert_default();
    }

    pub fn clear(&self) {
        if let Some(chunks) = &mut *self.span_chunks.lock() {
            chunks.clear();
        }
    }

    /// Records a request that started at `start_time` and ends now.
    fn record_request(&self, start_time: Instant) {
        let span = (
            to_nanoseconds(start_time - self.engine_start_time),
            to_nanoseconds(self.engine_start_time.elapsed()),
        );
        if let Some(chunks) = &mut *self.span_chunks.lock() {
            match chunks.last_mut() {
                Some(chunk) if chunk.len() < CHUNK_LENGTH => chunk.push(span),
                _ => chunks.push_mut(Vec::with_capacity(CHUNK_LENGTH)).push(span),
            }
        }
    }

    /// Defines `stillpoint.request_start` and `stillpoint.request_end`. A thread serves one request at a time.
    pub fn add_to_linker<T: 'static>(self: &Arc<Self>, linker: &mut Linker<T>) {
        thread_local!(static REQUEST_START_TIME: Cell<Option<Instant>> = const { Cell::new(None) });
        let request_log = self.clone();
        linker.func_wrap("stillpoint", "request_start", || REQUEST_START_TIME.set(Some(Instant::now())));
        linker.func_wrap("stillpoint", "request_end", move || {
            let Some(start_time) = REQUEST_START_TIME.take() else {
                return Err(Error::host("`stillpoint.request_end` was called without `request_start`"));
            };
            request_log.record_request(start_time);
            Ok(())
        });
    }

    /// Returns `None` if no request has been recorded.
    pub fn compute_latency(&self) -> Option<RequestLatency> {
        let spans = self.span_chunks.lock().as_ref()?.concat();
        RequestLatency::from_spans(spans)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metered_latency_includes_the_queueing_delay_after_a_pause() {
        // The starts span 1200 ns, so the arrivals are at 0, 300, 600, 900 and 1200. The second request starts
        // early and contains a pause. The third and the fourth then wait for 400 ns and 200 ns.
        let spans = vec![(0, 100), (100, 1000), (1100, 1200), (1000, 1100), (1200, 1300)];
        let RequestLatency { simple, metered } = RequestLatency::from_spans(spans).unwrap();
        // The percentiles are in microseconds.
        assert_eq!((simple.count, simple.p50, simple.max), (5, 0.1, 0.9));
        // The metered latencies are 100, 900, 500, 300 and 100 ns. `histogram[3]` is the 65th percentile.
        assert_eq!((metered.p50, metered.histogram[3].1, metered.max), (0.3, 0.5, 0.9));
    }

    #[test]
    fn uniformly_spaced_requests_have_no_queueing_delay() {
        let spans = (0..100).map(|index| (index * 500, index * 500 + 200)).collect();
        let latency = RequestLatency::from_spans(spans).unwrap();
        assert_eq!((latency.metered.p50, latency.metered.max), (0.2, 0.2));
        assert!(RequestLatency::from_spans(Vec::new()).is_none());
    }
}
