//! A deterministic engine collects and optimizes at the same points in every run.

use crate::support::{Fixture, iter_collecting_modes, make_deterministic_config, record_events};
use serde_json::Value;
use std::time::Duration;
use stillpoint::wasi::{self, Wasi};
use stillpoint::{Config, Engine, Linker, Mode, Module, Store};
use stillpoint_bench::suite::SUITE;

/// Removes every duration from `json`.
fn remove_times(json: &mut Value) {
    let Value::Object(fields) = json else { return };
    fields.retain(|key, _| !key.ends_with("_ns") || key == "raised_goal_ns");
    fields.values_mut().for_each(remove_times);
}

/// Runs a built-in program, and returns its events without their times, and then its compiler's totals.
fn record_run(mode: Mode, name: &str, size: i32) -> Vec<Value> {
    let program = SUITE.iter().find(|program| program.name == name).unwrap();
    let mut fixture = Fixture::new(&make_deterministic_config(mode), program.source);
    let take_events = record_events(&fixture.engine);
    fixture.call::<_, i64>("main", size).unwrap();
    let mut records = Vec::from_iter(take_events().iter().map(|event| serde_json::to_value(event).unwrap()));
    records.iter_mut().for_each(remove_times);
    let stats = fixture.engine.stats();
    assert!(stats.functions_optimized > 0 && stats.collections.old > 0, "{mode} {name}: {stats:?}");
    records.push([stats.functions_optimized, stats.code_bytes].into());
    records
}

/// The runs are concurrent, so each is the others' load.
#[test]
fn concurrent_runs_have_equal_events() {
    for mode in iter_collecting_modes() {
        let [first, others @ ..] = std::thread::scope(|scope| {
            [(); 3].map(|()| scope.spawn(|| record_run(mode, "splay", 1500))).map(|run| run.join().unwrap())
        });
        for other in others {
            let difference = first.iter().zip(&other).find(|(left, right)| left != right);
            assert_eq!((difference, first.len()), (None, other.len()), "{mode}");
        }
    }
}

#[test]
fn random_bytes_repeat_only_in_a_deterministic_engine() {
    let source = r#"(module
      (import "wasi_snapshot_preview1" "random_get" (func $random_get (param i32 i32) (result i32)))
      (memory (export "memory") 1)
      (func (export "draw") (result i64) (drop (call $random_get (i32.const 0) (i32.const 8))) (i64.load (i32.const 0))))"#;
    let draw_twice = |config: &Config| {
        let engine = Engine::new(config).unwrap();
        let mut linker = Linker::new();
        wasi::add_to_linker(&mut linker, |wasi| wasi);
        let mut store = Store::new(&engine, Wasi::new(Vec::new(), &[])).unwrap();
        let instance = linker.instantiate(&mut store, &Module::new(&engine, source).unwrap()).unwrap();
        let draw = instance.get_typed_func::<(), i64>("draw").unwrap();
        [(); 2].map(|()| draw.call(&mut store, ()).unwrap())
    };
    let config = make_deterministic_config(Mode::Precise);
    let [first, second] = draw_twice(&config);
    assert_ne!(first, second);
    assert_eq!(draw_twice(&config), [first, second]);
    assert_ne!(draw_twice(&Config::default()), draw_twice(&Config::default()));
}

#[test]
fn timed_switches_are_refused() {
    let mut config = make_deterministic_config(Mode::Precise);
    config.heap.switchable = true;
    config.validate().unwrap();
    config.switch_every = Some(Duration::from_millis(5));
    assert!(config.validate().unwrap_err().to_string().contains("cannot be `deterministic`"));
}
