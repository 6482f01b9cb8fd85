//! A module's compiled code, which its instances share. Each compilation unit is compiled lazily.
//!
//! A compilation unit's *initial code* is the code that it first runs. A *snapshot* is the serialized
//! artifacts and feedback, which the on-disk cache stores.

use crate::tiering::compiler_service::CompilerService;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use stillpoint_jit::module::{AllocationSites, ValidatedModule};
use stillpoint_jit::{
    Artifact, CompilationJob, CompilationUnit, CompileError, FunctionFeedback, ModuleCompilationState,
};

type CompilationResult = Result<Arc<Artifact>, CompileError>;
/// The first thread to initialize the cell compiles the unit, and any other waits for it.
type ArtifactCell = Arc<OnceLock<CompilationResult>>;
/// A unit and `is_hot`, which is false for the unit's initial code and true for the optimized code that
/// replaces baseline code.
type ArtifactKey = (CompilationUnit, bool);

/// The contents of an on-disk cache entry, after the module's [`AllocationSites`]. `F` is [`FunctionFeedback`], or a reference to it.
#[derive(Serialize, Deserialize)]
struct CodeSnapshot<F> {
    /// The engine's IDs for the module's types, which the code embeds. See
    /// [`ValidatedModule::collect_type_and_shape_ids`].
    type_and_shape_ids: Vec<u32>,
    artifacts: Vec<(ArtifactKey, ByteBuf)>,
    feedback: Vec<F>,
}

#[derive(Default)]
struct ArtifactTable {
    /// The artifacts whose compilation has started or finished.
    entries: FxHashMap<ArtifactKey, ArtifactCell>,
    /// The artifacts from a snapshot that have not been requested yet.
    serialized: FxHashMap<ArtifactKey, ByteBuf>,
}

/// The artifacts and feedback of one module. It has no reference to its engine, so a compiler thread that
/// holds it keeps no engine alive.
pub(crate) struct CodeCache {
    pub module: Arc<ValidatedModule>,
    pub compilation_state: ModuleCompilationState,
    /// By function index: how often the function's optimized code has exhausted a thread's budget of
    /// speculation failures.
    pub failure_ticks: Mutex<FxHashMap<u32, u64>>,
    artifacts: Mutex<ArtifactTable>,
    /// Whether a unit has been compiled since the last snapshot. Relaxed: at worst, a later process compiles
    /// that unit again.
    is_dirty: AtomicBool,
}

fn serialize_value(value: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("every sequence has a known length")
}

/// Splits a cache entry into the module's allocation sites and the snapshot.
pub(crate) fn split_cache_entry(entry: &[u8]) -> (AllocationSites, &[u8]) {
    postcard::take_from_bytes(entry).expect("this build serialized the entry")
}

impl CodeCache {
    pub fn new(module: Arc<ValidatedModule>) -> Self {
        Self {
            compilation_state: ModuleCompilationState::new(module.clone()),
            module,
            failure_ticks: Mutex::default(),
            artifacts: Mutex::default(),
            is_dirty: AtomicBool::new(false),
        }
    }

    /// Restores the artifacts and feedback in `snapshot`, unless this engine has assigned different IDs to
    /// the module's types.
    ///
    /// # Safety
    /// `snapshot` must be of this module, from this build, and from a compiler with an equal
    /// [`stillpoint_jit::Compiler::compute_fingerprint`].
    pub unsafe fn restore_snapshot(&mut self, snapshot: &[u8]) {
        let snapshot: CodeSnapshot<FunctionFeedback> =
            postcard::from_bytes(snapshot).expect("this build serialized the snapshot");
        if snapshot.type_and_shape_ids != self.module.collect_type_and_shape_ids() {
            return;
        }
        self.artifacts.get_mut().serialized.extend(snapshot.artifacts);
        for feedback in snapshot.feedback {
            // SAFETY: by the caller's contract, the feedback is of this module and this build.
            unsafe { self.compilation_state.restore_feedback(feedback) };
        }
    }

    /// Returns a cache entry with all artifacts and feedback. Returns `None` if nothing was compiled since the last snapshot.
    pub fn take_snapshot(&self) -> Option<Vec<u8>> {
        if !self.is_dirty.swap(false, Relaxed) {
            return None;
        }
        let table = self.artifacts.lock();
        // Artifacts are collected before feedback, so that the snapshot has the feedback of every artifact:
        // feedback is created before the code that refers to it.
        let mut artifacts = Vec::new();
        for (&key, cell) in &table.entries {
            if let Some(Ok(artifact)) = cell.get() {
                artifacts.push((key, serialize_value(&**artifact).into()));
            }
        }
        artifacts.extend(table.serialized.clone());
        let snapshot = CodeSnapshot {
            type_and_shape_ids: self.module.collect_type_and_shape_ids(),
            artifacts,
            feedback: self.compilation_state.iter_feedback().collect(),
        };
        Some(serialize_value(&(&self.module.allocation_sites, snapshot)))
    }

    pub fn create_job(&self, unit: CompilationUnit, is_hot: bool) -> CompilationJob<'_> {
        CompilationJob { module_state: &self.compilation_state, unit, is_hot }
    }

    /// Locks the table. Deserializes the artifact for `key` if it is from a snapshot, and removes it if it is
    /// stale: optimized code that has since been invalidated.
    fn lock_and_refresh_artifact(
        &self,
        service: &CompilerService,
        key: ArtifactKey,
    ) -> MutexGuard<'_, ArtifactTable> {
        let mut table = self.artifacts.lock();
        if let Some(bytes) = table.serialized.remove(&key) {
            let artifact = postcard::from_bytes(&bytes).expect("this build serialized the artifact");
            service.counters.functions_from_cache.fetch_add(1, Relaxed);
            service.counters.record_artifact(&artifact);
            let cell = OnceLock::from(Ok(Arc::new(artifact)));
            table.entries.insert(key, Arc::new(cell));
        }
        if let Some(cell) = table.entries.get(&key)
            && let Some(Ok(artifact)) = cell.get()
            && self.compilation_state.is_stale(artifact)
        {
            table.entries.remove(&key);
        }
        table
    }

    /// Returns whether `unit` has been optimized, or is being optimized.
    pub fn has_optimization_started(&self, service: &CompilerService, unit: CompilationUnit) -> bool {
        let is_hot = true;
        let key = (unit, is_hot);
        self.lock_and_refresh_artifact(service, key).entries.contains_key(&key)
    }

    /// Returns the optimized code of `unit` if it is ready. It never is if `unit` exceeds the optimizer's
    /// limits.
    pub fn get_optimized_artifact(
        &self,
        service: &CompilerService,
        unit: CompilationUnit,
    ) -> Option<Arc<Artifact>> {
        let is_hot = true;
        let key = (unit, is_hot);
        let table = self.lock_and_refresh_artifact(service, key);
        let result = table.entries.get(&key)?.get()?;
        result.clone().ok()
    }

    /// Returns the artifact of `unit`, after compiling it or waiting for the thread that does. The caller
    /// must not delay safepoints, so a mutator must be in a safe region.
    pub fn get_or_compile(
        &self,
        service: &CompilerService,
        unit: CompilationUnit,
        is_hot: bool,
    ) -> CompilationResult {
        let key = (unit, is_hot);
        let cell = self.lock_and_refresh_artifact(service, key).entries.entry(key).or_default().clone();
        let mut has_compiled = false;
        let compile = || {
            let cpu_time = &service.workers.cpu_time.compiler;
            let artifact =
                cpu_time.run_timed(|| service.compiler.compile_job(self.create_job(unit, is_hot)))?;
            let counters = &service.counters;
            counters.functions_compiled.fetch_add(1, Relaxed);
            counters.functions_optimized.fetch_add(is_hot.into(), Relaxed);
            counters.record_artifact(&artifact);
            has_compiled = true;
            Ok(Arc::new(artifact))
        };
        let result = cell.get_or_init(compile).clone();
        self.is_dirty.fetch_or(has_compiled, Relaxed);
        result
    }
}
