//! The destinations of a copying collection: the empty survivor space, and holes of the mature space.
//!
//! Each thread has a [`CopyBuffer`] in both, and charges a whole buffer to the pause budget when it takes
//! one. So copying an object normally costs only a bump allocation.

use super::scavenge::ScavengeTask;
use crate::memory::{AddressRange, OBJECT_ALIGNMENT, is_in_range};
use crate::object::{Object, write_filler_object};
use crate::space::{HoleCursor, MIN_HOLE_BYTES, MatureSpace};
use crate::trace::PauseBudget;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The size of a copy buffer in the survivor space. It is also the unit in which survivors are charged to
/// the pause budget and shared between threads.
const SURVIVOR_BUFFER_BYTES: usize = 16 << 10;

/// The two survivor spaces of one collection.
#[derive(Clone)]
pub(super) struct SurvivorSpaces {
    /// The objects that have survived one collection already. Their copies are promoted.
    pub from_range: AddressRange,
    /// The destination of the objects that survive for the first time. Those that do not fit are promoted.
    pub to_range: AddressRange,
}

/// The memory that all threads take their copy buffers from.
pub(super) struct SharedToSpace<'a> {
    survivor_spaces: SurvivorSpaces,
    /// The allocation pointer of the empty survivor space. Relaxed: taking a buffer publishes nothing.
    survivor_top: AtomicUsize,
    /// `None` if the survivor space fits every survivor, so that the collection never aborts.
    mature_space: Option<Mutex<&'a mut MatureSpace>>,
    budget: &'a PauseBudget,
    /// Whether more than one thread may be copying.
    pub is_parallel: bool,
}

impl<'a> SharedToSpace<'a> {
    pub fn new(
        survivor_spaces: SurvivorSpaces,
        mature_space: Option<&'a mut MatureSpace>,
        budget: &'a PauseBudget,
        is_parallel: bool,
    ) -> Self {
        debug_assert!(survivor_spaces.to_range.start.is_multiple_of(OBJECT_ALIGNMENT));
        Self {
            survivor_top: AtomicUsize::new(survivor_spaces.to_range.start),
            survivor_spaces,
            mature_space: mature_space.map(Mutex::new),
            budget,
            is_parallel,
        }
    }

    pub fn can_abort(&self) -> bool {
        self.mature_space.is_some()
    }

    /// Returns the bytes of the survivor space that are in use.
    pub fn get_aged_bytes(&self) -> usize {
        self.survivor_top.load(Relaxed) - self.survivor_spaces.to_range.start
    }

    /// Returns a buffer of at least `min_bytes`, or `None` if the survivor space has less than that left.
    fn allocate_survivor_buffer(&self, min_bytes: usize) -> Option<AddressRange> {
        debug_assert!(min_bytes.is_multiple_of(OBJECT_ALIGNMENT));
        let desired_bytes = min_bytes.max(SURVIVOR_BUFFER_BYTES);
        let compute_end = |start: usize| self.survivor_spaces.to_range.end.min(start + desired_bytes);
        let advance_top = |top: usize| {
            let end = compute_end(top);
            (end >= top + min_bytes).then_some(end)
        };
        let start = self.survivor_top.try_update(Relaxed, Relaxed, advance_top).ok()?;
        Some(start..compute_end(start))
    }

    /// Returns the `unused` end of a buffer to the survivor space. If another thread has taken a buffer
    /// after it, the range gets a filler object instead, because the survivor space must stay parsable.
    fn return_unused(&self, unused: AddressRange) {
        if unused.is_empty() {
            return;
        }
        debug_assert!(
            self.survivor_spaces.to_range.start <= unused.start
                && unused.end <= self.survivor_spaces.to_range.end
        );
        if self.survivor_top.compare_exchange(unused.end, unused.start, Relaxed, Relaxed).is_err() {
            write_filler_object(unused);
        }
    }

    /// Gives the blocks that hold the promoted copies back to the mature space. Everything in them that is
    /// not old by now becomes free.
    pub fn release_blocks(self, promoted_by_thread: Vec<PromotedObjects>) {
        let Some(mature_space) = self.mature_space.map(Mutex::into_inner) else { return };
        for mut promoted_objects in promoted_by_thread {
            promoted_objects.buffer_cursor.release_spans(mature_space);
            promoted_objects.overflow_cursor.release_spans(mature_space);
        }
    }
}

/// The copies that one thread has promoted, and the blocks that they lie in.
#[derive(Default)]
pub(super) struct PromotedObjects {
    /// The address ranges that the promoted copies occupy.
    pub ranges: Vec<AddressRange>,
    /// The bytes in `ranges` that came from the survivor space.
    pub promoted_survivor_bytes: usize,
    /// Allocates promotion buffers.
    buffer_cursor: HoleCursor,
    /// Allocates single objects for which a refill would waste the rest of the current buffer.
    overflow_cursor: HoleCursor,
}

/// One thread's bump allocator for copies.
///
/// ```text
/// start ... scanned ... unscanned.start ... unscanned.end ... free ... end
/// ```
#[derive(Default)]
pub(super) struct CopyBuffer {
    start: usize,
    /// The copies that are yet to be scanned: from Cheney's scan pointer to the allocation pointer.
    pub unscanned: AddressRange,
    end: usize,
}

impl CopyBuffer {
    #[inline(always)]
    fn try_bump_allocate(&mut self, size: usize) -> Option<usize> {
        let top = self.unscanned.end;
        if top + size > self.end {
            return None;
        }
        self.unscanned.end += size;
        Some(top)
    }

    fn get_unused_range(&self) -> AddressRange {
        debug_assert!(self.start <= self.unscanned.end && self.unscanned.end <= self.end);
        self.unscanned.end..self.end
    }

    /// Continues allocation in `range`, and returns the copies of the buffer that this retires. Those that
    /// are unscanned are added to `tasks`. If `may_extend` is set and `range` is adjacent, the buffer is
    /// extended instead, and nothing is retired.
    fn refill_from_range(
        &mut self,
        range: AddressRange,
        may_extend: bool,
        tasks: &mut Vec<ScavengeTask>,
    ) -> AddressRange {
        debug_assert!(self.get_unused_range().is_empty());
        debug_assert!(
            range.start.is_multiple_of(OBJECT_ALIGNMENT) && range.end.is_multiple_of(OBJECT_ALIGNMENT)
        );
        if may_extend && range.start == self.unscanned.end {
            self.end = range.end;
            return 0..0;
        }
        let new_buffer = Self { start: range.start, unscanned: range.start..range.start, end: range.end };
        let retired_buffer = std::mem::replace(self, new_buffer);
        if !retired_buffer.unscanned.is_empty() {
            tasks.push(ScavengeTask::ScanCopies(retired_buffer.unscanned.clone()));
        }
        retired_buffer.start..retired_buffer.unscanned.end
    }
}

/// One thread's copy buffers.
pub(super) struct LocalToSpace<'a, 'b> {
    shared: &'a SharedToSpace<'b>,
    /// A clone of `shared.survivor_spaces`, which saves an indirection for each object.
    survivor_spaces: SurvivorSpaces,
    /// Cleared once the survivor space has refused this thread a buffer.
    has_survivor_capacity: bool,
    pub survivor_buffer: CopyBuffer,
    pub promotion_buffer: CopyBuffer,
    promoted_objects: PromotedObjects,
}

impl<'a, 'b> LocalToSpace<'a, 'b> {
    pub fn new(shared: &'a SharedToSpace<'b>) -> Self {
        Self {
            shared,
            survivor_spaces: shared.survivor_spaces.clone(),
            has_survivor_capacity: !shared.survivor_spaces.to_range.is_empty(),
            survivor_buffer: CopyBuffer::default(),
            promotion_buffer: CopyBuffer::default(),
            promoted_objects: PromotedObjects::default(),
        }
    }

    /// Returns whether a copy at `address` stays young.
    #[inline(always)]
    pub fn is_young(&self, address: usize) -> bool {
        is_in_range(&self.survivor_spaces.to_range, address)
    }

    /// Returns whether `object` has survived an earlier collection.
    #[inline(always)]
    fn has_survived(&self, object: Object) -> bool {
        is_in_range(&self.survivor_spaces.from_range, object.0)
    }

    /// Allocates `size` bytes for the copy of `object`, if they fit in the buffer for its age.
    #[inline(always)]
    pub fn try_allocate_copy(&mut self, object: Object, size: usize) -> Option<usize> {
        let has_survived = self.has_survived(object);
        if self.has_survivor_capacity && !has_survived {
            return self.survivor_buffer.try_bump_allocate(size);
        }
        let address = self.promotion_buffer.try_bump_allocate(size)?;
        self.promoted_objects.promoted_survivor_bytes += if has_survived { size } else { 0 };
        Some(address)
    }

    /// Allocates `size` bytes for the copy of `object` in a new buffer. Returns `None` if the pause budget
    /// or the mature space is exhausted.
    pub fn allocate_slow(
        &mut self,
        object: Object,
        size: usize,
        tasks: &mut Vec<ScavengeTask>,
    ) -> Option<usize> {
        let SharedToSpace { budget, is_parallel, .. } = *self.shared;
        if self.has_survivor_capacity && !self.has_survived(object) {
            self.shared.return_unused(self.survivor_buffer.get_unused_range());
            self.survivor_buffer.end = self.survivor_buffer.unscanned.end;
            if let Some(range) = self.shared.allocate_survivor_buffer(size) {
                if !budget.try_spend(range.len()) {
                    return None;
                }
                // A parallel collection retires each buffer, so that other threads can scan its copies.
                let may_extend = !is_parallel;
                self.survivor_buffer.refill_from_range(range, may_extend, tasks);
                return self.survivor_buffer.try_bump_allocate(size);
            }
            self.has_survivor_capacity = false;
        }
        self.try_allocate_copy(object, size).or_else(|| self.allocate_promoted_slow(object, size, tasks))
    }

    /// Allocates in the mature space for a copy that does not fit in the promotion buffer.
    fn allocate_promoted_slow(
        &mut self,
        object: Object,
        size: usize,
        tasks: &mut Vec<ScavengeTask>,
    ) -> Option<usize> {
        let SharedToSpace { mature_space, budget, is_parallel, .. } = self.shared;
        let unused = self.promotion_buffer.get_unused_range();
        debug_assert!(unused.len() < size);
        let mut mature_space =
            mature_space.as_ref().expect("without a mature space, the to-space fits every survivor").lock();

        if unused.len() > MIN_HOLE_BYTES {
            // The rest of the buffer is worth keeping, so this object is allocated by itself.
            let range =
                self.promoted_objects.overflow_cursor.allocate_range(&mut mature_space, size, size)?;
            if !budget.try_spend(size) {
                return None;
            }
            debug_assert_eq!(range.len(), size);
            if self.has_survived(object) {
                self.promoted_objects.promoted_survivor_bytes += size;
            }
            self.promoted_objects.ranges.push(range.clone());
            tasks.push(ScavengeTask::ScanCopies(range.clone()));
            return Some(range.start);
        }

        self.promotion_buffer.end = unused.start;
        let cursor = &mut self.promoted_objects.buffer_cursor;
        // A maximum of `usize::MAX` takes the whole hole.
        let range = cursor.return_unused(unused).allocate_range(&mut mature_space, size, usize::MAX)?;
        // Finding a hole costs as much as filling one of `MIN_HOLE_BYTES`, so at least that much is charged.
        if !budget.try_spend(range.len().max(MIN_HOLE_BYTES)) {
            return None;
        }
        let may_extend = !is_parallel;
        let retired_copies = self.promotion_buffer.refill_from_range(range, may_extend, tasks);
        if !retired_copies.is_empty() {
            self.promoted_objects.ranges.push(retired_copies);
        }
        self.try_allocate_copy(object, size)
    }

    /// Drops the unscanned copies and makes every further bump allocation fail, after an abort.
    pub fn abort_copying(&mut self) {
        for buffer in [&mut self.survivor_buffer, &mut self.promotion_buffer] {
            buffer.unscanned.start = buffer.unscanned.end;
            buffer.end = buffer.unscanned.end;
        }
    }

    /// Retires both buffers, and returns what this thread has promoted.
    pub fn finish(mut self) -> PromotedObjects {
        debug_assert!(
            self.survivor_buffer.unscanned.is_empty() && self.promotion_buffer.unscanned.is_empty()
        );
        self.shared.return_unused(self.survivor_buffer.get_unused_range());
        self.promoted_objects.ranges.push(self.promotion_buffer.start..self.promotion_buffer.unscanned.end);
        self.promoted_objects
    }
}
