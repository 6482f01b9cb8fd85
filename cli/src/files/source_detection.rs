//! Recognizes Wasm modules and source maps by their contents, so that no output replaces one.
//!
//! In `--stats one.wat two.wat` the user forgot the option's value, so `one.wat` would be overwritten. It is
//! not an input of the command, so the check against the inputs does not protect it. File names are not
//! reliable, since a module may have any extension, and so may the output of an earlier run.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

/// How much of a file is read to classify it.
const PREFIX_BYTES: u64 = 4096;
/// How a module starts, in the binary or the text format. No output format starts with any of these.
const MODULE_PREFIXES: [&str; 3] = ["\0asm", "(", ";;"];
const SOURCE_MAP_KEYS: [&str; 3] = [r#""version""#, r#""sources""#, r#""mappings""#];

/// Returns a description of `file` if it is a module or a source map.
pub fn identify_source(mut file: File) -> io::Result<Option<&'static str>> {
    let mut prefix = Vec::new();
    (&file).take(PREFIX_BYTES).read_to_end(&mut prefix)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&prefix);
    let text = text.trim_start();
    // A module with a syntax error counts too.
    if MODULE_PREFIXES.iter().any(|module_prefix| text.starts_with(module_prefix)) {
        return Ok(Some("a WebAssembly module"));
    }
    // This filter avoids parsing a large trace or heap snapshot.
    let has_map_key = SOURCE_MAP_KEYS.iter().any(|key| text.contains(key));
    if text.starts_with('{') && has_map_key {
        file.rewind()?;
        let json = serde_json::from_reader::<_, serde_json::Value>(BufReader::new(file));
        if json.is_ok_and(|json| json["mappings"].is_string()) {
            return Ok(Some("a source map"));
        }
    }
    Ok(None)
}
