//! A short FIFO queue between finding an object and accessing it (Cher et al. 2004).
//!
//! An item is prefetched when it is pushed, and has reached the cache by the time it is popped.

use crate::memory::{CACHE_LINE_BYTES, prefetch};

/// About the number of cache misses that one core can have outstanding.
const QUEUE_CAPACITY: usize = 16;
/// The offset of a second prefetch, because even a small object often extends into the next cache line.
const SECOND_PREFETCH_OFFSET_BYTES: usize = CACHE_LINE_BYTES / 4 * 3;

/// The nodes of a list count as consecutive allocations if they are at most this far apart.
const MAX_LIST_STRIDE_BYTES: usize = 1 << 10;
/// How far ahead of a list's current node memory is prefetched, and how many cache lines at a time.
const LIST_PREFETCH_DISTANCE_BYTES: usize = 2 << 10;
const LIST_PREFETCH_LINE_COUNT: usize = 4;

/// Prefetches for a trace that has no work but the object at `address`, which it found in the one at `previous_address`. A
/// queue cannot help with a list. But lists tend to lie in allocation order, with gaps that defeat the hardware prefetcher.
#[inline(always)]
pub(crate) fn prefetch_along_list(previous_address: usize, address: usize) {
    if (CACHE_LINE_BYTES..MAX_LIST_STRIDE_BYTES).contains(&address.abs_diff(previous_address)) {
        let direction = if address > previous_address { 1 } else { -1 };
        let start = address.wrapping_add_signed(direction * LIST_PREFETCH_DISTANCE_BYTES as isize);
        (0..LIST_PREFETCH_LINE_COUNT).for_each(|line| prefetch(start + line * CACHE_LINE_BYTES));
    }
}

/// A ring buffer. `head` and `tail` count the pops and the pushes, and are reduced modulo the capacity on
/// use.
pub(crate) struct PrefetchQueue<T> {
    items: [T; QUEUE_CAPACITY],
    head: usize,
    tail: usize,
}

impl<T: Copy> PrefetchQueue<T> {
    /// Creates an empty queue. `placeholder` initializes the storage, and is never returned.
    pub fn new(placeholder: T) -> Self {
        Self { items: [placeholder; QUEUE_CAPACITY], head: 0, tail: 0 }
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.tail - self.head == QUEUE_CAPACITY
    }

    /// Adds `item`, and prefetches the memory at `address` for it. The queue must not be full.
    #[inline(always)]
    pub fn push(&mut self, item: T, address: usize) {
        debug_assert!(!self.is_full());
        prefetch(address);
        prefetch(address + SECOND_PREFETCH_OFFSET_BYTES);
        self.items[self.tail % QUEUE_CAPACITY] = item;
        self.tail += 1;
    }

    /// Removes the oldest item.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        if self.head == self.tail {
            return None;
        }
        let item = self.items[self.head % QUEUE_CAPACITY];
        self.head += 1;
        Some(item)
    }
}
