//! The VM's error type.
//!
//! The public `Error` holds a `Ref`, the host's handle to an object. That type depends on the whole API
//! layer, which is above the VM, so the VM cannot use `Error`. The API layer converts between the two types
//! without loss.

use crate::diagnostics::{Backtrace, TypeSummary};
use crate::vm::store::handles::RootHandle;
use std::any::Any;
use std::io;
use stillpoint_gc::HeapError;
use stillpoint_jit::CompileError;
use stillpoint_jit::abi::Trap;
use stillpoint_jit::module::ModuleError;

pub(crate) type Result<T, E = VmError> = std::result::Result<T, E>;

/// The variants of the public `ErrorKind` that the VM creates or examines.
#[derive(Debug)]
pub(crate) enum VmErrorKind {
    Module(ModuleError),
    Compile(CompileError),
    /// The host or the program has used an API incorrectly.
    Misuse(String),
    /// A resource limit, such as the maximum size of a memory, would be exceeded.
    Limit(String),
    Trap(Trap),
    Heap(HeapError),
    /// An uncaught Wasm exception.
    Exception {
        exception: RootHandle,
        description: String,
    },
    /// The program has exited with this status.
    Exit(i32),
    Io(io::Error),
    /// An error from a host function, which the VM only propagates.
    Opaque(Box<dyn Any + Send + Sync>),
}

macro_rules! impl_from_cause {
    ($($variant:ident($cause:ty)),*) => {$(
        impl From<$cause> for VmErrorKind {
            fn from(cause: $cause) -> Self {
                Self::$variant(cause)
            }
        }
    )*};
}

impl_from_cause!(Module(ModuleError), Compile(CompileError), Trap(Trap), Heap(HeapError), Io(io::Error));

/// An error. It is boxed so that a `Result<()>` is returned in one register.
#[derive(Debug)]
pub(crate) struct VmError(Box<ErrorDetails>);

#[derive(Debug)]
struct ErrorDetails {
    kind: VmErrorKind,
    /// The Wasm frames at the time of the error.
    backtrace: Backtrace,
    /// The number and size of the live objects of each type, if the heap is out of memory.
    live_types: Vec<TypeSummary>,
}

impl VmError {
    pub fn from_parts(kind: VmErrorKind, backtrace: Backtrace, live_types: Vec<TypeSummary>) -> Self {
        Self(Box::new(ErrorDetails { kind, backtrace, live_types }))
    }

    pub fn into_parts(self) -> (VmErrorKind, Backtrace, Vec<TypeSummary>) {
        let ErrorDetails { kind, backtrace, live_types } = *self.0;
        (kind, backtrace, live_types)
    }

    pub fn from_misuse(message: impl Into<String>) -> Self {
        VmErrorKind::Misuse(message.into()).into()
    }

    pub fn kind(&self) -> &VmErrorKind {
        &self.0.kind
    }

    /// Adds the result of `walk_heap`, if this is an out-of-memory error that has no live types yet.
    pub fn with_live_types_if_missing(mut self, walk_heap: impl FnOnce() -> Vec<TypeSummary>) -> Self {
        let is_out_of_memory = matches!(self.0.kind, VmErrorKind::Heap(HeapError::OutOfMemory { .. }));
        if is_out_of_memory && self.0.live_types.is_empty() {
            self.0.live_types = walk_heap();
        }
        self
    }

    /// Adds the result of `capture`, unless the error already has a backtrace from an inner call.
    pub fn with_backtrace_if_missing(mut self, capture: impl FnOnce() -> Backtrace) -> Self {
        if self.0.backtrace.frames.is_empty() {
            self.0.backtrace = capture();
        }
        self
    }
}

impl<E: Into<VmErrorKind>> From<E> for VmError {
    #[cold]
    fn from(cause: E) -> Self {
        Self::from_parts(cause.into(), Backtrace::default(), Vec::new())
    }
}
