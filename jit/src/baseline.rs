//! The baseline compiler. It reads a function's bytecode once, and writes x86-64 directly.
//!
//! - [`frame`]: each local and each operand depth has a fixed slot.
//! - [`operands`]: an operand stays a constant, an alias of a local or a register for as long as it can. At a
//!   control-flow merge every operand is in its slot, so no two edges ever have to agree on registers.
//! - [`register_cache`]: a local that has just been assigned is read from its register.
//! - [`liveness`]: each access to a slot is logged. After the pass, the log yields the stack maps, the slots that
//!   need initializing, and the values that a loop hands to optimized code.
//! - [`prologue`]: it depends on all of those, so it is written last and moved to the front.
//!
//! Allocation and barriers are calls of the shared stubs. SIMD and atomic instructions are not implemented,
//! so a function that has one is left to the optimizer.

#[macro_use]
mod assembler;

mod arrays;
mod calls;
mod casts;
mod control;
mod dead_references;
mod dispatch;
mod exceptions;
mod floats;
mod frame;
mod instrumentation;
mod integers;
mod liveness;
mod locals_and_globals;
mod memory;
mod objects;
mod operands;
mod polls;
mod prologue;
mod register_cache;
mod step_reports;
mod tables;

use crate::abi::{Symbol, Trap};
use crate::artifact::{Artifact, CallSite, CompilationUnit, SourcePosition, StackMap};
use crate::environment::CompilerEnvironment;
use crate::feedback::FeedbackLayout;
use crate::module::Module;
use crate::options::PollKind;
use crate::types::{FuncType, TypeDefinition, ValType};
use assembler::{Assembler, Condition, Label};
use control::ControlFrame;
use frame::{Frame, FrameRoots};
use instrumentation::LoopHeader;
use liveness::{AccessLog, Liveness, SafepointIndex};
use operands::OperandStack;
use polls::Poll;
use register_cache::RegisterCache;
use wasmparser::FunctionBody;

const VALIDATED_MESSAGE: &str = "the body has been validated";
/// The initial capacity of each list. Most functions are short, and growing their lists would take a large part of
/// their compile time.
const INITIAL_CAPACITY: usize = 32;

/// A call that can collect or throw.
struct PendingCall {
    return_offset: u32,
    bytecode_offset: u32,
    safepoint: SafepointIndex,
    landing_pad: Option<Label>,
}

/// The target of a check's failure branch: a trapping instruction, which is placed after the function's body.
struct PendingTrap {
    label: Label,
    trap: Trap,
    bytecode_offset: u32,
}

struct BaselineCompiler<'a> {
    environment: &'a CompilerEnvironment,
    module: &'a Module,
    function: u32,
    signature: &'a FuncType,
    assembler: Assembler,
    frame: Frame,
    operands: OperandStack,
    register_cache: RegisterCache,
    control_stack: Vec<ControlFrame>,
    access_log: AccessLog,
    is_reachable: bool,
    /// The number of blocks that have been opened in unreachable code.
    unreachable_depth: usize,
    /// Whether the function has a value or an instruction that this compiler does not implement.
    is_unsupported: bool,
    /// Whether any call has been emitted so far, and whether one of those returns to this function.
    has_call: bool,
    has_returning_call: bool,
    /// `None` if the code collects no feedback.
    feedback_layout: Option<FeedbackLayout>,
    loops: Vec<LoopHeader>,
    /// The number of values that further OSR transfers may pass in total.
    osr_value_budget: usize,
    calls: Vec<PendingCall>,
    traps: Vec<PendingTrap>,
    /// In the order of their final offsets.
    polls: Vec<Poll>,
    /// The code offset at which each instruction begins, if the options ask for that.
    source_positions: Vec<(u32, SourcePosition)>,
}

/// Compiles `unit`, and lays out the feedback that its code collects if the tier uses any. The layout is the same
/// for every unit of a function.
///
/// Returns `None` if the function must go straight to the optimizer: it has an unimplemented instruction, or a loop
/// that cannot have an OSR entry, for example because it has too many live values.
pub(crate) fn compile_unit(
    environment: &CompilerEnvironment,
    module: &Module,
    unit: CompilationUnit,
) -> Option<(Artifact, Option<FeedbackLayout>)> {
    let (type_id, body_range) = &module.functions[unit.function as usize];
    let signature = &environment.registry[*type_id].signature;
    let body = FunctionBody::new(module.create_reader(body_range.clone()));
    let feedback_layout = environment
        .options
        .tier
        .get_tiering_budget()
        .map(|budget| FeedbackLayout::new(unit.function, budget));
    let mut compiler = BaselineCompiler {
        environment,
        module,
        function: unit.function,
        signature,
        assembler: Assembler::new(body_range.len(), body_range.start as u32),
        frame: Frame::new(module, &signature.params, &body),
        operands: OperandStack::new(),
        register_cache: RegisterCache::default(),
        control_stack: Vec::with_capacity(INITIAL_CAPACITY),
        access_log: AccessLog::with_capacity(body_range.len() + INITIAL_CAPACITY),
        is_reachable: true,
        unreachable_depth: 0,
        is_unsupported: signature.params.iter().chain(&signature.results).any(|&ty| ty == ValType::V128),
        has_call: false,
        has_returning_call: false,
        feedback_layout,
        loops: Vec::new(),
        osr_value_budget: instrumentation::compute_osr_value_budget(body_range.len()),
        calls: Vec::with_capacity(INITIAL_CAPACITY),
        traps: Vec::with_capacity(INITIAL_CAPACITY),
        polls: Vec::with_capacity(INITIAL_CAPACITY),
        source_positions: Vec::new(),
    };
    compiler.pin_registers();
    compiler.cache_arguments();
    let entry_safepoint = compiler.access_log.log_safepoint();
    compiler.compile_body(&body)?;
    compiler.finish(unit, entry_safepoint)
}

impl<'a> BaselineCompiler<'a> {
    fn get_type_definition(&self, type_index: u32) -> &'a TypeDefinition {
        &self.environment.registry[self.module.types[type_index as usize]]
    }

    fn emit_trap_if(&mut self, condition: Condition, trap: Trap) {
        let label = self.assembler.create_label();
        self.assembler.jump_if(condition, label);
        self.traps.push(PendingTrap { label, trap, bytecode_offset: self.assembler.bytecode_offset });
    }

    /// Emits a call that can collect. Every operand that is used afterwards must be out of the registers.
    fn emit_safepoint_call(&mut self, target: Symbol) -> SafepointIndex {
        debug_assert_eq!(self.register_cache.get_mask(), 0);
        self.assembler.call_symbol(target);
        let safepoint = self.access_log.log_safepoint();
        self.record_call(safepoint, None);
        safepoint
    }

    /// Records the call that has just been emitted.
    fn record_call(&mut self, safepoint: SafepointIndex, landing_pad: Option<Label>) {
        let return_offset = self.assembler.get_offset();
        let bytecode_offset = self.assembler.bytecode_offset;
        self.calls.push(PendingCall { return_offset, bytecode_offset, safepoint, landing_pad });
    }

    /// Adds the code that depends on liveness, and builds the artifact.
    fn finish(
        &mut self,
        unit: CompilationUnit,
        entry_safepoint: SafepointIndex,
    ) -> Option<(Artifact, Option<FeedbackLayout>)> {
        // `None` if the analysis would take too much time or memory.
        let liveness = Liveness::compute(
            &self.access_log,
            self.frame.get_variable_count(),
            self.assembler.get_label_count(),
        );
        self.erase_unneeded_stores(liveness.as_ref());
        let osr_loops = self.emit_tier_up_paths(liveness.as_ref())?;
        for PendingTrap { label, trap, bytecode_offset } in std::mem::take(&mut self.traps) {
            self.assembler.bytecode_offset = bytecode_offset;
            self.assembler.bind(label);
            self.assembler.emit_trap(trap);
        }
        let body_offset = self.module.functions[self.function as usize].1.start as u32;
        self.assembler.bytecode_offset = body_offset;
        let osr_target = unit.entry_index.checked_sub(1).map(|loop_index| &osr_loops[loop_index as usize]);
        let entry_checks = osr_target.is_none().then(|| self.prepare_entry_checks(entry_safepoint));
        self.emit_poll_slow_paths();
        // No label or return address may lie at the start of the prologue, which is about to move.
        emit_plain!(self.assembler, int3_zo());

        let prologue_start = self.assembler.get_offset();
        self.emit_frame_setup();
        if let Some(checks) = entry_checks {
            self.emit_function_prologue(liveness.as_ref(), entry_safepoint, checks);
        } else if let Some(target) = osr_target {
            self.emit_osr_prologue(target);
        }
        let feedback = self.feedback_layout.take();
        let is_final = feedback.is_none();
        let artifact = self.build_artifact(prologue_start, liveness.as_ref());
        Some((Artifact { unit, is_final, ..artifact }, feedback))
    }

    fn build_artifact(&mut self, prologue_start: u32, liveness: Option<&Liveness>) -> Artifact {
        let body_start = self.assembler.get_offset() - prologue_start;
        let move_offset = |offset: u32| offset.checked_sub(prologue_start).unwrap_or(offset + body_start);
        let mut artifact = self.assembler.finish(prologue_start, move_offset);
        artifact.frame_size = self.frame.get_size_bytes();
        artifact.source_position_table = std::mem::take(&mut self.source_positions);
        artifact.source_position_table.iter_mut().for_each(|(offset, _)| *offset += body_start);

        let options = &self.environment.options;
        let roots = FrameRoots::new(&self.frame, liveness);
        roots.describe_frame(options, &mut artifact);
        if options.poll_kind != PollKind::Flag {
            let locate_label = |label| move_offset(self.assembler.get_label_offset(label));
            let locate_poll =
                |poll: &Poll| (locate_label(poll.test_label), locate_label(poll.slow_path_label));
            artifact.poll_sites = self.polls.iter().map(locate_poll).collect();
        }
        artifact.return_offsets.reserve_exact(self.calls.len());
        artifact.call_sites.reserve_exact(self.calls.len());
        for call in &self.calls {
            let return_offset = move_offset(call.return_offset);
            let source_position = SourcePosition::from_offset(call.bytecode_offset);
            let stack_map = if options.emit_stack_maps {
                roots.build_stack_map(call.safepoint)
            } else {
                StackMap::default()
            };
            artifact.return_offsets.push(return_offset);
            artifact.call_sites.push(CallSite { source_position, stack_map });
            if let Some(label) = call.landing_pad {
                artifact.handlers.push((return_offset, move_offset(self.assembler.get_label_offset(label))));
            }
            if options.record_liveness {
                artifact
                    .liveness
                    .live_locations
                    .insert(return_offset, roots.list_live_locations(call.safepoint));
            }
        }
        artifact
    }
}
