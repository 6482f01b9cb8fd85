//! Read-only access to the heap's objects from outside the collector, for the profiler.

use super::Heap;
use crate::memory::{AddressRange, is_in_range};
use crate::mutator::{StackScan, WorldStopped};
use crate::object::{ExactScanner, HeapMemory, Object};
use crate::trace::ObjectFinder;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// A view of the objects of a heap whose world is stopped.
pub struct HeapInspector<'a> {
    heap: &'a Heap,
    heap_memory: &'a HeapMemory,
    /// The result of `Plan::get_young_ranges`.
    young_ranges: Vec<AddressRange>,
    /// How the stacks can be scanned. `None` if the heap never collects.
    pub stack_scan: Option<StackScan>,
}

impl Heap {
    /// Makes the heap parsable by covering the unused part of each TLAB with a filler object, and returns a
    /// view of it. `stopped_world` must be this heap's world.
    pub fn create_inspector<'a>(&'a self, stopped_world: &'a WorldStopped) -> HeapInspector<'a> {
        let collector = self.collector.read();
        for mutator in stopped_world.mutators {
            mutator.tlab.make_parsable();
            collector.report_allocated_objects(&mutator.tlab);
        }
        HeapInspector {
            heap: self,
            heap_memory: &self.common.heap_memory,
            young_ranges: collector.plan.get_young_ranges(),
            stack_scan: collector.mode.collects().then(|| collector.get_stack_scan()),
        }
    }

    /// Returns how the current mode scans stacks, or `None` if the heap never collects.
    pub fn get_stack_scan(&self) -> Option<StackScan> {
        let collector = self.collector.read();
        collector.mode.collects().then(|| collector.get_stack_scan())
    }

    /// Returns the number of pauses that have begun. A reachable object is neither moved nor freed while this
    /// stays the same.
    #[inline]
    pub fn get_pause_count(&self) -> u64 {
        // Relaxed: the count changes only while the world is stopped, which orders it with every mutator.
        self.pause_count.load(Relaxed)
    }

    /// Returns the size of all objects that have not been freed, live or dead.
    pub fn get_used_bytes(&self) -> usize {
        self.collector.read().plan.get_used_bytes()
    }

    /// Tracks `object` weakly until it dies, so that [`HeapInspector::list_tracked_objects`] lists it with
    /// `tracking_id`.
    ///
    /// # Safety
    /// As for [`Self::register_finalizer`]. The object need not be initialized yet.
    pub unsafe fn track_object(&self, object: Object, tracking_id: usize) {
        debug_assert!(self.common.heap_memory.heap_range.contains(&object.0));
        self.common.finalizers.lock().track_object(object, tracking_id);
    }
}

impl HeapInspector<'_> {
    /// Returns the referent of `reference`, if it is in the heap.
    ///
    /// # Safety
    /// `reference` must be the value of a root.
    #[inline]
    pub unsafe fn resolve_reference(&self, reference: usize) -> Option<Object> {
        is_in_range(&self.heap_memory.heap_range, reference).then_some(Object(reference))
    }

    /// Returns the object that an arbitrary `word` points at or into, if there is one.
    pub fn find_containing_object(&self, word: usize) -> Option<Object> {
        ObjectFinder { heap_memory: self.heap_memory, young_ranges: &self.young_ranges }.find_object(word)
    }

    /// Returns the tag of the shape of `object`: the value that the runtime passed to `Heap::define_shapes`.
    ///
    /// # Safety
    /// As for [`Self::scan_object`].
    #[inline]
    pub unsafe fn get_shape_tag(&self, object: Object) -> u32 {
        self.heap_memory.shapes.get_tag(object)
    }

    /// Calls `visit_referent` with the offset and the referent of each field of `object` that lies within
    /// `offsets` and points into the heap. Returns the size of `object`.
    ///
    /// # Safety
    /// `object` must come from this inspector, but not from [`Self::list_tracked_objects`].
    #[inline]
    pub unsafe fn scan_object(
        &self,
        object: Object,
        offsets: Range<usize>,
        mut visit_referent: impl FnMut(usize, Object),
    ) -> usize {
        let heap_range = &self.heap_memory.heap_range;
        debug_assert!(is_in_range(heap_range, object.0));
        let header = object.load_header();
        let shape = self.heap_memory.shapes.get(header.get_shape_id());
        let field_range = object.0 + offsets.start..object.0.saturating_add(offsets.end);
        shape.for_each_slot_in_range::<ExactScanner>(object, header, &field_range, |field| {
            let reference = field.load();
            if is_in_range(heap_range, reference) {
                visit_referent(field.0 - object.0, Object(reference));
            }
        });
        shape.get_object_bytes(header)
    }

    /// Returns the tracked objects, each with its tracking ID. Some may be dead, and those must not be read.
    pub fn list_tracked_objects(&self) -> Vec<(Object, usize)> {
        // After an evacuation, the finalizer table keeps the objects' old addresses until the marking cycle
        // ends, so forwarding addresses are followed here. Relaxed: the world is stopped.
        let has_evacuated = self.heap_memory.has_evacuated.load(Relaxed);
        let find_current_address = |object: Object| {
            if has_evacuated && !self.heap_memory.is_old(object.0) {
                object.load_header().get_forwarded_object().unwrap_or(object)
            } else {
                object
            }
        };
        let finalizers = self.heap.common.finalizers.lock();
        finalizers
            .iter_tracked_objects()
            .map(|(object, tracking_id)| (find_current_address(object), tracking_id))
            .collect()
    }
}
