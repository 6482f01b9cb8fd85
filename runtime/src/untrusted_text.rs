//! Decoding, escaping and truncation of text from modules and files, so that it is safe to print.

use std::borrow::Cow;
use std::fmt::Display;
use std::io;

/// The number of bytes that [`escape_and_truncate`] keeps at each end of a long text.
const TRUNCATED_END_BYTES: usize = 300;

/// Escapes control characters and other invisible characters in `text`. It is idempotent.
pub fn escape_unprintable(text: &str) -> String {
    /// Printable characters that `escape_debug` would escape.
    const UNESCAPED_CHARACTERS: [char; 3] = ['\\', '\'', '"'];
    let escape_segment = |segment: &str| {
        let (body, delimiter) = segment.split_at(segment.trim_end_matches(UNESCAPED_CHARACTERS).len());
        format!("{}{delimiter}", body.escape_debug())
    };
    text.split_inclusive(UNESCAPED_CHARACTERS).map(escape_segment).collect()
}

/// Returns `text` as one line, escaped by [`escape_unprintable`]. The middle of a long text is omitted, since a
/// message may have its cause at either end.
pub fn escape_and_truncate(text: impl Display) -> String {
    let text = text.to_string();
    if text.len() <= 2 * TRUNCATED_END_BYTES {
        return escape_unprintable(&text);
    }
    let head = &text[..text.floor_char_boundary(TRUNCATED_END_BYTES)];
    let tail = &text[text.ceil_char_boundary(text.len() - TRUNCATED_END_BYTES)..];
    escape_unprintable(&format!("{head}...{tail}"))
}

/// Decodes `bytes` as UTF-8, or in the Unicode encoding that a byte-order mark specifies.
pub fn decode(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    let (text, _encoding, has_errors) = encoding_rs::UTF_8.decode(bytes);
    if !has_errors {
        return Ok(text);
    }
    let valid_prefix = text.chars().take_while(|&character| character != char::REPLACEMENT_CHARACTER);
    let line_number = valid_prefix.filter(|&character| character == '\n').count() + 1;
    let message = format!("line {line_number} is not UTF-8 text");
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}
