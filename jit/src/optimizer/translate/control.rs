//! Translates structured control flow, calls and exceptions.
//!
//! Each open construct has a [`ControlFrame`], with an end block whose parameters are the construct's
//! results. A `try_table` also has a handler block, which tests an exception against its catch clauses.
//! Inside it, a throw is a jump to the handler, and a call has an exception edge that leads there.

use super::{Translator, VALIDATED_MESSAGE};
use crate::abi::{Symbol, Trap};
use crate::optimizer::ir::{Block, Callee, Edge, Graph, Op, Terminator, TerminatorKind, Value, ValueList};
use crate::types::{EXCEPTION_HEADER_FIELDS, HeapType, RefType, TypeId, ValType};
use cranelift_codegen::ir::condcodes::IntCC;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use wasmparser::{BlockType, BrTable, Catch, Operator};

/// An open block, loop, `if` or `try_table`.
pub(super) struct ControlFrame {
    /// The target of a branch to the construct's label: the header of a loop, and otherwise `end_block`.
    branch_target: Block,
    /// The block that follows the construct.
    end_block: Block,
    /// Whether any edge leads to `end_block`.
    is_end_reachable: bool,
    /// The height of the operand stack below the construct's parameters.
    stack_height: usize,
    /// The first block of an `if`'s else arm, and the `if`'s parameters, which that arm receives too. `None`
    /// once the arm has begun.
    else_arm: Option<(Block, ValueList)>,
    /// The innermost handler for exceptions inside the construct. Its parameter is the exception.
    handler: Option<Block>,
}

impl ControlFrame {
    fn new(end_block: Block, stack_height: usize, handler: Option<Block>) -> Self {
        Self {
            branch_target: end_block,
            end_block,
            is_end_reachable: false,
            stack_height,
            else_arm: None,
            handler,
        }
    }
}

impl Translator<'_> {
    /// Opens the outermost construct, which is the function's body.
    pub(super) fn push_function_frame(&mut self, result_types: &[ValType]) {
        let end_block = self.graph.add_block(result_types.iter().copied());
        let (stack_height, handler) = (0, None);
        self.control_stack.push(ControlFrame::new(end_block, stack_height, handler));
    }

    /// Tracks the nesting of unreachable code, to find where that code ends.
    pub(super) fn skip_unreachable_operator(&mut self, operator: &Operator) {
        match operator {
            Operator::Block { .. }
            | Operator::Loop { .. }
            | Operator::If { .. }
            | Operator::TryTable { .. } => self.unreachable_depth += 1,
            Operator::End if self.unreachable_depth > 0 => self.unreachable_depth -= 1,
            Operator::End => self.translate_end(),
            Operator::Else if self.unreachable_depth == 0 => self.translate_else(),
            _ => {}
        }
    }

    pub(super) fn translate_control_operator(&mut self, operator: &Operator) -> bool {
        match *operator {
            Operator::Nop => {}
            Operator::Drop => _ = self.pop_operand(),
            Operator::Unreachable => self.emit_function_exit(TerminatorKind::Trap(Trap::Unreachable), &[]),
            Operator::Block { blockty } => _ = self.push_control_frame(blockty),
            Operator::Loop { blockty } => self.translate_loop(blockty),
            Operator::If { blockty } => self.translate_if(blockty),
            Operator::Else => self.translate_else(),
            Operator::End => self.translate_end(),
            Operator::Br { relative_depth } => self.emit_jump_to_label(relative_depth),
            Operator::BrIf { relative_depth } => {
                let condition = self.pop_operand();
                let taken_when = true;
                self.emit_branch_to_label(condition, taken_when, relative_depth);
            }
            Operator::BrTable { ref targets } => self.translate_br_table(targets),
            Operator::Return => self.translate_return(),
            Operator::Select => self.translate_select(None),
            Operator::TypedSelect { ty } => {
                self.translate_select(Some(self.module.get_type_converter().convert_value_type(ty)));
            }
            Operator::Call { function_index } | Operator::ReturnCall { function_index } => {
                let (type_id, _) = self.module.functions[function_index as usize];
                let is_tail_call = matches!(operator, Operator::ReturnCall { .. });
                self.emit_call(Callee::Function(function_index), type_id, is_tail_call);
            }
            Operator::CallRef { type_index } | Operator::ReturnCallRef { type_index } => {
                let is_tail_call = matches!(operator, Operator::ReturnCallRef { .. });
                self.emit_effect(Op::NullCheck(Trap::NullFunction), &[self.peek_operand()]);
                self.emit_call(Callee::Reference, self.module.types[type_index as usize], is_tail_call);
            }
            Operator::CallIndirect { type_index, table_index }
            | Operator::ReturnCallIndirect { type_index, table_index } => {
                let is_tail_call = matches!(operator, Operator::ReturnCallIndirect { .. });
                self.translate_call_indirect(
                    self.module.types[type_index as usize],
                    table_index,
                    is_tail_call,
                );
            }
            Operator::TryTable { ref try_table } => {
                let handler = self.emit_catch_dispatch(&try_table.catches);
                self.push_control_frame(try_table.ty);
                self.get_control_frame(0).handler = Some(handler);
            }
            Operator::Throw { tag_index } => self.translate_throw(tag_index),
            Operator::ThrowRef => {
                let exception = self.pop_operand();
                self.emit_effect(Op::NullCheck(Trap::NullException), &[exception]);
                // The result is unused: the runtime reads the site from the thread's context.
                self.emit_value(Op::RecordThrowSite, &[], ValType::I64);
                self.emit_throw(exception);
            }
            _ => return false,
        }
        true
    }

    /// Returns the frame at the relative `depth`, where 0 is the innermost.
    fn get_control_frame(&mut self, depth: u32) -> &mut ControlFrame {
        let index = self.control_stack.len() - 1 - depth as usize;
        &mut self.control_stack[index]
    }

    /// Opens a construct whose label is its end, and returns its parameter types.
    fn push_control_frame(&mut self, block_type: BlockType) -> SmallVec<ValType, 2> {
        let (param_types, end_block) = match block_type {
            BlockType::Empty => (&[][..], self.graph.add_block([])),
            BlockType::Type(ty) => {
                let result_type = self.module.get_type_converter().convert_value_type(ty);
                (&[][..], self.graph.add_block([result_type]))
            }
            BlockType::FuncType(type_index) => {
                let signature = &self.get_type_definition(type_index).signature;
                (&signature.params[..], self.graph.add_block(signature.results.iter().copied()))
            }
        };
        let stack_height = self.operand_stack.len() - param_types.len();
        let handler = self.get_control_frame(0).handler;
        self.control_stack.push(ControlFrame::new(end_block, stack_height, handler));
        param_types.into()
    }

    /// Makes `block` the current block, with its parameters on top of the first `stack_height` operands.
    fn switch_to_block(&mut self, block: Block, stack_height: usize) {
        self.current_block = Some(block);
        self.operand_stack.truncate(stack_height);
        self.operand_stack.extend(self.graph.blocks[block].params.iter().copied());
    }

    /// Returns an edge to `target` that passes the top operands, without popping them.
    fn create_edge_to_block(&self, target: Block) -> Edge {
        let first_arg_index = self.operand_stack.len() - self.graph.blocks[target].params.len();
        Edge { target, args: self.operand_stack[first_arg_index..].into() }
    }

    /// Like [`Self::create_edge_to_block`], for the label at `depth`.
    fn create_edge_to_label(&mut self, depth: u32) -> Edge {
        let frame = self.get_control_frame(depth);
        let target = frame.branch_target;
        frame.is_end_reachable |= target == frame.end_block;
        self.create_edge_to_block(target)
    }

    /// Adds an empty block that jumps to the label at `depth`.
    fn create_edge_block(&mut self, depth: u32) -> Block {
        let edge_block = self.graph.add_block([]);
        let edge = self.create_edge_to_label(depth);
        self.graph.blocks[edge_block].terminator =
            Terminator::new(TerminatorKind::Jump, &[], [edge], self.source_position);
        edge_block
    }

    fn emit_jump_to_label(&mut self, depth: u32) {
        let edge = self.create_edge_to_label(depth);
        self.emit_terminator(TerminatorKind::Jump, &[], [edge]);
    }

    /// Takes `edge` if the truth value of `condition` equals `taken_when`, and otherwise continues in a new
    /// block.
    fn emit_branch(&mut self, condition: Value, taken_when: bool, edge: Edge) {
        let next_block = self.graph.add_block([]);
        let fall_through = Edge::without_args(next_block);
        let edges = if taken_when { [edge, fall_through] } else { [fall_through, edge] };
        self.emit_terminator(TerminatorKind::Branch, &[condition], edges);
        self.current_block = Some(next_block);
    }

    pub(super) fn emit_branch_to_label(&mut self, condition: Value, taken_when: bool, depth: u32) {
        let edge = self.create_edge_to_label(depth);
        self.emit_branch(condition, taken_when, edge);
    }

    /// Jumps to the end of the innermost construct, unless the current code is unreachable.
    fn emit_fall_through(&mut self) {
        if self.current_block.is_none() {
            return;
        }
        let frame = self.get_control_frame(0);
        frame.is_end_reachable = true;
        let end_block = frame.end_block;
        let edge = self.create_edge_to_block(end_block);
        self.emit_terminator(TerminatorKind::Jump, &[], [edge]);
    }

    fn translate_loop(&mut self, block_type: BlockType) {
        let param_types = self.push_control_frame(block_type);
        let header = self.graph.add_block(param_types.iter().copied());
        self.get_control_frame(0).branch_target = header;
        self.emit_jump_to_label(0);
        self.switch_to_block(header, self.operand_stack.len() - param_types.len());
        self.block_offsets[header] = self.source_position.offset;
        // Records the values that an OSR transfer at this loop must pass.
        self.emit_osr_state(param_types.len());
    }

    fn translate_if(&mut self, block_type: BlockType) {
        let condition = self.pop_operand();
        self.push_control_frame(block_type);
        let stack_height = self.get_control_frame(0).stack_height;
        let else_block = self.graph.add_block([]);
        let params = self.operand_stack[stack_height..].into();
        self.get_control_frame(0).else_arm = Some((else_block, params));
        let taken_when = false;
        self.emit_branch(condition, taken_when, Edge::without_args(else_block));
    }

    fn translate_else(&mut self) {
        self.emit_fall_through();
        let frame = self.get_control_frame(0);
        let stack_height = frame.stack_height;
        let (else_block, params) = frame.else_arm.take().expect(VALIDATED_MESSAGE);
        self.switch_to_block(else_block, stack_height);
        self.operand_stack.extend(params);
    }

    fn translate_end(&mut self) {
        // An `if` without an `else` has an empty else arm.
        if self.get_control_frame(0).else_arm.is_some() {
            self.translate_else();
        }
        // If nothing branches to the end block, the current block simply continues.
        if self.get_control_frame(0).is_end_reachable {
            self.emit_fall_through();
        }
        let frame = self.control_stack.pop().expect(VALIDATED_MESSAGE);
        if frame.is_end_reachable {
            self.switch_to_block(frame.end_block, frame.stack_height);
        }
        if self.control_stack.is_empty() && self.current_block.is_some() {
            self.translate_return();
        }
    }

    fn translate_br_table(&mut self, table: &BrTable) {
        let index = self.pop_operand();
        let depths = table.targets().map(|depth| depth.expect(VALIDATED_MESSAGE)).chain([table.default()]);
        // Each label gets one edge block that passes its arguments, however often the table lists the label.
        let mut edge_blocks = FxHashMap::default();
        let mut edges = Vec::new();
        for depth in depths {
            let edge_block = *edge_blocks.entry(depth).or_insert_with(|| self.create_edge_block(depth));
            edges.push(Edge::without_args(edge_block));
        }
        self.emit_terminator(TerminatorKind::Switch, &[index], edges);
    }

    fn translate_return(&mut self) {
        let results = self.pop_operands(self.graph.result_types.len());
        self.emit_function_exit(TerminatorKind::Return, &results);
    }

    fn translate_select(&mut self, declared_type: Option<ValType>) {
        let [if_true, if_false, condition] = self.pop_operand_array();
        let result_type = declared_type.unwrap_or(self.graph.value_types[if_true]);
        self.emit_and_push(Op::Select, &[condition, if_true, if_false], result_type);
    }

    fn translate_call_indirect(&mut self, type_id: TypeId, table: u32, is_tail_call: bool) {
        let index = self.pop_operand();
        let function = self.emit_table_get(table, index, Trap::UndefinedElement);
        self.emit_effect(Op::NullCheck(Trap::UninitializedElement), &[function]);
        self.emit_cast(function, RefType::nullable(HeapType::Concrete(type_id)), Trap::BadSignature);
        self.operand_stack.push(function);
        self.emit_call(Callee::Reference, type_id, is_tail_call);
    }

    /// Pops the arguments for a function of type `type_id`, calls `callee`, and pushes the results. For
    /// [`Callee::Reference`], the top operand is the function.
    fn emit_call(&mut self, callee: Callee, type_id: TypeId, is_tail_call: bool) {
        let signature = &self.registry[type_id].signature;
        let arg_count = signature.params.len() + usize::from(callee == Callee::Reference);
        let args = self.pop_operands(arg_count);
        if is_tail_call {
            return self.emit_function_exit(TerminatorKind::TailCall(callee), &args);
        }
        let results = self.emit_inst(Op::Call(callee), &args, &signature.results);
        self.operand_stack.extend(results);
        if let Some(handler) = self.get_control_frame(0).handler {
            let continuation = self.graph.add_block([]);
            let exception_edge = self.graph.add_landing_pad(handler, self.source_position);
            self.emit_terminator(
                TerminatorKind::TryCall,
                &[],
                [Edge::without_args(continuation), exception_edge],
            );
            self.current_block = Some(continuation);
        }
    }

    fn translate_throw(&mut self, tag_index: u32) {
        let exception_type = &self.registry[self.module.tags[tag_index as usize].exception_type];
        // An exception is an object whose fields are the tag's address, the throw site (the code position of
        // this `throw`), and then the payload.
        let mut fields = self.pop_operands(exception_type.fields.len() - EXCEPTION_HEADER_FIELDS.len());
        let throw_site = self.emit_value(Op::RecordThrowSite, &[], ValType::I64);
        let tag_address = self.emit_symbol_address(Symbol::Tag(tag_index));
        fields.insert_from_slice_copy(0, &[tag_address, throw_site]);
        let exception =
            self.emit_value(Op::New(exception_type.id), &fields, ValType::object(exception_type.id));
        self.emit_throw(exception);
    }

    /// Passes `exception` to the innermost handler in this function, or else throws it to the caller.
    fn emit_throw(&mut self, exception: Value) {
        match self.get_control_frame(0).handler {
            Some(handler) => {
                self.terminate_block(Terminator::new_jump(handler, &[exception], self.source_position))
            }
            None => self.emit_function_exit(TerminatorKind::Throw, &[exception]),
        }
    }

    /// Builds and returns a handler that tests an exception against each of `clauses`, and rethrows it if
    /// none matches. The current block and the operand stack are left unchanged.
    fn emit_catch_dispatch(&mut self, clauses: &[Catch]) -> Block {
        let handler = self.graph.add_block([Graph::EXCEPTION_TYPE]);
        let exception = self.graph.blocks[handler].params[0];
        let saved_block = self.current_block.replace(handler);
        let stack_height = self.operand_stack.len();
        for &clause in clauses {
            let (label, mismatch_block) = match clause {
                Catch::One { tag, label } | Catch::OneRef { tag, label } => {
                    (label, Some(self.emit_tag_match(exception, tag)))
                }
                Catch::All { label } | Catch::AllRef { label } => (label, None),
            };
            if let Catch::OneRef { .. } | Catch::AllRef { .. } = clause {
                self.operand_stack.push(exception);
            }
            self.emit_jump_to_label(label);
            self.operand_stack.truncate(stack_height);
            self.current_block = mismatch_block;
            if mismatch_block.is_none() {
                break;
            }
        }
        if self.current_block.is_some() {
            self.emit_throw(exception);
        }
        self.current_block = saved_block;
        handler
    }

    /// Tests whether `exception` has the tag at `tag_index`, and continues with its payload pushed if it
    /// does. Returns the new block that is reached otherwise.
    fn emit_tag_match(&mut self, exception: Value, tag_index: u32) -> Block {
        let exception_type = &self.registry[self.module.tags[tag_index as usize].exception_type];
        // Every exception type has the tag at the same offset.
        let tag_field = exception_type.fields[0];
        let actual_tag =
            self.emit_value(Op::StructGet(exception_type.id, tag_field), &[exception], ValType::I64);
        let expected_tag = self.emit_symbol_address(Symbol::Tag(tag_index));
        let is_match = self.emit_comparison(IntCC::Equal, actual_tag, expected_tag);
        let mismatch_block = self.graph.add_block([]);
        let taken_when = false;
        self.emit_branch(is_match, taken_when, Edge::without_args(mismatch_block));
        for &field in &exception_type.fields[EXCEPTION_HEADER_FIELDS.len()..] {
            let result_type = field.storage.to_unpacked_type();
            self.emit_and_push(Op::StructGet(exception_type.id, field), &[exception], result_type);
        }
        mismatch_block
    }
}
