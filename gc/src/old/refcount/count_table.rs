//! A side table with a four-bit reference count for each address at which an object can start. It takes 1/16
//! of the size of the memory that it covers.

use crate::memory::{
    AddressRange, CARD_BYTES, OBJECT_ALIGNMENT, Reservation, ReservationPurpose, WORD_BYTES, prefetch,
};
use crate::object::Object;
use std::io;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const BITS_PER_COUNT: usize = 4;
const COUNT_MASK: u8 = (1 << BITS_PER_COUNT) - 1;
const COUNTS_PER_BYTE: usize = u8::BITS as usize / BITS_PER_COUNT;
const HEAP_BYTES_PER_TABLE_BYTE: usize = COUNTS_PER_BYTE * OBJECT_ALIGNMENT;

/// A count of this value is never decremented, because it may have missed any number of increments.
pub(super) const STUCK_COUNT: u8 = COUNT_MASK;

/// Accesses are relaxed: only the thread that holds the lock of `RefCountProcessor::state` uses the table.
pub(super) struct RefCountTable {
    table: Reservation,
    /// The heap address that the table's first count covers.
    heap_base: usize,
}

impl RefCountTable {
    pub fn new(heap_range: &AddressRange) -> io::Result<Self> {
        let table_bytes = heap_range.len() / HEAP_BYTES_PER_TABLE_BYTE;
        let table = Reservation::new_readable(table_bytes, ReservationPurpose::HEAP)?;
        Ok(Self { table, heap_base: heap_range.start })
    }

    fn get_byte_offset(&self, address: usize) -> usize {
        debug_assert!(address >= self.heap_base);
        (address - self.heap_base) / HEAP_BYTES_PER_TABLE_BYTE
    }

    /// Makes the counts of the heap addresses in `range` writable.
    pub fn commit_range(&self, range: &AddressRange) -> io::Result<()> {
        let table_start = self.table.get_address_range().start;
        let start = table_start + self.get_byte_offset(range.start);
        let end = table_start + self.get_byte_offset(range.end);
        self.table.commit_range(start..end)
    }

    /// Returns the byte that holds the count of `object`, and the count's shift within that byte.
    #[inline(always)]
    fn locate_count(&self, object: Object) -> (&AtomicU8, usize) {
        debug_assert!(object.0.is_multiple_of(OBJECT_ALIGNMENT));
        let byte = &self.table.as_atomic_bytes()[self.get_byte_offset(object.0)];
        let shift = object.0 / OBJECT_ALIGNMENT % COUNTS_PER_BYTE * BITS_PER_COUNT;
        (byte, shift)
    }

    #[inline(always)]
    pub fn prefetch_count(&self, object: Object) {
        prefetch(self.table.get_address_range().start.wrapping_add(self.get_byte_offset(object.0)));
    }

    #[inline(always)]
    pub fn get(&self, object: Object) -> u8 {
        let (byte, shift) = self.locate_count(object);
        (byte.load(Relaxed) >> shift) & COUNT_MASK
    }

    /// Replaces the count of `object` with the result of `update`, unless that is `None`. Returns that
    /// result.
    #[inline(always)]
    pub fn update_count(&self, object: Object, update: impl FnOnce(u8) -> Option<u8>) -> Option<u8> {
        let (byte, shift) = self.locate_count(object);
        let packed_counts = byte.load(Relaxed);
        let old_count = (packed_counts >> shift) & COUNT_MASK;
        let new_count = update(old_count)?;
        debug_assert!(new_count <= STUCK_COUNT);
        byte.store(packed_counts ^ ((old_count ^ new_count) << shift), Relaxed);
        Some(new_count)
    }

    #[inline(always)]
    pub fn set(&self, object: Object, count: u8) {
        self.update_count(object, |_| Some(count));
    }

    /// Zeroes the counts in `cards`, which must be card-aligned. Writes nothing if all are zero already, so
    /// that an untouched page of the table stays non-resident.
    pub fn clear_card_range(&self, cards: &AddressRange) {
        debug_assert!(cards.start.is_multiple_of(CARD_BYTES) && cards.end.is_multiple_of(CARD_BYTES));
        let start_index = self.get_byte_offset(cards.start) / WORD_BYTES;
        let end_index = self.get_byte_offset(cards.end) / WORD_BYTES;
        let words = &self.table.as_atomic_words()[start_index..end_index];
        if words.iter().any(|word| word.load(Relaxed) != 0) {
            for word in words {
                word.store(0, Relaxed);
            }
        }
    }
}
