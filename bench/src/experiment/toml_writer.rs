//! Serializes an experiment as TOML, with paths relative to the directory of the experiment file.

use super::Experiment;
use crate::runner::benchmark::{Benchmark, ModuleSource};
use anyhow::Context;
use std::ffi::OsStr;
use std::path::{Path, PathBuf, absolute};
use toml::{Table, Value};

fn to_utf8(text: impl AsRef<OsStr>) -> anyhow::Result<String> {
    let text = text.as_ref();
    text.to_str()
        .map(String::from)
        .with_context(|| format!("an experiment file cannot contain {text:?}, which is not UTF-8"))
}

fn is_empty_collection(value: &Value) -> bool {
    value.as_array().is_some_and(Vec::is_empty) || value.as_table().is_some_and(Table::is_empty)
}

/// Builds a table of `entries`, omitting those whose value is `None` or an empty array or table.
fn build_table<const N: usize>(entries: [(&str, Option<Value>); N]) -> Table {
    let mut table = Table::new();
    for (key, value) in entries {
        if let Some(value) = value
            && !is_empty_collection(&value)
        {
            table.insert(key.to_owned(), value);
        }
    }
    table
}

/// Formats `path`, which must exist, relative to the canonical path `base_directory`.
fn format_relative_path(path: &Path, base_directory: &Path) -> anyhow::Result<String> {
    match pathdiff::diff_paths(path.canonicalize()?, base_directory) {
        Some(relative_path) if relative_path.as_os_str().is_empty() => Ok(".".to_owned()),
        Some(relative_path) => to_utf8(relative_path),
        None => to_utf8(path),
    }
}

fn build_program_table(benchmark: &Benchmark, base_directory: &Path) -> anyhow::Result<Table> {
    let invocation = &benchmark.invocation;
    let (source_key, source) = match &benchmark.source {
        ModuleSource::File(path) => ("file", format_relative_path(path, base_directory)?),
        ModuleSource::Text { name, .. } => ("builtin", name.clone()),
    };
    // A built-in program needs `name` only if it was renamed, and never `invoke`, since it always runs `main`.
    let is_file = benchmark.get_file_path().is_some();
    let name = (is_file || source != benchmark.name).then(|| benchmark.name.clone());
    let export_name = if is_file { invocation.export_name.clone() } else { None };

    let arguments: Vec<_> = invocation.iter_arguments().map(to_utf8).collect::<anyhow::Result<_>>()?;
    let mut directories = Vec::new();
    for (host_path, guest_path) in &invocation.directories {
        directories.push(format!("{}::{guest_path}", format_relative_path(host_path, base_directory)?));
    }
    let mut variables = Vec::new();
    for variable in &invocation.variables {
        variables.push(to_utf8(variable.to_argument())?);
    }
    let jar_path =
        benchmark.jar_path.as_deref().map(|path| format_relative_path(path, base_directory)).transpose()?;
    let stdin_path = invocation
        .stdin_path
        .as_deref()
        .map(|path| format_relative_path(path, base_directory))
        .transpose()?;

    Ok(build_table([
        ("name", name.map(Value::from)),
        (source_key, Some(source.into())),
        ("invoke", export_name.map(Value::from)),
        ("args", Some(arguments.into())),
        ("dir", Some(directories.into())),
        ("env", Some(variables.into())),
        ("stdin", stdin_path.map(Value::from)),
        ("unknown_imports", invocation.traps_unknown_imports().then(|| "trap".into())),
        ("threads", (invocation.thread_count > 1).then(|| (invocation.thread_count as i64).into())),
        ("minimum_heap", benchmark.minimum_heap_bytes.map(|bytes| bytes.to_string().into())),
        ("adversarial", benchmark.is_adversarial.then_some(true.into())),
        ("jar", jar_path.map(Value::from)),
    ]))
}

/// Builds a table that maps each label to its arguments, joined as a shell command line.
fn build_labeled_table<'a>(
    entries: impl IntoIterator<Item = (&'a String, Vec<String>)>,
) -> anyhow::Result<Table> {
    let mut table = Table::new();
    for (label, arguments) in entries {
        let command_line = shlex::try_join(arguments.iter().map(String::as_str))?;
        table.insert(label.clone(), command_line.into());
    }
    Ok(table)
}

/// Splits each `--option=value` into two arguments, since `shlex` would quote an argument that contains `=`.
fn split_option_values(options: &[String]) -> Vec<String> {
    options.iter().flat_map(|option| option.splitn(2, '=')).map(String::from).collect()
}

/// Canonicalizes the longest prefix of `path` that exists, and appends the remaining components.
fn canonicalize_existing_part(path: &Path) -> std::io::Result<PathBuf> {
    let path = absolute(path)?;
    let existing_prefix = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(&path);
    let mut canonical_path = existing_prefix.canonicalize()?;
    canonical_path.extend(path.iter().skip(existing_prefix.iter().count()));
    Ok(canonical_path)
}

impl Experiment {
    /// Returns the text of an experiment file that will be saved at `path`.
    pub fn to_toml(&self, path: &Path) -> anyhow::Result<String> {
        let base_directory = absolute(path)?.parent().unwrap_or(path).canonicalize()?;
        // Unlike other paths, the directory that `--cache` names need not exist yet.
        let make_cache_path_relative = |cache_path: &Path| {
            let cache_path = canonicalize_existing_part(cache_path)?;
            Ok(pathdiff::diff_paths(&cache_path, &base_directory).unwrap_or(cache_path))
        };
        let mut configuration_entries = Vec::new();
        for configuration in &self.configurations {
            let options = configuration.map_code_cache_path(make_cache_path_relative)?.to_arguments();
            configuration_entries.push((&configuration.label, split_option_values(&options)));
        }
        let configurations = build_labeled_table(configuration_entries)?;
        let peers = build_labeled_table(self.peers.iter().map(|peer| (&peer.label, peer.to_command_line())))?;
        let mut programs = Vec::new();
        for benchmark in &self.benchmarks {
            programs.push(build_program_table(benchmark, &base_directory)?);
        }

        let document = build_table([
            ("runs", Some(u32::from(self.run_count).into())),
            ("warmup", self.warmup_rounds.map(|rounds| u32::from(rounds).into())),
            ("iterations", Some(u32::from(self.iteration_count).into())),
            ("heaps", Some(self.heap_multiples.clone().into())),
            ("timeout", Some(humantime::format_duration(self.timeout).to_string().into())),
            ("audit", self.should_audit.then_some(true.into())),
            ("ignore_output", (!self.should_check_output).then_some(true.into())),
            ("configurations", Some(configurations.into())),
            ("peers", Some(peers.into())),
            ("program", Some(programs.into())),
        ]);
        Ok(document.to_string())
    }
}
