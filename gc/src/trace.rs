//! Tracing: roots, the marker, the concurrent marking cycle and the pause budget.

mod candidate_metadata;
mod collection_set;
mod marker;
mod marking_cycle;
mod object_finder;
mod pause_budget;
mod precleaning;
mod prefetch_queue;
mod promotion_marker;
mod roots;
mod worklist;

pub(crate) use collection_set::CollectionSet;
pub(crate) use marker::{MARK_STEPS_PER_CHECK, Marker};
pub(crate) use marking_cycle::{ConcurrentWorkResult, MarkingCycle, WORK_BYTES_PER_STEP};
pub(crate) use object_finder::ObjectFinder;
pub(crate) use pause_budget::PauseBudget;
pub(crate) use prefetch_queue::{PrefetchQueue, prefetch_along_list};
pub(crate) use promotion_marker::PromotionMarker;
pub(crate) use roots::ResolvedRoots;
pub(crate) use worklist::{GrayItem, LocalWorklist, Worklist};

// `candidate_metadata` imports these from here, so that the model checker's tests can substitute their own.
use parking_lot::Mutex;
use std::sync::atomic;
