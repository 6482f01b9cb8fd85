//! Invalidation of optimized code whose feedback no longer matches the program's behavior.
//!
//! After many speculation failures, the runtime increments the function's generation, and new calls go to
//! baseline code again. A running loop leaves through an *invalidation exit* at its header, which compares the
//! generation and makes an OSR *transfer*: a tail call that passes the live values to other code for that loop.
//! The comparison is on the slow path of the header's poll, which invalidation arms.
//!
//! Exits are added before optimization, while the graph's blocks and values still match the OSR entries,
//! which record by index the block and the live values of each transfer. The exits of loops that turn out to
//! have no failure counter are removed afterward.

use super::CompilationContext;
use super::inlining::IrCallSite;
use crate::artifact::SourcePosition;
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Block, Callee, Edge, Graph, Inst, Op, Terminator, TerminatorKind};
use crate::optimizer::osr;
use crate::optimizer::translate::Translation;
use crate::types::ValType;
use rustc_hash::FxHashSet;

/// Makes `block` count a speculation failure on entry, unless it already does or `context` disables the
/// counting. The inserted instruction is a *failure counter*.
pub(super) fn insert_failure_counter(
    context: CompilationContext,
    graph: &mut Graph,
    block: Block,
    source_position: SourcePosition,
) {
    let insts = &mut graph.blocks[block].insts;
    let has_counter = insts.first().is_some_and(|inst| inst.op == Op::SpeculationFailure);
    if context.counts_speculation_failures && !has_counter {
        insts.insert(0, Inst::new(Op::SpeculationFailure, &[], &[], source_position));
    }
}

/// Inserts a failure counter in each block that makes a call and has never run. Cold blocks, which lead to a
/// throw or a trap, and OSR transfers (`Callee::Address`) are excluded.
pub(super) fn insert_failure_counters(context: CompilationContext, graph: &mut Graph) {
    for site in IrCallSite::collect_all(graph, &Cfg::new(graph)) {
        let block_data = &graph.blocks[site.block];
        if block_data.frequency == 0.0 && !block_data.is_cold && site.callee != Callee::Address {
            insert_failure_counter(context, graph, site.block, site.source_position);
        }
    }
}

/// Adds an invalidation exit to each loop that has an OSR entry and contains a call. The exit is taken if the
/// current generation of `function` differs from `generation`.
pub(crate) fn add_invalidation_exits(translation: &mut Translation, function: u32, generation: u32) {
    let Translation { graph, cfg, osr_states, .. } = translation;
    let loops_with_calls = find_loops_containing(graph, cfg, |inst| matches!(inst.op, Op::Call(_)));
    for state in osr_states.iter().filter(|state| loops_with_calls.contains(&state.header)) {
        let terminator = &graph.blocks[state.header].terminator;
        let source_position = terminator.source_position;
        let body = terminator.edges[0].target;
        let exit_block = graph.add_block([]);
        graph.blocks[exit_block].is_cold = true;
        osr::end_with_transfer(graph, exit_block, function, state);

        let staleness_check = Op::IsStale(function, generation);
        let is_stale =
            graph.append_inst(state.header, staleness_check, &[], &[ValType::I32], source_position);
        let edges = [exit_block, body].map(Edge::without_args);
        graph.blocks[state.header].terminator =
            Terminator::new(TerminatorKind::Branch, &is_stale, edges, source_position);
    }
}

/// Returns the edge to the invalidation exit, if `block` is the header of a loop that has one.
pub(crate) fn find_invalidation_exit(graph: &Graph, block: Block) -> Option<Edge> {
    let block_data = &graph.blocks[block];
    let last_inst = block_data.insts.last()?;
    let terminator = &block_data.terminator;
    let branches_on_staleness = matches!(last_inst.op, Op::IsStale(..))
        && terminator.kind == TerminatorKind::Branch
        && terminator.args == last_inst.results;
    branches_on_staleness.then(|| terminator.edges[0].clone())
}

/// Returns the headers of the loops that contain, at any depth, an instruction that satisfies `predicate`.
fn find_loops_containing(graph: &Graph, cfg: &Cfg, predicate: impl Fn(&Inst) -> bool) -> FxHashSet<Block> {
    let loops = LoopForest::new(cfg);
    let mut headers = FxHashSet::default();
    for &block in &cfg.reverse_postorder {
        if !graph.blocks[block].insts.iter().any(&predicate) {
            continue;
        }
        for header in loops.iter_enclosing_loops(block) {
            // If `header` is already in the set, so are the loops around it.
            if !headers.insert(header) {
                break;
            }
        }
    }
    headers
}

/// Makes each invalidation exit unreachable, unless it is at the header of a loop that contains a failure
/// counter. Returns whether `graph` changed.
pub(super) fn remove_unneeded_exits(graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let loops_with_counters = find_loops_containing(graph, &cfg, |inst| inst.op == Op::SpeculationFailure);
    let mut has_changed = false;
    for &block in cfg.reverse_postorder.iter().filter(|block| !loops_with_counters.contains(block)) {
        for inst in &mut graph.blocks[block].insts {
            if matches!(inst.op, Op::IsStale(..)) {
                inst.op = Op::Const(0);
                has_changed = true;
            }
        }
    }
    has_changed
}
