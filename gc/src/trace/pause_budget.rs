//! The bound on the work of a pause.
//!
//! Work is measured in bytes read: of objects, of dirty cards and of stacks. A byte that misses the cache
//! costs many times as much as one that hits, so the budget also has a deadline. The deadline applies only
//! between a minimum amount of work, which is always granted, and a maximum, which is never exceeded.

use crate::events::ScanWork;
use crate::memory::{AddressRange, CARD_BYTES};
use crate::object::HeapMemory;
use parking_lot::Mutex;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// This fraction (1/N) of the maximum work is granted regardless of the deadline. It fits the pause goal even
/// if every object misses the cache.
const GUARANTEED_BUDGET_DIVISOR: usize = 32;
/// The work between two reads of the clock, which amortizes their cost.
const CLOCK_CHECK_INTERVAL_BYTES: usize = 16 << 10;
/// Scanning a byte of a stack costs as much as this many bytes of an object.
const STACK_BYTE_COST_FACTOR: usize = 8;
/// The cost of cleaning the cards of one dirty block, which have one byte each.
const WORK_BYTES_PER_CLEANED_BLOCK: usize = 64;

/// Threads that collect in parallel share one budget. Its atomics are relaxed: they publish no other data,
/// and the worklist orders the exhaustion of the budget before any thread that must observe it.
#[derive(Default)]
pub(crate) struct PauseBudget {
    max_bytes: AtomicUsize,
    /// `None` if only `max_bytes` limits the work.
    deadline: Option<Mutex<Instant>>,
    spent_bytes: AtomicUsize,
    /// While `spent_bytes` is below this, neither `max_bytes` nor the deadline needs to be checked.
    next_check_bytes: AtomicUsize,
    is_exhausted: AtomicBool,
    has_used_extension: AtomicBool,
    work_counters: Mutex<ScanWork>,
}

impl PauseBudget {
    pub fn new(max_bytes: usize, deadline: Option<Instant>) -> Self {
        let guaranteed_bytes =
            if deadline.is_some() { max_bytes / GUARANTEED_BUDGET_DIVISOR } else { max_bytes };
        Self {
            max_bytes: max_bytes.into(),
            deadline: deadline.map(Mutex::new),
            next_check_bytes: guaranteed_bytes.into(),
            ..Self::default()
        }
    }

    /// Creates a budget without a deadline.
    pub fn with_max_bytes(max_bytes: usize) -> Self {
        Self::new(max_bytes, None)
    }

    /// Allows at least `work_bytes` more, even if the budget is exhausted. No other thread may be using it.
    pub fn guarantee_work(&self, work_bytes: usize) {
        let end_bytes = self.spent_bytes.load(Relaxed) + work_bytes;
        self.max_bytes.fetch_max(end_bytes, Relaxed);
        self.next_check_bytes.fetch_max(end_bytes, Relaxed);
        self.is_exhausted.store(false, Relaxed);
    }

    pub fn new_unlimited() -> Self {
        Self::with_max_bytes(usize::MAX)
    }

    /// Runs `check`, such as a verification of the heap, and postpones the deadline by its duration, so that
    /// it does not change what the collector does.
    pub fn run_untimed<T>(&self, check: impl FnOnce() -> T) -> T {
        let start_time = Instant::now();
        let result = check();
        self.move_deadline(|deadline| deadline + start_time.elapsed());
        result
    }

    fn move_deadline(&self, compute_deadline: impl FnOnce(Instant) -> Instant) {
        if let Some(mut deadline) = self.deadline.as_ref().map(Mutex::lock) {
            *deadline = compute_deadline(*deadline);
        }
    }

    /// Runs `work` with `extra_bytes` and `extra_time` added to the limits. Later work in the pause gets only what is
    /// left of the original limits. No other thread may be using the budget before or after `work`.
    pub fn run_extended<T>(&self, extra_bytes: usize, extra_time: Duration, work: impl FnOnce() -> T) -> T {
        let max_bytes = self.max_bytes.load(Relaxed);
        self.max_bytes.store(max_bytes.saturating_add(extra_bytes), Relaxed);
        self.move_deadline(|deadline| deadline + extra_time);
        let result = work();
        self.move_deadline(|deadline| deadline - extra_time);
        let spent_bytes = self.spent_bytes.load(Relaxed);
        self.max_bytes.store(max_bytes.max(spent_bytes), Relaxed);
        self.next_check_bytes.fetch_min(max_bytes, Relaxed);
        self.has_used_extension.store(spent_bytes > max_bytes || self.is_past_deadline(), Relaxed);
        result
    }

    /// Returns whether the work of [`Self::run_extended`] has exceeded the original limits.
    pub fn has_used_extension(&self) -> bool {
        self.has_used_extension.load(Relaxed)
    }

    fn is_past_deadline(&self) -> bool {
        self.deadline.as_ref().is_some_and(|deadline| Instant::now() >= *deadline.lock())
    }

    /// Returns the work that has been charged so far.
    pub fn get_work_counters(&self) -> ScanWork {
        let work = *self.work_counters.lock();
        ScanWork { total_bytes: work.total_bytes + self.spent_bytes.load(Relaxed), ..work }
    }

    /// Makes `get_work_counters` include the work that was charged to `other`, without spending any of this
    /// budget. No work may have been charged to this budget yet.
    pub fn copy_work_counters_from(&self, other: &Self) {
        *self.work_counters.lock() = other.get_work_counters();
    }

    pub fn is_exhausted(&self) -> bool {
        self.is_exhausted.load(Relaxed)
    }

    pub fn mark_exhausted(&self) {
        self.is_exhausted.store(true, Relaxed);
    }

    /// Charges `work_bytes` and returns `true` if the budget allows them. After one failure, every call
    /// fails.
    #[inline]
    pub fn try_spend(&self, work_bytes: usize) -> bool {
        let spent_bytes = self.spent_bytes.fetch_add(work_bytes, Relaxed) + work_bytes;
        let is_granted = !self.is_exhausted()
            && (spent_bytes < self.next_check_bytes.load(Relaxed)
                || self.try_advance_next_check(spent_bytes));
        if !is_granted {
            self.spent_bytes.fetch_sub(work_bytes, Relaxed);
            self.mark_exhausted();
        }
        is_granted
    }

    /// Advances `next_check_bytes`. Returns whether neither the maximum nor the deadline has been reached.
    #[cold]
    fn try_advance_next_check(&self, spent_bytes: usize) -> bool {
        let max_bytes = self.max_bytes.load(Relaxed);
        self.next_check_bytes.store(max_bytes.min(spent_bytes + CLOCK_CHECK_INTERVAL_BYTES), Relaxed);
        spent_bytes < max_bytes && !self.is_past_deadline()
    }

    /// Like [`Self::try_spend`], for scanning `stack_bytes` of frames.
    pub fn try_spend_on_stacks(&self, stack_bytes: usize) -> bool {
        let is_granted = self.try_spend(stack_bytes * STACK_BYTE_COST_FACTOR);
        if is_granted {
            self.work_counters.lock().stack_bytes += stack_bytes;
        }
        is_granted
    }

    /// Counts a worker that took part in the collection.
    pub fn record_worker(&self) {
        self.work_counters.lock().worker_count += 1;
    }

    pub fn record_roots(&self, root_count: usize) {
        self.work_counters.lock().roots += root_count;
    }

    /// Clears `dirty_bit` in the cards of `regions`, and passes each range that was dirty to `take_range`, which returns
    /// how many of its bytes must be scanned. Stops early if those exceed the budget. Returns whether it took every card.
    pub fn take_dirty_cards(
        &self,
        heap_memory: &HeapMemory,
        regions: &[AddressRange],
        dirty_bit: u8,
        mut take_range: impl FnMut(AddressRange) -> usize,
    ) -> bool {
        let available_bytes = self.max_bytes.load(Relaxed) - self.spent_bytes.load(Relaxed);
        let dirty_bytes = Cell::new(0);
        let should_continue =
            || dirty_bytes.get() < available_bytes && self.try_spend(WORK_BYTES_PER_CLEANED_BLOCK);
        let count_range = |range| dirty_bytes.set(dirty_bytes.get() + take_range(range));
        let is_complete = heap_memory.cards.clean_in_pause(regions, dirty_bit, should_continue, count_range);
        self.work_counters.lock().cards += dirty_bytes.get() / CARD_BYTES;
        heap_memory.work.cards.add(dirty_bytes.get() / CARD_BYTES);
        is_complete
    }
}
