//! The table of a heap's shapes. It never moves, so it is read without a lock.
//!
//! A shape must outlive the runtime's last use of it: dead objects are read until they are swept, and an
//! ambiguous root may retain one indefinitely. So a *retired* shape, which the runtime no longer uses, is
//! freed in three steps.
//!
//! 1. The next marking to end flags it as an *unload candidate*. The young objects of that shape, which
//!    the marker does not visit, are dead or old before another marking begins.
//! 2. That second marking clears the flag if it finds an object of the shape.
//! 3. If the flag is still set when that marking ends, the shape's table entry is freed for reuse.

use super::shape::{MIN_DISPLAY_LENGTH, locate_reference_bit};
use super::{HEADER_BYTES, ObjectLayout, REFERENCE_BYTES, Shape, ShapeDescriptor, ShapeId};
use crate::memory::{
    AddressRange, AddressRangeSet, OBJECT_ALIGNMENT, Reservation, ReservationPurpose, limits,
};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

/// The address space to reserve for the table. Every offset into it fits in a 32-bit shape ID.
const MAX_TABLE_BYTES: usize = 1 << 30;
/// Under `ulimit -v`, the table takes at most this fraction (1/N) of the available address space.
const ADDRESS_SPACE_DIVISOR: usize = 64;
/// The table is committed in multiples of this size, so that few definitions need a system call.
const COMMIT_STEP_BYTES: usize = 1 << 20;
/// A shape's *tag* identifies its type to the runtime. This is the tag of [`ShapeId::FILLER`], which
/// corresponds to no type.
const FILLER_TAG: u32 = u32::MAX;

pub(crate) struct ShapeTable {
    reservation: Reservation,
    allocator: Mutex<ShapeAllocator>,
}

#[derive(Default)]
struct ShapeAllocator {
    /// The offset from which the table has never been used.
    top_offset: usize,
    /// The size of the table's committed prefix.
    committed_bytes: usize,
    defined_shapes: FxHashSet<ShapeId>,
    retired_shapes: Vec<ShapeId>,
    /// The size of the entries that have been retired since the last marking ended.
    newly_retired_bytes: usize,
    /// The offsets of the freed entries.
    free_offsets: AddressRangeSet,
}

/// Returns the reference maps, of which there is at least one, for an object of `size_bytes`. Each map has
/// one bit for each of 64 words, set if the word holds a reference.
fn build_reference_maps(size_bytes: usize, reference_offsets: &[usize]) -> SmallVec<u64, 1> {
    let max_offset = reference_offsets.iter().copied().max().unwrap_or(0);
    let (last_map_index, _) = locate_reference_bit(max_offset);
    let mut maps: SmallVec<u64, 1> = std::iter::repeat_n(0, last_map_index + 1).collect();
    for &offset in reference_offsets {
        assert!(
            offset.is_multiple_of(REFERENCE_BYTES)
                && (HEADER_BYTES..=size_bytes - REFERENCE_BYTES).contains(&offset),
            "reference offset {offset} is misaligned or outside the fields of a struct of {size_bytes} bytes"
        );
        let (map_index, bit_index) = locate_reference_bit(offset);
        maps[map_index] |= 1 << bit_index;
    }
    maps
}

impl ShapeTable {
    pub fn new() -> io::Result<Self> {
        let size_bytes = MAX_TABLE_BYTES
            .min(limits::get_available_address_space() / ADDRESS_SPACE_DIVISOR)
            .next_multiple_of(COMMIT_STEP_BYTES);
        let reservation =
            Reservation::new_readable(size_bytes, ReservationPurpose::with_fixed_size("types"))?;
        let base_address = reservation.get_address_range().start;
        reservation.commit_range(base_address..base_address + COMMIT_STEP_BYTES)?;
        let allocator = ShapeAllocator {
            top_offset: ShapeId::FILLER.0 as usize,
            committed_bytes: COMMIT_STEP_BYTES,
            ..ShapeAllocator::default()
        };
        let table = Self { reservation, allocator: allocator.into() };
        let filler_layout = ObjectLayout::Array { element_bytes: OBJECT_ALIGNMENT };
        let filler_ids =
            table.define_shapes(&[ShapeDescriptor { layout: &filler_layout, parent: None, tag: FILLER_TAG }]);
        debug_assert_eq!(filler_ids, Some(vec![ShapeId::FILLER]));
        Ok(table)
    }

    #[inline]
    pub fn get_base_address(&self) -> usize {
        self.reservation.get_address_range().start
    }

    #[inline(always)]
    fn get_entry_address(&self, id: ShapeId) -> usize {
        self.get_base_address() + id.0 as usize
    }

    /// Allocates committed space from the freed entries, or else from the top of the table. Returns its offset.
    fn allocate_entries(&self, allocator: &mut ShapeAllocator, size_bytes: usize) -> Option<usize> {
        debug_assert!(size_bytes.is_multiple_of(align_of::<Shape>()));
        if let Some(offsets) = allocator.free_offsets.take_best_fit(size_bytes, size_bytes) {
            return Some(offsets.start);
        }
        let start_offset = allocator.top_offset;
        let end_offset = start_offset + size_bytes;
        if end_offset > self.reservation.get_address_range().len() {
            return None;
        }
        if end_offset > allocator.committed_bytes {
            let base_address = self.get_base_address();
            let committed_bytes = end_offset.next_multiple_of(COMMIT_STEP_BYTES);
            let new_range = base_address + allocator.committed_bytes..base_address + committed_bytes;
            self.reservation.commit_range(new_range).ok()?;
            allocator.committed_bytes = committed_bytes;
        }
        allocator.top_offset = end_offset;
        Some(start_offset)
    }

    /// Returns the fixed part of the entry for `descriptor`, and its reference maps.
    fn build_shape(&self, descriptor: &ShapeDescriptor) -> Option<(Shape, SmallVec<u64, 1>)> {
        let ShapeDescriptor { layout, parent, tag } = *descriptor;
        let (base_bytes, element_bytes, reference_offsets) = match layout {
            ObjectLayout::Struct { size_bytes, reference_offsets } => {
                (*size_bytes, 0, &reference_offsets[..])
            }
            ObjectLayout::Array { element_bytes } => (HEADER_BYTES, *element_bytes, &[][..]),
            ObjectLayout::ReferenceArray => (HEADER_BYTES, REFERENCE_BYTES, &[][..]),
        };
        assert!(base_bytes >= HEADER_BYTES, "a struct of {base_bytes} bytes is smaller than its header");
        let maps = build_reference_maps(base_bytes, reference_offsets);
        let shape = Shape {
            base_bytes: base_bytes.try_into().ok()?,
            element_bytes: element_bytes.try_into().ok()?,
            reference_map: maps[0],
            extra_map_count: (maps.len() - 1).try_into().ok()?,
            is_reference_array: matches!(layout, ObjectLayout::ReferenceArray),
            is_unload_candidate: false.into(),
            tag,
            depth: parent.map_or(0, |parent| self.get(parent).depth + 1),
        };
        Some((shape, maps))
    }

    /// Writes `shape`, its display and its `extra_maps` to the newly allocated entry `id`.
    fn write_entry(&self, id: ShapeId, shape: Shape, parent: Option<ShapeId>, extra_maps: &[u64]) {
        let mut display = SmallVec::<u32, MIN_DISPLAY_LENGTH>::new();
        if let Some(parent) = parent {
            display.extend(self.get_display(parent));
        }
        display.push(id.0);
        // Casts read display entries beyond the shape's depth. Those are zeroed, because a freed shape may
        // have left its own ancestors there.
        display.resize(shape.get_display_bytes() / size_of::<u32>(), 0);

        let shape_address = self.get_entry_address(id);
        let display_address = shape_address + size_of::<Shape>();
        let extra_maps_address = display_address + shape.get_display_bytes();
        // SAFETY: the entry is committed, aligned and large enough, and no object has this ID.
        unsafe {
            (shape_address as *mut Shape).write(shape);
            (display_address as *mut u32).copy_from(display.as_ptr(), display.len());
            (extra_maps_address as *mut u64).copy_from(extra_maps.as_ptr(), extra_maps.len());
        }
    }

    /// Adds adjacent entries for `descriptors`. Returns `None` if the table is full.
    pub fn define_shapes(&self, descriptors: &[ShapeDescriptor]) -> Option<Vec<ShapeId>> {
        let mut allocator = self.allocator.lock();
        for parent in descriptors.iter().filter_map(|descriptor| descriptor.parent) {
            assert!(
                allocator.defined_shapes.contains(&parent),
                "parent {parent:?} is not defined in this heap"
            );
        }
        let shapes: Vec<_> =
            descriptors.iter().map(|descriptor| self.build_shape(descriptor)).collect::<Option<_>>()?;
        let total_bytes = shapes.iter().map(|(shape, _)| shape.get_table_entry_bytes()).sum();
        let mut offset = self.allocate_entries(&mut allocator, total_bytes)?;
        let mut ids = Vec::with_capacity(shapes.len());
        for ((shape, maps), descriptor) in shapes.into_iter().zip(descriptors) {
            let id = *ids.push_mut(ShapeId(offset as u32));
            offset += shape.get_table_entry_bytes();
            self.write_entry(id, shape, descriptor.parent, &maps[1..]);
        }
        allocator.defined_shapes.extend(&ids);
        Some(ids)
    }

    #[inline(always)]
    pub fn get(&self, id: ShapeId) -> &Shape {
        debug_assert!(
            (id.0 as usize) < self.reservation.get_address_range().len(),
            "{id:x?} is out of range"
        );
        debug_assert!((id.0 as usize).is_multiple_of(align_of::<Shape>()), "{id:x?} is misaligned");
        // SAFETY: IDs come from `define_shapes`, which wrote a shape at this address. The entry is not freed
        // while any object has that shape.
        unsafe { &*(self.get_entry_address(id) as *const Shape) }
    }

    /// Returns the shape's *display*: the IDs of its ancestors, followed by `id`.
    fn get_display(&self, id: ShapeId) -> &[u32] {
        let address = self.get_entry_address(id) + size_of::<Shape>();
        let length = self.get(id).depth as usize + 1;
        // SAFETY: `write_entry` wrote at least `length` IDs after the shape.
        unsafe { std::slice::from_raw_parts(address as *const u32, length) }
    }

    pub fn is_defined(&self, id: ShapeId) -> bool {
        self.allocator.lock().defined_shapes.contains(&id)
    }

    fn free_entry(&self, allocator: &mut ShapeAllocator, id: ShapeId) {
        let was_defined = allocator.defined_shapes.remove(&id);
        debug_assert!(was_defined, "{id:?} is freed twice");
        let size_bytes = self.get(id).get_table_entry_bytes();
        let offset = id.0 as usize;
        allocator.free_offsets.insert(offset..offset + size_bytes);
    }

    /// Schedules a shape to be freed. `should_free_immediately` is for a heap that never collects, where
    /// nothing reads the shape of a dead object.
    pub fn retire_shape(&self, id: ShapeId, should_free_immediately: bool) {
        debug_assert_ne!(id, ShapeId::FILLER);
        let mut allocator = self.allocator.lock();
        debug_assert!(allocator.defined_shapes.contains(&id), "{id:?} is not defined in this heap");
        if should_free_immediately {
            self.free_entry(&mut allocator, id);
        } else {
            allocator.retired_shapes.push(id);
            allocator.newly_retired_bytes += self.get(id).get_table_entry_bytes();
        }
    }

    /// Returns the size of the entries that have been retired since the last marking ended.
    pub fn get_newly_retired_bytes(&self) -> usize {
        self.allocator.lock().newly_retired_bytes
    }

    /// At the end of a marking, frees the unload candidates and flags the other retired shapes as candidates.
    /// `get_untraced_ranges` lists the live objects that the marker may not have visited.
    pub fn sweep_retired_shapes(&self, get_untraced_ranges: impl FnOnce() -> Vec<AddressRange>) {
        let mut allocator = self.allocator.lock();
        if !allocator.retired_shapes.is_empty() {
            for range in get_untraced_ranges() {
                for (object, _) in self.iter_objects(range) {
                    self.get(object.load_header().get_shape_id()).mark_in_use();
                }
            }
        }
        allocator.newly_retired_bytes = 0;
        for id in std::mem::take(&mut allocator.retired_shapes) {
            let was_unload_candidate = self.get(id).is_unload_candidate.swap(true, Relaxed);
            if was_unload_candidate {
                self.free_entry(&mut allocator, id);
            } else {
                allocator.retired_shapes.push(id);
            }
        }
    }
}
