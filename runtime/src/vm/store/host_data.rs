//! The host values behind a store's `externref`s, and the execution of their destructors.
//!
//! A collection only moves a value to the `dead` list. The thread that later drops it is in a safe region and
//! holds no lock, so a destructor may block, use the engine, or panic.
//!
//! A value's *owner* is the heap object that the `externref` points to.

use crate::vm::store::host_drop::drop_ignoring_panic;
use parking_lot::{Condvar, Mutex, MutexGuard};
use slab::Slab;
use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use stillpoint_gc::{Heap, Object};

type HostValue = Arc<dyn Any + Send + Sync>;

thread_local! {
    /// Whether this thread is running a host value's destructor.
    static IS_IN_DESTRUCTOR: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub(crate) struct HostDataTable {
    /// This lock is never held across a safepoint, so a pause may take it.
    lists: Mutex<HostValueLists>,
    /// Whether `lists.dead` is non-empty. Relaxed: it only decides whether to lock `lists`.
    has_dead_values: AtomicBool,
    /// Notified when `dropping_thread_count` decreases.
    drop_finished: Condvar,
}

#[derive(Default)]
struct HostValueLists {
    live: Slab<HostValue>,
    dead: Vec<HostValue>,
    /// The number of threads that are dropping values which they have taken from `dead`.
    dropping_thread_count: usize,
}

impl HostDataTable {
    /// Keeps `value` for as long as `owner` is live, and returns its key.
    ///
    /// # Safety
    /// As for [`Heap::register_finalizer`].
    pub unsafe fn insert(self: &Arc<Self>, heap: &Heap, owner: Object, value: HostValue) -> usize {
        let key = self.lists.lock().live.insert(value);
        let table = self.clone();
        // SAFETY: the caller's contract is that of `register_finalizer`.
        unsafe { heap.register_finalizer(owner, Box::new(move || table.mark_dead(key))) };
        key
    }

    pub fn get(&self, key: usize) -> HostValue {
        self.lists.lock().live[key].clone()
    }

    fn mark_dead(&self, key: usize) {
        let mut lists = self.lists.lock();
        // The value is already gone if the store has been dropped.
        if let Some(value) = lists.live.try_remove(key) {
            lists.dead.push(value);
            self.has_dead_values.store(true, Relaxed);
        }
    }

    #[inline]
    pub fn has_dead_values(&self) -> bool {
        self.has_dead_values.load(Relaxed)
    }

    /// Drops the values whose owners a collection has found dead. The caller must not be a running mutator.
    #[inline]
    pub fn drop_dead_values(&self) {
        if self.has_dead_values() {
            self.drop_dead_list(&mut self.lists.lock());
        }
    }

    #[cold]
    fn drop_dead_list(&self, lists: &mut MutexGuard<HostValueLists>) {
        let dead_values = std::mem::take(&mut lists.dead);
        self.has_dead_values.store(false, Relaxed);
        lists.dropping_thread_count += 1;
        MutexGuard::unlocked(lists, || {
            let was_in_destructor = IS_IN_DESTRUCTOR.replace(true);
            for value in dead_values {
                drop_ignoring_panic(value);
            }
            IS_IN_DESTRUCTOR.set(was_in_destructor);
        });
        lists.dropping_thread_count -= 1;
        self.drop_finished.notify_all();
    }

    /// Drops every value, and waits for the destructors that other threads are running.
    pub fn drop_all_values(&self) {
        let mut lists = self.lists.lock();
        let live_values = std::mem::take(&mut lists.live);
        lists.dead.extend(live_values.into_iter().map(|(_, value)| value));
        self.drop_dead_list(&mut lists);
        // A destructor that drops a store could otherwise wait for itself.
        if !IS_IN_DESTRUCTOR.get() {
            self.drop_finished.wait_while(&mut lists, |lists| lists.dropping_thread_count > 0);
        }
    }
}
