//! The engine-wide state that decoding, compiling and linking all read.

use crate::error::CompileError;
use crate::options::CompilerOptions;
use crate::types::{TypeLease, TypeRegistry};
use crate::x64;
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::settings::{self, Configurable};
use std::sync::Arc;
use stillpoint_gc::{FastPaths, Heap};

/// An engine's types, compiler options, collector fast paths and target. A [`crate::Compiler`] dereferences
/// to it.
pub struct CompilerEnvironment {
    /// A counted reference to the engine's type registry, to which it dereferences.
    pub(crate) registry: TypeLease,
    pub(crate) options: CompilerOptions,
    pub(crate) fast_paths: FastPaths,
    /// The host's instruction set, with Cranelift's optimizer enabled.
    pub(crate) isa: OwnedTargetIsa,
}

impl CompilerEnvironment {
    pub(crate) fn new(heap: Arc<Heap>, options: CompilerOptions) -> Result<Self, CompileError> {
        let fast_paths = heap.describe_fast_paths();
        let registry =
            TypeRegistry::create_with_lease(heap).map_err(|error| CompileError(error.to_string()))?;
        let isa = build_isa("speed")?;
        Ok(Self { registry, options, fast_paths, isa })
    }
}

/// Builds the host's instruction set with Cranelift's `opt_level` setting.
pub(crate) fn build_isa(opt_level: &str) -> Result<OwnedTargetIsa, CompileError> {
    let enable_verifier = if cfg!(debug_assertions) { "true" } else { "false" };
    let settings = [
        ("opt_level", opt_level),
        ("enable_verifier", enable_verifier),
        ("enable_pinned_reg", "true"),
        ("preserve_frame_pointers", "true"),
        ("unwind_info", "false"),
        ("enable_probestack", "true"),
        ("probestack_strategy", "inline"),
    ];
    let mut flags = settings::builder();
    for (name, value) in settings {
        flags.set(name, value).expect("Cranelift has this setting");
    }
    let isa_builder = x64::create_host_isa_builder()?;
    isa_builder.finish(settings::Flags::new(flags)).map_err(|error| CompileError(error.to_string()))
}
