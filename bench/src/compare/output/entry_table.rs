//! Builds tables whose first two columns are the program and the configuration.

use crate::compare::report::{ConfigurationEntry, ProgramReport, SET_APART_MARKER};
use stillpoint_report::table::Table;

/// The name of a row that aggregates all programs.
pub const ALL_PROGRAMS_LABEL: &str = "geometric mean";

/// The footnote for the cells of `format_change_with_significance`.
pub const NOISE_NOTE: &str = "Changes in parentheses are within noise.";

pub fn with_set_apart_note(table: Table) -> Table {
    table.with_cell_note(
        |cell| cell.ends_with(SET_APART_MARKER),
        "† is built to be a worst case, so no mean includes it.",
    )
}

/// Builds a table with the zero or more rows that `format_rows` returns for each configuration's results in
/// `programs`. `header` names the columns after the first two, separated by `|`.
pub fn build_entry_table<R: IntoIterator<Item = Vec<String>>>(
    title: &'static str,
    header: &str,
    note: &'static str,
    programs: &[ProgramReport],
    mut format_rows: impl FnMut(&ConfigurationEntry) -> R,
) -> Table {
    let mut table = Table::new(title, &format!("program|configuration|{header}"), note);
    for program in programs {
        for entry in &program.entries {
            for cells in format_rows(entry) {
                table.push_row(&[&program.mark_name(&program.display_name), &entry.configuration], cells);
            }
        }
    }
    with_set_apart_note(table)
}
