//! A host that runs untrusted plug-ins. Each exports `filter`, which takes and returns a byte array.
//!
//!     cargo run -p stillpoint --example plugin_host -- [PLUGIN]...

use std::io;
use std::time::{Duration, Instant};
use stillpoint::wasi::{self, Wasi};
use stillpoint::{
    Config, Engine, Error, Extern, ExternType, Linker, Memory, Module, ObjectType, Ref, Result, Store,
};

/// The plug-ins that run if the command line names none. All but the first exceed a limit.
const SAMPLE_PLUGINS: [(&str, &str); 3] = [
    ("uppercase", include_str!("plugins/uppercase.wat")),
    ("infinite_loop", include_str!("plugins/infinite_loop.wat")),
    ("memory_leak", include_str!("plugins/memory_leak.wat")),
];

/// The only directory that a plug-in can read. The working directory could contain the host's secrets.
const DATA_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/plugins");

/// The heap belongs to the engine, so this limit applies to the objects of all plug-ins together.
const MAX_HEAP_BYTES: usize = 32 << 20;

// These limits apply to each call.
const MAX_LINEAR_MEMORY_BYTES: u64 = 16 << 20;
const MAX_TABLE_ELEMENTS: u64 = 10_000;
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns the type of the first parameter of `filter`. Each plug-in defines its own byte array type.
fn find_input_type(plugin: &Module) -> Option<ObjectType> {
    let (_, signature) = plugin.function_exports().find(|(name, _)| *name == "filter")?;
    plugin.object_type_of(*signature.params.first()?)
}

/// Calls the `filter` export of `plugin` in a new store, so that no plug-in state outlives the call.
fn run_filter(plugin: &Module, input: &[u8]) -> Result<Vec<u8>> {
    let wasi = Wasi::new(Vec::new(), &[])
        .with_stdout_writer(io::stderr())?
        .with_read_only_dir(DATA_DIRECTORY, "/data")?;
    let mut store = Store::new(plugin.engine(), wasi)?;
    store.limit_memory(MAX_LINEAR_MEMORY_BYTES);
    store.limit_tables(MAX_TABLE_ELEMENTS);
    store.set_deadline(Some(Instant::now() + CALL_TIMEOUT))?;

    let mut linker = Linker::new();
    // The closure selects the WASI context from the store's host data, which here is that context itself.
    wasi::add_to_linker(&mut linker, |wasi| wasi);
    // A plug-in may import its linear memory instead of defining it.
    for import in plugin.imports() {
        if let ExternType::Memory(limits) = import.ty {
            let memory = Memory::new(&mut store, limits)?;
            linker.define(&import.module, &import.name, Extern::Memory(memory));
        }
    }
    let instance = linker.instantiate(&mut store, plugin)?;

    let Some(input_type) = find_input_type(plugin) else {
        return Err(Error::host("the plug-in exports no `filter` function that takes an array"));
    };
    let input_array = Ref::from_slice(&mut store, &input_type, input)?;
    let filter = instance.get_typed_func::<Ref, Ref>("filter")?;
    let output_array = filter.call(&mut store, input_array)?;
    output_array.to_vec(&mut store)
}

fn main() -> Result<()> {
    let mut config = Config::default();
    config.heap.limit = Some(MAX_HEAP_BYTES);
    let engine = Engine::new(&config)?;

    let mut plugins = Vec::new();
    for path in std::env::args().skip(1) {
        plugins.push((Module::from_file(&engine, &path), path));
    }
    if plugins.is_empty() {
        for (name, source) in SAMPLE_PLUGINS {
            plugins.push((Module::new(&engine, source), name.to_owned()));
        }
    }
    for (plugin, name) in plugins {
        match plugin.and_then(|plugin| run_filter(&plugin, b"hello, plug-in")) {
            Ok(output) => println!("{name} returned {:?}", String::from_utf8_lossy(&output)),
            Err(error) => println!("{name} failed: {error}"),
        }
    }
    Ok(())
}
