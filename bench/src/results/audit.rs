//! Summarizes the audit events of one run: false retention by ambiguous words, and floating garbage from
//! concurrent marking.
//!
//! The input is the engine's event stream. The *excess* is the number of falsely retained bytes.

use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use stillpoint::events::{Event, EventPayload, ObjectTotals, Retainer, Retention};

/// The objects that each way of identifying references reached at one safepoint.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReachableTotals {
    /// Reachable from exact roots.
    pub exact: ObjectTotals,
    /// Reachable from exact and ambiguous roots.
    pub semi_conservative: ObjectTotals,
    /// Reachable if objects are scanned conservatively too. It is `None` unless the run scanned them that way.
    pub fully_conservative: Option<ObjectTotals>,
}

fn add_totals(mut left: ObjectTotals, right: ObjectTotals) -> ObjectTotals {
    left += right;
    left
}

impl ReachableTotals {
    fn from_retention(retention: &Retention) -> Self {
        let semi_conservative = add_totals(retention.exact, retention.ambiguous);
        let fully_conservative = retention
            .conservative_heap_scan
            .map(|conservative_heap_scan| add_totals(semi_conservative, conservative_heap_scan));
        Self { exact: retention.exact, semi_conservative, fully_conservative }
    }

    /// Returns the bytes that the most conservative trace reached.
    fn get_retained_bytes(&self) -> usize {
        self.fully_conservative.unwrap_or(self.semi_conservative).bytes
    }

    /// Returns the falsely retained bytes.
    pub fn get_excess_bytes(&self) -> usize {
        self.get_retained_bytes() - self.exact.bytes
    }
}

/// Totals over the audited marking cycles.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FloatingGarbage {
    /// The number of audited marking cycles.
    #[serde(rename = "markings")]
    pub marking_count: usize,
    /// The bytes of old objects that the cycles retained.
    pub marked_bytes: usize,
    /// The part of `marked_bytes` that was unreachable when its cycle ended.
    pub unreachable_bytes: usize,
    /// The largest `unreachable_bytes` of a single cycle.
    #[serde(rename = "most_bytes")]
    pub max_unreachable_bytes: usize,
}

/// The false retention and the floating garbage of one run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AuditSummary {
    /// The number of safepoints that were traced from both exact and ambiguous roots.
    #[serde(rename = "safepoints")]
    pub safepoint_count: usize,
    /// The safepoint with the largest excess. Ties go to the one with the most live data.
    #[serde(rename = "worst")]
    pub worst_safepoint: Option<ReachableTotals>,
    /// The sum of the excess over all safepoints.
    #[serde(rename = "excess_bytes")]
    pub total_excess_bytes: usize,
    /// The maximum that exact roots reached at any safepoint.
    pub peak_exact_bytes: usize,
    /// The maximum of `fully_conservative`, or else of `semi_conservative`, at any safepoint.
    #[serde(rename = "peak_kept_bytes")]
    pub peak_retained_bytes: usize,
    /// The code locations whose frames caused false retention, sorted by descending retained bytes. The values
    /// of each are from the safepoint at which it retained the most bytes.
    #[serde(rename = "holders")]
    pub retainers: Vec<Retainer>,
    pub floating_garbage: FloatingGarbage,
}

impl AuditSummary {
    /// Returns the extra heap that the program needs because of false retention. An excess at a time when
    /// little is live does not contribute.
    pub fn get_peak_excess_bytes(&self) -> usize {
        self.peak_retained_bytes - self.peak_exact_bytes
    }

    pub fn on_event(&mut self, event: &Event) {
        match &event.payload {
            EventPayload::Retention(retention) => self.record_retention(retention),
            &EventPayload::FloatingGarbage { marked, unreachable } => {
                let totals = &mut self.floating_garbage;
                totals.marking_count += 1;
                totals.marked_bytes += marked;
                totals.unreachable_bytes += unreachable;
                totals.max_unreachable_bytes = totals.max_unreachable_bytes.max(unreachable);
            }
            _ => {}
        }
    }

    fn record_retention(&mut self, retention: &Retention) {
        let reachable = ReachableTotals::from_retention(retention);
        self.safepoint_count += 1;
        self.total_excess_bytes += reachable.get_excess_bytes();
        self.peak_exact_bytes = self.peak_exact_bytes.max(reachable.exact.bytes);
        self.peak_retained_bytes = self.peak_retained_bytes.max(reachable.get_retained_bytes());

        let get_severity = |totals: ReachableTotals| (totals.get_excess_bytes(), totals.exact.bytes);
        if self.worst_safepoint.is_none_or(|worst| get_severity(reachable) >= get_severity(worst)) {
            self.worst_safepoint = Some(reachable);
        }
        for retainer in &retention.retainers {
            self.record_retainer(retainer);
        }
        self.retainers.sort_by_key(|retainer| Reverse(retainer.retained.bytes));
    }

    fn record_retainer(&mut self, retainer: &Retainer) {
        match self.retainers.iter_mut().find(|existing| existing.location == retainer.location) {
            Some(existing) if existing.retained.bytes < retainer.retained.bytes => {
                existing.clone_from(retainer)
            }
            Some(_) => {}
            None => self.retainers.push(retainer.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn worst_safepoint_has_largest_excess_and_cumulative_totals() {
        let create_totals = |bytes| ObjectTotals { objects: 1, bytes };
        let mut audit = AuditSummary::default();
        for (exact_bytes, ambiguous_bytes, heap_scan_bytes) in [(900, 30, 0), (100, 20, 50), (500, 10, 0)] {
            let ambiguous = create_totals(ambiguous_bytes);
            let retention = Retention {
                exact: create_totals(exact_bytes),
                ambiguous,
                retainers: vec![Retainer { retained: ambiguous, ..Retainer::default() }],
                conservative_heap_scan: Some(create_totals(heap_scan_bytes)),
            };
            audit.on_event(&Event {
                start_ns: 0,
                duration_ns: 0,
                thread: None,
                payload: EventPayload::Retention(retention),
            });
        }
        let worst = audit.worst_safepoint.unwrap();
        assert_eq!(worst.exact.bytes, 100);
        assert_eq!(worst.semi_conservative.bytes, 120);
        assert_eq!(worst.fully_conservative, Some(ObjectTotals { objects: 3, bytes: 170 }));
        assert_eq!(audit.total_excess_bytes, 110);
        assert_eq!(audit.retainers.len(), 1);
        assert_eq!(audit.retainers[0].retained.bytes, 30);
        assert_eq!(audit.get_peak_excess_bytes(), 30);
    }
}
