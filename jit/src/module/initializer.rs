//! Inspects the objects that constant expressions allocate, such as vtables. Their addresses are not
//! constant, but the values of their immutable fields are.

use super::{ConstOp, Module};
use crate::types::TypeId;

/// The maximum length of an expression that is inspected. Longer ones are data tables, which are not worth
/// searching.
const MAX_INITIALIZER_OPS: usize = 1000;

/// A constant expression, or the prefix of one that ends with the last operation of a subexpression. It stands
/// for the value that its last operation pushes.
#[derive(Clone, Copy)]
pub(crate) struct ConstInitializer<'a>(pub &'a [ConstOp]);

impl<'a> ConstInitializer<'a> {
    /// Returns the initializer of `global`, unless the global is imported or the expression is too long.
    pub fn from_global(module: &'a Module, global: u32) -> Option<Self> {
        let (_, initializer) = &module.globals[global as usize];
        let ops = initializer.as_deref()?;
        (ops.len() <= MAX_INITIALIZER_OPS).then_some(Self(ops))
    }

    /// Returns the operation that produces the value.
    pub fn get_last_op(self) -> ConstOp {
        self.0[self.0.len() - 1]
    }

    /// Returns the type of the value, if the last operation allocates it.
    pub fn get_exact_type(self) -> Option<TypeId> {
        match self.get_last_op() {
            ConstOp::New(id, _) | ConstOp::NewArray(id, _) | ConstOp::NewBytes { array_type: id, .. } => {
                Some(id)
            }
            _ => None,
        }
    }

    /// Returns the initializer of the field or element at `index`, if the last operation allocates an object
    /// and takes that member as a separate operand.
    pub fn get_member(self, index: usize) -> Option<Self> {
        let ConstOp::New(_, member_count) = self.get_last_op() else { return None };
        // The operands precede the allocation, so walk back over the subexpressions of the later members.
        let mut values_to_skip = (member_count as usize).checked_sub(index + 1)?;
        let mut end = self.0.len() - 1;
        while values_to_skip > 0 {
            end -= 1;
            values_to_skip = values_to_skip - 1 + self.0[end].get_operand_count();
        }
        Some(Self(&self.0[..end]))
    }
}
