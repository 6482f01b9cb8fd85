//! The mark-compact collector.
//!
//! 1. Mutators bump-allocate at the end of one space, until it is full.
//! 2. A collection marks every object that the roots reach.
//! 3. The marked objects slide to the start of the space, in allocation order.
//!
//! It leaves no holes and needs no copy reserve, so it runs in less memory than any other collector. The cost
//! is a second pass over the live objects, in the same pause.

use super::{Plan, PlanFactory};
use crate::collection::{CollectionContext, CollectionResult};
use crate::components::CommonComponents;
use crate::config::HeapScan;
use crate::error::HeapError;
use crate::memory::AddressRange;
use crate::mutator::{AllocationRequest, Hole, StackScan};
use crate::object::RegionSizes;
use crate::policy::{self, CollectionCause};
use crate::space::{BumpSpace, SlidingCompactor, Space};
use crate::trace::{Marker, Worklist};
use std::sync::Arc;

pub(super) const FACTORY: PlanFactory = PlanFactory {
    compute_region_sizes: |_, limit_bytes| RegionSizes {
        contiguous_bytes: limit_bytes,
        ..RegionSizes::default()
    },
    create_plan: |common| {
        let bump_space =
            BumpSpace::new(common.heap_memory.clone(), common.heap_memory.contiguous_range.clone());
        let worklist = Worklist::new(common.get_max_marker_count());
        Ok(Box::new(MarkCompact { common, bump_space, worklist, live_bytes: 0, stack_bytes: 0 }))
    },
};

struct MarkCompact {
    common: Arc<CommonComponents>,
    bump_space: BumpSpace,
    worklist: Worklist,
    /// The bytes that the last collection retained.
    live_bytes: usize,
    /// The size of the stacks at the last collection.
    stack_bytes: usize,
}

impl Plan for MarkCompact {
    fn allocate_tlab(&self, request: AllocationRequest, _: &mut Vec<Hole>) -> Option<AddressRange> {
        self.bump_space.allocate_tlab(request)
    }

    fn get_young_ranges(&self) -> Vec<AddressRange> {
        vec![self.bump_space.get_allocated_range()]
    }

    fn list_spaces(&self) -> Vec<Space> {
        vec![self.bump_space.describe_space("heap", self.bump_space.get_capacity_bytes())]
    }

    fn get_used_bytes(&self) -> usize {
        self.bump_space.get_allocated_range().len()
    }

    fn get_footprint_bytes(&self) -> usize {
        self.bump_space.get_capacity_bytes()
    }

    fn collect_garbage(&mut self, context: &CollectionContext) -> Result<CollectionResult, HeapError> {
        debug_assert_eq!(context.stack_scan, StackScan::Exact);
        let heap_memory = &self.common.heap_memory;
        let marker = Marker::new(heap_memory, &self.worklist, HeapScan::Exact);
        let roots = context.collect_roots_to_trace(heap_memory, context.young_ranges);
        self.stack_bytes = context.get_stack_bytes();
        marker.shade_roots(roots.iter_references());
        marker.drain_worklist(self.common.select_marking_workers(self.live_bytes));

        let allocated_range = self.bump_space.get_allocated_range();
        let compactor =
            SlidingCompactor::compute_destinations(heap_memory, allocated_range.clone(), &roots.ambiguous);
        self.common.finalizers.lock().process_all_entries(|object| compactor.get_forwarded_object(object));
        // This plan has only one space, so no marked object lies outside `allocated_range`.
        let nonmoving_ranges = &[];
        let (live_ranges, moved_bytes) = compactor.move_objects(&roots.exact, nonmoving_ranges);
        heap_memory.get_mark_bitmap().clear_range(&allocated_range);
        self.live_bytes = live_ranges.iter().map(AddressRange::len).sum();
        self.bump_space.truncate_to(self.live_bytes, self.common.config.verify);
        Ok(CollectionResult { kind: Some(context.kind), moved_bytes, ..CollectionResult::default() })
    }

    fn prepare_allocation_space(&mut self, cause: CollectionCause) -> bool {
        let requested_bytes = cause.get_requested_bytes();
        let limit_bytes = self.common.heap_memory.limit_bytes;
        let is_limit_explicit = self.common.config.limit.is_some();
        let interval_bytes =
            policy::compute_collection_interval(self.live_bytes + self.stack_bytes, is_limit_explicit);
        let target_bytes = (self.live_bytes + requested_bytes + interval_bytes).min(limit_bytes);
        let space_bytes = BumpSpace::try_commit_up_to([&mut self.bump_space], target_bytes);
        debug_assert!(self.live_bytes <= space_bytes && space_bytes <= limit_bytes);
        self.bump_space.open_for_allocation(space_bytes);
        // Up to twice `space_bytes` stays resident, so that a fluctuating size does not cause repeated page
        // faults.
        self.bump_space.trim_free_memory(2 * space_bytes);
        let free_bytes = space_bytes - self.live_bytes;
        requested_bytes <= free_bytes && policy::has_minimum_free_space(free_bytes, target_bytes, limit_bytes)
    }
}
