//! The two stubs between the inline test of the store filter and the collector's barrier function. All stores
//! share them.
//!
//! Their callers expect every register to be preserved. So the *filter stub* evaluates the condition that
//! [`BarrierSlowPath`] documents, using few registers. Only if the condition holds does it call the *call
//! stub*, which saves the other registers and calls the barrier function.
//!
//! Each `*_cell` is the address of a word that changes only at safepoints. A cell of marks points to the mark
//! bitmap while the barrier must report that kind of reference, overwritten or stored, and is zero otherwise.

use super::{emit_branch_if_nonzero, emit_branch_if_zero};
use crate::abi::{Builtin, ThreadContext};
use crate::optimizer::lower::snippets::{emit_bitmap_test, get_notrap_flags};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{self as clif, AbiParam, InstBuilder, types};
use cranelift_codegen::isa::CallConv;
use std::mem::offset_of;
use stillpoint_gc::fast_paths::{BarrierSlowPath, StoreBarrier};

/// Loads the word at `offset` in the [`ThreadContext`] that `context` points at.
fn load_context_word(cursor: &mut FuncCursor, context: clif::Value, offset: usize) -> clif::Value {
    cursor.ins().load(types::I64, get_notrap_flags(), context, offset as i32)
}

/// Loads the slot's address and the stored value, which the stubs' callers pass in the [`ThreadContext`].
fn load_barrier_arguments(cursor: &mut FuncCursor) -> (clif::Value, clif::Value) {
    let context = cursor.ins().get_pinned_reg(types::I64);
    let slot = load_context_word(cursor, context, offset_of!(ThreadContext, barrier_slot));
    let value = load_context_word(cursor, context, offset_of!(ThreadContext, barrier_value));
    (slot, value)
}

fn load_word(cursor: &mut FuncCursor, address: usize) -> clif::Value {
    let address = cursor.ins().iconst(types::I64, address as i64);
    cursor.ins().load(types::I64, get_notrap_flags(), address, 0)
}

fn emit_return_block(cursor: &mut FuncCursor, block: clif::Block) {
    cursor.insert_block(block);
    cursor.ins().return_(&[]);
}

fn emit_preserve_all_call(cursor: &mut FuncCursor, address: clif::Value) {
    let signature = cursor.func.import_signature(clif::Signature::new(CallConv::PreserveAll));
    cursor.ins().call_indirect(signature, address, &[]);
}

/// Returns the offset of `address` from the start of the heap.
fn emit_heap_offset(
    cursor: &mut FuncCursor,
    slow_path: &BarrierSlowPath,
    address: clif::Value,
) -> clif::Value {
    cursor.ins().iadd_imm_s(address, -(slow_path.heap_range.start as i64))
}

/// Like [`emit_heap_offset`], but branches to `outside_block` if `reference` does not point into the heap.
fn emit_checked_heap_offset(
    cursor: &mut FuncCursor,
    slow_path: &BarrierSlowPath,
    reference: clif::Value,
    outside_block: clif::Block,
) -> clif::Value {
    let offset = emit_heap_offset(cursor, slow_path, reference);
    let heap_bytes = slow_path.heap_range.len() as i64;
    let is_in_heap = cursor.ins().icmp_imm_u(IntCC::UnsignedLessThan, offset, heap_bytes);
    emit_branch_if_zero(cursor, is_in_heap, outside_block);
    offset
}

/// Tests whether the address at `heap_offset` is in an old object, which its live bit shows.
fn emit_old_test(
    cursor: &mut FuncCursor,
    slow_path: &BarrierSlowPath,
    heap_offset: clif::Value,
) -> clif::Value {
    let live_bitmap = load_word(cursor, slow_path.live_bitmap_cell);
    emit_bitmap_test(cursor, live_bitmap, heap_offset)
}

/// The arguments of the filter stub, and the blocks of its tests. Each `emit_*` method fills one block.
struct FilterStub<'a> {
    barrier: &'a StoreBarrier,
    slot: clif::Value,
    value: clif::Value,
    value_test_block: clif::Block,
    card_test_block: clif::Block,
    slot_test_block: clif::Block,
    call_block: clif::Block,
    return_block: clif::Block,
}

impl FilterStub<'_> {
    /// The barrier function is needed if the store has been selected to saturate its card.
    fn emit_saturation_test(&self, cursor: &mut FuncCursor) {
        if self.barrier.saturated_card.is_some() {
            let context = cursor.ins().get_pinned_reg(types::I64);
            let countdown_offset =
                offset_of!(ThreadContext, mutator) + self.barrier.saturation_countdown_offset;
            let countdown = load_context_word(cursor, context, countdown_offset);
            let is_selected = cursor.ins().icmp_imm_s(IntCC::SignedLessThan, countdown, 0);
            emit_branch_if_nonzero(cursor, is_selected, self.call_block);
        }
    }

    /// The barrier is needed if there is a field log that lacks the slot, or if the reference that the slot
    /// holds now is white.
    fn emit_overwritten_value_tests(&self, cursor: &mut FuncCursor) {
        let slow_path = &self.barrier.slow_path;
        if let Some(logged_bitmap_cell) = slow_path.logged_bitmap_cell {
            let logged_bitmap = load_word(cursor, logged_bitmap_cell);
            let is_logged = emit_bitmap_test(cursor, logged_bitmap, self.slot);
            emit_branch_if_zero(cursor, is_logged, self.slot_test_block);
        }
        if let Some(marks_cell) = slow_path.overwritten_marks_cell {
            let mark_bitmap = load_word(cursor, marks_cell);
            emit_branch_if_zero(cursor, mark_bitmap, self.value_test_block);
            let overwritten = cursor.ins().load(types::I64, get_notrap_flags(), self.slot, 0);
            let offset = emit_checked_heap_offset(cursor, slow_path, overwritten, self.value_test_block);
            let is_marked = emit_bitmap_test(cursor, mark_bitmap, offset);
            emit_branch_if_nonzero(cursor, is_marked, self.value_test_block);
            let is_old = emit_old_test(cursor, slow_path, offset);
            emit_branch_if_nonzero(cursor, is_old, self.slot_test_block);
        }
        cursor.ins().jump(self.value_test_block, &[]);
    }

    /// The barrier is needed if the stored value is white. A young value continues with the card test.
    fn emit_stored_value_test(&self, cursor: &mut FuncCursor) {
        let slow_path = &self.barrier.slow_path;
        cursor.insert_block(self.value_test_block);
        // A bitmap access is likely to miss the cache, so first test these words, which are likely to be in it.
        let context = cursor.ins().get_pinned_reg(types::I64);
        let mark_bitmap = load_word(cursor, slow_path.stored_marks_cell);
        let mutator_offset = offset_of!(ThreadContext, mutator);
        let filter_base =
            load_context_word(cursor, context, mutator_offset + self.barrier.filter_base_offset);
        let young_span = load_context_word(cursor, context, mutator_offset + self.barrier.young_span_offset);
        // Every young object lies within `young_span` bytes above `filter_base`.
        let distance = cursor.ins().isub(self.value, filter_base);
        let may_be_young = cursor.ins().icmp(IntCC::UnsignedLessThan, distance, young_span);
        // Nonzero if the value may be young, or if there is a mark bitmap.
        let may_need_barrier = cursor.ins().select(may_be_young, young_span, mark_bitmap);
        emit_branch_if_zero(cursor, may_need_barrier, self.return_block);

        let offset = emit_checked_heap_offset(cursor, slow_path, self.value, self.return_block);
        let is_old = emit_old_test(cursor, slow_path, offset);
        emit_branch_if_zero(cursor, is_old, self.card_test_block);
        emit_branch_if_zero(cursor, mark_bitmap, self.return_block);
        let is_marked = emit_bitmap_test(cursor, mark_bitmap, offset);
        cursor.ins().brif(is_marked, self.return_block, &[], self.slot_test_block, &[]);
    }

    /// For a young value, the barrier is needed if the slot's card lacks one of the dirty bits that a card
    /// must have before it may hold a young reference.
    fn emit_card_test(&self, cursor: &mut FuncCursor) {
        cursor.insert_block(self.card_test_block);
        let card_index = cursor.ins().ushr_imm_u(self.slot, i64::from(self.barrier.card_shift));
        let card_address = cursor.ins().iadd_imm_u(card_index, self.barrier.card_bias as i64);
        let card_state = cursor.ins().uload8(types::I64, get_notrap_flags(), card_address, 0);
        let required_bits = load_word(cursor, self.barrier.slow_path.young_dirty_mask_cell);
        let missing_bits = cursor.ins().band_not(required_bits, card_state);
        cursor.ins().brif(missing_bits, self.slot_test_block, &[], self.return_block, &[]);
    }

    /// Skips the call if the slot is in a young object. The card does not show that, because a young object
    /// that was allocated between old objects may share its card with them.
    fn emit_slot_test(&self, cursor: &mut FuncCursor) {
        let slow_path = &self.barrier.slow_path;
        cursor.insert_block(self.slot_test_block);
        let young_slots_start = slow_path.young_slots_start as i64;
        let may_be_young =
            cursor.ins().icmp_imm_u(IntCC::UnsignedGreaterThanOrEqual, self.slot, young_slots_start);
        emit_branch_if_zero(cursor, may_be_young, self.call_block);
        let offset = emit_heap_offset(cursor, slow_path, self.slot);
        let is_old = emit_old_test(cursor, slow_path, offset);
        cursor.ins().brif(is_old, self.call_block, &[], self.return_block, &[]);
    }

    fn emit_call(&self, cursor: &mut FuncCursor, call_stub_address: usize) {
        cursor.insert_block(self.call_block);
        let call_stub = cursor.ins().iconst(types::I64, call_stub_address as i64);
        emit_preserve_all_call(cursor, call_stub);
        cursor.ins().jump(self.return_block, &[]);
    }
}

/// Emits the filter stub, which calls the call stub at `call_stub_address`.
pub(super) fn emit_filter_stub(cursor: &mut FuncCursor, barrier: &StoreBarrier, call_stub_address: usize) {
    let return_block = cursor.func.dfg.make_block();
    let (slot, value) = load_barrier_arguments(cursor);
    let stub = FilterStub {
        barrier,
        slot,
        value,
        value_test_block: cursor.func.dfg.make_block(),
        card_test_block: cursor.func.dfg.make_block(),
        slot_test_block: cursor.func.dfg.make_block(),
        call_block: cursor.func.dfg.make_block(),
        return_block,
    };
    stub.emit_saturation_test(cursor);
    stub.emit_overwritten_value_tests(cursor);
    stub.emit_stored_value_test(cursor);
    stub.emit_card_test(cursor);
    stub.emit_slot_test(cursor);
    stub.emit_call(cursor, call_stub_address);
    emit_return_block(cursor, return_block);
}

/// Emits the call stub. While the barrier function reports a full queue, the stub flushes the queue and
/// retries.
pub(super) fn emit_call_stub(cursor: &mut FuncCursor, slow_path: &BarrierSlowPath) {
    let return_block = cursor.func.dfg.make_block();
    let retry_block = cursor.func.dfg.make_block();
    cursor.ins().jump(retry_block, &[]);

    cursor.insert_block(retry_block);
    let signature = cursor.func.import_signature(clif::Signature {
        params: vec![AbiParam::new(types::I64); 4],
        returns: vec![AbiParam::new(types::I8)],
        call_conv: CallConv::SystemV,
    });
    let context = cursor.ins().get_pinned_reg(types::I64);
    let function = cursor.ins().iconst(types::I64, slow_path.function as usize as i64);
    let barrier = cursor.ins().iconst(types::I64, slow_path.barrier_address as i64);
    let mutator = cursor.ins().iadd_imm_u(context, offset_of!(ThreadContext, mutator) as i64);
    let (slot, value) = load_barrier_arguments(cursor);
    let call = cursor.ins().call_indirect(signature, function, &[barrier, mutator, slot, value]);
    let has_succeeded = cursor.func.dfg.first_result(call);
    emit_branch_if_nonzero(cursor, has_succeeded, return_block);

    let builtin = cursor.ins().iconst(types::I32, Builtin::FlushBarrierBuffers as i64);
    let builtin_offset = offset_of!(ThreadContext, requested_builtin) as i32;
    cursor.ins().store(get_notrap_flags(), builtin, context, builtin_offset);
    let runtime_entry = load_context_word(cursor, context, offset_of!(ThreadContext, runtime_entry));
    emit_preserve_all_call(cursor, runtime_entry);
    cursor.ins().jump(retry_block, &[]);

    emit_return_block(cursor, return_block);
}
