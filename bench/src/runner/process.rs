//! Runs one child process with a timeout, measures its resource usage, and classifies its exit status.

use super::captured_output::CapturedOutput;
use super::host::read_busy_seconds;
use super::outcome::{RunFailure, RunFailureKind};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, set_parent_process_death_signal, waitid};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use wait4::Wait4;

/// The interval between checks for cancellation and for excessive output. It does not affect the
/// measured time, since a separate thread records the child's exit.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The output limit, which keeps a program that prints in an infinite loop from filling the disk before
/// its timeout.
const MAX_OUTPUT_BYTES: u64 = 1 << 30;
/// The exit status of `stillpoint run`, and of Wasmtime, after a trap.
const TRAP_EXIT_STATUS: i32 = 134;
/// The text that precedes an error message on standard error. The second matches `error` and `Error`.
const ERROR_MARKERS: [&str; 2] = ["wasm trap: ", "rror: "];
const OUT_OF_MEMORY_MARKER: &str = "out of memory";
/// An error message is truncated to this length, since it is stored in the journal and shown in reports.
const MAX_ERROR_MESSAGE_CHARS: usize = 300;
const CANCELLED_MESSAGE: &str = "the runs were cancelled";

/// The time and memory that one process used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ResourceUsage {
    pub wall_s: f64,
    pub cpu_s: f64,
    pub peak_rss_bytes: u64,
    /// The mean time per core that went to other processes during the run. Linux counts it in clock
    /// ticks, so only a sum over many runs is accurate.
    #[serde(rename = "others_s")]
    pub background_cpu_s: f64,
}

/// Makes the kernel kill the child if the spawning thread exits first, as happens on SIGKILL.
fn kill_on_parent_exit(command: &mut Command) {
    // SAFETY: The closure runs between `fork` and `exec`, so it must be async-signal-safe. It makes one
    // system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// Resets this process's peak RSS to its current RSS, because Linux initializes a child's peak RSS from
/// its parent's.
fn reset_peak_rss() {
    // 5 is the command that resets the peak RSS. See proc_pid_clear_refs(5).
    let _ = std::fs::write("/proc/self/clear_refs", "5");
}

/// Runs `command` with `stdin_file` or else an empty standard input, and kills it after `timeout`.
///
/// Setting `cancel_flag` also kills the child, and the result is then an `io::Error` instead of a `RunFailure`.
/// The flag publishes no other data, so relaxed loads suffice.
pub fn run_child(
    command: &mut Command,
    stdin_file: Option<File>,
    output: &CapturedOutput,
    timeout: Duration,
    cancel_flag: &AtomicBool,
) -> io::Result<Result<ResourceUsage, RunFailure>> {
    command.stdin(stdin_file.map_or_else(Stdio::null, Stdio::from));
    command.stdout(output.stdout.try_clone()?).stderr(output.stderr.try_clone()?);
    kill_on_parent_exit(command);
    reset_peak_rss();

    // The mean busy time of the cores since boot, and the number of cores.
    let busy_before = read_busy_seconds();
    let start_time = Instant::now();
    let mut child = command.spawn()?;
    let wait_result = wait_for_exit(&mut child, || {
        if cancel_flag.load(Relaxed) {
            return Err(RunFailure::new(RunFailureKind::Skipped, CANCELLED_MESSAGE));
        }
        if output.get_total_bytes() > MAX_OUTPUT_BYTES {
            return Err(RunFailure::new(RunFailureKind::Failed, "it printed more than 1 GiB"));
        }
        timeout.checked_sub(start_time.elapsed()).ok_or_else(|| {
            RunFailure::new(RunFailureKind::TimedOut, format!("still running after {timeout:.1?}"))
        })
    });
    let wait4::ResUse { status, rusage } = child.wait4()?;
    if cancel_flag.load(Relaxed) {
        return Err(io::Error::other(CANCELLED_MESSAGE));
    }
    let busy_after = read_busy_seconds();

    let exit_time = match wait_result {
        Ok(exit_time) => exit_time,
        Err(failure) => return Ok(Err(failure)),
    };
    if !status.success() {
        let markers = [&ERROR_MARKERS[..], &[OUT_OF_MEMORY_MARKER]].concat();
        return Ok(Err(classify_failure(status, &output.read_stderr_tail(&markers)?)));
    }
    let cpu_s = (rusage.utime + rusage.stime).as_secs_f64();
    let background_cpu_s = match (busy_before, busy_after) {
        (Some((before_s, _)), Some((after_s, core_count))) => after_s - before_s - cpu_s / core_count as f64,
        _ => 0.0,
    };
    Ok(Ok(ResourceUsage {
        wall_s: (exit_time - start_time).as_secs_f64(),
        cpu_s,
        peak_rss_bytes: rusage.maxrss,
        background_cpu_s,
    }))
}

/// Returns the time at which `child` exited, or kills it as soon as `get_remaining_time` fails. The child
/// is not reaped here, so its process ID cannot be reused before the kill.
fn wait_for_exit(
    child: &mut Child,
    get_remaining_time: impl Fn() -> Result<Duration, RunFailure>,
) -> Result<Instant, RunFailure> {
    let pid = Pid::from_child(child);
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options));
        sender.send(Instant::now())
    });
    loop {
        let remaining_time = match get_remaining_time() {
            Ok(remaining_time) => remaining_time,
            Err(failure) => {
                _ = child.kill();
                return Err(failure);
            }
        };
        if let Ok(exit_time) = receiver.recv_timeout(remaining_time.min(POLL_INTERVAL)) {
            return Ok(exit_time);
        }
    }
}

/// Returns the text after an error marker, if `line` contains one.
fn extract_error_message(line: &str) -> Option<String> {
    let (_, message) = ERROR_MARKERS.iter().find_map(|marker| line.split_once(marker))?;
    Some(message.chars().take(MAX_ERROR_MESSAGE_CHARS).collect())
}

fn classify_failure(status: ExitStatus, stderr: &str) -> RunFailure {
    // The engine's message follows all output of the program, and Wasmtime prints the root cause last.
    let message = stderr.lines().rev().find_map(extract_error_message);
    let is_out_of_memory = message.as_ref().is_some_and(|message| message.starts_with(OUT_OF_MEMORY_MARKER));
    let kind = match status.code() {
        Some(TRAP_EXIT_STATUS) if is_out_of_memory => RunFailureKind::OutOfMemory,
        Some(TRAP_EXIT_STATUS) => RunFailureKind::Trapped,
        Some(_) => RunFailureKind::Failed,
        None => return RunFailure::new(RunFailureKind::Crashed, status),
    };
    RunFailure::new(kind, message.unwrap_or_else(|| status.to_string()))
}
