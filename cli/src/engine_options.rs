//! The options that configure an engine.
//!
//! The `///` comments on the fields are the `--help` text. `Config` and `HeapConfig` document each option in
//! full. A *counted loop* is an innermost loop without calls that steps a counter toward an invariant limit.
//! An *exact trace* starts from only the references that the code can still read.

use crate::value_parsers::create_enum_parser;
use clap::Args;
use std::path::PathBuf;
use std::time::Duration;
use stillpoint::{
    Barrier, Config, Cycles, HeapConfig, HeapScan, Marking, Mode, Optimization, PollKind, Tier,
};
use stillpoint_launcher::value_parsers::parse_byte_size;

#[derive(Args, Clone)]
#[command(next_help_heading = "Engine")]
pub struct EngineOptions {
    /// The collector
    #[arg(long, default_value_t, value_parser = create_enum_parser::<Mode>())]
    gc: Mode,
    /// How the old generation is traced
    #[arg(long, default_value_t, value_parser = create_enum_parser::<Marking>())]
    marking: Marking,
    /// The write barrier
    #[arg(long, default_value_t, value_parser = create_enum_parser::<Barrier>())]
    barrier: Barrier,
    /// How `--gc refcount` collects cyclic garbage
    #[arg(long, default_value_t, value_parser = create_enum_parser::<Cycles>())]
    cycles: Cycles,
    /// How references are found in objects
    #[arg(long, default_value_t, value_parser = create_enum_parser::<HeapScan>())]
    scan_heap: HeapScan,
    /// Alternate between precise and conservative mode this often
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    switch_every: Option<Duration>,
    /// How running threads are asked to stop
    #[arg(long, default_value_t, value_parser = create_enum_parser::<PollKind>())]
    poll: PollKind,
    /// Poll once every N iterations of a counted loop, or never if N is 0 [default: about once a microsecond]
    #[arg(long, value_name = "N")]
    strip_mine: Option<u32>,
    /// The maximum heap size [default: 3/4 of the memory available to the process]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size)]
    heap: Option<usize>,
    /// Bytes to allocate between young collections [default: adaptive]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size)]
    nursery: Option<usize>,
    /// A fixed TLAB size; with 0, each object is allocated by compare-and-swap [default: adaptive]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size)]
    tlab: Option<usize>,
    /// The target maximum pause time [default: 1ms, or 2ms while 1ms costs too much]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pause_goal: Option<Duration>,
    /// Make a single-threaded program collect and optimize at the same points in every run
    #[arg(long)]
    deterministic: bool,
    /// The Wasm stack size of each thread [default: 64M]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size)]
    stack: Option<usize>,
    /// The maximum size of a linear memory [default: 16G, or 1/8 of `ulimit -v`]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size)]
    max_memory: Option<usize>,
    /// The compilation tier
    #[arg(long, default_value_t, value_parser = create_enum_parser::<Tier>())]
    tier: Tier,
    /// Disable an optimization; may be repeated
    #[arg(long, value_name = "NAME", value_parser = create_enum_parser::<Optimization>())]
    disable: Vec<Optimization>,
    /// Cache compiled code in this directory across runs
    #[arg(long, value_name = "DIR", value_parser = crate::files::create_directory_parser())]
    cache: Option<PathBuf>,
    /// The maximum size of the code cache [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size, requires = "cache")]
    cache_limit: Option<usize>,
    /// Collect every N allocations
    #[arg(long, value_name = "N")]
    stress: Option<u64>,
    /// Verify the heap around collections, and poison freed memory
    #[arg(long)]
    verify: bool,
    /// Measure false retention and floating garbage against exact traces, as events
    #[arg(long)]
    audit: bool,
    /// Write a symbol map of compiled code for `perf`
    #[arg(long)]
    perf_map: bool,
}

impl EngineOptions {
    pub fn to_config(&self) -> Config {
        let defaults = Config::default();
        Config {
            heap: HeapConfig {
                mode: self.gc,
                limit: self.heap,
                nursery: self.nursery,
                tlab: self.tlab,
                stress: self.stress,
                verify: self.verify,
                audit: self.audit,
                record_replay: false,
                marking: self.marking,
                barrier: self.barrier,
                cycles: self.cycles,
                scan_heap: self.scan_heap,
                switchable: self.switch_every.is_some(),
                pause_goal: self.pause_goal,
                deterministic: self.deterministic,
            },
            switch_every: self.switch_every,
            poll: self.poll,
            strip_mine: self.strip_mine,
            tier: self.tier,
            disabled: self.disable.clone(),
            // The command only prints an uncaught exception, and never accesses its payload. Declaring that
            // lets the compiler optimize more.
            opaque_exceptions: true,
            cache: self.cache.clone(),
            cache_limit: self.cache_limit.unwrap_or(defaults.cache_limit),
            profile: false,
            sample_late_threads: false,
            perf_map: self.perf_map,
            memory_limit: self.max_memory.unwrap_or(defaults.memory_limit),
            stack_size: self.stack.unwrap_or(defaults.stack_size),
        }
    }
}
