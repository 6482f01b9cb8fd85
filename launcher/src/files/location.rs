//! A resolved path, and the operations on the file that it names.
//!
//! A *program*, or *guest*, is the Wasm program. It can create links and rename files beneath its `--dir`
//! directories, which are the *writable directories*.

use rustix::fs::{Access, AtFlags, Mode, OFlags, accessat, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

// The permissions of new files and directories, before the umask is applied.
const FILE_MODE: Mode = Mode::from_raw_mode(0o666);
const DIRECTORY_MODE: Mode = Mode::from_raw_mode(0o777);

/// The device number and the inode number of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(u64, u64);

impl From<&Metadata> for FileId {
    fn from(metadata: &Metadata) -> Self {
        Self(metadata.dev(), metadata.ino())
    }
}

/// Identifies a regular file, regardless of the path that names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FileIdentity {
    /// A file that exists.
    Existing(FileId),
    /// A file that does not exist: its nearest existing ancestor, and the path components beneath that.
    Missing(FileId, Vec<OsString>),
}

impl FileIdentity {
    /// Returns the identity of a regular file, and otherwise `None`: a device or a pipe has no contents to overwrite.
    pub fn from_metadata(metadata: &Metadata) -> Option<Self> {
        metadata.is_file().then(|| Self::Existing(metadata.into()))
    }
}

/// Opens `name` with `O_PATH`, which needs no read permission and has no effect on a device or a pipe.
pub(super) fn open_path(directory: impl AsFd, name: &OsStr, flags: OFlags) -> rustix::io::Result<File> {
    openat(directory, name, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(File::from)
}

/// An open directory, and the name of a file in it. If a symbolic link later takes that name, no operation
/// follows it.
#[derive(Debug)]
pub struct FileLocation {
    pub(super) directory: File,
    /// The components beneath `directory`: none if the path names `directory` itself, one for a file in it,
    /// and several if parent directories are missing.
    pub(super) components: Vec<OsString>,
    /// The file's metadata, if it existed when the path was resolved.
    pub(super) metadata: Option<Metadata>,
    /// Whether a program may write to `directory`.
    pub(super) is_guest_writable: bool,
    /// Whether the name is a symbolic link that leads out of the writable directories. A program may have
    /// created it, so it must be replaced instead of followed.
    pub(super) is_escaping_link: bool,
    /// Whether the name is a `/proc` link to an open file descriptor, such as `/proc/self/fd/1`.
    pub(super) is_descriptor: bool,
}

impl FileLocation {
    pub(super) fn new(directory: File, components: Vec<OsString>) -> Self {
        Self {
            directory,
            components,
            metadata: None,
            is_guest_writable: false,
            is_escaping_link: false,
            is_descriptor: false,
        }
    }

    /// Returns the file's metadata, if it existed when the path was resolved.
    pub fn get_metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    /// Returns whether the path names an open descriptor, as `/dev/stdout` does.
    pub fn is_descriptor(&self) -> bool {
        self.is_descriptor
    }

    /// Returns the file's identity, or `None` if it exists and is not a regular file.
    pub fn get_identity(&self) -> io::Result<Option<FileIdentity>> {
        if let Some(metadata) = &self.metadata {
            return Ok(FileIdentity::from_metadata(metadata));
        }
        let ancestor_id = FileId::from(&self.directory.metadata()?);
        Ok(Some(FileIdentity::Missing(ancestor_id, self.components.clone())))
    }

    /// Returns the file's name in `directory`. Fails if the path names a directory, or if a parent is missing.
    fn get_name(&self) -> io::Result<&OsStr> {
        match &self.components[..] {
            [] => Err(Errno::ISDIR.into()),
            [name] => Ok(name),
            _ => Err(Errno::NOENT.into()),
        }
    }

    /// Checks that the file can be written or created, without changing it.
    pub fn check_writable(&self) -> io::Result<()> {
        let name = self.get_name()?;
        // Creating a file requires write access to its directory.
        let checked_name = if self.metadata.is_some() { name } else { ".".as_ref() };
        Ok(accessat(&self.directory, checked_name, Access::WRITE_OK, AtFlags::empty())?)
    }

    /// Creates the missing parent directories.
    pub fn create_parents(&mut self) -> io::Result<()> {
        while self.components.len() > 1 {
            let name = self.components.remove(0);
            match mkdirat(&self.directory, &name, DIRECTORY_MODE) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno.into()),
            }
            self.directory = open_path(&self.directory, &name, OFlags::DIRECTORY | OFlags::NOFOLLOW)?;
        }
        Ok(())
    }

    fn open(&self, flags: OFlags) -> io::Result<File> {
        let follow_flag = if self.is_descriptor { OFlags::empty() } else { OFlags::NOFOLLOW };
        let fd = openat(&self.directory, self.get_name()?, flags | follow_flag | OFlags::CLOEXEC, FILE_MODE)?;
        Ok(fd.into())
    }

    /// Opens the file for reading. A link that escapes a writable directory is treated as missing.
    pub fn open_to_read(&self) -> io::Result<File> {
        if self.is_escaping_link { Err(Errno::NOENT.into()) } else { self.open(OFlags::RDONLY) }
    }

    /// Opens the file with `flags`, which include the access mode, and creates it if it is missing.
    pub fn open_or_create(&self, flags: OFlags) -> io::Result<File> {
        if self.is_escaping_link {
            unlinkat(&self.directory, self.get_name()?, AtFlags::empty())?;
        }
        self.open(flags | OFlags::CREATE)
    }

    /// Returns whether this is a regular file, or a missing one, that a program could remove or replace.
    /// [`Self::restore`] may then have to copy it, so it is opened for reading as well as writing.
    fn is_restorable(&self) -> bool {
        self.is_guest_writable && !self.is_descriptor && self.metadata.as_ref().is_none_or(Metadata::is_file)
    }

    fn get_write_access(&self) -> OFlags {
        if self.is_restorable() { OFlags::RDWR } else { OFlags::WRONLY }
    }

    /// Opens the file for appending, and creates it if it is missing.
    pub fn open_to_append(&self) -> io::Result<File> {
        self.open_or_create(self.get_write_access() | OFlags::APPEND)
    }

    /// Creates or truncates the file. If the path names an open descriptor, opens it for appending instead.
    pub fn create(&self) -> io::Result<File> {
        let position_flag = if self.is_descriptor { OFlags::APPEND } else { OFlags::TRUNC };
        self.open_or_create(self.get_write_access() | position_flag)
    }

    /// Checks that [`Self::replace`] can create its temporary file.
    pub fn check_replaceable(&self) -> io::Result<()> {
        Ok(accessat(&self.directory, ".", Access::WRITE_OK, AtFlags::empty())?)
    }

    /// Replaces the file atomically: `write_contents` fills a temporary file with the same permissions, which is
    /// then renamed over the file.
    pub fn replace(&self, write_contents: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let name = self.get_name()?;
        let temporary_name = format!(".tmp{:016x}", fastrand::u64(..));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(openat(&self.directory, &temporary_name, flags, FILE_MODE)?);
        let write_and_rename = || -> io::Result<()> {
            if let Some(metadata) = &self.metadata {
                file.set_permissions(metadata.permissions())?;
            }
            write_contents(&mut file)?;
            Ok(renameat(&self.directory, &temporary_name, &self.directory, name)?)
        };
        let result = write_and_rename();
        if result.is_err() {
            _ = unlinkat(&self.directory, &temporary_name, AtFlags::empty());
        }
        result
    }

    /// If the program has removed or replaced `file` since it was opened at this location, recreates it here
    /// from the contents that are still readable through `file`.
    pub fn restore(&self, mut file: &File) -> io::Result<()> {
        if !self.is_restorable() {
            return Ok(());
        }
        if let Ok(current) = open_path(&self.directory, self.get_name()?, OFlags::NOFOLLOW)
            && FileId::from(&current.metadata()?) == FileId::from(&file.metadata()?)
        {
            return Ok(());
        }
        file.rewind()?;
        self.replace(|copy| io::copy(&mut file, copy).map(drop))
    }
}
