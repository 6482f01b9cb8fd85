//! The sampling profiler: CPU samples, allocation samples and periodic heap walks.
//!
//! It changes no machine code, and its signal handler neither locks nor allocates.

mod allocation_sampler;
mod calibration;
mod cpu_sampler;
mod pprof;
mod recent_roots;
mod recorder;
mod thread_state;

pub(crate) use recorder::Profiler;

use crate::diagnostics::Frame;
use crate::heap_inspection::HeapSnapshot;
use std::sync::Arc;
use std::time::Duration;

/// The CPU time, allocation and live objects of an engine's programs so far.
/// [`Engine::profile`](crate::Engine::profile) returns it.
#[non_exhaustive]
pub struct Profile {
    /// The distinct frames of all stacks. An inlined function has its own frame. A frame whose name is in
    /// parentheses, such as `(collector)`, is work that the engine or the host did on behalf of the calling
    /// Wasm function.
    pub frames: Vec<Frame>,
    /// The distinct call stacks, each with the totals of its samples.
    pub stacks: Vec<Stack>,
    /// The number of CPU samples.
    pub cpu_sample_count: u64,
    /// For each heap walk, its time since the engine was created and the live bytes that it found.
    pub live_bytes: Vec<(Duration, u64)>,
    /// The *peak*: the snapshot from the heap walk that found the most live bytes.
    pub peak: Option<Arc<HeapSnapshot>>,
}

/// A call stack, with estimates of the CPU time and the allocation attributed to it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stack {
    /// Indices into [`Profile::frames`], innermost first. A deep stack omits its outermost frames.
    pub frames: Vec<usize>,
    /// The CPU time sampled with this stack.
    pub time: Duration,
    /// The name of the type that the innermost frame allocates, if an allocation was sampled there.
    pub allocated_type_name: Option<String>,
    /// All objects allocated with this stack.
    pub allocated: Estimate,
    /// The objects allocated with this stack before [`Profile::peak`].
    pub allocated_by_peak: Estimate,
    /// The objects allocated with this stack that were live at [`Profile::peak`].
    pub live: Estimate,
}

/// The number and the size of a set of objects, estimated from samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    /// The number of objects.
    pub objects: f64,
    /// The total size of the objects.
    pub bytes: f64,
}

impl std::ops::AddAssign for Estimate {
    fn add_assign(&mut self, other: Self) {
        self.objects += other.objects;
        self.bytes += other.bytes;
    }
}
