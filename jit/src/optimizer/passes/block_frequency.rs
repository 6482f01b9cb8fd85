//! Block frequencies: taken from feedback if the function has run, and otherwise estimated from loop depth.

use crate::feedback::FunctionFeedback;
use crate::optimizer::ir::cfg::{Cfg, EdgeId, LoopForest, MAX_ESTIMATED_LOOP_DEPTH, estimate_loop_frequency};
use crate::optimizer::ir::{Block, Graph, TerminatorKind};
use crate::optimizer::translate::Translation;
use cranelift_entity::SecondaryMap;

/// A block is cold if it runs in less than this fraction of its innermost loop's iterations or, outside any
/// loop, of the function's invocations.
const COLD_FREQUENCY_RATIO: f32 = 0.002;

/// Sets the frequency of each block of a graph that is unchanged since its `translation`.
pub(crate) fn compute_block_frequencies(translation: &mut Translation, feedback: Option<&FunctionFeedback>) {
    match feedback {
        Some(feedback) if feedback.get_invocation_count() > 0 => {
            read_frequencies_from_feedback(translation, feedback)
        }
        _ => estimate_frequencies_from_loop_depth(&mut translation.graph, &translation.cfg),
    }
}

fn read_frequencies_from_feedback(translation: &mut Translation, feedback: &FunctionFeedback) {
    let Translation { graph, cfg, block_offsets, .. } = translation;
    let mut counts = SecondaryMap::<Block, Option<f32>>::new();
    for &block in &cfg.reverse_postorder {
        counts[block] = feedback.find_block_count(block_offsets[block]).map(|count| count as f32);
    }
    counts[graph.entry] = Some(feedback.get_invocation_count() as f32);
    for &block in &cfg.reverse_postorder {
        graph.blocks[block].frequency = if graph.blocks[block].is_cold {
            0.0
        } else {
            counts[block].unwrap_or_else(|| derive_frequency(graph, cfg, &counts, block))
        };
    }
}

/// Returns the frequency of a `block` that baseline code does not count, from those of its predecessors. If it
/// only jumps to a counted block, as a missing `else` arm or an edge of a `br_table` does, that block's
/// count is an upper bound.
fn derive_frequency(
    graph: &Graph,
    cfg: &Cfg,
    counts: &SecondaryMap<Block, Option<f32>>,
    block: Block,
) -> f32 {
    let get_inflow = |&(source, edge_index): &EdgeId| {
        let source_data = &graph.blocks[source];
        let other_target_count = match source_data.terminator.kind {
            TerminatorKind::Branch => Some(source_data.terminator.edges[1 - edge_index].target)
                .filter(|&other_target| cfg.predecessors[other_target].len() == 1)
                .and_then(|other_target| counts[other_target]),
            _ => None,
        };
        (source_data.frequency - other_target_count.unwrap_or(0.0)).max(0.0)
    };
    let inflow: f32 = cfg.predecessors[block].iter().map(get_inflow).sum();
    match &graph.blocks[block].terminator.edges[..] {
        [edge] if let Some(successor_count) = counts[edge.target] => inflow.min(successor_count),
        _ => inflow,
    }
}

fn estimate_frequencies_from_loop_depth(graph: &mut Graph, cfg: &Cfg) {
    let loops = LoopForest::new(cfg);
    for &block in &cfg.reverse_postorder {
        let loop_depth = loops.iter_enclosing_loops(block).take(MAX_ESTIMATED_LOOP_DEPTH).count();
        let block_data = &mut graph.blocks[block];
        block_data.frequency = if block_data.is_cold { 0.0 } else { estimate_loop_frequency(loop_depth) };
    }
}

/// Estimates how often an edge is taken, from the frequencies of its source and its target. If this edge of a
/// branch leads to a merge and the other does not, it gets the source's frequency minus that of the other edge.
pub(crate) fn get_edge_frequency(graph: &Graph, cfg: &Cfg, (source, edge_index): EdgeId) -> f32 {
    let source_data = &graph.blocks[source];
    let edges = &source_data.terminator.edges;
    let target = edges[edge_index].target;
    let max_frequency = source_data.frequency.min(graph.blocks[target].frequency);
    if source_data.terminator.kind == TerminatorKind::Branch && cfg.predecessors[target].len() > 1 {
        let other_target = edges[1 - edge_index].target;
        if cfg.predecessors[other_target].len() == 1 {
            let remaining_frequency = source_data.frequency - graph.blocks[other_target].frequency;
            return remaining_frequency.clamp(0.0, max_frequency);
        }
    }
    max_frequency
}

/// Returns how often the loop of `header` is entered from outside.
pub(crate) fn get_entry_frequency(graph: &Graph, cfg: &Cfg, header: Block) -> f32 {
    cfg.iter_forward_predecessors(header).map(|edge| get_edge_frequency(graph, cfg, edge)).sum()
}

/// Marks as cold each block whose relative frequency is below [`COLD_FREQUENCY_RATIO`].
pub(super) fn mark_cold_blocks(graph: &mut Graph) {
    let cfg = Cfg::new(graph);
    let loops = LoopForest::new(&cfg);
    for &block in &cfg.reverse_postorder {
        let header = loops.innermost_header[block].unwrap_or(graph.entry);
        let cold_threshold = COLD_FREQUENCY_RATIO * graph.blocks[header].frequency;
        let block_data = &mut graph.blocks[block];
        block_data.is_cold |= block_data.frequency < cold_threshold;
    }
}
