//! The public module type: loading a module, and querying its functions and code.

use crate::api::engine::Engine;
use crate::api::error::{Error, Result};
use crate::api::text_format::to_binary;
use crate::vm::module::ModuleData;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use stillpoint_jit::module::{ExternKind, MAX_MODULE_BYTES, check_module_size};
use stillpoint_jit::types::FuncType;
use stillpoint_jit::{CompilationUnit, Listing};

/// A validated module. It can be instantiated any number of times, in any store of its engine.
#[derive(Clone)]
pub struct Module(pub(crate) Arc<ModuleData>);

impl Module {
    /// Decodes and validates `source`, which may be in the binary or the text format.
    pub fn new(engine: &Engine, source: impl AsRef<[u8]>) -> Result<Self> {
        let path = None;
        let binary = to_binary(source.as_ref().to_vec(), path)?;
        Self::from_binary(engine, binary)
    }

    /// Loads the file at `path`, which may be in the binary or the text format regardless of its extension.
    ///
    /// If the module names a source map, the map is searched for in the file's directory, first with symbolic
    /// links resolved and then without.
    pub fn from_file(engine: &Engine, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // If the metadata is unavailable, reading the file reports the cause.
        let file_bytes = path.metadata().map_or(0, |metadata| metadata.len());
        check_module_size(file_bytes)?;
        let binary = to_binary(std::fs::read(path)?, Some(path))?;
        Self::load_binary(engine, binary, Some(path))
    }

    /// Reads `reader` to its end, and loads the contents as a module in the binary or the text format.
    pub fn from_reader(engine: &Engine, reader: impl Read) -> Result<Self> {
        // A stream has no size to check in advance, and may be infinite.
        let mut source = Vec::new();
        let byte_count = reader.take(MAX_MODULE_BYTES + 1).read_to_end(&mut source)?;
        check_module_size(byte_count as u64)?;
        let path = None;
        Self::from_binary(engine, to_binary(source, path)?)
    }

    /// Decodes and validates `binary`, which must be in the binary format.
    pub fn from_binary(engine: &Engine, binary: Vec<u8>) -> Result<Self> {
        Self::load_binary(engine, binary, None)
    }

    /// Sets the module's source map, so that backtraces and profiles have source lines. It must be called before
    /// the first backtrace or profile of the module.
    pub fn set_source_map(&self, source_map: &[u8]) -> Result<()> {
        Ok(self.0.set_source_map(source_map)?)
    }

    /// Returns the paths that are searched for the module's source map, in order. The slice is empty unless
    /// [`Module::from_file`] loaded the module.
    pub fn get_source_map_paths(&self) -> &[PathBuf] {
        &self.0.source_map_paths
    }

    /// `path` is the file that the module was read from, if any.
    fn load_binary(engine: &Engine, binary: Vec<u8>, path: Option<&Path>) -> Result<Self> {
        let runtime = engine.runtime();
        runtime.check_not_forked()?;
        // Only a collection frees the shapes of dropped modules, and a program that never allocates triggers
        // none. So loading a module collects once those shapes take enough memory.
        if runtime.heap.should_unload_shapes() {
            engine.collect()?;
        }
        Ok(Self(ModuleData::load_binary(&engine.0, binary, path)?))
    }

    /// Writes the code compiled so far to [`crate::Config::cache`], if that is set and there is new code.
    /// Dropping the module's last handle and last store does the same, but ignores errors.
    pub fn save_code(&self) -> Result<()> {
        Ok(self.0.save_code()?)
    }

    /// Returns the engine that the module belongs to.
    pub fn engine(&self) -> &Engine {
        Engine::from_handle(&self.0.engine)
    }

    /// Returns whether the module has a start function, which runs during instantiation.
    pub fn has_start_function(&self) -> bool {
        self.0.decoded.start_function.is_some()
    }

    /// Returns the index and the name of each function that the module defines. Imports are excluded.
    pub fn functions(&self) -> impl Iterator<Item = (u32, String)> {
        let decoded = &self.0.decoded;
        decoded.get_defined_functions().map(|index| (index, decoded.get_function_name(index)))
    }

    /// Compiles the initial code of every function, which otherwise happens at each function's first call.
    pub fn compile_functions(&self) -> Result<()> {
        let runtime = self.engine().runtime();
        runtime.check_not_forked()?;
        for function_index in self.0.decoded.get_defined_functions() {
            let unit = CompilationUnit::from_function(function_index);
            let is_hot = false;
            self.0.code_cache.get_or_compile(&runtime.compiler_service, unit, is_hot)?;
        }
        Ok(())
    }

    /// Compiles the function at `function_index`, and returns its code as text. If `is_hot`, this is the
    /// optimized code for the feedback (execution counts and call targets) collected so far. Otherwise it is
    /// the code that the function first runs.
    pub fn listing(&self, function_index: u32, is_hot: bool) -> Result<Listing> {
        if !self.0.decoded.get_defined_functions().contains(&function_index) {
            return Err(Error::from_misuse(format!("the module defines no function {function_index}")));
        }
        let job = self.0.code_cache.create_job(CompilationUnit::from_function(function_index), is_hot);
        Ok(self.engine().runtime().compiler().create_listing(job)?)
    }

    /// Returns the name and the type of each function that the module exports.
    pub fn function_exports(&self) -> impl Iterator<Item = (&str, &FuncType)> {
        let decoded = &self.0.decoded;
        let exports = decoded.exports.iter().filter(|export| export.kind == ExternKind::Function);
        exports.map(|export| (&export.name[..], decoded.get_function_signature(export.index)))
    }
}
