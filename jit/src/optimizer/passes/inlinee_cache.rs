//! A cache of callee graphs that are prepared for inlining.
//!
//! Preparation is bottom-up: the small callees of a function are inlined into it, and the result is
//! simplified, so that an inlinee's size is the real cost of inlining it. There are three size classes:
//!
//! - A *trivial* inlinee is always inlined.
//! - A *small* inlinee is inlined at hot call sites, within a size budget for each caller.
//! - Any other inlinee is subject to the cost model in [`super::inlining`].

use super::inlining::{self, IrCallSite};
use super::{CompilationContext, block_frequency, jump_threading, outlining};
use crate::feedback::FunctionFeedback;
use crate::optimizer::ir::cfg::Cfg;
use crate::optimizer::ir::{Block, Callee, Graph};
use crate::optimizer::translate::translate_function;
use crate::options::Optimization;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// A function with more bytecode is not translated to find out whether it is trivial.
const MAX_TRIVIAL_BYTECODE_BYTES: usize = 64;
/// A function with more bytecode is not translated to find out whether it is small.
const MAX_SMALL_BYTECODE_BYTES: usize = 400;
/// A function with more bytecode is never considered for inlining.
const MAX_INLINEE_BYTECODE_BYTES: usize = 3000;
/// The maximum estimated size of a trivial inlinee: straight-line code that is hardly larger than a call.
const MAX_TRIVIAL_INLINEE_SIZE: usize = 12;
/// The maximum estimated size of a small inlinee.
const MAX_SMALL_INLINEE_SIZE: usize = 40;
/// A call site is hot if its frequency exceeds this fraction of the caller's invocations.
const MIN_HOT_CALL_FRACTION: f32 = 0.05;
/// The total size that small inlinees may add to one caller, however many calls it makes.
const SMALL_INLINEE_SIZE_BUDGET: usize = 4000;
/// Bounds the recursion of preparing an inlinee while its caller is being prepared.
const MAX_INLINING_DEPTH: usize = 6;

/// The prepared graph of a callee.
pub(crate) struct Inlinee {
    pub(super) graph: Graph,
    /// The reachable blocks, in reverse postorder.
    pub(super) blocks: Vec<Block>,
    /// The estimated size of `blocks`, in machine instructions.
    pub(super) size: usize,
    is_trivial: bool,
    /// The invocation count in the function's feedback when the graph was prepared.
    invocation_count: u32,
}

/// A module's inlinees, keyed by the function's index.
pub(crate) type InlineeMap = Mutex<FxHashMap<u32, Arc<Inlinee>>>;

/// One compilation's view of the [`InlineeMap`]. It prepares inlinees on demand.
pub(super) struct InlineeCache<'a> {
    context: CompilationContext<'a>,
    /// The stack of functions that are being prepared. A call to one of them is not inlined.
    pending_functions: Vec<u32>,
}

impl<'a> InlineeCache<'a> {
    pub fn new(context: CompilationContext<'a>) -> Self {
        Self { context, pending_functions: Vec::new() }
    }

    /// Returns the prepared graph of `function`, or `None` if it cannot be inlined.
    pub fn get_inlinee(&mut self, function: u32) -> Option<Arc<Inlinee>> {
        self.get_inlinee_within(function, MAX_INLINEE_BYTECODE_BYTES)
    }

    /// Like [`Self::get_inlinee`], but returns `None` if `function` is longer than `max_bytecode_bytes`.
    fn get_inlinee_within(&mut self, function: u32, max_bytecode_bytes: usize) -> Option<Arc<Inlinee>> {
        let CompilationContext { module, feedback, inlinee_map, .. } = self.context;
        let (_, body_range) = &module.functions[function as usize];
        let bytecode_bytes = body_range.len();
        let is_imported = bytecode_bytes == 0;
        if is_imported || bytecode_bytes > max_bytecode_bytes || self.pending_functions.contains(&function) {
            return None;
        }
        let invocation_count = feedback.get(function).map_or(0, FunctionFeedback::get_invocation_count);
        let cached_inlinee = inlinee_map.lock().get(&function).cloned();
        let inlinee = match cached_inlinee {
            // Once the invocation count has doubled, the cached block frequencies may be out of date.
            Some(inlinee) if inlinee.invocation_count >= invocation_count.div_ceil(2) => inlinee,
            _ if self.pending_functions.len() >= MAX_INLINING_DEPTH => return None,
            _ => {
                let inlinee = Arc::new(self.prepare_inlinee(function, invocation_count));
                inlinee_map.lock().insert(function, inlinee.clone());
                inlinee
            }
        };
        // A graph may have only one spill area, so a callee that has one cannot be copied into its caller.
        if inlinee.graph.has_spill_area() { None } else { Some(inlinee) }
    }

    fn prepare_inlinee(&mut self, function: u32, invocation_count: u32) -> Inlinee {
        let context = self.context;
        // Translation uses feedback only to select OSR entries and to rank the locals of a huge function.
        let translation_feedback = None;
        let mut translation =
            translate_function(context.module, context.registry, function, translation_feedback);
        block_frequency::compute_block_frequencies(&mut translation, context.feedback.get(function));
        let mut graph = translation.graph;
        inlining::convert_self_tail_calls_to_loop(&mut graph, function);
        self.pending_functions.push(function);
        self.inline_small_calls(&mut graph);
        self.pending_functions.pop();
        context.simplify_graph(&mut graph);
        context.run_pass(&mut graph, Optimization::JumpThreading, jump_threading::thread_jumps);
        context.run_pass(&mut graph, Optimization::Outlining, |graph| {
            outlining::outline_rare_paths(graph, function)
        });

        let blocks = Cfg::new(&graph).reverse_postorder;
        let size = blocks.iter().map(|&block| graph.blocks[block].estimate_size()).sum();
        let is_trivial = blocks.len() == 1 && size <= MAX_TRIVIAL_INLINEE_SIZE;
        Inlinee { is_trivial, graph, blocks, size, invocation_count }
    }

    /// Inlines the trivial callees of `graph`, and the small callees at hot call sites.
    pub fn inline_small_calls(&mut self, graph: &mut Graph) {
        if !self.context.options.is_enabled(Optimization::Inlining) {
            return;
        }
        let hot_threshold = MIN_HOT_CALL_FRACTION * graph.blocks[graph.entry].frequency;
        let mut added_size = 0;
        for site in IrCallSite::collect_all(graph, &Cfg::new(graph)) {
            let Callee::Function(function) = site.callee else { continue };
            // A small callee needs remaining budget and a hot site. If it looks up the target of an indirect
            // call, it stays a call, which the `speculation` pass evaluates at compile time.
            let accepts_small_inlinee = added_size < SMALL_INLINEE_SIZE_BUDGET
                && graph.blocks[site.block].frequency > hot_threshold
                && !site.leads_to_indirect_call(graph);
            let max_bytecode_bytes =
                if accepts_small_inlinee { MAX_SMALL_BYTECODE_BYTES } else { MAX_TRIVIAL_BYTECODE_BYTES };
            let Some(inlinee) = self.get_inlinee_within(function, max_bytecode_bytes) else { continue };
            if inlinee.is_trivial {
                inlining::inline_call(graph, &site, &inlinee);
            } else if accepts_small_inlinee && inlinee.size <= MAX_SMALL_INLINEE_SIZE {
                inlining::inline_call(graph, &site, &inlinee);
                added_size += inlinee.size;
            }
        }
    }
}
