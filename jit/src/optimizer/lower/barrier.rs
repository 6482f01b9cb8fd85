//! Stores into objects, with the write barrier that [`stillpoint_gc::FastPaths`] describes.

use super::snippets::emit_bitmap_test;
use super::{Lowerer, SiteRole, get_notrap_flags};
use crate::abi::{ExternalReference, Stub, Symbol, ThreadContext};
use crate::optimizer::ir::Value;
use crate::types::Field;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{self as clif, InstBuilder, MemFlagsData, types};
use std::mem::offset_of;
use stillpoint_gc::WORD_BYTES;
use stillpoint_gc::fast_paths::StoreBarrier;

impl Lowerer<'_> {
    /// Stores `value` in `object`, at `field.offset` from `base`. `base` is the address of `object`, plus the
    /// scaled index of an array element unless `field.offset` includes that.
    pub(super) fn emit_field_store(
        &mut self,
        object: Value,
        base: clif::Value,
        field: Field,
        flags: MemFlagsData,
        value: Value,
    ) {
        let register = self.get_value(value);
        if field.storage.to_unpacked_type().is_traced() && !self.fresh_objects.contains(&object) {
            self.emit_barrier_if_needed(base, field.offset, flags, value);
        }
        self.emit_typed_store(field.storage, flags, register, base, field.offset);
    }

    /// Emits the write barrier, if one is needed, for a store of `value` with `flags` to the heap slot at
    /// `offset` from `base`.
    pub(super) fn emit_barrier_if_needed(
        &mut self,
        base: clif::Value,
        offset: u32,
        flags: MemFlagsData,
        value: Value,
    ) {
        let register = self.get_value(value);
        let Some(barrier) = &self.environment.fast_paths.barrier else { return };
        if !barrier.is_needed(self.graph.value_types[value].is_traced()) {
            return;
        }
        // If `flags` make the store an implicit null check, the barrier must make that check, since it comes
        // first. Without a bias, the card of null lies in the unmapped first page.
        let mut card_flags = flags;
        if flags.trap_code().is_some() && barrier.card_bias != 0 {
            self.ins().load(types::I64, flags, base, offset as i32);
            card_flags = get_notrap_flags();
        }
        let slot = self.ins().iadd_imm_u(base, i64::from(offset));
        self.with_site_role(SiteRole::Barrier, |lowerer| {
            lowerer.emit_write_barrier(barrier, slot, register, card_flags)
        });
    }

    /// Loads the state of the card that covers `address`, as a byte.
    pub(super) fn load_card_state(
        &mut self,
        barrier: &StoreBarrier,
        address: clif::Value,
        flags: MemFlagsData,
    ) -> clif::Value {
        let mut card_address = self.ins().ushr_imm_u(address, i64::from(barrier.card_shift));
        if barrier.card_bias != 0 {
            let card_bias = self.emit_symbol_address(Symbol::Engine(ExternalReference::CardBias));
            card_address = self.ins().iadd(card_address, card_bias);
        }
        // The marker may have cleaned the card since an earlier barrier loaded it. Cranelift does not reuse
        // that load: its alias analysis discards all memory state where a path with a call joins, and every
        // barrier has such a path.
        self.ins().load(types::I8, flags, card_address, 0)
    }

    /// Loads the bound that the mutator's store filter holds for `card_state`. A store is *filtered out*
    /// if its value minus the filter's base is at least that bound, in an unsigned comparison.
    pub(super) fn load_filter_bound(
        &mut self,
        barrier: &StoreBarrier,
        card_state: clif::Value,
    ) -> clif::Value {
        let context = self.get_context_address();
        let entry_index = self.ins().uextend(types::I64, card_state);
        let entry_offset = self.ins().ishl_imm_u(entry_index, i64::from(WORD_BYTES.ilog2()));
        let entry_base = self.ins().iadd(context, entry_offset);
        let bounds_offset = offset_of!(ThreadContext, mutator) + barrier.filter_bounds_offset;
        self.ins().load(types::I64, get_notrap_flags(), entry_base, bounds_offset as i32)
    }

    /// Emits the fast path of `barrier` for a store of `value` to the address `slot`, and its slow path call.
    /// `card_flags` are those for loading the card.
    fn emit_write_barrier(
        &mut self,
        barrier: &StoreBarrier,
        slot: clif::Value,
        value: clif::Value,
        card_flags: MemFlagsData,
    ) {
        let slow_path = self.create_cold_block();
        let done_block = self.create_block();
        if let Some(saturated_card) = barrier.saturated_card {
            let card_state = self.load_card_state(barrier, slot, card_flags);
            let is_saturated = self.ins().icmp_imm_u(IntCC::Equal, card_state, i64::from(saturated_card));
            let filter_block = self.create_cold_block();
            self.ins().brif(is_saturated, done_block, &[], filter_block, &[]);
            self.switch_to_block(filter_block);
            // The card is loaded again, so that the first load has one use and becomes part of the comparison.
            self.emit_sequence_point();
            let countdown_offset = offset_of!(ThreadContext, mutator) + barrier.saturation_countdown_offset;
            let countdown = self.load_context_field(types::I64, countdown_offset);
            let next_countdown = self.ins().iadd_imm_s(countdown, -1);
            self.store_context_field(next_countdown, countdown_offset);
            let should_saturate = self.ins().icmp_imm_s(IntCC::SignedLessThan, next_countdown, 0);
            self.emit_branch_if(should_saturate, slow_path);
        }
        let filter_base_offset = offset_of!(ThreadContext, mutator) + barrier.filter_base_offset;
        let filter_base = self.load_context_field(types::I64, filter_base_offset);
        let value_offset = self.ins().isub(value, filter_base);
        let card_state = self.load_card_state(barrier, slot, card_flags);
        let filter_bound = self.load_filter_bound(barrier, card_state);
        let is_filtered_out = self.ins().icmp(IntCC::UnsignedGreaterThanOrEqual, value_offset, filter_bound);
        let skips_slow_path = if barrier.slow_path.logged_bitmap_cell.is_some() {
            self.emit_branch_unless(is_filtered_out, slow_path);
            // With a field log, a store that is filtered out still takes the slow path unless the object is
            // young or the field is already logged. One branch tests both, so it is rarely taken. The bitmap
            // is biased to begin at address 0.
            let bitmap_cell = self.emit_symbol_address(Symbol::Engine(ExternalReference::LoggedFields));
            let bitmap = self.ins().load(types::I64, get_notrap_flags(), bitmap_cell, 0);
            let is_logged = emit_bitmap_test(&mut self.cursor, bitmap, slot);
            let is_young = self.ins().band_imm_u(card_state, i64::from(barrier.young_card_mask));
            self.ins().bor(is_logged, is_young)
        } else {
            is_filtered_out
        };
        self.ins().brif(skips_slow_path, done_block, &[], slow_path, &[]);

        self.switch_to_block(slow_path);
        self.emit_barrier_stub_call(slot, value);
        self.ins().jump(done_block, &[]);

        self.switch_to_block(done_block);
    }

    /// Calls the barrier's stub, which takes `slot` and `value` in the thread context.
    fn emit_barrier_stub_call(&mut self, slot: clif::Value, value: clif::Value) {
        self.store_context_field(slot, offset_of!(ThreadContext, barrier_slot));
        self.store_context_field(value, offset_of!(ThreadContext, barrier_value));
        self.emit_stub_call(Stub::Barrier);
    }
}
