//! The thread-local allocation buffer (TLAB).
//!
//! ```text
//! | objects ... | free ...        | old | free | old | free ... |
//!               top       limit   end   next_hole
//! ```
//!
//! Compiled code allocates by advancing `top` while it stays below `limit`, which is normally `end + 1`. Lowering `limit` forces an earlier slow path without giving up
//! any memory. In a heap whose objects do not move, a TLAB is a list of holes, and an allocation that reaches `end`
//! *steps* to the next one without entering the runtime.
//!
//! A *refill* replaces the TLAB with new memory. A collection *retires* the TLAB, which leaves it empty.
//! Memory that is given up is covered with a filler.

use crate::memory::{AddressRange, OBJECT_ALIGNMENT};
use crate::object::{ObjectHeader, ShapeId, write_filler_object};
use parking_lot::Mutex;
use std::mem::offset_of;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// An object of at most this size is *short*. It steps over the holes that it does not fit, and so wastes little of each.
pub(crate) const MAX_SHORT_OBJECT_BYTES: usize = 256;
/// Where objects do not move, a longer one is kept out of TLABs. Short survivors around it would leave a hole that few later
/// objects of its kind fit.
pub(crate) const MAX_UNSEGREGATED_BYTES: usize = 2 << 10;
/// The lower bound on the adaptive TLAB size, which amortizes the cost of a refill.
const MIN_TLAB_BYTES: usize = 2 << 10;
/// The upper bound on the adaptive TLAB size, which limits the unused nursery memory that a thread holds.
const MAX_TLAB_BYTES: usize = 128 << 10;
/// A TLAB is sized so that its thread refills about this many times between two collections. On average half
/// of the last TLAB is wasted, so this bounds the waste to about 1%.
const TARGET_REFILL_COUNT: usize = 50;
/// A thread is expected to allocate at least this multiple of what it has acquired since the last collection,
/// so that its TLABs grow immediately if it exceeds its past allocation rate.
const EXPECTED_ALLOCATION_FACTOR: usize = 8;

/// The start and the end of a free range.
pub(crate) type Hole = [usize; 2];

#[derive(Default)]
#[repr(C)]
pub(crate) struct Tlab {
    /// The next free address.
    pub top: AtomicUsize,
    /// The bound that the fast path compares against, or 0 to send every allocation to the slow path.
    pub limit: AtomicUsize,
    /// The end of the current hole.
    end: AtomicUsize,
    /// The address of the first unused entry of `holes`, and the address after its last entry.
    next_hole: AtomicUsize,
    holes_end: AtomicUsize,
    /// The bytes acquired since the last collection, minus the unused parts of earlier holes.
    acquired_bytes: AtomicUsize,
    /// The number of steps that the TLABs since the last collection have had.
    pub step_count: AtomicUsize,
    /// The bytes allocated before the last collection.
    retired_bytes: AtomicUsize,
    /// A moving average of the bytes that the thread allocates between two collections.
    average_bytes_per_collection: AtomicUsize,
    /// The start of the *unreported* objects: those that [`Self::take_unreported_ranges`] has yet to return,
    /// for its caller to report to the plan.
    unreported_start: AtomicUsize,
    /// The start and the end of one more unreported object, which lies outside the TLAB.
    outside_object_bounds: [AtomicUsize; 2],
    /// In address order. It does not change while it has unused entries, which a step reads without the lock.
    holes: Mutex<Vec<Hole>>,
    /// The storage for the next value of `holes`.
    spare_holes: Mutex<Vec<Hole>>,
}

/// The constants for a runtime's own implementation of a TLAB's step. Offsets are into a [`super::Mutator`].
///
/// ```text
/// if limit > end && size <= MAX_OBJECT_BYTES {
///     while next_hole != holes_end {
///         if top != end { *top = FILLER_HEADER | (end - top - 8) / 8 << 32 }
///         acquired_bytes -= end - top
///         (top, end) = *next_hole++; limit = end + 1
///         acquired_bytes += end - top
///         if top + size <= end { allocate at top }
///     }
/// }
/// ```
pub struct HoleStep;

#[expect(missing_docs, reason = "the pseudocode shows their use")]
impl HoleStep {
    pub const TOP: usize = offset_of!(super::Mutator, tlab.top);
    pub const LIMIT: usize = offset_of!(super::Mutator, tlab.limit);
    pub const END: usize = offset_of!(super::Mutator, tlab.end);
    pub const NEXT_HOLE: usize = offset_of!(super::Mutator, tlab.next_hole);
    pub const HOLES_END: usize = offset_of!(super::Mutator, tlab.holes_end);
    pub const ACQUIRED_BYTES: usize = offset_of!(super::Mutator, tlab.acquired_bytes);
    pub const MAX_OBJECT_BYTES: usize = MAX_SHORT_OBJECT_BYTES;
    pub const FILLER_HEADER: usize = ObjectHeader::new(ShapeId::FILLER, 0).to_bits();
}

/// Adds to a counter that only one thread writes at a time, without an atomic read-modify-write.
#[inline(always)]
fn add_nonatomic(counter: &AtomicUsize, delta: usize) {
    counter.store(counter.load(Relaxed) + delta, Relaxed);
}

impl Tlab {
    /// Allocates `size_bytes`, regardless of `limit`. A long object steps only if that wastes no more than a short one
    /// would. Unless `allow_fast_path`, `limit` stays 0.
    #[inline]
    pub fn try_allocate(&self, size_bytes: usize, allow_fast_path: bool) -> Option<usize> {
        debug_assert!(size_bytes.is_multiple_of(OBJECT_ALIGNMENT));
        while self.get_remaining_bytes() < size_bytes {
            if !self.has_unused_holes() {
                return None;
            }
            let [start, end] = self.get_unused_holes(&self.holes.lock())[0];
            let is_wasteful = end - start < size_bytes || self.get_remaining_bytes() > MAX_SHORT_OBJECT_BYTES;
            if size_bytes > MAX_SHORT_OBJECT_BYTES && is_wasteful {
                return None;
            }
            add_nonatomic(&self.next_hole, size_of::<Hole>());
            self.replace_range(start..end, allow_fast_path);
        }
        let top = self.top.load(Relaxed);
        self.top.store(top + size_bytes, Relaxed);
        Some(top)
    }

    #[inline]
    pub fn has_unused_holes(&self) -> bool {
        self.next_hole.load(Relaxed) != self.holes_end.load(Relaxed)
    }

    fn get_unused_holes<'a>(&self, holes: &'a [Hole]) -> &'a [Hole] {
        let unused_count = (self.holes_end.load(Relaxed) - self.next_hole.load(Relaxed)) / size_of::<Hole>();
        &holes[holes.len() - unused_count..]
    }

    #[inline(always)]
    fn get_unused_range(&self) -> AddressRange {
        self.top.load(Relaxed)..self.end.load(Relaxed)
    }

    /// Moves `limit` to `distance_bytes` past `top`, capped at its maximum, unless `limit` is 0 or already lies
    /// in between. Returns whether `top` had reached the previous, nonzero `limit`.
    #[inline]
    pub fn update_limit(&self, distance_bytes: usize) -> bool {
        let top = self.top.load(Relaxed);
        let limit = self.limit.load(Relaxed);
        let was_limit_reached = limit != 0 && top + 1 >= limit;
        if was_limit_reached || limit > top + distance_bytes {
            self.limit.store((top + distance_bytes).min(self.end.load(Relaxed) + 1), Relaxed);
        }
        was_limit_reached
    }

    /// Sets `limit` so that the fast path allocates less than `distance_bytes` more.
    pub fn request_slow_path_within(&self, distance_bytes: usize) {
        let top = self.top.load(Relaxed);
        let limit = self.limit.load(Relaxed);
        if limit == 0 {
            return;
        }
        // A lowered `limit` also prevents a step, which would discard the request.
        let max_limit = self.end.load(Relaxed);
        // The `limit` from an earlier request still applies, unless `top` has already reached it.
        let pending_limit = if top >= limit { max_limit } else { limit.min(max_limit) };
        self.limit.store(pending_limit.min(top.saturating_add(distance_bytes)), Relaxed);
    }

    /// Covers the unused parts of the TLAB with fillers, so that a heap walk can step over them. The TLAB stays
    /// in use.
    pub fn make_parsable(&self) {
        write_filler_object(self.get_unused_range());
        self.fill_unused_holes();
    }

    fn fill_unused_holes(&self) {
        if !self.has_unused_holes() {
            return;
        }
        self.get_unused_holes(&self.holes.lock())
            .iter()
            .for_each(|&[start, end]| write_filler_object(start..end));
    }

    pub fn get_total_allocated_bytes(&self) -> usize {
        self.retired_bytes.load(Relaxed) + self.get_allocated_bytes()
    }

    #[inline]
    pub fn get_remaining_bytes(&self) -> usize {
        self.end.load(Relaxed) - self.top.load(Relaxed)
    }

    /// Returns the size for the next TLAB, from the thread's allocation rate.
    pub fn compute_desired_bytes(&self) -> usize {
        let average_bytes = self.average_bytes_per_collection.load(Relaxed);
        let expected_bytes =
            average_bytes.max(EXPECTED_ALLOCATION_FACTOR * self.acquired_bytes.load(Relaxed));
        let desired_bytes = (expected_bytes / TARGET_REFILL_COUNT).clamp(MIN_TLAB_BYTES, MAX_TLAB_BYTES);
        desired_bytes & !(OBJECT_ALIGNMENT - 1)
    }

    /// Counts `size_bytes` that were allocated outside the TLAB.
    pub fn record_allocation(&self, size_bytes: usize) {
        add_nonatomic(&self.acquired_bytes, size_bytes);
    }

    /// Allocates `object_bytes` at the start of the range that `acquire` returns, which may put later holes in the empty list that
    /// it is given. Unless the object is all that it has acquired, the TLAB is replaced. Returns the object's address, and the
    /// number of bytes acquired.
    pub fn refill(
        &self,
        object_bytes: usize,
        allow_fast_path: bool,
        acquire: impl FnOnce(&mut Vec<Hole>) -> Option<AddressRange>,
    ) -> Option<(usize, usize)> {
        let mut later_holes = self.spare_holes.lock();
        later_holes.clear();
        let range = acquire(&mut later_holes)?;
        debug_assert!(range.start.is_multiple_of(OBJECT_ALIGNMENT) && object_bytes <= range.len());
        if range.len() == object_bytes && later_holes.is_empty() {
            self.record_allocation(object_bytes);
            let [outside_start, outside_end] = &self.outside_object_bounds;
            outside_start.store(range.start, Relaxed);
            outside_end.store(range.end, Relaxed);
            return Some((range.start, object_bytes));
        }
        self.fill_unused_holes();
        let mut holes = self.holes.lock();
        std::mem::swap(&mut *holes, &mut later_holes);
        holes.insert(0, [range.start, range.end]);
        let entries = holes[1..].as_ptr_range();
        self.next_hole.store(entries.start as usize, Relaxed);
        self.holes_end.store(entries.end as usize, Relaxed);
        add_nonatomic(&self.step_count, holes.len() - 1);
        self.replace_range(range.clone(), allow_fast_path);
        self.top.store(range.start + object_bytes, Relaxed);
        self.unreported_start.store(range.start, Relaxed);
        Some((range.start, holes.iter().map(|[start, end]| end - start).sum()))
    }

    /// Returns the objects that have been allocated since the previous call: one outside the TLAB, and the bounds of those
    /// inside it, among which old objects may lie. Either may be empty. It is called before each refill.
    pub fn take_unreported_ranges(&self) -> [AddressRange; 2] {
        let [outside_start, outside_end] = &self.outside_object_bounds;
        let outside_object = outside_start.load(Relaxed)..outside_end.load(Relaxed);
        let top = self.top.load(Relaxed);
        let inside_objects = self.unreported_start.load(Relaxed)..top;
        outside_end.store(0, Relaxed);
        self.unreported_start.store(top, Relaxed);
        [outside_object, inside_objects]
    }

    /// Returns the parts of `bounds` that lie in the TLAB's holes.
    pub fn intersect_holes(&self, bounds: &AddressRange) -> Vec<AddressRange> {
        self.holes.lock().iter().map(|&[start, end]| start.max(bounds.start)..end.min(bounds.end)).collect()
    }

    /// Discards the unused part of the current hole, and continues in `range`.
    #[inline]
    fn replace_range(&self, range: AddressRange, allow_fast_path: bool) {
        let unused_range = self.get_unused_range();
        debug_assert!(unused_range.start <= unused_range.end, "`top` has passed `end`");
        let acquired_bytes = self.acquired_bytes.load(Relaxed) + range.len() - unused_range.len();
        self.acquired_bytes.store(acquired_bytes, Relaxed);
        write_filler_object(unused_range);
        let limit = if allow_fast_path { range.end + 1 } else { 0 };
        self.top.store(range.start, Relaxed);
        self.end.store(range.end, Relaxed);
        self.limit.store(limit, Relaxed);
    }

    /// Whether the thread has allocated since the TLAB was last retired.
    pub fn is_in_use(&self) -> bool {
        self.acquired_bytes.load(Relaxed) != 0
    }

    /// Returns the bytes allocated since the TLAB was last retired.
    pub fn get_allocated_bytes(&self) -> usize {
        let acquired_bytes = self.acquired_bytes.load(Relaxed);
        let unused_bytes = self.end.load(Relaxed).saturating_sub(self.top.load(Relaxed));
        acquired_bytes.saturating_sub(unused_bytes)
    }

    /// Discards the TLAB. Returns the bytes allocated since the previous call.
    pub fn retire(&self) -> usize {
        let allow_fast_path = false;
        self.fill_unused_holes();
        self.replace_range(0..0, allow_fast_path);
        self.next_hole.store(self.holes_end.load(Relaxed), Relaxed);
        self.unreported_start.store(0, Relaxed);
        let allocated_bytes = self.acquired_bytes.swap(0, Relaxed);
        add_nonatomic(&self.retired_bytes, allocated_bytes);
        let average_bytes = (self.average_bytes_per_collection.load(Relaxed) + allocated_bytes) / 2;
        self.average_bytes_per_collection.store(average_bytes, Relaxed);
        allocated_bytes
    }
}
