//! The `stillpoint` command.
//!
//! The modules are layers, listed from the bottom up. Each uses only those before it.
//!
//! | Module | Purpose |
//! | --- | --- |
//! | `allocator` | the global allocator |
//! | `console` | blocking writers for the standard streams |
//! | `signals` | termination signals |
//! | `failure` | error messages and exit statuses |
//! | `compatibility` | `stillpoint FILE` for `stillpoint run FILE`, and hints for Wasmtime's options |
//! | `files` | checks, opens and writes inputs and outputs |
//! | `sandbox` | keeps the code cache and source maps safe from a Wasm program's writes |
//! | `value_parsers` | parsers of option values |
//! | `engine_options` | the options that configure an engine |
//! | `program_options` | the options that name a module and its arguments |
//! | `lessons` | the programs of the tutorial |
//! | `launch` | runs a program in this process, with a timeout and signal handling |
//! | `run` | `stillpoint run` |
//! | `profile` | `stillpoint profile` |
//! | `visualize` | `stillpoint visualize` |
//! | `inspect` | `stillpoint inspect` |
//! | `wast` | `stillpoint wast` |
//! | `raw_engine_args` | engine options as text, for child processes; the lowest layer that uses the bench crate |
//! | `safepoints` | `stillpoint safepoints` |
//! | `workloads` | `stillpoint workloads` |
//! | `report` | `stillpoint report` |
//! | `compare` | `stillpoint compare` |

mod allocator;

mod console;

mod signals;

mod failure;

mod compatibility;

mod files;

mod sandbox;

mod value_parsers;

mod engine_options;

mod program_options;

mod lessons;

mod launch;

mod run;

mod profile;

mod visualize;

mod inspect;

mod wast;

mod raw_engine_args;

mod safepoints;

mod workloads;

mod report;

mod compare;

use clap::{CommandFactory, Parser, Subcommand};
use failure::CommandError;
use std::io::Write;

/// Runs WebAssembly GC programs as native code, under a garbage collector of your choice.
#[derive(Parser)]
#[command(name = "stillpoint", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a module; `stillpoint FILE` does the same
    Run(run::RunOptions),
    /// Run a module, and show where its time and memory go
    Profile(profile::ProfileOptions),
    /// Run a module, and write a page that replays what the collector did to the heap
    Visualize(visualize::VisualizeOptions),
    /// Compare collectors side by side
    Compare(Box<compare::CompareOptions>),
    /// Show stored results, without running anything
    Report(report::ReportOptions),
    /// Run generated programs, and report those with the worst pauses and memory use
    Workloads(workloads::WorkloadsOptions),
    /// Measure time to safepoint
    Safepoints(safepoints::SafepointsOptions),
    /// Show a function's IR and machine code, with its polls, barriers and stack maps marked
    Inspect(inspect::InspectOptions),
    /// Run the specification's test scripts
    Wast(wast::WastOptions),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

/// Parses the process's arguments. A request for help or the version is printed, and returned as an error with
/// exit status 0.
fn parse_command_line() -> Result<Command, CommandError> {
    let arguments = compatibility::insert_implicit_run(std::env::args_os().collect());
    match Cli::try_parse_from(arguments) {
        Ok(cli) => Ok(cli.command),
        Err(error) => {
            let message = compatibility::add_wasmtime_hint(error);
            console::print_usage(&message)?;
            Err(CommandError::from_exit_status(message.exit_code()))
        }
    }
}

fn dispatch_command() -> Result<(), CommandError> {
    signals::catch_sigxfsz()?;
    match parse_command_line()? {
        Command::Run(options) => run::run_command(options),
        Command::Profile(options) => profile::run_command(options),
        Command::Visualize(options) => visualize::run_command(options),
        Command::Safepoints(options) => safepoints::run_command(options),
        Command::Compare(options) => compare::run_command(*options),
        Command::Report(options) => report::run_command(options),
        Command::Workloads(options) => workloads::run_command(options),
        Command::Inspect(options) => inspect::run_command(options),
        Command::Wast(options) => wast::run_command(options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "stillpoint", &mut script);
            Ok(console::stdout().write_all(&script)?)
        }
    }
}

fn main() {
    allocator::restore_thp_setting();
    let exit_status = match dispatch_command() {
        Ok(()) => 0,
        Err(error) => error.print_and_get_status(),
    };
    std::process::exit(exit_status);
}
