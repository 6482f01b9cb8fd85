//! Heap sizing, and behavior at the heap and stack limits.
//!
//! `collections.old` counts the scheduled markings of the old generation. `collections.full` counts the
//! whole-heap collections that are requested, or that are a last resort. An argument of -1 for a loop's
//! iteration count means 2^32 - 1.

use crate::support::{Fixture, iter_collecting_modes};
use stillpoint::{Config, Linker, Mode, Optimization, Stats, Tier, Trap};

const MB: u64 = 1 << 20;

/// A linked queue of 24-byte cells. `run` appends `$pushes` cells, and if `$also_pop` removes one for each.
const QUEUE: &str = r#"(module
  (type $cell (struct (field $next (mut (ref null $cell))) (field $payload (mut i64))))
  (global $head (mut (ref null $cell)) (ref.null $cell))
  (global $tail (mut (ref null $cell)) (ref.null $cell))
  (func $start (global.set $head (struct.new_default $cell)) (global.set $tail (global.get $head)))
  (start $start)
  (func (export "run") (param $pushes i32) (param $also_pop i32)
    (loop $next
      (struct.set $cell $next (global.get $tail) (struct.new_default $cell))
      (global.set $tail (struct.get $cell $next (global.get $tail)))
      (if (local.get $also_pop) (then (global.set $head (struct.get $cell $next (global.get $head)))))
      (br_if $next (local.tee $pushes (i32.sub (local.get $pushes) (i32.const 1))))))
  (func (export "clear") (global.set $head (global.get $tail))))"#;

/// The queue's cells are promoted first, so a dead old cell transitively references every later cell.
#[test]
fn a_dead_old_cell_does_not_keep_an_endless_queue_alive() {
    for mode in iter_collecting_modes() {
        let mut queue = Fixture::new(&Config::with_mode(mode), QUEUE);
        queue.call::<_, ()>("run", (10_000, 0)).unwrap();
        queue.engine.collect().unwrap();
        queue.call::<_, ()>("run", (40_000_000, 1)).unwrap();
        let stats = queue.engine.stats();
        assert!(stats.allocated_bytes > 900 * MB && stats.peak_heap_bytes < 64 * MB, "{mode}: {stats:?}");
    }
}

/// Baseline code leaves a cell in many registers, and the optimized loop uses too few to overwrite them all. That
/// cell would retain every later one.
#[test]
fn a_transfer_to_optimized_code_leaves_no_stale_reference() {
    let source = r#"(module
      (type $cell (struct (field $next (mut (ref null $cell)))))
      (global $tail (mut (ref null $cell)) (ref.null $cell))
      (func (export "run") (param $count i32)
        (global.set $tail (struct.new_default $cell))
        (loop $next
          (struct.set $cell $next (global.get $tail) (struct.new_default $cell))
          (global.set $tail (struct.get $cell $next (global.get $tail)))
          (global.get $tail) (global.get $tail) (global.get $tail) (global.get $tail) (global.get $tail) (global.get $tail) (global.get $tail)
          (drop) (drop) (drop) (drop) (drop) (drop) (drop)
          (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))))"#;
    let config = Config {
        tier: Tier::Stress,
        disabled: vec![Optimization::StripMining],
        ..Config::with_mode(Mode::ConservativeMarkSweep)
    };
    let mut queue = Fixture::new(&config, source);
    queue.call::<_, ()>("run", 10_000_000).unwrap();
    let stats = queue.engine.stats();
    assert!(stats.allocated_bytes > 150 * MB && stats.peak_heap_bytes < 64 * MB, "{stats:?}");
}

/// Bytes moved and promoted are a proxy for time, since a pause's cost is proportional to what it traces.
#[test]
fn collections_do_not_grow_with_running_time_or_thrash() {
    for mode in iter_collecting_modes() {
        let mut config = Config::with_mode(mode);
        config.heap.nursery = Some(4 << 20);
        let mut queue = Fixture::new(&config, QUEUE);
        let mut run_round = || {
            let before = queue.engine.stats();
            queue.call::<_, ()>("run", (20_000_000, 1)).unwrap();
            let after = queue.engine.stats();
            let count_collections = |stats: &Stats| stats.collections.young + stats.collections.old;
            assert!(count_collections(&after) - count_collections(&before) < 200, "{mode}: {after:?}");
            after.moved_bytes + after.promoted_bytes - before.moved_bytes - before.promoted_bytes
        };
        let work_bytes = [(); 4].map(|()| run_round());
        assert!(work_bytes[3] <= 2 * work_bytes[0] + MB, "{mode}: {work_bytes:?}");
    }
}

#[test]
fn a_full_heap_traps_within_its_limit_and_can_be_used_again() {
    for mode in iter_collecting_modes() {
        let mut config = Config::with_mode(mode);
        config.heap.limit = Some(8 << 20);
        config.heap.verify = true;
        let mut queue = Fixture::new(&config, QUEUE);
        let error = queue.call::<_, ()>("run", (-1, 0)).unwrap_err();
        assert_eq!(error.trap(), Some(Trap::OutOfMemory), "{error}");
        let stats = queue.engine.stats();
        // The semispace collector keeps half of its heap empty.
        let usable_bytes = if mode == Mode::Semispace { 4 * MB } else { 8 * MB };
        assert!(
            stats.allocated_bytes > usable_bytes / 8 * 7 && stats.peak_heap_bytes <= 8 * MB,
            "{mode}: {stats:?}"
        );
        // Building the backtrace must not allocate in the full heap.
        assert_eq!(error.backtrace().frames[0].function, "run");
        queue.call::<_, ()>("clear", ()).unwrap();
        queue.call::<_, ()>("run", (1_000_000, 1)).unwrap_or_else(|error| panic!("{mode}: {error}"));
    }
}

/// Every recursion level allocates and calls the host, and every fifth allocation collects. So the collector
/// and a host function with a large frame both run while the Wasm stack is almost exhausted.
#[test]
fn the_runtime_works_at_the_end_of_the_stack() {
    let source = r#"(module
      (import "host" "call" (func $host))
      (type $link (struct (field anyref)))
      (type $bytes (array (mut i8)))
      (func $descend (export "descend") (param $parent anyref) (result anyref) (local $buffer (ref $bytes))
        (call $host)
        (array.fill $bytes (local.tee $buffer (array.new_default $bytes (i32.const 64))) (i32.const 0) (i32.const 1) (i32.const 64))
        (struct.new $link (call $descend (struct.new $link (local.get $parent))))))"#;
    let mut linker = Linker::new();
    linker.func_wrap("host", "call", || _ = std::hint::black_box([0u8; 100_000]));
    for mode in iter_collecting_modes() {
        let config = Config { stack_size: 64 << 10, ..crate::support::make_stress_config(mode, 5) };
        let mut fixture = Fixture::with_linker(&config, source, &linker);
        for _ in 0..2 {
            let error = fixture.call::<_, stillpoint::Val>("descend", stillpoint::Val::Null).unwrap_err();
            assert_eq!(error.trap(), Some(Trap::StackOverflow), "{error}");
        }
    }
}

/// Each round frees every other object, and then allocates objects too large for the holes.
#[test]
fn compaction_lets_a_fragmenting_program_finish_in_150_percent_of_its_live_size() {
    let source = r#"(module
      (type $bytes (array (mut i8)))
      (type $slots (array (mut (ref null $bytes))))
      (func (export "main") (param $target_bytes i32) (result i32)
        (local $slots (ref $slots)) (local $size i32) (local $count i32) (local $i i32) (local $live_bytes i32) (local $array (ref $bytes))
        (local.set $slots (array.new_default $slots (i32.const 300000)))
        (local.set $size (i32.const 248))
        (loop $round
          (loop $fill
            (array.set $slots (local.get $slots) (local.get $count) (array.new $bytes (local.get $size) (local.get $size)))
            (local.set $count (i32.add (local.get $count) (i32.const 1)))
            (br_if $fill (i32.lt_u (local.tee $live_bytes (i32.add (local.get $live_bytes) (i32.add (local.get $size) (i32.const 8)))) (local.get $target_bytes))))
          (local.set $i (i32.const 0))
          (local.set $live_bytes (i32.const 0))
          (loop $halve
            (array.set $slots (local.get $slots) (local.get $i)
              (local.tee $array (ref.as_non_null (array.get $slots (local.get $slots) (i32.shl (local.get $i) (i32.const 1))))))
            (if (i32.ne (array.get_u $bytes (local.get $array) (i32.const 200)) (i32.and (array.len (local.get $array)) (i32.const 255))) (then (unreachable)))
            (local.set $live_bytes (i32.add (local.get $live_bytes) (i32.add (array.len (local.get $array)) (i32.const 8))))
            (br_if $halve (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.shr_u (local.get $count) (i32.const 1)))))
          (array.fill $slots (local.get $slots) (local.get $i) (ref.null $bytes) (i32.sub (local.get $count) (local.get $i)))
          (local.set $count (local.get $i))
          (br_if $round (i32.lt_u (local.tee $size (i32.add (i32.shl (local.get $size) (i32.const 1)) (i32.const 16))) (i32.const 100000))))
        (local.get $count)))"#;
    let live_bytes = 48 << 20;
    let slots_array_bytes = 300_000 * 8;
    let mut config = Config::default();
    config.heap.limit = Some((live_bytes + slots_array_bytes) / 2 * 3);
    let mut fixture = Fixture::new(&config, source);
    assert!(fixture.call::<_, i32>("main", live_bytes as i32).unwrap() > 0);
    let stats = fixture.engine.stats();
    assert!(
        stats.collections.full > 0 && stats.peak_heap_bytes <= config.heap.limit.unwrap() as u64,
        "{stats:?}"
    );
}

/// Small survivors leave many holes that the later, larger arrays do not fit.
#[test]
fn a_heap_of_small_holes_fills_up_and_traps() {
    let source = r#"(module
      (type $bytes (array (mut i8)))
      (type $slots (array (mut (ref null $bytes))))
      (func (export "main") (param $small_count i32) (local $slots (ref $slots)) (local $i i32)
        (local.set $slots (array.new_default $slots (i32.const 20000)))
        (loop $next
          (array.set $slots (local.get $slots) (local.get $i)
            (array.new_default $bytes (select (i32.const 1000) (i32.const 100000) (i32.lt_u (local.get $i) (local.get $small_count)))))
          (drop (array.new $bytes (i32.const 7) (i32.const 1000)))
          (local.set $i (i32.add (local.get $i) (i32.const 1)))
          (br_if $next (i32.eq (array.len (array.get $slots (local.get $slots) (i32.const 0))) (i32.const 1000))))))"#;
    for mode in iter_collecting_modes().chain([Mode::None]) {
        for (megabytes, small_count) in [(8, 100), (9, 1500), (10, 3000), (13, 2000)] {
            let mut config = Config::with_mode(mode);
            config.heap.limit = Some(megabytes << 20);
            let error = Fixture::new(&config, source).call::<_, ()>("main", small_count).unwrap_err();
            assert_eq!(error.trap(), Some(Trap::OutOfMemory), "{mode}: {error}");
        }
    }
}

/// The first recursion finds the maximum depth. `arm` then makes the next one store a young object into an old
/// array at that depth, where the barrier's slow path may overflow the stack. The verifier checks the result.
#[test]
fn a_stack_overflow_inside_the_barrier_loses_no_object() {
    for store in [
        "(array.set $slots (global.get $slots) (i32.const 1000) VALUE)",
        "(array.fill $slots (global.get $slots) (i32.const 1000) VALUE (i32.const 9))",
    ] {
        let value = "(select (result anyref) (global.get $young) (ref.null any) (i32.eq (local.get $depth) (global.get $store_depth)))";
        let source = format!(
            r#"(module
              (type $slots (array (mut anyref)))
              (global $slots (ref $slots) (array.new_default $slots (i32.const 100000)))
              (global $young (mut anyref) (ref.null any))
              (global $deepest (mut i32) (i32.const 0))
              (global $store_depth (mut i32) (i32.const -1))
              (func $descend (export "descend") (param $depth i32)
                (global.set $deepest (local.get $depth))
                {}
                (call $descend (i32.add (local.get $depth) (i32.const 1)))
                (unreachable))
              (func (export "arm")
                (global.set $store_depth (global.get $deepest))
                (global.set $young (array.new_fixed $slots 0))))"#,
            store.replace("VALUE", value)
        );
        let mut config = Config { stack_size: 64 << 10, ..Config::default() };
        config.heap.verify = true;
        let mut fixture = Fixture::new(&config, &source);
        for _ in 0..3 {
            assert_eq!(fixture.call::<_, ()>("descend", 0).unwrap_err().trap(), Some(Trap::StackOverflow));
            fixture.engine.collect().unwrap();
            fixture.call::<_, ()>("arm", ()).unwrap();
        }
    }
}

/// `store` overwrites `$count` scattered elements of the array `$ring` with new 16-byte cells. It also adds a
/// cell to the list `$leak` in each iteration in which `$count & $leak_mask` is 0.
const RING: &str = r#"(module
  (type $cell (struct (field (ref null $cell))))
  (type $cells (array (mut (ref null $cell))))
  (global $ring (ref $cells) (array.new_default $cells (i32.const 65536)))
  (global $leak (mut (ref null $cell)) (ref.null $cell))
  (func (export "store") (param $count i32) (param $leak_mask i32)
    (loop $next
      (array.set $cells (global.get $ring)
        (i32.and (i32.mul (local.get $count) (i32.const 40503)) (i32.const 65535)) (struct.new_default $cell))
      (if (i32.eqz (i32.and (local.get $count) (local.get $leak_mask)))
        (then (global.set $leak (struct.new $cell (global.get $leak)))))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))))"#;

/// A 1 ns pause goal leaves a remark no budget, and every card of the ring is dirtied before each remark.
#[test]
fn a_cycle_ends_however_fast_cards_are_dirtied() {
    for mode in [Mode::Precise, Mode::Conservative] {
        let mut config = Config::with_mode(mode);
        config.heap.barrier = stillpoint::Barrier::Card;
        config.heap.pause_goal = Some(std::time::Duration::from_nanos(1));
        config.heap.nursery = Some(4 << 20);
        config.heap.marking = stillpoint::Marking::Incremental;
        let mut ring = Fixture::new(&config, RING);
        ring.engine.begin_marking().unwrap();
        while ring.engine.is_marking() {
            assert!(ring.engine.stats().promoted_bytes < 64 * MB, "{mode}");
            while ring.engine.mark_one_step() {}
            // Overwrites every element. With a mask of -1, nothing leaks.
            ring.call::<_, ()>("store", (65536, -1)).unwrap();
            // The second young collection promotes the cells.
            for _ in 0..2 {
                ring.engine.collect_young().unwrap();
            }
        }
        assert_eq!(ring.engine.stats().collections.full, 0, "{mode}");
    }
}

#[test]
fn a_slow_leak_fails_promptly_and_reports_the_live_bytes() {
    for mode in [Mode::Precise, Mode::MarkCompact] {
        let mut config = Config::with_mode(mode);
        config.heap.limit = Some(8 << 20);
        let mut ring = Fixture::new(&config, RING);
        let message = ring.call::<_, ()>("store", (-1, 15)).unwrap_err().kind().to_string();
        let sizes: Vec<u64> = message.split(' ').filter_map(|word| word.parse().ok()).collect();
        // The first number in the message is the size of the failed allocation.
        let [_, limit, live, free] = sizes[..] else { panic!("{mode}: {message}") };
        // The ring (0.5 MiB) and its cells (1 MiB) are live. So are the leaked cells: one for every 16 that are
        // stored in the ring, which is 1/17 of all allocated cells.
        let expected = 3 * MB / 2 + (ring.engine.stats().allocated_bytes - MB / 2) / 17;
        assert!(live.abs_diff(expected) < 4096, "{mode}: {message}: {expected}");
        assert!(limit == 8 * MB && live + free == limit && free > limit / 32, "{mode}: {message}");
    }
}

#[test]
fn allocation_continues_in_a_heap_too_fragmented_for_an_eden() {
    for (mode, megabytes) in iter_collecting_modes().flat_map(|mode| [(mode, 48), (mode, 64)]) {
        let mut config = Config::with_mode(mode);
        // The semispace collector keeps half of its heap empty, so it gets twice the limit.
        config.heap.limit = Some(megabytes << if mode == Mode::Semispace { 21 } else { 20 });
        let result = Fixture::new(&config, include_str!("../programs/fragmented_heap.wat"))
            .call::<_, ()>("churn", 200_000);
        result.unwrap_or_else(|error| panic!("{mode} in {megabytes} MiB: {error}"));
    }
}
