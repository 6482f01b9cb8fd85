//! Merges a load into the comparison that follows it.

use iced_x86::{Code, Instruction, OpKind};

/// Returns a comparison with the memory operand of `load`, if `comparison` compares exactly the loaded value with
/// another register or with an immediate. Nothing else may use the loaded register.
pub(super) fn merge_load(load: &Instruction, comparison: &Instruction) -> Option<Instruction> {
    let loaded_register = match load.code() {
        Code::Mov_r64_rm64 | Code::Mov_r32_rm32 | Code::Movzx_r32_rm8 | Code::Movzx_r64_rm8 => {
            load.op0_register().full_register()
        }
        _ => return None,
    };
    let is_loaded = |operand| {
        let register = comparison.op_register(operand);
        comparison.op_kind(operand) == OpKind::Register
            && register.full_register() == loaded_register
            && register.size() == load.memory_size().size()
    };
    let memory_operand = match (is_loaded(0), is_loaded(1)) {
        (true, false) => 0,
        (false, true) => 1,
        _ => return None,
    };
    let code = match (comparison.code(), memory_operand) {
        (Code::Cmp_r64_rm64 | Code::Cmp_rm64_r64, 0) => Code::Cmp_rm64_r64,
        (Code::Cmp_r64_rm64 | Code::Cmp_rm64_r64, _) => Code::Cmp_r64_rm64,
        (Code::Cmp_r32_rm32 | Code::Cmp_rm32_r32, 0) => Code::Cmp_rm32_r32,
        (Code::Cmp_r32_rm32 | Code::Cmp_rm32_r32, _) => Code::Cmp_r32_rm32,
        (Code::Cmp_AL_imm8 | Code::Cmp_rm8_imm8, _) => Code::Cmp_rm8_imm8,
        (Code::Cmp_EAX_imm32 | Code::Cmp_rm32_imm32, _) => Code::Cmp_rm32_imm32,
        (code @ (Code::Cmp_rm32_imm8 | Code::Cmp_rm64_imm8), _) => code,
        _ => return None,
    };
    // An instruction has at most one memory operand, and one that refers to the constant pool must not move.
    if load.op1_kind() != OpKind::Memory
        || load.is_ip_rel_memory_operand()
        || comparison.op_kinds().any(|kind| kind == OpKind::Memory)
    {
        return None;
    }
    let mut merged = *comparison;
    merged.set_code(code);
    merged.set_op_kind(memory_operand, OpKind::Memory);
    merged.set_memory_base(load.memory_base());
    merged.set_memory_index(load.memory_index());
    merged.set_memory_index_scale(load.memory_index_scale());
    merged.set_memory_displacement64(load.memory_displacement64());
    merged.set_memory_displ_size(load.memory_displ_size());
    merged.set_ip(load.ip());
    Some(merged)
}
