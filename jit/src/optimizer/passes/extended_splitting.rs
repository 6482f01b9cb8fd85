//! Extended splitting, after Chambers and Ungar (1990).
//!
//! A devirtualized call that usually returns a new object, such as an iterator, merges that object with the
//! result of the fallback call, and the merge would force the object to escape. This pass duplicates the
//! blocks in which the merged value is live, and redirects the rare edges to the duplicate. The duplicate is
//! cold, and nothing more is inlined into it. If the rare edges have never been taken, the duplicate ends at
//! the first loop that has an invalidation exit (an OSR transfer out of this code), and always takes that
//! exit.

use super::block_frequency::get_edge_frequency;
use super::{CompilationContext, invalidation};
use crate::optimizer::ir::cfg::{Cfg, EdgeId};
use crate::optimizer::ir::{Block, Graph, Inst, Op, Terminator, Value, liveness, ssa};
use rustc_hash::FxHashSet;

/// Bounds code growth: the maximum estimated size of the blocks that are duplicated for one merge.
const MAX_DUPLICATED_SIZE: usize = 400;
/// A path is rare if its frequency is at most this fraction of the merge block's frequency.
const RARE_PATH_FRACTION: f32 = 0.02;

/// A merge with one frequent edge, which passes a new object, and at least one rare edge.
struct SplitCandidate {
    merge_block: Block,
    /// The parameter of `merge_block` that receives the new object.
    object: Value,
    rare_edges: Vec<EdgeId>,
}

/// Returns the candidates, in reverse postorder.
fn find_split_candidates(graph: &Graph, cfg: &Cfg) -> Vec<SplitCandidate> {
    let insts = cfg.reverse_postorder.iter().flat_map(|&block| &graph.blocks[block].insts);
    let new_objects: FxHashSet<_> =
        insts.filter(|inst| matches!(inst.op, Op::New(_))).map(|inst| inst.results[0]).collect();
    let mut candidates = Vec::new();
    for &merge_block in &cfg.reverse_postorder[1..] {
        let merge_data = &graph.blocks[merge_block];
        if merge_data.params.is_empty() || cfg.is_loop_header(merge_block) {
            continue;
        }
        let rare_threshold = RARE_PATH_FRACTION * merge_data.frequency;
        let (frequent_edges, rare_edges): (Vec<EdgeId>, Vec<EdgeId>) = cfg.predecessors[merge_block]
            .iter()
            .partition(|&&edge| get_edge_frequency(graph, cfg, edge) > rare_threshold);
        let [(source, edge_index)] = frequent_edges[..] else { continue };
        let args = &graph.blocks[source].terminator.edges[edge_index].args;
        if !rare_edges.is_empty()
            && let Some(param_index) = args.iter().position(|arg| new_objects.contains(arg))
        {
            let object = merge_data.params[param_index];
            candidates.push(SplitCandidate { merge_block, object, rare_edges });
        }
    }
    candidates
}

/// Returns whether `object` might stay virtual in the frequent blocks of `region`, which starts at the merge.
/// Passing it to a call does not count as an escape, because the call may still be inlined. An object is
/// *virtual* while escape analysis keeps its fields in variables instead of allocating it.
fn may_stay_virtual(graph: &Graph, region: &[Block], object: Value) -> bool {
    let rare_threshold = RARE_PATH_FRACTION * graph.blocks[region[0]].frequency;
    let stores_object = |inst: &Inst| {
        matches!(inst.op, Op::StructSet(..) | Op::ArraySet(_) | Op::GlobalSet(..))
            && inst.args.last() == Some(&object)
    };
    let mut frequent_blocks = region
        .iter()
        .map(|&block| &graph.blocks[block])
        .filter(|block_data| block_data.frequency > rare_threshold);
    frequent_blocks.all(|block_data| {
        !block_data.insts.iter().any(stores_object)
            && block_data.terminator.iter_uses().all(|value| value != object)
    })
}

/// Returns the blocks of `live_blocks` that are reachable from `merge_block`. If `takes_exits` is set, a loop
/// header with an invalidation exit leads only to that exit.
fn collect_region(graph: &Graph, live_blocks: &[Block], merge_block: Block, takes_exits: bool) -> Vec<Block> {
    let mut region = Vec::new();
    let mut reachable = FxHashSet::from_iter([merge_block]);
    for &block in live_blocks {
        if !reachable.contains(&block) {
            continue;
        }
        region.push(block);
        if takes_exits && let Some(exit) = invalidation::find_invalidation_exit(graph, block) {
            reachable.insert(exit.target);
        } else {
            reachable.extend(graph.blocks[block].terminator.edges.iter().map(|edge| edge.target));
        }
    }
    region
}

/// Splits the merges that would force a new object to escape. Returns whether `graph` changed.
pub(super) fn split_rare_paths(context: CompilationContext, graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let candidates = find_split_candidates(graph, &cfg);
    if candidates.is_empty() {
        return false;
    }
    let is_merged_object = |value| candidates.iter().any(|candidate| candidate.object == value);
    let live_in = liveness::compute_live_in(graph, &cfg, is_merged_object);
    let mut duplicated_blocks = FxHashSet::default();
    // The last merge is split first, so that no duplicate leads into a merge that is split afterward.
    for SplitCandidate { merge_block, object, rare_edges } in candidates.into_iter().rev() {
        // A value is live in all of a loop or in none of it, so no loop gains a second entry.
        let is_live = |&block: &Block| block == merge_block || live_in[block].contains(&object);
        let live_blocks: Vec<_> = cfg.reverse_postorder.iter().copied().filter(is_live).collect();
        let takes_exits = rare_edges.iter().all(|&edge| get_edge_frequency(graph, &cfg, edge) == 0.0);
        let region = collect_region(graph, &live_blocks, merge_block, takes_exits);
        let region_size: usize = region.iter().map(|&block| graph.blocks[block].estimate_size()).sum();
        if region_size > MAX_DUPLICATED_SIZE
            || !may_stay_virtual(graph, &live_blocks, object)
            || region.iter().any(|block| duplicated_blocks.contains(block))
        {
            continue;
        }

        let frequency_fraction = 0.0;
        // An edge from the duplicate to the merge leads to the original `merge_block`, not to its copy.
        let back_edge_target = Some(merge_block);
        let copies = graph.duplicate_blocks(&region, frequency_fraction, back_edge_target);
        for &copy in &copies {
            if takes_exits && let Some(exit) = invalidation::find_invalidation_exit(graph, copy) {
                let source_position = graph.blocks[copy].terminator.source_position;
                graph.blocks[copy].terminator =
                    Terminator::new_jump(exit.target, &exit.args, source_position);
                invalidation::insert_failure_counter(context, graph, copy, source_position);
            }
            graph.blocks[copy].is_cold = true;
        }
        for (source, edge_index) in rare_edges {
            graph.blocks[source].terminator.edges[edge_index].target = copies[0];
        }
        duplicated_blocks.extend(region);
    }
    let has_changed = !duplicated_blocks.is_empty();
    if has_changed {
        ssa::restore_ssa(graph);
    }
    has_changed
}
