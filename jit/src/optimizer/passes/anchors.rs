//! Keeps Cranelift from delaying arithmetic where that lengthens live ranges.
//!
//! Cranelift schedules arithmetic where its result is first needed, but leaves loads in place. A sum that is
//! accumulated throughout a block would be computed entirely at the end, with every loaded term live until then.
//! The terms would be spilled, and in a long function register allocation would take quadratic time. An
//! [`Op::Anchor`] forces evaluation, and emits no code.

use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{BlockData, Graph, Inst, Op, TerminatorKind, Value};
use crate::options::{CompilerOptions, Optimization};
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;

/// The maximum number of dependent operations between anchors.
const MAX_CHAIN_LENGTH: u8 = 128;

/// The computation that Cranelift may delay together with a value.
#[derive(Clone, Copy, Default)]
struct DelayedTree {
    depth: u8,
    /// The number of values that stay live for it, other than constants.
    leaf_count: u8,
    has_loaded_leaf: bool,
}

fn is_load(op: Op) -> bool {
    matches!(op, Op::StructGet(..) | Op::ArrayGet(_) | Op::GlobalGet(_) | Op::Load { .. })
}

/// Returns, for each instruction of `block_data`, whether a load comes between it and the first use of its result.
fn find_delayed_results(block_data: &BlockData) -> Vec<bool> {
    let mut values_used_before_next_load: FxHashSet<_> = block_data.terminator.iter_uses().collect();
    let mut is_delayed = vec![false; block_data.insts.len()];
    for (index, inst) in block_data.insts.iter().enumerate().rev() {
        is_delayed[index] = inst.results.iter().any(|result| !values_used_before_next_load.contains(result));
        if is_load(inst.op) {
            values_used_before_next_load.clear();
        }
        values_used_before_next_load.extend(&inst.args);
    }
    is_delayed
}

pub(super) fn insert_anchors(options: &CompilerOptions, graph: &mut Graph) {
    let mut trees = SecondaryMap::<Value, DelayedTree>::with_default(DelayedTree {
        leaf_count: 1,
        ..DelayedTree::default()
    });
    let cfg = Cfg::new(graph);
    for &block in &cfg.reverse_postorder {
        let block_data = &mut graph.blocks[block];
        let is_scheduled = options.is_enabled(Optimization::Scheduling) && !block_data.is_cold;
        let delayed_results = find_delayed_results(block_data);
        for (inst, is_delayed) in std::mem::take(&mut block_data.insts).into_iter().zip(delayed_results) {
            let inst = block_data.insts.push_mut(inst);
            let &[result] = &inst.results[..] else { continue };
            let is_comparison = matches!(inst.op, Op::Icmp(..) | Op::Fcmp(..));
            if inst.op.is_constant() {
                trees[result].leaf_count = 0;
            } else if is_load(inst.op) {
                trees[result].has_loaded_leaf = true;
            } else if is_comparison || matches!(inst.op, Op::Numeric { .. } | Op::Select) {
                let operands = inst.args.iter().map(|&arg| trees[arg]);
                let tree = DelayedTree {
                    depth: operands.clone().map(|tree| tree.depth).max().unwrap_or(0) + 1,
                    leaf_count: operands.clone().fold(0, |count, tree| count.saturating_add(tree.leaf_count)),
                    has_loaded_leaf: operands.clone().any(|tree| tree.has_loaded_leaf),
                };
                // A comparison is best computed at its branch.
                let saves_registers =
                    is_delayed && tree.has_loaded_leaf && tree.leaf_count > 1 && !is_comparison;
                if tree.depth >= MAX_CHAIN_LENGTH || (is_scheduled && saves_registers) {
                    let anchor = Inst::new(Op::Anchor, &[result], &[], inst.source_position);
                    block_data.insts.push(anchor);
                } else {
                    trees[result] = tree;
                }
            }
        }
        let BlockData { insts, terminator, .. } = block_data;
        if is_scheduled && terminator.kind == TerminatorKind::Branch {
            // Cranelift would compute these values on the back edge, which would then need a jump of its own. The
            // anchors precede the branch's condition, which must stay last.
            let anchor_index =
                insts.len() - usize::from(insts.last().is_some_and(|inst| inst.results == terminator.args));
            let back_edges = terminator.edges.iter().filter(|edge| cfg.is_back_edge(block, edge.target));
            let delayed_args = back_edges
                .flat_map(|edge| &edge.args)
                .filter(|&&arg| trees[arg].depth > 0 && arg != terminator.args[0]);
            let anchors =
                delayed_args.map(|&arg| Inst::new(Op::Anchor, &[arg], &[], terminator.source_position));
            insts.splice(anchor_index..anchor_index, anchors);
        }
    }
}
