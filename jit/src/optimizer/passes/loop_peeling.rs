//! Loop peeling, which takes the place of loop-invariant code motion.
//!
//! The first iteration of a loop is copied in front of it. The copy dominates the loop, so the simplifier
//! then removes the loop's invariant loads and type checks as redundant. No instruction moves, so every trap
//! keeps its position.

use super::CompilationContext;
use super::load_elimination::MemoryEffects;
use super::loops::{InnerLoop, collect_defined_values, find_hot_inner_loops, restore_ssa_if_changed};
use crate::module::Module;
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Block, Graph, Op};

/// Bounds code growth: the maximum size of a loop that is peeled, in estimated machine instructions.
const MAX_PEELED_SIZE: usize = 200;
/// A loop with a lower average trip count has too few remaining iterations to repay the copy through its
/// invariant instructions.
const MIN_PEELED_TRIP_COUNT: f32 = 3.0;
/// Such a loop is peeled anyway if it is this small, because its first iteration then needs no poll.
const MAX_SHORT_LOOP_SIZE: usize = 16;
/// An invariant instruction justifies peeling only if it runs in more than this fraction of the iterations,
/// because the peeled copy must dominate the loop to make it redundant.
const MIN_INVARIANT_ITERATION_FRACTION: f32 = 0.9;

/// Returns whether nearly every iteration of the loop of `blocks` runs a type check or a load that peeling
/// would make redundant. `effects` are the loop's memory effects.
fn has_invariant_inst(module: &Module, graph: &Graph, blocks: &[Block], effects: &MemoryEffects) -> bool {
    let loop_variant_values = collect_defined_values(graph, blocks);
    let min_frequency = MIN_INVARIANT_ITERATION_FRACTION * graph.blocks[blocks[0]].frequency;
    let mut frequent_insts = blocks
        .iter()
        .map(|&block| &graph.blocks[block])
        .filter(|block_data| block_data.frequency > min_frequency)
        .flat_map(|block_data| &block_data.insts);
    frequent_insts.any(|inst| {
        let can_be_eliminated =
            matches!(inst.op, Op::Cast(..) | Op::TypeTest(_)) || effects.preserves_load(module, inst.op);
        can_be_eliminated && !inst.args.iter().any(|arg| loop_variant_values.contains(arg))
    })
}

/// Peels the first iteration of each hot inner loop that benefits. Returns whether `graph` changed.
pub(super) fn peel_loops(context: CompilationContext, graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let loops = LoopForest::new(&cfg);
    let loop_effects = MemoryEffects::compute_loop_effects(context.module, graph, &cfg, &loops);
    let mut selected_loops = find_hot_inner_loops(graph, &cfg, &loops);
    selected_loops.retain(|InnerLoop { blocks, size, trip_count }| {
        if *trip_count < MIN_PEELED_TRIP_COUNT {
            return *size <= MAX_SHORT_LOOP_SIZE;
        }
        *size <= MAX_PEELED_SIZE
            && has_invariant_inst(context.module, graph, blocks, &loop_effects[&blocks[0]])
    });
    // Loops are peeled from last to first, because one loop's exit edge may be the next loop's entry edge,
    // which must lead to the peeled iteration of the next loop before the earlier loop is copied.
    for InnerLoop { blocks, trip_count, .. } in selected_loops.iter().rev() {
        let header = blocks[0];
        // The copy gets one iteration's share of the frequency, and its back edges lead to the original loop.
        let peeled_header = graph.duplicate_region(blocks, trip_count.max(1.0).recip(), header);
        for (source, edge_index) in cfg.iter_forward_predecessors(header) {
            graph.blocks[source].terminator.edges[edge_index].target = peeled_header;
        }
    }
    restore_ssa_if_changed(graph, &selected_loops)
}
