//! The [`Plan`] trait that every collector implements.

use crate::collection::{CollectionContext, CollectionResult};
use crate::error::HeapError;
use crate::events::{CollectionKind, CollectionReason};
use crate::memory::AddressRange;
use crate::mutator::{AllocationRequest, Hole, Mutator, StackScan, WorldStopped};
use crate::object::{HeapMemory, Object, ObjectHeader};
use crate::old::ConcurrentCollector;
use crate::policy::CollectionCause;
use crate::replay_recorder::StoppedHeap;
use crate::space::Space;

/// A collector. Running mutators and workers share it, and a pause has exclusive access.
pub(crate) trait Plan: Send + Sync {
    /// Returns memory for a new object and a TLAB, or `None` if a collection is required. If it is less than desired, the
    /// plan may append more of the TLAB to `later_holes`, in address order.
    fn allocate_tlab(&self, request: AllocationRequest, later_holes: &mut Vec<Hole>) -> Option<AddressRange>;

    /// Returns whether the objects that are being allocated will stay where they are if they survive.
    fn promotes_in_place(&self) -> bool {
        false
    }

    /// Allocates a large object and stores `header` in it. Returns the object and the length of its prefix
    /// that may be non-zero, or `None` if a collection is required. `header` must describe no references, so
    /// an array of references at first has the header of a filler.
    fn allocate_large_object(
        &self,
        header: ObjectHeader,
        request: AllocationRequest,
    ) -> Option<(Object, usize)> {
        let range = self.allocate_tlab(request, &mut Vec::new())?;
        debug_assert_eq!(range.len(), request.min_bytes);
        let object = Object(range.start);
        object.store_header(header);
        Some((object, request.min_bytes))
    }

    /// Called with the bounds of the `_objects` that a mutator has allocated, before its next TLAB refill and
    /// before a collection. Old objects may lie among them.
    fn report_allocated_objects(&self, _objects: AddressRange) {}

    /// Returns the memory of the objects that are not old, in address order. Old objects may lie among
    /// them, but no free memory. In a plan without a mature space, no object is old.
    fn get_young_ranges(&self) -> Vec<AddressRange>;

    /// Returns whether the pause that has just ended has left any object that is not old.
    fn has_young_objects(&self) -> bool {
        !self.get_young_ranges().is_empty()
    }

    /// After a marking has ended, returns the address ranges of the objects that it may not have visited.
    /// Their shapes must not be freed.
    fn get_untraced_ranges(&self) -> Vec<AddressRange> {
        self.get_young_ranges()
    }

    /// Returns the plan's spaces. An address belongs to the first one that contains it.
    fn list_spaces(&self) -> Vec<Space>;

    /// Returns the size of all objects that have not been freed.
    fn get_used_bytes(&self) -> usize;

    /// Returns the heap's resident memory, free space included. The heap limit bounds this.
    fn get_footprint_bytes(&self) -> usize;

    /// Selects the collection for a pause that has `cause`.
    fn select_collection(&self, cause: CollectionCause) -> (CollectionKind, CollectionReason) {
        (
            if cause == CollectionCause::Full { CollectionKind::Full } else { CollectionKind::Old },
            cause.get_reason(),
        )
    }

    /// Takes over what `_mutators` have buffered for the collector, before the heap is verified or collected.
    fn flush_buffers(&mut self, _mutators: &[&Mutator]) {}

    /// Runs one collection, with the world stopped.
    fn collect_garbage(&mut self, context: &CollectionContext) -> Result<CollectionResult, HeapError>;

    /// Prepares memory for allocation, at startup and after each collection. Returns whether there is enough
    /// to resume, including the allocation that `cause` requests.
    fn prepare_allocation_space(&mut self, cause: CollectionCause) -> bool;

    /// Returns a range that contains every object that the next young collection will trace. The barrier uses
    /// it to filter stores.
    fn get_young_bounds(&self) -> AddressRange {
        0..0
    }

    /// Returns the part of the plan that works while mutators run, if there is one.
    fn get_concurrent_collector(&self) -> Option<&dyn ConcurrentCollector> {
        None
    }

    /// Returns the bytes of concurrent work that a mutator owes for each byte that it allocates now.
    fn compute_assist_rate(&self) -> usize {
        let pending_promotion_bytes = 0;
        self.get_concurrent_collector()
            .map_or(0, |collector| collector.compute_assist_rate(pending_promotion_bytes))
    }

    /// Activates the plan's other young generation. Only a switchable heap has one.
    fn switch_young_generation(&mut self) {}

    /// Returns what the recorder of a replay needs to know of this plan.
    fn describe_stopped_heap<'a>(
        &'a self,
        heap_memory: &'a HeapMemory,
        stopped_world: &'a WorldStopped,
        stack_scan: Option<StackScan>,
    ) -> StoppedHeap<'a> {
        let cycle = self.get_concurrent_collector().map(ConcurrentCollector::get_marking_cycle);
        StoppedHeap {
            heap_memory,
            stopped_world,
            stack_scan,
            spaces: self.list_spaces(),
            young_ranges: self.get_young_ranges(),
            marking_cycle: cycle.filter(|cycle| cycle.is_in_progress()),
            used_bytes: self.get_used_bytes(),
        }
    }
}
