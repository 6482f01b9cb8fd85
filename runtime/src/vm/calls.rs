//! Control transfers between the host, compiled code and the runtime: entry, builtins, leaf calls and faults.

pub(crate) mod builtins;
pub(crate) mod entry;
pub(crate) mod faults;
pub(crate) mod leaf_calls;
pub(crate) mod trampolines;
