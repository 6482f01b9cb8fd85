//! The young generation's part of a pause: a trace, or else promotion in place.

use super::{GenerationalPlan, get_max_work_bytes};
use crate::collection::CollectionContext;
use crate::components::CommonComponents;
use crate::events::CollectionKind;
use crate::memory::AddressRange;
use crate::memory::card::DIRTY_FOR_YOUNG;
use crate::policy::{CollectionCause, Tenuring, TraceObservation};
use crate::stress::StressStep;
use crate::trace::{PauseBudget, PromotionMarker};
use crate::young::{SurvivalStats, YoungCollectionContext, YoungGeneration};
use std::time::Instant;

/// Cleaning the cards of one block costs as much as tracing this many bytes.
const WORK_BYTES_PER_DIRTY_BLOCK: usize = 2 << 10;

impl GenerationalPlan {
    /// Traces the young generation or else promotes it in place, and reports the result to the policy.
    pub(super) fn collect_young_generation(&mut self, context: &CollectionContext) -> SurvivalStats {
        // The large object space lies below the blocks, so its ranges come first.
        let blocks_start = self.common.heap_memory.block_range.start;
        let large_array_count = context.young_ranges.partition_point(|range| range.start < blocks_start);
        let small_object_ranges = &context.young_ranges[large_array_count..];
        if self.pretenuring_nursery.is_some() {
            debug_assert_eq!(self.young.get_survivor_bytes(), 0);
            self.policy.record_pretenured_nursery();
            return self.promote_all_in_place(small_object_ranges);
        }

        let common = self.common.clone();
        let config = &common.config;
        let own_work_limit = context
            .stress_step
            .and_then(StressStep::get_young_work_limit)
            .or(config.nursery.map(|_| usize::MAX));
        let own_budget = own_work_limit.map(PauseBudget::with_max_bytes);
        let budget = own_budget.as_ref().unwrap_or(context.budget);
        let is_parallel = self.policy.should_run_parallel()
            && config.allows_background_work()
            && common.workers.has_spare_core();
        let aged_bytes = self.young.get_survivor_bytes();
        let allocated_bytes = self.young.get_allocated_bytes();
        let start_time = Instant::now();
        let mut trace = || self.trace_young_generation(context, budget, small_object_ranges, is_parallel);
        let survival = match context.pause_goal.get_abort_margin().filter(|_| own_budget.is_none()) {
            Some((extra_bytes, extra_time)) => budget.run_extended(extra_bytes, extra_time, trace),
            None => trace(),
        };
        let work_bytes = budget.get_work_counters().total_bytes;
        let observation = TraceObservation {
            allocated_bytes,
            mutator_time: context.mutator_time,
            work_bytes,
            trace_time: common.get_cost_model().compute_cost(work_bytes, start_time.elapsed()),
            survived_bytes: survival.as_ref().map(SurvivalStats::get_nursery_survivor_bytes),
            aged_bytes,
            aged_survived_bytes: survival.map_or(0, |survival| survival.promoted_survivor_bytes),
            arrays: survival.unwrap_or_default().arrays,
            was_in_place: !self.young.moves_survivors(),
            was_parallel: is_parallel,
        };
        self.policy.record_trace(&observation, &context.pause_goal, self.old.get_dead_promotion_cost());
        if let Some(own_budget) = &own_budget {
            context.budget.copy_work_counters_from(own_budget);
        }
        survival.unwrap_or_else(|| self.promote_all_in_place(small_object_ranges))
    }

    /// Traces the young generation, whose small objects lie in `small_object_ranges`. Returns `None` if the
    /// collection aborts.
    fn trace_young_generation(
        &mut self,
        context: &CollectionContext,
        budget: &PauseBudget,
        small_object_ranges: &[AddressRange],
        is_parallel: bool,
    ) -> Option<SurvivalStats> {
        let CommonComponents { heap_memory, finalizers, workers, .. } = &*self.common;
        let roots = &context.collect_young_roots(heap_memory, budget)?;
        let must_promote_all = context.kind != CollectionKind::Young
            || context.cause == CollectionCause::ModeSwitch
            || self.old.needs_empty_young_generation(context);
        let mut mature_space = self.old.get_mature_space().lock();
        // When memory is short, the next nursery may have to lie elsewhere.
        let should_release_blocks = must_promote_all
            || self.is_nursery_undersized
            || mature_space.get_available_bytes() < 2 * self.nursery_bytes;
        let tenuring = self.policy.get_tenuring();
        let [aged_array_bytes, _] = self.large_arrays.get_aged_and_new_bytes();
        let should_tenure_arrays = should_release_blocks
            || tenuring == Tenuring::Pretenuring
            || aged_array_bytes > self.old.get_pacer().compute_max_aged_array_bytes();
        let mut promotion_marker = PromotionMarker::new(self.old.get_marking_cycle());
        let (survival, promoted_arrays, arrays) = self.large_arrays.collect_with_tracer(
            &mut mature_space,
            should_tenure_arrays,
            roots,
            |mature_space, large_array_marks| {
                self.young.collect_garbage(&mut YoungCollectionContext {
                    heap_memory,
                    mature_space,
                    promotion_marker: &mut promotion_marker,
                    finalizers: &mut finalizers.lock(),
                    roots,
                    large_array_marks,
                    budget,
                    scavenger_state: &mut self.scavenger_state,
                    workers: is_parallel.then_some(&**workers),
                    young_ranges: small_object_ranges,
                    should_tenure_all: should_release_blocks || tenuring != Tenuring::Aging,
                    should_release_blocks,
                })
            },
        )?;
        drop(mature_space);
        promotion_marker.flush_to_marker(survival.promoted_bytes);
        let promoted_large_array_bytes = self.promote_large_arrays(&promoted_arrays);
        let promoted_bytes = survival.promoted_bytes + promoted_large_array_bytes;
        heap_memory.work.traced_bytes.add(survival.aged_bytes + promoted_bytes);
        Some(SurvivalStats { promoted_bytes, promoted_large_array_bytes, arrays, ..survival })
    }

    /// Makes the young large arrays that occupy the address ranges `extents` old, and returns their size.
    fn promote_large_arrays(&self, extents: &[AddressRange]) -> usize {
        let common = &*self.common;
        let heap_memory = &*common.heap_memory;
        let total_bytes = extents.iter().map(AddressRange::len).sum();
        // The barrier may not have told the marker of stores that refer to these arrays, so during a cycle
        // they must become black.
        let are_stores_recorded = false;
        PromotionMarker::new(self.old.get_marking_cycle()).publish_unscanned_objects(
            heap_memory,
            extents,
            total_bytes,
            are_stores_recorded,
        );
        for extent in extents {
            debug_assert!(heap_memory.large_object_range.contains(&extent.start));
            self.old.get_mature_space().lock().register_old_large_object(extent);
        }
        if !extents.is_empty() {
            // This only moves the arrays' finalizers to the old list: no object dies or moves here.
            let get_survivor = Some;
            common
                .finalizers
                .lock()
                .process_young_entries(get_survivor, |object| heap_memory.is_old(object.0));
        }
        total_bytes
    }

    /// Promotes every young object in place, without reading the objects or any root.
    fn promote_all_in_place(&mut self, small_object_ranges: &[AddressRange]) -> SurvivalStats {
        let common = &*self.common;
        let heap_memory = &*common.heap_memory;
        let mut mature_space = self.old.get_mature_space().lock();
        // The cards of young objects are kept dirty so that the barrier skips them. Old objects need clean
        // cards.
        small_object_ranges.iter().for_each(|range| heap_memory.clean_young_cards(range));
        let small_object_bytes =
            self.get_allocating_generation().get_allocated_bytes() + self.young.get_survivor_bytes();
        // The objects may stay white only if the marker knows of every store that refers to them.
        let are_stores_recorded = self.pretenuring_nursery.is_some();
        PromotionMarker::new(self.old.get_marking_cycle()).publish_unscanned_objects(
            heap_memory,
            small_object_ranges,
            small_object_bytes,
            are_stores_recorded,
        );
        match &mut self.pretenuring_nursery {
            Some(nursery) => nursery.release_to_mature_space(&mut mature_space),
            None => self.young.release_to_mature_space(&mut mature_space),
        }
        common.finalizers.lock().promote_all_entries();

        // No object is young now, so no card needs to stay dirty for the young collector. But cleaning must
        // fit in the pause too. A card that stays dirty only costs a later collection some of its budget.
        let mut remaining_blocks = 0..get_max_work_bytes(&common.config) / WORK_BYTES_PER_DIRTY_BLOCK;
        let should_continue = || remaining_blocks.next().is_some();
        heap_memory.cards.clean_in_pause(
            &mature_space.get_used_address_ranges(),
            DIRTY_FOR_YOUNG,
            should_continue,
            drop,
        );

        drop(mature_space);
        let array_extents = self.large_arrays.take_all();
        let promoted_large_array_bytes = self.promote_large_arrays(&array_extents);
        let promoted_bytes = small_object_bytes + promoted_large_array_bytes;
        SurvivalStats {
            promoted_bytes,
            untraced_promoted_bytes: promoted_bytes,
            promoted_large_array_bytes,
            ..SurvivalStats::default()
        }
    }
}
