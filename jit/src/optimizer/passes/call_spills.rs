//! Splits live ranges around infrequent calls.
//!
//! Cranelift's register allocator ignores block frequencies. A value that is live across a call on any path tends
//! to be spilled on every path, or takes a register that the prologue must save. This pass saves such values
//! before each infrequent call, and restores them after it, so that the allocator sees none that crosses the call.

use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Block, Graph, Inst, Op, TerminatorKind, Value, liveness, ssa};
use crate::options::CompilerOptions;
use crate::types::ValType;
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// Saving values at each call is cheaper than keeping them in the frame if a loop's iterations, or a function's
/// invocations, make fewer calls than this on average.
const MAX_INFREQUENT_CALL_RATIO: f32 = 0.5;
/// Bounds code growth. More values than this would not all be in registers.
const MAX_SAVED_VALUES: usize = 12;

fn clobbers_registers(inst: &Inst) -> bool {
    matches!(inst.op, Op::Call(_) | Op::SpeculationFailure)
}

/// Returns whether calls are frequent in each loop, by its header, and in the function, by its entry block.
pub(crate) fn classify_call_frequencies(
    graph: &Graph,
    cfg: &Cfg,
    loops: &LoopForest,
) -> SecondaryMap<Block, bool> {
    let mut call_frequencies = FxHashMap::<Block, f32>::default();
    let mut has_frequent_calls = SecondaryMap::new();
    // In postorder, a header is the last block of its loop, so the loop's total is complete there.
    for &block in cfg.reverse_postorder.iter().rev() {
        let block_data = &graph.blocks[block];
        let region = loops.innermost_header[block].unwrap_or(graph.entry);
        let call_frequency = call_frequencies.entry(region).or_default();
        if block_data.has_call() && !block_data.is_cold {
            *call_frequency += block_data.frequency;
        }
        if block == region {
            let call_frequency = *call_frequency;
            has_frequent_calls[block] = call_frequency > MAX_INFREQUENT_CALL_RATIO * block_data.frequency;
            *call_frequencies.entry(loops.parent_header[block].unwrap_or(graph.entry)).or_default() +=
                call_frequency;
        }
    }
    has_frequent_calls
}

/// Surrounds the calls in `block` with saves and restores. `live_values` are those that are live at
/// the end of the block. Returns whether there were any.
fn split_live_ranges(
    graph: &mut Graph,
    block: Block,
    mut live_values: BTreeSet<Value>,
    is_split: impl Fn(Value) -> bool,
) -> bool {
    let insts = &mut graph.blocks[block].insts;
    let Some(first_index) = insts.iter().position(clobbers_registers) else {
        return false;
    };
    let last_index = insts.iter().rposition(clobbers_registers).unwrap_or(first_index);
    for (index, inst) in insts.iter().enumerate().skip(first_index).rev() {
        if index > last_index {
            live_values.extend(inst.args.iter().copied().filter(|&arg| is_split(arg)));
        }
        live_values.retain(|value| !inst.results.contains(value));
    }
    if live_values.is_empty() || live_values.len() > MAX_SAVED_VALUES {
        return false;
    }
    let source_position = insts[first_index].source_position;
    let slots = || live_values.iter().copied().zip(0..);
    let restores =
        slots().map(|(value, slot)| Inst::new(Op::RestoreValue(slot), &[], &[value], source_position));
    insts.splice(last_index + 1..last_index + 1, restores);
    let saves = slots().map(|(value, slot)| Inst::new(Op::SaveValue(slot), &[value], &[], source_position));
    insts.splice(first_index..first_index, saves);
    true
}

pub(super) fn spill_around_infrequent_calls(options: &CompilerOptions, graph: &mut Graph) {
    let cfg = Cfg::new(graph);
    let loops = LoopForest::new(&cfg);
    let has_frequent_calls = classify_call_frequencies(graph, &cfg, &loops);
    let mut call_blocks = cfg.reverse_postorder.clone();
    // A call with a handler ends its block, which leaves no position for the restores.
    call_blocks.retain(|&block| {
        let block_data = &graph.blocks[block];
        block_data.insts.iter().any(clobbers_registers)
            && block_data.terminator.kind != TerminatorKind::TryCall
            && !has_frequent_calls[loops.innermost_header[block].unwrap_or(graph.entry)]
    });
    if call_blocks.is_empty() {
        return;
    }
    // Lowering rematerializes constants, and spills roots itself. A vector does not fit in a slot.
    let mut is_split = SecondaryMap::<Value, bool>::new();
    for block_data in cfg.reverse_postorder.iter().map(|&block| &graph.blocks[block]) {
        let results =
            block_data.insts.iter().filter(|inst| !inst.op.is_constant()).flat_map(|inst| &inst.results);
        for &value in block_data.params.iter().chain(results) {
            let ty = graph.value_types[value];
            is_split[value] = ty != ValType::V128 && !(options.emit_stack_maps && ty.is_traced());
        }
    }
    let live_in = liveness::compute_live_in(graph, &cfg, |value| is_split[value]);
    call_blocks.retain(|&block| {
        let terminator = &graph.blocks[block].terminator;
        let live_out = terminator.edges.iter().flat_map(|edge| &live_in[edge.target]).copied();
        let live_values = terminator.iter_uses().filter(|&value| is_split[value]).chain(live_out).collect();
        split_live_ranges(graph, block, live_values, |value| is_split[value])
    });
    if !call_blocks.is_empty() {
        ssa::restore_ssa(graph);
    }
}
