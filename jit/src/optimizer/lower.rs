//! Lowers a graph to Cranelift's IR. Polls, barriers and roots are inserted here, based on types and
//! liveness, so no earlier pass depends on the collector.
//!
//! Blocks are lowered in reverse postorder. Each instruction's Cranelift source location is the index of a
//! [`CodeSite`], through which the backend finds the stack maps, polls and traps in the machine code.

mod allocation;
mod barrier;
mod bulk_operations;
mod calls;
mod casts;
mod compared_loads;
mod control_flow;
mod floats;
pub mod increments;
mod instructions;
mod operands;
pub mod placeholders;
pub mod polls;
mod rematerialize;
mod roots;
pub mod snippets;
mod trap_positions;

use crate::abi::{Symbol, Trap};
use crate::artifact::{FoldedAllocation, SourcePosition, StackMap, ThrowSite};
use crate::environment::CompilerEnvironment;
use crate::module::Module;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{Block, Graph, Op, Value};
use allocation::ReservedAllocation;
use control_flow::PendingEdge;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{self as clif, InstBuilder, MemFlagsData, StackSlotData, StackSlotKind};
use cranelift_entity::SecondaryMap;
use instructions::PendingNullCheck;
use placeholders::PlaceholderTable;
use roots::{MergePoint, RootTracker};
use rustc_hash::{FxHashMap, FxHashSet};
use snippets::get_notrap_flags;
use stillpoint_gc::WORD_BYTES;

/// The size of a vector register, which is the widest access that lowering emits.
const VECTOR_BYTES: u32 = 16;

/// A *site*: the Wasm position and the role of the instructions that share one Cranelift source location.
#[derive(Clone, Default)]
pub(crate) struct CodeSite {
    pub source_position: SourcePosition,
    pub role: SiteRole,
    /// Whether the site is one load, whose result only the comparison of a branch uses.
    pub is_compared_load: bool,
    /// The site of the closest preceding load in the same block that may fault. Instruction selection may merge
    /// that load into this site's code, so a trap here may belong to the load.
    previous_faulting_load: Option<u32>,
}

#[derive(Clone, Default, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum SiteRole {
    /// Code with none of the other roles.
    #[default]
    Plain,
    /// A call that can collect.
    Call(StackMap),
    /// The branch of a poll.
    Poll,
    /// A branch that may be the back edge of a hot loop, whose head is then aligned.
    BackEdge,
    // The remaining roles are used only in listings.
    Allocation,
    Barrier,
    Cast,
}

/// The side tables from which the backend interprets the machine code.
#[derive(Default)]
pub(crate) struct LoweringTables {
    /// Indexed by source location.
    pub sites: Vec<CodeSite>,
    /// Indexed by the number in Cranelift's `UserExternalName`.
    pub symbols: Vec<Symbol>,
    /// The stack slot in which references are spilled at safepoints. The stack maps describe its words.
    pub root_area: Option<clif::StackSlot>,
    /// The stack slot for the locals and operands that a huge function keeps in memory ([`Op::SpillArea`]), and
    /// the number of its leading words that are always roots.
    pub spill_area: Option<(clif::StackSlot, u32)>,
    pub folded_allocations: Vec<FoldedAllocation>,
    pub throw_sites: Vec<ThrowSite>,
    pub placeholders: PlaceholderTable,
    /// The global value that holds the base address of each linear memory, by the memory's index.
    memory_bases: FxHashMap<u32, clif::GlobalValue>,
}

/// The state of lowering one graph. Throughout this module, a *register* is a Cranelift value, which is a
/// virtual register.
struct Lowerer<'a> {
    environment: &'a CompilerEnvironment,
    module: &'a Module,
    graph: &'a Graph,
    cfg: &'a Cfg,
    cursor: FuncCursor<'a>,
    tables: LoweringTables,
    /// The register of each value that is not a root. A root gets a new register each time it is reloaded.
    values: SecondaryMap<Value, Option<clif::Value>>,
    /// The definitions of constants. They are rematerialized at each use, so they are never spilled.
    constants: SecondaryMap<Value, Option<&'a Op>>,
    /// The constants that [`Self::get_shared_immediate`] has emitted, by type and bits.
    immediates: FxHashMap<(clif::Type, i64), clif::Value>,
    /// The address of the root area, once it has been emitted.
    root_area_address: Option<clif::Value>,
    /// The addresses of the stack slots for [`Op::SaveValue`].
    save_slot_addresses: Vec<clif::Value>,
    roots: RootTracker,
    /// For each block that has not been lowered yet, its incoming forward edges so far.
    pending_edges: SecondaryMap<Block, Vec<PendingEdge>>,
    /// The merge point of each loop header that has been lowered, for its back edges.
    loop_headers: FxHashMap<Block, MergePoint>,
    /// The headers of the loops whose first instruction is aligned.
    aligned_loop_headers: FxHashSet<Block>,
    /// The results of the `min` and `max` operations that are lowered to branches.
    loop_carried_bounds: FxHashSet<Value>,
    external_names: FxHashMap<Symbol, clif::ExternalName>,
    signatures: FxHashMap<clif::Signature, clif::SigRef>,
    imported_functions: FxHashMap<Symbol, clif::FuncRef>,
    /// The source position of the current site.
    source_position: SourcePosition,
    /// Whether the block that is being lowered is cold.
    is_cold: bool,
    /// A null check that the next access through its reference can perform implicitly, by faulting.
    pending_null_check: Option<PendingNullCheck>,
    /// A reference whose next null check has already been performed by the preceding cast.
    hoisted_null_check: Option<Value>,
    /// Memory that has been allocated for later objects in the current block.
    reserved_allocation: Option<ReservedAllocation>,
    /// The objects that were allocated since the last safepoint. They are young, so stores need no barrier.
    fresh_objects: Vec<Value>,
}

/// Lowers `graph` into `function`, which must be empty.
pub(crate) fn lower_graph(
    environment: &CompilerEnvironment,
    module: &Module,
    graph: &Graph,
    cfg: &Cfg,
    function: &mut clif::Function,
) -> LoweringTables {
    debug_assert!(function.layout.entry_block().is_none(), "`function` must be empty");
    let mut constants = SecondaryMap::with_capacity(graph.value_types.len());
    for inst in cfg.reverse_postorder.iter().flat_map(|&block| &graph.blocks[block].insts) {
        if inst.op.is_constant() {
            constants[inst.results[0]] = Some(&inst.op);
        }
    }
    let is_root = |value: Value| {
        environment.options.emit_stack_maps
            && graph.value_types[value].is_traced()
            && constants[value].is_none()
    };
    let mut lowerer = Lowerer {
        roots: RootTracker::new(graph, cfg, is_root),
        environment,
        module,
        loop_carried_bounds: floats::find_loop_carried_bounds(graph, cfg),
        aligned_loop_headers: control_flow::select_aligned_loops(&environment.options, graph, cfg),
        graph,
        cfg,
        cursor: FuncCursor::new(function),
        tables: LoweringTables::default(),
        values: SecondaryMap::with_capacity(graph.value_types.len()),
        constants,
        immediates: FxHashMap::default(),
        root_area_address: None,
        save_slot_addresses: Vec::new(),
        imported_functions: FxHashMap::default(),
        pending_edges: SecondaryMap::new(),
        loop_headers: FxHashMap::default(),
        external_names: FxHashMap::default(),
        signatures: FxHashMap::default(),
        source_position: SourcePosition::default(),
        is_cold: false,
        pending_null_check: None,
        hoisted_null_check: None,
        reserved_allocation: None,
        fresh_objects: Vec::new(),
    };
    for &block in &cfg.reverse_postorder {
        lowerer.lower_block(block);
    }
    lowerer.set_root_area_size();
    assign_alias_region(lowerer.cursor.func);
    lowerer.tables
}

/// Puts every memory access of `function` in one named alias region.
///
/// Cranelift 0.139 loses track of a store without a region where paths merge, and may then remove it as dead
/// although a later iteration of its loop reads it.
fn assign_alias_region(function: &mut clif::Function) {
    let clif::function::FunctionStencil { dfg, layout, .. } = &mut function.stencil;
    let region = dfg.alias_regions.insert(clif::AliasRegionData { user_id: 0, description: "memory".into() });
    for inst in layout.blocks().flat_map(|block| layout.block_insts(block)) {
        let opcode = dfg.insts[inst].opcode();
        if let Some(flags) =
            dfg.insts[inst].memflags_mut().filter(|_| opcode.can_load() || opcode.can_store())
        {
            let flags_with_region = dfg.mem_flags[*flags].with_alias_region(Some(region));
            *flags = dfg.mem_flags.insert_unchecked(flags_with_region);
        }
    }
}

impl<'a> Lowerer<'a> {
    /// Returns the builder for the next instruction, like [`Cursor::ins`].
    fn ins(&mut self) -> clif::InsertBuilder<'_, &mut FuncCursor<'a>> {
        self.cursor.ins()
    }

    /// Starts a new site with `role`, to which the following instructions belong.
    fn begin_site(&mut self, role: SiteRole) {
        self.cursor.set_srcloc(clif::SourceLoc::new(self.tables.sites.len() as u32));
        self.tables.sites.push(CodeSite {
            source_position: self.source_position,
            role,
            ..CodeSite::default()
        });
    }

    fn get_current_role(&self) -> SiteRole {
        self.tables.sites.last().map(|site| site.role.clone()).unwrap_or_default()
    }

    fn set_source_position(&mut self, source_position: SourcePosition) {
        if self.source_position != source_position {
            self.source_position = source_position;
            self.begin_site(SiteRole::Plain);
        }
    }

    /// Runs `emit`, and attributes the traps of its instructions to `source_position`.
    fn with_source_position<T>(
        &mut self,
        source_position: SourcePosition,
        emit: impl FnOnce(&mut Self) -> T,
    ) -> T {
        if source_position == self.source_position {
            return emit(self);
        }
        let role = self.get_current_role();
        let saved_position = std::mem::replace(&mut self.source_position, source_position);
        self.begin_site(role.clone());
        let result = emit(self);
        self.source_position = saved_position;
        self.begin_site(role);
        result
    }

    /// Runs `emit` in a separate site with `role`.
    fn with_site_role<T>(&mut self, role: SiteRole, emit: impl FnOnce(&mut Self) -> T) -> T {
        self.begin_site(role);
        let result = emit(self);
        self.begin_site(SiteRole::Plain);
        result
    }

    /// Appends a new block, which is cold if the block that is being lowered is cold.
    fn create_block(&mut self) -> clif::Block {
        let function = &mut self.cursor.func;
        let block = function.dfg.make_block();
        function.layout.append_block(block);
        if self.is_cold {
            function.layout.set_cold(block);
        }
        block
    }

    fn create_cold_block(&mut self) -> clif::Block {
        let block = self.create_block();
        self.cursor.func.layout.set_cold(block);
        block
    }

    fn switch_to_block(&mut self, block: clif::Block) {
        self.cursor.goto_bottom(block);
    }

    /// Creates a word-aligned stack slot.
    fn create_stack_slot(&mut self, size_bytes: u32) -> clif::StackSlot {
        let slot_data = StackSlotData::new(StackSlotKind::ExplicitSlot, size_bytes, WORD_BYTES.ilog2() as u8);
        self.cursor.func.create_sized_stack_slot(slot_data)
    }

    /// Branches to `target` if `condition` is nonzero, and otherwise continues in a new block.
    fn emit_branch_if(&mut self, condition: clif::Value, target: clif::Block) {
        let branch_on = true;
        snippets::emit_branch_if(&mut self.cursor, condition, branch_on, target);
    }

    /// Branches to `target` if `condition` is zero, and otherwise continues in a new block.
    fn emit_branch_unless(&mut self, condition: clif::Value, target: clif::Block) {
        let branch_on = false;
        snippets::emit_branch_if(&mut self.cursor, condition, branch_on, target);
    }

    /// Prevents Cranelift's optimizer from moving, merging or removing memory accesses across this point.
    fn emit_sequence_point(&mut self) {
        self.ins().sequence_point();
    }
}

/// Returns the flags for a memory access that raises `trap` if it faults.
fn get_faulting_flags(trap: Trap) -> MemFlagsData {
    MemFlagsData::new().with_trap_code(Some(trap.to_trap_code()))
}

/// Returns the flags for an access that cannot fault, and that Cranelift must emit exactly as written.
fn get_volatile_flags() -> MemFlagsData {
    get_notrap_flags().with_volatile(true)
}
