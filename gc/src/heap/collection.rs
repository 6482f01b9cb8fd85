//! Stops the world for a collection, and excludes concurrent work from the pause.

use super::Heap;
use crate::config::Mode;
use crate::error::HeapError;
use crate::mutator::{World, WorldStopped};
use crate::plan::{Collector, PauseRequest};
use crate::policy::CollectionCause;
use parking_lot::{RwLockReadGuard, RwLockWriteGuard};
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A pause spins for the collector's lock until this long after its start. A thread that holds the lock for a
/// *slice* (one short run) of concurrent work releases it within microseconds, which is less than sleeping
/// would cost. If it has not by then, it is probably descheduled and waiting for this core.
const LOCK_SPIN_TIMEOUT: Duration = Duration::from_micros(50);

impl Heap {
    /// Collects the young generation. A plan without one collects the whole heap or, during a marking cycle,
    /// only attempts the remark if that is due.
    pub fn collect_young(&self, world: &dyn World) -> Result<(), HeapError> {
        self.request_collection(world, CollectionCause::Young, None)
    }

    /// Collects the young generation, and begins to mark the old one unless a marking cycle is in progress.
    pub fn begin_marking(&self, world: &dyn World) -> Result<(), HeapError> {
        self.request_collection(world, CollectionCause::Marking, None)
    }

    /// Like [`Self::begin_marking`], but no worker marks. The cycle advances by [`Self::mark_one_step`], and by the assists
    /// of threads that allocate faster than that.
    pub fn begin_stepped_marking(&self, world: &dyn World) -> Result<(), HeapError> {
        self.request_pause(world, PauseRequest::BeginSteppedMarking, None)
    }

    /// Collects the whole heap in one pause.
    pub fn collect_all(&self, world: &dyn World) -> Result<(), HeapError> {
        self.request_collection(world, CollectionCause::Full, None)
    }

    /// Empties the young generation, and continues with the collector that `mode` selects.
    pub fn switch_mode(&self, world: &dyn World, mode: Mode) -> Result<(), HeapError> {
        if !self.common.config.switchable {
            return Err(HeapError::CannotSwitch(
                "the engine was not configured as switchable, which is what makes it compile stack maps \
                 in both modes",
            ));
        }
        if mode.get_switch_target().is_none() {
            return Err(HeapError::CannotSwitch("only precise and conservative can be switched to"));
        }
        self.request_pause(world, PauseRequest::SwitchMode(mode), None)
    }

    /// Runs a collection. `expected_pause_count` is a value that the caller has read from `pause_count`: if
    /// another pause has begun since then, the collection is skipped. `None` omits that check.
    pub(super) fn request_collection(
        &self,
        world: &dyn World,
        cause: CollectionCause,
        expected_pause_count: Option<u64>,
    ) -> Result<(), HeapError> {
        self.request_pause(world, PauseRequest::Collect(cause), expected_pause_count)
    }

    fn request_pause(
        &self,
        world: &dyn World,
        request: PauseRequest,
        expected_pause_count: Option<u64>,
    ) -> Result<(), HeapError> {
        let start_time = None;
        self.get_recorder()
            .run_as_one_pause(start_time, || self.stop_and_collect(world, request, expected_pause_count))
    }

    fn stop_and_collect(
        &self,
        world: &dyn World,
        request: PauseRequest,
        expected_pause_count: Option<u64>,
    ) -> Result<(), HeapError> {
        self.assert_same_heap(world);
        let common = &*self.common;
        if !common.config.mode.collects() {
            return Ok(());
        }
        let start_time = Cell::new(Instant::now());
        // Runs after other stops have been excluded, and returns whether the pause is still needed.
        let prepare_pause = || {
            let is_needed = expected_pause_count.is_none_or(|count| count == self.pause_count.load(Relaxed));
            // A pause never starts a thread. So if the heap is large enough for parallel marking, all of the
            // workers are started first.
            if is_needed && common.select_marking_workers(self.get_footprint_bytes()).is_some() {
                common.workers.start_threads(usize::MAX);
            }
            // Slices of concurrent work end while the mutators are stopping.
            self.is_pause_pending.store(is_needed, Relaxed);
            start_time.set(Instant::now());
            is_needed
        };
        // The result of `Self::run_pause`. It keeps this value if the pause turns out to be unnecessary.
        let mut result = Ok(false);
        let mut run_pause =
            |stopped_world: &WorldStopped| result = self.run_pause(stopped_world, request, start_time.get());
        common.workers.cpu_time.pauses.run_timed(|| world.stop_the_world(&prepare_pause, &mut run_pause));

        let has_background_work = matches!(result, Ok(true));
        if has_background_work || common.prefaulter.has_work() {
            self.wake_background_task();
        }
        if has_background_work {
            world.run_in_safe_region(&mut || self.trim_as_assist());
        }
        result.map(drop)
    }

    /// Runs the pause, and returns whether the background task must be woken.
    fn run_pause(
        &self,
        stopped_world: &WorldStopped,
        request: PauseRequest,
        start_time: Instant,
    ) -> Result<bool, HeapError> {
        let mut collector = self.lock_for_pause(start_time);
        let pause_index = self.pause_count.fetch_add(1, Relaxed);
        let result = self
            .check_not_corrupt()
            .and_then(|()| collector.run_pause(stopped_world, request, pause_index, start_time));
        if let Err(error @ HeapError::Corrupt(message)) = &result {
            self.corruption_error.get_or_init(|| error.clone());
            if let Some(recorder) = &self.common.replay_recorder {
                recorder.record_verification_failure(message);
            }
        }
        self.is_pause_pending.store(false, Relaxed);
        // The first pause always wakes the task, which from then on schedules its own timeouts.
        result.map(|has_background_work| has_background_work || pause_index == 0)
    }

    /// Locks the collector exclusively, for a pause that was requested at `start_time`.
    fn lock_for_pause(&self, start_time: Instant) -> RwLockWriteGuard<'_, Collector> {
        loop {
            if let Some(collector) = self.collector.try_write() {
                return collector;
            }
            if start_time.elapsed() >= LOCK_SPIN_TIMEOUT {
                return self.collector.write();
            }
        }
    }

    /// Locks the collector for a slice of concurrent work, after any pending pause. The caller must be in a
    /// safe region.
    pub(super) fn lock_for_concurrent_work(&self) -> RwLockReadGuard<'_, Collector> {
        // Yields until a pending pause holds the lock. `read` then blocks until that pause ends.
        while self.is_pause_pending.load(Relaxed) && !self.collector.is_locked_exclusive() {
            std::thread::yield_now();
        }
        self.collector.read()
    }
}
