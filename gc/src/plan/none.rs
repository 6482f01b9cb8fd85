//! The plan that never collects: it bump-allocates until the heap limit is reached.
//!
//! It is the baseline for the cost of collection. It runs whichever barrier is configured, and treats every
//! object as young, so it also measures the cost of a barrier's fast path alone.

use super::{Plan, PlanFactory};
use crate::collection::{CollectionContext, CollectionResult};
use crate::error::HeapError;
use crate::memory::AddressRange;
use crate::memory::card::DIRTY_FOR_ALL;
use crate::mutator::{AllocationRequest, Hole, Nursery};
use crate::object::{HeapMemory, HeapRegion, Object, ObjectHeader, RegionSizes};
use crate::policy::CollectionCause;
use crate::space::Space;
use std::sync::Arc;

pub(super) const FACTORY: PlanFactory = PlanFactory {
    compute_region_sizes: |_, limit_bytes| RegionSizes {
        contiguous_bytes: limit_bytes,
        ..RegionSizes::default()
    },
    create_plan: |common| {
        let heap_memory = common.heap_memory.clone();
        let region = HeapRegion::new(heap_memory.contiguous_range.clone());
        let start = heap_memory.contiguous_range.start;
        let nursery = Nursery::new(Some(start..start + heap_memory.limit_bytes));
        Ok(Box::new(NoCollector { heap_memory, region, nursery }))
    },
};

struct NoCollector {
    heap_memory: Arc<HeapMemory>,
    region: HeapRegion,
    nursery: Nursery,
}

impl Plan for NoCollector {
    fn allocate_tlab(&self, request: AllocationRequest, _: &mut Vec<Hole>) -> Option<AddressRange> {
        let range = self.nursery.allocate_range(request)?;
        debug_assert!(range.len() >= request.min_bytes && range.end <= self.heap_memory.contiguous_range.end);
        if !self.region.try_commit_up_to(&self.heap_memory, range.end) {
            return None;
        }
        // The barrier skips dirty cards, so stores into these objects stay on its fast path.
        self.heap_memory.cards.set_young_cards(&range, DIRTY_FOR_ALL);
        Some(range)
    }

    fn allocate_large_object(
        &self,
        header: ObjectHeader,
        request: AllocationRequest,
    ) -> Option<(Object, usize)> {
        let object = Object(self.allocate_tlab(request, &mut Vec::new())?.start);
        object.store_header(header);
        // Memory is never reused, so it is still zero: the prefix that the caller must clear has length 0.
        Some((object, 0))
    }

    fn get_young_ranges(&self) -> Vec<AddressRange> {
        self.nursery.get_allocated_ranges()
    }

    fn list_spaces(&self) -> Vec<Space> {
        let range = self.heap_memory.contiguous_range.clone();
        vec![Space { name: "heap", range, used_bytes: self.get_used_bytes() }]
    }

    fn get_used_bytes(&self) -> usize {
        self.nursery.get_used_bytes()
    }

    fn get_footprint_bytes(&self) -> usize {
        self.get_used_bytes()
    }

    fn collect_garbage(&mut self, _: &CollectionContext) -> Result<CollectionResult, HeapError> {
        unreachable!("the heap requests no pause for a plan whose `stack_scan` is `None`")
    }

    fn prepare_allocation_space(&mut self, _: CollectionCause) -> bool {
        true
    }
}
