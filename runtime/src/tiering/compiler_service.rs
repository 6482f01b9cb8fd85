//! An engine's compiler, with the options and counters that every compilation uses.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use stillpoint_gc::workers::WorkerPool;
use stillpoint_jit::{Artifact, Compiler, Tier};

/// The state of an engine that tiering depends on.
pub(crate) struct CompilerService {
    pub compiler: Compiler,
    /// The tiering policy, such as adaptive or baseline only.
    pub tier: Tier,
    pub is_osr_enabled: bool,
    /// Whether tiering must depend on neither the clock nor a worker.
    pub is_deterministic: bool,
    pub counters: CompilationCounters,
    /// The pool that runs background compilations and accounts for their CPU time.
    pub workers: Arc<WorkerPool>,
}

/// Compilation statistics. Relaxed: no other memory access depends on them.
#[derive(Default)]
pub(crate) struct CompilationCounters {
    pub functions_compiled: AtomicU64,
    /// The compilations that optimized a hot function. They are included in `functions_compiled`.
    pub functions_optimized: AtomicU64,
    /// The number of times that code was loaded from the on-disk cache instead of being compiled.
    pub functions_from_cache: AtomicU64,
    pub code_bytes: AtomicU64,
    pub stack_map_bytes: AtomicU64,
}

impl CompilationCounters {
    /// Adds the sizes of the machine code and the stack maps of `artifact`.
    pub fn record_artifact(&self, artifact: &Artifact) {
        self.code_bytes.fetch_add(artifact.code.len() as u64, Relaxed);
        self.stack_map_bytes.fetch_add(artifact.get_stack_map_bytes() as u64, Relaxed);
    }
}
