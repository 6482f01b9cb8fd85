//! The optimization passes, and their order. They do the work that depends on objects, types and calls, and
//! leave arithmetic, instruction selection and register allocation to Cranelift.
//!
//! 1. Inline the profitable calls, simplify, and repeat with the calls that this exposes. Split off the rare
//!    paths that would force a new object to escape. Add a speculation failure counter to each
//!    remaining call on a path that has never run.
//! 2. Alternate jump threading and escape analysis, since each enables the other.
//! 3. Replace switches and short branches with lookup tables, comparisons and selects.
//! 4. Strip-mine, peel, unswitch and rotate the inner loops.
//! 5. Remove the invalidation exits of loops that have no failure counter, bound the strips, and mark the blocks
//!    that rarely run as cold. Insert *anchors*, which stop Cranelift from delaying arithmetic.

mod allocation_merging;
mod anchors;
pub(crate) mod block_frequency;
pub(crate) mod call_spills;
mod constant_loops;
mod escape_analysis;
mod extended_splitting;
mod full_unrolling;
mod if_conversion;
mod induction;
mod inlinee_cache;
mod inlining;
pub(crate) mod invalidation;
mod jump_threading;
mod load_elimination;
mod loop_peeling;
mod loop_rotation;
mod loop_unswitching;
mod loops;
mod outlining;
mod partial_evaluation;
mod simplify;
mod speculation;
mod strip_mining;
mod switches;

use crate::artifact::CompilationUnit;
use crate::feedback::ModuleFeedback;
use crate::module::Module;
use crate::optimizer::constant_fields::ConstantFieldAnalysis;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::verifier::debug_verify_graph;
use crate::optimizer::ir::{Graph, cleanup};
use crate::options::{CompilerOptions, Optimization};
use crate::types::TypeRegistry;
use inlinee_cache::InlineeCache;
pub(crate) use inlinee_cache::InlineeMap;
use inlining::Inliner;

/// Bounds compile time. Each round of inlining considers the calls that the previous round exposed.
const MAX_INLINING_ROUNDS: usize = 8;
/// Bounds compile time. Each round of escape analysis removes one level of nested objects.
const MAX_ESCAPE_ANALYSIS_ROUNDS: usize = 3;
/// Bounds compile time. Each round of full unrolling removes one level of nested loops.
const MAX_FULL_UNROLLING_ROUNDS: usize = 2;
/// Bounds code growth. Each round of unswitching duplicates one loop.
const MAX_UNSWITCHING_ROUNDS: usize = 6;
/// A unit with a larger estimated size skips steps 1 to 4, except that its small callees are inlined and it is
/// simplified. Several passes cost up to the number of live objects times the code size, and duplicated code
/// makes more work for the register allocator, which is superlinear too.
const MAX_OPTIMIZED_GRAPH_SIZE: usize = 30_000;

/// The inputs that every pass can read.
#[derive(Clone, Copy)]
pub(crate) struct CompilationContext<'a> {
    pub module: &'a Module,
    pub feedback: &'a ModuleFeedback,
    /// The graphs of callees, prepared for inlining.
    pub inlinee_map: &'a InlineeMap,
    pub registry: &'a TypeRegistry,
    pub options: &'a CompilerOptions,
    pub constant_fields: &'a ConstantFieldAnalysis,
    /// Whether the code may be invalidated and recompiled if its speculations keep failing.
    pub counts_speculation_failures: bool,
}

impl CompilationContext<'_> {
    /// Runs the simplifier, if it is enabled, and removes dead code.
    fn simplify_graph(self, graph: &mut Graph) {
        let aliases = if self.options.is_enabled(Optimization::Simplification) {
            simplify::simplify_graph(self, graph)
        } else {
            cleanup::ValueAliases::default()
        };
        cleanup::clean_up_graph(graph, aliases);
        debug_verify_graph(graph, Optimization::Simplification);
    }

    /// Runs `pass` if `optimization` is enabled, and simplifies the result. Returns whether `graph` changed.
    fn run_pass(
        self,
        graph: &mut Graph,
        optimization: Optimization,
        pass: impl FnOnce(&mut Graph) -> bool,
    ) -> bool {
        let has_changed = self.options.is_enabled(optimization) && pass(graph);
        if has_changed {
            debug_verify_graph(graph, optimization);
            self.simplify_graph(graph);
        }
        has_changed
    }

    /// Runs a `pass` that is not followed by simplification, and verifies its result under `name`.
    fn run_plain_pass(graph: &mut Graph, name: &str, pass: impl FnOnce(&mut Graph)) {
        pass(graph);
        debug_verify_graph(graph, name);
    }

    /// Runs all enabled passes on the `graph` of `unit`.
    pub fn optimize_graph(self, graph: &mut Graph, unit: CompilationUnit) {
        let is_too_large = inlining::estimate_graph_size(graph, &Cfg::new(graph)) > MAX_OPTIMIZED_GRAPH_SIZE;
        if is_too_large {
            Self::run_plain_pass(graph, "inline_small_calls", |graph| {
                InlineeCache::new(self).inline_small_calls(graph)
            });
            self.simplify_graph(graph);
        } else {
            self.run_inlining_passes(graph, unit);
            self.run_pass(graph, Optimization::ConstantLoops, |graph| {
                constant_loops::fold_constant_loops(self, graph)
            });
            self.run_escape_analysis_passes(graph);
            self.run_pass(graph, Optimization::Switches, switches::lower_switches);
            self.run_pass(graph, Optimization::IfConversion, if_conversion::convert_branches);
            self.run_loop_passes(graph);
        }
        self.run_pass(graph, Optimization::Recompilation, invalidation::remove_unneeded_exits);
        Self::run_plain_pass(graph, "bound_strips", |graph| strip_mining::bound_strips(self.options, graph));
        if self.options.is_enabled(Optimization::Layout) {
            Self::run_plain_pass(graph, "mark_cold_blocks", block_frequency::mark_cold_blocks);
        }
        if self.options.is_enabled(Optimization::CallSpills) && !is_too_large {
            Self::run_plain_pass(graph, "spill_around_infrequent_calls", |graph| {
                call_spills::spill_around_infrequent_calls(self.options, graph)
            });
        }
        Self::run_plain_pass(graph, "insert_anchors", |graph| anchors::insert_anchors(self.options, graph));
    }

    fn run_inlining_passes(self, graph: &mut Graph, unit: CompilationUnit) {
        let mut inliner = Inliner::new(self, graph, unit);
        self.simplify_graph(graph);
        for _ in 0..MAX_INLINING_ROUNDS {
            let has_split = self.run_pass(graph, Optimization::Splitting, |graph| {
                extended_splitting::split_rare_paths(self, graph)
            });
            let has_inlined = self.run_pass(graph, Optimization::Inlining, |graph| inliner.run_round(graph));
            if !has_split && !has_inlined {
                break;
            }
        }
        Self::run_plain_pass(graph, "insert_failure_counters", |graph| {
            invalidation::insert_failure_counters(self, graph)
        });
        self.run_pass(graph, Optimization::Recompilation, invalidation::remove_unneeded_exits);
    }

    fn run_escape_analysis_passes(self, graph: &mut Graph) {
        for _ in 0..MAX_ESCAPE_ANALYSIS_ROUNDS {
            let has_threaded =
                self.run_pass(graph, Optimization::JumpThreading, jump_threading::thread_jumps);
            let has_merged = self.run_pass(graph, Optimization::AllocationMerging, |graph| {
                allocation_merging::merge_allocations(self.registry, graph)
            });
            let has_virtualized = self.run_pass(graph, Optimization::EscapeAnalysis, |graph| {
                escape_analysis::virtualize_allocations(self.registry, graph)
            });
            if !has_threaded && !has_merged && !has_virtualized {
                break;
            }
        }
    }

    fn run_loop_passes(self, graph: &mut Graph) {
        for _ in 0..MAX_FULL_UNROLLING_ROUNDS {
            if !self.run_pass(graph, Optimization::FullUnrolling, full_unrolling::unroll_constant_loops) {
                break;
            }
        }
        if self.run_pass(graph, Optimization::StripMining, |graph| strip_mining::form_strips(self, graph)) {
            self.run_pass(graph, Optimization::Recompilation, invalidation::remove_unneeded_exits);
            // A strip is entered with the objects that its checked iteration has allocated.
            if self.run_pass(graph, Optimization::AllocationMerging, |graph| {
                allocation_merging::merge_allocations(self.registry, graph)
            }) {
                self.run_pass(graph, Optimization::EscapeAnalysis, |graph| {
                    escape_analysis::virtualize_allocations(self.registry, graph)
                });
            }
        }
        let peel_loops = |graph: &mut Graph| loop_peeling::peel_loops(self, graph);
        self.run_pass(graph, Optimization::Peeling, peel_loops);

        let mut has_unswitched = false;
        for _ in 0..MAX_UNSWITCHING_ROUNDS {
            if !self.run_pass(graph, Optimization::Unswitching, loop_unswitching::unswitch_hottest_loop) {
                break;
            }
            has_unswitched = true;
        }
        if has_unswitched {
            self.run_pass(graph, Optimization::Peeling, peel_loops);
        }
        self.run_pass(graph, Optimization::Rotation, loop_rotation::rotate_loops);
    }
}
