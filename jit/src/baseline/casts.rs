//! Type tests, and the branches on them. Each test leaves its outcome in the zero flag.

use super::BaselineCompiler;
use super::assembler::{Address, Condition, Label, RSP, Register, SCRATCH, SECOND_SCRATCH};
use super::objects::get_ref_type;
use super::operands::Location;
use crate::abi::{ExternalReference, Symbol, Trap};
use crate::module::ShapeTest;
use crate::types::{HeapType, RefType, TypeId, TypeKind, ValType};
use wasmparser::Operator;

pub(super) const SHAPE_ID_BYTES: usize = size_of::<u32>();

impl BaselineCompiler<'_> {
    pub(super) fn compile_cast_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        let converter = self.module.get_type_converter();
        match *operator {
            W::RefCastNonNull { hty } | W::RefCastNullable { hty } => {
                let nullable = matches!(operator, W::RefCastNullable { .. });
                self.emit_cast(
                    RefType { nullable, heap: converter.convert_heap_type(hty) },
                    Trap::CastFailure,
                );
            }
            W::RefTestNonNull { hty } | W::RefTestNullable { hty } => {
                let nullable = matches!(operator, W::RefTestNullable { .. });
                self.emit_type_test(RefType { nullable, heap: converter.convert_heap_type(hty) });
                self.drop_operands(1);
                self.push(ValType::I32, Location::Flags(Condition::Equal));
            }
            W::BrOnCast { relative_depth, to_ref_type, .. } => {
                self.emit_type_test(converter.convert_ref_type(to_ref_type));
                self.emit_branch_if(Condition::Equal, relative_depth);
            }
            W::BrOnCastFail { relative_depth, to_ref_type, .. } => {
                let target = converter.convert_ref_type(to_ref_type);
                self.emit_type_test(target);
                self.emit_branch_if(Condition::NotEqual, relative_depth);
                self.operands.get_top_mut().ty = ValType::Ref(target);
            }
            W::BrOnNull { relative_depth } => {
                let operand = self.pop();
                let reference = self.move_to_register(operand);
                emit!(self.assembler, testq_mr(reference, reference));
                self.emit_branch_if(Condition::Equal, relative_depth);
                self.push_register(ValType::Ref(RefType::non_null(get_ref_type(operand).heap)), reference);
            }
            W::BrOnNonNull { relative_depth } => {
                let reference = self.load_top_operand();
                emit!(self.assembler, testq_mr(reference, reference));
                self.emit_branch_if(Condition::NotEqual, relative_depth);
                self.drop_operands(1);
            }
            _ => return false,
        }
        true
    }

    /// Traps unless the top operand has type `target`.
    pub(super) fn emit_cast(&mut self, target: RefType, trap: Trap) {
        if !self.environment.registry.is_subtype(self.operands.peek(0).ty, ValType::Ref(target)) {
            self.emit_type_test(target);
            self.emit_trap_if(Condition::NotEqual, trap);
            self.operands.get_top_mut().ty = ValType::Ref(target);
        }
    }

    /// Sets the zero flag exactly if the top operand has type `target`.
    fn emit_type_test(&mut self, target: RefType) {
        let registry = &self.environment.registry;
        let known = get_ref_type(self.operands.peek(0));
        let reference = self.load_top_operand();
        let done = self.assembler.create_label();
        if known.nullable && target.nullable {
            emit!(self.assembler, testq_mr(reference, reference));
            self.assembler.jump_if(Condition::Equal, done);
        } else if known.nullable {
            // Only null is below 1, and it clears the zero flag, so the test fails.
            emit!(self.assembler, cmpq_mi_sxb(reference, 1i8));
            self.assembler.jump_if(Condition::Below, done);
        }
        if registry.is_heap_subtype(known.heap, target.heap) {
            emit!(self.assembler, cmpl_rm(reference, reference));
        } else if registry.meet_types(known, target).heap.is_bottom() {
            // No non-null value has both types. `rsp` is never zero, so this clears the zero flag.
            emit!(self.assembler, testq_mr(RSP, RSP));
        } else {
            self.emit_non_null_test(reference, known.heap, target.heap, done);
        }
        self.assembler.bind(done);
    }

    /// The part of a test that static types do not decide. It may jump to `done` with the flag set or clear.
    fn emit_non_null_test(&mut self, reference: Register, known: HeapType, target: HeapType, done: Label) {
        if matches!(target, HeapType::I31 | HeapType::Eq) {
            // The sum is even for an `i31`.
            emit!(self.assembler, leal_rm(SCRATCH, Address::new(reference, 1)));
            emit!(self.assembler, testb_mi(SCRATCH, 1u8));
            if target == HeapType::I31 {
                return;
            }
            self.assembler.jump_if(Condition::Equal, done);
        } else if known.can_hold_i31() {
            emit!(self.assembler, testb_mi(reference, 1u8));
            self.assembler.jump_if(Condition::NotEqual, done);
        }
        let fast_paths = &self.environment.fast_paths;
        let kind_mask = match target {
            HeapType::Concrete(id) => return self.emit_shape_test(reference, id, done),
            HeapType::Struct => TypeKind::Struct as u32,
            HeapType::Array => TypeKind::Array as u32,
            _ => TypeKind::Struct as u32 | TypeKind::Array as u32,
        };
        self.load_shape_address(reference);
        emit!(self.assembler, testl_mi(Address::new(SCRATCH, fast_paths.tag_offset as i32), kind_mask));
        // The `test` clears the zero flag if the kind matches, so these two instructions invert the flag.
        self.assembler.set_from_condition(SCRATCH, Condition::Equal);
        emit!(self.assembler, testl_mr(SCRATCH, SCRATCH));
    }

    /// Tests whether `object` has the type `target`. It may jump to `done` with the flag clear.
    fn emit_shape_test(&mut self, object: Register, target: TypeId, done: Label) {
        let fast_paths = &self.environment.fast_paths;
        let header_address = Address::new(object, 0);
        let is_exact = false;
        match self.module.class_constants.select_shape_test(&self.environment.registry, target, is_exact) {
            ShapeTest::Equal(shape) => emit!(self.assembler, cmpl_mi(header_address, shape)),
            ShapeTest::Range { first, max_difference } => {
                self.assembler.load(SCRATCH, header_address, SHAPE_ID_BYTES);
                emit!(self.assembler, subl_mi(SCRATCH, first));
                emit!(self.assembler, cmpl_mi(SCRATCH, max_difference));
                self.assembler.jump_if(Condition::Above, done);
                emit!(self.assembler, cmpl_rm(object, object));
            }
            ShapeTest::Display { depth, ancestor } => {
                self.load_shape_address(object);
                if depth >= fast_paths.min_display_length {
                    let depth_address = Address::new(SCRATCH, fast_paths.depth_offset as i32);
                    emit!(self.assembler, cmpl_mi(depth_address, depth as u32));
                    self.assembler.jump_if(Condition::Below, done);
                }
                let entry_offset = fast_paths.display_offset + SHAPE_ID_BYTES * depth;
                emit!(self.assembler, cmpl_mi(Address::new(SCRATCH, entry_offset as i32), ancestor));
            }
        }
    }

    /// Loads the address of an object's shape into [`SCRATCH`]. The object's register is preserved.
    fn load_shape_address(&mut self, object: Register) {
        self.assembler.load_symbol(SCRATCH, Symbol::Engine(ExternalReference::Shapes));
        self.assembler.load(SECOND_SCRATCH, Address::new(object, 0), SHAPE_ID_BYTES);
        emit!(self.assembler, addq_rm(SCRATCH, SECOND_SCRATCH));
    }
}
