//! Experiment files, stored results and `stillpoint report`. Nothing here depends on how long a run takes.
//!
//! An *experiment* is a TOML file that lists programs and configurations (sets of engine options) for
//! `stillpoint compare`. `--out DIR` stores its settings in `manifest.json`, and appends a line for each run to
//! the *journal*, `results.jsonl`. A *round* runs a program once under each configuration. `--heaps` gives heap
//! sizes as multiples of the smallest heap in which the program runs, which `compare` searches for.

mod support;

use serde_json::Value;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use support::{assert_failure, assert_success, create_command, wait_until};
use tempfile::TempDir;

const ADDING_MODULE: &str =
    r#"(module (func (export "add") (param i32 i32) (result i32) (i32.add (local.get 0) (local.get 1))))"#;
const EXPERIMENT: &str = r#"runs = 3
warmup = 0

[configurations]
moving = "--gc precise"
conservative = "--gc conservative"

[[program]]
file = "adds.wat"
invoke = "add"
args = ["1", 2]

[[program]]
builtin = "server"
args = ["5"]
"#;

/// Creates a directory whose subdirectory `lab` contains `experiment` and its module.
fn create_experiment_directory(experiment: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("lab")).unwrap();
    write_file(&directory, "lab/adds.wat", ADDING_MODULE);
    write_file(&directory, "lab/study.toml", experiment);
    directory
}

fn write_file(directory: &TempDir, name: &str, text: &str) {
    std::fs::write(directory.path().join(name), text).unwrap();
}

fn build_command(directory: &TempDir, args: &str) -> Command {
    let mut command = create_command();
    command.args(args.split_whitespace()).current_dir(directory);
    command
}

fn run_in_directory(directory: &TempDir, args: &str) -> Output {
    build_command(directory, args).output().unwrap()
}

fn run_with_json_output(directory: &TempDir, args: &str) -> Value {
    serde_json::from_str(&assert_success(run_in_directory(directory, &format!("{args} --json")))).unwrap()
}

fn read_journal(directory: &TempDir) -> String {
    std::fs::read_to_string(directory.path().join("out/results.jsonl")).unwrap_or_default()
}

const COMPARE: &str = "compare --experiment lab/study.toml --out out";

#[test]
fn a_killed_experiment_resumes_without_repeating_a_run() {
    // The last program spins until a file named `go` exists.
    let waiting_source = r#"(module
      (import "wasi_snapshot_preview1" "path_filestat_get" (func $stat (param i32 i32 i32 i32 i32) (result i32)))
      (memory (export "memory") 1) (data (i32.const 0) "go")
      (func (export "_start")
        (loop (br_if 0 (call $stat (i32.const 3) (i32.const 0) (i32.const 0) (i32.const 2) (i32.const 64))))))"#;
    let directory =
        create_experiment_directory(&format!("{EXPERIMENT}[[program]]\nfile = 'waits.wat'\ndir = 'data'\n"));
    std::fs::create_dir(directory.path().join("lab/data")).unwrap();
    write_file(&directory, "lab/waits.wat", waiting_source);
    let mut child = build_command(&directory, COMPARE).stdout(Stdio::null()).spawn().unwrap();
    // Each of the first two programs has one run that measures its object size and survival rate, and three
    // rounds of two runs.
    wait_until(|| (read_journal(&directory).matches('\n').count() == 14).then_some(()));
    assert_failure(run_in_directory(&directory, COMPARE), 1, "another comparison is writing to out");
    child.kill().unwrap();
    child.wait().unwrap();
    let journal_before = read_journal(&directory);
    // Appends a truncated line, as if the process had been killed during a write.
    write_file(&directory, "out/results.jsonl", &format!("{journal_before}{{\"date\":\"cut sh"));
    let partial_report = run_with_json_output(&directory, "report out");
    // The last program's six timed runs are missing, so the summary (`overall`) covers two programs.
    assert_eq!(partial_report["missing_runs"], 6);
    assert_eq!(partial_report["overall"][0]["programs"], 2);

    write_file(&directory, "lab/data/go", "");
    let resumed_report = run_with_json_output(&directory, COMPARE);
    let journal_after = read_journal(&directory);
    assert!(
        journal_after.starts_with(&journal_before) && journal_after.lines().count() == 21,
        "{journal_after}"
    );
    assert_eq!(resumed_report, run_with_json_output(&directory, "report out"));
    assert_eq!(resumed_report["missing_runs"], 0);
    // `overall` compares configurations over all programs. `against` is the denominator of the ratio.
    assert_eq!(resumed_report["overall"][0]["against"], "moving");
    let record: Value = serde_json::from_str(journal_after.lines().next().unwrap()).unwrap();
    // `tail` is the end of the run's output, here the sum of 1 and 2.
    assert_eq!(record["run"]["outcome"]["measured"]["output"]["tail"], "3");
    assert_eq!(record["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(record["module_sha256"], resumed_report["traits"][0]["module_sha256"]);
    assert!(humantime::parse_rfc3339(record["date"].as_str().unwrap()).is_ok());
    assert!(record["machine"]["cores"].is_u64());
}

#[test]
fn an_error_in_the_experiment_file_is_reported_with_its_line() {
    for (original, replacement, expected_text) in [
        ("runs", "rnus", "study.toml:1: unknown field `rnus`"),
        ("runs = 3", "runs = 1", "study.toml:1: `runs` must be a whole number from 2 to 65535, not 1"),
        (
            "runs = 3",
            "runs = 70000",
            "study.toml:1: `runs` must be a whole number from 2 to 65535, not 70000",
        ),
        ("warmup = 0", "warmup = 'no'", "study.toml:2: `warmup` must be a whole number from 0 to 65535"),
        ("warmup = 0", "heaps = ['2']", "study.toml:2: `heaps` must list numbers"),
        (
            "invoke = \"add\"",
            "threads = 1.5",
            "study.toml:10: `threads` must be a whole number from 1 to 1024",
        ),
        ("invoke = \"add\"", "stdin = 'absent'", "cannot read lab/absent"),
        ("warmup = 0", "heaps = [2, 0.5]", "study.toml:2: a multiple of the minimum heap"),
        ("--gc precise", "--cg precise", "study.toml:5: `moving`: unexpected argument '--cg'"),
        ("--gc precise", "--poll none", "study.toml:5: `moving`: `gc precise` cannot stop"),
        ("adds.wat", "absent.wat", "study.toml:9: cannot read lab/absent.wat"),
        ("invoke", "invok", "study.toml:10: unknown field `invok`"),
        ("invoke = \"add\"", "dir = \"nowhere\"", "study.toml:10: there is no directory nowhere"),
        ("\"server\"", "\"sever\"", "study.toml:14: `sever` is not one of tree_churn,"),
        ("builtin = \"server\"", "name = \"none\"", "study.toml:13: a program has either"),
        ("[\"5\"]", "[\"big\"]", "study.toml:15: a built-in program's one argument"),
        ("[\"5\"]", "[\"5\"", "study.toml:15: unclosed array"),
    ] {
        let directory = create_experiment_directory(&EXPERIMENT.replace(original, replacement));
        assert_failure(run_in_directory(&directory, COMPARE), 2, expected_text);
    }
}

#[test]
fn stored_results_accept_more_runs_but_reject_a_changed_experiment() {
    let directory = create_experiment_directory(&format!("\u{feff}{}", EXPERIMENT.replace('\n', "\r\n")));
    assert_success(run_in_directory(&directory, COMPARE));
    let journal_before = read_journal(&directory);
    for (original, replacement, expected_text) in [
        ("\"1\", 2", "\"1\", 3", "study.toml:9: `adds` had `--threads=1 --invoke=add 1 2`"),
        ("--gc precise", "--gc semispace", "configuration `moving` was `stillpoint --gc=precise`"),
        ("warmup = 0", "iterations = 2", "the stored results have 1 iterations"),
    ] {
        write_file(&directory, "lab/study.toml", &EXPERIMENT.replace(original, replacement));
        assert_failure(run_in_directory(&directory, COMPARE), 1, expected_text);
    }
    write_file(&directory, "lab/study.toml", &EXPERIMENT.replace("runs = 3", "runs = 4"));
    write_file(&directory, "lab/adds.wat", &ADDING_MODULE.replace("i32.add", "i32.sub"));
    assert_failure(run_in_directory(&directory, COMPARE), 1, "study.toml:9: lab/adds.wat has changed");
    assert_eq!(read_journal(&directory), journal_before);
    write_file(&directory, "lab/adds.wat", ADDING_MODULE);
    assert_success(run_in_directory(&directory, COMPARE));
    // The fourth round adds one run for each of two programs under each of two configurations.
    assert_eq!(read_journal(&directory).lines().count(), journal_before.lines().count() + 4);
}

#[test]
fn a_timed_out_heap_search_is_retried_and_earlier_heap_sizes_stay_in_the_report() {
    let directory = create_experiment_directory("");
    let format_command =
        |options| format!("compare --out out --runs 2 --gc precise --program numeric --size 100 {options}");
    assert_failure(run_in_directory(&directory, &format_command("--heaps 2 --timeout 1ms")), 1, "timed out");
    assert_success(run_in_directory(&directory, &format_command("--heaps 2")));
    let report = run_with_json_output(&directory, &format_command("--heaps 3"));
    assert_eq!([0, 1].map(|point| &report["by_heap"][point]["multiple"]), [2.0, 3.0]);
}

#[test]
fn a_command_line_is_saved_as_the_same_experiment() {
    let directory = create_experiment_directory("");
    for name in ["lab/data", "data"] {
        std::fs::create_dir(directory.path().join(name)).unwrap();
    }
    let options = "--runs 2 --heaps 2 --nursery 64K,128K --invoke add --env A=b=c --dir lab/data::/here --dir data lab/adds.wat 1 2";
    assert_success(run_in_directory(&directory, &format!("compare --save lab/study.toml {options}")));
    let direct_report = run_with_json_output(&directory, &format!("compare --out out {options}"));
    let journal_before = read_journal(&directory);
    assert_eq!(run_with_json_output(&directory, COMPARE), direct_report);
    assert_eq!(read_journal(&directory), journal_before);
}

#[test]
fn a_cache_is_relative_to_the_experiment() {
    let directory = create_experiment_directory(&EXPERIMENT.replace("--gc precise", "--cache cache"));
    assert_success(run_in_directory(&directory, COMPARE));
    assert!(directory.path().join("lab/cache").is_dir() && !directory.path().join("cache").exists());
    let journal_before = read_journal(&directory);
    let mut command = build_command(&directory, "compare --experiment study.toml --out ../out");
    assert_success(command.current_dir(directory.path().join("lab")).output().unwrap());
    assert_eq!(read_journal(&directory), journal_before);
}

#[test]
fn a_saved_experiment_names_the_same_cache() {
    let directory = create_experiment_directory("");
    for (cache, expected) in [("new/cache", "../new/cache"), ("lab", "./"), ("lab/-cache", "./-cache")] {
        assert_success(run_in_directory(
            &directory,
            &format!("compare --save lab/study.toml --gc precise --cache {cache} lab/adds.wat"),
        ));
        let saved_experiment = std::fs::read_to_string(directory.path().join("lab/study.toml")).unwrap();
        assert!(saved_experiment.contains(&format!("--cache {expected} ")), "{saved_experiment}");
    }
}

/// Returns the directory of the fixture: stored results of three programs under `precise` and `conservative`, in
/// two heap sizes, with an audit.
fn get_fixture_directory() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/results/format-1"))
}

/// Copies the fixture to the subdirectory `name`, with each record changed by `edit`.
fn copy_edited_fixture(directory: &TempDir, name: &str, edit: impl Fn(&mut Value)) {
    std::fs::create_dir(directory.path().join(name)).unwrap();
    std::fs::copy(
        get_fixture_directory().join("manifest.json"),
        directory.path().join(name).join("manifest.json"),
    )
    .unwrap();
    let edit_line = |line: &str| {
        let mut record = serde_json::from_str(line).unwrap();
        edit(&mut record);
        format!("{record}\n")
    };
    let journal = std::fs::read_to_string(get_fixture_directory().join("results.jsonl")).unwrap();
    write_file(
        directory,
        &format!("{name}/results.jsonl"),
        &String::from_iter(journal.lines().map(edit_line)),
    );
}

/// Copies the fixture to the subdirectory `name`. Each timed run takes `get_seconds(program, configuration, heap_mib)`,
/// with a little noise.
fn copy_retimed_fixture(directory: &TempDir, name: &str, get_seconds: impl Fn(&str, &str, u64) -> f64) {
    copy_edited_fixture(directory, name, |record| {
        // Only the record of a timed run has a round index.
        let Some(round) = record.pointer("/run/key/purpose/round").and_then(Value::as_u64) else { return };
        let key = &record["run"]["key"];
        let program = record["program"].as_str().unwrap();
        let configuration = key["configuration"].as_str().unwrap();
        let heap_mib = key["heap_bytes"].as_u64().unwrap() >> 20;
        let noise_factor = [1.0001, 1.0 / 1.0001][round as usize];
        let seconds = get_seconds(program, configuration, heap_mib) * noise_factor;
        let measurement = &mut record["run"]["outcome"]["measured"];
        measurement["iterations_s"] = vec![seconds; 2].into();
        measurement["wall_s"] = 100.into();
        // The time per core that other processes used.
        measurement["others_s"] = 0.into();
    });
}

fn round_to_percent(value: &Value) -> f64 {
    (value.as_f64().unwrap() * 100.0).round()
}

/// In the report, `makers` lists the builds that executed the runs, `traits` has each program's
/// characteristics, and `own_minimums` has each configuration's minimum heap in bytes. `metered` latency
/// includes queueing.
#[test]
fn results_in_format_1_load_completely() {
    let directory = create_experiment_directory("");
    copy_edited_fixture(&directory, "stored", |_| {});
    let report = run_with_json_output(&directory, "report stored --html page.html");
    assert_eq!(report["missing_runs"], 0);
    assert_eq!(report["iterations"], 2);
    assert_eq!(report["makers"][0]["version"], "0.1.0");
    assert_eq!(
        report["traits"][1]["own_minimums"],
        serde_json::json!([{ "measured": 1 << 20 }, { "measured": 1 << 20 }])
    );
    let server = report["programs"]
        .as_array()
        .unwrap()
        .iter()
        .find(|program| program["name"] == "server at 2×")
        .unwrap();
    let entry = &server["entries"][1];
    assert_eq!(entry["measured"]["request_us"]["metered"]["count"], 185);
    for metric in [
        "/measured/cold_s/mean",
        "/measured/collector_cpu_s/mean",
        "/measured/pause_detail/all_us/max",
        "/audit/measured/safepoints",
    ] {
        assert!(entry.pointer(metric).unwrap().as_f64().unwrap() > 0.0, "{metric}");
    }
    // A header, and a row for each program, configuration and heap size.
    assert_eq!(
        assert_success(run_in_directory(&directory, "report stored --csv")).lines().count(),
        1 + 3 * 2 * 2
    );

    write_file(&directory, "stored/manifest.json", r#"{"format": 2}"#);
    assert_failure(run_in_directory(&directory, "report stored"), 1, "it has format 2");
    assert_failure(run_in_directory(&directory, "report lab"), 1, "cannot read lab/manifest.json");
}

#[test]
fn overall_ratios_match_synthetic_times() {
    let directory = create_experiment_directory("");
    // Under `conservative`, one program takes 8 times as long. Every program takes twice as long in the smaller heap.
    let get_seconds = |program: &str, configuration: &str, heap_mib| {
        let slowdown = if (program, configuration) == ("server", "conservative") { 8.0 } else { 1.0 };
        slowdown * if heap_mib == 2 { 2.0 } else { 1.0 }
    };
    copy_retimed_fixture(&directory, "new", get_seconds);
    let report = run_with_json_output(&directory, "report new");
    let contrast = &report["overall"][0];
    assert_eq!(round_to_percent(&contrast["ratio"]), 200.0);
    // The program that causes most of the difference, and the ratio without that program.
    assert_eq!(contrast["mostly_from"], serde_json::json!(["server", 1.0]));
    // `by_heap` has one element for each heap size. Times are relative to each program's best time in any heap.
    let normalized_times = [0, 1].map(|point| {
        [0, 1].map(|configuration| round_to_percent(&report["by_heap"][point]["normalised"][configuration]))
    });
    assert_eq!(normalized_times, [[200.0, 400.0], [100.0, 200.0]]);
    // The report's prose names that program, and warns of the runs without an old-generation marking.
    let sentences = format!("{} {}", report["conclusions"], report["caveats"]);
    for expected_text in ["Most of the time difference comes from server", "never traced the old"] {
        assert!(sentences.contains(expected_text), "{expected_text}: {sentences}");
    }

    copy_retimed_fixture(&directory, "old", |_, _, heap_mib| get_seconds("", "", heap_mib));
    let change_report = run_with_json_output(&directory, "report new --against old");
    // Each element is a pair: a configuration's label, and its ratio of new to old time. `within_noise` means
    // that the ratio is not statistically significant.
    let overall = [0, 1].map(|configuration| &change_report["changes"]["overall"][configuration][1]);
    assert_eq!(
        overall.map(|change| (round_to_percent(&change["ratio"]), change["within_noise"] == true)),
        [(100.0, true), (200.0, false)]
    );
}

/// `--against` compares with earlier results. The fixture has results at four times the minimum heap, but not
/// at three times.
#[test]
fn only_equal_heap_sizes_are_compared() {
    let directory = create_experiment_directory("");
    copy_edited_fixture(&directory, "old", |_| {});
    let options = "--runs 2 --iterations 2 --gc precise --program server --size 10";
    let count_comparisons = |heap_multiple: u32| {
        let arguments = format!("compare {options} --heaps {heap_multiple} --against old");
        let report = run_with_json_output(&directory, &arguments);
        report["changes"]["overall"].as_array().unwrap().len()
    };
    assert_eq!(count_comparisons(3), 0);
    assert_eq!(count_comparisons(4), 1);
}
