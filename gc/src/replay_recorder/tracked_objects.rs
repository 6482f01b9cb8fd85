//! Follows each object of a small heap from its discovery until it is freed, wherever it moves.
//!
//! The table is no root. So an entry must be removed, by [`TrackedObjects::retain`], before its memory is reused.

use crate::memory::{AddressRange, is_in_range};
use crate::mutator::NameResolver;
use crate::object::{FieldSlot, HeapMemory, Object};
use crate::replay::{Edge, ObjectId, ObjectInfo, StepLimit};
use std::collections::BTreeMap;

/// More objects cannot be read in one picture.
const MAX_OBJECT_COUNT: usize = 500;
/// Every step reads every reference field.
const MAX_FIELD_COUNT: usize = 16 * MAX_OBJECT_COUNT;

struct TrackedField {
    offset: usize,
    /// The value from which `target` was resolved. A dead object's fields dangle, and so are not resolved again
    /// unless they change.
    value: usize,
    target: Option<ObjectId>,
}

pub(super) struct TrackedObject {
    pub address: usize,
    /// Set from the copying of the object until the end of that collection, which may yet be rolled back.
    pub copy_address: Option<usize>,
    size_bytes: usize,
    fields: Vec<TrackedField>,
    /// Whether the object was old when no young collection was last in progress.
    pub is_old: bool,
    /// Whether the current young collection has scanned it.
    pub is_scanned: bool,
    pub reference_count: u8,
    pub trial_count: Option<u8>,
}

impl TrackedObject {
    /// Returns the memory of the copy if there is one, and otherwise of the original.
    pub fn get_extent(&self) -> AddressRange {
        let start = self.copy_address.unwrap_or(self.address);
        start..start + self.size_bytes
    }

    pub fn iter_slots(&self) -> impl Iterator<Item = FieldSlot> {
        self.fields.iter().map(|field| FieldSlot(self.get_extent().start + field.offset))
    }
}

#[derive(Default)]
pub(super) struct TrackedObjects {
    /// The objects that have not been freed.
    pub entries: BTreeMap<ObjectId, TrackedObject>,
    /// The number of reference fields in all objects, freed ones included.
    field_count: usize,
}

impl TrackedObjects {
    /// Returns the object whose original or copy contains `address`.
    pub fn find_containing(&self, address: usize) -> Option<ObjectId> {
        let contains_address = |object: &TrackedObject| {
            address.wrapping_sub(object.address) < object.size_bytes || object.get_extent().contains(&address)
        };
        self.entries.iter().find(|(_, object)| contains_address(object)).map(|(&id, _)| id)
    }

    /// Tracks the valid objects that `references` refer to, and all that are newly reachable from a tracked object.
    /// `infos` gets an entry for each. No young collection may be in progress.
    pub fn discover_objects(
        &mut self,
        heap_memory: &HeapMemory,
        names: &dyn NameResolver,
        references: Vec<usize>,
        infos: &mut Vec<ObjectInfo>,
    ) -> Result<(), StepLimit> {
        let mut pending_references = std::collections::VecDeque::from(references);
        for object in self.entries.values() {
            let values = object.iter_slots().map(FieldSlot::load).zip(&object.fields);
            pending_references
                .extend(values.filter(|(value, field)| *value != field.value).map(|(value, _)| value));
        }
        while let Some(address) = pending_references.pop_front() {
            if !is_in_range(&heap_memory.heap_range, address) || self.find_containing(address).is_some() {
                continue;
            }
            if infos.len() == MAX_OBJECT_COUNT {
                return Err(StepLimit::Objects(MAX_OBJECT_COUNT));
            }
            let (object, info) = self.read_new_object(heap_memory, names, Object(address))?;
            pending_references.extend(object.iter_slots().map(FieldSlot::load));
            self.entries.insert(infos.len(), object);
            infos.push(info);
        }
        Ok(())
    }

    fn read_new_object(
        &mut self,
        heap_memory: &HeapMemory,
        names: &dyn NameResolver,
        object: Object,
    ) -> Result<(TrackedObject, ObjectInfo), StepLimit> {
        let shapes = &heap_memory.shapes;
        shapes.for_each_slot(object, |_| self.field_count += 1);
        if self.field_count > MAX_FIELD_COUNT {
            return Err(StepLimit::Fields(MAX_FIELD_COUNT));
        }
        let mut fields = Vec::new();
        shapes.for_each_slot(object, |slot| {
            fields.push(TrackedField { offset: slot.0 - object.0, value: 0, target: None })
        });
        fields.sort_by_key(|field| field.offset);
        let tag = shapes.get_tag(object);
        let size_bytes = shapes.get_object_range(object).len();
        let list_field_names =
            || fields.iter().map(|field| names.get_field_name(tag, field.offset)).collect();
        let field_names = (!shapes.is_reference_array(object)).then(list_field_names);
        let tracked_object = TrackedObject {
            address: object.0,
            copy_address: None,
            size_bytes,
            fields,
            is_old: heap_memory.is_old(object.0),
            is_scanned: false,
            reference_count: 0,
            trial_count: None,
        };
        Ok((tracked_object, ObjectInfo { type_name: names.get_type_name(tag), size_bytes, field_names }))
    }

    /// Resolves the fields that have changed. One that refers to an undiscovered object counts as null until then.
    pub fn update_fields(&mut self, heap_memory: &HeapMemory) {
        let mut ids_by_address = BTreeMap::new();
        for (&id, object) in &self.entries {
            ids_by_address.extend([(object.address, id), (object.get_extent().start, id)]);
        }
        for object in self.entries.values_mut() {
            let start = object.get_extent().start;
            for field in &mut object.fields {
                let value = FieldSlot(start + field.offset).load();
                if value != field.value {
                    field.target = ids_by_address.get(&value).copied();
                    let is_undiscovered =
                        field.target.is_none() && is_in_range(&heap_memory.heap_range, value);
                    field.value = if is_undiscovered { 0 } else { value };
                }
            }
        }
    }

    /// Returns the fields of `object` that refer to objects that have not been freed.
    pub fn list_edges(&self, object: &TrackedObject) -> Vec<Edge> {
        let to_edge = |(field_index, field): (usize, &TrackedField)| {
            let target = field.target?;
            let is_outdated = self.entries.get(&target)?.copy_address.is_some_and(|copy| copy != field.value);
            Some(Edge { field_index, target, is_outdated })
        };
        object.fields.iter().enumerate().filter_map(to_edge).collect()
    }

    /// Reads the forwarding addresses. No tracked object's memory may have been reused.
    pub fn read_forwarding_addresses(&mut self) {
        for object in self.entries.values_mut() {
            object.copy_address =
                Object(object.address).load_header().get_forwarded_object().map(Object::to_address);
        }
    }

    /// Ends a collection that may have copied objects. Unless it `was_rolled_back`, each copy replaces its original.
    pub fn end_copying(&mut self, was_rolled_back: bool) {
        for object in self.entries.values_mut() {
            let copy_address = object.copy_address.take().filter(|_| !was_rolled_back);
            object.address = copy_address.unwrap_or(object.address);
            object.is_scanned = false;
        }
    }

    pub fn relocate(&mut self, find_new_address: &dyn Fn(Object) -> Option<Object>) {
        self.retain(|object| {
            let new_object = find_new_address(Object(object.address));
            new_object.inspect(|new_object| object.address = new_object.0).is_some()
        });
    }

    pub fn retain(&mut self, mut is_allocated: impl FnMut(&mut TrackedObject) -> bool) {
        self.entries.retain(|_, object| is_allocated(object));
    }
}
