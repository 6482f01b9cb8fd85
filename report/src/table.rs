//! Tables of plain text cells, which can be rendered for a terminal or as HTML.

/// The headings of the columns that contain text or names. All other columns contain quantities.
const TEXT_COLUMN_HEADINGS: &[&str] = &[
    "thread",
    "cause",
    "chart",
    "meaning",
    "definition",
    "running",
    "stopped at",
    "program",
    "configuration",
    "verdict",
    "function",
    "workload",
    "metric",
    "upper bound",
    "poll",
    "stops for",
    "location",
    "type",
    "hottest line",
];

/// What a footnote explains.
enum FootnoteSubject {
    /// The column with this heading.
    Column(&'static str),
    /// The cells that satisfy this predicate.
    Cells(fn(&str) -> bool),
}

/// A titled table of text cells.
pub struct Table {
    /// The heading above the table.
    pub title: &'static str,
    /// An explanation of the table's contents.
    pub note: String,
    /// The sentences that [`Self::compact`] appends to `note`, each if its subject is in the table.
    footnotes: Vec<(FootnoteSubject, &'static str)>,
    /// The column headings.
    pub header: Vec<String>,
    /// The cells of each row. An empty cell has no value.
    pub rows: Vec<Vec<String>>,
    /// For each row, text that is too long for a column and is shown below the row. The vector is empty if no
    /// row has a note.
    pub row_notes: Vec<String>,
}

/// Formats `value` with `format_value`. The cell is empty for `None`.
pub fn format_cell<T>(value: Option<T>, format_value: impl FnOnce(T) -> String) -> String {
    value.map_or_default(format_value)
}

impl Table {
    /// Creates a table with no rows. `header` contains the column headings, separated by `|`.
    pub fn new(title: &'static str, header: &str, note: &'static str) -> Self {
        Self {
            title,
            note: note.to_owned(),
            footnotes: Vec::new(),
            header: header.split('|').map(String::from).collect(),
            rows: Vec::new(),
            row_notes: Vec::new(),
        }
    }

    /// Adds each pair of a heading and a footnote, which is shown only if that column is.
    pub fn with_column_notes(mut self, notes: &[(&'static str, &'static str)]) -> Self {
        self.footnotes.extend(notes.iter().map(|&(heading, note)| (FootnoteSubject::Column(heading), note)));
        self
    }

    /// Adds a footnote that is shown only if some cell satisfies `is_subject`.
    pub fn with_cell_note(mut self, is_subject: fn(&str) -> bool, note: &'static str) -> Self {
        self.footnotes.push((FootnoteSubject::Cells(is_subject), note));
        self
    }

    /// Adds a footnote that is shown only if some cell is in parentheses.
    pub fn with_parenthesis_note(self, note: &'static str) -> Self {
        self.with_cell_note(
            |cell| cell.starts_with('(') && cell.ends_with(')') && cell.contains(char::is_numeric),
            note,
        )
    }

    /// Appends a row that consists of `names` followed by `cells`. A short row is padded with empty cells.
    pub fn push_row(&mut self, names: &[&str], cells: impl IntoIterator<Item = String>) {
        let mut row: Vec<_> = names.iter().map(|&name| name.to_owned()).chain(cells).collect();
        row.resize(self.header.len(), String::new());
        self.rows.push(row);
    }

    /// Removes the columns that are empty or zero throughout, selects the footnotes, and clears each cell of the first
    /// column that repeats the cell above it. Returns `None` if the table has no rows.
    pub fn compact(mut self) -> Option<Self> {
        if self.rows.is_empty() {
            return None;
        }
        for column in (1..self.header.len()).rev() {
            let is_quantity = !self.is_text_column(column);
            let is_void = |cell: &str| cell.is_empty() || (is_quantity && matches!(cell, "0" | "0 B"));
            if self.rows.iter().all(|row| is_void(&row[column])) {
                self.header.remove(column);
                for row in &mut self.rows {
                    row.remove(column);
                }
            }
        }
        let is_present = |subject: &FootnoteSubject| match *subject {
            FootnoteSubject::Column(heading) => self.header.iter().any(|present| present == heading),
            FootnoteSubject::Cells(is_subject) => self.rows.iter().flatten().any(|cell| is_subject(cell)),
        };
        let footnotes =
            self.footnotes.iter().filter(|(subject, _)| is_present(subject)).map(|&(_, note)| note);
        self.note =
            Vec::from_iter([self.note.as_str()].into_iter().chain(footnotes)).join(" ").trim().to_owned();
        for row_index in (1..self.rows.len()).rev() {
            if self.rows[row_index][0] == self.rows[row_index - 1][0] {
                self.rows[row_index][0].clear();
            }
        }
        Some(self)
    }

    /// Returns whether `column` contains text, which is left-aligned. Numbers are right-aligned.
    pub fn is_text_column(&self, column: usize) -> bool {
        TEXT_COLUMN_HEADINGS.contains(&self.header[column].as_str())
    }
}
