//! Ranks the locals by how often they are accessed at run time, in a function that has more of them than
//! `max_ssa_values`. Only the highest-ranked can be SSA values, and so be kept in registers.

use super::VALIDATED_MESSAGE;
use crate::feedback::FunctionFeedback;
use crate::optimizer::ir::cfg::estimate_loop_frequency;
use rustc_hash::FxHashMap;
use wasmparser::{FunctionBody, Operator};

/// An open block, loop, `if` or `try_table`.
struct Construct {
    /// The loop depth inside it.
    loop_depth: usize,
    /// The execution count of the code before it.
    outer_count: u32,
}

/// Returns the index and the estimated access count of each local that `body` accesses, most accessed first.
/// The estimate is from `feedback` if the function has run, and otherwise from loop depth.
pub(super) fn rank_locals(body: &FunctionBody, feedback: Option<&FunctionFeedback>) -> Vec<(u32, f32)> {
    let feedback = feedback.filter(|feedback| feedback.get_invocation_count() > 0);
    let mut access_counts = FxHashMap::<u32, f32>::default();
    let mut execution_count = feedback.map_or(0, FunctionFeedback::get_invocation_count);
    let mut constructs = vec![Construct { loop_depth: 0, outer_count: execution_count }];
    for item in body.get_operators_reader().expect(VALIDATED_MESSAGE).into_iter_with_offsets() {
        let (operator, offset) = item.expect(VALIDATED_MESSAGE);
        let &Construct { loop_depth, outer_count } = constructs.last().expect(VALIDATED_MESSAGE);
        match operator {
            Operator::Block { .. }
            | Operator::Loop { .. }
            | Operator::If { .. }
            | Operator::TryTable { .. } => {
                let loop_depth = loop_depth + usize::from(matches!(operator, Operator::Loop { .. }));
                constructs.push(Construct { loop_depth, outer_count: execution_count });
            }
            Operator::End => {
                constructs.pop();
                execution_count = outer_count;
            }
            Operator::LocalGet { local_index }
            | Operator::LocalSet { local_index }
            | Operator::LocalTee { local_index } => {
                let frequency = if feedback.is_some() {
                    execution_count as f32
                } else {
                    estimate_loop_frequency(loop_depth)
                };
                *access_counts.entry(local_index).or_default() += frequency;
            }
            _ => {}
        }
        let block_count = feedback.and_then(|feedback| feedback.find_block_count(offset as u32));
        execution_count = block_count.unwrap_or(execution_count);
    }
    let mut ranking = Vec::from_iter(access_counts);
    ranking.sort_by(|&(left_index, left_count), &(right_index, right_count)| {
        right_count.total_cmp(&left_count).then(left_index.cmp(&right_index))
    });
    ranking
}
