//! Allocation in the holes between survivors.

use crate::support::{Fixture, make_deterministic_config};
use stillpoint::{Config, Mode, Tier};

const MIB: usize = 1 << 20;
const NONMOVING_MODES: [Mode; 4] =
    [Mode::Conservative, Mode::PreciseNonmoving, Mode::MarkSweep, Mode::ConservativeMarkSweep];

/// `build` adds `$count` cells of 24 bytes to a list. After each, it allocates 10 dead arrays of `$length` references to
/// that cell, which take 8 bytes more than their elements. `sum` adds up the cells' numbers.
const INTERLEAVED_LIST: &str = r#"(module
  (type $cell (struct (field $next (ref null $cell)) (field $number i64)))
  (type $cells (array (mut (ref null $cell))))
  (global $list (mut (ref null $cell)) (ref.null $cell))
  (global $garbage (mut (ref null $cells)) (ref.null $cells))
  (func (export "build") (param $count i32) (param $length i32) (local $index i32)
    (loop $next_cell
      (global.set $list (struct.new $cell (global.get $list) (i64.extend_i32_u (local.get $count))))
      (local.set $index (i32.const 10))
      (loop $next_array
        (global.set $garbage (array.new $cells (global.get $list) (local.get $length)))
        (if (i32.eqz (ref.eq (array.get $cells (global.get $garbage) (i32.const 0)) (global.get $list))) (then (unreachable)))
        (br_if $next_array (local.tee $index (i32.sub (local.get $index) (i32.const 1)))))
      (br_if $next_cell (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))
  (func (export "sum") (result i64) (local $cell (ref null $cell)) (local $sum i64)
    (local.set $cell (global.get $list))
    (block $end (loop $next
      (local.set $sum (i64.add (local.get $sum) (struct.get $cell $number (br_on_null $end (local.get $cell)))))
      (local.set $cell (struct.get $cell $next (local.get $cell)))
      (br $next)))
    (local.get $sum)))"#;

/// Every hole is shorter than 256 bytes, and soon fits only one or two objects.
#[test]
fn short_holes_are_reused_before_the_heap_grows() {
    const CELL_COUNT: usize = 1_000_000;
    for mode in NONMOVING_MODES {
        let mut fixture = Fixture::new(&make_deterministic_config(mode), INTERLEAVED_LIST);
        fixture.call::<_, ()>("build", (CELL_COUNT as i32, 2)).unwrap();
        let stats = fixture.engine.stats();
        assert!(stats.peak_heap_bytes as usize <= 2 * 24 * CELL_COUNT + 32 * MIB, "{mode}: {stats:?}");
        assert!(stats.collections.young + stats.collections.old < 200, "{mode}: {stats:?}");
    }
}

/// Later phases allocate arrays that fit few of the earlier holes, or none. The optimized tier steps in machine code, and the
/// baseline tier in the runtime.
#[test]
fn stepping_through_holes_loses_no_object_and_counts_every_byte() {
    const CELL_COUNT: usize = 10_000;
    const LENGTHS: [usize; 6] = [2, 1, 7, 31, 40, 3];
    let tlab_sizes = [None, Some(0), Some(200)];
    let modes = NONMOVING_MODES.into_iter().chain([Mode::MostlyCopying, Mode::Precise]);
    for (mode, tier) in modes.flat_map(|mode| [(mode, Tier::Baseline), (mode, Tier::Optimized)]) {
        for tlab in tlab_sizes {
            let mut config = Config { tier, ..make_deterministic_config(mode) };
            config.heap.limit = Some(8 * MIB);
            config.heap.tlab = tlab;
            config.heap.verify = true;
            config.heap.audit = true;
            let mut fixture = Fixture::new(&config, INTERLEAVED_LIST);
            for length in LENGTHS {
                fixture.call::<_, ()>("build", (CELL_COUNT as i32, length as i32)).unwrap();
            }
            let context = format!("{mode} {tier} {tlab:?}");
            let expected_sum = LENGTHS.len() * CELL_COUNT * (CELL_COUNT + 1) / 2;
            assert_eq!(fixture.call::<_, i64>("sum", ()).unwrap(), expected_sum as i64, "{context}");
            fixture.engine.collect().unwrap();
            let stats = fixture.engine.stats();
            let expected_bytes =
                LENGTHS.iter().map(|length| CELL_COUNT * (24 + 10 * 8 * (length + 1))).sum::<usize>();
            assert_eq!(stats.allocated_bytes as usize, expected_bytes, "{context}");
            let object_count = expected_bytes as f64 / stats.mean_object_bytes.unwrap();
            assert_eq!(object_count.round() as usize, LENGTHS.len() * CELL_COUNT * 11, "{context}");
        }
    }
}
