//! The engine configurations whose results are compared.
//!
//! A `Mode` selects a collector. `Tier::Adaptive` optimizes hot functions in the background, `Tier::Stress`
//! optimizes them almost at once, and `Tier::Optimized` optimizes everything without profile feedback.

use stillpoint::{Barrier, Config, Cycles, Mode, Optimization, Tier};
use strum::VariantArray;

const TIERS: [Tier; 3] = [Tier::Stress, Tier::Optimized, Tier::Adaptive];
/// `Card` (incremental update) is listed twice to double its frequency.
const BARRIERS: [Barrier; 4] = [Barrier::Card, Barrier::Satb, Barrier::Card, Barrier::Hybrid];
/// Values of `heap.stress`, the number of allocations between collections. It is unrelated to `Tier::Stress`.
const STRESS_INTERVALS: [u64; 3] = [7, 31, 101];
/// How reference counting frees cyclic garbage: by a backup trace, by trial deletion, or not at all.
const CYCLE_COLLECTORS: [Cycles; 3] = [Cycles::Trace, Cycles::Subtract, Cycles::None];
/// The iterations between polls in a counted loop. 0 omits those polls. `None`, the most frequent entry,
/// selects the default length.
const STRIP_LENGTHS: [Option<u32>; 5] = [None, Some(3), None, Some(0), None];
/// A smaller address space reservation makes an engine start faster.
const HEAP_LIMIT_BYTES: usize = 256 << 20;

/// Creates the configuration whose results are the expected ones: baseline code, no optimizations, no
/// collector.
pub fn create_reference_config() -> Config {
    Config {
        tier: Tier::Baseline,
        disabled: Optimization::VARIANTS.to_vec(),
        ..Config::with_mode(Mode::None)
    }
}

/// Creates a configuration that collects frequently and verifies the heap. `seed` selects the remaining options,
/// each at a different rate, so that consecutive seeds cover their combinations.
fn create_stress_config(seed: u64, tier: Tier, mode: Mode, disabled: Option<Optimization>) -> Config {
    let mut config = Config { tier, disabled: disabled.into_iter().collect(), ..Config::with_mode(mode) };
    config.heap.stress = Some(get_wrapping(&STRESS_INTERVALS, seed / 12));
    config.heap.verify = true;
    config.heap.barrier = get_wrapping(&BARRIERS, seed / 3);
    if config.validate().is_err() {
        // This collector does not support that barrier.
        config.heap.barrier = Barrier::default();
    }
    if mode == Mode::Refcount {
        config.heap.cycles = get_wrapping(&CYCLE_COLLECTORS, seed / 7);
    }
    config.strip_mine = get_wrapping(&STRIP_LENGTHS, seed);
    config.heap.limit = Some(HEAP_LIMIT_BYTES);
    config
}

fn get_collecting_modes() -> Vec<Mode> {
    Mode::VARIANTS.iter().copied().filter(|mode| mode.collects()).collect()
}

/// Returns the item at `index` modulo the length of `items`.
fn get_wrapping<T: Copy>(items: &[T], index: u64) -> T {
    items[(index % items.len() as u64) as usize]
}

/// Creates every tier under every collector, with all optimizations enabled and with each one disabled.
pub fn create_all_configs(seed: u64) -> Vec<Config> {
    let modes = get_collecting_modes();
    let mut configs = Vec::new();
    for disabled in std::iter::once(None).chain(Optimization::VARIANTS.iter().copied().map(Some)) {
        for tier in TIERS {
            for &mode in &modes {
                configs.push(create_stress_config(seed, tier, mode, disabled));
            }
        }
    }
    configs
}

/// Creates every tier with all optimizations enabled, and two configurations with one disabled. Consecutive seeds
/// rotate through the collectors and the optimizations.
pub fn create_sample_configs(seed: u64) -> Vec<Config> {
    let modes = get_collecting_modes();
    let mut configs = Vec::new();
    for (tier, offset) in TIERS.into_iter().zip(0..) {
        let mode = get_wrapping(&modes, seed + offset);
        let disabled_optimization = None;
        configs.push(create_stress_config(seed, tier, mode, disabled_optimization));
    }
    // The number of complete rotations through the optimizations.
    let round = seed / Optimization::VARIANTS.len() as u64;
    let second_tier = get_wrapping(&TIERS[1..], round);
    for (tier, offset) in [(Tier::Stress, 1), (second_tier, 0)] {
        let mode = get_wrapping(&modes, seed + round + offset);
        let disabled = get_wrapping(Optimization::VARIANTS, seed + offset);
        configs.push(create_stress_config(seed, tier, mode, Some(disabled)));
    }
    configs
}

pub fn describe_config(config: &Config) -> String {
    let Config { tier, heap, disabled, strip_mine, cache, .. } = config;
    format!(
        "tier {tier}, gc {}, barrier {}, cycles {}, stress {:?}, strip-mine {strip_mine:?}, disabled {disabled:?}, cache {cache:?}",
        heap.mode, heap.barrier, heap.cycles, heap.stress
    )
}
