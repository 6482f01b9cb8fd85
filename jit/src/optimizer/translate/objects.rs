//! Translates the GC operators: references, structs, arrays and casts.

use super::numeric::{conversion, icmp};
use super::{Translator, VALIDATED_MESSAGE};
use crate::abi::{Builtin, Symbol, Trap};
use crate::optimizer::ir::{Op, TypeTest, Value, ValueList, internalize_type};
use crate::types::{Field, HeapType, RefType, StorageType, TypeDefinition, TypeId, ValType};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Opcode, types};
use wasmparser::Operator;

/// `struct.new_default` stores each field separately up to this many fields. A larger struct is zeroed in a
/// loop, which bounds the code for one instruction.
const MAX_UNROLLED_FIELDS: usize = 64;
/// `array.new_fixed` is one [`Op::New`] up to this many elements. That operation always allocates in the
/// nursery. Every struct is small enough for that, but a long array may not be.
const MAX_INLINE_ELEMENTS: u32 = 1 << 10;

impl<'a> Translator<'a> {
    /// Returns `false`, and emits nothing, if `operator` is not a GC operator.
    pub(super) fn translate_gc_operator(&mut self, operator: &Operator) -> bool {
        self.translate_reference_operator(operator)
            || self.translate_struct_operator(operator)
            || self.translate_array_operator(operator)
    }

    fn translate_reference_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        let converter = self.module.get_type_converter();
        match *operator {
            W::RefNull { hty } => {
                let ty = RefType::nullable(converter.convert_heap_type(hty));
                let null = self.emit_default_value(ValType::Ref(ty));
                self.operand_stack.push(null);
            }
            W::RefFunc { function_index } => {
                let (signature, _) = self.module.functions[function_index as usize];
                let ty = ValType::object(signature);
                self.emit_and_push(Op::SymbolAddress(Symbol::Function(function_index)), &[], ty);
            }
            W::RefIsNull => {
                let reference = self.pop_operand();
                let is_null = self.emit_null_test(reference);
                self.operand_stack.push(is_null);
            }
            W::RefAsNonNull => {
                let reference = self.pop_non_null(Trap::NullReference);
                self.operand_stack.push(reference);
            }
            W::RefEq => self.emit_stack_op(icmp(IntCC::Equal, types::I64)),
            // The `any` and `extern` hierarchies have the same representation, so the IR treats `extern` as
            // `any`.
            W::AnyConvertExtern | W::ExternConvertAny => {}
            W::RefI31 => self.emit_stack_op((Op::MakeI31, 1, ValType::Ref(RefType::non_null(HeapType::I31)))),
            W::I31GetS | W::I31GetU => {
                let reference = self.pop_non_null(Trap::NullI31);
                let is_signed = matches!(operator, W::I31GetS);
                self.emit_and_push(Op::ReadI31 { is_signed }, &[reference], ValType::I32);
            }
            W::RefTestNonNull { hty } | W::RefTestNullable { hty } => {
                let nullable = matches!(operator, W::RefTestNullable { .. });
                let target = RefType { nullable, heap: converter.convert_heap_type(hty) };
                let reference = self.pop_operand();
                let is_match = self.emit_type_test(reference, target);
                self.operand_stack.push(is_match);
            }
            W::RefCastNonNull { hty } | W::RefCastNullable { hty } => {
                let nullable = matches!(operator, W::RefCastNullable { .. });
                let target = RefType { nullable, heap: converter.convert_heap_type(hty) };
                self.emit_cast(self.peek_operand(), target, Trap::CastFailure);
            }
            W::BrOnNull { relative_depth } => {
                let reference = self.pop_operand();
                let is_null = self.emit_null_test(reference);
                let taken_when = true;
                self.emit_branch_to_label(is_null, taken_when, relative_depth);
                self.operand_stack.push(reference);
            }
            W::BrOnNonNull { relative_depth } => {
                let is_null = self.emit_null_test(self.peek_operand());
                let taken_when = false;
                self.emit_branch_to_label(is_null, taken_when, relative_depth);
                self.pop_operand();
            }
            W::BrOnCast { relative_depth, to_ref_type, .. }
            | W::BrOnCastFail { relative_depth, to_ref_type, .. } => {
                let target = converter.convert_ref_type(to_ref_type);
                let is_match = self.emit_type_test(self.peek_operand(), target);
                let taken_when = matches!(operator, W::BrOnCast { .. });
                self.emit_branch_to_label(is_match, taken_when, relative_depth);
            }
            _ => return false,
        }
        true
    }

    fn translate_struct_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        match *operator {
            W::StructNew { struct_type_index } => {
                let ty = self.get_allocated_type(struct_type_index);
                self.emit_stack_op((Op::New(ty.id), ty.fields.len(), ValType::object(ty.id)));
            }
            W::StructNewDefault { struct_type_index } => {
                self.translate_struct_new_default(self.get_allocated_type(struct_type_index));
            }
            W::StructGet { struct_type_index, field_index }
            | W::StructGetU { struct_type_index, field_index }
            | W::StructGetS { struct_type_index, field_index } => {
                let ty = self.get_type_definition(struct_type_index);
                let (declaring_type, field) = self.get_field_declaration(ty, field_index);
                // A subtype may narrow the type of a field, so the result's type comes from `ty`.
                let result_type = ty.fields[field_index as usize].storage.to_unpacked_type();
                let object = self.pop_non_null(Trap::NullStruct);
                self.emit_and_push(Op::StructGet(declaring_type, field), &[object], result_type);
                if matches!(operator, W::StructGetS { .. }) {
                    self.sign_extend_packed_field(field);
                }
            }
            W::StructSet { struct_type_index, field_index } => {
                let ty = self.get_type_definition(struct_type_index);
                let (declaring_type, field) = self.get_field_declaration(ty, field_index);
                let value = self.pop_operand();
                let object = self.pop_non_null(Trap::NullStruct);
                self.emit_effect(Op::StructSet(declaring_type, field), &[object, value]);
            }
            _ => return false,
        }
        true
    }

    fn translate_array_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        match *operator {
            W::ArrayNew { array_type_index } => {
                let id = self.get_type_definition(array_type_index).id;
                self.emit_stack_op((Op::NewArray(id), 2, ValType::object(id)));
            }
            W::ArrayNewDefault { array_type_index } => {
                let length = self.pop_operand();
                self.push_zeroed_array(self.get_type_definition(array_type_index), length);
            }
            W::ArrayNewFixed { array_type_index, array_size } => {
                self.translate_array_new_fixed(self.get_type_definition(array_type_index), array_size)
            }
            W::ArrayNewData { array_type_index, array_data_index } => {
                let id = self.get_type_definition(array_type_index).id;
                let [offset, count] = self.pop_operand_array();
                // A type's tag is its `TypeId` as an integer.
                let type_tag = self.emit_constant(ValType::I64, id.to_tag().into());
                let array = self.emit_instance_builtin_call(
                    Builtin::ArrayNewData,
                    array_data_index,
                    &[type_tag, offset, count],
                    &[ValType::object(id)],
                );
                self.operand_stack.extend(array);
            }
            W::ArrayNewElem { array_type_index, array_elem_index } => {
                let ty = self.get_type_definition(array_type_index);
                let [offset, count] = self.pop_operand_array();
                let source = self.emit_checked_table_range(Symbol::Segment(array_elem_index), offset, count);
                let array = self.push_zeroed_array(ty, count);
                let start = self.emit_default_value(ValType::I32);
                self.emit_effect(
                    Op::ArrayCopy(ty.fields[0]),
                    &[array, start, source.array, source.index, count],
                );
            }
            W::ArrayLen => {
                let array = self.pop_non_null(Trap::NullArray);
                self.emit_and_push(Op::ArrayLength, &[array], ValType::I32);
            }
            W::ArrayGet { array_type_index }
            | W::ArrayGetU { array_type_index }
            | W::ArrayGetS { array_type_index } => {
                let element = self.get_element_field(array_type_index);
                let [array, index] = self.pop_operand_array();
                self.emit_array_bounds_check(array, index);
                self.emit_and_push(
                    Op::ArrayGet(element),
                    &[array, index],
                    element.storage.to_unpacked_type(),
                );
                if matches!(operator, W::ArrayGetS { .. }) {
                    self.sign_extend_packed_field(element);
                }
            }
            W::ArraySet { array_type_index } => {
                let args @ [array, index, _] = self.pop_operand_array();
                self.emit_array_bounds_check(array, index);
                self.emit_effect(Op::ArraySet(self.get_element_field(array_type_index)), &args);
            }
            W::ArrayFill { array_type_index } => {
                let args @ [array, index, _, count] = self.pop_operand_array();
                self.emit_array_range_check(array, index, count);
                self.emit_effect(Op::ArrayFill(self.get_element_field(array_type_index)), &args);
            }
            W::ArrayCopy { array_type_index_dst, .. } => {
                let args @ [destination, destination_index, source, source_index, count] =
                    self.pop_operand_array();
                // A null array must trap before a range that is out of bounds. Each range check begins with
                // its array's null check, so that of `source` would otherwise come too late.
                self.emit_effect(Op::NullCheck(Trap::NullArray), &[source]);
                self.emit_array_range_check(destination, destination_index, count);
                self.emit_array_range_check(source, source_index, count);
                self.emit_effect(Op::ArrayCopy(self.get_element_field(array_type_index_dst)), &args);
            }
            W::ArrayInitData { array_data_index, .. } => {
                let args @ [array, index, _, count] = self.pop_operand_array();
                self.emit_array_range_check(array, index, count);
                self.emit_instance_builtin_call(Builtin::ArrayInitData, array_data_index, &args, &[]);
            }
            W::ArrayInitElem { array_type_index, array_elem_index } => {
                let [array, index, offset, count] = self.pop_operand_array();
                self.emit_array_range_check(array, index, count);
                let source = self.emit_checked_table_range(Symbol::Segment(array_elem_index), offset, count);
                let element = self.get_element_field(array_type_index);
                self.emit_effect(Op::ArrayCopy(element), &[array, index, source.array, source.index, count]);
            }
            _ => return false,
        }
        true
    }

    /// Returns the type that introduces the field at `field_index`, which is `ty` or a supertype, and the
    /// field as that type declares it.
    fn get_field_declaration(&self, ty: &TypeDefinition, field_index: u32) -> (TypeId, Field) {
        let (declaring_type, _) =
            self.registry.find_field_declaration(ty.id, field_index).expect(VALIDATED_MESSAGE);
        (
            declaring_type,
            self.module.class_constants.locate_field(self.registry, declaring_type, field_index as usize),
        )
    }

    /// Returns the type that the current instruction allocates for the struct type at `type_index`.
    fn get_allocated_type(&self, type_index: u32) -> &'a TypeDefinition {
        &self.registry[self.module.get_allocated_type(self.registry, self.source_position.offset, type_index)]
    }

    fn get_element_field(&self, array_type_index: u32) -> Field {
        self.get_type_definition(array_type_index).fields[0]
    }

    fn translate_struct_new_default(&mut self, ty: &TypeDefinition) {
        if ty.fields.len() > MAX_UNROLLED_FIELDS {
            return self.emit_and_push(Op::NewZeroed(ty.id), &[], ValType::object(ty.id));
        }
        let field_values: ValueList =
            ty.fields.iter().map(|field| self.emit_default_value(field.storage.to_unpacked_type())).collect();
        self.emit_and_push(Op::New(ty.id), &field_values, ValType::object(ty.id));
    }

    fn translate_array_new_fixed(&mut self, ty: &TypeDefinition, length: u32) {
        let elements = self.pop_operands(length as usize);
        if length <= MAX_INLINE_ELEMENTS {
            return self.emit_and_push(Op::New(ty.id), &elements, ValType::object(ty.id));
        }
        let length = self.emit_constant(ValType::I32, length.into());
        let array = self.push_zeroed_array(ty, length);
        for (element, index) in elements.into_iter().zip(0..) {
            let index = self.emit_constant(ValType::I32, index);
            self.emit_effect(Op::ArraySet(ty.fields[0]), &[array, index, element]);
        }
    }

    fn push_zeroed_array(&mut self, ty: &TypeDefinition, length: Value) -> Value {
        let zero = self.emit_default_value(ty.fields[0].storage.to_unpacked_type());
        let array = self.emit_value(Op::NewArray(ty.id), &[zero, length], ValType::object(ty.id));
        self.operand_stack.push(array);
        array
    }

    /// Sign-extends the top operand, which has just been read from the packed `field`.
    fn sign_extend_packed_field(&mut self, field: Field) {
        let packed_type = if field.storage == StorageType::I8 { types::I8 } else { types::I16 };
        self.emit_stack_op(conversion(Opcode::Sextend, packed_type, types::I32));
    }

    fn pop_non_null(&mut self, trap: Trap) -> Value {
        let reference = self.pop_operand();
        self.emit_effect(Op::NullCheck(trap), &[reference]);
        reference
    }

    fn emit_array_length(&mut self, array: Value) -> Value {
        self.emit_effect(Op::NullCheck(Trap::NullArray), &[array]);
        self.emit_value(Op::ArrayLength, &[array], ValType::I32)
    }

    fn emit_array_bounds_check(&mut self, array: Value, index: Value) {
        let length = self.emit_array_length(array);
        self.emit_comparison_check(IntCC::UnsignedLessThan, index, length, Trap::ArrayOutOfBounds);
    }

    fn emit_array_range_check(&mut self, array: Value, start: Value, count: Value) {
        let length = self.emit_array_length(array);
        self.emit_range_check(start, count, length, Trap::ArrayOutOfBounds);
    }

    /// Creates the test of `reference` against `target`. `internalize_type` maps the `extern` hierarchy to
    /// `any`.
    fn create_type_test(&self, reference: Value, target: RefType) -> TypeTest {
        let ValType::Ref(target) = internalize_type(ValType::Ref(target)) else {
            unreachable!("an internalized reference type is a reference type")
        };
        TypeTest::new(target, self.graph.get_ref_type(reference))
    }

    fn emit_type_test(&mut self, reference: Value, target: RefType) -> Value {
        let test = self.create_type_test(reference, target);
        self.emit_value(Op::TypeTest(test), &[reference], ValType::I32)
    }

    /// Tests `reference` against the nullable bottom type of its hierarchy, whose only value is null.
    fn emit_null_test(&mut self, reference: Value) -> Value {
        let bottom_type = self.graph.get_ref_type(reference).heap.bottom();
        self.emit_type_test(reference, RefType::nullable(bottom_type))
    }

    pub(super) fn emit_cast(&mut self, reference: Value, target: RefType, trap: Trap) {
        let test = self.create_type_test(reference, target);
        self.emit_effect(Op::Cast(test, trap), &[reference]);
    }
}
