//! Times copies of 1 MiB between a slice and a Wasm array:
//! `cargo run --release -p stillpoint-bench --example slices`.

use std::hint::black_box;
use std::time::Instant;
use stillpoint::{Config, Engine, Module, Ref, Result, Store};

const COPY_BYTES: usize = 1 << 20;
/// The number of copies, which is enough for a measurement to take a fraction of a second.
const COPY_COUNT: u32 = 5000;

/// Prints the mean time of [`COPY_COUNT`] calls to `copy_once`.
fn time_copies<T>(label: &str, mut copy_once: impl FnMut() -> Result<T>) -> Result<()> {
    let start_time = Instant::now();
    for _ in 0..COPY_COUNT {
        black_box(copy_once())?;
    }
    println!("{label}: {:.1?}", start_time.elapsed() / COPY_COUNT);
    Ok(())
}

fn main() -> Result<()> {
    let engine = Engine::new(&Config::default())?;
    let array_type = Module::new(&engine, "(module (type (array (mut i8))))")?
        .object_type(0)
        .expect("the module defines type 0");
    let mut store = Store::new(&engine, ())?;
    let source = vec![1u8; COPY_BYTES];
    let mut destination = vec![0; COPY_BYTES];
    let array = Ref::from_slice(&mut store, &array_type, &source)?;

    time_copies("slice::copy_from_slice", || {
        black_box(&mut destination).copy_from_slice(&source);
        Ok(())
    })?;
    time_copies("Ref::write", || array.write(&mut store, 0, &source))?;
    time_copies("Ref::read", || array.read(&mut store, 0, &mut destination))?;
    time_copies("Ref::from_slice", || Ref::from_slice(&mut store, &array_type, &source))?;
    time_copies("Ref::to_vec", || array.to_vec::<u8>(&mut store))
}
