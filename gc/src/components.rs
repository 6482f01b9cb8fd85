//! The components that every collector has.

use crate::barrier::{FieldLog, WriteBarrier};
use crate::config::{Barrier, HeapConfig};
use crate::object::{FinalizerTable, HeapMemory, RegionSizes};
use crate::policy::CostModel;
use crate::recorder::EventRecorder;
use crate::replay_recorder::ReplayRecorder;
use crate::space::Prefaulter;
use crate::workers::WorkerPool;
use parking_lot::Mutex;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A marking in one pause uses every core if it covers at least this many bytes. A smaller one does not repay
/// waking the workers.
const PARALLEL_MARKING_THRESHOLD_BYTES: usize = 8 << 20;

/// The atomics are relaxed: only a pause reads them, and stopping the world orders the accesses.
pub(crate) struct CommonComponents {
    /// The options as the collector applies them, with `Barrier::Auto` resolved.
    pub config: HeapConfig,
    pub heap_memory: Arc<HeapMemory>,
    pub barrier: Box<WriteBarrier>,
    pub finalizers: Mutex<FinalizerTable>,
    pub recorder: EventRecorder,
    pub replay_recorder: Option<Arc<ReplayRecorder>>,
    /// The queue of heap pages that a worker faults in before they are needed.
    pub prefaulter: Prefaulter,
    pub workers: Arc<WorkerPool>,
    /// The bytes allocated since the last collection by mutators that have detached.
    pub detached_allocated_bytes: AtomicUsize,
    /// The cost of the assists since the last collection.
    pub assist_ns: AtomicU64,
}

impl CommonComponents {
    /// Validates `config`, and reserves the address space that `compute_region_sizes` returns for it and its limit.
    pub fn new(
        config: &HeapConfig,
        compute_region_sizes: fn(&HeapConfig, usize) -> RegionSizes,
        workers: Arc<WorkerPool>,
    ) -> io::Result<Self> {
        let limit_bytes = config.resolve_limit_bytes();
        config.validate_with_limit(limit_bytes).map_err(io::Error::other)?;
        let config = config.get_effective_config();
        debug_assert_ne!(config.barrier, Barrier::Auto);
        let constraints = config.mode.get_constraints();
        let region_sizes = compute_region_sizes(&config, limit_bytes);
        let heap_memory = Arc::new(HeapMemory::new(region_sizes, limit_bytes, config.deterministic)?);
        let field_log =
            if constraints.needs_field_log { Some(FieldLog::new(&heap_memory.heap_range)?) } else { None };
        let barrier = WriteBarrier::new(
            heap_memory.clone(),
            config.barrier,
            constraints.has_young_generation,
            field_log,
        );
        let replay_recorder = config.record_replay.then(|| {
            Arc::new(ReplayRecorder::new(constraints.has_young_generation, barrier.field_log.clone()))
        });
        if let Some(recorder) = &replay_recorder {
            heap_memory.observer.get_or_init(|| recorder.clone());
        }
        Ok(Self {
            barrier,
            replay_recorder,
            prefaulter: Prefaulter::new(config.allows_background_work()),
            finalizers: Mutex::default(),
            recorder: EventRecorder::default(),
            detached_allocated_bytes: 0.into(),
            assist_ns: 0.into(),
            config,
            heap_memory,
            workers,
        })
    }

    pub fn get_cost_model(&self) -> CostModel {
        if self.config.deterministic { CostModel::Nominal } else { CostModel::Calibrated }
    }

    /// Returns the worker pool, if a pause that marks up to `max_marked_bytes` should use it. Its result does not
    /// depend on the number of threads.
    pub fn select_marking_workers(&self, max_marked_bytes: usize) -> Option<&WorkerPool> {
        (max_marked_bytes >= PARALLEL_MARKING_THRESHOLD_BYTES).then_some(&self.workers)
    }

    /// Returns the maximum number of threads that mark at once: every worker, and one mutator.
    pub fn get_max_marker_count(&self) -> usize {
        self.workers.max_thread_count() + 1
    }
}
