//! The IR verifier, which runs after every pass in builds with debug assertions. It checks, for the reachable
//! blocks, that:
//!
//! - every value has one definition, which dominates its uses;
//! - the graph is reducible, and the entry block has no predecessor;
//! - each terminator has the arguments and edges that its kind requires;
//! - edges and returns pass values of the expected representations.
//!
//! Dominators are computed from the forward edges alone. That is valid exactly if the target of each back edge
//! dominates its source, which is the test for reducibility.

use super::cfg::Cfg;
use super::dominators::DominatorTree;
use super::{Block, Graph, Op, TerminatorKind, Value};
use crate::types::ValType;
use cranelift_entity::SecondaryMap;
use std::fmt::Debug;
use std::mem::discriminant;

/// With debug assertions, panics if the pass called `pass_name` has left `graph` invalid.
pub fn debug_verify_graph(graph: &Graph, pass_name: impl Debug) {
    if cfg!(debug_assertions)
        && let Err(violation) = verify_graph(graph)
    {
        panic!("invalid IR after {pass_name:?}: {violation}");
    }
}

/// Returns a description of the first violation in `graph`.
fn verify_graph(graph: &Graph) -> Result<(), String> {
    let cfg = Cfg::new(graph);
    if !cfg.predecessors[graph.entry].is_empty() {
        return Err(format!("the entry block {} has a predecessor", graph.entry));
    }
    let mut verifier = Verifier {
        graph,
        cfg: &cfg,
        dominators: DominatorTree::default(),
        defining_blocks: SecondaryMap::new(),
    };
    for &block in &cfg.reverse_postorder {
        verifier.verify_block(block).map_err(|violation| format!("{block}: {violation}"))?;
    }
    Ok(())
}

struct Verifier<'a> {
    graph: &'a Graph,
    cfg: &'a Cfg,
    dominators: DominatorTree,
    /// The block that defines each value, for the definitions that have been visited.
    defining_blocks: SecondaryMap<Value, Option<Block>>,
}

impl Verifier<'_> {
    fn verify_block(&mut self, block: Block) -> Result<(), String> {
        let predecessors = self.cfg.iter_forward_predecessors(block).map(|(source, _)| source);
        self.dominators.enter_block(self.cfg, block, predecessors);

        let block_data = &self.graph.blocks[block];
        self.define_values(block, &block_data.params)?;
        for inst in &block_data.insts {
            self.verify_uses(inst.args.iter().copied())?;
            self.define_values(block, &inst.results)?;
        }
        self.verify_uses(block_data.terminator.iter_uses())?;
        self.verify_terminator(block)?;
        self.verify_edges(block)
    }

    fn define_values(&mut self, block: Block, values: &[Value]) -> Result<(), String> {
        for &value in values {
            if let Some(other_block) = self.defining_blocks[value].replace(block) {
                return Err(format!("{value} is already defined in {other_block}"));
            }
        }
        Ok(())
    }

    fn verify_uses(&self, values: impl Iterator<Item = Value>) -> Result<(), String> {
        for value in values {
            let defining_block = self.defining_blocks[value];
            if !defining_block.is_some_and(|block| self.dominators.dominates_current_block(block)) {
                return Err(format!("no definition of {value} dominates its use"));
            }
        }
        Ok(())
    }

    fn verify_terminator(&self, block: Block) -> Result<(), String> {
        let block_data = &self.graph.blocks[block];
        let terminator = &block_data.terminator;
        let arg_count = terminator.args.len();
        let edge_count = terminator.edges.len();
        let has_valid_shape = match terminator.kind {
            TerminatorKind::Jump => arg_count == 0 && edge_count == 1,
            TerminatorKind::Branch => arg_count == 1 && edge_count == 2,
            TerminatorKind::Switch => arg_count == 1 && edge_count >= 1,
            TerminatorKind::TryCall => arg_count == 0 && edge_count == 2,
            TerminatorKind::Throw => arg_count == 1 && edge_count == 0,
            TerminatorKind::Return | TerminatorKind::TailCall(_) | TerminatorKind::Trap(_) => edge_count == 0,
        };
        if !has_valid_shape {
            return Err(format!("{:?} has {arg_count} arguments and {edge_count} edges", terminator.kind));
        }

        let ends_with_call = block_data.insts.last().is_some_and(|inst| matches!(inst.op, Op::Call(_)));
        match terminator.kind {
            TerminatorKind::TryCall if !ends_with_call => Err("TryCall does not follow a call".into()),
            TerminatorKind::Return => self
                .verify_representations(&terminator.args, self.graph.result_types.iter().copied())
                .map_err(|violation| format!("the return {violation}")),
            _ => Ok(()),
        }
    }

    fn verify_edges(&self, block: Block) -> Result<(), String> {
        for edge in &self.graph.blocks[block].terminator.edges {
            let target = edge.target;
            if self.cfg.is_back_edge(block, target) && !self.dominators.dominates_current_block(target) {
                return Err(format!("the back edge to {target} makes the graph irreducible"));
            }
            let param_types =
                self.graph.blocks[target].params.iter().map(|&param| self.graph.value_types[param]);
            self.verify_representations(&edge.args, param_types)
                .map_err(|violation| format!("the edge to {target} {violation}"))?;
        }
        Ok(())
    }

    /// Checks that `values` have the `expected_types`. Any reference type matches any other, because passes
    /// learn facts about a reference that its type does not record.
    fn verify_representations(
        &self,
        values: &[Value],
        expected_types: impl ExactSizeIterator<Item = ValType>,
    ) -> Result<(), String> {
        if values.len() != expected_types.len() {
            return Err(format!("passes {} values, expected {}", values.len(), expected_types.len()));
        }
        for (&value, expected_type) in values.iter().zip(expected_types) {
            let actual_type = self.graph.value_types[value];
            if discriminant(&actual_type) != discriminant(&expected_type) {
                return Err(format!("passes {value} of type {actual_type}, expected {expected_type}"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::artifact::SourcePosition;
    use crate::optimizer::ir::{Edge, Inst, Terminator};

    const ENTRY: Block = Block(0);
    const LEFT: Block = Block(1);
    const RIGHT: Block = Block(2);
    const JOIN: Block = Block(3);
    const CONDITION: Value = Value(0);
    const LEFT_CONSTANT: Value = Value(2);

    fn new_terminator(kind: TerminatorKind, args: &[Value], targets: &[Block]) -> Terminator {
        let edges = targets.iter().map(|&target| Edge::without_args(target));
        Terminator::new(kind, args, edges, SourcePosition::default())
    }

    /// Builds `CONDITION ? LEFT_CONSTANT : CONDITION`.
    fn build_diamond() -> Graph {
        let position = SourcePosition::default();
        let mut graph = Graph::new([ValType::I32], &[ValType::I32]);
        graph.add_block([]);
        graph.add_block([]);
        graph.add_block([ValType::I32]);
        graph.append_inst(LEFT, Op::Const(1), &[], &[ValType::I32], position);
        let result = graph.blocks[JOIN].params[0];
        graph.blocks[ENTRY].terminator = new_terminator(TerminatorKind::Branch, &[CONDITION], &[LEFT, RIGHT]);
        graph.blocks[LEFT].terminator = Terminator::new_jump(JOIN, &[LEFT_CONSTANT], position);
        graph.blocks[RIGHT].terminator = Terminator::new_jump(JOIN, &[CONDITION], position);
        graph.blocks[JOIN].terminator = new_terminator(TerminatorKind::Return, &[result], &[]);
        graph
    }

    #[track_caller]
    fn assert_violation(corrupt: impl FnOnce(&mut Graph), expected_violation: &str) {
        let mut graph = build_diamond();
        assert_eq!(verify_graph(&graph), Ok(()));
        corrupt(&mut graph);
        assert_eq!(verify_graph(&graph), Err(expected_violation.into()));
    }

    #[test]
    fn rejects_violations_of_ssa_form() {
        let copy = |destination, source| Inst::new_copy(destination, source, SourcePosition::default());
        assert_violation(
            |graph| graph.blocks[JOIN].terminator.args[0] = LEFT_CONSTANT,
            "b3: no definition of v2 dominates its use",
        );
        assert_violation(
            |graph| graph.blocks[LEFT].insts[0] = copy(LEFT_CONSTANT, LEFT_CONSTANT),
            "b1: no definition of v2 dominates its use",
        );
        assert_violation(
            |graph| graph.blocks[RIGHT].insts.push(copy(LEFT_CONSTANT, CONDITION)),
            "b2: v2 is already defined in b1",
        );
    }

    #[test]
    fn rejects_invalid_control_flow() {
        let jump = |target| new_terminator(TerminatorKind::Jump, &[], &[target]);
        assert_violation(
            |graph| graph.blocks[JOIN].terminator = jump(ENTRY),
            "the entry block b0 has a predecessor",
        );
        assert_violation(
            |graph| {
                graph.blocks[LEFT].terminator = jump(RIGHT);
                graph.blocks[RIGHT].terminator = jump(LEFT);
            },
            "b1: the back edge to b2 makes the graph irreducible",
        );
        assert_violation(
            |graph| graph.blocks[ENTRY].terminator.args.clear(),
            "b0: Branch has 0 arguments and 2 edges",
        );
        assert_violation(
            |graph| {
                graph.blocks[ENTRY].terminator = new_terminator(TerminatorKind::TryCall, &[], &[LEFT, RIGHT])
            },
            "b0: TryCall does not follow a call",
        );
    }

    #[test]
    fn rejects_mismatched_arguments() {
        assert_violation(
            |graph| graph.blocks[RIGHT].terminator.edges[0].args.clear(),
            "b2: the edge to b3 passes 0 values, expected 1",
        );
        assert_violation(
            |graph| graph.value_types[LEFT_CONSTANT] = ValType::F32,
            "b1: the edge to b3 passes v2 of type f32, expected i32",
        );
        assert_violation(
            |graph| graph.result_types[0] = ValType::I64,
            "b3: the return passes v1 of type i32, expected i64",
        );
    }
}
