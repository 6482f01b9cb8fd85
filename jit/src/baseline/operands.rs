//! The operand stack at compile time, and register allocation.
//!
//! An operand's *depth* is its index from the bottom of the stack. An *alias* is an operand that was pushed by
//! `local.get` and has not been copied out of its local. A *variable* is the frame slot of a local or of a depth.
//!
//! A register is free, or holds one operand on the stack, or is a *temporary* of the current instruction. Popping an
//! operand makes its register a temporary, and all temporaries are released when the instruction ends. An `i32`
//! operand in a register is always zero-extended; in a slot, its upper half is undefined.

use super::assembler::{
    Address, Condition, FLOAT_SCRATCH, REGISTER_LIMIT, Register, SCRATCH, iter_registers,
};
use super::frame::Variable;
use super::{BaselineCompiler, INITIAL_CAPACITY, VALIDATED_MESSAGE};
use crate::abi::Symbol;
use crate::types::ValType;

/// `rax`, `rcx`, `rdx`, `rsi`, `rdi`, `r8` and `r9`: the caller-saved registers other than the scratch registers.
const INTEGER_REGISTER_MASK: u32 = 0b11_1100_0111;
/// Every XMM register below [`FLOAT_SCRATCH`].
const FLOAT_REGISTER_MASK: u32 = (1 << FLOAT_SCRATCH.0) - (1 << 16);
/// Only this many operands at the bottom of the stack can be aliases of locals, which bounds the search at each
/// `local.set`.
const MAX_ALIAS_DEPTH: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Location {
    /// The bits of a number, zero-extended, or of a null or an `i31`.
    Constant(u64),
    Register(Register),
    /// The current value of a local.
    Local(Variable),
    /// The slot of the operand's depth.
    Spilled(Variable),
    /// Whether the flags satisfy a condition. Only the top operand can be here, until the next instruction.
    Flags(Condition),
}

#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub ty: ValType,
    pub location: Location,
}

#[derive(Default)]
pub(super) struct OperandStack {
    pub stack: Vec<Operand>,
    /// The registers that hold operands, and each one's depth.
    occupied_mask: u32,
    depths_by_register: [u32; REGISTER_LIMIT],
    temporary_mask: u32,
}

impl OperandStack {
    pub fn new() -> Self {
        Self { stack: Vec::with_capacity(INITIAL_CAPACITY), ..Self::default() }
    }

    pub fn release_temporaries(&mut self) {
        self.temporary_mask = 0;
    }

    /// Discards the operands from `height` on.
    pub fn truncate(&mut self, height: usize) {
        for operand in self.stack.drain(height..) {
            if let Location::Register(register) = operand.location {
                self.occupied_mask &= !register.to_mask();
            }
        }
    }

    /// The operand that has `index` others above it.
    pub fn peek(&self, index: usize) -> Operand {
        self.stack[self.stack.len() - 1 - index]
    }

    pub fn get_top_mut(&mut self) -> &mut Operand {
        self.stack.last_mut().expect(VALIDATED_MESSAGE)
    }
}

pub(super) fn is_float(ty: ValType) -> bool {
    matches!(ty, ValType::F32 | ValType::F64)
}

/// Whether a value of this type fills its register.
pub(super) fn is_64_bit(ty: ValType) -> bool {
    !matches!(ty, ValType::I32 | ValType::F32)
}

/// The bytes of a value of this type that baseline code moves.
pub(super) fn get_size_bytes(ty: ValType) -> usize {
    if is_64_bit(ty) { size_of::<u64>() } else { size_of::<u32>() }
}

impl BaselineCompiler<'_> {
    #[inline]
    pub(super) fn push(&mut self, ty: ValType, location: Location) {
        self.is_unsupported |= matches!(ty, ValType::V128);
        let operands = &mut self.operands;
        if let Location::Register(register) = location {
            debug_assert_eq!(operands.occupied_mask & register.to_mask(), 0);
            operands.occupied_mask |= register.to_mask();
            operands.temporary_mask &= !register.to_mask();
            debug_assert_eq!(self.register_cache.get_mask() & register.to_mask(), 0);
            operands.depths_by_register[register.to_index()] = operands.stack.len() as u32;
        }
        operands.stack.push(Operand { ty, location });
    }

    #[inline]
    pub(super) fn push_register(&mut self, ty: ValType, register: Register) {
        self.push(ty, Location::Register(register));
    }

    /// Pushes the value of a local.
    pub(super) fn push_local(&mut self, variable: Variable) {
        let operand =
            Operand { ty: self.frame.get_variable(variable).ty, location: Location::Local(variable) };
        if self.operands.stack.len() < MAX_ALIAS_DEPTH {
            // The local counts as read even if the operand is dropped, since optimized code may need it on entry.
            self.access_log.log_read(variable);
            self.push(operand.ty, operand.location);
        } else {
            let register = self.copy_to_register(operand);
            self.push_register(operand.ty, register);
        }
    }

    /// Pushes the `size_bytes` at `address`, zero-extended.
    pub(super) fn push_loaded(&mut self, ty: ValType, address: Address, size_bytes: usize) {
        let register = self.allocate_register(ty);
        self.assembler.load(register, address, size_bytes);
        self.push_register(ty, register);
    }

    /// The same, but it loads an integer into `temporary`, which `address` may use.
    pub(super) fn push_loaded_reusing(
        &mut self,
        ty: ValType,
        temporary: Register,
        address: Address,
        size_bytes: usize,
    ) {
        let register = if is_float(ty) { self.allocate_register(ty) } else { temporary };
        self.assembler.load(register, address, size_bytes);
        self.push_register(ty, register);
    }

    /// A new temporary with the address of `symbol`.
    pub(super) fn load_symbol(&mut self, symbol: Symbol) -> Register {
        let register = self.allocate_register(ValType::I64);
        self.assembler.load_symbol(register, symbol);
        register
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Operand {
        let operand = self.operands.stack.pop().expect(VALIDATED_MESSAGE);
        if let Location::Register(register) = operand.location {
            self.operands.occupied_mask &= !register.to_mask();
            self.operands.temporary_mask |= register.to_mask();
        }
        operand
    }

    pub(super) fn drop_operands(&mut self, count: usize) {
        self.operands.truncate(self.operands.stack.len() - count);
    }

    /// Pops an operand into a temporary, which the caller may overwrite.
    #[inline]
    pub(super) fn pop_register(&mut self) -> Register {
        let operand = self.pop();
        self.move_to_register(operand)
    }

    /// The temporary that holds a popped operand.
    #[inline]
    pub(super) fn move_to_register(&mut self, operand: Operand) -> Register {
        match operand.location {
            Location::Register(register) => register,
            _ => self.copy_to_register(operand),
        }
    }

    /// A new temporary with the value of `operand`.
    pub(super) fn copy_to_register(&mut self, operand: Operand) -> Register {
        // If this spills the operand itself, its register still holds the value.
        let register = self.allocate_register(operand.ty);
        self.load_operand(register, operand);
        register
    }

    /// A new temporary with the value of the operand that has `index` others above it.
    pub(super) fn peek_register(&mut self, index: usize) -> Register {
        self.copy_to_register(self.operands.peek(index))
    }

    /// Moves the top operand into a register, and leaves it on the stack.
    pub(super) fn load_top_operand(&mut self) -> Register {
        let operand = self.pop();
        let register = self.move_to_register(operand);
        self.push_register(operand.ty, register);
        register
    }

    /// Pops an `i32`, and returns the condition under which it is not zero.
    pub(super) fn pop_condition(&mut self) -> Condition {
        let operand = self.pop();
        if let Location::Flags(condition) = operand.location {
            return condition;
        }
        let register = self.move_to_register(operand);
        emit!(self.assembler, testl_mr(register, register));
        Condition::NotEqual
    }

    /// Moves the top operand out of the flags, if it is there.
    #[inline]
    pub(super) fn materialize_flags(&mut self) {
        if let Some(Operand { location: Location::Flags(_), .. }) = self.operands.stack.last() {
            self.load_top_operand();
        }
    }

    /// A temporary for a value of type `ty`. If none is free, the deepest operand in a register is spilled.
    pub(super) fn allocate_register(&mut self, ty: ValType) -> Register {
        let class_mask = if is_float(ty) { FLOAT_REGISTER_MASK } else { INTEGER_REGISTER_MASK };
        let operands = &self.operands;
        let usable_mask = class_mask & !operands.temporary_mask;
        let free_mask = usable_mask & !operands.occupied_mask;
        let uncached_mask = free_mask & !self.register_cache.get_mask();
        let free_register = iter_registers(if uncached_mask != 0 { uncached_mask } else { free_mask }).next();
        let register = free_register.unwrap_or_else(|| {
            let deepest = iter_registers(usable_mask)
                .min_by_key(|register| operands.depths_by_register[register.to_index()]);
            deepest.expect("no instruction has a temporary in every register")
        });
        self.reserve_register(register);
        register
    }

    /// Makes `register` a temporary, and spills the operand that it holds, if any.
    #[inline]
    pub(super) fn reserve_register(&mut self, register: Register) {
        debug_assert_eq!(self.operands.temporary_mask & register.to_mask(), 0);
        if self.operands.occupied_mask & register.to_mask() != 0 {
            self.spill_operand(self.operands.depths_by_register[register.to_index()] as usize);
        }
        self.operands.temporary_mask |= register.to_mask();
        self.register_cache.remove(register);
    }

    fn spill_operand(&mut self, depth: usize) {
        let operand = self.operands.stack[depth];
        let variable = self.frame.get_operand_variable(depth, operand.ty);
        self.write_variable(variable, operand);
        self.operands.stack[depth].location = Location::Spilled(variable);
        if let Location::Register(register) = operand.location {
            self.operands.occupied_mask &= !register.to_mask();
        }
    }

    /// Spills the operands in registers whose types `is_selected` accepts.
    pub(super) fn spill_register_operands(&mut self, is_selected: impl Fn(ValType) -> bool) {
        for register in iter_registers(self.operands.occupied_mask) {
            let depth = self.operands.depths_by_register[register.to_index()] as usize;
            if is_selected(self.operands.stack[depth].ty) {
                self.spill_operand(depth);
            }
        }
    }

    /// Frees every register but the temporaries, so that the caller may overwrite any of them.
    pub(super) fn spill_registers(&mut self) {
        self.spill_register_operands(|_| true);
        self.register_cache.clear();
    }

    /// Spills the aliases of the locals that `is_selected` accepts.
    pub(super) fn spill_aliases(&mut self, is_selected: impl Fn(Variable) -> bool) {
        for depth in 0..self.operands.stack.len().min(MAX_ALIAS_DEPTH) {
            if matches!(self.operands.stack[depth].location, Location::Local(local) if is_selected(local)) {
                self.spill_operand(depth);
            }
        }
    }

    // The rest emit moves without changing where any operand is. They preserve the flags, and may use `SCRATCH`.

    pub(super) fn load_operand(&mut self, register: Register, operand: Operand) {
        match operand.location {
            Location::Constant(bits) => self.assembler.load_constant(register, bits),
            Location::Register(source) => self.assembler.move_register(register, source),
            Location::Flags(condition) => self.assembler.set_from_condition(register, condition),
            Location::Local(variable) | Location::Spilled(variable) => {
                match self
                    .find_cached_register(variable)
                    .filter(|source| source.is_xmm() == register.is_xmm())
                {
                    // The cached register may hold an incoming argument, which is not zero-extended.
                    Some(source) if operand.ty == ValType::I32 => {
                        emit!(self.assembler, movl_rm(register, source))
                    }
                    Some(source) => self.assembler.move_register(register, source),
                    None => self.assembler.load(
                        register,
                        self.frame.get_address(variable),
                        get_size_bytes(operand.ty),
                    ),
                }
                self.record_read(variable);
            }
        }
    }

    /// Returns the free register that holds the value of `variable`, if there is one.
    #[inline]
    pub(super) fn find_cached_register(&self, variable: Variable) -> Option<Register> {
        self.register_cache.find_register(self.frame.get_variable(variable).local_index?)
    }

    /// Records that the code has just read `variable`, from its slot or from the register cache. If the slot
    /// holds a reference that is scanned conservatively, its last read also zeroes it.
    #[inline]
    pub(super) fn record_read(&mut self, variable: Variable) {
        self.access_log.log_read(variable);
        if self.is_scanned_conservatively(variable) {
            self.emit_slot_clearing(variable);
        }
    }

    /// Stores the low `size_bytes` of an operand. An `i32` that is stored as a word is zero-extended.
    pub(super) fn store_operand(&mut self, address: Address, operand: Operand, size_bytes: usize) {
        match operand.location {
            Location::Constant(bits) => self.assembler.store_constant(address, bits, size_bytes),
            Location::Register(register) => self.assembler.store(address, register, size_bytes),
            _ => {
                self.load_operand(SCRATCH, operand);
                self.assembler.store(address, SCRATCH, size_bytes);
            }
        }
    }

    pub(super) fn write_variable(&mut self, variable: Variable, operand: Operand) {
        match operand.location {
            Location::Local(source) | Location::Spilled(source) if source == variable => {}
            location
                if self.is_scanned_conservatively(variable) && !matches!(location, Location::Constant(_)) =>
            {
                self.emit_erasable_write(variable, operand);
            }
            _ => {
                self.store_operand(self.frame.get_address(variable), operand, get_size_bytes(operand.ty));
                self.access_log.log_write(variable);
            }
        }
    }
}
