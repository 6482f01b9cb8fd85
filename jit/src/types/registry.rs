//! The registry of an engine's defined types: canonicalization and subtyping.

mod lease;

pub(crate) use lease::{Specialization, TypeLease};

use crate::types::{Field, HeapType, RefType, StorageType, TypeDefinition, TypeId, TypeKind, ValType};
use lease::RecGroupTable;
use parking_lot::Mutex;
use std::ops::Index;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Acquire};
use stillpoint_gc::Heap;

/// The registry has no free type index, or the heap has no free shape.
#[derive(Debug, thiserror::Error)]
#[error("the engine has too many distinct types")]
pub(crate) struct TooManyTypes;

/// The types of an engine's modules. Equal recursion groups are stored once, so types are equal
/// exactly when their ids are. Lookups take no lock.
pub struct TypeRegistry {
    heap: Arc<Heap>,
    /// By type index: a leaked `Box` that the type's recursion group owns, or null if the index is free.
    definitions: boxcar::Vec<AtomicPtr<TypeDefinition>>,
    /// The interned recursion groups, with their reference counts.
    groups: Mutex<RecGroupTable>,
}

impl Index<TypeId> for TypeRegistry {
    type Output = TypeDefinition;

    #[inline]
    fn index(&self, id: TypeId) -> &TypeDefinition {
        // Acquire pairs with the store in `publish_definition`.
        let definition = self.definitions[id.get_index()].load(Acquire);
        // SAFETY: a definition lives as long as a module that declares it. This crate takes ids only from a
        // module that it has borrowed, and the callers of `Compiler::get_type_registry` guarantee the same.
        unsafe { definition.as_ref() }.expect("the type's module is alive")
    }
}

impl TypeRegistry {
    /// The type of the heap objects that represent the embedder's values in `externref`s. It has one `i64`
    /// field. It is the first type of every engine.
    pub const HOST_DATA: TypeId = TypeId::new(TypeKind::Host, 0);

    /// Creates a registry whose types get their shapes from `heap`. Returns a *lease*, a counted reference
    /// that keeps the registry and some of its types alive. This one holds [`Self::HOST_DATA`].
    pub(crate) fn create_with_lease(heap: Arc<Heap>) -> Result<TypeLease, TooManyTypes> {
        let registry = Self { heap, definitions: boxcar::Vec::new(), groups: Mutex::default() };
        let lease = TypeLease::new(Arc::new(registry));
        let is_mutable = false;
        let host_data =
            lease.intern_aggregate_type(TypeKind::Host, &[(StorageType::Val(ValType::I64), is_mutable)])?;
        debug_assert_eq!(host_data, Self::HOST_DATA);
        Ok(lease)
    }

    /// Returns the nearest supertype of `heap_type`, defined or abstract.
    fn get_supertype(&self, heap_type: HeapType) -> Option<HeapType> {
        match heap_type {
            HeapType::Concrete(id) if let [.., supertype, _] = self[id].ancestors[..] => {
                Some(HeapType::Concrete(supertype))
            }
            _ => heap_type.get_abstract_supertype(),
        }
    }

    /// Returns whether every object of `subtype` is also of `supertype`.
    pub fn is_heap_subtype(&self, subtype: HeapType, supertype: HeapType) -> bool {
        match (subtype, supertype) {
            _ if subtype == supertype => true,
            _ if subtype.is_bottom() => subtype.top() == supertype.top(),
            (HeapType::Concrete(subtype), HeapType::Concrete(supertype)) => {
                let supertype_depth = self[supertype].ancestors.len() - 1;
                self[subtype].ancestors.get(supertype_depth) == Some(&supertype)
            }
            _ => {
                subtype.get_abstract_supertype().is_some_and(|parent| self.is_heap_subtype(parent, supertype))
            }
        }
    }

    /// Returns whether every value of `subtype` is also of `supertype`.
    pub fn is_subtype(&self, subtype: ValType, supertype: ValType) -> bool {
        match (subtype, supertype) {
            (ValType::Ref(subtype), ValType::Ref(supertype)) => {
                (supertype.nullable || !subtype.nullable)
                    && self.is_heap_subtype(subtype.heap, supertype.heap)
            }
            _ => subtype == supertype,
        }
    }

    /// Returns the type that introduces the field at `field_index`, which is the struct type `ty` or a
    /// supertype, and the field as that type declares it. All accesses to a field are then identical,
    /// whichever subtype they name.
    pub(crate) fn find_field_declaration(&self, ty: TypeId, field_index: u32) -> Option<(TypeId, Field)> {
        self[ty].ancestors.iter().find_map(|&ancestor| {
            let field = self[ancestor].fields.get(field_index as usize)?;
            Some((ancestor, *field))
        })
    }

    /// Returns the least upper bound of `left` and `right`, which must be in the same hierarchy.
    pub(crate) fn join_types(&self, left: RefType, right: RefType) -> RefType {
        let first_candidate = if left.heap.is_bottom() { right.heap } else { left.heap };
        let mut candidates =
            std::iter::successors(Some(first_candidate), |&candidate| self.get_supertype(candidate));
        let heap = candidates
            .find(|&candidate| self.is_heap_subtype(right.heap, candidate))
            .unwrap_or(left.heap.top());
        RefType { nullable: left.nullable || right.nullable, heap }
    }

    /// Returns the greatest lower bound of `left` and `right`: the type of the values that are of both.
    pub(crate) fn meet_types(&self, left: RefType, right: RefType) -> RefType {
        let heap = if self.is_heap_subtype(left.heap, right.heap) {
            left.heap
        } else if self.is_heap_subtype(right.heap, left.heap) {
            right.heap
        } else {
            left.heap.bottom()
        };
        RefType { nullable: left.nullable && right.nullable, heap }
    }
}
