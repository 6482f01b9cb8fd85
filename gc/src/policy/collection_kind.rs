//! Selects the kind of collection for a pause, and the reason that its event reports.

use crate::config::Marking;
use crate::events::{CollectionKind, CollectionReason};
use crate::mutator::LARGE_OBJECT_THRESHOLD_BYTES;

/// What has requested a pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CollectionCause {
    /// An allocation of this many bytes cannot proceed without one.
    Allocation(usize),
    /// An explicit request for a young collection.
    Young,
    /// Concurrent work needs a pause, and can wait no longer for a young collection.
    Timeout,
    /// An explicit request to begin a marking cycle, unless one is in progress.
    Marking,
    /// Like `Marking`, because almost nothing has been allocated for a while.
    Idle,
    /// The `stress` option forces a collection after a fixed number of allocations.
    Stress,
    /// An explicit request for a full collection.
    Full,
    /// The young generation must be emptied, so that the heap can switch to another collector.
    ModeSwitch,
}

impl CollectionCause {
    /// Returns the size of the allocation that must fit after the collection, or 0 if there is none.
    pub fn get_requested_bytes(self) -> usize {
        if let Self::Allocation(size) = self { size } else { 0 }
    }

    /// Returns the reason for a collection that does no more than this cause requires.
    pub fn get_reason(self) -> CollectionReason {
        match self {
            Self::Allocation(..=LARGE_OBJECT_THRESHOLD_BYTES) => CollectionReason::SpaceFull,
            Self::Allocation(_) => CollectionReason::LargeAllocation,
            Self::Young | Self::Marking | Self::Full => CollectionReason::Requested,
            Self::Timeout => CollectionReason::Timeout,
            Self::Idle => CollectionReason::Idle,
            Self::Stress => CollectionReason::Stress,
            Self::ModeSwitch => CollectionReason::ModeSwitch,
        }
    }

    /// Returns whether this cause requests a collection of the old generation regardless of its growth.
    pub fn requests_marking(self) -> bool {
        matches!(self, Self::Marking | Self::Idle)
    }
}

/// The state of an old generation's marking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MarkingStatus {
    /// No cycle is in progress. Holds the reason if one is due.
    Idle(Option<CollectionReason>),
    InProgress,
    ReadyForRemark,
}

pub(crate) fn select_collection(
    cause: CollectionCause,
    status: MarkingStatus,
    marking: Marking,
) -> (CollectionKind, CollectionReason) {
    let marking_kind =
        if marking == Marking::Stw { CollectionKind::Old } else { CollectionKind::InitialMark };
    match status {
        _ if cause == CollectionCause::Full => (CollectionKind::Full, cause.get_reason()),
        MarkingStatus::ReadyForRemark => (CollectionKind::Remark, CollectionReason::MarkingComplete),
        MarkingStatus::Idle(_) if cause.requests_marking() => (marking_kind, cause.get_reason()),
        MarkingStatus::Idle(Some(reason)) => (marking_kind, reason),
        MarkingStatus::Idle(None) | MarkingStatus::InProgress => (CollectionKind::Young, cause.get_reason()),
    }
}
