//! The pipeline for one compilation unit: translation, the passes, and the backend.
//!
//! A unit with `entry_index` 0 begins at the start of its function, and any other at a loop header, for OSR.

use super::backend::{CraneliftBackend, OutputObserver};
use super::constant_fields::ConstantFieldAnalysis;
use super::ir::Graph;
use super::ir::verifier::debug_verify_graph;
use super::osr;
use super::passes::{CompilationContext, InlineeMap, block_frequency, invalidation};
use super::translate::translate_function;
use crate::abi::{Stub, Symbol};
use crate::artifact::{Artifact, CompilationUnit};
use crate::environment::CompilerEnvironment;
use crate::error::CompileError;
use crate::feedback::{FunctionFeedback, ModuleFeedback};
use crate::module::Module;
use crate::options::Optimization;
use std::sync::OnceLock;

/// The analyses and graphs that the compilations of one module share.
#[derive(Default)]
pub(crate) struct OptimizerCache {
    /// The fields that hold the same constant in every object of a type. Computed when the first unit is
    /// optimized.
    constant_fields: OnceLock<ConstantFieldAnalysis>,
    /// The graphs of callees, prepared for inlining.
    inlinee_map: InlineeMap,
}

impl OptimizerCache {
    /// Discards the callee graphs, whose block frequencies come from feedback that is out of date.
    pub fn clear_inlinees(&self) {
        self.inlinee_map.lock().clear();
    }
}

/// The inputs for compiling the units of one module.
pub(crate) struct OptimizerPipeline<'a> {
    pub environment: &'a CompilerEnvironment,
    pub backend: &'a CraneliftBackend,
    pub module: &'a Module,
    pub feedback: &'a ModuleFeedback,
    pub cache: &'a OptimizerCache,
}

impl OptimizerPipeline<'_> {
    /// Optimizes `unit`, with its function's feedback if there is any. An `observer` receives Cranelift's IR
    /// and the machine code, for a listing.
    pub fn compile_unit(
        &self,
        unit: CompilationUnit,
        observer: Option<OutputObserver>,
    ) -> Result<Artifact, CompileError> {
        let &Self { environment, backend, module, feedback, cache } = self;
        let registry = &*environment.registry;
        let options = &environment.options;

        // Code that has feedback counts its speculation failures, and can become stale.
        let feedback_generation = feedback
            .get(unit.function)
            .filter(|_| options.is_enabled(Optimization::Recompilation))
            .map(FunctionFeedback::get_generation);
        let mut graph = self.build_graph(unit, feedback_generation);
        debug_verify_graph(&graph, "build_graph");

        // `Census` enables the class hierarchy and constant-field analysis of the whole module.
        let constant_fields = if options.is_enabled(Optimization::Census) {
            cache.constant_fields.get_or_init(|| ConstantFieldAnalysis::new(module, registry, options))
        } else {
            &ConstantFieldAnalysis::default()
        };
        let context = CompilationContext {
            module,
            feedback,
            inlinee_map: &cache.inlinee_map,
            constant_fields,
            registry,
            options,
            counts_speculation_failures: feedback_generation.is_some(),
        };
        context.optimize_graph(&mut graph, unit);

        let artifact = backend.generate_code(environment, module, graph, observer).map_err(|cause| {
            CompileError(format!("cannot compile {}: {cause}", module.get_function_name(unit.function)))
        })?;
        // Cranelift may have removed every speculation failure, but left a loop's check for staleness,
        // which reads the generation from `Symbol::Counters`.
        let can_be_invalidated = artifact.relocations.iter().any(|relocation| {
            matches!(relocation.symbol, Symbol::Stub(Stub::CountSpeculationFailure) | Symbol::Counters(_))
        });
        Ok(Artifact {
            unit,
            // Optimized code collects no feedback, and does not tier up.
            is_final: true,
            feedback_generation: feedback_generation.filter(|_| can_be_invalidated),
            ..artifact
        })
    }

    /// Translates `unit`, and adds the code that transfers it between tiers. Its loops check that the feedback
    /// still has `feedback_generation`, if that is given.
    fn build_graph(&self, unit: CompilationUnit, feedback_generation: Option<u32>) -> Graph {
        let CompilerEnvironment { registry, options, .. } = self.environment;
        let feedback = self.feedback.get(unit.function);
        let mut translation = translate_function(self.module, registry, unit.function, feedback);
        block_frequency::compute_block_frequencies(&mut translation, feedback);
        if let Some(generation) = feedback_generation
            && options.is_enabled(Optimization::Osr)
        {
            invalidation::add_invalidation_exits(&mut translation, unit.function, generation);
        }
        if unit.entry_index > 0 {
            osr::convert_to_osr_unit(&mut translation, unit);
        }
        translation.graph
    }
}
