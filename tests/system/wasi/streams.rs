//! Tests of the standard streams, and of the builder methods of `Wasi` that configure them.
//!
//! A `Guest` calls WASI functions from a Wasm instance. Its `read_bytes` and `write_bytes` take a file
//! descriptor, and fail with a WASI errno such as `AGAIN`. `ROOT_FD` is the first preopened directory.

use super::{AGAIN, BADF, FOLLOW, Guest, IO, O_CREAT, OUT_PTR, READ_WRITE, ROOT_FD, create_wasi};
use crate::support::enter_child_process;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};

/// A writer that accepts `capacity` bytes, and then fails with `WouldBlock`.
#[derive(Clone)]
struct MockWriter(Arc<Mutex<MockWriterState>>);

struct MockWriterState {
    bytes: Vec<u8>,
    capacity: usize,
    flush_fails: bool,
}

impl MockWriter {
    fn with_capacity(capacity: usize) -> Self {
        Self(Arc::new(Mutex::new(MockWriterState { bytes: Vec::new(), capacity, flush_fails: false })))
    }

    fn get_text(&self) -> String {
        String::from_utf8(self.0.lock().unwrap().bytes.clone()).unwrap()
    }
}

impl Write for MockWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.0.lock().unwrap();
        match state.capacity - state.bytes.len() {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            free_count => state.bytes.write(&bytes[..bytes.len().min(free_count)]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.0.lock().unwrap().flush_fails { Err(io::Error::other("flush failed")) } else { Ok(()) }
    }
}

/// A builder method is a `with_` method of `Wasi`. Calling one on a clone must not affect the original.
#[test]
fn a_builder_method_changes_only_its_own_clone() {
    let directory = tempfile::tempdir().unwrap();
    let shared_output = MockWriter::with_capacity(100);
    let private_output = MockWriter::with_capacity(100);
    let template = create_wasi().with_stdin_reader(io::empty()).unwrap();
    let template = template.with_stdout_writer(shared_output.clone()).unwrap();
    let template = template.with_stderr_writer(shared_output.clone()).unwrap();
    let privileged = template.clone().with_dir(&directory, "/data").unwrap();
    let privileged = privileged.with_stdin_reader(&b"secret"[..]).unwrap();
    let privileged = privileged.with_stdout_writer(private_output.clone()).unwrap();
    let privileged = privileged.with_stderr_writer(private_output.clone()).unwrap();

    let mut guest = Guest::with_wasi(template);
    assert_eq!(call!(guest.fd_prestat_get(ROOT_FD, OUT_PTR)), BADF);
    assert_eq!(guest.read_bytes(0), Ok(Vec::new()));
    assert_eq!([guest.write_bytes(1, b"a"), guest.write_bytes(2, b"b")], [Ok(1); 2]);
    assert_eq!([shared_output.get_text(), private_output.get_text()], ["ab", ""]);

    let mut guest = Guest::with_wasi(privileged.clone());
    assert_eq!(guest.read_bytes(0).unwrap(), b"secret");
    let fd = guest.open_path("file", FOLLOW, O_CREAT, READ_WRITE).unwrap();
    // Spawned threads get unmodified clones, which must share the descriptor table.
    assert_eq!(Guest::with_wasi(privileged).write_bytes(fd, b"c"), Ok(1));
}

#[test]
fn the_process_stdin_is_not_inherited_by_default() {
    let input = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&input, "secret").unwrap();
    if enter_child_process(input.reopen().unwrap()) {
        assert_eq!(Guest::with_wasi(create_wasi()).read_bytes(0), Ok(Vec::new()));
        assert_eq!(Guest::with_wasi(create_wasi().with_inherited_stdin()).read_bytes(0).unwrap(), b"secret");
    }
}

#[test]
fn the_last_builder_method_for_a_stream_wins() {
    let output = MockWriter::with_capacity(100);
    let wasi = create_wasi().without_streams().with_stdout_writer(output.clone()).unwrap();
    let wasi = wasi.with_stdin_reader(&b"input"[..]).unwrap();
    let mut silenced = Guest::with_wasi(wasi.clone().without_streams());
    assert_eq!(silenced.write_bytes(1, b"discarded"), Ok(9));
    assert_eq!(silenced.read_bytes(0), Ok(Vec::new()));

    let mut guest = Guest::with_wasi(wasi);
    guest.store.data_mut().print_char('>'.into()).unwrap();
    assert_eq!(guest.write_bytes(1, b"kept"), Ok(4));
    assert_eq!(guest.read_bytes(0).unwrap(), b"input");
    assert_eq!(output.get_text(), ">kept");
}

#[test]
fn a_writer_that_fails_after_progress_gives_a_short_count() {
    let output = MockWriter::with_capacity(3);
    let mut guest = Guest::with_wasi(create_wasi().with_stdout_writer(output.clone()).unwrap());
    assert_eq!(guest.write_bytes(1, b"hello"), Ok(3));
    assert_eq!(guest.write_bytes(1, b"lo"), Err(AGAIN));
    output.0.lock().unwrap().capacity = 100;
    assert_eq!(guest.write_bytes(1, b"lo"), Ok(2));
    assert_eq!(output.get_text(), "hello");
}

/// A write whose bytes the writer has accepted succeeds even if its flush fails. The next write retries that
/// flush first, and writes nothing if it fails again.
#[test]
fn a_failed_flush_is_reported_without_duplicating_output() {
    let output = MockWriter::with_capacity(100);
    output.0.lock().unwrap().flush_fails = true;
    let mut guest = Guest::with_wasi(create_wasi().with_stderr_writer(output.clone()).unwrap());
    assert_eq!(guest.write_bytes(2, b"one"), Ok(3));
    assert_eq!(guest.write_bytes(2, b"two"), Err(IO));
    assert!(guest.store.data().flush().is_err());
    output.0.lock().unwrap().flush_fails = false;
    assert_eq!(guest.write_bytes(2, b"two"), Ok(3));
    assert_eq!(output.get_text(), "onetwo");
}

/// `print_char` buffers its output until the end of a line.
#[test]
fn an_unfinished_line_survives_a_failed_write_and_is_written_on_drop() {
    let output = MockWriter::with_capacity(2);
    let mut wasi = create_wasi().with_stdout_writer(output.clone()).unwrap();
    for character in "hello".chars() {
        wasi.print_char(character.into()).unwrap();
    }
    assert!(wasi.flush().is_err());
    output.0.lock().unwrap().capacity = 100;
    drop(wasi);
    assert_eq!(output.get_text(), "hello");
}

/// A reader that fails with `ErrorKind::Interrupted` the given number of times, and then reports end of file.
struct InterruptedReader(usize);

impl Read for InterruptedReader {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        let Some(remaining_count) = self.0.checked_sub(1) else { return Ok(0) };
        self.0 = remaining_count;
        Err(io::ErrorKind::Interrupted.into())
    }
}

#[test]
fn an_interrupted_reader_is_retried() {
    let reader = InterruptedReader(3).chain(&b"input"[..]);
    let mut guest = Guest::with_wasi(create_wasi().with_stdin_reader(reader).unwrap());
    assert_eq!(guest.read_bytes(0).unwrap(), b"input");
}
