//! The data model of a comparison report. The `--json` output is the serialization of these types.
//!
//! A *configuration* is a labeled engine with its options. A program's *minimum heap* is the smallest heap
//! limit with which it finishes. "In one heap" means at one multiple of that limit, or without a limit.

use super::breakdown::TimeBreakdown;
use super::measurements::Measurements;
use crate::results::audit::AuditSummary;
use crate::results::{BuildInfo, ConfigurationInfo};
use crate::runner::metrics;
use crate::runner::outcome::{RunFailure, RunOutcome};
use crate::statistics::{RatioEstimate, SamplePair, apply_fdr_correction};
use serde::Serialize;
use std::collections::{BTreeSet, HashMap};

/// All metrics and ratios of a comparison.
#[derive(Debug, Serialize)]
pub struct ComparisonReport {
    /// The builds and hosts that executed the runs, in chronological order.
    #[serde(rename = "makers")]
    pub(super) builds: Vec<BuildInfo>,
    /// The RFC 3339 timestamps of the first and the last journal record.
    pub(super) dates: Option<[String; 2]>,
    /// The number of measured runs for each combination of program, heap and configuration.
    #[serde(rename = "runs")]
    pub(super) run_count: usize,
    /// The number of unmeasured runs before those.
    #[serde(rename = "warmup")]
    pub(super) warmup_rounds: usize,
    /// The number of times that each run executes its program, in one process.
    #[serde(rename = "iterations")]
    pub(super) iteration_count: usize,
    /// The number of measured runs that have not been executed yet.
    #[serde(rename = "missing_runs")]
    pub(super) missing_run_count: usize,
    /// The fraction of the cores' time that went to other processes during the measured runs.
    #[serde(rename = "others_share")]
    pub(super) background_cpu_fraction: f64,
    pub(super) configurations: Vec<ConfigurationInfo>,
    /// One `label: reason` string for each unusable peer.
    #[serde(rename = "skipped")]
    pub(super) skipped_peers: Vec<String>,
    /// The workload characteristics of each program.
    #[serde(rename = "traits")]
    pub(super) characteristics: Vec<WorkloadCharacteristics>,
    /// One element for each combination of program and heap, grouped by program.
    pub(super) programs: Vec<ProgramReport>,
    #[serde(flatten)]
    pub(super) ranking: Ranking,
    pub(super) changes: Option<ResultChanges>,
}

/// The host counts as busy if more than this fraction of its cores' time goes to other processes.
const BUSY_CPU_FRACTION: f64 = 0.1;

impl ComparisonReport {
    /// Returns whether other processes took so much CPU time that no difference in time is to be trusted.
    pub(super) fn was_host_busy(&self) -> bool {
        is_busy(self.background_cpu_fraction)
    }

    /// Returns the reports that the means cover.
    pub(super) fn iter_averaged_programs(&self) -> impl Iterator<Item = &ProgramReport> {
        self.programs.iter().filter(|program| !program.is_set_apart)
    }

    /// Returns an error message if the comparison is invalid: a program's outputs differ between runs, or
    /// the program failed under every configuration.
    pub fn describe_failure(&self) -> Option<String> {
        self.characteristics.iter().find_map(|characteristics| {
            let name = characteristics.program.escape_debug();
            if let Some(mismatch) = &characteristics.output_mismatch {
                return Some(format!("{name}: outputs differ: {mismatch}"));
            }
            let entries = self.iter_program_reports(characteristics).flat_map(|program| &program.entries);
            // This returns `None` if any entry has measurements.
            let failures: Vec<_> = entries.map(|entry| entry.outcome.as_failure()).collect::<Option<_>>()?;
            let failure = failures.into_iter().find(|failure| !failure.is_pending())?;
            Some(format!("{name}: no configuration could run it: {failure}"))
        })
    }

    /// Maps each program's name to its minimum heap in bytes, of which the heap limits are multiples.
    pub fn get_minimum_heaps(&self) -> HashMap<String, u64> {
        self.characteristics
            .iter()
            .filter_map(|characteristics| {
                Some((characteristics.program.clone(), characteristics.minimum_heap_bytes?))
            })
            .collect()
    }

    /// Returns the reports of the program that `characteristics` describes, one for each heap.
    pub(super) fn iter_program_reports<'a>(
        &'a self,
        characteristics: &'a WorkloadCharacteristics,
    ) -> impl Iterator<Item = &'a ProgramReport> {
        self.programs.iter().filter(|program| program.program == characteristics.program)
    }

    pub(super) fn iter_entries(&self) -> impl Iterator<Item = (&ProgramReport, &ConfigurationEntry)> {
        self.programs.iter().flat_map(|program| program.entries.iter().map(move |entry| (program, entry)))
    }

    /// Returns the entries of the configuration `label`, over all programs and heaps.
    pub(super) fn iter_configuration_entries(
        &self,
        label: &str,
    ) -> impl Iterator<Item = &ConfigurationEntry> {
        self.iter_entries().map(|(_, entry)| entry).filter(move |entry| entry.configuration == label)
    }
}

pub(super) fn is_busy(background_cpu_fraction: f64) -> bool {
    background_cpu_fraction > BUSY_CPU_FRACTION
}

/// The properties of a program that do not depend on the heap limit.
#[derive(Debug, Serialize)]
pub struct WorkloadCharacteristics {
    pub program: String,
    pub description: String,
    pub module_sha256: String,
    /// A description of the difference, if two runs produced different output.
    #[serde(rename = "outputs_differ")]
    pub output_mismatch: Option<String>,
    /// The allocation rate, per second of mutator CPU time.
    pub allocated_bytes_per_s: Option<f64>,
    pub mean_object_bytes: Option<f64>,
    /// The fraction of allocated bytes that survive a 4 MiB nursery.
    #[serde(rename = "survival")]
    pub survival_rate: Option<f64>,
    /// The base of the heap multiples: the largest of the configurations' minimum heaps, unless it was given in
    /// advance. Configurations without a collector count only if no other has a minimum heap.
    pub minimum_heap_bytes: Option<u64>,
    /// The minimum heap in bytes of each Stillpoint configuration, if it was searched for.
    #[serde(rename = "own_minimums")]
    pub configuration_minimums: Vec<Option<RunOutcome<u64>>>,
}

impl WorkloadCharacteristics {
    /// Returns the minimum heap of one configuration, if a search found it.
    pub fn get_configuration_minimum(&self, configuration_index: usize) -> Option<u64> {
        self.configuration_minimums.get(configuration_index)?.as_ref()?.as_measured().copied()
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct HeapLimit {
    /// The multiple of the program's minimum heap.
    pub multiple: f64,
    pub bytes: u64,
}

/// The suffix of the name of a program that no mean includes.
pub const SET_APART_MARKER: char = '†';

/// The results of one program in one heap. Times are compared only within one such report.
#[derive(Debug, Serialize)]
pub struct ProgramReport {
    pub program: String,
    /// The program's name, followed by the heap multiple if the experiment has several heaps.
    #[serde(rename = "name")]
    pub display_name: String,
    /// Whether no mean includes the program, because it is adversarial and others are not.
    #[serde(rename = "adversarial")]
    pub is_set_apart: bool,
    pub heap: Option<HeapLimit>,
    /// In the order of the report's configurations. Peers have an entry only if the heap is unlimited.
    pub entries: Vec<ConfigurationEntry>,
    /// The breakdowns of the time difference between a precise and a conservative configuration.
    #[serde(rename = "splits")]
    pub breakdowns: Vec<TimeBreakdown>,
}

impl ProgramReport {
    pub fn get_measurements(&self, configuration_index: usize) -> Option<&Measurements> {
        self.entries.get(configuration_index)?.get_measurements()
    }

    /// Returns the name that tables and charts show.
    pub fn mark_name(&self, name: &str) -> String {
        if self.is_set_apart { format!("{name}{SET_APART_MARKER}") } else { name.to_owned() }
    }

    pub fn find_entry(&self, label: &str) -> Option<&ConfigurationEntry> {
        self.entries.iter().find(|entry| entry.configuration == label)
    }

    pub fn get_heap_bytes(&self) -> Option<u64> {
        self.heap.map(|heap| heap.bytes)
    }
}

/// Returns the names of the collector-specific counters that occur in `programs`.
pub fn collect_counter_names(programs: &[ProgramReport]) -> BTreeSet<&str> {
    programs
        .iter()
        .flat_map(|program| &program.entries)
        .filter_map(ConfigurationEntry::get_measurements)
        .flat_map(|measurements| measurements.engine_metrics.keys())
        .map(String::as_str)
        .filter(|&name| metrics::iter_names().all(|shared_name| shared_name != name))
        .collect()
}

/// The results of one program in one heap, under one configuration.
#[derive(Debug, Serialize)]
pub struct ConfigurationEntry {
    /// The configuration's label.
    pub configuration: String,
    #[serde(flatten)]
    pub outcome: RunOutcome<Measurements>,
    /// The ratios to the configuration that `Ranking::baseline` names.
    pub versus_baseline: Option<MetricRatios>,
    /// The ratios to the corresponding entry in earlier results.
    pub change: Option<MetricRatios>,
    pub audit: Option<RunOutcome<AuditSummary>>,
}

impl ConfigurationEntry {
    pub fn new(label: &str, outcome: Result<Measurements, RunFailure>) -> Self {
        let configuration = label.to_owned();
        Self { configuration, outcome: outcome.into(), versus_baseline: None, change: None, audit: None }
    }

    pub fn get_measurements(&self) -> Option<&Measurements> {
        self.outcome.as_measured()
    }

    /// Returns the summary of the audit run, if there was one and it succeeded.
    pub fn get_audit(&self) -> Option<&AuditSummary> {
        self.audit.as_ref()?.as_measured()
    }
}

/// A constructor of [`RatioEstimate`], for either paired or unpaired samples.
pub type RatioEstimator = fn(&[SamplePair]) -> Option<RatioEstimate>;

/// The ratios between two sets of runs.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct MetricRatios {
    /// The ratio of wall time.
    #[serde(flatten)]
    pub time: RatioEstimate,
    /// The ratio of peak RSS.
    pub memory: RatioEstimate,
    pub mutator_cpu: Option<RatioEstimate>,
}

impl MetricRatios {
    /// Estimates the geometric mean ratios over `pairs`, each of which is a numerator and a denominator.
    pub fn from_pairs(pairs: &[(&Measurements, &Measurements)], estimator: RatioEstimator) -> Option<Self> {
        let estimate_ratio = |get_samples: fn(&Measurements) -> Option<&[f64]>| {
            let mut sample_pairs = Vec::new();
            for (numerator, denominator) in pairs {
                sample_pairs.push((get_samples(numerator)?, get_samples(denominator)?));
            }
            estimator(&sample_pairs)
        };
        Some(Self {
            time: estimate_ratio(|measurements| Some(&measurements.wall_s.samples))?,
            memory: estimate_ratio(|measurements| Some(&measurements.peak_rss_bytes.samples))?,
            mutator_cpu: estimate_ratio(|measurements| measurements.get_samples("mutator_cpu_s")),
        })
    }

    /// Tests `all_ratios` and the additional `time_ratios` for significance, controlling the false discovery
    /// rate (FDR).
    ///
    /// Time and memory are separate families of tests. Memory varies so little that most of its ratios are
    /// significant, which in a single family would relax the threshold for the time ratios. If `was_host_busy`, no
    /// time ratio is significant.
    pub fn mark_significant<'a>(
        all_ratios: impl Iterator<Item = &'a mut Self>,
        mut time_ratios: Vec<&'a mut RatioEstimate>,
        was_host_busy: bool,
    ) {
        let mut memory_ratios = Vec::new();
        for ratios in all_ratios {
            time_ratios.push(&mut ratios.time);
            time_ratios.extend(&mut ratios.mutator_cpu);
            memory_ratios.push(&mut ratios.memory);
        }
        if !was_host_busy {
            apply_fdr_correction(time_ratios);
        }
        apply_fdr_correction(memory_ratios);
    }
}

/// A comparison of two configurations over all the programs that both finished.
#[derive(Debug, Serialize)]
pub struct PairwiseComparison {
    /// The label of the numerator.
    pub configuration: String,
    /// The label of the denominator.
    #[serde(rename = "against")]
    pub reference: String,
    #[serde(rename = "programs")]
    pub program_count: usize,
    #[serde(flatten)]
    pub ratios: MetricRatios,
    /// The geometric mean ratio of the two configurations' minimum heaps.
    #[serde(rename = "minimum_heap")]
    pub minimum_heap_ratio: Option<f64>,
    /// The program that causes most of the difference in time, if any, and the time ratio without that program.
    #[serde(rename = "mostly_from")]
    pub dominant_program: Option<(String, f64)>,
}

/// The results of all programs at one heap point: a heap limit, as a multiple of each program's minimum heap.
#[derive(Debug, Serialize)]
pub struct HeapPoint {
    pub multiple: f64,
    /// For each configuration that finished all programs, the geometric mean of its times, each divided by
    /// that program's best time in any heap.
    #[serde(rename = "normalised")]
    pub normalized_times: Vec<Option<f64>>,
    /// The other configurations against the baseline.
    pub overall: Vec<PairwiseComparison>,
}

/// Geometric means over all programs.
#[derive(Debug, Serialize)]
pub struct Ranking {
    /// The label of the first Stillpoint configuration among those that finished the most programs.
    pub baseline: String,
    /// The other configurations and the peers against the baseline.
    pub overall: Vec<PairwiseComparison>,
    /// Stillpoint's second fastest configuration against its fastest.
    #[serde(rename = "lead")]
    pub fastest_two: Option<PairwiseComparison>,
    #[serde(rename = "splits")]
    pub breakdowns: Vec<TimeBreakdown>,
    /// One element for each heap multiple. It is empty unless there are several.
    #[serde(rename = "by_heap")]
    pub heap_points: Vec<HeapPoint>,
}

/// A comparison of these results with earlier ones.
#[derive(Debug, Serialize)]
pub struct ResultChanges {
    /// The name of the earlier results.
    #[serde(rename = "against")]
    pub earlier_name: String,
    /// One sentence for each difference between the setups of the two experiments.
    #[serde(rename = "differences")]
    pub setup_differences: Vec<String>,
    /// The label and the overall ratios of each configuration that both results have.
    pub overall: Vec<(String, MetricRatios)>,
}
