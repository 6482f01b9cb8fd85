//! The audit tables: false retention, the frames that cause it, and floating garbage.
//!
//! A *retainer* is a code location whose frames hold ambiguous roots that cause false retention. The *excess*
//! is the number of falsely retained bytes. A *semi-conservative* trace starts from ambiguous roots too, and a
//! *fully conservative* one also scans objects without their type information.

use super::entry_table::build_entry_table;
use crate::compare::report::ProgramReport;
use stillpoint::events::{ObjectTotals, Retainer};
use stillpoint_report::table::{Table, format_cell};
use stillpoint_report::units::{format_bytes, format_percent};

/// The maximum number of retainers that are listed for each run. The JSON output has all of them.
const MAX_LISTED_RETAINERS: usize = 3;

pub fn get_function_name(retainer: &Retainer) -> &str {
    if retainer.location.function.is_empty() { "(unknown)" } else { &retainer.location.function }
}

/// Returns `excess_bytes` over `live_bytes`, unless nothing is live.
pub fn compute_share_of_live(excess_bytes: usize, live_bytes: usize) -> Option<f64> {
    (live_bytes > 0).then(|| excess_bytes as f64 / live_bytes as f64)
}

/// Names the retained types of `retainer`, each with its size and its path from the stale word.
pub fn describe_retained_types(retainer: &Retainer) -> impl Iterator<Item = String> {
    retainer.types.iter().map(|ty| {
        let path = Vec::from_iter(["a stale word"].into_iter().chain(ty.path.iter().map(String::as_str)))
            .join(" > ");
        format!(
            "{} in {} of {}, held by {path}",
            format_byte_count(ty.totals.bytes),
            ty.totals.objects,
            ty.name
        )
    })
}

fn format_byte_count(byte_count: usize) -> String {
    format_bytes(byte_count as f64)
}

/// Formats the bytes of `totals`, with its object count in parentheses.
fn format_totals(totals: ObjectTotals) -> String {
    format!("{} ({})", format_byte_count(totals.bytes), totals.objects)
}

fn build_false_retention_table(programs: &[ProgramReport]) -> Table {
    let header =
        "audits|exact|semi-conservative|fully conservative|excess|share of live|mean excess|added to peak";
    let note =
        "Bytes (and objects) reached from each kind of root, at the audited safepoint with the most excess.";
    let column_notes = [
        ("share of live", "The share is the excess over the live data, which is what the exact roots reach."),
        (
            "added to peak",
            "What false retention adds to the peak live data, it adds to the heap that the program needs.",
        ),
    ];
    build_entry_table("False retention", header, note, programs, |entry| {
        let audit = entry.get_audit()?;
        let worst = audit.worst_safepoint?;
        Some(vec![
            audit.safepoint_count.to_string(),
            format_totals(worst.exact),
            format_totals(worst.semi_conservative),
            worst.fully_conservative.map_or_default(format_totals),
            format_byte_count(worst.get_excess_bytes()),
            format_cell(compute_share_of_live(worst.get_excess_bytes(), worst.exact.bytes), format_percent),
            format_byte_count(audit.total_excess_bytes / audit.safepoint_count),
            format_byte_count(audit.get_peak_excess_bytes()),
        ])
    })
    .with_column_notes(&column_notes)
}

fn format_retainer_row(retainer: &Retainer) -> Vec<String> {
    vec![
        get_function_name(retainer).to_owned(),
        format!("{:#x}", retainer.location.offset),
        retainer.words.to_string(),
        format_totals(retainer.retained),
    ]
}

fn build_retainer_table(programs: &[ProgramReport]) -> Table {
    let note = "The frames whose ambiguous words retained the most bytes (and objects), each at its worst \
                safepoint. The offset is that of the frame's current instruction in the module's binary.";
    let mut type_notes = Vec::new();
    let mut table =
        build_entry_table("Retaining frames", "function|offset|words|retained", note, programs, |entry| {
            let Some(audit) = entry.get_audit() else { return Vec::new() };
            let retainers = audit.retainers.iter().take(MAX_LISTED_RETAINERS);
            type_notes.extend(
                retainers
                    .clone()
                    .map(|retainer| Vec::from_iter(describe_retained_types(retainer)).join("; ")),
            );
            retainers.map(format_retainer_row).collect()
        });
    table.row_notes = type_notes;
    table
}

fn build_floating_garbage_table(programs: &[ProgramReport]) -> Table {
    let note = "Old objects that a marking cycle retained although no root, exact or ambiguous, reached them when \
                it ended. A run with no marking cycle has no row.";
    build_entry_table("Floating garbage", "markings|mean|max|share of marked", note, programs, |entry| {
        let totals = entry.get_audit()?.floating_garbage;
        if totals.marking_count == 0 {
            return None;
        }
        Some(vec![
            totals.marking_count.to_string(),
            format_byte_count(totals.unreachable_bytes / totals.marking_count),
            format_byte_count(totals.max_unreachable_bytes),
            format_percent(totals.unreachable_bytes as f64 / totals.marked_bytes.max(1) as f64),
        ])
    })
}

pub fn build_tables(programs: &[ProgramReport]) -> [Table; 3] {
    [
        build_false_retention_table(programs),
        build_retainer_table(programs),
        build_floating_garbage_table(programs),
    ]
}
