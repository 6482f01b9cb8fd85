//! Executes those runs of an experiment that are missing from its *journal*, the file that logs each result.
//!
//! Each program goes through four stages: one characterization run, the search for its minimum heap, the
//! timed rounds, and the audits. A round runs each configuration once in each heap, in random order, so
//! that a temporary slowdown of the host affects all configurations equally.
//!
//! The *characterization run* measures the program's mean object size and survival rate, with fixed collector
//! options. A *heap point* is a heap limit, expressed as a multiple of the program's minimum heap, or `None`
//! for no limit.

use super::Experiment;
use super::minimum_heap::{self, MIN_HEAP_BYTES};
use crate::results::audit::AuditSummary;
use crate::results::{
    self, BuildInfo, ConfigurationInfo, FORMAT_VERSION, Journal, JournalEntry, JournalRecord, Manifest,
    ProgramInfo, RunKey, RunPurpose, StoredResults,
};
use crate::runner::benchmark::Benchmark;
use crate::runner::captured_output::compute_sha256;
use crate::runner::configuration::Configuration;
use crate::runner::host::HostInfo;
use crate::runner::outcome::{RunFailure, RunFailureKind};
use crate::runner::peers::PeerEngine;
use crate::runner::session::{BenchmarkSession, ProcessRunner, RunResult};
use anyhow::{Context, bail};
use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

/// In the search for the minimum heap, a heap counts as too small if the run takes this many times as long as
/// without a limit, plus [`SEARCH_TIMEOUT_MARGIN_S`]. A collector that thrashes could otherwise take a very
/// long time to fail.
const SEARCH_TIMEOUT_FACTOR: f64 = 10.0;
/// The constant term of the search timeout, which keeps noise from failing a very short run.
const SEARCH_TIMEOUT_MARGIN_S: f64 = 0.5;
/// The search fails if a heap above this multiple of the peak heap of the run without a limit is still too
/// small.
const MAX_SEARCH_HEAP_FACTOR: u64 = 8;
/// The `heap_bytes` of a run to which the experiment adds no `--heap`.
const NO_HEAP_LIMIT: Option<u64> = None;

/// The inputs of an experiment that are not part of its specification.
#[derive(Clone, Copy)]
pub struct RunEnvironment<'a> {
    /// The `stillpoint` binary.
    pub executable: &'a Path,
    /// The directory that stores the results. If it is `None`, they are temporary.
    pub output_directory: Option<&'a Path>,
    /// The minimum heaps of earlier results by program name, so that this experiment uses the same heap limits.
    pub minimum_heaps: &'a HashMap<String, u64>,
    /// Setting this flag makes the experiment fail promptly, leaving no process or temporary file behind.
    pub cancel_flag: &'a AtomicBool,
}

/// The part of a run's result that later runs depend on. The rest is not kept in memory, since Linux counts
/// this process's memory toward a child's peak RSS.
#[derive(Clone, Copy)]
struct RunSummary {
    wall_s: f64,
    peak_heap_bytes: u64,
    /// The maximum bytes in use after a collection, or the peak heap if there was no collection.
    max_retained_bytes: u64,
}

impl RunSummary {
    fn from_run(run: &RunResult) -> Self {
        let peak_heap_bytes = run.metrics.get("peak_heap_bytes").map_or(0, |&bytes| bytes as u64);
        // `occupancy` has the bytes in use before and after each collection.
        let collections = run.timeline.iter().flat_map(|timeline| &timeline.occupancy);
        let max_retained_bytes =
            collections.map(|occupancy| occupancy.after_bytes as u64).max().unwrap_or(peak_heap_bytes);
        Self { wall_s: run.usage.wall_s, peak_heap_bytes, max_retained_bytes }
    }
}

/// An index of the journal entries of one program.
#[derive(Default)]
struct CompletedRuns {
    runs: HashMap<RunKey, Result<RunSummary, RunFailure>>,
    /// The minimum heap by configuration label, or `None` if the search failed.
    minimum_heaps: HashMap<String, Option<u64>>,
    /// The minimum heap that all configurations share, of which the heap limits are multiples.
    shared_minimum_bytes: Option<u64>,
}

impl CompletedRuns {
    fn add_entry(&mut self, entry: &JournalEntry) {
        match entry {
            JournalEntry::Run { key, outcome, .. } => {
                let summary = outcome.to_result().map(|run| RunSummary::from_run(run));
                self.runs.insert(key.clone(), summary);
            }
            JournalEntry::Minimum { configuration, bytes } => {
                self.minimum_heaps.insert(configuration.clone(), bytes.as_measured().copied());
            }
            JournalEntry::SharedMinimum(bytes) => self.shared_minimum_bytes = Some(*bytes),
        }
    }
}

/// Returns whether a resumed experiment repeats `entry`. A crash or a timeout may have had an external
/// cause, so such a run is retried.
fn should_retry(entry: &JournalEntry) -> bool {
    let failure = match entry {
        // A timeout in a search run with a heap limit only means that the heap is too small.
        JournalEntry::Run {
            key: RunKey { purpose: RunPurpose::Search, heap_bytes: Some(_), .. },
            outcome,
            ..
        } => outcome.as_failure().filter(|failure| failure.kind != RunFailureKind::TimedOut),
        JournalEntry::Run { outcome, .. } => outcome.as_failure(),
        JournalEntry::Minimum { bytes, .. } => bytes.as_failure(),
        JournalEntry::SharedMinimum(_) => None,
    };
    failure.is_some_and(|failure| matches!(failure.kind, RunFailureKind::Crashed | RunFailureKind::TimedOut))
}

/// The engine and the options of a run.
#[derive(Clone, Copy)]
enum BenchmarkTarget<'a> {
    Stillpoint(&'a Configuration),
    Peer(&'a PeerEngine),
}

impl BenchmarkTarget<'_> {
    fn get_label(&self) -> &str {
        match self {
            Self::Stillpoint(configuration) => &configuration.label,
            Self::Peer(peer) => &peer.label,
        }
    }
}

/// A target and its heap limit in bytes. Each round runs every such combination once.
type RoundItem<'a> = (BenchmarkTarget<'a>, Option<u64>);

/// The reason that the search for a minimum heap was aborted.
enum SearchError {
    /// The program failed in a way that a small heap does not explain.
    ProgramFailed(RunFailure),
    /// A run could not be executed or recorded.
    Fatal(anyhow::Error),
}

/// Executes the runs of one program.
struct ProgramRunner<'a, 'b> {
    experiment: &'a Experiment,
    session: BenchmarkSession<'a>,
    program: &'a ProgramInfo,
    build_info: &'a BuildInfo,
    journal: &'a mut Journal<'b>,
    completed: CompletedRuns,
}

impl ProgramRunner<'_, '_> {
    fn record_entry(&mut self, entry: JournalEntry) -> anyhow::Result<()> {
        self.completed.add_entry(&entry);
        self.journal.append(&JournalRecord {
            date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            build_info: self.build_info.clone(),
            program: self.program.name.clone(),
            module_sha256: self.program.sha256.clone(),
            entry,
        })
    }

    /// Returns the outcome of a run. The run is executed and recorded first if the journal lacks it.
    fn run_if_missing(
        &mut self,
        target: BenchmarkTarget,
        heap_bytes: Option<u64>,
        purpose: RunPurpose,
        timeout: Duration,
    ) -> anyhow::Result<Result<RunSummary, RunFailure>> {
        // Only the timed runs were counted in advance, so any other run extends the progress bar.
        if !purpose.is_timed() {
            self.session.runner.add_expected_runs(1);
        }
        let key = RunKey { configuration: target.get_label().to_owned(), heap_bytes, purpose };
        if let Some(outcome) = self.completed.runs.get(&key) {
            self.session.runner.count_skipped_run();
            return Ok(outcome.clone());
        }

        let mut audit = (purpose == RunPurpose::Audit).then(AuditSummary::default);
        let outcome = match target {
            BenchmarkTarget::Peer(peer) => self.session.run_peer(peer, timeout)?,
            BenchmarkTarget::Stillpoint(base_configuration) => {
                let mut configuration = base_configuration.clone();
                if let Some(heap_bytes) = heap_bytes {
                    configuration = configuration.with_option("heap", Some(heap_bytes.to_string()));
                }
                if audit.is_some() {
                    // `--audit` is a flag, so it has no value.
                    configuration = configuration.with_option("audit", None);
                }
                let iteration_count =
                    if purpose.is_timed() { self.experiment.iteration_count.into() } else { 1 };
                self.session.run_stillpoint(&configuration, iteration_count, timeout, &mut |event| {
                    if let Some(audit) = &mut audit {
                        audit.on_event(event);
                    }
                })?
            }
        };
        let outcome = outcome.map(Box::new).into();
        self.record_entry(JournalEntry::Run { key: key.clone(), outcome, audit })?;
        Ok(self.completed.runs[&key].clone())
    }

    /// Runs one step of the search, and returns whether the program finishes in a heap of `heap_bytes`.
    fn try_heap_size(
        &mut self,
        target: BenchmarkTarget,
        heap_bytes: u64,
        timeout: Duration,
    ) -> Result<bool, SearchError> {
        let outcome = self
            .run_if_missing(target, Some(heap_bytes), RunPurpose::Search, timeout)
            .map_err(SearchError::Fatal)?;
        match outcome {
            Ok(_) => Ok(true),
            Err(failure) if matches!(failure.kind, RunFailureKind::Trapped | RunFailureKind::Crashed) => {
                Err(SearchError::ProgramFailed(failure))
            }
            Err(_) => Ok(false),
        }
    }

    /// Searches for the minimum heap of `configuration`. `previous_minimum_bytes` is that of another
    /// configuration, which is usually a close estimate.
    fn find_minimum_heap(
        &mut self,
        configuration: &Configuration,
        previous_minimum_bytes: Option<u64>,
    ) -> anyhow::Result<Result<u64, RunFailure>> {
        let target = BenchmarkTarget::Stillpoint(configuration);
        let unlimited_run =
            match self.run_if_missing(target, NO_HEAP_LIMIT, RunPurpose::Search, self.experiment.timeout)? {
                Ok(summary) => summary,
                Err(failure) => return Ok(Err(failure)),
            };
        let search_timeout_s = SEARCH_TIMEOUT_MARGIN_S + SEARCH_TIMEOUT_FACTOR * unlimited_run.wall_s;
        let timeout = self.experiment.timeout.min(Duration::from_secs_f64(search_timeout_s));
        // The bytes in use after a collection include old garbage, so they overestimate the live data.
        let estimate_bytes = previous_minimum_bytes.unwrap_or(unlimited_run.max_retained_bytes / 2);
        let is_estimate_close = previous_minimum_bytes.is_some();
        let peak_bytes =
            unlimited_run.peak_heap_bytes.max(configuration.get_nursery_bytes()).max(MIN_HEAP_BYTES);
        let max_bytes = MAX_SEARCH_HEAP_FACTOR * peak_bytes;

        let search_result =
            minimum_heap::find_minimum(estimate_bytes, is_estimate_close, max_bytes, |heap_bytes| {
                self.try_heap_size(target, heap_bytes, timeout)
            });
        match search_result {
            Ok(Some(minimum_bytes)) => Ok(Ok(minimum_bytes)),
            Ok(None) => {
                let detail = format!("even in {MAX_SEARCH_HEAP_FACTOR} times its peak heap without a limit");
                Ok(Err(RunFailure::new(RunFailureKind::OutOfMemory, detail)))
            }
            Err(SearchError::ProgramFailed(failure)) => Ok(Err(failure)),
            Err(SearchError::Fatal(error)) => Err(error),
        }
    }

    /// Returns the smallest heap in which every configuration runs, ignoring those whose search fails. A
    /// configuration without a collector counts only if no other configuration has a minimum heap.
    fn find_shared_minimum_heap(&mut self) -> anyhow::Result<Option<u64>> {
        let mut previous_minimum_bytes = None;
        let mut max_with_collector = None;
        let mut max_without_collector = None;
        for configuration in &self.experiment.configurations {
            let label = &configuration.label;
            if !self.completed.minimum_heaps.contains_key(label) {
                let bytes = self.find_minimum_heap(configuration, previous_minimum_bytes)?.into();
                self.record_entry(JournalEntry::Minimum { configuration: label.clone(), bytes })?;
            }
            let Some(minimum_bytes) = self.completed.minimum_heaps[label] else { continue };
            previous_minimum_bytes = Some(minimum_bytes);
            if configuration.has_collector() {
                max_with_collector = Some(minimum_bytes).max(max_with_collector);
            } else {
                max_without_collector = Some(minimum_bytes).max(max_without_collector);
            }
        }
        Ok(max_with_collector.or(max_without_collector))
    }

    /// Returns the heap limit in bytes for each heap point, where `None` is unlimited. The minimum heap that
    /// the points multiply comes from the journal, else from `known_minimum_bytes`, else from a search. If the
    /// search fails, the result contains only the unlimited heap point, if there is one.
    fn resolve_heap_sizes(&mut self, known_minimum_bytes: Option<u64>) -> anyhow::Result<Vec<Option<u64>>> {
        if !self.experiment.heap_multiples.is_empty() && self.completed.shared_minimum_bytes.is_none() {
            let minimum_bytes = match known_minimum_bytes {
                Some(bytes) => Some(bytes),
                None => self.find_shared_minimum_heap()?,
            };
            if let Some(bytes) = minimum_bytes {
                self.record_entry(JournalEntry::SharedMinimum(bytes))?;
            }
        }
        let mut heap_sizes = Vec::new();
        for heap_point in self.experiment.get_heap_points() {
            match (heap_point, self.completed.shared_minimum_bytes) {
                (None, _) => heap_sizes.push(None),
                (Some(multiple), Some(minimum_bytes)) => {
                    heap_sizes.push(Some(results::compute_heap_bytes(minimum_bytes, multiple)));
                }
                (Some(_), None) => {}
            }
        }
        Ok(heap_sizes)
    }

    /// Runs the warm-up rounds and the measured rounds. An item that fails is excluded from later rounds.
    /// Returns the items that never failed.
    fn run_rounds<'t>(&mut self, mut items: Vec<RoundItem<'t>>) -> anyhow::Result<Vec<RoundItem<'t>>> {
        let warmup_rounds = (0..self.experiment.get_warmup_rounds()).map(RunPurpose::WarmUp);
        let measured_rounds = (0..usize::from(self.experiment.run_count)).map(RunPurpose::Round);
        for purpose in warmup_rounds.chain(measured_rounds) {
            fastrand::shuffle(&mut items);
            for (target, heap_bytes) in std::mem::take(&mut items) {
                if self.run_if_missing(target, heap_bytes, purpose, self.experiment.timeout)?.is_ok() {
                    items.push((target, heap_bytes));
                }
            }
        }
        Ok(items)
    }

    fn run_all_stages(
        &mut self,
        peers: &[&PeerEngine],
        known_minimum_bytes: Option<u64>,
    ) -> anyhow::Result<()> {
        let experiment = self.experiment;
        let characterization = experiment.configurations[0].for_characterization();
        let target = BenchmarkTarget::Stillpoint(&characterization);
        _ = self.run_if_missing(target, NO_HEAP_LIMIT, RunPurpose::Characterization, experiment.timeout)?;

        let mut items = Vec::new();
        for heap_bytes in self.resolve_heap_sizes(known_minimum_bytes)? {
            for configuration in &experiment.configurations {
                items.push((BenchmarkTarget::Stillpoint(configuration), heap_bytes));
            }
        }
        items.extend(peers.iter().map(|peer| (BenchmarkTarget::Peer(peer), NO_HEAP_LIMIT)));
        let successful_items = self.run_rounds(items)?;

        // Auditing lengthens pauses, so it needs separate runs.
        if experiment.should_audit {
            for (target, heap_bytes) in successful_items {
                if let BenchmarkTarget::Stillpoint(_) = target {
                    _ = self.run_if_missing(target, heap_bytes, RunPurpose::Audit, experiment.timeout)?;
                }
            }
        }
        Ok(())
    }
}

fn build_configuration_info(configuration: &Configuration) -> ConfigurationInfo {
    ConfigurationInfo {
        label: configuration.label.clone(),
        engine: "stillpoint".to_owned(),
        options: configuration.to_arguments(),
        settings: Some(configuration.settings.clone()),
    }
}

fn build_program_info(benchmark: &Benchmark) -> anyhow::Result<ProgramInfo> {
    let sha256 = benchmark
        .compute_module_sha256()
        .with_context(|| format!("cannot read {}", benchmark.describe_module()))?;
    Ok(ProgramInfo {
        name: benchmark.name.clone(),
        description: benchmark.description.clone(),
        sha256,
        // How the program is invoked (export, arguments, thread count and so on), as command-line arguments.
        call: benchmark.get_call_arguments(),
        minimum_heap_bytes: benchmark.minimum_heap_bytes,
        is_adversarial: benchmark.is_adversarial,
    })
}

impl Experiment {
    /// Returns the manifest, which records the experiment's parameters, and the peers that are installed and
    /// support Wasm GC.
    fn build_manifest(&self, runner: &ProcessRunner) -> anyhow::Result<(Manifest, Vec<&PeerEngine>)> {
        let mut manifest = Manifest {
            format_version: FORMAT_VERSION,
            run_count: self.run_count.into(),
            warmup_rounds: self.get_warmup_rounds(),
            iteration_count: self.iteration_count.into(),
            heap_points: self.get_heap_points(),
            should_check_output: self.should_check_output,
            configurations: self.configurations.iter().map(build_configuration_info).collect(),
            skipped_peers: Vec::new(),
            programs: self.benchmarks.iter().map(build_program_info).collect::<anyhow::Result<_>>()?,
        };
        let mut usable_peers = Vec::new();
        for peer in &self.peers {
            match peer.probe_version(runner.get_scratch_path(), runner.cancel_flag)? {
                Ok(version) => {
                    manifest.configurations.push(ConfigurationInfo {
                        label: peer.label.clone(),
                        engine: version,
                        options: peer.options.clone(),
                        settings: None,
                    });
                    usable_peers.push(peer);
                }
                Err(reason) => manifest.skipped_peers.push(format!("{}: {reason}", peer.label)),
            }
        }
        Ok((manifest, usable_peers))
    }

    fn count_timed_runs(&self, usable_peer_count: usize) -> usize {
        let runs_per_round = self.get_heap_points().len() * self.configurations.len() + usable_peer_count;
        let round_count = self.get_warmup_rounds() + usize::from(self.run_count);
        self.benchmarks.len() * runs_per_round * round_count
    }

    /// Runs or resumes the experiment, with a progress bar if standard error is a terminal. A failed run is
    /// part of the results; an error means that runs could not be executed at all.
    pub fn run_experiment(&self, environment: RunEnvironment) -> anyhow::Result<StoredResults> {
        self.validate().map_err(anyhow::Error::msg)?;
        // The host directories that the guest programs can write to, and could therefore tamper with.
        let writable_directories = self.open_directories()?;
        let host_directories = self.get_host_directories().collect();
        let runner = ProcessRunner::new(environment.executable, host_directories, environment.cancel_flag)?;

        let output_directory = environment.output_directory.unwrap_or(runner.get_scratch_path());
        let mut completed_by_program = HashMap::<_, CompletedRuns>::new();
        let (mut journal, stored_manifest) =
            Journal::open(output_directory, &writable_directories, |record| {
                if !should_retry(&record.entry) {
                    let program_key = (record.program, record.module_sha256);
                    completed_by_program.entry(program_key).or_default().add_entry(&record.entry);
                }
            })?;

        let (mut manifest, peers) = self.build_manifest(&runner)?;
        if let Some(stored_manifest) = stored_manifest {
            if let Err(error) = self.check_resumable(&manifest, &stored_manifest) {
                bail!(
                    "{error}\nonly runs, heaps and programs can be added to {}; for other changes, use a new directory",
                    output_directory.display()
                );
            }
            manifest.merge_earlier(stored_manifest);
        }
        journal.write_manifest(&manifest)?;

        let build_info = BuildInfo {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            executable_sha256: compute_sha256(File::open(environment.executable)?)?,
            host: HostInfo::detect(),
        };
        runner.add_expected_runs(self.count_timed_runs(peers.len()));
        // Programs that only the stored manifest had come last, so the zip excludes them.
        for (benchmark, program) in self.benchmarks.iter().zip(&manifest.programs) {
            let program_key = (program.name.clone(), program.sha256.clone());
            let completed = completed_by_program.remove(&program_key).unwrap_or_default();
            let known_minimum_bytes = benchmark
                .minimum_heap_bytes
                .or_else(|| environment.minimum_heaps.get(&program.name).copied());
            let mut program_runner = ProgramRunner {
                experiment: self,
                session: runner.start_session(benchmark)?,
                program,
                build_info: &build_info,
                journal: &mut journal,
                completed,
            };
            program_runner.run_all_stages(&peers, known_minimum_bytes)?;
        }
        journal.finish(manifest)
    }
}
