//! Type tests and casts, in constant time.
//!
//! A test first exits early for null and for `i31` references. It then compares the shape in the object's
//! header with that of a final target type, or with a range of specialized classes. For any other concrete type, one more load reads the object's
//! ancestor at the target's depth from the shape's *display*, which is its array of supertypes.

use super::{Lowerer, PendingNullCheck, get_notrap_flags, snippets};
use crate::abi::{ExternalReference, Symbol, Trap};
use crate::module::ShapeTest;
use crate::optimizer::ir::{Inst, Op, TypeTest, Value};
use crate::types::{HeapType, TypeId, TypeKind};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{self as clif, InstBuilder, types};

/// The size of an entry of a shape's display, which is a shape id.
const DISPLAY_ENTRY_BYTES: usize = size_of::<u32>();

/// The targets of a type test's early exits. A missing block is created when it is first needed.
#[derive(Default)]
pub(super) struct TypeTestTargets {
    success_block: Option<clif::Block>,
    failure_block: Option<clif::Block>,
    /// The trap that a failure raises, instead of branching to `failure_block`.
    failure_trap: Option<Trap>,
}

impl TypeTestTargets {
    pub fn from_blocks(success_block: clif::Block, failure_block: clif::Block) -> Self {
        Self { success_block: Some(success_block), failure_block: Some(failure_block), failure_trap: None }
    }
}

impl Lowerer<'_> {
    /// Ends the test with the result `passes` if the truth value of `condition` equals `exit_on`.
    fn emit_early_exit(
        &mut self,
        targets: &mut TypeTestTargets,
        condition: clif::Value,
        exit_on: bool,
        passes: bool,
    ) {
        if !passes && let Some(trap) = targets.failure_trap {
            if exit_on {
                self.ins().trapnz(condition, trap.to_trap_code());
            } else {
                self.ins().trapz(condition, trap.to_trap_code());
            }
            return;
        }
        let target = if passes { &mut targets.success_block } else { &mut targets.failure_block };
        let target = *target.get_or_insert_with(|| self.create_block());
        snippets::emit_branch_if(&mut self.cursor, condition, exit_on, target);
    }

    /// Emits the early exits of `test` on `value`, and returns the condition that decides the remaining
    /// cases.
    pub(super) fn emit_type_test(
        &mut self,
        value: Value,
        test: TypeTest,
        targets: &mut TypeTestTargets,
    ) -> clif::Value {
        let TypeTest { target_type, known_type, is_exact } = test;
        let registry = &self.environment.registry;
        let reference = self.get_value(value);
        let all_non_null_pass = !is_exact && registry.is_heap_subtype(known_type.heap, target_type.heap);
        let all_non_null_fail =
            !all_non_null_pass && registry.meet_types(known_type, target_type).heap.is_bottom();
        let depends_only_on_null = all_non_null_pass || all_non_null_fail;
        // A *pending* null check is left to the next access through the reference, which faults on null. These
        // tests do not load the header, so it is emitted explicitly.
        if depends_only_on_null || target_type.heap == HeapType::I31 {
            self.flush_null_check();
        }
        if depends_only_on_null {
            return match (all_non_null_pass, target_type.nullable) {
                (true, false) => self.ins().icmp_imm_u(IntCC::NotEqual, reference, 0),
                (false, true) => self.ins().icmp_imm_u(IntCC::Equal, reference, 0),
                _ => self.ins().iconst(types::I8, i64::from(all_non_null_pass)),
            };
        }

        // If a null check is pending, null traps at the header load, so it needs no early exit.
        if known_type.nullable && self.pending_null_check.is_none() {
            match targets.failure_trap {
                // Null fails the test of the tag bit below.
                _ if target_type.heap == HeapType::I31 && !target_type.nullable => {}
                // Null faults on the header load below.
                Some(trap) if !target_type.nullable => {
                    self.pending_null_check =
                        Some(PendingNullCheck { value, trap, source_position: self.source_position });
                }
                _ => {
                    let (exit_on, null_passes) = (false, target_type.nullable);
                    self.emit_early_exit(targets, reference, exit_on, null_passes);
                }
            }
        }
        if known_type.heap.can_hold_i31() {
            let tag_mask = self.get_shared_immediate(types::I64, 1);
            let is_i31 = self.ins().band(reference, tag_mask);
            if target_type.heap == HeapType::I31 {
                return self.ins().ireduce(types::I8, is_i31);
            }
            let (exit_on, i31_passes) = (true, target_type.heap == HeapType::Eq);
            self.emit_early_exit(targets, is_i31, exit_on, i31_passes);
        }

        // The shape id is the low half of the header.
        let shape = self.emit_object_load(types::I32, value, 0);
        let kind_mask = match target_type.heap {
            HeapType::Concrete(type_id) => return self.emit_subtype_test(shape, type_id, is_exact, targets),
            HeapType::Struct => TypeKind::Struct as u32,
            HeapType::Array => TypeKind::Array as u32,
            _ => TypeKind::Struct as u32 | TypeKind::Array as u32,
        };
        // A shape's tag is its `TypeId`, which has one bit for each `TypeKind`.
        let tag = self.load_shape_field(shape, self.environment.fast_paths.tag_offset);
        let kind = self.ins().band_imm_u(tag, i64::from(kind_mask));
        self.ins().icmp_imm_u(IntCC::NotEqual, kind, 0)
    }

    /// Returns a condition that is true if `shape` is that of `type_id` or, unless `is_exact`, of a subtype.
    fn emit_subtype_test(
        &mut self,
        shape: clif::Value,
        type_id: TypeId,
        is_exact: bool,
        targets: &mut TypeTestTargets,
    ) -> clif::Value {
        let fast_paths = &self.environment.fast_paths;
        let class_constants = &self.module.class_constants;
        let (actual_shape, expected_shape) =
            match class_constants.select_shape_test(&self.environment.registry, type_id, is_exact) {
                ShapeTest::Equal(expected_shape) => (shape, expected_shape),
                ShapeTest::Range { first, max_difference } => {
                    let first = self.get_shared_immediate(types::I32, first.into());
                    let difference = self.ins().isub(shape, first);
                    let max_difference = self.get_shared_immediate(types::I32, max_difference.into());
                    return self.ins().icmp(IntCC::UnsignedLessThanOrEqual, difference, max_difference);
                }
                ShapeTest::Display { depth, ancestor } => {
                    // Beyond the minimum length of a display, the index needs a bounds check.
                    if depth >= fast_paths.min_display_length {
                        let actual_depth = self.load_shape_field(shape, fast_paths.depth_offset);
                        let is_shallower =
                            self.ins().icmp_imm_u(IntCC::UnsignedLessThan, actual_depth, depth as i64);
                        let (exit_on, passes) = (true, false);
                        self.emit_early_exit(targets, is_shallower, exit_on, passes);
                    }
                    (
                        self.load_shape_field(shape, fast_paths.display_offset + DISPLAY_ENTRY_BYTES * depth),
                        ancestor,
                    )
                }
            };
        let expected_shape = self.get_shared_immediate(types::I32, expected_shape.into());
        self.ins().icmp(IntCC::Equal, actual_shape, expected_shape)
    }

    /// Returns the address of the entry of `table` for `shape`. A shape id is a byte offset in such a table.
    pub(super) fn emit_shape_indexed_address(&mut self, table: Symbol, shape: clif::Value) -> clif::Value {
        let table_address = self.emit_symbol_address(table);
        let shape_offset = self.ins().uextend(types::I64, shape);
        self.ins().iadd(table_address, shape_offset)
    }

    /// Loads the 32-bit field at `offset` in the shape whose id is `shape`.
    fn load_shape_field(&mut self, shape: clif::Value, offset: usize) -> clif::Value {
        let shape_address = self.emit_shape_indexed_address(Symbol::Engine(ExternalReference::Shapes), shape);
        self.ins().load(types::I32, get_notrap_flags(), shape_address, offset as i32)
    }

    /// Raises `trap` unless `value` passes `test`. `following_insts` follow the cast in its block.
    pub(super) fn lower_cast(&mut self, value: Value, test: TypeTest, trap: Trap, following_insts: &[Inst]) {
        // If null would pass the cast only to fail the next null check, the header load performs that check.
        if let Some(next_inst) = following_insts.iter().find(|inst| !inst.op.is_constant())
            && let Op::NullCheck(null_trap) = next_inst.op
            && next_inst.args[0] == value
            && test.target_type.nullable
            && test.known_type.nullable
        {
            let source_position = next_inst.source_position;
            self.pending_null_check.get_or_insert(PendingNullCheck {
                value,
                trap: null_trap,
                source_position,
            });
            self.hoisted_null_check = Some(value);
        }
        let mut targets = TypeTestTargets { failure_trap: Some(trap), ..TypeTestTargets::default() };
        let condition = self.emit_type_test(value, test, &mut targets);
        let (exit_on, passes) = (false, false);
        self.emit_early_exit(&mut targets, condition, exit_on, passes);
        if let Some(success_block) = targets.success_block {
            self.ins().jump(success_block, &[]);
            self.switch_to_block(success_block);
        }
    }

    /// Returns the result of `test` on `value` as an `i8`, for a test that is not fused with a branch.
    pub(super) fn lower_type_test_to_value(&mut self, value: Value, test: TypeTest) -> clif::Value {
        let mut targets = TypeTestTargets::default();
        let passes = self.emit_type_test(value, test, &mut targets);
        if targets.success_block.is_none() && targets.failure_block.is_none() {
            return passes;
        }
        let merge_block = self.create_block();
        self.ins().jump(merge_block, &[passes.into()]);
        for (exit_block, result_bits) in [(targets.success_block, 1), (targets.failure_block, 0)] {
            if let Some(exit_block) = exit_block {
                self.switch_to_block(exit_block);
                let result = self.ins().iconst(types::I8, result_bits);
                self.ins().jump(merge_block, &[result.into()]);
            }
        }
        self.switch_to_block(merge_block);
        self.cursor.func.dfg.append_block_param(merge_block, types::I8)
    }
}
