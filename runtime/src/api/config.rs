//! An engine's options, their validation, and their translation for the VM and the compiler.

use crate::api::error::Result;
use crate::vm::engine::RuntimeOptions;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;
use stillpoint_gc::memory::{is_under_valgrind, limits};
use stillpoint_gc::{ConfigError, HeapConfig, Mode};
use stillpoint_jit::abi::WASM_PAGE_BYTES;
use stillpoint_jit::{CompilerOptions, Optimization, PollKind, Tier};

/// The largest valid [`Config::memory_limit`].
const MAX_MEMORY_BYTES: usize = 16 << 30;
/// Each linear memory reserves address space for its whole limit, so by default that limit is at most the
/// available address space divided by this.
const ADDRESS_SPACE_DIVISOR: usize = 8;
/// The valid values of [`Config::stack_size`].
const STACK_SIZE_RANGE_BYTES: RangeInclusive<usize> = 64 << 10..=16 << 30;
const DEFAULT_STACK_BYTES: usize = 64 << 20;
const DEFAULT_CACHE_LIMIT_BYTES: usize = 1 << 30;

/// An engine's options. Start from [`Config::default`] and set fields.
#[derive(Clone, Debug)]
pub struct Config {
    /// The collector and its limits.
    pub heap: HeapConfig,
    /// The interval at which the engine alternates between the precise collector, which uses stack maps, and
    /// the conservative one, which scans stacks word by word. Requires [`HeapConfig::switchable`].
    pub switch_every: Option<Duration>,
    /// The kind of safepoint poll, by which running threads are stopped.
    pub poll: PollKind,
    /// If set, a counted loop (an innermost loop without calls that steps a counter toward an invariant
    /// limit) in optimized code polls once per this many iterations. With 0 it never polls. If unset, a hot
    /// inner loop polls about once a microsecond.
    pub strip_mine: Option<u32>,
    /// The compilation tier, which trades compile time for the speed of the code.
    pub tier: Tier,
    /// The optimizations that are disabled.
    pub disabled: Vec<Optimization>,
    /// Whether [`crate::Ref::get`] fails for a reference in an exception's payload. Such a reference gives
    /// the host access to a module's objects. Without this option, the compiler therefore cannot assume that
    /// only the module's own code allocates and writes those objects, and it optimizes a module that throws
    /// references slightly less.
    pub opaque_exceptions: bool,
    /// The size in bytes of each thread's Wasm stack, from 64 KiB to 16 GiB. Only the part in use is
    /// committed. The default is 64 MiB.
    pub stack_size: usize,
    /// The maximum size in bytes of a linear memory, which is also the address space that each one reserves.
    /// Below 8 GiB, guard pages cannot cover every 32-bit index plus offset, so compiled code checks every
    /// index against the limit. The default is the smaller of 16 GiB and an eighth of `ulimit -v`.
    pub memory_limit: usize,
    /// A directory in which compiled code is cached across processes. See [`crate::Module::save_code`].
    pub cache: Option<PathBuf>,
    /// The maximum size in bytes of the [`Self::cache`] directory. The default is 1 GiB.
    pub cache_limit: usize,
    /// Whether to sample CPU time and allocation, and to walk the heap periodically. The engine then handles
    /// the process's `SIGPROF`. See [`crate::Engine::profile`].
    pub profile: bool,
    /// Whether a safepoint samples the code that a late thread is running, for [`Safepoint::delayed_by`](crate::events::Safepoint).
    /// The engine then handles the process's `SIGURG`.
    pub sample_late_threads: bool,
    /// Whether to write the symbols of compiled code to `/tmp/perf-PID.map`, where `perf` reads them.
    pub perf_map: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            heap: HeapConfig::default(),
            switch_every: None,
            poll: PollKind::default(),
            strip_mine: None,
            tier: Tier::default(),
            disabled: Vec::new(),
            opaque_exceptions: false,
            stack_size: DEFAULT_STACK_BYTES,
            memory_limit: MAX_MEMORY_BYTES.min(limits::get_available_address_space() / ADDRESS_SPACE_DIVISOR),
            cache: None,
            cache_limit: DEFAULT_CACHE_LIMIT_BYTES,
            profile: false,
            sample_late_threads: false,
            perf_map: false,
        }
    }
}

impl Config {
    /// Returns the default options with the collector `mode`.
    pub fn with_mode(mode: Mode) -> Self {
        Self { heap: HeapConfig { mode, ..HeapConfig::default() }, ..Self::default() }
    }

    /// Checks that each option is in range and that the options are compatible. The error states the first
    /// rule that is violated. [`crate::Engine::new`] performs the same check.
    pub fn validate(&self) -> Result<()> {
        self.heap.validate()?;
        // The error messages name each option as the command line does.
        ConfigError::check_size("stack", self.stack_size, "the stack size", STACK_SIZE_RANGE_BYTES)?;
        ConfigError::check_size("max-memory", self.memory_limit, "the memory limit", 0..=MAX_MEMORY_BYTES)?;
        if let Some(interval) = self.switch_every {
            ConfigError::reject_if(
                !self.heap.switchable,
                format_args!("`switch-every {interval:?}` needs a heap that is `switchable`"),
            )?;
            ConfigError::reject_if(
                self.heap.deterministic,
                format_args!(
                    "`switch-every {interval:?}` follows the clock, so it cannot be `deterministic`"
                ),
            )?;
            ConfigError::reject_if(
                interval.is_zero(),
                format_args!("`switch-every 0` is invalid: the interval must be above zero"),
            )?;
        }
        let mode = self.heap.mode;
        ConfigError::reject_if(
            self.poll == PollKind::None && mode.collects(),
            format_args!("`gc {mode}` cannot stop code that has no polls: `poll none` needs `gc none`"),
        )?;
        ConfigError::reject_if(
            self.poll == PollKind::None && self.heap.record_replay,
            format_args!("a replay stops the world at each step, so it cannot be recorded with `poll none`"),
        )?;
        Ok(())
    }

    /// Returns the options that the engine uses when these are requested.
    pub(crate) fn get_effective_config(&self) -> Self {
        // Valgrind does not keep registers exact at a fault, so no thread could resume after a poll that
        // stops it by a page fault. A flag poll branches instead.
        let needs_flag_poll = self.poll != PollKind::None && is_under_valgrind();
        Self {
            poll: if needs_flag_poll { PollKind::Flag } else { self.poll },
            heap: self.heap.get_effective_config(),
            ..self.clone()
        }
    }

    /// Returns `memory_limit`, rounded down to whole Wasm pages.
    pub(crate) fn get_max_memory_bytes(&self) -> u64 {
        self.memory_limit as u64 / WASM_PAGE_BYTES * WASM_PAGE_BYTES
    }

    pub(crate) fn get_runtime_options(&self) -> RuntimeOptions {
        RuntimeOptions {
            poll: self.poll,
            stack_bytes: self.stack_size,
            max_memory_bytes: self.get_max_memory_bytes(),
            has_collector: self.heap.mode.collects(),
            opaque_exceptions: self.opaque_exceptions,
            samples_late_threads: self.sample_late_threads,
        }
    }

    pub(crate) fn get_compiler_options(&self) -> CompilerOptions {
        CompilerOptions {
            emit_stack_maps: self.heap.needs_stack_maps(),
            record_liveness: self.heap.needs_liveness(),
            record_source_positions: self.profile || self.sample_late_threads,
            record_steps: self.heap.record_replay,
            poll_kind: self.poll,
            strip_length: self.strip_mine,
            tier: self.tier,
            disabled_optimizations: self.disabled.clone(),
            max_memory_bytes: self.get_max_memory_bytes(),
            has_opaque_exceptions: self.opaque_exceptions,
        }
    }
}
