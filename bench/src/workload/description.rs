//! Formats the one-line description of a workload that reports show.
//!
//! In each phase of a workload, every busy thread allocates garbage and *survivors*, which it stores in a
//! container. `phase.rs` describes the parameters.

use super::Workload;
use super::generator::ThreadParameters;
use super::phase::{ItemKind, ItemParameters, Phase, StackParameters, Stage, StorePattern};
use std::fmt::{self, Display};
use stillpoint_report::units::{format_bytes, format_percent};

/// A stack with fewer frames has little effect on a collector, so the description omits it.
const MIN_DESCRIBED_STACK_DEPTH: u64 = 1000;

impl Display for ItemParameters {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let element_type = match self.kind {
            ItemKind::Cell => return formatter.write_str("cells"),
            ItemKind::Record => return formatter.write_str("records"),
            ItemKind::Numbers => "i64",
            ItemKind::References => "ref",
        };
        if self.length_growth > 0 {
            write!(formatter, "{element_type}[{}..{}]", self.length, self.length + self.length_growth)
        } else {
            write!(formatter, "{element_type}[{}]", self.length)
        }
    }
}

fn write_stores(formatter: &mut fmt::Formatter, stage: &Stage) -> fmt::Result {
    let Stage { store_pattern, stores_per_step, bulk_store_length, .. } = *stage;
    if stores_per_step == 0 {
        return Ok(());
    }
    write!(formatter, ", {stores_per_step}× ")?;
    match store_pattern {
        StorePattern::Swap => formatter.write_str("swap"),
        StorePattern::Old => formatter.write_str("store old"),
        StorePattern::Young => formatter.write_str("store young"),
        StorePattern::Fill => write!(formatter, "fill {bulk_store_length}"),
        StorePattern::Copy => write!(formatter, "copy {bulk_store_length}"),
    }
}

fn write_stack(formatter: &mut fmt::Formatter, stack: StackParameters) -> fmt::Result {
    if stack.depth < MIN_DESCRIBED_STACK_DEPTH {
        return Ok(());
    }
    // "down" means that the work is distributed over all frames, and "under" that the deepest frame does it
    // all.
    let preposition = if stack.is_gradual { "down" } else { "under" };
    let exit_note = if stack.exits_by_exception { " and throws" } else { "" };
    write!(formatter, ", {preposition} {} frames{exit_note}", stack.depth)
}

impl Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let work_stage = &self.work_stage;
        let peak_size = format_bytes(self.compute_peak_bytes() as f64);
        let shape = format!("{:?}", self.shape).to_lowercase();
        write!(formatter, "{peak_size} {shape} of {}", work_stage.survivor)?;
        // A phase with a store array mostly writes references into it and allocates little, so its garbage and
        // its survival rate are omitted.
        if self.store_array_length == 0 {
            if work_stage.garbage != work_stage.survivor {
                write!(formatter, " among {}", work_stage.garbage)?;
            }
            write!(formatter, ", {} survive", format_percent(work_stage.compute_survival_rate()))?;
        }
        write_stores(formatter, work_stage)?;
        write_stack(formatter, self.stack)?;
        // One in `retention_period` of the container's items stays live until the program ends.
        match self.retention_period {
            0 => Ok(()),
            1 => formatter.write_str(", keeps all"),
            period => write!(formatter, ", keeps 1 in {period}"),
        }
    }
}

impl Workload {
    /// Describes the workload's live data, threads and phases in one line.
    pub fn describe(&self) -> String {
        let ThreadParameters { busy_count, blocked_count, blocked_stack_depth } = self.threads;
        let mut text = format!("{} live", format_bytes(self.compute_peak_live_bytes() as f64));
        if blocked_count > 0 {
            text += &format!(", {blocked_count} threads blocked under {blocked_stack_depth} frames");
        }
        if busy_count > 1 {
            text += &format!(", {busy_count} busy threads with each");
        }
        let phases: Vec<_> = self.phases.iter().map(Phase::to_string).collect();
        format!("{text}: {}", phases.join("; "))
    }
}
