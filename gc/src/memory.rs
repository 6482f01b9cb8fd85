//! Address space, side tables and x86-64 primitives. This layer is independent of the object model.

mod bitmap;
pub(crate) mod card;
mod card_table;
pub mod limits;
mod range_set;
mod reservation;
mod segmented_stack;
mod word_vectors;
mod x64;

pub(crate) use bitmap::{
    BitmapBatchWriter, HeapBitmap, get_bit_mask, get_word_mask, iter_set_bits, iter_word_masks,
};
pub(crate) use card_table::CardTable;
pub(crate) use range_set::AddressRangeSet;
pub use reservation::{Reservation, ReservationPurpose};
pub(crate) use segmented_stack::SegmentedStack;
pub(crate) use word_vectors::{fill_with_vectors, move_words};
pub(crate) use x64::{CACHE_LINE_BYTES, copy_words, fill_words, prefetch};
pub use x64::{HUGE_PAGE_BYTES, PAGE_BYTES, copy_bytes_relaxed, fill_bytes_relaxed, is_under_valgrind};

use std::ops::Range;
use std::sync::atomic;

/// The size of an address, and of a stack slot.
pub const WORD_BYTES: usize = size_of::<usize>();
/// Every object's address and size is a multiple of this. A bitmap has one bit for each such *granule*.
pub const OBJECT_ALIGNMENT: usize = 8;
/// The bytes that a card covers, which is also what one 64-bit word of a bitmap covers.
pub(crate) const CARD_BYTES: usize = 64 * OBJECT_ALIGNMENT;
/// The unit of allocation and sweeping in the mature space. In the card table, one *summary* byte for each
/// block tells whether any of its cards is dirty.
pub(crate) const BLOCK_BYTES: usize = 64 * CARD_BYTES;

/// An aligned range of heap addresses.
pub(crate) type AddressRange = Range<usize>;

/// Whether `address` lies in `range`. Takes a single comparison.
#[inline(always)]
pub(crate) fn is_in_range(range: &AddressRange, address: usize) -> bool {
    address.wrapping_sub(range.start) < range.end - range.start
}

/// Whether both bounds of `range` are multiples of `alignment`.
#[inline(always)]
pub(crate) fn is_range_aligned(range: &AddressRange, alignment: usize) -> bool {
    range.start.is_multiple_of(alignment) && range.end.is_multiple_of(alignment)
}

/// Whether every address of `inner` lies in `outer`. This holds for any empty `inner`.
#[inline(always)]
pub(crate) fn is_subrange(outer: &AddressRange, inner: &AddressRange) -> bool {
    inner.is_empty() || (outer.start <= inner.start && inner.end <= outer.end)
}

/// Returns the range that contains `address`. `ranges` must be in address order and must not overlap.
#[inline]
pub(crate) fn find_containing_range(ranges: &[AddressRange], address: usize) -> Option<&AddressRange> {
    let index = ranges.partition_point(|range| range.end <= address);
    ranges.get(index).filter(|range| range.start <= address)
}

/// Sorts `ranges` by address, removes the empty ones, and merges those that are adjacent or overlap.
pub(crate) fn coalesce_ranges(mut ranges: Vec<AddressRange>) -> Vec<AddressRange> {
    ranges.retain(|range| !range.is_empty());
    // The input consists of long ascending sequences, which a stable sort only has to merge.
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, previous| {
        let should_merge = next.start <= previous.end;
        if should_merge {
            previous.end = previous.end.max(next.end);
        }
        should_merge
    });
    ranges
}

/// Returns the parts of `ranges` that lie in none of `excluded`. Each list must be in address order, without overlaps.
pub(crate) fn subtract_ranges(ranges: &[AddressRange], excluded: &[AddressRange]) -> Vec<AddressRange> {
    let mut parts = Vec::new();
    for range in ranges {
        let first_index = excluded.partition_point(|other| other.end <= range.start);
        let mut start = range.start;
        for other in excluded[first_index..].iter().take_while(|other| other.start < range.end) {
            parts.push(start..other.start);
            start = other.end;
        }
        parts.push(start..range.end);
    }
    parts.retain(|part| !part.is_empty());
    parts
}

/// Iterates over the blocks that overlap the non-empty `range`, each with its part of `range`.
#[inline]
pub(crate) fn iter_block_parts(range: &AddressRange) -> impl Iterator<Item = (AddressRange, AddressRange)> {
    (range.start & !(BLOCK_BYTES - 1)..range.end).step_by(BLOCK_BYTES).map(|block_start| {
        let block_end = block_start + BLOCK_BYTES;
        (block_start..block_end, range.start.max(block_start)..range.end.min(block_end))
    })
}
