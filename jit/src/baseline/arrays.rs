//! Arrays. Bounds are checked inline, and bulk operations are builtins.

use super::BaselineCompiler;
use super::assembler::{Address, Condition, RAX, Register};
use super::calls::Argument::{self, Constant, FromTop};
use super::calls::INSTANCE;
use super::operands::{self, Location};
use crate::abi::{Builtin, Symbol, Trap};
use crate::types::{Field, StorageType, TypeDefinition, ValType};
use stillpoint_gc::{HEADER_BYTES, ObjectHeader};
use wasmparser::Operator;

/// `array.new_fixed` allocates up to this many elements from the TLAB. A longer array may be a large object.
const MAX_TLAB_ELEMENTS: u32 = 1 << 10;

pub(super) fn get_element_address(array: Register, index: Register, element_bytes: usize) -> Address {
    Address::new(array, HEADER_BYTES as i32).with_index(index, element_bytes)
}

impl<'a> BaselineCompiler<'a> {
    pub(super) fn compile_array_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        match *operator {
            W::ArrayLen => {
                let (array, address) = self.pop_object(ObjectHeader::LENGTH_OFFSET, Trap::NullArray);
                self.push_loaded_reusing(ValType::I32, array, address, size_of::<u32>());
            }
            W::ArrayGet { array_type_index }
            | W::ArrayGetU { array_type_index }
            | W::ArrayGetS { array_type_index } => {
                let element = self.get_array_definition(array_type_index).fields[0];
                let (array, address) = self.pop_element(element);
                self.push_member(element, array, address, matches!(operator, W::ArrayGetS { .. }));
            }
            W::ArraySet { array_type_index } => {
                let element = self.get_array_definition(array_type_index).fields[0];
                let value = self.pop();
                let (_, address) = self.pop_element(element);
                self.store_member(element, address, value);
            }
            W::ArrayNew { array_type_index } => {
                let ty = self.call_array_new(array_type_index, FromTop(1), FromTop(0));
                self.drop_operands(2);
                self.push_builtin_result(ty);
            }
            W::ArrayNewDefault { array_type_index } => {
                let ty = self.call_array_new(array_type_index, Constant(0), FromTop(0));
                self.drop_operands(1);
                self.push_builtin_result(ty);
            }
            W::ArrayNewFixed { array_type_index, array_size } => {
                self.compile_array_new_fixed(array_type_index, array_size)
            }
            W::ArrayNewData { array_type_index, array_data_index } => {
                let id = self.get_type_definition(array_type_index).id;
                let arguments = [
                    INSTANCE,
                    Constant(array_data_index.into()),
                    Constant(id.to_tag().into()),
                    FromTop(1),
                    FromTop(0),
                ];
                self.call_builtin(Builtin::ArrayNewData, &arguments);
                self.drop_operands(2);
                self.push_builtin_result(ValType::object(id));
            }
            W::ArrayNewElem { array_type_index, array_elem_index } => {
                self.push_table_array(Symbol::Segment(array_elem_index), 1, 0);
                let ty = self.call_array_new(array_type_index, Constant(0), FromTop(1));
                self.push_builtin_result(ty);
                // The stack is: offset, count, the segment's array, the new array.
                self.call_bulk_builtin(
                    Builtin::ArrayCopy,
                    &[FromTop(0), Constant(0), FromTop(1), FromTop(3)],
                    2,
                );
                self.replace_operands_with_top(3);
            }
            W::ArrayFill { array_type_index } => {
                self.reject_vector_elements(array_type_index);
                self.emit_array_range_check(3, 2, 0);
                self.call_bulk_builtin(Builtin::ArrayFill, &[FromTop(3), FromTop(2), FromTop(1)], 0);
                self.drop_operands(4);
            }
            W::ArrayCopy { .. } => {
                // A null source traps even if the destination is out of bounds.
                let source = self.peek_register(2);
                emit!(self.assembler, testq_mr(source, source));
                self.emit_trap_if(Condition::Equal, Trap::NullArray);
                self.emit_array_range_check(4, 3, 0);
                self.emit_array_range_check(2, 1, 0);
                self.call_bulk_builtin(
                    Builtin::ArrayCopy,
                    &[FromTop(4), FromTop(3), FromTop(2), FromTop(1)],
                    0,
                );
                self.drop_operands(5);
            }
            W::ArrayInitData { array_data_index, .. } => {
                self.emit_array_range_check(3, 2, 0);
                let arguments = [
                    INSTANCE,
                    Constant(array_data_index.into()),
                    FromTop(3),
                    FromTop(2),
                    FromTop(1),
                    FromTop(0),
                ];
                self.call_builtin(Builtin::ArrayInitData, &arguments);
                self.drop_operands(4);
            }
            W::ArrayInitElem { array_elem_index, .. } => {
                self.emit_array_range_check(3, 2, 0);
                self.push_table_array(Symbol::Segment(array_elem_index), 1, 0);
                self.call_bulk_builtin(
                    Builtin::ArrayCopy,
                    &[FromTop(4), FromTop(3), FromTop(0), FromTop(2)],
                    1,
                );
                self.drop_operands(5);
            }
            _ => return false,
        }
        true
    }

    /// Leaves the function to the optimizer if the array type at `type_index` has `v128` elements.
    fn reject_vector_elements(&mut self, type_index: u32) {
        let element = self.get_type_definition(type_index).fields[0];
        self.is_unsupported |= element.storage == StorageType::Val(ValType::V128);
    }

    /// Returns the array type at `type_index`, for an instruction that loads or stores its elements.
    fn get_array_definition(&mut self, type_index: u32) -> &'a TypeDefinition {
        self.reject_vector_elements(type_index);
        self.get_type_definition(type_index)
    }

    /// Pops an index and an array, and checks the bounds. Returns the array's register and the element's address.
    fn pop_element(&mut self, element: Field) -> (Register, Address) {
        let index = self.pop_register();
        let (array, length_address) = self.pop_object(ObjectHeader::LENGTH_OFFSET, Trap::NullArray);
        emit!(self.assembler, cmpl_rm(index, length_address));
        self.emit_trap_if(Condition::AboveOrEqual, Trap::ArrayOutOfBounds);
        // The scale is at most 8. That is wrong for `v128`, but such a function is left to the optimizer.
        (array, get_element_address(array, index, element.storage.get_size_bytes().min(size_of::<u64>())))
    }

    /// Checks a range of an array. Each parameter is the number of operands above the one that it names.
    fn emit_array_range_check(
        &mut self,
        array_from_top: usize,
        start_from_top: usize,
        count_from_top: usize,
    ) {
        self.operands.release_temporaries();
        let [array, start, count] =
            [array_from_top, start_from_top, count_from_top].map(|index| self.peek_register(index));
        let length_address =
            Address::new(array, ObjectHeader::LENGTH_OFFSET as i32).with_trap(Some(Trap::NullArray));
        self.emit_range_check(start, count, length_address, size_of::<u32>(), Trap::ArrayOutOfBounds);
        self.operands.release_temporaries();
    }

    /// Calls a builtin whose last argument is a count, unless that is zero: an empty segment has no array to pass.
    pub(super) fn call_bulk_builtin(
        &mut self,
        builtin: Builtin,
        leading_arguments: &[Argument],
        count_from_top: usize,
    ) {
        self.spill_registers();
        let count = self.peek_register(count_from_top);
        let done = self.assembler.create_label();
        emit!(self.assembler, testq_mr(count, count));
        self.assembler.jump_if(Condition::Equal, done);
        self.store_builtin_arguments(leading_arguments);
        self.assembler.store(Address::in_argument_buffer(leading_arguments.len()), count, size_of::<u64>());
        self.emit_safepoint_call(Symbol::Thunk(builtin));
        self.assembler.bind(done);
    }

    /// Allocates an array of `length` copies of `value`, and returns its type. The array is not pushed: it is
    /// left in the first slot of the argument buffer.
    fn call_array_new(&mut self, type_index: u32, value: Argument, length: Argument) -> ValType {
        let id = self.get_array_definition(type_index).id;
        self.call_builtin(Builtin::ArrayNew, &[Constant(id.to_tag().into()), value, length]);
        ValType::object(id)
    }

    /// Drops the `count` operands that are below the top one.
    pub(super) fn replace_operands_with_top(&mut self, count: usize) {
        let top = self.pop();
        let register = self.move_to_register(top);
        self.drop_operands(count);
        self.push_register(top.ty, register);
    }

    fn compile_array_new_fixed(&mut self, type_index: u32, length: u32) {
        let definition = self.get_array_definition(type_index);
        let ty = ValType::object(definition.id);
        if length <= MAX_TLAB_ELEMENTS {
            self.emit_allocation(definition, length);
            self.initialize_members(length as usize, |index| definition.get_member(index));
            return self.push_register(ty, RAX);
        }
        self.call_array_new(type_index, Constant(0), Constant(length.into()));
        self.assembler.load(RAX, Address::in_argument_buffer(0), operands::get_size_bytes(ty));
        for index in (0..length as usize).rev() {
            self.operands.release_temporaries();
            self.reserve_register(RAX);
            let element = definition.get_member(index);
            let value = self.pop();
            self.store_member(element, Address::new(RAX, element.offset as i32), value);
        }
        self.push(ty, Location::Register(RAX));
    }
}
