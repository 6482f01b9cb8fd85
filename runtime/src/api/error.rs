//! The public error type, and its lossless conversion to and from [`VmError`], the `vm` layer's internal
//! error.

use crate::api::objects::Ref;
use crate::diagnostics::{Backtrace, TypeSummary};
use crate::untrusted_text::escape_and_truncate;
use crate::vm::error::{VmError, VmErrorKind};
use bytesize::ByteSize;
use std::fmt;
use stillpoint_gc::{ConfigError, HeapError};
use stillpoint_jit::CompileError;
use stillpoint_jit::abi::Trap;
use stillpoint_jit::module::ModuleError;

/// The number of live types that an out-of-memory message lists.
const MAX_DISPLAYED_TYPES: usize = 5;

/// The result type of this crate's fallible operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of an [`Error`]. Its `Display` output escapes and truncates any text that comes from a module.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option is out of range, or incompatible with another.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A module in the text format has a syntax error.
    #[error("{0}")]
    Syntax(String),
    /// A module is malformed or invalid.
    #[error("{}", escape_and_truncate(.0))]
    Module(#[from] ModuleError),
    /// A function could not be compiled.
    #[error("{}", escape_and_truncate(.0))]
    Compile(#[from] CompileError),
    /// An import is missing or has the wrong type.
    #[error("{}", escape_and_truncate(.0))]
    Link(String),
    /// The host passed an invalid argument, such as a value of the wrong type or from another store.
    #[error("{}", escape_and_truncate(.0))]
    Misuse(String),
    /// A documented or configured limit was exceeded.
    #[error("{0}")]
    Limit(String),
    /// Wasm code trapped.
    #[error("wasm trap: {0}")]
    Trap(#[from] Trap),
    /// The heap is full or failed verification, or a requested array is too long.
    #[error("wasm trap: {0}")]
    Heap(#[from] HeapError),
    /// Wasm code threw an exception and did not catch it. A host function that returns this error
    /// rethrows the exception.
    #[error("uncaught exception{description}")]
    Exception {
        /// The exception object.
        exception: Ref,
        /// The rest of the message: a colon and the payload, if there is one, and the backtrace of the first
        /// throw, if that differs from the last.
        description: String,
    },
    /// The program requested an exit with this status.
    #[error("exit with status {0}")]
    Exit(i32),
    /// A system call or an I/O operation failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// A host function failed.
    #[error(transparent)]
    Host(Box<dyn std::error::Error + Send + Sync>),
}

/// An error: its cause, the Wasm backtrace if Wasm code was running, and the types of the live objects if
/// that code ran out of memory.
#[derive(Debug)]
pub struct Error(Box<(ErrorKind, Backtrace, Vec<TypeSummary>)>);

impl Error {
    /// Wraps `cause` in an [`ErrorKind::Host`] error, for a host function to return.
    pub fn host(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        ErrorKind::Host(cause.into()).into()
    }

    pub(crate) fn from_misuse(message: impl Into<String>) -> Self {
        ErrorKind::Misuse(message.into()).into()
    }

    /// Returns the cause of the error.
    pub fn kind(&self) -> &ErrorKind {
        let (kind, _, _) = &*self.0;
        kind
    }

    /// Returns the trap that caused the error, if any. A failed allocation counts as [`Trap::OutOfMemory`].
    pub fn trap(&self) -> Option<Trap> {
        match self.kind() {
            ErrorKind::Trap(trap) => Some(*trap),
            ErrorKind::Heap(HeapError::OutOfMemory { .. } | HeapError::TooLong(_)) => Some(Trap::OutOfMemory),
            _ => None,
        }
    }

    /// Returns the Wasm backtrace, which is empty if no Wasm code was running.
    pub fn backtrace(&self) -> &Backtrace {
        let (_, backtrace, _) = &*self.0;
        backtrace
    }

    /// If Wasm code ran out of memory, returns the types of the objects that its store keeps alive, largest
    /// first. Otherwise the slice is empty.
    pub fn live_types(&self) -> &[TypeSummary] {
        let (_, _, live_types) = &*self.0;
        live_types
    }
}

impl<E: Into<ErrorKind>> From<E> for Error {
    #[cold]
    fn from(cause: E) -> Self {
        Self(Box::new((cause.into(), Backtrace::default(), Vec::new())))
    }
}

impl From<VmError> for Error {
    #[cold]
    fn from(error: VmError) -> Self {
        let (kind, backtrace, live_types) = error.into_parts();
        let kind = match kind {
            VmErrorKind::Module(cause) => ErrorKind::Module(cause),
            VmErrorKind::Compile(cause) => ErrorKind::Compile(cause),
            VmErrorKind::Misuse(message) => ErrorKind::Misuse(message),
            VmErrorKind::Limit(message) => ErrorKind::Limit(message),
            VmErrorKind::Trap(trap) => ErrorKind::Trap(trap),
            VmErrorKind::Heap(cause) => ErrorKind::Heap(cause),
            VmErrorKind::Exception { exception, description } => {
                ErrorKind::Exception { exception: Ref(exception), description }
            }
            VmErrorKind::Exit(status) => ErrorKind::Exit(status),
            VmErrorKind::Io(cause) => ErrorKind::Io(cause),
            VmErrorKind::Opaque(kind) => *kind.downcast().expect("`Opaque` holds an `ErrorKind`"),
        };
        Self(Box::new((kind, backtrace, live_types)))
    }
}

/// The kinds that the VM does not examine pass through it as [`VmErrorKind::Opaque`].
impl From<Error> for VmError {
    #[cold]
    fn from(error: Error) -> Self {
        let (kind, backtrace, live_types) = *error.0;
        let kind = match kind {
            ErrorKind::Heap(cause) => VmErrorKind::Heap(cause),
            ErrorKind::Exception { exception, description } => {
                VmErrorKind::Exception { exception: exception.0, description }
            }
            ErrorKind::Exit(status) => VmErrorKind::Exit(status),
            kind => VmErrorKind::Opaque(Box::new(kind)),
        };
        Self::from_parts(kind, backtrace, live_types)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.kind())?;
        // This is the total of a heap walk from the failing store's roots. The collector's own live size
        // would also include other stores' objects, and garbage that it has not identified.
        let reachable_bytes: u64 = self.live_types().iter().map(|type_summary| type_summary.bytes).sum();
        if reachable_bytes > 0 {
            let size = ByteSize(reachable_bytes);
            write!(f, "\nthe program can reach {size}, of which the largest types are:")?;
        }
        for type_summary in self.live_types().iter().take(MAX_DISPLAYED_TYPES) {
            write!(f, "\n  {type_summary}")?;
        }
        if !self.backtrace().frames.is_empty() {
            write!(f, "\nwasm backtrace:{}", self.backtrace())?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}
