//! Ranks the kernels of `bench/kernels` by Stillpoint's time relative to the fastest Wasm peer.
//!
//!     cargo run -p stillpoint-bench --example kernels -- STILLPOINT PROGRAM.wasm...

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use statrs::statistics::Statistics;
use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::process::Command;
use stillpoint_bench::{Benchmark, PeerEngine};
use stillpoint_launcher::Invocation;

const STILLPOINT: &str = "Stillpoint";
const BASELINE: &str = "baseline";
const V8: &str = "V8";
const JAVASCRIPTCORE: &str = "JavaScriptCore";
const HOTSPOT: &str = "HotSpot";
/// The label and the command line of each peer.
const PEERS: [(&str, &str); 3] =
    [(V8, "node"), (JAVASCRIPTCORE, "bun"), (HOTSPOT, "java -XX:+UseParallelGC")];

/// Ranks kernels by Stillpoint's time relative to the fastest Wasm peer.
#[derive(Parser)]
struct Arguments {
    /// The `stillpoint` executable to measure
    stillpoint: PathBuf,
    /// The kernel programs. HotSpot runs NAME.jar if it is next to NAME.wasm
    #[arg(required = true, value_name = "PROGRAM.wasm")]
    programs: Vec<PathBuf>,
    /// A second `stillpoint` executable to compare with
    #[arg(long, value_name = "EXECUTABLE")]
    baseline: Option<PathBuf>,
    /// The number of runs of each program on each engine
    #[arg(long = "runs", value_name = "N", default_value = "3")]
    run_count: NonZeroUsize,
}

enum Launcher {
    Stillpoint(PathBuf),
    Peer(PeerEngine),
}

struct Engine {
    label: &'static str,
    launcher: Launcher,
}

/// The parsed standard output of one run.
struct ProgramOutput {
    microseconds_by_kernel: BTreeMap<String, NonZeroU32>,
    checksum: String,
}

struct Kernel {
    name: String,
    /// The best time of each engine that ran the kernel, by label.
    best_microseconds: BTreeMap<&'static str, NonZeroU32>,
}

impl Engine {
    fn run_program(&self, module_path: &Path) -> Result<ProgramOutput> {
        let scratch_directory = tempfile::tempdir()?;
        let mut command = match &self.launcher {
            Launcher::Stillpoint(executable) => {
                let mut command = Command::new(executable);
                command.arg("run").arg(module_path);
                command
            }
            Launcher::Peer(peer) => {
                let invocation = Invocation { module_path: module_path.into(), ..Invocation::default() };
                let benchmark = Benchmark::from_file(invocation)?.with_jar(module_path.with_extension("jar"));
                peer.prepare_command(&benchmark, scratch_directory.path())?
            }
        };
        let output =
            command.output().with_context(|| format!("cannot run `{}`", command.get_program().display()))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}\n{}", output.status, stderr.trim_end());
        parse_output(&String::from_utf8_lossy(&output.stdout))
    }
}

impl Kernel {
    /// Returns Stillpoint's time divided by that of the engine `label`, if that engine ran the kernel.
    fn compute_ratio(&self, label: &str) -> Option<f64> {
        let microseconds = self.best_microseconds.get(label)?;
        Some(f64::from(self.best_microseconds[STILLPOINT].get()) / f64::from(microseconds.get()))
    }

    /// Returns Stillpoint's time divided by that of the fastest Wasm peer.
    fn compute_wasm_ratio(&self) -> f64 {
        [V8, JAVASCRIPTCORE].into_iter().filter_map(|label| self.compute_ratio(label)).fold(0.0, f64::max)
    }
}

fn create_engines(arguments: &Arguments) -> Result<Vec<Engine>> {
    let mut engines =
        vec![Engine { label: STILLPOINT, launcher: Launcher::Stillpoint(arguments.stillpoint.clone()) }];
    if let Some(executable) = &arguments.baseline {
        engines.push(Engine { label: BASELINE, launcher: Launcher::Stillpoint(executable.clone()) });
    }
    for (label, command_line) in PEERS {
        let command_line: Vec<_> = command_line.split(' ').map(String::from).collect();
        let peer = PeerEngine::new(label, &command_line).map_err(anyhow::Error::msg)?;
        engines.push(Engine { label, launcher: Launcher::Peer(peer) });
    }
    Ok(engines)
}

fn parse_output(stdout: &str) -> Result<ProgramOutput> {
    let mut lines = stdout.lines();
    let Some(checksum) = lines.next_back().and_then(|line| line.strip_prefix("checksum ")) else {
        bail!("the last line of output is not `checksum N`");
    };
    let mut microseconds_by_kernel = BTreeMap::new();
    for line in lines {
        let Some((name, Ok(microseconds))) = line.split_once(' ').map(|(name, time)| (name, time.parse()))
        else {
            bail!("expected `NAME MICROSECONDS` with a positive time, found {line:?}");
        };
        let previous_time = microseconds_by_kernel.insert(name.to_owned(), microseconds);
        ensure!(previous_time.is_none(), "two kernels are named `{name}`");
    }
    ensure!(!microseconds_by_kernel.is_empty(), "the output lists no kernels");
    Ok(ProgramOutput { microseconds_by_kernel, checksum: checksum.to_owned() })
}

/// Runs the program `run_count` times on each engine. The engines alternate, so that a change in background
/// load affects all of them.
fn measure_program(module_path: &Path, engines: &[Engine], run_count: usize) -> Result<Vec<Kernel>> {
    let has_jar = module_path.with_extension("jar").exists();
    let mut outputs: Vec<(&str, ProgramOutput)> = Vec::new();
    for run_number in 1..=run_count {
        eprintln!("{}: run {run_number} of {run_count}", module_path.display());
        for engine in engines.iter().filter(|engine| has_jar || engine.label != HOTSPOT) {
            let label = engine.label;
            let output =
                engine.run_program(module_path).with_context(|| format!("the run on {label} failed"))?;
            if let Some((first_label, first_output)) = outputs.first() {
                check_outputs_agree((first_label, first_output), (label, &output))?;
            }
            outputs.push((label, output));
        }
    }

    let program_name = module_path.file_stem().unwrap_or_default().display();
    let mut kernels = BTreeMap::new();
    for (label, output) in outputs {
        for (name, microseconds) in output.microseconds_by_kernel {
            let kernel = kernels.entry(name).or_insert_with_key(|name| Kernel {
                name: format!("{program_name}/{name}"),
                best_microseconds: BTreeMap::new(),
            });
            let best_microseconds = kernel.best_microseconds.entry(label).or_insert(microseconds);
            *best_microseconds = microseconds.min(*best_microseconds);
        }
    }
    Ok(kernels.into_values().collect())
}

fn check_outputs_agree(
    (expected_label, expected): (&str, &ProgramOutput),
    (actual_label, actual): (&str, &ProgramOutput),
) -> Result<()> {
    ensure!(
        actual.checksum == expected.checksum,
        "the checksums differ: {} on {expected_label}, {} on {actual_label}",
        expected.checksum,
        actual.checksum
    );
    ensure!(
        actual.microseconds_by_kernel.keys().eq(expected.microseconds_by_kernel.keys()),
        "the kernel names differ between {expected_label} and {actual_label}"
    );
    Ok(())
}

fn print_rows(kernels: &[Kernel], engines: &[Engine]) {
    let name_width = kernels.iter().map(|kernel| kernel.name.len()).max().unwrap_or(0);
    println!(
        "Best times in microseconds. The ratio is Stillpoint's time over that of the fastest Wasm peer.\n"
    );
    print!("{:name_width$}  {:>6}", "kernel", "ratio");
    for engine in engines {
        print!("  {:>7}", engine.label);
    }
    println!();
    for kernel in kernels {
        print!("{:name_width$}  {:6.2}", kernel.name, kernel.compute_wasm_ratio());
        for engine in engines {
            let cell = kernel.best_microseconds.get(engine.label).map_or("-".into(), ToString::to_string);
            print!("  {cell:>width$}", width = engine.label.len().max(7));
        }
        println!();
    }
}

fn print_summary(kernels: &[Kernel], engines: &[Engine]) {
    let print_mean = |label: &str, ratios: Vec<f64>| {
        if !ratios.is_empty() {
            println!("  {label:17} {:5.2}  ({} kernels)", ratios.iter().geometric_mean(), ratios.len());
        }
    };
    println!("\nGeometric mean of Stillpoint's time over each engine's. Below 1, Stillpoint is faster.");
    for engine in engines.iter().filter(|engine| engine.label != STILLPOINT) {
        print_mean(
            engine.label,
            kernels.iter().filter_map(|kernel| kernel.compute_ratio(engine.label)).collect(),
        );
    }
    print_mean("fastest Wasm peer", kernels.iter().map(Kernel::compute_wasm_ratio).collect());
    let slower_count = kernels.iter().filter(|kernel| kernel.compute_ratio(V8) > Some(1.0)).count();
    println!("\n{slower_count} of {} kernels are slower than on V8.", kernels.len());
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let engines = create_engines(&arguments)?;
    let mut kernels = Vec::new();
    for module_path in &arguments.programs {
        let program_kernels = measure_program(module_path, &engines, arguments.run_count.get())
            .with_context(|| format!("cannot measure {}", module_path.display()))?;
        kernels.extend(program_kernels);
    }
    kernels.sort_by(|left, right| right.compute_wasm_ratio().total_cmp(&left.compute_wasm_ratio()));
    print_rows(&kernels, &engines);
    print_summary(&kernels, &engines);
    Ok(())
}
