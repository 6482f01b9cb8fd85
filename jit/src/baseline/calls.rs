//! Calls and returns, in the calling convention of [`crate::abi`].

use super::BaselineCompiler;
use super::assembler::{
    Address, COUNTERS, FLOAT_SCRATCH, MEMORY_BASE, RAX, RBP, RCX, RDI, RDX, RSI, RSP, Register, SCRATCH,
};
use super::operands::{Location, Operand, get_size_bytes};
use crate::abi::{AbiRegisters, Builtin, FuncRecord, Symbol, Trap, ValueLocation};
use crate::types::{FuncType, ValType};
use smallvec::SmallVec;
use std::mem::offset_of;
use stillpoint_gc::WORD_BYTES;
use wasmparser::Operator;

/// The registers that pass arguments, or those that pass results.
#[derive(Clone, Copy)]
pub(super) struct Convention {
    counts: AbiRegisters,
    integer_registers: &'static [Register],
}

pub(super) const ARGUMENTS: Convention = Convention {
    counts: AbiRegisters::ARGUMENTS,
    integer_registers: &[RDI, RSI, RDX, RCX, Register(8), Register(9)],
};
const RESULTS: Convention = Convention { counts: AbiRegisters::RESULTS, integer_registers: &[RAX, RCX] };

/// Where one argument or result is passed.
pub(super) enum AbiLocation {
    Register(Register),
    /// A slot of the thread's argument buffer, which takes the values that do not fit in registers.
    Buffer(Address),
}

impl Convention {
    /// Returns a function that assigns the next free location to each value of a signature, in order.
    pub fn create_assigner(self) -> impl FnMut(ValType) -> AbiLocation {
        let mut assign = self.counts.create_location_assigner();
        move |ty| match assign(ty) {
            ValueLocation::Integer(index) => AbiLocation::Register(self.integer_registers[index]),
            ValueLocation::Vector(index) => AbiLocation::Register(Register::from_xmm_index(index as u8)),
            ValueLocation::Buffer(index) => AbiLocation::Buffer(Address::in_argument_buffer(index)),
        }
    }
}

/// An argument of a builtin.
#[derive(Clone, Copy)]
pub(super) enum Argument {
    /// The operand that has this many others above it.
    FromTop(usize),
    Constant(u64),
    Symbol(Symbol),
}

pub(super) const INSTANCE: Argument = Argument::Symbol(Symbol::Instance);

type OperandList = SmallVec<Operand, 8>;

impl BaselineCompiler<'_> {
    pub(super) fn compile_call_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        let is_tail =
            matches!(operator, W::ReturnCall { .. } | W::ReturnCallRef { .. } | W::ReturnCallIndirect { .. });
        match *operator {
            W::Call { function_index } | W::ReturnCall { function_index } => {
                let (type_id, _) = self.module.functions[function_index as usize];
                self.emit_call(Some(function_index), &self.environment.registry[type_id].signature, is_tail);
            }
            W::CallRef { type_index } | W::ReturnCallRef { type_index } => {
                let signature = &self.get_type_definition(type_index).signature;
                let has_table_index = false;
                self.emit_call_target_feedback(signature, has_table_index);
                self.emit_call(None, signature, is_tail);
            }
            W::CallIndirect { type_index, table_index }
            | W::ReturnCallIndirect { type_index, table_index } => {
                let definition = self.get_type_definition(type_index);
                self.push_indirect_callee(table_index, definition.id);
                let has_table_index = true;
                self.emit_call_target_feedback(&definition.signature, has_table_index);
                self.replace_operands_with_top(1);
                self.emit_call(None, &definition.signature, is_tail);
            }
            _ => return false,
        }
        true
    }

    /// Calls `function`, or else the function reference that is on top of the arguments.
    fn emit_call(&mut self, function: Option<u32>, signature: &FuncType, is_tail: bool) {
        self.has_call = true;
        if is_tail {
            self.emit_exit_poll();
        }
        let reference = function.is_none().then(|| self.pop());
        let arguments = self.pop_many(signature.params.len());
        if !is_tail {
            self.spill_register_operands(|_| true);
        }
        self.pass_values(ARGUMENTS, &arguments, reference);
        self.operands.release_temporaries();
        let code_address = Address::new(RAX, offset_of!(FuncRecord, code_address) as i32)
            .with_trap(Some(Trap::NullFunction));
        match (function, is_tail) {
            (Some(index), false) => self.assembler.call_symbol(Symbol::Code(index)),
            (None, false) => emit!(self.assembler, callq_m(code_address)),
            (Some(index), true) => {
                self.emit_epilogue();
                self.assembler.jump_to_symbol(Symbol::Code(index));
            }
            (None, true) => {
                self.assembler.load(RAX, code_address, WORD_BYTES);
                self.emit_epilogue();
                emit!(self.assembler, jmpq_m(RAX));
            }
        }
        if is_tail {
            return self.mark_unreachable();
        }
        self.has_returning_call = true;
        let safepoint = self.access_log.log_safepoint();
        let landing_pad = self.add_exception_edge();
        self.record_call(safepoint, landing_pad);
        self.receive_results(&signature.results);
    }

    /// Pops `count` operands and frees their registers. The caller must allocate no register until it has
    /// consumed the operands.
    fn pop_many(&mut self, count: usize) -> OperandList {
        let operands = OperandList::from(&self.operands.stack[self.operands.stack.len() - count..]);
        self.drop_operands(count);
        operands
    }

    /// Moves `values` to where `convention` passes them, and `callee` to `rax`. It may overwrite any register.
    pub(super) fn pass_values(
        &mut self,
        convention: Convention,
        values: &[Operand],
        callee: Option<Operand>,
    ) {
        let mut assign = convention.create_assigner();
        let mut moves = SmallVec::<(Register, Operand), 8>::new();
        for &value in values {
            match assign(value.ty) {
                AbiLocation::Register(register) => moves.push((register, value)),
                AbiLocation::Buffer(address) => self.store_operand(address, value, WORD_BYTES),
            }
        }
        if let Some(callee) = callee {
            moves.push((RAX, callee));
        }
        // The moves may overwrite a register that caches a local, so it must be ordered like any other source.
        for (_, operand) in &mut moves {
            if let Location::Local(variable) = operand.location
                && let Some(register) = self.find_cached_register(variable)
            {
                operand.location = Location::Register(register);
                self.record_read(variable);
            }
        }
        self.register_cache.clear();
        self.emit_parallel_move(&mut moves);
    }

    /// Loads each operand into its register, as if all were read before any register is written.
    fn emit_parallel_move(&mut self, moves: &mut [(Register, Operand)]) {
        let get_source = |&(destination, operand): &(Register, Operand)| match operand.location {
            Location::Register(source) if source != destination => Some(source),
            _ => None,
        };
        // The moves between registers come first, since the others overwrite their sources.
        loop {
            let source_mask =
                moves.iter().filter_map(get_source).fold(0, |mask, source| mask | source.to_mask());
            if source_mask == 0 {
                break;
            }
            let mut pending = moves.iter_mut().filter(|entry| get_source(entry).is_some());
            if let Some((destination, operand)) =
                pending.find(|(destination, _)| source_mask & destination.to_mask() == 0)
            {
                self.load_operand(*destination, *operand);
                operand.location = Location::Register(*destination);
            } else {
                // Only cycles remain. Moving one source to the scratch register opens its cycle.
                let (destination, operand) =
                    moves.iter_mut().find(|entry| get_source(entry).is_some()).expect("one is pending");
                let scratch = if destination.is_xmm() { FLOAT_SCRATCH } else { SCRATCH };
                self.load_operand(scratch, *operand);
                operand.location = Location::Register(scratch);
            }
        }
        for &(destination, operand) in moves.iter() {
            self.load_operand(destination, operand);
        }
    }

    fn receive_results(&mut self, types: &[ValType]) {
        if types.len() > 1 {
            // A result that is loaded from the buffer must not overwrite a later one.
            for register in [RAX, RCX, Register::from_xmm_index(0), Register::from_xmm_index(1)] {
                self.reserve_register(register);
            }
        }
        let mut assign = RESULTS.create_assigner();
        for &ty in types {
            match assign(ty) {
                AbiLocation::Register(register) => {
                    if ty == ValType::I32 {
                        emit!(self.assembler, movl_rm(register, register));
                    }
                    self.push_register(ty, register);
                }
                AbiLocation::Buffer(address) => self.push_loaded(ty, address, get_size_bytes(ty)),
            }
        }
    }

    pub(super) fn emit_return(&mut self) {
        self.emit_exit_poll();
        let results = self.pop_many(self.signature.results.len());
        self.pass_values(RESULTS, &results, None);
        self.emit_epilogue();
        emit_plain!(self.assembler, retq_zo());
        self.operands.release_temporaries();
        self.mark_unreachable();
    }

    /// Restores the pinned registers, and removes the frame.
    pub(super) fn emit_epilogue(&mut self) {
        for (register, address) in self.frame.iter_saved_registers() {
            if self.get_pinned_symbol(register).is_some() {
                debug_assert!(register == COUNTERS || register == MEMORY_BASE);
                self.assembler.load(register, address, WORD_BYTES);
            }
        }
        self.assembler.move_register(RSP, RBP);
        emit!(self.assembler, popq_o(RBP));
    }

    /// Calls `builtin`. Its operands stay on the stack.
    pub(super) fn call_builtin(&mut self, builtin: Builtin, arguments: &[Argument]) {
        self.spill_registers();
        self.store_builtin_arguments(arguments);
        self.emit_safepoint_call(Symbol::Thunk(builtin));
    }

    pub(super) fn store_builtin_arguments(&mut self, arguments: &[Argument]) {
        for (buffer_index, &argument) in arguments.iter().enumerate() {
            let address = Address::in_argument_buffer(buffer_index);
            match argument {
                Argument::FromTop(index) => {
                    self.store_operand(address, self.operands.peek(index), WORD_BYTES)
                }
                Argument::Constant(bits) => self.assembler.store_constant(address, bits, WORD_BYTES),
                Argument::Symbol(symbol) => {
                    self.assembler.load_symbol(SCRATCH, symbol);
                    self.assembler.store(address, SCRATCH, WORD_BYTES);
                }
            }
        }
    }

    pub(super) fn push_builtin_result(&mut self, ty: ValType) {
        self.push_loaded(ty, Address::in_argument_buffer(0), get_size_bytes(ty));
    }
}
