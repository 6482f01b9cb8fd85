//! Measures how many bytes of function bodies the baseline compiler compiles per second, on one core.
//!
//!     cargo run --release -p stillpoint-bench --example baseline_speed -- MODULE.wasm...

use anyhow::Result;
use std::time::{Duration, Instant};
use stillpoint::{Config, Engine, Module};
use wasmparser::{Parser, Payload};

/// The allocator of the `stillpoint` command.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const RUN_COUNT: usize = 9;

fn count_code_bytes(binary: &[u8]) -> Result<u64> {
    let mut code_bytes = 0;
    for payload in Parser::new(0).parse_all(binary) {
        if let Payload::CodeSectionEntry(body) = payload? {
            code_bytes += body.range().end - body.range().start;
        }
    }
    Ok(code_bytes)
}

/// Returns the median time to compile every function of `binary`, excluding validation.
fn measure_compile_time(engine: &Engine, binary: &[u8]) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..RUN_COUNT {
        let module = Module::new(engine, binary)?;
        let start_time = Instant::now();
        module.compile_functions()?;
        times.push(start_time.elapsed());
    }
    times.sort();
    Ok(times[RUN_COUNT / 2])
}

fn main() -> Result<()> {
    let engine = Engine::new(&Config::default())?;
    for path in std::env::args().skip(1) {
        let binary = std::fs::read(&path)?;
        let code_megabytes = count_code_bytes(&binary)? as f64 / 1e6;
        let seconds = measure_compile_time(&engine, &binary)?.as_secs_f64();
        println!("{:6.1} MB/s {code_megabytes:6.2} MB  {path}", code_megabytes / seconds);
    }
    Ok(())
}
