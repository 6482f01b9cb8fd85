//! Groups falsely retained objects by type, and finds the path to each type from the stale word.

use super::format_field;
use crate::events::{ObjectTotals, RetainedType};
use crate::mutator::NameResolver;
use crate::object::{FieldSlot, HeapMemory, Object};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

const MAX_REPORTED_TYPES: usize = 3;

struct TypeGroup {
    totals: ObjectTotals,
    /// The field through which the first object was reached, or `None` if a stale word points into it. Its object has
    /// another type, which was reached earlier, so following these ends at a stale word.
    first_source: Option<(Object, FieldSlot)>,
}

/// The groups, by the tag of their shape.
#[derive(Default)]
pub(super) struct RetainedTypes(FxHashMap<u32, TypeGroup>);

impl RetainedTypes {
    pub fn add_object(
        &mut self,
        heap_memory: &HeapMemory,
        object: Object,
        source: Option<(Object, FieldSlot)>,
    ) {
        let new_group = TypeGroup { totals: ObjectTotals::default(), first_source: source };
        let group = self.0.entry(heap_memory.shapes.get_tag(object)).or_insert(new_group);
        group.totals += ObjectTotals { objects: 1, bytes: heap_memory.shapes.get_object_range(object).len() };
    }

    pub fn list_largest(&self, heap_memory: &HeapMemory, names: &dyn NameResolver) -> Vec<RetainedType> {
        let mut groups = Vec::from_iter(&self.0);
        groups.sort_by_key(|&(tag, group)| (Reverse(group.totals.bytes), tag));
        let describe_group = |(&tag, group): (&u32, &TypeGroup)| {
            let find_source =
                |&(object, _): &(Object, _)| self.0[&heap_memory.shapes.get_tag(object)].first_source;
            let sources = std::iter::successors(group.first_source, find_source);
            let mut path = Vec::from_iter(
                sources.map(|(object, field)| format_field(heap_memory, names, object, field)),
            );
            path.reverse();
            RetainedType { name: names.get_type_name(tag), totals: group.totals, path }
        };
        groups.into_iter().take(MAX_REPORTED_TYPES).map(describe_group).collect()
    }
}
