//! Filling and copying the elements of arrays that other threads may be accessing.
//!
//! A data race may tear a number, but never a reference: references are written a whole word at a time.

use crate::memory::{
    WORD_BYTES, copy_bytes_relaxed, copy_words, fill_bytes_relaxed, fill_with_vectors, fill_words,
    is_range_aligned, move_words,
};
use crate::object::FieldSlot;
use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

/// The bytes that a bulk operation (an array fill or copy) writes between two safepoint polls, which takes a
/// few microseconds.
pub const BULK_CHUNK_BYTES: usize = 32 << 10;

/// The size from which an x86 string instruction (`rep stosq`, `rep movsq`) is faster than a loop, despite
/// its startup cost.
const MIN_STRING_INSTRUCTION_BYTES: usize = 512;

/// The bits of an array element or of a reference, in the low bytes.
pub type ElementBits = u128;

/// Stores `value` in every element of `range`.
///
/// # Safety
/// `range` must consist of array elements of `element_bytes` each. The caller is responsible for the write
/// barrier.
#[inline]
pub unsafe fn fill_elements(range: Range<usize>, element_bytes: usize, value: ElementBits) {
    debug_assert!(matches!(element_bytes, 1 | 2 | 4 | 8 | 16));
    // SAFETY: the caller guarantees that `range` consists of writable elements. An element is aligned to its
    // size or to a word, whichever is smaller.
    unsafe {
        match element_bytes {
            1 => fill_bytes_relaxed(range.start as _, value as u8, range.len()),
            2 | 4 => fill_subword_elements(range, broadcast_element(element_bytes, value)),
            8 => fill_whole_words(range, value as usize),
            _ => {
                let halves = [value as usize, (value >> usize::BITS) as usize].into_iter().cycle();
                FieldSlot::iter_range(range).zip(halves).for_each(|(field, half)| field.store(half));
            }
        }
    }
}

/// Returns a word that is filled with copies of an element of 2 or 4 bytes.
#[inline(always)]
fn broadcast_element(element_bytes: usize, value: ElementBits) -> usize {
    if element_bytes == 2 {
        usize::from(value as u16) * 0x0001_0001_0001_0001
    } else {
        value as u32 as usize * 0x0000_0001_0000_0001
    }
}

/// Fills `range` with the elements of 2 or 4 bytes that `pattern` repeats: the unaligned head and tail two
/// bytes at a time, and the rest as whole words.
///
/// # Safety
/// `range` must be writable, and aligned to the size of an element.
#[inline(always)]
unsafe fn fill_subword_elements(range: Range<usize>, pattern: usize) {
    const STEP_BYTES: usize = size_of::<u16>();
    let words_start = range.start.next_multiple_of(WORD_BYTES).min(range.end);
    let words_end = words_start.max(range.end & !(WORD_BYTES - 1));
    let head = (range.start..words_start).step_by(STEP_BYTES);
    let tail = (words_end..range.end).step_by(STEP_BYTES);
    for address in head.chain(tail) {
        debug_assert!(address.is_multiple_of(STEP_BYTES));
        // Elements are aligned, so the bytes for `address` are those at the same offset in `pattern`.
        let bits = (pattern >> (address % WORD_BYTES * u8::BITS as usize)) as u16;
        // SAFETY: `address` lies in `range`, which is writable and aligned to at least two bytes.
        unsafe { AtomicU16::from_ptr(address as _) }.store(bits, Relaxed);
    }
    // SAFETY: the words lie in `range`, and are aligned unless there are none.
    unsafe { fill_whole_words(words_start..words_end, pattern) }
}

/// Stores `value` in every word of `range`.
///
/// # Safety
/// `range` must be writable, and either empty or word-aligned.
#[inline(always)]
unsafe fn fill_whole_words(range: Range<usize>, value: usize) {
    debug_assert!(range.is_empty() || is_range_aligned(&range, WORD_BYTES));
    if range.len() >= MIN_STRING_INSTRUCTION_BYTES {
        // SAFETY: the caller guarantees that the words are aligned and writable.
        unsafe { fill_words(range.start, value, range.len() / WORD_BYTES) }
    } else {
        // SAFETY: as above.
        unsafe { fill_with_vectors(range.start, value, range.len()) }
    }
}

/// Copies `size_bytes` of elements between ranges that may overlap. If `are_references`, each word is copied
/// atomically. That flag must be set even for untraced references, such as function references.
///
/// # Safety
/// Both ranges must consist of array elements. The caller is responsible for the write barrier.
#[inline]
pub unsafe fn copy_elements(destination: usize, source: usize, size_bytes: usize, are_references: bool) {
    if !are_references {
        // SAFETY: array elements are accessible, and no Rust reference points to them.
        return unsafe { copy_bytes_relaxed(destination as _, source as _, size_bytes) };
    }
    debug_assert!(size_bytes.is_multiple_of(WORD_BYTES));
    if size_bytes >= MIN_STRING_INSTRUCTION_BYTES && destination.abs_diff(source) >= size_bytes {
        // SAFETY: both ranges consist of references, which are aligned and accessible.
        return unsafe { copy_words(destination, source, size_bytes / WORD_BYTES) };
    }
    // SAFETY: as above.
    unsafe { move_words(destination, source, size_bytes) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fills part of a zeroed array with a value whose bytes all differ, and checks every byte of the array.
    fn check_fill(element_bytes: usize, start_index: usize, element_count: usize) {
        let value: [u8; 16] = std::array::from_fn(|index| index as u8 + 1);
        let mut array = vec![0u128; 310];
        let base = array.as_mut_ptr() as usize;
        let offsets = start_index * element_bytes..(start_index + element_count) * element_bytes;
        // SAFETY: the range lies within `array`.
        unsafe {
            fill_elements(base + offsets.start..base + offsets.end, element_bytes, u128::from_le_bytes(value))
        };
        for (offset, byte) in array.iter().flat_map(|chunk| chunk.to_le_bytes()).enumerate() {
            let expected = if offsets.contains(&offset) { value[offset % element_bytes] } else { 0 };
            assert_eq!(
                byte, expected,
                "{element_count} elements of {element_bytes} bytes from index {start_index}"
            );
        }
    }

    #[test]
    fn reference_copy_handles_every_overlap() {
        const WORD_COUNT: usize = 200;
        for word_count in (0..14).chain([31, 32, 33, 48, 63, 64, 70]) {
            for source_index in 60..63 {
                for destination_index in (0..WORD_COUNT - word_count).filter(|index| index % 10 < 7) {
                    let mut array: Vec<usize> = (0..WORD_COUNT).collect();
                    let mut expected = array.clone();
                    expected.copy_within(source_index..source_index + word_count, destination_index);
                    let base = array.as_mut_ptr() as usize;
                    let [destination, source] =
                        [destination_index, source_index].map(|index| base + index * WORD_BYTES);
                    // SAFETY: both ranges lie within `array`.
                    unsafe { copy_elements(destination, source, word_count * WORD_BYTES, true) };
                    assert_eq!(
                        array, expected,
                        "{word_count} words from {source_index} to {destination_index}"
                    );
                }
            }
        }
    }

    #[test]
    fn fill_writes_exactly_the_requested_elements() {
        for element_bytes in [1, 2, 4, 8, 16] {
            for start_index in 0..9 {
                for element_count in [0, 1, 2, 5, 300] {
                    check_fill(element_bytes, start_index, element_count);
                }
            }
        }
    }
}
