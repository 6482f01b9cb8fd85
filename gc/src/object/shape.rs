//! Shapes: the type descriptors that give an object's size, reference slots and supertypes.

use super::{
    ExactScanner, FieldSlot, HEADER_BYTES, Object, ObjectHeader, ObjectScanner, REFERENCE_BYTES, ShapeTable,
};
use crate::memory::{AddressRange, OBJECT_ALIGNMENT, is_in_range};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A shape's *display* is the array of its ancestors' IDs, indexed by depth, which a cast reads. Every
/// display has at least this many entries, so a cast to a shape of a smaller depth needs no bounds check.
pub(crate) const MIN_DISPLAY_LENGTH: usize = 8;

/// The minimum difference between two shape IDs: the size of the smallest entry in the shape table.
pub const MIN_SHAPE_BYTES: usize = size_of::<Shape>() + MIN_DISPLAY_LENGTH * size_of::<u32>();

/// The number of an object's words that one *reference map* describes: a `u64` with a set bit for each word
/// that holds a reference.
const WORDS_PER_MAP: usize = u64::BITS as usize;

/// Returns the index of the reference map for the word at byte `offset` of an object, and its bit in that
/// map.
#[inline(always)]
pub(super) fn locate_reference_bit(offset: usize) -> (usize, usize) {
    let word_index = offset / REFERENCE_BYTES;
    (word_index / WORDS_PER_MAP, word_index % WORDS_PER_MAP)
}

/// The memory layout of a type of object.
#[derive(Clone, Debug)]
pub enum ObjectLayout {
    /// An object of a fixed size.
    Struct {
        /// The size, including the header.
        size_bytes: usize,
        /// The byte offsets of the words that can refer to heap objects.
        reference_offsets: Vec<usize>,
    },
    /// A header followed by elements that cannot refer to heap objects, such as numbers.
    Array {
        /// The size of one element.
        element_bytes: usize,
    },
    /// A header followed by references.
    ReferenceArray,
}

/// The arguments that define a shape.
#[derive(Clone, Copy)]
pub struct ShapeDescriptor<'a> {
    /// The layout of the shape's objects.
    pub layout: &'a ObjectLayout,
    /// The shape of the direct supertype.
    pub parent: Option<ShapeId>,
    /// The runtime's ID for the type. The heap stores it, and does not interpret it.
    pub tag: u32,
}

/// A shape's byte offset in its heap's shape table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShapeId(pub(super) u32);

impl ShapeId {
    /// The shape of fillers: an array of numbers of [`OBJECT_ALIGNMENT`] bytes each. It is the table's first
    /// entry, at the lowest aligned offset above zero, because zero is never a valid ID.
    pub(crate) const FILLER: Self = Self(align_of::<Shape>() as u32);

    /// Returns the ID as it is stored in the low half of a header.
    #[inline]
    pub const fn to_bits(self) -> u32 {
        self.0
    }

    #[inline]
    pub(crate) fn from_header(bits: u32) -> Self {
        Self(bits)
    }
}

/// The fixed part of an entry in the shape table. It is followed by:
///
/// 1. Cohen's display: the IDs of the shape's ancestors, root first, and then its own ID.
/// 2. `extra_map_count` more words that continue `reference_map`.
#[repr(C)]
pub(crate) struct Shape {
    /// The size of a struct, or of an array's header.
    pub(super) base_bytes: u32,
    /// The size of an array's element, or 0 for a struct.
    pub element_bytes: u32,
    /// One bit for each of the object's first 64 words, set if the word holds a reference.
    pub(super) reference_map: u64,
    /// The number of further reference maps, for a struct that has references beyond its first 64 words.
    pub(super) extra_map_count: u16,
    pub is_reference_array: bool,
    /// Whether the runtime no longer uses the shape, and it will be freed after the current marking unless
    /// the marker finds an object of this shape. Relaxed: pauses order the accesses.
    pub(super) is_unload_candidate: AtomicBool,
    /// The runtime's ID for the shape's type.
    pub tag: u32,
    /// The number of ancestors.
    pub depth: u32,
}

impl Shape {
    /// Returns the aligned size of the object with `header`.
    #[inline(always)]
    pub fn get_object_bytes(&self, header: ObjectHeader) -> usize {
        let unaligned_bytes =
            self.base_bytes as usize + header.get_array_length() * self.element_bytes as usize;
        (unaligned_bytes + OBJECT_ALIGNMENT - 1) & !(OBJECT_ALIGNMENT - 1)
    }

    /// Records that the marker has found an object of this shape.
    #[inline(always)]
    pub fn mark_in_use(&self) {
        if self.is_unload_candidate.load(Relaxed) {
            self.is_unload_candidate.store(false, Relaxed);
        }
    }

    /// Returns the size of the shape's table entry, including its display and its extra maps.
    pub(super) fn get_table_entry_bytes(&self) -> usize {
        size_of::<Self>() + self.get_display_bytes() + usize::from(self.extra_map_count) * size_of::<u64>()
    }

    #[inline]
    pub(super) fn get_display_bytes(&self) -> usize {
        let display_length = MIN_DISPLAY_LENGTH.max(self.depth as usize + 1);
        (display_length * size_of::<u32>()).next_multiple_of(align_of::<Self>())
    }

    #[inline]
    fn get_extra_maps(&self) -> &[u64] {
        let address = std::ptr::from_ref(self) as usize + size_of::<Self>() + self.get_display_bytes();
        // SAFETY: a shape is only ever borrowed from the table, where `ShapeTable::write_entry` wrote its
        // extra maps at this address.
        unsafe { std::slice::from_raw_parts(address as *const u64, self.extra_map_count.into()) }
    }

    /// Visits the reference slots of `object` that lie in `range`. `header` is passed separately because a
    /// forwarding address may have replaced the object's own.
    #[inline(always)]
    pub fn for_each_slot_in_range<S: ObjectScanner>(
        &self,
        object: Object,
        header: ObjectHeader,
        range: &AddressRange,
        mut visit: impl FnMut(FieldSlot),
    ) {
        if S::SCANS_EVERY_WORD || self.is_reference_array {
            let start = range.start.max(object.0 + HEADER_BYTES);
            let end = range.end.min(object.0 + self.get_object_bytes(header));
            for slot in FieldSlot::iter_range(start..end) {
                visit(slot);
            }
        } else {
            for slot in self.iter_struct_slots(object) {
                if is_in_range(range, slot.0) {
                    visit(slot);
                }
            }
        }
    }

    /// Whether the word at byte `offset` of an object is a reference slot.
    #[inline(always)]
    pub fn is_reference_slot<S: ObjectScanner>(&self, offset: usize) -> bool {
        if S::SCANS_EVERY_WORD || self.is_reference_array {
            return offset >= HEADER_BYTES;
        }
        let (map_index, bit_index) = locate_reference_bit(offset);
        if map_index == 0 {
            self.reference_map >> bit_index & 1 == 1
        } else {
            self.get_extra_maps().get(map_index - 1).is_some_and(|map| map >> bit_index & 1 == 1)
        }
    }

    /// Visits every reference slot of `object`.
    #[inline(always)]
    pub fn for_each_slot<S: ObjectScanner>(
        &self,
        object: Object,
        header: ObjectHeader,
        mut visit: impl FnMut(FieldSlot),
    ) {
        if S::SCANS_EVERY_WORD || self.is_reference_array {
            let end = object.0 + self.get_object_bytes(header);
            for slot in FieldSlot::iter_range(object.0 + HEADER_BYTES..end) {
                visit(slot);
            }
        } else {
            for slot in self.iter_struct_slots(object) {
                visit(slot);
            }
        }
    }

    /// Iterates over the slots that the reference maps list, in address order.
    #[inline(always)]
    fn iter_struct_slots(&self, object: Object) -> impl Iterator<Item = FieldSlot> {
        let mut remaining_bits = self.reference_map;
        // The address that bit 0 of the current map stands for.
        let mut map_base = object.0;
        let mut next_extra_map_index = 0;
        std::iter::from_fn(
            #[inline(always)]
            move || {
                while remaining_bits == 0 {
                    if next_extra_map_index == self.extra_map_count {
                        return None;
                    }
                    remaining_bits = self.get_extra_maps()[next_extra_map_index as usize];
                    map_base += WORDS_PER_MAP * REFERENCE_BYTES;
                    next_extra_map_index += 1;
                }
                let slot = FieldSlot(map_base + remaining_bits.trailing_zeros() as usize * REFERENCE_BYTES);
                remaining_bits &= remaining_bits - 1;
                Some(slot)
            },
        )
    }
}

impl ShapeTable {
    /// Returns the addresses that `object` occupies.
    #[inline(always)]
    pub fn get_object_range(&self, object: Object) -> AddressRange {
        let header = object.load_header();
        let size_bytes = self.get(header.get_shape_id()).get_object_bytes(header);
        object.0..object.0 + size_bytes
    }

    /// Returns the value that the runtime has given to the shape of `object`.
    #[inline]
    pub fn get_tag(&self, object: Object) -> u32 {
        self.get(object.load_header().get_shape_id()).tag
    }

    pub fn is_reference_array(&self, object: Object) -> bool {
        self.get(object.load_header().get_shape_id()).is_reference_array
    }

    /// Iterates over the contiguous objects that fill `range`, each with its addresses.
    #[inline]
    pub fn iter_objects(&self, mut range: AddressRange) -> impl Iterator<Item = (Object, AddressRange)> {
        std::iter::from_fn(move || {
            if range.is_empty() {
                return None;
            }
            let object = Object(range.start);
            let object_range = self.get_object_range(object);
            range.start = object_range.end;
            Some((object, object_range))
        })
    }

    /// Visits the exact reference slots of `object`.
    #[inline(always)]
    pub fn for_each_slot(&self, object: Object, visit: impl FnMut(FieldSlot)) {
        let header = object.load_header();
        self.get(header.get_shape_id()).for_each_slot::<ExactScanner>(object, header, visit);
    }
}

/// Covers `range` with one filler, unless `range` is empty.
pub(crate) fn write_filler_object(range: AddressRange) {
    if !range.is_empty() {
        let length = (range.len() - HEADER_BYTES) / OBJECT_ALIGNMENT;
        debug_assert!(u32::try_from(length).is_ok(), "{range:x?} is too long for a filler");
        Object(range.start).store_header(ObjectHeader::new(ShapeId::FILLER, length as u32));
    }
}
