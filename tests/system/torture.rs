//! A stress test that runs `graph_mutator.wat` under back-to-back marking cycles. That program's threads rewire
//! random graphs, and trap if an edge that they follow disagrees with a shadow model. Each round uses the next
//! configuration and seed.
//!
//! `STILLPOINT_TORTURE_SECONDS` sets the minimum duration. Seeds count up from `STILLPOINT_SEED`.
//! `STILLPOINT_TORTURE_PROGRAM` names a module whose `main` also runs in about one round in 30, and must return
//! the value in the `.expected` file beside it.
//! `STILLPOINT_TORTURE_GC` restricts the test to one collector.

use crate::support::{list_configs, parse_env_var};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use stillpoint::{Config, Engine, Mode, Module};
use stillpoint_launcher::{Invocation, Program};

/// Runs `main` in `instance_count` concurrent instances, while another thread starts marking cycles. Returns
/// the results and the number of completed markings.
fn run_during_marking(
    config: &Config,
    source: &[u8],
    args: Vec<String>,
    instance_count: usize,
) -> (Vec<String>, u64) {
    let engine = Engine::new(config).unwrap();
    let invocation = Invocation {
        export_name: Some("main".into()),
        export_args: args,
        thread_count: instance_count,
        ..Invocation::default()
    };
    let program = Program::new(Module::new(&engine, source).unwrap(), invocation.clone()).unwrap();
    let is_done = AtomicBool::new(false);
    let results = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) && engine.begin_marking().is_ok() {
                std::thread::sleep(Duration::from_millis(if config.heap.verify { 20 } else { 2 }));
            }
        });
        let results = program.run();
        is_done.store(true, Relaxed);
        results.unwrap_or_else(|error| panic!("{error}\n{invocation:?}\n{config:?}"))
    });
    (results.iter().map(ToString::to_string).collect(), engine.stats().collections.old)
}

#[test]
fn nothing_is_lost() {
    let deadline =
        Instant::now() + Duration::from_secs(parse_env_var("STILLPOINT_TORTURE_SECONDS").unwrap_or(0));
    let program_path: Option<std::path::PathBuf> = parse_env_var("STILLPOINT_TORTURE_PROGRAM");
    let mut configurations = list_configs();
    let first_seed = parse_env_var("STILLPOINT_SEED").unwrap_or(0);
    configurations.retain(|config| {
        parse_env_var("STILLPOINT_TORTURE_GC").is_none_or(|mode: Mode| mode == config.heap.mode)
    });
    let mut round_count = 0;
    let mut cycle_count = 0;
    while round_count < configurations.len() || Instant::now() < deadline {
        let seed = first_seed + round_count as u64;
        let mut random = fastrand::Rng::with_seed(seed);
        let mut config = configurations[round_count % configurations.len()].clone();
        let thread_count = random.usize(1..=8);
        if let Some(path) = &program_path
            && random.u8(..30) == 0
        {
            let source = std::fs::read(path).unwrap();
            let (results, program_cycle_count) =
                run_during_marking(&config, &source, Vec::new(), thread_count);
            let expected = std::fs::read_to_string(path.with_extension("expected")).unwrap();
            assert_eq!(results, vec![expected.trim(); thread_count]);
            cycle_count += program_cycle_count;
        }
        config.heap.verify = random.u8(..4) == 0;
        config.heap.nursery = Some(if config.heap.verify { 1 << 20 } else { 32 << random.u32(10..16) });
        match random.u8(..5) {
            // A tiny pause goal makes young collections exceed their budget and roll back. Repeated rollbacks
            // make the heap allocate new objects directly in the mature space (pretenuring).
            0 | 1 => {
                config.heap.nursery = None;
                config.heap.pause_goal = Some(Duration::from_micros(2 << random.u32(..10)));
            }
            // `stress` collects every N allocations, and makes every cycle evacuate as much as it can.
            2 if !config.heap.verify => config.heap.stress = Some(random.u64(500..5000)),
            // The default policy.
            3 if !config.heap.verify => config.heap.nursery = None,
            _ => {}
        }
        // The number of graph mutations on each thread. The program spawns the threads itself.
        let step_count = if config.heap.verify { 200_000 } else { 1_000_000 } / thread_count;
        let args = vec![seed.to_string(), thread_count.to_string(), step_count.to_string()];
        let instance_count = 1;
        let (_, round_cycle_count) = run_during_marking(
            &config,
            include_bytes!("../programs/graph_mutator.wat"),
            args,
            instance_count,
        );
        cycle_count += round_cycle_count;
        round_count += 1;
    }
    println!("{round_count} rounds, {cycle_count} marking cycles");
    assert!(cycle_count > 0);
}
