//! The schedule of the `stress` option, which forces frequent collections and steers them onto rare paths. The policy
//! knows nothing of it: a pause applies a [`StressStep`] on top of the policy's decision.

use crate::config::Marking;
use crate::events::CollectionKind;
use crate::memory::BLOCK_BYTES;
use crate::policy::MarkingStatus;

/// One pause in this many also traces the old generation. Halfway between two of those, a cycle in progress gets a
/// remark, whether it is ready or not.
const MARKING_PERIOD_PAUSES: u64 = 8;
/// Two consecutive young collections in this many get a budget that is meant to abort them.
const ABORT_PERIOD_PAUSES: u64 = 61;

/// The position of one forced collection in the schedule.
#[derive(Clone, Copy)]
pub(crate) struct StressStep {
    pub pause_index: u64,
}

impl StressStep {
    /// Returns the kind of collection that replaces the policy's choice, if any.
    pub fn select_kind(self, status: MarkingStatus, marking: Marking) -> Option<CollectionKind> {
        use CollectionKind::{Full, InitialMark, Old, Remark};
        let phase = self.pause_index % MARKING_PERIOD_PAUSES;
        let marking_kind = if marking == Marking::Stw { Old } else { InitialMark };
        let kinds = [marking_kind, Old, marking_kind, Full];
        match status {
            MarkingStatus::Idle(_) if phase == 0 => {
                Some(kinds[(self.pause_index / MARKING_PERIOD_PAUSES) as usize % kinds.len()])
            }
            MarkingStatus::InProgress if phase == MARKING_PERIOD_PAUSES / 2 => Some(Remark),
            _ => None,
        }
    }

    /// Returns the work that the young collection may do, if it is to abort. That varies from 0 to 4 blocks.
    pub fn get_young_work_limit(self) -> Option<usize> {
        let should_abort = self.pause_index % ABORT_PERIOD_PAUSES >= ABORT_PERIOD_PAUSES - 2;
        should_abort.then_some(self.pause_index as usize % 5 * BLOCK_BYTES)
    }

    /// Returns whether a trial deletion is to take all old objects, or else the recent ones, or `None` to skip it.
    pub fn select_trial_deletion(self) -> Option<bool> {
        [false, true, false].get(self.pause_index as usize % 7).copied()
    }

    /// Returns whether the pause is to update reference counts itself. Pauses follow each other too quickly for a
    /// worker, so only one in three leaves that work to run concurrently.
    pub fn should_count_in_pause(self) -> bool {
        !self.pause_index.is_multiple_of(3)
    }
}
