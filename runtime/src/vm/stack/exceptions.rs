//! Exception unwinding: the search for a handler, and the error for an exception that has none.
//!
//! A throw follows the frame pointers of the current activation until a frame's call site has a handler, and
//! resumes there. The handler's own code compares the tags, and throws again if no clause matches. The search
//! records the frames that it passes in a [`ThrowTrace`], which provides the backtrace if the exception is
//! uncaught.
//!
//! An *activation* is the Wasm frames of one call from the host. An `exit` parameter is the exit frame of the
//! runtime call in progress. A `ThrowSite` is an odd word that identifies a `throw` or a `throw_ref` by its
//! bytecode offset.

use crate::diagnostics::Backtrace;
use crate::sys::relaxed_atomics;
use crate::vm::calls::trampolines::{ExitAction, ExitFrame, ResumePoint};
use crate::vm::error::{VmError, VmErrorKind};
use crate::vm::module::ModuleData;
use crate::vm::stack::throw_trace::{CatchRecord, FrameId, ThrowTrace, ThrowTraceRing};
use crate::vm::stack::walk::{FramePosition, InnermostFrameKind};
use crate::vm::threads::mutator::MutatorThread;
use std::cell::Cell;
use std::sync::Arc;
use stillpoint_gc::{HEADER_BYTES, Object, WORD_BYTES, World};
use stillpoint_jit::ThrowSite;
use stillpoint_jit::types::{EXCEPTION_HEADER_FIELDS, HeapType, TypeKind, ValType};

/// The search for a handler polls once per this many frames, so that a deep stack does not delay a stop.
const FRAMES_PER_POLL: usize = 256;
/// The offsets of the two words of [`EXCEPTION_HEADER_FIELDS`].
const TAG_OFFSET: usize = HEADER_BYTES;
const THROW_SITE_OFFSET: usize = HEADER_BYTES + WORD_BYTES;

/// # Safety
/// `address` must be an aligned address in the committed part of the heap.
#[inline]
unsafe fn load_word(address: usize) -> usize {
    // SAFETY: by the caller's contract, `address` is accessible and aligned.
    unsafe { relaxed_atomics::load(address, WORD_BYTES) as usize }
}

/// Returns the address that identifies the tag of `exception`.
///
/// # Safety
/// `exception` must be an exception that cannot move during the call.
pub(crate) unsafe fn read_tag_address(exception: Object) -> usize {
    // SAFETY: every exception has this word.
    unsafe { load_word(exception.to_address() + TAG_OFFSET) }
}

impl MutatorThread {
    /// Throws `exception` to the innermost frame of this activation that has a handler. The thread must be
    /// running.
    pub fn throw_exception(&self, exit: &ExitFrame, exception: Object) -> Result<ExitAction, VmError> {
        debug_assert!(self.status.is_running());
        let traces = &mut *self.throw_traces.borrow_mut();
        // A `throw` or a `throw_ref` stores its site in `context.exception`. If that holds no site, a handler
        // whose clauses did not match is propagating the exception, and the current trace continues.
        if let Some(site) = ThrowSite::from_bits(self.context.exception.get()) {
            self.record_throw(traces, exit, exception, Some(site));
        }
        self.unwind_to_handler(traces.get_current_trace(), exit, exception)
    }

    /// Throws the exception in `error`, which a host function has returned. Returns `error` itself if it
    /// holds no exception of this store, or if no frame has a handler. The thread must be running.
    pub fn throw_host_error(&self, exit: &ExitFrame, error: VmError) -> Result<ExitAction, VmError> {
        debug_assert!(self.status.is_running());
        let VmErrorKind::Exception { exception: handle, .. } = error.kind() else { return Err(error) };
        let Ok(exception) = handle.get_object(self) else { return Err(error) };
        if !self.get_type_definition(exception).id.has_kind(TypeKind::Exception) {
            return Err(VmError::from_misuse("the host threw an object that is not an exception"));
        }
        let traces = &mut *self.throw_traces.borrow_mut();
        self.record_throw(traces, exit, exception, None);
        self.unwind_to_handler(traces.get_current_trace(), exit, exception).map_err(|_| error)
    }

    #[inline]
    fn get_frame_id(&self, frame: FramePosition) -> FrameId {
        // SAFETY: `frame` is an active frame of this thread, which is the calling one.
        let caller = unsafe { self.watermark.get_caller_frame(frame.fp) };
        FrameId { fp: frame.fp, return_address: caller.pc }
    }

    /// Makes the trace of `exception` the current one, and begins it if there is none. `site` is `None` if
    /// the host is throwing.
    #[inline]
    fn record_throw(
        &self,
        traces: &mut ThrowTraceRing,
        exit: &ExitFrame,
        exception: Object,
        site: Option<ThrowSite>,
    ) {
        let thrower = self.get_caller_frame(exit);
        // This word of the exception holds the `ThrowSite` that created it until the exception first reaches
        // the runtime, and then the ID of its trace.
        let site_word_address = exception.to_address() + THROW_SITE_OFFSET;
        // SAFETY: every exception has this word.
        let site_or_id = unsafe { load_word(site_word_address) };
        let first_site = ThrowSite::from_bits(site_or_id);
        let has_trace = match first_site {
            // The exception has reached the runtime before, and its trace may still be in the ring.
            None => traces.select_trace(site_or_id),
            // The exception is new to the runtime. It continues the current trace only if Wasm code is
            // throwing it from the frame of the last catch, with the payload that was caught there.
            Some(_) => {
                site.is_some()
                    && traces.get_last_catch().is_some_and(|catch| {
                        catch.frame.fp == thrower.fp && self.is_rethrowing_payload(exception, catch, thrower)
                    })
            }
        };
        if has_trace {
            // If the host is throwing, `thrower` may not be a Wasm frame, since the host can call a host
            // function directly. The frame ID is then left zero.
            let frame = site.map_or_default(|_| self.get_frame_id(thrower));
            traces.get_current_trace().record_rethrow(site, thrower.pc, frame);
        } else {
            // The ID of a trace that is no longer in the ring still holds the site's bytecode offset.
            let first_site = first_site.unwrap_or(ThrowSite::from_offset_bits(site_or_id));
            traces.begin_trace(first_site, site, thrower.pc);
        }
        let trace_id = traces.get_current_trace().id;
        // SAFETY: every exception has this word. It is not a reference, and compiled code never reads it.
        unsafe { relaxed_atomics::store(site_word_address, WORD_BYTES, trace_id as _) };
    }

    /// Returns whether the frame of `catch` is throwing the payload that it caught, wrapped in a new
    /// `exception`. Code compiled from Kotlin or OCaml does that if no source-level `catch` clause matches.
    /// The new exception then continues the trace of the caught one.
    fn is_rethrowing_payload(&self, exception: Object, catch: &CatchRecord, thrower: FramePosition) -> bool {
        if catch.pause_count != self.get_heap().get_pause_count() || catch.frame != self.get_frame_id(thrower)
        {
            return false;
        }
        // SAFETY: there has been no pause, so the caught exception is still in committed memory. Its payload
        // is compared only if its tag, and so its layout, is the same.
        let is_word_equal = |offset| unsafe {
            load_word(exception.to_address() + offset) == load_word(catch.exception_address + offset)
        };
        let payload = &self.get_type_definition(exception).fields[EXCEPTION_HEADER_FIELDS.len()..];
        let Some(field) = payload.iter().find(|field| field.storage.to_unpacked_type().is_traced()) else {
            return false;
        };
        let offset = field.offset as usize;
        // SAFETY: the field is within `exception`, and holds a reference.
        let payload_object = unsafe { Object::from_reference(load_word(exception.to_address() + offset)) };
        payload_object.is_some() && is_word_equal(TAG_OFFSET) && is_word_equal(offset)
    }

    /// Sets the resume point to the innermost handler, or returns the error for an uncaught `exception`.
    #[inline]
    fn unwind_to_handler(
        &self,
        trace: &mut ThrowTrace,
        exit: &ExitFrame,
        mut exception: Object,
    ) -> Result<ExitAction, VmError> {
        let code_space = &*self.get_runtime().code_space;
        // The frame record of the call that returns to `frame`.
        let mut frame_record = exit.get_frame_record();
        for (depth, frame) in self.iter_frames(self.get_caller_frame(exit)).enumerate() {
            if depth > 0 {
                trace.push_caller(frame.pc);
            }
            if depth % FRAMES_PER_POLL == FRAMES_PER_POLL - 1 {
                exception = self.poll_with_root(exception);
            }
            // SAFETY: a frame keeps its code alive.
            let code =
                unsafe { code_space.lookup_code(frame.pc) }.expect("a Wasm frame returns into Wasm code");
            if let Some(handler_offset) = code.artifact.find_handler((frame.pc - code.start) as u32) {
                trace.catch = CatchRecord {
                    frame: self.get_frame_id(frame),
                    pc: frame.pc,
                    exception_address: exception.to_address(),
                    pause_count: self.get_heap().get_pause_count(),
                };
                self.context.exception.set(exception.to_address());
                self.advance_watermark_for_unwind(frame_record);
                self.resume_point.set(ResumePoint {
                    pc: code.start + handler_offset as usize,
                    sp: frame.fp - code.artifact.frame_size,
                    fp: frame.fp,
                });
                return Ok(ExitAction::Catch);
            }
            frame_record = frame.fp;
        }
        trace.catch = CatchRecord::default();
        Err(self.create_uncaught_exception_error(trace, exception))
    }

    /// Polls with `object` as a root, and returns it at its possibly new address.
    #[cold]
    fn poll_with_root(&self, object: Object) -> Object {
        let address = Cell::new(object.to_address());
        let root_scope = self.open_root_scope();
        // SAFETY: `address` holds a reference, and outlives `root_scope`. The collector keeps it up to date.
        unsafe {
            root_scope.push_root(&address);
            self.poll_safepoint();
            Object::from_reference(address.get()).expect("a root stays an object")
        }
    }

    #[cold]
    fn create_uncaught_exception_error(&self, trace: &ThrowTrace, exception: Object) -> VmError {
        let innermost_kind = trace.last_site.map_or(InnermostFrameKind::Call, InnermostFrameKind::Throw);
        let backtrace = self.symbolize_frames(trace.get_last_throw_frames(), innermost_kind);
        let payload = (self.get_runtime().inspection_hooks.describe_payload)(self, exception);
        let mut description = if payload.is_empty() { payload } else { format!(": {payload}") };
        let first_backtrace = self.get_first_throw_backtrace(trace, exception);
        if let Some(first_frame) = first_backtrace.frames.first()
            && first_backtrace.frames != backtrace.frames
        {
            description += &format!("\nfirst thrown in {first_frame}, with this backtrace:{first_backtrace}");
        }
        let exception = self.store.create_handle(exception);
        VmError::from(VmErrorKind::Exception { exception, description })
            .with_backtrace_if_missing(|| backtrace)
    }

    /// Returns the known part of the backtrace at the `throw` that created `exception`.
    fn get_first_throw_backtrace(&self, trace: &ThrowTrace, exception: Object) -> Backtrace {
        let offset = trace.first_site.get_offset();
        let Some(module) = self.find_throwing_module(exception, offset) else { return Backtrace::default() };
        let throw_frame = module.symbolize_offset(offset);
        let (mut return_addresses, mut is_incomplete) = trace.get_first_throw_frames();
        if trace.began_at_rethrow && self.can_exception_outlive_frame(&module) {
            // The rethrowing function may have caught the exception in an earlier call, which had other
            // callers. So only the innermost frame is kept.
            return_addresses = &return_addresses[..1];
            is_incomplete = true;
        }
        let innermost_kind = InnermostFrameKind::Throw(trace.first_site);
        let backtrace = self.symbolize_frames(return_addresses.iter().copied(), innermost_kind);
        // The recorded frames are used only if they begin at the `throw` that created the exception.
        if backtrace.frames.first() == Some(&throw_frame) {
            Backtrace { truncated: backtrace.truncated || is_incomplete, ..backtrace }
        } else {
            Backtrace { frames: vec![throw_frame], truncated: true }
        }
    }

    /// Returns whether `module` has an `exnref` anywhere but in locals and operands. If not, a caught
    /// exception can be thrown again only by the call that caught it.
    fn can_exception_outlive_frame(&self, module: &ModuleData) -> bool {
        let module = &module.decoded;
        let types = self.get_type_registry();
        let is_exnref =
            |ty: ValType| matches!(ty, ValType::Ref(reference) if reference.heap == HeapType::Exn);
        let signatures = module.functions.iter().map(|&(ty, _)| &types[ty].signature);
        let signature_types =
            signatures.flat_map(|signature| signature.params.iter().chain(&signature.results)).copied();
        let exception_types = module.tags.iter().map(|tag| tag.exception_type);
        let object_types = module.types.iter().copied().chain(exception_types);
        let field_types =
            object_types.flat_map(|ty| types[ty].fields.iter()).map(|field| field.storage.to_unpacked_type());
        let global_types = module.globals.iter().map(|(global, _)| global.value_type);
        let element_types = module.tables.iter().map(|(table, _)| ValType::Ref(table.element));
        signature_types.chain(field_types).chain(global_types).chain(element_types).any(is_exnref)
    }

    /// Returns the module of the instance in which the `throw` at `offset` has the tag of `exception`.
    fn find_throwing_module(&self, exception: Object, offset: u32) -> Option<Arc<ModuleData>> {
        // SAFETY: `exception` is an exception, and this thread is running.
        let tag_address = unsafe { read_tag_address(exception) };
        let instances = self.store.roots.instances.lock();
        let throwing_instance = instances.iter().find(|instance| {
            let tag_index = instance.module.decoded.find_tag_thrown_at(offset);
            let tag = tag_index.and_then(|index| instance.tags.get(index as usize));
            tag.is_some_and(|tag| Arc::as_ptr(tag).addr() == tag_address)
        });
        Some(throwing_instance?.module.clone())
    }
}
