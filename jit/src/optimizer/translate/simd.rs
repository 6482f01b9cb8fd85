//! Translates the SIMD operators. A `v128` has no lane type in the IR: lowering reinterprets it for each
//! operator.
//!
//! An operator that Cranelift lacks is expanded to the pattern that Cranelift's instruction selector matches.

use super::Translator;
use super::numeric::{StackOp, binary, conversion, fcmp, icmp, unary};
use crate::optimizer::ir::{Op, Value, to_value_type};
use crate::types::ValType;
use crate::x64;
use cranelift_codegen::ir::Opcode::{self, SwidenHigh, SwidenLow, UwidenHigh, UwidenLow};
use cranelift_codegen::ir::Type;
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32X4, F64X2, I8, I8X16, I16, I16X8, I32, I32X4, I64, I64X2};
use wasmparser::{MemArg, Operator};

/// Matches operators that differ only in their lane type. A row lists the forms that exist, in the order of
/// `$vector_types`, and their constructor, which receives the matching vector type as its last argument.
macro_rules! match_lane_types {
    ($operator:expr, $vector_types:expr, { $($($name:ident)* => $create_op:ident($arg:expr),)* }) => {
        match $operator {
            $($(Operator::$name)|* => {
                let column = [$(matches!($operator, Operator::$name)),*].iter().position(|&is_match| is_match);
                column.map(|column| $create_op($arg, $vector_types[column]))
            })*
            _ => None,
        }
    };
}

/// Returns the vector type with half as many lanes as `ty`, each twice as wide.
fn widen_lanes(ty: Type) -> Type {
    ty.merge_lanes().expect("the lanes can be widened")
}

/// `ty` is the type of the operand.
fn widen(opcode: Opcode, ty: Type) -> StackOp {
    conversion(opcode, ty, widen_lanes(ty))
}

/// `ty` is the type of the result.
fn narrow(opcode: Opcode, ty: Type) -> StackOp {
    (Op::Numeric { opcode, input: widen_lanes(ty), output: ty }, 2, ValType::V128)
}

fn splat(opcode: Opcode, ty: Type) -> StackOp {
    conversion(opcode, ty.lane_type(), ty)
}

/// Returns an operation that reduces a vector of type `ty` to an `i32`.
fn reduce(opcode: Opcode, ty: Type) -> StackOp {
    conversion(opcode, ty, I32)
}

fn decode_integer_operator(operator: &Operator) -> Option<StackOp> {
    match_lane_types!(operator, [I8X16, I16X8, I32X4, I64X2], {
        I8x16Splat I16x8Splat I32x4Splat I64x2Splat => splat(Opcode::Splat),
        I8x16Eq I16x8Eq I32x4Eq I64x2Eq => icmp(IntCC::Equal),
        I8x16Ne I16x8Ne I32x4Ne I64x2Ne => icmp(IntCC::NotEqual),
        I8x16LtS I16x8LtS I32x4LtS I64x2LtS => icmp(IntCC::SignedLessThan),
        I8x16GtS I16x8GtS I32x4GtS I64x2GtS => icmp(IntCC::SignedGreaterThan),
        I8x16LeS I16x8LeS I32x4LeS I64x2LeS => icmp(IntCC::SignedLessThanOrEqual),
        I8x16GeS I16x8GeS I32x4GeS I64x2GeS => icmp(IntCC::SignedGreaterThanOrEqual),
        I8x16LtU I16x8LtU I32x4LtU => icmp(IntCC::UnsignedLessThan),
        I8x16GtU I16x8GtU I32x4GtU => icmp(IntCC::UnsignedGreaterThan),
        I8x16LeU I16x8LeU I32x4LeU => icmp(IntCC::UnsignedLessThanOrEqual),
        I8x16GeU I16x8GeU I32x4GeU => icmp(IntCC::UnsignedGreaterThanOrEqual),
        I8x16Abs I16x8Abs I32x4Abs I64x2Abs => unary(Opcode::Iabs),
        I8x16Neg I16x8Neg I32x4Neg I64x2Neg => unary(Opcode::Ineg),
        I8x16Popcnt => unary(Opcode::Popcnt),
        I8x16AllTrue I16x8AllTrue I32x4AllTrue I64x2AllTrue => reduce(Opcode::VallTrue),
        I8x16Bitmask I16x8Bitmask I32x4Bitmask I64x2Bitmask => reduce(Opcode::VhighBits),
        I8x16Shl I16x8Shl I32x4Shl I64x2Shl => binary(Opcode::Ishl),
        I8x16ShrS I16x8ShrS I32x4ShrS I64x2ShrS => binary(Opcode::Sshr),
        I8x16ShrU I16x8ShrU I32x4ShrU I64x2ShrU => binary(Opcode::Ushr),
        I8x16Add I16x8Add I32x4Add I64x2Add => binary(Opcode::Iadd),
        I8x16Sub I16x8Sub I32x4Sub I64x2Sub => binary(Opcode::Isub),
        I8x16AddSatS I16x8AddSatS => binary(Opcode::SaddSat),
        I8x16AddSatU I16x8AddSatU => binary(Opcode::UaddSat),
        I8x16SubSatS I16x8SubSatS => binary(Opcode::SsubSat),
        I8x16SubSatU I16x8SubSatU => binary(Opcode::UsubSat),
        I8x16MinS I16x8MinS I32x4MinS => binary(Opcode::Smin),
        I8x16MinU I16x8MinU I32x4MinU => binary(Opcode::Umin),
        I8x16MaxS I16x8MaxS I32x4MaxS => binary(Opcode::Smax),
        I8x16MaxU I16x8MaxU I32x4MaxU => binary(Opcode::Umax),
        I8x16AvgrU I16x8AvgrU => binary(Opcode::AvgRound),
        I8x16NarrowI16x8S I16x8NarrowI32x4S => narrow(Opcode::Snarrow),
        I8x16NarrowI16x8U I16x8NarrowI32x4U => narrow(Opcode::Unarrow),
        I16x8ExtendLowI8x16S I32x4ExtendLowI16x8S I64x2ExtendLowI32x4S => widen(SwidenLow),
        I16x8ExtendLowI8x16U I32x4ExtendLowI16x8U I64x2ExtendLowI32x4U => widen(UwidenLow),
        I16x8ExtendHighI8x16S I32x4ExtendHighI16x8S I64x2ExtendHighI32x4S => widen(SwidenHigh),
        I16x8ExtendHighI8x16U I32x4ExtendHighI16x8U I64x2ExtendHighI32x4U => widen(UwidenHigh),
    })
}

fn decode_float_operator(operator: &Operator) -> Option<StackOp> {
    match_lane_types!(operator, [F32X4, F64X2], {
        F32x4Splat F64x2Splat => splat(Opcode::Splat),
        F32x4Eq F64x2Eq => fcmp(FloatCC::Equal),
        F32x4Ne F64x2Ne => fcmp(FloatCC::NotEqual),
        F32x4Lt F64x2Lt => fcmp(FloatCC::LessThan),
        F32x4Gt F64x2Gt => fcmp(FloatCC::GreaterThan),
        F32x4Le F64x2Le => fcmp(FloatCC::LessThanOrEqual),
        F32x4Ge F64x2Ge => fcmp(FloatCC::GreaterThanOrEqual),
        F32x4Abs F64x2Abs => unary(Opcode::Fabs),
        F32x4Neg F64x2Neg => unary(Opcode::Fneg),
        F32x4Ceil F64x2Ceil => unary(Opcode::Ceil),
        F32x4Floor F64x2Floor => unary(Opcode::Floor),
        F32x4Trunc F64x2Trunc => unary(Opcode::Trunc),
        F32x4Nearest F64x2Nearest => unary(Opcode::Nearest),
        F32x4Sqrt F64x2Sqrt => unary(Opcode::Sqrt),
        F32x4Add F64x2Add => binary(Opcode::Fadd),
        F32x4Sub F64x2Sub => binary(Opcode::Fsub),
        F32x4Mul F64x2Mul => binary(Opcode::Fmul),
        F32x4Div F64x2Div => binary(Opcode::Fdiv),
        F32x4Min F64x2Min => binary(Opcode::Fmin),
        F32x4Max F64x2Max => binary(Opcode::Fmax),
    })
}

fn decode_other_operator(operator: &Operator) -> Option<StackOp> {
    use Operator as W;
    let extract = |ty: Type, lane| (Op::ExtractLane(ty, lane), 1, to_value_type(ty.lane_type()));
    let replace = |ty, lane| (Op::InsertLane(ty, lane), 2, ValType::V128);
    Some(match *operator {
        W::V128Const { value } => (Op::VectorConst(*value.bytes()), 0, ValType::V128),
        W::V128Not => unary(Opcode::Bnot, I8X16),
        W::V128And => binary(Opcode::Band, I8X16),
        W::V128Or => binary(Opcode::Bor, I8X16),
        W::V128Xor => binary(Opcode::Bxor, I8X16),
        W::V128AnyTrue => reduce(Opcode::VanyTrue, I8X16),
        W::I8x16Shuffle { lanes } => (Op::Shuffle(lanes), 2, ValType::V128),
        W::I8x16Swizzle | W::I8x16RelaxedSwizzle => binary(Opcode::Swizzle, I8X16),
        W::I16x8Mul => binary(Opcode::Imul, I16X8),
        W::I32x4Mul => binary(Opcode::Imul, I32X4),
        W::I64x2Mul => binary(Opcode::Imul, I64X2),
        W::I16x8Q15MulrSatS | W::I16x8RelaxedQ15mulrS => binary(Opcode::SqmulRoundSat, I16X8),
        W::I8x16ExtractLaneU { lane } => extract(I8X16, lane),
        W::I16x8ExtractLaneU { lane } => extract(I16X8, lane),
        W::I32x4ExtractLane { lane } => extract(I32X4, lane),
        W::I64x2ExtractLane { lane } => extract(I64X2, lane),
        W::F32x4ExtractLane { lane } => extract(F32X4, lane),
        W::F64x2ExtractLane { lane } => extract(F64X2, lane),
        W::I8x16ReplaceLane { lane } => replace(I8X16, lane),
        W::I16x8ReplaceLane { lane } => replace(I16X8, lane),
        W::I32x4ReplaceLane { lane } => replace(I32X4, lane),
        W::I64x2ReplaceLane { lane } => replace(I64X2, lane),
        W::F32x4ReplaceLane { lane } => replace(F32X4, lane),
        W::F64x2ReplaceLane { lane } => replace(F64X2, lane),
        W::I32x4TruncSatF32x4S | W::I32x4RelaxedTruncF32x4S => {
            conversion(Opcode::FcvtToSintSat, F32X4, I32X4)
        }
        W::I32x4TruncSatF32x4U | W::I32x4RelaxedTruncF32x4U => {
            conversion(Opcode::FcvtToUintSat, F32X4, I32X4)
        }
        W::F32x4ConvertI32x4S => conversion(Opcode::FcvtFromSint, I32X4, F32X4),
        W::F32x4ConvertI32x4U => conversion(Opcode::FcvtFromUint, I32X4, F32X4),
        W::F32x4DemoteF64x2Zero => conversion(Opcode::Fvdemote, F64X2, F32X4),
        W::F64x2PromoteLowF32x4 => conversion(Opcode::FvpromoteLow, F32X4, F64X2),
        _ => return None,
    })
}

/// Decodes an operator that widens half of each operand and multiplies them. Returns the widening opcode and
/// the operands' type.
fn decode_extended_multiply(operator: &Operator) -> Option<(Opcode, Type)> {
    let make_pair = |opcode, ty| (opcode, ty);
    match_lane_types!(operator, [I8X16, I16X8, I32X4], {
        I16x8ExtMulLowI8x16S I32x4ExtMulLowI16x8S I64x2ExtMulLowI32x4S => make_pair(SwidenLow),
        I16x8ExtMulLowI8x16U I32x4ExtMulLowI16x8U I64x2ExtMulLowI32x4U => make_pair(UwidenLow),
        I16x8ExtMulHighI8x16S I32x4ExtMulHighI16x8S I64x2ExtMulHighI32x4S => make_pair(SwidenHigh),
        I16x8ExtMulHighI8x16U I32x4ExtMulHighI16x8U I64x2ExtMulHighI32x4U => make_pair(UwidenHigh),
    })
}

impl Translator<'_> {
    pub(super) fn translate_simd_operator(&mut self, operator: &Operator) -> bool {
        if let Some(stack_op) = decode_integer_operator(operator)
            .or_else(|| decode_float_operator(operator))
            .or_else(|| decode_other_operator(operator))
        {
            self.emit_stack_op(stack_op);
        } else if let Some(result) = self.translate_compound_simd_operator(operator) {
            self.operand_stack.push(result);
        } else {
            return self.translate_simd_memory_operator(operator);
        }
        true
    }

    /// Translates an operator that expands to several instructions, and returns its result.
    fn translate_compound_simd_operator(&mut self, operator: &Operator) -> Option<Value> {
        use Operator as W;
        if let Some((widening, ty)) = decode_extended_multiply(operator) {
            let operands = self.pop_operand_array();
            return Some(self.emit_extended_multiply(widening, ty, operands));
        }
        Some(match *operator {
            W::V128AndNot => {
                self.emit_stack_op(unary(Opcode::Bnot, I8X16));
                self.emit_stack_op(binary(Opcode::Band, I8X16));
                self.pop_operand()
            }
            W::V128Bitselect
            | W::I8x16RelaxedLaneselect
            | W::I16x8RelaxedLaneselect
            | W::I32x4RelaxedLaneselect
            | W::I64x2RelaxedLaneselect => {
                let [if_set, if_clear, mask] = self.pop_operand_array();
                self.emit_numeric_op(Opcode::Bitselect, I8X16, &[mask, if_set, if_clear])
            }
            W::I8x16ExtractLaneS { lane } => self.emit_signed_lane_extraction(I8X16, lane),
            W::I16x8ExtractLaneS { lane } => self.emit_signed_lane_extraction(I16X8, lane),
            // The last argument is `is_maximum`.
            W::F32x4PMin | W::F32x4RelaxedMin => self.emit_pseudo_min_max(F32X4, false),
            W::F64x2PMin | W::F64x2RelaxedMin => self.emit_pseudo_min_max(F64X2, false),
            W::F32x4PMax | W::F32x4RelaxedMax => self.emit_pseudo_min_max(F32X4, true),
            W::F64x2PMax | W::F64x2RelaxedMax => self.emit_pseudo_min_max(F64X2, true),
            // The last argument is `negates_product`.
            W::F32x4RelaxedMadd => self.emit_multiply_add(F32X4, false),
            W::F64x2RelaxedMadd => self.emit_multiply_add(F64X2, false),
            W::F32x4RelaxedNmadd => self.emit_multiply_add(F32X4, true),
            W::F64x2RelaxedNmadd => self.emit_multiply_add(F64X2, true),
            W::I16x8ExtAddPairwiseI8x16S => self.emit_pairwise_add([SwidenLow, SwidenHigh], I8X16),
            W::I16x8ExtAddPairwiseI8x16U => self.emit_pairwise_add([UwidenLow, UwidenHigh], I8X16),
            W::I32x4ExtAddPairwiseI16x8S => self.emit_pairwise_add([SwidenLow, SwidenHigh], I16X8),
            W::I32x4ExtAddPairwiseI16x8U => self.emit_pairwise_add([UwidenLow, UwidenHigh], I16X8),
            W::I32x4DotI16x8S => self.emit_dot_product(I16X8),
            W::I16x8RelaxedDotI8x16I7x16S => self.emit_dot_product(I8X16),
            W::I32x4RelaxedDotI8x16I7x16AddS => {
                let addend = self.pop_operand();
                let products = self.emit_dot_product(I8X16);
                self.operand_stack.push(products);
                let sums = self.emit_pairwise_add([SwidenLow, SwidenHigh], I16X8);
                self.emit_numeric_op(Opcode::Iadd, I32X4, &[sums, addend])
            }
            W::F64x2ConvertLowI32x4S => self.emit_low_lane_conversion(SwidenLow, Opcode::FcvtFromSint),
            W::F64x2ConvertLowI32x4U => self.emit_low_lane_conversion(UwidenLow, Opcode::FcvtFromUint),
            W::I32x4TruncSatF64x2SZero | W::I32x4RelaxedTruncF64x2SZero => {
                self.emit_truncation_to_low_lanes(Opcode::FcvtToSintSat, Opcode::Snarrow)
            }
            W::I32x4TruncSatF64x2UZero | W::I32x4RelaxedTruncF64x2UZero => {
                self.emit_truncation_to_low_lanes(Opcode::FcvtToUintSat, Opcode::Uunarrow)
            }
            _ => return None,
        })
    }

    fn emit_signed_lane_extraction(&mut self, ty: Type, lane: u8) -> Value {
        let vector = self.pop_operand();
        let bits = self.emit_value(Op::ExtractLane(ty, lane), &[vector], ValType::I32);
        self.emit_conversion(Opcode::Sextend, ty.lane_type(), I32, &[bits])
    }

    /// Computes `second < first ? second : first` for each lane, or `first < second ? second : first` if
    /// `is_maximum` is set.
    fn emit_pseudo_min_max(&mut self, ty: Type, is_maximum: bool) -> Value {
        let [first, second] = self.pop_operand_array();
        let compared = if is_maximum { [first, second] } else { [second, first] };
        let mask = self.emit_value(Op::Fcmp(FloatCC::LessThan, ty), &compared, ValType::V128);
        self.emit_numeric_op(Opcode::Bitselect, ty, &[mask, second, first])
    }

    fn emit_multiply_add(&mut self, ty: Type, negates_product: bool) -> Value {
        let [left, right, addend] = self.pop_operand_array();
        let left = if negates_product { self.emit_numeric_op(Opcode::Fneg, ty, &[left]) } else { left };
        if x64::has_fused_multiply_add() {
            return self.emit_numeric_op(Opcode::Fma, ty, &[left, right, addend]);
        }
        let product = self.emit_numeric_op(Opcode::Fmul, ty, &[left, right]);
        self.emit_numeric_op(Opcode::Fadd, ty, &[product, addend])
    }

    fn emit_extended_multiply(&mut self, widening: Opcode, ty: Type, operands: [Value; 2]) -> Value {
        let widened_type = widen_lanes(ty);
        let halves = operands.map(|operand| self.emit_conversion(widening, ty, widened_type, &[operand]));
        self.emit_numeric_op(Opcode::Imul, widened_type, &halves)
    }

    fn emit_pairwise_add(&mut self, widenings: [Opcode; 2], ty: Type) -> Value {
        let vector = self.pop_operand();
        let widened_type = widen_lanes(ty);
        let halves = widenings.map(|widening| self.emit_conversion(widening, ty, widened_type, &[vector]));
        self.emit_numeric_op(Opcode::IaddPairwise, widened_type, &halves)
    }

    fn emit_dot_product(&mut self, ty: Type) -> Value {
        let operands = self.pop_operand_array();
        let products =
            [SwidenLow, SwidenHigh].map(|widening| self.emit_extended_multiply(widening, ty, operands));
        self.emit_numeric_op(Opcode::IaddPairwise, widen_lanes(ty), &products)
    }

    /// Widens the two low `i32` lanes with `widening`, and converts them to `f64` with `opcode`.
    fn emit_low_lane_conversion(&mut self, widening: Opcode, opcode: Opcode) -> Value {
        self.emit_stack_op(widen(widening, I32X4));
        self.emit_stack_op(conversion(opcode, I64X2, F64X2));
        self.pop_operand()
    }

    /// Converts two `f64` lanes to integers with `opcode`, and narrows them into the two low `i32` lanes with
    /// `narrowing`.
    fn emit_truncation_to_low_lanes(&mut self, opcode: Opcode, narrowing: Opcode) -> Value {
        let vector = self.pop_operand();
        self.emit_value(Op::TruncateToLow { opcode, narrowing }, &[vector], ValType::V128)
    }

    fn translate_simd_memory_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        match *operator {
            W::V128Load { memarg } => self.translate_load(memarg, I8X16),
            W::V128Store { memarg } => self.translate_store(memarg, I8X16),
            W::V128Load8Splat { memarg } => self.translate_extending_load(memarg, Opcode::Splat, I8, I8X16),
            W::V128Load16Splat { memarg } => self.translate_extending_load(memarg, Opcode::Splat, I16, I16X8),
            W::V128Load32Splat { memarg } => self.translate_extending_load(memarg, Opcode::Splat, I32, I32X4),
            W::V128Load64Splat { memarg } => self.translate_extending_load(memarg, Opcode::Splat, I64, I64X2),
            W::V128Load32Zero { memarg } => {
                self.translate_extending_load(memarg, Opcode::ScalarToVector, I32, I32X4)
            }
            W::V128Load64Zero { memarg } => {
                self.translate_extending_load(memarg, Opcode::ScalarToVector, I64, I64X2)
            }
            W::V128Load8x8S { memarg } => self.translate_widening_load(memarg, SwidenLow, I8X16),
            W::V128Load8x8U { memarg } => self.translate_widening_load(memarg, UwidenLow, I8X16),
            W::V128Load16x4S { memarg } => self.translate_widening_load(memarg, SwidenLow, I16X8),
            W::V128Load16x4U { memarg } => self.translate_widening_load(memarg, UwidenLow, I16X8),
            W::V128Load32x2S { memarg } => self.translate_widening_load(memarg, SwidenLow, I32X4),
            W::V128Load32x2U { memarg } => self.translate_widening_load(memarg, UwidenLow, I32X4),
            W::V128Load8Lane { memarg, lane } => self.translate_lane_load(memarg, I8X16, lane),
            W::V128Load16Lane { memarg, lane } => self.translate_lane_load(memarg, I16X8, lane),
            W::V128Load32Lane { memarg, lane } => self.translate_lane_load(memarg, I32X4, lane),
            W::V128Load64Lane { memarg, lane } => self.translate_lane_load(memarg, I64X2, lane),
            W::V128Store8Lane { memarg, lane } => self.translate_lane_store(memarg, I8X16, lane),
            W::V128Store16Lane { memarg, lane } => self.translate_lane_store(memarg, I16X8, lane),
            W::V128Store32Lane { memarg, lane } => self.translate_lane_store(memarg, I32X4, lane),
            W::V128Store64Lane { memarg, lane } => self.translate_lane_store(memarg, I64X2, lane),
            _ => return false,
        }
        true
    }

    fn translate_widening_load(&mut self, memarg: MemArg, widening: Opcode, ty: Type) {
        self.translate_extending_load(memarg, Opcode::ScalarToVector, I64, I64X2);
        self.emit_stack_op(widen(widening, ty));
    }

    fn translate_lane_load(&mut self, memarg: MemArg, ty: Type, lane: u8) {
        let vector = self.pop_operand();
        self.translate_load(memarg, ty.lane_type());
        let value = self.pop_operand();
        self.emit_and_push(Op::InsertLane(ty, lane), &[vector, value], ValType::V128);
    }

    fn translate_lane_store(&mut self, memarg: MemArg, ty: Type, lane: u8) {
        self.emit_stack_op((Op::ExtractLane(ty, lane), 1, to_value_type(ty.lane_type())));
        self.translate_store(memarg, ty.lane_type());
    }
}
