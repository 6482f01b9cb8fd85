//! Leaf calls: short bulk operations that compiled code calls directly, on the Wasm stack.
//!
//! They take no lock and own no resource, so a stack overflow may unwind them at any instruction; see
//! [`MutatorThread::redo_interrupted_barrier`]. Compiled code checks every range before the call.
//!
//! `destination` and `source` are addresses of array elements, and a *slot* is an element that holds a
//! reference.

use crate::vm::threads::mutator::MutatorThread;
use std::ops::Range;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
use stillpoint_gc::{REFERENCE_BYTES, StoreSource, elements};
use stillpoint_jit::abi::{LeafCalls, ThreadContext};

pub(crate) const LEAF_CALLS: LeafCalls =
    LeafCalls { copy_bytes, copy_words, copy_references, fill: fill_elements, fill_references };

impl MutatorThread {
    /// Repeats the write barrier for the latest leaf call's stores, which is harmless if the barrier had
    /// completed. A stack overflow can occur between a store and its card mark, and the heap outlives the
    /// trap.
    pub fn redo_interrupted_barrier(&self) {
        debug_assert!(self.status.is_running());
        let slots = self.last_bulk_store_range.take();
        if !slots.is_empty() {
            // SAFETY: the thread is running, and `slots` were fields of an object when it stored to them.
            unsafe { self.get_heap().redo_barrier(slots) };
        }
    }
}

#[inline]
fn get_thread(context: &ThreadContext) -> &MutatorThread {
    // SAFETY: compiled code only ever has the context that is the first field of its thread.
    unsafe { &*std::ptr::from_ref(context).cast() }
}

/// Runs `store`, which writes references to `slots`, inside the write barrier. Returns false without running
/// it if the thread's buffer of the field log is full. Compiled code then calls the builtin instead.
///
/// It has no SATB barrier: compiled code makes no leaf call for an old array during SATB marking.
#[inline]
fn store_with_barrier(
    thread: &MutatorThread,
    slots: Range<usize>,
    source: StoreSource,
    store: impl FnOnce(),
) -> bool {
    let context = &thread.context;
    debug_assert!(thread.status.is_running());
    // SAFETY: the thread is running, and compiled code has checked that `slots` are within an array.
    if !unsafe { thread.get_heap().try_log_fields(&context.mutator, slots.clone()) } {
        return false;
    }
    thread.last_bulk_store_range.set(slots.clone());
    // Orders the write of `last_bulk_store_range` before `store`, as a signal handler on this thread observes
    // them.
    compiler_fence(SeqCst);
    store();
    // SAFETY: the thread is still running, and `slots` are within the same array.
    unsafe { thread.get_heap().record_stores(&context.mutator, slots, source) };
    true
}

unsafe extern "C" fn copy_bytes(destination: usize, source: usize, byte_count: usize) {
    let are_references = false;
    // SAFETY: compiled code has checked both ranges.
    unsafe { elements::copy_elements(destination, source, byte_count, are_references) }
}

unsafe extern "C" fn copy_words(destination: usize, source: usize, byte_count: usize) {
    // This makes the copy of each word atomic.
    let are_references = true;
    // SAFETY: compiled code has checked both ranges, which consist of whole words.
    unsafe { elements::copy_elements(destination, source, byte_count, are_references) }
}

unsafe extern "C" fn copy_references(
    destination: usize,
    source: usize,
    byte_count: usize,
    context: &ThreadContext,
) -> bool {
    // SAFETY: compiled code has checked both ranges, which consist of references.
    let copy = || unsafe { copy_words(destination, source, byte_count) };
    let thread = get_thread(context);
    store_with_barrier(
        thread,
        destination..destination + byte_count,
        StoreSource::from_copy(thread, source),
        copy,
    )
}

unsafe extern "C" fn fill_elements(destination: usize, value: u64, byte_count: usize, element_bytes: usize) {
    // SAFETY: compiled code has checked the range.
    unsafe { elements::fill_elements(destination..destination + byte_count, element_bytes, value.into()) }
}

unsafe extern "C" fn fill_references(
    destination: usize,
    value: u64,
    byte_count: usize,
    context: &ThreadContext,
) -> bool {
    // SAFETY: compiled code has checked the range, which consists of references.
    let fill = || unsafe { fill_elements(destination, value, byte_count, REFERENCE_BYTES) };
    store_with_barrier(
        get_thread(context),
        destination..destination + byte_count,
        StoreSource::Uniform(value as usize),
        fill,
    )
}
