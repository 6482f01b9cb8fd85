//! The types of imports, and the host's constructors for memories, tables and globals of those types.

use crate::api::engine::Engine;
use crate::api::error::{Error, Result};
use crate::api::externals::{Global, Memory, Table};
use crate::api::module::Module;
use crate::api::store::AsContextMut;
use crate::api::values::Val;
use crate::vm::instance::global::GlobalData;
use crate::vm::instance::memory::MemoryData;
use crate::vm::instance::table::TableData;
use std::sync::Arc;
use stillpoint_jit::module::{self as decoded, ExternEntity, ExternKind, Limits};
use stillpoint_jit::types::{FuncType, HeapType, RefType, ValType};

/// One of a module's imports.
#[derive(Clone)]
pub struct Import {
    /// The name of the module that provides the import.
    pub module: String,
    /// The name of the import within that module.
    pub name: String,
    /// The type that the definition must match.
    pub ty: ExternType,
}

/// The type of an import.
#[derive(Clone)]
pub enum ExternType {
    /// A function.
    Func(FuncType),
    /// A table.
    Table(TableType),
    /// A linear memory, whose limits are in pages.
    Memory(Limits),
    /// A global.
    Global(GlobalType),
    /// An exception tag, whose parameters are its payload.
    Tag(FuncType),
}

/// The type of a table.
#[derive(Clone)]
pub struct TableType {
    ty: decoded::TableType,
    /// Keeps the types that `ty` refers to in the engine's type registry, where a type stays only while a
    /// module that defines it is alive.
    defining_module: Module,
}

/// The type of a global.
#[derive(Clone)]
pub struct GlobalType {
    ty: decoded::GlobalType,
    /// Keeps the type that `ty` refers to registered. `None` if the host created this type.
    defining_module: Option<Module>,
}

/// Fails if `ty` refers to a type that a module defines.
fn check_abstract_type(ty: ValType) -> Result<()> {
    match ty {
        ValType::Ref(RefType { heap: HeapType::Concrete(_), .. }) => {
            Err(Error::from_misuse("a type that a module defines must come from `Module::imports`"))
        }
        _ => Ok(()),
    }
}

impl Module {
    /// Returns the module's imports, in declaration order.
    pub fn imports(&self) -> impl Iterator<Item = Import> {
        self.0.decoded.imports.iter().map(move |(module_name, entity)| Import {
            module: module_name.clone(),
            name: entity.name.clone(),
            ty: self.get_extern_type(entity),
        })
    }

    fn get_extern_type(&self, entity: &ExternEntity) -> ExternType {
        let decoded = &self.0.decoded;
        let index = entity.index as usize;
        match entity.kind {
            ExternKind::Function => ExternType::Func(decoded.get_function_signature(entity.index).clone()),
            ExternKind::Table => {
                ExternType::Table(TableType { ty: decoded.tables[index].0, defining_module: self.clone() })
            }
            ExternKind::Memory => ExternType::Memory(decoded.memories[index]),
            ExternKind::Global => ExternType::Global(GlobalType {
                ty: decoded.globals[index].0,
                defining_module: Some(self.clone()),
            }),
            ExternKind::Tag => {
                let definition = decoded
                    .find_type_definition(decoded.tags[index].signature)
                    .expect("a module defines the signature of each of its tags");
                ExternType::Tag(definition.signature.clone())
            }
        }
    }
}

impl TableType {
    /// Creates the type of a table with `i32` indices, and with `minimum` to `maximum` elements. `element`
    /// must be an abstract type, such as `funcref`; other table types come from [`Module::imports`].
    pub fn new(engine: &Engine, element: RefType, minimum: u32, maximum: Option<u32>) -> Result<Self> {
        let element_type = ValType::Ref(element);
        check_abstract_type(element_type)?;
        // A table stores its elements in a heap array, and only a module can keep that array's type in the
        // type registry. So the table type is taken from a synthetic module that imports such a table.
        let maximum = maximum.map_or_default(|maximum| maximum.to_string());
        let source = format!(r#"(module (import "" "" (table {minimum} {maximum} {element_type})))"#);
        let defining_module = Module::new(engine, source)?;
        Ok(Self { ty: defining_module.0.decoded.tables[0].0, defining_module })
    }

    /// Returns the type of the table's elements.
    pub fn element(&self) -> RefType {
        self.ty.element
    }

    /// Returns the table's initial and maximum number of elements.
    pub fn limits(&self) -> Limits {
        self.ty.limits
    }
}

impl GlobalType {
    /// Creates the type of a global. `value_type` must be a numeric type or an abstract reference type; other
    /// global types come from [`Module::imports`].
    pub fn new(value_type: ValType, mutable: bool) -> Result<Self> {
        check_abstract_type(value_type)?;
        Ok(Self { ty: decoded::GlobalType { value_type, mutable }, defining_module: None })
    }

    /// Returns the type of the global's value.
    pub fn value(&self) -> ValType {
        self.ty.value_type
    }

    /// Returns whether the global is mutable.
    pub fn is_mutable(&self) -> bool {
        self.ty.mutable
    }
}

impl Memory {
    /// Creates a zero-filled linear memory, whose `limits` are in pages. It counts against the memory limit of
    /// `store`.
    pub fn new(mut store: impl AsContextMut, limits: Limits) -> Result<Self> {
        if let Some(maximum) = limits.maximum
            && maximum < limits.minimum
        {
            let minimum = limits.minimum;
            let message =
                format!("the memory's minimum of {minimum} pages is above its maximum of {maximum}");
            return Err(Error::from_misuse(message));
        }
        Ok(Self(MemoryData::new(limits, &store.as_context_mut().thread.store)?))
    }
}

impl Table {
    /// Creates a table of type `ty` with every element set to `value`. It lives as long as `store`.
    pub fn new(mut store: impl AsContextMut, ty: &TableType, value: &Val) -> Result<Self> {
        let caller = store.as_context_mut();
        // The part of the store that all of its threads share.
        let shared_store = &caller.thread.store;
        shared_store.retain_module_types(&ty.defining_module.0)?;
        let data = Arc::new(TableData::new(ty.ty, shared_store)?);
        let table = Self { data, store_id: shared_store.id.clone() };
        shared_store.roots.host_tables.lock().push(table.data.clone());
        table.grow(caller, ty.ty.limits.minimum, value)?;
        Ok(table)
    }
}

impl Global {
    /// Creates a global of type `ty` that is initialized to `value`. It lives as long as `store`.
    pub fn new(mut store: impl AsContextMut, ty: &GlobalType, value: &Val) -> Result<Self> {
        let thread = store.as_context_mut().thread.enter_running_state();
        if let Some(module) = &ty.defining_module {
            thread.store.retain_module_types(&module.0)?;
        }
        let data = Arc::new(GlobalData::new(ty.ty, &thread.store)?);
        data.set(value.lower_to_bits(&thread, ty.ty.value_type)?);
        thread.store.roots.host_globals.lock().push(data.clone());
        Ok(Self { data, store_id: thread.store.id.clone() })
    }
}
