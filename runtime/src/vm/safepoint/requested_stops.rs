//! Fairness for the stops that a program or its host requests, such as explicit collections.
//!
//! The program runs between any two stops that allocation triggers, but explicit requests could follow each
//! other so closely that the program starves. So:
//!
//! - After a requested stop, the threads that it blocked run for that stop's duration before the next begins.
//! - One full collection serves every request that was made before it began. So the wait for one does not
//!   grow with the number of threads that request them.

use crate::vm::error::Result;
use crate::vm::safepoint::SafepointCoordinator;
use crate::vm::threads::mutator::MutatorThread;
use parking_lot::Mutex;
use std::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, SeqCst},
};
use std::time::Instant;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StopRequest {
    /// Holds the number of requested full collections that had begun when the request was made.
    FullCollection(u64),
    /// Any other requested stop. It is never merged with another request.
    Other,
}

/// Serializes requested stops, and delays each so that the mutators make progress.
#[derive(Default)]
pub(crate) struct StopRequestScheduler {
    /// The earliest time at which the next stop may begin. Requesters queue on the lock.
    earliest_start: Mutex<Option<Instant>>,
    /// The number of requested full collections that have begun. Sequentially consistent, so that a
    /// collection which a requester has not counted begins after all of the requester's earlier writes.
    full_collection_count: AtomicU64,
}

impl StopRequestScheduler {
    pub fn create_full_collection_request(&self) -> StopRequest {
        StopRequest::FullCollection(self.full_collection_count.load(SeqCst))
    }

    /// Runs `stop` at the earliest fair time, unless a full collection has already served `request`. If the
    /// calling thread is a mutator, given as `caller`, it must be in a safe region, and an interrupt ends the
    /// wait.
    pub fn run_stop(
        &self,
        safepoints: &SafepointCoordinator,
        caller: Option<&MutatorThread>,
        request: StopRequest,
        stop: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        debug_assert!(caller.is_none_or(|thread| !thread.status.is_running()));
        let mut earliest_start = self.earliest_start.lock();
        let is_full_collection = request != StopRequest::Other;
        // If the count has changed, a full collection has begun since the request, and has finished by now.
        if is_full_collection && request != self.create_full_collection_request() {
            return Ok(());
        }
        let deadline = earliest_start.unwrap_or_else(Instant::now);
        let should_wake_early = || false;
        match caller {
            Some(thread) => _ = thread.sleep_until(Some(deadline), should_wake_early)?,
            None => std::thread::sleep(deadline.saturating_duration_since(Instant::now())),
        }
        self.full_collection_count.fetch_add(u64::from(is_full_collection), SeqCst);
        let initial_block_count = safepoints.block_count.load(Relaxed);
        let start_time = Instant::now();
        let result = stop();
        let duration = start_time.elapsed();
        safepoints.wait_for_blocked_threads();
        let has_blocked_threads = safepoints.block_count.load(Relaxed) != initial_block_count;
        *earliest_start = has_blocked_threads.then(|| Instant::now() + duration);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use stillpoint_jit::PollKind;

    #[test]
    fn a_full_collection_serves_the_requests_that_were_made_before_it_began() {
        let safepoints = SafepointCoordinator::new(PollKind::Flag).unwrap();
        let scheduler = StopRequestScheduler::default();
        // Returns a request that was made during the stop, or `None` if the stop was skipped.
        let serve_request = |request| {
            let mut overlapping_request = None;
            let stop = || {
                overlapping_request = Some(scheduler.create_full_collection_request());
                Ok(())
            };
            let calling_mutator = None;
            scheduler.run_stop(&safepoints, calling_mutator, request, stop).unwrap();
            overlapping_request
        };
        // Both requests precede the first full collection, which therefore serves both. A request that is
        // made during that collection needs another, and a stop of another kind serves none.
        let first_request = scheduler.create_full_collection_request();
        let second_request = scheduler.create_full_collection_request();
        assert!(serve_request(StopRequest::Other).is_some());
        let overlapping_request = serve_request(first_request).unwrap();
        assert!(serve_request(second_request).is_none());
        assert!(serve_request(overlapping_request).is_some());
    }
}
