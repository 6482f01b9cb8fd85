//! Maps the same memory at two addresses, one writable and one executable.
//!
//! The executable view is executable from the start, because `PR_SET_MDWE` and similar sandboxes forbid
//! adding execute permission to an existing mapping.
//!
//! The memory is shared, so `fork` does not copy it. A child process does not inherit the writable view, and
//! [`OwnerProcess::has_forked`] tells it not to use the executable one.

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::io::Result;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use stillpoint_gc::memory::Reservation;

const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const EXECUTABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::EXEC);

/// The number of forks between the original process and this one. Relaxed: it changes only while the process
/// has one thread.
static FORK_GENERATION: AtomicUsize = AtomicUsize::new(0);

extern "C" fn increment_fork_generation() {
    FORK_GENERATION.fetch_add(1, Relaxed);
}

/// Identifies the process that created a resource, by its fork generation.
#[derive(Clone, Copy)]
pub struct OwnerProcess(usize);

impl OwnerProcess {
    /// Returns whether the current process was forked, directly or indirectly, from the owner.
    #[inline]
    pub fn has_forked(self) -> bool {
        self.0 != FORK_GENERATION.load(Relaxed)
    }
}

pub(crate) struct DualMapping {
    /// The range that begins with the executable view, and that unmaps it.
    pub reservation: Reservation,
    /// The start of the writable view, or zero until that view is mapped.
    pub writable_base: usize,
    pub executable_base: usize,
    /// The size of each view, in bytes.
    pub size: usize,
    pub owner_process: OwnerProcess,
    /// Whether a sandbox has refused to make pages executable again. Relaxed: a stale value only costs one
    /// more refusal.
    is_exec_gain_denied: AtomicBool,
}

impl DualMapping {
    /// Maps `size` bytes twice. The executable view replaces the start of `reservation`, which must be unused.
    ///
    /// It prefers an in-memory file, which is charged only for the pages in use, and which emulators can map
    /// twice. It uses anonymous memory if `ulimit -f` is below `size`, if a sandbox refuses the file, or if
    /// `for_perf` is set, because `perf` reads symbol maps only for anonymous memory.
    pub fn new(reservation: Reservation, size: usize, for_perf: bool) -> Result<Self> {
        // The third handler of `pthread_atfork` runs in the child.
        static REGISTER_FORK_HANDLER: Once = Once::new();
        REGISTER_FORK_HANDLER.call_once(|| {
            // SAFETY: the handler only increments an atomic counter.
            _ = unsafe { libc::pthread_atfork(None, None, Some(increment_fork_generation)) };
        });
        let fits_in_file = getrlimit(Resource::Fsize).current.is_none_or(|limit| limit >= size as u64);
        let address_range = reservation.get_address_range();
        assert!(size <= address_range.len());
        let mut mapping = Self {
            reservation,
            writable_base: 0,
            executable_base: address_range.start,
            size,
            owner_process: OwnerProcess(FORK_GENERATION.load(Relaxed)),
            is_exec_gain_denied: AtomicBool::new(false),
        };
        if fits_in_file && !for_perf {
            mapping.map_file().or_else(|_| mapping.map_anonymous())?;
        } else {
            mapping.map_anonymous()?;
        }
        // SAFETY: `mapping` owns the view, and this advice does not change its contents.
        unsafe { mm::madvise(mapping.writable_base as _, size, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    fn map_file(&mut self) -> Result<()> {
        let file = memfd_create("stillpoint-code", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, self.size as u64)?;
        // SAFETY: the executable view replaces an unused part of `reservation`, and the kernel chooses the
        // address of the writable one.
        unsafe {
            mm::mmap(
                self.executable_base as _,
                self.size,
                EXECUTABLE,
                MapFlags::SHARED | MapFlags::FIXED,
                &file,
                0,
            )?;
            self.writable_base =
                mm::mmap(null_mut(), self.size, WRITABLE, MapFlags::SHARED, &file, 0)? as usize;
        }
        Ok(())
    }

    fn map_anonymous(&mut self) -> Result<()> {
        let flags = MapFlags::SHARED | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: the executable view replaces an unused part of `reservation`. Remapping zero bytes of a shared
        // mapping creates a second view of it, at an address that the kernel chooses.
        unsafe {
            let executable = mm::mmap_anonymous(self.executable_base as _, self.size, EXECUTABLE, flags)?;
            self.writable_base = mm::mremap(executable, 0, self.size, MremapFlags::MAYMOVE)? as usize;
            mm::mprotect(self.writable_base as _, self.size, MprotectFlags::READ | MprotectFlags::WRITE)
        }
    }

    /// Makes Valgrind and QEMU discard their translations of the `length` bytes at `offset`. They do so only
    /// when pages stop being executable, and do not observe writes through the writable view.
    ///
    /// Returns whether the pages can be reused. In a sandbox that refuses to restore execute permission, the
    /// first call leaves its pages inaccessible and returns `false`, and later calls change no permissions.
    ///
    /// # Safety
    /// No thread may be running code in the pages.
    #[must_use]
    pub unsafe fn invalidate_emulator_translations(&self, offset: usize, length: usize) -> bool {
        debug_assert!(offset + length <= self.size);
        let address = (self.executable_base + offset) as _;
        // SAFETY: the pages belong to this mapping, and the caller guarantees that no thread is running them.
        let set_protection = |protection| unsafe { mm::mprotect(address, length, protection) }.is_ok();
        // Removing the permissions fails if the process has too many mappings. If it is skipped or fails, the
        // pages are still executable, and so can be reused.
        if self.is_exec_gain_denied.load(Relaxed) || !set_protection(MprotectFlags::empty()) {
            return true;
        }
        let is_executable = set_protection(MprotectFlags::READ | MprotectFlags::EXEC);
        self.is_exec_gain_denied.fetch_or(!is_executable, Relaxed);
        is_executable
    }
}

impl Drop for DualMapping {
    fn drop(&mut self) {
        // In a forked child, another mapping may occupy the addresses of the writable view.
        if self.writable_base != 0 && !self.owner_process.has_forked() {
            // SAFETY: `self` owns the view, and any thread that writes to it keeps `self` alive.
            let _ = unsafe { mm::munmap(self.writable_base as _, self.size) };
        }
    }
}
