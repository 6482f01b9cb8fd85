//! Mutator assists, which slow a thread that allocates faster than the old generation is collected.
//!
//! Such a thread owes work in proportion to the bytes that it allocates, at the pacer's rate. The work of any thread
//! pays the debt, because one of them may hold all of it, as with a long list.

use super::Heap;
use crate::events::{EventPayload, to_nanoseconds};
use crate::mutator::{Mutator, World};
use crate::old::ConcurrentCollector;
use crate::policy::constants::CACHED_NURSERY_BYTES;
use crate::trace::MARK_STEPS_PER_CHECK;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// A mutator checks for debt at a refill if it has allocated this many bytes since the last check.
const MIN_ASSIST_INTERVAL_BYTES: usize = 4 << 10;
/// The maximum size of a TLAB while the collector is behind.
const ASSISTED_TLAB_BYTES: usize = 16 << 10;
/// Prefaulting starts once a thread has allocated this much, because the program will then probably use the
/// pages that were queued for prefaulting when the first nursery was created.
const PREFAULT_THRESHOLD_BYTES: usize = 1 << 20;

/// The huge pages that a mutator releases after one pause, at about 0.1 ms each.
const MAX_TRIM_STEPS: usize = 4;

fn get_work_bytes(collector: &dyn ConcurrentCollector) -> usize {
    collector.get_marking_cycle().worklist.get_work_bytes()
}

impl Heap {
    /// Runs `allocate`, after the assist that is due before `mutator` takes `size` bytes from the plan. Its argument is the
    /// maximum size of the next TLAB. Whatever the two wait for is reported as one pause.
    #[inline]
    pub(super) fn assist_and_allocate<T>(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        size: usize,
        allocate: impl FnOnce(usize) -> T,
    ) -> T {
        // Relaxed: only this thread uses the counter.
        let is_check_due = mutator.bytes_since_assist_check.load(Relaxed) + size >= MIN_ASSIST_INTERVAL_BYTES;
        // A deterministic heap reports no pause merely for its duration.
        let start_time = (is_check_due && !self.common.config.deterministic).then(Instant::now);
        self.get_recorder().run_as_one_pause(start_time, || {
            let has_assisted = is_check_due && self.assist_if_behind(world, mutator, size);
            allocate(if has_assisted { ASSISTED_TLAB_BYTES } else { usize::MAX })
        })
    }

    /// Returns whether the collector was behind.
    fn assist_if_behind(&self, world: &dyn World, mutator: &Mutator, size: usize) -> bool {
        // Any excess was acquired while the collector was on schedule.
        let max_tlab_bytes = ASSISTED_TLAB_BYTES.max(self.common.config.tlab.unwrap_or(0));
        let allocated_bytes = mutator.bytes_since_assist_check.swap(0, Relaxed).min(max_tlab_bytes);
        // Before the first pause, nothing else wakes the background task to prefault.
        if self.pause_count.load(Relaxed) == 0
            && mutator.tlab.get_allocated_bytes() > PREFAULT_THRESHOLD_BYTES
            && self.common.prefaulter.has_work()
        {
            self.wake_background_task();
        }
        // Returns the assist rate and the work so far, if the collector is behind.
        let find_debt = || {
            let plan = &self.collector.read().plan;
            let rate = Some(plan.compute_assist_rate()).filter(|&rate| rate > 0)?;
            Some((rate, get_work_bytes(plan.get_concurrent_collector()?)))
        };
        let Some((rate, initial_work_bytes)) = find_debt() else { return false };
        let owed_bytes = rate.saturating_mul(allocated_bytes + size);
        let is_unpaid = |work_bytes: usize| work_bytes - initial_work_bytes < owed_bytes;
        let start_time = Instant::now();
        let assist = || {
            while find_debt().is_some_and(|(_, work_bytes)| is_unpaid(work_bytes)) {
                let should_continue =
                    |collector: &dyn ConcurrentCollector| is_unpaid(get_work_bytes(collector));
                if !self.do_concurrent_work(
                    self.lock_for_concurrent_work(),
                    world,
                    MARK_STEPS_PER_CHECK,
                    should_continue,
                ) && !self.run_sweep_step()
                {
                    std::thread::yield_now();
                }
            }
        };
        world.run_in_safe_region(&mut || self.common.workers.cpu_time.concurrent.run_timed(assist));
        let cost = self.common.get_cost_model().compute_cost(owed_bytes, start_time.elapsed());
        self.common.assist_ns.fetch_add(to_nanoseconds(cost), Relaxed);
        self.get_recorder().record_event(start_time, Instant::now(), EventPayload::Assist);
        true
    }

    /// *Trims* after a pause, if no worker is keeping up with that: releases free memory to the OS. In
    /// a heap that has no background task, also sweeps a little.
    pub(super) fn trim_as_assist(&self) {
        let has_worker = self.common.config.allows_background_work();
        let tolerated_bytes = if has_worker { CACHED_NURSERY_BYTES } else { 0 };
        let is_overdue = || {
            self.with_concurrent_collector(|collector| {
                collector.get_mature_space().lock().get_excess_free_bytes() > tolerated_bytes
            }) == Some(true)
        };
        let start_time = Instant::now();
        let is_idle = false;
        let assist = || {
            let has_swept = !has_worker && self.run_sweep_step();
            let step_count =
                (0..MAX_TRIM_STEPS).take_while(|_| is_overdue() && self.run_trim_step(is_idle)).count();
            has_swept || step_count > 0
        };
        if self.common.workers.cpu_time.concurrent.run_timed(assist) {
            self.get_recorder().record_event(start_time, Instant::now(), EventPayload::Assist);
        }
    }
}
