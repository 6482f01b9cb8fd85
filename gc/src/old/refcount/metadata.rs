//! The side tables of reference counting, and the list of objects promoted during the current epoch. A
//! field's *logged bit* tells the barrier not to add it to the field log in this epoch.
//!
//! None of this counts against the heap limit. The counts and bitmaps take about 1/10 of the old
//! generation's size, and the trial counts up to 1/16 more. The field log takes 16 bytes for each old field
//! that is overwritten in an epoch, and the logs of two epochs may exist at once.

use super::count_table::RefCountTable;
use crate::barrier::FieldLog;
use crate::memory::{AddressRange, HeapBitmap, OBJECT_ALIGNMENT, coalesce_ranges, is_in_range};
use crate::object::{HEADER_BYTES, HeapMemory, Object, ReferenceCounts, ShapeId, SideMetadata};
use parking_lot::Mutex;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(super) struct RefCountMetadata {
    pub field_log: Arc<FieldLog>,
    pub counts: RefCountTable,
    /// The scratch counts of trial deletion, the cycle collector. All are zero between two cycle collections.
    pub trial_counts: RefCountTable,
    /// At an object's header, the bit means that a root held the object when the epoch ended. At a field, it
    /// means that the field is *undetermined*: a mutator has overwritten it since, so its value at the end of
    /// that epoch is in the log, and not yet counted.
    pub flag_bitmap: HeapBitmap,
    /// Every heap range that has ever been committed, in address order.
    pub committed_ranges: Mutex<Vec<AddressRange>>,
    large_object_range: AddressRange,
    /// The objects that have been promoted since the last epoch ended.
    promoted_ranges: Mutex<Vec<AddressRange>>,
    /// The size of those objects. Relaxed: it is exact in a pause, and only a hint otherwise.
    promoted_bytes: AtomicUsize,
}

impl RefCountMetadata {
    pub fn new(heap_memory: &HeapMemory, field_log: Arc<FieldLog>) -> io::Result<Self> {
        let heap_range = &heap_memory.heap_range;
        Ok(Self {
            field_log,
            counts: RefCountTable::new(heap_range)?,
            trial_counts: RefCountTable::new(heap_range)?,
            flag_bitmap: HeapBitmap::new(heap_range)?,
            committed_ranges: Mutex::default(),
            large_object_range: heap_memory.large_object_range.clone(),
            promoted_ranges: Mutex::default(),
            promoted_bytes: AtomicUsize::new(0),
        })
    }

    pub fn get_promoted_bytes(&self) -> usize {
        self.promoted_bytes.load(Relaxed)
    }

    /// Clears the counts, the flags and the previous epoch's logged bits in `cards`, which must be
    /// card-aligned.
    pub fn clear_card_range(&self, cards: &AddressRange) {
        self.counts.clear_card_range(cards);
        self.flag_bitmap.clear_card_range(cards);
        self.field_log.get_previous_logged_bitmap().clear_card_range(cards);
    }

    /// Returns the objects that have been promoted since the last call, and their size.
    pub fn take_promoted_ranges(&self) -> (Vec<AddressRange>, usize) {
        let mut promoted_ranges = self.promoted_ranges.lock();
        (std::mem::take(&mut promoted_ranges), self.promoted_bytes.swap(0, Relaxed))
    }
}

impl ReferenceCounts for RefCountMetadata {
    fn get_counts(&self, object: Object) -> (u8, Option<u8>) {
        // A stored trial count is one more than its value, or 0 if the object is not a candidate.
        (self.counts.get(object), self.trial_counts.get(object).checked_sub(1))
    }
}

impl SideMetadata for RefCountMetadata {
    fn commit_range(&self, range: &AddressRange) -> io::Result<()> {
        self.field_log.commit_range(range)?;
        self.flag_bitmap.commit_range(range)?;
        self.counts.commit_range(range)?;
        self.trial_counts.commit_range(range)?;
        let mut committed_ranges = self.committed_ranges.lock();
        *committed_ranges = coalesce_ranges([&committed_ranges[..], std::slice::from_ref(range)].concat());
        Ok(())
    }

    /// Sets the logged bits of `objects`. All their fields will be counted when the epoch ends, so the
    /// barrier need not log them.
    fn on_promotion(&self, objects: &AddressRange) {
        debug_assert!(!objects.is_empty() && objects.start.is_multiple_of(OBJECT_ALIGNMENT));
        // A large array of references has the header of a filler here, since its elements are not cleared yet.
        // Any other large object is an array of numbers, which has no fields to log, and needs only its first
        // bit to identify it as newly promoted.
        let is_large_number_array = is_in_range(&self.large_object_range, objects.start)
            && Object(objects.start).load_header().get_shape_id() != ShapeId::FILLER;
        let range =
            if is_large_number_array { objects.start..objects.start + HEADER_BYTES } else { objects.clone() };
        self.field_log.get_logged_bitmap().set_range(&range);
        self.promoted_ranges.lock().push(range);
        self.promoted_bytes.fetch_add(objects.len(), Relaxed);
    }
}
