//! The search for the smallest heap in which a program runs.
//!
//! Candidate sizes are the *steps* of a fixed geometric scale, so that two searches can return identical
//! sizes and a resumed search can reuse the stored results of its earlier runs. An exponential search from an
//! initial estimate brackets the minimum, and a binary search then finds it.

/// The smallest heap that an engine accepts, which is step 0 of the scale.
pub const MIN_HEAP_BYTES: u64 = 1 << 20;
/// The resolution of the scale. With 15 steps per doubling, adjacent sizes differ by less than 5%.
const STEPS_PER_DOUBLING: u32 = 15;
/// Sizes are rounded up to whole pages.
const PAGE_BYTES: u64 = 4096;

fn step_to_bytes(step: u32) -> u64 {
    let doublings = f64::from(step) / f64::from(STEPS_PER_DOUBLING);
    let bytes = (MIN_HEAP_BYTES as f64 * doublings.exp2()) as u64;
    bytes.next_multiple_of(PAGE_BYTES)
}

/// Returns the step nearest to `bytes`, which is 0 for any size below the scale.
fn bytes_to_step(bytes: u64) -> u32 {
    let doublings = (bytes as f64 / MIN_HEAP_BYTES as f64).log2();
    (doublings * f64::from(STEPS_PER_DOUBLING)).round() as u32
}

/// Returns the smallest size that satisfies `is_sufficient`, or `None` if a size above `max_bytes` fails
/// before any size has succeeded.
///
/// The search starts at `estimate_bytes`. Its first stride is one step if `is_estimate_close`, and half a
/// doubling otherwise.
pub fn find_minimum<E>(
    estimate_bytes: u64,
    is_estimate_close: bool,
    max_bytes: u64,
    mut is_sufficient: impl FnMut(u64) -> Result<bool, E>,
) -> Result<Option<u64>, E> {
    let mut step = bytes_to_step(estimate_bytes);
    let mut stride = if is_estimate_close { 1 } else { STEPS_PER_DOUBLING / 2 };
    // Every step below `lower_bound` is too small, and `upper_bound` is the smallest step that has succeeded.
    let mut lower_bound = 0;
    let mut upper_bound = None;
    while upper_bound != Some(lower_bound) {
        let heap_bytes = step_to_bytes(step);
        if is_sufficient(heap_bytes)? {
            upper_bound = Some(step);
        } else if upper_bound.is_none() && heap_bytes > max_bytes {
            return Ok(None);
        } else {
            lower_bound = step + 1;
        }
        step = match upper_bound {
            None => step + stride,
            Some(_) if lower_bound == 0 => step.saturating_sub(stride),
            Some(upper_bound) => lower_bound.midpoint(upper_bound),
        };
        stride *= 2;
    }
    Ok(upper_bound.map(step_to_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn result_is_within_5_percent_and_independent_of_estimate() {
        let run_search = |estimate_bytes, required_bytes| {
            let is_estimate_close = false;
            find_minimum(estimate_bytes, is_estimate_close, 1 << 30, |bytes| {
                Ok::<_, ()>(bytes >= required_bytes)
            })
            .unwrap()
        };
        for required_bytes in [1_100_000, 37_000_000] {
            let results = [0, 10 << 20, 500 << 20]
                .map(|estimate_bytes| run_search(estimate_bytes, required_bytes).unwrap());
            assert_eq!(results, [results[0]; 3]);
            assert!((required_bytes..required_bytes / 100 * 105).contains(&results[0]), "{results:?}");
        }
        assert_eq!(run_search(64 << 20, 1), Some(MIN_HEAP_BYTES));
        assert_eq!(run_search(64 << 20, u64::MAX), None);
    }

    #[test]
    fn sufficient_size_above_max_bytes_is_returned() {
        let required_bytes = step_to_bytes(60);
        let max_bytes = step_to_bytes(9);
        let is_estimate_close = true;
        let result = find_minimum(required_bytes, is_estimate_close, max_bytes, |bytes| {
            Ok::<_, ()>(bytes >= required_bytes)
        });
        assert_eq!(result, Ok(Some(required_bytes)));
    }

    #[test]
    fn exact_estimate_needs_two_runs() {
        let required_bytes = step_to_bytes(40);
        let mut run_count = 0;
        let is_estimate_close = true;
        let result = find_minimum(required_bytes, is_estimate_close, u64::MAX, |bytes| {
            run_count += 1;
            Ok::<_, ()>(bytes >= required_bytes)
        });
        assert_eq!(result, Ok(Some(required_bytes)));
        assert_eq!(run_count, 2);
    }
}
