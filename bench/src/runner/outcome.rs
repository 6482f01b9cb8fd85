//! The outcome of a run: its measurements, or the failure that prevented them.

use serde::{Deserialize, Serialize};
use std::fmt::{self, Display};

/// The serialized form of `Result<T, RunFailure>` in an experiment's log of runs and in JSON reports.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunOutcome<T> {
    Measured(T),
    #[serde(rename = "problem")]
    Failed(RunFailure),
}

impl<T> RunOutcome<T> {
    pub fn as_measured(&self) -> Option<&T> {
        if let Self::Measured(value) = self { Some(value) } else { None }
    }

    pub fn as_measured_mut(&mut self) -> Option<&mut T> {
        if let Self::Measured(value) = self { Some(value) } else { None }
    }

    pub fn to_result(&self) -> Result<&T, RunFailure> {
        match self {
            Self::Measured(value) => Ok(value),
            Self::Failed(failure) => Err(failure.clone()),
        }
    }

    pub fn as_failure(&self) -> Option<&RunFailure> {
        if let Self::Failed(failure) = self { Some(failure) } else { None }
    }
}

impl<T> From<Result<T, RunFailure>> for RunOutcome<T> {
    fn from(result: Result<T, RunFailure>) -> Self {
        result.map_or_else(Self::Failed, Self::Measured)
    }
}

/// The category of a failure. Its display text is a value of the `status` column in CSV reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum RunFailureKind {
    #[error("trapped")]
    Trapped,
    #[error("ran out of heap")]
    OutOfMemory,
    #[error("timed out")]
    TimedOut,
    /// The process was terminated by a signal.
    #[error("crashed")]
    Crashed,
    /// Any other failure, such as a nonzero exit status without a trap.
    #[error("failed")]
    Failed,
    /// The standard output is malformed, or differs from that of Stillpoint's runs.
    #[error("printed something else")]
    #[serde(rename = "other_output")]
    OutputMismatch,
    #[error("gave a wrong checksum")]
    WrongChecksum,
    /// A peer does not support the benchmark, or the run was cancelled.
    #[error("skipped")]
    Skipped,
    #[error("not run yet")]
    Pending,
}

/// The reason that a run produced no measurements.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunFailure {
    pub kind: RunFailureKind,
    pub detail: String,
}

impl RunFailure {
    pub fn new(kind: RunFailureKind, detail: impl Display) -> Self {
        Self { kind, detail: detail.to_string() }
    }

    /// Creates the placeholder for runs that an unfinished experiment still has to execute.
    pub fn new_pending() -> Self {
        Self::new(RunFailureKind::Pending, "the experiment has not reached this run")
    }

    pub fn is_pending(&self) -> bool {
        self.kind == RunFailureKind::Pending
    }
}

impl Display for RunFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} ({})", self.kind, self.detail)
    }
}
