//! The process-wide handler of fault signals, which all engines share, and each thread's signal stack.

use crate::sys::x64::SignalContext;
use libc::{c_int, c_void, siginfo_t};
use std::cell::Cell;
use std::sync::{Once, OnceLock};
use std::{io, mem, ptr};
use stillpoint_gc::memory::{Reservation, ReservationPurpose};

const FAULT_SIGNALS: [c_int; 3] = [libc::SIGSEGV, libc::SIGILL, libc::SIGFPE];
/// The signal action that each of [`FAULT_SIGNALS`] had before [`install_handlers`].
static PREVIOUS_ACTIONS: [OnceLock<libc::sigaction>; 3] = [const { OnceLock::new() }; 3];

/// Receives the faulting address and the registers, and returns whether it handled the fault. It must be
/// async-signal-safe.
type FaultHandler = fn(usize, SignalContext) -> bool;
static FAULT_HANDLER: OnceLock<FaultHandler> = OnceLock::new();

thread_local! {
    static SIGNAL_STACK: Cell<Option<SignalStack>> = const { Cell::new(None) };
    /// Whether [`prepare_thread`] has run. Unlike `SIGNAL_STACK` it has no destructor, so reading it is one
    /// instruction.
    static IS_PREPARED: Cell<bool> = const { Cell::new(false) };
}

/// Passes every later fault to `fault_handler` first. Only the first call has any effect.
pub(crate) fn install_handlers(fault_handler: FaultHandler) {
    static INSTALL_ONCE: Once = Once::new();
    INSTALL_ONCE.call_once(|| {
        FAULT_HANDLER.get_or_init(|| fault_handler);
        for (signal, saved_action) in FAULT_SIGNALS.into_iter().zip(&PREVIOUS_ACTIONS) {
            // SAFETY: all-zero is a valid `sigaction`, and `handle_signal` is async-signal-safe. The previous
            // action is saved before `handle_signal` can run.
            unsafe {
                let mut previous_action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut previous_action);
                saved_action.get_or_init(|| previous_action);

                let mut action: libc::sigaction = mem::zeroed();
                action.sa_sigaction = handle_signal as *const () as usize;
                // With `SA_NODEFER` the kernel does not change the signal mask, so a poll's fault is faster.
                // (An armed poll loads from a protected page.)
                action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
                libc::sigaction(signal, &action, ptr::null_mut());
            }
        }
        catch_sigxfsz();
    });
}

/// Makes `handler` the action of `signal`. It runs on the signal stack, and system calls continue after it.
///
/// # Safety
/// `handler` must be async-signal-safe.
pub(super) unsafe fn install_sampling_handler(
    signal: c_int,
    handler: unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void),
) {
    // SAFETY: all-zero is a valid `sigaction`, and the caller vouches for `handler`.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigaction(signal, &action, ptr::null_mut());
    }
}

/// Makes a write past `RLIMIT_FSIZE` fail with `EFBIG` instead of killing the process, unless the host has
/// set its own action. Unlike `SIG_IGN`, a handler is not inherited through `exec`.
fn catch_sigxfsz() {
    extern "C" fn ignore_signal(_: c_int) {}
    // SAFETY: all-zero is a valid `sigaction`, and an empty handler is async-signal-safe.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGXFSZ, ptr::null(), &mut action);
        if action.sa_sigaction == libc::SIG_DFL {
            action.sa_sigaction = ignore_signal as *const () as usize;
            action.sa_flags = libc::SA_ONSTACK | libc::SA_RESTART;
            libc::sigaction(libc::SIGXFSZ, &action, ptr::null_mut());
        }
    }
}

unsafe extern "C" fn handle_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info` and `context`.
    unsafe {
        // A signal from `kill` or `raise` has a code of zero or less.
        let is_fault = (*info).si_code > 0;
        if is_fault
            && let Some(fault_handler) = FAULT_HANDLER.get()
            && fault_handler((*info).si_addr() as usize, SignalContext::new(context))
        {
            return;
        }
        forward_signal(signal, info, context, is_fault);
    }
}

/// Passes a signal that the engine did not cause to the previous action.
///
/// # Safety
/// `signal`, `info` and `context` must be the arguments of a signal handler that is still running.
unsafe fn forward_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void, is_fault: bool) {
    type SiginfoHandler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
    type PlainHandler = extern "C" fn(c_int);

    let Some(index) = FAULT_SIGNALS.iter().position(|&fault_signal| fault_signal == signal) else { return };
    let Some(previous_action) = PREVIOUS_ACTIONS[index].get() else { return };
    // SAFETY: `previous_action` came from the kernel, and its `SA_SIGINFO` flag gives the handler's
    // signature.
    unsafe {
        match previous_action.sa_sigaction {
            libc::SIG_IGN if !is_fault => {}
            // A fault recurs when the handler returns, and then gets the default action.
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous_action, ptr::null_mut());
                if !is_fault {
                    libc::raise(signal);
                }
            }
            handler if previous_action.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, SiginfoHandler>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, PlainHandler>(handler)(signal),
        }
    }
}

/// A thread's alternate signal stack, which lets the handler run when the Wasm stack is full.
struct SignalStack {
    _memory: Reservation,
}

impl SignalStack {
    /// The standard library's signal stack is barely large enough for a `SIGPROF` that interrupts the handler
    /// of a safepoint poll's `SIGSEGV`, so this one is larger.
    const SIZE_BYTES: usize = 64 << 10;

    /// Installs a signal stack for the calling thread. Returns `None` if it already has a large enough one.
    fn install() -> io::Result<Option<Self>> {
        let mut current_stack = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: 0, ss_size: 0 };
        // SAFETY: with a null first argument, the call only writes the current setting to `current_stack`.
        unsafe { libc::sigaltstack(ptr::null(), &mut current_stack) };
        if current_stack.ss_flags & libc::SS_DISABLE == 0 && current_stack.ss_size >= Self::SIZE_BYTES {
            return Ok(None);
        }
        let purpose = ReservationPurpose::with_fixed_size("a signal stack");
        let memory = Reservation::new_committed(Self::SIZE_BYTES, purpose)?;
        let start = memory.get_address_range().start;
        let new_stack = libc::stack_t { ss_sp: start as _, ss_flags: 0, ss_size: Self::SIZE_BYTES };
        // SAFETY: `memory` stays mapped until `drop` has disabled the stack.
        unsafe { libc::sigaltstack(&new_stack, ptr::null_mut()) };
        Ok(Some(Self { _memory: memory }))
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        IS_PREPARED.set(false);
        let disabled_stack = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: no handler is running on the stack, since this is ordinary code on the stack's thread.
        unsafe { libc::sigaltstack(&disabled_stack, ptr::null_mut()) };
    }
}

/// Prepares the calling system thread to run Wasm code: unblocks the fault signals, and installs a signal
/// stack.
#[inline]
pub(crate) fn prepare_thread() -> io::Result<()> {
    if IS_PREPARED.get() { Ok(()) } else { prepare_new_thread() }
}

#[cold]
fn prepare_new_thread() -> io::Result<()> {
    // A fault whose signal is blocked kills the process, and a signal mask is inherited even through `exec`.
    // SAFETY: `sigemptyset` initializes `signals` before it is used.
    unsafe {
        let mut signals = mem::zeroed();
        libc::sigemptyset(&mut signals);
        for signal in FAULT_SIGNALS {
            libc::sigaddset(&mut signals, signal);
        }
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &signals, ptr::null_mut());
    }
    let stack = SignalStack::install()?;
    SIGNAL_STACK.try_with(|signal_stack| signal_stack.set(stack)).map_err(io::Error::other)?;
    IS_PREPARED.set(true);
    Ok(())
}
