//! Calls, returns and the function entry, in the calling convention of [`crate::abi`]. The values that do not
//! fit in machine registers are passed in the thread context's argument buffer.

use super::roots::OperandLiveness;
use super::{Lowerer, SiteRole};
use crate::abi::{
    AbiRegisters, Builtin, ExternalReference, FuncRecord, Stub, Symbol, ThreadContext, ValueBits,
    ValueLocation,
};
use crate::optimizer::ir::{Callee, Edge, Inst, Value, to_machine_type};
use crate::types::ValType;
use cranelift_codegen::ir::{
    self as clif, AbiParam, BlockArg, ExceptionTableData, ExceptionTableItem, InstBuilder, types,
};
use cranelift_codegen::isa::CallConv;
use smallvec::SmallVec;
use std::mem::offset_of;

/// The arguments or the results that are passed in machine registers.
type RegisterValues = SmallVec<clif::Value, 8>;

#[derive(Clone, Copy)]
enum CallTarget {
    Direct(clif::FuncRef),
    /// The address of the callee's code.
    Indirect(clif::Value),
}

/// The operands of a call instruction. The other arguments have been stored in the argument buffer.
struct PreparedCall {
    target: CallTarget,
    signature: clif::SigRef,
    register_args: RegisterValues,
}

/// Returns the offset of the argument buffer's `slot` in the thread context.
fn get_argument_buffer_offset(slot: usize) -> usize {
    offset_of!(ThreadContext, argument_buffer) + slot * size_of::<ValueBits>()
}

/// Returns a Cranelift parameter for each of `value_types` that is assigned to one of `registers`.
fn collect_register_params(
    registers: AbiRegisters,
    value_types: impl Iterator<Item = ValType>,
) -> Vec<AbiParam> {
    let mut assign_location = registers.create_location_assigner();
    value_types
        .filter(|&ty| !matches!(assign_location(ty), ValueLocation::Buffer(_)))
        .map(|ty| AbiParam::new(to_machine_type(ty)))
        .collect()
}

impl Lowerer<'_> {
    fn build_signature(
        &self,
        params: &[Value],
        result_types: impl Iterator<Item = ValType>,
    ) -> clif::Signature {
        let param_types = params.iter().map(|&param| self.graph.value_types[param]);
        clif::Signature {
            params: collect_register_params(AbiRegisters::ARGUMENTS, param_types),
            returns: collect_register_params(AbiRegisters::RESULTS, result_types),
            // This is the only convention in which a call may throw, or be a tail call.
            call_conv: CallConv::Tail,
        }
    }

    fn import_signature(&mut self, signature: clif::Signature) -> clif::SigRef {
        let function = &mut self.cursor.func;
        *self
            .signatures
            .entry(signature)
            .or_insert_with_key(|signature| function.import_signature(signature.clone()))
    }

    /// Returns the function reference for `symbol`. Calls `build_signature` only when `symbol` is first
    /// imported.
    fn import_function(
        &mut self,
        symbol: Symbol,
        build_signature: impl FnOnce(&Self) -> clif::Signature,
    ) -> clif::FuncRef {
        if let Some(&function) = self.imported_functions.get(&symbol) {
            return function;
        }
        let name = self.get_external_name(symbol);
        let signature = self.import_signature(build_signature(self));
        let function_data = clif::ExtFuncData { name, signature, colocated: true, patchable: false };
        let function = self.cursor.func.import_function(function_data);
        self.imported_functions.insert(symbol, function);
        function
    }

    /// Stores the `values` that do not fit in `registers` in the argument buffer, and returns the others.
    fn pass_values(&mut self, registers: AbiRegisters, values: &[Value]) -> RegisterValues {
        let mut assign_location = registers.create_location_assigner();
        let mut register_values = RegisterValues::new();
        for &value in values {
            let register = self.get_value(value);
            match assign_location(self.graph.value_types[value]) {
                ValueLocation::Buffer(slot) => {
                    self.store_context_field(register, get_argument_buffer_offset(slot));
                }
                _ => register_values.push(register),
            }
        }
        register_values
    }

    /// Defines `values` from `register_values` and the argument buffer. The inverse of [`Self::pass_values`].
    fn receive_values(&mut self, registers: AbiRegisters, values: &[Value], register_values: &[clif::Value]) {
        let mut assign_location = registers.create_location_assigner();
        let mut register_values = register_values.iter();
        for &value in values {
            let ty = self.graph.value_types[value];
            let register = match assign_location(ty) {
                ValueLocation::Buffer(slot) => {
                    self.load_context_field(to_machine_type(ty), get_argument_buffer_offset(slot))
                }
                _ => *register_values.next().expect("the signature lists every register"),
            };
            self.define_value(value, register);
        }
    }

    fn add_block_params(&mut self, block: clif::Block, params: &[AbiParam]) -> RegisterValues {
        params.iter().map(|param| self.cursor.func.dfg.append_block_param(block, param.value_type)).collect()
    }

    /// Sets the function's signature, creates its entry block, and defines its parameters.
    pub(super) fn begin_function(&mut self) {
        let params = &self.graph.blocks[self.graph.entry].params;
        let signature = self.build_signature(params, self.graph.result_types.iter().copied());
        let entry_block = self.create_block();
        let register_params = self.add_block_params(entry_block, &signature.params);
        self.cursor.func.signature = signature;
        self.switch_to_block(entry_block);
        self.receive_values(AbiRegisters::ARGUMENTS, params, &register_params);
    }

    pub(super) fn lower_return(&mut self, values: &[Value]) {
        let register_results = self.pass_values(AbiRegisters::RESULTS, values);
        self.ins().return_(&register_results);
    }

    /// Emits the code that computes a call's target and passes its arguments. Unless `callee` is direct, the
    /// last of `operands` is the target: a code address for `Callee::Address`, or else a function reference.
    fn prepare_call(
        &mut self,
        callee: Callee,
        operands: &[Value],
        result_types: impl Iterator<Item = ValType>,
    ) -> PreparedCall {
        if let Callee::Function(index) = callee {
            let function = self.import_function(Symbol::Code(index), |lowerer| {
                lowerer.build_signature(operands, result_types)
            });
            let signature = self.cursor.func.dfg.ext_funcs[function].signature;
            let register_args = self.pass_values(AbiRegisters::ARGUMENTS, operands);
            return PreparedCall { target: CallTarget::Direct(function), signature, register_args };
        }
        let (&target, args) = operands.split_last().expect("an indirect call has a target operand");
        let code_address = if callee == Callee::Address {
            self.get_value(target)
        } else {
            self.emit_object_load(types::I64, target, offset_of!(FuncRecord, code_address))
        };
        let signature = self.import_signature(self.build_signature(args, result_types));
        let register_args = self.pass_values(AbiRegisters::ARGUMENTS, args);
        PreparedCall { target: CallTarget::Indirect(code_address), signature, register_args }
    }

    /// Lowers the call `inst`. If it has a handler, `catch` holds the Cranelift block in which an exception
    /// lands, and the edge that continues from that block.
    pub(super) fn lower_call(&mut self, callee: Callee, inst: &Inst, catch: Option<(clif::Block, &Edge)>) {
        let graph = self.graph;
        let result_types = inst.results.iter().map(|&result| graph.value_types[result]);
        let call = self.prepare_call(callee, &inst.args, result_types);
        self.roots.remove_dead_roots(OperandLiveness::Dead);
        self.begin_safepoint();
        let register_results = match catch {
            Some((landing_pad, exception_edge)) => self.emit_try_call(&call, landing_pad, exception_edge),
            None => self.emit_call(&call),
        };
        self.begin_site(SiteRole::Plain);
        self.receive_values(AbiRegisters::RESULTS, &inst.results, &register_results);
    }

    fn emit_call(&mut self, call: &PreparedCall) -> RegisterValues {
        let args = &call.register_args;
        let call_inst = match call.target {
            CallTarget::Direct(function) => self.ins().call(function, args),
            CallTarget::Indirect(address) => self.ins().call_indirect(call.signature, address, args),
        };
        self.cursor.func.dfg.inst_results(call_inst).into()
    }

    /// Emits `call` with a handler at `landing_pad`, and switches to the block in which it returns normally.
    fn emit_try_call(
        &mut self,
        call: &PreparedCall,
        landing_pad: clif::Block,
        exception_edge: &Edge,
    ) -> RegisterValues {
        let return_block = self.create_block();
        let returns = self.cursor.func.dfg.signatures[call.signature].returns.clone();
        let register_results = self.add_block_params(return_block, &returns);

        let dfg = &mut self.cursor.func.dfg;
        let return_args: Vec<_> = (0..returns.len() as u32).map(BlockArg::TryCallRet).collect();
        let normal_return = dfg.block_call(return_block, &return_args);
        let handler = ExceptionTableItem::Default(dfg.block_call(landing_pad, &[]));
        let exception_table =
            dfg.exception_tables.push(ExceptionTableData::new(call.signature, normal_return, [handler]));
        let args = &call.register_args;
        match call.target {
            CallTarget::Direct(function) => self.ins().try_call(function, args, exception_table),
            CallTarget::Indirect(address) => self.ins().try_call_indirect(address, args, exception_table),
        };
        self.connect_edge(landing_pad, exception_edge);
        self.switch_to_block(return_block);
        register_results
    }

    pub(super) fn lower_tail_call(&mut self, callee: Callee, operands: &[Value]) {
        let PreparedCall { target, signature, register_args } =
            self.prepare_call(callee, operands, self.graph.result_types.iter().copied());
        self.with_site_role(SiteRole::Plain, |lowerer| match target {
            CallTarget::Direct(function) => lowerer.ins().return_call(function, &register_args),
            CallTarget::Indirect(address) => {
                lowerer.ins().return_call_indirect(signature, address, &register_args)
            }
        });
    }

    /// Calls `builtin`, and returns its result if `result_type` is given. The arguments and the result are
    /// passed in the argument buffer. A builtin preserves every machine register, so only roots are spilled
    /// around it.
    pub(super) fn emit_builtin_call(
        &mut self,
        builtin: Builtin,
        args: &[clif::Value],
        result_type: Option<clif::Type>,
    ) -> Option<clif::Value> {
        for (slot, &arg) in args.iter().enumerate() {
            let is_i32 = self.cursor.func.dfg.value_type(arg) == types::I32;
            let extended_arg = if is_i32 { self.ins().uextend(types::I64, arg) } else { arg };
            self.store_context_field(extended_arg, get_argument_buffer_offset(slot));
        }
        let thunk =
            self.import_function(Symbol::Thunk(builtin), |_| clif::Signature::new(CallConv::PreserveAll));
        self.begin_safepoint();
        self.ins().call(thunk, &[]);
        self.begin_site(SiteRole::Plain);
        Some(self.load_context_field(result_type?, get_argument_buffer_offset(0)))
    }

    /// Calls a `builtin` that has no result.
    pub(super) fn emit_void_builtin_call(&mut self, builtin: Builtin, args: &[clif::Value]) {
        let result_type = None;
        self.emit_builtin_call(builtin, args, result_type);
    }

    /// Calls a `stub` that has no parameters and cannot collect.
    pub(super) fn emit_stub_call(&mut self, stub: Stub) {
        let function = self.import_function(Symbol::Stub(stub), |_| stub.build_signature());
        let role = self.get_current_role();
        self.with_site_role(role, |lowerer| lowerer.ins().call(function, &[]));
    }

    /// Calls a `stub` that has no parameters and can collect.
    pub(super) fn emit_safepoint_stub_call(&mut self, stub: Stub) {
        let function = self.import_function(Symbol::Stub(stub), |_| stub.build_signature());
        self.begin_safepoint();
        self.ins().call(function, &[]);
        self.begin_site(SiteRole::Plain);
    }

    /// Calls one of the [`crate::abi::LeafCalls`], which cannot collect. All `args` are words. If `leaf` stores
    /// references, returns its result: nonzero on success, and zero if the caller must take the slow path.
    pub(super) fn emit_leaf_call(
        &mut self,
        leaf: ExternalReference,
        args: &[clif::Value],
    ) -> Option<clif::Value> {
        let can_fail = matches!(leaf, ExternalReference::CopyReferences | ExternalReference::FillReferences);
        let signature = self.import_signature(clif::Signature {
            params: vec![AbiParam::new(types::I64); args.len()],
            returns: if can_fail { vec![AbiParam::new(types::I8)] } else { Vec::new() },
            call_conv: CallConv::SystemV,
        });
        let address = self.emit_symbol_address(Symbol::Engine(leaf));
        let call_inst = self
            .with_site_role(SiteRole::Plain, |lowerer| lowerer.ins().call_indirect(signature, address, args));
        can_fail.then(|| self.cursor.func.dfg.first_result(call_inst))
    }
}
