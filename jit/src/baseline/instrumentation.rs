//! The code that collects feedback, and that moves a hot loop into optimized code.

use super::BaselineCompiler;
use super::assembler::{Address, COUNTERS, Condition, Label, RAX, RCX, RDI, RDX, RSI, SECOND_SCRATCH};
use super::calls::{ARGUMENTS, AbiLocation, Argument, INSTANCE};
use super::liveness::{Liveness, SafepointIndex};
use super::operands::{Location, Operand, get_size_bytes};
use crate::abi::{Builtin, Stub, Symbol};
use crate::feedback::{FeedbackCounter, NO_TABLE_INDEX, OsrEntry};
use crate::types::{FuncType, HeapType, RefType, TypeKind, ValType};
use stillpoint_gc::WORD_BYTES;

/// The maximum number of values that an OSR transfer passes. More would cost more code than OSR is worth.
const MAX_OSR_VALUES: usize = 400;
/// Together, a function's transfers may pass ten times [`MAX_OSR_VALUES`], plus this many values for each byte
/// of its body. That keeps the transfers' code proportional to the function's size.
const OSR_VALUES_PER_BODY_BYTE: usize = 2;
/// The maximum nesting depth of a loop with an OSR entry, since the optimizer peels each enclosing loop.
const MAX_OSR_LOOP_DEPTH: usize = 12;

/// A `loop` in code that collects feedback.
pub(super) struct LoopHeader {
    label: Label,
    bytecode_offset: u32,
    safepoint: SafepointIndex,
    /// The operand stack at the header, or `None` if it is too deep for an OSR transfer.
    operands: Option<Vec<Operand>>,
    outer_loop_index: Option<usize>,
    iteration_counter: FeedbackCounter,
    budget_counter: FeedbackCounter,
    /// Where the header goes when the budget is exhausted, and where it continues.
    tier_up_label: Label,
    body_label: Label,
    has_back_edge: bool,
}

/// A loop at which code can change tiers.
pub(super) struct OsrLoop {
    pub label: Label,
    /// The values that a transfer passes: the operand stack, and then the live locals.
    pub state: Vec<Operand>,
}

/// Returns the number of values that the OSR transfers of a function of `body_bytes` may pass in total.
pub(super) fn compute_osr_value_budget(body_bytes: usize) -> usize {
    10 * MAX_OSR_VALUES + OSR_VALUES_PER_BODY_BYTE * body_bytes
}

fn get_counter_address(counter: FeedbackCounter) -> Address {
    Address::new(COUNTERS, counter.get_byte_offset())
}

impl BaselineCompiler<'_> {
    fn emit_counter_increment(&mut self, counter: FeedbackCounter) {
        emit!(self.assembler, addl_mi_sxb(get_counter_address(counter), 1i8));
    }

    fn emit_budget_check(&mut self, budget_counter: FeedbackCounter, tier_up_label: Label) {
        emit!(self.assembler, subl_mi_sxb(get_counter_address(budget_counter), 1i8));
        self.assembler.jump_if(Condition::Negative, tier_up_label);
    }

    pub(super) fn emit_entry_counters(&mut self, tier_up_label: Label) {
        self.emit_budget_check(FeedbackCounter::ENTRY_BUDGET, tier_up_label);
        self.emit_counter_increment(FeedbackCounter::INVOCATIONS);
    }

    /// Emits the path for a call that finds the tiering budget exhausted, and returns its label. The path removes
    /// the new frame and passes the call to the runtime, which repeats it in this code or in optimized code.
    pub(super) fn emit_entry_tier_up_path(&mut self) -> Option<Label> {
        self.feedback_layout.as_ref()?;
        let label = self.assembler.create_label();
        self.assembler.bind(label);
        self.assembler.load_symbol(RAX, Symbol::Function(self.function));
        self.emit_epilogue();
        self.assembler.jump_to_symbol(Symbol::Thunk(Builtin::Enter));
        Some(label)
    }

    /// Counts how often control passes the end of the current instruction.
    pub(super) fn emit_block_counter(&mut self) -> Option<FeedbackCounter> {
        let counter = self.feedback_layout.as_mut()?.add_block_counter(self.assembler.bytecode_offset);
        self.emit_counter_increment(counter);
        Some(counter)
    }

    /// Emits a loop's poll and its counters. Returns its index among the function's loops, if it has counters.
    pub(super) fn emit_loop_header(
        &mut self,
        label: Label,
        outer_loop_index: Option<usize>,
    ) -> Option<usize> {
        let safepoint = self.access_log.log_safepoint();
        self.emit_poll(safepoint);
        let iteration_counter = self.emit_block_counter()?;
        let budget_counter = self.feedback_layout.as_mut()?.add_budget_counter();
        let operands = self.charge_osr_values(self.operands.stack.len()).then(|| self.operands.stack.clone());
        for operand in operands.iter().flatten() {
            if let Location::Spilled(variable) = operand.location {
                // The transfer to optimized code reads the whole stack.
                self.access_log.log_read(variable);
            }
        }
        let tier_up_label = self.assembler.create_label();
        let body_label = self.assembler.create_label();
        self.emit_budget_check(budget_counter, tier_up_label);
        self.assembler.bind(body_label);
        self.loops.push(LoopHeader {
            label,
            bytecode_offset: self.assembler.bytecode_offset,
            safepoint,
            operands,
            outer_loop_index,
            iteration_counter,
            budget_counter,
            tier_up_label,
            body_label,
            has_back_edge: false,
        });
        Some(self.loops.len() - 1)
    }

    /// Deducts `value_count` from the function's budget for OSR transfers. Returns `false` if that is too many.
    fn charge_osr_values(&mut self, value_count: usize) -> bool {
        let fits_budget = value_count <= MAX_OSR_VALUES.min(self.osr_value_budget);
        if fits_budget {
            self.osr_value_budget -= value_count;
        }
        fits_budget
    }

    pub(super) fn close_loop(&mut self, loop_index: Option<usize>, has_back_edge: bool) {
        if let Some(index) = loop_index {
            self.loops[index].has_back_edge = has_back_edge;
        }
    }

    /// Gives each loop that has a back edge an OSR entry, and emits the path that takes it. Returns `None` if
    /// such a loop cannot have an entry, which leaves the function to the optimizer.
    pub(super) fn emit_tier_up_paths(&mut self, liveness: Option<&Liveness>) -> Option<Vec<OsrLoop>> {
        let mut osr_loops = Vec::new();
        // For each `loop`, the innermost OSR entry from there outwards, and that entry's nesting depth. If
        // there is none, it is entry 0, the function's start.
        let mut enclosing_entries: Vec<(u32, usize)> = Vec::new();
        for header in std::mem::take(&mut self.loops) {
            let (outer_entry_index, outer_depth) =
                header.outer_loop_index.map_or((0, 0), |index| enclosing_entries[index]);
            self.assembler.bytecode_offset = header.bytecode_offset;
            self.assembler.bind(header.tier_up_label);
            if !header.has_back_edge {
                enclosing_entries.push((outer_entry_index, outer_depth));
                self.assembler.store_constant(
                    get_counter_address(header.budget_counter),
                    i32::MAX as u64,
                    size_of::<u32>(),
                );
                self.assembler.jump(header.body_label);
                continue;
            }
            let mut state = header.operands.clone()?;
            let mut live_locals = Vec::new();
            liveness?.for_each_live_variable(header.safepoint, |variable| {
                let data = self.frame.get_variable(variable);
                if let Some(local_index) = data.local_index {
                    live_locals.push(local_index);
                    state.push(Operand { ty: data.ty, location: Location::Local(variable) });
                }
            });
            if state.len() > MAX_OSR_VALUES
                || !self.charge_osr_values(live_locals.len())
                || outer_depth >= MAX_OSR_LOOP_DEPTH
            {
                return None;
            }
            let entry_index = self.feedback_layout.as_mut()?.add_osr_entry(OsrEntry {
                bytecode_offset: header.bytecode_offset,
                live_locals,
                budget_counter: header.budget_counter,
                execution_counter: header.iteration_counter,
                outer_entry_index: Some(outer_entry_index),
            });
            enclosing_entries.push((entry_index, outer_depth + 1));
            self.emit_tier_up_path(&header, entry_index, &state);
            osr_loops.push(OsrLoop { label: header.label, state });
        }
        Some(osr_loops)
    }

    /// Asks the runtime for optimized code, and tail-calls it with `state` if there is any.
    fn emit_tier_up_path(&mut self, header: &LoopHeader, entry_index: u32, state: &[Operand]) {
        self.store_builtin_arguments(&[
            INSTANCE,
            Argument::Constant(self.function.into()),
            Argument::Constant(entry_index.into()),
        ]);
        self.assembler.call_symbol(Symbol::Thunk(Builtin::TierUp));
        self.record_call(header.safepoint, None);
        self.assembler.load(RAX, Address::in_argument_buffer(0), WORD_BYTES);
        emit!(self.assembler, testq_mr(RAX, RAX));
        self.assembler.jump_if(Condition::Equal, header.body_label);
        // No value is in a register, and none is passed in `rax`.
        let mut assign = ARGUMENTS.create_assigner();
        for operand in state {
            let abi_location = assign(operand.ty);
            let register =
                if let AbiLocation::Register(register) = abi_location { register } else { SECOND_SCRATCH };
            match operand.location {
                Location::Constant(bits) => self.assembler.load_constant(register, bits),
                Location::Local(variable) | Location::Spilled(variable) => {
                    self.assembler.load(
                        register,
                        self.frame.get_address(variable),
                        get_size_bytes(operand.ty),
                    );
                }
                Location::Register(_) | Location::Flags(_) => {
                    unreachable!("a block begins with every operand in its slot")
                }
            }
            if let AbiLocation::Buffer(address) = abi_location {
                self.assembler.store(address, register, WORD_BYTES);
            }
        }
        // The optimized code's frame replaces this one, and may never overwrite a reference that is left in it.
        for operand in state {
            if let Location::Local(variable) | Location::Spilled(variable) = operand.location
                && self.is_scanned_conservatively(variable)
            {
                self.assembler.store_constant(self.frame.get_address(variable), 0, WORD_BYTES);
            }
        }
        self.assembler.load_constant(SECOND_SCRATCH, 0);
        self.emit_epilogue();
        emit!(self.assembler, jmpq_m(RAX));
    }

    /// Records the target of an indirect call. The function reference is on top of the stack, above its table index
    /// if `has_index`, and then above the arguments.
    pub(super) fn emit_call_target_feedback(&mut self, signature: &FuncType, has_index: bool) {
        let Some(layout) = &mut self.feedback_layout else { return };
        let slots = layout.add_call_target_table(self.assembler.bytecode_offset);
        self.spill_registers();
        self.operands.release_temporaries();
        emit!(self.assembler, leaq_rm(RDI, get_counter_address(slots)));
        self.load_operand(RSI, self.operands.peek(0));
        if has_index {
            self.load_operand(RDX, self.operands.peek(1));
        } else {
            self.assembler.load_constant(RDX, NO_TABLE_INDEX.into());
        }
        let first_argument = (!signature.params.is_empty())
            .then(|| self.operands.peek(signature.params.len() + usize::from(has_index)));
        let receiver = first_argument.filter(|operand| {
            matches!(operand.ty, ValType::Ref(RefType { heap: HeapType::Concrete(id), .. }) if id.has_kind(TypeKind::Struct))
        });
        match receiver {
            Some(operand) => self.load_operand(RCX, operand),
            None => self.assembler.move_register(RCX, RSI),
        }
        self.assembler.call_symbol(Symbol::Stub(Stub::RecordCallTarget));
    }
}
