//! Renders self-contained HTML pages, which use no network. Maud escapes all interpolated text.

use crate::chart::get_color_class;
use crate::table::Table;
use maud::{DOCTYPE, Markup, PreEscaped, html};

/// The labels of a page's series. The index of a label selects its color.
pub struct Legend(pub Vec<String>);

impl Legend {
    /// Renders `label`, preceded by a swatch of its color if it is in the legend.
    pub fn render_swatch(&self, label: &str) -> Markup {
        let color_index = self.0.iter().position(|legend_label| legend_label == label);
        html! {
            @if let Some(color_index) = color_index {
                i class={ "swatch " (get_color_class(color_index)) } {}
            }
            (label)
        }
    }

    /// Renders every label with its color.
    pub fn render(&self) -> Markup {
        html! {
            p.legend {
                @for label in &self.0 {
                    span { (self.render_swatch(label)) }
                }
            }
        }
    }

    /// Renders `cell`, which is in `column` of `table`. A cell that names a series has a color swatch.
    fn render_cell(&self, table: &Table, column: usize, cell: &str) -> Markup {
        let heading = table.header[column].as_str();
        // `page.css` colors a comparison's verdict, such as `faster`, by its `data-verdict` attribute.
        let verdict = (heading == "verdict").then_some(cell);
        // The series of a page are the engine configurations or the kinds of poll that it compares.
        let is_series_label = matches!(heading, "configuration" | "poll");
        html! {
            td.text[table.is_text_column(column)] data-verdict=[verdict] {
                @if is_series_label { (self.render_swatch(cell)) } @else { (cell) }
            }
        }
    }

    /// Renders `table`, without the columns before `first_column`. `Table::compact` clears a repeated first
    /// cell, so a row with text there begins a group of rows, and has the CSS class `first`.
    pub fn render_table(&self, table: &Table, first_column: usize) -> Markup {
        html! {
            div.scroll {
                table {
                    thead {
                        tr {
                            @for (column, heading) in table.header.iter().enumerate().skip(first_column) {
                                th.text[table.is_text_column(column)] { (heading) }
                            }
                        }
                    }
                    tbody {
                        @for (row_index, row) in table.rows.iter().enumerate() {
                            tr.first[!row[0].is_empty()] {
                                @for (column, cell) in row.iter().enumerate().skip(first_column) {
                                    (self.render_cell(table, column, cell))
                                }
                            }
                            @if let Some(row_note) = table.row_notes.get(row_index) {
                                tr { td.remark colspan=(row.len() - first_column) { (row_note) } }
                            }
                        }
                    }
                }
            }
        }
    }

    /// Renders a section for each of `tables` that has rows.
    pub fn render_table_sections(&self, tables: impl IntoIterator<Item = Table>) -> Markup {
        html! {
            @for table in tables.into_iter().filter_map(Table::compact) {
                section { h2 { (table.title) } p.note { (table.note) } (self.render_table(&table, 0)) }
            }
        }
    }
}

/// Renders a complete HTML document. Its header has the name of the generating `command`, followed by `heading`.
pub fn render_page(command: &str, heading: Markup, body: Markup) -> String {
    let scripts = &[];
    render_page_with_scripts(command, heading, body, scripts)
}

/// Like [`render_page`], with `scripts` as JavaScript modules. A page without any may run no script at all.
pub fn render_page_with_scripts(
    command: &str,
    heading: Markup,
    body: Markup,
    scripts: &[&'static str],
) -> String {
    let script_policy = if scripts.is_empty() { "" } else { "; script-src 'unsafe-inline'" };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content={ "default-src 'none'; style-src 'unsafe-inline'" (script_policy) };
                title { (command) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header { p.brand { (command) } (heading) }
                (body)
                @for script in scripts {
                    script type="module" { (PreEscaped(script)) }
                }
            }
        }
    };
    page.into_string()
}
