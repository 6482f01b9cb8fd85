//! The retention audit, which measures what ambiguous roots retain beyond exact roots.
//!
//! Each audit is a `Retention` event: `exact` is what the exact roots reach, `ambiguous` is what ambiguous
//! roots add, and `retainers` attributes that addition to stack frames.

use crate::support::{Fixture, record_events};
use std::sync::mpsc::channel;
use stillpoint::events::{CollectionKind, EventPayload, ObjectTotals, Retention};
use stillpoint::{Caller, Config, Engine, Linker, Marking, Mode, Module, Tier, Trap, WasmList};
use stillpoint_bench::suite::SUITE;
use stillpoint_launcher::{Invocation, Program};

/// No register is preserved across a call inside `try_table`, so optimized code spills the array to a stack slot.
/// `$retainer` no longer needs the array at its second `$collect`, but nothing has overwritten the slot.
const STALE_SLOT: &str = r#"(module
  (import "host" "collect" (func $collect))
  (type $bytes (array (mut i8)))
  (global $live_array (mut (ref null $bytes)) (ref.null $bytes))
  (func $retainer (export "main") (result i32) (local $array (ref $bytes))
    (global.set $live_array (local.tee $array (array.new_default $bytes (i32.const 99992))))
    (global.set $live_array (array.new_default $bytes (i32.const 992)))
    (block $caught (try_table (catch_all $caught) (call $collect)))
    (array.get_u $bytes (local.get $array) (i32.const 0))
    (call $collect)))"#;

/// Each export allocates an array of 6 MiB, stops using it, and then allocates one of 7.5 MiB.
/// `stale` leaves the first array's address on the stack in optimized code, and `skipped_read` does so in baseline
/// code. In optimized code, `clean` does not.
const TWO_ARRAYS: &str = r#"(module
  (import "host" "collect" (func $collect))
  (type $bytes (array (mut i8)))
  (global $live_array (mut (ref null $bytes)) (ref.null $bytes))
  (func $second
    (global.set $live_array (ref.null $bytes))
    (global.set $live_array (array.new_default $bytes (i32.const 0x77fff8)))
    (call $collect))
  ;; The first array stays in a stack slot, as in `STALE_SLOT`.
  (func (export "stale") (local $first (ref $bytes))
    (global.set $live_array (local.tee $first (array.new_default $bytes (i32.const 0x5ffff8))))
    (block $caught (try_table (catch_all $caught) (call $collect)))
    (array.set $bytes (local.get $first) (i32.const 0) (i32.const 1))
    (call $second))
  ;; Baseline code clears a slot at its last read, which a branch skips here.
  (func (export "skipped_read") (local $first (ref $bytes))
    (local.set $first (array.new_default $bytes (i32.const 0x5ffff8)))
    (if (i32.eqz (ref.is_null (global.get $live_array))) (then (drop (array.len (local.get $first)))))
    (call $second))
  ;; In optimized code, only the slow path of an allocation stores it.
  (func (export "clean") (local $first (ref $bytes))
    (local.set $first (array.new_default $bytes (i32.const 0x5ffff8)))
    (global.set $live_array (array.new_default $bytes (i32.const 2000)))
    (global.set $live_array (local.get $first))
    (call $second)))"#;
const MIB: usize = 1 << 20;

fn make_config(mode: Mode, is_audited: bool) -> Config {
    let mut config = Config::with_mode(mode);
    config.heap.audit = is_audited;
    config
}

/// Calls an export that returns `R`, and returns the audits, or `None` if the call runs out of memory.
fn collect_audits<R: WasmList>(config: &Config, source: &str, export: &str) -> Option<Vec<Retention>> {
    let mut linker = Linker::new();
    linker.func_wrap("host", "collect", |caller: Caller<()>| caller.engine().collect());
    let mut fixture = Fixture::with_linker(config, source, &linker);
    let (sender, receiver) = channel();
    fixture.engine.listen(move |event| {
        if let EventPayload::Retention(retention) = &event.payload {
            sender.send(retention.clone()).unwrap();
        }
    });
    if let Err(error) = fixture.call::<_, R>(export, ()) {
        assert_eq!(error.trap(), Some(Trap::OutOfMemory), "{error}");
        return None;
    }
    Some(receiver.try_iter().collect())
}

/// Returns the smallest heap limit, in whole MiB, at which `export` of `TWO_ARRAYS` succeeds.
fn find_minimum_heap_mib(mut config: Config, export: &str) -> usize {
    let fits = |&limit_mib: &usize| {
        config.heap.limit = Some(limit_mib * MIB);
        collect_audits::<()>(&config, TWO_ARRAYS, export).is_some()
    };
    (8..20).find(fits).unwrap()
}

#[test]
fn reported_false_retention_equals_the_increase_in_minimum_heap() {
    // Each collector with ambiguous roots, and one with exact roots to compare it with.
    let mode_pairs = [
        (Mode::Conservative, Mode::PreciseNonmoving),
        (Mode::MostlyCopying, Mode::PreciseNonmoving),
        (Mode::ConservativeMarkSweep, Mode::MarkSweep),
    ];
    for (mode, precise_mode) in mode_pairs {
        for (export, tier, retained_mib) in [
            ("stale", Tier::Optimized, 6),
            ("skipped_read", Tier::Baseline, 6),
            ("clean", Tier::Optimized, 0),
        ] {
            let make_tier_config = |mode, is_audited| Config { tier, ..make_config(mode, is_audited) };
            let last_audit = collect_audits::<()>(&make_tier_config(mode, true), TWO_ARRAYS, export)
                .unwrap()
                .pop()
                .unwrap();
            assert_eq!(
                (last_audit.exact.bytes, last_audit.ambiguous.bytes / MIB),
                (15 * MIB / 2, retained_mib),
                "{mode} {export}"
            );
            // The minimum heaps with exact roots, with ambiguous roots, and with ambiguous roots under the
            // audit.
            let [exact_mib, unaudited_mib, audited_mib] =
                [(precise_mode, false), (mode, false), (mode, true)].map(|(mode, is_audited)| {
                    find_minimum_heap_mib(make_tier_config(mode, is_audited), export)
                });
            assert_eq!([unaudited_mib, audited_mib], [exact_mib + retained_mib; 2], "{mode} {export}");
        }
    }
}

#[test]
fn a_stale_slot_is_attributed_to_its_function() {
    let is_audited = true;
    let config = Config { tier: Tier::Optimized, ..make_config(Mode::Conservative, is_audited) };
    let audits = collect_audits::<i32>(&config, STALE_SLOT, "main").unwrap();
    let [in_use, stale]: [Retention; 2] = audits.try_into().unwrap();
    assert_eq!(
        (in_use.exact, in_use.ambiguous),
        (ObjectTotals { objects: 2, bytes: 101_000 }, ObjectTotals::default())
    );
    assert_eq!((stale.exact.bytes, stale.ambiguous), (1000, ObjectTotals { objects: 1, bytes: 100_000 }));
    assert_eq!(
        stale.retainers.iter().map(|retainer| &retainer.location.function).collect::<Vec<_>>(),
        ["retainer"]
    );
}

/// Returns the live bytes at each full collection, from the audit if enabled, or else from the collector.
fn measure_live_bytes(mut config: Config, tier: Tier, source: &str) -> Vec<usize> {
    config.tier = tier;
    // Collects every 7 allocations, with stop-the-world marking.
    config.heap.stress = Some(7);
    config.heap.marking = Marking::Stw;
    let engine = Engine::new(&config).unwrap();
    let (sender, receiver) = channel();
    let mut audited_bytes = None;
    engine.listen(move |event| match &event.payload {
        EventPayload::Retention(retention) => audited_bytes = Some(retention.exact.bytes),
        EventPayload::Collection(collection) if collection.kind == CollectionKind::Full => {
            sender.send(audited_bytes.unwrap_or(collection.used_after)).unwrap()
        }
        _ => {}
    });
    let invocation = Invocation {
        export_name: Some("main".into()),
        export_args: vec!["1".into()],
        ..Invocation::default()
    };
    Program::new(Module::new(&engine, source).unwrap(), invocation).unwrap().run().unwrap();
    receiver.try_iter().collect()
}

#[test]
fn audited_exact_bytes_equal_precise_live_bytes_at_the_same_allocation() {
    let mut compared_count = 0;
    // Threads would not allocate in the same order twice.
    for builtin in SUITE.iter().filter(|builtin| !builtin.source.contains("spawn")) {
        for tier in [Tier::Baseline, Tier::Optimized] {
            let [audited_bytes, expected] =
                [make_config(Mode::Conservative, true), make_config(Mode::PreciseNonmoving, false)]
                    .map(|config| measure_live_bytes(config, tier, builtin.source));
            assert_eq!(audited_bytes, expected, "{} {tier:?}", builtin.name);
            compared_count += expected.len();
        }
    }
    assert!(compared_count > 100, "{compared_count}");
}

/// The stale word points at an `order`, whose field leads through two `line`s to the array.
#[test]
fn the_audit_names_the_retained_types_and_their_paths() {
    let source = r#"(module (import "host" "collect" (func $collect))
      (type $bytes (array i8))
      (type $line (struct (field $next (ref null $line)) (field $text (ref null $bytes))))
      (type $order (struct (field $lines (ref $line))))
      (global $is_verbose (mut i32) (i32.const 0))
      (global $order (mut (ref null $order))
        (struct.new $order
          (struct.new $line
            (struct.new $line (ref.null $line) (array.new_default $bytes (i32.const 992))) (ref.null $bytes))))
      (func (export "main") (local $order (ref null $order))
        (local.set $order (global.get $order))
        (global.set $order (ref.null $order))
        (if (global.get $is_verbose) (then (drop (struct.get $order $lines (local.get $order)))))
        (call $collect)))"#;
    let config = Config { tier: Tier::Baseline, ..make_config(Mode::Conservative, true) };
    let audits = collect_audits::<()>(&config, source, "main").unwrap();
    let types = Vec::from_iter(
        audits[0].retainers[0]
            .types
            .iter()
            .map(|ty| (ty.name.as_str(), ty.totals.bytes, ty.path.join(" > "))),
    );
    let expected_types =
        [("bytes", 1000, "order.lines > line.text"), ("line", 48, "order.lines"), ("order", 16, "")];
    assert_eq!(types, expected_types.map(|(name, bytes, path)| (name, bytes, path.to_owned())));
}

/// Of the 64 frames of a descent, all but the last eight hold a dead buffer of 300 KB.
#[test]
fn the_adversarial_program_retains_its_dead_buffers_in_every_tier() {
    let source = SUITE.iter().find(|builtin| builtin.name == "false_retention").unwrap().source;
    for tier in [Tier::Baseline, Tier::Adaptive, Tier::Optimized] {
        let mut config = Config { tier, ..make_config(Mode::Conservative, true) };
        config.heap.deterministic = true;
        let mut fixture = Fixture::new(&config, source);
        let take_events = record_events(&fixture.engine);
        fixture.call::<i32, i64>("main", 900).unwrap();
        let retained_bytes = take_events().into_iter().filter_map(|event| match event.payload {
            EventPayload::Retention(retention) => Some(retention.ambiguous.bytes),
            _ => None,
        });
        let max_bytes = retained_bytes.max().unwrap();
        assert!((6 * MIB..17 * MIB).contains(&max_bytes), "{tier:?}: {max_bytes}");
    }
}
