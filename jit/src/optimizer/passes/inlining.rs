//! Inlining: the cost model that selects calls, and the graph transformation that inlines one.
//!
//! The inliner runs in rounds. Each round
//!
//! 1. guards the hot indirect calls with tests for their likely targets, which yields direct calls;
//! 2. computes each direct call's *gain*, the fraction of the unit's run time that inlining it would save;
//! 3. inlines calls in descending order of gain per unit of size, while the size budget lasts.
//!
//! Sizes are in the units of [`Inst::estimate_size`].

use super::CompilationContext;
use super::inlinee_cache::{Inlinee, InlineeCache};
use super::speculation::{self, DefUseInfo, GuardKey, SpeculatedTarget};
use crate::artifact::{CompilationUnit, SourcePosition};
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{
    Block, BlockData, Callee, Graph, Inst, Op, Terminator, TerminatorKind, Value, ValueList,
};
use crate::options::Optimization;
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// The estimated number of instructions that inlining saves on each execution of a call: the call, its polls,
/// spills and checks.
const CALL_OVERHEAD_SIZE: f32 = 30.0;
/// Each unit of size that inlining adds must save this fraction of the compilation unit's run time.
const MIN_GAIN_PER_SIZE: f32 = 1e-4;
/// A larger callee is not inlined, whatever its gain.
const MAX_CALLEE_SIZE: usize = 400;
/// Bounds compile time: the total size that the cost model may add to a compilation unit.
const MAX_SIZE_GROWTH: usize = 2000;
/// The maximum size of a function that is inlined into itself. The limit is divided by four for each further
/// level of recursion, which bounds the total size of the copies.
const MAX_RECURSIVE_INLINING_SIZE: usize = 150;
/// A target gets a guard only if it receives at least this fraction of the site's calls.
pub(super) const MIN_TARGET_FRACTION: f32 = 0.08;
/// Only this many of a site's most frequent targets get a guard, since the guards are tested in sequence.
const MAX_SPECULATED_TARGETS: usize = 4;
/// A class or a table index with this fraction of the calls gets a guard even if its target is not inlined,
/// because the direct call saves the lookup. A *class* is the exact type of the call's first argument.
const MIN_DIRECT_CALL_FRACTION: f32 = 0.3;
/// Guards on the class are preferred, then on the table index, then on the function. The first kind is chosen
/// that covers at least this fraction of the calls that the kind with the most coverage does.
const MIN_RELATIVE_GUARD_COVERAGE: f32 = 0.9;
/// The maximum trip count that is assumed for a loop made of self tail calls. It keeps the frequency of the
/// function's entry above zero.
const MAX_TAIL_CALL_TRIP_COUNT: f32 = 64.0;

/// The location of a call or a tail call in a graph.
pub(super) struct IrCallSite {
    pub block: Block,
    /// `None` for a tail call, which is the block's terminator.
    pub inst_index: Option<usize>,
    pub callee: Callee,
    pub source_position: SourcePosition,
}

impl IrCallSite {
    /// Returns the call's operands. The last operand of an indirect call is its target.
    pub fn get_args<'g>(&self, graph: &'g Graph) -> &'g [Value] {
        let block_data = &graph.blocks[self.block];
        match self.inst_index {
            Some(index) => &block_data.insts[index].args,
            None => &block_data.terminator.args,
        }
    }

    /// Returns whether the next call in the block is an indirect call whose target depends on this call's
    /// result.
    pub fn leads_to_indirect_call(&self, graph: &Graph) -> bool {
        let Some(index) = self.inst_index else { return false };
        let insts = &graph.blocks[self.block].insts;
        let mut dependent_values = insts[index].results.clone();
        for inst in &insts[index + 1..] {
            match inst.op {
                Op::Call(callee) => {
                    return callee == Callee::Reference
                        && dependent_values.contains(&inst.args[inst.args.len() - 1]);
                }
                Op::StructGet(_, field) if !field.mutable && dependent_values.contains(&inst.args[0]) => {
                    dependent_values.push(inst.results[0]);
                }
                _ => {}
            }
        }
        false
    }

    /// Returns the call sites of `graph`, last first, so that replacing one does not move those that remain.
    pub fn collect_all(graph: &Graph, cfg: &Cfg) -> Vec<Self> {
        let mut sites = Vec::new();
        for &block in cfg.reverse_postorder.iter().rev() {
            let block_data = &graph.blocks[block];
            if let TerminatorKind::TailCall(callee) = block_data.terminator.kind {
                let source_position = block_data.terminator.source_position;
                sites.push(Self { block, inst_index: None, callee, source_position });
            }
            for (index, inst) in block_data.insts.iter().enumerate().rev() {
                if let Op::Call(callee) = inst.op {
                    let source_position = inst.source_position;
                    sites.push(Self { block, inst_index: Some(index), callee, source_position });
                }
            }
        }
        sites
    }
}

/// A direct call that the cost model accepts.
struct InliningCandidate {
    site: IrCallSite,
    /// The index of `site` in the result of [`IrCallSite::collect_all`].
    site_index: usize,
    inlinee: Arc<Inlinee>,
    gain_per_size: f32,
}

pub(super) struct Inliner<'a> {
    context: CompilationContext<'a>,
    unit: CompilationUnit,
    inlinee_cache: InlineeCache<'a>,
    /// The estimated size to which the unit may grow.
    max_graph_size: usize,
    /// The indirect calls that already have guards. Their fallback calls must not be guarded again.
    speculated_sites: FxHashSet<SourcePosition>,
    /// The unit's estimated run time, from [`estimate_weighted_size`].
    weighted_size: f32,
}

pub(super) fn estimate_graph_size(graph: &Graph, cfg: &Cfg) -> usize {
    cfg.reverse_postorder.iter().map(|&block| graph.blocks[block].estimate_size()).sum()
}

/// Estimates the run time of `blocks`, as the sum of their sizes weighted by their frequencies.
pub(super) fn estimate_weighted_size(graph: &Graph, blocks: &[Block]) -> f32 {
    blocks
        .iter()
        .map(|&block| &graph.blocks[block])
        .map(|block_data| block_data.frequency * block_data.estimate_size() as f32)
        .sum()
}

impl<'a> Inliner<'a> {
    /// Inlines the small callees of `graph`, which do not count against [`MAX_SIZE_GROWTH`].
    pub fn new(context: CompilationContext<'a>, graph: &mut Graph, unit: CompilationUnit) -> Self {
        let mut inlinee_cache = InlineeCache::new(context);
        inlinee_cache.inline_small_calls(graph);
        Self {
            context,
            unit,
            inlinee_cache,
            max_graph_size: estimate_graph_size(graph, &Cfg::new(graph)) + MAX_SIZE_GROWTH,
            speculated_sites: FxHashSet::default(),
            weighted_size: 0.0,
        }
    }

    /// Inlines the most profitable of the calls that are now in `graph`. Returns whether `graph` changed.
    pub fn run_round(&mut self, graph: &mut Graph) -> bool {
        let is_function_entry = self.unit.entry_index == 0;
        let mut has_changed = is_function_entry && convert_self_tail_calls_to_loop(graph, self.unit.function);
        let cfg = Cfg::new(graph);
        self.weighted_size = estimate_weighted_size(graph, &cfg.reverse_postorder);
        let size_budget = self.max_graph_size.saturating_sub(estimate_graph_size(graph, &cfg));
        if size_budget > 0 && self.context.options.is_enabled(Optimization::Speculation) {
            has_changed |= self.speculate_call_targets(graph, &cfg);
        }
        let candidates = self.select_candidates(graph, size_budget);
        for candidate in &candidates {
            inline_call(graph, &candidate.site, &candidate.inlinee);
        }
        has_changed || !candidates.is_empty()
    }

    /// Greedily selects the calls with the highest gain per unit of size that fit in `size_budget`. Returns
    /// them in the order of [`IrCallSite::collect_all`], in which they must be inlined.
    fn select_candidates(&mut self, graph: &Graph, mut size_budget: usize) -> Vec<InliningCandidate> {
        let mut candidates = Vec::new();
        // A direct call has only one target.
        let call_fraction = 1.0;
        for (site_index, site) in IrCallSite::collect_all(graph, &Cfg::new(graph)).into_iter().enumerate() {
            if let Callee::Function(function) = site.callee
                && let Some((gain_per_size, inlinee)) =
                    self.evaluate_candidate(graph, &site, function, call_fraction)
            {
                candidates.push(InliningCandidate { site, site_index, inlinee, gain_per_size });
            }
        }
        candidates.sort_by(|left, right| right.gain_per_size.total_cmp(&left.gain_per_size));
        candidates.retain(|candidate| {
            let fits_budget = candidate.inlinee.size <= size_budget;
            if fits_budget {
                size_budget -= candidate.inlinee.size;
            }
            fits_budget
        });
        candidates.sort_by_key(|candidate| candidate.site_index);
        candidates
    }

    /// Returns the fraction of the unit's run time that inlining the call at `site` would save.
    fn estimate_gain(&self, graph: &Graph, site: &IrCallSite) -> f32 {
        graph.blocks[site.block].frequency * CALL_OVERHEAD_SIZE / self.weighted_size.max(f32::MIN_POSITIVE)
    }

    /// Returns the gain per unit of size, and the inlinee, if `function` is worth inlining at `site`, where
    /// it receives `call_fraction` of the calls.
    fn evaluate_candidate(
        &mut self,
        graph: &Graph,
        site: &IrCallSite,
        function: u32,
        call_fraction: f32,
    ) -> Option<(f32, Arc<Inlinee>)> {
        let gain = self.estimate_gain(graph, site) * call_fraction;
        // The callee is not even translated unless the gain could justify an inlinee of size 1.
        let inlinee =
            if gain >= MIN_GAIN_PER_SIZE { self.inlinee_cache.get_inlinee(function)? } else { return None };
        let recursion_depth = SourcePosition::walk_inlined_calls(&graph.inlined_calls, site.source_position)
            .filter(|caller| self.context.module.find_function_at(caller.offset) == function)
            .count();
        let max_size = match recursion_depth {
            0 => MAX_CALLEE_SIZE,
            _ => MAX_RECURSIVE_INLINING_SIZE >> (2 * (recursion_depth - 1)),
        };
        let gain_per_size = gain / inlinee.size.max(1) as f32;
        let is_profitable = gain_per_size >= MIN_GAIN_PER_SIZE && inlinee.size <= max_size;
        is_profitable.then_some((gain_per_size, inlinee))
    }

    /// Guards each hot indirect call with tests for its likely targets. Returns whether `graph` changed.
    fn speculate_call_targets(&mut self, graph: &mut Graph, cfg: &Cfg) -> bool {
        let mut def_use_info = None;
        let mut guarded_sites = Vec::new();
        for site in IrCallSite::collect_all(graph, cfg) {
            if site.callee != Callee::Reference
                || self.speculated_sites.contains(&site.source_position)
                || self.estimate_gain(graph, &site) < MIN_GAIN_PER_SIZE
            {
                continue;
            }
            let def_use_info = def_use_info.get_or_insert_with(|| DefUseInfo::new(graph, cfg));
            let targets = self.select_speculated_targets(graph, def_use_info, &site);
            if !targets.is_empty() {
                speculation::insert_call_guards(self.context, graph, &site, &targets);
                guarded_sites.push(site.source_position);
            }
        }
        self.speculated_sites.extend(&guarded_sites);
        !guarded_sites.is_empty()
    }

    /// Returns the targets to test for at `site`. They all have the same kind of guard.
    fn select_speculated_targets(
        &mut self,
        graph: &Graph,
        def_use_info: &DefUseInfo,
        site: &IrCallSite,
    ) -> Vec<SpeculatedTarget> {
        let mut targets_by_kind =
            def_use_info.find_speculated_targets(self.context, &mut self.inlinee_cache, graph, site);
        for targets in &mut targets_by_kind {
            targets.truncate(MAX_SPECULATED_TARGETS);
            targets.retain(|target| self.is_guard_profitable(graph, site, target));
        }
        // Class guards are preferred, but many classes may inherit one method, and a few function guards then
        // cover far more of the calls.
        let compute_coverage =
            |targets: &[SpeculatedTarget]| targets.iter().map(|target| target.call_fraction).sum::<f32>();
        let max_coverage =
            targets_by_kind.iter().map(|targets| compute_coverage(targets)).fold(0.0, f32::max);
        let min_coverage = MIN_RELATIVE_GUARD_COVERAGE * max_coverage;
        targets_by_kind
            .into_iter()
            .find(|targets| compute_coverage(targets) >= min_coverage)
            .unwrap_or_default()
    }

    /// Returns whether a guard for `target` either saves a frequent lookup or enables inlining.
    fn is_guard_profitable(&mut self, graph: &Graph, site: &IrCallSite, target: &SpeculatedTarget) -> bool {
        let saves_lookup = !matches!(target.key, GuardKey::Function(_));
        if saves_lookup && target.call_fraction >= MIN_DIRECT_CALL_FRACTION {
            return true;
        }
        target.call_fraction >= MIN_TARGET_FRACTION
            && self.evaluate_candidate(graph, site, target.function, target.call_fraction).is_some()
    }
}

/// Converts the tail calls of `function` to itself into a loop. Returns whether `graph` changed.
pub(super) fn convert_self_tail_calls_to_loop(graph: &mut Graph, function: u32) -> bool {
    if graph.has_spill_area() {
        return false;
    }
    let header = graph.entry;
    let mut has_back_edge = false;
    let mut back_edge_frequency = 0.0;
    for block in Cfg::new(graph).reverse_postorder {
        let block_data = &mut graph.blocks[block];
        let terminator = &mut block_data.terminator;
        if terminator.kind == TerminatorKind::TailCall(Callee::Function(function)) {
            *terminator = Terminator::new_jump(header, &terminator.args, terminator.source_position);
            has_back_edge = true;
            back_edge_frequency += block_data.frequency;
        }
    }
    if !has_back_edge {
        return false;
    }
    graph.add_entry_block(header);
    let header_frequency = graph.blocks[header].frequency;
    let min_entry_frequency = header_frequency / MAX_TAIL_CALL_TRIP_COUNT;
    graph.blocks[graph.entry].frequency = (header_frequency - back_edge_frequency).max(min_entry_frequency);
    true
}

/// Replaces the call at `site` with a copy of `inlinee`.
pub(super) fn inline_call(graph: &mut Graph, site: &IrCallSite, inlinee: &Inlinee) {
    debug_assert!(!inlinee.graph.has_spill_area(), "a spill area must not be copied");
    // `successors` holds the blocks that receive the callee's results and exceptions. A tail call has none,
    // so the callee's returns and throws stay unchanged.
    let (args, successors) = match site.inst_index {
        None => (graph.blocks[site.block].terminator.args.clone(), None),
        Some(index) => {
            let (call, continuation, handler) = graph.extract_call(site.block, index);
            graph.inlined_calls.push(site.source_position);
            (call.args, Some((continuation, handler)))
        }
    };

    // The callee's table of inlined calls is appended to the caller's, which shifts its indices. A tail call
    // adds no frame, so the callee's own instructions take over the `inlined_at` of the call. `inlined_at` is
    // a one-based index into that table, or 0 for an instruction that was not inlined.
    let index_base = graph.inlined_calls.len() as u32;
    let callee_inlined_at = if successors.is_some() { index_base } else { site.source_position.inlined_at };
    let relocate_position = |position: SourcePosition| match position.inlined_at {
        // `CALLER` is a placeholder for the position of the call that is being inlined.
        _ if position == SourcePosition::CALLER => site.source_position,
        0 => SourcePosition { inlined_at: callee_inlined_at, ..position },
        index => SourcePosition { inlined_at: index_base + index, ..position },
    };
    graph.inlined_calls.extend(inlinee.graph.inlined_calls.iter().copied().map(relocate_position));

    let mut block_map = SecondaryMap::<Block, Option<Block>>::new();
    for &block in &inlinee.blocks {
        block_map[block] = Some(graph.add_block([]));
    }
    let get_copy = |block: Block| block_map[block].expect("edges lead to reachable blocks");
    let mut value_map = SecondaryMap::<Value, Option<Value>>::new();
    let is_site_cold = graph.blocks[site.block].is_cold;
    let entry_frequency = inlinee.graph.blocks[inlinee.graph.entry].frequency;
    let frequency_scale = graph.blocks[site.block].frequency / entry_frequency.max(f32::MIN_POSITIVE);
    for &block in &inlinee.blocks {
        let original = &inlinee.graph.blocks[block];
        let mut copy = BlockData {
            frequency: original.frequency * frequency_scale,
            is_cold: original.is_cold || is_site_cold,
            ..original.clone()
        };
        let mut rename_value = |value: &mut Value| {
            let ty = inlinee.graph.value_types[*value];
            *value = *value_map[*value].get_or_insert_with(|| graph.value_types.push(ty));
        };
        copy.params.iter_mut().for_each(&mut rename_value);
        copy.iter_uses_mut().for_each(&mut rename_value);
        for inst in &mut copy.insts {
            inst.results.iter_mut().for_each(&mut rename_value);
            inst.source_position = relocate_position(inst.source_position);
        }
        for edge in &mut copy.terminator.edges {
            edge.target = get_copy(edge.target);
        }
        copy.terminator.source_position = relocate_position(copy.terminator.source_position);
        graph.blocks[get_copy(block)] = copy;
        if let Some((continuation, handler)) = successors {
            connect_inlined_exits(graph, get_copy(block), site.source_position, continuation, handler);
        }
    }
    graph.blocks[site.block].terminator =
        Terminator::new_jump(get_copy(inlinee.graph.entry), &args, site.source_position);
}

/// Redirects the results that the inlined `block` returns to `continuation`, and the exceptions that it
/// propagates to `handler`. `call_position` is the source position of the inlined call.
fn connect_inlined_exits(
    graph: &mut Graph,
    block: Block,
    call_position: SourcePosition,
    continuation: Block,
    handler: Option<Block>,
) {
    let terminator = graph.blocks[block].terminator.clone();
    // The call of a `TryCall` is the block's last instruction, and already has a handler.
    let unhandled_inst_count =
        graph.blocks[block].insts.len() - usize::from(terminator.kind == TerminatorKind::TryCall);
    let create_jump = |target| Terminator::new_jump(target, &terminator.args, terminator.source_position);
    match (terminator.kind, handler) {
        (TerminatorKind::Return, _) => graph.blocks[block].terminator = create_jump(continuation),
        (TerminatorKind::Throw, Some(handler)) => graph.blocks[block].terminator = create_jump(handler),
        (TerminatorKind::TailCall(callee), _) => {
            // Backtraces must omit the frame that made the tail call, as they would without inlining. An
            // indirect call keeps its bytecode offset, which is the key of its feedback.
            let source_position = match callee {
                Callee::Function(_) => call_position,
                _ => SourcePosition { is_inlined_tail_call: true, ..terminator.source_position },
            };
            let results = add_call_results(graph, continuation);
            let call = Inst::new(Op::Call(callee), &terminator.args, &results, source_position);
            graph.end_with_call(block, call, continuation, handler);
        }
        _ => {}
    }
    if handler.is_none() {
        return;
    }
    for index in (0..unhandled_inst_count).rev() {
        if let Op::Call(_) = graph.blocks[block].insts[index].op {
            let remainder = graph.split_block(block, index + 1);
            let call = graph.blocks[block].insts.pop().expect("the block was split after the call");
            graph.end_with_call(block, call, remainder, handler);
            // `remainder` has no parameters: it uses the call's results directly.
            graph.blocks[block].terminator.edges[0].args.clear();
        }
    }
}

/// Adds a new value for each parameter of `continuation`, to hold the results of a call that continues there.
pub(super) fn add_call_results(graph: &mut Graph, continuation: Block) -> ValueList {
    let params = graph.blocks[continuation].params.clone();
    params.into_iter().map(|param| graph.add_value(graph.value_types[param])).collect()
}
