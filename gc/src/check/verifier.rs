//! The heap verifier: a trace from the roots that checks each reference before it follows it.

use super::ObjectSet;
use crate::error::HeapError;
use crate::memory::card::DIRTY_FOR_YOUNG;
use crate::memory::{AddressRange, OBJECT_ALIGNMENT, find_containing_range, is_in_range};
use crate::object::{FieldSlot, HeapMemory, Object, POISON_WORD};
use crate::trace::PrefetchQueue;
use rustc_hash::FxHashSet;

/// One reference that the trace has found.
#[derive(Clone, Copy)]
pub(super) struct ReferenceEdge {
    /// The object and the field that hold the reference, or `None` for a root.
    pub source: Option<(Object, FieldSlot)>,
    pub target: Object,
}

impl ReferenceEdge {
    /// Returns an error that names both ends of this edge. `problem` is a relative clause about the target.
    pub fn to_corruption_error(self, problem: &str) -> HeapError {
        let source = match self.source {
            Some((object, field)) => {
                format!("offset {} of the object at {:#x}", field.0 - object.0, object.0)
            }
            None => "a root".to_owned(),
        };
        HeapError::Corrupt(format!("{source} refers to {:#x}, {problem}", self.target.0))
    }
}

/// Returns the objects that `roots` reach, and their total size. `should_follow` is called on each edge
/// before its target is read. It returns `Ok(false)` to skip the edge, or an error to end the trace.
pub(super) fn trace_reachable_objects(
    heap_memory: &HeapMemory,
    roots: impl Iterator<Item = usize>,
    mut should_follow: impl FnMut(ReferenceEdge) -> Result<bool, HeapError>,
) -> Result<(ObjectSet, usize), HeapError> {
    // `POISON_WORD`, which fills freed memory, is not a heap address. It counts as an edge anyway, so that
    // `should_follow` can fail on it.
    let create_edge = |source, reference| {
        let is_edge = is_in_range(&heap_memory.heap_range, reference) || reference == POISON_WORD;
        is_edge.then_some(ReferenceEdge { source, target: Object(reference) })
    };
    let mut pending_edges: Vec<ReferenceEdge> =
        roots.filter_map(|reference| create_edge(None, reference)).collect();
    let mut visited_objects = ObjectSet::default();
    let mut visited_bytes = 0;
    // This only initializes the queue's storage, and is never popped.
    let placeholder_edge = ReferenceEdge { source: None, target: Object(0) };
    let mut prefetch_queue = PrefetchQueue::new(placeholder_edge);
    loop {
        while !prefetch_queue.is_full()
            && let Some(edge) = pending_edges.pop()
        {
            prefetch_queue.push(edge, edge.target.0);
        }
        let Some(edge) = prefetch_queue.pop() else { return Ok((visited_objects, visited_bytes)) };
        if should_follow(edge)? && visited_objects.insert(edge.target) {
            visited_bytes += heap_memory.shapes.get_object_range(edge.target).len();
            heap_memory.shapes.for_each_slot(edge.target, |field| {
                pending_edges.extend(create_edge(Some((edge.target, field)), field.load()));
            });
        }
    }
}

/// Checks that every reachable object is allocated and well formed, and returns their total size.
/// `young_ranges` must be in address order. If `should_check_cards` is set, every reference from an old
/// object to a young one must lie on a dirty card.
pub(crate) fn check_heap(
    heap_memory: &HeapMemory,
    young_ranges: &[AddressRange],
    should_check_cards: bool,
    roots: impl Iterator<Item = usize>,
) -> Result<usize, HeapError> {
    debug_assert!(young_ranges.is_sorted_by_key(|range| range.start));
    // A cache, because a query of the shape table takes a lock.
    let mut defined_shapes = FxHashSet::default();
    let mut is_shape_defined = |shape_id| {
        defined_shapes.contains(&shape_id)
            || (heap_memory.shapes.is_defined(shape_id) && defined_shapes.insert(shape_id))
    };
    let check_edge = |edge: ReferenceEdge| {
        let address = edge.target.0;
        let is_old = heap_memory.is_old(address);
        if !is_old && find_containing_range(young_ranges, address).is_none() {
            return Err(edge.to_corruption_error("which is free memory"));
        }
        if !address.is_multiple_of(OBJECT_ALIGNMENT)
            || !is_shape_defined(edge.target.load_header().get_shape_id())
        {
            return Err(edge.to_corruption_error("which has no valid header"));
        }
        if is_old {
            // A lookup by interior address, as for an ambiguous root, must find the same object.
            let last_word = heap_memory.shapes.get_object_range(edge.target).end - OBJECT_ALIGNMENT;
            if heap_memory.find_old_object(last_word) != Some(edge.target) {
                return Err(edge.to_corruption_error(
                    "which a lookup of its last word in the live and start bitmaps does not find",
                ));
            }
        } else if should_check_cards
            && let Some((source, field)) = edge.source
            && heap_memory.is_old(source.0)
            && heap_memory.cards.get_card(field.0).get_dirty_mask() & DIRTY_FOR_YOUNG == 0
        {
            let problem = "which is young, but the card is clean: a write barrier is missing";
            return Err(edge.to_corruption_error(problem));
        }
        Ok(true)
    };
    let (_, reachable_bytes) = trace_reachable_objects(heap_memory, roots, check_edge)?;
    Ok(reachable_bytes)
}

/// Checks the start bitmap: within `young_ranges`, an object must begin at every set bit.
/// Any pause may promote those ranges in place, and heap walks then begin at those
/// bits.
pub(crate) fn check_object_starts(
    heap_memory: &HeapMemory,
    young_ranges: &[AddressRange],
) -> Result<(), HeapError> {
    let block_ranges = young_ranges.iter().filter(|range| is_in_range(&heap_memory.block_range, range.start));
    let is_old = false;
    for range in
        block_ranges.flat_map(|range| heap_memory.get_live_bitmap().iter_ranges(range.clone(), is_old))
    {
        let set_ranges = heap_memory.start_bitmap.iter_ranges(range.clone(), true);
        let mut object_start = range.start;
        for recorded_start in set_ranges.flat_map(|set_range| set_range.step_by(OBJECT_ALIGNMENT)) {
            while object_start < recorded_start {
                object_start = heap_memory.shapes.get_object_range(Object(object_start)).end;
            }
            if object_start != recorded_start {
                return Err(HeapError::Corrupt(format!(
                    "the start bit at {recorded_start:#x} is set, but no young object begins there"
                )));
            }
        }
    }
    Ok(())
}
