//! Replacing a header with a forwarding address, and the race between the threads that copy an object.
//!
//! A thread claims an object, by installing the forwarding address, before it copies the object. The other
//! threads need only the address of the copy, so none of them waits.

// Imported through the parent, so that `runtime/tests/model.rs` can substitute its model checker's atomic
// types.
use super::atomic::AtomicU64;
use super::atomic::Ordering::{Acquire, Relaxed, Release};

/// Replaces `header` with `forwarding_word` in `header_cell`. If another thread has won the race, returns
/// that thread's forwarding word as the error.
#[inline(always)]
pub fn try_install_forwarding(header_cell: &AtomicU64, header: u64, forwarding_word: u64) -> Result<(), u64> {
    // Acquire: pairs with `restore_header`, so any thread that claimed the object earlier has finished
    // reading it.
    header_cell.compare_exchange(header, forwarding_word, Acquire, Relaxed).map(drop)
}

/// Releases this thread's claim on an object, when a copying collection aborts and undoes its work. Another
/// thread may not have seen the abort yet, and may claim the object again.
#[inline(always)]
pub fn restore_header(header_cell: &AtomicU64, header: u64) {
    // Release: pairs with `try_install_forwarding`.
    header_cell.store(header, Release);
}
