//! Walks the Wasm stack, for roots and for backtraces.
//!
//! A *record* here is a frame record. A frame pointer is the address of its frame's record, so the records
//! form a chain toward the stack's end. Between two consecutive records is either a frame of Wasm code, or
//! the [`ExitFrame`] in which an activation is nested.
//!
//! The stack grows downward, and its *end* is its highest address, beyond the outermost frame. A range of
//! frames is given by the addresses of two records, or of a record and the stack's end.

use crate::diagnostics::Backtrace;
use crate::vm::calls::trampolines::ExitFrame;
use crate::vm::instance::InstanceData;
use crate::vm::stack::watermark::StackWatermark;
use crate::vm::threads::mutator::MutatorThread;
use std::ops::Range;
use stillpoint_gc::events::Location;
use stillpoint_gc::{AmbiguousRoot, RootSet, RootSlot, StackScan, WORD_BYTES};
use stillpoint_jit::{CodeSpace, InstalledCode, ThrowSite};

/// A longer backtrace is truncated to this many frames.
pub(crate) const MAX_BACKTRACE_FRAMES: usize = 64;
/// The size of a frame record, and the alignment of a frame pointer.
pub(crate) const FRAME_RECORD_BYTES: usize = 2 * WORD_BYTES;

/// One call from the host into Wasm code. Each occupies a contiguous range of the Wasm stack.
pub(crate) struct Activation {
    /// The call out of Wasm code in which this activation is nested, or null.
    pub outer_exit_frame: *const ExitFrame,
    /// The activation that made that call, or null.
    pub outer_activation: *const Activation,
    /// The number of outer activations.
    pub depth: usize,
}

/// A frame, and the code address at which it is suspended.
#[derive(Clone, Copy)]
pub(crate) struct FramePosition {
    pub pc: usize,
    pub fp: usize,
}

/// The instruction at which the innermost frame of a backtrace is suspended. All other frames are at calls.
#[derive(Clone, Copy)]
pub(crate) enum InnermostFrameKind {
    /// The frame's `pc` is a return address.
    Call,
    /// The frame's `pc` is the faulting instruction.
    Fault,
    /// The frame is at this throwing instruction.
    Throw(ThrowSite),
}

/// Walks frames that do not execute while it is in use.
#[derive(Clone, Copy)]
pub(crate) struct StackWalker<'a> {
    pub(super) watermark: &'a StackWatermark,
    pub(super) code_space: &'a CodeSpace,
    pub(super) stack_end: usize,
}

impl StackWalker<'_> {
    /// Returns the frame that the call of `frame_record` returns to, and the next record or the stack's end.
    #[inline]
    fn step_to_caller(self, frame_record: usize) -> (FramePosition, usize) {
        // SAFETY: the contract of `create_stack_walker` is that of `get_caller_frame`.
        let caller = unsafe { self.watermark.get_caller_frame(frame_record) };
        let next_record = if caller.fp != 0 {
            caller.fp
        } else {
            // The caller is the entry trampoline. The outer activation's exit frame, if any, follows this
            // record.
            self.stack_end.min(frame_record + FRAME_RECORD_BYTES + ExitFrame::FRAME_RECORD_OFFSET)
        };
        (caller, next_record)
    }

    /// Returns the record that is `frame_count` frames outward from `frame_record`, or the stack's end.
    pub fn skip_frames(self, mut frame_record: usize, frame_count: usize) -> usize {
        for _ in 0..frame_count {
            if frame_record >= self.stack_end {
                break;
            }
            (_, frame_record) = self.step_to_caller(frame_record);
        }
        frame_record
    }

    /// Appends the roots in `frames` to `roots`.
    pub fn report_roots(self, frames: Range<usize>, scan: StackScan, roots: &mut RootSet) {
        let find_stack_map = |pc: usize| {
            // SAFETY: a frame keeps its code alive.
            let code =
                unsafe { self.code_space.lookup_code(pc) }.expect("a Wasm frame returns into Wasm code");
            let call_site = code.artifact.find_call_site((pc - code.start) as u32);
            (&*code.artifact, call_site.expect("every call that can collect has a stack map"))
        };
        // A deep stack is mostly one recursion, so the last lookup is cached.
        let mut last_lookup = None;
        let mut frame_record = frames.start;
        while frame_record < frames.end {
            let (FramePosition { pc, fp }, next_record) = self.step_to_caller(frame_record);
            let is_wasm_frame = fp != 0;
            roots.frame_count += usize::from(is_wasm_frame);
            match scan {
                StackScan::Exact if is_wasm_frame => {
                    let (artifact, call_site) = match last_lookup {
                        Some((last_pc, stack_map)) if last_pc == pc => stack_map,
                        _ => find_stack_map(pc),
                    };
                    last_lookup = Some((pc, (artifact, call_site)));
                    artifact.visit_roots(call_site, fp, |address| {
                        // SAFETY: the stack map lists this word of a suspended frame as a reference.
                        roots.exact.push(unsafe { RootSlot::from_address(address) })
                    });
                }
                StackScan::Ambiguous if is_wasm_frame => {
                    Self::report_ambiguous_words(frame_record + FRAME_RECORD_BYTES..fp, pc, roots)
                }
                // This activation ends here, and `next_record` is in the exit frame of the outer one.
                StackScan::Ambiguous if next_record < self.stack_end => {
                    self.report_registers(next_record, roots)
                }
                _ => {}
            }
            frame_record = next_record;
        }
    }

    /// Calls `visit` with the `pc` and the roots of each frame, outward from an exit frame's `frame_record`.
    pub fn visit_roots_by_frame(
        self,
        mut frame_record: usize,
        scan: StackScan,
        mut visit: impl FnMut(usize, &RootSet),
    ) {
        let mut roots = RootSet::default();
        if scan == StackScan::Ambiguous && frame_record < self.stack_end {
            self.report_registers(frame_record, &mut roots);
        }
        while frame_record < self.stack_end {
            let (caller, next_record) = self.step_to_caller(frame_record);
            self.report_roots(frame_record..next_record, scan, &mut roots);
            visit(caller.pc, &roots);
            roots.exact.clear();
            roots.ambiguous.clear();
            frame_record = next_record;
        }
    }

    /// Appends, as ambiguous roots, the words in `frames` that their code may still read. `frames` must start
    /// at the record of an exit frame.
    pub fn report_live_words(self, frames: Range<usize>, roots: &mut RootSet) {
        // The register values of the current frame. It is `None` at the start of each activation.
        let mut registers = None;
        let mut frame_record = frames.start;
        while frame_record < frames.end {
            let (FramePosition { pc, fp }, next_record) = self.step_to_caller(frame_record);
            let register_values = registers.get_or_insert_with(|| {
                // SAFETY: the innermost record of each activation is that of an exit frame.
                let exit = unsafe { &*((frame_record - ExitFrame::FRAME_RECORD_OFFSET) as *const ExitFrame) };
                exit.get_integer_registers()
            });
            // SAFETY: a frame keeps its code alive.
            let code = if fp == 0 { None } else { unsafe { self.code_space.lookup_code(pc) } };
            if let Some(code) = code {
                // SAFETY: the word is in a frame that is not executing.
                let read_frame_word =
                    |bytes_below_fp| unsafe { ((fp - bytes_below_fp) as *const usize).read() };
                let report_word = |word| roots.ambiguous.push(AmbiguousRoot { word, frame_pc: pc });
                let code_offset = (pc - code.start) as u32;
                code.artifact.visit_live_words(code_offset, register_values, read_frame_word, report_word);
            } else {
                registers = None;
            }
            frame_record = next_record;
        }
    }

    /// Appends, as ambiguous roots, the registers that are saved in the exit frame of `frame_record`.
    pub fn report_registers(self, frame_record: usize, roots: &mut RootSet) {
        let (caller, _) = self.step_to_caller(frame_record);
        // Baseline code keeps its references in its frame, and may never overwrite a dead one in a scratch
        // register.
        // SAFETY: a frame keeps its code alive.
        let code = unsafe { self.code_space.lookup_code(caller.pc) };
        let includes_caller_saved = code.is_none_or(|code| code.artifact.has_register_roots);
        let addresses = ExitFrame::get_integer_register_range(frame_record, includes_caller_saved);
        Self::report_ambiguous_words(addresses, caller.pc, roots);
    }

    fn report_ambiguous_words(addresses: Range<usize>, frame_pc: usize, roots: &mut RootSet) {
        roots.ambiguous.extend(addresses.step_by(WORD_BYTES).map(|address| {
            // SAFETY: the word is in a frame that is not executing.
            let word = unsafe { (address as *const usize).read() };
            AmbiguousRoot { word, frame_pc }
        }));
    }
}

/// Iterates over the bytecode offsets of the instruction at `pc` in `code`, and then of the calls that it is inlined into.
pub(crate) fn iter_sampled_offsets(code: &InstalledCode, pc: usize) -> impl Iterator<Item = u32> {
    let (_, body_range) =
        &InstanceData::from_code(code).module.decoded.functions[code.artifact.unit.function as usize];
    code.artifact.find_sampled_bytecode_offsets((pc - code.start) as u32, body_range.start as u32)
}

fn describe_location(code: &InstalledCode, offset: u32) -> Location {
    let module = &InstanceData::from_code(code).module.decoded;
    Location { function: module.get_function_name(module.find_function_at(offset)), offset }
}

impl MutatorThread {
    /// Returns the frame that the call of `exit` returns to. This must be the calling thread, or be stopped.
    pub fn get_caller_frame(&self, exit: &ExitFrame) -> FramePosition {
        // SAFETY: the call of `exit` is in progress, and its thread is not executing Wasm code.
        unsafe { self.watermark.get_caller_frame(exit.get_frame_record()) }
    }

    /// Returns the innermost frame record of this stopped thread, or the stack's end if it has no frames.
    pub fn get_innermost_frame_record(&self) -> usize {
        // SAFETY: an exit frame stays on the stack for as long as `self.exit_frame` points to it.
        let exit = unsafe { self.exit_frame.get().as_ref() };
        exit.map_or(self.stack.get_usable_range().end, ExitFrame::get_frame_record)
    }

    /// Iterates over the frames of one activation, outward from `start`.
    #[inline]
    pub fn iter_frames(&self, start: FramePosition) -> impl Iterator<Item = FramePosition> {
        // The walk ends at the entry trampoline, whose frame pointer is zero. After a stack overflow in a
        // leaf call (Rust code that runs on the Wasm stack), `start.fp` may have any value.
        let stack_range = self.stack.get_usable_range();
        let validate_frame = move |frame: FramePosition| {
            let is_valid = stack_range.contains(&frame.fp) && frame.fp.is_multiple_of(FRAME_RECORD_BYTES);
            is_valid.then_some(frame)
        };
        std::iter::successors(validate_frame(start), move |frame| {
            // SAFETY: the two words at a valid frame pointer are on this stack, whose frames are not
            // executing.
            validate_frame(unsafe { self.watermark.get_caller_frame(frame.fp) })
        })
    }

    /// Returns the code that contains `pc`, which is from the frame of a thread of this engine.
    #[inline]
    pub fn find_code(&self, pc: usize) -> Option<&InstalledCode> {
        // SAFETY: the code is on some thread's stack, and a thread keeps its store's code alive.
        unsafe { self.get_runtime().code_space.lookup_code(pc) }
    }

    /// Iterates over the calls out of Wasm code that are in progress, innermost first.
    fn iter_exit_frames(&self) -> impl Iterator<Item = &ExitFrame> {
        // SAFETY: activations and exit frames stay on their stacks for as long as the thread or an inner
        // activation points to them, and every other pointer here is null.
        unsafe {
            let innermost_exit = self.exit_frame.get().as_ref();
            let innermost_activation = self.activation.get().as_ref();
            let activations = std::iter::successors(innermost_activation, |activation| {
                activation.outer_activation.as_ref()
            });
            let outer_exits = activations.filter_map(|activation| activation.outer_exit_frame.as_ref());
            innermost_exit.into_iter().chain(outer_exits)
        }
    }

    /// Returns the backtrace of the calling thread, outward from `start` and through all outer activations.
    pub fn capture_backtrace(&self, start: FramePosition, innermost_kind: InnermostFrameKind) -> Backtrace {
        // The innermost exit frame may return to `start` itself, whose activation must not be listed twice.
        let outer_frames = self
            .iter_exit_frames()
            .map(|exit| self.get_caller_frame(exit))
            .filter(|caller| caller.fp != start.fp)
            .flat_map(|caller| self.iter_frames(caller));
        let frames = self.iter_frames(start).chain(outer_frames);
        self.symbolize_frames(frames.map(|frame| frame.pc), innermost_kind)
    }

    /// Returns the address at which this stopped thread left Wasm code.
    pub fn get_exit_return_address(&self) -> Option<usize> {
        let innermost_exit = self.iter_exit_frames().next()?;
        Some(self.get_caller_frame(innermost_exit).pc)
    }

    /// Returns the function and the bytecode offset of the return address `pc`, which may be from any thread.
    pub fn find_location(&self, pc: usize) -> Option<Location> {
        let code = self.find_code(pc)?;
        let is_fault = false;
        let offset = code.artifact.find_bytecode_offsets((pc - code.start) as u32, is_fault).next()?;
        Some(describe_location(code, offset))
    }

    /// Like [`Self::find_location`], for an address in any instruction. The code must have source positions.
    pub fn find_sampled_location(&self, pc: usize) -> Option<Location> {
        let code = self.find_code(pc)?;
        Some(describe_location(code, iter_sampled_offsets(code, pc).next()?))
    }

    /// Converts code addresses, innermost first, to a backtrace that has a frame for each inlined function
    /// too.
    pub fn symbolize_frames(
        &self,
        code_addresses: impl Iterator<Item = usize>,
        innermost_kind: InnermostFrameKind,
    ) -> Backtrace {
        let mut frames = Vec::new();
        for (depth, pc) in code_addresses.take(MAX_BACKTRACE_FRAMES + 1).enumerate() {
            let Some(code) = self.find_code(pc) else { continue };
            let artifact = &code.artifact;
            let code_offset = (pc - code.start) as u32;
            let module = &InstanceData::from_code(code).module;
            let symbolize = |offset| module.symbolize_offset(offset);
            let kind = if depth == 0 { innermost_kind } else { InnermostFrameKind::Call };
            if let InnermostFrameKind::Throw(site) = kind {
                let Some(offsets) = artifact.find_throw_bytecode_offsets(&module.decoded, site) else {
                    break;
                };
                frames.extend(offsets.map(symbolize));
            } else {
                let is_fault = matches!(kind, InnermostFrameKind::Fault);
                frames.extend(artifact.find_bytecode_offsets(code_offset, is_fault).map(symbolize));
            }
        }
        let truncated = frames.len() >= MAX_BACKTRACE_FRAMES;
        frames.truncate(MAX_BACKTRACE_FRAMES);
        Backtrace { frames, truncated }
    }
}
