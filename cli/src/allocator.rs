//! The global allocator, and its effect on transparent huge pages (THP).
//!
//! Huge pages would add tens of megabytes to the allocator's resident memory, and their slow page faults
//! would occur during GC pauses. mimalloc's `no_thp` feature stops it from requesting them, but its
//! constructor then also sets `PR_SET_THP_DISABLE` for the whole process, unless the process inherited that
//! setting from its parent. The GC heap needs huge pages, so `main` restores the inherited setting.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// mimalloc is chosen because compilation makes many small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Whether THP was enabled when the process started. Accesses are relaxed, since only the main thread makes them.
static INHERITED_THP_ENABLED: AtomicBool = AtomicBool::new(false);

/// Priority 100 runs before mimalloc's constructor, whose priority is 101.
// SAFETY: the section holds pointers to C functions. This one makes a system call and stores to an atomic,
// neither of which needs the Rust runtime.
#[unsafe(link_section = ".init_array.00100")]
#[used]
static SAVE_THP_SETTING: extern "C" fn() = save_thp_setting;

extern "C" fn save_thp_setting() {
    let is_enabled = rustix::thread::transparent_huge_pages_are_disabled() == Ok(false);
    INHERITED_THP_ENABLED.store(is_enabled, Relaxed);
}

/// Clears `PR_SET_THP_DISABLE` if mimalloc set it, and leaves an inherited setting unchanged.
pub fn restore_thp_setting() {
    if INHERITED_THP_ENABLED.load(Relaxed) {
        // A sandbox that denies this call has denied mimalloc's too.
        _ = rustix::thread::disable_transparent_huge_pages(false);
    }
}
