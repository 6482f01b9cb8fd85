//! Stillpoint's two compilers.
//!
//! The top-level modules are layers. Each uses only those listed before it.
//!
//! ```text
//! options      the options that compiled code depends on
//! error        the error that compiling and linking report
//! types        Wasm's types, their layout, and the registry that makes them canonical
//! abi          the interface between compiled code and the runtime
//! x64          the machine code that Cranelift does not generate
//! environment  an engine's types, options, fast paths and target
//! module       decoding, validation and whole-module analysis
//! artifact     a compiled function that any instance can link, with its stack maps and source positions
//! feedback     the counters and call targets that baseline code records
//! baseline     bytecode -> an artifact, in one pass
//! optimizer    bytecode -> typed SSA -> passes -> Cranelift -> an artifact
//! code         the code space, linking for an instance, the shared stubs, and listings
//! compiler     the entry point, and the state that a module's compilations share
//! ```

mod options;

mod error;

pub mod types;

pub mod abi;

mod x64;

mod environment;

pub mod module;

mod artifact;

mod feedback;

mod baseline;

mod optimizer;

mod code;

mod compiler;

pub use artifact::{Artifact, CallSite, CompilationUnit, ThrowSite};
pub use code::{CodeSpace, InstalledCode, InstanceCode, Listing, NearBox, OwnerProcess};
pub use compiler::{CompilationJob, Compiler, ModuleCompilationState};
pub use environment::CompilerEnvironment;
pub use error::CompileError;
pub use feedback::FunctionFeedback;
pub use options::{CompilerOptions, Optimization, PollKind, Tier};
pub use types::TypeRegistry;
