//! Analyzes stored results, and reports the configurations side by side.
//!
//! A [`ComparisonReport`] is computed from the stored results alone. A *round* runs each configuration once,
//! and times from the same round are paired to estimate ratios and to test their significance. [`output`] only
//! renders the report.
//!
//! Each module uses only those on the lines below its own:
//!
//! ```text
//! output
//! analysis
//! ranking  changes  collector_cost
//! report
//! breakdown
//! measurements
//! ```

mod analysis;
mod breakdown;
mod changes;
mod collector_cost;
mod measurements;
pub mod output;
mod ranking;
mod report;

pub use report::ComparisonReport;
