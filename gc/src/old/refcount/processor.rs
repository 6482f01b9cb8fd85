//! The state machine that does the reference counting work of one epoch, in steps of a few microseconds.
//!
//! 1. *Counting* updates the counts to the end of the epoch; see [`EpochProcessor`].
//! 2. *Freeing* frees the objects that had neither a count nor a root, recursively; see
//!    [`DecrementProcessor`].
//! 3. *Collecting cycles*, if the plan has requested it, runs trial deletion on the remaining objects and
//!    then returns to step 2; see [`TrialDeletion`].
//!
//! The next epoch lasts at least until this work is done.
//!
//! A marking, which is the backup trace, leaves the counts too high, because nothing is decremented for the
//! objects that it frees. So the counts are then cleared, and the next epoch *rebuilds* them: it treats every
//! old object as newly promoted. That also repairs the stuck counts.

use super::decrement_processor::{DecrementProcessor, RefCountTotals};
use super::epoch::{EpochContext, EpochProcessor, take_root_batch};
use super::metadata::RefCountMetadata;
use super::snapshot::{EpochSnapshot, SCAN_BYTES_PER_STEP, take_range_chunk};
use super::trial_deletion::TrialDeletion;
use super::verifier::check_counts;
use crate::barrier::FieldLog;
use crate::error::HeapError;
use crate::events::Counters;
use crate::memory::{AddressRange, coalesce_ranges};
use crate::mutator::{Mutator, RootSet};
use crate::object::{CollectorStep, HeapMemory, Object};
use crate::replay::Action;
use parking_lot::Mutex;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The heap bytes whose metadata one step clears. The metadata is about 1/10 of that size.
const CLEARED_BYTES_PER_STEP: usize = 8 * SCAN_BYTES_PER_STEP;

/// The objects that a trial deletion takes as its candidates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CycleCollectionScope {
    /// The objects that have been promoted since the last cycle collection.
    RecentlyPromoted,
    AllOldObjects,
}

#[derive(Default)]
enum RefCountStage {
    #[default]
    Done,
    Counting(Box<EpochProcessor>),
    Freeing,
    CollectingCycles(Box<TrialDeletion>),
    /// Holds the ranges whose metadata is yet to be cleared.
    ClearingCounts(Vec<AddressRange>),
}

#[derive(Default)]
struct RefCountState {
    stage: RefCountStage,
    decrement_processor: DecrementProcessor,
    /// The objects that roots held when the last epoch ended. Each has its bit set in the flag bitmap.
    rooted_objects: Vec<Object>,
    /// The trial deletion to run after the freeing stage, if any.
    requested_cycle_collection: Option<CycleCollectionScope>,
    /// The objects promoted since the last cycle collection. `None` if the plan does not use trial deletion.
    recently_promoted_ranges: Option<Vec<AddressRange>>,
    /// Whether the counts are being cleared, or have been cleared and not yet rebuilt.
    needs_count_rebuild: bool,
    /// The bytes that had been promoted by the end of the last epoch, including those freed since.
    total_promoted_bytes: usize,
    totals: RefCountTotals,
    /// The value of `totals` at the last call of [`RefCountProcessor::take_counter_deltas`].
    reported_totals: RefCountTotals,
}

pub(crate) struct RefCountProcessor {
    heap_memory: Arc<HeapMemory>,
    metadata: Arc<RefCountMetadata>,
    state: Mutex<RefCountState>,
    /// Whether the stage is not `Done`. Relaxed: it is a hint outside pauses, and the lock of `state`
    /// orders the work itself.
    is_busy: AtomicBool,
    /// The values of the roots that have been found, and whose objects are not in `rooted_objects` yet.
    pending_roots: Mutex<Vec<usize>>,
}

impl RefCountProcessor {
    /// Creates a processor and installs its side tables in `heap_memory`, of which nothing may be committed
    /// yet. If `should_poison`, freed objects are overwritten.
    pub fn new(
        heap_memory: Arc<HeapMemory>,
        field_log: Arc<FieldLog>,
        uses_trial_deletion: bool,
        should_poison: bool,
    ) -> io::Result<Self> {
        debug_assert!(heap_memory.side_metadata.get().is_none());
        let metadata = Arc::new(RefCountMetadata::new(&heap_memory, field_log)?);
        heap_memory.side_metadata.get_or_init(|| metadata.clone());
        let state = RefCountState {
            decrement_processor: DecrementProcessor::new(should_poison),
            recently_promoted_ranges: uses_trial_deletion.then(Vec::new),
            ..RefCountState::default()
        };
        Ok(Self {
            heap_memory,
            metadata,
            state: Mutex::new(state),
            is_busy: AtomicBool::new(false),
            pending_roots: Mutex::default(),
        })
    }

    /// Returns whether work remains, in which case the current epoch cannot end.
    pub fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    /// Returns whether the counts are invalid until the next epoch ends.
    pub fn needs_count_rebuild(&self) -> bool {
        self.state.lock().needs_count_rebuild
    }

    /// Returns the size of the objects that have been promoted during the current epoch.
    pub fn get_uncounted_bytes(&self) -> usize {
        self.metadata.get_promoted_bytes()
    }

    /// Returns the work that the current epoch has accumulated: its promoted objects and its field log.
    pub fn get_backlog_bytes(&self) -> usize {
        self.get_uncounted_bytes() + self.metadata.field_log.get_size_bytes()
    }

    /// Returns the size of the objects that were promoted in earlier epochs and have not been freed.
    pub fn get_retained_bytes(&self) -> usize {
        let state = self.state.lock();
        state.total_promoted_bytes
            - state.totals.bytes_freed_by_counting
            - state.totals.bytes_freed_by_cycle_collector
    }

    /// Returns the bytes that have been freed so far.
    pub fn get_freed_bytes(&self) -> usize {
        let totals = self.state.lock().totals;
        totals.bytes_freed_by_counting + totals.bytes_freed_by_cycle_collector
    }

    /// Ends the current epoch and queues its work, in a pause that leaves no object young. The processor
    /// must not be busy. The caller must then pass the epoch's roots to [`Self::process_stack_roots`].
    pub fn end_epoch(&mut self, mutators: &[&Mutator], cycle_collection: Option<CycleCollectionScope>) {
        debug_assert!(!self.is_busy());
        let state = self.state.get_mut();
        debug_assert!(matches!(state.stage, RefCountStage::Done));
        debug_assert!(cycle_collection.is_none() || state.recently_promoted_ranges.is_some());
        let log_reader = self.metadata.field_log.end_epoch(mutators);
        let (mut promoted_ranges, promoted_bytes) = self.metadata.take_promoted_ranges();
        if state.needs_count_rebuild {
            state.needs_count_rebuild = false;
            promoted_ranges = self.metadata.committed_ranges.lock().clone();
        }
        let previous_roots = std::mem::take(&mut state.rooted_objects);
        let epoch = EpochProcessor::new(previous_roots, log_reader, promoted_ranges);
        state.stage = RefCountStage::Counting(Box::new(epoch));
        state.total_promoted_bytes += promoted_bytes;
        state.requested_cycle_collection = cycle_collection;
        self.pending_roots.get_mut().clear();
        self.is_busy.store(true, Relaxed);
    }

    /// Records some of the roots that existed when the last epoch ended, whether or not they are in a stack
    /// frame.
    pub fn process_stack_roots(&self, roots: &RootSet) {
        self.pending_roots.lock().extend(roots.exact.iter().map(|slot| slot.load()));
    }

    /// Drops the pending work and the counts, which a marking has invalidated. `evacuated_bytes` are
    /// deducted from the promoted bytes, because evacuation has promoted those objects a second time.
    pub fn invalidate_counts(&mut self, evacuated_bytes: usize) {
        let state = self.state.get_mut();
        let (_, promoted_bytes) = self.metadata.take_promoted_ranges();
        state.total_promoted_bytes = state.total_promoted_bytes + promoted_bytes - evacuated_bytes;
        if state.needs_count_rebuild {
            return;
        }
        state.needs_count_rebuild = true;
        state.stage = RefCountStage::ClearingCounts(self.metadata.committed_ranges.lock().clone());
        state.decrement_processor.reset();
        state.rooted_objects = Vec::new();
        state.totals.stuck_object_count = 0;
        self.is_busy.store(true, Relaxed);
    }

    /// Records that a marking has left `live_bytes` of old objects. It must follow
    /// [`Self::invalidate_counts`].
    pub fn on_marking_complete(&mut self, live_bytes: usize) {
        let freed_bytes = self.get_retained_bytes().saturating_sub(live_bytes);
        let state = self.state.get_mut();
        debug_assert!(state.needs_count_rebuild);
        state.totals.bytes_freed_by_cycle_collector += freed_bytes;
    }

    /// Runs steps while `should_continue` returns `true`. Returns `false` if there is no work, or if another
    /// thread is doing it. `scan_frames` must pass more roots to [`Self::process_stack_roots`], and return
    /// whether any frame was left to scan.
    pub fn do_concurrent_work(
        &self,
        mut should_continue: impl FnMut() -> bool,
        scan_frames: &dyn Fn() -> bool,
    ) -> bool {
        if !self.is_busy() {
            return false;
        }
        let Some(mut state) = self.state.try_lock() else { return false };
        let find_roots = |roots: &mut Vec<usize>| {
            // A thread that returns into unscanned frames reports their roots before `scan_frames` can find
            // that no frame is left. So `pending_roots` is read again afterwards.
            let has_scanned_frames = self.pending_roots.lock().is_empty() && scan_frames();
            roots.extend(take_root_batch(&mut self.pending_roots.lock()));
            has_scanned_frames || !roots.is_empty()
        };
        let snapshot = EpochSnapshot::new(&self.heap_memory, &self.metadata);
        while state.run_step(snapshot, find_roots) && should_continue() {}
        self.is_busy.store(!matches!(state.stage, RefCountStage::Done), Relaxed);
        true
    }

    /// Verifies the counts, if they are exact now. Returns the bytes of objects that it has read.
    pub fn verify_counts(&self) -> Result<usize, HeapError> {
        if self.is_busy() || self.needs_count_rebuild() {
            return Ok(0);
        }
        check_counts(EpochSnapshot::new(&self.heap_memory, &self.metadata))?;
        Ok(self.get_retained_bytes())
    }

    /// Returns the change of each counter since the last call.
    pub fn take_counter_deltas(&mut self) -> Counters {
        let list_counters = |totals: RefCountTotals| {
            [
                ("increments", totals.increment_count),
                ("decrements", totals.decrement_count),
                ("bytes_freed_by_counting", totals.bytes_freed_by_counting),
                ("bytes_freed_by_cycle_collector", totals.bytes_freed_by_cycle_collector),
                ("stuck_counts", totals.stuck_object_count),
            ]
        };
        let state = self.state.get_mut();
        let current_counters = list_counters(state.totals);
        let previous_counters = list_counters(state.reported_totals);
        state.reported_totals = state.totals;
        let deltas = std::iter::zip(current_counters, previous_counters)
            .map(|((name, current), (_, previous))| (name.into(), current as i64 - previous as i64));
        Counters(deltas.collect())
    }
}

impl RefCountState {
    /// Runs one step of the current stage, or enters the next stage. Returns whether work remains.
    fn run_step(
        &mut self,
        snapshot: EpochSnapshot,
        find_roots: impl FnOnce(&mut Vec<usize>) -> bool,
    ) -> bool {
        let Self { stage, decrement_processor, rooted_objects, totals, .. } = self;
        let (action, is_stage_in_progress) = match stage {
            RefCountStage::Done => return false,
            RefCountStage::Counting(epoch) => {
                let zero_count_table = &mut decrement_processor.zero_count_table;
                let context = EpochContext { totals, zero_count_table, rooted_objects };
                (Action::UpdateCounts, epoch.run_step(snapshot, context, find_roots))
            }
            RefCountStage::Freeing => (Action::FreeUncounted, decrement_processor.run_step(snapshot, totals)),
            RefCountStage::CollectingCycles(trial_deletion) => (
                trial_deletion.get_next_action(),
                trial_deletion.run_step(snapshot, decrement_processor, totals),
            ),
            RefCountStage::ClearingCounts(ranges) => {
                (Action::ClearCounts, clear_metadata_chunk(snapshot.metadata, ranges))
            }
        };
        snapshot
            .heap_memory
            .report_step(|| CollectorStep { counts: Some(snapshot.metadata), ..action.into() });
        if !is_stage_in_progress {
            self.enter_next_stage(snapshot);
        }
        !matches!(self.stage, RefCountStage::Done)
    }

    fn enter_next_stage(&mut self, snapshot: EpochSnapshot) {
        self.stage = match std::mem::take(&mut self.stage) {
            RefCountStage::Counting(epoch) => {
                if let Some(recently_promoted_ranges) = &mut self.recently_promoted_ranges {
                    append_ranges(recently_promoted_ranges, epoch.promoted_ranges());
                }
                RefCountStage::Freeing
            }
            RefCountStage::CollectingCycles(_) => RefCountStage::Freeing,
            RefCountStage::Freeing => {
                debug_assert!(self.decrement_processor.zero_count_table.is_empty());
                self.decrement_processor.reset();
                match self.requested_cycle_collection.take() {
                    Some(scope) => self.begin_cycle_collection(scope, snapshot),
                    None => RefCountStage::Done,
                }
            }
            RefCountStage::ClearingCounts(_) | RefCountStage::Done => RefCountStage::Done,
        };
    }

    fn begin_cycle_collection(
        &mut self,
        scope: CycleCollectionScope,
        snapshot: EpochSnapshot,
    ) -> RefCountStage {
        debug_assert!(!self.needs_count_rebuild);
        let recently_promoted_ranges = self.recently_promoted_ranges.replace(Vec::new()).unwrap_or_default();
        let candidate_ranges = match scope {
            CycleCollectionScope::RecentlyPromoted => coalesce_ranges(recently_promoted_ranges),
            CycleCollectionScope::AllOldObjects => snapshot.metadata.committed_ranges.lock().clone(),
        };
        let covers_all_old_objects = scope == CycleCollectionScope::AllOldObjects;
        let trial_deletion =
            TrialDeletion::new(candidate_ranges, covers_all_old_objects, &self.rooted_objects);
        RefCountStage::CollectingCycles(Box::new(trial_deletion))
    }
}

/// Clears the metadata of one chunk of `ranges`, and returns whether there was one.
fn clear_metadata_chunk(metadata: &RefCountMetadata, ranges: &mut Vec<AddressRange>) -> bool {
    let Some(chunk) = take_range_chunk(ranges, CLEARED_BYTES_PER_STEP) else { return false };
    metadata.clear_card_range(&chunk);
    true
}

/// Appends `new_ranges` to `ranges`. Promotion reuses the same memory repeatedly, so `ranges` is coalesced
/// before its capacity has to grow.
fn append_ranges(ranges: &mut Vec<AddressRange>, new_ranges: &[AddressRange]) {
    if ranges.len() + new_ranges.len() > ranges.capacity() {
        *ranges = coalesce_ranges(std::mem::take(ranges));
        ranges.reserve(ranges.len() + new_ranges.len());
    }
    ranges.extend_from_slice(new_ranges);
}
