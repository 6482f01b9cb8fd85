//! Code sequences that compiled functions and [`crate::code::stubs`] share.

use crate::abi::ThreadContext;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{self as clif, InstBuilder, MemFlagsData, types};
use std::mem::offset_of;
use stillpoint_gc::{FastPaths, OBJECT_ALIGNMENT};

/// Returns the flags for an access that cannot fault. They never include `readonly` or `can_move`, because
/// the collector may move the object.
pub fn get_notrap_flags() -> MemFlagsData {
    MemFlagsData::new().with_notrap()
}

/// Branches to `target` if the truth value of `condition` equals `branch_on`. Otherwise, execution continues
/// in a new block, to which `cursor` moves. That block is cold if the current block is.
pub fn emit_branch_if(cursor: &mut FuncCursor, condition: clif::Value, branch_on: bool, target: clif::Block) {
    let current_block = cursor.current_block().expect("the cursor is in a block");
    let next_block = cursor.func.dfg.make_block();
    if branch_on {
        cursor.ins().brif(condition, target, &[], next_block, &[]);
    } else {
        cursor.ins().brif(condition, next_block, &[], target, &[]);
    }
    cursor.func.layout.append_block(next_block);
    if cursor.func.layout.is_cold(current_block) {
        cursor.func.layout.set_cold(next_block);
    }
    cursor.goto_bottom(next_block);
}

/// Allocates `size_bytes` from the TLAB of the thread whose [`ThreadContext`] is at `context`, and returns their address. Branches to
/// `slow_path` if the TLAB is exhausted, which must begin with [`emit_allocation_rollback`].
pub fn emit_bump_allocation(
    cursor: &mut FuncCursor,
    fast_paths: &FastPaths,
    context: clif::Value,
    size_bytes: clif::Value,
    slow_path: clif::Block,
) -> clif::Value {
    let mutator_offset = offset_of!(ThreadContext, mutator);
    let top_offset = (mutator_offset + fast_paths.tlab_top_offset) as i32;
    let limit_offset = (mutator_offset + fast_paths.tlab_limit_offset) as i32;
    let start = cursor.ins().load(types::I64, get_notrap_flags(), context, top_offset);
    let end = cursor.ins().iadd(start, size_bytes);
    // After the branch, Cranelift would compute `end` a second time.
    cursor.ins().store(get_notrap_flags(), end, context, top_offset);
    let limit = cursor.ins().load(types::I64, get_notrap_flags(), context, limit_offset);
    // With any other condition, Cranelift does not merge the load into the comparison.
    let fits = cursor.ins().icmp(IntCC::UnsignedLessThan, end, limit);
    let branch_on = false;
    emit_branch_if(cursor, fits, branch_on, slow_path);
    start
}

/// Undoes the [`emit_bump_allocation`] that has failed, and has returned `start`.
pub fn emit_allocation_rollback(
    cursor: &mut FuncCursor,
    fast_paths: &FastPaths,
    context: clif::Value,
    start: clif::Value,
) {
    let top_offset = offset_of!(ThreadContext, mutator) + fast_paths.tlab_top_offset;
    cursor.ins().store(get_notrap_flags(), start, context, top_offset as i32);
}

/// Loads the bit of `bitmap` for the byte at `offset` in the memory that the bitmap covers. The bitmap has one
/// bit per `OBJECT_ALIGNMENT` bytes.
pub fn emit_bitmap_test(cursor: &mut FuncCursor, bitmap: clif::Value, offset: clif::Value) -> clif::Value {
    let bit_index = cursor.ins().ushr_imm_u(offset, i64::from(OBJECT_ALIGNMENT.ilog2()));
    let byte_index = cursor.ins().ushr_imm_u(bit_index, i64::from(u8::BITS.ilog2()));
    let byte_address = cursor.ins().iadd(bitmap, byte_index);
    let byte = cursor.ins().load(types::I8, get_notrap_flags(), byte_address, 0);
    // A shift of a byte uses only the low three bits of its amount.
    let shifted_byte = cursor.ins().ushr(byte, bit_index);
    cursor.ins().band_imm_u(shifted_byte, 1)
}
