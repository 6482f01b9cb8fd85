//! Allocation of objects, and access to their members, from outside compiled code.
//!
//! A *member* is a field of a struct or an element of an array. Every method here requires a running thread.
//! Class constants, which only a closed-world module has, are read through its instance instead.
//! `context.mutator` is the heap's state for that thread, such as its TLAB.

use crate::sys::relaxed_atomics;
use crate::vm::error::Result;
use crate::vm::threads::mutator::MutatorThread;
use stillpoint_gc::{Object, ObjectHeader, StoreSource};
use stillpoint_jit::abi::ValueBits;
use stillpoint_jit::types::{StorageType, TypeDefinition, TypeId, TypeKind, ValType};

impl MutatorThread {
    pub fn get_type_definition(&self, object: Object) -> &TypeDefinition {
        // Every method that reads or writes a member calls this one, so the assertion covers those too.
        debug_assert!(self.status.is_running());
        // SAFETY: a thread only has objects of its own heap.
        let tag = unsafe { self.get_heap().get_shape_tag(object) };
        // A shape's *tag* encodes the ID of its Wasm type.
        &self.get_type_registry()[TypeId::from_tag(tag)]
    }

    /// Allocates an array that is filled with `value`, which must be of the element type of `ty`.
    pub fn allocate_array(&self, ty: TypeId, length: u32, value: ValueBits) -> Result<Object> {
        debug_assert!(self.status.is_running());
        let shape = self.get_type_registry()[ty].shape;
        // SAFETY: `shape` is an array's, and the mutator is this thread's.
        let array =
            unsafe { self.get_heap().allocate_array(self, &self.context.mutator, shape, length, value)? };
        Ok(array)
    }

    /// Allocates a zeroed struct, or a zeroed array of `length` elements.
    pub fn allocate_object(&self, ty: TypeId, length: u32) -> Result<Object> {
        debug_assert!(self.status.is_running());
        if ty.has_kind(TypeKind::Array) {
            let element_value = 0;
            return self.allocate_array(ty, length, element_value);
        }
        let array_length = 0;
        let header = ObjectHeader::new(self.get_type_registry()[ty].shape, array_length);
        // SAFETY: the shape is a struct's, and the mutator is this thread's.
        let object = unsafe { self.get_heap().allocate_zeroed(self, &self.context.mutator, header)? };
        Ok(object)
    }

    pub fn get_member_count(&self, object: Object) -> usize {
        let definition = self.get_type_definition(object);
        if definition.id.has_kind(TypeKind::Array) {
            object.load_header().get_array_length()
        } else {
            definition.fields.len()
        }
    }

    /// Returns a function from the index of a member of `object` to its storage type and address.
    fn create_member_locator(&self, object: Object) -> impl Fn(usize) -> (StorageType, usize) {
        let definition = self.get_type_definition(object);
        let member_count = self.get_member_count(object);
        move |index| {
            assert!(index < member_count);
            let (field, offset) = if definition.id.has_kind(TypeKind::Array) {
                let element = definition.fields[0];
                (element, element.offset as usize + index * element.storage.get_size_bytes())
            } else {
                let field = definition.fields[index];
                assert!(!field.is_class_constant, "field {index} is in an instance's class table");
                (field, field.offset as usize)
            };
            (field.storage, object.to_address() + offset)
        }
    }

    /// Returns the storage type and address of member `index`. Panics if `index` is out of bounds.
    pub fn locate_member(&self, object: Object, index: usize) -> (StorageType, usize) {
        self.create_member_locator(object)(index)
    }

    pub fn read_member(&self, object: Object, index: usize) -> (ValType, ValueBits) {
        let (storage, address) = self.locate_member(object, index);
        // SAFETY: `locate_member` has checked that a member of this size is at `address`.
        let bits = unsafe { relaxed_atomics::load(address, storage.get_size_bytes()) };
        (storage.to_unpacked_type(), bits)
    }

    /// # Safety
    /// `value` must be of the member's type, and `object` must be in the heap.
    pub unsafe fn write_member(&self, object: Object, index: usize, value: ValueBits) {
        // SAFETY: the caller's contract is that of `write_members`.
        unsafe { self.write_members(object, [(index, value)]) }
    }

    /// # Safety
    /// As for [`Self::write_member`], for each index and value in `members`.
    pub unsafe fn write_members(
        &self,
        object: Object,
        members: impl IntoIterator<Item = (usize, ValueBits)>,
    ) {
        let locate_member = self.create_member_locator(object);
        for (index, value) in members {
            let (storage, address) = locate_member(index);
            let size_bytes = storage.get_size_bytes();
            // SAFETY: `address` is that of a member of `object`, and a reference is stored inside the
            // barrier.
            unsafe {
                let store = || relaxed_atomics::store(address, size_bytes, value);
                if storage.to_unpacked_type().is_traced() {
                    self.get_heap().store_with_barrier(
                        &self.context.mutator,
                        address..address + size_bytes,
                        StoreSource::Uniform(value as usize),
                        store,
                    );
                } else {
                    store();
                }
            }
        }
    }
}
