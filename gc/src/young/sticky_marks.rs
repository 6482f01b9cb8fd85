//! The young collection that moves nothing, with sticky mark bits (Demers et al. 1990).
//!
//! An object's *live bits* are its bits in the live bitmap, which serve as its mark bits.
//! The collector ignores references to memory outside the heap, such as function references.
//!
//! 1. An object is young if it is in the heap and its live bits are clear.
//! 2. Trace from the roots, and from the old objects on dirty cards, through young objects only.
//! 3. Setting an object's live bits promotes it in place.
//! 4. An object that survives for the first time gets its *aged* bits too, in a second bitmap, and loses
//!    its live bits again after the trace.
//!
//! | live | aged | During a trace, the object is |
//! | --- | --- | --- |
//! | no | no | new, and not reached yet |
//! | no | yes | a survivor of the last collection, and not reached yet |
//! | yes | yes | reached, and staying young |
//! | yes | no | old |
//!
//! The trace changes no reference, so an abort needs no rollback.

use super::young_object_filter::{YoungBlockMap, YoungObjectFilter};
use super::{LargeArrayMarks, SurvivalStats, YoungCollectionContext, split_card_batches};
use crate::memory::{AddressRange, OBJECT_ALIGNMENT};
use crate::object::{CollectorStep, FieldSlot, HeapMemory, Object, ObjectScanner, PendingWork};
use crate::replay::{Action, QueueKind};
use crate::trace::{PrefetchQueue, prefetch_along_list};

/// The bytes that the trace charges to the pause budget in advance, so that it need not do so for each
/// object.
const BUDGET_CHECK_INTERVAL_BYTES: usize = 8 << 10;

/// Sets the live bits of every reachable young object. Returns `None` if the pause budget is exhausted first.
pub(crate) fn trace_survivors<S: ObjectScanner>(
    scanner: S,
    context: &mut YoungCollectionContext,
) -> Option<SurvivalStats> {
    let trace = match (!context.should_tenure_all, context.heap_memory.is_recording_steps()) {
        (false, false) => trace_young_objects::<S, false, false>,
        (true, false) => trace_young_objects::<S, true, false>,
        (false, true) => trace_young_objects::<S, false, true>,
        (true, true) => trace_young_objects::<S, true, true>,
    };
    trace(scanner, context)
}

/// If `SHOULD_AGE` is set, an object that survives for the first time stays young. If `SHOULD_REPORT` is set, one
/// object is taken from the mark stack at a time, and each step is reported.
#[inline(never)]
fn trace_young_objects<S: ObjectScanner, const SHOULD_AGE: bool, const SHOULD_REPORT: bool>(
    scanner: S,
    context: &mut YoungCollectionContext,
) -> Option<SurvivalStats> {
    let YoungCollectionContext { heap_memory, large_array_marks, budget, roots, .. } = *context;
    let young_blocks = YoungBlockMap::from_ranges(context.young_ranges);
    let promotion_marker = &mut *context.promotion_marker;
    let live_bitmap = heap_memory.get_live_bitmap();
    let young_filter = young_blocks.to_filter(heap_memory);
    let mut tracer = StickyMarkTracer::<SHOULD_AGE> {
        heap_memory,
        young_filter,
        large_array_marks,
        mark_stack: Vec::new(),
    };

    // Push the referents of the roots and of the dirty cards. Nothing is promoted until all cards have
    // been scanned, so each object is scanned once.
    let card_ranges = large_array_marks.take_young_cards(
        heap_memory,
        &context.mature_space.get_used_address_ranges(),
        budget,
    )?;
    roots.iter_references().for_each(|reference| tracer.visit_reference(reference));
    tracer.report_step(Action::ScanRoots, 0..0);
    for indices in split_card_batches(&card_ranges) {
        let batch = &card_ranges[indices];
        if !budget.try_spend(batch.iter().map(AddressRange::len).sum()) {
            return None;
        }
        heap_memory.for_each_old_slot_on_cards::<S>(
            batch,
            // Selects the slots to visit, by their values.
            |word| young_filter.is_young(word) || large_array_marks.may_contain(word),
            #[inline(always)]
            |slot| _ = tracer.visit_old_slot(slot, scanner.resolve_reference(slot.load())),
        );
    }

    tracer.report_step(Action::ScanCards, 0..0);

    // Drain the mark stack.
    let placeholder = Object(0);
    let mut prefetch_queue = PrefetchQueue::new(placeholder);
    let mut survival = SurvivalStats::default();
    let mut charged_bytes = 0;
    let mut previous_object = placeholder;
    loop {
        if SHOULD_REPORT {
            tracer.report_step(Action::ScanObjects, previous_object.0..previous_object.0 + 1);
        }
        if let [only_object] = tracer.mark_stack[..] {
            prefetch_along_list(previous_object.0, only_object.0);
        }
        while !prefetch_queue.is_full()
            && let Some(object) = tracer.mark_stack.pop()
        {
            prefetch_queue.push(object, object.0);
            if SHOULD_REPORT {
                break;
            }
        }
        let Some(object) = prefetch_queue.pop() else {
            if let Some(slots) = large_array_marks.take_reached_slots(budget) {
                slots.for_each(|slot| _ = tracer.visit_old_slot(slot, slot.load()));
                continue;
            }
            let survival = SurvivalStats {
                aged_in_place_bytes: survival.aged_bytes,
                promoted_in_place_bytes: survival.promoted_bytes,
                ..survival
            };
            return (!budget.is_exhausted()).then_some(survival);
        };
        debug_assert!(object.0.is_multiple_of(OBJECT_ALIGNMENT));
        previous_object = object;
        let header = object.load_header();
        // Skip an object that was pushed twice, and one that has been evacuated, which a dead object on a dirty
        // card may still refer to.
        if live_bitmap.is_set(object.0) || header.get_forwarded_object().is_some() {
            continue;
        }
        let shape = heap_memory.shapes.get(header.get_shape_id());
        let extent = object.0..object.0 + shape.get_object_bytes(header);
        let has_survived = heap_memory.aged_bitmap.is_set(object.0);

        let traced_bytes = survival.aged_bytes + survival.promoted_bytes + extent.len();
        if traced_bytes > charged_bytes {
            if !budget.try_spend(traced_bytes + BUDGET_CHECK_INTERVAL_BYTES - charged_bytes) {
                return None;
            }
            charged_bytes = traced_bytes + BUDGET_CHECK_INTERVAL_BYTES;
        }

        live_bitmap.set_range_nonatomic(&extent);
        // The flip sets the aged bits of a new object that stays young, and clears those of an aged one.
        if SHOULD_AGE || has_survived {
            heap_memory.aged_bitmap.flip_range_nonatomic(&extent);
        }
        if SHOULD_AGE && !has_survived {
            survival.aged_bytes += extent.len();
            shape.for_each_slot::<S>(
                object,
                header,
                #[inline(always)]
                |slot| tracer.visit_reference(scanner.resolve_reference(slot.load())),
            );
            continue;
        }
        survival.promoted_bytes += extent.len();
        survival.promoted_survivor_bytes += usize::from(has_survived) * extent.len();
        promotion_marker.mark_black(&extent);
        shape.for_each_slot::<S>(
            object,
            header,
            #[inline(always)]
            |slot| {
                let reference = scanner.resolve_reference(slot.load());
                if !tracer.visit_old_slot(slot, reference) {
                    promotion_marker.shade_slot(slot, reference);
                }
            },
        );
    }
}

struct StickyMarkTracer<'a, const SHOULD_AGE: bool> {
    heap_memory: &'a HeapMemory,
    young_filter: YoungObjectFilter<'a>,
    large_array_marks: &'a LargeArrayMarks<'a>,
    /// Reachable young objects that are yet to be scanned. It may hold duplicates.
    mark_stack: Vec<Object>,
}

impl<const SHOULD_AGE: bool> StickyMarkTracer<'_, SHOULD_AGE> {
    #[inline(always)]
    fn report_step(&self, action: Action, subject_range: AddressRange) {
        let mark_stack = self.mark_stack.as_slice();
        self.heap_memory.report_step(move || {
            let items = mark_stack.iter().rev().map(|object| PendingWork::Object(object.0));
            CollectorStep {
                subject_range,
                queue: Some((QueueKind::MarkStack, items.collect())),
                ..action.into()
            }
        });
    }

    /// Records the referent of `reference` if it is young. `reference` is from a root, or from an object
    /// that stays young, so it needs no card.
    #[inline(always)]
    fn visit_reference(&mut self, reference: usize) {
        if !self.young_filter.is_in_young_block(reference) {
            self.large_array_marks.mark_reference(reference);
        } else if !self.young_filter.live_bitmap.is_set(reference) {
            self.mark_stack.push(Object(reference));
        }
    }

    /// Records the referent of `reference`, from an old object's `slot`, if it is young. Keeps the card of
    /// `slot` dirty if the referent stays young. Returns whether the referent is a small object that has not
    /// been promoted yet.
    #[inline(always)]
    fn visit_old_slot(&mut self, slot: FieldSlot, reference: usize) -> bool {
        if !self.young_filter.is_in_young_block(reference) {
            let is_array_staying_young = self.large_array_marks.mark_reference(reference);
            if is_array_staying_young {
                self.heap_memory.cards.get_card(slot.0).remember_young_reference();
            }
            return false;
        }
        let is_reached = self.young_filter.live_bitmap.is_set(reference);
        if !is_reached {
            self.mark_stack.push(Object(reference));
        }
        // The two bits are equal in the first and third rows of the table at the top of this file.
        let stays_young = SHOULD_AGE && self.heap_memory.aged_bitmap.is_set(reference) == is_reached;
        if stays_young {
            self.heap_memory.cards.get_card(slot.0).remember_young_reference();
        }
        stays_young || !is_reached
    }
}
