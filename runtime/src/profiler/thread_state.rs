//! The profiler's state for one thread.

use super::allocation_sampler::AllocationSampler;
use super::cpu_sampler::SampleRingBuffer;
use crate::vm::threads::mutator::MutatorThread;

/// The value of [`MutatorThread::profiler_state`] in a profiled engine.
#[derive(Default)]
pub(super) struct ThreadProfilerState {
    pub cpu_samples: SampleRingBuffer,
    pub allocation_sampler: AllocationSampler,
}

impl ThreadProfilerState {
    /// Returns `None` unless `thread` is being profiled. Async-signal-safe.
    pub fn from_thread(thread: &MutatorThread) -> Option<&Self> {
        thread.profiler_state.as_deref()?.downcast_ref()
    }
}
