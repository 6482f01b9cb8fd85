//! Tracks the location of each live reference: a register, its slot in the frame's root area, or both.
//!
//! The collector reads and updates only slots. Every live reference is therefore spilled before a call that
//! can collect, and every register is stale after it. A reference is spilled only if it is not yet in its
//! slot, and is reloaded only when it is used. A slow path spills and reloads on its own cold edge, and
//! restores the fast path's root locations before it rejoins that path.
//!
//! Slots are assigned on demand, by linear scan: two values share a slot if their live ranges are disjoint. A
//! *position* numbers the instructions and terminators of all blocks, in reverse postorder. A *register* is a
//! Cranelift SSA value, unless it is called a machine register.

use super::{Lowerer, SiteRole, get_notrap_flags};
use crate::artifact::StackMap;
use crate::optimizer::ir::cfg::{Cfg, LoopForest};
use crate::optimizer::ir::{Block, BlockData, Graph, Value, liveness};
use crate::optimizer::passes::call_spills;
use cranelift_codegen::ir::{self as clif, BlockArg, InstBuilder, types};
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use stillpoint_gc::WORD_BYTES;

/// The maximum number of roots that stay in registers across a slow path. More could not all be in machine
/// registers, so the others are spilled on the fast path.
const MAX_REGISTER_ROOTS: usize = 12;
/// The same limit for a function so large that it keeps locals and operands in memory (`Op::SpillArea`). Code
/// size matters more there, and each root in a register adds a spill and a reload to every slow path.
const MAX_REGISTER_ROOTS_FOR_CODE_SIZE: usize = 2;
/// The `last_use_in_block` of a value that the terminator uses, or that is live out of the block.
const LIVE_AT_BLOCK_END: u32 = u32::MAX;

/// Whether the operands of the instruction that is being lowered are still needed after its safepoint.
#[derive(Clone, Copy)]
pub(super) enum OperandLiveness {
    Live,
    /// The operands are dead, unless a later instruction uses them.
    Dead,
}

/// The current locations of one live reference.
#[derive(Clone, Copy)]
pub(super) struct RootLocation {
    value: Value,
    /// `None` if the reference must be reloaded from its slot before it is used.
    register: Option<clif::Value>,
    is_in_slot: bool,
}

/// The state of one root at a merge point.
#[derive(Clone, Copy)]
pub(super) struct MergedRoot {
    location: RootLocation,
    /// Whether the root's register is a parameter of the merge block.
    is_block_param: bool,
}

/// A Cranelift block at which paths merge, and the root locations that each path must establish.
#[derive(Clone)]
pub(super) struct MergePoint {
    pub block: clif::Block,
    roots: Vec<MergedRoot>,
    /// The parameters of `block` that precede those of `roots`.
    pub params: SmallVec<clif::Value, 2>,
}

#[derive(Clone, Copy, Default)]
struct LiveRange {
    /// Whether stack maps must list the value: they are enabled, and it is a non-constant traced reference.
    is_root: bool,
    start_position: u32,
    end_position: u32,
    /// The position of the value's last use in the current block, or [`LIVE_AT_BLOCK_END`].
    last_use_in_block: u32,
    /// The index of the value's word in the root area, once it has one.
    slot: Option<u32>,
}

pub(super) struct RootTracker {
    /// For each block, the roots that are live on entry, in ascending order.
    live_in: SecondaryMap<Block, Vec<Value>>,
    live_ranges: SecondaryMap<Value, LiveRange>,
    /// For each slot, the last position at which it is occupied.
    slot_end_positions: Vec<u32>,
    /// For each loop's header, whether the loop makes calls frequently.
    has_frequent_calls: SecondaryMap<Block, bool>,
    /// The headers of the loops that contain another loop.
    outer_loops: FxHashSet<Block>,
    /// The pairs of a loop's header and a root that the loop uses on a hot path.
    loop_uses: FxHashSet<(Block, Value)>,
    /// The maximum number of roots that stay in registers across a slow path.
    max_register_roots: usize,
    /// The position of the instruction that is being lowered.
    pub position: u32,
    /// The locations of the roots that are live at `position`.
    pub live_roots: Vec<RootLocation>,
}

impl RootTracker {
    pub fn new(graph: &Graph, cfg: &Cfg, is_root: impl Fn(Value) -> bool) -> Self {
        let mut live_ranges = SecondaryMap::<Value, LiveRange>::with_capacity(graph.value_types.len());
        for value in cfg.reverse_postorder.iter().flat_map(|&block| graph.blocks[block].iter_definitions()) {
            live_ranges[value].is_root = is_root(value);
        }
        let live_in = liveness::compute_live_in(graph, cfg, |value| live_ranges[value].is_root);
        let max_register_roots =
            if graph.has_spill_area() { MAX_REGISTER_ROOTS_FOR_CODE_SIZE } else { MAX_REGISTER_ROOTS };
        let mut tracker = Self {
            live_in,
            live_ranges,
            slot_end_positions: Vec::new(),
            has_frequent_calls: SecondaryMap::new(),
            outer_loops: FxHashSet::default(),
            loop_uses: FxHashSet::default(),
            max_register_roots,
            position: 0,
            live_roots: Vec::new(),
        };
        tracker.compute_live_ranges(graph, cfg);
        tracker.analyze_loops(graph, cfg);
        tracker
    }

    /// Sets the start and the end position of each value.
    fn compute_live_ranges(&mut self, graph: &Graph, cfg: &Cfg) {
        let mut position = 0;
        for &block in &cfg.reverse_postorder {
            let block_data = &graph.blocks[block];
            for &param in &block_data.params {
                self.live_ranges[param].start_position = position;
            }
            for inst in &block_data.insts {
                position += 1;
                for &arg in &inst.args {
                    self.live_ranges[arg].end_position = position;
                }
                for &result in &inst.results {
                    self.live_ranges[result].start_position = position;
                }
            }
            position += 1;
            for value in iter_live_at_end(block_data, &self.live_in) {
                self.live_ranges[value].end_position = position;
            }
        }
    }

    /// Fills `has_frequent_calls`, `outer_loops` and `loop_uses`.
    fn analyze_loops(&mut self, graph: &Graph, cfg: &Cfg) {
        let loops = LoopForest::new(cfg);
        self.has_frequent_calls = call_spills::classify_call_frequencies(graph, cfg, &loops);
        self.outer_loops.extend(loops.parent_header.values().flatten());
        for &block in &cfg.reverse_postorder {
            let block_data = &graph.blocks[block];
            if block_data.is_cold || loops.innermost_header[block].is_none() {
                continue;
            }
            // Each walk stops at the first loop that is already recorded, since the loops around it are too.
            for value in block_data.iter_uses().filter(|&value| self.live_ranges[value].is_root) {
                for header in loops.iter_enclosing_loops(block) {
                    if !self.loop_uses.insert((header, value)) {
                        break;
                    }
                }
            }
        }
    }

    /// Returns whether the function or the loop that begins at `header` makes calls frequently.
    pub fn has_frequent_calls(&self, header: Block) -> bool {
        self.has_frequent_calls[header]
    }

    pub fn is_root(&self, value: Value) -> bool {
        self.live_ranges[value].is_root
    }

    pub fn define_root(&mut self, value: Value, register: clif::Value) {
        debug_assert!(self.is_root(value), "{value} is not a root");
        self.live_roots.push(RootLocation { value, register: Some(register), is_in_slot: false });
    }

    /// Records the last use of each root in `block`, which starts at the current position.
    pub fn begin_block(&mut self, graph: &Graph, block: Block) {
        let block_data = &graph.blocks[block];
        for value in self.live_roots.iter().map(|root| root.value).chain(block_data.iter_definitions()) {
            self.live_ranges[value].last_use_in_block = 0;
        }
        for (inst, position) in block_data.insts.iter().zip(self.position + 1..) {
            for &arg in &inst.args {
                self.live_ranges[arg].last_use_in_block = position;
            }
        }
        for value in iter_live_at_end(block_data, &self.live_in) {
            self.live_ranges[value].last_use_in_block = LIVE_AT_BLOCK_END;
        }
    }

    /// Returns whether the branch that ends `block_data` is the only use of its `condition`. `condition` must
    /// be the result of the block's last instruction, which must be the current one.
    pub fn is_used_only_by_terminator(&self, condition: Value, block_data: &BlockData) -> bool {
        debug_assert!(
            block_data.insts.last().is_some_and(|inst| inst.results.contains(&condition)),
            "{condition} is not a result of the block's last instruction"
        );
        let terminator_position = self.position + 1;
        self.live_ranges[condition].end_position == terminator_position
            && block_data.terminator.iter_uses().filter(|&value| value == condition).count() == 1
    }

    /// Removes the roots that no later instruction uses. `operand_liveness` applies to the current
    /// instruction's operands.
    pub fn remove_dead_roots(&mut self, operand_liveness: OperandLiveness) {
        let min_use_position = match operand_liveness {
            OperandLiveness::Live => self.position,
            OperandLiveness::Dead => self.position + 1,
        };
        self.live_roots.retain(|root| self.live_ranges[root.value].last_use_in_block >= min_use_position);
    }

    /// Returns the current locations of the roots that are live on an edge to `target` with `args`.
    pub fn collect_edge_roots(&self, target: Block, args: &[Value]) -> Vec<RootLocation> {
        let is_live =
            |value: Value| self.live_in[target].binary_search(&value).is_ok() || args.contains(&value);
        self.live_roots.iter().copied().filter(|root| is_live(root.value)).collect()
    }

    fn find_root_index(roots: &[RootLocation], value: Value) -> usize {
        roots.iter().rposition(|root| root.value == value).expect("a value that is used is live")
    }

    /// Returns the slot of `value`. On first use, assigns a slot that is free throughout its live range.
    fn get_or_assign_slot(&mut self, value: Value) -> u32 {
        let LiveRange { start_position, end_position, slot, .. } = self.live_ranges[value];
        if let Some(slot) = slot {
            return slot;
        }
        let occupied_until = end_position.max(start_position);
        let slot = match self.slot_end_positions.iter().position(|&slot_end| slot_end < start_position) {
            Some(free_slot) => {
                self.slot_end_positions[free_slot] = occupied_until;
                free_slot as u32
            }
            None => {
                self.slot_end_positions.push(occupied_until);
                self.slot_end_positions.len() as u32 - 1
            }
        };
        self.live_ranges[value].slot = Some(slot);
        slot
    }

    /// Chooses the location of each root on entry to `block`, so as to minimize the spills and reloads on the
    /// likely edges. `all_states` are the root locations on every forward edge, and `likely_states` those on
    /// the edges that are not cold, or on all if every edge is cold.
    pub fn plan_merge(
        &self,
        block: Block,
        is_loop_header: bool,
        likely_states: &[&[RootLocation]],
        all_states: &[&[RootLocation]],
    ) -> Vec<MergedRoot> {
        let plan_root = |&value: &Value| {
            let find_location = |state: &&[RootLocation]| state[Self::find_root_index(state, value)];
            let is_always_spilled = likely_states.iter().map(find_location).all(|root| root.is_in_slot);
            let is_in_register = if is_loop_header {
                // A call in the loop would make the register stale in each iteration.
                !self.has_frequent_calls[block] && self.loop_uses.contains(&(block, value))
            } else {
                !is_always_spilled
                    || likely_states.iter().map(find_location).all(|root| root.register.is_some())
            };
            // A spill before an outer loop saves one before each inner loop, and one at each call.
            let is_in_slot = is_always_spilled || !is_in_register || self.outer_loops.contains(&block);

            // A root needs no block parameter if every edge has it in the same register. The back edges of a
            // loop are not known yet.
            let first_register = find_location(&all_states[0]).register;
            let has_common_register = !is_loop_header
                && first_register.is_some()
                && all_states.iter().map(find_location).all(|root| root.register == first_register);
            let register = if is_in_register && has_common_register { first_register } else { None };
            MergedRoot {
                location: RootLocation { value, register, is_in_slot },
                is_block_param: is_in_register && !has_common_register,
            }
        };
        self.live_in[block].iter().map(plan_root).collect()
    }
}

/// Returns the values that the terminator of `block_data` uses, and the roots that are live into its
/// successors.
fn iter_live_at_end(
    block_data: &BlockData,
    live_in: &SecondaryMap<Block, Vec<Value>>,
) -> impl Iterator<Item = Value> {
    let live_out = block_data.terminator.edges.iter().flat_map(|edge| &live_in[edge.target]).copied();
    block_data.terminator.iter_uses().chain(live_out)
}

impl Lowerer<'_> {
    /// Returns the address of the root area, which is created on first use.
    fn get_root_area_address(&mut self) -> clif::Value {
        if let Some(address) = self.root_area_address {
            return address;
        }
        // The size is set by `set_root_area_size`, once all slots have been assigned.
        let root_area = self.create_stack_slot(0);
        let address = self.emit_at_entry(|cursor| cursor.ins().stack_addr(types::I64, root_area, 0));
        self.tables.root_area = Some(root_area);
        self.root_area_address = Some(address);
        address
    }

    /// Returns the base address and the offset of the slot of `value`.
    fn get_root_slot_address(&mut self, value: Value) -> (clif::Value, i32) {
        let base = self.get_root_area_address();
        let offset = self.roots.get_or_assign_slot(value) as usize * WORD_BYTES;
        (base, offset as i32)
    }

    pub(super) fn set_root_area_size(&mut self) {
        if let Some(root_area) = self.tables.root_area {
            let size_bytes = self.roots.slot_end_positions.len() * WORD_BYTES;
            self.cursor.func.sized_stack_slots[root_area].size = size_bytes as u32;
        }
    }

    /// Returns the register of the root `value`, and reloads it from its slot if necessary.
    pub(super) fn ensure_root_in_register(&mut self, value: Value) -> clif::Value {
        let index = RootTracker::find_root_index(&self.roots.live_roots, value);
        if let Some(register) = self.roots.live_roots[index].register {
            return register;
        }
        debug_assert!(
            self.roots.live_roots[index].is_in_slot,
            "{value} is in neither a register nor its slot"
        );
        let (base, offset) = self.get_root_slot_address(value);
        let register = self.ins().load(types::I64, get_notrap_flags(), base, offset);
        self.roots.live_roots[index].register = Some(register);
        register
    }

    /// Stores the root at `index` of `live_roots` in its slot, unless it is already there.
    fn spill_root(&mut self, index: usize) {
        let root = self.roots.live_roots[index];
        if !root.is_in_slot
            && let Some(register) = root.register
        {
            let (base, offset) = self.get_root_slot_address(root.value);
            self.ins().store(get_notrap_flags(), register, base, offset);
            self.roots.live_roots[index].is_in_slot = true;
        }
    }

    /// Spills the root at `index` of `live_roots`, and discards its register.
    fn evict_root(&mut self, index: usize) {
        self.spill_root(index);
        self.roots.live_roots[index].register = None;
    }

    /// Spills every live root, and records the stack map for a call that can collect. That call must be the
    /// next instruction.
    pub(super) fn begin_safepoint(&mut self) {
        let mut stack_map = StackMap::default();
        for index in 0..self.roots.live_roots.len() {
            self.evict_root(index);
            let value = self.roots.live_roots[index].value;
            stack_map.insert(self.roots.get_or_assign_slot(value));
        }
        self.fresh_objects.clear();
        self.begin_site(SiteRole::Call(stack_map));
    }

    /// Creates a merge block with parameters of `param_types`, followed by one for each of `roots` that needs
    /// it.
    pub(super) fn create_merge_point(
        &mut self,
        mut roots: Vec<MergedRoot>,
        param_types: &[clif::Type],
    ) -> MergePoint {
        let block = self.create_block();
        let dfg = &mut self.cursor.func.dfg;
        let params = param_types.iter().map(|&ty| dfg.append_block_param(block, ty)).collect();
        for root in roots.iter_mut().filter(|root| root.is_block_param) {
            root.location.register = Some(dfg.append_block_param(block, types::I64));
        }
        MergePoint { block, roots, params }
    }

    /// Creates the merge point at which a slow path that can collect rejoins the fast path, with the current
    /// root locations.
    pub(super) fn create_slow_path_merge(
        &mut self,
        operand_liveness: OperandLiveness,
        param_types: &[clif::Type],
    ) -> MergePoint {
        self.roots.remove_dead_roots(operand_liveness);
        // The roots at the end of `live_roots`, which were defined last, keep their registers.
        let mut register_count = 0;
        for index in (0..self.roots.live_roots.len()).rev() {
            register_count += usize::from(self.roots.live_roots[index].register.is_some());
            if register_count > self.roots.max_register_roots {
                self.evict_root(index);
            }
        }
        let to_merged_root =
            |&location: &RootLocation| MergedRoot { location, is_block_param: location.register.is_some() };
        let roots = self.roots.live_roots.iter().map(to_merged_root).collect();
        self.create_merge_point(roots, param_types)
    }

    /// Emits the spills and reloads that `merge` requires. Returns the arguments for a branch to it: `args`,
    /// followed by the roots that are block parameters.
    pub(super) fn reconcile_roots(
        &mut self,
        merge: &MergePoint,
        args: &[clif::Value],
    ) -> SmallVec<BlockArg, 8> {
        let mut block_args: SmallVec<_, _> = args.iter().map(|&arg| arg.into()).collect();
        for (merge_index, &MergedRoot { location, is_block_param }) in merge.roots.iter().enumerate() {
            if location.is_in_slot {
                // The two lists are usually in the same order, which avoids the search.
                let live_roots = &self.roots.live_roots;
                let index = match live_roots.get(merge_index) {
                    Some(root) if root.value == location.value => merge_index,
                    _ => RootTracker::find_root_index(live_roots, location.value),
                };
                self.spill_root(index);
            }
            if is_block_param {
                block_args.push(self.ensure_root_in_register(location.value).into());
            }
        }
        block_args
    }

    pub(super) fn jump_to_merge(&mut self, merge: &MergePoint, args: &[clif::Value]) {
        let block_args = self.reconcile_roots(merge, args);
        self.ins().jump(merge.block, &block_args);
    }

    /// Continues lowering in the block of `merge`, with its root locations.
    pub(super) fn switch_to_merge(&mut self, merge: &MergePoint) {
        self.switch_to_block(merge.block);
        self.roots.live_roots = merge.roots.iter().map(|root| root.location).collect();
    }
}
