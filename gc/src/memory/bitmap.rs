//! A side table with one bit for each *granule*: each heap address at which an object could begin.
//!
//! Granules are 8 bytes apart, so one 64-bit word of a bitmap covers one card. All accesses are relaxed: a
//! bit publishes no other memory, and pauses order the phases that use it.

use super::x64::load_union;
use super::{
    AddressRange, BLOCK_BYTES, CARD_BYTES, HUGE_PAGE_BYTES, OBJECT_ALIGNMENT, Reservation,
    ReservationPurpose, WORD_BYTES, is_range_aligned, prefetch,
};
use std::hint::select_unpredictable;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const BITS_PER_WORD: usize = u64::BITS as usize;

pub(crate) struct HeapBitmap {
    table: Reservation,
    heap_base: usize,
}

/// Returns the position of the bit for `address` within its bitmap word.
#[inline(always)]
fn get_bit_index(address: usize) -> usize {
    address / OBJECT_ALIGNMENT % BITS_PER_WORD
}

/// Returns the mask of the bit for `address`.
#[inline(always)]
pub(crate) fn get_bit_mask(address: usize) -> u64 {
    1 << get_bit_index(address)
}

/// Returns the mask of the bit for `address` and all higher bits of its word.
#[inline(always)]
fn get_mask_from(address: usize) -> u64 {
    u64::MAX << get_bit_index(address)
}

/// Returns the mask of the bit for `address` and all lower bits of its word.
#[inline(always)]
fn get_mask_through(address: usize) -> u64 {
    u64::MAX >> (BITS_PER_WORD - 1 - get_bit_index(address))
}

/// Iterates over the indices of the set bits, lowest first.
#[inline(always)]
pub(crate) fn iter_set_bits(mut bits: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit_index = (bits != 0).then(|| bits.trailing_zeros());
        bits &= bits.wrapping_sub(1);
        bit_index
    })
}

/// Returns the mask of the bits of `range` in the word for the card at `card_start`, which it must overlap.
#[inline(always)]
pub(crate) fn get_word_mask(card_start: usize, range: &AddressRange) -> u64 {
    get_mask_from(range.start.max(card_start))
        & get_mask_through(range.end.min(card_start + CARD_BYTES) - OBJECT_ALIGNMENT)
}

/// Iterates over the start of each card that overlaps the non-empty `range`, with its [`get_word_mask`].
#[inline(always)]
pub(crate) fn iter_word_masks(range: &AddressRange) -> impl Iterator<Item = (usize, u64)> {
    let card_starts = (range.start & !(CARD_BYTES - 1)..range.end).step_by(CARD_BYTES);
    card_starts.map(|card_start| (card_start, get_word_mask(card_start, range)))
}

impl HeapBitmap {
    /// Reserves a bitmap for `heap_range`, with all bits clear.
    pub fn new(heap_range: &AddressRange) -> io::Result<Self> {
        debug_assert!(heap_range.start.is_multiple_of(CARD_BYTES));
        // The extra word lets `heap_range.end` be looked up.
        let word_count = heap_range.len() / CARD_BYTES + 1;
        let table = Reservation::new_readable(word_count * WORD_BYTES, ReservationPurpose::HEAP)?;
        Ok(Self { table, heap_base: heap_range.start })
    }

    #[inline(always)]
    fn get_word_index(&self, address: usize) -> usize {
        (address - self.heap_base) / CARD_BYTES
    }

    #[inline(always)]
    fn get_atomic_word(&self, address: usize) -> &AtomicU64 {
        &self.table.as_atomic_words()[self.get_word_index(address)]
    }

    /// Returns the heap address that a bit stands for.
    #[inline(always)]
    fn get_heap_address(&self, word_index: usize, bit_index: u32) -> usize {
        self.heap_base + word_index * CARD_BYTES + bit_index as usize * OBJECT_ALIGNMENT
    }

    /// Returns the address of the bitmap's first word.
    pub fn get_table_address(&self) -> usize {
        self.table.get_address_range().start
    }

    /// Returns the addresses of the bitmap words that cover `range`, including the word for `range.end`.
    fn get_table_range(&self, range: &AddressRange) -> AddressRange {
        let start = self.get_table_address() + self.get_word_index(range.start) * WORD_BYTES;
        let end = self.get_table_address() + (self.get_word_index(range.end) + 1) * WORD_BYTES;
        start..end
    }

    /// Makes the bits of `range` writable.
    pub fn commit_range(&self, range: &AddressRange) -> io::Result<()> {
        let required = self.get_table_range(range);
        let reserved = self.table.get_address_range();
        // A huge page cannot be partly committed.
        let start = (required.start & !(HUGE_PAGE_BYTES - 1)).max(reserved.start);
        let end = required.end.next_multiple_of(HUGE_PAGE_BYTES).min(reserved.end);
        self.table.commit_range(start..end)
    }

    pub fn prefer_huge_pages(&self, range: &AddressRange) {
        self.table.prefer_huge_pages(self.get_table_range(range));
    }

    pub fn prefault_range(&self, range: &AddressRange) {
        self.table.prefault_range(self.get_table_range(range));
    }

    #[inline(always)]
    pub fn prefetch_word(&self, address: usize) {
        prefetch(self.get_atomic_word(address).as_ptr() as usize);
    }

    /// Returns the 64 bits of the card that contains `address`.
    #[inline(always)]
    pub fn load_word(&self, address: usize) -> u64 {
        self.get_atomic_word(address).load(Relaxed)
    }

    /// Replaces the 64 bits of the card that contains `address`.
    pub fn store_word(&self, address: usize, bits: u64) {
        self.get_atomic_word(address).store(bits, Relaxed);
    }

    #[inline(always)]
    pub fn is_set(&self, address: usize) -> bool {
        self.load_word(address) >> get_bit_index(address) & 1 == 1
    }

    /// Calls `update_edge` for the first and the last word of `range`, with the mask of the range's bits in
    /// that word, and stores `interior_bits` in the words between them. Words are written in ascending order.
    #[inline(always)]
    fn update_range(
        &self,
        range: &AddressRange,
        interior_bits: u64,
        mut update_edge: impl FnMut(&AtomicU64, u64),
    ) {
        if range.is_empty() {
            return;
        }
        debug_assert!(is_range_aligned(range, OBJECT_ALIGNMENT), "{range:x?} is misaligned");
        let last_address = range.end - OBJECT_ALIGNMENT;
        let first_index = self.get_word_index(range.start);
        let last_index = self.get_word_index(last_address);
        let words = self.table.as_atomic_words();
        if first_index == last_index {
            update_edge(&words[first_index], get_mask_from(range.start) & get_mask_through(last_address));
            return;
        }
        update_edge(&words[first_index], get_mask_from(range.start));
        for word in &words[first_index + 1..last_index] {
            word.store(interior_bits, Relaxed);
        }
        update_edge(&words[last_index], get_mask_through(last_address));
    }

    /// Sets the bits of `range`. No other thread may write the bitmap concurrently.
    #[inline(always)]
    pub fn set_range_nonatomic(&self, range: &AddressRange) {
        self.update_range(range, u64::MAX, |word, mask| word.store(word.load(Relaxed) | mask, Relaxed));
    }

    /// Clears the bits of `range`. No other thread may write the bitmap concurrently.
    #[inline(always)]
    pub fn clear_range_nonatomic(&self, range: &AddressRange) {
        self.update_range(range, 0, |word, mask| word.store(word.load(Relaxed) & !mask, Relaxed));
    }

    /// Inverts the bits of `range`, which must all be equal. No other thread may write the bitmap
    /// concurrently.
    #[inline(always)]
    pub fn flip_range_nonatomic(&self, range: &AddressRange) {
        let interior_bits = if self.is_set(range.start) { 0 } else { u64::MAX };
        self.update_range(range, interior_bits, |word, mask| word.store(word.load(Relaxed) ^ mask, Relaxed));
    }

    /// Atomically sets the bits of `range`. Returns whether this thread was the one to set the first of them.
    #[inline(always)]
    pub fn set_range(&self, range: &AddressRange) -> bool {
        let mut was_first_word_clear = None;
        self.update_range(range, u64::MAX, |word, mask| {
            let previous_bits = word.fetch_or(mask, Relaxed);
            was_first_word_clear.get_or_insert(previous_bits & mask == 0);
        });
        was_first_word_clear == Some(true)
    }

    /// Atomically sets the bits of `range` that are clear in `other`.
    pub fn set_range_except(&self, range: &AddressRange, other: &Self) {
        for (card_start, mask) in iter_word_masks(range) {
            self.set_bits_in_word(card_start, mask & !other.load_word(card_start));
        }
    }

    /// Atomically sets `bits` in the word for the card that contains `address`. Writes nothing if all are set.
    #[inline]
    pub fn set_bits_in_word(&self, address: usize, bits: u64) {
        if bits & !self.load_word(address) != 0 {
            self.get_atomic_word(address).fetch_or(bits, Relaxed);
        }
    }

    /// Clears the bits of `range`. Other threads may concurrently write the bits outside it.
    #[inline]
    pub fn clear_range(&self, range: &AddressRange) {
        self.update_range(range, 0, |word, mask| {
            if word.load(Relaxed) & mask != 0 {
                word.fetch_and(!mask, Relaxed);
            }
        });
    }

    /// Returns the first address in `range` whose bit equals `value`, or `range.end` if there is none.
    #[inline]
    pub fn find_next_bit(&self, range: AddressRange, value: bool) -> usize {
        if range.is_empty() {
            return range.end;
        }
        // XOR with this word sets exactly the bits that equal `value`.
        let mismatch_word = if value { 0 } else { u64::MAX };
        let mut word_index = self.get_word_index(range.start);
        let mut matching_bits = (self.load_word(range.start) ^ mismatch_word) & get_mask_from(range.start);
        if matching_bits == 0 {
            let last_index = self.get_word_index(range.end - OBJECT_ALIGNMENT);
            let later_words = &self.table.as_atomic_words()[word_index + 1..=last_index];
            let Some(skipped_count) = later_words.iter().position(|word| word.load(Relaxed) != mismatch_word)
            else {
                return range.end;
            };
            word_index += 1 + skipped_count;
            matching_bits = later_words[skipped_count].load(Relaxed) ^ mismatch_word;
        }
        range.end.min(self.get_heap_address(word_index, matching_bits.trailing_zeros()))
    }

    /// Atomically sets the bit of `address`.
    #[inline]
    pub fn set_bit(&self, address: usize) {
        debug_assert!(address.is_multiple_of(OBJECT_ALIGNMENT));
        self.set_bits_in_word(address, get_bit_mask(address));
    }

    /// Searches backward from `address` through the range of equal bits that contains it.
    /// Returns the first address found whose bit is set in `boundaries`, or else the start of that range. If
    /// `self` is the live bitmap, and `boundaries` is the bitmap that records the starts of some objects,
    /// that is the nearest known object start.
    #[inline]
    pub fn find_previous_boundary(&self, boundaries: &Self, address: usize) -> usize {
        debug_assert_eq!(self.heap_base, boundaries.heap_base);
        let mut word_index = self.get_word_index(address);
        let mut mask = get_mask_through(address);
        let range_word = if self.is_set(address) { u64::MAX } else { 0 };
        loop {
            let different_bits = self.table.as_atomic_words()[word_index].load(Relaxed) ^ range_word;
            let boundary_bits = boundaries.table.as_atomic_words()[word_index].load(Relaxed);
            let stop_bits = (different_bits | boundary_bits) & mask;
            if stop_bits != 0 {
                let bit_index = stop_bits.ilog2();
                // If the search stopped at a different bit, the range starts at the next one.
                let adjustment = (different_bits >> bit_index & 1) as u32;
                return self.get_heap_address(word_index, bit_index + adjustment);
            }
            if word_index == 0 {
                return self.heap_base;
            }
            word_index -= 1;
            mask = u64::MAX;
        }
    }

    /// Iterates over the maximal subranges of `range` whose bits all equal `value`.
    pub fn iter_ranges(&self, mut range: AddressRange, value: bool) -> impl Iterator<Item = AddressRange> {
        std::iter::from_fn(move || {
            let start = self.find_next_bit(range.clone(), value);
            let end = self.find_next_bit(start..range.end, !value);
            range.start = end;
            (start < range.end).then_some(start..end)
        })
    }

    /// Iterates over the holes (maximal ranges of clear bits) of `block` that are at least half a card, or 32
    /// bits, long.
    ///
    /// No such hole fits between two set bits of a 32-bit half word. So only the lowest and the highest set
    /// bit of each half word matter, and no branch depends on the bits.
    pub fn iter_long_holes(&self, block: &AddressRange) -> impl Iterator<Item = AddressRange> + use<> {
        const HALF_WORDS_PER_BLOCK: usize = 2 * BLOCK_BYTES / CARD_BYTES;
        debug_assert_eq!(block.len(), BLOCK_BYTES);
        // The bounds of holes are bit offsets from the start of the block.
        let mut holes = [(0, 0); HALF_WORDS_PER_BLOCK + 1];
        let mut hole_count = 0;
        let mut hole_start = 0;
        let mut scan_half_word = |bit_offset: u32, half_word: u32| {
            let ends_hole = half_word != 0;
            let hole_end = bit_offset + half_word.trailing_zeros();
            // The entry is always written, but counted only if it is a complete hole that is long enough.
            holes[hole_count] = (hole_start as u16, hole_end as u16);
            hole_count += usize::from(ends_hole & (hole_end - hole_start >= u32::BITS));
            let next_hole_start = bit_offset + u32::BITS - half_word.leading_zeros();
            hole_start = select_unpredictable(ends_hole, next_hole_start, hole_start);
        };
        for (word_index, word) in (0..).zip(self.get_words(block)) {
            let bits = word.load(Relaxed);
            scan_half_word(word_index * u64::BITS, bits as u32);
            scan_half_word(word_index * u64::BITS + u32::BITS, (bits >> u32::BITS) as u32);
        }
        // A sentinel bit just past the block ends the last hole.
        scan_half_word(HALF_WORDS_PER_BLOCK as u32 * u32::BITS, 1);
        let block_start = block.start;
        let to_address = move |bit_offset: u16| block_start + usize::from(bit_offset) * OBJECT_ALIGNMENT;
        holes.into_iter().take(hole_count).map(move |(start, end)| to_address(start)..to_address(end))
    }

    /// Returns the words for `cards`, which is a range of whole cards.
    #[inline]
    pub fn get_words(&self, cards: &AddressRange) -> &[AtomicU64] {
        debug_assert!(is_range_aligned(cards, CARD_BYTES), "{cards:x?} is not a range of whole cards");
        &self.table.as_atomic_words()[self.get_word_index(cards.start)..self.get_word_index(cards.end)]
    }

    /// Returns the number of heap bytes in `block` whose bits are set, and the number of holes (maximal ranges of clear bits).
    pub fn count_set_bytes_and_holes(&self, block: &AddressRange) -> (usize, usize) {
        // Each hole but one at the start of the block follows a set bit.
        let words = self.get_words(block);
        let mut set_count = 0;
        let mut hole_count = usize::from(!self.is_set(block.start));
        for (index, word) in words.iter().enumerate() {
            let bits = word.load(Relaxed);
            if bits != 0 {
                let next_bit = words.get(index + 1).map_or(1, |next_word| next_word.load(Relaxed));
                set_count += bits.count_ones() as usize;
                hole_count += (bits & !(bits >> 1 | next_bit << (u64::BITS - 1))).count_ones() as usize;
            }
        }
        (set_count * OBJECT_ALIGNMENT, hole_count)
    }

    /// Whether every bit of `cards` is clear.
    #[inline]
    pub fn is_clear(&self, cards: &AddressRange) -> bool {
        let (blocks, other_words) = self.get_words(cards).as_chunks();
        blocks.iter().all(|words| load_union(words) == 0)
            && other_words.iter().all(|word| word.load(Relaxed) == 0)
    }

    /// ANDs each word of `cards` with `get_mask(index)`, where `index` counts from the first word. Returns
    /// whether any bit is still set. No other thread may write those words concurrently.
    ///
    /// A range that is already clear is not written, so its pages stay untouched.
    #[inline]
    fn retain_bits(&self, cards: &AddressRange, get_mask: impl Fn(usize) -> u64) -> bool {
        if self.is_clear(cards) {
            return false;
        }
        let mut remaining_bits = 0;
        for (index, word) in self.get_words(cards).iter().enumerate() {
            let bits = word.load(Relaxed) & get_mask(index);
            word.store(bits, Relaxed);
            remaining_bits |= bits;
        }
        remaining_bits != 0
    }

    /// Clears the bits of `cards` that are clear in `other`. Returns whether any bit is still set.
    pub fn intersect_with(&self, other: &Self, cards: &AddressRange) -> bool {
        let other_words = other.get_words(cards);
        self.retain_bits(cards, |index| other_words[index].load(Relaxed))
    }

    /// Clears the bits of `cards` that are set in `other`.
    pub fn subtract_bitmap(&self, other: &Self, cards: &AddressRange) {
        let other_words = other.get_words(cards);
        self.retain_bits(cards, |index| !other_words[index].load(Relaxed));
    }

    /// Clears every bit of `cards`.
    pub fn clear_card_range(&self, cards: &AddressRange) {
        self.retain_bits(cards, |_| 0);
    }
}

/// Sets short ranges of bits that other threads may also be setting.
///
/// An atomic update costs more than all the rest of marking an object, and adjacent objects are usually
/// marked together. So the writer accumulates the bits of one word, and writes them with a single update.
pub(crate) struct BitmapBatchWriter<'a> {
    bitmap: &'a HeapBitmap,
    /// Identifies the current word: a heap address divided by [`CARD_BYTES`].
    card_index: usize,
    /// The bits of the current word that are known to be set, including `pending_bits`.
    known_bits: u64,
    /// The bits that have yet to be written to the current word.
    pending_bits: u64,
    /// The number of heap bytes whose bits this writer has changed from clear to set.
    newly_set_bytes: usize,
}

impl<'a> BitmapBatchWriter<'a> {
    pub fn new(bitmap: &'a HeapBitmap) -> Self {
        Self { bitmap, card_index: 0, known_bits: 0, pending_bits: 0, newly_set_bytes: 0 }
    }

    /// Sets the bits of `range`, which is no longer than a card, unless its first bit is known to be set.
    /// Returns whether it set them. Two threads may both return `true` for the same range.
    #[inline(always)]
    pub fn set_range(&mut self, range: &AddressRange) -> bool {
        debug_assert!(!range.is_empty() && range.len() <= CARD_BYTES);
        debug_assert!(is_range_aligned(range, OBJECT_ALIGNMENT));
        if range.start / CARD_BYTES != self.card_index {
            self.seek_to_word(range.start);
        }
        if self.known_bits >> get_bit_index(range.start) & 1 == 1 {
            return false;
        }
        let last_address = range.end - OBJECT_ALIGNMENT;
        let mut bits = get_mask_from(range.start);
        if last_address / CARD_BYTES != self.card_index {
            // The range continues in the next word.
            self.pending_bits |= bits;
            self.seek_to_word(last_address);
            bits = u64::MAX;
        }
        bits &= get_mask_through(last_address);
        self.known_bits |= bits;
        self.pending_bits |= bits;
        true
    }

    #[inline(always)]
    fn seek_to_word(&mut self, address: usize) {
        self.flush_pending_bits();
        self.card_index = address / CARD_BYTES;
        self.known_bits = self.bitmap.load_word(address);
    }

    #[inline(always)]
    fn flush_pending_bits(&mut self) {
        if self.pending_bits != 0 {
            let word = self.bitmap.get_atomic_word(self.card_index * CARD_BYTES);
            let previous_bits = word.fetch_or(self.pending_bits, Relaxed);
            let newly_set_bits = self.pending_bits & !previous_bits;
            self.newly_set_bytes += newly_set_bits.count_ones() as usize * OBJECT_ALIGNMENT;
            self.pending_bits = 0;
        }
    }

    /// Writes the pending bits. Returns the number of heap bytes whose bits no other thread had set first.
    #[inline]
    pub fn finish(mut self) -> usize {
        self.flush_pending_bits();
        self.newly_set_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::coalesce_ranges;

    /// The bitmaps never access the heap itself, so no memory is mapped here.
    const HEAP_BASE: usize = 1 << 30;

    fn create_committed_bitmap(heap_range: &AddressRange) -> HeapBitmap {
        let bitmap = HeapBitmap::new(heap_range).unwrap();
        bitmap.commit_range(heap_range).unwrap();
        bitmap
    }

    fn to_address(granule: usize) -> usize {
        HEAP_BASE + granule * OBJECT_ALIGNMENT
    }

    #[test]
    fn random_operations_match_a_boolean_vector_model() {
        const GRANULE_COUNT: usize = 700;
        const BOUNDARY_INTERVAL: usize = 150;
        // `model` has one boolean for each granule. Each iteration compares the searches with the model, and
        // then sets or clears a random short or long range in both.
        let mut random = fastrand::Rng::with_seed(1);
        let heap_range = HEAP_BASE..to_address(GRANULE_COUNT);
        let bitmap = create_committed_bitmap(&heap_range);
        let mut model = [false; GRANULE_COUNT];
        let boundaries = create_committed_bitmap(&heap_range);
        for granule in (BOUNDARY_INTERVAL..GRANULE_COUNT).step_by(BOUNDARY_INTERVAL) {
            boundaries.set_bit(to_address(granule));
        }
        for _ in 0..2000 {
            let start = random.usize(..GRANULE_COUNT);
            let max_length = if start.is_multiple_of(2) { 20 } else { 200 };
            let end = GRANULE_COUNT.min(start + random.usize(..max_length));
            let range = to_address(start)..to_address(end);
            let value = random.bool();

            let expected = (start..end).find(|&granule| model[granule] == value).unwrap_or(end);
            assert_eq!(bitmap.find_next_bit(range.clone(), value), to_address(expected));
            let is_boundary = |&granule: &usize| {
                granule.is_multiple_of(BOUNDARY_INTERVAL) || model[granule - 1] != model[start]
            };
            let expected = (0..=start).rfind(is_boundary).unwrap();
            assert_eq!(bitmap.find_previous_boundary(&boundaries, range.start), to_address(expected));

            if value {
                bitmap.set_range_nonatomic(&range);
            } else {
                bitmap.clear_range(&range);
            }
            model[start..end].fill(value);
            assert!((0..GRANULE_COUNT).all(|granule| bitmap.is_set(to_address(granule)) == model[granule]));
        }
    }

    #[test]
    fn long_holes_are_the_clear_ranges_of_at_least_half_a_card() {
        let mut random = fastrand::Rng::with_seed(1);
        let block = HEAP_BASE..HEAP_BASE + BLOCK_BYTES;
        let bitmap = create_committed_bitmap(&block);
        for object_count in 0..400 {
            let holes = Vec::from_iter(bitmap.iter_ranges(block.clone(), false));
            let set_bytes = BLOCK_BYTES - holes.iter().map(AddressRange::len).sum::<usize>();
            assert_eq!(bitmap.count_set_bytes_and_holes(&block), (set_bytes, holes.len()));
            let expected =
                bitmap.iter_ranges(block.clone(), false).filter(|hole| hole.len() >= CARD_BYTES / 2);
            assert!(bitmap.iter_long_holes(&block).eq(expected));
            bitmap.clear_range(&block);
            for _ in 0..object_count {
                let start = to_address(random.usize(..BLOCK_BYTES / OBJECT_ALIGNMENT));
                let end = block.end.min(start + random.usize(1..10) * OBJECT_ALIGNMENT);
                bitmap.set_range_nonatomic(&(start..end));
            }
        }
    }

    #[test]
    fn two_batch_writers_that_set_the_same_ranges_count_each_byte_once() {
        let heap_range = HEAP_BASE..HEAP_BASE + 4 * CARD_BYTES;
        let bitmap = create_committed_bitmap(&heap_range);
        // The second and third ranges cross a word boundary, and the last returns to the first word.
        let ranges = [16..40, 496..520, 1000..1512, 48..56]
            .map(|offsets| HEAP_BASE + offsets.start..HEAP_BASE + offsets.end);
        let mut first_writer = BitmapBatchWriter::new(&bitmap);
        let mut second_writer = BitmapBatchWriter::new(&bitmap);
        for range in &ranges {
            assert!(first_writer.set_range(range));
            assert!(!first_writer.set_range(range));
            second_writer.set_range(range);
        }
        assert_eq!(first_writer.finish() + second_writer.finish(), 24 + 24 + 512 + 8);
        let set_ranges: Vec<_> = bitmap.iter_ranges(heap_range, true).collect();
        assert_eq!(set_ranges, coalesce_ranges(ranges.to_vec()));
    }
}
