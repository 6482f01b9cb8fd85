//! Recovers a peak of live data that ended shortly before a heap walk.
//!
//! A structure that only a local refers to dies at that local's last use, and no event marks that moment. Each
//! allocation sample therefore also copies the roots in the thread's frames. The copies are weak: they keep
//! nothing alive, and are valid only until the next pause. Until then, a heap walk can trace from them to
//! objects that have died.
//!
//! Every object that such a trace reaches was either live when the roots were copied, or has been allocated
//! since. The latter may be garbage that was never live at the same time as the former, such as the consumed
//! nodes of a queue. A copy is therefore used only if it reaches far more dead bytes than have been allocated
//! since.

use super::cpu_sampler::MAX_SAMPLE_FRAMES;
use crate::heap_inspection::ObjectGraph;
use crate::vm::calls::trampolines::ExitFrame;
use crate::vm::threads::mutator::MutatorThread;
use std::collections::VecDeque;
use stillpoint_gc::{HeapInspector, Object, ObjectSet, RootSet, StackScan};

/// The number of copies that are retained, over all threads. A new copy evicts the oldest.
const MAX_STACK_COPIES: usize = 64;
/// A copy must reach this many dead bytes for each byte allocated since it was taken, which bounds the share
/// of those bytes that may never have been live together.
const MIN_DEAD_RATIO: usize = 8;
/// A copy must reach this many dead bytes beyond those that `MIN_DEAD_RATIO` requires. A smaller structure is
/// a short-lived temporary, and including it would only distort the heap walk's exact counts of live objects.
const MIN_DEAD_BYTES: usize = 64 << 10;

/// A word that was a root of the frame at `pc`.
struct RootWord {
    pc: usize,
    word: usize,
    /// Whether the word is known to be a reference. Otherwise it is an ambiguous root.
    is_exact: bool,
}

/// The roots of one thread's innermost frames at one moment, outermost first.
pub(super) struct StackCopy {
    roots: Vec<RootWord>,
    /// The heap's pause count when the copy was taken. The copy is valid while that is unchanged.
    pause_count: u64,
    /// A lower bound on the bytes that all threads had allocated when the copy was taken.
    allocated_bytes: usize,
}

impl StackCopy {
    /// Copies the roots of the calling `thread`, whose runtime call at `exit_frame` has just allocated
    /// `new_object`. Returns `None` if the heap never collects, since the code then has no stack maps.
    pub fn capture(
        thread: &MutatorThread,
        exit_frame: &ExitFrame,
        new_object: usize,
        allocated_bytes: usize,
    ) -> Option<Self> {
        let stack_scan = thread.get_heap().get_stack_scan()?;
        let caller = thread.get_caller_frame(exit_frame);
        // The new object's fields may be the only references to the values that the frame passed to the allocator.
        let mut roots = vec![RootWord { pc: caller.pc, word: new_object, is_exact: true }];
        // SAFETY: `thread` is the calling thread, so its stack does not change during the walk.
        let walker = unsafe { thread.create_stack_walker() };
        // A frame's slots lie between its callee's frame record and its own.
        let mut frame_record = exit_frame.get_frame_record();
        let mut frame_roots = RootSet::default();
        if stack_scan == StackScan::Ambiguous {
            walker.report_registers(frame_record, &mut frame_roots);
        }
        for frame in thread.iter_frames(caller).take(MAX_SAMPLE_FRAMES) {
            walker.report_roots(frame_record..frame.fp, stack_scan, &mut frame_roots);
            frame_record = frame.fp;
            for slot in frame_roots.exact.drain(..) {
                roots.push(RootWord { pc: frame.pc, word: slot.load(), is_exact: true });
            }
            for root in frame_roots.ambiguous.drain(..) {
                roots.push(RootWord { pc: frame.pc, word: root.word, is_exact: false });
            }
        }
        roots.reverse();
        Some(Self { roots, pause_count: thread.get_heap().get_pause_count(), allocated_bytes })
    }
}

/// The latest copies of all threads, oldest first.
#[derive(Default)]
pub(super) struct RecentRoots(VecDeque<StackCopy>);

/// Roots that are no longer on any stack.
#[derive(Default)]
pub(super) struct FormerRoots {
    /// For each root, the code address of the frame that held it, and its object.
    pub objects: Vec<(usize, Object)>,
    /// The size of the objects that are reachable only from these roots.
    pub dead_bytes: usize,
}

impl RecentRoots {
    pub fn push(&mut self, copy: StackCopy) {
        if self.0.len() == MAX_STACK_COPIES {
            self.0.pop_front();
        }
        self.0.push_back(copy);
    }

    /// Discards every copy. It must be called before any store's code or types are freed.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Finds the former roots of large structures that are not in `live_graph`. `allocated_bytes` is the
    /// total that all threads have allocated so far.
    ///
    /// # Safety
    /// `heap` must be the heap that the copies were taken from, and `pause_count` its current pause count.
    pub unsafe fn find_former_roots(
        &self,
        heap: &HeapInspector,
        live_graph: &ObjectGraph,
        pause_count: u64,
        allocated_bytes: usize,
    ) -> FormerRoots {
        let resolve_root = |root: &RootWord| {
            if root.is_exact {
                // SAFETY: the word was an exact root, and no pause has moved or freed its object since.
                unsafe { heap.resolve_reference(root.word) }
            } else {
                heap.find_containing_object(root.word)
            }
        };
        let mut former_roots = FormerRoots::default();
        let mut visited = ObjectSet::default();
        let mut try_mark_dead = |object: Object| !live_graph.contains(object) && visited.insert(object);
        for copy in self.0.iter().rev().filter(|copy| copy.pause_count == pause_count) {
            let root_objects: Vec<_> =
                copy.roots.iter().filter_map(|root| Some((root.pc, resolve_root(root)?))).collect();
            let mut worklist = Vec::new();
            for &(_, object) in &root_objects {
                if try_mark_dead(object) {
                    worklist.push(object);
                }
            }
            let mut dead_bytes = 0;
            while let Some(object) = worklist.pop() {
                let visit_field = |_, target| {
                    if try_mark_dead(target) {
                        worklist.push(target);
                    }
                };
                let all_offsets = 0..usize::MAX;
                // SAFETY: `heap` produced `object`, from a root or from a field.
                dead_bytes += unsafe { heap.scan_object(object, all_offsets, visit_field) };
            }
            let bytes_since_copy = allocated_bytes - copy.allocated_bytes;
            if dead_bytes >= MIN_DEAD_BYTES + MIN_DEAD_RATIO * bytes_since_copy {
                former_roots.objects.extend(root_objects);
                former_roots.dead_bytes += dead_bytes;
            }
        }
        former_roots
    }
}
