//! The steps of a pause, which are the same for every plan.
//!
//! 1. The plan selects the kind of collection.
//! 2. Every TLAB is *retired* (taken from its thread), and the pause budget is set.
//! 3. The plan collects, between the checks of the options `verify` (heap consistency) and `audit` (retained
//!    garbage).
//! 4. The plan prepares memory for allocation. If the requested allocation still does not fit, the pause ignores its
//!    budget: it finishes a marking cycle that is in progress, and then collects the whole heap. The heap is out of
//!    memory only if that fails too, or if the [`GcOverheadLimit`] is exceeded.
//! 5. The barrier and the stack watermarks are updated.

use super::Plan;
use super::checks::PauseChecks;
use crate::collection::CollectionContext;
use crate::components::CommonComponents;
use crate::config::Mode;
use crate::error::HeapError;
use crate::events::{
    Collection, CollectionKind, CollectionReason, CpuTime, EventPayload, ObjectTotals, to_nanoseconds,
};
use crate::mutator::{StackScan, Tlab, WorldStopped};
use crate::object::ShapeId;
use crate::old::{ConcurrentCollector, ConcurrentWorkState};
use crate::policy::constants::RAISED_PAUSE_GOAL;
use crate::policy::{CollectionCause, CostModel, GcOverheadLimit, PauseGoal};
use crate::stress::StressStep;
use crate::trace::PauseBudget;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The purpose of a pause.
#[derive(Clone, Copy)]
pub(crate) enum PauseRequest {
    Collect(CollectionCause),
    /// Like a collection for [`CollectionCause::Marking`], of a cycle that the program advances.
    BeginSteppedMarking,
    /// Empties the young generation, and continues in this mode.
    SwitchMode(Mode),
}

/// A plan, and the state that persists between its pauses.
pub(crate) struct Collector {
    common: Arc<CommonComponents>,
    /// The current choice of collector. It may differ from the configured one in a switchable heap.
    pub mode: Mode,
    pub plan: Box<dyn Plan>,
    /// Whether the program advances the current marking cycle itself, so that the background task must not.
    pub is_marking_stepped: bool,
    checks: PauseChecks,
    overhead_limit: GcOverheadLimit,
    pause_goal: PauseGoal,
    last_pause_end: Instant,
}

/// The state of one pause, which may run several collections.
struct Pause<'a> {
    stopped_world: &'a WorldStopped<'a>,
    cause: CollectionCause,
    stress_step: Option<StressStep>,
    /// The time since the previous pause, until a collection has accounted for it.
    elapsed: Duration,
}

impl Collector {
    pub fn new(common: Arc<CommonComponents>) -> io::Result<Self> {
        let mode = common.config.mode;
        let mut plan = (super::get_factory(mode).create_plan)(common.clone())?;
        // No collection has run. `Young` serves as a cause that requests no allocation.
        plan.prepare_allocation_space(CollectionCause::Young);
        Ok(Self {
            is_marking_stepped: false,
            checks: PauseChecks::new(common.clone()),
            overhead_limit: GcOverheadLimit::default(),
            pause_goal: PauseGoal::new(common.config.pause_goal, common.get_cost_model()),
            last_pause_end: Instant::now(),
            common,
            mode,
            plan,
        })
    }

    /// Returns how the current mode scans stacks. The mode must be one that collects.
    pub fn get_stack_scan(&self) -> StackScan {
        self.mode.get_constraints().stack_scan.expect("a mode that collects has a `stack_scan`")
    }

    /// Runs one pause, and returns whether it has left background work. `pause_index` is the number of
    /// earlier pauses, and `start_time` is when the stop of the world was requested.
    pub fn run_pause(
        &mut self,
        stopped_world: &WorldStopped,
        request: PauseRequest,
        pause_index: u64,
        start_time: Instant,
    ) -> Result<bool, HeapError> {
        debug_assert!(self.mode.collects());
        let cause = match request {
            PauseRequest::Collect(cause) => cause,
            PauseRequest::BeginSteppedMarking => CollectionCause::Marking,
            PauseRequest::SwitchMode(mode) if mode == self.mode => return Ok(false),
            PauseRequest::SwitchMode(_) => CollectionCause::ModeSwitch,
        };
        let stress_step = (cause == CollectionCause::Stress).then_some(StressStep { pause_index });
        let mut pause =
            Pause { stopped_world, cause, stress_step, elapsed: start_time - self.last_pause_end };
        let result = self.collect_and_prepare_allocation(&mut pause, request, start_time);

        // Mutators resume after an error too, so these updates are unconditional.
        self.is_marking_stepped = (self.is_marking_stepped
            || matches!(request, PauseRequest::BeginSteppedMarking))
            && self.is_marking();
        let collector = self.plan.get_concurrent_collector();
        let cycle = collector.map(ConcurrentCollector::get_marking_cycle);
        let marking_phase = cycle.and_then(|cycle| cycle.phase);
        let is_evacuating = cycle.is_some_and(|cycle| cycle.is_evacuating());
        let young_bounds = self.plan.get_young_bounds();
        self.common.barrier.update_after_pause(stopped_world, &young_bounds, marking_phase, is_evacuating);
        let has_young_objects = self.plan.has_young_objects();
        stopped_world.root_source.reset_watermarks(has_young_objects);
        self.last_pause_end = Instant::now();
        result?;
        Ok(collector.is_some_and(|collector| {
            collector.get_work_state() != ConcurrentWorkState::Idle
                || collector.get_mature_space().lock().has_background_work()
        }))
    }

    /// Reports the unreported objects of `tlab` to the plan. Compiled code does not count the objects that it
    /// allocates, so under `--audit` they are counted here.
    pub fn report_allocated_objects(&self, tlab: &Tlab) {
        let CommonComponents { config, heap_memory, recorder, .. } = &*self.common;
        let [outside_object, inside_objects] = tlab.take_unreported_ranges();
        if config.audit {
            let ranges = tlab.intersect_holes(&inside_objects).into_iter().chain([outside_object.clone()]);
            let mut totals = ObjectTotals::default();
            for (object, extent) in ranges.flat_map(|range| heap_memory.shapes.iter_objects(range)) {
                if object.load_header().get_shape_id() != ShapeId::FILLER {
                    totals += ObjectTotals { objects: 1, bytes: extent.len() };
                }
            }
            recorder.record_allocated_objects(totals);
        }
        for objects in [outside_object, inside_objects].into_iter().filter(|range| !range.is_empty()) {
            self.plan.report_allocated_objects(objects);
        }
    }

    pub fn is_marking(&self) -> bool {
        self.plan
            .get_concurrent_collector()
            .is_some_and(|collector| collector.get_marking_cycle().is_in_progress())
    }

    fn select_collection(&self, pause: &Pause) -> (CollectionKind, CollectionReason) {
        let stress_kind =
            pause.stress_step.zip(self.plan.get_concurrent_collector()).and_then(|(step, collector)| {
                step.select_kind(collector.get_marking_status(), self.common.config.marking)
            });
        stress_kind
            .map_or_else(|| self.plan.select_collection(pause.cause), |kind| (kind, CollectionReason::Stress))
    }

    fn collect_and_prepare_allocation(
        &mut self,
        pause: &mut Pause,
        request: PauseRequest,
        start_time: Instant,
    ) -> Result<(), HeapError> {
        let is_calibrated = self.common.get_cost_model() == CostModel::Calibrated;
        let deadline = is_calibrated.then(|| start_time + self.pause_goal.get_time_limit());
        let budget = PauseBudget::new(self.pause_goal.get_work_limit(), deadline);
        // The kind is selected before the SATB queues are flushed. A flush may refill the worklist, and the
        // cycle would then no longer count as ready for its remark, which can process those entries itself.
        let mut completed_kind = self.run_collection(pause, self.select_collection(pause), &budget)?;
        if let PauseRequest::SwitchMode(mode) = request {
            self.switch_mode(mode);
        }
        let mut fits = self.plan.prepare_allocation_space(pause.cause);
        let requested_bytes = pause.cause.get_requested_bytes();
        if requested_bytes == 0 {
            return Ok(());
        }
        while !fits && completed_kind != Some(CollectionKind::Full) {
            let kind = if self.is_marking() { CollectionKind::Remark } else { CollectionKind::Full };
            let selection = (kind, CollectionReason::MemoryExhausted);
            completed_kind = self.run_collection(pause, selection, &PauseBudget::new_unlimited())?;
            fits = self.plan.prepare_allocation_space(pause.cause);
        }

        let live_bytes = self.plan.get_used_bytes();
        let exceeds_overhead_limit =
            matches!(completed_kind, Some(CollectionKind::Old | CollectionKind::Full))
                && self.overhead_limit.record_whole_heap_collection(live_bytes);
        if !fits || exceeds_overhead_limit {
            let limit = self.common.heap_memory.limit_bytes;
            return Err(HeapError::OutOfMemory { requested: requested_bytes, live: live_bytes, limit });
        }
        Ok(())
    }

    /// Changes to `mode`, after a collection that has emptied the young generation.
    fn switch_mode(&mut self, mode: Mode) {
        debug_assert!(self.common.config.switchable);
        debug_assert_eq!(self.mode.get_switch_target(), Some(mode));
        self.plan.switch_young_generation();
        self.mode = mode;
        self.common.recorder.record_event(
            Instant::now(),
            Instant::now(),
            EventPayload::Switch { to: mode.to_string() },
        );
    }

    /// Retires every TLAB. Returns the bytes that have been allocated since the last collection, and the number of steps
    /// between holes.
    fn retire_tlabs(&self, stopped_world: &WorldStopped) -> (usize, usize) {
        let mut allocated_bytes = 0;
        let mut step_count = 0;
        for tlab in stopped_world.mutators.iter().map(|mutator| &mutator.tlab).filter(|tlab| tlab.is_in_use())
        {
            self.report_allocated_objects(tlab);
            allocated_bytes += tlab.retire();
            step_count += tlab.step_count.swap(0, Relaxed);
        }
        (allocated_bytes, step_count)
    }

    /// Runs one collection of `kind` and records its event. Returns the kind that the plan has completed, or
    /// `None`, without an event, if it has completed none, as when a plan without a young generation cannot
    /// finish a remark within `budget`.
    fn run_collection(
        &mut self,
        pause: &mut Pause,
        (kind, reason): (CollectionKind, CollectionReason),
        budget: &PauseBudget,
    ) -> Result<Option<CollectionKind>, HeapError> {
        let start_time = Instant::now();
        let Pause { stopped_world, cause, stress_step, .. } = *pause;
        let stack_scan = self.get_stack_scan();
        let tlab_ranges =
            self.common.replay_recorder.as_ref().map_or_default(|_| stopped_world.list_tlab_ranges());
        let (allocated_bytes, hole_count) = self.retire_tlabs(stopped_world);
        let detached_allocated_bytes = self.common.detached_allocated_bytes.swap(0, Relaxed);
        self.overhead_limit.record_allocation(allocated_bytes + detached_allocated_bytes);
        let common = &*self.common;
        let plan = &mut *self.plan;
        let cost_model = common.get_cost_model();
        let assist_time = Duration::from_nanos(common.assist_ns.swap(0, Relaxed));
        let running_time = std::mem::take(&mut pause.elapsed).saturating_sub(assist_time);
        plan.flush_buffers(stopped_world.mutators);
        let young_ranges = &plan.get_young_ranges();
        debug_assert!(young_ranges.is_sorted_by(|first, second| first.end <= second.start));
        let context = CollectionContext {
            cause,
            kind,
            reason,
            stress_step,
            stopped_world,
            stack_scan,
            may_move_objects: self.mode.get_constraints().moves_objects,
            budget,
            pause_goal: self.pause_goal,
            young_ranges,
            allocated_bytes,
            hole_count,
            mutator_time: cost_model.compute_cost(allocated_bytes, running_time),
            start_time,
        };
        if let Some(recorder) = &common.replay_recorder {
            let heap = plan.describe_stopped_heap(&common.heap_memory, stopped_world, Some(stack_scan));
            budget.run_untimed(|| recorder.on_collection_start(&heap, (kind, reason), &tlab_ranges));
        }
        let was_verified = budget.run_untimed(|| self.checks.run_before_collection(plan, &context))?;

        let used_before = plan.get_used_bytes();
        let log_bytes = common.barrier.field_log.as_ref().map_or(0, |field_log| field_log.get_size_bytes());
        let footprint_before = plan.get_footprint_bytes();
        let worker_cpu_time_before = common.workers.cpu_time.pauses.get_total();
        let collection_start_time = Instant::now();
        let result = plan.collect_garbage(&context)?;
        let work = budget.get_work_counters();
        let collection_time = cost_model.compute_cost(work.total_bytes, collection_start_time.elapsed());
        self.pause_goal.record_interval(context.mutator_time, collection_time + assist_time);
        debug_assert!(result.untraced_promoted_bytes <= result.promoted_bytes);
        debug_assert!(result.evacuated_bytes <= result.moved_bytes);
        debug_assert!(context.may_move_objects || result.moved_bytes == 0);

        if was_verified {
            self.checks.verify_heap(plan, &context, &plan.get_young_ranges())?;
        }
        let Some(completed_kind) = result.kind else {
            common.recorder.record_allocated_bytes(allocated_bytes);
            return Ok(None);
        };
        if matches!(completed_kind, CollectionKind::Remark | CollectionKind::Old | CollectionKind::Full) {
            // A marking has ended, so shapes that the runtime no longer uses may be freed if no object has
            // them.
            common.heap_memory.shapes.sweep_retired_shapes(|| plan.get_untraced_ranges());
        }
        if completed_kind == CollectionKind::Remark {
            self.checks.audit_floating_garbage(&context, plan);
        }
        let collection = Collection {
            kind: completed_kind,
            reason,
            raised_goal_ns: (context.pause_goal.is_raised() || budget.has_used_extension())
                .then(|| to_nanoseconds(RAISED_PAUSE_GOAL)),
            used_before,
            used_after: plan.get_used_bytes(),
            footprint: footprint_before,
            field_log: log_bytes,
            allocated: allocated_bytes,
            moved: result.moved_bytes,
            promoted: result.promoted_bytes,
            pinned: result.pinned,
            promoted_untraced: result.untraced_promoted_bytes,
            evacuated: result.evacuated_bytes,
            survived: result.survived_bytes,
            counters: result.counters,
            cpu: CpuTime::measure_since_last_reading()
                + (common.workers.cpu_time.pauses.get_total() - worker_cpu_time_before),
            work,
        };
        if let Some(recorder) = &common.replay_recorder {
            let heap = plan.describe_stopped_heap(&common.heap_memory, stopped_world, Some(stack_scan));
            recorder.on_collection_end(
                &heap,
                &collection,
                common.recorder.get_stats().allocated_bytes + allocated_bytes as u64,
            );
        }
        common.recorder.record_event(start_time, Instant::now(), EventPayload::Collection(collection));
        Ok(Some(completed_kind))
    }
}
