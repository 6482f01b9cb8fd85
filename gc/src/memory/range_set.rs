//! A set of addresses, stored as maximal ranges that are indexed both by start and by length.

use super::AddressRange;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(crate) struct AddressRangeSet {
    ends_by_start: BTreeMap<usize, usize>,
    /// The same ranges, as `(length, start)`.
    ranges_by_length: BTreeSet<(usize, usize)>,
    total_bytes: usize,
}

impl AddressRangeSet {
    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    /// Whether any address of `range` is in the set.
    fn overlaps_range(&self, range: &AddressRange) -> bool {
        let candidate = self.ends_by_start.range(..range.end).next_back();
        !range.is_empty() && candidate.is_some_and(|(_, &end)| end > range.start)
    }

    fn insert_without_coalescing(&mut self, range: AddressRange) {
        if !range.is_empty() {
            self.ends_by_start.insert(range.start, range.end);
            self.ranges_by_length.insert((range.len(), range.start));
            self.total_bytes += range.len();
        }
        debug_assert_eq!(self.ends_by_start.len(), self.ranges_by_length.len());
    }

    fn remove_by_start(&mut self, start: usize) -> Option<AddressRange> {
        let end = self.ends_by_start.remove(&start)?;
        let range = start..end;
        self.ranges_by_length.remove(&(range.len(), start));
        self.total_bytes -= range.len();
        debug_assert_eq!(self.ends_by_start.len(), self.ranges_by_length.len());
        Some(range)
    }

    /// Adds `range`, which must not overlap the set. Returns the maximal range that now contains it.
    pub fn insert(&mut self, range: AddressRange) -> AddressRange {
        debug_assert!(!self.overlaps_range(&range), "{range:x?} overlaps the set");
        let mut merged = range.clone();
        if let Some((&previous_start, &previous_end)) = self.ends_by_start.range(..range.start).next_back()
            && previous_end == range.start
        {
            self.remove_by_start(previous_start);
            merged.start = previous_start;
        }
        if let Some(next) = self.remove_by_start(range.end) {
            merged.end = next.end;
        }
        self.insert_without_coalescing(merged.clone());
        merged
    }

    /// Returns the start of the shortest range of at least `min_bytes`. Best fit preserves the long ranges.
    pub fn find_best_fit(&self, min_bytes: usize) -> Option<usize> {
        self.ranges_by_length.range((min_bytes, 0)..).next().map(|&(_, start)| start)
    }

    /// Removes and returns the first `max_bytes`, or all, of the shortest range of at least `min_bytes`.
    pub fn take_best_fit(&mut self, min_bytes: usize, max_bytes: usize) -> Option<AddressRange> {
        let start = self.find_best_fit(min_bytes)?;
        let range = self.remove_by_start(start)?;
        let end = start + range.len().min(max_bytes);
        self.insert_without_coalescing(end..range.end);
        Some(start..end)
    }

    /// Returns the start of the lowest range of at least `min_bytes`. It examines only the lowest range of
    /// each distinct length.
    pub fn find_first_fit(&self, min_bytes: usize) -> Option<usize> {
        let find_lowest_of_next_length = |length| self.ranges_by_length.range((length, 0)..).next();
        let shortest = find_lowest_of_next_length(min_bytes);
        let candidates =
            std::iter::successors(shortest, |(length, _)| find_lowest_of_next_length(length + 1));
        candidates.map(|&(_, start)| start).min()
    }

    /// Whether every address of `range` is in the set.
    pub fn contains_range(&self, range: &AddressRange) -> bool {
        let candidate = self.ends_by_start.range(..=range.start).next_back();
        candidate.is_some_and(|(_, &end)| range.end <= end)
    }

    /// Removes the addresses of `range`. Returns the end of the highest subrange that was removed, or `None`
    /// if no address of `range` was in the set.
    pub fn remove_range(&mut self, range: &AddressRange) -> Option<usize> {
        let mut highest_end = None;
        while let Some((&start, &end)) = self.ends_by_start.range(..range.end).next_back()
            && end > range.start
        {
            self.remove_by_start(start);
            self.insert_without_coalescing(start..range.start);
            self.insert_without_coalescing(range.end..end);
            highest_end.get_or_insert(end.min(range.end));
        }
        highest_end
    }

    /// Removes and returns the last `max_bytes`, or all, of the highest range.
    pub fn take_highest(&mut self, max_bytes: usize) -> Option<AddressRange> {
        let (&highest_start, _) = self.ends_by_start.last_key_value()?;
        let range = self.remove_by_start(highest_start)?;
        let start = range.end - range.len().min(max_bytes);
        self.insert_without_coalescing(range.start..start);
        Some(start..range.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_ranges_coalesce_and_best_fit_takes_the_shortest() {
        let mut set = AddressRangeSet::default();
        for range in [0..10, 20..30, 50..58] {
            set.insert(range);
        }
        assert_eq!(set.insert(10..20), 0..30);
        assert_eq!(set.take_best_fit(8, 12), Some(50..58));
        assert_eq!(set.take_best_fit(8, 12), Some(0..12));
        assert_eq!(set.take_best_fit(40, 12), None);
        assert_eq!(set.take_highest(5), Some(25..30));
        assert_eq!(set.total_bytes(), 13);
    }

    #[test]
    fn first_fit_takes_the_lowest_and_removal_may_span_ranges() {
        let mut set = AddressRangeSet::default();
        for range in [0..4, 10..30, 40..48, 50..90] {
            set.insert(range);
        }
        let first_fits = [4, 8, 21, 41].map(|min_bytes| set.find_first_fit(min_bytes));
        assert_eq!(first_fits, [Some(0), Some(10), Some(50), None]);
        assert!(set.contains_range(&(12..30)));
        assert!(!set.contains_range(&(12..41)));
        assert_eq!(set.remove_range(&(20..49)), Some(48));
        assert_eq!(set.remove_range(&(20..50)), None);
        assert_eq!(set.remove_range(&(60..70)), Some(70));
        assert_eq!(set.total_bytes(), 4 + 10 + 10 + 20);
    }
}
