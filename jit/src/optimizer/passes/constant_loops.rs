//! Runs at compile time the loops that depend only on constants.
//!
//! A test against an interface typically searches an immutable array in the class's metadata. Once the class is
//! known, so is that array, and the test folds.

use super::CompilationContext;
use super::inlinee_cache::InlineeCache;
use super::loops::collect_defined_values;
use super::partial_evaluation::{
    KnownValue, KnownValueMap, PartialEvaluator, look_up_values, pass_edge_args, select_edge,
};
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Block, Edge, Graph, Inst, Op, Terminator, TerminatorKind, ssa};
use crate::types::ValType;

/// Returns the values of `graph` that follow from constants without any call or block parameter.
fn evaluate_constants<'a>(
    evaluator: &mut PartialEvaluator<'a, '_>,
    graph: &Graph,
    cfg: &Cfg,
) -> KnownValueMap<'a> {
    let mut known_values = KnownValueMap::default();
    let insts = cfg.reverse_postorder.iter().flat_map(|&block| &graph.blocks[block].insts);
    for inst in insts.filter(|inst| inst.op.is_removable()) {
        let results =
            look_up_values(&known_values, &inst.args).and_then(|args| evaluator.evaluate_op(inst.op, &args));
        known_values.extend(inst.results.iter().copied().zip(results.unwrap_or_default()));
    }
    known_values
}

/// Runs the loop of `blocks` from `entry_edge`. Returns the edge on which it ends, and instructions that give the
/// loop's values their final contents.
fn evaluate_loop<'a>(
    mut evaluator: PartialEvaluator<'a, '_>,
    graph: &Graph,
    blocks: &[Block],
    entry_edge: &Edge,
    constants: &KnownValueMap<'a>,
) -> Option<(Edge, Vec<Inst>)> {
    let used_values = blocks
        .iter()
        .flat_map(|&block| graph.blocks[block].iter_uses())
        .chain(entry_edge.args.iter().copied());
    let mut known_values: KnownValueMap =
        used_values.filter_map(|value| Some((value, *constants.get(&value)?))).collect();
    let mut edge = entry_edge;
    while blocks.contains(&edge.target) {
        pass_edge_args(graph, edge, &mut known_values)?;
        let block_data = &graph.blocks[edge.target];
        edge =
            select_edge(&block_data.terminator, &evaluator.evaluate_block(block_data, &mut known_values)?)?;
    }

    let loop_values = collect_defined_values(graph, blocks);
    let mut insts = Vec::new();
    for block_data in blocks.iter().map(|&block| &graph.blocks[block]) {
        // The evaluator skips the constants that it cannot represent.
        insts.extend(
            block_data
                .insts
                .iter()
                .filter(|inst| inst.op.is_constant() && !known_values.contains_key(&inst.results[0]))
                .cloned(),
        );
        for value in block_data.iter_definitions() {
            match known_values.get(&value) {
                Some(&KnownValue::Bits(bits)) if !matches!(graph.value_types[value], ValType::Ref(_)) => {
                    insts.push(Inst::new(
                        Op::Const(bits),
                        &[],
                        &[value],
                        block_data.terminator.source_position,
                    ));
                }
                // A reference has no literal, but an invariant load of it can be repeated.
                Some(_) => {
                    let inst = block_data.insts.iter().find(|inst| inst.results[..] == [value])?;
                    let is_invariant = constants.contains_key(&value)
                        && !inst.args.iter().any(|arg| loop_values.contains(arg));
                    insts.push(is_invariant.then(|| inst.clone())?);
                }
                None => {}
            }
        }
    }
    Some((edge.clone(), insts))
}

/// Replaces each innermost loop that can be run at compile time with its results. Returns whether `graph` changed.
pub(super) fn fold_constant_loops(context: CompilationContext, graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let mut loops = LoopForest::new(&cfg).collect_innermost_loops(&cfg);
    let is_evaluable = |inst: &Inst| {
        inst.op.is_removable() || matches!(inst.op, Op::TrapIfZero(_) | Op::NullCheck(_) | Op::Cast(..))
    };
    loops.retain(|blocks| blocks.iter().flat_map(|&block| &graph.blocks[block].insts).all(is_evaluable));
    if loops.is_empty() {
        return false;
    }
    let mut inlinee_cache = InlineeCache::new(context);
    let constants = evaluate_constants(&mut PartialEvaluator::new(context, &mut inlinee_cache), graph, &cfg);
    let mut has_changed = false;
    // One loop's exit edge may be the next loop's entry edge, which must have its final target before it is copied.
    for blocks in loops.iter().rev() {
        for (source, edge_index) in cfg.iter_forward_predecessors(blocks[0]) {
            let evaluator = PartialEvaluator::new(context, &mut inlinee_cache);
            let source_data = &graph.blocks[source];
            let entry_edge = &source_data.terminator.edges[edge_index];
            let Some((exit_edge, insts)) = evaluate_loop(evaluator, graph, blocks, entry_edge, &constants)
            else {
                continue;
            };
            let jump = Terminator::new(
                TerminatorKind::Jump,
                &[],
                [exit_edge],
                source_data.terminator.source_position,
            );
            let result_block = graph.add_empty_block(source_data.frequency, jump);
            graph.blocks[result_block].insts = insts;
            graph.blocks[source].terminator.edges[edge_index] = Edge::without_args(result_block);
            has_changed = true;
        }
    }
    if has_changed {
        ssa::restore_ssa(graph);
    }
    has_changed
}
