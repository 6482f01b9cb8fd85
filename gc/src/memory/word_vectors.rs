//! Fills and moves words through vector registers. An x86 processor splits an access to word-aligned memory only
//! between words, so each word is still accessed atomically.

use super::WORD_BYTES;
use std::arch::asm;
use std::arch::x86_64::{__m128i, __m256i};

/// One or more adjacent words in a register.
trait WordVector: Copy {
    /// # Safety
    /// The words at `address` must be word-aligned and readable, and the processor must support `Self`.
    unsafe fn load(address: usize) -> Self;

    /// # Safety
    /// The words at `address` must be word-aligned and writable, and the processor must support `Self`.
    unsafe fn store(self, address: usize);
}

macro_rules! impl_word_vector {
    ($vector:ty, $register_class:ident, $mnemonic:literal, $feature:literal) => {
        impl WordVector for $vector {
            #[inline]
            #[target_feature(enable = $feature)]
            unsafe fn load(address: usize) -> Self {
                let vector;
                // SAFETY: the caller guarantees that the words are readable.
                unsafe {
                    asm!(concat!($mnemonic, " {}, [{}]"), out($register_class) vector, in(reg) address, options(nostack, readonly));
                }
                vector
            }

            #[inline]
            #[target_feature(enable = $feature)]
            unsafe fn store(self, address: usize) {
                // SAFETY: the caller guarantees that the words are writable.
                unsafe {
                    asm!(concat!($mnemonic, " [{}], {}"), in(reg) address, in($register_class) self, options(nostack));
                }
            }
        }
    };
}

impl_word_vector!(usize, reg, "mov", "sse2");
impl_word_vector!(__m128i, xmm_reg, "movups", "sse2");
impl_word_vector!(__m256i, ymm_reg, "vmovups", "avx");

/// A longer move repays the call of a function that uses AVX.
const MIN_AVX_MOVE_BYTES: usize = 256;

/// Stores `value` in each word of the `size_bytes` at `destination`.
///
/// # Safety
/// The range must be writable, and consist of aligned words.
#[inline]
pub(crate) unsafe fn fill_with_vectors(destination: usize, value: usize, size_bytes: usize) {
    // SAFETY: every bit pattern is a valid vector, and each store lies within the range. The last one may overlap
    // the previous one.
    unsafe {
        if let Some(last_offset) = size_bytes.checked_sub(size_of::<__m128i>()) {
            let vector = std::mem::transmute::<[usize; 2], __m128i>([value; 2]);
            (0..last_offset)
                .step_by(size_of::<__m128i>())
                .for_each(|offset| vector.store(destination + offset));
            vector.store(destination + last_offset);
        } else if size_bytes == WORD_BYTES {
            value.store(destination);
        }
    }
}

/// Copies `size_bytes` between ranges that may overlap.
///
/// # Safety
/// Both ranges must be accessible, and consist of aligned words.
#[inline]
pub(crate) unsafe fn move_words(destination: usize, source: usize, size_bytes: usize) {
    // SAFETY: each branch has checked that the ranges hold one group, and that the processor supports it.
    unsafe {
        if size_bytes >= MIN_AVX_MOVE_BYTES && is_x86_feature_detected!("avx") {
            move_groups_with_avx(destination, source, size_bytes);
        } else if size_bytes >= size_of::<[__m128i; 2]>() {
            move_groups::<__m128i, 2>(destination, source, size_bytes);
        } else if size_bytes >= size_of::<__m128i>() {
            move_groups::<__m128i, 1>(destination, source, size_bytes);
        } else if size_bytes == WORD_BYTES {
            usize::load(source).store(destination);
        }
    }
}

/// # Safety
/// As for [`move_groups`].
#[target_feature(enable = "avx")]
unsafe fn move_groups_with_avx(destination: usize, source: usize, size_bytes: usize) {
    // SAFETY: the contracts are the same.
    unsafe { move_groups::<__m256i, 4>(destination, source, size_bytes) };
    // Later SSE instructions would otherwise depend on the upper halves of the registers.
    std::arch::x86_64::_mm256_zeroupper();
}

/// Copies `size_bytes` between ranges that may overlap, in groups of `COUNT` vectors.
///
/// # Safety
/// As for [`move_words`]. The ranges must hold at least one group, and the processor must support `Vector`.
#[inline(always)]
unsafe fn move_groups<Vector: WordVector, const COUNT: usize>(
    destination: usize,
    source: usize,
    size_bytes: usize,
) {
    let group_bytes = size_of::<[Vector; COUNT]>();
    let last_offset = size_bytes - group_bytes;
    // Each word must be read before it is overwritten.
    let is_ascending = destination <= source;
    let (mut offset, step) =
        if is_ascending { (0, group_bytes) } else { (last_offset, group_bytes.wrapping_neg()) };
    let final_offset = last_offset - offset;
    // SAFETY: every offset is at most `last_offset`, so its group lies within the ranges.
    unsafe {
        // The final group may overlap the previous one, so it is loaded first.
        let final_group = load_group::<Vector, COUNT>(source + final_offset);
        for _ in 0..last_offset.div_ceil(group_bytes) {
            store_group(destination + offset, load_group::<Vector, COUNT>(source + offset));
            offset = offset.wrapping_add(step);
        }
        store_group(destination + final_offset, final_group);
    }
}

/// # Safety
/// As for [`WordVector::load`], for `COUNT` vectors.
#[inline(always)]
unsafe fn load_group<Vector: WordVector, const COUNT: usize>(address: usize) -> [Vector; COUNT] {
    // SAFETY: the contracts are the same.
    unsafe {
        let mut group = [Vector::load(address); COUNT];
        for (index, vector) in group.iter_mut().enumerate().skip(1) {
            *vector = Vector::load(address + index * size_of::<Vector>());
        }
        group
    }
}

/// # Safety
/// As for [`WordVector::store`], for `COUNT` vectors.
#[inline(always)]
unsafe fn store_group<Vector: WordVector, const COUNT: usize>(address: usize, group: [Vector; COUNT]) {
    for (index, vector) in group.into_iter().enumerate() {
        // SAFETY: the contracts are the same.
        unsafe { vector.store(address + index * size_of::<Vector>()) };
    }
}
