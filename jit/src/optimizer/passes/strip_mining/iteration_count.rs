//! Emits the number of iterations that are known to pass a loop's range checks. The arithmetic has 64 bits, so
//! that it cannot overflow.

use crate::optimizer::ir::{BlockBuilder, Value};
use crate::optimizer::passes::induction::{Limit, RangeCheck};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};

/// Emits a distance that the value of `check` can move from its first value, exclusive, with the check still
/// passing. The distance is not positive if the check fails at once.
fn emit_passing_distance(builder: &mut BlockBuilder, check: &RangeCheck) -> Value {
    let &RangeCheck { condition, step, .. } = check;
    let value = builder.emit_with_constant(Opcode::Iadd, I32, check.value, check.offset.into());
    let limit = match check.limit {
        Limit::Value(limit) => limit,
        Limit::Constant(limit) => builder.emit_constant(I32, limit.into()),
    };
    let emit_distance = |builder: &mut BlockBuilder, ty, start, end| {
        if step > 0 {
            builder.emit_binary(Opcode::Isub, ty, end, start)
        } else {
            builder.emit_binary(Opcode::Isub, ty, start, end)
        }
    };
    if condition == IntCC::NotEqual {
        let distance = emit_distance(builder, I32, value, limit);
        return builder.emit_conversion(Opcode::Uextend, I32, I64, distance);
    }
    let is_signed = condition != condition.unsigned();
    let extension = if is_signed { Opcode::Sextend } else { Opcode::Uextend };
    let start = builder.emit_conversion(extension, I32, I64, value);
    if check.ends_loop() {
        let end = builder.emit_conversion(extension, I32, I64, limit);
        let distance = emit_distance(builder, I64, start, end);
        let is_inclusive = condition != condition.without_equal();
        return builder.emit_with_constant(Opcode::Iadd, I64, distance, is_inclusive.into());
    }
    // The value moves away from the limit, so a check that passes now does so until the value wraps around.
    let wraparound_point = match (is_signed, step > 0) {
        (true, true) => i64::from(i32::MAX) + 1,
        (true, false) => i64::from(i32::MIN) - 1,
        (false, true) => i64::from(u32::MAX) + 1,
        (false, false) => -1,
    };
    let end = builder.emit_constant(I64, wraparound_point);
    let distance = emit_distance(builder, I64, start, end);
    let passes = builder.emit_comparison(condition, I32, value, limit);
    let zero = builder.emit_constant(I64, 0);
    builder.emit_select(passes, distance, zero)
}

/// Emits an `i64` number of iterations, at most `max_iterations`, that all pass `checks`. It is a multiple of
/// `unroll_factor`, and may be negative. The operands of `checks` must have their values for the first iteration.
pub(super) fn emit_iteration_count(
    builder: &mut BlockBuilder,
    checks: &[RangeCheck],
    max_iterations: u32,
    unroll_factor: u32,
) -> Value {
    debug_assert!(unroll_factor.is_power_of_two());
    let mut iteration_count = builder.emit_constant(I64, max_iterations.into());
    for check in checks {
        // The iterations are `distance / |step|`, rounded up. Rounding the divisor up to a power of two allows a
        // shift, and can only shorten the strip.
        let divisor = i64::from(check.step.unsigned_abs().next_power_of_two());
        let distance = emit_passing_distance(builder, check);
        let rounded_distance = builder.emit_with_constant(Opcode::Iadd, I64, distance, divisor - 1);
        let passing_count =
            builder.emit_with_constant(Opcode::Sshr, I64, rounded_distance, divisor.ilog2().into());
        iteration_count = builder.emit_binary(Opcode::Smin, I64, iteration_count, passing_count);
    }
    builder.emit_with_constant(Opcode::Band, I64, iteration_count, -i64::from(unroll_factor))
}
