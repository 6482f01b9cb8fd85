//! The host's handles to objects. Each is the index of a root in its store, so it stays valid when the object
//! moves.
//!
//! No handle keeps its store alive: the store's host data may hold the handle, which would be a reference
//! cycle.

use crate::vm::error::{Result, VmError};
use crate::vm::store::SharedStore;
use crate::vm::threads::mutator::MutatorThread;
use parking_lot::Mutex;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use stillpoint_gc::{Object, RootSlot};

/// The identity of a store, which is compared by address. It is the only part of the store that a handle
/// keeps alive, so it also holds the lists to which a dropped handle returns its index.
#[derive(Clone, Default)]
pub(crate) struct StoreId(Arc<HandleFreeList>);

#[derive(Default)]
struct HandleFreeList {
    indices: Mutex<HandleIndices>,
    /// Relaxed: it only selects an error message.
    is_store_dropped: AtomicBool,
}

/// The indices of a [`HandleTable`]'s slots, grouped so that a pause visits only the slots that have been in
/// use since the previous pause.
#[derive(Default)]
struct HandleIndices {
    /// The slots that hold a reference.
    occupied: Vec<usize>,
    /// The slots in `occupied` whose handles have been dropped.
    dropped: Vec<usize>,
    /// The slots that hold zero.
    vacant: Vec<usize>,
}

impl StoreId {
    pub fn mark_dropped(&self) {
        self.0.is_store_dropped.store(true, Relaxed);
    }

    #[cold]
    fn create_wrong_store_error(&self) -> VmError {
        if self.0.is_store_dropped.load(Relaxed) {
            VmError::from_misuse("the value belongs to a store that has been dropped")
        } else {
            VmError::from_misuse("the value belongs to another store")
        }
    }
}

/// The root slots of a store's handles.
///
/// Only running threads and the collector write the slots, so safepoints order those relaxed accesses. Any
/// thread may drop a handle at any time, which only adds its index to the `dropped` list.
#[derive(Default)]
pub(crate) struct HandleTable {
    slots: boxcar::Vec<AtomicUsize>,
    pub store_id: StoreId,
}

impl HandleTable {
    /// Clears the slots of dropped handles, and appends the others to `roots`. The world must be stopped.
    pub fn report_roots(&self, roots: &mut Vec<RootSlot>) {
        let HandleIndices { occupied, dropped, vacant } = &mut *self.store_id.0.indices.lock();
        for index in dropped.drain(..) {
            self.slots[index].store(0, Relaxed);
            vacant.push(index);
        }
        occupied.retain(|&index| self.slots[index].load(Relaxed) != 0);
        roots.extend(occupied.iter().map(|&index| {
            // SAFETY: an occupied slot holds a reference, and a `boxcar::Vec` never moves its elements.
            unsafe { RootSlot::from_address(self.slots[index].as_ptr() as usize) }
        }));
    }

    /// Stores `object` in an unused slot, and returns the slot's index.
    fn insert(&self, object: Object) -> usize {
        let HandleIndices { occupied, dropped, vacant } = &mut *self.store_id.0.indices.lock();
        // A dropped slot is still in `occupied`.
        let index = dropped.pop().unwrap_or_else(|| {
            let vacant_index = vacant.pop().unwrap_or_else(|| self.slots.push(AtomicUsize::new(0)));
            occupied.push(vacant_index);
            vacant_index
        });
        self.slots[index].store(object.to_address(), Relaxed);
        index
    }
}

struct HandleSlot {
    store_id: StoreId,
    index: usize,
}

impl Drop for HandleSlot {
    fn drop(&mut self) {
        self.store_id.0.indices.lock().dropped.push(self.index);
    }
}

/// A root in a [`HandleTable`], which is released when its last clone is dropped.
#[derive(Clone)]
pub(crate) struct RootHandle(Arc<HandleSlot>);

impl fmt::Debug for RootHandle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Ref#{}", self.0.index)
    }
}

impl SharedStore {
    /// Fails unless `owner` is this store.
    #[inline]
    pub(crate) fn check_ownership(&self, owner: &StoreId) -> Result<()> {
        if Arc::ptr_eq(&self.id.0, &owner.0) { Ok(()) } else { Err(owner.create_wrong_store_error()) }
    }

    /// Creates a handle to `object`. The caller must be a running thread of this store.
    pub(crate) fn create_handle(&self, object: Object) -> RootHandle {
        let index = self.roots.handles.insert(object);
        RootHandle(Arc::new(HandleSlot { store_id: self.id.clone(), index }))
    }
}

impl RootHandle {
    /// Returns the object, which may move at the next safepoint. `thread` must be running.
    pub(crate) fn get_object(&self, thread: &MutatorThread) -> Result<Object> {
        debug_assert!(thread.status.is_running());
        thread.store.check_ownership(&self.0.store_id)?;
        let reference = thread.store.roots.handles.slots[self.0.index].load(Relaxed);
        // SAFETY: the slot is a root, so the collector has kept its reference valid.
        let object = unsafe { Object::from_reference(reference) };
        object.ok_or_else(|| VmError::from_misuse("the handle is empty"))
    }
}

#[cfg(test)]
mod tests {
    use crate::{AsContextMut, Config, Engine, Ref, Store};

    #[test]
    fn a_pause_visits_a_dropped_handle_only_once() {
        let engine = Engine::new(&Config::default()).unwrap();
        let mut store = Store::new(&engine, ()).unwrap();
        // Of 1000 handles, 997 are dropped. The pause moves their slots to `vacant`, which later pauses do
        // not visit, and the next handle reuses one.
        let mut handles: Vec<_> = (0..1000).map(|_| Ref::new_extern(&mut store, ()).unwrap()).collect();
        handles.truncate(3);
        engine.collect_young().unwrap();
        handles.push(Ref::new_extern(&mut store, ()).unwrap());
        let indices = store.as_context_mut().thread.store.id.0.indices.lock();
        assert_eq!([indices.occupied.len(), indices.dropped.len(), indices.vacant.len()], [4, 0, 996]);
    }
}
