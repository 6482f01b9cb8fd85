//! Blocks and branches.
//!
//! When a block is opened, every operand becomes a constant or goes to its slot, and those below the block's
//! parameters then stay as they are. A branch therefore only has to move the values that it passes.

use super::assembler::{Address, Condition, Label, SCRATCH};
use super::exceptions::TryBlock;
use super::operands::{Location, Operand, is_float};
use super::{BaselineCompiler, VALIDATED_MESSAGE};
use crate::abi::Trap;
use crate::types::{TypeId, ValType};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use wasmparser::{BlockType, BrTable, Operator};

type TypeList = SmallVec<ValType, 2>;

/// The parameters and results of a block.
#[derive(Clone, Copy)]
enum BlockSignature {
    /// No parameters, and at most one result.
    Short(Option<ValType>),
    Declared(TypeId),
}

pub(super) enum BlockKind {
    Block,
    /// The body of the function, whose parameters are locals.
    Function,
    Loop,
    /// The first arm of an `if`, with the label of the second.
    Then(Label),
    Try(Box<TryBlock>),
}

pub(super) struct ControlFrame {
    pub kind: BlockKind,
    signature: BlockSignature,
    /// The height of the operand stack below the block's parameters.
    height: usize,
    /// The start of a loop, or else the block's end.
    label: Label,
    /// Whether any jump leads to `label`. The missing `else` arm of an `if` counts as one.
    is_label_targeted: bool,
    /// Whether a conditional branch leads to the label, which then needs its own block counter, because its
    /// execution count cannot be derived from the others.
    pub has_conditional_branch: bool,
    /// The index, in the control stack, of the innermost `try_table` from this block outwards.
    pub try_index: Option<usize>,
    /// The index of the innermost loop from this block outwards, among the function's loops. It is also `None`
    /// if the loops have no counters.
    pub loop_index: Option<usize>,
}

impl BaselineCompiler<'_> {
    #[inline]
    pub(super) fn compile_control_operator(&mut self, operator: &Operator) -> bool {
        match *operator {
            Operator::Nop => {}
            Operator::Drop => {
                // Dropping an alias counts as a read of its local, and may be the last one.
                if let Location::Local(variable) = self.pop().location {
                    self.record_read(variable);
                }
            }
            Operator::Select => self.compile_select(None),
            Operator::TypedSelect { ty } => {
                self.compile_select(Some(self.module.get_type_converter().convert_value_type(ty)));
            }
            Operator::Unreachable => {
                self.assembler.emit_trap(Trap::Unreachable);
                self.mark_unreachable();
            }
            Operator::Block { blockty } => self.open_block(BlockKind::Block, blockty),
            Operator::Loop { blockty } => {
                self.open_block(BlockKind::Loop, blockty);
                let frame = self.get_control_frame(0);
                let label = frame.label;
                let outer_loop_index = frame.loop_index;
                self.assembler.bind(label);
                self.access_log.log_loop_label(label);
                self.register_cache.clear();
                self.get_control_frame(0).loop_index = self.emit_loop_header(label, outer_loop_index);
            }
            Operator::If { blockty } => {
                let condition = self.pop_condition();
                let else_label = self.assembler.create_label();
                self.open_block(BlockKind::Then(else_label), blockty);
                self.emit_edge_if(condition.negate(), else_label);
                self.emit_block_counter();
            }
            Operator::Else => {
                self.begin_else_arm();
                self.emit_block_counter();
            }
            Operator::End => self.close_block(),
            Operator::Br { relative_depth } => self.emit_branch(relative_depth),
            Operator::BrIf { relative_depth } => {
                let condition = self.pop_condition();
                self.emit_branch_if(condition, relative_depth);
            }
            Operator::BrTable { ref targets } => self.compile_br_table(targets),
            Operator::Return => self.emit_return(),
            _ => return false,
        }
        true
    }

    pub(super) fn skip_unreachable_operator(&mut self, operator: &Operator) {
        match operator {
            Operator::Block { .. }
            | Operator::Loop { .. }
            | Operator::If { .. }
            | Operator::TryTable { .. } => {
                self.unreachable_depth += 1;
            }
            Operator::End if self.unreachable_depth > 0 => self.unreachable_depth -= 1,
            Operator::End | Operator::Else if self.unreachable_depth == 0 => {
                _ = self.compile_control_operator(operator)
            }
            _ => {}
        }
    }

    pub(super) fn mark_unreachable(&mut self) {
        self.access_log.log_exit();
        self.is_reachable = false;
    }

    pub(super) fn get_control_frame(&mut self, relative_depth: u32) -> &mut ControlFrame {
        let index = self.control_stack.len() - 1 - relative_depth as usize;
        &mut self.control_stack[index]
    }

    fn get_param_types(&self, signature: BlockSignature) -> TypeList {
        match signature {
            BlockSignature::Short(_) => TypeList::new(),
            BlockSignature::Declared(id) => self.environment.registry[id].signature.params[..].into(),
        }
    }

    fn get_result_types(&self, signature: BlockSignature) -> TypeList {
        match signature {
            BlockSignature::Short(result) => result.into_iter().collect(),
            BlockSignature::Declared(id) => self.environment.registry[id].signature.results[..].into(),
        }
    }

    /// The types of the values that a branch passes to a label.
    fn get_label_types(&mut self, relative_depth: u32) -> TypeList {
        let frame = self.get_control_frame(relative_depth);
        let signature = frame.signature;
        if matches!(frame.kind, BlockKind::Loop) {
            self.get_param_types(signature)
        } else {
            self.get_result_types(signature)
        }
    }

    fn push_control_frame(&mut self, kind: BlockKind, signature: BlockSignature, height: usize) {
        let outer_frame = self.control_stack.last();
        let outer_try_index = outer_frame.and_then(|frame| frame.try_index);
        let loop_index = outer_frame.and_then(|frame| frame.loop_index);
        let try_index =
            if matches!(kind, BlockKind::Try(_)) { Some(self.control_stack.len()) } else { outer_try_index };
        self.control_stack.push(ControlFrame {
            kind,
            signature,
            height,
            label: self.assembler.create_label(),
            is_label_targeted: false,
            has_conditional_branch: false,
            try_index,
            loop_index,
        });
    }

    pub(super) fn open_function_block(&mut self) {
        let (type_id, _) = self.module.functions[self.function as usize];
        self.push_control_frame(BlockKind::Function, BlockSignature::Declared(type_id), 0);
    }

    /// Opens a block, and moves every operand that is not a constant to its slot. It preserves the processor's
    /// flags, which may hold the condition of an `if`.
    pub(super) fn open_block(&mut self, kind: BlockKind, block_type: BlockType) {
        let signature = match block_type {
            BlockType::Empty => BlockSignature::Short(None),
            BlockType::Type(ty) => {
                BlockSignature::Short(Some(self.module.get_type_converter().convert_value_type(ty)))
            }
            BlockType::FuncType(index) => BlockSignature::Declared(self.module.types[index as usize]),
        };
        let param_types = self.get_param_types(signature);
        let height = self.operands.stack.len() - param_types.len();
        if !param_types.is_empty() {
            self.move_to_slots(height, &param_types);
            self.reset_operands(height, &param_types);
        }
        self.spill_register_operands(|_| true);
        self.spill_aliases(|_| true);
        self.push_control_frame(kind, signature, height);
    }

    /// Copies the top operands to the slots in which a label at `height` expects values of these types.
    fn move_to_slots(&mut self, height: usize, types: &[ValType]) {
        let first_depth = self.operands.stack.len() - types.len();
        // No destination is above its source, so this order overwrites no value before it is read.
        for (index, &ty) in types.iter().enumerate() {
            let variable = self.frame.get_operand_variable(height + index, ty);
            self.write_variable(variable, self.operands.stack[first_depth + index]);
        }
    }

    /// Sets the operand stack to its state at a label at `height`, with values of `types` in their slots.
    fn reset_operands(&mut self, height: usize, types: &[ValType]) {
        self.operands.truncate(height);
        for (index, &ty) in types.iter().enumerate() {
            let variable = self.frame.get_operand_variable(height + index, ty);
            self.push(ty, Location::Spilled(variable));
        }
    }

    pub(super) fn bind_block_label(&mut self, label: Label) {
        self.assembler.bind(label);
        self.access_log.log_label(label);
        self.register_cache.clear();
        self.is_reachable = true;
    }

    pub(super) fn emit_edge(&mut self, target: Label) {
        self.assembler.jump(target);
        self.access_log.log_edge(target);
        self.mark_unreachable();
    }

    pub(super) fn emit_edge_if(&mut self, condition: Condition, target: Label) {
        self.assembler.jump_if(condition, target);
        self.access_log.log_edge(target);
    }

    pub(super) fn emit_branch(&mut self, relative_depth: u32) {
        let types = self.get_label_types(relative_depth);
        let frame = self.get_control_frame(relative_depth);
        frame.is_label_targeted = true;
        let &mut ControlFrame { height, label, .. } = frame;
        self.move_to_slots(height, &types);
        self.emit_edge(label);
    }

    pub(super) fn emit_branch_if(&mut self, condition: Condition, relative_depth: u32) {
        let has_values = !self.get_label_types(relative_depth).is_empty();
        let frame = self.get_control_frame(relative_depth);
        frame.is_label_targeted = true;
        frame.has_conditional_branch = true;
        let label = frame.label;
        if has_values {
            let not_taken = self.assembler.create_label();
            self.emit_edge_if(condition.negate(), not_taken);
            self.emit_branch(relative_depth);
            self.bind_block_label(not_taken);
        } else {
            self.emit_edge_if(condition, label);
        }
        self.emit_block_counter();
    }

    /// Emits a table of jumps, each to the code that branches to one label.
    fn compile_br_table(&mut self, table: &BrTable) {
        let index = self.pop_register();
        let mut labels_by_depth = FxHashMap::default();
        let mut arms = Vec::new();
        let mut get_arm_label = |compiler: &mut Self, relative_depth: u32| {
            *labels_by_depth.entry(relative_depth).or_insert_with(|| {
                let has_values = !compiler.get_label_types(relative_depth).is_empty();
                let frame = compiler.get_control_frame(relative_depth);
                frame.is_label_targeted = true;
                frame.has_conditional_branch = true;
                let mut label = frame.label;
                if has_values {
                    label = compiler.assembler.create_label();
                    arms.push((label, relative_depth));
                }
                compiler.access_log.log_edge(label);
                label
            })
        };
        let default_label = get_arm_label(self, table.default());
        emit!(self.assembler, cmpl_mi(index, table.len()));
        self.assembler.jump_if(Condition::AboveOrEqual, default_label);
        let table_label = self.assembler.create_label();
        self.assembler.load_label_address(SCRATCH, table_label);
        // Each jump takes five bytes.
        emit!(self.assembler, leaq_rm(index, Address::new(index, 0).with_index(index, 4)));
        emit!(self.assembler, addq_rm(SCRATCH, index));
        emit!(self.assembler, jmpq_m(SCRATCH));
        self.assembler.bind(table_label);
        for relative_depth in table.targets() {
            let label = get_arm_label(self, relative_depth.expect(VALIDATED_MESSAGE));
            self.assembler.jump(label);
        }
        self.mark_unreachable();
        for (label, relative_depth) in arms {
            self.bind_block_label(label);
            self.emit_branch(relative_depth);
        }
    }

    fn begin_else_arm(&mut self) {
        if self.is_reachable {
            self.emit_branch(0);
        }
        let frame = self.get_control_frame(0);
        let BlockKind::Then(else_label) = std::mem::replace(&mut frame.kind, BlockKind::Block) else {
            unreachable!("{VALIDATED_MESSAGE}")
        };
        let &mut ControlFrame { height, signature, .. } = frame;
        self.reset_operands(height, &self.get_param_types(signature));
        self.bind_block_label(else_label);
    }

    fn close_block(&mut self) {
        let is_reachable = self.is_reachable;
        let frame = self.get_control_frame(0);
        let signature = frame.signature;
        frame.has_conditional_branch |= matches!(frame.kind, BlockKind::Then(_));
        match frame.kind {
            // The missing arm has nothing to pass on, so it can lead straight to the end.
            BlockKind::Then(_) if matches!(signature, BlockSignature::Short(_)) => {
                frame.is_label_targeted = true
            }
            BlockKind::Then(_) => self.begin_else_arm(),
            BlockKind::Try(ref try_block) if try_block.is_handler_reachable() && is_reachable => {
                self.emit_branch(0)
            }
            _ => {}
        }
        let frame = self.control_stack.pop().expect(VALIDATED_MESSAGE);
        let is_function = matches!(frame.kind, BlockKind::Function);
        match frame.kind {
            BlockKind::Loop => return self.close_loop(frame.loop_index, frame.is_label_targeted),
            BlockKind::Try(try_block) if try_block.is_handler_reachable() => {
                self.operands.truncate(frame.height);
                self.emit_handler(&try_block);
            }
            BlockKind::Then(else_label) => self.bind_else_at_end(else_label),
            _ => {}
        }
        if frame.is_label_targeted {
            let result_types = self.get_result_types(signature);
            if self.is_reachable {
                self.move_to_slots(frame.height, &result_types);
            }
            self.reset_operands(frame.height, &result_types);
            self.bind_block_label(frame.label);
            if frame.has_conditional_branch {
                self.emit_block_counter();
            }
        }
        if is_function && self.is_reachable {
            self.emit_return();
        }
    }

    /// Binds the label of a missing `else` arm, in an `if` that has neither parameters nor results.
    fn bind_else_at_end(&mut self, else_label: Label) {
        self.assembler.bind(else_label);
        self.access_log.log_label(else_label);
        self.register_cache.clear();
    }

    fn compile_select(&mut self, declared_type: Option<ValType>) {
        let condition = self.pop_register();
        let if_false = self.pop_register();
        let if_true @ Operand { ty, .. } = self.pop();
        let result = self.move_to_register(if_true);
        emit!(self.assembler, testl_mr(condition, condition));
        if is_float(ty) {
            let done = self.assembler.create_label();
            self.assembler.jump_if(Condition::NotEqual, done);
            self.assembler.move_register(result, if_false);
            self.assembler.bind(done);
        } else {
            emit!(self.assembler, cmoveq_rm(result, if_false));
        }
        self.push_register(declared_type.unwrap_or(ty), result);
    }
}
