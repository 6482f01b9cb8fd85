//! The state that a store's threads share, and the store's roots. A *store* owns a set of instances, and the
//! host's handles to their objects.

pub(crate) mod handles;
pub(crate) mod host_data;
pub(crate) mod host_drop;
pub(crate) mod quota;

use crate::vm::engine::EngineHandle;
use crate::vm::error::{Result, VmError};
use crate::vm::instance::InstanceData;
use crate::vm::instance::global::GlobalData;
use crate::vm::instance::table::TableData;
use crate::vm::module::ModuleData;
use crate::vm::store::handles::{HandleTable, StoreId};
use crate::vm::store::host_data::HostDataTable;
use crate::vm::store::host_drop::drop_ignoring_panic;
use crate::vm::store::quota::ResourceQuota;
use crate::vm::threads::thread_group::ThreadGroup;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::io;
use std::sync::Arc;
use std::time::Instant;
use stillpoint_gc::RootSlot;
use stillpoint_jit::NearBox;
use stillpoint_jit::TypeRegistry;
use stillpoint_jit::module::ValidatedModule;
use stillpoint_jit::types::{FuncType, TypeId};

/// The parts of a store that a collection accesses.
#[derive(Default)]
pub(crate) struct StoreRoots {
    pub handles: HandleTable,
    pub instances: Mutex<Vec<Arc<InstanceData>>>,
    /// The host values behind the store's `externref`s.
    pub host_data: Arc<HostDataTable>,
    /// The globals and tables that the host has created.
    pub host_globals: Mutex<Vec<Arc<GlobalData>>>,
    pub host_tables: Mutex<Vec<Arc<TableData>>>,
    /// The modules whose types the host has used, keyed by address.
    retained_modules: Mutex<FxHashMap<usize, Arc<ValidatedModule>>>,
}

impl StoreRoots {
    /// Appends all of the store's roots to `roots`. The world must be stopped.
    pub fn report_roots(&self, roots: &mut Vec<RootSlot>) {
        self.report_host_roots(roots);
        for instance in self.instances.lock().iter() {
            instance.report_roots(roots);
        }
    }

    /// Appends the roots that belong to no instance.
    pub fn report_host_roots(&self, roots: &mut Vec<RootSlot>) {
        self.handles.report_roots(roots);
        roots.extend(self.host_globals.lock().iter().filter_map(|global| global.get_root_slot()));
        roots.extend(self.host_tables.lock().iter().map(|table| table.elements.get_root_slot()));
    }

    /// Returns every table of the store. An imported table is listed more than once.
    pub fn list_tables(&self) -> Vec<Arc<TableData>> {
        let mut tables = self.host_tables.lock().clone();
        tables.extend(self.instances.lock().iter().flat_map(|instance| &instance.tables).cloned());
        tables
    }

    /// Returns the modules that define the types of the store's objects.
    pub fn list_modules(&self) -> Vec<Arc<ValidatedModule>> {
        let mut modules: Vec<_> =
            self.instances.lock().iter().map(|instance| instance.module.decoded.clone()).collect();
        modules.extend(self.retained_modules.lock().values().cloned());
        modules
    }
}

/// The part of a store that its threads share. Heap objects may point to its instances' functions, which are
/// outside the heap. Objects never leave their store, so no live object has such a pointer once the store is
/// dropped.
pub(crate) struct SharedStore {
    pub id: StoreId,
    pub roots: Arc<StoreRoots>,
    pub thread_group: ThreadGroup,
    /// Copies of function types, which the host's function handles share. A handle may outlive the engine, so
    /// it cannot borrow from the type registry.
    signatures: Mutex<FxHashMap<TypeId, Arc<FuncType>>>,
    /// The limit on the total size of the store's linear memories, in bytes.
    pub memory_quota: Arc<ResourceQuota>,
    /// The limit on the total size of the store's tables, in elements.
    pub table_quota: Arc<ResourceQuota>,
    pub engine: EngineHandle,
}

impl SharedStore {
    pub fn new(engine: &EngineHandle) -> Self {
        let roots = Arc::<StoreRoots>::default();
        Self {
            id: roots.handles.store_id.clone(),
            roots,
            thread_group: ThreadGroup::default(),
            signatures: Mutex::default(),
            memory_quota: Arc::default(),
            table_quota: Arc::default(),
            engine: engine.clone(),
        }
    }

    #[inline]
    pub fn get_type_registry(&self) -> &TypeRegistry {
        // SAFETY: a store keeps alive every module whose types its objects and functions have.
        unsafe { self.engine.runtime().compiler().get_type_registry() }
    }

    /// Returns the signature of `ty`, which is the type of a function in one of the store's instances.
    pub fn get_signature(&self, ty: TypeId) -> Arc<FuncType> {
        let copy_signature = || Arc::new(self.get_type_registry()[ty].signature.clone());
        self.signatures.lock().entry(ty).or_insert_with(copy_signature).clone()
    }

    /// Moves `value` to memory that the engine's code can address relative to the instruction pointer.
    pub fn create_near_box<T>(&self, value: T) -> io::Result<NearBox<T>> {
        NearBox::new(&self.engine.runtime().code_space, value)
    }

    /// Keeps the types of `module` registered for as long as the store lives.
    pub fn retain_module_types(&self, module: &ModuleData) -> Result<()> {
        if !std::ptr::eq(module.engine.runtime(), self.engine.runtime()) {
            return Err(VmError::from_misuse("the type belongs to another engine"));
        }
        let module_address = Arc::as_ptr(&module.decoded) as usize;
        self.roots.retained_modules.lock().entry(module_address).or_insert_with(|| module.decoded.clone());
        Ok(())
    }

    /// Sets or clears the time at which the store's threads are interrupted.
    pub fn set_deadline(self: &Arc<Self>, deadline: Option<Instant>) -> io::Result<()> {
        self.replace_deadline(deadline);
        if let Some(deadline) = deadline {
            self.engine.runtime().deadline_timer.schedule_deadline(self, deadline)?;
        }
        Ok(())
    }

    fn replace_deadline(&self, deadline: Option<Instant>) {
        if let Some(previous_deadline) = self.thread_group.replace_deadline(deadline) {
            self.engine.runtime().deadline_timer.cancel_deadline(self, previous_deadline);
        }
    }

    /// Frees what the store owns. Its last thread calls this, in a safe region. This is not left to `Drop`,
    /// because an interrupting thread may hold the last reference to `self`.
    pub fn release_resources(&self) {
        self.id.mark_dropped();
        self.replace_deadline(None);
        self.thread_group.drop_pending_error();
        self.roots.host_data.drop_all_values();
        let instances = std::mem::take(&mut *self.roots.instances.lock());
        let unshared_instances = instances.into_iter().filter_map(Arc::into_inner);
        for host_function in unshared_instances.flat_map(|instance| instance.host_functions) {
            drop_ignoring_panic(host_function);
        }
    }
}
