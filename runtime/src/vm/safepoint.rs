//! The safepoint protocol.
//!
//! The *requester* is the thread that stops the world. For each stop, it does the following:
//!
//! 1. It takes the thread registry lock, which excludes other stops and keeps threads from attaching or
//!    detaching.
//! 2. It posts a stop request to every thread, and arms the polls of those that are running.
//! 3. It waits until each running thread has reached a poll and entered a safe region. It does not wait for a
//!    thread that is already in a safe region; that thread finds the request if it tries to leave.
//! 4. It runs the operation, clears the requests, and wakes the blocked threads.
//!
//! A handshake arms the poll of an individual thread, which acknowledges it and continues without blocking.

pub(crate) mod arrivals;
pub(crate) mod requested_stops;
mod roots;
mod status;

pub(crate) use status::{PollRequest, SafepointStatus};

use crate::sys::polling_page::PollingPage;
use crate::vm::engine::Runtime;
use crate::vm::safepoint::roots::SafepointRoots;
use crate::vm::stack::watermark::UnscannedStacks;
use crate::vm::store::StoreRoots;
use crate::vm::threads::mutator::MutatorThread;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{self, AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use stillpoint_gc::events::{Arrival, EventPayload, Safepoint, to_nanoseconds};
use stillpoint_gc::{HeapInspector, WorldStopped};
use stillpoint_jit::PollKind;

/// How long a thread spins before it blocks. Waking a blocked thread takes tens of microseconds, so spinning
/// is cheaper for a shorter wait.
const SPIN_TIMEOUT: Duration = Duration::from_micros(200);
/// How long a thread spins before it starts to yield. The awaited thread responds within this time if it is
/// on a core. Otherwise it may be waiting for the core of the spinning thread.
const SPIN_YIELD_TIMEOUT: Duration = Duration::from_micros(15);

/// The threads and stores of an engine, which hold all of its roots.
#[derive(Default)]
pub(crate) struct ThreadRegistry {
    pub threads: Vec<Arc<MutatorThread>>,
    pub stores: Vec<Arc<StoreRoots>>,
    /// The numbers of the threads that have exited, until new threads take them.
    pub free_thread_numbers: BinaryHeap<Reverse<usize>>,
}

impl ThreadRegistry {
    /// Returns the lowest number that no thread has.
    pub fn take_thread_number(&mut self) -> usize {
        self.free_thread_numbers.pop().map_or(self.threads.len(), |Reverse(number)| number)
    }
}

/// The engine-wide state of the safepoint protocol.
pub(crate) struct SafepointCoordinator {
    /// Arms and disarms the polls.
    pub polling_page: PollingPage,
    /// The stacks whose frames the concurrent marker has yet to scan.
    pub unscanned_stacks: UnscannedStacks,
    thread_registry: Mutex<ThreadRegistry>,
    /// Notified at the end of each stop.
    resume_signal: (Mutex<()>, Condvar),
    pub core_count: usize,
    /// The number of times that a stop has blocked a thread. Relaxed: readers only test whether it has
    /// changed.
    pub block_count: AtomicU64,
    /// Whether the last stop had a core for the requester and for every running thread, so that spinning
    /// delays none of them. Relaxed: it is only a hint.
    should_spin: AtomicBool,
}

impl SafepointCoordinator {
    pub fn new(poll_kind: PollKind) -> io::Result<Self> {
        Ok(Self {
            polling_page: PollingPage::new(poll_kind)?,
            unscanned_stacks: UnscannedStacks::default(),
            thread_registry: Mutex::default(),
            resume_signal: Default::default(),
            core_count: std::thread::available_parallelism().map_or(1, usize::from),
            block_count: AtomicU64::new(0),
            should_spin: AtomicBool::new(true),
        })
    }

    /// Repeats `attempt` until it succeeds. Returns `None` when the caller should block instead.
    fn spin_until_some<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        let mut start_time = None;
        loop {
            let result = attempt();
            if result.is_some() || !self.should_spin.load(Relaxed) {
                return result;
            }
            let elapsed = start_time.get_or_insert_with(Instant::now).elapsed();
            if elapsed > SPIN_TIMEOUT {
                return None;
            }
            if elapsed > SPIN_YIELD_TIMEOUT {
                std::thread::yield_now();
            }
        }
    }

    /// Waits until no stop is in progress, and excludes new ones while the guard lives. The caller must not
    /// be a running mutator.
    pub fn lock_thread_registry(&self) -> MutexGuard<'_, ThreadRegistry> {
        self.spin_until_some(|| self.thread_registry.try_lock())
            .unwrap_or_else(|| self.thread_registry.lock())
    }

    /// Waits until the stop request in `status` is cleared. The caller is the thread that owns `status`, and
    /// is in a safe region.
    pub fn wait_for_resumption(&self, status: &SafepointStatus) {
        debug_assert!(!status.is_running());
        let is_stop_requested = || status.is_requested(PollRequest::Stop);
        let has_resumed = self.spin_until_some(|| (!is_stop_requested()).then_some(())).is_some();
        if !has_resumed {
            let (lock, condvar) = &self.resume_signal;
            condvar.wait_while(&mut lock.lock(), |()| is_stop_requested());
        }
    }

    /// Wakes the threads in [`Self::wait_for_resumption`], after their stop requests have been cleared.
    fn wake_blocked_threads(&self) {
        let (lock, condvar) = &self.resume_signal;
        // A thread that has seen its request holds the lock until it waits, so it cannot miss the
        // notification.
        drop(lock.lock());
        condvar.notify_all();
    }

    /// Spins until `is_done`. It yields, because the thread that it waits for may need this core.
    pub fn wait_until(&self, is_done: impl FnMut() -> bool) {
        self.wait_with_yield_hook(is_done, || {});
    }

    /// Like [`Self::wait_until`], and calls `before_first_yield` if it has to yield.
    fn wait_with_yield_hook(&self, mut is_done: impl FnMut() -> bool, before_first_yield: impl FnOnce()) {
        let start_time = Instant::now();
        let mut pending_hook = Some(before_first_yield);
        while !is_done() {
            if !self.should_spin.load(Relaxed) || start_time.elapsed() > SPIN_YIELD_TIMEOUT {
                if let Some(hook) = pending_hook.take() {
                    hook();
                }
                std::thread::yield_now();
            }
        }
    }

    /// Waits until none of `threads` is running, and returns the last one to stop.
    fn wait_for_safe_regions<'a>(
        &self,
        threads: &[&'a Arc<MutatorThread>],
    ) -> Option<&'a Arc<MutatorThread>> {
        let mut slowest_thread = threads.last().copied();
        let have_all_stopped = || {
            let running_thread = threads.iter().copied().find(|thread| thread.status.is_running());
            slowest_thread = running_thread.or(slowest_thread);
            running_thread.is_none()
        };
        // After a yield, a late thread that shares this core would run until it has stopped.
        let sample_late_threads = || {
            let late_threads = threads.iter().filter(|thread| thread.status.is_running());
            late_threads.for_each(|thread| thread.arrival.request_sample());
        };
        self.wait_with_yield_hook(have_all_stopped, sample_late_threads);
        slowest_thread
    }

    /// Waits until each thread that a stop has blocked has resumed. The caller must not be a running mutator.
    pub fn wait_for_blocked_threads(&self) {
        // The lock keeps another stop from blocking them again.
        let registry = self.lock_thread_registry();
        for thread in &registry.threads {
            self.wait_until(|| !thread.is_blocked.load(Relaxed));
        }
    }

    /// Requests a handshake from all of `threads` at once. Then calls `wait` with each thread and a predicate
    /// that tests whether it has responded. The caller holds the thread registry lock.
    pub fn handshake_threads(
        &self,
        threads: &[Arc<MutatorThread>],
        wait: impl Fn(&MutatorThread, &dyn Fn() -> bool),
    ) {
        debug_assert!(self.thread_registry.is_locked());
        for thread in threads {
            if thread.status.begin_handshake() {
                self.polling_page.arm_poll(&thread.context.poll_word);
            }
        }
        for thread in threads {
            wait(thread, &|| thread.status.has_responded_to_handshake());
            thread.status.clear_request(PollRequest::Handshake);
        }
    }
}

/// The reason for a stop.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum SafepointCause {
    Collection,
    TableGrowth,
    HeapWalk,
    /// An empty operation that measures the protocol itself. Its requester also waits for the threads to
    /// resume.
    Probe,
}

impl Runtime {
    /// Performs a handshake with each thread, one at a time. The caller must not be a running mutator.
    pub(crate) fn handshake_all_threads(&self) {
        let safepoints = &self.safepoints;
        let registry = safepoints.lock_thread_registry();
        for thread in &registry.threads {
            safepoints.handshake_threads(std::slice::from_ref(thread), |_, has_responded| {
                safepoints.wait_until(has_responded)
            });
        }
    }

    /// Stops every thread and runs `operation`, if `is_needed` still holds once the thread registry is
    /// locked. `caller` is the calling thread if that is a running mutator.
    pub(crate) fn run_at_safepoint(
        &self,
        caller: Option<&MutatorThread>,
        cause: SafepointCause,
        is_needed: &dyn Fn() -> bool,
        operation: &mut dyn FnMut(&WorldStopped),
    ) {
        let safe_region = caller.map(MutatorThread::enter_safe_region);
        let registry = self.safepoints.lock_thread_registry();
        if is_needed() {
            self.run_safepoint_operation(&registry, cause, operation);
        }
        // The caller resumes before `registry` is unlocked, so later stops cannot starve the caller.
        drop(safe_region);
    }

    /// Stops every thread and runs `inspect` on the heap. `caller` is as for [`Self::run_at_safepoint`].
    pub(crate) fn inspect_heap_at_safepoint(
        &self,
        caller: Option<&MutatorThread>,
        mut inspect: impl FnMut(&ThreadRegistry, &HeapInspector),
    ) {
        let safe_region = caller.map(MutatorThread::enter_safe_region);
        let registry = self.safepoints.lock_thread_registry();
        self.run_safepoint_operation(&registry, SafepointCause::HeapWalk, &mut |stopped| {
            inspect(&registry, &self.heap.create_inspector(stopped))
        });
        drop(safe_region);
    }

    /// Performs steps 2 to 4 of the protocol, and records the stop as an event.
    fn run_safepoint_operation(
        &self,
        registry: &ThreadRegistry,
        cause: SafepointCause,
        operation: &mut dyn FnMut(&WorldStopped),
    ) {
        let safepoints = &self.safepoints;
        let threads = &registry.threads;
        let mut running_threads = Vec::with_capacity(threads.len());
        let requested_time = Instant::now();
        for thread in threads {
            if thread.status.post_request(PollRequest::Stop) {
                running_threads.push(thread);
            }
        }
        safepoints.polling_page.arm_all_polls(running_threads.iter().map(|thread| &thread.context.poll_word));
        let armed_time = Instant::now();

        safepoints.should_spin.store(running_threads.len() < safepoints.core_count, Relaxed);
        let slowest_thread = safepoints.wait_for_safe_regions(&running_threads);
        let stopped_time = Instant::now();

        let mutators: Vec<_> = threads.iter().map(|thread| &thread.context.mutator).collect();
        // SAFETY: every thread is in a safe region, which it cannot leave until its request is cleared.
        let roots = unsafe { SafepointRoots::new(registry, &safepoints.unscanned_stacks) };
        // SAFETY: as for `roots`.
        let names = unsafe { (self.inspection_hooks.create_name_resolver)(registry) };
        // SAFETY: no thread is running, and the thread registry lock keeps `mutators` and `roots` complete.
        let mut stopped = unsafe { WorldStopped::new(&mutators, &roots) };
        // Any thread can resolve any code address of the engine to a function and an offset.
        let resolve_location = |pc| threads.first()?.find_location(pc);
        stopped.resolve_location = &resolve_location;
        stopped.names = &*names;
        // A panic may leave objects half moved, so no thread can continue, and the blocked threads would wait
        // forever. So the process aborts.
        catch_unwind(AssertUnwindSafe(|| operation(&stopped))).unwrap_or_else(|_| std::process::abort());

        // A probe waits only for threads that stopped at a poll. One that left Wasm code may never run again.
        let threads_to_await: Vec<_> = running_threads
            .iter()
            .filter(|thread| cause == SafepointCause::Probe && thread.is_at_poll.load(Relaxed))
            .collect();
        let slowest_sample = slowest_thread.and_then(|thread| thread.arrival.take_sample());
        let take_arrival = |thread: &&Arc<MutatorThread>| {
            thread.arrival.take_sample();
            let delay = thread.arrival.poll_time.take()?.checked_duration_since(requested_time)?;
            Some(Arrival { thread: thread.number, after_ns: to_nanoseconds(delay) })
        };
        let arrivals = running_threads.iter().filter_map(take_arrival).collect();
        let slowest_pc = slowest_thread.and_then(|thread| thread.get_exit_return_address());
        let finished_time = Instant::now();

        safepoints.polling_page.disarm_all_polls();
        for thread in threads {
            thread.status.clear_request(PollRequest::Stop);
        }
        safepoints.wake_blocked_threads();
        safepoints.wait_until(|| threads_to_await.iter().all(|thread| !thread.is_at_poll.load(Relaxed)));
        let resumed_time = Instant::now();

        let event = Safepoint {
            cause: cause.to_string(),
            // The code location of the last thread to stop. It is resolved after the stop, because the first
            // lookup of a name is slow. The code is still installed, since no store can be released while the
            // thread registry is locked.
            slowest_location: slowest_thread
                .zip(slowest_pc)
                .and_then(|(thread, pc)| thread.find_location(pc)),
            slowest_thread: slowest_thread.map(|thread| thread.number),
            delayed_by: slowest_thread
                .zip(slowest_sample)
                .and_then(|(thread, pc)| thread.find_sampled_location(pc)),
            arrivals,
            running: running_threads.len(),
            arming_ns: to_nanoseconds(armed_time - requested_time),
            waiting_ns: to_nanoseconds(stopped_time - armed_time),
            stopped_ns: to_nanoseconds(finished_time - stopped_time),
            resuming_ns: to_nanoseconds(resumed_time - finished_time),
        };
        self.heap.get_recorder().record_event(requested_time, resumed_time, EventPayload::Safepoint(event));
    }
}
