//! The stored format of an experiment's results: a directory with two files. The *manifest* has the
//! experiment's parameters, and the *journal* has one line of JSON for each result.
//!
//! Users keep these directories, and later releases must read them without loss. The serialized names of
//! fields and variants are therefore fixed. An incompatible change needs a new [`FORMAT_VERSION`], and a
//! migration from this one.

pub(crate) mod audit;

use crate::runner::configuration::EngineSettings;
use crate::runner::host::HostInfo;
use crate::runner::outcome::RunOutcome;
use crate::runner::session::RunResult;
use anyhow::{Context, bail, ensure};
use audit::AuditSummary;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::Path;
use stillpoint_launcher::files::{FileLocation, WritableDirectories};

pub const FORMAT_VERSION: u64 = 1;
const MANIFEST_FILE_NAME: &str = "manifest.json";
const JOURNAL_FILE_NAME: &str = "results.jsonl";

/// The parameters of the experiment that produced the results.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(rename = "format")]
    pub format_version: u64,
    /// The number of measured rounds. A round runs each configuration once at each heap point.
    #[serde(rename = "runs")]
    pub run_count: usize,
    #[serde(rename = "warmup")]
    pub warmup_rounds: usize,
    /// The number of times that each timed run executes its program, in one process.
    #[serde(rename = "iterations")]
    pub iteration_count: usize,
    /// The heap points: the heap limits, as multiples of each program's minimum heap. `None` means no limit
    /// other than a configuration's `--heap`.
    #[serde(rename = "heaps")]
    pub heap_points: Vec<Option<f64>>,
    /// Whether all runs of a program must produce the same output.
    #[serde(rename = "check_output")]
    pub should_check_output: bool,
    /// Stillpoint's configurations, followed by the peers.
    pub configurations: Vec<ConfigurationInfo>,
    /// One `label: reason` string for each unusable peer.
    #[serde(rename = "skipped")]
    pub skipped_peers: Vec<String>,
    pub programs: Vec<ProgramInfo>,
}

impl Manifest {
    /// Adds the programs, heap points and run count of `earlier`, so that reports still include all its
    /// results.
    pub fn merge_earlier(&mut self, earlier: Self) {
        for earlier_program in earlier.programs {
            if self.programs.iter().all(|program| program.name != earlier_program.name) {
                self.programs.push(earlier_program);
            }
        }
        self.heap_points.extend(earlier.heap_points);
        // The unlimited heap sorts last.
        self.heap_points
            .sort_by(|left, right| left.unwrap_or(f64::MAX).total_cmp(&right.unwrap_or(f64::MAX)));
        self.heap_points.dedup();
        self.run_count = self.run_count.max(earlier.run_count);
    }

    /// Returns the configurations of Stillpoint, without the peers.
    pub fn iter_stillpoint_configurations(&self) -> impl Iterator<Item = &ConfigurationInfo> {
        self.configurations.iter().filter(|configuration| configuration.is_stillpoint())
    }
}

/// The engine and the options that a label identifies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfigurationInfo {
    pub label: String,
    /// `stillpoint`, or the version string of a peer.
    pub engine: String,
    pub options: Vec<String>,
    /// `options` indexed by name, or `None` for a peer.
    pub settings: Option<EngineSettings>,
}

impl ConfigurationInfo {
    /// Returns whether the engine is Stillpoint, as opposed to a peer.
    pub fn is_stillpoint(&self) -> bool {
        self.settings.is_some()
    }

    /// Returns whether `other` has the same engine and options. The value of `--cache` is ignored, since
    /// that path depends on the working directory.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        self.engine == other.engine && self.iter_normalized_options().eq(other.iter_normalized_options())
    }

    fn iter_normalized_options(&self) -> impl Iterator<Item = &str> {
        self.options.iter().map(|option| {
            if self.is_stillpoint() && option.starts_with("--cache=") { "--cache" } else { option.as_str() }
        })
    }
}

/// The identity of a benchmark: its module and its invocation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProgramInfo {
    pub name: String,
    pub description: String,
    /// The hash of the module.
    pub sha256: String,
    /// The export, arguments, variables, directories and thread count, as command-line arguments.
    pub call: Vec<String>,
    /// The minimum heap, if the experiment specifies it instead of searching for it.
    pub minimum_heap_bytes: Option<u64>,
    /// Whether the program is built to be one collector's worst case. Reports keep it out of their means.
    #[serde(rename = "adversarial", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_adversarial: bool,
}

/// The role of a run in an experiment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunPurpose {
    /// A run in the warm-up round with this index. Its measurements are not reported.
    WarmUp(usize),
    /// A run in the measured round with this index.
    Round(usize),
    /// A step in the search for a minimum heap.
    Search,
    /// The characterization run, which measures the program's mean object size and survival rate.
    #[serde(rename = "traits")]
    Characterization,
    /// Measures false retention and floating garbage.
    Audit,
}

impl RunPurpose {
    /// Returns whether the run is part of a round. Only such runs have more than one iteration.
    pub fn is_timed(self) -> bool {
        matches!(self, Self::WarmUp(_) | Self::Round(_))
    }
}

/// Identifies a run among those of one program.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunKey {
    /// The configuration's label.
    pub configuration: String,
    pub heap_bytes: Option<u64>,
    pub purpose: RunPurpose,
}

/// The payload of a [`JournalRecord`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JournalEntry {
    /// The outcome of one run.
    Run { key: RunKey, outcome: RunOutcome<Box<RunResult>>, audit: Option<AuditSummary> },
    /// The minimum heap of one configuration.
    Minimum { configuration: String, bytes: RunOutcome<u64> },
    /// The base of the heap multiples, in bytes: the smallest heap that suffices for all configurations.
    SharedMinimum(u64),
}

/// The build and the host that produced a record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BuildInfo {
    pub version: String,
    pub executable_sha256: String,
    #[serde(rename = "machine")]
    pub host: HostInfo,
}

/// One line of the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JournalRecord {
    /// The time of writing, in RFC 3339 format.
    pub date: String,
    #[serde(flatten)]
    pub build_info: BuildInfo,
    pub program: String,
    pub module_sha256: String,
    #[serde(flatten)]
    pub entry: JournalEntry,
}

/// Returns the heap limit at `multiple` times the minimum heap. The result is part of a stored [`RunKey`].
pub fn compute_heap_bytes(minimum_heap_bytes: u64, multiple: f64) -> u64 {
    (minimum_heap_bytes as f64 * multiple) as u64
}

fn parse_manifest(file: File) -> anyhow::Result<Manifest> {
    // The version is checked first, since another format may not deserialize as a `Manifest`.
    let json: serde_json::Value = serde_json::from_reader(BufReader::new(file))?;
    let format_version = json["format"].as_u64().context("it has no `format`")?;
    ensure!(
        format_version == FORMAT_VERSION,
        "it has format {format_version}, and this release of Stillpoint reads format {FORMAT_VERSION}"
    );
    let manifest: Manifest = serde_json::from_value(json)?;
    ensure!(
        manifest.configurations.first().is_some_and(ConfigurationInfo::is_stillpoint),
        "`configurations` does not start with a Stillpoint configuration"
    );
    Ok(manifest)
}

/// Parses the manifest in `opened_file`, and names `path` in any error.
fn read_manifest(path: &Path, opened_file: io::Result<File>) -> anyhow::Result<Manifest> {
    opened_file
        .map_err(anyhow::Error::from)
        .and_then(parse_manifest)
        .with_context(|| format!("cannot read {}", path.display()))
}

/// Calls `visit_record` for each complete line, and returns the total length of those lines in bytes. A
/// last line without a newline is the result of an interrupted write, and is ignored.
fn read_journal(
    path: &Path,
    file: &File,
    mut visit_record: impl FnMut(JournalRecord),
) -> anyhow::Result<u64> {
    let mut reader = BufReader::new(file);
    let mut line = Vec::new();
    let mut valid_bytes = 0;
    for line_number in 1.. {
        line.clear();
        reader.read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            break;
        }
        let record = serde_json::from_slice(&line)
            .with_context(|| format!("{}:{line_number} is not a valid journal record", path.display()))?;
        visit_record(record);
        valid_bytes += line.len() as u64;
    }
    Ok(valid_bytes)
}

fn describe_write_failure(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// The contents of a results directory.
#[derive(Debug, Default)]
pub struct StoredResults {
    pub(crate) manifest: Manifest,
    pub(crate) records: Vec<JournalRecord>,
}

impl StoredResults {
    /// The names of the files in a results directory.
    pub const FILE_NAMES: [&str; 2] = [MANIFEST_FILE_NAME, JOURNAL_FILE_NAME];

    /// Reads the results in `directory`. The experiment may be unfinished.
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        let manifest_path = directory.join(MANIFEST_FILE_NAME);
        let manifest = read_manifest(&manifest_path, File::open(&manifest_path))?;
        let journal_path = directory.join(JOURNAL_FILE_NAME);
        let journal_file =
            File::open(&journal_path).with_context(|| format!("cannot read {}", journal_path.display()))?;
        let mut records = Vec::new();
        read_journal(&journal_path, &journal_file, |record| records.push(record))?;
        Ok(Self { manifest, records })
    }

    /// Leaves the programs `names` out of every report on these results.
    pub fn exclude_programs(&mut self, names: &[String]) -> anyhow::Result<()> {
        let programs = &mut self.manifest.programs;
        let known_names = Vec::from_iter(programs.iter().map(|program| program.name.as_str()));
        if let Some(name) = names.iter().find(|name| !known_names.contains(&name.as_str())) {
            bail!("cannot exclude `{name}`: the programs are {}", known_names.join(", "));
        }
        programs.retain(|program| !names.contains(&program.name));
        ensure!(names.is_empty() || !programs.is_empty(), "cannot exclude every program");
        Ok(())
    }

    /// Returns the journal entries that match the name and the module hash of `program`.
    pub(crate) fn iter_entries(&self, program: &ProgramInfo) -> impl Iterator<Item = &JournalEntry> {
        self.records
            .iter()
            .filter(|record| record.program == program.name && record.module_sha256 == program.sha256)
            .map(|record| &record.entry)
    }
}

/// Appends to a results directory, while holding an exclusive lock on the journal file.
pub struct Journal<'a> {
    directory: &'a Path,
    file: File,
    location: FileLocation,
    manifest_location: FileLocation,
}

impl<'a> Journal<'a> {
    /// Opens or creates the journal in `directory`, and calls `visit_record` for each existing record.
    /// Also returns the existing manifest, if any. `writable_directories` are those that the benchmark programs
    /// can modify.
    pub fn open(
        directory: &'a Path,
        writable_directories: &WritableDirectories,
        visit_record: impl FnMut(JournalRecord),
    ) -> anyhow::Result<(Self, Option<Manifest>)> {
        let path = directory.join(JOURNAL_FILE_NAME);
        let describe_failure = || describe_write_failure(&path);
        let mut location = writable_directories.resolve_path(&path).with_context(describe_failure)?;
        location.create_parents().with_context(describe_failure)?;
        let file = location.open_or_create(OFlags::RDWR | OFlags::APPEND).with_context(describe_failure)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another comparison is writing to {}", directory.display())
            }
            result => result?,
        }

        let manifest_path = directory.join(MANIFEST_FILE_NAME);
        let manifest_location = writable_directories
            .resolve_path(&manifest_path)
            .with_context(|| describe_write_failure(&manifest_path))?;
        let is_new = file.metadata()?.len() == 0 && manifest_location.get_metadata().is_none();
        let manifest = if is_new {
            None
        } else {
            Some(read_manifest(&manifest_path, manifest_location.open_to_read())?)
        };

        // Truncation removes an incomplete last line, so that the next record starts on a new line.
        let valid_bytes = read_journal(&path, &file, visit_record)?;
        file.set_len(valid_bytes)?;
        Ok((Self { directory, file, location, manifest_location }, manifest))
    }

    pub fn write_manifest(&self, manifest: &Manifest) -> anyhow::Result<()> {
        let text = format!("{:#}\n", serde_json::json!(manifest));
        self.manifest_location
            .replace(|file| file.write_all(text.as_bytes()))
            .with_context(|| describe_write_failure(&self.directory.join(MANIFEST_FILE_NAME)))
    }

    pub fn append(&mut self, record: &JournalRecord) -> anyhow::Result<()> {
        let line = serde_json::to_string(record)? + "\n";
        self.file
            .write_all(line.as_bytes())
            .with_context(|| format!("cannot write to {}", self.directory.display()))
    }

    /// Returns all the results, and restores both files if a benchmark program with access to the directory has
    /// removed or replaced them.
    pub fn finish(mut self, manifest: Manifest) -> anyhow::Result<StoredResults> {
        let path = self.directory.join(JOURNAL_FILE_NAME);
        self.write_manifest(&manifest)?;
        self.location.restore(&self.file).with_context(|| describe_write_failure(&path))?;
        self.file.rewind()?;
        let mut records = Vec::new();
        read_journal(&path, &self.file, |record| records.push(record))?;
        Ok(StoredResults { manifest, records })
    }
}
