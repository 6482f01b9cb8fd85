//! Liveness analysis by path exploration: from each use of a value, it walks backward to the value's
//! definition, and marks the value as live into each block on the way.

use super::cfg::Cfg;
use super::{Block, Graph, Value};
use cranelift_entity::SecondaryMap;

/// Returns, for each block, the sorted values that satisfy `is_tracked` and are live on entry. A block's own
/// parameters are not included.
pub fn compute_live_in(
    graph: &Graph,
    cfg: &Cfg,
    is_tracked: impl Fn(Value) -> bool,
) -> SecondaryMap<Block, Vec<Value>> {
    let mut defining_block = SecondaryMap::<Value, Option<Block>>::with_capacity(graph.value_types.len());
    let mut upward_exposed_uses = Vec::new();
    for &block in &cfg.reverse_postorder {
        let block_data = &graph.blocks[block];
        for value in block_data.iter_definitions() {
            defining_block[value] = Some(block);
        }
        for value in block_data.iter_uses() {
            if defining_block[value] != Some(block) && is_tracked(value) {
                upward_exposed_uses.push((value, block));
            }
        }
    }
    // Values are processed in order, so a block that already has the current value has it last in its list.
    upward_exposed_uses.sort_unstable();

    let mut live_in = SecondaryMap::<Block, Vec<Value>>::with_capacity(graph.blocks.len());
    let mut worklist = Vec::new();
    for (value, using_block) in upward_exposed_uses {
        worklist.push(using_block);
        while let Some(block) = worklist.pop() {
            if defining_block[value] != Some(block) && live_in[block].last() != Some(&value) {
                live_in[block].push(value);
                worklist.extend(cfg.iter_predecessor_blocks(block));
            }
        }
    }
    live_in
}
