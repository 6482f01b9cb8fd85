//! Inline bump allocation from the thread's TLAB, with allocation folding: adjacent allocations in a block
//! share one limit check.

use super::instructions::to_storage_machine_type;
use super::roots::OperandLiveness;
use super::{Lowerer, SiteRole, VECTOR_BYTES, get_notrap_flags, snippets};
use crate::abi::Builtin;
use crate::optimizer::ir::{Inst, Op, Value};
use crate::options::Optimization;
use crate::types::{StorageType, TypeId, TypeKind};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{self as clif, InstBuilder, types};
use std::ops::Range;
use stillpoint_gc::{HEADER_BYTES, OBJECT_ALIGNMENT, ObjectHeader, WORD_BYTES};

/// The maximum size of the elements of an array that is allocated inline. The runtime fills a longer array
/// faster than the inline loop does.
const MAX_INLINE_ARRAY_BYTES: usize = 1 << 10;
/// The maximum total size of the objects that share one limit check.
const MAX_FOLDED_BYTES: usize = 1 << 10;
/// The number of following instructions that are searched for allocations to fold. It is the number of
/// minimal objects that fit in [`MAX_FOLDED_BYTES`].
const MAX_FOLDING_LOOKAHEAD: usize = MAX_FOLDED_BYTES / HEADER_BYTES;

/// The part of a folded allocation that later instructions will initialize as objects.
pub(super) struct ReservedAllocation {
    base: clif::Value,
    /// The bytes that are not yet initialized, relative to `base`.
    offsets: Range<usize>,
}

impl Lowerer<'_> {
    /// Returns the address of as many bytes as `emit_size` computes. It is called again on the slow path, so that the fast
    /// path keeps no register for its result.
    fn emit_allocation(&mut self, emit_size: impl Fn(&mut Self) -> clif::Value) -> clif::Value {
        // The current instruction's operands stay live, because they are stored after the allocation.
        let merge = self.create_slow_path_merge(OperandLiveness::Live, &[types::I64]);
        let slow_path = self.create_cold_block();
        let size = emit_size(self);
        let context = self.get_context_address();
        let start = snippets::emit_bump_allocation(
            &mut self.cursor,
            &self.environment.fast_paths,
            context,
            size,
            slow_path,
        );
        self.jump_to_merge(&merge, &[start]);

        self.switch_to_block(slow_path);
        let context = self.get_context_address();
        snippets::emit_allocation_rollback(&mut self.cursor, &self.environment.fast_paths, context, start);
        let size = emit_size(self);
        let start = self.emit_builtin_call(Builtin::Allocate, &[size], Some(types::I64));
        self.jump_to_merge(&merge, start.as_slice());

        self.switch_to_merge(&merge);
        // Listings annotate the initializing stores as part of the allocation.
        self.begin_site(SiteRole::Allocation);
        merge.params[0]
    }

    fn get_object_size(&self, type_id: TypeId, member_count: usize) -> usize {
        self.environment.registry[type_id].get_object_size(member_count)
    }

    /// Returns `size_bytes` plus the sizes of the objects in `following_insts` that are folded into the
    /// current allocation. Folding passes only loads, arithmetic and other allocations. A trap or a collection
    /// in between would leave uninitialized memory in the heap.
    fn fold_allocations(&mut self, size_bytes: usize, following_insts: &[Inst]) -> usize {
        let options = &self.environment.options;
        if !options.is_enabled(Optimization::AllocationFolding) {
            return size_bytes;
        }
        let mut total_bytes = size_bytes;
        // The end offset and the source position of each object.
        let mut folded_objects = Vec::new();
        if options.record_source_positions {
            folded_objects.push((total_bytes, self.source_position));
        }
        let lookahead = following_insts.iter().take(MAX_FOLDING_LOOKAHEAD);
        for inst in lookahead.take_while(|inst| inst.op.is_removable()) {
            let Op::New(type_id) = inst.op else { continue };
            let object_bytes = self.get_object_size(type_id, inst.args.len());
            if total_bytes + object_bytes > MAX_FOLDED_BYTES {
                break;
            }
            total_bytes += object_bytes;
            if options.record_source_positions {
                folded_objects.push((total_bytes, inst.source_position));
            }
        }
        if folded_objects.len() > 1 {
            self.tables.folded_allocations.push(folded_objects);
        }
        total_bytes
    }

    /// Allocates `size_bytes`, and the memory for the allocations in `following_insts` that can be folded
    /// into it.
    fn emit_folded_allocation(&mut self, size_bytes: usize, following_insts: &[Inst]) -> ReservedAllocation {
        let total_bytes = self.fold_allocations(size_bytes, following_insts);
        let base = self.emit_allocation(|lowerer| lowerer.emit_word_constant(total_bytes));
        ReservedAllocation { base, offsets: 0..total_bytes }
    }

    /// Records that stores into `object` need no barrier until the next safepoint. Such an object is *fresh*:
    /// it was allocated in the current block, with no safepoint since.
    fn record_fresh_object(&mut self, object: Value) {
        if self.environment.options.is_enabled(Optimization::BarrierElision) {
            self.fresh_objects.push(object);
        }
    }

    /// Lowers the [`Op::New`] `inst`, which `following_insts` follow in its block.
    pub(super) fn lower_new_object(
        &mut self,
        type_id: TypeId,
        inst: &Inst,
        following_insts: &[Inst],
    ) -> clif::Value {
        let object_type = &self.environment.registry[type_id];
        let member_count = inst.args.len();
        let array_length = if type_id.has_kind(TypeKind::Array) { member_count as u32 } else { 0 };
        let header = ObjectHeader::new(object_type.shape, array_length);
        let object = self.emit_object_initialization(type_id, header, inst, following_insts);
        self.record_fresh_object(inst.results[0]);
        object
    }

    /// Allocates a struct that is larger than its header, and zeroes it in a loop, from its last word down.
    pub(super) fn lower_new_zeroed_struct(&mut self, type_id: TypeId, inst: &Inst) -> clif::Value {
        let array_length = 0;
        let size_bytes = self.get_object_size(type_id, array_length);
        // No following instructions are passed, so nothing is folded into this allocation.
        let object = self.emit_folded_allocation(size_bytes, &[]).base;
        let loop_block = self.create_block();
        let done_block = self.create_block();
        let last_word = self.ins().iadd_imm_u(object, (size_bytes - WORD_BYTES) as i64);
        self.ins().jump(loop_block, &[last_word.into()]);

        self.switch_to_block(loop_block);
        let address = self.cursor.func.dfg.append_block_param(loop_block, types::I64);
        let zero = self.emit_word_constant(0);
        self.ins().store(get_notrap_flags(), zero, address, 0);
        let next_address = self.ins().iadd_imm_s(address, -(WORD_BYTES as i64));
        let should_continue = self.ins().icmp(IntCC::UnsignedGreaterThan, next_address, object);
        self.ins().brif(should_continue, loop_block, &[next_address.into()], done_block, &[]);

        self.switch_to_block(done_block);
        let header = ObjectHeader::new(self.environment.registry[type_id].shape, array_length as u32);
        let header_word = self.emit_word_constant(header.to_bits());
        self.ins().store(get_notrap_flags(), header_word, object, 0);
        self.emit_publication_fence();
        self.record_fresh_object(inst.results[0]);
        object
    }

    /// Returns the address of `size_bytes` of uninitialized memory. It is taken from the reserved allocation,
    /// if there is one, and otherwise from a new allocation that is folded with those in `following_insts`.
    fn emit_object_address(&mut self, size_bytes: usize, following_insts: &[Inst]) -> clif::Value {
        let ReservedAllocation { base, offsets } = match self.reserved_allocation.take() {
            Some(reserved_allocation) => reserved_allocation,
            None => self.emit_folded_allocation(size_bytes, following_insts),
        };
        if offsets.len() > size_bytes {
            let remaining_offsets = offsets.start + size_bytes..offsets.end;
            self.reserved_allocation = Some(ReservedAllocation { base, offsets: remaining_offsets });
        }
        if offsets.start == 0 {
            base
        } else if self.environment.options.emit_stack_maps {
            self.ins().iadd_imm_u(base, offsets.start as i64)
        } else {
            // Cranelift folds a plain addition into later addressing modes. Without a root slot, the object
            // would then be retained only by a pointer to its neighbor, which a conservative scan does not
            // count. The result of `uadd_overflow` is opaque to that optimization.
            let offset = self.emit_word_constant(offsets.start);
            let (address, _) = self.ins().uadd_overflow(base, offset);
            address
        }
    }

    /// Allocates the object of `inst`, and stores `header` and the operands of `inst` in it.
    fn emit_object_initialization(
        &mut self,
        type_id: TypeId,
        header: ObjectHeader,
        inst: &Inst,
        following_insts: &[Inst],
    ) -> clif::Value {
        let object_type = &self.environment.registry[type_id];
        let size_bytes = self.get_object_size(type_id, inst.args.len());
        let object = self.emit_object_address(size_bytes, following_insts);
        let header_word = self.emit_word_constant(header.to_bits());
        self.ins().store(get_notrap_flags(), header_word, object, 0);
        for (index, &value) in inst.args.iter().enumerate() {
            let field = object_type.get_member(index);
            // A struct field may lie in the header word, where an array has its length.
            let is_zeroed_by_header =
                field.offset < HEADER_BYTES as u32 && self.get_constant_bits(value) == Some(0);
            if !field.is_class_constant && !is_zeroed_by_header {
                let register = self.get_operand(value, to_storage_machine_type(field.storage));
                self.emit_typed_store(field.storage, get_notrap_flags(), register, object, field.offset);
            }
        }
        self.emit_publication_fence();
        object
    }

    /// Prevents Cranelift from removing an initializing store that is overwritten later, because the marker
    /// or another thread may read the field in between.
    fn emit_publication_fence(&mut self) {
        self.emit_sequence_point();
    }

    /// Lowers an [`Op::NewArray`], whose `args` are the initial element value and the length.
    pub(super) fn lower_new_array(&mut self, type_id: TypeId, args: &[Value]) -> clif::Value {
        let array_type = &self.environment.registry[type_id];
        let storage = array_type.fields[0].storage;
        let [value, length] = self.get_values(args);
        let merge = self.create_slow_path_merge(OperandLiveness::Live, &[types::I64]);
        let slow_path = self.create_cold_block();
        let element_bytes = storage.get_size_bytes();
        let max_inline_length = (MAX_INLINE_ARRAY_BYTES / element_bytes) as i64;
        let is_too_long = self.ins().icmp_imm_u(IntCC::UnsignedGreaterThan, length, max_inline_length);
        self.emit_branch_if(is_too_long, slow_path);
        let roots_at_branch = self.roots.live_roots.clone();

        let extended_length = self.ins().uextend(types::I64, length);
        let payload_size = self.ins().imul_imm_u(extended_length, element_bytes as i64);
        let padded_size = self.ins().iadd_imm_u(payload_size, (HEADER_BYTES + OBJECT_ALIGNMENT - 1) as i64);
        let aligned_size = self.ins().band_imm_s(padded_size, -(OBJECT_ALIGNMENT as i64));
        let array = self.emit_allocation(|_| aligned_size);
        let array_end = self.ins().iadd(array, aligned_size);
        // A collection may have moved the value.
        let [current_value, _] = self.get_values(args);
        // The fill may overwrite the header, so the header is stored afterward.
        self.emit_array_fill_loop(array, array_end, storage, current_value);
        let shape = self.ins().iconst(types::I32, i64::from(array_type.shape.to_bits()));
        self.ins().store(get_notrap_flags(), shape, array, 0);
        self.ins().store(get_notrap_flags(), length, array, ObjectHeader::LENGTH_OFFSET as i32);
        self.emit_publication_fence();
        self.jump_to_merge(&merge, &[array]);

        self.switch_to_block(slow_path);
        self.roots.live_roots = roots_at_branch;
        let encoded_type = self.emit_word_constant(type_id.to_tag() as usize);
        let array =
            self.emit_builtin_call(Builtin::ArrayNew, &[encoded_type, value, length], Some(types::I64));
        self.jump_to_merge(&merge, array.as_slice());

        self.switch_to_merge(&merge);
        merge.params[0]
    }

    /// Fills the new `array` with `value`, one vector at a time, from `array_end` down. The last store may
    /// overlap the header.
    fn emit_array_fill_loop(
        &mut self,
        array: clif::Value,
        array_end: clif::Value,
        storage: StorageType,
        value: clif::Value,
    ) {
        let element_type = to_storage_machine_type(storage);
        let element = self.coerce_value(value, element_type);
        let pattern = match element_type.by(VECTOR_BYTES / element_type.bytes()) {
            Some(vector_type) if !element_type.is_vector() => self.ins().splat(vector_type, element),
            _ => value,
        };
        let loop_block = self.create_block();
        let done_block = self.create_block();
        let address = self.cursor.func.dfg.append_block_param(loop_block, types::I64);
        let emit_loop_test = |lowerer: &mut Self, previous_address| {
            let next_address = lowerer.ins().iadd_imm_s(previous_address, -i64::from(VECTOR_BYTES));
            let should_continue = lowerer.ins().icmp(IntCC::UnsignedGreaterThanOrEqual, next_address, array);
            lowerer.ins().brif(should_continue, loop_block, &[next_address.into()], done_block, &[]);
        };
        emit_loop_test(self, array_end);
        self.switch_to_block(loop_block);
        self.ins().store(get_notrap_flags(), pattern, address, 0);
        emit_loop_test(self, address);
        self.switch_to_block(done_block);
    }
}
