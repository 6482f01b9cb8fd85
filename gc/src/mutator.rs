//! The per-thread state of a mutator, and the interfaces to the compiler and to the runtime.
//!
//! All of a thread's state is relaxed atomics. The thread uses it while it runs, the collector uses it while
//! the thread is stopped, and the safepoint protocol orders the two.

pub mod elements;
pub mod fast_paths;
mod log_buffer;
mod names;
mod nursery;
mod roots;
mod satb_queue;
mod saturation;
mod store_filter;
mod tlab;
mod world;

pub use fast_paths::FastPaths;
pub(crate) use log_buffer::LogBuffer;
pub use names::{NameResolver, NamedRoot};
pub(crate) use nursery::{AllocationFailure, AllocationRequest, Nursery};
pub use roots::{FrameSelection, RootSet, RootSource, StackScan};
pub(crate) use satb_queue::SatbEntry;
pub use world::{HeapId, World, WorldStopped};

use crate::object::RootSlot;
use satb_queue::SatbQueue;
use saturation::SaturationSampler;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use store_filter::StoreFilter;
pub use tlab::HoleStep;
pub(crate) use tlab::{Hole, MAX_SHORT_OBJECT_BYTES, MAX_UNSEGREGATED_BYTES, Tlab};

/// An object larger than this is never allocated from a TLAB. In a heap with a mature space, it gets pages of
/// its own.
pub(crate) const LARGE_OBJECT_THRESHOLD_BYTES: usize = 256 << 10;

/// The heap's state for one thread. Compiled code accesses it at the offsets in [`FastPaths`].
#[derive(Default)]
#[repr(C)]
pub struct Mutator {
    pub(crate) tlab: Tlab,
    pub(crate) store_filter: StoreFilter,
    pub(crate) saturation_sampler: SaturationSampler,
    /// This thread's allocation count under `--stress N`, which forces a collection at every Nth allocation.
    pub(crate) stress_allocation_count: AtomicU64,
    /// The bytes of TLABs that this thread has acquired since it last checked whether marking needs
    /// an assist.
    pub(crate) bytes_since_assist_check: AtomicUsize,
    /// Roots for the operands of a *bulk operation* (an array fill or copy), which polls between chunks.
    operand_roots: [AtomicUsize; 2],
    /// The buffer in which this thread's barrier logs overwritten field values for reference counting, or
    /// null.
    pub(crate) log_buffer: AtomicPtr<LogBuffer>,
    pub(crate) satb_queue: SatbQueue,
}

impl Mutator {
    pub(crate) fn get_operand_slots(&self) -> [RootSlot; 2] {
        self.operand_roots.each_ref().map(|root| RootSlot(root.as_ptr() as usize))
    }

    /// Returns the bytes that this thread has allocated since the last collection. The heap's statistics do
    /// not include those bytes yet.
    pub fn get_uncounted_bytes(&self) -> usize {
        self.tlab.get_allocated_bytes()
    }

    /// Returns the bytes that this thread has allocated since it started.
    pub fn get_total_allocated_bytes(&self) -> usize {
        self.tlab.get_total_allocated_bytes()
    }

    /// Makes compiled code take the allocation slow path before it has allocated more than `distance_bytes`.
    /// The request lasts until the next slow path. Only the mutator's own thread may make it. The allocation
    /// profiler samples objects this way.
    pub fn request_slow_path_within(&self, distance_bytes: usize) {
        self.tlab.request_slow_path_within(distance_bytes);
    }
}
