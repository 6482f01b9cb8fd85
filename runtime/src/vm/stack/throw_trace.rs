//! Records the frames that recent exceptions were thrown from, for the backtrace of one that is never caught.
//!
//! Walking the whole stack at each throw would slow the exceptions that are caught. So a trace holds only the
//! frames that the search for a handler has passed anyway. If the handler throws the exception again, as a
//! `finally` clause does, the next search passes the frames further out, and appends them to the trace.
//!
//! A `ThrowSite` is an odd word that identifies a throwing instruction, with its bytecode offset in the upper
//! half. A new exception holds the site that created it.

use crate::vm::stack::walk::MAX_BACKTRACE_FRAMES;
use stillpoint_jit::ThrowSite;

/// The size of a thread's ring. A trace is kept until this many other handlers have caught an exception.
const TRACE_COUNT: usize = 16;

/// Identifies an active call. The return address distinguishes it from most other calls at the same depth.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct FrameId {
    pub fp: usize,
    pub return_address: usize,
}

/// The frame and the call site at which an exception was caught.
#[derive(Clone, Copy, Default)]
pub(crate) struct CatchRecord {
    pub frame: FrameId,
    /// The return address of the call that threw.
    pub pc: usize,
    /// The exception's address, which is valid while the heap's count of pauses is `pause_count`.
    pub exception_address: usize,
    pub pause_count: u64,
}

/// The history of one exception.
#[derive(Default)]
pub(crate) struct ThrowTrace {
    /// The value that replaces the [`ThrowSite`] in the exception object, so that a rethrow finds this trace:
    /// the same bytecode offset, and an even serial number. The bits of a site are odd, so the two cannot be
    /// confused.
    pub id: usize,
    /// The `throw` that created the exception.
    pub first_site: ThrowSite,
    /// Whether the trace began at a rethrow, as it does if compiled code caught the first throw without
    /// calling the runtime. The rethrow's frames then stand in for those of the first throw.
    pub began_at_rethrow: bool,
    /// The site of the last throw, or `None` if that was the host's.
    pub last_site: Option<ThrowSite>,
    /// The return address of the last throw's call into the runtime.
    last_pc: usize,
    /// A return address in each frame of the first throw, innermost first. Those of the last throw's callers
    /// begin at `last_throw_start_index`, and also belong to the first throw unless `first_throw_end_index`
    /// is set.
    return_addresses: Vec<usize>,
    last_throw_start_index: usize,
    /// The end of the first throw's frames, if later entries do not continue them: for example, after a
    /// rethrow from a frame other than the one that caught the exception.
    first_throw_end_index: Option<usize>,
    /// Where the exception was last caught.
    pub catch: CatchRecord,
}

impl ThrowTrace {
    /// Records that the exception is thrown again, at `pc` in `frame`.
    #[inline]
    pub fn record_rethrow(&mut self, site: Option<ThrowSite>, pc: usize, frame: FrameId) {
        let length = self.return_addresses.len();
        // The callers of this throw extend the frames of the first throw, unless the host is throwing,
        // `frame` is not the one that caught the exception, or a backtrace has no room for more frames.
        if site.is_none() || frame != self.catch.frame || length > MAX_BACKTRACE_FRAMES {
            self.first_throw_end_index.get_or_insert(length);
        }
        self.return_addresses.truncate(self.first_throw_end_index.unwrap_or(length));
        self.last_throw_start_index = self.return_addresses.len();
        self.last_site = site;
        self.last_pc = pc;
    }

    /// Appends the next outer frame.
    #[inline]
    pub fn push_caller(&mut self, return_address: usize) {
        if self.return_addresses.len() - self.last_throw_start_index < MAX_BACKTRACE_FRAMES {
            self.return_addresses.push(return_address);
        }
    }

    /// Returns the return addresses of the first throw, and whether its outer frames are unknown.
    pub fn get_first_throw_frames(&self) -> (&[usize], bool) {
        let end_index = self.first_throw_end_index.unwrap_or(self.return_addresses.len());
        (&self.return_addresses[..end_index], self.first_throw_end_index.is_some())
    }

    /// Returns the return addresses of the last throw.
    pub fn get_last_throw_frames(&self) -> impl Iterator<Item = usize> {
        let caller_addresses = &self.return_addresses[self.last_throw_start_index..];
        std::iter::once(self.last_pc).chain(caller_addresses.iter().copied())
    }
}

/// One thread's traces.
#[derive(Default)]
pub(crate) struct ThrowTraceRing {
    /// A ring, which is empty until the first throw.
    #[expect(clippy::vec_box, reason = "a throw swaps two traces")]
    traces: Vec<Box<ThrowTrace>>,
    /// The trace of the exception that was thrown last.
    current_index: usize,
    /// The trace that was begun last.
    newest_index: usize,
    /// The lower half of the newest trace's ID. It is always even.
    serial_number: u32,
}

impl ThrowTraceRing {
    /// Returns the trace of the exception that was thrown last. There must be one.
    #[inline]
    pub fn get_current_trace(&mut self) -> &mut ThrowTrace {
        &mut self.traces[self.current_index]
    }

    /// Returns the catch of the exception that was thrown last.
    #[inline]
    pub fn get_last_catch(&self) -> Option<&CatchRecord> {
        self.traces.get(self.current_index).map(|trace| &trace.catch)
    }

    /// Makes the trace with `id` the current one. Returns false if it is no longer in the ring.
    #[inline]
    pub fn select_trace(&mut self, id: usize) -> bool {
        if self.traces.get(self.current_index).is_some_and(|trace| trace.id == id) {
            return true;
        }
        let Some(index) = self.traces.iter().position(|trace| trace.id == id) else { return false };
        self.current_index = index;
        true
    }

    #[cold]
    fn allocate_traces(&mut self) {
        self.traces.resize_with(TRACE_COUNT, Box::default);
        // An exception can be thrown again on another thread, whose serial numbers should differ.
        self.serial_number = fastrand::u32(..) & !1;
    }

    /// Begins the trace of an exception that was created at `first_site`, and is now thrown at `last_site`.
    #[inline]
    pub fn begin_trace(&mut self, first_site: ThrowSite, last_site: Option<ThrowSite>, pc: usize) {
        if self.traces.is_empty() {
            self.allocate_traces();
        }
        // If the two newest exceptions were caught at the same call site and frame, the older one's trace is
        // reused. So a loop that throws and catches does not evict the other traces.
        let previous_index = (self.newest_index + TRACE_COUNT - 1) % TRACE_COUNT;
        let previous_catch = &self.traces[previous_index].catch;
        let newest_catch = &self.traces[self.newest_index].catch;
        if previous_catch.pc == newest_catch.pc && previous_catch.frame.fp == newest_catch.frame.fp {
            self.traces.swap(previous_index, self.newest_index);
        } else {
            self.newest_index = (self.newest_index + 1) % TRACE_COUNT;
        }
        self.current_index = self.newest_index;
        self.serial_number = self.serial_number.wrapping_add(2);
        let trace = &mut self.traces[self.current_index];
        trace.id = (first_site.get_offset() as usize) << u32::BITS | self.serial_number as usize;
        trace.first_site = first_site;
        trace.began_at_rethrow = last_site != Some(first_site);
        trace.last_site = last_site;
        trace.last_pc = pc;
        trace.return_addresses.clear();
        trace.return_addresses.push(pc);
        trace.last_throw_start_index = 1;
        trace.first_throw_end_index = None;
    }
}
