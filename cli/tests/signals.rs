//! The effect of signals on child processes and files.
//!
//! A *comparison* is a `stillpoint compare` process. It starts a `stillpoint run` child for each measurement.

mod support;

use rustix::process::Signal;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use support::{
    assert_success, create_command, create_temp_file, get_process_status_field, get_program_path,
    send_signal, set_signal_ignored, wait_for_output, wait_for_run_process, wait_until,
};
use tempfile::TempDir;

const TERMINATION_SIGNALS: [Signal; 3] = [Signal::INT, Signal::TERM, Signal::HUP];

/// Builds a `stillpoint compare` whose first run never ends, and whose temporary files go to `temp_directory`.
fn build_blocking_comparison(temp_directory: &TempDir) -> Command {
    let mut command = create_command();
    command.args(["compare", &get_program_path("waits_forever")]).env("TMPDIR", temp_directory.path());
    command
}

fn is_signal_ignored(pid: u32, signal: Signal) -> bool {
    let mask_text = get_process_status_field(pid, "SigIgn").unwrap();
    let ignored_mask = u64::from_str_radix(&mask_text, 16).unwrap();
    ignored_mask & (1 << (signal.as_raw() - 1)) != 0
}

#[test]
fn an_interrupted_comparison_leaves_no_process_and_changes_no_file() {
    for signal in TERMINATION_SIGNALS {
        let directory = tempfile::tempdir().unwrap();
        let html_path = directory.path().join("page.html");
        std::fs::write(&html_path, "earlier").unwrap();
        let mut command = build_blocking_comparison(&directory);
        command.arg("--html").arg(&html_path);
        let mut compare_process = set_signal_ignored(&mut command, signal, false).spawn().unwrap();
        let run_pid = wait_for_run_process(&compare_process);
        send_signal(&compare_process, signal);

        assert_eq!(compare_process.wait().unwrap().signal(), Some(signal.as_raw()));
        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
        assert_eq!(get_process_status_field(run_pid, "State"), None);
        assert_eq!(std::fs::read_to_string(html_path).unwrap(), "earlier");
    }
}

#[test]
fn a_run_does_not_outlive_a_killed_comparison() {
    let directory = tempfile::tempdir().unwrap();
    let mut compare_process = build_blocking_comparison(&directory).spawn().unwrap();
    let run_pid = wait_for_run_process(&compare_process);
    compare_process.kill().unwrap();
    compare_process.wait().unwrap();
    let has_exited = || get_process_status_field(run_pid, "State").is_none_or(|state| state.starts_with('Z'));
    wait_until(|| has_exited().then_some(()));
}

#[test]
fn an_ignored_signal_stays_ignored() {
    for signal in TERMINATION_SIGNALS {
        let mut command = create_command();
        command.args([
            "run",
            "--stats=/dev/null",
            "--invoke=blocks_on_stdin",
            &get_program_path("allocates_then_terminates"),
        ]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut run_process = set_signal_ignored(&mut command, signal, true).spawn().unwrap();
        wait_for_output(&mut run_process);
        assert!(is_signal_ignored(run_process.id(), signal));
        send_signal(&run_process, signal);
        assert_success(run_process.wait_with_output().unwrap());

        let directory = tempfile::tempdir().unwrap();
        let mut command = build_blocking_comparison(&directory);
        let mut compare_process = set_signal_ignored(&mut command, signal, true).spawn().unwrap();
        let is_ignored_by_run = is_signal_ignored(wait_for_run_process(&compare_process), signal);
        let is_ignored_by_compare = is_signal_ignored(compare_process.id(), signal);
        compare_process.kill().unwrap();
        compare_process.wait().unwrap();
        assert!(is_ignored_by_run);
        assert!(is_ignored_by_compare);
    }
}

#[test]
fn a_killed_run_preserves_the_earlier_stats_file() {
    let stats_file = create_temp_file("earlier");
    let mut command = create_command();
    command
        .args(["run", "--invoke=blocks_on_stdin", "--stats"])
        .arg(stats_file.path())
        .arg(get_program_path("allocates_then_terminates"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    wait_for_output(&mut child);
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(std::fs::read_to_string(stats_file).unwrap(), "earlier");
}
