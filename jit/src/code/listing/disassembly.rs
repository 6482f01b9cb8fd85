//! Disassembles a function's machine code.
//!
//! Cranelift places two kinds of data among the instructions: a jump table directly after its indirect jump,
//! and the constant pool, with zero padding, after the last instruction.

use crate::optimizer::backend::rewrite::{BITNESS, JUMP_TABLE_ENTRY_BYTES, MachineCode};
use iced_x86::{Decoder, DecoderOptions, Formatter, Instruction, IntelFormatter};
use std::fmt;
use std::ops::Range;

const DATA_BYTES_PER_LINE: u32 = 8;

/// An instruction, or a piece of data.
pub(crate) struct DisassemblyLine {
    pub offsets: Range<u32>,
    pub text: String,
    /// The kind of data, or `None` for an instruction.
    pub data_kind: Option<&'static str>,
}

impl DisassemblyLine {
    fn from_instruction(formatter: &mut IntelFormatter, instruction: &Instruction) -> Self {
        // A displacement of zero has yet to be linked, so it refers to no offset in the code.
        let is_unlinked = instruction.is_ip_rel_memory_operand()
            && instruction.ip_rel_memory_address() == instruction.next_ip();
        formatter.options_mut().set_rip_relative_addresses(is_unlinked);
        let mut text = String::new();
        formatter.format(instruction, &mut text);
        Self { offsets: instruction.ip32()..instruction.next_ip32(), text, data_kind: None }
    }
}

impl fmt::Display for DisassemblyLine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:6x}  {}", self.offsets.start, self.text)
    }
}

fn create_formatter() -> IntelFormatter {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_space_after_operand_separator(true);
    formatter
}

/// Formats the jump table at `offsets` in `code`. An entry is its target's distance from the table's start, and is
/// shown as that subtraction.
fn format_jump_table(code: &[u8], offsets: Range<u32>) -> impl Iterator<Item = DisassemblyLine> {
    let start = offsets.start;
    let (entries, _) = code[start as usize..offsets.end as usize].as_chunks();
    entries.iter().zip(offsets.step_by(JUMP_TABLE_ENTRY_BYTES)).map(move |(&entry, offset)| {
        let target = start.wrapping_add(u32::from_le_bytes(entry));
        DisassemblyLine {
            offsets: offset..offset + JUMP_TABLE_ENTRY_BYTES as u32,
            text: format!("dd {target:#x} - {start:#x}"),
            data_kind: Some("jump table"),
        }
    })
}

/// Formats the bytes at `offsets` in `code` as `db` lines.
fn format_bytes(
    code: &[u8],
    offsets: Range<u32>,
    data_kind: &'static str,
) -> impl Iterator<Item = DisassemblyLine> {
    offsets.clone().step_by(DATA_BYTES_PER_LINE as usize).map(move |start| {
        let end = offsets.end.min(start + DATA_BYTES_PER_LINE);
        let bytes: Vec<_> =
            code[start as usize..end as usize].iter().map(|byte| format!("{byte:#04x}")).collect();
        DisassemblyLine {
            offsets: start..end,
            text: format!("db {}", bytes.join(", ")),
            data_kind: Some(data_kind),
        }
    })
}

/// Disassembles the part of `code` at `offsets`, which contains no data.
pub(crate) fn disassemble_instructions(
    code: &[u8],
    offsets: Range<u32>,
) -> impl Iterator<Item = DisassemblyLine> {
    let mut formatter = create_formatter();
    let bytes = &code[offsets.start as usize..offsets.end as usize];
    let instructions =
        Decoder::with_ip(BITNESS, bytes, offsets.start.into(), DecoderOptions::NONE).into_iter();
    instructions.map(move |instruction| DisassemblyLine::from_instruction(&mut formatter, &instruction))
}

/// Returns lines that cover every byte of `code`.
pub(crate) fn disassemble_machine_code(code: &MachineCode) -> Vec<DisassemblyLine> {
    let mut lines = Vec::new();
    let mut offset = 0;
    for jump_table in &code.jump_tables {
        lines.extend(disassemble_instructions(&code.bytes, offset..jump_table.start));
        lines.extend(format_jump_table(&code.bytes, jump_table.clone()));
        offset = jump_table.end;
    }
    lines.extend(disassemble_instructions(&code.bytes, offset..code.instructions_end));
    lines.extend(format_bytes(&code.bytes, code.instructions_end..code.constant_pool_start, "padding"));
    lines.extend(format_bytes(
        &code.bytes,
        code.constant_pool_start..code.bytes.len() as u32,
        "constant pool",
    ));
    lines
}
