//! Wasm's types. A defined type has the same [`TypeId`] in every module of an engine.

mod layout;
mod registry;

pub(crate) use layout::MAX_CLASS_CONSTANTS;
pub use registry::TypeRegistry;
pub(crate) use registry::{Specialization, TooManyTypes, TypeLease};

use std::fmt;
use std::sync::Arc;
use stillpoint_gc::{OBJECT_ALIGNMENT, REFERENCE_BYTES, ShapeId};

/// The kind of a defined type. Each kind has its own bit, so that compiled code can test for several at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum TypeKind {
    /// A function.
    Func = 1 << 27,
    /// A struct.
    Struct = 1 << 28,
    /// An array.
    Array = 1 << 29,
    /// An exception: the address that identifies its Wasm exception tag, and then its payload, laid out as a
    /// struct.
    Exception = 1 << 30,
    /// A heap object that represents a value of the embedder, for an `externref`.
    Host = 1 << 31,
}

/// A defined type: its kind in the high bits, and its index in the engine's registry in the low bits. The
/// collector stores the same value in the type's shape as an opaque *tag* (unrelated to Wasm's exception
/// tags), by which an object's type is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TypeId(u32);

impl TypeId {
    /// The exclusive upper bound of indices: the lowest bit that a [`TypeKind`] uses.
    pub(crate) const INDEX_LIMIT: usize = TypeKind::Func as usize;

    pub(crate) const fn new(kind: TypeKind, index: usize) -> Self {
        debug_assert!(index < Self::INDEX_LIMIT);
        Self(kind as u32 | index as u32)
    }

    /// Returns a placeholder, without a kind, for the member at `index` of a recursion group that is being
    /// interned.
    pub(crate) fn from_group_index(index: usize) -> Self {
        Self(index as u32)
    }

    /// Returns the type whose shape has `tag`.
    pub fn from_tag(tag: u32) -> Self {
        Self(tag)
    }

    pub(crate) fn to_tag(self) -> u32 {
        self.0
    }

    pub(crate) fn get_index(self) -> usize {
        self.0 as usize % Self::INDEX_LIMIT
    }

    /// Returns whether the type is of `kind`.
    pub fn has_kind(self, kind: TypeKind) -> bool {
        self.0 & kind as u32 != 0
    }
}

/// The type of a reference's target. The variant names are the specification's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[expect(missing_docs, reason = "named by the specification")]
pub enum HeapType {
    Any,
    Eq,
    I31,
    Struct,
    Array,
    None,
    Func,
    NoFunc,
    Extern,
    NoExtern,
    Exn,
    NoExn,
    #[strum(to_string = "$defined")]
    Concrete(TypeId),
}

impl HeapType {
    /// Returns the nearest abstract supertype. A top type has none, and a bottom type has no unique one.
    pub(crate) fn get_abstract_supertype(self) -> Option<Self> {
        match self {
            Self::Concrete(id) if id.has_kind(TypeKind::Func) => Some(Self::Func),
            Self::Concrete(id) if id.has_kind(TypeKind::Struct) => Some(Self::Struct),
            Self::Concrete(id) if id.has_kind(TypeKind::Array) => Some(Self::Array),
            Self::Concrete(id) if id.has_kind(TypeKind::Exception) => Some(Self::Exn),
            Self::Concrete(_) | Self::Eq => Some(Self::Any),
            Self::I31 | Self::Struct | Self::Array => Some(Self::Eq),
            _ => None,
        }
    }

    /// Returns the top type of this type's hierarchy.
    pub fn top(self) -> Self {
        match self {
            Self::None => Self::Any,
            Self::NoFunc => Self::Func,
            Self::NoExtern => Self::Extern,
            Self::NoExn => Self::Exn,
            _ => self.get_abstract_supertype().map_or(self, Self::top),
        }
    }

    /// Returns the bottom type of this type's hierarchy.
    pub fn bottom(self) -> Self {
        match self.top() {
            Self::Func => Self::NoFunc,
            Self::Extern => Self::NoExtern,
            Self::Exn => Self::NoExn,
            _ => Self::None,
        }
    }

    pub(crate) fn is_bottom(self) -> bool {
        matches!(self, Self::None | Self::NoFunc | Self::NoExtern | Self::NoExn)
    }

    pub(crate) fn can_hold_i31(self) -> bool {
        matches!(self, Self::Any | Self::Eq | Self::I31 | Self::Extern)
    }
}

/// The type of a reference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RefType {
    /// Whether the reference may be null.
    pub nullable: bool,
    /// The type of the reference's target.
    pub heap: HeapType,
}

impl RefType {
    /// `(ref null heap)`.
    pub const fn nullable(heap: HeapType) -> Self {
        Self { nullable: true, heap }
    }

    /// `(ref heap)`.
    pub const fn non_null(heap: HeapType) -> Self {
        Self { nullable: false, heap }
    }
}

/// The type of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "named by the specification")]
pub enum ValType {
    I32,
    I64,
    F32,
    F64,
    V128,
    Ref(RefType),
}

impl ValType {
    /// `funcref`.
    pub const FUNCREF: Self = Self::Ref(RefType::nullable(HeapType::Func));
    /// `anyref`.
    pub const ANYREF: Self = Self::Ref(RefType::nullable(HeapType::Any));
    /// `externref`.
    pub const EXTERNREF: Self = Self::Ref(RefType::nullable(HeapType::Extern));

    /// Returns the type of a non-null reference to the defined type `id`.
    pub const fn object(id: TypeId) -> Self {
        Self::Ref(RefType::non_null(HeapType::Concrete(id)))
    }

    /// Returns whether the collector must trace values of this type. Functions live outside the heap.
    pub fn is_traced(self) -> bool {
        let Self::Ref(RefType { heap, .. }) = self else { return false };
        !heap.is_bottom() && heap != HeapType::I31 && heap.top() != HeapType::Func
    }

    /// Returns the size of a value, in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
            Self::Ref(_) => REFERENCE_BYTES,
            Self::V128 => 16,
        }
    }
}

impl fmt::Display for ValType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ref(RefType { nullable, heap }) => {
                write!(f, "(ref {}{heap})", if *nullable { "null " } else { "" })
            }
            _ => f.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}

/// How a field or an element is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StorageType {
    /// The low 8 bits of an `i32`.
    I8,
    /// The low 16 bits of an `i32`.
    I16,
    /// An unpacked value.
    Val(ValType),
}

impl StorageType {
    /// Returns the type of the values that are read and written.
    pub fn to_unpacked_type(self) -> ValType {
        if let Self::Val(ty) = self { ty } else { ValType::I32 }
    }

    /// Returns the size of a field or an element of this type.
    pub fn get_size_bytes(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::I16 => 2,
            Self::Val(ty) => ty.size(),
        }
    }
}

/// A struct's field, or the elements of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    /// The type of the stored value.
    pub storage: StorageType,
    /// Whether the field may be written after allocation.
    pub mutable: bool,
    /// Whether the field is a *class constant*: stored once for all objects of a class, in the class's row of
    /// the instance's class table.
    pub is_class_constant: bool,
    /// The field's position in its struct's declaration, or 0 for an array's elements.
    pub index: u16,
    /// The byte offset of the field, or of the first element, in the object or in the class's row.
    pub offset: u32,
}

impl Field {
    /// Creates a field whose index and offset are not assigned yet.
    pub(crate) fn new(storage: StorageType, mutable: bool) -> Self {
        Self { storage, mutable, is_class_constant: false, index: 0, offset: 0 }
    }
}

/// The type of a function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FuncType {
    /// The parameter types.
    pub params: Vec<ValType>,
    /// The result types.
    pub results: Vec<ValType>,
}

impl FuncType {
    /// Creates the type of a function from `params` to `results`.
    pub fn new(
        params: impl IntoIterator<Item = ValType>,
        results: impl IntoIterator<Item = ValType>,
    ) -> Self {
        Self { params: params.into_iter().collect(), results: results.into_iter().collect() }
    }
}

impl fmt::Display for FuncType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let format_list =
            |types: &[ValType]| types.iter().map(ValType::to_string).collect::<Vec<_>>().join(", ");
        write!(f, "({}) -> ({})", format_list(&self.params), format_list(&self.results))
    }
}

/// A type as a module declares it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TypeDeclaration {
    pub kind: TypeKind,
    pub is_final: bool,
    pub supertype: Option<TypeId>,
    pub signature: FuncType,
    /// The fields, whose offsets are not assigned yet.
    pub fields: Vec<Field>,
}

/// A defined type, with its layout.
#[derive(Debug)]
pub struct TypeDefinition {
    /// The type's id.
    pub id: TypeId,
    /// The type that the program declares. It is `id`, unless this is a *specialized class*: a final subtype of
    /// the declared type, which one module allocates in its place, with a layout that has class constants.
    pub declared_id: TypeId,
    /// The shape in the headers of the type's objects.
    pub shape: ShapeId,
    /// Whether the type can have no subtypes.
    pub is_final: bool,
    /// The supertypes, root first, followed by the type itself.
    pub ancestors: Vec<TypeId>,
    /// A function's parameters and results. Empty for a struct or an array.
    pub signature: FuncType,
    /// A struct's fields, or one entry for an array's elements.
    pub fields: Arc<[Field]>,
    /// The size of a struct, or of an empty array.
    pub base_size_bytes: usize,
}

impl TypeDefinition {
    /// Returns the struct field or array element at `index`.
    pub fn get_member(&self, index: usize) -> Field {
        if !self.id.has_kind(TypeKind::Array) {
            return self.fields[index];
        }
        let first_element = self.fields[0];
        let element_offset = index * first_element.storage.get_size_bytes();
        Field { offset: first_element.offset + element_offset as u32, ..first_element }
    }

    /// Returns the index of the struct field that matches `field`. When the optimizer folds a load in
    /// unreachable code, `field` may belong to an unrelated type. So a match needs a compatible storage type
    /// as well as an equal index.
    pub(crate) fn find_field_index(&self, field: Field) -> Option<usize> {
        if self.id.has_kind(TypeKind::Array) {
            return None;
        }
        let is_compatible = |storage: StorageType| match (storage, field.storage) {
            (StorageType::Val(ValType::Ref(declared)), StorageType::Val(ValType::Ref(accessed))) => {
                declared.heap.top() == accessed.heap.top()
            }
            (declared, accessed) => declared == accessed,
        };
        let index = usize::from(field.index);
        is_compatible(self.fields.get(index)?.storage).then_some(index)
    }

    /// Returns the size in bytes of an object with `length` elements. `length` is 0 for a struct.
    pub fn get_object_size(&self, length: usize) -> usize {
        let elements_bytes = if self.id.has_kind(TypeKind::Array) {
            length * self.fields[0].storage.get_size_bytes()
        } else {
            0
        };
        (self.base_size_bytes + elements_bytes).next_multiple_of(OBJECT_ALIGNMENT)
    }
}

/// The fields that precede an exception's payload: the address of its Wasm exception tag, and a
/// [`crate::ThrowSite`], which identifies the instruction that created it.
pub const EXCEPTION_HEADER_FIELDS: [ValType; 2] = [ValType::I64, ValType::I64];
