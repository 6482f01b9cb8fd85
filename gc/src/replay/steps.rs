//! The steps of a program and its collector. A step lists what has changed since the previous one.

use crate::events::{CollectionKind, CollectionReason};
use serde::Serialize;
use std::collections::BTreeMap;

/// The heap after a step: everything that a step can change.
#[derive(Clone, Debug, Default, PartialEq)]
#[expect(missing_docs, reason = "`Step` describes the fields")]
pub struct Snapshot {
    pub objects: BTreeMap<ObjectId, ObjectState>,
    pub roots: Vec<Root>,
    pub cards: Vec<Card>,
    pub queues: BTreeMap<QueueKind, Vec<QueueItem>>,
    pub copy_buffers: Vec<CopyBuffer>,
}

impl Snapshot {
    /// Returns the heap after `step`, if this is the heap before it.
    pub fn apply_step(&self, step: &Step) -> Self {
        let mut objects = self.objects.clone();
        for (&id, state) in &step.objects {
            objects.remove(&id);
            objects.extend(state.clone().map(|state| (id, state)));
        }
        Self {
            objects,
            roots: step.roots.as_ref().unwrap_or(&self.roots).clone(),
            cards: step.cards.as_ref().unwrap_or(&self.cards).clone(),
            queues: step.queues.as_ref().unwrap_or(&self.queues).clone(),
            copy_buffers: step.copy_buffers.as_ref().unwrap_or(&self.copy_buffers).clone(),
        }
    }
}

/// An index into [`StepLog::objects`]. An object keeps its ID when it moves.
pub type ObjectId = usize;

/// The steps of one run, from its start.
#[derive(Clone, Debug, Default)]
pub struct StepLog {
    /// Every object that any step mentions, in order of appearance.
    pub objects: Vec<ObjectInfo>,
    /// The steps, in order.
    pub steps: Vec<Step>,
    /// The limit that ended the log before the end of the run, if any did.
    pub exceeded_limit: Option<StepLimit>,
}

/// A limit on the programs whose steps are recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepLimit {
    /// The number of objects, freed ones included.
    Objects(usize),
    /// The number of reference fields in those objects.
    Fields(usize),
    /// The size of the stack.
    StackBytes(usize),
    /// The number of steps.
    Steps,
    /// Only one thread may run.
    Threads,
}

/// The properties of an object that never change.
#[derive(Clone, Debug, Serialize)]
pub struct ObjectInfo {
    /// The name of its type.
    pub type_name: String,
    /// Its size.
    pub size_bytes: usize,
    /// The names of a struct's reference fields, by [`Edge::field_index`]. It is `None` for an array of references.
    pub field_names: Option<Vec<String>>,
}

/// What the program or the collector did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The program allocated the subject.
    Allocate,
    /// The program stored references in the subject, or in a root.
    Store,
    /// The world stopped for a collection.
    BeginCollection(CollectionKind, CollectionReason),
    /// A young collection pinned the referents of ambiguous roots.
    Pin,
    /// A young collection cleaned the dirty cards, and listed them for scanning.
    TakeYoungCards,
    /// A young collection visited the roots.
    ScanRoots,
    /// A young collection scanned dirty cards.
    ScanCards,
    /// A young collection scanned the subjects.
    ScanObjects,
    /// A young collection ended.
    EndYoungCollection,
    /// The young objects became old without a trace, or after one that was rolled back.
    PromoteInPlace,
    /// The marker shaded the referents of roots.
    ShadeRoots,
    /// The marker took the subject from its work list.
    Mark,
    /// The marker took dirty cards from its work list.
    RescanCards,
    /// The marker cleaned dirty cards, and put them on its work list.
    TakeDirtyCards,
    /// The objects of sparse blocks were moved.
    Evacuate,
    /// Reference counts were updated to the end of an epoch.
    UpdateCounts,
    /// An object that has neither a reference count nor a root was freed.
    FreeUncounted,
    /// Trial deletion copied reference counts to trial counts.
    CopyCounts,
    /// Trial deletion subtracted the references among its candidates.
    SubtractInternalReferences,
    /// Trial deletion retained the candidates that are reachable from outside.
    RetainReachable,
    /// Trial deletion cleared the fields of garbage.
    ClearGarbageFields,
    /// Trial deletion freed garbage.
    FreeCycles,
    /// Reference counts were cleared, to be rebuilt after a marking.
    ClearCounts,
    /// A collection of this kind ended.
    EndCollection(CollectionKind),
    /// The verifier found a broken invariant, and reported this message.
    FailVerification(String),
}

/// One action, and the changes that came with it. A list is `None` if it has not changed.
#[derive(Clone, Debug, Serialize)]
pub struct Step {
    /// What was done.
    #[serde(skip)]
    pub action: Action,
    /// The objects that it was done to.
    pub subjects: Vec<ObjectId>,
    /// What the write barrier did for a store.
    #[serde(skip)]
    pub barrier_actions: Vec<BarrierAction>,
    /// The new state of each object that has changed, or `None` if it was freed.
    pub objects: BTreeMap<ObjectId, Option<ObjectState>>,
    /// The roots that refer to objects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roots: Option<Vec<Root>>,
    /// The cards that hold fields of old objects, in address order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cards: Option<Vec<Card>>,
    /// The queues that are not empty. The first item of each is taken next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queues: Option<BTreeMap<QueueKind, Vec<QueueItem>>>,
    /// The buffers of a Cheney scan that is in progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copy_buffers: Option<Vec<CopyBuffer>>,
}

/// An address in the heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct HeapAddress {
    /// The name of the space that contains it.
    pub space: &'static str,
    /// Its distance from the start of that space, in bytes.
    pub offset: usize,
}

/// An object's color in a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Color {
    /// Not reached.
    White,
    /// Reached, but not scanned.
    Gray,
    /// Scanned.
    Black,
}

/// The generation of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the names are the whole description")]
pub enum Generation {
    Young,
    Old,
}

/// An object at one step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ObjectState {
    /// Where the object is.
    pub address: HeapAddress,
    /// The forwarding address, while a collection that has copied the object is in progress.
    pub copy_address: Option<HeapAddress>,
    /// `None` under a collector with one generation.
    pub generation: Option<Generation>,
    /// `None` unless a trace is in progress that includes the object.
    pub color: Option<Color>,
    /// Only old objects have a count, and only under reference counting.
    pub reference_count: Option<u8>,
    /// Set while the object is a candidate of trial deletion.
    pub trial_count: Option<u8>,
    /// The fields that refer to objects.
    pub edges: Vec<Edge>,
}

/// A field that refers to an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Edge {
    /// The field's index among the reference fields of its object.
    pub field_index: usize,
    /// The referent.
    pub target: ObjectId,
    /// Whether the referent has been copied, and the field has yet to be updated.
    pub is_outdated: bool,
}

/// How the collector treats a root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RootKind {
    /// It is known to be a reference.
    Exact,
    /// It is a word of a conservatively scanned stack.
    Ambiguous,
    /// It is such a word, and the program will never read a reference to that object from the stack.
    Stale,
}

/// A root that refers to an object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Root {
    /// Its name, such as `global list` or `a local of main`.
    pub name: String,
    /// The referent.
    pub target: ObjectId,
    /// How the collector treats it.
    pub kind: RootKind,
    /// Whether it belongs to a thread, and not to an instance or the host.
    pub is_on_stack: bool,
}

/// An entry of the card table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Card {
    /// The card's number within its space.
    pub number: usize,
    /// The old objects that have reference fields on it.
    pub objects: Vec<ObjectId>,
    /// Whether the next young collection will scan it.
    pub is_dirty_for_young: bool,
    /// Whether the marker will rescan it.
    pub is_dirty_for_marker: bool,
}

/// A list of pending work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueKind {
    /// The marker's gray objects and dirty cards.
    WorkList,
    /// The objects that a thread's barrier has shaded.
    SatbQueue,
    /// The gray objects of a young collection that moves nothing.
    MarkStack,
}

/// An item of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueItem {
    /// An object, or the rest of a long array.
    Object(ObjectId),
    /// Consecutive cards, from the one with this number on.
    Card(usize),
}

/// The memory to which a Cheney scan copies. The objects between the two pointers are gray.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct CopyBuffer {
    /// The address of the next copy to scan.
    pub scan_pointer: HeapAddress,
    /// The address at which the next copy will be made.
    pub free_pointer: HeapAddress,
}

/// An effect of the write barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarrierAction {
    /// It dirtied the card with this number.
    DirtyCard(usize),
    /// It put this object in the SATB queue.
    Shade(ObjectId),
    /// It logged the field's previous value, for reference counting.
    LogField,
}
