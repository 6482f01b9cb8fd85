//! Parses an experiment from TOML. Every error in a value is reported with its file and line.

use super::Experiment;
use super::minimum_heap::MIN_HEAP_BYTES;
use crate::runner::benchmark::Benchmark;
use crate::runner::configuration::{Configuration, EngineSettings};
use crate::runner::peers::PeerEngine;
use crate::statistics::MIN_SAMPLE_COUNT;
use crate::suite::{BuiltinProgram, SUITE};
use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use stillpoint_launcher::Invocation;
use stillpoint_launcher::value_parsers::{parse_byte_size, parse_directory_mapping, parse_variable};
use toml::{Spanned, Value};

/// The upper limit of `threads`, which is the same as that of `--threads`.
const MAX_THREAD_COUNT: u16 = 1024;

type SpannedString = Spanned<String>;
/// Numbers are read as this, because serde's errors would name their Rust types.
type SpannedValue = Spanned<Value>;

/// The top-level table. The field names are the TOML keys.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ExperimentFile {
    runs: Option<SpannedValue>,
    /// The number of unmeasured runs before the measured `runs`.
    warmup: Option<SpannedValue>,
    /// The number of times that each run executes its program, in one process.
    iterations: Option<SpannedValue>,
    /// The heap limits, as multiples of each program's minimum heap.
    #[serde(default)]
    heaps: Vec<SpannedValue>,
    timeout: Option<SpannedString>,
    #[serde(default)]
    audit: bool,
    #[serde(default)]
    ignore_output: bool,
    #[serde(default)]
    configurations: BTreeMap<SpannedString, SpannedString>,
    #[serde(default)]
    peers: BTreeMap<SpannedString, SpannedString>,
    #[serde(default)]
    program: Vec<Spanned<ProgramTable>>,
}

/// A `[[program]]` table. The field names are the TOML keys.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a `[[program]]` table")]
struct ProgramTable {
    file: Option<SpannedString>,
    builtin: Option<SpannedString>,
    name: Option<SpannedString>,
    invoke: Option<SpannedString>,
    args: Option<SpannedValue>,
    /// The host directories that the program can access, as for `--dir`.
    dir: Option<SpannedValue>,
    env: Option<SpannedValue>,
    unknown_imports: Option<SpannedString>,
    threads: Option<SpannedValue>,
    minimum_heap: Option<SpannedString>,
    /// The file that each run reads as its standard input.
    stdin: Option<SpannedString>,
    adversarial: Option<bool>,
    /// The same program compiled for HotSpot.
    jar: Option<SpannedString>,
}

/// Converts `value` to command-line arguments. A table gives one `NAME=VALUE` argument for each key.
fn value_to_arguments(value: &Value) -> Vec<String> {
    match value {
        Value::String(argument) => vec![argument.clone()],
        Value::Array(values) => values.iter().flat_map(value_to_arguments).collect(),
        Value::Table(table) => table
            .iter()
            .map(|(name, value)| format!("{name}={}", value_to_arguments(value).join(" ")))
            .collect(),
        scalar => vec![scalar.to_string()],
    }
}

fn optional_value_to_arguments(value: &Option<SpannedValue>) -> Vec<String> {
    value.as_ref().map_or_default(|value| value_to_arguments(value.get_ref()))
}

/// Returns `value`, the value of `key`, if it is an integer in `range`.
fn parse_count(key: &str, value: &Value, range: RangeInclusive<u16>) -> Result<u16, String> {
    let count = value.as_integer().and_then(|count| u16::try_from(count).ok());
    let (min_count, max_count) = range.clone().into_inner();
    count
        .filter(|count| range.contains(count))
        .ok_or_else(|| format!("`{key}` must be a whole number from {min_count} to {max_count}, not {value}"))
}

fn parse_heap_multiple(value: &Value) -> Result<f64, String> {
    let multiple = value.as_float().or(value.as_integer().map(|multiple| multiple as f64));
    let multiple = multiple.ok_or_else(|| format!("`heaps` must list numbers, not {value}"))?;
    Ok(Experiment::check_heap_multiple(multiple)?)
}

fn find_builtin(name: &str) -> Result<&'static BuiltinProgram, String> {
    SUITE.iter().find(|builtin| builtin.name == name).ok_or_else(|| {
        let valid_names: Vec<_> = SUITE.iter().map(|builtin| builtin.name).collect();
        format!("`{name}` is not one of {}", valid_names.join(", "))
    })
}

fn parse_builtin_size(arguments: &Value) -> Result<u32, &'static str> {
    match value_to_arguments(arguments).join(" ").parse() {
        Ok(size) if Benchmark::SIZE_RANGE.contains(&size) => Ok(size),
        _ => Err("a built-in program's one argument is its size, from 1 to 1000000"),
    }
}

fn parse_minimum_heap(text: &str) -> Result<u64, String> {
    match parse_byte_size(text) {
        Ok(bytes) if bytes as u64 >= MIN_HEAP_BYTES => Ok(bytes as u64),
        _ => Err(format!("`minimum_heap` must be a size of at least 1M, not {text:?}")),
    }
}

/// The experiment file, against which spans and relative paths are resolved.
struct ExperimentReader<'a> {
    path: &'a Path,
    text: &'a str,
}

impl ExperimentReader<'_> {
    /// Returns the `file:line` at which `span` starts.
    fn format_location(&self, span: Range<usize>) -> String {
        let line_number = self.text[..span.start].matches('\n').count() + 1;
        format!("{}:{line_number}", self.path.display())
    }

    /// Applies `parse` to `value`, and prefixes any error with the value's location.
    fn parse_value<'v, T, R, E: Display>(
        &self,
        value: &'v Spanned<T>,
        parse: impl FnOnce(&'v T) -> Result<R, E>,
    ) -> anyhow::Result<R> {
        parse(value.get_ref()).map_err(|error| anyhow!("{}: {error:#}", self.format_location(value.span())))
    }

    /// Applies [`Self::parse_value`] to `value` if it is present.
    fn parse_optional_value<'v, T, R, E: Display>(
        &self,
        value: &'v Option<Spanned<T>>,
        parse: impl FnOnce(&'v T) -> Result<R, E>,
    ) -> anyhow::Result<Option<R>> {
        value.as_ref().map(|value| self.parse_value(value, parse)).transpose()
    }

    /// Resolves `path` relative to the directory of the experiment file.
    fn resolve_relative_path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.path.parent().unwrap_or(self.path).join(path)
    }

    /// Parses a table that maps labels to command lines. Calls `parse_entry` with each label and its
    /// arguments, in file order.
    fn parse_labeled_table<R, E: Display>(
        &self,
        table: &BTreeMap<SpannedString, SpannedString>,
        parse_entry: impl Fn(&str, &[String]) -> Result<R, E>,
    ) -> anyhow::Result<Vec<R>> {
        let mut entries = Vec::from_iter(table);
        entries.sort_by_key(|(label, _)| label.span().start);
        let mut parsed_entries = Vec::new();
        for (label, command_line) in entries {
            let arguments = self.parse_value(command_line, |text| {
                shlex::split(text).ok_or("a quotation mark is not closed")
            })?;
            let parsed_entry = self.parse_value(label, |label| {
                parse_entry(label, &arguments).map_err(|error| format!("`{label}`: {error}"))
            })?;
            parsed_entries.push(parsed_entry);
        }
        Ok(parsed_entries)
    }

    /// Parses the value of `dir` into pairs of an existing host directory and a guest path.
    fn parse_directories(&self, value: &Value) -> Result<Vec<(PathBuf, String)>, String> {
        let mut directories = Vec::new();
        for mapping in value_to_arguments(value) {
            let (host_path, guest_path) = parse_directory_mapping(mapping.into())?;
            let resolved_path = self.resolve_relative_path(&host_path);
            if !resolved_path.is_dir() {
                return Err(format!("there is no directory {}", host_path.display()));
            }
            directories.push((resolved_path, guest_path));
        }
        Ok(directories)
    }

    fn parse_invocation(&self, program: &ProgramTable) -> anyhow::Result<Invocation> {
        let thread_count = self.parse_optional_value(&program.threads, |value| {
            parse_count("threads", value, 1..=MAX_THREAD_COUNT)
        })?;
        let unknown_imports = self.parse_optional_value(&program.unknown_imports, |policy| {
            policy
                .parse()
                .map_err(|_| format!("`unknown_imports` must be \"refuse\" or \"trap\", not {policy:?}"))
        })?;
        let variables = optional_value_to_arguments(&program.env)
            .iter()
            .map(|text| parse_variable(text.as_ref()))
            .collect();
        let directories = self.parse_optional_value(&program.dir, |value| self.parse_directories(value))?;
        let invocation = Invocation {
            unknown_imports: unknown_imports.unwrap_or_default(),
            export_name: program.invoke.as_ref().map(|name| name.get_ref().clone()),
            variables,
            directories: directories.unwrap_or_default(),
            thread_count: thread_count.map_or(1, usize::from),
            stdin_path: program.stdin.as_ref().map(|path| self.resolve_relative_path(path.get_ref())),
            ..Invocation::default()
        };
        let arguments = optional_value_to_arguments(&program.args).into_iter().map(Into::into).collect();
        Ok(invocation.with_arguments(arguments))
    }

    fn parse_builtin_benchmark(
        &self,
        program: &ProgramTable,
        name: &SpannedString,
        thread_count: usize,
    ) -> anyhow::Result<Benchmark> {
        let builtin = self.parse_value(name, |name| find_builtin(name))?;
        let size = self.parse_optional_value(&program.args, parse_builtin_size)?;
        self.parse_optional_value(&program.invoke, |export_name| match export_name.as_str() {
            "main" => Ok(()),
            _ => Err(format!("`invoke` must be \"main\" for a built-in program, not {export_name:?}")),
        })?;
        self.parse_optional_value(&program.stdin, |_| Err::<(), _>("a built-in program reads no `stdin`"))?;
        Ok(Benchmark::from_builtin(builtin, size, thread_count))
    }

    /// Creates the benchmark for the module at `path`, named after the file's stem.
    fn parse_file_benchmark(
        &self,
        path: &SpannedString,
        invocation: Invocation,
    ) -> anyhow::Result<Benchmark> {
        let mut benchmark = self.parse_value(path, |path| {
            Benchmark::from_file(Invocation { module_path: self.resolve_relative_path(path), ..invocation })
        })?;
        benchmark.name = Path::new(path.get_ref()).file_stem().unwrap_or_default().display().to_string();
        Ok(benchmark)
    }

    fn parse_benchmark(&self, table: &Spanned<ProgramTable>) -> anyhow::Result<Benchmark> {
        let program = table.get_ref();
        let invocation = self.parse_invocation(program)?;
        let (mut benchmark, source_span) = match (&program.file, &program.builtin) {
            (Some(path), None) => (self.parse_file_benchmark(path, invocation)?, path.span()),
            (None, Some(name)) => {
                (self.parse_builtin_benchmark(program, name, invocation.thread_count)?, name.span())
            }
            _ => return self.parse_value(table, |_| Err("a program has either a `file` or a `builtin`")),
        };
        if let Some(name) = &program.name {
            benchmark.name.clone_from(name.get_ref());
        }
        benchmark.is_adversarial = program.adversarial.unwrap_or(benchmark.is_adversarial);
        benchmark.definition_location = Some(self.format_location(source_span));
        benchmark.minimum_heap_bytes =
            self.parse_optional_value(&program.minimum_heap, |text| parse_minimum_heap(text))?;
        benchmark.jar_path = self.parse_optional_value(&program.jar, |path| {
            let resolved_path = self.resolve_relative_path(path);
            if resolved_path.is_file() { Ok(resolved_path) } else { Err(format!("there is no file {path}")) }
        })?;
        Ok(benchmark)
    }

    fn parse_experiment(
        &self,
        parse_settings: impl Fn(&[String]) -> Result<EngineSettings, String>,
    ) -> anyhow::Result<Experiment> {
        let file: ExperimentFile = toml::from_str(self.text).map_err(|error| {
            anyhow!("{}: {}", self.format_location(error.span().unwrap_or_default()), error.message())
        })?;
        let configurations = self.parse_labeled_table(&file.configurations, |label, arguments| {
            let settings = parse_settings(arguments).map_err(anyhow::Error::msg)?;
            let configuration = Configuration { label: label.to_owned(), settings };
            configuration.map_code_cache_path(|cache_path| Ok(self.resolve_relative_path(cache_path)))
        })?;
        let peers = self.parse_labeled_table(&file.peers, |label, command_line| {
            if file.configurations.contains_key(label) {
                return Err("a configuration has the same label");
            }
            PeerEngine::new(label, command_line)
        })?;
        let benchmarks =
            file.program.iter().map(|table| self.parse_benchmark(table)).collect::<Result<_, _>>()?;
        let run_count = self.parse_optional_value(&file.runs, |value| {
            parse_count("runs", value, MIN_SAMPLE_COUNT as u16..=u16::MAX)
        })?;
        let warmup_rounds =
            self.parse_optional_value(&file.warmup, |value| parse_count("warmup", value, 0..=u16::MAX))?;
        let iteration_count = self
            .parse_optional_value(&file.iterations, |value| parse_count("iterations", value, 1..=u16::MAX))?;
        let heap_multiples = file
            .heaps
            .iter()
            .map(|value| self.parse_value(value, parse_heap_multiple))
            .collect::<Result<_, _>>()?;
        let timeout = self.parse_optional_value(&file.timeout, |text| humantime::parse_duration(text))?;

        let defaults = Experiment::default();
        Ok(Experiment {
            benchmarks: Benchmark::deduplicate_names(benchmarks),
            configurations,
            peers,
            run_count: run_count.unwrap_or(defaults.run_count),
            warmup_rounds,
            iteration_count: iteration_count.unwrap_or(defaults.iteration_count),
            heap_multiples,
            timeout: timeout.unwrap_or(defaults.timeout),
            should_check_output: !file.ignore_output,
            should_audit: file.audit,
        })
    }
}

impl Experiment {
    /// Reads the experiment file at `path`. Paths in the file are relative to its directory.
    /// `parse_settings` parses and validates the options of each configuration.
    pub fn from_toml_file(
        path: &Path,
        parse_settings: impl Fn(&[String]) -> Result<EngineSettings, String>,
    ) -> anyhow::Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        // Unlike `String::from_utf8`, this handles a byte order mark.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_malformed, "{} is not UTF-8 text", path.display());
        let experiment = ExperimentReader { path, text: &text }.parse_experiment(parse_settings)?;
        experiment.validate().map_err(|error| anyhow!("{}: {error}", path.display()))?;
        Ok(experiment)
    }
}
