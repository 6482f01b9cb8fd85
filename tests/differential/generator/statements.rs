//! Generates statements, which leave nothing on the stack.
//!
//! Each `generate_` method returns WebAssembly text. `depth` limits further nesting. The global `$hash`
//! accumulates the values that the test compares between configurations.
//!
//! The last argument of the expression generators is their `depth`. `draw_bool` takes a percentage.

use super::body::FunctionGenerator;
use super::join_formatted;
use super::types::{HeapType, Type};
use std::ops::Range;

impl FunctionGenerator<'_> {
    /// Generates a block of statements, with a count drawn from `count_range`. The variables that they declare go
    /// out of scope at its end, where about half of them are hashed.
    pub fn generate_statements(&mut self, count_range: Range<usize>, depth: u32) -> String {
        let outer_variable_count = self.scope.len();
        let statement_count = self.rng.usize(count_range);
        let mut code = join_formatted(0..statement_count, |_| self.generate_statement(depth));
        for variable in self.scope.split_off(outer_variable_count) {
            if self.draw_bool(50) {
                code += &self.generate_observation(&variable.format_read(), variable.ty);
            }
        }
        code
    }

    /// Generates one statement, and retries until it draws a kind that is possible in the current context.
    pub fn generate_statement(&mut self, depth: u32) -> String {
        // Charges the function's budget of executed statements with the number of times that this one can run.
        self.remaining_cost = self.remaining_cost.saturating_sub(self.execution_count);
        loop {
            let statement = if depth > 0 && self.draw_bool(45) {
                self.generate_compound_statement(depth - 1)
            } else {
                self.generate_simple_statement()
            };
            if let Some(statement) = statement {
                return format!("\n{statement}");
            }
        }
    }

    fn generate_simple_statement(&mut self) -> Option<String> {
        match self.rng.u32(..24) {
            0..2 => {
                let struct_index = self.rng.usize(..self.module.struct_count);
                let object = self.generate_new_struct(struct_index, 1);
                Some(self.declare_variable(Type::Ref(HeapType::Struct(struct_index)), &object))
            }
            2 | 3 => {
                let ty = self.choose_type();
                let value = self.generate_value(ty, 2);
                Some(self.declare_variable(ty, &value))
            }
            4..7 => {
                let variable = self.choose_variable(|variable| !variable.is_counter)?;
                let value = self.generate_value(variable.ty, 2);
                Some(format!("(local.set {} {value})", variable.name))
            }
            7..10 => self.generate_field_write(1),
            10 | 11 => self.generate_array_write(1),
            12 | 13 => {
                let global_types = &self.module.global_types;
                // Global 0 is preferred. It holds an object, and may be shared with another module.
                let index = if self.draw_bool(35) { 0 } else { self.rng.usize(..global_types.len()) };
                let value = self.generate_value(global_types[index], 1);
                Some(format!("(global.set $g{index} {value})"))
            }
            14..18 => self.generate_call_statement(),
            18 => self.generate_table_write(),
            19 | 20 => self.generate_conditional_exit(),
            _ => {
                let ty = self.choose_type();
                let value = self.generate_value(ty, 2);
                Some(self.generate_observation(&value, ty))
            }
        }
    }

    /// Generates code that mixes `value` into `$hash`. For a reference, it hashes a field, the length or the result
    /// of a type test, none of which makes the object escape.
    pub fn generate_observation(&mut self, value: &str, ty: Type) -> String {
        match ty {
            Type::Ref(HeapType::Struct(struct_index)) => {
                let schema = self.module.schema;
                let fields = &schema.structs[struct_index].fields;
                let field_index = self.rng.usize(..fields.len());
                let field = fields[field_index];
                let wasm_index = schema.get_wasm_field_index(struct_index, field_index);
                let is_signed = true;
                let suffix = field.get_extension_suffix(is_signed);
                let field_read = format!("(struct.get{suffix} $s{struct_index} {wasm_index} {value})");
                self.generate_observation(&field_read, field.ty)
            }
            Type::Ref(HeapType::Array(_)) => format_hash_update(&format!("(array.len {value})"), Type::I32),
            Type::Ref(_) | Type::Nullable(_) => {
                let subtype = self.choose_subtype(ty);
                format_hash_update(&format!("(ref.test {subtype} {value})"), Type::I32)
            }
            numeric_type => format_hash_update(value, numeric_type),
        }
    }
}

/// Formats code that mixes `value`, of the numeric type `ty`, into `$hash`.
pub fn format_hash_update(value: &str, ty: Type) -> String {
    debug_assert!(!ty.is_reference());
    // `$bits` returns a float's bit pattern, or 1 for any NaN.
    let bits = match ty {
        Type::I32 => format!("(i64.extend_i32_u {value})"),
        Type::F32 => format!("(call $bits (f64.promote_f32 {value}))"),
        Type::F64 => format!("(call $bits {value})"),
        _ => value.to_owned(),
    };
    format!("(global.set $hash (i64.add {bits} (i64.mul (global.get $hash) (i64.const 1000003))))")
}
