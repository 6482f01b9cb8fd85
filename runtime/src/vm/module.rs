//! A loaded module: its validated form, the compiled code that its instances share, and its source map.

mod source_map;

use crate::diagnostics::Frame;
use crate::tiering::cache_directory::CacheKey;
use crate::tiering::code_cache::{CodeCache, split_cache_entry};
use crate::vm::engine::EngineHandle;
use crate::vm::error::{Result, VmError};
use crate::vm::module::source_map::{SourceLineTable, list_source_map_paths};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use stillpoint_jit::module::ValidatedModule;

pub(crate) struct ModuleData {
    pub engine: EngineHandle,
    pub decoded: Arc<ValidatedModule>,
    /// The module's compiled functions, in memory.
    pub code_cache: Arc<CodeCache>,
    /// The module's key in the engine's cache directory, if the engine has one.
    cache_key: Option<CacheKey>,
    /// The paths that are searched for the source map at the first lookup of a source line.
    pub source_map_paths: Vec<PathBuf>,
    source_lines: OnceLock<Option<SourceLineTable>>,
}

/// Reads the source map at `path`. A map is optional, so one that is missing or malformed is not an error.
fn read_source_map(path: &Path) -> Option<SourceLineTable> {
    if !path.is_file() {
        return None;
    }
    let bytes = std::fs::read(path).ok()?;
    SourceLineTable::parse(&bytes).ok()
}

impl ModuleData {
    /// Decodes and validates `binary`, and restores its cached code. `path` is the module's file, beside
    /// which its source map is looked up.
    pub fn load_binary(engine: &EngineHandle, binary: Vec<u8>, path: Option<&Path>) -> Result<Arc<Self>> {
        let runtime = engine.runtime();
        runtime.workers.cpu_time.compiler.run_timed(|| {
            let cache_directory = runtime.cache_directory.as_ref();
            let cache_key = cache_directory.map(|directory| directory.compute_key(&binary));
            let entry =
                cache_directory.zip(cache_key).and_then(|(directory, key)| directory.read_entry(&key));
            // A *snapshot* is the serialized compiled code and feedback of a module.
            let (allocation_sites, snapshot) = entry.as_deref().map(split_cache_entry).unzip();
            let decoded = Arc::new(if let Some(allocation_sites) = allocation_sites {
                // SAFETY: only a valid module has a cache entry, and its key depends on the compiler's options.
                unsafe { ValidatedModule::decode_prevalidated(binary, runtime.compiler(), allocation_sites)? }
            } else {
                ValidatedModule::decode(binary, runtime.compiler(), &runtime.workers)?
            });
            let mut code_cache = CodeCache::new(decoded.clone());
            if let Some(snapshot) = snapshot {
                // SAFETY: `cache_key` is a hash of the module, the build and the compiler's configuration, so
                // the snapshot is code for this module and this compiler.
                unsafe { code_cache.restore_snapshot(snapshot) };
            }
            let source_map_paths = match (path, decoded.get_source_map_url()) {
                (Some(path), Some(url)) => list_source_map_paths(path, url),
                _ => Vec::new(),
            };
            Ok(Arc::new(Self {
                engine: engine.clone(),
                decoded,
                code_cache: Arc::new(code_cache),
                cache_key,
                source_map_paths,
                source_lines: OnceLock::new(),
            }))
        })
    }

    /// Parses `source_map` as the module's source map. Fails if a source line has already been looked up.
    pub fn set_source_map(&self, source_map: &[u8]) -> Result<()> {
        let line_table = SourceLineTable::parse(source_map)?;
        self.source_lines
            .set(Some(line_table))
            .map_err(|_| VmError::from_misuse("the module's source lines are in use"))
    }

    /// Returns the function name and the source line of the instruction at `offset` in the binary.
    pub fn symbolize_offset(&self, offset: u32) -> Frame {
        let line_table = self
            .source_lines
            .get_or_init(|| self.source_map_paths.iter().find_map(|path| read_source_map(path)));
        let function_index = self.decoded.find_function_at(offset);
        let function_start =
            self.decoded.functions.get(function_index as usize).map_or(0, |(_, body)| body.start as u32);
        let source = line_table.as_ref().and_then(|table| table.find_source_line(offset, function_start));
        let mangled_name = self.decoded.get_function_name(function_index);
        // The alternate format omits the hash suffix of a Rust symbol.
        let function = format!("{:#}", rustc_demangle::demangle(&mangled_name));
        Frame { function, offset, source }
    }

    /// Writes the module's code to the engine's cache directory, if there is one and any of the code is new.
    pub fn save_code(&self) -> Result<()> {
        let runtime = self.engine.runtime();
        let Some((cache_directory, cache_key)) = runtime.cache_directory.as_ref().zip(self.cache_key) else {
            return Ok(());
        };
        runtime.check_not_forked()?;
        runtime.workers.cpu_time.compiler.run_timed(|| {
            if let Some(snapshot) = self.code_cache.take_snapshot() {
                cache_directory.write_entry(&cache_key, &snapshot)?;
            }
            Ok(())
        })
    }
}

impl Drop for ModuleData {
    fn drop(&mut self) {
        _ = self.save_code();
    }
}
