//! Liveness analysis of machine code: the registers and stack words that may be read after each call.
//!
//! The retention audit needs exact roots for the same code that is timed, and emitting stack maps would
//! change that code. This analysis therefore decodes the finished code. It finds which words are live, not
//! which are references, but liveness is nearly all the precision that a conservative scan lacks (Hirzel,
//! Diwan and Henkel 2002).
//!
//! A *location* is a register's number or, from [`REGISTER_COUNT`] on, a word of the frame.
//!
//! 1. Decode every reachable instruction, and record the locations that it reads and writes.
//! 2. For each location, walk backward from its reads until a write. It is live at every call on the way.

use super::hints::{collect_instruction_hints, count_integer_params};
use super::rewrite::BITNESS;
use super::sites::SiteMap;
use crate::artifact::{Artifact, LivenessTable, REGISTER_COUNT, StackMap};
use cranelift_codegen::ir::Function;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic};
use iced_x86::{OpAccess, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::ops::Range;
use stillpoint_gc::WORD_BYTES;

const ARGUMENT_REGISTERS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];
const RESULT_REGISTERS: [Register; 2] = [Register::RAX, Register::RCX];
const CALLEE_SAVED_REGISTERS: [Register; 4] = [Register::RBX, Register::R12, Register::R13, Register::R14];
/// The stack pointer, the frame pointer and the thread context pointer, which never hold a reference.
const RESERVED_REGISTERS: [Register; 3] = [Register::RSP, Register::RBP, Register::R15];

/// The control flow and the accesses of one function. An instruction is identified by its code offset.
#[derive(Default)]
struct MachineDataflow {
    predecessors: FxHashMap<u32, SmallVec<u32, 2>>,
    /// For each location, the instructions that read it.
    readers: FxHashMap<u32, Vec<u32>>,
    /// The pairs of an instruction and a location that it writes.
    writes: FxHashSet<(u32, u32)>,
    /// For each call instruction, its return offset.
    return_offsets: FxHashMap<u32, u32>,
}

/// Returns the frame locations that the memory operand of `instruction` overlaps.
fn get_frame_locations(instruction: &Instruction, frame_size: usize) -> Range<u32> {
    // A depth is a distance in bytes below the frame pointer.
    let base_depth = match instruction.memory_base() {
        Register::RSP => frame_size as i64,
        Register::RBP => 0,
        _ => return 0..0,
    };
    let start_depth = base_depth - instruction.memory_displacement64() as i64;
    let end_depth = start_depth - instruction.memory_size().size() as i64;
    let to_location = |depth: i64| REGISTER_COUNT + (depth.max(0) as usize / WORD_BYTES) as u32;
    to_location(end_depth)..to_location(start_depth + WORD_BYTES as i64 - 1)
}

impl MachineDataflow {
    fn from_code(artifact: &Artifact, sites: &SiteMap, function: &Function) -> Self {
        let mut dataflow = Self::default();
        let mut info_factory = InstructionInfoFactory::new();
        let hints = collect_instruction_hints(function);
        let code = &artifact.code[..];
        let entry_offset = 0;
        let mut worklist = vec![entry_offset];
        while let Some(offset) = worklist.pop() {
            let bytes = &code[offset as usize..];
            let instruction = Decoder::with_ip(BITNESS, bytes, offset.into(), DecoderOptions::NONE).decode();
            let site_index = sites.find_site_index(offset);
            let hint = site_index.and_then(|index| hints.get(&index).copied()).unwrap_or_default();
            let next_offset = instruction.next_ip32();
            let branch_target = instruction.near_branch_target() as u32;

            // The registers that the calling convention accesses are not operands of the instruction.
            let mut implicit_reads: &[Register] = &[];
            let mut implicit_writes: &[Register] = &[];
            let mut successors = Vec::new();
            match instruction.flow_control() {
                FlowControl::Call | FlowControl::IndirectCall => {
                    implicit_reads = &ARGUMENT_REGISTERS[..hint.integer_argument_count];
                    implicit_writes = &RESULT_REGISTERS[..hint.integer_result_count];
                    dataflow.return_offsets.insert(offset, next_offset);
                    successors.push(next_offset);
                    successors.extend(artifact.find_handler(next_offset));
                }
                FlowControl::UnconditionalBranch | FlowControl::IndirectBranch if hint.is_tail_call => {
                    implicit_reads = &ARGUMENT_REGISTERS[..hint.integer_argument_count];
                }
                FlowControl::IndirectBranch => {
                    // The jump table follows the branch, and its entries are relative to its start.
                    let (entries, _) = code[next_offset as usize..].as_chunks();
                    for &entry in &entries[..hint.jump_table_length] {
                        successors.push(next_offset.wrapping_add(u32::from_le_bytes(entry)));
                    }
                }
                FlowControl::UnconditionalBranch => successors.push(branch_target),
                FlowControl::ConditionalBranch => successors.extend([next_offset, branch_target]),
                FlowControl::Return => {
                    implicit_reads = &RESULT_REGISTERS[..count_integer_params(&function.signature.returns)];
                }
                FlowControl::Exception => {}
                _ => successors.push(next_offset),
            }
            successors.extend(artifact.find_poll_slow_path(offset));
            for &register in implicit_reads {
                dataflow.record_register_access(offset, register, OpAccess::Read);
            }
            for &register in implicit_writes {
                dataflow.record_register_access(offset, register, OpAccess::Write);
            }
            dataflow.record_operand_accesses(offset, &instruction, &mut info_factory, artifact.frame_size);

            for successor in successors {
                let predecessors = dataflow.predecessors.entry(successor).or_default();
                if predecessors.is_empty() {
                    worklist.push(successor);
                }
                predecessors.push(offset);
            }
        }
        dataflow
    }

    /// Records the registers and the frame words that `instruction`, at `offset`, accesses.
    fn record_operand_accesses(
        &mut self,
        offset: u32,
        instruction: &Instruction,
        info_factory: &mut InstructionInfoFactory,
        frame_size: usize,
    ) {
        let info = info_factory.info(instruction);
        for used_register in info.used_registers() {
            self.record_register_access(offset, used_register.register(), used_register.access());
        }
        if let Some(operand_index) = instruction.op_kinds().position(|kind| kind == OpKind::Memory) {
            let access = info.op_access(operand_index as u32);
            for location in get_frame_locations(instruction, frame_size) {
                self.record_access(offset, location, access);
            }
        }
    }

    /// Only a full 64-bit register can hold a pointer, so a read of a subregister keeps nothing live. A write
    /// of a subregister counts as a write of the whole register.
    fn record_register_access(&mut self, offset: u32, register: Register, access: OpAccess) {
        let full_register = register.full_register();
        let can_hold_reference = full_register.is_gpr64() && !RESERVED_REGISTERS.contains(&full_register);
        if can_hold_reference && (register == full_register || access == OpAccess::Write) {
            self.record_access(offset, full_register.number() as u32, access);
        }
    }

    fn record_access(&mut self, offset: u32, location: u32, access: OpAccess) {
        match access {
            OpAccess::Write => {
                self.writes.insert((offset, location));
            }
            OpAccess::None | OpAccess::NoMemAccess | OpAccess::CondWrite => {}
            _ => self.readers.entry(location).or_default().push(offset),
        }
    }
}

/// Returns the number and the frame location of each callee-saved register that the prologue saves. The first
/// instruction that has such a register as an operand is the prologue's store of that register.
fn find_saved_registers(code: &[u8], frame_size: usize) -> Vec<(usize, u32)> {
    let is_register_save = |instruction: &Instruction| {
        instruction.mnemonic() == Mnemonic::Mov
            && instruction.op0_kind() == OpKind::Memory
            && CALLEE_SAVED_REGISTERS.contains(&instruction.op1_register())
    };
    let has_callee_saved_operand = |instruction: &Instruction| {
        (0..instruction.op_count())
            .any(|operand| CALLEE_SAVED_REGISTERS.contains(&instruction.op_register(operand).full_register()))
    };
    // Decoding stops at an instruction that does not fall through, because data may follow it.
    let falls_through = |instruction: &Instruction| {
        matches!(
            instruction.flow_control(),
            FlowControl::Next | FlowControl::ConditionalBranch | FlowControl::Call
        )
    };
    let prologue = Decoder::new(BITNESS, code, DecoderOptions::NONE).into_iter().take_while(falls_through);
    let mut seen_registers = FxHashSet::default();
    let mut saved_registers = Vec::new();
    for instruction in prologue.skip_while(|instruction| !has_callee_saved_operand(instruction)) {
        if !is_register_save(&instruction) || !seen_registers.insert(instruction.op1_register()) {
            break;
        }
        let location = get_frame_locations(&instruction, frame_size).start;
        saved_registers.push((instruction.op1_register().number(), location));
    }
    saved_registers
}

/// Computes the live locations after each call in `artifact`, which must already have its code, its frame size,
/// its polls and its exception handlers.
pub(super) fn compute_liveness(artifact: &Artifact, sites: &SiteMap, function: &Function) -> LivenessTable {
    let dataflow = MachineDataflow::from_code(artifact, sites, function);
    let saved_registers = find_saved_registers(&artifact.code, artifact.frame_size);
    let mut live_locations = FxHashMap::<u32, StackMap>::default();
    for (&location, readers) in &dataflow.readers {
        // A slot in which the prologue saves a register holds the caller's value, so the caller's
        // `LivenessTable` determines whether it is live.
        if saved_registers.iter().any(|&(_, save_location)| save_location == location) {
            continue;
        }
        let mut worklist = readers.clone();
        let mut visited = FxHashSet::default();
        while let Some(successor) = worklist.pop() {
            for &offset in dataflow.predecessors.get(&successor).into_iter().flatten() {
                if dataflow.writes.contains(&(offset, location)) || !visited.insert(offset) {
                    continue;
                }
                if let Some(&return_offset) = dataflow.return_offsets.get(&offset) {
                    live_locations.entry(return_offset).or_default().insert(location);
                }
                worklist.push(offset);
            }
        }
    }
    LivenessTable { live_locations, saved_registers }
}
