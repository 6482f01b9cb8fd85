//! Increments, decrements, and the recursive freeing of objects whose count is zero.
//!
//! Freeing an object decrements the count of each of its referents, which may free those too. The dead
//! objects wait on a list, so a chain of any length needs no stack and can be freed over many short steps.
//! A long array of references is processed in chunks for the same reason.
//!
//! A *step* is one call of `run_step`. The *snapshot* is the old objects as they were when the last epoch
//! ended. An object's *extent* is its address range.

use super::count_table::STUCK_COUNT;
use super::snapshot::{EpochSnapshot, SCAN_BYTES_PER_STEP, take_range_chunk};
use crate::memory::{AddressRange, SegmentedStack, is_in_range};
use crate::object::{FieldSlot, Object, poison_range};
use crate::trace::PrefetchQueue;
use std::sync::atomic::{Ordering::Release, fence};

/// The maximum number of objects that one step frees. A pause may have to wait for a step to end.
const OBJECTS_PER_STEP: usize = 256;
/// A step also ends after it has freed about this many bytes, so that big objects do not lengthen it.
const FREED_BYTES_PER_STEP: usize = 4 * SCAN_BYTES_PER_STEP;

/// The statistics of reference counting since the heap was created.
#[derive(Clone, Copy, Default)]
pub(super) struct RefCountTotals {
    pub increment_count: usize,
    pub decrement_count: usize,
    pub bytes_freed_by_counting: usize,
    pub bytes_freed_by_cycle_collector: usize,
    /// The number of counts that are stuck now.
    pub stuck_object_count: usize,
}

impl RefCountTotals {
    /// Increments the count of the referent of `reference`, if that is in the heap and its count is not
    /// stuck.
    #[inline(always)]
    pub fn apply_increment(&mut self, snapshot: EpochSnapshot, reference: usize) {
        let Some(object) = snapshot.resolve_reference(reference) else { return };
        self.increment_count += 1;
        let increment = |count: u8| (count < STUCK_COUNT).then_some(count + 1);
        let new_count = snapshot.metadata.counts.update_count(object, increment);
        self.stuck_object_count += usize::from(new_count == Some(STUCK_COUNT));
    }

    /// Decrements the count of the referent of `reference`, if that is in the heap and its count is not
    /// stuck. Returns the referent if its count drops to zero.
    #[inline(always)]
    pub fn apply_decrement(&mut self, snapshot: EpochSnapshot, reference: usize) -> Option<Object> {
        let object = snapshot.resolve_reference(reference)?;
        self.decrement_count += 1;
        let decrement = |count: u8| if count < STUCK_COUNT { count.checked_sub(1) } else { None };
        let new_count = snapshot.metadata.counts.update_count(object, decrement);
        (new_count == Some(0)).then_some(object)
    }
}

#[derive(Default)]
pub(super) struct DecrementProcessor {
    /// Objects that have been seen with a count of zero. An entry may have been incremented since, and
    /// there may be duplicates.
    pub zero_count_table: SegmentedStack<Object>,
    /// Objects whose last counted reference was in an object that has died.
    dead_objects: Vec<Object>,
    /// The elements of `dead_arrays` whose referents are yet to be decremented.
    pending_element_ranges: Vec<AddressRange>,
    /// The extents of long dead arrays. Each is freed after its last element.
    dead_arrays: Vec<AddressRange>,
    should_poison: bool,
}

impl DecrementProcessor {
    pub fn new(should_poison: bool) -> Self {
        Self { should_poison, ..Self::default() }
    }

    /// Drops all pending work, and frees the memory of the lists.
    pub fn reset(&mut self) {
        *self = Self::new(self.should_poison);
    }

    /// Frees a few objects, and returns whether there may be more. The counts must be exact for `snapshot`.
    pub fn run_step(&mut self, snapshot: EpochSnapshot, totals: &mut RefCountTotals) -> bool {
        debug_assert_eq!(self.dead_arrays.len(), self.pending_element_ranges.len());
        // A local copy can stay in registers.
        let mut local_totals = *totals;
        let has_more_work = if self.dead_objects.is_empty() && !self.dead_arrays.is_empty() {
            self.decrement_array_chunk(snapshot, &mut local_totals);
            true
        } else {
            self.free_object_batch(snapshot, &mut local_totals)
        };
        *totals = local_totals;
        has_more_work
    }

    /// Frees up to [`OBJECTS_PER_STEP`] objects, and returns whether there may be more.
    #[inline(always)]
    fn free_object_batch(&mut self, snapshot: EpochSnapshot, totals: &mut RefCountTotals) -> bool {
        let placeholder = Object(0);
        let mut prefetch_queue = PrefetchQueue::new(placeholder);
        let mut remaining_count =
            if snapshot.heap_memory.is_recording_steps() { 1 } else { OBJECTS_PER_STEP };
        loop {
            while remaining_count > 0
                && !prefetch_queue.is_full()
                && let Some(object) = self.dead_objects.pop()
            {
                remaining_count -= 1;
                prefetch_queue.push(object, object.0);
            }
            let object = if let Some(object) = prefetch_queue.pop() {
                object
            } else if remaining_count == 0 || !self.dead_arrays.is_empty() {
                return true;
            } else {
                // No object is partly freed now, so an entry of `zero_count_table` that has not been freed
                // yet is not also waiting in `dead_objects`, `dead_arrays` or the prefetch queue.
                debug_assert!(self.dead_objects.is_empty());
                let Some(object) = self.zero_count_table.pop() else { return false };
                remaining_count -= 1;
                if snapshot.metadata.counts.get(object) != 0 || !snapshot.contains_object(object.0) {
                    continue;
                }
                object
            };
            // The flag at an object's header means that a root held the object when the epoch ended.
            let is_rooted = snapshot.metadata.flag_bitmap.is_set(object.0);
            if is_rooted {
                continue;
            }

            let previous_range_count = self.pending_element_ranges.len();
            let dead_objects = &mut self.dead_objects;
            let extent = snapshot.scan_object(
                object,
                &mut self.pending_element_ranges,
                #[inline(always)]
                |field| dead_objects.extend(totals.apply_decrement(snapshot, field.load())),
            );
            remaining_count =
                remaining_count.saturating_sub(extent.len() * OBJECTS_PER_STEP / FREED_BYTES_PER_STEP);
            let is_scan_deferred = self.pending_element_ranges.len() > previous_range_count;
            if is_scan_deferred {
                self.dead_arrays.push(extent);
            } else {
                totals.bytes_freed_by_counting += self.free_object(snapshot, extent);
            }
        }
    }

    /// Decrements the referents in one chunk of the last dead array, and frees the array after its last
    /// chunk.
    fn decrement_array_chunk(&mut self, snapshot: EpochSnapshot, totals: &mut RefCountTotals) {
        let chunk = take_range_chunk(&mut self.pending_element_ranges, SCAN_BYTES_PER_STEP)
            .expect("each dead array has a pending element range");
        debug_assert!(
            self.dead_arrays.last().is_some_and(|array| array.start < chunk.start && chunk.end <= array.end)
        );
        for field in FieldSlot::iter_range(chunk.clone()) {
            self.dead_objects.extend(totals.apply_decrement(snapshot, field.load()));
            // A card that is still dirty must not lead a young collection to freed memory.
            field.store(0);
        }
        if let Some(array) = self.dead_arrays.pop_if(|array| array.end == chunk.end) {
            totals.bytes_freed_by_counting += self.free_object(snapshot, array);
        }
    }

    /// Frees the dead object at `extent` by clearing its bits in the live bitmap, which turns it into a hole,
    /// and returns its size.
    #[inline(always)]
    pub fn free_object(&self, snapshot: EpochSnapshot, extent: AddressRange) -> usize {
        let heap_memory = snapshot.heap_memory;
        debug_assert!(is_in_range(&heap_memory.mature_range, extent.start));
        // The sweep poisons a large object when it frees the pages.
        if self.should_poison && !is_in_range(&heap_memory.large_object_range, extent.start) {
            poison_range(&extent);
        }
        // Pairs with the fences in `BlockSummary` and `HoleFinder`: reuse of the memory happens after this
        // thread's reads of the object.
        fence(Release);
        // No other thread writes these bitmap words outside a pause. A mutator may allocate a large object,
        // but that object shares no bitmap word with another.
        snapshot.live_bitmap.clear_range_nonatomic(&heap_memory.get_bitmap_coverage(extent.clone()));
        extent.len()
    }
}
