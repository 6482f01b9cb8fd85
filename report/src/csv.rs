//! CSV that a spreadsheet can open safely.

use stillpoint::text::escape_unprintable;

/// Escapes untrusted `text` for a cell. A spreadsheet evaluates a cell that starts like a formula even if it is
/// quoted, so such a cell is prefixed with an apostrophe.
pub fn escape_text(text: &str) -> String {
    let text = escape_unprintable(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

/// Formats `value` as a cell, which is empty for `None`.
pub fn format_optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Formats `rows` as CSV with a header line. Each row is a list of pairs of a heading and a cell. The first row
/// has every column, and a shorter row is padded with empty cells.
pub fn format_rows(rows: &[Vec<(impl AsRef<str>, String)>]) -> String {
    let Some(first_row) = rows.first() else { return String::new() };
    let mut writer = csv::Writer::from_writer(Vec::new());
    let headings = first_row.iter().map(|(heading, _)| heading.as_ref());
    writer.write_record(headings).expect("writing to a `Vec` cannot fail");
    for row in rows {
        let cells = (0..first_row.len()).map(|column| row.get(column).map_or("", |(_, cell)| cell));
        writer.write_record(cells).expect("all records have the same length");
    }
    let bytes = writer.into_inner().expect("writing to a `Vec` cannot fail");
    String::from_utf8(bytes).expect("all cells are UTF-8")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_text_neutralizes_formula_prefixes() {
        assert_eq!(
            ["=1", " +1", "-1", "@a", "\t=1", "\r=1", "a-b"].map(escape_text),
            ["'=1", "' +1", "'-1", "'@a", r"\t=1", r"\r=1", "a-b"]
        );
    }
}
