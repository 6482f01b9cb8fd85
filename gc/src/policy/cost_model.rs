//! The price of counted work, which is the only way in which the time of a running program reaches the policy.

use super::constants::NOMINAL_NANOSECONDS_PER_BYTE;
use std::time::Duration;

/// How a count of bytes is converted to time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CostModel {
    /// Each observation calibrates the price by the time that it took.
    Calibrated,
    /// The price is fixed, so decisions depend only on the counts.
    Nominal,
}

impl CostModel {
    /// Returns the cost of tracing or allocating `bytes`, which took `elapsed`.
    pub fn compute_cost(self, bytes: usize, elapsed: Duration) -> Duration {
        match self {
            Self::Calibrated => elapsed,
            Self::Nominal => Duration::from_nanos(bytes as u64 * NOMINAL_NANOSECONDS_PER_BYTE),
        }
    }
}
