//! References and structs, with the allocation and the stores that arrays and exceptions share.

use super::BaselineCompiler;
use super::assembler::{Address, Condition, RAX, RDI, Register, SCRATCH};
use super::casts::SHAPE_ID_BYTES;
use super::operands::{Location, Operand};
use crate::abi::{Stub, Symbol, ThreadContext, Trap, tag_i31};
use crate::types::{Field, HeapType, RefType, TypeDefinition, ValType};
use std::mem::offset_of;
use stillpoint_gc::memory::PAGE_BYTES;
use stillpoint_gc::{HEADER_BYTES, ObjectHeader, WORD_BYTES};
use wasmparser::Operator;

/// `struct.new_default` zeroes a struct of up to this many bytes without a loop.
const MAX_UNROLLED_ZEROING_BYTES: usize = 128;

const I31_TYPE: ValType = ValType::Ref(RefType::non_null(HeapType::I31));

pub(super) fn get_ref_type(operand: Operand) -> RefType {
    match operand.ty {
        ValType::Ref(ty) => ty,
        other => unreachable!("validated code has a {other} in place of a reference"),
    }
}

impl<'a> BaselineCompiler<'a> {
    #[inline]
    pub(super) fn compile_object_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        match *operator {
            W::RefNull { hty } => {
                let heap = self.module.get_type_converter().convert_heap_type(hty).bottom();
                self.push(ValType::Ref(RefType::nullable(heap)), Location::Constant(0));
            }
            W::RefFunc { function_index } => {
                let (type_id, _) = self.module.functions[function_index as usize];
                let register = self.load_symbol(Symbol::Function(function_index));
                self.push_register(ValType::object(type_id), register);
            }
            W::RefAsNonNull => self.emit_null_check(Trap::NullReference),
            W::AnyConvertExtern | W::ExternConvertAny => {
                let heap =
                    if matches!(operator, W::AnyConvertExtern) { HeapType::Any } else { HeapType::Extern };
                let top = self.operands.get_top_mut();
                top.ty = ValType::Ref(RefType { heap, ..get_ref_type(*top) });
            }
            W::RefI31 => match self.pop() {
                Operand { location: Location::Constant(bits), .. } => {
                    self.push(I31_TYPE, Location::Constant(tag_i31(bits as u32) as u64));
                }
                operand => {
                    let value = self.move_to_register(operand);
                    emit!(self.assembler, leal_rm(value, Address::new(value, 1).with_index(value, 1)));
                    self.push_register(I31_TYPE, value);
                }
            },
            W::I31GetS | W::I31GetU => {
                self.emit_null_check(Trap::NullI31);
                let value = self.pop_register();
                if matches!(operator, W::I31GetS) {
                    emit!(self.assembler, sarl_mi(value, 1u8));
                } else {
                    emit!(self.assembler, shrl_mi(value, 1u8));
                }
                self.push_register(ValType::I32, value);
            }
            W::StructNew { struct_type_index } => {
                let definition = self.get_allocated_type(struct_type_index);
                self.emit_allocation(definition, 0);
                self.initialize_members(definition.fields.len(), |index| definition.fields[index]);
                self.push_register(ValType::object(definition.id), RAX);
            }
            W::StructNewDefault { struct_type_index } => {
                let definition = self.get_allocated_type(struct_type_index);
                self.emit_allocation(definition, 0);
                self.zero_struct(definition.get_object_size(0));
                self.push_register(ValType::object(definition.id), RAX);
            }
            W::StructGet { struct_type_index, field_index }
            | W::StructGetU { struct_type_index, field_index }
            | W::StructGetS { struct_type_index, field_index } => {
                let field = self.locate_field(struct_type_index, field_index);
                let (object, address) = if field.is_class_constant {
                    self.pop_class_row(field.offset)
                } else {
                    self.pop_object(field.offset as usize, Trap::NullStruct)
                };
                self.push_member(field, object, address, matches!(operator, W::StructGetS { .. }));
            }
            W::StructSet { struct_type_index, field_index } => {
                let field = self.locate_field(struct_type_index, field_index);
                let value = self.pop();
                let (_, address) = self.pop_object(field.offset as usize, Trap::NullStruct);
                self.store_member(field, address, value);
            }
            _ => return false,
        }
        true
    }

    /// Returns the type that the current instruction allocates for the struct type at `type_index`.
    fn get_allocated_type(&self, type_index: u32) -> &'a TypeDefinition {
        let registry = &self.environment.registry;
        &registry[self.module.get_allocated_type(registry, self.assembler.bytecode_offset, type_index)]
    }

    fn locate_field(&self, type_index: u32, field_index: u32) -> Field {
        let ty = self.module.types[type_index as usize];
        self.module.class_constants.locate_field(&self.environment.registry, ty, field_index as usize)
    }

    /// Pops a struct. Returns a temporary register, and the address at `offset` in the row of the struct's class.
    fn pop_class_row(&mut self, offset: u32) -> (Register, Address) {
        let (register, header_address) = self.pop_object(0, Trap::NullStruct);
        self.assembler.load(register, header_address, SHAPE_ID_BYTES);
        self.assembler.load_symbol(SCRATCH, Symbol::ClassTable);
        emit!(self.assembler, addq_rm(register, SCRATCH));
        (register, Address::new(register, offset as i32))
    }

    /// Traps if the top operand is null.
    pub(super) fn emit_null_check(&mut self, trap: Trap) {
        let ty = get_ref_type(self.operands.peek(0));
        if ty.nullable {
            let reference = self.load_top_operand();
            emit!(self.assembler, testq_mr(reference, reference));
            self.emit_trap_if(Condition::Equal, trap);
            self.operands.get_top_mut().ty = ValType::Ref(RefType::non_null(ty.heap));
        }
    }

    /// Pops an object. Returns its register, and the address at `offset` in it. An access to that address
    /// raises `trap` if the object is null.
    pub(super) fn pop_object(&mut self, offset: usize, trap: Trap) -> (Register, Address) {
        // Only the lowest page of the address space is certain to fault.
        if offset + WORD_BYTES > PAGE_BYTES {
            self.emit_null_check(trap);
        }
        let operand = self.pop();
        let object = self.move_to_register(operand);
        (
            object,
            Address::new(object, offset as i32).with_trap(get_ref_type(operand).nullable.then_some(trap)),
        )
    }

    /// Pushes the field or element at `address`. It may overwrite `temporary`.
    pub(super) fn push_member(
        &mut self,
        field: Field,
        temporary: Register,
        address: Address,
        is_signed: bool,
    ) {
        let ty = field.storage.to_unpacked_type();
        if is_signed {
            self.assembler.load_signed(temporary, address, field.storage.get_size_bytes(), false);
            self.push_register(ty, temporary);
        } else {
            self.push_loaded_reusing(ty, temporary, address, field.storage.get_size_bytes());
        }
    }

    /// Stores a popped operand in the field or element at `address`.
    pub(super) fn store_member(&mut self, field: Field, address: Address, value: Operand) {
        if field.storage.to_unpacked_type().is_traced() {
            self.store_reference(address, value);
        } else {
            self.store_operand(address, value, field.storage.get_size_bytes());
        }
    }

    /// Stores a popped reference in the heap, with the write barrier.
    pub(super) fn store_reference(&mut self, address: Address, value: Operand) {
        let barrier = self.environment.fast_paths.barrier.as_ref();
        if !barrier.is_some_and(|barrier| barrier.is_needed(value.ty.is_traced())) {
            return self.store_operand(address, value, WORD_BYTES);
        }
        let register = self.move_to_register(value);
        if address.may_trap() {
            // This load traps if the object is null, before the barrier can run.
            self.assembler.load(SCRATCH, address, WORD_BYTES);
        }
        let address = address.with_trap(None);
        emit!(self.assembler, leaq_rm(SCRATCH, address));
        self.assembler.store(
            Address::in_context(offset_of!(ThreadContext, barrier_slot)),
            SCRATCH,
            WORD_BYTES,
        );
        self.assembler.store(
            Address::in_context(offset_of!(ThreadContext, barrier_value)),
            register,
            WORD_BYTES,
        );
        self.assembler.call_symbol(Symbol::Stub(Stub::Barrier));
        self.assembler.store(address, register, WORD_BYTES);
    }

    /// Allocates a struct, or an array of `length` elements, and stores its header. The object is in `rax`, and must
    /// be initialized before the next safepoint.
    pub(super) fn emit_allocation(&mut self, definition: &TypeDefinition, length: u32) {
        self.spill_registers();
        self.operands.release_temporaries();
        self.assembler.load_constant(RDI, definition.get_object_size(length as usize) as u64);
        self.emit_safepoint_call(Symbol::Stub(Stub::Allocate));
        self.reserve_register(RAX);
        let header = ObjectHeader::new(definition.shape, length).to_bits();
        self.assembler.store_constant(Address::new(RAX, 0), header as u64, HEADER_BYTES);
    }

    /// Pops `count` operands into the members of the new object in `rax`, which needs no barrier.
    pub(super) fn initialize_members(&mut self, count: usize, get_member: impl Fn(usize) -> Field) {
        for index in (0..count).rev() {
            let field = get_member(index);
            let value = self.pop();
            if !field.is_class_constant {
                self.store_operand(
                    Address::new(RAX, field.offset as i32),
                    value,
                    field.storage.get_size_bytes(),
                );
            }
        }
    }

    /// Zeroes the new struct in `rax`, after its header.
    fn zero_struct(&mut self, size_bytes: usize) {
        if size_bytes <= MAX_UNROLLED_ZEROING_BYTES {
            for offset in (HEADER_BYTES..size_bytes).step_by(WORD_BYTES) {
                self.assembler.store_constant(Address::new(RAX, offset as i32), 0, WORD_BYTES);
            }
            return;
        }
        let word_index = self.allocate_register(ValType::I64);
        self.assembler.load_constant(word_index, (size_bytes / WORD_BYTES - 1) as u64);
        let next_word = self.assembler.create_label();
        self.assembler.bind(next_word);
        self.assembler.store_constant(Address::new(RAX, 0).with_index(word_index, WORD_BYTES), 0, WORD_BYTES);
        emit!(self.assembler, subl_mi_sxb(word_index, 1i8));
        self.assembler.jump_if(Condition::NotEqual, next_word);
    }
}
