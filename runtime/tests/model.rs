//! Model checks of the safepoint protocol, the card barrier, the stack watermark, parallel copying and
//! evacuation, under every interleaving that loom explores. The modules below are the production source
//! files, compiled with loom's atomics.

#[path = "../../gc/src/trace/candidate_metadata.rs"]
mod candidate_metadata;
#[allow(dead_code, reason = "a stopped world is not modeled")]
#[path = "../../gc/src/memory/card.rs"]
mod card;
#[path = "../../gc/src/object/forwarding.rs"]
mod forwarding;
#[allow(dead_code, reason = "young collections are not modeled")]
#[path = "../src/vm/stack/watermark/state.rs"]
mod state;
#[allow(dead_code, reason = "interrupts are not modeled")]
#[path = "../src/vm/safepoint/status.rs"]
mod status;

use candidate_metadata::EvacuationCandidateMetadata;
use card::{Card, DIRTY_FOR_ALL, DIRTY_FOR_MARKER, DIRTY_FOR_YOUNG};
use loom::cell::UnsafeCell;
use loom::sync::atomic::Ordering::Relaxed;
use loom::sync::atomic::{self, AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use loom::sync::{Arc, MutexGuard};
use loom::thread::{spawn, yield_now};
use state::WatermarkState;
use status::{PollRequest, SafepointStatus};
use std::ops::Range;

/// loom explores every schedule with at most this many preemptions.
const MAX_PREEMPTIONS: usize = 4;

/// loom's mutex, with the interface of parking_lot's.
struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

fn check_model(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(MAX_PREEMPTIONS);
    builder.check(model);
}

fn wait_until(is_done: impl Fn() -> bool) {
    while !is_done() {
        yield_now();
    }
}

fn increment_cell(cell: &UnsafeCell<u32>) {
    // SAFETY: loom fails the test if this access is not ordered with every other access to `cell`.
    cell.with_mut(|value| unsafe { *value += 1 });
}

/// A mutator increments a cell, which stands for the heap, whenever it is outside a safe region. The main
/// thread stops it and increments the same cell. loom fails the test if two increments race.
#[test]
fn a_stop_excludes_a_thread_that_leaves_and_enters_safe_regions() {
    check_model(|| {
        let shared = Arc::new((SafepointStatus::default(), UnsafeCell::new(0)));
        let mutator = spawn({
            let shared = shared.clone();
            move || {
                let (status, heap) = &*shared;
                for _ in 0..2 {
                    while !status.try_leave_safe_region() {
                        wait_until(|| !status.is_requested(PollRequest::Stop));
                    }
                    increment_cell(heap);
                    status.enter_safe_region();
                }
            }
        });
        let (status, heap) = &*shared;
        // `post_request` returns whether the mutator may be running without having seen the request.
        if status.post_request(PollRequest::Stop) {
            wait_until(|| !status.is_running());
        }
        increment_cell(heap);
        status.clear_request(PollRequest::Stop);
        mutator.join().unwrap();
    });
}

/// A mutator disarms its poll and checks for requests, while another thread posts a request and arms the poll.
/// The request must not be lost.
#[test]
fn a_request_is_seen_or_leaves_the_poll_armed() {
    check_model(|| {
        let shared = Arc::new((SafepointStatus::default(), AtomicBool::new(true)));
        let mutator = spawn({
            let shared = shared.clone();
            move || {
                let (status, is_poll_armed) = &*shared;
                is_poll_armed.swap(false, Relaxed);
                status.has_any_request_after_fence()
            }
        });
        let (status, is_poll_armed) = &*shared;
        status.post_request(PollRequest::Handshake);
        is_poll_armed.swap(true, Relaxed);
        let has_seen_request = mutator.join().unwrap();
        assert!(has_seen_request || is_poll_armed.load(Relaxed));
    });
}

/// A mutator leaves a safe region during a handshake, and then runs forever. Unless its poll is armed, the
/// requester must not wait for it.
#[test]
fn a_handshake_waits_only_for_a_thread_whose_poll_is_armed() {
    check_model(|| {
        let status = Arc::new(SafepointStatus::default());
        let mutator = spawn({
            let status = status.clone();
            move || assert!(status.try_leave_safe_region())
        });
        let is_poll_armed = status.begin_handshake();
        mutator.join().unwrap();
        assert!(is_poll_armed || status.has_responded_to_handshake());
    });
}

/// A reference to a young object. Young objects are at the addresses below [`YOUNG_END`].
const YOUNG_REFERENCE: usize = 1;
const YOUNG_END: usize = 2;
const UNMARKED_OLD_REFERENCE: usize = 2;
/// A reference whose store neither the young collector nor the marker needs to have recorded.
const MARKED_OLD_REFERENCE: usize = 3;

/// Returns the card bits that a store of `reference` must set.
fn get_required_dirty_mask(reference: usize) -> u8 {
    match reference {
        YOUNG_REFERENCE => DIRTY_FOR_ALL,
        UNMARKED_OLD_REFERENCE => DIRTY_FOR_MARKER,
        _ => 0,
    }
}

/// A field of an old object during a marking cycle, with its card and the *summary* byte that covers all
/// cards of its block. Both have one dirty bit for the young collector, and one for the marker.
struct ModelHeap {
    field: AtomicUsize,
    cards: [AtomicU8; 1],
    summary: AtomicU8,
}

impl ModelHeap {
    fn new(card_state: u8, summary_state: u8) -> Arc<Self> {
        Arc::new(Self {
            field: MARKED_OLD_REFERENCE.into(),
            cards: [card_state.into()],
            summary: summary_state.into(),
        })
    }

    fn get_card(&self) -> Card<'_> {
        Card { entry: &self.cards[0], summary: &self.summary }
    }

    /// Runs the card barrier as compiled code does (see `StoreBarrier`), and then the store. Unless the card is
    /// saturated, the store filter selects the slow path if `reference` is below a bound that depends on the card's
    /// state. A store that `is_sampled` saturates the card instead.
    fn store_with_barrier(&self, reference: usize, is_sampled: bool) {
        let card = self.get_card();
        let is_marking = true;
        if card.load_state() != DIRTY_FOR_ALL {
            if is_sampled {
                card.record_store(DIRTY_FOR_ALL);
            } else if reference < card::compute_filter_bound(card.load_state(), YOUNG_END, is_marking) {
                card.record_store(get_required_dirty_mask(reference));
            }
        }
        self.field.store(reference, Relaxed);
    }
}

/// A mutator stores `reference`, while the marker *cleans* the card by clearing its own dirty bit, performs a
/// handshake if `uses_handshake`, and scans the field if the card was dirty.
fn check_card_cleaning(
    (reference, is_sampled): (usize, bool),
    card_state: u8,
    summary_state: u8,
    uses_handshake: bool,
) {
    check_model(move || {
        let heap = ModelHeap::new(card_state, summary_state);
        let status = Arc::new(SafepointStatus::default());
        let mutator = spawn({
            let heap = heap.clone();
            let status = status.clone();
            move || {
                assert!(status.try_leave_safe_region());
                heap.store_with_barrier(reference, is_sampled);
                if status.has_any_request() {
                    status.clear_request(PollRequest::Handshake);
                }
                status.enter_safe_region();
            }
        });
        let is_cleaned = card::clean_for_marker(&heap.summary, &heap.cards) != 0;
        if uses_handshake && status.post_request(PollRequest::Handshake) {
            wait_until(|| !status.is_requested(PollRequest::Handshake) || !status.is_running());
        }
        let is_scanned = is_cleaned && heap.field.load(Relaxed) == reference;
        mutator.join().unwrap();

        let dirty_mask = heap.get_card().get_dirty_mask();
        assert!(is_scanned || dirty_mask & DIRTY_FOR_MARKER != 0, "the marker loses the store");
        let expected_mask = (card_state | get_required_dirty_mask(reference)) & DIRTY_FOR_YOUNG;
        assert_eq!(dirty_mask & expected_mask, expected_mask, "the young collector loses the card");
    });
}

/// Checks card cleaning from every state of the card, and every state of a summary that neighboring cards may
/// have set.
fn check_all_card_states(uses_handshake: bool) {
    for card_state in 0..=DIRTY_FOR_ALL {
        for summary_state in 0..=DIRTY_FOR_ALL {
            // A summary has at least the bits of its cards.
            if card_state & !summary_state != 0 {
                continue;
            }
            for reference in [YOUNG_REFERENCE, UNMARKED_OLD_REFERENCE] {
                for is_sampled in [false, true] {
                    check_card_cleaning((reference, is_sampled), card_state, summary_state, uses_handshake);
                }
            }
        }
    }
}

#[test]
fn a_store_is_seen_by_the_cleaner_or_dirties_its_card_again() {
    let uses_handshake = true;
    check_all_card_states(uses_handshake);
}

#[test]
#[should_panic(expected = "the marker loses the store")]
fn card_cleaning_without_a_handshake_can_lose_a_store() {
    let uses_handshake = false;
    check_all_card_states(uses_handshake);
}

#[test]
fn the_last_of_two_racing_stores_is_recorded_in_the_card() {
    for references in [
        [YOUNG_REFERENCE, UNMARKED_OLD_REFERENCE],
        [YOUNG_REFERENCE, MARKED_OLD_REFERENCE],
        [UNMARKED_OLD_REFERENCE, MARKED_OLD_REFERENCE],
        [YOUNG_REFERENCE, YOUNG_REFERENCE],
    ] {
        check_model(move || {
            // The card and its summary start clean.
            let heap = ModelHeap::new(0, 0);
            let writers = references.map(|reference| {
                let heap = heap.clone();
                // A store that needs no dirty bit saturates the card, so the other store may skip its barrier.
                spawn(move || heap.store_with_barrier(reference, reference == MARKED_OLD_REFERENCE))
            });
            for writer in writers {
                writer.join().unwrap();
            }
            let expected_mask = get_required_dirty_mask(heap.field.load(Relaxed));
            assert_eq!(heap.get_card().get_dirty_mask() & expected_mask, expected_mask);
        });
    }
}

const FRAME_COUNT: usize = 3;
/// The number of frames that the marker scans each time that it holds the lock.
const FRAMES_PER_SCAN_STEP: usize = 2;

struct ModelFrame {
    /// True until the mutator returns into the frame and overwrites it.
    holds_root: UnsafeCell<bool>,
    /// The number of scans that have found the root.
    scan_count: AtomicUsize,
}

/// A stack whose addresses are frame indices, with 0 innermost. All of its frames start unscanned: the marker
/// must scan each before the mutator overwrites it.
struct ModelStack {
    state: Mutex<WatermarkState>,
    frames: [ModelFrame; FRAME_COUNT],
}

impl ModelStack {
    fn new() -> Arc<Self> {
        let mut state = WatermarkState::new(FRAME_COUNT);
        let begins_cycle = true;
        state.enqueue_for_marking(0..FRAME_COUNT, begins_cycle);
        let innermost_frame_index = 0;
        let leaves_young_objects = false;
        state.reset_after_pause(innermost_frame_index, leaves_young_objects);
        let frames = std::array::from_fn(|_| ModelFrame {
            holds_root: UnsafeCell::new(true),
            scan_count: AtomicUsize::new(0),
        });
        Arc::new(Self { state: Mutex::new(state), frames })
    }

    fn scan_frames(&self, frame_indices: Range<usize>) {
        for frame in &self.frames[frame_indices] {
            // SAFETY: loom fails the test if this read is not ordered with the mutator's write.
            let holds_root = frame.holds_root.with(|holds_root| unsafe { *holds_root });
            frame.scan_count.fetch_add(holds_root.into(), Relaxed);
        }
    }

    /// Models `MutatorThread::advance_watermark`, in which a returning mutator scans the frame unless the
    /// marker has done so. Then overwrites the frame.
    fn return_into_frame(&self, frame_index: usize) {
        let mut state = self.state.lock();
        while let Some(frame_indices) = state.take_unscanned_below(frame_index + 1) {
            self.scan_frames(frame_indices);
        }
        drop(state);
        self.state.lock().advance_to(frame_index + 1);
        // SAFETY: loom fails the test if this write is not ordered with every scan.
        self.frames[frame_index].holds_root.with_mut(|holds_root| unsafe { *holds_root = false });
    }
}

/// A thread returns through its stack and overwrites each frame, while the marker scans that stack.
#[test]
fn each_frame_is_scanned_once_before_it_executes() {
    check_model(|| {
        let stack = ModelStack::new();
        let mutator = spawn({
            let stack = stack.clone();
            move || {
                for frame_index in 0..FRAME_COUNT {
                    stack.return_into_frame(frame_index);
                }
            }
        });
        loop {
            let mut state = stack.state.lock();
            let Some(innermost_range) = state.unscanned_ranges.last() else { break };
            let end_index = innermost_range.start + FRAMES_PER_SCAN_STEP;
            stack.scan_frames(state.take_unscanned_below(end_index).unwrap());
        }
        mutator.join().unwrap();
        for frame in &stack.frames {
            assert_eq!(frame.scan_count.load(Relaxed), 1, "a frame is scanned once before it executes");
        }
    });
}

const UNFORWARDED_HEADER: u64 = 8;

/// A young object that several threads try to copy. The address of a thread's copy is that thread's ID.
struct FromSpaceObject {
    header: AtomicU64,
    /// Only the thread that has claimed the object accesses this.
    copy_count: UnsafeCell<u32>,
}

impl FromSpaceObject {
    fn new() -> Arc<Self> {
        Arc::new(Self { header: AtomicU64::new(UNFORWARDED_HEADER), copy_count: UnsafeCell::new(0) })
    }

    /// Models `Scavenger::forward_object`, in which a thread of a parallel young collection claims an object by
    /// installing a forwarding address. Returns the ID of the thread whose copy is used.
    fn forward_object(&self, thread_id: u64) -> u64 {
        let header = self.header.load(Relaxed);
        if header != UNFORWARDED_HEADER {
            return header;
        }
        if let Err(winner_id) =
            forwarding::try_install_forwarding(&self.header, UNFORWARDED_HEADER, thread_id)
        {
            return winner_id;
        }
        increment_cell(&self.copy_count);
        thread_id
    }
}

#[test]
fn racing_scavengers_agree_on_one_copy() {
    check_model(|| {
        let object = FromSpaceObject::new();
        let scavengers = [1, 2].map(|thread_id| {
            let object = object.clone();
            spawn(move || object.forward_object(thread_id))
        });
        let winner_id = object.forward_object(3);
        assert_eq!(scavengers.map(|scavenger| scavenger.join().unwrap()), [winner_id, winner_id]);
        assert_eq!(object.header.load(Relaxed), winner_id);
        // SAFETY: the other threads have been joined, and loom checks that this orders the read.
        let copy_count = object.copy_count.with(|count| unsafe { *count });
        assert_eq!(copy_count, 1);
    });
}

/// When a scavenge is aborted, each thread restores the headers of the objects that it has forwarded. One
/// thread may do so before the other has even loaded the header, and the other then claims the object again.
#[test]
fn an_aborted_scavenge_leaves_no_forwarding_address() {
    check_model(|| {
        let object = FromSpaceObject::new();
        let scavengers = [1, 2].map(|thread_id| {
            let object = object.clone();
            spawn(move || {
                if object.forward_object(thread_id) == thread_id {
                    forwarding::restore_header(&object.header, UNFORWARDED_HEADER);
                }
            })
        });
        for scavenger in scavengers {
            scavenger.join().unwrap();
        }
        assert_eq!(object.header.load(Relaxed), UNFORWARDED_HEADER);
    });
}

/// Two markers each reach two objects, through slots of their own.
const SLOT_COUNT: usize = 4;

/// Two markers mark the same two objects of an *evacuation candidate*, a block that is selected for
/// evacuation. They record the slots that point into it, so that a pause can update them. With more than
/// `MAX_SLOTS` slots the block is *pinned*, and is not evacuated.
fn check_concurrent_candidate_marking<const MAX_SLOTS: usize>() {
    check_model(|| {
        // One word of mark bits suffices for the objects, which are numbered 0 and 1.
        let metadata = Arc::new(EvacuationCandidateMetadata::<_, 1, MAX_SLOTS>::new());
        let markers = [[0, 1], [1, 0]].map(|objects| {
            let metadata = metadata.clone();
            // Models `Marker::shade_slot`, and then the step that blackens the object.
            spawn(move || {
                let mut scan_count = 0;
                for object in objects {
                    // `objects` differs between the markers, so this pair identifies a slot.
                    metadata.record_slot((objects, object));
                    if metadata.try_mark(object) {
                        scan_count += 1;
                    }
                }
                scan_count
            })
        });
        let scan_count: usize = markers.into_iter().map(|marker| marker.join().unwrap()).sum();
        assert_eq!(scan_count, 2, "each object is scanned once");
        assert_eq!(metadata.iter_mark_words().next(), Some(0b11), "both objects are marked");
        assert_eq!(metadata.is_pinned(), MAX_SLOTS < SLOT_COUNT);
        assert!(
            metadata.is_pinned() || metadata.take_slots().len() == SLOT_COUNT,
            "a slot would not be updated"
        );
    });
}

#[test]
fn an_evacuation_candidate_records_every_incoming_slot_or_is_pinned() {
    check_concurrent_candidate_marking::<SLOT_COUNT>();
    check_concurrent_candidate_marking::<{ SLOT_COUNT / 2 }>();
}
