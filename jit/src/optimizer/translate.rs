//! Translates a validated function body to a graph, in one pass over its operators.
//!
//! The translator simulates Wasm's operand stack with IR values, and its control stack with blocks. Each
//! local is a variable that [`Op::Copy`] assigns, until SSA construction runs at the end. Null checks, bounds
//! checks and casts become separate instructions, which passes may remove.
//!
//! Each `translate_*_operator` method handles one family of operators, and returns `false` for any other.

mod atomics;
mod control;
mod local_ranking;
mod memory;
mod numeric;
mod objects;
mod osr_state;
mod simd;
mod spilling;
mod tables;
mod variables;

pub(crate) use osr_state::OsrState;

use crate::abi::{Builtin, Symbol, Trap};
use crate::artifact::SourcePosition;
use crate::feedback::FunctionFeedback;
use crate::module::Module;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{
    Block, Edge, Graph, Op, Terminator, TerminatorKind, Value, ValueList, ssa, to_machine_type, to_value_type,
};
use crate::types::{TypeDefinition, TypeRegistry, ValType};
use control::ControlFrame;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Opcode, Type, types};
use cranelift_entity::SecondaryMap;
use variables::LocalVariables;
use wasmparser::{FunctionBody, Operator};

/// The panic message for a condition that validation excludes.
const VALIDATED_MESSAGE: &str = "the body has been validated";

struct Translator<'a> {
    module: &'a Module,
    registry: &'a TypeRegistry,
    graph: Graph,
    /// The block being filled, or `None` in unreachable code.
    current_block: Option<Block>,
    /// The position of the operator that is being translated.
    source_position: SourcePosition,
    operand_stack: Vec<Value>,
    control_stack: Vec<ControlFrame>,
    /// The number of open control constructs that began in unreachable code.
    unreachable_depth: usize,
    locals: LocalVariables,
    /// The maximum number of locals that are SSA values, which bounds the compile time of a huge function.
    /// The same limit applies separately to the operand stack.
    max_ssa_values: usize,
    /// The locals and operands beyond `max_ssa_values`, which are kept in the *spill area*, a region of the
    /// stack frame.
    spilled_values: Vec<Value>,
    feedback: Option<&'a FunctionFeedback>,
    block_offsets: SecondaryMap<Block, u32>,
}

/// A function's graph, with the positions in it that feedback refers to.
pub(crate) struct Translation {
    pub graph: Graph,
    pub cfg: Cfg,
    /// For each block that begins directly after a Wasm operator, that operator's bytecode offset.
    pub block_offsets: SecondaryMap<Block, u32>,
    /// The state at each loop that has an OSR entry, in reverse postorder.
    pub osr_states: Vec<OsrState>,
}

/// Builds the graph of `function`, which must have a body. `feedback`, if given, selects the loops
/// whose state is recorded for OSR, and the locals of a huge function that stay in registers.
pub(crate) fn translate_function(
    module: &Module,
    registry: &TypeRegistry,
    function: u32,
    feedback: Option<&FunctionFeedback>,
) -> Translation {
    debug_assert!(module.get_defined_functions().contains(&function), "function {function} has no body");
    let (type_id, body_range) = &module.functions[function as usize];
    let signature = &registry[*type_id].signature;
    let body = FunctionBody::new(module.create_reader(body_range.clone()));
    let graph = Graph::new(signature.params.iter().copied(), &signature.results);
    let mut translator = Translator {
        module,
        registry,
        current_block: Some(graph.entry),
        graph,
        source_position: SourcePosition::from_offset(body_range.start as u32),
        operand_stack: Vec::new(),
        control_stack: Vec::new(),
        unreachable_depth: 0,
        locals: LocalVariables::default(),
        max_ssa_values: spilling::compute_max_ssa_values(body_range.len()),
        spilled_values: Vec::new(),
        feedback,
        block_offsets: SecondaryMap::new(),
    };
    translator.declare_locals(&body, &signature.params);
    translator.push_function_frame(&signature.results);
    for item in body.get_operators_reader().expect(VALIDATED_MESSAGE).into_iter_with_offsets() {
        let (operator, offset) = item.expect(VALIDATED_MESSAGE);
        translator.source_position.offset = offset as u32;
        let previous_height = translator.operand_stack.len();
        let previous_block = translator.current_block;
        translator.translate_operator(&operator);
        translator.spill_deep_operands(previous_height);
        if let Some(block) = translator.current_block.filter(|&block| Some(block) != previous_block) {
            translator.block_offsets[block] = offset as u32;
        }
    }
    let Translator { mut graph, locals, spilled_values, block_offsets, .. } = translator;
    spilling::spill_values(&mut graph, spilled_values);
    let cfg = ssa::construct_ssa(&mut graph, locals.iter_ssa_variables());
    cfg.propagate_cold_blocks(&mut graph);
    let osr_states = osr_state::extract_osr_states(&mut graph, &cfg);
    Translation { graph, cfg, block_offsets, osr_states }
}

impl<'a> Translator<'a> {
    fn translate_operator(&mut self, operator: &Operator) {
        if self.current_block.is_none() {
            return self.skip_unreachable_operator(operator);
        }
        let is_translated = self.translate_variable_operator(operator)
            || self.translate_control_operator(operator)
            || self.translate_gc_operator(operator)
            || self.translate_numeric_operator(operator)
            || self.translate_memory_operator(operator)
            || self.translate_table_operator(operator)
            || self.translate_atomic_operator(operator)
            || self.translate_simd_operator(operator);
        assert!(is_translated, "{operator:?} validated, but has no translation");
    }

    /// Spills the operands that have fallen out of the top `max_ssa_values` since the stack had
    /// `previous_height`.
    fn spill_deep_operands(&mut self, previous_height: usize) {
        let start = previous_height.saturating_sub(self.max_ssa_values);
        let end = self.operand_stack.len().saturating_sub(self.max_ssa_values);
        if start < end {
            self.spilled_values.extend(&self.operand_stack[start..end]);
        }
    }

    fn get_type_definition(&self, type_index: u32) -> &'a TypeDefinition {
        &self.registry[self.module.types[type_index as usize]]
    }

    fn get_current_block(&self) -> Block {
        self.current_block.expect("code is emitted only where it is reachable")
    }

    fn peek_operand(&self) -> Value {
        *self.operand_stack.last().expect(VALIDATED_MESSAGE)
    }

    fn pop_operand(&mut self) -> Value {
        self.operand_stack.pop().expect(VALIDATED_MESSAGE)
    }

    fn pop_operand_array<const N: usize>(&mut self) -> [Value; N] {
        self.pop_operands(N)[..].try_into().expect(VALIDATED_MESSAGE)
    }

    fn pop_operands(&mut self, count: usize) -> ValueList {
        self.operand_stack.drain(self.operand_stack.len() - count..).collect()
    }

    fn emit_inst(&mut self, op: Op, args: &[Value], result_types: &[ValType]) -> ValueList {
        self.graph.append_inst(self.get_current_block(), op, args, result_types, self.source_position)
    }

    fn emit_value(&mut self, op: Op, args: &[Value], result_type: ValType) -> Value {
        self.emit_inst(op, args, &[result_type])[0]
    }

    fn emit_and_push(&mut self, op: Op, args: &[Value], result_type: ValType) {
        let value = self.emit_value(op, args, result_type);
        self.operand_stack.push(value);
    }

    /// Emits an instruction that has no result.
    fn emit_effect(&mut self, op: Op, args: &[Value]) {
        self.emit_inst(op, args, &[]);
    }

    fn terminate_block(&mut self, terminator: Terminator) {
        let block = self.get_current_block();
        self.graph.blocks[block].terminator = terminator;
        self.current_block = None;
    }

    fn emit_terminator(
        &mut self,
        kind: TerminatorKind,
        args: &[Value],
        edges: impl IntoIterator<Item = Edge>,
    ) {
        self.terminate_block(Terminator::new(kind, args, edges, self.source_position));
    }

    fn emit_function_exit(&mut self, kind: TerminatorKind, args: &[Value]) {
        self.emit_terminator(kind, args, []);
    }

    fn emit_constant(&mut self, ty: ValType, bits: u64) -> Value {
        self.emit_value(Op::Const(bits), &[], ty)
    }

    fn emit_default_value(&mut self, ty: ValType) -> Value {
        let (op, exact_type) = Op::get_default_value(ty);
        self.emit_value(op, &[], exact_type)
    }

    fn emit_symbol_address(&mut self, symbol: Symbol) -> Value {
        self.emit_value(Op::SymbolAddress(symbol), &[], ValType::I64)
    }

    /// Emits a Cranelift operator whose `output` type may differ from its `input` type.
    fn emit_conversion(&mut self, opcode: Opcode, input: Type, output: Type, args: &[Value]) -> Value {
        self.emit_value(Op::Numeric { opcode, input, output }, args, to_value_type(output))
    }

    fn emit_numeric_op(&mut self, opcode: Opcode, ty: Type, args: &[Value]) -> Value {
        self.emit_conversion(opcode, ty, ty, args)
    }

    fn emit_comparison(&mut self, condition: IntCC, left: Value, right: Value) -> Value {
        let operand_type = to_machine_type(self.graph.value_types[left]);
        self.emit_value(Op::Icmp(condition, operand_type), &[left, right], ValType::I32)
    }

    /// Traps with `trap` unless `condition` holds for `left` and `right`.
    fn emit_comparison_check(&mut self, condition: IntCC, left: Value, right: Value, trap: Trap) {
        let is_satisfied = self.emit_comparison(condition, left, right);
        self.emit_effect(Op::TrapIfZero(trap), &[is_satisfied]);
    }

    /// Zero-extends `value` if it is an `i32`, and returns any other value unchanged.
    fn extend_to_i64(&mut self, value: Value) -> Value {
        match self.graph.value_types[value] {
            ValType::I32 => self.emit_conversion(Opcode::Uextend, types::I32, types::I64, &[value]),
            _ => value,
        }
    }

    /// Converts `value` to the index type of a table or a memory: truncates an `i64` to an `i32` unless
    /// `is_64_bit`.
    fn narrow_to_index_type(&mut self, value: Value, is_64_bit: bool) -> Value {
        match self.graph.value_types[value] {
            ValType::I64 if !is_64_bit => {
                self.emit_conversion(Opcode::Ireduce, types::I64, types::I32, &[value])
            }
            _ => value,
        }
    }

    /// Traps unless `start + count <= size`, all unsigned.
    fn emit_range_check(&mut self, start: Value, count: Value, size: Value, trap: Trap) {
        let may_wrap = [start, count].iter().any(|&value| self.graph.value_types[value] == ValType::I64);
        let start = self.extend_to_i64(start);
        let count = self.extend_to_i64(count);
        let size = self.extend_to_i64(size);
        let end = self.emit_numeric_op(Opcode::Iadd, types::I64, &[start, count]);
        if may_wrap {
            self.emit_comparison_check(IntCC::UnsignedLessThanOrEqual, start, end, trap);
        }
        self.emit_comparison_check(IntCC::UnsignedLessThanOrEqual, end, size, trap);
    }

    /// Calls a builtin (a function of the runtime) whose arguments are the instance, `entity_index` and then
    /// `args`. `entity_index` is the index of the memory, table or segment that it operates on.
    fn emit_instance_builtin_call(
        &mut self,
        builtin: Builtin,
        entity_index: u32,
        args: &[Value],
        result_types: &[ValType],
    ) -> ValueList {
        let instance = self.emit_symbol_address(Symbol::Instance);
        let entity_index = self.emit_constant(ValType::I64, entity_index.into());
        let mut builtin_args = vec![instance, entity_index];
        for &arg in args {
            builtin_args.push(self.extend_to_i64(arg));
        }
        self.emit_inst(Op::CallBuiltin(builtin), &builtin_args, result_types)
    }
}
