//! Formats an exception's payload as text, by rules that depend on no source language. A *member* is a struct
//! field or an array element, and a *constant* is an object in an immutable global.
//!
//! - An array of `i8` or `i16` is text. So is a struct that holds only such arrays, other structs of its own
//!   type, and the length of the whole text, as strings and ropes do.
//! - A field whose name the module declares is omitted if it is null, a function, or a constant that contains
//!   no text. Compilers keep their vtables and type information in such fields.
//! - An object's *cause* is the value of its first non-null recursive field: one whose declared type is the
//!   object's type, or a supertype that also has that field. Each cause is formatted on a separate line.

use super::TypeNameResolver;
use crate::untrusted_text::escape_and_truncate;
use crate::vm::instance::InstanceData;
use crate::vm::stack::exceptions::read_tag_address;
use crate::vm::threads::mutator::MutatorThread;
use rustc_hash::FxHashSet;
use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use stillpoint_gc::Object;
use stillpoint_jit::abi::ValueBits;
use stillpoint_jit::types::{
    EXCEPTION_HEADER_FIELDS, HeapType, RefType, StorageType, TypeDefinition, TypeKind, ValType,
};

/// The number of levels of nested objects whose members are shown.
const MAX_DEPTH: usize = 3;
/// The number of members that are shown of each object.
const MAX_MEMBERS: usize = 12;
/// The number of causes that are shown.
const MAX_CAUSES: usize = 16;
/// The number of code units that are shown of text that is a payload value, or a direct member of a payload
/// value or of a cause.
const MAX_MESSAGE_CODE_UNITS: usize = 1 << 16;
/// The number of code units that are shown of more deeply nested text.
const MAX_NESTED_TEXT_CODE_UNITS: usize = 200;
/// The total number of members that are read. The formatter reaches no safepoint, so this bounds the time for
/// which it delays another thread's collection.
const MAX_MEMBER_READS: usize = 1 << 21;
/// The number of members that are read to test whether one object is text, so that one test cannot use up the
/// total.
const MAX_MEMBER_READS_PER_TEXT: usize = MAX_MEMBER_READS / 8;
/// The number of references that are followed from a constant to find out whether it contains text.
const CONSTANT_TEXT_SEARCH_DEPTH: usize = 2;

/// A member of an object, or the value of a global.
type TypedValue = (ValType, ValueBits);

/// Reads objects on a running thread. It reaches no safepoint, so the objects do not move.
struct PayloadFormatter<'a> {
    thread: &'a MutatorThread,
    /// An instance that has the exception's tag, unless only the host has it.
    owner: Option<Arc<InstanceData>>,
    name_resolver: TypeNameResolver,
    /// The objects in immutable globals. The set is built on first use.
    constant_objects: OnceCell<FxHashSet<Object>>,
    /// The number of members read so far.
    read_count: Cell<usize>,
}

fn to_object((ty, bits): TypedValue) -> Option<Object> {
    if !ty.is_traced() {
        return None;
    }
    // SAFETY: `bits` was read from a live object or a global, and no safepoint has occurred since.
    unsafe { Object::from_reference(bits as usize) }
}

/// Formats a value that is not an object, as the public `Val` displays it.
fn format_scalar((ty, bits): TypedValue) -> String {
    match ty {
        ValType::I32 => (bits as i32).to_string(),
        ValType::I64 => (bits as i64).to_string(),
        ValType::F32 => f32::from_bits(bits as u32).to_string(),
        ValType::F64 => f64::from_bits(bits as u64).to_string(),
        ValType::V128 => format!("{bits:#034x}"),
        ValType::Ref(_) if bits as usize == 0 => "null".to_owned(),
        ValType::Ref(ty) if ty.heap.top() == HeapType::Func => "func".to_owned(),
        // An `i31ref`, whose low bit is its tag.
        ValType::Ref(_) => (bits as i32 >> 1).to_string(),
    }
}

fn is_character_array(definition: &TypeDefinition) -> bool {
    definition.id.has_kind(TypeKind::Array)
        && matches!(definition.fields[0].storage, StorageType::I8 | StorageType::I16)
}

/// Formats the payload of `exception`, with a line for each cause. `thread` must be running.
pub(crate) fn describe_payload(thread: &MutatorThread, exception: Object) -> String {
    debug_assert!(thread.status.is_running());
    // SAFETY: `exception` is an exception, and `thread` is running.
    let tag_address = unsafe { read_tag_address(exception) };
    let owner =
        thread.store.roots.instances.lock().iter().find(|instance| instance.has_tag(tag_address)).cloned();
    let formatter = PayloadFormatter {
        thread,
        owner,
        name_resolver: TypeNameResolver::from_stores([&thread.store.roots]),
        constant_objects: OnceCell::new(),
        read_count: Cell::new(0),
    };
    let payload: Vec<_> = formatter.read_members(exception).skip(EXCEPTION_HEADER_FIELDS.len()).collect();
    let formatted_values: Vec<_> =
        payload.iter().map(|&value| formatter.format_value(value, MAX_DEPTH)).collect();
    let mut text = formatted_values.join(", ");

    let mut payload_objects = payload.into_iter().filter_map(to_object);
    // `effect` is the object whose cause is formatted next.
    let Some(mut effect) = payload_objects.find(|&object| formatter.find_cause(object).is_some()) else {
        return text;
    };
    let mut cause_chain = vec![effect];
    while let Some((_, cause)) = formatter.find_cause(effect) {
        if cause_chain.contains(&cause) || cause_chain.len() > MAX_CAUSES {
            return text + "\ncaused by: ...";
        }
        text += &format!("\ncaused by: {}", formatter.format_object(cause, MAX_DEPTH));
        cause_chain.push(cause);
        effect = cause;
    }
    text
}

impl PayloadFormatter<'_> {
    /// Iterates over the members of `object`, and counts each one that is read.
    fn read_members(&self, object: Object) -> impl Iterator<Item = TypedValue> {
        (0..self.thread.get_member_count(object)).map(move |index| {
            self.read_count.update(|count| count + 1);
            match &self.owner {
                Some(owner) => owner.read_member(self.thread, object, index),
                None => self.thread.read_member(object, index),
            }
        })
    }

    fn collect_constant_objects(&self) -> FxHashSet<Object> {
        let mut objects = FxHashSet::default();
        for instance in self.thread.store.roots.instances.lock().iter() {
            for (global, index) in instance.globals.iter().zip(0..) {
                if !global.ty.mutable {
                    objects.extend(to_object((global.ty.value_type, instance.read_global(index))));
                }
            }
        }
        objects
    }

    fn is_constant(&self, object: Object) -> bool {
        self.constant_objects.get_or_init(|| self.collect_constant_objects()).contains(&object)
    }

    /// Returns whether a character array is at most `remaining_depth` references away from `object`.
    fn has_text(&self, object: Object, remaining_depth: usize) -> bool {
        if is_character_array(self.thread.get_type_definition(object)) {
            return true;
        }
        let mut children = self.read_members(object).take(MAX_MEMBERS).filter_map(to_object);
        remaining_depth > 0 && children.any(|child| self.has_text(child, remaining_depth - 1))
    }

    /// Returns whether a field that holds `value` is metadata rather than data: null, a function, or a
    /// constant that contains no text.
    fn is_metadata_field(&self, value @ (ty, bits): TypedValue) -> bool {
        if let ValType::Ref(reference_type) = ty
            && (bits as usize == 0 || reference_type.heap.top() == HeapType::Func)
        {
            return true;
        }
        to_object(value).is_some_and(|object| {
            self.is_constant(object) && !self.has_text(object, CONSTANT_TEXT_SEARCH_DEPTH)
        })
    }

    /// Returns the index of the field that holds the cause of `object`, and that cause.
    fn find_cause(&self, object: Object) -> Option<(usize, Object)> {
        let definition = self.thread.get_type_definition(object);
        if !definition.id.has_kind(TypeKind::Struct) {
            return None;
        }
        // Whether `field_type` is the type of `object` or a supertype of it, and also has a field at `index`.
        let is_recursive_field = |index: usize, field_type| match field_type {
            ValType::Ref(RefType { heap: HeapType::Concrete(id), .. }) => {
                definition.ancestors.contains(&id) && index < self.thread.get_type_registry()[id].fields.len()
            }
            _ => false,
        };
        for (index, value @ (field_type, _)) in self.read_members(object).enumerate() {
            if let Some(cause) = to_object(value)
                && is_recursive_field(index, field_type)
            {
                // A rope also has recursive fields, but they hold its substrings, not a cause.
                let is_text = self.find_text_segments(object).is_some();
                return if is_text { None } else { Some((index, cause)) };
            }
        }
        None
    }

    /// Returns the character arrays that make up `object`, in order, if it is text.
    fn find_text_segments(&self, object: Object) -> Option<Vec<Object>> {
        let thread = self.thread;
        let text_type = thread.get_type_definition(object).declared_id;
        let mut stack = vec![object];
        let mut segments = Vec::new();
        // The scalar fields of `object` itself, each of which must be zero or the length of the text.
        let mut scalar_fields = Vec::new();
        let max_read_count = MAX_MEMBER_READS.min(self.read_count.get() + MAX_MEMBER_READS_PER_TEXT);
        loop {
            if self.read_count.get() > max_read_count {
                return None;
            }
            let Some(current) = stack.pop() else { break };
            let definition = thread.get_type_definition(current);
            if is_character_array(definition) {
                segments.push(current);
                continue;
            }
            if !definition.id.has_kind(TypeKind::Struct) || definition.declared_id != text_type {
                return None;
            }
            let first_child_index = stack.len();
            for value @ (_, bits) in
                self.read_members(current).filter(|&value| !self.is_metadata_field(value))
            {
                match to_object(value) {
                    // A cyclic structure is not text.
                    Some(child) if child == object => return None,
                    Some(child) => stack.push(child),
                    None if current == object => scalar_fields.push(bits),
                    None => {}
                }
            }
            // The children are popped in the order of their fields.
            stack[first_child_index..].reverse();
        }
        let length: ValueBits =
            segments.iter().map(|&segment| thread.get_member_count(segment) as ValueBits).sum();
        let is_text = !segments.is_empty() && scalar_fields.iter().all(|&bits| bits == 0 || bits == length);
        is_text.then_some(segments)
    }

    /// Formats the first `max_code_units` of `segments` as a quoted string.
    fn format_text(&self, segments: &[Object], max_code_units: usize) -> String {
        let mut code_units =
            segments.iter().flat_map(|&segment| self.read_members(segment)).map(|(_, bits)| bits as u16);
        let shown_units: Vec<_> = code_units.by_ref().take(max_code_units).collect();
        let text = match self.thread.get_type_definition(segments[0]).fields[0].storage {
            StorageType::I8 => {
                let bytes: Vec<_> = shown_units.iter().map(|&code_unit| code_unit as u8).collect();
                String::from_utf8_lossy(&bytes).into_owned()
            }
            _ => String::from_utf16_lossy(&shown_units),
        };
        let ellipsis = if code_units.next().is_some() { "..." } else { "" };
        format!("{text:?}{ellipsis}")
    }

    fn format_value(&self, value: TypedValue, remaining_depth: usize) -> String {
        match to_object(value) {
            Some(object) => self.format_object(object, remaining_depth),
            None => format_scalar(value),
        }
    }

    /// Formats `object`. `remaining_depth` is [`MAX_DEPTH`] for a payload or a cause, and one less at each
    /// level below.
    fn format_object(&self, object: Object, remaining_depth: usize) -> String {
        let ty = self.thread.get_type_definition(object).declared_id;
        if ty.has_kind(TypeKind::Host) {
            return "extern".to_owned();
        }
        if self.read_count.get() > MAX_MEMBER_READS {
            return "...".to_owned();
        }
        let is_struct = ty.has_kind(TypeKind::Struct);
        // A top-level struct that holds only its message is still shown with its type's name.
        let is_top_level_struct = is_struct && remaining_depth == MAX_DEPTH;
        if let Some(segments) = self.find_text_segments(object)
            && !is_top_level_struct
        {
            let is_message = remaining_depth + 1 >= MAX_DEPTH;
            let max_code_units = if is_message { MAX_MESSAGE_CODE_UNITS } else { MAX_NESTED_TEXT_CODE_UNITS };
            return self.format_text(&segments, max_code_units);
        }
        let members = self.format_members(object, remaining_depth);
        if ty.has_kind(TypeKind::Array) {
            format!("[{members}]")
        } else if is_struct && let Some(type_name) = self.name_resolver.find_declared_type_name(ty) {
            format!("{} {{{members}}}", escape_and_truncate(type_name))
        } else {
            format!("{{{members}}}")
        }
    }

    /// Formats the members of `object` as a comma-separated list, with the names of those that have one.
    fn format_members(&self, object: Object, remaining_depth: usize) -> String {
        let ty = self.thread.get_type_definition(object).declared_id;
        // The cause of a top-level object is omitted here, since it has its own line.
        let cause_index = match self.find_cause(object) {
            Some((index, _)) if remaining_depth == MAX_DEPTH => Some(index),
            _ => None,
        };
        let find_field_name = |index| {
            if ty.has_kind(TypeKind::Struct) {
                self.name_resolver.find_declared_field_name(ty, index)
            } else {
                None
            }
        };
        let is_shown = |&(index, value): &(usize, TypedValue)| {
            Some(index) != cause_index && (find_field_name(index).is_none() || !self.is_metadata_field(value))
        };
        let mut members = self.read_members(object).enumerate().filter(is_shown);
        let max_members = if remaining_depth == 0 { 0 } else { MAX_MEMBERS };
        let mut formatted_members = Vec::new();
        for (index, value) in members.by_ref().take(max_members) {
            let formatted_value = self.format_value(value, remaining_depth - 1);
            formatted_members.push(match find_field_name(index) {
                Some(field_name) => format!("{}: {formatted_value}", escape_and_truncate(field_name)),
                None => formatted_value,
            });
        }
        if members.next().is_some() {
            formatted_members.push("...".to_owned());
        }
        formatted_members.join(", ")
    }
}
