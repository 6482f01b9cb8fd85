//! An object's address, and the operations that read, forward and copy the object.

use super::{HEADER_BYTES, ObjectHeader, forwarding};
use crate::memory::OBJECT_ALIGNMENT;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The size of a reference in an object.
pub const REFERENCE_BYTES: usize = 8;

/// The bit that is set in a reference that encodes an unboxed small integer.
const SMALL_INTEGER_TAG: usize = 1;

/// The address of an object. It is valid until the thread that holds it reaches its next safepoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Object(pub(crate) usize);

impl Object {
    /// Returns the object that `reference` points to, or `None` if it is null or a small integer.
    ///
    /// # Safety
    /// `reference` must be a valid reference, and the result must not be used past a safepoint.
    #[inline]
    pub unsafe fn from_reference(reference: usize) -> Option<Self> {
        (reference != 0 && reference & SMALL_INTEGER_TAG == 0).then_some(Self(reference))
    }

    /// Returns the reference to this object.
    #[inline]
    pub fn to_address(self) -> usize {
        self.0
    }

    #[inline(always)]
    fn get_atomic_header(&self) -> &AtomicU64 {
        debug_assert!(
            self.0 != 0 && self.0.is_multiple_of(OBJECT_ALIGNMENT),
            "{self:x?} is null or misaligned"
        );
        // SAFETY: an object is aligned, and begins with its header.
        unsafe { AtomicU64::from_ptr(self.0 as *mut u64) }
    }

    /// Reads the object's header.
    #[inline]
    pub fn load_header(self) -> ObjectHeader {
        ObjectHeader(self.get_atomic_header().load(Relaxed) as usize)
    }

    #[inline]
    pub(crate) fn store_header(self, header: ObjectHeader) {
        self.get_atomic_header().store(header.0 as u64, Relaxed);
    }

    /// Atomically replaces `header` with a forwarding address to `copy`. If another thread has forwarded the
    /// object first, returns that thread's copy as the error.
    #[inline(always)]
    pub(crate) fn try_forward_to(self, header: ObjectHeader, copy: Self) -> Result<(), Self> {
        debug_assert!(header.get_forwarded_object().is_none());
        let forwarding_header = ObjectHeader::from_forwarding_address(copy);
        forwarding::try_install_forwarding(
            self.get_atomic_header(),
            header.0 as u64,
            forwarding_header.0 as u64,
        )
        .map_err(|winning_header| ObjectHeader(winning_header as usize).decode_forwarding_address())
    }

    /// Restores the object's header from the copy that this thread has made, when a copying collection
    /// aborts.
    #[inline]
    pub(crate) fn undo_forwarding(self) {
        let copy = self.load_header().get_forwarded_object().expect("the object has been forwarded");
        forwarding::restore_header(self.get_atomic_header(), copy.load_header().0 as u64);
    }

    /// Copies the object's `size_bytes` to the free memory at `destination`, and returns the copy.
    #[inline(always)]
    pub(crate) fn copy_to(self, destination: usize, size_bytes: usize) -> Self {
        debug_assert!(size_bytes >= HEADER_BYTES && size_bytes.is_multiple_of(OBJECT_ALIGNMENT));
        debug_assert!(destination.is_multiple_of(OBJECT_ALIGNMENT));
        debug_assert!(destination.abs_diff(self.0) >= size_bytes, "the copy overlaps the object");
        // Copying the first and the last `chunk_bytes`, which may overlap, covers any size from `chunk_bytes`
        // to twice that, without a loop.
        let copy_both_ends = |chunk_bytes: usize| {
            for offset in [0, size_bytes - chunk_bytes] {
                let chunk_source = (self.0 + offset) as *const u8;
                let chunk_destination = (destination + offset) as *mut u8;
                // SAFETY: both chunks lie within `size_bytes` that no other thread writes while the world is
                // stopped, and free memory does not overlap an object.
                unsafe { chunk_destination.copy_from_nonoverlapping(chunk_source, chunk_bytes) }
            }
        };
        match size_bytes {
            ..16 => copy_both_ends(8),
            16..=32 => copy_both_ends(16),
            33..=64 => copy_both_ends(32),
            // SAFETY: no other thread writes either range while the world is stopped, and free memory does
            // not overlap an object.
            _ => unsafe { (destination as *mut u8).copy_from_nonoverlapping(self.0 as _, size_bytes) },
        }
        Self(destination)
    }
}
