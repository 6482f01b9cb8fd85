//! The mark-sweep collector (McCarthy 1960), with one generation.
//!
//! 1. Mutators allocate in the holes of the mature space. A mutator that has filled a TLAB *publishes* its
//!    objects: it sets their bits in the live bitmap, so from then on they count as old.
//! 2. The heap is marked, in one pause or in a concurrent cycle. Objects that are published during a cycle
//!    are black.
//! 3. Lazy sweeping finds the new holes.
//!
//! No object moves, and the pauses of a cycle do not grow with the allocation rate. The cost is that every
//! collection traces all live objects. With concurrent marking and the hybrid barrier, which shades both the
//! overwritten and the stored reference, this is Go's design. With ambiguous roots, `marking stw` and `scan-heap conservative`, it is Boehm's.

use super::{Plan, PlanFactory};
use crate::collection::{CollectionContext, CollectionResult};
use crate::components::CommonComponents;
use crate::error::HeapError;
use crate::events::{CollectionKind, CollectionReason};
use crate::memory::AddressRange;
use crate::mutator::{AllocationFailure, AllocationRequest, Hole, LARGE_OBJECT_THRESHOLD_BYTES, Mutator};
use crate::object::{Object, ObjectHeader};
use crate::old::{ConcurrentCollector, OldGeneration, TracingOldGeneration};
use crate::policy::{self, CollectionCause, MarkingStatus};
use crate::space::{HoleNursery, MatureSpace, Space};
use parking_lot::RwLock;
use std::sync::Arc;

/// The bytes of holes that one refill takes from the mature space. Mutators share them without an exclusive
/// lock, and between refills they ask the pacer whether a pause is due.
const NURSERY_REFILL_BYTES: usize = 256 << 10;
/// Every hole is used, whatever its size.
const PREFERRED_HOLE_BYTES: usize = 0;

pub(super) const FACTORY: PlanFactory = PlanFactory {
    compute_region_sizes: |_, limit_bytes| MatureSpace::compute_region_sizes(limit_bytes),
    create_plan: |common| {
        Ok(Box::new(MarkSweep {
            old: TracingOldGeneration::new(common.clone()),
            hole_nursery: HoleNursery::new(common.heap_memory.clone(), PREFERRED_HOLE_BYTES).into(),
            common,
        }))
    },
};

struct MarkSweep {
    common: Arc<CommonComponents>,
    old: TracingOldGeneration,
    /// The holes that mutators currently allocate in. Locked for reading to allocate, and for writing to
    /// refill.
    hole_nursery: RwLock<HoleNursery>,
}

impl MarkSweep {
    /// Returns whether `request` may take more of the mature space before the next pause. A request that has
    /// already caused a collection always may.
    fn can_allocate_without_pause(&self, request: AllocationRequest) -> bool {
        let is_promoting = true;
        request.has_collected || !self.old.needs_pause(is_promoting)
    }
}

impl Plan for MarkSweep {
    fn allocate_tlab(&self, request: AllocationRequest, later_holes: &mut Vec<Hole>) -> Option<AddressRange> {
        let mature_space = self.old.get_mature_space();
        let has_aged_objects = false;
        let mut has_refilled = false;
        loop {
            let nursery = self.hole_nursery.read();
            match nursery.allocate_tlab(request, has_aged_objects, later_holes) {
                Ok(range) => return Some(range),
                Err(_) if !self.can_allocate_without_pause(request) => return None,
                Err(AllocationFailure::Exhausted) if !has_refilled => drop(nursery),
                Err(_) => return nursery.allocate_overflow(&mut mature_space.lock(), request),
            }
            let mut nursery = self.hole_nursery.write();
            // Another thread may have refilled the nursery between the two locks.
            if nursery.is_exhausted() {
                nursery.prepare_nursery(&mut mature_space.lock(), NURSERY_REFILL_BYTES, request.min_bytes)?;
                has_refilled = true;
            }
        }
    }

    fn promotes_in_place(&self) -> bool {
        true
    }

    fn allocate_large_object(
        &self,
        header: ObjectHeader,
        request: AllocationRequest,
    ) -> Option<(Object, usize)> {
        if !self.can_allocate_without_pause(request) {
            return None;
        }
        self.old.allocate_large_object(header, request.min_bytes)
    }

    fn report_allocated_objects(&self, objects: AddressRange) {
        self.old.publish_old_objects(objects);
    }

    fn get_young_ranges(&self) -> Vec<AddressRange> {
        Vec::new()
    }

    fn list_spaces(&self) -> Vec<Space> {
        self.old.get_mature_space().lock().list_spaces()
    }

    fn get_used_bytes(&self) -> usize {
        self.old.get_used_bytes()
    }

    fn get_footprint_bytes(&self) -> usize {
        self.old.get_mature_space().lock().get_resident_bytes()
    }

    fn select_collection(&self, cause: CollectionCause) -> (CollectionKind, CollectionReason) {
        // An allocation fails only if a pause is due or the holes have run out, so it calls for a marking.
        let has_run_out =
            matches!(cause, CollectionCause::Allocation(_)) && !self.old.get_pacer().is_heap_nearly_full();
        let status = match self.old.get_marking_status() {
            MarkingStatus::Idle(None) if has_run_out => MarkingStatus::Idle(Some(cause.get_reason())),
            status => status,
        };
        match (policy::select_collection(cause, status, self.common.config.marking), status) {
            // With one generation, there is no smaller collection.
            ((CollectionKind::Young, reason), MarkingStatus::Idle(_)) => (CollectionKind::Old, reason),
            (selection, _) => selection,
        }
    }

    fn flush_buffers(&mut self, mutators: &[&Mutator]) {
        self.old.flush_buffers(mutators);
    }

    fn collect_garbage(&mut self, context: &CollectionContext) -> Result<CollectionResult, HeapError> {
        debug_assert!(context.young_ranges.is_empty());
        // Every object has been published, so all finalizers move to the old list.
        self.common.finalizers.lock().promote_all_entries();
        let result = self.old.collect_garbage(context)?;
        // `kind` is `None` if the pause has neither begun nor ended a marking.
        if result.kind.is_some_and(|kind| kind != CollectionKind::InitialMark) {
            // The sweep that has just begun reclaims the nursery's blocks.
            *self.hole_nursery.get_mut() =
                HoleNursery::new(self.common.heap_memory.clone(), PREFERRED_HOLE_BYTES);
        }
        Ok(result)
    }

    fn prepare_allocation_space(&mut self, cause: CollectionCause) -> bool {
        let requested_bytes = cause.get_requested_bytes();
        if requested_bytes == 0 {
            return true;
        }
        let mature_space = &mut *self.old.get_mature_space().lock();
        if requested_bytes > LARGE_OBJECT_THRESHOLD_BYTES {
            return mature_space.can_fit_large_object(requested_bytes);
        }
        let limit_bytes = mature_space.heap_memory.limit_bytes;
        let holes = self.hole_nursery.get_mut();
        let available_bytes = holes.prepare_nursery(mature_space, NURSERY_REFILL_BYTES, requested_bytes);
        available_bytes
            .is_some_and(|bytes| policy::has_minimum_free_space(bytes, NURSERY_REFILL_BYTES, limit_bytes))
    }

    fn get_concurrent_collector(&self) -> Option<&dyn ConcurrentCollector> {
        Some(&self.old)
    }
}
