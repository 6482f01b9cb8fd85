//! The error type of the subcommands, and the exit status for each kind of error.

use crate::console;
use std::fmt::Display;
use std::io::{self, Write};
use stillpoint::ErrorKind;
use stillpoint::text::escape_unprintable;

pub const EXIT_FAILURE: i32 = 1;
pub const EXIT_USAGE: i32 = 2;
/// The status that `timeout` exits with when its command times out.
pub const EXIT_TIMEOUT: i32 = 124;
/// The status that a shell reports for a process that aborts: 128 + `SIGABRT`.
pub const EXIT_TRAP: i32 = 134;
/// The status that a shell reports for a process that writes to a closed pipe: 128 + `SIGPIPE`.
const EXIT_BROKEN_PIPE: i32 = 141;

/// The reason that a command ended early: an exit status, and optionally a message for standard error.
pub struct CommandError {
    exit_status: i32,
    message: Option<String>,
}

impl CommandError {
    pub fn new(exit_status: i32, message: impl Display) -> Self {
        Self { exit_status, message: Some(message.to_string()) }
    }

    /// Creates an error that prints no message.
    pub fn from_exit_status(exit_status: i32) -> Self {
        Self { exit_status, message: None }
    }

    pub fn get_message(&self) -> Option<&str> {
        self.message.as_deref()
    }

    /// Prefixes the message with `path`.
    pub fn with_path(self, path: &std::path::Path) -> Self {
        Self { message: self.message.map(|message| format!("{}: {message}", path.display())), ..self }
    }

    /// Prints the message to standard error, and returns the exit status.
    pub fn print_and_get_status(self) -> i32 {
        if let Some(message) = self.message {
            // The message may quote a file name or a program's output, so control characters are escaped.
            let lines: Vec<_> = message.split('\n').map(escape_unprintable).collect();
            let text = format!("error: {}\n", lines.join("\n"));
            let _ = console::stderr().write_all(text.as_bytes());
        }
        self.exit_status
    }
}

impl From<stillpoint::Error> for CommandError {
    fn from(error: stillpoint::Error) -> Self {
        match error.kind() {
            ErrorKind::Exit(exit_status) => Self::from_exit_status(*exit_status),
            ErrorKind::Io(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
                Self::from_exit_status(EXIT_BROKEN_PIPE)
            }
            ErrorKind::Config(_) => Self::new(EXIT_USAGE, error),
            ErrorKind::Trap(_) | ErrorKind::Heap(_) | ErrorKind::Exception { .. } => {
                Self::new(EXIT_TRAP, error)
            }
            // Any other error that occurred while Wasm code was running, such as that of a host function,
            // exits like a trap.
            _ if !error.backtrace().frames.is_empty() => Self::new(EXIT_TRAP, error),
            _ => Self::new(EXIT_FAILURE, error),
        }
    }
}

impl From<io::Error> for CommandError {
    fn from(error: io::Error) -> Self {
        stillpoint::Error::from(error).into()
    }
}

impl From<anyhow::Error> for CommandError {
    fn from(error: anyhow::Error) -> Self {
        Self::new(EXIT_FAILURE, format_args!("{error:#}"))
    }
}
