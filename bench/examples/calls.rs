//! Times calls between the host and Wasm: `cargo run --release -p stillpoint-bench --example calls`.

use std::time::Instant;
use stillpoint::{Config, Engine, Linker, Module, Result, Store};

/// The number of calls in each direction, which is enough for a measurement to take a fraction of a second.
const CALL_COUNT: i32 = 20_000_000;
const MODULE_SOURCE: &str = r#"(module
  (import "host" "add" (func $host_add (param i32 i32) (result i32)))
  (func (export "add") (param i32 i32) (result i32) (i32.add (local.get 0) (local.get 1)))
  (func (export "repeat") (param $count i32)
    (loop $next (br_if $next (local.tee $count (call $host_add (local.get $count) (i32.const -1)))))))"#;

/// Prints the mean time per call of `run_calls`, which must make [`CALL_COUNT`] calls.
fn time_calls(label: &str, run_calls: impl FnOnce() -> Result<()>) -> Result<()> {
    let start_time = Instant::now();
    run_calls()?;
    let call_ns = start_time.elapsed().as_secs_f64() * 1e9 / f64::from(CALL_COUNT);
    println!("{label}: {call_ns:.1} ns");
    Ok(())
}

fn main() -> Result<()> {
    let engine = Engine::new(&Config::default())?;
    let mut linker = Linker::new();
    linker.func_wrap("host", "add", |left: i32, right: i32| left.wrapping_add(right));
    let mut store = Store::new(&engine, ())?;
    let instance = linker.instantiate(&mut store, &Module::new(&engine, MODULE_SOURCE)?)?;
    let add = instance.get_typed_func::<(i32, i32), i32>("add")?;
    let repeat = instance.get_typed_func("repeat")?;

    time_calls("host to Wasm", || {
        for index in 0..CALL_COUNT {
            add.call(&mut store, (index, 1))?;
        }
        Ok(())
    })?;
    time_calls("Wasm to host", || repeat.call(&mut store, CALL_COUNT))
}
