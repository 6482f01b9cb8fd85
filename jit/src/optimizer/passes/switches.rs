//! Replaces switches, whose indirect jumps are costly, with cheaper code:
//!
//! - a lookup table, if the cases only choose constants;
//! - otherwise a search with comparisons, in which frequent cases come first. Only a large set of cases that are
//!   about equally frequent keeps its jump table.

use super::block_frequency::get_edge_frequency;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{Block, BlockBuilder, Edge, Graph, Inst, Op, Terminator, TerminatorKind, Value};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I32;
use rustc_hash::FxHashMap;

/// The maximum number of cases that are searched with comparisons, which is five for each if they are balanced.
const MAX_SEARCHED_CASES: usize = 32;

/// Keeps the size of a switch's lookup tables linear in that of its bytecode.
const MAX_LOOKUP_TABLES: usize = 4;

/// Consecutive indices that take the same edge.
#[derive(Clone)]
struct Case {
    first_index: u32,
    last_index: u32,
    edge: Edge,
    frequency: f32,
}

/// Replaces the switch that ends `block` with lookup tables, if all its edges reach one block, and differ only in
/// constants. `constants` has the bits of each scalar constant. Returns whether it did.
fn try_use_lookup_tables(graph: &mut Graph, block: Block, constants: &FxHashMap<Value, u64>) -> bool {
    let switch = &graph.blocks[block].terminator;
    let index = switch.args[0];
    let edges: Vec<_> = switch.edges.iter().map(|edge| graph.skip_empty_blocks(edge)).collect();
    let mut merged_edge = edges[0].clone();
    if edges.iter().any(|edge| edge.target != merged_edge.target) {
        return false;
    }
    let mut tables = Vec::new();
    for (arg_index, &first_arg) in merged_edge.args.iter().enumerate() {
        let args = edges.iter().map(|edge| edge.args[arg_index]);
        if args.clone().any(|arg| arg != first_arg) {
            let Some(entries) = args.map(|arg| constants.get(&arg).copied()).collect() else { return false };
            tables.push((arg_index, entries));
            if tables.len() > MAX_LOOKUP_TABLES {
                return false;
            }
        }
    }
    let mut builder = BlockBuilder { graph, block };
    for (arg_index, entries) in tables {
        let graph = &mut *builder.graph;
        let ty = graph.value_types[graph.blocks[merged_edge.target].params[arg_index]];
        let lookup = Op::Lookup(graph.lookup_tables.len() as u32);
        graph.lookup_tables.push(entries);
        merged_edge.args[arg_index] = builder.emit_op(lookup, &[index], ty);
    }
    builder.end_with_jump(merged_edge);
    true
}

/// Returns the cases of the switch that ends `block`. They cover all indices, in order.
fn collect_cases(graph: &Graph, cfg: &Cfg, block: Block) -> Vec<Case> {
    let edges = &graph.blocks[block].terminator.edges;
    let mut cases: Vec<Case> = Vec::new();
    for (edge, index) in edges.iter().zip(0..) {
        let last_index = if index as usize == edges.len() - 1 { u32::MAX } else { index };
        match cases.last_mut() {
            Some(case) if case.edge == *edge => case.last_index = last_index,
            _ => {
                let frequency = get_edge_frequency(graph, cfg, (block, index as usize));
                cases.push(Case { first_index: index, last_index, edge: edge.clone(), frequency });
            }
        }
    }
    // Feedback counts only the target, so the cases that share one are assumed to be equally frequent.
    let mut case_counts = FxHashMap::<Block, f32>::default();
    for case in &cases {
        *case_counts.entry(case.edge.target).or_default() += 1.0;
    }
    for case in &mut cases {
        case.frequency /= case_counts[&case.edge.target];
    }
    cases
}

fn sum_frequencies(cases: &[Case]) -> f32 {
    cases.iter().map(|case| case.frequency).sum()
}

/// Returns the index of the case that is taken more often than all other `cases` together, if there is one.
fn find_dominant_case(cases: &[Case]) -> Option<usize> {
    let total_frequency = sum_frequencies(cases);
    cases.iter().position(|case| 2.0 * case.frequency > total_frequency)
}

/// Returns the index that divides `cases` most evenly by frequency, and then by number.
fn find_split_index(cases: &[Case]) -> usize {
    let get_imbalance = |index: usize| {
        let (lower_cases, upper_cases) = cases.split_at(index);
        (
            (sum_frequencies(lower_cases) - sum_frequencies(upper_cases)).abs(),
            lower_cases.len().abs_diff(upper_cases.len()),
        )
    };
    let compare_imbalances = |&left: &usize, &right: &usize| {
        get_imbalance(left).partial_cmp(&get_imbalance(right)).unwrap_or(std::cmp::Ordering::Equal)
    };
    (1..cases.len()).min_by(compare_imbalances).expect("there are at least two cases")
}

/// Returns an edge to new code that selects among `cases`, for an index that is in one of them. `switch` is the
/// original terminator.
fn build_search(graph: &mut Graph, switch: &Terminator, cases: &[Case]) -> Edge {
    if cases.iter().all(|case| case.edge == cases[0].edge) {
        return cases[0].edge.clone();
    }
    let index = switch.args[0];
    let block = graph.add_empty_block(sum_frequencies(cases), switch.clone());
    let mut builder = BlockBuilder { graph, block };
    if let Some(dominant_index) = find_dominant_case(cases) {
        let mut other_cases = cases.to_vec();
        let Case { first_index, last_index, edge, .. } = other_cases.remove(dominant_index);
        let is_in_case = if first_index == last_index {
            let expected_index = builder.emit_constant(I32, first_index.into());
            builder.emit_comparison(IntCC::Equal, I32, index, expected_index)
        } else {
            let offset = builder.emit_with_constant(Opcode::Isub, I32, index, first_index.into());
            let max_offset = builder.emit_constant(I32, (last_index - first_index).into());
            builder.emit_comparison(IntCC::UnsignedLessThanOrEqual, I32, offset, max_offset)
        };
        let other_edge = build_search(builder.graph, switch, &other_cases);
        builder.end_with_branch(is_in_case, [edge, other_edge]);
    } else if cases.len() <= MAX_SEARCHED_CASES {
        let (lower_cases, upper_cases) = cases.split_at(find_split_index(cases));
        let pivot = builder.emit_constant(I32, upper_cases[0].first_index.into());
        let is_lower = builder.emit_comparison(IntCC::UnsignedLessThan, I32, index, pivot);
        let edges = [lower_cases, upper_cases].map(|cases| build_search(builder.graph, switch, cases));
        builder.end_with_branch(is_lower, edges);
    }
    Edge::without_args(block)
}

/// Replaces the switches for which other code is cheaper. Returns whether `graph` changed.
pub(super) fn lower_switches(graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let mut switch_blocks = cfg.reverse_postorder.clone();
    switch_blocks.retain(|&block| graph.blocks[block].terminator.kind == TerminatorKind::Switch);
    // The simplifier has moved the constants to the entry block.
    let get_constant =
        |inst: &Inst| if let Op::Const(bits) = inst.op { Some((inst.results[0], bits)) } else { None };
    let constants = graph.blocks[graph.entry].insts.iter().filter_map(get_constant).collect();
    switch_blocks.retain(|&block| {
        if try_use_lookup_tables(graph, block, &constants) {
            return true;
        }
        let cases = collect_cases(graph, &cfg, block);
        let should_search = cases.len() <= MAX_SEARCHED_CASES || find_dominant_case(&cases).is_some();
        if should_search {
            let switch = graph.blocks[block].terminator.clone();
            let edge = build_search(graph, &switch, &cases);
            BlockBuilder { graph, block }.end_with_jump(edge);
        }
        should_search
    });
    !switch_blocks.is_empty()
}
