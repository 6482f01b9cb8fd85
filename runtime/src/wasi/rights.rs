//! The rights that a descriptor reports. They are only informative: [`AccessMode`] and the OS enforce access.
//!
//! wasi-libc reads a file's access mode from its rights, and masks the rights that it passes to `path_open`
//! with those that the directory reports as inheritable.

use super::descriptors::AccessMode;
use rustix::fs::OFlags;

const FD_DATASYNC: u64 = 1 << 0;
pub(super) const FD_READ: u64 = 1 << 1;
const FD_SEEK: u64 = 1 << 2;
const FD_TELL: u64 = 1 << 5;
pub(super) const FD_WRITE: u64 = 1 << 6;
const FD_ALLOCATE: u64 = 1 << 8;
const PATH_CREATE_DIRECTORY: u64 = 1 << 9;
const PATH_CREATE_FILE: u64 = 1 << 10;
const PATH_LINK_SOURCE: u64 = 1 << 11;
const PATH_LINK_TARGET: u64 = 1 << 12;
const PATH_RENAME_SOURCE: u64 = 1 << 16;
const PATH_RENAME_TARGET: u64 = 1 << 17;
const PATH_FILESTAT_SET_SIZE: u64 = 1 << 19;
const PATH_FILESTAT_SET_TIMES: u64 = 1 << 20;
const FD_FILESTAT_SET_SIZE: u64 = 1 << 22;
const FD_FILESTAT_SET_TIMES: u64 = 1 << 23;
const PATH_SYMLINK: u64 = 1 << 24;
const PATH_REMOVE_DIRECTORY: u64 = 1 << 25;
const PATH_UNLINK_FILE: u64 = 1 << 26;

/// Every right except the socket rights.
const ALL_RIGHTS: u64 = (1 << 28) - 1;
const RESIZE_RIGHTS: u64 = FD_ALLOCATE | PATH_FILESTAT_SET_SIZE | FD_FILESTAT_SET_SIZE;
const WRITE_RIGHTS: u64 = FD_WRITE
    | RESIZE_RIGHTS
    | PATH_CREATE_DIRECTORY
    | PATH_CREATE_FILE
    | PATH_LINK_SOURCE
    | PATH_LINK_TARGET
    | PATH_RENAME_SOURCE
    | PATH_RENAME_TARGET
    | PATH_FILESTAT_SET_TIMES
    | FD_FILESTAT_SET_TIMES
    | PATH_SYMLINK
    | PATH_REMOVE_DIRECTORY
    | PATH_UNLINK_FILE;

pub(super) fn get_inheritable_rights(access: AccessMode) -> u64 {
    match access {
        AccessMode::ReadOnly => ALL_RIGHTS & !WRITE_RIGHTS,
        AccessMode::ReadWrite => ALL_RIGHTS,
    }
}

pub(super) fn get_directory_rights(access: AccessMode) -> u64 {
    get_inheritable_rights(access) & !(FD_READ | FD_WRITE | FD_SEEK | FD_TELL | RESIZE_RIGHTS)
}

/// Returns the rights of a file whose OS descriptor was opened with `flags`.
pub(super) fn get_file_rights(access: AccessMode, flags: OFlags) -> u64 {
    let rights = get_inheritable_rights(access);
    match flags & OFlags::ACCMODE {
        OFlags::RDONLY => rights & !FD_WRITE,
        OFlags::WRONLY => rights & !FD_READ,
        _ => rights,
    }
}

/// Returns whether a program that opens a file with `rights` intends to write it, even if `FD_WRITE` was
/// masked. Under a read-only directory, wasi-libc removes `FD_WRITE` from its request but keeps
/// `FD_DATASYNC`, which it requests only for `O_WRONLY` and `O_RDWR`.
pub(super) fn has_write_intent(rights: u64) -> bool {
    rights & (FD_WRITE | FD_DATASYNC) != 0
}
