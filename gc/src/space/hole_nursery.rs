//! A nursery in the holes of the mature space, for collectors that cannot move every survivor.
//!
//! A pause deals only in blocks, so its cost does not depend on the number of holes, except under reference counting:
//!
//! 1. The nursery retains those of its blocks that are still worth filling, and acquires more to make up its size.
//! 2. A mutator takes a *window* of consecutive addresses, and makes a TLAB of its holes.
//! 3. A long object that does not fit in the next hole goes to a separate overflow allocator, so that the hole is not lost.
//!    So does any object of over `MAX_UNSEGREGATED_BYTES`, unless survivors are copied.
//!
//! A *span* is a range of whole blocks. An object is *long* if it exceeds `MAX_SHORT_OBJECT_BYTES`. A block's *yield* is
//! the number of bytes that can be expected to fit in it: its free bytes, less a cost for each hole.

use super::block_space::SpanSearch;
use super::block_summary::{MIN_RECYCLABLE_BYTES, compute_yield_bytes};
use super::hole_finder::HoleFinder;
use super::{HoleCursor, MatureSpace};
use crate::memory::{
    AddressRange, BLOCK_BYTES, OBJECT_ALIGNMENT, coalesce_ranges, find_containing_range, is_range_aligned,
    subtract_ranges,
};
use crate::mutator::{
    AllocationFailure, AllocationRequest, Hole, MAX_SHORT_OBJECT_BYTES, MAX_UNSEGREGATED_BYTES, Nursery,
};
use crate::object::{HeapMemory, write_filler_object};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The last bytes of a window are left unused. A failed allocation leaves its end address in a register, and a
/// conservative scan would otherwise retain the object after the window at every collection.
const WINDOW_PADDING_BYTES: usize = 64;
/// The weight (1/N) of each sample in the moving average of object sizes.
const SIZE_AVERAGE_DIVISOR: usize = 8;

/// The atomics are relaxed: they publish no other data.
pub(crate) struct HoleNursery {
    heap_memory: Arc<HeapMemory>,
    preferred_hole_bytes: usize,
    /// The blocks that mutators take windows from.
    windows: Nursery,
    /// The spans of `windows`, and those that are retained only for their survivors.
    owned_spans: Vec<AddressRange>,
    /// The parts of `windows` that held no object when they were selected, in address order.
    empty_spans: Vec<AddressRange>,
    /// The blocks for the next nursery.
    selection: BlockSelection,
    /// The size of the holes that mutators have taken, and the size at which the nursery is full.
    allocated_bytes: AtomicUsize,
    capacity_bytes: usize,
    /// The share of the nursery's size to select windows for. The rest is left to the overflow allocator.
    window_fraction: f64,
    /// The average size of the short objects that have not fitted in a TLAB.
    typical_object_bytes: AtomicUsize,
    /// Every hole that mutators have taken, if old objects may be freed meanwhile. The live bitmap then cannot tell the young
    /// objects of a window from free memory.
    taken_holes: Option<Mutex<Vec<AddressRange>>>,
    overflow: Mutex<OverflowAllocator>,
    /// The bytes that the mature space counts as allocated to this nursery, and that are in no old object.
    /// The plan subtracts them to get the size of the old generation.
    charged_bytes: usize,
}

/// Allocates the objects that are too large for the next hole, as in Immix's overflow allocation.
#[derive(Default)]
struct OverflowAllocator {
    cursor: HoleCursor,
    /// The memory that has been allocated since the nursery was prepared.
    allocated_ranges: Vec<AddressRange>,
    /// The size of the objects among them that exceed `MAX_UNSEGREGATED_BYTES`.
    segregated_bytes: usize,
    /// Like [`HoleNursery::charged_bytes`], for the spans of `cursor`.
    charged_bytes: usize,
}

#[derive(Default)]
struct BlockSelection {
    spans: Vec<AddressRange>,
    empty_spans: Vec<AddressRange>,
    free_bytes: usize,
    /// A lower bound on the size of the longest hole.
    long_hole_bytes: usize,
}

impl BlockSelection {
    fn add_span(&mut self, span: AddressRange, free_bytes: usize, hole_count: usize) {
        self.empty_spans.extend((free_bytes == span.len()).then(|| span.clone()));
        self.spans.push(span);
        self.free_bytes += free_bytes;
        self.long_hole_bytes = self.long_hole_bytes.max(free_bytes / hole_count.max(1));
    }
}

/// Runs `operation`, and adds the resulting change in the mature space's allocated bytes to `charged_bytes`.
fn run_and_charge_bytes<T>(
    charged_bytes: &mut usize,
    mature_space: &mut MatureSpace,
    operation: impl FnOnce(&mut MatureSpace) -> T,
) -> T {
    let allocated_before = mature_space.get_allocated_bytes();
    let result = operation(mature_space);
    *charged_bytes = (*charged_bytes + mature_space.get_allocated_bytes()).saturating_sub(allocated_before);
    result
}

impl HoleNursery {
    /// Creates a nursery that leaves blocks whose holes are shorter than `preferred_hole_bytes` for other allocators to fill.
    pub fn new(heap_memory: Arc<HeapMemory>, preferred_hole_bytes: usize) -> Self {
        let may_free_concurrently = heap_memory.side_metadata.get().is_some();
        // A pause has to visit each of `taken_holes`.
        let min_hole_bytes = if may_free_concurrently { MAX_SHORT_OBJECT_BYTES } else { OBJECT_ALIGNMENT };
        Self {
            heap_memory,
            preferred_hole_bytes: preferred_hole_bytes.max(min_hole_bytes),
            windows: Nursery::default(),
            owned_spans: Vec::new(),
            empty_spans: Vec::new(),
            selection: BlockSelection::default(),
            allocated_bytes: 0.into(),
            capacity_bytes: 0,
            window_fraction: 1.0,
            typical_object_bytes: 0.into(),
            taken_holes: may_free_concurrently.then(Mutex::default),
            overflow: Mutex::default(),
            charged_bytes: 0,
        }
    }

    pub fn charged_bytes(&self) -> usize {
        self.charged_bytes + self.overflow.lock().charged_bytes
    }

    pub fn get_allocated_bytes(&self) -> usize {
        self.allocated_bytes.load(Relaxed)
    }

    pub fn get_remaining_bytes(&self) -> usize {
        self.capacity_bytes.saturating_sub(self.get_allocated_bytes())
    }

    /// Returns whether every window has been taken.
    pub fn is_exhausted(&self) -> bool {
        self.windows.get_used_bytes() == self.windows.get_capacity_bytes()
    }

    /// Returns the part of a nursery of `target_bytes` that should be in windows.
    fn compute_window_bytes(&self, target_bytes: usize) -> usize {
        ((target_bytes as f64 * self.window_fraction) as usize).max(BLOCK_BYTES).min(target_bytes)
    }

    /// Returns the bytes that each hole takes off a block's yield. Less than one object is lost at its end.
    fn get_hole_cost_bytes(&self) -> usize {
        let lost_bytes = self.typical_object_bytes.load(Relaxed).saturating_sub(OBJECT_ALIGNMENT);
        lost_bytes.max(self.preferred_hole_bytes)
    }

    /// Replaces the nursery with one of `target_bytes`.
    ///
    /// `object_bytes` is the size of an object that is waiting to be allocated, or 0. Returns `None` if it
    /// will not fit. Otherwise returns `target_bytes`, or less if the mature space has run out of holes.
    pub fn prepare_nursery(
        &mut self,
        mature_space: &mut MatureSpace,
        target_bytes: usize,
        object_bytes: usize,
    ) -> Option<usize> {
        let mut search = SpanSearch::for_nursery(self.get_hole_cost_bytes());
        let window_bytes = self.compute_window_bytes(target_bytes);
        let mut selection = std::mem::take(&mut self.selection);
        let overflow = self.overflow.get_mut();
        overflow.allocated_ranges = Vec::new();
        let does_object_fit = run_and_charge_bytes(&mut self.charged_bytes, mature_space, |mature_space| {
            // A hole is reserved before the nursery can take the last one that fits.
            let mut try_reserve =
                |mature_space: &mut MatureSpace| overflow.cursor.try_reserve(mature_space, object_bytes);
            let is_reserved = object_bytes > MAX_SHORT_OBJECT_BYTES && try_reserve(mature_space);
            for min_hole_bytes in [self.preferred_hole_bytes, OBJECT_ALIGNMENT] {
                while selection.free_bytes < window_bytes
                    && let Some((span, summary)) = mature_space.acquire_nursery_span(
                        min_hole_bytes,
                        window_bytes - selection.free_bytes,
                        &mut search,
                    )
                {
                    let free_bytes = span.len() - summary.live_bytes();
                    self.owned_spans.push(span.clone());
                    selection.add_span(span, free_bytes, summary.hole_count());
                    selection.long_hole_bytes = selection.long_hole_bytes.max(summary.longest_hole_bytes());
                }
            }
            if object_bytes > MAX_SHORT_OBJECT_BYTES {
                return is_reserved;
            }
            // The end of a window may cut a hole in two.
            selection.long_hole_bytes >= 2 * object_bytes || try_reserve(mature_space)
        });

        self.windows = Nursery::new(selection.spans);
        self.empty_spans = coalesce_ranges(selection.empty_spans);
        *self.allocated_bytes.get_mut() = 0;
        let overflow_bytes = (target_bytes - window_bytes).min(mature_space.get_available_bytes());
        self.capacity_bytes =
            (selection.free_bytes.min(window_bytes) + overflow_bytes) & !(OBJECT_ALIGNMENT - 1);
        does_object_fit.then_some(self.capacity_bytes)
    }

    /// Returns the hole for a new object, and appends the other holes of its TLAB to `later_holes`. After a failure, the
    /// caller may try [`Self::allocate_overflow`].
    pub fn allocate_tlab(
        &self,
        request: AllocationRequest,
        has_aged_objects: bool,
        later_holes: &mut Vec<Hole>,
    ) -> Result<AddressRange, AllocationFailure> {
        let AllocationRequest { min_bytes, desired_bytes, .. } = request;
        let finder =
            HoleFinder { heap_memory: &self.heap_memory, has_aged_objects, empty_spans: &self.empty_spans };
        if min_bytes > MAX_UNSEGREGATED_BYTES && desired_bytes == min_bytes {
            return Err(AllocationFailure::DoesNotFit);
        }
        let is_long_object = min_bytes > MAX_SHORT_OBJECT_BYTES;
        if !is_long_object {
            let average_bytes = self.typical_object_bytes.load(Relaxed);
            let weighted_sum = (SIZE_AVERAGE_DIVISOR - 1) * average_bytes + min_bytes;
            self.typical_object_bytes.store(weighted_sum.div_ceil(SIZE_AVERAGE_DIVISOR), Relaxed);
        }
        let select_window_end = |rest: &AddressRange| {
            let start = finder.find_free_address(rest);
            let fits = || start + min_bytes <= rest.end && finder.is_free(&(start..start + min_bytes));
            (!is_long_object || start == rest.end || fits()).then_some(start + desired_bytes)
        };
        debug_assert!(later_holes.is_empty());
        loop {
            finder.sweep_range(&self.windows.allocate_prefix(select_window_end)?, later_holes);
            let holes = &mut later_holes[..];
            self.allocated_bytes.fetch_add(holes.iter().map(|[start, end]| end - start).sum(), Relaxed);
            if let Some(taken_holes) = &self.taken_holes {
                taken_holes.lock().extend(holes.iter().map(|&[start, end]| start..end));
            }
            if let Some([start, end]) = holes.last_mut()
                && *end - *start >= min_bytes + 2 * WINDOW_PADDING_BYTES
            {
                write_filler_object(*end - WINDOW_PADDING_BYTES..*end);
                *end -= WINDOW_PADDING_BYTES;
            }
            let skipped_count = holes.iter().take_while(|[start, end]| end - start < min_bytes).count();
            let skipped_holes = later_holes.drain(..skipped_count);
            skipped_holes.for_each(|[start, end]| write_filler_object(start..end));
            if !later_holes.is_empty() {
                let [start, end] = later_holes.remove(0);
                return Ok(start..end);
            }
        }
    }

    /// Allocates outside the nursery's windows.
    pub fn allocate_overflow(
        &self,
        mature_space: &mut MatureSpace,
        request: AllocationRequest,
    ) -> Option<AddressRange> {
        let OverflowAllocator { cursor, allocated_ranges, segregated_bytes, charged_bytes } =
            &mut *self.overflow.lock();
        let range = run_and_charge_bytes(charged_bytes, mature_space, |mature_space| {
            cursor.allocate_range(mature_space, request.min_bytes, request.desired_bytes)
        })?;
        self.heap_memory.start_bitmap.clear_range(&range);
        *segregated_bytes += if request.min_bytes > MAX_UNSEGREGATED_BYTES { request.min_bytes } else { 0 };
        self.allocated_bytes.fetch_add(range.len(), Relaxed);
        match allocated_ranges.last_mut() {
            Some(last_range) if last_range.end == range.start => last_range.end = range.end,
            _ => allocated_ranges.push(range.clone()),
        }
        Some(range)
    }

    /// Returns the memory that has been allocated, in address order. Earlier objects may lie in it, but no free memory.
    pub fn get_allocated_ranges(&self) -> Vec<AddressRange> {
        let ranges = self
            .taken_holes
            .as_ref()
            .map_or_else(|| self.windows.get_allocated_ranges(), |holes| holes.lock().clone());
        coalesce_ranges([ranges, self.overflow.lock().allocated_ranges.clone()].concat())
    }

    /// Cleans the cards of `young_ranges` that hold no old object, without reading the live bits of empty spans.
    pub fn clean_young_cards(&self, young_ranges: &[AddressRange]) {
        let mixed_ranges = subtract_ranges(young_ranges, &self.empty_spans);
        let clean_state = 0;
        for range in subtract_ranges(young_ranges, &mixed_ranges) {
            self.heap_memory.cards.set_young_cards(&range, clean_state);
        }
        mixed_ranges.iter().for_each(|range| self.heap_memory.clean_young_cards(range));
    }

    /// Returns all the blocks that the nursery owns, as coalesced spans.
    pub fn get_owned_spans(&self) -> Vec<AddressRange> {
        coalesce_ranges([&self.owned_spans, self.overflow.lock().cursor.get_owned_spans()].concat())
    }

    /// Ends the nursery, and returns its spans.
    fn take_blocks(&mut self) -> Vec<AddressRange> {
        let spans = self.get_owned_spans();
        let overflow = std::mem::take(self.overflow.get_mut());
        self.charged_bytes += overflow.charged_bytes;
        self.window_fraction =
            1.0 - overflow.segregated_bytes as f64 / self.get_allocated_bytes().max(1) as f64;
        self.owned_spans.clear();
        self.windows = Nursery::default();
        self.selection = BlockSelection::default();
        self.taken_holes.iter_mut().for_each(|holes| holes.get_mut().clear());
        *self.allocated_bytes.get_mut() = 0;
        spans
    }

    /// Ends the nursery. Retains the blocks that are worth reusing for a nursery of `target_bytes`,
    /// and any for which `must_retain` returns `true`, and releases the others. That is called for each block that holds a
    /// survivor, or held one before.
    ///
    /// The live bits of every survivor must be set. `promoted_bytes` of the survivors are now old. The others
    /// stay young, and the caller clears their bits afterward.
    pub fn retain_reusable_blocks(
        &mut self,
        mature_space: &mut MatureSpace,
        target_bytes: usize,
        promoted_bytes: usize,
        mut must_retain: impl FnMut(&AddressRange) -> bool,
    ) {
        let hole_cost_bytes = self.get_hole_cost_bytes();
        let mut blocks_to_release = Vec::new();
        for span in self.take_blocks() {
            debug_assert!(is_range_aligned(&span, BLOCK_BYTES));
            self.heap_memory.work.swept_bytes.add(span.len());
            for block in span.step_by(BLOCK_BYTES).map(|start| start..start + BLOCK_BYTES) {
                let is_empty = self.heap_memory.get_live_bitmap().is_clear(&block);
                let has_stayed_empty =
                    is_empty && find_containing_range(&self.empty_spans, block.start).is_some();
                let is_required = !has_stayed_empty && must_retain(&block);
                mature_space.poison_holes(&block);
                let is_reused = self.selection.free_bytes < self.compute_window_bytes(target_bytes)
                    && self.try_select_block(&block, is_empty, hole_cost_bytes);
                if is_reused || is_required { &mut self.owned_spans } else { &mut blocks_to_release }
                    .push(block);
            }
        }
        self.charged_bytes = self.charged_bytes.saturating_sub(promoted_bytes);
        run_and_charge_bytes(&mut self.charged_bytes, mature_space, |mature_space| {
            for span in coalesce_ranges(blocks_to_release) {
                mature_space.release_span(span);
            }
        });
    }

    /// Adds `block` to the next nursery if it yields enough, and returns whether it does.
    #[inline]
    fn try_select_block(&mut self, block: &AddressRange, is_empty: bool, hole_cost_bytes: usize) -> bool {
        let (live_bytes, hole_count) = if is_empty {
            (0, 1)
        } else {
            self.heap_memory.get_live_bitmap().count_set_bytes_and_holes(block)
        };
        let free_bytes = BLOCK_BYTES - live_bytes;
        let yield_bytes = compute_yield_bytes(free_bytes, hole_count, hole_cost_bytes);
        let is_reusable = yield_bytes >= MIN_RECYCLABLE_BYTES;
        if is_reusable {
            self.selection.add_span(block.clone(), free_bytes, hole_count);
        }
        is_reusable
    }

    /// Ends the nursery, releases all of its blocks, and returns them. Every object that is to survive must
    /// be old by now.
    pub fn release_blocks(&mut self, mature_space: &mut MatureSpace) -> Vec<AddressRange> {
        let spans = self.take_blocks();
        for span in &spans {
            mature_space.release_span(span.clone());
        }
        self.charged_bytes = 0;
        spans
    }
}
