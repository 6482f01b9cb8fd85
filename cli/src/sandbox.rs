//! Protects the files that the engine reads during a run from the Wasm program, which can write beneath its
//! `--dir` directories. The code cache must be outside them, since it holds machine code. A source map inside
//! them is read before the program starts.

use crate::failure::{CommandError, EXIT_USAGE};
use std::io::Read;
use std::path::Path;
use stillpoint::{Config, Module};
use stillpoint_launcher::Invocation;
use stillpoint_launcher::files::WritableDirectories;

const EMPTY_SOURCE_MAP: &[u8] = br#"{"version":3,"sources":[],"names":[],"mappings":""}"#;

/// Returns the directories that `invocation` may write, and rejects a code cache that is inside one of them.
pub fn check_directories(
    invocation: &Invocation,
    config: &Config,
) -> Result<WritableDirectories, CommandError> {
    let writable_directories =
        invocation.open_directories().map_err(|error| CommandError::new(EXIT_USAGE, error))?;
    if let Some(cache_directory) = &config.cache {
        check_cache(&writable_directories, cache_directory)?;
    }
    Ok(writable_directories)
}

/// Rejects a `cache_directory` whose entries a program could read, remove or replace.
pub fn check_cache(
    writable_directories: &WritableDirectories,
    cache_directory: &Path,
) -> Result<(), CommandError> {
    let user_id = rustix::process::geteuid().as_raw();
    // The engine keeps the cache's entries in this per-user subdirectory.
    let entry_directory = cache_directory.join(format!("stillpoint-{user_id}"));
    // If the path cannot be resolved, the engine cannot open it either, and reports why.
    if writable_directories.is_guest_writable(&entry_directory).unwrap_or(false) {
        let message = format_args!(
            "--cache {} holds machine code, and --dir lets the program write there; \
             put the cache outside the program's directories",
            cache_directory.display()
        );
        return Err(CommandError::new(EXIT_USAGE, message));
    }
    Ok(())
}

/// Rejects an experiment file that a program could edit, to give itself any directory or environment variable
/// in the next comparison.
pub fn check_experiment_file(
    writable_directories: &WritableDirectories,
    experiment_path: &Path,
) -> Result<(), CommandError> {
    if writable_directories.is_guest_writable(experiment_path)? {
        let message = "this file sets what programs can access, and `dir` lets a program edit it; \
                       give each program a directory that does not contain the file";
        return Err(CommandError::new(EXIT_USAGE, message).with_path(experiment_path));
    }
    Ok(())
}

/// Reads the source map of `module`, if it has one. A symbolic link inside `writable_directories` that leads
/// outside them is not followed.
pub fn read_source_map(module: &Module, writable_directories: &WritableDirectories) -> Option<Vec<u8>> {
    module.get_source_map_paths().iter().find_map(|path| {
        let location = writable_directories.resolve_path(path).ok()?;
        if !location.get_metadata()?.is_file() {
            return None;
        }
        let mut file = location.open_to_read().ok()?;
        let mut source_map = Vec::new();
        file.read_to_end(&mut source_map).ok()?;
        Some(source_map)
    })
}

/// Loads the source map now if the program could change it. Otherwise the engine reads it by path on first use.
pub fn preload_source_map(
    module: &Module,
    writable_directories: &WritableDirectories,
) -> Result<(), CommandError> {
    let paths = module.get_source_map_paths();
    // A path that cannot be resolved counts as writable.
    if paths.iter().any(|path| writable_directories.is_guest_writable(path).unwrap_or(true)) {
        let source_map = read_source_map(module, writable_directories).unwrap_or_default();
        // A missing or invalid map is replaced by an empty one, so that the engine never reads the path.
        if module.set_source_map(&source_map).is_err() {
            module.set_source_map(EMPTY_SOURCE_MAP)?;
        }
    }
    Ok(())
}
