//! Lowers blocks, terminators and edges.
//!
//! A forward edge is left unterminated until its target is lowered. Only then are all the target's incoming
//! *states* (the root locations on each edge) known, which determine the target's own root locations. A back
//! edge is completed at once, since its loop header already has a merge point. A *root location* records
//! whether a live reference is in a register, in its stack slot, or in both.

use super::casts::TypeTestTargets;
use super::roots::RootLocation;
use super::{Lowerer, SiteRole, get_volatile_flags};
use crate::abi::{Builtin, Trap};
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{
    Block, Edge, Graph, Inst, Op, Terminator, TerminatorKind, TypeTest, Value, ValueList, to_machine_type,
};
use crate::optimizer::passes::{block_frequency, invalidation};
use crate::options::{CompilerOptions, Optimization, PollKind};
use cranelift_codegen::cursor::Cursor;
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::{self as clif, InstBuilder, InstructionData, JumpTableData};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

/// A forward edge whose target has not been lowered yet.
#[derive(Clone)]
pub(super) struct PendingEdge {
    /// The unterminated Cranelift block in which the edge continues.
    source_block: clif::Block,
    /// The locations, at the end of `source_block`, of the roots that the target needs.
    roots: Vec<RootLocation>,
    args: ValueList,
    is_cold: bool,
}

/// The padding before an aligned loop runs once for each entry, so the loop must iterate this often on average.
const MIN_ALIGNED_TRIP_COUNT: f32 = 4.0;

/// Returns the headers of the innermost loops that iterate often enough to be aligned.
pub(super) fn select_aligned_loops(options: &CompilerOptions, graph: &Graph, cfg: &Cfg) -> FxHashSet<Block> {
    if !options.is_enabled(Optimization::Alignment) {
        return FxHashSet::default();
    }
    let iterates_often = |&header: &Block| {
        graph.blocks[header].frequency
            > MIN_ALIGNED_TRIP_COUNT * block_frequency::get_entry_frequency(graph, cfg, header)
    };
    let innermost_loops = LoopForest::new(cfg).collect_innermost_loops(cfg);
    innermost_loops.iter().map(|blocks| blocks[0]).filter(iterates_often).collect()
}

impl Lowerer<'_> {
    pub(super) fn lower_block(&mut self, block: Block) {
        let block_data = &self.graph.blocks[block];
        let terminator = &block_data.terminator;
        self.is_cold = block_data.is_cold;
        if matches!(self.get_current_role(), SiteRole::BackEdge) {
            self.begin_site(SiteRole::Plain);
        }
        if block == self.graph.entry {
            self.begin_function();
        } else {
            self.begin_block(block);
        }
        self.roots.begin_block(self.graph, block);
        self.fresh_objects.clear();
        for (index, inst) in block_data.insts.iter().enumerate() {
            self.roots.position += 1;
            let following_insts = &block_data.insts[index + 1..];
            let is_last = following_insts.is_empty();
            match (inst.op, terminator.kind) {
                (Op::Call(callee), TerminatorKind::TryCall) if is_last => {
                    let exception_edge = &terminator.edges[1];
                    let landing_pad = self.create_edge_block(exception_edge);
                    self.prepare_instruction(inst);
                    self.lower_call(callee, inst, Some((landing_pad, exception_edge)));
                }
                (Op::TypeTest(test), TerminatorKind::Branch)
                    if is_last
                        && terminator.args[0] == inst.results[0]
                        && self.roots.is_used_only_by_terminator(inst.results[0], block_data) =>
                {
                    self.lower_type_test_branch(block, inst, test);
                    return;
                }
                (Op::IsStale(..), _)
                    if is_last
                        && self.environment.options.poll_kind != PollKind::None
                        && invalidation::find_invalidation_exit(self.graph, block).is_some() =>
                {
                    self.lower_invalidation_poll(block, inst);
                    return;
                }
                (Op::Anchor, _) => self.lower_anchor(inst.args[0]),
                _ => self.lower_instruction(inst, following_insts),
            }
        }
        self.roots.position += 1;
        self.lower_terminator(block);
    }

    /// Lowers the type test `inst` together with the branch that ends `block`, which is its only use. The
    /// test's early exits branch directly to the edges.
    fn lower_type_test_branch(&mut self, block: Block, inst: &Inst, test: TypeTest) {
        let edges = &self.graph.blocks[block].terminator.edges;
        self.prepare_instruction(inst);
        self.roots.position += 1;
        let true_block = self.create_edge_block(&edges[0]);
        let false_block = self.create_edge_block(&edges[1]);
        let mut targets = TypeTestTargets::from_blocks(true_block, false_block);
        let passes = self.emit_type_test(inst.args[0], test, &mut targets);
        self.emit_conditional_branch(block, passes, true_block, false_block);
    }

    /// Forces Cranelift to compute `value` by this point, with a store that is removed from the machine code.
    fn lower_anchor(&mut self, value: Value) {
        let register = self.get_value(value);
        let address = self.get_discarded_store_address();
        self.ins().store(get_volatile_flags(), register, address, 0);
    }

    /// Completes the pending edges to `block`, switches to its Cranelift block, and defines its parameters.
    fn begin_block(&mut self, block: Block) {
        let params = &self.graph.blocks[block].params;
        let mut incoming_edges = std::mem::take(&mut self.pending_edges[block]);
        let is_loop_header = self.cfg.is_loop_header(block);
        if let [edge] = &mut incoming_edges[..]
            && !is_loop_header
            && params.is_empty()
        {
            // There is nothing to merge, so the code continues in the edge's block.
            self.roots.live_roots = std::mem::take(&mut edge.roots);
            self.switch_to_block(edge.source_block);
            return;
        }

        let all_states: Vec<_> = incoming_edges.iter().map(|edge| &edge.roots[..]).collect();
        let hot_states: Vec<_> =
            incoming_edges.iter().filter(|edge| !edge.is_cold).map(|edge| &edge.roots[..]).collect();
        let likely_states = if hot_states.is_empty() { &all_states } else { &hot_states };
        let merged_roots = self.roots.plan_merge(block, is_loop_header, likely_states, &all_states);
        let param_types: SmallVec<_, 4> =
            params.iter().map(|&param| to_machine_type(self.graph.value_types[param])).collect();
        let merge = self.create_merge_point(merged_roots, &param_types);
        for edge in incoming_edges {
            self.switch_to_block(edge.source_block);
            self.roots.live_roots = edge.roots;
            let args: SmallVec<_, 4> = edge.args.iter().map(|&arg| self.get_value(arg)).collect();
            self.jump_to_merge(&merge, &args);
        }

        self.switch_to_merge(&merge);
        for (&param, &register) in params.iter().zip(&merge.params) {
            self.define_value(param, register);
        }
        if is_loop_header {
            self.loop_headers.insert(block, merge);
            if self.environment.options.poll_kind == PollKind::None {
                // Like a poll, this prevents Cranelift from reusing a load on which the loop may be spinning.
                self.emit_sequence_point();
            }
        }
    }

    /// Creates the Cranelift block that holds the spills and reloads on `edge`.
    fn create_edge_block(&mut self, edge: &Edge) -> clif::Block {
        if self.graph.blocks[edge.target].is_cold { self.create_cold_block() } else { self.create_block() }
    }

    /// Continues `edge` at the end of `source_block`, with the current root locations.
    pub(super) fn connect_edge(&mut self, source_block: clif::Block, edge: &Edge) {
        let roots = self.roots.collect_edge_roots(edge.target, &edge.args);
        let Some(header_merge) = self.loop_headers.get(&edge.target).cloned() else {
            let pending_edge =
                PendingEdge { source_block, roots, args: edge.args.clone(), is_cold: self.is_cold };
            self.pending_edges[edge.target].push(pending_edge);
            return;
        };
        // The spills and reloads on a back edge must not affect the state on the terminator's other edges.
        let saved_roots = std::mem::replace(&mut self.roots.live_roots, roots);
        self.switch_to_block(source_block);
        let args: SmallVec<_, 4> = edge.args.iter().map(|&arg| self.get_value(arg)).collect();
        self.jump_to_merge(&header_merge, &args);
        self.roots.live_roots = saved_roots;
    }

    /// Ends `block` with a branch on `condition`, and continues its two edges in `true_block` and
    /// `false_block`.
    fn emit_conditional_branch(
        &mut self,
        block: Block,
        condition: clif::Value,
        true_block: clif::Block,
        false_block: clif::Block,
    ) {
        self.mark_back_edge(block);
        let edges = &self.graph.blocks[block].terminator.edges;
        let get_frequency =
            |edge_index| block_frequency::get_edge_frequency(self.graph, self.cfg, (block, edge_index));
        // Cranelift makes a branch's second target the fall-through, so that should be the likelier target.
        // A back edge cannot fall through to its loop header, however likely it is.
        let keeps_target_order = get_frequency(0) <= get_frequency(1)
            || self.cfg.is_back_edge(block, edges[0].target)
            || !self.environment.options.is_enabled(Optimization::Layout);
        if keeps_target_order {
            self.ins().brif(condition, true_block, &[], false_block, &[]);
        } else {
            let negated_condition = self.negate_condition(condition);
            self.ins().brif(negated_condition, false_block, &[], true_block, &[]);
        }
        self.connect_edge(true_block, &edges[0]);
        self.connect_edge(false_block, &edges[1]);
    }

    /// Begins a [`SiteRole::BackEdge`] site if `block`, which is being terminated, leads back to an aligned loop.
    fn mark_back_edge(&mut self, block: Block) {
        let is_aligned_back_edge = |edge: &Edge| {
            self.aligned_loop_headers.contains(&edge.target) && self.cfg.is_back_edge(block, edge.target)
        };
        if !self.is_cold && self.graph.blocks[block].terminator.edges.iter().any(is_aligned_back_edge) {
            self.begin_site(SiteRole::BackEdge);
        }
    }

    fn negate_condition(&mut self, condition: clif::Value) -> clif::Value {
        let dfg = &self.cursor.func.dfg;
        match dfg.value_def(condition).inst().map(|inst| dfg.insts[inst]) {
            Some(InstructionData::IntCompare { cond, args: [left, right], .. }) => {
                self.ins().icmp(cond.complement(), left, right)
            }
            Some(InstructionData::FloatCompare { cond, args: [left, right], .. }) => {
                self.ins().fcmp(cond.complement(), left, right)
            }
            _ => self.ins().icmp_imm_u(IntCC::Equal, condition, 0),
        }
    }

    fn lower_terminator(&mut self, block: Block) {
        let terminator = &self.graph.blocks[block].terminator;
        self.flush_null_check();
        self.set_source_position(terminator.source_position);
        match terminator.kind {
            // The exception edge of a `TryCall` was connected when its call was lowered.
            TerminatorKind::Jump | TerminatorKind::TryCall => {
                self.mark_back_edge(block);
                let current_block = self.cursor.current_block().expect("the cursor is in a block");
                self.connect_edge(current_block, &terminator.edges[0]);
            }
            TerminatorKind::Branch => {
                let condition = self.get_unextended_value(terminator.args[0]);
                let true_block = self.create_edge_block(&terminator.edges[0]);
                let false_block = self.create_edge_block(&terminator.edges[1]);
                self.emit_conditional_branch(block, condition, true_block, false_block);
            }
            TerminatorKind::Switch => self.lower_switch(terminator),
            TerminatorKind::Return => self.lower_return(&terminator.args),
            TerminatorKind::TailCall(callee) => self.lower_tail_call(callee, &terminator.args),
            TerminatorKind::Throw => {
                let exception = self.get_value(terminator.args[0]);
                self.roots.live_roots.clear();
                self.emit_void_builtin_call(Builtin::Throw, &[exception]);
                self.ins().trap(Trap::Unreachable.to_trap_code());
            }
            TerminatorKind::Trap(trap) => {
                // Without the sequence point, Cranelift would turn a branch to this block into a conditional
                // trap with the branch's source location.
                self.emit_sequence_point();
                self.ins().trap(trap.to_trap_code());
            }
        }
    }

    /// Lowers `switch` to a jump table. Edges with the same target and arguments share one edge block.
    fn lower_switch(&mut self, switch: &Terminator) {
        let index = self.get_value(switch.args[0]);
        let mut edge_blocks = FxHashMap::default();
        let mut distinct_edges = Vec::new();
        let mut table_entries = Vec::new();
        for edge in &switch.edges {
            let edge_block = *edge_blocks.entry((edge.target, &edge.args)).or_insert_with(|| {
                let edge_block = self.create_edge_block(edge);
                distinct_edges.push((edge_block, edge));
                edge_block
            });
            table_entries.push(self.cursor.func.dfg.block_call(edge_block, &[]));
        }
        let default_entry = table_entries.pop().expect("a switch has a default edge");
        let jump_table =
            self.cursor.func.create_jump_table(JumpTableData::new(default_entry, &table_entries));
        self.with_site_role(SiteRole::Plain, |lowerer| lowerer.ins().br_table(index, jump_table));
        for (edge_block, edge) in distinct_edges {
            self.connect_edge(edge_block, edge);
        }
    }
}
