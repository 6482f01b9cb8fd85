//! The data model of a safepoint report, and its rendering as JSON.

use super::PollConfig;
use super::poll_cost::{OverheadEstimate, PollCost};
use serde::Serialize;
use serde_json::{Value, json};
use stillpoint::events::Location;
use stillpoint_launcher::RunStats;
use stillpoint_launcher::distribution::LatencyDistribution;

/// The safepoints at which one thread was the last to stop, at one location.
#[derive(Clone, Debug, Serialize)]
pub struct LastArrival {
    /// The thread's index.
    #[serde(rename = "thread")]
    pub thread_index: usize,
    /// The code location at which the thread stopped, or `None` if that was outside Wasm code.
    #[serde(rename = "place")]
    pub location: Option<Location>,
    /// The code that the thread was running while the stop waited for it, if it was late enough to be sampled.
    pub delayed_by: Option<Location>,
    /// The number of such safepoints.
    #[serde(rename = "stops")]
    pub stop_count: u64,
    /// The sum of their times to safepoint.
    pub waited_us: f64,
}

/// The statistics of the safepoints that found at least one thread running Wasm code.
#[derive(Clone, Debug, Serialize)]
pub struct SafepointSummary {
    /// The number of safepoints that found no thread running. All other fields exclude them.
    #[serde(rename = "idle_stops")]
    pub idle_stop_count: u64,
    /// The mean number of threads that were running when a safepoint was requested.
    #[serde(rename = "mean_running")]
    pub mean_running_threads: f64,
    /// The time from the request until the last thread stopped: the sum of the next two phases.
    pub time_to_safepoint_us: LatencyDistribution,
    /// The time to arm the polls.
    pub arming_us: LatencyDistribution,
    /// The time from the end of arming until the last thread stopped.
    #[serde(rename = "reaching_us")]
    pub waiting_us: LatencyDistribution,
    /// The time to release the threads. For a probe, it lasts until all of them were running again.
    pub resuming_us: LatencyDistribution,
    /// The threads and locations that were last, by descending frequency.
    pub last_arrivals: Vec<LastArrival>,
    /// Where the first of `last_arrivals` was delayed, or else where it stopped.
    #[serde(rename = "slowest")]
    pub slowest_location: Option<Location>,
}

/// The safepoints of one program.
#[derive(Clone, Debug, Serialize)]
pub struct ProgramSummary {
    /// The program's name.
    pub name: String,
    /// The *probes*: the safepoints that were requested at random times, only to be timed.
    #[serde(flatten)]
    pub probes: SafepointSummary,
    /// The safepoints that the collector requested, if any had to wait for a thread.
    pub collections: Option<SafepointSummary>,
}

/// The results of one poll configuration at one thread count.
#[derive(Clone, Debug)]
pub struct ConfigurationResult {
    /// The poll configuration.
    pub poll: PollConfig,
    /// The number of instances that ran concurrently.
    pub thread_count: usize,
    /// The engine's statistics over all runs.
    pub stats: RunStats,
    /// The probes of all programs together.
    pub safepoints: SafepointSummary,
    /// The results of each program.
    pub programs: Vec<ProgramSummary>,
    /// The number of threads in the control: as many as the program runs at once, spawned ones included.
    pub control_thread_count: usize,
    /// The time to stop that many native threads that only poll a flag.
    pub control_us: LatencyDistribution,
}

/// All results of a [`SafepointPlan`](super::SafepointPlan).
#[derive(Clone, Debug)]
pub struct SafepointReport {
    /// The number of cores that the process could use.
    pub core_count: usize,
    /// The time to safepoint, ordered by thread count and then by poll configuration.
    pub configurations: Vec<ConfigurationResult>,
    /// The cost of polls, ordered by program and then by poll configuration.
    pub poll_costs: Vec<PollCost>,
}

/// Merges the fields of JSON `objects`. A later field replaces an earlier one of the same name.
fn merge_objects<const N: usize>(objects: [Value; N]) -> Value {
    objects.iter().filter_map(Value::as_object).flatten().map(|(name, value)| (name, value.clone())).collect()
}

impl SafepointReport {
    /// Returns the non-empty groups of configurations that share a thread count, and therefore `control_us`.
    pub(super) fn group_by_thread_count(&self) -> impl Iterator<Item = &[ConfigurationResult]> {
        self.configurations.chunk_by(|left, right| left.thread_count == right.thread_count)
    }

    fn find_poll_cost(&self, program_name: &str, poll: PollConfig) -> Option<&PollCost> {
        self.poll_costs.iter().find(|cost| cost.program == program_name && cost.poll == poll)
    }

    /// Returns the overhead of `poll` in a program, if it was measured.
    pub(super) fn find_overhead(&self, program_name: &str, poll: PollConfig) -> Option<&OverheadEstimate> {
        self.find_poll_cost(program_name, poll)?.estimate.as_ref().ok()
    }

    /// Returns the object that `stillpoint run --stats` writes, extended with the safepoint results. If there
    /// are several configurations, returns an array of such objects.
    pub fn to_json(&self) -> Value {
        match &self.configurations[..] {
            [configuration] => self.configuration_to_json(configuration),
            configurations => {
                configurations.iter().map(|configuration| self.configuration_to_json(configuration)).collect()
            }
        }
    }

    fn program_to_json(&self, program: &ProgramSummary, poll: PollConfig) -> Value {
        let poll_cost = self.find_poll_cost(&program.name, poll).map(|cost| match &cost.estimate {
            Ok(estimate) => json!(estimate),
            Err(reason) => json!({ "not_measured": reason }),
        });
        merge_objects([json!(program), json!({ "poll_cost": poll_cost })])
    }

    fn configuration_to_json(&self, configuration: &ConfigurationResult) -> Value {
        let ConfigurationResult {
            poll,
            thread_count,
            stats,
            safepoints,
            programs,
            control_thread_count,
            control_us,
        } = configuration;
        let programs: Value = programs.iter().map(|program| self.program_to_json(program, *poll)).collect();
        let additional_fields = json!({
            "poll": poll.kind.to_string(),
            "strip_mine": poll.strip_mine,
            "threads": thread_count,
            "cores": self.core_count,
            "control_threads": control_thread_count,
            "control_us": control_us,
            "programs": programs,
        });
        merge_objects([json!(stats), json!(safepoints), additional_fields])
    }
}
