//! Function handles, and calls from the host into Wasm code.

use crate::api::error::{Error, Result};
use crate::api::store::{AsContextMut, Caller};
use crate::api::values::{Val, WasmList};
use crate::vm::calls::entry::CallArguments;
use crate::vm::calls::trampolines::ArgumentRegisters;
use crate::vm::engine::check_not_forked;
use crate::vm::store::SharedStore;
use crate::vm::store::handles::StoreId;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use stillpoint_jit::abi::{AbiRegisters, FuncRecord};
use stillpoint_jit::types::{FuncType, ValType};

/// A function. It can be called only with the store that owns it.
#[derive(Clone)]
pub struct Func {
    store_id: StoreId,
    /// The address of a [`FuncRecord`] in one of the store's instances.
    record_address: usize,
    ty: Arc<FuncType>,
}

impl fmt::Debug for Func {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Func{}", self.ty())
    }
}

/// Checks `values` against `types`, and writes them to the locations that `registers` assigns: the calling
/// convention's argument or result registers, and then the thread's buffer for the values that do not fit.
pub(crate) fn write_values(
    call: CallArguments,
    registers: AbiRegisters,
    types: &[ValType],
    values: &[Val],
) -> Result<()> {
    if values.len() != types.len() {
        return Err(Error::from_misuse(format!("expected {} values, found {}", types.len(), values.len())));
    }
    let mut assign_location = registers.create_location_assigner();
    for (&ty, value) in types.iter().zip(values) {
        let bits = value.lower_to_bits(call.thread, ty)?;
        call.write_value(assign_location(ty), bits);
    }
    Ok(())
}

/// Reads a value of each of `types` from the locations that `registers` assigns.
pub(crate) fn read_values(call: CallArguments, registers: AbiRegisters, types: &[ValType]) -> Vec<Val> {
    let mut assign_location = registers.create_location_assigner();
    let read_value = |&ty: &ValType| {
        let bits = call.read_value(assign_location(ty));
        Val::lift_from_bits(call.thread, ty, bits)
    };
    types.iter().map(read_value).collect()
}

impl Func {
    /// # Safety
    /// `record_address` must be the address of a [`FuncRecord`] in one of the instances of `store`.
    pub(crate) unsafe fn new(store: &SharedStore, record_address: usize) -> Self {
        // SAFETY: the caller guarantees that a record is at this address.
        let record = unsafe { &*(record_address as *const FuncRecord) };
        let ty = store.get_signature(record.ty);
        Self { store_id: store.id.clone(), record_address, ty }
    }

    /// Returns the function's record. Fails unless the function belongs to `store`. The caller must ensure
    /// that `store` still has a mutator thread attached.
    #[inline]
    pub(crate) fn get_record<'a>(&self, store: &'a SharedStore) -> Result<&'a FuncRecord> {
        store.check_ownership(&self.store_id)?;
        // SAFETY: a store retains its instances for as long as it has a thread.
        Ok(unsafe { &*(self.record_address as *const FuncRecord) })
    }

    /// Returns the function's parameter and result types.
    pub fn ty(&self) -> &FuncType {
        &self.ty
    }

    /// Calls the function. `write_arguments` must write arguments that match its type, or fail.
    #[inline(always)]
    fn call_with_marshaling<T, R>(
        &self,
        caller: Caller<T>,
        write_arguments: impl FnOnce(CallArguments) -> Result<()>,
        read_results: impl FnOnce(CallArguments) -> Result<R>,
    ) -> Result<R> {
        let record = self.get_record(&caller.thread.store)?;
        check_not_forked(caller.thread.process)?;
        let thread = caller.thread.enter_running_state();
        let registers = ArgumentRegisters::default();
        let call = CallArguments { thread: &thread, registers: &registers };
        write_arguments(call)?;
        let store_data = std::ptr::from_mut(caller.data).cast();
        // SAFETY: the thread is running (not in a safe region), `get_record` has checked the store,
        // `write_arguments` has checked the arguments, and `store_data` is that store's host data.
        if let Err(unwind_reason) = unsafe { call.call_function(record, store_data) } {
            return Err(thread.fail_call(unwind_reason).into());
        }
        let results = read_results(call);
        thread.end_call()?;
        results
    }

    /// Calls the function with `args`, and returns its results. Fails if `args` do not match its parameter
    /// types, or if it traps or throws an exception.
    pub fn call(&self, mut store: impl AsContextMut, args: &[Val]) -> Result<Vec<Val>> {
        let ty = self.ty();
        self.call_with_marshaling(
            store.as_context_mut(),
            |call| write_values(call, AbiRegisters::ARGUMENTS, &ty.params, args),
            |call| Ok(read_values(call, AbiRegisters::RESULTS, &ty.results)),
        )
    }

    /// Returns a statically typed handle, if the function takes `P` and returns `R`. The signature is checked
    /// once, which makes calls cheaper than [`Func::call`].
    pub fn typed<P: WasmList, R: WasmList>(&self) -> Result<TypedFunc<P, R>> {
        let ty = self.ty();
        if !(P::matches_types(&ty.params) && R::matches_types(&ty.results)) {
            let params = std::any::type_name::<P>();
            let results = std::any::type_name::<R>();
            return Err(Error::from_misuse(format!("the function is {ty}, not {params} -> {results}")));
        }
        Ok(TypedFunc { function: self.clone(), signature: PhantomData })
    }
}

/// A function that is known to take `P` and return `R`. [`Func::typed`] creates one.
pub struct TypedFunc<P, R> {
    function: Func,
    signature: PhantomData<fn(P) -> R>,
}

impl<P, R> Clone for TypedFunc<P, R> {
    fn clone(&self) -> Self {
        Self { function: self.function.clone(), signature: PhantomData }
    }
}

impl<P: WasmList, R: WasmList> TypedFunc<P, R> {
    /// Calls the function with `args`, and returns its results. Fails if a reference has the wrong type or
    /// store, or if the function traps or throws an exception.
    #[inline]
    pub fn call(&self, mut store: impl AsContextMut, args: P) -> Result<R> {
        self.function.call_with_marshaling(
            store.as_context_mut(),
            |call| args.write_values(call, AbiRegisters::ARGUMENTS, &self.function.ty.params),
            |call| R::read_values(call, AbiRegisters::RESULTS, &self.function.ty.results),
        )
    }

    /// Returns the untyped handle to the function.
    pub fn func(&self) -> &Func {
        &self.function
    }
}
