//! The error for an invalid *invocation*: the export, arguments and directories with which a module is run.

/// An invocation that does not match its module, or that names an unusable path.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub(crate) String);
