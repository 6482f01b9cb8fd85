//! Samples allocation by bytes.
//!
//! Each thread picks *sample points* among the bytes that it allocates, at exponentially distributed intervals.
//! Its TLAB limit is lowered to the next point, so the object that contains that byte takes the allocation
//! slow path, and other allocations are not slowed. The slow path records the stack, weights the object by the
//! inverse of its probability of being sampled, and has the heap track it, so that a heap walk can tell whether
//! it is still live.

use super::cpu_sampler::MAX_SAMPLE_FRAMES;
use super::recent_roots::StackCopy;
use super::thread_state::ThreadProfilerState;
use super::{Estimate, Profiler};
use crate::vm::calls::trampolines::ExitFrame;
use crate::vm::threads::mutator::MutatorThread;
use std::cell::{Cell, RefCell};
use stillpoint_gc::Object;

/// The initial mean interval between samples, which is small so that a short run has some samples.
const MIN_MEAN_INTERVAL_BYTES: usize = 64 << 10;
/// The largest mean interval, which a long run reaches so that it does not have too many samples.
const MAX_MEAN_INTERVAL_BYTES: usize = 1 << 20;
/// Between those bounds, the mean interval is at least the thread's allocated bytes divided by this.
const INTERVAL_GROWTH_DIVISOR: usize = 4096;
/// The cost of a sample is proportional to the depth of its stack, so the mean interval grows with that too.
const INTERVAL_BYTES_PER_FRAME: usize = MAX_MEAN_INTERVAL_BYTES / MAX_SAMPLE_FRAMES;

/// A byte that has been chosen for sampling.
#[derive(Clone, Copy, Default)]
struct SamplePoint {
    /// The byte's position among all bytes that the thread allocates, or within one allocation.
    offset: usize,
    /// The mean of the distribution from which the interval before this point was drawn.
    mean_interval_bytes: usize,
}

/// One thread's sampling state. Only that thread accesses it, except while it is stopped or after it has exited.
pub(crate) struct AllocationSampler {
    /// The next sample point. Its `offset` is a position among all bytes that the thread allocates.
    next_sample: Cell<SamplePoint>,
    /// The number of caller frames in the last sample.
    last_stack_depth: Cell<usize>,
    rng: RefCell<fastrand::Rng>,
    /// The part of the thread's allocated bytes that has been added to the profiler's total for all threads.
    reported_bytes: Cell<usize>,
    /// The heap's pause count when the thread last copied its stack roots for the `recent_roots` module.
    copied_at_pause: Cell<Option<u64>>,
}

impl Default for AllocationSampler {
    fn default() -> Self {
        let sampler = Self {
            next_sample: Cell::default(),
            last_stack_depth: Cell::new(0),
            rng: RefCell::default(),
            reported_bytes: Cell::new(0),
            copied_at_pause: Cell::new(None),
        };
        sampler.schedule_next_sample();
        sampler
    }
}

impl AllocationSampler {
    /// Advances `next_sample`. The intervals are exponentially distributed, so they cannot alias with a periodic
    /// allocation pattern.
    fn schedule_next_sample(&self) {
        let offset = self.next_sample.get().offset;
        let mean_interval_bytes = (offset / INTERVAL_GROWTH_DIVISOR)
            .max(self.last_stack_depth.get() * INTERVAL_BYTES_PER_FRAME)
            .clamp(MIN_MEAN_INTERVAL_BYTES, MAX_MEAN_INTERVAL_BYTES);
        let uniform = self.rng.borrow_mut().f64();
        let interval_bytes = -(1.0 - uniform).ln() * mean_interval_bytes as f64;
        self.next_sample.set(SamplePoint { offset: offset + interval_bytes as usize, mean_interval_bytes });
    }

    /// Advances `next_sample` past the thread's `total_bytes`, and returns the points within its latest
    /// allocation, which has `allocation_bytes`. Their offsets are relative to that allocation.
    fn take_sample_points(&self, total_bytes: usize, allocation_bytes: usize) -> Vec<SamplePoint> {
        let mut points = Vec::new();
        while let point = self.next_sample.get()
            && point.offset < total_bytes
        {
            // A point before this allocation is skipped. It is in an object that the runtime allocated for
            // the host or for a table, and such allocations are not sampled.
            if let Some(offset) = (point.offset + allocation_bytes).checked_sub(total_bytes) {
                points.push(SamplePoint { offset, ..point });
            }
            self.schedule_next_sample();
        }
        points
    }
}

/// Returns the bytes that `thread` has allocated since the last call. `thread` must be the calling thread, or be
/// stopped, or have exited.
pub(super) fn take_unreported_bytes(thread: &MutatorThread) -> usize {
    let Some(state) = ThreadProfilerState::from_thread(thread) else { return 0 };
    let allocated_bytes = thread.context.mutator.get_total_allocated_bytes();
    allocated_bytes - state.allocation_sampler.reported_bytes.replace(allocated_bytes)
}

/// Returns the number and the total size of the objects that one sampled object of `object_bytes` represents.
/// The number is the inverse of its probability of being sampled, so a large object represents only itself.
fn compute_sample_weight(object_bytes: usize, mean_interval_bytes: usize) -> Estimate {
    let probability = -(-(object_bytes as f64) / mean_interval_bytes as f64).exp_m1();
    let objects = 1.0 / probability;
    Estimate { objects, bytes: objects * object_bytes as f64 }
}

/// Samples the `allocation_bytes` that the runtime call of `exit_frame` has just allocated at `address`. They
/// contain several objects if the compiler has folded adjacent allocations into one.
#[cold]
pub(super) fn sample_allocation(
    profiler: &Profiler,
    thread: &MutatorThread,
    exit_frame: &ExitFrame,
    address: usize,
    allocation_bytes: usize,
) {
    let mutator = &thread.context.mutator;
    let sampler = &ThreadProfilerState::from_thread(thread)
        .expect("every thread of a profiled engine has a `ThreadProfilerState`")
        .allocation_sampler;
    let total_bytes = mutator.get_total_allocated_bytes();
    let points = sampler.take_sample_points(total_bytes, allocation_bytes);
    mutator.request_slow_path_within(sampler.next_sample.get().offset - total_bytes);

    // Each sample also copies the thread's stack roots, from which a later heap walk can find objects that
    // have died recently; see `recent_roots`. A pause invalidates the copies, so the first allocation after a
    // pause copies them again.
    let pause_count = Some(thread.get_heap().get_pause_count());
    let is_first_since_pause = sampler.copied_at_pause.replace(pause_count) != pause_count;
    if is_first_since_pause || !points.is_empty() {
        profiler.record_roots(thread, |all_threads_allocated_bytes| {
            let previously_allocated_bytes = all_threads_allocated_bytes.saturating_sub(allocation_bytes);
            StackCopy::capture(thread, exit_frame, address, previously_allocated_bytes)
        });
    }
    if points.is_empty() {
        return;
    }

    let allocating_frame = thread.get_caller_frame(exit_frame);
    let Some(code) = thread.find_code(allocating_frame.pc) else { return };
    // One byte before a return address is within the call instruction.
    let caller_frames = thread.iter_frames(allocating_frame).skip(1).take(MAX_SAMPLE_FRAMES);
    let caller_addresses: Vec<_> = caller_frames.map(|frame| frame.pc - 1).collect();
    sampler.last_stack_depth.set(caller_addresses.len());

    let return_offset = (allocating_frame.pc - code.start) as u32;
    // Returns the byte range of the object that contains `point`, and the bytecode offsets of its allocation
    // site, one for each level of inlining.
    let find_object = |point: &SamplePoint| {
        code.artifact.find_allocated_object(return_offset, allocation_bytes, point.offset)
    };
    // An object that contains several points is sampled once.
    for object_points in points.chunk_by(|left, right| find_object(left).0 == find_object(right).0) {
        let point = &object_points[0];
        let (object_range, bytecode_offsets) = find_object(point);
        let weight = compute_sample_weight(object_range.len(), point.mean_interval_bytes);
        let sample_index =
            profiler.record_allocation(thread, code, bytecode_offsets, &caller_addresses, weight);
        // SAFETY: compiled code initializes an object at this address before the thread's next safepoint.
        unsafe {
            let object = Object::from_reference(address + object_range.start).expect("an object is aligned");
            thread.get_heap().track_object(object, sample_index);
        }
    }
}
