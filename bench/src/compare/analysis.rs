//! Computes a [`ComparisonReport`] from stored results.
//!
//! The *journal* is the stored log of an experiment's runs. A *heap point* is a heap limit, expressed as a
//! multiple of each program's minimum heap.

use super::collector_cost;
use super::measurements::Measurements;
use super::ranking;
use super::report::{
    ComparisonReport, ConfigurationEntry, HeapLimit, ProgramReport, WorkloadCharacteristics, is_busy,
};
use crate::results::audit::AuditSummary;
use crate::results::{
    self, ConfigurationInfo, JournalEntry, Manifest, ProgramInfo, RunKey, RunPurpose, StoredResults,
};
use crate::runner::captured_output::OutputDigest;
use crate::runner::configuration::Configuration;
use crate::runner::outcome::{RunFailure, RunFailureKind, RunOutcome};
use crate::runner::session::RunResult;
use crate::statistics::MIN_SAMPLE_COUNT;
use std::collections::HashMap;

/// The lower limit for the wall time by which the CPU time of other processes is divided. Without it, a single
/// clock tick could make the host look busy in a short experiment.
const MIN_LOAD_WINDOW_S: f64 = 1.0;

/// One run in the journal.
#[derive(Clone, Copy)]
struct StoredRun<'a> {
    outcome: &'a RunOutcome<Box<RunResult>>,
    audit: Option<&'a AuditSummary>,
}

/// The output of a run, and the label of its configuration.
#[derive(Clone, Copy)]
struct LabeledOutput<'a> {
    label: &'a str,
    digest: &'a OutputDigest,
}

/// A set of runs whose outputs are comparable. Output depends on how many times a process runs the program.
#[derive(Clone, Copy, PartialEq)]
enum RunGroup {
    /// The runs that have the experiment's iteration count.
    AllIterations,
    /// The untimed runs, which have one iteration, in an experiment that has several.
    SingleIteration,
}

/// Totals over the measured runs of each combination of program, heap and configuration that has not failed.
#[derive(Default)]
struct RunTotals {
    /// The number of planned runs that are not in the journal yet.
    missing_run_count: usize,
    /// The CPU time of other processes during the runs, divided by the number of cores.
    background_cpu_s: f64,
    wall_s: f64,
}

impl RunTotals {
    fn compute_background_cpu_fraction(&self) -> f64 {
        // Rounding to clock ticks can make the sum negative.
        (self.background_cpu_s / self.wall_s.max(MIN_LOAD_WINDOW_S)).max(0.0)
    }
}

/// An index of the journal entries of one program.
struct ProgramAnalysis<'a> {
    manifest: &'a Manifest,
    program: &'a ProgramInfo,
    journal_entries: Vec<&'a JournalEntry>,
    /// The latest outcome of each run. A retry replaces the earlier attempt.
    runs: HashMap<&'a RunKey, StoredRun<'a>>,
    /// The smallest heap that suffices for all configurations. The heap limits are multiples of it.
    shared_minimum_bytes: Option<u64>,
}

/// Describes how `actual` differs from `expected`, or returns `None` if their hashes are equal.
fn describe_output_difference(expected: LabeledOutput, actual: LabeledOutput) -> Option<String> {
    if expected.digest.hash == actual.digest.hash {
        return None;
    }
    let expected_label = expected.label;
    let actual_label = if actual.label == expected_label { "another of its runs" } else { actual.label };
    let expected_tail = &expected.digest.tail;
    let actual_tail = &actual.digest.tail;
    Some(if expected_tail == actual_tail {
        format!("{expected_label} and {actual_label} end with the same text, but differ earlier")
    } else {
        format!("{expected_label} ends with {expected_tail:?}, and {actual_label} with {actual_tail:?}")
    })
}

/// Describes the first of `outputs` that differs from `outputs[0]`.
fn find_first_difference(outputs: &[LabeledOutput]) -> Option<String> {
    let (&expected, rest) = outputs.split_first()?;
    rest.iter().find_map(|&actual| describe_output_difference(expected, actual))
}

/// Returns the allocated bytes per second of mutator CPU time, from the first entry that has both metrics.
fn compute_allocation_rate(program: &ProgramReport) -> Option<f64> {
    program.entries.iter().find_map(|entry| {
        let measurements = entry.get_measurements()?;
        Some(measurements.get_mean("allocated_bytes")? / measurements.get_mean("mutator_cpu_s")?)
    })
}

impl<'a> ProgramAnalysis<'a> {
    fn new(results: &'a StoredResults, program: &'a ProgramInfo) -> Self {
        let journal_entries: Vec<_> = results.iter_entries(program).collect();
        let mut runs = HashMap::new();
        let mut shared_minimum_bytes = None;
        for &entry in &journal_entries {
            match entry {
                JournalEntry::Run { key, outcome, audit } => {
                    runs.insert(key, StoredRun { outcome, audit: audit.as_ref() });
                }
                JournalEntry::SharedMinimum(bytes) => {
                    shared_minimum_bytes.get_or_insert(*bytes);
                }
                JournalEntry::Minimum { .. } => {}
            }
        }
        Self { manifest: &results.manifest, program, journal_entries, runs, shared_minimum_bytes }
    }

    fn get_run(&self, label: &str, heap_bytes: Option<u64>, purpose: RunPurpose) -> Option<StoredRun<'a>> {
        self.runs.get(&RunKey { configuration: label.to_owned(), heap_bytes, purpose }).copied()
    }

    /// Returns the outcome of the latest search for the minimum heap of the configuration `label`.
    fn find_minimum_heap(&self, label: &str) -> Option<RunOutcome<u64>> {
        self.journal_entries.iter().rev().find_map(|entry| match entry {
            JournalEntry::Minimum { configuration, bytes } if configuration == label => Some(bytes.clone()),
            _ => None,
        })
    }

    /// Returns the measured runs so far in round order, or the first failure, which may be in the warm-up.
    fn collect_timed_runs(
        &self,
        label: &str,
        heap_bytes: Option<u64>,
    ) -> Result<Vec<&'a RunResult>, RunFailure> {
        for round in 0..self.manifest.warmup_rounds {
            let Some(run) = self.get_run(label, heap_bytes, RunPurpose::WarmUp(round)) else { break };
            run.outcome.to_result()?;
        }
        let mut results = Vec::new();
        for round in 0..self.manifest.run_count {
            let Some(run) = self.get_run(label, heap_bytes, RunPurpose::Round(round)) else { break };
            results.push(run.outcome.to_result()?.as_ref());
        }
        Ok(results)
    }

    /// Returns the outputs of Stillpoint's runs in `group`, in configuration order, or none if outputs are not
    /// checked.
    fn collect_outputs(&self, group: RunGroup) -> Vec<LabeledOutput<'a>> {
        let mut outputs = Vec::new();
        if !self.manifest.should_check_output {
            return outputs;
        }
        let runs_all_iterations = |key: &RunKey| self.manifest.iteration_count == 1 || key.purpose.is_timed();
        for configuration in self.manifest.iter_stillpoint_configurations() {
            for &entry in &self.journal_entries {
                if let JournalEntry::Run { key, outcome: RunOutcome::Measured(run), .. } = entry
                    && key.configuration == configuration.label
                    && runs_all_iterations(key) == (group == RunGroup::AllIterations)
                {
                    outputs.push(LabeledOutput { label: &configuration.label, digest: &run.output });
                }
            }
        }
        outputs
    }

    fn find_output_mismatch(&self) -> Option<String> {
        find_first_difference(&self.collect_outputs(RunGroup::AllIterations))
            .or_else(|| find_first_difference(&self.collect_outputs(RunGroup::SingleIteration)))
    }

    /// Describes the first of a peer's `runs` whose output differs from Stillpoint's.
    fn find_peer_output_mismatch(&self, label: &str, runs: &[&RunResult]) -> Option<String> {
        let expected = *self.collect_outputs(RunGroup::AllIterations).first()?;
        runs.iter().find_map(|run| {
            describe_output_difference(expected, LabeledOutput { label, digest: &run.output })
        })
    }

    fn summarize_runs(
        &self,
        configuration: &ConfigurationInfo,
        heap_bytes: Option<u64>,
    ) -> Result<Measurements, RunFailure> {
        let runs = self.collect_timed_runs(&configuration.label, heap_bytes)?;
        // Engines print floats and references differently, so a mismatch in a peer's output fails only that
        // peer.
        if !configuration.is_stillpoint()
            && let Some(mismatch) = self.find_peer_output_mismatch(&configuration.label, &runs)
        {
            return Err(RunFailure::new(RunFailureKind::OutputMismatch, mismatch));
        }
        if runs.len() < MIN_SAMPLE_COUNT {
            return Err(RunFailure::new_pending());
        }
        Ok(Measurements::from_runs(&runs))
    }

    fn build_entry(
        &self,
        configuration: &ConfigurationInfo,
        heap_multiple: Option<f64>,
        heap_bytes: Option<u64>,
    ) -> ConfigurationEntry {
        let label = &configuration.label;
        let outcome = if heap_multiple.is_some() && heap_bytes.is_none() {
            // The heap limit is unknown, because the search for the minimum heap has failed or is unfinished.
            match self.find_minimum_heap(label) {
                Some(RunOutcome::Failed(failure)) => Err(failure),
                _ => Err(RunFailure::new_pending()),
            }
        } else {
            self.summarize_runs(configuration, heap_bytes)
        };
        let mut entry = ConfigurationEntry::new(label, outcome);
        if let Some(run) = self.get_run(label, heap_bytes, RunPurpose::Audit) {
            entry.audit = Some(match run.outcome {
                RunOutcome::Measured(_) => RunOutcome::Measured(run.audit.cloned().unwrap_or_default()),
                RunOutcome::Failed(failure) => RunOutcome::Failed(failure.clone()),
            });
        }
        entry
    }

    fn build_program_report(&self, heap_multiple: Option<f64>) -> ProgramReport {
        let heap = heap_multiple.zip(self.shared_minimum_bytes).map(|(multiple, minimum_bytes)| HeapLimit {
            multiple,
            bytes: results::compute_heap_bytes(minimum_bytes, multiple),
        });
        let heap_bytes = heap.map(|heap| heap.bytes);
        let entries = self
            .manifest
            .configurations
            .iter()
            .filter(|configuration| configuration.is_stillpoint() || heap_multiple.is_none())
            .map(|configuration| self.build_entry(configuration, heap_multiple, heap_bytes))
            .collect();
        let program = self.program.name.clone();
        let display_name = match heap_multiple {
            Some(multiple) if self.manifest.heap_points.len() > 1 => format!("{program} at {multiple}×"),
            _ => program.clone(),
        };
        let is_set_apart =
            self.program.is_adversarial && self.manifest.programs.iter().any(|other| !other.is_adversarial);
        ProgramReport { program, display_name, is_set_apart, heap, entries, breakdowns: Vec::new() }
    }

    fn add_run_totals(&self, program: &ProgramReport, totals: &mut RunTotals) {
        for entry in &program.entries {
            if entry.outcome.as_failure().is_some_and(|failure| !failure.is_pending()) {
                continue;
            }
            let runs =
                self.collect_timed_runs(&entry.configuration, program.get_heap_bytes()).unwrap_or_default();
            totals.missing_run_count += self.manifest.run_count - runs.len();
            for run in runs {
                totals.background_cpu_s += run.usage.background_cpu_s;
                totals.wall_s += run.usage.wall_s;
            }
        }
    }

    /// Characterizes the program. The mean object size and the survival rate come from the characterization
    /// run, an untimed run with fixed collector options. The allocation rate is that of `largest_heap_report`.
    fn compute_characteristics(
        &self,
        largest_heap_report: Option<&ProgramReport>,
    ) -> WorkloadCharacteristics {
        let characterization_run = self
            .runs
            .iter()
            .find(|(key, _)| key.purpose == RunPurpose::Characterization)
            .and_then(|(_, run)| run.outcome.as_measured());
        let get_metric = |name| characterization_run?.metrics.get(name).copied();
        let configuration_minimums = self
            .manifest
            .iter_stillpoint_configurations()
            .map(|configuration| self.find_minimum_heap(&configuration.label))
            .collect();
        WorkloadCharacteristics {
            program: self.program.name.clone(),
            description: self.program.description.clone(),
            module_sha256: self.program.sha256.clone(),
            output_mismatch: self.find_output_mismatch(),
            allocated_bytes_per_s: largest_heap_report.and_then(compute_allocation_rate),
            mean_object_bytes: get_metric("mean_object_bytes"),
            survival_rate: get_metric("survival"),
            minimum_heap_bytes: self.shared_minimum_bytes,
            configuration_minimums,
        }
    }
}

impl ComparisonReport {
    /// Analyzes `results` without executing any run.
    pub fn from_results(results: &StoredResults) -> Self {
        let StoredResults { manifest, records } = results;
        // Only Stillpoint's configurations have `settings`. They precede the peers, so they keep their indices.
        let configurations: Vec<_> = manifest
            .configurations
            .iter()
            .map_while(|info| {
                Some(Configuration { label: info.label.clone(), settings: info.settings.clone()? })
            })
            .collect();

        let mut characteristics = Vec::new();
        let mut programs = Vec::new();
        let mut totals = RunTotals::default();
        let mut program_infos = Vec::from_iter(&manifest.programs);
        program_infos.sort_by_key(|info| info.is_adversarial);
        for program_info in program_infos {
            let analysis = ProgramAnalysis::new(results, program_info);
            let mut heap_reports = Vec::new();
            for &heap_multiple in &manifest.heap_points {
                let mut program = analysis.build_program_report(heap_multiple);
                collector_cost::compute_lower_bounds(&configurations, &mut program.entries);
                analysis.add_run_totals(&program, &mut totals);
                heap_reports.push(program);
            }
            characteristics.push(analysis.compute_characteristics(heap_reports.last()));
            programs.extend(heap_reports);
        }
        let background_cpu_fraction = totals.compute_background_cpu_fraction();
        let ranking = ranking::rank_configurations(
            &configurations,
            &characteristics,
            &mut programs,
            is_busy(background_cpu_fraction),
        );

        let mut builds: Vec<_> = records.iter().map(|record| record.build_info.clone()).collect();
        builds.dedup();
        let dates =
            records.first().zip(records.last()).map(|(first, last)| [first.date.clone(), last.date.clone()]);
        Self {
            builds,
            dates,
            run_count: manifest.run_count,
            warmup_rounds: manifest.warmup_rounds,
            iteration_count: manifest.iteration_count,
            missing_run_count: totals.missing_run_count,
            background_cpu_fraction,
            configurations: manifest.configurations.clone(),
            skipped_peers: manifest.skipped_peers.clone(),
            characteristics,
            programs,
            ranking,
            changes: None,
        }
    }
}
