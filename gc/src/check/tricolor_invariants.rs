//! The tricolor invariants (Pirinen 1998), checked at the pauses of a marking cycle.
//!
//! | Invariant | Barrier | Condition |
//! | --- | --- | --- |
//! | strong | incremental update | No black object refers to a white one. |
//! | weak | SATB | A gray object leads to every reachable white one, through white objects only. |
//!
//! Only old objects have a color. A young object is traced when it is promoted.

use super::format_field;
use super::verifier::{ReferenceEdge, trace_reachable_objects};
use crate::error::HeapError;
use crate::memory::card::DIRTY_FOR_MARKER;
use crate::memory::{AddressRange, coalesce_ranges, find_containing_range};
use crate::mutator::NameResolver;
use crate::object::{ExactScanner, FieldSlot, HeapMemory, Object, REFERENCE_BYTES};
use crate::trace::{GrayItem, MarkingCycle, ObjectFinder};
use rustc_hash::FxHashSet;

/// Calls `check_edge` on each edge that is reachable from `roots`, and stops at the first error.
fn check_each_edge(
    heap_memory: &HeapMemory,
    roots: impl Iterator<Item = usize>,
    check_edge: impl Fn(ReferenceEdge) -> Result<(), HeapError>,
) -> Result<(), HeapError> {
    // Every edge that passes the check is followed.
    trace_reachable_objects(heap_memory, roots, |edge| check_edge(edge).map(|()| true))?;
    Ok(())
}

/// Checks the invariant that the barrier of `cycle` maintains, if it maintains any. `unscanned_frame_roots`
/// are the references in the stack frames that the marker has yet to scan. Their referents count as gray.
pub(crate) fn check_tricolor_invariant(
    heap_memory: &HeapMemory,
    cycle: &MarkingCycle,
    roots: impl Iterator<Item = usize>,
    unscanned_frame_roots: impl Iterator<Item = usize>,
) -> Result<(), HeapError> {
    debug_assert!(cycle.is_in_progress());
    let mut gray_objects = FxHashSet::default();
    // The rest of each partly scanned array.
    let mut unscanned_slots = Vec::new();
    // The address ranges of the cards that have been cleaned, and that the marker has yet to rescan.
    let mut unscanned_cards = Vec::new();
    for item in cycle.worklist.copy_items() {
        match item {
            GrayItem::Object(object) => {
                gray_objects.insert(object);
            }
            GrayItem::AmbiguousWord(word) => {
                // Only old objects have a color, so no young range is searched.
                gray_objects.extend(ObjectFinder { heap_memory, young_ranges: &[] }.find_object(word));
            }
            GrayItem::Slots { start, slot_count } => {
                unscanned_slots.push(start..start + slot_count as usize * REFERENCE_BYTES);
            }
            GrayItem::Cards { start, size_bytes } => unscanned_cards.push(start..start + size_bytes as usize),
        }
    }
    if cycle.barrier.uses_satb() {
        gray_objects.extend(unscanned_frame_roots.map(Object));
        check_weak_invariant(heap_memory, cycle, &gray_objects, &unscanned_slots, roots)
    } else if cycle.barrier.uses_incremental_update() {
        let unscanned_ranges = coalesce_ranges([unscanned_slots, unscanned_cards].concat());
        check_strong_invariant(heap_memory, cycle, &gray_objects, &unscanned_ranges, roots)
    } else {
        Ok(())
    }
}

/// Checks that no black object refers to a white one. A field on a dirty card or in `unscanned_ranges`,
/// which must be in address order, counts as gray.
fn check_strong_invariant(
    heap_memory: &HeapMemory,
    cycle: &MarkingCycle,
    gray_objects: &FxHashSet<Object>,
    unscanned_ranges: &[AddressRange],
    roots: impl Iterator<Item = usize>,
) -> Result<(), HeapError> {
    let marker = cycle.create_marker().expect("a marking cycle is in progress");
    let is_unmarked = |object: Object| heap_memory.is_old(object.0) && !marker.is_marked(object);
    let is_black = |(object, field): (Object, FieldSlot)| {
        heap_memory.is_old(object.0)
            && marker.is_marked(object)
            && heap_memory.cards.get_card(field.0).get_dirty_mask() & DIRTY_FOR_MARKER == 0
            && find_containing_range(unscanned_ranges, field.0).is_none()
    };
    check_each_edge(heap_memory, roots, |edge| {
        if is_unmarked(edge.target)
            && edge.source.is_some_and(is_black)
            && !gray_objects.contains(&edge.target)
        {
            let problem = "which is white, from black: the strong tricolor invariant is broken";
            return Err(edge.to_corruption_error(problem));
        }
        Ok(())
    })
}

/// Checks that every reachable white object can be reached from a gray one, through white objects only. Such
/// an object is *protected*. `unscanned_slots` holds the unscanned parts of arrays.
fn check_weak_invariant(
    heap_memory: &HeapMemory,
    cycle: &MarkingCycle,
    gray_objects: &FxHashSet<Object>,
    unscanned_slots: &[AddressRange],
    roots: impl Iterator<Item = usize>,
) -> Result<(), HeapError> {
    let marker = cycle.create_marker().expect("a marking cycle is in progress");
    let is_unmarked = |object: Object| heap_memory.is_old(object.0) && !marker.is_marked(object);
    let mut wavefront: Vec<_> = gray_objects.iter().map(|object| object.0).collect();
    // If the marker scans objects conservatively, `unscanned_slots` also covers words that are not
    // references. The exact scanner skips those.
    for range in unscanned_slots {
        let accept_any_object = |_: Object| true;
        heap_memory.for_each_old_slot_in_range::<ExactScanner>(range, accept_any_object, |field| {
            wavefront.push(field.load())
        });
    }
    let (protected_objects, _) =
        trace_reachable_objects(heap_memory, wavefront.into_iter(), |edge| Ok(is_unmarked(edge.target)))?;
    check_each_edge(heap_memory, roots, |edge| {
        if is_unmarked(edge.target) && !protected_objects.contains(edge.target) {
            let problem = "which no gray object protects: the weak tricolor invariant is broken";
            return Err(edge.to_corruption_error(problem));
        }
        Ok(())
    })
}

/// Checks that marking has left no reachable object white. It must run before any object is freed.
pub(crate) fn check_marking_is_complete(
    heap_memory: &HeapMemory,
    names: &dyn NameResolver,
    roots: impl Iterator<Item = usize>,
) -> Result<(), HeapError> {
    // The trace stops at the first white object, so the source of that edge is not white.
    check_each_edge(heap_memory, roots, |edge| {
        let is_white =
            heap_memory.is_old(edge.target.0) && !heap_memory.get_mark_bitmap().is_set(edge.target.0);
        if !is_white {
            return Ok(());
        }
        let target_name = names.get_type_name(heap_memory.shapes.get_tag(edge.target));
        let source_name = edge.source.map_or("a root".to_owned(), |(source, field)| {
            format!("the field {} of a black object", format_field(heap_memory, names, source, field))
        });
        Err(HeapError::Corrupt(format!(
            "a live object was about to be freed: {source_name} refers to a white {target_name}. That reference was \
             stored after the marker had scanned there, and every other path was cut before the marker followed it. \
             A write barrier must tell the marker of one or the other"
        )))
    })
}
