//! Renders results: tables, charts, HTML pages, CSV, GC logs, traces and profiles.
//!
//! The modules are layers, listed from the bottom up. Each uses only those before it.
//!
//! | Module | Purpose |
//! | --- | --- |
//! | `units` | formats times, sizes, percentages and ratios |
//! | `csv` | CSV output in which no cell is a formula |
//! | `table` | tables of text cells |
//! | `terminal` | renders tables and paragraphs as text |
//! | `chart` | axes and series, as SVG |
//! | `dot_plot` | values with their intervals, as SVG |
//! | `page` | self-contained HTML pages |
//! | `event_log` | writes an engine's events as JSON lines, a HotSpot log or a Chrome trace |
//! | `profile` | renders a profile as tables and flame graphs |
//! | `replay` | renders what a collector did to the heap, as a page to step through |

pub mod units;

pub mod csv;

pub mod table;

pub mod terminal;

pub mod chart;

pub mod dot_plot;

pub mod page;

pub mod event_log;

pub mod profile;

pub mod replay;
