//! An instance, with its code, memories, tables and globals.

pub(crate) mod class_table;
mod code_installation;
mod const_eval;
pub(crate) mod global;
pub(crate) mod huge_pages;
mod initialization;
pub(crate) mod memory;
pub(crate) mod table;

use crate::vm::calls::entry::CallArguments;
use crate::vm::error::Result;
use crate::vm::module::ModuleData;
use class_table::ClassTable;
use global::GlobalData;
use memory::MemoryData;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use stillpoint_gc::RootSlot;
use stillpoint_jit::abi::{FuncRecord, Trap};
use stillpoint_jit::module::TagType;
use stillpoint_jit::{InstalledCode, InstanceCode};
use table::{ElementArray, TableData};

/// A host function. It reads its arguments from the [`CallArguments`], and writes its results to them.
pub(crate) type HostFunction = Box<dyn Fn(CallArguments, &InstanceData) -> Result<()> + Send + Sync>;

/// An instance of a module. Each list is indexed like the corresponding index space of the module.
pub(crate) struct InstanceData {
    /// The address of each function's function record. That is in `function_records`, or in the other
    /// instance from which the function is imported.
    pub function_addresses: Vec<usize>,
    pub function_records: Box<[FuncRecord]>,
    /// For each imported function, its implementation if it is a host function.
    pub host_functions: Vec<Option<HostFunction>>,
    pub tables: Vec<Arc<TableData>>,
    pub memories: Vec<Arc<MemoryData>>,
    pub globals: Vec<Arc<GlobalData>>,
    /// If the module has thousands of reference globals, the array that holds those that are neither imported nor
    /// exported, instead of their entries in `globals`. It is in the heap, so a pause need not scan each
    /// value as a root.
    pub heap_globals: ElementArray,
    pub class_table: ClassTable,
    pub tags: Vec<Arc<TagType>>,
    pub element_segments: Vec<ElementArray>,
    pub dropped_data_segments: Vec<AtomicBool>,
    /// The root slots of the tables and globals that are not imported, and of the class table.
    pub defined_roots: Vec<RootSlot>,
    /// The instance's own linked copy of the module's machine code. It is set before the instance runs.
    pub code: OnceLock<Mutex<InstanceCode>>,
    pub module: Arc<ModuleData>,
}

impl InstanceData {
    /// # Safety
    /// `address` must be that of an instance that outlives the result.
    #[inline]
    pub unsafe fn from_address<'a>(address: usize) -> &'a Self {
        // SAFETY: by the caller's contract, `address` points to a live instance.
        unsafe { &*(address as *const Self) }
    }

    #[inline]
    pub fn from_function(function: &FuncRecord) -> &Self {
        // SAFETY: `owner` is the address of the instance that contains `function`.
        unsafe { Self::from_address(function.owner) }
    }

    pub fn from_code(code: &InstalledCode) -> &Self {
        // SAFETY: `owner` is the address of the instance that contains `code`.
        unsafe { Self::from_address(code.owner) }
    }

    #[inline]
    pub fn get_host_function(&self, index: u32) -> Option<&HostFunction> {
        self.host_functions.get(index as usize)?.as_ref()
    }

    /// Returns whether the tag at `tag_address` is one that this instance defines or imports.
    pub fn has_tag(&self, tag_address: usize) -> bool {
        self.tags.iter().any(|tag| Arc::as_ptr(tag).addr() == tag_address)
    }

    /// Appends this instance's roots to `roots`, and releases the arrays of dropped element segments. The
    /// world must be stopped.
    pub fn report_roots(&self, roots: &mut Vec<RootSlot>) {
        roots.extend(&self.defined_roots);
        for segment in self.element_segments.iter().chain([&self.heap_globals]) {
            if segment.get_size() == 0 {
                // Dropping a segment only sets its size to zero. Clearing the array here is safe, because no
                // thread stops between its bounds check of a segment and its load of the array.
                segment.0.elements.store(0, Ordering::Relaxed);
            } else {
                roots.push(segment.get_root_slot());
            }
        }
    }

    /// Returns the `byte_count` bytes at `offset` in a data segment. A dropped segment is empty.
    pub fn get_data_segment(
        &self,
        segment_index: usize,
        offset: usize,
        byte_count: usize,
    ) -> Result<&[u8], Trap> {
        let module = &self.module.decoded;
        // Relaxed: the bytes are never freed, so a reader that races with a drop may see either state.
        let is_dropped = self.dropped_data_segments[segment_index].load(Ordering::Relaxed);
        let (_, byte_range) = &module.data_segments[segment_index];
        let bytes = if is_dropped { &[] } else { &module.bytes[byte_range.clone()] };
        bytes.get(offset..).and_then(|suffix| suffix.get(..byte_count)).ok_or(Trap::MemoryOutOfBounds)
    }

    pub fn drop_data_segment(&self, segment_index: usize) {
        self.dropped_data_segments[segment_index].store(true, Ordering::Relaxed);
    }
}
