//! Tri-color marking (Dijkstra et al. 1978).
//!
//! 1. An object is white until it is found, gray while it is on the worklist, and black once its mark bits
//!    are set and its slots are scanned.
//! 2. Shading the roots makes their objects gray.
//! 3. A *step* takes a gray object, blackens it, and shades the objects that it refers to.
//! 4. When no object is gray, the white objects are garbage.
//!
//! The worklist is explicit, so a linked list of any length needs no recursion. An object is not accessed
//! until it leaves the worklist and has passed through a prefetch queue, by which time it is in the cache
//! (Garner et al. 2007).
//!
//! A *candidate* is a block of the `CollectionSet`, which the cycle will try to evacuate. The first mark bit of
//! each of its objects is kept in the candidate, so such an object always appears white in the mark bitmap.

use super::collection_set::EvacuationCandidate;
use super::{CollectionSet, GrayItem, ObjectFinder, PrefetchQueue, Worklist, prefetch_along_list};
use crate::config::HeapScan;
use crate::memory::{AddressRange, BitmapBatchWriter, CARD_BYTES, HeapBitmap, is_in_range, is_subrange};
use crate::object::{
    CollectorStep, ExactScanner, FieldSlot, HEADER_BYTES, HeapMemory, Object, ObjectHeader, ObjectScanner,
    PendingWork, REFERENCE_BYTES,
};
use crate::replay::{Action, QueueKind};
use crate::workers::WorkerPool;

/// The bytes of an array, or of a range of cards, that are scanned at a time. This bounds the duration of a
/// step.
const ARRAY_CHUNK_BYTES: usize = 2 << 10;
/// The number of steps that such a chunk is charged as, because it costs as much as many objects.
const STEPS_PER_ARRAY_CHUNK: usize = ARRAY_CHUNK_BYTES / 128;
/// An object this close to the previous one is in the cache or being loaded, so it bypasses the prefetch
/// queue.
const PREFETCH_BYPASS_DISTANCE_BYTES: usize = 256;
/// The number of steps between two checks of the clock, or of whether another marker needs work.
pub(crate) const MARK_STEPS_PER_CHECK: usize = 256;

pub(crate) struct Marker<'a> {
    heap_memory: &'a HeapMemory,
    worklist: &'a Worklist,
    pub(super) mark_bitmap: &'a HeapBitmap,
    /// The addresses at which an object may be young, and is skipped if so. Empty if young objects are marked
    /// too.
    young_bounds: AddressRange,
    collection_set: Option<&'a CollectionSet>,
    /// The size of the largest object whose mark bits may be buffered in a [`BitmapBatchWriter`], where other
    /// threads cannot see them yet.
    max_batched_object_bytes: usize,
    /// Present if objects are scanned conservatively.
    conservative_finder: Option<ObjectFinder<'a>>,
}

impl<'a> Marker<'a> {
    /// Creates a marker for all objects, young and old.
    pub fn new(heap_memory: &'a HeapMemory, worklist: &'a Worklist, heap_scan: HeapScan) -> Self {
        let conservative_finder = match heap_scan {
            HeapScan::Exact => None,
            HeapScan::Conservative => Some(ObjectFinder { heap_memory, young_ranges: &[] }),
        };
        Self {
            heap_memory,
            worklist,
            mark_bitmap: heap_memory.get_mark_bitmap(),
            young_bounds: 0..0,
            collection_set: None,
            max_batched_object_bytes: CARD_BYTES,
            conservative_finder,
        }
    }

    /// Restricts the marker to old objects. All other objects must lie in `young_bounds`.
    ///
    /// `rescans_cards` means that dirty cards are rescanned concurrently. That scan skips white objects, so an
    /// object that any marker has scanned must immediately appear black, and mark bits are not batched.
    pub(super) fn with_cycle_scope(
        self,
        young_bounds: AddressRange,
        collection_set: &'a CollectionSet,
        rescans_cards: bool,
    ) -> Self {
        let has_candidates = collection_set.peek_next().is_some();
        Self {
            young_bounds,
            collection_set: has_candidates.then_some(collection_set),
            max_batched_object_bytes: if rescans_cards { 0 } else { CARD_BYTES },
            ..self
        }
    }

    /// Whether `reference` points to an object that is in this marker's scope, and that is either white or in
    /// a candidate block.
    #[inline(always)]
    pub(super) fn needs_shading(&self, reference: usize) -> bool {
        is_in_range(&self.heap_memory.heap_range, reference)
            && !self.mark_bitmap.is_set(reference)
            && (!is_in_range(&self.young_bounds, reference)
                || self.heap_memory.get_live_bitmap().is_set(reference))
    }

    #[inline(always)]
    pub(super) fn find_candidate(&self, address: usize) -> Option<&'a EvacuationCandidate> {
        self.collection_set?.find_candidate(address)
    }

    #[inline(always)]
    pub fn is_marked(&self, object: Object) -> bool {
        self.mark_bitmap.is_set(object.0)
            || self.find_candidate(object.0).is_some_and(|candidate| candidate.is_marked(object))
    }

    /// Shades `reference`, which was read from `slot`, if it is white and in scope. Records `slot` if it
    /// points into a candidate block.
    #[inline(always)]
    pub(super) fn shade_slot(&self, gray_items: &mut Vec<GrayItem>, slot: FieldSlot, reference: usize) {
        if !self.needs_shading(reference) {
            return;
        }
        let object = Object(reference);
        if let Some(candidate) = self.find_candidate(reference) {
            candidate.metadata.record_slot(slot);
            if candidate.is_marked(object) {
                return;
            }
        }
        gray_items.push(GrayItem::Object(object));
    }

    /// Adds the white objects among `references` to the worklist.
    pub fn shade_roots(&self, references: impl Iterator<Item = usize>) {
        let gray_items = references.filter_map(|reference| self.shade_root(reference)).collect();
        self.worklist.push_packet(gray_items);
        self.report_step(Action::ShadeRoots, 0..0, &[]);
    }

    /// Reports a step to the recorder of a replay. `local_items` is the packet that this thread is working on.
    pub(super) fn report_step(&self, action: Action, subject_range: AddressRange, local_items: &[GrayItem]) {
        self.heap_memory.report_step(|| {
            let items = local_items.iter().rev().copied().chain(self.worklist.copy_items());
            let queue = Some((QueueKind::WorkList, items.map(PendingWork::from).collect()));
            CollectorStep { subject_range, queue, ..action.into() }
        });
    }

    /// Returns the gray item for a root, if it needs one. Pins the candidate block that the root points into.
    fn shade_root(&self, reference: usize) -> Option<GrayItem> {
        if !self.needs_shading(reference) {
            return None;
        }
        if let Some(candidate) = self.find_candidate(reference) {
            candidate.metadata.pin_block();
        }
        Some(GrayItem::Object(Object(reference)))
    }

    #[cold]
    fn shade_ambiguous_root(&self, word: usize) -> Option<GrayItem> {
        let finder = ObjectFinder { heap_memory: self.heap_memory, young_ranges: &[] };
        let object = finder.find_object(word)?;
        self.shade_root(object.0)
    }

    /// Scans each of `gray_items`, with one step each. Their referents go on the worklist, and are not scanned.
    pub fn scan_without_recursion(&self, gray_items: Vec<GrayItem>) {
        let mut shaded_items = Vec::new();
        for item in gray_items {
            shaded_items.push(item);
            self.run_steps(&mut shaded_items, 1);
        }
        self.worklist.push_packet(shaded_items);
    }

    /// Takes a packet and marks from it until it is empty, or until `should_continue`, which is called every
    /// `steps_per_check` steps, returns `false`. Returns whether there was a packet to take.
    ///
    /// A *packet* is a batch of gray items on the worklist, and a *slice* is one call of this function.
    pub fn run_marking_slice(
        &self,
        steps_per_check: usize,
        mut should_continue: impl FnMut() -> bool,
    ) -> bool {
        let Some(local_worklist) = self.worklist.try_acquire_local() else { return false };
        let Some(mut gray_items) = local_worklist.take_packet() else { return false };
        loop {
            self.run_steps(&mut gray_items, steps_per_check);
            if gray_items.is_empty() || !should_continue() {
                break;
            }
            local_worklist.share_work(&mut gray_items);
        }
        local_worklist.return_packet(gray_items);
        true
    }

    /// Marks until no object is gray, in parallel with those of `workers` that are free.
    pub fn drain_worklist(&self, workers: Option<&WorkerPool>) {
        let drain = || {
            while !self.worklist.is_drained() {
                let should_continue = || true;
                if !self.run_marking_slice(MARK_STEPS_PER_CHECK, should_continue) {
                    std::thread::yield_now();
                }
            }
        };
        match workers.filter(|_| !self.heap_memory.is_recording_steps()) {
            Some(workers) => workers.run_parallel(&|| workers.cpu_time.pauses.run_timed(drain), drain),
            None => drain(),
        }
    }

    fn run_steps(&self, gray_items: &mut Vec<GrayItem>, step_count: usize) {
        if !self.heap_memory.is_recording_steps() {
            return self.run_step_batch(gray_items, step_count);
        }
        for _ in 0..step_count {
            let (action, subject_range) = match gray_items.last().copied().map(PendingWork::from) {
                Some(PendingWork::Object(address)) => (Action::Mark, address..address + 1),
                Some(PendingWork::Cards(_)) => (Action::RescanCards, 0..0),
                None => return,
            };
            self.run_step_batch(gray_items, 1);
            self.report_step(action, subject_range, gray_items);
        }
    }

    fn run_step_batch(&self, gray_items: &mut Vec<GrayItem>, step_count: usize) {
        let (marked_bytes, work_bytes) = match self.conservative_finder {
            Some(finder) => self.run_steps_with_scanner(finder, gray_items, step_count),
            None => self.run_steps_with_scanner(ExactScanner, gray_items, step_count),
        };
        self.worklist.record_marked_bytes(marked_bytes);
        self.heap_memory.work.traced_bytes.add(marked_bytes);
        self.worklist.record_work(work_bytes);
    }

    /// The marking loop. Takes items from the top of `gray_items` for `step_count` steps, scans them, and
    /// pushes the objects that they shade. Returns the bytes of the objects that it blackened, and its work. In that, a long
    /// array of references counts as it is scanned, and a step that marks nothing counts as one word.
    #[inline(never)]
    fn run_steps_with_scanner(
        &self,
        scanner: impl ObjectScanner,
        gray_items: &mut Vec<GrayItem>,
        step_count: usize,
    ) -> (usize, usize) {
        let placeholder = Object(0);
        let mut prefetch_queue = PrefetchQueue::new(placeholder);
        let mut batch_writer = BitmapBatchWriter::new(self.mark_bitmap);
        let mut unbatched_bytes = 0;
        let mut chunked_array_bytes = 0;
        let mut scanned_chunk_bytes = 0;
        let mut remaining_steps = step_count;
        let mut previous_object = placeholder;
        loop {
            // Select the next object: fill the prefetch queue, and then take its oldest entry.
            let object = loop {
                let item =
                    if remaining_steps > 0 && !prefetch_queue.is_full() { gray_items.pop() } else { None };
                match item {
                    Some(GrayItem::Object(object)) => {
                        remaining_steps -= 1;
                        if gray_items.is_empty() {
                            prefetch_along_list(previous_object.0, object.0);
                        }
                        if object.0.abs_diff(previous_object.0) < PREFETCH_BYPASS_DISTANCE_BYTES {
                            break object;
                        }
                        prefetch_queue.push(object, object.0);
                    }
                    Some(GrayItem::Slots { start, slot_count }) => {
                        scanned_chunk_bytes += ARRAY_CHUNK_BYTES.min(slot_count as usize * REFERENCE_BYTES);
                        self.scan_slots(
                            scanner,
                            gray_items,
                            start..start + slot_count as usize * REFERENCE_BYTES,
                        );
                        remaining_steps = remaining_steps.saturating_sub(STEPS_PER_ARRAY_CHUNK);
                    }
                    Some(GrayItem::Cards { start, size_bytes }) => {
                        scanned_chunk_bytes += ARRAY_CHUNK_BYTES.min(size_bytes as usize);
                        self.rescan_cards(scanner, gray_items, start..start + size_bytes as usize);
                        remaining_steps = remaining_steps.saturating_sub(STEPS_PER_ARRAY_CHUNK);
                    }
                    Some(GrayItem::AmbiguousWord(word)) => {
                        gray_items.extend(self.shade_ambiguous_root(word));
                        // Finding the object may have walked a whole TLAB, so it uses up the remaining steps.
                        remaining_steps = 0;
                    }
                    None => match prefetch_queue.pop() {
                        Some(object) => break object,
                        None => {
                            let marked_bytes = unbatched_bytes + batch_writer.finish();
                            let work_bytes = marked_bytes - chunked_array_bytes + scanned_chunk_bytes;
                            return (
                                marked_bytes,
                                work_bytes.max((step_count - remaining_steps) * REFERENCE_BYTES),
                            );
                        }
                    },
                }
            };
            previous_object = object;

            // Mark the object, and scan it unless it was marked already.
            let header = object.load_header();
            let shape = self.heap_memory.shapes.get(header.get_shape_id());
            let object_range = object.0..object.0 + shape.get_object_bytes(header);
            debug_assert!(is_subrange(&self.heap_memory.heap_range, &object_range));
            if object_range.len() <= self.max_batched_object_bytes && self.find_candidate(object.0).is_none()
            {
                if !batch_writer.set_range(&object_range) {
                    continue;
                }
            } else if self.try_mark_unbatched(&object_range) {
                unbatched_bytes += object_range.len();
                if shape.is_reference_array {
                    chunked_array_bytes += object_range.len().saturating_sub(ARRAY_CHUNK_BYTES);
                }
            } else {
                continue;
            }
            self.scan_object(scanner, gray_items, object, header);
        }
    }

    /// Sets an object's mark bits immediately. Returns whether this thread was the one to mark it.
    fn try_mark_unbatched(&self, object_range: &AddressRange) -> bool {
        if let Some(candidate) = self.find_candidate(object_range.start) {
            return candidate.try_mark_object(self.mark_bitmap, object_range);
        }
        !self.mark_bitmap.is_set(object_range.start)
            && self.mark_bitmap.set_range(&self.heap_memory.get_bitmap_coverage(object_range.clone()))
    }

    #[inline(always)]
    fn scan_object<S: ObjectScanner>(
        &self,
        scanner: S,
        gray_items: &mut Vec<GrayItem>,
        object: Object,
        header: ObjectHeader,
    ) {
        let shape = self.heap_memory.shapes.get(header.get_shape_id());
        // This keeps a shape that the runtime has retired from being freed.
        shape.mark_in_use();
        if S::SCANS_EVERY_WORD || shape.is_reference_array {
            let slots = object.0 + HEADER_BYTES..object.0 + shape.get_object_bytes(header);
            self.scan_slots(scanner, gray_items, slots);
        } else {
            shape.for_each_slot::<ExactScanner>(
                object,
                header,
                #[inline(always)]
                |slot| self.shade_slot(gray_items, slot, slot.load()),
            );
        }
    }

    /// Scans the slots of black objects in the first chunk of `cards`, and pushes the rest of `cards` as a
    /// new item. A white object there is skipped, because it is scanned entirely if it is ever reached.
    fn rescan_cards<S: ObjectScanner>(
        &self,
        scanner: S,
        gray_items: &mut Vec<GrayItem>,
        cards: AddressRange,
    ) {
        let chunk_end = cards.end.min(cards.start + ARRAY_CHUNK_BYTES);
        if chunk_end < cards.end {
            gray_items.push(GrayItem::from_card_range(chunk_end..cards.end));
        }
        self.heap_memory.for_each_old_slot_in_range::<S>(
            &(cards.start..chunk_end),
            |object| self.is_marked(object),
            #[inline(always)]
            |slot| self.shade_slot(gray_items, slot, scanner.resolve_reference(slot.load())),
        );
    }

    /// Scans the first chunk of `slots`, and pushes the rest as a new item.
    fn scan_slots(&self, scanner: impl ObjectScanner, gray_items: &mut Vec<GrayItem>, slots: AddressRange) {
        let chunk_end = slots.end.min(slots.start + ARRAY_CHUNK_BYTES);
        if chunk_end < slots.end {
            gray_items.push(GrayItem::from_slot_range(chunk_end..slots.end));
        }
        for slot in FieldSlot::iter_range(slots.start..chunk_end) {
            self.shade_slot(gray_items, slot, scanner.resolve_reference(slot.load()));
        }
    }
}
