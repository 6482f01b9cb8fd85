//! `stillpoint report`: presents the benchmark results that `compare --out` has stored. `compare` uses the
//! same presentation options.

use crate::console;
use crate::failure::{CommandError, EXIT_FAILURE, EXIT_USAGE};
use crate::files::{self, FileRegistry, OutputDestination};
use clap::Args;
use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use stillpoint_bench::StoredResults;
use stillpoint_bench::compare::{ComparisonReport, output};

#[derive(Args)]
pub struct ReportOptions {
    /// The directory in which `compare --out` stored the results
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Leave these programs out of the report
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    exclude: Vec<String>,
    #[command(flatten)]
    presentation: PresentationOptions,
}

#[derive(Args)]
#[group(id = "presentation")]
pub struct PresentationOptions {
    /// Show what has changed since the results in DIR
    #[arg(long, value_name = "DIR")]
    against: Option<PathBuf>,
    /// Print every table, and not only the summary
    #[arg(long, conflicts_with_all = ["json", "csv"])]
    details: bool,
    /// Print JSON instead of tables
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV instead of tables
    #[arg(long)]
    csv: bool,
    /// Write an HTML page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// Everything that presenting results needs. It is opened before an experiment runs, so that errors come early.
pub struct ReportPresenter {
    /// The report on the results in the `--against` directory, and that directory's name.
    earlier_report: Option<(ComparisonReport, String)>,
    html_file: Option<files::ReportFile>,
    render_report: fn(&ComparisonReport) -> String,
}

/// Protects the results that are stored in `directory` from being overwritten.
pub fn register_result_files(registry: &mut FileRegistry, directory: &Path) {
    for name in StoredResults::FILE_NAMES {
        registry.add_input(&directory.join(name));
    }
}

impl PresentationOptions {
    pub fn open_presenter(&self, registry: &mut FileRegistry) -> Result<ReportPresenter, CommandError> {
        let mut earlier_report = None;
        if let Some(directory) = &self.against {
            register_result_files(registry, directory);
            let report = ComparisonReport::from_results(&StoredResults::open(directory)?);
            earlier_report = Some((report, directory.display().to_string()));
        }
        let html_destination = registry.add_output("--html", self.html.as_deref())?;
        let html_file = html_destination.map(OutputDestination::open_report).transpose()?;
        let render_report = if self.json {
            output::render_json
        } else if self.csv {
            output::render_csv
        } else if self.details {
            output::render_detailed_text
        } else {
            output::render_text
        };
        Ok(ReportPresenter { earlier_report, html_file, render_report })
    }
}

impl ReportPresenter {
    /// Returns each program's minimum heap in the `--against` results, if there are any: the smallest heap
    /// limit, in bytes, in which all configurations ran it. A new experiment reuses them, so that both have
    /// equal heaps.
    pub fn get_minimum_heaps(&self) -> HashMap<String, u64> {
        self.earlier_report.as_ref().map_or_default(|(report, _)| report.get_minimum_heaps())
    }

    /// Writes and prints the report on `results`, and returns an error if it describes a failure.
    pub fn present_results(self, results: &StoredResults) -> Result<(), CommandError> {
        let mut report = ComparisonReport::from_results(results);
        if let Some((earlier_report, directory_name)) = &self.earlier_report {
            report = report.with_changes_since(earlier_report, directory_name);
        }
        // The file is written first, so that a closed standard output does not lose it.
        let html_result =
            self.html_file.map_or(Ok(()), |file| file.write_text(&output::render_html(&report)));
        console::stdout().write_all((self.render_report)(&report).as_bytes())?;
        html_result?;
        match report.describe_failure() {
            Some(message) => Err(CommandError::new(EXIT_FAILURE, message)),
            None => Ok(()),
        }
    }
}

pub fn run_command(options: ReportOptions) -> Result<(), CommandError> {
    let mut results = StoredResults::open(&options.directory)?;
    results.exclude_programs(&options.exclude).map_err(|error| CommandError::new(EXIT_USAGE, error))?;
    let mut registry = FileRegistry::default();
    register_result_files(&mut registry, &options.directory);
    let presenter = options.presentation.open_presenter(&mut registry)?;
    presenter.present_results(&results)
}
