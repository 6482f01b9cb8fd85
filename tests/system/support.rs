//! Fixtures, configurations and helpers shared by the system tests.

use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use stillpoint::events::{Collection, Event, EventPayload};
use stillpoint::{
    Barrier, Config, Cycles, Engine, HeapScan, Instance, Linker, Marking, Mode, Module, PollKind, Store,
    WasmList,
};
use strum::VariantArray;

/// Returns the collectors that free memory.
pub fn iter_collecting_modes() -> impl Iterator<Item = Mode> + Clone {
    Mode::VARIANTS.iter().copied().filter(|mode| mode.collects())
}

/// Returns a configuration that collects every `period` allocations and verifies the heap each time.
pub fn make_stress_config(mode: Mode, period: u64) -> Config {
    let mut config = Config::with_mode(mode);
    config.heap.stress = Some(period);
    config.heap.verify = true;
    config
}

/// Returns a configuration whose collections do not depend on the machine's load.
pub fn make_deterministic_config(mode: Mode) -> Config {
    let mut config = Config::with_mode(mode);
    config.heap.deterministic = true;
    config
}

/// Returns a function that drains the events that `engine` has emitted since the previous call.
pub fn record_events(engine: &Engine) -> impl Fn() -> Vec<Event> + use<> {
    let events = Arc::<Mutex<Vec<_>>>::default();
    let recorded = events.clone();
    engine.listen(move |event| recorded.lock().unwrap().push(event.clone()));
    move || std::mem::take(&mut events.lock().unwrap())
}

/// Returns a function that drains the collection events that `engine` has emitted since the previous call.
pub fn record_collections(engine: &Engine) -> impl Fn() -> Vec<Collection> + use<> {
    let collections = Arc::<Mutex<Vec<_>>>::default();
    let recorded = collections.clone();
    engine.listen(move |event| {
        if let EventPayload::Collection(collection) = &event.payload {
            recorded.lock().unwrap().push(collection.clone());
        }
    });
    move || std::mem::take(&mut collections.lock().unwrap())
}

/// An instance with a dedicated engine and store.
pub struct Fixture {
    pub engine: Engine,
    pub store: Store<()>,
    pub instance: Instance,
}

impl Fixture {
    pub fn new(config: &Config, source: &str) -> Self {
        Self::with_linker(config, source, &Linker::new())
    }

    pub fn with_linker(config: &Config, source: &str, linker: &Linker<()>) -> Self {
        let engine = Engine::new(config).unwrap();
        let mut store = Store::new(&engine, ()).unwrap();
        let instance = linker.instantiate(&mut store, &Module::new(&engine, source).unwrap()).unwrap();
        Self { engine, store, instance }
    }

    pub fn call<P: WasmList, R: WasmList>(&mut self, name: &str, args: P) -> stillpoint::Result<R> {
        self.instance.get_typed_func(name)?.call(&mut self.store, args)
    }
}

/// Returns one valid configuration for each collector variant, with the default marking, barrier and poll. The
/// variants are each collector, conservative scanning of objects, periodic switching between two collectors,
/// and reference counting with trial deletion (`Subtract`) or without cycle collection.
fn list_base_configurations() -> impl Iterator<Item = Config> {
    let conservative_heap_scans = iter_collecting_modes().map(|mode| {
        let mut config = Config::with_mode(mode);
        config.heap.scan_heap = HeapScan::Conservative;
        config
    });
    let mut switching = Config { switch_every: Some(Duration::from_millis(5)), ..Config::default() };
    switching.heap.switchable = true;
    let reference_counting = [Cycles::Subtract, Cycles::None].map(|cycles| {
        let mut config = Config::with_mode(Mode::Refcount);
        config.heap.cycles = cycles;
        config
    });
    iter_collecting_modes()
        .map(Config::with_mode)
        .chain(conservative_heap_scans)
        .chain([switching])
        .chain(reference_counting)
        .filter(|config| config.validate().is_ok())
}

/// Returns valid configurations that cover every compatible pair of option values. With
/// `STILLPOINT_EVERY_COMBINATION=true`, returns every combination.
pub fn list_configs() -> Vec<Config> {
    const MARKINGS: [Marking; 3] = [Marking::Concurrent, Marking::Incremental, Marking::Stw];
    const BARRIERS: [Barrier; 3] = [Barrier::Card, Barrier::Satb, Barrier::Hybrid];
    const POLLS: [PollKind; 3] = [PollKind::Page, PollKind::Flag, PollKind::Mprotect];
    let is_exhaustive = parse_env_var("STILLPOINT_EVERY_COMBINATION").unwrap_or(false);
    let mut configs = Vec::new();
    for (base_index, base) in list_base_configurations().enumerate() {
        let index_triples = (0..27).map(|index| [index / 9, index / 3 % 3, index % 3]);
        for [marking_index, barrier_index, poll_index] in index_triples {
            // Selects 3 of the 27 triples, which use each marking, barrier and poll once. The selection rotates
            // with `base_index`, so that successive bases cover different pairs.
            let is_in_pairwise_cover = barrier_index == (marking_index + base_index) % 3
                && poll_index == (2 * marking_index + base_index + base_index / 3) % 3;
            if !is_exhaustive && !is_in_pairwise_cover {
                continue;
            }
            let mut config = base.clone();
            config.heap.marking = MARKINGS[marking_index];
            config.heap.barrier = BARRIERS[barrier_index];
            if config.validate().is_err() {
                config.heap.barrier = Barrier::default();
            }
            if config.validate().is_err() {
                // This collector has no marking cycle to configure.
                config = base.clone();
            }
            config.poll = POLLS[poll_index];
            configs.push(config);
        }
    }
    configs
}

/// Parses the environment variable `name`, if it is set. Panics if its value is malformed.
pub fn parse_env_var<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is malformed: {text:?}")))
}

/// Runs the calling test again, alone in a child process that reads `stdin`, and asserts that it passes.
/// Returns `true` in the child, which is where the test's assertions belong.
pub fn enter_child_process(stdin: impl Into<Stdio>) -> bool {
    const CHILD_VARIABLE: &str = "STILLPOINT_TEST_CHILD";
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        return true;
    }
    let thread = std::thread::current();
    let test_name = thread.name().expect("the harness names each test's thread");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test_name]).env(CHILD_VARIABLE, "1").stdin(stdin);
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{}: {report}", output.status);
    false
}
