//! Presents the objects of specialized classes as the program declares them: with the declared type, and with every
//! reference at its declared offset, including the class constants.
//!
//! Class constants belong to an instance. An object's *owner* is the instance that allocated it. Objects leave a
//! closed-world instance only in exceptions, so the owner is that of the root or exception through which a walk
//! reached the object.

use crate::sys::relaxed_atomics;
use crate::vm::instance::InstanceData;
use crate::vm::stack::exceptions::read_tag_address;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;
use stillpoint_gc::{HeapInspector, Object, REFERENCE_BYTES};
use stillpoint_jit::module::ValidatedModule;
use stillpoint_jit::types::{Field, TypeDefinition, TypeId, TypeKind};

struct ClassView<'a> {
    module: &'a ValidatedModule,
    definition: &'a TypeDefinition,
    /// Each reference field, with its offset in the declared layout.
    reference_fields: Vec<(Field, usize)>,
}

pub(super) struct DeclaredLayouts<'a> {
    heap: &'a HeapInspector<'a>,
    instances: &'a [Arc<InstanceData>],
    classes: FxHashMap<TypeId, ClassView<'a>>,
}

/// An object, as [`DeclaredLayouts`] presents it.
pub(super) struct ObjectView<'a> {
    heap: &'a HeapInspector<'a>,
    object: Object,
    class: Option<&'a ClassView<'a>>,
    pub declared_type: TypeId,
    /// The owner of the object's referents.
    pub owner: Option<&'a InstanceData>,
}

impl<'a> DeclaredLayouts<'a> {
    pub fn new(heap: &'a HeapInspector, instances: &'a [Arc<InstanceData>]) -> Self {
        let mut classes = FxHashMap::default();
        for instance in instances {
            let module = &*instance.module.decoded;
            for (_, definition) in module.iter_specialized_classes() {
                classes.entry(definition.id).or_insert_with(|| {
                    let declaration = module
                        .find_type_definition(definition.declared_id)
                        .expect("the module declares the type");
                    let declared_offsets = declaration.fields.iter().map(|field| field.offset as usize);
                    let fields = definition.fields.iter().copied().zip(declared_offsets);
                    let reference_fields =
                        fields.filter(|(field, _)| field.storage.to_unpacked_type().is_traced()).collect();
                    ClassView { module, definition, reference_fields }
                });
            }
        }
        Self { heap, instances, classes }
    }

    /// Returns the view of `object`, which was reached from an object or a root of `owner`.
    ///
    /// # Safety
    /// `object` must be a root of the heap, or have been found by its inspector.
    #[inline]
    pub unsafe fn view_object(
        &'a self,
        object: Object,
        mut owner: Option<&'a InstanceData>,
    ) -> ObjectView<'a> {
        // SAFETY: by the caller's contract.
        let ty = TypeId::from_tag(unsafe { self.heap.get_shape_tag(object) });
        if ty.has_kind(TypeKind::Exception) {
            // SAFETY: `object` is an exception, and the world is stopped.
            let tag_address = unsafe { read_tag_address(object) };
            owner = self.instances.iter().map(Arc::as_ref).find(|instance| instance.has_tag(tag_address));
        }
        let class = self.classes.get(&ty);
        let declared_type = class.map_or(ty, |class| class.definition.declared_id);
        ObjectView { heap: self.heap, object, class, declared_type, owner }
    }
}

impl ObjectView<'_> {
    /// Calls `visit_referent` with the declared offset and the referent of each reference. Of an array, it visits
    /// only the elements within `offsets`. Returns the object's actual size.
    #[inline]
    pub fn scan_references(
        &self,
        offsets: Range<usize>,
        mut visit_referent: impl FnMut(usize, Object),
    ) -> usize {
        let Some(class) = self.class else {
            // SAFETY: by the contract of `view_object`.
            return unsafe { self.heap.scan_object(self.object, offsets, visit_referent) };
        };
        // A stale word on a conservatively scanned stack may refer to another module's object.
        let owner = self.owner.filter(|owner| std::ptr::eq(&*owner.module.decoded, class.module));
        for &(field, declared_offset) in &class.reference_fields {
            let reference = if field.is_class_constant {
                owner.map_or(0, |owner| owner.class_table.read_field(class.definition, field) as usize)
            } else {
                // SAFETY: the object has a reference at this offset.
                unsafe {
                    relaxed_atomics::load(self.object.to_address() + field.offset as usize, REFERENCE_BYTES)
                        as usize
                }
            };
            // SAFETY: `reference` is the value of a root or of a field of a reachable object.
            if let Some(referent) = unsafe { self.heap.resolve_reference(reference) } {
                visit_referent(declared_offset, referent);
            }
        }
        class.definition.base_size_bytes
    }
}
