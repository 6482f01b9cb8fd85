//! The public engine. Its constructor assembles the VM, and gives it the callbacks (*hooks*) through which it
//! calls the profiler and heap inspection.

use crate::api::config::Config;
use crate::api::error::{Error, Result};
use crate::heap_inspection::{create_name_resolver, describe_payload, summarize_live_types};
use crate::profiler::{Profile, Profiler};
use crate::sys::perf_map::PerfMap;
use crate::sys::{sampling_signal, signals};
use crate::tiering::TieringPolicy;
use crate::tiering::cache_directory::CacheDirectory;
use crate::tiering::compiler_service::{CompilationCounters, CompilerService};
use crate::vm::calls::{faults, leaf_calls};
use crate::vm::engine::{EngineHandle, Runtime};
use crate::vm::hooks::InspectionHooks;
use crate::vm::instance::huge_pages::HugePageScanner;
use crate::vm::safepoint::requested_stops::{StopRequest, StopRequestScheduler};
use crate::vm::safepoint::{SafepointCause, SafepointCoordinator, arrivals};
use crate::vm::threads::deadline_timer::DeadlineTimer;
use crate::vm::threads::mutator::MutatorThread;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};
use stillpoint_gc::events::Event;
use stillpoint_gc::replay::Replay;
use stillpoint_gc::workers::WorkerPool;
use stillpoint_gc::{Heap, Mode};
use stillpoint_jit::{CodeSpace, Compiler, Optimization, PollKind};

/// The minimum number of background threads, which the collector and the compiler share. With two, a long
/// compilation does not delay the collector.
const MIN_WORKER_COUNT: usize = 2;

/// A heap and a compiler. Clones share them, and they are freed with the last clone, module and store.
///
/// Engines are independent of each other: they share only the signal handler and the symbol file for Linux
/// `perf`.
#[derive(Clone)]
#[repr(transparent)]
pub struct Engine(pub(super) EngineHandle);

/// Opens the code cache, if `config` names a directory for it.
fn open_cache_directory(config: &Config, compiler: &Compiler) -> io::Result<Option<CacheDirectory>> {
    let Some(path) = &config.cache else { return Ok(None) };
    match CacheDirectory::open(path, config.cache_limit as u64, &compiler.compute_fingerprint()) {
        Ok(directory) => Ok(Some(directory)),
        Err(cause) => {
            let message = format!("cannot keep a cache in {}: {cause}", path.display());
            Err(io::Error::new(cause.kind(), message))
        }
    }
}

/// Registers the background tasks of the collector, the compiler and the optional features with the workers.
fn start_background_tasks(runtime: &Arc<Runtime>, config: &Config) {
    runtime.heap.start_background_work(runtime.clone());
    let task_runtime = runtime.clone();
    let compile_next = move || task_runtime.tiering.compile_next_unit(&task_runtime.compiler_service);
    runtime.tiering.start_background_task(&runtime.workers, compile_next);
    if config.profile {
        Profiler::start_background_task(runtime);
    }
    if let Some(interval) = config.switch_every {
        start_mode_switch_task(runtime, interval);
    }
}

/// Starts the task that alternates between precise and conservative mode once per `interval`.
fn start_mode_switch_task(runtime: &Arc<Runtime>, interval: Duration) {
    let get_next_switch_time = move || Instant::now().checked_add(interval);
    let task_runtime = runtime.clone();
    let max_worker_count = 1;
    // The closure returns the time of its next run.
    let task = runtime.workers.add_task(max_worker_count, move || {
        task_runtime.toggle_collector_mode();
        get_next_switch_time()
    });
    if let Some(switch_time) = get_next_switch_time() {
        task.schedule_at(switch_time);
    }
}

impl Engine {
    /// Creates an engine: validates `config`, reserves the heap and sets up the compiler.
    pub fn new(config: &Config) -> Result<Self> {
        config.validate()?;
        let config = &config.get_effective_config();
        signals::install_handlers(faults::handle_fault);
        if config.sample_late_threads {
            sampling_signal::install_handler(arrivals::sample_late_thread);
        }
        let safepoints = SafepointCoordinator::new(config.poll)?;
        let workers = WorkerPool::new(safepoints.core_count.max(MIN_WORKER_COUNT));
        let heap = Arc::new(Heap::new(&config.heap, workers.clone())?);
        heap.get_recorder().set_thread_numbering(faults::get_current_thread_number);
        // `LEAF_CALLS` holds the functions that compiled code calls to copy and fill array elements.
        let compiler = Compiler::new(heap.clone(), config.get_compiler_options(), leaf_calls::LEAF_CALLS)?;
        let runtime = Arc::new(Runtime {
            cache_directory: open_cache_directory(config, &compiler)?,
            code_space: Arc::new(CodeSpace::new(&compiler, config.perf_map)?),
            compiler_service: CompilerService {
                compiler,
                tier: config.tier,
                is_osr_enabled: !config.disabled.contains(&Optimization::Osr),
                is_deterministic: config.heap.deterministic,
                counters: CompilationCounters::default(),
                workers: workers.clone(),
            },
            safepoints,
            requested_stops: StopRequestScheduler::default(),
            deadline_timer: DeadlineTimer::new(),
            huge_page_scanner: HugePageScanner::new(&workers),
            poll_fault_count: AtomicU64::new(0),
            tiering: TieringPolicy::default(),
            profiler: config.profile.then(|| Box::new(Profiler::new()) as _),
            inspection_hooks: InspectionHooks {
                create_name_resolver,
                describe_payload,
                summarize_live_types,
            },
            perf_map: config.perf_map.then(PerfMap::open).transpose()?,
            options: config.get_runtime_options(),
            api_data: Box::new(config.clone()),
            heap,
            workers,
        });
        start_background_tasks(&runtime, config);
        Ok(Self(EngineHandle::new(runtime)))
    }

    /// Borrows the `handle` that a store or a module holds as an `Engine`.
    #[inline]
    pub(super) fn from_handle(handle: &EngineHandle) -> &Self {
        // SAFETY: `Engine` is a `repr(transparent)` wrapper of `EngineHandle`.
        unsafe { &*std::ptr::from_ref(handle).cast() }
    }

    #[inline]
    pub(crate) fn runtime(&self) -> &Runtime {
        self.0.runtime()
    }

    /// Returns the options in effect: those passed to [`Engine::new`], with the marking, barrier, pause goal
    /// and poll kind that the engine actually uses.
    pub fn config(&self) -> &Config {
        self.runtime().api_data.downcast_ref().expect("`Engine::new` stores a `Config` in `api_data`")
    }

    /// Collects the whole heap, and drops the host data of dead `externref`s.
    ///
    /// Any thread may call it while others run Wasm code. Between two requested collections, those threads run
    /// for at least the duration of the first, so repeated calls cannot starve them.
    pub fn collect(&self) -> Result<()> {
        self.collect_all(None)
    }

    /// Implements [`Self::collect`]. `caller` is the calling thread, if a host function makes the request.
    /// Interrupting that thread cancels the request.
    pub(crate) fn collect_all(&self, caller: Option<&MutatorThread>) -> Result<()> {
        let request = self.runtime().requested_stops.create_full_collection_request();
        Ok(self.runtime().run_requested_collection(caller, request, |heap, world| {
            heap.collect_all(world)?;
            self.sample_heap();
            Ok(())
        })?)
    }

    /// Collects the young generation. A non-generational collector collects the whole heap instead, unless a
    /// marking cycle is in progress.
    pub fn collect_young(&self) -> Result<()> {
        let caller = None;
        Ok(self.runtime().run_requested_collection(caller, StopRequest::Other, Heap::collect_young)?)
    }

    /// Collects the young generation, and starts a marking cycle of the old generation unless one is in progress.
    pub fn begin_marking(&self) -> Result<()> {
        let caller = None;
        Ok(self.runtime().run_requested_collection(caller, StopRequest::Other, Heap::begin_marking)?)
    }

    /// Like [`Self::begin_marking`], but no worker marks during the cycle, so that [`Self::mark_one_step`] determines how
    /// the marker and the program interleave. A thread that allocates much still assists.
    pub fn begin_stepped_marking(&self) -> Result<()> {
        let caller = None;
        Ok(self.runtime().run_requested_collection(
            caller,
            StopRequest::Other,
            Heap::begin_stepped_marking,
        )?)
    }

    /// Returns whether a marking cycle is in progress.
    pub fn is_marking(&self) -> bool {
        self.runtime().heap.is_marking()
    }

    /// Scans one gray object, and returns whether there was any marking work. Under
    /// [`Marking::Incremental`](crate::Marking) no worker marks, so this lets a host control how the
    /// marker and the program interleave.
    pub fn mark_one_step(&self) -> bool {
        self.runtime().heap.mark_one_step(self.runtime())
    }

    /// Returns the collector that is currently in use.
    pub fn mode(&self) -> Mode {
        self.runtime().heap.get_mode()
    }

    /// Stops the world, empties the young generation, and switches to `mode`, which must be precise or
    /// conservative. Fails unless [`crate::HeapConfig::switchable`] was set.
    pub fn switch_mode(&self, mode: Mode) -> Result<()> {
        let caller = None;
        Ok(self.runtime().run_requested_collection(caller, StopRequest::Other, |heap, world| {
            heap.switch_mode(world, mode)
        })?)
    }

    /// Stops every thread at a safepoint and resumes it immediately. This measures time to safepoint: the
    /// listeners of `Engine::listen` receive the safepoint as an event.
    pub fn probe_safepoint(&self) {
        let caller = None;
        let is_needed = || true;
        self.runtime().run_at_safepoint(caller, SafepointCause::Probe, &is_needed, &mut |_world| {});
    }

    /// Makes each running thread pass a poll, one thread at a time. No thread is stopped.
    pub fn handshake(&self) {
        self.runtime().handshake_all_threads();
    }

    /// Calls `listener` with every subsequent event, such as a collection or a safepoint.
    ///
    /// `listener` runs during pauses, so it must return quickly and must not use the engine. The engine owns
    /// it, so it must not hold the engine, a module or a store. If it panics, it is not called again.
    pub fn listen(&self, mut listener: impl FnMut(&Event) + Send + 'static) {
        let mut has_panicked = false;
        self.runtime().heap.get_recorder().add_listener(move |event| {
            if !has_panicked {
                has_panicked = catch_unwind(AssertUnwindSafe(|| listener(event))).is_err();
            }
        });
    }

    /// Runs `work`, and adds the calling thread's CPU time in it to [`Stats::mutator_cpu_s`](crate::Stats).
    /// Time spent in the collector or the compiler is excluded.
    pub fn run_timed_as_mutator<R>(&self, work: impl FnOnce() -> R) -> R {
        self.runtime().workers.cpu_time.mutator.run_timed(work)
    }

    /// Returns the instant that event timestamps are relative to.
    pub fn get_start_time(&self) -> Instant {
        self.runtime().heap.get_recorder().get_start_time()
    }

    /// Returns the profile of all programs that the engine has run so far. Fails unless
    /// [`Config::profile`](crate::Config::profile) is set.
    pub fn profile(&self) -> Result<Profile> {
        let runtime = self.runtime();
        runtime.check_not_forked()?;
        let Some(profiler) = Profiler::from_runtime(runtime) else {
            return Err(Error::from_misuse("`Config::profile` is not set"));
        };
        Ok(profiler.build_profile(runtime))
    }

    /// Stops the world, and returns what the collector has done so far. Fails unless
    /// [`HeapConfig::record_replay`](crate::HeapConfig::record_replay) is set.
    pub fn build_replay(&self) -> Result<Replay> {
        let runtime = self.runtime();
        runtime.check_not_forked()?;
        let mut replay = None;
        let caller = None;
        let is_needed = || self.config().heap.record_replay;
        runtime.run_at_safepoint(caller, SafepointCause::HeapWalk, &is_needed, &mut |world| {
            replay = runtime.heap.build_replay(world)
        });
        replay.ok_or_else(|| Error::from_misuse("`HeapConfig::record_replay` is not set"))
    }

    /// Walks the heap now if profiling is enabled, so that the current heap can become the profile's *peak*:
    /// the snapshot with the most live bytes. [`Self::collect`] also walks the heap.
    pub fn sample_heap(&self) {
        let runtime = self.runtime();
        // The child of a `fork` has none of the engine's threads. Without polls, a running thread could not
        // be stopped.
        let can_stop_threads = runtime.check_not_forked().is_ok() && runtime.options.poll != PollKind::None;
        if can_stop_threads && let Some(profiler) = Profiler::from_runtime(runtime) {
            let caller = None;
            profiler.walk_heap(runtime, caller);
        }
    }
}
