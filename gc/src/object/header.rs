//! The object header: a shape ID and a length, or a forwarding address.

use super::{Object, ShapeId};
use crate::memory::OBJECT_ALIGNMENT;

/// The size of a header. An array's elements follow it.
pub const HEADER_BYTES: usize = size_of::<ObjectHeader>();

/// The bit that is set in a forwarding address. Shape IDs and object addresses are even.
const FORWARDING_TAG: usize = 1;
/// The position of an array's length in its header.
const LENGTH_SHIFT: u32 = u32::BITS;

/// An object's first word. The low half is the shape ID. The high half is an array's length, or four bytes
/// that a struct may use for its fields. During a copying collection, an odd header is a forwarding address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObjectHeader(pub(super) usize);

impl ObjectHeader {
    /// The byte offset of an array's 32-bit length.
    pub const LENGTH_OFFSET: usize = 4;
    /// The maximum length of an array. Compiled code relies on a length being non-negative as an `i32`.
    pub const MAX_LENGTH: u32 = i32::MAX as u32;

    /// Creates the header of an object of `shape`. `length` is 0 for a struct.
    #[inline]
    pub const fn new(shape: ShapeId, length: u32) -> Self {
        Self(shape.to_bits() as usize | (length as usize) << LENGTH_SHIFT)
    }

    /// Returns the word that is stored in the object.
    #[inline]
    pub const fn to_bits(self) -> usize {
        self.0
    }

    /// Returns the ID of the object's shape.
    #[inline]
    pub fn get_shape_id(self) -> ShapeId {
        ShapeId::from_header(self.0 as u32)
    }

    /// Returns the number of elements, if the object is an array.
    #[inline]
    pub fn get_array_length(self) -> usize {
        self.0 >> LENGTH_SHIFT
    }

    #[inline]
    pub(crate) fn from_forwarding_address(copy: Object) -> Self {
        debug_assert!(copy.0.is_multiple_of(OBJECT_ALIGNMENT));
        Self(copy.0 | FORWARDING_TAG)
    }

    /// Returns the object's copy, if this header is a forwarding address.
    #[inline]
    pub(crate) fn get_forwarded_object(self) -> Option<Object> {
        (self.0 & FORWARDING_TAG != 0).then(|| self.decode_forwarding_address())
    }

    /// Returns the object's copy. This header must be a forwarding address.
    #[inline(always)]
    pub(super) fn decode_forwarding_address(self) -> Object {
        debug_assert!(self.0 & FORWARDING_TAG != 0, "header {:#x} is not a forwarding address", self.0);
        Object(self.0 - FORWARDING_TAG)
    }
}
