//! Folds one instruction, using its operands' definitions and the facts that hold at its position.
//!
//! An *exact type* is the type that an object was allocated with.

use super::Simplifier;
use super::facts::Predicate;
use crate::abi::{Symbol, Trap, tag_i31};
use crate::optimizer::ir::{Callee, Inst, Op, TypeTest, Value, ValueList, internalize_type};
use crate::optimizer::passes::CompilationContext;
use crate::optimizer::passes::partial_evaluation::evaluate_arithmetic;
use crate::types::{Field, HeapType, RefType, StorageType, TypeKind, ValType};
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::types::I32;
use cranelift_codegen::ir::{Opcode, Type};

/// An [`Op::NewArray`] with a constant length of up to this many elements becomes an [`Op::New`]. Like a
/// struct, it is then initialized without a loop, and is a candidate for escape analysis.
const MAX_SHORT_ARRAY_LENGTH: u64 = 8;

pub(super) enum FoldResult {
    /// The instruction stays, possibly rewritten to a simpler form.
    Kept,
    /// The instruction is a check that always passes.
    Removed,
    /// The instruction's result always equals this value.
    Replaced(Value),
    /// The instruction is a check that always fails.
    Traps(Trap),
}

impl FoldResult {
    /// Returns the result for a check that raises `trap`. `passes` is the check's outcome, if that is known.
    fn from_check(passes: Option<bool>, trap: Trap) -> Self {
        match passes {
            None => Self::Kept,
            Some(true) => Self::Removed,
            Some(false) => Self::Traps(trap),
        }
    }
}

impl Simplifier<'_> {
    pub(super) fn fold_inst(&mut self, inst: &mut Inst) -> FoldResult {
        match (inst.op, &inst.args[..]) {
            (Op::TrapIfZero(trap), &[condition]) => {
                let passes = self.evaluate_condition(condition);
                if passes.is_none() {
                    // Later instructions run only if `condition` is true.
                    self.assume_condition(condition, true);
                }
                FoldResult::from_check(passes, trap)
            }
            (Op::NullCheck(trap), &[value]) => {
                let known_type = self.get_refined_type(value);
                let non_null_test = TypeTest::new(RefType::non_null(known_type.heap.top()), known_type);
                FoldResult::from_check(self.fold_type_check(value, non_null_test), trap)
            }
            (Op::Cast(test, trap), &[value]) => {
                let test = self.refine_type_test(value, test);
                inst.op = Op::Cast(test, trap);
                FoldResult::from_check(self.fold_type_check(value, test), trap)
            }
            _ => self.fold_to_value(inst).map_or(FoldResult::Kept, FoldResult::Replaced),
        }
    }

    /// Returns whether `value` passes `test`, if that is known. Later instructions may assume that it has
    /// passed.
    fn fold_type_check(&mut self, value: Value, test: TypeTest) -> Option<bool> {
        let passes = self.evaluate_type_test(value, test);
        let has_passed = true;
        self.assume_type_test_result(value, test, has_passed);
        passes
    }

    fn intern_i32_constant(&mut self, bits: u64) -> Value {
        self.intern_constant(Op::Const(bits), ValType::I32)
    }

    /// Returns the value that the result of `inst` is known to equal. If there is none, `inst` may be
    /// rewritten.
    fn fold_to_value(&mut self, inst: &mut Inst) -> Option<Value> {
        match (inst.op, &inst.args[..]) {
            (op, _) if op.is_constant() => {
                Some(self.intern_constant(op, self.graph.value_types[inst.results[0]]))
            }
            (Op::Numeric { opcode, input, output }, args) => {
                let left = self.get_constant_bits(args[0])?;
                let right = self.get_constant_bits(args[args.len() - 1])?;
                let bits = evaluate_arithmetic(opcode, input, output, left, right)?;
                Some(self.intern_constant(Op::Const(bits), self.graph.value_types[inst.results[0]]))
            }
            (Op::Icmp(condition, ty), &[left, right]) if ty.is_int() => {
                self.fold_comparison(inst, condition, left, right)
            }
            (Op::MakeI31, &[value]) => {
                let bits = tag_i31(self.get_constant_bits(value)? as u32) as u64;
                Some(self.intern_constant(Op::Const(bits), self.graph.value_types[inst.results[0]]))
            }
            (Op::ReadI31 { is_signed }, &[value]) => {
                let tagged = self.get_constant_bits(value)? as u32;
                let untagged = if is_signed { (tagged as i32 >> 1) as u32 } else { tagged >> 1 };
                Some(self.intern_i32_constant(untagged.into()))
            }
            (Op::Select, &[condition, true_value, false_value]) => {
                Some(if self.evaluate_condition(condition)? { true_value } else { false_value })
            }
            (Op::TypeTest(test), &[value]) => {
                inst.op = Op::TypeTest(self.refine_type_test(value, test));
                let passes = self.evaluate_type_test(value, test)?;
                Some(self.intern_i32_constant(passes.into()))
            }
            (Op::StructGet(declaring_type, mut field), &[object]) => {
                if field.mutable
                    && self.context.constant_fields.hierarchy.is_never_written(declaring_type, field)
                {
                    field.mutable = false;
                    inst.op = Op::StructGet(declaring_type, field);
                }
                self.fold_field_load(object, field, inst.results[0])
            }
            (Op::FixedTableGet(table), &[index]) => {
                let index = self.get_constant_bits(index)?;
                let (op, ty) = Op::from_fixed_table_element(self.context.module, table, index)?;
                Some(self.intern_constant(op, ty))
            }
            (Op::ArrayLength, &[array]) => match self.get_definition(array)? {
                (Op::New(type_id), elements) if type_id.has_kind(TypeKind::Array) => {
                    Some(self.intern_i32_constant(elements.len() as u64))
                }
                (Op::NewArray(_), &[_, length]) => Some(length),
                _ => None,
            },
            (Op::NewArray(type_id), &[value, length]) => {
                match self.get_constant_bits(length) {
                    Some(element_count @ ..=MAX_SHORT_ARRAY_LENGTH) => {
                        inst.op = Op::New(type_id);
                        inst.args = smallvec::from_elem(value, element_count as usize);
                    }
                    // The allocation traps if `length` exceeds `i32::MAX`.
                    _ => self.assume_non_negative(length),
                }
                None
            }
            (Op::Call(Callee::Reference), _) => {
                inst.op = Op::Call(self.devirtualize_call(&mut inst.args));
                None
            }
            _ => None,
        }
    }

    /// Returns the callee of an indirect call through the last of `args`. If that argument is a known
    /// function, it is removed and the callee is direct.
    pub(super) fn devirtualize_call(&self, args: &mut ValueList) -> Callee {
        match self.get_definition(args[args.len() - 1]) {
            Some((Op::SymbolAddress(Symbol::Function(function)), _)) => {
                args.pop();
                Callee::Function(function)
            }
            _ => Callee::Reference,
        }
    }

    /// Returns the value that `value` is a tagged or untagged form of, if every small integer survives that.
    fn skip_tagging(&self, mut value: Value) -> Value {
        loop {
            let is_one = |amount| self.get_constant_bits(amount) == Some(1);
            value = match self.get_definition(value) {
                Some((Op::MakeI31, &[operand])) => operand,
                Some((Op::ReadI31 { is_signed: true }, &[operand])) => operand,
                Some((Op::Numeric { opcode: Opcode::Sshr, input: I32, .. }, &[shifted, amount]))
                    if let Some((Op::Numeric { opcode: Opcode::Ishl, .. }, &[operand, inner_amount])) =
                        self.get_definition(shifted)
                        && is_one(amount)
                        && is_one(inner_amount) =>
                {
                    operand
                }
                _ => return value,
            };
        }
    }

    /// Matches a signed comparison of `left`, the three-way comparison `(a > b) - (a < b)`, with zero as `right`.
    /// Returns the type of `a` and `b`, and those operands, for which `condition` has the same result.
    fn match_sign_test(&self, condition: IntCC, left: Value, right: Value) -> Option<(Type, [Value; 2])> {
        let zero_bits = if self.graph.value_types[right] == ValType::I32 { 0 } else { tag_i31(0) as u64 };
        let is_signed =
            matches!(condition, IntCC::Equal | IntCC::NotEqual) || condition != condition.unsigned();
        if !is_signed || self.get_constant_bits(right) != Some(zero_bits) {
            return None;
        }
        let (Op::Numeric { opcode: Opcode::Isub, input: I32, .. }, &[greater, less]) =
            self.get_definition(self.skip_tagging(left))?
        else {
            return None;
        };
        match (self.get_predicate(greater)?, self.get_predicate(less)?, self.get_definition(less)?) {
            ((Predicate::SignedLess(second, first), true), (less_predicate, true), (Op::Icmp(_, ty), _))
                if less_predicate == Predicate::SignedLess(first, second) && ty.is_int() =>
            {
                Some((ty, [first, second]))
            }
            _ => None,
        }
    }

    /// Folds `inst`, which compares the integers or references `left` and `right`.
    fn fold_comparison(
        &mut self,
        inst: &mut Inst,
        condition: IntCC,
        left: Value,
        right: Value,
    ) -> Option<Value> {
        if let Some((ty, args)) = self.match_sign_test(condition, left, right) {
            inst.op = Op::Icmp(condition, ty);
            inst.args = args.into();
            return None;
        }
        let (predicate, polarity) = Predicate::from_comparison(condition, left, right);
        let known_result = self
            .evaluate_predicate(predicate)
            .or_else(|| self.are_distinct_functions(left, right).then_some(false));
        if let Some(holds) = known_result {
            return Some(self.intern_i32_constant((holds == polarity).into()));
        }
        match predicate {
            Predicate::Equal(..) if self.get_constant_bits(right) == Some(0) => {
                self.fold_zero_test(inst, left, polarity)
            }
            Predicate::Equal(..) if self.get_constant_bits(left) == Some(0) => {
                self.fold_zero_test(inst, right, polarity)
            }
            _ => None,
        }
    }

    /// Folds `inst`, which is `operand == 0` if `is_equality` is set, and `operand != 0` otherwise.
    fn fold_zero_test(&mut self, inst: &mut Inst, operand: Value, is_equality: bool) -> Option<Value> {
        match (self.graph.value_types[operand], self.get_definition(operand)) {
            // A comparison with null becomes a type test, so that it refines the reference's type.
            (ValType::Ref(known_type), _) if is_equality => {
                let null_test = TypeTest::new(RefType::nullable(known_type.heap.bottom()), known_type);
                inst.op = Op::TypeTest(null_test);
                inst.args = ValueList::from([operand]);
                self.fold_to_value(inst)
            }
            (_, Some((Op::Icmp(..) | Op::Fcmp(..) | Op::TypeTest(_), _))) if !is_equality => Some(operand),
            (_, Some((Op::Icmp(inner_condition, ty), args))) => {
                inst.op = Op::Icmp(inner_condition.complement(), ty);
                inst.args = args.into();
                None
            }
            (ValType::I32, _) => {
                let is_nonzero = self.evaluate_condition(operand)?;
                Some(self.intern_i32_constant((is_nonzero != is_equality).into()))
            }
            _ => None,
        }
    }

    /// Returns whether `left` and `right` are known to refer to different functions. Imported functions are
    /// excluded, because any two of them may be the same function.
    fn are_distinct_functions(&self, left: Value, right: Value) -> bool {
        let is_defined_function = |value| match self.get_definition(value) {
            Some((Op::SymbolAddress(Symbol::Function(index)), _)) => {
                self.context.module.get_defined_functions().contains(&index)
            }
            _ => false,
        };
        left != right && is_defined_function(left) && is_defined_function(right)
    }

    /// Returns the value of `field` in `object`, if the field is immutable and its value is known. May narrow
    /// the type of `result`, which is the result of the load.
    fn fold_field_load(&mut self, object: Value, field: Field, result: Value) -> Option<Value> {
        if field.mutable {
            return None;
        }
        let CompilationContext { module, registry, constant_fields, .. } = self.context;
        let exact_type = self.find_exact_type(object);
        let object_type = exact_type.unwrap_or(self.get_refined_type(object).heap);
        let HeapType::Concrete(type_id) = object_type else { return None };
        let field_index = registry[type_id].find_field_index(field)?;

        // A subtype may give an immutable field a narrower type, as a subclass in the source language does
        // with its vtable field.
        let field_type = internalize_type(registry[type_id].fields[field_index].storage.to_unpacked_type());
        if let ValType::Ref(field_type) = field_type
            && let ValType::Ref(result_type) = &mut self.graph.value_types[result]
        {
            *result_type = registry.meet_types(*result_type, field_type);
        }

        // A packed field holds a truncation of its initial value.
        if matches!(field.storage, StorageType::I8 | StorageType::I16) {
            return None;
        }
        if let Some((Op::New(_), field_values)) = self.get_definition(object) {
            return Some(field_values[field_index]);
        }
        // The field is a constant if a global's constant expression created `object`, or if every allocation
        // of its exact type stores the same constant there. Only a closed-world module sees every allocation.
        let (op, ty) = if let Some(initializer) = self.find_initializer(object) {
            let member = initializer.get_member(field_index)?;
            self.initializers.insert(result, member);
            Op::from_const_op(module, member.get_last_op(), self.graph.value_types[result])?
        } else if exact_type.is_some() && constant_fields.hierarchy.is_closed_world {
            constant_fields.find_field_constant(module, registry, type_id, field_index)?
        } else {
            return None;
        };
        Some(self.intern_constant(op, ty))
    }
}
