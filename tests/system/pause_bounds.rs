//! The bounds on a pause's work and on the heap's size. None of them needs a clock.
//!
//! The pause goal gives each pause a budget of work, in bytes traced. A young collection that would exceed it
//! is *aborted*: it is rolled back, and all young objects are promoted in place (`promoted_untraced` bytes).
//! `CollectionKind::Old` (scheduled) and `CollectionKind::Full` (requested, or a last resort) trace the whole
//! heap in one pause, and so have no budget. The counter `collections.old` also includes marking cycles.
//!
//! A `Workload` is a program generated from a seed and a scale factor, with a known checksum and peak of live
//! bytes. Its `adjust_config` raises the stack size to what it needs.

use crate::support::{Fixture, make_deterministic_config, record_collections};
use std::time::Duration;
use stillpoint::events::{Collection, CollectionKind};
use stillpoint::{Barrier, Config, Engine, Mode};
use stillpoint_bench::workload::Workload;

const MIB: usize = 1 << 20;
const GENERATIONAL: [Mode; 3] = [Mode::Precise, Mode::Conservative, Mode::MostlyCopying];

/// Asserts that each of `collections` is within the work budget of a deterministic heap's raised goal: 1 byte per
/// nanosecond for 1.3 times 2 ms, where a byte of stack costs as much as 8 bytes of heap. A remark may exceed it a little.
fn assert_bounded(collections: &[Collection], context: &str) {
    const MAX_WORK_BYTES: usize = 3 * MIB;
    for collection @ Collection { kind, work, moved, .. } in collections {
        assert!(!matches!(kind, CollectionKind::Old | CollectionKind::Full), "{context}: {collection:?}");
        assert!(
            work.total_bytes <= MAX_WORK_BYTES && work.stack_bytes <= MAX_WORK_BYTES / 8,
            "{context}: {collection:?}"
        );
        // The young collection and a remark in one pause each scan cards. Each may exceed the budget by
        // one block, which has 64 cards.
        assert!(work.cards <= 2 * (MAX_WORK_BYTES / 512 + 64), "{context}: {collection:?}");
        assert!(*moved <= MAX_WORK_BYTES, "{context}: {collection:?}");
    }
}

#[test]
fn generated_workloads_keep_within_the_bounds() {
    let mut started_cycles = 0;
    let mut finished_cycles = 0;
    for (seed, mode) in (100..124).zip([Mode::Precise, Mode::Conservative].into_iter().cycle()) {
        let workload = Workload::new(seed, 0.5);
        let engine = Engine::new(&workload.adjust_config(make_deterministic_config(mode))).unwrap();
        let take_collections = record_collections(&engine);
        let context = format!("{mode}, seed {seed}");
        assert_eq!(workload.run(&engine).unwrap().checksum, workload.compute_checksum(), "{context}");
        let collections = take_collections();
        assert_bounded(&collections, &context);
        let count = |kind| collections.iter().filter(|collection| collection.kind == kind).count();
        assert!(count(CollectionKind::InitialMark) <= count(CollectionKind::Remark) + 1, "{context}");
        started_cycles += count(CollectionKind::InitialMark);
        finished_cycles += count(CollectionKind::Remark);
        let peak_used_bytes = collections.iter().map(|collection| collection.used_before).max().unwrap_or(0);
        assert!(
            peak_used_bytes <= workload.compute_peak_live_bytes() as usize * 5 / 2 + 64 * MIB,
            "{context}: {peak_used_bytes}"
        );
    }
    assert!(finished_cycles > 24, "{finished_cycles} of {started_cycles} cycles have ended");
}

/// Under a 20 µs pause goal, most collections are aborted and undone, and most remarks end early.
#[test]
fn nothing_is_lost_under_a_goal_that_is_hard_to_meet() {
    let barriers = [Barrier::Satb, Barrier::Card, Barrier::Hybrid];
    for (mode, barrier) in GENERATIONAL.into_iter().flat_map(|mode| barriers.map(|barrier| (mode, barrier))) {
        let mut config = Config::with_mode(mode);
        config.heap.barrier = barrier;
        config.heap.verify = true;
        config.heap.pause_goal = Some(Duration::from_micros(20));
        let mut promoted_in_place_bytes = 0;
        for workload in [2, 9, 16, 27].map(|seed| Workload::new(seed, 0.1)) {
            let engine = Engine::new(&workload.adjust_config(config.clone())).unwrap();
            let take_collections = record_collections(&engine);
            let checksum = workload.run(&engine).map(|results| results.checksum);
            assert_eq!(
                checksum.unwrap(),
                workload.compute_checksum(),
                "{mode} {barrier} {}",
                workload.seed()
            );
            promoted_in_place_bytes +=
                take_collections().iter().map(|collection| collection.promoted_untraced).sum::<usize>();
        }
        assert!(promoted_in_place_bytes > 16 * MIB, "{mode} {barrier}");
    }
}

/// `churn` allocates garbage, and `build` a list that survives. `fill` stores one young cell in every element
/// of a large array. `buffers` allocates a series of 3 MB arrays, each of which replaces the previous one.
const ALLOCATION_PATTERNS: &str = r#"(module
  (type $cell (struct (field i32) (field (ref null $cell))))
  (type $cells (array (mut (ref null $cell))))
  (type $bytes (array (mut i8)))
  (global $list (mut (ref null $cell)) (ref.null $cell))
  (global $array (mut (ref null $cells)) (ref.null $cells))
  (global $buffer (mut (ref null $bytes)) (ref.null $bytes))
  (global $garbage (mut anyref) (ref.null any))
  (func (export "churn") (param $count i32)
    (loop $next
      (global.set $garbage (struct.new_default $cell))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))
  (func (export "build") (param $count i32)
    (loop $next
      (global.set $list (struct.new $cell (i32.const 1) (global.get $list)))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))
  (func (export "length") (result i32) (local $current (ref null $cell)) (local $sum i32)
    (local.set $current (global.get $list))
    (block $end (loop $next
      (local.set $sum (i32.add (local.get $sum) (struct.get $cell 0 (br_on_null $end (local.get $current)))))
      (local.set $current (struct.get $cell 1 (local.get $current)))
      (br $next)))
    (local.get $sum))
  (func (export "fill") (param $length i32)
    (global.set $array (array.new_default $cells (local.get $length)))
    (array.fill $cells (global.get $array) (i32.const 0) (struct.new $cell (i32.const 7) (ref.null $cell)) (local.get $length)))
  (func (export "element") (param $index i32) (result i32)
    (struct.get $cell 0 (array.get $cells (global.get $array) (local.get $index))))
  (func (export "buffers") (param $count i32) (result i32) (local $new (ref $bytes))
    (global.set $buffer (array.new $bytes (local.get $count) (i32.const 3000000)))
    (loop $next
      (local.set $new (array.new $bytes (i32.sub (local.get $count) (i32.const 1)) (i32.const 3000000)))
      (if (i32.ne (array.get_u $bytes (global.get $buffer) (i32.const 2999999)) (local.get $count)) (then (unreachable)))
      (global.set $buffer (local.get $new))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))
    (array.len (global.get $buffer))))"#;

#[test]
fn a_jump_in_survival_is_promoted_in_place_until_survival_drops() {
    for mode in GENERATIONAL {
        let mut fixture = Fixture::new(&make_deterministic_config(mode), ALLOCATION_PATTERNS);
        let take_collections = record_collections(&fixture.engine);
        fixture.call::<_, ()>("churn", 5_000_000).unwrap();
        fixture.call::<_, ()>("build", 4_000_000).unwrap();
        assert_eq!(fixture.call::<_, i32>("length", ()).unwrap(), 4_000_000);
        let building = take_collections();
        assert_bounded(&building, &mode.to_string());
        assert!(
            building.iter().map(|collection| collection.promoted_untraced).sum::<usize>() > 16 * MIB,
            "{mode}"
        );
        fixture.call::<_, ()>("churn", 50_000_000).unwrap();
        assert!(
            take_collections().iter().map(|collection| collection.promoted).sum::<usize>() < 200 * MIB,
            "{mode}"
        );
    }
}

#[test]
fn pause_work_is_bounded_for_any_number_of_dirty_cards() {
    for mode in GENERATIONAL {
        let mut fixture = Fixture::new(&make_deterministic_config(mode), ALLOCATION_PATTERNS);
        let take_collections = record_collections(&fixture.engine);
        fixture.call::<_, ()>("fill", 8_000_000).unwrap();
        fixture.call::<_, ()>("churn", 5_000_000).unwrap();
        assert_bounded(&take_collections(), &mode.to_string());
        assert_eq!([0, 7_999_999].map(|index| fixture.call::<_, i32>("element", index).unwrap()), [7, 7]);
    }
}

#[test]
fn large_arrays_of_numbers_die_young() {
    for mode in GENERATIONAL {
        let mut config = make_deterministic_config(mode);
        config.heap.verify = true;
        let mut fixture = Fixture::new(&config, ALLOCATION_PATTERNS);
        assert_eq!(fixture.call::<_, i32>("buffers", 100).unwrap(), 3_000_000);
        let stats = fixture.engine.stats();
        assert!(stats.promoted_bytes < stats.allocated_bytes / 10, "{mode}: {stats:?}");
        assert!(stats.peak_heap_bytes < 32 * MIB as u64, "{mode}: {stats:?}");
    }
}

#[test]
fn a_heap_that_is_two_thirds_live_needs_no_full_collection() {
    for (seed, mode) in
        [(31, Mode::Precise), (31, Mode::PreciseNonmoving), (31, Mode::Conservative), (16, Mode::Precise)]
    {
        let workload = Workload::new(seed, 0.5);
        let mut config = workload.adjust_config(make_deterministic_config(mode));
        config.heap.limit = Some(workload.compute_peak_live_bytes() as usize / 2 * 3);
        let engine = Engine::new(&config).unwrap();
        assert_eq!(workload.run(&engine).unwrap().checksum, workload.compute_checksum());
        let stats = engine.stats();
        assert!(stats.collections.full == 0 && stats.collections.old > 0, "{mode}: {stats:?}");
    }
}

/// A module with over 2,048 reference globals keeps them in a heap array, of which a pause reads only dirty
/// cards. Each round shifts the boxes down by one global, and stores a new box in the last.
#[test]
fn thousands_of_globals_are_not_scanned_as_roots() {
    const GLOBAL_COUNT: usize = 5000;
    let globals: String =
        (0..GLOBAL_COUNT).map(|_| "(global (mut (ref null $box)) (global.get $first))").collect();
    let shifts: String =
        (1..GLOBAL_COUNT).map(|to| format!("(global.set {to} (global.get {}))", to + 1)).collect();
    let source = format!(
        r#"(module
          (type $box (struct (field i32)))
          (global $first (ref $box) (struct.new $box (i32.const 7)))
          {globals}
          (export "last" (global {GLOBAL_COUNT}))
          (func (export "shift") (param $value i32) (result i32)
            {shifts}
            (global.set {GLOBAL_COUNT} (struct.new $box (local.get $value)))
            (i32.add (struct.get $box 0 (global.get $first)) (struct.get $box 0 (global.get {})))))"#,
        GLOBAL_COUNT - 40
    );
    let barriers = [Barrier::Satb, Barrier::Card];
    for (mode, barrier) in crate::support::iter_collecting_modes().zip(barriers.into_iter().cycle()) {
        let allocations_per_collection = 1;
        let mut config = crate::support::make_stress_config(mode, allocations_per_collection);
        config.heap.barrier =
            if matches!(mode, Mode::Semispace | Mode::MarkCompact) { Barrier::Auto } else { barrier };
        let mut fixture = Fixture::new(&config, &source);
        let take_collections = record_collections(&fixture.engine);
        for round in 0..100 {
            // `shift` returns the value in `$first`, plus the value that it stored 40 rounds earlier.
            let expected = 7 + if round < 40 { 7 } else { round - 40 };
            assert_eq!(fixture.call::<_, i32>("shift", round).unwrap(), expected, "{mode}");
        }
        assert!(take_collections().iter().all(|collection| collection.work.roots < 100), "{mode}");
    }
}

/// Each call replaces a tree of half a megabyte, a graph wide enough to trace in parallel.
const TREES: &str = r#"(module
  (type $tree (struct (field (ref null $tree)) (field (ref null $tree))))
  (global $kept (mut (ref null $tree)) (ref.null $tree))
  (func $grow (param $depth i32) (result (ref null $tree)) (local $shared (ref null $tree))
    (if (i32.eqz (local.get $depth)) (then (return (ref.null $tree))))
    (local.set $shared (call $grow (local.tee $depth (i32.sub (local.get $depth) (i32.const 1)))))
    (struct.new $tree (local.get $shared)
      (if (result (ref null $tree)) (i32.eq (local.get $depth) (i32.const 8))
        (then (local.get $shared))
        (else (call $grow (local.get $depth))))))
  (func $size (param $tree (ref null $tree)) (result i32)
    (if (ref.is_null (local.get $tree)) (then (return (i32.const 0))))
    (i32.add (i32.const 1)
      (i32.add (call $size (struct.get $tree 0 (local.get $tree))) (call $size (struct.get $tree 1 (local.get $tree))))))
  (func (export "replace") (result i32) (local $old (ref null $tree))
    (local.set $old (global.get $kept))
    (global.set $kept (call $grow (i32.const 16)))
    (call $size (local.get $old))))"#;

/// The OS scheduler decides whether a worker joins in time, so this repeats until 5 collections were parallel.
/// `work.worker_count` is the number of GC worker threads that took part in a collection.
#[test]
fn workers_share_a_long_young_collection() {
    let has_spare_core = std::thread::available_parallelism().unwrap().get() > 1;
    for mode in [Mode::Precise, Mode::MostlyCopying] {
        let mut config = Config::with_mode(mode);
        config.heap.nursery = Some(2 * MIB);
        config.heap.verify = true;
        let mut trees = Fixture::new(&config, TREES);
        let take_collections = record_collections(&trees.engine);
        let mut parallel_count = 0;
        trees.call::<_, i32>("replace", ()).unwrap();
        let max_rounds = if has_spare_core { 100_000 } else { 100 };
        for _ in 0..max_rounds {
            assert_eq!(trees.call::<_, i32>("replace", ()).unwrap(), 65_535);
            parallel_count +=
                take_collections().iter().filter(|collection| collection.work.worker_count > 0).count();
            if parallel_count >= 5 {
                break;
            }
        }
        assert_eq!(parallel_count >= 5, has_spare_core, "{mode}");
    }
}
