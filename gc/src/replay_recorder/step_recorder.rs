//! Turns the actions of the program and the collector into steps: after each, it takes a snapshot of the tracked
//! objects and their side tables, and logs the difference from the previous one.
//!
//! So a step shows what the real code has done. For example, the barrier's actions are never predicted: they are the
//! changes in the card table, the SATB queue and the field log across a store.

use super::StoppedHeap;
use super::tracked_objects::{TrackedObject, TrackedObjects};
use crate::barrier::FieldLog;
use crate::events::CollectionKind;
use crate::memory::card::{DIRTY_FOR_MARKER, DIRTY_FOR_YOUNG};
use crate::memory::{AddressRange, CARD_BYTES, WORD_BYTES, find_containing_range, is_in_range};
use crate::mutator::{FrameSelection, StackScan};
use crate::object::{CollectorStep, HeapMemory, Object, PendingWork};
use crate::replay::{
    Action, BarrierAction, Card, Color, CopyBuffer, Generation, HeapAddress, ObjectId, ObjectState,
    QueueItem, QueueKind, Root, RootKind, Snapshot, Step, StepLimit, StepLog,
};
use crate::space::Space;
use crate::trace::GrayItem;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

const MAX_STEP_COUNT: usize = 5000;
/// A step that changes nothing is not logged, but reads every object too. This bounds those reads.
const MAX_OBJECT_READ_COUNT: usize = 2_000_000;
/// Every step of the program scans the whole stack.
const MAX_STACK_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct StepRecorder {
    pub log: StepLog,
    pub objects: TrackedObjects,
    has_young_generation: bool,
    /// Present under reference counting.
    field_log: Option<Arc<FieldLog>>,
    /// The state after the last step, and the state that the next step is being recorded in.
    previous: Snapshot,
    current: Snapshot,
    /// The number of tracked fields whose logged bits were set after the last step.
    logged_field_count: usize,
    spaces: Vec<Space>,
    /// The object that the program has allocated since the last step.
    new_object: Option<Object>,
    is_tracing_young: bool,
    is_marking: bool,
    object_read_count: usize,
}

impl StepRecorder {
    pub fn new(has_young_generation: bool, field_log: Option<Arc<FieldLog>>) -> Self {
        Self { has_young_generation, field_log, ..Self::default() }
    }

    pub fn is_recording(&self) -> bool {
        let last_action = self.log.steps.last().map(|step| &step.action);
        self.log.exceeded_limit.is_none() && !matches!(last_action, Some(Action::FailVerification(_)))
    }

    pub fn add_new_object(&mut self, object: Object) {
        self.new_object = Some(object);
    }

    /// Records a step after which the world is stopped, so that the roots and every queue can be read.
    pub fn record_stopped_step(&mut self, heap: &StoppedHeap, action: Action) {
        if !self.is_recording() {
            return;
        }
        let heap_memory = heap.heap_memory;
        if matches!(action, Action::EndYoungCollection | Action::PromoteInPlace | Action::EndCollection(_)) {
            self.objects.end_copying(action == Action::PromoteInPlace);
            self.objects.retain(|object| {
                heap_memory.is_old(object.address)
                    || find_containing_range(&heap.young_ranges, object.address).is_some()
            });
            self.is_tracing_young = false;
        }
        self.is_marking = heap.marking_cycle.is_some();
        self.spaces.clone_from(&heap.spaces);
        let new_object = self.new_object.take();
        if let Err(limit) = self.read_roots(heap, new_object) {
            self.log.exceeded_limit = Some(limit);
            return;
        }

        let work_list = heap.marking_cycle.map_or_default(|cycle| cycle.worklist.copy_items());
        let satb_entries =
            heap.stopped_world.mutators.iter().flat_map(|mutator| mutator.satb_queue.iter_entries());
        self.current.queues.clear();
        self.set_queue(QueueKind::WorkList, work_list.into_iter().map(PendingWork::from));
        self.set_queue(QueueKind::SatbQueue, satb_entries.map(|entry| GrayItem::from(entry).into()));
        let subject_range = new_object.map_or(0..0, |object| object.0..object.0 + WORD_BYTES);
        self.record_collector_step(heap_memory, CollectorStep { subject_range, ..action.into() });
    }

    /// Reads the roots, and tracks the objects that have appeared.
    fn read_roots(&mut self, heap: &StoppedHeap, new_object: Option<Object>) -> Result<(), StepLimit> {
        let StoppedHeap { heap_memory, stopped_world, stack_scan, .. } = *heap;
        if stopped_world.mutators.len() > 1 {
            return Err(StepLimit::Threads);
        }
        if stopped_world.root_source.get_frame_bytes(FrameSelection::All) > MAX_STACK_BYTES {
            return Err(StepLimit::StackBytes(MAX_STACK_BYTES));
        }
        let named_roots = stopped_world.names.list_named_roots(stack_scan, &heap_memory.heap_range);
        let exact_roots = named_roots.iter().filter(|root| !root.is_ambiguous);
        let references =
            exact_roots.map(|root| root.word).chain(new_object.map(Object::to_address)).collect();
        self.objects.discover_objects(heap_memory, stopped_world.names, references, &mut self.log.objects)?;

        let live_words = match stack_scan {
            Some(StackScan::Ambiguous) => {
                stopped_world.collect_roots(StackScan::LiveWords, Some(FrameSelection::All)).ambiguous
            }
            _ => Vec::new(),
        };
        let live_targets =
            BTreeSet::from_iter(live_words.iter().filter_map(|root| self.objects.find_containing(root.word)));
        let roots = named_roots.into_iter().filter_map(|root| {
            let target = self.objects.find_containing(root.word)?;
            let kind = match root.is_ambiguous {
                false => RootKind::Exact,
                true if live_targets.contains(&target) => RootKind::Ambiguous,
                true => RootKind::Stale,
            };
            Some(Root { name: root.name, target, kind, is_on_stack: root.is_on_stack })
        });
        self.current.roots = Vec::from_iter(BTreeSet::from_iter(roots));
        Ok(())
    }

    pub fn record_collector_step(&mut self, heap_memory: &HeapMemory, step: CollectorStep) {
        if !self.is_recording() {
            return;
        }
        self.object_read_count += self.objects.entries.len().max(1);
        if self.log.steps.len() == MAX_STEP_COUNT || self.object_read_count > MAX_OBJECT_READ_COUNT {
            self.log.exceeded_limit = Some(StepLimit::Steps);
            return;
        }
        match step.action {
            Action::Pin
            | Action::TakeYoungCards
            | Action::ScanRoots
            | Action::ScanCards
            | Action::ScanObjects => {
                self.is_tracing_young = true;
                self.objects.read_forwarding_addresses();
            }
            Action::Evacuate => {
                self.objects.read_forwarding_addresses();
                let was_rolled_back = false;
                self.objects.end_copying(was_rolled_back);
            }
            Action::ShadeRoots => self.is_marking = true,
            Action::FreeUncounted | Action::FreeCycles => {
                self.objects.retain(|object| !object.is_old || heap_memory.is_old(object.address))
            }
            _ => {}
        }
        let mut subjects = Vec::new();
        for (&id, object) in &mut self.objects.entries {
            let extent = object.get_extent();
            if extent.start < step.subject_range.end && step.subject_range.start < extent.end {
                subjects.push(id);
                object.is_scanned = self.is_tracing_young;
            }
            if !self.is_tracing_young {
                object.is_old = heap_memory.is_old(object.address);
            }
            if let Some(counts) = step.counts.filter(|_| object.is_old) {
                (object.reference_count, object.trial_count) = counts.get_counts(Object(object.address));
            }
        }
        self.objects.update_fields(heap_memory);
        if let Some((kind, items)) = step.queue {
            self.set_queue(kind, items);
        }
        self.take_snapshot(heap_memory, &step.unscanned_ranges);
        self.log_changes(step.action, subjects);
    }

    /// Sets the kind of the current collection to `completed_kind`. An old generation may turn a marking into a young
    /// collection. A remark that does not end its cycle has still been attempted.
    pub fn correct_collection_kind(&mut self, completed_kind: CollectionKind) {
        let is_recording = self.is_recording();
        let mut kinds = self.log.steps.iter_mut().rev().filter_map(|step| match &mut step.action {
            Action::BeginCollection(kind, _) => Some(kind),
            _ => None,
        });
        if let Some(kind) = kinds.next().filter(|kind| is_recording && **kind != CollectionKind::Remark) {
            *kind = completed_kind;
        }
    }

    pub fn record_verification_failure(&mut self, message: &str) {
        if self.is_recording() {
            self.log_changes(Action::FailVerification(message.to_owned()), Vec::new());
        }
    }

    fn locate_address(&self, address: usize) -> HeapAddress {
        // A free pointer may be at the end of its space.
        let find_space = |address| self.spaces.iter().find(|space| is_in_range(&space.range, address));
        let space =
            find_space(address).or_else(|| find_space(address - 1)).expect("the spaces cover the heap");
        HeapAddress { space: space.name, offset: address - space.range.start }
    }

    fn set_queue(&mut self, kind: QueueKind, work: impl IntoIterator<Item = PendingWork>) {
        let to_item = |work| match work {
            PendingWork::Object(address) => self.objects.find_containing(address).map(QueueItem::Object),
            PendingWork::Cards(address) => {
                Some(QueueItem::Card(self.locate_address(address).offset / CARD_BYTES))
            }
        };
        let items = Vec::from_iter(work.into_iter().filter_map(to_item));
        self.current.queues.insert(kind, items);
        self.current.queues.retain(|_, items| !items.is_empty());
    }

    fn get_color(&self, heap_memory: &HeapMemory, id: ObjectId, object: &TrackedObject) -> Option<Color> {
        let is_black = if self.is_tracing_young && !object.is_old {
            // A young collection that moves nothing sets the live bits.
            object.is_scanned || heap_memory.is_old(object.address)
        } else if self.is_marking && (object.is_old || heap_memory.contiguous_range.contains(&object.address))
        {
            // The first mark bit of an object in the collection set is kept elsewhere.
            let coverage = heap_memory.get_bitmap_coverage(object.get_extent());
            heap_memory.get_mark_bitmap().is_set(coverage.end - WORD_BYTES)
        } else {
            return None;
        };
        let is_queued = self.current.queues.values().flatten().any(|&item| item == QueueItem::Object(id));
        Some(match is_black {
            true => Color::Black,
            false if is_queued || object.copy_address.is_some() => Color::Gray,
            false => Color::White,
        })
    }

    fn read_object_state(
        &self,
        heap_memory: &HeapMemory,
        id: ObjectId,
        object: &TrackedObject,
    ) -> ObjectState {
        let generation = if object.is_old { Generation::Old } else { Generation::Young };
        ObjectState {
            address: self.locate_address(object.address),
            copy_address: object.copy_address.map(|address| self.locate_address(address)),
            generation: self.has_young_generation.then_some(generation),
            color: self.get_color(heap_memory, id, object),
            reference_count: (object.is_old && self.field_log.is_some()).then_some(object.reference_count),
            trial_count: object.trial_count,
            edges: self.objects.list_edges(object),
        }
    }

    fn read_cards(&self, heap_memory: &HeapMemory) -> Vec<Card> {
        let mut objects_by_card = BTreeMap::<usize, BTreeSet<ObjectId>>::new();
        for (&id, object) in self.objects.entries.iter().filter(|(_, object)| object.is_old) {
            for slot in object.iter_slots() {
                objects_by_card.entry(slot.0 & !(CARD_BYTES - 1)).or_default().insert(id);
            }
        }
        let read_card = |(card_start, objects): (usize, BTreeSet<ObjectId>)| {
            let dirty_mask = heap_memory.cards.get_card(card_start).get_dirty_mask();
            Card {
                number: self.locate_address(card_start).offset / CARD_BYTES,
                objects: Vec::from_iter(objects),
                is_dirty_for_young: self.has_young_generation && dirty_mask & DIRTY_FOR_YOUNG != 0,
                is_dirty_for_marker: self.is_marking && dirty_mask & DIRTY_FOR_MARKER != 0,
            }
        };
        objects_by_card.into_iter().map(read_card).collect()
    }

    fn take_snapshot(&mut self, heap_memory: &HeapMemory, unscanned_ranges: &[AddressRange]) {
        let entries = self.objects.entries.iter();
        self.current.objects =
            entries.map(|(&id, object)| (id, self.read_object_state(heap_memory, id, object))).collect();
        self.current.cards = self.read_cards(heap_memory);
        let to_buffer = |range: &AddressRange| CopyBuffer {
            scan_pointer: self.locate_address(range.start),
            free_pointer: self.locate_address(range.end),
        };
        // A buffer has no address before its first copy.
        self.current.copy_buffers =
            unscanned_ranges.iter().filter(|range| range.end != 0).map(to_buffer).collect();
    }

    fn count_logged_fields(&self) -> usize {
        let Some(field_log) = &self.field_log else { return 0 };
        let slots =
            self.objects.entries.values().filter(|object| object.is_old).flat_map(TrackedObject::iter_slots);
        slots.filter(|slot| field_log.get_logged_bitmap().is_set(slot.0)).count()
    }

    /// Returns the changes that only the barrier can have made during a store.
    fn list_barrier_actions(&self) -> Vec<BarrierAction> {
        let Self { previous, current, .. } = self;
        let is_newly_dirty = |card: &&Card| {
            let previous_card =
                previous.cards.iter().find(|previous_card| previous_card.number == card.number);
            previous_card.is_some_and(|previous_card| {
                (card.is_dirty_for_young && !previous_card.is_dirty_for_young)
                    || (card.is_dirty_for_marker && !previous_card.is_dirty_for_marker)
            })
        };
        let mut actions = Vec::from_iter(
            current.cards.iter().filter(is_newly_dirty).map(|card| BarrierAction::DirtyCard(card.number)),
        );
        let previous_queue_length = previous.queues.get(&QueueKind::SatbQueue).map_or(0, Vec::len);
        for item in
            current.queues.get(&QueueKind::SatbQueue).into_iter().flatten().skip(previous_queue_length)
        {
            if let QueueItem::Object(id) = *item {
                actions.push(BarrierAction::Shade(id));
            }
        }
        actions.extend(
            (self.count_logged_fields() > self.logged_field_count).then_some(BarrierAction::LogField),
        );
        actions
    }

    /// Logs the difference between the two snapshots. Most actions are omitted if they have changed nothing.
    fn log_changes(&mut self, action: Action, mut subjects: Vec<ObjectId>) {
        fn find_change<T: Clone + PartialEq>(previous: &T, current: &T) -> Option<T> {
            (previous != current).then(|| current.clone())
        }
        let Self { previous, current, .. } = &*self;
        let last_action = self.log.steps.last().map(|step| &step.action);
        let is_always_logged = match action {
            // An earlier step has usually concluded these.
            Action::EndCollection(CollectionKind::Young | CollectionKind::InitialMark) => {
                matches!(last_action, Some(Action::BeginCollection(..)))
            }
            Action::BeginCollection(..) | Action::EndCollection(_) | Action::FailVerification(_) => true,
            _ => false,
        };
        if is_always_logged || previous != current {
            let ids = BTreeSet::from_iter(previous.objects.keys().chain(current.objects.keys()).copied());
            let changed_ids =
                ids.into_iter().filter(|id| previous.objects.get(id) != current.objects.get(id));
            let objects = BTreeMap::from_iter(changed_ids.map(|id| (id, current.objects.get(&id).cloned())));
            let mut barrier_actions = Vec::new();
            if action == Action::Store {
                let get_edges = |snapshot: &Snapshot, id| Some(snapshot.objects.get(&id)?.edges.clone());
                let was_written = |&id: &ObjectId| {
                    get_edges(previous, id).is_some_and(|edges| Some(edges) != get_edges(current, id))
                };
                subjects = objects.keys().copied().filter(was_written).collect();
                barrier_actions = self.list_barrier_actions();
            }
            self.log.steps.push(Step {
                action,
                subjects,
                barrier_actions,
                objects,
                roots: find_change(&previous.roots, &current.roots),
                cards: find_change(&previous.cards, &current.cards),
                queues: find_change(&previous.queues, &current.queues),
                copy_buffers: find_change(&previous.copy_buffers, &current.copy_buffers),
            });
            self.previous = self.current.clone();
        }
        self.logged_field_count = self.count_logged_fields();
    }
}
