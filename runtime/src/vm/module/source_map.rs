//! Maps offsets in a module's binary to source lines. A Wasm source map treats the binary as a single line,
//! and stores each byte offset in the "generated column" field.

use crate::diagnostics::SourceLine;
use crate::vm::error::Result;
use oxc_sourcemap::{SourceMap, Token};
use percent_encoding::percent_decode_str;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Returns the candidate paths of the source map at `url`, in order of preference.
///
/// Only a file name is taken from `url`, since a module must not choose what else is read. The name is looked
/// up beside the module's file, and then beside `module_path` itself, which differs if it is a symbolic link.
pub(crate) fn list_source_map_paths(module_path: &Path, url: &str) -> Vec<PathBuf> {
    let url_path = url.split(['?', '#']).next().unwrap_or_default();
    let decoded_path: Vec<u8> = percent_decode_str(url_path).collect();
    // The module's compiler may have written a plain file name, without percent-encoding, so `url` itself is
    // tried too.
    let file_names =
        [OsStr::from_bytes(&decoded_path), OsStr::new(url)].map(|path| Path::new(path).file_name());
    let mut paths = Vec::new();
    for base_path in [module_path.canonicalize(), std::path::absolute(module_path)].into_iter().flatten() {
        paths.extend(file_names.iter().flatten().map(|file_name| base_path.with_file_name(file_name)));
    }
    paths
}

/// Percent-decodes `url`, unless the result would not be UTF-8.
fn decode_url(url: &str) -> String {
    percent_decode_str(url).decode_utf8().map_or_else(|_| url.to_owned(), String::from)
}

/// The source position of the code from `offset` up to the next mapping.
struct LineMapping {
    offset: u32,
    /// The file's index and the one-based line, or `None` for code that has no source.
    position: Option<(u32, u32)>,
}

impl LineMapping {
    fn from_token(token: Token) -> Self {
        let line = token.get_src_line().saturating_add(1);
        Self {
            offset: token.get_dst_col(),
            position: token.get_source_id().map(|file_index| (file_index, line)),
        }
    }
}

pub(crate) struct SourceLineTable {
    /// The map's `sourceRoot`, which is empty or ends with a slash.
    source_root: String,
    /// `None` where the map has no name for a source.
    files: Vec<Option<String>>,
    /// Sorted by offset.
    mappings: Vec<LineMapping>,
}

impl SourceLineTable {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = crate::untrusted_text::decode(bytes)?;
        let source_map = SourceMap::from_json_string(&text).map_err(|cause| {
            io::Error::new(io::ErrorKind::InvalidData, format!("not a source map: {cause}"))
        })?;
        let mut mappings: Vec<_> = source_map.get_tokens().map(LineMapping::from_token).collect();
        mappings.sort_by_key(|mapping| mapping.offset);
        let mut source_root = decode_url(source_map.get_source_root().unwrap_or_default());
        if !source_root.is_empty() && !source_root.ends_with('/') {
            source_root.push('/');
        }
        let files = source_map.get_sources().map(|file| file.map(decode_url)).collect();
        Ok(Self { source_root, files, mappings })
    }

    /// Returns the source line of the instruction at `offset`, in the function that begins at
    /// `function_start`.
    pub fn find_source_line(&self, offset: u32, function_start: u32) -> Option<SourceLine> {
        let end_index = self.mappings.partition_point(|mapping| mapping.offset <= offset);
        let mapping = self.mappings[..end_index].last()?;
        if mapping.offset < function_start {
            return None;
        }
        let (file_index, line) = mapping.position?;
        let file = self.files.get(file_index as usize)?.as_ref()?;
        Some(SourceLine { file: format!("{}{file}", self.source_root), line })
    }
}
