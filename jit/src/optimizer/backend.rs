//! Runs Cranelift on a lowered graph, and builds an [`Artifact`] from its output. A *site* is the Wasm source
//! position of a group of Cranelift instructions, and their *role*, such as a call or a poll. A *site index* is
//! an index into `LoweringTables::sites`.

mod hints;
mod liveness;
pub(crate) mod rewrite;
mod sites;

use super::ir::Graph;
use super::ir::cfg::Cfg;
use super::lower::{self, LoweringTables, SiteRole, increments, polls};
use crate::abi::Trap;
use crate::artifact::{Artifact, CallSite, Relocation};
use crate::environment::{CompilerEnvironment, build_isa};
use crate::error::CompileError;
use crate::module::Module;
use crate::options::{CompilerOptions, PollKind};
use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::{ExternalName, Function, StackSlot};
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::{CompiledCode, Context, MachExceptionHandler, RelocTarget};
use rewrite::MachineCode;
use std::cell::RefCell;

/// Receives Cranelift's IR, the machine code and their tables before the backend reuses its buffers.
pub(crate) type OutputObserver<'a> = &'a mut dyn FnMut(&Function, &MachineCode, &LoweringTables, &Artifact);

/// Cranelift's code generator.
pub(crate) struct CraneliftBackend {
    /// The target, with Cranelift's optimizer off. `generate_code` runs the optimizer first, and edits its
    /// output before compiling it.
    isa: OwnedTargetIsa,
}

impl CraneliftBackend {
    pub fn new() -> Result<Self, CompileError> {
        Ok(Self { isa: build_isa("none")? })
    }

    pub(super) fn generate_code(
        &self,
        environment: &CompilerEnvironment,
        module: &Module,
        mut graph: Graph,
        observer: Option<OutputObserver>,
    ) -> Result<Artifact, String> {
        thread_local!(static CONTEXT: RefCell<Context> = RefCell::new(Context::new()));
        let cfg = Cfg::new(&graph);
        cfg.propagate_cold_blocks(&mut graph);
        if environment.options.poll_kind != PollKind::None {
            polls::insert_polls(&mut graph, &cfg);
        }
        CONTEXT.with_borrow_mut(|context| {
            context.clear();
            let mut tables = lower::lower_graph(environment, module, &graph, &cfg, &mut context.func);
            context
                .optimize(&*environment.isa, &mut ControlPlane::default())
                .map_err(|error| format!("{error:?}"))?;
            tables.rematerialize_symbol_addresses(&mut context.func);
            increments::merge_increments(&mut context.func);
            tables.mark_compared_loads(&mut context.func);
            // This gives each load that may fault its own site, so that its trap has the right source position.
            tables.link_faulting_loads(&mut context.func);
            context
                .compile(&*self.isa, &mut ControlPlane::default())
                .map_err(|error| format!("{:?}", error.inner))?;
            let compiled = context.take_compiled_code().expect("`compile` succeeded");
            let options = &environment.options;
            let code = rewrite::rewrite_machine_code(&compiled, &context.func, &tables, options.poll_kind)?;
            let mut artifact = build_artifact(options, &compiled, &code, &context.func, &tables)?;
            artifact.inlined_calls = graph.inlined_calls;
            if let Some(observer) = observer {
                observer(&context.func, &code, &tables, &artifact);
            }
            Ok(artifact)
        })
    }
}

/// Joins Cranelift's metadata for `compiled` with the site that `tables` records for each source location.
/// `code` is the rewritten form of `compiled`.
fn build_artifact(
    options: &CompilerOptions,
    compiled: &CompiledCode,
    code: &MachineCode,
    function: &Function,
    tables: &LoweringTables,
) -> Result<Artifact, String> {
    let layout = compiled.buffer.frame_layout().expect("Cranelift reports every frame's layout");
    let get_offset_below_fp =
        |slot: StackSlot| (layout.frame_to_fp_offset - layout.stackslots[slot].offset) as usize;
    let fixed_roots = match tables.spill_area {
        Some((slot, root_count)) => (get_offset_below_fp(slot), root_count as usize),
        None => (0, 0),
    };
    let mut artifact = Artifact {
        code: code.bytes.clone(),
        relocations: code.data_relocations.clone(),
        poll_sites: code.poll_sites.clone(),
        invalidation_sites: code.invalidation_sites.clone(),
        frame_size: layout.frame_to_fp_offset as usize,
        root_area_offset: tables.root_area.map_or(0, get_offset_below_fp),
        fixed_roots,
        has_register_roots: true,
        throw_sites: tables.throw_sites.clone(),
        ..Artifact::default()
    };
    record_call_sites(&mut artifact, compiled, code, tables);
    record_trap_sites(&mut artifact, compiled, code, tables);
    record_relocations(&mut artifact, compiled, code, function, tables)?;
    if options.record_source_positions {
        record_source_positions(&mut artifact, code, tables);
    }
    if options.record_liveness {
        artifact.liveness = liveness::compute_liveness(&artifact, &code.sites, function);
    }
    Ok(artifact)
}

/// Records the stack map and the exception handler of each call that can collect.
fn record_call_sites(
    artifact: &mut Artifact,
    compiled: &CompiledCode,
    code: &MachineCode,
    tables: &LoweringTables,
) {
    for call in compiled.buffer.call_sites() {
        let return_offset = code.map_return_offset(call.ret_addr);
        // The byte before the return address belongs to the call instruction.
        let Some(site_index) = code.sites.find_site_index(return_offset - 1) else { continue };
        let site = &tables.sites[site_index];
        let SiteRole::Call(stack_map) = &site.role else { continue };
        if let [MachExceptionHandler::Default(handler)] = call.exception_handlers {
            artifact.handlers.push((return_offset, code.map_offset(handler.as_offset())));
        }
        artifact.return_offsets.push(return_offset);
        let call_site = CallSite { source_position: site.source_position, stack_map: stack_map.clone() };
        artifact.call_sites.push(call_site);
    }
}

fn record_trap_sites(
    artifact: &mut Artifact,
    compiled: &CompiledCode,
    code: &MachineCode,
    tables: &LoweringTables,
) {
    let mut resolve_position = tables.resolve_trap_positions();
    for trap in compiled.buffer.traps() {
        let offset = code.map_offset(trap.offset);
        let source_position =
            code.sites.find_site_index(offset).map(&mut resolve_position).unwrap_or_default();
        artifact.trap_sites.push((offset, Trap::from_trap_code(trap.code), source_position));
    }
}

fn record_relocations(
    artifact: &mut Artifact,
    compiled: &CompiledCode,
    code: &MachineCode,
    function: &Function,
    tables: &LoweringTables,
) -> Result<(), String> {
    for relocation in compiled.buffer.relocs() {
        let RelocTarget::ExternalName(ExternalName::User(name)) = relocation.target else {
            return Err(format!("unexpected reference to {:?}", relocation.target));
        };
        let is_absolute = match relocation.kind {
            Reloc::Abs8 => true,
            Reloc::X86CallPCRel4 => false,
            other => return Err(format!("unexpected relocation {other}")),
        };
        let symbol_index = function.params.user_named_funcs()[name].index as usize;
        artifact.relocations.push(Relocation {
            offset: code.map_offset(relocation.offset),
            is_absolute,
            symbol: tables.symbols[symbol_index],
            addend: relocation.addend,
        });
    }
    Ok(())
}

/// Records the tables with which the profiler maps code offsets and allocations to bytecode.
fn record_source_positions(artifact: &mut Artifact, code: &MachineCode, tables: &LoweringTables) {
    for (start, site_index) in code.sites.iter_starts() {
        let source_position = tables.sites[site_index].source_position;
        // Offset 0 is the default position, which belongs to no Wasm instruction.
        if source_position.offset != 0 {
            artifact.source_position_table.push((start, source_position));
        }
    }
    artifact.source_position_table.dedup_by_key(|&mut (_, source_position)| source_position);
    artifact.folded_allocations = tables.folded_allocations.clone();
}
