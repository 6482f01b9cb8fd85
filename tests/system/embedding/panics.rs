//! Tests of panics in host functions, in destructors of host data, and in listeners for the engine's events.

use super::get_exported_func;
use crate::support::{Fixture, iter_collecting_modes, make_stress_config};
use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use stillpoint::{Caller, Config, Engine, Linker, Module, Result, Store};

const SOURCE: &str = r#"(module
  (import "host" "descend" (func $descend (param i32)))
  (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
  (import "stillpoint" "join" (func $join (param i32)))
  (type $box (struct (field i32)))
  (elem declare func $panic $noop)
  (func (export "nest") (param $depth i32) (result i32) (local $box (ref $box))
    (local.set $box (struct.new $box (local.get $depth)))
    (block $caught (try_table (catch_all $caught) (call $descend (local.get $depth))))
    (drop (struct.new $box (i32.const 0)))
    (struct.get $box 0 (local.get $box)))
  (func $panic (param anyref) (call $descend (i32.const 2)))
  (func $noop (param anyref))
  (func (export "panic_on_spawned_thread") (call $join (call $spawn (ref.func $panic) (ref.null any))))
  (func (export "spawn_and_join") (call $join (call $spawn (ref.func $noop) (ref.null any)))))"#;

/// The recursion depth at which the host function `descend` catches a panic.
const CATCH_DEPTH: i32 = 10;

/// Defines the threads API and `descend`, which re-enters `nest` `depth` times and then panics.
fn create_linker<T: Clone + Send + 'static>() -> Linker<T> {
    let mut linker = Linker::new();
    stillpoint::threads::add_to_linker(&mut linker);
    linker.func_wrap("host", "descend", |mut caller: Caller<T>, depth: i32| -> Result<()> {
        let nest = get_exported_func(&caller, "nest").typed::<i32, i32>()?;
        let mut descend = || nest.call(&mut caller, depth - 1).map(drop);
        match depth {
            0 => panic_any("the bottom"),
            CATCH_DEPTH => catch_unwind(AssertUnwindSafe(descend)).unwrap_or(Ok(())),
            _ => descend(),
        }
    });
    linker
}

#[test]
fn a_panic_unwinds_through_nested_calls_and_leaves_the_store_usable() {
    for mode in iter_collecting_modes() {
        let mut fixture = Fixture::with_linker(&make_stress_config(mode, 1), SOURCE, &create_linker());
        // The depths sum to more than the engine's limit on nested calls from the host into Wasm. So the test
        // fails if a panic leaves the nesting count too high.
        for depth in (0..CATCH_DEPTH).cycle().take(60) {
            let payload =
                catch_unwind(AssertUnwindSafe(|| fixture.call::<_, i32>("nest", depth))).unwrap_err();
            assert_eq!(payload.downcast_ref(), Some(&"the bottom"));
            fixture.engine.collect().unwrap();
        }
        assert_eq!(fixture.call::<_, i32>("nest", CATCH_DEPTH + 3).unwrap(), CATCH_DEPTH + 3);
    }
}

#[test]
fn a_panic_on_a_spawned_thread_fails_the_call() {
    let mut fixture = Fixture::with_linker(&Config::default(), SOURCE, &create_linker());
    let error = fixture.call::<_, ()>("panic_on_spawned_thread", ()).unwrap_err();
    assert_eq!(error.to_string(), "a spawned thread panicked: the bottom");
    fixture.call::<_, ()>("spawn_and_join", ()).unwrap();
}

/// A spawned thread gets a clone of the store's data, and drops it when the thread ends.
#[test]
fn a_spawned_thread_is_joined_though_its_data_panics_when_dropped() {
    struct Data {
        is_clone: bool,
    }
    impl Clone for Data {
        fn clone(&self) -> Self {
            Self { is_clone: true }
        }
    }
    impl Drop for Data {
        fn drop(&mut self) {
            assert!(!self.is_clone, "a clone's destructor");
        }
    }
    let engine = Engine::new(&Config::default()).unwrap();
    let mut store = Store::new(&engine, Data { is_clone: false }).unwrap();
    let instance = create_linker().instantiate(&mut store, &Module::new(&engine, SOURCE).unwrap()).unwrap();
    instance.get_func("spawn_and_join").unwrap().call(&mut store, &[]).unwrap();
}

#[test]
fn a_listener_that_panics_receives_no_further_events() {
    let engine = Engine::new(&Config::default()).unwrap();
    let (sender, receiver) = std::sync::mpsc::channel();
    engine.listen(move |_| {
        sender.send(()).unwrap();
        panic!("a listener");
    });
    for _ in 0..2 {
        engine.collect().unwrap();
    }
    assert_eq!(receiver.try_iter().count(), 1);
}
