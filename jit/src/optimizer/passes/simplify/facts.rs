//! The facts that dominating checks and branches prove about values: refined types, exact types, comparisons
//! and bounds. The `assume_*` methods record a fact. The `evaluate_*` methods return `None` if the facts do
//! not decide their query.
//!
//! A *refined type* is a declared type, narrowed by the facts. An *exact type* is the type that an object was
//! allocated with. A *class* is a struct type that the module allocates.

use super::Simplifier;
use crate::module::ConstInitializer;
use crate::optimizer::ir::{Op, TypeTest, Value};
use crate::optimizer::passes::partial_evaluation::evaluate_arithmetic;
use crate::types::{HeapType, RefType, StorageType, ValType};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;

/// A proposition about values, in canonical form, so that equivalent conditions have the same key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Predicate {
    /// The operands are sorted by their value indices, so that `a == b` and `b == a` are one key.
    Equal(Value, Value),
    SignedLess(Value, Value),
    UnsignedLess(Value, Value),
    /// If `is_exact` is set, the subtypes of `target_type` do not count.
    HasType {
        value: Value,
        target_type: RefType,
        is_exact: bool,
    },
    NotZero(Value),
}

impl Predicate {
    /// Returns the predicate that a comparison tests, and its polarity: `true` if the comparison asserts the
    /// predicate, and `false` if it negates it.
    pub fn from_comparison(condition: IntCC, left: Value, right: Value) -> (Self, bool) {
        match condition {
            IntCC::Equal => (Self::Equal(left.min(right), left.max(right)), true),
            IntCC::NotEqual => (Self::Equal(left.min(right), left.max(right)), false),
            IntCC::SignedLessThan => (Self::SignedLess(left, right), true),
            IntCC::SignedGreaterThanOrEqual => (Self::SignedLess(left, right), false),
            IntCC::SignedGreaterThan => (Self::SignedLess(right, left), true),
            IntCC::SignedLessThanOrEqual => (Self::SignedLess(right, left), false),
            IntCC::UnsignedLessThan => (Self::UnsignedLess(left, right), true),
            IntCC::UnsignedGreaterThanOrEqual => (Self::UnsignedLess(left, right), false),
            IntCC::UnsignedGreaterThan => (Self::UnsignedLess(right, left), true),
            IntCC::UnsignedLessThanOrEqual => (Self::UnsignedLess(right, left), false),
        }
    }
}

impl<'a> Simplifier<'a> {
    /// Returns the zero-extended bits of `value`, if it is a scalar constant.
    pub(super) fn get_constant_bits(&self, value: Value) -> Option<u64> {
        match self.get_definition(value)? {
            (Op::Const(bits), _) => Some(bits),
            _ => None,
        }
    }

    /// Returns the sign-extended integer `value`, if it is a constant.
    fn get_signed_constant(&self, value: Value) -> Option<i64> {
        let bits = self.get_constant_bits(value)?;
        let is_i32 = self.graph.value_types[value] == ValType::I32;
        Some(if is_i32 { i64::from(bits as i32) } else { bits as i64 })
    }

    /// Returns the most precise type that the reference `value` is known to have at the current point.
    pub(super) fn get_refined_type(&self, value: Value) -> RefType {
        let declared_type = self.graph.get_ref_type(value);
        match self.refined_types.get(&self.dominators, &value) {
            Some(proved_type) => self.context.registry.meet_types(declared_type, proved_type),
            None => declared_type,
        }
    }

    /// Records that the reference `value` has the type `ty`.
    pub(super) fn refine_type(&mut self, value: Value, ty: RefType) {
        let known_type = self.get_refined_type(value);
        let refined_type = self.context.registry.meet_types(known_type, ty);
        if refined_type != known_type {
            self.refined_types.insert(&self.dominators, value, refined_type);
        }
    }

    /// Returns the constant expression that created `value`, if `value` is an immutable global, or was loaded
    /// from an object that such a global's expression created.
    pub(super) fn find_initializer(&self, value: Value) -> Option<ConstInitializer<'a>> {
        match self.get_definition(value)? {
            (Op::ImmutableGlobal(global), _) => ConstInitializer::from_global(self.context.module, global),
            _ => self.initializers.get(&value).copied(),
        }
    }

    /// Returns the type that the object `value` was allocated with, if that is known. `value` may still be
    /// null.
    pub(super) fn find_exact_type(&self, value: Value) -> Option<HeapType> {
        let allocated_type = match self.get_definition(value) {
            Some((Op::New(type_id) | Op::NewZeroed(type_id) | Op::NewArray(type_id), _)) => Some(type_id),
            _ => self.find_initializer(value).and_then(ConstInitializer::get_exact_type),
        };
        allocated_type
            .map(HeapType::Concrete)
            .or_else(|| self.find_unique_class(self.get_refined_type(value).heap))
            .or_else(|| self.exact_types.get(&self.dominators, &value))
    }

    /// Returns the only class that an object of type `ty` can have, according to class hierarchy analysis.
    fn find_unique_class(&self, ty: HeapType) -> Option<HeapType> {
        let HeapType::Concrete(type_id) = ty else { return None };
        self.context.constant_fields.hierarchy.find_unique_class(type_id).map(HeapType::Concrete)
    }

    /// Returns `test` with the refined type of `value`, as an exact test if its target has a unique class.
    pub(super) fn refine_type_test(&self, value: Value, test: TypeTest) -> TypeTest {
        let known_type = self.context.registry.meet_types(test.known_type, self.get_refined_type(value));
        match self.find_unique_class(test.target_type.heap) {
            Some(heap) if !test.is_exact => {
                TypeTest { target_type: RefType { heap, ..test.target_type }, known_type, is_exact: true }
            }
            _ => TypeTest { known_type, ..test },
        }
    }

    /// Returns whether `value` passes `test`.
    pub(super) fn evaluate_type_test(&self, value: Value, test: TypeTest) -> Option<bool> {
        let registry = self.context.registry;
        let test = self.refine_type_test(value, test);
        let TypeTest { target_type, known_type, is_exact } = test;
        if known_type.heap.is_bottom() {
            // The only value of a bottom type is null.
            return Some(target_type.nullable);
        }
        let result_if_non_null = match self.find_exact_type(value) {
            Some(class) => Some(test.accepts_type(registry, class)),
            None if !is_exact && registry.is_heap_subtype(known_type.heap, target_type.heap) => Some(true),
            None if registry.meet_types(known_type, target_type).heap.is_bottom() => Some(false),
            None => None,
        };
        // That result decides the test unless `value` may be null, and null would give the opposite result.
        if let Some(passes) = result_if_non_null
            && (!known_type.nullable || passes == target_type.nullable)
        {
            return Some(passes);
        }
        self.look_up_predicate(Predicate::HasType { value, target_type, is_exact })
    }

    /// If `value` is `x == 0` or `x != 0` for an `i32` `x`, returns `x`, and whether `value` is `x == 0`.
    pub(super) fn match_zero_test(&self, value: Value) -> Option<(Value, bool)> {
        match self.get_definition(value)? {
            (Op::Icmp(condition @ (IntCC::Equal | IntCC::NotEqual), _), &[operand, zero])
                if self.get_constant_bits(zero) == Some(0)
                    && self.graph.value_types[operand] == ValType::I32 =>
            {
                Some((operand, condition == IntCC::Equal))
            }
            _ => None,
        }
    }

    /// If `value` is an integer comparison, returns its predicate and polarity.
    pub(super) fn get_predicate(&self, value: Value) -> Option<(Predicate, bool)> {
        match self.get_definition(value)? {
            (Op::Icmp(condition, _), &[left, right]) => {
                Some(Predicate::from_comparison(condition, left, right))
            }
            _ => None,
        }
    }

    /// Returns the truth value that a dominating check or branch has recorded for `predicate`.
    fn look_up_predicate(&self, predicate: Predicate) -> Option<bool> {
        self.predicates.get(&self.dominators, &predicate)
    }

    /// Returns whether the `i32` `condition` is nonzero.
    pub(super) fn evaluate_condition(&self, condition: Value) -> Option<bool> {
        let derived_result = match self.get_definition(condition) {
            Some((Op::Const(bits), _)) => Some(bits != 0),
            Some((Op::TypeTest(test), args)) => self.evaluate_type_test(args[0], test),
            _ => self
                .get_predicate(condition)
                .and_then(|(predicate, polarity)| Some(self.evaluate_predicate(predicate)? == polarity)),
        };
        derived_result.or_else(|| self.look_up_predicate(Predicate::NotZero(condition)))
    }

    /// Returns whether `predicate` holds.
    pub(super) fn evaluate_predicate(&self, predicate: Predicate) -> Option<bool> {
        if let Some(holds) = self.look_up_predicate(predicate) {
            return Some(holds);
        }
        match predicate {
            Predicate::Equal(left, right) if left == right => Some(true),
            Predicate::Equal(left, right) => {
                Some(self.get_constant_bits(left)? == self.get_constant_bits(right)?)
            }
            Predicate::SignedLess(left, right) => self.evaluate_signed_less(left, right),
            Predicate::UnsignedLess(left, right) => self.evaluate_unsigned_less(left, right),
            Predicate::HasType { .. } | Predicate::NotZero(_) => None,
        }
    }

    fn evaluate_signed_less(&self, left: Value, right: Value) -> Option<bool> {
        if left == right {
            return Some(false);
        }
        if let Some(left_constant) = self.get_signed_constant(left)
            && let Some(right_constant) = self.get_signed_constant(right)
        {
            return Some(left_constant < right_constant);
        }
        if self.get_constant_bits(right) == Some(0) && self.is_non_negative(left) {
            return Some(false);
        }
        let is_unsigned_less = self.look_up_predicate(Predicate::UnsignedLess(left, right))?;
        (is_unsigned_less && self.is_non_negative(right)).then_some(true)
    }

    fn evaluate_unsigned_less(&self, left: Value, right: Value) -> Option<bool> {
        if left == right {
            return Some(false);
        }
        if let Some(left_constant) = self.get_constant_bits(left) {
            if let Some(right_constant) = self.get_constant_bits(right) {
                return Some(left_constant < right_constant);
            }
            let lower_bound = self.lower_bounds.get(&self.dominators, &right);
            if lower_bound.is_some_and(|lower_bound| left_constant <= lower_bound) {
                return Some(true);
            }
        }
        let is_signed_less = self.look_up_predicate(Predicate::SignedLess(left, right))?;
        (is_signed_less && self.is_non_negative(left)).then_some(true)
    }

    /// Returns whether the definition of the integer `value` alone proves that it is not negative. The result
    /// holds wherever `value` is used.
    pub(super) fn is_non_negative_by_definition(&self, value: Value) -> bool {
        let is_non_negative_constant =
            |value: Value| self.get_signed_constant(value).is_some_and(|constant| constant >= 0);
        match self.get_definition(value) {
            Some((Op::ArrayLength, _)) => true,
            Some((Op::StructGet(_, field) | Op::ArrayGet(field), _)) => {
                matches!(field.storage, StorageType::I8 | StorageType::I16)
            }
            Some((Op::Numeric { opcode: Opcode::Band, .. }, args)) => {
                args.iter().copied().any(is_non_negative_constant)
            }
            _ => is_non_negative_constant(value),
        }
    }

    /// Returns whether the integer `value` is known not to be negative at the current point.
    fn is_non_negative(&self, value: Value) -> bool {
        if self.is_non_negative_by_definition(value) {
            return true;
        }
        let zero = self.constants.get(&(Op::Const(0), self.graph.value_types[value]));
        zero.is_some_and(|&zero| self.look_up_predicate(Predicate::SignedLess(value, zero)) == Some(false))
    }

    pub(super) fn assume_non_negative(&mut self, value: Value) {
        let zero = self.intern_constant(Op::Const(0), self.graph.value_types[value]);
        self.predicates.insert(&self.dominators, Predicate::SignedLess(value, zero), false);
    }

    /// Makes later instructions use `constant` instead of `value`. Does nothing unless `constant` is a
    /// constant and `value` is not.
    fn assume_equal(&mut self, value: Value, constant: Value) {
        let is_constant = |value| self.get_definition(value).is_some_and(|(op, _)| op.is_constant());
        if !is_constant(constant) || is_constant(value) {
            return;
        }
        let ty = self.graph.value_types[value];
        if let ValType::Ref(_) = ty {
            self.refine_type(constant, self.get_refined_type(value));
        } else if let Some((Op::Numeric { opcode: Opcode::Iadd, input, output }, &[base, offset])) =
            self.get_definition(value)
            && let Some(sum_bits) = self.get_constant_bits(constant)
            && let Some(offset_bits) = self.get_constant_bits(offset)
            && let Some(base_bits) = evaluate_arithmetic(Opcode::Isub, input, output, sum_bits, offset_bits)
        {
            // If `base + offset` is a known constant, so is `base`. In table-based virtual dispatch, a
            // method's index is its class's base index plus a constant, so a check of one method's index
            // determines the indices of the others.
            let base_constant = self.intern_constant(Op::Const(base_bits), ty);
            self.assume_equal(base, base_constant);
        }
        self.known_constants.insert(&self.dominators, value, constant);
    }

    /// Records that `condition` is nonzero if `is_true` is set, and zero otherwise.
    pub(super) fn assume_condition(&mut self, condition: Value, is_true: bool) {
        if let Some((predicate, polarity)) = self.get_predicate(condition) {
            let holds = is_true == polarity;
            self.predicates.insert(&self.dominators, predicate, holds);
            if holds {
                self.assume_implied_facts(predicate);
            }
        } else if let Some((Op::TypeTest(test), &[reference])) = self.get_definition(condition) {
            self.assume_type_test_result(reference, test, is_true);
        } else {
            self.predicates.insert(&self.dominators, Predicate::NotZero(condition), is_true);
        }
    }

    /// Records the bounds and the equalities that follow from `predicate` being true.
    fn assume_implied_facts(&mut self, predicate: Predicate) {
        match predicate {
            Predicate::UnsignedLess(index, length) => {
                // A lower bound is exclusive: `length` exceeds it.
                if let Some(lower_bound) = self.get_constant_bits(index) {
                    self.lower_bounds.insert(&self.dominators, length, lower_bound);
                } else if self.is_non_negative(length) {
                    self.assume_non_negative(index);
                }
            }
            Predicate::Equal(left, right) => {
                self.assume_equal(left, right);
                self.assume_equal(right, left);
            }
            _ => {}
        }
    }

    /// Records that `value` has passed `test` if `passes` is set, and has failed it otherwise.
    pub(super) fn assume_type_test_result(&mut self, value: Value, test: TypeTest, passes: bool) {
        let TypeTest { target_type, known_type, is_exact } = test;
        if passes {
            if is_exact {
                self.exact_types.insert(&self.dominators, value, target_type.heap);
            }
            self.refine_type(value, self.context.registry.meet_types(known_type, target_type));
        } else {
            let predicate = Predicate::HasType { value, target_type, is_exact };
            self.predicates.insert(&self.dominators, predicate, false);
            // A value that fails a test for a nullable type is not null.
            let nullable = known_type.nullable && !target_type.nullable;
            self.refine_type(value, RefType { nullable, ..known_type });
        }
    }
}
