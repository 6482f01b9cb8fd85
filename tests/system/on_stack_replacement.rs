//! A running loop moves between baseline and optimized code with all of its state.

use crate::support::{Fixture, make_stress_config};
use stillpoint::{Config, Mode, Tier};

/// Returns a module whose `main` runs one loop. The loop has a block parameter, and other operands are on
/// the stack when it starts. `local_count` references and as many numbers, some of them equal or constant, are
/// live across it. Its call target changes halfway, which invalidates its optimized code. `padding` is added to
/// the function's body.
fn create_source(local_count: usize, padding: &str) -> String {
    let repeat =
        |format_item: &dyn Fn(usize) -> String| (0..local_count).map(format_item).collect::<String>();
    let declarations =
        repeat(&|index| format!("(local $box{index} (ref null $box)) (local $number{index} f64)"));
    let assignments = repeat(&|index| {
        let number =
            ["(f64.const 3)", "(f64.convert_i32_u (local.get $end))", "(local.get $number1)"][index % 3];
        format!(
            "(local.set $box{index} (struct.new $box (i32.const {index}))) (local.set $number{index} {number})"
        )
    });
    let uses = repeat(&|index| {
        format!(
            "(i32.mul (i32.const 31)) (i32.add (struct.get $box 0 (local.get $box{index})))
             (i32.add (i32.trunc_f64_u (local.get $number{index})))"
        )
    });
    format!(
        r#"(module (type $box (struct (field i32))) (type $step (func (param (ref $box)) (result (ref $box))))
          (global $padding (mut i64) (i64.const 0))
          (elem declare func $increment $double)
          (func $increment (type $step) (struct.new $box (i32.add (struct.get $box 0 (local.get 0)) (i32.const 1))))
          (func $double (type $step) (struct.new $box (i32.mul (struct.get $box 0 (local.get 0)) (i32.const 3))))
          (func (export "main") (param $end i32) (result i32) (local $index i32) (local $sum i32) {declarations}
            {padding} {assignments}
            (struct.new $box (local.get $end)) (i32.const 7) (local.get $end)
            (struct.new $box (i32.const 1))
            (loop $next (param (ref $box)) (result (ref $box))
              (call_ref $step (select (result (ref $step)) (ref.func $increment) (ref.func $double)
                (i32.lt_u (local.get $index) (i32.shr_u (local.get $end) (i32.const 1)))))
              (br_if $next (i32.lt_u (local.tee $index (i32.add (local.get $index) (i32.const 1))) (local.get $end))))
            (struct.get $box 0) i32.add i32.add (local.set $sum)
            (i32.add (struct.get $box 0) (local.get $sum)) {uses}))"#
    )
}

fn assert_transfers_preserve_state(source: &str) {
    const ITERATION_COUNT: i32 = 200;
    let mut reference = Fixture::new(&Config { tier: Tier::Baseline, ..Config::default() }, source);
    let expected: i32 = reference.call("main", ITERATION_COUNT).unwrap();
    for mode in [Mode::Precise, Mode::Conservative] {
        // Optimizes almost at once, and collects at every allocation.
        let mut fixture = Fixture::new(&Config { tier: Tier::Stress, ..make_stress_config(mode, 1) }, source);
        assert_eq!(fixture.call::<i32, i32>("main", ITERATION_COUNT).unwrap(), expected, "{mode}");
        // The difference counts baseline compilations: one for each of the three functions, and at least one
        // for the entry at which the loop returns from optimized code.
        let stats = fixture.engine.stats();
        assert!(stats.functions_compiled - stats.functions_optimized > 3, "{mode}");
    }
}

/// A *transfer* is a switch between tiers at a loop header. The values that do not fit in registers pass
/// through the thread's argument buffer.
#[test]
fn a_transfer_passes_operands_and_locals_in_registers_and_in_the_buffer() {
    assert_transfers_preserve_state(&create_source(12, ""));
}

/// The function is so long that the optimizer keeps most of its locals in memory.
#[test]
fn a_transfer_passes_the_spilled_locals_of_a_huge_function() {
    let padding = "(global.set $padding (i64.const 0x7fffffffffffffff))".repeat(10_000);
    assert_transfers_preserve_state(&create_source(60, &padding));
}
