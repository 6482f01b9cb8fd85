//! The precise generational collector, which is the default.
//!
//! Stack maps give exact roots, so any object can move. Young survivors are copied out of an eden. The old
//! generation is marked and swept, its sparse blocks are evacuated, and a full collection compacts it.

use super::generational::{GenerationalPlan, compute_eden_sizes, compute_region_sizes_with_eden};
use super::{PlanFactory, conservative};
use crate::components::CommonComponents;
use crate::old::TracingOldGeneration;
use crate::young::Eden;

pub(super) const FACTORY: PlanFactory = PlanFactory {
    compute_region_sizes: compute_region_sizes_with_eden,
    create_plan: |common| {
        let young = create_young_generation(&common);
        // A switchable heap can change to the conservative collector while it runs, so it has both young
        // generations.
        let inactive_young =
            common.config.switchable.then(|| Box::new(conservative::create_young_generation(&common)) as _);
        let old = TracingOldGeneration::new(common.clone());
        Ok(Box::new(GenerationalPlan::new(common, young, inactive_young, old)))
    },
};

pub(super) fn create_young_generation(common: &CommonComponents) -> Eden {
    let subspace_sizes = compute_eden_sizes(&common.config, common.heap_memory.limit_bytes);
    Eden::new(common.heap_memory.clone(), subspace_sizes, common.config.verify)
}
