//! `stillpoint profile`: runs a program under the sampling profiler, and reports its time and memory use.
//!
//! A *site* is an allocation site. The heap's *peak* is the snapshot with the most live bytes among the
//! profiler's periodic heap walks.

use crate::console;
use crate::engine_options::EngineOptions;
use crate::failure::{CommandError, EXIT_FAILURE};
use crate::files::OutputDestination;
use crate::launch::{LaunchOptions, LoadedProgram, OutputFinalizer, OutputGuard};
use clap::Args;
use std::io::Write;
use std::path::PathBuf;
use stillpoint::Config;
use stillpoint_report::profile::ProfileReport;

/// The minimum row count of a table in the HTML report. It exceeds the default of `--top`, since a page scrolls.
const MIN_HTML_ROWS: usize = 12;

#[derive(Args)]
pub struct ProfileOptions {
    #[command(flatten)]
    launch: LaunchOptions,
    #[command(flatten)]
    outputs: ProfileOutputOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Report")]
struct ProfileOutputOptions {
    /// How many types and sites to show, and half the number of functions
    #[arg(long, value_name = "N", default_value_t = 5)]
    top: usize,
    /// Write an HTML page with flame graphs, and with live data over time
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the samples for pprof
    #[arg(long, value_name = "FILE")]
    pprof: Option<PathBuf>,
    /// Write the objects at the heap's peak for Chrome's DevTools; name it *.heapsnapshot
    #[arg(long, value_name = "FILE")]
    heap_snapshot: Option<PathBuf>,
}

impl ProfileOutputOptions {
    /// Opens the output files, and returns the closure that writes them and prints the report when the run
    /// ends or a termination signal arrives.
    fn open_outputs(&self, loaded_program: &mut LoadedProgram) -> Result<OutputFinalizer, CommandError> {
        let registry = &mut loaded_program.registry;
        let html_destination = registry.add_output("--html", self.html.as_deref())?;
        let pprof_destination = registry.add_output("--pprof", self.pprof.as_deref())?;
        let snapshot_destination = registry.add_output("--heap-snapshot", self.heap_snapshot.as_deref())?;

        let html_file = html_destination.map(OutputDestination::open_report).transpose()?;
        let pprof_file = pprof_destination.map(OutputDestination::open_report).transpose()?;
        let snapshot_file = snapshot_destination.map(OutputDestination::open_report).transpose()?;
        let engine = loaded_program.engine.clone();
        let module_name = loaded_program.module_paths[0].display().to_string();
        let row_count = self.top;
        Ok(Box::new(move || {
            // After a signal the program is still running, so the current heap may be its peak.
            engine.sample_heap();
            let profile = engine.profile()?;
            let report = ProfileReport::from_profile(&profile);
            // The files are written first, so that a closed standard output does not lose them.
            let html_result = html_file.map_or(Ok(()), |file| {
                file.write_text(&report.to_html(&module_name, row_count.max(MIN_HTML_ROWS)))
            });
            let pprof_result =
                pprof_file.map_or(Ok(()), |file| file.write_with(|writer| profile.write_pprof(writer)));
            let snapshot_result = match (snapshot_file, &profile.peak) {
                (None, _) => Ok(()),
                (Some(file), Some(snapshot)) => file.write_with(|writer| snapshot.write(writer)),
                (Some(_), None) => Err(CommandError::new(
                    EXIT_FAILURE,
                    "there is no snapshot for --heap-snapshot, since the heap could not be walked",
                )),
            };
            write!(console::stdout(), "\n{}", report.to_text(row_count))?;
            html_result.and(pprof_result).and(snapshot_result)
        }))
    }
}

pub fn run_command(options: ProfileOptions) -> Result<(), CommandError> {
    let config = Config { profile: true, ..options.engine.to_config() };
    let mut loaded_program = options.launch.load_program(&config)?;
    let output_guard = OutputGuard::new(|| options.outputs.open_outputs(&mut loaded_program))?;
    loaded_program.run(Some(output_guard))
}
