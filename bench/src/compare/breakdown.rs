//! Decomposes the time ratio of `conservative` to `precise` into three steps that each change one factor.
//!
//! `precise-nonmoving` is the control: it has the exact roots of `precise` and the non-moving heap of
//! `conservative`. A run's wall time is the sum of collector time, which is its pauses, and mutator time,
//! which is the remainder.
//!
//! | After step | Mutator time from | Collector time from |
//! | --- | --- | --- |
//! | (start) | `precise` | `precise` |
//! | mutator | `precise-nonmoving` | `precise` |
//! | collector | `precise-nonmoving` | `precise-nonmoving` |
//! | roots | `conservative` | `conservative` |

use super::measurements::Measurements;
use crate::statistics::{RatioEstimate, compute_geometric_mean};
use serde::Serialize;

// The rows of the table above.
const START: usize = 0;
const AFTER_MUTATOR: usize = 1;
const AFTER_COLLECTOR: usize = 2;
const AFTER_ROOTS: usize = 3;

/// The times of one program under one configuration, indexed by round. A round runs each configuration once.
pub struct RoundTimes {
    wall_s: Vec<f64>,
    paused_s: Vec<f64>,
    /// The mean bytes allocated per young collection.
    nursery_bytes: Option<f64>,
}

impl RoundTimes {
    pub fn from_measurements(measurements: &Measurements) -> Option<Self> {
        let wall_s = measurements.wall_s.samples.clone();
        // "paused_s" sums stop-the-world pauses and assists. The assists of several threads can overlap, so the
        // sum is clamped to the wall time.
        let paused_s = std::iter::zip(measurements.get_samples("paused_s")?, &wall_s)
            .map(|(&paused_s, &wall_s)| paused_s.min(wall_s))
            .collect();
        Some(Self { wall_s, paused_s, nursery_bytes: measurements.get_mean_nursery_bytes() })
    }
}

/// Returns one program's wall times for each row of the module's table, indexed by round.
fn compute_step_times([precise, control, conservative]: &[RoundTimes; 3]) -> [Vec<f64>; 4] {
    let round_count = precise.wall_s.len().min(control.wall_s.len());
    let after_mutator_s = (0..round_count)
        .map(|round| control.wall_s[round] - control.paused_s[round] + precise.paused_s[round])
        .collect();
    [precise.wall_s.clone(), after_mutator_s, control.wall_s.clone(), conservative.wall_s.clone()]
}

/// The decomposition. Each ratio is the time after a step divided by the time before it.
#[derive(Debug, Serialize)]
pub struct TimeBreakdown {
    #[serde(rename = "precise")]
    pub precise_label: String,
    #[serde(rename = "conservative")]
    pub conservative_label: String,
    #[serde(rename = "control")]
    pub control_label: String,
    pub mutator: RatioEstimate,
    pub collector: RatioEstimate,
    /// The product of `mutator` and `collector`.
    pub not_moving: RatioEstimate,
    /// The ratio of the "roots" step.
    pub root_finding: RatioEstimate,
    /// The product of all three steps.
    pub total: RatioEstimate,
    /// The size of the non-moving nursery divided by that of the moving one. If it is far from 1, the steps
    /// also include a difference in sizing policy.
    #[serde(rename = "nursery")]
    pub nursery_ratio: Option<f64>,
}

impl TimeBreakdown {
    /// Computes the geometric means over `programs`. Each element has the times under `precise`,
    /// `precise-nonmoving` and `conservative`, in that order.
    pub fn from_times(
        [precise_label, control_label, conservative_label]: [String; 3],
        programs: &[[RoundTimes; 3]],
    ) -> Option<Self> {
        let step_times: Vec<_> = programs.iter().map(compute_step_times).collect();
        let estimate_ratio = |from_step: usize, to_step: usize| {
            let sample_pairs: Vec<_> = step_times
                .iter()
                .map(|times| (times[to_step].as_slice(), times[from_step].as_slice()))
                .collect();
            RatioEstimate::from_paired_samples(&sample_pairs)
        };
        let nursery_ratios = programs
            .iter()
            .filter_map(|[precise, control, _]| Some(control.nursery_bytes? / precise.nursery_bytes?));
        Some(Self {
            precise_label,
            conservative_label,
            control_label,
            mutator: estimate_ratio(START, AFTER_MUTATOR)?,
            collector: estimate_ratio(AFTER_MUTATOR, AFTER_COLLECTOR)?,
            not_moving: estimate_ratio(START, AFTER_COLLECTOR)?,
            root_finding: estimate_ratio(AFTER_COLLECTOR, AFTER_ROOTS)?,
            total: estimate_ratio(START, AFTER_ROOTS)?,
            nursery_ratio: compute_geometric_mean(nursery_ratios),
        })
    }

    pub fn get_ratios_mut(&mut self) -> [&mut RatioEstimate; 5] {
        [
            &mut self.total,
            &mut self.not_moving,
            &mut self.mutator,
            &mut self.collector,
            &mut self.root_finding,
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_times(wall_s: f64, paused_s: f64, nursery_bytes: Option<f64>) -> RoundTimes {
        RoundTimes { wall_s: vec![wall_s; 2], paused_s: vec![paused_s; 2], nursery_bytes }
    }

    #[test]
    fn each_step_ratio_isolates_one_factor() {
        // Mutator time grows from 8 s to 10 s, and collector time from 2 s to 5 s. The roots step saves 10%.
        let precise = create_times(10.0, 2.0, Some(4.0));
        let control = create_times(15.0, 5.0, Some(1.0));
        let conservative = create_times(13.5, 5.0, None);
        let mut breakdown =
            TimeBreakdown::from_times(Default::default(), &[[precise, control, conservative]]).unwrap();
        assert_eq!(
            breakdown.get_ratios_mut().map(|estimate| (estimate.ratio * 100.0).round()),
            [135.0, 150.0, 120.0, 125.0, 90.0]
        );
        assert_eq!(breakdown.nursery_ratio, Some(0.25));
    }
}
