//! The optimizer's IR: a small typed SSA form. It models control flow, calls and references, which
//! Cranelift's IR does not. Its numeric operators are Cranelift's own, and pass through lowering unchanged.
//!
//! A pass that duplicates code may leave a value with several definitions. [`ssa::construct_ssa`] then
//! restores SSA form, so no other pass has to insert block parameters.

mod builder;
pub mod cfg;
pub mod cleanup;
pub mod dominators;
mod edit;
pub mod liveness;
mod op;
pub mod ssa;
pub mod verifier;

pub use builder::BlockBuilder;
pub use op::{Callee, Op, TypeTest};

use crate::abi::Trap;
use crate::artifact::SourcePosition;
use crate::types::{HeapType, RefType, TypeId, TypeKind, ValType};
use cranelift_codegen::ir::{Type, types};
use cranelift_entity::{PrimaryMap, entity_impl};
use smallvec::SmallVec;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(u32);
entity_impl!(Value, "v");

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Block(u32);
entity_impl!(Block, "b");

pub type ValueList = SmallVec<Value, 4>;

/// The estimated size of a call or an allocation, without its operands.
const CALL_BASE_SIZE: usize = 4;
/// The estimated size of an operation on a variable or large number of elements.
const BULK_OPERATION_SIZE: usize = 16;
/// The estimated size of a store with its write barrier.
const BARRIER_STORE_SIZE: usize = 4;

#[derive(Clone, Debug)]
pub struct Inst {
    pub op: Op,
    pub args: ValueList,
    pub results: ValueList,
    pub source_position: SourcePosition,
}

impl Inst {
    pub fn new(op: Op, args: &[Value], results: &[Value], source_position: SourcePosition) -> Self {
        Self { op, args: args.into(), results: results.into(), source_position }
    }

    /// Returns the approximate number of machine instructions that the instruction compiles to.
    pub fn estimate_size(&self) -> usize {
        match self.op {
            _ if self.op.is_constant() => 0,
            Op::NullCheck(_)
            | Op::RecordThrowSite
            | Op::StripTest
            | Op::StripMarker
            | Op::SpeculationFailure
            | Op::IsStale(..) => 0,
            Op::New(_) | Op::Call(_) | Op::CallBuiltin(_) => CALL_BASE_SIZE + self.args.len(),
            Op::NewZeroed(_)
            | Op::NewArray(_)
            | Op::ArrayFill(_)
            | Op::ArrayCopy(_)
            | Op::MemoryFill
            | Op::MemoryCopy => BULK_OPERATION_SIZE,
            Op::Cast(..) | Op::TypeTest(_) | Op::FixedTableGet(_) | Op::Lookup(_) => 2,
            Op::StructSet(_, field) | Op::ArraySet(field) if field.storage.to_unpacked_type().is_traced() => {
                BARRIER_STORE_SIZE
            }
            _ => 1,
        }
    }

    pub fn new_copy(destination: Value, source: Value, source_position: SourcePosition) -> Self {
        Self::new(Op::Copy, &[source], &[destination], source_position)
    }
}

/// A control-flow edge, with the arguments for its target's parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edge {
    pub target: Block,
    pub args: ValueList,
}

impl Edge {
    pub fn without_args(target: Block) -> Self {
        Self { target, args: ValueList::new() }
    }
}

/// The kind of control transfer that ends a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TerminatorKind {
    Jump,
    /// Takes the first edge if the argument is nonzero, and otherwise the second.
    Branch,
    /// Takes the edge that the argument indexes, or the last edge if the argument is out of range.
    Switch,
    /// Follows a call that is the block's last instruction. The second edge is taken if the call throws, and
    /// leads to a landing pad, which begins with [`Op::CaughtException`].
    TryCall,
    Return,
    TailCall(Callee),
    /// Throws to a caller. A throw that this function catches is a jump.
    Throw,
    Trap(Trap),
}

#[derive(Clone, Debug)]
pub struct Terminator {
    pub kind: TerminatorKind,
    pub args: ValueList,
    pub edges: SmallVec<Edge, 2>,
    pub source_position: SourcePosition,
}

impl Terminator {
    pub fn new(
        kind: TerminatorKind,
        args: &[Value],
        edges: impl IntoIterator<Item = Edge>,
        source_position: SourcePosition,
    ) -> Self {
        Self { kind, args: args.into(), edges: edges.into_iter().collect(), source_position }
    }

    pub fn new_jump(target: Block, args: &[Value], source_position: SourcePosition) -> Self {
        Self::new(TerminatorKind::Jump, &[], [Edge { target, args: args.into() }], source_position)
    }

    /// Iterates over the terminator's own arguments, and then over those of its edges.
    pub fn iter_uses(&self) -> impl Iterator<Item = Value> {
        self.args.iter().chain(self.edges.iter().flat_map(|edge| &edge.args)).copied()
    }

    pub fn iter_uses_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.args.iter_mut().chain(self.edges.iter_mut().flat_map(|edge| &mut edge.args))
    }
}

#[derive(Clone, Debug)]
pub struct BlockData {
    pub params: ValueList,
    pub insts: Vec<Inst>,
    pub terminator: Terminator,
    /// Whether the block is expected to run rarely.
    pub is_cold: bool,
    /// The expected execution count, relative to the other blocks. Zero if the block is not expected to run.
    pub frequency: f32,
}

impl BlockData {
    pub fn iter_uses(&self) -> impl Iterator<Item = Value> {
        self.insts.iter().flat_map(|inst| inst.args.iter().copied()).chain(self.terminator.iter_uses())
    }

    pub fn iter_uses_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.insts.iter_mut().flat_map(|inst| &mut inst.args).chain(self.terminator.iter_uses_mut())
    }

    pub fn estimate_size(&self) -> usize {
        let insts_size: usize = self.insts.iter().map(Inst::estimate_size).sum();
        // One edge can fall through.
        let branch_count = self.terminator.edges.len().saturating_sub(1);
        insts_size + branch_count
    }

    /// Returns whether the block is marked as cold or has a frequency of zero.
    pub fn is_rare(&self) -> bool {
        self.is_cold || self.frequency == 0.0
    }

    pub fn has_call(&self) -> bool {
        self.insts.iter().any(|inst| matches!(inst.op, Op::Call(_)))
    }

    pub fn iter_definitions(&self) -> impl Iterator<Item = Value> {
        self.params.iter().chain(self.insts.iter().flat_map(|inst| &inst.results)).copied()
    }
}

/// The IR of one function. The function's parameters are those of the entry block, which has no predecessor.
#[derive(Clone, Debug)]
pub struct Graph {
    pub blocks: PrimaryMap<Block, BlockData>,
    pub value_types: PrimaryMap<Value, ValType>,
    pub entry: Block,
    pub result_types: Vec<ValType>,
    /// The calls that have been inlined, which [`SourcePosition::inlined_at`] refers to.
    pub inlined_calls: Vec<SourcePosition>,
    /// The entries of each table that an [`Op::Lookup`] reads. A graph that has any is never inlined.
    pub lookup_tables: Vec<Vec<u64>>,
}

impl Graph {
    pub fn new(param_types: impl IntoIterator<Item = ValType>, result_types: &[ValType]) -> Self {
        let mut graph = Self {
            blocks: PrimaryMap::new(),
            value_types: PrimaryMap::new(),
            entry: Block(0),
            result_types: result_types.to_vec(),
            inlined_calls: Vec::new(),
            lookup_tables: Vec::new(),
        };
        graph.add_block(param_types);
        graph
    }

    pub fn add_value(&mut self, ty: ValType) -> Value {
        self.value_types.push(internalize_type(ty))
    }

    /// Adds an empty block with parameters of `param_types`. It traps until it is given another terminator.
    pub fn add_block(&mut self, param_types: impl IntoIterator<Item = ValType>) -> Block {
        let params = param_types.into_iter().map(|ty| self.add_value(ty)).collect();
        let terminator =
            Terminator::new(TerminatorKind::Trap(Trap::Unreachable), &[], [], SourcePosition::default());
        self.blocks.push(BlockData { params, insts: Vec::new(), terminator, is_cold: false, frequency: 0.0 })
    }

    /// Appends an instruction to `block`, and returns its new result values.
    pub fn append_inst(
        &mut self,
        block: Block,
        op: Op,
        args: &[Value],
        result_types: &[ValType],
        source_position: SourcePosition,
    ) -> ValueList {
        let results: ValueList = result_types.iter().map(|&ty| self.add_value(ty)).collect();
        self.blocks[block].insts.push(Inst {
            op,
            args: args.into(),
            results: results.clone(),
            source_position,
        });
        results
    }

    /// Returns an indirect call's *receiver* and its type: the first of `args`, if that is a reference to a
    /// concrete struct type.
    pub fn find_receiver(&self, args: &[Value]) -> Option<(Value, TypeId)> {
        let receiver = args[0];
        match self.value_types[receiver] {
            ValType::Ref(RefType { heap: HeapType::Concrete(id), .. }) if id.has_kind(TypeKind::Struct) => {
                Some((receiver, id))
            }
            _ => None,
        }
    }

    /// Returns whether the graph keeps locals or operands in its frame instead of in SSA values. A function can
    /// have only one [`Op::SpillArea`], so such a graph is never inlined.
    pub fn has_spill_area(&self) -> bool {
        self.blocks[self.entry].insts.iter().any(|inst| matches!(inst.op, Op::SpillArea { .. }))
    }

    pub fn get_ref_type(&self, value: Value) -> RefType {
        match self.value_types[value] {
            ValType::Ref(ty) => ty,
            other => unreachable!("{value} is a {other}, not a reference"),
        }
    }
}

/// Maps the `extern` hierarchy to the `any` hierarchy. Both have one representation, so the graph uses only
/// `any`.
pub fn internalize_type(ty: ValType) -> ValType {
    match ty {
        ValType::Ref(ty) if ty.heap == HeapType::Extern => {
            ValType::Ref(RefType { heap: HeapType::Any, ..ty })
        }
        ValType::Ref(ty) if ty.heap == HeapType::NoExtern => {
            ValType::Ref(RefType { heap: HeapType::None, ..ty })
        }
        _ => ty,
    }
}

/// Returns the machine type that holds a value of type `ty`.
pub fn to_machine_type(ty: ValType) -> Type {
    match ty {
        ValType::I32 => types::I32,
        ValType::I64 | ValType::Ref(_) => types::I64,
        ValType::F32 => types::F32,
        ValType::F64 => types::F64,
        ValType::V128 => types::I8X16,
    }
}

/// Returns the type of the values that hold the machine type `ty`. Narrow integers are zero-extended.
pub fn to_value_type(ty: Type) -> ValType {
    match ty {
        types::I64 => ValType::I64,
        types::F32 => ValType::F32,
        types::F64 => ValType::F64,
        _ if ty.is_vector() => ValType::V128,
        _ => ValType::I32,
    }
}
