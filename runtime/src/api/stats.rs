//! An engine's statistics.

use crate::api::engine::Engine;
use serde::{Deserialize, Serialize};
use std::sync::atomic::Ordering::Relaxed;
use stillpoint_gc::events::{Counters, ObjectTotals};
use stillpoint_gc::stats::{CollectionCounts, Percentiles, WorkTotals};

/// An engine's cumulative statistics. [`Engine::stats`] returns them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// CPU seconds spent validating and compiling, summed over all threads.
    pub compile_s: f64,
    /// CPU seconds spent in the collector, during pauses and concurrently, summed over all threads.
    pub collector_cpu_s: f64,
    /// CPU seconds spent in the program: in spawned threads, and within [`Engine::run_timed_as_mutator`]. The
    /// time of each such thread or call is added when it ends.
    pub mutator_cpu_s: f64,
    /// The number of function compilations.
    pub functions_compiled: u64,
    /// The number of compilations that optimized a hot function using its feedback: the execution counts and
    /// call targets that its baseline code recorded. They are included in [`Self::functions_compiled`].
    pub functions_optimized: u64,
    /// The number of times that a function's code was loaded from the on-disk cache instead of being
    /// compiled.
    #[serde(default)]
    pub functions_from_cache: u64,
    /// The size of the machine code.
    pub code_bytes: u64,
    /// The size of the stack maps.
    pub stack_map_bytes: u64,
    /// The total size of all objects ever allocated.
    pub allocated_bytes: u64,
    /// The mean size of the allocated objects. It is measured only if `HeapConfig::audit` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_object_bytes: Option<f64>,
    /// The peak footprint of the heap, including free space.
    pub peak_heap_bytes: u64,
    /// The number of collections of each kind.
    pub collections: CollectionCounts,
    /// The bytes that were copied or compacted.
    pub moved_bytes: u64,
    /// The bytes that were promoted to the old generation.
    pub promoted_bytes: u64,
    /// The young objects that were pinned by ambiguous roots.
    pub pinned: ObjectTotals,
    /// The collector's counted work. Together with `moved_bytes`, it is the same in every deterministic run.
    #[serde(default)]
    pub work: WorkTotals,
    /// Counters that are specific to the collector in use, as of the last collection.
    #[serde(rename = "tallies", default, skip_serializing_if = "Counters::is_empty")]
    pub counters: Counters,
    /// The number of safepoint polls that fired by loading from a protected page.
    pub poll_faults: u64,
    /// The number of run-time switches between the precise and the conservative collector.
    pub mode_switches: u64,
    /// The sum of the durations in `pause_us`, in seconds.
    pub paused_s: f64,
    /// The durations of the stop-the-world pauses and of the assists (collector work that a mutator does), in
    /// microseconds.
    pub pause_us: Percentiles,
    /// The times from each safepoint request until the last mutator had stopped, in microseconds.
    pub time_to_safepoint_us: Percentiles,
}

impl Engine {
    /// Returns the engine's statistics so far. Any thread may call it. If a pause is in progress, it waits for
    /// the pause to end.
    pub fn stats(&self) -> Stats {
        let runtime = self.runtime();
        let registry = runtime.safepoints.lock_thread_registry();
        // The bytes that threads have allocated and that no collection has counted yet.
        let uncounted_bytes: usize =
            registry.threads.iter().map(|thread| thread.context.mutator.get_uncounted_bytes()).sum();
        let heap_stats = runtime.heap.get_recorder().get_stats();
        let counters = &runtime.compiler_service.counters;
        let cpu_time = &runtime.workers.cpu_time;
        // The count and size of the allocated objects, which are recorded only with `HeapConfig::audit`.
        let audited = &heap_stats.allocated_objects;
        Stats {
            compile_s: cpu_time.compiler.get_total().as_seconds(),
            collector_cpu_s: (cpu_time.pauses.get_total() + cpu_time.concurrent.get_total()).as_seconds(),
            mutator_cpu_s: cpu_time.mutator.get_total().as_seconds(),
            mean_object_bytes: (audited.objects > 0).then(|| audited.bytes as f64 / audited.objects as f64),
            // Relaxed: the counters are independent statistics, and order nothing.
            functions_compiled: counters.functions_compiled.load(Relaxed),
            functions_optimized: counters.functions_optimized.load(Relaxed),
            functions_from_cache: counters.functions_from_cache.load(Relaxed),
            code_bytes: counters.code_bytes.load(Relaxed),
            stack_map_bytes: counters.stack_map_bytes.load(Relaxed),
            allocated_bytes: heap_stats.allocated_bytes + uncounted_bytes as u64,
            peak_heap_bytes: heap_stats.peak_heap_bytes.max(runtime.heap.get_footprint_bytes() as u64),
            collections: heap_stats.collections,
            moved_bytes: heap_stats.moved_bytes,
            promoted_bytes: heap_stats.promoted_bytes,
            poll_faults: runtime.poll_fault_count.load(Relaxed),
            pinned: heap_stats.pinned,
            work: runtime.heap.get_work_totals(),
            counters: heap_stats.counters,
            mode_switches: heap_stats.mode_switches,
            paused_s: heap_stats.paused_ns as f64 / 1e9,
            pause_us: heap_stats.pauses.summary(),
            time_to_safepoint_us: heap_stats.time_to_safepoint.summary(),
        }
    }
}
