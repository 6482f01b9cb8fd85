//! The x86-64 machine code that Cranelift does not generate, and the check of the processor's features.
//!
//! Register `r15` always points at the running thread's `ThreadContext`. A *builtin* is a function of the
//! runtime that compiled code calls. The *poll word* is the field of `ThreadContext` that a poll reads.

pub(crate) mod entry_stub;

use crate::abi::{Builtin, ThreadContext};
use crate::error::CompileError;
use cranelift_codegen::isa;
use std::mem::offset_of;
use target_lexicon::{Architecture, HOST, OperatingSystem};

const _: () = assert!(
    matches!((HOST.architecture, HOST.operating_system), (Architecture::X86_64, OperatingSystem::Linux)),
    "Stillpoint supports only x86-64 Linux"
);

/// The breakpoint instruction, which pads stubs.
const INT3: u8 = 0xcc;
const RET: u8 = 0xc3;

pub(crate) fn create_host_isa_builder() -> Result<isa::Builder, CompileError> {
    // Older processors would need library calls for rounding and for some vector operations.
    if !is_x86_feature_detected!("sse4.2") {
        return Err(CompileError("this processor lacks SSE 4.2".into()));
    }
    cranelift_native::builder().map_err(|error| CompileError(error.into()))
}

pub(crate) fn has_fused_multiply_add() -> bool {
    is_x86_feature_detected!("avx") && is_x86_feature_detected!("fma")
}

/// The size of the aligned word of running code that one atomic store can patch.
pub(crate) const PATCH_WORD_BYTES: usize = size_of::<u64>();
/// The size of a direct call's displacement.
pub(crate) const DISPLACEMENT_BYTES: usize = size_of::<u32>();

/// Returns whether the call displacement at `offset` in a function lies within one aligned word.
pub(crate) fn is_displacement_patchable(offset: u32) -> bool {
    offset as usize % PATCH_WORD_BYTES + DISPLACEMENT_BYTES <= PATCH_WORD_BYTES
}

/// Fills `code` with the fewest no-ops among those that Intel and AMD recommend.
pub(crate) fn fill_with_nops(code: &mut [u8]) {
    const NOPS: [&[u8]; 9] = [
        &[0x90],
        &[0x66, 0x90],
        &[0x0f, 0x1f, 0x00],
        &[0x0f, 0x1f, 0x40, 0],
        &[0x0f, 0x1f, 0x44, 0, 0],
        &[0x66, 0x0f, 0x1f, 0x44, 0, 0],
        &[0x0f, 0x1f, 0x80, 0, 0, 0, 0],
        &[0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
        &[0x66, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
    ];
    for instruction in code.chunks_mut(NOPS.len()) {
        instruction.copy_from_slice(NOPS[instruction.len() - 1]);
    }
}

/// The length of a thunk, including its padding.
pub(crate) const THUNK_BYTES: usize = 16;

/// Encodes the thunk that enters the runtime to run `builtin`.
#[rustfmt::skip]
pub(crate) fn encode_thunk(builtin: Builtin) -> [u8; THUNK_BYTES] {
    let builtin_offset = offset_of!(ThreadContext, requested_builtin) as u8;
    let entry_offset = offset_of!(ThreadContext, runtime_entry) as u8;
    [
        0x41, 0xc7, 0x47, builtin_offset, builtin as u8, 0, 0, 0, // mov dword [r15 + builtin_offset], imm
        0x41, 0xff, 0x67, entry_offset,                           // jmp [r15 + entry_offset]
        INT3, INT3, INT3, INT3,
    ]
}

/// Encodes `dec dword [r15 + speculation_failure_budget]; js thunk; ret` at `address`. Optimized code calls
/// this stub on a path that was predicted to be rare, and the stub enters the runtime only when that counter
/// becomes negative.
pub(crate) fn encode_speculation_failure_stub(address: usize, thunk_address: usize) -> Vec<u8> {
    let budget_offset = offset_of!(ThreadContext, speculation_failure_budget) as u8;
    let instructions = [0x41, 0xff, 0x4f, budget_offset, 0x0f, 0x88];
    let branch_end = address + instructions.len() + size_of::<u32>();
    let displacement = thunk_address.wrapping_sub(branch_end) as u32;
    [&instructions[..], &displacement.to_le_bytes(), &[RET]].concat()
}
