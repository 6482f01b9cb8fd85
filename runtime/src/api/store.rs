//! `Store`, a mutator thread with the instances that it can run, and `Caller`, an exclusive borrow of a
//! store.

use crate::api::engine::Engine;
use crate::api::error::Result;
use crate::api::externals::Extern;
use crate::api::instance::find_export;
use crate::api::interrupt::InterruptHandle;
use crate::vm::instance::InstanceData;
use crate::vm::store::SharedStore;
use crate::vm::threads::mutator::{AttachedThread, MutatorThread};
use std::marker::PhantomData;
use std::sync::Arc;

/// A set of instances, a Wasm stack to run them on, and the host data `T`.
///
/// A store is used by one thread at a time. Stores of one engine share its heap and run in parallel,
/// but cannot pass references to each other. Dropping a store frees everything that it owns, even if
/// handles remain.
///
/// Its host functions expect exactly `T`, so a store is invariant in `T`:
///
/// ```
/// fn set_data(store: stillpoint::Store<&'static str>, text: String) {
///     let mut store: stillpoint::Store<&str> = store;
///     *store.data_mut() = text.leak();
///     drop(store);
/// }
/// ```
/// ```compile_fail,E0597
/// fn set_data(store: stillpoint::Store<&'static str>, text: String) {
///     let mut store: stillpoint::Store<&str> = store;
///     *store.data_mut() = &text;
///     drop(store);
/// }
/// ```
///
/// A store can be sent to another thread only if `T` can:
///
/// ```
/// fn send_store(store: stillpoint::Store<std::sync::Arc<()>>) -> impl Send + Sync { store }
/// ```
/// ```compile_fail,E0277
/// fn require_send(_: impl Send) {}
/// fn send_store(store: stillpoint::Store<std::rc::Rc<()>>) { require_send(store) }
/// ```
pub struct Store<T> {
    /// `None` if this `Store` represents a thread that Wasm code has spawned. This field is declared first,
    /// so spawned threads end before `data` is dropped.
    _shutdown_guard: Option<StoreShutdownGuard>,
    data: T,
    pub(super) thread: AttachedThread,
    invariant_marker: PhantomData<fn(T) -> T>,
}

/// Terminates a store's spawned threads when the host drops the store.
struct StoreShutdownGuard(Arc<SharedStore>);

impl Drop for StoreShutdownGuard {
    fn drop(&mut self) {
        let runtime = self.0.engine.runtime();
        // The child of a `fork` inherits none of the spawned threads, so it must not wait for them.
        let is_forked_child = runtime.code_space.get_owner_process().has_forked();
        if !is_forked_child {
            self.0.thread_group.shut_down(runtime.options.poll);
        }
    }
}

impl<T> Store<T> {
    /// Creates a store in `engine` that has no instances, and owns the host data `data`.
    pub fn new(engine: &Engine, data: T) -> Result<Self> {
        engine.runtime().check_not_forked()?;
        let shared_store = Arc::new(SharedStore::new(&engine.0));
        let is_spawned = false;
        let thread = AttachedThread::new(shared_store.clone(), is_spawned)?;
        Ok(Self {
            _shutdown_guard: Some(StoreShutdownGuard(shared_store)),
            data,
            thread,
            invariant_marker: PhantomData,
        })
    }

    /// Creates the `Store` of a spawned thread. It has its own Wasm stack and host data, and shares the
    /// instances of `shared_store` with the store's other threads.
    pub(crate) fn new_for_spawned_thread(shared_store: Arc<SharedStore>, data: T) -> Result<Self> {
        let is_spawned = true;
        Ok(Self {
            _shutdown_guard: None,
            data,
            thread: AttachedThread::new(shared_store, is_spawned)?,
            invariant_marker: PhantomData,
        })
    }

    /// Returns the engine that the store belongs to.
    pub fn engine(&self) -> &Engine {
        Engine::from_handle(&self.thread.store.engine)
    }

    /// Returns a reference to the host data.
    pub fn data(&self) -> &T {
        &self.data
    }

    /// Returns a mutable reference to the host data.
    pub fn data_mut(&mut self) -> &mut T {
        &mut self.data
    }

    /// Drops the store, and returns its host data.
    pub fn into_data(self) -> T {
        self.data
    }

    /// Returns a handle with which other threads can interrupt the store's calls: the next one even before it
    /// starts, and later ones only while they run. See [`InterruptHandle::interrupt`].
    pub fn interrupt_handle(&self) -> InterruptHandle {
        InterruptHandle {
            store: Arc::downgrade(&self.thread.store),
            first_call_index: self.thread.call_counter.get_ended_count(),
        }
    }
}

/// An exclusive borrow of a store, which a host function receives.
///
/// It cannot outlive the call of the host function:
///
/// ```
/// # use stillpoint::{Caller, Linker};
/// fn take_caller(_: Caller<'_, ()>) {}
/// Linker::new().func_wrap("host", "callback", |caller: Caller<()>| take_caller(caller));
/// ```
/// ```compile_fail,E0521
/// # use stillpoint::{Caller, Linker};
/// fn take_caller(_: Caller<'static, ()>) {}
/// Linker::new().func_wrap("host", "callback", |caller: Caller<()>| take_caller(caller));
/// ```
///
/// Like a [`Store`], it is invariant in `T`, and can be sent to another thread only if `T` can:
///
/// ```
/// # use stillpoint::Caller;
/// fn set_data(mut caller: Caller<&'static str>, text: String) { *caller.data_mut() = text.leak() }
/// fn send_caller(caller: Caller<std::sync::Arc<()>>) -> impl Send { caller }
/// ```
/// ```compile_fail,E0597
/// # use stillpoint::Caller;
/// fn set_data(caller: Caller<&'static str>, text: String) {
///     let mut caller: Caller<&str> = caller;
///     *caller.data_mut() = &text;
/// }
/// ```
/// ```compile_fail,E0277
/// fn require_send(_: impl Send) {}
/// fn send_caller(caller: stillpoint::Caller<std::rc::Rc<()>>) { require_send(caller) }
/// ```
pub struct Caller<'a, T> {
    pub(crate) thread: &'a MutatorThread,
    pub(crate) data: &'a mut T,
    /// The instance that imported the running host function. `None` if the borrow comes directly from a [`Store`].
    pub(crate) instance: Option<&'a InstanceData>,
    /// This borrow has exclusive use of `thread`, so two OS threads must not share it.
    pub(crate) not_sync_marker: PhantomData<&'a mut std::cell::Cell<()>>,
}

impl<T> Caller<'_, T> {
    /// Returns the engine that the store belongs to.
    pub fn engine(&self) -> &Engine {
        Engine::from_handle(&self.thread.store.engine)
    }

    /// Returns a reference to the store's host data.
    pub fn data(&self) -> &T {
        self.data
    }

    /// Returns a mutable reference to the store's host data.
    pub fn data_mut(&mut self) -> &mut T {
        self.data
    }

    /// Collects the whole heap, as [`Engine::collect`] does. Fails with [`crate::Trap::Interrupt`] if the store
    /// is interrupted before the collection starts.
    pub fn collect(&self) -> Result<()> {
        self.engine().collect_all(Some(self.thread))
    }

    /// Returns the export `name` of the instance that imported the running host function, if there is one.
    pub fn get_export(&self, name: &str) -> Option<Extern> {
        find_export(self.instance?, &self.thread.store, name)
    }
}

/// Exclusive access to a store: a [`Store`], a [`Caller`], or a mutable reference to either.
pub trait AsContextMut {
    /// The type of the store's host data.
    type Data;

    /// Borrows the store exclusively.
    fn as_context_mut(&mut self) -> Caller<'_, Self::Data>;
}

impl<T> AsContextMut for Store<T> {
    type Data = T;

    #[inline]
    fn as_context_mut(&mut self) -> Caller<'_, T> {
        Caller { thread: &self.thread, data: &mut self.data, instance: None, not_sync_marker: PhantomData }
    }
}

impl<T> AsContextMut for Caller<'_, T> {
    type Data = T;

    #[inline]
    fn as_context_mut(&mut self) -> Caller<'_, T> {
        Caller { thread: self.thread, data: self.data, instance: self.instance, not_sync_marker: PhantomData }
    }
}

impl<C: AsContextMut> AsContextMut for &mut C {
    type Data = C::Data;

    #[inline]
    fn as_context_mut(&mut self) -> Caller<'_, C::Data> {
        C::as_context_mut(self)
    }
}
