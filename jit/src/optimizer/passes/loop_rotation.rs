//! Loop rotation: moves the exit test from the top of an innermost loop to its bottom, so that an iteration ends
//! with one conditional branch. A copy of the test guards the loop's entry.

use super::loops::{InnerLoop, find_inner_loops, restore_ssa_if_changed};
use super::{invalidation, strip_mining};
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Graph, TerminatorKind};

/// Bounds code growth: the maximum size of a header that is copied, in estimated machine instructions.
const MAX_ROTATED_HEADER_SIZE: usize = 8;
/// A loop with a lower average trip count seldom takes its back edge.
const MIN_ROTATED_TRIP_COUNT: f32 = 2.0;

fn should_rotate(graph: &Graph, cfg: &Cfg, &InnerLoop { ref blocks, trip_count, .. }: &InnerLoop) -> bool {
    let header = blocks[0];
    let header_data = &graph.blocks[header];
    let edges = &header_data.terminator.edges;
    let has_exit_test = header_data.terminator.kind == TerminatorKind::Branch
        && edges.iter().any(|edge| !blocks.contains(&edge.target));
    let ends_with_jump = cfg.predecessors[header].iter().any(|&(source, _)| {
        cfg.is_back_edge(source, header) && graph.blocks[source].terminator.kind == TerminatorKind::Jump
    });
    has_exit_test
        && ends_with_jump
        && trip_count >= MIN_ROTATED_TRIP_COUNT
        && header_data.estimate_size() <= MAX_ROTATED_HEADER_SIZE
        && invalidation::find_invalidation_exit(graph, header).is_none()
        && strip_mining::find_strip_test(header_data).is_none()
}

/// Rotates each innermost loop whose header is a short exit test. Returns whether `graph` changed.
pub(super) fn rotate_loops(graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let mut selected_loops = find_inner_loops(graph, &cfg, &LoopForest::new(&cfg));
    selected_loops.retain(|inner_loop| should_rotate(graph, &cfg, inner_loop));
    // Loops are rotated from last to first, because one loop's exit edge may be the next loop's entry edge, which
    // must have its final target before it is copied.
    for InnerLoop { blocks, trip_count, .. } in selected_loops.iter().rev() {
        let header = blocks[0];
        let guard = graph.duplicate_region(&[header], trip_count.recip(), header);
        for (source, edge_index) in cfg.iter_forward_predecessors(header) {
            graph.blocks[source].terminator.edges[edge_index].target = guard;
        }
    }
    restore_ssa_if_changed(graph, &selected_loops)
}
