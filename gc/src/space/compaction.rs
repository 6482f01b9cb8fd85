//! Sliding compaction in a single pass over the objects, after the Compressor (Kermany and Petrank 2006).
//!
//! 1. The mark bitmap has one bit for every word of a marked object, so an object's new offset is given by
//!    the number of mark bits below it. A table holds the result for the start of each card, and a population
//!    count gives the rest.
//! 2. So references can be updated before their targets move, and objects need no forwarding address.
//! 3. The compactor updates the roots and the objects that do not move. Then it updates each range of marked
//!    objects and slides it down.
//!
//! An object that an ambiguous root points into is *pinned*. It stays, and the objects above it slide down to its end.

use crate::memory::{AddressRange, CARD_BYTES, HeapBitmap, OBJECT_ALIGNMENT, is_in_range};
use crate::object::{HeapMemory, Object, RootSlot};

/// Set in a card's entry of the destination table if a pinned object begins on the card.
const HAS_PINNED_OBJECT: u64 = 1;

/// The new address of each marked object in a range.
pub(crate) struct SlidingCompactor<'a> {
    heap_memory: &'a HeapMemory,
    mark_bitmap: &'a HeapBitmap,
    /// The addresses that are being compacted.
    extent: AddressRange,
    /// The new address of each card's first marked word. This reuses the bitmap of object starts, which has
    /// one word for each card and is invalid after the compaction anyway, so that a compaction needs no extra
    /// memory.
    destination_table: &'a HeapBitmap,
    /// The addresses of the pinned objects in `extent`, in ascending order.
    pinned_addresses: Vec<usize>,
}

/// Returns the marked bytes in `range`, which lies on the card at `card_start`.
#[inline]
fn count_marked_bytes(mark_bitmap: &HeapBitmap, card_start: usize, range: AddressRange) -> usize {
    let marks = mark_bitmap.load_word(card_start) >> ((range.start - card_start) / OBJECT_ALIGNMENT);
    let mask = !u64::MAX.unbounded_shl((range.len() / OBJECT_ALIGNMENT) as u32);
    (marks & mask).count_ones() as usize * OBJECT_ALIGNMENT
}

impl<'a> SlidingCompactor<'a> {
    /// Computes the new addresses of the objects in `extent`. Marking must be complete.
    pub fn compute_destinations(
        heap_memory: &'a HeapMemory,
        extent: AddressRange,
        pinned_objects: &[Object],
    ) -> Self {
        debug_assert!(extent.start.is_multiple_of(CARD_BYTES));
        let mut pinned_addresses: Vec<_> =
            pinned_objects.iter().map(|object| object.0).filter(|address| extent.contains(address)).collect();
        pinned_addresses.sort_unstable();
        let mark_bitmap = heap_memory.get_mark_bitmap();
        let destination_table = &heap_memory.start_bitmap;
        let mut later_pinned_addresses = pinned_addresses.iter().copied().peekable();
        let mut destination = extent.start;
        for card_start in extent.clone().step_by(CARD_BYTES) {
            debug_assert!(destination <= card_start);
            let card_end = card_start + CARD_BYTES;
            let mut entry = destination as u64;
            let mut segment_start = card_start;
            while let Some(address) = later_pinned_addresses.next_if(|&address| address < card_end) {
                entry |= HAS_PINNED_OBJECT;
                destination = address;
                segment_start = address;
            }
            destination_table.store_word(card_start, entry);
            destination += count_marked_bytes(mark_bitmap, card_start, segment_start..card_end);
        }
        Self { heap_memory, mark_bitmap, extent, destination_table, pinned_addresses }
    }

    /// Returns the value that `reference` must have after the compaction.
    fn get_new_address(&self, reference: usize) -> usize {
        if !is_in_range(&self.extent, reference) {
            return reference;
        }
        let card_start = reference & !(CARD_BYTES - 1);
        let entry = self.destination_table.load_word(reference);
        if entry & HAS_PINNED_OBJECT != 0
            && let [.., address] = self.pinned_addresses[..self.count_pinned_up_to(reference)]
            && address >= card_start
        {
            return address + count_marked_bytes(self.mark_bitmap, card_start, address..reference);
        }
        (entry & !HAS_PINNED_OBJECT) as usize
            + count_marked_bytes(self.mark_bitmap, card_start, card_start..reference)
    }

    fn count_pinned_up_to(&self, max_address: usize) -> usize {
        self.pinned_addresses.partition_point(|&address| address <= max_address)
    }

    /// Returns the new address of `object`, or `None` if it is not marked.
    pub fn get_forwarded_object(&self, object: Object) -> Option<Object> {
        self.mark_bitmap.is_set(object.0).then(|| Object(self.get_new_address(object.0)))
    }

    /// Updates the reference slots of the contiguous objects that begin in `objects`.
    fn update_references(&self, objects: AddressRange) {
        let shapes = &self.heap_memory.shapes;
        for (object, _) in shapes.iter_objects(objects) {
            shapes.for_each_slot(object, |field| field.store(self.get_new_address(field.load())));
        }
    }

    /// Updates all references, and moves the objects together with their mark bits. `nonmoving_ranges` hold
    /// the marked objects outside the extent. Returns the ranges that the compacted objects now occupy, and
    /// the bytes that had to move.
    pub fn move_objects(
        self,
        roots: &[RootSlot],
        nonmoving_ranges: &[AddressRange],
    ) -> (Vec<AddressRange>, usize) {
        if let Some(observer) = self.heap_memory.observer.get() {
            observer.on_compaction(&|object| self.get_forwarded_object(object));
        }
        for root in roots {
            root.store(self.get_new_address(root.load()));
        }
        let is_marked = true;
        for range in nonmoving_ranges {
            for objects in self.mark_bitmap.iter_ranges(range.clone(), is_marked) {
                self.update_references(objects);
            }
        }
        let mut compacted_ranges = Vec::new();
        let mut moved_bytes = 0;
        let bounds = [&[self.extent.start], &self.pinned_addresses[..], &[self.extent.end]].concat();
        for &[start, end] in bounds.array_windows() {
            let mut destination = start;
            for objects in self.mark_bitmap.iter_ranges(start..end, is_marked) {
                debug_assert_eq!(destination, self.get_new_address(objects.start));
                self.update_references(objects.clone());
                if objects.start > destination {
                    // SAFETY: the world is stopped, and everything between `destination` and `objects` is garbage
                    // or has already moved down.
                    unsafe { (destination as *mut u8).copy_from(objects.start as *const u8, objects.len()) };
                    moved_bytes += objects.len();
                }
                destination += objects.len();
            }
            compacted_ranges.push(start..destination);
        }
        self.mark_bitmap.clear_range(&self.extent);
        compacted_ranges.iter().for_each(|range| self.mark_bitmap.set_range_nonatomic(range));
        (compacted_ranges, moved_bytes)
    }
}
