//! The code space: one engine's machine code, in one reserved range so that a direct call reaches any target.
//!
//! The range is mapped twice, writable and executable, so that code can be added next to running code
//! although no page is both. The first page holds the thunks and the shared stubs. Instances allocate the
//! rest in chunks whose sizes are powers of two. A lookup table maps any address to the function that
//! contains it. [Near data](super::near_data) follows the executable view.

use super::dual_mapping::{DualMapping, OwnerProcess};
use super::near_data::CellAllocator;
use crate::abi::{Builtin, Stub};
use crate::artifact::Artifact;
use crate::code::stubs::{self, StubResolver};
use crate::environment::CompilerEnvironment;
use crate::x64;
use parking_lot::Mutex;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use stillpoint_gc::memory::{PAGE_BYTES, Reservation, ReservationPurpose, limits};
use strum::VariantArray;

/// Keeps all code within the range of a call's signed 32-bit displacement.
const MAX_CODE_SPACE_BYTES: usize = 1 << 30;
/// The near data is this many times smaller than the code, which keeps it within the same range.
const NEAR_DATA_DIVISOR: usize = 4;
/// Each view takes at most the available address space divided by this, which leaves most of it for other
/// uses.
const ADDRESS_SPACE_DIVISOR: usize = 32;
const RESERVATION_PURPOSE: ReservationPurpose = ReservationPurpose::with_fixed_size("machine code");
/// The size of a *granule*: the code that one lookup table entry covers. Functions are aligned to it, so each
/// granule belongs to at most one function.
pub(crate) const GRANULE_BYTES: usize = 64;

/// An artifact that has been linked at an address.
pub struct InstalledCode {
    /// The address of the first instruction.
    pub start: usize,
    /// The artifact that the code was linked from.
    pub artifact: Arc<Artifact>,
    /// The address of the runtime's state for the instance that the code was linked for.
    pub owner: usize,
}

struct ChunkAllocator {
    /// The offset from which the space has never been allocated.
    top: usize,
    /// The offsets of free chunks, indexed by the base-2 logarithm of their size.
    free_lists: [Vec<usize>; 32],
}

/// One engine's machine code.
pub struct CodeSpace {
    mapping: DualMapping,
    cell_allocator: Mutex<CellAllocator>,
    /// For each granule, a pointer to its [`InstalledCode`], or null.
    lookup_table: Reservation,
    chunk_allocator: Mutex<ChunkAllocator>,
    stub_addresses: Vec<(Stub, usize)>,
}

impl StubResolver for CodeSpace {
    fn get_stub_address(&self, stub: Stub) -> usize {
        let entry = self.stub_addresses.iter().find(|&&(candidate, _)| candidate == stub);
        let &(_, address) = entry.expect("a stub is written before its callers");
        address
    }

    fn get_thunk_address(&self, builtin: Builtin) -> usize {
        self.get_base_address() + builtin as usize * x64::THUNK_BYTES
    }
}

impl CodeSpace {
    /// Reserves the range, and writes the thunks and the shared stubs into its first page. `for_perf` selects
    /// anonymous memory, the only kind in which `perf` can name functions.
    pub fn new(environment: &CompilerEnvironment, for_perf: bool) -> io::Result<Self> {
        let address_space_limit = limits::get_available_address_space() / ADDRESS_SPACE_DIVISOR;
        let size_bytes = MAX_CODE_SPACE_BYTES.min(address_space_limit).next_multiple_of(PAGE_BYTES);
        let near_data_bytes = (size_bytes / NEAR_DATA_DIVISOR).next_multiple_of(PAGE_BYTES);
        let reservation = Reservation::new_inaccessible(size_bytes + near_data_bytes, RESERVATION_PURPOSE)?;
        let mapping = DualMapping::new(reservation, size_bytes, for_perf)
            .map_err(|cause| RESERVATION_PURPOSE.to_reservation_error(2 * size_bytes, cause))?;
        let near_data_start = mapping.executable_base + size_bytes;
        let cell_allocator =
            Mutex::new(CellAllocator::new(near_data_start..near_data_start + near_data_bytes));
        let lookup_table_bytes = size_bytes / GRANULE_BYTES * size_of::<usize>();
        let lookup_table = Reservation::new_readable(lookup_table_bytes, RESERVATION_PURPOSE)?;
        let chunk_allocator = Mutex::new(ChunkAllocator { top: PAGE_BYTES, free_lists: Default::default() });
        let mut space =
            Self { mapping, cell_allocator, lookup_table, chunk_allocator, stub_addresses: Vec::new() };
        space.write_shared_code(environment);
        Ok(space)
    }

    /// Writes the thunks and then the shared stubs into the first page of a new space.
    fn write_shared_code(&mut self, environment: &CompilerEnvironment) {
        for &builtin in Builtin::VARIANTS {
            // SAFETY: the first page is never allocated as a chunk, and no thread runs code in a new space.
            unsafe { self.write_code(self.get_thunk_address(builtin), &x64::encode_thunk(builtin)) };
        }
        let mut end_address = self.get_base_address() + Builtin::VARIANTS.len() * x64::THUNK_BYTES;
        for &stub in Stub::VARIANTS {
            let address = end_address.next_multiple_of(GRANULE_BYTES);
            let code = stubs::generate_stub(environment, stub, address, self);
            end_address = address + code.len();
            assert!(
                end_address <= self.get_base_address() + PAGE_BYTES,
                "the stubs must fit in the first page"
            );
            // SAFETY: the stub lies in the first page, which is never allocated as a chunk and is not running
            // yet.
            unsafe { self.write_code(address, &code) };
            self.stub_addresses.push((stub, address));
        }
    }

    /// Returns the process that created the space. A forked child must not use the space.
    pub fn get_owner_process(&self) -> OwnerProcess {
        self.mapping.owner_process
    }

    fn get_base_address(&self) -> usize {
        self.mapping.executable_base
    }

    /// Returns the wrapping offset from an address in the executable view to its alias in the writable view.
    pub(crate) fn get_writable_offset(&self) -> usize {
        self.mapping.writable_base.wrapping_sub(self.get_base_address())
    }

    /// Copies `code` to `address`, which is in the executable view.
    ///
    /// # Safety
    /// The caller must own the destination range, and no thread may be running code in it.
    pub(crate) unsafe fn write_code(&self, address: usize, code: &[u8]) {
        debug_assert!(address - self.get_base_address() + code.len() <= self.mapping.size);
        let destination = address.wrapping_add(self.get_writable_offset()) as *mut u8;
        // SAFETY: the caller owns the range, which is mapped in the writable view, and no thread is running
        // it.
        unsafe { destination.copy_from(code.as_ptr(), code.len()) }
    }

    /// Allocates a chunk of at least `min_bytes`, and returns its addresses in the executable view.
    pub(crate) fn allocate_chunk(&self, min_bytes: usize) -> io::Result<Range<usize>> {
        let chunk_bytes = min_bytes.max(PAGE_BYTES).next_power_of_two();
        let size_class = chunk_bytes.ilog2() as usize;
        let mut allocator = self.chunk_allocator.lock();
        let offset = match allocator.free_lists.get_mut(size_class).and_then(Vec::pop) {
            Some(offset) => offset,
            None => self.allocate_from_top(&mut allocator, chunk_bytes)?,
        };
        let start = self.get_base_address() + offset;
        Ok(start..start + chunk_bytes)
    }

    /// Allocates a chunk that has never been used, commits its lookup entries, and returns its offset.
    fn allocate_from_top(&self, allocator: &mut ChunkAllocator, chunk_bytes: usize) -> io::Result<usize> {
        let start_offset = allocator.top;
        let end_offset = start_offset + chunk_bytes;
        if end_offset > self.mapping.size {
            let capacity_mib = self.mapping.size >> 20;
            return Err(io::Error::other(format!("the engine's {capacity_mib} MiB of code space is full")));
        }
        let entries = self.get_lookup_entry_address(start_offset)..self.get_lookup_entry_address(end_offset);
        self.lookup_table.commit_range(entries)?;
        allocator.top = end_offset;
        Ok(start_offset)
    }

    /// Frees a `chunk` from [`Self::allocate_chunk`], when the instance that allocated it is dropped.
    pub(crate) fn free_chunk(&self, chunk: Range<usize>) {
        debug_assert!(chunk.len().is_power_of_two());
        self.register_code(chunk.clone(), std::ptr::null());
        let offset = chunk.start - self.get_base_address();
        // SAFETY: the chunk's instance has been dropped, so no thread is running code in the chunk.
        let is_reusable = unsafe { self.mapping.invalidate_emulator_translations(offset, chunk.len()) };
        if is_reusable {
            let size_class = chunk.len().ilog2() as usize;
            self.chunk_allocator.lock().free_lists[size_class].push(offset);
        }
    }

    /// Returns the address of an unused cell of near data.
    pub(super) fn allocate_cell(&self) -> io::Result<usize> {
        self.cell_allocator.lock().allocate_cell(&self.mapping.reservation)
    }

    pub(super) fn free_cell(&self, address: usize) {
        // In a forked child, a thread that no longer exists may hold the lock.
        if !self.get_owner_process().has_forked() {
            self.cell_allocator.lock().free_cell(address);
        }
    }

    #[inline]
    fn get_lookup_entry_address(&self, offset: usize) -> usize {
        self.lookup_table.get_address_range().start + offset / GRANULE_BYTES * size_of::<usize>()
    }

    #[inline]
    fn find_lookup_entry(&self, address: usize) -> Option<&AtomicPtr<InstalledCode>> {
        let offset = address.wrapping_sub(self.get_base_address());
        if offset >= self.mapping.size {
            return None;
        }
        // SAFETY: the lookup table has a zero-initialized pointer for each granule of the space.
        Some(unsafe { AtomicPtr::from_ptr(self.get_lookup_entry_address(offset) as _) })
    }

    /// Makes [`Self::lookup_code`] return `installed`, which may be null, for each granule in
    /// `address_range`.
    pub(crate) fn register_code(&self, address_range: Range<usize>, installed: *const InstalledCode) {
        for address in address_range.step_by(GRANULE_BYTES) {
            if let Some(entry) = self.find_lookup_entry(address) {
                // Release pairs with the load in `lookup_code`.
                entry.store(installed.cast_mut(), Ordering::Release);
            }
        }
    }

    /// Returns the function that contains `address`. It takes no lock, so a signal handler may call it.
    ///
    /// # Safety
    /// If there is such a function, its [`crate::InstanceCode`] must outlive the result, as it does while the
    /// function is on a thread's stack.
    #[inline]
    pub unsafe fn lookup_code(&self, address: usize) -> Option<&InstalledCode> {
        // Acquire pairs with the store in `register_code`.
        let installed = self.find_lookup_entry(address)?.load(Ordering::Acquire);
        // SAFETY: an entry is null or points at code that its instance keeps alive, and the caller guarantees
        // that the instance outlives the result.
        unsafe { installed.as_ref() }
    }
}
