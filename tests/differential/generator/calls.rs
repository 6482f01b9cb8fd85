//! Generates direct, recursive, virtual, indirect and tail calls, and writes to the table.
//!
//! A *family* is a group of functions with one type, and each of them is a *variant*: `$fN.V` is variant V of
//! family N, whose type is `$fN`. A function calls only earlier families, so that programs terminate. A *cost*
//! is an approximate number of executed statements. `depth`, the last argument of the expression generators,
//! limits their nesting. `draw_bool` takes a percentage.

use super::body::{FunctionGenerator, MAX_RECURSION_DEPTH};
use super::schema::{Dispatch, FunctionFamily, VARIANT_COUNT};
use super::types::{ROOT_CLASS, Type};

/// A call with more parameters than this gets only leaf expressions as arguments, to limit the code size.
const MAX_PARAMS_WITH_NESTED_ARGS: usize = 4;

impl FunctionGenerator<'_> {
    /// Chooses an earlier family that satisfies `predicate` and fits in the remaining cost, and charges its cost.
    fn choose_callee(&mut self, predicate: impl Fn(&FunctionFamily) -> bool) -> Option<usize> {
        let families = &self.module.schema.families;
        let execution_count = self.execution_count;
        let get_total_cost = |index: usize| families[index].cost * execution_count;
        let is_candidate =
            |&index: &usize| predicate(&families[index]) && get_total_cost(index) <= self.remaining_cost;
        let candidates: Vec<_> = (0..self.family_index).filter(is_candidate).collect();
        let callee = self.rng.choice(candidates)?;
        self.remaining_cost -= get_total_cost(callee);
        Some(callee)
    }

    /// Generates a call to the family with index `callee`. `prefix` is `return_` for a tail call, or else empty.
    fn generate_call(&mut self, callee: usize, prefix: &str, depth: u32) -> String {
        debug_assert!(callee < self.family_index, "a call to a later family might not terminate");
        let FunctionFamily { dispatch, params, .. } = &self.module.schema.families[callee];
        // The recursion depth or the method's `this` object is the first argument, and is generated below.
        let implicit_param_count = usize::from(matches!(dispatch, Dispatch::Recursive | Dispatch::Method));
        let arg_depth = if params.len() > MAX_PARAMS_WITH_NESTED_ARGS { 0 } else { depth };
        let args = self.generate_values(&params[implicit_param_count..], arg_depth);
        match dispatch {
            Dispatch::Direct => format!("({prefix}call $f{callee}.0 {args})"),
            Dispatch::Recursive => {
                let number = self.generate_number(Type::I32, 0);
                format!(
                    "({prefix}call $f{callee}.0 (i32.and {number} (i32.const {MAX_RECURSION_DEPTH})) {args})"
                )
            }
            Dispatch::Method => {
                let receiver_local = self.declare_temporary(Type::Ref(ROOT_CLASS));
                let receiver = self.generate_reference(Type::Ref(ROOT_CLASS), depth);
                let method = self.generate_method_lookup(callee, &receiver_local);
                format!(
                    "({prefix}call_ref $f{callee} (local.tee {receiver_local} {receiver}) {args} {method})"
                )
            }
            Dispatch::Table => {
                let slot = self.generate_table_slot(callee);
                if self.draw_bool(75) {
                    format!("({prefix}call_indirect $table (type $f{callee}) {args} {slot})")
                } else {
                    format!(
                        "({prefix}call_ref $f{callee} {args} (ref.cast (ref $f{callee}) (table.get $table {slot})))"
                    )
                }
            }
        }
    }

    /// Generates a load of the method `callee` from the vtable or the itable of the object in `receiver_local`.
    /// `$s0` is the root class, and `$v0` its vtable type. An itable is an array whose element 1 is a second
    /// struct of methods, like an interface's method table.
    fn generate_method_lookup(&mut self, callee: usize, receiver_local: &str) -> String {
        if self.draw_bool(65) {
            format!("(struct.get $v0 $m{callee} (struct.get $s0 $vtable (local.get {receiver_local})))")
        } else {
            format!(
                "(struct.get $interface $m{callee} (ref.cast (ref $interface) \
                 (array.get $itable (struct.get $s0 $itable (local.get {receiver_local})) (i32.const 1))))"
            )
        }
    }

    /// Generates the index of one of a family's table slots. One slot is usually dominant, but which one may
    /// depend on `$step`, which increases with each call of the export `run`.
    fn generate_table_slot(&mut self, family_index: usize) -> String {
        let first_slot = family_index * VARIANT_COUNT;
        let variant = self.rng.usize(..VARIANT_COUNT);
        if self.should_allow_trap() {
            // The next family's slot is empty, holds a function of another type, or is out of bounds.
            let invalid_slot = first_slot + VARIANT_COUNT;
            let condition = self.generate_rare_condition();
            return format!("(select (i32.const {invalid_slot}) (i32.const {first_slot}) {condition})");
        }
        let offset = match self.rng.u32(..4) {
            0 => format!("(i32.const {variant})"),
            1 => "(i32.shr_u (global.get $step) (i32.const 1))".to_owned(),
            2 => format!("(select (i32.const {variant}) (i32.const 1) {})", self.generate_rare_condition()),
            _ => self.generate_number(Type::I32, 0),
        };
        format!("(i32.add (i32.const {first_slot}) (i32.rem_u {offset} (i32.const {VARIANT_COUNT})))")
    }

    /// Returns `None` if no family is in the table, or if the module never writes its table.
    pub fn generate_table_write(&mut self) -> Option<String> {
        let family_index = self.rng.choice(self.module.schema.get_family_indices(Dispatch::Table))?;
        if !self.module.writes_table {
            return None;
        }
        let slot = family_index * VARIANT_COUNT + self.rng.usize(..VARIANT_COUNT);
        let variant = self.rng.usize(..VARIANT_COUNT);
        let operands = format!("(i32.const {slot}) (ref.func $f{family_index}.{variant})");
        if self.rng.bool() {
            Some(format!("(table.set $table {operands})"))
        } else {
            Some(format!("(table.fill $table {operands} (i32.const 1))"))
        }
    }

    /// Generates a call whose first result has type `ty`, and drops its other results.
    pub fn generate_call_expression(&mut self, ty: Type, depth: u32) -> Option<String> {
        let schema = self.module.schema;
        let callee = self.choose_callee(|family| {
            family.results.first().is_some_and(|&result_type| schema.is_subtype(result_type, ty))
        })?;
        let drops = " (drop)".repeat(schema.families[callee].results.len() - 1);
        Some(self.generate_call(callee, "", depth) + &drops)
    }

    /// Generates a call whose results are stored in new variables.
    pub fn generate_call_statement(&mut self) -> Option<String> {
        let accept_any_family = |_: &FunctionFamily| true;
        let callee = self.choose_callee(accept_any_family)?;
        let call = self.generate_call(callee, "", 1);
        let result_stores = self.pop_into_variables(&self.module.schema.families[callee].results);
        Some(call + &result_stores)
    }

    /// With a probability of `percent` in 100, tries to generate a tail call.
    pub fn generate_tail_call(&mut self, percent: u32) -> Option<String> {
        if !self.draw_bool(percent) {
            return None;
        }
        let result_types = self.result_types;
        let callee = self.choose_callee(|family| family.results == result_types)?;
        Some(self.generate_call(callee, "return_", 1))
    }
}
