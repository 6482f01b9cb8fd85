//! Fills and copies of arrays and linear memories. There are three strategies, by size:
//!
//! - A small, constant number of numeric elements is moved with inline loads and stores.
//! - Up to [`BULK_CHUNK_BYTES`] are moved by a leaf call, which cannot collect.
//! - A longer operation calls a builtin, which polls between chunks.

use super::instructions::to_storage_machine_type;
use super::roots::OperandLiveness;
use super::{Lowerer, VECTOR_BYTES, get_notrap_flags};
use crate::abi::{Builtin, ExternalReference, Symbol};
use crate::optimizer::ir::Value;
use crate::types::{Field, StorageType, ValType};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{self as clif, InstBuilder, MemFlagsData, types};
use stillpoint_gc::elements::BULK_CHUNK_BYTES;
use stillpoint_gc::fast_paths::StoreBarrier;

/// The maximum size of an inline fill or copy. A copy holds all its bytes in registers, here eight vectors.
const MAX_INLINE_BYTES: usize = 128;

/// Returns the type and the offset of each of the widest accesses that cover `byte_count` bytes. The last
/// access may overlap the previous one.
fn split_into_accesses(byte_count: usize) -> impl Iterator<Item = (clif::Type, i32)> {
    let access_types = [types::I8X16, types::I64, types::I32, types::I16, types::I8];
    let ty = access_types.into_iter().find(|ty| ty.bytes() as usize <= byte_count).unwrap_or(types::I8);
    let width = ty.bytes() as usize;
    (0..byte_count).step_by(width).map(move |offset| (ty, offset.min(byte_count - width) as i32))
}

/// Returns the type of a full vector with lanes of the scalar `lane_type`.
fn to_vector_type(lane_type: clif::Type) -> clif::Type {
    lane_type.by(VECTOR_BYTES / lane_type.bytes()).expect("`lane_type` is a scalar")
}

impl Lowerer<'_> {
    /// Returns the size of `count` elements of type `storage`, if they can be moved inline.
    fn get_inline_byte_count(&self, count: Value, storage: StorageType) -> Option<usize> {
        let element_count = self.get_constant_bits(count)? as usize;
        let byte_count = element_count.checked_mul(storage.get_size_bytes())?;
        let is_numeric = !matches!(storage.to_unpacked_type(), ValType::Ref(_));
        (is_numeric && byte_count <= MAX_INLINE_BYTES).then_some(byte_count)
    }

    fn emit_inline_copy(&mut self, destination: clif::Value, source: clif::Value, byte_count: usize) {
        // All loads precede the first store, because the two ranges may overlap.
        let mut loaded_values = Vec::new();
        for (ty, offset) in split_into_accesses(byte_count) {
            let value = self.ins().load(ty, get_notrap_flags(), source, offset);
            loaded_values.push((value, offset));
        }
        for (value, offset) in loaded_values {
            self.ins().store(get_notrap_flags(), value, destination, offset);
        }
    }

    /// Fills `byte_count` bytes at `destination` with `value`. Each store covers whole elements, because
    /// element sizes are powers of two.
    fn emit_inline_fill(
        &mut self,
        destination: clif::Value,
        value: clif::Value,
        storage: StorageType,
        byte_count: usize,
    ) {
        let element_type = to_storage_machine_type(storage);
        let element = self.coerce_value(value, element_type);
        let pattern = if element_type.is_vector() {
            element
        } else {
            self.ins().splat(to_vector_type(element_type), element)
        };
        for (ty, offset) in split_into_accesses(byte_count) {
            let stored_value = if ty.is_vector() {
                pattern
            } else {
                let little_endian = MemFlagsData::new().with_endianness(clif::Endianness::Little);
                let lanes = self.ins().bitcast(to_vector_type(ty), little_endian, pattern);
                self.ins().extractlane(lanes, 0)
            };
            self.ins().store(get_notrap_flags(), stored_value, destination, offset);
        }
    }

    /// Emits a leaf call for an operation of at most one chunk, and a call to `builtin` with `args` for a
    /// longer one. The first of `args` is the destination, and the last is the element count.
    ///
    /// `emit_fast_path` receives the byte count, and returns the result of [`Self::emit_leaf_call`].
    fn emit_leaf_or_builtin_call(
        &mut self,
        builtin: Builtin,
        args: &[clif::Value],
        storage: StorageType,
        emit_fast_path: impl FnOnce(&mut Self, clif::Value) -> Option<clif::Value>,
    ) {
        let barrier = self.environment.fast_paths.barrier.as_ref();
        let count = args[args.len() - 1];
        let element_bytes = storage.get_size_bytes();
        let merge = self.create_slow_path_merge(OperandLiveness::Dead, &[]);
        let slow_path = self.create_cold_block();
        let max_leaf_count = (BULK_CHUNK_BYTES / element_bytes) as i64;
        let is_too_long = self.ins().icmp_imm_u(IntCC::UnsignedGreaterThan, count, max_leaf_count);
        self.emit_branch_if(is_too_long, slow_path);
        if let Some(barrier) = barrier
            && barrier.slow_path.overwritten_marks_cell.is_some()
            && storage.to_unpacked_type().is_traced()
        {
            // This barrier shades overwritten references. That may take a lock, which a leaf call must not do.
            let needs_shading = self.emit_shading_test(barrier, args[0], count);
            self.emit_branch_if(needs_shading, slow_path);
        }

        let extended_count = self.extend_to_word(count);
        let byte_count = self.ins().imul_imm_u(extended_count, element_bytes as i64);
        let leaf_result = emit_fast_path(self, byte_count);
        // A leaf call returns zero, without storing, if the thread's field log buffer is full.
        let logs_fields = barrier.is_some_and(|barrier| barrier.slow_path.logged_bitmap_cell.is_some());
        if logs_fields && let Some(has_stored) = leaf_result {
            self.emit_branch_unless(has_stored, slow_path);
        }
        self.jump_to_merge(&merge, &[]);

        self.switch_to_block(slow_path);
        self.emit_void_builtin_call(builtin, args);
        self.jump_to_merge(&merge, &[]);

        self.switch_to_merge(&merge);
    }

    /// Returns a value that is nonzero if overwriting `count` elements of `array` must shade their old
    /// values.
    fn emit_shading_test(
        &mut self,
        barrier: &StoreBarrier,
        array: clif::Value,
        count: clif::Value,
    ) -> clif::Value {
        // The cell points to the mark bitmap while overwritten references are shaded, and is zero otherwise.
        let marks_cell = self.emit_symbol_address(Symbol::Engine(ExternalReference::OverwrittenMarks));
        let zero = self.emit_word_constant(0);
        let mark_bitmap = self.ins().load(types::I64, get_notrap_flags(), marks_cell, 0);
        // An empty range shades nothing. It must not reach the builtin, because the source may be an empty or
        // dropped element segment, which has no array to pass.
        let may_need_shading = self.ins().select(count, mark_bitmap, zero);
        // During a marking cycle, the store filter's bound is all ones, or zero if the array's card covers only
        // young objects.
        let card_state = self.load_card_state(barrier, array, get_notrap_flags());
        let filter_bound = self.load_filter_bound(barrier, card_state);
        self.ins().band(may_need_shading, filter_bound)
    }

    /// Returns the bits of the scalar `value`, zero-extended to a word.
    fn extend_to_word(&mut self, value: clif::Value) -> clif::Value {
        match self.cursor.func.dfg.value_type(value) {
            types::I64 => value,
            ty if ty.is_float() => {
                let bits = self.ins().bitcast(ty.as_int(), MemFlagsData::new(), value);
                self.extend_to_word(bits)
            }
            _ => self.ins().uextend(types::I64, value),
        }
    }

    /// Stores references in the `byte_count` bytes at `destination`. Calls `emit_plain_store` for the path on which
    /// the card barrier has nothing to do, and `emit_barrier_store` for the other. Returns the result of the
    /// latter if it is the only path.
    fn emit_bulk_reference_store(
        &mut self,
        destination: clif::Value,
        byte_count: clif::Value,
        emit_plain_store: impl FnOnce(&mut Self) -> Option<clif::Value>,
        emit_barrier_store: impl FnOnce(&mut Self) -> Option<clif::Value>,
    ) -> Option<clif::Value> {
        let Some(barrier) = &self.environment.fast_paths.barrier else { return emit_plain_store(self) };
        let Some(saturated_card) = barrier.saturated_card else { return emit_barrier_store(self) };
        let barrier_block = self.create_block();
        let done_block = self.create_block();
        // A range of at most one card's size lies within the cards of its first and its last byte.
        let is_long = self.ins().icmp_imm_u(IntCC::UnsignedGreaterThan, byte_count, 1 << barrier.card_shift);
        self.emit_branch_if(is_long, barrier_block);
        let end = self.ins().iadd(destination, byte_count);
        let last_byte = self.ins().iadd_imm_s(end, -1);
        // An empty range may begin at the end of the heap's memory, so the byte before it stands for its first.
        let first_byte = self.ins().umin(destination, last_byte);
        let [first_card, last_card] =
            [first_byte, last_byte].map(|address| self.load_card_state(barrier, address, get_notrap_flags()));
        let common_bits = self.ins().band(first_card, last_card);
        let is_saturated = self.ins().icmp_imm_u(IntCC::Equal, common_bits, i64::from(saturated_card));
        self.emit_branch_unless(is_saturated, barrier_block);
        emit_plain_store(self);
        self.ins().jump(done_block, &[]);

        self.switch_to_block(barrier_block);
        emit_barrier_store(self);
        self.ins().jump(done_block, &[]);
        self.switch_to_block(done_block);
        None
    }

    fn emit_element_address(
        &mut self,
        element: Field,
        array: clif::Value,
        index: clif::Value,
    ) -> clif::Value {
        let base = self.emit_indexed_address(element, array, index);
        self.ins().iadd_imm_u(base, i64::from(element.offset))
    }

    pub(super) fn lower_array_fill(&mut self, element: Field, args: &[Value]) {
        let inline_byte_count = self.get_inline_byte_count(args[3], element.storage);
        let operands @ [array, index, value, _count] = self.get_values(args);
        if let Some(byte_count) = inline_byte_count {
            let destination = self.emit_element_address(element, array, index);
            self.emit_inline_fill(destination, value, element.storage, byte_count);
            return;
        }
        if element.storage == StorageType::Val(ValType::V128) {
            // A leaf call takes only words.
            self.roots.remove_dead_roots(OperandLiveness::Dead);
            self.emit_void_builtin_call(Builtin::ArrayFill, &operands);
            return;
        }
        self.emit_leaf_or_builtin_call(
            Builtin::ArrayFill,
            &operands,
            element.storage,
            |lowerer, byte_count| {
                let destination = lowerer.emit_element_address(element, array, index);
                let word = lowerer.extend_to_word(value);
                let emit_plain_fill = |lowerer: &mut Self| {
                    let element_size = lowerer.emit_word_constant(element.storage.get_size_bytes());
                    lowerer.emit_leaf_call(
                        ExternalReference::Fill,
                        &[destination, word, byte_count, element_size],
                    )
                };
                if !element.storage.to_unpacked_type().is_traced() {
                    return emit_plain_fill(lowerer);
                }
                lowerer.emit_bulk_reference_store(destination, byte_count, emit_plain_fill, |lowerer| {
                    let context = lowerer.get_context_address();
                    lowerer.emit_leaf_call(
                        ExternalReference::FillReferences,
                        &[destination, word, byte_count, context],
                    )
                })
            },
        );
    }

    pub(super) fn lower_array_copy(&mut self, element: Field, args: &[Value]) {
        let inline_byte_count = self.get_inline_byte_count(args[4], element.storage);
        let operands @ [destination_array, destination_index, source_array, source_index, _count] =
            self.get_values(args);
        let emit_addresses = |lowerer: &mut Self| {
            let destination = lowerer.emit_element_address(element, destination_array, destination_index);
            let source = lowerer.emit_element_address(element, source_array, source_index);
            (destination, source)
        };
        if let Some(byte_count) = inline_byte_count {
            let (destination, source) = emit_addresses(self);
            self.emit_inline_copy(destination, source, byte_count);
            return;
        }
        self.emit_leaf_or_builtin_call(
            Builtin::ArrayCopy,
            &operands,
            element.storage,
            |lowerer, byte_count| {
                let (destination, source) = emit_addresses(lowerer);
                let element_type = element.storage.to_unpacked_type();
                let plain_leaf = if let ValType::Ref(_) = element_type {
                    ExternalReference::CopyWords
                } else {
                    ExternalReference::CopyBytes
                };
                let emit_plain_copy = |lowerer: &mut Self| {
                    lowerer.emit_leaf_call(plain_leaf, &[destination, source, byte_count])
                };
                if !element_type.is_traced() {
                    return emit_plain_copy(lowerer);
                }
                lowerer.emit_bulk_reference_store(destination, byte_count, emit_plain_copy, |lowerer| {
                    let context = lowerer.get_context_address();
                    lowerer.emit_leaf_call(
                        ExternalReference::CopyReferences,
                        &[destination, source, byte_count, context],
                    )
                })
            },
        );
    }

    pub(super) fn lower_memory_fill(&mut self, args: &[Value]) {
        let inline_byte_count = self.get_inline_byte_count(args[2], StorageType::I8);
        let operands @ [destination, byte, _count] = self.get_values(args);
        if let Some(byte_count) = inline_byte_count {
            self.emit_inline_fill(destination, byte, StorageType::I8, byte_count);
            return;
        }
        self.emit_leaf_or_builtin_call(
            Builtin::MemoryFill,
            &operands,
            StorageType::I8,
            |lowerer, byte_count| {
                let word = lowerer.extend_to_word(byte);
                let element_size = lowerer.emit_word_constant(1);
                lowerer
                    .emit_leaf_call(ExternalReference::Fill, &[destination, word, byte_count, element_size])
            },
        );
    }

    pub(super) fn lower_memory_copy(&mut self, args: &[Value]) {
        let inline_byte_count = self.get_inline_byte_count(args[2], StorageType::I8);
        let operands @ [destination, source, _count] = self.get_values(args);
        if let Some(byte_count) = inline_byte_count {
            self.emit_inline_copy(destination, source, byte_count);
            return;
        }
        self.emit_leaf_or_builtin_call(
            Builtin::MemoryCopy,
            &operands,
            StorageType::I8,
            |lowerer, byte_count| {
                lowerer.emit_leaf_call(ExternalReference::CopyBytes, &[destination, source, byte_count])
            },
        );
    }
}
