//! Resolves the names of types and fields, from whichever module defines them.

use crate::vm::store::StoreRoots;
use std::sync::Arc;
use stillpoint_jit::module::ValidatedModule;
use stillpoint_jit::types::{Field, TypeDefinition, TypeId, TypeKind};

/// A set of modules to search for names. Holding them keeps their types in the engine's type registry, so the
/// type IDs stay valid.
#[derive(Clone, Default)]
pub(crate) struct TypeNameResolver {
    modules: Vec<Arc<ValidatedModule>>,
}

impl TypeNameResolver {
    pub fn from_stores<'a>(stores: impl IntoIterator<Item = &'a Arc<StoreRoots>>) -> Self {
        let mut modules: Vec<_> = stores.into_iter().flat_map(|store| store.list_modules()).collect();
        modules.sort_by_key(Arc::as_ptr);
        modules.dedup_by_key(|module| Arc::as_ptr(module));
        Self { modules }
    }

    pub fn from_module(module: &Arc<ValidatedModule>) -> Self {
        Self { modules: vec![module.clone()] }
    }

    /// Returns the definition of `ty`. Only the engine's internal types have none: those of exceptions, of
    /// the boxes for the host's values, and of the arrays that back tables.
    pub fn find_definition(&self, ty: TypeId) -> Option<&TypeDefinition> {
        self.modules.iter().find_map(|module| module.find_type_definition(ty))
    }

    pub fn find_specialized_class(&self, ty: TypeId) -> Option<&TypeDefinition> {
        let mut classes = self.modules.iter().flat_map(|module| module.iter_specialized_classes());
        classes.find_map(|(_, definition)| (definition.id == ty).then_some(definition))
    }

    pub fn find_declared_type_name(&self, ty: TypeId) -> Option<String> {
        self.modules.iter().find_map(|module| module.get_type_name(ty))
    }

    pub fn find_declared_field_name(&self, ty: TypeId, field_index: usize) -> Option<&str> {
        self.modules.iter().find_map(|module| module.get_field_name(ty, field_index))
    }

    /// Returns the declared name of `ty`, or else its kind and its index in its module, or else the purpose
    /// of an internal type.
    pub fn format_type_name(&self, ty: TypeId) -> String {
        if let Some(name) = self.find_declared_type_name(ty) {
            return name;
        }
        match self.modules.iter().find_map(|module| module.find_type_index(ty)) {
            Some(index) if ty.has_kind(TypeKind::Array) => format!("array#{index}"),
            Some(index) => format!("struct#{index}"),
            None if ty.has_kind(TypeKind::Exception) => "(exception)".to_owned(),
            None if ty.has_kind(TypeKind::Host) => "(host data)".to_owned(),
            None => "(table)".to_owned(),
        }
    }

    /// Returns the declared name of the field at `offset` in `ty`, or else the field's index.
    pub fn format_field_name(&self, ty: TypeId, offset: usize) -> String {
        // An exception's type is internal, and so has no definition.
        let definition = self.find_definition(ty);
        definition
            .map_or("payload".to_owned(), |definition| self.format_stored_field_name(definition, offset))
    }

    /// Like [`Self::format_field_name`], for `offset` in an object of a type that may be a specialized class.
    pub fn format_stored_field_name(&self, definition: &TypeDefinition, offset: usize) -> String {
        let is_at_offset = |field: &Field| !field.is_class_constant && field.offset as usize == offset;
        let Some(field_index) = definition.fields.iter().position(is_at_offset) else {
            return "payload".to_owned();
        };
        match self.find_declared_field_name(definition.declared_id, field_index) {
            Some(name) => name.to_owned(),
            None => field_index.to_string(),
        }
    }
}
