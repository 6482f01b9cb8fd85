//! Undoes Cranelift's rematerialization of loop counters' increments.
//!
//! Cranelift's optimizer repeats `i + 1` in each block that uses it. That keeps the old counter live, and gives
//! a loop's back edge an addition and a jump of its own.

use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::dominator_tree::DominatorTree;
use cranelift_codegen::flowgraph::ControlFlowGraph;
use cranelift_codegen::ir::{DataFlowGraph, Function, Inst, InstructionData, Opcode, Value, ValueDef};
use rustc_hash::{FxHashMap, FxHashSet};

/// Returns the opcode, the parameter and the constant, if `inst` adds a constant to a block parameter or subtracts
/// one from it.
fn match_increment(dfg: &DataFlowGraph, inst: Inst) -> Option<(Opcode, Value, i64)> {
    let InstructionData::Binary { opcode: opcode @ (Opcode::Iadd | Opcode::Isub), args } = dfg.insts[inst]
    else {
        return None;
    };
    let [base, constant] = args.map(|arg| dfg.resolve_aliases(arg));
    let InstructionData::UnaryImm { imm, .. } = dfg.insts[dfg.value_def(constant).inst()?] else {
        return None;
    };
    matches!(dfg.value_def(base), ValueDef::Param(..)).then_some((opcode, base, imm.bits()))
}

/// Replaces each increment with an equal one that dominates it. Cranelift's optimizer must not run
/// on `function` afterward.
pub(crate) fn merge_increments(function: &mut Function) {
    let dominators = DominatorTree::with_function(function, &ControlFlowGraph::with_function(function));
    // A counter's next value is passed to a block, so it stays live anyway. Any other sum is better repeated.
    let dfg = &function.dfg;
    let branches = function.layout.blocks().filter_map(|block| function.layout.last_inst(block));
    let destinations =
        branches.flat_map(|inst| dfg.insts[inst].branch_destination(&dfg.jump_tables, &dfg.exception_tables));
    let counter_increments: FxHashSet<_> = destinations
        .flat_map(|destination| destination.args(&dfg.value_lists))
        .filter_map(|arg| match_increment(dfg, dfg.value_def(arg.as_value()?).inst()?))
        .collect();
    let mut latest_increments = FxHashMap::<_, Inst>::default();
    let mut cursor = FuncCursor::new(function);
    for &block in dominators.cfg_rpo() {
        cursor.goto_top(block);
        while let Some(inst) = cursor.next_inst() {
            let Some(key) =
                match_increment(&cursor.func.dfg, inst).filter(|key| counter_increments.contains(key))
            else {
                continue;
            };
            match latest_increments
                .get(&key)
                .filter(|&&earlier| dominators.dominates(earlier, inst, &cursor.func.layout))
            {
                Some(&earlier) => {
                    cursor.func.dfg.replace_with_aliases(inst, earlier);
                    cursor.remove_inst_and_step_back();
                }
                None => _ = latest_increments.insert(key, inst),
            }
        }
    }
    function.dfg.resolve_all_aliases();
}
