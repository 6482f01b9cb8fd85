//! Keeps dead references out of the frames that are scanned conservatively, where they would retain garbage.
//!
//! A slot is zeroed after its last read, and a value that is never read is not stored. The single-pass
//! compiler cannot tell which read is the last, so it emits every assignment and zeroes the slot after every
//! read. It replaces the unneeded stores with no-ops afterwards. A reference that dies on a branch, without a
//! read, stays until its slot is overwritten.

use super::BaselineCompiler;
use super::assembler::SCRATCH;
use super::frame::Variable;
use super::liveness::{ErasableStore, Liveness};
use super::operands::{Location, Operand};
use stillpoint_gc::WORD_BYTES;

impl BaselineCompiler<'_> {
    /// Returns whether `variable` holds a reference that no stack map describes.
    #[inline]
    pub(super) fn is_scanned_conservatively(&self, variable: Variable) -> bool {
        !self.environment.options.emit_stack_maps && self.frame.get_variable(variable).is_traced
    }

    /// Zeroes `variable`, which has just been read, if that read turns out to be the last.
    pub(super) fn emit_slot_clearing(&mut self, variable: Variable) {
        let start = self.assembler.get_offset();
        self.assembler.store_constant(self.frame.get_address(variable), 0, WORD_BYTES);
        let code_offsets = start..self.assembler.get_offset();
        self.access_log.log_erasable_store(ErasableStore { variable, code_offsets, is_clearing: true });
    }

    /// Assigns `operand` to `variable`, unless the value turns out to be dead.
    pub(super) fn emit_erasable_write(&mut self, variable: Variable, operand: Operand) {
        let register = if let Location::Register(register) = operand.location { register } else { SCRATCH };
        self.load_operand(register, operand);
        let start = self.assembler.get_offset();
        self.assembler.store(self.frame.get_address(variable), register, WORD_BYTES);
        let code_offsets = start..self.assembler.get_offset();
        self.access_log.log_write(variable);
        self.access_log.log_erasable_store(ErasableStore { variable, code_offsets, is_clearing: false });
    }

    /// Without `liveness`, every variable counts as live.
    pub(super) fn erase_unneeded_stores(&mut self, liveness: Option<&Liveness>) {
        for (index, store) in self.access_log.erasable_stores.iter().enumerate() {
            let is_live = liveness.is_none_or(|liveness| liveness.is_live_at_store(index));
            if is_live == store.is_clearing {
                self.assembler.erase(store.code_offsets.clone());
            }
        }
    }
}
