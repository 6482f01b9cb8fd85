//! Decoding and parsing of source text, and escaping of untrusted text for display.

pub use crate::api::text_format::to_binary;
pub use crate::untrusted_text::{decode, escape_and_truncate, escape_unprintable};
