//! Lowers individual instructions, and implements implicit null checks.
//!
//! A null check emits no code, but becomes *pending*. If the next instruction that is not pure accesses the
//! checked reference at a small offset, that access faults on null and raises the check's trap. Otherwise,
//! the check is emitted as an explicit test before that instruction.

use super::roots::OperandLiveness;
use super::{Lowerer, SiteRole, get_faulting_flags, get_notrap_flags};
use crate::abi::{ExternalReference, Stub, Symbol, TableRecord, ThreadContext, Trap};
use crate::artifact::{SourcePosition, ThrowSite};
use crate::feedback::FeedbackCounter;
use crate::optimizer::ir::{Callee, Inst, Op, Value, to_machine_type, to_value_type};
use crate::types::{Field, StorageType, ValType};
use cranelift_codegen::cursor::Cursor;
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::{
    self as clif, AtomicRmwOp, Endianness, InstBuilder, InstructionData, MemFlagsData, Opcode, Type, types,
};
use smallvec::SmallVec;
use std::mem::offset_of;
use stillpoint_gc::memory::PAGE_BYTES;
use stillpoint_gc::{HEADER_BYTES, ObjectHeader, WORD_BYTES};

/// An access through null at a smaller offset lies well within the unmapped first page, so it faults.
const IMPLICIT_NULL_CHECK_LIMIT_BYTES: usize = PAGE_BYTES / 2;

/// Returns the machine type in which a field of type `storage` is stored.
pub(super) fn to_storage_machine_type(storage: StorageType) -> Type {
    match storage {
        StorageType::I8 => types::I8,
        StorageType::I16 => types::I16,
        StorageType::Val(ty) => to_machine_type(ty),
    }
}

/// Returns the flags for a load or a store outside the heap. One that `may_fault` accesses linear memory.
fn get_memory_access_flags(may_fault: bool) -> MemFlagsData {
    if may_fault { get_faulting_flags(Trap::MemoryOutOfBounds) } else { get_notrap_flags() }
}

/// Returns the reference that `inst` dereferences first, if that access would fault on null.
fn find_dereferenced_value(inst: &Inst) -> Option<Value> {
    match inst.op {
        Op::StructGet(_, field) | Op::StructSet(_, field)
            if (field.offset as usize) < IMPLICIT_NULL_CHECK_LIMIT_BYTES =>
        {
            Some(inst.args[0])
        }
        Op::ArrayLength | Op::TypeTest(_) | Op::Cast(..) => Some(inst.args[0]),
        Op::Call(Callee::Reference) => inst.args.last().copied(),
        _ => None,
    }
}

/// A null check of `value` that has not been emitted yet.
#[derive(Clone, Copy)]
pub(super) struct PendingNullCheck {
    pub value: Value,
    pub trap: Trap,
    pub source_position: SourcePosition,
}

impl Lowerer<'_> {
    /// Emits the pending null check, if there is one, as an explicit test.
    pub(super) fn flush_null_check(&mut self) {
        if let Some(PendingNullCheck { value, trap, source_position }) = self.pending_null_check.take() {
            let reference = self.get_value(value);
            self.with_source_position(source_position, |lowerer| {
                lowerer.ins().trapz(reference, trap.to_trap_code())
            });
        }
    }

    /// Calls `emit_access` with flags that make the access perform the pending null check, if there is one.
    fn with_implicit_null_check<T>(&mut self, emit_access: impl FnOnce(&mut Self, MemFlagsData) -> T) -> T {
        match self.pending_null_check.take() {
            Some(check) => self.with_source_position(check.source_position, |lowerer| {
                emit_access(lowerer, get_faulting_flags(check.trap))
            }),
            None => emit_access(self, get_notrap_flags()),
        }
    }

    /// Loads a `ty` at `offset` in `object`, and performs the pending null check implicitly.
    pub(super) fn emit_object_load(&mut self, ty: Type, object: Value, offset: usize) -> clif::Value {
        let base = self.get_value(object);
        self.with_implicit_null_check(|lowerer, flags| lowerer.ins().load(ty, flags, base, offset as i32))
    }

    /// Loads the class constant `field` of `object` from the row that its header selects.
    fn emit_class_constant_load(&mut self, object: Value, field: Field) -> clif::Value {
        let shape = self.emit_object_load(types::I32, object, 0);
        let row = self.emit_shape_indexed_address(Symbol::ClassTable, shape);
        self.ins().load(to_storage_machine_type(field.storage), get_notrap_flags(), row, field.offset as i32)
    }

    /// Emits a store, such that a preceding store that may trap is not removed.
    ///
    /// Cranelift would remove a store that the next store overwrites, and with it the position of its trap. A
    /// sequence point between them prevents that removal. So does a load, so no sequence point is emitted
    /// after a load, and Cranelift can still merge that load with this store.
    fn emit_store(&mut self, flags: MemFlagsData, value: clif::Value, base: clif::Value, offset: i32) {
        if !flags.notrap() && !self.is_last_access_a_load() {
            self.ins().sequence_point();
        }
        self.ins().store(flags, value, base, offset);
    }

    /// Returns whether the current Cranelift block has a memory access, and its last one is a load.
    fn is_last_access_a_load(&self) -> bool {
        let function = &self.cursor.func;
        let block = self.cursor.current_block().expect("the cursor is in a block");
        let opcodes = function.layout.block_insts(block).map(|inst| function.dfg.insts[inst].opcode());
        let last_access = opcodes.rev().find(|opcode| opcode.can_load() || opcode.can_store());
        last_access.is_some_and(|opcode| opcode.can_load())
    }

    /// Converts `value` to the machine type of `storage`, and stores it at `offset` from `base`.
    pub(super) fn emit_typed_store(
        &mut self,
        storage: StorageType,
        flags: MemFlagsData,
        value: clif::Value,
        base: clif::Value,
        offset: u32,
    ) {
        let value = self.coerce_value(value, to_storage_machine_type(storage));
        self.emit_store(flags, value, base, offset as i32);
    }

    /// Returns `array` plus `index` times the size of `element`. The caller adds `element.offset`.
    pub(super) fn emit_indexed_address(
        &mut self,
        element: Field,
        array: clif::Value,
        index: clif::Value,
    ) -> clif::Value {
        let extended_index = self.ins().uextend(types::I64, index);
        let byte_offset = match element.storage.get_size_bytes().ilog2() {
            0 => extended_index,
            shift => self.ins().ishl_imm_u(extended_index, i64::from(shift)),
        };
        self.ins().iadd(array, byte_offset)
    }

    /// Returns a base address, and the element at `index` of `array` as a field relative to that address. A
    /// constant `index` is folded into the field's offset if the result fits in a displacement.
    fn resolve_element(&mut self, element: Field, array: Value, index: Value) -> (clif::Value, Field) {
        let array = self.get_value(array);
        if let Some(index) = self.get_constant_bits(index) {
            let offset = u64::from(element.offset) + index * element.storage.get_size_bytes() as u64;
            if i32::try_from(offset).is_ok() {
                return (array, Field { offset: offset as u32, ..element });
            }
        }
        let index = self.get_value(index);
        (self.emit_indexed_address(element, array, index), element)
    }

    /// Truncates or zero-extends an integer, or reinterprets a vector, to `ty`. Returns any other `value`
    /// unchanged.
    pub(super) fn coerce_value(&mut self, value: clif::Value, ty: Type) -> clif::Value {
        let dfg = &self.cursor.func.dfg;
        let actual_type = dfg.value_type(value);
        if actual_type == ty {
            value
        } else if actual_type.is_vector() && ty.is_vector() {
            match dfg.value_def(value).inst().map(|inst| dfg.insts[inst]) {
                // Instruction selection does not see through a chain of bitcasts, so the chain is collapsed
                // here.
                Some(InstructionData::LoadNoOffset { opcode: Opcode::Bitcast, arg, .. }) => {
                    self.coerce_value(arg, ty)
                }
                _ => self.ins().bitcast(ty, MemFlagsData::new().with_endianness(Endianness::Little), value),
            }
        } else if !actual_type.is_int() || !ty.is_int() {
            value
        } else if actual_type.bits() > ty.bits() {
            self.ins().ireduce(ty, value)
        } else {
            self.ins().uextend(ty, value)
        }
    }

    /// Flushes the pending null check unless `inst` can perform it, and sets the source position to that of
    /// `inst`. An instruction that neither traps nor accesses memory needs neither step.
    pub(super) fn prepare_instruction(&mut self, inst: &Inst) {
        // A type test is pure, but may load the object's header.
        if inst.op.is_pure() && !matches!(inst.op, Op::TypeTest(_)) {
            return;
        }
        if self.pending_null_check.is_some_and(|check| find_dereferenced_value(inst) != Some(check.value)) {
            self.flush_null_check();
        }
        self.set_source_position(inst.source_position);
    }

    /// Lowers `inst`, which `following_insts` follow in its block.
    pub(super) fn lower_instruction(&mut self, inst: &Inst, following_insts: &[Inst]) {
        self.prepare_instruction(inst);
        let Some(register) = self.lower_value_op(inst, following_insts) else { return };
        let result = inst.results[0];
        let result_type = self.graph.value_types[result];
        // A condition stays an `i8`, and is extended only for the uses that need an `i32`.
        let is_comparison =
            matches!(inst.op, Op::Icmp(..) | Op::Fcmp(..) | Op::TypeTest(_) | Op::IsStale(..));
        let machine_type = if is_comparison && result_type == ValType::I32 {
            types::I8
        } else {
            to_machine_type(result_type)
        };
        let register = self.coerce_value(register, machine_type);
        self.define_value(result, register);
    }

    /// Lowers `inst`, and returns the register that the caller must define as its result, if there is one.
    fn lower_value_op(&mut self, inst: &Inst, following_insts: &[Inst]) -> Option<clif::Value> {
        let args = &inst.args[..];
        let linear_memory_flags = get_faulting_flags(Trap::MemoryOutOfBounds);
        Some(match inst.op {
            Op::Numeric { opcode: opcode @ (Opcode::Fmin | Opcode::Fmax), .. }
                if self.loop_carried_bounds.contains(&inst.results[0]) =>
            {
                self.lower_float_bound_with_branches(opcode, args)
            }
            Op::Numeric { opcode: Opcode::Fdiv, input, .. }
                if let Some(reciprocal) = self.emit_exact_reciprocal(input, args[1]) =>
            {
                let dividend = self.get_value(args[0]);
                self.ins().fmul(dividend, reciprocal)
            }
            Op::Lookup(table_index) => self.lower_lookup(
                table_index,
                args[0],
                to_machine_type(self.graph.value_types[inst.results[0]]),
            ),
            Op::Numeric { opcode, input, output } => self.lower_numeric_op(opcode, input, output, args),
            Op::Icmp(condition, ty) => match self.get_constant_bits(args[0]) {
                // Only the second operand can be an immediate.
                Some(_) => self.emit_integer_comparison(condition.swap_args(), ty, args[1], args[0]),
                None => self.emit_integer_comparison(condition, ty, args[0], args[1]),
            },
            Op::Fcmp(condition, ty) => {
                let left = self.get_value_as(args[0], ty);
                let right = self.get_value_as(args[1], ty);
                self.ins().fcmp(condition, left, right)
            }
            Op::Select => {
                let condition = self.get_unextended_value(args[0]);
                let [true_value, false_value] = self.get_values(&args[1..]);
                self.ins().select(condition, true_value, false_value)
            }
            Op::ExtractLane(ty, lane) => {
                let vector = self.get_value_as(args[0], ty);
                self.ins().extractlane(vector, lane)
            }
            Op::InsertLane(ty, lane) => {
                let vector = self.get_value_as(args[0], ty);
                let lane_value = self.get_value_as(args[1], ty.lane_type());
                self.ins().insertlane(vector, lane_value, lane)
            }
            Op::Shuffle(lanes) => {
                let [left, right] = self.get_values(args);
                let mask = self.cursor.func.dfg.immediates.push(lanes[..].into());
                self.ins().shuffle(left, right, mask)
            }
            Op::TruncateToLow { opcode, narrowing } => self.lower_truncate_to_low(opcode, narrowing, args),
            Op::TypeTest(test) => self.lower_type_test_to_value(args[0], test),
            Op::MakeI31 => {
                let value = self.get_value(args[0]);
                let shifted = self.ins().iadd(value, value);
                let tag = self.get_shared_immediate(types::I32, 1);
                self.ins().iadd(shifted, tag)
            }
            Op::ReadI31 { is_signed } => {
                let tagged = self.get_value_as(args[0], types::I32);
                let shift = self.get_shared_immediate(types::I32, 1);
                if is_signed { self.ins().sshr(tagged, shift) } else { self.ins().ushr(tagged, shift) }
            }
            Op::New(type_id) => self.with_site_role(SiteRole::Allocation, |lowerer| {
                lowerer.lower_new_object(type_id, inst, following_insts)
            }),
            Op::NewZeroed(type_id) => self.with_site_role(SiteRole::Allocation, |lowerer| {
                lowerer.lower_new_zeroed_struct(type_id, inst)
            }),
            Op::NewArray(type_id) => {
                self.with_site_role(SiteRole::Allocation, |lowerer| lowerer.lower_new_array(type_id, args))
            }
            Op::StructGet(_, field) if field.is_class_constant => {
                self.emit_class_constant_load(args[0], field)
            }
            Op::StructGet(_, field) => {
                self.emit_object_load(to_storage_machine_type(field.storage), args[0], field.offset as usize)
            }
            Op::ArrayLength => self.emit_object_load(types::I32, args[0], ObjectHeader::LENGTH_OFFSET),
            Op::ArrayGet(element) => {
                let (base, field) = self.resolve_element(element, args[0], args[1]);
                let offset = field.offset as i32;
                match field.storage {
                    StorageType::I8 => self.ins().uload8(types::I32, get_notrap_flags(), base, offset),
                    StorageType::I16 => self.ins().uload16(types::I32, get_notrap_flags(), base, offset),
                    StorageType::Val(ty) => {
                        self.ins().load(to_machine_type(ty), get_notrap_flags(), base, offset)
                    }
                }
            }
            Op::FixedTableGet(table) => self.lower_fixed_table_get(table, args[0]),
            Op::IsStale(function, generation) => {
                let counters = self.emit_symbol_address(Symbol::Counters(function));
                let offset = FeedbackCounter::GENERATION.get_byte_offset();
                let current_generation = self.ins().load(types::I32, get_notrap_flags(), counters, offset);
                self.ins().icmp_imm_u(IntCC::NotEqual, current_generation, i64::from(generation))
            }
            Op::GlobalGet(global) => {
                self.load_global(global, to_machine_type(self.graph.value_types[inst.results[0]]))
            }
            Op::Load { ty, offset, may_fault } => {
                let address = self.get_value(args[0]);
                self.ins().load(ty, get_memory_access_flags(may_fault), address, offset)
            }
            Op::AtomicLoad(ty) => {
                let address = self.get_value(args[0]);
                self.ins().atomic_load(ty, linear_memory_flags, address)
            }
            Op::AtomicRmw(operation, ty) => {
                let address = self.get_value(args[0]);
                let operand = self.get_value_as(args[1], ty);
                self.ins().atomic_rmw(ty, linear_memory_flags, operation, address, operand)
            }
            Op::AtomicCas(ty) => {
                let address = self.get_value(args[0]);
                let expected = self.get_value_as(args[1], ty);
                let replacement = self.get_value_as(args[2], ty);
                self.ins().atomic_cas(linear_memory_flags, address, expected, replacement)
            }
            Op::SpillArea { root_count, size_bytes } => self.lower_spill_area(root_count, size_bytes),
            Op::CallBuiltin(builtin) => {
                let operands: SmallVec<_, 8> = args.iter().map(|&arg| self.get_value(arg)).collect();
                let result_type =
                    inst.results.first().map(|&result| to_machine_type(self.graph.value_types[result]));
                self.roots.remove_dead_roots(OperandLiveness::Dead);
                return self.emit_builtin_call(builtin, &operands, result_type);
            }
            Op::RestoreValue(slot_index) => {
                let address = self.get_save_slot_address(slot_index);
                let ty = to_machine_type(self.graph.value_types[inst.results[0]]);
                self.ins().load(ty, get_notrap_flags(), address, 0)
            }
            Op::CaughtException => self.load_context_field(types::I64, offset_of!(ThreadContext, exception)),
            _ => {
                self.lower_effect_op(inst, following_insts);
                return None;
            }
        })
    }

    /// Lowers an instruction that has no result for [`Self::lower_instruction`] to define.
    fn lower_effect_op(&mut self, inst: &Inst, following_insts: &[Inst]) {
        let args = &inst.args[..];
        match inst.op {
            // A constant is emitted at each of its uses.
            op if op.is_constant() => {}
            Op::TrapIfZero(trap) => {
                let condition = self.get_unextended_value(args[0]);
                self.ins().trapz(condition, trap.to_trap_code());
            }
            Op::NullCheck(trap) => {
                let value = args[0];
                let is_already_checked = self.hoisted_null_check.take() == Some(value);
                if !is_already_checked && self.graph.get_ref_type(value).nullable {
                    self.pending_null_check =
                        Some(PendingNullCheck { value, trap, source_position: inst.source_position });
                }
            }
            Op::Cast(test, trap) => self.with_site_role(SiteRole::Cast, |lowerer| {
                lowerer.lower_cast(args[0], test, trap, following_insts);
            }),
            Op::StructSet(_, field) => {
                let base = self.get_value(args[0]);
                self.with_implicit_null_check(|lowerer, flags| {
                    lowerer.emit_field_store(args[0], base, field, flags, args[1]);
                });
            }
            Op::ArraySet(element) => {
                let (base, field) = self.resolve_element(element, args[0], args[1]);
                self.emit_field_store(args[0], base, field, get_notrap_flags(), args[2]);
            }
            Op::ArrayFill(element) => self.lower_array_fill(element, args),
            Op::ArrayCopy(element) => self.lower_array_copy(element, args),
            Op::MemoryFill => self.lower_memory_fill(args),
            Op::MemoryCopy => self.lower_memory_copy(args),
            Op::GlobalSet(global, is_in_heap) => {
                let address = self.emit_symbol_address(Symbol::Global(global));
                let value = self.get_value(args[0]);
                if is_in_heap {
                    self.emit_barrier_if_needed(address, 0, get_notrap_flags(), args[0]);
                }
                self.ins().store(get_notrap_flags(), value, address, 0);
            }
            Op::Store { ty, offset, may_fault } => {
                let address = self.get_value(args[0]);
                let value = self.get_value_as(args[1], ty);
                self.emit_store(get_memory_access_flags(may_fault), value, address, offset);
            }
            Op::AtomicStore(ty) => {
                let address = self.get_value(args[0]);
                let value = self.get_value_as(args[1], ty);
                // Cranelift's atomic store is a `mov` and an `mfence`, which is slower than an `xchg`.
                self.ins().atomic_rmw(
                    ty,
                    get_faulting_flags(Trap::MemoryOutOfBounds),
                    AtomicRmwOp::Xchg,
                    address,
                    value,
                );
            }
            Op::SaveValue(slot_index) => {
                let value = self.get_value(args[0]);
                let address = self.get_save_slot_address(slot_index);
                self.ins().store(get_notrap_flags(), value, address, 0);
            }
            Op::Fence => {
                self.ins().fence();
            }
            Op::Call(callee) => {
                // `lower_block` lowers the calls that have a handler.
                let catch = None;
                self.lower_call(callee, inst, catch);
            }
            Op::RecordThrowSite => {
                let throw_site = ThrowSite::new(&self.graph.inlined_calls, inst.source_position);
                self.tables.throw_sites.push(throw_site);
                let encoded_site = self.emit_word_constant(throw_site.to_bits());
                self.store_context_field(encoded_site, offset_of!(ThreadContext, exception));
                self.define_value(inst.results[0], encoded_site);
            }
            Op::Poll => self.lower_poll(),
            Op::SpeculationFailure => {
                self.roots.remove_dead_roots(OperandLiveness::Dead);
                self.emit_safepoint_stub_call(Stub::CountSpeculationFailure);
            }
            Op::StripMarker => {}
            op => unreachable!("{op:?} reached lowering"),
        }
    }

    fn emit_integer_comparison(
        &mut self,
        condition: IntCC,
        ty: Type,
        left: Value,
        right: Value,
    ) -> clif::Value {
        let left = self.get_value_as(left, ty);
        let right = self.get_operand(right, ty);
        self.ins().icmp(condition, left, right)
    }

    /// Emits Cranelift's `opcode`, with `args` converted to `input`.
    fn lower_numeric_op(&mut self, opcode: Opcode, input: Type, output: Type, args: &[Value]) -> clif::Value {
        use Opcode::{Band, Bor, Bxor, Iadd, Ishl, Isub, Sshr, Ushr};
        let operands: SmallVec<_, 3> = match (opcode, args) {
            // The second operand of these instructions can be an immediate.
            (Iadd | Isub | Band | Bor | Bxor | Ishl | Sshr | Ushr, &[left, right]) => {
                let left = self.get_value_as(left, input);
                let right = self.get_operand(right, input);
                SmallVec::from([left, right])
            }
            // Only the second operand can be read from the constant pool.
            (Opcode::Fadd | Opcode::Fmul, &[left, right]) if self.get_constant_bits(left).is_some() => {
                [right, left].into_iter().map(|arg| self.get_value_as(arg, input)).collect()
            }
            _ => args.iter().map(|&arg| self.get_value_as(arg, input)).collect(),
        };
        if opcode == Opcode::Bitcast {
            return self.ins().bitcast(output, MemFlagsData::new(), operands[0]);
        }
        let constraints = opcode.constraints();
        let controlling_type = if !constraints.is_polymorphic() {
            types::INVALID
        } else if constraints.use_typevar_operand() {
            input
        } else {
            output
        };
        let (inst, dfg) = match operands[..] {
            [operand] => self.ins().Unary(opcode, controlling_type, operand),
            [left, right] => self.ins().Binary(opcode, controlling_type, left, right),
            [first, second, third] => self.ins().Ternary(opcode, controlling_type, first, second, third),
            _ => unreachable!("{opcode} has one to three operands"),
        };
        dfg.first_result(inst)
    }

    /// Converts two `f64` lanes to integers with `opcode`, and packs them into the low lanes with
    /// `narrowing`.
    fn lower_truncate_to_low(&mut self, opcode: Opcode, narrowing: Opcode, args: &[Value]) -> clif::Value {
        let wide_lanes = self.lower_numeric_op(opcode, types::F64X2, types::I64X2, args);
        let zero_constant = self.cursor.func.dfg.constants.insert(0u128.to_le_bytes()[..].into());
        let zero = self.ins().vconst(types::I64X2, zero_constant);
        let (inst, dfg) = self.ins().Binary(narrowing, types::I64X2, wide_lanes, zero);
        dfg.first_result(inst)
    }

    /// Returns the address of the slot for [`Op::SaveValue`] at `slot_index`.
    fn get_save_slot_address(&mut self, slot_index: u32) -> clif::Value {
        while self.save_slot_addresses.len() <= slot_index as usize {
            let slot = self.create_stack_slot(WORD_BYTES as u32);
            let is_zeroed =
                !self.environment.options.emit_stack_maps && self.roots.has_frequent_calls(self.graph.entry);
            let address = self.emit_at_entry(|cursor| {
                let address = cursor.ins().stack_addr(types::I64, slot, 0);
                // Few paths write the slot, so a conservative scan would find what earlier frames have left
                // there. A function without frequent calls is rarely on the stack at a collection.
                if is_zeroed {
                    let null = cursor.ins().iconst(types::I64, 0);
                    cursor.ins().store(get_notrap_flags(), null, address, 0);
                }
                address
            });
            self.save_slot_addresses.push(address);
        }
        self.save_slot_addresses[slot_index as usize]
    }

    /// Lowers an [`Op::Lookup`] whose result has the type `ty`.
    fn lower_lookup(&mut self, table_index: u32, index: Value, ty: Type) -> clif::Value {
        let index = self.get_value(index);
        let entry_count = self.graph.lookup_tables[table_index as usize].len();
        let last_index = self.ins().iconst(types::I32, entry_count as i64 - 1);
        let clamped_index = self.ins().umin(index, last_index);
        let table = self.get_lookup_table_address(table_index, ty.bytes() as usize);
        let is_mutable = false;
        let element = Field::new(StorageType::Val(to_value_type(ty)), is_mutable);
        let address = self.emit_indexed_address(element, table, clamped_index);
        self.ins().load(ty, get_notrap_flags(), address, 0)
    }

    fn lower_fixed_table_get(&mut self, table: u32, index: Value) -> clif::Value {
        let table_record = self.emit_symbol_address(Symbol::Table(table));
        let index = self.get_value(index);
        let elements_offset = offset_of!(TableRecord, elements) as i32;
        let array = self.ins().load(types::I64, get_notrap_flags(), table_record, elements_offset);
        let is_mutable = false;
        let element = Field::new(StorageType::Val(ValType::FUNCREF), is_mutable);
        let base = self.emit_indexed_address(element, array, index);
        self.ins().load(types::I64, get_notrap_flags(), base, HEADER_BYTES as i32)
    }

    /// Creates and zeroes the spill area, whose first `root_count` words are roots. Returns its address. The
    /// *spill area* is the stack memory in which a huge function keeps locals and operands.
    fn lower_spill_area(&mut self, root_count: u32, size_bytes: u32) -> clif::Value {
        debug_assert!(self.tables.spill_area.is_none(), "a function has at most one spill area");
        let slot = self.create_stack_slot(size_bytes);
        self.tables.spill_area = Some((slot, root_count));
        let address = self.ins().stack_addr(types::I64, slot, 0);
        let zero = self.emit_word_constant(0);
        let byte_count = self.emit_word_constant(size_bytes as usize);
        let element_size = self.emit_word_constant(1);
        self.emit_leaf_call(ExternalReference::Fill, &[address, zero, byte_count, element_size]);
        address
    }
}
