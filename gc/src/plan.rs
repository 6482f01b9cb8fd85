//! The collectors. Each is a *plan*: one file that selects its components and defines how they work together.
//!
//! The options are resolved once, in this module, into a [`Plan`]. No other module depends on which collector
//! is in use.

// The code that plans share.
mod checks;
mod generational;
mod interface;
mod pause;

// One module for each plan.
mod conservative;
mod mark_compact;
mod mark_sweep;
mod mostly_copying;
mod none;
mod precise;
mod refcount;
mod semispace;

pub(crate) use interface::Plan;
pub(crate) use pause::{Collector, PauseRequest};

use crate::components::CommonComponents;
use crate::config::{HeapConfig, Mode};
use crate::object::RegionSizes;
use std::io;
use std::sync::Arc;

pub(crate) struct PlanFactory {
    /// Returns the address space that the plan needs, given the options and the heap limit in bytes.
    pub compute_region_sizes: fn(&HeapConfig, usize) -> RegionSizes,
    create_plan: fn(Arc<CommonComponents>) -> io::Result<Box<dyn Plan>>,
}

/// A plan that moves nothing works with either kind of root.
pub(crate) fn get_factory(mode: Mode) -> PlanFactory {
    match mode {
        Mode::Precise => precise::FACTORY,
        Mode::Conservative | Mode::PreciseNonmoving => conservative::FACTORY,
        Mode::MostlyCopying => mostly_copying::FACTORY,
        Mode::Semispace => semispace::FACTORY,
        Mode::MarkCompact => mark_compact::FACTORY,
        Mode::MarkSweep | Mode::ConservativeMarkSweep => mark_sweep::FACTORY,
        Mode::Refcount => refcount::FACTORY,
        Mode::None => none::FACTORY,
    }
}
