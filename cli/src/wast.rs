//! `stillpoint wast`: runs test scripts in the specification's format.

use crate::console;
use crate::engine_options::EngineOptions;
use crate::failure::{CommandError, EXIT_FAILURE};
use crate::files;
use clap::Args;
use std::io::{LineWriter, Write};
use std::path::{Path, PathBuf};
use stillpoint::text::escape_and_truncate;
use stillpoint::{Engine, Error, script};

#[derive(Args)]
pub struct WastOptions {
    /// The scripts to run
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    engine: EngineOptions,
}

fn run_script_file(engine: &Engine, path: &Path) -> Result<script::Outcome, Error> {
    let bytes = files::read_input(path)?;
    script::run(engine, &stillpoint::text::decode(&bytes)?)
}

pub fn run_command(options: WastOptions) -> Result<(), CommandError> {
    let engine = Engine::new(&options.engine.to_config())?;
    let mut stdout = LineWriter::new(console::stdout());
    let mut passed_count = 0;
    let mut failed_count = 0;
    for path in &options.files {
        // A script that cannot be read or parsed counts as one failure, on line 1.
        let outcome = run_script_file(&engine, path)
            .unwrap_or_else(|error| script::Outcome { passed: 0, failures: vec![(1, error.to_string())] });
        for (line_number, message) in &outcome.failures {
            writeln!(stdout, "{}:{line_number}: {message}", escape_and_truncate(path.display()))?;
        }
        passed_count += outcome.passed;
        failed_count += outcome.failures.len();
    }
    writeln!(stdout, "{passed_count} passed, {failed_count} failed")?;
    if failed_count == 0 { Ok(()) } else { Err(CommandError::from_exit_status(EXIT_FAILURE)) }
}
