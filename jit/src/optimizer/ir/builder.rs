//! Appends arithmetic to a block, for the passes that create code.

use super::{Block, Edge, Graph, Op, Terminator, TerminatorKind, Value, to_value_type};
use crate::types::ValType;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Opcode, Type};

/// Each instruction is appended to `block`, with the source position of that block's terminator.
pub struct BlockBuilder<'a> {
    pub graph: &'a mut Graph,
    pub block: Block,
}

impl BlockBuilder<'_> {
    pub fn emit_op(&mut self, op: Op, args: &[Value], result_type: ValType) -> Value {
        let source_position = self.graph.blocks[self.block].terminator.source_position;
        self.graph.append_inst(self.block, op, args, &[result_type], source_position)[0]
    }

    /// Emits `value`, truncated to the integer type `ty`.
    pub fn emit_constant(&mut self, ty: Type, value: i64) -> Value {
        let mask = u64::MAX >> (u64::BITS - ty.bits());
        self.emit_op(Op::Const(value as u64 & mask), &[], to_value_type(ty))
    }

    pub fn emit_conversion(&mut self, opcode: Opcode, input: Type, output: Type, operand: Value) -> Value {
        self.emit_op(Op::Numeric { opcode, input, output }, &[operand], to_value_type(output))
    }

    pub fn emit_binary(&mut self, opcode: Opcode, ty: Type, left: Value, right: Value) -> Value {
        self.emit_op(Op::Numeric { opcode, input: ty, output: ty }, &[left, right], to_value_type(ty))
    }

    pub fn emit_with_constant(&mut self, opcode: Opcode, ty: Type, left: Value, right: i64) -> Value {
        let right = self.emit_constant(ty, right);
        self.emit_binary(opcode, ty, left, right)
    }

    pub fn emit_comparison(&mut self, condition: IntCC, ty: Type, left: Value, right: Value) -> Value {
        self.emit_op(Op::Icmp(condition, ty), &[left, right], ValType::I32)
    }

    /// Selects between two numbers.
    pub fn emit_select(&mut self, condition: Value, true_value: Value, false_value: Value) -> Value {
        self.emit_op(Op::Select, &[condition, true_value, false_value], self.graph.value_types[true_value])
    }

    /// Ends the block with a branch that takes the first of `edges` if `condition` is nonzero.
    pub fn end_with_branch(&mut self, condition: Value, edges: [Edge; 2]) {
        let terminator = &mut self.graph.blocks[self.block].terminator;
        *terminator =
            Terminator::new(TerminatorKind::Branch, &[condition], edges, terminator.source_position);
    }

    pub fn end_with_jump(&mut self, edge: Edge) {
        let terminator = &mut self.graph.blocks[self.block].terminator;
        *terminator = Terminator::new(TerminatorKind::Jump, &[], [edge], terminator.source_position);
    }
}
