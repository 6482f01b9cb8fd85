//! Opens and writes *outputs*: the files that options such as `--stats` name. A *stream* is written during
//! the run, and a *report* once at its end. *The program* is the Wasm program, which can change files beneath
//! its `--dir` directories.

use super::{create_write_error, is_standard_stream_path};
use crate::failure::CommandError;
use rustix::io::Errno;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use stillpoint::wasi::Blocking;
use stillpoint_launcher::files::{FileIdentity, FileLocation, WritableDirectories};

/// Reserves standard output for one output file, so that a pipe receives nothing else. Everything else that is
/// written to standard output is redirected to standard error.
fn take_stdout() -> io::Result<File> {
    // Relaxed: the flag publishes no other memory.
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    if IS_TAKEN.swap(true, Relaxed) {
        return Err(io::Error::other("only one output can go to standard output"));
    }
    let file = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    Ok(file.into())
}

/// Duplicates standard output or standard error, if it is redirected to the regular file with this `metadata`.
/// Opening that file again would give two offsets, and the two writers would overwrite each other.
fn duplicate_standard_stream(metadata: &Metadata) -> io::Result<Option<File>> {
    for stream in [rustix::stdio::stdout(), rustix::stdio::stderr()] {
        let file = File::from(stream.try_clone_to_owned()?);
        if metadata.is_file()
            && FileIdentity::from_metadata(&file.metadata()?) == FileIdentity::from_metadata(metadata)
        {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

/// An output that has been checked, but not yet created or changed.
pub struct OutputDestination {
    path: PathBuf,
    target: OutputTarget,
}

enum OutputTarget {
    StandardStream(File),
    Path(Box<FileLocation>),
}

impl OutputTarget {
    fn resolve(path: &Path, writable_directories: &WritableDirectories) -> io::Result<Self> {
        if is_standard_stream_path(path) {
            return take_stdout().map(Self::StandardStream);
        }
        // These suffixes name a directory, but resolution works on path components, which omit them.
        let bytes = path.as_os_str().as_encoded_bytes();
        if bytes.ends_with(b"/") || bytes.ends_with(b"/.") {
            return Err(Errno::ISDIR.into());
        }
        let location = writable_directories.resolve_path(path)?;
        if let Some(metadata) = location.get_metadata()
            && let Some(stream) = duplicate_standard_stream(metadata)?
        {
            return Ok(Self::StandardStream(stream));
        }
        location.check_writable()?;
        Ok(Self::Path(location.into()))
    }
}

impl OutputDestination {
    pub(super) fn resolve(path: &Path, writable_directories: &WritableDirectories) -> io::Result<Self> {
        Ok(Self { path: path.into(), target: OutputTarget::resolve(path, writable_directories)? })
    }

    /// Returns `None` for a device or a pipe, which has no contents to overwrite.
    pub(super) fn get_identity(&self) -> io::Result<Option<FileIdentity>> {
        match &self.target {
            OutputTarget::StandardStream(file) => Ok(FileIdentity::from_metadata(&file.metadata()?)),
            OutputTarget::Path(location) => location.get_identity(),
        }
    }

    pub(super) fn is_standard_stream(&self) -> bool {
        matches!(self.target, OutputTarget::StandardStream(_))
    }

    fn open_with(self, open: fn(&FileLocation) -> io::Result<File>) -> Result<OutputStream, CommandError> {
        let path = self.path;
        match self.target {
            OutputTarget::StandardStream(file) => Ok(OutputStream { path, file, location: None }),
            OutputTarget::Path(location) => {
                let file = open(&location).map_err(|error| create_write_error(&path, error))?;
                Ok(OutputStream { path, file, location: Some(location) })
            }
        }
    }

    /// Creates or truncates the file.
    pub fn open_stream(self) -> Result<OutputStream, CommandError> {
        self.open_with(FileLocation::create)
    }

    /// Prepares the file to be written once at the end, and leaves its current contents unchanged.
    pub fn open_report(self) -> Result<ReportFile, CommandError> {
        let has_contents = |metadata: &Metadata| metadata.is_file() && metadata.len() > 0;
        match self.target {
            OutputTarget::Path(location)
                if !location.is_descriptor() && location.get_metadata().is_none_or(has_contents) =>
            {
                location.check_replaceable().map_err(|error| create_write_error(&self.path, error))?;
                Ok(ReportFile::Renamed(self.path, location))
            }
            _ => self.open_with(FileLocation::open_to_append).map(ReportFile::Appended),
        }
    }
}

/// A file that is written incrementally, and that another process may read meanwhile.
pub struct OutputStream {
    path: PathBuf,
    file: File,
    /// `None` for a standard stream.
    location: Option<Box<FileLocation>>,
}

impl OutputStream {
    pub fn get_path(&self) -> &Path {
        &self.path
    }

    pub fn create_writer(&self) -> io::Result<Blocking<File>> {
        self.file.try_clone().map(Blocking)
    }

    /// If the program has removed or replaced the file, writes its contents to the path again from the open
    /// descriptor. Every writer must have finished.
    pub fn finish(self) -> Result<(), CommandError> {
        let Some(location) = self.location else { return Ok(()) };
        location.restore(&self.file).map_err(|error| CommandError::from(error).with_path(&self.path))
    }
}

/// A file that is written once, at the end. Until then, an existing file at its path is unchanged.
pub enum ReportFile {
    /// A regular file that has contents, or does not exist yet. The report goes to a temporary file, which is
    /// then renamed to this location. The path is only for error messages.
    Renamed(PathBuf, Box<FileLocation>),
    /// A device, a pipe, an empty file, or a path that names an open descriptor, as `/dev/stdout` does. It has
    /// no contents to preserve, and a process that holds it open would not see a replacement.
    Appended(OutputStream),
}

impl ReportFile {
    pub fn write_text(self, text: &str) -> Result<(), CommandError> {
        self.write_with(|writer| writer.write_all(text.as_bytes()))
    }

    pub fn write_with(
        self,
        write_contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), CommandError> {
        match self {
            Self::Renamed(path, location) => location
                .replace(|file| write_contents(file))
                .map_err(|error| CommandError::from(error).with_path(&path)),
            Self::Appended(stream) => {
                let write_result = stream.create_writer().and_then(|mut writer| write_contents(&mut writer));
                write_result.map_err(|error| CommandError::from(error).with_path(&stream.path))?;
                stream.finish()
            }
        }
    }
}
