//! Linear memories. Each reserves all the address space that it can ever need, so it never moves, and an
//! access past its end faults.

use crate::vm::error::{Result, VmError, VmErrorKind};
use crate::vm::instance::huge_pages::{HugePageState, prepare_bulk_write};
use crate::vm::store::SharedStore;
use crate::vm::store::quota::QuotaReservation;
use crate::vm::threads::atomic_wait::WaitQueue;
use bytesize::ByteSize;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use stillpoint_gc::memory::{Reservation, ReservationPurpose, copy_bytes_relaxed};
use stillpoint_jit::abi::{Trap, WASM_PAGE_BYTES, compute_memory_reservation};
use stillpoint_jit::module::Limits;

/// The maximum size of a memory with 32-bit indices.
const MAX_MEMORY32_BYTES: u64 = 1 << 32;

pub(crate) struct MemoryData {
    /// The declared limits, in pages.
    limits: Limits,
    /// The smallest of the declared maximum, the index type's range and the engine's limit.
    max_pages: u64,
    /// The reserved address space, of which the first `size_bytes` are accessible.
    reservation: Arc<Reservation>,
    /// The memory's link to the scanner that backs its densely used parts with huge pages.
    huge_pages: HugePageState,
    pub size_bytes: AtomicU64,
    /// The bytes that count against the store's limit on the total size of its memories.
    quota_reservation: QuotaReservation,
    growth_lock: Mutex<()>,
    /// The threads that are blocked in `memory.atomic.wait` on this memory.
    pub waiters: WaitQueue,
}

/// Returns the size of a memory's reservation, including its final guard page.
fn compute_reserved_bytes(max_memory_bytes: u64, limits: Limits) -> usize {
    let (addressable_bytes, _) = compute_memory_reservation(max_memory_bytes, limits.is_64_bit);
    (addressable_bytes + WASM_PAGE_BYTES) as usize
}

impl MemoryData {
    pub fn new(limits: Limits, store: &SharedStore) -> Result<Arc<Self>> {
        let runtime = store.engine.runtime();
        let max_memory_bytes = runtime.options.max_memory_bytes;
        let max_bytes =
            if limits.is_64_bit { max_memory_bytes } else { max_memory_bytes.min(MAX_MEMORY32_BYTES) };
        let engine_max_pages = max_bytes / WASM_PAGE_BYTES;
        let initial_pages = limits.minimum;
        if initial_pages > engine_max_pages {
            let limit = ByteSize(engine_max_pages * WASM_PAGE_BYTES);
            let message = format!(
                "a memory of {initial_pages} pages is past the limit of {limit:.0}; see --max-memory"
            );
            return Err(VmErrorKind::Limit(message).into());
        }
        let initial_bytes = initial_pages * WASM_PAGE_BYTES;
        let quota_reservation = QuotaReservation::new(&store.memory_quota);
        if let Err(limit_bytes) = quota_reservation.try_grow_to(initial_bytes) {
            let limit = ByteSize(limit_bytes);
            let message =
                format!("a memory of {initial_pages} pages takes the store past its limit of {limit}");
            return Err(VmErrorKind::Limit(message).into());
        }

        let purpose = ReservationPurpose { name: "a linear memory", size_option: "--max-memory" };
        let reserved_bytes = compute_reserved_bytes(max_memory_bytes, limits);
        let reservation = Arc::new(Reservation::new_inaccessible(reserved_bytes, purpose)?);
        let huge_pages = HugePageState::new(reservation.clone(), &runtime.huge_page_scanner);
        let base_address = reservation.get_address_range().start;
        reservation.commit_range(base_address..base_address + initial_bytes as usize)?;
        huge_pages.on_growth(initial_bytes as usize);
        Ok(Arc::new(Self {
            limits,
            max_pages: engine_max_pages.min(limits.maximum.unwrap_or(u64::MAX)),
            reservation,
            huge_pages,
            size_bytes: initial_bytes.into(),
            quota_reservation,
            growth_lock: Mutex::default(),
            waiters: WaitQueue::default(),
        }))
    }

    /// Checks that code which is compiled for memories of up to `max_memory_bytes` can use this memory, which
    /// may be from another engine. Such code either compares each accessed offset with
    /// [`Self::get_addressable_bytes`], or relies on guard pages alone.
    pub fn check_addressable_bytes(&self, max_memory_bytes: u64) -> Result<()> {
        let (required_bytes, is_index_compared) =
            compute_memory_reservation(max_memory_bytes, self.limits.is_64_bit);
        if is_index_compared || self.get_addressable_bytes() as u64 >= required_bytes {
            return Ok(());
        }
        Err(VmError::from_misuse("the memory is from an engine with a lower `memory_limit`"))
    }

    /// Returns the size of the reservation without its final guard page.
    pub fn get_addressable_bytes(&self) -> usize {
        self.reservation.get_address_range().len() - WASM_PAGE_BYTES as usize
    }

    pub fn get_base_address(&self) -> usize {
        self.reservation.get_address_range().start
    }

    pub fn get_size_bytes(&self) -> u64 {
        // Acquire pairs with the store in `grow`, so that the pages are accessible.
        self.size_bytes.load(Ordering::Acquire)
    }

    /// Returns the memory's limits, with its current size as the minimum.
    pub fn get_current_limits(&self) -> Limits {
        Limits { minimum: self.get_size_bytes() / WASM_PAGE_BYTES, ..self.limits }
    }

    /// Grows the memory by `added_pages`, and returns the previous number of pages, or `None` on failure.
    pub fn grow(&self, added_pages: u64) -> Option<u64> {
        let _growth_guard = self.growth_lock.lock();
        let old_bytes = self.get_size_bytes();
        let old_pages = old_bytes / WASM_PAGE_BYTES;
        let new_pages = old_pages.checked_add(added_pages).filter(|&pages| pages <= self.max_pages)?;
        let new_bytes = new_pages * WASM_PAGE_BYTES;
        self.quota_reservation.try_grow_to(new_bytes).ok()?;
        let base_address = self.get_base_address();
        let added_range = base_address + old_bytes as usize..base_address + new_bytes as usize;
        if self.reservation.commit_range(added_range).is_err() {
            self.quota_reservation.shrink_to(old_bytes);
            return None;
        }
        // Release pairs with `get_size_bytes`.
        self.size_bytes.store(new_bytes, Ordering::Release);
        self.huge_pages.on_growth(new_bytes as usize);
        Some(old_pages)
    }

    /// Returns a pointer to the `byte_count` bytes at `offset`, if they are in bounds.
    pub fn get_checked_pointer(&self, offset: u64, byte_count: usize) -> Result<*mut u8, Trap> {
        let is_in_bounds =
            offset.checked_add(byte_count as u64).is_some_and(|end| end <= self.get_size_bytes());
        if !is_in_bounds {
            return Err(Trap::MemoryOutOfBounds);
        }
        Ok((self.get_base_address() + offset as usize) as *mut u8)
    }

    pub fn read_bytes(&self, offset: u64, destination: &mut [u8]) -> Result<(), Trap> {
        let source = self.get_checked_pointer(offset, destination.len())?;
        // SAFETY: the range is accessible, and no Rust reference points into a linear memory.
        unsafe { copy_bytes_relaxed(destination.as_mut_ptr(), source, destination.len()) };
        Ok(())
    }

    pub fn write_bytes(&self, offset: u64, source: &[u8]) -> Result<(), Trap> {
        let destination = self.get_checked_pointer(offset, source.len())?;
        // SAFETY: `get_checked_pointer` has checked that the range is within this memory.
        unsafe { prepare_bulk_write(destination.addr()..destination.addr() + source.len()) };
        // SAFETY: the range is accessible, and no Rust reference points into a linear memory.
        unsafe { copy_bytes_relaxed(destination, source.as_ptr(), source.len()) };
        Ok(())
    }
}
