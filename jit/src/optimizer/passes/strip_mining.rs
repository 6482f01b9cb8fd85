//! Strip mining: runs a hot inner loop in *strips*, bounded sequences of iterations that make no call and no poll.
//!
//! ```text
//! outer:  poll
//!         one iteration, with every check and load          the *checked iteration*
//!         n = the number of following iterations that are known to pass their range checks, up to a bound
//!         repeat n times:                                   the strip
//!             one iteration, without those checks
//!         goto outer
//! ```
//!
//! The checked iteration dominates the strip, so the simplifier removes the strip's invariant checks and loads.
//! That includes loads of mutable locations: they are repeated for each strip, so a loop still sees another
//! thread's write. The iteration that ends the loop, or that traps, is always a checked one. Rare paths leave the
//! strip, finish their iteration in the original code, and continue at `outer`. So their calls cost the strip no
//! registers.
//!
//! 1. [`form_strips`] creates this structure. Each strip begins with an opaque [`Op::StripTest`].
//! 2. Other passes simplify the strips.
//! 3. [`bound_strips`] replaces each test with a bound, removes the range checks, and unrolls the strip.

mod iteration_count;
mod selection;

use super::CompilationContext;
use super::block_frequency::get_entry_frequency;
use super::induction::{CheckSite, InductionAnalysis};
use super::loops::{self, InnerLoop};
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{
    Block, BlockBuilder, BlockData, Edge, Graph, Inst, Op, Terminator, TerminatorKind, ssa,
};
use crate::options::{CompilerOptions, Optimization};
use crate::types::ValType;
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};

/// The default bound on a strip, in estimated machine instructions. It is about a microsecond of work, which
/// the time to safepoint may include.
const STRIP_INSTRUCTIONS: usize = 4096;
/// The maximum size of an unrolled strip. A longer body already amortizes its back edge.
const MAX_UNROLLED_SIZE: usize = 48;
const MAX_UNROLL_FACTOR: u32 = 8;
/// Unrolling by a factor `k` leaves up to `k - 1` iterations that each run as a checked one, and saves less for
/// each further copy. It pays from about this trip count times `k` squared.
const UNROLLING_BREAK_EVEN_TRIP_COUNT: f32 = 3.5;

/// Returns the edge that continues the strip and the edge that leaves it, if `block` ends with a strip's test.
pub(super) fn find_strip_test(block_data: &BlockData) -> Option<(&Edge, &Edge)> {
    match (&block_data.insts[..], &block_data.terminator.edges[..]) {
        ([.., test], [continue_edge, exit_edge]) if test.op == Op::StripTest => {
            Some((continue_edge, exit_edge))
        }
        _ => None,
    }
}

/// Returns whether the innermost loop of `blocks`, whose header is first, is a strip that is not yet bounded.
pub(super) fn is_strip(graph: &Graph, blocks: &[Block]) -> bool {
    find_strip_test(&graph.blocks[blocks[0]]).is_some_and(|(continue_edge, exit_edge)| {
        blocks.contains(&continue_edge.target) && !blocks.contains(&exit_edge.target)
    })
}

/// Copies `strip_blocks`, a subset of `inner_loop`, once as the checked iteration and once as the strip.
fn form_strip(graph: &mut Graph, cfg: &Cfg, inner_loop: &InnerLoop, strip_blocks: &[Block]) {
    let header = inner_loop.blocks[0];
    let source_position = graph.blocks[header].terminator.source_position;
    let param_types: Vec<_> =
        graph.blocks[header].params.iter().map(|&param| graph.value_types[param]).collect();
    let strip_header = graph.add_block(param_types);
    // A loop is entered at least once for each strip, of the shortest length that is worthwhile.
    let checked_fraction = inner_loop.trip_count.clamp(2.0, STRIP_INSTRUCTIONS as f32).recip();
    let checked_header = graph.duplicate_region(strip_blocks, checked_fraction, strip_header);
    let strip_body = graph.duplicate_region(strip_blocks, 1.0, strip_header);

    let test = graph.append_inst(strip_header, Op::StripTest, &[], &[ValType::I32], source_position);
    let args = graph.blocks[strip_header].params.clone();
    let edges = [strip_body, checked_header].map(|target| Edge { target, args: args.clone() });
    graph.blocks[strip_header].terminator =
        Terminator::new(TerminatorKind::Branch, &test, edges, source_position);
    graph.blocks[strip_header].frequency = graph.blocks[strip_body].frequency;
    for &(source, edge_index) in &cfg.predecessors[header] {
        graph.blocks[source].terminator.edges[edge_index].target = checked_header;
    }
}

/// Gives each suitable inner loop a strip. Returns whether `graph` changed.
pub(super) fn form_strips(context: CompilationContext, graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let strips = selection::select_strips(graph, &cfg, context.options.strip_length.is_some());
    // Loops are transformed from last to first, because one loop's exit edge may be the next loop's entry edge,
    // which must have its final target before it is copied.
    for (inner_loop, strip_blocks) in strips.iter().rev() {
        form_strip(graph, &cfg, inner_loop, strip_blocks);
    }
    let has_changed = !strips.is_empty();
    if has_changed {
        ssa::restore_ssa(graph);
    }
    has_changed
}

/// Returns the maximum number of iterations in a strip whose body has `size`. A loop `is_counted` if a range
/// check ends it after finitely many iterations.
fn get_max_iterations(options: &CompilerOptions, size: usize, is_counted: bool) -> u32 {
    match options.strip_length {
        Some(0) if is_counted => u32::MAX,
        // The checked iteration is the remaining one.
        Some(strip_length) if is_counted => strip_length - 1,
        _ => (STRIP_INSTRUCTIONS / size.max(1)).max(1) as u32,
    }
}

/// Returns the number of copies of a strip's body, which is a power of two.
fn select_unroll_factor(options: &CompilerOptions, size: usize, trip_count: f32, max_iterations: u32) -> u32 {
    let is_worthwhile = |factor: u32| {
        options.is_enabled(Optimization::Unrolling)
            && factor as usize * size <= MAX_UNROLLED_SIZE
            && trip_count >= UNROLLING_BREAK_EVEN_TRIP_COUNT * (factor * factor) as f32
            && factor <= max_iterations
    };
    (1..=MAX_UNROLL_FACTOR.ilog2())
        .rev()
        .map(|exponent| 1 << exponent)
        .find(|&factor| is_worthwhile(factor))
        .unwrap_or(1)
}

/// Removes the range checks at `sites`, which are in program order.
fn remove_checks(graph: &mut Graph, sites: impl DoubleEndedIterator<Item = CheckSite>) {
    for site in sites.rev() {
        match site {
            CheckSite::Trap { block, inst_index } => _ = graph.blocks[block].insts.remove(inst_index),
            CheckSite::Truncation { block, inst_index, operand } => {
                let inst = &mut graph.blocks[block].insts[inst_index];
                *inst = Inst::new_copy(inst.results[0], operand, inst.source_position);
            }
            CheckSite::Branch { block, continue_edge_index } => {
                replace_with_jump(graph, block, continue_edge_index)
            }
        }
    }
}

/// Makes `block` always take its edge at `edge_index`.
fn replace_with_jump(graph: &mut Graph, block: Block, edge_index: usize) {
    let edge = graph.blocks[block].terminator.edges[edge_index].clone();
    BlockBuilder { graph, block }.end_with_jump(edge);
}

/// Chains `unroll_factor` copies of the loop of `blocks`, and leads the back edges of the last one to `latch`.
fn unroll_body(graph: &mut Graph, blocks: &[Block], unroll_factor: u32, latch: Block) {
    // The last copy is created first. A copy takes `1 / remaining_count` of the frequency that the original has
    // left, so all end up with equal frequencies.
    let mut next_block = latch;
    for remaining_count in (2..=unroll_factor).rev() {
        next_block = graph.duplicate_region(blocks, (remaining_count as f32).recip(), next_block);
    }
    for &block in blocks {
        for edge in &mut graph.blocks[block].terminator.edges {
            if edge.target == blocks[0] {
                edge.target = next_block;
            }
        }
    }
}

/// Replaces the test of the strip of `blocks` with one in a new preheader, which computes the number of
/// iterations, and one in a new latch. Both blocks redefine the header's parameters.
fn bound_strip(options: &CompilerOptions, graph: &mut Graph, cfg: &Cfg, blocks: &[Block]) {
    let header = blocks[0];
    let analysis = InductionAnalysis::new(graph, blocks);
    let mut range_checks = analysis.find_range_checks();
    let is_counted = range_checks
        .iter()
        .any(|check| check.ends_loop() && !matches!(check.site, CheckSite::Truncation { .. }));
    if !options.is_enabled(Optimization::RangeCheckElimination) {
        range_checks.retain(|check| !matches!(check.site, CheckSite::Trap { .. }));
    }
    let operand_insts = analysis.collect_operand_insts(&range_checks);
    let induction_variable = analysis.find_counter();
    remove_checks(graph, range_checks.iter().map(|check| check.site));

    // Any instructions before the test run on both of its edges.
    graph.blocks[header].insts.pop();
    let entry_frequency = get_entry_frequency(graph, cfg, header);
    let exit_block =
        graph.blocks.push(BlockData { frequency: entry_frequency, ..graph.blocks[header].clone() });
    replace_with_jump(graph, header, 0);
    replace_with_jump(graph, exit_block, 1);
    let [continue_edge, exit_edge] =
        [header, exit_block].map(|target| Edge { target, args: graph.blocks[header].params.clone() });
    let size = loops::estimate_size(graph, blocks);
    let max_iterations = get_max_iterations(options, size, is_counted);
    let trip_count = graph.blocks[header].frequency / entry_frequency;
    let unroll_factor = select_unroll_factor(options, size, trip_count, max_iterations);
    let [preheader, latch] =
        [entry_frequency, graph.blocks[header].frequency / unroll_factor as f32].map(|frequency| {
            graph.blocks.push(BlockData { frequency, insts: Vec::new(), ..graph.blocks[header].clone() })
        });
    for (source, edge_index) in cfg.iter_forward_predecessors(header) {
        graph.blocks[source].terminator.edges[edge_index].target = preheader;
    }
    unroll_body(graph, blocks, unroll_factor, latch);
    let source_position = graph.blocks[header].terminator.source_position;
    graph.blocks[header].insts.insert(0, Inst::new(Op::StripMarker, &[], &[], source_position));

    graph.blocks[preheader].insts.extend(operand_insts);
    let mut builder = BlockBuilder { graph, block: preheader };
    let iteration_count =
        iteration_count::emit_iteration_count(&mut builder, &range_checks, max_iterations, unroll_factor);
    let zero = builder.emit_constant(I64, 0);
    let has_iterations = builder.emit_comparison(IntCC::SignedGreaterThan, I64, iteration_count, zero);
    builder.end_with_branch(has_iterations, [continue_edge.clone(), exit_edge.clone()]);
    let iteration_count = builder.emit_conversion(Opcode::Ireduce, I64, I32, iteration_count);
    let (counter, step) = induction_variable.unwrap_or_else(|| (builder.emit_constant(I32, 0), 1));
    let span = builder.emit_with_constant(Opcode::Imul, I32, iteration_count, step.into());
    // Cranelift would cancel a plain addition against the counter's, and so lengthen the test. If the counter wraps
    // around, it may equal `stop` too early, which only shortens the strip.
    let stop = builder.emit_binary(Opcode::UaddOverflow, I32, counter, span);
    builder.block = latch;
    if induction_variable.is_none() {
        let next_counter = builder.emit_with_constant(Opcode::Iadd, I32, counter, unroll_factor.into());
        builder.graph.blocks[latch].insts.push(Inst::new_copy(counter, next_counter, source_position));
    }
    let is_within_strip = builder.emit_comparison(IntCC::NotEqual, I32, counter, stop);
    builder.end_with_branch(is_within_strip, [continue_edge, exit_edge]);
}

/// Bounds every strip. No pass may merge blocks afterward, or a strip's [`Op::StripMarker`] could reach the
/// header of another loop.
pub(super) fn bound_strips(options: &CompilerOptions, graph: &mut Graph) {
    let cfg = Cfg::new(graph);
    let test_blocks: Vec<_> = cfg
        .reverse_postorder
        .iter()
        .copied()
        .filter(|&block| find_strip_test(&graph.blocks[block]).is_some())
        .collect();
    if test_blocks.is_empty() {
        return;
    }
    for blocks in LoopForest::new(&cfg).collect_innermost_loops(&cfg).iter().rev() {
        if is_strip(graph, blocks) {
            bound_strip(options, graph, &cfg, blocks);
        }
    }
    // The other tests are in copies of a strip's first iteration, or in strips that no longer iterate.
    for block in test_blocks {
        if find_strip_test(&graph.blocks[block]).is_some() {
            graph.blocks[block].insts.pop();
            replace_with_jump(graph, block, 0);
        }
    }
    ssa::restore_ssa(graph);
}
