//! `stillpoint run` on valid programs.

mod support;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use support::{assert_failure, assert_success, create_command, get_program_path, run_module};

#[test]
fn invoke_prints_each_result_signed() {
    let source = r#"(module (func (export "echo") (param i32 i64 f64) (result i32 i64 f64) (local.get 0) (local.get 1) (local.get 2)))"#;
    assert_eq!(
        assert_success(run_module(&["--invoke", "echo"], source, &["4294967295", "-7", "0.5"])),
        "-1\n-7\n0.5\n"
    );
}

/// `print_char` takes UTF-16 code units. The last two are a surrogate pair.
#[test]
fn print_char_needs_no_memory() {
    let source = r#"(module (import "spectest" "print_char" (func $print (param i32)))
      (func (export "_start") (call $print (i32.const 0xe9)) (call $print (i32.const 0xd83d)) (call $print (i32.const 0xde00))))"#;
    assert_eq!(assert_success(run_module(&[], source, &[])), "é😀");
}

/// The program exits with its argument count, which includes its own name.
#[test]
fn the_program_receives_its_arguments_and_sets_the_exit_status() {
    let source = r#"(module
      (import "wasi_snapshot_preview1" "args_sizes_get" (func $sizes (param i32 i32) (result i32)))
      (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
      (memory (export "memory") 1)
      (func (export "_start") (drop (call $sizes (i32.const 0) (i32.const 4))) (call $exit (i32.load (i32.const 0)))))"#;
    assert_eq!(run_module(&[], source, &["--gc", "b", "-c"]).status.code(), Some(4));
}

/// `bench.start` and `bench.end` delimit the timed region that `bench_s` reports.
#[test]
fn stats_have_the_documented_fields() {
    let source = r#"(module (import "bench" "start" (func $start)) (import "bench" "end" (func $end))
      (type $box (struct (field (mut i64))))
      (global $last (mut anyref) (ref.null any))
      (func (export "_start") (local $count i32)
        (call $start)
        (loop $next
          (global.set $last (struct.new_default $box))
          (br_if $next (i32.lt_u (local.tee $count (i32.add (local.get $count) (i32.const 1))) (i32.const 1_000_000))))
        (call $end)))"#;
    for (mode, moves_objects) in [("precise", true), ("conservative", false)] {
        let stats_file = tempfile::NamedTempFile::new().unwrap();
        assert_success(run_module(
            &["--gc", mode, "--stats", stats_file.path().to_str().unwrap()],
            source,
            &[],
        ));
        let stats: serde_json::Value = serde_json::from_reader(stats_file).unwrap();
        // Each box has an 8-byte header and an 8-byte field.
        assert_eq!(stats["allocated_bytes"], 16_000_000);
        assert_eq!(stats["moved_bytes"] != 0, moves_objects);
        let positive_fields = "/compile_s /run_s /bench_s /peak_heap_bytes /collections/young /pause_us/count /pause_us/p50 /pause_us/p99 /pause_us/max";
        for path in positive_fields.split(' ') {
            assert!(stats.pointer(path).and_then(|value| value.as_f64()) > Some(0.0), "{path} in {stats}");
        }
        let other_fields =
            "/collections/old /collections/full /poll_faults /mode_switches /time_to_safepoint_us/p99";
        for path in other_fields.split(' ') {
            assert!(stats.pointer(path).is_some(), "{path} in {stats}");
        }
    }
}

#[test]
fn a_text_module_runs_in_each_supported_encoding() {
    let text = ";; Größe\r\n(module\r\n\t(func (export \"größe\") (result i32) (i32.const 7)))\r\n";
    let text_with_bom = format!("\u{feff}{text}");
    let encode_as_utf16 =
        |to_bytes: fn(u16) -> [u8; 2]| text_with_bom.encode_utf16().flat_map(to_bytes).collect::<Vec<_>>();
    for bytes in [
        text.into(),
        text_with_bom.clone().into(),
        encode_as_utf16(u16::to_le_bytes),
        encode_as_utf16(u16::to_be_bytes),
    ] {
        assert_eq!(assert_success(run_module(&["--invoke", "größe"], bytes, &[])), "7\n");
    }
    assert_failure(run_module(&[], b"(module\n;; Gr\xf6\xdfe\n)", &[]), 1, "line 2 is not UTF-8");
    assert_failure(run_module(&[], "\u{feff}(module\r\n  (func nonsense))", &[]), 1, ":2:9");
}

#[test]
fn dir_preopens_a_directory_under_its_guest_name() {
    let source = r#"(module
      (import "wasi_snapshot_preview1" "path_create_directory" (func $create_directory (param i32 i32 i32) (result i32)))
      (import "wasi_snapshot_preview1" "fd_prestat_dir_name" (func $name (param i32 i32 i32) (result i32)))
      (memory (export "memory") 1)
      (func (export "main") (result i32 i32)
        (call $name (i32.const 3) (i32.const 0) (i32.const 5))
        (call $create_directory (i32.const 3) (i32.const 0) (i32.const 5))))"#;
    let directory = tempfile::tempdir().unwrap();
    // Without `--dir`, descriptor 3 does not exist, so both calls return `EBADF` (8).
    assert_eq!(assert_success(run_module(&["--invoke", "main"], source, &[])), "8\n8\n");
    let dir_option = format!("--dir={}::guest", directory.path().display());
    assert_eq!(assert_success(run_module(&[&dir_option, "--invoke", "main"], source, &[])), "0\n0\n");
    assert!(directory.path().join("guest").is_dir());
    let missing_option = format!("--dir={}/missing", directory.path().display());
    assert_failure(
        run_module(&[&missing_option, "--invoke", "main"], source, &[]),
        2,
        "cannot open the directory",
    );
}

#[test]
fn arguments_and_variables_are_bytes() {
    let directory = tempfile::tempdir().unwrap();
    let [module, subdirectory] = [b"m\xff", b"d\xfe"].map(|name| OsStr::from_bytes(name));
    std::fs::copy(get_program_path("print_environment"), directory.path().join(module)).unwrap();
    std::fs::create_dir(directory.path().join(subdirectory)).unwrap();
    let run_subcommand = |subcommand: &str| {
        let arguments =
            [&b"--env=A\xfd=\xfc"[..], b"--env=INHERITED", b"--dir=d\xfe::data", b"m\xff", b"\xfa"];
        let mut command = create_command();
        command.args(subcommand.split(' ')).args(arguments.map(OsStr::from_bytes));
        let output =
            command.env("INHERITED", OsStr::from_bytes(b"\xfb")).current_dir(&directory).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    };
    assert_eq!(run_subcommand("run"), b"m\xff\0\xfa\0A\xfd=\xfc\0INHERITED=\xfb\0");

    // The other subcommands discard the program's output, so this module traps unless it receives the same bytes.
    // It then loops, because `safepoints` fails if no stop finds the program running.
    let checking_source = r#"(module
      (import "wasi_snapshot_preview1" "args_get" (func $args (param i32 i32) (result i32)))
      (import "wasi_snapshot_preview1" "environ_get" (func $environ (param i32 i32) (result i32)))
      (memory 1)
      (func (export "_start") (local $remaining i32)
        (drop (call $args (i32.const 0) (i32.const 16)))
        (drop (call $environ (i32.const 0) (i32.const 32)))
        (if (i32.ne (i32.load (i32.const 16)) (i32.const 0xfa00ff6d)) (then (unreachable)))
        (if (i32.ne (i32.load (i32.const 32)) (i32.const 0xfc3dfd41)) (then (unreachable)))
        (local.set $remaining (i32.const 5_000_000))
        (loop $next
          (i32.store (i32.const 0) (local.get $remaining))
          (br_if $next (local.tee $remaining (i32.sub (local.get $remaining) (i32.const 1)))))))"#;
    std::fs::write(directory.path().join(module), checking_source).unwrap();
    run_subcommand("compare --gc=precise --runs=2 --warmup=0");
    run_subcommand("safepoints --poll=page --samples=1 --no-cost");
}

#[test]
fn an_unknown_import_can_trap_when_called() {
    let module = r#"(module (import "env" "missing" (func $missing (param f64) (result i32)))
      (func (export "main") (param i32) (result i32)
        (if (result i32) (local.get 0) (then (call $missing (f64.const 1))) (else (i32.const 7)))))"#;
    let options = ["--unknown-imports=trap", "--invoke=main"];
    assert_failure(
        run_module(&options[1..], module, &["0"]),
        1,
        "unknown import: the function `env.missing`",
    );
    assert_eq!(assert_success(run_module(&options, module, &["0"])), "7\n");
    assert_failure(run_module(&options, module, &["1"]), 134, "the unknown import `env.missing` was called");
}

#[test]
fn a_second_process_runs_the_cached_code() {
    let directory = tempfile::tempdir().unwrap();
    let [cache_path, stats_path] =
        ["cache", "stats"].map(|name| directory.path().join(name).display().to_string());
    let source = r#"(module (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
      (func (export "_start") (call $exit (i32.const 3))))"#;
    for expected_counts in [[1, 0], [0, 1]] {
        let output = run_module(&["--cache", &cache_path, "--stats", &stats_path], source, &[]);
        assert_eq!(output.status.code(), Some(3));
        let stats: serde_json::Value = serde_json::from_slice(&std::fs::read(&stats_path).unwrap()).unwrap();
        let counts = ["functions_compiled", "functions_from_cache"].map(|name| stats[name].as_u64().unwrap());
        assert_eq!(counts, expected_counts);
    }
    assert_failure(run_module(&["--cache", &stats_path], source, &[]), 1, "cannot keep a cache in");
}
