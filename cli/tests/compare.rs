//! `stillpoint compare`. Nothing here depends on how long a run takes.
//!
//! `compare` runs each program under several *configurations* (sets of engine options). By default they are the
//! collectors `precise`, `conservative` and `precise-nonmoving`. In the JSON report, `programs` has one element
//! for each program and heap size, with one of its `entries` for each configuration. An entry has either
//! `measured` metrics or a `problem`, which says why it failed. `traits` has each program's workload
//! characteristics, and `overall` compares pairs of configurations over all programs.

mod support;

use serde_json::Value;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Output};
use support::{
    Workspace, assert_failure, assert_success, create_command, create_temp_file, get_program_path,
    parse_json_output,
};

/// Retains `count` arrays of 64 KiB, allocates as many that become garbage, and returns `count`.
const RETAINING_MODULE: &str = r#"(module
  (type $bytes (array i8))
  (type $cell (struct (field anyref anyref)))
  (global $retained (mut anyref) (ref.null any))
  (global $last (mut anyref) (ref.null any))
  (func (export "main") (param $count i32) (result i32) (local $iteration i32)
    (loop $next
      (global.set $retained (struct.new $cell (array.new_default $bytes (i32.const 65536)) (global.get $retained)))
      (global.set $last (array.new_default $bytes (i32.const 65536)))
      (br_if $next (i32.lt_u (local.tee $iteration (i32.add (local.get $iteration) (i32.const 1))) (local.get $count))))
    (local.get $iteration)))"#;

/// A name that contains a spreadsheet formula, an HTML tag and a terminal escape sequence.
const HOSTILE_NAME: &str = "=1+1,<img src=x onerror=alert(1)>\u{1b}[2J";

/// Builds `stillpoint compare OPTIONS EXTRA_ARGS`, with the minimum number of runs.
fn build_compare_command(options: &str, extra_args: &[&str]) -> Command {
    let mut command = create_command();
    command.args(["compare", "--runs=2", "--warmup=0"]).args(options.split_whitespace()).args(extra_args);
    command
}

fn run_compare(options: &str, source: &str, args: &[&str]) -> Output {
    let module = create_temp_file(source);
    build_compare_command(options, &[]).arg(module.path()).args(args).output().unwrap()
}

/// Returns the first program's value at the JSON pointer `path`, for each configuration.
fn get_column(report: &Value, path: &str) -> Vec<Value> {
    let entries = report["programs"][0]["entries"].as_array().unwrap();
    entries.iter().map(|entry| entry.pointer(path).cloned().unwrap_or_default()).collect()
}

/// Returns the mean of `metric` for the first program, for each configuration.
fn get_means(report: &Value, metric: &str) -> Vec<f64> {
    let means = get_column(report, &format!("/measured/{metric}/mean"));
    means.iter().map(|mean| mean.as_f64().unwrap()).collect()
}

/// Runs `compare --audit`, which measures false retention, on a recursive module whose file and only function
/// are named [`HOSTILE_NAME`]. Each optimized frame keeps a stale reference to an array of 10,000 bytes.
fn compare_hostile_module(options: &str, directory: &tempfile::TempDir) -> String {
    let name = HOSTILE_NAME.escape_default();
    let source = format!(
        r#"(module (type $bytes (array (mut i8))) (global $last (mut anyref) (ref.null any))
          (global $read (export "read") (mut i32) (i32.const 0)) (tag $negative)
          (func $"{name}" (export "main") (param $remaining i32) (local $array (ref $bytes))
            (if (i32.eqz (local.get $remaining)) (then (return)))
            (if (i32.lt_s (local.get $remaining) (i32.const 0)) (then (throw $negative)))
            (global.set $last (local.tee $array (array.new_default $bytes (i32.const 9992))))
            (global.set $last (array.new_default $bytes (i32.const 8)))
            (block $caught (try_table (catch_all $caught) (call 0 (i32.const 0))))
            (global.set $read (array.get_u $bytes (local.get $array) (i32.const 0)))
            (call 0 (i32.sub (local.get $remaining) (i32.const 1)))))"#
    );
    std::fs::write(directory.path().join(HOSTILE_NAME), source).unwrap();
    // Only the first collection is sure to be audited. `--stress 3` triggers it after three allocations, when
    // the outermost frame's array is dead.
    let mut command = build_compare_command(
        &format!("--audit --tier optimized --stress 3 --invoke main {options}"),
        &[HOSTILE_NAME, "200"],
    );
    assert_success(command.current_dir(directory).output().unwrap())
}

#[test]
fn the_builtin_suite_is_the_default() {
    let text = assert_success(build_compare_command("--size 1", &[]).output().unwrap());
    for builtin in stillpoint_bench::suite::SUITE {
        assert!(text.contains(&format!("\n{}", builtin.name)), "{text}");
    }
    assert!(text.contains("geometric mean"), "{text}");
}

/// Base configuration `a` expands to four configurations. `b` overrides both lists, so it adds only one.
#[test]
fn option_lists_expand_to_every_combination_and_apply_to_the_runs() {
    let options = "--json --gc precise,conservative --nursery 64K,1M --program tree_churn --size 3";
    let configs = ["--config", "a=", "--config", "b=--gc none --nursery 1M"];
    let report = parse_json_output(build_compare_command(options, &configs).output().unwrap());
    let labels =
        ["precise nursery=64K", "precise nursery=1M", "conservative nursery=64K", "conservative nursery=1M"];
    assert_eq!(get_column(&report, "/configuration")[..4], labels.map(|label| format!("a {label}")));
    let has_stack_maps: Vec<_> =
        get_means(&report, "stack_map_bytes").iter().map(|&bytes| bytes > 0.0).collect();
    assert_eq!(has_stack_maps, [true, true, false, false, false]);
    let pause_counts = get_means(&report, "pauses");
    assert!(pause_counts[0] > pause_counts[1] && pause_counts[2] > pause_counts[3], "{pause_counts:?}");
    assert_eq!(pause_counts[4], 0.0);
    for metric in ["wall_s", "cpu_s", "peak_rss_bytes", "compile_s", "code_bytes"] {
        assert!(get_means(&report, metric).iter().all(|&mean| mean > 0.0), "{metric}");
    }
}

/// A *split* factors the time ratio of `conservative` to `precise` into the cost of a non-moving heap
/// (`not_moving`) and the cost of conservative roots (`root_finding`).
#[test]
fn the_split_ratios_multiply_to_the_total_and_warmup_runs_are_excluded() {
    let args = ["compare", "--json", "--runs=3", "--warmup=2", "--program=numeric", "--size=1"];
    let report = parse_json_output(support::run_stillpoint(&args));
    assert_eq!(get_column(&report, "/measured/wall_s/samples")[0].as_array().unwrap().len(), 3);
    let get_ratio = |step| report["splits"][0][step]["ratio"].as_f64().unwrap();
    assert!((get_ratio("not_moving") * get_ratio("root_finding") - get_ratio("total")).abs() < 1e-9);
    // `versus_baseline` compares an entry, here `conservative`, with the first configuration, `precise`.
    assert_eq!(get_column(&report, "/versus_baseline/ratio")[1], get_ratio("total"));
}

#[test]
fn invalid_options_are_rejected_with_their_cause() {
    for (args, status, expected_text) in [
        (&["--gc=none,precise", "--poll=none"][..], 2, "configuration `precise`: `gc precise` cannot stop"),
        (&["--gc=precise,exact"], 2, "invalid value 'exact'"),
        (&["--config=a=--hep 1G"], 2, "unexpected argument '--hep'"),
        (&["--sweep", "--heap=8M,9M"], 2, "cannot differ in --heap"),
        (&["--config=precise"], 2, "LABEL=OPTIONS"),
        (&["--html=/dev/null/page.html"], 2, "cannot write /dev/null/page.html"),
        (&["missing.wasm"], 1, "cannot read missing.wasm"),
    ] {
        assert_failure(build_compare_command("", args).output().unwrap(), status, expected_text);
    }
    assert_failure(run_compare("--invoke absent", RETAINING_MODULE, &[]), 1, "exports no function `absent`");
}

#[test]
fn heap_exhaustion_or_a_trap_does_not_affect_other_configurations() {
    let report =
        parse_json_output(run_compare("--json --heap 2M,64M,128M --invoke main", RETAINING_MODULE, &["100"]));
    assert_eq!(get_column(&report, "/problem/kind"), ["out_of_memory".into(), Value::Null, Value::Null]);
    // `against` is the baseline, to which the other configurations are compared. `heap=2M` failed, so it is
    // the next one.
    assert_eq!(report["overall"][0]["against"], "heap=64M");

    let recursive_source = r#"(module (func $recurse (export "main") (param i32) (result i32)
      (if (result i32) (local.get 0)
        (then (i32.rem_u (i32.const 7) (i32.add (call $recurse (i32.sub (local.get 0) (i32.const 1))) (i32.const 1))))
        (else (i32.const 0)))))"#;
    let text = assert_success(run_compare(
        "--details --stack 64K,256M --invoke main",
        recursive_source,
        &["--", "1000000"],
    ));
    assert!(text.contains("under stack=64K: trapped") && text.contains("baseline"), "{text}");
}

#[test]
fn a_timeout_is_reported_for_each_configuration() {
    let output =
        run_compare("--json --timeout 100ms", r#"(module (func (export "_start") (loop (br 0))))"#, &[]);
    assert_eq!(
        get_column(&serde_json::from_slice(&output.stdout).unwrap(), "/problem/kind"),
        ["timed_out"; 3]
    );
    assert_failure(output, 1, "no configuration could run it");
}

#[test]
fn outputs_must_agree() {
    let source = r#"(module (import "wasi_snapshot_preview1" "random_get" (func $random (param i32 i32) (result i32)))
      (memory (export "memory") 1)
      (func (export "main") (result i64) (drop (call $random (i32.const 0) (i32.const 8))) (i64.load (i32.const 0))))"#;
    assert_failure(run_compare("--invoke main", source, &[]), 1, "outputs differ: precise ends with");
    assert_success(run_compare("--invoke main --ignore-output", source, &[]));
}

/// Each instance prints the same two digits in a random order, so the runs differ only in byte order.
#[test]
fn reordered_output_bytes_are_detected_with_multiple_threads() {
    let printing_module = create_temp_file(
        r#"(module (import "wasi_snapshot_preview1" "random_get" (func $random (param i32 i32) (result i32)))
          (import "spectest" "print_char" (func $print (param i32)))
          (memory 1)
          (func (export "main") (local $bit i32)
            (drop (call $random (i32.const 0) (i32.const 1)))
            (local.set $bit (i32.and (i32.load8_u (i32.const 0)) (i32.const 1)))
            (call $print (i32.add (i32.const 48) (local.get $bit)))
            (call $print (i32.sub (i32.const 49) (local.get $bit)))))"#,
    );
    // Two runs agree by chance with probability 2^-32.
    for module in [&get_program_path("two_digits"), printing_module.path().to_str().unwrap()] {
        assert_failure(
            build_compare_command("--gc precise --threads 32 --invoke main", &[module]).output().unwrap(),
            1,
            "outputs differ",
        );
    }
}

#[test]
fn instances_may_interleave_their_output() {
    let source = r#"(module (import "spectest" "print_char" (func $print (param i32)))
      (import "wasi_snapshot_preview1" "sched_yield" (func $yield (result i32)))
      (func (export "_start") (local $code i32)
        (loop $next
          (call $print (local.get $code))
          (drop (call $yield))
          (br_if $next (i32.lt_u (local.tee $code (i32.add (local.get $code) (i32.const 1))) (i32.const 200))))))"#;
    assert_success(run_compare("--threads 4", source, &[]));
}

/// A module path after a program argument is rejected unless `--` precedes it. So is an output path that names
/// a module.
#[test]
fn no_module_is_skipped_or_overwritten() {
    let module = create_temp_file(RETAINING_MODULE);
    let path = module.path().to_str().unwrap();
    let run_with_args = |extra_args: &[&str]| {
        build_compare_command("--gc precise --invoke main", extra_args).output().unwrap()
    };
    assert_failure(run_with_args(&[path, "10", "b.wasm", "1"]), 2, "b.wasm: modules come first");
    assert_failure(run_with_args(&[path, "10", path, "1"]), 2, "modules come first");
    assert_failure(run_with_args(&["--html", path, path, "1"]), 2, "named twice");
    assert_eq!(std::fs::read_to_string(path).unwrap(), RETAINING_MODULE);
    assert_success(
        build_compare_command("--gc precise", &[&get_program_path("print_environment"), "10", "--", path])
            .output()
            .unwrap(),
    );
}

/// Returns the first program's entry for the configuration `label`. Panics if the report has none.
fn get_entry<'a>(report: &'a Value, label: &str) -> &'a Value {
    let entries = report["programs"][0]["entries"].as_array().unwrap();
    let entry = entries.iter().find(|entry| entry["configuration"] == label);
    entry.unwrap_or_else(|| panic!("the report has no entry for {label}; skipped: {}", report["skipped"]))
}

/// Asserts that each peer in `labels` prints the same output as Stillpoint. If it did not, its entry in the
/// report would have a `problem`.
fn assert_peers_print_same_output(labels: &[&str]) {
    let mixed_output_module = create_temp_file(
        r#"(module (import "spectest" "print_char" (func $print (param i32)))
          (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
          (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
          (memory (export "memory") 1) (data (i32.const 0) "\10\00\00\00\01") (data (i32.const 16) "b")
          (func (export "_start")
            (call $print (i32.const 97))
            (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))
            (call $print (i32.const 99))
            (call $exit (i32.const 0))))"#,
    );
    let reactor_module = create_temp_file(
        r#"(module (global $count (mut i64) (i64.const 0))
          (func (export "_initialize") (global.set $count (i64.add (global.get $count) (i64.const 1))))
          (func (export "main") (param i32 i64) (result i32 i64)
            (local.get 0) (i64.add (local.get 1) (global.get $count))))"#,
    );
    let environment_module = &get_program_path("print_environment");
    for extra_args in [
        &["--invoke=variables", environment_module][..],
        &["--invoke=variables", "--env=A=b", "--dir=.::here", environment_module],
        &["--invoke=variables", "--env=PATH", "--env=STILLPOINT_UNSET", environment_module],
        &[mixed_output_module.path().to_str().unwrap()],
        &["--invoke=main", reactor_module.path().to_str().unwrap(), "-7", "9007199254740993"],
    ] {
        let report = parse_json_output(
            build_compare_command("--json --peers --gc precise", extra_args).output().unwrap(),
        );
        for label in ["precise"].iter().chain(labels) {
            assert_eq!(get_entry(&report, label)["problem"], Value::Null, "{label}: {extra_args:?}");
        }
    }
}

#[test]
#[ignore = "needs Node.js 26 or later on PATH"]
fn v8_prints_what_stillpoint_prints() {
    assert_peers_print_same_output(&["V8", "V8 tuned"]);
}

#[test]
#[ignore = "needs Bun on PATH"]
fn javascriptcore_prints_what_stillpoint_prints() {
    assert_peers_print_same_output(&["JavaScriptCore"]);
}

/// Runs `compare` with `--dir .` in `workspace`, and returns JavaScriptCore's `problem` for `source`.
fn get_javascriptcore_problem(workspace: &Workspace, source: &str) -> Value {
    workspace.write("../app.wat", source);
    let arguments =
        "compare --runs=2 --warmup=0 --json --peers --gc precise --dir . --invoke main ../app.wat";
    get_entry(&parse_json_output(workspace.run(arguments)), "JavaScriptCore")["problem"].clone()
}

/// A program can write `bunfig.toml`, whose `preload` scripts would run outside the WASI sandbox.
#[test]
#[ignore = "needs Bun on PATH"]
fn bun_ignores_configuration_in_the_working_directory() {
    let workspace = Workspace::new();
    workspace.write("bunfig.toml", r#"preload = ["./preload.js"]"#);
    workspace.write("preload.js", r#"console.log("preloaded");"#);
    assert_eq!(get_javascriptcore_problem(&workspace, r#"(module (func (export "main")))"#), Value::Null);
}

#[test]
#[ignore = "needs Bun on PATH"]
fn bun_lists_a_directory_that_exceeds_the_buffer() {
    // Counts the entries whose names start with `f`. Each call of `fd_readdir` gets a buffer of 60 bytes, which
    // ends within the second entry's name. A result of fewer bytes than that marks the end of the directory.
    let source = r#"(module
      (import "wasi_snapshot_preview1" "fd_readdir" (func $readdir (param i32 i32 i32 i64 i32) (result i32)))
      (memory (export "memory") 1)
      (func (export "main") (result i32) (local $file_count i32)
        (loop $next
          (drop (call $readdir (i32.const 3) (i32.const 8) (i32.const 60) (i64.load (i32.const 8)) (i32.const 0)))
          (local.set $file_count
            (i32.add (local.get $file_count) (i32.eq (i32.load8_u (i32.const 32)) (i32.const 0x66))))
          (br_if $next (i32.eq (i32.load (i32.const 0)) (i32.const 60))))
        (if (i32.ne (local.get $file_count) (i32.const 5)) (then unreachable))
        (local.get $file_count)))"#;
    let workspace = Workspace::new();
    for index in 0..5 {
        workspace.write(&format!("file_{index}.txt"), "");
    }
    assert_eq!(get_javascriptcore_problem(&workspace, source), Value::Null);
}

#[test]
fn threads_share_the_heap() {
    let measure_allocated_bytes = |thread_count| {
        let report = parse_json_output(run_compare(
            &format!("--json --gc precise --invoke main --threads {thread_count}"),
            RETAINING_MODULE,
            &["5"],
        ));
        get_column(&report, "/measured/allocated_bytes/mean")[0].as_f64().unwrap()
    };
    assert_eq!(measure_allocated_bytes(3), 3.0 * measure_allocated_bytes(1));
}

#[test]
fn every_module_gets_the_arguments() {
    let second_module = create_temp_file(RETAINING_MODULE);
    let report = parse_json_output(run_compare(
        "--json --gc precise --invoke main",
        RETAINING_MODULE,
        &[second_module.path().to_str().unwrap(), "7"],
    ));
    let programs = report["traits"].as_array().unwrap();
    // A module's `description` is the invoked export and its arguments.
    assert!(programs.iter().map(|program| &program["description"]).eq(["main 7"; 2].iter()), "{report}");
}

/// `--sweep` searches for the smallest heap in which each configuration runs (`own_minimums`), and then
/// measures the program in six multiples of one of them: here that of `precise`, since `none` has no collector.
#[test]
fn the_sweep_finds_the_minimum_heap() {
    let report = parse_json_output(run_compare(
        "--json --sweep --gc precise,none --invoke main",
        RETAINING_MODULE,
        &["100"],
    ));
    let characteristics = &report["traits"][0];
    let [collected_minimum, uncollected_minimum] =
        [0, 1].map(|index| characteristics["own_minimums"][index]["measured"].as_f64().unwrap());
    let live_bytes = 100.0 * 65536.0;
    assert!((live_bytes..1.5 * live_bytes).contains(&collected_minimum), "{collected_minimum}");
    assert!(uncollected_minimum > 1.5 * live_bytes, "{uncollected_minimum}");

    // Both configurations get the same heap sizes, and each has every metric in the sizes that it fits in.
    let cases = report["programs"].as_array().unwrap();
    let heap_sizes: Vec<_> = cases.iter().map(|case| case["heap"]["bytes"].as_f64().unwrap()).collect();
    let expected_heap_sizes = [1.25, 1.5, 2.0, 3.0, 4.0, 6.0].map(|multiple| multiple * collected_minimum);
    assert_eq!(heap_sizes, expected_heap_sizes, "{characteristics}");
    assert_eq!(get_column(&report, "/problem/kind"), [Value::Null, "out_of_memory".into()]);
    assert!(cases[5]["entries"][1]["measured"]["mutator_cpu_s"]["mean"].is_f64());
}

#[test]
fn measured_characteristics_match_the_allocation_pattern() {
    // Each iteration allocates two arrays of 64 KiB, one of which survives, and a struct of 24 bytes.
    let report =
        parse_json_output(run_compare("--json --gc conservative --invoke main", RETAINING_MODULE, &["1000"]));
    // `survival` is the fraction of allocated bytes that survive their first collection.
    let [mean_object_bytes, survival_rate] =
        ["mean_object_bytes", "survival"].map(|name| report["traits"][0][name].as_f64().unwrap());
    let expected_object_bytes = (2.0 * 65544.0 + 24.0) / 3.0;
    assert!((mean_object_bytes / expected_object_bytes - 1.0).abs() < 0.02, "{mean_object_bytes}");
    assert!((survival_rate - 0.5).abs() < 0.02, "{survival_rate}");
}

/// `collector_cost` estimates what collection adds to wall and CPU time. `high` is the upper end of its
/// confidence interval.
#[test]
fn a_program_that_allocates_nothing_has_no_gc_cost() {
    let source = r#"(module (memory 1) (func (export "_start") (local $iteration i32)
      (loop $next
        (i32.store (i32.const 0) (local.get $iteration))
        (br_if $next (i32.lt_u (local.tee $iteration (i32.add (local.get $iteration) (i32.const 1))) (i32.const 5_000_000))))))"#;
    let report = parse_json_output(run_compare(
        "--json --tier baseline,optimized --gc precise,conservative",
        source,
        &[],
    ));
    for metric in ["collector_cost/wall/high", "collector_cost/cpu/high", "collector_cpu_s/mean"] {
        assert_eq!(get_column(&report, &format!("/measured/{metric}")), [0.0; 4], "{metric}");
    }
}

/// `--iterations` repeats the program within one process. `cold_s` is the time of start-up and the first
/// iteration. At size 10, the built-in program `server` handles 185 requests in each iteration.
#[test]
fn only_the_last_iteration_is_measured() {
    let measure_metrics = |iteration_count| {
        let options =
            format!("--json --gc precise --tier optimized --heaps unlimited --iterations {iteration_count}");
        let output = build_compare_command(&options, &["--program=server", "--size=10"]).output().unwrap();
        let report = parse_json_output(output);
        // `request_us/simple` is the distribution of request durations, so its `count` is the number of
        // requests.
        ["allocated_bytes/mean", "request_us/simple/count", "compile_s/mean", "cold_s/mean"]
            .map(|metric| get_column(&report, &format!("/measured/{metric}"))[0].as_f64())
    };
    let [allocated_bytes, request_count, compile_s, cold_s] = measure_metrics(1);
    assert_eq!(request_count, Some(185.0));
    assert!(compile_s > Some(0.0));
    assert_eq!(cold_s, None);

    let [steady_metrics @ .., steady_cold_s] = measure_metrics(3);
    assert_eq!(steady_metrics, [allocated_bytes, request_count, Some(0.0)]);
    assert!(steady_cold_s.is_some());
}

#[test]
fn the_audit_reports_the_retainer_and_names_are_escaped() {
    let directory = tempfile::tempdir().unwrap();
    let csv = compare_hostile_module("--gc conservative --csv --html page.html", &directory);
    // The name is in two cells: the program's, and that of the function whose frames retain the most. The
    // apostrophe keeps a spreadsheet from evaluating it.
    assert_eq!(csv.matches(&format!("\"'{}\",", HOSTILE_NAME.escape_debug())).count(), 2, "{csv}");
    // The name's comma is removed, so that the row can be split at commas.
    let [headings, row] = [0, 1].map(|line| csv.lines().nth(line).unwrap().replace("=1+1,", ""));
    // The bytes that are reachable from the exact roots, and from the exact and ambiguous roots together.
    let [exact_bytes, conservative_bytes] = ["exact_bytes", "semi_conservative_bytes"].map(|name| {
        let (_, cell) =
            headings.split(',').zip(row.split(',')).find(|&(heading, _)| heading == name).unwrap();
        cell.parse::<u64>().unwrap()
    });
    assert!(conservative_bytes >= exact_bytes + 10_000, "a frame should retain its array: {csv}");
    let page = std::fs::read_to_string(directory.path().join("page.html")).unwrap();
    assert!(page.contains("&lt;img src=x") && !page.contains("<img"));
    // This is a column heading of the table of false retention.
    assert!(page.contains("added to peak"));
    let text = compare_hostile_module("--gc conservative", &directory);
    // The table `Retaining frames` prints the function's name.
    assert!(text.contains("Retaining frames") && !text.contains('\u{1b}'), "{text}");
}

#[test]
fn missing_peers_are_reported() {
    let output = build_compare_command("--peers --gc precise --program numeric --size 1", &[])
        .env("PATH", "/dev/null")
        .output();
    let text = assert_success(output.unwrap());
    for (label, executable) in [("V8", "node"), ("JavaScriptCore", "bun"), ("Wasmtime", "wasmtime")] {
        assert!(text.contains(&format!("Skipped {label}: `{executable}` is not on PATH")), "{text}");
    }
}

#[test]
#[ignore = "needs Node.js 26 or later, Bun and wasmtime on PATH"]
fn peers_print_what_stillpoint_prints() {
    let source = r#"(module (import "spectest" "print_char" (func $print (param i32)))
      (import "bench" "start" (func $start)) (import "bench" "end" (func $end))
      (func (export "main") (param i32 i64) (result i32 i64)
        (call $start) (call $print (i32.const 0x41)) (call $print (i32.const 0xe9)) (call $print (i32.const 0x20ac))
        (call $print (i32.const 0xd83d)) (call $print (i32.const 0xde00)) (call $print (i32.const 10)) (call $end)
        (local.get 0) (local.get 1)))"#;
    let options = "--json --peers --gc precise";
    let report = parse_json_output(run_compare(
        &format!("{options} --invoke main"),
        source,
        &["-7", "9007199254740993"],
    ));
    // The entries are `precise`, JavaScriptCore, and V8 and Wasmtime each with default and with tuned options.
    assert_eq!(get_column(&report, "/problem"), vec![Value::Null; 6], "{}", report["skipped"]);
    let report = parse_json_output(
        build_compare_command(&format!("{options} --program producer_consumer --size 1"), &[])
            .output()
            .unwrap(),
    );
    // `producer_consumer` spawns threads, which the peers do not support.
    assert_eq!(get_column(&report, "/problem/kind")[1..], ["skipped"; 5]);
}

/// Loads the report in a frame, and replaces its own body with a JSON summary of what the browser rendered.
/// `drawn` lists the charts with visible data, `foreign` counts images, scripts and external references,
/// `overflows` reports horizontal scrolling, and `named` is whether [`HOSTILE_NAME`] appears as text.
const INSPECTOR_PAGE: &str = r#"<iframe src="page.html" width="1200" height="2000" onload="
  const page = this.contentDocument;
  const all = (selector) => [...page.querySelectorAll(selector)];
  all('details').forEach((details) => details.open = true);
  const isDrawn = (chart) => [...chart.querySelectorAll('.line')].some((line) => line.getTotalLength() > 0) || chart.querySelector('circle');
  document.body.textContent = JSON.stringify({
    drawn: all('svg').filter((chart) => chart.clientWidth > 200 && isDrawn(chart)).map((chart) => chart.ariaLabel),
    foreign: all('img, script, link, [src], [href]').length,
    overflows: page.documentElement.scrollWidth > 1200,
    named: page.body.innerText.includes('onerror=alert(1)'),
  })"></iframe>"#;

#[test]
#[ignore = "needs chromium on PATH"]
fn a_browser_draws_every_chart() {
    let directory = tempfile::tempdir().unwrap();
    compare_hostile_module("--sweep --out out", &directory);
    // A busy machine would withhold the first chart, so the stored load is erased.
    let journal_path = directory.path().join("out/results.jsonl");
    let erase_load = |line: &str| {
        let mut record: Value = serde_json::from_str(line).unwrap();
        record
            .pointer_mut("/run/outcome/measured/others_s")
            .into_iter()
            .for_each(|seconds| *seconds = 0.into());
        format!("{record}\n")
    };
    let journal = String::from_iter(std::fs::read_to_string(&journal_path).unwrap().lines().map(erase_load));
    std::fs::write(journal_path, journal).unwrap();
    assert_success(
        create_command()
            .args(["report", "out", "--html=page.html"])
            .current_dir(&directory)
            .output()
            .unwrap(),
    );
    std::fs::write(directory.path().join("inspector.html"), INSPECTOR_PAGE).unwrap();
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --user-data-dir=profile --allow-file-access-from-files \
                 --dump-dom inspector.html";
    // Chromium's sandbox does not start for root.
    let is_root = directory.path().metadata().unwrap().uid() == 0;
    let sandbox_flag = is_root.then_some("--no-sandbox");
    let mut chromium = Command::new("chromium");
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND").args(sandbox_flag).args(flags.split_whitespace());
    let dom = assert_success(chromium.current_dir(&directory).output().expect("chromium is on PATH"));
    let json_text = &dom[dom.find('{').unwrap()..=dom.rfind('}').unwrap()];
    let inspection: Value = serde_json::from_str(json_text).expect(&dom);
    let overview_charts = [
        "Time of conservative collection against precise, by cause",
        "Time by heap size",
        "Wall time",
        "Peak resident memory",
        "Mutator time",
        "Collector time",
        "Pauses",
    ];
    let heap_size_charts = ["Wall time", "Mutator time", "Collector time", "Longest pause"];
    let single_heap_charts = ["Pauses", "Heap in use", "Pause length", "Minimum mutator utilization"];
    // `--sweep` measures six heap sizes.
    let expected_charts = [&overview_charts[..], &heap_size_charts, &single_heap_charts.repeat(6)].concat();
    assert_eq!(
        inspection,
        serde_json::json!({ "drawn": expected_charts, "foreign": 0, "overflows": false, "named": true })
    );
}

/// `--switch-every` alternates between the `precise` and `conservative` collectors while the program runs.
#[test]
fn pinned_bytes_and_mode_switches_are_reported() {
    let find_positive_means = |options: &str, metric: &str| {
        let options = format!("--json --nursery 64K --program tree_churn --size 300 {options}");
        let report = parse_json_output(build_compare_command(&options, &[]).output().unwrap());
        get_means(&report, metric).iter().map(|&mean| mean > 0.0).collect::<Vec<_>>()
    };
    assert_eq!(find_positive_means("--gc precise,mostly-copying", "pinned_bytes"), [false, true]);
    assert_eq!(find_positive_means("--switch-every 1ms", "mode_switches"), [true, true]);
}
