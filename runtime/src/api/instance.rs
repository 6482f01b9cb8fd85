//! The host's handle to an instance, which gives access to its exports.

use crate::api::error::{Error, Result};
use crate::api::externals::{Extern, Global, Memory, Table, Tag};
use crate::api::func::{Func, TypedFunc};
use crate::api::values::WasmList;
use crate::vm::instance::InstanceData;
use crate::vm::instance::memory::MemoryData;
use crate::vm::store::SharedStore;
use std::sync::{Arc, Weak};
use stillpoint_jit::module::{ExternEntity, ExternKind};

/// Creates a handle to the item of `instance` whose kind and index `entity` gives. `instance` must belong to
/// `store`.
fn create_extern(instance: &InstanceData, store: &SharedStore, entity: &ExternEntity) -> Extern {
    let index = entity.index as usize;
    match entity.kind {
        ExternKind::Function => {
            // SAFETY: the instance defines the function, or imported it from the same store.
            let function = unsafe { Func::new(store, instance.function_addresses[index]) };
            Extern::Func(function)
        }
        ExternKind::Table => {
            Extern::Table(Table { store_id: store.id.clone(), data: instance.tables[index].clone() })
        }
        ExternKind::Memory => Extern::Memory(Memory(instance.memories[index].clone())),
        ExternKind::Global => {
            Extern::Global(Global { store_id: store.id.clone(), data: instance.globals[index].clone() })
        }
        ExternKind::Tag => {
            Extern::Tag(Tag { store_id: store.id.clone(), data: instance.tags[index].clone() })
        }
    }
}

/// Returns the export `name` of `instance`, which must belong to `store`.
pub(super) fn find_export(instance: &InstanceData, store: &SharedStore, name: &str) -> Option<Extern> {
    let export = instance.module.decoded.exports.iter().find(|export| export.name == name)?;
    Some(create_extern(instance, store, export))
}

/// An export. A memory is held weakly, so that an [`Instance`] retains nothing large after its store is dropped.
enum StoredExport {
    Memory(Weak<MemoryData>),
    Other(Extern),
}

impl StoredExport {
    fn to_extern(&self) -> Option<Extern> {
        match self {
            Self::Memory(memory) => Some(Extern::Memory(Memory(memory.upgrade()?))),
            Self::Other(item) => Some(item.clone()),
        }
    }
}

/// An instance of a module in a store. After the store is dropped, the instance exports a memory only while
/// another handle keeps that memory alive.
#[derive(Clone)]
pub struct Instance(Arc<[(String, StoredExport)]>);

impl Instance {
    pub(crate) fn new(store: &SharedStore, data: &InstanceData) -> Self {
        let to_stored_export = |entity| match create_extern(data, store, entity) {
            Extern::Memory(memory) => StoredExport::Memory(Arc::downgrade(&memory.0)),
            item => StoredExport::Other(item),
        };
        let exports = data.module.decoded.exports.iter();
        Self(exports.map(|export| (export.name.clone(), to_stored_export(export))).collect())
    }

    /// Returns every export with its name.
    pub fn exports(&self) -> impl Iterator<Item = (&str, Extern)> {
        self.0.iter().filter_map(|(name, export)| Some((name.as_str(), export.to_extern()?)))
    }

    /// Returns the export `name`, if there is one.
    pub fn get_export(&self, name: &str) -> Option<Extern> {
        let (_, export) = self.0.iter().find(|(export_name, _)| export_name == name)?;
        export.to_extern()
    }

    /// Returns the export `name`, if it is a function.
    pub fn get_func(&self, name: &str) -> Option<Func> {
        self.get_export(name)?.into_func()
    }

    /// Returns the export `name`. Fails unless it is a function that takes `P` and returns `R`.
    pub fn get_typed_func<P: WasmList, R: WasmList>(&self, name: &str) -> Result<TypedFunc<P, R>> {
        let Some(function) = self.get_func(name) else {
            return Err(Error::from_misuse(format!("the module exports no function `{name}`")));
        };
        function.typed()
    }

    /// Returns the export `name`, if it is a memory.
    pub fn get_memory(&self, name: &str) -> Option<Memory> {
        self.get_export(name)?.into_memory()
    }

    /// Returns the export `name`, if it is a global.
    pub fn get_global(&self, name: &str) -> Option<Global> {
        self.get_export(name)?.into_global()
    }

    /// Returns the export `name`, if it is a table.
    pub fn get_table(&self, name: &str) -> Option<Table> {
        self.get_export(name)?.into_table()
    }
}
