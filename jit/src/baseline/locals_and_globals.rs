//! Constants, locals and globals.

use super::BaselineCompiler;
use super::assembler::Address;
use super::operands::{Location, get_size_bytes};
use crate::abi::Symbol;
use crate::types::ValType;
use wasmparser::Operator;

impl BaselineCompiler<'_> {
    #[inline(always)]
    pub(super) fn compile_variable_operator(&mut self, operator: &Operator) -> bool {
        match *operator {
            Operator::I32Const { value } => {
                self.push(ValType::I32, Location::Constant((value as u32).into()))
            }
            Operator::I64Const { value } => self.push(ValType::I64, Location::Constant(value as u64)),
            Operator::F32Const { value } => self.push(ValType::F32, Location::Constant(value.bits().into())),
            Operator::F64Const { value } => self.push(ValType::F64, Location::Constant(value.bits())),
            Operator::LocalGet { local_index } => self.compile_local_get(local_index),
            Operator::LocalSet { local_index } => self.compile_local_set(local_index),
            Operator::LocalTee { local_index } => self.compile_local_tee(local_index),
            Operator::GlobalGet { global_index } => self.compile_global_get(global_index),
            Operator::GlobalSet { global_index } => self.compile_global_set(global_index),
            _ => return false,
        }
        true
    }

    fn compile_local_get(&mut self, local_index: u32) {
        let variable = self.frame.get_local(local_index);
        self.push_local(variable);
    }

    fn compile_local_set(&mut self, local_index: u32) {
        let variable = self.frame.get_local(local_index);
        let mut value = self.pop();
        self.spill_aliases(|local| local == variable);
        if let Location::Local(_) | Location::Spilled(_) = value.location {
            value.location = Location::Register(self.copy_to_register(value));
        }
        self.write_variable(variable, value);
        let source = if let Location::Register(register) = value.location { Some(register) } else { None };
        self.register_cache.record_assignment(local_index, source);
    }

    fn compile_local_tee(&mut self, local_index: u32) {
        self.compile_local_set(local_index);
        self.operands.release_temporaries();
        self.compile_local_get(local_index);
    }

    fn compile_global_get(&mut self, global_index: u32) {
        let ty = self.module.globals[global_index as usize].0.value_type;
        let address = self.load_symbol(Symbol::Global(global_index));
        self.push_loaded_reusing(ty, address, Address::new(address, 0), get_size_bytes(ty));
    }

    fn compile_global_set(&mut self, global_index: u32) {
        let value = self.pop();
        let address = Address::new(self.load_symbol(Symbol::Global(global_index)), 0);
        if self.module.find_heap_global_index(global_index).is_some() {
            self.store_reference(address, value);
        } else {
            self.store_operand(address, value, get_size_bytes(value.ty));
        }
        if self.environment.options.record_steps {
            self.emit_step_report(&Operator::GlobalSet { global_index });
        }
    }
}
