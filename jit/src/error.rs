//! The error that compiling and linking report.

/// The reason why a function could not be compiled or linked.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct CompileError(pub(crate) String);
