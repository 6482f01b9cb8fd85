//! `stillpoint inspect`: prints the Cranelift IR and the machine code of a module's functions.

use crate::console;
use crate::engine_options::EngineOptions;
use crate::failure::{CommandError, EXIT_USAGE};
use crate::files::read_module;
use crate::program_options::ProgramOptions;
use crate::sandbox;
use clap::Args;
use std::io::{LineWriter, Write};
use stillpoint::{Engine, Tier};
use stillpoint_launcher::Program;

/// If more functions than this are selected, only their indices and names are printed.
const MAX_SHOWN_FUNCTIONS: usize = 20;

#[derive(Args)]
#[command(mut_arg("command", |file| file.required(true)))]
pub struct InspectOptions {
    /// The function to show, by name, part of a name or index [default: all, or a list of them if there are many]
    #[arg(long, short, value_name = "NAME")]
    function: Option<String>,
    /// Run the program first, and optimize with its feedback
    #[arg(long)]
    run: bool,
    /// Omit Cranelift's IR
    #[arg(long)]
    no_clif: bool,
    #[command(flatten)]
    program: ProgramOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

/// Returns the `functions` whose index or name equals `pattern` or, if there are none, whose name contains it.
fn select_functions(
    mut functions: Vec<(u32, String)>,
    pattern: &str,
) -> Result<Vec<(u32, String)>, CommandError> {
    let is_exact_match = |(index, name): &(u32, String)| name == pattern || pattern.parse() == Ok(*index);
    if functions.iter().any(is_exact_match) {
        functions.retain(is_exact_match);
    } else {
        functions.retain(|(_, name)| name.contains(pattern));
    }
    if functions.is_empty() {
        return Err(CommandError::new(
            EXIT_USAGE,
            format_args!("the module defines no function `{pattern}`"),
        ));
    }
    Ok(functions)
}

pub fn run_command(options: InspectOptions) -> Result<(), CommandError> {
    let config = options.engine.to_config();
    let invocation = options.program.to_invocation().expect("clap requires a file");
    let writable_directories = sandbox::check_directories(&invocation, &config)?;
    let engine = Engine::new(&config)?;
    let module = read_module(&engine, &invocation.module_path)?;
    sandbox::preload_source_map(&module, &writable_directories)?;
    let mut functions: Vec<_> = module.functions().collect();
    if let Some(pattern) = &options.function {
        functions = select_functions(functions, pattern)?;
    }
    if options.run {
        let program =
            Program::new(module.clone(), invocation).map_err(|error| CommandError::new(EXIT_USAGE, error))?;
        // A run that fails has still recorded feedback, so its error is only printed.
        if let Err(error) = program.run() {
            CommandError::from(error).print_and_get_status();
        }
    }

    let mut stdout = LineWriter::new(console::stdout());
    if functions.len() > MAX_SHOWN_FUNCTIONS {
        for (index, name) in &functions {
            writeln!(stdout, "{index:6}  {}", name.escape_debug())?;
        }
        writeln!(stdout, "Choose among these {} functions with --function.", functions.len())?;
        return Ok(());
    }
    let should_optimize = engine.config().tier != Tier::Baseline;
    for (index, name) in functions {
        let listing = module.listing(index, should_optimize)?;
        writeln!(stdout, ";; function {index}: {}\n", name.escape_debug())?;
        if !options.no_clif && !listing.clif.is_empty() {
            writeln!(stdout, "{}", listing.clif)?;
        }
        writeln!(stdout, "{}", listing.machine_code)?;
    }
    Ok(())
}
