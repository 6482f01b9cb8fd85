//! The options that compiled code depends on.

use strum::{Display, EnumString, VariantArray, VariantNames};

/// How a safepoint poll detects that its thread must stop. The *poll word* is a per-thread word that each
/// poll reads. If a poll's load faults, the signal handler enters the safepoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum PollKind {
    /// A poll loads from the address in the thread's poll word. A stop request points that word at a
    /// protected page.
    #[default]
    Page,
    /// A poll loads from the address in the poll word. For all threads, that address is in one shared page. A
    /// stop request protects that page.
    Mprotect,
    /// A poll branches on the poll word. A stop request sets that word to zero.
    Flag,
    /// No polls are emitted.
    None,
}

/// The tiering policy. Under every policy, a function is compiled when it is first called.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Tier {
    /// Baseline (unoptimized) code collects feedback, and hot functions are optimized on another thread.
    #[default]
    Adaptive,
    /// Baseline code only, except for functions with instructions that only the optimizer implements.
    Baseline,
    /// Optimized code only, without feedback. The machine code is the same in every run.
    Optimized,
    /// Tests the compiler. Like `Adaptive`, but code becomes hot almost at once, and threads wait for its
    /// optimization.
    Stress,
}

/// Large enough for the feedback to be representative, and for tier-up calls to cost little.
const ADAPTIVE_TIERING_BUDGET: i32 = 1000;
/// Small enough for short tests to reach optimized code, with a little feedback.
const STRESS_TIERING_BUDGET: i32 = 3;

impl Tier {
    /// Returns the tiering budget: the number of calls or loop iterations between two *tier-up calls*, in
    /// which baseline code tells the runtime that it is hot. Returns `None` if this policy never tiers up.
    pub fn get_tiering_budget(self) -> Option<i32> {
        match self {
            Self::Adaptive => Some(ADAPTIVE_TIERING_BUDGET),
            Self::Stress => Some(STRESS_TIERING_BUDGET),
            Self::Baseline | Self::Optimized => None,
        }
    }
}

/// An optimization that can be disabled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Optimization {
    /// On-stack replacement: moves a running loop into optimized code.
    Osr,
    /// Replaces calls with their callees' bodies.
    Inlining,
    /// Omits a callee's rare paths from its inlined copy.
    Outlining,
    /// Compares an indirect call's target with its frequent targets, so that those can be inlined.
    Speculation,
    /// Returns to baseline code and optimizes again if optimized code often makes calls that the feedback
    /// predicted to be rare.
    Recompilation,
    /// Class hierarchy and constant-field analysis of the whole module.
    Census,
    /// Stores an immutable field once for each class, and not in every object, if all allocations give it a
    /// constant.
    ConstantFields,
    /// Folds constants, and removes the casts, checks and branches whose outcome is known.
    Simplification,
    /// Reuses the value that was last read from or written to a field, an element or a global.
    LoadElimination,
    /// Duplicates a block for each predecessor that determines its branch.
    JumpThreading,
    /// Duplicates code for the rare paths that would merge a new object with another value, so that the merge
    /// does not force the object to be allocated.
    Splitting,
    /// Runs at compile time a loop that depends only on constants.
    ConstantLoops,
    /// Replaces the new objects that meet at a merge with one that is allocated after it.
    AllocationMerging,
    /// Keeps an object's fields in registers until the object escapes.
    EscapeAnalysis,
    /// Replaces a `br_table` with a lookup table or with comparisons.
    Switches,
    /// Replaces a short branch that goes both ways with selects.
    IfConversion,
    /// Replaces a loop that has a small, constant trip count with copies of its body.
    FullUnrolling,
    /// Runs a hot inner loop in bounded strips, which have no polls, no invariant loads and no rare paths.
    StripMining,
    /// Removes from a strip the bounds checks of its induction variables.
    RangeCheckElimination,
    /// Peels a loop's first iteration, which removes invariant loads and checks from the loop.
    Peeling,
    /// Hoists a loop-invariant branch, which then selects one of two copies of the loop.
    Unswitching,
    /// Repeats the body of a short strip.
    Unrolling,
    /// Moves a loop's exit test from its top to its bottom.
    Rotation,
    /// Aligns the first instruction of a hot inner loop.
    Alignment,
    /// Saves values around an infrequent call, so that they keep their registers on the other paths.
    CallSpills,
    /// Computes arithmetic on loaded values in program order, where a delay would need more registers.
    Scheduling,
    /// Makes the likelier successor of a branch fall through, and moves cold blocks out of line.
    Layout,
    /// Merges the TLAB limit checks of adjacent allocations into one.
    AllocationFolding,
    /// Omits the write barrier for a store into an object that has just been allocated.
    BarrierElision,
}

/// The options that compiled code depends on.
#[derive(Clone, Debug, Default)]
pub struct CompilerOptions {
    /// Whether references are spilled around calls and described by stack maps.
    pub emit_stack_maps: bool,
    /// Whether to record the registers and stack words that are live at each call, for the retention audit. It
    /// does not change the code.
    pub record_liveness: bool,
    /// Whether to record every instruction's source position, for the profiler. It does not change the code.
    pub record_source_positions: bool,
    /// Whether baseline code calls the runtime after each allocation and each store of a reference, for a replay.
    pub record_steps: bool,
    /// The form of safepoint polls.
    pub poll_kind: PollKind,
    /// If set, a counted loop (an innermost loop without calls that steps a counter toward an invariant
    /// limit) in optimized code polls once in this many iterations. With 0 it never polls. By default, a hot
    /// loop polls about once a microsecond.
    pub strip_length: Option<u32>,
    /// The tiering policy.
    pub tier: Tier,
    /// The optimizations that are disabled.
    pub disabled_optimizations: Vec<Optimization>,
    /// The maximum size of any linear memory, a multiple of the Wasm page size.
    pub max_memory_bytes: u64,
    /// Whether the runtime denies the host access to the references in an exception's payload. Whole-module
    /// analysis may then assume that a module's exceptions expose none of its objects.
    pub has_opaque_exceptions: bool,
}

impl CompilerOptions {
    pub(crate) fn is_enabled(&self, optimization: Optimization) -> bool {
        !self.disabled_optimizations.contains(&optimization)
    }
}
