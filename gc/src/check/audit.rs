//! The retention audit, which measures what ambiguous words retain that exact roots would not.
//!
//! 1. Trace from the live stack words: those that compiled code may still read. They stand in for the exact
//!    roots, so the audit needs no stack maps, and the frames are the same as in a run without the audit.
//! 2. Extend the trace from each ambiguous word in turn, innermost frame first. An object is attributed to
//!    the first word that reaches it, and that word's frame is its *retainer*.

use super::ObjectSet;
use super::retained_types::RetainedTypes;
use crate::events::{ObjectTotals, Retainer, Retention};
use crate::memory::is_in_range;
use crate::mutator::{FrameSelection, StackScan, WorldStopped};
use crate::object::{ExactScanner, FieldSlot, HeapMemory, Object, ObjectScanner};
use crate::trace::ObjectFinder;

/// A trace that can be extended with more roots, and reports what each extension adds.
struct ReachabilityTracer<'a> {
    heap_memory: &'a HeapMemory,
    visited_objects: ObjectSet,
    /// The size of the old objects in `visited_objects`.
    old_bytes: usize,
}

impl<'a> ReachabilityTracer<'a> {
    fn new(heap_memory: &'a HeapMemory) -> Self {
        Self { heap_memory, visited_objects: ObjectSet::default(), old_bytes: 0 }
    }

    /// Traces from `roots`, and returns the count and size of the objects that no earlier call has visited.
    fn trace_from_roots<S: ObjectScanner>(
        &mut self,
        scanner: S,
        roots: impl IntoIterator<Item = usize>,
    ) -> ObjectTotals {
        self.trace_and_visit(scanner, roots, |_, _| {})
    }

    /// Like [`Self::trace_from_roots`]. Passes each new object to `visit`, with the object and the field through which
    /// it was reached.
    fn trace_and_visit<S: ObjectScanner>(
        &mut self,
        scanner: S,
        roots: impl IntoIterator<Item = usize>,
        mut visit: impl FnMut(Object, Option<(Object, FieldSlot)>),
    ) -> ObjectTotals {
        let heap_memory = self.heap_memory;
        let mut pending_references = Vec::from_iter(roots.into_iter().map(|reference| (reference, None)));
        let mut newly_visited = ObjectTotals::default();
        while let Some((reference, source)) = pending_references.pop() {
            let object = Object(reference);
            if !is_in_range(&heap_memory.heap_range, reference) || !self.visited_objects.insert(object) {
                continue;
            }
            visit(object, source);
            let header = object.load_header();
            let shape = heap_memory.shapes.get(header.get_shape_id());
            let object_bytes = shape.get_object_bytes(header);
            newly_visited += ObjectTotals { objects: 1, bytes: object_bytes };
            if heap_memory.is_old(reference) {
                self.old_bytes += object_bytes;
            }
            shape.for_each_slot::<S>(object, header, |slot| {
                pending_references.push((scanner.resolve_reference(slot.load()), Some((object, slot))));
            });
        }
        newly_visited
    }
}

/// Returns the size of the old objects that `roots` reach.
pub(crate) fn measure_reachable_old_bytes(
    heap_memory: &HeapMemory,
    scanner: impl ObjectScanner,
    roots: impl Iterator<Item = usize>,
) -> usize {
    let mut tracer = ReachabilityTracer::new(heap_memory);
    tracer.trace_from_roots(scanner, roots);
    tracer.old_bytes
}

/// Runs the retention audit. `should_scan_heap_conservatively` adds a separate trace, which treats every word
/// after an object's header as a possible reference.
pub(crate) fn measure_retention(
    finder: ObjectFinder,
    stopped_world: &WorldStopped,
    should_scan_heap_conservatively: bool,
) -> Retention {
    let live_roots = stopped_world.collect_roots(StackScan::LiveWords, Some(FrameSelection::All));
    let conservative_roots = stopped_world.collect_roots(StackScan::Ambiguous, Some(FrameSelection::All));
    // Each object that an ambiguous word points into, with the code address of the word's frame.
    let ambiguous_referents: Vec<(Object, usize)> = conservative_roots
        .ambiguous
        .iter()
        .filter_map(|root| Some((finder.find_object(root.word)?, root.frame_pc)))
        .collect();
    // Both scans report stack words in `ambiguous`, and the roots outside the stacks in `exact`.
    let iter_non_stack_references = || live_roots.exact.iter().map(|slot| slot.load());
    let live_stack_references =
        live_roots.ambiguous.iter().filter_map(|root| finder.find_object(root.word)).map(Object::to_address);

    let mut tracer = ReachabilityTracer::new(finder.heap_memory);
    let exact =
        tracer.trace_from_roots(ExactScanner, iter_non_stack_references().chain(live_stack_references));
    let mut retention = Retention { exact, ..Retention::default() };
    let mut types_by_retainer = Vec::new();
    for &(object, frame_pc) in &ambiguous_referents {
        if tracer.visited_objects.contains(object) {
            continue;
        }
        let location = (stopped_world.resolve_location)(frame_pc).unwrap_or_default();
        let retainers = &mut retention.retainers;
        let index =
            retainers.iter().position(|retainer| retainer.location == location).unwrap_or_else(|| {
                retainers.push(Retainer { location, ..Retainer::default() });
                types_by_retainer.push(RetainedTypes::default());
                retainers.len() - 1
            });
        let add_object =
            |object, source| types_by_retainer[index].add_object(finder.heap_memory, object, source);
        let retained = tracer.trace_and_visit(ExactScanner, [object.0], add_object);
        retainers[index].words += 1;
        retainers[index].retained += retained;
        retention.ambiguous += retained;
    }
    for (retainer, types) in retention.retainers.iter_mut().zip(types_by_retainer) {
        retainer.types = types.list_largest(finder.heap_memory, stopped_world.names);
    }

    if should_scan_heap_conservatively {
        let ambiguous_references = ambiguous_referents.iter().map(|(object, _)| object.0);
        let roots = iter_non_stack_references().chain(ambiguous_references);
        // As a scanner, `finder` follows any word that points into an object.
        let total = ReachabilityTracer::new(finder.heap_memory).trace_from_roots(finder, roots);
        retention.conservative_heap_scan = Some(ObjectTotals {
            objects: total.objects - (retention.exact.objects + retention.ambiguous.objects),
            bytes: total.bytes - (retention.exact.bytes + retention.ambiguous.bytes),
        });
    }
    retention
}
