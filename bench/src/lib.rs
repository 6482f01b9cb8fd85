//! Measures programs on Stillpoint, and compares collectors, options and engines.
//!
//! The modules are layers, listed from the bottom up. Each uses only those before it.
//!
//! | Module | Purpose |
//! | --- | --- |
//! | `statistics` | confidence intervals and significance tests |
//! | `suite` | the built-in benchmark programs |
//! | `workload` | generates a program from a seed |
//! | `runner` | runs one benchmark in a child process, and collects its metrics |
//! | `results` | the stored format of results, and the *journal*, an append-only log of runs |
//! | `experiment` | the specification of a comparison, and its execution |
//! | `compare` | analyzes stored results, and renders the comparison |
//! | `bounds_check` | checks pause and memory bounds on generated workloads |
//! | `safepoints` | measures time to safepoint and the cost of polls, in this process |

mod statistics;

pub mod suite;

pub mod workload;

mod runner;

mod results;

mod experiment;

pub mod compare;

pub mod bounds_check;

pub mod safepoints;

pub use experiment::{Experiment, RunEnvironment};
pub use results::StoredResults;
pub use runner::benchmark::Benchmark;
pub use runner::configuration::{Configuration, EngineSettings, OptionAxis};
pub use runner::peers::PeerEngine;
