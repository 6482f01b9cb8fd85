//! Converts wasmparser's types to ours.

use super::Module;
use crate::types::{
    Field, FuncType, HeapType, RefType, StorageType, TypeDeclaration, TypeId, TypeKind, ValType,
};
use wasmparser::{self as wasm, CompositeInnerType};

impl Module {
    pub(crate) fn get_type_converter(&self) -> TypeConverter<'_> {
        TypeConverter { declared_types: &self.types, group_members: &[] }
    }
}

/// Resolves a module's type indices, and converts wasmparser's types to ours.
pub(crate) struct TypeConverter<'a> {
    /// The types of the preceding recursion groups.
    pub(super) declared_types: &'a [TypeId],
    /// The members of the recursion group that is being declared.
    pub(super) group_members: &'a [TypeId],
}

impl TypeConverter<'_> {
    fn resolve_type_index(&self, index: wasm::UnpackedIndex) -> TypeId {
        let index = index.as_module_index().expect("a binary holds only module indices") as usize;
        match self.declared_types.get(index) {
            Some(&id) => id,
            None => self.group_members[index - self.declared_types.len()],
        }
    }

    pub fn convert_heap_type(&self, ty: wasm::HeapType) -> HeapType {
        use wasm::AbstractHeapType as Abstract;
        match ty {
            wasm::HeapType::Concrete(index) | wasm::HeapType::Exact(index) => {
                HeapType::Concrete(self.resolve_type_index(index))
            }
            wasm::HeapType::Abstract { ty, .. } => match ty {
                Abstract::Any => HeapType::Any,
                Abstract::Eq => HeapType::Eq,
                Abstract::I31 => HeapType::I31,
                Abstract::Struct => HeapType::Struct,
                Abstract::Array => HeapType::Array,
                Abstract::None => HeapType::None,
                Abstract::Func => HeapType::Func,
                Abstract::NoFunc => HeapType::NoFunc,
                Abstract::Extern => HeapType::Extern,
                Abstract::NoExtern => HeapType::NoExtern,
                Abstract::Exn => HeapType::Exn,
                Abstract::NoExn => HeapType::NoExn,
                Abstract::Cont | Abstract::NoCont => unreachable!("stack switching does not validate"),
            },
        }
    }

    pub fn convert_ref_type(&self, ty: wasm::RefType) -> RefType {
        RefType { nullable: ty.is_nullable(), heap: self.convert_heap_type(ty.heap_type()) }
    }

    pub fn convert_value_type(&self, ty: wasm::ValType) -> ValType {
        match ty {
            wasm::ValType::I32 => ValType::I32,
            wasm::ValType::I64 => ValType::I64,
            wasm::ValType::F32 => ValType::F32,
            wasm::ValType::F64 => ValType::F64,
            wasm::ValType::V128 => ValType::V128,
            wasm::ValType::Ref(ty) => ValType::Ref(self.convert_ref_type(ty)),
        }
    }

    fn convert_field(&self, field: &wasm::FieldType) -> Field {
        let storage = match field.element_type {
            wasm::StorageType::I8 => StorageType::I8,
            wasm::StorageType::I16 => StorageType::I16,
            wasm::StorageType::Val(ty) => StorageType::Val(self.convert_value_type(ty)),
        };
        Field::new(storage, field.mutable)
    }

    fn convert_signature(&self, signature: &wasm::FuncType) -> FuncType {
        let params = signature.params().iter().map(|&ty| self.convert_value_type(ty));
        let results = signature.results().iter().map(|&ty| self.convert_value_type(ty));
        FuncType::new(params, results)
    }

    pub(super) fn convert_declaration(&self, ty: &wasm::SubType) -> TypeDeclaration {
        let (kind, signature, fields) = match &ty.composite_type.inner {
            CompositeInnerType::Func(ty) => (TypeKind::Func, self.convert_signature(ty), &[][..]),
            CompositeInnerType::Struct(ty) => (TypeKind::Struct, FuncType::default(), &ty.fields[..]),
            CompositeInnerType::Array(ty) => {
                (TypeKind::Array, FuncType::default(), std::slice::from_ref(&ty.0))
            }
            CompositeInnerType::Cont(_) => unreachable!("stack switching does not validate"),
        };
        let supertype = ty.supertype_idxs.first().map(|index| self.resolve_type_index(index.unpack()));
        let fields = fields.iter().map(|field| self.convert_field(field)).collect();
        TypeDeclaration { kind, is_final: ty.is_final, supertype, signature, fields }
    }
}
