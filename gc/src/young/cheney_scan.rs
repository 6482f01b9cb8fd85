//! One thread's part of a copying collection, after Cheney (1970).
//!
//! 1. Forward the roots, and the slots on dirty cards.
//! 2. Forwarding copies an object from the nursery to the empty survivor space, or promotes it to the
//!    mature space if it has survived before. The original's header becomes the address of the copy.
//! 3. Scan the copies in allocation order and forward their slots, until the scan pointer reaches the
//!    allocation pointer. The copies are their own worklist.
//! 4. An old slot that ends up pointing at a young survivor keeps its card dirty.
//! 5. If the pause budget is exhausted, abort and roll back the [`UndoLog`].
//!
//! A slot waits in a short prefetch queue between its scan and its forwarding, which hides the cache miss
//! on its referent. In a parallel collection, threads claim an object by compare-and-swap on its header.
//! A young large array never moves, so it is only marked, in `large_array_marks`. That releases its dirty cards.

use super::scavenge::{ScavengeContext, ScavengeTask};
use super::to_space::{LocalToSpace, PromotedObjects};
use super::undo_log::UndoLog;
use super::young_object_filter::YoungObjectFilter;
use crate::memory::{AddressRange, CARD_BYTES, OBJECT_ALIGNMENT, is_in_range, prefetch};
use crate::object::{
    CollectorStep, ExactScanner, FieldSlot, HeapMemory, Object, ObjectHeader, write_filler_object,
};
use crate::replay::Action;
use crate::trace::{LocalWorklist, PrefetchQueue, PromotionMarker};
use std::ops::Range;

/// How far ahead of each copy the to-space is prefetched: four cache lines.
const TO_SPACE_PREFETCH_DISTANCE_BYTES: usize = 256;
/// Scanning an object that is longer than a card is charged to the budget at its size divided by this.
const LONG_SCAN_COST_DIVISOR: usize = 4;

/// The addresses of the objects to copy if they are reachable. It may also contain the addresses of their
/// copies, because each slot is visited only once, and so no copy is copied again.
pub(super) trait FromSpace: Clone + Sync {
    fn contains_address(&self, address: usize) -> bool;

    /// Returns whether `_address`, which is not in the from-space, is that of a pinned object that stays young.
    #[inline(always)]
    fn is_pinned_and_aged(&self, _address: usize) -> bool {
        false
    }
}

impl FromSpace for AddressRange {
    #[inline(always)]
    fn contains_address(&self, address: usize) -> bool {
        is_in_range(self, address)
    }
}

impl FromSpace for YoungObjectFilter<'_> {
    #[inline(always)]
    fn contains_address(&self, address: usize) -> bool {
        self.is_young(address)
    }

    #[inline(always)]
    fn is_pinned_and_aged(&self, address: usize) -> bool {
        self.is_in_young_block(address) && self.aged_bitmap.is_set(address)
    }
}

/// The state of one copying thread.
pub(super) struct Scavenger<'a, 'b, 'c, F> {
    shared: &'a ScavengeContext<'b, F>,
    heap_memory: &'a HeapMemory,
    local_worklist: LocalWorklist<'a, ScavengeTask>,
    /// The packet that this thread is working on. The last task runs first.
    tasks: Vec<ScavengeTask>,
    to_space: LocalToSpace<'a, 'b>,
    /// Slots that have been scanned, and wait for their referents to reach the cache.
    pending_slots: PrefetchQueue<FieldSlot>,
    undo_log: &'a mut UndoLog,
    promotion_marker: PromotionMarker<'c>,
}

impl<'a, 'b, 'c, F: FromSpace> Scavenger<'a, 'b, 'c, F> {
    pub fn new(
        shared: &'a ScavengeContext<'b, F>,
        local_worklist: LocalWorklist<'a, ScavengeTask>,
        undo_log: &'a mut UndoLog,
        promotion_marker: PromotionMarker<'c>,
    ) -> Self {
        undo_log.clear();
        let placeholder = FieldSlot(0);
        Self {
            shared,
            heap_memory: shared.heap_memory,
            local_worklist,
            tasks: Vec::new(),
            to_space: LocalToSpace::new(&shared.to_space),
            pending_slots: PrefetchQueue::new(placeholder),
            undo_log,
            promotion_marker,
        }
    }

    /// Takes a packet of tasks, and runs them and all work that they generate. Returns whether there
    /// was a packet.
    pub fn run_tasks(&mut self) -> bool {
        debug_assert!(self.tasks.is_empty());
        let Some(tasks) = self.local_worklist.take_packet() else { return false };
        self.tasks = tasks;
        if self.heap_memory.is_recording_steps() {
            self.scan_and_report_copies()
        } else {
            self.scan_copies()
        }
        debug_assert!(self.tasks.is_empty());
        self.local_worklist.return_packet(std::mem::take(&mut self.tasks));
        true
    }

    /// Ends this thread's part, and rolls back its changes if the collection has aborted.
    pub fn finish(self) -> (PromotedObjects, PromotionMarker<'c>) {
        if self.shared.budget.is_exhausted() {
            self.undo_log.roll_back();
        }
        (self.to_space.finish(), self.promotion_marker)
    }

    /// The Cheney loop. Runs until this thread has no unscanned copy, pending slot or task left.
    fn scan_copies(&mut self) {
        let heap_memory = self.heap_memory;
        let from_space = self.shared.from_space.clone();
        loop {
            if self.scan_next_copy(heap_memory, &from_space).is_some() {
                continue;
            }
            if let Some(slot) = self.pending_slots.pop() {
                self.forward_field(slot);
            } else if !self.run_next_task() {
                return;
            }
        }
    }

    /// Like [`Self::scan_copies`], but completes and reports one copy or task at a time.
    #[cold]
    fn scan_and_report_copies(&mut self) {
        loop {
            let step = if let Some(extent) = self.scan_next_copy(self.heap_memory, &self.shared.from_space) {
                CollectorStep { subject_range: extent, ..Action::ScanObjects.into() }
            } else {
                let step = match self.tasks.last().cloned() {
                    Some(ScavengeTask::ForwardRoots) => Action::ScanRoots.into(),
                    Some(ScavengeTask::ScanCopies(range)) => {
                        CollectorStep { subject_range: range, ..Action::ScanObjects.into() }
                    }
                    // Without a task, the cards are those of a young large array.
                    Some(ScavengeTask::ScanCards(_)) | None => Action::ScanCards.into(),
                };
                if !self.run_next_task() {
                    return;
                }
                step
            };
            while let Some(slot) = self.pending_slots.pop() {
                self.forward_field(slot);
            }
            let buffers = [&self.to_space.survivor_buffer, &self.to_space.promotion_buffer];
            let unscanned_ranges = buffers.map(|buffer| buffer.unscanned.clone()).into();
            self.heap_memory.report_step(|| CollectorStep { unscanned_ranges, ..step });
        }
    }

    /// Advances a scan pointer over one copy, and scans it. Returns its extent, or `None` if every copy is scanned.
    #[inline(always)]
    fn scan_next_copy(&mut self, heap_memory: &HeapMemory, from_space: &F) -> Option<AddressRange> {
        let take_copy = |unscanned: &mut AddressRange| {
            let extent = heap_memory.shapes.get_object_range(Object(unscanned.start));
            unscanned.start = extent.end;
            extent
        };
        if !self.to_space.survivor_buffer.unscanned.is_empty() {
            let extent = take_copy(&mut self.to_space.survivor_buffer.unscanned);
            self.scan_survivor(extent.clone(), from_space);
            Some(extent)
        } else if !self.to_space.promotion_buffer.unscanned.is_empty() {
            let extent = take_copy(&mut self.to_space.promotion_buffer.unscanned);
            self.scan_promoted_object(extent.clone(), from_space);
            Some(extent)
        } else {
            None
        }
    }

    /// Runs one task, and returns whether there was one. An aborted collection drops its tasks.
    #[inline(never)]
    fn run_next_task(&mut self) -> bool {
        if self.shared.budget.is_exhausted() {
            self.tasks.clear();
        }
        self.local_worklist.share_work(&mut self.tasks);
        let from_space = self.shared.from_space.clone();
        let Some(task) = self.tasks.pop() else {
            let Some(slots) = self.shared.large_array_marks.take_reached_slots(self.shared.budget) else {
                return false;
            };
            slots.for_each(|slot| self.scan_old_slot(slot, &from_space));
            return true;
        };
        match task {
            ScavengeTask::ForwardRoots => self.forward_roots(),
            ScavengeTask::ScanCards(indices) => self.scan_cards(indices, &from_space),
            ScavengeTask::ScanCopies(range) => {
                let are_young = self.to_space.is_young(range.start);
                let copies = self.shared.heap_memory.shapes.iter_objects(range);
                if are_young {
                    copies.for_each(|(_, extent)| self.scan_survivor(extent, &from_space));
                } else {
                    copies.for_each(|(_, extent)| self.scan_promoted_object(extent, &from_space));
                }
            }
        }
        true
    }

    fn forward_roots(&mut self) {
        let ScavengeContext { roots, large_array_marks, .. } = *self.shared;
        // Only a pinning collection has ambiguous roots, and it has already pinned the small ones.
        for object in &roots.ambiguous {
            large_array_marks.mark_reference(object.0);
        }
        for &slot in &roots.exact {
            let reference = slot.load();
            if self.shared.from_space.contains_address(reference) {
                self.undo_log.root_entries.push((slot, reference));
                slot.store(self.forward_object(Object(reference)).0);
            } else {
                large_array_marks.mark_reference(reference);
            }
        }
    }

    /// Scans the dirty card ranges at `indices`, or aborts the collection if the budget does not cover them.
    #[inline(always)]
    fn scan_cards(&mut self, indices: Range<usize>, from_space: &F) {
        let ScavengeContext { heap_memory, dirty_card_ranges, large_array_marks, budget, .. } = *self.shared;
        let card_ranges = &dirty_card_ranges[indices];
        if !budget.try_spend(card_ranges.iter().map(AddressRange::len).sum()) {
            self.abort_scavenge();
            return;
        }
        heap_memory.for_each_old_slot_on_cards::<ExactScanner>(
            card_ranges,
            // Selects the slots to visit, by their values.
            |word| {
                from_space.contains_address(word)
                    | from_space.is_pinned_and_aged(word)
                    | large_array_marks.may_contain(word)
            },
            #[inline(always)]
            |slot| self.scan_old_slot(slot, from_space),
        );
    }

    /// Scans a `slot` that is not in a copy, and so must be restored if the collection aborts.
    #[inline(always)]
    fn scan_old_slot(&mut self, slot: FieldSlot, from_space: &F) {
        let reference = slot.load();
        if self.enqueue_slot(slot, from_space) {
            self.undo_log.field_entries.push((slot, reference));
        }
    }

    /// Scans the copy that occupies the address range `extent`, and that stays young.
    #[inline(always)]
    fn scan_survivor(&mut self, extent: AddressRange, from_space: &F) {
        debug_assert!(self.to_space.is_young(extent.start));
        if extent.end - extent.start <= CARD_BYTES || self.try_spend_on_scan(extent.len()) {
            self.heap_memory.shapes.for_each_slot(
                Object(extent.start),
                #[inline(always)]
                |slot| _ = self.enqueue_slot(slot, from_space),
            );
        }
    }

    /// Scans the copy at `extent`, which becomes old, and reports its old referents to the marker.
    #[inline(always)]
    fn scan_promoted_object(&mut self, extent: AddressRange, from_space: &F) {
        let heap_memory = self.heap_memory;
        debug_assert!(is_in_range(&heap_memory.block_range, extent.start));
        if extent.end - extent.start > CARD_BYTES && !self.try_spend_on_scan(extent.len()) {
            return;
        }
        heap_memory.shapes.for_each_slot(
            Object(extent.start),
            #[inline(always)]
            |slot| {
                if !self.enqueue_slot(slot, from_space) {
                    self.promotion_marker.shade_slot(slot, slot.load());
                }
            },
        );
        // Recording the start is cheaper now than during a card scan, when the object has left the cache.
        // The non-atomic write may lose another thread's start bit in the same card. That object is then
        // found by walking.
        heap_memory.start_bitmap.set_range_nonatomic(&(extent.start..extent.start + OBJECT_ALIGNMENT));
    }

    /// Queues `slot` for forwarding if it points into `from_space`. Returns whether its referent is small and young.
    /// `from_space` is a copy of the shared field, so that it can stay in registers.
    #[inline(always)]
    fn enqueue_slot(&mut self, slot: FieldSlot, from_space: &F) -> bool {
        let reference = slot.load();
        if !from_space.contains_address(reference) {
            let is_array_staying_young = self.shared.large_array_marks.mark_reference(reference);
            let is_pinned_and_aged = from_space.is_pinned_and_aged(reference);
            if is_array_staying_young || is_pinned_and_aged {
                self.remember_slot(slot);
            }
            return is_pinned_and_aged;
        }
        if self.pending_slots.is_full()
            && let Some(oldest_slot) = self.pending_slots.pop()
        {
            self.forward_field(oldest_slot);
        }
        self.pending_slots.push(slot, reference);
        true
    }

    /// Updates `slot`, which is in the heap, with the copy of its referent.
    #[inline(always)]
    fn forward_field(&mut self, slot: FieldSlot) {
        let copy = self.forward_object(Object(slot.load()));
        slot.store(copy.0);
        if self.to_space.is_young(copy.0) {
            self.remember_slot(slot);
        }
    }

    /// Dirties the card of `slot`, whose referent stays young, unless `slot` is in a young object itself.
    #[inline(always)]
    fn remember_slot(&self, slot: FieldSlot) {
        if !self.to_space.is_young(slot.0) {
            self.heap_memory.cards.get_card(slot.0).remember_young_reference();
        }
    }

    /// Returns the copy of `object`, which is in the from-space, and makes that copy if there is none yet.
    #[inline(always)]
    fn forward_object(&mut self, object: Object) -> Object {
        debug_assert!(object.0.is_multiple_of(OBJECT_ALIGNMENT));
        let header = object.load_header();
        match header.get_forwarded_object() {
            Some(copy) => copy,
            None => self.copy_object(object, header),
        }
    }

    /// Copies `object` and returns the copy. Returns `object` itself once the collection has aborted.
    #[inline(always)]
    fn copy_object(&mut self, object: Object, header: ObjectHeader) -> Object {
        let size = self.heap_memory.shapes.get(header.get_shape_id()).get_object_bytes(header);
        let allocation = self.to_space.try_allocate_copy(object, size);
        let Some(destination) = allocation.or_else(|| self.allocate_slow(object, size)) else {
            return object;
        };
        debug_assert!(destination.is_multiple_of(OBJECT_ALIGNMENT));
        prefetch(destination + TO_SPACE_PREFETCH_DISTANCE_BYTES);
        if !self.shared.to_space.is_parallel {
            let copy = object.copy_to(destination, size);
            object.store_header(ObjectHeader::from_forwarding_address(copy));
        } else if let Err(winning_copy) = object.try_forward_to(header, Object(destination)) {
            // Another thread has claimed the object. The copy buffer must stay parsable.
            write_filler_object(destination..destination + size);
            return winning_copy;
        } else {
            // The original's header is the forwarding address by now, so the copy needs the saved one.
            object.copy_to(destination, size).store_header(header);
        }
        if self.shared.to_space.can_abort() {
            self.undo_log.forwarded_objects.push(object);
        }
        Object(destination)
    }

    /// Allocates `size` bytes for the copy of `object` in a new buffer, or else aborts the collection.
    #[cold]
    fn allocate_slow(&mut self, object: Object, size: usize) -> Option<usize> {
        // Every copy so far is complete, so another thread may scan it.
        self.local_worklist.share_work(&mut self.tasks);
        let destination = if self.shared.budget.is_exhausted() {
            None
        } else {
            self.to_space.allocate_slow(object, size, &mut self.tasks)
        };
        if destination.is_none() {
            self.abort_scavenge();
        }
        destination
    }

    /// Charges the budget for scanning an object of `object_bytes`, or else aborts the collection. A long
    /// array takes far longer to scan than to copy, so it is charged a second time.
    #[cold]
    fn try_spend_on_scan(&mut self, object_bytes: usize) -> bool {
        let is_granted = self.shared.budget.try_spend(object_bytes / LONG_SCAN_COST_DIVISOR);
        if !is_granted {
            self.abort_scavenge();
        }
        is_granted
    }

    /// Signals the abort to all threads, and drops the unscanned copies so that the scan loop ends.
    fn abort_scavenge(&mut self) {
        debug_assert!(self.shared.to_space.can_abort());
        self.shared.budget.mark_exhausted();
        self.to_space.abort_copying();
    }
}
