//! Selects the fields that become class constants, and assigns a specialized class to each allocation.
//!
//! A field is selected for the type that introduces it and for all its subtypes, so that it has one location. It
//! qualifies if every allocation of those types gives it a constant, and a function makes one of those allocations.
//! Objects that only constant expressions allocate, such as vtables, are too few to be worth a slower read.

use crate::module::allocation_sites::{AllocationSites, FieldConstant, MAX_EXAMINED_FIELDS};
use crate::module::{ConstOp, Module};
use crate::types::{Field, MAX_CLASS_CONSTANTS, Specialization, TypeId, TypeKind, TypeRegistry};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use stillpoint_gc::WORD_BYTES;

/// The references in the class table are roots, which every pause scans. A module that would have more keeps its
/// declared layout.
const MAX_CLASS_TABLE_ROOTS: usize = 1 << 16;

pub(super) type ConstantList = SmallVec<FieldConstant, 3>;

/// A set of fields, with a bit for each field's index.
type FieldSet = u64;

#[derive(Clone, Copy)]
pub(super) enum SiteLocation {
    Function {
        offset: u32,
    },
    /// `expression_index` is a position in [`Module::iter_constant_expressions`].
    Expression {
        expression_index: usize,
        op_index: usize,
    },
}

struct Site {
    location: SiteLocation,
    ty: TypeId,
    constant_fields: FieldSet,
    /// The values of `constant_fields`.
    constants: ConstantList,
}

pub(super) struct Selection {
    /// The allocated types of the specialized hierarchies, in preorder.
    pub specializations: Vec<Specialization>,
    /// The constants of each class, in the order of `specializations`.
    pub class_constants: Vec<ConstantList>,
    /// For each allocation of a specialized class, that class's index in `class_constants`.
    pub site_classes: Vec<(SiteLocation, usize)>,
}

/// For each type that functions allocate, and for its supertypes: the fields that are constant at all the sites of
/// that type and of its subtypes.
struct ConstantFieldSets(FxHashMap<TypeId, FieldSet>);

impl ConstantFieldSets {
    fn from_function_sites(registry: &TypeRegistry, sites: impl Iterator<Item = (TypeId, FieldSet)>) -> Self {
        let mut sets = FxHashMap::<TypeId, FieldSet>::default();
        for (ty, constant_fields) in sites {
            for &ancestor in &registry[ty].ancestors {
                *sets.entry(ancestor).or_insert(FieldSet::MAX) &= constant_fields;
            }
        }
        Self(sets)
    }

    fn add_expression_site(&mut self, registry: &TypeRegistry, site: &Site) {
        for &ancestor in &registry[site.ty].ancestors {
            self.0.entry(ancestor).and_modify(|fields| *fields &= site.constant_fields);
        }
    }

    /// Returns the class constants of `ty`: the first qualifying fields, as many as fit in a row.
    fn select_fields(&self, registry: &TypeRegistry, ty: TypeId) -> FieldSet {
        let qualifies = |field: &&Field| {
            let declaration = registry.find_field_declaration(ty, field.index.into());
            let constant_fields = declaration.and_then(|(declaring_type, _)| self.0.get(&declaring_type));
            !field.mutable
                && field.storage.get_size_bytes() <= WORD_BYTES
                && constant_fields.is_some_and(|&fields| contains_field(fields, field))
        };
        let candidates = registry[ty].fields.iter().take(MAX_EXAMINED_FIELDS).filter(qualifies);
        candidates.take(MAX_CLASS_CONSTANTS).map(|field| 1 << field.index).sum()
    }

    /// Returns the topmost types of the hierarchies that have a class constant.
    fn find_specialized_roots(&self, registry: &TypeRegistry) -> FxHashSet<TypeId> {
        let specialized_types = self.0.keys().filter(|&&ty| self.select_fields(registry, ty) != 0);
        specialized_types.map(|&ty| registry[ty].ancestors[0]).collect()
    }
}

fn contains_field(fields: FieldSet, field: &Field) -> bool {
    fields.unbounded_shr(field.index.into()) & 1 == 1
}

/// Returns the allocations in the constant expressions of `module` whose types `is_relevant` accepts.
fn find_expression_sites(
    module: &Module,
    registry: &TypeRegistry,
    is_relevant: impl Fn(TypeId) -> bool,
) -> Vec<Site> {
    let mut sites = Vec::new();
    let mut operand_stack = Vec::new();
    let is_site =
        |op: &ConstOp| matches!(*op, ConstOp::New(ty, _) if ty.has_kind(TypeKind::Struct) && is_relevant(ty));
    for (expression_index, expression) in module.iter_constant_expressions().enumerate() {
        if !expression.iter().any(is_site) {
            continue;
        }
        operand_stack.clear();
        for (op_index, op) in expression.iter().enumerate() {
            let first_operand_index = operand_stack.len() - op.get_operand_count();
            if let ConstOp::New(ty, _) = *op
                && is_site(op)
            {
                let location = SiteLocation::Expression { expression_index, op_index };
                let site =
                    sites.push_mut(Site { location, ty, constant_fields: 0, constants: ConstantList::new() });
                for field_index in 0..registry[ty].fields.len().min(MAX_EXAMINED_FIELDS) {
                    // `struct.new_default` has no operands.
                    let operand = operand_stack.get(first_operand_index + field_index);
                    let constant = operand.copied().unwrap_or(Some(FieldConstant::Bits(0)));
                    site.constant_fields |= FieldSet::from(constant.is_some()) << field_index;
                    site.constants.extend(constant);
                }
            }
            operand_stack.truncate(first_operand_index);
            operand_stack.push(FieldConstant::from_const_op(*op));
        }
    }
    sites
}

impl Site {
    /// Returns the values of `fields`, a subset of `constant_fields`.
    fn select_constants(&self, fields: FieldSet) -> ConstantList {
        let field_indices = (0..FieldSet::BITS).filter(|index| self.constant_fields >> index & 1 == 1);
        let selected = self.constants.iter().zip(field_indices).filter(|(_, index)| fields >> index & 1 == 1);
        selected.map(|(&constant, _)| constant).collect()
    }
}

/// Returns the specialized classes of the closed-world `module`, or `None` if it is to have none.
pub(super) fn select_classes(
    module: &Module,
    registry: &TypeRegistry,
    function_sites: &AllocationSites,
) -> Option<Selection> {
    let get_type = |type_index: u32| module.types[type_index as usize];
    let site_fields =
        function_sites.sites.iter().map(|site| (get_type(site.type_index), site.constant_fields));
    let mut field_sets = ConstantFieldSets::from_function_sites(registry, site_fields);
    let roots = Some(field_sets.find_specialized_roots(registry)).filter(|roots| !roots.is_empty())?;
    let mut sites = find_expression_sites(module, registry, |ty| roots.contains(&registry[ty].ancestors[0]));
    for site in &sites {
        field_sets.add_expression_site(registry, site);
    }
    sites.extend(function_sites.sites.iter().map(|site| Site {
        location: SiteLocation::Function { offset: site.offset },
        ty: get_type(site.type_index),
        constant_fields: site.constant_fields,
        constants: function_sites.get_constants(site).into(),
    }));
    let roots = field_sets.find_specialized_roots(registry);
    sites.retain(|site| roots.contains(&registry[site.ty].ancestors[0]));
    let selection = assign_classes(registry, &field_sets, &sites);
    (!sites.is_empty() && count_roots(&selection) <= MAX_CLASS_TABLE_ROOTS).then_some(selection)
}

/// Creates a class for each combination of a type and constants among `sites`.
fn assign_classes(registry: &TypeRegistry, field_sets: &ConstantFieldSets, sites: &[Site]) -> Selection {
    let mut site_indices_by_type = FxHashMap::<TypeId, Vec<usize>>::default();
    for (site_index, site) in sites.iter().enumerate() {
        site_indices_by_type.entry(site.ty).or_default().push(site_index);
    }
    let mut types: Vec<_> = site_indices_by_type.into_iter().collect();
    // The lexicographic order of the paths from the roots is a preorder.
    types.sort_unstable_by_key(|&(ty, _)| &registry[ty].ancestors);

    let mut specializations = Vec::new();
    let mut class_constants = Vec::new();
    let mut site_classes: Vec<_> = sites.iter().map(|site| (site.location, 0)).collect();
    for (declared_type, site_indices) in types {
        let selected_fields = field_sets.select_fields(registry, declared_type);
        let mut class_indices = FxHashMap::default();
        for site_index in site_indices {
            let constants = sites[site_index].select_constants(selected_fields);
            site_classes[site_index].1 = *class_indices.entry(constants).or_insert_with_key(|constants| {
                class_constants.push(constants.clone());
                class_constants.len() - 1
            });
        }
        let mark_field =
            |field: &Field| Field { is_class_constant: contains_field(selected_fields, field), ..*field };
        let fields = registry[declared_type].fields.iter().map(mark_field).collect();
        specializations.push(Specialization { declared_type, fields, class_count: class_indices.len() });
    }
    Selection { specializations, class_constants, site_classes }
}

/// Returns an upper bound on the number of references to heap objects in the class table.
fn count_roots(selection: &Selection) -> usize {
    let constants = selection.class_constants.iter().flatten();
    constants.filter(|constant| matches!(constant, FieldConstant::Global(_))).count()
}
