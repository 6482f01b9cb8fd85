//! A young generation over an old one. The generational plans share this file, and differ in their
//! [`YoungGeneration`] and their [`OldGeneration`].
//!
//! 1. Every pause collects the young generation. Dirty cards identify the old objects that refer into it.
//! 2. If that would exceed the pause budget, the collection aborts, and all young objects are promoted in
//!    place without being read.
//! 3. While most young objects survive anyway, no collection is attempted: new objects are *pretenured*. They
//!    are allocated in holes of the mature space, and promoted in place at the next pause.
//! 4. The initial mark and the remark of a cycle each share a pause with a young collection, which then
//!    leaves no object young.
//!
//! The *young bounds* are one address range that contains every object that the next young collection will trace. The
//! barrier filters stores by it.

mod young_collection;

use super::Plan;
use crate::collection::{CollectionContext, CollectionResult};
use crate::components::CommonComponents;
use crate::config::{HeapConfig, HeapScan};
use crate::error::HeapError;
use crate::events::{CollectionKind, CollectionReason};
use crate::memory::{AddressRange, BLOCK_BYTES, PAGE_BYTES};
use crate::mutator::{AllocationRequest, Hole, LARGE_OBJECT_THRESHOLD_BYTES, Mutator};
use crate::object::{Object, ObjectHeader, RegionSizes, ShapeId};
use crate::old::{ConcurrentCollector, OldGeneration};
use crate::policy::constants::CACHED_NURSERY_BYTES;
use crate::policy::{self, CollectionCause, CostModel, PauseGoal, Tenuring, YoungPolicy};
use crate::replay::Action;
use crate::space::{MatureSpace, Space};
use crate::young::{
    Eden, NonMovingYoungGeneration, NurseryRequirements, ScavengerWorkerState, SurvivalStats,
    YoungGeneration, YoungLargeArrays,
};
use std::sync::Arc;

/// While large arrays can be young, the barrier's young bounds cover more old objects, so storing a reference
/// to one of those costs more. That state ends this many pauses after the last young large array.
const YOUNG_LARGE_OBJECT_TIMEOUT_PAUSES: u32 = 8;

pub(super) struct GenerationalPlan {
    common: Arc<CommonComponents>,
    young: Box<dyn YoungGeneration>,
    /// The young generation of the other mode, in a switchable heap. It keeps its memory for the next switch,
    /// unless the heap needs that memory.
    inactive_young: Option<Box<dyn YoungGeneration>>,
    /// The nursery while objects are pretenured. `young` is empty during that time.
    pretenuring_nursery: Option<NonMovingYoungGeneration>,
    large_arrays: YoungLargeArrays,
    scavenger_state: ScavengerWorkerState,
    /// The number of further pauses for which the barrier's young bounds cover the large object space.
    large_object_timeout_pauses: u32,
    old: Box<dyn OldGeneration>,
    policy: YoungPolicy,
    /// Whether the nursery is smaller than the policy has requested.
    is_nursery_undersized: bool,
    /// The size that the policy has requested.
    nursery_bytes: usize,
    /// The survivors of the last young collection.
    last_survival: SurvivalStats,
}

/// Returns the most work that any young collection may do. A fixed `nursery` removes the bound, because
/// that size determines the pause time instead.
fn get_max_work_bytes(config: &HeapConfig) -> usize {
    let goal = PauseGoal::new(config.pause_goal, CostModel::Calibrated);
    if config.nursery.is_some() { usize::MAX } else { goal.get_work_limit() }
}

/// Returns the sizes of the two survivor spaces and of eden. Any small object must fit in eden. Aged objects are
/// copied again, so they may take only half of a collection's work.
pub(super) fn compute_eden_sizes(config: &HeapConfig, limit_bytes: usize) -> [usize; 3] {
    let max_nursery_bytes = YoungPolicy::new(limit_bytes, config.nursery).get_max_nursery_bytes();
    Eden::compute_subspace_sizes(
        max_nursery_bytes.max(LARGE_OBJECT_THRESHOLD_BYTES),
        get_max_work_bytes(config) / 2,
    )
}

/// Returns the region sizes of a mature space, with additional addresses to reserve for an eden.
pub(super) fn compute_region_sizes_with_eden(config: &HeapConfig, limit_bytes: usize) -> RegionSizes {
    let region_sizes = MatureSpace::compute_region_sizes(limit_bytes);
    let eden_bytes: usize = compute_eden_sizes(config, limit_bytes).iter().sum();
    RegionSizes { block_bytes: region_sizes.block_bytes + 2 * eden_bytes, ..region_sizes }
}

impl GenerationalPlan {
    pub fn new(
        common: Arc<CommonComponents>,
        young: impl YoungGeneration + 'static,
        inactive_young: Option<Box<dyn YoungGeneration>>,
        old: impl OldGeneration + 'static,
    ) -> Self {
        debug_assert_eq!(inactive_young.is_some(), common.config.switchable);
        Self {
            young: Box::new(young),
            inactive_young,
            pretenuring_nursery: None,
            large_arrays: YoungLargeArrays::default(),
            scavenger_state: ScavengerWorkerState::default(),
            large_object_timeout_pauses: 0,
            old: Box::new(old),
            policy: YoungPolicy::new(common.heap_memory.limit_bytes, common.config.nursery),
            is_nursery_undersized: false,
            nursery_bytes: 0,
            last_survival: SurvivalStats::default(),
            common,
        }
    }

    /// Returns the generation in which new objects are allocated.
    fn get_allocating_generation(&self) -> &dyn YoungGeneration {
        match &self.pretenuring_nursery {
            Some(nursery) => nursery,
            None => &*self.young,
        }
    }

    fn get_inactive_young_footprint_bytes(&self) -> usize {
        self.inactive_young.as_ref().map_or(0, |young| young.get_footprint_bytes())
    }

    fn has_young_large_arrays(&self) -> bool {
        self.large_arrays.get_aged_and_new_bytes() != [0, 0]
    }

    /// Returns whether a large array should be young. Under a conservative heap scan, any word of any array may be a reference.
    fn should_allocate_young(&self, has_references: bool) -> bool {
        self.common.config.scan_heap == HeapScan::Exact
            && !(has_references && self.old.needs_old_reference_arrays())
    }

    /// Returns the memory of both young generations, which must be empty, to the mature space.
    fn release_young_generations(&mut self) {
        for young in self.inactive_young.iter_mut().chain([&mut self.young]) {
            debug_assert_eq!(young.get_survivor_bytes(), 0);
            young.release_to_mature_space(&mut self.old.get_mature_space().lock());
        }
    }

    /// Returns the bytes of blocks to prefault for the next collection: twice what the last one promoted or aged, so that
    /// a pause takes no page fault even if much more is promoted.
    fn estimate_promotion_bytes(&self) -> usize {
        let survival = &self.last_survival;
        let promoted_small_bytes = survival.promoted_bytes - survival.promoted_large_array_bytes;
        2 * promoted_small_bytes.max(survival.aged_bytes).max(BLOCK_BYTES)
    }

    /// Sets up the next nursery, and returns whether it is large enough and fits a small object of
    /// `requested_bytes`. It leaves `reserved_bytes` of the heap limit unused. If
    /// `should_prefault`, memory for the next collection's survivors is faulted in ahead of time.
    fn prepare_nursery(
        &mut self,
        requested_bytes: usize,
        reserved_bytes: usize,
        should_prefault: bool,
    ) -> bool {
        let CommonComponents { config, heap_memory, prefaulter, .. } = &*self.common;
        let is_young_empty = !self.has_young_objects();
        let is_pretenuring = is_young_empty && self.policy.get_tenuring() == Tenuring::Pretenuring;
        let footprint_bytes = self
            .old
            .get_mature_space()
            .lock()
            .get_footprint_bytes()
            .saturating_sub(self.young.get_charged_bytes());
        let max_nursery_bytes =
            self.old.get_pacer().compute_max_nursery_bytes(self.old.get_used_bytes(), footprint_bytes);
        let nursery_bytes = self.policy.compute_nursery_bytes(max_nursery_bytes, is_pretenuring);
        self.nursery_bytes = nursery_bytes;
        let requirements = NurseryRequirements {
            nursery_bytes,
            requested_bytes,
            expected_promotion_bytes: should_prefault.then(|| self.estimate_promotion_bytes()),
            prefaulter,
        };
        let is_sufficient = |available_bytes| {
            policy::has_minimum_free_space(available_bytes, nursery_bytes, heap_memory.limit_bytes)
        };

        let mature_space = &mut *self.old.get_mature_space().lock();
        self.pretenuring_nursery = None;
        mature_space.reserve_for_young(reserved_bytes);
        if !is_pretenuring {
            let available_bytes = self.young.prepare_nursery(mature_space, &requirements);
            self.is_nursery_undersized = available_bytes.is_some_and(|bytes| bytes < nursery_bytes);
            let fits = available_bytes.is_some_and(is_sufficient);
            if fits || !is_young_empty {
                return fits;
            }
        }
        // Pretenure, either by policy or because only the holes may still have space.
        self.young.release_to_mature_space(mature_space);
        let preferred_hole_bytes = 0;
        let nursery =
            NonMovingYoungGeneration::new(heap_memory.clone(), config.scan_heap, preferred_hole_bytes);
        self.pretenuring_nursery
            .insert(nursery)
            .prepare_nursery(mature_space, &requirements)
            .is_some_and(is_sufficient)
    }

    fn report_young_extent(&mut self) {
        // The marker's bounds must contain every object that is not old. Unlike the barrier's, they include
        // the pretenured objects, which may lie in any hole.
        let bounds = match self.pretenuring_nursery {
            Some(_) => self.common.heap_memory.mature_range.clone(),
            None => self.get_young_bounds(),
        };
        let [aged_array_bytes, _] = self.large_arrays.get_aged_and_new_bytes();
        self.old.set_young_extent(
            self.get_allocating_generation().get_charged_bytes(),
            self.young.get_footprint_bytes() + aged_array_bytes,
            bounds,
        );
    }
}

impl Plan for GenerationalPlan {
    fn allocate_tlab(&self, request: AllocationRequest, later_holes: &mut Vec<Hole>) -> Option<AddressRange> {
        let is_promoting = false;
        if !request.has_collected && self.old.needs_pause(is_promoting) {
            return None;
        }
        self.get_allocating_generation().allocate_tlab(self.old.get_mature_space(), request, later_holes)
    }

    fn promotes_in_place(&self) -> bool {
        !self.get_allocating_generation().moves_survivors()
    }

    fn allocate_large_object(
        &self,
        header: ObjectHeader,
        request: AllocationRequest,
    ) -> Option<(Object, usize)> {
        // An array of references is allocated with a filler's header, and gets its own later.
        let has_references = header.get_shape_id() == ShapeId::FILLER;
        // The barrier covers young large arrays only after a pause has extended its young bounds. Returning
        // `None` requests that pause, and the mutator then retries with `request.has_collected` set.
        let is_barrier_ready = self.large_object_timeout_pauses > 0;
        let is_promoting =
            !self.should_allocate_young(has_references) || (request.has_collected && !is_barrier_ready);
        if !request.has_collected && self.old.needs_pause(is_promoting) {
            return None;
        }
        if is_promoting {
            return self.old.allocate_large_object(header, request.min_bytes);
        }
        let [_, new_array_bytes] = self.large_arrays.get_aged_and_new_bytes();
        let needs_pause = !is_barrier_ready || new_array_bytes >= CACHED_NURSERY_BYTES;
        if needs_pause && !request.has_collected {
            return None;
        }
        debug_assert!(is_barrier_ready);
        let (extent, unzeroed_bytes) =
            self.old.get_mature_space().lock().allocate_large_object(request.min_bytes)?;
        let object = Object(extent.start);
        object.store_header(header);
        self.large_arrays.add_array(extent, has_references);
        Some((object, unzeroed_bytes))
    }

    fn get_young_ranges(&self) -> Vec<AddressRange> {
        [self.large_arrays.get_address_ranges(), self.get_allocating_generation().get_young_ranges()].concat()
    }

    fn has_young_objects(&self) -> bool {
        self.young.get_survivor_bytes() > 0 || self.has_young_large_arrays()
    }

    fn get_untraced_ranges(&self) -> Vec<AddressRange> {
        [self.get_young_ranges(), self.old.get_untraced_ranges()].concat()
    }

    fn list_spaces(&self) -> Vec<Space> {
        [self.young.list_spaces(), self.old.get_mature_space().lock().list_spaces()].concat()
    }

    fn get_used_bytes(&self) -> usize {
        let nursery_bytes = self.get_allocating_generation().get_allocated_bytes();
        let [aged_array_bytes, new_array_bytes] = self.large_arrays.get_aged_and_new_bytes();
        self.old.get_used_bytes()
            + self.young.get_survivor_bytes()
            + nursery_bytes
            + aged_array_bytes
            + new_array_bytes
    }

    fn get_footprint_bytes(&self) -> usize {
        let young_bytes = self.young.get_footprint_bytes() + self.get_inactive_young_footprint_bytes();
        self.old.get_mature_space().lock().get_resident_bytes() + young_bytes
    }

    fn select_collection(&self, cause: CollectionCause) -> (CollectionKind, CollectionReason) {
        self.old.select_collection(cause)
    }

    fn flush_buffers(&mut self, mutators: &[&Mutator]) {
        self.old.flush_buffers(mutators);
    }

    fn collect_garbage(&mut self, context: &CollectionContext) -> Result<CollectionResult, HeapError> {
        if context.cause.get_requested_bytes() > LARGE_OBJECT_THRESHOLD_BYTES || self.has_young_large_arrays()
        {
            self.large_object_timeout_pauses = YOUNG_LARGE_OBJECT_TIMEOUT_PAUSES;
        } else {
            self.large_object_timeout_pauses = self.large_object_timeout_pauses.saturating_sub(1);
        }
        let survival = self.collect_young_generation(context);
        self.last_survival = survival;
        if let Some(recorder) = &self.common.replay_recorder {
            let heap = self.describe_stopped_heap(
                &self.common.heap_memory,
                context.stopped_world,
                Some(context.stack_scan),
            );
            let was_traced = survival.untraced_promoted_bytes == 0;
            recorder.record_step(
                &heap,
                if was_traced { Action::EndYoungCollection } else { Action::PromoteInPlace },
            );
        }

        // A full collection, and a marking of an idle heap, free the young generations' memory too.
        let is_idle = context.cause == CollectionCause::Idle;
        if context.kind == CollectionKind::Full || (is_idle && context.kind != CollectionKind::Young) {
            self.release_young_generations();
        }
        if is_idle {
            self.policy = YoungPolicy::new(self.common.heap_memory.limit_bytes, self.common.config.nursery);
        }
        self.report_young_extent();
        let old_result = self.old.collect_garbage(context)?;
        // Without a trace, the survivors are unknown.
        let survived_bytes = if survival.untraced_promoted_bytes > 0 {
            0
        } else {
            survival.get_nursery_survivor_bytes() + survival.promoted_large_array_bytes
        };
        Ok(CollectionResult {
            kind: old_result.kind.or(Some(CollectionKind::Young)),
            moved_bytes: survival.moved_bytes + old_result.moved_bytes,
            promoted_bytes: survival.promoted_bytes,
            survived_bytes,
            pinned: survival.pinned,
            untraced_promoted_bytes: survival.untraced_promoted_bytes,
            ..old_result
        })
    }

    fn prepare_allocation_space(&mut self, cause: CollectionCause) -> bool {
        let requested_bytes = cause.get_requested_bytes();
        let is_large = requested_bytes > LARGE_OBJECT_THRESHOLD_BYTES;
        let inactive_eden_bytes = self.get_inactive_young_footprint_bytes();
        // The memory for a large object is reserved first, so that the nursery does not take it.
        let large_object_fits = is_large && {
            let mut mature_space = self.old.get_mature_space().lock();
            mature_space.reserve_for_young(inactive_eden_bytes);
            mature_space.can_fit_large_object(requested_bytes)
        };
        let large_reserve_bytes =
            if large_object_fits { requested_bytes.next_multiple_of(PAGE_BYTES) } else { 0 };
        let small_object_bytes = if is_large { 0 } else { requested_bytes };
        let should_prefault =
            !matches!(cause, CollectionCause::Full | CollectionCause::Idle | CollectionCause::Stress);
        let nursery_fits = self.prepare_nursery(
            small_object_bytes,
            inactive_eden_bytes + large_reserve_bytes,
            should_prefault,
        );
        let mut mature_space = self.old.get_mature_space().lock();
        mature_space.reserve_for_young(inactive_eden_bytes + self.young.get_footprint_bytes());
        mature_space.enforce_heap_limit();
        drop(mature_space);
        self.report_young_extent();
        nursery_fits && (!is_large || large_object_fits)
    }

    fn get_young_bounds(&self) -> AddressRange {
        if self.pretenuring_nursery.is_some() {
            return 0..0;
        }
        let small_object_bounds = self.young.get_young_bounds();
        if self.large_object_timeout_pauses == 0 {
            return small_object_bounds;
        }
        // The blocks lie above the large objects, so `small_object_bounds.end` is normally the higher end. It
        // is 0 if eden currently has no address range.
        let large_object_range = &self.common.heap_memory.large_object_range;
        large_object_range.start..small_object_bounds.end.max(large_object_range.end)
    }

    fn get_concurrent_collector(&self) -> Option<&dyn ConcurrentCollector> {
        Some(&*self.old)
    }

    fn compute_assist_rate(&self) -> usize {
        let pretenured_bytes =
            self.pretenuring_nursery.as_ref().map_or(0, |nursery| nursery.get_allocated_bytes());
        self.old.compute_assist_rate(pretenured_bytes)
    }

    /// The young generation must be empty. The old objects and the marker's state are valid in both modes.
    fn switch_young_generation(&mut self) {
        debug_assert_eq!(self.young.get_survivor_bytes(), 0);
        let inactive_young =
            self.inactive_young.as_mut().expect("a switchable heap has two young generations");
        std::mem::swap(&mut self.young, inactive_young);
    }
}
