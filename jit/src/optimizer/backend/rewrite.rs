//! The one pass over Cranelift's machine code. It emits what Cranelift cannot:
//!
//! - operands relative to the context register or to the instruction pointer, for the
//!   [placeholders](crate::optimizer::lower::placeholders) that lowering has left;
//! - comparisons of memory that a branch depends on;
//! - polls that are a load instead of a branch;
//! - short branches, aligned loop heads, and calls whose target can be patched.
//!
//! The code is decoded into [`Fragment`]s, each of which is rewritten on its own, and then laid out again. An
//! *old offset* refers to Cranelift's output, and a *new offset* to the result.

mod comparisons;
mod layout;

use super::hints::collect_instruction_hints;
use super::sites::SiteMap;
use crate::abi::{Symbol, ThreadContext};
use crate::artifact::Relocation;
use crate::optimizer::lower::placeholders::Placeholder;
use crate::optimizer::lower::{LoweringTables, SiteRole};
use crate::options::PollKind;
use crate::x64;
use cranelift_codegen::CompiledCode;
use cranelift_codegen::ir::Function;
use iced_x86::{Code, Decoder, DecoderOptions, Encoder, FlowControl, Instruction, MemoryOperand, Register};
use layout::{Fragment, FragmentKind, Padding};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use std::collections::BTreeSet;
use std::mem::offset_of;
use std::ops::Range;

/// The mode of the decoder and the encoder: x86-64.
pub(crate) const BITNESS: u32 = 64;
pub(crate) const JUMP_TABLE_ENTRY_BYTES: usize = size_of::<u32>();

/// A function's final machine code.
pub(crate) struct MachineCode {
    pub bytes: Vec<u8>,
    /// The sites of the instructions, by new offset.
    pub sites: SiteMap,
    /// The new offsets of the jump tables, each of which directly follows its indirect jump.
    pub jump_tables: Vec<Range<u32>>,
    /// The new offset at which the instructions end. Padding and the constant pool follow.
    pub instructions_end: u32,
    pub constant_pool_start: u32,
    /// The relocations of the operands that are relative to the instruction pointer.
    pub data_relocations: Vec<Relocation>,
    /// The new offset of each poll, with that of its slow path.
    pub poll_sites: Vec<(u32, u32)>,
    /// See [`crate::Artifact::invalidation_sites`].
    pub invalidation_sites: Vec<u32>,
    /// The old offset and the new offsets of each fragment, in order.
    fragment_offsets: Vec<(u32, Range<u32>)>,
}

impl MachineCode {
    fn find_fragment(&self, old_offset: u32) -> &(u32, Range<u32>) {
        let following_index = self.fragment_offsets.partition_point(|&(start, _)| start <= old_offset);
        &self.fragment_offsets[following_index - 1]
    }

    /// Returns the new offset of the start of an instruction, or of a byte in one that was not rewritten.
    pub fn map_offset(&self, old_offset: u32) -> u32 {
        let (old_start, new_offsets) = self.find_fragment(old_offset);
        new_offsets.start + (old_offset - old_start)
    }

    /// Returns the new offset of the end of a call. Padding may separate it from the next instruction.
    pub fn map_return_offset(&self, old_offset: u32) -> u32 {
        let (_, new_offsets) = self.find_fragment(old_offset - 1);
        new_offsets.end
    }
}

/// A position in the rewritten code: the index of a fragment, and an offset within it.
type FragmentPosition = (usize, u32);

struct Rewriter<'a> {
    code: &'a [u8],
    tables: &'a LoweringTables,
    sites: SiteMap,
    decoder: Decoder<'a>,
    encoder: Encoder,
    /// The distance from the stack pointer to the stack slot from which placeholders are offset.
    placeholder_slot_offset: u32,
    /// The old offsets of Cranelift's relocations.
    relocation_offsets: FxHashSet<u32>,
    /// The old offsets that operands refer to, except those of the jump tables that have been copied. Each is a
    /// constant, or the jump table that follows the current instructions.
    data_offsets: BTreeSet<u32>,
    fragments: Vec<Fragment>,
    /// The position of each displacement that refers to a symbol, with that symbol and its addend.
    symbol_references: Vec<(FragmentPosition, Symbol, i64)>,
    invalidation_sites: Vec<FragmentPosition>,
    /// The old offset of each poll, with that of its slow path.
    poll_sites: Vec<(u32, u32)>,
    /// The old offsets of the loop heads to align.
    loop_heads: FxHashSet<u32>,
}

/// Rewrites `compiled`, which is Cranelift's output for `function`.
pub(super) fn rewrite_machine_code(
    compiled: &CompiledCode,
    function: &Function,
    tables: &LoweringTables,
    poll_kind: PollKind,
) -> Result<MachineCode, String> {
    let code = compiled.buffer.data();
    let frame_layout = compiled.buffer.frame_layout().expect("Cranelift reports every frame's layout");
    let mut rewriter = Rewriter {
        code,
        tables,
        sites: SiteMap::from_compiled_code(compiled),
        decoder: Decoder::new(BITNESS, code, DecoderOptions::NONE),
        encoder: Encoder::new(BITNESS),
        placeholder_slot_offset: tables
            .placeholders
            .slot
            .map_or(0, |slot| frame_layout.stackslots[slot].offset),
        relocation_offsets: compiled.buffer.relocs().iter().map(|relocation| relocation.offset).collect(),
        data_offsets: BTreeSet::new(),
        fragments: Vec::new(),
        symbol_references: Vec::new(),
        invalidation_sites: Vec::new(),
        poll_sites: Vec::new(),
        loop_heads: FxHashSet::default(),
    };
    let hints = collect_instruction_hints(function);
    // A poll's branch is the first code of its site. Any other code holds the moves on its edges.
    let mut visited_poll_sites = FxHashSet::default();
    while rewriter.has_more_instructions() {
        let instruction = rewriter.decoder.decode();
        let site_index = rewriter.sites.find_site_index(instruction.ip32());
        let role = site_index.map(|index| &tables.sites[index].role);
        // A branch is already the final form of a `Flag` poll.
        if matches!(role, Some(SiteRole::Poll))
            && poll_kind != PollKind::Flag
            && visited_poll_sites.insert(site_index)
        {
            rewriter.rewrite_poll(&instruction)?;
            continue;
        }
        if site_index.is_some_and(|index| tables.sites[index].is_compared_load)
            && rewriter.try_merge_load(&instruction)?
        {
            continue;
        }
        rewriter.rewrite_instruction(&instruction, matches!(role, Some(SiteRole::BackEdge)))?;
        if instruction.flow_control() == FlowControl::IndirectBranch
            && let Some(hint) = site_index.and_then(|index| hints.get(&index))
            && hint.jump_table_length > 0
        {
            rewriter.copy_jump_table(hint.jump_table_length);
        }
    }
    Ok(rewriter.finish())
}

impl Rewriter<'_> {
    /// Returns the lowest old offset of any data that is known to follow, or else the end of the code.
    fn get_data_start(&self) -> u32 {
        self.data_offsets.first().copied().unwrap_or(self.code.len() as u32)
    }

    /// The instructions have ended if only zeros remain before the constant pool, because Cranelift emits no
    /// instruction that consists only of zero bytes.
    fn has_more_instructions(&self) -> bool {
        self.code[self.decoder.position()..self.get_data_start() as usize].iter().any(|&byte| byte != 0)
    }

    fn get_bytes(&self, instruction: &Instruction) -> SmallVec<u8, 16> {
        self.code[instruction.ip32() as usize..instruction.next_ip32() as usize].into()
    }

    fn push_fragment(
        &mut self,
        old_offset: u32,
        bytes: SmallVec<u8, 16>,
        kind: FragmentKind,
    ) -> &mut Fragment {
        self.fragments.push_mut(Fragment { old_offset, bytes, kind, padding: Padding::None })
    }

    fn encode_instruction(&mut self, instruction: &Instruction) -> Result<SmallVec<u8, 16>, String> {
        self.encoder.encode(instruction, 0).map_err(|error| error.to_string())?;
        let mut buffer = self.encoder.take_buffer();
        let bytes = buffer[..].into();
        buffer.clear();
        self.encoder.set_buffer(buffer);
        Ok(bytes)
    }

    /// Moves the decoder to `old_offset`.
    fn seek_to(&mut self, old_offset: usize) {
        self.decoder.set_position(old_offset).expect("the offset lies within the code");
        self.decoder.set_ip(old_offset as u64);
    }

    /// Returns the placeholder that is the memory operand of `instruction`, if there is one.
    fn find_placeholder(&self, instruction: &Instruction) -> Option<Placeholder> {
        if instruction.memory_base() != Register::RSP {
            return None;
        }
        let offset_in_slot = instruction.memory_displacement32().wrapping_sub(self.placeholder_slot_offset);
        self.tables.placeholders.decode_offset(offset_in_slot as i32)
    }

    /// Merges `load`, which was decoded last, into the next instruction if that is the comparison that uses it.
    /// Returns whether it did.
    fn try_merge_load(&mut self, load: &Instruction) -> Result<bool, String> {
        // The register allocator's reloads also belong to the load's site, and their registers may have other uses.
        let is_reload = load.memory_base() == Register::RSP && self.find_placeholder(load).is_none();
        let Some(merged) = comparisons::merge_load(load, &self.decoder.decode()).filter(|_| !is_reload)
        else {
            self.seek_to(load.next_ip() as usize);
            return Ok(false);
        };
        if let Some(placeholder) = self.find_placeholder(&merged) {
            self.replace_placeholder(merged, placeholder)?;
        } else {
            let bytes = self.encode_instruction(&merged)?;
            self.push_fragment(merged.ip32(), bytes, FragmentKind::Plain);
        }
        Ok(true)
    }

    /// Rewrites `instruction`, which was decoded last. If `is_back_edge`, its site ends an iteration of a hot
    /// loop.
    fn rewrite_instruction(&mut self, instruction: &Instruction, is_back_edge: bool) -> Result<(), String> {
        let old_offset = instruction.ip32();
        if instruction.is_invalid() {
            return Err(format!("the instruction at offset {old_offset} is invalid"));
        }
        if let Some(placeholder) = self.find_placeholder(instruction) {
            return self.replace_placeholder(*instruction, placeholder);
        }
        let bytes = self.get_bytes(instruction);
        let is_direct_branch = instruction.is_jcc_short_or_near() || instruction.is_jmp_short_or_near();
        if (is_direct_branch || instruction.is_call_near())
            && self.relocation_offsets.contains(&(instruction.next_ip32() - layout::DISPLACEMENT_BYTES))
        {
            self.push_fragment(old_offset, bytes, FragmentKind::Plain).padding = Padding::PatchableCall;
        } else if is_direct_branch {
            let old_target = instruction.near_branch_target() as u32;
            if is_back_edge && old_target <= old_offset {
                self.loop_heads.insert(old_target);
            }
            let condition = instruction.is_jcc_short_or_near().then(|| layout::decode_condition(&bytes));
            self.push_fragment(old_offset, SmallVec::new(), FragmentKind::new_branch(condition, old_target));
        } else if instruction.is_ip_rel_memory_operand() {
            let old_target = instruction.ip_rel_memory_address() as u32;
            self.data_offsets.insert(old_target);
            let displacement_offset = self.decoder.get_constant_offsets(instruction).displacement_offset();
            self.push_fragment(
                old_offset,
                bytes,
                FragmentKind::DataReference { displacement_offset, old_target },
            );
        } else {
            self.push_fragment(old_offset, bytes, FragmentKind::Plain);
        }
        Ok(())
    }

    /// Gives `instruction` the memory operand that `placeholder` stands for.
    fn replace_placeholder(
        &mut self,
        mut instruction: Instruction,
        placeholder: Placeholder,
    ) -> Result<(), String> {
        let (base, displacement) = match placeholder {
            Placeholder::Context { offset } => (Register::R15, offset),
            Placeholder::InvalidatablePollWord => {
                (Register::R15, offset_of!(ThreadContext, poll_word) as u32)
            }
            Placeholder::Symbol { .. } | Placeholder::LookupTable { .. } => (Register::RIP, 0),
            Placeholder::DiscardedStore => {
                self.push_fragment(instruction.ip32(), SmallVec::new(), FragmentKind::Plain);
                return Ok(());
            }
        };
        instruction.set_memory_base(base);
        instruction.set_memory_displacement64(displacement.into());
        // A size of 1 selects the shortest displacement that fits, but never omits it.
        instruction.set_memory_displ_size(if base == Register::RIP { 8 } else { 1 });
        let mut bytes = self.encode_instruction(&instruction)?;
        let displacement_offset = self.encoder.get_constant_offsets().displacement_offset();
        let position = (self.fragments.len(), displacement_offset as u32);
        let mut kind = FragmentKind::Plain;
        match placeholder {
            Placeholder::Context { .. } | Placeholder::DiscardedStore => {}
            Placeholder::InvalidatablePollWord => self.invalidation_sites.push(position),
            Placeholder::Symbol { symbol, offset } => {
                // The displacement is relative to the end of the instruction, and a relocation to its own address.
                let addend = i64::from(offset) - (bytes.len() - displacement_offset) as i64;
                bytes[displacement_offset..][..x64::DISPLACEMENT_BYTES].fill(0);
                self.symbol_references.push((position, symbol, addend));
            }
            Placeholder::LookupTable { offset } => {
                // `finish` appends the lookup tables to the constant pool.
                let old_target = self.get_lookup_tables_start() + offset;
                kind = FragmentKind::DataReference { displacement_offset, old_target };
            }
        }
        self.push_fragment(instruction.ip32(), bytes, kind);
        Ok(())
    }

    fn get_lookup_tables_start(&self) -> u32 {
        self.code.len().next_multiple_of(size_of::<u64>()) as u32
    }

    /// Replaces `test r, r` and the conditional branch after it with a load from the address in `r`, the register
    /// that holds the poll word. If that load faults, execution must resume at the slow path.
    fn rewrite_poll(&mut self, test: &Instruction) -> Result<(), String> {
        let branch = self.decoder.decode();
        let register = test.op0_register();
        let is_poll = test.code() == Code::Test_rm64_r64
            && register == test.op1_register()
            && matches!(branch.code(), Code::Je_rel32_64 | Code::Jne_rel32_64);
        if !is_poll {
            return Err(format!("a poll compiled to {:?} and {:?}", test.code(), branch.code()));
        }
        let load = Instruction::with2(Code::Test_rm32_r32, MemoryOperand::with_base(register), Register::EAX);
        let bytes = self.encode_instruction(&load.map_err(|error| error.to_string())?)?;
        self.push_fragment(test.ip32(), bytes, FragmentKind::Plain);
        let old_target = branch.near_branch_target() as u32;
        if branch.code() == Code::Je_rel32_64 {
            self.poll_sites.push((test.ip32(), old_target));
        } else {
            // The slow path follows the branch, which must therefore always skip it.
            let condition = None;
            self.push_fragment(
                branch.ip32(),
                SmallVec::new(),
                FragmentKind::new_branch(condition, old_target),
            );
            self.poll_sites.push((test.ip32(), branch.next_ip32()));
        }
        Ok(())
    }

    /// Copies the jump table of `entry_count` entries at the decoder's position, and moves the decoder past it.
    fn copy_jump_table(&mut self, entry_count: usize) {
        let start = self.decoder.position();
        let end = start + entry_count * JUMP_TABLE_ENTRY_BYTES;
        self.push_fragment(start as u32, self.code[start..end].into(), FragmentKind::JumpTable);
        self.data_offsets.remove(&(start as u32));
        self.seek_to(end);
    }

    fn finish(mut self) -> MachineCode {
        for fragment in &mut self.fragments {
            if self.loop_heads.contains(&fragment.old_offset) {
                fragment.padding = Padding::LoopHead;
            }
        }
        let instruction_fragment_count = self.fragments.len();
        let mut constant_pool: SmallVec<u8, 16> = self.code[self.get_data_start() as usize..].into();
        let lookup_tables = &self.tables.placeholders.lookup_table_bytes;
        if !lookup_tables.is_empty() {
            constant_pool.resize((self.get_lookup_tables_start() - self.get_data_start()) as usize, 0);
            constant_pool.extend(lookup_tables);
        }
        if !constant_pool.is_empty() {
            self.push_fragment(self.get_data_start(), constant_pool, FragmentKind::Plain).padding =
                Padding::ConstantPool;
        }

        let (bytes, new_offsets) = layout::lay_out_fragments(&mut self.fragments);
        let code_size = bytes.len() as u32;
        let resolve_position = |(index, offset): FragmentPosition| new_offsets[index].start + offset;
        let placed_fragments = || self.fragments.iter().zip(new_offsets.iter().cloned());
        let mut machine_code = MachineCode {
            bytes,
            sites: placed_fragments()
                .take(instruction_fragment_count)
                .filter_map(|(fragment, offsets)| {
                    Some((offsets, self.sites.find_site_index(fragment.old_offset)?))
                })
                .collect(),
            jump_tables: placed_fragments()
                .filter(|(fragment, _)| matches!(fragment.kind, FragmentKind::JumpTable))
                .map(|(_, offsets)| offsets)
                .collect(),
            instructions_end: new_offsets[instruction_fragment_count - 1].end,
            constant_pool_start: new_offsets
                .get(instruction_fragment_count)
                .map_or(code_size, |offsets| offsets.start),
            data_relocations: self
                .symbol_references
                .iter()
                .map(|&(position, symbol, addend)| Relocation {
                    offset: resolve_position(position),
                    is_absolute: false,
                    symbol,
                    addend,
                })
                .collect(),
            poll_sites: Vec::new(),
            invalidation_sites: self.invalidation_sites.iter().copied().map(resolve_position).collect(),
            fragment_offsets: placed_fragments()
                .map(|(fragment, offsets)| (fragment.old_offset, offsets))
                .collect(),
        };
        machine_code.poll_sites = self
            .poll_sites
            .iter()
            .map(|&(poll, slow_path)| (machine_code.map_offset(poll), machine_code.map_offset(slow_path)))
            .collect();
        machine_code
    }
}
