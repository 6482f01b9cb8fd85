//! Rematerializes addresses after Cranelift's optimizer.
//!
//! That optimizer hoists the address of a symbol or of a stack slot out of every loop, even from a cold path, and
//! the register allocator then spills it. Computing the address takes one instruction, so it is recomputed in each
//! block that uses it. The base addresses of linear memories are worth a register, and stay hoisted.

use super::LoweringTables;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{Function, Inst, InstBuilder, InstructionData, Value, types};
use rustc_hash::FxHashMap;

/// Returns whether `value` is the address of `inst`, which is a load or a store. A stack address needs no
/// register there.
fn is_access_address(function: &Function, inst: Inst, value: Value) -> bool {
    match function.dfg.insts[inst] {
        InstructionData::Load { arg: address, .. } => address == value,
        InstructionData::Store { args: [stored_value, _], .. } => stored_value != value,
        _ => false,
    }
}

impl LoweringTables {
    /// Cranelift's optimizer must have run on `function`, and must not run again.
    pub fn rematerialize_symbol_addresses(&self, function: &mut Function) {
        let mut cursor = FuncCursor::new(function);
        // The copies in the current block, by the original.
        let mut copies = FxHashMap::default();
        while let Some(block) = cursor.next_block() {
            copies.clear();
            while let Some(user) = cursor.next_inst() {
                for arg_index in 0..cursor.func.dfg.inst_args(user).len() {
                    let arg = cursor.func.dfg.inst_args(user)[arg_index];
                    let Some(definition) = cursor.func.dfg.value_def(arg).inst() else { continue };
                    if cursor.func.layout.inst_block(definition) == Some(block) {
                        continue;
                    }
                    let copy = match cursor.func.dfg.insts[definition] {
                        InstructionData::UnaryGlobalValue { global_value, .. }
                            if !self.memory_bases.values().any(|&base| base == global_value) =>
                        {
                            *copies
                                .entry(arg)
                                .or_insert_with(|| cursor.ins().symbol_value(types::I64, global_value))
                        }
                        InstructionData::StackAddr { stack_slot, offset, .. }
                            if !is_access_address(cursor.func, user, arg) =>
                        {
                            cursor.ins().stack_addr(types::I64, stack_slot, offset)
                        }
                        _ => continue,
                    };
                    cursor.func.dfg.inst_args_mut(user)[arg_index] = copy;
                }
            }
        }
    }
}
