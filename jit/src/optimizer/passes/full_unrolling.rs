//! Replaces a loop that has a small, constant trip count with copies of its body.
//!
//! Every iteration is peeled. The simplifier then folds the counter, and finds the loop itself unreachable.

use super::induction::InductionAnalysis;
use super::loops::{InnerLoop, find_hot_inner_loops};
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Graph, ssa};

/// Bounds code growth: the maximum total size of the copies, in estimated machine instructions.
const MAX_UNROLLED_SIZE: usize = 240;
/// A loop with more iterations gains as much from a strip.
const MAX_UNROLLED_TRIP_COUNT: usize = 9;

/// Returns whether `graph` changed.
pub(super) fn unroll_constant_loops(graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let mut has_changed = false;
    // One loop's exit edge may be the next loop's entry edge, which must have its final target before it is copied.
    for InnerLoop { blocks, size, .. } in
        find_hot_inner_loops(graph, &cfg, &LoopForest::new(&cfg)).iter().rev()
    {
        let header = blocks[0];
        let &[(source, edge_index)] = &cfg.iter_forward_predecessors(header).collect::<Vec<_>>()[..] else {
            continue;
        };
        let entry_edge = &graph.blocks[source].terminator.edges[edge_index];
        let max_count = MAX_UNROLLED_TRIP_COUNT.min(MAX_UNROLLED_SIZE / (*size).max(1));
        let Some(trip_count) =
            InductionAnalysis::new(graph, blocks).find_constant_trip_count(entry_edge, max_count)
        else {
            continue;
        };
        // The last copy is created first. Each takes an equal share of the frequency.
        let mut next_header = header;
        for remaining_count in (1..=trip_count).rev() {
            next_header = graph.duplicate_region(blocks, (remaining_count as f32).recip(), next_header);
        }
        graph.blocks[source].terminator.edges[edge_index].target = next_header;
        has_changed = true;
    }
    if has_changed {
        ssa::restore_ssa(graph);
    }
    has_changed
}
