//! The state of a function that is being generated, and the function's top-level structure.
//!
//! Sibling modules add the methods that generate statements and expressions. Their last parameter, `depth`,
//! limits further nesting. Those that return an `Option` return `None` if the construct is impossible in the
//! current context.
//!
//! A *family* is a group of functions with one type, and each of them is a *variant*: `$fN.V` is variant V of
//! family N. The *entry point* is the export `run`. A *cost* is an approximate number of executed statements. A
//! *client* is a second module, which imports from the first (*open*) module and passes objects or functions to
//! it.

use super::module::{Linkage, ModuleGenerator, SharedExport};
use super::schema::{Dispatch, VARIANT_COUNT, choose_type};
use super::types::{HeapType, ROOT_CLASS, Type};
use super::{choose_item, draw_bool, join_formatted};
use fastrand::Rng;

/// The maximum first argument of a recursive function. It is also used as a bit mask.
pub const MAX_RECURSION_DEPTH: u32 = 3;
/// The approximate maximum number of statements that one *phase* (top-level loop) of `run` executes.
const PHASE_COST: u32 = 6000;

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub ty: Type,
    /// Whether this is a loop counter or a recursion depth. Termination depends on it, so no generated
    /// assignment may change it.
    pub is_counter: bool,
}

impl Variable {
    pub fn format_read(&self) -> String {
        format!("(local.get {})", self.name)
    }
}

pub struct FunctionGenerator<'a> {
    pub module: &'a ModuleGenerator<'a>,
    pub rng: &'a mut Rng,
    /// The function may call the families before this one. For the entry point, it is the number of families.
    pub family_index: usize,
    pub result_types: &'a [Type],
    /// The variables in scope, oldest first.
    pub scope: Vec<Variable>,
    /// The labels of the enclosing blocks that take no values.
    pub exit_labels: Vec<String>,
    /// The maximum number of times that the current statement executes in one call.
    pub execution_count: u32,
    /// The part of the function's cost that has not been spent.
    pub remaining_cost: u32,
    local_declarations: String,
    /// The number of identifiers that `create_name` has returned.
    name_count: usize,
}

impl<'a> FunctionGenerator<'a> {
    pub fn new(module: &'a ModuleGenerator<'a>, rng: &'a mut Rng, family_index: usize) -> Self {
        debug_assert!(family_index <= module.schema.families.len());
        let family = module.schema.families.get(family_index);
        Self {
            module,
            rng,
            family_index,
            result_types: family.map_or(&[], |family| &family.results),
            scope: Vec::new(),
            exit_labels: Vec::new(),
            execution_count: 1,
            remaining_cost: family.map_or(0, |family| family.cost),
            local_declarations: String::new(),
            name_count: 0,
        }
    }

    /// Returns true with a probability of `percent` in 100.
    pub fn draw_bool(&mut self, percent: u32) -> bool {
        draw_bool(self.rng, percent)
    }

    /// Returns `candidate` with a probability of `percent` in 100. Draws nothing if it is `None`.
    pub fn keep_randomly<T>(&mut self, candidate: Option<T>, percent: u32) -> Option<T> {
        let value = candidate?;
        self.draw_bool(percent).then_some(value)
    }

    /// Randomly decides whether to omit a check, so that the program may trap.
    pub fn should_allow_trap(&mut self) -> bool {
        self.draw_bool(self.module.trap_percent)
    }

    pub fn choose_type(&mut self) -> Type {
        choose_type(self.rng, self.module.struct_count)
    }

    /// Creates an identifier that is unique within the function.
    pub fn create_name(&mut self, prefix: &str) -> String {
        self.name_count += 1;
        format!("${prefix}{}", self.name_count)
    }

    /// Declares a local that is not added to the scope, and returns its name.
    pub fn declare_temporary(&mut self, ty: impl std::fmt::Display) -> String {
        let name = self.create_name("x");
        self.local_declarations += &format!(" (local {name} {ty})");
        name
    }

    /// Returns code that stores `value` in a new variable. If `value` is empty, it is popped from the stack.
    pub fn declare_variable(&mut self, ty: Type, value: &str) -> String {
        let name = self.declare_temporary(ty);
        self.scope.push(Variable { name: name.clone(), ty, is_counter: false });
        format!("(local.set {name} {value})")
    }

    /// Returns code that pops values of `types` from the stack into new variables.
    pub fn pop_into_variables(&mut self, types: &[Type]) -> String {
        join_formatted(types.iter().rev(), |&ty| self.declare_variable(ty, ""))
    }

    /// Chooses a variable that satisfies `predicate`. Recent variables are preferred, so that one object is
    /// used several times in a row.
    pub fn choose_variable(&mut self, predicate: impl Fn(&Variable) -> bool) -> Option<Variable> {
        let mut candidates: Vec<_> = self.scope.iter().rev().filter(|variable| predicate(variable)).collect();
        if draw_bool(self.rng, 50) {
            candidates.truncate(2);
        }
        if candidates.is_empty() {
            return None;
        }
        let variable = *choose_item(self.rng, &candidates);
        Some(variable.clone())
    }

    pub fn generate_value(&mut self, ty: Type, depth: u32) -> String {
        if ty.is_reference() { self.generate_reference(ty, depth) } else { self.generate_number(ty, depth) }
    }

    pub fn generate_values(&mut self, types: &[Type], depth: u32) -> String {
        join_formatted(types, |&ty| self.generate_value(ty, depth))
    }

    /// Generates function number `variant` of the family.
    pub fn generate_family_function(mut self, variant: usize) -> String {
        let family_index = self.family_index;
        let family = &self.module.schema.families[family_index];
        let is_recursive = family.dispatch == Dispatch::Recursive;
        for (index, &ty) in family.params.iter().enumerate() {
            self.scope.push(Variable { name: index.to_string(), ty, is_counter: is_recursive && index == 0 });
        }
        let mut code = String::new();
        if family.dispatch == Dispatch::Method && self.draw_bool(60) {
            code += &self.generate_type_guard("(local.get 0)", Type::Ref(ROOT_CLASS), 1);
        }
        if is_recursive {
            self.execution_count = MAX_RECURSION_DEPTH + 1;
            let base_results = self.generate_values(self.result_types, 1);
            code += &format!("(if (i32.eqz (local.get 0)) (then (return {base_results})))");
        }
        let statement_count = *choose_item(self.rng, &[0, 1, 1, 2, 3]);
        code += &join_formatted(0..statement_count, |_| self.generate_statement(2));
        if is_recursive {
            let args = self.generate_values(&family.params[1..], 1);
            let prefix = if self.draw_bool(50) { "return_" } else { "" };
            let result_stores = self.pop_into_variables(self.result_types);
            code += &format!(
                "\n({prefix}call $f{family_index}.0 (i32.sub (local.get 0) (i32.const 1)) {args}) {result_stores}"
            );
        }
        let tail_call_percent = 25;
        let results = self
            .generate_tail_call(tail_call_percent)
            .unwrap_or_else(|| self.generate_values(self.result_types, 2));
        let locals = self.local_declarations;
        format!("\n(func $f{family_index}.{variant} (type $f{family_index}){locals}\n{code}\n{results})")
    }

    /// Generates the export `run`: a sequence of phases, each a loop, that share some variables. It stores its
    /// argument, which increases with each call, in `$step`. It returns `$hash`, a checksum of values that the
    /// program has computed.
    pub fn generate_entry_point(mut self) -> String {
        let mut code = self.generate_client_interference();
        let mut variable_types = vec![Type::I32, Type::Ref(ROOT_CLASS), Type::Nullable(HeapType::Eq)];
        let extra_variable_count = self.rng.usize(1..6);
        variable_types.extend((0..extra_variable_count).map(|_| self.choose_type()));
        for ty in variable_types {
            let value = self.generate_value(ty, 1);
            code += &self.declare_variable(ty, &value);
        }
        let is_client = matches!(self.module.linkage, Linkage::Client(_));
        let phase_count = if is_client { 1 } else { self.rng.usize(1..4) };
        for _ in 0..phase_count {
            code += &self.generate_phase();
        }
        code += &join_formatted(self.scope.clone(), |variable| {
            self.generate_observation(&variable.format_read(), variable.ty)
        });
        code += &self.generate_client_interference();
        let locals = self.local_declarations;
        format!(
            "(func (export \"run\") (param $current_step i32) (result i64){locals}\n\
             (global.set $step (local.get $current_step)) {code} (global.get $hash))"
        )
    }

    /// Generates a counted loop whose body catches every exception.
    fn generate_phase(&mut self) -> String {
        self.remaining_cost = PHASE_COST;
        let trip_count = *choose_item(self.rng, &[5, 12, 30, 150]);
        let catch_label = self.create_name("caught");
        self.generate_counted_loop(trip_count, |generator| {
            let body = generator.generate_statements(2..5, 3);
            format!("(block {catch_label} (try_table (catch_all {catch_label}) {body}))")
        })
    }

    /// In a client, generates code that gives the open module one of the client's objects or functions.
    fn generate_client_interference(&mut self) -> String {
        let module = self.module;
        let Linkage::Client(export) = module.linkage else { return String::new() };
        let random_class = *choose_item(self.rng, &module.schema.get_class_indices(module.struct_count));
        // The last struct is the subclass that only the client defines.
        let client_class = module.struct_count - 1;
        let class = if self.draw_bool(50) { client_class } else { random_class };
        // `$g0` is the shared global. The imported `$swap_global` stores its argument there and returns the old
        // value.
        match export {
            SharedExport::Global => {
                let save_old_object = self.declare_variable(Type::Ref(ROOT_CLASS), "(global.get $g0)");
                let new_object = self.generate_new_struct(class, 1);
                format!("{save_old_object} (global.set $g0 {new_object})")
            }
            SharedExport::Function => {
                let call = format!("(call $swap_global {})", self.generate_new_struct(class, 1));
                self.declare_variable(Type::Ref(ROOT_CLASS), &call)
            }
            SharedExport::Table => {
                join_formatted(0..VARIANT_COUNT, |_| self.generate_table_write().unwrap_or_default())
            }
        }
    }
}
