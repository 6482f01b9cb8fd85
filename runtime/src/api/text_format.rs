//! The Wasm text format: conversion to the binary format, and rendering of syntax errors.

use crate::api::error::{Error, ErrorKind, Result};
use crate::untrusted_text::{decode, escape_and_truncate, escape_unprintable};
use std::io;
use std::path::Path;
use stillpoint_jit::module::ModuleError;
use unicode_width::UnicodeWidthStr;
use wast::Wat;
use wast::parser::{self, ParseBuffer};

/// The number of bytes of the source line that a syntax error shows on each side of its position.
const ERROR_CONTEXT_BYTES: usize = 80;
/// The first bytes of every module in the binary format.
const BINARY_MAGIC: &[u8] = b"\0asm";

/// Converts `source` from the text format to the binary format, or returns it unchanged if it is already
/// binary. A syntax error names `path` as its file.
pub fn to_binary(source: Vec<u8>, path: Option<&Path>) -> Result<Vec<u8>> {
    if source.starts_with(BINARY_MAGIC) {
        return Ok(source);
    }
    let text = decode(&source)
        .map_err(|error| io::Error::new(error.kind(), format!("not a binary module, and {error}")))?;
    match encode_text(&text) {
        Ok(binary) => Ok(binary),
        Err(error) if error.message().contains("parsing components") => Err(ModuleError::Component.into()),
        Err(error) => Err(create_syntax_error(&error, &text, path)),
    }
}

fn encode_text(text: &str) -> Result<Vec<u8>, wast::Error> {
    let buffer = ParseBuffer::new(text)?;
    parser::parse::<Wat>(&buffer)?.encode()
}

/// Renders `error` with an excerpt of its line in `text`, and a caret under its position. The parser's own
/// rendering is not used, because it includes the whole line without escaping.
pub(crate) fn create_syntax_error(error: &wast::Error, text: &str, path: Option<&Path>) -> Error {
    let (text_before, text_after) = text.split_at(text.floor_char_boundary(error.span().offset()));
    let line = text_before.matches('\n').count() + 1;
    let line_before = text_before.rsplit('\n').next().unwrap_or_default();
    let line_after = text_after.lines().next().unwrap_or_default();
    let column = line_before.chars().count() + 1;

    let context_start = line_before.ceil_char_boundary(line_before.len().saturating_sub(ERROR_CONTEXT_BYTES));
    let context_end = line_after.floor_char_boundary(ERROR_CONTEXT_BYTES);
    let escape = |part: &str| escape_unprintable(&part.replace('\t', "    "));
    let get_ellipsis = |is_truncated| if is_truncated { "..." } else { "" };
    let left = format!("{}{}", get_ellipsis(context_start > 0), escape(&line_before[context_start..]));
    let right =
        format!("{}{}", escape(&line_after[..context_end]), get_ellipsis(context_end < line_after.len()));

    let cause = escape_and_truncate(error.message());
    let file = escape_and_truncate(path.unwrap_or("<anon>".as_ref()).display());
    let line_label = format!(" {line:4}");
    let gutter = " ".repeat(line_label.len());
    let caret_indent = " ".repeat(left.width());
    let message = format!(
        "{cause}\n\
         {gutter}--> {file}:{line}:{column}\n\
         {gutter} |\n\
         {line_label} | {left}{right}\n\
         {gutter} | {caret_indent}^"
    );
    ErrorKind::Syntax(message).into()
}
