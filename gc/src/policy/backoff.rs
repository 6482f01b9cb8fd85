//! Exponential backoff for an option that has been unprofitable, such as aging survivors.

use super::constants::MAX_BACKOFF_COLLECTIONS;

/// The number of collections that skip the option doubles after each unprofitable trial. So the time to detect a
/// new program phase is proportional to the length of the previous one.
#[derive(Clone, Copy, Default)]
pub(super) struct Backoff {
    remaining_skip_count: u32,
    last_skip_count: u32,
}

impl Backoff {
    /// Returns whether the next collection skips the option.
    pub fn is_in_progress(self) -> bool {
        self.remaining_skip_count > 0
    }

    /// Counts one collection that has skipped the option.
    pub fn count_down(&mut self) {
        self.remaining_skip_count = self.remaining_skip_count.saturating_sub(1);
    }

    pub fn record_trial(&mut self, was_unprofitable: bool) {
        self.last_skip_count =
            if was_unprofitable { (2 * self.last_skip_count).clamp(1, MAX_BACKOFF_COLLECTIONS) } else { 0 };
        self.remaining_skip_count = self.last_skip_count;
    }
}
