//! The stack that Wasm code runs on.

use std::io;
use std::ops::Range;
use stillpoint_gc::memory::{PAGE_BYTES, Reservation, ReservationPurpose};

/// The size of the guard region. A frame larger than a page probes each page, so no frame can skip it.
const GUARD_BYTES: usize = 16 * PAGE_BYTES;

/// A stack, with an inaccessible guard region at its low end.
pub(crate) struct WasmStack {
    reservation: Reservation,
}

impl WasmStack {
    pub fn new(usable_bytes: usize) -> io::Result<Self> {
        // If the reservation fails, the error names its purpose and the option that sets its size.
        let purpose = ReservationPurpose { name: "a stack", size_option: "--stack" };
        let reservation = Reservation::new_inaccessible(GUARD_BYTES + usable_bytes, purpose)?;
        reservation.prevent_huge_pages();
        let stack = Self { reservation };
        stack.reservation.commit_range(stack.get_usable_range())?;
        Ok(stack)
    }

    #[inline]
    pub fn get_usable_range(&self) -> Range<usize> {
        let reserved_range = self.reservation.get_address_range();
        reserved_range.start + GUARD_BYTES..reserved_range.end
    }

    /// Returns whether a fault at `fault_address` is an overflow of this stack. The test of `sp` excludes a
    /// stray pointer in code that runs on another stack.
    pub fn has_overflowed(&self, fault_address: usize, sp: usize) -> bool {
        let reserved_range = self.reservation.get_address_range();
        let guard_range = reserved_range.start..reserved_range.start + GUARD_BYTES;
        guard_range.contains(&fault_address) && reserved_range.contains(&sp)
    }
}
