//! A heap that consists only of counts. It passes the policy the observations that a real heap would make of a
//! workload, and follows its decisions.
//!
//! The model is pessimistic: every object that is promoted during a marking cycle survives that cycle.

use crate::workload::{Phase, Workload};
use std::time::Duration;
use stillpoint_gc::Marking;
use stillpoint_gc::policy::constants::TRACING_DEAD_PROMOTION_COST;
use stillpoint_gc::policy::{
    CostModel, CycleProgress, Pacer, PauseGoal, Tenuring, TraceObservation, YoungPolicy,
};

/// The number of times in each nursery that the mutator checks for debt.
const ASSIST_CHECKS_PER_NURSERY: usize = 8;

/// The options of a simulated heap.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub limit_bytes: usize,
    pub marking: Marking,
    pub pause_goal: Option<Duration>,
    /// Whether young collections move nothing.
    pub is_in_place: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Results {
    pub peak_live_bytes: usize,
    /// The peak of the old objects and the nursery together.
    pub peak_used_bytes: usize,
    pub max_assist_rate: usize,
    pub cycle_count: usize,
    /// The most that was allocated during one cycle, as a multiple of the occupancy at its start.
    pub max_cycle_allocation_ratio: f64,
    pub promoted_bytes: usize,
    pub marked_bytes: usize,
    pub pause_count: usize,
    pub abort_count: usize,
    pub raised_goal_count: usize,
    pub mutator_time: Duration,
    /// The time of pauses and assists.
    pub collector_time: Duration,
}

struct Cycle {
    start_occupancy_bytes: usize,
    /// The live bytes at the start, which the cycle must mark.
    live_bytes: usize,
    /// Those bytes, the stack, and the rescans so far.
    required_work_bytes: usize,
    work_bytes: usize,
    allocated_bytes: usize,
}

struct Heap {
    options: Options,
    young_policy: YoungPolicy,
    pacer: Pacer,
    pause_goal: PauseGoal,
    stack_bytes: usize,
    occupancy_bytes: usize,
    live_bytes: usize,
    cycle: Option<Cycle>,
    results: Results,
}

fn scale_bytes(bytes: usize, factor: f64) -> usize {
    (bytes as f64 * factor) as usize
}

fn compute_time(bytes: usize, ns_per_byte: f64) -> Duration {
    Duration::from_nanos(scale_bytes(bytes, ns_per_byte) as u64)
}

impl Heap {
    /// Lets the worker mark while `allocated_bytes` are allocated, and returns the bytes that the mutator must mark.
    fn mark_concurrently(
        &mut self,
        phase: &Phase,
        allocated_bytes: usize,
        pending_promotion_bytes: usize,
    ) -> usize {
        let Some(cycle) = &mut self.cycle else { return 0 };
        cycle.allocated_bytes += allocated_bytes;
        if self.options.marking == Marking::Concurrent {
            let speed = phase.worker_share * phase.mutator_ns_per_byte / phase.tracing_ns_per_byte;
            cycle.work_bytes += scale_bytes(allocated_bytes, speed);
        }
        let remaining_bytes = cycle.required_work_bytes.saturating_sub(cycle.work_bytes);
        if remaining_bytes == 0 {
            return 0;
        }
        let rate = self.pacer.compute_assist_rate(CycleProgress {
            occupancy_bytes: self.occupancy_bytes + pending_promotion_bytes,
            marked_bytes: cycle.work_bytes.min(cycle.live_bytes),
            work_bytes: cycle.work_bytes,
        });
        self.results.max_assist_rate = self.results.max_assist_rate.max(rate);
        let assisted_bytes = remaining_bytes.min(rate * allocated_bytes);
        cycle.work_bytes += assisted_bytes;
        assisted_bytes
    }

    /// Returns the bytes promoted, and the time taken.
    fn collect_young(
        &mut self,
        phase: &Phase,
        nursery_bytes: usize,
        mutator_time: Duration,
    ) -> (usize, Duration) {
        let tenuring = self.young_policy.get_tenuring();
        if tenuring == Tenuring::Pretenuring {
            self.young_policy.record_pretenured_nursery();
            return (nursery_bytes, Duration::ZERO);
        }
        let long_lived_bytes = scale_bytes(nursery_bytes, phase.survival_fraction);
        let survived_bytes = (long_lived_bytes + phase.temporary_bytes).min(nursery_bytes);
        let is_aging = tenuring == Tenuring::Aging;
        let [aged_bytes, aged_survived_bytes] =
            if is_aging { [survived_bytes, long_lived_bytes] } else { [0, 0] };
        let (extra_bytes, extra_time) = self.pause_goal.get_abort_margin().unwrap_or_default();
        let time_limit = self.pause_goal.get_time_limit() + extra_time;
        let affordable_bytes = (time_limit.as_nanos() as f64 / phase.tracing_ns_per_byte) as usize;
        let max_work_bytes = (self.pause_goal.get_work_limit() + extra_bytes).min(affordable_bytes);
        let is_aborted = survived_bytes + aged_survived_bytes > max_work_bytes;
        let work_bytes = max_work_bytes.min(survived_bytes + aged_survived_bytes);
        let trace_time = compute_time(work_bytes, phase.tracing_ns_per_byte);
        let observation = TraceObservation {
            allocated_bytes: nursery_bytes,
            mutator_time,
            work_bytes,
            trace_time,
            survived_bytes: (!is_aborted).then_some(survived_bytes),
            aged_bytes,
            aged_survived_bytes,
            was_in_place: self.options.is_in_place,
            ..TraceObservation::default()
        };
        self.young_policy.record_trace(&observation, &self.pause_goal, TRACING_DEAD_PROMOTION_COST);
        self.results.abort_count += usize::from(is_aborted);
        let traced_promotion_bytes = if is_aging { long_lived_bytes } else { survived_bytes };
        (if is_aborted { nursery_bytes } else { traced_promotion_bytes }, trace_time)
    }

    /// Ends the cycle if its work is done, or begins one if that is due.
    fn update_cycle(&mut self) {
        let is_fragmented = false;
        if let Some(cycle) = self.cycle.take_if(|cycle| cycle.work_bytes >= cycle.required_work_bytes) {
            self.pacer.on_cycle_end(self.occupancy_bytes);
            self.occupancy_bytes -= cycle.start_occupancy_bytes - cycle.live_bytes;
            let is_proactive = false;
            self.pacer.on_marking_complete(self.occupancy_bytes, cycle.live_bytes, is_proactive);
            self.results.cycle_count += 1;
            self.results.marked_bytes += cycle.live_bytes;
        } else if let Some(cycle) = &self.cycle {
            let ratio = cycle.allocated_bytes as f64 / cycle.start_occupancy_bytes as f64;
            self.results.max_cycle_allocation_ratio = self.results.max_cycle_allocation_ratio.max(ratio);
        } else if self.pacer.find_marking_reason(self.occupancy_bytes, is_fragmented).is_some() {
            self.pacer.on_cycle_start(self.occupancy_bytes);
            self.cycle = Some(Cycle {
                start_occupancy_bytes: self.occupancy_bytes,
                live_bytes: self.live_bytes,
                required_work_bytes: self.live_bytes + self.stack_bytes,
                work_bytes: 0,
                allocated_bytes: 0,
            });
        }
    }

    /// Fills one nursery and runs the pause after it. Returns the nursery's size.
    fn run_interval(&mut self, phase: &Phase) -> usize {
        let is_pretenuring = self.young_policy.get_tenuring() == Tenuring::Pretenuring;
        let nursery_bytes = self.young_policy.compute_nursery_bytes(
            self.pacer.compute_max_nursery_bytes(self.occupancy_bytes, self.occupancy_bytes),
            is_pretenuring,
        );
        self.pacer.set_young_bytes(nursery_bytes);
        let mutator_time = compute_time(nursery_bytes, phase.mutator_ns_per_byte);
        let step_bytes = nursery_bytes / ASSIST_CHECKS_PER_NURSERY;
        let assisted_bytes = (0..ASSIST_CHECKS_PER_NURSERY)
            .map(|step| {
                self.mark_concurrently(phase, step_bytes, if is_pretenuring { step * step_bytes } else { 0 })
            })
            .sum();
        self.results.peak_used_bytes = self.results.peak_used_bytes.max(self.occupancy_bytes + nursery_bytes);

        self.results.raised_goal_count += usize::from(self.pause_goal.is_raised());
        let (promoted_bytes, pause_time) = self.collect_young(phase, nursery_bytes, mutator_time);
        self.occupancy_bytes += promoted_bytes;
        self.live_bytes =
            phase.live_bytes.min(self.live_bytes + scale_bytes(nursery_bytes, phase.survival_fraction));
        if let Some(cycle) = &mut self.cycle
            && cycle.work_bytes < cycle.required_work_bytes
        {
            cycle.required_work_bytes += scale_bytes(promoted_bytes, phase.rescan_fraction);
        }
        let hole_count = 0;
        self.pacer.record_allocation(nursery_bytes, mutator_time, hole_count, self.stack_bytes);
        self.update_cycle();

        let collector_time = pause_time + compute_time(assisted_bytes, phase.tracing_ns_per_byte);
        self.pause_goal.record_interval(mutator_time, collector_time);
        let results = &mut self.results;
        results.peak_live_bytes = results.peak_live_bytes.max(self.live_bytes);
        results.promoted_bytes += promoted_bytes;
        results.pause_count += 1;
        results.mutator_time += mutator_time;
        results.collector_time += collector_time;
        nursery_bytes
    }
}

pub fn simulate(workload: &Workload, options: Options) -> Results {
    let fixed_nursery_bytes = None;
    let mut heap = Heap {
        options,
        young_policy: YoungPolicy::new(options.limit_bytes, fixed_nursery_bytes),
        pacer: Pacer::new(options.limit_bytes, options.marking),
        pause_goal: PauseGoal::new(options.pause_goal, CostModel::Calibrated),
        stack_bytes: workload.stack_bytes,
        occupancy_bytes: 0,
        live_bytes: 0,
        cycle: None,
        results: Results::default(),
    };
    for phase in &workload.phases {
        let mut allocated_bytes = 0;
        while allocated_bytes < phase.allocated_bytes {
            allocated_bytes += heap.run_interval(phase);
        }
    }
    heap.results
}
