//! Runs `tests/scripts` with a collection at every allocation.

use crate::support::{iter_collecting_modes, make_stress_config};
use stillpoint::{Config, Engine, Tier, script};

/// Asserts that every directive of the script `text` passes under every collector.
fn assert_script_passes(text: &str) {
    for mode in iter_collecting_modes() {
        let outcome = script::run(&Engine::new(&make_stress_config(mode, 1)).unwrap(), text).unwrap();
        assert_eq!(outcome.failures, [], "{mode}");
        // Only a directive starts with `(` in the first column.
        assert_eq!(outcome.passed, text.lines().filter(|line| line.starts_with('(')).count());
    }
}

#[test]
fn the_roots_script_passes() {
    assert_script_passes(include_str!("../scripts/roots.wast"));
}

#[test]
fn the_arrays_script_passes() {
    assert_script_passes(include_str!("../scripts/arrays.wast"));
}

#[test]
fn the_calls_script_passes() {
    assert_script_passes(include_str!("../scripts/calls.wast"));
}

#[test]
fn the_operands_script_passes_in_optimized_code() {
    let engine = Engine::new(&Config { tier: Tier::Optimized, ..Config::default() }).unwrap();
    let outcome = script::run(&engine, include_str!("../scripts/operands.wast")).unwrap();
    assert_eq!((outcome.failures, outcome.passed), (Vec::new(), 10));
}

#[test]
fn a_wrong_expectation_fails() {
    let text = r#"(module (func (export "one") (result i32) (i32.const 1)))
        (assert_return (invoke "one") (i32.const 2))
        (assert_trap (invoke "one") "unreachable")
        (assert_invalid (module) "type mismatch")"#;
    let outcome = script::run(&Engine::new(&Default::default()).unwrap(), text).unwrap();
    // Each failure starts with its line number.
    assert_eq!(outcome.failures.iter().map(|failure| failure.0).collect::<Vec<_>>(), [2, 3, 4]);
}
