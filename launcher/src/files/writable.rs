//! The directories that a program may write, and path resolution that accounts for them.
//!
//! A *program*, or *guest*, is the Wasm program, and the *writable directories* are its `--dir` directories.
//! It may have created a symbolic link in one, so that the host would write to another of the user's files. A
//! link *escapes* if it leads out of those directories.

use super::location::{FileId, FileLocation, open_path};
use rustix::fs::{AtFlags, CWD, OFlags, PROC_SUPER_MAGIC, fstatfs, readlinkat, statat};
use rustix::io::Errno;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// Linux's `MAXSYMLINKS`.
const MAX_LINK_COUNT: usize = 40;

/// The directories beneath which a program may change anything.
#[derive(Clone, Debug, Default)]
pub struct WritableDirectories(Vec<FileId>);

/// The result of following every link in a path.
struct PathResolution {
    location: FileLocation,
    /// The name of the first link that is in a writable directory.
    writable_link: Option<OsString>,
    /// The location of `writable_link` itself, if that link is relative and is the last component of the
    /// path. It is used instead of `location` if the link escapes.
    final_link: Option<FileLocation>,
}

fn create_escape_error(link: &OsStr) -> io::Error {
    let message = format!(
        "the symbolic link `{}` leads out of a --dir directory, and a program may have put it there; \
         if it is yours, give the path of its target",
        link.display()
    );
    io::Error::new(io::ErrorKind::PermissionDenied, message)
}

/// Pushes the components of `path`, so that the first is popped first. The root is the component `/`.
fn push_components(pending_components: &mut Vec<OsString>, path: &Path) {
    pending_components.extend(path.iter().rev().map(OsString::from));
}

/// Returns the target of `link`, which was opened with `O_PATH` as `name` in `directory`.
fn read_link_target(directory: &File, name: &OsStr, link: &File) -> io::Result<PathBuf> {
    // The kernel applies `fs.protected_symlinks` only to the links that it follows itself, and this module
    // follows links manually. `statat` makes the kernel follow this one, to find out whether that policy
    // denies it.
    if let Err(Errno::ACCESS) = statat(directory, name, AtFlags::empty()) {
        return Err(Errno::ACCESS.into());
    }
    let target = readlinkat(link, "", Vec::new())?;
    Ok(OsString::from_vec(target.into_bytes()).into())
}

impl WritableDirectories {
    /// Creates the set of the directories at `paths`. Fails if one is not a directory, or if a program could have
    /// redirected it with a link.
    pub fn open<'a>(paths: impl IntoIterator<Item = &'a Path>) -> io::Result<Self> {
        let add_path_to_error = |path: &Path, error: io::Error| {
            io::Error::new(error.kind(), format!("cannot open the directory {}: {error}", path.display()))
        };
        let paths = Vec::from_iter(paths);
        let mut all_directories = Self::default();
        for path in &paths {
            let metadata = path.join(".").metadata().map_err(|error| add_path_to_error(path, error))?;
            all_directories.0.push(FileId::from(&metadata));
        }
        // A path that passes through a link in any of the directories is not trusted. It must resolve to a directory
        // beneath one whose path is trusted.
        let mut trusted_directories = Self::default();
        let mut untrusted_paths = Vec::new();
        for (path, &id) in paths.iter().zip(&all_directories.0) {
            let resolution =
                all_directories.follow_links(path).map_err(|error| add_path_to_error(path, error))?;
            match resolution.writable_link {
                Some(link) => untrusted_paths.push((path, link, resolution.location)),
                None => trusted_directories.0.push(id),
            }
        }
        for (path, link, location) in untrusted_paths {
            if !trusted_directories.contains(&location.directory)? {
                return Err(add_path_to_error(path, create_escape_error(&link)));
            }
        }
        Ok(trusted_directories)
    }

    /// Returns whether `directory` is one of these directories or a descendant of one.
    fn contains(&self, directory: &File) -> io::Result<bool> {
        if self.0.is_empty() {
            return Ok(false);
        }
        let mut ancestor = directory.try_clone()?;
        loop {
            let id = FileId::from(&ancestor.metadata()?);
            if self.0.contains(&id) {
                return Ok(true);
            }
            ancestor = match open_path(&ancestor, "..".as_ref(), OFlags::DIRECTORY) {
                // A program cannot descend through a directory without search permission either.
                Err(Errno::ACCESS) => return Ok(false),
                parent => parent?,
            };
            // The root directory is its own parent.
            if FileId::from(&ancestor.metadata()?) == id {
                return Ok(false);
            }
        }
    }

    /// Returns whether a program can change the file that `path` refers to, or its contents. `path` need not exist.
    pub fn is_guest_writable(&self, path: &Path) -> io::Result<bool> {
        if self.0.is_empty() {
            return Ok(false);
        }
        let resolution = self.follow_links(path)?;
        Ok(resolution.writable_link.is_some() || resolution.location.is_guest_writable)
    }

    /// Resolves `path`, which need not exist.
    ///
    /// A link in a writable directory is followed only if the path ends in a writable directory too. Otherwise,
    /// if the link is relative and the last component, the file is treated as missing, and writing replaces
    /// the link. Any other link that escapes is an error.
    pub fn resolve_path(&self, path: &Path) -> io::Result<FileLocation> {
        let resolution = self.follow_links(path)?;
        match resolution.writable_link {
            Some(link) if !resolution.location.is_guest_writable => {
                resolution.final_link.ok_or_else(|| create_escape_error(&link))
            }
            _ => Ok(resolution.location),
        }
    }

    /// Resolves `path` as Linux does, except that missing components are collected instead of being an error.
    fn follow_links(&self, path: &Path) -> io::Result<PathResolution> {
        let start_path = if path.is_absolute() { "/" } else { "." };
        let start_directory = open_path(CWD, start_path.as_ref(), OFlags::DIRECTORY)?;
        let mut location = FileLocation::new(start_directory, Vec::new());
        let mut writable_link = None;
        let mut final_link = None;
        let mut link_count = 0;
        let mut pending_components = Vec::new();
        push_components(&mut pending_components, path);
        while let Some(name) = pending_components.pop() {
            // `metadata` is set only for a file that is not a directory.
            if location.metadata.is_some() {
                return Err(Errno::NOTDIR.into());
            }
            // Beneath a missing directory, components are resolved lexically.
            if !location.components.is_empty() {
                if name == ".." {
                    location.components.pop();
                } else {
                    location.components.push(name);
                }
                continue;
            }
            let directory = &location.directory;
            let mut entry = match open_path(directory, &name, OFlags::NOFOLLOW) {
                Err(Errno::NOENT) => {
                    location.components.push(name);
                    continue;
                }
                entry => entry?,
            };
            let is_link = entry.metadata()?.is_symlink();
            // A link such as `/proc/self/fd/1` refers to an open file, which may have no path.
            let is_magic_link = is_link && fstatfs(directory)?.f_type == PROC_SUPER_MAGIC;
            if is_magic_link {
                entry = open_path(directory, &name, OFlags::empty())?;
            } else if is_link {
                link_count += 1;
                if link_count > MAX_LINK_COUNT {
                    return Err(Errno::LOOP.into());
                }
                let target = read_link_target(directory, &name, &entry)?;
                if writable_link.is_none() && self.contains(directory)? {
                    // Only a relative link that ends the path may be replaced. WASI cannot create an absolute
                    // link, so such a link is the user's, as `/dev/stdout` is. A program may still have
                    // renamed it, so it too is recorded in `writable_link`.
                    if pending_components.is_empty() && target.is_relative() {
                        let link = FileLocation::new(directory.try_clone()?, vec![name.clone()]);
                        final_link =
                            Some(FileLocation { is_guest_writable: true, is_escaping_link: true, ..link });
                    }
                    writable_link = Some(name);
                }
                push_components(&mut pending_components, &target);
                continue;
            }
            let metadata = entry.metadata()?;
            if metadata.is_dir() {
                location.directory = entry;
            } else {
                location.components.push(name);
                location.metadata = Some(metadata);
                location.is_descriptor = is_magic_link;
            }
        }
        location.is_guest_writable = self.contains(&location.directory)?;
        Ok(PathResolution { location, writable_link, final_link })
    }
}
