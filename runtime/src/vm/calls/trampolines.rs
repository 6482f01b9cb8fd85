//! The x86-64 trampolines into and out of Wasm code. All of the runtime's assembly is here.
//!
//! Wasm code runs on a separate stack, and the runtime on the host's. So the runtime never hits the Wasm
//! stack's guard region, and a conservative scan never reads the runtime's frames.
//!
//! A *builtin* is a runtime function that compiled code calls. It does so through a thunk, which records
//! which builtin is requested. `r15`, the *context register*, points to the thread.

use crate::sys::x64::SignalContext;
use crate::vm::calls::builtins::dispatch_builtin;
use crate::vm::threads::mutator::MutatorThread;
use std::arch::naked_asm;
use std::cell::Cell;
use std::mem::offset_of;
use stillpoint_gc::HoleStep;
use stillpoint_jit::abi::{Builtin, ValueBits};

/// The argument and result registers, in the layout that `enter_wasm` and `exit_to_runtime` use.
#[derive(Default)]
#[repr(C)]
pub(crate) struct ArgumentRegisters {
    /// `xmm0` to `xmm7` for arguments; `xmm0` and `xmm1` for results.
    pub vectors: [Cell<ValueBits>; 8],
    /// `rdi`, `rsi`, `rdx`, `rcx`, `r8` and `r9` for arguments; the first two also for results.
    pub integers: [Cell<usize>; 6],
}

/// The frame that [`exit_to_runtime`] pushes on the Wasm stack.
#[repr(C)]
pub(crate) struct ExitFrame {
    /// `xmm8` to `xmm15`.
    other_vectors: [ValueBits; 8],
    pub registers: ArgumentRegisters,
    /// `rax`, in which a function's entry stub passes the address of its `FuncRecord` when the runtime must
    /// run the function, because it has no compiled code.
    pub function_record: usize,
    /// `r10` and `r11`.
    scratch_integers: [Cell<usize>; 2],
    /// `rbx`, and `r12` to `r15`.
    callee_saved_integers: [usize; 5],
    /// The caller's frame pointer and the return address. A pause may set the watermark here.
    frame_record: [Cell<usize>; 2],
}

impl ExitFrame {
    /// The offset of the frame record within an exit frame.
    pub const FRAME_RECORD_OFFSET: usize = offset_of!(Self, frame_record);

    /// Returns the address of the frame record.
    pub fn get_frame_record(&self) -> usize {
        self.frame_record.as_ptr() as usize
    }

    /// Returns the saved integer registers, indexed by their hardware encoding. `rsp` and `rbp` are zero.
    pub fn get_integer_registers(&self) -> [usize; 16] {
        let [rdi, rsi, rdx, rcx, r8, r9] = self.registers.integers.each_ref().map(Cell::get);
        let [r10, r11] = self.scratch_integers.each_ref().map(Cell::get);
        let [rbx, r12, r13, r14, r15] = self.callee_saved_integers;
        [self.function_record, rcx, rdx, rbx, 0, 0, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15]
    }

    /// Zeroes the saved integer argument and scratch registers, for a builtin that returns into optimized code.
    /// A conservative scan of that code would otherwise take their dead values for roots.
    pub fn clear_caller_saved_registers(&self) {
        for register in self.registers.integers.iter().chain(&self.scratch_integers) {
            register.set(0);
        }
    }

    /// Returns the addresses of the saved integer registers in the exit frame that has `frame_record`.
    /// Cranelift keeps references in no other registers. Unless `includes_caller_saved`, the range has only the
    /// callee-saved ones.
    pub fn get_integer_register_range(
        frame_record: usize,
        includes_caller_saved: bool,
    ) -> std::ops::Range<usize> {
        let start_offset = if includes_caller_saved {
            offset_of!(Self, registers.integers)
        } else {
            offset_of!(Self, callee_saved_integers)
        };
        frame_record - Self::FRAME_RECORD_OFFSET + start_offset..frame_record
    }
}

/// The action of [`exit_to_runtime`] after a builtin. Its assembly depends on the order of the variants.
#[repr(usize)]
pub(crate) enum ExitAction {
    /// Restores every register and returns.
    Return,
    /// Returns the results that are in the frame's [`ArgumentRegisters`].
    ReturnResults,
    /// Restores every register and jumps to the `pc` of the thread's `ResumePoint`.
    TailCall,
    /// Loads `sp`, `fp` and `pc` from the thread's `ResumePoint`, without restoring the saved registers.
    Catch,
    /// Makes [`enter_wasm`] return false.
    Unwind,
}

/// The state in which execution resumes: in an outer frame after a catch, or only `pc` for a tail call.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct ResumePoint {
    pub pc: usize,
    pub sp: usize,
    pub fp: usize,
}

/// Calls `code_address` on the Wasm stack at `sp`. The *argument buffer*, in the thread's context, holds the
/// arguments that do not fit in `registers`. Returns true if the call returned, and false if it was unwound.
/// The saved frame pointer in the outermost Wasm frame is zero.
///
/// # Safety
/// `code_address` must be a function whose arguments are in `registers` and the argument buffer, and `thread`
/// must be running.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn enter_wasm(
    thread: &MutatorThread,
    code_address: usize,
    registers: &ArgumentRegisters,
    sp: usize,
) -> bool {
    naked_asm!(
        // Saves the callee-saved registers and `registers`, and switches to the Wasm stack.
        ".irp r, rbp, rbx, r12, r13, r14, r15, rdx", "push \\r", ".endr",
        "mov r15, rdi",
        "mov [r15 + {host_sp}], rsp",
        "mov rsp, rcx",
        "mov rax, rsi",
        "mov r11, rdx",
        // The host's values would otherwise be saved in Wasm frames, and be mistaken for roots.
        ".irp r, ebp, ebx, r10d, r12d, r13d, r14d", "xor \\r, \\r", ".endr",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movups xmm\\n, [r11 + 16 * \\n]", ".endr",
        "mov rdi, [r11 + {integers}]",
        "mov rsi, [r11 + {integers} + 8]",
        "mov rdx, [r11 + {integers} + 16]",
        "mov rcx, [r11 + {integers} + 24]",
        "mov r8, [r11 + {integers} + 32]",
        "mov r9, [r11 + {integers} + 40]",
        "call rax",
        // Switches back to the host's stack, and stores the results in `registers`.
        "mov rsp, [r15 + {host_sp}]",
        "pop rdx",
        "mov [rdx + {integers}], rax",
        "mov [rdx + {integers} + 8], rcx",
        "movups [rdx], xmm0",
        "movups [rdx + 16], xmm1",
        "mov eax, 1",
        ".irp r, r15, r14, r13, r12, rbx, rbp", "pop \\r", ".endr",
        "ret",
        host_sp = const offset_of!(MutatorThread, host_sp),
        integers = const offset_of!(ArgumentRegisters, integers),
    )
}

/// Discards the Wasm frames of the innermost [`enter_wasm`], which returns false.
#[unsafe(naked)]
unsafe extern "C" fn unwind_to_entry() {
    naked_asm!(
        "mov rsp, [r15 + {host_sp}]",
        "xor eax, eax",
        ".irp r, rdx, r15, r14, r13, r12, rbx, rbp", "pop \\r", ".endr",
        "ret",
        host_sp = const offset_of!(MutatorThread, host_sp),
    )
}

/// The target of every thunk. If [`Builtin::Allocate`] is requested, this first steps along the holes of the TLAB, as
/// [`HoleStep`] describes. It uses no stack, and keeps its three registers in the argument buffer.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn enter_builtin() {
    const MUTATOR: usize = offset_of!(MutatorThread, context.mutator);
    naked_asm!(
        "cmp dword ptr [r15 + {builtin}], {allocate}",
        "jne {exit}",
        "cmp qword ptr [r15 + {argument}], {max_object_bytes}",
        "ja {exit}",
        "mov [r15 + {argument} + 8], rax",
        "mov [r15 + {argument} + 16], rcx",
        "mov [r15 + {argument} + 24], rdx",
        "mov rcx, [r15 + {end}]",
        "cmp rcx, [r15 + {limit}]",
        "jae 4f",
        "mov rax, [r15 + {top}]",
        // `rax` is the top of the current hole, and `rcx` is its end.
        "2:",
        "mov rdx, [r15 + {next_hole}]",
        "cmp rdx, [r15 + {holes_end}]",
        "je 3f",
        "sub rcx, rax",
        // If the hole is full, the filler's header goes to an unused slot. A branch would be unpredictable.
        "lea rdx, [r15 + {argument} + 32]",
        "cmovz rax, rdx",
        "sub [r15 + {acquired}], rcx",
        "sub rcx, 8",
        "shl rcx, 29",
        "or rcx, {filler}",
        "mov [rax], rcx",
        "mov rdx, [r15 + {next_hole}]",
        "mov rax, [rdx]",
        "mov rcx, [rdx + 8]",
        "add rdx, 16",
        "mov [r15 + {next_hole}], rdx",
        "mov [r15 + {end}], rcx",
        "lea rdx, [rcx + 1]",
        "mov [r15 + {limit}], rdx",
        "mov rdx, rcx",
        "sub rdx, rax",
        "add [r15 + {acquired}], rdx",
        "cmp rdx, [r15 + {argument}]",
        "jb 2b",
        "mov rdx, [r15 + {argument}]",
        "mov [r15 + {argument}], rax",
        "add rax, rdx",
        "mov [r15 + {top}], rax",
        "mov rax, [r15 + {argument} + 8]",
        "mov rcx, [r15 + {argument} + 16]",
        "mov rdx, [r15 + {argument} + 24]",
        "ret",
        "3:",
        "mov [r15 + {top}], rax",
        "4:",
        "mov rax, [r15 + {argument} + 8]",
        "mov rcx, [r15 + {argument} + 16]",
        "mov rdx, [r15 + {argument} + 24]",
        "jmp {exit}",
        builtin = const offset_of!(MutatorThread, context.requested_builtin),
        allocate = const Builtin::Allocate as u32,
        argument = const offset_of!(MutatorThread, context.argument_buffer),
        max_object_bytes = const HoleStep::MAX_OBJECT_BYTES,
        filler = const HoleStep::FILLER_HEADER,
        top = const MUTATOR + HoleStep::TOP,
        limit = const MUTATOR + HoleStep::LIMIT,
        end = const MUTATOR + HoleStep::END,
        next_hole = const MUTATOR + HoleStep::NEXT_HOLE,
        holes_end = const MUTATOR + HoleStep::HOLES_END,
        acquired = const MUTATOR + HoleStep::ACQUIRED_BYTES,
        exit = sym exit_to_runtime,
    )
}

/// Enters the runtime. It saves the registers in an [`ExitFrame`], calls [`dispatch_builtin`] on the
/// host's stack, and performs the resulting [`ExitAction`].
#[unsafe(naked)]
unsafe extern "C" fn exit_to_runtime() {
    naked_asm!(
        "push rbp",
        ".irp r, r15, r14, r13, r12, rbx, r11, r10, rax, r9, r8, rcx, rdx, rsi, rdi", "push \\r", ".endr",
        // `xmm8` to `xmm15` go at offset 0 of the frame, `xmm0` to `xmm7` at 128, and `rdi` is at 256.
        "sub rsp, 256",
        // A function call need not preserve any vector register, so only those that may hold arguments are
        // saved: none for `CallHost`, and `xmm0` to `xmm7` for `Enter`.
        "cmp dword ptr [r15 + {builtin}], {call_host}",
        "je 5f",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movups [rsp + 128 + 16 * \\n], xmm\\n", ".endr",
        "cmp dword ptr [r15 + {builtin}], {enter}",
        "je 5f",
        ".irp n, 8, 9, 10, 11, 12, 13, 14, 15", "movups [rsp - 128 + 16 * \\n], xmm\\n", ".endr",
        "5:",
        "mov rbp, rsp",
        "mov rsp, [r15 + {host_sp}]",
        "mov rdi, r15",
        "mov rsi, rbp",
        "call {dispatch}",
        "mov rsp, rbp",
        "cmp eax, {return_results}",
        "jne 2f",
        // `ReturnResults`. The host's calling convention has preserved every register that a Wasm caller
        // relies on.
        "mov rax, [rsp + 256]",
        "mov rcx, [rsp + 264]",
        "movups xmm0, [rsp + 128]",
        "movups xmm1, [rsp + 144]",
        "add rsp, {fp}",
        "pop rbp",
        "ret",
        "2:",
        "cmp eax, {catch}",
        "ja {unwind}",
        "je 3f",
        // `Return` or `TailCall`. The instructions that restore the registers leave the flags unchanged.
        "test eax, eax",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movups xmm\\n, [rsp + 128 + 16 * \\n]", ".endr",
        ".irp n, 8, 9, 10, 11, 12, 13, 14, 15", "movups xmm\\n, [rsp - 128 + 16 * \\n]", ".endr",
        "lea rsp, [rsp + 256]",
        ".irp r, rdi, rsi, rdx, rcx, r8, r9, rax, r10, r11, rbx, r12, r13, r14, r15, rbp", "pop \\r", ".endr",
        "jnz 4f",
        "ret",
        // `Catch`.
        "3:",
        "mov rsp, [r15 + {resume} + 8]",
        "mov rbp, [r15 + {resume} + 16]",
        "4:",
        "jmp [r15 + {resume}]",
        host_sp = const offset_of!(MutatorThread, host_sp),
        resume = const offset_of!(MutatorThread, resume_point),
        builtin = const offset_of!(MutatorThread, context.requested_builtin),
        enter = const Builtin::Enter as u32,
        call_host = const Builtin::CallHost as u32,
        fp = const ExitFrame::FRAME_RECORD_OFFSET,
        return_results = const ExitAction::ReturnResults as u32,
        catch = const ExitAction::Catch as u32,
        dispatch = sym dispatch_builtin,
        unwind = sym unwind_to_entry,
    )
}

/// The code whose address replaces the return address in the frame record at the watermark. It moves `rsp`
/// back to the return address slot that `ret` has popped, and continues as if the caller had called
/// [`Builtin::Watermark`]. That builtin writes the original return address to the slot.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn return_through_watermark() {
    naked_asm!(
        "sub rsp, 8",
        "mov dword ptr [r15 + {builtin}], {watermark}",
        "jmp {exit}",
        builtin = const offset_of!(MutatorThread, context.requested_builtin),
        watermark = const Builtin::Watermark as u32,
        exit = sym exit_to_runtime,
    )
}

/// Makes the innermost [`enter_wasm`] of `thread` return false once the signal handler has returned.
pub(crate) fn unwind_after_signal(registers: &mut SignalContext, thread: &MutatorThread) {
    registers.set_context_register(std::ptr::from_ref(thread) as usize);
    registers.set_pc(unwind_to_entry as *const () as usize);
}
