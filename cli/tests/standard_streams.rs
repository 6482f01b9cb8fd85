//! The standard streams, when they are non-blocking, full, shared or a terminal.
//!
//! `spectest.print_char` is an import that prints one character to standard output, which is line-buffered.

mod support;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::ioctl_fionread;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use std::fs::File;
use std::io::{Read, Write, pipe};
use std::process::Stdio;
use support::{
    assert_failure, assert_success, create_command, create_temp_file, get_process_status_field,
    get_program_path, wait_until,
};

/// Runs `stillpoint ARGS` with both output streams on a non-blocking pipe that is already full, and returns the exit
/// status and the output. The pipe is not read until the command has exited or is sleeping.
fn run_with_full_pipe(args: &[&str]) -> (Option<i32>, String) {
    let (mut reader, mut writer) = pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    let padding_bytes: usize = std::iter::from_fn(|| writer.write(&[0; 4096]).ok()).sum();
    let mut child =
        create_command().args(args).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    wait_until(|| {
        get_process_status_field(child.id(), "State").filter(|state| state.starts_with(['S', 'Z']))
    });
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    (child.wait().unwrap().code(), text.split_off(padding_bytes))
}

/// The program writes 300,000 bytes, and retries after a short write or `EAGAIN`. The test lets the pipe fill
/// before it reads.
#[test]
fn a_retried_write_arrives_once() {
    let (reader, writer) = pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    let capacity = rustix::pipe::fcntl_getpipe_size(&reader).unwrap() as u64;
    let mut child =
        create_command().args(["run", &get_program_path("retried_write")]).stdout(writer).spawn().unwrap();
    wait_until(|| (ioctl_fionread(&reader).unwrap() == capacity).then_some(()));
    let mut bytes = Vec::new();
    reader.take(300_001).read_to_end(&mut bytes).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(0));
    assert_eq!(bytes.len(), 300_000);
}

#[test]
fn nothing_is_lost_on_a_full_pipe() {
    let module = create_temp_file(
        r#"(module (import "spectest" "print_char" (func $print (param i32)))
          (func (export "line") (call $print (i32.const 65)) (call $print (i32.const 10)))
          (func (export "word") (call $print (i32.const 65)))
          (func (export "result") (result i32) (i32.const 7))
          (func (export "trap") (unreachable)))"#,
    );
    let path = module.path().to_str().unwrap();
    for args in [
        &["run", "--invoke=line", path][..],
        &["run", "--invoke=word", path],
        &["run", "--invoke=result", path],
        &["run", "--invoke=trap", path],
        &["inspect", path],
        &["wast", path],
        &["--help"],
        &["--no-such-option"],
    ] {
        let reference_output = support::run_stillpoint(args);
        let text = String::from_utf8([reference_output.stdout, reference_output.stderr].concat()).unwrap();
        assert_eq!(run_with_full_pipe(args), (reference_output.status.code(), text), "{args:?}");
    }
}

/// Each module prints `? ` without a newline, and then waits for standard input in `fd_read` or `poll_oneoff`.
#[test]
fn a_prompt_appears_before_the_program_waits() {
    let polling_module = create_temp_file(
        r#"(module (import "spectest" "print_char" (func $print (param i32)))
          (import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))
          (memory 1) (data (i32.const 8) "\01")
          (func (export "main") (result i32)
            (call $print (i32.const 63)) (call $print (i32.const 32))
            (call $poll (i32.const 0) (i32.const 64) (i32.const 1) (i32.const 128))))"#,
    );
    for (module, expected) in [
        (&get_program_path("prompt_then_read")[..], "? yes\n0\n"),
        (polling_module.path().to_str().unwrap(), "? 0\n"),
    ] {
        let mut command = create_command();
        command.args(["run", "--invoke=main", module]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let child = command.spawn().unwrap();
        wait_until(|| (ioctl_fionread(child.stdout.as_ref().unwrap()).unwrap() == 2).then_some(()));
        child.stdin.as_ref().unwrap().write_all(b"yes\n").unwrap();
        assert_eq!(assert_success(child.wait_with_output().unwrap()), expected);
    }
}

/// Prints `a` to standard output, `b` to standard error, and then `c` to standard output.
const TWO_STREAM_MODULE: &str = r#"(module (import "spectest" "print_char" (func $print (param i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (memory 1) (data (i32.const 0) "\10\00\00\00\01") (data (i32.const 16) "b")
  (func (export "_start")
    (call $print (i32.const 97))
    (drop (call $write (i32.const 2) (i32.const 0) (i32.const 1) (i32.const 8)))
    (call $print (i32.const 99))))"#;

#[test]
fn printed_characters_stay_ordered_with_standard_error() {
    let module = create_temp_file(TWO_STREAM_MODULE);
    let (reader, writer) = pipe().unwrap();
    create_command()
        .arg("run")
        .arg(module.path())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .status()
        .unwrap();
    assert_eq!(std::io::read_to_string(reader).unwrap(), "abc");
}

#[test]
fn a_partial_line_that_cannot_be_flushed_is_an_error() {
    let module = create_temp_file(
        r#"(module (import "spectest" "print_char" (func $print (param i32)))
          (func (export "_start") (call $print (i32.const 97))))"#,
    );
    let full_device = File::create("/dev/full").unwrap();
    assert_failure(
        create_command().arg("run").arg(module.path()).stdout(full_device).output().unwrap(),
        1,
        "No space left",
    );
}

#[test]
fn each_instance_can_print_to_its_own_file() {
    let directory = tempfile::tempdir().unwrap();
    let options = ["--threads=2", "--stdout-dir", directory.path().to_str().unwrap()];
    assert_eq!(assert_success(support::run_module(&options, TWO_STREAM_MODULE, &[])), "");
    for name in ["0.out", "1.out"] {
        assert_eq!(std::fs::read_to_string(directory.path().join(name)).unwrap(), "ac");
    }
}

/// The program asks for 3 MiB. The pipe holds 1 MiB and stays open, so a second read would block.
#[test]
fn a_large_read_returns_the_available_bytes() {
    const PIPE_BYTES: usize = 1 << 20;
    let module = create_temp_file(
        r#"(module (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
          (memory 64) (data (i32.const 0) "\10\00\00\00\00\00\30")
          (func (export "main") (result i32 i32)
            (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8)) (i32.load (i32.const 8))))"#,
    );
    let (reader, mut writer) = pipe().unwrap();
    rustix::pipe::fcntl_setpipe_size(&writer, PIPE_BYTES).unwrap();
    writer.write_all(&vec![0; PIPE_BYTES]).unwrap();
    let mut command = create_command();
    command.args(["run", "--invoke=main"]).arg(module.path()).stdin(reader).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    wait_until(|| child.try_wait().unwrap());
    assert_eq!(assert_success(child.wait_with_output().unwrap()), format!("0\n{PIPE_BYTES}\n"));
}

/// The module returns the WASI file type of standard input from two calls: 2 is a character device, and 0
/// unknown.
#[test]
fn a_terminal_is_a_character_device() {
    let module = create_temp_file(
        r#"(module
          (import "wasi_snapshot_preview1" "fd_fdstat_get" (func $fdstat (param i32 i32) (result i32)))
          (import "wasi_snapshot_preview1" "fd_filestat_get" (func $filestat (param i32 i32) (result i32)))
          (memory 1)
          (func (export "main") (result i32 i32)
            (drop (call $fdstat (i32.const 0) (i32.const 0))) (i32.load8_u (i32.const 0))
            (drop (call $filestat (i32.const 0) (i32.const 0))) (i32.load8_u (i32.const 16))))"#,
    );
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    let terminal = ioctl_tiocgptpeer(&master, flags).unwrap();
    for (stdin, expected_file_types) in [(terminal.into(), "2\n2\n"), (Stdio::piped(), "0\n0\n")] {
        let output = create_command().args(["run", "--invoke=main"]).arg(module.path()).stdin(stdin).output();
        assert_eq!(assert_success(output.unwrap()), expected_file_types);
    }
}

#[test]
fn every_run_reads_the_whole_stdin_file() {
    // Traps unless it reads 5 bytes.
    let source = r#"(module
      (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
      (memory (export "memory") 1) (data (i32.const 0) "\10\00\00\00\40")
      (func (export "_start")
        (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8)))
        (if (i32.ne (i32.load (i32.const 8)) (i32.const 5)) (then unreachable))))"#;
    let workspace = support::Workspace::new();
    workspace.write("filter.wat", source);
    workspace.write("input.txt", "hello");
    let compare = "compare --runs 2 --warmup 0 --gc precise --out out";
    for command in ["run --iterations 2 --threads 2", compare, "visualize --gc precise,none --html page.html"]
    {
        assert_success(workspace.run(&format!("{command} --stdin input.txt filter.wat")));
    }
    assert_failure(workspace.run("run filter.wat"), 134, "unreachable");
    assert_failure(workspace.run("run --stdin absent filter.wat"), 2, "cannot read absent");
    assert_failure(workspace.run("run --stdin input.txt --stats input.txt filter.wat"), 2, "named twice");
    workspace.write("input.txt", "world");
    assert_failure(
        workspace.run(&format!("{compare} --stdin input.txt filter.wat")),
        1,
        "in the stored results",
    );
}
