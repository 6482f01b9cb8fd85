//! Handles the faults that Wasm code causes by design: polls, traps and stack overflows.
//!
//! [`handle_fault`] runs in the signal handler, so it never blocks, locks, allocates or collects. It looks up
//! the faulting instruction, changes the program counter, and returns. The code at the new address then
//! handles the poll or unwinds the stack.
//!
//! A `Page` or `Mprotect` poll is a load that faults once it is armed. A trap faults at an instruction that the
//! compiler has recorded.

use crate::sys::x64::SignalContext;
use crate::vm::calls::trampolines;
use crate::vm::stack::walk::FramePosition;
use crate::vm::threads::mutator::MutatorThread;
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use stillpoint_jit::InstalledCode;
use stillpoint_jit::abi::Trap;

thread_local! {
    /// The mutator thread of the innermost call into Wasm code on this system thread, or null.
    pub(crate) static CURRENT_MUTATOR: Cell<*const MutatorThread> = const { Cell::new(ptr::null()) };
}

/// Returns whether [`CURRENT_MUTATOR`] is a running thread. It is for assertions in functions that have no
/// `MutatorThread` parameter.
pub(crate) fn is_current_thread_running() -> bool {
    // SAFETY: `CURRENT_MUTATOR` is set only for the duration of a call that borrows the thread.
    unsafe { CURRENT_MUTATOR.get().as_ref() }.is_some_and(|thread| thread.status.is_running())
}

/// Returns the number of [`CURRENT_MUTATOR`].
pub(crate) fn get_current_thread_number() -> Option<usize> {
    // SAFETY: `CURRENT_MUTATOR` is set only for the duration of a call that borrows the thread.
    unsafe { CURRENT_MUTATOR.get().as_ref() }.map(|thread| thread.number)
}

/// Returns the address of the slow path of the poll at `pc` in `code`, if there is a poll.
fn find_poll_slow_path(code: &InstalledCode, pc: usize) -> Option<usize> {
    let slow_path_offset = code.artifact.find_poll_slow_path((pc - code.start) as u32)?;
    Some(code.start + slow_path_offset as usize)
}

/// Redirects the thread after a poll, a trap or a stack overflow. Returns false for any other fault.
pub(crate) fn handle_fault(fault_address: usize, mut registers: SignalContext) -> bool {
    // SAFETY: `CURRENT_MUTATOR` is set only for the duration of a call that borrows the thread.
    let Some(thread) = (unsafe { CURRENT_MUTATOR.get().as_ref() }) else { return false };
    let pc = registers.get_pc();
    let runtime = thread.get_runtime();
    // SAFETY: if `pc` is in Wasm code, that code is executing, so its instance is alive.
    let code = unsafe { runtime.code_space.lookup_code(pc) };

    if let Some(slow_path) = code.and_then(|code| find_poll_slow_path(code, pc)) {
        runtime.poll_fault_count.fetch_add(1, Relaxed);
        registers.set_pc(slow_path);
        return true;
    }

    let trap = if thread.stack.has_overflowed(fault_address, registers.get_sp()) {
        Some(Trap::StackOverflow)
    } else {
        code.and_then(|code| code.artifact.find_trap((pc - code.start) as u32))
    };
    let Some(trap) = trap else { return false };
    thread.pending_trap.set(Some((trap, FramePosition { pc, fp: registers.get_fp() })));
    trampolines::unwind_after_signal(&mut registers, thread);
    true
}
