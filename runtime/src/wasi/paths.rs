//! The WASI calls that operate on a directory, or on a path relative to one. cap-std resolves every path, and
//! rejects one that escapes the directory.
//!
//! Each `fd_*` or `path_*` method implements the WASI function of that name. A `*_pointer` is an address in
//! the program's memory.

use super::WasiCall;
use super::abi::{self, WasiResult};
use super::descriptors::DescriptorHandle;
use super::files::decode_fd_flags;
use super::rights::{FD_READ, FD_WRITE, has_write_intent};
use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt};
use cap_std::fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt};
use cap_std::time::SystemTime;
use rustix::fs::{DirEntryExt, OFlags};
use rustix::io::Errno;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::time::{Duration, UNIX_EPOCH};

/// The only bit of WASI's `lookupflags`.
const LOOKUP_SYMLINK_FOLLOW: u32 = 1;

// The bits of WASI's `oflags`.
const OPEN_CREATE: u32 = 1;
const OPEN_DIRECTORY: u32 = 2;
const OPEN_EXCLUSIVE: u32 = 4;
const OPEN_TRUNCATE: u32 = 8;

// WASI's `fstflags` has these two bits for the access time, followed by the same two for the modification time.
const TIME_SET_TO_VALUE: u32 = 1;
const TIME_SET_TO_NOW: u32 = 2;
const TIME_FLAG_BITS: u32 = 2;

/// The pointer and the length of a path in the program's memory.
type GuestPath = (u32, u32);

fn should_follow_symlinks(lookup_flags: u32) -> bool {
    lookup_flags & LOOKUP_SYMLINK_FOLLOW != 0
}

/// Decodes one timestamp, according to the low bits of `time_flags`.
fn decode_timestamp(nanoseconds: u64, time_flags: u32) -> WasiResult<Option<SystemTime>> {
    match time_flags & (TIME_SET_TO_VALUE | TIME_SET_TO_NOW) {
        0 => Ok(None),
        TIME_SET_TO_VALUE => Ok(Some(SystemTime::from_std(UNIX_EPOCH + Duration::from_nanos(nanoseconds)))),
        TIME_SET_TO_NOW => Ok(Some(SystemTime::from_std(std::time::SystemTime::now()))),
        _ => Err(Errno::INVAL.into()),
    }
}

/// Returns the access time and the modification time to set. `None` leaves a time unchanged.
pub(super) fn decode_timestamps(
    accessed_ns: u64,
    modified_ns: u64,
    time_flags: u32,
) -> WasiResult<[Option<SystemTime>; 2]> {
    let accessed = decode_timestamp(accessed_ns, time_flags)?;
    let modified = decode_timestamp(modified_ns, time_flags >> TIME_FLAG_BITS)?;
    Ok([accessed, modified])
}

/// Encodes each entry of `directory` as a `dirent` record followed by its name.
fn encode_directory_entries(directory: &Dir) -> WasiResult<Vec<Vec<u8>>> {
    let mut entries = Vec::new();
    let mut push_entry = |name: &[u8], inode, file_type| {
        let next_cookie = entries.len() as u64 + 1;
        let length_and_type = name.len() as u64 | abi::encode_file_type(file_type) << u32::BITS;
        let dirent = abi::encode_record(&[next_cookie, inode, length_and_type]);
        entries.push([&dirent, name].concat());
    };
    // The parent may be outside the sandbox, so `..` reports the metadata of `directory` itself.
    let metadata = directory.dir_metadata()?;
    for name in [".", ".."] {
        push_entry(name.as_bytes(), metadata.ino(), metadata.file_type());
    }
    for entry in directory.entries()? {
        let entry = entry?;
        push_entry(entry.file_name().as_bytes(), entry.ino(), entry.file_type()?);
    }
    Ok(entries)
}

impl WasiCall<'_> {
    /// Calls `operation` with the directory `fd` and the path, if `check_handle` accepts the directory's handle.
    /// `fd` is looked up only once, since another thread may replace its handle.
    fn with_checked_path<T>(
        &self,
        fd: u32,
        (path_pointer, path_length): GuestPath,
        check_handle: impl FnOnce(&DescriptorHandle) -> WasiResult,
        operation: impl FnOnce(&Dir, &str) -> WasiResult<T>,
    ) -> WasiResult<T> {
        let handle = self.wasi.descriptors.get(fd)?;
        let directory = handle.require_directory()?;
        check_handle(&handle)?;
        let path = self.read_path(path_pointer, path_length)?;
        operation(directory, &path)
    }

    /// Calls `operation`, which must only read, with the directory `fd` and `path`.
    fn with_path<T>(
        &self,
        fd: u32,
        path: GuestPath,
        operation: impl FnOnce(&Dir, &str) -> WasiResult<T>,
    ) -> WasiResult<T> {
        self.with_checked_path(fd, path, |_| Ok(()), operation)
    }

    /// Calls `operation` with the directory `fd` and `path`. Fails with `EROFS` if the directory is read-only.
    fn with_writable_path<T>(
        &self,
        fd: u32,
        path: GuestPath,
        operation: impl FnOnce(&Dir, &str) -> WasiResult<T>,
    ) -> WasiResult<T> {
        self.with_checked_path(fd, path, DescriptorHandle::check_writable, operation)
    }

    fn get_preopen_name(&self, fd: u32) -> WasiResult<String> {
        match &*self.wasi.descriptors.get(fd)? {
            DescriptorHandle::Directory { preopen_name: Some(name), .. } => Ok(name.clone()),
            _ => Err(Errno::BADF.into()),
        }
    }

    pub(super) fn fd_prestat_get(&self, fd: u32, result_pointer: u32) -> WasiResult {
        let name_length = self.get_preopen_name(fd)?.len() as u64;
        // The low half of a `prestat` record is its tag, which is 0 for a directory.
        self.write_bytes(result_pointer, &abi::encode_record(&[name_length << u32::BITS]))
    }

    pub(super) fn fd_prestat_dir_name(&self, fd: u32, buffer_pointer: u32, buffer_length: u32) -> WasiResult {
        let name = self.get_preopen_name(fd)?;
        if name.len() > buffer_length as usize {
            return Err(Errno::NAMETOOLONG.into());
        }
        self.write_bytes(buffer_pointer, name.as_bytes())
    }

    /// `cookie` is the index of the first entry to return. The last entry is truncated if it does not fit.
    pub(super) fn fd_readdir(
        &self,
        fd: u32,
        buffer_pointer: u32,
        buffer_length: u32,
        cookie: u64,
        result_pointer: u32,
    ) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        let DescriptorHandle::Directory { directory, cached_entries, .. } = &*handle else {
            return Err(Errno::NOTDIR.into());
        };
        let mut entries = cached_entries.lock();
        if cookie == 0 || entries.is_empty() {
            *entries = encode_directory_entries(directory)?;
        }
        let remaining_entries = entries.iter().skip(cookie as usize);
        let bytes: Vec<u8> = remaining_entries.flatten().take(buffer_length as usize).copied().collect();
        self.write_bytes(buffer_pointer, &bytes)?;
        self.write_size(result_pointer, bytes.len())
    }

    #[expect(clippy::too_many_arguments, reason = "WASI's signature")]
    pub(super) fn path_open(
        &self,
        fd: u32,
        lookup_flags: u32,
        path_pointer: u32,
        path_length: u32,
        open_flags: u32,
        base_rights: u64,
        _inheritable_rights: u64,
        fd_flags: u32,
        result_pointer: u32,
    ) -> WasiResult {
        let must_be_directory = open_flags & OPEN_DIRECTORY != 0;
        let should_create = open_flags & OPEN_CREATE != 0;
        let is_exclusive = open_flags & OPEN_EXCLUSIVE != 0;
        let should_truncate = open_flags & OPEN_TRUNCATE != 0;
        if must_be_directory && (should_create || is_exclusive || should_truncate) {
            return Err(Errno::INVAL.into());
        }
        let has_read_right = base_rights & FD_READ != 0;
        let has_write_right = base_rights & FD_WRITE != 0;
        // cap-std can create or truncate a file only by opening it for writing.
        let opens_for_writing = has_write_right || should_create || should_truncate;
        let follow_symlinks =
            if should_follow_symlinks(lookup_flags) { FollowSymlinks::Yes } else { FollowSymlinks::No };
        let file_type_flag = if must_be_directory { OFlags::DIRECTORY } else { OFlags::NOCTTY };
        let mut options = OpenOptions::new();
        options
            .read(has_read_right || !opens_for_writing)
            .write(opens_for_writing)
            .create(should_create)
            .create_new(should_create && is_exclusive)
            .truncate(should_truncate)
            .follow(follow_symlinks)
            .custom_flags((decode_fd_flags(fd_flags) | file_type_flag).bits() as i32);

        let parent = self.wasi.descriptors.get(fd)?;
        let directory = parent.require_directory()?;
        let path = self.read_path(path_pointer, path_length)?;
        if opens_for_writing || (!must_be_directory && has_write_intent(base_rights)) {
            parent.check_writable()?;
        }
        let mut file = directory.open_with(&path, &options)?.into_std();
        if opens_for_writing && !has_write_right {
            // The file has been created or truncated. Reopen it without the write access that was not requested.
            options.read(true).write(false).create(false).create_new(false).truncate(false);
            file = directory.open_with(&path, &options)?.into_std();
        }

        let access = parent.get_access_mode();
        let handle = if file.metadata()?.is_dir() {
            let preopen_name = None;
            DescriptorHandle::from_directory(Dir::from_std_file(file), access, preopen_name)
        } else {
            DescriptorHandle::File(file, access)
        };
        let new_fd = self.wasi.descriptors.insert(handle);
        self.write_size(result_pointer, new_fd)
    }

    pub(super) fn path_create_directory(&self, fd: u32, path_pointer: u32, path_length: u32) -> WasiResult {
        self.with_writable_path(fd, (path_pointer, path_length), |directory, path| {
            Ok(directory.create_dir(path)?)
        })
    }

    pub(super) fn path_remove_directory(&self, fd: u32, path_pointer: u32, path_length: u32) -> WasiResult {
        self.with_writable_path(fd, (path_pointer, path_length), |directory, path| {
            Ok(directory.remove_dir(path)?)
        })
    }

    pub(super) fn path_unlink_file(&self, fd: u32, path_pointer: u32, path_length: u32) -> WasiResult {
        self.with_writable_path(fd, (path_pointer, path_length), |directory, path| {
            Ok(directory.remove_file(path)?)
        })
    }

    pub(super) fn path_filestat_get(
        &self,
        fd: u32,
        lookup_flags: u32,
        path_pointer: u32,
        path_length: u32,
        result_pointer: u32,
    ) -> WasiResult {
        self.with_path(fd, (path_pointer, path_length), |directory, path| {
            let metadata = if should_follow_symlinks(lookup_flags) {
                directory.metadata(path)?
            } else {
                directory.symlink_metadata(path)?
            };
            self.write_bytes(result_pointer, &abi::encode_filestat(&metadata))
        })
    }

    #[expect(clippy::too_many_arguments, reason = "WASI's signature")]
    pub(super) fn path_filestat_set_times(
        &self,
        fd: u32,
        lookup_flags: u32,
        path_pointer: u32,
        path_length: u32,
        accessed_ns: u64,
        modified_ns: u64,
        time_flags: u32,
    ) -> WasiResult {
        let times = decode_timestamps(accessed_ns, modified_ns, time_flags)?;
        let [accessed, modified] = times.map(|time| time.map(Into::into));
        self.with_writable_path(fd, (path_pointer, path_length), |directory, path| {
            if should_follow_symlinks(lookup_flags) {
                Ok(directory.set_times(path, accessed, modified)?)
            } else {
                Ok(directory.set_symlink_times(path, accessed, modified)?)
            }
        })
    }

    #[expect(clippy::too_many_arguments, reason = "WASI's signature")]
    pub(super) fn path_link(
        &self,
        fd: u32,
        lookup_flags: u32,
        path_pointer: u32,
        path_length: u32,
        new_fd: u32,
        new_path_pointer: u32,
        new_path_length: u32,
    ) -> WasiResult {
        if should_follow_symlinks(lookup_flags) {
            return Err(Errno::INVAL.into());
        }
        self.with_writable_path(fd, (path_pointer, path_length), |directory, path| {
            self.with_writable_path(new_fd, (new_path_pointer, new_path_length), |new_directory, new_path| {
                Ok(directory.hard_link(path, new_directory, new_path)?)
            })
        })
    }

    pub(super) fn path_rename(
        &self,
        fd: u32,
        path_pointer: u32,
        path_length: u32,
        new_fd: u32,
        new_path_pointer: u32,
        new_path_length: u32,
    ) -> WasiResult {
        self.with_writable_path(fd, (path_pointer, path_length), |directory, path| {
            self.with_writable_path(new_fd, (new_path_pointer, new_path_length), |new_directory, new_path| {
                Ok(directory.rename(path, new_directory, new_path)?)
            })
        })
    }

    /// Fails if the target is absolute or has a `..` component. Other processes follow the link without a
    /// sandbox, and a rename could make any such link lead out of the directory.
    pub(super) fn path_symlink(
        &self,
        target_pointer: u32,
        target_length: u32,
        fd: u32,
        path_pointer: u32,
        path_length: u32,
    ) -> WasiResult {
        self.with_writable_path(fd, (path_pointer, path_length), |directory, path| {
            let target = self.read_path(target_pointer, target_length)?;
            if Path::new(&target).components().any(|component| component == Component::ParentDir) {
                return Err(Errno::PERM.into());
            }
            Ok(directory.symlink(target, path)?)
        })
    }

    /// The link's target is truncated if it does not fit in the buffer.
    pub(super) fn path_readlink(
        &self,
        fd: u32,
        path_pointer: u32,
        path_length: u32,
        buffer_pointer: u32,
        buffer_length: u32,
        result_pointer: u32,
    ) -> WasiResult {
        let target = self
            .with_path(fd, (path_pointer, path_length), |directory, path| Ok(directory.read_link(path)?))?;
        let target_bytes = target.as_os_str().as_bytes();
        let byte_count = target_bytes.len().min(buffer_length as usize);
        self.write_bytes(buffer_pointer, &target_bytes[..byte_count])?;
        self.write_size(result_pointer, byte_count)
    }
}
