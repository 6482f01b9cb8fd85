//! Behavior specific to the non-generational collectors, and tests of the barrier, TLAB and pause goal options.

use crate::benchmark_suite::check_suite;
use crate::support::{Fixture, iter_collecting_modes};
use stillpoint::{Barrier, Config, Engine, Marking, Mode, Module, Trap};
use stillpoint_launcher::{Invocation, Program};

const MIB: usize = 1 << 20;

/// A cell takes 24 bytes.
const LIST: &str = r#"(module
  (type $cell (struct (field $next (mut (ref null $cell))) (field i64)))
  (global $list (mut (ref null $cell)) (ref.null $cell))
  (func (export "push") (param $count i32)
    (loop $more
      (global.set $list (struct.new $cell (global.get $list) (i64.const 0)))
      (br_if $more (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))
  (func (export "clear") (global.set $list (ref.null $cell)))
  (func (export "link") (param (ref $cell) (ref $cell)) (struct.set $cell $next (local.get 0) (local.get 1))))"#;

#[test]
fn semispace_copies_every_live_object_and_compaction_moves_only_those_above_a_hole() {
    // `expected` is the cumulative bytes moved after each of two collections. 100 cells take 2400 bytes.
    for (mode, expected) in
        [(Mode::Semispace, [2400, 4800]), (Mode::MarkCompact, [2400, 2400]), (Mode::MarkSweep, [0, 0])]
    {
        let mut fixture = Fixture::new(&Config::with_mode(mode), LIST);
        fixture.call::<_, ()>("push", 7).unwrap();
        fixture.call::<_, ()>("clear", ()).unwrap();
        fixture.call::<_, ()>("push", 100).unwrap();
        let moved_bytes = [(); 2].map(|()| {
            fixture.engine.collect().unwrap();
            fixture.engine.stats().moved_bytes
        });
        assert_eq!((moved_bytes, fixture.engine.stats().collections.young), (expected, 0), "{mode}");
    }
}

#[test]
fn a_semispace_holds_half_as_much_as_the_others() {
    // `eighths` of the 8 MiB heap fit, and one more eighth does not.
    for (mode, eighths) in
        [(Mode::Semispace, 3), (Mode::MarkCompact, 7), (Mode::MarkSweep, 7), (Mode::ConservativeMarkSweep, 7)]
    {
        let mut config = Config::with_mode(mode);
        config.heap.limit = Some(8 * MIB);
        let mut fixture = Fixture::new(&config, LIST);
        fixture.call::<_, ()>("push", (eighths * MIB / 24) as i32).unwrap();
        assert_eq!(
            fixture.call::<_, ()>("push", (MIB / 24 + 1) as i32).unwrap_err().trap(),
            Some(Trap::OutOfMemory),
            "{mode}"
        );
    }
}

#[test]
fn a_collector_emits_a_barrier_only_if_it_needs_one() {
    use {Barrier::*, Marking::*};
    // `Auto` lets the collector choose its barrier, and `Stw` is stop-the-world marking.
    for (mode, marking, barrier, should_emit_barrier) in [
        (Mode::Semispace, Concurrent, Auto, false),
        (Mode::MarkCompact, Concurrent, Auto, false),
        (Mode::MarkSweep, Stw, Hybrid, false),
        (Mode::MarkSweep, Concurrent, Card, true),
        (Mode::ConservativeMarkSweep, Incremental, Satb, true),
        (Mode::Precise, Concurrent, Satb, true),
    ] {
        let mut config = Config::with_mode(mode);
        config.heap.marking = marking;
        config.heap.barrier = barrier;
        let is_hot = true;
        // The optimized code of `link`. `Barrier` names the slow path that it calls.
        let listing = Module::new(&Engine::new(&config).unwrap(), LIST).unwrap().listing(2, is_hot).unwrap();
        let text = format!("{listing:?}");
        assert_eq!(text.contains("Barrier"), should_emit_barrier, "{mode} {marking} {barrier}: {text}");
    }
}

/// `Blind` is a deliberately broken barrier that reports no store to the marker.
#[test]
fn options_that_a_collector_does_not_support_are_rejected() {
    use {Barrier::*, Marking::*};
    for (mode, marking, barrier, reason) in [
        (Mode::Precise, Concurrent, Blind, "needs `verify`"),
        (Mode::MarkSweep, Concurrent, None, "would lose objects"),
        (Mode::Semispace, Incremental, Auto, "does not support `marking incremental`"),
        (Mode::Semispace, Concurrent, Card, "emits no write barrier"),
        (Mode::MarkCompact, Stw, Satb, "emits no write barrier"),
    ] {
        let mut config = Config::with_mode(mode);
        config.heap.marking = marking;
        config.heap.barrier = barrier;
        assert!(config.validate().unwrap_err().to_string().contains(reason), "{mode}");
    }
}

#[test]
fn results_do_not_depend_on_the_tlab_size() {
    for (mode, tlab) in iter_collecting_modes().flat_map(|mode| [0, 100, 1 << 20].map(|tlab| (mode, tlab))) {
        let mut config = Config::with_mode(mode);
        config.heap.tlab = Some(tlab);
        config.heap.limit = Some(16 * MIB);
        // A small nursery causes many collections, so that holes are reused.
        config.heap.nursery = Some(32 << 10);
        config.heap.verify = true;
        // Runs the built-in benchmarks at size 1, and asserts their checksums.
        check_suite(&config, 1);
    }
}

#[test]
fn the_longest_pause_goal_means_no_goal() {
    let allocations_per_collection = 64;
    let mut config = crate::support::make_stress_config(Mode::Precise, allocations_per_collection);
    config.heap.pause_goal = Some(std::time::Duration::MAX);
    let mut fixture = Fixture::new(&config, LIST);
    fixture.call::<_, ()>("push", 4096).unwrap();
    assert!(fixture.engine.stats().collections.old > 0);
}

#[test]
fn a_tlab_has_the_configured_size() {
    // Under `Mode::None`, the heap's footprint is exactly the bytes claimed for allocation. With a TLAB
    // size of 0, that is the one cell.
    for (tlab, expected_bytes) in [(0, 24), (4096, 4096)] {
        let mut config = Config::with_mode(Mode::None);
        config.heap.tlab = Some(tlab);
        let mut fixture = Fixture::new(&config, LIST);
        fixture.call::<_, ()>("push", 1).unwrap();
        assert_eq!(fixture.engine.stats().peak_heap_bytes, expected_bytes);
    }
}

#[test]
fn a_program_can_request_a_full_collection() {
    let source = r#"(module (import "stillpoint" "collect" (func $collect)) (func (export "_start") (call $collect) (call $collect)))"#;
    for mode in iter_collecting_modes() {
        let module = Module::new(&Engine::new(&Config::with_mode(mode)).unwrap(), source).unwrap();
        let program = Program::new(module, Invocation::default()).unwrap();
        program.run().unwrap();
        assert_eq!(program.get_stats().engine.collections.full, 2, "{mode}");
    }
}
