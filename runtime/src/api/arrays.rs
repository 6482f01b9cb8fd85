//! Bulk copies between numeric arrays and Rust slices.
//!
//! Host code runs in a safe region. Each method leaves it with `enter_running_state`, which lets the thread
//! access objects until the returned guard is dropped.

use crate::api::error::{Error, Result};
use crate::api::objects::{ObjectType, Ref, to_array_length};
use crate::api::store::AsContextMut;
use crate::vm::threads::mutator::MutatorThread;
use stillpoint_gc::Object;
use stillpoint_jit::abi::Trap;
use stillpoint_jit::types::{StorageType, TypeDefinition, TypeKind, ValType};

/// A Rust type that represents the elements of a numeric array. An integer type may be signed or unsigned,
/// and `u128` represents `v128`.
pub trait Number: bytemuck::Pod + sealed::ElementStorage {}

mod sealed {
    pub trait ElementStorage {
        const STORAGE: super::StorageType;
    }
}

macro_rules! impl_number {
    ($($storage:expr => $($rust_type:ty),*;)*) => {$($(
        impl Number for $rust_type {}

        impl sealed::ElementStorage for $rust_type {
            const STORAGE: StorageType = $storage;
        }
    )*)*};
}

impl_number! {
    StorageType::I8 => i8, u8;
    StorageType::I16 => i16, u16;
    StorageType::Val(ValType::I32) => i32, u32;
    StorageType::Val(ValType::I64) => i64, u64;
    StorageType::Val(ValType::F32) => f32;
    StorageType::Val(ValType::F64) => f64;
    StorageType::Val(ValType::V128) => u128;
}

/// Fails unless `definition` is an array type whose elements `T` represents.
fn check_element_type<T: Number>(definition: &TypeDefinition) -> Result<()> {
    if definition.id.has_kind(TypeKind::Array) && definition.fields[0].storage == T::STORAGE {
        Ok(())
    } else {
        Err(Error::from_misuse(format!("the type is not an array of `{}`", std::any::type_name::<T>())))
    }
}

impl Ref {
    /// Allocates an array of type `ty` that contains a copy of `elements`. Fails unless `ty` is an array of `T`.
    pub fn from_slice<T: Number>(
        mut store: impl AsContextMut,
        ty: &ObjectType,
        elements: &[T],
    ) -> Result<Self> {
        let thread = store.as_context_mut().thread.enter_running_state();
        let definition = ty.register_with_store(&thread)?;
        check_element_type::<T>(definition)?;
        let length = to_array_length(elements.len())?;
        let bytes = bytemuck::cast_slice(elements);
        let heap = thread.get_heap();
        let mutator = &thread.context.mutator;
        // SAFETY: the shape is that of an array of `T`, and `bytes` holds exactly `length` elements.
        let array =
            unsafe { heap.allocate_array_from_bytes(&*thread, mutator, definition.shape, length, bytes)? };
        Ok(Self(thread.store.create_handle(array)))
    }

    /// Returns the referenced object, if it is an array of `T` that has `count` elements from index `start`.
    fn get_checked_array<T: Number>(
        &self,
        thread: &MutatorThread,
        start: usize,
        count: usize,
    ) -> Result<Object> {
        let array = self.0.get_object(thread)?;
        check_element_type::<T>(thread.get_type_definition(array))?;
        let is_in_bounds =
            start.checked_add(count).is_some_and(|end| end <= array.load_header().get_array_length());
        if is_in_bounds { Ok(array) } else { Err(Trap::ArrayOutOfBounds.into()) }
    }

    /// Fills `destination` with the array's elements from index `start`. Fails if the object is not an array
    /// of `T`, or if the range is out of bounds.
    pub fn read<T: Number>(
        &self,
        mut store: impl AsContextMut,
        start: usize,
        destination: &mut [T],
    ) -> Result<()> {
        let thread = store.as_context_mut().thread.enter_running_state();
        let array = self.get_checked_array::<T>(&thread, start, destination.len())?;
        let bytes = bytemuck::cast_slice_mut(destination);
        // SAFETY: `get_checked_array` has checked the element type and the range.
        unsafe { thread.get_heap().read_array(&*thread, &thread.context.mutator, array, start, bytes) };
        Ok(())
    }

    /// Copies `source` into the array from index `start`. Fails if the object is not a mutable array of `T`,
    /// or if the range is out of bounds.
    pub fn write<T: Number>(&self, mut store: impl AsContextMut, start: usize, source: &[T]) -> Result<()> {
        let thread = store.as_context_mut().thread.enter_running_state();
        let array = self.get_checked_array::<T>(&thread, start, source.len())?;
        if !thread.get_type_definition(array).fields[0].mutable {
            return Err(Error::from_misuse("the array is immutable"));
        }
        let bytes = bytemuck::cast_slice(source);
        // SAFETY: `get_checked_array` has checked the element type and the range.
        unsafe { thread.get_heap().write_array(&*thread, &thread.context.mutator, array, start, bytes) };
        Ok(())
    }

    /// Returns a copy of all the array's elements. Fails if the object is not an array of `T`.
    pub fn to_vec<T: Number>(&self, mut store: impl AsContextMut) -> Result<Vec<T>> {
        let mut elements = vec![T::zeroed(); self.len(&mut store)?];
        self.read(store, 0, &mut elements)?;
        Ok(elements)
    }
}
