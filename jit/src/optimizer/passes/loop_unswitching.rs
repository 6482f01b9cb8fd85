//! Loop unswitching: hoists a loop-invariant branch, such as the test that an indirect call has its predicted
//! target.
//!
//! The loop is duplicated, and each version takes one side of the branch unconditionally. A new preheader
//! evaluates the condition once, and selects the version.

use super::block_frequency::{get_edge_frequency, get_entry_frequency};
use super::loops::{InnerLoop, collect_defined_values, find_hot_inner_loops};
use crate::optimizer::ir::cfg::{Cfg, EdgeId, LoopForest};
use crate::optimizer::ir::{
    Block, Edge, Graph, Op, Terminator, TerminatorKind, TypeTest, Value, ValueList, ssa,
};
use crate::types::ValType;
use rustc_hash::FxHashSet;

/// Bounds code growth: the maximum size of a loop that is duplicated, in estimated machine instructions.
const MAX_UNSWITCHED_SIZE: usize = 150;
/// A loop with a lower average trip count runs its branch too few times to repay the copy.
const MIN_UNSWITCHED_TRIP_COUNT: f32 = 3.0;
/// A branch is hoisted only if it runs in more than this fraction of the iterations.
const MIN_BRANCH_ITERATION_FRACTION: f32 = 0.5;

/// A branch whose condition is the same in every iteration, and whose targets are both in the loop.
struct InvariantBranch {
    block: Block,
    /// The operation and the operands that compute the condition, or `None` if it is defined outside the
    /// loop.
    condition_definition: Option<(Op, ValueList)>,
}

fn find_invariant_branch(graph: &Graph, blocks: &[Block]) -> Option<InvariantBranch> {
    let loop_variant_values = collect_defined_values(graph, blocks);
    let min_frequency = MIN_BRANCH_ITERATION_FRACTION * graph.blocks[blocks[0]].frequency;
    let find_definition = |value: Value| {
        blocks.iter().flat_map(|&block| &graph.blocks[block].insts).find(|inst| inst.results[..] == [value])
    };
    for &block in blocks {
        let terminator = &graph.blocks[block].terminator;
        let is_frequent = graph.blocks[block].frequency > min_frequency;
        let stays_in_loop = terminator.edges.iter().all(|edge| blocks.contains(&edge.target));
        if terminator.kind != TerminatorKind::Branch || !is_frequent || !stays_in_loop {
            continue;
        }
        let condition = terminator.args[0];
        if !loop_variant_values.contains(&condition) {
            return Some(InvariantBranch { block, condition_definition: None });
        }
        let Some(inst) = find_definition(condition) else { continue };
        if inst.args.iter().any(|arg| loop_variant_values.contains(arg)) {
            continue;
        }
        let op = match inst.op {
            Op::Icmp(..) => inst.op,
            // `test.known_type` may rely on a check inside the loop, so the preheader uses the operand's
            // declared type instead.
            Op::TypeTest(test) => {
                Op::TypeTest(TypeTest { known_type: graph.get_ref_type(inst.args[0]), ..test })
            }
            _ => continue,
        };
        return Some(InvariantBranch { block, condition_definition: Some((op, inst.args.clone())) });
    }
    None
}

/// Returns the loop `blocks` that an iteration can reach only through `edge`.
fn find_blocks_dominated_by_edge(cfg: &Cfg, blocks: &[Block], edge: EdgeId) -> FxHashSet<Block> {
    let mut dominated_blocks = FxHashSet::default();
    for &block in &blocks[1..] {
        let is_dominated = cfg.predecessors[block]
            .iter()
            .all(|&incoming @ (source, _)| incoming == edge || dominated_blocks.contains(&source));
        if is_dominated {
            dominated_blocks.insert(block);
        }
    }
    dominated_blocks
}

/// Duplicates the loop of `blocks`. The copy takes the first edge of `branch`, and the original the second.
fn unswitch_loop(graph: &mut Graph, cfg: &Cfg, blocks: &[Block], branch: InvariantBranch) {
    let header = blocks[0];
    let branch_terminator = graph.blocks[branch.block].terminator.clone();
    let source_position = branch_terminator.source_position;
    let true_frequency = get_edge_frequency(graph, cfg, (branch.block, 0));
    let false_frequency = get_edge_frequency(graph, cfg, (branch.block, 1));
    let true_fraction = true_frequency / (true_frequency + false_frequency).max(f32::MIN_POSITIVE);
    let entry_frequency = get_entry_frequency(graph, cfg, header);
    let original_frequencies: Vec<_> = blocks.iter().map(|&block| graph.blocks[block].frequency).collect();
    // The copy keeps its own back edges.
    let back_edge_target = None;
    let copies = graph.duplicate_blocks(blocks, true_fraction, back_edge_target);

    // `duplicate_blocks` has divided each frequency between the two versions. But the blocks on one side of
    // the branch now run in only one version, so there they get their original frequency back.
    for (edge_index, version) in [&copies[..], blocks].into_iter().enumerate() {
        let dominated_blocks = find_blocks_dominated_by_edge(cfg, blocks, (branch.block, edge_index));
        for (index, &original) in blocks.iter().enumerate() {
            let block_data = &mut graph.blocks[version[index]];
            if dominated_blocks.contains(&original) {
                block_data.frequency = original_frequencies[index];
            } else if original == branch.block {
                let edge = block_data.terminator.edges[edge_index].clone();
                block_data.terminator = Terminator::new(TerminatorKind::Jump, &[], [edge], source_position);
            }
        }
    }

    let param_types: Vec<_> =
        graph.blocks[header].params.iter().map(|&param| graph.value_types[param]).collect();
    let preheader = graph.add_block(param_types);
    let condition = match branch.condition_definition {
        Some((op, args)) => graph.append_inst(preheader, op, &args, &[ValType::I32], source_position),
        None => branch_terminator.args,
    };
    // The simplifier uses the outcome of a branch only in a target that has one predecessor. A loop header
    // has several, so each edge gets a separate block.
    let header_args = graph.blocks[preheader].params.clone();
    let mut add_entry_edge = |target: Block, fraction: f32| {
        let jump = Terminator::new_jump(target, &header_args, source_position);
        Edge::without_args(graph.add_empty_block(fraction * entry_frequency, jump))
    };
    let true_edge = add_entry_edge(copies[0], true_fraction);
    let false_edge = add_entry_edge(header, 1.0 - true_fraction);
    graph.blocks[preheader].terminator =
        Terminator::new(TerminatorKind::Branch, &condition, [true_edge, false_edge], source_position);
    graph.blocks[preheader].frequency = entry_frequency;
    for (source, edge_index) in cfg.iter_forward_predecessors(header) {
        graph.blocks[source].terminator.edges[edge_index].target = preheader;
    }
}

/// Hoists one invariant branch out of the hottest loop that has one. Returns whether `graph` changed.
pub(super) fn unswitch_hottest_loop(graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let mut candidates = Vec::new();
    for InnerLoop { blocks, size, trip_count } in find_hot_inner_loops(graph, &cfg, &LoopForest::new(&cfg)) {
        if size <= MAX_UNSWITCHED_SIZE
            && trip_count >= MIN_UNSWITCHED_TRIP_COUNT
            && let Some(branch) = find_invariant_branch(graph, &blocks)
        {
            candidates.push((blocks, branch));
        }
    }
    let get_header_frequency = |blocks: &[Block]| graph.blocks[blocks[0]].frequency;
    let hottest = candidates
        .into_iter()
        .max_by(|(left, _), (right, _)| get_header_frequency(left).total_cmp(&get_header_frequency(right)));
    let Some((blocks, branch)) = hottest else { return false };
    unswitch_loop(graph, &cfg, &blocks, branch);
    ssa::restore_ssa(graph);
    true
}
