//! The WASI calls that operate on an open descriptor: reads, writes, seeks, flags and metadata.
//!
//! Each `fd_*` method implements the WASI function of that name. A `*_pointer` is an address in the program's
//! memory. A transfer is split into *batches* of at most `MAX_BATCH_BYTES`, which bounds the host's buffer.

use super::WasiCall;
use super::abi::{self, Iovec, WasiError, WasiResult};
use super::descriptors::DescriptorHandle;
use super::paths::decode_timestamps;
use super::rights::{self, FD_READ, FD_WRITE};
use super::streams::InputStream;
use cap_fs_ext::DirExt;
use rustix::fs::{self, Advice, FallocateFlags, OFlags, SeekFrom};
use rustix::io::{Errno, retry_on_intr};
use std::io::{self, IsTerminal, Read};
use std::os::unix::fs::FileExt;
use std::time::Duration;

/// The OS flags, indexed by their bit in WASI's `fdflags`.
const FD_FLAGS: [OFlags; 5] = [OFlags::APPEND, OFlags::DSYNC, OFlags::NONBLOCK, OFlags::RSYNC, OFlags::SYNC];

/// The OS values, indexed by WASI's `advice`.
const ADVICE_VALUES: [Advice; 6] =
    [Advice::Normal, Advice::Sequential, Advice::Random, Advice::WillNeed, Advice::DontNeed, Advice::NoReuse];

// The values of WASI's `whence`.
const WHENCE_START: u32 = 0;
const WHENCE_CURRENT: u32 = 1;
const WHENCE_END: u32 = 2;

pub(super) fn decode_fd_flags(fd_flags: u32) -> OFlags {
    let mut os_flags = OFlags::empty();
    for (bit, flag) in FD_FLAGS.into_iter().enumerate() {
        if fd_flags & (1 << bit) != 0 {
            os_flags |= flag;
        }
    }
    os_flags
}

fn encode_fd_flags(os_flags: OFlags) -> u64 {
    let mut fd_flags = 0;
    for (bit, flag) in FD_FLAGS.into_iter().enumerate() {
        if os_flags.contains(flag) {
            fd_flags |= 1 << bit;
        }
    }
    fd_flags
}

/// Returns the file type of a standard stream. It reveals only whether the stream is a terminal.
fn get_stream_file_type(stream: &DescriptorHandle) -> u64 {
    let is_terminal = stream.get_fd().is_some_and(|fd| fd.is_terminal());
    if is_terminal { abi::FILE_TYPE_CHARACTER_DEVICE } else { abi::FILE_TYPE_UNKNOWN }
}

/// Encodes the `fdstat` record of `handle`: its file type and flags, its base rights and its inheritable rights.
fn encode_fdstat(handle: &DescriptorHandle) -> WasiResult<Vec<u8>> {
    if handle.is_stream() {
        // wasi-libc treats a character device without seek rights as a terminal.
        let base_rights = if matches!(handle, DescriptorHandle::Input(_)) { FD_READ } else { FD_WRITE };
        let inheritable_rights = 0;
        return Ok(abi::encode_record(&[get_stream_file_type(handle), base_rights, inheritable_rights]));
    }
    let os_flags = fs::fcntl_getfl(handle.require_fd()?)?;
    let file_type = abi::encode_file_type(handle.get_metadata()?.file_type());
    let access = handle.get_access_mode();
    let (base_rights, inheritable_rights) = match handle {
        DescriptorHandle::Directory { .. } => {
            (rights::get_directory_rights(access), rights::get_inheritable_rights(access))
        }
        _ => (rights::get_file_rights(access, os_flags), 0),
    };
    let type_and_flags = file_type | encode_fd_flags(os_flags) << u16::BITS;
    Ok(abi::encode_record(&[type_and_flags, base_rights, inheritable_rights]))
}

impl WasiCall<'_> {
    /// Calls `transfer` for each batch of the iovecs until one transfer is short, and writes the total number
    /// of bytes to `result_pointer`. `transfer` also receives the total so far. If `transfer` fails with an
    /// error number after some bytes have been transferred, the call succeeds with that total, and leaves the
    /// error for the program's next call.
    fn transfer_batches(
        &self,
        iovecs_pointer: u32,
        iovec_count: u32,
        result_pointer: u32,
        transfer: impl Fn(&[Iovec], usize) -> WasiResult<usize>,
    ) -> WasiResult {
        // Check `result_pointer` first, so that no bytes are transferred whose count could not be reported.
        self.allocate_checked_buffer(result_pointer, size_of::<u32>())?;
        let mut total_bytes = 0;
        for batch in self.split_iovecs_into_batches(iovecs_pointer, iovec_count)? {
            let batch_bytes = match transfer(&batch, total_bytes) {
                Err(WasiError::Errno(_)) if total_bytes > 0 => 0,
                result => result?,
            };
            total_bytes += batch_bytes;
            if batch_bytes < abi::MAX_BATCH_BYTES {
                break;
            }
        }
        self.write_size(result_pointer, total_bytes)
    }

    /// Scatters the bytes from `read` into the iovecs. `read` also receives the number of bytes read so far.
    fn read_vectored(
        &self,
        iovecs_pointer: u32,
        iovec_count: u32,
        result_pointer: u32,
        read: impl Fn(&mut [u8], u64) -> WasiResult<usize>,
    ) -> WasiResult {
        self.transfer_batches(iovecs_pointer, iovec_count, result_pointer, |batch, total_bytes| {
            let mut buffer = vec![0; batch.iter().map(|iovec| iovec.length).sum()];
            let byte_count = read(&mut buffer, total_bytes as u64)?;
            let mut remaining = &buffer[..byte_count];
            for iovec in batch {
                let (chunk, tail) = remaining.split_at(iovec.length.min(remaining.len()));
                self.write_bytes(iovec.pointer, chunk)?;
                remaining = tail;
            }
            Ok(byte_count)
        })
    }

    /// Gathers the bytes of the iovecs for `write`, which also receives the number of bytes written so far.
    fn write_vectored(
        &self,
        iovecs_pointer: u32,
        iovec_count: u32,
        result_pointer: u32,
        write: impl Fn(&[u8], u64) -> WasiResult<usize>,
    ) -> WasiResult {
        self.transfer_batches(iovecs_pointer, iovec_count, result_pointer, |batch, total_bytes| {
            let chunks = batch.iter().map(|iovec| self.read_bytes(iovec.pointer, iovec.length));
            let bytes = chunks.collect::<WasiResult<Vec<_>>>()?.concat();
            write(&bytes, total_bytes as u64)
        })
    }

    /// Reads from the OS descriptor of `handle`. A wait for standard input can be interrupted.
    fn read_descriptor(&self, handle: &DescriptorHandle, buffer: &mut [u8]) -> WasiResult<usize> {
        let should_wait = matches!(handle, DescriptorHandle::Input(_)) && !buffer.is_empty();
        let fd = handle.require_fd()?;
        loop {
            if should_wait {
                self.wait_for_input(fd, Duration::MAX)?;
            }
            match retry_on_intr(|| rustix::io::read(fd, &mut *buffer)) {
                // Standard input is non-blocking, and another reader has consumed the input since
                // `wait_for_input` returned.
                Err(Errno::AGAIN) if should_wait => {}
                result => return Ok(result?),
            }
        }
    }

    /// Reads from the `reader` that the embedder has supplied as standard input. A read that a signal
    /// interrupts is retried, unless the Wasm call has been interrupted too.
    fn read_host_reader(&self, reader: &mut dyn Read, buffer: &mut [u8]) -> WasiResult<usize> {
        loop {
            match reader.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => self.thread.check_interrupt()?,
                result => return Ok(result?),
            }
        }
    }

    pub(super) fn fd_read(
        &self,
        fd: u32,
        iovecs_pointer: u32,
        iovec_count: u32,
        result_pointer: u32,
    ) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        // Once it has read some bytes, the call returns them instead of blocking for more.
        self.read_vectored(
            iovecs_pointer,
            iovec_count,
            result_pointer,
            |buffer, total_bytes| match &*handle {
                DescriptorHandle::Output(_) => Err(Errno::BADF.into()),
                DescriptorHandle::Input(InputStream::Empty) => Ok(0),
                // A host's reader cannot be polled, so it must be assumed to block.
                DescriptorHandle::Input(InputStream::Reader(_)) if total_bytes > 0 => Ok(0),
                DescriptorHandle::Input(InputStream::Reader(reader)) => {
                    self.read_host_reader(&mut **reader.lock(), buffer)
                }
                _ if total_bytes > 0 && !self.wait_for_input(handle.require_fd()?, Duration::ZERO)? => Ok(0),
                _ => self.read_descriptor(&handle, buffer),
            },
        )
    }

    pub(super) fn fd_write(
        &self,
        fd: u32,
        iovecs_pointer: u32,
        iovec_count: u32,
        result_pointer: u32,
    ) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        self.write_vectored(iovecs_pointer, iovec_count, result_pointer, |bytes, _| match &*handle {
            DescriptorHandle::Input(_) => Err(Errno::BADF.into()),
            DescriptorHandle::Output(output) => output.write(bytes).map_err(|error| match error.kind() {
                // `SIGPIPE` would terminate a native program, so few programs check for `EPIPE`. The error
                // therefore terminates this program too.
                io::ErrorKind::BrokenPipe => WasiError::Fatal(error.into()),
                _ => error.into(),
            }),
            _ => {
                let file = handle.require_file()?;
                Ok(retry_on_intr(|| rustix::io::write(file, bytes))?)
            }
        })
    }

    pub(super) fn fd_pread(
        &self,
        fd: u32,
        iovecs_pointer: u32,
        iovec_count: u32,
        offset: u64,
        result_pointer: u32,
    ) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        self.read_vectored(iovecs_pointer, iovec_count, result_pointer, |buffer, total_bytes| {
            Ok(handle.require_file()?.read_at(buffer, offset.saturating_add(total_bytes))?)
        })
    }

    pub(super) fn fd_pwrite(
        &self,
        fd: u32,
        iovecs_pointer: u32,
        iovec_count: u32,
        offset: u64,
        result_pointer: u32,
    ) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        self.write_vectored(iovecs_pointer, iovec_count, result_pointer, |bytes, total_bytes| {
            Ok(handle.require_file()?.write_at(bytes, offset.saturating_add(total_bytes))?)
        })
    }

    pub(super) fn fd_seek(&self, fd: u32, offset: i64, whence: u32, result_pointer: u32) -> WasiResult {
        let target = match whence {
            WHENCE_START => SeekFrom::Start(offset as u64),
            WHENCE_CURRENT => SeekFrom::Current(offset),
            WHENCE_END => SeekFrom::End(offset),
            _ => return Err(Errno::INVAL.into()),
        };
        let handle = self.wasi.descriptors.get(fd)?;
        let position = fs::seek(handle.require_file()?, target)?;
        self.write_bytes(result_pointer, &position.to_le_bytes())
    }

    pub(super) fn fd_tell(&self, fd: u32, result_pointer: u32) -> WasiResult {
        self.fd_seek(fd, 0, WHENCE_CURRENT, result_pointer)
    }

    pub(super) fn fd_close(&self, fd: u32) -> WasiResult {
        self.wasi.descriptors.close(fd)
    }

    pub(super) fn fd_renumber(&self, source_fd: u32, target_fd: u32) -> WasiResult {
        self.wasi.descriptors.renumber(source_fd, target_fd)
    }

    pub(super) fn fd_advise(&self, fd: u32, offset: u64, length: u64, advice: u32) -> WasiResult {
        let advice = *ADVICE_VALUES.get(advice as usize).ok_or(Errno::INVAL)?;
        let handle = self.wasi.descriptors.get(fd)?;
        // A `length` of zero becomes `None`, which extends the range to the end of the file.
        Ok(fs::fadvise(handle.require_file()?, offset, length.try_into().ok(), advice)?)
    }

    pub(super) fn fd_allocate(&self, fd: u32, offset: u64, length: u64) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        Ok(fs::fallocate(handle.require_file()?, FallocateFlags::empty(), offset, length)?)
    }

    pub(super) fn fd_sync(&self, fd: u32) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        match &*handle {
            // The descriptor of a preopened directory can only resolve paths (`O_PATH`), and cannot be
            // synced. So the directory is reopened.
            DescriptorHandle::Directory { directory, .. } => Ok(directory.open(".")?.sync_all()?),
            _ => Ok(fs::fsync(handle.require_fd()?)?),
        }
    }

    pub(super) fn fd_datasync(&self, fd: u32) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        match &*handle {
            DescriptorHandle::File(file, _) => Ok(file.sync_data()?),
            _ => self.fd_sync(fd),
        }
    }

    pub(super) fn fd_fdstat_get(&self, fd: u32, result_pointer: u32) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        self.write_bytes(result_pointer, &encode_fdstat(&handle)?)
    }

    pub(super) fn fd_fdstat_set_flags(&self, fd: u32, fd_flags: u32) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        let file = handle.require_file().map_err(|_| Errno::BADF)?;
        Ok(fs::fcntl_setfl(file, decode_fd_flags(fd_flags))?)
    }

    pub(super) fn fd_fdstat_set_rights(
        &self,
        fd: u32,
        _base_rights: u64,
        _inheritable_rights: u64,
    ) -> WasiResult {
        self.wasi.descriptors.get(fd)?;
        Err(Errno::NOTSUP.into())
    }

    pub(super) fn fd_filestat_get(&self, fd: u32, result_pointer: u32) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        let filestat = if handle.is_stream() {
            // Every field but the file type is zero.
            abi::encode_record(&[0, 0, get_stream_file_type(&handle), 0, 0, 0, 0, 0])
        } else {
            abi::encode_filestat(&handle.get_metadata()?)
        };
        self.write_bytes(result_pointer, &filestat)
    }

    pub(super) fn fd_filestat_set_size(&self, fd: u32, size: u64) -> WasiResult {
        let handle = self.wasi.descriptors.get(fd)?;
        Ok(fs::ftruncate(handle.require_file()?, size)?)
    }

    pub(super) fn fd_filestat_set_times(
        &self,
        fd: u32,
        accessed_ns: u64,
        modified_ns: u64,
        time_flags: u32,
    ) -> WasiResult {
        let [accessed, modified] = decode_timestamps(accessed_ns, modified_ns, time_flags)?;
        let handle = self.wasi.descriptors.get(fd)?;
        handle.check_writable()?;
        if let DescriptorHandle::Directory { directory, .. } = &*handle {
            return Ok(directory.set_times(".", accessed.map(Into::into), modified.map(Into::into))?);
        }
        let mut times = std::fs::FileTimes::new();
        if let Some(accessed) = accessed {
            times = times.set_accessed(accessed.into_std());
        }
        if let Some(modified) = modified {
            times = times.set_modified(modified.into_std());
        }
        Ok(handle.require_file()?.set_times(times)?)
    }
}
