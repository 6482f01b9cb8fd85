//! Describes one object, or all live objects, with the program's own names for types and fields.
//!
//! This layer only reads the heap, and allocates nothing in it. Its rules depend on types and names, never on
//! the source language.

mod declared_layout;
mod dominators;
mod name_resolver;
mod named_roots;
mod object_graph;
mod payload_formatter;
mod retainer_paths;
mod snapshot;
mod type_names;

pub(crate) use name_resolver::create_name_resolver;
pub(crate) use named_roots::NamedRoots;
pub(crate) use object_graph::ObjectGraph;
pub(crate) use payload_formatter::describe_payload;
pub(crate) use retainer_paths::{HeapVisitor, RetainerPaths, summarize_live_types};
pub use snapshot::HeapSnapshot;
pub(crate) use type_names::TypeNameResolver;
