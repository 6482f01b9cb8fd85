//! The interface between compiled code and the runtime.
//!
//! One register always points at the running thread's [`ThreadContext`]. There is no instance register:
//! each instance links its own copy of the code, in which every [`Symbol`] is resolved for that instance.
//!
//! Nothing is passed on the stack. Arguments and results that do not fit in registers go through
//! [`ThreadContext::argument_buffer`], so a tail call never moves a frame, and one trampoline serves every
//! function type.

use crate::types::{TypeId, ValType};
use cranelift_codegen::ir::{self as clif, AbiParam, TrapCode, types};
use cranelift_codegen::isa::CallConv;
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use stillpoint_gc::Mutator;

/// The size of a Wasm page.
pub const WASM_PAGE_BYTES: u64 = 1 << 16;
/// Exceeds the sum of any 32-bit index and any 32-bit offset.
const MEMORY32_RESERVATION_BYTES: u64 = 8 << 30;
/// The maximum number of parameters or results of a function.
pub const ARGUMENT_BUFFER_SLOTS: usize = 1000;

/// The bits of any value: a number in the low bytes, or a reference in the low word.
pub type ValueBits = u128;

/// The part of a thread's state that compiled code uses.
#[repr(C)]
pub struct ThreadContext {
    /// Holds an address. A poll reads this word and then loads from that address, which faults if the poll is
    /// armed. With [`crate::PollKind::Flag`], a poll instead tests this word, and zero arms it.
    pub poll_word: AtomicUsize,
    /// The value that `poll_word` has while it is armed. The loops of stale code poll through this word.
    pub armed_poll_word: usize,
    /// The exception that is propagating to a handler. A `throw` or a `throw_ref` first stores its
    /// [`crate::ThrowSite`] here, whose low bit is set, unlike that of a reference.
    pub exception: Cell<usize>,
    /// The address that thunks jump to in order to enter the runtime.
    pub runtime_entry: usize,
    /// The [`Builtin`] that the last thunk requested.
    pub requested_builtin: Cell<u32>,
    /// The number of speculation failures that remain before one is reported to the runtime.
    pub speculation_failure_budget: Cell<i32>,
    /// The address of the slot that the write barrier's slow path is called for.
    pub barrier_slot: Cell<usize>,
    /// The reference that is about to be stored in `barrier_slot`.
    pub barrier_value: Cell<usize>,
    /// The heap's state for this thread.
    pub mutator: Mutator,
    /// The arguments and results that do not fit in registers, and those of builtins.
    pub argument_buffer: [Cell<ValueBits>; ARGUMENT_BUFFER_SLOTS],
}

/// The target of a function reference. It lives outside the heap.
#[repr(C)]
pub struct FuncRecord {
    /// An object header, so that a cast tests a function in the same way as an object.
    pub header: usize,
    /// The address that calls jump to. Initially it is a stub that requests [`Builtin::Enter`].
    pub code_address: AtomicUsize,
    /// The function's type.
    pub ty: TypeId,
    /// The function's index in its module.
    pub function_index: u32,
    /// The address of the runtime's state for the instance that contains this record.
    pub owner: usize,
}

/// A table or an element segment. Its elements are an array in the heap, which may be longer than `size`.
///
/// Growth stores `elements` before `size`, and compiled code loads them in the opposite order, so no
/// racing thread can index past the end of an array.
#[derive(Default)]
#[repr(C)]
pub struct TableRecord {
    /// The number of elements.
    pub size: AtomicU64,
    /// The reference to the array. It is a root.
    pub elements: AtomicUsize,
}

/// An address that depends on the instance or on the process. Compiled code embeds no other address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Symbol {
    /// A function's entry point.
    Code(u32),
    /// A function's [`FuncRecord`].
    Function(u32),
    /// A global's [`ValueBits`]. Unless the global is in the heap, they are in a [`crate::NearBox`].
    Global(u32),
    /// A table's [`TableRecord`], which is in a [`crate::NearBox`].
    Table(u32),
    /// An element segment's [`TableRecord`].
    Segment(u32),
    /// A memory's first byte. Memories never move.
    MemoryBase(u32),
    /// A memory's size in bytes, as a `u64`.
    MemorySize(u32),
    /// Not an address: the offset in a memory's reservation at which its final guard page begins.
    MemoryAddressableBytes(u32),
    /// The value to add to a specialized class's shape ID to get the address of its row in the class table.
    ClassTable,
    /// An address that identifies a tag.
    Tag(u32),
    /// The instance, which builtins take as an argument.
    Instance,
    /// The counters of a function's [`crate::FunctionFeedback`].
    Counters(u32),
    /// An engine-wide address.
    Engine(ExternalReference),
    /// A stub's entry point.
    Stub(Stub),
    /// The entry point of a builtin's thunk.
    Thunk(Builtin),
}

/// An address that is the same for all of an engine's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "they are fields of `FastPaths` and of `LeafCalls`")]
pub enum ExternalReference {
    /// The table of shapes.
    Shapes,
    /// The value to add to a slot's address, divided by the card size, to get the address of its card.
    CardBias,
    /// A word that points to the mark bitmap while the barrier shades overwritten references, and is zero
    /// otherwise.
    OverwrittenMarks,
    /// A word that points to the bitmap of the fields that are already in the field log.
    LoggedFields,
    CopyBytes,
    CopyWords,
    CopyReferences,
    Fill,
    FillReferences,
}

/// Code that all of an engine's functions share. Each stub is declared after those that it calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::VariantArray, Serialize, Deserialize)]
pub enum Stub {
    /// The part of [`Stub::Barrier`] that calls the collector's barrier function.
    BarrierCall,
    /// The write barrier's slow path, after the inline test of the store filter. It preserves every register.
    Barrier,
    /// `(slots, function, table index, receiver)`: records `function`, the target of an indirect call, in
    /// `slots`, that call's hash table. The *receiver* is the call's first argument if that has a struct type,
    /// and otherwise `function`.
    RecordCallTarget,
    /// Decrements [`ThreadContext::speculation_failure_budget`], and calls
    /// [`Builtin::ReportSpeculationFailures`] if the result is negative.
    CountSpeculationFailure,
    /// `(bytes) -> address`: allocates memory. It may collect.
    Allocate,
}

impl Stub {
    pub(crate) fn build_signature(self) -> clif::Signature {
        let (param_count, return_count) = match self {
            Self::BarrierCall | Self::Barrier => return clif::Signature::new(CallConv::PreserveAll),
            Self::CountSpeculationFailure => (0, 0),
            Self::RecordCallTarget => (4, 0),
            Self::Allocate => (1, 1),
        };
        let word = AbiParam::new(types::I64);
        clif::Signature {
            params: vec![word; param_count],
            returns: vec![word; return_count],
            call_conv: CallConv::Tail,
        }
    }
}

/// A call into the runtime. Unless its variant states otherwise, a builtin preserves every register, passes
/// its arguments and result in [`ThreadContext::argument_buffer`], and may collect.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, strum::FromRepr, strum::VariantArray, Serialize, Deserialize,
)]
#[repr(u32)]
pub enum Builtin {
    /// Runs a function that has no compiled code. Its arguments are still in their registers.
    Enter,
    /// Like [`Builtin::Enter`], for a host function that has no argument in a vector register.
    CallHost,
    /// Handles a poll that was armed.
    Safepoint,
    /// `(instance, function, OSR entry) -> address of the optimized code to continue in, or 0 if not ready`.
    /// Baseline code calls it when a tiering budget runs out.
    TierUp,
    /// `(instance, function, OSR entry) -> address of the code to continue in`. Optimized code calls it to
    /// transfer a loop to the best available code, which is compiled first if there is none.
    LinkOsrEntry,
    /// Reports that a speculation failure in the calling code has exhausted `speculation_failure_budget`.
    ReportSpeculationFailures,
    /// Flushes the thread's queue of shaded objects. It is not a safepoint.
    FlushBarrierBuffers,
    /// Handles a return into a frame beyond the stack's watermark. It is not a safepoint.
    Watermark,
    /// `(bytes) -> address`
    Allocate,
    /// The slow path of [`Stub::Allocate`], with that stub's signature.
    AllocateForStub,
    /// `(exception)`; does not return.
    Throw,
    /// `(type, value, length) -> array`
    ArrayNew,
    /// `(array, index, value, count)`
    ArrayFill,
    /// `(destination, destination index, source, source index, count)`
    ArrayCopy,
    /// `(instance, segment, type, offset, count) -> array`
    ArrayNewData,
    /// `(instance, segment, array, index, offset, count)`
    ArrayInitData,
    /// `(instance, segment)`
    DataDrop,
    /// `(instance, table, value, count) -> old size or -1`
    TableGrow,
    /// `(instance, memory, pages) -> old pages or -1`
    MemoryGrow,
    /// `(instance, segment, address, offset, count)`
    MemoryInit,
    /// `(address, byte, count)`
    MemoryFill,
    /// `(destination, source, count)`
    MemoryCopy,
    /// `(instance, memory, address, expected, timeout) -> outcome`
    Wait32,
    /// Like [`Builtin::Wait32`], for a 64-bit word.
    Wait64,
    /// `(instance, memory, address, count) -> number of woken threads`
    Notify,
    /// `(new object, or 0 after a store)`. Reports a step of the program for a replay.
    RecordStep,
}

/// The runtime's functions for short bulk operations. They are called directly and never collect.
#[derive(Clone, Copy)]
pub struct LeafCalls {
    /// `(destination, source, bytes)`
    pub copy_bytes: unsafe extern "C" fn(usize, usize, usize),
    /// `(destination, source, bytes)`, in whole words.
    pub copy_words: unsafe extern "C" fn(usize, usize, usize),
    /// `(destination, source, bytes, context)`, with the write barrier. It returns `false`, and stores
    /// nothing, if the thread's field log buffer is full. The caller then uses the builtin instead.
    pub copy_references: unsafe extern "C" fn(usize, usize, usize, &ThreadContext) -> bool,
    /// `(destination, value, bytes, element size)`
    pub fill: unsafe extern "C" fn(usize, u64, usize, usize),
    /// `(destination, value, bytes, context)`, with the same barrier and result as `copy_references`.
    pub fill_references: unsafe extern "C" fn(usize, u64, usize, &ThreadContext) -> bool,
}

/// The location in which an argument or a result is passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueLocation {
    /// The integer register with this index, among those for arguments or for results.
    Integer(usize),
    /// The vector register with this index.
    Vector(usize),
    /// The slot with this index in [`ThreadContext::argument_buffer`].
    Buffer(usize),
}

/// The number of integer and vector registers that pass arguments, or that pass results.
#[derive(Clone, Copy)]
pub struct AbiRegisters {
    integer_count: usize,
    vector_count: usize,
}

impl AbiRegisters {
    /// The registers for arguments.
    pub const ARGUMENTS: Self = Self { integer_count: 6, vector_count: 8 };
    /// The registers for results.
    pub const RESULTS: Self = Self { integer_count: 2, vector_count: 2 };

    /// Returns a function that assigns the next free location to each value of a signature, in order.
    #[inline]
    pub fn create_location_assigner(self) -> impl FnMut(ValType) -> ValueLocation {
        let mut used_integer_registers = 0;
        let mut used_vector_registers = 0;
        let mut used_buffer_slots = 0;
        move |ty| match ty {
            ValType::F32 | ValType::F64 | ValType::V128 if used_vector_registers < self.vector_count => {
                used_vector_registers += 1;
                ValueLocation::Vector(used_vector_registers - 1)
            }
            ValType::I32 | ValType::I64 | ValType::Ref(_) if used_integer_registers < self.integer_count => {
                used_integer_registers += 1;
                ValueLocation::Integer(used_integer_registers - 1)
            }
            _ => {
                used_buffer_slots += 1;
                ValueLocation::Buffer(used_buffer_slots - 1)
            }
        }
    }
}

/// The reason why Wasm code stopped. The messages are the specification's.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error, strum::FromRepr, Serialize, Deserialize,
)]
#[repr(u8)]
#[expect(missing_docs, reason = "the messages describe them")]
pub enum Trap {
    #[error("unreachable executed")]
    Unreachable = 1,
    #[error("call stack exhausted")]
    StackOverflow,
    #[error("out of bounds memory access")]
    MemoryOutOfBounds,
    #[error("unaligned atomic")]
    UnalignedAtomic,
    #[error("expected shared memory")]
    UnsharedWait,
    #[error("out of bounds table access")]
    TableOutOfBounds,
    #[error("out of bounds array access")]
    ArrayOutOfBounds,
    #[error("undefined element: the index is past the table's end")]
    UndefinedElement,
    #[error("uninitialized element")]
    UninitializedElement,
    #[error("indirect call type mismatch")]
    BadSignature,
    #[error("integer overflow")]
    IntegerOverflow,
    #[error("integer divide by zero")]
    DivisionByZero,
    #[error("invalid conversion to integer")]
    BadConversion,
    #[error("null reference")]
    NullReference,
    #[error("null structure reference")]
    NullStruct,
    #[error("null array reference")]
    NullArray,
    #[error("null function reference")]
    NullFunction,
    #[error("null i31 reference")]
    NullI31,
    #[error("null exception reference")]
    NullException,
    #[error("cast failure")]
    CastFailure,
    #[error("out of memory")]
    OutOfMemory,
    #[error("interrupted")]
    Interrupt,
}

impl Trap {
    pub(crate) fn to_trap_code(self) -> TrapCode {
        TrapCode::unwrap_user(self as u8)
    }

    pub(crate) fn from_trap_code(code: TrapCode) -> Self {
        match code {
            TrapCode::INTEGER_OVERFLOW => Self::IntegerOverflow,
            TrapCode::INTEGER_DIVISION_BY_ZERO => Self::DivisionByZero,
            TrapCode::BAD_CONVERSION_TO_INTEGER => Self::BadConversion,
            TrapCode::STACK_OVERFLOW => Self::StackOverflow,
            TrapCode::HEAP_OUT_OF_BOUNDS => Self::MemoryOutOfBounds,
            _ => Self::from_repr(code.as_raw().get()).expect("user codes come from `Trap::to_trap_code`"),
        }
    }
}

/// Returns the `i31ref` that holds the low 31 bits of `value`.
#[inline]
pub fn tag_i31(value: u32) -> usize {
    (value << 1 | 1) as usize
}

/// Returns the bytes of address space that the runtime reserves for a memory of at most `max_memory_bytes`,
/// before its final guard page. Also returns whether compiled code needs an explicit bounds check to ensure
/// that every access begins within those bytes.
pub fn compute_memory_reservation(max_memory_bytes: u64, is_memory64: bool) -> (u64, bool) {
    if is_memory64 || max_memory_bytes < MEMORY32_RESERVATION_BYTES {
        (max_memory_bytes, true)
    } else {
        (MEMORY32_RESERVATION_BYTES, false)
    }
}
