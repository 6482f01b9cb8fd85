//! Tests incremental evacuation, which empties a few sparse blocks in each pause.
//!
//! A *candidate* is a block chosen for evacuation. The marker records each slot that points into it, so that a
//! pause can update those slots. `evacuated` is the number of bytes that a collection copied out of candidates.

use crate::support::{Fixture, make_deterministic_config, make_stress_config, record_collections};
use stillpoint::events::CollectionKind;
use stillpoint::{Barrier, Linker, Mode};

/// Returns the collectors that evacuate, with each barrier.
fn list_evacuating_collectors() -> impl Iterator<Item = (Mode, Barrier)> {
    let pair_with_barriers =
        |mode| [Barrier::Satb, Barrier::Card, Barrier::Hybrid].map(|barrier| (mode, barrier));
    [Mode::Precise, Mode::MostlyCopying].into_iter().flat_map(pair_with_barriers)
}

/// Allocates batches of records and retains one record in eight, in an array whose elements it also permutes.
const SPARSE_SURVIVORS: &str = r#"(module
  (type $record (struct (field i32) (field (mut i64)) (field (mut i64))))
  (type $records (array (mut (ref null $record))))
  (func (export "main") (param $rounds i32) (result i32)
    (local $batch (ref $records)) (local $retained (ref $records)) (local $count i32) (local $i i32) (local $other i32) (local $sum i32)
    (local.set $batch (array.new_default $records (i32.const 400000)))
    (local.set $retained (array.new_default $records (i32.mul (local.get $rounds) (i32.const 50000))))
    (loop $round
      (local.set $i (i32.const 400000))
      (loop $make
        (local.set $i (i32.sub (local.get $i) (i32.const 1)))
        (array.set $records (local.get $batch) (local.get $i) (struct.new $record (i32.const 1) (i64.const 0) (i64.const 0)))
        (br_if $make (local.get $i)))
      (loop $keep
        (local.set $other (i32.shr_u (local.get $count) (i32.const 1)))
        (array.set $records (local.get $retained) (local.get $count) (array.get $records (local.get $retained) (local.get $other)))
        (array.set $records (local.get $retained) (local.get $other) (array.get $records (local.get $batch) (local.get $i)))
        (local.set $count (i32.add (local.get $count) (i32.const 1)))
        (br_if $keep (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 8))) (i32.const 400000))))
      (br_if $round (local.tee $rounds (i32.sub (local.get $rounds) (i32.const 1)))))
    (loop $next
      (local.set $count (i32.sub (local.get $count) (i32.const 1)))
      (local.set $sum (i32.add (local.get $sum) (struct.get $record 0 (array.get $records (local.get $retained) (local.get $count)))))
      (br_if $next (local.get $count)))
    (local.get $sum)))"#;

#[test]
fn sparse_survivors_are_compacted_without_a_full_collection() {
    for (mode, barrier) in list_evacuating_collectors() {
        let mut config = make_deterministic_config(mode);
        config.heap.barrier = barrier;
        config.heap.verify = true;
        let mut fixture = Fixture::new(&config, SPARSE_SURVIVORS);
        let take_collections = record_collections(&fixture.engine);
        assert_eq!(fixture.call::<_, i32>("main", 24).unwrap(), 24 * 50_000);
        let collections = take_collections();
        for collection in &collections {
            assert!(
                collection.kind != CollectionKind::Full && collection.evacuated < 8 << 20,
                "{mode} {barrier}"
            );
        }
        let evacuated_bytes: usize = collections.iter().map(|collection| collection.evacuated).sum();
        assert!(evacuated_bytes > 4 << 20, "{mode} {barrier}: {evacuated_bytes}");
    }
}

/// The program allocates 230 MB of records, and at most 52 MB are live.
#[test]
fn a_non_moving_heap_reuses_the_holes_between_sparse_survivors() {
    let mut fixture = Fixture::new(&make_deterministic_config(Mode::Conservative), SPARSE_SURVIVORS);
    assert_eq!(fixture.call::<_, i32>("main", 24).unwrap(), 24 * 50_000);
    assert!(fixture.engine.stats().peak_heap_bytes < 180_000_000, "{:?}", fixture.engine.stats());
}

/// Runs `main(argument)` with a collection at every allocation (GC stress, under which every sparse block is a
/// candidate), and asserts that it succeeds and that objects were evacuated.
fn assert_evacuates_under_stress(source: &str, argument: i32) {
    let mut linker = Linker::new();
    stillpoint::threads::add_to_linker(&mut linker);
    for (mode, barrier) in list_evacuating_collectors() {
        let mut config = make_stress_config(mode, 1);
        config.heap.barrier = barrier;
        let mut fixture = Fixture::with_linker(&config, source, &linker);
        let take_collections = record_collections(&fixture.engine);
        fixture.call::<_, ()>("main", argument).unwrap();
        assert!(take_collections().iter().any(|collection| collection.evacuated > 0), "{mode} {barrier}");
    }
}

/// The array's self-references are recorded again when it is copied, which exceeds the limit on recorded
/// slots per block. `$external_count` elements of `$retainer` also refer to the array.
#[test]
fn evacuation_updates_every_self_reference_of_an_array() {
    let source = r#"(module
      (type $array (array (mut eqref)))
      (global $retainer (ref $array) (array.new_default $array (i32.const 40000)))
      (global $garbage (mut anyref) (ref.null any))
      (func $make (param $external_count i32) (local $self (ref $array))
        (array.fill $array (local.tee $self (array.new_default $array (i32.const 900))) (i32.const 0) (local.get $self) (i32.const 900))
        (array.fill $array (global.get $retainer) (i32.const 0) (local.get $self) (local.get $external_count)))
      (func $check (local $self (ref $array))
        (local.set $self (ref.cast (ref $array) (array.get $array (global.get $retainer) (i32.const 0))))
        (if (i32.eqz (ref.eq (local.get $self) (array.get $array (local.get $self) (i32.const 899)))) (then (unreachable))))
      (func (export "main") (param $external_count i32) (local $i i32)
        (call $make (local.get $external_count))
        (loop $next
          (global.set $garbage (array.new_fixed $array 0))
          (global.set $garbage (ref.null any))
          (call $check)
          (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const 100))))))"#;
    assert_evacuates_under_stress(source, 500);
}

/// Growing a table copies its elements to a new array. With a second thread, that happens while the world is
/// stopped. The test varies `grow_iteration`, to reach different points of the marking cycle.
#[test]
fn evacuation_updates_a_shared_table_that_grows_during_the_cycle() {
    let source = r#"(module
      (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
      (type $box (struct (field i64)))
      (type $bytes (array i8))
      (memory 1 1 shared)
      (table $table 40000 anyref)
      (global $garbage (mut anyref) (ref.null any))
      (elem declare func $sleep)
      (func $sleep (param anyref) (drop (memory.atomic.wait32 (i32.const 0) (i32.const 0) (i64.const -1))))
      (func $make
        ;; This padding keeps the box out of the block that the roots pin.
        (table.set $table (i32.const 1) (array.new_default $bytes (i32.const 36000)))
        (drop (array.new_default $bytes (i32.const 2000)))
        (table.set $table (i32.const 0) (struct.new $box (i64.const 42))))
      (func $check
        (if (i64.ne (i64.const 42) (struct.get $box 0 (ref.cast (ref $box) (table.get $table (i32.const 0))))) (then (unreachable))))
      (func (export "main") (param $grow_iteration i32) (local $i i32)
        (drop (call $spawn (ref.func $sleep) (ref.null any)))
        (call $make)
        (loop $next
          (global.set $garbage (struct.new $box (i64.const 1)))
          (global.set $garbage (ref.null any))
          (if (i32.eq (local.get $i) (local.get $grow_iteration)) (then (drop (table.grow $table (ref.null any) (i32.const 1)))))
          (call $check)
          (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const 60))))))"#;
    for grow_iteration in 8..16 {
        assert_evacuates_under_stress(source, grow_iteration);
    }
}
