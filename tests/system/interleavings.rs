//! Deterministic interleavings of single marker steps, which each scan one gray object, with stores from
//! compiled code.

use crate::support::{Fixture, iter_collecting_modes};
use std::sync::Arc;
use stillpoint::{Barrier, Config, Marking, Ref, Result, Tier, Val};

/// Two *retainers*, one-element arrays with the indices 0 and 1. One has the only reference to the *leaf*, a
/// host object. The import `pause` finishes the marking cycle.
const RETAINERS: &str = r#"(module
  (import "host" "pause" (func $pause))
  (type $retainer (array (mut externref)))
  (global $first (ref $retainer) (array.new_default $retainer (i32.const 1)))
  (global $second (ref $retainer) (array.new_default $retainer (i32.const 1)))
  (func $retainer (param i32) (result (ref $retainer))
    (select (result (ref $retainer)) (global.get $second) (global.get $first) (local.get 0)))
  (func $set (export "set") (param $to i32) (param externref)
    (array.set $retainer (call $retainer (local.get $to)) (i32.const 0) (local.get 1)))
  (func $get (param $from i32) (result externref) (array.get $retainer (call $retainer (local.get $from)) (i32.const 0)))
  (func (export "move") (param $from i32)
    (call $set (i32.eqz (local.get $from)) (call $get (local.get $from)))
    (call $set (local.get $from) (ref.null extern)))
  (func (export "move_in_bulk") (param $from i32)
    (array.copy $retainer $retainer (call $retainer (i32.eqz (local.get $from))) (i32.const 0)
      (call $retainer (local.get $from)) (i32.const 0) (array.len (global.get $first)))
    (array.fill $retainer (call $retainer (local.get $from)) (i32.const 0) (ref.null extern) (array.len (global.get $first))))
  (func (export "move_to_stack") (param $from i32) (local $leaf externref)
    (local.set $leaf (call $get (local.get $from)))
    (call $set (local.get $from) (ref.null extern))
    (call $pause)
    (call $set (local.get $from) (local.get $leaf))))"#;

/// A heap in a marking cycle that has not yet taken a step.
struct Cycle {
    fixture: Fixture,
    /// The leaf's data, which is dropped if the leaf is freed.
    leaf: Arc<()>,
}

fn finish_marking(engine: &stillpoint::Engine) -> Result<()> {
    while engine.is_marking() {
        while engine.mark_one_step() {}
        engine.collect_young()?;
    }
    Ok(())
}

impl Cycle {
    /// Stores the leaf in the retainer with index `retainer`, promotes it, and begins marking.
    fn begin(config: &Config, retainer: i32) -> Self {
        let mut linker = stillpoint::Linker::new();
        linker.func_wrap("host", "pause", |caller: stillpoint::Caller<()>| finish_marking(caller.engine()));
        let mut fixture = Fixture::with_linker(config, RETAINERS, &linker);
        let leaf = Arc::new(());
        let reference = Ref::new_extern(&mut fixture.store, leaf.clone()).unwrap();
        fixture.call::<_, ()>("set", (retainer, reference)).unwrap();
        fixture.engine.collect().unwrap();
        fixture.engine.begin_marking().unwrap();
        assert!(fixture.engine.is_marking());
        Self { fixture, leaf }
    }

    /// Finishes marking, and returns whether the leaf survived.
    fn end(self) -> Result<bool> {
        finish_marking(&self.fixture.engine)?;
        Ok(Arc::strong_count(&self.leaf) == 2)
    }
}

/// Returns a configuration for each collector with marking cycles, each tier and each of `barriers`.
/// Marking is incremental, so only the test advances the marker.
fn list_configs(barriers: &[Barrier]) -> Vec<Config> {
    let mut configs = Vec::new();
    for (mode, tier) in
        iter_collecting_modes().flat_map(|mode| [(mode, Tier::Baseline), (mode, Tier::Optimized)])
    {
        for &barrier in barriers {
            let mut config = Config { tier, ..Config::with_mode(mode) };
            config.heap.marking = Marking::Incremental;
            config.heap.barrier = barrier;
            config.heap.verify = true;
            if config.validate().is_ok() {
                configs.push(config);
            }
        }
    }
    // Guards against `validate` rejecting so many configurations that the tests pass vacuously.
    assert!(configs.len() >= 12 * barriers.len());
    configs
}

/// `Card` is incremental update. `Satb` shades the overwritten reference, and `Hybrid` also the stored one.
const BARRIERS: [Barrier; 3] = [Barrier::Card, Barrier::Satb, Barrier::Hybrid];

/// Tries to hide the leaf from the marker: after 0 to 3 marker steps, `export` moves it to the other retainer.
/// Returns whether the leaf survived in each interleaving.
fn run_interleavings(config: &Config, export: &str) -> Vec<Result<bool>> {
    let run_interleaving = |(steps, from)| {
        let mut cycle = Cycle::begin(config, from);
        for _ in 0..steps {
            _ = cycle.fixture.engine.mark_one_step();
        }
        cycle.fixture.call::<_, ()>(export, from).unwrap();
        cycle.end()
    };
    (0..4).flat_map(|steps| [(steps, 0), (steps, 1)]).map(run_interleaving).collect()
}

#[test]
fn each_barrier_retains_an_object_that_moves_behind_the_marker() {
    for config in list_configs(&BARRIERS) {
        for export in ["move", "move_in_bulk"] {
            assert!(
                run_interleavings(&config, export).into_iter().all(|result| result.unwrap()),
                "{export} {config:?}"
            );
        }
    }
}

/// `Barrier::Blind` deliberately reports no store to the marker.
#[test]
fn a_blind_barrier_loses_only_an_object_moved_from_gray_to_black_and_the_verifier_reports_it() {
    for config in list_configs(&[Barrier::Blind]) {
        let mut errors = Vec::new();
        for result in run_interleavings(&config, "move") {
            match result {
                Ok(survived) => assert!(survived),
                Err(error) => errors.push(error),
            }
        }
        assert_eq!(errors.len(), 1, "{config:?}");
        let message = errors[0].to_string();
        assert!(
            ["the field retainer[0] of a black object", "refers to a white (host data)"]
                .iter()
                .all(|part| message.contains(part)),
            "{message}"
        );
    }
}

#[test]
fn an_object_that_dies_during_a_cycle_floats_only_under_a_snapshot() {
    for config in list_configs(&BARRIERS) {
        let mut cycle = Cycle::begin(&config, 0);
        cycle.fixture.call::<_, ()>("set", (0, Val::Null)).unwrap();
        assert_eq!(cycle.end().unwrap(), config.heap.barrier != Barrier::Card, "{config:?}");
    }
}

/// Under `Card`, the remark finds the leaf by rescanning the stack. The other barriers shade it when its slot
/// is overwritten.
#[test]
fn an_object_that_moves_to_the_stack_is_kept_with_or_without_a_rescan() {
    for config in list_configs(&BARRIERS) {
        let mut cycle = Cycle::begin(&config, 0);
        cycle.fixture.call::<_, ()>("move_to_stack", 0).unwrap();
        assert!(cycle.end().unwrap(), "{config:?}");
    }
}
