//! The interface through which the collector stops threads and finds their roots.

use super::names::NumericNames;
use super::{FrameSelection, Mutator, NameResolver, RootSet, RootSource, StackScan};
use crate::events::Location;
use crate::memory::AddressRange;
use crate::object::{Object, RootSlot};

/// Identifies a heap among all heaps that currently exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeapId(pub(crate) usize);

/// The threads that use a heap, as seen from the thread that calls into the heap.
///
/// # Safety
/// Each method must behave as documented for all threads of the heap that [`World::get_heap_id`] identifies.
/// The collector relies on that when it moves and frees objects, so a safe implementation does not compile:
///
/// ```compile_fail,E0200
/// # use stillpoint_gc::*;
/// struct UnsoundWorld(Heap);
/// impl World for UnsoundWorld {
///     fn get_heap_id(&self) -> HeapId { self.0.get_id() }
///     fn stop_the_world(&self, _: &dyn Fn() -> bool, _: &mut dyn FnMut(&WorldStopped)) {}
///     fn run_handshake(&self) {}
///     fn poll_safepoint(&self) {}
///     fn run_in_safe_region(&self, _: &mut dyn FnMut()) {}
/// }
/// ```
pub unsafe trait World {
    /// Returns the ID of the heap that these threads use.
    fn get_heap_id(&self) -> HeapId;

    /// Waits until no other thread is stopping the world. Then, if `is_needed` still returns `true`, stops
    /// every mutator and runs `work`.
    fn stop_the_world(&self, is_needed: &dyn Fn() -> bool, work: &mut dyn FnMut(&WorldStopped));

    /// Returns once every mutator has passed a poll or been in a safe region, with a memory fence at that
    /// point. No mutator is blocked. The caller must be in a safe region.
    fn run_handshake(&self);

    /// Stops the calling thread if a safepoint is pending.
    fn poll_safepoint(&self);

    /// Runs `work`, which must not access any object, without delaying a safepoint.
    fn run_in_safe_region(&self, work: &mut dyn FnMut());

    /// Returns whether another thread may be accessing the objects that the calling thread can reach.
    fn shares_objects(&self) -> bool {
        true
    }

    /// Passes the roots of a few [`FrameSelection::Unscanned`] frames to `_shade_roots`, while their thread
    /// cannot return into them. Those are frames that a pause has left for the marker to scan. Returns
    /// whether there were any such frames. The caller must prevent any pause during the call.
    fn scan_frames_concurrently(&self, _stack_scan: StackScan, _shade_roots: &dyn Fn(&RootSet)) -> bool {
        false
    }
}

/// Proof that no mutator is running, and the only means of access to the mutators' TLABs and roots.
pub struct WorldStopped<'a> {
    pub(crate) mutators: &'a [&'a Mutator],
    pub(crate) root_source: &'a dyn RootSource,
    /// Maps an [`AmbiguousRoot::frame_pc`](crate::AmbiguousRoot::frame_pc) to its location in the program.
    pub resolve_location: &'a dyn Fn(usize) -> Option<Location>,
    /// The names for errors, audits and replays.
    pub names: &'a dyn NameResolver,
}

impl<'a> WorldStopped<'a> {
    /// Asserts that the world is stopped.
    ///
    /// # Safety
    /// While the result exists, no mutator may access an object. `mutators` must be all of the heap's
    /// mutators, and `root_source` must report every reference into the heap that will be used again.
    pub unsafe fn new(mutators: &'a [&'a Mutator], root_source: &'a dyn RootSource) -> Self {
        Self { mutators, root_source, resolve_location: &|_| None, names: &NumericNames }
    }

    /// Returns the memory of each thread's current TLAB, used or not.
    pub(crate) fn list_tlab_ranges(&self) -> Vec<AddressRange> {
        let tlabs = self.mutators.iter().map(|mutator| &mutator.tlab).filter(|tlab| tlab.is_in_use());
        tlabs.flat_map(|tlab| tlab.intersect_holes(&(0..usize::MAX))).collect()
    }

    /// Iterates over the root slots in which the mutators keep the operands of array fills and copies.
    fn iter_operand_slots(&self) -> impl Iterator<Item = RootSlot> {
        self.mutators.iter().flat_map(|mutator| mutator.get_operand_slots())
    }

    /// Whether any thread is stopped in the middle of a bulk operation (a chunked fill or copy) on `array`.
    pub fn is_bulk_operand(&self, array: Object) -> bool {
        self.iter_operand_slots().any(|slot| slot.load() == array.0)
    }

    /// Returns the roots that are not in a stack frame, and those in `frames`. `None` selects no frame.
    pub(crate) fn collect_roots(&self, stack_scan: StackScan, frames: Option<FrameSelection>) -> RootSet {
        let mut roots = RootSet::default();
        roots.exact.extend(self.iter_operand_slots().filter(|slot| slot.load() != 0));
        self.root_source.report_non_stack_roots(stack_scan, &mut roots);
        if let Some(frames) = frames {
            self.root_source.report_frame_roots(frames, stack_scan, &mut roots);
        }
        roots
    }
}
