//! The prologues of a function and of an entry at one of its loops.

use super::BaselineCompiler;
use super::assembler::{
    Address, CALLEE_SAVED, COUNTERS, Condition, Label, MEMORY_BASE, RBP, RSP, Register, SCRATCH,
};
use super::calls::{ARGUMENTS, AbiLocation};
use super::frame::{Variable, VariableData};
use super::instrumentation::OsrLoop;
use super::liveness::{Liveness, SafepointIndex};
use super::operands::{Location, get_size_bytes, is_64_bit};
use super::polls::Poll;
use crate::abi::Symbol;
use crate::types::ValType;
use stillpoint_gc::WORD_BYTES;
use stillpoint_gc::memory::PAGE_BYTES;

/// The tier-up check and the poll of a function's prologue. Their slow paths are emitted before it.
pub(super) struct EntryChecks {
    /// Where the prologue goes when the tiering budget is exhausted.
    tier_up_label: Option<Label>,
    poll: Option<Poll>,
}

impl<'a> BaselineCompiler<'a> {
    /// The address that a callee-saved register holds throughout the function, if it is pinned.
    pub(super) fn get_pinned_symbol(&self, register: Register) -> Option<Symbol> {
        match register {
            COUNTERS if self.feedback_layout.is_some() => Some(Symbol::Counters(self.function)),
            MEMORY_BASE if !self.module.memories.is_empty() => Some(Symbol::MemoryBase(0)),
            _ => None,
        }
    }

    pub(super) fn pin_registers(&mut self) {
        for register in CALLEE_SAVED {
            if self.get_pinned_symbol(register).is_some() {
                self.frame.save_register(register);
            }
        }
    }

    /// Builds the frame. It leaves the arguments in their registers.
    pub(super) fn emit_frame_setup(&mut self) {
        emit!(self.assembler, pushq_o(RBP));
        self.assembler.move_register(RBP, RSP);
        let frame_bytes = self.frame.get_size_bytes();
        if frame_bytes >= PAGE_BYTES {
            self.emit_stack_probes(frame_bytes / PAGE_BYTES);
        }
        match i8::try_from(frame_bytes % PAGE_BYTES) {
            Ok(short_bytes) => emit!(self.assembler, subq_mi_sxb(RSP, short_bytes)),
            Err(_) => emit!(self.assembler, subq_mi_sxl(RSP, (frame_bytes % PAGE_BYTES) as i32)),
        }
        // A conservative scan reads the padding too, which may hold a reference from an earlier frame.
        if !self.environment.options.emit_stack_maps
            && let Some(address) = self.frame.find_padding_address()
        {
            self.assembler.store_constant(address, 0, WORD_BYTES);
        }
        for (register, address) in self.frame.iter_saved_registers() {
            self.assembler.store(address, register, WORD_BYTES);
            if let Some(symbol) = self.get_pinned_symbol(register) {
                self.assembler.load_symbol(register, symbol);
            }
        }
    }

    /// Lowers `rsp` a page at a time and touches each, so that a large frame cannot step over the stack's guard.
    fn emit_stack_probes(&mut self, page_count: usize) {
        self.assembler.load_constant(SCRATCH, page_count as u64);
        let next_page = self.assembler.create_label();
        self.assembler.bind(next_page);
        emit!(self.assembler, subq_mi_sxl(RSP, PAGE_BYTES as i32));
        emit!(self.assembler, testl_mr(Address::new(RSP, 0), SCRATCH));
        emit!(self.assembler, subl_mi_sxb(SCRATCH, 1i8));
        self.assembler.jump_if(Condition::NotEqual, next_page);
    }

    fn store_argument(&mut self, ty: ValType, abi_location: AbiLocation, variable: Variable) {
        let register = match abi_location {
            AbiLocation::Register(register) => register,
            AbiLocation::Buffer(address) => {
                self.assembler.load(SCRATCH, address, WORD_BYTES);
                SCRATCH
            }
        };
        self.assembler.store(self.frame.get_address(variable), register, get_size_bytes(ty));
    }

    /// Iterates over the parameters that are passed in registers, each as its index and its register.
    fn iter_register_params(&self) -> impl Iterator<Item = (u32, Register)> + use<'a> {
        let mut assign = ARGUMENTS.create_assigner();
        self.signature.params.iter().zip(0..).filter_map(move |(&ty, index)| match assign(ty) {
            AbiLocation::Register(register) => Some((index, register)),
            AbiLocation::Buffer(_) => None,
        })
    }

    /// Lets the function's body read its arguments from their registers, which the prologue preserves.
    pub(super) fn cache_arguments(&mut self) {
        for (index, register) in self.iter_register_params() {
            self.register_cache.record_assignment(index, Some(register));
        }
    }

    /// Updates the references among the cached arguments, whose objects may have moved during the entry's poll.
    pub(super) fn reload_reference_arguments(&mut self) {
        for (index, register) in self.iter_register_params() {
            if let Some(variable) = self.frame.find_local(index)
                && self.frame.get_variable(variable).is_traced
            {
                self.assembler.load(register, self.frame.get_address(variable), WORD_BYTES);
            }
        }
    }

    /// Zeroes the whole slot of each variable that `is_selected` accepts.
    fn zero_variables(&mut self, is_selected: impl Fn(Variable, &VariableData) -> bool) {
        let frame = &self.frame;
        let variables = (0..frame.get_variable_count() as u32).map(Variable);
        let selected = variables.filter(|&variable| is_selected(variable, frame.get_variable(variable)));
        for (index, variable) in selected.enumerate() {
            if index == 0 {
                emit!(self.assembler, xorl_rm(SCRATCH, SCRATCH));
            }
            self.assembler.store(frame.get_address(variable), SCRATCH, WORD_BYTES);
        }
    }

    /// Emits or schedules the slow paths of the function's prologue. They cannot follow it, since it falls through
    /// to the body.
    pub(super) fn prepare_entry_checks(&mut self, entry_safepoint: SafepointIndex) -> EntryChecks {
        // This poll bounds the time to a safepoint in a deepening recursion, and in a cycle of tail calls.
        let poll = if self.has_call { self.create_poll(entry_safepoint) } else { None };
        self.polls.splice(0..0, poll.map(|poll| Poll { is_at_entry: true, ..poll }));
        EntryChecks { tier_up_label: self.emit_entry_tier_up_path(), poll }
    }

    /// Emits what follows the frame's setup at the function's entry.
    pub(super) fn emit_function_prologue(
        &mut self,
        liveness: Option<&Liveness>,
        entry_safepoint: SafepointIndex,
        checks: EntryChecks,
    ) {
        if let Some(tier_up_label) = checks.tier_up_label {
            self.emit_entry_counters(tier_up_label);
        }
        let params = &self.signature.params;
        let is_live = |variable| liveness.is_none_or(|liveness| liveness.is_live(entry_safepoint, variable));
        // A conservative scan could mistake stale data for a reference, in a dead slot or in the upper half of
        // a 32-bit parameter's slot.
        let zeroes_dead_slots = !self.environment.options.emit_stack_maps;
        self.zero_variables(|variable, data| {
            let is_param = data.local_index.is_some_and(|index| (index as usize) < params.len());
            if is_live(variable) {
                !is_param || zeroes_dead_slots && !is_64_bit(data.ty)
            } else {
                zeroes_dead_slots
            }
        });
        let mut assign = ARGUMENTS.create_assigner();
        for (&ty, index) in params.iter().zip(0..) {
            let abi_location = assign(ty);
            if let Some(variable) = self.frame.find_local(index).filter(|&variable| is_live(variable)) {
                self.store_argument(ty, abi_location, variable);
            }
        }
        if let Some(poll) = checks.poll {
            self.emit_poll_test(poll);
        }
    }

    /// Receives the state of a running loop from optimized code, and continues that loop.
    pub(super) fn emit_osr_prologue(&mut self, target: &OsrLoop) {
        if !self.environment.options.emit_stack_maps {
            self.zero_variables(|_, _| true);
        }
        let mut assign = ARGUMENTS.create_assigner();
        for operand in &target.state {
            let abi_location = assign(operand.ty);
            if let Location::Local(variable) | Location::Spilled(variable) = operand.location {
                self.store_argument(operand.ty, abi_location, variable);
            }
        }
        self.assembler.jump(target.label);
    }
}
