//! Test cases from `wasm-smith`. It does not target the optimizer, so it covers code that the `generator` omits.

use crate::configurations::create_reference_config;
use crate::test_case::{Call, TestCase};
use arbitrary::Unstructured;
use fastrand::Rng;
use stillpoint::{Engine, Module, RefType, Val, ValType};

/// The maximum number of calls and loop iterations in an instance's lifetime. It also prevents stack overflow.
const TERMINATION_FUEL: u32 = 2000;
/// How many times each export is called. It is enough for `Tier::Stress`, which optimizes a function after very
/// few calls.
const CALLS_PER_EXPORT: usize = 6;
/// The size of the random input from which `wasm-smith` builds a module.
const INPUT_BYTES: usize = 20_000;

fn choose_smith_config(rng: &mut Rng) -> wasm_smith::Config {
    // The baseline compiler lacks SIMD and atomic instructions. With those enabled, nearly every function has
    // one, and so is compiled only by the optimizer.
    let has_optimizer_only_features = rng.u32(..4) == 0;
    wasm_smith::Config {
        gc_enabled: true,
        exceptions_enabled: true,
        tail_call_enabled: true,
        simd_enabled: has_optimizer_only_features,
        relaxed_simd_enabled: has_optimizer_only_features,
        threads_enabled: has_optimizer_only_features,
        wide_arithmetic_enabled: false,
        compact_imports_enabled: false,
        canonicalize_nans: true,
        export_everything: true,
        limit_arrays_in_const_exprs: true,
        // If traps are allowed, most functions end within a few instructions.
        disallow_traps: rng.bool(),
        allow_start_export: false,
        max_imports: 0,
        min_types: 4,
        max_types: 20,
        min_funcs: 3,
        max_funcs: 8,
        max_globals: 12,
        max_tags: 4,
        max_data_segments: 2,
        max_element_segments: 2,
        max_instructions: 400,
        memory_max_size_required: true,
        max_memory32_bytes: 1 << 18,
        max_memory64_bytes: 1 << 18,
        table_max_size_required: true,
        max_table_elements: 100,
        ..wasm_smith::Config::default()
    }
}

/// Returns `None` for a non-nullable reference type.
fn generate_argument(rng: &mut Rng, ty: ValType) -> Option<Val> {
    let number = if rng.bool() { rng.i64(-2..10) } else { rng.i64(..) };
    Some(match ty {
        ValType::I32 => Val::I32(number as i32),
        ValType::I64 => Val::I64(number),
        ValType::F32 => Val::F32(number as f32),
        ValType::F64 => Val::F64(number as f64),
        ValType::V128 => Val::V128(rng.u128(..)),
        ValType::Ref(RefType { nullable: true, .. }) => Val::Null,
        _ => return None,
    })
}

pub fn generate_test_case(seed: u64) -> TestCase {
    let mut rng = Rng::with_seed(seed);
    let mut input = vec![0; INPUT_BYTES];
    rng.fill(&mut input);
    let smith_config = choose_smith_config(&mut rng);
    let mut smith_module = wasm_smith::Module::new(smith_config, &mut Unstructured::new(&input)).unwrap();
    smith_module.ensure_termination(TERMINATION_FUEL).unwrap();
    let binary = smith_module.to_bytes();

    let engine = Engine::new(&create_reference_config()).unwrap();
    let module = Module::new(&engine, &binary).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    let mut calls = Vec::new();
    for _ in 0..CALLS_PER_EXPORT {
        for (name, signature) in module.function_exports() {
            let args: Option<_> =
                signature.params.iter().map(|&ty| generate_argument(&mut rng, ty)).collect();
            if let Some(args) = args {
                calls.push(Call { module_index: 0, export_name: name.to_owned(), args });
            }
        }
    }
    let module_texts = vec![wasmprinter::print_bytes(&binary).unwrap()];
    TestCase { label: "wasm-smith", seed, module_binaries: vec![binary], module_texts, calls }
}
