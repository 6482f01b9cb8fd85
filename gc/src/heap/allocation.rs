//! The slow paths of allocation.
//!
//! A small object comes from the first of these that succeeds:
//!
//! 1. the thread's TLAB;
//! 2. new memory from the plan, after an assist if the collector has fallen behind;
//! 3. new memory from the plan, after a collection.
//!
//! A large object, which exceeds `LARGE_OBJECT_THRESHOLD_BYTES`, starts at step 2.

use super::Heap;
use crate::error::HeapError;
use crate::events::ObjectTotals;
use crate::memory::OBJECT_ALIGNMENT;
use crate::mutator::{
    AllocationRequest, LARGE_OBJECT_THRESHOLD_BYTES, MAX_SHORT_OBJECT_BYTES, MAX_UNSEGREGATED_BYTES, Mutator,
    World,
};
use crate::object::{Object, ObjectHeader};
use crate::policy::CollectionCause;
use std::sync::atomic::Ordering::Relaxed;

/// The object that an ambiguous word points into is found by walking from a recorded object start. The inline
/// fast path records none, so the TLAB's limit is lowered to force a slow path, which records one, at this
/// interval. That keeps the length of a walk independent of the nursery's size.
const OBJECT_START_INTERVAL_BYTES: usize = 32 << 10;
/// A refill discards the rest of the old TLAB only if that is at most the new TLAB's size divided by this, or
/// at most [`MAX_SHORT_OBJECT_BYTES`].
const TLAB_WASTE_DIVISOR: usize = 32;

impl Heap {
    /// Allocates `size` bytes for small objects, and collects if necessary. Returns their address.
    ///
    /// # Safety
    /// `mutator` must belong to the calling thread, which must fill the memory with complete objects before
    /// its next safepoint.
    pub unsafe fn allocate(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        size: usize,
    ) -> Result<usize, HeapError> {
        assert!(size <= LARGE_OBJECT_THRESHOLD_BYTES && size.is_multiple_of(OBJECT_ALIGNMENT));
        self.collect_if_stress_due(world, mutator)?;
        let is_segregated = size > MAX_UNSEGREGATED_BYTES && self.collector.read().plan.promotes_in_place();
        let local_address =
            if is_segregated { None } else { mutator.tlab.try_allocate(size, self.is_fast_path_allowed()) };
        let address = match local_address {
            Some(address) => address,
            None => self.assist_and_allocate(world, mutator, size, |max_tlab_bytes| {
                self.retry_with_collection(world, size, |has_collected| {
                    self.refill_tlab(
                        mutator,
                        size,
                        if is_segregated { 0 } else { max_tlab_bytes },
                        has_collected,
                    )
                })
            })?,
        };
        debug_assert!(address.is_multiple_of(OBJECT_ALIGNMENT));
        debug_assert!(self.common.heap_memory.heap_range.contains(&address));
        // `update_limit` returns whether the TLAB's previous limit was reached. If so, this object's start
        // is recorded.
        if self.has_ambiguous_roots && mutator.tlab.update_limit(OBJECT_START_INTERVAL_BYTES) {
            self.common.heap_memory.start_bitmap.set_bit(address);
        }
        Ok(address)
    }

    /// Allocates an object with `header`, whose other words are all zero.
    ///
    /// # Safety
    /// `mutator` must belong to the calling thread, and `header` must have a struct shape of this heap.
    pub unsafe fn allocate_zeroed(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        header: ObjectHeader,
    ) -> Result<Object, HeapError> {
        let shape = self.common.heap_memory.shapes.get(header.get_shape_id());
        debug_assert_eq!(shape.element_bytes, 0);
        let size = shape.get_object_bytes(header);
        // SAFETY: the caller guarantees that `mutator` is its own, and the memory becomes an object below,
        // before any safepoint.
        let address = unsafe { self.allocate(world, mutator, size)? };
        // SAFETY: these `size` bytes have just been allocated, so no other thread uses them.
        unsafe { (address as *mut u8).write_bytes(0, size) };
        let object = Object(address);
        object.store_header(header);
        Ok(object)
    }

    /// Under `--stress N`, forces a collection at every Nth allocation of `mutator`.
    fn collect_if_stress_due(&self, world: &dyn World, mutator: &Mutator) -> Result<(), HeapError> {
        let Some(period) = self.common.config.stress else { return Ok(()) };
        // Relaxed: only this thread uses the counter.
        let allocation_count = mutator.stress_allocation_count.fetch_add(1, Relaxed) + 1;
        if allocation_count.is_multiple_of(period) {
            // With no expected pause count, this collects even if another thread has just done so.
            self.request_collection(world, CollectionCause::Stress, None)?;
        }
        Ok(())
    }

    /// Alternates `try_allocate` with collections until it succeeds. Its argument is whether a collection has
    /// been requested for these `size` bytes. Other threads may use up the memory that a collection frees, so
    /// only the collection itself can determine that the heap is full.
    fn retry_with_collection<T>(
        &self,
        world: &dyn World,
        size: usize,
        try_allocate: impl Fn(bool) -> Option<T>,
    ) -> Result<T, HeapError> {
        let mut has_collected = false;
        loop {
            let observed_pause_count = self.pause_count.load(Relaxed);
            if let Some(allocation) = try_allocate(has_collected) {
                return Ok(allocation);
            }
            let limit = self.common.heap_memory.limit_bytes;
            if !self.common.config.mode.collects() || size > limit {
                return Err(HeapError::OutOfMemory { requested: size, live: self.get_used_bytes(), limit });
            }
            self.request_collection(world, CollectionCause::Allocation(size), Some(observed_pause_count))?;
            has_collected = true;
        }
    }

    /// Returns whether compiled code may allocate inline. Under `--stress` it may not, because only the slow
    /// path counts allocations.
    #[inline]
    fn is_fast_path_allowed(&self) -> bool {
        self.common.config.stress.is_none()
    }

    /// Allocates `size` bytes from the plan. Also takes a new TLAB, unless the current one has much space
    /// left or more holes. The new TLAB has at most `max_tlab_bytes`, unless `--tlab` fixes its
    /// size. `has_collected` is whether a collection has already been requested for this object.
    fn refill_tlab(
        &self,
        mutator: &Mutator,
        size: usize,
        max_tlab_bytes: usize,
        has_collected: bool,
    ) -> Option<usize> {
        let tlab = &mutator.tlab;
        let collector = self.collector.read();
        collector.report_allocated_objects(tlab);

        // The size of the object plus the new TLAB.
        let refill_bytes = match self.common.config.tlab {
            Some(_) if max_tlab_bytes == 0 => size,
            Some(fixed_bytes) => size.max(fixed_bytes & !(OBJECT_ALIGNMENT - 1)),
            None => size + tlab.compute_desired_bytes().min(max_tlab_bytes),
        };
        // A TLAB with much space left is kept, and the object is allocated outside it.
        let max_waste_bytes = MAX_SHORT_OBJECT_BYTES.max((refill_bytes - size) / TLAB_WASTE_DIVISOR);
        let should_keep_tlab = tlab.get_remaining_bytes() > max_waste_bytes || tlab.has_unused_holes();
        let desired_bytes = if should_keep_tlab { size } else { refill_bytes };

        let request = AllocationRequest { min_bytes: size, desired_bytes, has_collected };
        let (address, acquired_bytes) = tlab.refill(size, self.is_fast_path_allowed(), |later_holes| {
            collector.plan.allocate_tlab(request, later_holes)
        })?;
        // Relaxed: only this thread uses the counter.
        let counter = &mutator.bytes_since_assist_check;
        counter.store(counter.load(Relaxed) + acquired_bytes, Relaxed);
        Some(address)
    }

    /// Allocates a large object with `header`, which must describe no references. Returns the object, and the
    /// number of bytes at its start that may still hold old data. The rest is zero.
    pub(super) fn allocate_large_object(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        header: ObjectHeader,
    ) -> Result<(Object, usize), HeapError> {
        let shape = self.common.heap_memory.shapes.get(header.get_shape_id());
        let size = shape.get_object_bytes(header);
        debug_assert!(size > LARGE_OBJECT_THRESHOLD_BYTES && !shape.is_reference_array);
        self.collect_if_stress_due(world, mutator)?;
        if self.common.config.audit {
            self.get_recorder().record_allocated_objects(ObjectTotals { objects: 1, bytes: size });
        }
        let (object, unzeroed_bytes) = self.assist_and_allocate(world, mutator, size, |_| {
            self.retry_with_collection(world, size, |has_collected| {
                let request = AllocationRequest { min_bytes: size, desired_bytes: size, has_collected };
                self.collector.read().plan.allocate_large_object(header, request)
            })
        })?;
        debug_assert!(unzeroed_bytes <= size);
        mutator.tlab.record_allocation(size);
        Ok((object, unzeroed_bytes))
    }
}
