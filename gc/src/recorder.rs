//! The event recorder, which dispatches each event to the statistics and to the listeners.

use crate::events::{CollectionKind, Event, EventPayload, ObjectTotals, to_nanoseconds};
use crate::stats::Stats;
use parking_lot::Mutex;
use std::cell::Cell;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// An allocation that takes this long counts as a pause, even if it has neither collected nor assisted.
const MIN_SLOW_ALLOCATION_DURATION: Duration = Duration::from_micros(250);

/// The waits of one thread between which it has made no progress.
#[derive(Clone, Copy, Default)]
struct PendingPause {
    start: Option<Instant>,
    wait_count: usize,
    kind: Option<CollectionKind>,
}

thread_local! {
    /// Set during [`EventRecorder::run_as_one_pause`].
    static PENDING_PAUSE: Cell<Option<PendingPause>> = const { Cell::new(None) };
}

type EventListener = Box<dyn FnMut(&Event) + Send>;

/// Passes events to the statistics and to the listeners. It stores no event, so its memory use is bounded.
pub struct EventRecorder {
    start_time: Instant,
    stats: Mutex<Stats>,
    listeners: Mutex<Vec<EventListener>>,
    get_thread_number: OnceLock<fn() -> Option<usize>>,
}

impl Default for EventRecorder {
    fn default() -> Self {
        Self {
            start_time: Instant::now(),
            stats: Mutex::default(),
            listeners: Mutex::default(),
            get_thread_number: OnceLock::new(),
        }
    }
}

impl EventRecorder {
    /// The instant that [`Event::start_ns`] is relative to.
    pub fn get_start_time(&self) -> Instant {
        self.start_time
    }

    /// Sets the function that returns the calling thread's value for [`Event::thread`].
    pub fn set_thread_numbering(&self, get_thread_number: fn() -> Option<usize>) {
        self.get_thread_number.get_or_init(|| get_thread_number);
    }

    /// Registers `listener` for every later event. It may be called during a pause, so it must return
    /// quickly.
    pub fn add_listener(&self, listener: impl FnMut(&Event) + Send + 'static) {
        self.listeners.lock().push(Box::new(listener));
    }

    /// Runs `work`, in which the calling thread makes no progress, and reports its safepoints and assists as one pause.
    /// If `start` is given, the pause begins then, and is also reported if `work` is merely slow.
    #[inline]
    pub(crate) fn run_as_one_pause<T>(&self, start: Option<Instant>, work: impl FnOnce() -> T) -> T {
        if PENDING_PAUSE.get().is_some() {
            return work();
        }
        PENDING_PAUSE.set(Some(PendingPause { start, ..PendingPause::default() }));
        let result = work();
        if let Some(PendingPause { start: Some(start), wait_count, kind }) = PENDING_PAUSE.take() {
            let end = Instant::now();
            if wait_count > 0 || end - start >= MIN_SLOW_ALLOCATION_DURATION {
                self.dispatch_event(start, end, EventPayload::Pause { wait_count, kind });
            }
        }
        result
    }

    /// Records an event that lasted from `start` to `end`. A safepoint or an assist is also part of a pause.
    pub fn record_event(&self, start: Instant, end: Instant, payload: EventPayload) {
        let is_wait = matches!(payload, EventPayload::Safepoint(_) | EventPayload::Assist);
        let collection_kind =
            if let EventPayload::Collection(collection) = &payload { Some(collection.kind) } else { None };
        self.dispatch_event(start, end, payload);
        match PENDING_PAUSE.get() {
            Some(pause) => PENDING_PAUSE.set(Some(PendingPause {
                start: pause.start.or(is_wait.then_some(start)),
                wait_count: pause.wait_count + usize::from(is_wait),
                kind: collection_kind.or(pause.kind),
            })),
            None if is_wait => {
                self.dispatch_event(start, end, EventPayload::Pause { wait_count: 1, kind: None })
            }
            None => {}
        }
    }

    fn dispatch_event(&self, start: Instant, end: Instant, payload: EventPayload) {
        let event = Event {
            start_ns: to_nanoseconds(start - self.start_time),
            duration_ns: to_nanoseconds(end - start),
            thread: self.get_thread_number.get().and_then(|get_number| get_number()),
            payload,
        };
        self.stats.lock().record_event(&event);
        for listener in self.listeners.lock().iter_mut() {
            listener(&event);
        }
    }

    /// Counts allocated bytes that no collection event will report, because their pause completed no
    /// collection.
    pub(crate) fn record_allocated_bytes(&self, bytes: usize) {
        self.stats.lock().allocated_bytes += bytes as u64;
    }

    /// Adds `objects`, a count and a total size, to the allocation statistics that the `audit` option keeps.
    pub(crate) fn record_allocated_objects(&self, objects: ObjectTotals) {
        self.stats.lock().allocated_objects += objects;
    }

    /// Returns a copy of the current statistics.
    pub fn get_stats(&self) -> Stats {
        self.stats.lock().clone()
    }
}
