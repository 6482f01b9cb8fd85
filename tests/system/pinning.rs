//! Objects that `mostly-copying` must not move, because ambiguous roots point into them.

use crate::support::{Fixture, make_deterministic_config, record_collections};
use stillpoint::{Caller, Config, Linker, Mode, Tier};

/// `main` fills a table with numbered cells, makes them old, and drops the odd ones. Then it collects below frames that
/// hold every `$stride`th cell, and checks each of those and the table. `churn` keeps only a short list, in a local.
const PROGRAM: &str = r#"(module
  (import "host" "collect" (func $collect))
  (type $cell (struct (field $number i32) (field $next (ref null $cell))))
  (type $table (array (mut (ref null $cell))))
  (global $table (mut (ref null $table)) (ref.null $table))
  (global $garbage (mut anyref) (ref.null any))
  (func $get (param $index i32) (result (ref null $cell)) (array.get $table (global.get $table) (local.get $index)))
  (func $hold (param $index i32) (param $stride i32) (local $cell (ref null $cell))
    (if (i32.ge_u (local.get $index) (array.len (global.get $table))) (then (return (call $collect))))
    (local.set $cell (call $get (local.get $index)))
    (call $hold (i32.add (local.get $index) (local.get $stride)) (local.get $stride))
    (if (i32.eqz (ref.eq (local.get $cell) (call $get (local.get $index)))) (then (unreachable))))
  (func (export "main") (param $count i32) (param $stride i32) (local $index i32)
    (global.set $table (array.new_default $table (local.get $count)))
    (loop $fill
      (array.set $table (global.get $table) (local.get $index) (struct.new $cell (local.get $index) (ref.null $cell)))
      (br_if $fill (i32.lt_u (local.tee $index (i32.add (local.get $index) (i32.const 1))) (local.get $count))))
    (call $collect)
    (loop $drop
      (array.set $table (global.get $table) (i32.sub (local.get $index) (i32.const 1)) (ref.null $cell))
      (br_if $drop (local.tee $index (i32.sub (local.get $index) (i32.const 2)))))
    (call $hold (local.get $stride) (local.get $stride))
    (loop $check
      (if (i32.ne (struct.get $cell $number (call $get (local.get $index))) (local.get $index)) (then (unreachable)))
      (br_if $check (i32.lt_u (local.tee $index (i32.add (local.get $index) (i32.const 2))) (local.get $count)))))
  (func (export "churn") (param $count i32) (local $list (ref null $cell))
    (loop $next
      (if (i32.eqz (i32.and (local.get $count) (i32.const 1023))) (then (local.set $list (ref.null $cell))))
      (global.set $garbage (local.tee $list (struct.new $cell (local.get $count) (local.get $list))))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))))"#;

fn create_fixture(tier: Tier) -> Fixture {
    let mut config = Config { tier, ..make_deterministic_config(Mode::MostlyCopying) };
    config.heap.verify = true;
    let mut linker = Linker::new();
    linker.func_wrap("host", "collect", |caller: Caller<()>| caller.collect());
    Fixture::with_linker(&config, PROGRAM, &linker)
}

/// With the smallest stride, a card has several pinned objects.
#[test]
fn a_full_collection_slides_the_other_objects_around_the_pinned_ones() {
    const CELL_COUNT: usize = 20_000;
    for stride in [6, 100, 5000] {
        let mut fixture = create_fixture(Tier::Baseline);
        let take_collections = record_collections(&fixture.engine);
        fixture.call::<_, ()>("main", (CELL_COUNT as i32, stride)).unwrap();
        let moved_bytes = take_collections().last().unwrap().moved;
        assert!(moved_bytes >= CELL_COUNT / 4 * 16, "stride {stride}: {moved_bytes}");
    }
}

#[test]
fn a_pinned_temporary_dies_young_with_its_referents() {
    let mut fixture = create_fixture(Tier::Optimized);
    fixture.call::<_, ()>("churn", 5_000_000).unwrap();
    let stats = fixture.engine.stats();
    assert!(stats.collections.young >= 10 && stats.promoted_bytes < 24 * 1024, "{stats:?}");
}
