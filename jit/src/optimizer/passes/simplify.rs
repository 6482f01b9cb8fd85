//! The simplifier: constant folding, value numbering, load elimination and conditional elimination, in one
//! walk over the graph in reverse postorder.
//!
//! 1. A branch or a check establishes facts in the blocks that it dominates (`facts.rs`).
//! 2. Each instruction is folded with those facts (`fold.rs`). If it remains, it is replaced by an equal,
//!    dominating instruction or by an available load.
//! 3. A branch with a known condition becomes a jump. Blocks that become unreachable are skipped, so they do
//!    not weaken the facts or the dominators of their successors.

mod facts;
mod fold;

use super::CompilationContext;
use super::load_elimination::{AvailableLoads, MemoryEffects};
use crate::module::ConstInitializer;
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::cleanup::ValueAliases;
use crate::optimizer::ir::dominators::{DominatorTree, ScopedMap};
use crate::optimizer::ir::{
    Block, Callee, Edge, Graph, Inst, Op, Terminator, TerminatorKind, Value, ValueList,
};
use crate::options::Optimization;
use crate::types::{HeapType, RefType, ValType};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I32;
use cranelift_entity::SecondaryMap;
use facts::Predicate;
use fold::FoldResult;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// A forward edge that can be taken, and the state on it.
#[derive(Clone)]
struct IncomingEdge {
    source_block: Block,
    args: ValueList,
    /// The condition of the branch that the edge leaves, and whether it is true on this edge.
    condition: Option<(Value, bool)>,
    available_loads: AvailableLoads,
}

/// The state of the walk. An entry of a [`ScopedMap`] holds in the blocks that its own block dominates.
struct Simplifier<'a> {
    context: CompilationContext<'a>,
    graph: &'a mut Graph,
    cfg: &'a Cfg,
    /// Maps each replaced value to its replacement.
    aliases: ValueAliases,
    dominators: DominatorTree,
    /// For each block that has not been visited yet, the edges to it from the visited blocks.
    incoming_edges: SecondaryMap<Block, SmallVec<IncomingEdge, 1>>,
    /// For each block parameter, the join of the types of the references that have been passed to it.
    param_types: SecondaryMap<Value, Option<RefType>>,
    /// For each value that is an instruction's only result, that instruction's operation and operands.
    definitions: SecondaryMap<Value, Option<(Op, ValueList)>>,
    /// The interned constants. Each is defined once, in the entry block.
    constants: FxHashMap<(Op, ValType), Value>,
    /// The definitions of `constants`, which are inserted after the walk.
    new_constants: Vec<Inst>,
    /// The value that already holds the result of an operation on these operands.
    value_numbers: ScopedMap<(Op, ValueList), Value>,
    /// The types that references are proved to have, where those are narrower than their declared types.
    refined_types: ScopedMap<Value, RefType>,
    /// The conditions that are proved to be true or false.
    predicates: ScopedMap<Predicate, bool>,
    /// The exact types that objects are proved to have.
    exact_types: ScopedMap<Value, HeapType>,
    /// For each value, the interned constant that it is proved to equal.
    known_constants: ScopedMap<Value, Value>,
    /// For each value, a constant that it is proved to exceed as an unsigned integer.
    lower_bounds: ScopedMap<Value, u64>,
    /// For each value that was loaded from an object of a global's constant expression, the subexpression
    /// that initialized the loaded field.
    initializers: FxHashMap<Value, ConstInitializer<'a>>,
    available_loads: AvailableLoads,
}

/// Simplifies `graph`. Returns the aliases of the replaced values, which the caller must apply.
pub(super) fn simplify_graph(context: CompilationContext, graph: &mut Graph) -> ValueAliases {
    let cfg = Cfg::new(graph);
    let loop_effects =
        MemoryEffects::compute_loop_effects(context.module, graph, &cfg, &LoopForest::new(&cfg));
    let mut simplifier = Simplifier {
        context,
        cfg: &cfg,
        aliases: ValueAliases::default(),
        dominators: DominatorTree::default(),
        incoming_edges: SecondaryMap::with_capacity(graph.blocks.len()),
        param_types: SecondaryMap::new(),
        definitions: SecondaryMap::with_capacity(graph.value_types.len()),
        constants: FxHashMap::default(),
        new_constants: Vec::new(),
        value_numbers: ScopedMap::default(),
        refined_types: ScopedMap::default(),
        predicates: ScopedMap::default(),
        exact_types: ScopedMap::default(),
        known_constants: ScopedMap::default(),
        lower_bounds: ScopedMap::default(),
        initializers: FxHashMap::default(),
        available_loads: AvailableLoads::default(),
        graph,
    };
    let entry = simplifier.graph.entry;
    for &block in &cfg.reverse_postorder {
        let incoming_edges = std::mem::take(&mut simplifier.incoming_edges[block]);
        let is_reachable = !incoming_edges.is_empty() || block == entry;
        if is_reachable {
            let sole_predecessor = simplifier.begin_block(block, incoming_edges, loop_effects.get(&block));
            simplifier.simplify_instructions(block);
            simplifier.simplify_terminator(block, sole_predecessor);
        }
    }
    // The parameters of a loop header can be narrowed only now that its back edges have been visited. The
    // next run of the simplifier benefits.
    for &header in loop_effects.keys() {
        simplifier.narrow_param_types(header);
    }
    simplifier.graph.blocks[entry].insts.splice(0..0, simplifier.new_constants);
    simplifier.aliases
}

impl Simplifier<'_> {
    /// Merges the state of `incoming_edges` on entry to `block`. `loop_effects` is set if `block` is a loop
    /// header. Returns the predecessor of `block`, if it has exactly one.
    fn begin_block(
        &mut self,
        block: Block,
        mut incoming_edges: SmallVec<IncomingEdge, 1>,
        loop_effects: Option<&MemoryEffects>,
    ) -> Option<Block> {
        self.dominators.enter_block(self.cfg, block, incoming_edges.iter().map(|edge| edge.source_block));
        let (first_edge, other_edges) = incoming_edges.split_first_mut()?;
        self.available_loads = std::mem::take(&mut first_edge.available_loads);
        for edge in other_edges.iter() {
            self.available_loads.intersect_with(&edge.available_loads);
        }
        if other_edges.is_empty()
            && let Some((condition, is_true)) = first_edge.condition
        {
            self.assume_condition(condition, is_true);
        }
        if let Some(effects) = loop_effects {
            self.available_loads.invalidate_loads(effects);
            return None;
        }
        self.narrow_param_types(block);
        for (index, param) in self.graph.blocks[block].params.clone().into_iter().enumerate() {
            let arg = first_edge.args[index];
            if other_edges.iter().all(|edge| edge.args[index] == arg) {
                self.replace_value(param, arg);
            }
        }
        other_edges.is_empty().then_some(first_edge.source_block)
    }

    /// Narrows the declared type of each parameter of `block` to the types of its arguments.
    fn narrow_param_types(&mut self, block: Block) {
        for &param in &self.graph.blocks[block].params {
            if let Some(argument_type) = self.param_types[param]
                && let ValType::Ref(declared_type) = &mut self.graph.value_types[param]
            {
                *declared_type = self.context.registry.meet_types(*declared_type, argument_type);
            }
        }
    }

    /// Makes `value` an alias of `replacement`, which is known to have the type of `value` from here on.
    fn replace_value(&mut self, value: Value, replacement: Value) {
        self.aliases.set(value, replacement);
        if let ValType::Ref(ty) = self.graph.value_types[value] {
            self.refine_type(replacement, ty);
        }
    }

    /// Returns the unique value for the constant `op` of type `ty`.
    fn intern_constant(&mut self, op: Op, ty: ValType) -> Value {
        debug_assert!(op.is_constant(), "{op:?} is not a constant");
        *self.constants.entry((op, ty)).or_insert_with(|| {
            let value = self.graph.add_value(ty);
            self.definitions[value] = Some((op, ValueList::new()));
            self.new_constants.push(Inst::new(op, &[], &[value], Default::default()));
            value
        })
    }

    /// Returns the operation and the operands that define `value`, if it is an instruction's only result.
    fn get_definition(&self, value: Value) -> Option<(Op, &[Value])> {
        self.definitions[value].as_ref().map(|(op, args)| (*op, &args[..]))
    }

    /// Simplifies the instructions of `block`. An instruction that always traps becomes the block's
    /// terminator.
    fn simplify_instructions(&mut self, block: Block) {
        let mut insts = std::mem::take(&mut self.graph.blocks[block].insts);
        let mut trap_terminator = None;
        let is_rare = self.graph.blocks[block].is_rare();
        insts.retain_mut(|inst| {
            if trap_terminator.is_some() {
                return false;
            }
            for arg in &mut inst.args {
                let resolved = self.aliases.resolve(*arg);
                *arg = self.known_constants.get(&self.dominators, &resolved).unwrap_or(resolved);
            }
            match self.fold_inst(inst) {
                FoldResult::Kept => return self.deduplicate_inst(inst, is_rare),
                FoldResult::Removed => {}
                FoldResult::Replaced(value) => self.replace_value(inst.results[0], value),
                FoldResult::Traps(trap) => {
                    let kind = TerminatorKind::Trap(trap);
                    trap_terminator = Some(Terminator::new(kind, &[], [], inst.source_position));
                }
            }
            false
        });
        let block_data = &mut self.graph.blocks[block];
        block_data.insts = insts;
        if let Some(terminator) = trap_terminator {
            block_data.terminator = terminator;
        }
    }

    /// Replaces `inst` with an earlier value if it is redundant, and otherwise records it for later
    /// instructions. Returns whether `inst` must be kept. `is_rare` is set if its block rarely runs.
    fn deduplicate_inst(&mut self, inst: &Inst, is_rare: bool) -> bool {
        // A numeric operation qualifies even if it can trap, since the dominating one would have trapped first.
        // A type test is cheaper to repeat as a branch than to keep as a value.
        let has_value_number = matches!(inst.op, Op::Numeric { .. })
            || (inst.op.is_pure() && !matches!(inst.op, Op::TypeTest(_)));
        let earlier_value = if has_value_number {
            self.value_numbers.get(&self.dominators, &(inst.op, inst.args.clone()))
        } else {
            self.available_loads.find_loaded_value(inst)
        };
        if let Some(earlier_value) = earlier_value {
            self.replace_value(inst.results[0], earlier_value);
            return false;
        }
        if has_value_number {
            self.value_numbers.insert(&self.dominators, (inst.op, inst.args.clone()), inst.results[0]);
        } else if self.context.options.is_enabled(Optimization::LoadElimination) {
            self.available_loads.apply_inst(self.context.module, inst, is_rare);
        }
        if let [result] = inst.results[..] {
            self.definitions[result] = Some((inst.op, inst.args.clone()));
        }
        true
    }

    /// Simplifies the terminator of `block`, and propagates the current state along its remaining edges.
    fn simplify_terminator(&mut self, block: Block, sole_predecessor: Option<Block>) {
        let mut terminator = self.graph.blocks[block].terminator.clone();
        for value in terminator.iter_uses_mut() {
            *value = self.aliases.resolve(*value);
        }
        let taken_edge_index = match terminator.kind {
            TerminatorKind::Branch => self.simplify_branch(block, &mut terminator, sole_predecessor),
            TerminatorKind::Switch => {
                let default_index = terminator.edges.len() - 1;
                self.get_constant_bits(terminator.args[0]).map(|index| (index as usize).min(default_index))
            }
            TerminatorKind::TailCall(Callee::Reference) => {
                terminator.kind = TerminatorKind::TailCall(self.devirtualize_call(&mut terminator.args));
                None
            }
            _ => None,
        };
        if let Some(edge_index) = taken_edge_index {
            let edge = terminator.edges.swap_remove(edge_index);
            terminator = Terminator::new(TerminatorKind::Jump, &[], [edge], terminator.source_position);
        }
        let is_branch = terminator.kind == TerminatorKind::Branch;
        for (edge_index, edge) in terminator.edges.iter().enumerate() {
            self.record_argument_types(edge);
            if !self.cfg.is_back_edge(block, edge.target) {
                self.incoming_edges[edge.target].push(IncomingEdge {
                    source_block: block,
                    args: edge.args.clone(),
                    condition: is_branch.then(|| (terminator.args[0], edge_index == 0)),
                    available_loads: self.available_loads.clone(),
                });
            }
        }
        self.graph.blocks[block].terminator = terminator;
    }

    /// Joins the type of each reference that `edge` passes into `param_types`.
    fn record_argument_types(&mut self, edge: &Edge) {
        for (&param, &arg) in self.graph.blocks[edge.target].params.iter().zip(&edge.args) {
            if param == arg || !matches!(self.graph.value_types[param], ValType::Ref(_)) {
                continue;
            }
            let argument_type = self.get_refined_type(arg);
            self.param_types[param] = Some(match self.param_types[param] {
                Some(previous_type) => self.context.registry.join_types(argument_type, previous_type),
                None => argument_type,
            });
        }
    }

    /// Canonicalizes the `branch` that ends `block`. Returns the index of the edge that it takes, if that is
    /// known.
    fn simplify_branch(
        &mut self,
        block: Block,
        branch: &mut Terminator,
        sole_predecessor: Option<Block>,
    ) -> Option<usize> {
        while let Some((operand, is_negated)) = self.match_zero_test(branch.args[0]) {
            branch.args[0] = operand;
            if is_negated {
                branch.edges.swap(0, 1);
            }
        }
        let condition = branch.args[0];
        if let Some(is_true) = self.evaluate_condition(condition) {
            return Some(usize::from(!is_true));
        }
        if branch.edges[0] == branch.edges[1] {
            return Some(0);
        }
        let is_defined_last =
            self.graph.blocks[block].insts.last().is_some_and(|inst| inst.results[..] == branch.args[..]);
        let (op, args) = match self.get_definition(condition) {
            // Lowering fuses a type test with a branch only if the test comes immediately before it.
            Some((op @ Op::TypeTest(_), args)) if !is_defined_last => (op, args.into()),
            _ => self.fuse_range_check(block, branch, sole_predecessor?)?,
        };
        branch.args = self.graph.append_inst(block, op, &args, &[ValType::I32], branch.source_position);
        self.definitions[branch.args[0]] = Some((op, args));
        None
    }

    /// Matches `if index < 0 || index >= length`, where `predecessor` tests the sign and the `branch` of
    /// `block` tests the upper bound. Removes the sign test, and returns the unsigned comparison that
    /// replaces both.
    fn fuse_range_check(
        &mut self,
        block: Block,
        branch: &Terminator,
        predecessor: Block,
    ) -> Option<(Op, ValueList)> {
        let sign_branch = &self.graph.blocks[predecessor].terminator;
        if sign_branch.kind != TerminatorKind::Branch {
            return None;
        }
        let (sign_predicate, is_true_if_negative) = self.get_predicate(sign_branch.args[0])?;
        let (bound_predicate, is_true_if_below) = self.get_predicate(branch.args[0])?;
        let Predicate::SignedLess(index, zero) = sign_predicate else { return None };
        let Predicate::SignedLess(bounded_value, length) = bound_predicate else { return None };
        let negative_edge = &sign_branch.edges[usize::from(!is_true_if_negative)];
        let non_negative_edge = &sign_branch.edges[usize::from(is_true_if_negative)];
        let out_of_bounds_edge = &branch.edges[usize::from(is_true_if_below)];
        let is_range_check = bounded_value == index
            && self.get_constant_bits(zero) == Some(0)
            && self.graph.value_types[index] == ValType::I32
            // `block` contains at most the comparison, so it may also run with a negative `index`.
            && self.graph.blocks[block].insts.iter().all(|inst| inst.results[..] == branch.args[..])
            && negative_edge.target != block
            && self.graph.skip_empty_blocks(negative_edge) == self.graph.skip_empty_blocks(out_of_bounds_edge)
            // The facts of `block` must not be used, because `index >= 0` is about to stop holding there.
            && self.is_non_negative_by_definition(length);
        if !is_range_check {
            return None;
        }
        let jump = Terminator::new(
            TerminatorKind::Jump,
            &[],
            [non_negative_edge.clone()],
            sign_branch.source_position,
        );
        self.graph.blocks[predecessor].terminator = jump;
        let condition =
            if is_true_if_below { IntCC::UnsignedLessThan } else { IntCC::UnsignedGreaterThanOrEqual };
        Some((Op::Icmp(condition, I32), ValueList::from([index, length])))
    }
}
