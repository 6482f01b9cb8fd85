//! When to collect, and how large each space should be: pure functions from observations to decisions.
//!
//! An observation is a count of *work*, in bytes: those of the objects, cards and stacks that were read, each
//! weighted by its cost. Time enters only through the [`CostModel`], as the price of that work, and through
//! [`constants::IDLE_TIMEOUT`]. Nothing here touches a heap or reads a clock, so `tests/policy` runs it against a
//! simulated heap.

mod backoff;
mod collection_kind;
pub mod constants;
mod cost_model;
mod overhead_limit;
mod pacer;
mod pause_goal;
mod young;

pub(crate) use collection_kind::{CollectionCause, MarkingStatus, select_collection};
pub use cost_model::CostModel;
pub(crate) use overhead_limit::GcOverheadLimit;
pub use pacer::{CycleProgress, Pacer};
pub use pause_goal::PauseGoal;
pub use young::{ArraySurvival, Tenuring, TraceObservation, YoungPolicy};

use constants::{CACHED_NURSERY_BYTES, EXPLICIT_LIMIT_GROWTH_FACTOR, SPACE_GROWTH_FACTOR};

fn scale_bytes(bytes: usize, factor: f64) -> usize {
    (bytes as f64 * factor) as usize
}

/// Returns the bytes that `semispace` or `mark-compact` may allocate after a collection that has read `work_bytes`
/// of objects and stacks. That keeps the cost for each allocated byte constant.
pub(crate) fn compute_collection_interval(work_bytes: usize, is_limit_explicit: bool) -> usize {
    let growth_factor = if is_limit_explicit { EXPLICIT_LIMIT_GROWTH_FACTOR } else { SPACE_GROWTH_FACTOR };
    (work_bytes * growth_factor).max(CACHED_NURSERY_BYTES)
}

/// Returns whether `free_bytes` are enough to resume allocation: 1/8 of `target_bytes`, the intended size of
/// the space, or 1/128 of `limit_bytes`, whichever is less. A heap with less would spend all its time
/// collecting.
pub(crate) fn has_minimum_free_space(free_bytes: usize, target_bytes: usize, limit_bytes: usize) -> bool {
    free_bytes >= (target_bytes / 8).min(limit_bytes / 128)
}
