//! Faster forms of scalar float operations than those that Cranelift selects.

use super::Lowerer;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{Graph, Op, Value};
use cranelift_codegen::ir::condcodes::FloatCC;
use cranelift_codegen::ir::{self as clif, InstBuilder, Opcode, Type, types};
use rustc_hash::FxHashSet;

/// Returns the results of the scalar `min` and `max` operations that the next iteration of a loop depends on,
/// directly or through other such operations.
pub(super) fn find_loop_carried_bounds(graph: &Graph, cfg: &Cfg) -> FxHashSet<Value> {
    let mut carried_values = FxHashSet::default();
    let mut bounds = FxHashSet::default();
    for &block in cfg.reverse_postorder.iter().rev() {
        let block_data = &graph.blocks[block];
        for edge in block_data.terminator.edges.iter().filter(|edge| cfg.is_back_edge(block, edge.target)) {
            carried_values.extend(edge.args.iter().copied());
        }
        for inst in block_data.insts.iter().rev() {
            if let Op::Numeric { opcode, input: types::F32 | types::F64, .. } = inst.op
                && carried_values.contains(&inst.results[0])
            {
                carried_values.extend(&inst.args);
                if matches!(opcode, Opcode::Fmin | Opcode::Fmax) {
                    bounds.insert(inst.results[0]);
                }
            }
        }
    }
    bounds
}

impl Lowerer<'_> {
    /// Lowers `min` or `max` to branches. A running minimum or a clamp seldom changes its outcome, so the branches
    /// are predicted, and add no latency to the loop.
    pub(super) fn lower_float_bound_with_branches(&mut self, opcode: Opcode, args: &[Value]) -> clif::Value {
        let [mut left, mut right] = self.get_values(args);
        // The operand that is not a limit is the likely result.
        if self.get_constant_bits(args[0]).is_some() {
            std::mem::swap(&mut left, &mut right);
        }
        let merge_block = self.create_block();
        let ty = self.cursor.func.dfg.value_type(left);
        for (candidate, other) in [(left, right), (right, left)] {
            let condition = if opcode == Opcode::Fmin { FloatCC::LessThan } else { FloatCC::GreaterThan };
            let is_result = self.ins().fcmp(condition, candidate, other);
            let next_block = self.create_cold_block();
            self.ins().brif(is_result, merge_block, &[candidate.into()], next_block, &[]);
            self.switch_to_block(next_block);
        }
        // The operands are equal or unordered, so signed zeros and NaNs need the general sequence.
        let result =
            if opcode == Opcode::Fmin { self.ins().fmin(left, right) } else { self.ins().fmax(left, right) };
        self.ins().jump(merge_block, &[result.into()]);
        self.switch_to_block(merge_block);
        self.cursor.func.dfg.append_block_param(merge_block, ty)
    }

    /// Emits the reciprocal of `divisor`, if that is a constant power of two with a normal reciprocal. Multiplying
    /// by it then rounds exactly like dividing.
    pub(super) fn emit_exact_reciprocal(&mut self, ty: Type, divisor: Value) -> Option<clif::Value> {
        let bits = self.get_constant_bits(divisor)?;
        let has_no_fraction = |mantissa_digits: u32| bits.trailing_zeros() >= mantissa_digits - 1;
        match ty {
            types::F32 => {
                let reciprocal = f32::from_bits(bits as u32).recip();
                (has_no_fraction(f32::MANTISSA_DIGITS) && reciprocal.is_normal())
                    .then(|| self.ins().f32const(reciprocal))
            }
            types::F64 => {
                let reciprocal = f64::from_bits(bits).recip();
                (has_no_fraction(f64::MANTISSA_DIGITS) && reciprocal.is_normal())
                    .then(|| self.ins().f64const(reciprocal))
            }
            _ => None,
        }
    }
}
