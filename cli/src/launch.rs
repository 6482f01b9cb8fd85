//! Loads a program and runs it in this process, for `run`, `profile` and `visualize`.

mod signal_guard;
mod timeout;

pub use signal_guard::{OutputFinalizer, OutputGuard};

use crate::console;
use crate::failure::{CommandError, EXIT_USAGE};
use crate::files::{FileRegistry, read_module};
use crate::program_options::ProgramOptions;
use crate::sandbox;
use crate::value_parsers::{create_thread_count_parser, parse_positive_duration};
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, value_parser};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use stillpoint::{Config, Engine, Error, ErrorKind, Module, Trap};
use stillpoint_launcher::value_parsers::parse_named_file;
use stillpoint_launcher::{Invocation, Program, get_stdout_path};
use timeout::Watchdog;

#[derive(Args, Clone)]
#[command(
    mut_arg("command", |file| file.required(true)),
    mut_arg("invoke", |invoke| invoke.help("Call this export with ARGS, and print each result on a line"))
)]
pub struct LaunchOptions {
    #[command(flatten)]
    pub program: ProgramOptions,
    /// Instantiate this module first, and let later ones import its exports from NAME
    #[arg(long, value_name = "NAME=FILE", value_parser = OsStringValueParser::new().try_map(parse_named_file))]
    preload: Vec<(String, PathBuf)>,
    /// Stop the program after this long, with status 124
    #[arg(long, value_name = "TIME", value_parser = parse_positive_duration)]
    timeout: Option<Duration>,
    /// Run N instances of the program on one heap, each on its own thread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = create_thread_count_parser())]
    threads: usize,
    /// Run the program N times in this process, and print the results of the last
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    iterations: u16,
    /// Send each instance's standard output to a file of its own in DIR: 0.out, 1.out and so on
    #[arg(long, value_name = "DIR", value_parser = crate::files::create_directory_parser())]
    stdout_dir: Option<PathBuf>,
}

/// A program that is ready to run.
pub struct LoadedProgram {
    pub engine: Engine,
    pub program: Arc<Program>,
    /// The path of the main module, followed by the paths of the preloaded modules.
    pub module_paths: Vec<PathBuf>,
    /// Prevents an output file from overwriting an input or another output. It already contains the inputs
    /// and the files in `--stdout-dir`.
    pub registry: FileRegistry,
    /// In the order of `module_paths`.
    modules: Vec<Module>,
    options: LaunchOptions,
}

impl LaunchOptions {
    /// Creates an engine, loads the modules, and registers the files that the run reads and writes.
    pub fn load_program(self, config: &Config) -> Result<LoadedProgram, CommandError> {
        let invocation = self.program.to_invocation().expect("clap requires a file");
        let source = None;
        self.load_invocation(config, invocation, source)
    }

    /// Like [`Self::load_program`]. If `source` is given, it is the main module, whose path is then only a name.
    pub fn load_invocation(
        self,
        config: &Config,
        invocation: Invocation,
        source: Option<&[u8]>,
    ) -> Result<LoadedProgram, CommandError> {
        let writable_directories = sandbox::check_directories(&invocation, config)?;
        let engine = Engine::new(config)?;
        let mut module_paths = vec![invocation.module_path.clone()];
        module_paths.extend(self.preload.iter().map(|(_, path)| path.clone()));
        let mut modules = vec![match source {
            Some(source) => Module::new(&engine, source)?,
            None => read_module(&engine, &invocation.module_path)?,
        }];
        for path in &module_paths[1..] {
            modules.push(read_module(&engine, path)?);
        }

        let mut registry = FileRegistry::new(writable_directories.clone());
        for (path, module) in module_paths.iter().zip(&modules) {
            sandbox::preload_source_map(module, &writable_directories)?;
            registry.add_input(path);
            registry.add_source_map(module);
        }
        // Standard input may be redirected from a file, which no output may overwrite.
        registry.add_input("-".as_ref());
        invocation.stdin_path.iter().for_each(|path| registry.add_input(path));
        if let Some(stdout_directory) = &self.stdout_dir {
            for instance_index in 0..self.threads {
                registry.add_derived_output(&get_stdout_path(stdout_directory, instance_index))?;
            }
        }

        let invocation = Invocation {
            thread_count: self.threads,
            stdout_directory: self.stdout_dir.clone(),
            ..invocation
        };
        let mut program = Program::new(modules[0].clone(), invocation)
            .map_err(|error| CommandError::new(EXIT_USAGE, error))?;
        for ((name, _), module) in self.preload.iter().zip(&modules[1..]) {
            program.preload_module(name.clone(), module.clone());
        }
        Ok(LoadedProgram { engine, program: program.into(), module_paths, registry, modules, options: self })
    }
}

/// How a run ended. If writing an output file also fails, this decides which error sets the exit status.
pub enum RunOutcome {
    /// The program did not fail, so an output error takes precedence over this result.
    Completed(Result<(), CommandError>),
    /// The program failed or timed out, so an output error is only printed.
    Failed(CommandError),
}

/// Classifies the `error` that ended a run. `expired_timeout` is the value of `--timeout`, if it expired.
fn classify_run_error(error: Error, expired_timeout: Option<Duration>) -> RunOutcome {
    let is_interrupt = error.trap() == Some(Trap::Interrupt);
    if is_interrupt && let Some(timeout) = expired_timeout {
        return RunOutcome::Failed(timeout::create_timeout_error(timeout, error.backtrace()));
    }
    // Apart from the timeout, this command interrupts the program only when an output such as `--events` is a
    // closed pipe. That output's error should then decide the exit status, as it should after an exit with
    // status 0.
    if is_interrupt || matches!(error.kind(), ErrorKind::Exit(0)) {
        RunOutcome::Completed(Err(error.into()))
    } else {
        RunOutcome::Failed(error.into())
    }
}

impl RunOutcome {
    /// Returns the result of the command, given that of writing its output files.
    pub fn combine_with_outputs(self, output_result: Result<(), CommandError>) -> Result<(), CommandError> {
        match self {
            Self::Completed(result) => output_result.and(result),
            Self::Failed(error) => {
                if let Err(output_error) = output_result {
                    output_error.print_and_get_status();
                }
                Err(error)
            }
        }
    }
}

impl LoadedProgram {
    /// Runs the program, prints its results, and completes the output files through `output_guard`, however
    /// the run ends.
    pub fn run(self, output_guard: Option<OutputGuard>) -> Result<(), CommandError> {
        let outcome = self.run_until_timeout(output_guard.clone())?;
        let output_result = output_guard.map_or(Ok(()), OutputGuard::finish);
        self.save_compiled_code();
        // The process is about to exit, which frees everything faster than the destructors would.
        std::mem::forget(self);
        outcome.combine_with_outputs(output_result)
    }

    /// Runs the program, and prints its results. `output_guard` is finished only if the timeout has to end the process.
    pub fn run_until_timeout(&self, output_guard: Option<OutputGuard>) -> Result<RunOutcome, CommandError> {
        let watchdog = match self.options.timeout {
            Some(timeout) => Some(Watchdog::start(timeout, self.program.clone(), output_guard)?),
            None => None,
        };
        let run_result = self.program.run_iterations(self.options.iterations.into());
        let expired_timeout = watchdog.and_then(Watchdog::stop);
        Ok(match run_result {
            Ok(values) => {
                let text: String = values.iter().map(|value| format!("{value}\n")).collect();
                let print_result = console::stdout().write_all(text.as_bytes());
                RunOutcome::Completed(print_result.map_err(CommandError::from))
            }
            Err(error) => classify_run_error(error, expired_timeout),
        })
    }

    /// Writes to the `--cache` directory. A failure does not affect the run, so it is only printed.
    pub fn save_compiled_code(&self) {
        if let Err(error) = self.modules.iter().try_for_each(Module::save_code) {
            CommandError::new(EXIT_USAGE, format!("cannot write to the cache: {error}"))
                .print_and_get_status();
        }
    }
}
