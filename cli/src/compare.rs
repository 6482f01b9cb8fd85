//! `stillpoint compare`: builds an experiment from the command line or reads one from a file, runs it, and presents
//! the results.
//!
//! An *experiment* runs each program under each *configuration*, a labeled set of engine options. An *axis*
//! is one engine option with the values to compare. A program's *minimum heap* is the smallest `--heap` in
//! which all configurations run it, and is found by a search. The *suite* is the built-in programs.

mod axes;

use crate::engine_options::EngineOptions;
use crate::failure::{CommandError, EXIT_USAGE};
use crate::files::{self, FileRegistry};
use crate::program_options::ProgramOptions;
use crate::raw_engine_args::{self, build_engine_command};
use crate::report::{PresentationOptions, register_result_files};
use crate::sandbox;
use crate::signals;
use crate::value_parsers::create_thread_count_parser;
use axes::{DEFAULT_MODES, EngineOptionAxes};
use clap::builder::PossibleValuesParser;
use clap::{Args, FromArgMatches, value_parser};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use stillpoint::Mode;
use stillpoint_bench::suite::SUITE;
use stillpoint_bench::{
    Benchmark, Configuration, EngineSettings, Experiment, OptionAxis, PeerEngine, RunEnvironment,
};
use stillpoint_launcher::Invocation;

/// Unlike the executable's path, this refers to the same file even if a program or a build replaces it.
const CURRENT_EXECUTABLE_PATH: &str = "/proc/self/exe";
/// The default heap size of a built-in program, as a multiple of its minimum heap. It is small enough to
/// force collections of the whole heap, and not only of the nursery.
const SUITE_HEAP_MULTIPLE: f64 = 2.0;
/// The default iteration count of a built-in program. The first iteration compiles the code, and the last is timed.
const SUITE_ITERATIONS: u16 = 2;
/// The default run count for the whole suite, whose means also average over its programs.
const SUITE_RUN_COUNT: u16 = 4;

#[derive(Args)]
#[command(
    mut_arg("command", |files| files.trailing_var_arg(false).allow_negative_numbers(true).value_name("FILE")
        .help("The modules, binary or text, and then their arguments [default: the built-in suite]")),
    // `mut_arg` moves an argument to the end, and `args` must come after `command`.
    mut_arg("args", |args| args.last(true))
)]
pub struct CompareOptions {
    #[command(flatten)]
    program_options: ProgramOptions,
    /// Arguments that could be mistaken for options or modules
    #[arg(requires = "command")]
    args: Vec<OsString>,
    /// Run N instances of each program on one heap
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = create_thread_count_parser())]
    threads: usize,
    /// Run only these built-in programs
    #[arg(long, value_name = "NAMES", value_delimiter = ',', conflicts_with = "command")]
    #[arg(value_parser = PossibleValuesParser::new(SUITE.iter().map(|builtin| builtin.name)))]
    program: Vec<String>,
    /// The size of the built-in programs [default: each has its own]
    #[arg(long, value_name = "N", conflicts_with = "command")]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    size: Option<u32>,
    /// Add a configuration, as in 'small=--gc conservative --heap 64M'
    #[arg(long, value_name = "LABEL=OPTIONS", allow_hyphen_values = true, value_parser = parse_labeled_configuration)]
    config: Vec<Configuration>,
    /// Timed runs of each program under each configuration [default: 6; for the whole built-in suite: 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(2..))]
    runs: Option<u16>,
    /// Warm-up runs before the timed runs [default: 1; after a search for the minimum heap: 0]
    #[arg(long, value_name = "N")]
    warmup: Option<u16>,
    /// Abort a configuration when one run takes this long
    #[arg(long, value_name = "TIME", default_value = "5min", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Accept runs whose outputs differ
    #[arg(long)]
    ignore_output: bool,
    /// Run each program N times in one process, and time the last [default: 1; for the built-in suite: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    iterations: Option<u16>,
    /// Run in these multiples of the minimum heap that all configurations run in, or `unlimited` [default: for the built-in suite, 2]
    #[arg(long, value_name = "X,...", value_delimiter = ',', value_parser = parse_heap_multiple)]
    heaps: Vec<HeapMultiple>,
    /// The same as --heaps 1.25,1.5,2,3,4,6
    #[arg(long, conflicts_with = "heaps")]
    sweep: bool,
    /// Measure false retention and floating garbage, in extra runs
    #[arg(long)]
    audit: bool,
    /// Run V8 (node), JavaScriptCore (bun) and Wasmtime too, if they are on PATH
    #[arg(long)]
    peers: bool,
    /// Run the experiment in this file
    #[arg(long, value_name = "FILE", conflicts_with_all = [
        "command", "threads", "program", "size", "config", "runs", "warmup", "timeout", "ignore_output", "iterations",
        "heaps", "sweep", "audit", "peers", "save",
    ])]
    experiment: Option<PathBuf>,
    /// Store each result in DIR as it arrives, and skip runs that are already stored there
    #[arg(long, value_name = "DIR", value_parser = files::create_directory_parser())]
    out: Option<PathBuf>,
    /// Write the experiment to a file, and run nothing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["out", "presentation"])]
    save: Option<PathBuf>,
    #[command(flatten)]
    presentation: PresentationOptions,
    #[command(flatten)]
    axes: EngineOptionAxes,
}

/// A heap size as a multiple of the minimum heap. `None` is an unlimited heap.
type HeapMultiple = Option<f64>;

fn parse_heap_multiple(text: &str) -> anyhow::Result<HeapMultiple> {
    if text == "unlimited" {
        return Ok(None);
    }
    let multiple = Experiment::check_heap_multiple(text.parse()?).map_err(anyhow::Error::msg)?;
    Ok(Some(multiple))
}

/// Returns the first paragraph of `error`, without its prefix and clap's usage hints.
fn extract_error_message(error: clap::Error) -> String {
    let text = error.to_string();
    let first_paragraph = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    first_paragraph.trim().to_owned()
}

/// Parses the `LABEL=OPTIONS` value of `--config`.
fn parse_labeled_configuration(text: &str) -> Result<Configuration, String> {
    let (label, arguments) = Configuration::split_label_and_options(text)?;
    let matches = build_engine_command().try_get_matches_from(arguments).map_err(extract_error_message)?;
    Ok(Configuration { label, settings: raw_engine_args::collect_settings(&matches) })
}

/// Parses and validates `arguments` as `stillpoint run` will, so that invalid options fail before any run starts.
fn parse_and_validate_settings(arguments: &[String]) -> Result<EngineSettings, String> {
    let matches = build_engine_command().try_get_matches_from(arguments).map_err(extract_error_message)?;
    let engine_options = EngineOptions::from_arg_matches(&matches).map_err(extract_error_message)?;
    engine_options.to_config().validate().map_err(|error| error.to_string())?;
    Ok(raw_engine_args::collect_settings(&matches))
}

/// Builds the default `--gc` axis, for a command line that has no `--gc`, no `--config`, and a single value
/// for each option in `axes`.
fn build_default_mode_axis(axes: &[OptionAxis]) -> OptionAxis {
    // `--switch-every` alternates between `precise` and `conservative`, so it cannot be combined with the
    // third default mode, `precise-nonmoving`.
    let switches_modes = axes.iter().any(|axis| axis.option == "switch-every");
    let modes = DEFAULT_MODES.into_iter().filter(|&mode| !switches_modes || mode != Mode::PreciseNonmoving);
    let choices = modes.map(|mode| vec![mode.to_string()]).collect();
    OptionAxis { option: "gc".to_owned(), choices }
}

impl CompareOptions {
    /// Combines each `--config` with every combination of the engine options' values, and validates the results.
    fn build_configurations(&self) -> Result<Vec<Configuration>, CommandError> {
        let mut base_configurations = self.config.clone();
        let mut axes = self.axes.0.clone();
        if base_configurations.is_empty() {
            base_configurations.push(Configuration::default());
            if axes.iter().all(|axis| axis.option != "gc" && axis.choices.len() == 1) {
                axes.push(build_default_mode_axis(&axes));
            }
        }
        let configurations = Configuration::expand_axes(base_configurations, &axes);
        for configuration in &configurations {
            if let Err(cause) = parse_and_validate_settings(&configuration.to_arguments()) {
                let message = format!("configuration `{}`: {cause}", configuration.label);
                return Err(CommandError::new(EXIT_USAGE, message));
            }
        }
        Ok(configurations)
    }

    /// Returns the built-in programs that `--program` names, or all of them if it is absent.
    fn select_builtin_benchmarks(&self) -> Vec<Benchmark> {
        SUITE
            .iter()
            .filter(|builtin| self.program.is_empty() || self.program.contains(&builtin.name.into()))
            .map(|builtin| Benchmark::from_builtin(builtin, self.size, self.threads))
            .collect()
    }

    /// Returns the multiples that `--sweep` or `--heaps` requests, or else `default_multiple`.
    /// An empty result means an unlimited heap.
    fn resolve_heap_multiples(&self, default_multiple: HeapMultiple) -> Result<Vec<f64>, CommandError> {
        if self.sweep {
            return Ok(Experiment::SWEEP_HEAP_MULTIPLES.into());
        }
        match self.heaps[..] {
            [] => Ok(Vec::from_iter(default_multiple)),
            [None] => Ok(Vec::new()),
            _ => {
                let multiples: Option<Vec<f64>> = self.heaps.iter().copied().collect();
                let message = "--heaps cannot combine `unlimited` with other values";
                multiples.ok_or_else(|| CommandError::new(EXIT_USAGE, message))
            }
        }
    }

    /// Builds the experiment that the command line describes.
    fn build_experiment(&self) -> Result<Experiment, CommandError> {
        let configurations = self.build_configurations()?;
        let is_suite = self.program_options.command.is_empty();
        // `SUITE_HEAP_MULTIPLE` and `SUITE_ITERATIONS` serve to measure a steady state: compiled code in a
        // bounded heap. Neither is used if the experiment includes peers, which are timed as whole processes,
        // or a configuration without a collector, which needs an unlimited heap.
        let is_steady_state =
            is_suite && !self.peers && configurations.iter().all(Configuration::has_collector);
        let has_heap_option =
            configurations.iter().any(|configuration| configuration.settings.contains_key("heap"));
        let default_heap_multiple = (is_steady_state && !has_heap_option).then_some(SUITE_HEAP_MULTIPLE);
        let default_iteration_count = if is_steady_state { SUITE_ITERATIONS } else { 1 };
        let default_run_count =
            if is_suite && self.program.is_empty() { SUITE_RUN_COUNT } else { Experiment::DEFAULT_RUN_COUNT };

        let heap_multiples = self.resolve_heap_multiples(default_heap_multiple)?;
        let benchmarks =
            if is_suite { self.select_builtin_benchmarks() } else { collect_file_benchmarks(self)? };
        let experiment = Experiment {
            benchmarks: Benchmark::deduplicate_names(benchmarks),
            configurations,
            peers: if self.peers { PeerEngine::get_defaults() } else { Vec::new() },
            run_count: self.runs.unwrap_or(default_run_count),
            warmup_rounds: self.warmup,
            iteration_count: self.iterations.unwrap_or(default_iteration_count),
            heap_multiples,
            timeout: self.timeout,
            should_check_output: !self.ignore_output,
            should_audit: self.audit,
        };
        experiment.validate().map_err(|message| CommandError::new(EXIT_USAGE, message))?;
        Ok(experiment)
    }
}

/// Returns whether `argument` has a module's extension or names an existing file.
fn is_module_path(argument: &OsString) -> bool {
    let path = Path::new(argument);
    path.extension().is_some_and(|extension| extension == "wasm" || extension == "wat") || path.is_file()
}

/// Creates a benchmark for each module on the command line. Unlike `run`, `compare` accepts further modules
/// between the first module and the program arguments.
fn collect_file_benchmarks(options: &CompareOptions) -> Result<Vec<Benchmark>, CommandError> {
    let positionals = &options.program_options.command;
    debug_assert!(!positionals.is_empty(), "the command line names no module");
    let module_count = 1 + positionals[1..].iter().take_while(|argument| is_module_path(argument)).count();
    let (module_paths, arguments) = positionals.split_at(module_count);
    if let Some(misplaced_path) = arguments.iter().find(|argument| is_module_path(argument)) {
        let message =
            "modules come first, and all get the same arguments; if this is an argument, put it after `--`";
        return Err(CommandError::new(EXIT_USAGE, message).with_path(misplaced_path.as_ref()));
    }
    if files::is_standard_stream_path(module_paths[0].as_ref()) {
        let message = "each run reads the module again, so it cannot come from standard input";
        return Err(CommandError::new(EXIT_USAGE, message));
    }
    let arguments = [arguments, &options.args].concat();
    let mut benchmarks = Vec::new();
    for module_path in module_paths {
        let invocation = Invocation {
            thread_count: options.threads,
            ..options.program_options.build_invocation(module_path, &arguments)
        };
        benchmarks.push(Benchmark::from_file(invocation)?);
    }
    Ok(benchmarks)
}

/// Rejects an experiment file or a code cache that the experiment's programs could write. Returns a registry
/// of the input files and stored results, which no output may overwrite.
fn create_file_registry(
    options: &CompareOptions,
    experiment: &Experiment,
) -> Result<FileRegistry, CommandError> {
    let writable_directories =
        experiment.open_directories().map_err(|error| CommandError::new(EXIT_USAGE, error))?;
    if let Some(experiment_path) = &options.experiment {
        sandbox::check_experiment_file(&writable_directories, experiment_path)?;
    }
    for cache_directory in experiment.configurations.iter().filter_map(Configuration::get_cache_path) {
        sandbox::check_cache(&writable_directories, cache_directory)?;
    }
    let mut registry = FileRegistry::new(writable_directories);
    for path in experiment.get_input_paths().chain(options.experiment.as_deref()) {
        registry.add_input(path);
    }
    if let Some(output_directory) = &options.out {
        register_result_files(&mut registry, output_directory);
    }
    Ok(registry)
}

pub fn run_command(options: CompareOptions) -> Result<(), CommandError> {
    let experiment = match &options.experiment {
        Some(path) => Experiment::from_toml_file(path, parse_and_validate_settings)
            .map_err(|error| CommandError::new(EXIT_USAGE, format_args!("{error:#}")))?,
        None => options.build_experiment()?,
    };
    let mut registry = create_file_registry(&options, &experiment)?;
    if let Some(path) = &options.save {
        let destination = registry.add_output("--save", Some(path))?.expect("a path was given");
        return destination.open_report()?.write_text(&experiment.to_toml(path)?);
    }
    let presenter = options.presentation.open_presenter(&mut registry)?;
    let minimum_heaps = presenter.get_minimum_heaps();
    let results = signals::run_with_deferred_signals(|cancel_flag| {
        experiment.run_experiment(RunEnvironment {
            executable: Path::new(CURRENT_EXECUTABLE_PATH),
            output_directory: options.out.as_deref(),
            minimum_heaps: &minimum_heaps,
            cancel_flag,
        })
    })??;
    presenter.present_results(&results)
}
