//! Partial escape analysis with scalar replacement, after Stadler, Würthinger and Mössenböck (2014).
//!
//! 1. A new object is *virtual*: its fields are variables, and nothing is allocated.
//! 2. It is *materialized* just before the first instruction at which it escapes.
//! 3. At a merge, it stays virtual only if it is virtual on every incoming edge. Otherwise, the edges on
//!    which it is still virtual materialize it.
//!
//! The pass iterates these rules to a fixed point, discards the candidates that are not profitable, and
//! rewrites the graph. SSA construction then turns the field variables into values.
//!
//! An object that escapes only on a cold path thus costs nothing on the hot path. An object that always
//! escapes is at least allocated with its final field values, which needs neither zeroing nor barriers. An
//! object that is stored in a field of another escapes into it, so each run of this pass removes one level of
//! nesting.

use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{
    Block, Edge, Graph, Inst, Op, Terminator, TerminatorKind, Value, ValueList, internalize_type, liveness,
    ssa,
};
use crate::types::{StorageType, TypeId, TypeKind, TypeRegistry};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Opcode, types};
use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

/// The maximum number of fields or elements of a virtual object, each of which becomes a variable.
const MAX_VIRTUAL_FIELDS: usize = 32;
/// Bounds code growth: an object that would be materialized at more points than this is not virtualized.
const MAX_MATERIALIZATIONS: usize = 6;

/// A set of objects, oldest first.
type ObjectList = SmallVec<Value, 4>;

/// A use of a virtual object that does not make it escape.
enum VirtualAccess {
    /// Reads the field or element with this index.
    Read(usize),
    /// Writes the field or element with this index.
    Write(usize),
    /// Compares the object with another reference, which cannot be equal to it. Holds the comparison's result.
    Compare(bool),
}

/// An allocation that may be virtualized.
struct AllocationCandidate {
    ty: TypeId,
    /// The instruction that materializes the object. Its arguments are the field variables.
    allocation: Inst,
    /// The number of program points at which the object would be materialized.
    materialization_count: usize,
    /// Whether the object is accessed while it is virtual, or is still virtual when it leaves its block.
    is_profitable: bool,
}

struct EscapeAnalysis<'a> {
    registry: &'a TypeRegistry,
    candidates: FxHashMap<Value, AllocationCandidate>,
    /// The bits of each constant, in case it is used as an array index.
    constant_indices: FxHashMap<Value, usize>,
    /// For each block, the candidates that are live on entry.
    live_in: SecondaryMap<Block, Vec<Value>>,
    /// The objects that are already materialized on entry to a block.
    escaped_on_entry: FxHashSet<(Block, Value)>,
}

impl EscapeAnalysis<'_> {
    /// Returns how `inst` accesses its argument `object`, or `None` if `object` escapes there.
    fn classify_access(&self, inst: &Inst, object: Value) -> Option<VirtualAccess> {
        if inst.args.iter().filter(|&&arg| arg == object).count() > 1 {
            return None;
        }
        let candidate = &self.candidates[&object];
        let object_type = &self.registry[candidate.ty];
        let find_element_index = |index: &Value| {
            let index = *self.constant_indices.get(index)?;
            let is_in_bounds =
                candidate.ty.has_kind(TypeKind::Array) && index < candidate.allocation.args.len();
            is_in_bounds.then_some(index)
        };
        match (inst.op, &inst.args[..]) {
            (Op::Icmp(condition, _), _) => Some(VirtualAccess::Compare(condition == IntCC::NotEqual)),
            (_, args) if args[0] != object => None,
            (Op::StructGet(_, field), _) => object_type.find_field_index(field).map(VirtualAccess::Read),
            (Op::StructSet(_, field), _) => object_type.find_field_index(field).map(VirtualAccess::Write),
            (Op::ArrayGet(element), [_, index]) if element == object_type.fields[0] => {
                find_element_index(index).map(VirtualAccess::Read)
            }
            (Op::ArraySet(element), [_, index, _]) if element == object_type.fields[0] => {
                find_element_index(index).map(VirtualAccess::Write)
            }
            _ => None,
        }
    }

    fn get_virtual_objects_on_entry(&self, block: Block) -> ObjectList {
        let is_virtual = |object: &Value| {
            self.candidates.contains_key(object) && !self.escaped_on_entry.contains(&(block, *object))
        };
        self.live_in[block].iter().copied().filter(is_virtual).collect()
    }

    /// Removes from `virtual_objects`, and returns, the objects that escape at `inst`.
    fn take_escaping_at_inst(&self, inst: &Inst, virtual_objects: &mut ObjectList) -> ObjectList {
        extract_matching(virtual_objects, |object| {
            inst.args.contains(&object) && self.classify_access(inst, object).is_none()
        })
    }

    /// Removes from `virtual_objects`, and returns, the objects that must be materialized on `edge`.
    fn take_escaping_on_edge(&self, edge: &Edge, virtual_objects: &mut ObjectList) -> ObjectList {
        extract_matching(virtual_objects, |object| {
            edge.args.contains(&object) || self.escaped_on_entry.contains(&(edge.target, object))
        })
    }

    /// Runs one iteration of the dataflow analysis, and returns whether `escaped_on_entry` grew. The
    /// iteration that reaches the fixed point also records each candidate's cost and profitability.
    fn propagate_escapes(&mut self, graph: &Graph, cfg: &Cfg) -> bool {
        let previous_escape_count = self.escaped_on_entry.len();
        let mut materialized_objects = Vec::new();
        let mut profitable_objects = Vec::new();
        for &block in &cfg.reverse_postorder {
            let block_data = &graph.blocks[block];
            let mut virtual_objects = self.get_virtual_objects_on_entry(block);
            profitable_objects.extend_from_slice(&virtual_objects);
            for inst in &block_data.insts {
                materialized_objects.extend(self.take_escaping_at_inst(inst, &mut virtual_objects));
                profitable_objects.extend(inst.args.iter().filter(|arg| virtual_objects.contains(arg)));
                let new_objects = inst.results.iter().filter(|result| self.candidates.contains_key(result));
                virtual_objects.extend(new_objects.copied());
            }
            let terminator = &block_data.terminator;
            materialized_objects.extend(take_escaping_at_terminator(terminator, &mut virtual_objects));
            for edge in &terminator.edges {
                let mut virtual_on_edge = virtual_objects.clone();
                materialized_objects.extend(self.take_escaping_on_edge(edge, &mut virtual_on_edge));
                for &object in &self.live_in[edge.target] {
                    if !virtual_on_edge.contains(&object) {
                        self.escaped_on_entry.insert((edge.target, object));
                    }
                }
            }
        }
        if self.escaped_on_entry.len() > previous_escape_count {
            return true;
        }
        for object in &materialized_objects {
            if let Some(candidate) = self.candidates.get_mut(object) {
                candidate.materialization_count += 1;
            }
        }
        for object in &profitable_objects {
            if let Some(candidate) = self.candidates.get_mut(object) {
                candidate.is_profitable = true;
            }
        }
        false
    }

    /// Appends to `output` the allocation of each of `objects`.
    fn materialize_objects(&self, objects: ObjectList, output: &mut Vec<Inst>) {
        output.extend(objects.iter().map(|object| self.candidates[object].allocation.clone()));
    }

    /// Appends to `output` the instructions that replace `inst`, and updates `virtual_objects`.
    fn rewrite_inst(&self, inst: Inst, virtual_objects: &mut ObjectList, output: &mut Vec<Inst>) {
        let escaping_objects = self.take_escaping_at_inst(&inst, virtual_objects);
        self.materialize_objects(escaping_objects, output);
        if let Some(candidate) = inst.results.first().and_then(|result| self.candidates.get(result)) {
            // The allocation becomes one assignment to each field variable.
            virtual_objects.push(inst.results[0]);
            for (&variable, &value) in candidate.allocation.args.iter().zip(&inst.args) {
                output.push(Inst::new_copy(variable, value, inst.source_position));
            }
        } else if let Some(&object) = inst.args.iter().find(|arg| virtual_objects.contains(arg)) {
            output.push(self.rewrite_virtual_access(&inst, object));
        } else {
            output.push(inst);
        }
    }

    /// Returns the instruction that replaces the access of `inst` to the virtual `object`.
    fn rewrite_virtual_access(&self, inst: &Inst, object: Value) -> Inst {
        let candidate = &self.candidates[&object];
        let field_variables = &candidate.allocation.args;
        match self.classify_access(inst, object).expect("an escaping object has been materialized") {
            VirtualAccess::Write(index) => {
                let stored_value = inst.args[inst.args.len() - 1];
                Inst::new_copy(field_variables[index], stored_value, inst.source_position)
            }
            VirtualAccess::Compare(result) => {
                Inst::new(Op::Const(result.into()), &[], &inst.results, inst.source_position)
            }
            VirtualAccess::Read(index) => {
                // The variable of a packed field holds the untruncated value that was stored.
                let zero_extend = |input| Op::Numeric { opcode: Opcode::Uextend, input, output: types::I32 };
                let op = match self.registry[candidate.ty].get_member(index).storage {
                    StorageType::I8 => zero_extend(types::I8),
                    StorageType::I16 => zero_extend(types::I16),
                    StorageType::Val(_) => Op::Copy,
                };
                Inst::new(op, &[field_variables[index]], &inst.results, inst.source_position)
            }
        }
    }

    /// Rewrites `block`, and splits each of its edges on which an object must be materialized.
    fn rewrite_block(&self, graph: &mut Graph, block: Block) {
        let mut virtual_objects = self.get_virtual_objects_on_entry(block);
        let mut insts = Vec::new();
        for inst in std::mem::take(&mut graph.blocks[block].insts) {
            self.rewrite_inst(inst, &mut virtual_objects, &mut insts);
        }
        let mut terminator = graph.blocks[block].terminator.clone();
        self.materialize_objects(take_escaping_at_terminator(&terminator, &mut virtual_objects), &mut insts);
        for edge in &mut terminator.edges {
            let escaping_objects = self.take_escaping_on_edge(edge, &mut virtual_objects.clone());
            if escaping_objects.is_empty() {
                continue;
            }
            let frequency = graph.blocks[block].frequency.min(graph.blocks[edge.target].frequency);
            let jump = Terminator::new(TerminatorKind::Jump, &[], [edge.clone()], terminator.source_position);
            let edge_block = graph.add_empty_block(frequency, jump);
            self.materialize_objects(escaping_objects, &mut graph.blocks[edge_block].insts);
            *edge = Edge::without_args(edge_block);
        }
        graph.blocks[block].insts = insts;
        graph.blocks[block].terminator = terminator;
    }
}

/// Removes from `virtual_objects`, and returns, the objects that are operands of `terminator`.
fn take_escaping_at_terminator(terminator: &Terminator, virtual_objects: &mut ObjectList) -> ObjectList {
    extract_matching(virtual_objects, |object| terminator.args.contains(&object))
}

/// Removes from `objects`, and returns, those that satisfy `predicate`.
fn extract_matching(objects: &mut ObjectList, predicate: impl Fn(Value) -> bool) -> ObjectList {
    let matching = objects.iter().copied().filter(|&object| predicate(object)).collect();
    objects.retain(|object| !predicate(*object));
    matching
}

/// Replaces allocations with field variables where that is profitable. Returns whether `graph` changed.
pub(super) fn virtualize_allocations(registry: &TypeRegistry, graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let mut candidates = FxHashMap::default();
    let mut constant_indices = FxHashMap::default();
    for inst in cfg.reverse_postorder.iter().flat_map(|&block| &graph.blocks[block].insts) {
        match inst.op {
            Op::Const(bits) => {
                constant_indices.insert(inst.results[0], bits as usize);
            }
            Op::New(ty) if inst.args.len() <= MAX_VIRTUAL_FIELDS => {
                let create_variable = |index| {
                    let field_type = registry[ty].get_member(index).storage.to_unpacked_type();
                    graph.value_types.push(internalize_type(field_type))
                };
                let field_variables: ValueList = (0..inst.args.len()).map(create_variable).collect();
                let allocation = Inst { args: field_variables, ..inst.clone() };
                let candidate =
                    AllocationCandidate { ty, allocation, materialization_count: 0, is_profitable: false };
                candidates.insert(inst.results[0], candidate);
            }
            _ => {}
        }
    }
    if candidates.is_empty() {
        return false;
    }

    let live_in = liveness::compute_live_in(graph, &cfg, |value| candidates.contains_key(&value));
    let mut analysis = EscapeAnalysis {
        registry,
        candidates,
        constant_indices,
        live_in,
        escaped_on_entry: FxHashSet::default(),
    };
    while analysis.propagate_escapes(graph, &cfg) {}
    analysis.candidates.retain(|_, candidate| {
        candidate.is_profitable && candidate.materialization_count <= MAX_MATERIALIZATIONS
    });
    if analysis.candidates.is_empty() {
        return false;
    }

    for &block in &cfg.reverse_postorder {
        analysis.rewrite_block(graph, block);
    }
    let field_variables =
        analysis.candidates.values().flat_map(|candidate| candidate.allocation.args.clone());
    ssa::construct_ssa(graph, field_variables);
    true
}
