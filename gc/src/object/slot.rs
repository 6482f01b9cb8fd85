//! Slots: the locations that hold references. A field lies in the heap, on a card. A root lies outside the
//! heap.

use super::REFERENCE_BYTES;
use crate::memory::AddressRange;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The fill pattern for freed memory under `--verify`. It faults if used as a reference, and is not a valid
/// header.
pub(crate) const POISON_WORD: usize = 0xdead_dead_dead_dea8;

/// Overwrites the freed memory in `range`, so that a use after free is detected.
pub(crate) fn poison_range(range: &AddressRange) {
    for field in FieldSlot::iter_range(range.clone()) {
        field.store(POISON_WORD);
    }
}

/// The address of a reference in an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FieldSlot(pub usize);

impl FieldSlot {
    #[inline(always)]
    fn as_atomic(&self) -> &AtomicUsize {
        debug_assert!(self.0.is_multiple_of(REFERENCE_BYTES), "{self:x?} is misaligned");
        // SAFETY: a field slot is created only from an object's layout, or from an aligned range of the heap.
        unsafe { AtomicUsize::from_ptr(self.0 as *mut usize) }
    }

    #[inline(always)]
    pub fn load(self) -> usize {
        self.as_atomic().load(Relaxed)
    }

    #[inline(always)]
    pub fn store(self, reference: usize) {
        self.as_atomic().store(reference, Relaxed);
    }

    /// Iterates over the words of `range`.
    #[inline(always)]
    pub fn iter_range(range: AddressRange) -> impl DoubleEndedIterator<Item = Self> {
        (0..range.len() / REFERENCE_BYTES).map(move |index| Self(range.start + index * REFERENCE_BYTES))
    }
}

/// The address of a word outside the heap that holds a reference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RootSlot(pub(crate) usize);

impl RootSlot {
    /// Returns the root slot at `address`.
    ///
    /// # Safety
    /// The word must be aligned, hold a reference, and outlive every use of the result.
    #[inline]
    pub unsafe fn from_address(address: usize) -> Self {
        debug_assert!(address.is_multiple_of(REFERENCE_BYTES), "root slot {address:#x} is misaligned");
        Self(address)
    }

    #[inline(always)]
    fn as_atomic(&self) -> &AtomicUsize {
        // SAFETY: by the contract of `from_address`, the word is aligned and outlives this slot.
        unsafe { AtomicUsize::from_ptr(self.0 as *mut usize) }
    }

    /// Reads the reference in the slot.
    #[inline(always)]
    pub fn load(self) -> usize {
        self.as_atomic().load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn store(self, reference: usize) {
        self.as_atomic().store(reference, Relaxed);
    }
}

/// A word from a stack or a register, which may or may not point at or into an object.
#[derive(Clone, Copy, Debug)]
pub struct AmbiguousRoot {
    /// The value of the word.
    pub word: usize,
    /// The program counter of the frame that held the word, by which the retention audit reports its location.
    pub frame_pc: usize,
}
