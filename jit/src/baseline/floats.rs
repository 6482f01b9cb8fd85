//! Floating-point arithmetic, comparisons and conversions, in SSE 4.1.

use super::BaselineCompiler;
use super::assembler::{Condition, FLOAT_SCRATCH, Register, SCRATCH};
use super::operands::{Location, is_64_bit};
use crate::abi::Trap;
use crate::types::ValType::{self, F32, F64, I32, I64};
use wasmparser::Operator;

/// The immediates of `roundss` and `roundsd`.
const ROUND_TO_NEAREST: u8 = 0;
const ROUND_DOWN: u8 = 1;
const ROUND_UP: u8 = 2;
const ROUND_TOWARD_ZERO: u8 = 3;

const TWO_POW_63: f64 = (1u64 << 63) as f64;

/// An integer type that a float is truncated to.
struct IntegerRange {
    ty: ValType,
    /// The floats between these bounds, exclusive, truncate to a value of the type.
    lower_bound: f64,
    upper_bound: f64,
    /// The bit patterns of the type's minimum and maximum, which a saturating truncation clamps to.
    min_bits: u64,
    max_bits: u64,
}

const SIGNED_32: IntegerRange = IntegerRange {
    ty: I32,
    lower_bound: i32::MIN as f64 - 1.0,
    upper_bound: i32::MAX as f64 + 1.0,
    min_bits: i32::MIN as u32 as u64,
    max_bits: i32::MAX as u64,
};
const UNSIGNED_32: IntegerRange = IntegerRange {
    ty: I32,
    lower_bound: -1.0,
    upper_bound: u32::MAX as f64 + 1.0,
    min_bits: 0,
    max_bits: u32::MAX as u64,
};
const SIGNED_64: IntegerRange = IntegerRange {
    ty: I64,
    lower_bound: (-TWO_POW_63).next_down(),
    upper_bound: TWO_POW_63,
    min_bits: i64::MIN as u64,
    max_bits: i64::MAX as u64,
};
const UNSIGNED_64: IntegerRange = IntegerRange {
    ty: I64,
    lower_bound: -1.0,
    upper_bound: 2.0 * TWO_POW_63,
    min_bits: 0,
    max_bits: u64::MAX,
};

macro_rules! apply_binary {
    ($compiler:ident, $ty:expr, $single:ident | $double:ident) => {{
        let right = $compiler.pop_register();
        let left = $compiler.pop_register();
        emit_sized!($compiler.assembler, $ty == F64, $single | $double(left, right));
        $compiler.push_register($ty, left);
    }};
}

fn get_sign_mask(ty: ValType) -> u64 {
    1 << (ty.size() * 8 - 1)
}

impl BaselineCompiler<'_> {
    /// Returns `false`, and emits nothing, if `operator` is not a floating-point operator.
    pub(super) fn compile_float_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        let Some(top) = self.operands.stack.last() else { return false };
        let ty = top.ty;
        match operator {
            W::F32Add | W::F64Add => apply_binary!(self, ty, addss_a | addsd_a),
            W::F32Sub | W::F64Sub => apply_binary!(self, ty, subss_a | subsd_a),
            W::F32Mul | W::F64Mul => apply_binary!(self, ty, mulss_a | mulsd_a),
            W::F32Div | W::F64Div => apply_binary!(self, ty, divss_a | divsd_a),
            W::F32Min | W::F64Min => self.compile_min_or_max(ty, true),
            W::F32Max | W::F64Max => self.compile_min_or_max(ty, false),
            W::F32Copysign | W::F64Copysign => self.compile_copysign(ty),
            W::F32Abs | W::F64Abs => {
                let value = self.load_top_operand();
                self.assembler.load_constant(FLOAT_SCRATCH, get_sign_mask(ty) - 1);
                emit!(self.assembler, andps_a(value, FLOAT_SCRATCH));
            }
            W::F32Neg | W::F64Neg => {
                let value = self.load_top_operand();
                self.assembler.load_constant(FLOAT_SCRATCH, get_sign_mask(ty));
                emit!(self.assembler, xorps_a(value, FLOAT_SCRATCH));
            }
            W::F32Sqrt | W::F64Sqrt => {
                let value = self.load_top_operand();
                emit_sized!(self.assembler, ty == F64, sqrtss_a | sqrtsd_a(value, value));
            }
            W::F32Nearest | W::F64Nearest => self.compile_rounding(ty, ROUND_TO_NEAREST),
            W::F32Floor | W::F64Floor => self.compile_rounding(ty, ROUND_DOWN),
            W::F32Ceil | W::F64Ceil => self.compile_rounding(ty, ROUND_UP),
            W::F32Trunc | W::F64Trunc => self.compile_rounding(ty, ROUND_TOWARD_ZERO),
            W::F32Eq | W::F64Eq => self.compile_equality(ty, Condition::NotEqual),
            W::F32Ne | W::F64Ne => self.compile_equality(ty, Condition::Equal),
            W::F32Gt | W::F64Gt => self.compile_ordering(ty, Condition::Above, false),
            W::F32Ge | W::F64Ge => self.compile_ordering(ty, Condition::AboveOrEqual, false),
            W::F32Lt | W::F64Lt => self.compile_ordering(ty, Condition::Above, true),
            W::F32Le | W::F64Le => self.compile_ordering(ty, Condition::AboveOrEqual, true),
            W::F32DemoteF64 | W::F64PromoteF32 => {
                let value = self.pop_register();
                emit_sized!(self.assembler, ty == F64, cvtss2sd_a | cvtsd2ss_a(value, value));
                self.push_register(if ty == F64 { F32 } else { F64 }, value);
            }
            W::I32ReinterpretF32 | W::I64ReinterpretF64 => {
                let value = self.pop_register();
                let result = self.allocate_register(I64);
                emit_sized!(self.assembler, ty == F64, movd_b | movq_b(result, value));
                self.push_register(if ty == F64 { I64 } else { I32 }, result);
            }
            W::F32ReinterpretI32 | W::F64ReinterpretI64 => {
                let value = self.pop_register();
                let result = self.allocate_register(F64);
                emit!(self.assembler, movq_a(result, value));
                self.push_register(if ty == I64 { F64 } else { F32 }, result);
            }
            W::F32ConvertI32S | W::F32ConvertI64S => self.compile_conversion(F32, true),
            W::F64ConvertI32S | W::F64ConvertI64S => self.compile_conversion(F64, true),
            W::F32ConvertI32U | W::F32ConvertI64U => self.compile_conversion(F32, false),
            W::F64ConvertI32U | W::F64ConvertI64U => self.compile_conversion(F64, false),
            W::I32TruncF32S | W::I32TruncF64S => self.compile_truncation(&SIGNED_32, false),
            W::I32TruncF32U | W::I32TruncF64U => self.compile_truncation(&UNSIGNED_32, false),
            W::I64TruncF32S | W::I64TruncF64S => self.compile_truncation(&SIGNED_64, false),
            W::I64TruncF32U | W::I64TruncF64U => self.compile_truncation(&UNSIGNED_64, false),
            W::I32TruncSatF32S | W::I32TruncSatF64S => self.compile_truncation(&SIGNED_32, true),
            W::I32TruncSatF32U | W::I32TruncSatF64U => self.compile_truncation(&UNSIGNED_32, true),
            W::I64TruncSatF32S | W::I64TruncSatF64S => self.compile_truncation(&SIGNED_64, true),
            W::I64TruncSatF32U | W::I64TruncSatF64U => self.compile_truncation(&UNSIGNED_64, true),
            _ => return false,
        }
        true
    }

    fn compile_rounding(&mut self, ty: ValType, mode: u8) {
        let value = self.load_top_operand();
        emit_sized!(self.assembler, ty == F64, roundss_rmi | roundsd_rmi(value, value, mode));
    }

    fn compile_copysign(&mut self, ty: ValType) {
        let sign = self.pop_register();
        let magnitude = self.load_top_operand();
        // Flips the sign of `magnitude` if the two signs differ.
        self.assembler.load_constant(FLOAT_SCRATCH, get_sign_mask(ty));
        emit!(self.assembler, xorps_a(sign, magnitude));
        emit!(self.assembler, andps_a(sign, FLOAT_SCRATCH));
        emit!(self.assembler, xorps_a(magnitude, sign));
    }

    /// The processor's instructions return their second operand for a NaN and for two zeros, unlike Wasm's.
    fn compile_min_or_max(&mut self, ty: ValType, is_min: bool) {
        let right = self.pop_register();
        let left = self.load_top_operand();
        let [unordered, unequal, done] = [(); 3].map(|()| self.assembler.create_label());
        emit_sized!(self.assembler, ty == F64, ucomiss_a | ucomisd_a(left, right));
        self.assembler.jump_if(Condition::Unordered, unordered);
        self.assembler.jump_if(Condition::NotEqual, unequal);
        // Equal values differ at most in the sign of zero.
        if is_min {
            emit!(self.assembler, orps_a(left, right));
        } else {
            emit!(self.assembler, andps_a(left, right));
        }
        self.assembler.jump(done);
        self.assembler.bind(unordered);
        // The sum is a quiet NaN.
        emit_sized!(self.assembler, ty == F64, addss_a | addsd_a(left, right));
        self.assembler.jump(done);
        self.assembler.bind(unequal);
        if is_min {
            emit_sized!(self.assembler, ty == F64, minss_a | minsd_a(left, right));
        } else {
            emit_sized!(self.assembler, ty == F64, maxss_a | maxsd_a(left, right));
        }
        self.assembler.bind(done);
    }

    /// Compiles `eq` or `ne`. `condition` compares the flag "ordered and equal" with zero, so it is `NotEqual`
    /// for `eq`, and `Equal` for `ne`.
    fn compile_equality(&mut self, ty: ValType, condition: Condition) {
        let right = self.pop_register();
        let left = self.pop_register();
        let is_equal = self.allocate_register(I32);
        emit_sized!(self.assembler, ty == F64, ucomiss_a | ucomisd_a(left, right));
        self.assembler.set_from_condition(is_equal, Condition::Equal);
        self.assembler.set_from_condition(SCRATCH, Condition::Ordered);
        emit!(self.assembler, testl_mr(is_equal, SCRATCH));
        self.push(I32, Location::Flags(condition));
    }

    /// Only the "above" conditions are false for a NaN, so "less" swaps the operands.
    fn compile_ordering(&mut self, ty: ValType, condition: Condition, is_swapped: bool) {
        let right = self.pop_register();
        let left = self.pop_register();
        let [first, second] = if is_swapped { [right, left] } else { [left, right] };
        emit_sized!(self.assembler, ty == F64, ucomiss_a | ucomisd_a(first, second));
        self.push(I32, Location::Flags(condition));
    }

    fn compile_conversion(&mut self, result_type: ValType, is_signed: bool) {
        let operand = self.pop();
        let value = self.move_to_register(operand);
        let result = self.allocate_register(result_type);
        let is_double = result_type == F64;
        if is_signed && operand.ty == I32 {
            emit!(self.assembler, movslq_rm(value, value));
        }
        // The conversion writes only part of its register, so clearing it breaks a false dependency.
        emit!(self.assembler, xorps_a(result, result));
        emit_sized!(self.assembler, is_double, cvtsi2ssq_a | cvtsi2sdq_a(result, value));
        if !is_signed && operand.ty == I64 {
            let done = self.assembler.create_label();
            emit!(self.assembler, testq_mr(value, value));
            self.assembler.jump_if(Condition::NotNegative, done);
            // Converts half of the value, and doubles that. The lowest bit is kept for correct rounding.
            self.assembler.move_register(SCRATCH, value);
            emit!(self.assembler, shrq_mi(value, 1u8));
            emit!(self.assembler, andl_mi(SCRATCH, 1));
            emit!(self.assembler, orq_rm(value, SCRATCH));
            emit_sized!(self.assembler, is_double, cvtsi2ssq_a | cvtsi2sdq_a(result, value));
            emit_sized!(self.assembler, is_double, addss_a | addsd_a(result, result));
            self.assembler.bind(done);
        }
        self.push_register(result_type, result);
    }

    fn compare_with_constant(&mut self, value: Register, constant: f64) {
        self.assembler.load_constant(FLOAT_SCRATCH, constant.to_bits());
        emit!(self.assembler, ucomisd_a(value, FLOAT_SCRATCH));
    }

    fn compile_truncation(&mut self, range: &IntegerRange, is_saturating: bool) {
        let operand = self.pop();
        let value = self.move_to_register(operand);
        let result = self.allocate_register(range.ty);
        if operand.ty == F32 {
            emit!(self.assembler, cvtss2sd_a(value, value));
        }
        let done = self.assembler.create_label();
        let exit_if = |compiler: &mut Self, condition, saturated_bits, trap| {
            if is_saturating {
                compiler.assembler.load_constant(result, saturated_bits);
                compiler.assembler.jump_if(condition, done);
            } else {
                compiler.emit_trap_if(condition, trap);
            }
        };
        self.compare_with_constant(value, range.lower_bound);
        exit_if(self, Condition::Unordered, 0, Trap::BadConversion);
        exit_if(self, Condition::BelowOrEqual, range.min_bits, Trap::IntegerOverflow);
        self.compare_with_constant(value, range.upper_bound);
        exit_if(self, Condition::AboveOrEqual, range.max_bits, Trap::IntegerOverflow);
        emit!(self.assembler, cvttsd2si_aq(result, value));
        if !is_64_bit(range.ty) {
            emit!(self.assembler, movl_rm(result, result));
        } else if range.upper_bound > TWO_POW_63 {
            // For a value of 2^63 or more, `result` is now 2^63. The excess over 2^63 is converted and added.
            self.compare_with_constant(value, TWO_POW_63);
            self.assembler.jump_if(Condition::Below, done);
            emit!(self.assembler, subsd_a(value, FLOAT_SCRATCH));
            emit!(self.assembler, cvttsd2si_aq(SCRATCH, value));
            emit!(self.assembler, orq_rm(result, SCRATCH));
        }
        self.assembler.bind(done);
        self.push_register(range.ty, result);
    }
}
