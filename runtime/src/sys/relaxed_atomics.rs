//! Loads and stores of memory that other threads may be writing. Every access is a relaxed atomic, like those
//! of compiled code, because a data race on a plain Rust access is undefined behavior. A racing load returns
//! the old or the new value, independently for each 64-bit half of a `v128`.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};
use stillpoint_jit::abi::ValueBits;

/// Loads a field or an element. Only a `v128`, which takes two loads, can be torn.
///
/// # Safety
/// `address` must point to a struct field or an array element that is `size_bytes` long. It is then aligned to
/// `size_bytes`, or to 8 bytes for a `v128`.
pub(crate) unsafe fn load(address: usize, size_bytes: usize) -> ValueBits {
    // SAFETY: by the caller's contract, `address` is valid and aligned for each access.
    unsafe {
        match size_bytes {
            1 => AtomicU8::from_ptr(address as _).load(Relaxed).into(),
            2 => AtomicU16::from_ptr(address as _).load(Relaxed).into(),
            4 => AtomicU32::from_ptr(address as _).load(Relaxed).into(),
            8 => AtomicU64::from_ptr(address as _).load(Relaxed).into(),
            _ => load(address, 8) | load(address + 8, 8) << 64,
        }
    }
}

/// Stores the low `size_bytes` of `value` in a field or an element.
///
/// # Safety
/// As for [`load`]. The caller must also run the write barrier if `value` is a reference.
pub(crate) unsafe fn store(address: usize, size_bytes: usize, value: ValueBits) {
    // SAFETY: by the caller's contract, `address` is valid and aligned for each access.
    unsafe {
        match size_bytes {
            1 => AtomicU8::from_ptr(address as _).store(value as _, Relaxed),
            2 => AtomicU16::from_ptr(address as _).store(value as _, Relaxed),
            4 => AtomicU32::from_ptr(address as _).store(value as _, Relaxed),
            8 => AtomicU64::from_ptr(address as _).store(value as _, Relaxed),
            _ => {
                AtomicU64::from_ptr(address as _).store(value as _, Relaxed);
                AtomicU64::from_ptr((address + 8) as _).store((value >> 64) as _, Relaxed);
            }
        }
    }
}
