//! The threads of one store, and the propagation of interrupts and errors among them.
//!
//! A spawned thread that has been interrupted is *cancelled*: it stays interrupted, and no later error on it
//! is reported. The store's main thread stays interrupted while a spawned thread's error is pending, while
//! the deadline has passed, or while its current call is one that the host has interrupted.
//!
//! The *main thread* runs the host's calls on the store, and a *spawned* thread is one that Wasm code has
//! started. A thread's `handle` is the integer with which the program joins it.

mod join_table;
mod response_timeout;

use crate::vm::error::{Result, VmError, VmErrorKind};
use crate::vm::safepoint::PollRequest;
use crate::vm::store::host_drop::drop_ignoring_panic;
use crate::vm::threads::interrupt::InterruptTargets;
use crate::vm::threads::mutator::MutatorThread;
use join_table::JoinTable;
use parking_lot::{Mutex, MutexGuard};
use response_timeout::ThreadResponseTimeout;
use rustc_hash::FxHashMap;
use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Instant;
use stillpoint_jit::PollKind;
use stillpoint_jit::abi::Trap;

/// The maximum number of threads that a store may have at once, including its main thread.
const MAX_THREADS: usize = 1024;

/// One result of a spawned thread. The VM keeps it until the thread is joined, and never examines it.
pub(crate) type ResultValue = Box<dyn Any + Send>;

#[derive(Default)]
pub(crate) struct ThreadGroup {
    /// This lock is never held across a safepoint, so a running thread may take it.
    state: Mutex<ThreadGroupState>,
    /// Whether `state.spawned_threads` is non-empty, for readers that do not take the lock.
    has_spawned_threads: AtomicBool,
}

#[derive(Default)]
struct ThreadGroupState {
    main_thread: Option<Weak<MutatorThread>>,
    /// Keyed by the thread's address.
    spawned_threads: FxHashMap<usize, Weak<MutatorThread>>,
    join_table: JoinTable,
    /// The OS threads of the spawned threads, which `shut_down` joins.
    system_threads: Vec<JoinHandle<()>>,
    /// The error of a spawned thread, until the main thread reports it.
    pending_error: Option<VmError>,
    /// The main thread's calls that the host has interrupted.
    interrupt_targets: InterruptTargets,
    deadline: Option<Instant>,
}

impl ThreadGroupState {
    fn is_past_deadline(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    fn get_main_thread(&self) -> Option<Arc<MutatorThread>> {
        self.main_thread.as_ref()?.upgrade()
    }

    fn list_spawned_threads(&self) -> Vec<Arc<MutatorThread>> {
        self.spawned_threads.values().filter_map(Weak::upgrade).collect()
    }

    /// Returns an owning reference to `thread`, if it is in the group.
    fn find_thread(&self, thread: &MutatorThread) -> Option<Arc<MutatorThread>> {
        if thread.is_spawned {
            self.spawned_threads.get(&get_thread_address(thread))?.upgrade()
        } else {
            self.get_main_thread()
        }
    }

    fn list_all_threads(&self) -> Vec<Arc<MutatorThread>> {
        self.get_main_thread().into_iter().chain(self.list_spawned_threads()).collect()
    }

    /// Returns whether the group is over [`MAX_THREADS`], counting the main thread and the one being started.
    fn exceeds_thread_limit(&self) -> bool {
        // Threads that an earlier call has cancelled may not have exited yet, and do not count.
        let count_active =
            || self.list_spawned_threads().iter().filter(|thread| !thread.is_cancelled()).count();
        self.spawned_threads.len() >= MAX_THREADS && count_active() >= MAX_THREADS
    }
}

fn get_thread_address(thread: &MutatorThread) -> usize {
    std::ptr::from_ref(thread).addr()
}

/// Interrupts the threads that `select_threads` returns, unlocks `state`, and wakes them.
///
/// The requests are posted under the lock, so a new thread is either selected here, or added after its
/// spawner has been interrupted.
fn interrupt_threads(
    state: MutexGuard<ThreadGroupState>,
    select_threads: fn(&ThreadGroupState) -> Vec<Arc<MutatorThread>>,
) {
    let threads = select_threads(&state);
    for thread in &threads {
        thread.request_interrupt();
    }
    drop(state);
    for thread in &threads {
        thread.wake();
    }
}

impl ThreadGroup {
    pub fn add_thread(&self, thread: &Arc<MutatorThread>) {
        let mut state = self.state.lock();
        if thread.is_spawned {
            state.spawned_threads.insert(get_thread_address(thread), Arc::downgrade(thread));
            self.has_spawned_threads.store(true, Ordering::Relaxed);
        } else {
            state.main_thread = Some(Arc::downgrade(thread));
        }
    }

    /// Removes `thread`, and returns whether it was the group's last.
    pub fn remove_thread(&self, thread: &MutatorThread) -> bool {
        let mut state = self.state.lock();
        if thread.is_spawned {
            state.spawned_threads.remove(&get_thread_address(thread));
        } else {
            state.main_thread = None;
        }
        // Release pairs with the load in `has_spawned_threads`.
        self.has_spawned_threads.store(!state.spawned_threads.is_empty(), Ordering::Release);
        state.main_thread.is_none() && state.spawned_threads.is_empty()
    }

    #[inline]
    pub fn has_spawned_threads(&self) -> bool {
        // Acquire pairs with `remove_thread`: a caller that sees false also sees the interrupt request that a
        // failed thread posted before it exited.
        self.has_spawned_threads.load(Ordering::Acquire)
    }

    /// Starts a system thread for a mutator that is already in the group. Returns the new thread's handle,
    /// which `body` also receives.
    pub fn start_thread(&self, body: impl FnOnce(i32) + Send + 'static) -> Result<i32> {
        let mut state = self.state.lock();
        if state.exceeds_thread_limit() {
            let message = format!("a store may have at most {MAX_THREADS} threads at once");
            return Err(VmErrorKind::Limit(message).into());
        }
        let handle = state.join_table.add_thread();
        // Pruning only when half of the system threads may have finished keeps a spawn's amortized cost
        // constant.
        if state.system_threads.len() > 2 * state.spawned_threads.len() {
            state.system_threads.retain(|thread| !thread.is_finished());
        }
        drop(state);
        match std::thread::Builder::new().name("mutator".into()).spawn(move || body(handle)) {
            Ok(system_thread) => {
                self.state.lock().system_threads.push(system_thread);
                Ok(handle)
            }
            Err(error) => {
                let results = None;
                self.finish_thread(handle, results);
                Err(error.into())
            }
        }
    }

    /// Records that thread `handle` has finished, and wakes its joiners. `results` is `None` if the thread
    /// failed, and it then cannot be joined.
    pub fn finish_thread(&self, handle: i32, results: Option<Vec<ResultValue>>) {
        let joiners = self.state.lock().join_table.finish_thread(handle, results);
        for joiner in &joiners {
            joiner.wake();
        }
    }

    /// Blocks `thread`, which is in a safe region, until thread `handle` finishes. Returns that thread's
    /// results.
    pub fn join_thread(&self, thread: &MutatorThread, handle: i32) -> Result<Vec<ResultValue>> {
        debug_assert!(!thread.status.is_running());
        let mut state = self.state.lock();
        let joiner = state.find_thread(thread).expect("an attached thread is in its group");
        state.join_table.add_joiner(handle, joiner);
        drop(state);
        let has_finished = || !self.state.lock().join_table.is_unfinished(handle);
        let deadline = None;
        if let Err(error) = thread.sleep_until(deadline, has_finished) {
            self.state.lock().join_table.remove_joiner(handle, thread);
            return Err(error);
        }
        thread.check_interrupt()?;
        let results = self.state.lock().join_table.take_results(handle);
        results.ok_or_else(|| {
            VmError::from_misuse(format!("{handle} is not the handle of a thread that can be joined"))
        })
    }

    /// Interrupts every thread, for the host's `InterruptHandle`. `first_call_index` is the number of the
    /// main thread's outermost calls that had ended when that handle was created.
    pub fn interrupt_from_host(&self, first_call_index: u64) {
        let mut state = self.state.lock();
        if let Some(main_thread) = state.get_main_thread() {
            state.interrupt_targets.record_interrupt(&main_thread.call_counter, first_call_index);
        }
        interrupt_threads(state, ThreadGroupState::list_all_threads);
    }

    /// Sets and enforces `deadline`, and returns the previous one.
    pub fn replace_deadline(&self, deadline: Option<Instant>) -> Option<Instant> {
        let previous_deadline = std::mem::replace(&mut self.state.lock().deadline, deadline);
        self.enforce_deadline();
        previous_deadline
    }

    /// Interrupts every thread if the deadline has passed. The interrupt applies until the deadline is
    /// replaced.
    pub fn enforce_deadline(&self) {
        let state = self.state.lock();
        if state.is_past_deadline() {
            interrupt_threads(state, ThreadGroupState::list_all_threads);
        }
    }

    /// Returns whether the interrupt request of `thread` applies to its current call. Clears the request if
    /// not.
    #[cold]
    pub fn confirm_interrupt(&self, thread: &MutatorThread) -> bool {
        let state = self.state.lock();
        let is_applicable = thread.is_spawned
            || state.pending_error.is_some()
            || state.interrupt_targets.contains_current_call(&thread.call_counter)
            || state.is_past_deadline();
        if !is_applicable {
            thread.status.clear_request(PollRequest::Interrupt);
        }
        is_applicable
    }

    /// Saves the `error` of a spawned `thread` for the host and interrupts every thread, unless `thread` is
    /// cancelled or another error is pending. Returns the error that `thread` itself fails with.
    pub fn record_thread_error(&self, thread: &MutatorThread, error: VmError) -> VmError {
        let mut state = self.state.lock();
        if thread.is_cancelled() || state.pending_error.is_some() {
            return error;
        }
        state.pending_error = Some(error);
        interrupt_threads(state, ThreadGroupState::list_all_threads);
        Trap::Interrupt.into()
    }

    /// Returns the final result of an outermost call on `main_thread`, which is in a safe region. A spawned
    /// thread's error replaces `call_result`, and a failed call cancels the spawned threads.
    pub fn finish_outermost_call(&self, main_thread: &MutatorThread, call_result: Result<()>) -> Result<()> {
        debug_assert!(!main_thread.is_spawned && !main_thread.status.is_running());
        let is_success = match &call_result {
            Ok(()) => true,
            Err(error) => matches!(error.kind(), VmErrorKind::Exit(0)),
        };
        if is_success {
            self.wait_for_pending_traps(main_thread);
        }
        let mut state = self.state.lock();
        let pending_error = state.pending_error.take();
        if call_result.is_err() {
            interrupt_threads(state, ThreadGroupState::list_spawned_threads);
        } else {
            drop(state);
        }
        pending_error.map_or(call_result, Err)
    }

    /// Waits until each spawned thread has passed a poll or been in a safe region. A thread that has already
    /// trapped records its error before it does either, so the caller then finds the error in
    /// `pending_error`.
    fn wait_for_pending_traps(&self, main_thread: &MutatorThread) {
        if !self.has_spawned_threads() {
            return;
        }
        let runtime = main_thread.get_runtime();
        let safepoints = &runtime.safepoints;
        let threads = self.state.lock().list_spawned_threads();
        let timeout = ThreadResponseTimeout::start();
        let _registry = safepoints.lock_thread_registry();
        safepoints.handshake_threads(&threads, |thread, has_responded| {
            if runtime.options.poll == PollKind::None {
                timeout.wait_until(thread, has_responded);
            } else {
                safepoints.wait_until(has_responded);
            }
        });
    }

    /// Cancels and joins the spawned threads. A thread that loops in code without polls is left running.
    pub fn shut_down(&self, poll_kind: PollKind) {
        interrupt_threads(self.state.lock(), ThreadGroupState::list_spawned_threads);
        if poll_kind == PollKind::None && !self.wait_for_threads_without_polls() {
            return;
        }
        // The lock is released for each join, since a thread that is in `start_thread` still appends to
        // `system_threads` before it exits.
        let pop_system_thread = || self.state.lock().system_threads.pop();
        while let Some(system_thread) = pop_system_thread() {
            // A host function may drop the store of the thread that it runs on, and a thread cannot join
            // itself.
            if system_thread.thread().id() != std::thread::current().id() {
                // A panic on that thread has already been converted to an error.
                drop(system_thread.join());
            }
        }
    }

    /// Waits for the spawned threads, which have been cancelled. Returns whether all exited before the
    /// timeout.
    fn wait_for_threads_without_polls(&self) -> bool {
        let threads = self.state.lock().list_spawned_threads();
        let timeout = ThreadResponseTimeout::start();
        let has_exited =
            |thread| !self.state.lock().spawned_threads.contains_key(&get_thread_address(thread));
        threads.iter().all(|thread| timeout.wait_until(thread, || has_exited(thread)))
    }

    /// Drops a pending error when the store is released, and no call remains to report it. The error may own
    /// host values, whose destructors may panic.
    pub fn drop_pending_error(&self) {
        let pending_error = self.state.lock().pending_error.take();
        drop_ignoring_panic(pending_error);
    }
}
