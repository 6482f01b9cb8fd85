//! Tests combinations of collector components: root scanning, marking, barriers and mode switching.
//!
//! A `Mode` is a collector.

use crate::benchmark_suite::check_suite;
use crate::support::{Fixture, list_configs};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;
use stillpoint::events::{Event, EventPayload};
use stillpoint::{Barrier, Config, Engine, HeapScan, Marking, Mode};

/// Each call replaces the list with a new one of `$n` cells, and returns the sum of the previous list.
const LISTS: &str = r#"(module
  (type $cell (struct (field $next (ref null $cell)) (field $value i64)))
  (global $list (mut (ref null $cell)) (ref.null $cell))
  (func (export "replace") (param $n i64) (result i64) (local $old (ref null $cell)) (local $sum i64)
    (local.set $old (global.get $list))
    (global.set $list (ref.null $cell))
    (loop $build
      (global.set $list (struct.new $cell (global.get $list) (local.get $n)))
      (br_if $build (i64.ne (local.tee $n (i64.sub (local.get $n) (i64.const 1))) (i64.const 0))))
    (block $done (loop $add
      (local.set $sum (i64.add (local.get $sum) (struct.get $cell $value (br_on_null $done (local.get $old)))))
      (local.set $old (struct.get $cell $next (local.get $old)))
      (br $add)))
    (local.get $sum)))"#;

/// Builds a list of `length` cells, then replaces it and checks its sum while `should_continue` returns `true`.
fn replace_lists(fixture: &mut Fixture, length: i64, mut should_continue: impl FnMut(&Engine) -> bool) {
    fixture.call::<_, i64>("replace", length).unwrap();
    while should_continue(&fixture.engine) {
        assert_eq!(fixture.call::<_, i64>("replace", length).unwrap(), length * (length + 1) / 2);
    }
}

fn subscribe_to_events(engine: &Engine) -> Receiver<Event> {
    let (sender, receiver) = channel();
    engine.listen(move |event| drop(sender.send(event.clone())));
    receiver
}

#[test]
fn all_configurations_compute_the_same_checksums() {
    for mut config in list_configs() {
        // Collects every 2000 allocations. `check_suite` runs the built-in benchmarks at size 10, and asserts
        // their checksums.
        config.heap.stress = Some(2000);
        let marking_count: u64 = check_suite(&config, 10).iter().map(|stats| stats.collections.old).sum();
        // `collections.old` counts markings of the old generation. `heap.cycles` selects how cyclic garbage is
        // freed. Its values other than `Trace` apply only to reference counting, which then never marks.
        assert_eq!(marking_count > 0, config.heap.cycles == stillpoint::Cycles::Trace, "{config:?}");
    }
}

/// Totals over the collections that ran in one mode.
#[derive(Debug, Default)]
struct ModeTotals {
    collection_count: usize,
    moved_bytes: usize,
}

#[test]
fn a_switching_heap_moves_objects_only_in_precise_mode() {
    let mut config = Config { switch_every: Some(Duration::from_millis(5)), ..Config::default() };
    config.heap.switchable = true;
    config.heap.nursery = Some(256 << 10);
    let mut fixture = Fixture::new(&config, LISTS);
    let events = subscribe_to_events(&fixture.engine);
    let mut conservative = ModeTotals::default();
    let mut precise = ModeTotals::default();
    // Collections before the first switch are not counted.
    let mut current_is_precise = None;
    replace_lists(&mut fixture, 20_000, |engine| {
        for event in events.try_iter() {
            match (event.payload, current_is_precise) {
                (EventPayload::Switch { to }, _) => current_is_precise = Some(to == "precise"),
                (EventPayload::Collection(collection), Some(is_precise)) => {
                    let totals = if is_precise { &mut precise } else { &mut conservative };
                    totals.collection_count += 1;
                    totals.moved_bytes += collection.moved;
                }
                _ => {}
            }
        }
        engine.stats().mode_switches < 20
            || conservative.collection_count < 50
            || precise.collection_count < 50
    });
    assert_eq!(conservative.moved_bytes, 0, "{conservative:?}");
    assert!(precise.moved_bytes > 0, "{precise:?}");
}

#[test]
fn a_switch_needs_a_switchable_engine() {
    let mut config = Config::with_mode(Mode::Conservative);
    let error = Engine::new(&config).unwrap().switch_mode(Mode::Precise).unwrap_err().to_string();
    assert!(error.contains("switchable") && error.contains("stack maps"), "{error}");
    config.heap.switchable = true;
    let engine = Engine::new(&config).unwrap();
    assert!(engine.switch_mode(Mode::MostlyCopying).is_err());
    for mode in [Mode::Precise, Mode::Precise, Mode::Conservative] {
        engine.switch_mode(mode).unwrap();
        assert_eq!(engine.mode(), mode);
    }
    assert_eq!(engine.stats().mode_switches, 2);
}

/// The heap is so small that a marking cycle that fell behind allocation would end in a full collection.
#[test]
fn mutators_alone_finish_incremental_cycles() {
    for barrier in [Barrier::Card, Barrier::Satb, Barrier::Hybrid] {
        let mut config = Config::default();
        config.heap.marking = Marking::Incremental;
        config.heap.barrier = barrier;
        config.heap.limit = Some(96 << 20);
        config.heap.nursery = Some(1 << 20);
        let mut fixture = Fixture::new(&config, LISTS);
        let events = subscribe_to_events(&fixture.engine);
        replace_lists(&mut fixture, 300_000, |engine| engine.stats().collections.old < 5);
        let assist_count =
            events.try_iter().filter(|event| matches!(event.payload, EventPayload::Assist)).count();
        assert!(assist_count > 50, "{barrier}: {assist_count} assists");
        assert_eq!(fixture.engine.stats().collections.full, 0, "{barrier}");
    }
}

/// The audit reports the objects that are reachable from exact roots (`exact`). If objects are scanned
/// conservatively, it also reports the additional objects that this retains (`conservative_heap_scan`).
#[test]
fn the_audit_adds_a_fully_conservative_trace() {
    for scan_heap in [HeapScan::Exact, HeapScan::Conservative] {
        let mut config = Config::with_mode(Mode::Conservative);
        config.heap.audit = true;
        config.heap.scan_heap = scan_heap;
        let mut fixture = Fixture::new(&config, LISTS);
        let events = subscribe_to_events(&fixture.engine);
        // Builds one list, and never replaces it.
        replace_lists(&mut fixture, 100, |_| false);
        fixture.engine.collect().unwrap();
        let get_retention = |event: Event| match event.payload {
            EventPayload::Retention(retention) => Some(retention),
            _ => None,
        };
        let retention = events.try_iter().find_map(get_retention).unwrap();
        assert_eq!(retention.exact.objects, 100);
        assert_eq!(
            retention.conservative_heap_scan.map(|excess| excess.objects),
            (scan_heap == HeapScan::Conservative).then_some(0)
        );
    }
}
