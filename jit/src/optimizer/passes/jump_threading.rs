//! Jump threading by tail duplication.
//!
//! A short merge block is duplicated for each incoming edge whose arguments let the duplicate be optimized: a
//! constant that decides its branch, or a new object whose fields it reads. The simplifier and escape
//! analysis then exploit the duplicates.
//!
//! A size is an estimated number of machine instructions. A frequency is an expected execution count,
//! relative to the other blocks.

use super::block_frequency;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{BlockData, Graph, Op, TerminatorKind, Value, ssa};
use cranelift_entity::SecondaryMap;
use smallvec::SmallVec;

/// The maximum estimated size of a block that is duplicated even for an edge that has never been taken.
const MAX_DUPLICATED_SIZE: usize = 4;
/// The maximum estimated size of a block that is duplicated for an edge with a nonzero frequency.
const MAX_HOT_DUPLICATED_SIZE: usize = 16;

/// What the definition of an edge's argument reveals about it.
#[derive(Clone, Copy, Default, PartialEq)]
enum ArgumentKind {
    #[default]
    Unknown,
    /// A constant, or a comparison that could be fused with the branch.
    Condition,
    /// A new object or an immutable global, whose type and fields may be known.
    Object,
}

/// How a block uses one of its parameters.
#[derive(Clone, Copy)]
struct ParamUses {
    /// The operand of the block's branch or switch depends on the parameter.
    decides_branch: bool,
    /// The block reads a field of the parameter, or tests its type.
    is_inspected: bool,
}

fn classify_param_uses(block_data: &BlockData, param: Value) -> ParamUses {
    let mut dependent_values = SmallVec::<_, 8>::from([param]);
    let mut is_inspected = false;
    for inst in &block_data.insts {
        if !inst.op.is_removable() && !matches!(inst.op, Op::Cast(..)) {
            continue;
        }
        is_inspected |= inst.args.first() == Some(&param)
            && matches!(inst.op, Op::StructGet(..) | Op::TypeTest(_) | Op::Cast(..));
        if inst.args.iter().any(|arg| dependent_values.contains(arg)) {
            dependent_values.extend(&inst.results);
        }
    }
    let terminator = &block_data.terminator;
    let decides_branch = matches!(terminator.kind, TerminatorKind::Branch | TerminatorKind::Switch)
        && dependent_values.contains(&terminator.args[0]);
    ParamUses { decides_branch, is_inspected }
}

fn classify_arguments(graph: &Graph, cfg: &Cfg) -> SecondaryMap<Value, ArgumentKind> {
    let mut argument_kinds = SecondaryMap::new();
    for inst in cfg.reverse_postorder.iter().flat_map(|&block| &graph.blocks[block].insts) {
        let kind = match inst.op {
            Op::Const(_) | Op::Icmp(..) | Op::Fcmp(..) | Op::TypeTest(_) => ArgumentKind::Condition,
            Op::New(_) | Op::ImmutableGlobal(_) => ArgumentKind::Object,
            _ => continue,
        };
        argument_kinds[inst.results[0]] = kind;
    }
    argument_kinds
}

/// Duplicates short merge blocks for the edges that benefit. Returns whether `graph` changed.
pub(super) fn thread_jumps(graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let argument_kinds = classify_arguments(graph, &cfg);
    let original_block_count = graph.blocks.len();
    for &block in &cfg.reverse_postorder {
        let block_data = &graph.blocks[block];
        let predecessors = &cfg.predecessors[block];
        // Duplicating a loop header would give its loop a second entry.
        if predecessors.len() < 2
            || cfg.is_loop_header(block)
            || block_data.estimate_size() > MAX_HOT_DUPLICATED_SIZE
            || block_data.has_call()
        {
            continue;
        }
        let param_uses: SmallVec<_, 4> =
            block_data.params.iter().map(|&param| classify_param_uses(block_data, param)).collect();
        let is_tiny = block_data.estimate_size() <= MAX_DUPLICATED_SIZE;
        // A return needs a safepoint poll, to bound the time in which a deep recursion unwinds, if any path
        // to it has not polled since a call (see `lower::polls`). Duplicating the return block removes that
        // poll from paths without calls, such as a recursion's base case.
        let is_tiny_return = is_tiny && block_data.terminator.kind == TerminatorKind::Return;
        for &(source, edge_index) in predecessors {
            let edge_frequency = block_frequency::get_edge_frequency(graph, &cfg, (source, edge_index));
            let is_taken = edge_frequency > 0.0;
            let args = &graph.blocks[source].terminator.edges[edge_index].args;
            let has_useful_arg = args.iter().zip(&param_uses).any(|(&arg, uses)| match argument_kinds[arg] {
                ArgumentKind::Unknown => false,
                ArgumentKind::Condition => uses.decides_branch,
                ArgumentKind::Object => uses.is_inspected,
            });
            if (has_useful_arg && (is_tiny || is_taken)) || (is_tiny_return && is_taken) {
                // Each duplicate takes its fraction of the frequency that the block has left.
                let remaining_frequency = graph.blocks[block].frequency;
                let fraction = if remaining_frequency > 0.0 {
                    (edge_frequency / remaining_frequency).min(1.0)
                } else {
                    0.0
                };
                let copy = graph.duplicate_region(&[block], fraction, block);
                graph.blocks[source].terminator.edges[edge_index].target = copy;
            }
        }
    }
    let has_changed = graph.blocks.len() > original_block_count;
    if has_changed {
        ssa::restore_ssa(graph);
    }
    has_changed
}
