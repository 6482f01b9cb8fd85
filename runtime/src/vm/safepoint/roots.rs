//! Enumerates the roots of a stopped world for the collector.
//!
//! `StackScan` selects how frames are scanned: by stack maps (`Exact`), as all their words and the saved
//! registers that their tier uses (`Ambiguous`), or as only the words that the code may still read (`LiveWords`).

use crate::vm::safepoint::ThreadRegistry;
use crate::vm::stack::watermark::UnscannedStacks;
use stillpoint_gc::{FrameSelection, RootSet, RootSource, StackScan};

pub(crate) struct SafepointRoots<'a> {
    registry: &'a ThreadRegistry,
    /// The stacks whose frames the concurrent marker has yet to scan.
    unscanned_stacks: &'a UnscannedStacks,
}

impl<'a> SafepointRoots<'a> {
    /// # Safety
    /// Every thread in `registry` must stay stopped while the result lives.
    pub unsafe fn new(registry: &'a ThreadRegistry, unscanned_stacks: &'a UnscannedStacks) -> Self {
        Self { registry, unscanned_stacks }
    }
}

impl RootSource for SafepointRoots<'_> {
    fn report_non_stack_roots(&self, scan: StackScan, roots: &mut RootSet) {
        for store in &self.registry.stores {
            store.report_roots(&mut roots.exact);
        }
        for thread in &self.registry.threads {
            // `runtime_roots` are the references that Rust code holds. A thread has saved registers only
            // while it has an exit frame.
            roots.exact.extend(thread.runtime_roots.borrow().iter());
            if scan == StackScan::Ambiguous && !thread.exit_frame.get().is_null() {
                // SAFETY: `thread` is stopped, by the contract of `new`.
                let walker = unsafe { thread.create_stack_walker() };
                walker.report_registers(thread.get_innermost_frame_record(), roots);
            }
        }
    }

    fn report_frame_roots(&self, selection: FrameSelection, scan: StackScan, roots: &mut RootSet) {
        for thread in &self.registry.threads {
            // SAFETY: `thread` is stopped, by the contract of `new`.
            let walker = unsafe { thread.create_stack_walker() };
            thread.visit_frame_ranges(selection, |frames| match scan {
                StackScan::LiveWords => walker.report_live_words(frames, roots),
                _ => walker.report_roots(frames, scan, roots),
            });
        }
    }

    fn get_frame_bytes(&self, selection: FrameSelection) -> usize {
        let mut total_bytes = 0;
        for thread in &self.registry.threads {
            thread.visit_frame_ranges(selection, |frames| total_bytes += frames.len());
        }
        total_bytes
    }

    /// Queues frames for concurrent scanning: all of them at the initial mark (`begins_cycle`), and otherwise
    /// those that have run since they were last queued.
    fn defer_frames_to_marker(&self, begins_cycle: bool) {
        // SAFETY: the world is stopped, by the contract of `new`.
        unsafe { self.unscanned_stacks.enqueue_stacks(&self.registry.threads, begins_cycle) }
    }

    fn mark_all_frames_scanned(&self) {
        self.unscanned_stacks.clear();
    }

    /// Called at the end of a pause. `leaves_young_objects` is false if the pause has promoted every
    /// survivor.
    fn reset_watermarks(&self, leaves_young_objects: bool) {
        for thread in &self.registry.threads {
            // SAFETY: `thread` is stopped, by the contract of `new`.
            unsafe { thread.reset_watermark(leaves_young_objects) };
        }
    }
}
