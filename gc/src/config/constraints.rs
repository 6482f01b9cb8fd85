//! What each collector requires of the compiler and the runtime.

use super::Mode;
use crate::mutator::StackScan::{self, Ambiguous, Exact};

pub(crate) struct PlanConstraints {
    /// How the plan scans stacks. `None` if it never collects.
    pub stack_scan: Option<StackScan>,
    /// Whether the plan may move objects.
    pub moves_objects: bool,
    /// Whether the barrier must record references from old objects to young ones.
    pub has_young_generation: bool,
    /// Whether the plan can mark while mutators run, and so honors the `marking` and `barrier` options.
    pub supports_concurrent_marking: bool,
    /// Whether the barrier must log overwritten fields, for reference counting.
    pub needs_field_log: bool,
}

impl Mode {
    pub(crate) fn get_constraints(self) -> PlanConstraints {
        let (stack_scan, moves_objects, has_young_generation) = match self {
            Self::Precise | Self::Refcount => (Some(Exact), true, true),
            Self::Conservative => (Some(Ambiguous), false, true),
            Self::MostlyCopying => (Some(Ambiguous), true, true),
            Self::PreciseNonmoving => (Some(Exact), false, true),
            Self::Semispace | Self::MarkCompact => (Some(Exact), true, false),
            Self::MarkSweep => (Some(Exact), false, false),
            Self::ConservativeMarkSweep => (Some(Ambiguous), false, false),
            // It has the barrier of a generational collector, so that the barrier's cost can be measured.
            Self::None => (None, false, true),
        };
        let supports_concurrent_marking = !matches!(self, Self::Semispace | Self::MarkCompact);
        let needs_field_log = self == Self::Refcount;
        PlanConstraints {
            stack_scan,
            moves_objects,
            has_young_generation,
            supports_concurrent_marking,
            needs_field_log,
        }
    }
}
