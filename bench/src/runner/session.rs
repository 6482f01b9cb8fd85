//! Executes single runs in child processes, and reads the statistics and events that they write.

use super::benchmark::Benchmark;
use super::captured_output::{CapturedOutput, OutputDigest};
use super::configuration::Configuration;
use super::metrics::{self, Metrics};
use super::outcome::{RunFailure, RunFailureKind};
use super::peers::{self, PeerEngine};
use super::process::{self, ResourceUsage};
use super::timeline::Timeline;
use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use stillpoint::events::Event;
use stillpoint_launcher::files::WritableDirectories;
use stillpoint_launcher::{RequestLatency, RunStats};
use tempfile::TempDir;

/// The fallback parents of the scratch directory, tried in order if a Wasm program can write to `TMPDIR`.
const TEMPORARY_ROOTS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// The measurements of one successful run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunResult {
    /// The resource usage of the whole process.
    #[serde(flatten)]
    pub usage: ResourceUsage,
    pub output: OutputDigest,
    /// The duration of each iteration, which is one execution of the program within the process. It is empty if
    /// there was only one.
    pub iterations_s: Vec<f64>,
    /// The engine's metrics for the last iteration. It is empty for a peer.
    #[serde(rename = "figures")]
    pub metrics: Metrics,
    /// The timeline of the last iteration. That of a peer, if any, has only pauses.
    pub timeline: Option<Timeline>,
    /// The request latencies of the last iteration. It is `None` for a peer.
    pub request_us: Option<RequestLatency>,
}

/// The state that all runs share.
pub struct ProcessRunner<'a> {
    /// A symbolic link named `stillpoint` to the binary, which gives the child processes that name.
    executable: PathBuf,
    /// The host directories that `--dir` lets the Wasm programs write to.
    host_directories: Vec<&'a Path>,
    pub cancel_flag: &'a AtomicBool,
    scratch_directory: TempDir,
    progress_bar: ProgressBar,
}

/// Creates a temporary directory that no Wasm program can write to, since it holds results and the script that
/// the JavaScript engines run.
fn create_scratch_directory(writable_directories: &WritableDirectories) -> anyhow::Result<TempDir> {
    let default_root = std::env::temp_dir();
    // If a program can write to the root directory, no other choice would be safer.
    if !writable_directories.is_guest_writable(&default_root)?
        || writable_directories.is_guest_writable("/".as_ref())?
    {
        return Ok(tempfile::tempdir()?);
    }
    for root in TEMPORARY_ROOTS {
        if let Ok(false) = writable_directories.is_guest_writable(root.as_ref())
            && let Ok(scratch_directory) = tempfile::tempdir_in(root)
        {
            return Ok(scratch_directory);
        }
    }
    anyhow::bail!("a program may write to {}; set TMPDIR to another directory", default_root.display())
}

impl<'a> ProcessRunner<'a> {
    pub fn new(
        executable: &Path,
        host_directories: Vec<&'a Path>,
        cancel_flag: &'a AtomicBool,
    ) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{elapsed:>4} {bar:30} {pos}/{len} runs  {wide_msg}")?;
        let writable_directories = WritableDirectories::open(host_directories.iter().copied())?;
        let scratch_directory =
            create_scratch_directory(&writable_directories).context("cannot make a temporary directory")?;
        let link_directory = scratch_directory.path().join("bin");
        let link_path = link_directory.join("stillpoint");
        std::fs::create_dir(link_directory)?;
        std::os::unix::fs::symlink(std::path::absolute(executable)?, &link_path)?;
        Ok(Self {
            executable: link_path,
            host_directories,
            cancel_flag,
            scratch_directory,
            progress_bar: ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear),
        })
    }

    pub fn get_scratch_path(&self) -> &Path {
        self.scratch_directory.path()
    }

    /// Adds `run_count` to the length of the progress bar.
    pub fn add_expected_runs(&self, run_count: usize) {
        self.progress_bar.inc_length(run_count as u64);
    }

    /// Advances the progress bar for an expected run that is not executed.
    pub fn count_skipped_run(&self) {
        self.progress_bar.inc(1);
    }

    pub fn start_session(&'a self, benchmark: &'a Benchmark) -> anyhow::Result<BenchmarkSession<'a>> {
        let module_path = benchmark.ensure_module_file(self.get_scratch_path())?;
        Ok(BenchmarkSession { runner: self, benchmark, module_path })
    }
}

/// Executes the runs of one benchmark.
///
/// Each method returns a nested result. The inner error is a failed run, which is part of the results.
/// The outer error means that no run could be executed, or that the runs were cancelled.
pub struct BenchmarkSession<'a> {
    pub runner: &'a ProcessRunner<'a>,
    pub benchmark: &'a Benchmark,
    module_path: PathBuf,
}

impl BenchmarkSession<'_> {
    /// Runs the benchmark once on Stillpoint. If the run succeeds, its events are replayed to `listener`.
    pub fn run_stillpoint(
        &self,
        configuration: &Configuration,
        iteration_count: usize,
        timeout: Duration,
        listener: &mut dyn FnMut(&Event),
    ) -> anyhow::Result<Result<RunResult, RunFailure>> {
        let invocation = &self.benchmark.invocation;
        let scratch_directory = self.runner.get_scratch_path();
        let stats_path = scratch_directory.join("stats.json");
        let events_path = scratch_directory.join("events.jsonl");

        let mut command = Command::new(&self.runner.executable);
        command.arg("run").args(configuration.to_arguments());
        command.arg("--stats").arg(&stats_path);
        command.arg("--events").arg(&events_path);
        command.arg(format!("--threads={}", invocation.thread_count));
        command.arg(format!("--iterations={iteration_count}"));
        let output = if invocation.thread_count > 1 {
            command.arg("--stdout-dir").arg(scratch_directory);
            CapturedOutput::with_instances(scratch_directory, invocation.thread_count)?
        } else {
            CapturedOutput::new()?
        };
        command.args(invocation.to_run_options()).arg(&self.module_path).args(invocation.iter_arguments());

        let mut outcome = self.run_command(&configuration.label, command, output, timeout)?;
        if let Ok(run) = &mut outcome {
            read_stats_and_events(run, &stats_path, &events_path, listener)
                .context("cannot read the `--stats` and `--events` files of a run")?;
        }
        Ok(outcome)
    }

    /// Runs the benchmark once on `peer`.
    pub fn run_peer(
        &self,
        peer: &PeerEngine,
        timeout: Duration,
    ) -> anyhow::Result<Result<RunResult, RunFailure>> {
        let scratch_directory = self.runner.get_scratch_path();
        let command = match peer.build_command(self.benchmark, scratch_directory)? {
            Ok(command) => command,
            Err(failure) => return Ok(Err(failure)),
        };
        let mut outcome = self.run_command(&peer.label, command, CapturedOutput::new()?, timeout)?;
        if let Ok(run) = &mut outcome {
            run.timeline = peers::read_logged_pauses(scratch_directory);
        }
        Ok(outcome)
    }

    fn run_command(
        &self,
        label: &str,
        mut command: Command,
        output: CapturedOutput,
        timeout: Duration,
    ) -> anyhow::Result<Result<RunResult, RunFailure>> {
        let progress_message = format!("{}: {label}", self.benchmark.name).escape_debug().to_string();
        self.runner.progress_bar.set_message(progress_message);
        // The directories are opened again to validate them. An earlier run may have replaced one with a
        // symbolic link, which a peer would follow.
        let stdin_result = WritableDirectories::open(self.runner.host_directories.iter().copied())
            .map_err(anyhow::Error::from)
            .and_then(|directories| Ok(self.benchmark.invocation.open_stdin_file(&directories)?));
        let stdin_file = match stdin_result {
            Ok(stdin_file) => stdin_file,
            Err(error) => {
                self.runner.count_skipped_run();
                return Ok(Err(RunFailure::new(RunFailureKind::Failed, error)));
            }
        };
        let output = output.with_secrets(&self.benchmark.invocation);
        let outcome = process::run_child(&mut command, stdin_file, &output, timeout, self.runner.cancel_flag)
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        self.runner.progress_bar.inc(1);
        Ok(match outcome {
            Ok(usage) => Ok(RunResult { usage, output: output.compute_digest()?, ..RunResult::default() }),
            Err(failure) => Err(failure),
        })
    }
}

/// Fills in `run` from the files that the child wrote. `listener` receives all events, whereas the
/// timeline excludes those of the warm-up: the iterations before the last.
fn read_stats_and_events(
    run: &mut RunResult,
    stats_path: &Path,
    events_path: &Path,
    listener: &mut dyn FnMut(&Event),
) -> anyhow::Result<()> {
    let stats: RunStats = serde_json::from_slice(&std::fs::read(stats_path)?)?;
    let warm_up_end_ns = stats.warm_up.as_ref().map_or(0, |warm_up| warm_up.end_ns);

    let mut timeline = Timeline::default();
    let events_reader = BufReader::new(File::open(events_path)?);
    for event in serde_json::Deserializer::from_reader(events_reader).into_iter() {
        let event: Event = event?;
        listener(&event);
        if let Some(start_ns) = event.start_ns.checked_sub(warm_up_end_ns) {
            timeline.on_event(&Event { start_ns, ..event });
        }
    }

    run.metrics = metrics::compute_metrics(&stats, &timeline);
    if let Some(warm_up) = stats.warm_up {
        run.iterations_s = warm_up.iterations_s;
        run.iterations_s.push(run.metrics["run_s"]);
    }
    // Only `occupancy`, the bytes in use at each collection, is downsampled. Percentiles and the MMU curve are
    // computed later from the pauses, so they must be complete.
    timeline.occupancy = timeline.downsample().occupancy;
    run.timeline = Some(timeline);
    run.request_us = stats.request_us;
    Ok(())
}
