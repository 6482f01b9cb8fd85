//! Spills some of a huge function's values to the *spill area*: a region of its stack frame with one slot for
//! each such value.
//!
//! The worst-case cost of SSA construction, liveness, stack maps and register allocation is the number of
//! live values times the code size. A value that is stored at its definition and reloaded at each use is live
//! only next to those instructions, so it adds almost nothing to that cost. A reference in the spill area is
//! a root until it is overwritten.

use crate::artifact::SourcePosition;
use crate::optimizer::ir::{Block, Graph, Inst, Op, TerminatorKind, Value, to_machine_type};
use crate::types::ValType;
use cranelift_entity::SecondaryMap;
use stillpoint_gc::WORD_BYTES;

/// The maximum product of SSA values and bytecode bytes, which bounds the compile time of one function.
const MAX_LIVE_VALUES_TIMES_BYTES: usize = 1 << 23;
/// The number of SSA values that is allowed at any code size, so that ordinary expressions are never spilled.
const MIN_SSA_VALUES: usize = 16;

/// Returns the maximum number of locals that are SSA values in a function body of `body_bytes`. The same
/// limit applies separately to the operands on the stack. The translator spills the others.
pub(super) fn compute_max_ssa_values(body_bytes: usize) -> usize {
    (MAX_LIVE_VALUES_TIMES_BYTES / body_bytes).max(MIN_SSA_VALUES)
}

struct SpillArea {
    /// The result of the [`Op::SpillArea`] instruction.
    address: Value,
    /// The byte offset of each spilled value.
    offsets: SecondaryMap<Value, Option<i32>>,
    /// The number of slots that hold references that the collector traces.
    root_count: u32,
    size_bytes: u32,
}

impl SpillArea {
    /// Assigns a slot to each of `values`. Traced references come first, since the collector scans only the
    /// area's first `root_count` words.
    fn new(graph: &mut Graph, mut values: Vec<Value>) -> Self {
        values.sort_unstable_by_key(|&value| (!graph.value_types[value].is_traced(), value));
        values.dedup();
        let root_count = values.partition_point(|&value| graph.value_types[value].is_traced()) as u32;
        let mut offsets = SecondaryMap::new();
        let mut size_bytes = 0;
        for value in values {
            offsets[value] = Some(size_bytes as i32);
            size_bytes += graph.value_types[value].size().max(WORD_BYTES) as u32;
        }
        Self { address: graph.add_value(ValType::I64), offsets, root_count, size_bytes }
    }

    /// If `arg` is spilled, replaces it with a new value, and returns the load that defines that value.
    fn create_reload(&self, graph: &mut Graph, arg: &mut Value, position: SourcePosition) -> Option<Inst> {
        let offset = self.offsets[*arg]?;
        let ty = graph.value_types[*arg];
        *arg = graph.add_value(ty);
        let load = Op::Load { ty: to_machine_type(ty), offset, may_fault: false };
        Some(Inst::new(load, &[self.address], &[*arg], position))
    }

    /// If `result` is spilled, replaces it with a new value, and returns the store of that value.
    fn create_spill(&self, graph: &mut Graph, result: &mut Value, position: SourcePosition) -> Option<Inst> {
        let offset = self.offsets[*result]?;
        let ty = graph.value_types[*result];
        *result = graph.add_value(ty);
        let store = Op::Store { ty: to_machine_type(ty), offset, may_fault: false };
        Some(Inst::new(store, &[self.address, *result], &[], position))
    }

    /// Inserts a store after each definition of a spilled value in `block`, and a load before each use.
    ///
    /// A call with an exception edge must be the last instruction of its block. For such a block, this
    /// returns the call's continuation, which has no other predecessor, and the stores of the results to
    /// insert there.
    fn rewrite_block(&self, graph: &mut Graph, block: Block) -> Option<(Block, Vec<Inst>)> {
        let block_data = &mut graph.blocks[block];
        let original_insts = std::mem::take(&mut block_data.insts);
        let mut params = block_data.params.clone();
        let mut terminator = block_data.terminator.clone();
        let block_position = terminator.source_position;

        let mut insts = Vec::new();
        if block == graph.entry {
            let op = Op::SpillArea { root_count: self.root_count, size_bytes: self.size_bytes };
            insts.push(Inst::new(op, &[], &[self.address], block_position));
        }
        for param in &mut params {
            insts.extend(self.create_spill(graph, param, block_position));
        }
        // The index in `insts` just after the last of `original_insts`.
        let mut last_original_end = 0;
        for mut inst in original_insts {
            let position = inst.source_position;
            for arg in &mut inst.args {
                insts.extend(self.create_reload(graph, arg, position));
            }
            let stores: Vec<_> = inst
                .results
                .iter_mut()
                .filter_map(|result| self.create_spill(graph, result, position))
                .collect();
            insts.push(inst);
            last_original_end = insts.len();
            insts.extend(stores);
        }
        let mut deferred_stores = None;
        if terminator.kind == TerminatorKind::TryCall {
            let continuation = terminator.edges[0].target;
            deferred_stores = Some((continuation, insts.split_off(last_original_end)));
        }
        for arg in terminator.iter_uses_mut() {
            insts.extend(self.create_reload(graph, arg, block_position));
        }

        let block_data = &mut graph.blocks[block];
        block_data.params = params;
        block_data.insts = insts;
        block_data.terminator = terminator;
        deferred_stores
    }
}

/// Moves `values`, except constants, to a spill area, where each is zero until it is assigned. It runs before
/// SSA construction.
pub(super) fn spill_values(graph: &mut Graph, mut values: Vec<Value>) {
    if values.is_empty() {
        return;
    }
    let mut is_constant = SecondaryMap::<Value, bool>::new();
    for inst in graph.blocks.values().flat_map(|block_data| &block_data.insts) {
        if inst.op.is_constant() {
            is_constant[inst.results[0]] = true;
        }
    }
    values.retain(|&value| !is_constant[value]);

    let spill_area = SpillArea::new(graph, values);
    let mut deferred_stores = Vec::new();
    for block in graph.blocks.keys() {
        deferred_stores.extend(spill_area.rewrite_block(graph, block));
    }
    for (continuation, stores) in deferred_stores {
        graph.blocks[continuation].insts.splice(0..0, stores);
    }
}
