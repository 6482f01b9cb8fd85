//! Whole-system tests, through the library.

mod audit;
mod backtraces;
mod designs;
mod embedding;
mod empty_ranges;
mod evacuation;
mod heap_policy;
mod interleavings;
mod large_modules;
mod memory_limit;
mod pauses;
mod payloads;
mod programs;
mod races;
mod safepoints;
mod scripts;
mod short_ranges;
mod strip_mining;
mod support;
mod textbook;
mod threads;
mod torture;
mod wasi;
mod watermarks;
mod workloads;
