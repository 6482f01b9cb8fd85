//! The builtins: operations for which compiled code calls the runtime.
//!
//! Each builtin has a thunk, which stores the [`Builtin`] in the thread's context, and jumps to the exit
//! trampoline, which saves the registers in an [`ExitFrame`] and calls [`dispatch_builtin`] on the host's
//! stack. Most builtins pass their arguments and result in the context's *argument buffer*. The thread is
//! running throughout, except where a builtin enters a safe region. Compiled code has already checked all
//! bounds, except those of data segments.

use crate::vm::calls::entry::CallArguments;
use crate::vm::calls::trampolines::{ExitAction, ExitFrame, ResumePoint};
use crate::vm::engine::check_not_forked;
use crate::vm::error::{Result, VmError};
use crate::vm::instance::InstanceData;
use crate::vm::instance::huge_pages::prepare_bulk_write;
use crate::vm::instance::memory::MemoryData;
use crate::vm::safepoint::SafepointCause;
use crate::vm::stack::walk::InnermostFrameKind;
use crate::vm::threads::mutator::{MutatorThread, UnwindReason};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use stillpoint_gc::Object;
use stillpoint_gc::memory::{copy_bytes_relaxed, fill_bytes_relaxed};
use stillpoint_jit::CompilationUnit;
use stillpoint_jit::abi::{AbiRegisters, Builtin, FuncRecord, Trap, ValueBits, ValueLocation};
use stillpoint_jit::types::{TypeDefinition, TypeId};

/// The result of a builtin that returns no value.
const NO_RESULT: usize = 0;
/// The result of a failed `table.grow` or `memory.grow`: -1.
const GROWTH_FAILED: usize = usize::MAX;

/// Runs the builtin that a thunk has requested. Only `exit_to_runtime` calls
/// it.
pub(crate) extern "C" fn dispatch_builtin(thread: &MutatorThread, exit: &ExitFrame) -> ExitAction {
    debug_assert!(thread.status.is_running());
    thread.exit_frame.set(exit);
    // `body` handles an error itself, because a `Result` would be returned through memory, which slows every
    // call of a host function.
    let body = || {
        // SAFETY: compiled code has stored the builtin's arguments.
        let result = unsafe { run_builtin(thread, exit) };
        result.unwrap_or_else(|error| record_builtin_failure(thread, exit, error))
    };
    let action = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        thread.unwind_reason.set(Some(UnwindReason::Panic(payload)));
        ExitAction::Unwind
    });
    thread.exit_frame.set(std::ptr::null());
    action
}

/// Adds diagnostics to `error`, and saves it as the reason for unwinding.
#[cold]
fn record_builtin_failure(thread: &MutatorThread, exit: &ExitFrame, error: VmError) -> ExitAction {
    // The closure runs only for an out-of-memory error.
    let error = error.with_live_types_if_missing(|| {
        let runtime = thread.get_runtime();
        // Under `--gc none` the code has no stack maps and may have no polls, so the heap cannot be walked.
        if !runtime.options.has_collector {
            return Vec::new();
        }
        if let Some(profiler) = &runtime.profiler {
            profiler.on_out_of_memory(thread);
        }
        (runtime.inspection_hooks.summarize_live_types)(thread)
    });
    let capture = || thread.capture_backtrace(thread.get_caller_frame(exit), InnermostFrameKind::Call);
    let error = error.with_backtrace_if_missing(capture);
    thread.unwind_reason.set(Some(UnwindReason::Error(error)));
    ExitAction::Unwind
}

/// # Safety
/// The registers in `exit` and the argument buffer must hold the arguments that [`Builtin`] documents.
#[inline]
unsafe fn run_builtin(thread: &MutatorThread, exit: &ExitFrame) -> Result<ExitAction> {
    let builtin =
        Builtin::from_repr(thread.context.requested_builtin.get()).expect("a thunk stores a valid builtin");
    if let Builtin::Enter | Builtin::CallHost = builtin {
        // SAFETY: the function's entry stub has loaded the address of its function record.
        let function = unsafe { &*(exit.function_record as *const FuncRecord) };
        return enter_function(thread, exit, function);
    }
    // SAFETY: the caller's contract is that of `run_buffered_builtin`.
    unsafe { run_buffered_builtin(thread, exit, builtin) }
}

/// Typed access to a builtin's arguments in a thread's argument buffer.
#[derive(Clone, Copy)]
struct BufferedArguments<'a>(&'a MutatorThread);

impl<'a> BufferedArguments<'a> {
    fn get_bits(self, index: usize) -> ValueBits {
        self.0.context.argument_buffer[index].get()
    }

    fn get_word(self, index: usize) -> usize {
        self.get_bits(index) as usize
    }

    fn get_type(self, index: usize) -> &'a TypeDefinition {
        &self.0.get_type_registry()[TypeId::from_tag(self.get_word(index) as u32)]
    }

    /// Returns the compilation unit that arguments 1 and 2 identify: a function and one of its OSR entries.
    fn get_unit(self) -> CompilationUnit {
        CompilationUnit { function: self.get_word(1) as u32, entry_index: self.get_word(2) as u32 }
    }

    /// # Safety
    /// Argument `index` must be an object. The buffer is not a root, so no safepoint may have occurred yet.
    unsafe fn get_object(self, index: usize) -> Object {
        // SAFETY: by the caller's contract, the word is a valid reference.
        unsafe { Object::from_reference(self.get_word(index)) }.expect("compiled code has checked for null")
    }

    /// # Safety
    /// The first argument must be an instance of the thread's store.
    unsafe fn get_instance(self) -> &'a InstanceData {
        // SAFETY: by the caller's contract, and a store's instances outlive its threads.
        unsafe { InstanceData::from_address(self.get_word(0)) }
    }
}

/// Runs any builtin except a function call. It is not inlined, so that host calls have a small frame.
///
/// # Safety
/// As for [`run_builtin`].
#[inline(never)]
unsafe fn run_buffered_builtin(
    thread: &MutatorThread,
    exit: &ExitFrame,
    builtin: Builtin,
) -> Result<ExitAction> {
    let heap = thread.get_heap();
    let mutator = &thread.context.mutator;
    let args = BufferedArguments(thread);
    // SAFETY: in every arm, the arguments have the types that `Builtin` documents, compiled code has checked
    // their ranges, and each object is read from the buffer before any safepoint.
    let result = unsafe {
        match builtin {
            Builtin::Enter | Builtin::CallHost => unreachable!("`run_builtin` handles function calls"),
            Builtin::Throw => return thread.throw_exception(exit, args.get_object(0)),
            Builtin::Safepoint => {
                thread.handle_poll()?;
                NO_RESULT
            }
            // Baseline code is hot. Returns the address of the optimized code, or 0 if that is not ready.
            Builtin::TierUp => {
                let instance = args.get_instance();
                let unit = args.get_unit();
                // Baseline code keeps no value in a register here. A stale one could otherwise outlast the whole
                // loop, in a register that the optimized code never uses.
                exit.clear_caller_saved_registers();
                let _safe_region = thread.enter_safe_region();
                instance.try_tier_up(unit)?.unwrap_or(0)
            }
            // Returns the address of the best available code for an OSR entry, compiling it if there is none.
            Builtin::LinkOsrEntry => {
                let instance = args.get_instance();
                let unit = args.get_unit();
                let _safe_region = thread.enter_safe_region();
                instance.link_unit(unit)?
            }
            Builtin::ReportSpeculationFailures => {
                report_speculation_failures(thread, exit);
                return Ok(ExitAction::Return);
            }
            Builtin::FlushBarrierBuffers => {
                heap.flush_barrier_buffers(mutator);
                return Ok(ExitAction::Return);
            }
            Builtin::Watermark => {
                thread.on_watermark_return();
                return Ok(ExitAction::Return);
            }
            Builtin::Allocate => allocate_bytes(thread, exit, args.get_word(0))?,
            // Like `Allocate`, but the size and the resulting address are in the first argument register.
            Builtin::AllocateForStub => {
                let first_register = &exit.registers.integers[0];
                first_register.set(allocate_bytes(thread, exit, first_register.get())?);
                return Ok(ExitAction::ReturnResults);
            }
            Builtin::ArrayNew => {
                let value = args.get_bits(1);
                let length = args.get_word(2) as u32;
                let array = heap.allocate_array(thread, mutator, args.get_type(0).shape, length, value)?;
                report_new_object(thread, exit, array)
            }
            Builtin::ArrayFill => {
                let start = args.get_word(1);
                let value = args.get_bits(2);
                let count = args.get_word(3);
                heap.fill_array(thread, mutator, args.get_object(0), start..start + count, value);
                NO_RESULT
            }
            Builtin::ArrayCopy => {
                let destination = (args.get_object(0), args.get_word(1));
                let source = (args.get_object(2), args.get_word(3));
                let count = args.get_word(4);
                heap.copy_array(thread, mutator, destination, source, count);
                NO_RESULT
            }
            Builtin::ArrayNewData => {
                let segment_index = args.get_word(1);
                let array_type = args.get_type(2);
                let offset = args.get_word(3);
                let count = args.get_word(4);
                let byte_count = count * array_type.fields[0].storage.get_size_bytes();
                let source = args.get_instance().get_data_segment(segment_index, offset, byte_count)?;
                let array =
                    heap.allocate_array_from_bytes(thread, mutator, array_type.shape, count as u32, source)?;
                report_new_object(thread, exit, array)
            }
            Builtin::ArrayInitData => {
                let segment_index = args.get_word(1);
                let array = args.get_object(2);
                let start = args.get_word(3);
                let offset = args.get_word(4);
                let count = args.get_word(5);
                let byte_count = count * thread.get_type_definition(array).fields[0].storage.get_size_bytes();
                let source = args.get_instance().get_data_segment(segment_index, offset, byte_count)?;
                heap.write_array(thread, mutator, array, start, source).to_address()
            }
            Builtin::DataDrop => {
                args.get_instance().drop_data_segment(args.get_word(1));
                NO_RESULT
            }
            Builtin::TableGrow => {
                let table = &args.get_instance().tables[args.get_word(1)];
                let value = args.get_word(2);
                let count = args.get_word(3) as u64;
                table.grow(thread, count, value).map_or(GROWTH_FAILED, |old_size| old_size as usize)
            }
            Builtin::MemoryGrow => {
                let memory = &args.get_instance().memories[args.get_word(1)];
                let added_pages = args.get_word(2) as u64;
                let _safe_region = thread.enter_safe_region();
                memory.grow(added_pages).map_or(GROWTH_FAILED, |old_pages| old_pages as usize)
            }
            Builtin::MemoryInit => {
                let segment_index = args.get_word(1);
                let destination = args.get_word(2);
                let offset = args.get_word(3);
                let byte_count = args.get_word(4);
                let source = args.get_instance().get_data_segment(segment_index, offset, byte_count)?;
                copy_memory(thread, destination, source.as_ptr() as usize, source.len());
                NO_RESULT
            }
            Builtin::Wait32 | Builtin::Wait64 => {
                let memory = &args.get_instance().memories[args.get_word(1)];
                let address = args.get_word(2);
                let expected = args.get_word(3) as u64;
                let timeout_ns = args.get_word(4) as i64;
                wait_on_address(thread, builtin, memory, address, expected, timeout_ns)?
            }
            Builtin::Notify => {
                let memory = &args.get_instance().memories[args.get_word(1)];
                let address = args.get_word(2);
                let max_count = args.get_word(3);
                memory.waiters.notify(thread, address, max_count)
            }
            Builtin::RecordStep => {
                if heap.is_recording_steps() {
                    let new_object = Object::from_reference(args.get_word(0));
                    new_object.inspect(|&object| heap.announce_new_object(object));
                    let is_needed = || true;
                    thread.get_runtime().run_at_safepoint(
                        Some(thread),
                        SafepointCause::HeapWalk,
                        &is_needed,
                        &mut |world| heap.record_program_step(world, new_object.is_some()),
                    );
                }
                return Ok(ExitAction::Return);
            }
            Builtin::MemoryCopy => {
                copy_memory(thread, args.get_word(0), args.get_word(1), args.get_word(2));
                NO_RESULT
            }
            Builtin::MemoryFill => {
                let destination = args.get_word(0) as *mut u8;
                let value = args.get_word(1) as u8;
                let byte_count = args.get_word(2);
                let _safe_region = thread.enter_safe_region();
                prepare_bulk_write(destination.addr()..destination.addr() + byte_count);
                fill_bytes_relaxed(destination, value, byte_count);
                NO_RESULT
            }
        }
    };
    thread.context.argument_buffer[0].set(result as ValueBits);
    Ok(ExitAction::Return)
}

/// Allocates `bytes` for one or more objects, reports that to the profiler, and returns the address.
///
/// # Safety
/// `thread` must be the calling thread, and compiled code must initialize the objects before its next
/// safepoint.
#[inline]
unsafe fn allocate_bytes(thread: &MutatorThread, exit: &ExitFrame, bytes: usize) -> Result<usize> {
    // SAFETY: the mutator is the calling thread's, and by the caller's contract the memory will be
    // initialized.
    let address = unsafe { thread.get_heap().allocate(thread, &thread.context.mutator, bytes)? };
    thread.report_allocation(exit, address, || bytes);
    Ok(address)
}

/// Reports the allocation of `object` to the profiler, and returns the object's address.
#[inline]
fn report_new_object(thread: &MutatorThread, exit: &ExitFrame, object: Object) -> usize {
    let address = object.to_address();
    thread.report_allocation(exit, address, || {
        thread.get_type_definition(object).get_object_size(object.load_header().get_array_length())
    });
    address
}

/// Resets the thread's exhausted budget of speculation failures, and attributes them to the calling code.
fn report_speculation_failures(thread: &MutatorThread, exit: &ExitFrame) {
    // The budget of failures equals the tiering budget, and is unlimited under a policy that never tiers up.
    let budget = thread.get_runtime().compiler_service.tier.get_tiering_budget().unwrap_or(i32::MAX);
    thread.context.speculation_failure_budget.set(budget);
    let pc = thread.get_caller_frame(exit).pc;
    let code = thread.find_code(pc).expect("only Wasm code reports speculation failures");
    let _safe_region = thread.enter_safe_region();
    InstanceData::from_code(code).on_speculation_failure(&code.artifact, (pc - code.start) as u32);
}

/// Executes `memory.atomic.wait32` or `memory.atomic.wait64`, according to `builtin`.
///
/// # Safety
/// `address` must be within `memory`, and aligned to the width of the access.
unsafe fn wait_on_address(
    thread: &MutatorThread,
    builtin: Builtin,
    memory: &MemoryData,
    address: usize,
    expected: u64,
    timeout_ns: i64,
) -> Result<usize> {
    if !memory.get_current_limits().shared {
        return Err(Trap::UnsharedWait.into());
    }
    // The load is sequentially consistent, like every Wasm atomic.
    let has_expected_value = || {
        // SAFETY: by the caller's contract, `address` is accessible and aligned.
        unsafe {
            match builtin {
                Builtin::Wait32 => u64::from(AtomicU32::from_ptr(address as _).load(SeqCst)) == expected,
                _ => AtomicU64::from_ptr(address as _).load(SeqCst) == expected,
            }
        }
    };
    Ok(memory.waiters.wait(thread, address, has_expected_value, timeout_ns)? as usize)
}

/// Copies into a linear memory. A linear memory holds no references and never moves, so the copy runs in a
/// safe region.
///
/// # Safety
/// `byte_count` bytes must be within a linear memory at `destination`, and readable at `source`.
unsafe fn copy_memory(thread: &MutatorThread, destination: usize, source: usize, byte_count: usize) {
    let _safe_region = thread.enter_safe_region();
    // SAFETY: by the caller's contract, the destination is within a linear memory.
    unsafe { prepare_bulk_write(destination..destination + byte_count) };
    // SAFETY: by the caller's contract, both ranges are accessible.
    unsafe { copy_bytes_relaxed(destination as *mut u8, source as *const u8, byte_count) };
}

/// Runs a host function, or links a Wasm function (compiling it if necessary) and continues in its code.
#[inline]
fn enter_function(thread: &MutatorThread, exit: &ExitFrame, function: &FuncRecord) -> Result<ExitAction> {
    let instance = InstanceData::from_function(function);
    let Some(host_function) = instance.get_host_function(function.function_index) else {
        return link_and_tail_call(thread, exit, function);
    };
    // A host function with an argument in a vector register is called through `Enter`, which the profiler
    // would count as compile time.
    thread.context.requested_builtin.set(Builtin::CallHost as _);
    let result = host_function(CallArguments { thread, registers: &exit.registers }, instance);
    check_not_forked(thread.process)?;
    match result {
        Ok(()) => thread.check_interrupt().map(|()| ExitAction::ReturnResults),
        Err(error) => thread.throw_host_error(exit, error),
    }
}

#[cold]
fn link_and_tail_call(thread: &MutatorThread, exit: &ExitFrame, function: &FuncRecord) -> Result<ExitAction> {
    // The arguments are in no frame yet, so no stack map covers them.
    let root_scope = thread.open_root_scope();
    let mut assign_location = AbiRegisters::ARGUMENTS.create_location_assigner();
    for &ty in &thread.get_type_registry()[function.ty].signature.params {
        let location = assign_location(ty);
        if !ty.is_traced() {
            continue;
        }
        // SAFETY: the slot holds a reference argument until the function is entered, and outlives
        // `root_scope`.
        unsafe {
            match location {
                ValueLocation::Integer(index) => root_scope.push_root(&exit.registers.integers[index]),
                ValueLocation::Buffer(index) => root_scope.push_root(&thread.context.argument_buffer[index]),
                ValueLocation::Vector(_) => {}
            }
        }
    }
    let entry_pc = {
        let _safe_region = thread.enter_safe_region();
        InstanceData::from_function(function).resolve_function_entry(function.function_index)?
    };
    thread.resume_point.set(ResumePoint { pc: entry_pc, ..ResumePoint::default() });
    Ok(ExitAction::TailCall)
}
