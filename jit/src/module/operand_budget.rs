//! A bound on the operands that multi-value instructions push.
//!
//! The compiler's cost grows with the operands that a function pushes. Most instructions push one, but a
//! call, a branch or a catch clause of two or three bytes can push a thousand.

use super::{ModuleError, opcodes};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use wasmparser::types::TypesRef;
use wasmparser::{BinaryReader, Catch, CompositeInnerType, ModuleArity, Operator, ValType};

/// An instruction that pushes at most this many operands is not counted, so ordinary signatures cost nothing.
const MAX_UNCOUNTED_ARITY: usize = 16;
/// The budget of a module of any size, so that a small module may still use long signatures.
const BASE_OPERAND_BUDGET: u64 = 1 << 18;
/// The additional budget for each byte of the module, which keeps compile time linear in the module's size.
const OPERAND_BUDGET_PER_BYTE: u64 = 4;

pub(super) struct OperandBudget {
    /// The limit on `operand_count`, which is summed over all functions of the module.
    max_operands: u64,
    /// Relaxed: the total does not depend on the order in which threads add to it.
    operand_count: AtomicU64,
    /// Whether a signature has many results or a tag has a long payload, which any function may push.
    applies_to_all_functions: bool,
    /// The indices of the signatures with many parameters, sorted. They matter only as the type of a block,
    /// which pushes its parameters, whereas a call only pops them.
    long_block_types: Vec<u32>,
}

/// Returns the number of operands that `operator` pushes, plus those that it passes to each of its branch
/// targets or catch clauses. Each such group counts only if it exceeds [`MAX_UNCOUNTED_ARITY`].
fn count_operands(operator: &Operator, module: &impl ModuleArity) -> Option<u64> {
    let count_group = |arity: u32| if arity as usize > MAX_UNCOUNTED_ARITY { arity.into() } else { 0 };
    let (pop_count, push_count) = operator.operator_arity(module)?;
    let target_operands = match operator {
        // Each target receives all the popped operands except the index.
        Operator::BrTable { targets } => count_group(pop_count - 1) * u64::from(targets.len()),
        Operator::TryTable { try_table } => {
            let get_payload_arity = |clause: &Catch| match *clause {
                Catch::One { tag, .. } | Catch::OneRef { tag, .. } => Some(module.tag_type_arity(tag)?.0),
                Catch::All { .. } | Catch::AllRef { .. } => None,
            };
            try_table.catches.iter().filter_map(get_payload_arity).map(count_group).sum()
        }
        _ => 0,
    };
    Some(count_group(push_count) + target_operands)
}

impl OperandBudget {
    /// Returns the budget of a module of `module_bytes` that has `types`, or `None` if no signature is long
    /// enough to be counted.
    pub fn for_module(types: TypesRef, module_bytes: usize) -> Option<Self> {
        let is_long = |value_types: &[ValType]| value_types.len() > MAX_UNCOUNTED_ARITY;
        let mut applies_to_all_functions =
            (0..types.tag_count()).any(|index| is_long(types[types.tag_at(index)].unwrap_func().params()));
        let mut long_block_types = Vec::new();
        for type_index in 0..types.core_type_count_in_module() {
            let ty = &types[types.core_type_at_in_module(type_index)];
            if let CompositeInnerType::Func(signature) = &ty.composite_type.inner {
                applies_to_all_functions |= is_long(signature.results());
                if is_long(signature.params()) {
                    long_block_types.push(type_index);
                }
            }
        }
        (applies_to_all_functions || !long_block_types.is_empty()).then(|| Self {
            max_operands: BASE_OPERAND_BUDGET + OPERAND_BUDGET_PER_BYTE * module_bytes as u64,
            operand_count: AtomicU64::new(0),
            applies_to_all_functions,
            long_block_types,
        })
    }

    /// Returns whether the function `body` may have an instruction that is counted. Only such a body has its
    /// operators decoded a second time. Any bytes that could begin a block of a long type qualify.
    pub fn applies_to(&self, body: &[u8]) -> bool {
        let begins_long_block = |offset: usize| {
            matches!(body[offset], opcodes::BLOCK | opcodes::LOOP | opcodes::IF | opcodes::TRY_TABLE)
                && BinaryReader::new(&body[offset + 1..], 0)
                    .read_var_u32()
                    .is_ok_and(|type_index| self.long_block_types.binary_search(&type_index).is_ok())
        };
        self.applies_to_all_functions || (0..body.len()).any(begins_long_block)
    }

    /// Charges the operands of `operator`. `module` is the validator's state just before `operator`, which
    /// provides the arities. An invalid operator costs nothing.
    pub fn charge_operator(&self, operator: &Operator, module: &impl ModuleArity) -> Result<(), ModuleError> {
        let count = count_operands(operator, module).unwrap_or(0);
        if count == 0 {
            return Ok(());
        }
        let total_count = self.operand_count.fetch_add(count, Relaxed) + count;
        if total_count > self.max_operands {
            return Err(ModuleError::TooManyOperands { limit: self.max_operands });
        }
        Ok(())
    }
}
