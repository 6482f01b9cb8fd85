//! Reference counting as an old generation: when to end an epoch, to sweep and to collect cycles.
//!
//! 1. A pause that finds the [`RefCountProcessor`] idle promotes all survivors and ends the epoch. The
//!    processor does the rest while mutators run, and they assist when it falls behind.
//! 2. It frees an object by clearing its live bits. Once enough has been freed, a sweep finds the holes.
//! 3. The *retained* bytes were promoted in earlier epochs and have not been freed. When they have grown
//!    enough, the [`Cycles`] option selects what collects the cyclic garbage among them: trial deletion, a
//!    backup marking, or nothing.

use super::processor::{CycleCollectionScope, RefCountProcessor};
use super::snapshot::SCAN_BYTES_PER_STEP;
use crate::collection::{CollectionContext, CollectionResult};
use crate::components::CommonComponents;
use crate::config::{Barrier, Cycles};
use crate::error::HeapError;
use crate::events::{CollectionKind, CollectionReason};
use crate::memory::AddressRange;
use crate::mutator::{FrameSelection, Mutator, RootSet};
use crate::old::{ConcurrentCollector, ConcurrentWorkState, OldGeneration, TracingOldGeneration};
use crate::policy::constants::{CACHED_NURSERY_BYTES, MIN_ASSIST_RATE};
use crate::policy::{self, CollectionCause, MarkingStatus, Pacer};
use crate::space::MatureSpace;
use crate::trace::{ConcurrentWorkResult, MarkingCycle};
use parking_lot::Mutex;
use std::io;
use std::sync::Arc;

/// A sweep reads the live bitmap of the whole heap, so it waits until 1/16 of the footprint has been freed.
const SWEEP_THRESHOLD_DIVISOR: usize = 16;
/// The work for each byte of a promoted object: its fields are read to increment counts, and again to decrement them.
const WORK_PER_PROMOTED_BYTE: usize = 7;
/// Verifying the counts of some objects takes this many times as long as the heap verifier's trace of them.
const COUNT_VERIFICATION_COST_FACTOR: usize = 2;

pub(crate) struct RefCountOldGeneration {
    common: Arc<CommonComponents>,
    /// Owns the mature space, and runs the backup marking.
    backup: TracingOldGeneration,
    processor: RefCountProcessor,
    /// The bytes allocated from the start of the epoch to the last pause.
    epoch_allocated_bytes: usize,
    /// The processor's total of freed bytes at the last sweep.
    freed_bytes_at_last_sweep: usize,
    /// That total when finalizers last ran.
    freed_bytes_at_last_finalization: usize,
    /// The retained bytes after the last cycle collection of all old objects.
    retained_bytes_after_full_scope: usize,
    /// The minimum of the retained bytes since the last cycle collection of either scope.
    retained_bytes_after_any_scope: usize,
    /// The trial deletion that was requested with the last epoch. Its result is read when the next one ends.
    pending_cycle_collection: Option<CycleCollectionScope>,
}

impl RefCountOldGeneration {
    /// Nothing of the heap may be committed yet, because the processor installs side tables.
    pub fn new(common: Arc<CommonComponents>) -> io::Result<Self> {
        let CommonComponents { config, heap_memory, barrier, .. } = &*common;
        let field_log = barrier.field_log.clone().expect("the plan has a field log");
        let uses_trial_deletion = config.cycles == Cycles::Subtract;
        Ok(Self {
            processor: RefCountProcessor::new(
                heap_memory.clone(),
                field_log,
                uses_trial_deletion,
                config.verify,
            )?,
            backup: TracingOldGeneration::new(common.clone()),
            common,
            epoch_allocated_bytes: 0,
            freed_bytes_at_last_sweep: 0,
            freed_bytes_at_last_finalization: 0,
            retained_bytes_after_full_scope: 0,
            retained_bytes_after_any_scope: 0,
            pending_cycle_collection: None,
        })
    }

    /// Returns whether a cycle collection of all old objects is due. The other half of the runway is for the
    /// *backlog*: the current epoch's promoted objects and field log.
    fn is_cycle_collection_due(&self) -> bool {
        let baseline_bytes = self.retained_bytes_after_full_scope;
        self.processor.get_retained_bytes()
            >= baseline_bytes + self.get_pacer().compute_runway_above(baseline_bytes) / 2
    }

    fn is_sweep_due(&self) -> bool {
        let unswept_bytes = self.processor.get_freed_bytes() - self.freed_bytes_at_last_sweep;
        unswept_bytes * SWEEP_THRESHOLD_DIVISOR > self.get_mature_space().lock().get_footprint_bytes()
    }

    fn can_end_epoch(&self) -> bool {
        !self.processor.is_busy() && !self.get_marking_cycle().is_in_progress()
    }

    /// Runs the finalizers of the objects that the processor has freed. It must run before a promotion can
    /// reuse their memory.
    fn run_finalizers(&mut self) {
        let freed_bytes = self.processor.get_freed_bytes();
        debug_assert!(freed_bytes >= self.freed_bytes_at_last_finalization);
        if freed_bytes == self.freed_bytes_at_last_finalization {
            return;
        }
        self.freed_bytes_at_last_finalization = freed_bytes;
        let common = &self.common;
        common
            .finalizers
            .lock()
            .process_old_entries(|object| common.heap_memory.is_old(object.0).then_some(object));
    }

    /// Records the result of the last epoch's work, as the baseline for the next cycle collection.
    fn update_retained_baselines(&mut self) {
        let retained_bytes = self.processor.get_retained_bytes();
        if self.pending_cycle_collection.is_some() || retained_bytes < self.retained_bytes_after_any_scope {
            self.retained_bytes_after_any_scope = retained_bytes;
        }
        if self.pending_cycle_collection == Some(CycleCollectionScope::AllOldObjects) {
            self.retained_bytes_after_full_scope = retained_bytes;
        }
    }

    /// Returns the scope of the trial deletion that is to follow the epoch's counting, if one is due.
    fn select_cycle_collection_scope(&self, context: &CollectionContext) -> Option<CycleCollectionScope> {
        let takes_all_objects = if self.common.config.cycles != Cycles::Subtract {
            return None;
        } else if context.kind == CollectionKind::Full
            || self.is_cycle_collection_due()
            || context.cause.requests_marking()
        {
            true
        } else if let Some(stress_step) = context.stress_step {
            stress_step.select_trial_deletion()?
        } else if self.processor.get_retained_bytes()
            > self.retained_bytes_after_any_scope + CACHED_NURSERY_BYTES
        {
            false
        } else {
            return None;
        };
        Some(if takes_all_objects {
            CycleCollectionScope::AllOldObjects
        } else {
            CycleCollectionScope::RecentlyPromoted
        })
    }

    /// Ends the epoch, and gives the processor the roots that it cannot scan concurrently.
    fn end_epoch(&mut self, context: &CollectionContext) {
        let stopped_world = context.stopped_world;
        self.update_retained_baselines();
        self.epoch_allocated_bytes = 0;
        self.pending_cycle_collection = self.select_cycle_collection_scope(context);
        self.processor.end_epoch(stopped_world.mutators, self.pending_cycle_collection);

        // An initial mark has already deferred the stack frames to a concurrent scan, which reports each
        // frame's roots to both the marker and the processor. So the two see the same roots, even if a frame
        // is unwound before it is scanned. If the initial mark has instead scanned every frame itself, the
        // frames are scanned again here for the processor.
        let shares_frame_scan = context.kind == CollectionKind::InitialMark;
        let has_marker_scanned_frames =
            shares_frame_scan && stopped_world.root_source.get_frame_bytes(FrameSelection::Unscanned) == 0;
        let frames = has_marker_scanned_frames.then_some(FrameSelection::All);
        self.processor.process_stack_roots(&stopped_world.collect_roots(context.stack_scan, frames));
        if !shares_frame_scan {
            // The processor needs the roots of every frame, even one that has not run since the last pause.
            let should_defer_all_frames = true;
            stopped_world.root_source.defer_frames_to_marker(should_defer_all_frames);
        }
    }

    /// Does all of the processor's remaining work in this pause.
    fn finish_pending_work(&mut self, context: &CollectionContext) {
        let root_source = context.stopped_world.root_source;
        let mut roots = RootSet::default();
        root_source.report_frame_roots(FrameSelection::Unscanned, context.stack_scan, &mut roots);
        root_source.mark_all_frames_scanned();
        self.process_stack_roots(&roots);
        let should_continue = || true;
        // No frame is left to scan.
        let scan_frames = || false;
        self.processor.do_concurrent_work(should_continue, &scan_frames);
        debug_assert!(!self.processor.is_busy());
    }

    fn begin_sweep(&mut self, context: &CollectionContext) {
        debug_assert!(self.can_end_epoch());
        self.run_finalizers();
        self.freed_bytes_at_last_sweep = self.processor.get_freed_bytes();
        let retained_bytes = self.processor.get_retained_bytes();
        self.backup.sweep_without_marking(
            retained_bytes + self.processor.get_uncounted_bytes(),
            retained_bytes,
            context,
        );
    }

    /// If `should_end_epoch` is set, or `context.kind` is not `Young`, every object must be old.
    fn run_pause(
        &mut self,
        context: &CollectionContext,
        should_end_epoch: bool,
    ) -> Result<CollectionResult, HeapError> {
        if context.kind == CollectionKind::Full && self.common.config.cycles != Cycles::Trace {
            // Without a marker, a full collection finishes the last epoch and then processes the current one.
            self.finish_pending_work(context);
            self.end_epoch(context);
            self.finish_pending_work(context);
            self.begin_sweep(context);
            return Ok(CollectionResult { kind: Some(CollectionKind::Full), ..CollectionResult::default() });
        }
        debug_assert!(context.kind == CollectionKind::Young || self.common.config.cycles == Cycles::Trace);

        let result = self.backup.collect_garbage(context)?;
        match result.kind {
            // A remark has not ended its cycle, but may have evacuated objects.
            None if context.kind == CollectionKind::Remark => {
                self.processor.invalidate_counts(result.evacuated_bytes)
            }
            Some(CollectionKind::Remark | CollectionKind::Old | CollectionKind::Full) => {
                self.processor.invalidate_counts(result.evacuated_bytes);
                self.processor.on_marking_complete(self.backup.get_used_bytes());
                self.retained_bytes_after_full_scope = self.get_pacer().get_traced_bytes();
                self.freed_bytes_at_last_sweep = self.processor.get_freed_bytes();
            }
            // An initial mark. The marker and the processor start from the same snapshot, so the marker finds
            // only the garbage that counting cannot free.
            Some(_) if should_end_epoch => self.end_epoch(context),
            // An initial mark while the processor is busy. It has deferred the stack frames again, so the
            // processor can no longer get the roots of its epoch from the frames that it has yet to scan.
            Some(_) => {
                let evacuated_bytes = 0;
                self.processor.invalidate_counts(evacuated_bytes)
            }
            // A young collection.
            None if should_end_epoch => {
                let is_swept = self.get_mature_space().lock().is_swept();
                let is_promoting = true;
                let should_sweep = is_swept
                    && (context.cause.requests_marking()
                        || self.is_sweep_due()
                        || self.backup.needs_pause(is_promoting));
                if should_sweep {
                    self.begin_sweep(context);
                }
                self.end_epoch(context);
            }
            None => {}
        }

        // The deliberately unsound `Blind` barrier logs nothing, so the snapshot is valid only during this pause.
        let should_finish = self.common.config.barrier == Barrier::Blind
            || context.stress_step.is_some_and(|step| step.should_count_in_pause());
        if self.processor.is_busy() && should_finish {
            self.finish_pending_work(context);
        }
        Ok(result)
    }
}

impl ConcurrentCollector for RefCountOldGeneration {
    fn get_mature_space(&self) -> &Mutex<MatureSpace> {
        self.backup.get_mature_space()
    }

    fn get_marking_cycle(&self) -> &MarkingCycle {
        self.backup.get_marking_cycle()
    }

    fn get_marking_status(&self) -> MarkingStatus {
        if self.get_marking_cycle().is_in_progress() {
            return self.backup.get_marking_status();
        }
        let is_due = self.common.config.cycles != Cycles::None
            && self.can_end_epoch()
            && !self.processor.needs_count_rebuild()
            && self.is_cycle_collection_due()
            && !self.get_pacer().is_heap_nearly_full()
            && self.get_mature_space().lock().is_swept();
        MarkingStatus::Idle(is_due.then_some(CollectionReason::OldGenerationGrowth))
    }

    fn get_work_state(&self) -> ConcurrentWorkState {
        if self.processor.is_busy() {
            return ConcurrentWorkState::Running;
        }
        let max_backlog_bytes = self.get_pacer().compute_runway_bytes() / 2;
        match self.backup.get_work_state() {
            ConcurrentWorkState::Idle if self.processor.get_backlog_bytes() > max_backlog_bytes => {
                ConcurrentWorkState::NeedsImmediatePause
            }
            ConcurrentWorkState::Idle if self.processor.needs_count_rebuild() || self.is_sweep_due() => {
                ConcurrentWorkState::NeedsPause
            }
            state => state,
        }
    }

    fn compute_assist_rate(&self, pending_promotion_bytes: usize) -> usize {
        let is_behind = self.processor.is_busy()
            && (!self.common.config.allows_background_work()
                || self.processor.get_backlog_bytes() > self.get_pacer().compute_runway_bytes() / 4);
        let counting_rate = if is_behind { MIN_ASSIST_RATE * WORK_PER_PROMOTED_BYTE } else { 0 };
        counting_rate.max(self.backup.compute_assist_rate(pending_promotion_bytes))
    }

    fn do_concurrent_work(
        &self,
        steps_per_check: usize,
        should_continue: &mut dyn FnMut() -> bool,
        scan_frames: &dyn Fn() -> bool,
    ) -> ConcurrentWorkResult {
        let end_step = || {
            self.get_marking_cycle().worklist.record_work(SCAN_BYTES_PER_STEP);
            should_continue()
        };
        if self.processor.do_concurrent_work(end_step, scan_frames) {
            ConcurrentWorkResult::MadeProgress
        } else {
            self.backup.do_concurrent_work(steps_per_check, should_continue, scan_frames)
        }
    }

    fn process_stack_roots(&self, roots: &RootSet) {
        self.processor.process_stack_roots(roots);
        self.backup.process_stack_roots(roots);
    }

    fn verify_metadata(&self) -> Result<usize, HeapError> {
        Ok(COUNT_VERIFICATION_COST_FACTOR * self.processor.verify_counts()?)
    }
}

impl OldGeneration for RefCountOldGeneration {
    fn get_pacer(&self) -> &Pacer {
        self.backup.get_pacer()
    }

    fn get_used_bytes(&self) -> usize {
        self.processor.get_retained_bytes() + self.processor.get_uncounted_bytes()
    }

    /// Without a backup marking, no old object has been traced.
    fn get_untraced_ranges(&self) -> Vec<AddressRange> {
        if self.common.config.cycles == Cycles::Trace {
            return Vec::new();
        }
        let live_bitmap = self.common.heap_memory.get_live_bitmap();
        let regions = self.get_mature_space().lock().get_used_address_ranges();
        let is_live = true;
        regions.into_iter().flat_map(|region| live_bitmap.iter_ranges(region, is_live)).collect()
    }

    fn get_dead_promotion_cost(&self) -> f64 {
        WORK_PER_PROMOTED_BYTE as f64
    }

    /// The field log holds them.
    fn needs_old_reference_arrays(&self) -> bool {
        true
    }

    fn needs_pause(&self, is_promoting: bool) -> bool {
        self.backup.needs_pause(is_promoting)
    }

    fn select_collection(&self, cause: CollectionCause) -> (CollectionKind, CollectionReason) {
        policy::select_collection(cause, self.get_marking_status(), self.common.config.marking)
    }

    fn flush_buffers(&mut self, mutators: &[&Mutator]) {
        self.backup.flush_buffers(mutators);
        self.run_finalizers();
    }

    /// An epoch reads every stack frame, so allocation ends one only after as many bytes as the stacks have.
    fn needs_empty_young_generation(&self, context: &CollectionContext) -> bool {
        let is_optional = context.reason == CollectionReason::SpaceFull;
        self.can_end_epoch()
            && (!is_optional
                || self.epoch_allocated_bytes + context.allocated_bytes >= context.get_stack_bytes())
    }

    fn set_young_extent(&mut self, charged_bytes: usize, other_bytes: usize, bounds: AddressRange) {
        self.backup.set_young_extent(charged_bytes, other_bytes, bounds);
    }

    fn collect_garbage(&mut self, context: &CollectionContext) -> Result<CollectionResult, HeapError> {
        let should_end_epoch = self.needs_empty_young_generation(context);
        self.epoch_allocated_bytes += context.allocated_bytes;
        let result = match context.kind {
            // Without a backup marking, the end of the epoch collects the cycles.
            CollectionKind::InitialMark | CollectionKind::Old
                if self.common.config.cycles != Cycles::Trace =>
            {
                self.run_pause(
                    &CollectionContext { kind: CollectionKind::Young, ..*context },
                    should_end_epoch,
                )?
            }
            _ => self.run_pause(context, should_end_epoch)?,
        };
        Ok(CollectionResult { counters: self.processor.take_counter_deltas(), ..result })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::old::create_test_components;

    #[test]
    fn a_backlog_of_over_half_the_runway_needs_an_immediate_pause() {
        let old_generation =
            RefCountOldGeneration::new(create_test_components(crate::config::Mode::Refcount)).unwrap();
        let heap_memory = &old_generation.common.heap_memory;
        let half_runway_bytes = old_generation.get_pacer().compute_runway_bytes() / 2;
        let start = heap_memory.block_range.start;
        heap_memory.commit_range(start..start + 2 * half_runway_bytes).unwrap();

        heap_memory.notify_promotion(&(start..start + half_runway_bytes));
        assert!(old_generation.get_work_state() == ConcurrentWorkState::Idle);
        heap_memory.notify_promotion(&(start + half_runway_bytes..start + half_runway_bytes + 16));
        assert!(old_generation.get_work_state() == ConcurrentWorkState::NeedsImmediatePause);
    }
}
