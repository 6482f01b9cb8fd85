//! Runs seeded programs with and without the optimizer, and asserts that their results and backtraces are equal.
//!
//! `STILLPOINT_SEED=N` runs only that seed, in every configuration. `STILLPOINT_FUZZ_SECONDS=N` runs consecutive
//! seeds for that long, starting from `STILLPOINT_SEED` or from a random seed.

mod classes;
mod configurations;
mod generator;
mod loops;
mod smith;
mod test_case;
mod v8;

use configurations::{create_all_configs, create_reference_config, create_sample_configs, describe_config};
use std::time::{Duration, Instant};
use stillpoint::Val;
use test_case::{Call, TestCase};

const SEED_VARIABLE: &str = "STILLPOINT_SEED";
const FUZZ_SECONDS_VARIABLE: &str = "STILLPOINT_FUZZ_SECONDS";

/// The number of *steps*. Each calls a generated program's `run` with the step number, and then its `checksum`.
const STEP_COUNT: i32 = 10;
/// The first step that also calls the client: an optional second module, which imports from the first module
/// and passes its own objects or functions to it. The delay lets the first module be optimized before that.
const FIRST_CLIENT_STEP: i32 = 3;

fn parse_environment_variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be an unsigned integer, but is `{text}`")))
}

/// Returns the first `default_count` seeds, unless the environment variables select others.
fn select_seeds(default_count: u64) -> Box<dyn Iterator<Item = u64>> {
    match (parse_environment_variable(SEED_VARIABLE), parse_environment_variable(FUZZ_SECONDS_VARIABLE)) {
        (None, None) => Box::new(0..default_count),
        (Some(seed), None) => Box::new(seed..=seed),
        (first_seed, Some(seconds)) => {
            let deadline = Instant::now() + Duration::from_secs(seconds);
            let first_seed = first_seed.unwrap_or_else(|| fastrand::u32(..).into());
            Box::new(iterate_seeds_until(first_seed, deadline))
        }
    }
}

/// Yields consecutive seeds from `first_seed` until `deadline`, and then prints how many there were.
fn iterate_seeds_until(first_seed: u64, deadline: Instant) -> impl Iterator<Item = u64> {
    (first_seed..).take_while(move |&seed| {
        let should_continue = Instant::now() < deadline;
        if !should_continue {
            let thread = std::thread::current();
            let test_name = thread.name().unwrap_or("main");
            println!("{test_name}: {} seeds from {first_seed}", seed - first_seed);
        }
        should_continue
    })
}

/// Compares the outcomes of `case` under several configurations with those under the *reference configuration*:
/// baseline code, no optimizations and no collector.
fn assert_configurations_agree(case: &TestCase) {
    let is_single_seed = parse_environment_variable(SEED_VARIABLE).is_some()
        && parse_environment_variable(FUZZ_SECONDS_VARIABLE).is_none();
    let expected = case.run(&create_reference_config());
    let mut configs =
        if is_single_seed { create_all_configs(case.seed) } else { create_sample_configs(case.seed) };
    // One configuration runs a second time, from the code that its first run has cached.
    let cache_directory = tempfile::tempdir().unwrap();
    let cached_index = case.seed as usize % configs.len();
    configs[cached_index].cache = Some(cache_directory.path().to_owned());
    for config in configs.iter().chain([&configs[cached_index]]) {
        case.assert_same_outcomes(&expected, &case.run(config), &describe_config(config));
    }
}

fn generate_test_case(seed: u64) -> TestCase {
    let module_texts = generator::generate_program(seed);
    let mut calls = Vec::new();
    for step in 0..STEP_COUNT {
        let module_count = if step < FIRST_CLIENT_STEP { 1 } else { module_texts.len() };
        for module_index in 0..module_count {
            calls.push(Call { module_index, export_name: "run".into(), args: vec![Val::I32(step)] });
        }
        calls.push(Call { module_index: 0, export_name: "checksum".into(), args: Vec::new() });
    }
    let parse_module = |text| wat::parse_str(text).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    let module_binaries = module_texts.iter().map(parse_module).collect();
    TestCase { label: "generated", seed, module_binaries, module_texts, calls }
}

#[test]
fn generated_programs_agree() {
    for seed in select_seeds(24) {
        assert_configurations_agree(&generate_test_case(seed));
    }
}

#[test]
fn generated_loops_agree() {
    for seed in select_seeds(40) {
        assert_configurations_agree(&loops::generate_test_case(seed));
    }
}

#[test]
fn generated_classes_agree() {
    for seed in select_seeds(40) {
        assert_configurations_agree(&classes::generate_test_case(seed));
    }
}

#[test]
fn wasm_smith_modules_agree() {
    for seed in select_seeds(100) {
        assert_configurations_agree(&smith::generate_test_case(seed));
    }
}

#[test]
#[ignore = "needs Node.js 26 or later on PATH"]
fn v8_agrees() {
    for seed in select_seeds(12) {
        let case = TestCase { label: "v8", ..generate_test_case(seed) };
        let actual = v8::keep_comparable_outcomes(case.run(&create_reference_config()));
        let expected = v8::run_test_case(&case);
        case.assert_same_outcomes(&expected, &actual, "the reference configuration, against V8");
    }
}

/// A generator whose programs all trapped immediately would find no bugs.
#[test]
fn most_runs_finish_and_some_trap() {
    let mut trapped_count = 0;
    let mut finished_count = 0;
    for seed in 0..24 {
        let case = TestCase { label: "trap-rate", ..generate_test_case(seed) };
        let outcomes = case.run(&create_reference_config());
        for outcome in outcomes.iter().filter(|outcome| outcome.starts_with("run")) {
            if outcome.contains("trap") {
                trapped_count += 1;
            } else {
                finished_count += 1;
            }
        }
    }
    assert!(
        trapped_count > 0 && finished_count > 2 * trapped_count,
        "{finished_count} finished, {trapped_count} trapped"
    );
}
