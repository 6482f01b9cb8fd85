//! The stack watermark, after JEP 376. The frames beyond it have not executed since the last pause, so a
//! young collection can skip those that it has already seen, and the marker can scan them concurrently.
//!
//! 1. Each pause sets the watermark at the innermost frame, by replacing that frame's return address.
//! 2. A return through that address enters the runtime, which advances the watermark by a few frames. So does
//!    an exception or a trap that unwinds past it. A tail call keeps its return address, and hence the
//!    watermark.
//! 3. The marker scans frames beyond the watermark while their thread runs. The watermark's lock keeps the
//!    thread from returning into them meanwhile, and the thread itself scans any that it reaches first.
//!
//! The stack grows downward, so the frames *below* an address are the inner ones, those *beyond* it are the
//! outer ones, and the stack's *end* is its highest address. A frame record is identified by its address. A
//! frame is *unscanned* while it is queued for the marker.

mod state;

use crate::vm::calls::trampolines;
use crate::vm::stack::walk::{FramePosition, StackWalker};
use crate::vm::threads::mutator::MutatorThread;
use parking_lot::Mutex;
use state::WatermarkState;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use stillpoint_gc::{FrameSelection, RootSet, StackScan, WORD_BYTES};
use stillpoint_jit::CodeSpace;

/// The number of frames by which a return advances the watermark. Entering the runtime costs about as much as
/// stepping over this many.
const FRAMES_PER_ADVANCE: usize = 64;
/// The number of frames that the marker scans each time that it holds a watermark's lock.
const FRAMES_PER_SCAN_STEP: usize = 512;

/// The watermark of one stack.
///
/// Its atomics change only under the lock, and only on the stack's thread or while that thread is stopped. So
/// that thread reads them without the lock, and they are relaxed.
pub(crate) struct StackWatermark {
    state: Mutex<WatermarkState>,
    /// The frame record whose return address has been replaced, or else the stack's end.
    frame_record: AtomicUsize,
    /// The original frame pointer and return address of that record.
    saved_frame_record: [AtomicUsize; 2],
    stack_end: usize,
}

fn get_return_address_slot(frame_record: usize) -> *mut usize {
    (frame_record + WORD_BYTES) as *mut usize
}

impl StackWatermark {
    pub fn new(stack_end: usize) -> Self {
        Self {
            state: Mutex::new(WatermarkState::new(stack_end)),
            frame_record: stack_end.into(),
            saved_frame_record: Default::default(),
            stack_end,
        }
    }

    /// Returns the frame that the call of `frame_record` returns to.
    ///
    /// # Safety
    /// `frame_record` must be on this stack, and its call must be in progress. The caller must be the stack's
    /// thread, or have stopped that thread, or hold the lock while `frame_record` is not below the watermark.
    #[inline]
    pub unsafe fn get_caller_frame(&self, frame_record: usize) -> FramePosition {
        let [fp, pc] = if frame_record == self.frame_record.load(Relaxed) {
            // The record itself is not read, since its thread may be returning through it.
            self.saved_frame_record.each_ref().map(|word| word.load(Relaxed))
        } else {
            // SAFETY: by the caller's contract, the record is valid and no thread is writing it.
            unsafe { (frame_record as *const [usize; 2]).read() }
        };
        FramePosition { pc, fp }
    }

    /// Moves the watermark to `new_record`, which may be the stack's end. `_locked_state` proves that the
    /// lock is held.
    ///
    /// # Safety
    /// As for [`Self::get_caller_frame`], but only on the stack's thread or while that thread is stopped.
    unsafe fn move_to_record(&self, _locked_state: &WatermarkState, new_record: usize) {
        let old_record = self.frame_record.load(Relaxed);
        let [saved_fp, saved_pc] = &self.saved_frame_record;
        if old_record != self.stack_end {
            // SAFETY: `old_record` is on this stack. Its call may have ended, but no other frame has reused
            // it.
            unsafe { get_return_address_slot(old_record).write(saved_pc.load(Relaxed)) };
        }
        if new_record != self.stack_end {
            let trampoline = trampolines::return_through_watermark as *const () as usize;
            // SAFETY: by the caller's contract, `new_record` is the record of a call in progress on this
            // stack.
            unsafe {
                saved_fp.store((new_record as *const usize).read(), Relaxed);
                saved_pc.store(get_return_address_slot(new_record).replace(trampoline), Relaxed);
            }
        }
        self.frame_record.store(new_record, Relaxed);
    }

    /// # Safety
    /// As for [`Self::get_caller_frame`], for as long as the result is used.
    unsafe fn create_stack_walker<'a>(&'a self, code_space: &'a CodeSpace) -> StackWalker<'a> {
        StackWalker { watermark: self, code_space, stack_end: self.stack_end }
    }

    /// Passes the roots of the unscanned frames below `end_record` to `shade`.
    fn scan_frames_below(
        walker: StackWalker,
        state: &mut WatermarkState,
        end_record: usize,
        scan: StackScan,
        shade: &dyn Fn(&RootSet),
    ) {
        let mut roots = RootSet::default();
        while let Some(frames) = state.take_unscanned_below(end_record) {
            walker.report_roots(frames, scan, &mut roots);
        }
        shade(&roots);
    }
}

/// The marker's work list of stacks that may have unscanned frames.
#[derive(Default)]
pub(crate) struct UnscannedStacks(Mutex<Vec<Arc<StackWatermark>>>);

impl UnscannedStacks {
    /// Passes the roots of a few frames to `shade`, and returns whether there may be more. The caller must
    /// prevent any pause during the call.
    pub fn scan_next_frames(
        &self,
        code_space: &CodeSpace,
        scan: StackScan,
        shade: &dyn Fn(&RootSet),
    ) -> bool {
        let mut stacks = self.0.lock();
        let Some(watermark) = stacks.last() else { return false };
        let mut state = watermark.state.lock();
        if let Some(frames) = state.unscanned_ranges.last() {
            // SAFETY: unscanned frames are beyond the watermark, and the lock is held. They keep their code
            // alive.
            let walker = unsafe { watermark.create_stack_walker(code_space) };
            let end_record = walker.skip_frames(frames.start, FRAMES_PER_SCAN_STEP);
            StackWatermark::scan_frames_below(walker, &mut state, end_record, scan, shade);
        } else {
            drop(state);
            stacks.pop();
        }
        true
    }

    /// Enqueues the frames of `threads` for the marker: all of them if `begins_cycle`, and otherwise those
    /// that have executed since they were last enqueued.
    ///
    /// # Safety
    /// The world must be stopped.
    pub unsafe fn enqueue_stacks(&self, threads: &[Arc<MutatorThread>], begins_cycle: bool) {
        let mut stacks = self.0.lock();
        stacks.clear();
        for thread in threads {
            let mut state = thread.watermark.state.lock();
            let frames = thread.get_innermost_frame_record()..thread.watermark.stack_end;
            state.enqueue_for_marking(frames, begins_cycle);
            if !state.unscanned_ranges.is_empty() {
                stacks.push(thread.watermark.clone());
            }
        }
    }

    /// Discards all unscanned frames.
    pub fn clear(&self) {
        let mut stacks = self.0.lock();
        for watermark in stacks.drain(..) {
            watermark.state.lock().unscanned_ranges.clear();
        }
    }
}

impl MutatorThread {
    /// # Safety
    /// This must be the calling thread, or be stopped, for as long as the result is used.
    pub unsafe fn create_stack_walker(&self) -> StackWalker<'_> {
        // SAFETY: by the caller's contract, the stack's frames do not execute while the walker is used.
        unsafe { self.watermark.create_stack_walker(&self.get_runtime().code_space) }
    }

    /// Calls `visit` with each range of frames in `selection`. The thread must be stopped.
    pub fn visit_frame_ranges(&self, selection: FrameSelection, mut visit: impl FnMut(Range<usize>)) {
        let state = self.watermark.state.lock();
        match selection {
            FrameSelection::All => visit(self.get_innermost_frame_record()..self.watermark.stack_end),
            FrameSelection::MayReferenceYoung => {
                visit(self.get_innermost_frame_record()..state.old_only_start)
            }
            FrameSelection::Unscanned => {
                for frames in &state.unscanned_ranges {
                    visit(frames.clone());
                }
            }
        }
    }

    /// Sets the watermark at the innermost frame, at the end of a pause. `leaves_young_objects` is false if
    /// the pause has promoted every survivor.
    ///
    /// # Safety
    /// The thread must be stopped.
    pub unsafe fn reset_watermark(&self, leaves_young_objects: bool) {
        let mut state = self.watermark.state.lock();
        let innermost_record = self.get_innermost_frame_record();
        // The watermark is at `unchanged_start`, so it need not move if the two are equal.
        if state.unchanged_start != innermost_record {
            // SAFETY: the thread is stopped, by the caller's contract, and the record is that of its call
            // into the runtime.
            unsafe { self.watermark.move_to_record(&state, innermost_record) };
        }
        state.reset_after_pause(innermost_record, leaves_young_objects);
    }

    /// Prepares the calling thread, which is running, to resume in the frame that the call of `frame_record`
    /// returns to. The frames below are discarded.
    #[inline]
    pub fn advance_watermark_for_unwind(&self, frame_record: usize) {
        debug_assert!(self.status.is_running());
        if self.watermark.frame_record.load(Relaxed) <= frame_record {
            self.advance_watermark(frame_record);
        }
    }

    /// Handles a return through the watermark, on the calling thread.
    pub fn on_watermark_return(&self) {
        self.advance_watermark(self.watermark.frame_record.load(Relaxed));
    }

    /// Moves the watermark to [`FRAMES_PER_ADVANCE`] frames beyond `frame_record`, after scanning those
    /// frames if the marker has not.
    #[cold]
    fn advance_watermark(&self, frame_record: usize) {
        debug_assert!(self.status.is_running());
        let watermark = &*self.watermark;
        // SAFETY: this is the calling thread.
        let walker = unsafe { self.create_stack_walker() };
        let new_record = walker.skip_frames(frame_record, FRAMES_PER_ADVANCE);
        let mut state = watermark.state.lock();
        // The frames below `frame_record` are being discarded, and need no scan.
        while state.take_unscanned_below(frame_record).is_some() {}
        // Only a pause adds unscanned frames, so an empty list stays empty.
        if !state.unscanned_ranges.is_empty() {
            // The lock order is the heap's lock, and then the watermark's.
            drop(state);
            let scan_frames = |scan, shade: &dyn Fn(&RootSet)| {
                StackWatermark::scan_frames_below(
                    walker,
                    &mut watermark.state.lock(),
                    new_record,
                    scan,
                    shade,
                )
            };
            // SAFETY: the thread is running, and the roots are from its own frames.
            unsafe { self.get_heap().process_unscanned_frames(scan_frames) };
            state = watermark.state.lock();
        }
        state.advance_to(new_record);
        // SAFETY: this is the calling thread, and the walker found `new_record` on its stack.
        unsafe { watermark.move_to_record(&state, new_record) };
    }
}
