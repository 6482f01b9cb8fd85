//! `stillpoint safepoints`: measures time to safepoint and the cost of polls, for a module or built-in
//! programs.
//!
//! Each built-in program has a code pattern that tends to delay safepoints. A *sample* is one stop that is
//! requested at a random time. Here a *plan* is the parameters of the measurement, not a collector.

mod polls;

use crate::console;
use crate::engine_options::EngineOptions;
use crate::failure::{CommandError, EXIT_FAILURE, EXIT_USAGE};
use crate::files::{self, FileRegistry, OutputDestination};
use crate::lessons::Lesson;
use crate::program_options::ProgramOptions;
use crate::sandbox;
use crate::value_parsers::{create_thread_count_parser, parse_positive_duration};
use clap::Args;
use polls::PollConfigList;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;
use stillpoint::{Config, Engine, ErrorKind};
use stillpoint_bench::safepoints::{self, MeasurementError, SafepointPlan, SamplingBudget, TargetProgram};
use stillpoint_launcher::Invocation;
use stillpoint_launcher::files::WritableDirectories;

/// The default of `--samples`.
const DEFAULT_SAMPLE_COUNT: u64 = 2000;
/// The default of `--duration` for a module.
const DEFAULT_FILE_DURATION: Duration = Duration::from_secs(3);
/// The default of `--duration` for built-in programs. It is shorter, since it applies to each of about 40
/// measurements.
const DEFAULT_BUILTIN_DURATION: Duration = Duration::from_millis(600);

#[derive(Args)]
#[command(
    mut_arg("poll", PollConfigList::allow_poll_list),
    mut_arg("strip_mine", PollConfigList::allow_strip_mine_list)
)]
pub struct SafepointsOptions {
    #[command(flatten)]
    program: ProgramOptions,
    /// Run this built-in program of the tutorial instead of a file
    #[arg(long, value_name = "NAME", conflicts_with = "command", value_parser = Lesson::create_parser(true))]
    lesson: Option<Lesson>,
    /// The numbers of instances to run at once [default: 1; without FILE: 1,2]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = create_thread_count_parser())]
    threads: Vec<usize>,
    /// Safepoints to sample for each program, poll kind and thread count [default: 2000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    samples: Option<u64>,
    /// How long to sample each combination, and to time each program [default: 3s; without FILE: 600ms]
    #[arg(long, value_name = "TIME", value_parser = parse_positive_duration)]
    duration: Option<Duration>,
    /// Do not measure the cost of polls
    #[arg(long)]
    no_cost: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// Write an HTML page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    // This must come before `engine`, whose parser removes the values of `--poll` from the matches.
    #[command(flatten)]
    polls: PollConfigList,
    #[command(flatten)]
    engine: EngineOptions,
}

/// Returns the first occurrence of each distinct item, in order.
fn remove_duplicates<T: PartialEq + Copy>(items: &[T]) -> Vec<T> {
    let mut unique_items = Vec::new();
    for item in items {
        if !unique_items.contains(item) {
            unique_items.push(*item);
        }
    }
    unique_items
}

fn convert_error(error: MeasurementError) -> CommandError {
    match error {
        MeasurementError::Usage(error) => CommandError::new(EXIT_USAGE, error),
        // The program's output was discarded, so its exit status alone would explain nothing.
        MeasurementError::Engine(error) => match *error.kind() {
            ErrorKind::Exit(status) => {
                CommandError::new(status, format_args!("the program exited with status {status}"))
            }
            _ => error.into(),
        },
        MeasurementError::NeverRunning => CommandError::new(EXIT_FAILURE, error),
    }
}

/// Reads the module and its source map once, so that every measurement runs the same program.
fn load_target_program(
    invocation: Invocation,
    config: &Config,
    writable_directories: &WritableDirectories,
    registry: &mut FileRegistry,
) -> Result<TargetProgram, CommandError> {
    let path = &invocation.module_path;
    registry.add_input(path);
    invocation.stdin_path.iter().for_each(|stdin_path| registry.add_input(stdin_path));
    let mut source_map = None;
    // Standard input or a pipe can be read only once, and has no source map.
    if !files::is_standard_stream_path(path) && path.is_file() {
        let module = files::read_module(&Engine::new(config)?, path)?;
        registry.add_source_map(&module);
        source_map = sandbox::read_source_map(&module, writable_directories);
    }
    let source = files::read_input(path).map_err(|error| CommandError::from(error).with_path(path))?;
    Ok(TargetProgram::new(source, source_map, invocation))
}

impl SafepointsOptions {
    /// Builds the plan that measures `module_program`, or the built-in programs if that is `None`.
    fn build_plan(&self, config: Config, module_program: Option<TargetProgram>) -> SafepointPlan {
        let uses_builtin_programs = module_program.is_none();
        let default_duration =
            if uses_builtin_programs { DEFAULT_BUILTIN_DURATION } else { DEFAULT_FILE_DURATION };
        let default_thread_counts: &[usize] = if uses_builtin_programs { &[1, 2] } else { &[1] };
        let thread_counts = if self.threads.is_empty() { default_thread_counts } else { &self.threads };
        let programs = match module_program {
            Some(program) => vec![program],
            None => TargetProgram::get_builtin_programs(),
        };
        // If only one limit is given, the default of the other must not end the sampling early.
        let sampling_budget = match (self.samples, self.duration) {
            (None, None) => {
                SamplingBudget { max_samples: DEFAULT_SAMPLE_COUNT, max_duration: default_duration }
            }
            (max_samples, max_duration) => SamplingBudget {
                max_samples: max_samples.unwrap_or(u64::MAX),
                max_duration: max_duration.unwrap_or(Duration::MAX),
            },
        };
        SafepointPlan {
            programs,
            config,
            poll_configs: remove_duplicates(&self.polls.0),
            thread_counts: remove_duplicates(thread_counts),
            sampling_budget,
            cost_duration: if self.no_cost { None } else { Some(self.duration.unwrap_or(default_duration)) },
        }
    }
}

pub fn run_command(options: SafepointsOptions) -> Result<(), CommandError> {
    let config = options.engine.to_config();
    config.validate()?;
    let invocation = options.program.to_invocation();
    let module_path = invocation.as_ref().map(|invocation| invocation.module_path.clone());
    let writable_directories = match &invocation {
        Some(invocation) => sandbox::check_directories(invocation, &config)?,
        None => WritableDirectories::default(),
    };
    let mut registry = FileRegistry::new(writable_directories.clone());
    let module_program = match invocation {
        Some(invocation) => {
            Some(load_target_program(invocation, &config, &writable_directories, &mut registry)?)
        }
        None => options.lesson.map(|lesson| {
            let invocation = options.program.build_invocation(&lesson.get_file_name(), &[]);
            let source_map = None;
            TargetProgram::new(lesson.get_source().into(), source_map, invocation)
        }),
    };
    let plan = options.build_plan(config, module_program);
    let html_destination = registry.add_output("--html", options.html.as_deref())?;
    let html_file = html_destination.map(OutputDestination::open_report).transpose()?;

    let report = safepoints::measure_safepoints(&plan).map_err(|error| match &module_path {
        Some(path) => convert_error(error).with_path(path),
        None => convert_error(error),
    })?;
    // The file is written first, so that a closed standard output does not lose it.
    let html_result = html_file.map_or(Ok(()), |file| file.write_text(&report.to_html()));
    let text = if options.json {
        format!("{:#}\n", report.to_json())
    } else if options.csv {
        report.to_csv()
    } else {
        report.to_string()
    };
    console::stdout().write_all(text.as_bytes())?;
    html_result
}
