//! Graph transformations that passes share: splitting blocks, extracting calls and duplicating regions.

use super::{Block, BlockData, Edge, Graph, Inst, Op, Terminator, TerminatorKind, ValueList};
use crate::artifact::SourcePosition;
use crate::types::{HeapType, RefType, ValType};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// The index of the exception edge among the edges of a [`TerminatorKind::TryCall`].
const EXCEPTION_EDGE_INDEX: usize = 1;
/// The number of empty blocks that are skipped to compare edges. The bound also ends a cycle of empty blocks.
const MAX_SKIPPED_EMPTY_BLOCKS: usize = 3;

impl Graph {
    pub const EXCEPTION_TYPE: ValType = ValType::Ref(RefType::non_null(HeapType::Exn));

    /// Adds an empty block that has `frequency` and ends in `terminator`.
    pub fn add_empty_block(&mut self, frequency: f32, terminator: Terminator) -> Block {
        self.blocks.push(BlockData {
            params: ValueList::new(),
            insts: Vec::new(),
            terminator,
            is_cold: false,
            frequency,
        })
    }

    /// Follows `edge` through blocks that contain only a jump, and returns the last edge.
    pub fn skip_empty_blocks<'a>(&'a self, mut edge: &'a Edge) -> &'a Edge {
        for _ in 0..MAX_SKIPPED_EMPTY_BLOCKS {
            let target_data = &self.blocks[edge.target];
            let is_empty = target_data.params.is_empty()
                && target_data.insts.is_empty()
                && target_data.terminator.kind == TerminatorKind::Jump;
            if !is_empty {
                break;
            }
            edge = &target_data.terminator.edges[0];
        }
        edge
    }

    /// Adds a landing pad that passes a call's exception to `handler`. Returns the call's exception edge.
    pub fn add_landing_pad(&mut self, handler: Block, source_position: SourcePosition) -> Edge {
        let landing_pad = self.add_block([]);
        let exception =
            self.append_inst(landing_pad, Op::CaughtException, &[], &[Self::EXCEPTION_TYPE], source_position);
        self.blocks[landing_pad].terminator = Terminator::new_jump(handler, &exception, source_position);
        self.blocks[landing_pad].is_cold = true;
        Edge::without_args(landing_pad)
    }

    /// Moves the instructions of `block` from `inst_index` on, and its terminator, to a new block that
    /// `block` then jumps to. Returns the new block.
    pub fn split_block(&mut self, block: Block, inst_index: usize) -> Block {
        let tail_block = self.blocks.next_key();
        let head = &mut self.blocks[block];
        let jump = Terminator::new_jump(tail_block, &[], head.terminator.source_position);
        let tail = BlockData {
            params: ValueList::new(),
            insts: head.insts.split_off(inst_index),
            terminator: std::mem::replace(&mut head.terminator, jump),
            is_cold: head.is_cold,
            frequency: head.frequency,
        };
        self.blocks.push(tail)
    }

    /// Removes the call at `inst_index` in `block`, which then jumps to a continuation block.
    ///
    /// Returns the call, the continuation and, if the call had an exception edge, its handler. The
    /// continuation takes the call's results as parameters, and the handler takes the exception.
    pub fn extract_call(&mut self, block: Block, inst_index: usize) -> (Inst, Block, Option<Block>) {
        let continuation = self.split_block(block, inst_index);
        let continuation_data = &mut self.blocks[continuation];
        let call = continuation_data.insts.remove(0);
        continuation_data.params = call.results.clone();
        let has_exception_edge = continuation_data.insts.is_empty()
            && continuation_data.terminator.kind == TerminatorKind::TryCall;
        if !has_exception_edge {
            return (call, continuation, None);
        }
        continuation_data.terminator.kind = TerminatorKind::Jump;
        let handler = continuation_data.terminator.edges.remove(EXCEPTION_EDGE_INDEX).target;
        // The landing pad's first instruction defines the exception, which becomes a parameter.
        let landing_pad = &mut self.blocks[handler];
        landing_pad.params = landing_pad.insts.remove(0).results;
        (call, continuation, Some(handler))
    }

    /// Ends `block` with `call`, and passes the results to `continuation` and any exception to `handler`.
    pub fn end_with_call(&mut self, block: Block, call: Inst, continuation: Block, handler: Option<Block>) {
        let source_position = call.source_position;
        let return_edge = Edge { target: continuation, args: call.results.clone() };
        self.blocks[block].insts.push(call);
        self.blocks[block].terminator = match handler {
            Some(handler) => {
                let exception_edge = self.add_landing_pad(handler, source_position);
                Terminator::new(TerminatorKind::TryCall, &[], [return_edge, exception_edge], source_position)
            }
            None => Terminator::new(TerminatorKind::Jump, &[], [return_edge], source_position),
        };
    }

    /// Like [`Self::duplicate_blocks`], but returns only the copy of the first block.
    pub fn duplicate_region(
        &mut self,
        blocks: &[Block],
        frequency_fraction: f32,
        back_edge_target: Block,
    ) -> Block {
        self.duplicate_blocks(blocks, frequency_fraction, Some(back_edge_target))[0]
    }

    /// Copies `blocks`, moves `frequency_fraction` of their frequency to the copies, and returns the copies.
    ///
    /// In the copies, an edge to one of `blocks` leads to that block's copy, so the copy of a loop is a loop.
    /// If `back_edge_target` is given, edges to the first block lead there instead. The copies define the
    /// same values as the originals, so the caller must restore SSA form.
    pub fn duplicate_blocks(
        &mut self,
        blocks: &[Block],
        frequency_fraction: f32,
        back_edge_target: Option<Block>,
    ) -> Vec<Block> {
        let mut copies = FxHashMap::default();
        let mut worklist = blocks.to_vec();
        while let Some(block) = worklist.pop() {
            let Entry::Vacant(entry) = copies.entry(block) else { continue };
            let original = &mut self.blocks[block];
            // A landing pad belongs to one call, so it is copied with its call.
            if original.terminator.kind == TerminatorKind::TryCall {
                worklist.push(original.terminator.edges[EXCEPTION_EDGE_INDEX].target);
            }
            let copy = BlockData { frequency: original.frequency * frequency_fraction, ..original.clone() };
            original.frequency -= copy.frequency;
            entry.insert(self.blocks.push(copy));
        }
        for &copy in copies.values() {
            for edge in &mut self.blocks[copy].terminator.edges {
                if let Some(back_edge_target) = back_edge_target
                    && edge.target == blocks[0]
                {
                    edge.target = back_edge_target;
                } else if let Some(&target_copy) = copies.get(&edge.target) {
                    edge.target = target_copy;
                }
            }
        }
        blocks.iter().map(|block| copies[block]).collect()
    }

    /// Gives the function a new entry block that passes its parameters to `start_block`.
    pub fn add_entry_block(&mut self, start_block: Block) {
        let param_types: Vec<_> =
            self.blocks[start_block].params.iter().map(|&param| self.value_types[param]).collect();
        self.entry = self.add_block(param_types);
        let source_position = self.blocks[start_block].terminator.source_position;
        let entry = &mut self.blocks[self.entry];
        entry.terminator = Terminator::new_jump(start_block, &entry.params, source_position);
    }
}
