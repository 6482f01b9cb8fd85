//! Redundant load elimination and store-to-load forwarding, which the simplifier runs during its walk.
//!
//! [`AvailableLoads`] is the set of loads whose results are known at a program point. A load or a store adds
//! an entry, and a merge intersects the sets of its incoming edges. Aliasing is type-based: each field is a
//! separate [`AliasRegion`], and a store invalidates only the entries of its own region.

use super::strip_mining;
use crate::module::Module;
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Block, Graph, Inst, Op, Value};
use crate::types::{StorageType, TypeId};
use rustc_hash::FxHashMap;

/// The capacity of [`AvailableLoads`]. Keeping more values live would only spill them.
const MAX_AVAILABLE_LOADS: usize = 32;

/// A set of memory locations that no access to another region can touch.
#[derive(Clone, Copy, PartialEq)]
enum AliasRegion {
    /// A struct field, identified by the type that declares it and by its offset.
    Field(TypeId, u32),
    /// The elements of all arrays that have the same element size and the same `is_traced`, which is set if
    /// the elements can refer to heap objects, unlike numbers, `i31` references and function references.
    Elements { size_bytes: usize, is_traced: bool },
    /// A global, by index. `None` stands for all imported globals, any two of which may alias.
    Global(Option<u32>),
    /// Everything that no store changes: immutable fields and elements, array lengths, and fixed tables.
    Immutable,
}

/// Returns the region that `op` accesses, if it is a load or a store that this analysis tracks.
fn get_alias_region(module: &Module, op: Op) -> Option<AliasRegion> {
    Some(match op {
        Op::StructGet(_, field) | Op::ArrayGet(field) if !field.mutable => AliasRegion::Immutable,
        Op::ArrayLength | Op::FixedTableGet(_) => AliasRegion::Immutable,
        Op::StructGet(declaring_type, field) | Op::StructSet(declaring_type, field) => {
            AliasRegion::Field(declaring_type, field.offset)
        }
        Op::ArrayGet(element) | Op::ArraySet(element) | Op::ArrayFill(element) | Op::ArrayCopy(element) => {
            AliasRegion::Elements {
                size_bytes: element.storage.get_size_bytes(),
                is_traced: element.storage.to_unpacked_type().is_traced(),
            }
        }
        Op::GlobalGet(index) | Op::GlobalSet(index, _) => {
            // Only an imported global has no initializer.
            let (_, initializer) = &module.globals[index as usize];
            AliasRegion::Global(initializer.is_some().then_some(index))
        }
        _ => return None,
    })
}

/// The effects of a loop, of a call, or of an atomic access.
///
/// By default they invalidate every mutable region. A call may write anything, an atomic access makes other
/// threads' writes visible, and a loop may be waiting for such a write, since any module's code can be called from
/// several threads.
#[derive(Clone, Default)]
pub(super) struct MemoryEffects {
    /// Whether the code makes a call in a block that is not *rare* (marked as cold, or with a frequency of
    /// zero). Even an immutable value is cheaper to reload after such a call than to keep live across it.
    has_hot_call: bool,
    /// For a strip without calls or atomic accesses, the regions that it writes. A strip is bounded, so it need
    /// not see other threads' writes to the remaining regions.
    written_regions: Option<Vec<AliasRegion>>,
}

impl MemoryEffects {
    /// Returns the effects of a call or an atomic access. `is_rare` is set if the block of `op` rarely runs.
    fn from_op(op: Op, is_rare: bool) -> Option<Self> {
        match op {
            Op::Call(_) | Op::CallBuiltin(_) => Some(Self { has_hot_call: !is_rare, written_regions: None }),
            Op::AtomicLoad(_) | Op::AtomicStore(_) | Op::AtomicRmw(..) | Op::AtomicCas(_) | Op::Fence => {
                Some(Self::default())
            }
            _ => None,
        }
    }

    fn preserves_region(&self, region: AliasRegion) -> bool {
        match &self.written_regions {
            Some(written_regions) => !written_regions.contains(&region),
            None => !self.has_hot_call && region == AliasRegion::Immutable,
        }
    }

    /// Returns whether `op` is a load whose result stays available across code with these effects.
    pub fn preserves_load(&self, module: &Module, op: Op) -> bool {
        // An access is a load exactly if it is removable, since null and bounds checks are separate operations.
        let is_store = !op.is_removable();
        !is_store && get_alias_region(module, op).is_some_and(|region| self.preserves_region(region))
    }

    /// Returns the effects of each loop, including those of its inner loops, keyed by the loop's header.
    pub fn compute_loop_effects(
        module: &Module,
        graph: &Graph,
        cfg: &Cfg,
        loops: &LoopForest,
    ) -> FxHashMap<Block, Self> {
        let mut loop_effects = FxHashMap::<Block, Self>::default();
        // In postorder, a header is the last block of its loop, so the loop's effects are complete there.
        for &block in cfg.reverse_postorder.iter().rev() {
            let Some(header) = loops.innermost_header[block] else { continue };
            let block_data = &graph.blocks[block];
            let has_hot_call = block_data
                .insts
                .iter()
                .filter_map(|inst| Self::from_op(inst.op, block_data.is_rare()))
                .any(|effects| effects.has_hot_call);
            loop_effects.entry(header).or_default().has_hot_call |= has_hot_call;
            if block == header
                && let Some(parent_header) = loops.parent_header[header]
            {
                let inner_has_hot_call = loop_effects[&header].has_hot_call;
                loop_effects.entry(parent_header).or_default().has_hot_call |= inner_has_hot_call;
            }
        }
        for blocks in
            loops.collect_innermost_loops(cfg).iter().filter(|blocks| strip_mining::is_strip(graph, blocks))
        {
            let ops = blocks.iter().flat_map(|&block| &graph.blocks[block].insts).map(|inst| inst.op);
            let is_rare = false;
            if ops.clone().all(|op| Self::from_op(op, is_rare).is_none()) {
                let stores = ops.filter(|op| !op.is_removable());
                loop_effects.entry(blocks[0]).or_default().written_regions =
                    Some(stores.filter_map(|op| get_alias_region(module, op)).collect());
            }
        }
        loop_effects
    }
}

/// The fact that the load `op`, with the operands `args`, would yield `value`.
#[derive(Clone, Copy, PartialEq)]
struct AvailableLoad {
    op: Op,
    args: [Option<Value>; 2],
    region: AliasRegion,
    value: Value,
}

/// Returns the operands that address a load: at most an object and an index.
fn get_address_operands(args: &[Value]) -> [Option<Value>; 2] {
    [args.first().copied(), args.get(1).copied()]
}

/// The loads whose results are known at one program point, oldest first.
#[derive(Clone, Default)]
pub(super) struct AvailableLoads(Vec<AvailableLoad>);

impl AvailableLoads {
    /// Returns the result of `inst`, if it is an available load.
    pub fn find_loaded_value(&self, inst: &Inst) -> Option<Value> {
        let args = get_address_operands(&inst.args);
        self.0.iter().find(|load| load.args == args && load.op == inst.op).map(|load| load.value)
    }

    pub fn intersect_with(&mut self, other: &Self) {
        self.0.retain(|load| other.0.contains(load));
    }

    pub fn invalidate_loads(&mut self, effects: &MemoryEffects) {
        self.0.retain(|load| effects.preserves_region(load.region));
    }

    /// Updates the set to the point after `inst`. `is_rare` is set if the block of `inst` rarely runs.
    pub fn apply_inst(&mut self, module: &Module, inst: &Inst, is_rare: bool) {
        let Some(region) = get_alias_region(module, inst.op) else {
            if let Some(effects) = MemoryEffects::from_op(inst.op, is_rare) {
                self.invalidate_loads(&effects);
            }
            return;
        };
        let is_store = !inst.op.is_removable();
        if is_store {
            self.0.retain(|load| load.region != region);
        }
        // A store to a packed field truncates its value, so it cannot be forwarded.
        let is_unpacked = |storage| matches!(storage, StorageType::Val(_));
        let (op, args, value) = match (inst.op, &inst.args[..]) {
            (Op::StructSet(declaring_type, field), [args @ .., value]) if is_unpacked(field.storage) => {
                (Op::StructGet(declaring_type, field), args, *value)
            }
            (Op::ArraySet(element), [args @ .., value]) if is_unpacked(element.storage) => {
                (Op::ArrayGet(element), args, *value)
            }
            (Op::GlobalSet(global, _), [value]) => (Op::GlobalGet(global), &[][..], *value),
            (op, args) if !is_store => (op, args, inst.results[0]),
            _ => return,
        };
        if self.0.len() == MAX_AVAILABLE_LOADS {
            self.0.remove(0);
        }
        self.0.push(AvailableLoad { op, args: get_address_operands(args), region, value });
    }
}
