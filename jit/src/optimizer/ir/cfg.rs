//! The control-flow graph: block order, predecessors and loops.
//!
//! Every graph is reducible. So an edge is a back edge exactly if it does not go forward in reverse
//! postorder, and its target is then the header of a natural loop.

use super::{Block, Graph, TerminatorKind};
use cranelift_entity::SecondaryMap;
use smallvec::SmallVec;

/// The number of iterations that is assumed for each loop if there is no feedback.
const DEFAULT_TRIP_COUNT: f32 = 16.0;
/// Loops that are nested deeper do not raise an estimated frequency further, which keeps it bounded.
pub const MAX_ESTIMATED_LOOP_DEPTH: usize = 4;

/// An edge: its source block, and its index among that block's edges.
pub type EdgeId = (Block, usize);

pub struct Cfg {
    /// The reachable blocks, in reverse postorder.
    pub reverse_postorder: Vec<Block>,
    /// Each block's index in `reverse_postorder`, or `u32::MAX` if the block is unreachable.
    pub order_index: SecondaryMap<Block, u32>,
    /// Each block's incoming edges, in the order of their sources, so back edges come last.
    pub predecessors: SecondaryMap<Block, SmallVec<EdgeId, 2>>,
}

/// Returns the reachable blocks of `graph` in reverse postorder, by an iterative depth-first search.
fn compute_reverse_postorder(graph: &Graph) -> Vec<Block> {
    let mut is_visited = SecondaryMap::<Block, bool>::with_capacity(graph.blocks.len());
    let mut order = Vec::with_capacity(graph.blocks.len());
    let mut stack = vec![(graph.entry, 0)];
    while let Some((block, followed_edge_count)) = stack.last_mut() {
        // The last edge is followed first, which puts the first edge's target first in the order.
        let Some(edge) = graph.blocks[*block].terminator.edges.iter().nth_back(*followed_edge_count) else {
            order.push(*block);
            stack.pop();
            continue;
        };
        *followed_edge_count += 1;
        if !std::mem::replace(&mut is_visited[edge.target], true) {
            stack.push((edge.target, 0));
        }
    }
    order.reverse();
    order
}

impl Cfg {
    pub fn new(graph: &Graph) -> Self {
        let reverse_postorder = compute_reverse_postorder(graph);
        let mut order_index = SecondaryMap::with_default(u32::MAX);
        let mut predecessors = SecondaryMap::<Block, SmallVec<_, _>>::with_capacity(graph.blocks.len());
        for (index, &block) in reverse_postorder.iter().enumerate() {
            order_index[block] = index as u32;
            for (edge_index, edge) in graph.blocks[block].terminator.edges.iter().enumerate() {
                predecessors[edge.target].push((block, edge_index));
            }
        }
        Self { reverse_postorder, order_index, predecessors }
    }

    pub fn is_back_edge(&self, source: Block, target: Block) -> bool {
        self.order_index[target] <= self.order_index[source]
    }

    pub fn is_loop_header(&self, block: Block) -> bool {
        self.predecessors[block].last().is_some_and(|&(source, _)| self.is_back_edge(source, block))
    }

    /// Iterates over the incoming edges of `block` that are not back edges. For a loop header, these are the
    /// edges from outside the loop.
    pub fn iter_forward_predecessors(&self, block: Block) -> impl DoubleEndedIterator<Item = EdgeId> {
        self.predecessors[block].iter().copied().filter(move |&(source, _)| !self.is_back_edge(source, block))
    }

    /// Iterates over the source block of each incoming edge of `block`.
    pub(super) fn iter_predecessor_blocks(&self, block: Block) -> impl Iterator<Item = Block> {
        self.predecessors[block].iter().map(|&(source, _)| source)
    }

    /// Marks as cold the blocks that can only lead to a trap or a throw, and those that only cold blocks
    /// reach.
    pub fn propagate_cold_blocks(&self, graph: &mut Graph) {
        for &block in self.reverse_postorder[1..].iter().rev() {
            let terminator = &graph.blocks[block].terminator;
            let has_only_cold_exits = match terminator.kind {
                TerminatorKind::Trap(_) | TerminatorKind::Throw => true,
                TerminatorKind::Return | TerminatorKind::TailCall(_) => false,
                _ => terminator
                    .edges
                    .iter()
                    .all(|edge| graph.blocks[edge.target].is_cold && !self.is_back_edge(block, edge.target)),
            };
            graph.blocks[block].is_cold |= has_only_cold_exits;
        }
        for &block in &self.reverse_postorder[1..] {
            let has_only_cold_predecessors =
                self.iter_forward_predecessors(block).all(|(source, _)| graph.blocks[source].is_cold);
            // A loop header is never cold: its frequency depends on the trip count, however cold the loop's
            // entries and exits are.
            let block_data = &mut graph.blocks[block];
            block_data.is_cold =
                (block_data.is_cold || has_only_cold_predecessors) && !self.is_loop_header(block);
        }
        graph.blocks[graph.entry].is_cold = false;
    }
}

/// Estimates, without feedback, how often code inside `loop_depth` loops runs in one call of its function.
pub fn estimate_loop_frequency(loop_depth: usize) -> f32 {
    DEFAULT_TRIP_COUNT.powi(loop_depth.min(MAX_ESTIMATED_LOOP_DEPTH) as i32)
}

/// The nesting of natural loops. A loop is identified by its header.
pub struct LoopForest {
    /// The innermost loop that contains each block. A header is in its own loop.
    pub innermost_header: SecondaryMap<Block, Option<Block>>,
    /// For each header, the loop that directly encloses its loop.
    pub parent_header: SecondaryMap<Block, Option<Block>>,
}

impl LoopForest {
    /// Finds the loops, inner ones first. The body of each is found by walking backward from its back edges.
    /// A block that already belongs to a loop makes the outermost known loop around it a child of the current
    /// one.
    pub fn new(cfg: &Cfg) -> Self {
        let mut innermost_header = SecondaryMap::<Block, Option<Block>>::new();
        let mut parent_header = SecondaryMap::<Block, Option<Block>>::new();
        // Like `parent_header`, with path compression, which keeps the time linear for deep nests.
        let mut ancestor_header = SecondaryMap::<Block, Option<Block>>::new();
        for &header in cfg.reverse_postorder.iter().rev().filter(|&&block| cfg.is_loop_header(block)) {
            innermost_header[header] = Some(header);
            let mut worklist: Vec<_> = cfg
                .iter_predecessor_blocks(header)
                .filter(|&source| cfg.is_back_edge(source, header))
                .collect();
            while let Some(block) = worklist.pop() {
                let Some(block_loop) = innermost_header[block] else {
                    innermost_header[block] = Some(header);
                    worklist.extend(cfg.iter_predecessor_blocks(block));
                    continue;
                };
                let mut outermost_loop = block_loop;
                while let Some(ancestor) = ancestor_header[outermost_loop] {
                    outermost_loop = ancestor;
                }
                if outermost_loop != header {
                    parent_header[outermost_loop] = Some(header);
                    ancestor_header[block_loop] = Some(header);
                    ancestor_header[outermost_loop] = Some(header);
                    worklist.extend(cfg.iter_predecessor_blocks(outermost_loop));
                }
            }
        }
        Self { innermost_header, parent_header }
    }

    /// Returns the blocks of each loop that contains no other loop, in reverse postorder.
    pub fn collect_innermost_loops(&self, cfg: &Cfg) -> Vec<Vec<Block>> {
        let mut blocks_by_header = SecondaryMap::<Block, Vec<Block>>::new();
        for &block in &cfg.reverse_postorder {
            if let Some(header) = self.innermost_header[block] {
                blocks_by_header[header].push(block);
            }
        }
        for &block in &cfg.reverse_postorder {
            if let Some(outer_header) = self.parent_header[block] {
                blocks_by_header[outer_header].clear();
            }
        }
        cfg.reverse_postorder
            .iter()
            .map(|&header| std::mem::take(&mut blocks_by_header[header]))
            .filter(|blocks| !blocks.is_empty())
            .collect()
    }

    /// Iterates over the headers of the loops that contain `block`, innermost first.
    pub fn iter_enclosing_loops(&self, block: Block) -> impl Iterator<Item = Block> {
        std::iter::successors(self.innermost_header[block], |&header| self.parent_header[header])
    }
}
