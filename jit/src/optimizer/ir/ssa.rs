//! SSA construction for *variables*, the values that have more than one definition, after Braun et al.
//! (2013).
//!
//! 1. Give each definition of a variable a new value, and resolve the uses that follow it in its block.
//! 2. Resolve the other uses by searching the predecessors, adding a block parameter wherever paths merge.
//! 3. Find the arguments of the new parameters by the same search, which may add more parameters.
//! 4. Let [`super::cleanup`] remove the parameters that turn out to be redundant.

use super::cfg::Cfg;
use super::cleanup::{self, ValueAliases};
use super::{Block, Graph, Inst, Op, Value};
use crate::artifact::SourcePosition;
use crate::types::ValType;
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::collections::VecDeque;

/// A search along a chain of single predecessors memoizes its result once in this many blocks. That bounds
/// the length of later searches without a map entry for every block.
const MEMOIZATION_INTERVAL_BLOCKS: usize = 16;

/// The number of definitions of each value, saturating.
struct DefinitionCounts(SecondaryMap<Value, u8>);

impl DefinitionCounts {
    /// Counts the definitions in the reachable blocks. Each of `variables` counts as a variable in any case.
    fn new(graph: &Graph, cfg: &Cfg, variables: impl IntoIterator<Item = Value>) -> Self {
        let mut counts = SecondaryMap::<Value, u8>::with_capacity(graph.value_types.len());
        for variable in variables {
            counts[variable] = 2;
        }
        for &block in &cfg.reverse_postorder {
            for value in graph.blocks[block].iter_definitions() {
                counts[value] = counts[value].saturating_add(1);
            }
        }
        Self(counts)
    }

    fn is_variable(&self, value: Value) -> bool {
        self.0[value] > 1
    }
}

struct SsaBuilder<'a> {
    graph: &'a mut Graph,
    cfg: &'a Cfg,
    definition_counts: DefinitionCounts,
    /// The value of a variable at the end of a block that defines it.
    outgoing_values: FxHashMap<(Block, Value), Value>,
    /// The value of a variable at the start of a block, where that has been memoized.
    incoming_values: FxHashMap<(Block, Value), Value>,
    /// The block and variable of each new parameter that has no arguments yet, oldest first.
    incomplete_params: VecDeque<(Block, Value)>,
    /// The constants for variables that are read before any definition. They go in the entry block.
    default_value_insts: Vec<Inst>,
}

/// Restores SSA form after a pass has given some values several definitions.
pub fn restore_ssa(graph: &mut Graph) {
    construct_ssa(graph, []);
}

/// Restores SSA form, and returns the graph's CFG. Each of `variables` may be read before it is defined, and
/// is zero then. Other values with several definitions need not be listed.
pub fn construct_ssa(graph: &mut Graph, variables: impl IntoIterator<Item = Value>) -> Cfg {
    let cfg = Cfg::new(graph);
    let definition_counts = DefinitionCounts::new(graph, &cfg, variables);
    let mut builder = SsaBuilder {
        graph,
        cfg: &cfg,
        definition_counts,
        outgoing_values: FxHashMap::default(),
        incoming_values: FxHashMap::default(),
        incomplete_params: VecDeque::new(),
        default_value_insts: Vec::new(),
    };
    for &block in &cfg.reverse_postorder {
        builder.rename_definitions(block);
    }
    let mut aliases = ValueAliases::default();
    for &block in &cfg.reverse_postorder {
        builder.resolve_upward_exposed_uses(block);
        builder.remove_copies(block, &mut aliases);
    }
    builder.complete_params();
    let default_value_insts = builder.default_value_insts;
    graph.blocks[graph.entry].insts.splice(0..0, default_value_insts);
    cleanup::remove_dead_code(graph, &cfg, aliases);
    cfg
}

impl SsaBuilder<'_> {
    /// Gives each definition of a variable in `block` a new value, and resolves the uses that follow it
    /// there.
    fn rename_definitions(&mut self, block: Block) {
        let Self { graph, definition_counts, outgoing_values, .. } = self;
        let Graph { blocks, value_types, .. } = graph;
        let mut rename_definition = |value: &mut Value, outgoing_values: &mut FxHashMap<_, _>| {
            let variable = *value;
            if definition_counts.is_variable(variable) {
                *value = value_types.push(value_types[variable]);
                outgoing_values.insert((block, variable), *value);
            }
        };
        let resolve_use = |value: &mut Value, outgoing_values: &FxHashMap<_, Value>| {
            if definition_counts.is_variable(*value)
                && let Some(&current_value) = outgoing_values.get(&(block, *value))
            {
                *value = current_value;
            }
        };
        let block_data = &mut blocks[block];
        for param in &mut block_data.params {
            rename_definition(param, outgoing_values);
        }
        for inst in &mut block_data.insts {
            for arg in &mut inst.args {
                resolve_use(arg, outgoing_values);
            }
            for result in &mut inst.results {
                rename_definition(result, outgoing_values);
            }
        }
        for arg in block_data.terminator.iter_uses_mut() {
            resolve_use(arg, outgoing_values);
        }
    }

    /// Resolves the uses of variables in `block` that precede any definition there.
    fn resolve_upward_exposed_uses(&mut self, block: Block) {
        let variables: Vec<_> = self.graph.blocks[block]
            .iter_uses()
            .filter(|&value| self.definition_counts.is_variable(value))
            .collect();
        let resolved_values: Vec<_> =
            variables.into_iter().map(|variable| self.find_value_at_start(block, variable)).collect();
        let uses = self.graph.blocks[block]
            .iter_uses_mut()
            .filter(|value| self.definition_counts.is_variable(**value));
        for (value, resolved_value) in uses.zip(resolved_values) {
            *value = resolved_value;
        }
    }

    /// Removes each [`Op::Copy`] from `block`, and makes its result an alias of its argument.
    fn remove_copies(&mut self, block: Block, aliases: &mut ValueAliases) {
        self.graph.blocks[block].insts.retain(|inst| {
            let is_copy = inst.op == Op::Copy;
            if is_copy {
                aliases.set(inst.results[0], inst.args[0]);
            }
            !is_copy
        });
    }

    /// Passes an argument for each new parameter on every edge into the parameter's block.
    fn complete_params(&mut self) {
        while let Some((block, variable)) = self.incomplete_params.pop_front() {
            for &(source, edge_index) in &self.cfg.predecessors[block] {
                let arg = self.find_value_at_end(source, variable);
                self.graph.blocks[source].terminator.edges[edge_index].args.push(arg);
            }
        }
    }

    fn find_value_at_end(&mut self, block: Block, variable: Value) -> Value {
        match self.outgoing_values.get(&(block, variable)) {
            Some(&value) => value,
            None => self.find_value_at_start(block, variable),
        }
    }

    /// Returns the value of `variable` at the start of `start_block`. The search follows single predecessors
    /// until it reaches a known value, the entry block, or a merge, to which it adds a parameter.
    fn find_value_at_start(&mut self, start_block: Block, variable: Value) -> Value {
        let mut block = start_block;
        let mut memoized_blocks = SmallVec::<_, 4>::new();
        let mut visited_count = 0;
        let value = loop {
            if visited_count % MEMOIZATION_INTERVAL_BLOCKS == 0 {
                memoized_blocks.push(block);
            }
            visited_count += 1;
            if let Some(&value) = self.incoming_values.get(&(block, variable)) {
                break value;
            }
            match self.cfg.predecessors[block][..] {
                [] => break self.add_default_value(self.graph.value_types[variable]),
                [(source, _)] => match self.outgoing_values.get(&(source, variable)) {
                    Some(&value) => break value,
                    None => block = source,
                },
                _ => break self.add_incomplete_param(block, variable),
            }
        };
        for memoized_block in memoized_blocks.into_iter().chain([block]) {
            self.incoming_values.insert((memoized_block, variable), value);
        }
        value
    }

    fn add_incomplete_param(&mut self, block: Block, variable: Value) -> Value {
        let param = self.graph.add_value(self.graph.value_types[variable]);
        self.graph.blocks[block].params.push(param);
        self.incomplete_params.push_back((block, variable));
        param
    }

    fn add_default_value(&mut self, ty: ValType) -> Value {
        let (op, exact_type) = Op::get_default_value(ty);
        let value = self.graph.add_value(exact_type);
        self.default_value_insts.push(Inst::new(op, &[], &[value], SourcePosition::default()));
        value
    }
}
