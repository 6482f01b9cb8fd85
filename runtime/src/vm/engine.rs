//! An engine: one heap, one compiler, and the threads that share them.

use crate::sys::perf_map::PerfMap;
use crate::tiering::TieringPolicy;
use crate::tiering::cache_directory::CacheDirectory;
use crate::tiering::compiler_service::CompilerService;
use crate::vm::error::{Result, VmError};
use crate::vm::hooks::{InspectionHooks, ProfilerHooks};
use crate::vm::instance::huge_pages::HugePageScanner;
use crate::vm::safepoint::requested_stops::{StopRequest, StopRequestScheduler};
use crate::vm::safepoint::{SafepointCause, SafepointCoordinator};
use crate::vm::threads::deadline_timer::DeadlineTimer;
use crate::vm::threads::mutator::MutatorThread;
use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use stillpoint_gc::workers::WorkerPool;
use stillpoint_gc::{Heap, HeapError, HeapId, RootSet, StackScan, World, WorldStopped};
use stillpoint_jit::{CodeSpace, Compiler, OwnerProcess, PollKind};

/// The values from the public `Config` that are read after an engine has started.
pub(crate) struct RuntimeOptions {
    /// How compiled code implements a poll.
    pub poll: PollKind,
    /// The size of each thread's Wasm stack.
    pub stack_bytes: usize,
    /// The maximum size of a linear memory, rounded down to whole pages.
    pub max_memory_bytes: u64,
    /// False under `--gc none`, whose code has no stack maps and may have no polls.
    pub has_collector: bool,
    /// Whether the host is denied access to the references in an exception's payload.
    pub opaque_exceptions: bool,
    pub samples_late_threads: bool,
}

/// The parts of an engine that its threads use.
pub(crate) struct Runtime {
    pub options: RuntimeOptions,
    pub heap: Arc<Heap>,
    pub compiler_service: CompilerService,
    /// The executable memory of all instances.
    pub code_space: Arc<CodeSpace>,
    pub safepoints: SafepointCoordinator,
    /// Spaces out the stop-the-world pauses that a program or its host requests explicitly.
    pub requested_stops: StopRequestScheduler,
    pub deadline_timer: DeadlineTimer,
    /// Finds the densely used parts of linear memories, and backs them with huge pages.
    pub huge_page_scanner: HugePageScanner,
    /// The number of armed polls that the signal handler has redirected to their slow path. Relaxed: it is
    /// only a statistic.
    pub poll_fault_count: AtomicU64,
    pub tiering: TieringPolicy,
    /// The on-disk cache of compiled code.
    pub cache_directory: Option<CacheDirectory>,
    pub profiler: Option<Box<dyn ProfilerHooks>>,
    pub inspection_hooks: InspectionHooks,
    pub workers: Arc<WorkerPool>,
    /// The file from which Linux `perf` reads the names of compiled functions.
    pub perf_map: Option<Arc<PerfMap>>,
    /// State of the API layer, which the VM never reads: the engine's `Config`.
    pub api_data: Box<dyn Any + Send + Sync>,
}

/// An owning reference to a [`Runtime`]. Engines, modules and stores hold one; background tasks do not.
#[derive(Clone)]
pub(crate) struct EngineHandle {
    runtime: Arc<Runtime>,
    _shutdown_guard: Arc<WorkerShutdownGuard>,
}

impl EngineHandle {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self { _shutdown_guard: Arc::new(WorkerShutdownGuard(runtime.clone())), runtime }
    }

    #[inline]
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }
}

/// Shuts down the workers, whose tasks hold the runtime, when the last [`EngineHandle`] is dropped.
struct WorkerShutdownGuard(Arc<Runtime>);

impl Drop for WorkerShutdownGuard {
    fn drop(&mut self) {
        let Self(runtime) = self;
        // `has_forked` is true in the child of a `fork`, which has no workers to join.
        if !runtime.code_space.get_owner_process().has_forked() {
            runtime.workers.shut_down();
            runtime.deadline_timer.shut_down();
        }
    }
}

/// Fails in the child of a `fork`, which has the parent's code but none of its threads.
#[inline]
pub(crate) fn check_not_forked(process: OwnerProcess) -> Result<()> {
    if process.has_forked() {
        let message = "the engine belongs to the parent process; make a new one after `fork`";
        return Err(VmError::from_misuse(message));
    }
    Ok(())
}

impl Runtime {
    #[inline]
    pub fn compiler(&self) -> &Compiler {
        &self.compiler_service.compiler
    }

    pub fn check_not_forked(&self) -> Result<()> {
        check_not_forked(self.code_space.get_owner_process())
    }

    /// Runs `collect` for the host's `request`, and then runs the destructors of the host values whose
    /// `externref`s have died. If the calling thread is a mutator, given as `caller`, it must be in a safe
    /// region.
    pub fn run_requested_collection(
        &self,
        caller: Option<&MutatorThread>,
        request: StopRequest,
        collect: impl FnOnce(&Heap, &dyn World) -> Result<(), HeapError>,
    ) -> Result<()> {
        self.check_not_forked()?;
        let stop = || Ok(collect(&self.heap, self)?);
        self.requested_stops.run_stop(&self.safepoints, caller, request, stop)?;
        let stores = self.safepoints.lock_thread_registry().stores.clone();
        for store in &stores {
            store.host_data.drop_dead_values();
        }
        Ok(())
    }

    /// Switches between the precise and the conservative collector, if the heap uses one of them.
    pub fn toggle_collector_mode(&self) {
        if let Some(other_mode) = self.heap.get_mode().get_switch_target() {
            // The result can be ignored: if the heap fails verification, it stores the error, and
            // `Heap::check_not_corrupt` reports it.
            _ = self.heap.switch_mode(self, other_mode);
        }
    }
}

/// The [`World`] (the collector's interface for stopping mutators) of a background worker, or of any other
/// thread that no pause waits for.
// SAFETY: the safepoint protocol covers every thread of the engine.
unsafe impl World for Runtime {
    fn get_heap_id(&self) -> HeapId {
        self.heap.get_id()
    }

    fn stop_the_world(&self, is_needed: &dyn Fn() -> bool, operation: &mut dyn FnMut(&WorldStopped)) {
        let calling_mutator = None;
        self.run_at_safepoint(calling_mutator, SafepointCause::Collection, is_needed, operation);
    }

    fn run_handshake(&self) {
        self.handshake_all_threads();
    }

    fn poll_safepoint(&self) {}

    fn run_in_safe_region(&self, work: &mut dyn FnMut()) {
        work();
    }

    fn scan_frames_concurrently(&self, scan: StackScan, shade: &dyn Fn(&RootSet)) -> bool {
        self.safepoints.unscanned_stacks.scan_next_frames(&self.code_space, scan, shade)
    }
}
