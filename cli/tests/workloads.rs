//! `stillpoint workloads`, which generates a program (a *workload*) from each seed, runs it, and reports the
//! workloads that exceed the command's bounds on pauses and memory. `--scale` multiplies a workload's size and
//! work.
//!
//! The *longest gap* is the longest interval between two of a program's own clock readings.

mod support;

use serde_json::Value;
use std::process::Output;
use stillpoint_bench::workload::Workload;
use support::{assert_failure, assert_success, collapse_whitespace, create_command, run_stillpoint};

fn run_workloads(args: &[&str]) -> Output {
    create_command().args(["workloads", "--scale", "0.02", "--runs", "1"]).args(args).output().unwrap()
}

/// Returns the lines of `text`, with single spaces between their words.
fn collapse_lines(text: &str) -> Vec<String> {
    text.lines().map(collapse_whitespace).collect()
}

#[test]
fn bound_violations_are_listed_worst_first() {
    let json_file = tempfile::NamedTempFile::new().unwrap();
    let json_path = json_file.path().to_str().unwrap();
    // No program meets this pause goal.
    let text = assert_success(run_workloads(&["--seeds=3..8", "--pause-goal=1ns", "--json", json_path]));
    let json: Value = serde_json::from_reader(json_file.reopen().unwrap()).unwrap();
    let mut results = json["workloads"].as_array().unwrap().clone();
    let seeds: Vec<_> = results.iter().map(|result| result["seed"].as_u64().unwrap()).collect();
    assert_eq!(seeds, [3, 4, 5, 6, 7]);

    let bounds = &results[0]["bounds"];
    // The bound is twice the pause goal.
    assert_eq!(bounds["longest_pause_s"].as_f64().unwrap(), 2e-9);
    let workload = Workload::new(3, 0.02);
    // The bound on RSS is 2.5 times the peak live bytes, plus 64 MiB and the stack.
    let fixed_bytes = (64 << 20) + workload.estimate_touched_stack_bytes();
    let expected_rss_bound = 2.5 * workload.compute_peak_live_bytes() as f64 + fixed_bytes as f64;
    assert_eq!(bounds["peak_rss_bytes"].as_f64().unwrap(), expected_rss_bound);

    let lines = collapse_lines(&text);
    // The summary row counts the workloads that met the bound.
    assert!(lines.iter().any(|line| line.starts_with("Longest gap 0 of 5")), "{text}");
    // The report also gives the longest gap of a program that only reads the clock, and a table of the
    // differences between each workload's longest gap and longest pause.
    assert!(text.contains("The machine's own jitter") && text.contains("clock gap and pause"), "{text}");
    let get_longest_gap = |result: &Value| result["measured"]["longest_gap_s"].as_f64().unwrap();
    results.sort_by(|left, right| get_longest_gap(right).total_cmp(&get_longest_gap(left)));
    let worst_result = &results[0];
    let title_index = lines.iter().position(|line| line == "Longest gap").unwrap();
    // A blank line and two header lines follow a table's title. A row begins with the workload's seed.
    let first_row = &lines[title_index + 4];
    assert!(first_row.starts_with(&format!("{} ", worst_result["seed"])), "{text}");
    assert!(first_row.contains(&worst_result["description"].as_str().unwrap()[..12]), "{text}");
}

#[test]
fn a_bound_that_every_workload_meets_lists_no_violations() {
    let lines =
        collapse_lines(&assert_success(run_workloads(&["--seeds=1..3", "--gc=none", "--pause-goal=1h"])));
    assert!(lines.iter().any(|line| line.starts_with("Longest pause 2 of 2")), "{lines:#?}");
    // The metric's name alone on a line would be the title of its table of violations.
    assert!(!lines.contains(&"Longest pause".to_owned()), "{lines:#?}");
}

#[test]
fn a_failed_run_is_reported_and_fails_the_command() {
    let output = run_workloads(&["--seeds=4", "--gc=none", "--heap=1M"]);
    assert!(String::from_utf8_lossy(&output.stdout).contains("Seed 4 ran out of heap"));
    assert_failure(output, 1, "1 of 1 workloads failed; seed 4 ran out of heap");
}

#[test]
fn an_emitted_program_runs_standalone() {
    let directory = tempfile::tempdir().unwrap();
    let output_directory = directory.path().join("programs");
    assert_success(run_workloads(&["--seeds=9", "--emit", output_directory.to_str().unwrap()]));
    let path = output_directory.join("workload-9.wat");
    let stdout = assert_success(run_stillpoint(&["run", "--invoke", "main", path.to_str().unwrap()]));
    assert_eq!(stdout.lines().next().unwrap(), Workload::new(9, 0.02).compute_checksum().to_string());
}

#[test]
fn invalid_options_are_rejected_with_their_cause() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let invalid_path = format!("{}/x", file.path().display());
    for (args, expected_text) in [
        (["--seeds", "5..5"], "the range is empty"),
        (["--seeds", "1..x"], "`x` is not a seed"),
        (["--scale", "0"], "from 0.001 to 20"),
        (["--scale", "NaN"], "from 0.001 to 20"),
        (["--runs", "0"], "--runs"),
        (["--poll", "none"], "poll"),
        (["--json", &invalid_path], "cannot write"),
        (["--emit", &invalid_path], "cannot write"),
    ] {
        assert_failure(create_command().arg("workloads").args(args).output().unwrap(), 2, expected_text);
    }
}
