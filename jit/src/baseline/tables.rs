//! Tables and element segments, whose elements are arrays in the heap.

use super::BaselineCompiler;
use super::arrays::get_element_address;
use super::assembler::{Address, Condition, Register};
use super::calls::Argument::{Constant, FromTop};
use super::calls::INSTANCE;
use crate::abi::{Builtin, Symbol, TableRecord, Trap};
use crate::types::{HeapType, RefType, TypeId, ValType};
use std::mem::offset_of;
use stillpoint_gc::WORD_BYTES;
use wasmparser::Operator;

fn get_size_address(record: Register) -> Address {
    Address::new(record, offset_of!(TableRecord, size) as i32)
}

/// The array reference at this address must be loaded after the size; see [`TableRecord`].
fn get_array_address(record: Register) -> Address {
    Address::new(record, offset_of!(TableRecord, elements) as i32)
}

impl BaselineCompiler<'_> {
    pub(super) fn compile_table_operator(&mut self, operator: &Operator) -> bool {
        match *operator {
            Operator::TableGet { table } => {
                let index = self.pop_register();
                let address = self.emit_table_element_address(table, index, Trap::TableOutOfBounds);
                let element_type = self.module.tables[table as usize].0.element;
                self.push_loaded_reusing(ValType::Ref(element_type), index, address, WORD_BYTES);
            }
            Operator::TableSet { table } => {
                let value = self.pop();
                let index = self.pop_register();
                let address = self.emit_table_element_address(table, index, Trap::TableOutOfBounds);
                let array_type = self.module.tables[table as usize].0.array_type;
                self.store_member(self.environment.registry[array_type].fields[0], address, value);
            }
            Operator::TableSize { table } => {
                let record = self.load_symbol(Symbol::Table(table));
                let ty = if self.module.tables[table as usize].0.limits.is_64_bit {
                    ValType::I64
                } else {
                    ValType::I32
                };
                self.push_loaded_reusing(ty, record, get_size_address(record), WORD_BYTES);
            }
            Operator::TableGrow { table } => {
                self.call_builtin(
                    Builtin::TableGrow,
                    &[INSTANCE, Constant(table.into()), FromTop(1), FromTop(0)],
                );
                let ty = self.operands.peek(0).ty;
                self.drop_operands(2);
                self.push_builtin_result(ty);
            }
            Operator::TableFill { table } => {
                self.push_table_array(Symbol::Table(table), 2, 0);
                self.call_bulk_builtin(Builtin::ArrayFill, &[FromTop(0), FromTop(3), FromTop(2)], 1);
                self.drop_operands(4);
            }
            Operator::TableCopy { dst_table, src_table } => {
                self.compile_table_copy(dst_table, Symbol::Table(src_table))
            }
            Operator::TableInit { elem_index, table } => {
                self.compile_table_copy(table, Symbol::Segment(elem_index))
            }
            Operator::ElemDrop { elem_index } => {
                // Another thread may be reading the array, so the runtime releases it at a safepoint.
                let record = self.load_symbol(Symbol::Segment(elem_index));
                self.assembler.store_constant(get_size_address(record), 0, WORD_BYTES);
            }
            _ => return false,
        }
        true
    }

    fn compile_table_copy(&mut self, table: u32, source: Symbol) {
        self.push_table_array(Symbol::Table(table), 2, 0);
        self.push_table_array(source, 2, 1);
        // The stack is: destination index, source index, count, destination array, source array.
        self.call_bulk_builtin(Builtin::ArrayCopy, &[FromTop(1), FromTop(4), FromTop(0), FromTop(3)], 2);
        self.drop_operands(5);
    }

    fn emit_table_element_address(&mut self, table: u32, index: Register, trap: Trap) -> Address {
        let record = self.load_symbol(Symbol::Table(table));
        emit!(self.assembler, cmpq_rm(index, get_size_address(record)));
        self.emit_trap_if(Condition::AboveOrEqual, trap);
        self.assembler.load(record, get_array_address(record), WORD_BYTES);
        get_element_address(record, index, WORD_BYTES)
    }

    /// Traps if a range is out of bounds of the table or segment `symbol`, and otherwise pushes its array.
    /// `start_from_top` and `count_from_top` are the depths of the range's operands, where 0 is the top.
    pub(super) fn push_table_array(&mut self, symbol: Symbol, start_from_top: usize, count_from_top: usize) {
        let [start, count] = [start_from_top, count_from_top].map(|index| self.peek_register(index));
        let record = self.load_symbol(symbol);
        self.emit_range_check(start, count, get_size_address(record), WORD_BYTES, Trap::TableOutOfBounds);
        self.push_loaded_reusing(ValType::ANYREF, record, get_array_address(record), WORD_BYTES);
        self.operands.release_temporaries();
    }

    /// Pushes the function at the index that is on top of the stack, after checking that it has type `expected`.
    pub(super) fn push_indirect_callee(&mut self, table: u32, expected: TypeId) {
        let index = self.peek_register(0);
        let address = self.emit_table_element_address(table, index, Trap::UndefinedElement);
        let element_type = self.module.tables[table as usize].0.element;
        self.push_loaded_reusing(ValType::Ref(element_type), index, address, WORD_BYTES);
        self.emit_null_check(Trap::UninitializedElement);
        self.emit_cast(RefType::non_null(HeapType::Concrete(expected)), Trap::BadSignature);
    }
}
