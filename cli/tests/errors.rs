//! Invalid input produces a message that names the cause, and the documented exit status.
//!
//! Status 1 means that a module cannot be read, validated or linked. 2 is a usage error, and 134 is a trap.

mod support;

use stillpoint::{Config, Engine, Linker, Module, Store};
use support::{assert_failure, create_temp_file, run_module};

const ALLOCATING_MODULE: &str = r#"(module
  (type $longs (array i64))
  (type $list (struct (field anyref)))
  (global $head (mut anyref) (ref.null any))
  (func $huge (export "huge") (result i32) (array.len (array.new_default $longs (i32.const -1))))
  (func $retain_all (export "retain_all") (loop (global.set $head (struct.new $list (global.get $head))) (br 0))))"#;

#[test]
fn a_load_error_names_its_cause() {
    assert_failure(run_module(&[], b"\0asm\x01\0\0\0\x01\x7f", &[]), 1, "unexpected end");
    assert_failure(run_module(&[], "(module (func (result i32)))", &[]), 1, "type mismatch");
    // `:2:9` is the line and the column of the error.
    assert_failure(run_module(&[], "(module\n  (func i32.konst))", &[]), 1, ":2:9");
    assert_failure(
        run_module(&[], r#"(module (import "env" "clock" (func)) (func (export "_start")))"#, &[]),
        1,
        "`env.clock` is not defined",
    );
    assert_failure(
        run_module(
            &[],
            r#"(module (import "bench" "start" (func (param i32))) (func (export "_start")))"#,
            &[],
        ),
        1,
        "incompatible import",
    );
    assert_failure(run_module(&[], b"\0asm\x0d\0\x01\0", &[]), 1, "component");
    assert_failure(run_module(&[], "(module (func try catch_all end))", &[]), 1, "legacy exception");
    assert_failure(support::run_stillpoint(&["run", "no such file"]), 1, "no such file");
}

#[test]
fn heap_exhaustion_is_a_trap() {
    for mode in ["precise", "conservative", "none"] {
        assert_failure(
            run_module(&["--gc", mode, "--heap", "16m", "--invoke", "retain_all"], ALLOCATING_MODULE, &[]),
            134,
            "out of memory",
        );
        assert_failure(
            run_module(&["--gc", mode, "--heap", "1GiB", "--invoke", "huge"], ALLOCATING_MODULE, &[]),
            134,
            "an array of 4294967295 elements is past the limit",
        );
    }
}

#[test]
fn a_trap_prints_a_backtrace() {
    let source = r#"(module
      (func $divide (param i32) (result i32) (i32.div_u (i32.const 1) (local.get 0)))
      (func $outer (export "_start") (drop (call $divide (i32.const 0)))))"#;
    let message = assert_failure(run_module(&[], source, &[]), 134, "integer divide by zero");
    let function_names: Vec<_> =
        message.lines().skip(2).filter_map(|line| line.split_whitespace().last()).collect();
    assert_eq!(function_names, ["divide", "outer"]);
    assert_failure(
        run_module(&["--stack", "1M"], r#"(module (func $recurse (export "_start") (call $recurse)))"#, &[]),
        134,
        "call stack exhausted",
    );
}

#[test]
fn a_configuration_error_names_the_option_and_its_value() {
    for (options, expected) in [
        ("--heap 1000", "`heap 1000` is out of range: the heap limit must be from 1.0 MiB to 1.0 TiB"),
        ("--heap 16M --nursery 9M", "`nursery 9437184` is out of range"),
        ("--tlab 2G", "`tlab 2147483648` is out of range"),
        ("--stack 1K", "`stack 1024` is out of range"),
        ("--max-memory 17G", "`max-memory 18253611008` is out of range"),
        ("--switch-every 0s", "`switch-every 0` is invalid"),
        ("--gc semispace --barrier hybrid", "does not support `barrier hybrid`"),
        ("--gc mark-sweep --cycles subtract", "`gc mark-sweep` counts no references: `cycles subtract`"),
        ("--gc refcount --poll none", "`gc refcount` cannot stop code that has no polls"),
    ] {
        let args: Vec<_> = options.split(' ').collect();
        assert_failure(run_module(&args, "(module)", &[]), 2, expected);
    }
}

#[test]
fn invalid_options_are_usage_errors() {
    let source = r#"(module (func (export "f") (param i32)))"#;
    assert_failure(run_module(&["--gc", "magic"], source, &[]), 2, "possible values");
    assert_failure(run_module(&["--heap", "lots"], source, &[]), 2, "--heap");
    assert_failure(run_module(&["--heap", "1k"], source, &[]), 2, "heap limit");
    assert_failure(run_module(&["--poll", "none"], source, &[]), 2, "needs `gc none`");
    assert_failure(run_module(&["--barrier", "none"], source, &[]), 2, "needs `gc none`");
    assert_failure(run_module(&["--scan-heap", "conservative"], source, &[]), 2, "never moves");
    assert_failure(
        run_module(&["--gc", "mostly-copying", "--switch-every", "5ms"], source, &[]),
        2,
        "must start in one",
    );
    assert_failure(run_module(&[], source, &[]), 2, "it exports `f`");
    assert_failure(run_module(&["--invoke", "f"], source, &[]), 2, "0 arguments");
    assert_failure(run_module(&["--invoke", "f"], source, &["1.5"]), 2, "not a value of type i32");
}

/// Returns modules that each fail in a different way, with an error that quotes `name`. `name` uses the escapes of
/// the text format.
fn format_failing_modules(name: &str) -> [String; 6] {
    [
        format!(r#"(module (import "{name}" "{name}" (func)) (func (export "_start")))"#),
        format!(r#"(module (func (export "{name}")) (func (export "{name}")))"#),
        format!(r#"(module (func (call $"{name}")))"#),
        format!(r#"(module (func $"{name}" (export "_start") (unreachable)))"#),
        format!("(module (func nonsense)) ;; {}", name.replace(r"\1b", "\x1b")),
        format!("(module (; {} ;) (func nonsense))", name.replace(r"\1b", "\x1b")),
    ]
}

/// Returns the error messages for `source` from the library, `stillpoint run` and `stillpoint wast`.
fn collect_error_messages(source: &str) -> [String; 3] {
    let engine = Engine::new(&Config::default()).unwrap();
    let mut store = Store::new(&engine, ()).unwrap();
    let error = Module::new(&engine, source)
        .and_then(|module| Linker::new().instantiate(&mut store, &module))
        .and_then(|instance| instance.get_typed_func::<(), ()>("_start")?.call(&mut store, ()))
        .unwrap_err();
    let script = create_temp_file(format!("{source}\n(invoke \"_start\")"));
    let outputs = [
        run_module(&[], source, &[]).stderr,
        support::run_stillpoint(&["wast", script.path().to_str().unwrap()]).stdout,
    ];
    let [run_message, wast_message] = outputs.map(|bytes| String::from_utf8(bytes).unwrap());
    [error.to_string(), run_message, wast_message]
}

#[test]
fn names_are_escaped() {
    let import = std::fs::read_to_string(support::get_program_path("escape_in_import")).unwrap();
    for source in format_failing_modules(r"\1b[31m").into_iter().chain([import]) {
        let messages = collect_error_messages(&source);
        // Only the messages of the library and of `run` must quote the escaped name.
        assert!(messages[..2].iter().all(|message| message.contains(r"\u{1b}[31m")), "{messages:?}");
        assert!(!messages.concat().contains(['\x1b', '\x07']), "{messages:?}");
    }
    let script = create_temp_file(
        r#"(assert_invalid (module) "\1b[31m") (module quote "(func (call $\"\\1b[31m\"))")"#,
    );
    let output = support::run_stillpoint(&["wast", script.path().to_str().unwrap()]);
    assert_eq!(String::from_utf8(output.stdout).unwrap().matches(r"\u{1b}[31m").count(), 2);
}

#[test]
fn long_names_and_lines_are_truncated() {
    for source in format_failing_modules(&"é".repeat(40_000)) {
        let lengths = collect_error_messages(&source).map(|message| message.len());
        assert!(lengths.iter().all(|&length| length < 2000), "{lengths:?}");
    }
    let source = format!("(module\n{0}(func nonsense){0})", "(func) ".repeat(200_000));
    let message = assert_failure(run_module(&[], source, &[]), 1, ":2:1400007");
    let lines: Vec<_> = message.lines().collect();
    // The caret must still be under the error in the truncated source line.
    assert_eq!(lines[3].find("nonsense").unwrap(), lines[4].find('^').unwrap(), "{message}");
}
