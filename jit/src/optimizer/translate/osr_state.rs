//! Finds the IR values that hold the operands and the live locals at each loop with an OSR entry.
//!
//! The translator emits an [`Op::OsrState`] that uses them. Spilling and SSA construction rewrite its arguments
//! like those of any instruction, and it is then removed.

use super::Translator;
use crate::feedback::FunctionFeedback;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{Block, Graph, Op, Terminator, Value};

/// The values that baseline code passes to optimized code when it performs OSR at one loop.
pub(crate) struct OsrState {
    /// The loop's index in `FunctionFeedback::osr_entries`.
    pub entry_index: u32,
    /// The loop's header. Its only instructions are the stores and reloads of spilled values. It then jumps
    /// to the loop's body.
    pub header: Block,
    /// The operands and then the live locals, as they are at the end of `header`.
    pub values: Vec<Value>,
}

impl Translator<'_> {
    /// Records the state at the loop that has just been opened, if it has an OSR entry. The top `param_count`
    /// operands are the loop's parameters.
    pub(super) fn emit_osr_state(&mut self, param_count: usize) {
        let Some(FunctionFeedback { osr_entries, .. }) = self.feedback else { return };
        let bytecode_offset = self.source_position.offset;
        let Ok(entry_index) =
            osr_entries.binary_search_by_key(&bytecode_offset, |entry| entry.bytecode_offset)
        else {
            return;
        };
        let mut values = self.operand_stack.clone();
        for &local_index in &osr_entries[entry_index].live_locals {
            values.push(self.get_local(local_index));
        }
        self.emit_effect(Op::OsrState(entry_index as u32), &values);

        let body = self.graph.add_block([]);
        self.terminate_block(Terminator::new_jump(body, &[], self.source_position));
        self.current_block = Some(body);
        // Spilling selects values from the operand stack, so the header's parameters are replaced there with
        // copies. Each parameter is then never spilled, and is itself in `OsrState::values`, instead of a
        // reload.
        for param in self.pop_operands(param_count) {
            self.emit_and_push(Op::Copy, &[param], self.graph.value_types[param]);
        }
    }
}

/// Removes each [`Op::OsrState`] from `graph`, and returns the states.
pub(super) fn extract_osr_states(graph: &mut Graph, cfg: &Cfg) -> Vec<OsrState> {
    let mut states = Vec::new();
    for &header in &cfg.reverse_postorder {
        let insts = &mut graph.blocks[header].insts;
        if let Some(inst) = insts.last()
            && let Op::OsrState(entry_index) = inst.op
        {
            states.push(OsrState { entry_index, header, values: inst.args.to_vec() });
            insts.pop();
        }
    }
    states
}
