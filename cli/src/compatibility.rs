//! Compatibility with the command lines of other engines: `stillpoint FILE` as a short form of
//! `stillpoint run FILE`, and hints for Wasmtime's options.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use std::ffi::OsString;

/// One of Wasmtime's option groups, and a hint that names the equivalent Stillpoint options.
struct WasmtimeOptionGroup {
    short_name: &'static str,
    long_name: &'static str,
    hint: &'static str,
}

const WASMTIME_OPTION_GROUPS: [WasmtimeOptionGroup; 4] = [
    WasmtimeOptionGroup {
        short_name: "-W",
        long_name: "--wasm",
        hint: "GC, exceptions, tail calls, SIMD and threads are always on; for limits see --stack, --max-memory, --timeout and --unknown-imports",
    },
    WasmtimeOptionGroup {
        short_name: "-S",
        long_name: "--wasi",
        hint: "WASI preview 1 and its threads are always on; give the program variables with --env and files with --dir",
    },
    WasmtimeOptionGroup {
        short_name: "-O",
        long_name: "--optimize",
        hint: "choose how code is optimized with --tier and --disable, and size the heap with --heap and --nursery",
    },
    WasmtimeOptionGroup {
        short_name: "-C",
        long_name: "--codegen",
        hint: "choose a collector with --gc, and cache compiled code with --cache",
    },
];

/// Inserts `run` before the first argument if that is an option, or a path that contains a dot or a slash.
/// Any other first argument may be a misspelled subcommand, and is left for clap to report.
pub fn insert_implicit_run(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let implies_run = |argument: &OsString| match &*argument.to_string_lossy() {
        "-h" | "--help" | "-V" | "--version" => false,
        text => text.starts_with('-') || text.contains(['.', '/']),
    };
    if arguments.get(1).is_some_and(implies_run) {
        arguments.insert(1, "run".into());
    }
    arguments
}

/// If `error` rejects one of Wasmtime's option groups, replaces clap's suggestions with that group's hint.
pub fn add_wasmtime_hint(mut error: clap::Error) -> clap::Error {
    if error.kind() != ErrorKind::UnknownArgument {
        return error;
    }
    let option = error.get(ContextKind::InvalidArg).map_or_default(ToString::to_string);
    let matches_option =
        |group: &&WasmtimeOptionGroup| option == group.short_name || option == group.long_name;
    if let Some(group) = WASMTIME_OPTION_GROUPS.iter().find(matches_option) {
        let suggestion = format!("{option} is Wasmtime's; here, {}", group.hint);
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![suggestion.into()]));
    }
    error
}
