//! The bounds of the collector's policy, on thousands of simulated workloads.

mod simulator;
mod workload;

use simulator::{Options, Results, simulate};
use std::time::Duration;
use stillpoint_gc::Marking;
use stillpoint_gc::policy::constants::{CACHED_NURSERY_BYTES, TRACING_DEAD_PROMOTION_COST};
use stillpoint_gc::policy::{
    ArraySurvival, CostModel, CycleProgress, Pacer, PauseGoal, Tenuring, TraceObservation, YoungPolicy,
};
use workload::{MIB, Workload};

const DEFAULT_OPTIONS: Options =
    Options { limit_bytes: 1 << 36, marking: Marking::Concurrent, pause_goal: None, is_in_place: false };

/// Asserts that `is_within_bounds` holds for the simulation of each workload, with the options from `select_options`.
#[track_caller]
fn assert_for_all_workloads(
    select_options: impl Fn(&Workload) -> Options,
    is_within_bounds: impl Fn(&Results, &Options) -> bool,
) {
    let violations = Vec::from_iter((0..2000).filter_map(|seed| {
        let workload = Workload::generate(seed);
        let marking = [Marking::Concurrent, Marking::Incremental][seed as usize % 2];
        let options = Options { marking, is_in_place: seed % 4 >= 2, ..select_options(&workload) };
        let results = simulate(&workload, options);
        (!is_within_bounds(&results, &options)).then(|| format!("{results:?}\n{options:?}\n{workload:?}"))
    }));
    assert!(violations.is_empty(), "{} violations, such as\n{}", violations.len(), violations[0]);
}

/// Returns the options under which the peak live data of `workload` takes 70% of the heap, unless it is very small.
fn select_tight_limit(workload: &Workload) -> Options {
    let live_bytes = simulate(workload, DEFAULT_OPTIONS).peak_live_bytes;
    Options { limit_bytes: (live_bytes / 7 * 10).max(64 * MIB), ..DEFAULT_OPTIONS }
}

fn get_total_seconds(results: &Results) -> f64 {
    (results.mutator_time + results.collector_time).as_secs_f64()
}

/// The rest of the bound on resident memory is for holes, side tables and the engine itself.
#[test]
fn the_objects_take_at_most_2_3_times_the_live_data_plus_48_mib() {
    assert_for_all_workloads(
        |_| DEFAULT_OPTIONS,
        |results, _| results.peak_used_bytes <= results.peak_live_bytes / 10 * 23 + 48 * MIB,
    );
}

#[test]
fn a_heap_that_is_70_percent_live_never_fills() {
    assert_for_all_workloads(select_tight_limit, |results, options| {
        results.peak_used_bytes <= options.limit_bytes
    });
}

#[test]
fn an_allocation_owes_a_bounded_multiple_of_its_size() {
    assert_for_all_workloads(|_| DEFAULT_OPTIONS, |results, _| results.max_assist_rate <= 20);
    assert_for_all_workloads(select_tight_limit, |results, _| results.max_assist_rate <= 48);
}

#[test]
fn a_cycle_ends_within_bounded_allocation_without_a_worker() {
    assert_for_all_workloads(|_| DEFAULT_OPTIONS, |results, _| results.max_cycle_allocation_ratio <= 64.0);
}

/// The worker may also mark for 1/16 of the time when nothing is promoted.
#[test]
fn marking_is_proportional_to_promotion() {
    assert_for_all_workloads(
        |_| DEFAULT_OPTIONS,
        |results, _| {
            results.marked_bytes <= 3 * results.promoted_bytes + results.mutator_time.as_nanos() as usize / 16
        },
    );
}

#[test]
fn young_collections_seldom_abort() {
    assert_for_all_workloads(
        |_| DEFAULT_OPTIONS,
        |results, _| results.abort_count <= 16 + results.pause_count / 8,
    );
}

#[test]
fn only_the_default_goal_is_raised_and_only_when_it_is_expensive() {
    let explicit_goal = Options { pause_goal: Some(Duration::from_millis(1)), ..DEFAULT_OPTIONS };
    let mut raised_count = 0;
    for workload in (0..2000).map(Workload::generate).filter(|workload| workload.phases.len() == 1) {
        let kept = simulate(&workload, explicit_goal);
        assert_eq!(kept.raised_goal_count, 0);
        let results = simulate(&workload, DEFAULT_OPTIONS);
        let collector_fraction = kept.collector_time.as_secs_f64() / get_total_seconds(&kept);
        let raised_fraction = results.raised_goal_count as f64 / results.pause_count as f64;
        assert!(collector_fraction > 0.05 || raised_fraction == 0.0, "{results:?}\n{workload:?}");
        raised_count += usize::from(raised_fraction > 0.5);
    }
    assert!(raised_count > 50, "{raised_count}");
}

/// A third of the nursery survives, and tracing it takes most of the pause.
#[test]
fn the_marker_takes_over_an_expensive_trace_unless_it_copies() {
    let select_tenuring = |was_in_place| {
        let mut policy = YoungPolicy::new(DEFAULT_OPTIONS.limit_bytes, None);
        let trace = TraceObservation {
            allocated_bytes: 2 * MIB,
            mutator_time: Duration::from_millis(2),
            trace_time: Duration::from_micros(900),
            survived_bytes: Some(2 * MIB / 3),
            was_in_place,
            ..TraceObservation::default()
        };
        policy.record_trace(
            &trace,
            &PauseGoal::new(None, CostModel::Calibrated),
            TRACING_DEAD_PROMOTION_COST,
        );
        policy.get_tenuring()
    };
    assert_eq!([true, false].map(select_tenuring), [Tenuring::Pretenuring, Tenuring::Aging]);
}

/// Every object survives, and a nursery of over 1 MiB aborts. So each abort is followed by growth.
#[test]
fn tracing_is_seldom_retried_while_every_object_survives() {
    let mut policy = YoungPolicy::new(DEFAULT_OPTIONS.limit_bytes, None);
    let goal = PauseGoal::new(None, CostModel::Calibrated);
    let mut trace_count = 0;
    for _ in 0..1000 {
        if policy.get_tenuring() == Tenuring::Pretenuring {
            policy.record_pretenured_nursery();
            continue;
        }
        let allocated_bytes = policy.compute_nursery_bytes(usize::MAX, false);
        let trace = TraceObservation {
            allocated_bytes,
            mutator_time: Duration::from_millis(1),
            trace_time: Duration::from_micros(100),
            survived_bytes: (allocated_bytes <= MIB).then_some(allocated_bytes),
            ..TraceObservation::default()
        };
        policy.record_trace(&trace, &goal, TRACING_DEAD_PROMOTION_COST);
        trace_count += 1;
    }
    assert!(trace_count < 60, "{trace_count}");
}

/// The marker follows a queue and stays 1 MiB behind its end, so it marks almost all that is promoted.
#[test]
fn a_cycle_closes_even_if_it_marks_all_that_is_promoted() {
    let mut pacer = Pacer::new(DEFAULT_OPTIONS.limit_bytes, Marking::Concurrent);
    pacer.on_cycle_start(10 * MIB);
    let closing_mib = (10..1000).find(|occupancy_mib| {
        let marked_bytes = (occupancy_mib - 1) * MIB;
        pacer.should_close_cycle(CycleProgress {
            occupancy_bytes: occupancy_mib * MIB,
            marked_bytes,
            work_bytes: marked_bytes,
        })
    });
    // 10 MiB have a runway of 24 MiB, and a cycle closes after 3/4 of that.
    assert_eq!(closing_mib, Some(28));
}

#[test]
fn the_nursery_does_not_grow_while_holes_fill_the_soft_limit() {
    let mut pacer = Pacer::new(DEFAULT_OPTIONS.limit_bytes, Marking::Concurrent);
    let is_proactive = false;
    pacer.on_marking_complete(100 * MIB, 100 * MIB, is_proactive);
    let soft_limit_bytes = pacer.compute_soft_limit_bytes();
    let nursery_sizes = [100 * MIB, soft_limit_bytes - 10 * MIB, 2 * soft_limit_bytes]
        .map(|footprint_bytes| pacer.compute_max_nursery_bytes(100 * MIB, footprint_bytes));
    assert_eq!(nursery_sizes, [28 * MIB, 10 * MIB, CACHED_NURSERY_BYTES]);
}

/// Large arrays trigger each collection, so the nursery is almost empty.
#[test]
fn large_arrays_of_references_are_traced_only_if_they_die_young() {
    let select_tenuring = |(promoted_bytes, freed_bytes)| {
        let mut policy = YoungPolicy::new(DEFAULT_OPTIONS.limit_bytes, None);
        let trace = TraceObservation {
            allocated_bytes: 1000,
            survived_bytes: Some(0),
            arrays: ArraySurvival { promoted_bytes, freed_bytes },
            ..TraceObservation::default()
        };
        policy.record_trace(
            &trace,
            &PauseGoal::new(None, CostModel::Calibrated),
            TRACING_DEAD_PROMOTION_COST,
        );
        policy.get_tenuring()
    };
    assert_eq!(select_tenuring((4 * MIB, 0)), Tenuring::Pretenuring);
    assert_eq!(select_tenuring((4 * MIB, 4 * MIB)), Tenuring::Aging);
    // Arrays that stay young may yet die.
    assert_eq!(select_tenuring((0, 0)), Tenuring::Aging);
}
