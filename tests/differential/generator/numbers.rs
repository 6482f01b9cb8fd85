//! Generates numeric expressions and conditions.
//!
//! Each method returns WebAssembly text. `depth`, the last argument of the expression generators, limits
//! further nesting. `draw_bool` takes a percentage. `should_allow_trap` occasionally returns true.

use super::body::FunctionGenerator;
use super::choose_item;
use super::types::{HeapType, Type};
use fastrand::Rng;

const INTEGER_COMPARISONS: [&str; 10] =
    ["eq", "ne", "lt_s", "lt_u", "le_s", "le_u", "gt_s", "gt_u", "ge_s", "ge_u"];
const FLOAT_COMPARISONS: [&str; 4] = ["lt", "ge", "eq", "ne"];
/// `add` is listed twice to double its frequency.
const INTEGER_OPERATORS: [&str; 11] =
    ["add", "add", "sub", "mul", "and", "or", "xor", "shl", "shr_s", "shr_u", "rotl"];
const DIVISION_OPERATORS: [&str; 3] = ["div_u", "rem_u", "rem_s"];
const FLOAT_OPERATORS: [&str; 6] = ["add", "sub", "mul", "div", "min", "max"];
/// Values at the limits of the packed types, `i31` and `i32`.
const BOUNDARY_VALUES: [i64; 11] =
    [-1, 127, 128, 255, 256, 32768, 65535, 1 << 30, i32::MAX as i64, i32::MIN as i64, 1 << 32];

/// Generates a `const` instruction of the numeric type `ty`.
pub fn generate_constant(rng: &mut Rng, ty: Type) -> String {
    debug_assert!(!ty.is_reference());
    let value = match rng.u32(..10) {
        0..2 => 0,
        2..7 => rng.i64(1..10),
        7..9 => *choose_item(rng, &BOUNDARY_VALUES),
        _ => rng.i64(..),
    };
    match ty {
        Type::I32 => format!("(i32.const {})", value as i32),
        Type::I64 => format!("(i64.const {value})"),
        _ => {
            let fraction = choose_item(rng, &["", ".5"]);
            format!("({ty}.const {}{fraction})", value as i32)
        }
    }
}

impl FunctionGenerator<'_> {
    pub fn generate_number(&mut self, ty: Type, depth: u32) -> String {
        let Some(depth) = depth.checked_sub(1) else {
            return self.generate_variable_read(ty).unwrap_or_else(|| generate_constant(self.rng, ty));
        };
        match self.rng.u32(..12) {
            0..3 => self.generate_arithmetic(ty, depth),
            3 => self.generate_conversion(ty, depth),
            4 if ty == Type::I32 => self.generate_condition(depth),
            _ => self.generate_computed_value(ty, depth).unwrap_or_else(|| self.generate_number(ty, 0)),
        }
    }

    fn generate_arithmetic(&mut self, ty: Type, depth: u32) -> String {
        let left = self.generate_number(ty, depth);
        let mut right = self.generate_number(ty, depth);
        let operators: &[&str] = if matches!(ty, Type::F32 | Type::F64) {
            &FLOAT_OPERATORS
        } else if self.draw_bool(10) {
            // Setting the divisor's low bit makes it nonzero.
            if !self.should_allow_trap() {
                right = format!("({ty}.or {right} ({ty}.const 1))");
            }
            &DIVISION_OPERATORS
        } else {
            &INTEGER_OPERATORS
        };
        let operator = choose_item(self.rng, operators);
        format!("({ty}.{operator} {left} {right})")
    }

    fn generate_conversion(&mut self, ty: Type, depth: u32) -> String {
        let conversions: &[_] = match ty {
            Type::I32 => &[
                ("i32.wrap_i64", Type::I64),
                ("i32.extend8_s", Type::I32),
                ("i32.extend16_s", Type::I32),
                ("i32.trunc_sat_f64_s", Type::F64),
                ("i31.get_s", Type::Ref(HeapType::I31)),
                ("i31.get_u", Type::Ref(HeapType::I31)),
            ],
            Type::I64 => &[
                ("i64.extend_i32_s", Type::I32),
                ("i64.extend_i32_u", Type::I32),
                ("i64.extend32_s", Type::I64),
            ],
            Type::F32 => &[("f32.convert_i32_s", Type::I32), ("f32.demote_f64", Type::F64)],
            _ => &[("f64.convert_i64_s", Type::I64), ("f64.promote_f32", Type::F32)],
        };
        let (operator, operand_type) = *choose_item(self.rng, conversions);
        format!("({operator} {})", self.generate_value(operand_type, depth))
    }

    /// Generates an `i32` expression that is zero or one.
    pub fn generate_condition(&mut self, depth: u32) -> String {
        let inner_depth = depth.saturating_sub(1);
        // The last four cases need a further level of nesting.
        let case_count = if depth == 0 { 11 } else { 15 };
        match self.rng.u32(..case_count) {
            0..4 => {
                let ty = *choose_item(self.rng, &[Type::I32, Type::I32, Type::I32, Type::I64]);
                let left = self.generate_number(ty, depth);
                let right = self.generate_number(ty, 0);
                let comparison = choose_item(self.rng, &INTEGER_COMPARISONS);
                format!("({ty}.{comparison} {left} {right})")
            }
            4 => format!("(i32.and {} (i32.const 1))", self.generate_number(Type::I32, depth)),
            5 => self.generate_rare_condition(),
            // `$step` is the argument of the current `run` call, and increases with each call. This condition
            // therefore becomes true in a later call, which makes the earlier profile feedback stale.
            6 => format!("(i32.gt_u (global.get $step) (i32.const {}))", self.rng.u32(..6)),
            7 => {
                let (reference, _) = self.generate_any_reference(depth);
                format!("(ref.is_null {reference})")
            }
            8 => {
                let (left, ty) = self.generate_any_reference(depth);
                let right = self.generate_reference(ty, inner_depth);
                format!("(ref.eq {left} {right})")
            }
            9 | 10 => {
                let (reference, ty) = self.generate_any_reference(depth);
                format!("(ref.test {} {reference})", self.choose_cast_target(ty))
            }
            11 => format!("(i32.eqz {})", self.generate_condition(inner_depth)),
            12 => {
                let operands = self.generate_values(&[Type::F64; 2], inner_depth);
                format!("(f64.{} {operands})", choose_item(self.rng, &FLOAT_COMPARISONS))
            }
            // A short-circuit operator.
            _ => {
                let left = self.generate_condition(inner_depth);
                let right = self.generate_condition(inner_depth);
                let mut arms = [right, format!("(i32.const {})", self.rng.u32(..2))];
                self.rng.shuffle(&mut arms);
                let [then_arm, else_arm] = arms;
                format!("(if (result i32) {left} (then {then_arm}) (else {else_arm}))")
            }
        }
    }

    /// Generates a condition that is rarely true, and so is often true for the first time in optimized code.
    /// `$condition_count` counts the evaluations of all such conditions.
    pub fn generate_rare_condition(&mut self) -> String {
        let period = choose_item(self.rng, &[5, 13, 47, 211]);
        format!(
            "(global.set $condition_count (i32.add (global.get $condition_count) (i32.const 1))) \
             (i32.eqz (i32.rem_u (global.get $condition_count) (i32.const {period})))"
        )
    }

    /// Generates an index that is often, but not always, within the bounds of an array.
    pub fn generate_index(&mut self) -> String {
        let index_kind = self.rng.u32(..8);
        let counter = self.choose_variable(|variable| variable.is_counter);
        match (index_kind, counter) {
            (0..3, Some(counter)) => counter.format_read(),
            (0..5, _) => format!("(i32.const {})", self.rng.u32(..3)),
            (5, _) => self.generate_number(Type::I32, 0),
            _ => format!("(i32.rem_s {} (i32.const 7))", self.generate_number(Type::I32, 1)),
        }
    }
}
