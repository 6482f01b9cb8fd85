//! Samples CPU time: the `SIGPROF` handler walks the interrupted thread's stack, and pushes the code addresses
//! to that thread's ring buffer. The handler never locks or allocates. A worker drains the buffers later.

use super::Profiler;
use super::thread_state::ThreadProfilerState;
use crate::sys::x64::{self, SignalContext};
use crate::vm::calls::faults::CURRENT_MUTATOR;
use crate::vm::stack::walk::FramePosition;
use crate::vm::threads::mutator::MutatorThread;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use stillpoint_gc::WORD_BYTES;
use stillpoint_jit::abi::Builtin;

/// The maximum number of machine code frames in a sample.
pub(super) const MAX_SAMPLE_FRAMES: usize = 128;
/// The capacity of a ring buffer. It holds one second of the deepest samples, and is drained far more often.
const BUFFER_WORDS: usize = 1 << 17;
/// An upper bound on the stack words that a stub or a leaf call uses. A *leaf call* is a short bulk operation
/// of the runtime that compiled code calls directly, on the Wasm stack.
const MAX_LEAF_FRAME_WORDS: usize = 128;

// The layout of a sample, in words. The header is followed by one code address per frame, innermost first.
const FRAME_COUNT_INDEX: usize = 0;
const ACTIVITY_INDEX: usize = 1;
const NANOSECONDS_INDEX: usize = 2;
const HEADER_WORDS: usize = 3;

/// The kind of code that a thread was running when it was sampled.
#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::Display, strum::FromRepr)]
#[strum(serialize_all = "lowercase")]
pub(super) enum ThreadActivity {
    Program,
    /// The allocation slow path, pauses and assists.
    Collector,
    Compiler,
    Host,
    Runtime,
}

/// A single-producer, single-consumer queue of samples. The producer is one thread's signal handler, and the
/// consumer is whichever thread holds the profiler's lock.
pub(crate) struct SampleRingBuffer {
    /// Accessed with relaxed ordering: the two positions order the accesses.
    words: Box<[AtomicUsize]>,
    /// The number of words ever written. Only the producer stores it.
    write_position: AtomicUsize,
    /// The number of words ever read. Only the consumer stores it.
    read_position: AtomicUsize,
}

impl Default for SampleRingBuffer {
    fn default() -> Self {
        Self {
            words: (0..BUFFER_WORDS).map(|_| AtomicUsize::new(0)).collect(),
            write_position: AtomicUsize::new(0),
            read_position: AtomicUsize::new(0),
        }
    }
}

impl SampleRingBuffer {
    /// Appends a sample, or drops it if the buffer could overflow. Each of `addresses` is within the
    /// instruction that its frame is executing.
    fn push(&self, activity: ThreadActivity, time: Duration, addresses: impl Iterator<Item = usize>) {
        let start = self.write_position.load(Relaxed);
        // Acquire pairs with the store of `read_position` in `drain`.
        if start + HEADER_WORDS + MAX_SAMPLE_FRAMES > self.read_position.load(Acquire) + BUFFER_WORDS {
            return;
        }
        let write_word = |index: usize, word| self.words[(start + index) % BUFFER_WORDS].store(word, Relaxed);
        let mut frame_count = 0;
        for address in addresses.take(MAX_SAMPLE_FRAMES) {
            write_word(HEADER_WORDS + frame_count, address);
            frame_count += 1;
        }
        write_word(FRAME_COUNT_INDEX, frame_count);
        write_word(ACTIVITY_INDEX, activity as usize);
        write_word(NANOSECONDS_INDEX, time.as_nanos() as usize);
        // Release pairs with the load of `write_position` in `drain`.
        self.write_position.store(start + HEADER_WORDS + frame_count, Release);
    }

    /// Removes every sample, and passes its activity, CPU time and code addresses to `visit`.
    pub(super) fn drain(&self, mut visit: impl FnMut(ThreadActivity, Duration, &[usize])) {
        let mut position = self.read_position.load(Relaxed);
        // Acquire pairs with the store of `write_position` in `push`.
        let end = self.write_position.load(Acquire);
        while position < end {
            let read_word = |index: usize| self.words[(position + index) % BUFFER_WORDS].load(Relaxed);
            let sample_words = HEADER_WORDS + read_word(FRAME_COUNT_INDEX);
            let activity =
                ThreadActivity::from_repr(read_word(ACTIVITY_INDEX)).expect("`push` writes a valid activity");
            let time = Duration::from_nanos(read_word(NANOSECONDS_INDEX) as u64);
            let addresses: Vec<_> = (HEADER_WORDS..sample_words).map(read_word).collect();
            visit(activity, time, &addresses);
            position += sample_words;
        }
        // Release pairs with the load of `read_position` in `push`.
        self.read_position.store(end, Release);
    }
}

/// Classifies the runtime call that `thread` is in, by the builtin (runtime operation) that it last
/// requested. So once a nested call into Wasm code has returned to a host function, the rest of the host
/// function's time is attributed to the last builtin of that nested call.
fn classify_runtime_call(thread: &MutatorThread) -> ThreadActivity {
    use Builtin::*;
    match Builtin::from_repr(thread.context.requested_builtin.get()) {
        Some(Allocate | AllocateForStub | Safepoint | FlushBarrierBuffers | Watermark) => {
            ThreadActivity::Collector
        }
        Some(Enter | TierUp | LinkOsrEntry | ReportSpeculationFailures) => ThreadActivity::Compiler,
        Some(CallHost) => ThreadActivity::Host,
        _ => ThreadActivity::Runtime,
    }
}

/// Returns the word at `address`, if that is within the Wasm stack of `thread`.
fn read_stack_word(thread: &MutatorThread, address: usize) -> Option<usize> {
    if !thread.stack.get_usable_range().contains(&address) {
        return None;
    }
    // SAFETY: the whole usable range is readable, and only this thread writes it while it is running.
    Some(unsafe { (address as *const usize).read_volatile() })
}

/// Finds the Wasm frame that called the running stub or leaf call, which may not maintain a frame pointer.
///
/// It scans upward from `sp` for a return address into compiled code. The stack also contains stale return
/// addresses, so a candidate is accepted only if `caller_fp`, which follows from its slot and its function's
/// frame size, equals `fp` or is saved in a lower slot.
fn find_leaf_caller(thread: &MutatorThread, sp: usize, fp: usize) -> Option<FramePosition> {
    let iter_slots = || (sp..).step_by(WORD_BYTES).take(MAX_LEAF_FRAME_WORDS);
    iter_slots().find_map(|return_slot| {
        let pc = read_stack_word(thread, return_slot)?;
        let caller_fp = return_slot + WORD_BYTES + thread.find_code(pc)?.artifact.frame_size;
        let mut lower_slots = iter_slots().take_while(|&slot| slot < return_slot);
        let is_current =
            caller_fp == fp || lower_slots.any(|slot| read_stack_word(thread, slot) == Some(caller_fp));
        is_current.then_some(FramePosition { pc, fp: caller_fp })
    })
}

/// Finds the frame that called the interrupted function, whose machine `code` starts at `code_start`.
fn find_function_caller(
    thread: &MutatorThread,
    registers: &SignalContext,
    code_start: usize,
    code: &[u8],
) -> Option<FramePosition> {
    let pc = registers.get_pc();
    let fp = registers.get_fp();
    match x64::get_frameless_return_address_offset(code, pc - code_start) {
        // In a prologue or an epilogue, `fp` is the caller's frame pointer.
        Some(sp_offset) => {
            let return_address = read_stack_word(thread, registers.get_sp() + sp_offset)?;
            Some(FramePosition { pc: return_address, fp })
        }
        None => thread.iter_frames(FramePosition { pc, fp }).nth(1),
    }
}

/// Records a sample that represents `time` of CPU time, if the interrupted thread is in a Wasm call of a
/// profiled engine. Async-signal-safe.
pub(crate) fn take_sample(registers: SignalContext, time: Duration) {
    // SAFETY: `CURRENT_MUTATOR` holds the mutator of this system thread's innermost Wasm call, and outlives
    // that call.
    let Some(thread) = (unsafe { CURRENT_MUTATOR.get().as_ref() }) else { return };
    let Some(state) = ThreadProfilerState::from_thread(thread) else { return };
    let Some(profiler) = Profiler::from_runtime(thread.get_runtime()) else { return };
    // No thread is sampled during the profiler's own heap walk.
    if profiler.is_walking() {
        return;
    }
    // SAFETY: an exit frame is fully initialized before `thread.exit_frame` points to it, and remains valid
    // while it does.
    let exit_frame = unsafe { thread.exit_frame.get().as_ref() };
    let pc = registers.get_pc();
    let (activity, wasm_pc, caller) = if let Some(code) = thread.find_code(pc) {
        let caller = find_function_caller(thread, &registers, code.start, &code.artifact.code);
        (ThreadActivity::Program, Some(pc), caller)
    } else if let Some(exit_frame) = exit_frame {
        (classify_runtime_call(thread), None, Some(thread.get_caller_frame(exit_frame)))
    } else if let Some(caller) = find_leaf_caller(thread, registers.get_sp(), registers.get_fp()) {
        (ThreadActivity::Program, None, Some(caller))
    } else {
        (ThreadActivity::Runtime, None, None)
    };
    // One byte before a return address is within the call instruction.
    let caller_frames = caller.into_iter().flat_map(|caller| thread.iter_frames(caller));
    let caller_addresses = caller_frames.map(|frame| frame.pc.wrapping_sub(1));
    state.cpu_samples.push(activity, time, wasm_pc.into_iter().chain(caller_addresses));
}
