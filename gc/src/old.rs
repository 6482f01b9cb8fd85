//! Old generations. Each keeps its objects in the mature space, and collects them while mutators run.
//!
//! | Type | Finds dead objects by |
//! | --- | --- |
//! | [`TracingOldGeneration`] | marking |
//! | [`RefCountOldGeneration`] | counting references, and by marking or trial deletion for cycles |

mod refcount;
mod tracing;

pub(crate) use refcount::RefCountOldGeneration;
pub(crate) use tracing::TracingOldGeneration;

use crate::collection::{CollectionContext, CollectionResult};
use crate::error::HeapError;
use crate::events::{CollectionKind, CollectionReason};
use crate::memory::AddressRange;
use crate::mutator::{Mutator, RootSet};
use crate::object::{Object, ObjectHeader};
use crate::policy::{CollectionCause, MarkingStatus, Pacer};
use crate::space::MatureSpace;
use crate::trace::{ConcurrentWorkResult, MarkingCycle, PromotionMarker};
use parking_lot::Mutex;

/// The state of the work that is done while mutators run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConcurrentWorkState {
    Idle,
    Running,
    /// The work cannot continue without a pause.
    NeedsPause,
    /// Like `NeedsPause`, and the barrier's log takes more memory for as long as the pause is delayed.
    NeedsImmediatePause,
}

/// What workers, assisting mutators and the verifier need of an old generation.
pub(crate) trait ConcurrentCollector: Send + Sync {
    fn get_mature_space(&self) -> &Mutex<MatureSpace>;

    fn get_marking_cycle(&self) -> &MarkingCycle;

    fn get_marking_status(&self) -> MarkingStatus;

    fn get_work_state(&self) -> ConcurrentWorkState;

    /// Returns the bytes of work that a mutator owes for each byte that it allocates, given that
    /// `pending_promotion_bytes` more are certain to become old.
    fn compute_assist_rate(&self, pending_promotion_bytes: usize) -> usize;

    /// Works until `should_continue` returns `false`. A marker calls that after every `steps_per_check` steps, where a
    /// step scans about one object. `scan_frames` must pass the roots of a few unscanned frames to
    /// [`Self::process_stack_roots`], and return whether there were any such frames.
    fn do_concurrent_work(
        &self,
        steps_per_check: usize,
        should_continue: &mut dyn FnMut() -> bool,
        scan_frames: &dyn Fn() -> bool,
    ) -> ConcurrentWorkResult;

    /// Processes the `roots` of frames that a pause has left unscanned.
    fn process_stack_roots(&self, roots: &RootSet);

    /// Verifies the collector's own side tables. Returns the cost of that, as the bytes of objects read.
    fn verify_metadata(&self) -> Result<usize, HeapError> {
        Ok(0)
    }
}

/// What a plan needs of its old generation. Only a pause calls the `&mut self` methods.
pub(crate) trait OldGeneration: ConcurrentCollector {
    fn get_pacer(&self) -> &Pacer;

    /// Returns the size of the old objects.
    fn get_used_bytes(&self) -> usize;

    /// Returns the old objects that the last marking may not have visited.
    fn get_untraced_ranges(&self) -> Vec<AddressRange> {
        Vec::new()
    }

    /// Returns the work that a dead object costs for each of its bytes, if it is promoted.
    fn get_dead_promotion_cost(&self) -> f64;

    /// Returns whether a new large array of references must be old from the start.
    fn needs_old_reference_arrays(&self) -> bool;

    /// Returns whether a mutator should request a pause before it allocates more. Unless `is_promoting`, because it is
    /// about to allocate an old object, only an urgent pause counts, since the next young collection will do.
    fn needs_pause(&self, is_promoting: bool) -> bool;

    fn select_collection(&self, cause: CollectionCause) -> (CollectionKind, CollectionReason);

    /// Takes over what `mutators` have buffered. It is the first step of a collection.
    fn flush_buffers(&mut self, mutators: &[&Mutator]);

    /// Returns whether the young collection of `context` must promote every survivor, even if its kind is `Young`.
    fn needs_empty_young_generation(&self, _context: &CollectionContext) -> bool {
        false
    }

    /// Records that `charged_bytes` of the mature space's allocated bytes are not old, that eden and the aged large
    /// arrays take `other_bytes`, and that all objects that are not old lie in `bounds`.
    fn set_young_extent(&mut self, charged_bytes: usize, other_bytes: usize, bounds: AddressRange);

    /// Does the old generation's part of a pause. Unless `context.kind` is `Young`, every object must be old.
    fn collect_garbage(&mut self, context: &CollectionContext) -> Result<CollectionResult, HeapError>;

    /// Allocates a large object that is old from the start. Returns the object, and the length of its prefix that may be
    /// non-zero.
    fn allocate_large_object(&self, header: ObjectHeader, size: usize) -> Option<(Object, usize)> {
        let mut mature_space = self.get_mature_space().lock();
        let (extent, unzeroed_bytes) = mature_space.allocate_large_object(size)?;
        mature_space.register_old_large_object(&extent);
        let object = Object(extent.start);
        object.store_header(header);
        // No reference to the new object has been stored yet, so the marker has missed none.
        let are_stores_recorded = true;
        PromotionMarker::new(self.get_marking_cycle()).publish_unscanned_objects(
            &mature_space.heap_memory,
            &[extent],
            size,
            are_stores_recorded,
        );
        Some((object, unzeroed_bytes))
    }
}

/// Returns the components of an empty heap of `mode`, with a limit of 64 MiB.
#[cfg(test)]
fn create_test_components(mode: crate::config::Mode) -> std::sync::Arc<crate::components::CommonComponents> {
    let config = crate::config::HeapConfig { mode, limit: Some(64 << 20), ..Default::default() };
    let compute_region_sizes = |_: &_, limit_bytes| MatureSpace::compute_region_sizes(limit_bytes);
    let workers = crate::workers::WorkerPool::new(1);
    crate::components::CommonComponents::new(&config, compute_region_sizes, workers).unwrap().into()
}
