//! Checks generated workloads against the pause and memory bounds of the default collectors.
//!
//! Each run is a new process, and only one runs at a time. `metrics` extracts the metrics of a run,
//! `bounds` defines their limits, and `terminal` lists the workloads that exceed each bound the most.
//!
//! A workload reads the clock frequently. A *gap* is the interval between two consecutive reads, so it includes
//! any delay that the program experiences.

mod bounds;
mod metrics;
mod report;
mod terminal;

pub use report::BoundsReport;

use crate::runner::benchmark::Benchmark;
use crate::runner::configuration::Configuration;
use crate::runner::host::HostInfo;
use crate::runner::outcome::RunFailure;
use crate::runner::session::ProcessRunner;
use crate::workload::Workload;
use bounds::WorkloadBounds;
use metrics::{MarkingCycleTracker, WorkloadMetrics};
use report::WorkloadEntry;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use stillpoint::Config;

/// The number of workloads per control run, which measures the host's jitter. Controls are interleaved with
/// the workloads so that both see the same variations in the host's load.
const CONTROL_PERIOD: usize = 8;
/// The checksum that a workload's `control` export returns. That export only reads the clock.
const CONTROL_CHECKSUM: u64 = 0;

/// The workloads to run, and the parameters of the runs.
#[derive(Clone, Debug)]
pub struct BoundsCheckPlan {
    /// The `stillpoint` binary.
    pub executable: PathBuf,
    /// The seeds of the workloads.
    pub seeds: Range<u64>,
    /// The multiplier for each workload's live data and amount of work, within [`Workload::SCALE_RANGE`].
    pub scale: f64,
    /// The engine options. Unless they include `--stack`, each workload gets the stack size that it needs.
    pub configuration: Configuration,
    /// The pause goal that `configuration` sets, if any.
    pub pause_goal: Option<Duration>,
    /// The number of runs of each workload.
    pub run_count: usize,
    /// The time limit for one run.
    pub timeout: Duration,
}

impl BoundsCheckPlan {
    /// Generates the workloads in seed order.
    pub fn generate_workloads(&self) -> impl Iterator<Item = Workload> {
        self.seeds.clone().map(|seed| Workload::new(seed, self.scale))
    }

    /// Runs all workloads, with a progress bar if standard error is a terminal. A failed run is part of the
    /// report; an error means that runs could not be executed at all.
    ///
    /// Setting `cancel_flag` makes the call fail promptly, leaving no process or temporary file behind.
    pub fn run_workloads(&self, cancel_flag: &AtomicBool) -> anyhow::Result<BoundsReport> {
        anyhow::ensure!(
            self.run_count > 0 && !self.seeds.is_empty(),
            "there is nothing to run: `run_count` is {} and `seeds` is {:?}",
            self.run_count,
            self.seeds
        );
        // No workload needs a `--dir` directory.
        let host_directories = Vec::new();
        let runner = ProcessRunner::new(&self.executable, host_directories, cancel_flag)?;
        let (workload_count, _) = self.seeds.size_hint();
        runner.add_expected_runs(workload_count.saturating_mul(self.run_count));

        let mut workloads = Vec::new();
        let mut control_gaps_s = Vec::new();
        let mut next_control_index = 0;
        for (index, workload) in self.generate_workloads().enumerate() {
            let outcome =
                self.measure_export(&runner, &workload, "main", None, workload.compute_checksum())?;
            if let Ok(metrics) = &outcome
                && index >= next_control_index
            {
                control_gaps_s.extend(self.measure_control_gap(&runner, &workload, metrics.run_s)?);
                next_control_index = index + CONTROL_PERIOD;
            }
            workloads.push(WorkloadEntry {
                seed: workload.seed(),
                description: workload.describe(),
                peak_live_bytes: workload.compute_peak_live_bytes(),
                stack_bytes: workload.estimate_touched_stack_bytes(),
                bounds: WorkloadBounds::for_workload(&workload, self.pause_goal),
                outcome: outcome.into(),
            });
        }
        Ok(BoundsReport {
            host: HostInfo::detect(),
            options: self.configuration.to_arguments(),
            pause_goal_s: self.pause_goal.unwrap_or(stillpoint::DEFAULT_PAUSE_GOAL).as_secs_f64(),
            scale: self.scale,
            run_count: self.run_count,
            control_gaps_s,
            workloads,
        })
    }

    /// Runs the control, which only reads the clock for `duration_s`. Returns its longest gap in seconds, or
    /// `None` if it fails.
    fn measure_control_gap(
        &self,
        runner: &ProcessRunner,
        workload: &Workload,
        duration_s: f64,
    ) -> anyhow::Result<Option<f64>> {
        runner.add_expected_runs(self.run_count);
        let duration_ns = (duration_s * 1e9) as u64;
        let outcome =
            self.measure_export(runner, workload, "control", Some(duration_ns), CONTROL_CHECKSUM)?;
        Ok(outcome.ok().map(|metrics| metrics.longest_gap_s))
    }

    /// Calls one export in `run_count` processes, with `argument` if it takes one. Returns the median of each
    /// metric, or the first failure.
    fn measure_export(
        &self,
        runner: &ProcessRunner,
        workload: &Workload,
        export_name: &str,
        argument: Option<u64>,
        expected_checksum: u64,
    ) -> anyhow::Result<Result<WorkloadMetrics, RunFailure>> {
        let mut configuration = self.configuration.clone();
        let stack_size = workload.adjust_config(Config::default()).stack_size;
        configuration.settings.entry("stack".to_owned()).or_insert_with(|| vec![stack_size.to_string()]);
        configuration.label = export_name.to_owned();

        let benchmark =
            Benchmark::from_text(workload.get_name(), workload.to_wat().into(), export_name, argument);
        let session = runner.start_session(&benchmark)?;
        let iteration_count = 1;
        let mut samples = Vec::new();
        for _ in 0..self.run_count {
            let mut cycle_tracker = MarkingCycleTracker::default();
            let outcome =
                session.run_stillpoint(&configuration, iteration_count, self.timeout, &mut |event| {
                    cycle_tracker.on_event(event)
                })?;
            match outcome.and_then(|run| WorkloadMetrics::from_run(&run, &cycle_tracker, expected_checksum)) {
                Ok(metrics) => samples.push(metrics),
                Err(failure) => return Ok(Err(failure)),
            }
        }
        Ok(Ok(WorkloadMetrics::compute_medians(&samples)))
    }
}
