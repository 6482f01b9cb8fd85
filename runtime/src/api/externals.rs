//! The host's handles to imports and exports: tables, memories, globals and tags.

use crate::api::error::{Error, ErrorKind, Result};
use crate::api::func::Func;
use crate::api::store::AsContextMut;
use crate::api::values::Val;
use crate::vm::instance::global::GlobalData;
use crate::vm::instance::memory::MemoryData;
use crate::vm::instance::table::TableData;
use crate::vm::store::handles::StoreId;
use crate::vm::threads::mutator::{MutatorThread, RunningThread};
use std::sync::Arc;
use stillpoint_jit::abi::WASM_PAGE_BYTES;
use stillpoint_jit::module::TagType;
use stillpoint_jit::types::ValType;

/// An item that an instance can import or export.
#[derive(Clone)]
pub enum Extern {
    /// A function.
    Func(Func),
    /// A table.
    Table(Table),
    /// A linear memory.
    Memory(Memory),
    /// A global.
    Global(Global),
    /// An exception tag.
    Tag(Tag),
}

impl Extern {
    /// Returns the function, or `None` if this is another kind of item.
    pub fn into_func(self) -> Option<Func> {
        if let Self::Func(function) = self { Some(function) } else { None }
    }

    /// Returns the table, or `None` if this is another kind of item.
    pub fn into_table(self) -> Option<Table> {
        if let Self::Table(table) = self { Some(table) } else { None }
    }

    /// Returns the memory, or `None` if this is another kind of item.
    pub fn into_memory(self) -> Option<Memory> {
        if let Self::Memory(memory) = self { Some(memory) } else { None }
    }

    /// Returns the global, or `None` if this is another kind of item.
    pub fn into_global(self) -> Option<Global> {
        if let Self::Global(global) = self { Some(global) } else { None }
    }
}

/// Makes `thread` leave its safe region until the result is dropped, so that it can access objects. Fails
/// unless `store_id` identifies the thread's store.
fn enter_owning_store<'a>(thread: &'a MutatorThread, store_id: &StoreId) -> Result<RunningThread<'a>> {
    thread.store.check_ownership(store_id)?;
    Ok(thread.enter_running_state())
}

/// An exception tag.
#[derive(Clone)]
pub struct Tag {
    pub(crate) data: Arc<TagType>,
    pub(crate) store_id: StoreId,
}

/// A linear memory. It holds no references, so any store and any thread may use it. Other threads
/// may write to it at any time, so its contents can be copied but not borrowed.
#[derive(Clone)]
pub struct Memory(pub(crate) Arc<MemoryData>);

impl Memory {
    /// Returns the memory's size in pages of 64 KiB.
    pub fn size(&self) -> u64 {
        self.data_size() / WASM_PAGE_BYTES
    }

    /// Returns the memory's size in bytes.
    pub fn data_size(&self) -> u64 {
        self.0.get_size_bytes()
    }

    /// Grows the memory by `page_count` pages, and returns its previous size in pages.
    pub fn grow(&self, page_count: u64) -> Result<u64> {
        self.0
            .grow(page_count)
            .ok_or_else(|| ErrorKind::Limit(format!("the memory cannot grow by {page_count} pages")).into())
    }

    /// Fills `destination` with the bytes at `offset`. Fails if the range is out of bounds.
    pub fn read(&self, offset: u64, destination: &mut [u8]) -> Result<()> {
        Ok(self.0.read_bytes(offset, destination)?)
    }

    /// Copies `source` into the memory at `offset`. Fails if the range is out of bounds.
    pub fn write(&self, offset: u64, source: &[u8]) -> Result<()> {
        Ok(self.0.write_bytes(offset, source)?)
    }
}

/// A global variable. It can be used only with the store that owns it.
#[derive(Clone)]
pub struct Global {
    pub(crate) data: Arc<GlobalData>,
    pub(crate) store_id: StoreId,
}

impl Global {
    /// Returns the global's value.
    pub fn get(&self, mut store: impl AsContextMut) -> Result<Val> {
        let thread = enter_owning_store(store.as_context_mut().thread, &self.store_id)?;
        Ok(Val::lift_from_bits(&thread, self.data.ty.value_type, self.data.get()))
    }

    /// Sets the global to `value`. Fails if the global is immutable, or if `value` has the wrong type.
    pub fn set(&self, mut store: impl AsContextMut, value: &Val) -> Result<()> {
        let thread = enter_owning_store(store.as_context_mut().thread, &self.store_id)?;
        if !self.data.ty.mutable {
            return Err(Error::from_misuse("the global is immutable"));
        }
        self.data.set(value.lower_to_bits(&thread, self.data.ty.value_type)?);
        Ok(())
    }
}

/// A table of references. It can be used only with the store that owns it.
#[derive(Clone)]
pub struct Table {
    pub(crate) data: Arc<TableData>,
    pub(crate) store_id: StoreId,
}

impl Table {
    fn get_element_type(&self) -> ValType {
        ValType::Ref(self.data.get_current_type().element)
    }

    /// Returns the number of elements.
    pub fn size(&self) -> u64 {
        self.data.elements.get_size()
    }

    /// Returns the element at `index`. Fails if `index` is out of bounds.
    pub fn get(&self, mut store: impl AsContextMut, index: u64) -> Result<Val> {
        let thread = enter_owning_store(store.as_context_mut().thread, &self.store_id)?;
        let (array, index) = self.data.elements.get_checked_range(index, 1)?;
        let element_type = self.get_element_type();
        let (_, bits) = thread.read_member(array, index);
        Ok(Val::lift_from_bits(&thread, element_type, bits))
    }

    /// Sets the element at `index` to `value`. Fails if `index` is out of bounds, or if `value` has the wrong type.
    pub fn set(&self, mut store: impl AsContextMut, index: u64, value: &Val) -> Result<()> {
        let thread = enter_owning_store(store.as_context_mut().thread, &self.store_id)?;
        let (array, index) = self.data.elements.get_checked_range(index, 1)?;
        let bits = value.lower_to_bits(&thread, self.get_element_type())?;
        // SAFETY: `lower_to_bits` has checked the type, and a table's array is in the heap.
        unsafe { thread.write_member(array, index, bits) };
        Ok(())
    }

    /// Appends `count` copies of `value`, and returns the previous number of elements.
    pub fn grow(&self, mut store: impl AsContextMut, count: u64, value: &Val) -> Result<u64> {
        let thread = enter_owning_store(store.as_context_mut().thread, &self.store_id)?;
        let bits = value.lower_to_bits(&thread, self.get_element_type())?;
        // SAFETY: the thread is running, and `lower_to_bits` has checked the type.
        let previous_size = unsafe { self.data.grow(&thread, count, bits as usize) }?;
        Ok(previous_size)
    }
}
