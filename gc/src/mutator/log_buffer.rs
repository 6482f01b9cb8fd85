//! A fixed-size chunk of the field log. One thread appends to it while another may read it.

use crate::object::FieldSlot;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The capacity of a buffer. With its `Arc`'s counts it takes just under 8 KiB, so an allocator does not round it
/// up to the next size class. A thread takes the log's lock once for each buffer.
const MAX_ENTRY_COUNT: usize = 510;

pub(crate) struct LogBuffer {
    entry_count: AtomicUsize,
    /// Each entry is the address of a field, and the value that the field held when it was logged.
    entries: [[AtomicUsize; 2]; MAX_ENTRY_COUNT],
}

impl Default for LogBuffer {
    fn default() -> Self {
        Self { entry_count: 0.into(), entries: std::array::from_fn(|_| Default::default()) }
    }
}

impl LogBuffer {
    /// Appends an entry. Returns `false` if the buffer is full.
    #[inline]
    pub fn push(&self, field: FieldSlot, old_value: usize) -> bool {
        let entry_count = self.entry_count.load(Relaxed);
        let Some([address_cell, value_cell]) = self.entries.get(entry_count) else { return false };
        address_cell.store(field.0, Relaxed);
        value_cell.store(old_value, Relaxed);
        // Release: pairs with the load in `visit_entries_from`.
        self.entry_count.store(entry_count + 1, Release);
        true
    }

    pub fn is_full(&self) -> bool {
        self.entry_count.load(Relaxed) == MAX_ENTRY_COUNT
    }

    /// Visits the entries from `start_index` on. Returns the index at which to resume, or `None` if the
    /// buffer is full and so will get no more entries.
    #[inline]
    pub fn visit_entries_from(
        &self,
        start_index: usize,
        mut visit: impl FnMut(FieldSlot, usize),
    ) -> Option<usize> {
        // Acquire: pairs with the store in `push`.
        let entry_count = self.entry_count.load(Acquire);
        for [address_cell, value_cell] in &self.entries[start_index..entry_count] {
            visit(FieldSlot(address_cell.load(Relaxed)), value_cell.load(Relaxed));
        }
        (entry_count < MAX_ENTRY_COUNT).then_some(entry_count)
    }
}
