//! The properties of calls and jump tables that a decoder of machine code needs from Cranelift's IR.

use cranelift_codegen::ir::{AbiParam, DataFlowGraph, Function, Inst, InstructionData};
use rustc_hash::FxHashMap;

/// The properties of an instruction that Cranelift's IR records and its machine code does not.
#[derive(Clone, Copy, Default)]
pub(super) struct InstructionHint {
    pub integer_argument_count: usize,
    pub integer_result_count: usize,
    pub is_tail_call: bool,
    /// The number of entries in the jump table that follows the instruction.
    pub jump_table_length: usize,
}

pub(super) fn count_integer_params(params: &[AbiParam]) -> usize {
    params.iter().filter(|param| param.value_type.is_int()).count()
}

/// Returns the hint for `inst`, if it is a call or a branch through a jump table.
fn create_hint(dfg: &DataFlowGraph, inst: Inst) -> Option<InstructionHint> {
    if let InstructionData::BranchTable { table, .. } = dfg.insts[inst] {
        let jump_table_length = dfg.jump_tables[table].all_branches().len();
        return Some(InstructionHint { jump_table_length, ..InstructionHint::default() });
    }
    let signature = &dfg.signatures[dfg.call_signature(inst)?];
    Some(InstructionHint {
        integer_argument_count: count_integer_params(&signature.params),
        integer_result_count: count_integer_params(&signature.returns),
        is_tail_call: dfg.insts[inst].opcode().is_return(),
        jump_table_length: 0,
    })
}

/// Returns the hints by site index. Lowering starts a new site for each call and each table branch, so no two
/// hints have the same index.
pub(super) fn collect_instruction_hints(function: &Function) -> FxHashMap<usize, InstructionHint> {
    let mut hints = FxHashMap::default();
    for block in function.layout.blocks() {
        for inst in function.layout.block_insts(block) {
            if let Some(hint) = create_hint(&function.dfg, inst) {
                hints.insert(function.srcloc(inst).bits() as usize, hint);
            }
        }
    }
    hints
}
