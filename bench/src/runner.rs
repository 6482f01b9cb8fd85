//! Runs one benchmark in a child process, under Stillpoint or another engine, and collects its metrics.

pub(crate) mod benchmark;
pub(crate) mod captured_output;
pub(crate) mod configuration;
pub(crate) mod host;
pub(crate) mod metrics;
pub(crate) mod outcome;
pub(crate) mod peers;
mod process;
pub(crate) mod session;
pub(crate) mod timeline;
