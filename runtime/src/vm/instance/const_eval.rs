//! Evaluates constant expressions. They are interpreted, since each runs once and a module may have
//! thousands.

use crate::vm::error::Result;
use crate::vm::instance::InstanceData;
use crate::vm::threads::mutator::{MutatorThread, RootScope};
use smallvec::SmallVec;
use std::cell::Cell;
use stillpoint_jit::abi::{ValueBits, tag_i31};
use stillpoint_jit::module::ConstOp;

/// An expression with at most this many operations is evaluated without allocating its operand stack.
const INLINE_OPERAND_COUNT: usize = 8;

struct Operand {
    bits: Cell<ValueBits>,
    /// Whether the value is a reference that the collector must trace. A function reference is not.
    is_traced: bool,
}

/// An operand stack whose references are roots. `root_scope` holds the addresses of those operands, so
/// `operands` must never reallocate: it stays within its initial capacity.
struct OperandStack<'a> {
    root_scope: RootScope<'a>,
    operands: SmallVec<Operand, INLINE_OPERAND_COUNT>,
}

impl OperandStack<'_> {
    fn push(&mut self, bits: ValueBits, is_traced: bool) {
        let index = self.operands.len();
        assert!(index < self.operands.capacity());
        self.operands.push(Operand { bits: Cell::new(bits), is_traced });
        if is_traced {
            // SAFETY: the operand is a reference, and does not move until `pop` removes its root.
            unsafe { self.root_scope.push_root(&self.operands[index].bits) };
        }
    }

    fn pop(&mut self) -> ValueBits {
        let operand = self.operands.pop().expect("the expression has been validated");
        if operand.is_traced {
            self.root_scope.pop_root();
        }
        operand.bits.get()
    }
}

impl InstanceData {
    /// Returns the value of `expression`. `thread` must be running, and a reference in the result is valid
    /// until its next safepoint.
    pub fn evaluate_const_expression(
        &self,
        thread: &MutatorThread,
        expression: &[ConstOp],
    ) -> Result<ValueBits> {
        debug_assert!(thread.status.is_running());
        let mut stack = OperandStack {
            root_scope: thread.open_root_scope(),
            operands: SmallVec::with_capacity(expression.len()),
        };
        for &operation in expression {
            let (bits, is_traced) = match operation {
                ConstOp::Push(bits) => (bits, false),
                ConstOp::Function(index) => (self.function_addresses[index as usize] as ValueBits, false),
                ConstOp::Global(index) => {
                    (self.read_global(index), self.globals[index as usize].ty.value_type.is_traced())
                }
                ConstOp::Arithmetic(operator, width_bits) => {
                    let right = stack.pop() as u64;
                    let left = stack.pop() as u64;
                    let mask = u64::MAX >> (64 - width_bits);
                    (ValueBits::from(operator(left, right) & mask), false)
                }
                ConstOp::I31 => (tag_i31(stack.pop() as u32) as ValueBits, false),
                ConstOp::New(ty, member_count) => {
                    // The operands are popped after the allocation, which may move the objects that they
                    // refer to.
                    let object = thread.allocate_object(ty, member_count)?;
                    let members = (0..member_count as usize).rev().map(|index| (index, stack.pop()));
                    let fields = &thread.get_type_registry()[ty].fields;
                    let members = members.filter(|&(index, _)| {
                        !fields.get(index).is_some_and(|field| field.is_class_constant)
                    });
                    // SAFETY: validation has checked the operands' types, and `object` is in the heap.
                    unsafe { thread.write_members(object, members) };
                    (object.to_address() as ValueBits, true)
                }
                ConstOp::NewBytes { array_type, start, length } => {
                    let bytes = &self.module.decoded.byte_literals[start as usize..][..length as usize];
                    let shape = thread.get_type_registry()[array_type].shape;
                    let mutator = &thread.context.mutator;
                    // SAFETY: the mutator is this thread's, and `bytes` holds `length` elements of the array.
                    let array = unsafe {
                        thread.get_heap().allocate_array_from_bytes(thread, mutator, shape, length, bytes)?
                    };
                    (array.to_address() as ValueBits, true)
                }
                ConstOp::NewArray(ty, has_value) => {
                    let length = stack.pop() as u32;
                    let value = if has_value { stack.pop() } else { 0 };
                    let array = thread.allocate_array(ty, length, value)?;
                    (array.to_address() as ValueBits, true)
                }
            };
            stack.push(bits, is_traced);
        }
        Ok(stack.pop())
    }
}
