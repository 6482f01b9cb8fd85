//! The struct and function types that the modules of a program share.
//!
//! A program has one module, or two, of which the second is the *client*: it imports from the first. A *class*
//! is a struct with a vtable and an *itable*, an array that holds a second method table. In the text, `$sN` is
//! struct N, `$vN` its vtable type, `$aN` an array type, and `$fN` the type of function family N.

use super::types::{ARRAY_ELEMENTS, CONSTANT_ARRAY_INDEX, FieldType, HeapType, ROOT_CLASS, Type};
use super::{choose_item, draw_bool, join_formatted};
use fastrand::Rng;

/// A class begins with `$vtable`, `$itable` and `$mark`, before its [`StructType::fields`]. The checksum's heap
/// traversal uses `$mark` to recognize objects that it has visited.
pub const CLASS_HEADER_FIELD_COUNT: usize = 3;
/// The number of functions in a family that is called indirectly. Any other family has one.
pub const VARIANT_COUNT: usize = 3;

#[derive(Clone)]
pub struct StructType {
    /// The index of the supertype in `Schema::structs`.
    pub parent: Option<usize>,
    pub is_class: bool,
    /// Includes the inherited fields. A non-nullable field refers only to an earlier struct, so that construction
    /// terminates.
    pub fields: Vec<FieldType>,
}

/// How the functions of a family are called.
#[derive(Clone, Copy, PartialEq)]
pub enum Dispatch {
    Direct,
    /// Directly, and the function also calls itself. The first parameter is the remaining recursion depth.
    Recursive,
    /// Through a vtable or an itable. The first parameter is the object whose method is called.
    Method,
    /// Through the module's table.
    Table,
}

/// Functions that share a type. They call only earlier families, so that programs terminate.
pub struct FunctionFamily {
    pub dispatch: Dispatch,
    pub params: Vec<Type>,
    pub results: Vec<Type>,
    /// The approximate maximum number of statements that one call executes.
    pub cost: u32,
}

pub struct Schema {
    /// The last struct is a subclass that only a client defines. The others are shared.
    pub structs: Vec<StructType>,
    pub families: Vec<FunctionFamily>,
}

impl Schema {
    pub fn new(rng: &mut Rng) -> Self {
        let mut schema = Self { structs: Vec::new(), families: Vec::new() };
        let shared_struct_count = rng.usize(3..8);
        for index in 0..=shared_struct_count {
            // Struct 0 is the root class, and struct 1 a subclass of it. The last is the client's subclass.
            let parent = if index == 0 {
                None
            } else if index == shared_struct_count {
                rng.choice(schema.get_class_indices(index))
            } else if index == 1 || draw_bool(rng, 70) {
                Some(rng.usize(..index))
            } else {
                None
            };
            schema.add_struct(rng, parent, shared_struct_count);
        }
        for index in 0..rng.u32(4..9) {
            // The cost grows with the index, so that a family can afford to call earlier ones.
            let cost = 6 + 8 * index * index;
            schema.add_family(rng, cost, shared_struct_count);
        }
        schema
    }

    fn add_struct(&mut self, rng: &mut Rng, parent: Option<usize>, shared_struct_count: usize) {
        let index = self.structs.len();
        let mut struct_type = match parent {
            Some(parent_index) => {
                let mut subtype = StructType { parent, ..self.structs[parent_index].clone() };
                self.narrow_inherited_fields(rng, &mut subtype.fields);
                subtype
            }
            None if index == 0 => {
                let constants_field =
                    FieldType::new_immutable(Type::Ref(HeapType::Array(CONSTANT_ARRAY_INDEX)));
                StructType { parent, is_class: true, fields: vec![constants_field] }
            }
            None => StructType { parent, is_class: false, fields: Vec::new() },
        };
        let new_field_count = rng.usize(if parent.is_some() { 0..4 } else { 2..5 });
        for _ in 0..new_field_count {
            let ty = match choose_type(rng, shared_struct_count) {
                Type::Ref(HeapType::Struct(target)) if target >= index => {
                    Type::Nullable(HeapType::Struct(target))
                }
                ty => ty,
            };
            let is_packed = ty == Type::I32 && draw_bool(rng, 35);
            let packed_type = is_packed.then(|| *choose_item(rng, &["i8", "i16"]));
            let is_mutable = draw_bool(rng, 60);
            struct_type.fields.push(FieldType { ty, packed_type, is_mutable });
        }
        self.structs.push(struct_type);
    }

    /// Randomly gives some of the immutable `fields` a subtype of their inherited type.
    fn narrow_inherited_fields(&self, rng: &mut Rng, fields: &mut [FieldType]) {
        for field in fields.iter_mut().filter(|field| !field.is_mutable) {
            let heap_type = HeapType::Struct(rng.usize(..self.structs.len()));
            let candidate = *choose_item(rng, &[Type::Ref(heap_type), Type::Nullable(heap_type)]);
            if self.is_subtype(candidate, field.ty) {
                field.ty = candidate;
            }
        }
    }

    fn add_family(&mut self, rng: &mut Rng, cost: u32, shared_struct_count: usize) {
        use Dispatch::{Direct, Method, Recursive, Table};
        let dispatch = *choose_item(rng, &[Direct, Direct, Recursive, Method, Method, Table]);
        let mut params = match dispatch {
            Recursive => vec![Type::I32],
            Method => vec![Type::Ref(ROOT_CLASS)],
            Direct | Table => Vec::new(),
        };
        let param_count = *choose_item(rng, &[0, 1, 1, 2, 2, 3, 12]);
        params.extend((0..param_count).map(|_| choose_type(rng, shared_struct_count)));
        // Equal result types allow tail calls.
        let results = match self.families.last() {
            Some(previous_family) if draw_bool(rng, 40) => previous_family.results.clone(),
            _ => {
                let result_count = *choose_item(rng, &[0, 1, 1, 1, 1, 2, 3, 10]);
                (0..result_count).map(|_| choose_type(rng, shared_struct_count)).collect()
            }
        };
        self.families.push(FunctionFamily { dispatch, params, results, cost });
    }

    /// Returns the indices of the classes among the first `struct_count` structs.
    pub fn get_class_indices(&self, struct_count: usize) -> Vec<usize> {
        (0..struct_count).filter(|&index| self.structs[index].is_class).collect()
    }

    /// Returns the indices of the families that are called with `dispatch`.
    pub fn get_family_indices(&self, dispatch: Dispatch) -> Vec<usize> {
        (0..self.families.len()).filter(|&index| self.families[index].dispatch == dispatch).collect()
    }

    /// Converts `field_index`, an index into [`StructType::fields`], to the index that instructions use.
    pub fn get_wasm_field_index(&self, struct_index: usize, field_index: usize) -> usize {
        if self.structs[struct_index].is_class { CLASS_HEADER_FIELD_COUNT + field_index } else { field_index }
    }

    pub fn is_subtype(&self, subtype: Type, supertype: Type) -> bool {
        if matches!((subtype, supertype), (Type::Nullable(_), Type::Ref(_))) {
            return false;
        }
        match (subtype.get_heap_type(), supertype.get_heap_type()) {
            (Some(_), Some(HeapType::Eq)) => true,
            (Some(HeapType::Struct(sub_index)), Some(HeapType::Struct(super_index))) => {
                let mut ancestors =
                    std::iter::successors(Some(sub_index), |&index| self.structs[index].parent);
                ancestors.any(|index| index == super_index)
            }
            (Some(sub_heap_type), Some(super_heap_type)) => sub_heap_type == super_heap_type,
            _ => subtype == supertype,
        }
    }

    /// Formats the type definitions, with the first `struct_count` structs. The shared types are one recursion
    /// group, which is therefore the same in every module.
    pub fn format_definitions(&self, struct_count: usize) -> String {
        let shared_struct_count = self.structs.len() - 1;
        let arrays = join_formatted(ARRAY_ELEMENTS.iter().enumerate(), |(index, element)| {
            format!("\n(type $a{index} (array {element}))")
        });
        let signatures = join_formatted(self.families.iter().enumerate(), |(index, family)| {
            let params = join_formatted(&family.params, Type::to_string);
            let results = join_formatted(&family.results, Type::to_string);
            format!("\n(type $f{index} (func (param {params}) (result {results})))")
        });
        let shared_structs = join_formatted(0..shared_struct_count, |index| self.format_struct(index));
        let client_structs =
            join_formatted(shared_struct_count..struct_count, |index| self.format_struct(index));
        let method_slots = self.format_method_slots();
        format!(
            "(rec (type $itable (array (ref null struct))) (type $interface (struct {method_slots}))\
             {arrays}{signatures}{shared_structs}){client_structs}"
        )
    }

    fn format_method_slots(&self) -> String {
        join_formatted(self.get_family_indices(Dispatch::Method), |index| {
            format!("(field $m{index} (ref $f{index}))")
        })
    }

    /// Formats the definition of struct `index`, and of its vtable if it is a class.
    fn format_struct(&self, index: usize) -> String {
        let StructType { parent, is_class, fields } = &self.structs[index];
        let fields = join_formatted(fields, |field| format!("(field {field})"));
        let supertype = parent.map_or_default(|parent_index| format!("$s{parent_index}"));
        if !is_class {
            let is_leaf = self.structs.iter().all(|struct_type| struct_type.parent != Some(index));
            let finality = if is_leaf { "final" } else { "" };
            return format!("\n(type $s{index} (sub {finality} {supertype} (struct {fields})))");
        }
        let vtable_supertype = parent.map_or_default(|parent_index| format!("$v{parent_index}"));
        let method_slots = self.format_method_slots();
        format!(
            "\n(type $v{index} (sub {vtable_supertype} (struct {method_slots})))\
             \n(type $s{index} (sub {supertype} (struct (field $vtable (ref $v{index})) \
             (field $itable (ref $itable)) (field $mark (mut i32)) {fields})))"
        )
    }
}

/// Chooses a random type that refers to no struct beyond the first `struct_count`.
pub fn choose_type(rng: &mut Rng, struct_count: usize) -> Type {
    let heap_type = match rng.u32(..20) {
        0..7 => return Type::I32,
        7..10 => return *choose_item(rng, &[Type::I64, Type::I64, Type::F32, Type::F64]),
        10..12 => return Type::Ref(HeapType::Array(rng.usize(..ARRAY_ELEMENTS.len()))),
        12 => *choose_item(rng, &[HeapType::Eq, HeapType::Eq, HeapType::I31]),
        13..15 => ROOT_CLASS,
        _ => HeapType::Struct(rng.usize(..struct_count)),
    };
    if rng.bool() { Type::Ref(heap_type) } else { Type::Nullable(heap_type) }
}
