//! Allocating, filling and copying arrays of any length.
//!
//! A long operation runs in chunks with a safepoint poll between them, so that it does not delay a pause. A
//! pause may move the operands, so they are kept in the mutator's root slots and reloaded for each chunk.

use super::Heap;
use crate::barrier::StoreSource;
use crate::error::HeapError;
use crate::memory::{AddressRange, HUGE_PAGE_BYTES, copy_bytes_relaxed};
use crate::mutator::elements::{self, BULK_CHUNK_BYTES, ElementBits};
use crate::mutator::{LARGE_OBJECT_THRESHOLD_BYTES, Mutator, World};
use crate::object::{HEADER_BYTES, Object, ObjectHeader, REFERENCE_BYTES, RootSlot, Shape, ShapeId};
use std::ops::Range;
use std::sync::atomic::{Ordering::Release, fence};

const NULL_REFERENCE: usize = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ChunkOrder {
    Forward,
    Backward,
}

/// Splits `0..total_bytes` into chunks, calls `process_chunk` on each in `order`, and polls between them.
fn for_each_chunk(
    world: &dyn World,
    total_bytes: usize,
    order: ChunkOrder,
    mut process_chunk: impl FnMut(Range<usize>),
) {
    let chunk_count = total_bytes.div_ceil(BULK_CHUNK_BYTES);
    for step in 0..chunk_count {
        if step > 0 {
            world.poll_safepoint();
        }
        let chunk_index = if order == ChunkOrder::Backward { chunk_count - 1 - step } else { step };
        let start = chunk_index * BULK_CHUNK_BYTES;
        process_chunk(start..total_bytes.min(start + BULK_CHUNK_BYTES));
    }
}

/// Returns whether `array` has `count` elements from `index` on. Zero elements are in bounds anywhere.
fn is_in_bounds(array: Object, index: usize, count: usize) -> bool {
    count == 0 || index + count <= array.load_header().get_array_length()
}

/// Returns the addresses of `chunk`, a range of byte offsets from `start_offset` into the elements of
/// `array`.
fn get_element_range(array: Object, start_offset: usize, chunk: &Range<usize>) -> AddressRange {
    let start = array.0 + HEADER_BYTES + start_offset;
    start + chunk.start..start + chunk.end
}

/// Keeps the two reference operands of a bulk operation alive, and up to date, across safepoints.
struct RootedOperands {
    array_slot: RootSlot,
    /// The source array of a copy, the reference that a fill stores, or null.
    source_slot: RootSlot,
}

impl RootedOperands {
    fn new(mutator: &Mutator, array: usize, source: usize) -> Self {
        let [array_slot, source_slot] = mutator.get_operand_slots();
        array_slot.store(array);
        source_slot.store(source);
        Self { array_slot, source_slot }
    }

    fn load_array(&self) -> Object {
        Object(self.array_slot.load())
    }

    fn load_source(&self) -> usize {
        self.source_slot.load()
    }
}

impl Drop for RootedOperands {
    fn drop(&mut self) {
        self.array_slot.store(NULL_REFERENCE);
        self.source_slot.store(NULL_REFERENCE);
    }
}

impl Heap {
    #[inline]
    fn get_array_shape(&self, array: Object) -> &Shape {
        let shape = self.common.heap_memory.shapes.get(array.load_header().get_shape_id());
        debug_assert!(shape.element_bytes > 0);
        shape
    }

    /// Allocates an array of `length` elements, each set to `value`.
    ///
    /// # Safety
    /// `mutator` must belong to the calling thread, `shape_id` must be an array shape of this heap, and
    /// `value` must be a reference if the elements are references.
    pub unsafe fn allocate_array(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        shape_id: ShapeId,
        length: u32,
        value: ElementBits,
    ) -> Result<Object, HeapError> {
        if length > ObjectHeader::MAX_LENGTH {
            return Err(HeapError::TooLong(length));
        }
        let header = ObjectHeader::new(shape_id, length);
        let shape = self.common.heap_memory.shapes.get(shape_id);
        debug_assert!(shape.element_bytes > 0);
        let size = shape.get_object_bytes(header);
        let has_references = shape.is_reference_array;
        let stored_reference = if has_references { value as usize } else { NULL_REFERENCE };
        let operands = RootedOperands::new(mutator, NULL_REFERENCE, stored_reference);
        if size > LARGE_OBJECT_THRESHOLD_BYTES {
            return self.allocate_large_array(world, mutator, header, &operands, value);
        }

        // SAFETY: the caller guarantees that `mutator` is its own, and the array is completed below, before
        // any safepoint.
        let array = Object(unsafe { self.allocate(world, mutator, size)? });
        array.store_header(header);
        // The allocation may have moved the referent of `value`.
        let value = if has_references { operands.load_source() as ElementBits } else { value };
        let element_range = array.0 + HEADER_BYTES..array.0 + size;
        // SAFETY: the range is the array's elements and the padding after them. A new small object needs no
        // barrier.
        unsafe { elements::fill_elements(element_range, shape.element_bytes as usize, value) };
        Ok(array)
    }

    /// Allocates a large array with `header`, and sets each element to `value`. If `value` is a reference,
    /// `operands.source_slot` must hold it.
    fn allocate_large_array(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        header: ObjectHeader,
        operands: &RootedOperands,
        value: ElementBits,
    ) -> Result<Object, HeapError> {
        let heap_memory = &self.common.heap_memory;
        let shape = heap_memory.shapes.get(header.get_shape_id());
        let size = shape.get_object_bytes(header);
        let length = header.get_array_length();
        let has_references = shape.is_reference_array;
        // Until it is cleared, an array of references has the header of a filler (an array of numbers), so
        // that nothing scans its stale contents.
        let initial_header =
            if has_references { ObjectHeader::new(ShapeId::FILLER, length as u32) } else { header };
        // The first `unzeroed_bytes` of the object may hold stale data. The rest is zero.
        let (array, unzeroed_bytes) = self.allocate_large_object(world, mutator, initial_header)?;
        operands.array_slot.store(array.0);
        if size >= HUGE_PAGE_BYTES {
            // Faulting in a huge page takes far longer than processing a chunk, so it is done in a safe
            // region, where it cannot delay a pause.
            world.run_in_safe_region(&mut || heap_memory.reservation.prefault_range(array.0..array.0 + size));
        }

        let is_zero = value.to_le_bytes()[..shape.element_bytes as usize].iter().all(|&byte| byte == 0);
        // Stale data is zeroed, unless a nonzero number will overwrite it below. References must be
        // cleared in any case, because the collector may scan the array while it is being filled.
        if unzeroed_bytes > HEADER_BYTES && (has_references || is_zero) {
            for_each_chunk(world, unzeroed_bytes - HEADER_BYTES, ChunkOrder::Forward, |chunk| {
                let range = get_element_range(operands.load_array(), 0, &chunk);
                // SAFETY: the range is within the array, whose header describes numbers, so it needs no
                // barrier.
                unsafe { elements::fill_elements(range, 1, 0) };
            });
        }
        // Pairs with the fences in `HeapMemory::for_each_old_slot_in_range` and `EpochSnapshot::scan_object`:
        // a thread that sees the final header also sees the cleared elements.
        fence(Release);
        operands.load_array().store_header(header);
        if !is_zero {
            self.fill_rooted_array(world, mutator, operands, 0..length, value);
        }
        Ok(operands.load_array())
    }

    /// Allocates an array of numbers whose elements are copied from `source`.
    ///
    /// # Safety
    /// As for [`Heap::allocate_array`]. The elements must be numbers, and `source` must hold `length` of
    /// them.
    pub unsafe fn allocate_array_from_bytes(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        shape_id: ShapeId,
        length: u32,
        source: &[u8],
    ) -> Result<Object, HeapError> {
        let array = if source.len() > LARGE_OBJECT_THRESHOLD_BYTES && length <= ObjectHeader::MAX_LENGTH {
            // A large array need not be cleared, because every element is written below.
            let (array, _) =
                self.allocate_large_object(world, mutator, ObjectHeader::new(shape_id, length))?;
            array
        } else {
            // SAFETY: the caller guarantees the requirements on `mutator` and `shape_id`, and 0 is a number.
            unsafe { self.allocate_array(world, mutator, shape_id, length, 0)? }
        };
        // SAFETY: the caller guarantees that the elements are numbers, and that `source` holds `length` of
        // them.
        Ok(unsafe { self.write_array(world, mutator, array, 0, source) })
    }

    /// Sets the elements of `array` at `indices` to `value`.
    ///
    /// # Safety
    /// As for [`Heap::allocate_array`], and `indices` must be in bounds.
    pub unsafe fn fill_array(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        array: Object,
        indices: Range<usize>,
        value: ElementBits,
    ) {
        let has_references = self.get_array_shape(array).is_reference_array;
        let stored_reference = if has_references { value as usize } else { NULL_REFERENCE };
        let operands = RootedOperands::new(mutator, array.0, stored_reference);
        self.fill_rooted_array(world, mutator, &operands, indices, value);
    }

    /// Sets the elements at `indices` of the array in `operands`. An array of references is filled with the
    /// source in `operands`, and any other with `value`.
    fn fill_rooted_array(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        operands: &RootedOperands,
        indices: Range<usize>,
        value: ElementBits,
    ) {
        debug_assert!(is_in_bounds(operands.load_array(), indices.start, indices.len()));
        let shape = self.get_array_shape(operands.load_array());
        let element_bytes = shape.element_bytes as usize;
        for_each_chunk(world, indices.len() * element_bytes, ChunkOrder::Forward, |chunk| {
            let range = get_element_range(operands.load_array(), indices.start * element_bytes, &chunk);
            if shape.is_reference_array {
                let fields = range.clone();
                // SAFETY: the range is within an array of references, and the closure runs inside the
                // barrier.
                let fill = || unsafe {
                    elements::fill_elements(range, REFERENCE_BYTES, operands.load_source() as ElementBits)
                };
                // SAFETY: the fields are elements of an array of references, and `fill` reaches no safepoint.
                unsafe {
                    self.store_with_barrier(
                        mutator,
                        fields,
                        StoreSource::Uniform(operands.load_source()),
                        fill,
                    )
                };
            } else {
                // SAFETY: the range is within an array of numbers, which needs no barrier.
                unsafe { elements::fill_elements(range, element_bytes, value) };
            }
        });
    }

    /// Copies `count` elements from `source` to `target`. Each is an array and its first index, and the two
    /// ranges may overlap.
    ///
    /// # Safety
    /// `mutator` must belong to the calling thread, both ranges must be in bounds, and the elements of both
    /// arrays must have the same layout.
    pub unsafe fn copy_array(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        target: (Object, usize),
        source: (Object, usize),
        count: usize,
    ) {
        let (target_array, target_index) = target;
        let (source_array, source_index) = source;
        debug_assert!(is_in_bounds(target_array, target_index, count));
        debug_assert!(is_in_bounds(source_array, source_index, count));
        let shape = self.get_array_shape(target_array);
        debug_assert!(count == 0 || shape.element_bytes == self.get_array_shape(source_array).element_bytes);
        let element_bytes = shape.element_bytes as usize;
        // Elements of this size may be untraced references, such as `funcref` or `i31ref`. They too are copied
        // a word at a time, so that a racing thread never reads half of one.
        let may_be_references = element_bytes == REFERENCE_BYTES;
        let is_backward = target_array == source_array && target_index > source_index;
        let order = if is_backward { ChunkOrder::Backward } else { ChunkOrder::Forward };
        let operands = RootedOperands::new(mutator, target_array.0, source_array.0);
        for_each_chunk(world, count * element_bytes, order, |chunk| {
            let target_range = get_element_range(operands.load_array(), target_index * element_bytes, &chunk);
            let source_range =
                get_element_range(Object(operands.load_source()), source_index * element_bytes, &chunk);
            // SAFETY: the caller guarantees that both ranges are in bounds. For traced references, the
            // closure runs inside the barrier.
            let copy = || unsafe {
                elements::copy_elements(
                    target_range.start,
                    source_range.start,
                    chunk.len(),
                    may_be_references,
                )
            };
            if shape.is_reference_array {
                // SAFETY: the range is within an array of references, and `copy` reaches no safepoint.
                unsafe {
                    self.store_with_barrier(
                        mutator,
                        target_range.clone(),
                        StoreSource::from_copy(world, source_range.start),
                        copy,
                    )
                };
            } else {
                copy();
            }
        });
    }

    /// Fills `target` with the elements of `array` from `index` on.
    ///
    /// # Safety
    /// `mutator` must belong to the calling thread, the elements must be numbers, and `array` must have
    /// `target.len()` bytes of them from `index` on.
    pub unsafe fn read_array(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        array: Object,
        index: usize,
        target: &mut [u8],
    ) {
        let shape = self.get_array_shape(array);
        let element_bytes = shape.element_bytes as usize;
        debug_assert!(!shape.is_reference_array);
        debug_assert!(is_in_bounds(array, index, target.len().div_ceil(element_bytes)));
        let operands = RootedOperands::new(mutator, array.0, NULL_REFERENCE);
        for_each_chunk(world, target.len(), ChunkOrder::Forward, |chunk| {
            let source_range = get_element_range(operands.load_array(), index * element_bytes, &chunk);
            // SAFETY: the caller guarantees that `source_range` is in bounds, and `chunk` has the same
            // length.
            unsafe {
                copy_bytes_relaxed(target[chunk].as_mut_ptr(), source_range.start as _, source_range.len())
            }
        });
    }

    /// Copies `source` over the elements of `array` from `index` on. Returns the array, which may have moved.
    ///
    /// # Safety
    /// `mutator` must belong to the calling thread, the elements must be numbers, and `array` must have
    /// `source.len()` bytes of them from `index` on.
    pub unsafe fn write_array(
        &self,
        world: &dyn World,
        mutator: &Mutator,
        array: Object,
        index: usize,
        source: &[u8],
    ) -> Object {
        let shape = self.get_array_shape(array);
        let element_bytes = shape.element_bytes as usize;
        debug_assert!(!shape.is_reference_array);
        debug_assert!(is_in_bounds(array, index, source.len().div_ceil(element_bytes)));
        let operands = RootedOperands::new(mutator, array.0, NULL_REFERENCE);
        for_each_chunk(world, source.len(), ChunkOrder::Forward, |chunk| {
            let target_range = get_element_range(operands.load_array(), index * element_bytes, &chunk);
            // SAFETY: the caller guarantees that `target_range` is in bounds, and `chunk` has the same
            // length.
            unsafe { copy_bytes_relaxed(target_range.start as _, source[chunk].as_ptr(), target_range.len()) }
        });
        operands.load_array()
    }
}
