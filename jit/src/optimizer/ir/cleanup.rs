//! Graph cleanup, in three steps:
//!
//! 1. Replace each block parameter that always receives the same value with that value.
//! 2. Mark the values that terminators and instructions with side effects depend on, and remove the other
//!    instructions and parameters.
//! 3. Merge each block that ends in a jump with its successor, if that has no other predecessor.

use super::cfg::Cfg;
use super::{Block, Graph, TerminatorKind, Value};
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::collections::BinaryHeap;

/// Maps values to the values that replace them.
#[derive(Default)]
pub struct ValueAliases(SecondaryMap<Value, Option<Value>>);

impl ValueAliases {
    pub fn set(&mut self, alias: Value, value: Value) {
        self.0[alias] = Some(value);
    }

    /// Returns the end of the chain of aliases that begins at `value`, and shortens the chain by path
    /// splitting.
    pub fn resolve(&mut self, mut value: Value) -> Value {
        while let Some(parent) = self.0[value] {
            if let Some(grandparent) = self.0[parent] {
                self.0[value] = Some(grandparent);
            }
            value = parent;
        }
        value
    }

    fn is_alias(&self, value: Value) -> bool {
        self.0[value].is_some()
    }
}

/// The definition of a value, if it is removed when the value is unused.
#[derive(Clone, Copy, Default)]
enum ValueDefinition {
    /// The result of an instruction that is never removed.
    #[default]
    Other,
    /// The block parameter with this index.
    Param(Block, u32),
    /// The result of the removable instruction with this index.
    Inst(Block, u32),
}

/// Applies `aliases`, and runs all three steps.
pub fn clean_up_graph(graph: &mut Graph, aliases: ValueAliases) {
    let cfg = Cfg::new(graph);
    remove_dead_code(graph, &cfg, aliases);
    merge_blocks(graph, &cfg);
}

fn merge_blocks(graph: &mut Graph, cfg: &Cfg) {
    let mut is_merged = SecondaryMap::<Block, bool>::new();
    for &block in &cfg.reverse_postorder {
        while !is_merged[block]
            && graph.blocks[block].terminator.kind == TerminatorKind::Jump
            && let [edge] = &graph.blocks[block].terminator.edges[..]
            && cfg.predecessors[edge.target].len() == 1
        {
            let successor = edge.target;
            let successor_insts = std::mem::take(&mut graph.blocks[successor].insts);
            graph.blocks[block].insts.extend(successor_insts);
            graph.blocks[block].terminator = graph.blocks[successor].terminator.clone();
            is_merged[successor] = true;
        }
    }
}

/// Applies `aliases`, and runs the first two steps, which leave `cfg` valid.
pub fn remove_dead_code(graph: &mut Graph, cfg: &Cfg, mut aliases: ValueAliases) {
    alias_redundant_params(graph, cfg, &mut aliases);
    for &block in &cfg.reverse_postorder {
        for value in graph.blocks[block].iter_uses_mut() {
            *value = aliases.resolve(*value);
        }
    }
    let is_used = find_used_values(graph, cfg);
    for &block in &cfg.reverse_postorder {
        graph.blocks[block].insts.retain(|inst| !inst.op.is_removable() || is_used[inst.results[0]]);
        if block != graph.entry {
            remove_unused_params(graph, cfg, block, &is_used);
        }
    }
}

/// Removes the unused parameters of `block`, and their arguments from its incoming edges.
fn remove_unused_params(graph: &mut Graph, cfg: &Cfg, block: Block, is_used: &SecondaryMap<Value, bool>) {
    if graph.blocks[block].params.iter().all(|&param| is_used[param]) {
        return;
    }
    let params = std::mem::take(&mut graph.blocks[block].params);
    for &(source, edge_index) in &cfg.predecessors[block] {
        let mut remaining_params = params.iter();
        let args = &mut graph.blocks[source].terminator.edges[edge_index].args;
        args.retain(|_| remaining_params.next().is_some_and(|&param| is_used[param]));
    }
    graph.blocks[block].params = params.into_iter().filter(|&param| is_used[param]).collect();
}

/// Iterates over the arguments that the incoming edges of `block` pass for the parameter at `param_index`.
fn iter_param_args(graph: &Graph, cfg: &Cfg, block: Block, param_index: u32) -> impl Iterator<Item = Value> {
    cfg.predecessors[block].iter().map(move |&(source, edge_index)| {
        graph.blocks[source].terminator.edges[edge_index].args[param_index as usize]
    })
}

/// A block parameter: its block's index in reverse postorder, and its index in that block.
type ParamId = (u32, u32);

/// Makes each parameter that receives only one value, other than itself, an alias of that value.
///
/// A parameter that receives two different values is needed until one of those is replaced, so it is examined
/// again only then. Those that are latest in reverse postorder are examined first, since a loop nest
/// simplifies from the inside out.
fn alias_redundant_params(graph: &Graph, cfg: &Cfg, aliases: &mut ValueAliases) {
    let mut dependent_params = FxHashMap::<Value, SmallVec<ParamId, 2>>::default();
    let mut worklist = BinaryHeap::<ParamId>::new();
    // The entry block's parameters are the function's, so they are skipped.
    let mut unvisited_params =
        cfg.reverse_postorder.iter().zip(0..).skip(1).flat_map(|(&block, order_index)| {
            (0..graph.blocks[block].params.len() as u32).map(move |param_index| (order_index, param_index))
        });
    while let Some(param_id) = unvisited_params.next().or_else(|| worklist.pop()) {
        while worklist.peek() == Some(&param_id) {
            worklist.pop();
        }
        let (order_index, param_index) = param_id;
        let block = cfg.reverse_postorder[order_index as usize];
        let param = graph.blocks[block].params[param_index as usize];
        if aliases.is_alias(param) {
            continue;
        }
        let mut args = iter_param_args(graph, cfg, block, param_index);
        let mut other_args = args.by_ref().map(|arg| aliases.resolve(arg)).filter(|&arg| arg != param);
        let Some(first_arg) = other_args.next() else { continue };
        if let Some(different_arg) = other_args.find(|&arg| arg != first_arg) {
            dependent_params.entry(first_arg).or_default().push(param_id);
            dependent_params.entry(different_arg).or_default().push(param_id);
        } else {
            aliases.set(param, first_arg);
            worklist.extend(dependent_params.remove(&param).unwrap_or_default());
        }
    }
}

/// Marks the values that a terminator or an instruction that is not removable uses, directly or transitively.
fn find_used_values(graph: &Graph, cfg: &Cfg) -> SecondaryMap<Value, bool> {
    let mut definitions = SecondaryMap::<Value, ValueDefinition>::with_capacity(graph.value_types.len());
    let mut worklist = Vec::new();
    for &block in &cfg.reverse_postorder {
        let block_data = &graph.blocks[block];
        for (&param, param_index) in block_data.params.iter().zip(0..) {
            definitions[param] = ValueDefinition::Param(block, param_index);
        }
        for (inst, inst_index) in block_data.insts.iter().zip(0..) {
            if inst.op.is_removable() {
                definitions[inst.results[0]] = ValueDefinition::Inst(block, inst_index);
            } else {
                worklist.extend(&inst.args);
            }
        }
        worklist.extend(&block_data.terminator.args);
    }
    let mut is_used = SecondaryMap::with_capacity(graph.value_types.len());
    while let Some(value) = worklist.pop() {
        if std::mem::replace(&mut is_used[value], true) {
            continue;
        }
        match definitions[value] {
            ValueDefinition::Other => {}
            ValueDefinition::Inst(block, inst_index) => {
                worklist.extend(&graph.blocks[block].insts[inst_index as usize].args)
            }
            ValueDefinition::Param(block, param_index) => {
                worklist.extend(iter_param_args(graph, cfg, block, param_index))
            }
        }
    }
    is_used
}
