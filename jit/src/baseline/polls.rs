//! Safepoint polls. They are where the optimizer has them: at each loop header, on entry to a function that makes
//! a call, and between a call and the function's exit.
//!
//! A poll's slow path follows the function's body. It calls the runtime, which preserves every register.

use super::BaselineCompiler;
use super::assembler::{Address, Condition, Label, SCRATCH};
use super::liveness::SafepointIndex;
use crate::abi::{Builtin, Symbol, ThreadContext};
use crate::options::PollKind;
use crate::types::ValType;
use std::mem::offset_of;
use stillpoint_gc::WORD_BYTES;

#[derive(Clone, Copy)]
pub(super) struct Poll {
    /// The instruction that faults if the poll is armed. With [`PollKind::Flag`] it is a comparison instead.
    pub test_label: Label,
    pub slow_path_label: Label,
    pub resume_label: Label,
    pub safepoint: SafepointIndex,
    pub bytecode_offset: u32,
    /// Whether the poll is in the prologue, where the arguments are still in their registers.
    pub is_at_entry: bool,
}

impl BaselineCompiler<'_> {
    /// Returns a poll that has no code yet, or `None` if polls are disabled.
    pub(super) fn create_poll(&mut self, safepoint: SafepointIndex) -> Option<Poll> {
        if self.environment.options.poll_kind == PollKind::None {
            return None;
        }
        let [test_label, slow_path_label, resume_label] = [(); 3].map(|()| self.assembler.create_label());
        let bytecode_offset = self.assembler.bytecode_offset;
        Some(Poll {
            test_label,
            slow_path_label,
            resume_label,
            safepoint,
            bytecode_offset,
            is_at_entry: false,
        })
    }

    pub(super) fn emit_poll_test(&mut self, poll: Poll) {
        let poll_word = Address::in_context(offset_of!(ThreadContext, poll_word));
        if self.environment.options.poll_kind == PollKind::Flag {
            self.assembler.bind(poll.test_label);
            emit!(self.assembler, cmpq_mi_sxb(poll_word, 0i8));
            self.assembler.jump_if(Condition::Equal, poll.slow_path_label);
        } else {
            self.assembler.load(SCRATCH, poll_word, WORD_BYTES);
            self.assembler.bind(poll.test_label);
            emit!(self.assembler, testl_mr(Address::new(SCRATCH, 0), SCRATCH));
        }
        self.assembler.bind(poll.resume_label);
    }

    /// Emits a poll. No reference may be in a register.
    pub(super) fn emit_poll(&mut self, safepoint: SafepointIndex) {
        if let Some(poll) = self.create_poll(safepoint) {
            self.emit_poll_test(poll);
            self.polls.push(poll);
        }
    }

    /// Polls between a call's return and the function's exit, so that a thread can stop while it returns from a
    /// deep recursion.
    ///
    /// Only calls that precede this point in the bytecode need it: a path from any later call to here passes a
    /// loop header's poll.
    pub(super) fn emit_exit_poll(&mut self) {
        if self.has_returning_call {
            self.spill_register_operands(ValType::is_traced);
            self.register_cache.clear();
            let safepoint = self.access_log.log_safepoint();
            self.emit_poll(safepoint);
        }
    }

    pub(super) fn emit_poll_slow_paths(&mut self) {
        for index in 0..self.polls.len() {
            let poll = self.polls[index];
            self.assembler.bytecode_offset = poll.bytecode_offset;
            self.assembler.bind(poll.slow_path_label);
            self.assembler.call_symbol(Symbol::Thunk(Builtin::Safepoint));
            self.record_call(poll.safepoint, None);
            if poll.is_at_entry {
                self.reload_reference_arguments();
            }
            self.assembler.jump(poll.resume_label);
        }
    }
}
