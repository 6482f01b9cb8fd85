//! Memory for the data that compiled code addresses relative to the instruction pointer. It adjoins the code, so
//! a 32-bit displacement reaches it from any instruction.

use super::space::CodeSpace;
use std::io;
use std::ops::{Deref, Range};
use std::sync::Arc;
use stillpoint_gc::memory::{PAGE_BYTES, Reservation};

/// The size and the alignment of every allocation.
const CELL_BYTES: usize = 16;
/// The memory that is committed at a time.
const COMMIT_BYTES: usize = 16 * PAGE_BYTES;

/// Allocates cells from a range of a [`Reservation`].
pub(super) struct CellAllocator {
    /// The addresses that have never been allocated.
    unused_range: Range<usize>,
    committed_end: usize,
    free_cells: Vec<usize>,
}

impl CellAllocator {
    pub fn new(range: Range<usize>) -> Self {
        Self { committed_end: range.start, unused_range: range, free_cells: Vec::new() }
    }

    /// Returns the address of a cell. `reservation` must contain the allocator's range.
    pub fn allocate_cell(&mut self, reservation: &Reservation) -> io::Result<usize> {
        if let Some(address) = self.free_cells.pop() {
            return Ok(address);
        }
        let Range { start, end } = self.unused_range;
        if start == end {
            return Err(io::Error::other("the engine's space for globals and tables is full"));
        }
        if start == self.committed_end {
            let committed_end = end.min(start + COMMIT_BYTES);
            reservation.commit_range(start..committed_end)?;
            self.committed_end = committed_end;
        }
        self.unused_range.start += CELL_BYTES;
        Ok(start)
    }

    pub fn free_cell(&mut self, address: usize) {
        self.free_cells.push(address);
    }
}

/// Owns a small value that lies within 2 GiB of all the code in a [`CodeSpace`].
pub struct NearBox<T> {
    pointer: *mut T,
    space: Arc<CodeSpace>,
}

// SAFETY: the box owns its value, like a `Box`.
unsafe impl<T: Send> Send for NearBox<T> {}
// SAFETY: a shared box gives out only shared references to its value.
unsafe impl<T: Sync> Sync for NearBox<T> {}

impl<T> NearBox<T> {
    /// Moves `value` near the code of `space`.
    pub fn new(space: &Arc<CodeSpace>, value: T) -> io::Result<Self> {
        const { assert!(size_of::<T>() <= CELL_BYTES && align_of::<T>() <= CELL_BYTES) };
        let pointer = space.allocate_cell()? as *mut T;
        // SAFETY: the cell is committed, unused, and large and aligned enough for a `T`.
        unsafe { pointer.write(value) };
        Ok(Self { pointer, space: space.clone() })
    }
}

impl<T> Deref for NearBox<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `new` has initialized the cell, and `space` keeps it mapped.
        unsafe { &*self.pointer }
    }
}

impl<T> Drop for NearBox<T> {
    fn drop(&mut self) {
        // SAFETY: the box owns the value, which is not used again.
        unsafe { self.pointer.drop_in_place() };
        self.space.free_cell(self.pointer as usize);
    }
}
