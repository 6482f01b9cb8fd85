//! Records a replay, by reading the heap and its side tables whenever the program or the collector has taken a step.

mod collection_sampler;
mod map_builder;
mod step_recorder;
mod tracked_objects;

use crate::barrier::FieldLog;
use crate::events::Collection;
use crate::events::{CollectionKind, CollectionReason};
use crate::memory::AddressRange;
use crate::mutator::{StackScan, WorldStopped};
use crate::object::{CollectorObserver, CollectorStep, HeapMemory, Object};
use crate::replay::{Action, HeapMap, MappedCollection, Replay};
use crate::space::Space;
use crate::trace::MarkingCycle;
use collection_sampler::CollectionSampler;
use map_builder::build_heap_map;
use parking_lot::{Mutex, MutexGuard};
use std::sync::Arc;
use step_recorder::StepRecorder;

/// The state of a heap whose world is stopped.
pub(crate) struct StoppedHeap<'a> {
    pub heap_memory: &'a HeapMemory,
    pub stopped_world: &'a WorldStopped<'a>,
    /// `None` if the stacks cannot be scanned.
    pub stack_scan: Option<StackScan>,
    pub spaces: Vec<Space>,
    pub young_ranges: Vec<AddressRange>,
    /// The cycle that is in progress.
    pub marking_cycle: Option<&'a MarkingCycle>,
    pub used_bytes: usize,
}

pub(crate) struct ReplayRecorder {
    steps: Mutex<StepRecorder>,
    maps: Mutex<MapRecorder>,
    tracing_lock: Mutex<()>,
}

#[derive(Default)]
struct MapRecorder {
    sampler: CollectionSampler,
    collection_count: usize,
    /// The kind that was selected for the current collection and the heap before it, if the collection is sampled.
    pending_map: Option<(CollectionKind, HeapMap)>,
    /// The blocks that the current collection has evacuated.
    evacuated_blocks: Vec<AddressRange>,
}

impl ReplayRecorder {
    pub fn new(has_young_generation: bool, field_log: Option<Arc<FieldLog>>) -> Self {
        Self {
            steps: Mutex::new(StepRecorder::new(has_young_generation, field_log)),
            maps: Mutex::default(),
            tracing_lock: Mutex::default(),
        }
    }

    /// Excludes other threads from concurrent work. A step reads every tracked object, so none may move or be freed meanwhile.
    pub fn lock_tracing(&self) -> MutexGuard<'_, ()> {
        self.tracing_lock.lock()
    }

    /// Notes `object`, which has just been initialized, for the next step.
    pub fn on_allocation(&self, object: Object) {
        self.steps.lock().add_new_object(object);
    }

    /// Records a step after which the world is stopped. No collector's trace may be incomplete, except a marking cycle.
    pub fn record_step(&self, heap: &StoppedHeap, action: Action) {
        self.steps.lock().record_stopped_step(heap, action);
    }

    pub fn record_verification_failure(&self, message: &str) {
        self.steps.lock().record_verification_failure(message);
    }

    /// `tlab_ranges` is the memory of the TLABs that have just been retired.
    pub fn on_collection_start(
        &self,
        heap: &StoppedHeap,
        (kind, reason): (CollectionKind, CollectionReason),
        tlab_ranges: &[AddressRange],
    ) {
        self.record_step(heap, Action::BeginCollection(kind, reason));
        let mut maps = self.maps.lock();
        maps.evacuated_blocks.clear();
        let evacuated_blocks = &[];
        maps.pending_map = maps
            .sampler
            .take_sample(kind)
            .then(|| (kind, build_heap_map(heap, tlab_ranges, evacuated_blocks)));
    }

    /// `allocated_bytes` is the program's total.
    pub fn on_collection_end(&self, heap: &StoppedHeap, collection: &Collection, allocated_bytes: u64) {
        self.steps.lock().correct_collection_kind(collection.kind);
        self.record_step(heap, Action::EndCollection(collection.kind));
        let maps = &mut *self.maps.lock();
        if let Some((selected_kind, before)) = maps.pending_map.take() {
            let tlab_ranges = &[];
            let mapped_collection = MappedCollection {
                index: maps.collection_count,
                kind: collection.kind,
                reason: collection.reason,
                allocated_bytes,
                moved_bytes: collection.moved,
                promoted_bytes: collection.promoted,
                before,
                after: build_heap_map(heap, tlab_ranges, &maps.evacuated_blocks),
            };
            maps.sampler.add_collection(selected_kind, mapped_collection);
        }
        maps.collection_count += 1;
    }

    pub fn build_replay(&self, heap: &StoppedHeap, allocated_bytes: u64) -> Replay {
        let maps = self.maps.lock();
        let evacuated_blocks = &[];
        Replay {
            collections: maps.sampler.list_collections(),
            collection_count: maps.collection_count,
            final_map: build_heap_map(heap, &heap.stopped_world.list_tlab_ranges(), evacuated_blocks),
            allocated_bytes,
            step_log: self.steps.lock().log.clone(),
        }
    }
}

impl CollectorObserver for ReplayRecorder {
    fn is_recording_steps(&self) -> bool {
        self.steps.lock().is_recording()
    }

    fn on_step(&self, heap_memory: &HeapMemory, step: CollectorStep) {
        self.steps.lock().record_collector_step(heap_memory, step);
    }

    fn on_compaction(&self, find_new_address: &dyn Fn(Object) -> Option<Object>) {
        self.steps.lock().objects.relocate(find_new_address);
    }

    fn on_block_evacuated(&self, block: &AddressRange) {
        self.maps.lock().evacuated_blocks.push(block.clone());
    }
}
