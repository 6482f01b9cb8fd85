//! Helpers that run the `stillpoint` executable and check its output.

#![allow(dead_code, reason = "each test file uses only some helpers")]

pub mod replay_page;
mod workspace;

#[allow(unused_imports, reason = "each test file uses only some helpers")]
pub use workspace::Workspace;

use rustix::process::{Pid, Signal, kill_process};
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output};
use std::time::{Duration, Instant};

/// How long [`wait_until`] waits. It is generous, since it only turns a hang into a failure.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub fn create_command() -> Command {
    Command::new(env!("CARGO_BIN_EXE_stillpoint"))
}

pub fn run_stillpoint(args: &[&str]) -> Output {
    create_command().args(args).output().unwrap()
}

/// Creates a file with `contents`, which is deleted when it is dropped.
pub fn create_temp_file(contents: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    file
}

/// Writes `source` to a temporary file, and runs `stillpoint run OPTIONS FILE ARGS`.
pub fn run_module(options: &[&str], source: impl AsRef<[u8]>, args: &[&str]) -> Output {
    let module = create_temp_file(source);
    create_command().arg("run").args(options).arg(module.path()).args(args).output().unwrap()
}

/// Asserts that the exit status is 0, and returns the standard output.
#[track_caller]
pub fn assert_success(output: Output) -> String {
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Asserts that the exit status is `expected_status` and that the standard error contains `expected_text`, and
/// returns the standard error.
#[track_caller]
pub fn assert_failure(output: Output, expected_status: i32, expected_text: &str) -> String {
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(expected_status), "{message}");
    assert!(message.contains(expected_text), "{message}");
    message
}

/// Returns the path of the module `name` in `tests/programs`.
pub fn get_program_path(name: &str) -> String {
    format!("{}/tests/programs/{name}.wat", env!("CARGO_MANIFEST_DIR"))
}

/// Makes `command` start with `signal` ignored or at its default action, whatever the test process inherited.
pub fn set_signal_ignored(command: &mut Command, signal: Signal, is_ignored: bool) -> &mut Command {
    let action = if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL };
    // SAFETY: `libc::signal` is async-signal-safe, and no handler is installed.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal.as_raw(), action);
            Ok(())
        })
    }
}

pub fn send_signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// Calls `poll` until it returns a value, and panics after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start_time = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start_time.elapsed() < WAIT_TIMEOUT, "the condition did not hold within {WAIT_TIMEOUT:?}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Returns the field `name` of `/proc/PID/status`, or `None` if the process does not exist.
pub fn get_process_status_field(pid: u32, name: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}

/// Waits until `compare_process`, a `stillpoint compare`, has started a `stillpoint run` child, and returns the
/// child's process ID.
pub fn wait_for_run_process(compare_process: &Child) -> u32 {
    let parse_pid = |entry: std::fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    let is_run_process = |&pid: &u32| {
        get_process_status_field(pid, "PPid") == Some(compare_process.id().to_string())
            && std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|command_line| command_line.contains("\0run\0"))
    };
    wait_until(|| std::fs::read_dir("/proc").unwrap().flatten().filter_map(parse_pid).find(is_run_process))
}

/// Blocks until `child` has written a byte to its piped standard output, and consumes that byte.
pub fn wait_for_output(child: &mut Child) {
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
}

/// Asserts that the exit status is 0, and parses the standard output as JSON.
#[track_caller]
pub fn parse_json_output(output: Output) -> serde_json::Value {
    serde_json::from_str(&assert_success(output)).unwrap()
}

/// Replaces each run of whitespace in `text` with one space, and trims both ends.
pub fn collapse_whitespace(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}
