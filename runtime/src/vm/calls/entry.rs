//! Calls from the host into Wasm code, and the passing of arguments and results in either direction.
//!
//! An *activation* is one call from the host that is in progress.

use crate::sys::{profiling_timer, signals};
use crate::vm::calls::faults::CURRENT_MUTATOR;
use crate::vm::calls::trampolines::{self, ArgumentRegisters};
use crate::vm::error::{Result, VmError, VmErrorKind};
use crate::vm::stack::walk::{Activation, FRAME_RECORD_BYTES, InnermostFrameKind};
use crate::vm::threads::mutator::{MutatorThread, RunningThread, UnwindReason};
use std::ptr;
use std::sync::atomic::Ordering::Acquire;
use stillpoint_jit::abi::{FuncRecord, Trap, ValueBits, ValueLocation};

/// The maximum nesting of calls from the host into Wasm code. Each uses some of the host's stack, whose
/// overflow the engine could not handle.
const MAX_ACTIVATION_DEPTH: usize = 256;

/// The registers and the thread's argument buffer (for the values that do not fit in registers), which hold
/// the arguments and then the results of a call.
#[derive(Clone, Copy)]
pub struct CallArguments<'a> {
    pub(crate) thread: &'a MutatorThread,
    pub(crate) registers: &'a ArgumentRegisters,
}

impl CallArguments<'_> {
    #[inline]
    pub(crate) fn write_value(self, location: ValueLocation, bits: ValueBits) {
        debug_assert!(self.thread.status.is_running());
        match location {
            ValueLocation::Integer(index) => self.registers.integers[index].set(bits as usize),
            ValueLocation::Vector(index) => self.registers.vectors[index].set(bits),
            ValueLocation::Buffer(index) => self.thread.context.argument_buffer[index].set(bits),
        }
    }

    /// Returns the value at `location`. The bits above the value's size are unspecified.
    #[inline]
    pub(crate) fn read_value(self, location: ValueLocation) -> ValueBits {
        debug_assert!(self.thread.status.is_running());
        match location {
            ValueLocation::Integer(index) => self.registers.integers[index].get() as ValueBits,
            ValueLocation::Vector(index) => self.registers.vectors[index].get(),
            ValueLocation::Buffer(index) => self.thread.context.argument_buffer[index].get(),
        }
    }

    /// Calls `function`, and replaces its arguments with its results. [`RunningThread::end_call`] or
    /// [`RunningThread::fail_call`] must follow.
    ///
    /// # Safety
    /// The thread must be running, `function` must belong to its store, the arguments must match the
    /// function's type, and `store_data` must point to the store's host data.
    #[inline(always)]
    pub(crate) unsafe fn call_function(
        self,
        function: &FuncRecord,
        store_data: *mut (),
    ) -> Result<(), UnwindReason> {
        let thread = self.thread;
        debug_assert!(thread.status.is_running());
        let outer_activation = thread.activation.get();
        let outer_exit_frame = thread.exit_frame.get();
        // SAFETY: an activation is linked only while its call is in progress.
        let depth = unsafe { outer_activation.as_ref() }.map_or(0, |outer| outer.depth + 1);
        if depth == 0 {
            thread.call_counter.record_call_start();
        } else if depth >= MAX_ACTIVATION_DEPTH {
            return Err(UnwindReason::Error(Trap::StackOverflow.into()));
        }
        signals::prepare_thread().map_err(|error| UnwindReason::Error(error.into()))?;
        if thread.profiler_state.is_some() {
            profiling_timer::start_thread_timer(thread.process)
                .map_err(|error| UnwindReason::Error(error.into()))?;
        }
        if thread.get_runtime().options.samples_late_threads {
            thread.arrival.register_current_thread();
        }
        thread.check_interrupt().map_err(UnwindReason::Error)?;

        let activation = Activation { outer_exit_frame, outer_activation, depth };
        // A nested call continues on the Wasm stack below the exit frame through which Wasm code called the
        // host.
        let entry_sp = if outer_exit_frame.is_null() {
            thread.stack.get_usable_range().end
        } else {
            outer_exit_frame as usize
        };
        let outer_thread = CURRENT_MUTATOR.replace(thread);
        let outer_host_sp = thread.host_sp.get();
        let outer_store_data = thread.store_data.replace(store_data);
        thread.activation.set(&activation);
        thread.exit_frame.set(ptr::null());

        // Acquire pairs with the store in `InstanceData::publish_entry_point`.
        let code_address = function.code_address.load(Acquire);
        // SAFETY: by the caller's contract, the thread is running and the arguments match the function.
        let has_returned = unsafe { trampolines::enter_wasm(thread, code_address, self.registers, entry_sp) };
        let result = if has_returned { Ok(()) } else { Err(thread.take_unwind_reason(entry_sp)) };

        thread.activation.set(outer_activation);
        thread.exit_frame.set(outer_exit_frame);
        CURRENT_MUTATOR.set(outer_thread);
        thread.host_sp.set(outer_host_sp);
        thread.store_data.set(outer_store_data);
        result
    }
}

impl RunningThread<'_> {
    /// Ends a successful call. The host must already have read the results, and rooted any references.
    #[inline]
    pub fn end_call(self) -> Result<()> {
        if self.activation.get().is_null() {
            self.call_counter.record_call_end();
        }
        let has_no_pending_work = !self.store.thread_group.has_spawned_threads()
            && !self.status.has_any_request()
            && !self.store.roots.host_data.has_dead_values()
            && self.get_heap().check_not_corrupt().is_ok();
        if has_no_pending_work { Ok(()) } else { self.resolve_call_result(Ok(())) }
    }

    /// Ends a failed call, and returns its error. If `reason` is a panic, this resumes it.
    #[cold]
    pub fn fail_call(self, reason: UnwindReason) -> VmError {
        if self.activation.get().is_null() {
            self.call_counter.record_call_end();
        }
        match reason {
            UnwindReason::Error(error) => {
                self.resolve_call_result(Err(error)).expect_err("a failed call never resolves to success")
            }
            UnwindReason::Panic(payload) if self.is_spawned => std::panic::resume_unwind(payload),
            UnwindReason::Panic(payload) => {
                // The call counts as failed, so that an outermost one cancels the spawned threads.
                drop(self.resolve_call_result(Err(Trap::Interrupt.into())));
                std::panic::resume_unwind(payload)
            }
        }
    }

    /// Combines a call's `result` with heap corruption and with the errors of other threads, and runs the
    /// destructors of the host's `externref` values whose objects have died.
    #[cold]
    fn resolve_call_result(self, mut result: Result<()>) -> Result<()> {
        let is_outermost = self.activation.get().is_null();
        if is_outermost && self.is_spawned {
            // The error is recorded before this thread enters a safe region, because a call that is ending on
            // the store's main thread waits only for running threads, and must see the error.
            result = result.map_err(|error| self.store.thread_group.record_thread_error(&self, error));
        }
        let thread = self.into_safe_region();
        // Heap corruption takes precedence, since it may be the cause of any other error.
        if let Err(corruption) = thread.get_heap().check_not_corrupt()
            && !result.as_ref().is_err_and(|error| matches!(error.kind(), VmErrorKind::Heap(_)))
        {
            result = Err(corruption.into());
        }
        if is_outermost && !thread.is_spawned {
            result = thread.store.thread_group.finish_outermost_call(thread, result);
        }
        thread.store.roots.host_data.drop_dead_values();
        result
    }
}

impl MutatorThread {
    /// Returns why the innermost activation was unwound. Its frames are still on the Wasm stack, below
    /// `entry_sp`.
    #[cold]
    fn take_unwind_reason(&self, entry_sp: usize) -> UnwindReason {
        let reason = match self.pending_trap.take() {
            Some((trap, position)) => {
                // A stack overflow may have interrupted a bulk store of references before its write barrier.
                self.redo_interrupted_barrier();
                let capture = || self.capture_backtrace(position, InnermostFrameKind::Fault);
                UnwindReason::Error(VmError::from(trap).with_backtrace_if_missing(capture))
            }
            None => self.unwind_reason.take().expect("a builtin that unwinds sets `unwind_reason`"),
        };
        self.advance_watermark_for_unwind(entry_sp - FRAME_RECORD_BYTES);
        reason
    }
}

#[cfg(test)]
mod tests {
    use crate::{Config, Engine, Linker, Mode, Module, Store};
    use stillpoint_gc::WORD_BYTES;

    #[test]
    fn a_call_reports_a_verification_error_from_another_thread() {
        let mut config = Config::default();
        config.heap.verify = true;
        config.heap.switchable = true;
        let engine = Engine::new(&config).unwrap();
        let source = r#"(module (import "host" "switch_mode" (func $switch_mode)) (type $words (array i64))
          (global (export "array") anyref (array.new_default $words (i32.const 8)))
          (func (export "run") (call $switch_mode)))"#;
        let mut store = Store::new(&engine, ()).unwrap();
        let module = Module::new(&engine, source).unwrap();
        let mut linker = Linker::new();
        let host_engine = engine.clone();
        // Switching the collector verifies the heap, and finds the corrupt root. The host function discards
        // that error, as the engine's background threads do, but the call and a later instantiation must
        // report it.
        linker.func_wrap("host", "switch_mode", move || _ = host_engine.switch_mode(Mode::Conservative));
        let instance = linker.instantiate(&mut store, &module).unwrap();
        // Corrupts the root, so that it points into the middle of the array.
        let root = instance.get_global("array").unwrap().data;
        root.set(root.get() + 2 * WORD_BYTES as u128);

        let call_error = instance.get_func("run").unwrap().call(&mut store, &[]).err();
        let empty_module = Module::new(&engine, "(module)").unwrap();
        let instantiation_error = linker.instantiate(&mut store, &empty_module).err();
        for error in [call_error, instantiation_error] {
            assert!(error.unwrap().to_string().contains("heap verification failed"));
        }
    }
}
