//! Rejects an output that would replace a module, an input or another output.

use super::source_detection::identify_source;
use super::{OutputDestination, create_write_error, is_standard_stream_path};
use crate::failure::{CommandError, EXIT_USAGE};
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::Path;
use stillpoint::Module;
use stillpoint_launcher::files::{FileIdentity, WritableDirectories};

/// The inputs and outputs of one command. Inputs must be added first.
#[derive(Default)]
pub struct FileRegistry {
    /// The Wasm program's `--dir` directories, in which it may have created symbolic links.
    writable_directories: WritableDirectories,
    /// The description of each registered file, for error messages.
    descriptions: HashMap<FileIdentity, String>,
}

/// Returns the identity of the file that `path` resolves to when every symbolic link is followed.
fn get_target_identity(path: &Path) -> Option<FileIdentity> {
    WritableDirectories::default().resolve_path(path).ok()?.get_identity().ok()?
}

impl FileRegistry {
    pub fn new(writable_directories: WritableDirectories) -> Self {
        Self { writable_directories, descriptions: HashMap::new() }
    }

    /// Protects the input file at `path` from being overwritten. The file need not exist.
    pub fn add_input(&mut self, path: &Path) {
        let path = if is_standard_stream_path(path) { "/dev/stdin".as_ref() } else { path };
        // An error is ignored here, and reported when the file is read.
        if let Some(identity) = get_target_identity(path) {
            self.descriptions.entry(identity).or_insert_with(|| format!("the input {}", path.display()));
        }
    }

    /// Protects every path at which the source map of `module` may be found.
    pub fn add_source_map(&mut self, module: &Module) {
        for path in module.get_source_map_paths() {
            self.add_input(path);
        }
    }

    /// Checks and registers an output whose name the command generates, such as `0.out` in `--stdout-dir`.
    /// Its current contents are not inspected.
    pub fn add_derived_output(&mut self, path: &Path) -> Result<OutputDestination, CommandError> {
        let destination = OutputDestination::resolve(path, &self.writable_directories)
            .map_err(|error| create_write_error(path, error))?;
        let identity = destination.get_identity().map_err(|error| create_write_error(path, error))?;
        // `identity` is the file that will be written, and `target_identity` is the file that `path` reaches
        // through links. They differ if `path` is a link that leads out of a `--dir` directory, which is
        // replaced instead of followed. Both are checked, since an input may be named through that link.
        let target_identity = if destination.is_standard_stream() { None } else { get_target_identity(path) };
        let identities = [identity, target_identity];
        let conflict = identities.iter().flatten().find_map(|identity| self.descriptions.get(identity));
        if let Some(description) = conflict {
            let message =
                format_args!("the file is named twice, and writing it would overwrite {description}");
            return Err(CommandError::new(EXIT_USAGE, message).with_path(path));
        }
        for identity in identities.into_iter().flatten() {
            self.descriptions.insert(identity, format!("the output {}", path.display()));
        }
        Ok(destination)
    }

    /// Checks and registers `path`, the value of the output option `option`, if it was given. Also rejects an
    /// existing module or source map.
    pub fn add_output(
        &mut self,
        option: &str,
        path: Option<&Path>,
    ) -> Result<Option<OutputDestination>, CommandError> {
        let Some(path) = path else { return Ok(None) };
        let destination = self.add_derived_output(path)?;
        if !destination.is_standard_stream()
            && path.is_file()
            && let Ok(file) = File::open(path)
            && let Some(source_kind) =
                identify_source(file).map_err(|error| create_write_error(path, error))?
        {
            let cause = format!(
                "it is {source_kind}, and {option} would overwrite it; is the value of {option} missing?"
            );
            return Err(create_write_error(path, io::Error::other(cause)));
        }
        Ok(Some(destination))
    }
}
