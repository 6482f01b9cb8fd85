//! The policy's decisions in a real heap, and the figures that it reports for them. Each engine is deterministic.

use crate::support::{
    Fixture, enter_child_process, make_deterministic_config, record_collections, record_events,
};
use std::process::Stdio;
use std::time::Duration;
use stillpoint::Mode;
use stillpoint::events::{Collection, CollectionKind, CollectionReason, EventPayload};

const MIB: usize = 1 << 20;
const CELL_BYTES: usize = 24;
const LIFETIMES: &str = include_str!("../programs/lifetimes.wat");
const MAIN_MODES: [Mode; 2] = [Mode::Precise, Mode::Conservative];

fn create_fixture(mode: Mode) -> Fixture {
    Fixture::new(&make_deterministic_config(mode), LIFETIMES)
}

#[test]
fn each_collection_names_its_reason() {
    use CollectionKind::{Full, InitialMark, Remark, Young};
    use CollectionReason::{
        LargeAllocation, MarkingComplete, MemoryExhausted, OldGenerationGrowth, Requested, SpaceFull,
    };
    let mut config = make_deterministic_config(Mode::Precise);
    config.heap.limit = Some(128 * MIB);
    let mut fixture = Fixture::new(&config, LIFETIMES);
    let take_collections = record_collections(&fixture.engine);
    let take_decisions = || {
        let mut decisions =
            Vec::from_iter(take_collections().iter().map(|collection| (collection.kind, collection.reason)));
        decisions.dedup();
        decisions
    };
    fixture.call::<_, i32>("churn", (0, 1_000_000)).unwrap();
    assert_eq!(take_decisions(), [(Young, SpaceFull)]);
    fixture.call::<_, ()>("serve", (1, 100)).unwrap();
    assert_eq!(take_decisions(), [(Young, LargeAllocation)]);
    fixture.engine.collect().unwrap();
    assert_eq!(take_decisions(), [(Full, Requested)]);
    fixture.call::<_, ()>("build", -1).unwrap_err();
    let decisions = take_decisions();
    assert_eq!(decisions[..2], [(Young, SpaceFull), (InitialMark, OldGenerationGrowth)]);
    assert_eq!(decisions.iter().find(|(kind, _)| *kind == Remark), Some(&(Remark, MarkingComplete)));
    assert_eq!(decisions.last(), Some(&(Full, MemoryExhausted)));
}

/// A buffer's assist and the collection after it have no progress between them.
#[test]
fn consecutive_waits_are_one_pause() {
    let mut fixture = create_fixture(Mode::Precise);
    let take_events = record_events(&fixture.engine);
    fixture.call::<_, ()>("build", 1_000_000).unwrap();
    fixture.call::<_, ()>("serve", (200, 1_000)).unwrap();
    let mut waits = Vec::new();
    let mut pause_count = 0;
    let mut merged_pause_count = 0;
    for event in take_events() {
        let end_ns = event.start_ns + event.duration_ns;
        match event.payload {
            EventPayload::Safepoint(_) | EventPayload::Assist => waits.push(event.start_ns..end_ns),
            EventPayload::Pause { wait_count, .. } => {
                assert_eq!(wait_count, waits.len());
                assert!(waits.drain(..).all(|wait| event.start_ns <= wait.start && wait.end <= end_ns));
                pause_count += 1;
                merged_pause_count += usize::from(wait_count > 1);
            }
            _ => {}
        }
    }
    assert!(merged_pause_count > 0);
    assert_eq!(fixture.engine.stats().pause_us.count, pause_count);
}

#[test]
fn buffers_that_outlive_several_collections_still_die_young() {
    for mode in MAIN_MODES {
        let mut fixture = create_fixture(mode);
        fixture.call::<_, ()>("serve", (48, 2_000)).unwrap();
        let stats = fixture.engine.stats();
        assert!(
            stats.promoted_bytes < MIB as u64 && stats.peak_heap_bytes < 40 * MIB as u64,
            "{mode}: {stats:?}"
        );
    }
}

/// Once one node is old, it retains every later node until a marking, even when it is dead.
#[test]
fn young_buffers_that_dead_objects_retain_count_against_the_headroom() {
    let mut fixture = create_fixture(Mode::Precise);
    fixture.call::<_, ()>("enqueue", 2_000).unwrap();
    let stats = fixture.engine.stats();
    assert!(stats.peak_heap_bytes < 56 * MIB as u64, "{stats:?}");
}

/// Young collections skip a frame that has not run for two pauses.
#[test]
fn a_buffer_that_only_a_deep_frame_refers_to_survives() {
    for mode in MAIN_MODES {
        assert_eq!(create_fixture(mode).call::<_, i32>("hold", 2_000).unwrap(), 42, "{mode}");
    }
}

#[test]
fn huge_arrays_of_references_do_not_keep_a_cycle_from_ending() {
    let live_bytes = 3 * 16_000_000;
    for mode in MAIN_MODES {
        let mut fixture = create_fixture(mode);
        fixture.call::<_, ()>("rotate", 30).unwrap();
        let stats = fixture.engine.stats();
        assert!(stats.peak_heap_bytes as usize <= live_bytes / 2 * 5 + 48 * MIB, "{mode}: {stats:?}");
    }
}

#[test]
fn large_arrays_of_references_die_young_with_their_elements() {
    for mode in MAIN_MODES {
        let mut config = make_deterministic_config(mode);
        config.heap.verify = true;
        let mut fixture = Fixture::new(&config, LIFETIMES);
        fixture.call::<_, ()>("box", 500).unwrap();
        let stats = fixture.engine.stats();
        assert!(stats.promoted_bytes < stats.allocated_bytes / 100, "{mode}: {stats:?}");
        assert!(
            stats.moved_bytes < stats.allocated_bytes / 20 && stats.collections.old == 0,
            "{mode}: {stats:?}"
        );
    }
}

#[test]
fn large_arrays_that_survive_one_collection_are_not_pretenured() {
    for mode in MAIN_MODES {
        let mut fixture = Fixture::new(&make_deterministic_config(mode), LIFETIMES);
        fixture.call::<_, ()>("replace", 50).unwrap();
        let stats = fixture.engine.stats();
        assert!(stats.promoted_bytes < stats.allocated_bytes / 10, "{mode}: {stats:?}");
    }
}

#[test]
fn the_default_goal_yields_only_while_it_is_expensive_and_an_explicit_goal_never_does() {
    for explicit_goal in [None, Some(Duration::from_millis(1))] {
        let mut config = make_deterministic_config(Mode::Precise);
        config.heap.pause_goal = explicit_goal;
        let mut fixture = Fixture::new(&config, LIFETIMES);
        let take_collections = record_collections(&fixture.engine);
        let take_last_goal = || take_collections().last().unwrap().raised_goal_ns;
        fixture.call::<_, ()>("evict", (500_000, 3_000_000)).unwrap();
        assert_eq!(take_last_goal(), explicit_goal.is_none().then_some(2_000_000));
        fixture.call::<_, i32>("churn", (0, 30_000_000)).unwrap();
        assert_eq!(take_last_goal(), None);
    }
}

/// The list is over the 1.3 MB that a pause may trace under the goal of 1 ms, and under the 2 MB of the raised goal.
#[test]
fn the_default_goal_yields_to_avoid_an_abort() {
    let list_length = 70_000;
    for explicit_goal in [None, Some(Duration::from_millis(1))] {
        let mut config = make_deterministic_config(Mode::Precise);
        config.heap.pause_goal = explicit_goal;
        let mut fixture = Fixture::new(&config, LIFETIMES);
        let take_collections = record_collections(&fixture.engine);
        fixture.call::<_, ()>("build", list_length as i32).unwrap();
        fixture.call::<_, i32>("churn", (0, 200_000)).unwrap();
        let collection = take_collections().remove(0);
        // The last cell of `churn` survives too.
        let expected = if explicit_goal.is_none() {
            ((list_length + 1) * CELL_BYTES, Some(2_000_000))
        } else {
            (0, None)
        };
        assert_eq!((collection.survived, collection.raised_goal_ns), expected, "{collection:?}");
    }
}

/// Random eviction leaves every block partly live, so the footprint depends on evacuation, or on reusing short holes.
#[test]
fn a_fragmenting_table_stays_within_the_memory_bound() {
    const LENGTH: usize = 1_000_000;
    let live_bytes = LENGTH * (2 * CELL_BYTES + 8);
    for mode in MAIN_MODES {
        let mut fixture = create_fixture(mode);
        fixture.call::<_, ()>("evict", (LENGTH as i32, 10_000_000)).unwrap();
        let stats = fixture.engine.stats();
        assert!(stats.peak_heap_bytes as usize <= live_bytes / 2 * 5 + 32 * MIB, "{mode}: {stats:?}");
    }
}

/// Every collection of these collectors reads the whole stack.
#[test]
fn a_deep_stack_makes_whole_heap_collections_rarer() {
    for mode in [Mode::Semispace, Mode::MarkCompact, Mode::MarkSweep] {
        let [shallow_count, deep_count] = [10, 1_000_000].map(|depth| {
            let mut fixture = create_fixture(mode);
            fixture.call::<_, i32>("churn", (depth, 20_000_000)).unwrap();
            fixture.engine.stats().collections.old
        });
        assert!(4 * deep_count < 3 * shallow_count, "{mode}: {deep_count} against {shallow_count}");
    }
}

fn read_resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/statm").unwrap();
    status.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096
}

/// Under a 50 µs goal, most young collections are undone. The difference between the two figures is the side tables.
#[test]
fn the_reported_footprint_is_the_resident_memory() {
    if !enter_child_process(Stdio::null()) {
        return;
    }
    for mode in [Mode::Precise, Mode::Conservative, Mode::Refcount] {
        let mut config = make_deterministic_config(mode);
        config.heap.pause_goal = Some(Duration::from_micros(50));
        let mut fixture = Fixture::new(&config, LIFETIMES);
        let take_collections = record_collections(&fixture.engine);
        fixture.call::<_, ()>("build", 10_000).unwrap();
        let initial_bytes = read_resident_bytes();
        fixture.call::<_, ()>("build", 4_000_000).unwrap();
        let resident_bytes = read_resident_bytes() - initial_bytes;
        let Some(&Collection { footprint, .. }) = take_collections().last() else {
            panic!("{mode} has not collected")
        };
        assert!(footprint >= 4_000_000 * CELL_BYTES - 8 * MIB, "{mode}: {footprint}");
        assert!(
            resident_bytes.abs_diff(footprint) < footprint / 3,
            "{mode}: {resident_bytes} against {footprint}"
        );
    }
}
