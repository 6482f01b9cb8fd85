//! The conservative generational collector.
//!
//! Any word of a stack may be a reference, so no object can move. Young objects are allocated in the holes of
//! the mature space, and survivors are promoted in place with sticky mark bits. The old generation is marked
//! and swept.
//!
//! With exact roots this is `precise-nonmoving`, which separates the cost of finding roots from the benefit of moving.

use super::generational::{GenerationalPlan, compute_region_sizes_with_eden};
use super::{PlanFactory, precise};
use crate::components::CommonComponents;
use crate::old::TracingOldGeneration;
use crate::space::MatureSpace;
use crate::young::NonMovingYoungGeneration;

pub(super) const FACTORY: PlanFactory = PlanFactory {
    compute_region_sizes: |config, limit_bytes| {
        // A switchable heap can change to the precise collector at run time, which needs an eden.
        if config.switchable {
            compute_region_sizes_with_eden(config, limit_bytes)
        } else {
            MatureSpace::compute_region_sizes(limit_bytes)
        }
    },
    create_plan: |common| {
        let young = create_young_generation(&common);
        // The precise collector's young generation, which is unused until a switch.
        let inactive_young =
            common.config.switchable.then(|| Box::new(precise::create_young_generation(&common)) as _);
        let old = TracingOldGeneration::new(common.clone());
        Ok(Box::new(GenerationalPlan::new(common, young, inactive_young, old)))
    },
};

pub(super) fn create_young_generation(common: &CommonComponents) -> NonMovingYoungGeneration {
    let preferred_hole_bytes = 0;
    NonMovingYoungGeneration::new(common.heap_memory.clone(), common.config.scan_heap, preferred_hole_bytes)
}
