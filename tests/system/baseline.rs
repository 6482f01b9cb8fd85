//! The baseline compiler: its frames, and the functions that it leaves to the optimizer.

use crate::support::{Fixture, make_stress_config, record_collections};
use stillpoint::{Caller, Config, Engine, Linker, Mode, Module, Tier};

fn make_baseline_config(mode: Mode) -> Config {
    Config { tier: Tier::Baseline, ..Config::with_mode(mode) }
}

/// Each arm of the `br_table` has its own temporary, which is live across a recursive call.
#[test]
fn a_frame_does_not_grow_with_the_length_of_its_function() {
    const ARM_COUNT: usize = 300;
    const DEPTH: i32 = 300_000;
    let blocks = "(block ".repeat(ARM_COUNT);
    let labels: String = (0..ARM_COUNT).map(|label| format!("{label} ")).collect();
    let format_arm = |arm| {
        format!(
            ") (return (i32.add (i32.sub (i32.add (local.get 0) (i32.const {arm})) (local.get 0))
                (i32.add (call $count (i32.sub (local.get 0) (i32.const 1))) (i32.sub (i32.const 1) (i32.const {arm})))))"
        )
    };
    let arms: String = (0..ARM_COUNT).map(format_arm).collect();
    let source = format!(
        r#"(module (func $count (export "main") (param i32) (result i32)
          (if (i32.eqz (local.get 0)) (then (return (i32.const 0))))
          {blocks} (br_table {labels} (i32.rem_u (local.get 0) (i32.const {ARM_COUNT}))) {arms}))"#
    );
    // The stack has room for 64 bytes in each frame.
    let config = Config { stack_size: 64 * DEPTH as usize, ..make_baseline_config(Mode::Precise) };
    assert_eq!(Fixture::new(&config, &source).call::<i32, i32>("main", DEPTH).unwrap(), DEPTH);
}

/// Each case but the last stops using an array of 1 MiB before `$collect`. Calling `$force_spill` moves an operand
/// from its register to its slot. `$ignore` gets the array in a register that no later code overwrites. `$fill_stack`
/// leaves it where the next frame has its padding.
#[test]
fn a_conservative_scan_finds_no_dead_reference_in_a_frame_or_a_register() {
    let allocate = "(array.new_default $bytes (i32.const 0x100000))";
    // Its first call compiles it, which overwrites the stack.
    let collect_in_padded_frame = "(call $collect_in_padded_frame (i64.const 0))";
    let zero_arguments = "(i64.const 0)".repeat(5);
    for (body, is_live) in [
        (
            format!("(local.set $array {allocate}) (drop (array.len (local.get $array))) (call $collect)"),
            false,
        ),
        (format!("(local.set $array {allocate}) (call $collect)"), false),
        (format!("(drop (local.tee $array {allocate})) (call $collect)"), false),
        (format!("{allocate} (call $force_spill) drop (call $collect)"), false),
        (format!("(call $ignore {zero_arguments} {allocate}) (call $collect)"), false),
        (format!("{collect_in_padded_frame} (call $fill_stack {allocate}) {collect_in_padded_frame}"), false),
        (
            format!("(local.set $array {allocate}) (call $collect) (drop (array.len (local.get $array)))"),
            true,
        ),
    ] {
        let source = format!(
            r#"(module (import "host" "collect" (func $collect))
              (type $bytes (array i8))
              (func $force_spill)
              (func $ignore (param i64 i64 i64 i64 i64 anyref))
              (func $fill_stack (param anyref) (local anyref anyref anyref)
                (local.set 1 (local.tee 2 (local.tee 3 (local.get 0))))
                (if (ref.is_null (local.get 0))
                  (then (drop (ref.is_null (local.get 0))) (drop (ref.is_null (local.get 1)))
                    (drop (ref.is_null (local.get 2))) (drop (ref.is_null (local.get 3))))))
              (func $collect_in_padded_frame (param i64) (call $collect) (drop (local.get 0)))
              (func (export "main") (local $array (ref null $bytes)) {body}))"#
        );
        let mut linker = Linker::new();
        linker.func_wrap("host", "collect", |caller: Caller<()>| caller.engine().collect());
        let mut fixture = Fixture::with_linker(&make_baseline_config(Mode::Conservative), &source, &linker);
        let take_collections = record_collections(&fixture.engine);
        fixture.call::<(), ()>("main", ()).unwrap();
        assert_eq!(take_collections().pop().unwrap().used_after >= 1 << 20, is_live, "{body}");
    }
}

/// The liveness analysis has a budget, which the product of locals and calls exceeds here. Every reference slot is
/// then a root throughout the function, so each must be initialized.
#[test]
fn a_function_that_is_too_large_for_liveness_keeps_its_references() {
    const LOCAL_COUNT: i32 = 10_000;
    let locals = "(ref null $box) ".repeat(LOCAL_COUNT as usize);
    let allocate = |index| format!("(local.set {index} (struct.new $box (i32.const {index})))");
    let allocations: String = (0..LOCAL_COUNT).map(allocate).collect();
    let add_field = |index| format!("(i32.add (struct.get $box 0 (local.get {index})))");
    let additions: String = (0..LOCAL_COUNT).map(add_field).collect();
    let source = format!(
        r#"(module (type $box (struct (field i32)))
          (func (export "main") (result i32) (local {locals}) {allocations} (i32.const 0) {additions}))"#
    );
    for mode in [Mode::Precise, Mode::Conservative] {
        let allocations_per_collection = 997;
        let mut fixture = Fixture::new(
            &Config { tier: Tier::Baseline, ..make_stress_config(mode, allocations_per_collection) },
            &source,
        );
        // The second call's frame reuses stack memory that holds stale references from the first call.
        for _ in 0..2 {
            assert_eq!(fixture.call::<(), i32>("main", ()).unwrap(), (0..LOCAL_COUNT).sum::<i32>(), "{mode}");
            fixture.engine.collect().unwrap();
        }
    }
}

#[test]
fn only_a_function_with_an_unimplemented_instruction_goes_to_the_optimizer() {
    let source = "(module (memory 1) (type $vectors (struct (field v128))) (global $vector (mut v128) (v128.const i64x2 0 0))
      (func (result i32) (local v128) (i32.load (i32.const 0)))
      (func (result i32) (i32x4.extract_lane 0 (v128.load (i32.const 0))))
      (func (global.set $vector (struct.get $vectors 0 (struct.new_default $vectors))))
      (func (param v128)))";
    let module = Module::new(&Engine::new(&make_baseline_config(Mode::Precise)).unwrap(), source).unwrap();
    // Lists the code that each function first runs. Only the optimizer produces Cranelift IR (`clif`).
    let is_hot = false;
    let uses_cranelift = |(index, _)| !module.listing(index, is_hot).unwrap().clif.is_empty();
    assert_eq!(Vec::from_iter(module.functions().map(uses_cranelift)), [false, true, true, true]);
}

#[test]
fn compile_functions_leaves_nothing_for_the_first_call() {
    let engine = Engine::new(&Config::default()).unwrap();
    let module =
        Module::new(&engine, r#"(module (func $callee) (func (export "main") (call $callee)))"#).unwrap();
    module.compile_functions().unwrap();
    assert_eq!(engine.stats().functions_compiled, 2);
    let mut store = stillpoint::Store::new(&engine, ()).unwrap();
    let instance = Linker::new().instantiate(&mut store, &module).unwrap();
    instance.get_typed_func::<(), ()>("main").unwrap().call(&mut store, ()).unwrap();
    assert_eq!(engine.stats().functions_compiled, 2);
}

/// A handler rethrows an exception that none of its clauses matches. Unless it polls first, the exception could
/// unwind a deep recursion of such handlers without a safepoint.
#[test]
fn a_handler_polls_before_it_rethrows() {
    let source = "(module (tag $tag) (func $recurse (block $caught (try_table (catch $tag $caught) (call $recurse))) unreachable))";
    let module = Module::new(&Engine::new(&make_baseline_config(Mode::Precise)).unwrap(), source).unwrap();
    let is_hot = false;
    let code = module.listing(0, is_hot).unwrap().machine_code;
    // The listing annotates each call with its target, and each poll with `a fault resumes at`. `Throw` is the
    // runtime function that rethrows.
    let (_, after_call) = code.split_once("; recurse").unwrap();
    let (handler, _) = after_call.split_once("; Throw").unwrap();
    assert!(handler.contains("a fault resumes at"), "{code}");
}
