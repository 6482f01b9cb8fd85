//! The standard streams.
//!
//! The parent process may have made them non-blocking. That flag is shared with other processes, so it is not
//! changed. Instead, a write waits in `poll(2)` until the descriptor is writable.

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::io::retry_on_intr;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// An incomplete line is written once it reaches this length.
const MAX_BUFFERED_LINE_BYTES: usize = 4096;

/// Calls `write`, and whenever it would block, retries it once `fd` is writable. `write` must be safe to repeat
/// after `WouldBlock`.
fn retry_when_writable<T>(fd: BorrowedFd, mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match write() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let timeout = None;
                retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::OUT)], timeout))?;
            }
            result => return result,
        }
    }
}

/// An unbuffered writer that blocks until the descriptor `F` is writable, even if that is non-blocking.
pub struct Blocking<F>(pub F);

impl<F: AsFd> Write for Blocking<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        retry_when_writable(self.0.as_fd(), || Ok(retry_on_intr(|| rustix::io::write(&self.0, bytes))?))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A program's standard input.
pub(super) enum InputStream {
    Empty,
    /// The process's standard input.
    Inherited,
    Reader(Mutex<Box<dyn Read + Send>>),
}

/// A program's standard output or standard error.
pub(super) struct OutputStream {
    /// `None` if the sink is a `Write` that the embedder has supplied, which is not a terminal and cannot be
    /// polled.
    fd: Option<Arc<dyn AsFd + Send + Sync>>,
    /// The characters that the import `spectest.print_char` has received but not yet written. This lock is
    /// never held while blocking, so a thread can find the buffer empty while another is blocked in a write.
    line_buffer: Mutex<Vec<u8>>,
    /// The destination of the output. Its lock prevents the writes of different threads from interleaving.
    sink: Mutex<Box<dyn Write + Send>>,
    /// Whether the sink has accepted bytes and then failed to flush them. Relaxed: it is written under
    /// the sink's lock, and a reader outside that lock only decides whether to acquire the lock.
    has_failed_flush: AtomicBool,
}

/// Repeats `operation` while it fails with [`io::ErrorKind::Interrupted`].
fn retry_interrupted<T>(mut operation: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match operation() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// Like [`Write::write_all`], but advances `bytes`, so that after an error it holds the unwritten bytes.
fn write_advancing(sink: &mut dyn Write, bytes: &mut &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_interrupted(|| sink.write(bytes))? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            byte_count => *bytes = &bytes[byte_count..],
        }
    }
    Ok(())
}

impl OutputStream {
    pub fn from_fd(fd: impl AsFd + Send + Sync + 'static) -> Self {
        let fd = Arc::new(fd);
        let mut output = Self::from_writer(Blocking(fd.clone()));
        output.fd = Some(fd);
        output
    }

    pub fn from_writer(writer: impl Write + Send + 'static) -> Self {
        let sink = Mutex::new(Box::new(writer) as _);
        Self { fd: None, line_buffer: Mutex::default(), sink, has_failed_flush: false.into() }
    }

    pub fn get_fd(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().map(AsFd::as_fd)
    }

    /// Appends `character` to the line buffer, and writes the buffer at a newline or when it is full.
    pub fn print_char(&self, character: char) -> io::Result<()> {
        let mut line = self.line_buffer.lock();
        line.extend(character.encode_utf8(&mut [0; 4]).bytes());
        let should_flush = character == '\n' || line.len() >= MAX_BUFFERED_LINE_BYTES;
        drop(line);
        if should_flush { self.flush_line() } else { Ok(()) }
    }

    /// Writes the line buffer, unless it is empty.
    pub fn flush_line(&self) -> io::Result<()> {
        let is_empty = self.line_buffer.lock().is_empty();
        if is_empty { Ok(()) } else { self.write_pending() }
    }

    /// Writes the line buffer, and retries a failed flush of the sink.
    pub fn flush(&self) -> io::Result<()> {
        if self.has_failed_flush.load(Relaxed) { self.write_pending() } else { self.flush_line() }
    }

    /// Writes the line buffer and flushes the sink, as every write does.
    fn write_pending(&self) -> io::Result<()> {
        self.write(&[])?;
        Ok(())
    }

    /// Writes the line buffer and then all of `bytes`, since few programs handle a short write. If the sink
    /// fails after accepting some of `bytes`, returns their count, so that a retry does not repeat them. The
    /// next write then reports the error. `BrokenPipe` is always reported at once.
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        let mut sink = self.sink.lock();
        let _stdout_lock = self.lock_process_stdout()?;
        if self.has_failed_flush.load(Relaxed) {
            self.flush_sink(&mut **sink)?;
        }
        self.write_line_buffer(&mut **sink)?;
        let mut unwritten = bytes;
        let write_result = write_advancing(&mut **sink, &mut unwritten);
        let flush_result = self.flush_sink(&mut **sink);
        let byte_count = bytes.len() - unwritten.len();
        match write_result.and(flush_result) {
            Err(error) if byte_count == 0 || error.kind() == io::ErrorKind::BrokenPipe => Err(error),
            _ => Ok(byte_count),
        }
    }

    /// If this stream is the process's standard output, locks Rust's `Stdout` to exclude other writers, and
    /// flushes what the embedder has printed to it.
    fn lock_process_stdout(&self) -> io::Result<Option<io::StdoutLock<'static>>> {
        let Some(fd) = self.get_fd().filter(|fd| fd.as_raw_fd() == rustix::stdio::raw_stdout()) else {
            return Ok(None);
        };
        let mut stdout = io::stdout().lock();
        retry_when_writable(fd, || stdout.flush())?;
        Ok(Some(stdout))
    }

    /// Writes the line buffer to `sink`. The bytes that `sink` does not accept remain buffered.
    fn write_line_buffer(&self, sink: &mut dyn Write) -> io::Result<()> {
        let line = std::mem::take(&mut *self.line_buffer.lock());
        let mut unwritten = &line[..];
        let result = write_advancing(sink, &mut unwritten);
        self.line_buffer.lock().splice(0..0, unwritten.iter().copied());
        result
    }

    fn flush_sink(&self, sink: &mut dyn Write) -> io::Result<()> {
        let result = retry_interrupted(|| sink.flush());
        self.has_failed_flush.store(result.is_err(), Relaxed);
        result
    }
}

impl Drop for OutputStream {
    fn drop(&mut self) {
        // The sink may have caused the panic, and a second panic would abort the process.
        if !std::thread::panicking() {
            _ = self.flush();
        }
    }
}
