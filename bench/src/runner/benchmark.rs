//! A benchmark: a module, and the invocation that runs it.

use super::captured_output::compute_sha256;
use super::configuration::make_unique_name;
use crate::suite::BuiltinProgram;
use anyhow::Context;
use std::borrow::Cow;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use stillpoint::text::to_binary;
use stillpoint_launcher::Invocation;

#[derive(Clone, Debug)]
pub(crate) enum ModuleSource {
    /// A built-in or generated module in the text format.
    Text { name: String, text: Cow<'static, str> },
    /// A module file in the binary or the text format.
    File(PathBuf),
}

/// A module, and the invocation that runs it.
#[derive(Clone, Debug)]
pub struct Benchmark {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) invocation: Invocation,
    pub(crate) source: ModuleSource,
    /// The smallest heap limit at which the program runs, of which an experiment's heap limits are multiples.
    /// If it is `None`, the experiment searches for it.
    pub(crate) minimum_heap_bytes: Option<u64>,
    /// Whether reports keep the program out of their means.
    pub(crate) is_adversarial: bool,
    /// The hash of the file that the program reads as its standard input.
    stdin_sha256: Option<String>,
    /// The same program compiled for HotSpot.
    pub(crate) jar_path: Option<PathBuf>,
    /// The `file:line` at which an experiment file defines the benchmark.
    pub(crate) definition_location: Option<String>,
}

impl Benchmark {
    /// The valid problem sizes of a built-in program.
    pub const SIZE_RANGE: RangeInclusive<u32> = 1..=1_000_000;

    fn new(name: String, description: String, invocation: Invocation, source: ModuleSource) -> Self {
        Self {
            name,
            description,
            invocation,
            source,
            minimum_heap_bytes: None,
            is_adversarial: false,
            stdin_sha256: None,
            jar_path: None,
            definition_location: None,
        }
    }

    /// Creates a benchmark that runs `builtin` at `size`, or at its default size if `size` is `None`.
    pub fn from_builtin(builtin: &BuiltinProgram, size: Option<u32>, thread_count: usize) -> Self {
        let size = size.unwrap_or(builtin.size);
        let mut benchmark =
            Self::from_text(builtin.name.to_owned(), builtin.source.into(), "main", Some(size.into()));
        benchmark.description = format!("{}, at size {size}", builtin.description);
        benchmark.invocation.thread_count = thread_count;
        benchmark.is_adversarial = builtin.is_adversarial;
        benchmark
    }

    /// Creates a benchmark that calls `export_name` once, in a module that has no file.
    pub(crate) fn from_text(
        name: String,
        text: Cow<'static, str>,
        export_name: &str,
        argument: Option<u64>,
    ) -> Self {
        let invocation = Invocation {
            export_name: Some(export_name.to_owned()),
            export_args: argument.iter().map(u64::to_string).collect(),
            thread_count: 1,
            ..Invocation::default()
        };
        Self::new(name.clone(), String::new(), invocation, ModuleSource::Text { name, text })
    }

    /// Creates a benchmark for the module at `invocation.module_path`. That must be a regular file,
    /// since every run reads it again.
    pub fn from_file(invocation: Invocation) -> anyhow::Result<Self> {
        let path = &invocation.module_path;
        let name = path.display().to_string();
        let metadata = path.metadata().with_context(|| format!("cannot read {name}"))?;
        anyhow::ensure!(metadata.is_file(), "cannot read {name}: it is not a regular file");

        let export_name = invocation.export_name.iter().map(Cow::from);
        let arguments = invocation.iter_arguments().map(OsStr::to_string_lossy);
        let description = export_name.chain(arguments).collect::<Vec<_>>().join(" ");

        // The `./` prefix keeps a name that starts with a dash from being parsed as an option.
        let source_path = if name.starts_with('-') { Path::new(".").join(path) } else { path.clone() };
        let stdin_file = invocation.open_own_stdin_file()?;
        let stdin_sha256 = stdin_file.map(compute_sha256).transpose()?;
        Ok(Self { stdin_sha256, ..Self::new(name, description, invocation, ModuleSource::File(source_path)) })
    }

    /// Sets the path of the same program compiled for HotSpot.
    pub fn with_jar(self, jar_path: PathBuf) -> Self {
        Self { jar_path: Some(jar_path), ..self }
    }

    /// Makes the names of `benchmarks` unique. A duplicate name gets the benchmark's arguments appended,
    /// and then a number if it is still a duplicate.
    pub fn deduplicate_names(mut benchmarks: Vec<Self>) -> Vec<Self> {
        let mut used_names = HashSet::new();
        for benchmark in &mut benchmarks {
            if used_names.contains(&benchmark.name) {
                for argument in benchmark.invocation.iter_arguments() {
                    benchmark.name += &format!(" {}", argument.display());
                }
            }
            benchmark.name = make_unique_name(&benchmark.name, &mut used_names);
        }
        benchmarks
    }

    /// Returns the module's path, or `None` for a built-in module.
    pub(crate) fn get_file_path(&self) -> Option<&Path> {
        if let ModuleSource::File(path) = &self.source { Some(path) } else { None }
    }

    /// Returns the `file:line: ` prefix for an error message. It is empty without an experiment file.
    pub(crate) fn format_location_prefix(&self) -> String {
        self.definition_location.as_ref().map_or_default(|location| format!("{location}: "))
    }

    /// Names the module for an error message.
    pub(crate) fn describe_module(&self) -> String {
        match &self.source {
            ModuleSource::File(path) => path.display().to_string(),
            ModuleSource::Text { name, .. } => format!("the built-in {name}"),
        }
    }

    pub(crate) fn compute_module_sha256(&self) -> std::io::Result<String> {
        match &self.source {
            ModuleSource::File(path) => compute_sha256(File::open(path)?),
            ModuleSource::Text { text, .. } => compute_sha256(text.as_bytes()),
        }
    }

    /// Returns the invocation as command-line arguments, to store with the results. Host directory paths are
    /// omitted, and the standard input is named by its hash, so the result does not depend on the working directory.
    pub(crate) fn get_call_arguments(&self) -> Vec<String> {
        let mut invocation = self.invocation.clone();
        for (host_path, _) in &mut invocation.directories {
            host_path.clear();
        }
        invocation.stdin_path = self.stdin_sha256.as_ref().map(|hash| format!("sha256:{hash}").into());
        let mut arguments = vec![format!("--threads={}", invocation.thread_count)];
        arguments.extend(invocation.to_run_options().map(|option| option.display().to_string()));
        arguments.extend(invocation.iter_arguments().map(|argument| argument.display().to_string()));
        arguments
    }

    /// Returns whether `stored_call`, an earlier result of `get_call_arguments`, describes this invocation. For
    /// a variable that is inherited from the environment (`--env=NAME`), older results have `--env=NAME=VALUE`,
    /// so that form matches too.
    pub(crate) fn matches_call(&self, stored_call: &[String]) -> bool {
        let mut expanded = self.clone();
        expanded.invocation.variables.retain_mut(|variable| {
            variable.literal_value = variable.get_value();
            variable.literal_value.is_some()
        });
        stored_call == self.get_call_arguments() || stored_call == expanded.get_call_arguments()
    }

    /// Formats `stored_call` for an error message, redacting the value of each variable that this invocation
    /// inherits from the environment.
    pub(crate) fn format_call(&self, stored_call: &[String]) -> String {
        let mut arguments = stored_call.to_vec();
        for variable in self.invocation.get_inherited_variables() {
            let prefix = format!("--env={}=", variable.name.display());
            for argument in arguments.iter_mut().filter(|argument| argument.starts_with(&prefix)) {
                *argument = format!("{prefix}...");
            }
        }
        arguments.join(" ")
    }

    /// Returns the path of a file that contains the module. A module without one is written to `directory`.
    pub(crate) fn ensure_module_file(&self, directory: &Path) -> std::io::Result<PathBuf> {
        match &self.source {
            ModuleSource::File(path) => Ok(path.clone()),
            ModuleSource::Text { name, text } => {
                let path = directory.join(name).with_extension("wat");
                std::fs::write(&path, text.as_bytes())?;
                Ok(path)
            }
        }
    }

    /// Returns the module in the binary format.
    pub(crate) fn read_binary(&self) -> stillpoint::Result<Vec<u8>> {
        match &self.source {
            ModuleSource::File(path) => to_binary(std::fs::read(path)?, Some(path)),
            ModuleSource::Text { text, .. } => to_binary(text.as_bytes().into(), None),
        }
    }
}
