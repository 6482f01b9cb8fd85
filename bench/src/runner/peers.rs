//! Builds the commands that run a benchmark on a peer engine.
//!
//! V8 (through Node.js), JavaScriptCore (through Bun) and Wasmtime run the same module, with shims for the
//! imports that `stillpoint run` provides. HotSpot runs the same program compiled to a jar.

use super::benchmark::Benchmark;
use super::captured_output::CapturedOutput;
use super::outcome::{RunFailure, RunFailureKind};
use super::process;
use super::timeline::{Pause, Timeline};
use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use stillpoint_launcher::{EnvironmentVariable, Invocation};
use wasmparser::{Parser, Payload};

/// The script that instantiates and calls a module under Node.js or Bun.
const HARNESS_SOURCE: &str = include_str!("peers/harness.mjs");
const HARNESS_FILE_NAME: &str = "harness.mjs";
/// Stops Bun from loading `bunfig.toml` and `.env` from the working directory, which a program may be able to
/// write to. `bunfig.toml` can name scripts that Bun runs outside the WASI sandbox.
const BUN_ISOLATION_OPTIONS: [&str; 2] = ["--config=/dev/null", "--no-env-file"];
/// The name and the text of each module that Wasmtime preloads. Its command line can supply imports only
/// from other modules.
const WASMTIME_SHIMS: [(&str, &str); 3] = [
    ("bench", r#"(module (func (export "start")) (func (export "end")))"#),
    ("stillpoint", r#"(module (func (export "request_start")) (func (export "request_end")))"#),
    ("spectest", include_str!("peers/spectest.wat")),
];
/// A minimal module that fails on an engine without support for Wasm GC.
const GC_PROBE_MODULE: &str = r#"(module (type $t (struct)) (func (export "main") (drop (struct.new $t))))"#;
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// The module that a peer runs, in the scratch directory.
const MODULE_FILE_NAME: &str = "module.wasm";
/// HotSpot's safepoint log, in the scratch directory.
const PAUSE_LOG_FILE_NAME: &str = "safepoints.log";

/// The label and the command line of each engine, with its default options and with a large initial heap.
/// Bun has no command-line option for the initial heap size.
const DEFAULT_PEERS: [(&str, &str); 5] = [
    ("V8", "node"),
    (
        "V8 tuned",
        "node --min-semi-space-size=64 --max-semi-space-size=64 --initial-old-space-size=1024 --max-old-space-size=16384",
    ),
    ("JavaScriptCore", "bun"),
    ("Wasmtime", "wasmtime"),
    ("Wasmtime tuned", "wasmtime -O gc-heap-initial-size=1073741824"),
];

/// A supported engine. It is parsed from, and displayed as, the name of its executable.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
enum PeerKind {
    Node,
    Bun,
    Wasmtime,
    Java,
}

/// An engine other than Stillpoint, with its options.
#[derive(Clone, Debug)]
pub struct PeerEngine {
    pub(crate) label: String,
    pub(crate) options: Vec<String>,
    kind: PeerKind,
}

impl PeerEngine {
    /// Parses `command_line`, which is the name of an executable followed by its options.
    pub fn new(label: &str, command_line: &[String]) -> Result<Self, &'static str> {
        let kind = command_line
            .first()
            .and_then(|executable| executable.parse().ok())
            .ok_or("a peer's command must be `node`, `bun`, `wasmtime` or `java`")?;
        Ok(Self { label: label.to_owned(), options: command_line[1..].to_vec(), kind })
    }

    /// Returns V8, JavaScriptCore and Wasmtime with default options, and V8 and Wasmtime with tuned options.
    pub fn get_defaults() -> Vec<Self> {
        let parse_peer = |(label, command_line): (&str, &str)| {
            let command_line: Vec<_> = command_line.split(' ').map(String::from).collect();
            Self::new(label, &command_line)
        };
        DEFAULT_PEERS.into_iter().flat_map(parse_peer).collect()
    }

    pub(crate) fn runs_jars(&self) -> bool {
        self.kind == PeerKind::Java
    }

    pub(crate) fn to_command_line(&self) -> Vec<String> {
        [&[self.kind.to_string()], &self.options[..]].concat()
    }

    /// Returns the engine's version, or the reason that the engine is unusable. Either is stored with the
    /// results. Also writes the JavaScript harness and the Wasmtime shims to `scratch_directory`, for later
    /// runs.
    pub(crate) fn probe_version(
        &self,
        scratch_directory: &Path,
        cancel_flag: &AtomicBool,
    ) -> anyhow::Result<Result<String, String>> {
        let executable = self.kind.to_string();
        let Ok(output) = Command::new(&executable).arg("--version").output() else {
            return Ok(Err(format!("`{executable}` is not on PATH")));
        };
        let stdout = String::from_utf8_lossy(&output.stdout);
        let first_line = stdout.lines().next().unwrap_or("");
        let version = format!("{executable} {}", first_line.trim_start_matches(&executable).trim());

        write_support_files(scratch_directory)?;
        let probe = Benchmark::from_text("probe".into(), GC_PROBE_MODULE.into(), "main", None);
        // The probe has no jar, so HotSpot gets no command and is not probed.
        if let Ok(mut command) = self.build_command(&probe, scratch_directory)?
            && let Err(failure) =
                process::run_child(&mut command, None, &CapturedOutput::new()?, PROBE_TIMEOUT, cancel_flag)?
        {
            return Ok(Err(format!("{version} cannot run a Wasm GC module: {}", failure.detail)));
        }
        Ok(Ok(version))
    }

    /// Returns the command for one run of `benchmark`, or the reason that this engine cannot run it.
    pub(crate) fn build_command(
        &self,
        benchmark: &Benchmark,
        scratch_directory: &Path,
    ) -> io::Result<Result<Command, RunFailure>> {
        // A variable without an explicit value is passed by name only, and the peer reads it from the
        // environment that it inherits. One that is unset there is omitted.
        let mut invocation = benchmark.invocation.clone();
        invocation.variables.retain(|variable| variable.get_value().is_some());

        let skip_run = |reason| Ok(Err(RunFailure::new(RunFailureKind::Skipped, reason)));
        let Ok(binary) = benchmark.read_binary() else { return skip_run("the module cannot be read") };
        if !is_valid_utf8(&invocation) {
            return skip_run("only Stillpoint takes arguments and variables that are not UTF-8");
        }
        if invocation.thread_count > 1 || has_stillpoint_only_imports(&binary) {
            return skip_run("only Stillpoint runs several threads on one heap, or collects on request");
        }
        std::fs::write(scratch_directory.join(MODULE_FILE_NAME), binary)?;

        let command = match (self.kind, &benchmark.jar_path) {
            (PeerKind::Node | PeerKind::Bun, _) => self.build_harness_command(&invocation, scratch_directory),
            (PeerKind::Wasmtime, _) => self.build_wasmtime_command(&invocation, scratch_directory),
            (PeerKind::Java, Some(jar_path)) => {
                self.build_java_command(&invocation, jar_path, scratch_directory)
            }
            (PeerKind::Java, None) => return skip_run("the program has no `jar`"),
        };
        // The log of an earlier run must not be attributed to this one.
        _ = std::fs::remove_file(scratch_directory.join(PAUSE_LOG_FILE_NAME));
        Ok(Ok(command))
    }

    /// Returns the command for one run of `benchmark`, for a caller that spawns the process itself. Writes the
    /// files that the command reads to `scratch_directory`, replacing those of any earlier command.
    pub fn prepare_command(
        &self,
        benchmark: &Benchmark,
        scratch_directory: &Path,
    ) -> anyhow::Result<Command> {
        write_support_files(scratch_directory)?;
        self.build_command(benchmark, scratch_directory)?.map_err(anyhow::Error::msg)
    }

    fn build_harness_command(&self, invocation: &Invocation, scratch_directory: &Path) -> Command {
        let arguments: Vec<_> = invocation.iter_arguments().map(OsStr::to_string_lossy).collect();
        let variables: Vec<_> = invocation
            .variables
            .iter()
            .map(|variable| {
                (variable.name.to_str(), variable.literal_value.as_deref().and_then(OsStr::to_str))
            })
            .collect();
        let directories: Vec<_> = invocation
            .directories
            .iter()
            .map(|(host_path, guest_path)| (guest_path, host_path.to_string_lossy()))
            .collect();
        let invocation_json = serde_json::json!({
            "invoke": invocation.export_name,
            "args": arguments,
            "env": variables,
            "dirs": directories,
            "trapUnknown": invocation.traps_unknown_imports(),
        });
        let mut command = Command::new(self.kind.to_string());
        if self.kind == PeerKind::Bun {
            command.args(BUN_ISOLATION_OPTIONS);
        }
        command.arg("--no-warnings").args(&self.options);
        command.arg(scratch_directory.join(HARNESS_FILE_NAME));
        command.arg(scratch_directory.join(MODULE_FILE_NAME));
        command.arg(invocation_json.to_string());
        command
    }

    fn build_wasmtime_command(&self, invocation: &Invocation, scratch_directory: &Path) -> Command {
        let mut command = Command::new(self.kind.to_string());
        command.args(["run", "-C", "cache=n", "-W", "gc,function-references,exceptions,tail-call"]);
        command.args(&self.options);
        for (name, _) in WASMTIME_SHIMS {
            command.arg(format!("--preload={name}={}", scratch_directory.join(name).display()));
        }
        if invocation.traps_unknown_imports() {
            command.arg("-Wunknown-imports-trap");
        }
        command.args(invocation.to_wasmtime_compatible_options());
        command.arg(scratch_directory.join(MODULE_FILE_NAME)).args(invocation.iter_arguments());
        command
    }

    fn build_java_command(
        &self,
        invocation: &Invocation,
        jar_path: &Path,
        scratch_directory: &Path,
    ) -> Command {
        let log_path = scratch_directory.join(PAUSE_LOG_FILE_NAME);
        let mut command = Command::new(self.kind.to_string());
        command.args(&self.options);
        command.arg(format!("-Xlog:safepoint:file=\"{}\":uptimenanos:filecount=0", log_path.display()));
        for variable in &invocation.variables {
            if let Some(value) = variable.get_value() {
                command.env(&variable.name, value);
            }
        }
        command.arg("-jar").arg(jar_path).args(invocation.iter_arguments());
        command
    }
}

/// Writes the JavaScript harness and the Wasmtime shims to `scratch_directory`.
fn write_support_files(scratch_directory: &Path) -> anyhow::Result<()> {
    std::fs::write(scratch_directory.join(HARNESS_FILE_NAME), HARNESS_SOURCE)?;
    for (name, text) in WASMTIME_SHIMS {
        std::fs::write(scratch_directory.join(name), wat::parse_str(text)?)?;
    }
    Ok(())
}

/// Returns whether all options, arguments and variable values of `invocation` are valid UTF-8.
fn is_valid_utf8(invocation: &Invocation) -> bool {
    let arguments = invocation.iter_arguments().map(Into::into);
    let values = invocation.variables.iter().filter_map(EnvironmentVariable::get_value);
    invocation.to_run_options().chain(arguments).chain(values).all(|text| text.to_str().is_some())
}

/// Returns whether `binary` has a `stillpoint` import other than `request_start` and `request_end`, which have
/// shims.
fn has_stillpoint_only_imports(binary: &[u8]) -> bool {
    Parser::new(0).parse_all(binary).map_while(Result::ok).any(|payload| {
        let Payload::ImportSection(section) = payload else { return false };
        let mut imports = section.into_imports().map_while(Result::ok);
        imports.any(|import| import.module == "stillpoint" && !import.name.starts_with("request_"))
    })
}

/// Parses one line of HotSpot's safepoint log, whose timestamp is the end of the safepoint.
fn parse_safepoint_line(line: &str) -> Option<Pause> {
    let parse_ns_after = |prefix| {
        let (_, rest) = line.split_once(prefix)?;
        // The number is followed by " ns" or "ns".
        let digits = rest.split([' ', 'n']).next()?;
        digits.parse::<u64>().ok()
    };
    let end_ns = parse_ns_after("[")?;
    let duration_ns = parse_ns_after("Total: ")?;
    Some(Pause { start_ns: end_ns.saturating_sub(duration_ns), duration_ns, kind: None })
}

/// Returns the pauses of the most recent peer run, or `None` if that engine writes no pause log.
pub fn read_logged_pauses(scratch_directory: &Path) -> Option<Timeline> {
    let log = std::fs::read_to_string(scratch_directory.join(PAUSE_LOG_FILE_NAME)).ok()?;
    Some(Timeline { pauses: log.lines().filter_map(parse_safepoint_line).collect(), ..Timeline::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hotspot_pause_duration_is_safepoint_total() {
        let line = "[9000ns] Safepoint \"G1CollectForAllocation\", Time since last: 50 ns, Reaching safepoint: 20 ns, \
                    At safepoint: 670 ns, Leaving safepoint: 10 ns, Total: 700 ns, Threads: 0 runnable, 11 total";
        let pause = parse_safepoint_line(line).unwrap();
        assert_eq!(pause.start_ns, 8300);
        assert_eq!(pause.duration_ns, 700);
    }
}
