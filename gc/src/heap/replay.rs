//! The runtime's part in recording a replay. Every function does nothing unless `record_replay` is set.

use super::Heap;
use crate::mutator::WorldStopped;
use crate::object::Object;
use crate::replay::{Action, Replay};
use crate::replay_recorder::{ReplayRecorder, StoppedHeap};

impl Heap {
    /// Returns whether the program should report its allocations and its stores of references.
    pub fn is_recording_steps(&self) -> bool {
        self.common.heap_memory.is_recording_steps()
    }

    /// Makes `object` the subject of the next step.
    ///
    /// # Safety
    /// The calling thread must be running, and have initialized `object` in this heap since its last safepoint.
    pub unsafe fn announce_new_object(&self, object: Object) {
        if let Some(recorder) = &self.common.replay_recorder {
            recorder.on_allocation(object);
        }
    }

    /// Records what the program has changed since the last step.
    pub fn record_program_step(&self, stopped_world: &WorldStopped, is_allocation: bool) {
        let action = if is_allocation { Action::Allocate } else { Action::Store };
        self.with_replay_recorder(stopped_world, |recorder, heap| recorder.record_step(heap, action));
    }

    /// Returns the replay up to now.
    pub fn build_replay(&self, stopped_world: &WorldStopped) -> Option<Replay> {
        let mut allocated_bytes = self.get_recorder().get_stats().allocated_bytes;
        for mutator in stopped_world.mutators {
            self.collector.read().report_allocated_objects(&mutator.tlab);
            allocated_bytes += mutator.get_uncounted_bytes() as u64;
        }
        self.with_replay_recorder(stopped_world, |recorder, heap| {
            recorder.build_replay(heap, allocated_bytes)
        })
    }

    fn with_replay_recorder<T>(
        &self,
        stopped_world: &WorldStopped,
        work: impl FnOnce(&ReplayRecorder, &StoppedHeap) -> T,
    ) -> Option<T> {
        let recorder = self.common.replay_recorder.as_ref()?;
        // The exclusive lock waits for any slice of concurrent work.
        let collector = self.collector.write();
        let stack_scan = collector.mode.get_constraints().stack_scan;
        let heap = collector.plan.describe_stopped_heap(&self.common.heap_memory, stopped_world, stack_scan);
        Some(work(recorder, &heap))
    }
}
