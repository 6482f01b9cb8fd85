//! The event stream, from which every statistic, log and trace is derived.
//!
//! An *audit* (`--audit`) is an additional trace of the heap that measures false retention or floating garbage.

pub use crate::cpu_time::CpuTime;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

/// The kind of collection that a pause performed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum CollectionKind {
    /// Collected the young generation.
    #[strum(to_string = "young collection")]
    Young,
    /// Collected the young generation, if there is one, and began a marking cycle.
    #[strum(to_string = "initial mark")]
    InitialMark,
    /// Collected the young generation, if there is one, and ended a marking cycle.
    #[strum(to_string = "remark")]
    Remark,
    /// Traced the whole heap in one stop-the-world pause, as scheduled by the collector's policy.
    #[strum(to_string = "old collection")]
    Old,
    /// Traced the whole heap in one stop-the-world pause, on request or because memory was exhausted. Unlike
    /// `Old`, it also sweeps eagerly and decommits unused memory in the old generation.
    #[strum(to_string = "full collection")]
    Full,
}

/// Why the policy chose a collection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CollectionReason {
    /// The nursery, or the only space, was used up.
    #[default]
    SpaceFull,
    /// A large object could not be allocated without a pause.
    LargeAllocation,
    /// The old objects had grown to the pacer's trigger.
    OldGenerationGrowth,
    /// Short holes had cost as much as a marking, or had made the heap exceed its soft limit.
    Fragmentation,
    /// The program had run for much longer than a marking takes, and old objects may have died.
    Periodic,
    /// A marking cycle had no concurrent work left.
    MarkingComplete,
    /// Concurrent work needed a pause, and could wait no longer for a young collection.
    Timeout,
    /// An allocation did not fit in the heap limit after a smaller collection.
    MemoryExhausted,
    /// The program had stopped allocating.
    Idle,
    /// The program or the host asked for it.
    Requested,
    /// The heap was about to switch to another collector.
    ModeSwitch,
    /// The `stress` option forced it.
    Stress,
}

/// One collection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collection {
    /// The kind of collection.
    pub kind: CollectionKind,
    /// Why the policy chose it.
    #[serde(default)]
    pub reason: CollectionReason,
    /// The goal of this pause, if the default goal was raised because meeting it cost too much time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub raised_goal_ns: Option<u64>,
    /// The bytes in objects before the collection.
    pub used_before: usize,
    /// The bytes in objects after the collection.
    pub used_after: usize,
    /// The heap's resident memory in bytes, free space included, before the collection.
    pub footprint: usize,
    /// The size of the current epoch's field log under reference counting, which lies outside the heap.
    #[serde(default)]
    pub field_log: usize,
    /// The bytes allocated since the previous collection.
    pub allocated: usize,
    /// The bytes copied or compacted.
    pub moved: usize,
    /// The bytes promoted to the old generation.
    pub promoted: usize,
    /// The young objects that could not move, because ambiguous roots pointed to them.
    pub pinned: ObjectTotals,
    /// The part of `promoted` that was promoted in place without being traced, whether live or not.
    #[serde(rename = "promoted_wholesale", default)]
    pub promoted_untraced: usize,
    /// The part of `moved` that was evacuated from sparse blocks.
    #[serde(default)]
    pub evacuated: usize,
    /// The part of `allocated` that a young collection found to be live.
    #[serde(default)]
    pub survived: usize,
    /// The CPU time of the collection, summed over all threads.
    #[serde(default)]
    pub cpu: CpuTime,
    /// The scanning work of the pause, which the pause budget bounds.
    #[serde(default)]
    pub work: ScanWork,
    /// The changes in the collector-specific counters since the previous collection.
    #[serde(rename = "tallies", default, skip_serializing_if = "Counters::is_empty")]
    pub counters: Counters,
}

/// Collector-specific counters, by name. A name that begins with `bytes_` denotes a size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters(pub BTreeMap<Cow<'static, str>, i64>);

impl Counters {
    /// Whether there are no counters.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl std::ops::AddAssign<&Self> for Counters {
    fn add_assign(&mut self, other: &Self) {
        for (name, delta) in &other.0 {
            *self.0.entry(name.clone()).or_default() += delta;
        }
    }
}

/// The amount of memory that a pause scanned. A stop-the-world marking of the whole heap is not counted.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ScanWork {
    /// The number of dirty cards.
    pub cards: usize,
    /// The size of the scanned stack frames.
    pub stack_bytes: usize,
    /// The number of exact roots that a young collection visited, on the stacks and elsewhere.
    pub roots: usize,
    /// The bytes of cards, stack frames and objects that were scanned, weighted by cost: a byte of stack
    /// counts as several bytes of an object.
    pub total_bytes: usize,
    /// The number of GC worker threads that took part in a young collection, besides the thread that led it.
    #[serde(rename = "helpers", default)]
    pub worker_count: usize,
}

/// One stop of all mutators. Its phases are consecutive, and add up to the event's duration.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Safepoint {
    /// The reason that the mutators were stopped.
    pub cause: String,
    /// The number of mutators that were running.
    pub running: usize,
    /// Nanoseconds to arm the safepoint polls, so that each mutator stops at its next one.
    pub arming_ns: u64,
    /// Nanoseconds from arming until the last mutator had stopped.
    #[serde(rename = "reaching_ns")]
    pub waiting_ns: u64,
    /// Nanoseconds that the safepoint operation took.
    pub stopped_ns: u64,
    /// Nanoseconds to release the mutators. For a *probe*, a safepoint that is requested only to be timed,
    /// this lasts until they were all running again.
    pub resuming_ns: u64,
    /// The location at which the last mutator stopped, if that was in Wasm code.
    #[serde(rename = "slowest")]
    pub slowest_location: Option<Location>,
    /// The number of that mutator's thread. A new thread gets the lowest number from 0 on that no live thread has.
    #[serde(default)]
    pub slowest_thread: Option<usize>,
    /// The code that this mutator was running while the others waited for it, if it was late enough to be sampled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delayed_by: Option<Location>,
    /// The mutators that stopped at a poll, and not by leaving Wasm code.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arrivals: Vec<Arrival>,
}

/// One mutator's arrival at a safepoint.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Arrival {
    /// The number of its thread.
    pub thread: usize,
    /// Nanoseconds from the request until it stopped.
    pub after_ns: u64,
}

/// A code location in a program.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Location {
    /// The function's name.
    pub function: String,
    /// The instruction's offset in the module's binary.
    pub offset: u32,
}

/// The count and total size of a set of objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectTotals {
    /// The number of objects.
    pub objects: usize,
    /// The total size of the objects.
    pub bytes: usize,
}

impl std::ops::AddAssign for ObjectTotals {
    fn add_assign(&mut self, other: Self) {
        self.objects += other.objects;
        self.bytes += other.bytes;
    }
}

/// The stack frames that are stopped at one code location, and the objects that their ambiguous
/// words falsely retain. An object that several words retain is attributed to the first one that is traced.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Retainer {
    /// The code location of the frames. Registers are attributed to the innermost frame.
    pub location: Location,
    /// The number of the frames' ambiguous words that have at least one retained object attributed to them.
    pub words: usize,
    /// The retained size: the objects that are reachable from those words but not from the exact roots.
    #[serde(rename = "kept")]
    pub retained: ObjectTotals,
    /// The types that make up most of `retained`, largest first.
    #[serde(default)]
    pub types: Vec<RetainedType>,
}

/// The objects of one type that a [`Retainer`] retains.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetainedType {
    /// The type's name.
    pub name: String,
    /// The count and size of the objects.
    #[serde(flatten)]
    pub totals: ObjectTotals,
    /// The fields that lead from the object that a stale word points into to the first of these objects that was found.
    pub path: Vec<String>,
}

/// The objects that were reachable at one safepoint, for each method of finding references.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Retention {
    /// The objects that are reachable from the exact roots.
    pub exact: ObjectTotals,
    /// The additional objects that ambiguous words on the stacks retain.
    pub ambiguous: ObjectTotals,
    /// The breakdown of `ambiguous` by the code location of the retaining frames.
    #[serde(rename = "holders")]
    pub retainers: Vec<Retainer>,
    /// The objects that are retained beyond `exact` and `ambiguous` when heap objects are also scanned
    /// conservatively, without type information. It is `None` unless conservative heap scanning is enabled.
    #[serde(rename = "untyped")]
    pub conservative_heap_scan: Option<ObjectTotals>,
}

/// The type of an event, with its payload.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "event")]
pub enum EventPayload {
    /// The world was stopped.
    Safepoint(Safepoint),
    /// The heap was collected, within the safepoint that is reported next.
    Collection(Collection),
    /// An audit compared exact with conservative roots, within the safepoint that is reported next.
    Retention(Retention),
    /// An audit compared the objects that a marking retained with those that were reachable when it ended.
    FloatingGarbage {
        /// The bytes of old objects that the marking retained.
        marked: usize,
        /// The part of `marked` that was unreachable from the roots.
        unreachable: usize,
    },
    /// The heap switched between the precise and the conservative collector, after the previous collection and
    /// within the safepoint that is reported next.
    Switch {
        /// The name of the new collector.
        to: String,
    },
    /// A mutator marked, swept or waited for the marker, instead of running.
    Assist,
    /// The collector kept a mutator from running. This spans the safepoints and assists, reported just before it, between
    /// which the mutator made no progress.
    Pause {
        /// The number of those safepoints and assists. It is 0 if an allocation was slow for another reason, such as
        /// lazy sweeping or a contended lock.
        wait_count: usize,
        /// The kind of the last collection in the pause, if there was one.
        kind: Option<CollectionKind>,
    },
    /// A marking cycle ran concurrently with the mutators, from its initial mark to its remark.
    Marking {
        /// The bytes that the cycle traced.
        traced: usize,
        /// The CPU time that the collector used between the cycle's pauses.
        #[serde(default)]
        cpu: CpuTime,
    },
}

/// An event, with its start time and duration.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// Nanoseconds from the heap's creation to the start of the event.
    pub start_ns: u64,
    /// The duration of the event.
    pub duration_ns: u64,
    /// The number of the thread that reported the event, unless that was running no Wasm code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thread: Option<usize>,
    /// The event's type and payload.
    #[serde(flatten)]
    pub payload: EventPayload,
}

/// Converts `duration` to nanoseconds, the unit of events.
pub fn to_nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}
