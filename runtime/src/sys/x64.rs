//! The x86-64 Linux details of signal handling: the interrupted registers, and function prologues.

/// The registers of a thread that a signal has interrupted.
pub(crate) struct SignalContext<'a>(&'a mut [libc::greg_t]);

impl SignalContext<'_> {
    /// # Safety
    /// `context` must be the third argument of a signal handler that is still running.
    pub unsafe fn new(context: *mut libc::c_void) -> Self {
        // SAFETY: by the caller's contract, `context` points to a live `ucontext_t`.
        Self(unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs })
    }

    pub fn get_pc(&self) -> usize {
        self.0[libc::REG_RIP as usize] as usize
    }

    pub fn get_fp(&self) -> usize {
        self.0[libc::REG_RBP as usize] as usize
    }

    pub fn get_sp(&self) -> usize {
        self.0[libc::REG_RSP as usize] as usize
    }

    pub fn set_pc(&mut self, pc: usize) {
        self.0[libc::REG_RIP as usize] = pc as _;
    }

    /// Sets `r15`, the register in which compiled code keeps the address of its thread's `ThreadContext`.
    pub fn set_context_register(&mut self, address: usize) {
        self.0[libc::REG_R15 as usize] = address as _;
    }
}

/// The opcodes of `ret` and `ret imm16`.
const RET_OPCODE: u8 = 0xc3;
const RET_IMMEDIATE_OPCODE: u8 = 0xc2;

/// Returns the distance from the stack pointer to the return address, if the frame pointer register holds the
/// caller's frame pointer at `offset` in a function's `code`. That is so at the one-byte `push rbp` that
/// begins the function, at the instruction after it, and at a `ret`.
pub(crate) fn get_frameless_return_address_offset(code: &[u8], offset: usize) -> Option<usize> {
    match (offset, code.get(offset)) {
        (0, _) | (_, Some(&(RET_OPCODE | RET_IMMEDIATE_OPCODE))) => Some(0),
        (1, _) => Some(size_of::<usize>()),
        _ => None,
    }
}
