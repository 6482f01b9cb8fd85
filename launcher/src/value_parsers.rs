//! Parsers for option values, on a command line or in an experiment file.

use crate::environment::EnvironmentVariable;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Splits `text` at the first occurrence of `separator`.
fn split_once<'a>(text: &'a OsStr, separator: &str) -> Option<(&'a OsStr, &'a OsStr)> {
    let bytes = text.as_bytes();
    let index = bytes.windows(separator.len()).position(|window| window == separator.as_bytes())?;
    Some((OsStr::from_bytes(&bytes[..index]), OsStr::from_bytes(&bytes[index + separator.len()..])))
}

/// Parses `NAME=VALUE`, or `NAME` for an inherited variable.
pub fn parse_variable(text: &OsStr) -> EnvironmentVariable {
    match split_once(text, "=") {
        Some((name, value)) => EnvironmentVariable { name: name.into(), literal_value: Some(value.into()) },
        None => EnvironmentVariable { name: text.into(), literal_value: None },
    }
}

/// Parses `HOST::GUEST`, or a single path that is both the host path and the guest path.
pub fn parse_directory_mapping(text: OsString) -> Result<(PathBuf, String), &'static str> {
    let (host_path, guest_path) = split_once(&text, "::").unwrap_or((&text, &text));
    let guest_path =
        guest_path.to_str().ok_or("WASI paths must be UTF-8; specify a UTF-8 guest path with ::GUEST")?;
    Ok((host_path.into(), guest_path.into()))
}

/// Parses `NAME=FILE`.
pub fn parse_named_file(text: OsString) -> Result<(String, PathBuf), &'static str> {
    let (name, path) = split_once(&text, "=").ok_or("expected NAME=FILE")?;
    let name = name.to_str().ok_or("the module name NAME must be UTF-8")?;
    Ok((name.into(), path.into()))
}

/// Parses a size in bytes. Every unit is binary, so `512m`, `512MB` and `512MiB` are equal.
pub fn parse_byte_size(text: &str) -> Result<usize, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text).map(|bytes| bytes as usize)
}
