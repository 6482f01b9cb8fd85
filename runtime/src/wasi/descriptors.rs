//! A program's descriptor table, and the streams, files and directories that it refers to.

use super::abi::WasiResult;
use super::streams::{InputStream, OutputStream};
use cap_std::fs::{Dir, Metadata};
use parking_lot::Mutex;
use rustix::io::Errno;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// A program's access to a directory. Every descriptor that is opened through the directory inherits it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AccessMode {
    ReadOnly,
    ReadWrite,
}

/// The object that a descriptor refers to. A program can read or write a standard stream, but cannot change its
/// flags or metadata.
pub(super) enum DescriptorHandle {
    /// Standard input.
    Input(InputStream),
    /// Standard output or standard error.
    Output(Arc<OutputStream>),
    File(File, AccessMode),
    Directory {
        directory: Dir,
        access: AccessMode,
        /// The guest path, if the directory was preopened.
        preopen_name: Option<String>,
        /// The entries as of the start of the current `fd_readdir` sequence, each encoded as a `dirent` and a name.
        cached_entries: Mutex<Vec<Vec<u8>>>,
    },
}

impl DescriptorHandle {
    pub fn from_directory(directory: Dir, access: AccessMode, preopen_name: Option<String>) -> Self {
        Self::Directory { directory, access, preopen_name, cached_entries: Mutex::default() }
    }

    pub fn get_access_mode(&self) -> AccessMode {
        match self {
            Self::File(_, access) | Self::Directory { access, .. } => *access,
            Self::Input(_) | Self::Output(_) => AccessMode::ReadWrite,
        }
    }

    /// Fails with `EROFS` if the handle is read-only.
    pub fn check_writable(&self) -> WasiResult {
        if self.get_access_mode() == AccessMode::ReadWrite { Ok(()) } else { Err(Errno::ROFS.into()) }
    }

    pub fn is_stream(&self) -> bool {
        matches!(self, Self::Input(_) | Self::Output(_))
    }

    /// Returns the OS descriptor. An empty stream, and one that wraps the embedder's `Read` or `Write`, has
    /// none.
    pub fn get_fd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Input(InputStream::Inherited) => Some(rustix::stdio::stdin()),
            Self::Input(InputStream::Empty | InputStream::Reader(_)) => None,
            Self::Output(output) => output.get_fd(),
            Self::File(file, _) => Some(file.as_fd()),
            Self::Directory { directory, .. } => Some(directory.as_fd()),
        }
    }

    /// Returns the OS descriptor, or fails with `EINVAL` if there is none.
    pub fn require_fd(&self) -> WasiResult<BorrowedFd<'_>> {
        Ok(self.get_fd().ok_or(Errno::INVAL)?)
    }

    pub fn require_file(&self) -> WasiResult<&File> {
        match self {
            Self::File(file, _) => Ok(file),
            Self::Input(_) | Self::Output(_) => Err(Errno::SPIPE.into()),
            Self::Directory { .. } => Err(Errno::BADF.into()),
        }
    }

    pub fn require_directory(&self) -> WasiResult<&Dir> {
        match self {
            Self::Directory { directory, .. } => Ok(directory),
            _ => Err(Errno::NOTDIR.into()),
        }
    }

    pub fn get_metadata(&self) -> WasiResult<Metadata> {
        let file = File::from(self.require_fd()?.try_clone_to_owned()?);
        Ok(Metadata::from_file(&file)?)
    }
}

/// Handles, indexed by descriptor number. They are reference counted, so a call that blocks does not hold the lock.
pub(super) struct DescriptorTable(Mutex<Vec<Option<Arc<DescriptorHandle>>>>);

/// The clone has the same handles at the same numbers, and changes independently.
impl Clone for DescriptorTable {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.0.lock().clone()))
    }
}

impl DescriptorTable {
    /// Creates a table with the three standard streams, of which standard input is empty.
    pub fn with_standard_streams(stdout: Arc<OutputStream>, stderr: Arc<OutputStream>) -> Self {
        let streams = [
            DescriptorHandle::Input(InputStream::Empty),
            DescriptorHandle::Output(stdout),
            DescriptorHandle::Output(stderr),
        ];
        Self(Mutex::new(streams.map(|stream| Some(Arc::new(stream))).into()))
    }

    pub fn set_stream(&self, fd: usize, stream: DescriptorHandle) {
        self.0.lock()[fd] = Some(Arc::new(stream));
    }

    /// Returns the handle of `fd`, or fails with `EBADF` if `fd` is not open.
    pub fn get(&self, fd: u32) -> WasiResult<Arc<DescriptorHandle>> {
        match self.0.lock().get(fd as usize) {
            Some(Some(handle)) => Ok(handle.clone()),
            _ => Err(Errno::BADF.into()),
        }
    }

    /// Stores `handle` at the lowest free descriptor number, and returns that number.
    pub fn insert(&self, handle: DescriptorHandle) -> usize {
        let mut table = self.0.lock();
        let fd = table.iter().position(Option::is_none).unwrap_or(table.len());
        if fd == table.len() {
            table.push(None);
        }
        table[fd] = Some(Arc::new(handle));
        fd
    }

    pub fn close(&self, fd: u32) -> WasiResult {
        let mut table = self.0.lock();
        let handle = table.get_mut(fd as usize).and_then(Option::take).ok_or(Errno::BADF)?;
        drop(handle);
        Ok(())
    }

    /// Moves the handle of `source_fd` to `target_fd`. Fails with `EBADF` unless both are open.
    pub fn renumber(&self, source_fd: u32, target_fd: u32) -> WasiResult {
        let mut table = self.0.lock();
        let is_open = |fd: u32| table.get(fd as usize).is_some_and(Option::is_some);
        if !is_open(source_fd) || !is_open(target_fd) {
            return Err(Errno::BADF.into());
        }
        table[target_fd as usize] = table[source_fd as usize].take();
        Ok(())
    }
}
