//! Samples time to safepoint: runs each program in a loop, and requests safepoints from another thread.
//!
//! A *probe* is such a safepoint, which is requested only to measure its latency.

use super::histograms::SafepointHistograms;
use super::report::{ConfigurationResult, ProgramSummary};
use super::schedule::{ProbeSchedule, SamplingBudget};
use super::{MeasurementError, PollConfig, SafepointPlan, target_program};
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Duration;
use stillpoint::events::{Event, EventPayload};
use stillpoint::{Config, Engine, Latencies, Trap};
use stillpoint_launcher::distribution::LatencyDistribution;
use stillpoint_launcher::{Program, RunStats};

/// The delay before the first probe, in which the program starts and its hot code is compiled.
const WARM_UP_DURATION: Duration = Duration::from_millis(100);

/// The statistics that are accumulated from one engine's events.
#[derive(Default)]
struct EventStatistics {
    /// The probes of the current program.
    current_probes: SafepointHistograms,
    /// The probes of all programs.
    all_probes: SafepointHistograms,
    /// The collection safepoints of the current program.
    current_collections: SafepointHistograms,
    /// The pauses, excluding probes that found no thread running. They replace the engine's own pause
    /// statistics, which include such probes.
    pauses: Latencies,
    /// The total duration of `pauses`.
    paused_ns: u64,
    /// The start of the latest probe that found no thread running. Its pause is reported after it.
    idle_probe_start_ns: Option<u64>,
}

impl EventStatistics {
    fn on_event(&mut self, event: &Event) {
        match &event.payload {
            EventPayload::Safepoint(safepoint) if safepoint.cause == "probe" => {
                self.current_probes.record_safepoint(safepoint);
                self.all_probes.record_safepoint(safepoint);
                if safepoint.running == 0 {
                    self.idle_probe_start_ns = Some(event.start_ns);
                }
            }
            EventPayload::Safepoint(safepoint) if safepoint.cause == "collection" => {
                self.current_collections.record_safepoint(safepoint);
            }
            EventPayload::Pause { .. } if self.idle_probe_start_ns != Some(event.start_ns) => {
                self.pauses.record(event.duration_ns);
                self.paused_ns += event.duration_ns;
            }
            _ => {}
        }
    }
}

/// Runs `program` repeatedly on a new thread, probes it until `budget` is exhausted, and then interrupts it.
fn probe_program(
    engine: &Engine,
    program: &Program,
    budget: SamplingBudget,
    get_sample_count: impl Fn() -> u64,
) -> stillpoint::Result<()> {
    std::thread::scope(|scope| {
        let mutator_thread =
            std::thread::Builder::new().name("mutator".into()).spawn_scoped(scope, || {
                loop {
                    if let Err(error) = target_program::run_once(program) {
                        return error;
                    }
                }
            })?;
        std::thread::sleep(WARM_UP_DURATION);
        let mut schedule = ProbeSchedule::new(budget);
        while !mutator_thread.is_finished() && schedule.wait_for_next_probe(get_sample_count()) {
            engine.probe_safepoint();
        }
        program.interrupt();
        let error = mutator_thread.join().expect("the mutator thread does not panic");
        if error.trap() == Some(Trap::Interrupt) { Ok(()) } else { Err(error) }
    })
}

/// Samples the programs of `plan` sequentially on one engine, and calls `on_program_start` with the name of
/// each. The caller fills in the result's control.
pub(super) fn sample_configuration(
    plan: &SafepointPlan,
    poll: PollConfig,
    thread_count: usize,
    on_program_start: impl Fn(&str),
) -> Result<ConfigurationResult, MeasurementError> {
    let engine = Engine::new(&Config { sample_late_threads: true, ..poll.apply_to_config(&plan.config) })?;
    let statistics = Arc::<Mutex<EventStatistics>>::default();
    let listener_statistics = statistics.clone();
    engine.listen(move |event| listener_statistics.lock().on_event(event));

    let mut programs = Vec::new();
    let mut stats = RunStats::default();
    for target in &plan.programs {
        on_program_start(&target.get_name());
        let program = target.load_for_sampling(&engine, thread_count)?;
        let get_sample_count = || statistics.lock().current_probes.sample_count;
        probe_program(&engine, &program, plan.sampling_budget, get_sample_count)?;

        let probes = std::mem::take(&mut statistics.lock().current_probes).summarize();
        let collections = std::mem::take(&mut statistics.lock().current_collections).summarize();
        programs.push(ProgramSummary {
            name: target.get_name().into_owned(),
            probes: probes.ok_or(MeasurementError::NeverRunning)?,
            collections,
        });
        // The engine's statistics are cumulative, but `run_s` covers only this program.
        let program_stats = program.get_stats();
        stats = RunStats { run_s: stats.run_s + program_stats.run_s, ..program_stats };
    }

    let statistics = statistics.lock();
    stats.engine.pause_us = statistics.pauses.summary();
    stats.engine.paused_s = statistics.paused_ns as f64 / 1e9;
    let safepoints = statistics.all_probes.summarize().ok_or(MeasurementError::NeverRunning)?;
    Ok(ConfigurationResult {
        poll,
        thread_count,
        stats,
        safepoints,
        programs,
        control_thread_count: 0,
        control_us: LatencyDistribution::default(),
    })
}
