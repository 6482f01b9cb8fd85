//! Moves allocations below the merge that they flow into, so that escape analysis can remove them.
//!
//! If a block parameter receives a new object of one type on every edge, and nothing else uses those objects, the
//! edges pass the objects' fields instead, and the block allocates one object. This unboxes a number or a tuple
//! that is the result of a conditional, or that a loop carries from one iteration to the next.

use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Block, Graph, Inst, Op, Value};
use crate::types::{TypeRegistry, ValType};
use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};

/// The fields of a larger object would not stay in registers.
const MAX_MERGED_FIELDS: usize = 8;

/// The allocations whose objects are used exactly once, by their results, each with its block.
type PrivateAllocations = FxHashMap<Value, (Block, Inst)>;

fn find_private_allocations(graph: &Graph, cfg: &Cfg) -> PrivateAllocations {
    let mut use_counts = SecondaryMap::<Value, u32>::with_capacity(graph.value_types.len());
    for value in cfg.reverse_postorder.iter().flat_map(|&block| graph.blocks[block].iter_uses()) {
        use_counts[value] += 1;
    }
    let mut allocations = PrivateAllocations::default();
    for &block in &cfg.reverse_postorder {
        for inst in &graph.blocks[block].insts {
            if matches!(inst.op, Op::New(_))
                && inst.args.len() <= MAX_MERGED_FIELDS
                && use_counts[inst.results[0]] == 1
            {
                allocations.insert(inst.results[0], (block, inst.clone()));
            }
        }
    }
    allocations
}

/// Returns the values that some instruction reads a member of, or tests the type of.
fn find_inspected_values(graph: &Graph, cfg: &Cfg) -> FxHashSet<Value> {
    let insts = cfg.reverse_postorder.iter().flat_map(|&block| &graph.blocks[block].insts);
    let is_inspection = |inst: &&Inst| {
        matches!(inst.op, Op::StructGet(..) | Op::ArrayGet(_) | Op::ArrayLength | Op::TypeTest(_))
    };
    insts.filter(is_inspection).map(|inst| inst.args[0]).collect()
}

/// Returns whether `graph` changed.
pub(super) fn merge_allocations(registry: &TypeRegistry, graph: &mut Graph) -> bool {
    let cfg = Cfg::new(graph);
    let allocations = find_private_allocations(graph, &cfg);
    if allocations.is_empty() {
        return false;
    }
    let loops = LoopForest::new(&cfg);
    let inspected_values = find_inspected_values(graph, &cfg);
    let mut has_changed = false;
    for &block in &cfg.reverse_postorder[1..] {
        for param_index in (0..graph.blocks[block].params.len()).rev() {
            let param = graph.blocks[block].params[param_index];
            let find_allocation = |&(source, edge_index): &(Block, usize)| {
                let (allocation_block, inst) =
                    allocations.get(&graph.blocks[source].terminator.edges[edge_index].args[param_index])?;
                // An edge in a deeper loop could pass one object repeatedly, which must keep its identity.
                (loops.innermost_header[*allocation_block] == loops.innermost_header[source]).then_some(inst)
            };
            let incoming: Option<Vec<_>> = cfg.predecessors[block].iter().map(find_allocation).collect();
            let Some(incoming) = incoming.filter(|_| inspected_values.contains(&param)) else { continue };
            let Op::New(type_id) = incoming[0].op else { unreachable!("`allocations` has only `Op::New`") };
            let field_count = incoming[0].args.len();
            if incoming.iter().any(|inst| inst.op != incoming[0].op || inst.args.len() != field_count) {
                continue;
            }

            for (&(source, edge_index), inst) in cfg.predecessors[block].iter().zip(&incoming) {
                let args = &mut graph.blocks[source].terminator.edges[edge_index].args;
                args.remove(param_index);
                args.extend(inst.args.iter().copied());
            }
            let get_field_type = |index| registry[type_id].get_member(index).storage.to_unpacked_type();
            let fields: Vec<_> =
                (0..field_count).map(|index| graph.add_value(get_field_type(index))).collect();
            graph.value_types[param] = ValType::object(type_id);
            let block_data = &mut graph.blocks[block];
            block_data.params.remove(param_index);
            block_data.params.extend(fields.iter().copied());
            block_data
                .insts
                .insert(0, Inst::new(incoming[0].op, &fields, &[param], incoming[0].source_position));
            has_changed = true;
        }
    }
    has_changed
}
