//! The stubs that all of an engine's functions share: the write barrier's slow path, and the operations that
//! baseline code calls instead of repeating the optimizer's inline fast paths.

mod barrier;

use crate::abi::{Builtin, FuncRecord, Stub};
use crate::environment::CompilerEnvironment;
use crate::feedback::{CALL_TARGET_SLOT_COUNT, CallTargetSlot};
use crate::optimizer::lower::snippets::{self, emit_branch_if, get_notrap_flags};
use crate::x64;
use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{self as clif, InstBuilder, types};
use std::mem::offset_of;
use stillpoint_gc::FastPaths;

/// 2^32 divided by the golden ratio.
const FIBONACCI_HASH_MULTIPLIER: i64 = 0x9e37_79b9;

/// Resolves the addresses of the stubs and thunks that a stub calls.
pub(crate) trait StubResolver {
    fn get_stub_address(&self, stub: Stub) -> usize;
    fn get_thunk_address(&self, builtin: Builtin) -> usize;
}

/// Branches to `target` if `value` is zero, which means false or null. Otherwise continues in a new block.
fn emit_branch_if_zero(cursor: &mut FuncCursor, value: clif::Value, target: clif::Block) {
    let branch_on = false;
    emit_branch_if(cursor, value, branch_on, target);
}

/// Branches to `target` unless `value` is zero. Otherwise continues in a new block.
fn emit_branch_if_nonzero(cursor: &mut FuncCursor, value: clif::Value, target: clif::Block) {
    let branch_on = true;
    emit_branch_if(cursor, value, branch_on, target);
}

/// Returns the machine code of `stub`, to be placed at `address`. It is empty if the engine does not use the
/// stub.
pub(crate) fn generate_stub(
    environment: &CompilerEnvironment,
    stub: Stub,
    address: usize,
    resolver: &impl StubResolver,
) -> Vec<u8> {
    let fast_paths = &environment.fast_paths;
    match (stub, &fast_paths.barrier) {
        (Stub::CountSpeculationFailure, _) => x64::encode_speculation_failure_stub(
            address,
            resolver.get_thunk_address(Builtin::ReportSpeculationFailures),
        ),
        (Stub::Barrier | Stub::BarrierCall, None) => Vec::new(),
        (Stub::Barrier, Some(store_barrier)) => compile_stub(environment, stub, |cursor, _| {
            barrier::emit_filter_stub(cursor, store_barrier, resolver.get_stub_address(Stub::BarrierCall));
        }),
        (Stub::BarrierCall, Some(store_barrier)) => compile_stub(environment, stub, |cursor, _| {
            barrier::emit_call_stub(cursor, &store_barrier.slow_path);
        }),
        (Stub::RecordCallTarget, _) => compile_stub(environment, stub, emit_record_call_target),
        (Stub::Allocate, _) => compile_stub(environment, stub, |cursor, params| {
            emit_allocation_stub(
                cursor,
                params,
                fast_paths,
                resolver.get_thunk_address(Builtin::AllocateForStub),
            );
        }),
    }
}

/// Compiles a function with the signature of `stub`. `emit_body` receives a cursor in the entry block and the
/// function's parameters, and must emit code that needs no relocation.
fn compile_stub(
    environment: &CompilerEnvironment,
    stub: Stub,
    emit_body: impl FnOnce(&mut FuncCursor, &[clif::Value]),
) -> Vec<u8> {
    let mut function = clif::Function::with_name_signature(Default::default(), stub.build_signature());
    let entry_block = function.dfg.make_block();
    let mut params = Vec::new();
    for param in stub.build_signature().params {
        params.push(function.dfg.append_block_param(entry_block, param.value_type));
    }
    let mut cursor = FuncCursor::new(&mut function);
    cursor.insert_block(entry_block);
    emit_body(&mut cursor, &params);

    let mut context = Context::for_function(function);
    let compiled = context.compile(&*environment.isa, &mut ControlPlane::default()).expect("a stub compiles");
    compiled.code_buffer().to_vec()
}

/// Emits [`Stub::Allocate`]. Its slow path is a tail call of `thunk_address`, so that the runtime finds the
/// caller's frame, which has a stack map.
fn emit_allocation_stub(
    cursor: &mut FuncCursor,
    params: &[clif::Value],
    fast_paths: &FastPaths,
    thunk_address: usize,
) {
    let slow_block = cursor.func.dfg.make_block();
    let size_bytes = params[0];
    let context = cursor.ins().get_pinned_reg(types::I64);
    let address = snippets::emit_bump_allocation(cursor, fast_paths, context, size_bytes, slow_block);
    cursor.ins().return_(&[address]);

    cursor.insert_block(slow_block);
    cursor.func.layout.set_cold(slow_block);
    snippets::emit_allocation_rollback(cursor, fast_paths, context, address);
    let signature = cursor.func.signature.clone();
    let signature = cursor.func.import_signature(signature);
    let thunk = cursor.ins().iconst(types::I64, thunk_address as i64);
    cursor.ins().return_call_indirect(signature, thunk, params);
}

/// Emits [`Stub::RecordCallTarget`], which hashes a call's target to a [`CallTargetSlot`], overwrites the
/// target in that slot, and increments its count. The *receiver* is the call's first argument if that has a
/// struct type, as `this` does in a virtual call, and otherwise the function record.
fn emit_record_call_target(cursor: &mut FuncCursor, params: &[clif::Value]) {
    let &[slots, function, table_index, receiver] = params else {
        unreachable!("`Stub::RecordCallTarget` has four parameters")
    };
    let flags = get_notrap_flags();
    let return_block = cursor.func.dfg.make_block();
    // If `function` is null, the call itself is about to trap.
    emit_branch_if_zero(cursor, function, return_block);

    let table_index = cursor.ins().ireduce(types::I32, table_index);
    let function_index =
        cursor.ins().load(types::I32, flags, function, offset_of!(FuncRecord, function_index) as i32);
    // A function record has a header too, so it also substitutes for a null receiver. A header begins with the
    // object's shape.
    let object = cursor.ins().select(receiver, receiver, function);
    let receiver_shape = cursor.ins().load(types::I32, flags, object, 0);

    let scaled_table_index = cursor.ins().imul_imm_u(table_index, FIBONACCI_HASH_MULTIPLIER);
    let key = cursor.ins().iadd(receiver_shape, function_index);
    let key = cursor.ins().iadd(key, scaled_table_index);
    let hash = cursor.ins().imul_imm_u(key, FIBONACCI_HASH_MULTIPLIER);
    let slot_index = cursor.ins().ushr_imm_u(hash, i64::from(u32::BITS - CALL_TARGET_SLOT_COUNT.ilog2()));
    let slot_index = cursor.ins().uextend(types::I64, slot_index);
    let slot_offset = cursor.ins().imul_imm_u(slot_index, size_of::<CallTargetSlot>() as i64);
    let slot = cursor.ins().iadd(slots, slot_offset);

    let call_count =
        cursor.ins().load(types::I32, flags, slot, offset_of!(CallTargetSlot, call_count) as i32);
    let call_count = cursor.ins().iadd_imm_u(call_count, 1);
    for (value, offset) in [
        (call_count, offset_of!(CallTargetSlot, call_count)),
        (function_index, offset_of!(CallTargetSlot, function)),
        (table_index, offset_of!(CallTargetSlot, table_index)),
        (receiver_shape, offset_of!(CallTargetSlot, receiver_shape)),
    ] {
        cursor.ins().store(flags, value, slot, offset as i32);
    }
    cursor.ins().jump(return_block, &[]);
    cursor.insert_block(return_block);
    cursor.ins().return_(&[]);
}
