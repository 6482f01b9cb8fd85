//! Measures the profiler's overhead on the given programs, as the ratio of the time with it to the time
//! without. The first column excludes the pauses in which the profiler walks the heap, and the second includes
//! them.
//!
//! `cargo run --release -p stillpoint-bench --example profiling -- FILE...`

use anyhow::Result;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;
use stillpoint::events::EventPayload;
use stillpoint::{Config, Engine, ErrorKind, Module};
use stillpoint_launcher::{Invocation, Program};

/// The number of pairs of runs for each program. It is odd, so that the median is one of the samples.
const RUN_COUNT: usize = 9;

struct RunTimes {
    total_s: f64,
    /// The part of `total_s` that was spent in heap walks.
    heap_walk_s: f64,
}

fn time_run(path: &Path, should_profile: bool) -> Result<RunTimes> {
    let engine = Engine::new(&Config { profile: should_profile, ..Config::default() })?;
    // The counter publishes no other data, so relaxed accesses suffice.
    let heap_walk_ns = Arc::new(AtomicU64::new(0));
    let listener_heap_walk_ns = heap_walk_ns.clone();
    engine.listen(move |event| {
        if matches!(&event.payload, EventPayload::Safepoint(safepoint) if safepoint.cause == "heap_walk") {
            listener_heap_walk_ns.fetch_add(event.duration_ns, Relaxed);
        }
    });
    let invocation = Invocation { module_path: path.into(), thread_count: 1, ..Invocation::default() };
    let program = Program::new(Module::from_file(&engine, path)?, invocation)?.without_streams();

    let start_time = Instant::now();
    let initial_heap_walk_ns = heap_walk_ns.load(Relaxed);
    match program.run() {
        Err(error) if !matches!(error.kind(), ErrorKind::Exit(0)) => Err(error.into()),
        _ => Ok(RunTimes {
            total_s: start_time.elapsed().as_secs_f64(),
            heap_walk_s: (heap_walk_ns.load(Relaxed) - initial_heap_walk_ns) as f64 / 1e9,
        }),
    }
}

/// Calls [`time_run`] on a new thread, because a thread keeps its profiling timer after a run.
fn time_run_on_new_thread(path: &Path, should_profile: bool) -> Result<RunTimes> {
    std::thread::scope(|scope| scope.spawn(|| time_run(path, should_profile)).join())
        .expect("the run does not panic")
}

fn compute_median(mut samples: [f64; RUN_COUNT]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[RUN_COUNT / 2]
}

fn main() -> Result<()> {
    println!("sampling  with walks  program");
    for path in std::env::args_os().skip(1) {
        let mut sampling_ratios = [0.0; RUN_COUNT];
        let mut total_ratios = [0.0; RUN_COUNT];
        for (sampling_ratio, total_ratio) in sampling_ratios.iter_mut().zip(&mut total_ratios) {
            let unprofiled = time_run_on_new_thread(path.as_ref(), false)?;
            let profiled = time_run_on_new_thread(path.as_ref(), true)?;
            *sampling_ratio = (profiled.total_s - profiled.heap_walk_s) / unprofiled.total_s;
            *total_ratio = profiled.total_s / unprofiled.total_s;
        }
        let sampling_ratio = compute_median(sampling_ratios);
        let total_ratio = compute_median(total_ratios);
        println!("{sampling_ratio:8.3}  {total_ratio:10.3}  {}", path.display());
    }
    Ok(())
}
