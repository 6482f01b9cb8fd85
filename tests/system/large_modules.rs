//! Large modules compute the expected checksums, and those that exceed a limit are rejected.

#[path = "../../bench/examples/large_modules/shapes.rs"]
mod shapes;

use crate::support::{Fixture, make_stress_config};
use shapes::{GeneratedModule, SHAPES};
use stillpoint::{Config, Engine, ErrorKind, Linker, Mode, Module, Store, Tier, Trap};

fn assert_checksum(config: &Config, name: &str, generated: &GeneratedModule) {
    let result: i32 = Fixture::new(config, &generated.text).call("main", ()).unwrap();
    assert_eq!(result, generated.expected_checksum, "{name} under {:?}, {:?}", config.heap.mode, config.tier);
}

/// A *shape* here is a generator of modules that are large in one dimension, and `full_count` is its number of
/// repetitions at full size. A quarter of that already makes the compiler spill locals and operands to the
/// stack frame. A collection runs every 997 allocations.
#[test]
fn every_shape_survives_collections_in_every_tier() {
    for shape in SHAPES.iter().filter(|shape| shape.name != "many-locals-hot") {
        let generated = (shape.generate)(shape.full_count / 4);
        for (mode, tier) in [(Mode::Precise, Tier::Optimized), (Mode::Conservative, Tier::Adaptive)] {
            assert_checksum(&Config { tier, ..make_stress_config(mode, 997) }, shape.name, &generated);
        }
    }
}

/// `many-locals-hot` repeats its work often enough to be optimized, which `Tier::Stress` does almost at once.
#[test]
fn a_huge_function_tiers_up() {
    let shape = SHAPES.iter().find(|shape| shape.name == "many-locals-hot").unwrap();
    assert_checksum(&Config { tier: Tier::Stress, ..Config::default() }, shape.name, &(shape.generate)(4000));
}

/// Returns the error message from loading and instantiating a module with `fields`, or `None` on success.
fn get_load_error(fields: &str) -> Option<String> {
    let engine = Engine::new(&Config::default()).unwrap();
    let mut store = Store::new(&engine, ()).unwrap();
    let module = Module::new(&engine, format!("(module {fields})"));
    let error = module.and_then(|module| Linker::new().instantiate(&mut store, &module)).err()?;
    assert!(matches!(error.kind(), ErrorKind::Module(_) | ErrorKind::Limit(_)), "{error}");
    Some(error.to_string())
}

fn assert_rejected(fields: &str, reason: &str) {
    let message = get_load_error(fields).expect("the module is rejected");
    assert!(message.contains(reason), "{message}");
}

/// Asserts that `fields(limit)` is accepted, and that `fields(limit + 1)` is rejected with `reason`.
fn assert_limit(limit: usize, reason: &str, fields: impl Fn(usize) -> String) {
    assert_eq!(get_load_error(&fields(limit)), None);
    assert_rejected(&fields(limit + 1), reason);
}

/// Returns a start function with `body`. It runs at instantiation, and so is compiled.
fn format_start_function(body: String) -> String {
    format!("(start $start) (func $start {body})")
}

#[test]
fn nesting_is_limited() {
    assert_limit(100_000, "limit of 100000 nested blocks", |depth| {
        format_start_function("block ".repeat(depth) + &"end ".repeat(depth))
    });
}

#[test]
fn operands_are_limited() {
    assert_limit(100_000, "limit of 100000 pending operands", |count| {
        format_start_function("i32.const 0 ".repeat(count) + "return")
    });
}

#[test]
fn locals_are_limited() {
    assert_limit(50_000, "too many locals", |count| {
        format_start_function(format!("(local {})", "eqref ".repeat(count)))
    });
}

#[test]
fn function_size_is_limited() {
    // The limit is 7,654,321 bytes, and each pair of instructions takes 19.
    assert_rejected(
        &format_start_function("v128.const i64x2 0 0 drop ".repeat(7_654_321 / 19 + 1)),
        "function body size",
    );
}

#[test]
fn types_are_limited() {
    assert_rejected(&"(type (struct))".repeat(1_000_001), "types count exceeds limit of 1000000");
    assert_limit(10_000, "struct fields", |count| format!("(type (struct (field {})))", "i8 ".repeat(count)));
    assert_limit(1000, "function params", |count| format!("(type (func (param {})))", "i32 ".repeat(count)));
    assert_limit(1000, "function returns", |count| {
        format!("(type (func (result {})))", "i32 ".repeat(count))
    });
    assert_limit(63, "hierarchy too deep", |depth| {
        (0..depth).fold("(type (sub (struct)))".into(), |types, parent| {
            types + &format!("(type (sub {parent} (struct)))")
        })
    });
}

#[test]
fn tables_and_memories_are_limited() {
    assert_limit(10_000_000, "limit of 10000000", |size| format!("(table {size} funcref)"));
    assert_limit(1 << 18, "limit of 16 GiB", |pages| format!("(memory i64 {pages})"));
}

#[test]
fn memory_table_and_segment_counts_are_limited() {
    assert_limit(100, "memories count exceeds limit of 100", |count| "(memory 0)".repeat(count));
    assert_limit(100_000, "tables count exceeds limit of 100000", |count| "(table 0 funcref)".repeat(count));
    assert_limit(100_000, "element segments count exceeds", |count| "(elem func)".repeat(count));
    assert_limit(100_000, "data segments count exceeds", |count| "(data)".repeat(count));
}

/// The validator limits the total *effective type size* of all imports and exports to 999,998. A global has
/// size 1, and a function has size 2 plus its number of parameters and results.
#[test]
fn exports_are_limited_by_their_types() {
    let exports = |kind: &str, count: usize| -> String {
        (0..count).map(|index| format!("(export \"{kind}{index}\" ({kind} 0))")).collect()
    };
    let functions = format!("(func (param {})) {}", "i32 ".repeat(998), exports("func", 999));
    assert_limit(998, "effective type size exceeds the limit", |count| {
        format!("(global i32 (i32.const 0)) {functions} {}", exports("global", count))
    });
}

#[test]
fn names_are_limited() {
    assert_limit(100_000, "string size out of bounds", |bytes| {
        format!("(func (export \"{}\"))", "x".repeat(bytes))
    });
}

#[test]
fn catches_are_limited() {
    assert_limit(10_000, "catches size is out of bounds", |count| {
        format!(
            "(tag $tag) {}",
            format_start_function(format!("(try_table {})", "(catch $tag 0)".repeat(count)))
        )
    });
}

#[test]
fn module_size_is_limited() {
    let engine = Engine::new(&Config::default()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((1 << 30) + 1).unwrap();
    for result in
        [Module::from_file(&engine, file.path()), Module::from_binary(&engine, vec![0; (1 << 30) + 1])]
    {
        assert_eq!(result.err().unwrap().to_string(), "the module is past the limit of 1 GiB");
    }
}

#[test]
fn the_heap_and_the_stack_are_limited() {
    let source = r#"(module (type $bytes (array i8))
        (func (export "allocate") (param i32) (global.set $kept (array.new_default $bytes (local.get 0))))
        (func $recurse (export "recurse") (call $recurse))
        (global $kept (mut anyref) (ref.null any)))"#;
    let mut config = Config { stack_size: 1 << 20, ..Config::default() };
    config.heap.limit = Some(16 << 20);
    let mut fixture = Fixture::new(&config, source);
    assert_eq!(fixture.call::<_, ()>("allocate", 17 << 20).unwrap_err().trap(), Some(Trap::OutOfMemory));
    assert_eq!(fixture.call::<_, ()>("recurse", ()).unwrap_err().trap(), Some(Trap::StackOverflow));
    fixture.call::<_, ()>("allocate", 1 << 20).unwrap();
}

#[test]
fn threads_are_limited() {
    // Every spawned thread joins handle 1, the first spawned thread, which therefore waits for itself and never
    // ends. The limit also counts the calling thread.
    let source = r#"(module
        (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
        (import "stillpoint" "join" (func $join (param i32)))
        (global $last (mut i32) (i32.const 0))
        (func $wait (export "wait") (param anyref) (call $join (i32.const 1)))
        (func (export "spawn") (loop (global.set $last (call $spawn (ref.func $wait) (ref.null any))) (br 0)))
        (func (export "last") (result i32) (global.get $last)))"#;
    let mut linker = Linker::new();
    stillpoint::threads::add_to_linker(&mut linker);
    let mut fixture = Fixture::with_linker(&Config::default(), source, &linker);
    let error = fixture.call::<_, ()>("spawn", ()).unwrap_err();
    assert!(error.to_string().contains("at most 1024 threads"), "{error}");
    assert_eq!(fixture.call::<_, i32>("last", ()).unwrap(), 1023, "the first thread counts too");
}
