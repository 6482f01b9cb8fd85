//! Translates accesses to locals and globals.

use super::local_ranking::rank_locals;
use super::{Translator, VALIDATED_MESSAGE};
use crate::module::{ConstOp, GlobalType};
use crate::optimizer::ir::{Block, Graph, Inst, Op, Value};
use crate::types::ValType;
use rustc_hash::FxHashMap;
use wasmparser::{FunctionBody, Operator};

struct LocalState {
    ty: ValType,
    /// The IR value that holds the local. Each assignment redefines it, until SSA construction.
    variable: Value,
    /// Whether the variable will be kept in a stack slot instead of becoming SSA values, to bound the compile
    /// time of a huge function.
    is_spilled: bool,
    /// The block that last accessed the local, and the local's value there.
    cached_value: Option<(Block, Value)>,
}

/// A function's locals. A few bytes of bytecode can declare 50,000 locals, so only those that are used have a
/// `LocalState`.
#[derive(Default)]
pub(super) struct LocalVariables {
    /// The exclusive end index and the type of each *run*: consecutive locals that are declared together.
    declarations: Vec<(u32, ValType)>,
    used_locals: FxHashMap<u32, LocalState>,
}

impl LocalVariables {
    pub fn iter_ssa_variables(&self) -> impl Iterator<Item = Value> {
        self.used_locals.values().filter(|local| !local.is_spilled).map(|local| local.variable)
    }

    fn get_count(&self) -> u32 {
        self.declarations.last().map_or(0, |&(end, _)| end)
    }

    fn declare_run(&mut self, count: u32, ty: ValType) {
        self.declarations.push((self.get_count() + count, ty));
    }

    /// Returns the state of the local at `index`. The first use of a local adds its variable to `graph`.
    fn get_or_create(&mut self, graph: &mut Graph, index: u32) -> &mut LocalState {
        self.used_locals.entry(index).or_insert_with(|| {
            let run_index = self.declarations.partition_point(|&(end, _)| end <= index);
            let (_, ty) = self.declarations[run_index];
            LocalState { ty, variable: graph.add_value(ty), is_spilled: false, cached_value: None }
        })
    }
}

impl Translator<'_> {
    /// Declares the parameters and the locals of `body`, selects the locals to spill, and assigns the
    /// parameters.
    pub(super) fn declare_locals(&mut self, body: &FunctionBody, param_types: &[ValType]) {
        for &ty in param_types {
            self.locals.declare_run(1, ty);
        }
        for declaration in body.get_locals_reader().expect(VALIDATED_MESSAGE) {
            let (count, ty) = declaration.expect(VALIDATED_MESSAGE);
            self.locals.declare_run(count, self.module.get_type_converter().convert_value_type(ty));
        }
        // If there are too many locals, only the most frequently accessed are SSA values. A local with an
        // `access_count` of zero is accessed only in code that has never run, so it is spilled whatever its
        // rank.
        let exceeds_ssa_limit = self.locals.get_count() as usize > self.max_ssa_values;
        if exceeds_ssa_limit {
            for (rank, (index, access_count)) in rank_locals(body, self.feedback).into_iter().enumerate() {
                let local = self.locals.get_or_create(&mut self.graph, index);
                local.is_spilled = rank >= self.max_ssa_values || access_count == 0.0;
                if local.is_spilled {
                    self.spilled_values.push(local.variable);
                }
            }
        }
        let params = self.graph.blocks[self.graph.entry].params.clone();
        for (param, index) in params.into_iter().zip(0..) {
            // After ranking, `used_locals` holds every local that the body accesses, so other parameters are
            // skipped.
            if !exceeds_ssa_limit || self.locals.used_locals.contains_key(&index) {
                self.set_local(index, param);
            }
        }
    }

    pub(super) fn get_local(&mut self, index: u32) -> Value {
        let block = self.get_current_block();
        let local = self.locals.get_or_create(&mut self.graph, index);
        if let Some((cached_block, value)) = local.cached_value
            && cached_block == block
        {
            return value;
        }
        // The copy preserves the current value, even if the local is assigned while that value is on the
        // stack.
        let value =
            self.graph.append_inst(block, Op::Copy, &[local.variable], &[local.ty], self.source_position)[0];
        local.cached_value = (!local.is_spilled).then_some((block, value));
        value
    }

    fn set_local(&mut self, index: u32, value: Value) {
        let block = self.get_current_block();
        let local = self.locals.get_or_create(&mut self.graph, index);
        self.graph.blocks[block].insts.push(Inst::new_copy(local.variable, value, self.source_position));
        local.cached_value = (!local.is_spilled).then_some((block, value));
    }

    pub(super) fn translate_variable_operator(&mut self, operator: &Operator) -> bool {
        match *operator {
            Operator::LocalGet { local_index } => {
                let value = self.get_local(local_index);
                self.operand_stack.push(value);
            }
            Operator::LocalSet { local_index } => {
                let value = self.pop_operand();
                self.set_local(local_index, value);
            }
            Operator::LocalTee { local_index } => self.set_local(local_index, self.peek_operand()),
            Operator::GlobalGet { global_index } => {
                let (GlobalType { value_type, mutable }, _) = self.module.globals[global_index as usize];
                match Op::from_const_op(self.module, ConstOp::Global(global_index), value_type) {
                    Some((constant, exact_type)) if !mutable => self.emit_and_push(constant, &[], exact_type),
                    _ => self.emit_and_push(Op::GlobalGet(global_index), &[], value_type),
                }
            }
            Operator::GlobalSet { global_index } => {
                let value = self.pop_operand();
                // A module with very many reference globals keeps them in a heap array instead of as roots,
                // and a store there needs the write barrier.
                let is_in_heap = self.module.find_heap_global_index(global_index).is_some();
                self.emit_effect(Op::GlobalSet(global_index, is_in_heap), &[value]);
            }
            _ => return false,
        }
        true
    }
}
