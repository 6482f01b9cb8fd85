//! Generates allocations, reads and writes of structs and arrays.
//!
//! Each method returns WebAssembly text, or `None` if no suitable type exists. `depth` limits further nesting.
//! `$sN` and `$aN` are the struct and array types. Each has a *prototype*: an instance in an immutable global
//! of the same name.
//!
//! The last argument of the expression generators is their `depth`. `draw_bool` and `keep_randomly` take a
//! percentage. `should_allow_trap` occasionally returns true.

use super::body::FunctionGenerator;
use super::module::ALTERNATE_TABLE_SUFFIX;
use super::types::{ARRAY_ELEMENTS, FieldType, HeapType, Type};
use super::{choose_item, join_formatted};

/// An object and one of its fields.
struct FieldAccess {
    /// The expression that yields the object.
    object: String,
    struct_type: HeapType,
    /// The type and field immediates of `struct.get` and `struct.set`.
    immediates: String,
    field: FieldType,
}

/// Formats the number of elements from the index in `index_local` to the end of the array in `array_local`.
fn format_remaining_length(array_local: &str, index_local: &str) -> String {
    format!("(i32.sub (array.len (local.get {array_local})) (local.get {index_local}))")
}

impl FunctionGenerator<'_> {
    /// Generates a `struct.new`. A field that the module has chosen to keep constant gets the prototype's
    /// value, and a class instance gets the first of its class's two vtables, except in `deviation_percent` of
    /// the cases. Those cases break the optimizer's assumption that the field is constant.
    pub fn generate_new_struct(&mut self, struct_index: usize, depth: u32) -> String {
        let module = self.module;
        let table_suffix = if self.draw_bool(module.deviation_percent) { ALTERNATE_TABLE_SUFFIX } else { "" };
        let header = module.format_header_operands(struct_index, table_suffix);
        let fields = &module.schema.structs[struct_index].fields;
        let field_values =
            join_formatted(fields.iter().zip(&module.init_patterns[struct_index]), |(field, pattern)| {
                if pattern.is_constant && !self.draw_bool(module.deviation_percent) {
                    return pattern.prototype_value.clone();
                }
                let field_depth = if self.draw_bool(40) { depth } else { 0 };
                self.generate_value(field.ty, field_depth)
            });
        format!("(struct.new $s{struct_index} {header} {field_values})")
    }

    /// Chooses a field whose index and type satisfy `predicate`, and generates an object that has it. A variable in
    /// scope is preferred as the object.
    fn generate_field_access(
        &mut self,
        depth: u32,
        predicate: impl Fn(usize, FieldType) -> bool,
    ) -> Option<FieldAccess> {
        let schema = self.module.schema;
        let mut candidates = Vec::new();
        for (struct_index, struct_type) in schema.structs[..self.module.struct_count].iter().enumerate() {
            for (field_index, &field) in struct_type.fields.iter().enumerate() {
                if predicate(field_index, field) {
                    candidates.push((struct_index, field_index));
                }
            }
        }
        let is_instance = |ty, struct_index| schema.is_subtype(ty, Type::Ref(HeapType::Struct(struct_index)));
        let variable = self.choose_variable(|variable| {
            candidates.iter().any(|&(struct_index, _)| is_instance(variable.ty, struct_index))
        });
        let variable = self.keep_randomly(variable, 75);
        if let Some(variable) = &variable {
            candidates.retain(|&(struct_index, _)| is_instance(variable.ty, struct_index));
        }
        let (struct_index, field_index) = self.rng.choice(candidates)?;
        let struct_type = HeapType::Struct(struct_index);
        let object = match variable {
            Some(variable) => variable.format_read(),
            None => self.generate_accessed_object(struct_type, depth),
        };
        let immediates = format!("{struct_type} {}", schema.get_wasm_field_index(struct_index, field_index));
        Some(FieldAccess {
            object,
            struct_type,
            immediates,
            field: schema.structs[struct_index].fields[field_index],
        })
    }

    /// Generates an access to a mutable field. It excludes `unwritten_field_index`, so that the module has
    /// mutable fields that are never written after construction.
    fn generate_writable_field_access(&mut self, depth: u32) -> Option<FieldAccess> {
        let unwritten_field_index = self.module.unwritten_field_index;
        self.generate_field_access(depth, |field_index, field| {
            field.is_mutable && field_index != unwritten_field_index
        })
    }

    /// Generates the object of a field or element access. If a trap is allowed, it is occasionally null.
    fn generate_accessed_object(&mut self, heap_type: HeapType, depth: u32) -> String {
        let object = self.generate_reference(Type::Ref(heap_type), depth);
        if !self.should_allow_trap() {
            return object;
        }
        let condition = self.generate_rare_condition();
        format!("(select (result (ref null {heap_type})) (ref.null none) {object} {condition})")
    }

    pub fn generate_field_read(&mut self, ty: Type, depth: u32) -> Option<String> {
        let schema = self.module.schema;
        let FieldAccess { object, immediates, field, .. } =
            self.generate_field_access(depth, |_, field| schema.is_subtype(field.ty, ty))?;
        let suffix = field.get_extension_suffix(self.rng.bool());
        Some(format!("(struct.get{suffix} {immediates} {object})"))
    }

    pub fn generate_field_write(&mut self, depth: u32) -> Option<String> {
        let FieldAccess { object, immediates, field, .. } = self.generate_writable_field_access(depth)?;
        let value = self.generate_value(field.ty, depth);
        Some(format!("(struct.set {immediates} {object} {value})"))
    }

    /// Generates two reads of a field. Between them, in random order, are `statement`, a third read, and a store to
    /// the field through a possible alias.
    pub fn generate_repeated_field_read(&mut self, statement: &str) -> Option<String> {
        let FieldAccess { object, struct_type, immediates, field } =
            self.generate_writable_field_access(1)?;
        let nullable_type = Type::Nullable(struct_type);
        let object_local = self.declare_temporary(nullable_type);
        let suffix = field.get_extension_suffix(self.rng.bool());
        let field_read = format!("(struct.get{suffix} {immediates} (local.get {object_local}))");
        // An observation is code that mixes a value into the program's result hash.
        let observation = self.generate_observation(&field_read, field.ty);
        let value = self.generate_value(field.ty, 1);
        let condition = self.generate_condition(0);
        // Either the same object, or the prototype.
        let alias = format!(
            "(select (result {nullable_type}) (local.get {object_local}) (global.get {struct_type}) {condition})"
        );
        let aliased_store = format!("(struct.set {immediates} {alias} {value})");
        let mut statements = [aliased_store, statement.to_owned(), observation.clone()];
        self.rng.shuffle(&mut statements);
        Some(format!(
            "(local.set {object_local} {object}) {observation} {} {observation}",
            statements.join(" ")
        ))
    }

    pub fn generate_new_array(&mut self, type_index: usize, depth: u32) -> String {
        let element_type = ARRAY_ELEMENTS[type_index].ty;
        let length = if self.rng.bool() {
            format!("(i32.const {})", self.rng.u32(..12))
        } else {
            format!("(i32.and {} (i32.const 15))", self.generate_number(Type::I32, depth))
        };
        match self.rng.usize(..7) {
            element_count @ 0..4 => {
                let elements = self.generate_values(&vec![element_type; element_count], 0);
                format!("(array.new_fixed $a{type_index} {element_count} {elements})")
            }
            4 => format!("(array.new_default $a{type_index} {length})"),
            _ => format!("(array.new $a{type_index} {} {length})", self.generate_value(element_type, depth)),
        }
    }

    /// Chooses the index of an array type whose element satisfies `predicate`, preferring the type of a variable in
    /// scope.
    fn choose_array_type(&mut self, predicate: impl Fn(FieldType) -> bool) -> Option<usize> {
        let get_type_index = |ty| if let Type::Ref(HeapType::Array(index)) = ty { Some(index) } else { None };
        let candidates: Vec<_> =
            (0..ARRAY_ELEMENTS.len()).filter(|&index| predicate(ARRAY_ELEMENTS[index])).collect();
        let variable = self.choose_variable(|variable| {
            get_type_index(variable.ty).is_some_and(|index| candidates.contains(&index))
        });
        let random_type_index = self.rng.choice(candidates);
        match self.keep_randomly(variable, 80) {
            Some(variable) => get_type_index(variable.ty),
            None => random_type_index,
        }
    }

    /// Generates code that branches to `failure_label` if an index is out of bounds, and otherwise pushes the array
    /// and the index.
    fn generate_element_operands(&mut self, type_index: usize, failure_label: &str, depth: u32) -> String {
        let array_local = self.declare_temporary(Type::Nullable(HeapType::Array(type_index)));
        let index_local = self.declare_temporary(Type::I32);
        let array_value = self.generate_accessed_object(HeapType::Array(type_index), depth);
        let index_value = self.generate_index();
        let array = format!("(local.get {array_local})");
        let index = format!("(local.get {index_local})");
        let bounds_check = self.generate_bounds_check(&array, &index, failure_label);
        format!(
            "(local.set {array_local} {array_value}) (local.set {index_local} {index_value}) {bounds_check} {array} {index}"
        )
    }

    /// Generates one of several equivalent bounds checks, or one that tests only one bound if a trap is allowed.
    fn generate_bounds_check(&mut self, array: &str, index: &str, failure_label: &str) -> String {
        let is_negative = format!("(i32.lt_s {index} (i32.const 0))");
        let is_past_end = format!("(i32.ge_s {index} (array.len {array}))");
        let check_kind = self.rng.u32(..5);
        if self.should_allow_trap() {
            return format!("(br_if {failure_label} {})", choose_item(self.rng, &[is_negative, is_past_end]));
        }
        match check_kind {
            0 => format!("(br_if {failure_label} (i32.ge_u {index} (array.len {array})))"),
            1 => format!("(br_if {failure_label} (i32.or {is_negative} {is_past_end}))"),
            2 => format!("(br_if {failure_label} {is_negative}) (br_if {failure_label} {is_past_end})"),
            _ => format!(
                "(if (if (result i32) {is_negative} (then (i32.const 1)) (else {is_past_end})) \
                 (then (br {failure_label})))"
            ),
        }
    }

    /// Generates an element read. If the index is out of bounds, it yields another value or throws.
    pub fn generate_element_read(&mut self, ty: Type, depth: u32) -> Option<String> {
        let schema = self.module.schema;
        let type_index = self.choose_array_type(|element| schema.is_subtype(element.ty, ty))?;
        let done_label = self.create_name("done");
        let failure_label = self.create_name("outside");
        let operands = self.generate_element_operands(type_index, &failure_label, depth);
        let suffix = ARRAY_ELEMENTS[type_index].get_extension_suffix(self.rng.bool());
        let fallback = if self.draw_bool(8) { self.generate_throw() } else { self.generate_value(ty, 0) };
        Some(format!(
            "(block {done_label} (result {ty}) \
             (block {failure_label} (br {done_label} (array.get{suffix} $a{type_index} {operands}))) {fallback})"
        ))
    }

    /// Generates an `array.set`, an `array.fill` or an `array.copy`.
    pub fn generate_array_write(&mut self, depth: u32) -> Option<String> {
        let type_index = self.choose_array_type(|element| element.is_mutable)?;
        let array_type = HeapType::Array(type_index);
        let failure_label = self.create_name("outside");
        let target_operands = self.generate_element_operands(type_index, &failure_label, depth);
        let value = self.generate_value(ARRAY_ELEMENTS[type_index].ty, depth);

        let target_array = self.declare_temporary(Type::Nullable(array_type));
        let source_array = self.declare_temporary(Type::Nullable(array_type));
        let target_index = self.declare_temporary(Type::I32);
        let source_index = self.declare_temporary(Type::I32);
        let source_length = self.declare_temporary(Type::I32);
        let save_target = format!("{target_operands} (local.set {target_index}) (local.set {target_array})");
        let target = format!("(local.get {target_array}) (local.get {target_index})");
        let target_length = format_remaining_length(&target_array, &target_index);
        let write = match self.rng.u32(..5) {
            0 => format!("{save_target} (array.fill {array_type} {target} {value} {target_length})"),
            1 => {
                let source_operands = self.generate_element_operands(type_index, &failure_label, 0);
                let save_source = format!(
                    "{source_operands} (local.set {source_index}) (local.set {source_array}) (local.set {source_length} {})",
                    format_remaining_length(&source_array, &source_index)
                );
                let source = format!("(local.get {source_array}) (local.get {source_index})");
                let min_length = format!(
                    "(select (local.get {source_length}) {target_length} \
                     (i32.lt_u (local.get {source_length}) {target_length}))"
                );
                format!(
                    "{save_target} {save_source} (array.copy {array_type} {array_type} {target} {source} {min_length})"
                )
            }
            _ => format!("(array.set {array_type} {target_operands} {value})"),
        };
        Some(format!("(block {failure_label} {write})"))
    }
}
