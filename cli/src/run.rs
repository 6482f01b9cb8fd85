//! `stillpoint run`: runs a program, and optionally records its statistics and events.

mod outputs;

use crate::engine_options::EngineOptions;
use crate::failure::CommandError;
use crate::launch::{LaunchOptions, OutputGuard};
use clap::Args;
use outputs::RunOutputOptions;

#[derive(Args)]
pub struct RunOptions {
    #[command(flatten)]
    launch: LaunchOptions,
    #[command(flatten)]
    outputs: RunOutputOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

pub fn run_command(options: RunOptions) -> Result<(), CommandError> {
    let mut loaded_program = options.launch.load_program(&options.engine.to_config())?;
    // The guard completes the output files when the run ends, even if a termination signal ends it.
    let output_guard = if options.outputs.has_outputs() {
        Some(OutputGuard::new(|| options.outputs.open_outputs(&mut loaded_program))?)
    } else {
        None
    };
    loaded_program.run(output_guard)
}
