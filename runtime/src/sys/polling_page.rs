//! The polling page, and the three ways to arm a safepoint poll.
//!
//! Each thread has a *poll word*, whose value is the address of a readable page while its poll is disarmed.
//!
//! - With [`PollKind::Flag`], a poll tests the word, so arming stores zero in it.
//! - Otherwise a poll loads from the address in the word, so arming points the word at an inaccessible page.
//! - With [`PollKind::Mprotect`], a stop request arms all threads at once by protecting the readable page.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use stillpoint_gc::memory::{PAGE_BYTES, Reservation, ReservationPurpose};
use stillpoint_jit::PollKind;

/// Two pages: the disarmed page, which is normally readable, and the armed page, which never is.
///
/// Stores to poll words are relaxed. The fences in [`crate::vm::safepoint`] order them with the stop
/// requests.
pub(crate) struct PollingPage {
    poll_kind: PollKind,
    pages: Reservation,
}

impl PollingPage {
    pub fn new(poll_kind: PollKind) -> io::Result<Self> {
        // If the reservation fails, the error names this purpose.
        let purpose = ReservationPurpose::with_fixed_size("polls");
        let pages = Reservation::new_inaccessible(2 * PAGE_BYTES, purpose)?;
        let polling_page = Self { poll_kind, pages };
        polling_page.pages.commit_range(polling_page.get_disarmed_page())?;
        Ok(polling_page)
    }

    fn get_disarmed_page(&self) -> Range<usize> {
        let start = self.pages.get_address_range().start;
        start..start + PAGE_BYTES
    }

    /// Returns the value of a poll word that makes polls fire.
    pub fn get_armed_value(&self) -> usize {
        let armed_page_address = self.get_disarmed_page().end;
        if self.poll_kind == PollKind::Flag { 0 } else { armed_page_address }
    }

    /// Makes the polls of the thread that owns `poll_word` fire.
    pub fn arm_poll(&self, poll_word: &AtomicUsize) {
        poll_word.store(self.get_armed_value(), Relaxed);
    }

    pub fn disarm_poll(&self, poll_word: &AtomicUsize) {
        poll_word.store(self.get_disarmed_page().start, Relaxed);
    }

    /// Arms the polls of the threads that own `poll_words`. Each disarms its own word when it handles the
    /// poll.
    pub fn arm_all_polls<'a>(&self, poll_words: impl Iterator<Item = &'a AtomicUsize>) {
        if self.poll_kind == PollKind::Mprotect {
            self.set_readable(false);
        } else {
            for poll_word in poll_words {
                self.arm_poll(poll_word);
            }
        }
    }

    /// Undoes the page protection of [`Self::arm_all_polls`], if it used any.
    pub fn disarm_all_polls(&self) {
        if self.poll_kind == PollKind::Mprotect {
            self.set_readable(true);
        }
    }

    fn set_readable(&self, is_readable: bool) {
        let result = if is_readable {
            self.pages.commit_range(self.get_disarmed_page())
        } else {
            // SAFETY: only polls load from the page, and the signal handler expects their faults.
            unsafe { self.pages.make_inaccessible(self.get_disarmed_page()) }
        };
        result.expect("a mapped page can be protected");
    }
}
