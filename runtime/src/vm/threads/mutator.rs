//! A mutator thread: its state, its registration with the engine, and its transitions between running and a
//! safe region. [`crate::vm::safepoint`] describes the protocol.

use crate::sys::cpu_clock::CpuClock;
use crate::sys::stack::WasmStack;
use crate::vm::calls::trampolines::{self, ExitFrame, ResumePoint};
use crate::vm::engine::Runtime;
use crate::vm::error::{Result, VmError};
use crate::vm::safepoint::arrivals::ArrivalState;
use crate::vm::safepoint::{PollRequest, SafepointCause, SafepointStatus};
use crate::vm::stack::throw_trace::ThrowTraceRing;
use crate::vm::stack::walk::{Activation, FramePosition};
use crate::vm::stack::watermark::StackWatermark;
use crate::vm::store::SharedStore;
use crate::vm::threads::interrupt::CallCounter;
use parking_lot::{Condvar, Mutex};
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;
use stillpoint_gc::{Heap, HeapId, Mutator, RootSet, RootSlot, StackScan, World, WorldStopped};
use stillpoint_jit::abi::{ThreadContext, Trap};
use stillpoint_jit::{OwnerProcess, TypeRegistry};

/// The reason why Wasm frames are being unwound to the host.
pub(crate) enum UnwindReason {
    Error(VmError),
    Panic(Box<dyn Any + Send>),
}

/// The state of a thread that executes Wasm code.
#[repr(C)]
pub(crate) struct MutatorThread {
    /// The state that compiled code accesses. It is the first field, so that the register that points to it
    /// also points to the thread.
    pub context: ThreadContext,
    pub status: SafepointStatus,
    /// Whether the thread is blocked at a poll. Relaxed: only measurements read it.
    pub is_at_poll: AtomicBool,
    /// Whether a stop has blocked the thread, and the thread has not resumed yet. Unlike `is_at_poll`, it
    /// also covers a thread that is waiting to leave a safe region. Relaxed: it is set before the thread
    /// enters a safe region, and other threads only spin on it.
    pub is_blocked: AtomicBool,
    pub arrival: ArrivalState,
    /// Identifies the thread in events, among the live threads of its engine.
    pub number: usize,
    /// Whether Wasm code spawned the thread. Otherwise it is its store's main thread.
    pub is_spawned: bool,
    /// The clock of the thread's CPU time, which bounds a wait for this thread under `--poll none`. A spawned
    /// thread sets it when it starts.
    pub cpu_clock: OnceLock<CpuClock>,
    /// Identifies the current call, so that an interrupt affects only the call that it targets.
    pub call_counter: CallCounter,
    /// The process that created the engine. Every call to or from the host checks it, to detect a `fork`.
    pub process: OwnerProcess,
    /// The condition variable of [`MutatorThread::sleep_until`], with its lock.
    wake_signal: (Mutex<()>, Condvar),
    /// The host's stack pointer, which calls into the runtime switch to.
    pub host_sp: Cell<usize>,
    /// Where the exit trampoline jumps for a tail call or a caught exception.
    pub resume_point: Cell<ResumePoint>,
    /// The innermost call from Wasm code into the runtime. It is null while Wasm code executes.
    pub exit_frame: Cell<*const ExitFrame>,
    /// The innermost call from the host into Wasm code.
    pub activation: Cell<*const Activation>,
    /// The `T` of the host's `Store<T>`, which is borrowed for the duration of `activation`.
    pub store_data: Cell<*mut ()>,
    /// The trap that the signal handler has recorded, and where it occurred.
    pub pending_trap: Cell<Option<(Trap, FramePosition)>>,
    pub unwind_reason: Cell<Option<UnwindReason>>,
    /// The addresses of the slots into which the latest leaf call, a short bulk copy or fill, stored
    /// references. Their barrier is repeated if a stack overflow interrupts that call.
    pub last_bulk_store_range: Cell<std::ops::Range<usize>>,
    /// The roots in the runtime's own frames; see [`RootScope`].
    pub runtime_roots: RefCell<Vec<RootSlot>>,
    /// The frames that recent exceptions were thrown from, for backtraces.
    pub throw_traces: RefCell<ThrowTraceRing>,
    /// The profiler's per-thread state, if the engine has a profiler.
    pub profiler_state: Option<Box<dyn Any + Send>>,
    pub stack: WasmStack,
    pub watermark: Arc<StackWatermark>,
    pub store: Arc<SharedStore>,
}

// SAFETY: the cells are accessed by the one system thread that is using this mutator, and by a collector only
// while that thread is in a safe region and does not access them. The safepoint protocol orders the two.
unsafe impl Sync for MutatorThread {}
// SAFETY: the raw pointers are set only during calls, which borrow the `AttachedThread`.
unsafe impl Send for MutatorThread {}

/// Owns a thread, and keeps it in the thread registry. The thread starts in a safe region. A store's roots
/// are registered by its main thread, and unregistered by its last thread, which also frees the store's
/// resources.
pub(crate) struct AttachedThread(Arc<MutatorThread>);

impl AttachedThread {
    pub fn new(store: Arc<SharedStore>, is_spawned: bool) -> Result<Self> {
        let runtime = store.engine.runtime();
        let stack = WasmStack::new(runtime.options.stack_bytes)?;
        let mut registry = runtime.safepoints.lock_thread_registry();
        let thread = Arc::new(MutatorThread {
            context: ThreadContext {
                poll_word: AtomicUsize::new(0),
                armed_poll_word: runtime.safepoints.polling_page.get_armed_value(),
                exception: Cell::new(0),
                runtime_entry: trampolines::enter_builtin as *const () as usize,
                requested_builtin: Cell::new(0),
                speculation_failure_budget: Cell::new(0),
                barrier_slot: Cell::new(0),
                barrier_value: Cell::new(0),
                mutator: Mutator::default(),
                argument_buffer: [const { Cell::new(0) }; _],
            },
            status: SafepointStatus::default(),
            is_at_poll: AtomicBool::new(false),
            is_blocked: AtomicBool::new(false),
            arrival: ArrivalState::default(),
            number: registry.take_thread_number(),
            is_spawned,
            cpu_clock: OnceLock::new(),
            call_counter: CallCounter::default(),
            process: runtime.code_space.get_owner_process(),
            wake_signal: Default::default(),
            host_sp: Cell::new(0),
            resume_point: Cell::default(),
            exit_frame: Cell::new(ptr::null()),
            activation: Cell::new(ptr::null()),
            store_data: Cell::new(ptr::null_mut()),
            pending_trap: Cell::new(None),
            unwind_reason: Cell::new(None),
            last_bulk_store_range: Cell::default(),
            runtime_roots: RefCell::default(),
            throw_traces: RefCell::default(),
            profiler_state: runtime.profiler.as_ref().map(|profiler| profiler.create_thread_state()),
            watermark: StackWatermark::new(stack.get_usable_range().end).into(),
            stack,
            store: store.clone(),
        });
        runtime.safepoints.polling_page.disarm_poll(&thread.context.poll_word);
        registry.threads.push(thread.clone());
        if !is_spawned {
            registry.stores.push(store.roots.clone());
        }
        store.thread_group.add_thread(&thread);
        Ok(Self(thread))
    }
}

impl Deref for AttachedThread {
    type Target = MutatorThread;

    #[inline]
    fn deref(&self) -> &MutatorThread {
        &self.0
    }
}

impl Drop for AttachedThread {
    fn drop(&mut self) {
        if self.process.has_forked() {
            // This is the child of a `fork`. Threads that were not copied may hold any lock.
            return;
        }
        debug_assert!(!self.status.is_running());
        let runtime = self.get_runtime();
        let mut registry = runtime.safepoints.lock_thread_registry();
        // SAFETY: the thread will not run again, and the thread registry lock excludes pauses.
        unsafe { runtime.heap.detach_mutator(&self.context.mutator) };
        if let Some(profiler) = &runtime.profiler {
            profiler.on_thread_exit(self);
        }
        // The search starts at the end of the list, where short-lived threads are.
        let index = registry.threads.iter().rposition(|thread| Arc::ptr_eq(thread, &self.0));
        registry.threads.remove(index.expect("an attached thread is in the registry"));
        registry.free_thread_numbers.push(std::cmp::Reverse(self.number));
        let was_last_thread = self.store.thread_group.remove_thread(self);
        if was_last_thread {
            registry.stores.retain(|roots| !Arc::ptr_eq(roots, &self.store.roots));
            drop(registry);
            self.store.release_resources();
        }
    }
}

/// While this guard lives, the thread is in a safe region: it accesses no object and delays no stop.
pub(crate) struct SafeRegionGuard<'a>(&'a MutatorThread);

impl Drop for SafeRegionGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.leave_safe_region();
    }
}

/// While this guard lives, the thread may access objects, and they move only when it polls or allocates.
pub(crate) struct RunningThread<'a>(&'a MutatorThread);

impl<'a> RunningThread<'a> {
    /// Returns the thread to its safe region, by dropping the guard.
    pub fn into_safe_region(self) -> &'a MutatorThread {
        self.0
    }
}

impl Deref for RunningThread<'_> {
    type Target = MutatorThread;

    #[inline]
    fn deref(&self) -> &MutatorThread {
        self.0
    }
}

impl Drop for RunningThread<'_> {
    #[inline]
    fn drop(&mut self) {
        debug_assert!(self.0.status.is_running());
        self.0.status.enter_safe_region();
    }
}

/// Registers slots in the runtime's frames as roots, until the scope is dropped. The thread must be running
/// whenever the set of roots changes.
pub(crate) struct RootScope<'a> {
    thread: &'a MutatorThread,
    initial_root_count: usize,
}

impl RootScope<'_> {
    /// # Safety
    /// `slot` must hold a reference, and must not move until it is popped or `self` is dropped.
    pub unsafe fn push_root<T>(&self, slot: &Cell<T>) {
        debug_assert!(self.thread.status.is_running());
        // SAFETY: by the caller's contract, `slot` holds a reference for as long as it is registered.
        let root = unsafe { RootSlot::from_address(slot.as_ptr() as usize) };
        self.thread.runtime_roots.borrow_mut().push(root);
    }

    pub fn pop_root(&self) {
        debug_assert!(self.thread.status.is_running());
        self.thread.runtime_roots.borrow_mut().pop();
    }
}

impl Drop for RootScope<'_> {
    fn drop(&mut self) {
        self.thread.runtime_roots.borrow_mut().truncate(self.initial_root_count);
    }
}

impl MutatorThread {
    #[inline]
    pub fn get_runtime(&self) -> &Runtime {
        self.store.engine.runtime()
    }

    #[inline]
    pub fn get_heap(&self) -> &Heap {
        &self.get_runtime().heap
    }

    #[inline]
    pub fn get_type_registry(&self) -> &TypeRegistry {
        self.store.get_type_registry()
    }

    /// Leaves the safe region in which host code executes, until the result is dropped.
    #[inline]
    pub fn enter_running_state(&self) -> RunningThread<'_> {
        self.leave_safe_region();
        RunningThread(self)
    }

    /// Enters a safe region until the result is dropped. Every reference that is used afterward must be in a
    /// root.
    #[inline]
    pub fn enter_safe_region(&self) -> SafeRegionGuard<'_> {
        debug_assert!(self.status.is_running());
        self.status.enter_safe_region();
        SafeRegionGuard(self)
    }

    #[inline]
    fn leave_safe_region(&self) {
        debug_assert!(!self.status.is_running());
        if !self.status.try_leave_safe_region() {
            self.mark_blocked();
            self.resume_after_stop();
        }
    }

    fn mark_blocked(&self) {
        self.is_blocked.store(true, Relaxed);
        self.get_runtime().safepoints.block_count.fetch_add(1, Relaxed);
    }

    /// Leaves a safe region, once no stop is in progress.
    #[cold]
    fn resume_after_stop(&self) {
        while !self.status.try_leave_safe_region() {
            self.get_runtime().safepoints.wait_for_resumption(&self.status);
        }
        self.is_blocked.store(false, Relaxed);
    }

    pub fn open_root_scope(&self) -> RootScope<'_> {
        debug_assert!(self.status.is_running());
        RootScope { thread: self, initial_root_count: self.runtime_roots.borrow().len() }
    }

    /// Handles the requests of a poll that fired in compiled code. Fails if the call is interrupted.
    pub fn handle_poll(&self) -> Result<()> {
        debug_assert!(self.status.is_running());
        let polling_page = &self.get_runtime().safepoints.polling_page;
        polling_page.disarm_poll(&self.context.poll_word);
        if self.status.has_any_request_after_fence() {
            self.poll_safepoint();
        }
        let result = self.check_interrupt();
        if result.is_err() {
            // In a nested call, the host function may ignore the error and return to its Wasm caller, which
            // must then trap too.
            polling_page.arm_poll(&self.context.poll_word);
        }
        result
    }

    /// Fails if the thread's call has been interrupted, and keeps failing until the outermost call ends.
    #[inline]
    pub fn check_interrupt(&self) -> Result<()> {
        if self.status.is_requested(PollRequest::Interrupt) && self.store.thread_group.confirm_interrupt(self)
        {
            return Err(Trap::Interrupt.into());
        }
        Ok(())
    }

    /// Returns whether this is a spawned thread that has been interrupted, and must therefore exit.
    pub fn is_cancelled(&self) -> bool {
        self.is_spawned && self.status.is_requested(PollRequest::Interrupt)
    }

    /// Makes the thread trap at its next poll, or once it is woken. Any thread may call this.
    pub fn request_interrupt(&self) {
        self.status.post_request(PollRequest::Interrupt);
        self.get_runtime().safepoints.polling_page.arm_poll(&self.context.poll_word);
    }

    /// Blocks until `is_done` or `deadline`, and returns the last result of `is_done`. Fails if the call is
    /// interrupted. This must be the calling thread, and be in a safe region.
    pub fn sleep_until(&self, deadline: Option<Instant>, mut is_done: impl FnMut() -> bool) -> Result<bool> {
        debug_assert!(!self.status.is_running());
        let (lock, condvar) = &self.wake_signal;
        let mut guard = lock.lock();
        while !is_done() {
            self.check_interrupt()?;
            if let Some(deadline) = deadline {
                if condvar.wait_until(&mut guard, deadline).timed_out() {
                    return Ok(is_done());
                }
            } else {
                condvar.wait(&mut guard);
            }
        }
        Ok(true)
    }

    /// Makes the thread test its condition again, if it is in [`Self::sleep_until`].
    pub fn wake(&self) {
        let (lock, condvar) = &self.wake_signal;
        // The sleeper holds the lock from its test until it waits, so it cannot miss the notification.
        drop(lock.lock());
        condvar.notify_one();
    }
}

/// The [`World`] (the collector's interface for stopping mutators) of a mutator thread.
// SAFETY: the safepoint protocol covers every thread of the engine.
unsafe impl World for MutatorThread {
    fn get_heap_id(&self) -> HeapId {
        self.get_heap().get_id()
    }

    fn stop_the_world(&self, is_needed: &dyn Fn() -> bool, operation: &mut dyn FnMut(&WorldStopped)) {
        self.get_runtime().run_at_safepoint(Some(self), SafepointCause::Collection, is_needed, operation);
    }

    fn run_handshake(&self) {
        debug_assert!(!self.status.is_running());
        self.get_runtime().handshake_all_threads();
    }

    #[inline]
    fn shares_objects(&self) -> bool {
        // No object is reachable from two stores.
        self.store.thread_group.has_spawned_threads()
    }

    #[inline]
    fn poll_safepoint(&self) {
        debug_assert!(self.status.is_running());
        if !self.status.has_any_request() {
            return;
        }
        self.status.clear_request(PollRequest::Handshake);
        if self.status.is_requested(PollRequest::Stop) {
            self.arrival.poll_time.set(Some(Instant::now()));
            self.is_at_poll.store(true, Relaxed);
            self.mark_blocked();
            self.status.enter_safe_region();
            self.get_runtime().safepoints.wait_for_resumption(&self.status);
            self.is_at_poll.store(false, Relaxed);
            self.resume_after_stop();
        }
    }

    fn run_in_safe_region(&self, work: &mut dyn FnMut()) {
        let _safe_region = self.enter_safe_region();
        work();
    }

    fn scan_frames_concurrently(&self, scan: StackScan, shade: &dyn Fn(&RootSet)) -> bool {
        self.get_runtime().scan_frames_concurrently(scan, shade)
    }
}
