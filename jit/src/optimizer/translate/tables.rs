//! Translates the operators on tables and element segments. Both keep their elements in a heap array, so they
//! share the barriers, polls and cards of arrays.
//!
//! The *record* of a table or a segment is its `TableRecord`, which is outside the heap and holds the size
//! and the reference to that array.

use super::Translator;
use crate::abi::{Builtin, Symbol, TableRecord, Trap};
use crate::optimizer::ir::{Op, Value};
use crate::types::{Field, ValType};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use std::mem::offset_of;
use wasmparser::Operator;

const TABLE_SIZE_OFFSET: i32 = offset_of!(TableRecord, size) as i32;
const TABLE_ELEMENTS_OFFSET: i32 = offset_of!(TableRecord, elements) as i32;
/// The indices and counts of the array operations are `i32`s, even for a table with `i64` indices.
const IS_ARRAY_INDEX_64_BIT: bool = false;

/// An element of a table or a segment, as a heap array and an `i32` index that has passed its bounds check.
pub(super) struct TablePosition {
    pub array: Value,
    pub index: Value,
    /// The type and the offset of the array's elements.
    element_field: Field,
}

impl Translator<'_> {
    pub(super) fn translate_table_operator(&mut self, operator: &Operator) -> bool {
        match *operator {
            Operator::TableGet { table } => {
                let index = self.pop_operand();
                let element = self.emit_table_get(table, index, Trap::TableOutOfBounds);
                self.operand_stack.push(element);
            }
            Operator::TableSet { table } => {
                let [index, value] = self.pop_operand_array();
                let position = self.emit_checked_table_position(table, index, Trap::TableOutOfBounds);
                self.emit_effect(
                    Op::ArraySet(position.element_field),
                    &[position.array, position.index, value],
                );
            }
            Operator::TableSize { table } => {
                let size = self.emit_table_size(Symbol::Table(table));
                let (table_type, _) = self.module.tables[table as usize];
                let size = self.narrow_to_index_type(size, table_type.limits.is_64_bit);
                self.operand_stack.push(size);
            }
            Operator::TableGrow { table } => {
                let [value, count] = self.pop_operand_array();
                let index_type = self.graph.value_types[count];
                let old_size = self.emit_instance_builtin_call(
                    Builtin::TableGrow,
                    table,
                    &[value, count],
                    &[index_type],
                );
                self.operand_stack.extend(old_size);
            }
            Operator::TableFill { table } => {
                let [start, value, count] = self.pop_operand_array();
                let position = self.emit_checked_table_range(Symbol::Table(table), start, count);
                let count = self.narrow_to_index_type(count, IS_ARRAY_INDEX_64_BIT);
                self.emit_effect(
                    Op::ArrayFill(position.element_field),
                    &[position.array, position.index, value, count],
                );
            }
            Operator::TableCopy { dst_table, src_table } => {
                self.translate_table_copy(dst_table, Symbol::Table(src_table))
            }
            Operator::TableInit { elem_index, table } => {
                self.translate_table_copy(table, Symbol::Segment(elem_index))
            }
            Operator::ElemDrop { elem_index } => {
                // Only the size is cleared. Another thread may be reading the array, so the runtime releases
                // it during a safepoint.
                let record = self.emit_symbol_address(Symbol::Segment(elem_index));
                let zero = self.emit_default_value(ValType::I64);
                let store = Op::Store { ty: I64, offset: TABLE_SIZE_OFFSET, may_fault: false };
                self.emit_effect(store, &[record, zero]);
            }
            _ => return false,
        }
        true
    }

    /// Translates a copy into `table` from `source_record`, which is a table or an element segment.
    fn translate_table_copy(&mut self, table: u32, source_record: Symbol) {
        let [destination_index, source_index, count] = self.pop_operand_array();
        let destination = self.emit_checked_table_range(Symbol::Table(table), destination_index, count);
        let source = self.emit_checked_table_range(source_record, source_index, count);
        let count = self.narrow_to_index_type(count, IS_ARRAY_INDEX_64_BIT);
        let args = [destination.array, destination.index, source.array, source.index, count];
        self.emit_effect(Op::ArrayCopy(destination.element_field), &args);
    }

    fn emit_table_size(&mut self, record: Symbol) -> Value {
        let record_address = self.emit_symbol_address(record);
        let load = Op::Load { ty: I64, offset: TABLE_SIZE_OFFSET, may_fault: false };
        self.emit_value(load, &[record_address], ValType::I64)
    }

    /// Loads the array of the table or segment `record`. The bounds check of `index` must already have loaded
    /// the size. Growth stores the array before the size, so in this order a racing thread never indexes past
    /// the array; see [`TableRecord`].
    fn emit_table_position(&mut self, record: Symbol, index: Value) -> TablePosition {
        let array_type = match record {
            Symbol::Table(table) => self.module.tables[table as usize].0.array_type,
            Symbol::Segment(segment) => self.module.element_segments[segment as usize].array_type,
            _ => unreachable!("{record:?} has no elements"),
        };
        let record_address = self.emit_symbol_address(record);
        let load = Op::Load { ty: I64, offset: TABLE_ELEMENTS_OFFSET, may_fault: false };
        let array = self.emit_value(load, &[record_address], ValType::object(array_type));
        let index = self.narrow_to_index_type(index, IS_ARRAY_INDEX_64_BIT);
        TablePosition { array, index, element_field: self.registry[array_type].fields[0] }
    }

    /// Returns the position of `start` in `record`, after checking that `count` elements from there are in
    /// bounds.
    pub(super) fn emit_checked_table_range(
        &mut self,
        record: Symbol,
        start: Value,
        count: Value,
    ) -> TablePosition {
        let size = self.emit_table_size(record);
        self.emit_range_check(start, count, size, Trap::TableOutOfBounds);
        self.emit_table_position(record, start)
    }

    fn emit_checked_table_position(&mut self, table: u32, index: Value, trap: Trap) -> TablePosition {
        let size = self.emit_table_size(Symbol::Table(table));
        let extended_index = self.extend_to_i64(index);
        self.emit_comparison_check(IntCC::UnsignedLessThan, extended_index, size, trap);
        self.emit_table_position(Symbol::Table(table), index)
    }

    /// Reads the element at `index` in `table`, and traps with `trap` if `index` is out of bounds.
    pub(super) fn emit_table_get(&mut self, table: u32, index: Value, trap: Trap) -> Value {
        let (table_type, _) = self.module.tables[table as usize];
        let ty = ValType::Ref(table_type.element);
        // The size and the elements of a fixed table are constants.
        if self.module.get_fixed_table(table).is_some() {
            let size = self.emit_constant(ValType::I32, table_type.limits.minimum);
            self.emit_comparison_check(IntCC::UnsignedLessThan, index, size, trap);
            return self.emit_value(Op::FixedTableGet(table), &[index], ty);
        }
        let position = self.emit_checked_table_position(table, index, trap);
        self.emit_value(Op::ArrayGet(position.element_field), &[position.array, position.index], ty)
    }
}
