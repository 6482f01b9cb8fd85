//! The object model: headers, shapes and slots, and the heap memory that contains the objects.
//!
//! A reference is 0 for null, an odd number for an unboxed small integer, or the address of a header. Headers
//! may also lie outside the heap, where the collector ignores them.
//!
//! The heap is read and written as relaxed atomics, because the marker and other mutators race with
//! the thread that uses an object. Ordering comes from safepoints and handshakes, never from these accesses.

mod finalizers;
mod forwarding;
mod header;
mod heap_memory;
mod heap_walk;
mod observer;
mod reference;
mod region;
mod scanner;
mod shape;
mod shape_table;
mod side_metadata;
mod slot;

pub(crate) use finalizers::FinalizerTable;
pub use header::{HEADER_BYTES, ObjectHeader};
pub(crate) use heap_memory::{HeapMemory, RegionSizes};
pub(crate) use observer::{CollectorObserver, CollectorStep, PendingWork, ReferenceCounts};
pub use reference::{Object, REFERENCE_BYTES};
pub(crate) use region::HeapRegion;
pub(crate) use scanner::{ExactScanner, ObjectScanner};
pub(crate) use shape::{MIN_DISPLAY_LENGTH, Shape, write_filler_object};
pub use shape::{MIN_SHAPE_BYTES, ObjectLayout, ShapeDescriptor, ShapeId};
pub(crate) use shape_table::ShapeTable;
pub(crate) use side_metadata::SideMetadata;
pub use slot::{AmbiguousRoot, RootSlot};
pub(crate) use slot::{FieldSlot, POISON_WORD, poison_range};

// `forwarding` imports this from here, so that the model checker's tests can substitute their own.
use std::sync::atomic;
