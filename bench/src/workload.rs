//! Generates programs from a seed, to test a collector on workloads that it was not tuned for.
//!
//! Every program is the same template, driven by a generated table of phases. In each phase, a *busy* thread
//! allocates garbage and *survivors*, which it stores in a container. A *blocked* thread only recurses and then
//! waits. The program measures its longest *gap*, the interval between two consecutive clock reads. Its
//! checksum and its peak live data can be computed from the table alone, without running it.
//!
//! ```
//! # fn main() -> stillpoint::Result<()> {
//! let workload = stillpoint_bench::workload::Workload::new(7, 0.01);
//! let engine = stillpoint::Engine::new(&workload.adjust_config(Default::default()))?;
//! engine.listen(|event| println!("{event:?}"));
//! assert_eq!(workload.run(&engine)?.checksum, workload.compute_checksum());
//! # Ok(())
//! # }
//! ```

mod codegen;
mod description;
mod generator;
mod phase;

use generator::ThreadParameters;
use phase::{CELL_BYTES, Phase};
use std::ops::RangeInclusive;
use std::time::Duration;
use stillpoint::{Config, Engine, Error, Module, Result, Val};
use stillpoint_launcher::{Invocation, Program};

const MIB: u64 = 1 << 20;
/// An upper bound on the frame size of the template's recursive functions, which is 48 to 112 bytes
/// depending on the tier.
const FRAME_BYTES: u64 = 128;
/// The bytes of its native stack and its Wasm stack that a thread touches in addition to those frames.
const THREAD_STACK_BYTES: u64 = 32 << 10;

/// A generated program.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    seed: u64,
    scale: f64,
    threads: ThreadParameters,
    phases: Vec<Phase>,
}

/// The return values of a workload's program.
#[derive(Clone, Copy, Debug)]
pub struct WorkloadResults {
    /// Equal to [`Workload::compute_checksum`], unless an object was lost or corrupted.
    pub checksum: u64,
    /// The longest interval between two clock reads on any busy thread.
    pub longest_gap: Duration,
}

impl WorkloadResults {
    pub(crate) fn new(checksum: i64, gap_ns: i64) -> Self {
        Self { checksum: checksum.cast_unsigned(), longest_gap: Duration::from_nanos(gap_ns.cast_unsigned()) }
    }
}

/// Returns 1 + 2 + ... + `last_term`.
fn compute_triangular_number(last_term: u64) -> u64 {
    last_term * (last_term + 1) / 2
}

impl Workload {
    /// The valid scales, at which every count fits the program's 32-bit integers.
    pub const SCALE_RANGE: RangeInclusive<f64> = 0.001..=20.0;

    /// Generates the workload of `seed`. `scale` multiplies its live data, stack depths, array lengths and
    /// amount of work, but does not change its structure.
    ///
    /// # Panics
    ///
    /// Panics if `scale` is outside [`Self::SCALE_RANGE`].
    pub fn new(seed: u64, scale: f64) -> Self {
        assert!(Self::SCALE_RANGE.contains(&scale), "the scale {scale} is not in {:?}", Self::SCALE_RANGE);
        let (mut threads, unscaled_phases) = generator::generate_parameters(seed);
        threads.blocked_stack_depth = (threads.blocked_stack_depth as f64 * scale).ceil() as u64;
        let phases = unscaled_phases.into_iter().map(|phase| phase.apply_scale(scale)).collect();
        Self { seed, scale, threads, phases }
    }

    /// Returns the seed from which the workload was generated.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Returns the stem of the workload's file name.
    pub fn get_name(&self) -> String {
        format!("workload-{}", self.seed)
    }

    /// Returns the warm-up phases, which only trigger compilation, followed by the generated ones.
    fn iter_all_phases(&self) -> impl Iterator<Item = Phase> {
        phase::create_warm_up_phases().into_iter().chain(self.phases.iter().copied())
    }

    /// Returns the maximum bytes that are reachable at one time, excluding about 4 KiB for the phase table
    /// and the threads' state.
    pub fn compute_peak_live_bytes(&self) -> u64 {
        let mut retained_bytes = 0;
        let mut busy_thread_bytes = 0;
        for phase in &self.phases {
            busy_thread_bytes = u64::max(busy_thread_bytes, retained_bytes + phase.compute_peak_bytes());
            retained_bytes += phase.compute_retained_bytes();
        }
        // Each frame of a blocked thread references one cell, the template's smallest struct.
        let blocked_thread_bytes = self.threads.blocked_stack_depth * CELL_BYTES;
        self.threads.busy_count * busy_thread_bytes + self.threads.blocked_count * blocked_thread_bytes
    }

    /// Returns the expected checksum: the sum of the stamps of all survivors, and of the depths of all frames
    /// that return normally. A thread stamps its survivors with the sequence numbers 1, 2, 3 and so on.
    pub fn compute_checksum(&self) -> u64 {
        let mut survivor_count = 0;
        let mut frame_depth_sum = 0;
        for phase in self.iter_all_phases() {
            survivor_count += phase.fill_stage.survivor_count + phase.work_stage.survivor_count;
            if !phase.stack.exits_by_exception {
                frame_depth_sum += compute_triangular_number(phase.stack.depth);
            }
        }
        let busy_thread_sum = compute_triangular_number(survivor_count) + frame_depth_sum;
        let blocked_thread_sum = compute_triangular_number(self.threads.blocked_stack_depth);
        self.threads.busy_count * busy_thread_sum + self.threads.blocked_count * blocked_thread_sum
    }

    /// Returns the maximum stack depth of a busy thread, in frames.
    fn get_max_stack_depth(&self) -> u64 {
        self.iter_all_phases().map(|phase| phase.stack.depth).max().unwrap_or_default()
    }

    /// Returns an upper estimate of the stack memory that the threads touch, which is resident under any
    /// collector.
    pub fn estimate_touched_stack_bytes(&self) -> u64 {
        let ThreadParameters { busy_count, blocked_count, blocked_stack_depth } = self.threads;
        let frame_count = busy_count * self.get_max_stack_depth() + blocked_count * blocked_stack_depth;
        (busy_count + blocked_count) * THREAD_STACK_BYTES + frame_count * FRAME_BYTES
    }

    /// Returns a sufficient [`Config::stack_size`], rounded up to whole MiB. Up to scale 1, the default
    /// stack size is sufficient.
    pub fn get_required_stack_size(&self) -> usize {
        let frame_count = self.get_max_stack_depth().max(self.threads.blocked_stack_depth);
        (THREAD_STACK_BYTES + frame_count * FRAME_BYTES).next_multiple_of(MIB) as usize
    }

    /// Returns `config`, with a larger stack size if the workload requires one.
    pub fn adjust_config(&self, config: Config) -> Config {
        Config { stack_size: config.stack_size.max(self.get_required_stack_size()), ..config }
    }

    /// Runs the workload in this process.
    pub fn run(&self, engine: &Engine) -> Result<WorkloadResults> {
        self.call_export(engine, "main")
    }

    /// Runs the workload with a full collection at each phase's peak. The largest live size that one of these
    /// collections finds is what [`Self::compute_peak_live_bytes`] predicts.
    pub fn run_collecting_at_peaks(&self, engine: &Engine) -> Result<WorkloadResults> {
        self.call_export(engine, "collect_at_peaks")
    }

    fn call_export(&self, engine: &Engine, export_name: &str) -> Result<WorkloadResults> {
        let invocation = Invocation { export_name: Some(export_name.to_owned()), ..Invocation::default() };
        let module = Module::new(engine, self.to_wat())?;
        let program = Program::new(module, invocation).map_err(Error::host)?;
        match program.without_streams().run()?[..] {
            [Val::I64(checksum), Val::I64(gap_ns)] => Ok(WorkloadResults::new(checksum, gap_ns)),
            _ => unreachable!("the template's exports return two `i64` values"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::phase::{ContainerShape, ItemKind, StorePattern};
    use super::*;
    use strum::VariantArray;

    fn generate_workloads(seed_count: u64) -> Vec<Workload> {
        (0..seed_count).map(|seed| Workload::new(seed, 1.0)).collect()
    }

    #[test]
    fn generation_is_deterministic_and_depends_on_seed() {
        let generate_texts = || generate_workloads(50).iter().map(Workload::to_wat).collect::<Vec<_>>();
        assert!(generate_texts() == generate_texts());
        assert!(generate_workloads(50).windows(2).all(|pair| pair[0].phases != pair[1].phases));
    }

    #[test]
    fn first_hundred_seeds_cover_every_dimension() {
        let workloads = generate_workloads(100);
        let iter_phases = || workloads.iter().flat_map(|workload| &workload.phases);
        let iter_work_stages = || iter_phases().map(|phase| &phase.work_stage);
        for &shape in ContainerShape::VARIANTS {
            assert!(iter_phases().any(|phase| phase.shape == shape), "{shape:?}");
        }
        for &kind in ItemKind::VARIANTS {
            assert!(iter_work_stages().any(|stage| stage.survivor.kind == kind), "{kind:?}");
        }
        for &pattern in StorePattern::VARIANTS {
            let is_covered =
                iter_work_stages().any(|stage| stage.store_pattern == pattern && stage.stores_per_step > 0);
            assert!(is_covered, "{pattern:?}");
        }
        assert!(iter_work_stages().any(|stage| stage.survivor.get_min_bytes() > 256 << 10));
        assert!(iter_work_stages().any(|stage| stage.survivor.length_growth > 0));
        assert!(iter_phases().any(|phase| phase.stack.depth > 100_000 && phase.stack.exits_by_exception));
        // In some phase, fewer than one survivor in ten outlives the phase.
        assert!(iter_phases().any(|phase| phase.retention_period > 10));

        let has_survival_jump = |pair: &[Phase]| {
            pair[0].work_stage.survivor_count == 0 && pair[1].work_stage.compute_survival_rate() == 1.0
        };
        assert!(workloads.iter().any(|workload| workload.phases.windows(2).any(has_survival_jump)));
        assert!(workloads.iter().any(|workload| workload.threads.busy_count == 2));
        assert!(workloads.iter().any(|workload| workload.threads.blocked_count > 100));
        assert!(workloads.iter().any(|workload| workload.compute_peak_live_bytes() < 300 << 10));
        assert!(workloads.iter().any(|workload| workload.compute_peak_live_bytes() > 100 << 20));
    }

    #[test]
    fn max_scale_multiplies_live_data_and_step_count_fits_32_bits() {
        for seed in 0..200 {
            let unscaled = Workload::new(seed, 1.0);
            let scaled = Workload::new(seed, *Workload::SCALE_RANGE.end());
            let ratio = scaled.compute_peak_live_bytes() as f64 / unscaled.compute_peak_live_bytes() as f64;
            assert!((19.0..21.0).contains(&ratio), "seed {seed}: {ratio}");
            let step_count: u64 = scaled
                .iter_all_phases()
                .map(|phase| phase.fill_stage.step_count + phase.work_stage.step_count)
                .sum();
            assert!(step_count < 1 << 32, "seed {seed}");
        }
    }
}
