//! Tables. A table's elements are an array in the heap, which is replaced by a longer one when it is full.
//!
//! Other threads may be writing to the old array, so a shared table's array is replaced while the world is
//! stopped. Code without polls cannot be stopped, so under `--poll none` a table preallocates capacity
//! instead.
//!
//! A table is *shared* while its store has spawned threads.

use crate::vm::error::{Result, VmErrorKind};
use crate::vm::safepoint::SafepointCause;
use crate::vm::store::SharedStore;
use crate::vm::store::quota::QuotaReservation;
use crate::vm::threads::mutator::MutatorThread;
use parking_lot::Mutex;
use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use stillpoint_gc::{HEADER_BYTES, Object, REFERENCE_BYTES, RootSlot, StoreSource, WorldStopped, elements};
use stillpoint_jit::abi::{TableRecord, Trap, ValueBits};
use stillpoint_jit::module::{Limits, TableType};
use stillpoint_jit::types::{TypeId, ValType};
use stillpoint_jit::{NearBox, PollKind};

/// The maximum size of a table.
const MAX_ELEMENTS: u64 = 10_000_000;
/// A preallocated table takes at most the heap's limit divided by this.
const PREALLOCATION_DIVISOR: usize = 16;

/// The elements of a table or an element segment: their count (`size`) and the reference to their heap array
/// (`elements`). The array may be used only by a running thread, or while the world is stopped.
#[derive(Default)]
pub(crate) struct ElementArray(pub TableRecord);

impl ElementArray {
    pub fn get_size(&self) -> u64 {
        // Acquire pairs with `publish_array`, so that the array is at least this long.
        self.0.size.load(Acquire)
    }

    pub fn get_array(&self) -> Option<Object> {
        // SAFETY: the word is a root, so the collector has kept its reference valid.
        unsafe { Object::from_reference(self.0.elements.load(Relaxed)) }
    }

    /// Returns the array and `start` as an index into it, if the `count` elements from `start` are in bounds.
    pub fn get_checked_range(&self, start: u64, count: u64) -> Result<(Object, usize), Trap> {
        // Growth stores the array before the size, so loading the size first never pairs it with an array
        // that is too short.
        let is_in_bounds = start.checked_add(count).is_some_and(|end| end <= self.get_size());
        match self.get_array() {
            Some(array) if is_in_bounds => Ok((array, start as usize)),
            _ => Err(Trap::TableOutOfBounds),
        }
    }

    /// Replaces the elements with `size` nulls. `thread` must be running.
    pub fn allocate_array(&self, thread: &MutatorThread, array_type: TypeId, size: u64) -> Result<()> {
        let null_bits = 0;
        let array = thread.allocate_array(array_type, size as u32, null_bits)?;
        self.publish_array(array, size);
        Ok(())
    }

    fn publish_array(&self, array: Object, size: u64) {
        // Release pairs with `get_size`, and with the same load in compiled code.
        self.0.elements.store(array.to_address(), Release);
        self.0.size.store(size, Release);
    }

    pub fn get_root_slot(&self) -> RootSlot {
        // SAFETY: the word holds a reference, and the store keeps it alive through the pause.
        unsafe { RootSlot::from_address(self.0.elements.as_ptr() as usize) }
    }
}

pub(crate) struct TableData {
    ty: TableType,
    pub elements: NearBox<ElementArray>,
    /// The elements that count against the store's limit on the total size of its tables.
    quota_reservation: QuotaReservation,
    growth_lock: Mutex<()>,
    /// Whether the table preallocates capacity when it becomes shared. Relaxed: it is set before any code
    /// that grows the table can run.
    should_preallocate: AtomicBool,
}

impl TableData {
    /// Creates an empty table. It is grown to its initial size once it is a root of its store.
    pub fn new(ty: TableType, store: &SharedStore) -> Result<Self> {
        let initial_size = ty.limits.minimum;
        if initial_size > MAX_ELEMENTS {
            let message = format!("a table of {initial_size} elements is past the limit of {MAX_ELEMENTS}");
            return Err(VmErrorKind::Limit(message).into());
        }
        Ok(Self {
            ty,
            elements: store.create_near_box(ElementArray::default())?,
            quota_reservation: QuotaReservation::new(&store.table_quota),
            growth_lock: Mutex::default(),
            should_preallocate: AtomicBool::new(false),
        })
    }

    /// Returns the table's type, with its current size as the minimum.
    pub fn get_current_type(&self) -> TableType {
        let limits = Limits { minimum: self.elements.get_size(), ..self.ty.limits };
        TableType { limits, ..self.ty }
    }

    /// Copies `count` elements to `new_array` and installs it. The world is stopped meanwhile, so that no
    /// write to the old array is lost.
    ///
    /// # Safety
    /// `thread` must be running, and `new_array` must be a root that holds an array of at least `count`
    /// elements.
    unsafe fn move_shared_elements(&self, thread: &MutatorThread, new_array: &Cell<usize>, count: usize) {
        debug_assert!(thread.status.is_running());
        let runtime = thread.get_runtime();
        let mut is_moved = false;
        while !is_moved {
            let mut try_move = |stopped: &WorldStopped| {
                let Some(old_array) = self.elements.get_array() else { return };
                if stopped.is_bulk_operand(old_array) {
                    return;
                }
                let source = old_array.to_address() + HEADER_BYTES;
                let destination = new_array.get() + HEADER_BYTES;
                let byte_count = count * REFERENCE_BYTES;
                let slots = destination..destination + byte_count;
                let are_references = true;
                // SAFETY: both arrays have at least `count` elements, which directly follow their headers.
                unsafe {
                    let copy = || elements::copy_elements(destination, source, byte_count, are_references);
                    runtime.heap.store_with_barrier(
                        &thread.context.mutator,
                        slots,
                        StoreSource::Unknown,
                        copy,
                    );
                }
                self.elements.0.elements.store(new_array.get(), Release);
                is_moved = true;
            };
            let is_needed = || true;
            runtime.run_at_safepoint(Some(thread), SafepointCause::TableGrowth, &is_needed, &mut try_move);
            // The move is skipped if a thread stopped in the middle of a bulk copy or fill of the old array.
            // That thread must resume to finish the operation before the next attempt.
            let _safe_region = thread.enter_safe_region();
            runtime.safepoints.wait_for_blocked_threads();
        }
    }

    fn get_max_size(&self) -> u64 {
        self.ty.limits.maximum.unwrap_or(u64::MAX).min(MAX_ELEMENTS)
    }

    /// Called under `--poll none` for each table that a module may grow.
    pub fn enable_preallocation(&self) {
        self.should_preallocate.store(true, Relaxed);
    }

    /// Returns the capacity to allocate in advance, which is zero unless preallocation is enabled.
    fn get_preallocated_capacity(&self, thread: &MutatorThread) -> u64 {
        if !self.should_preallocate.load(Relaxed) {
            return 0;
        }
        let max_capacity = thread.get_heap().get_limit() / PREALLOCATION_DIVISOR / REFERENCE_BYTES;
        self.get_max_size().min(max_capacity as u64)
    }

    /// Preallocates capacity before a second thread starts. `thread` must be running, and be the store's only
    /// thread.
    pub fn prepare_for_sharing(&self, thread: &MutatorThread) {
        // If the heap is full, a later `table.grow` fails.
        let _ = self.ensure_capacity(thread, self.get_preallocated_capacity(thread));
    }

    /// Replaces the array with a longer one if it has fewer than `min_capacity` elements. `thread` must be
    /// running, and no other thread may be growing the table.
    fn ensure_capacity(&self, thread: &MutatorThread, min_capacity: u64) -> Result<()> {
        debug_assert!(thread.status.is_running());
        let old_capacity =
            self.elements.get_array().map(|array| array.load_header().get_array_length() as u64);
        if old_capacity.is_some_and(|capacity| capacity >= min_capacity) {
            return Ok(());
        }
        let size = self.elements.get_size();
        let is_shared = thread.store.thread_group.has_spawned_threads();
        if is_shared && old_capacity.is_some() && thread.get_runtime().options.poll == PollKind::None {
            let message =
                format!("`--poll none` cannot stop threads to grow a table to {min_capacity} elements");
            return Err(VmErrorKind::Limit(message).into());
        }
        let spare_capacity = if is_shared { self.get_preallocated_capacity(thread) } else { 0 };
        let capacity = min_capacity.max(2 * size).max(spare_capacity).min(self.get_max_size());
        let null_bits = 0;
        let new_array = thread.allocate_array(self.ty.array_type, capacity as u32, null_bits)?;
        let new_address = Cell::new(new_array.to_address());
        let root_scope = thread.open_root_scope();
        // SAFETY: `new_address` holds a reference and outlives `root_scope`. Both arrays have at least `size`
        // elements, and there is no poll between the allocation and `copy_array`, which itself keeps both
        // arrays rooted.
        unsafe {
            root_scope.push_root(&new_address);
            match self.elements.get_array() {
                Some(_) if is_shared => self.move_shared_elements(thread, &new_address, size as usize),
                Some(old_array) => {
                    let heap = thread.get_heap();
                    let mutator = &thread.context.mutator;
                    heap.copy_array(thread, mutator, (new_array, 0), (old_array, 0), size as usize);
                }
                None => {}
            }
        }
        // Release pairs with the loads of threads that see the increased size.
        self.elements.0.elements.store(new_address.get(), Release);
        Ok(())
    }

    /// Appends `count` copies of the reference `value`, and returns the previous size.
    ///
    /// # Safety
    /// `thread` must be running, and `value` must be of the table's element type.
    pub unsafe fn grow(&self, thread: &MutatorThread, count: u64, value: usize) -> Result<u64> {
        debug_assert!(thread.status.is_running());
        let value = Cell::new(value);
        let root_scope = thread.open_root_scope();
        if ValType::Ref(self.ty.element).is_traced() {
            // SAFETY: `value` holds a reference, and outlives `root_scope`.
            unsafe { root_scope.push_root(&value) };
        }
        let _growth_guard = {
            // The lock is held across safepoints, so a thread must wait for it in a safe region.
            let _safe_region = thread.enter_safe_region();
            self.growth_lock.lock()
        };
        let old_size = self.elements.get_size();
        let max_size = self.get_max_size();
        let Some(new_size) = old_size.checked_add(count).filter(|&size| size <= max_size) else {
            return Err(VmErrorKind::Limit(format!("the table cannot grow past {max_size} elements")).into());
        };
        if let Err(limit) = self.quota_reservation.try_grow_to(new_size) {
            let message = format!("a table of {new_size} elements takes the store past its limit of {limit}");
            return Err(VmErrorKind::Limit(message).into());
        }
        if let Err(error) = self.ensure_capacity(thread, new_size) {
            self.quota_reservation.shrink_to(old_size);
            return Err(error);
        }
        // The array is read again after the fill, which may reach a safepoint at which the array moves.
        let get_array = || self.elements.get_array().expect("`ensure_capacity` has set the array");
        let new_indices = old_size as usize..new_size as usize;
        let mutator = &thread.context.mutator;
        // SAFETY: `new_indices` are below the array's length, and `value` is of its element type.
        unsafe {
            thread.get_heap().fill_array(thread, mutator, get_array(), new_indices, value.get() as ValueBits)
        };
        self.elements.publish_array(get_array(), new_size);
        Ok(old_size)
    }
}
