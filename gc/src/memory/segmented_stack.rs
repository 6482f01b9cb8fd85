//! A stack for the collector's logs, which may grow to many megabytes within one pause.
//!
//! A growing `Vec` copies its elements, which lengthens the pause, and the allocator keeps the buffers that it has
//! outgrown resident for a while. A segmented stack does neither.

const SEGMENT_BYTES: usize = 64 << 10;

pub(crate) struct SegmentedStack<T> {
    /// The newest elements. It never grows beyond its initial capacity.
    top_segment: Vec<T>,
    full_segments: Vec<Vec<T>>,
    /// Segments that are kept for reuse.
    empty_segments: Vec<Vec<T>>,
}

impl<T> Default for SegmentedStack<T> {
    fn default() -> Self {
        Self { top_segment: Vec::new(), full_segments: Vec::new(), empty_segments: Vec::new() }
    }
}

impl<T> SegmentedStack<T> {
    #[inline(always)]
    pub fn push(&mut self, element: T) {
        if self.top_segment.len() == self.top_segment.capacity() {
            self.push_to_new_segment(element);
        } else {
            self.top_segment.push(element);
        }
    }

    #[cold]
    fn push_to_new_segment(&mut self, element: T) {
        let new_segment =
            self.empty_segments.pop().unwrap_or_else(|| Vec::with_capacity(SEGMENT_BYTES / size_of::<T>()));
        let full_segment = std::mem::replace(&mut self.top_segment, new_segment);
        self.full_segments.extend((!full_segment.is_empty()).then_some(full_segment));
        self.top_segment.push(element);
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        if self.top_segment.is_empty() {
            let full_segment = self.full_segments.pop()?;
            self.empty_segments.push(std::mem::replace(&mut self.top_segment, full_segment));
        }
        self.top_segment.pop()
    }

    pub fn is_empty(&self) -> bool {
        self.top_segment.is_empty() && self.full_segments.is_empty()
    }

    /// Removes every element, and keeps the memory.
    pub fn clear(&mut self) {
        self.top_segment.clear();
        self.full_segments.iter_mut().for_each(Vec::clear);
        self.empty_segments.append(&mut self.full_segments);
    }

    /// Iterates from the oldest element to the newest.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.full_segments.iter().flatten().chain(&self.top_segment)
    }
}

impl<T> Extend<T> for SegmentedStack<T> {
    #[inline(always)]
    fn extend<I: IntoIterator<Item = T>>(&mut self, elements: I) {
        elements.into_iter().for_each(|element| self.push(element));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_its_order_across_segments_and_reuses_them() {
        const SEGMENT_LENGTH: usize = SEGMENT_BYTES / size_of::<usize>();
        let mut stack = SegmentedStack::default();
        for length in [3 * SEGMENT_LENGTH + 1, 0, SEGMENT_LENGTH, 2 * SEGMENT_LENGTH + 5] {
            stack.extend(0..length);
            assert!(stack.iter().copied().eq(0..length));
            assert!(std::iter::from_fn(|| stack.pop()).eq((0..length).rev()));
            assert!(stack.is_empty());
            stack.extend(0..length);
            stack.clear();
            assert_eq!(stack.empty_segments.len(), 3);
        }
    }
}
