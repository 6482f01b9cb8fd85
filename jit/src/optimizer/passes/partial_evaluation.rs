//! An interpreter that runs IR at compile time, as long as it reads only immutable data, has no side effect
//! and does not trap. That is enough to follow a virtual or an interface call from its receiver's class to
//! its target.
//!
//! A *class* is a struct type that the module allocates. A call's *receiver* is its first argument.

use super::CompilationContext;
use super::inlinee_cache::InlineeCache;
use crate::abi::Symbol;
use crate::module::{ConstInitializer, ConstOp};
use crate::optimizer::constant_fields::TypedConstant;
use crate::optimizer::ir::{
    BlockData, Callee, Edge, Graph, Op, Terminator, TerminatorKind, Value, to_machine_type,
};
use crate::types::{Field, HeapType, StorageType, TypeId, TypeKind};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Opcode, Type};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// The number of blocks that one evaluator may execute. It makes loops and recursion terminate.
const MAX_EVALUATED_BLOCKS: usize = 200;

/// Evaluates an integer operation on zero-extended operands. A unary operation ignores `right`.
///
/// Returns `None` for an unsupported `opcode`. This optimizer needs constants only to decide branches, so it
/// leaves the other operations for Cranelift to fold.
pub(super) fn evaluate_arithmetic(
    opcode: Opcode,
    input: Type,
    output: Type,
    left: u64,
    right: u64,
) -> Option<u64> {
    if !input.is_int() {
        return None;
    }
    let unused_input_bits = u64::BITS.saturating_sub(input.bits());
    let unused_output_bits = u64::BITS.saturating_sub(output.bits());
    let signed_left = (left << unused_input_bits) as i64 >> unused_input_bits;
    let shift = right as u32 % input.bits();
    let result = match opcode {
        Opcode::Iadd => left.wrapping_add(right),
        Opcode::Isub => left.wrapping_sub(right),
        Opcode::Imul => left.wrapping_mul(right),
        Opcode::Band => left & right,
        Opcode::Bor => left | right,
        Opcode::Bxor => left ^ right,
        Opcode::Ishl => left << shift,
        Opcode::Ushr => left >> shift,
        Opcode::Sshr => (signed_left >> shift) as u64,
        Opcode::Sextend => signed_left as u64,
        Opcode::Uextend | Opcode::Ireduce => left << unused_input_bits >> unused_input_bits,
        _ => return None,
    };
    Some(result << unused_output_bits >> unused_output_bits)
}

/// Compares two zero-extended integers of type `ty`.
pub(super) fn evaluate_comparison(condition: IntCC, ty: Type, left: u64, right: u64) -> bool {
    // Flipping the sign bit of both operands turns a signed comparison into an unsigned one.
    let is_signed = condition.unsigned() != condition;
    let sign_bit = if is_signed { 1 << (ty.bits() - 1) } else { 0 };
    let ordering = (left ^ sign_bit).cmp(&(right ^ sign_bit));
    match condition.unsigned() {
        IntCC::Equal => ordering.is_eq(),
        IntCC::UnsignedLessThan => ordering.is_lt(),
        IntCC::UnsignedLessThanOrEqual => ordering.is_le(),
        IntCC::UnsignedGreaterThan => ordering.is_gt(),
        IntCC::UnsignedGreaterThanOrEqual => ordering.is_ge(),
        _ => ordering.is_ne(),
    }
}

/// A value that is known at compile time.
#[derive(Clone, Copy)]
pub(super) enum KnownValue<'a> {
    /// A number, a null reference or an `i31` reference.
    Bits(u64),
    /// A reference to the function with this index.
    Function(u32),
    /// The object that a constant expression creates.
    Constant(ConstInitializer<'a>),
    /// An arbitrary object of this class.
    Instance(TypeId),
}

pub(super) type KnownValues<'a> = SmallVec<KnownValue<'a>, 2>;

pub(super) type KnownValueMap<'a> = FxHashMap<Value, KnownValue<'a>>;

/// The expected value of a field of the [`KnownValue::Instance`]: the type that declares the field, the
/// field, and the constant with which all the module's allocations of the class initialize it.
pub(super) type FieldAssumption = (TypeId, Field, TypedConstant);

pub(super) struct PartialEvaluator<'a, 'b> {
    /// The field values on which the results depend. The caller must emit run-time checks for them, because
    /// code outside the module may have allocated the object. Empty in a closed-world module.
    pub assumptions: Vec<FieldAssumption>,
    context: CompilationContext<'a>,
    /// Provides the graphs of the functions that the evaluated code calls.
    inlinee_cache: &'b mut InlineeCache<'a>,
    remaining_blocks: usize,
}

impl<'a, 'b> PartialEvaluator<'a, 'b> {
    pub fn new(context: CompilationContext<'a>, inlinee_cache: &'b mut InlineeCache<'a>) -> Self {
        Self { assumptions: Vec::new(), context, inlinee_cache, remaining_blocks: MAX_EVALUATED_BLOCKS }
    }

    fn evaluate_initializer(&self, initializer: ConstInitializer<'a>) -> Option<KnownValue<'a>> {
        match initializer.get_last_op() {
            ConstOp::Push(bits) => bits.try_into().ok().map(KnownValue::Bits),
            ConstOp::Function(index) => Some(KnownValue::Function(index)),
            ConstOp::Global(index) => {
                let global_initializer = ConstInitializer::from_global(self.context.module, index)?;
                let is_object = global_initializer.get_exact_type().is_some();
                is_object.then_some(KnownValue::Constant(global_initializer))
            }
            ConstOp::New(..) => Some(KnownValue::Constant(initializer)),
            _ => None,
        }
    }

    /// Returns the exact type of `value`, if it is an object or a function that the module defines.
    fn get_exact_type(&self, value: KnownValue) -> Option<TypeId> {
        let module = self.context.module;
        match value {
            KnownValue::Bits(_) => None,
            KnownValue::Function(index) => {
                module.get_defined_functions().contains(&index).then(|| module.functions[index as usize].0)
            }
            KnownValue::Constant(initializer) => initializer.get_exact_type(),
            KnownValue::Instance(class) => Some(class),
        }
    }

    /// Returns the value in `object` of the immutable `field`, which `declaring_type` declares.
    fn evaluate_field(
        &mut self,
        object: KnownValue<'a>,
        declaring_type: TypeId,
        field: Field,
    ) -> Option<KnownValue<'a>> {
        debug_assert!(!field.mutable, "a mutable field has no compile-time value");
        let CompilationContext { module, registry, constant_fields, .. } = self.context;
        let field_index = registry[self.get_exact_type(object)?].find_field_index(field)?;
        match object {
            KnownValue::Constant(initializer) => {
                self.evaluate_initializer(initializer.get_member(field_index)?)
            }
            KnownValue::Instance(class) => {
                let constant = constant_fields.find_field_constant(module, registry, class, field_index)?;
                let (op, ty) = constant;
                // The run-time check of an assumption is an integer comparison, so it supports no other type.
                if !to_machine_type(ty).is_int() {
                    return None;
                }
                let assumption = (declaring_type, field, constant);
                if !constant_fields.hierarchy.is_closed_world && !self.assumptions.contains(&assumption) {
                    self.assumptions.push(assumption);
                }
                self.evaluate_op(op, &[])?.pop()
            }
            _ => None,
        }
    }

    /// Returns the results of `op` for `args`, or `None` if they are unknown, or `op` traps or has a side
    /// effect.
    pub fn evaluate_op(&mut self, op: Op, args: &[KnownValue<'a>]) -> Option<KnownValues<'a>> {
        use KnownValue::{Bits, Constant, Function};
        let is_constant_field = |field: Field| !field.mutable && matches!(field.storage, StorageType::Val(_));
        let result = match (op, args) {
            (Op::Const(bits), _) => Bits(bits),
            (Op::SymbolAddress(Symbol::Function(index)), _) => Function(index),
            (Op::ImmutableGlobal(global), _) => {
                self.evaluate_initializer(ConstInitializer::from_global(self.context.module, global)?)?
            }
            (Op::Numeric { opcode, input, output }, &[Bits(left), Bits(right)] | &[Bits(left @ right)]) => {
                Bits(evaluate_arithmetic(opcode, input, output, left, right)?)
            }
            (Op::Icmp(condition, ty), &[Bits(left), Bits(right)]) if ty.is_int() => {
                Bits(evaluate_comparison(condition, ty, left, right).into())
            }
            (Op::StructGet(declaring_type, field), &[object]) if is_constant_field(field) => {
                self.evaluate_field(object, declaring_type, field)?
            }
            (Op::FixedTableGet(table), &[Bits(index)]) => {
                let (element_op, _) = Op::from_fixed_table_element(self.context.module, table, index)?;
                return self.evaluate_op(element_op, &[]);
            }
            (Op::ArrayLength, &[Constant(array)])
                if let ConstOp::New(type_id, length) = array.get_last_op()
                    && type_id.has_kind(TypeKind::Array) =>
            {
                Bits(length.into())
            }
            (Op::ArrayGet(element), &[Constant(array), Bits(index)]) if is_constant_field(element) => {
                self.evaluate_initializer(array.get_member(index as usize)?)?
            }
            // `Bits(0)` is null.
            (Op::TypeTest(test), &[Bits(0)]) => Bits(test.target_type.nullable.into()),
            (Op::TypeTest(test), &[value]) => {
                let exact_type = HeapType::Concrete(self.get_exact_type(value)?);
                Bits(test.accepts_type(self.context.registry, exact_type).into())
            }
            (Op::Cast(test, trap), _) => {
                let test_result = self.evaluate_op(Op::TypeTest(test), args)?;
                return self.evaluate_op(Op::TrapIfZero(trap), &test_result);
            }
            (Op::TrapIfZero(_) | Op::NullCheck(_), &[Bits(0)]) => return None,
            (Op::TrapIfZero(_) | Op::NullCheck(_), &[_]) => return Some(KnownValues::new()),
            (Op::Call(Callee::Function(function)), _) => return self.evaluate_call(function, args),
            _ => return None,
        };
        Some(KnownValues::from([result]))
    }

    /// Interprets the instructions of `block_data`, whose parameters must be in `known_values`, and adds their
    /// results. Returns the operands of its terminator.
    pub fn evaluate_block(
        &mut self,
        block_data: &BlockData,
        known_values: &mut KnownValueMap<'a>,
    ) -> Option<KnownValues<'a>> {
        self.remaining_blocks = self.remaining_blocks.checked_sub(1)?;
        for inst in &block_data.insts {
            let operands = look_up_values(known_values, &inst.args)?;
            match self.evaluate_op(inst.op, &operands) {
                Some(results) => known_values.extend(inst.results.iter().copied().zip(results)),
                // A constant that cannot be evaluated matters only if it is used. The entry block also
                // defines the constants of paths that will not be taken.
                None if inst.op.is_constant() => {}
                None => return None,
            }
        }
        look_up_values(known_values, &block_data.terminator.args)
    }

    /// Interprets the graph of `function` with `args`, and returns its results.
    fn evaluate_call(&mut self, function: u32, args: &[KnownValue<'a>]) -> Option<KnownValues<'a>> {
        let graph = &self.inlinee_cache.get_inlinee(function)?.graph;
        let mut block_data = &graph.blocks[graph.entry];
        let mut known_values = block_data.params.iter().copied().zip(args.iter().copied()).collect();
        loop {
            let operands = self.evaluate_block(block_data, &mut known_values)?;
            if block_data.terminator.kind == TerminatorKind::Return {
                return Some(operands);
            }
            let edge = select_edge(&block_data.terminator, &operands)?;
            pass_edge_args(graph, edge, &mut known_values)?;
            block_data = &graph.blocks[edge.target];
        }
    }
}

/// Returns the edge that `terminator` takes with `operands`, if it is a jump or a branch.
pub(super) fn select_edge<'t>(terminator: &'t Terminator, operands: &[KnownValue]) -> Option<&'t Edge> {
    match (terminator.kind, operands) {
        (TerminatorKind::Jump, _) => Some(&terminator.edges[0]),
        (TerminatorKind::Branch, &[KnownValue::Bits(condition)]) => {
            Some(&terminator.edges[usize::from(condition == 0)])
        }
        _ => None,
    }
}

/// Assigns the arguments of `edge` to its target's parameters, or returns `None` if any is unknown.
pub(super) fn pass_edge_args(graph: &Graph, edge: &Edge, known_values: &mut KnownValueMap) -> Option<()> {
    let args = look_up_values(known_values, &edge.args)?;
    known_values.extend(graph.blocks[edge.target].params.iter().copied().zip(args));
    Some(())
}

/// Returns the known value of each of `values`, or `None` if any is unknown.
pub(super) fn look_up_values<'a>(
    known_values: &KnownValueMap<'a>,
    values: &[Value],
) -> Option<KnownValues<'a>> {
    values.iter().map(|value| known_values.get(value).copied()).collect()
}
