//! WASI preview 1. A program can access only the arguments, environment variables and directories that it is given.
//!
//! ```
//! use stillpoint::{Config, Engine, Linker, Module, Store, wasi::{self, Wasi}};
//!
//! let engine = Engine::new(&Config::default())?;
//! let mut linker = Linker::new();
//! wasi::add_to_linker(&mut linker, |wasi| wasi);
//! let wasi = Wasi::new(vec!["app".into()], &[]).with_dir(std::env::temp_dir(), "/data")?;
//! let mut store = Store::new(&engine, wasi)?;
//! let instance = linker.instantiate(&mut store, &Module::new(&engine, r#"(module (func (export "_start")))"#)?)?;
//! instance.get_typed_func::<(), ()>("_start")?.call(&mut store, ())?;
//! # Ok::<(), stillpoint::Error>(())
//! ```

mod abi;
mod descriptors;
mod files;
mod paths;
mod poll;
mod process;
mod rights;
mod streams;

pub use streams::Blocking;

use crate::api::error::{Error, ErrorKind, Result};
use crate::api::linker::Linker;
use crate::api::store::Caller;
use crate::vm::instance::memory::MemoryData;
use crate::vm::threads::mutator::MutatorThread;
use abi::{WasiError, WasiResult};
use cap_std::fs::Dir;
use descriptors::{AccessMode, DescriptorHandle, DescriptorTable};
use parking_lot::Mutex;
use rustix::io::Errno;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;
use streams::{InputStream, OutputStream};

const WASI_MODULE_NAME: &str = "wasi_snapshot_preview1";

const STDIN_FD: usize = 0;
const STDOUT_FD: usize = 1;
const STDERR_FD: usize = 2;

const HIGH_SURROGATES: Range<u32> = 0xd800..0xdc00;
const LOW_SURROGATES: Range<u32> = 0xdc00..0xe000;

/// A program's WASI context: its arguments, environment variables, standard streams and open files.
///
/// Clones share one descriptor table, as threads do. A builder method gives its result a separate table,
/// so it does not affect other clones.
#[derive(Clone)]
pub struct Wasi {
    args: Vec<OsString>,
    /// Each has the form `NAME=VALUE`.
    env: Vec<OsString>,
    /// The zero point of the monotonic clock.
    start_time: Instant,
    /// The source of random bytes in a deterministic engine. Languages seed their hash codes from them.
    seeded_random: Arc<Mutex<fastrand::Rng>>,
    descriptors: Arc<DescriptorTable>,
    /// The stream that [`Wasi::print_char`] writes to, even if the program closes or replaces descriptor 1.
    stdout: Arc<OutputStream>,
    stderr: Arc<OutputStream>,
    /// The first half of a UTF-16 surrogate pair that this thread is printing.
    high_surrogate: Option<u16>,
}

impl Wasi {
    /// Creates a context with the arguments `args`, of which the first is the program's name, and the environment
    /// variables `env`. The program writes to the process's standard output and standard error, and its standard
    /// input is empty.
    pub fn new(args: Vec<String>, env: &[(String, String)]) -> Self {
        let env: Vec<_> = env.iter().map(|(name, value)| (name.into(), value.into())).collect();
        Self::from_os_strings(args.into_iter().map(Into::into).collect(), &env)
    }

    /// Creates a context like [`Wasi::new`], from arguments and environment variables that need not be UTF-8. The
    /// program receives their bytes unchanged.
    pub fn from_os_strings(args: Vec<OsString>, env: &[(OsString, OsString)]) -> Self {
        let stdout = Arc::new(OutputStream::from_fd(rustix::stdio::stdout()));
        let stderr = Arc::new(OutputStream::from_fd(rustix::stdio::stderr()));
        Self {
            args,
            env: env.iter().map(|(name, value)| [&**name, value].join("=".as_ref())).collect(),
            start_time: Instant::now(),
            seeded_random: Arc::new(fastrand::Rng::with_seed(0).into()),
            descriptors: Arc::new(DescriptorTable::with_standard_streams(stdout.clone(), stderr.clone())),
            stdout,
            stderr,
            high_surrogate: None,
        }
    }

    /// Returns the descriptor table, after copying it if a clone shares it.
    fn unshare_descriptors(&mut self) -> &DescriptorTable {
        Arc::make_mut(&mut self.descriptors)
    }

    fn with_stdin_stream(mut self, stream: InputStream) -> Self {
        self.unshare_descriptors().set_stream(STDIN_FD, DescriptorHandle::Input(stream));
        self
    }

    fn with_stdout_stream(mut self, stream: OutputStream) -> Self {
        let stdout = Arc::new(stream);
        self.unshare_descriptors().set_stream(STDOUT_FD, DescriptorHandle::Output(stdout.clone()));
        Self { stdout, ..self }
    }

    fn with_stderr_stream(mut self, stream: OutputStream) -> Self {
        let stderr = Arc::new(stream);
        self.unshare_descriptors().set_stream(STDERR_FD, DescriptorHandle::Output(stderr.clone()));
        Self { stderr, ..self }
    }

    /// Connects the program's standard input to the process's standard input.
    pub fn with_inherited_stdin(self) -> Self {
        self.with_stdin_stream(InputStream::Inherited)
    }

    /// Connects the program's standard input to `reader`. A read that blocks in `reader` cannot be interrupted.
    pub fn with_stdin_reader(self, reader: impl Read + Send + 'static) -> Result<Self> {
        Ok(self.with_stdin_stream(InputStream::Reader(Mutex::new(Box::new(reader)))))
    }

    /// Redirects the program's standard output to the file or pipe `fd`.
    pub fn with_stdout(self, fd: impl Into<OwnedFd>) -> Self {
        self.with_stdout_stream(OutputStream::from_fd(fd.into()))
    }

    /// Redirects the program's standard output to `writer`, which is flushed after each write.
    pub fn with_stdout_writer(self, writer: impl Write + Send + 'static) -> Result<Self> {
        Ok(self.with_stdout_stream(OutputStream::from_writer(writer)))
    }

    /// Redirects the program's standard error to `writer`, which is flushed after each write.
    pub fn with_stderr_writer(self, writer: impl Write + Send + 'static) -> Result<Self> {
        Ok(self.with_stderr_stream(OutputStream::from_writer(writer)))
    }

    /// Preopens the directory `host_path` as `guest_path`, with read and write access to everything in it. No path
    /// or symbolic link can escape the directory.
    pub fn with_dir(self, host_path: impl AsRef<Path>, guest_path: &str) -> Result<Self> {
        self.with_preopened_directory(host_path.as_ref(), guest_path, AccessMode::ReadWrite)
    }

    /// Preopens the directory `host_path` as `guest_path`, with read access to everything in it. Any modification
    /// fails. No path or symbolic link can escape the directory.
    pub fn with_read_only_dir(self, host_path: impl AsRef<Path>, guest_path: &str) -> Result<Self> {
        self.with_preopened_directory(host_path.as_ref(), guest_path, AccessMode::ReadOnly)
    }

    fn with_preopened_directory(
        mut self,
        host_path: &Path,
        guest_path: &str,
        access: AccessMode,
    ) -> Result<Self> {
        let directory = Dir::open_ambient_dir(host_path, cap_std::ambient_authority())?;
        let handle = DescriptorHandle::from_directory(directory, access, Some(guest_path.to_owned()));
        self.unshare_descriptors().insert(handle);
        Ok(self)
    }

    /// Gives the program an empty standard input, and discards its standard output and standard error. A later
    /// builder method can replace any of the three streams.
    pub fn without_streams(self) -> Self {
        self.with_stdin_stream(InputStream::Empty)
            .with_stdout_stream(OutputStream::from_writer(io::sink()))
            .with_stderr_stream(OutputStream::from_writer(io::sink()))
    }

    /// Prints `code`, a code point or a UTF-16 code unit, to the program's standard output. An incomplete line
    /// is buffered until the program's next WASI call, [`Wasi::flush`], or the drop of the last clone.
    pub fn print_char(&mut self, code: u32) -> Result<()> {
        let high_surrogate = self.high_surrogate.take();
        if HIGH_SURROGATES.contains(&code) {
            self.high_surrogate = Some(code as u16);
            return Ok(());
        }
        let character = match high_surrogate {
            Some(high) if LOW_SURROGATES.contains(&code) => {
                char::decode_utf16([high, code as u16]).flatten().next()
            }
            _ => char::from_u32(code),
        };
        Ok(self.stdout.print_char(character.unwrap_or(char::REPLACEMENT_CHARACTER))?)
    }

    /// Writes the output that [`Wasi::print_char`] has buffered, and retries a writer's failed flush. Dropping the
    /// last clone does the same, but cannot report an error.
    pub fn flush(&self) -> Result<()> {
        let stdout_result = self.stdout.flush();
        let stderr_result = self.stderr.flush();
        Ok(stdout_result.and(stderr_result)?)
    }
}

/// The context of one WASI call. The submodules add a method for each WASI function, under its name in the
/// specification. A parameter named `*_pointer` is an address in the program's memory.
struct WasiCall<'a> {
    wasi: &'a Wasi,
    thread: &'a MutatorThread,
    memory: Option<Arc<MemoryData>>,
    is_deterministic: bool,
}

impl<'a> WasiCall<'a> {
    /// Runs `body`, and returns the WASI error number for the program, which is 0 on success.
    fn run_call<T>(
        caller: Caller<'a, T>,
        get_wasi: fn(&mut T) -> &mut Wasi,
        body: impl FnOnce(&Self) -> WasiResult,
    ) -> Result<u32> {
        // Some toolchains do not export a module's only memory.
        let memory = match caller.instance.map(|instance| &instance.memories[..]) {
            Some([only_memory]) => Some(only_memory.clone()),
            _ => caller.get_export("memory").and_then(|export| Some(export.into_memory()?.0)),
        };
        let is_deterministic = caller.engine().config().heap.deterministic;
        let wasi = get_wasi(caller.data);
        // `print_char` may have buffered an incomplete line, such as a prompt. It is written first, because
        // this call may wait for the user's response, or write output that must follow it.
        wasi.stdout.flush_line()?;
        match body(&Self { wasi, thread: caller.thread, memory, is_deterministic }) {
            Ok(()) => Ok(0),
            Err(WasiError::Errno(errno)) => Ok(abi::encode_errno(errno).into()),
            Err(WasiError::Fatal(error)) => Err(error),
        }
    }

    fn get_memory(&self) -> Result<&MemoryData> {
        self.memory
            .as_deref()
            .ok_or_else(|| Error::host("a WASI call needs a memory that is exported as `memory`"))
    }

    /// A program cannot open a socket, so a socket call fails with `EBADF` or `ENOTSOCK`, depending on `fd`.
    fn reject_socket_call(&self, fd: u32) -> WasiResult {
        self.wasi.descriptors.get(fd)?;
        Err(Errno::NOTSOCK.into())
    }
}

/// Defines the functions of `wasi_snapshot_preview1` in `linker`. `get_wasi` returns the [`Wasi`] context within
/// a store's host data.
pub fn add_to_linker<T: 'static>(linker: &mut Linker<T>, get_wasi: fn(&mut T) -> &mut Wasi) {
    macro_rules! define_functions {
        ($($name:ident($($arg:ident: $ty:ty),*);)*) => {$(
            linker.func_wrap(WASI_MODULE_NAME, stringify!($name), move |caller: Caller<T>, $($arg: $ty),*| {
                WasiCall::run_call(caller, get_wasi, |call| call.$name($($arg),*))
            });
        )*};
    }
    define_functions! {
        args_get(array_pointer: u32, buffer_pointer: u32);
        args_sizes_get(count_pointer: u32, size_pointer: u32);
        environ_get(array_pointer: u32, buffer_pointer: u32);
        environ_sizes_get(count_pointer: u32, size_pointer: u32);
        clock_res_get(clock_id: u32, result_pointer: u32);
        clock_time_get(clock_id: u32, precision: u64, result_pointer: u32);
        random_get(buffer_pointer: u32, buffer_length: u32);
        sched_yield();
        proc_raise(signal: u32);
        poll_oneoff(subscriptions_pointer: u32, events_pointer: u32, subscription_count: u32, result_pointer: u32);
        fd_advise(fd: u32, offset: u64, length: u64, advice: u32);
        fd_allocate(fd: u32, offset: u64, length: u64);
        fd_close(fd: u32);
        fd_datasync(fd: u32);
        fd_sync(fd: u32);
        fd_fdstat_get(fd: u32, result_pointer: u32);
        fd_fdstat_set_flags(fd: u32, fd_flags: u32);
        fd_fdstat_set_rights(fd: u32, base_rights: u64, inheritable_rights: u64);
        fd_filestat_get(fd: u32, result_pointer: u32);
        fd_filestat_set_size(fd: u32, size: u64);
        fd_filestat_set_times(fd: u32, accessed_ns: u64, modified_ns: u64, time_flags: u32);
        fd_pread(fd: u32, iovecs_pointer: u32, iovec_count: u32, offset: u64, result_pointer: u32);
        fd_pwrite(fd: u32, iovecs_pointer: u32, iovec_count: u32, offset: u64, result_pointer: u32);
        fd_read(fd: u32, iovecs_pointer: u32, iovec_count: u32, result_pointer: u32);
        fd_write(fd: u32, iovecs_pointer: u32, iovec_count: u32, result_pointer: u32);
        fd_renumber(source_fd: u32, target_fd: u32);
        fd_seek(fd: u32, offset: i64, whence: u32, result_pointer: u32);
        fd_tell(fd: u32, result_pointer: u32);
        fd_prestat_get(fd: u32, result_pointer: u32);
        fd_prestat_dir_name(fd: u32, buffer_pointer: u32, buffer_length: u32);
        fd_readdir(fd: u32, buffer_pointer: u32, buffer_length: u32, cookie: u64, result_pointer: u32);
        path_create_directory(fd: u32, path_pointer: u32, path_length: u32);
        path_remove_directory(fd: u32, path_pointer: u32, path_length: u32);
        path_unlink_file(fd: u32, path_pointer: u32, path_length: u32);
        path_filestat_get(fd: u32, lookup_flags: u32, path_pointer: u32, path_length: u32, result_pointer: u32);
        path_filestat_set_times(
            fd: u32, lookup_flags: u32, path_pointer: u32, path_length: u32,
            accessed_ns: u64, modified_ns: u64, time_flags: u32
        );
        path_link(
            fd: u32, lookup_flags: u32, path_pointer: u32, path_length: u32,
            new_fd: u32, new_path_pointer: u32, new_path_length: u32
        );
        path_open(
            fd: u32, lookup_flags: u32, path_pointer: u32, path_length: u32, open_flags: u32,
            base_rights: u64, inheritable_rights: u64, fd_flags: u32, result_pointer: u32
        );
        path_readlink(
            fd: u32, path_pointer: u32, path_length: u32,
            buffer_pointer: u32, buffer_length: u32, result_pointer: u32
        );
        path_rename(
            fd: u32, path_pointer: u32, path_length: u32,
            new_fd: u32, new_path_pointer: u32, new_path_length: u32
        );
        path_symlink(target_pointer: u32, target_length: u32, fd: u32, path_pointer: u32, path_length: u32);
    }
    linker.func_wrap(WASI_MODULE_NAME, "proc_exit", |status: i32| -> Result<()> {
        Err(ErrorKind::Exit(status).into())
    });

    // Each entry lists the types of the parameters that follow the descriptor.
    macro_rules! define_socket_functions {
        ($($name:ident($($ty:ty),*);)*) => {$(
            linker.func_wrap(WASI_MODULE_NAME, stringify!($name), move |caller: Caller<T>, fd: u32, $(_: $ty),*| {
                WasiCall::run_call(caller, get_wasi, |call| call.reject_socket_call(fd))
            });
        )*};
    }
    define_socket_functions! {
        sock_shutdown(u32);
        sock_accept(u32, u32);
        sock_send(u32, u32, u32, u32);
        sock_recv(u32, u32, u32, u32, u32);
    }
}
