//! The pauses and the heap occupancy of one run over time, built from the run's events.
//!
//! Heap occupancy is the number of bytes in use. `CollectionKind::Old` is a scheduled stop-the-world collection
//! of the whole heap. `CollectionKind::Full` is one that was requested, or forced by memory exhaustion.

use serde::{Deserialize, Serialize};
use stillpoint::events::{Collection, CollectionKind, Event, EventPayload};

/// The number of points to which a series is downsampled, which is about as many as a chart can resolve.
const MAX_CHART_POINTS: usize = 300;

/// An interval in which the collector kept a mutator from running: one or more safepoints and assists.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pause {
    pub start_ns: u64,
    pub duration_ns: u64,
    /// The kind of the collection that ran in the pause, if any.
    pub kind: Option<CollectionKind>,
}

/// The bytes in use before and after one collection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HeapOccupancy {
    pub start_ns: u64,
    pub kind: CollectionKind,
    #[serde(rename = "before")]
    pub before_bytes: usize,
    #[serde(rename = "after")]
    pub after_bytes: usize,
}

/// The history of one run. Times are relative to the heap's creation, or to the start of the last
/// iteration if the process runs the program several times.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timeline {
    pub pauses: Vec<Pause>,
    /// The bytes in use before and after each collection.
    #[serde(rename = "heap")]
    pub occupancy: Vec<HeapOccupancy>,
    /// The total stop-the-world time. Unlike the sum of `pauses`, it excludes assists.
    #[serde(skip)]
    pub stopped_ns: u64,
    /// The bytes of young objects that were copied.
    #[serde(skip)]
    pub copied_bytes: usize,
    /// The bytes allocated in nurseries that a young collection traced, instead of promoting them untraced.
    #[serde(skip)]
    pub nursery_allocated_bytes: usize,
    /// The part of `nursery_allocated_bytes` that was live at its first collection.
    #[serde(skip)]
    pub nursery_survived_bytes: usize,
    /// The bytes allocated up to the last collection.
    #[serde(skip)]
    pub allocated_bytes: f64,
    /// The sum over collections of the bytes in use afterward times the bytes allocated since the previous
    /// collection. Dividing it by `allocated_bytes` gives the mean bytes in use, weighted by allocation.
    #[serde(skip)]
    pub weighted_used_bytes: f64,
}

impl Timeline {
    pub fn on_event(&mut self, event: &Event) {
        let Event { start_ns, duration_ns, .. } = *event;
        match event.payload {
            EventPayload::Collection(ref collection) => self.record_collection(start_ns, collection),
            EventPayload::Safepoint(_) => self.stopped_ns += duration_ns,
            EventPayload::Pause { kind, .. } => self.pauses.push(Pause { start_ns, duration_ns, kind }),
            _ => {}
        }
    }

    fn record_collection(&mut self, start_ns: u64, collection: &Collection) {
        // `moved` also counts old objects: those that were evacuated, and those that a full collection
        // compacted.
        if collection.kind != CollectionKind::Full {
            self.copied_bytes += collection.moved - collection.evacuated;
        }
        // Only a young collection that traces the nursery measures `survived`. A collection of the whole heap
        // does not, nor does one that promotes the nursery in place without tracing it.
        if collection.promoted_untraced == 0
            && !matches!(collection.kind, CollectionKind::Old | CollectionKind::Full)
        {
            self.nursery_allocated_bytes += collection.allocated;
            self.nursery_survived_bytes += collection.survived;
        }
        self.allocated_bytes += collection.allocated as f64;
        self.weighted_used_bytes += collection.allocated as f64 * collection.used_after as f64;
        self.occupancy.push(HeapOccupancy {
            start_ns,
            kind: collection.kind,
            before_bytes: collection.used_before,
            after_bytes: collection.used_after,
        });
    }

    /// Returns the fraction of newly allocated bytes that survived their first collection.
    pub fn compute_survival_rate(&self) -> Option<f64> {
        (self.nursery_allocated_bytes > 0)
            .then(|| self.nursery_survived_bytes as f64 / self.nursery_allocated_bytes as f64)
    }

    /// Returns the pauses as sorted, disjoint `(start_ns, end_ns)` intervals, merging those that overlap.
    fn merge_pause_intervals(&self) -> Vec<(u64, u64)> {
        let mut intervals: Vec<_> =
            self.pauses.iter().map(|pause| (pause.start_ns, pause.start_ns + pause.duration_ns)).collect();
        intervals.sort_unstable();
        intervals.dedup_by(|(start_ns, end_ns), (_, previous_end_ns)| {
            let overlaps_previous = *start_ns <= *previous_end_ns;
            if overlaps_previous {
                *previous_end_ns = u64::max(*previous_end_ns, *end_ns);
            }
            overlaps_previous
        });
        intervals
    }

    /// Returns the minimum mutator utilization: the smallest pause-free fraction of any window of `window_ns`.
    ///
    /// The minimum is attained by a window that starts at a pause, so a sliding window visits only those.
    pub fn compute_mmu(&self, window_ns: u64) -> f64 {
        debug_assert!(window_ns > 0);
        let intervals = self.merge_pause_intervals();
        // The first interval that starts after the window, and the total length of those that start inside it.
        let mut next_index = 0;
        let mut total_paused_ns = 0;
        let mut max_paused_ns = 0;
        for &(first_start_ns, first_end_ns) in &intervals {
            let window_end_ns = first_start_ns + window_ns;
            while let Some(&(start_ns, end_ns)) = intervals.get(next_index)
                && start_ns < window_end_ns
            {
                total_paused_ns += end_ns - start_ns;
                next_index += 1;
            }
            // Only the last interval can extend beyond the window.
            let (_, last_end_ns) = intervals[next_index - 1];
            let excess_ns = last_end_ns.saturating_sub(window_end_ns);
            max_paused_ns = max_paused_ns.max(total_paused_ns - excess_ns);
            total_paused_ns -= first_end_ns - first_start_ns;
        }
        1.0 - max_paused_ns as f64 / window_ns as f64
    }

    /// Returns a copy with at most [`MAX_CHART_POINTS`] points in each series, preserving the peaks.
    pub fn downsample(&self) -> Self {
        Self {
            pauses: select_peaks(&self.pauses, |pause| pause.duration_ns),
            occupancy: select_peaks(&self.occupancy, |occupancy| occupancy.before_bytes),
            ..*self
        }
    }
}

/// Splits `points` into at most [`MAX_CHART_POINTS`] chunks, and returns the maximum of each by `get_key`.
fn select_peaks<T: Copy, K: Ord>(points: &[T], get_key: fn(&T) -> K) -> Vec<T> {
    let chunk_length = points.len().div_ceil(MAX_CHART_POINTS).max(1);
    points.chunks(chunk_length).filter_map(|chunk| chunk.iter().copied().max_by_key(get_key)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_timeline(pauses: impl IntoIterator<Item = (u64, u64)>) -> Timeline {
        let create_pause = |(start_ns, duration_ns)| Pause { start_ns, duration_ns, kind: None };
        Timeline { pauses: pauses.into_iter().map(create_pause).collect(), ..Timeline::default() }
    }

    #[test]
    fn mmu_matches_brute_force_search() {
        let mut rng = fastrand::Rng::with_seed(1);
        for iteration in 0..200 {
            let pauses: Vec<_> = (0..iteration % 20).map(|_| (rng.u64(0..400), rng.u64(0..30))).collect();
            let window_ns = rng.u64(1..200);
            let is_mutator_running = |time_ns: &u64| {
                !pauses
                    .iter()
                    .any(|&(start_ns, duration_ns)| (start_ns..start_ns + duration_ns).contains(time_ns))
            };
            let min_running_ns = (0..450)
                .map(|start_ns| (start_ns..start_ns + window_ns).filter(is_mutator_running).count())
                .min()
                .unwrap();
            let expected = min_running_ns as f64 / window_ns as f64;
            let actual = create_timeline(pauses.clone()).compute_mmu(window_ns);
            assert!((actual - expected).abs() < 1e-9, "{pauses:?} in {window_ns}");
        }
    }

    #[test]
    fn downsampling_preserves_longest_pause() {
        let pauses = (0..1000).map(|index| (index * 100, if index == 617 { 90 } else { 1 }));
        let downsampled = create_timeline(pauses).downsample();
        assert!(downsampled.pauses.len() <= MAX_CHART_POINTS);
        assert!(downsampled.pauses.iter().any(|pause| pause.duration_ns == 90));
    }

    #[test]
    fn an_assist_and_a_safepoint_in_one_pause_count_once() {
        let events = [
            r#""event":"collection","kind":"remark","used_before":9,"used_after":4,"footprint":9,"allocated":9,"moved":0,"promoted":0,"pinned":{"objects":0,"bytes":0}"#,
            r#""event":"assist""#,
            r#""event":"safepoint","cause":"","running":1,"arming_ns":0,"reaching_ns":0,"stopped_ns":7,"resuming_ns":0"#,
            r#""event":"pause","wait_count":2,"kind":"remark""#,
        ];
        let mut timeline = Timeline::default();
        for fields in events {
            let json = format!(r#"{{"start_ns":0,"duration_ns":7,{fields}}}"#);
            timeline.on_event(&serde_json::from_str(&json).unwrap());
        }
        let kinds: Vec<_> = timeline.pauses.iter().map(|pause| pause.kind).collect();
        assert_eq!(kinds, [Some(CollectionKind::Remark)]);
        assert_eq!(timeline.stopped_ns, 7);
    }
}
