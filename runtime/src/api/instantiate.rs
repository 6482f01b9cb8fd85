//! Instantiation, in the specification's order: imports, globals, tables, segments, the start function.

use crate::api::error::{Error, ErrorKind, Result};
use crate::api::externals::Extern;
use crate::api::func::Func;
use crate::api::host_function::ImportDefinition;
use crate::api::instance::Instance;
use crate::api::module::Module;
use crate::api::store::Caller;
use crate::vm::engine::check_not_forked;
use crate::vm::instance::class_table::ClassTable;
use crate::vm::instance::global::GlobalData;
use crate::vm::instance::memory::MemoryData;
use crate::vm::instance::table::{ElementArray, TableData};
use crate::vm::instance::{HostFunction, InstanceData};
use crate::vm::store::SharedStore;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use stillpoint_gc::ObjectHeader;
use stillpoint_jit::abi::FuncRecord;
use stillpoint_jit::module::{ExternEntity, ExternKind, Limits, Module as DecodedModule, TagType};
use stillpoint_jit::types::{HeapType, TypeId, ValType};
use stillpoint_jit::{InstanceCode, PollKind};

enum ImportedFunction {
    /// The address of a [`FuncRecord`] in another instance of the same store.
    Record(usize),
    Host(HostFunction),
}

impl ImportedFunction {
    fn into_host_function(self) -> Option<HostFunction> {
        match self {
            Self::Record(_) => None,
            Self::Host(function) => Some(function),
        }
    }
}

/// The index spaces of an instance under construction. In each, the imports precede the definitions.
#[derive(Default)]
struct IndexSpaces {
    /// Contains only the imports.
    functions: Vec<ImportedFunction>,
    tables: Vec<Arc<TableData>>,
    memories: Vec<Arc<MemoryData>>,
    globals: Vec<Arc<GlobalData>>,
    tags: Vec<Arc<TagType>>,
}

/// Returns whether a table or a memory with the `actual` limits satisfies an import with the `expected` limits.
fn matches_limits(actual: Limits, expected: Limits) -> bool {
    let matches_maximum = match (actual.maximum, expected.maximum) {
        (_, None) => true,
        (None, Some(_)) => false,
        (Some(actual_maximum), Some(expected_maximum)) => actual_maximum <= expected_maximum,
    };
    matches_maximum
        && actual.minimum >= expected.minimum
        && actual.is_64_bit == expected.is_64_bit
        && actual.shared == expected.shared
}

impl IndexSpaces {
    /// Adds `definition` as the import `entity`, and returns whether it has the type that `module` declares.
    fn add_import(
        &mut self,
        module: &DecodedModule,
        store: &SharedStore,
        entity: &ExternEntity,
        definition: ImportDefinition,
    ) -> Result<bool> {
        let types = store.get_type_registry();
        let index = entity.index as usize;
        let item = match definition {
            ImportDefinition::Extern(item) => item,
            ImportDefinition::Host { .. } if entity.kind != ExternKind::Function => return Ok(false),
            ImportDefinition::Host { accepts_signature, create_function } => {
                let signature = &types[module.functions[index].0].signature;
                self.functions.push(ImportedFunction::Host(create_function(signature)));
                return Ok(accepts_signature(signature));
            }
        };
        Ok(match (entity.kind, item) {
            (ExternKind::Function, Extern::Func(function)) => {
                let record = function.get_record(store)?;
                let expected = module.functions[index].0;
                self.functions.push(ImportedFunction::Record(std::ptr::from_ref(record) as usize));
                types.is_heap_subtype(HeapType::Concrete(record.ty), HeapType::Concrete(expected))
            }
            (ExternKind::Table, Extern::Table(table)) => {
                store.check_ownership(&table.store_id)?;
                let actual = table.data.get_current_type();
                let expected = module.tables[index].0;
                self.tables.push(table.data);
                actual.element == expected.element && matches_limits(actual.limits, expected.limits)
            }
            (ExternKind::Memory, Extern::Memory(memory)) => {
                // A memory from another engine may reserve less address space than this engine's code
                // assumes.
                memory.0.check_addressable_bytes(store.engine.runtime().options.max_memory_bytes)?;
                self.memories.push(memory.0.clone());
                matches_limits(memory.0.get_current_limits(), module.memories[index])
            }
            (ExternKind::Global, Extern::Global(global)) => {
                store.check_ownership(&global.store_id)?;
                let actual = global.data.ty;
                let expected = module.globals[index].0;
                self.globals.push(global.data);
                // A mutable global is invariant in its value type, and an immutable one is covariant.
                let matches_value_type = if expected.mutable {
                    actual.value_type == expected.value_type
                } else {
                    types.is_subtype(actual.value_type, expected.value_type)
                };
                actual.mutable == expected.mutable && matches_value_type
            }
            (ExternKind::Tag, Extern::Tag(tag)) => {
                store.check_ownership(&tag.store_id)?;
                self.tags.push(tag.data.clone());
                tag.data.signature == module.tags[index].signature
            }
            _ => false,
        })
    }
}

/// Creates the error for the import `entity` from `module_name`, whose definition has the wrong type.
fn create_import_type_error(
    module: &DecodedModule,
    store: &SharedStore,
    module_name: &str,
    entity: &ExternEntity,
) -> Error {
    let ExternEntity { kind, name, .. } = entity;
    let expected = if *kind == ExternKind::Function {
        let type_id = module.functions[entity.index as usize].0;
        format!("{kind} {}", store.get_type_registry()[type_id].signature)
    } else {
        kind.to_string()
    };
    let message = format!(
        "incompatible import type: `{module_name}.{name}` is not the {expected} that the module expects"
    );
    ErrorKind::Link(message).into()
}

/// Instantiates `module`. `imports` has one definition for each of its imports, in order.
pub(crate) fn instantiate_module<T>(
    mut caller: Caller<T>,
    module: &Module,
    imports: Vec<ImportDefinition>,
) -> Result<Instance> {
    let thread = caller.thread;
    let store = &thread.store;
    let decoded = &module.0.decoded;
    debug_assert_eq!(imports.len(), decoded.imports.len());
    if !std::ptr::eq(module.engine().runtime(), thread.get_runtime()) {
        return Err(Error::from_misuse("the module belongs to another engine"));
    }
    check_not_forked(thread.process)?;
    let mut spaces = IndexSpaces::default();
    for ((module_name, entity), definition) in decoded.imports.iter().zip(imports) {
        if !spaces.add_import(decoded, store, entity, definition)? {
            return Err(create_import_type_error(decoded, store, module_name, entity));
        }
    }
    let instance = allocate_instance(module, spaces, store)?;
    // The store retains the instance even if initialization fails: a table may already hold its functions.
    store.roots.instances.lock().push(instance.clone());
    instance.run_initializers(&thread.enter_running_state())?;
    if let Some(start_index) = decoded.start_function {
        // SAFETY: the new instance defines the function, or imported it from the same store.
        let start_function = unsafe { Func::new(store, instance.function_addresses[start_index as usize]) };
        // A start function that succeeds is not counted as a call, so an `InterruptHandle` that targets the
        // store's next call still targets the host's next call after instantiation.
        thread.call_counter.run_start_function(|| start_function.call(&mut caller, &[]))?;
    }
    thread.get_heap().check_not_corrupt()?;
    Ok(Instance::new(store, &instance))
}

/// Allocates the parts of an instance that are outside the GC heap. `spaces` contains its imports.
fn allocate_instance(
    module: &Module,
    mut spaces: IndexSpaces,
    store: &SharedStore,
) -> Result<Arc<InstanceData>> {
    let decoded = &module.0.decoded;
    // The root slots of the tables and globals that the instance defines rather than imports.
    let mut defined_roots = Vec::new();
    for (ty, _) in &decoded.tables[spaces.tables.len()..] {
        let table = spaces.tables.push_mut(Arc::new(TableData::new(*ty, store)?));
        defined_roots.push(table.elements.get_root_slot());
    }
    // Without polls, other threads cannot be stopped while a table's array is replaced. So each table that a
    // `table.grow` names allocates spare capacity before a second thread starts.
    if module.engine().runtime().options.poll == PollKind::None {
        for index in decoded.find_grown_tables() {
            spaces.tables[index as usize].enable_preallocation();
        }
    }
    for &limits in &decoded.memories[spaces.memories.len()..] {
        spaces.memories.push(MemoryData::new(limits, store)?);
    }
    for ((ty, _), index) in decoded.globals.iter().zip(0..).skip(spaces.globals.len()) {
        let global = spaces.globals.push_mut(Arc::new(GlobalData::new(*ty, store)?));
        // A module with very many reference globals keeps most of them in one heap array, `heap_globals`.
        // Such a global needs no root slot of its own.
        if let Some(root_slot) = global.get_root_slot()
            && decoded.find_heap_global_index(index).is_none()
        {
            defined_roots.push(root_slot);
        }
    }
    let class_table = ClassTable::new(decoded);
    defined_roots.extend(class_table.iter_root_slots(decoded));
    spaces.tags.extend(decoded.tags[spaces.tags.len()..].iter().map(|&tag| Arc::new(tag)));

    let instance = Arc::new_cyclic(|weak_instance| {
        let function_records = create_function_records(decoded, store, weak_instance.as_ptr() as usize);
        // A function that is imported from another instance keeps its record in that instance.
        let get_address = |(index, record): (usize, &FuncRecord)| match spaces.functions.get(index) {
            Some(&ImportedFunction::Record(imported_address)) => imported_address,
            _ => std::ptr::from_ref(record) as usize,
        };
        InstanceData {
            function_addresses: function_records.iter().enumerate().map(get_address).collect(),
            function_records,
            host_functions: spaces.functions.into_iter().map(ImportedFunction::into_host_function).collect(),
            tables: spaces.tables,
            memories: spaces.memories,
            globals: spaces.globals,
            heap_globals: ElementArray::default(),
            class_table,
            tags: spaces.tags,
            element_segments: decoded.element_segments.iter().map(|_| ElementArray::default()).collect(),
            dropped_data_segments: decoded.data_segments.iter().map(|_| AtomicBool::new(false)).collect(),
            defined_roots,
            code: OnceLock::new(),
            module: module.0.clone(),
        }
    });
    initialize_instance_code(module, &instance)?;
    Ok(instance)
}

/// Creates a record for each function of `module`, for the instance at `instance_address`.
/// [`initialize_instance_code`] sets the code addresses.
fn create_function_records(
    module: &DecodedModule,
    store: &SharedStore,
    instance_address: usize,
) -> Box<[FuncRecord]> {
    let types = store.get_type_registry();
    let create_record = |(&(ty, _), function_index): (&(TypeId, _), u32)| FuncRecord {
        // The header lets a cast test a function like an object. Its array length is 0.
        header: ObjectHeader::new(types[ty].shape, 0).to_bits(),
        code_address: AtomicUsize::new(0),
        ty,
        function_index,
        owner: instance_address,
    };
    module.functions.iter().zip(0..).map(create_record).collect()
}

/// Creates the [`InstanceCode`] of `instance`, and points each function record at its uncompiled entry: a
/// stub that asks the runtime to run the function.
fn initialize_instance_code(module: &Module, instance: &Arc<InstanceData>) -> Result<()> {
    let runtime = module.engine().runtime();
    let uses_integer_register = |ty: &ValType| matches!(ty, ValType::I32 | ValType::I64 | ValType::Ref(_));
    // The entry stub of such a function enters the runtime through `Builtin::CallHost`, a variant of the
    // general `Builtin::Enter` for host functions that have no argument in a vector register.
    let is_host_function_with_integer_params = |function_index| {
        instance.get_host_function(function_index).is_some()
            && module
                .0
                .decoded
                .get_function_signature(function_index)
                .params
                .iter()
                .all(uses_integer_register)
    };
    // SAFETY: the store retains the records and the code until none of its threads is running.
    let code = unsafe {
        InstanceCode::new(
            runtime.compiler(),
            runtime.code_space.clone(),
            Arc::as_ptr(instance) as usize,
            &instance.function_addresses,
            is_host_function_with_integer_params,
        )?
    };
    for record in &instance.function_records {
        // Relaxed: no other thread can reach the instance yet.
        record.code_address.store(code.get_uncompiled_entry_address(record.function_index), Relaxed);
    }
    instance.code.get_or_init(|| Mutex::new(code));
    Ok(())
}
