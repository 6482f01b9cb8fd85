//! The processor and the operating system: signals, stacks, page protection, clocks and the perf map.
//!
//! This layer is mechanism only. The `vm` layer decides what a fault means and when a poll is armed.

pub(crate) mod cpu_clock;
pub(crate) mod perf_map;
pub(crate) mod polling_page;
pub(crate) mod profiling_timer;
pub(crate) mod relaxed_atomics;
pub(crate) mod sampling_signal;
pub(crate) mod signals;
pub(crate) mod stack;
pub(crate) mod x64;
