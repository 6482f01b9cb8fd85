//! A view of the old objects as they were when the last epoch ended, and an incremental walk over them.
//!
//! The write barrier logs the old value at the first store to each old field in an epoch, and sets the
//! field's bit in that epoch's *logged bitmap*.
//!
//! Nothing is copied. The current epoch's logged bitmap identifies all that has changed since: the fields
//! that have been overwritten, and the objects that have been promoted.

use super::metadata::RefCountMetadata;
use crate::barrier::FieldLog;
use crate::memory::{AddressRange, HeapBitmap, is_in_range};
use crate::object::{ExactScanner, FieldSlot, HEADER_BYTES, HeapMemory, Object};
use std::sync::atomic::{Ordering::Acquire, fence};

/// The bytes of objects that one *step*, an uninterruptible unit of reference counting work, reads. It keeps
/// a step to a few microseconds, because a pause may have to wait for the step to end.
pub(super) const SCAN_BYTES_PER_STEP: usize = 8 << 10;

/// The result with which a visitor of objects makes a `SnapshotWalker` visit the object's fields too.
pub(super) const VISIT_FIELDS: bool = true;
/// The result with which it makes the walker skip them.
pub(super) const SKIP_FIELDS: bool = false;

/// Removes up to `max_bytes` from the start of the last of `ranges`, and returns them.
pub(super) fn take_range_chunk(ranges: &mut Vec<AddressRange>, max_bytes: usize) -> Option<AddressRange> {
    debug_assert!(max_bytes > 0);
    let range = ranges.pop()?;
    let chunk_end = range.end.min(range.start + max_bytes);
    if chunk_end < range.end {
        ranges.push(chunk_end..range.end);
    }
    Some(range.start..chunk_end)
}

/// Valid until the next pause, which may swap the logged bitmaps of the current and the previous epoch.
#[derive(Clone, Copy)]
pub(super) struct EpochSnapshot<'a> {
    pub heap_memory: &'a HeapMemory,
    pub metadata: &'a RefCountMetadata,
    /// Covers the old objects that have not been freed.
    pub live_bitmap: &'a HeapBitmap,
    logged_bitmap: &'a HeapBitmap,
}

impl<'a> EpochSnapshot<'a> {
    pub fn new(heap_memory: &'a HeapMemory, metadata: &'a RefCountMetadata) -> Self {
        Self {
            heap_memory,
            metadata,
            live_bitmap: heap_memory.get_live_bitmap(),
            logged_bitmap: metadata.field_log.get_logged_bitmap(),
        }
    }

    /// Returns the value of `field` in the snapshot, or `None` if the field has been overwritten and that
    /// value is in the log.
    #[inline(always)]
    pub fn load_field(&self, field: FieldSlot) -> Option<usize> {
        FieldLog::load_if_unlogged(self.logged_bitmap, field)
    }

    /// Returns the referent of `reference`, if it is in the mature space.
    #[inline(always)]
    pub fn resolve_reference(&self, reference: usize) -> Option<Object> {
        is_in_range(&self.heap_memory.mature_range, reference).then_some(Object(reference))
    }

    /// Returns the referent of `field` in the snapshot, if it is in the mature space and `field` is not logged.
    #[inline(always)]
    pub fn load_referent(&self, field: FieldSlot) -> Option<Object> {
        self.resolve_reference(self.load_field(field)?)
    }

    /// Returns whether an object of the snapshot still starts at `address`, which must not lie inside one.
    /// Promotion sets an object's logged bits, which excludes the objects that are newer than the snapshot.
    #[inline(always)]
    pub fn contains_object(&self, address: usize) -> bool {
        let is_live = self.live_bitmap.is_set(address);
        // Pairs with the fence in `HeapMemory::publish_old_objects`: a newly live object is seen as logged.
        fence(Acquire);
        is_live && !self.logged_bitmap.is_set(address)
    }

    /// Calls `visit_field` on the reference fields of `object`, and returns the object's address range. For
    /// an array that is longer than [`SCAN_BYTES_PER_STEP`], appends the address range of its elements to
    /// `deferred_ranges` instead.
    #[inline(always)]
    pub fn scan_object(
        &self,
        object: Object,
        deferred_ranges: &mut Vec<AddressRange>,
        visit_field: impl FnMut(FieldSlot),
    ) -> AddressRange {
        debug_assert!(is_in_range(&self.heap_memory.mature_range, object.0));
        let header = object.load_header();
        // Pairs with the fence in `Heap::allocate_large_array`: the elements of a large array are seen
        // cleared.
        fence(Acquire);
        let shape = self.heap_memory.shapes.get(header.get_shape_id());
        let extent = object.0..object.0 + shape.get_object_bytes(header);
        if shape.is_reference_array && extent.len() > SCAN_BYTES_PER_STEP {
            deferred_ranges.push(object.0 + HEADER_BYTES..extent.end);
        } else {
            shape.for_each_slot::<ExactScanner>(object, header, visit_field);
        }
        extent
    }
}

/// Walks the objects of a snapshot in some ranges. It skips free memory, and objects promoted since.
#[derive(Default)]
pub(super) struct SnapshotWalker {
    /// The ranges that are yet to be walked, last first. None starts inside an object of the snapshot.
    pending_ranges: Vec<AddressRange>,
    /// The elements of long arrays that are yet to be visited.
    pending_element_ranges: Vec<AddressRange>,
}

impl SnapshotWalker {
    pub fn new(ranges: &[AddressRange]) -> Self {
        Self { pending_ranges: ranges.iter().rev().cloned().collect(), pending_element_ranges: Vec::new() }
    }

    /// Calls `visit_object` on the objects in the next [`SCAN_BYTES_PER_STEP`], and `visit_field` on the
    /// fields of those for which it returns `VISIT_FIELDS`. Returns `false` if the walk was already complete.
    #[inline(always)]
    pub fn visit_next_batch(
        &mut self,
        snapshot: EpochSnapshot,
        mut visit_object: impl FnMut(Object) -> bool,
        mut visit_field: impl FnMut(FieldSlot),
    ) -> bool {
        if let Some(chunk) = take_range_chunk(&mut self.pending_element_ranges, SCAN_BYTES_PER_STEP) {
            FieldSlot::iter_range(chunk).for_each(visit_field);
            return true;
        }
        let has_pending_range = !self.pending_ranges.is_empty();
        let mut remaining_bytes = SCAN_BYTES_PER_STEP;
        while remaining_bytes > 0
            && let Some(range) = self.pending_ranges.pop()
        {
            let batch_end = range.end.min(range.start + remaining_bytes);
            let address =
                self.walk_range(snapshot, range.start..batch_end, &mut visit_object, &mut visit_field);
            if address < range.end {
                self.pending_ranges.push(address..range.end);
            }
            remaining_bytes = remaining_bytes.saturating_sub(address - range.start);
        }
        has_pending_range
    }

    /// Visits the objects that start in `range`. Returns the address at which the walk is to resume.
    #[inline(always)]
    fn walk_range(
        &mut self,
        snapshot: EpochSnapshot,
        range: AddressRange,
        visit_object: &mut impl FnMut(Object) -> bool,
        visit_field: &mut impl FnMut(FieldSlot),
    ) -> usize {
        let mut address = range.start;
        while address < range.end {
            let object = Object(address);
            address = if !snapshot.contains_object(address) {
                // Skip the free memory, whose live bits are clear, and then the objects promoted since, whose
                // logged bits are set.
                let next_live = snapshot.live_bitmap.find_next_bit(address..range.end, true);
                snapshot.logged_bitmap.find_next_bit(next_live..range.end, false)
            } else if visit_object(object) {
                snapshot.scan_object(object, &mut self.pending_element_ranges, &mut *visit_field).end
            } else {
                snapshot.heap_memory.shapes.get_object_range(object).end
            };
        }
        address
    }
}
