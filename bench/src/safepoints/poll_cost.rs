//! Measures the overhead of polls that are never taken.
//!
//! Each round times the program once without polls and once with each poll configuration, in random order,
//! on new engines that never collect. The estimate is the median of the rounds' ratios, with the confidence
//! interval of the sign test. That assumes no distribution of the noise, and is robust against outliers.

use super::target_program::{self, TargetProgram};
use super::{MeasurementError, PollConfig, SafepointPlan};
use serde::Serialize;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use stillpoint::{Config, Engine, HeapConfig, Mode, PollKind, Trap};
use stillpoint_launcher::Program;

/// The smallest number of rounds for which the sign test has a 95% interval.
const MIN_ROUNDS: usize = 6;
/// The number of rounds after which a short program's measurement ends, even if time remains.
const MAX_ROUNDS: usize = 500;
/// The probability in each tail of a two-sided 95% interval.
const TAIL_PROBABILITY: f64 = 0.025;
/// The heap limit unless `--heap` is given. Nothing is freed, so the engine's default limit would let a
/// program take most of the host's memory.
const DEFAULT_HEAP_BYTES: usize = 2 << 30;
/// A program that is shorter than this gets a warm-up run, so that its time excludes compilation.
const WARM_UP_THRESHOLD: Duration = Duration::from_millis(250);
/// The warm-up run shares the heap with the timed run, so it is skipped unless a run allocates less than the
/// heap limit divided by this.
const WARM_UP_HEAP_DIVISOR: u64 = 4;
/// Once a program is known to terminate, a run is aborted only if it takes this much longer than the time
/// budget of the program's whole measurement.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(30);

/// The increase in a program's running time that polls cause, in percent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct OverheadEstimate {
    /// The median over the rounds.
    pub percent: f64,
    /// The lower bound of the median's 95% confidence interval.
    pub low: f64,
    /// The upper bound of that interval.
    pub high: f64,
    /// The number of rounds.
    #[serde(rename = "rounds")]
    pub round_count: usize,
}

/// Returns the number of sorted samples that the sign test's interval excludes at each end.
///
/// The number of samples below the true median has the distribution `Binomial(sample_count, 1/2)`. The result
/// is the largest count whose cumulative probability is at most [`TAIL_PROBABILITY`].
fn count_excluded_samples(sample_count: usize) -> usize {
    let mut excluded_count = 0;
    let mut point_probability = 0.5f64.powi(sample_count as i32);
    let mut cumulative_probability = point_probability;
    loop {
        point_probability *= (sample_count - excluded_count) as f64 / (excluded_count + 1) as f64;
        cumulative_probability += point_probability;
        if cumulative_probability > TAIL_PROBABILITY {
            return excluded_count;
        }
        excluded_count += 1;
    }
}

impl OverheadEstimate {
    /// Estimates the median of `percents`, which has the overhead in each of at least [`MIN_ROUNDS`] rounds.
    fn from_percents(mut percents: Vec<f64>) -> Self {
        let round_count = percents.len();
        debug_assert!(round_count >= MIN_ROUNDS);
        percents.sort_by(f64::total_cmp);
        let excluded_count = count_excluded_samples(round_count);
        Self {
            percent: percents[(round_count - 1) / 2].midpoint(percents[round_count / 2]),
            low: percents[excluded_count],
            high: percents[round_count - 1 - excluded_count],
            round_count,
        }
    }

    /// Returns whether the confidence interval includes zero.
    pub fn is_within_noise(&self) -> bool {
        (self.low..=self.high).contains(&0.0)
    }
}

/// The cost of one poll configuration in one program.
#[derive(Clone, Debug)]
pub struct PollCost {
    /// The program's name.
    pub program: String,
    /// The poll configuration.
    pub poll: PollConfig,
    /// The estimate, or the reason that the cost could not be measured.
    pub estimate: Result<OverheadEstimate, String>,
}

/// The reason that the timing of a program was aborted.
enum TimingError {
    /// The program exceeds the time or the heap limit. The report gives the reason instead of an estimate.
    Unmeasurable(String),
    /// The whole measurement fails.
    Failed(MeasurementError),
}

impl<E: Into<MeasurementError>> From<E> for TimingError {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// Runs `program` once. Returns the seconds between its calls to the imports `bench.start` and `bench.end`, or
/// those of the whole run if it makes no such calls.
fn time_run(program: &Arc<Program>, timeout: Duration) -> Result<f64, TimingError> {
    let stats_before = program.get_stats();
    let (sender, receiver) = mpsc::channel();
    let thread_program = program.clone();
    // The thread is not scoped, because code without polls may be uninterruptible. It is then left detached.
    std::thread::Builder::new()
        .spawn(move || _ = sender.send(target_program::run_once(&thread_program)))
        .map_err(stillpoint::Error::from)?;
    let Ok(result) = receiver.recv_timeout(timeout) else {
        program.interrupt();
        return Err(TimingError::Unmeasurable(format!("a run takes longer than {timeout:?}")));
    };
    if result.as_ref().is_err_and(|error| error.trap() == Some(Trap::OutOfMemory)) {
        return Err(TimingError::Unmeasurable("without a collector, a run needs a larger --heap".into()));
    }
    result?;
    // The statistics are cumulative over the runs of `program`.
    let stats_after = program.get_stats();
    Ok(match stats_after.bench_s {
        Some(bench_s) => bench_s - stats_before.bench_s.unwrap_or(0.0),
        None => stats_after.run_s - stats_before.run_s,
    })
}

/// Returns the overhead of each of the plan's poll configurations in `target`.
fn estimate_overheads(
    plan: &SafepointPlan,
    target: &TargetProgram,
    time_budget: Duration,
) -> Result<Vec<OverheadEstimate>, TimingError> {
    let heap_limit = plan.config.heap.limit.unwrap_or(DEFAULT_HEAP_BYTES);
    let heap = HeapConfig { mode: Mode::None, limit: Some(heap_limit), ..HeapConfig::default() };
    let load_program = |poll: PollConfig| {
        let engine = Engine::new(&Config { heap: heap.clone(), ..poll.apply_to_config(&plan.config) })?;
        target.load_for_timing(&engine).map(Arc::new)
    };

    // Only code with polls can be interrupted, so a pilot run with the default polls first shows that the
    // program terminates.
    let pilot = load_program(PollConfig::default())?;
    time_run(&pilot, time_budget)?;
    let pilot_stats = pilot.get_stats();
    let should_warm_up = pilot_stats.run_s < WARM_UP_THRESHOLD.as_secs_f64()
        && pilot_stats.engine.allocated_bytes < heap_limit as u64 / WARM_UP_HEAP_DIVISOR;
    drop(pilot);

    // Index 0 is the baseline without polls.
    let mut poll_configs = vec![PollConfig { kind: PollKind::None, strip_mine: None }];
    poll_configs.extend(&plan.poll_configs);
    let timeout = time_budget.saturating_add(TIMEOUT_MARGIN);
    let start_time = Instant::now();
    let mut rounds = Vec::new();
    while rounds.len() < MIN_ROUNDS || (rounds.len() < MAX_ROUNDS && start_time.elapsed() < time_budget) {
        let mut shuffled_indices = Vec::from_iter(0..poll_configs.len());
        fastrand::shuffle(&mut shuffled_indices);
        let mut times_s = vec![0.0; poll_configs.len()];
        for index in shuffled_indices {
            let program = load_program(poll_configs[index])?;
            if should_warm_up {
                time_run(&program, timeout)?;
            }
            times_s[index] = time_run(&program, timeout)?;
        }
        rounds.push(times_s);
    }

    let estimate_overhead = |index: usize| {
        let percents = rounds.iter().map(|times_s| (times_s[index] / times_s[0] - 1.0) * 100.0);
        OverheadEstimate::from_percents(percents.collect())
    };
    Ok((1..poll_configs.len()).map(estimate_overhead).collect())
}

/// Returns the cost of each of the plan's poll configurations in `target`, using about `time_budget` in total.
pub(super) fn measure_costs(
    plan: &SafepointPlan,
    target: &TargetProgram,
    time_budget: Duration,
) -> Result<Vec<PollCost>, MeasurementError> {
    let estimates = match estimate_overheads(plan, target, time_budget) {
        Ok(estimates) => estimates.into_iter().map(Ok).collect(),
        Err(TimingError::Unmeasurable(reason)) => vec![Err(reason); plan.poll_configs.len()],
        Err(TimingError::Failed(error)) => return Err(error),
    };
    let create_cost =
        |(&poll, estimate)| PollCost { program: target.get_name().into_owned(), poll, estimate };
    Ok(plan.poll_configs.iter().zip(estimates).map(create_cost).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interval_bounds_match_sign_test_ranks() {
        let cases = [(6, 1.0, 6.0), (8, 1.0, 8.0), (9, 2.0, 8.0), (20, 6.0, 15.0), (100, 40.0, 61.0)];
        for (round_count, low, high) in cases {
            let ranks = (1..=round_count).rev().map(|rank| rank as f64).collect();
            let expected =
                OverheadEstimate { percent: (round_count + 1) as f64 / 2.0, low, high, round_count };
            assert_eq!(OverheadEstimate::from_percents(ranks), expected);
        }
    }
}
