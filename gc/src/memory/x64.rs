//! The x86-64 primitives that the heap uses, and the single list of what relies on x86's memory ordering.
//!
//! x86 makes each thread's stores visible in program order, and does not reorder its loads. Compiled code
//! has no fences, so a port must add them for the following:
//!
//! 1. An object's header and fields are stored before any reference to it, so the marker and other threads
//!    never see it partly initialized.
//! 2. A bitmap's words are set in ascending order, so a thread that sees one word of a range as live also
//!    sees the preceding words.
//! 3. When a Wasm table grows, its new element array is stored before its size, and compiled code loads them
//!    in the opposite order.
//! 4. The stores of a string instruction (`rep stos`, `rep movs`) precede any later store, such as to a card.
//! 5. A vector access to word-aligned memory accesses each word atomically.
//!
//! x86 may reorder a load before an earlier store, and nothing assumes otherwise: after the marker has
//! cleaned cards, it runs a handshake before it reads their fields, so it sees every store whose barrier
//! found a card still dirty.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("Stillpoint supports only x86-64 Linux");

use super::WORD_BYTES;
use std::arch::asm;
use std::arch::x86_64::__m128i;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

pub(crate) const CACHE_LINE_BYTES: usize = 64;
/// The size of a page.
pub const PAGE_BYTES: usize = 4 << 10;
/// The size of a transparent huge page.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Starts loading the cache line of `address`.
#[inline(always)]
pub(crate) fn prefetch(address: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe { _mm_prefetch(address as *const i8, _MM_HINT_T0) }
}

/// Returns the union of the bits of 64 words, each of which is read atomically. Relaxed loads would not be vectorized.
#[inline]
pub(super) fn load_union(words: &[AtomicU64; 64]) -> u64 {
    let halves: __m128i;
    // SAFETY: the loads cover exactly `words`. Both types of the transmutation are 16 plain bytes.
    let [low_bits, high_bits]: [u64; 2] = unsafe {
        asm!(
            "pxor {halves}, {halves}",
            ".set .Lword_offset, 0",
            ".rept 32",
            "movdqu {vector}, [{words} + .Lword_offset]",
            "por {halves}, {vector}",
            ".set .Lword_offset, .Lword_offset + 16",
            ".endr",
            words = in(reg) words,
            halves = out(xmm_reg) halves,
            vector = out(xmm_reg) _,
            options(nostack, readonly, preserves_flags),
        );
        std::mem::transmute(halves)
    };
    low_bits | high_bits
}

/// Stores `value` in `word_count` words, each atomically. This is several times faster than a loop.
///
/// # Safety
/// The words at `destination` must be aligned and writable.
#[inline]
pub(crate) unsafe fn fill_words(destination: usize, value: usize, word_count: usize) {
    debug_assert!(destination.is_multiple_of(WORD_BYTES));
    // SAFETY: the caller guarantees that the words are aligned and writable. Each store of a string
    // instruction is atomic, and all of them precede any later store.
    unsafe {
        asm!(
            "rep stosq",
            inout("rdi") destination => _,
            inout("rcx") word_count => _,
            in("rax") value,
            options(nostack, preserves_flags),
        );
    }
}

/// Copies `word_count` words in ascending order, each atomically.
///
/// # Safety
/// The words at `destination` must be aligned and writable, and those at `source` aligned and readable.
#[inline]
pub(crate) unsafe fn copy_words(destination: usize, source: usize, word_count: usize) {
    debug_assert!(destination.is_multiple_of(WORD_BYTES) && source.is_multiple_of(WORD_BYTES));
    // SAFETY: the caller guarantees that both ranges are aligned and accessible. Each store of a string
    // instruction is atomic, and all of them precede any later store.
    unsafe {
        asm!(
            "rep movsq",
            inout("rdi") destination => _,
            inout("rsi") source => _,
            inout("rcx") word_count => _,
            options(nostack, preserves_flags),
        );
    }
}

/// Calls a C function through inline assembly, so that the compiler cannot identify it and assumes nothing
/// about the memory that it accesses. In Rust's memory model, its accesses are then relaxed atomic accesses
/// of single bytes.
///
/// # Safety
/// `arguments` must meet the contract of `function`.
#[inline]
unsafe fn call_opaquely(function: *const (), arguments: [usize; 3]) {
    // SAFETY: the caller meets the function's contract. Without `nostack`, the stack is aligned for a call.
    unsafe {
        asm!(
            "call {}",
            in(reg) function,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
            clobber_abi("C"),
        );
    }
}

/// Copies `size_bytes` between ranges that may overlap, and that other threads may be writing.
///
/// # Safety
/// Both ranges must be accessible, and no Rust reference may forbid the write.
#[inline]
pub unsafe fn copy_bytes_relaxed(destination: *mut u8, source: *const u8, size_bytes: usize) {
    /// For copies longer than this, glibc uses `rep movsb`.
    const COPY_CHUNK_BYTES: usize = 2048;
    /// On AMD processors, `rep movsb` is ten times slower if the destination's page offset exceeds the
    /// source's by a number of bytes in this range. That is the case for a copy from a large array's elements
    /// to a large `Vec`. Such a copy is split into chunks that are too short for glibc to use that
    /// instruction.
    const SLOW_PAGE_OFFSET_DISTANCES: Range<usize> = 1..32;

    let destination = destination as usize;
    let source = source as usize;
    // SAFETY: each chunk lies within the caller's ranges, for which the caller meets `memmove`'s contract.
    let copy_chunk = |offset, chunk_bytes| unsafe {
        call_opaquely(libc::memmove as *const (), [destination + offset, source + offset, chunk_bytes])
    };
    // The chunks are copied in ascending order, so ranges that overlap are not split.
    let should_split = size_bytes > COPY_CHUNK_BYTES
        && SLOW_PAGE_OFFSET_DISTANCES.contains(&(destination.wrapping_sub(source) % PAGE_BYTES))
        && destination.abs_diff(source) >= size_bytes;
    if should_split {
        for offset in (0..size_bytes).step_by(COPY_CHUNK_BYTES) {
            copy_chunk(offset, COPY_CHUNK_BYTES.min(size_bytes - offset));
        }
    } else {
        copy_chunk(0, size_bytes);
    }
}

/// Stores `value` in `size_bytes` bytes that other threads may be accessing.
///
/// # Safety
/// The range must be writable, and no Rust reference may forbid the write.
#[inline]
pub unsafe fn fill_bytes_relaxed(destination: *mut u8, value: u8, size_bytes: usize) {
    // SAFETY: the caller's contract is that of `memset`.
    unsafe { call_opaquely(libc::memset as *const (), [destination as usize, value.into(), size_bytes]) }
}

/// Whether the process runs under Valgrind. Uses Valgrind's client request sequence, which is a no-op on a
/// real processor.
pub fn is_under_valgrind() -> bool {
    const RUNNING_ON_VALGRIND: usize = 0x1001;
    let request = [RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0];
    let mut nesting_depth = 0usize;
    // SAFETY: the rotations add up to 128 bits and the exchange is of a register with itself, so neither
    // changes a register.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &request, inout("rdx") nesting_depth, options(nostack),
        );
    }
    nesting_depth > 0
}

#[cfg(test)]
mod tests {
    #[test]
    fn copy_matches_copy_within_for_overlapping_and_chunked_ranges() {
        // `distance` is the destination's offset from the source. At 8 the ranges overlap. 4104 and 8200 are
        // 8 bytes past a page multiple, so the copy is chunked unless it overlaps. 8224 is 32 past, so it is
        // not.
        for distance in [8, 4104, 8200, 8224] {
            for size_bytes in [2049, 7000] {
                let mut bytes = Vec::from_iter((0..16_000u32).map(|index| (index % 251) as u8));
                let mut expected = bytes.clone();
                expected.copy_within(..size_bytes, distance);
                let start = bytes.as_mut_ptr();
                // SAFETY: both ranges lie within `bytes`.
                unsafe { super::copy_bytes_relaxed(start.add(distance), start, size_bytes) };
                assert!(bytes == expected, "size_bytes = {size_bytes}, distance = {distance}");
            }
        }
    }
}
