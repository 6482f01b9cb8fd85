//! Remembers which free registers still hold the value of a local.
//!
//! A local is always written to its slot, so an entry can be forgotten at any time. Reading the register instead
//! of the slot saves the latency of a load that follows its store. The cache is emptied at every label, call and
//! poll, so it never holds a reference that the collector may have moved.

use super::assembler::{REGISTER_LIMIT, Register, iter_registers};

#[derive(Default)]
pub(super) struct RegisterCache {
    /// The registers that have an entry. None of them holds an operand or is a temporary.
    mask: u32,
    local_indices: [u32; REGISTER_LIMIT],
}

impl RegisterCache {
    pub fn get_mask(&self) -> u32 {
        self.mask
    }

    #[inline]
    pub fn find_register(&self, local_index: u32) -> Option<Register> {
        iter_registers(self.mask).find(|register| self.local_indices[register.to_index()] == local_index)
    }

    /// Records that the local at `local_index` has been assigned, from `source` if that is a register.
    #[inline]
    pub fn record_assignment(&mut self, local_index: u32, source: Option<Register>) {
        if let Some(outdated) = self.find_register(local_index) {
            self.remove(outdated);
        }
        if let Some(register) = source {
            self.mask |= register.to_mask();
            self.local_indices[register.to_index()] = local_index;
        }
    }

    #[inline]
    pub fn remove(&mut self, register: Register) {
        self.mask &= !register.to_mask();
    }

    pub fn clear(&mut self) {
        self.mask = 0;
    }
}
