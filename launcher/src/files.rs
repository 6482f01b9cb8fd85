//! File access that a Wasm program cannot redirect.
//!
//! A program can create symbolic links and rename files beneath each of its `--dir` directories, during a run
//! or in an earlier one. Opening a path by name could therefore write to any file of the user's.
//! [`WritableDirectories`] resolves a path one component at a time, and does not let a link inside those
//! directories escape them. The resulting [`FileLocation`] holds the parent directory open, so that later
//! changes to the path have no effect.

mod location;
mod writable;

pub use location::{FileId, FileIdentity, FileLocation};
pub use writable::WritableDirectories;
