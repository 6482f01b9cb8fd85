//! A model of a program and its machine: the counts from which a heap would make its observations.

use fastrand::Rng;

pub const MIB: usize = 1 << 20;

/// An interval in which a program's behavior is constant.
#[derive(Clone, Copy, Debug)]
pub struct Phase {
    pub allocated_bytes: usize,
    /// Survivors add to the live data until it has this size, and then replace it.
    pub live_bytes: usize,
    /// The fraction of the new objects that become long-lived.
    pub survival_fraction: f64,
    /// The size of the short-lived objects that are reachable at any time.
    pub temporary_bytes: usize,
    /// The marking work that the barrier creates for each promoted byte.
    pub rescan_fraction: f64,
    pub mutator_ns_per_byte: f64,
    pub tracing_ns_per_byte: f64,
    /// The share of a core that the worker gets. It is 0 on a busy machine.
    pub worker_share: f64,
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub phases: Vec<Phase>,
    pub stack_bytes: usize,
}

/// Returns a number whose logarithm is uniformly distributed.
fn sample_log_uniform(rng: &mut Rng, min: f64, max: f64) -> f64 {
    min * (max / min).powf(rng.f64())
}

impl Phase {
    fn generate(rng: &mut Rng) -> Self {
        let live_bytes = sample_log_uniform(rng, 1e6, 1e9) as usize;
        Self {
            allocated_bytes: live_bytes * rng.usize(2..8) + 256 * MIB,
            live_bytes,
            survival_fraction: sample_log_uniform(rng, 0.001, 4.0).min(1.0),
            temporary_bytes: sample_log_uniform(rng, 1e3, 1e6) as usize,
            rescan_fraction: rng.f64(),
            mutator_ns_per_byte: sample_log_uniform(rng, 0.1, 10.0),
            tracing_ns_per_byte: sample_log_uniform(rng, 0.3, 4.0),
            worker_share: [0.0, rng.f64(), 1.0][rng.usize(..3)],
        }
    }
}

impl Workload {
    pub fn generate(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let phases = (0..rng.usize(1..=4)).map(|_| Phase::generate(&mut rng)).collect();
        Self { phases, stack_bytes: sample_log_uniform(&mut rng, 1e3, 1e6) as usize }
    }
}
