//! Finds the induction variables of an innermost loop, and the checks that compare them with invariant limits.
//!
//! An `i32` value is *affine* if each iteration adds the same constant to it, its *step*, with wraparound. An
//! invariant value has the step zero.

use super::loops::collect_defined_values;
use super::partial_evaluation::evaluate_comparison;
use crate::optimizer::ir::{Block, Edge, Graph, Inst, Op, TerminatorKind, Value};
use crate::types::ValType;
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::{Opcode, types};
use rustc_hash::{FxHashMap, FxHashSet};

/// A value with a larger step leaves any range after too few iterations for a strip.
const MAX_CHECKED_STEP: u32 = 1 << 16;

/// The position of a range check.
#[derive(Clone, Copy)]
pub(super) enum CheckSite {
    /// An [`Op::TrapIfZero`].
    Trap { block: Block, inst_index: usize },
    /// A branch whose other edge leaves the loop.
    Branch { block: Block, continue_edge_index: usize },
    /// A truncation of `operand` to 31 bits, which is the identity while the check passes.
    Truncation { block: Block, inst_index: usize, operand: Value },
}

/// The invariant operand of a range check.
#[derive(Clone, Copy)]
pub(super) enum Limit {
    Value(Value),
    Constant(i32),
}

/// The test `value + offset <condition> limit`, which every iteration of a strip must pass.
pub(super) struct RangeCheck {
    pub site: CheckSite,
    pub condition: IntCC,
    pub value: Value,
    pub offset: i32,
    /// The step of `value`, which is not zero.
    pub step: i32,
    pub limit: Limit,
}

impl RangeCheck {
    /// Returns whether `value` moves toward `limit`, so that the check eventually fails without a wraparound.
    pub fn ends_loop(&self) -> bool {
        match self.condition.unsigned() {
            IntCC::UnsignedLessThan | IntCC::UnsignedLessThanOrEqual => self.step > 0,
            IntCC::UnsignedGreaterThan | IntCC::UnsignedGreaterThanOrEqual => self.step < 0,
            _ => true,
        }
    }
}

pub(super) struct InductionAnalysis<'a> {
    graph: &'a Graph,
    /// In reverse postorder, so the header is first.
    blocks: &'a [Block],
    loop_variant_values: FxHashSet<Value>,
    /// The instructions in the loop and the constants in the entry block, by result.
    definitions: FxHashMap<Value, &'a Inst>,
    /// The step of each affine value that the loop defines.
    steps: FxHashMap<Value, i32>,
}

impl<'a> InductionAnalysis<'a> {
    pub fn new(graph: &'a Graph, blocks: &'a [Block]) -> Self {
        let loop_insts = || blocks.iter().flat_map(|&block| &graph.blocks[block].insts);
        let constants = graph.blocks[graph.entry].insts.iter().filter(|inst| inst.op.is_constant());
        let mut analysis = Self {
            graph,
            blocks,
            loop_variant_values: collect_defined_values(graph, blocks),
            definitions: loop_insts()
                .chain(constants)
                .filter_map(|inst| Some((*inst.results.first()?, inst)))
                .collect(),
            steps: FxHashMap::default(),
        };
        for (param_index, &param) in graph.blocks[blocks[0]].params.iter().enumerate() {
            analysis.steps.extend(analysis.find_param_step(param_index).map(|step| (param, step)));
        }
        for inst in loop_insts() {
            analysis.steps.extend(analysis.compute_step(inst).map(|step| (inst.results[0], step)));
        }
        analysis
    }

    fn get_constant(&self, value: Value) -> Option<i32> {
        match self.definitions.get(&value)?.op {
            Op::Const(bits) => Some(bits as i32),
            _ => None,
        }
    }

    fn get_step(&self, value: Value) -> Option<i32> {
        if self.loop_variant_values.contains(&value) { self.steps.get(&value).copied() } else { Some(0) }
    }

    /// If an instruction in the loop computes `value` as `base + offset` with a constant `offset`, returns both.
    fn match_constant_addition(&self, value: Value) -> Option<(Value, i32)> {
        let inst = self.definitions.get(&value)?;
        let Op::Numeric { opcode, input: types::I32, .. } = inst.op else { return None };
        match (opcode, self.get_constant(*inst.args.last()?)) {
            (Opcode::Iadd, Some(addend)) => Some((inst.args[0], addend)),
            (Opcode::Iadd, None) => Some((inst.args[1], self.get_constant(inst.args[0])?)),
            (Opcode::Isub, Some(subtrahend)) => Some((inst.args[0], subtrahend.wrapping_neg())),
            _ => None,
        }
    }

    /// Decomposes `value` into a base value and the sum of the constants that the loop adds to it.
    fn split_constant_offset(&self, value: Value) -> (Value, i32) {
        let mut base = value;
        let mut total_offset = 0i32;
        while let Some((operand, offset)) = self.match_constant_addition(base) {
            base = operand;
            total_offset = total_offset.wrapping_add(offset);
        }
        (base, total_offset)
    }

    fn iter_edges(&self, block: Block) -> impl Iterator<Item = &Edge> {
        self.graph.blocks[block].terminator.edges.iter()
    }

    /// Returns the constant that every back edge adds to the header's parameter at `param_index`.
    fn find_param_step(&self, param_index: usize) -> Option<i32> {
        let header = self.blocks[0];
        let param = self.graph.blocks[header].params[param_index];
        let back_edges =
            self.blocks.iter().flat_map(|&block| self.iter_edges(block)).filter(|edge| edge.target == header);
        let mut updates = back_edges.map(|edge| self.split_constant_offset(edge.args[param_index]));
        let (base, step) = updates.next()?;
        let is_affine = base == param && updates.all(|update| update == (base, step));
        (is_affine && self.graph.value_types[param] == ValType::I32).then_some(step)
    }

    /// Returns the step of the result of `inst`, if that is affine.
    fn compute_step(&self, inst: &Inst) -> Option<i32> {
        if let Some(operand) = self.match_truncation(inst) {
            // A range check makes this step exact, unless it is zero and therefore is already.
            return self.get_checkable_step(operand).or(self.get_step(operand).filter(|&step| step == 0));
        }
        let Op::Numeric { opcode, input: types::I32, output: types::I32 } = inst.op else {
            return matches!(inst.op, Op::Const(_)).then_some(0);
        };
        let &[left, right] = &inst.args[..] else { return None };
        let left_step = self.get_step(left)?;
        let right_step = self.get_step(right)?;
        match opcode {
            _ if left_step == 0 && right_step == 0 => inst.op.is_pure().then_some(0),
            Opcode::Iadd => Some(left_step.wrapping_add(right_step)),
            Opcode::Isub => Some(left_step.wrapping_sub(right_step)),
            Opcode::Imul if left_step == 0 => Some(right_step.wrapping_mul(self.get_constant(left)?)),
            Opcode::Imul => Some(left_step.wrapping_mul(self.get_constant(right)?)),
            Opcode::Ishl => Some(left_step.wrapping_shl(self.get_constant(right)? as u32)),
            _ => None,
        }
    }

    /// Returns a parameter of the header that changes in every iteration, and its step.
    pub fn find_counter(&self) -> Option<(Value, i32)> {
        let params = self.graph.blocks[self.blocks[0]].params.iter();
        params.filter_map(|&param| Some((param, self.get_step(param)?))).find(|&(_, step)| step != 0)
    }

    /// Returns the blocks through which every iteration passes. In reverse postorder, those are the
    /// blocks that no edge from an earlier block skips.
    fn find_unconditional_blocks(&self) -> FxHashSet<Block> {
        let indices: FxHashMap<Block, usize> = self.blocks.iter().copied().zip(0..).collect();
        let mut furthest_target_index = 0;
        let mut unconditional_blocks = FxHashSet::default();
        for (index, &block) in self.blocks.iter().enumerate() {
            if furthest_target_index == index {
                unconditional_blocks.insert(block);
            }
            for &target_index in self.iter_edges(block).filter_map(|edge| indices.get(&edge.target)) {
                // A back edge skips all the remaining blocks.
                let target_index = if target_index == 0 { self.blocks.len() } else { target_index };
                furthest_target_index = furthest_target_index.max(target_index);
            }
        }
        unconditional_blocks
    }

    /// Returns the check at `site` if it has the form of a range check. The loop continues if the truth value of
    /// `operand` is `continues_if`.
    fn match_range_check(&self, site: CheckSite, operand: Value, continues_if: bool) -> Option<RangeCheck> {
        let (condition, value, limit) =
            match self.definitions.get(&operand).map(|inst| (inst.op, &inst.args[..])) {
                Some((Op::Icmp(condition, types::I32), &[left, right])) => {
                    match (self.get_step(left)?, self.get_step(right)?) {
                        (_, 0) => (condition, left, Limit::Value(right)),
                        (0, _) => (condition.swap_args(), right, Limit::Value(left)),
                        _ => return None,
                    }
                }
                _ => (IntCC::NotEqual, operand, Limit::Constant(0)),
            };
        let condition = if continues_if { condition } else { condition.complement() };
        let step = self.get_checkable_step(value)?;
        (condition != IntCC::Equal).then_some(RangeCheck { site, condition, value, offset: 0, step, limit })
    }

    fn get_checkable_step(&self, value: Value) -> Option<i32> {
        self.get_step(value).filter(|step| (1..=MAX_CHECKED_STEP).contains(&step.unsigned_abs()))
    }

    /// If `inst` sign-extends the low 31 bits of a value, as languages with tagged integers do, returns that value.
    fn match_truncation(&self, inst: &Inst) -> Option<Value> {
        let is_shift_by_one = |inst: &Inst, expected_opcode| {
            inst.op == Op::Numeric { opcode: expected_opcode, input: types::I32, output: types::I32 }
                && self.get_constant(inst.args[1]) == Some(1)
        };
        let inner = self.definitions.get(inst.args.first()?)?;
        let is_truncation = (inst.op == Op::ReadI31 { is_signed: true } && inner.op == Op::MakeI31)
            || (is_shift_by_one(inst, Opcode::Sshr) && is_shift_by_one(inner, Opcode::Ishl));
        is_truncation.then(|| inner.args[0])
    }

    /// Returns the check under which the instruction at `inst_index` in `block` is the identity, if it is a
    /// truncation of an affine value.
    fn match_truncation_check(&self, block: Block, inst_index: usize) -> Option<RangeCheck> {
        let operand = self.match_truncation(&self.graph.blocks[block].insts[inst_index])?;
        // The range of 31-bit integers, shifted to begin at zero.
        Some(RangeCheck {
            site: CheckSite::Truncation { block, inst_index, operand },
            condition: IntCC::UnsignedLessThan,
            value: operand,
            offset: 1 << 30,
            step: self.get_checkable_step(operand)?,
            limit: Limit::Constant(i32::MIN),
        })
    }

    /// Returns the range checks, in program order.
    pub fn find_range_checks(&self) -> Vec<RangeCheck> {
        let mut checks = Vec::new();
        let unconditional_blocks = self.find_unconditional_blocks();
        for &block in self.blocks {
            let block_data = &self.graph.blocks[block];
            let is_unconditional = unconditional_blocks.contains(&block);
            for (inst_index, inst) in block_data.insts.iter().enumerate() {
                checks.extend(match inst.op {
                    Op::TrapIfZero(_) if is_unconditional => {
                        self.match_range_check(CheckSite::Trap { block, inst_index }, inst.args[0], true)
                    }
                    _ => self.match_truncation_check(block, inst_index),
                });
            }
            if is_unconditional
                && block_data.terminator.kind == TerminatorKind::Branch
                && let Some(exit_edge_index) =
                    self.iter_edges(block).position(|edge| !self.blocks.contains(&edge.target))
            {
                let continue_edge_index = 1 - exit_edge_index;
                let site = CheckSite::Branch { block, continue_edge_index };
                checks.extend(self.match_range_check(
                    site,
                    block_data.terminator.args[0],
                    continue_edge_index == 0,
                ));
            }
        }
        checks
    }

    /// Returns the number of times that the header runs if it is entered through `entry_edge`, provided that a
    /// comparison of constants ends the loop within `max_count` of them.
    pub fn find_constant_trip_count(&self, entry_edge: &Edge, max_count: usize) -> Option<usize> {
        let params = &self.graph.blocks[self.blocks[0]].params;
        let count_iterations = |check: &RangeCheck| {
            let (CheckSite::Branch { .. }, Limit::Value(limit)) = (check.site, check.limit) else {
                return None;
            };
            let limit = self.get_constant(limit)? as u32;
            let (param, offset) = self.split_constant_offset(check.value);
            let initial_value =
                self.get_constant(entry_edge.args[params.iter().position(|&other| other == param)?])?;
            let values = std::iter::successors(Some(initial_value.wrapping_add(offset)), |value| {
                Some(value.wrapping_add(check.step))
            });
            let fails_check = |value: i32| {
                !evaluate_comparison(check.condition, types::I32, (value as u32).into(), limit.into())
            };
            Some(values.take(max_count).position(fails_check)? + 1)
        };
        self.find_range_checks().iter().filter_map(count_iterations).min()
    }

    /// Returns copies of the instructions that compute the operands of `checks` from the header's parameters.
    pub fn collect_operand_insts(&self, checks: &[RangeCheck]) -> Vec<Inst> {
        let mut needed_values: FxHashSet<_> = checks.iter().map(|check| check.value).collect();
        for check in checks {
            if let Limit::Value(limit) = check.limit {
                needed_values.insert(limit);
            }
        }
        let mut insts = Vec::new();
        for inst in self.blocks.iter().flat_map(|&block| &self.graph.blocks[block].insts).rev() {
            if inst.results.first().is_some_and(|result| needed_values.contains(result)) {
                needed_values.extend(&inst.args);
                insts.push(inst.clone());
            }
        }
        insts.reverse();
        insts
    }
}
