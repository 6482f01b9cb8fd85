//! Totals and distributions over the event stream.

use crate::events::{Collection, CollectionKind, Counters, Event, EventPayload, ObjectTotals};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The histogram's precision: a recorded duration is accurate to 0.1%.
const SIGNIFICANT_DIGITS: u8 = 3;
const NANOSECONDS_PER_MICROSECOND: f64 = 1e3;

/// Durations, in an HDR histogram with three significant digits.
#[derive(Clone, Debug)]
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new(SIGNIFICANT_DIGITS).expect("the histogram supports three significant digits"))
    }
}

impl Latencies {
    /// Adds a duration.
    pub fn record(&mut self, nanoseconds: u64) {
        self.0.record(nanoseconds).expect("the histogram grows to fit");
    }

    /// Returns the duration at `quantile`, which is between 0 and 1, in microseconds.
    pub fn quantile_us(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / NANOSECONDS_PER_MICROSECOND
    }

    /// Returns the sample count, the median, the 99th percentile and the maximum.
    pub fn summary(&self) -> Percentiles {
        Percentiles {
            count: self.0.len(),
            p50: self.quantile_us(0.5),
            p99: self.quantile_us(0.99),
            max: self.quantile_us(1.0),
        }
    }
}

/// The summary of a distribution of durations, in microseconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Percentiles {
    /// The number of samples.
    pub count: u64,
    /// The median.
    pub p50: f64,
    /// The 99th percentile.
    pub p99: f64,
    /// The maximum.
    pub max: f64,
}

/// The number of collections of each kind.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CollectionCounts {
    /// Young collections, including those that began or ended a marking cycle.
    pub young: u64,
    /// Markings of the old generation that the collector's policy started: concurrent cycles, counted at their
    /// last remark (`CollectionKind::Remark`), and markings in one pause (`CollectionKind::Old`).
    pub old: u64,
    /// Collections of the whole heap in one pause, on request or because memory was exhausted.
    pub full: u64,
}

/// The collector's work, in units that do not depend on the machine's speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkTotals<T = u64> {
    /// The size of the objects that young collections and markings have found to be reachable.
    pub traced_bytes: T,
    /// The size of the blocks in whose bitmaps a sweep or a young collection has searched for free memory.
    pub swept_bytes: T,
    /// The number of dirty cards that have been taken for scanning.
    pub cards: T,
    /// The number of stack frames that have been scanned for roots.
    pub frames: T,
}

/// A statistic that several threads increase. Relaxed: it orders nothing.
#[derive(Default)]
pub(crate) struct SharedCounter(AtomicU64);

impl SharedCounter {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }
}

impl WorkTotals<SharedCounter> {
    pub(crate) fn load(&self) -> WorkTotals {
        let [traced_bytes, swept_bytes, cards, frames] =
            [&self.traced_bytes, &self.swept_bytes, &self.cards, &self.frames]
                .map(|counter| counter.0.load(Relaxed));
        WorkTotals { traced_bytes, swept_bytes, cards, frames }
    }
}

/// A heap's cumulative statistics.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    /// Bytes allocated, up to the last collection.
    pub allocated_bytes: u64,
    /// The count and size of the allocated objects, recorded only with `--audit`. An object in a thread-local
    /// allocation buffer is included at that buffer's next refill, or at the next collection.
    pub allocated_objects: ObjectTotals,
    /// The largest size of the heap, free space included, at any collection.
    pub peak_heap_bytes: u64,
    /// Bytes copied or compacted.
    pub moved_bytes: u64,
    /// Bytes promoted to the old generation.
    pub promoted_bytes: u64,
    /// Young objects that ambiguous roots pinned.
    pub pinned: ObjectTotals,
    /// The collector-specific counters by name, such as reference count increments, up to the last
    /// collection.
    pub counters: Counters,
    /// The number of switches between the precise and the conservative collector.
    pub mode_switches: u64,
    /// The number of collections.
    pub collections: CollectionCounts,
    /// The duration of every interval in which the collector kept a mutator from running.
    pub pauses: Latencies,
    /// The sum of `pauses`.
    pub paused_ns: u64,
    /// The time from each safepoint request until the last mutator had stopped.
    pub time_to_safepoint: Latencies,
}

impl Stats {
    pub(crate) fn record_event(&mut self, event: &Event) {
        match &event.payload {
            EventPayload::Pause { .. } => {
                self.pauses.record(event.duration_ns);
                self.paused_ns += event.duration_ns;
            }
            EventPayload::Safepoint(safepoint) => {
                self.time_to_safepoint.record(safepoint.arming_ns + safepoint.waiting_ns);
            }
            EventPayload::Assist
            | EventPayload::Marking { .. }
            | EventPayload::Retention(_)
            | EventPayload::FloatingGarbage { .. } => {}
            EventPayload::Switch { .. } => self.mode_switches += 1,
            EventPayload::Collection(collection) => self.record_collection(collection),
        }
    }

    fn record_collection(&mut self, collection: &Collection) {
        self.counters += &collection.counters;
        self.pinned += collection.pinned;
        self.allocated_bytes += collection.allocated as u64;
        self.peak_heap_bytes = self.peak_heap_bytes.max(collection.footprint as u64);
        self.moved_bytes += collection.moved as u64;
        self.promoted_bytes += collection.promoted as u64;
        let kind = collection.kind;
        self.collections.young += u64::from(matches!(
            kind,
            CollectionKind::Young | CollectionKind::InitialMark | CollectionKind::Remark
        ));
        self.collections.old += u64::from(matches!(kind, CollectionKind::Remark | CollectionKind::Old));
        self.collections.full += u64::from(kind == CollectionKind::Full);
    }
}
