//! Value and field types, and their text format.

use std::fmt;

#[derive(Clone, Copy, PartialEq)]
pub enum HeapType {
    Eq,
    I31,
    /// An index into `Schema::structs`, the struct types of the generated program.
    Struct(usize),
    /// An index into [`ARRAY_ELEMENTS`].
    Array(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    I32,
    I64,
    F32,
    F64,
    /// A non-nullable reference.
    Ref(HeapType),
    Nullable(HeapType),
}

/// The root of the class hierarchy. A class is a struct that has a vtable.
pub const ROOT_CLASS: HeapType = HeapType::Struct(0);

impl Type {
    /// Returns `None` for a numeric type.
    pub fn get_heap_type(self) -> Option<HeapType> {
        match self {
            Self::Ref(heap_type) | Self::Nullable(heap_type) => Some(heap_type),
            _ => None,
        }
    }

    pub fn is_reference(self) -> bool {
        self.get_heap_type().is_some()
    }
}

/// The type of a struct field or an array element.
#[derive(Clone, Copy)]
pub struct FieldType {
    pub ty: Type,
    /// `i8` or `i16`, if the field is packed.
    pub packed_type: Option<&'static str>,
    pub is_mutable: bool,
}

impl FieldType {
    const fn new_mutable(ty: Type, packed_type: Option<&'static str>) -> Self {
        Self { ty, packed_type, is_mutable: true }
    }

    pub const fn new_immutable(ty: Type) -> Self {
        Self { ty, packed_type: None, is_mutable: false }
    }

    /// Returns the suffix of the `struct.get` or `array.get` instruction that reads this field.
    pub fn get_extension_suffix(self, is_signed: bool) -> &'static str {
        match self.packed_type {
            None => "",
            Some(_) if is_signed => "_s",
            Some(_) => "_u",
        }
    }
}

/// The index in [`ARRAY_ELEMENTS`] of the immutable array type. The root class's first field after its
/// header fields refers to such an array.
pub const CONSTANT_ARRAY_INDEX: usize = 0;

/// The element type of each array type.
pub const ARRAY_ELEMENTS: [FieldType; 8] = [
    FieldType::new_immutable(Type::I32),
    FieldType::new_mutable(Type::I32, None),
    FieldType::new_mutable(Type::I32, Some("i8")),
    FieldType::new_mutable(Type::I32, Some("i16")),
    FieldType::new_mutable(Type::I64, None),
    FieldType::new_mutable(Type::F64, None),
    FieldType::new_mutable(Type::Nullable(ROOT_CLASS), None),
    FieldType::new_mutable(Type::Nullable(HeapType::Eq), None),
];

impl fmt::Display for HeapType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Eq => f.write_str("eq"),
            Self::I31 => f.write_str("i31"),
            Self::Struct(index) => write!(f, "$s{index}"),
            Self::Array(index) => write!(f, "$a{index}"),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::I32 => f.write_str("i32"),
            Self::I64 => f.write_str("i64"),
            Self::F32 => f.write_str("f32"),
            Self::F64 => f.write_str("f64"),
            Self::Ref(heap_type) => write!(f, "(ref {heap_type})"),
            Self::Nullable(heap_type) => write!(f, "(ref null {heap_type})"),
        }
    }
}

impl fmt::Display for FieldType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let storage_type = self.packed_type.map_or(self.ty.to_string(), str::to_owned);
        if self.is_mutable { write!(f, "(mut {storage_type})") } else { f.write_str(&storage_type) }
    }
}
