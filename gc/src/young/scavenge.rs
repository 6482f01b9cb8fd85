//! One copying collection, and the threads that share it.
//!
//! 1. List the initial tasks: the roots, and the dirty cards in batches.
//! 2. Each thread takes tasks and runs its own [`Scavenger`] on them. The unscanned copies in a buffer that
//!    it retires become a task too, and it gives half of its tasks to a thread that has none.
//! 3. If the pause budget is exhausted, each thread rolls back its own changes.
//! 4. Otherwise the promoted copies become old, once every thread has finished.

use super::cheney_scan::{FromSpace, Scavenger};
use super::to_space::{PromotedObjects, SharedToSpace, SurvivorSpaces};
use super::undo_log::UndoLog;
use super::{LargeArrayMarks, SurvivalStats, YoungCollectionContext, split_card_batches};
use crate::memory::AddressRange;
use crate::object::HeapMemory;
use crate::trace::{PauseBudget, PromotionMarker, ResolvedRoots, Worklist};
use crate::workers::WorkerPool;
use parking_lot::Mutex;
use std::iter::once;
use std::ops::Range;

/// The maximum number of threads in one collection, the caller included. A young collection is too short
/// to repay waking more.
const MAX_SCAVENGER_THREADS: usize = 4;

#[derive(Clone)]
pub(super) enum ScavengeTask {
    ForwardRoots,
    /// Scans the entries of [`ScavengeContext::dirty_card_ranges`] at these indices.
    ScanCards(Range<usize>),
    /// Scans the copies in this range.
    ScanCopies(AddressRange),
}

/// The state that is reused between collections, so that a pause need not allocate memory for it.
pub(crate) struct ScavengerWorkerState {
    worklist: Worklist<ScavengeTask>,
    undo_logs: [Mutex<UndoLog>; MAX_SCAVENGER_THREADS],
}

impl Default for ScavengerWorkerState {
    fn default() -> Self {
        Self { worklist: Worklist::new(MAX_SCAVENGER_THREADS), undo_logs: Default::default() }
    }
}

/// The state that the threads of one collection share.
pub(super) struct ScavengeContext<'a, F> {
    pub heap_memory: &'a HeapMemory,
    pub from_space: F,
    pub to_space: SharedToSpace<'a>,
    pub roots: &'a ResolvedRoots,
    pub dirty_card_ranges: &'a [AddressRange],
    pub large_array_marks: &'a LargeArrayMarks<'a>,
    pub budget: &'a PauseBudget,
}

/// Copies every object in `from_range` that `roots` reach to the start of `to_range`, and returns the
/// bytes copied. `to_range` must be committed for as many bytes as `from_range` has.
pub(crate) fn copy_reachable_objects(
    heap_memory: &HeapMemory,
    from_range: AddressRange,
    to_range: AddressRange,
    roots: &ResolvedRoots,
) -> usize {
    debug_assert!(from_range.len() <= to_range.len());
    debug_assert!(from_range.end <= to_range.start || to_range.end <= from_range.start);
    debug_assert!(roots.ambiguous.is_empty());
    let budget = &PauseBudget::new_unlimited();
    // The to-space is a survivor space that fits everything, and no object counts as having survived before,
    // so nothing is ever promoted.
    let survivor_spaces = SurvivorSpaces { from_range: 0..0, to_range };
    let mature_space = None;
    let workers: Option<&WorkerPool> = None;
    let scavenge = ScavengeContext {
        heap_memory,
        from_space: from_range,
        to_space: SharedToSpace::new(survivor_spaces, mature_space, budget, workers.is_some()),
        roots,
        dirty_card_ranges: &[],
        large_array_marks: &LargeArrayMarks::default(),
        budget,
    };
    let survival = scavenge
        .run_scavengers(&mut ScavengerWorkerState::default(), workers, &mut PromotionMarker::default())
        .expect("a scavenge with an unlimited budget does not abort");
    debug_assert_eq!(survival.promoted_bytes, 0);
    heap_memory.work.traced_bytes.add(survival.moved_bytes);
    survival.moved_bytes
}

/// Copies the survivors of `from_space`. Returns `None` if the collection aborts for lack of budget or of
/// memory, in which case every reference has its original value.
pub(super) fn run_scavenge(
    context: &mut YoungCollectionContext,
    from_space: impl FromSpace,
    survivor_spaces: SurvivorSpaces,
) -> Option<SurvivalStats> {
    let YoungCollectionContext { heap_memory, roots, large_array_marks, budget, workers, .. } = *context;
    let dirty_card_ranges = &large_array_marks.take_young_cards(
        heap_memory,
        &context.mature_space.get_used_address_ranges(),
        budget,
    )?;
    let to_space = SharedToSpace::new(survivor_spaces, Some(context.mature_space), budget, workers.is_some());
    let scavenge = ScavengeContext {
        heap_memory,
        from_space,
        to_space,
        roots,
        dirty_card_ranges,
        large_array_marks,
        budget,
    };
    scavenge.run_scavengers(context.scavenger_state, workers, context.promotion_marker)
}

impl<F: FromSpace> ScavengeContext<'_, F> {
    /// Returns the initial tasks in reverse, because the last task of a packet runs first.
    fn create_initial_tasks(&self) -> Vec<ScavengeTask> {
        let card_tasks = split_card_batches(self.dirty_card_ranges).map(ScavengeTask::ScanCards);
        let mut tasks: Vec<_> = once(ScavengeTask::ForwardRoots).chain(card_tasks).collect();
        tasks.reverse();
        tasks
    }

    /// Runs the collection on this thread and on the free threads of `workers`. Returns `None` if it aborts.
    fn run_scavengers(
        self,
        state: &mut ScavengerWorkerState,
        workers: Option<&WorkerPool>,
        promotion_marker: &mut PromotionMarker,
    ) -> Option<SurvivalStats> {
        debug_assert!(state.worklist.is_drained());
        debug_assert_eq!(self.to_space.is_parallel, workers.is_some());
        state.worklist.push_packet(self.create_initial_tasks());
        let thread_results = Mutex::new(Vec::new());
        // Returns whether the calling thread has run any task.
        let run_scavenger = || {
            let Some(local_worklist) = state.worklist.try_acquire_local() else { return false };
            let Some(mut undo_log) = state.undo_logs.iter().find_map(Mutex::try_lock) else { return false };
            let mut scavenger =
                Scavenger::new(&self, local_worklist, &mut undo_log, promotion_marker.fork_for_worker());
            let mut has_run_tasks = false;
            while !state.worklist.is_drained() && !self.budget.is_exhausted() {
                if scavenger.run_tasks() {
                    has_run_tasks = true;
                } else {
                    std::thread::yield_now();
                }
            }
            let thread_result = scavenger.finish();
            thread_results.lock().push(thread_result);
            has_run_tasks
        };
        if let Some(workers) = workers {
            let run_on_worker = || {
                if workers.cpu_time.pauses.run_timed(run_scavenger) {
                    self.budget.record_worker();
                }
            };
            workers.run_parallel_with_limit(MAX_SCAVENGER_THREADS, &run_on_worker, run_scavenger);
        } else {
            run_scavenger();
        }
        debug_assert!(state.worklist.is_drained() || self.budget.is_exhausted());
        state.worklist.clear();

        let mut promoted_by_thread = Vec::new();
        for (promoted_objects, thread_marker) in thread_results.into_inner() {
            promoted_by_thread.push(promoted_objects);
            promotion_marker.merge_from(thread_marker);
        }
        let survival = if self.budget.is_exhausted() {
            None
        } else {
            Some(self.publish_promoted_objects(&promoted_by_thread, promotion_marker))
        };
        self.to_space.release_blocks(promoted_by_thread);
        survival
    }

    /// Makes the promoted copies old. They get their live bits only now, so that the scan of dirty cards,
    /// which visits only old objects, has skipped them.
    fn publish_promoted_objects(
        &self,
        promoted_by_thread: &[PromotedObjects],
        promotion_marker: &PromotionMarker,
    ) -> SurvivalStats {
        let mut survival =
            SurvivalStats { aged_bytes: self.to_space.get_aged_bytes(), ..SurvivalStats::default() };
        for promoted_objects in promoted_by_thread {
            for range in &promoted_objects.ranges {
                debug_assert!(range.is_empty() || self.heap_memory.block_range.contains(&range.start));
                self.heap_memory.notify_promotion(range);
                self.heap_memory.get_live_bitmap().set_range_nonatomic(range);
                promotion_marker.mark_black(range);
                survival.promoted_bytes += range.len();
            }
            survival.promoted_survivor_bytes += promoted_objects.promoted_survivor_bytes;
        }
        survival.moved_bytes = survival.aged_bytes + survival.promoted_bytes;
        survival
    }
}
