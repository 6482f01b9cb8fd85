//! Blocking writers for the command's own output. The standard library's writers would lose text on a full
//! non-blocking pipe.

use anstream::{AutoStream, ColorChoice};
use std::io::{self, Write};
use stillpoint::wasi::Blocking;

pub fn stdout() -> impl Write + Send {
    Blocking(io::stdout())
}

pub fn stderr() -> impl Write + Send {
    Blocking(io::stderr())
}

/// Prints help, the version or a usage error, with the stream and the colors that clap would use.
pub fn print_usage(message: &clap::Error) -> io::Result<()> {
    if message.use_stderr() {
        write_styled_message(stderr(), AutoStream::choice(&io::stderr()), message)
    } else {
        write_styled_message(stdout(), AutoStream::choice(&io::stdout()), message)
    }
}

fn write_styled_message(
    mut writer: impl Write,
    color_choice: ColorChoice,
    message: &clap::Error,
) -> io::Result<()> {
    let mut buffer = AutoStream::new(Vec::new(), color_choice);
    write!(buffer, "{}", message.render().ansi())?;
    writer.write_all(&buffer.into_inner())
}
