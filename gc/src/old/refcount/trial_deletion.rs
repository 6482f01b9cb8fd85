//! Cycle collection by trial deletion, as in CPython.
//!
//! 1. Copy the count of each *candidate* to its *trial count*.
//! 2. Subtract from the trial counts the references that candidates have to each other.
//! 3. A candidate whose trial count is still positive has a reference from outside the set. Retain those
//!    candidates, the objects that roots held at the end of the last epoch, and all candidates that they reach.
//! 4. The other candidates are garbage. Clear their fields, which decrements their live referents.
//! 5. Free them.
//!
//! An object whose count is stuck may have references from anywhere, so it is not a candidate. But if all old
//! objects are candidates, none can have a reference from outside the set, even if its count is stuck. Step 2
//! is then skipped, stuck objects are included, and step 3 amounts to a trace from the roots.
//!
//! The passes work on the *snapshot*, the old objects as they were when the counts were last exact, while
//! mutators run. The barrier saves each value that a mutator overwrites in the field log. Mutators store only
//! into objects that were reachable, so step 3 retains every logged value too.

use super::count_table::STUCK_COUNT;
use super::decrement_processor::{DecrementProcessor, RefCountTotals};
use super::metadata::RefCountMetadata;
use super::snapshot::{
    EpochSnapshot, SCAN_BYTES_PER_STEP, SKIP_FIELDS, SnapshotWalker, VISIT_FIELDS, take_range_chunk,
};
use crate::barrier::FieldLogReader;
use crate::memory::AddressRange;
use crate::object::{FieldSlot, Object};
use crate::replay::Action;

/// The stored trial count of an object that is not a candidate, or that has been retained.
const NON_CANDIDATE_TRIAL_COUNT: u8 = 0;
/// The stored trial count of a candidate that nothing refers to. Each reference to it adds one.
const UNREFERENCED_TRIAL_COUNT: u8 = 1;

#[derive(Clone, Copy, PartialEq)]
enum TrialDeletionPass {
    CopyCounts,
    SubtractInternalReferences,
    RetainReachable,
    ClearGarbageFields,
    FreeGarbage,
}

/// The state of one cycle collection.
pub(super) struct TrialDeletion {
    candidate_ranges: Vec<AddressRange>,
    covers_all_old_objects: bool,
    pass: TrialDeletionPass,
    /// The position of the current pass.
    walker: SnapshotWalker,
    /// Objects that are to be retained if they are still candidates.
    reached_objects: Vec<Object>,
    /// The unscanned elements of long arrays that have been retained.
    pending_element_ranges: Vec<AddressRange>,
    /// The position of the current pass over the field log.
    log_reader: FieldLogReader,
    /// Whether any object has been retained since the last pass over the field log began.
    has_retained_since_log_pass: bool,
    /// The garbage that step 4 has found, for step 5 to free.
    garbage_ranges: Vec<AddressRange>,
}

/// Returns whether `object` is a candidate that has not been retained.
#[inline(always)]
fn is_candidate(metadata: &RefCountMetadata, object: Object) -> bool {
    metadata.trial_counts.get(object) != NON_CANDIDATE_TRIAL_COUNT
}

impl TrialDeletion {
    pub fn new(
        candidate_ranges: Vec<AddressRange>,
        covers_all_old_objects: bool,
        rooted_objects: &[Object],
    ) -> Self {
        debug_assert!(candidate_ranges.is_sorted_by_key(|range| range.start));
        Self {
            walker: SnapshotWalker::new(&candidate_ranges),
            candidate_ranges,
            covers_all_old_objects,
            pass: TrialDeletionPass::CopyCounts,
            reached_objects: rooted_objects.to_vec(),
            pending_element_ranges: Vec::new(),
            log_reader: FieldLogReader::default(),
            has_retained_since_log_pass: true,
            garbage_ranges: Vec::new(),
        }
    }

    pub fn get_next_action(&self) -> Action {
        match self.pass {
            TrialDeletionPass::CopyCounts => Action::CopyCounts,
            TrialDeletionPass::SubtractInternalReferences => Action::SubtractInternalReferences,
            TrialDeletionPass::RetainReachable => Action::RetainReachable,
            TrialDeletionPass::ClearGarbageFields => Action::ClearGarbageFields,
            TrialDeletionPass::FreeGarbage => Action::FreeCycles,
        }
    }

    /// Does a bounded part of the current pass, and returns `false` once the collection is complete.
    pub fn run_step(
        &mut self,
        snapshot: EpochSnapshot,
        decrement_processor: &mut DecrementProcessor,
        totals: &mut RefCountTotals,
    ) -> bool {
        let is_pass_in_progress = match self.pass {
            TrialDeletionPass::CopyCounts => self.copy_counts(snapshot),
            TrialDeletionPass::SubtractInternalReferences => self.subtract_internal_references(snapshot),
            TrialDeletionPass::RetainReachable => {
                self.retain_reached_objects(snapshot)
                    || self.find_externally_referenced(snapshot)
                    || self.retain_logged_values(snapshot)
            }
            TrialDeletionPass::ClearGarbageFields => {
                self.clear_garbage_fields(snapshot, decrement_processor, totals)
            }
            TrialDeletionPass::FreeGarbage => self.free_garbage(snapshot, decrement_processor, totals),
        };
        is_pass_in_progress || self.enter_next_pass()
    }

    /// Starts the next pass, and returns whether there is one.
    fn enter_next_pass(&mut self) -> bool {
        use TrialDeletionPass::*;
        // If all old objects are candidates, none has an external reference, so step 3 has no ranges to
        // search.
        let (next_pass, ranges_to_walk) = match self.pass {
            CopyCounts if self.covers_all_old_objects => (RetainReachable, &[][..]),
            CopyCounts => (SubtractInternalReferences, &self.candidate_ranges[..]),
            SubtractInternalReferences => (RetainReachable, &self.candidate_ranges[..]),
            RetainReachable => {
                debug_assert!(self.reached_objects.is_empty() && self.pending_element_ranges.is_empty());
                (ClearGarbageFields, &self.candidate_ranges[..])
            }
            ClearGarbageFields => (FreeGarbage, &self.garbage_ranges[..]),
            FreeGarbage => return false,
        };
        self.walker = SnapshotWalker::new(ranges_to_walk);
        self.pass = next_pass;
        true
    }

    fn copy_counts(&mut self, snapshot: EpochSnapshot) -> bool {
        let copy_count = |object| {
            let count = if self.covers_all_old_objects { 0 } else { snapshot.metadata.counts.get(object) };
            let trial_count = if count == STUCK_COUNT {
                NON_CANDIDATE_TRIAL_COUNT
            } else {
                count + UNREFERENCED_TRIAL_COUNT
            };
            snapshot.metadata.trial_counts.set(object, trial_count);
            SKIP_FIELDS
        };
        self.walker.visit_next_batch(snapshot, copy_count, drop)
    }

    fn subtract_internal_references(&mut self, snapshot: EpochSnapshot) -> bool {
        debug_assert!(!self.covers_all_old_objects);
        let metadata = snapshot.metadata;
        let subtract_reference = |field| {
            if let Some(referent) = snapshot.load_referent(field) {
                let decrement = |count: u8| (count > UNREFERENCED_TRIAL_COUNT).then(|| count - 1);
                metadata.trial_counts.update_count(referent, decrement);
            }
        };
        self.walker.visit_next_batch(snapshot, |object| is_candidate(metadata, object), subtract_reference)
    }

    fn find_externally_referenced(&mut self, snapshot: EpochSnapshot) -> bool {
        let push_if_referenced = |object| {
            if snapshot.metadata.trial_counts.get(object) > UNREFERENCED_TRIAL_COUNT {
                self.reached_objects.push(object);
            }
            SKIP_FIELDS
        };
        self.walker.visit_next_batch(snapshot, push_if_referenced, drop)
    }

    /// Retains and scans about `SCAN_BYTES_PER_STEP` of `reached_objects`. Returns `false` if there was
    /// nothing to scan.
    fn retain_reached_objects(&mut self, snapshot: EpochSnapshot) -> bool {
        let metadata = snapshot.metadata;
        let push_referent = |reached_objects: &mut Vec<Object>, field| {
            if let Some(referent) = snapshot.load_referent(field)
                && is_candidate(metadata, referent)
            {
                reached_objects.push(referent);
            }
        };
        if self.reached_objects.is_empty() {
            let Some(chunk) = take_range_chunk(&mut self.pending_element_ranges, SCAN_BYTES_PER_STEP) else {
                return false;
            };
            for field in FieldSlot::iter_range(chunk) {
                push_referent(&mut self.reached_objects, field);
            }
        }
        let retain = |count: u8| (count != NON_CANDIDATE_TRIAL_COUNT).then_some(NON_CANDIDATE_TRIAL_COUNT);
        let mut scanned_bytes = 0;
        while scanned_bytes < SCAN_BYTES_PER_STEP
            && let Some(object) = self.reached_objects.pop()
        {
            let was_candidate = metadata.trial_counts.update_count(object, retain).is_some();
            if was_candidate {
                let visit_field = |field| push_referent(&mut self.reached_objects, field);
                scanned_bytes +=
                    snapshot.scan_object(object, &mut self.pending_element_ranges, visit_field).len();
            } else {
                scanned_bytes += size_of::<Object>();
            }
        }
        self.has_retained_since_log_pass = true;
        true
    }

    /// Adds the overwritten values in one buffer of the field log to `reached_objects`. Returns `false` once
    /// a whole pass over the log has retained nothing.
    fn retain_logged_values(&mut self, snapshot: EpochSnapshot) -> bool {
        let metadata = snapshot.metadata;
        let has_read_buffer = self.log_reader.read_next_buffer(&metadata.field_log, |_, value| {
            if let Some(referent) = snapshot.resolve_reference(value)
                && is_candidate(metadata, referent)
            {
                self.reached_objects.push(referent);
            }
        });
        if has_read_buffer {
            return true;
        }
        if !self.has_retained_since_log_pass {
            return false;
        }
        // A scan skips logged fields, and the last pass may have missed one that was logged after it began.
        self.has_retained_since_log_pass = false;
        self.log_reader.begin_pass(&metadata.field_log);
        true
    }

    /// Lists the garbage in one batch of candidates, and clears its fields. No garbage is freed until all of
    /// it has been cleared, so no object ever refers to freed memory.
    fn clear_garbage_fields(
        &mut self,
        snapshot: EpochSnapshot,
        decrement_processor: &mut DecrementProcessor,
        totals: &mut RefCountTotals,
    ) -> bool {
        let is_garbage = |object| is_candidate(snapshot.metadata, object);
        let record_if_garbage = |object| {
            if !is_garbage(object) {
                return SKIP_FIELDS;
            }
            let extent = snapshot.heap_memory.shapes.get_object_range(object);
            match self.garbage_ranges.last_mut() {
                Some(last_range) if last_range.end == extent.start => last_range.end = extent.end,
                _ => self.garbage_ranges.push(extent),
            }
            VISIT_FIELDS
        };
        let clear_field = |field: FieldSlot| {
            let reference = field.load();
            if snapshot.resolve_reference(reference).is_some_and(|referent| !is_garbage(referent)) {
                decrement_processor.zero_count_table.extend(totals.apply_decrement(snapshot, reference));
            }
            field.store(0);
        };
        self.walker.visit_next_batch(snapshot, record_if_garbage, clear_field)
    }

    fn free_garbage(
        &mut self,
        snapshot: EpochSnapshot,
        decrement_processor: &DecrementProcessor,
        totals: &mut RefCountTotals,
    ) -> bool {
        let metadata = snapshot.metadata;
        // The walker reads an object's header after visiting it, so the objects are freed after the batch.
        let mut extents = Vec::new();
        let reset_counts = |object| {
            debug_assert!(is_candidate(metadata, object));
            totals.stuck_object_count -= usize::from(metadata.counts.get(object) == STUCK_COUNT);
            metadata.counts.set(object, 0);
            metadata.trial_counts.set(object, NON_CANDIDATE_TRIAL_COUNT);
            extents.push(snapshot.heap_memory.shapes.get_object_range(object));
            SKIP_FIELDS
        };
        let has_visited_batch = self.walker.visit_next_batch(snapshot, reset_counts, drop);
        for extent in extents {
            totals.bytes_freed_by_cycle_collector += decrement_processor.free_object(snapshot, extent);
        }
        has_visited_batch
    }
}
