//! Translates the atomic operators on linear memory. All are sequentially consistent.

use super::Translator;
use crate::abi::{Builtin, Trap};
use crate::module::get_memory_index;
use crate::optimizer::ir::{Op, Value, to_value_type};
use crate::types::ValType;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I16, I32, I64};
use cranelift_codegen::ir::{AtomicRmwOp, Opcode, Type};
use wasmparser::{MemArg, Operator};

/// After its address operand, a notify takes the maximum number of waiters to wake.
const NOTIFY_OPERAND_COUNT: usize = 1;
/// After its address operand, a wait takes the expected value and the timeout.
const WAIT_OPERAND_COUNT: usize = 2;

/// Matches families of operators. A family lists its seven widths, in the order of the arms below, and a
/// function from the accessed type to the operation.
macro_rules! match_atomic_families {
    ($operator:expr, {
        $($i32:ident $i32_8:ident $i32_16:ident $i64:ident $i64_8:ident $i64_16:ident $i64_32:ident => $create_op:expr,)*
    }) => {
        match *$operator {
            $(
                Operator::$i32 { memarg } => Some(($create_op(I32), I32, memarg, ValType::I32)),
                Operator::$i32_8 { memarg } => Some(($create_op(I8), I8, memarg, ValType::I32)),
                Operator::$i32_16 { memarg } => Some(($create_op(I16), I16, memarg, ValType::I32)),
                Operator::$i64 { memarg } => Some(($create_op(I64), I64, memarg, ValType::I64)),
                Operator::$i64_8 { memarg } => Some(($create_op(I8), I8, memarg, ValType::I64)),
                Operator::$i64_16 { memarg } => Some(($create_op(I16), I16, memarg, ValType::I64)),
                Operator::$i64_32 { memarg } => Some(($create_op(I32), I32, memarg, ValType::I64)),
            )*
            _ => None,
        }
    };
}

/// Returns an atomic access's operation, its accessed type, its memory argument, and the type of its operands
/// and its result.
#[rustfmt::skip]
fn decode_atomic_access(operator: &Operator) -> Option<(Op, Type, MemArg, ValType)> {
    let rmw = |operation| move |ty| Op::AtomicRmw(operation, ty);
    match_atomic_families!(operator, {
        I32AtomicLoad I32AtomicLoad8U I32AtomicLoad16U
        I64AtomicLoad I64AtomicLoad8U I64AtomicLoad16U I64AtomicLoad32U => Op::AtomicLoad,
        I32AtomicStore I32AtomicStore8 I32AtomicStore16
        I64AtomicStore I64AtomicStore8 I64AtomicStore16 I64AtomicStore32 => Op::AtomicStore,
        I32AtomicRmwAdd I32AtomicRmw8AddU I32AtomicRmw16AddU
        I64AtomicRmwAdd I64AtomicRmw8AddU I64AtomicRmw16AddU I64AtomicRmw32AddU => rmw(AtomicRmwOp::Add),
        I32AtomicRmwSub I32AtomicRmw8SubU I32AtomicRmw16SubU
        I64AtomicRmwSub I64AtomicRmw8SubU I64AtomicRmw16SubU I64AtomicRmw32SubU => rmw(AtomicRmwOp::Sub),
        I32AtomicRmwAnd I32AtomicRmw8AndU I32AtomicRmw16AndU
        I64AtomicRmwAnd I64AtomicRmw8AndU I64AtomicRmw16AndU I64AtomicRmw32AndU => rmw(AtomicRmwOp::And),
        I32AtomicRmwOr I32AtomicRmw8OrU I32AtomicRmw16OrU
        I64AtomicRmwOr I64AtomicRmw8OrU I64AtomicRmw16OrU I64AtomicRmw32OrU => rmw(AtomicRmwOp::Or),
        I32AtomicRmwXor I32AtomicRmw8XorU I32AtomicRmw16XorU
        I64AtomicRmwXor I64AtomicRmw8XorU I64AtomicRmw16XorU I64AtomicRmw32XorU => rmw(AtomicRmwOp::Xor),
        I32AtomicRmwXchg I32AtomicRmw8XchgU I32AtomicRmw16XchgU
        I64AtomicRmwXchg I64AtomicRmw8XchgU I64AtomicRmw16XchgU I64AtomicRmw32XchgU => rmw(AtomicRmwOp::Xchg),
        I32AtomicRmwCmpxchg I32AtomicRmw8CmpxchgU I32AtomicRmw16CmpxchgU
        I64AtomicRmwCmpxchg I64AtomicRmw8CmpxchgU I64AtomicRmw16CmpxchgU I64AtomicRmw32CmpxchgU => Op::AtomicCas,
    })
}

impl Translator<'_> {
    pub(super) fn translate_atomic_operator(&mut self, operator: &Operator) -> bool {
        match *operator {
            Operator::AtomicFence { .. } => self.emit_effect(Op::Fence, &[]),
            Operator::MemoryAtomicNotify { memarg } => {
                self.translate_wait_or_notify(Builtin::Notify, memarg, I32, NOTIFY_OPERAND_COUNT)
            }
            Operator::MemoryAtomicWait32 { memarg } => {
                self.translate_wait_or_notify(Builtin::Wait32, memarg, I32, WAIT_OPERAND_COUNT)
            }
            Operator::MemoryAtomicWait64 { memarg } => {
                self.translate_wait_or_notify(Builtin::Wait64, memarg, I64, WAIT_OPERAND_COUNT)
            }
            _ => {
                let Some((op, accessed_type, memarg, operand_type)) = decode_atomic_access(operator) else {
                    return false;
                };
                self.translate_atomic_access(op, accessed_type, memarg, operand_type);
            }
        }
        true
    }

    fn translate_atomic_access(
        &mut self,
        op: Op,
        accessed_type: Type,
        memarg: MemArg,
        operand_type: ValType,
    ) {
        let operand_count = match op {
            Op::AtomicLoad(_) => 0,
            Op::AtomicCas(_) => 2,
            _ => 1,
        };
        let mut args = self.pop_operands(operand_count);
        let address = self.emit_aligned_address(memarg, accessed_type);
        args.insert(0, address);
        if let Op::AtomicStore(_) = op {
            self.emit_effect(op, &args);
        } else {
            self.emit_and_push(op, &args, operand_type);
        }
    }

    /// Pops the address operand, and returns the native address, after checking that it is aligned for `ty`.
    fn emit_aligned_address(&mut self, memarg: MemArg, ty: Type) -> Value {
        let (base, offset) = self.emit_effective_address(memarg);
        let offset = self.emit_constant(ValType::I64, offset as u64);
        let alignment_mask = self.emit_constant(ValType::I64, u64::from(ty.bytes() - 1));
        let zero = self.emit_constant(ValType::I64, 0);
        let address = self.emit_numeric_op(Opcode::Iadd, I64, &[base, offset]);
        let misalignment = self.emit_numeric_op(Opcode::Band, I64, &[address, alignment_mask]);
        self.emit_comparison_check(IntCC::Equal, misalignment, zero, Trap::UnalignedAtomic);
        address
    }

    /// Translates a wait or a notify on a word of type `ty`, with `operand_count` operands after the address.
    fn translate_wait_or_notify(&mut self, builtin: Builtin, memarg: MemArg, ty: Type, operand_count: usize) {
        let mut args = self.pop_operands(operand_count);
        let address = self.emit_aligned_address(memarg, ty);
        args.insert(0, address);
        // If `address` is out of bounds, this load faults in compiled code, where a fault becomes a Wasm
        // trap. The builtin (a function of the runtime) thus gets only valid addresses.
        self.emit_value(Op::AtomicLoad(ty), &[address], to_value_type(ty));
        let result =
            self.emit_instance_builtin_call(builtin, get_memory_index(memarg), &args, &[ValType::I32]);
        self.operand_stack.extend(result);
    }
}
