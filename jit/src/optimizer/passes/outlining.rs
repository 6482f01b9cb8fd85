//! Partial inlining. If a callee has had no side effect when it takes a rare path, such as building an error
//! message or creating a singleton, its inlined copy replaces that path with a call to the original function,
//! which runs again from its start. To *outline* a path is to replace it in this way.
//!
//! Nothing is assumed about that call. Another thread may have changed the memory that the callee read, so
//! the call may take any path, and may return even if the rare path would not.

use crate::artifact::SourcePosition;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{Block, Callee, Graph, Op, Terminator, TerminatorKind};
use cranelift_entity::SecondaryMap;

/// A path is rare if less than this fraction of the function's invocations take it.
const RARE_PATH_FRACTION: f32 = 0.01;
/// The estimated number of machine instructions for a call without its arguments, as in
/// [`crate::optimizer::ir::Inst::estimate_size`].
const CALL_BASE_SIZE: usize = 4;
/// A path is outlined only if it is more than this many times as large as the call that replaces it.
const MIN_PATH_TO_CALL_SIZE_RATIO: usize = 2;

/// Returns whether each block is on a rare path. A loop is if its entry is, however often it then iterates.
fn find_rare_blocks(graph: &Graph, cfg: &Cfg) -> SecondaryMap<Block, bool> {
    let rare_threshold = RARE_PATH_FRACTION * graph.blocks[graph.entry].frequency;
    let mut is_rare = SecondaryMap::<Block, bool>::new();
    for &block in &cfg.reverse_postorder[1..] {
        is_rare[block] = graph.blocks[block].frequency < rare_threshold
            || cfg.iter_forward_predecessors(block).all(|(source, _)| is_rare[source]);
    }
    is_rare
}

/// Returns, for each block, its size plus that of the longest path of rare blocks that follows it.
fn compute_rare_path_sizes(
    graph: &Graph,
    cfg: &Cfg,
    is_rare: &SecondaryMap<Block, bool>,
) -> SecondaryMap<Block, usize> {
    let mut path_sizes = SecondaryMap::<Block, usize>::new();
    for &block in cfg.reverse_postorder.iter().rev() {
        let block_data = &graph.blocks[block];
        let successors = block_data.terminator.edges.iter().map(|edge| edge.target);
        let max_successor_size =
            successors.filter(|&successor| is_rare[successor]).map(|successor| path_sizes[successor]).max();
        path_sizes[block] = block_data.estimate_size() + max_successor_size.unwrap_or(0);
    }
    path_sizes
}

/// Returns whether the outlined call can execute `op` a second time without an observable effect.
fn is_repeatable(op: Op) -> bool {
    op.is_removable() || matches!(op, Op::TrapIfZero(_) | Op::NullCheck(_) | Op::Cast(..))
}

/// Replaces the rare paths in the `graph` of `function` with tail calls to `function`. Returns whether
/// `graph` changed.
pub(super) fn outline_rare_paths(graph: &mut Graph, function: u32) -> bool {
    let cfg = Cfg::new(graph);
    let args = graph.blocks[graph.entry].params.clone();
    let is_rare = find_rare_blocks(graph, &cfg);
    let path_sizes = compute_rare_path_sizes(graph, &cfg, &is_rare);
    let size_threshold = MIN_PATH_TO_CALL_SIZE_RATIO * (CALL_BASE_SIZE + args.len());
    let mut follows_side_effect = SecondaryMap::<Block, bool>::new();
    let mut has_changed = false;
    for &block in &cfg.reverse_postorder {
        let block_data = &mut graph.blocks[block];
        // The back edges of a loop have not been visited yet, so they are assumed to carry side effects.
        follows_side_effect[block] |= cfg.is_loop_header(block);
        if !follows_side_effect[block] && is_rare[block] && path_sizes[block] > size_threshold {
            // `CALLER` stands for the position of the call at which this graph is inlined. A backtrace then
            // shows the function once, and not also its inlined copy.
            let tail_call = TerminatorKind::TailCall(Callee::Function(function));
            block_data.terminator = Terminator::new(tail_call, &args, [], SourcePosition::CALLER);
            block_data.insts.clear();
            has_changed = true;
            continue;
        }
        let has_side_effect =
            follows_side_effect[block] || !block_data.insts.iter().all(|inst| is_repeatable(inst.op));
        for edge in &block_data.terminator.edges {
            follows_side_effect[edge.target] |= has_side_effect;
        }
    }
    has_changed
}
