//! Address space that is reserved up front and *committed* (made writable) on demand.
//!
//! Linux counts only writable pages against `ulimit -d` and strict overcommit, so a reservation alone costs
//! nothing under either. Even committed pages take physical memory only once they are touched.

use super::{HUGE_PAGE_BYTES, PAGE_BYTES};
use bytesize::ByteSize;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

/// Describes a reservation in the error message for a failure to map or commit it.
#[derive(Clone, Copy)]
pub struct ReservationPurpose {
    /// Completes the message "cannot reserve 1 GiB for ...".
    pub name: &'static str,
    /// The command-line option that shrinks this reservation, or that leaves more address space for it.
    pub size_option: &'static str,
}

impl ReservationPurpose {
    /// The heap, or one of the side tables whose size is proportional to it.
    pub const HEAP: Self = Self { name: "the heap", size_option: "--heap" };

    /// Describes a reservation of a fixed size, for which only a smaller heap can free address space.
    pub const fn with_fixed_size(name: &'static str) -> Self {
        Self { name, ..Self::HEAP }
    }

    /// Returns the error to report when the operating system refuses `size_bytes` with `cause`.
    pub fn to_reservation_error(self, size_bytes: usize, cause: impl Into<io::Error>) -> io::Error {
        let Self { name, size_option } = self;
        let cause: io::Error = cause.into();
        let mut message = format!("cannot reserve {} for {name}: {cause}", ByteSize(size_bytes as u64));
        if cause.kind() == io::ErrorKind::OutOfMemory {
            message += &format!("; try a smaller {size_option}");
        }
        io::Error::new(cause.kind(), message)
    }
}

/// An anonymous mapping, whose pages are initially zero.
pub struct Reservation {
    start: usize,
    size_bytes: usize,
    purpose: ReservationPurpose,
}

const ANY_ADDRESS: usize = 0;

impl Reservation {
    /// The kernel uses `preferred_address` if it is not zero and the range there is free.
    fn map_anonymous(
        preferred_address: usize,
        min_bytes: usize,
        protection: ProtFlags,
        purpose: ReservationPurpose,
    ) -> io::Result<Self> {
        let size_bytes = min_bytes.next_multiple_of(PAGE_BYTES);
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: without `MapFlags::FIXED`, no existing mapping is replaced.
        match unsafe { mm::mmap_anonymous(preferred_address as _, size_bytes, protection, flags) } {
            Ok(start) => Ok(Self { start: start as usize, size_bytes, purpose }),
            Err(cause) => Err(purpose.to_reservation_error(size_bytes, cause)),
        }
    }

    /// Reserves pages that fault on any access until they are committed.
    pub fn new_inaccessible(size_bytes: usize, purpose: ReservationPurpose) -> io::Result<Self> {
        Self::map_anonymous(ANY_ADDRESS, size_bytes, ProtFlags::empty(), purpose)
    }

    /// Reserves pages that read as zero, and that become writable when they are committed.
    pub fn new_readable(size_bytes: usize, purpose: ReservationPurpose) -> io::Result<Self> {
        Self::map_anonymous(ANY_ADDRESS, size_bytes, ProtFlags::READ, purpose)
    }

    /// Like [`Self::new_readable`], but starts at `preferred_address` if that range is free.
    pub(crate) fn new_readable_near(
        preferred_address: usize,
        size_bytes: usize,
        purpose: ReservationPurpose,
    ) -> io::Result<Self> {
        Self::map_anonymous(preferred_address, size_bytes, ProtFlags::READ, purpose)
    }

    /// Reserves pages and commits all of them.
    pub fn new_committed(size_bytes: usize, purpose: ReservationPurpose) -> io::Result<Self> {
        Self::map_anonymous(ANY_ADDRESS, size_bytes, ProtFlags::READ | ProtFlags::WRITE, purpose)
    }

    /// Reserves `size_bytes` that start on a huge page boundary above 4 GiB, so that no 32-bit integer can be
    /// mistaken for an address in them. Returns the reservation, which may be larger, and that start address.
    pub(crate) fn new_above_4_gib(
        size_bytes: usize,
        alignment: usize,
        purpose: ReservationPurpose,
    ) -> io::Result<(Self, usize)> {
        const MIN_ADDRESS: usize = 1 << 32;
        let mut reservation = Self::new_inaccessible(size_bytes + alignment, purpose)?;
        if reservation.start < MIN_ADDRESS {
            // Valgrind allocates the lowest addresses first. With 4 GiB added, the reservation has
            // `size_bytes` above 4 GiB wherever it starts.
            drop(reservation);
            reservation = Self::new_inaccessible(MIN_ADDRESS + size_bytes + alignment, purpose)?;
        }
        let start = reservation.start.max(MIN_ADDRESS).next_multiple_of(alignment);
        debug_assert!(start + size_bytes <= reservation.get_address_range().end);
        Ok((reservation, start))
    }

    /// Returns the reserved addresses.
    #[inline]
    pub fn get_address_range(&self) -> Range<usize> {
        self.start..self.start + self.size_bytes
    }

    /// Returns the start and the size of the pages that overlap `range`, which must be reserved.
    fn get_page_span(&self, range: Range<usize>) -> (*mut std::ffi::c_void, usize) {
        assert!(self.start <= range.start && range.end <= self.get_address_range().end);
        let start = range.start & !(PAGE_BYTES - 1);
        let size_bytes = range.end.next_multiple_of(PAGE_BYTES).saturating_sub(start);
        (start as _, size_bytes)
    }

    /// Makes the pages that overlap `range` readable and writable.
    pub fn commit_range(&self, range: Range<usize>) -> io::Result<()> {
        let (start, size_bytes) = self.get_page_span(range);
        if size_bytes == 0 {
            // Linux accepts an empty range, but QEMU does not.
            return Ok(());
        }
        // SAFETY: the pages belong to this reservation, and lose no permission.
        let result = unsafe { mm::mprotect(start, size_bytes, MprotectFlags::READ | MprotectFlags::WRITE) };
        result.map_err(|cause| self.purpose.to_reservation_error(size_bytes, cause))
    }

    /// Makes any access to the pages that overlap `range` fault.
    ///
    /// # Safety
    /// Any code that accesses those pages must be prepared for the fault.
    pub unsafe fn make_inaccessible(&self, range: Range<usize>) -> io::Result<()> {
        let (start, size_bytes) = self.get_page_span(range);
        // SAFETY: the pages belong to this reservation, and the caller is responsible for later accesses.
        unsafe { mm::mprotect(start, size_bytes, MprotectFlags::empty()) }?;
        Ok(())
    }

    fn advise_range(&self, range: Range<usize>, advice: Advice) -> rustix::io::Result<()> {
        let (start, size_bytes) = self.get_page_span(range);
        // SAFETY: the pages are accessed only through raw pointers and atomics, so no Rust reference assumes
        // that their contents stay unchanged.
        unsafe { mm::madvise(start, size_bytes, advice) }
    }

    /// Requests huge pages for the reserved part of `range`.
    pub fn prefer_huge_pages(&self, range: Range<usize>) {
        let end = range.end.min(self.get_address_range().end);
        // A kernel without huge pages rejects the advice, which only costs speed.
        let _ = self.advise_range(range.start.min(end)..end, Advice::LinuxHugepage);
    }

    /// Prevents huge pages, even if the system uses them by default.
    pub fn prevent_huge_pages(&self) {
        // A kernel without huge pages rejects the advice.
        let _ = self.advise_range(self.get_address_range(), Advice::LinuxNoHugepage);
    }

    /// Immediately replaces the small pages of `range`, for which huge pages have been requested, with huge
    /// ones. If the kernel cannot, `khugepaged` may do it later.
    pub fn collapse_into_huge_pages(&self, range: Range<usize>) {
        let (start, size_bytes) = self.get_page_span(range);
        // SAFETY: the pages belong to this reservation, and keep their contents.
        unsafe { libc::madvise(start, size_bytes, libc::MADV_COLLAPSE) };
    }

    /// Returns the number of resident small pages in the huge page at `huge_page_start`.
    pub fn count_resident_pages(&self, huge_page_start: usize) -> usize {
        const RESIDENT_BIT: u8 = 1;
        let (start, size_bytes) = self.get_page_span(huge_page_start..huge_page_start + HUGE_PAGE_BYTES);
        assert_eq!(size_bytes, HUGE_PAGE_BYTES);
        let mut page_states = [0; HUGE_PAGE_BYTES / PAGE_BYTES];
        // SAFETY: the pages are mapped, and `page_states` has one byte for each.
        unsafe { libc::mincore(start, size_bytes, page_states.as_mut_ptr()) };
        page_states.iter().filter(|&state| state & RESIDENT_BIT != 0).count()
    }

    /// Returns whether every byte is zero in the page at `page_start`, which must be committed.
    pub fn is_page_zero(&self, page_start: usize) -> bool {
        let words = &self.as_atomic_words()[(page_start - self.start) / size_of::<usize>()..];
        // Relaxed: pairs with nothing, so a concurrent write may be missed.
        words[..PAGE_BYTES / size_of::<usize>()].iter().all(|word| word.load(Relaxed) == 0)
    }

    /// Faults in the pages of `range`, which must be committed, without changing their contents.
    ///
    /// `MADV_POPULATE_WRITE` would hold the lock on the whole address space, and so block a pause that maps
    /// any memory. A page fault locks only its own mapping.
    pub(crate) fn prefault_range(&self, range: Range<usize>) {
        let (start, size_bytes) = self.get_page_span(range);
        let pages = &self.as_atomic_bytes()[start as usize - self.start..][..size_bytes];
        for first_byte in pages.iter().step_by(PAGE_BYTES) {
            // The compare-and-swap takes a write fault even if the byte is not 0. Relaxed: it never changes
            // the value.
            let _ = first_byte.compare_exchange(0, 0, Relaxed, Relaxed);
        }
    }

    /// Releases the pages that lie entirely within `range`, which must be committed, to the operating
    /// system. They read as zero afterward.
    pub(crate) fn release_to_os(&self, range: Range<usize>) {
        let start = range.start.next_multiple_of(PAGE_BYTES);
        let end = range.end & !(PAGE_BYTES - 1);
        if start < end && self.advise_range(start..end, Advice::LinuxDontNeed).is_err() {
            // The kernel does not release pages that the process has locked, so they are zeroed instead.
            // SAFETY: the pages are committed, and are accessed only through raw pointers and atomics.
            unsafe { (start as *mut u8).write_bytes(0, end - start) };
        }
    }

    /// Returns the whole reservation, which must be readable, as bytes.
    #[inline]
    pub(crate) fn as_atomic_bytes(&self) -> &[AtomicU8] {
        // SAFETY: the mapping is initialized, lives as long as `self`, and is shared only as atomics.
        unsafe { std::slice::from_raw_parts(self.start as _, self.size_bytes) }
    }

    /// Returns the whole reservation, which must be readable, as words.
    #[inline]
    pub(crate) fn as_atomic_words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and initialized, lives as long as `self`, and is shared only as
        // atomics.
        unsafe { std::slice::from_raw_parts(self.start as _, self.size_bytes / size_of::<u64>()) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the pages belong to this reservation, which every user of their addresses keeps alive.
        let _ = unsafe { mm::munmap(self.start as _, self.size_bytes) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_pages_read_as_zero_even_if_locked() {
        let reservation = Reservation::new_committed(2 * HUGE_PAGE_BYTES, ReservationPurpose::HEAP).unwrap();
        let range = reservation.get_address_range();
        let page_start = range.start.next_multiple_of(HUGE_PAGE_BYTES);
        let byte = &reservation.as_atomic_bytes()[page_start - range.start];
        // The kernel refuses to release a locked page, so `release_to_os` must zero it instead.
        byte.store(7, Relaxed);
        // SAFETY: the page is mapped.
        unsafe { mm::mlock(page_start as _, PAGE_BYTES) }.unwrap();
        reservation.release_to_os(range);
        assert_eq!(byte.load(Relaxed), 0);
    }
}
