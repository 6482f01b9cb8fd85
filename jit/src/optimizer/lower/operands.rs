//! Maps IR values to Cranelift operands, and emits constants, symbol addresses and thread context accesses. A
//! *register* here is a Cranelift SSA value, not a machine register.

use super::{Lowerer, get_notrap_flags};
use crate::abi::Symbol;
use crate::optimizer::ir::{Op, Value, to_machine_type};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::{self as clif, InstBuilder, types};

impl Lowerer<'_> {
    /// Records that `register` holds `value`.
    pub(super) fn define_value(&mut self, value: Value, register: clif::Value) {
        if self.roots.is_root(value) {
            self.roots.define_root(value, register);
        } else {
            self.values[value] = Some(register);
        }
    }

    /// Returns a register that holds `value` in its machine type. May emit a reload, a constant or an
    /// extension.
    pub(super) fn get_value(&mut self, value: Value) -> clif::Value {
        self.get_value_as(value, to_machine_type(self.graph.value_types[value]))
    }

    /// Like [`Self::get_value`], but converts `value` to `ty`.
    pub(super) fn get_value_as(&mut self, value: Value, ty: clif::Type) -> clif::Value {
        let register = self.get_unextended_value(value);
        self.coerce_value(register, ty)
    }

    /// Calls [`Self::get_value`] for each of the first `N` of `values`, in order.
    pub(super) fn get_values<const N: usize>(&mut self, values: &[Value]) -> [clif::Value; N] {
        std::array::from_fn(|index| self.get_value(values[index]))
    }

    /// Returns `value` in the type in which it was computed. For a comparison, that is narrower than its IR
    /// type.
    pub(super) fn get_unextended_value(&mut self, value: Value) -> clif::Value {
        if self.roots.is_root(value) {
            return self.ensure_root_in_register(value);
        }
        if let Some(register) = self.values[value] {
            return register;
        }
        let constant_op = self.constants[value].expect("a value that has no register is a constant");
        self.emit_constant(constant_op, to_machine_type(self.graph.value_types[value]))
    }

    fn emit_constant(&mut self, op: &Op, ty: clif::Type) -> clif::Value {
        match *op {
            Op::Const(bits) if ty == types::F32 => self.ins().f32const(Ieee32::with_bits(bits as u32)),
            Op::Const(bits) if ty == types::F64 => self.ins().f64const(Ieee64::with_bits(bits)),
            Op::Const(bits) => self.ins().iconst(ty, bits as i64),
            Op::VectorConst(bytes) => {
                let constant = self.cursor.func.dfg.constants.insert(bytes[..].into());
                self.ins().vconst(ty, constant)
            }
            Op::SymbolAddress(symbol) => self.emit_symbol_address(symbol),
            Op::ImmutableGlobal(global) => self.load_global(global, ty),
            _ => unreachable!("{op:?} is not a constant"),
        }
    }

    /// Returns the zero-extended bits of `value`, if it is a scalar constant.
    pub(super) fn get_constant_bits(&self, value: Value) -> Option<u64> {
        match *self.constants[value]? {
            Op::Const(bits) => Some(bits),
            _ => None,
        }
    }

    /// Like [`Self::get_value_as`], for an operand that a machine instruction can encode as a 32-bit
    /// immediate.
    pub(super) fn get_operand(&mut self, value: Value, ty: clif::Type) -> clif::Value {
        match self.get_constant_bits(value) {
            Some(bits) if ty == types::I32 => self.get_shared_immediate(ty, i64::from(bits as u32)),
            Some(bits) if ty == types::I64 && i32::try_from(bits as i64).is_ok() => {
                self.get_shared_immediate(ty, bits as i64)
            }
            _ => self.get_value_as(value, ty),
        }
    }

    /// Runs `emit` at the start of the entry block, so that its result dominates the whole function.
    pub(super) fn emit_at_entry(&mut self, emit: impl FnOnce(&mut FuncCursor) -> clif::Value) -> clif::Value {
        let entry_block = self.cursor.func.layout.entry_block().expect("the entry block is lowered first");
        emit(&mut FuncCursor::new(self.cursor.func).at_first_insertion_point(entry_block))
    }

    /// Returns a constant that instruction selection will fold into its users. They share one definition,
    /// because each Cranelift instruction costs compile time.
    pub(super) fn get_shared_immediate(&mut self, ty: clif::Type, bits: i64) -> clif::Value {
        if let Some(&constant) = self.immediates.get(&(ty, bits)) {
            return constant;
        }
        let constant = self.emit_at_entry(|cursor| cursor.ins().iconst(ty, bits));
        self.immediates.insert((ty, bits), constant);
        constant
    }

    pub(super) fn emit_word_constant(&mut self, bits: usize) -> clif::Value {
        self.ins().iconst(types::I64, bits as i64)
    }

    pub(super) fn load_global(&mut self, global: u32, ty: clif::Type) -> clif::Value {
        let address = self.emit_symbol_address(Symbol::Global(global));
        self.ins().load(ty, get_notrap_flags(), address, 0)
    }

    pub(super) fn load_context_field(&mut self, ty: clif::Type, offset: usize) -> clif::Value {
        let context = self.get_context_address();
        self.ins().load(ty, get_notrap_flags(), context, offset as i32)
    }

    pub(super) fn store_context_field(&mut self, value: clif::Value, offset: usize) {
        let context = self.get_context_address();
        self.ins().store(get_notrap_flags(), value, context, offset as i32);
    }

    /// Returns the external name of `symbol`, which encodes its index in the symbol table.
    pub(super) fn get_external_name(&mut self, symbol: Symbol) -> clif::ExternalName {
        let declare_name = || {
            let name = clif::UserExternalName::new(0, self.tables.symbols.len() as u32);
            self.tables.symbols.push(symbol);
            clif::ExternalName::user(self.cursor.func.declare_imported_user_function(name))
        };
        self.external_names.entry(symbol).or_insert_with(declare_name).clone()
    }

    /// Returns a Cranelift global value for the address of `symbol`.
    pub(super) fn get_global_value(&mut self, symbol: Symbol) -> clif::GlobalValue {
        let name = self.get_external_name(symbol);
        let definition =
            clif::GlobalValueData::Symbol { name, offset: 0.into(), colocated: false, tls: false };
        let create_global_value = || self.cursor.func.create_global_value(definition);
        // Cranelift merges the uses of one global value and keeps the result in a machine register. Only a
        // memory's base address is worth a register, so every other use gets a new global value.
        match symbol {
            Symbol::MemoryBase(memory) => {
                *self.tables.memory_bases.entry(memory).or_insert_with(create_global_value)
            }
            _ => create_global_value(),
        }
    }

    pub(super) fn emit_symbol_address(&mut self, symbol: Symbol) -> clif::Value {
        let is_near = match symbol {
            Symbol::Global(index) => self.module.find_heap_global_index(index).is_none(),
            Symbol::Table(_) => true,
            _ => false,
        };
        if is_near {
            return self.get_near_symbol_address(symbol);
        }
        let global_value = self.get_global_value(symbol);
        self.ins().symbol_value(types::I64, global_value)
    }
}
