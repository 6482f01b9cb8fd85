//! Measures time to safepoint and the cost of polls, in this process.
//!
//! `sampler` runs each program and requests a safepoint, a *probe*, at random times. `control` repeats that
//! with native threads, to show the host's jitter. `poll_cost` times each program with and without polls.

mod control;
mod csv;
mod histograms;
mod html;
mod poll_cost;
mod report;
mod sampler;
mod schedule;
mod tables;
mod target_program;

pub use poll_cost::{OverheadEstimate, PollCost};
pub use report::{ConfigurationResult, LastArrival, ProgramSummary, SafepointReport, SafepointSummary};
pub use schedule::SamplingBudget;
pub use target_program::TargetProgram;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::fmt;
use std::time::Duration;
use stillpoint::text::escape_unprintable;
use stillpoint::{Config, PollKind};
use stillpoint_launcher::UsageError;

/// The options that determine the safepoint polls in compiled code.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PollConfig {
    /// The poll mechanism.
    pub kind: PollKind,
    /// If set, a counted loop polls only once in this many iterations. See [`Config::strip_mine`].
    pub strip_mine: Option<u32>,
}

impl PollConfig {
    fn apply_to_config(self, config: &Config) -> Config {
        Config { poll: self.kind, strip_mine: self.strip_mine, ..config.clone() }
    }
}

impl fmt::Display for PollConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.kind)?;
        if let Some(strip_length) = self.strip_mine {
            write!(formatter, " strip-mine={strip_length}")?;
        }
        Ok(())
    }
}

/// The parameters of a measurement.
pub struct SafepointPlan {
    /// The programs to measure.
    pub programs: Vec<TargetProgram>,
    /// The engine options. Each of `poll_configs` overrides the poll options.
    pub config: Config,
    /// The poll configurations to compare.
    pub poll_configs: Vec<PollConfig>,
    /// The thread counts to compare. Each thread runs its own instance of the program.
    pub thread_counts: Vec<usize>,
    /// The sampling limits for each combination of program, poll configuration and thread count.
    pub sampling_budget: SamplingBudget,
    /// The time to spend on measuring the cost of polls in each program, or `None` to skip that.
    pub cost_duration: Option<Duration>,
}

/// An error that prevents a report.
#[derive(Debug, thiserror::Error)]
pub enum MeasurementError {
    /// The invocation does not match the module.
    #[error(transparent)]
    Usage(#[from] UsageError),
    /// The program could not be loaded, or failed.
    #[error(transparent)]
    Engine(#[from] stillpoint::Error),
    /// No probe found a thread running Wasm code.
    #[error("no stop in {} s found the program running Wasm code", schedule::NO_PROGRESS_TIMEOUT.as_secs())]
    NeverRunning,
}

fn create_progress_bar(plan: &SafepointPlan) -> ProgressBar {
    // Each thread count has one additional step for its control.
    let sampling_steps = plan.thread_counts.len() * (plan.poll_configs.len() * plan.programs.len() + 1);
    let cost_steps = if plan.cost_duration.is_some() { plan.programs.len() } else { 0 };
    let style =
        ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}").expect("the template is valid");
    ProgressBar::new((sampling_steps + cost_steps) as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

/// Executes `plan`. If standard error is a terminal, a progress bar is updated between measurements.
pub fn measure_safepoints(plan: &SafepointPlan) -> Result<SafepointReport, MeasurementError> {
    let progress_bar = create_progress_bar(plan);
    let start_step = |message: String| {
        progress_bar.set_message(message);
        progress_bar.inc(1);
    };

    let mut configurations = Vec::new();
    for &thread_count in &plan.thread_counts {
        let group_start = configurations.len();
        for &poll in &plan.poll_configs {
            let on_program_start = |name: &str| {
                start_step(format!("{}: --poll {poll} --threads {thread_count}", escape_unprintable(name)))
            };
            configurations.push(sampler::sample_configuration(plan, poll, thread_count, on_program_start)?);
        }
        start_step(format!("control: --threads {thread_count}"));
        let group = &mut configurations[group_start..];
        let running_counts =
            group.iter().map(|configuration| configuration.safepoints.mean_running_threads.round() as usize);
        let control_thread_count = running_counts.fold(thread_count, usize::max);
        let control_us = control::measure_jitter(control_thread_count, plan.sampling_budget)?;
        for configuration in group {
            configuration.control_thread_count = control_thread_count;
            configuration.control_us = control_us.clone();
        }
    }

    // This comes last: a non-terminating program without polls cannot be interrupted, and would occupy a core
    // during later measurements.
    let mut poll_costs = Vec::new();
    if let Some(cost_duration) = plan.cost_duration {
        for target in &plan.programs {
            start_step(format!("{}: cost of polls", escape_unprintable(&target.get_name())));
            poll_costs.extend(poll_cost::measure_costs(plan, target, cost_duration)?);
        }
    }
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    Ok(SafepointReport { core_count, configurations, poll_costs })
}
