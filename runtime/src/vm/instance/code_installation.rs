//! Installs compiled code in an instance: at a function's first call, and again once it has been optimized.
//!
//! Each method of [`InstanceData`] here may wait for the compiler, so its caller must be in a safe region.
//!
//! A compilation unit's `entry_index` is 0 for the function's start, and otherwise identifies an OSR entry.
//! An artifact is *final* if it collects no feedback, and so is not waiting to be optimized.
//!
//! Baseline code *ticks*, by calling the runtime, whenever an entry has used up its tiering budget.

use crate::tiering::TieringPolicy;
use crate::vm::calls::faults::is_current_thread_running;
use crate::vm::error::Result;
use crate::vm::instance::InstanceData;
use parking_lot::MutexGuard;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use stillpoint_jit::abi::Symbol;
use stillpoint_jit::{Artifact, CompilationUnit, InstanceCode, Tier};

/// `perf` ignores a symbol whose name is shorter than this.
const MIN_PERF_SYMBOL_BYTES: usize = 3;

impl InstanceData {
    /// Returns the address of the best available code for `unit`, after compiling it if there is none.
    pub fn link_unit(&self, unit: CompilationUnit) -> Result<usize> {
        debug_assert!(!is_current_thread_running());
        let code_cache = &self.module.code_cache;
        let service = &self.module.engine.runtime().compiler_service;
        // The request may come from a loop in optimized code that another instance of the module has
        // invalidated, and that is still installed in this one.
        self.retire_stale_code(&mut self.lock_code(), CompilationUnit::from_function(unit.function));
        if let Some(artifact) = code_cache.get_optimized_artifact(service, unit) {
            return self.install_artifact(&artifact);
        }
        if let Some(address) = self.find_baseline_address(unit) {
            return Ok(address);
        }
        let is_hot = false;
        let artifact = code_cache.get_or_compile(service, unit, is_hot)?;
        self.install_artifact(&artifact)
    }

    /// Returns the code address for a call that has entered the runtime, either because it is the function's
    /// first or because the function has exhausted its tiering budget.
    pub fn resolve_function_entry(&self, function_index: u32) -> Result<usize> {
        debug_assert!(!is_current_thread_running());
        let unit = CompilationUnit::from_function(function_index);
        match self.find_baseline_address(unit) {
            Some(baseline_address) => Ok(self.try_tier_up(unit)?.unwrap_or(baseline_address)),
            None => self.link_unit(unit),
        }
    }

    fn find_baseline_address(&self, unit: CompilationUnit) -> Option<usize> {
        let is_final = false;
        self.lock_code().find_code_address(unit, is_final)
    }

    fn lock_code(&self) -> MutexGuard<'_, InstanceCode> {
        self.code.get().expect("an instance has its stubs before it runs").lock()
    }

    /// Handles baseline code that has exhausted its tiering budget at `unit`. Returns the address of the
    /// optimized code if that is ready, and otherwise records a tick.
    pub fn try_tier_up(&self, unit: CompilationUnit) -> Result<Option<usize>> {
        debug_assert!(!is_current_thread_running());
        let code_cache = &self.module.code_cache;
        let runtime = self.module.engine.runtime();
        let service = &runtime.compiler_service;
        let feedback =
            code_cache.compilation_state.get_feedback(unit.function).expect("baseline code has feedback");
        // The stress tier, which tests the compiler, optimizes synchronously. An OSR entry is optimized only
        // if OSR is enabled.
        if service.tier == Tier::Stress && (unit.entry_index == 0 || service.is_osr_enabled) {
            let is_hot = true;
            code_cache.get_or_compile(service, unit, is_hot)?;
        }
        if let Some(artifact) = code_cache.get_optimized_artifact(service, unit) {
            // The budget stays exhausted, so other calls in baseline code also tier up at this entry.
            feedback.request_tier_up(unit.entry_index);
            return self.install_artifact(&artifact).map(Some);
        }
        feedback.reset_tiering_budget(unit.entry_index);
        runtime.tiering.record_tick(service, code_cache, feedback, unit);
        Ok(None)
    }

    /// Handles optimized code that has exhausted the thread's budget of speculation failures, in the call
    /// that returns to `code_offset` in `artifact`.
    pub fn on_speculation_failure(&self, artifact: &Artifact, code_offset: u32) {
        debug_assert!(!is_current_thread_running());
        let code_cache = &self.module.code_cache;
        // The function of `artifact`, and the inlined functions that contain the failing speculation.
        let mut function_indices: Vec<_> = artifact
            .find_speculation_failure_offsets(code_offset)
            .map(|bytecode_offset| code_cache.module.find_function_at(bytecode_offset))
            .chain([artifact.unit.function])
            .collect();
        function_indices.sort_unstable();
        function_indices.dedup();

        let service = &self.module.engine.runtime().compiler_service;
        let should_invalidate = !code_cache.compilation_state.is_stale(artifact)
            && TieringPolicy::record_failure_tick(service, code_cache, artifact.unit.function);
        if should_invalidate {
            for &function_index in &function_indices {
                code_cache.compilation_state.invalidate_optimized_code(function_index);
            }
        }
        let mut instance_code = self.lock_code();
        self.retire_stale_code(&mut instance_code, artifact.unit);
        for function_index in function_indices {
            self.retire_stale_code(&mut instance_code, CompilationUnit::from_function(function_index));
        }
    }

    /// If the installed code of `unit` has been invalidated, stops calls from entering it, and makes its loops leave it.
    fn retire_stale_code(&self, instance_code: &mut InstanceCode, unit: CompilationUnit) {
        let compilation_state = &self.module.code_cache.compilation_state;
        if instance_code.retire_if_stale(unit, |artifact| compilation_state.is_stale(artifact)) {
            self.publish_entry_point(instance_code, unit);
        }
    }

    /// Points the function's `FuncRecord`, through which indirect calls go, at the same code that direct
    /// calls reach. An OSR entry has no record.
    fn publish_entry_point(&self, instance_code: &InstanceCode, unit: CompilationUnit) {
        if unit.entry_index == 0 {
            let function_record = &self.function_records[unit.function as usize];
            // Release pairs with the callers' loads, in compiled code and in `CallArguments::call_function`.
            function_record.code_address.store(instance_code.get_entry_address(unit.function), Release);
        }
    }

    /// Returns the address of `artifact` in this instance. It is installed unless the unit already has code
    /// that is at least as optimized.
    fn install_artifact(&self, artifact: &Arc<Artifact>) -> Result<usize> {
        let unit = artifact.unit;
        let mut instance_code = self.lock_code();
        self.retire_stale_code(&mut instance_code, unit);
        let is_final = true;
        let final_address = instance_code.find_code_address(unit, is_final);
        if let Some(address) = final_address.or(instance_code.find_code_address(unit, artifact.is_final)) {
            return Ok(address);
        }
        // SAFETY: the artifact is from the code cache of this instance's module.
        let address =
            unsafe { instance_code.install_artifact(artifact, |symbol| self.resolve_symbol(symbol))? };
        self.publish_entry_point(&instance_code, unit);
        if let Some(perf_map) = &self.module.engine.runtime().perf_map {
            perf_map.add_symbol(address, artifact.code.len(), &self.format_perf_symbol(artifact));
        }
        Ok(address)
    }

    fn format_perf_symbol(&self, artifact: &Artifact) -> String {
        let name = self.module.decoded.get_function_name(artifact.unit.function);
        match artifact.unit.entry_index {
            _ if !artifact.is_final => format!("{name} (baseline)"),
            0 if name.len() < MIN_PERF_SYMBOL_BYTES => format!("{name} (optimised)"),
            0 => name,
            entry_index => format!("{name} (from loop {entry_index})"),
        }
    }

    /// Returns the value of `symbol` in this instance.
    fn resolve_symbol(&self, symbol: Symbol) -> usize {
        match symbol {
            Symbol::Function(index) => self.function_addresses[index as usize],
            Symbol::Global(index) => self.get_global_address(index),
            Symbol::Table(index) => &raw const self.tables[index as usize].elements.0 as usize,
            Symbol::Segment(index) => &raw const self.element_segments[index as usize].0 as usize,
            Symbol::MemoryBase(index) => self.memories[index as usize].get_base_address(),
            Symbol::MemorySize(index) => self.memories[index as usize].size_bytes.as_ptr() as usize,
            Symbol::MemoryAddressableBytes(index) => self.memories[index as usize].get_addressable_bytes(),
            Symbol::ClassTable => self.class_table.get_biased_address(),
            Symbol::Tag(index) => Arc::as_ptr(&self.tags[index as usize]) as usize,
            Symbol::Instance => std::ptr::from_ref(self) as usize,
            Symbol::Counters(function_index) => {
                let feedback = self.module.code_cache.compilation_state.get_feedback(function_index);
                feedback.expect("code with counters has feedback").get_counters_address()
            }
            Symbol::Engine(reference) => {
                self.module.engine.runtime().compiler().resolve_external_reference(reference)
            }
            Symbol::Code(_) | Symbol::Thunk(_) | Symbol::Stub(_) => {
                unreachable!("`InstanceCode` resolves code symbols")
            }
        }
    }
}
