//! Class constants: immutable fields that are stored once for each class, and not in every object.
//!
//! In a closed-world module, suppose that every allocation of a struct type and of its subtypes gives a constant
//! to one of its immutable fields. The module then allocates a *specialized class* in place of each type in that
//! hierarchy: one for each combination of constants. An object's header identifies its class, and so its row in
//! the instance's *class table*, which holds the constants.
//!
//! The specialized classes have adjacent shapes, in preorder of the hierarchy. So the classes of any one type
//! have a range of shape IDs, and a type test needs only the header.

mod selection;

use super::allocation_sites::{AllocationSites, FieldConstant};
use super::class_hierarchy::is_closed_world;
use super::{ConstOp, Module, ValidatedModule};
use crate::options::CompilerOptions;
use crate::types::{Field, TooManyTypes, TypeDefinition, TypeId, TypeLease, TypeRegistry};
use rustc_hash::{FxHashMap, FxHashSet};
use selection::{ConstantList, Selection, SiteLocation};
use std::ops::Range;

/// A specialized class.
pub struct SpecializedClass {
    /// The type in the headers of the class's objects.
    pub(crate) id: TypeId,
    /// The words of the class's row in the class table.
    pub(crate) constants: ConstantList,
}

/// A module's specialized classes. The default value has none.
#[derive(Default)]
pub(crate) struct ClassConstants {
    /// In ascending order of shape ID.
    classes: Vec<SpecializedClass>,
    /// For each declared type that has specialized classes as subtypes, their indices in `classes`.
    class_ranges: FxHashMap<TypeId, Range<usize>>,
    /// The bytecode offset and the class of each allocation of a specialized class, in ascending order of offset.
    classes_by_offset: Vec<(u32, TypeId)>,
    /// The topmost types of the hierarchies that are specialized.
    root_types: FxHashSet<TypeId>,
}

/// The test of a shape ID that decides whether an object has a defined type.
pub(crate) enum ShapeTest {
    /// The ID is this one.
    Equal(u32),
    /// The ID exceeds `first` by at most `max_difference`.
    Range { first: u32, max_difference: u32 },
    /// The entry at `depth` in the shape's display is `ancestor`.
    Display { depth: usize, ancestor: u32 },
}

impl ClassConstants {
    /// Returns the specialized classes, in ascending order of shape ID.
    pub fn get_classes(&self) -> &[SpecializedClass] {
        &self.classes
    }

    /// Returns the specialized classes that are subtypes of the declared type `ty`.
    pub fn get_subclasses(&self, ty: TypeId) -> &[SpecializedClass] {
        self.class_ranges.get(&ty).map_or(&[], |range| &self.classes[range.clone()])
    }

    /// Returns the type that the instruction at the bytecode `offset` allocates for `declared_type`. Returns `None`
    /// if the type is specialized and no reachable allocation is at `offset`.
    pub fn find_allocated_type(
        &self,
        registry: &TypeRegistry,
        offset: u32,
        declared_type: TypeId,
    ) -> Option<TypeId> {
        if !self.root_types.contains(&registry[declared_type].ancestors[0]) {
            return Some(declared_type);
        }
        let index = self.classes_by_offset.binary_search_by_key(&offset, |&(offset, _)| offset).ok()?;
        let (_, class) = self.classes_by_offset[index];
        Some(class)
    }

    /// Returns the field at `field_index` of the struct type `ty`, at its location in this module's objects.
    pub fn locate_field(&self, registry: &TypeRegistry, ty: TypeId, field_index: usize) -> Field {
        let declared_field = registry[ty].fields[field_index];
        match self.get_subclasses(ty).first() {
            Some(class) => {
                Field { storage: declared_field.storage, ..registry[class.id].fields[field_index] }
            }
            None => declared_field,
        }
    }

    /// Returns the value of `field` of the specialized class `class`, if it is a class constant.
    pub fn find_constant(
        &self,
        registry: &TypeRegistry,
        class: TypeId,
        field_index: usize,
    ) -> Option<FieldConstant> {
        let definition = &registry[class];
        let field = Some(definition.fields[field_index]).filter(|field| field.is_class_constant)?;
        let index = self
            .classes
            .binary_search_by_key(&definition.shape.to_bits(), |class| registry[class.id].shape.to_bits())
            .ok()?;
        Some(self.classes[index].get_constant(field))
    }

    /// Returns the cheapest test for an object of type `ty`, or of exactly that type if `is_exact`.
    pub fn select_shape_test(&self, registry: &TypeRegistry, ty: TypeId, is_exact: bool) -> ShapeTest {
        let get_shape = |ty: TypeId| registry[ty].shape.to_bits();
        match self.get_subclasses(ty) {
            _ if is_exact => ShapeTest::Equal(get_shape(ty)),
            [class] => ShapeTest::Equal(get_shape(class.id)),
            [first_class, .., last_class] => {
                let first = get_shape(first_class.id);
                ShapeTest::Range { first, max_difference: get_shape(last_class.id) - first }
            }
            [] if registry[ty].is_final => ShapeTest::Equal(get_shape(ty)),
            [] => ShapeTest::Display { depth: registry[ty].ancestors.len() - 1, ancestor: get_shape(ty) },
        }
    }
}

impl SpecializedClass {
    /// Returns the value of the class constant `field`.
    pub fn get_constant(&self, field: Field) -> FieldConstant {
        debug_assert!(field.is_class_constant);
        self.constants[field.offset as usize / stillpoint_gc::WORD_BYTES]
    }
}

impl ValidatedModule {
    /// Iterates over the specialized classes, each with its definition, in ascending order of shape ID.
    pub fn iter_specialized_classes(
        &self,
    ) -> impl DoubleEndedIterator<Item = (&SpecializedClass, &TypeDefinition)> {
        self.class_constants.classes.iter().map(|class| (class, &self.type_lease[class.id]))
    }
}

impl Module {
    /// Returns the type that the reachable instruction at `offset` allocates for the struct type at `type_index`.
    pub(crate) fn get_allocated_type(&self, registry: &TypeRegistry, offset: u32, type_index: u32) -> TypeId {
        let class =
            self.class_constants.find_allocated_type(registry, offset, self.types[type_index as usize]);
        class.expect("validation has found every reachable allocation")
    }

    /// Defines the module's specialized classes, if it can have any, and makes its constant expressions allocate
    /// them. `sites` must be all those of its functions.
    pub(super) fn specialize_classes(
        &mut self,
        sites: &AllocationSites,
        type_lease: &mut TypeLease,
        options: &CompilerOptions,
    ) -> Result<(), TooManyTypes> {
        if !is_closed_world(self, type_lease, options) {
            return Ok(());
        }
        let Some(Selection { specializations, class_constants, site_classes }) =
            selection::select_classes(self, type_lease, sites)
        else {
            return Ok(());
        };
        let mut result = ClassConstants::default();
        let mut end_index = 0;
        for specialization in &specializations {
            let start_index = end_index;
            end_index += specialization.class_count;
            let ancestors = &type_lease[specialization.declared_type].ancestors;
            result.root_types.insert(ancestors[0]);
            for &ancestor in ancestors {
                result.class_ranges.entry(ancestor).or_insert(start_index..end_index).end = end_index;
            }
        }
        let ids = type_lease.define_specialized_classes(specializations)?;
        result.classes = ids
            .iter()
            .zip(class_constants)
            .map(|(&id, constants)| SpecializedClass { id, constants })
            .collect();

        let mut expressions: Vec<_> = self.iter_constant_expressions_mut().collect();
        for (location, class_index) in site_classes {
            match location {
                SiteLocation::Function { offset } => {
                    result.classes_by_offset.push((offset, ids[class_index]))
                }
                SiteLocation::Expression { expression_index, op_index } => {
                    let op = &mut expressions[expression_index][op_index];
                    *op = ConstOp::New(ids[class_index], op.get_operand_count() as u32);
                }
            }
        }
        self.class_constants = result;
        Ok(())
    }
}
