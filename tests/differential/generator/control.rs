//! Generates branches, loops and exception handling.
//!
//! `depth` limits further nesting. A *cost* is an approximate number of executed statements, and
//! `execution_count` is how often the current statement can run in one call. A *rare condition* is true once in
//! 5 to 211 evaluations. A method returns `None` if its construct is impossible in the current context.
//!
//! The last argument of the statement and expression generators is their `depth`, and the range passed to
//! `generate_statements` bounds the statement count. `draw_bool` and `generate_tail_call` take a percentage.

use super::body::{FunctionGenerator, Variable};
use super::types::{ROOT_CLASS, Type};
use super::{choose_item, join_formatted};

/// The parameters of the tag `$object`. The other tag, `$number`, has one `i32`.
const OBJECT_TAG_PARAMS: [Type; 2] = [Type::Nullable(ROOT_CLASS), Type::I64];

impl FunctionGenerator<'_> {
    /// Generates a statement that contains other statements.
    pub fn generate_compound_statement(&mut self, depth: u32) -> Option<String> {
        match self.rng.u32(..14) {
            0..3 => {
                let condition = self.generate_condition(1);
                let then_arm = self.generate_statements(1..3, depth);
                let else_arm = self.generate_statements(0..2, depth);
                Some(format!("(if {condition} (then {then_arm}) (else {else_arm}))"))
            }
            3 => {
                let condition = self.generate_rare_condition();
                let then_arm = self.generate_statements(1..3, 0);
                Some(format!("(if {condition} (then {then_arm}))"))
            }
            4..8 => {
                let trip_count = *choose_item(self.rng, &[2, 3, 5, 11, 20]);
                // The body has up to two statements.
                let loop_cost = 2 * trip_count * self.execution_count;
                if loop_cost > self.remaining_cost {
                    return None;
                }
                Some(self.generate_counted_loop(trip_count, |generator| {
                    generator.generate_statements(1..3, depth)
                }))
            }
            8 => Some(self.generate_switch(depth)),
            9 | 10 => Some(self.generate_try_table(depth)),
            11 => {
                let statement = self.generate_statements(1..2, depth);
                self.generate_repeated_field_read(&statement)
            }
            _ => {
                let (value, ty) = self.generate_any_reference(1);
                Some(self.generate_type_guard(&value, ty, depth))
            }
        }
    }

    /// Generates a loop that counts up to at most `trip_count`, and whose body can break and continue.
    pub fn generate_counted_loop(
        &mut self,
        trip_count: u32,
        generate_body: impl FnOnce(&mut Self) -> String,
    ) -> String {
        let break_label = self.create_name("end");
        let loop_label = self.create_name("again");
        let continue_label = self.create_name("next");
        let counter = self.declare_temporary(Type::I32);
        let initial_value = *choose_item(self.rng, &[0, 0, 0, -1]);
        let limit = if self.draw_bool(25) {
            format!("(i32.rem_u {} (i32.const {trip_count}))", self.generate_number(Type::I32, 0))
        } else {
            format!("(i32.const {trip_count})")
        };

        let outer_variable_count = self.scope.len();
        let outer_label_count = self.exit_labels.len();
        let outer_execution_count = self.execution_count;
        self.scope.push(Variable { name: counter.clone(), ty: Type::I32, is_counter: true });
        self.exit_labels.extend([break_label.clone(), continue_label.clone()]);
        self.execution_count *= trip_count;
        let body = generate_body(self);
        self.scope.truncate(outer_variable_count);
        self.exit_labels.truncate(outer_label_count);
        self.execution_count = outer_execution_count;

        // The loop is tested either at the top or at the bottom.
        let condition = format!("(i32.lt_s (local.get {counter}) {limit})");
        let (header_test, back_edge) = if self.rng.bool() {
            (format!("(br_if {break_label} (i32.eqz {condition}))"), format!("(br {loop_label})"))
        } else {
            (String::new(), format!("(br_if {loop_label} {condition})"))
        };
        format!(
            "(local.set {counter} (i32.const {initial_value})) \
             (block {break_label} (loop {loop_label} {header_test} (block {continue_label} {body})\n\
             (local.set {counter} (i32.add (local.get {counter}) (i32.const 1))) {back_edge}))"
        )
    }

    /// Generates a `br_table`. Some cases fall through, and some entries branch to a label of the enclosing loop.
    fn generate_switch(&mut self, depth: u32) -> String {
        let case_count = self.rng.usize(2..4);
        let case_labels: Vec<_> = (0..case_count).map(|_| self.create_name("case")).collect();
        let end_label = self.create_name("end");
        let mut targets = case_labels.clone();
        targets.extend(self.exit_labels.last().cloned());
        let entry_count = self.rng.usize(2..7);
        let entries = join_formatted(0..entry_count, |_| choose_item(self.rng, &targets).clone());
        let mut code = format!("(br_table {entries} {})", self.generate_index());
        for case_label in case_labels {
            let break_branch = if self.draw_bool(70) { format!("(br {end_label})") } else { String::new() };
            let case_body = self.generate_statements(1..2, depth.min(1));
            code = format!("(block {case_label} {code}) {case_body} {break_branch}");
        }
        format!("(block {end_label} {code})")
    }

    /// Generates a conditional exit from the current block or function: a trap, a throw, a return or a branch.
    pub fn generate_conditional_exit(&mut self) -> Option<String> {
        // A family is a group of functions with one type. The export `run` belongs to none, and never returns
        // early.
        let is_entry_point = self.family_index == self.module.schema.families.len();
        let exit_kind = self.rng.u32(..6);
        if self.should_allow_trap() {
            return Some(format!("(if {} (then (unreachable)))", self.generate_rare_condition()));
        }
        let exit = match exit_kind {
            0 | 1 => self.generate_throw(),
            2 if !is_entry_point => self
                .generate_tail_call(50)
                .unwrap_or_else(|| format!("(return {})", self.generate_values(self.result_types, 1))),
            _ => format!("(br {})", self.rng.choice(&self.exit_labels)?),
        };
        let condition =
            if self.draw_bool(50) { self.generate_rare_condition() } else { self.generate_condition(1) };
        Some(format!("(if {condition} (then {exit}))"))
    }

    pub fn generate_throw(&mut self) -> String {
        if self.rng.bool() {
            format!("(throw $number {})", self.generate_number(Type::I32, 0))
        } else {
            format!("(throw $object {})", self.generate_values(&OBJECT_TAG_PARAMS, 1))
        }
    }

    /// Generates a `try_table` with one handler, which may rethrow the exception.
    fn generate_try_table(&mut self, depth: u32) -> String {
        let done_label = self.create_name("done");
        let catch_label = self.create_name("caught");
        let outer_variable_count = self.scope.len();
        let call = self.generate_call_statement().unwrap_or_default();
        let statements = self.generate_statements(1..3, depth);
        let exit = self.generate_conditional_exit().unwrap_or_default();
        self.scope.truncate(outer_variable_count);

        let (tag, payload_types): (_, &[Type]) = match self.rng.u32(..3) {
            0 => ("$number", &[Type::I32]),
            1 => ("$object", &OBJECT_TAG_PARAMS),
            _ => ("", &[]),
        };
        let mut catch_keyword = if payload_types.is_empty() { "catch_all" } else { "catch" }.to_owned();
        let mut block_results = join_formatted(payload_types, Type::to_string);
        let mut exception_store = String::new();
        let mut rethrow = String::new();
        if self.draw_bool(40) {
            let exception = self.declare_temporary("exnref");
            catch_keyword += "_ref";
            block_results += " exnref";
            exception_store = format!("(local.set {exception})");
            rethrow =
                format!("(if {} (then (throw_ref (local.get {exception}))))", self.generate_condition(0));
        }
        let payload_stores = self.pop_into_variables(payload_types);
        let handler_body = self.generate_statements(1..2, 0);
        self.scope.truncate(outer_variable_count);
        format!(
            "(block {done_label} (block {catch_label} (result {block_results}) \
             (try_table ({catch_keyword} {tag} {catch_label}) {call} {statements} {exit}) (br {done_label})) \
             {exception_store} {payload_stores} {handler_body} {rethrow})"
        )
    }
}
