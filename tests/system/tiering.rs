//! What is compiled and when, and speculation in optimized code.
//!
//! Optimized code *speculates* on the call targets that baseline code observed. After enough speculation
//! failures the code is *stale*, and the function is optimized again (`Optimization::Recompilation`).

use crate::support::Fixture;
use stillpoint::{Config, Linker, Mode, Module, Optimization, PollKind, Tier, Trap, Val};

/// `Tier::Stress` optimizes a function almost at once, and waits for the compilation.
fn make_stress_tier_config() -> Config {
    Config { tier: Tier::Stress, ..Config::default() }
}

/// One loop of `$end` iterations. It passes a new 8-byte object to `$first` in the first `$change` iterations,
/// and to `$second` in the rest.
const CHANGING_CALL_TARGET: &str = r#"(module
  (type $box (struct (field i32)))
  (type $visit (func (param (ref $box)) (result i32)))
  (elem declare func $first $second)
  (func $first (type $visit) (struct.get $box 0 (local.get 0)))
  (func $second (type $visit) (i32.sub (i32.const 0) (struct.get $box 0 (local.get 0))))
  (func $main (export "main") (param $change i32) (param $end i32) (result i32) (local $i i32) (local $sum i32)
    (loop $next
      (local.set $sum (i32.add (local.get $sum)
        (call_ref $visit (struct.new $box (i32.const 1))
          (select (result (ref $visit)) (ref.func $first) (ref.func $second)
            (i32.lt_u (local.get $i) (local.get $change))))))
      (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $end))))
    (local.get $sum)))"#;

/// Calls `main`, and returns the number of boxes allocated. Only a call that is not inlined allocates one.
fn count_allocated_boxes(fixture: &mut Fixture, change_iteration: i32, end: i32) -> u64 {
    let initial_bytes = fixture.engine.stats().allocated_bytes;
    assert_eq!(fixture.call::<_, i32>("main", (change_iteration, end)).unwrap(), 2 * change_iteration - end);
    (fixture.engine.stats().allocated_bytes - initial_bytes) / 8
}

#[test]
fn a_running_loop_follows_a_change_of_target() {
    // Invalidation arms the loop's poll, in a different way for each kind of poll.
    for poll in [PollKind::Page, PollKind::Mprotect, PollKind::Flag, PollKind::None] {
        let mode = if poll == PollKind::None { Mode::None } else { Mode::Precise };
        let config = Config { tier: Tier::Stress, poll, ..Config::with_mode(mode) };
        let box_count = count_allocated_boxes(&mut Fixture::new(&config, CHANGING_CALL_TARGET), 100, 100_000);
        assert!(box_count < 1000, "{poll}: {box_count}");
    }
    let without_recompilation =
        Config { disabled: vec![Optimization::Recompilation], ..make_stress_tier_config() };
    assert!(
        count_allocated_boxes(&mut Fixture::new(&without_recompilation, CHANGING_CALL_TARGET), 100, 100_000)
            > 99_000
    );
}

#[test]
fn calls_follow_a_change_of_target_in_every_instance() {
    let config = Config { disabled: vec![Optimization::Osr], ..make_stress_tier_config() };
    let mut fixture = Fixture::new(&config, "(module)");
    let module = Module::new(&fixture.engine, CHANGING_CALL_TARGET).unwrap();
    let instances = [(); 2].map(|()| Linker::new().instantiate(&mut fixture.store, &module).unwrap());
    for change_iteration in [10, 0] {
        for instance in &instances {
            fixture.instance = instance.clone();
            for _ in 0..50 {
                _ = count_allocated_boxes(&mut fixture, change_iteration, 10);
            }
            assert_eq!(count_allocated_boxes(&mut fixture, change_iteration, 10), 0, "{change_iteration}");
        }
    }
}

/// Warms up `main` on slot 0, whose function returns 1, and then runs the instructions in `change`.
/// `export_clause` is empty, or exports the table.
fn make_table_fixture(export_clause: &str, change: &str) -> Fixture {
    let source = format!(
        r#"(module (type $get (func (result i32)))
          (table $table {export_clause} 2 3 funcref) (elem (i32.const 0) $one $two) (elem $spare func $two)
          (func $one (type $get) (i32.const 1)) (func $two (type $get) (i32.const 2))
          (func (export "change") {change})
          (func (export "main") (param i32) (result i32) (call_indirect (type $get) (local.get 0))))"#
    );
    let mut fixture = Fixture::new(&make_stress_tier_config(), &source);
    for _ in 0..10 {
        assert_eq!(fixture.call::<i32, i32>("main", 0).unwrap(), 1);
    }
    fixture.call::<(), ()>("change", ()).unwrap();
    fixture
}

#[test]
fn a_table_that_may_be_written_is_not_treated_as_constant() {
    for (change, slot) in [
        ("(table.set (i32.const 0) (ref.func $two))", 0),
        ("(table.fill (i32.const 0) (ref.func $two) (i32.const 1))", 0),
        ("(table.copy (i32.const 0) (i32.const 1) (i32.const 1))", 0),
        ("(table.init $spare (i32.const 0) (i32.const 0) (i32.const 1))", 0),
        ("(drop (table.grow (ref.func $two) (i32.const 1)))", 2),
    ] {
        assert_eq!(make_table_fixture("", change).call::<i32, i32>("main", slot).unwrap(), 2, "{change}");
    }
    let mut exported = make_table_fixture("(export \"table\")", "");
    let table = exported.instance.get_table("table").unwrap();
    let two: Val = table.get(&mut exported.store, 1).unwrap();
    table.set(&mut exported.store, 0, &two).unwrap();
    assert_eq!(exported.call::<i32, i32>("main", 0).unwrap(), 2);
}

#[test]
fn a_constant_table_handles_indices_that_were_not_speculated() {
    let mut fixture = make_table_fixture("", "");
    assert_eq!(fixture.call::<i32, i32>("main", 1).unwrap(), 2);
    assert_eq!(fixture.call::<i32, i32>("main", 2).unwrap_err().trap(), Some(Trap::UndefinedElement));
}

#[test]
fn another_instances_object_keeps_its_own_methods() {
    let source = r#"(module
      (rec (type $object (struct (field (ref $methods)))) (type $methods (struct (field (ref $get))))
           (type $get (func (param (ref $object)) (result i32))))
      (global $instance_id (export "instance_id") (mut i32) (i32.const 1))
      (global $methods (ref $methods) (struct.new $methods (ref.func $get)))
      (func $get (type $get) (global.get $instance_id))
      (func (export "make") (result (ref $object)) (struct.new $object (global.get $methods)))
      (func (export "call_method") (param (ref $object)) (result i32)
        (call_ref $get (local.get 0) (struct.get $methods 0 (struct.get $object 0 (local.get 0))))))"#;
    let Fixture { engine, mut store, instance } = Fixture::new(&make_stress_tier_config(), source);
    let other = Linker::new().instantiate(&mut store, &Module::new(&engine, source).unwrap()).unwrap();
    other.get_global("instance_id").unwrap().set(&mut store, &Val::I32(2)).unwrap();
    for (allocating_instance, expected) in [(&instance, "1"); 10].into_iter().chain([(&other, "2")]) {
        let object = allocating_instance.get_func("make").unwrap().call(&mut store, &[]).unwrap();
        assert_eq!(
            instance.get_func("call_method").unwrap().call(&mut store, &object).unwrap()[0].to_string(),
            expected
        );
    }
}

#[test]
fn an_exception_that_no_clause_catches_keeps_its_backtrace() {
    let source = r#"(module (tag $a) (tag $b) (tag $c)
      (func $thrower (throw $c))
      (func $main (export "main")
        (block $first (block $second (try_table (catch $a $first) (catch $b $second) (call $thrower))))))"#;
    let error = Fixture::new(&Config::default(), source).call::<(), ()>("main", ()).unwrap_err();
    assert_eq!(
        Vec::from_iter(error.backtrace().frames.iter().map(|frame| &frame.function[..])),
        ["thrower", "main"]
    );
}

/// The loop's only rare call has a constant false condition, so the optimizer removes it. The rare call before
/// the loop then makes the function stale, which must also apply to the code that was compiled for the loop.
#[test]
fn a_loop_whose_only_speculation_failure_is_folded_away_still_goes_stale() {
    let source = r#"(module (global $g (mut i32) (i32.const 0))
      (func $rare (param i32) (if (local.get 0) (then (call $rare (i32.const 0)))) (global.set $g (local.get 0)))
      (func (export "main") (param $n i32) (param $fails_speculation i32)
        (if (local.get $fails_speculation) (then (call $rare (i32.const 1))))
        (if (local.get $n) (then
          (loop $next
            (if (i32.and (local.get $n) (i32.const 0)) (then (call $rare (i32.const 1))))
            (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))))))"#;
    let mut fixture = Fixture::new(&make_stress_tier_config(), source);
    let mut call_and_count_optimized = |call_count: usize, args: (i32, i32)| {
        for _ in 0..call_count {
            fixture.call::<_, ()>("main", args).unwrap();
        }
        fixture.engine.stats().functions_optimized
    };
    // Optimizes the loop, then optimizes the function from its start, and then makes the rare call.
    call_and_count_optimized(1, (20, 0));
    let initial_count = call_and_count_optimized(10, (0, 0));
    call_and_count_optimized(1, (0, 1));
    // Without recompilation, the function would exit and re-enter its loop forever.
    assert!(call_and_count_optimized(1, (20, 0)) > initial_count);
}
