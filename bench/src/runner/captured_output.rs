//! Captures a child's standard output and error. They go to files instead of pipes, so that reading them
//! takes no CPU time during the run.
//!
//! A *secret* is the value of a variable that the program inherits from this process's environment. Secrets are
//! masked in the excerpts of the output.

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use stillpoint_launcher::{EnvironmentVariable, Invocation, get_stdout_path};

/// A secret of at least this length is masked even where it is part of a longer word. A shorter one, such as
/// `1`, occurs there by chance.
const MIN_DISTINCTIVE_BYTES: usize = 6;
/// The length of the excerpt of standard output that is stored with every run.
const STDOUT_TAIL_BYTES: usize = 60;
/// The length of the suffix of standard error that is searched for the engine's error message.
const STDERR_TAIL_BYTES: usize = 64 << 10;

/// Returns whether `output` has an occurrence of `secret` at `offset` that must be masked.
fn is_secret_at(output: &[u8], offset: usize, secret: &[u8]) -> bool {
    let (prefix, remainder) = output.split_at(offset);
    let Some(suffix) = remainder.strip_prefix(secret) else { return false };
    let is_inside_word = [prefix.last(), suffix.first()].into_iter().flatten().any(u8::is_ascii_alphanumeric);
    secret.len() >= MIN_DISTINCTIVE_BYTES || !is_inside_word
}

/// The files that receive the output of one process.
pub struct CapturedOutput {
    pub stdout: File,
    pub stderr: File,
    /// The standard output of each instance, if `--threads` runs several instances of the module. In a single
    /// file their output would interleave nondeterministically, and could not be compared between runs.
    instance_stdout_paths: Vec<PathBuf>,
    /// The values to mask in excerpts, since those are stored with the results.
    secrets: Vec<Vec<u8>>,
}

/// A bounded-size summary of a run's standard output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OutputDigest {
    pub hash: String,
    /// The end of the output, which is where results are printed.
    pub tail: String,
}

/// Returns the SHA-256 hash of the rest of `source`, in hexadecimal.
pub fn compute_sha256(source: impl Read) -> io::Result<String> {
    let mut hasher = Sha256::new();
    let mut reader = BufReader::new(source);
    while let chunk @ [_, ..] = reader.fill_buf()? {
        hasher.update(chunk);
        let chunk_length = chunk.len();
        reader.consume(chunk_length);
    }
    Ok(hex::encode(hasher.finalize()))
}

impl CapturedOutput {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            stdout: tempfile::tempfile()?,
            stderr: tempfile::tempfile()?,
            instance_stdout_paths: Vec::new(),
            secrets: Vec::new(),
        })
    }

    /// Creates the files for a run of `instance_count` instances with `--stdout-dir` set to `directory`.
    pub fn with_instances(directory: &Path, instance_count: usize) -> io::Result<Self> {
        let mut instance_stdout_paths = Vec::new();
        for instance_index in 0..instance_count {
            let path = get_stdout_path(directory, instance_index);
            File::create(&path)?;
            instance_stdout_paths.push(path);
        }
        Ok(Self { instance_stdout_paths, ..Self::new()? })
    }

    /// Masks the values of the variables that `invocation` inherits, in case the program prints them.
    pub fn with_secrets(self, invocation: &Invocation) -> Self {
        let secrets = invocation
            .get_inherited_variables()
            .filter_map(EnvironmentVariable::get_value)
            .map(OsStringExt::into_vec)
            .filter(|value| !value.is_empty())
            .collect();
        Self { secrets, ..self }
    }

    /// Returns the last `byte_count` bytes of `file`, trimmed, with an asterisk for each byte of a secret.
    /// Occurrences of `markers` stay unmasked.
    fn read_tail(&self, mut file: &File, byte_count: usize, markers: &[&str]) -> io::Result<String> {
        // A secret may begin before the excerpt, so the read starts earlier.
        let max_secret_bytes = self.secrets.iter().map(Vec::len).max().unwrap_or(0);
        let read_offset = file.metadata()?.len().saturating_sub((byte_count + max_secret_bytes) as u64);
        file.seek(SeekFrom::Start(read_offset))?;
        let mut original = Vec::new();
        file.read_to_end(&mut original)?;

        let mut masked = original.clone();
        for secret in &self.secrets {
            for offset in (0..original.len()).filter(|&offset| is_secret_at(&original, offset, secret)) {
                masked[offset..][..secret.len()].fill(b'*');
            }
        }
        for marker in markers.iter().map(|marker| marker.as_bytes()) {
            for offset in (0..original.len()).filter(|&offset| original[offset..].starts_with(marker)) {
                masked[offset..][..marker.len()].copy_from_slice(marker);
            }
        }
        let tail = &masked[masked.len().saturating_sub(byte_count)..];
        Ok(String::from_utf8_lossy(tail).trim().to_owned())
    }

    /// Returns the current size of all the output files.
    pub fn get_total_bytes(&self) -> u64 {
        let stream_metadata = [&self.stdout, &self.stderr].map(File::metadata);
        let instance_metadata = self.instance_stdout_paths.iter().map(|path| path.metadata());
        stream_metadata.into_iter().chain(instance_metadata).flatten().map(|metadata| metadata.len()).sum()
    }

    /// `markers` are the strings that the caller searches for. They stay unmasked even if they contain a
    /// secret, as when a variable has the value `error`.
    pub fn read_stderr_tail(&self, markers: &[&str]) -> io::Result<String> {
        self.read_tail(&self.stderr, STDERR_TAIL_BYTES, markers)
    }

    /// Hashes the concatenated hashes of the standard output files, and takes the tail of the last
    /// non-empty one.
    pub fn compute_digest(&self) -> io::Result<OutputDigest> {
        let mut file_hashes = String::new();
        let mut tail = String::new();
        for file in self.instance_stdout_paths.iter().map(File::open).chain([self.stdout.try_clone()]) {
            let mut file = file?;
            file.rewind()?;
            file_hashes += &compute_sha256(&file)?;
            if file.stream_position()? > 0 {
                tail = self.read_tail(&file, STDOUT_TAIL_BYTES, &[])?;
            }
        }
        Ok(OutputDigest { hash: compute_sha256(file_hashes.as_bytes())?, tail })
    }
}
