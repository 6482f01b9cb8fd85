//! The imports `stillpoint.spawn` and `stillpoint.join`, which [`crate::threads`] describes.

use crate::api::engine::Engine;
use crate::api::error::{Error, Result};
use crate::api::host_function::ImportDefinition;
use crate::api::linker::Linker;
use crate::api::module::Module;
use crate::api::store::{AsContextMut, Caller, Store};
use crate::api::values::Val;
use crate::sys::cpu_clock::CpuClock;
use crate::vm::store::SharedStore;
use crate::vm::store::host_drop::drop_ignoring_panic;
use crate::vm::threads::thread_group::ResultValue;
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use stillpoint_jit::PollKind;
use stillpoint_jit::abi::Trap;
use stillpoint_jit::module::{ExternKind, ValidatedModule};
use stillpoint_jit::types::{FuncType, ValType};

/// The module name under which `spawn` and `join` are imported.
const IMPORT_MODULE_NAME: &str = "stillpoint";
/// A handle that identifies no thread.
const INVALID_THREAD_HANDLE: i32 = -1;

/// Converts the `payload` of a spawned thread's panic to an error.
fn create_panic_error(payload: Box<dyn Any + Send>) -> Error {
    let message = payload.downcast_ref().copied().or(payload.downcast_ref().map(String::as_str));
    let error = Error::host(format!("a spawned thread panicked: {}", message.unwrap_or("no message")));
    drop_ignoring_panic(payload);
    error
}

/// Returns whether `module` imports `join` with a signature that has results.
fn imports_join_with_results(module: &ValidatedModule) -> bool {
    module.imports.iter().any(|(module_name, import)| {
        let is_join =
            module_name == IMPORT_MODULE_NAME && import.name == "join" && import.kind == ExternKind::Function;
        is_join && !module.get_function_signature(import.index).results.is_empty()
    })
}

/// Declares that `module` will be instantiated in `store`. If it imports `join` with results, it can then get
/// the results of threads that return before its instantiation. Fails if it belongs to another engine.
pub fn declare_module(mut store: impl AsContextMut, module: &Module) -> Result<()> {
    Ok(store.as_context_mut().thread.store.retain_module_types(&module.0)?)
}

/// Converts a thread's `results` to the values that are retained until it is joined. If they include an
/// object, and no module of `store` imports `join` with results, they are dropped instead: nothing could
/// retrieve the object, yet it would be a root for the lifetime of `store`.
fn retain_joinable_results(store: &SharedStore, results: Vec<Val>) -> Vec<ResultValue> {
    let has_object = results.iter().any(|value| matches!(value, Val::Ref(_)));
    if has_object && !store.roots.list_modules().iter().any(|module| imports_join_with_results(module)) {
        return Vec::new();
    }
    results.into_iter().map(|value| Box::new(value) as ResultValue).collect()
}

/// Starts a thread that calls the function `args[0]` with `args[1]`, and returns the thread's handle.
fn spawn_thread<T: Clone + Send + 'static>(caller: &Caller<T>, args: &[Val]) -> Result<i32> {
    let Val::Func(function) = args[0].clone() else { return Err(Trap::NullFunction.into()) };
    let shared_store = caller.thread.store.clone();
    let argument = args[1].clone();
    // Without polls, other threads cannot be stopped while a table is reallocated, so the tables allocate
    // spare capacity before the first spawn.
    let has_polls = shared_store.engine.runtime().options.poll != PollKind::None;
    if !has_polls && !shared_store.thread_group.has_spawned_threads() {
        let running_thread = caller.thread.enter_running_state();
        for table in &shared_store.roots.list_tables() {
            table.prepare_for_sharing(&running_thread);
        }
    }
    let mut store = Store::new_for_spawned_thread(shared_store.clone(), caller.data.clone())?;
    // An interrupt that arrived before the new thread was added to the store's thread group did not reach the
    // new thread, so the spawning thread checks for one.
    caller.thread.check_interrupt()?;
    let handle = caller.thread.store.thread_group.start_thread(move |handle| {
        // Without polls, `ThreadResponseTimeout` reads this clock to bound a wait for this thread.
        store.as_context_mut().thread.cpu_clock.get_or_init(CpuClock::for_current_thread);
        let engine = Engine::from_handle(&shared_store.engine);
        // `run_timed_as_mutator` adds the call's CPU time to the engine's statistics.
        let call_function = || engine.run_timed_as_mutator(|| function.call(&mut store, &[argument]));
        let call_result = catch_unwind(AssertUnwindSafe(call_function))
            .unwrap_or_else(|payload| Err(create_panic_error(payload)));
        let results = match call_result {
            Ok(results) => Some(retain_joinable_results(&shared_store, results)),
            Err(error) => {
                let thread = store.as_context_mut().thread;
                drop_ignoring_panic(shared_store.thread_group.record_thread_error(thread, error.into()));
                None
            }
        };
        drop_ignoring_panic(store);
        shared_store.thread_group.finish_thread(handle, results);
    })?;
    Ok(handle)
}

fn is_handle_type(ty: ValType) -> bool {
    matches!(ty, ValType::I32 | ValType::I64)
}

fn is_spawn_signature(ty: &FuncType) -> bool {
    matches!(ty.params[..], [ValType::Ref(_), ValType::Ref(_)])
        && matches!(ty.results[..], [handle_type] if is_handle_type(handle_type))
}

fn is_join_signature(ty: &FuncType) -> bool {
    matches!(ty.params[..], [handle_type] if is_handle_type(handle_type))
}

/// Implements `stillpoint.spawn`, imported with the signature `ty`.
fn run_spawn<T: Clone + Send + 'static>(caller: Caller<T>, ty: &FuncType, args: &[Val]) -> Result<Vec<Val>> {
    let handle = spawn_thread(&caller, args)?;
    let result = if ty.results[0] == ValType::I32 { Val::I32(handle) } else { Val::I64(handle.into()) };
    Ok(vec![result])
}

/// Implements `stillpoint.join`, imported with the signature `ty`.
fn run_join<T>(caller: Caller<T>, ty: &FuncType, args: &[Val]) -> Result<Vec<Val>> {
    let handle = match args[0] {
        Val::I32(handle) => handle,
        Val::I64(handle) => handle.try_into().unwrap_or(INVALID_THREAD_HANDLE),
        _ => unreachable!("`is_join_signature` has checked the parameter type"),
    };
    let results = caller.thread.store.thread_group.join_thread(caller.thread, handle)?;
    if ty.results.is_empty() {
        return Ok(Vec::new());
    }
    if results.is_empty() {
        return Err(Error::from_misuse(format!(
            "thread {handle} has no results, or returned an object before this module was instantiated; \
             see `threads::declare_module`"
        )));
    }
    let into_val = |value: ResultValue| *value.downcast().expect("`spawn` stores each result as a `Val`");
    Ok(results.into_iter().map(into_val).collect())
}

/// Defines `stillpoint.spawn` and `stillpoint.join` in `linker`. Each spawned thread gets a clone of the
/// store's host data.
pub fn add_to_linker<T: Clone + Send + 'static>(linker: &mut Linker<T>) {
    let spawn_definition = ImportDefinition::from_dynamic_closure(is_spawn_signature, run_spawn::<T>);
    linker.insert_definition(IMPORT_MODULE_NAME, "spawn", spawn_definition);
    let join_definition = ImportDefinition::from_dynamic_closure(is_join_signature, run_join::<T>);
    linker.insert_definition(IMPORT_MODULE_NAME, "join", join_definition);
}
