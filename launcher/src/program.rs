//! Runs a module as a command: defines its imports, calls its entry point and collects its statistics.

use crate::collector_imports::define_collector_imports;
use crate::entry_point::{EntryPoint, INITIALIZE_EXPORT, START_EXPORT, resolve_entry_point};
use crate::error::UsageError;
use crate::files::WritableDirectories;
use crate::invocation::Invocation;
use crate::request_latency::RequestLog;
use crate::stats::{RunStats, Stopwatch, WarmUpStats};
use parking_lot::Mutex;
use std::borrow::Cow;
use std::sync::Arc;
use stillpoint::events::to_nanoseconds;
use stillpoint::wasi::{self, Wasi};
use stillpoint::{
    Caller, Error, ErrorKind, Instance, InterruptHandle, Linker, Module, Result, Store, Trap, Val,
};

/// A module with its imports and its invocation (the export to call, and its arguments and environment). It
/// can be run any number of times.
pub struct Program {
    module: Module,
    invocation: Invocation,
    /// `None` if the module is only instantiated and initialized.
    entry_point: Option<EntryPoint>,
    linker: Linker<Wasi>,
    /// The modules that are instantiated first, each with the name under which later modules import from it.
    preloaded_modules: Vec<(String, Module)>,
    /// Whether the program has standard streams. If not, its output is discarded, and its input is empty unless
    /// the invocation names a file.
    has_streams: bool,
    /// Measures the regions between the program's calls to `bench.start` and `bench.end`.
    bench_stopwatch: Arc<Mutex<Stopwatch>>,
    /// Accumulates the duration of all runs.
    run_stopwatch: Mutex<Stopwatch>,
    /// The *requests*: the intervals that the program delimits with calls to `stillpoint.request_start` and
    /// `stillpoint.request_end`.
    request_log: Arc<RequestLog>,
    /// The statistics before the last iteration, if there are several.
    warm_up: Mutex<Option<Box<WarmUpStats>>>,
    /// The interrupt handles of the stores of the latest run. `None` once the program has been interrupted.
    interrupt_handles: Mutex<Option<Vec<InterruptHandle>>>,
}

/// Returns whether `error` is a failure. An exit with status 0 is only an early success.
fn is_failure(error: &Error) -> bool {
    !matches!(error.kind(), ErrorKind::Exit(0))
}

/// Defines `bench.start` and `bench.end`, which start and stop `stopwatch`.
fn define_bench_imports(linker: &mut Linker<Wasi>, stopwatch: &Arc<Mutex<Stopwatch>>) {
    let start_stopwatch = stopwatch.clone();
    linker.func_wrap("bench", "start", move || start_stopwatch.lock().start());
    let end_stopwatch = stopwatch.clone();
    linker.func_wrap("bench", "end", move || {
        let was_running = end_stopwatch.lock().stop();
        if was_running { Ok(()) } else { Err(Error::host("`bench.end` was called without `bench.start`")) }
    });
}

impl Program {
    /// Defines the imports for `module`, and checks that `invocation` matches its exports.
    pub fn new(module: Module, invocation: Invocation) -> Result<Self, UsageError> {
        let mut linker = Linker::new();
        // The closure selects the WASI context from the store's host data, which here is that context itself.
        wasi::add_to_linker(&mut linker, |wasi| wasi);
        stillpoint::threads::add_to_linker(&mut linker);
        linker.func_wrap("spectest", "print_char", |mut caller: Caller<Wasi>, code: u32| {
            caller.data_mut().print_char(code)
        });
        define_collector_imports(&mut linker, &module);
        let bench_stopwatch = Arc::default();
        define_bench_imports(&mut linker, &bench_stopwatch);
        let request_log = Arc::new(RequestLog::new(module.engine().get_start_time()));
        request_log.add_to_linker(&mut linker);
        if invocation.traps_unknown_imports() {
            linker.define_unknown_imports_as_traps(&module);
        }
        let entry_point = resolve_entry_point(&module, &invocation)?;
        // The context is discarded. Creating it reports a directory that cannot be opened, before any run
        // starts.
        let stdout_file = None;
        invocation.create_wasi(stdout_file)?;
        invocation.open_own_stdin_file()?;
        Ok(Self {
            module,
            invocation,
            entry_point,
            linker,
            preloaded_modules: Vec::new(),
            has_streams: true,
            bench_stopwatch,
            run_stopwatch: Mutex::default(),
            request_log,
            warm_up: Mutex::default(),
            interrupt_handles: Mutex::new(Some(Vec::new())),
        })
    }

    /// Gives the program an empty standard input, and discards its output.
    pub fn without_streams(self) -> Self {
        Self { has_streams: false, ..self }
    }

    /// Instantiates `module` before each instance of the program, which can import its exports from `name`.
    pub fn preload_module(&mut self, name: String, module: Module) {
        if self.invocation.traps_unknown_imports() {
            self.linker.define_unknown_imports_as_traps(&module);
        }
        self.preloaded_modules.push((name, module));
    }

    /// Records the start and end time of each of the program's requests, for its statistics. This takes 16 bytes
    /// per request.
    pub fn enable_request_timing(&self) {
        self.request_log.enable();
    }

    /// Runs the program `iteration_count` times, and returns the results of the last iteration. The earlier
    /// iterations are the warm-up.
    pub fn run_iterations(&self, iteration_count: usize) -> Result<Vec<Val>> {
        let mut iterations_s = Vec::new();
        for _ in 1..iteration_count {
            let start_s = self.run_stopwatch.lock().get_elapsed_seconds();
            match self.run() {
                Err(error) if is_failure(&error) => return Err(error),
                _ => iterations_s.push(self.run_stopwatch.lock().get_elapsed_seconds() - start_s),
            }
            self.request_log.clear();
        }
        if iteration_count > 1 {
            let stats = self.get_stats();
            let end_ns = to_nanoseconds(self.module.engine().get_start_time().elapsed());
            *self.warm_up.lock() = Some(Box::new(WarmUpStats { iterations_s, end_ns, stats }));
        }
        self.run()
    }

    /// Runs the invocation's `thread_count` instances concurrently, and returns the concatenated results of the
    /// invoked export. If one instance fails, the others are interrupted, and all later runs fail.
    pub fn run(&self) -> Result<Vec<Val>> {
        self.run_stopwatch.lock().start();
        let results = self.run_instances();
        self.run_stopwatch.lock().stop();
        results
    }

    /// Makes the current run and all later runs fail with [`Trap::Interrupt`]. It does not wait for the current run
    /// to stop. Any thread may call it.
    pub fn interrupt(&self) {
        let mut handles = self.interrupt_handles.lock();
        for handle in handles.take().into_iter().flatten() {
            handle.interrupt();
        }
    }

    fn create_store(
        &self,
        instance_index: usize,
        writable_directories: &WritableDirectories,
    ) -> Result<Store<Wasi>> {
        let stdout_file =
            self.invocation.create_stdout_file(instance_index, writable_directories).map_err(Error::host)?;
        let mut wasi = self.invocation.create_wasi(stdout_file).map_err(Error::host)?;
        if !self.has_streams {
            wasi = wasi.without_streams();
        }
        if let Some(file) = self.invocation.open_stdin_file(writable_directories).map_err(Error::host)? {
            wasi = wasi.with_stdin_reader(file)?;
        }
        Store::new(self.module.engine(), wasi)
    }

    /// Runs the first instance on the calling thread, and each other instance on a new thread.
    fn run_instances(&self) -> Result<Vec<Val>> {
        let writable_directories = self.invocation.open_directories().map_err(Error::host)?;
        let first_store = self.create_store(0, &writable_directories)?;
        let mut other_stores = Vec::new();
        for instance_index in 1..self.invocation.thread_count {
            other_stores.push(self.create_store(instance_index, &writable_directories)?);
        }
        let handles = other_stores.iter().chain([&first_store]).map(Store::interrupt_handle).collect();
        *self.interrupt_handles.lock().as_mut().ok_or(Trap::Interrupt)? = handles;

        let run_or_interrupt_all = |store| {
            let result = self.run_instance(store);
            if result.as_ref().is_err_and(is_failure) {
                self.interrupt();
            }
            result
        };
        let mut instance_results = std::thread::scope(|scope| {
            let spawn_instance = |store| scope.spawn(move || run_or_interrupt_all(store));
            let threads: Vec<_> = other_stores.into_iter().map(spawn_instance).collect();
            let mut instance_results = vec![run_or_interrupt_all(first_store)];
            for thread in threads {
                instance_results.push(thread.join().expect("an instance does not panic"));
            }
            instance_results
        });
        // Report the failure that caused the interrupts, not one of the interrupts. The sort is stable.
        let is_root_cause = |error: &Error| is_failure(error) && error.trap() != Some(Trap::Interrupt);
        instance_results.sort_by_key(|result| !result.as_ref().is_err_and(is_root_cause));
        Ok(instance_results.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    fn run_instance(&self, mut store: Store<Wasi>) -> Result<Vec<Val>> {
        let engine = self.module.engine();
        let wasi = store.data().clone();
        let results = engine.run_timed_as_mutator(move || {
            let results = self.call_entry_point(&mut store);
            // Let the profiler, if it is enabled, walk the heap now: the objects that the program never
            // released are still reachable, until the store is dropped.
            engine.sample_heap();
            results
        });
        // A failure to flush the standard output fails a run that was otherwise successful. An earlier
        // failure takes precedence.
        let flush_result = wasi.flush();
        if !results.as_ref().is_err_and(is_failure) {
            flush_result?;
        }
        results
    }

    /// Calls `_initialize` if `instance` exports it, which a WASI reactor requires before any other export.
    fn initialize_reactor(&self, store: &mut Store<Wasi>, instance: &Instance) -> Result<()> {
        if let Some(initialize) = instance.get_func(INITIALIZE_EXPORT) {
            initialize.call(&mut *store, &[])?;
        }
        // An interrupt between two calls into a store fails the next call only if the interrupt handle was
        // created after the previous call. `_initialize` may just have been called, so the store needs a new
        // handle.
        self.interrupt_handles.lock().as_mut().ok_or(Trap::Interrupt)?.push(store.interrupt_handle());
        Ok(())
    }

    /// Instantiates the preloaded modules and the program in `store`, and calls the entry point. The results are
    /// returned only if the invocation names the export.
    fn call_entry_point(&self, store: &mut Store<Wasi>) -> Result<Vec<Val>> {
        // A module may join a thread that an earlier module has spawned. Declaring all modules first makes
        // the store keep the results of a thread that ends before the joining module is instantiated.
        for module in self.preloaded_modules.iter().map(|(_, module)| module).chain([&self.module]) {
            stillpoint::threads::declare_module(&mut *store, module)?;
        }
        let mut linker = Cow::Borrowed(&self.linker);
        for (name, module) in &self.preloaded_modules {
            let instance = linker.instantiate(&mut *store, module)?;
            self.initialize_reactor(store, &instance)?;
            linker.to_mut().instance(name, &instance);
        }
        let instance = linker.instantiate(&mut *store, &self.module)?;
        let entry_name = self.entry_point.as_ref().map(|entry_point| entry_point.name.as_str());
        // A WASI command needs no initialization, and `_initialize` must not run twice.
        if !matches!(entry_name, Some(START_EXPORT | INITIALIZE_EXPORT)) {
            self.initialize_reactor(store, &instance)?;
        }
        let Some(EntryPoint { name, args }) = &self.entry_point else { return Ok(Vec::new()) };
        let function = instance.get_func(name).expect("`resolve_entry_point` has found the export");
        let results = function.call(store, args)?;
        Ok(if self.invocation.export_name.is_some() { results } else { Vec::new() })
    }

    /// Returns the statistics of all runs so far. It may be called while the program is running.
    pub fn get_stats(&self) -> RunStats {
        let run_s = self.run_stopwatch.lock().get_elapsed_seconds();
        let bench_s = self.bench_stopwatch.lock().get_completed_seconds();
        let engine = self.module.engine().stats();
        let warm_up = self.warm_up.lock().clone();
        RunStats { run_s, bench_s, engine, warm_up, request_us: self.request_log.compute_latency() }
    }
}
