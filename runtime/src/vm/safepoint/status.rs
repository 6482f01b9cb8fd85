//! The two atomics through which a mutator synchronizes with *requesters*: the threads that ask it to stop,
//! to trap or to acknowledge a handshake.
//!
//! This is Dekker's pattern. A requester posts its request, fences, and loads `is_running`. The thread sets
//! `is_running`, fences, and loads the requests. At least one of them sees the other's store.

// Imported through the parent module, so that `tests/model.rs` can compile this file with loom's atomics.
use super::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicBool, AtomicU8, fence};

/// A request that a thread handles at its next poll. Each value is one bit.
#[derive(Clone, Copy)]
pub(crate) enum PollRequest {
    /// Stay in a safe region until the requester clears the request.
    Stop = 1,
    /// Trap, to abort the current call.
    Interrupt = 2,
    /// Clear this request, and continue.
    Handshake = 4,
}

#[derive(Default)]
pub(crate) struct SafepointStatus {
    is_running: AtomicBool,
    request_bits: AtomicU8,
}

impl SafepointStatus {
    /// Posts `request`, and returns whether the thread may be running without having seen it.
    pub fn post_request(&self, request: PollRequest) -> bool {
        // Release pairs with the loads in `is_requested` and `has_any_request`.
        self.request_bits.fetch_or(request as u8, AcqRel);
        // Pairs with the fences in `try_leave_safe_region` and `has_any_request_after_fence`.
        fence(SeqCst);
        self.is_running()
    }

    /// Requests a handshake, and returns whether the thread's poll must be armed. A thread in a safe region has
    /// responded already. Its request is cleared, because it may resume at any time without reaching an armed poll.
    pub fn begin_handshake(&self) -> bool {
        let may_be_running = self.post_request(PollRequest::Handshake);
        if !may_be_running {
            self.clear_request(PollRequest::Handshake);
        }
        may_be_running
    }

    pub fn has_responded_to_handshake(&self) -> bool {
        !self.is_requested(PollRequest::Handshake) || !self.is_running()
    }

    /// Clears `request`, and returns whether it was posted.
    pub fn clear_request(&self, request: PollRequest) -> bool {
        // Release pairs with `is_requested`: a thread that resumes sees the collector's writes.
        let previous_bits = self.request_bits.fetch_and(!(request as u8), AcqRel);
        previous_bits & request as u8 != 0
    }

    #[inline]
    pub fn is_requested(&self, request: PollRequest) -> bool {
        // Acquire pairs with `post_request` and `clear_request`.
        self.request_bits.load(Acquire) & request as u8 != 0
    }

    #[inline]
    pub fn has_any_request(&self) -> bool {
        // Acquire pairs with `post_request` and `clear_request`.
        self.request_bits.load(Acquire) != 0
    }

    /// Tests for requests after the thread has disarmed its poll. If this test misses a request, the
    /// requester arms the poll after that disarming, so the next poll finds the request.
    pub fn has_any_request_after_fence(&self) -> bool {
        // Pairs with the fence in `post_request`.
        fence(SeqCst);
        self.has_any_request()
    }

    /// Returns whether the thread is running. Another thread may also see true during a stop, while
    /// [`Self::try_leave_safe_region`] is about to fail.
    pub fn is_running(&self) -> bool {
        // Acquire pairs with `enter_safe_region`: a thread that sees false also sees all earlier writes.
        self.is_running.load(Acquire)
    }

    #[inline]
    pub fn enter_safe_region(&self) {
        // Release pairs with the load in `is_running`.
        self.is_running.store(false, Release);
    }

    /// Leaves the safe region unless a stop is requested, and returns whether it did.
    #[inline]
    pub fn try_leave_safe_region(&self) -> bool {
        self.is_running.store(true, Relaxed);
        // Pairs with the fence in `post_request`.
        fence(SeqCst);
        let is_stop_requested = self.is_requested(PollRequest::Stop);
        if is_stop_requested {
            self.enter_safe_region();
        }
        !is_stop_requested
    }
}
