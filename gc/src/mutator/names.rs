//! The program's own names for what the collector knows only as shapes, offsets and addresses.

use super::StackScan;
use std::ops::Range;

/// A root that may refer to an object.
pub struct NamedRoot {
    /// For example, `global list` or `a local of main`.
    pub name: String,
    /// The root's value.
    pub word: usize,
    /// Whether `word` may be any number, and not only a reference.
    pub is_ambiguous: bool,
    /// Whether it belongs to a thread, and not to an instance or the host.
    pub is_on_stack: bool,
}

/// Resolves names while the world is stopped. A `tag` is that of a [`ShapeDescriptor`](crate::ShapeDescriptor). Every name
/// must be safe to print.
pub trait NameResolver {
    /// Returns the name of the type of the objects with `tag`.
    fn get_type_name(&self, tag: u32) -> String {
        format!("type#{tag}")
    }

    /// Returns the name of the field at `offset` in a struct with `_tag`.
    fn get_field_name(&self, _tag: u32, offset: usize) -> String {
        format!("+{offset}")
    }

    /// Returns the roots whose values lie in `_heap_range`. If `_stack_scan` is `None`, no stack is scanned.
    fn list_named_roots(&self, _stack_scan: Option<StackScan>, _heap_range: &Range<usize>) -> Vec<NamedRoot> {
        Vec::new()
    }
}

/// The resolver of a runtime that has no names.
pub(super) struct NumericNames;

impl NameResolver for NumericNames {}
