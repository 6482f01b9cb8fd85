//! The frames on a Wasm stack: stack walks, the stack watermark and exception unwinding.

pub(crate) mod exceptions;
pub(crate) mod throw_trace;
pub(crate) mod walk;
pub(crate) mod watermark;
