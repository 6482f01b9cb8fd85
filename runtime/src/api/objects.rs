//! The host's handles to heap objects and their types: allocation, and access to fields and elements.
//!
//! A *member* is a struct's field, an array's element or an exception's payload value. *Host data* here is the
//! Rust value that an `externref` owns.

use crate::api::error::{Error, Result};
use crate::api::module::Module;
use crate::api::store::AsContextMut;
use crate::api::values::Val;
use crate::vm::store::handles::RootHandle;
use crate::vm::threads::mutator::MutatorThread;
use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use stillpoint_gc::Object;
use stillpoint_jit::TypeRegistry;
use stillpoint_jit::abi::{Trap, ValueBits};
use stillpoint_jit::types::{
    EXCEPTION_HEADER_FIELDS, HeapType, RefType, TypeDefinition, TypeId, TypeKind, ValType,
};

/// The index of the only field of a host data object, an `i64` key into the store's host data table.
const HOST_DATA_KEY_INDEX: usize = 0;

/// A rooted handle to a heap object: a struct, an array, an exception or host data. It remains valid when the
/// object moves, and keeps the object alive until the last clone or the store is dropped.
#[derive(Clone)]
pub struct Ref(pub(super) RootHandle);

impl fmt::Debug for Ref {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The kind of object that a [`Ref`] refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    /// A struct.
    Struct,
    /// An array.
    Array,
    /// An exception. Its members are its payload.
    Exception,
    /// Host data, created by [`Ref::new_extern`].
    Extern,
}

/// A struct or array type that a module defines.
#[derive(Clone)]
pub struct ObjectType {
    module: Module,
    id: TypeId,
}

impl Module {
    /// Returns the type at `index` in the module's type section, if it is a struct or array type.
    pub fn object_type(&self, index: u32) -> Option<ObjectType> {
        let id = *self.0.decoded.types.get(index as usize)?;
        (!id.has_kind(TypeKind::Func)).then(|| ObjectType { module: self.clone(), id })
    }

    /// Returns the struct or array type that `ty` refers to, if the module defines it. `ty` may come from the
    /// signature of one of the module's functions, or from [`ObjectType::members`].
    pub fn object_type_of(&self, ty: ValType) -> Option<ObjectType> {
        let ValType::Ref(RefType { heap: HeapType::Concrete(id), .. }) = ty else { return None };
        self.object_type(self.0.decoded.find_type_index(id)?)
    }
}

impl ObjectType {
    /// Returns the type's definition. The store of `thread` keeps the type registered from now on, since the
    /// store may hold objects of the type.
    pub(super) fn register_with_store<'a>(&self, thread: &'a MutatorThread) -> Result<&'a TypeDefinition> {
        thread.store.retain_module_types(&self.module.0)?;
        Ok(&thread.get_type_registry()[self.id])
    }

    fn get_definition(&self) -> &TypeDefinition {
        self.module.0.decoded.find_type_definition(self.id).expect("`module` defines the type `id`")
    }

    /// Returns the type's name, if its module declares one.
    pub fn name(&self) -> Option<String> {
        self.module.0.decoded.get_type_name(self.id)
    }

    /// Returns the field types of a struct type, or the element type of an array type. A packed type is
    /// reported as `i32`.
    pub fn members(&self) -> Vec<ValType> {
        self.get_definition().fields.iter().map(|field| field.storage.to_unpacked_type()).collect()
    }

    /// Returns the index of the field `name`, if the module declares a field of that name.
    pub fn field_index(&self, name: &str) -> Option<usize> {
        let field_count = self.get_definition().fields.len();
        (0..field_count).find(|&index| self.module.0.decoded.get_field_name(self.id, index) == Some(name))
    }

    /// Returns the heap type of references to objects of this type.
    pub fn heap_type(&self) -> HeapType {
        HeapType::Concrete(self.id)
    }
}

pub(super) fn to_array_length(element_count: usize) -> Result<u32> {
    u32::try_from(element_count).map_err(|_| {
        Error::from_misuse(format!("an array has at most 2^31 - 1 elements, not {element_count}"))
    })
}

impl Ref {
    /// Allocates an object of type `ty`. `members` are the fields of a struct, or the elements of an array.
    pub fn new(mut store: impl AsContextMut, ty: &ObjectType, members: &[Val]) -> Result<Self> {
        let thread = store.as_context_mut().thread.enter_running_state();
        let field_count = ty.register_with_store(&thread)?.fields.len();
        if ty.id.has_kind(TypeKind::Struct) && members.len() != field_count {
            let message = format!("the struct has {field_count} fields, not {}", members.len());
            return Err(Error::from_misuse(message));
        }
        let object = thread.allocate_object(ty.id, to_array_length(members.len())?)?;
        for (index, member) in members.iter().enumerate() {
            let (storage_type, _) = thread.locate_member(object, index);
            let bits = member.lower_to_bits(&thread, storage_type.to_unpacked_type())?;
            // SAFETY: `lower_to_bits` has checked the type. It reaches no safepoint, so `object` has not moved.
            unsafe { thread.write_member(object, index, bits) };
        }
        Ok(Self(thread.store.create_handle(object)))
    }

    /// Allocates an array of type `ty` that contains `length` copies of `value`.
    pub fn new_array(
        mut store: impl AsContextMut,
        ty: &ObjectType,
        value: &Val,
        length: usize,
    ) -> Result<Self> {
        let thread = store.as_context_mut().thread.enter_running_state();
        let definition = ty.register_with_store(&thread)?;
        if !ty.id.has_kind(TypeKind::Array) {
            return Err(Error::from_misuse("the type is not an array"));
        }
        let bits = value.lower_to_bits(&thread, definition.fields[0].storage.to_unpacked_type())?;
        let array = thread.allocate_array(ty.id, to_array_length(length)?, bits)?;
        Ok(Self(thread.store.create_handle(array)))
    }

    /// Allocates an `externref` that owns `data`.
    ///
    /// `data` is dropped after the collector has found the reference dead, or at the latest with the store.
    /// [The crate documentation](crate#what-a-store-owns) specifies on which thread.
    pub fn new_extern(mut store: impl AsContextMut, data: impl Any + Send + Sync) -> Result<Self> {
        let thread = store.as_context_mut().thread;
        let host_data = &thread.store.roots.host_data;
        // Runs the destructors of earlier values whose objects a collection has found dead.
        host_data.drop_dead_values();
        let thread = thread.enter_running_state();
        let array_length = 0;
        let object = thread.allocate_object(TypeRegistry::HOST_DATA, array_length)?;
        // SAFETY: `object` has just been allocated.
        let key = unsafe { host_data.insert(thread.get_heap(), object, Arc::new(data)) };
        // SAFETY: the key field is an `i64`, and `object` is in the heap.
        unsafe { thread.write_member(object, HOST_DATA_KEY_INDEX, key as ValueBits) };
        Ok(Self(thread.store.create_handle(object)))
    }

    /// Returns the host data, or `None` unless [`Ref::new_extern`] created the object from a `D`.
    pub fn data<D: Any + Send + Sync>(&self, mut store: impl AsContextMut) -> Result<Option<Arc<D>>> {
        let thread = store.as_context_mut().thread.enter_running_state();
        let object = self.0.get_object(&thread)?;
        if !thread.get_type_definition(object).id.has_kind(TypeKind::Host) {
            return Ok(None);
        }
        let (_, key) = thread.read_member(object, HOST_DATA_KEY_INDEX);
        let data = thread.store.roots.host_data.get(key as usize);
        Ok(data.downcast().ok())
    }

    /// Returns the kind of the referenced object.
    pub fn kind(&self, mut store: impl AsContextMut) -> Result<ObjectKind> {
        let thread = store.as_context_mut().thread.enter_running_state();
        let object = self.0.get_object(&thread)?;
        Ok(match thread.get_type_definition(object).id {
            id if id.has_kind(TypeKind::Struct) => ObjectKind::Struct,
            id if id.has_kind(TypeKind::Array) => ObjectKind::Array,
            id if id.has_kind(TypeKind::Exception) => ObjectKind::Exception,
            _ => ObjectKind::Extern,
        })
    }

    /// Returns the object, and the indices of the members that the host may access. An exception's header
    /// fields and the key of host data are hidden.
    fn get_visible_members(&self, thread: &MutatorThread) -> Result<(Object, Range<usize>)> {
        let object = self.0.get_object(thread)?;
        let type_id = thread.get_type_definition(object).id;
        let hidden_count = if type_id.has_kind(TypeKind::Exception) {
            EXCEPTION_HEADER_FIELDS.len()
        } else if type_id.has_kind(TypeKind::Host) {
            HOST_DATA_KEY_INDEX + 1
        } else {
            0
        };
        Ok((object, hidden_count..thread.get_member_count(object)))
    }

    /// Returns the number of a struct's fields, an array's elements or an exception's payload values.
    pub fn len(&self, mut store: impl AsContextMut) -> Result<usize> {
        let thread = store.as_context_mut().thread.enter_running_state();
        let (_, visible_indices) = self.get_visible_members(&thread)?;
        Ok(visible_indices.len())
    }

    /// Returns the field, element or payload value at `index`. A packed value is zero-extended. Fails if
    /// `index` is out of bounds.
    pub fn get(&self, mut store: impl AsContextMut, index: usize) -> Result<Val> {
        let thread = store.as_context_mut().thread.enter_running_state();
        let (object, mut visible_indices) = self.get_visible_members(&thread)?;
        let member_index = visible_indices.nth(index).ok_or(Trap::ArrayOutOfBounds)?;
        let (ty, bits) = thread.read_member(object, member_index);
        if thread.get_runtime().options.opaque_exceptions
            && matches!(ty, ValType::Ref(_))
            && thread.get_type_definition(object).id.has_kind(TypeKind::Exception)
        {
            return Err(Error::from_misuse(
                "`opaque_exceptions` is set, so a reference in a payload cannot be read",
            ));
        }
        Ok(Val::lift_from_bits(&thread, ty, bits))
    }

    /// Sets the field or element at `index` to `value`. Fails if `index` is out of bounds, if the member is
    /// immutable, or if `value` has the wrong type.
    pub fn set(&self, mut store: impl AsContextMut, index: usize, value: &Val) -> Result<()> {
        let thread = store.as_context_mut().thread.enter_running_state();
        let (object, mut visible_indices) = self.get_visible_members(&thread)?;
        let member_index = visible_indices.nth(index).ok_or(Trap::ArrayOutOfBounds)?;
        // An array type has one field, which describes every element.
        let fields = &thread.get_type_definition(object).fields;
        let field = fields[member_index.min(fields.len() - 1)];
        if !field.mutable {
            return Err(Error::from_misuse("the field is immutable"));
        }
        let bits = value.lower_to_bits(&thread, field.storage.to_unpacked_type())?;
        // SAFETY: `lower_to_bits` has checked the type. `write_member` also requires `object` to be in the GC
        // heap rather than in other runtime memory, which holds for every object with a mutable field.
        unsafe { thread.write_member(object, member_index, bits) };
        Ok(())
    }

    /// Returns whether `self` and `other` refer to the same object.
    pub fn same(&self, mut store: impl AsContextMut, other: &Self) -> Result<bool> {
        let thread = store.as_context_mut().thread.enter_running_state();
        Ok(self.0.get_object(&thread)? == other.0.get_object(&thread)?)
    }
}
