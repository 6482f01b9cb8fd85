//! The inline fast paths of allocation, the write barrier and the subtype test, as data for a compiler.

use super::{LARGE_OBJECT_THRESHOLD_BYTES, Mutator};
use crate::object::{HeapMemory, MIN_DISPLAY_LENGTH, REFERENCE_BYTES, Shape};
use std::mem::offset_of;
use std::ops::Range;

/// The operations that compiled code performs inline.
///
/// ```text
/// allocate:  object = tlab.top
///            if object + size < tlab.limit { tlab.top = object + size }
///            else { object = Heap::allocate(size) }
///            store the header and every field before the next safepoint
///
/// store:     barrier; *slot = value, with no safepoint between the two
///
/// subtype:   (shape_table_address + header as u32).display[ancestor's depth] == ancestor
/// ```
///
/// A store into an object that has been allocated since the last safepoint needs no barrier.
#[derive(Clone, Debug)]
pub struct FastPaths {
    /// The offset in a [`Mutator`] of the TLAB's next free address.
    pub tlab_top_offset: usize,
    /// The offset in a [`Mutator`] of the TLAB's limit.
    pub tlab_limit_offset: usize,
    /// The barrier that runs before a reference is stored, if there is one.
    pub barrier: Option<StoreBarrier>,
    /// If large objects never move, the length from which an array of references is a large object.
    pub min_nonmoving_array_length: Option<u32>,
    /// The address of the shape table.
    pub shape_table_address: usize,
    /// The offset in a shape of its 32-bit number of ancestors.
    pub depth_offset: usize,
    /// The offset in a shape of its 32-bit tag, which identifies the runtime's type.
    pub tag_offset: usize,
    /// The offset in a shape of its *display*: the 32-bit shape IDs of its ancestors, root first, and then
    /// its own.
    pub display_offset: usize,
    /// The number of display entries that can be read without checking the depth.
    pub min_display_length: usize,
}

/// The write barrier's inline test.
///
/// ```text
/// card = card_bias[slot >> card_shift]
/// if card == saturated_card { return }
/// if saturated_card.is_some() && --countdown < 0 { return slow_path(slot, value) }
/// if value - filter.base < filter.bounds[card] || (card & young_card_mask == 0 && is_unlogged(slot)) {
///     slow_path(slot, value)
/// }
/// ```
///
/// The comparison is unsigned. `filter` is the mutator's store filter: a base address just below the young
/// objects, and a bound for each value of a card's dirty bits. `is_unlogged` applies only under reference
/// counting, and means that the field log has yet to record the slot in this epoch.
#[derive(Clone, Debug)]
pub struct StoreBarrier {
    /// The value to add to `slot >> card_shift` to get the address of the slot's card. It is zero unless
    /// other memory occupies the table's preferred address.
    pub card_bias: usize,
    /// Log2 of the bytes that a card covers.
    pub card_shift: u32,
    /// The state of a card on which no store needs the barrier, if most stores are to such cards. The remaining
    /// tests then belong out of line.
    pub saturated_card: Option<u8>,
    /// The offset in a [`Mutator`] of `countdown`, a signed word that selects the stores whose cards the slow path
    /// saturates without need.
    pub saturation_countdown_offset: usize,
    /// The offset in a [`Mutator`] of `filter.base`, which is subtracted from the stored value.
    pub filter_base_offset: usize,
    /// The offset in a [`Mutator`] of `filter.bounds`, which has one word for each value of `card`.
    pub filter_bounds_offset: usize,
    /// The offset in a [`Mutator`] of the *young span*, a word such that every young object lies less than
    /// that many bytes above `filter.base`. The slow path uses it to rule out a young `value` cheaply.
    pub young_span_offset: usize,
    /// A dirty bit that, under reference counting, is set only in the cards of young objects. Their fields
    /// need no logging.
    pub young_card_mask: u8,
    /// The code to run if the condition above is true.
    pub slow_path: BarrierSlowPath,
}

impl StoreBarrier {
    /// Returns whether a store needs the barrier. A value that cannot be an object, such as null or an `i31`,
    /// needs it only if the barrier reads the overwritten value.
    pub fn is_needed(&self, may_store_object: bool) -> bool {
        may_store_object || self.slow_path.overwritten_marks_cell.is_some()
    }
}

/// The write barrier's out-of-line tests, and the function that they guard.
///
/// ```text
/// if countdown < 0 || is_unlogged(slot) || is_white(*slot, overwritten_marks) || is_white(value, stored_marks)
///     || (is_young(value) && young_dirty_mask & !card != 0) {
///     while !function(barrier_address, mutator, slot, value) { Heap::flush_barrier_buffers() }
/// }
/// ```
///
/// A reference into the heap is young if its bit in the live bitmap is clear. It is white if that bit is set,
/// and the second argument of `is_white` is a non-null bitmap in which its bit is clear. Each `*_cell` field
/// is the address of a word, or *cell*, that changes only at safepoints. The pseudocode names the cell's
/// value without that suffix.
///
/// The tests only avoid the call: `function` implements the entire barrier. It takes no lock and owns no
/// resource, so it may run on any stack.
#[derive(Clone, Debug)]
pub struct BarrierSlowPath {
    /// The heap's addresses.
    pub heap_range: Range<usize>,
    /// The cell that points to the live bitmap.
    pub live_bitmap_cell: usize,
    /// The cell that points to the mark bitmap while overwritten references are shaded, and is zero
    /// otherwise. `None` unless the barrier uses SATB, under which a store of null or of a small integer
    /// needs the barrier too.
    pub overwritten_marks_cell: Option<usize>,
    /// The cell that points to the mark bitmap while stores of white objects are reported to the marker, and
    /// is zero otherwise.
    pub stored_marks_cell: usize,
    /// If fields are logged, the cell that points to the bitmap of logged fields, which is indexed as if it
    /// began at address 0. A slot is unlogged if its bit is clear. Only the part of the bitmap that covers
    /// the heap is readable.
    pub logged_bitmap_cell: Option<usize>,
    /// The cell with the dirty bits that a card must have before it may hold a young reference.
    pub young_dirty_mask_cell: usize,
    /// The bound for a further test, which the pseudocode omits: a slot at or above this address whose live
    /// bit is clear is in a young object, and needs no call.
    pub young_slots_start: usize,
    /// The barrier. Returns `false` if it must be retried because the mutator's SATB queue or log buffer is
    /// full.
    pub function: unsafe extern "C" fn(usize, &Mutator, usize, usize) -> bool,
    /// The first argument of `function`.
    pub barrier_address: usize,
}

impl FastPaths {
    pub(crate) fn new(heap_memory: &HeapMemory, barrier: Option<StoreBarrier>) -> Self {
        let has_large_object_space = !heap_memory.large_object_range.is_empty();
        let min_large_array_length = (LARGE_OBJECT_THRESHOLD_BYTES / REFERENCE_BYTES) as u32;
        Self {
            tlab_top_offset: offset_of!(Mutator, tlab.top),
            tlab_limit_offset: offset_of!(Mutator, tlab.limit),
            barrier,
            min_nonmoving_array_length: has_large_object_space.then_some(min_large_array_length),
            shape_table_address: heap_memory.shapes.get_base_address(),
            depth_offset: offset_of!(Shape, depth),
            tag_offset: offset_of!(Shape, tag),
            display_offset: size_of::<Shape>(),
            min_display_length: MIN_DISPLAY_LENGTH,
        }
    }
}
