//! Schedules the checks of two options within pauses: `--verify` checks the heap's invariants, and `--audit`
//! measures false retention and floating garbage.
//!
//! A verification traces the whole heap, so it runs on a budget: each pause earns an allowance of traced
//! bytes, and verification is skipped until the allowances add up to the bytes that the last verification
//! traced. Collections of the whole heap, and all collections under `--stress` (which forces frequent
//! collections) or `--barrier blind` (which deliberately hides stores from the marker), are verified
//! regardless.

use super::Plan;
use crate::check::{self, audit};
use crate::collection::{CollectionContext, select_verifiable_roots};
use crate::components::CommonComponents;
use crate::config::{Barrier, HeapScan};
use crate::error::HeapError;
use crate::events::{CollectionKind, EventPayload};
use crate::memory::AddressRange;
use crate::mutator::{FrameSelection, RootSet, StackScan};
use crate::object::ExactScanner;
use crate::trace::{ObjectFinder, PauseBudget, ResolvedRoots};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The verifier may trace this many bytes for each pause, so a small heap is verified at every pause.
const VERIFIED_BYTES_PER_PAUSE: usize = 1 << 20;
/// It may also trace one byte for each this many allocated bytes. So its cost stays proportional to the
/// program's, however large the heap.
const ALLOCATED_BYTES_PER_VERIFIED_BYTE: usize = 4;

pub(super) struct PauseChecks {
    common: Arc<CommonComponents>,
    /// The bytes that the verifier has traced beyond its allowance.
    verification_debt_bytes: usize,
    /// The time for which mutators must run before the next retention audit, except in a full collection.
    audit_delay: Duration,
}

impl PauseChecks {
    pub fn new(common: Arc<CommonComponents>) -> Self {
        Self { common, verification_debt_bytes: 0, audit_delay: Duration::ZERO }
    }

    /// Runs the checks that are due before a collection. Returns whether the heap was verified.
    pub fn run_before_collection(
        &mut self,
        plan: &dyn Plan,
        context: &CollectionContext,
    ) -> Result<bool, HeapError> {
        let config = &self.common.config;
        let allowance_bytes =
            VERIFIED_BYTES_PER_PAUSE + context.allocated_bytes / ALLOCATED_BYTES_PER_VERIFIED_BYTE;
        self.verification_debt_bytes = self.verification_debt_bytes.saturating_sub(allowance_bytes);
        // Under a blind barrier, any pause may free an object that the barrier has lost.
        let is_forced = config.stress.is_some()
            || config.barrier == Barrier::Blind
            || matches!(context.kind, CollectionKind::Old | CollectionKind::Full);
        let should_verify = config.verify && (self.verification_debt_bytes == 0 || is_forced);
        if should_verify {
            self.verify_heap(plan, context, context.young_ranges)?;
        }
        if context.stack_scan == StackScan::Ambiguous {
            self.audit_retention(context);
        }
        Ok(should_verify)
    }

    /// Verifies the objects, the side tables and the tricolor invariant. `young_ranges` must be the current
    /// result of [`Plan::get_young_ranges`].
    pub fn verify_heap(
        &mut self,
        plan: &dyn Plan,
        context: &CollectionContext,
        young_ranges: &[AddressRange],
    ) -> Result<(), HeapError> {
        debug_assert!(self.common.config.verify);
        let heap_memory = &*self.common.heap_memory;
        let collector = plan.get_concurrent_collector();
        let active_cycle =
            collector.map(|collector| collector.get_marking_cycle()).filter(|cycle| cycle.is_in_progress());
        let all_roots = context.collect_all_roots(heap_memory, young_ranges);
        let roots = select_verifiable_roots(heap_memory, &all_roots, active_cycle.is_some());
        // Cards record references to young objects only while there is a young generation to trace.
        let should_check_cards = !plan.get_young_bounds().is_empty();
        let mut traced_bytes =
            check::check_heap(heap_memory, young_ranges, should_check_cards, roots.iter().copied())?;
        if let Some(collector) = collector {
            self.verification_debt_bytes += collector.verify_metadata()?;
            check::check_object_starts(heap_memory, young_ranges)?;
        }
        if let Some(cycle) = active_cycle {
            let frame_roots = self.collect_unscanned_frame_roots(context);
            check::check_tricolor_invariant(
                heap_memory,
                cycle,
                roots.into_iter(),
                frame_roots.iter_references(),
            )?;
            // That check has traced the heap a second time.
            traced_bytes *= 2;
        }
        self.verification_debt_bytes += traced_bytes;
        Ok(())
    }

    /// Returns the roots in the frames that the marker has yet to scan.
    fn collect_unscanned_frame_roots(&self, context: &CollectionContext) -> ResolvedRoots {
        let mut root_set = RootSet::default();
        let root_source = context.stopped_world.root_source;
        root_source.report_frame_roots(FrameSelection::Unscanned, context.stack_scan, &mut root_set);
        let finder = ObjectFinder { heap_memory: &self.common.heap_memory, young_ranges: &[] };
        ResolvedRoots::from_root_set(root_set, finder, &PauseBudget::new_unlimited())
    }

    /// Under `--audit`, measures the objects that only ambiguous roots keep alive, and records an event.
    fn audit_retention(&mut self, context: &CollectionContext) {
        let CommonComponents { config, heap_memory, recorder, .. } = &*self.common;
        if !config.audit {
            return;
        }
        let start_time = Instant::now();
        self.audit_delay = self.audit_delay.saturating_sub(context.mutator_time);
        if context.kind != CollectionKind::Full && !self.audit_delay.is_zero() {
            return;
        }
        let finder = ObjectFinder { heap_memory, young_ranges: context.young_ranges };
        let should_measure_untyped = config.scan_heap == HeapScan::Conservative;
        let retention = audit::measure_retention(finder, context.stopped_world, should_measure_untyped);
        // An audit is a slow trace of the whole heap, so audits are spaced to take at most half of the time.
        self.audit_delay =
            self.common.get_cost_model().compute_cost(retention.exact.bytes, start_time.elapsed());
        recorder.record_event(start_time, Instant::now(), EventPayload::Retention(retention));
    }

    /// Under `--audit`, compares the bytes that a marking cycle has just retained with those that are
    /// reachable. The trace finds references as the collector does, so objects that ambiguous words retain do
    /// not count as floating garbage.
    pub fn audit_floating_garbage(&self, context: &CollectionContext, plan: &dyn Plan) {
        let CommonComponents { config, heap_memory, recorder, .. } = &*self.common;
        if !config.audit {
            return;
        }
        let start_time = Instant::now();
        // After a remark every object is old, so there are no young ranges.
        let roots = context.collect_all_roots(heap_memory, &[]);
        let reachable_bytes = match config.scan_heap {
            HeapScan::Exact => {
                audit::measure_reachable_old_bytes(heap_memory, ExactScanner, roots.iter_references())
            }
            HeapScan::Conservative => {
                let finder = ObjectFinder { heap_memory, young_ranges: &[] };
                audit::measure_reachable_old_bytes(heap_memory, finder, roots.iter_references())
            }
        };
        let marked = plan.get_used_bytes();
        let unreachable = marked.saturating_sub(reachable_bytes);
        recorder.record_event(
            start_time,
            Instant::now(),
            EventPayload::FloatingGarbage { marked, unreachable },
        );
    }
}
