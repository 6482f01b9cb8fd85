//! The semispace collector (Fenichel and Yochelson 1969; Cheney 1970).
//!
//! 1. The heap has two halves. Mutators bump-allocate in one, the *from-space*, until it is full.
//! 2. A collection copies every object that the roots reach into the other, the *to-space*.
//! 3. The halves swap roles. The objects that were not copied are freed without being touched.
//!
//! A collection takes time proportional to the live objects, and leaves no holes. The cost is that only half
//! of the heap holds objects, and that long-lived objects are copied by every collection.

use super::{Plan, PlanFactory};
use crate::collection::{CollectionContext, CollectionResult};
use crate::components::CommonComponents;
use crate::error::HeapError;
use crate::memory::{AddressRange, HUGE_PAGE_BYTES};
use crate::mutator::{AllocationRequest, Hole};
use crate::object::RegionSizes;
use crate::policy::{self, CollectionCause};
use crate::space::{BumpSpace, Space};
use crate::young::copy_reachable_objects;
use std::sync::Arc;

pub(super) const FACTORY: PlanFactory = PlanFactory {
    compute_region_sizes: |_, limit_bytes| RegionSizes {
        contiguous_bytes: 2 * (limit_bytes / 2).next_multiple_of(HUGE_PAGE_BYTES),
        ..RegionSizes::default()
    },
    create_plan: |common| {
        let AddressRange { start, end } = common.heap_memory.contiguous_range;
        let middle = start.midpoint(end);
        let from_space = BumpSpace::new(common.heap_memory.clone(), start..middle);
        let to_space = BumpSpace::new(common.heap_memory.clone(), middle..end);
        Ok(Box::new(Semispace { common, from_space, to_space, stack_bytes: 0 }))
    },
};

struct Semispace {
    common: Arc<CommonComponents>,
    from_space: BumpSpace,
    to_space: BumpSpace,
    /// The size of the stacks at the last collection.
    stack_bytes: usize,
}

impl Plan for Semispace {
    fn allocate_tlab(&self, request: AllocationRequest, _: &mut Vec<Hole>) -> Option<AddressRange> {
        self.from_space.allocate_tlab(request)
    }

    fn get_young_ranges(&self) -> Vec<AddressRange> {
        vec![self.from_space.get_allocated_range()]
    }

    fn list_spaces(&self) -> Vec<Space> {
        let mut halves = [&self.from_space, &self.to_space];
        halves.sort_by_key(|half| half.get_address_range().start);
        let capacity_bytes = self.from_space.get_capacity_bytes();
        vec![
            halves[0].describe_space("semispace 0", capacity_bytes),
            halves[1].describe_space("semispace 1", capacity_bytes),
        ]
    }

    fn get_used_bytes(&self) -> usize {
        self.from_space.get_allocated_range().len()
    }

    fn get_footprint_bytes(&self) -> usize {
        2 * self.from_space.get_capacity_bytes()
    }

    fn collect_garbage(&mut self, context: &CollectionContext) -> Result<CollectionResult, HeapError> {
        debug_assert!(self.to_space.get_allocated_range().is_empty());
        let heap_memory = &self.common.heap_memory;
        let roots = context.collect_roots_to_trace(heap_memory, context.young_ranges);
        self.stack_bytes = context.get_stack_bytes();
        let from_range = self.from_space.get_allocated_range();
        let to_range = self.to_space.get_address_range();
        let moved_bytes = copy_reachable_objects(heap_memory, from_range, to_range, &roots);
        debug_assert!(moved_bytes <= self.get_used_bytes());

        // An object without a forwarding address is dead.
        self.common
            .finalizers
            .lock()
            .process_all_entries(|object| object.load_header().get_forwarded_object());
        self.from_space.truncate_to(0, self.common.config.verify);
        // The to-space was empty, so this frees nothing. It only records where the copies end.
        let should_poison = false;
        self.to_space.truncate_to(moved_bytes, should_poison);
        std::mem::swap(&mut self.from_space, &mut self.to_space);
        Ok(CollectionResult { kind: Some(context.kind), moved_bytes, ..CollectionResult::default() })
    }

    fn prepare_allocation_space(&mut self, cause: CollectionCause) -> bool {
        let live_bytes = self.get_used_bytes();
        let requested_bytes = cause.get_requested_bytes();
        let max_space_bytes = self.common.heap_memory.limit_bytes / 2;
        let is_limit_explicit = self.common.config.limit.is_some();
        let interval_bytes =
            policy::compute_collection_interval(live_bytes + self.stack_bytes, is_limit_explicit);
        let target_bytes = (live_bytes + requested_bytes + interval_bytes).min(max_space_bytes);
        // Every object may survive, so the to-space needs as much memory as the from-space.
        let space_bytes =
            BumpSpace::try_commit_up_to([&mut self.from_space, &mut self.to_space], target_bytes);
        debug_assert!(live_bytes <= space_bytes && space_bytes <= max_space_bytes);
        self.from_space.open_for_allocation(space_bytes);
        // Up to twice `space_bytes` of each half stays resident, so that a fluctuating size does not cause
        // repeated page faults.
        self.from_space.trim_free_memory(2 * space_bytes);
        self.to_space.trim_free_memory(2 * space_bytes);
        let free_bytes = space_bytes - live_bytes;
        requested_bytes <= free_bytes
            && policy::has_minimum_free_space(free_bytes, target_bytes, max_space_bytes)
    }
}
