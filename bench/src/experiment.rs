//! The specification of a comparison, its TOML form, and its execution.
//!
//! Each run is a new process, whose result is immediately appended to a file, the *journal*. A run that is
//! already in the journal is not repeated, so an interrupted experiment can be resumed. The *manifest* is a
//! second file, which records the experiment's parameters.

mod experiment_runner;
mod minimum_heap;
mod toml_reader;
mod toml_writer;

pub use experiment_runner::RunEnvironment;

use crate::results::{Manifest, ProgramInfo};
use crate::runner::benchmark::Benchmark;
use crate::runner::configuration::Configuration;
use crate::runner::peers::PeerEngine;
use crate::statistics::MIN_SAMPLE_COUNT;
use anyhow::{bail, ensure};
use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;
use stillpoint_launcher::files::WritableDirectories;

/// The benchmarks and configurations to compare, and the parameters of the measurement.
#[derive(Clone, Debug)]
pub struct Experiment {
    /// The programs, whose names must be unique.
    pub benchmarks: Vec<Benchmark>,
    /// The Stillpoint configurations that run each program.
    pub configurations: Vec<Configuration>,
    /// The other engines that run each program.
    pub peers: Vec<PeerEngine>,
    /// The number of measured rounds. A round runs each configuration once at each heap limit.
    pub run_count: u16,
    /// The number of unmeasured rounds before those. The default is one, or zero with `heap_multiples`,
    /// since the search for the minimum heap then serves as the warm-up.
    pub warmup_rounds: Option<u16>,
    /// The number of times that each process runs its program. Only the last iteration is measured.
    pub iteration_count: u16,
    /// The heap limits, as multiples of each program's minimum heap. If it is empty, no `--heap` is added.
    pub heap_multiples: Vec<f64>,
    /// The time limit for one run.
    pub timeout: Duration,
    /// Whether all runs of a program must produce the same output.
    pub should_check_output: bool,
    /// Whether to measure false retention and floating garbage.
    pub should_audit: bool,
}

impl Default for Experiment {
    fn default() -> Self {
        Self {
            benchmarks: Vec::new(),
            configurations: Vec::new(),
            peers: Vec::new(),
            run_count: Self::DEFAULT_RUN_COUNT,
            warmup_rounds: None,
            iteration_count: 1,
            heap_multiples: Vec::new(),
            timeout: Duration::from_mins(5),
            should_check_output: true,
            should_audit: false,
        }
    }
}

impl Experiment {
    /// The number of timed rounds, unless the user gives one.
    pub const DEFAULT_RUN_COUNT: u16 = 6;
    /// The heap multiples of `--sweep`.
    pub const SWEEP_HEAP_MULTIPLES: [f64; 6] = [1.25, 1.5, 2.0, 3.0, 4.0, 6.0];
    const HEAP_MULTIPLE_RANGE: RangeInclusive<f64> = 1.0..=1000.0;

    /// Returns `multiple` if it is a valid element of [`Self::heap_multiples`].
    pub fn check_heap_multiple(multiple: f64) -> Result<f64, &'static str> {
        if Self::HEAP_MULTIPLE_RANGE.contains(&multiple) {
            Ok(multiple)
        } else {
            Err("a multiple of the minimum heap must be from 1 to 1000")
        }
    }

    /// Checks that the experiment can be run.
    pub fn validate(&self) -> Result<(), &'static str> {
        let heap_limits: HashSet<_> =
            self.configurations.iter().map(|configuration| configuration.settings.get("heap")).collect();
        if !self.heap_multiples.is_empty() && heap_limits.len() > 1 {
            return Err("all configurations get the same heaps, so they cannot differ in --heap");
        }
        if usize::from(self.run_count) < MIN_SAMPLE_COUNT {
            return Err("`runs` must be at least 2 for a confidence interval");
        }
        if self.iteration_count == 0 {
            return Err("`iterations` must be at least 1");
        }
        if self.configurations.is_empty() {
            return Err("there are no configurations");
        }
        if self.benchmarks.is_empty() {
            return Err("there are no programs");
        }
        if self.iteration_count > 1 && !self.peers.is_empty() {
            return Err("peers are timed as whole processes, so `iterations` must be 1");
        }
        Ok(())
    }

    /// Returns the paths that the experiment reads: the modules, their standard inputs, and the jars that HotSpot
    /// runs instead of them.
    pub fn get_input_paths(&self) -> impl Iterator<Item = &Path> {
        self.benchmarks
            .iter()
            .flat_map(|benchmark| {
                [
                    benchmark.get_file_path(),
                    benchmark.invocation.stdin_path.as_deref(),
                    benchmark.jar_path.as_deref(),
                ]
            })
            .flatten()
    }

    /// Returns the host directories that `--dir` makes accessible to the programs.
    pub(crate) fn get_host_directories(&self) -> impl Iterator<Item = &Path> {
        self.benchmarks.iter().flat_map(|benchmark| benchmark.invocation.get_host_directories())
    }

    /// Returns the directories that any of the programs can write to. Fails if one of them contains a jar
    /// that a peer runs.
    pub fn open_directories(&self) -> anyhow::Result<WritableDirectories> {
        let writable_directories = WritableDirectories::open(self.get_host_directories())?;
        for benchmark in &self.benchmarks {
            if let Some(jar_path) = &benchmark.jar_path
                && self.peers.iter().any(PeerEngine::runs_jars)
                && writable_directories.is_guest_writable(jar_path)?
            {
                bail!(
                    "{}`java` runs {} without a sandbox, and `dir` lets a program replace it",
                    benchmark.format_location_prefix(),
                    jar_path.display()
                );
            }
        }
        Ok(writable_directories)
    }

    pub(crate) fn get_warmup_rounds(&self) -> usize {
        let default_rounds = if self.heap_multiples.is_empty() { 1 } else { 0 };
        self.warmup_rounds.map_or(default_rounds, usize::from)
    }

    /// Returns the heap points, which are the heap limits to measure: the distinct multiples of the minimum
    /// heap in ascending order, followed by `None` if an unlimited heap is measured. A peer's heap cannot be
    /// made equal to Stillpoint's, so peers are compared without a limit.
    pub(crate) fn get_heap_points(&self) -> Vec<Option<f64>> {
        let mut heap_points: Vec<_> = self.heap_multiples.iter().copied().map(Some).collect();
        heap_points.sort_by(|left, right| left.partial_cmp(right).expect("no heap multiple is NaN"));
        heap_points.dedup();
        if heap_points.is_empty() || !self.peers.is_empty() {
            heap_points.push(None);
        }
        heap_points
    }

    /// Checks that this experiment, whose manifest is `current`, can continue the one whose manifest is
    /// `stored`. It may add runs, heap limits and programs.
    pub(crate) fn check_resumable(&self, current: &Manifest, stored: &Manifest) -> anyhow::Result<()> {
        debug_assert_eq!(self.benchmarks.len(), current.programs.len());
        ensure!(
            current.iteration_count == stored.iteration_count,
            "the stored results have {} iterations",
            stored.iteration_count
        );
        check_configurations_unchanged(current, stored)?;
        for (benchmark, program) in self.benchmarks.iter().zip(&current.programs) {
            if let Some(stored_program) =
                stored.programs.iter().find(|candidate| candidate.name == program.name)
            {
                check_program_unchanged(benchmark, program, stored_program)?;
            }
        }
        Ok(())
    }
}

fn format_labels(manifest: &Manifest) -> String {
    let labels: Vec<_> =
        manifest.configurations.iter().map(|configuration| configuration.label.as_str()).collect();
    labels.join(", ")
}

fn check_configurations_unchanged(current: &Manifest, stored: &Manifest) -> anyhow::Result<()> {
    let stored_labels = format_labels(stored);
    ensure!(
        format_labels(current) == stored_labels,
        "the stored results have the configurations {stored_labels}"
    );
    for (configuration, stored_configuration) in current.configurations.iter().zip(&stored.configurations) {
        ensure!(
            configuration.is_equivalent(stored_configuration),
            "configuration `{}` was `{} {}` in the stored results",
            configuration.label,
            stored_configuration.engine,
            stored_configuration.options.join(" ")
        );
    }
    Ok(())
}

fn check_program_unchanged(
    benchmark: &Benchmark,
    current: &ProgramInfo,
    stored: &ProgramInfo,
) -> anyhow::Result<()> {
    let prefix = benchmark.format_location_prefix();
    let name = &stored.name;
    ensure!(
        current.sha256 == stored.sha256,
        "{prefix}{} has changed since its results were stored",
        benchmark.describe_module()
    );
    ensure!(
        benchmark.matches_call(&stored.call),
        "{prefix}`{name}` had `{}` in the stored results",
        benchmark.format_call(&stored.call)
    );
    ensure!(
        current.minimum_heap_bytes == stored.minimum_heap_bytes,
        "{prefix}`{name}` had a different `minimum_heap` in the stored results"
    );
    Ok(())
}
