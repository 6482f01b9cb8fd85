//! A validated module. Its function bodies remain bytecode until they are compiled.

mod allocation_sites;
mod class_constants;
mod class_hierarchy;
mod constant_expressions;
mod decode;
mod fixed_tables;
mod heap_globals;
mod initializer;
mod limits;
mod names;
mod opcodes;
mod operand_budget;
mod type_converter;
mod validation;

pub use allocation_sites::{AllocationSites, FieldConstant};
pub use class_constants::SpecializedClass;
pub(crate) use class_constants::{ClassConstants, ShapeTest};
pub(crate) use class_hierarchy::ClassHierarchyAnalysis;
pub use heap_globals::HeapGlobals;
pub(crate) use initializer::ConstInitializer;
pub use limits::{MAX_MODULE_BYTES, check_module_size};

use crate::abi::ValueBits;
use crate::environment::CompilerEnvironment;
use crate::types::{FuncType, RefType, TooManyTypes, TypeId, TypeLease, ValType};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::OnceLock;
use wasmparser::{BinaryReader, MemArg, MemArgTarget, Name};

/// The reason why a binary was rejected.
#[derive(Debug, thiserror::Error)]
pub enum ModuleError {
    /// The binary is malformed, or fails validation.
    #[error("invalid module: {0}")]
    Invalid(wasmparser::BinaryReaderError),
    /// The binary is a component.
    #[error("this is a WebAssembly component; only core modules can be run")]
    Component,
    /// The module uses `try` and `catch`.
    #[error(
        "the module uses legacy exception handling (`try`, `catch`); rebuild it for WASI and exnref (Kotlin: the target `wasmWasi` and `-Xwasm-use-new-exception-proposal`; OCaml: `--enable wasi`), or convert it with `wasm-opt --translate-to-exnref`"
    )]
    LegacyExceptions,
    /// The module uses continuations.
    #[error(
        "the module uses stack switching (`cont.new`, `resume`), which is not supported; rebuild it without (OCaml: `--effects=cps`; Kotlin: leave out `-Xwasm-use-stack-switching-proposal`)"
    )]
    StackSwitching,
    /// The engine's table of types or of shapes is full.
    #[error("{TooManyTypes}")]
    TooManyTypes,
    /// The binary is larger than [`MAX_MODULE_BYTES`].
    #[error("the module is past the limit of {} GiB", limits::MAX_MODULE_BYTES >> 30)]
    TooLarge,
    /// The module's multi-value instructions push so many operands that compile time would not be linear in
    /// the module's size.
    #[error("the module is past the limit of {limit} multi-value operands for its size")]
    TooManyOperands {
        /// The maximum number of operands.
        limit: u64,
    },
    /// A function exceeds an implementation limit.
    #[error("function {function} is past the limit of {limit} {of}")]
    FunctionLimit {
        /// The function's index.
        function: u32,
        /// The maximum count.
        limit: u32,
        /// The name of what is counted.
        of: &'static str,
    },
}

impl From<TooManyTypes> for ModuleError {
    fn from(_: TooManyTypes) -> Self {
        Self::TooManyTypes
    }
}

/// The kind of an import or an export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[expect(missing_docs, reason = "named by the specification")]
pub enum ExternKind {
    Function,
    Table,
    Memory,
    Global,
    Tag,
}

/// An import or an export.
#[derive(Clone, Debug)]
pub struct ExternEntity {
    /// The name under which the entity is imported or exported.
    pub name: String,
    /// The entity's index space.
    pub kind: ExternKind,
    /// The entity's index in that space.
    pub index: u32,
}

/// The size limits of a table or a memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The initial number of elements or pages.
    pub minimum: u64,
    /// The maximum number of elements or pages.
    pub maximum: Option<u64>,
    /// Whether the index type is `i64`.
    pub is_64_bit: bool,
    /// Whether the memory is declared shared.
    pub shared: bool,
}

impl Limits {
    /// Creates the limits of an unshared table or memory whose index type is `i32`.
    pub fn new(minimum: u64, maximum: Option<u64>) -> Self {
        Self { minimum, maximum, is_64_bit: false, shared: false }
    }
}

/// The type of a table.
#[derive(Clone, Copy, Debug)]
pub struct TableType {
    /// The type of the elements.
    pub element: RefType,
    /// The size limits.
    pub limits: Limits,
    /// The type of the heap array that holds the elements.
    pub array_type: TypeId,
}

/// The type of a global.
#[derive(Clone, Copy, Debug)]
pub struct GlobalType {
    /// The type of the global's value.
    pub value_type: ValType,
    /// Whether the global may be written.
    pub mutable: bool,
}

/// The type of a tag.
#[derive(Clone, Copy, Debug)]
pub struct TagType {
    /// The function type whose parameters are the payload.
    pub signature: TypeId,
    /// The type of the tag's exception objects.
    pub exception_type: TypeId,
}

/// One operation of a constant expression, which is evaluated on a stack.
#[derive(Clone, Copy, Debug)]
pub enum ConstOp {
    /// Pushes a number, a null or an `i31ref`.
    Push(ValueBits),
    /// Pushes a global's value.
    Global(u32),
    /// Pushes a function reference.
    Function(u32),
    /// `(operation, bit_count)`: pops two integers, applies `operation`, and pushes the low `bit_count` bits.
    Arithmetic(fn(u64, u64) -> u64, u32),
    /// Replaces an `i32` with an `i31ref`.
    I31,
    /// `(type, count)`: pops `count` fields or elements, and pushes a new object. For `struct.new_default`,
    /// `count` is 0 and every field is zero.
    New(TypeId, u32),
    /// `(type, has_initial_value)`: pops a length, and the initial value if there is one. Pushes a new array.
    NewArray(TypeId, bool),
    /// Pushes a new array of bytes.
    NewBytes {
        /// The array's type, whose elements are `i8`.
        array_type: TypeId,
        /// The index of the first element in [`Module::byte_literals`].
        start: u32,
        /// The number of elements.
        length: u32,
    },
}

impl ConstOp {
    /// Returns the number of values that the operation pops.
    pub(crate) fn get_operand_count(self) -> usize {
        match self {
            Self::Push(_) | Self::Global(_) | Self::Function(_) | Self::NewBytes { .. } => 0,
            Self::I31 | Self::NewArray(_, false) => 1,
            Self::Arithmetic(..) | Self::NewArray(_, true) => 2,
            Self::New(_, count) => count as usize,
        }
    }
}

/// A constant expression.
pub type ConstExpr = smallvec::SmallVec<ConstOp, 1>;

/// What instantiation does with a segment.
#[derive(Debug)]
pub enum SegmentMode {
    /// Keeps the segment.
    Passive,
    /// Drops the segment.
    Declared,
    /// Copies the segment into the table or memory with this index, at this offset, and drops it.
    Active(u32, ConstExpr),
}

/// An element segment.
#[derive(Debug)]
pub struct ElementSegment {
    /// What instantiation does with the segment.
    pub mode: SegmentMode,
    /// The type of the heap array that holds the elements.
    pub array_type: TypeId,
    /// The initializer of each element.
    pub items: Vec<ConstExpr>,
}

/// A validated module. Each index space lists its imports first, which have no body or initializer.
#[derive(Default)]
pub struct Module {
    /// The binary.
    pub bytes: Vec<u8>,
    /// The defined types.
    pub types: Vec<TypeId>,
    /// The imports, each with the name of the module that it comes from.
    pub imports: Vec<(String, ExternEntity)>,
    /// The exports.
    pub exports: Vec<ExternEntity>,
    /// Each function's type, and the byte range of its body in the binary.
    pub functions: Vec<(TypeId, Range<usize>)>,
    /// The number of imported functions.
    pub imported_function_count: u32,
    /// The tables, each with the initializer of its elements.
    pub tables: Vec<(TableType, Option<ConstExpr>)>,
    /// The memories.
    pub memories: Vec<Limits>,
    /// The number of memories that are not imported, which are the last of `memories`.
    pub(crate) defined_memory_count: u32,
    /// The globals, each with its initializer.
    pub globals: Vec<(GlobalType, Option<ConstExpr>)>,
    /// The heap array that holds the reference globals, if the module has very many.
    pub heap_globals: Option<HeapGlobals>,
    /// The classes that the module allocates in place of declared types.
    pub(crate) class_constants: ClassConstants,
    /// The tags.
    pub tags: Vec<TagType>,
    /// The element segments.
    pub element_segments: Vec<ElementSegment>,
    /// The data segments, each with the byte range of its contents in the binary.
    pub data_segments: Vec<(SegmentMode, Range<usize>)>,
    /// The elements of every [`ConstOp::NewBytes`].
    pub byte_literals: Vec<u8>,
    /// The start function.
    pub start_function: Option<u32>,
    /// The maximum size of any linear memory, in bytes.
    pub(crate) max_memory_bytes: u64,
    /// The byte range of the `name` section's contents in the binary. Empty if there is no such section.
    name_section: Range<usize>,
    /// The byte range of the `sourceMappingURL` section's contents. Empty if there is no such section.
    source_map_section: Range<usize>,
    fixed_tables: OnceLock<Vec<Option<fixed_tables::FixedTable>>>,
    function_names: OnceLock<FxHashMap<u32, String>>,
    name_tables: OnceLock<names::NameTables>,
}

/// A decoded [`Module`], with its *lease*: a counted reference that keeps its types in the engine's registry.
pub struct ValidatedModule {
    module: Module,
    type_lease: TypeLease,
    /// The result of validation that [`Self::decode_prevalidated`] needs.
    pub allocation_sites: AllocationSites,
}

impl std::ops::Deref for ValidatedModule {
    type Target = Module;

    #[inline]
    fn deref(&self) -> &Module {
        &self.module
    }
}

impl ValidatedModule {
    /// Returns whether the module's types are in the registry of `environment`.
    pub(crate) fn is_decoded_for(&self, environment: &CompilerEnvironment) -> bool {
        std::ptr::eq(&*self.type_lease, &*environment.registry)
    }

    /// Returns the type ids and shape ids that the engine assigned to the module's types. Compiled code
    /// embeds them.
    pub fn collect_type_and_shape_ids(&self) -> Vec<u32> {
        let exception_types = self.tags.iter().map(|tag| tag.exception_type);
        let specialized_classes = self.class_constants.get_classes().iter().map(|class| class.id);
        let type_ids = self.types.iter().copied().chain(exception_types).chain(specialized_classes);
        type_ids.flat_map(|id| [id.to_tag(), self.type_lease[id].shape.to_bits()]).collect()
    }

    /// Returns the signature of `function`.
    pub fn get_function_signature(&self, function: u32) -> &FuncType {
        let (type_id, _) = self.functions[function as usize];
        &self.type_lease[type_id].signature
    }
}

impl Module {
    /// Returns the indices of the functions that have a body.
    pub fn get_defined_functions(&self) -> Range<u32> {
        self.imported_function_count..self.functions.len() as u32
    }

    /// Iterates over every constant expression that may allocate an object.
    pub(crate) fn iter_constant_expressions(&self) -> impl Iterator<Item = &ConstExpr> {
        let global_initializers = self.globals.iter().filter_map(|(_, initializer)| initializer.as_ref());
        let table_initializers = self.tables.iter().filter_map(|(_, initializer)| initializer.as_ref());
        let segment_items = self.element_segments.iter().flat_map(|segment| &segment.items);
        global_initializers.chain(table_initializers).chain(segment_items)
    }

    /// Like [`Self::iter_constant_expressions`], and in the same order.
    fn iter_constant_expressions_mut(&mut self) -> impl Iterator<Item = &mut ConstExpr> {
        let global_initializers = self.globals.iter_mut().filter_map(|(_, initializer)| initializer.as_mut());
        let table_initializers = self.tables.iter_mut().filter_map(|(_, initializer)| initializer.as_mut());
        let segment_items = self.element_segments.iter_mut().flat_map(|segment| &mut segment.items);
        global_initializers.chain(table_initializers).chain(segment_items)
    }

    /// Returns the index of the function whose body contains the bytecode `offset`.
    pub fn find_function_at(&self, offset: u32) -> u32 {
        self.functions.partition_point(|(_, body)| body.end <= offset as usize) as u32
    }

    /// Returns the name of the function at `index`: from the name section, or else from its export, or else
    /// `func[index]`.
    pub fn get_function_name(&self, index: u32) -> String {
        let names = self.function_names.get_or_init(|| {
            let mut names = self.collect_export_names(ExternKind::Function);
            for subsection in self.read_name_subsections() {
                if let Name::Function(map) = subsection {
                    names.extend(names::read_name_map(map));
                }
            }
            names
        });
        names.get(&index).cloned().unwrap_or_else(|| format!("func[{index}]"))
    }

    /// Creates a reader for the bytes of the binary in `range`.
    pub(crate) fn create_reader(&self, range: Range<usize>) -> BinaryReader<'_> {
        BinaryReader::new_features(&self.bytes[range.clone()], range.start as u64, validation::WASM_FEATURES)
    }
}

/// Returns the index of the memory that a validated instruction with `memarg` accesses.
pub(crate) fn get_memory_index(memarg: MemArg) -> u32 {
    match memarg.target {
        MemArgTarget::Memory(index) => index,
        MemArgTarget::Array(_) => unreachable!("loads from arrays do not validate"),
    }
}
