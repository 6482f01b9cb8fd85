//! Translates scalar arithmetic, with tables from Wasm's operators to Cranelift's.

use super::Translator;
use crate::optimizer::ir::{Op, to_value_type};
use crate::types::ValType;
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F64, I8, I16, I32, I64};
use cranelift_codegen::ir::{Opcode, Type};
use wasmparser::Operator;

/// A tuple of an operation, the number of operands that it pops, and the type of the result that it pushes.
/// The constructors below have short names, to keep the operator tables compact.
pub(super) type StackOp = (Op, usize, ValType);

pub(super) fn conversion(opcode: Opcode, input: Type, output: Type) -> StackOp {
    (Op::Numeric { opcode, input, output }, 1, to_value_type(output))
}

pub(super) fn unary(opcode: Opcode, ty: Type) -> StackOp {
    conversion(opcode, ty, ty)
}

pub(super) fn binary(opcode: Opcode, ty: Type) -> StackOp {
    (Op::Numeric { opcode, input: ty, output: ty }, 2, to_value_type(ty))
}

fn get_comparison_result_type(ty: Type) -> ValType {
    if ty.is_vector() { ValType::V128 } else { ValType::I32 }
}

pub(super) fn icmp(condition: IntCC, ty: Type) -> StackOp {
    (Op::Icmp(condition, ty), 2, get_comparison_result_type(ty))
}

pub(super) fn fcmp(condition: FloatCC, ty: Type) -> StackOp {
    (Op::Fcmp(condition, ty), 2, get_comparison_result_type(ty))
}

/// Matches operators that have a 32-bit and a 64-bit form. A row lists both forms and their constructor,
/// which receives `$type32` or `$type64` as its last argument.
macro_rules! match_both_widths {
    ($operator:expr, $type32:expr, $type64:expr, { $($name32:ident $name64:ident => $create_op:ident($arg:expr),)* }) => {
        match $operator {
            $(
                Operator::$name32 => Some($create_op($arg, $type32)),
                Operator::$name64 => Some($create_op($arg, $type64)),
            )*
            _ => None,
        }
    };
}

fn decode_integer_operator(operator: &Operator) -> Option<StackOp> {
    match_both_widths!(operator, I32, I64, {
        I32Eq I64Eq => icmp(IntCC::Equal),
        I32Ne I64Ne => icmp(IntCC::NotEqual),
        I32LtS I64LtS => icmp(IntCC::SignedLessThan),
        I32LtU I64LtU => icmp(IntCC::UnsignedLessThan),
        I32GtS I64GtS => icmp(IntCC::SignedGreaterThan),
        I32GtU I64GtU => icmp(IntCC::UnsignedGreaterThan),
        I32LeS I64LeS => icmp(IntCC::SignedLessThanOrEqual),
        I32LeU I64LeU => icmp(IntCC::UnsignedLessThanOrEqual),
        I32GeS I64GeS => icmp(IntCC::SignedGreaterThanOrEqual),
        I32GeU I64GeU => icmp(IntCC::UnsignedGreaterThanOrEqual),
        I32Clz I64Clz => unary(Opcode::Clz),
        I32Ctz I64Ctz => unary(Opcode::Ctz),
        I32Popcnt I64Popcnt => unary(Opcode::Popcnt),
        I32Add I64Add => binary(Opcode::Iadd),
        I32Sub I64Sub => binary(Opcode::Isub),
        I32Mul I64Mul => binary(Opcode::Imul),
        I32DivS I64DivS => binary(Opcode::Sdiv),
        I32DivU I64DivU => binary(Opcode::Udiv),
        I32RemS I64RemS => binary(Opcode::Srem),
        I32RemU I64RemU => binary(Opcode::Urem),
        I32And I64And => binary(Opcode::Band),
        I32Or I64Or => binary(Opcode::Bor),
        I32Xor I64Xor => binary(Opcode::Bxor),
        I32Shl I64Shl => binary(Opcode::Ishl),
        I32ShrS I64ShrS => binary(Opcode::Sshr),
        I32ShrU I64ShrU => binary(Opcode::Ushr),
        I32Rotl I64Rotl => binary(Opcode::Rotl),
        I32Rotr I64Rotr => binary(Opcode::Rotr),
    })
}

fn decode_float_operator(operator: &Operator) -> Option<StackOp> {
    match_both_widths!(operator, F32, F64, {
        F32Eq F64Eq => fcmp(FloatCC::Equal),
        F32Ne F64Ne => fcmp(FloatCC::NotEqual),
        F32Lt F64Lt => fcmp(FloatCC::LessThan),
        F32Gt F64Gt => fcmp(FloatCC::GreaterThan),
        F32Le F64Le => fcmp(FloatCC::LessThanOrEqual),
        F32Ge F64Ge => fcmp(FloatCC::GreaterThanOrEqual),
        F32Abs F64Abs => unary(Opcode::Fabs),
        F32Neg F64Neg => unary(Opcode::Fneg),
        F32Ceil F64Ceil => unary(Opcode::Ceil),
        F32Floor F64Floor => unary(Opcode::Floor),
        F32Trunc F64Trunc => unary(Opcode::Trunc),
        F32Nearest F64Nearest => unary(Opcode::Nearest),
        F32Sqrt F64Sqrt => unary(Opcode::Sqrt),
        F32Add F64Add => binary(Opcode::Fadd),
        F32Sub F64Sub => binary(Opcode::Fsub),
        F32Mul F64Mul => binary(Opcode::Fmul),
        F32Div F64Div => binary(Opcode::Fdiv),
        F32Min F64Min => binary(Opcode::Fmin),
        F32Max F64Max => binary(Opcode::Fmax),
        F32Copysign F64Copysign => binary(Opcode::Fcopysign),
    })
}

fn decode_conversion_operator(operator: &Operator) -> Option<StackOp> {
    use Operator as W;
    let (opcode, input, output) = match operator {
        W::I32WrapI64 => (Opcode::Ireduce, I64, I32),
        W::I64ExtendI32U => (Opcode::Uextend, I32, I64),
        W::I64ExtendI32S | W::I64Extend32S => (Opcode::Sextend, I32, I64),
        W::I32Extend8S => (Opcode::Sextend, I8, I32),
        W::I32Extend16S => (Opcode::Sextend, I16, I32),
        W::I64Extend8S => (Opcode::Sextend, I8, I64),
        W::I64Extend16S => (Opcode::Sextend, I16, I64),
        W::I32TruncF32S => (Opcode::FcvtToSint, F32, I32),
        W::I32TruncF32U => (Opcode::FcvtToUint, F32, I32),
        W::I32TruncF64S => (Opcode::FcvtToSint, F64, I32),
        W::I32TruncF64U => (Opcode::FcvtToUint, F64, I32),
        W::I64TruncF32S => (Opcode::FcvtToSint, F32, I64),
        W::I64TruncF32U => (Opcode::FcvtToUint, F32, I64),
        W::I64TruncF64S => (Opcode::FcvtToSint, F64, I64),
        W::I64TruncF64U => (Opcode::FcvtToUint, F64, I64),
        W::I32TruncSatF32S => (Opcode::FcvtToSintSat, F32, I32),
        W::I32TruncSatF32U => (Opcode::FcvtToUintSat, F32, I32),
        W::I32TruncSatF64S => (Opcode::FcvtToSintSat, F64, I32),
        W::I32TruncSatF64U => (Opcode::FcvtToUintSat, F64, I32),
        W::I64TruncSatF32S => (Opcode::FcvtToSintSat, F32, I64),
        W::I64TruncSatF32U => (Opcode::FcvtToUintSat, F32, I64),
        W::I64TruncSatF64S => (Opcode::FcvtToSintSat, F64, I64),
        W::I64TruncSatF64U => (Opcode::FcvtToUintSat, F64, I64),
        W::F32ConvertI32S => (Opcode::FcvtFromSint, I32, F32),
        W::F32ConvertI32U => (Opcode::FcvtFromUint, I32, F32),
        W::F32ConvertI64S => (Opcode::FcvtFromSint, I64, F32),
        W::F32ConvertI64U => (Opcode::FcvtFromUint, I64, F32),
        W::F64ConvertI32S => (Opcode::FcvtFromSint, I32, F64),
        W::F64ConvertI32U => (Opcode::FcvtFromUint, I32, F64),
        W::F64ConvertI64S => (Opcode::FcvtFromSint, I64, F64),
        W::F64ConvertI64U => (Opcode::FcvtFromUint, I64, F64),
        W::F32DemoteF64 => (Opcode::Fdemote, F64, F32),
        W::F64PromoteF32 => (Opcode::Fpromote, F32, F64),
        W::I32ReinterpretF32 => (Opcode::Bitcast, F32, I32),
        W::I64ReinterpretF64 => (Opcode::Bitcast, F64, I64),
        W::F32ReinterpretI32 => (Opcode::Bitcast, I32, F32),
        W::F64ReinterpretI64 => (Opcode::Bitcast, I64, F64),
        _ => return None,
    };
    Some(conversion(opcode, input, output))
}

impl Translator<'_> {
    pub(super) fn emit_stack_op(&mut self, (op, operand_count, result_type): StackOp) {
        let args = self.pop_operands(operand_count);
        self.emit_and_push(op, &args, result_type);
    }

    pub(super) fn translate_numeric_operator(&mut self, operator: &Operator) -> bool {
        let stack_op = match *operator {
            Operator::I32Const { value } => Some((Op::Const((value as u32).into()), 0, ValType::I32)),
            Operator::I64Const { value } => Some((Op::Const(value as u64), 0, ValType::I64)),
            Operator::F32Const { value } => Some((Op::Const(value.bits().into()), 0, ValType::F32)),
            Operator::F64Const { value } => Some((Op::Const(value.bits()), 0, ValType::F64)),
            Operator::I32Eqz | Operator::I64Eqz => {
                let ty = if matches!(operator, Operator::I32Eqz) { I32 } else { I64 };
                self.emit_and_push(Op::Const(0), &[], to_value_type(ty));
                Some(icmp(IntCC::Equal, ty))
            }
            _ => decode_integer_operator(operator)
                .or_else(|| decode_float_operator(operator))
                .or_else(|| decode_conversion_operator(operator)),
        };
        let Some(stack_op) = stack_op else { return false };
        self.emit_stack_op(stack_op);
        true
    }
}
