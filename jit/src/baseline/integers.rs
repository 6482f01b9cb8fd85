//! Integer arithmetic, comparisons and conversions.

use super::BaselineCompiler;
use super::assembler::{Condition, RAX, RCX, RDX, Register, SCRATCH, encode_trap};
use super::operands::{Location, Operand};
use crate::abi::Trap;
use crate::types::ValType::{self, I32, I64};
use cranelift_assembler_x64::GprMem;
use wasmparser::Operator;

/// The second operand of a two-address instruction.
enum Source {
    Immediate(i32),
    RegisterOrMemory(GprMem<Register, Register>),
}

/// Pops two operands of type `$ty`, and applies an instruction to them. Evaluates to the first operand's
/// register. The pairs name the instruction's forms for a register or memory, an immediate and an 8-bit immediate.
macro_rules! apply_binary {
    ($compiler:ident, $ty:expr, $rm32:ident | $rm64:ident, $mi32:ident | $mi64:ident, $mb32:ident | $mb64:ident) => {{
        let right = $compiler.pop();
        let left = $compiler.pop_register();
        match $compiler.get_source(right) {
            Source::Immediate(value) if let Ok(byte) = i8::try_from(value) => {
                emit_sized!($compiler.assembler, $ty == I64, $mb32 | $mb64(left, byte))
            }
            Source::Immediate(value) => {
                emit_sized!($compiler.assembler, $ty == I64, $mi32 | $mi64(left, value))
            }
            Source::RegisterOrMemory(source) => {
                emit_sized!($compiler.assembler, $ty == I64, $rm32 | $rm64(left, source))
            }
        }
        left
    }};
}

/// The same for a shift or a rotation, whose count is a constant or is in `cl`.
macro_rules! apply_shift {
    ($compiler:ident, $ty:expr, $mc32:ident | $mc64:ident, $mi32:ident | $mi64:ident) => {{
        if let Location::Constant(count) = $compiler.operands.peek(0).location {
            $compiler.drop_operands(1);
            let value = $compiler.pop_register();
            emit_sized!($compiler.assembler, $ty == I64, $mi32 | $mi64(value, count as u8 % 64));
            value
        } else {
            $compiler.reserve_register(RCX);
            let count = $compiler.pop();
            $compiler.load_operand(RCX, count);
            let value = $compiler.pop_register();
            emit_sized!($compiler.assembler, $ty == I64, $mc32 | $mc64(value, RCX));
            value
        }
    }};
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Division {
    SignedQuotient,
    SignedRemainder,
    UnsignedQuotient,
    UnsignedRemainder,
}

fn find_comparison(operator: &Operator) -> Option<Condition> {
    use Operator as W;
    Some(match operator {
        W::I32Eq | W::I64Eq | W::RefEq => Condition::Equal,
        W::I32Ne | W::I64Ne => Condition::NotEqual,
        W::I32LtS | W::I64LtS => Condition::Less,
        W::I32LtU | W::I64LtU => Condition::Below,
        W::I32GtS | W::I64GtS => Condition::Greater,
        W::I32GtU | W::I64GtU => Condition::Above,
        W::I32LeS | W::I64LeS => Condition::LessOrEqual,
        W::I32LeU | W::I64LeU => Condition::BelowOrEqual,
        W::I32GeS | W::I64GeS => Condition::GreaterOrEqual,
        W::I32GeU | W::I64GeU => Condition::AboveOrEqual,
        _ => return None,
    })
}

impl BaselineCompiler<'_> {
    /// Returns `false`, and emits nothing, if `operator` is not an integer operator, `ref.eq` or `ref.is_null`.
    #[inline]
    pub(super) fn compile_integer_operator(&mut self, operator: &Operator) -> bool {
        use Operator as W;
        let Some(top) = self.operands.stack.last() else { return false };
        // A reference is compared as a word.
        let ty = if top.ty == I32 { I32 } else { I64 };
        let result = match operator {
            W::I32Add | W::I64Add => {
                apply_binary!(self, ty, addl_rm | addq_rm, addl_mi | addq_mi_sxl, addl_mi_sxb | addq_mi_sxb)
            }
            W::I32Sub | W::I64Sub => {
                apply_binary!(self, ty, subl_rm | subq_rm, subl_mi | subq_mi_sxl, subl_mi_sxb | subq_mi_sxb)
            }
            W::I32And | W::I64And => {
                apply_binary!(self, ty, andl_rm | andq_rm, andl_mi | andq_mi_sxl, andl_mi_sxb | andq_mi_sxb)
            }
            W::I32Or | W::I64Or => {
                apply_binary!(self, ty, orl_rm | orq_rm, orl_mi | orq_mi_sxl, orl_mi_sxb | orq_mi_sxb)
            }
            W::I32Xor | W::I64Xor => {
                apply_binary!(self, ty, xorl_rm | xorq_rm, xorl_mi | xorq_mi_sxl, xorl_mi_sxb | xorq_mi_sxb)
            }
            W::I32Mul | W::I64Mul => self.emit_multiplication(ty),
            W::I32Shl | W::I64Shl => apply_shift!(self, ty, shll_mc | shlq_mc, shll_mi | shlq_mi),
            W::I32ShrS | W::I64ShrS => apply_shift!(self, ty, sarl_mc | sarq_mc, sarl_mi | sarq_mi),
            W::I32ShrU | W::I64ShrU => apply_shift!(self, ty, shrl_mc | shrq_mc, shrl_mi | shrq_mi),
            W::I32Rotl | W::I64Rotl => apply_shift!(self, ty, roll_mc | rolq_mc, roll_mi | rolq_mi),
            W::I32Rotr | W::I64Rotr => apply_shift!(self, ty, rorl_mc | rorq_mc, rorl_mi | rorq_mi),
            W::I32DivS | W::I64DivS => self.emit_division(ty, Division::SignedQuotient),
            W::I32RemS | W::I64RemS => self.emit_division(ty, Division::SignedRemainder),
            W::I32DivU | W::I64DivU => self.emit_division(ty, Division::UnsignedQuotient),
            W::I32RemU | W::I64RemU => self.emit_division(ty, Division::UnsignedRemainder),
            W::I32Clz | W::I64Clz => self.emit_leading_zero_count(ty),
            W::I32Ctz | W::I64Ctz => self.emit_trailing_zero_count(ty),
            W::I32Popcnt | W::I64Popcnt => {
                let value = self.pop_register();
                emit_sized!(self.assembler, ty == I64, popcntl_rm | popcntq_rm(value, value));
                value
            }
            W::I32Extend8S | W::I64Extend8S => {
                let value = self.pop_register();
                emit_sized!(self.assembler, ty == I64, movsbl_rm | movsbq_rm(value, value));
                value
            }
            W::I32Extend16S | W::I64Extend16S => {
                let value = self.pop_register();
                emit_sized!(self.assembler, ty == I64, movswl_rm | movswq_rm(value, value));
                value
            }
            _ => return self.compile_comparison_or_conversion(operator, ty),
        };
        self.push_register(ty, result);
        true
    }

    #[inline]
    fn compile_comparison_or_conversion(&mut self, operator: &Operator, ty: ValType) -> bool {
        match operator {
            Operator::I32Eqz => {
                let condition = self.pop_condition();
                self.push(I32, Location::Flags(condition.negate()));
            }
            Operator::I64Eqz | Operator::RefIsNull => {
                let value = self.pop_register();
                emit!(self.assembler, testq_mr(value, value));
                self.push(I32, Location::Flags(Condition::Equal));
            }
            Operator::I32WrapI64 => {
                let value = self.pop_register();
                emit!(self.assembler, movl_rm(value, value));
                self.push_register(I32, value);
            }
            Operator::I64ExtendI32U => {
                let value = self.pop_register();
                self.push_register(I64, value);
            }
            Operator::I64ExtendI32S | Operator::I64Extend32S => {
                let value = self.pop_register();
                emit!(self.assembler, movslq_rm(value, value));
                self.push_register(I64, value);
            }
            _ => {
                let Some(condition) = find_comparison(operator) else { return false };
                apply_binary!(self, ty, cmpl_rm | cmpq_rm, cmpl_mi | cmpq_mi, cmpl_mi_sxb | cmpq_mi_sxb);
                self.push(I32, Location::Flags(condition));
            }
        }
        true
    }

    /// The cheapest form in which an instruction can read a popped operand.
    fn get_source(&mut self, operand: Operand) -> Source {
        match operand.location {
            Location::Constant(bits) if operand.ty == I32 => Source::Immediate(bits as i32),
            Location::Constant(bits) if let Ok(value) = i32::try_from(bits as i64) => {
                Source::Immediate(value)
            }
            Location::Local(variable) | Location::Spilled(variable) if !operand.ty.is_traced() => {
                self.access_log.log_read(variable);
                let cached_register = self.find_cached_register(variable).map(Into::into);
                Source::RegisterOrMemory(
                    cached_register.unwrap_or_else(|| self.frame.get_address(variable).into()),
                )
            }
            _ => Source::RegisterOrMemory(self.move_to_register(operand).into()),
        }
    }

    fn emit_multiplication(&mut self, ty: ValType) -> Register {
        let right = self.pop();
        let left = self.pop_register();
        match self.get_source(right) {
            Source::Immediate(value) => {
                emit_sized!(self.assembler, ty == I64, imull_rmi | imulq_rmi_sxl(left, left, value))
            }
            Source::RegisterOrMemory(source) => {
                emit_sized!(self.assembler, ty == I64, imull_rm | imulq_rm(left, source))
            }
        }
        left
    }

    fn emit_division(&mut self, ty: ValType, division: Division) -> Register {
        let is_64 = ty == I64;
        self.reserve_register(RAX);
        self.reserve_register(RDX);
        let divisor = self.pop_register();
        let dividend = self.pop();
        self.load_operand(RAX, dividend);
        emit!(self.assembler, xorl_rm(RDX, RDX));
        if matches!(division, Division::UnsignedQuotient | Division::UnsignedRemainder) {
            emit_sized!(
                self.assembler,
                is_64,
                divl_m | divq_m(RAX, RDX, divisor, encode_trap(Trap::DivisionByZero))
            );
        } else {
            // `idiv` faults both on a zero divisor and on overflow, which are different traps.
            emit_sized!(self.assembler, is_64, testl_mr | testq_mr(divisor, divisor));
            self.emit_trap_if(Condition::Equal, Trap::DivisionByZero);
            let done = self.assembler.create_label();
            if division == Division::SignedRemainder {
                // The remainder is zero, even where the quotient would overflow.
                emit_sized!(self.assembler, is_64, cmpl_mi_sxb | cmpq_mi_sxb(divisor, -1i8));
                self.assembler.jump_if(Condition::Equal, done);
            }
            emit_sized!(self.assembler, is_64, cltd_zo | cqto_zo(RDX, RAX));
            emit_sized!(
                self.assembler,
                is_64,
                idivl_m | idivq_m(RAX, RDX, divisor, encode_trap(Trap::IntegerOverflow))
            );
            self.assembler.bind(done);
        }
        if matches!(division, Division::SignedQuotient | Division::UnsignedQuotient) { RAX } else { RDX }
    }

    fn emit_leading_zero_count(&mut self, ty: ValType) -> Register {
        let bit_count = ty.size() as u64 * 8;
        let value = self.pop_register();
        // The count is the index of the highest set bit, XOR `bit_count - 1`. Zero has no set bit, so it gets
        // the index in `SCRATCH`, which yields `bit_count`.
        self.assembler.load_constant(SCRATCH, 2 * bit_count - 1);
        emit_sized!(self.assembler, ty == I64, bsrl_rm | bsrq_rm(value, value));
        emit!(self.assembler, cmoveq_rm(value, SCRATCH));
        emit!(self.assembler, xorl_mi(value, bit_count as u32 - 1));
        value
    }

    fn emit_trailing_zero_count(&mut self, ty: ValType) -> Register {
        let value = self.pop_register();
        self.assembler.load_constant(SCRATCH, ty.size() as u64 * 8);
        emit_sized!(self.assembler, ty == I64, bsfl_rm | bsfq_rm(value, value));
        emit!(self.assembler, cmoveq_rm(value, SCRATCH));
        value
    }
}
