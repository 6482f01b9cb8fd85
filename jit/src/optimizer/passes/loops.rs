//! Selects the hot innermost loops, for the loop passes.
//!
//! A size is an estimated number of machine instructions. A frequency is an expected execution count,
//! relative to the other blocks. The *weighted size* of blocks, the sum of size times frequency, estimates
//! their run time.

use super::block_frequency::get_entry_frequency;
use super::inlining::estimate_weighted_size;
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Block, BlockData, Graph, Value, ssa};
use rustc_hash::FxHashSet;

/// A loop is worth duplicating only if it takes more than this fraction of the whole graph's estimated run
/// time.
const MIN_LOOP_TIME_FRACTION: f32 = 0.02;
/// A call is rare if it runs at most once in this many iterations of its loop.
pub(super) const RARE_CALL_INTERVAL_ITERATIONS: f32 = 64.0;

pub(super) struct InnerLoop {
    /// In reverse postorder, so the header is first.
    pub blocks: Vec<Block>,
    /// The estimated size of `blocks`.
    pub size: usize,
    /// The average number of iterations for each entry into the loop.
    pub trip_count: f32,
}

pub(super) fn estimate_size(graph: &Graph, blocks: &[Block]) -> usize {
    blocks.iter().map(|&block| graph.blocks[block].estimate_size()).sum()
}

impl InnerLoop {
    pub fn new(graph: &Graph, cfg: &Cfg, blocks: Vec<Block>) -> Self {
        let entry_frequency = get_entry_frequency(graph, cfg, blocks[0]).max(f32::MIN_POSITIVE);
        Self {
            size: estimate_size(graph, &blocks),
            trip_count: graph.blocks[blocks[0]].frequency / entry_frequency,
            blocks,
        }
    }
}

/// Returns all innermost loops.
pub(super) fn find_inner_loops(graph: &Graph, cfg: &Cfg, loops: &LoopForest) -> Vec<InnerLoop> {
    loops.collect_innermost_loops(cfg).into_iter().map(|blocks| InnerLoop::new(graph, cfg, blocks)).collect()
}

/// Removes from `inner_loops` those that take an insignificant part of the run time.
pub(super) fn retain_significant_loops(graph: &Graph, cfg: &Cfg, inner_loops: &mut Vec<InnerLoop>) {
    let min_weighted_size = MIN_LOOP_TIME_FRACTION * estimate_weighted_size(graph, &cfg.reverse_postorder);
    inner_loops.retain(|inner_loop| estimate_weighted_size(graph, &inner_loop.blocks) > min_weighted_size);
}

/// Returns the innermost loops that take a significant part of the run time, and make only rare calls.
pub(super) fn find_hot_inner_loops(graph: &Graph, cfg: &Cfg, loops: &LoopForest) -> Vec<InnerLoop> {
    let mut inner_loops = find_inner_loops(graph, cfg, loops);
    retain_significant_loops(graph, cfg, &mut inner_loops);
    inner_loops.retain(|InnerLoop { blocks, .. }| {
        let rare_threshold = graph.blocks[blocks[0]].frequency / RARE_CALL_INTERVAL_ITERATIONS;
        let is_frequent_call =
            |block_data: &BlockData| block_data.has_call() && block_data.frequency > rare_threshold;
        !blocks.iter().any(|&block| is_frequent_call(&graph.blocks[block]))
    });
    inner_loops
}

/// Returns the values that `blocks` define. For a loop's blocks, every other value is loop-invariant.
pub(super) fn collect_defined_values(graph: &Graph, blocks: &[Block]) -> FxHashSet<Value> {
    blocks.iter().flat_map(|&block| graph.blocks[block].iter_definitions()).collect()
}

/// Restores SSA form unless `changed_loops` is empty. Returns whether any loop has changed.
pub(super) fn restore_ssa_if_changed(graph: &mut Graph, changed_loops: &[InnerLoop]) -> bool {
    let has_changed = !changed_loops.is_empty();
    if has_changed {
        ssa::restore_ssa(graph);
    }
    has_changed
}
