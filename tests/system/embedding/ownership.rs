//! Tests of what a store owns, and of when the destructors of host data run.
//!
//! *Host data* is a Rust value that a store owns: the store's own data, a host function's closure, or the value
//! in an `externref` from `Ref::new_extern`, which is *dead* once that object is unreachable. A *handle* is the
//! host's reference to something in a store or an engine. `make_stress_config(_, 1)` collects at every
//! allocation.

use super::expect_misuse;
use crate::support::{Fixture, iter_collecting_modes, make_stress_config};
use std::any::Any;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Barrier, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;
use stillpoint::{Caller, Config, Engine, Instance, Linker, Mode, Module, PollKind, Ref, Store, Val};

const SOURCE: &str = r#"(module
  (import "host" "call" (func $host))
  (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
  (type $box (struct (field i32)))
  (tag $error (export "tag"))
  (memory (export "memory") 1 1 shared)
  (table $table (export "table") 3 externref)
  (global (export "global") (mut externref) (ref.null extern))
  (elem declare func $sleep)
  (func $sleep (param anyref) (drop (memory.atomic.wait32 (i32.const 0) (i32.const 0) (i64.const -1))))
  (func (export "spawn_sleeping_thread") (drop (call $spawn (ref.func $sleep) (ref.null any))))
  (func (export "id") (param i32) (result i32) (local.get 0))
  (func (export "throw") (throw $error))
  (func (export "host") (call $host))
  (func (export "grow") (drop (table.grow $table (ref.null extern) (i32.const 100)))))"#;

/// Runs a closure when it is dropped.
struct OnDrop(Box<dyn Fn() + Send + Sync>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        (self.0)();
    }
}

fn on_drop(action: impl Fn() + Send + Sync + 'static) -> OnDrop {
    OnDrop(Box::new(action))
}

/// Returns a value, and a channel that receives the ID of the thread that drops the value.
fn create_drop_probe() -> (OnDrop, Receiver<ThreadId>) {
    let (sender, receiver) = channel();
    (on_drop(move || _ = sender.send(thread::current().id())), receiver)
}

/// Defines the threads API and a no-op host function whose closure owns `captured`.
fn create_linker<T: Clone + Send + 'static>(captured: impl Any + Send + Sync) -> Linker<T> {
    let mut linker = Linker::new();
    stillpoint::threads::add_to_linker(&mut linker);
    linker.func_wrap("host", "call", move || _ = &captured);
    linker
}

fn create_fixture(config: &Config) -> Fixture {
    Fixture::with_linker(config, SOURCE, &create_linker(()))
}

/// Returns one handle of each kind that refers to `store` or to its engine.
fn create_handles<T>(
    store: &mut Store<T>,
    module: &Module,
    instance: &Instance,
) -> Box<dyn Any + Send + Sync> {
    let ty = module.object_type(0).unwrap();
    Box::new((
        Ref::new(&mut *store, &ty, &[Val::I32(1)]).unwrap(),
        instance.get_typed_func::<i32, i32>("id").unwrap(),
        instance.get_func("throw").unwrap().call(&mut *store, &[]).unwrap_err(),
        instance.exports().map(|(_, export)| export).collect::<Vec<_>>(),
        (instance.clone(), ty, module.clone(), store.engine().clone(), store.interrupt_handle()),
    ))
}

#[test]
fn dropping_a_store_drops_host_data_that_holds_its_handles() {
    type HandleSlot = Arc<Mutex<Option<Box<dyn Any + Send + Sync>>>>;
    let without_polls = Config { poll: PollKind::None, ..Config::with_mode(Mode::None) };
    for config in iter_collecting_modes().map(Config::with_mode).chain([without_polls]) {
        let engine = Engine::new(&config).unwrap();
        let module = Module::new(&engine, SOURCE).unwrap();
        let slots: [HandleSlot; 3] = Default::default();
        let [in_store, in_closure, in_extern] = slots.clone();
        let mut store = Store::new(&engine, in_store).unwrap();
        let instance = create_linker(in_closure).instantiate(&mut store, &module).unwrap();
        let external = Ref::new_extern(&mut store, in_extern).unwrap();
        instance.get_global("global").unwrap().set(&mut store, &Val::Ref(external.clone())).unwrap();
        instance.get_func("spawn_sleeping_thread").unwrap().call(&mut store, &[]).unwrap();
        for slot in &slots {
            *slot.lock().unwrap() = Some(create_handles(&mut store, &module, &instance));
        }
        drop(store);
        assert_eq!(slots.each_ref().map(Arc::strong_count), [1; 3], "{}", config.heap.mode);
    }
}

#[test]
fn a_handle_that_outlives_its_store_keeps_its_metadata() {
    let Fixture { engine, mut store, instance } = create_fixture(&Config::default());
    let (listener, listener_dropped) = create_drop_probe();
    engine.listen(move |_| _ = &listener);
    let object = Ref::new_extern(&mut store, 1).unwrap();
    let memory = instance.get_memory("memory").unwrap();
    let id = instance.get_func("id").unwrap();
    memory.write(0, b"kept").unwrap();
    drop((store, engine));
    assert!(listener_dropped.try_recv().is_ok());

    let table = instance.get_table("table").unwrap();
    let mut bytes = [0; 4];
    memory.read(0, &mut bytes).unwrap();
    assert_eq!((&bytes, table.size(), format!("{id:?}")), (b"kept", 3, "Func(i32) -> (i32)".into()));
    let mut other_store = create_fixture(&Config::default()).store;
    let messages = [
        expect_misuse(id.typed::<i32, i32>().unwrap().call(&mut other_store, 1)),
        expect_misuse(object.data::<i32>(&mut other_store)),
        expect_misuse(table.get(&mut other_store, 0)),
        expect_misuse(instance.get_global("global").unwrap().get(&mut other_store)),
    ];
    assert_eq!(messages, ["the value belongs to a store that has been dropped"; 4]);
    drop(memory);
    assert!(instance.get_memory("memory").is_none());
}

#[test]
fn an_object_outlives_the_module_that_defined_its_type() {
    let Fixture { engine, mut store, .. } = create_fixture(&make_stress_config(Mode::Precise, 1));
    let compile_type = |source: &str| Module::new(&engine, source).unwrap().object_type(0).unwrap();
    let object =
        Ref::new(&mut store, &compile_type("(module (type (struct (field f64))))"), &[Val::F64(1.5)])
            .unwrap();
    for _ in 0..3 {
        engine.collect().unwrap();
        Ref::new_array(&mut store, &compile_type("(module (type (array anyref)))"), &Val::Null, 9).unwrap();
    }
    assert_eq!(object.get(&mut store, 0).unwrap().to_string(), "1.5");
}

/// With `switch_every`, one of the engine's own threads periodically collects and switches to the other
/// collector. That thread must leave the dead data for a host thread to drop.
#[test]
fn engine_threads_do_not_drop_dead_host_data() {
    let mut config = Config { switch_every: Some(Duration::from_millis(1)), ..Config::default() };
    config.heap.switchable = true;
    let mut fixture = create_fixture(&config);
    let (data, dropping_thread) = create_drop_probe();
    Ref::new_extern(&mut fixture.store, data).unwrap();
    let initial_switch_count = fixture.engine.stats().mode_switches;
    while fixture.engine.stats().mode_switches < initial_switch_count + 3 {
        thread::yield_now();
    }
    assert!(dropping_thread.try_recv().is_err());
    // The object was promoted if a mode switch happened while it was rooted. Only a full collection then
    // finds it dead.
    fixture.engine.collect().unwrap();
    assert_eq!(dropping_thread.try_recv(), Ok(thread::current().id()));
}

/// The operations are a return from Wasm, a call to a host function, and an API call that allocates.
#[test]
fn dead_host_data_is_dropped_at_the_stores_next_transition_to_the_host() {
    type StoreOperation = fn(&mut Fixture);
    let operations: [StoreOperation; 3] = [
        |fixture| _ = fixture.call::<_, i32>("id", 1).unwrap(),
        |fixture| fixture.call("host", ()).unwrap(),
        |fixture| _ = Ref::new_extern(&mut fixture.store, ()).unwrap(),
    ];
    for operation in operations {
        let token = Arc::new(());
        let mut linker = create_linker(());
        let weak_token = Arc::downgrade(&token);
        linker.func_wrap("host", "call", move |_: Caller<()>| assert_eq!(weak_token.strong_count(), 0));
        let mut fixture = Fixture::with_linker(&make_stress_config(Mode::Precise, 1), SOURCE, &linker);
        let weak_token = Arc::downgrade(&token);
        Ref::new_extern(&mut fixture.store, token).unwrap();
        // An allocation in another store triggers the collection that finds the data dead.
        Ref::new_extern(Store::new(&fixture.engine, ()).unwrap(), ()).unwrap();
        assert_eq!(weak_token.strong_count(), 1);
        operation(&mut fixture);
        assert_eq!(weak_token.strong_count(), 0);
    }
}

#[test]
fn a_destructor_may_use_the_engine_and_may_panic() {
    let mut fixture = Fixture::with_linker(
        &make_stress_config(Mode::Precise, 1),
        SOURCE,
        &create_linker(on_drop(|| panic!("a closure's destructor"))),
    );
    let engine = fixture.engine.clone();
    let token = Arc::new(());
    let create_panicking_extern = |store: &mut Store<()>| {
        let engine = engine.clone();
        let token = token.clone();
        let data = on_drop(move || {
            Ref::new_extern(Store::new(&engine, ()).unwrap(), token.clone()).unwrap();
            engine.collect().unwrap();
            panic!("a destructor");
        });
        Ref::new_extern(store, data).unwrap()
    };
    drop([create_panicking_extern(&mut fixture.store), create_panicking_extern(&mut fixture.store)]);
    engine.collect().unwrap();
    create_panicking_extern(&mut fixture.store);
    fixture.call::<_, ()>("grow", ()).unwrap();
    assert_eq!(Arc::strong_count(&token), 1);
    let _rooted = [create_panicking_extern(&mut fixture.store), create_panicking_extern(&mut fixture.store)];
    drop(fixture);
    assert_eq!(Arc::strong_count(&token), 1);
    engine.collect().unwrap();
}

#[test]
fn dropping_a_store_waits_for_a_destructor_on_another_thread() {
    let Fixture { engine, mut store, .. } = create_fixture(&Config::default());
    let destructor_started = Arc::new(Barrier::new(2));
    let (dead_data, dead_data_dropped) = create_drop_probe();
    let (live_data, live_data_dropped) = create_drop_probe();
    let barrier = destructor_started.clone();
    let live_data_dropped = Mutex::new(live_data_dropped);
    let slow_destructor = on_drop(move || {
        barrier.wait();
        // `live_data` is dropped only once the store is being dropped.
        live_data_dropped.lock().unwrap().recv().unwrap();
        thread::sleep(Duration::from_millis(20));
    });
    let _rooted = Ref::new_extern(&mut store, live_data).unwrap();
    Ref::new_extern(&mut store, (slow_destructor, dead_data)).unwrap();
    let collector = thread::spawn(move || engine.collect().unwrap());
    destructor_started.wait();
    drop(store);
    assert_eq!(dead_data_dropped.try_recv(), Ok(collector.thread().id()));
    collector.join().unwrap();
}

#[test]
fn a_destructor_may_drop_its_own_store() {
    let Fixture { engine, store, .. } = create_fixture(&Config::default());
    let owner = Arc::new(Mutex::new(store));
    let (data, data_dropped) = create_drop_probe();
    let _rooted = Ref::new_extern(&mut *owner.lock().unwrap(), data).unwrap();
    Ref::new_extern(&mut *owner.lock().unwrap(), owner.clone()).unwrap();
    drop(owner);
    engine.collect().unwrap();
    assert!(data_dropped.try_recv().is_ok());
}
