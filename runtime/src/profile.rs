//! The results of the sampling profiler: a program's CPU time, allocation and live objects, by call stack.
//! [`Config::profile`](crate::Config::profile) enables the profiler, which changes no machine code.
//!
//! - CPU time: a timer interrupts each thread at an arbitrary instruction, so there is no safepoint bias.
//! - Allocation: bytes are sampled at random intervals, so each sample has a known weight.
//! - Live objects: the profiler periodically stops the world and walks the heap. It keeps the walk that
//!   found the most live bytes.

pub use crate::profiler::{Estimate, Profile, Stack};
