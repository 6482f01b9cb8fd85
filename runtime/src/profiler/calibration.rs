//! Calibrates the sampled estimates of live objects against the exact counts of a heap walk.
//!
//! The samples show how the live objects of a type are distributed among stacks, and the walk has counted
//! those objects exactly. The estimates of each type are therefore scaled so that they sum to its count
//! (post-stratification).

use super::{Estimate, Stack};
use crate::heap_inspection::HeapSnapshot;
use rustc_hash::FxHashMap;

/// A type is not calibrated if its exact live bytes are more than this many standard errors from their
/// estimate. Such a difference means that the heap walk counted objects that are never sampled, such as those
/// that the host allocates.
const MAX_STANDARD_ERRORS: f64 = 4.0;

/// The live objects of one type, over all stacks.
#[derive(Default)]
struct TypeTotals {
    estimate: Estimate,
    /// The variance of `estimate.bytes`.
    variance: f64,
    /// The count from the heap walk.
    exact: Estimate,
}

impl TypeTotals {
    fn can_calibrate(&self) -> bool {
        let error_bytes = (self.exact.bytes - self.estimate.bytes).abs();
        self.exact.bytes > 0.0 && error_bytes <= MAX_STANDARD_ERRORS * self.variance.sqrt()
    }
}

/// Adds the `samples` that were live at `peak`, the heap walk with the most live bytes, to their call stacks,
/// and calibrates the result. Each sample is an index into `stacks`, and a weight: the objects and bytes that
/// the sample represents.
pub(super) fn add_live_samples(
    stacks: &mut [Stack],
    peak: &HeapSnapshot,
    samples: impl Iterator<Item = (usize, Estimate)>,
) {
    let mut variances = vec![0.0; stacks.len()];
    for (stack_index, weight) in samples {
        stacks[stack_index].live += weight;
        let sampling_probability = weight.objects.recip();
        variances[stack_index] += weight.bytes.powi(2) * (1.0 - sampling_probability);
    }

    let mut totals_by_type = FxHashMap::<String, TypeTotals>::default();
    for (stack, variance) in stacks.iter().zip(variances) {
        let totals = totals_by_type.entry(stack.allocated_type_name.clone().unwrap_or_default()).or_default();
        totals.estimate += stack.live;
        totals.variance += variance;
    }
    for type_summary in peak.get_shallow_type_counts() {
        let totals = totals_by_type.entry(type_summary.name).or_default();
        totals.exact += Estimate { objects: type_summary.objects as f64, bytes: type_summary.bytes as f64 };
    }

    for stack in stacks.iter_mut().filter(|stack| stack.live.bytes > 0.0) {
        let totals = &totals_by_type[stack.allocated_type_name.as_deref().unwrap_or_default()];
        if totals.can_calibrate() {
            let correction = Estimate {
                objects: stack.live.objects * (totals.exact.objects / totals.estimate.objects - 1.0),
                bytes: stack.live.bytes * (totals.exact.bytes / totals.estimate.bytes - 1.0),
            };
            // Live objects are among the allocated ones, so the allocation estimates get the same correction.
            stack.live += correction;
            stack.allocated += correction;
            stack.allocated_by_peak += correction;
        }
    }
}
