//! Renders tables and paragraphs as plain text.

use crate::table::Table;
use comfy_table::{CellAlignment, LineStyle, TableStyle};
use stillpoint::text::escape_unprintable;

/// The width at which paragraphs are wrapped, in terminal columns.
const LINE_WIDTH: usize = 110;
/// The number of spaces between the columns of a table.
const COLUMN_GAP: u16 = 2;
/// The lines of a table that precede its first row: the column headings and the rule below them.
const HEADER_LINE_COUNT: usize = 2;
const HANGING_INDENT: &str = "  ";
const ROW_NOTE_INDENT: &str = "    ";

/// Escapes `text`, wraps it to [`LINE_WIDTH`], and appends a newline.
fn wrap_text(text: &str, initial_indent: &str, subsequent_indent: &str) -> String {
    let options = textwrap::Options::new(LINE_WIDTH)
        .initial_indent(initial_indent)
        .subsequent_indent(subsequent_indent)
        .break_words(false);
    textwrap::fill(&escape_unprintable(text), options) + "\n"
}

/// Wraps `text` to the report's width, with a hanging indent.
pub fn render_paragraph(text: &str) -> String {
    wrap_text(text, "", HANGING_INDENT)
}

/// Aligns the headings and the cells of `table` in columns.
fn lay_out_table(table: &Table) -> comfy_table::Table {
    let mut layout = comfy_table::Table::new();
    layout.load_style(TableStyle::new().header_separator(LineStyle::none().fill('─')));
    layout.set_header(&table.header);
    layout.add_rows(table.rows.iter().map(|row| row.iter().map(|cell| escape_unprintable(cell))));
    for (index, column) in layout.column_iter_mut().enumerate() {
        let left_padding = if index == 0 { 0 } else { COLUMN_GAP };
        column.set_padding((left_padding, 0));
        let alignment = if table.is_text_column(index) { CellAlignment::Left } else { CellAlignment::Right };
        column.set_cell_alignment(alignment);
    }
    layout
}

/// Renders `table` with its title, each row's note below that row, and the table's own note at the end.
pub fn render_table(table: &Table) -> String {
    let mut text = format!("{}\n\n", table.title);
    for (line_index, line) in lay_out_table(table).lines().enumerate() {
        text += line.trim_end();
        text.push('\n');
        if let Some(row_index) = line_index.checked_sub(HEADER_LINE_COUNT)
            && let Some(row_note) = table.row_notes.get(row_index)
            && !row_note.is_empty()
        {
            text += &wrap_text(row_note, ROW_NOTE_INDENT, ROW_NOTE_INDENT);
        }
    }
    if table.note.is_empty() { text } else { text + &render_paragraph(&table.note) }
}

/// Renders the `tables` that have rows, separated by blank lines.
pub fn render_tables(tables: impl IntoIterator<Item = Table>) -> String {
    join_sections(tables.into_iter().filter_map(Table::compact).map(|table| render_table(&table)))
}

/// Renders `paragraphs` with no blank line between them.
pub fn render_paragraphs(paragraphs: &[String]) -> String {
    paragraphs.iter().map(|paragraph| render_paragraph(paragraph)).collect()
}

/// Separates those of `sections` that are not empty by blank lines.
pub fn join_sections(sections: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(sections.into_iter().filter(|section| !section.is_empty())).join("\n")
}

/// Renders `tables`, and then each of `paragraph_groups`.
pub fn render_document(tables: impl IntoIterator<Item = Table>, paragraph_groups: &[Vec<String>]) -> String {
    let groups = paragraph_groups.iter().map(|paragraphs| render_paragraphs(paragraphs));
    join_sections([render_tables(tables)].into_iter().chain(groups))
}
