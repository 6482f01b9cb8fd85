//! Generates reference expressions, casts, and the expressions that can have any type.
//!
//! Each `generate_` method returns WebAssembly text. `depth` limits further nesting. `ROOT_CLASS` is the
//! supertype of all structs that have a vtable, and `$gN` are the module's mutable globals.
//!
//! The last argument of the statement and expression generators is their `depth`. `draw_bool` and
//! `keep_randomly` take a percentage.

use super::body::FunctionGenerator;
use super::choose_item;
use super::module::generate_constant_expression;
use super::types::{ARRAY_ELEMENTS, HeapType, ROOT_CLASS, Type};

impl FunctionGenerator<'_> {
    /// Usually generates a read of a local or a global of type `ty`, and otherwise returns `None`.
    pub fn generate_variable_read(&mut self, ty: Type) -> Option<String> {
        let schema = self.module.schema;
        let global_types = &self.module.global_types;
        let local = self.choose_variable(|variable| schema.is_subtype(variable.ty, ty));
        let local = self.keep_randomly(local, 70);
        let global_indices: Vec<_> =
            (0..global_types.len()).filter(|&index| schema.is_subtype(global_types[index], ty)).collect();
        let global_index = self.rng.choice(global_indices);
        let global_index = self.keep_randomly(global_index, 50);
        match local {
            Some(variable) => Some(variable.format_read()),
            None => global_index.map(|index| format!("(global.get $g{index})")),
        }
    }

    /// Generates a load, a call, or a choice between two values. Returns `None` if it selects a load or a call,
    /// and finds no field, array or function that yields `ty`.
    pub fn generate_computed_value(&mut self, ty: Type, depth: u32) -> Option<String> {
        match self.rng.u32(..12) {
            0..6 => self.generate_field_read(ty, depth),
            6 | 7 => self.generate_element_read(ty, depth),
            8 | 9 => self.generate_call_expression(ty, depth),
            case => {
                let condition = self.generate_condition(depth);
                let true_value = self.generate_value(ty, depth);
                let false_value = self.generate_value(ty, depth);
                if case == 10 {
                    Some(format!("(select (result {ty}) {true_value} {false_value} {condition})"))
                } else {
                    Some(format!("(if (result {ty}) {condition} (then {true_value}) (else {false_value}))"))
                }
            }
        }
    }

    pub fn generate_reference(&mut self, ty: Type, depth: u32) -> String {
        debug_assert!(ty.is_reference());
        let Some(depth) = depth.checked_sub(1) else {
            let ty = if self.draw_bool(25) { self.choose_subtype(ty) } else { ty };
            return self
                .generate_variable_read(ty)
                .unwrap_or_else(|| generate_constant_expression(self.rng, ty));
        };
        match self.rng.u32(..10) {
            0..4 => match self.choose_subtype(ty).get_heap_type() {
                Some(HeapType::Struct(index)) => self.generate_new_struct(index, depth),
                Some(HeapType::Array(index)) => self.generate_new_array(index, depth),
                _ => format!("(ref.i31 {})", self.generate_number(Type::I32, depth)),
            },
            4 | 5 => self.generate_cast(ty, depth),
            _ => self.generate_computed_value(ty, depth).unwrap_or_else(|| self.generate_reference(ty, 0)),
        }
    }

    /// Generates a reference of any type, most often a variable in scope, and returns it with its type.
    pub fn generate_any_reference(&mut self, depth: u32) -> (String, Type) {
        if let Some(variable) = self.choose_variable(|variable| variable.ty.is_reference())
            && self.draw_bool(65)
        {
            return (variable.format_read(), variable.ty);
        }
        let ty = Type::Nullable(*choose_item(self.rng, &[HeapType::Eq, ROOT_CLASS]));
        (self.generate_reference(ty, depth), ty)
    }

    /// Chooses a non-nullable subtype of `supertype`.
    pub fn choose_subtype(&mut self, supertype: Type) -> Type {
        let mut heap_types: Vec<_> = (0..self.module.struct_count).map(HeapType::Struct).collect();
        heap_types.push(HeapType::I31);
        heap_types.push(HeapType::Array(self.rng.usize(..ARRAY_ELEMENTS.len())));
        heap_types.extend(supertype.get_heap_type());
        let subtypes: Vec<_> = heap_types
            .into_iter()
            .map(Type::Ref)
            .filter(|&ty| self.module.schema.is_subtype(ty, supertype))
            .collect();
        *choose_item(self.rng, &subtypes)
    }

    /// Chooses the target type of a cast or a test. It is occasionally unrelated to `source_type`.
    pub fn choose_cast_target(&mut self, source_type: Type) -> Type {
        let supertype = if self.draw_bool(20) { Type::Ref(HeapType::Eq) } else { source_type };
        match self.choose_subtype(supertype) {
            Type::Ref(heap_type) if self.draw_bool(25) => Type::Nullable(heap_type),
            target_type => target_type,
        }
    }

    /// Generates a cast or a null check whose result has type `ty`. It cannot fail, unless `should_allow_trap`
    /// randomly selects a form whose operand is occasionally arbitrary.
    fn generate_cast(&mut self, ty: Type, depth: u32) -> String {
        let label = self.create_name("cast");
        let top_type = Type::Nullable(HeapType::Eq);
        let nullable_type = ty.get_heap_type().map_or(ty, Type::Nullable);
        let valid_value = self.generate_reference(ty, depth);
        let (any_value, _) = self.generate_any_reference(depth);
        let nullable_value = self.generate_reference(nullable_type, depth);
        if self.should_allow_trap() {
            let (check, unchecked_value, operand_type) = if self.rng.bool() {
                (format!("ref.cast {ty}"), any_value, top_type)
            } else {
                ("ref.as_non_null".to_owned(), nullable_value, nullable_type)
            };
            let condition = self.generate_rare_condition();
            return format!(
                "({check} (if (result {operand_type}) {condition} (then {unchecked_value}) (else {valid_value})))"
            );
        }
        match self.rng.u32(..5) {
            0 => format!("(ref.cast {ty} (block (result {top_type}) {valid_value}))"),
            1 => format!("(ref.cast {ty} (any.convert_extern (extern.convert_any {valid_value})))"),
            2 => format!(
                "(block {label} (result {ty}) (br_on_non_null {label} {nullable_value}) {valid_value})"
            ),
            _ => format!(
                "(block {label} (result {ty}) (drop (br_on_cast {label} {top_type} {ty} {any_value})) {valid_value})"
            ),
        }
    }

    /// Generates statements that run only if `value` passes a null check or a type test. They can access it
    /// through a variable of the narrowed type.
    pub fn generate_type_guard(&mut self, value: &str, source_type: Type, depth: u32) -> String {
        const BR_ON_NULL: u32 = 0;
        const BR_ON_CAST_FAIL: u32 = 1;
        let label = self.create_name("failed");
        let outer_variable_count = self.scope.len();
        let guard_kind = self.rng.u32(..4);
        let heap_type = source_type.get_heap_type().expect("`source_type` is a reference type");
        let target_type = if guard_kind == BR_ON_NULL {
            Type::Ref(heap_type)
        } else {
            self.choose_cast_target(source_type)
        };
        // With an empty initializer, this code pops the variable's value from the stack.
        let binding = self.declare_variable(target_type, "");
        let body = self.generate_statements(1..3, depth);
        self.scope.truncate(outer_variable_count);
        match guard_kind {
            BR_ON_NULL => format!("(block {label} (br_on_null {label} {value}) {binding} {body})"),
            BR_ON_CAST_FAIL => format!(
                "(drop (block {label} (result eqref) \
                 (br_on_cast_fail {label} eqref {target_type} {value}) {binding} {body} (ref.null eq)))"
            ),
            _ => {
                let value_local = self.declare_temporary("eqref");
                format!(
                    "(if (ref.test {target_type} (local.tee {value_local} {value})) \
                     (then (ref.cast {target_type} (local.get {value_local})) {binding} {body}))"
                )
            }
        }
    }
}
