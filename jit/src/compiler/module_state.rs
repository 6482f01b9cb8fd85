//! The state that the compilations of one module share.

use crate::artifact::Artifact;
use crate::feedback::{FunctionFeedback, ModuleFeedback};
use crate::module::ValidatedModule;
use crate::optimizer::OptimizerCache;
use std::sync::Arc;

/// A module, its feedback and the optimizer's cached analyses. Code that was compiled with it must not
/// outlive it.
pub struct ModuleCompilationState {
    pub(super) module: Arc<ValidatedModule>,
    pub(super) feedback: ModuleFeedback,
    pub(super) optimizer_cache: OptimizerCache,
}

impl ModuleCompilationState {
    /// Creates the state of `module`. No function has feedback until it is compiled.
    pub fn new(module: Arc<ValidatedModule>) -> Self {
        let feedback = ModuleFeedback::new(module.functions.len());
        Self { module, feedback, optimizer_cache: OptimizerCache::default() }
    }

    /// Returns the feedback of `function`, if it has any.
    pub fn get_feedback(&self, function: u32) -> Option<&FunctionFeedback> {
        self.feedback.get(function)
    }

    /// Iterates over the feedback of every function that has any.
    pub fn iter_feedback(&self) -> impl Iterator<Item = &FunctionFeedback> {
        self.feedback.iter()
    }

    /// Installs a function's `feedback` that another process collected.
    ///
    /// # Safety
    /// Compiled code updates `feedback` without bounds checks, so it must have been collected for this module
    /// by this build of Stillpoint.
    pub unsafe fn restore_feedback(&mut self, feedback: FunctionFeedback) {
        // SAFETY: the caller guarantees that `feedback` is of this module and from this build.
        unsafe { self.feedback.restore_feedback(feedback) }
    }

    /// Returns whether `artifact` was optimized with an earlier generation of feedback, and must no longer be
    /// entered.
    pub fn is_stale(&self, artifact: &Artifact) -> bool {
        self.feedback.is_stale(artifact)
    }

    /// Makes the optimized code of `function` stale, if that code counts speculation failures, so that its
    /// baseline code runs again.
    pub fn invalidate_optimized_code(&self, function: u32) {
        if let Some(feedback) = self.get_feedback(function) {
            feedback.advance_generation();
            // The cached graphs of callees have block frequencies from the old feedback.
            self.optimizer_cache.clear_inlinees();
        }
    }
}
