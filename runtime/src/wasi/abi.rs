//! The encoding of WASI's values in a program's memory. An access through an out-of-bounds pointer traps.

use super::WasiCall;
use crate::api::error::Error;
use crate::vm::error::VmError;
use cap_std::fs::{FileType, FileTypeExt, Metadata, MetadataExt};
use rustix::io::Errno;
use std::io;
use stillpoint_jit::abi::Trap;

/// Linux's `IOV_MAX`. A read or a write ignores any further iovecs.
const MAX_IOVECS: u32 = 1024;
/// Linux's `PATH_MAX`.
const MAX_PATH_BYTES: u32 = 4096;
/// The maximum number of bytes that a read or a write copies at a time, which bounds the host's buffer.
pub(super) const MAX_BATCH_BYTES: usize = 1 << 20;

const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;

// The values of WASI's `filetype`.
pub(super) const FILE_TYPE_UNKNOWN: u64 = 0;
const FILE_TYPE_BLOCK_DEVICE: u64 = 1;
pub(super) const FILE_TYPE_CHARACTER_DEVICE: u64 = 2;
const FILE_TYPE_DIRECTORY: u64 = 3;
const FILE_TYPE_REGULAR_FILE: u64 = 4;
const FILE_TYPE_SOCKET_STREAM: u64 = 6;
const FILE_TYPE_SYMBOLIC_LINK: u64 = 7;

/// A buffer in the program's memory.
#[derive(Clone, Copy)]
pub(super) struct Iovec {
    pub pointer: u32,
    pub length: usize,
}

pub(super) enum WasiError {
    /// The call returns this error number to the program.
    Errno(Errno),
    /// The call fails with this error, which terminates the program.
    Fatal(Error),
}

pub(super) type WasiResult<T = ()> = Result<T, WasiError>;

impl From<Errno> for WasiError {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl From<io::Error> for WasiError {
    fn from(error: io::Error) -> Self {
        Self::Errno(Errno::from_io_error(&error).unwrap_or(match error.kind() {
            // cap-std reports a path that escapes its directory with this kind, and no OS error number.
            io::ErrorKind::PermissionDenied => Errno::PERM,
            io::ErrorKind::InvalidInput => Errno::INVAL,
            io::ErrorKind::WouldBlock => Errno::AGAIN,
            _ => Errno::IO,
        }))
    }
}

impl From<Error> for WasiError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl From<VmError> for WasiError {
    fn from(error: VmError) -> Self {
        Self::Fatal(error.into())
    }
}

impl From<Trap> for WasiError {
    fn from(trap: Trap) -> Self {
        Self::Fatal(trap.into())
    }
}

/// Returns the WASI error number of `errno`, or that of `EIO` if WASI has no such error.
pub(super) fn encode_errno(errno: Errno) -> u16 {
    macro_rules! errno_array {
        ($($name:ident)*) => { [$(Errno::$name),*] };
    }
    // WASI numbers the POSIX errors from 1, in this order.
    let wasi_errnos = errno_array!(
        TOOBIG ACCESS ADDRINUSE ADDRNOTAVAIL AFNOSUPPORT AGAIN ALREADY BADF BADMSG BUSY CANCELED CHILD
        CONNABORTED CONNREFUSED CONNRESET DEADLK DESTADDRREQ DOM DQUOT EXIST FAULT FBIG HOSTUNREACH IDRM
        ILSEQ INPROGRESS INTR INVAL IO ISCONN ISDIR LOOP MFILE MLINK MSGSIZE MULTIHOP NAMETOOLONG NETDOWN
        NETRESET NETUNREACH NFILE NOBUFS NODEV NOENT NOEXEC NOLCK NOLINK NOMEM NOMSG NOPROTOOPT NOSPC NOSYS
        NOTCONN NOTDIR NOTEMPTY NOTRECOVERABLE NOTSOCK NOTSUP NOTTY NXIO OVERFLOW OWNERDEAD PERM PIPE PROTO
        PROTONOSUPPORT PROTOTYPE RANGE ROFS SPIPE SRCH STALE TIMEDOUT TXTBSY XDEV
    );
    match wasi_errnos.iter().position(|&wasi_errno| wasi_errno == errno) {
        Some(index) => index as u16 + 1,
        None => encode_errno(Errno::IO),
    }
}

pub(super) fn encode_file_type(file_type: FileType) -> u64 {
    if file_type.is_block_device() {
        FILE_TYPE_BLOCK_DEVICE
    } else if file_type.is_char_device() {
        FILE_TYPE_CHARACTER_DEVICE
    } else if file_type.is_dir() {
        FILE_TYPE_DIRECTORY
    } else if file_type.is_file() {
        FILE_TYPE_REGULAR_FILE
    } else if file_type.is_socket() {
        FILE_TYPE_SOCKET_STREAM
    } else if file_type.is_symlink() {
        FILE_TYPE_SYMBOLIC_LINK
    } else {
        FILE_TYPE_UNKNOWN
    }
}

/// Encodes a WASI record from its 8-byte `words`. The caller packs smaller fields and padding into words.
pub(super) fn encode_record(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Encodes a time as nanoseconds since the Unix epoch. An earlier time becomes 0.
fn encode_timestamp(seconds: i64, nanoseconds: i64) -> u64 {
    seconds.saturating_mul(NANOSECONDS_PER_SECOND).saturating_add(nanoseconds).max(0) as u64
}

/// Encodes `metadata` as a `filestat` record.
pub(super) fn encode_filestat(metadata: &Metadata) -> Vec<u8> {
    encode_record(&[
        metadata.dev(),
        metadata.ino(),
        encode_file_type(metadata.file_type()),
        metadata.nlink(),
        metadata.len(),
        encode_timestamp(metadata.atime(), metadata.atime_nsec()),
        encode_timestamp(metadata.mtime(), metadata.mtime_nsec()),
        encode_timestamp(metadata.ctime(), metadata.ctime_nsec()),
    ])
}

impl WasiCall<'_> {
    pub(super) fn write_bytes(&self, pointer: u32, bytes: &[u8]) -> WasiResult {
        Ok(self.get_memory()?.write_bytes(pointer.into(), bytes)?)
    }

    /// Writes `size` as a `u32`.
    pub(super) fn write_size(&self, pointer: u32, size: usize) -> WasiResult {
        self.write_bytes(pointer, &(size as u32).to_le_bytes())
    }

    /// Returns a zeroed host buffer for the `length` bytes at `pointer`. It checks the bounds first, so an invalid
    /// `length` allocates nothing.
    pub(super) fn allocate_checked_buffer(&self, pointer: u32, length: usize) -> WasiResult<Vec<u8>> {
        self.get_memory()?.get_checked_pointer(pointer.into(), length)?;
        Ok(vec![0; length])
    }

    pub(super) fn read_bytes(&self, pointer: u32, length: usize) -> WasiResult<Vec<u8>> {
        let mut bytes = self.allocate_checked_buffer(pointer, length)?;
        self.get_memory()?.read_bytes(pointer.into(), &mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn read_words(&self, pointer: u32, word_count: usize) -> WasiResult<Vec<u64>> {
        let bytes = self.read_bytes(pointer, word_count * size_of::<u64>())?;
        let (words, _) = bytes.as_chunks();
        Ok(words.iter().map(|&word| u64::from_le_bytes(word)).collect())
    }

    pub(super) fn read_path(&self, pointer: u32, length: u32) -> WasiResult<String> {
        if length > MAX_PATH_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        let bytes = self.read_bytes(pointer, length as usize)?;
        String::from_utf8(bytes).map_err(|_| Errno::ILSEQ.into())
    }

    /// Reads and bounds-checks an array of iovecs, and splits its buffers into batches. There is at least one batch,
    /// and each but the last has exactly [`MAX_BATCH_BYTES`].
    pub(super) fn split_iovecs_into_batches(
        &self,
        iovecs_pointer: u32,
        iovec_count: u32,
    ) -> WasiResult<Vec<Vec<Iovec>>> {
        let mut batches = vec![Vec::new()];
        let mut total_bytes = 0;
        for word in self.read_words(iovecs_pointer, iovec_count.min(MAX_IOVECS) as usize)? {
            let mut pointer = word as u32;
            let buffer_length = (word >> u32::BITS) as usize;
            self.get_memory()?.get_checked_pointer(pointer.into(), buffer_length)?;
            // Buffers may overlap, so their total could overflow the call's `u32` result.
            let mut remaining_bytes = buffer_length.min(u32::MAX as usize - total_bytes);
            while remaining_bytes > 0 {
                let batch_index = total_bytes / MAX_BATCH_BYTES;
                let length = remaining_bytes.min(MAX_BATCH_BYTES - total_bytes % MAX_BATCH_BYTES);
                batches.resize(batch_index + 1, Vec::new());
                batches[batch_index].push(Iovec { pointer, length });
                pointer = pointer.wrapping_add(length as u32);
                remaining_bytes -= length;
                total_bytes += length;
            }
        }
        Ok(batches)
    }
}
