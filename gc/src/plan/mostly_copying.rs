//! The mostly-copying collector (Bartlett 1988).
//!
//! Stacks are scanned conservatively, but only the objects that ambiguous words point into must stay in
//! place. Those are pinned, and the other young survivors are copied. The old generation is marked and swept,
//! and its sparse blocks are evacuated unless a root pins them.

use super::generational::GenerationalPlan;
use super::{PlanFactory, conservative};
use crate::old::TracingOldGeneration;
use crate::young::PinningYoungGeneration;

pub(super) const FACTORY: PlanFactory = PlanFactory {
    create_plan: |common| {
        let young = PinningYoungGeneration::new(common.heap_memory.clone());
        let inactive_young = None;
        let old = TracingOldGeneration::new(common.clone());
        Ok(Box::new(GenerationalPlan::new(common, young, inactive_young, old)))
    },
    ..conservative::FACTORY
};
