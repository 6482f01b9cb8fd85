//! Moves between registers, memory and constants. They all preserve the flags.
//!
//! Half of all instructions are a `mov` of a general-purpose register. Encoding those directly, instead of through
//! the general encoder, saves a sixth of the compile time. A test compares the two encodings.

use super::{Address, Assembler, RSP, Register, SCRATCH, encode_trap};
use cranelift_assembler_x64::CodeSink;

const LOAD_OPCODE: u8 = 0x8b;
const STORE_OPCODE: u8 = 0x89;
/// The REX prefix with none of its bits set.
const EMPTY_REX: u8 = 0x40;
/// The values of a ModRM byte's mode field.
const MODE_DISPLACEMENT_8: u8 = 1;
const MODE_DISPLACEMENT_32: u8 = 2;
const MODE_REGISTER: u8 = 3;
/// The SIB byte for a base of `rsp` or `r12` without an index.
const BASE_ONLY_SIB: u8 = 0x24;

/// Up to eight bytes of code, the first in the lowest bits.
struct ShortInstruction {
    bits: u64,
    length: u32,
}

impl ShortInstruction {
    /// Encodes the REX prefix if one is needed, `opcode`, and the ModRM byte.
    #[inline(always)]
    fn new(opcode: u8, is_64: bool, mode: u8, register: Register, base: Register) -> Self {
        let rex = EMPTY_REX | u8::from(is_64) << 3 | register.0 >> 3 << 2 | base.0 >> 3;
        let modrm = mode << 6 | (register.0 & 7) << 3 | base.0 & 7;
        let has_rex = rex != EMPTY_REX;
        let prefix = Self { bits: if has_rex { rex.into() } else { 0 }, length: has_rex.into() };
        prefix.append(opcode.into(), 1).append(modrm.into(), 1)
    }

    /// Appends `length` bytes of `bits`. Only the last append may have other nonzero bits.
    #[inline(always)]
    fn append(self, bits: u32, length: u32) -> Self {
        Self { bits: self.bits | u64::from(bits) << (8 * self.length), length: self.length + length }
    }
}

impl Assembler {
    #[inline(always)]
    fn emit_short_instruction(&mut self, instruction: ShortInstruction) {
        let end = self.code.len() + instruction.length as usize;
        self.code.extend_from_slice(&instruction.bits.to_le_bytes());
        self.code.truncate(end);
    }

    /// Emits a load or a store of a general-purpose `register`, at an `address` without an index.
    #[inline(always)]
    fn emit_memory_move(&mut self, opcode: u8, register: Register, address: Address, is_64: bool) {
        let Address { base, offset, trap, .. } = address;
        if let Some(trap) = trap {
            self.add_trap(encode_trap(trap));
        }
        let is_short = i8::try_from(offset).is_ok();
        let mode = if is_short { MODE_DISPLACEMENT_8 } else { MODE_DISPLACEMENT_32 };
        let needs_sib = base.0 & 7 == RSP.0;
        let instruction = ShortInstruction::new(opcode, is_64, mode, register, base)
            .append(if needs_sib { BASE_ONLY_SIB.into() } else { 0 }, needs_sib.into())
            .append(offset as u32, if is_short { 1 } else { 4 });
        self.emit_short_instruction(instruction);
    }

    /// Loads `bits`. For an XMM register it uses [`SCRATCH`].
    pub fn load_constant(&mut self, register: Register, bits: u64) {
        if register.is_xmm() {
            self.load_constant(SCRATCH, bits);
            emit!(*self, movq_a(register, SCRATCH));
        } else if let Ok(unsigned) = u32::try_from(bits) {
            emit!(*self, movl_oi(register, unsigned));
        } else if let Ok(signed) = i32::try_from(bits as i64) {
            emit!(*self, movq_mi_sxl(register, signed));
        } else {
            emit!(*self, movabsq_oi(register, bits));
        }
    }

    /// Copies a register to another of its class.
    pub fn move_register(&mut self, destination: Register, source: Register) {
        debug_assert_eq!(destination.is_xmm(), source.is_xmm());
        if destination == source {
        } else if destination.is_xmm() {
            emit!(*self, movaps_a(destination, source));
        } else {
            self.emit_short_instruction(ShortInstruction::new(
                LOAD_OPCODE,
                true,
                MODE_REGISTER,
                destination,
                source,
            ));
        }
    }

    /// Loads `size_bytes`, and zero-extends them.
    pub fn load(&mut self, register: Register, address: Address, size_bytes: usize) {
        match (register.is_xmm(), size_bytes) {
            (false, 1) => emit!(*self, movzbl_rm(register, address)),
            (false, 2) => emit!(*self, movzwl_rm(register, address)),
            (false, _) if address.index_and_shift.is_none() => {
                self.emit_memory_move(LOAD_OPCODE, register, address, size_bytes == 8);
            }
            (false, _) => emit_sized!(*self, size_bytes == 8, movl_rm | movq_rm(register, address)),
            (true, _) => emit_sized!(*self, size_bytes == 8, movss_a_m | movsd_a_m(register, address)),
        }
    }

    /// Loads `size_bytes`, and sign-extends them to 32 or 64 bits.
    pub fn load_signed(&mut self, register: Register, address: Address, size_bytes: usize, is_64: bool) {
        match size_bytes {
            1 => emit_sized!(*self, is_64, movsbl_rm | movsbq_rm(register, address)),
            2 => emit_sized!(*self, is_64, movswl_rm | movswq_rm(register, address)),
            _ => emit!(*self, movslq_rm(register, address)),
        }
    }

    pub fn store(&mut self, address: Address, register: Register, size_bytes: usize) {
        match (register.is_xmm(), size_bytes) {
            (false, 1) => emit!(*self, movb_mr(address, register)),
            (false, 2) => emit!(*self, movw_mr(address, register)),
            (false, _) if address.index_and_shift.is_none() => {
                self.emit_memory_move(STORE_OPCODE, register, address, size_bytes == 8);
            }
            (false, _) => emit_sized!(*self, size_bytes == 8, movl_mr | movq_mr(address, register)),
            (true, _) => emit_sized!(*self, size_bytes == 8, movss_c_m | movsd_c_m(address, register)),
        }
    }

    /// Stores the low `size_bytes` of `bits`. It may use [`SCRATCH`].
    pub fn store_constant(&mut self, address: Address, bits: u64, size_bytes: usize) {
        match size_bytes {
            1 => emit!(*self, movb_mi(address, bits as u8)),
            2 => emit!(*self, movw_mi(address, bits as u16)),
            4 => emit!(*self, movl_mi(address, bits as u32)),
            _ if let Ok(signed) = i32::try_from(bits as i64) => emit!(*self, movq_mi_sxl(address, signed)),
            _ => {
                self.load_constant(SCRATCH, bits);
                self.store(address, SCRATCH, size_bytes);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter};

    fn disassemble_code(emit: impl FnOnce(&mut Assembler)) -> String {
        let mut assembler = Assembler::new(0, 0);
        emit(&mut assembler);
        let mut text = String::new();
        for instruction in Decoder::new(64, &assembler.code, DecoderOptions::NONE) {
            IntelFormatter::new().format(&instruction, &mut text);
        }
        text
    }

    #[test]
    fn direct_encodings_agree_with_the_general_encoder() {
        let register_pairs =
            (0..16).flat_map(|first| (0..16).map(move |second| [first, second].map(Register)));
        for [register, base] in register_pairs {
            for offset in [0, 127, 128, -128, -129, i32::MAX] {
                let address = Address::new(base, offset);
                for size_bytes in [4, 8] {
                    let is_64 = size_bytes == 8;
                    let actual = disassemble_code(|assembler| {
                        assembler.load(register, address, size_bytes);
                        assembler.store(address, register, size_bytes);
                        assembler.move_register(register, base);
                    });
                    let expected = disassemble_code(|assembler| {
                        emit_sized!(*assembler, is_64, movl_rm | movq_rm(register, address));
                        emit_sized!(*assembler, is_64, movl_mr | movq_mr(address, register));
                        if register != base {
                            emit!(*assembler, movq_rm(register, base));
                        }
                    });
                    assert_eq!(actual, expected);
                }
            }
        }
    }
}
