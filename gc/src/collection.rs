//! The inputs and the results of one collection.

use crate::events::{CollectionKind, CollectionReason, Counters, ObjectTotals};
use crate::memory::{AddressRange, find_containing_range};
use crate::mutator::{FrameSelection, StackScan, WorldStopped};
use crate::object::HeapMemory;
use crate::policy::{CollectionCause, PauseGoal};
use crate::stress::StressStep;
use crate::trace::{ObjectFinder, PauseBudget, ResolvedRoots};
use std::time::{Duration, Instant};

/// The inputs of one collection. The world is stopped, and every TLAB has been retired.
pub(crate) struct CollectionContext<'a> {
    pub cause: CollectionCause,
    pub kind: CollectionKind,
    pub reason: CollectionReason,
    /// Set if the `stress` option has forced the collection.
    pub stress_step: Option<StressStep>,
    pub stopped_world: &'a WorldStopped<'a>,
    pub stack_scan: StackScan,
    /// Whether the plan may move the objects that no ambiguous root points into.
    pub may_move_objects: bool,
    /// The work that the pause goal allows, in bytes read.
    pub budget: &'a PauseBudget,
    pub pause_goal: PauseGoal,
    /// The result of `Plan::get_young_ranges` at the start of the collection.
    pub young_ranges: &'a [AddressRange],
    /// The bytes allocated since the last pause.
    pub allocated_bytes: usize,
    /// The number of holes that those bytes lie in, beyond one for each TLAB.
    pub hole_count: usize,
    /// The cost of allocating those bytes: the time for which mutators have run.
    pub mutator_time: Duration,
    /// When this collection began, after the world had stopped.
    pub start_time: Instant,
}

impl CollectionContext<'_> {
    /// Returns the total size of the stacks.
    pub fn get_stack_bytes(&self) -> usize {
        self.stopped_world.root_source.get_frame_bytes(FrameSelection::All)
    }

    /// Returns every root, regardless of the budget. `young_ranges` must hold the objects that are not old,
    /// so that ambiguous roots can be resolved to them.
    pub fn collect_all_roots(
        &self,
        heap_memory: &HeapMemory,
        young_ranges: &[AddressRange],
    ) -> ResolvedRoots {
        let root_set = self.stopped_world.collect_roots(self.stack_scan, Some(FrameSelection::All));
        let finder = ObjectFinder { heap_memory, young_ranges };
        ResolvedRoots::from_root_set(root_set, finder, &PauseBudget::new_unlimited())
    }

    /// Like [`Self::collect_all_roots`], for a collection instead of a check, so that the frames count as work.
    pub fn collect_roots_to_trace(
        &self,
        heap_memory: &HeapMemory,
        young_ranges: &[AddressRange],
    ) -> ResolvedRoots {
        let roots = self.collect_all_roots(heap_memory, young_ranges);
        heap_memory.work.frames.add(roots.frame_count);
        roots
    }

    /// Returns the roots that may refer to young objects, or `None` if finding them exhausts `budget`.
    pub fn collect_young_roots(
        &self,
        heap_memory: &HeapMemory,
        budget: &PauseBudget,
    ) -> Option<ResolvedRoots> {
        let frames = FrameSelection::MayReferenceYoung;
        if !budget.try_spend_on_stacks(self.stopped_world.root_source.get_frame_bytes(frames)) {
            return None;
        }
        let mut root_set = self.stopped_world.collect_roots(self.stack_scan, Some(frames));
        heap_memory.work.frames.add(root_set.frame_count);
        root_set.ambiguous.retain(|root| {
            find_containing_range(self.young_ranges, root.word).is_some() && !heap_memory.is_old(root.word)
        });
        budget.record_roots(root_set.exact.len());
        let finder = ObjectFinder { heap_memory, young_ranges: self.young_ranges };
        let roots = ResolvedRoots::from_root_set(root_set, finder, budget);
        (!budget.is_exhausted()).then_some(roots)
    }
}

/// The metrics of one collection.
#[derive(Default)]
pub(crate) struct CollectionResult {
    /// The kind of collection that was completed. `None` if none was, as when a remark does not end its cycle.
    /// An old generation also returns `None` for its part of a young collection.
    pub kind: Option<CollectionKind>,
    pub moved_bytes: usize,
    pub promoted_bytes: usize,
    /// The size of the small objects that survived their first young collection, plus the large arrays that
    /// were promoted. It is 0 if objects were promoted without a trace.
    pub survived_bytes: usize,
    /// The count and size of the young objects that ambiguous roots kept from moving.
    pub pinned: ObjectTotals,
    /// The part of `promoted_bytes` that was promoted in place without a trace, dead objects included.
    pub untraced_promoted_bytes: usize,
    /// The part of `moved_bytes` that came from sparse blocks.
    pub evacuated_bytes: usize,
    /// The changes of the plan's own named counters, such as reference count increments, since the last
    /// collection.
    pub counters: Counters,
}

/// Returns the values of the `roots` whose referents the collector must retain. If `is_marking`, an ambiguous
/// root that points at a white object is omitted: it may be a stale word that has come to point at a dead
/// object since the marker read it.
pub(crate) fn select_verifiable_roots(
    heap_memory: &HeapMemory,
    roots: &ResolvedRoots,
    is_marking: bool,
) -> Vec<usize> {
    let is_verifiable = |&address: &usize| {
        !is_marking || !heap_memory.is_old(address) || heap_memory.get_mark_bitmap().is_set(address)
    };
    let ambiguous_references = roots.ambiguous.iter().map(|object| object.0).filter(is_verifiable);
    roots.exact.iter().map(|slot| slot.load()).chain(ambiguous_references).collect()
}
