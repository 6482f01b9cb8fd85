//! Links artifacts for one instance: copies them into the code space, and resolves their symbols.
//!
//! Every function has an [entry stub](entry_stub). A call is linked directly to its callee's code if that
//! code is permanent, or if the call can be patched later. Any other call goes through
//! the callee's entry stub. Installing or retiring a function's code patches its stub and its patchable
//! callers, each with one atomic store, while other threads may be executing them.
//!
//! Code is *final* if it collects no feedback, and *permanent* if it is final and can never become stale. A
//! call is *patchable* if its displacement lies within one aligned word.

use crate::abi::{Builtin, Symbol, ThreadContext};
use crate::artifact::{Artifact, CompilationUnit, Relocation};
use crate::code::space::{CodeSpace, GRANULE_BYTES, InstalledCode};
use crate::code::stubs::StubResolver;
use crate::environment::CompilerEnvironment;
use crate::error::CompileError;
use crate::x64::{DISPLACEMENT_BYTES, PATCH_WORD_BYTES, entry_stub, is_displacement_patchable};
use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::Signature;
use cranelift_codegen::isa::CallConv;
use cranelift_jit::{BranchProtection, JITBuilder, JITMemoryKind, JITMemoryProvider, JITModule};
use cranelift_module::{FuncId, Module, ModuleReloc, ModuleResult, default_libcall_names};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// An instance's chunks double in size up to this limit, which bounds the unused space in its last chunk.
const MAX_CHUNK_BYTES: usize = 256 << 10;

// The values of `Artifact::is_final`. Only baseline code collects feedback.
const FINAL_CODE: bool = true;
const BASELINE_CODE: bool = false;

/// Bump-allocates memory for cranelift-jit from chunks of the code space, in the writable view.
struct CodeMemoryProvider {
    space: Arc<CodeSpace>,
    chunks: Vec<Range<usize>>,
    /// The unused part of the last chunk.
    free_range: Range<usize>,
}

impl JITMemoryProvider for CodeMemoryProvider {
    fn allocate(&mut self, size: usize, _align: u64, _kind: JITMemoryKind) -> io::Result<*mut u8> {
        let size = size.next_multiple_of(GRANULE_BYTES);
        if self.free_range.len() < size {
            let next_chunk_bytes = self.chunks.last().map_or(0, |chunk| MAX_CHUNK_BYTES.min(2 * chunk.len()));
            self.free_range = self.space.allocate_chunk(size.max(next_chunk_bytes))?;
            self.chunks.push(self.free_range.clone());
        }
        let address = self.free_range.start;
        self.free_range.start += size;
        Ok(address.wrapping_add(self.space.get_writable_offset()) as *mut u8)
    }

    unsafe fn free_memory(&mut self) {}

    fn finalize(&mut self, _: BranchProtection) -> ModuleResult<()> {
        Ok(())
    }
}

impl Drop for CodeMemoryProvider {
    fn drop(&mut self) {
        for chunk in self.chunks.drain(..) {
            self.space.free_chunk(chunk);
        }
    }
}

/// One instance's code. Dropping it frees that code.
pub struct InstanceCode {
    space: Arc<CodeSpace>,
    jit_module: JITModule,
    /// The entry stubs of all functions, which cranelift-jit sees as one function. Relocations express their
    /// targets as offsets from it.
    entry_stubs_id: FuncId,
    entry_stubs_address: usize,
    /// The value of [`InstalledCode::owner`] for this instance.
    owner: usize,
    /// Keyed by unit and by [`Artifact::is_final`].
    installed_code: FxHashMap<(CompilationUnit, bool), Arc<InstalledCode>>,
    /// Stale code, which may still be running.
    retired_code: Vec<Arc<InstalledCode>>,
    /// For each function whose code may still change, the displacement addresses of its patchable calls.
    patchable_calls: FxHashMap<u32, SmallVec<usize, 2>>,
}

fn create_link_error(cause: impl ToString) -> CompileError {
    CompileError(format!("cannot link: {}", cause.to_string()))
}

fn declare_function(jit_module: &mut JITModule) -> Result<FuncId, CompileError> {
    jit_module.declare_anonymous_function(&Signature::new(CallConv::Tail)).map_err(create_link_error)
}

/// Copies `code` into `space` and applies `relocations`. Returns the code's address in the executable view.
fn define_function(
    jit_module: &mut JITModule,
    space: &CodeSpace,
    id: FuncId,
    code: &[u8],
    relocations: &[ModuleReloc],
) -> Result<usize, CompileError> {
    jit_module
        .define_function_bytes(id, GRANULE_BYTES as u64, code, relocations)
        .map_err(create_link_error)?;
    jit_module.finalize_definitions().map_err(create_link_error)?;
    let writable_address = jit_module.get_finalized_function(id) as usize;
    Ok(writable_address.wrapping_sub(space.get_writable_offset()))
}

impl InstanceCode {
    /// Writes an entry stub for each function. `records` holds the address of each function's
    /// [`crate::abi::FuncRecord`], and `uses_call_host` selects the functions that [`Builtin::CallHost`]
    /// runs. `owner` is the address of the runtime's state for the instance.
    ///
    /// # Safety
    /// The records must outlive the result, `space` must belong to this
    /// [process](CodeSpace::get_owner_process), and none of the instance's code may be running when the
    /// result is dropped.
    pub unsafe fn new(
        environment: &CompilerEnvironment,
        space: Arc<CodeSpace>,
        owner: usize,
        records: &[usize],
        uses_call_host: impl Fn(u32) -> bool,
    ) -> Result<Self, CompileError> {
        let provider = CodeMemoryProvider { space: space.clone(), chunks: Vec::new(), free_range: 0..0 };
        let mut builder = JITBuilder::with_isa(environment.isa.clone(), default_libcall_names());
        builder.memory_provider(Box::new(provider));
        let mut jit_module = JITModule::new(builder);

        let entry_stubs_id = declare_function(&mut jit_module)?;
        let entry_stubs_bytes = (records.len() + 1) * entry_stub::STUB_BYTES;
        let entry_stubs_address =
            define_function(&mut jit_module, &space, entry_stubs_id, &vec![0; entry_stubs_bytes], &[])?;
        for (function, &record) in records.iter().enumerate() {
            let stub_address = entry_stubs_address + function * entry_stub::STUB_BYTES;
            let code: SmallVec<u8, { entry_stub::STUB_BYTES }> = if uses_call_host(function as u32) {
                let thunk = space.get_thunk_address(Builtin::CallHost);
                entry_stub::encode_host_entries(stub_address, record, thunk).collect()
            } else {
                let thunk = space.get_thunk_address(Builtin::Enter);
                entry_stub::encode_initial_entries(stub_address, record, thunk).collect()
            };
            // SAFETY: the stubs have just been allocated, so this instance owns them and no thread runs them.
            unsafe { space.write_code(stub_address, &code) };
        }
        Ok(Self {
            space,
            jit_module,
            entry_stubs_id,
            entry_stubs_address,
            owner,
            installed_code: FxHashMap::default(),
            retired_code: Vec::new(),
            patchable_calls: FxHashMap::default(),
        })
    }

    fn get_entry_stub_address(&self, function: u32) -> usize {
        self.entry_stubs_address + function as usize * entry_stub::STUB_BYTES
    }

    /// Returns the address of the code that asks the runtime to run `function`.
    pub fn get_uncompiled_entry_address(&self, function: u32) -> usize {
        self.get_entry_stub_address(function) + entry_stub::RUNTIME_ENTRY_OFFSET
    }

    /// Returns the address of the best installed code for the entry of `function`.
    fn find_function_address(&self, function: u32) -> Option<usize> {
        let unit = CompilationUnit::from_function(function);
        self.find_code_address(unit, FINAL_CODE).or_else(|| self.find_code_address(unit, BASELINE_CODE))
    }

    /// Returns the address that calls of `function` should go to: its final code, or else its baseline code,
    /// or else `get_uncompiled_entry_address`.
    pub fn get_entry_address(&self, function: u32) -> usize {
        self.find_function_address(function).unwrap_or_else(|| self.get_uncompiled_entry_address(function))
    }

    /// Returns the address of the code of `unit`, if it is installed.
    pub fn find_code_address(&self, unit: CompilationUnit, is_final: bool) -> Option<usize> {
        self.installed_code.get(&(unit, is_final)).map(|installed| installed.start)
    }

    /// Returns the address of the code of `function`, if that code will never be replaced.
    fn find_permanent_address(&self, function: u32) -> Option<usize> {
        let installed = self.installed_code.get(&(CompilationUnit::from_function(function), FINAL_CODE))?;
        installed.artifact.feedback_generation.is_none().then_some(installed.start)
    }

    /// Stops using the optimized code of `unit` if `is_stale` holds for it, and makes its running loops leave it.
    /// Returns whether code was retired.
    pub fn retire_if_stale(
        &mut self,
        unit: CompilationUnit,
        is_stale: impl FnOnce(&Artifact) -> bool,
    ) -> bool {
        let key = (unit, FINAL_CODE);
        let should_retire =
            self.installed_code.get(&key).is_some_and(|installed| is_stale(&installed.artifact));
        if !should_retire {
            return false;
        }
        let retired = self.installed_code.remove(&key).expect("the code is installed");
        for &offset in &retired.artifact.invalidation_sites {
            let displacement = std::mem::offset_of!(ThreadContext, armed_poll_word) as u8;
            self.patch_bytes(retired.start + offset as usize, &[displacement]);
        }
        self.retired_code.push(retired);
        if unit.entry_index == 0 {
            self.redirect_calls(unit.function);
        }
        true
    }

    /// Copies `artifact` into the code space and returns its address. `resolve` returns the address of each
    /// symbol that names data.
    ///
    /// # Safety
    /// Running threads may enter the code immediately. So `artifact` must be the unmodified output of this
    /// instance's compiler for this instance's module, and `resolve` must return this instance's addresses.
    pub unsafe fn install_artifact(
        &mut self,
        artifact: &Arc<Artifact>,
        resolve: impl Fn(Symbol) -> usize,
    ) -> Result<usize, CompileError> {
        let id = declare_function(&mut self.jit_module)?;
        let relocations: Vec<_> = artifact
            .relocations
            .iter()
            .map(|relocation| self.resolve_relocation(artifact, id, relocation, &resolve))
            .collect();
        let start = define_function(&mut self.jit_module, &self.space, id, &artifact.code, &relocations)?;

        let installed = Arc::new(InstalledCode { start, artifact: artifact.clone(), owner: self.owner });
        self.space.register_code(start..start + artifact.code.len(), Arc::as_ptr(&installed));
        let replaced = self.installed_code.insert((artifact.unit, artifact.is_final), installed);
        assert!(replaced.is_none(), "code that may be running is never installed twice");

        if artifact.unit.entry_index == 0 {
            self.redirect_calls(artifact.unit.function);
        }
        self.record_patchable_calls(artifact, start);
        Ok(start)
    }

    /// Converts a `relocation` of `artifact`, which is being defined as `id`, to the form of cranelift-jit.
    fn resolve_relocation(
        &self,
        artifact: &Artifact,
        id: FuncId,
        relocation: &Relocation,
        resolve: &impl Fn(Symbol) -> usize,
    ) -> ModuleReloc {
        let &Relocation { offset, is_absolute, symbol, addend } = relocation;
        let kind = if is_absolute { Reloc::Abs8 } else { Reloc::X86CallPCRel4 };
        let target = match symbol {
            Symbol::Code(callee) => {
                let is_recursive = artifact.unit == CompilationUnit::from_function(callee);
                let is_permanent = artifact.is_final && artifact.feedback_generation.is_none();
                if is_recursive && (is_permanent || is_displacement_patchable(offset)) {
                    return ModuleReloc { offset, kind, name: id.into(), addend };
                }
                self.select_call_target(callee, offset)
            }
            Symbol::Thunk(builtin) => self.space.get_thunk_address(builtin),
            Symbol::Stub(stub) => self.space.get_stub_address(stub),
            symbol => resolve(symbol),
        };
        // cranelift-jit sees the writable view. Displacements are the same in both views, but addresses are
        // not.
        let view_offset = if is_absolute { self.space.get_writable_offset() } else { 0 };
        let base_address = self.entry_stubs_address.wrapping_add(view_offset);
        let addend = addend + target.wrapping_sub(base_address) as i64;
        ModuleReloc { offset, kind, name: self.entry_stubs_id.into(), addend }
    }

    /// Returns the target of a call to `callee` whose displacement is at `offset` in the caller.
    fn select_call_target(&self, callee: u32, offset: u32) -> usize {
        let direct_target = if is_displacement_patchable(offset) {
            self.find_function_address(callee)
        } else {
            self.find_permanent_address(callee)
        };
        direct_target.unwrap_or_else(|| self.get_entry_stub_address(callee))
    }

    /// Points the entry stub of `function`, and every patchable call of it, at [`Self::get_entry_address`].
    fn redirect_calls(&mut self, function: u32) {
        let target = self.get_entry_address(function);
        let stub_address = self.get_entry_stub_address(function);
        // The stub's original first instruction is longer than the word that is overwritten, so no thread can
        // be about to execute from the middle of that word.
        self.get_writable_word(stub_address)
            .store(entry_stub::encode_direct_jump(stub_address, target), Relaxed);
        for &displacement_address in self.patchable_calls.get(&function).into_iter().flatten() {
            self.patch_call(displacement_address, target);
        }
        if self.find_permanent_address(function).is_some() {
            self.patchable_calls.remove(&function);
        }
    }

    /// Records the patchable calls in `artifact`, which is installed at `start`, whose callee's code may
    /// change.
    fn record_patchable_calls(&mut self, artifact: &Artifact, start: usize) {
        for relocation in &artifact.relocations {
            if let Symbol::Code(callee) = relocation.symbol
                && is_displacement_patchable(relocation.offset)
                && self.find_permanent_address(callee).is_none()
            {
                let displacement_address = start + relocation.offset as usize;
                self.patchable_calls.entry(callee).or_default().push(displacement_address);
            }
        }
    }

    /// Points a call at `target`. Its displacement, at `displacement_address`, must lie within one aligned
    /// word.
    fn patch_call(&self, displacement_address: usize, target: usize) {
        let displacement = target.wrapping_sub(displacement_address + DISPLACEMENT_BYTES) as u32;
        self.patch_bytes(displacement_address, &displacement.to_le_bytes());
    }

    /// Atomically writes `bytes` to the code at `address`. They must lie within one aligned word.
    fn patch_bytes(&self, address: usize, bytes: &[u8]) {
        let byte_offset = address % PATCH_WORD_BYTES;
        let word = self.get_writable_word(address - byte_offset);
        let mut word_bytes = word.load(Relaxed).to_le_bytes();
        word_bytes[byte_offset..][..bytes.len()].copy_from_slice(bytes);
        word.store(u64::from_le_bytes(word_bytes), Relaxed);
    }

    /// Returns the writable view of the aligned word of code at `address`, which may be running. Instruction
    /// fetch observes a store to the word either entirely or not at all. Accesses are relaxed, since
    /// instruction fetch is the only concurrent reader.
    fn get_writable_word(&self, address: usize) -> &AtomicU64 {
        debug_assert!(address.is_multiple_of(PATCH_WORD_BYTES));
        let writable_address = address.wrapping_add(self.space.get_writable_offset());
        // SAFETY: the word is aligned and in this instance's code, which only its `&mut self` methods write.
        unsafe { AtomicU64::from_ptr(writable_address as *mut u64) }
    }
}
