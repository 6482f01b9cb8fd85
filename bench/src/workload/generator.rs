//! Samples a workload's parameters from its seed.
//!
//! The workload's scale, a multiplier for its sizes, is applied afterward, so a seed has the same structure at
//! every scale. Sampling first chooses the threads, the peak live data and an outline of each phase. It then
//! divides the live data among the phases, and sizes each phase with a rough cost model so that the total work
//! takes about [`TARGET_WORK_NS`].
//!
//! A *phase* fills a container with objects, its *items*, in a *fill stage*, and then runs a *work stage*. Each
//! *step* of a stage allocates one item: garbage, or a *survivor* that goes into the container. A *churn phase*
//! keeps replacing the container's items. A *store phase* instead writes references to them into a second
//! array, the *store array*. If a phase's *retention period* is N, one in N of its container's items stays live
//! until the program ends. If it is 0, none does.
//!
//! A seed must always give the same workload, so the order of the random draws and of the floating-point
//! operations must not change.

use super::phase::{
    ContainerShape, ItemKind, ItemParameters, Phase, StackParameters, Stage, StorePattern, WORD_BYTES,
};
use fastrand::Rng;
use std::ops::RangeInclusive;
use strum::VariantArray;

const MIB: f64 = (1 << 20) as f64;

// The parameter space. A floating-point range is sampled log-uniformly.

/// The peak live data of all busy threads together.
const LIVE_BYTES_RANGE: RangeInclusive<f64> = 0.1 * MIB..=150.0 * MIB;
const PHASE_COUNT_RANGE: RangeInclusive<u32> = 1..=5;
/// The live data of a phase, relative to that of the other phases.
const LIVE_DATA_WEIGHT_RANGE: RangeInclusive<f64> = 0.02..=1.0;
/// The retention period of a phase that retains only some of its items.
const SPARSE_RETENTION_PERIOD_RANGE: RangeInclusive<f64> = 2.0..=200.0;
/// The probability that a phase is a store phase instead of a churn phase.
const STORE_PHASE_PROBABILITY: f64 = 0.2;

const SECOND_BUSY_THREAD_PROBABILITY: f64 = 0.2;
/// The probability that a workload has any blocked threads.
const BLOCKED_THREADS_PROBABILITY: f64 = 0.15;
const BLOCKED_THREAD_COUNT_RANGE: RangeInclusive<f64> = 4.0..=400.0;
const MIN_BLOCKED_STACK_DEPTH: f64 = 10.0;
/// The maximum number of frames over all blocked threads.
const MAX_BLOCKED_FRAMES: f64 = 400_000.0;

const DEEP_STACK_PROBABILITY: f64 = 0.3;
const DEEP_STACK_DEPTH_RANGE: RangeInclusive<f64> = 2_000.0..=200_000.0;
const SHALLOW_STACK_DEPTH_RANGE: RangeInclusive<f64> = 1.0..=100.0;
/// The probability that a phase's work is distributed over all its frames, instead of done by the deepest.
const GRADUAL_STACK_PROBABILITY: f64 = 0.5;
const EXCEPTION_EXIT_PROBABILITY: f64 = 0.3;

/// The maximum array length. Such an array is twice the size at which an object counts as large.
const MAX_ARRAY_LENGTH: f64 = 65_536.0;
/// The choices for the lower limit of an array's length. One in four is high, because a log-uniform length
/// from 1 would seldom be near the threshold of large objects.
const MIN_ARRAY_LENGTH_CHOICES: [f64; 4] = [1.0, 1.0, 1.0, MAX_ARRAY_LENGTH / 4.0];
const ARRAY_GROWTH_PROBABILITY: f64 = 0.5;
/// The ratio of a growing array's final length to its initial length.
const ARRAY_GROWTH_FACTOR_RANGE: RangeInclusive<f64> = 1.5..=16.0;

const LOW_SURVIVAL_RATE_RANGE: RangeInclusive<f64> = 0.001..=0.3;
/// The probability that a churn phase's garbage has the same parameters as its survivors.
const SAME_GARBAGE_PROBABILITY: f64 = 0.6;
/// The probability that a churn phase whose container is a `ContainerShape::Table` also swaps items.
const SWAP_PROBABILITY: f64 = 0.5;
const SWAPS_PER_STEP_RANGE: RangeInclusive<f64> = 1.0..=30.0;
/// The probability that a churn phase's fill stage allocates no garbage.
const GARBAGE_FREE_FILL_PROBABILITY: f64 = 0.5;
/// The garbage bytes per survivor byte in the other fill stages.
const FILL_GARBAGE_RATIO_RANGE: RangeInclusive<f64> = 0.5..=100.0;
/// The maximum time for a fill stage's garbage, as a fraction of the phase's time budget.
const FILL_GARBAGE_TIME_FRACTION: f64 = 0.25;

const STORES_PER_STEP_RANGE: RangeInclusive<f64> = 2.0..=2000.0;
/// The number of elements that each `array.fill` or `array.copy` writes.
const BULK_STORE_LENGTH_RANGE: RangeInclusive<f64> = 2.0..=2048.0;
/// The fraction of a store phase's live data that is in its container after the fill stage.
const STORE_TABLE_FRACTION: f64 = 0.25;
/// The fraction of a store phase's live data that is its store array.
const STORE_ARRAY_FRACTION: f64 = 0.6;

/// A phase allocates at least this multiple of its live data.
const MIN_TURNOVER_FACTOR: f64 = 3.0;

// The cost model. It only sizes the workloads, so it need not be accurate.

/// The estimated time of all work stages together.
const TARGET_WORK_NS: f64 = 400e6;
/// The fixed cost of a step.
const STEP_NS: f64 = 10.0;
/// The cost of allocating and initializing one byte of a reference array.
const REFERENCE_BYTE_NS: f64 = 0.2;
/// The cost of allocating and initializing one byte of any other item.
const DATA_BYTE_NS: f64 = 0.1;
/// The fixed additional cost of a step that allocates a survivor.
const SURVIVOR_NS: f64 = 40.0;
/// The cost of allocating and collecting a survivor, as a multiple of the cost of a garbage step.
const SURVIVOR_COST_FACTOR: f64 = 4.0;
/// The cost of cache misses in a random table access, for each doubling of the table's size.
const TABLE_LEVEL_NS: f64 = 5.0;
/// The fixed cost of a store. A bulk store adds one nanosecond for each element.
const STORE_NS: f64 = 25.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThreadParameters {
    /// One or two. Each busy thread runs all the phases, on its own data.
    pub busy_count: u64,
    /// The number of threads that block until the end of the program.
    pub blocked_count: u64,
    /// The number of frames on each blocked thread's stack.
    pub blocked_stack_depth: u64,
}

/// The parameters of a phase that are chosen before its size.
struct PhaseOutline {
    /// The phase's live data, relative to that of the other phases.
    live_data_weight: f64,
    retention_period: u64,
}

/// Returns the peak live data of a sequence of phases, in the unit of their weights.
fn compute_peak_weight(outlines: &[PhaseOutline]) -> f64 {
    let mut retained_weight = 0.0;
    let mut peak_weight = 0.0;
    for outline in outlines {
        peak_weight = f64::max(peak_weight, retained_weight + outline.live_data_weight);
        if outline.retention_period > 0 {
            retained_weight += outline.live_data_weight / outline.retention_period as f64;
        }
    }
    peak_weight
}

/// Estimates the time of a step that allocates `item` as garbage.
fn estimate_step_ns(item: ItemParameters) -> f64 {
    let byte_ns = if item.kind == ItemKind::References { REFERENCE_BYTE_NS } else { DATA_BYTE_NS };
    STEP_NS + byte_ns * item.get_mean_bytes() as f64
}

/// Estimates the time of a step that allocates `item` as a survivor. That includes collecting the item, and
/// the cache misses in finding its slot in a container of `capacity` items.
fn estimate_survivor_ns(item: ItemParameters, shape: ContainerShape, capacity: u64) -> f64 {
    let level_count = (capacity as f64).log2();
    let lookup_ns = match shape {
        ContainerShape::Table => TABLE_LEVEL_NS * level_count,
        ContainerShape::Tree => level_count * level_count,
        _ => 0.0,
    };
    SURVIVOR_NS + SURVIVOR_COST_FACTOR * estimate_step_ns(item) + lookup_ns
}

fn estimate_store_ns(bulk_store_length: u64) -> f64 {
    STORE_NS + bulk_store_length as f64
}

struct ParameterRng(Rng);

impl ParameterRng {
    fn sample_bool(&mut self, probability: f64) -> bool {
        self.0.f64() < probability
    }

    fn sample_log_uniform(&mut self, range: RangeInclusive<f64>) -> f64 {
        range.start() * (range.end() / range.start()).powf(self.0.f64())
    }

    fn choose_uniformly<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.u32(..choices.len() as u32) as usize]
    }

    fn generate_threads(&mut self) -> ThreadParameters {
        let busy_count = if self.sample_bool(SECOND_BUSY_THREAD_PROBABILITY) { 2 } else { 1 };
        if !self.sample_bool(BLOCKED_THREADS_PROBABILITY) {
            return ThreadParameters { busy_count, blocked_count: 0, blocked_stack_depth: 0 };
        }
        let blocked_count = self.sample_log_uniform(BLOCKED_THREAD_COUNT_RANGE);
        let stack_depth =
            self.sample_log_uniform(MIN_BLOCKED_STACK_DEPTH..=MAX_BLOCKED_FRAMES / blocked_count);
        ThreadParameters {
            busy_count,
            blocked_count: blocked_count as u64,
            blocked_stack_depth: stack_depth as u64,
        }
    }

    fn generate_outline(&mut self, is_last_phase: bool) -> PhaseOutline {
        let sparse_period = self.sample_log_uniform(SPARSE_RETENTION_PERIOD_RANGE) as u64;
        let retention_period =
            if is_last_phase { 0 } else { self.choose_uniformly(&[0, 0, 1, sparse_period]) };
        let live_data_weight = self.sample_log_uniform(LIVE_DATA_WEIGHT_RANGE);
        PhaseOutline { live_data_weight, retention_period }
    }

    fn generate_stack(&mut self) -> StackParameters {
        let is_deep = self.sample_bool(DEEP_STACK_PROBABILITY);
        let depth_range = if is_deep { DEEP_STACK_DEPTH_RANGE } else { SHALLOW_STACK_DEPTH_RANGE };
        StackParameters {
            depth: self.sample_log_uniform(depth_range) as u64,
            is_gradual: self.sample_bool(GRADUAL_STACK_PROBABILITY),
            exits_by_exception: self.sample_bool(EXCEPTION_EXIT_PROBABILITY),
        }
    }

    /// If `may_grow`, the arrays that a stage allocates may become longer from step to step.
    fn generate_item(&mut self, may_grow: bool) -> ItemParameters {
        let kind = self.choose_uniformly(ItemKind::VARIANTS);
        if matches!(kind, ItemKind::Cell | ItemKind::Record) {
            return ItemParameters::with_fixed_length(kind, 0);
        }
        let min_length = self.choose_uniformly(&MIN_ARRAY_LENGTH_CHOICES);
        let final_length = self.sample_log_uniform(min_length..=MAX_ARRAY_LENGTH);
        let initial_length = if may_grow && self.sample_bool(ARRAY_GROWTH_PROBABILITY) {
            final_length / self.sample_log_uniform(ARRAY_GROWTH_FACTOR_RANGE)
        } else {
            final_length
        };
        let length = (initial_length as u64).max(1);
        ItemParameters { kind, length, length_growth: final_length as u64 - length }
    }

    /// Samples the fraction of allocated bytes that survive. The extremes are common, so that consecutive
    /// phases often jump between them.
    fn sample_survival_rate(&mut self) -> f64 {
        let low_rate = self.sample_log_uniform(LOW_SURVIVAL_RATE_RANGE);
        let uniform_rate = self.0.f64();
        self.choose_uniformly(&[0.0, 1.0, low_rate, low_rate, uniform_rate])
    }

    /// Generates the stage that fills a container with `capacity` items before `work_stage`. The amount of
    /// interleaved garbage is limited by `time_budget_ns`.
    fn generate_fill_stage(&mut self, capacity: u64, work_stage: &Stage, time_budget_ns: f64) -> Stage {
        let survivor = ItemParameters { length_growth: 0, ..work_stage.survivor };
        let garbage = ItemParameters { length_growth: 0, ..work_stage.garbage };
        let garbage_ratio = if self.sample_bool(GARBAGE_FREE_FILL_PROBABILITY) {
            0.0
        } else {
            self.sample_log_uniform(FILL_GARBAGE_RATIO_RANGE)
        };
        let survivor_bytes = capacity * survivor.get_min_bytes();
        let requested_garbage_count = garbage_ratio * survivor_bytes as f64 / garbage.get_min_bytes() as f64;
        let max_garbage_count = time_budget_ns * FILL_GARBAGE_TIME_FRACTION / estimate_step_ns(garbage);
        let step_count = capacity + requested_garbage_count.min(max_garbage_count) as u64;
        Stage { step_count, survivor_count: capacity, survivor, garbage, stores_per_step: 0, ..*work_stage }
    }

    /// Generates a churn phase, which keeps replacing the items of its container.
    fn generate_churn_phase(&mut self, live_bytes: f64, time_budget_ns: f64, retention_period: u64) -> Phase {
        let shape = self.choose_uniformly(ContainerShape::VARIANTS);
        // The peak live data must be computable, so survivors may differ in length only if it is known which of
        // them are live: the container holds the newest ones, and the phase retains all of those or none.
        let may_survivors_grow = shape.is_fifo() && retention_period <= 1;
        let may_garbage_grow = true;
        let survivor = self.generate_item(may_survivors_grow);
        let garbage = if self.sample_bool(SAME_GARBAGE_PROBABILITY) {
            survivor
        } else {
            self.generate_item(may_garbage_grow)
        };
        let capacity = (live_bytes as u64 / (survivor.get_max_bytes() + shape.get_bytes_per_item())).max(1);
        let swaps_per_step = if shape == ContainerShape::Table && self.sample_bool(SWAP_PROBABILITY) {
            self.sample_log_uniform(SWAPS_PER_STEP_RANGE) as u64
        } else {
            0
        };
        let survival_rate = self.sample_survival_rate();

        // The bytes that can be allocated at this survival rate within the time budget.
        let garbage_item_bytes = garbage.get_mean_bytes() as f64;
        let survivors_per_byte = survival_rate / survivor.get_mean_bytes() as f64;
        let garbage_items_per_byte = (1.0 - survival_rate) / garbage_item_bytes;
        let bulk_store_length = 0;
        let swaps_ns = swaps_per_step as f64 * estimate_store_ns(bulk_store_length);
        let survivor_step_ns = estimate_survivor_ns(survivor, shape, capacity) + swaps_ns;
        let garbage_step_ns = estimate_step_ns(garbage) + swaps_ns;
        let allocated_bytes = time_budget_ns
            / (survivors_per_byte * survivor_step_ns + garbage_items_per_byte * garbage_step_ns);

        // If that is below `MIN_TURNOVER_FACTOR` times the live data, additional garbage makes up the
        // difference, since it is cheap.
        let shortfall_bytes = (MIN_TURNOVER_FACTOR * live_bytes - allocated_bytes).max(0.0);
        let survivor_count = (survivors_per_byte * allocated_bytes) as u64;
        let garbage_count =
            (garbage_items_per_byte * allocated_bytes + shortfall_bytes / garbage_item_bytes) as u64;
        let step_count = (survivor_count + garbage_count).max(1);
        // The additional steps do not increase the total number of swaps.
        let budgeted_step_count = (survivors_per_byte + garbage_items_per_byte) * allocated_bytes;
        let stores_per_step =
            (swaps_per_step as f64 * budgeted_step_count / step_count as f64).round() as u64;

        let work_stage = Stage {
            step_count,
            survivor_count,
            survivor,
            garbage,
            store_pattern: StorePattern::Swap,
            stores_per_step,
            bulk_store_length,
        };
        let fill_stage = self.generate_fill_stage(capacity, &work_stage, time_budget_ns);
        let stack = self.generate_stack();
        Phase { shape, store_array_length: 0, fill_stage, work_stage, stack, retention_period }
    }

    /// Generates a store phase, which writes references throughout its store array and allocates little.
    fn generate_store_phase(&mut self, live_bytes: f64, time_budget_ns: f64, retention_period: u64) -> Phase {
        let store_pattern = self.choose_uniformly(&[
            StorePattern::Old,
            StorePattern::Young,
            StorePattern::Fill,
            StorePattern::Copy,
        ]);
        let bulk_store_length = if matches!(store_pattern, StorePattern::Fill | StorePattern::Copy) {
            self.sample_log_uniform(BULK_STORE_LENGTH_RANGE) as u64
        } else {
            0
        };
        let stores_per_step = self.sample_log_uniform(STORES_PER_STEP_RANGE) as u64;
        let stack = self.generate_stack();

        let survivor = ItemParameters::with_fixed_length(ItemKind::Cell, 0);
        let garbage = ItemParameters::with_fixed_length(ItemKind::Record, 0);
        let table_bytes = (live_bytes * STORE_TABLE_FRACTION) as u64;
        let initial_item_count = table_bytes / (survivor.get_min_bytes() + WORD_BYTES) + 1;
        let step_ns =
            stores_per_step as f64 * estimate_store_ns(bulk_store_length) + estimate_step_ns(garbage);
        let step_count = (time_budget_ns / step_ns) as u64 + 1;
        let work_stage = Stage {
            step_count,
            survivor_count: initial_item_count.min(step_count.div_ceil(2)),
            survivor,
            garbage,
            store_pattern,
            stores_per_step,
            bulk_store_length,
        };

        // The work stage allocates little, so the fill stage allocates `MIN_TURNOVER_FACTOR` times the live
        // data as garbage. The resulting collections also promote the store array.
        let garbage_count = (MIN_TURNOVER_FACTOR * live_bytes) as u64 / garbage.get_min_bytes();
        let fill_stage = Stage {
            step_count: initial_item_count + garbage_count,
            survivor_count: initial_item_count,
            stores_per_step: 0,
            ..work_stage
        };
        let store_array_length =
            (live_bytes * STORE_ARRAY_FRACTION) as u64 / WORD_BYTES + bulk_store_length + 1;
        Phase {
            shape: ContainerShape::Table,
            store_array_length,
            fill_stage,
            work_stage,
            stack,
            retention_period,
        }
    }
}

/// Returns the threads and the phases of `seed`, at scale 1.
pub fn generate_parameters(seed: u64) -> (ThreadParameters, Vec<Phase>) {
    // Without the fork, adjacent seeds would begin with correlated values.
    let mut rng = ParameterRng(Rng::with_seed(seed).fork());
    let threads = rng.generate_threads();
    let total_live_bytes = rng.sample_log_uniform(LIVE_BYTES_RANGE);
    let phase_count = rng.0.u32(PHASE_COUNT_RANGE);
    let outlines: Vec<_> =
        (1..=phase_count).map(|phase_number| rng.generate_outline(phase_number == phase_count)).collect();

    let peak_weight = compute_peak_weight(&outlines);
    let busy_count = threads.busy_count as f64;
    let time_budget_ns = TARGET_WORK_NS / f64::from(phase_count) / busy_count;
    let mut phases = Vec::new();
    for PhaseOutline { live_data_weight, retention_period } in outlines {
        let live_bytes = total_live_bytes * live_data_weight / peak_weight / busy_count;
        let phase = if rng.sample_bool(STORE_PHASE_PROBABILITY) {
            rng.generate_store_phase(live_bytes, time_budget_ns, retention_period)
        } else {
            rng.generate_churn_phase(live_bytes, time_budget_ns, retention_period)
        };
        phases.push(phase);
    }
    (threads, phases)
}
