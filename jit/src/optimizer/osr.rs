//! On-stack replacement (OSR): transfers a running loop from one compiled form of its function to another.
//!
//! No frame is rewritten. The rest of the function, from the loop's header on, is compiled as a function
//! whose parameters are the values that are live at that header, and the old code tail-calls it. That call is
//! a *transfer*.

use crate::abi::{Builtin, Symbol};
use crate::artifact::CompilationUnit;
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Block, Callee, Graph, Inst, Op, Terminator, TerminatorKind, Value, ssa};
use crate::optimizer::translate::{OsrState, Translation};
use crate::types::ValType;
use rustc_hash::FxHashMap;

/// Ends `block` with a tail call that passes `state` to the best available code for its loop in `function`.
pub(crate) fn end_with_transfer(graph: &mut Graph, block: Block, function: u32, state: &OsrState) {
    let source_position = graph.blocks[state.header].terminator.source_position;
    let mut append =
        |op, args: &[Value]| graph.append_inst(block, op, args, &[ValType::I64], source_position)[0];
    let instance = append(Op::SymbolAddress(Symbol::Instance), &[]);
    let function = append(Op::Const(function.into()), &[]);
    let entry_index = append(Op::Const(state.entry_index.into()), &[]);
    let code_address = append(Op::CallBuiltin(Builtin::LinkOsrEntry), &[instance, function, entry_index]);
    let args = [&state.values[..], &[code_address]].concat();
    graph.blocks[block].terminator =
        Terminator::new(TerminatorKind::TailCall(Callee::Address), &args, [], source_position);
}

/// Converts the graph of a whole function into the graph of `unit`, which starts at a loop header.
pub(crate) fn convert_to_osr_unit(translation: &mut Translation, unit: CompilationUnit) {
    let Translation { graph, osr_states, .. } = translation;
    let state = osr_states.iter().find(|state| state.entry_index == unit.entry_index);
    let state = state.expect("code that the baseline compiler can reach is reachable in the graph");
    // No transfer passes the constants or the spill area's address, so they move to the new entry block.
    let is_independent = |inst: &mut Inst| inst.op.is_constant() || matches!(inst.op, Op::SpillArea { .. });
    let mut entry_insts = Vec::new();
    for block_data in graph.blocks.values_mut() {
        entry_insts.extend(block_data.insts.extract_if(.., is_independent));
    }
    let loops = LoopForest::new(&Cfg::new(graph));
    add_exits_at_unvisited_loops(graph, &loops, osr_states, unit.function, state.header);
    let start_header = peel_outer_loops(graph, &loops, state.header);
    add_osr_entry_block(graph, state, start_header, entry_insts);
    ssa::restore_ssa(graph);
}

/// Gives `graph` a new entry block, which begins with `insts`, receives `state`, and jumps to `start_header`.
fn add_osr_entry_block(graph: &mut Graph, state: &OsrState, start_header: Block, mut insts: Vec<Inst>) {
    let param_types: Vec<_> = state.values.iter().map(|&value| graph.value_types[value]).collect();
    graph.entry = graph.add_block(param_types);
    // If several locals hold one value, it is passed in several parameters, and any one of them is used.
    let mut params_by_value: FxHashMap<_, _> =
        state.values.iter().copied().zip(graph.blocks[graph.entry].params.clone()).collect();
    for result in insts.iter().flat_map(|inst| &inst.results) {
        params_by_value.remove(result);
    }
    let header_data = &graph.blocks[start_header];
    let source_position = header_data.terminator.source_position;
    let mut take_param = |value| params_by_value.remove(value);
    let header_args: Option<Vec<_>> = header_data.params.iter().map(&mut take_param).collect();
    let header_args = header_args.expect("each parameter of a loop header is an operand or a live local");
    // The header loads each spilled value from the spill area, so the entry block must store it there.
    for inst in &header_data.insts {
        if let Op::Load { ty, offset, may_fault } = inst.op
            && let Some(param) = take_param(&inst.results[0])
        {
            insts.push(Inst::new(
                Op::Store { ty, offset, may_fault },
                &[inst.args[0], param],
                &[],
                source_position,
            ));
        }
    }
    // The remaining values are defined before the loop. Each gets a second definition here, and
    // `restore_ssa` later merges the two.
    for value in &state.values {
        insts.extend(take_param(value).map(|param| Inst::new_copy(*value, param, source_position)));
    }
    let entry_data = &mut graph.blocks[graph.entry];
    entry_data.insts = insts;
    entry_data.terminator = Terminator::new_jump(start_header, &header_args, source_position);
    entry_data.frequency = 1.0;
}

/// Replaces each loop that has never run with a transfer to a separate unit.
///
/// A long function often runs in phases, and there is no feedback yet for a phase that has not started. Loops
/// nested in the loop at `hot_header` are kept, because a transfer is too slow for the hot loop's body.
fn add_exits_at_unvisited_loops(
    graph: &mut Graph,
    loops: &LoopForest,
    osr_states: &[OsrState],
    function: u32,
    hot_header: Block,
) {
    for state in osr_states {
        if graph.blocks[state.header].frequency == 0.0
            && loops.iter_enclosing_loops(state.header).all(|header| header != hot_header)
        {
            end_with_transfer(graph, state.header, function, state);
        }
    }
}

/// Copies the rest of the current iteration of each loop around `start_header`, and returns the copy of
/// `start_header`. Otherwise, entering an inner loop directly would give the enclosing loops a second entry,
/// and the graph would be irreducible.
///
/// A block is copied once for each *level* at which it is reached. At level `n`, the outermost `n` loops
/// around `start_header` have not yet been entered through their headers.
fn peel_outer_loops(graph: &mut Graph, loops: &LoopForest, start_header: Block) -> Block {
    // The headers of the loops that contain `start_header`, outermost first.
    let mut loop_nest: Vec<_> = loops.iter_enclosing_loops(start_header).collect();
    loop_nest.reverse();
    let find_nest_index = |block: Block| loop_nest.iter().position(|&header| header == block);
    let count_enclosing_nest_loops =
        |block| loops.iter_enclosing_loops(block).find_map(find_nest_index).map_or(0, |index| index + 1);

    let mut copies = FxHashMap::default();
    let mut get_or_create_copy = |graph: &mut Graph, worklist: &mut Vec<_>, block: Block, level: usize| {
        *copies.entry((block, level)).or_insert_with(|| {
            let copy = graph.blocks.push(graph.blocks[block].clone());
            worklist.push((copy, level));
            copy
        })
    };
    let mut worklist = Vec::new();
    let start_copy = get_or_create_copy(graph, &mut worklist, start_header, loop_nest.len() - 1);
    while let Some((block, level)) = worklist.pop() {
        for edge_index in 0..graph.blocks[block].terminator.edges.len() {
            let terminator = &graph.blocks[block].terminator;
            let target = terminator.edges[edge_index].target;
            let target_level = if terminator.kind == TerminatorKind::TryCall && edge_index == 1 {
                // A landing pad belongs to exactly one call, so it is copied with that call.
                level
            } else if let Some(outer_loop_count) = find_nest_index(target) {
                level.min(outer_loop_count)
            } else {
                level.min(count_enclosing_nest_loops(target))
            };
            let target_copy = get_or_create_copy(graph, &mut worklist, target, target_level);
            graph.blocks[block].terminator.edges[edge_index].target = target_copy;
        }
    }
    start_copy
}
