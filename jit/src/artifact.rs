//! A compiled function: machine code that is not yet linked, and the tables that describe it.

mod compilation_unit;
mod liveness;
mod source_position;
mod stack_map;
mod throw_site;

pub use compilation_unit::CompilationUnit;
pub(crate) use liveness::{LivenessTable, REGISTER_COUNT};
pub(crate) use source_position::SourcePosition;
pub(crate) use stack_map::StackMap;
pub use throw_site::ThrowSite;

use crate::abi::{Symbol, Trap};
use crate::module::Module;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use stillpoint_gc::WORD_BYTES;

/// A call that can collect or throw.
#[derive(Debug, Serialize, Deserialize)]
pub struct CallSite {
    pub(crate) source_position: SourcePosition,
    pub(crate) stack_map: StackMap,
}

/// Objects that share one allocation limit check: for each, the byte offset of its end within the combined
/// allocation, and its source position.
pub(crate) type FoldedAllocation = Vec<(usize, SourcePosition)>;

/// A reference from the code to a [`Symbol`], which linking resolves.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Relocation {
    pub offset: u32,
    /// Whether the code has an 8-byte absolute address at `offset`, instead of a 4-byte displacement.
    pub is_absolute: bool,
    pub symbol: Symbol,
    pub addend: i64,
}

/// A compiled function, which any instance of its module can link.
#[derive(Default, Serialize, Deserialize)]
pub struct Artifact {
    /// The unit that was compiled.
    pub unit: CompilationUnit,
    /// Whether the code collects no feedback, and so is not waiting to be optimized.
    pub is_final: bool,
    /// Whether a caller-saved register may be the only location of a live reference at a safepoint.
    pub has_register_roots: bool,
    /// The generation of the feedback that the code was optimized with, if the code counts speculation
    /// failures and so can become stale.
    pub feedback_generation: Option<u32>,
    /// The machine code.
    #[serde(with = "serde_bytes")]
    pub code: Vec<u8>,
    /// The distance from the frame pointer down to the stack pointer during a call.
    pub frame_size: usize,
    pub(crate) relocations: Vec<Relocation>,
    /// The return offset of each of `call_sites`, sorted. It is a separate vector so that a search touches
    /// little memory.
    pub(crate) return_offsets: Vec<u32>,
    pub(crate) call_sites: Vec<CallSite>,
    /// The return offset of each call that has an exception handler, sorted, with the handler's offset.
    pub(crate) handlers: Vec<(u32, u32)>,
    /// The offset of each instruction that may fault, sorted, with its trap and its source position.
    pub(crate) trap_sites: Vec<(u32, Trap, SourcePosition)>,
    /// The offset of each poll, sorted, with the offset of its slow path.
    pub(crate) poll_sites: Vec<(u32, u32)>,
    /// For each poll through which a loop leaves stale code, the offset of the one-byte displacement with which
    /// it loads `ThreadContext::poll_word`. Redirecting that load to `armed_poll_word` arms the poll permanently.
    pub(crate) invalidation_sites: Vec<u32>,
    /// The calls that were inlined, which [`SourcePosition::inlined_at`] refers to.
    pub(crate) inlined_calls: Vec<SourcePosition>,
    /// The throws of optimized code. One that an inlined tail call has brought in is in no frame of this
    /// function, so only this list shows that it belongs here.
    pub(crate) throw_sites: Vec<ThrowSite>,
    /// The offset at which the code of each source position begins, sorted. Empty unless
    /// [`crate::CompilerOptions::record_source_positions`] is set.
    pub(crate) source_position_table: Vec<(u32, SourcePosition)>,
    /// Empty unless [`crate::CompilerOptions::record_source_positions`] is set.
    pub(crate) folded_allocations: Vec<FoldedAllocation>,
    /// The distance from the frame pointer down to the root area: the slots that stack maps index.
    pub(crate) root_area_offset: usize,
    /// The distance from the frame pointer down to the words that are roots at every call, and their count.
    /// They begin the *spill area*: the stack memory in which a huge function keeps locals and operands.
    pub(crate) fixed_roots: (usize, usize),
    /// Empty unless [`crate::CompilerOptions::record_liveness`] is set.
    pub(crate) liveness: LivenessTable,
}

impl Artifact {
    /// Returns the call that returns to `return_offset`.
    #[inline]
    pub fn find_call_site(&self, return_offset: u32) -> Option<&CallSite> {
        let index = self.return_offsets.binary_search(&return_offset).ok()?;
        Some(&self.call_sites[index])
    }

    /// Returns the offset of the exception handler of the call that returns to `return_offset`.
    #[inline]
    pub fn find_handler(&self, return_offset: u32) -> Option<u32> {
        let index = self.handlers.binary_search_by_key(&return_offset, |&(offset, _)| offset).ok()?;
        let (_, handler_offset) = self.handlers[index];
        Some(handler_offset)
    }

    /// Calls `visit` with the address of each root in the frame at `frame_pointer`, during the call at
    /// `site`.
    #[inline]
    pub fn visit_roots(&self, site: &CallSite, frame_pointer: usize, mut visit: impl FnMut(usize)) {
        site.stack_map.for_each_slot(|slot| visit(frame_pointer - self.root_area_offset + slot * WORD_BYTES));
        let (fixed_roots_offset, fixed_root_count) = self.fixed_roots;
        for slot in 0..fixed_root_count {
            visit(frame_pointer - fixed_roots_offset + slot * WORD_BYTES);
        }
    }

    /// Calls `visit` with each word that a frame may still read after its call returns to `return_offset`.
    ///
    /// `registers` must hold the frame's register values, and is updated to those of the calling frame.
    /// `read_frame_word` reads the word that lies a given number of bytes below the frame pointer.
    pub fn visit_live_words(
        &self,
        return_offset: u32,
        registers: &mut [usize; REGISTER_COUNT as usize],
        read_frame_word: impl Fn(usize) -> usize,
        mut visit: impl FnMut(usize),
    ) {
        let (fixed_roots_offset, fixed_root_count) = self.fixed_roots;
        for slot in 0..fixed_root_count {
            visit(read_frame_word(fixed_roots_offset - slot * WORD_BYTES));
        }
        self.liveness.visit_live_words(return_offset, registers, read_frame_word, visit);
    }

    /// Returns the offset of the slow path, if the instruction at `offset` is a poll.
    pub fn find_poll_slow_path(&self, offset: u32) -> Option<u32> {
        let index = self.poll_sites.binary_search_by_key(&offset, |&(poll_offset, _)| poll_offset).ok()?;
        let (_, slow_path_offset) = self.poll_sites[index];
        Some(slow_path_offset)
    }

    fn find_trap_site(&self, offset: u32) -> Option<(Trap, SourcePosition)> {
        let index = self.trap_sites.binary_search_by_key(&offset, |&(trap_offset, ..)| trap_offset).ok()?;
        let (_, trap, position) = self.trap_sites[index];
        Some((trap, position))
    }

    /// Returns the trap that a fault of the instruction at `offset` raises.
    pub fn find_trap(&self, offset: u32) -> Option<Trap> {
        self.find_trap_site(offset).map(|(trap, _)| trap)
    }

    fn find_call_position(&self, return_offset: u32) -> Option<SourcePosition> {
        self.find_call_site(return_offset).map(|site| site.source_position)
    }

    /// Returns the bytecode offsets of the Wasm instructions that are active in a frame at `offset`,
    /// innermost first. `offset` is that of a faulting instruction if `is_fault` is set, and otherwise a
    /// return offset.
    pub fn find_bytecode_offsets(&self, offset: u32, is_fault: bool) -> impl Iterator<Item = u32> {
        let position = if is_fault {
            self.find_trap_site(offset).map(|(_, position)| position)
        } else {
            self.find_call_position(offset)
        };
        position.into_iter().flat_map(|position| self.expand_inlined_frames(position))
    }

    /// Like [`Self::find_bytecode_offsets`], for the `offset` of any instruction. The prologue is attributed
    /// to `body_offset`, the bytecode offset of the function's body.
    pub fn find_sampled_bytecode_offsets(&self, offset: u32, body_offset: u32) -> impl Iterator<Item = u32> {
        let preceding_count = self.source_position_table.partition_point(|&(start, _)| start <= offset);
        let position = match self.source_position_table[..preceding_count].last() {
            Some(&(_, position)) => position,
            None => SourcePosition::from_offset(body_offset),
        };
        // The instructions of a tail call itself still belong to the calling function.
        self.expand_inlined_frames(SourcePosition { is_inlined_tail_call: false, ..position })
    }

    /// Finds the object that contains `byte_offset`, among the `total_bytes` that the call which returns to
    /// `return_offset` allocates. Returns the object's byte range within the allocation, and its bytecode
    /// offsets in the form of [`Self::find_bytecode_offsets`].
    pub fn find_allocated_object(
        &self,
        return_offset: u32,
        total_bytes: usize,
        byte_offset: usize,
    ) -> (Range<usize>, impl Iterator<Item = u32>) {
        let call_position = self.find_call_position(return_offset);
        let folded_allocation = self.folded_allocations.iter().find(|objects| {
            let (_, first_position) = objects[0];
            let (last_end, _) = objects[objects.len() - 1];
            Some(first_position) == call_position && last_end == total_bytes
        });
        let (byte_range, position) = match folded_allocation {
            Some(objects) => {
                let index = objects.partition_point(|&(end, _)| end <= byte_offset);
                let start = objects[..index].last().map_or(0, |&(previous_end, _)| previous_end);
                let (end, position) = objects[index];
                (start..end, Some(position))
            }
            None => (0..total_bytes, call_position),
        };
        (byte_range, position.into_iter().flat_map(|position| self.expand_inlined_frames(position)))
    }

    /// Returns the bytecode offsets of the calls that led to a speculation failure. `return_offset` is that of
    /// the runtime call that reports the failure. Inlined tail calls are included, although their frames would
    /// no longer exist.
    pub fn find_speculation_failure_offsets(&self, return_offset: u32) -> impl Iterator<Item = u32> {
        self.find_call_position(return_offset)
            .into_iter()
            .flat_map(|position| SourcePosition::walk_inlined_calls(&self.inlined_calls, position))
            .map(|position| position.offset)
    }

    /// Like [`Self::find_bytecode_offsets`], for a throw. Returns `None` if `site` is not in this artifact,
    /// which must have been compiled from `module`.
    pub fn find_throw_bytecode_offsets(
        &self,
        module: &Module,
        site: ThrowSite,
    ) -> Option<impl Iterator<Item = u32> + use<'_>> {
        let position = site.find_source_position(&self.inlined_calls)?;
        let outermost = SourcePosition::walk_inlined_calls(&self.inlined_calls, position).last()?;
        let (_, body_range) = &module.functions[self.unit.function as usize];
        let is_in_artifact =
            body_range.contains(&(outermost.offset as usize)) || self.throw_sites.contains(&site);
        is_in_artifact.then(|| self.expand_inlined_frames(position))
    }

    /// Returns the bytecode offset of each frame that would exist at `position` without inlining.
    fn expand_inlined_frames(&self, position: SourcePosition) -> impl Iterator<Item = u32> {
        SourcePosition::walk_inlined_calls(&self.inlined_calls, position)
            .filter(|position| !position.is_inlined_tail_call)
            .map(|position| position.offset)
    }

    /// Returns the size of the nonempty stack maps: one bit per slot in 32-bit words, and a code offset each.
    pub fn get_stack_map_bytes(&self) -> usize {
        self.call_sites
            .iter()
            .map(|site| site.stack_map.0.len())
            .filter(|&word_count| word_count > 0)
            .map(|word_count| (word_count + 1) * size_of::<u32>())
            .sum()
    }
}
