//! `stillpoint safepoints`. Sampling ends at a sample count, so no test depends on the machine's speed.
//!
//! The command measures time to safepoint. While a program runs, it repeatedly stops all threads and resumes
//! them at once. Each such stop is a *probe*. A stop has three phases: `arming` the polls, `reaching` (waiting
//! for the last thread), and `resuming`. The *control* is the same measurement on native threads that only spin
//! on a flag. `--no-cost` skips measuring the slowdown that polls cause.
//!
//! A `flag` poll is a branch. A `page` or `mprotect` poll is a load that faults when a stop is requested.

mod support;

use serde_json::Value;
use std::process::Output;
use support::{
    assert_failure, assert_success, create_command, create_temp_file, parse_json_output, run_module,
    run_stillpoint,
};

const SPINNING_MODULE: &str = r#"(module (func $spin (export "_start") (loop (br 0))))"#;

/// Writes `source` to a temporary file, and runs `stillpoint safepoints OPTIONS FILE ARGS`.
fn run_safepoints(options: &str, source: &str, args: &[&str]) -> Output {
    create_command()
        .arg("safepoints")
        .args(options.split_whitespace())
        .arg(create_temp_file(source).path())
        .args(args)
        .output()
        .unwrap()
}

fn get_number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

/// Asserts that `object` has every key of `expected`, recursively. The values are not compared.
fn assert_has_fields(object: &Value, expected: &Value) {
    for (name, expected_value) in expected.as_object().into_iter().flatten() {
        assert_has_fields(
            object.get(name).unwrap_or_else(|| panic!("no {name} in {object}")),
            expected_value,
        );
    }
}

#[test]
fn the_report_of_one_configuration_has_every_stats_field() {
    let report = parse_json_output(run_safepoints(
        "--json --poll page --threads 1 --samples 40 --no-cost",
        SPINNING_MODULE,
        &[],
    ));
    let stats_file = create_temp_file("");
    assert_success(run_module(
        &["--stats", stats_file.path().to_str().unwrap()],
        r#"(module (func (export "_start")))"#,
        &[],
    ));
    assert_has_fields(&report, &serde_json::from_reader(stats_file).unwrap());

    for name in ["time_to_safepoint_us", "arming_us", "reaching_us", "resuming_us", "control_us"] {
        assert_eq!(report[name]["count"], 40, "{name}");
        // Each element is a pair of a percentile and its duration.
        let buckets = report[name]["histogram"].as_array().unwrap();
        assert!(buckets.iter().map(|bucket| get_number(&bucket[1])).is_sorted());
        assert_eq!(buckets.last().unwrap()[1], report[name]["max"]);
    }
    assert!(get_number(&report["time_to_safepoint_us"]["max"]) >= get_number(&report["reaching_us"]["max"]));
}

#[test]
fn each_poll_kind_and_thread_count_is_measured() {
    let reports = parse_json_output(run_safepoints(
        "--json --poll flag,mprotect,flag --threads 1,3 --samples 20 --no-cost",
        SPINNING_MODULE,
        &[],
    ));
    let mut measured_configurations = Vec::new();
    for report in reports.as_array().unwrap() {
        assert_eq!(report["poll_faults"] == 0, report["poll"] == "flag");
        assert!((1.0..=get_number(&report["threads"])).contains(&get_number(&report["mean_running"])));
        measured_configurations.push(format!("{} {}", report["poll"].as_str().unwrap(), report["threads"]));
    }
    assert_eq!(measured_configurations, ["flag 1", "mprotect 1", "flag 3", "mprotect 3"]);
}

#[test]
fn safepoints_of_a_blocked_program_are_excluded() {
    // The program blocks for long enough to be probed many times, and then runs for a few probes.
    let source = r#"(module (memory 1 1 shared)
      (func (export "_start") (local $counter i32)
        (drop (memory.atomic.wait32 (i32.const 0) (i32.const 0) (i64.const 40_000_000)))
        (loop $next
          (i32.store (i32.const 4) (local.get $counter))
          (br_if $next (i32.lt_u (local.tee $counter (i32.add (local.get $counter) (i32.const 1))) (i32.const 2_000_000))))))"#;
    let report = parse_json_output(run_safepoints("--json --poll page --samples 30 --no-cost", source, &[]));
    // An idle stop finds no thread running. `mean_running` is the mean number of running threads in the others.
    assert!(get_number(&report["idle_stops"]) > 0.0);
    assert_eq!(report["mean_running"], 1.0);
    assert_eq!(report["time_to_safepoint_us"]["count"], 30);
    assert_eq!(report["pause_us"]["count"], 30);
}

#[test]
fn a_short_program_is_rerun_with_its_output_discarded() {
    let source = r#"(module
      (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
      (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
      (import "spectest" "print_char" (func $print (param i32)))
      (memory 1) (data (i32.const 0) "\08\00\00\00\05\00\00\00noise")
      (func (export "work") (param $remaining i32)
        (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 16)))
        (drop (call $write (i32.const 2) (i32.const 0) (i32.const 1) (i32.const 16)))
        (call $print (i32.const 33))
        (loop $next
          (i32.store (i32.const 20) (local.get $remaining))
          (br_if $next (local.tee $remaining (i32.sub (local.get $remaining) (i32.const 1)))))
        (call $exit (i32.const 0))))"#;
    let output =
        run_safepoints("--json --poll flag --samples 50 --no-cost --invoke work", source, &["300000"]);
    assert_eq!(output.stderr, b"");
    assert_eq!(parse_json_output(output)["time_to_safepoint_us"]["count"], 50);
}

/// The cost is the slowdown against code without polls. It is measured without a collector, so it is
/// unavailable for a program that exceeds `--heap`, as it is for one that outlasts `--duration`.
#[test]
fn poll_cost_is_a_confidence_interval_or_a_reason() {
    let measure_poll_cost = |options: &str, source| {
        let options = format!("--json --poll page --samples 1 {options}");
        parse_json_output(run_safepoints(&options, source, &[]))["programs"][0]["poll_cost"].take()
    };
    let counting_source = r#"(module (memory 1) (func (export "_start") (local $counter i32)
      (loop $next
        (i32.store (i32.const 0) (local.get $counter))
        (br_if $next (i32.lt_u (local.tee $counter (i32.add (local.get $counter) (i32.const 1))) (i32.const 200_000))))))"#;
    let estimate = measure_poll_cost("--duration 1m", counting_source);
    // `percent` is the median slowdown over the timing `rounds`, and `low` and `high` bound its confidence
    // interval.
    assert!(["low", "percent", "high"].map(|name| get_number(&estimate[name])).is_sorted(), "{estimate}");
    assert!(get_number(&estimate["rounds"]) >= 6.0);

    assert_eq!(
        measure_poll_cost("--duration 50ms", SPINNING_MODULE)["not_measured"],
        "a run takes longer than 50ms"
    );
    let allocating_source = r#"(module (type $box (struct (field i64))) (global $last (mut anyref) (ref.null any))
      (func (export "_start") (loop (global.set $last (struct.new_default $box)) (br 0))))"#;
    assert!(
        measure_poll_cost("--duration 1m --heap 8M", allocating_source)["not_measured"]
            .as_str()
            .unwrap()
            .contains("--heap")
    );
}

/// Without a file, the command measures five built-in programs. `slowest` is the code location at which the
/// last thread most often stopped.
#[test]
fn the_builtin_programs_run_and_report_their_slowest_function() {
    let report = parse_json_output(run_stillpoint(&[
        "safepoints",
        "--json",
        "--poll=page",
        "--threads=1",
        "--samples=10",
        "--no-cost",
    ]));
    let programs = report["programs"].as_array().unwrap();
    let names: Vec<_> = programs.iter().map(|program| &program["name"]).collect();
    assert_eq!(names, ["counted_loop", "list_walk", "tail_calls", "recursion", "bulk_arrays"]);
    assert_eq!(report["time_to_safepoint_us"]["count"], 50);
    assert!(programs.iter().any(|program| program["slowest"]["offset"].as_u64() > Some(0)));
}

/// `--strip-mine N` makes a counted loop poll every N iterations, or never if N is 0. `last_arrivals` lists the
/// threads that stopped last, with their code locations (`place`).
#[test]
fn the_last_thread_to_stop_is_reported_for_probes_and_collections() {
    // Without polls in counted loops, the spawned thread is always the last to stop. The main thread collects
    // only after the spawned thread has made progress, since back-to-back safepoints would starve it.
    let source = r#"(module (type $body (func (param anyref)))
      (import "stillpoint" "spawn" (func $spawn (param (ref $body) anyref) (result i32)))
      (import "stillpoint" "collect" (func $collect))
      (memory 1 1 shared) (elem declare func $slow_loop)
      (func $slow_loop (type $body) (local $counter i32)
        (loop $forever
          (drop (memory.atomic.notify (i32.const 4) (i32.const 1)))
          (local.set $counter (i32.const 1_000_000))
          (loop $next
            (i32.store (i32.const 0) (local.get $counter))
            (br_if $next (local.tee $counter (i32.sub (local.get $counter) (i32.const 1)))))
          (br $forever)))
      (func (export "_start")
        (drop (call $spawn (ref.func $slow_loop) (ref.null any)))
        (loop $next
          (drop (memory.atomic.wait32 (i32.const 4) (i32.const 0) (i64.const -1)))
          (call $collect)
          (br $next))))"#;
    let page = create_temp_file("");
    let options = "--json --poll flag --strip-mine 0,1000 --tier optimized --samples 20 --no-cost --html";
    let reports =
        parse_json_output(run_safepoints(&format!("{options} {}", page.path().display()), source, &[]));
    assert_eq!([0, 1].map(|index| &reports[index]["strip_mine"]), [0, 1000]);
    let program = &reports[0]["programs"][0];
    for last_arrival in [&program["last_arrivals"][0], &program["collections"]["last_arrivals"][0]] {
        assert_eq!(last_arrival["thread"], 1, "{program}");
        assert_eq!(last_arrival["place"]["function"], "slow_loop", "{program}");
    }
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.contains("(control)") && page.contains("<svg") && page.contains("slow_loop at 0x"));
}

#[test]
fn names_are_escaped() {
    let source = r#"(module (func (@name "=SUM(1,\"2\")\1b[2J\n") (export "_start") (loop (br 0))))"#;
    let options = "--poll flag --samples 5 --no-cost";
    let csv = assert_success(run_safepoints(&format!("--csv {options}"), source, &[]));
    assert_eq!(csv.lines().count(), 2);
    assert!(csv.contains(r#","'=SUM(1,""2"")\u{1b}[2J\n","#), "{csv}");
    let table = assert_success(run_safepoints(options, source, &[]));
    assert!(table.contains(r#"=SUM(1,"2")\u{1b}[2J\n at 0x"#), "{table}");
    assert!(table.contains("(control)"), "{table}");
}

#[test]
fn failures_name_their_cause() {
    assert_failure(
        run_safepoints("--poll none", SPINNING_MODULE, &[]),
        2,
        "possible values: page, mprotect, flag",
    );
    assert_failure(run_safepoints("--threads 1,0", SPINNING_MODULE, &[]), 2, "--threads");
    assert_failure(run_safepoints("--samples 0", SPINNING_MODULE, &[]), 2, "--samples");
    assert_failure(run_safepoints("--duration 0s", SPINNING_MODULE, &[]), 2, "above zero");
    assert_failure(run_safepoints("--json --csv", SPINNING_MODULE, &[]), 2, "cannot be used with");
    assert_failure(run_safepoints("--invoke other", SPINNING_MODULE, &[]), 2, "no function `other`");
    assert_failure(run_stillpoint(&["safepoints", "--invoke", "main"]), 2, "FILE");
    assert_failure(run_stillpoint(&["safepoints", "no such file"]), 1, "no such file");
    assert_failure(run_safepoints("", "(module (func (result i32)))", &[]), 1, "type mismatch");
    assert_failure(
        run_safepoints("", r#"(module (func (export "_start") (unreachable)))"#, &[]),
        134,
        "unreachable",
    );
    let exiting_source = r#"(module (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
      (func (export "_start") (call $exit (i32.const 7))))"#;
    assert_failure(run_safepoints("", exiting_source, &[]), 7, "exited with status 7");
}

#[test]
fn a_trap_is_reported_with_its_source_line() {
    let workspace = support::Workspace::new();
    std::fs::copy(support::get_program_path("traps_with_source_map"), workspace.get_path("app.wat")).unwrap();
    // Maps the offset of the trap to line 3 of `a.kt`.
    workspace.write("app.map", r#"{"version":3,"sources":["a.kt"],"names":[],"mappings":"kCAEA"}"#);
    for (command, status) in [("safepoints", 134), ("profile", 134), ("inspect --run", 0)] {
        assert_failure(workspace.run(&format!("{command} --invoke main app.wat")), status, "inner at a.kt:3");
    }
}

/// The thread that calls `_start` spawns two more. All three spin until the command interrupts them.
const SPAWNING_MODULE: &str = r#"(module
  (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
  (elem declare func $spin)
  (func $spin (param anyref) (loop (br 0)))
  (func (export "_start")
    (drop (call $spawn (ref.func $spin) (ref.null any)))
    (drop (call $spawn (ref.func $spin) (ref.null any)))
    (call $spin (ref.null any))))"#;

#[test]
fn the_control_has_as_many_threads_as_the_program_spawns() {
    let report =
        parse_json_output(run_safepoints("--json --poll page --samples 40 --no-cost", SPAWNING_MODULE, &[]));
    assert_eq!([&report["threads"], &report["control_threads"]], [1, 3]);
}
