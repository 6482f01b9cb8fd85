//! The files that a command reads and writes. Every output is checked before any is opened, so that an invalid path
//! wastes no work and destroys no file. The name `-` is standard input or standard output.

mod output;
mod registry;
mod source_detection;

pub use output::{OutputDestination, OutputStream, ReportFile};
pub use registry::FileRegistry;

use crate::failure::{CommandError, EXIT_USAGE};
use clap::builder::{PathBufValueParser, TypedValueParser};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use stillpoint::{Engine, Module};

pub fn is_standard_stream_path(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Creates a parser for the path of a directory, which rejects `-`.
pub fn create_directory_parser() -> impl TypedValueParser<Value = PathBuf> {
    let message = "`-` is a standard stream, not a directory; write `./-` for a directory of that name";
    PathBufValueParser::new()
        .try_map(move |path| if is_standard_stream_path(&path) { Err(message) } else { Ok(path) })
}

/// Reads the file at `path`, or standard input if `path` is `-`.
pub fn read_input(path: &Path) -> io::Result<Vec<u8>> {
    if !is_standard_stream_path(path) {
        return std::fs::read(path);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Loads the module at `path`, or from standard input if `path` is `-`.
pub fn read_module(engine: &Engine, path: &Path) -> Result<Module, CommandError> {
    let module = if is_standard_stream_path(path) {
        Module::from_reader(engine, io::stdin())
    } else {
        Module::from_file(engine, path)
    };
    module.map_err(|error| CommandError::from(error).with_path(path))
}

fn create_write_error(path: &Path, error: io::Error) -> CommandError {
    CommandError::new(EXIT_USAGE, format_args!("cannot write {}: {error}", path.display()))
}

/// Creates the output directory at `path` and its parents, unless they exist.
pub fn create_directory(path: &Path) -> Result<(), CommandError> {
    std::fs::create_dir_all(path).map_err(|error| create_write_error(path, error))
}
