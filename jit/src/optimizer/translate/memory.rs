//! Translates the operators on linear memory. Guard pages catch a single access that is out of bounds. Bulk
//! operations have explicit bounds checks.
//!
//! A memory's *reservation* is the address range that is reserved for it, and is followed by a 64 KiB guard
//! page. An access in the reservation beyond the memory's current size faults, so a single access needs an
//! explicit check only if it could lie beyond the reservation.

use super::Translator;
use crate::abi::{Builtin, Symbol, Trap, WASM_PAGE_BYTES, compute_memory_reservation};
use crate::module::get_memory_index;
use crate::optimizer::ir::{Op, Value, to_value_type};
use crate::types::ValType;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, F64, I8, I16, I32, I64};
use cranelift_codegen::ir::{Opcode, Type};
use wasmparser::{MemArg, Operator};

/// The size of the widest access, a `v128`.
const MAX_ACCESS_BYTES: u64 = 16;

impl Translator<'_> {
    pub(super) fn translate_memory_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        match *operator {
            W::I32Load { memarg } => self.translate_load(memarg, I32),
            W::I64Load { memarg } => self.translate_load(memarg, I64),
            W::F32Load { memarg } => self.translate_load(memarg, F32),
            W::F64Load { memarg } => self.translate_load(memarg, F64),
            W::I32Load8U { memarg } => self.translate_load(memarg, I8),
            W::I32Load16U { memarg } => self.translate_load(memarg, I16),
            W::I32Load8S { memarg } => self.translate_extending_load(memarg, Opcode::Sextend, I8, I32),
            W::I32Load16S { memarg } => self.translate_extending_load(memarg, Opcode::Sextend, I16, I32),
            W::I64Load8S { memarg } => self.translate_extending_load(memarg, Opcode::Sextend, I8, I64),
            W::I64Load8U { memarg } => self.translate_extending_load(memarg, Opcode::Uextend, I8, I64),
            W::I64Load16S { memarg } => self.translate_extending_load(memarg, Opcode::Sextend, I16, I64),
            W::I64Load16U { memarg } => self.translate_extending_load(memarg, Opcode::Uextend, I16, I64),
            W::I64Load32S { memarg } => self.translate_extending_load(memarg, Opcode::Sextend, I32, I64),
            W::I64Load32U { memarg } => self.translate_extending_load(memarg, Opcode::Uextend, I32, I64),
            W::I32Store { memarg } | W::I64Store32 { memarg } => self.translate_store(memarg, I32),
            W::I64Store { memarg } => self.translate_store(memarg, I64),
            W::F32Store { memarg } => self.translate_store(memarg, F32),
            W::F64Store { memarg } => self.translate_store(memarg, F64),
            W::I32Store8 { memarg } | W::I64Store8 { memarg } => self.translate_store(memarg, I8),
            W::I32Store16 { memarg } | W::I64Store16 { memarg } => self.translate_store(memarg, I16),
            W::MemorySize { mem } => {
                let size_bytes = self.emit_memory_size(mem);
                let page_shift = self.emit_constant(ValType::I64, WASM_PAGE_BYTES.ilog2().into());
                let page_count = self.emit_numeric_op(Opcode::Ushr, I64, &[size_bytes, page_shift]);
                let page_count =
                    self.narrow_to_index_type(page_count, self.module.memories[mem as usize].is_64_bit);
                self.operand_stack.push(page_count);
            }
            W::MemoryGrow { mem } => {
                let added_pages = self.pop_operand();
                let index_type = self.graph.value_types[added_pages];
                let old_page_count =
                    self.emit_instance_builtin_call(Builtin::MemoryGrow, mem, &[added_pages], &[index_type]);
                self.operand_stack.extend(old_page_count);
            }
            W::MemoryFill { mem } => {
                let [start, byte, count] = self.pop_operand_array();
                let address = self.emit_checked_memory_range(mem, start, count);
                let count = self.extend_to_i64(count);
                self.emit_effect(Op::MemoryFill, &[address, byte, count]);
            }
            W::MemoryCopy { dst_mem, src_mem } => {
                let [destination_index, source_index, count] = self.pop_operand_array();
                let destination = self.emit_checked_memory_range(dst_mem, destination_index, count);
                let source = self.emit_checked_memory_range(src_mem, source_index, count);
                let count = self.extend_to_i64(count);
                self.emit_effect(Op::MemoryCopy, &[destination, source, count]);
            }
            W::MemoryInit { data_index, mem } => {
                let [destination_index, segment_offset, count] = self.pop_operand_array();
                let destination = self.emit_checked_memory_range(mem, destination_index, count);
                let args = [destination, segment_offset, count];
                self.emit_instance_builtin_call(Builtin::MemoryInit, data_index, &args, &[]);
            }
            W::DataDrop { data_index } => {
                self.emit_instance_builtin_call(Builtin::DataDrop, data_index, &[], &[]);
            }
            _ => return false,
        }
        true
    }

    /// Returns the size of `memory` in bytes.
    fn emit_memory_size(&mut self, memory: u32) -> Value {
        let size_address = self.emit_symbol_address(Symbol::MemorySize(memory));
        self.emit_value(Op::Load { ty: I64, offset: 0, may_fault: false }, &[size_address], ValType::I64)
    }

    fn emit_memory_address(&mut self, memory: u32, index: Value) -> Value {
        let base = self.emit_symbol_address(Symbol::MemoryBase(memory));
        let index = self.extend_to_i64(index);
        self.emit_numeric_op(Opcode::Iadd, I64, &[base, index])
    }

    /// Returns the address of `start` in `memory`, after checking that `count` bytes from there are in
    /// bounds.
    pub(super) fn emit_checked_memory_range(&mut self, memory: u32, start: Value, count: Value) -> Value {
        let size = self.emit_memory_size(memory);
        self.emit_range_check(start, count, size, Trap::MemoryOutOfBounds);
        self.emit_memory_address(memory, start)
    }

    /// Traps unless an access at `index + offset` lies within the reservation of `memory`.
    fn emit_reservation_check(&mut self, memory: u32, index: Value, offset: u64) {
        let is_memory64 = self.module.memories[memory as usize].is_64_bit;
        let (reservation_bytes, needs_check) =
            compute_memory_reservation(self.module.max_memory_bytes, is_memory64);
        if !needs_check {
            return;
        }
        let index = self.extend_to_i64(index);
        let imported_count = self.module.memories.len() as u32 - self.module.defined_memory_count;
        if memory >= imported_count {
            let bound = self.emit_constant(ValType::I64, reservation_bytes.saturating_sub(offset));
            self.emit_comparison_check(IntCC::UnsignedLessThan, index, bound, Trap::MemoryOutOfBounds);
            return;
        }
        // An imported memory may come from an engine with another `max_memory_bytes`, so linking supplies the
        // bound: `MemoryAddressableBytes` resolves to the end offset of its reservation.
        let bound = self.emit_symbol_address(Symbol::MemoryAddressableBytes(memory));
        if offset <= WASM_PAGE_BYTES - MAX_ACCESS_BYTES {
            // The guard page covers `offset` and the widest access.
            self.emit_comparison_check(IntCC::UnsignedLessThan, index, bound, Trap::MemoryOutOfBounds);
        } else {
            let offset = self.emit_constant(ValType::I64, offset);
            self.emit_range_check(index, offset, bound, Trap::MemoryOutOfBounds);
        }
    }

    /// Pops an index, and returns an address and an offset whose sum lies within the memory's reservation.
    pub(super) fn emit_effective_address(&mut self, memarg: MemArg) -> (Value, i32) {
        let memory = get_memory_index(memarg);
        let index = self.pop_operand();
        self.emit_reservation_check(memory, index, memarg.offset);
        let address = self.emit_memory_address(memory, index);
        if let Ok(offset) = i32::try_from(memarg.offset) {
            return (address, offset);
        }
        let offset = self.emit_constant(ValType::I64, memarg.offset);
        (self.emit_numeric_op(Opcode::Iadd, I64, &[address, offset]), 0)
    }

    pub(super) fn translate_load(&mut self, memarg: MemArg, ty: Type) {
        let (address, offset) = self.emit_effective_address(memarg);
        self.emit_and_push(Op::Load { ty, offset, may_fault: true }, &[address], to_value_type(ty));
    }

    /// Translates a load of `stored_type`, which the operator `extension` converts to `extended_type`.
    pub(super) fn translate_extending_load(
        &mut self,
        memarg: MemArg,
        extension: Opcode,
        stored_type: Type,
        extended_type: Type,
    ) {
        self.translate_load(memarg, stored_type);
        self.emit_stack_op(super::numeric::conversion(extension, stored_type, extended_type));
    }

    pub(super) fn translate_store(&mut self, memarg: MemArg, ty: Type) {
        let value = self.pop_operand();
        let (address, offset) = self.emit_effective_address(memarg);
        self.emit_effect(Op::Store { ty, offset, may_fault: true }, &[address, value]);
    }
}
