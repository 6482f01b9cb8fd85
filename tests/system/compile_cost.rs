//! Tests short encodings that expand to many locals, fields or operands. Their compilation cost must be
//! proportional to the module's size.

use crate::support::{Fixture, enter_child_process, iter_collecting_modes, make_stress_config};
use std::process::Stdio;
use stillpoint::{Config, Engine, Linker, Module, Store, Tier};
use strum::VariantArray;
use wasm_encoder::{CodeSection, ExportKind, ExportSection, Function, FunctionSection, TypeSection, ValType};

fn get_peak_resident_mib() -> usize {
    let status = std::fs::read("/proc/self/status").unwrap();
    let status = String::from_utf8_lossy(&status);
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
}

/// Encodes `function_count` functions that each declare the maximum number of locals and use the last one to
/// return 1. `main` returns the sum of their results.
fn encode_unused_locals(function_count: u32) -> Vec<u8> {
    const LAST_LOCAL: u32 = 49_999;
    let mut types = TypeSection::new();
    types.ty().function([], [ValType::I32]);
    let mut callee = Function::new([(LAST_LOCAL, ValType::F64), (1, ValType::I32)]);
    callee.instructions().local_get(LAST_LOCAL).i32_eqz().end();
    let mut main = Function::new([]);
    main.instructions().i32_const(0);
    let mut functions = FunctionSection::new();
    let mut code = CodeSection::new();
    for index in 0..function_count {
        functions.function(0);
        code.function(&callee);
        main.instructions().call(index).i32_add();
    }
    main.instructions().end();
    functions.function(0);
    code.function(&main);
    let mut exports = ExportSection::new();
    exports.export("main", ExportKind::Func, function_count);
    let mut module = wasm_encoder::Module::new();
    module.section(&types).section(&functions).section(&exports).section(&code);
    module.finish()
}

#[test]
fn unused_locals_take_no_memory() {
    // Peak resident memory is process-wide, so the test reruns itself alone in a child process.
    if !enter_child_process(Stdio::null()) {
        return;
    }
    for &tier in Tier::VARIANTS {
        let engine = Engine::new(&Config { tier, ..Config::default() }).unwrap();
        let module = Module::from_binary(&engine, encode_unused_locals(2000)).unwrap();
        let mut store = Store::new(&engine, ()).unwrap();
        let instance = Linker::new().instantiate(&mut store, &module).unwrap();
        let main = instance.get_typed_func::<(), u32>("main").unwrap();
        assert_eq!(main.call(&mut store, ()).unwrap(), 2000, "{tier}");
        // One byte for each declared local would be 95 MiB.
        let peak_mib = get_peak_resident_mib();
        assert!(peak_mib < 95, "{peak_mib} MiB under {tier}");
    }
}

#[test]
fn the_code_for_a_default_struct_does_not_grow_with_its_fields() {
    let engine = Engine::new(&Config::default()).unwrap();
    let fields = "i64 ".repeat(10_000);
    let source =
        format!("(module (type (struct (field {fields}))) (func (result anyref) (struct.new_default 0)))");
    let module = Module::new(&engine, source).unwrap();
    for is_hot in [false, true] {
        let line_count = module.listing(0, is_hot).unwrap().machine_code.lines().count();
        assert!(line_count < 100, "{line_count} lines");
    }
}

/// `fill` leaves nonzero bytes in memory that `clear` later reuses. `fill` also stores only constants, and the
/// optimizer's constant-field analysis must not assume them for the structs that `clear` allocates.
#[test]
fn a_large_default_struct_is_zero_in_reused_memory() {
    const FIELD_COUNT: usize = 99;
    let fields = "i64 ".repeat(FIELD_COUNT);
    let ones = "(i64.const -1)".repeat(FIELD_COUNT);
    let read_field = |index| format!("(i64.or (struct.get $wide {index} (global.get $last)))");
    let read_fields: String = (2..FIELD_COUNT + 2).map(read_field).collect();
    let source = format!(
        r#"(module (type $wide (struct (field i32 anyref {fields})))
          (global $last (mut (ref null $wide)) (ref.null $wide))
          (func (export "fill") (global.set $last (struct.new $wide (i32.const -1) (ref.i31 (i32.const 1)) {ones})))
          (func (export "clear") (global.set $last (struct.new_default $wide)))
          (func (export "read") (result i64)
            (i64.extend_i32_s (i32.or (struct.get $wide 0 (global.get $last))
              (i32.eqz (ref.is_null (struct.get $wide 1 (global.get $last))))))
            {read_fields}))"#
    );
    for mode in iter_collecting_modes() {
        for tier in [Tier::Baseline, Tier::Optimized] {
            let allocations_per_collection = 7;
            let mut fixture = Fixture::new(
                &Config { tier, ..make_stress_config(mode, allocations_per_collection) },
                &source,
            );
            for (constructor, expected) in [("fill", -1), ("clear", 0)].repeat(30) {
                fixture.call::<(), ()>(constructor, ()).unwrap();
                assert_eq!(fixture.call::<(), i64>("read", ()).unwrap(), expected, "{mode}, {tier}");
            }
        }
    }
}

/// Each repetition takes a few bytes but passes 1000 operands. The engine rejects a module whose total is out
/// of proportion to its size.
#[test]
fn multi_value_operands_are_limited_by_the_module_size() {
    let engine = Engine::new(&Config::default()).unwrap();
    let types = "i32 ".repeat(1000);
    let prelude = format!(
        "(type $results (func (result {types}))) (func $produce (type $results) unreachable)
         (func $forward (param {types}) (result {types}) unreachable) (tag $tag (param {types}))"
    );
    for (prefix, repeated, suffix) in [
        ("call $produce", " call $forward", ""),
        ("call $produce", " (br_if 0 (i32.const 0))", ""),
        ("call $produce i32.const 0 br_table", " 0", ""),
        ("try_table", " (catch $tag 0)", " end unreachable"),
    ] {
        let load_module = |count: usize| {
            let body = repeated.repeat(count);
            Module::new(&engine, format!("(module {prelude} (func (type $results) {prefix}{body}{suffix}))"))
        };
        assert!(load_module(200).is_ok(), "{repeated}");
        let error = load_module(400).err().expect(repeated).to_string();
        assert!(error.contains("multi-value operands"), "{error}");
    }
}

/// No signature here has many results. The engine then counts operands only in the functions that contain a
/// block with many parameters.
#[test]
fn block_parameters_are_limited_by_the_module_size() {
    let engine = Engine::new(&Config::default()).unwrap();
    let types = "i32 ".repeat(1000);
    let arguments = "i32.const 0 ".repeat(1000);
    let load_module = |count: usize| {
        let branches = "(br_if 0 (i32.const 0))".repeat(count);
        Module::new(
            &engine,
            format!("(module (func {arguments} loop (param {types}) {branches} unreachable end))"),
        )
    };
    assert!(load_module(200).is_ok());
    let error = load_module(400).err().unwrap().to_string();
    assert!(error.contains("multi-value operands"), "{error}");
}

/// Each loop takes seven bytes, but switching to optimized code at its header would pass 399 operands.
#[test]
fn baseline_code_for_loops_is_proportional_to_the_function_size() {
    const LOOP_COUNT: usize = 2000;
    let operands = "(local.get 0) ".repeat(399);
    let loops = "(loop (br_if 0 (local.get 0))) ".repeat(LOOP_COUNT);
    let engine = Engine::new(&Config::default()).unwrap();
    let module =
        Module::new(&engine, format!("(module (func (param i32) {operands} {loops} return))")).unwrap();
    module.compile_functions().unwrap();
    let code_bytes = engine.stats().code_bytes as usize;
    assert!(code_bytes < 500 * LOOP_COUNT, "{code_bytes}");
}
