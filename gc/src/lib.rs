//! Stillpoint's heap and collectors. This crate is independent of Wasm and of Cranelift.
//!
//! A compiler reads the object layout, the allocation fast path and the write barrier from
//! [`FastPaths`]. A runtime implements [`World`], through which the collector reaches threads and
//! their roots. Start reading at `plan/semispace.rs`, which is a complete collector.
//!
//! The modules are layers, listed here from the bottom up. Each uses only those before it.
//!
//! | Module | Contents |
//! | --- | --- |
//! | `error` | the error types |
//! | `cpu_time` | CPU time by activity |
//! | `events`, `stats`, `recorder` | the event stream, its statistics and its listeners |
//! | `replay` | heap maps and the steps of a small heap, as data |
//! | `workers` | the thread pool |
//! | `memory` | address space reservations, bitmaps, the card table and x86-64 primitives |
//! | `object` | headers, shapes, slots, and the heap's address range with its side tables |
//! | `mutator` | per-thread state (TLAB, SATB queue), and the interfaces to the compiler and the runtime |
//! | `config` | the options, what each collector requires, and which combinations are valid |
//! | `policy`, `stress` | when to collect, and how large each space is; the schedule of forced collections |
//! | `barrier` | the write barrier: card marking, SATB and the field log |
//! | `trace` | roots, the marker, the concurrent marking cycle and the pause budget |
//! | `space` | the block, large object and bump spaces; sweeping, evacuation and compaction |
//! | `young` | young generations: eden with a Cheney scan, sticky mark bits, and pinning |
//! | `check` | the heap verifier and the audits |
//! | `replay_recorder` | records a replay |
//! | `components`, `collection` | the parts that every collector has; the inputs and results of a collection |
//! | `old` | old generations: tracing, and reference counting |
//! | `plan` | the collectors, and the steps that all pauses share |
//! | `heap` | the public interface: allocation slow paths, array operations and background work |

mod error;

pub mod cpu_time;

pub mod events;

pub mod stats;

mod recorder;

pub mod replay;

pub mod workers;

pub mod memory;

mod object;

mod mutator;

mod config;

pub mod policy;

mod stress;

mod barrier;

mod trace;

mod space;

mod young;

mod check;

mod replay_recorder;

mod components;

mod collection;

mod old;

mod plan;

mod heap;

pub use barrier::StoreSource;
pub use check::ObjectSet;
pub use config::{Barrier, Cycles, HeapConfig, HeapScan, Marking, Mode};
pub use error::{ConfigError, HeapError};
pub use heap::{Heap, HeapInspector};
pub use memory::{OBJECT_ALIGNMENT, WORD_BYTES};
pub use mutator::{
    FastPaths, FrameSelection, HeapId, HoleStep, Mutator, NameResolver, NamedRoot, RootSet, RootSource,
    StackScan, World, WorldStopped, elements, fast_paths,
};
pub use object::{
    AmbiguousRoot, HEADER_BYTES, MIN_SHAPE_BYTES, Object, ObjectHeader, ObjectLayout, REFERENCE_BYTES,
    RootSlot, ShapeDescriptor, ShapeId,
};
pub use recorder::EventRecorder;
