//! Dominators, computed incrementally while a pass visits the blocks in reverse postorder, so that edges
//! which the pass has found to be dead do not count.
//!
//! The graph is reducible, so a block's immediate dominator is the nearest common dominator of the sources of
//! its forward edges, all of which have been visited.

use super::Block;
use super::cfg::Cfg;
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::hash::Hash;

#[derive(Default)]
pub struct DominatorTree {
    immediate_dominators: SecondaryMap<Block, Option<Block>>,
    /// The dominators of the current block, outermost first, ending with the block itself.
    current_path: Vec<Block>,
    /// Whether each block is in `current_path`.
    is_on_path: SecondaryMap<Block, bool>,
}

impl DominatorTree {
    /// Returns the immediate dominator of `block`, which must have been entered and must not be the entry
    /// block.
    pub fn get_immediate_dominator(&self, block: Block) -> Block {
        self.immediate_dominators[block].expect("the block has been entered, and is not the entry block")
    }

    /// Returns whether `block` is the current block or one of its dominators.
    pub fn dominates_current_block(&self, block: Block) -> bool {
        self.is_on_path[block]
    }

    /// Makes `block` the current block. `predecessors` are the sources of its live forward edges, in reverse
    /// postorder.
    pub fn enter_block(
        &mut self,
        cfg: &Cfg,
        block: Block,
        predecessors: impl DoubleEndedIterator<Item = Block>,
    ) {
        // Starting with the last predecessor keeps the time linear for a long chain of early exits.
        self.immediate_dominators[block] =
            predecessors.rev().reduce(|left, right| self.find_common_dominator(cfg, left, right));
        self.update_current_path(block);
    }

    fn find_common_dominator(&self, cfg: &Cfg, mut left: Block, mut right: Block) -> Block {
        while left != right {
            if cfg.order_index[left] > cfg.order_index[right] {
                left = self.get_immediate_dominator(left);
            } else {
                right = self.get_immediate_dominator(right);
            }
        }
        left
    }

    /// Makes `current_path` end at `block`, keeping the prefix that dominates `block`.
    fn update_current_path(&mut self, block: Block) {
        let dominators = std::iter::successors(Some(block), |&block| self.immediate_dominators[block]);
        let new_blocks: SmallVec<_, 4> = dominators.take_while(|&block| !self.is_on_path[block]).collect();
        let last_kept_block = self.immediate_dominators[new_blocks[new_blocks.len() - 1]];
        while let Some(removed_block) = self.current_path.pop_if(|last| Some(*last) != last_kept_block) {
            self.is_on_path[removed_block] = false;
        }
        for new_block in new_blocks.into_iter().rev() {
            self.is_on_path[new_block] = true;
            self.current_path.push(new_block);
        }
    }
}

/// A map in which an entry is visible only in the blocks that are dominated by the block that inserted it.
pub struct ScopedMap<K, V>(FxHashMap<K, SmallVec<(Block, V), 1>>);

impl<K, V> Default for ScopedMap<K, V> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Hash + Eq, V: Copy> ScopedMap<K, V> {
    /// A lookup examines only this many of a key's most recent entries, which bounds its cost in the arms of
    /// a long switch. Ignoring an entry is always safe.
    const MAX_SEARCHED_ENTRIES: usize = 16;

    /// Returns the most recent value for `key` that is visible in the current block of `dominators`.
    pub fn get(&self, dominators: &DominatorTree, key: &K) -> Option<V> {
        let mut recent_entries = self.0.get(key)?.iter().rev().take(Self::MAX_SEARCHED_ENTRIES);
        let &(_, value) = recent_entries.find(|&&(block, _)| dominators.dominates_current_block(block))?;
        Some(value)
    }

    /// Inserts an entry in the current block of `dominators`.
    pub fn insert(&mut self, dominators: &DominatorTree, key: K, value: V) {
        let current_block = *dominators.current_path.last().expect("a block has been entered");
        self.0.entry(key).or_default().push((current_block, value));
    }
}
