//! Runs a module as the `stillpoint` command does: with WASI and the imports from `stillpoint`, `bench` and
//! `spectest`, on one or more threads, and repeatedly if warm-up iterations are requested.
//!
//! The modules are layers, listed from the bottom up. Each uses only those before it.
//!
//! | Module | Purpose |
//! | --- | --- |
//! | `distribution` | percentiles of latencies |
//! | `files` | file access that a Wasm program cannot redirect with symbolic links |
//! | `error` | the error for an invalid invocation |
//! | `environment` | environment variables, literal or inherited |
//! | `value_parsers` | parsers of option values |
//! | `invocation` | the export, arguments, variables and directories of a run |
//! | `entry_point` | selects the export to call, and parses its arguments |
//! | `collector_imports` | the imports that control the collector |
//! | `request_latency` | the imports that time requests |
//! | `stats` | the statistics that `--stats` writes |
//! | `program` | links, instantiates and runs a module |
//!
//! An *invocation* is the options of one run. A *request* is an interval that the Wasm program delimits by
//! calling two imports, so that its latency is measured.

pub mod distribution;

pub mod files;

mod error;

mod environment;

pub mod value_parsers;

mod invocation;

mod entry_point;

mod collector_imports;

mod request_latency;

mod stats;

mod program;

pub use environment::EnvironmentVariable;
pub use error::UsageError;
pub use invocation::{Invocation, UnknownImports, get_stdout_path};
pub use program::Program;
pub use request_latency::RequestLatency;
pub use stats::{RunStats, WarmUpStats};
