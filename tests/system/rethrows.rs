//! An uncaught exception that was caught and thrown again shows the frames of its first throw.
//!
//! The engine records only the frames that unwinding passes. If it cannot tell which frames lie beyond the
//! handler, the list ends with `...`.

use crate::support::Fixture;
use stillpoint::{Caller, Config, Linker, Tier};
use strum::VariantArray;

const COMMON_DEFINITIONS: &str = r#"
  (import "host" "collect" (func $collect))
  (type $error (struct (field i32)))
  (tag $thrown (param (ref $error)))
  (func $fail (param $is_failing i32) (if (local.get $is_failing) (then (throw $thrown (struct.new $error (i32.const 1))))))
  (func $parse (param i32) (call $fail (local.get 0)))
  (func $ignore_failure (block $caught (try_table (catch_all $caught) (call $fail (i32.const 1)))))"#;

/// Returns the WAT of a function that calls `callee`, and on an exception runs `cleanup` and rethrows.
fn format_finally_function(name: &str, callee: &str, cleanup: &str) -> String {
    format!(
        "(func ${name} (param i32) (local $index i32)
           (block $caught (result exnref) (try_table (catch_all_ref $caught) (call ${callee} (local.get 0))) (return))
           {cleanup} (throw_ref))"
    )
}

/// Returns the functions in the first throw's backtrace, when `main(1)` calls `$outer`, which `functions` must
/// define. The list is empty if the error shows no first throw. Twenty earlier calls let the code be optimized.
fn list_first_throw_frames(tier: Tier, functions: &str) -> Vec<String> {
    let source = format!(
        r#"(module {COMMON_DEFINITIONS} {functions} (func $main (export "main") (param i32) (call $outer (local.get 0))))"#
    );
    let mut linker = Linker::new();
    linker.func_wrap("host", "collect", |caller: Caller<()>| caller.engine().collect());
    let mut fixture = Fixture::with_linker(&Config { tier, ..Config::default() }, &source, &linker);
    for argument in [0, 1].repeat(10) {
        assert_eq!(fixture.call::<_, ()>("main", argument).is_err(), argument == 1);
    }
    let message = fixture.call::<_, ()>("main", 1).unwrap_err().kind().to_string();
    let frames = message.lines().skip_while(|line| !line.starts_with("first thrown in")).skip(1);
    frames.map(|line| line.split_whitespace().last().unwrap().to_owned()).collect()
}

fn assert_first_throw_frames(functions: &str, expected: &[&str]) {
    for &tier in Tier::VARIANTS {
        assert_eq!(list_first_throw_frames(tier, functions), expected, "{tier}");
    }
}

#[test]
fn the_frames_continue_through_each_finally_clause() {
    let functions = format_finally_function("inner", "parse", "")
        + "(func $middle (param i32) (call $inner (local.get 0)))"
        + &format_finally_function("outer", "middle", "");
    assert_first_throw_frames(&functions, &["fail", "parse", "inner", "middle", "outer", "main"]);
}

#[test]
fn a_finally_clause_may_collect_and_catch_other_exceptions() {
    let cleanup = "(loop $again (call $ignore_failure)
        (br_if $again (i32.lt_u (local.tee $index (i32.add (local.get $index) (i32.const 1))) (i32.const 100)))) (call $collect)";
    assert_first_throw_frames(
        &format_finally_function("outer", "parse", cleanup),
        &["fail", "parse", "outer", "main"],
    );
}

#[test]
fn the_frames_continue_when_a_handler_throws_the_payload_that_it_caught() {
    // If the first throw were inlined into `$outer`, the second `throw` would not count as a rethrow. The
    // recursion prevents that inlining.
    let functions = "(func $descend (param $depth i32) (param $is_failing i32)
          (if (local.get $depth) (then (call $descend (i32.sub (local.get $depth) (i32.const 1)) (local.get $is_failing)) (return)))
          (call $fail (local.get $is_failing)))
        (func $outer (param i32)
          (block $caught (result (ref $error)) (try_table (catch $thrown $caught) (call $descend (i32.const 40) (local.get 0))) (return))
          (throw $thrown))";
    let expected = [vec!["fail"], vec!["descend"; 41], vec!["outer", "main"]].concat();
    assert_first_throw_frames(functions, &expected);
}

#[test]
fn a_new_exception_does_not_inherit_the_frames_of_a_caught_one() {
    let functions = "(func $outer (param i32)
          (block $caught (try_table (catch_all $caught) (call $parse (local.get 0))) (return))
          (throw $thrown (struct.new $error (i32.const 1))))";
    assert_first_throw_frames(functions, &[]);
}

#[test]
fn the_frames_end_at_the_handler_if_the_exception_is_rethrown_elsewhere() {
    let functions = "(global $saved (mut exnref) (ref.null exn))
        (func $save (param i32)
          (global.set $saved (block $caught (result exnref) (try_table (catch_all_ref $caught) (call $parse (local.get 0))) (return))))
        (func $outer (param i32) (call $save (local.get 0)) (if (local.get 0) (then (throw_ref (global.get $saved)))))";
    assert_eq!(list_first_throw_frames(Tier::Baseline, functions), ["fail", "parse", "save", "..."]);
}

#[test]
fn the_callers_of_a_rethrow_are_not_confused_with_those_of_an_earlier_call() {
    let functions = "(global $saved (mut exnref) (ref.null exn))
        (func $save_or_throw (param $is_throwing i32)
          (if (local.get $is_throwing) (then (throw_ref (global.get $saved))))
          (global.set $saved (block $caught (result exnref)
            (try_table (catch_all_ref $caught) (throw $thrown (struct.new $error (i32.const 1)))) (return))))
        (func $save (call $save_or_throw (i32.const 0)))
        (func $outer (param i32) (call $save) (call $save_or_throw (local.get 0)))";
    assert_eq!(list_first_throw_frames(Tier::Baseline, functions), ["save_or_throw", "..."]);
}

/// The optimizer inlines `$inner` at the tail call, which leaves no frame of `$main` in the backtrace.
#[test]
fn a_throw_that_passes_a_handler_in_a_tail_callee_is_reported_once() {
    let source = r#"(module (tag $thrown) (tag $other)
      (func $inner (block $caught (try_table (catch $other $caught) (throw $thrown))))
      (func $main (export "main") (return_call $inner)))"#;
    let [baseline_error, optimized_error] = [Tier::Baseline, Tier::Optimized].map(|tier| {
        Fixture::new(&Config { tier, ..Config::default() }, source).call::<(), ()>("main", ()).unwrap_err()
    });
    assert_eq!(optimized_error.backtrace().frames, baseline_error.backtrace().frames);
    assert_eq!(optimized_error.kind().to_string(), "uncaught exception");
}
