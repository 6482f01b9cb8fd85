//! The reference-counting collector, after Blackburn and McKinley's ulterior reference counting (2003) and
//! LXR (2022).
//!
//! New objects are allocated in an eden, as under `precise`, and those that die there are never counted. The old
//! generation counts references.

use super::generational::GenerationalPlan;
use super::{PlanFactory, precise};
use crate::old::RefCountOldGeneration;

pub(super) const FACTORY: PlanFactory = PlanFactory {
    create_plan: |common| {
        let old = RefCountOldGeneration::new(common.clone())?;
        let young = precise::create_young_generation(&common);
        let inactive_young = None;
        Ok(Box::new(GenerationalPlan::new(common, young, inactive_young, old)))
    },
    ..precise::FACTORY
};
