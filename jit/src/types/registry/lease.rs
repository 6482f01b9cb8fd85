//! Interns recursion groups in the registry, and frees each group when the last *lease* on it is dropped. A
//! lease is a counted reference to a set of groups, and each module owns one.
//!
//! A group refers only to groups that precede it in its module. So a lease that holds a group also holds
//! every group that it refers to. A module's specialized classes are not interned: its lease alone owns them.

use super::{TooManyTypes, TypeRegistry};
use crate::types::layout::compute_layout;
use crate::types::{
    EXCEPTION_HEADER_FIELDS, Field, FuncType, RefType, StorageType, TypeDeclaration, TypeDefinition, TypeId,
    TypeKind, ValType,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Relaxed, Release};
use stillpoint_gc::ShapeDescriptor;

/// A recursion group's declarations, in which a reference to one of the group's own members is a placeholder
/// id: that member's index in the group. Equal groups therefore have equal keys.
type RecGroupKey = Arc<[TypeDeclaration]>;

struct InternedGroup {
    member_ids: Vec<TypeId>,
    lease_count: usize,
}

#[derive(Default)]
pub(super) struct RecGroupTable {
    interned_groups: FxHashMap<RecGroupKey, InternedGroup>,
    /// The indices of freed types, for reuse.
    free_indices: Vec<usize>,
}

/// A request for specialized classes of one struct type, which all have the same layout.
pub(crate) struct Specialization {
    pub declared_type: TypeId,
    /// The declared type's fields, with `is_class_constant` set on some.
    pub fields: Vec<Field>,
    pub class_count: usize,
}

/// A counted reference to some of a registry's recursion groups, which keeps their types defined.
pub(crate) struct TypeLease {
    registry: Arc<TypeRegistry>,
    groups: Mutex<Vec<RecGroupKey>>,
    specialized_classes: Vec<TypeId>,
}

impl Deref for TypeLease {
    type Target = TypeRegistry;

    #[inline]
    fn deref(&self) -> &TypeRegistry {
        &self.registry
    }
}

impl TypeLease {
    pub(super) fn new(registry: Arc<TypeRegistry>) -> Self {
        Self { registry, groups: Mutex::default(), specialized_classes: Vec::new() }
    }

    /// Creates an empty lease on the same registry.
    pub fn create_empty_lease(&self) -> Self {
        Self::new(self.registry.clone())
    }

    /// Finds or adds a recursion group of `member_count` types, leases it, and returns the ids of its
    /// members. `declare` returns the group's declarations, given the ids to use for references to its own
    /// members.
    pub fn intern_group(
        &self,
        declare: impl Fn(&[TypeId]) -> Vec<TypeDeclaration>,
        member_count: usize,
    ) -> Result<Vec<TypeId>, TooManyTypes> {
        let placeholder_ids: Vec<_> = (0..member_count).map(TypeId::from_group_index).collect();
        let key = RecGroupKey::from(declare(&placeholder_ids));
        let mut table = self.registry.groups.lock();
        let RecGroupTable { interned_groups, free_indices } = &mut *table;
        // A group can have thousands of members, so its key is hashed only once.
        let mut entry = match interned_groups.entry(key) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => {
                let member_ids = self.registry.add_group(free_indices, entry.key(), declare)?;
                entry.insert_entry(InternedGroup { member_ids, lease_count: 0 })
            }
        };
        entry.get_mut().lease_count += 1;
        self.groups.lock().push(entry.key().clone());
        Ok(entry.get().member_ids.clone())
    }

    /// Interns the final type of `kind` that has `fields`, each a storage type and its mutability.
    pub fn intern_aggregate_type(
        &self,
        kind: TypeKind,
        fields: &[(StorageType, bool)],
    ) -> Result<TypeId, TooManyTypes> {
        let fields = fields.iter().map(|&(storage, mutable)| Field::new(storage, mutable)).collect();
        let declaration =
            TypeDeclaration { kind, is_final: true, supertype: None, signature: FuncType::default(), fields };
        let member_ids = self.intern_group(|_| vec![declaration.clone()], 1)?;
        Ok(member_ids[0])
    }

    /// Interns the type of the exceptions that carry `payload`.
    pub fn intern_exception_type(&self, payload: &[ValType]) -> Result<TypeId, TooManyTypes> {
        let is_mutable = false;
        let fields: Vec<_> = EXCEPTION_HEADER_FIELDS
            .iter()
            .chain(payload)
            .map(|&ty| (StorageType::Val(ty), is_mutable))
            .collect();
        self.intern_aggregate_type(TypeKind::Exception, &fields)
    }

    /// Interns the type of the array that holds the elements of a table or an element segment.
    pub fn intern_table_array_type(&self, element: RefType) -> Result<TypeId, TooManyTypes> {
        let storage = StorageType::Val(ValType::Ref(RefType::nullable(element.heap)));
        let is_mutable = true;
        self.intern_aggregate_type(TypeKind::Array, &[(storage, is_mutable)])
    }

    /// Defines the classes that `specializations` request, with adjacent shapes in that order, and returns them.
    /// This lease must hold the declared types.
    pub fn define_specialized_classes(
        &mut self,
        mut specializations: Vec<Specialization>,
    ) -> Result<&[TypeId], TooManyTypes> {
        debug_assert!(self.specialized_classes.is_empty());
        let registry = &*self.registry;
        let layouts: Vec<_> = specializations
            .iter_mut()
            .map(|specialization| compute_layout(TypeKind::Struct, &mut specialization.fields))
            .collect();
        let mut table = registry.groups.lock();
        let mut descriptors = Vec::new();
        for (specialization, (_, layout)) in specializations.iter().zip(&layouts) {
            let parent = Some(registry[specialization.declared_type].shape);
            for _ in 0..specialization.class_count {
                let id = registry.allocate_id(TypeKind::Struct, &mut table.free_indices)?;
                self.specialized_classes.push(id);
                descriptors.push(ShapeDescriptor { layout, parent, tag: id.to_tag() });
            }
        }
        let shapes = registry.heap.define_shapes(&descriptors).ok_or(TooManyTypes)?;
        let mut ids_and_shapes = self.specialized_classes.iter().copied().zip(shapes);
        for (specialization, &(base_size_bytes, _)) in specializations.into_iter().zip(&layouts) {
            let declared_id = specialization.declared_type;
            let fields = Arc::<[Field]>::from(specialization.fields);
            for (id, shape) in ids_and_shapes.by_ref().take(specialization.class_count) {
                registry.publish_definition(TypeDefinition {
                    id,
                    declared_id,
                    shape,
                    is_final: true,
                    ancestors: [&registry[declared_id].ancestors[..], &[id]].concat(),
                    signature: FuncType::default(),
                    fields: fields.clone(),
                    base_size_bytes,
                });
            }
        }
        Ok(&self.specialized_classes)
    }
}

impl Drop for TypeLease {
    fn drop(&mut self) {
        let mut table = self.registry.groups.lock();
        self.registry.free_types(&mut table.free_indices, &self.specialized_classes);
        for key in self.groups.get_mut().drain(..) {
            let group = table.interned_groups.get_mut(&key).expect("a leased group is interned");
            group.lease_count -= 1;
            if group.lease_count == 0
                && let Some(group) = table.interned_groups.remove(&key)
            {
                self.registry.free_types(&mut table.free_indices, &group.member_ids);
            }
        }
    }
}

impl TypeRegistry {
    /// Allocates an id for each member of the group `key`, and defines the members. On failure it frees them
    /// all.
    fn add_group(
        &self,
        free_indices: &mut Vec<usize>,
        key: &[TypeDeclaration],
        declare: impl Fn(&[TypeId]) -> Vec<TypeDeclaration>,
    ) -> Result<Vec<TypeId>, TooManyTypes> {
        let member_ids: Vec<_> =
            key.iter().map(|member| self.allocate_id(member.kind, free_indices)).collect::<Result<_, _>>()?;
        for (&id, declaration) in member_ids.iter().zip(declare(&member_ids)) {
            if let Err(error) = self.define_type(id, declaration) {
                self.free_types(free_indices, &member_ids);
                return Err(error);
            }
        }
        Ok(member_ids)
    }

    fn allocate_id(&self, kind: TypeKind, free_indices: &mut Vec<usize>) -> Result<TypeId, TooManyTypes> {
        let index = match free_indices.pop() {
            Some(index) => index,
            None if self.definitions.count() < TypeId::INDEX_LIMIT => {
                self.definitions.push(AtomicPtr::new(null_mut()))
            }
            None => return Err(TooManyTypes),
        };
        Ok(TypeId::new(kind, index))
    }

    /// Lays out `declaration`, defines its shape in the heap, and publishes it as the definition of `id`.
    fn define_type(&self, id: TypeId, declaration: TypeDeclaration) -> Result<(), TooManyTypes> {
        let TypeDeclaration { kind, is_final, supertype, signature, mut fields } = declaration;
        let (base_size_bytes, layout) = compute_layout(kind, &mut fields);
        let supertype = supertype.map(|supertype_id| &self[supertype_id]);
        let parent = supertype.map(|supertype| supertype.shape);
        let descriptor = ShapeDescriptor { layout: &layout, parent, tag: id.to_tag() };
        let shapes = self.heap.define_shapes(&[descriptor]).ok_or(TooManyTypes)?;
        let inherited_ancestors = supertype.iter().flat_map(|supertype| &supertype.ancestors);
        self.publish_definition(TypeDefinition {
            id,
            declared_id: id,
            shape: shapes[0],
            is_final,
            ancestors: inherited_ancestors.copied().chain([id]).collect(),
            signature,
            fields: fields.into(),
            base_size_bytes,
        });
        Ok(())
    }

    fn publish_definition(&self, definition: TypeDefinition) {
        let slot = &self.definitions[definition.id.get_index()];
        // Release pairs with the load in `TypeRegistry::index`.
        slot.store(Box::into_raw(Box::new(definition)), Release);
    }

    /// Frees `ids`, which no lease holds. Some may have no definition, if adding their group failed.
    fn free_types(&self, free_indices: &mut Vec<usize>, ids: &[TypeId]) {
        for id in ids {
            // Relaxed: the lock on the group table orders this swap with the store in `publish_definition`.
            let definition = self.definitions[id.get_index()].swap(null_mut(), Relaxed);
            if !definition.is_null() {
                // SAFETY: no module declares the type, so nothing refers to its definition, and no code
                // allocates or accesses its objects.
                unsafe { self.heap.retire_shape(Box::from_raw(definition).shape) };
            }
            free_indices.push(id.get_index());
        }
    }
}
