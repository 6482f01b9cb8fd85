//! The work between pauses. A worker does it, and mutators assist when that is not enough.
//!
//! Each step of the background task does the first of these that applies:
//!
//! 1. Prefault memory that will be used soon.
//! 2. Do the plan's concurrent work, such as marking.
//! 3. Sweep, or release free memory to the OS.
//! 4. Request a pause: for concurrent work that cannot wait for the next young collection, or to shrink an idle heap.

use super::Heap;
use crate::mutator::World;
use crate::old::{ConcurrentCollector, ConcurrentWorkState};
use crate::plan::Collector;
use crate::policy::CollectionCause;
use crate::policy::constants::{CACHED_NURSERY_BYTES, IDLE_TIMEOUT, MIN_HEADROOM_BYTES};
use crate::trace::{ConcurrentWorkResult, MARK_STEPS_PER_CHECK, WORK_BYTES_PER_STEP};
use parking_lot::{Mutex, RwLockReadGuard};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Concurrent work that needs a pause waits this long for the next young collection's pause, and then
/// requests its own.
const PAUSE_REQUEST_TIMEOUT: Duration = Duration::from_millis(50);
/// One step of the background task runs this many batches of [`MARK_STEPS_PER_CHECK`] *mark steps*, each of
/// which scans one gray object. That takes about 0.1 ms. The worker then looks for other tasks.
const CHECKS_PER_STEP: usize = 32;

/// Measures the interval in which the heap has had no pause and little growth.
struct IdleDetector {
    /// The heap's pause count at `interval_start`.
    pause_count: u64,
    interval_start: Instant,
    /// The heap's used bytes at `interval_start`.
    used_bytes: usize,
    /// The heap's pause count after the last pause that idleness caused. The heap is idle until that changes.
    idle_pause_count: Option<u64>,
}

impl IdleDetector {
    fn new() -> Self {
        Self { pause_count: 0, interval_start: Instant::now(), used_bytes: 0, idle_pause_count: None }
    }

    fn restart_interval(&mut self, pause_count: u64, now: Instant, used_bytes: usize) {
        debug_assert!(pause_count >= self.pause_count);
        self.pause_count = pause_count;
        self.interval_start = now;
        self.used_bytes = used_bytes;
    }
}

impl Heap {
    /// Registers the heap's background task with the workers, unless the options allow no background work.
    pub fn start_background_work(self: &Arc<Self>, world: Arc<dyn World + Send + Sync>) {
        self.assert_same_heap(&*world);
        if !self.common.config.mode.collects() || !self.common.config.allows_background_work() {
            return;
        }
        let heap = self.clone();
        let idle_detector = Mutex::new(IdleDetector::new());
        // A step always returns a time for the next, so the task is never left unscheduled.
        let run_step = move || {
            let cpu_time = &heap.common.workers.cpu_time.concurrent;
            Some(cpu_time.run_timed(|| heap.run_background_step(&*world, &mut idle_detector.lock())))
        };
        let max_worker_count = 1;
        self.background_task.get_or_init(|| self.common.workers.add_task(max_worker_count, run_step));
    }

    /// Schedules the background task to run now, if the heap has one.
    pub(super) fn wake_background_task(&self) {
        if let Some(task) = self.background_task.get() {
            task.schedule_now();
        }
    }

    /// Runs one step of the background task, and returns the time at which the next is due.
    fn run_background_step(&self, world: &dyn World, idle_detector: &mut IdleDetector) -> Instant {
        let pause_count = self.pause_count.load(Relaxed);
        if self.is_pause_pending.load(Relaxed) || self.lock_for_concurrent_work().is_marking_stepped {
            // A pause may need this worker, and it wakes the task if it leaves work behind.
            return Instant::now() + PAUSE_REQUEST_TIMEOUT;
        }
        let is_idle = idle_detector.idle_pause_count == Some(pause_count);
        let has_made_progress = self.common.prefaulter.prefault_next_page(&self.common.heap_memory)
            || self.do_background_work(world)
            || self.run_sweep_step()
            || self.run_trim_step(is_idle);
        if has_made_progress {
            return Instant::now();
        }
        let work_state = self
            .with_concurrent_collector(|collector| collector.get_work_state())
            .unwrap_or(ConcurrentWorkState::Idle);
        if work_state == ConcurrentWorkState::Running {
            // An assisting mutator holds the remaining work, and will return it soon.
            std::thread::yield_now();
            return Instant::now();
        }
        self.request_pause_if_due(world, idle_detector, pause_count, work_state)
    }

    /// Does one step's share of the plan's concurrent work, and returns whether there was any.
    fn do_background_work(&self, world: &dyn World) -> bool {
        let collector = self.lock_for_concurrent_work();
        let mut remaining_checks = 0..CHECKS_PER_STEP;
        // A pause may have begun a stepped cycle since the step last held the lock.
        !collector.is_marking_stepped
            && self.do_concurrent_work(collector, world, MARK_STEPS_PER_CHECK, |_| {
                remaining_checks.next().is_some()
            })
    }

    /// Requests a pause if a timeout has expired, and returns the time at which to check again. `pause_count`
    /// is from the start of this step.
    fn request_pause_if_due(
        &self,
        world: &dyn World,
        idle_detector: &mut IdleDetector,
        pause_count: u64,
        work_state: ConcurrentWorkState,
    ) -> Instant {
        let (needs_pause, timeout) = match work_state {
            ConcurrentWorkState::Idle | ConcurrentWorkState::Running => (false, IDLE_TIMEOUT),
            ConcurrentWorkState::NeedsPause => (true, PAUSE_REQUEST_TIMEOUT),
            ConcurrentWorkState::NeedsImmediatePause => (true, Duration::ZERO),
        };
        let is_idle = idle_detector.idle_pause_count == Some(pause_count);
        let now = Instant::now();
        let used_bytes = self.lock_for_concurrent_work().plan.get_used_bytes();
        let has_grown = used_bytes > idle_detector.used_bytes + CACHED_NURSERY_BYTES;
        // A pause restarts either timeout. Growth restarts only `IDLE_TIMEOUT`.
        if idle_detector.pause_count != pause_count || (!needs_pause && has_grown) {
            idle_detector.restart_interval(pause_count, now, used_bytes);
        }

        let deadline = idle_detector.interval_start + timeout;
        if now < deadline {
            return deadline;
        }

        idle_detector.restart_interval(pause_count, now, used_bytes);
        // A small heap is not worth shrinking.
        if needs_pause || (!is_idle && self.get_footprint_bytes() > MIN_HEADROOM_BYTES) {
            let cause = if needs_pause { CollectionCause::Timeout } else { CollectionCause::Idle };
            if self.request_collection(world, cause, Some(pause_count)).is_err() {
                // The heap is corrupt, so no pause can do the work. `Heap::check_not_corrupt` tells the mutators.
                return now + IDLE_TIMEOUT;
            }
            // The heap is idle after this pause if idleness caused it, or if the heap was already idle, as at
            // the remark of a marking that idleness began.
            idle_detector.idle_pause_count = (is_idle || !needs_pause).then_some(pause_count + 1);
        }
        now
    }

    /// Runs `work` on the plan's concurrent collector, if it has one. The caller must be in a safe region.
    pub(super) fn with_concurrent_collector<T>(
        &self,
        work: impl FnOnce(&dyn ConcurrentCollector) -> T,
    ) -> Option<T> {
        self.lock_for_concurrent_work().plan.get_concurrent_collector().map(work)
    }

    /// Sweeps one large object or a few blocks, and returns whether there was anything left to sweep.
    pub(super) fn run_sweep_step(&self) -> bool {
        let has_swept = self.with_concurrent_collector(|collector| {
            let has_swept = collector.get_mature_space().lock().sweep_step();
            collector.get_marking_cycle().worklist.record_work(usize::from(has_swept) * WORK_BYTES_PER_STEP);
            has_swept
        });
        has_swept == Some(true)
    }

    /// Releases some free memory to the OS, and returns whether there was any to release. If `is_idle`, that includes the
    /// memory that allocation would use next.
    pub(super) fn run_trim_step(&self, is_idle: bool) -> bool {
        self.with_concurrent_collector(|collector| collector.get_mature_space().lock().trim_step(is_idle))
            == Some(true)
    }

    /// Returns whether a marking cycle is in progress.
    pub fn is_marking(&self) -> bool {
        self.collector.read().is_marking()
    }

    /// Scans one gray object, or else precleans cards (takes dirty cards for rescanning before the remark),
    /// and returns whether there was any work. The caller must be in a safe region. A test uses this to
    /// control how the marker interleaves with the mutator.
    pub fn mark_one_step(&self, world: &dyn World) -> bool {
        self.assert_same_heap(world);
        let steps_per_check = 1;
        let should_continue = |_: &dyn ConcurrentCollector| false;
        self.do_concurrent_work(self.lock_for_concurrent_work(), world, steps_per_check, should_continue)
    }

    /// Does one slice of the plan's concurrent work, and returns whether there was any. After every
    /// `steps_per_check` mark steps, the slice ends if `should_continue` returns `false` or a pause is
    /// pending. The caller must be in a safe region.
    pub(super) fn do_concurrent_work(
        &self,
        collector: RwLockReadGuard<Collector>,
        world: &dyn World,
        steps_per_check: usize,
        mut should_continue: impl FnMut(&dyn ConcurrentCollector) -> bool,
    ) -> bool {
        let Some(concurrent_collector) = collector.plan.get_concurrent_collector() else { return false };
        let mut should_continue_slice =
            || should_continue(concurrent_collector) && !self.is_pause_pending.load(Relaxed);
        let process_roots = |roots: &_| concurrent_collector.process_stack_roots(roots);
        let scan_frames = || world.scan_frames_concurrently(collector.get_stack_scan(), &process_roots);
        let tracing_guard = self.common.replay_recorder.as_ref().map(|recorder| recorder.lock_tracing());
        let result = concurrent_collector.do_concurrent_work(
            steps_per_check,
            &mut should_continue_slice,
            &scan_frames,
        );
        // The handshake waits for mutators, so the locks must not be held across it.
        drop((tracing_guard, collector));
        if result == ConcurrentWorkResult::NeedsHandshake {
            world.run_handshake();
            self.with_concurrent_collector(|collector| collector.get_marking_cycle().on_handshake_complete());
        }
        result != ConcurrentWorkResult::Idle
    }
}
