//! The crate's entry point: compiles a job to an artifact, or to a textual listing.

mod module_state;

pub use module_state::ModuleCompilationState;

use crate::abi::{ExternalReference, LeafCalls};
use crate::artifact::{Artifact, CompilationUnit};
use crate::baseline;
use crate::code::Listing;
use crate::environment::CompilerEnvironment;
use crate::error::CompileError;
use crate::optimizer::OptimizerPipeline;
use crate::optimizer::backend::{CraneliftBackend, OutputObserver};
use crate::options::{CompilerOptions, Tier};
use crate::types::TypeRegistry;
use std::ops::Deref;
use std::sync::Arc;
use stillpoint_gc::{FastPaths, Heap};

/// A request to compile one unit.
#[derive(Clone, Copy)]
pub struct CompilationJob<'a> {
    /// The module, with its feedback.
    pub module_state: &'a ModuleCompilationState,
    /// The function to compile, and the point at which its code is entered.
    pub unit: CompilationUnit,
    /// Whether the unit has run in baseline code and is to be optimized now.
    pub is_hot: bool,
}

/// Compiles functions for one heap, on any number of threads at once.
pub struct Compiler {
    environment: CompilerEnvironment,
    leaf_calls: LeafCalls,
    backend: CraneliftBackend,
}

impl Deref for Compiler {
    type Target = CompilerEnvironment;

    #[inline]
    fn deref(&self) -> &CompilerEnvironment {
        &self.environment
    }
}

impl Compiler {
    /// Creates a compiler for the host's processor.
    pub fn new(
        heap: Arc<Heap>,
        options: CompilerOptions,
        leaf_calls: LeafCalls,
    ) -> Result<Self, CompileError> {
        let environment = CompilerEnvironment::new(heap, options)?;
        let backend = CraneliftBackend::new()?;
        Ok(Self { environment, leaf_calls, backend })
    }

    /// Returns the engine's type registry.
    ///
    /// # Safety
    /// A type is freed with the last module that declares it. The caller may look up a type id, and use
    /// its definition, only while such a module is alive.
    #[inline]
    pub unsafe fn get_type_registry(&self) -> &TypeRegistry {
        &self.registry
    }

    /// Returns a string that is equal for two compilers of one build only if each can use the other's code.
    pub fn compute_fingerprint(&self) -> String {
        // Each other field of `FastPaths` is either an address, which linking relocates, or fixed by the build.
        let FastPaths { barrier, min_nonmoving_array_length, .. } = &self.fast_paths;
        let barrier_features = barrier.as_ref().map(|barrier| {
            let slow_path = &barrier.slow_path;
            [
                slow_path.overwritten_marks_cell.is_some(),
                slow_path.logged_bitmap_cell.is_some(),
                barrier.saturated_card.is_some(),
                barrier.card_bias == 0,
            ]
        });
        let isa_flags: Vec<_> = self.isa.isa_flags().iter().map(ToString::to_string).collect();
        format!("{:?}", (&self.options, barrier_features, min_nonmoving_array_length, isa_flags))
    }

    /// Returns the address of a [`crate::abi::Symbol::Engine`], or 0 if this engine's barrier does not
    /// use it.
    pub fn resolve_external_reference(&self, reference: ExternalReference) -> usize {
        let leaf_calls = &self.leaf_calls;
        let barrier = self.fast_paths.barrier.as_ref();
        match reference {
            ExternalReference::Shapes => self.fast_paths.shape_table_address,
            ExternalReference::CardBias => barrier.map_or(0, |barrier| barrier.card_bias),
            ExternalReference::OverwrittenMarks => {
                barrier.and_then(|barrier| barrier.slow_path.overwritten_marks_cell).unwrap_or(0)
            }
            ExternalReference::LoggedFields => {
                barrier.and_then(|barrier| barrier.slow_path.logged_bitmap_cell).unwrap_or(0)
            }
            ExternalReference::CopyBytes => leaf_calls.copy_bytes as usize,
            ExternalReference::CopyWords => leaf_calls.copy_words as usize,
            ExternalReference::CopyReferences => leaf_calls.copy_references as usize,
            ExternalReference::Fill => leaf_calls.fill as usize,
            ExternalReference::FillReferences => leaf_calls.fill_references as usize,
        }
    }

    /// Compiles `job`, whose function must have a body.
    pub fn compile_job(&self, job: CompilationJob) -> Result<Artifact, CompileError> {
        let observer = None;
        match self.run_baseline_compiler(job) {
            Some(artifact) => Ok(artifact),
            None => self.run_optimizer(job, observer),
        }
    }

    /// Compiles `job`, and returns its code as text.
    pub fn create_listing(&self, job: CompilationJob) -> Result<Listing, CompileError> {
        let module = &job.module_state.module;
        if let Some(artifact) = self.run_baseline_compiler(job) {
            return Ok(Listing::from_baseline_code(module, &artifact));
        }
        let mut listing = Listing::default();
        self.run_optimizer(
            job,
            Some(&mut |function, code, tables, artifact| {
                listing = Listing::from_optimized_code(module, function, code, tables, artifact);
            }),
        )?;
        Ok(listing)
    }

    /// Returns `None` if `job` is for the optimizer, or if the baseline compiler cannot handle its function.
    fn run_baseline_compiler(&self, job: CompilationJob) -> Option<Artifact> {
        let ModuleCompilationState { module, feedback, .. } = job.module_state;
        assert!(module.is_decoded_for(self), "the module was decoded for another compiler");
        if job.is_hot || self.options.tier == Tier::Optimized {
            return None;
        }
        let (artifact, feedback_layout) = baseline::compile_unit(self, module, job.unit)?;
        if let Some(layout) = feedback_layout {
            feedback.initialize(layout);
        }
        Some(artifact)
    }

    fn run_optimizer(
        &self,
        job: CompilationJob,
        observer: Option<OutputObserver>,
    ) -> Result<Artifact, CompileError> {
        let ModuleCompilationState { module, feedback, optimizer_cache } = job.module_state;
        let pipeline = OptimizerPipeline {
            environment: &self.environment,
            backend: &self.backend,
            module,
            feedback,
            cache: optimizer_cache,
        };
        pipeline.compile_unit(job.unit, observer)
    }
}
