//! Selects the loops that get a strip, and the blocks that each strip contains. An edge from those blocks to the
//! rest of the loop is a *side exit*.

use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Block, BlockData, Graph, Op};
use crate::optimizer::passes::block_frequency::get_edge_frequency;
use crate::optimizer::passes::loops::{
    self, InnerLoop, RARE_CALL_INTERVAL_ITERATIONS, collect_defined_values, estimate_size,
};
use rustc_hash::{FxHashMap, FxHashSet};

/// Starting and leaving a strip costs about as much as the checks and polls of this many iterations.
const MIN_STRIP_TRIP_COUNT: f32 = 8.0;
/// The fraction of iterations that may leave a strip for a call or a long operation, which hides part of that cost.
const MAX_SIDE_EXIT_FRACTION: f32 = 0.25;
/// Bounds code growth: the maximum size of an iteration that is strip-mined, in estimated machine instructions.
const MAX_STRIP_BODY_SIZE: usize = 200;

/// Returns whether `block_data` has an operation whose duration has no relation to its size in the code.
fn has_long_operation(block_data: &BlockData) -> bool {
    use Op::{ArrayCopy, ArrayFill, Call, CallBuiltin, MemoryCopy, MemoryFill, NewArray};
    let is_long = |op| {
        matches!(
            op,
            Call(_) | CallBuiltin(_) | NewArray(_) | ArrayCopy(_) | ArrayFill(_) | MemoryCopy | MemoryFill
        )
    };
    block_data.insts.iter().any(|inst| is_long(inst.op))
}

/// Returns the blocks of `inner_loop` that end by testing a field of an invariant object which one of `other_blocks` writes.
///
/// A side exit from such a block typically initializes the object lazily, as when a string is flattened on its
/// first access. The loop then takes it once, however often the function's other callers have.
fn find_lazy_initialization_tests(
    graph: &Graph,
    inner_loop: &InnerLoop,
    other_blocks: &[Block],
) -> FxHashSet<Block> {
    let loop_variant_values = collect_defined_values(graph, &inner_loop.blocks);
    let mut written_fields = FxHashSet::default();
    for inst in other_blocks.iter().flat_map(|&block| &graph.blocks[block].insts) {
        if let Op::StructSet(declaring_type, field) = inst.op
            && !loop_variant_values.contains(&inst.args[0])
        {
            written_fields.insert((Op::StructGet(declaring_type, field), inst.args[0]));
        }
    }
    // The test is the block's last instruction, and the load precedes it.
    let tests_written_field = |&block: &Block| match &graph.blocks[block].insts[..] {
        [.., load, test] if test.args == load.results && !load.args.is_empty() => {
            written_fields.contains(&(load.op, load.args[0]))
        }
        _ => false,
    };
    inner_loop.blocks.iter().copied().filter(tests_written_field).collect()
}

/// Returns the loops that get a strip, in reverse postorder, each with the blocks that the strip is to contain.
///
/// A loop whose nested loops are innermost and get no strips is a candidate too. Those are then side exits.
pub(super) fn select_strips(graph: &Graph, cfg: &Cfg, is_forced: bool) -> Vec<(InnerLoop, Vec<Block>)> {
    let forest = LoopForest::new(cfg);
    let select_among = |mut candidates: Vec<InnerLoop>, is_forced: bool| {
        if !is_forced {
            loops::retain_significant_loops(graph, cfg, &mut candidates);
        }
        let select_blocks =
            |candidate| Some((select_strip_blocks(graph, cfg, &forest, &candidate, is_forced)?, candidate));
        candidates
            .into_iter()
            .filter_map(select_blocks)
            .map(|(blocks, candidate)| (candidate, blocks))
            .collect::<Vec<_>>()
    };
    let inner_loops = loops::find_inner_loops(graph, cfg, &forest);
    let mut eligible_children: FxHashSet<_> =
        inner_loops.iter().map(|inner_loop| inner_loop.blocks[0]).collect();
    let mut strips = select_among(inner_loops, is_forced);
    for (inner_loop, _) in &strips {
        eligible_children.remove(&inner_loop.blocks[0]);
    }

    let mut blocks_by_parent = FxHashMap::<Block, Vec<Block>>::default();
    let mut ineligible_parents = FxHashSet::default();
    blocks_by_parent.extend(
        eligible_children
            .iter()
            .filter_map(|&child| forest.parent_header[child])
            .map(|parent| (parent, Vec::new())),
    );
    for &block in &cfg.reverse_postorder {
        if !eligible_children.contains(&block) {
            ineligible_parents.extend(forest.parent_header[block]);
        }
        for header in forest.iter_enclosing_loops(block).take(2) {
            blocks_by_parent.entry(header).and_modify(|blocks| blocks.push(block));
        }
    }
    blocks_by_parent.retain(|parent, _| !ineligible_parents.contains(parent));
    let outer_loops =
        blocks_by_parent.into_values().map(|blocks| InnerLoop::new(graph, cfg, blocks)).collect();
    let is_forced = false;
    strips.extend(select_among(outer_loops, is_forced));
    strips.sort_by_key(|(candidate, _)| cfg.order_index[candidate.blocks[0]]);
    strips
}

/// Returns the blocks of `inner_loop` that its strip is to contain, or `None` if it should have no strip. If
/// `is_forced`, the user has asked for strips, so their profitability does not matter.
fn select_strip_blocks(
    graph: &Graph,
    cfg: &Cfg,
    forest: &LoopForest,
    inner_loop: &InnerLoop,
    is_forced: bool,
) -> Option<Vec<Block>> {
    let header = inner_loop.blocks[0];
    let header_frequency = graph.blocks[header].frequency;
    let is_allowed = |block_data: &BlockData| {
        if is_forced {
            !block_data.has_call()
        } else {
            !has_long_operation(block_data)
                && block_data.frequency > header_frequency / RARE_CALL_INTERVAL_ITERATIONS
        }
    };
    // Keep the allowed blocks from which an iteration can end without leaving them.
    let mut strip_blocks = FxHashSet::default();
    for &block in
        inner_loop.blocks.iter().rev().filter(|&&block| {
            forest.innermost_header[block] == Some(header) && is_allowed(&graph.blocks[block])
        })
    {
        if graph.blocks[block]
            .terminator
            .edges
            .iter()
            .any(|edge| edge.target == header || strip_blocks.contains(&edge.target))
        {
            strip_blocks.insert(block);
        }
    }
    // Of those, keep the ones that the header reaches.
    for &block in &inner_loop.blocks[1..] {
        if !cfg.predecessors[block].iter().any(|(source, _)| strip_blocks.contains(source)) {
            strip_blocks.remove(&block);
        }
    }
    let (blocks, other_blocks): (Vec<_>, Vec<_>) =
        inner_loop.blocks.iter().partition(|&block| strip_blocks.contains(block));
    let initialization_tests = find_lazy_initialization_tests(graph, inner_loop, &other_blocks);
    let side_exits = other_blocks
        .iter()
        .flat_map(|&block| &cfg.predecessors[block])
        .filter(|(source, _)| strip_blocks.contains(source) && !initialization_tests.contains(source));
    let side_exit_frequency: f32 = side_exits.map(|&edge| get_edge_frequency(graph, cfg, edge)).sum();
    let is_profitable = inner_loop.trip_count >= MIN_STRIP_TRIP_COUNT
        && side_exit_frequency <= MAX_SIDE_EXIT_FRACTION * header_frequency
        && estimate_size(graph, &blocks) <= MAX_STRIP_BODY_SIZE;
    (strip_blocks.contains(&header) && (is_forced || is_profitable)).then_some(blocks)
}
