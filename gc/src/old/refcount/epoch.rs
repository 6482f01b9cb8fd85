//! Updates the reference counts to their values at the end of an epoch, while the next epoch runs. The
//! barrier logs the old value at the first store to each old field in an epoch, and sets the field's *logged
//! bit*.
//!
//! 1. Flag the objects that roots held. Those that were flagged for the previous epoch go in the *zero count
//!    table*, the list of objects that may be garbage.
//! 2. For each logged field, decrement the count of its referent at the start of the epoch, and increment
//!    that of its referent at the end. The values in between cost nothing: the stores are *coalesced*.
//! 3. Increment the referents of the objects that were promoted during the epoch. Those objects go in the
//!    zero count table if they have no count.
//! 4. A field that a mutator has overwritten since the epoch ended is *undetermined* in step 2 or 3. Its
//!    value at the end of the epoch is in the next epoch's log, and is read from there for the increment.
//!
//! The counts are then exact for one moment, and an object that was garbage at that moment stays garbage.

use super::decrement_processor::RefCountTotals;
use super::snapshot::{EpochSnapshot, SCAN_BYTES_PER_STEP, SnapshotWalker, VISIT_FIELDS, take_range_chunk};
use crate::barrier::FieldLogReader;
use crate::memory::{AddressRange, OBJECT_ALIGNMENT, SegmentedStack, prefetch};
use crate::object::{FieldSlot, Object};

/// The number of roots that one *step*, a call of `run_step`, processes. A pause may have to wait for a step
/// to end.
const ROOTS_PER_STEP: usize = 256;
/// The heap bytes whose logged bits are cleared at a time. A bitmap is 1/64 of the size of the memory it covers. A
/// step takes another range only while it has covered under `SCAN_BYTES_PER_STEP`, because each range misses the cache.
const CLEARED_BYTES_PER_STEP: usize = 64 * SCAN_BYTES_PER_STEP;
/// This many promoted objects without a count wait for one more step before they enter the zero count table.
const ZERO_COUNT_RECHECK_COUNT: usize = 16;

/// Removes up to [`ROOTS_PER_STEP`] entries from the end of `roots`.
pub(super) fn take_root_batch<T>(roots: &mut Vec<T>) -> std::vec::Drain<'_, T> {
    roots.drain(roots.len().saturating_sub(ROOTS_PER_STEP)..)
}

/// Returns the range that the bit of `address` covers in a heap bitmap.
fn get_single_bit_range(address: usize) -> AddressRange {
    debug_assert!(address.is_multiple_of(OBJECT_ALIGNMENT));
    address..address + OBJECT_ALIGNMENT
}

/// The remaining work of one epoch.
#[derive(Default)]
pub(super) struct EpochProcessor {
    /// The objects that are still flagged as roots of the previous epoch.
    previous_roots: Vec<Object>,
    /// Whether more roots of this epoch may arrive.
    has_pending_roots: bool,
    /// Reads the log of the epoch that has ended.
    log_reader: FieldLogReader,
    /// The objects that were promoted during the epoch.
    promoted_ranges: Vec<AddressRange>,
    /// The part of `promoted_ranges` whose logged bits are yet to be cleared. Promotion sets those bits, so
    /// that the barrier does not log fields that have never been counted.
    prelogged_ranges: Vec<AddressRange>,
    /// Walks the part of `promoted_ranges` whose fields are yet to be counted.
    promoted_object_walker: SnapshotWalker,
    /// The objects that the walker has visited last, and that had no count.
    zero_count_objects: Vec<Object>,
    /// The number of fields that are flagged as undetermined, and not yet found in the next epoch's log.
    undetermined_field_count: usize,
    next_epoch_log_reader: FieldLogReader,
}

/// The outputs of an [`EpochProcessor`], which outlive it.
pub(super) struct EpochContext<'a> {
    pub totals: &'a mut RefCountTotals,
    pub zero_count_table: &'a mut SegmentedStack<Object>,
    /// The objects that have been flagged as held by this epoch's roots.
    pub rooted_objects: &'a mut Vec<Object>,
}

impl EpochProcessor {
    pub fn new(
        previous_roots: Vec<Object>,
        log_reader: FieldLogReader,
        promoted_ranges: Vec<AddressRange>,
    ) -> Self {
        Self {
            previous_roots,
            has_pending_roots: true,
            log_reader,
            promoted_object_walker: SnapshotWalker::new(&promoted_ranges),
            prelogged_ranges: promoted_ranges.clone(),
            promoted_ranges,
            ..Self::default()
        }
    }

    pub fn promoted_ranges(&self) -> &[AddressRange] {
        &self.promoted_ranges
    }

    /// Runs one step, and returns whether there was one to run. `find_roots` must append some of the epoch's
    /// roots to its argument, and return `false` once none is left.
    pub fn run_step(
        &mut self,
        snapshot: EpochSnapshot,
        mut context: EpochContext,
        find_roots: impl FnOnce(&mut Vec<usize>) -> bool,
    ) -> bool {
        self.unflag_previous_roots(snapshot, &mut context)
            || self.flag_roots(snapshot, &mut context, find_roots)
            || self.clear_prelogged_bits(snapshot)
            || self.process_logged_fields(snapshot, &mut context)
            || self.process_promoted_objects(snapshot, &mut context)
            || self.resolve_undetermined_fields(snapshot, context.totals)
    }

    fn unflag_previous_roots(&mut self, snapshot: EpochSnapshot, context: &mut EpochContext) -> bool {
        if self.previous_roots.is_empty() {
            return false;
        }
        for object in take_root_batch(&mut self.previous_roots) {
            snapshot.metadata.flag_bitmap.clear_range_nonatomic(&get_single_bit_range(object.0));
            context.zero_count_table.push(object);
        }
        true
    }

    fn flag_roots(
        &mut self,
        snapshot: EpochSnapshot,
        context: &mut EpochContext,
        find_roots: impl FnOnce(&mut Vec<usize>) -> bool,
    ) -> bool {
        debug_assert!(self.previous_roots.is_empty());
        if !self.has_pending_roots {
            return false;
        }
        let flag_bitmap = &snapshot.metadata.flag_bitmap;
        let mut references = Vec::new();
        self.has_pending_roots = find_roots(&mut references);
        for object in references.into_iter().filter_map(|reference| snapshot.resolve_reference(reference)) {
            if !flag_bitmap.is_set(object.0) {
                flag_bitmap.set_range_nonatomic(&get_single_bit_range(object.0));
                context.rooted_objects.push(object);
            }
        }
        self.has_pending_roots
    }

    fn clear_prelogged_bits(&mut self, snapshot: EpochSnapshot) -> bool {
        let logged_bitmap = snapshot.metadata.field_log.get_previous_logged_bitmap();
        // Promotion in place leaves one range for each hole, so a step takes several.
        let mut cleared_bytes = 0;
        while cleared_bytes < SCAN_BYTES_PER_STEP
            && let Some(chunk) = take_range_chunk(&mut self.prelogged_ranges, CLEARED_BYTES_PER_STEP)
        {
            logged_bitmap.clear_range(&chunk);
            cleared_bytes += chunk.len();
        }
        cleared_bytes > 0
    }

    /// Returns the value of `field` at the end of the epoch. If the field is undetermined, flags it, adds
    /// it to `undetermined_count`, and returns null.
    #[inline(always)]
    fn load_epoch_end_value(
        snapshot: EpochSnapshot,
        field: FieldSlot,
        undetermined_count: &mut usize,
    ) -> usize {
        if let Some(value) = snapshot.load_field(field) {
            return value;
        }
        snapshot.metadata.flag_bitmap.set_range_nonatomic(&get_single_bit_range(field.0));
        *undetermined_count += 1;
        0
    }

    /// Applies one buffer of the epoch's field log, and returns whether there was one.
    fn process_logged_fields(&mut self, snapshot: EpochSnapshot, context: &mut EpochContext) -> bool {
        debug_assert!(!self.has_pending_roots && self.prelogged_ranges.is_empty());
        let field_log = &snapshot.metadata.field_log;
        let logged_bitmap = field_log.get_previous_logged_bitmap();
        let counts = &snapshot.metadata.counts;
        let mut entries = Vec::new();
        // The fields are scattered over the heap, so a first pass starts all their cache misses at once.
        let has_read_buffer = self.log_reader.read_next_buffer(field_log, |field, start_value| {
            prefetch(field.0);
            if let Some(object) = snapshot.resolve_reference(start_value) {
                counts.prefetch_count(object);
            }
            entries.push((field, start_value));
        });
        for (field, start_value) in entries {
            // The bit is clear if all counts are being rebuilt after a marking, or if two threads have raced
            // to log the field and this is the second entry.
            if !logged_bitmap.is_set(field.0) {
                continue;
            }
            logged_bitmap.clear_range_nonatomic(&get_single_bit_range(field.0));
            let end_value = Self::load_epoch_end_value(snapshot, field, &mut self.undetermined_field_count);
            if end_value != start_value {
                context.zero_count_table.extend(context.totals.apply_decrement(snapshot, start_value));
                context.totals.apply_increment(snapshot, end_value);
            }
        }
        has_read_buffer
    }

    /// Counts the fields of one batch of promoted objects, and returns whether there was one.
    fn process_promoted_objects(&mut self, snapshot: EpochSnapshot, context: &mut EpochContext) -> bool {
        let counts = &snapshot.metadata.counts;
        let zero_count_objects = &mut self.zero_count_objects;
        // Local copies can stay in registers.
        let mut totals = *context.totals;
        let mut undetermined_count = 0;
        let has_visited_batch = self.promoted_object_walker.visit_next_batch(
            snapshot,
            #[inline(always)]
            |object| {
                if counts.get(object) == 0 {
                    zero_count_objects.push(object);
                }
                VISIT_FIELDS
            },
            #[inline(always)]
            |field| {
                let end_value = Self::load_epoch_end_value(snapshot, field, &mut undetermined_count);
                totals.apply_increment(snapshot, end_value);
            },
        );
        *context.totals = totals;
        self.undetermined_field_count += undetermined_count;

        // Most objects get their count from a neighbor later in the walk, so the table need not keep them.
        zero_count_objects.retain(|&object| counts.get(object) == 0);
        let waiting_count = if has_visited_batch { ZERO_COUNT_RECHECK_COUNT } else { 0 };
        let entry_count = zero_count_objects.len().saturating_sub(waiting_count);
        context.zero_count_table.extend(zero_count_objects.drain(..entry_count));
        has_visited_batch
    }

    /// Searches one buffer of the next epoch's log for undetermined fields. Returns `false` if there are
    /// none.
    fn resolve_undetermined_fields(&mut self, snapshot: EpochSnapshot, totals: &mut RefCountTotals) -> bool {
        if self.undetermined_field_count == 0 {
            return false;
        }
        let field_log = &snapshot.metadata.field_log;
        let flag_bitmap = &snapshot.metadata.flag_bitmap;
        let has_read_buffer = self.next_epoch_log_reader.read_next_buffer(field_log, |field, value| {
            if flag_bitmap.is_set(field.0) {
                debug_assert!(self.undetermined_field_count > 0);
                flag_bitmap.clear_range_nonatomic(&get_single_bit_range(field.0));
                self.undetermined_field_count -= 1;
                totals.apply_increment(snapshot, value);
            }
        });
        if !has_read_buffer {
            self.next_epoch_log_reader.begin_pass(field_log);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::super::metadata::RefCountMetadata;
    use super::*;
    use crate::barrier::FieldLog;
    use crate::object::SideMetadata;

    /// Each step counts as [`SCAN_BYTES_PER_STEP`] of assist work, so a step for each range would overstate the work.
    #[test]
    fn a_step_covers_many_short_ranges() {
        const STEP_COUNT: usize = 10;
        let heap_memory = crate::space::create_test_heap_memory(1 << 20);
        let field_log = FieldLog::new(&heap_memory.heap_range).unwrap();
        let metadata = RefCountMetadata::new(&heap_memory, field_log.into()).unwrap();
        metadata.commit_range(&heap_memory.heap_range).unwrap();
        let range_starts =
            heap_memory.block_range.clone().step_by(512).take(STEP_COUNT * SCAN_BYTES_PER_STEP / 256);
        let ranges = range_starts.map(|start| start..start + 256).collect();
        let mut processor = EpochProcessor::new(Vec::new(), FieldLogReader::default(), ranges);
        let run_step = |_: &usize| {
            let context = EpochContext {
                totals: &mut RefCountTotals::default(),
                zero_count_table: &mut SegmentedStack::default(),
                rooted_objects: &mut Vec::new(),
            };
            processor.run_step(EpochSnapshot::new(&heap_memory, &metadata), context, |_| false)
        };
        // One pass clears the logged bits, and one walks the objects.
        assert_eq!((0..).take_while(run_step).count(), 2 * STEP_COUNT);
    }
}
