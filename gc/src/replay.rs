//! A *replay*: what the collector did to the heap during one run, as plain data.
//!
//! It has heap maps for a heap of any size, and steps for as long as the heap has only a few hundred objects.

mod heap_map;
mod steps;

pub use heap_map::{HeapMap, MappedCollection, SpaceMap};
pub use steps::{
    Action, BarrierAction, Card, Color, CopyBuffer, Edge, Generation, HeapAddress, ObjectId, ObjectInfo,
    ObjectState, QueueItem, QueueKind, Root, RootKind, Snapshot, Step, StepLimit, StepLog,
};

/// The recording of one run.
#[derive(Clone, Debug)]
pub struct Replay {
    /// The maps of a sample of the collections, in order. Each kind of collection is sampled evenly.
    pub collections: Vec<MappedCollection>,
    /// The number of all collections.
    pub collection_count: usize,
    /// The heap when the replay was taken.
    pub final_map: HeapMap,
    /// The bytes that had been allocated by then.
    pub allocated_bytes: u64,
    /// The object graph, one step at a time.
    pub step_log: StepLog,
}
