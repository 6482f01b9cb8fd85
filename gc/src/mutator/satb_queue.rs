//! A thread-local queue of the references that the SATB barrier has shaded, as in G1.

use crate::object::{FieldSlot, Object};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The capacity of a queue. It is small because, if the marker has a backlog, a thread scans the objects in
/// its full queue itself, between two safepoint polls.
const MAX_ENTRY_COUNT: usize = 256;
/// One store can shade both the overwritten and the stored reference.
const MAX_ENTRIES_PER_STORE: usize = 2;
/// The bit that is set in the encoding of a [`SatbEntry::Field`]. Both kinds of address are aligned.
const FIELD_TAG: usize = 1;

/// An entry refers only to an old object or to a field of one. No old object moves until the queue is
/// flushed.
#[derive(Clone, Copy)]
pub(crate) enum SatbEntry {
    Object(Object),
    /// A field that receives a reference to an object that may be evacuated. The marker shades that object
    /// and records the field, so that the field can be updated.
    Field(FieldSlot),
}

impl SatbEntry {
    #[inline]
    fn to_bits(self) -> usize {
        let (address, tag) = match self {
            Self::Object(object) => (object.0, 0),
            Self::Field(field) => (field.0, FIELD_TAG),
        };
        address + tag
    }

    #[inline]
    fn from_bits(bits: usize) -> Self {
        if bits & FIELD_TAG == 0 {
            Self::Object(Object(bits))
        } else {
            Self::Field(FieldSlot(bits - FIELD_TAG))
        }
    }
}

pub(crate) struct SatbQueue {
    entry_count: AtomicUsize,
    /// The entries, encoded by `SatbEntry::to_bits`.
    entries: [AtomicUsize; MAX_ENTRY_COUNT],
}

impl Default for SatbQueue {
    fn default() -> Self {
        Self { entry_count: 0.into(), entries: std::array::from_fn(|_| 0.into()) }
    }
}

impl SatbQueue {
    /// Whether the entries of one more store might not fit.
    pub fn is_full(&self) -> bool {
        self.entry_count.load(Relaxed) + MAX_ENTRIES_PER_STORE > MAX_ENTRY_COUNT
    }

    pub fn push(&self, entry: SatbEntry) {
        let entry_count = self.entry_count.load(Relaxed);
        self.entries[entry_count].store(entry.to_bits(), Relaxed);
        self.entry_count.store(entry_count + 1, Relaxed);
    }

    pub fn iter_entries(&self) -> impl Iterator<Item = SatbEntry> {
        let entries = &self.entries[..self.entry_count.load(Relaxed)];
        entries.iter().map(|entry| SatbEntry::from_bits(entry.load(Relaxed)))
    }

    /// Empties the queue. The returned iterator must be consumed before the next [`Self::push`].
    pub fn take_entries(&self) -> impl Iterator<Item = SatbEntry> {
        let entries = self.iter_entries();
        self.entry_count.store(0, Relaxed);
        entries
    }
}
