//! A marking cycle that runs concurrently with the mutators, after Printezis and Detlefs (2000).
//!
//! Under incremental update, a cycle has these steps:
//!
//! 1. The *initial mark* is a pause that shades the roots. It defers deep stacks to the marker. The cycle is
//!    now *open*: objects may be promoted white.
//! 2. The marker traces the old objects while mutators run. The barrier dirties a card when a mutator stores
//!    a white object, so the marker cannot lose an object whose reference moves into a black one.
//! 3. A *remark* is a pause that rescans the roots and the dirty cards. It ends the cycle if it can trace
//!    everything that they lead to within the pause budget.
//! 4. Otherwise the cycle is *closing*: every object is promoted black, so only a store of a white object
//!    creates work, and each white object is found once. The marker *precleans* cards, and step 3 repeats.
//!
//! A remark rescans the stack frames that have run since their last scan. They may exceed its budget every
//! time, so step 3 might never succeed. A cycle therefore also ends if a remark deferred only frames to the
//! marker, and those referred to no white object.
//!
//! An SATB barrier shades the overwritten reference instead. Then every object is
//! promoted black from the start, and the remark scans neither roots nor cards.
//!
//! Under *incremental marking*, which is unrelated to incremental update, no worker marks, and mutator assists
//! do all the work.
//!
//! Markers work in short slices, and no slice overlaps a pause. So a marker never holds an address while a
//! young collection runs, and at the start of a pause every gray object can be put on the worklist.

mod remark;

use super::precleaning::CardPrecleaner;
use super::{CollectionSet, GrayItem, Marker, ObjectFinder, PauseBudget, Worklist};
use crate::barrier::MarkingPhase;
use crate::config::{Barrier, HeapScan};
use crate::memory::{AddressRange, CARD_BYTES};
use crate::mutator::{FrameSelection, Mutator, RootSet, StackScan, WorldStopped};
use crate::object::HeapMemory;
use crate::replay::Action;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Once the worklist has this many packets, a mutator scans the entries of its SATB queue itself. Otherwise a
/// thread that keeps swapping two references could grow the worklist without bound.
const MAX_BACKLOG_PACKETS: usize = 1024;
/// An ambiguous root is deferred to the marker if finding its object needs a longer walk than this, so that
/// the cost of a root in a pause is bounded.
const MAX_ROOT_WALK_BYTES: usize = 2 * CARD_BYTES;
/// The work that a step of scanning frames, of precleaning or of sweeping counts as.
pub(crate) const WORK_BYTES_PER_STEP: usize = 16 << 10;

/// The outcome of a slice of concurrent work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConcurrentWorkResult {
    Idle,
    MadeProgress,
    /// A precleaning round has ended. The caller must run a handshake with every mutator, and then call
    /// [`MarkingCycle::on_handshake_complete`].
    NeedsHandshake,
}

/// The atomics are hints or statistics, so they are relaxed. Pauses provide all the ordering that is
/// required.
pub(crate) struct MarkingCycle {
    heap_memory: Arc<HeapMemory>,
    pub barrier: Barrier,
    pub heap_scan: HeapScan,
    pub worklist: Worklist,
    /// `None` between cycles.
    pub phase: Option<MarkingPhase>,
    /// A range that contains every object that is not old.
    young_bounds: AddressRange,
    pub collection_set: CollectionSet,
    precleaner: Mutex<CardPrecleaner>,
    /// Whether the next remark needs no further precleaning.
    is_precleaned: AtomicBool,
    /// Whether a pause left stack frames for the marker to scan, because they exceeded its budget.
    has_unscanned_frames: AtomicBool,
    /// The marked bytes at the end of the last remark, if that remark left only frames to scan.
    marked_bytes_before_frame_scan: Option<usize>,
    /// Whether scanning those frames marked nothing. If so, no white object was reachable at that remark, and
    /// none is reachable now.
    is_marking_complete: bool,
    /// The bytes that were promoted or allocated black during the cycle.
    allocated_black_bytes: AtomicUsize,
}

impl MarkingCycle {
    /// Up to `max_marker_count` threads will mark concurrently.
    pub fn new(
        heap_memory: Arc<HeapMemory>,
        barrier: Barrier,
        heap_scan: HeapScan,
        max_marker_count: usize,
    ) -> Self {
        Self {
            young_bounds: heap_memory.heap_range.clone(),
            heap_memory,
            barrier,
            heap_scan,
            worklist: Worklist::new(max_marker_count),
            phase: None,
            collection_set: CollectionSet::default(),
            precleaner: Mutex::default(),
            is_precleaned: true.into(),
            has_unscanned_frames: false.into(),
            marked_bytes_before_frame_scan: None,
            is_marking_complete: false,
            allocated_black_bytes: 0.into(),
        }
    }

    /// `young_bounds` must contain every object that is not old.
    pub fn set_young_bounds(&mut self, young_bounds: AddressRange) {
        self.young_bounds = young_bounds;
    }

    pub fn is_in_progress(&self) -> bool {
        self.phase.is_some()
    }

    pub fn is_evacuating(&self) -> bool {
        self.collection_set.peek_next().is_some()
    }

    /// Whether the marker must scan the objects that become old during the cycle, and a remark must rescan the
    /// roots. SATB alone needs neither, but an evacuation must know of every reference.
    pub fn should_trace_new_references(&self) -> bool {
        !self.barrier.uses_satb() || self.is_evacuating()
    }

    /// Returns a marker for the cycle, or `None` if no cycle is in progress.
    pub fn create_marker(&self) -> Option<Marker<'_>> {
        let phase = self.phase?;
        let rescans_cards = self.barrier.uses_incremental_update() && phase == MarkingPhase::Closing;
        let marker = Marker::new(&self.heap_memory, &self.worklist, self.heap_scan);
        Some(marker.with_cycle_scope(self.young_bounds.clone(), &self.collection_set, rescans_cards))
    }

    pub fn record_black_allocation(&self, size_bytes: usize) {
        debug_assert!(self.is_in_progress());
        self.allocated_black_bytes.fetch_add(size_bytes, Relaxed);
    }

    /// Whether no concurrent work remains before the next remark.
    pub fn is_ready_for_remark(&self) -> bool {
        self.is_precleaned.load(Relaxed)
            && !self.has_unscanned_frames.load(Relaxed)
            && self.worklist.is_drained()
    }

    /// Begins a cycle. The mark bitmap must be clear, and every object must be old.
    pub fn run_initial_mark(
        &mut self,
        stopped_world: &WorldStopped,
        stack_scan: StackScan,
        budget: &PauseBudget,
    ) {
        debug_assert!(!self.is_in_progress());
        self.phase = Some(MarkingPhase::Open);
        // An open cycle skips precleaning, because a dirty card may refer to a young object that will be
        // promoted white.
        self.is_precleaned.store(true, Relaxed);
        let is_initial_mark = true;
        stopped_world.root_source.defer_frames_to_marker(is_initial_mark);
        let no_frames = None;
        self.shade_roots(&stopped_world.collect_roots(stack_scan, no_frames));
        self.scan_frames_in_pause(stopped_world, stack_scan, budget);
    }

    /// Makes every later promotion black. No young object may remain that is to be promoted white.
    pub fn enter_closing_phase(&mut self) {
        debug_assert!(self.is_in_progress());
        self.phase = Some(MarkingPhase::Closing);
        self.precleaner.get_mut().reset_rounds();
        self.is_precleaned.store(!self.barrier.uses_incremental_update(), Relaxed);
    }

    /// Shades the old objects among `roots`, if a cycle is in progress.
    pub fn shade_roots(&self, roots: &RootSet) {
        self.heap_memory.work.frames.add(roots.frame_count);
        let Some(marker) = self.create_marker() else { return };
        let finder = ObjectFinder { heap_memory: &self.heap_memory, young_ranges: &[] };
        let mut deferred_words = Vec::new();
        let exact_references = roots.exact.iter().map(|slot| slot.load());
        let ambiguous_references = roots.ambiguous.iter().filter_map(|root| {
            let object = finder.find_object_bounded(root.word, |walk_bytes| {
                let is_short_walk = walk_bytes <= MAX_ROOT_WALK_BYTES;
                if !is_short_walk {
                    deferred_words.push(GrayItem::AmbiguousWord(root.word));
                }
                is_short_walk
            })?;
            Some(object.0)
        });
        marker.shade_roots(exact_references.chain(ambiguous_references));
        self.worklist.push_packet(deferred_words);
    }

    /// Scans all unscanned frames if `budget` allows it. Returns whether no unscanned frame remains.
    fn scan_frames_in_pause(
        &self,
        stopped_world: &WorldStopped,
        stack_scan: StackScan,
        budget: &PauseBudget,
    ) -> bool {
        let root_source = stopped_world.root_source;
        let frame_bytes = root_source.get_frame_bytes(FrameSelection::Unscanned);
        let is_within_budget = frame_bytes == 0 || budget.try_spend_on_stacks(frame_bytes);
        if is_within_budget {
            let mut roots = RootSet::default();
            root_source.report_frame_roots(FrameSelection::Unscanned, stack_scan, &mut roots);
            root_source.mark_all_frames_scanned();
            self.shade_roots(&roots);
        }
        self.has_unscanned_frames.store(!is_within_budget, Relaxed);
        is_within_budget
    }

    /// Does the first of these for which there is work:
    ///
    /// 1. Marks while `should_continue`, which is called every `steps_per_check` steps, returns `true`.
    /// 2. Calls `scan_frames`, which returns whether it found any unscanned frames.
    /// 3. Precleans some cards of the address ranges that `get_regions` returns.
    pub fn do_concurrent_work(
        &self,
        steps_per_check: usize,
        should_continue: impl FnMut() -> bool,
        scan_frames: impl FnOnce() -> bool,
        get_regions: impl FnOnce() -> [AddressRange; 2],
    ) -> ConcurrentWorkResult {
        let Some(marker) = self.create_marker() else { return ConcurrentWorkResult::Idle };
        if marker.run_marking_slice(steps_per_check, should_continue) {
            return ConcurrentWorkResult::MadeProgress;
        }
        if self.has_unscanned_frames.load(Relaxed) {
            let has_found_frames = scan_frames();
            self.worklist.record_work(WORK_BYTES_PER_STEP);
            self.has_unscanned_frames.fetch_and(has_found_frames, Relaxed);
            return ConcurrentWorkResult::MadeProgress;
        }
        if !self.worklist.is_drained() || self.is_precleaned.load(Relaxed) {
            return ConcurrentWorkResult::Idle;
        }
        self.preclean_cards(get_regions)
    }

    /// Runs one step of precleaning, unless another thread is running one or a handshake, or has just ended the last.
    fn preclean_cards(&self, get_regions: impl FnOnce() -> [AddressRange; 2]) -> ConcurrentWorkResult {
        let Some(mut precleaner) = self.precleaner.try_lock() else { return ConcurrentWorkResult::Idle };
        if precleaner.needs_handshake || self.is_precleaned.load(Relaxed) {
            return ConcurrentWorkResult::Idle;
        }
        self.worklist.record_work(WORK_BYTES_PER_STEP);
        precleaner.run_step(&self.heap_memory, &get_regions());
        if precleaner.needs_handshake {
            ConcurrentWorkResult::NeedsHandshake
        } else {
            ConcurrentWorkResult::MadeProgress
        }
    }

    /// Adds the precleaned cards to the worklist, now that every earlier store to them is visible.
    pub fn on_handshake_complete(&self) {
        let mut precleaner = self.precleaner.lock();
        precleaner.needs_handshake = false;
        self.push_dirty_cards(precleaner.take_cards());
        self.is_precleaned.fetch_or(precleaner.is_last_round, Relaxed);
    }

    fn push_dirty_cards(&self, cards: Vec<GrayItem>) {
        self.worklist.push_packet(cards);
        if let Some(marker) = self.create_marker() {
            marker.report_step(Action::TakeDirtyCards, 0..0, &[]);
        }
    }

    /// Empties the SATB queue of the calling thread's `mutator`.
    pub fn flush_satb_queue(&self, mutator: &Mutator) {
        let gray_items: Vec<_> = mutator.satb_queue.take_entries().map(GrayItem::from).collect();
        let Some(marker) = self.create_marker() else { return };
        if self.worklist.packet_count() >= MAX_BACKLOG_PACKETS {
            marker.scan_without_recursion(gray_items);
        } else {
            self.worklist.push_packet(gray_items);
        }
    }

    /// At the start of a pause, moves the SATB queues and the precleaned cards to the worklist, which then
    /// holds every gray item.
    pub fn flush_to_worklist(&mut self, mutators: &[&Mutator]) {
        self.is_marking_complete = self.is_ready_for_remark()
            && self.marked_bytes_before_frame_scan == Some(self.worklist.marked_bytes());
        if self.barrier.uses_satb() {
            let entries = mutators.iter().flat_map(|mutator| mutator.satb_queue.take_entries());
            self.worklist.push_packet(entries.map(GrayItem::from).collect());
        }
        self.worklist.push_packet(self.precleaner.get_mut().take_cards());
    }

    /// Empties the collection set, and leaves the objects of each of its blocks in place.
    pub fn cancel_evacuation(&mut self) {
        while let Some(candidate) = self.collection_set.peek_next() {
            candidate.cancel_evacuation(self.heap_memory.get_mark_bitmap());
            self.collection_set.pop();
        }
    }

    /// Ends the cycle, whether or not marking is complete. Returns the bytes that it traced, and the bytes
    /// that were promoted or allocated black.
    pub fn end_cycle(&mut self) -> (usize, usize) {
        self.phase = None;
        self.collection_set = CollectionSet::default();
        self.marked_bytes_before_frame_scan = None;
        let traced_bytes = self.worklist.clear();
        let allocated_black_bytes = self.allocated_black_bytes.swap(0, Relaxed);
        (traced_bytes, allocated_black_bytes)
    }
}
