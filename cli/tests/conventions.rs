//! Command-line conventions that users know from other engines and tools.
//!
//! Exit status 1 means that a module failed to load, 2 is a usage error, and 124 is a timeout.

mod support;

use serde_json::Value;
use std::io::Write;
use std::process::{Output, Stdio};
use support::{
    assert_failure, assert_success, create_command, create_temp_file, get_program_path, run_module,
    run_stillpoint,
};

const PRINTING_MODULE: &str = r#"(module (import "spectest" "print_char" (func $print (param i32)))
  (func (export "_start") (call $print (i32.const 65))) (func (export "seven") (result i32) (i32.const 7)))"#;
const SPINNING_MODULE: &str = r#"(module (func $spin (export "_start") (loop (br 0))))"#;

/// Runs `stillpoint ARGS` with `input` on standard input, in an empty directory that must stay empty.
fn run_with_stdin(args: &[&str], input: &str) -> Output {
    let directory = tempfile::tempdir().unwrap();
    let mut child = create_command()
        .args(args)
        .current_dir(&directory)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // The write may fail, since a command with invalid options exits without reading.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    output
}

#[test]
fn run_is_implied_for_a_path_but_not_for_a_misspelled_subcommand() {
    let module = create_temp_file(PRINTING_MODULE);
    let path = module.path().to_str().unwrap();
    assert_eq!(assert_success(run_stillpoint(&[path])), "A");
    assert_eq!(assert_success(run_stillpoint(&["--gc", "conservative", "--invoke", "seven", path])), "7\n");
    assert_failure(run_stillpoint(&["comapre"]), 2, "'compare'");
    assert_failure(run_stillpoint(&["missing.wasm"]), 1, "missing.wasm: No such file");
    assert!(assert_success(run_stillpoint(&["--help"])).contains("completions"));
}

#[test]
fn a_dash_is_standard_input() {
    assert_eq!(assert_success(run_with_stdin(&["-"], PRINTING_MODULE)), "A");
    assert!(
        assert_success(run_with_stdin(&["inspect", "-f", "seven", "-"], PRINTING_MODULE))
            .contains("function 2: seven")
    );
    let script = r#"(module (func (export "f"))) (assert_return (invoke "f"))"#;
    assert_eq!(assert_success(run_with_stdin(&["wast", "-"], script)), "2 passed, 0 failed\n");
    assert_failure(run_with_stdin(&["run", "-"], "(module"), 1, "error: -: ");
    assert_failure(run_with_stdin(&["compare", "-"], PRINTING_MODULE), 2, "standard input");
}

/// If an output file is `-`, the program's own output goes to standard error.
#[test]
fn a_dash_reserves_standard_output_for_one_output() {
    for option in ["--stats", "--trace"] {
        let output = run_with_stdin(&["run", option, "-", "-"], PRINTING_MODULE);
        assert_eq!(output.stderr, b"A");
        serde_json::from_str::<Value>(&assert_success(output)).unwrap();
    }
    assert!(
        assert_success(run_with_stdin(&["profile", "--html", "-", "-"], PRINTING_MODULE))
            .starts_with("<!DOCTYPE html>")
    );
    assert_failure(
        run_with_stdin(&["run", "--stats", "-", "--events", "-", "-"], PRINTING_MODULE),
        2,
        "only one output",
    );
    assert_failure(run_with_stdin(&["run", "--cache", "-", "-"], PRINTING_MODULE), 2, "not a directory");
}

#[test]
fn preloaded_modules_are_initialized_and_imported_in_order() {
    let module_a = create_temp_file(
        r#"(module (global $value (mut i32) (i32.const 0)) (func (export "_initialize") (global.set $value (i32.const 20)))
          (func (export "get") (result i32) (global.get $value)))"#,
    );
    let format_incrementing_module = |imported_module: &str| {
        format!(
            r#"(module (import "{imported_module}" "get" (func (result i32))) (func (export "get") (result i32) (i32.add (call 0) (i32.const 1))))"#
        )
    };
    let imports_a = format_incrementing_module("a");
    let imports_b = format_incrementing_module("b");
    let module_b = create_temp_file(&imports_a);
    let preload_a = format!("--preload=a={}", module_a.path().display());
    let preload_b = format!("--preload=b={}", module_b.path().display());

    let output = run_module(&[&preload_a, &preload_b, "--threads=2", "--invoke=get"], &imports_b, &[]);
    assert_eq!(assert_success(output), "22\n22\n");
    let output = run_module(&[&preload_a, "--unknown-imports=trap", "--invoke=get"], &imports_a, &[]);
    assert_eq!(assert_success(output), "21\n");
    let output = run_module(&[&preload_b, &preload_a, "--invoke=get"], &imports_b, &[]);
    assert_failure(output, 1, "`a.get` is not defined");
    assert_failure(run_module(&["--preload=a"], PRINTING_MODULE, &[]), 2, "NAME=FILE");
    assert_failure(run_module(&["--preload=a=missing.wasm"], PRINTING_MODULE, &[]), 1, "missing.wasm");
}

#[test]
fn a_timeout_terminates_any_program_and_finalizes_its_outputs() {
    assert!(
        assert_failure(run_module(&["--timeout=500ms"], SPINNING_MODULE, &[]), 124, "timed out after 500ms")
            .contains("spin")
    );
    // Without polls the program cannot be interrupted.
    let output =
        run_module(&["--timeout=100ms", "--gc=none", "--poll=none", "--stats=-"], SPINNING_MODULE, &[]);
    serde_json::from_slice::<Value>(&output.stdout).unwrap();
    assert_failure(output, 124, "timed out");
    assert_failure(
        run_stillpoint(&["--timeout=100ms", &get_program_path("waits_forever")]),
        124,
        "timed out",
    );
    assert_eq!(assert_success(run_module(&["--timeout=1h"], PRINTING_MODULE, &[])), "A");
}

#[test]
fn a_wasmtime_option_gets_a_hint_with_the_equivalent_option() {
    let options = [
        ("-W", "--max-memory"),
        ("-Sthreads", "--dir"),
        ("--optimize", "--tier"),
        ("-Ccollector=drc", "--gc"),
    ];
    for (option, equivalent_option) in options {
        assert!(
            assert_failure(run_module(&[option, "x=y"], PRINTING_MODULE, &[]), 2, "is Wasmtime's")
                .contains(equivalent_option)
        );
    }
    assert_eq!(assert_success(run_module(&[], PRINTING_MODULE, &["-W"])), "A");
}

#[test]
fn invoke_after_a_module_without_an_entry_point_gets_a_hint() {
    let reactor = r#"(module (func (export "_initialize")) (func (export "f")))"#;
    assert_failure(run_module(&[], reactor, &["--invoke", "f"]), 2, "put --invoke before it");
    assert_failure(run_module(&[], reactor, &["--invoke=f"]), 2, "put --invoke before it");
    assert_eq!(assert_success(run_module(&[], PRINTING_MODULE, &["--invoke", "seven"])), "A");
}

/// Each module uses a feature or an import that Stillpoint does not provide. A hint may name the option of
/// the module's own compiler, such as Kotlin's or OCaml's, that avoids it.
#[test]
fn a_module_built_for_another_engine_gets_a_rebuild_hint() {
    let cases = [
        ("(component)", "only core modules"),
        ("(module (func try catch_all end))", "-Xwasm-use-new-exception-proposal"),
        ("(module (type $f (func)) (type (cont $f)))", "--effects=cps"),
        (r#"(module (import "js_code" "f" (func)) (start 0))"#, "wasmWasi"),
        (r#"(module (import "bindings" "f" (func)) (start 0))"#, "--enable wasi"),
    ];
    for (source, expected_hint) in cases {
        assert_failure(run_module(&[], source, &[]), 1, expected_hint);
    }
}

#[test]
fn a_shell_completes_options_and_their_values() {
    let completion_script = create_temp_file(assert_success(run_stillpoint(&["completions", "bash"])));
    let shell_commands = r#"source "$0"; COMP_WORDS=(stillpoint run --gc ref); COMP_CWORD=3; _stillpoint stillpoint ref --gc; echo "${COMPREPLY[@]}""#;
    let mut bash = std::process::Command::new("bash");
    bash.args(["-c", shell_commands]).arg(completion_script.path());
    assert_eq!(assert_success(bash.output().unwrap()), "refcount\n");
}
