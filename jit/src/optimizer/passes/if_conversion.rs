//! If-conversion: replaces a short branch that goes both ways with selects, which cannot be mispredicted.

use super::block_frequency::get_edge_frequency;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{Block, BlockBuilder, Edge, Graph, Inst, Op, TerminatorKind};
use crate::types::ValType;
use cranelift_codegen::ir::Opcode;

/// A branch whose rarer edge has a lower probability is predicted well enough, and a select would only lengthen
/// the dependency chain.
const MIN_EDGE_PROBABILITY: f32 = 0.125;
/// The maximum number of instructions that run unconditionally afterward, including the selects.
const MAX_CONVERTED_SIZE: usize = 5;

/// The instructions on one side of a branch, and the edge that follows them.
struct BranchArm<'a> {
    insts: &'a [Inst],
    edge: &'a Edge,
}

/// Returns whether `inst` may run unconditionally, and takes about one cycle.
fn is_cheap(inst: &Inst) -> bool {
    use Opcode::{Band, Bor, Bxor, Iadd, Ireduce, Ishl, Isub, Sextend, Sshr, Uextend, Ushr};
    match inst.op {
        Op::Numeric { opcode, .. } => {
            matches!(
                opcode,
                Iadd | Isub | Band | Bor | Bxor | Ishl | Sshr | Ushr | Uextend | Sextend | Ireduce
            )
        }
        op => matches!(op, Op::Icmp(..) | Op::Fcmp(..) | Op::Select | Op::MakeI31 | Op::ReadI31 { .. }),
    }
}

/// Returns the arm that begins with `edge`. It includes the target if that only computes cheap values and jumps.
fn find_arm<'a>(graph: &'a Graph, cfg: &Cfg, edge: &'a Edge) -> BranchArm<'a> {
    let target_data = &graph.blocks[edge.target];
    let is_convertible = cfg.predecessors[edge.target].len() == 1
        && target_data.params.is_empty()
        && target_data.terminator.kind == TerminatorKind::Jump
        && target_data.insts.iter().all(is_cheap);
    if is_convertible {
        BranchArm {
            insts: &target_data.insts,
            edge: graph.skip_empty_blocks(&target_data.terminator.edges[0]),
        }
    } else {
        BranchArm { insts: &[], edge: graph.skip_empty_blocks(edge) }
    }
}

/// Converts the branch that ends `block` if that is worthwhile, and returns whether it did.
fn try_convert_branch(graph: &mut Graph, cfg: &Cfg, block: Block) -> bool {
    let block_data = &graph.blocks[block];
    let branch = &block_data.terminator;
    if branch.kind != TerminatorKind::Branch {
        return false;
    }
    let condition = branch.args[0];
    // A type test has branches of its own.
    let is_type_test = block_data.insts.last().is_some_and(|inst| matches!(inst.op, Op::TypeTest(_)));
    let min_frequency = MIN_EDGE_PROBABILITY * block_data.frequency;
    let goes_both_ways =
        (0..2).all(|edge_index| get_edge_frequency(graph, cfg, (block, edge_index)) > min_frequency);
    let [true_arm, false_arm] = [0, 1].map(|edge_index| find_arm(graph, cfg, &branch.edges[edge_index]));
    if is_type_test || !goes_both_ways || true_arm.edge.target != false_arm.edge.target {
        return false;
    }
    let params = &graph.blocks[true_arm.edge.target].params;
    let selections: Vec<_> = (0..params.len())
        .map(|index| {
            (index, true_arm.edge.args[index], false_arm.edge.args[index], graph.value_types[params[index]])
        })
        .filter(|&(_, true_value, false_value, _)| true_value != false_value)
        .collect();
    // Cranelift selects between floats with a branch.
    let are_integers =
        selections.iter().all(|&(.., ty)| matches!(ty, ValType::I32 | ValType::I64 | ValType::Ref(_)));
    let insts = [true_arm.insts, false_arm.insts].concat();
    if !are_integers || insts.len() + selections.len() > MAX_CONVERTED_SIZE {
        return false;
    }
    let mut merged_edge = true_arm.edge.clone();
    graph.blocks[block].insts.extend(insts);
    let mut builder = BlockBuilder { graph, block };
    for (index, true_value, false_value, ty) in selections {
        merged_edge.args[index] = builder.emit_op(Op::Select, &[condition, true_value, false_value], ty);
    }
    builder.end_with_jump(merged_edge);
    true
}

/// Converts the suitable branches, inner ones first. Returns whether `graph` changed.
pub(super) fn convert_branches(graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    cfg.reverse_postorder.iter().rev().filter(|&&block| try_convert_branch(graph, &cfg, block)).count() > 0
}
