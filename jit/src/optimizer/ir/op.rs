//! The IR's operations. No operation makes a check that a separate operation could make, so that each check
//! can be removed individually. A tuple in a comment lists the arguments.

use crate::abi::{Builtin, Symbol, Trap};
use crate::module::{ConstOp, Module};
use crate::types::{Field, HeapType, RefType, TypeId, TypeRegistry, ValType};
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::{AtomicRmwOp, Opcode, Type};

/// The target of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Callee {
    Function(u32),
    /// The function reference that is the last argument.
    Reference,
    /// The code whose address is the last argument.
    Address,
}

/// A test of whether a reference is of `target_type`, given that it is of `known_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeTest {
    pub target_type: RefType,
    pub known_type: RefType,
    /// Whether proper subtypes of `target_type` fail the test.
    pub is_exact: bool,
}

impl TypeTest {
    pub fn new(target_type: RefType, known_type: RefType) -> Self {
        Self { target_type, known_type, is_exact: false }
    }

    /// Returns whether an object that was allocated with `exact_type` passes the test.
    pub fn accepts_type(self, registry: &TypeRegistry, exact_type: HeapType) -> bool {
        exact_type == self.target_type.heap
            || (!self.is_exact && registry.is_heap_subtype(exact_type, self.target_type.heap))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A scalar's bits, zero-extended; a null; or an `i31ref`.
    Const(u64),
    VectorConst([u8; 16]),
    SymbolAddress(Symbol),
    /// The value of an immutable global. It is reloaded at each use, since its object may move.
    ImmutableGlobal(u32),
    /// Assigns to a variable. SSA construction removes it.
    Copy,

    /// One of Cranelift's operators. Arguments are narrowed or reinterpreted as `input`.
    Numeric {
        opcode: Opcode,
        input: Type,
        output: Type,
    },
    Icmp(IntCC, Type),
    Fcmp(FloatCC, Type),
    /// `(condition, value if nonzero, value if zero)`
    Select,
    /// `(index)`: reads an entry of one of [`super::Graph::lookup_tables`], or its last entry if `index` is out of
    /// range.
    Lookup(u32),
    ExtractLane(Type, u8),
    InsertLane(Type, u8),
    Shuffle([u8; 16]),
    /// Converts two floats with `opcode`, and narrows them into the low lanes with `narrowing`. Cranelift
    /// supports only the combination of the two.
    TruncateToLow {
        opcode: Opcode,
        narrowing: Opcode,
    },

    /// Traps if its argument is zero.
    TrapIfZero(Trap),
    /// Traps if its argument is null.
    NullCheck(Trap),
    /// Traps unless the test holds. Like [`Op::NullCheck`] it has no result, so that a reference remains one
    /// value and needs one root.
    Cast(TypeTest, Trap),
    TypeTest(TypeTest),
    MakeI31,
    ReadI31 {
        is_signed: bool,
    },

    /// Allocates a struct or an array, whose fields or elements are the arguments.
    New(TypeId),
    /// Allocates a struct whose fields are all zero. Unlike that of [`Op::New`], its size in the IR does not
    /// grow with the number of fields.
    NewZeroed(TypeId),
    /// `(value, length)`
    NewArray(TypeId),
    /// Reads a field. The type is the topmost supertype that has the field. A packed field is zero-extended.
    StructGet(TypeId, Field),
    /// `(object, value)`
    StructSet(TypeId, Field),
    ArrayLength,
    /// `(array, index)`
    ArrayGet(Field),
    /// `(array, index, value)`
    ArraySet(Field),
    /// `(array, index, value, count)`
    ArrayFill(Field),
    /// `(destination, destination index, source, source index, count)`
    ArrayCopy(Field),
    /// `(index)`: reads an element of a fixed table.
    FixedTableGet(u32),
    GlobalGet(u32),
    /// Writes a global. The flag is set if the global is in [`Module::heap_globals`].
    GlobalSet(u32, bool),

    /// `(address)`: reads memory outside the heap, at the address plus `offset`. `may_fault` is set for linear
    /// memory, where a fault is an out-of-bounds trap.
    Load {
        ty: Type,
        offset: i32,
        may_fault: bool,
    },
    /// `(address, value)`: writes memory outside the heap, at the address plus `offset`.
    Store {
        ty: Type,
        offset: i32,
        may_fault: bool,
    },
    AtomicLoad(Type),
    AtomicStore(Type),
    AtomicRmw(AtomicRmwOp, Type),
    /// `(address, expected, replacement)`
    AtomicCas(Type),
    Fence,
    /// Forces Cranelift to have computed the argument by this point.
    Anchor,
    /// Stores its argument in the stack slot with this index. The slot is not a root.
    SaveValue(u32),
    /// Loads the value that [`Op::SaveValue`] has stored in the slot with this index.
    RestoreValue(u32),
    /// `(address, byte, count)`
    MemoryFill,
    /// `(destination, source, count)`
    MemoryCopy,
    /// The address of zeroed stack memory for spilled locals and operands. Its first `root_count` words are
    /// roots.
    SpillArea {
        root_count: u32,
        size_bytes: u32,
    },

    Call(Callee),
    /// Calls a function of the runtime.
    CallBuiltin(Builtin),
    /// Records that an exception is thrown here, and returns the [`crate::ThrowSite`]. The throw itself may
    /// be a jump to a handler, which rethrows the exception if no clause matches.
    RecordThrowSite,
    /// The exception that has just been caught.
    CaughtException,
    Poll,
    /// Whether a strip continues. It stands for a bound that strip mining has yet to compute.
    StripTest,
    /// Marks the header of a bounded strip, which needs no poll.
    StripMarker,

    /// Its arguments are the values that the OSR entry at this index needs. It exists only during translation.
    OsrState(u32),
    /// Counts a speculation failure, and periodically reports one to the runtime. It may collect.
    SpeculationFailure,
    /// Holds a function's index and a feedback generation. Returns whether the function's current generation
    /// differs.
    IsStale(u32, u32),
}

impl Op {
    /// Returns the constant for the default value of `ty`, and its exact type.
    pub fn get_default_value(ty: ValType) -> (Self, ValType) {
        match ty {
            ValType::V128 => (Self::VectorConst([0; 16]), ty),
            ValType::Ref(ty) => (Self::Const(0), ValType::Ref(RefType::nullable(ty.heap.bottom()))),
            _ => (Self::Const(0), ty),
        }
    }

    /// Returns the constant that `const_op` pushes as a value of `ty`, and its exact type. Returns `None`
    /// unless `const_op` is a literal, a function or a global.
    pub fn from_const_op(module: &Module, const_op: ConstOp, ty: ValType) -> Option<(Self, ValType)> {
        Some(match (const_op, ty) {
            (ConstOp::Push(bits), ValType::V128) => (Self::VectorConst(bits.to_le_bytes()), ty),
            (ConstOp::Push(0), ValType::Ref(_)) => Self::get_default_value(ty),
            (ConstOp::Push(bits), ValType::Ref(_)) => {
                (Self::Const(bits as u64), ValType::Ref(RefType::non_null(HeapType::I31)))
            }
            (ConstOp::Push(bits), _) => (Self::Const(bits as u64), ty),
            (ConstOp::Function(index), _) => {
                let (signature, _) = module.functions[index as usize];
                (Self::SymbolAddress(Symbol::Function(index)), ValType::object(signature))
            }
            (ConstOp::Global(index), _) => match &module.globals[index as usize] {
                (_, Some(initializer))
                    if let [const_op @ (ConstOp::Push(_) | ConstOp::Function(_))] = initializer[..] =>
                {
                    Self::from_const_op(module, const_op, ty)?
                }
                (global, _) => (Self::ImmutableGlobal(index), global.value_type),
            },
            _ => return None,
        })
    }

    /// Returns the constant for the function at `index` in `table`, and its exact type, if the table is
    /// fixed.
    pub fn from_fixed_table_element(module: &Module, table: u32, index: u64) -> Option<(Self, ValType)> {
        let function = module.get_fixed_table(table)?.get(&(index as u32))?;
        Self::from_const_op(module, ConstOp::Function(*function), ValType::FUNCREF)
    }

    /// Returns whether the result depends only on the arguments, and the operation has no side effect.
    pub fn is_pure(&self) -> bool {
        match self {
            Self::Numeric { opcode, .. } => !opcode.can_trap(),
            Self::Icmp(..)
            | Self::Fcmp(..)
            | Self::Select
            | Self::Lookup(_)
            | Self::ExtractLane(..)
            | Self::InsertLane(..)
            | Self::Shuffle(_)
            | Self::TruncateToLow { .. }
            | Self::TypeTest(_)
            | Self::MakeI31
            | Self::ReadI31 { .. } => true,
            _ => self.is_constant(),
        }
    }

    /// Returns whether the operation has no arguments, and is cheaper to rematerialize than to keep live.
    pub fn is_constant(&self) -> bool {
        matches!(
            self,
            Self::Const(_) | Self::VectorConst(_) | Self::SymbolAddress(_) | Self::ImmutableGlobal(_)
        )
    }

    /// Returns whether the operation can be removed if its result is unused. Such an operation neither traps nor
    /// stores, and only [`Op::New`] among them can collect.
    pub fn is_removable(&self) -> bool {
        self.is_pure()
            || matches!(
                self,
                Self::New(_)
                    | Self::StructGet(..)
                    | Self::ArrayLength
                    | Self::ArrayGet(_)
                    | Self::FixedTableGet(_)
                    | Self::IsStale(..)
                    | Self::RestoreValue(_)
                    | Self::GlobalGet(_)
                    | Self::Load { may_fault: false, .. }
                    | Self::SpillArea { .. }
            )
    }
}
