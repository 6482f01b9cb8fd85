//! Safepoint polls: their placement and their code.
//!
//! No path may run for long without a poll, so there is one
//!
//! 1. at the header of every loop except a strip, whose length is bounded;
//! 2. before a function's first call, which bounds the descent of a recursion and a cycle of tail calls;
//! 3. between a function's last call and its return, which bounds the unwinding of a recursion.
//!
//! A path that makes no call, such as the base case of a recursion, has no poll. Placement is a forward
//! dataflow analysis, in one pass over the blocks in reverse postorder.

use super::roots::{MergePoint, OperandLiveness};
use super::{Lowerer, SiteRole, get_volatile_flags};
use crate::abi::{Builtin, ThreadContext};
use crate::artifact::SourcePosition;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{Block, Graph, Inst, Op, TerminatorKind};
use crate::optimizer::passes::invalidation::find_invalidation_exit;
use cranelift_codegen::cursor::Cursor;
use cranelift_codegen::ir::{self as clif, InstBuilder, types};
use cranelift_entity::SecondaryMap;
use std::mem::offset_of;

/// The dataflow state at a program point. Each flag is set if it holds for some path to that point.
#[derive(Clone, Copy, Default)]
struct PollRequirement {
    /// The path has not polled since the function's entry.
    is_unpolled_since_entry: bool,
    /// The path has not polled since a call returned.
    is_unpolled_since_call: bool,
}

fn create_poll(source_position: SourcePosition) -> Inst {
    Inst::new(Op::Poll, &[], &[], source_position)
}

pub(crate) fn insert_polls(graph: &mut Graph, cfg: &Cfg) {
    let mut requirements_on_entry = SecondaryMap::<Block, PollRequirement>::new();
    requirements_on_entry[graph.entry].is_unpolled_since_entry = true;
    for &block in &cfg.reverse_postorder {
        // The test for stale code is lowered as a poll.
        let has_invalidation_poll = find_invalidation_exit(graph, block).is_some();
        let block_data = &mut graph.blocks[block];
        let insts = &mut block_data.insts;
        let terminator = &block_data.terminator;
        let mut requirement = requirements_on_entry[block];

        if cfg.is_loop_header(block)
            && !has_invalidation_poll
            && insts.iter().all(|inst| inst.op != Op::StripMarker)
        {
            let source_position =
                insts.first().map_or(terminator.source_position, |inst| inst.source_position);
            insts.insert(0, create_poll(source_position));
            requirement = PollRequirement::default();
        }

        if let Some(call_index) = insts.iter().position(|inst| matches!(inst.op, Op::Call(_))) {
            if requirement.is_unpolled_since_entry {
                // The call can perform its null check implicitly only if no poll separates them.
                let follows_null_check =
                    call_index > 0 && matches!(insts[call_index - 1].op, Op::NullCheck(_));
                let poll_index = if follows_null_check { call_index - 1 } else { call_index };
                insts.insert(poll_index, create_poll(insts[poll_index].source_position));
            }
            requirement = PollRequirement { is_unpolled_since_entry: false, is_unpolled_since_call: true };
        }

        let needs_exit_poll = match terminator.kind {
            TerminatorKind::Return | TerminatorKind::Throw => requirement.is_unpolled_since_call,
            TerminatorKind::TailCall(_) => {
                requirement.is_unpolled_since_call || requirement.is_unpolled_since_entry
            }
            _ => false,
        };
        if needs_exit_poll {
            insts.push(create_poll(terminator.source_position));
        }

        if has_invalidation_poll {
            requirement = PollRequirement::default();
        }

        for edge in &terminator.edges {
            let target_requirement = &mut requirements_on_entry[edge.target];
            target_requirement.is_unpolled_since_entry |= requirement.is_unpolled_since_entry;
            target_requirement.is_unpolled_since_call |= requirement.is_unpolled_since_call;
        }
    }
}

impl Lowerer<'_> {
    /// Emits a poll as a branch to the slow path if the word at `offset` from `base` is zero, and switches to
    /// that slow path, after its safepoint. Returns the point at which both paths continue.
    ///
    /// For page polls, [`crate::optimizer::backend::rewrite`] replaces the branch with a load from the address in
    /// the word. If that load faults, the signal handler transfers control to the slow path.
    fn begin_poll(&mut self, base: clif::Value, offset: usize) -> MergePoint {
        let merge = self.create_slow_path_merge(OperandLiveness::Dead, &[]);
        let slow_path = self.create_cold_block();
        let merge_args = self.reconcile_roots(&merge, &[]);
        // The load is volatile so that Cranelift neither merges it with another poll's load nor fuses it with
        // the test.
        let poll_word = self.ins().load(types::I64, get_volatile_flags(), base, offset as i32);
        self.begin_site(SiteRole::Poll);
        self.ins().brif(poll_word, merge.block, &merge_args, slow_path, &[]);
        self.begin_site(SiteRole::Plain);

        self.switch_to_block(slow_path);
        self.emit_void_builtin_call(Builtin::Safepoint, &[]);
        merge
    }

    pub(super) fn lower_poll(&mut self) {
        let context = self.get_context_address();
        let merge = self.begin_poll(context, offset_of!(ThreadContext, poll_word));
        self.jump_to_merge(&merge, &[]);
        self.switch_to_merge(&merge);
    }

    /// Lowers the [`Op::IsStale`] `inst` and the branch on it, which ends `block`, as a poll. Invalidation arms
    /// that poll, so only its slow path tests whether the code is stale.
    pub(super) fn lower_invalidation_poll(&mut self, block: Block, inst: &Inst) {
        let [exit_edge, continue_edge] = &self.graph.blocks[block].terminator.edges[..] else {
            unreachable!("a branch has two edges")
        };
        self.prepare_instruction(inst);
        let poll_word_address = self.get_invalidatable_poll_word_address();
        let merge = self.begin_poll(poll_word_address, 0);
        self.lower_instruction(inst, &[]);
        self.roots.position += 1;
        let is_stale = self.get_unextended_value(inst.results[0]);
        let exit_block = self.create_cold_block();
        self.emit_branch_if(is_stale, exit_block);
        let resume_block = self.cursor.current_block().expect("the cursor is in a block");
        self.connect_edge(exit_block, exit_edge);
        self.switch_to_block(resume_block);
        self.jump_to_merge(&merge, &[]);
        self.switch_to_merge(&merge);
        self.connect_edge(merge.block, continue_edge);
    }
}
