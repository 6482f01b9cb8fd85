//! Host functions: adapters through which Wasm code calls Rust closures. The closures run in a safe region.

use crate::api::error::Result;
use crate::api::externals::Extern;
use crate::api::func::{read_values, write_values};
use crate::api::store::Caller;
use crate::api::values::sealed::ListMarshaling;
use crate::api::values::{Val, WasmList, WasmTy, for_each_arity};
use crate::vm::calls::entry::CallArguments;
use crate::vm::instance::{HostFunction, InstanceData};
use std::marker::PhantomData;
use std::sync::Arc;
use stillpoint_jit::abi::AbiRegisters;
use stillpoint_jit::types::FuncType;

/// A callback that receives the signature with which a module imports a host function.
type SignatureCallback<R> = Arc<dyn Fn(&FuncType) -> R + Send + Sync>;

/// The definition that a linker resolves an import to.
#[derive(Clone)]
pub(crate) enum ImportDefinition {
    Extern(Extern),
    /// A host function has no fixed signature. It gets the one that the importing module declares, if
    /// `accepts_signature` returns `true` for it. It can therefore take a module's own struct types without
    /// naming them.
    Host {
        accepts_signature: SignatureCallback<bool>,
        create_function: SignatureCallback<HostFunction>,
    },
}

/// The return type of a host function: a [`WasmList`], or a [`Result`] of one.
pub trait HostReturn {
    /// The values that are returned to Wasm code.
    type Values: WasmList;

    /// Returns the values, or the error that the call fails with.
    fn into_result(self) -> Result<Self::Values>;
}

impl<R: WasmList> HostReturn for R {
    type Values = R;

    #[inline]
    fn into_result(self) -> Result<R> {
        Ok(self)
    }
}

impl<R: WasmList> HostReturn for Result<R> {
    type Values = R;

    #[inline]
    fn into_result(self) -> Self {
        self
    }
}

/// A closure that can be a host function: it takes an optional [`Caller`], followed by up to ten [`WasmTy`]s.
/// `T` is the store's host data. `Params` only distinguishes the implementations: it is the tuple of the
/// parameter types, which starts with `PhantomData<T>` if the closure takes a caller.
pub trait IntoFunc<T, Params, Results>: Send + Sync + 'static {
    /// The arguments, as a tuple.
    type Args: WasmList;

    /// Calls the closure with `args`, and with `caller` if it takes one.
    fn invoke(&self, caller: Caller<T>, args: Self::Args) -> Results;
}

macro_rules! impl_into_func {
    ($($name:ident $value:ident $index:tt)*) => {
        impl<T, Body, $($name: WasmTy,)* R> IntoFunc<T, ($($name,)*), R> for Body
        where
            Body: Fn($($name),*) -> R + Send + Sync + 'static,
        {
            type Args = ($($name,)*);

            #[inline]
            fn invoke(&self, _: Caller<T>, ($($value,)*): Self::Args) -> R {
                self($($value),*)
            }
        }

        impl<T, Body, $($name: WasmTy,)* R> IntoFunc<T, (PhantomData<T>, $($name,)*), R> for Body
        where
            Body: Fn(Caller<T>, $($name),*) -> R + Send + Sync + 'static,
        {
            type Args = ($($name,)*);

            #[inline]
            fn invoke(&self, caller: Caller<T>, ($($value,)*): Self::Args) -> R {
                self(caller, $($value),*)
            }
        }
    };
}

for_each_arity!(impl_into_func);

/// Runs `body` in a safe region, with a [`Caller`] that borrows the store. `instance` is the instance that
/// imported the host function.
#[inline]
fn run_host_callback<T, R>(
    call: CallArguments,
    instance: &InstanceData,
    body: impl FnOnce(Caller<T>) -> R,
) -> R {
    let thread = call.thread;
    // SAFETY: a `Linker<T>` instantiates only into stores of `T`, so `store_data` points to a `T`. The
    // enclosing call into Wasm code holds the exclusive borrow of that data.
    let data = unsafe { &mut *thread.store_data.get().cast::<T>() };
    let _safe_region = thread.enter_safe_region();
    // Runs the destructors of the host's `externref` values whose objects a collection has found dead.
    thread.store.roots.host_data.drop_dead_values();
    body(Caller { thread, data, instance: Some(instance), not_sync_marker: PhantomData })
}

impl ImportDefinition {
    /// Defines a host function that accepts any signature which matches the Rust types of `body`.
    pub(crate) fn from_typed_closure<T: 'static, Params, R: HostReturn, F: IntoFunc<T, Params, R>>(
        body: F,
    ) -> Self {
        let body = Arc::new(body);
        let create_function = move |ty: &FuncType| -> HostFunction {
            let body = body.clone();
            let ty = ty.clone();
            Box::new(move |call, instance| {
                let args = F::Args::read_values(call, AbiRegisters::ARGUMENTS, &ty.params)?;
                let results =
                    run_host_callback(call, instance, |caller| body.invoke(caller, args).into_result())?;
                Ok(results.write_values(call, AbiRegisters::RESULTS, &ty.results)?)
            })
        };
        let accepts_signature =
            |ty: &FuncType| F::Args::matches_types(&ty.params) && R::Values::matches_types(&ty.results);
        Self::Host {
            accepts_signature: Arc::new(accepts_signature),
            create_function: Arc::new(create_function),
        }
    }

    /// Defines a host function over [`Val`]s. `body` also receives the signature that it was imported with.
    pub(crate) fn from_dynamic_closure<T: 'static>(
        accepts_signature: impl Fn(&FuncType) -> bool + Send + Sync + 'static,
        body: impl Fn(Caller<T>, &FuncType, &[Val]) -> Result<Vec<Val>> + Send + Sync + 'static,
    ) -> Self {
        let body = Arc::new(body);
        let create_function = move |ty: &FuncType| -> HostFunction {
            let body = body.clone();
            let ty = ty.clone();
            Box::new(move |call, instance| {
                let args = read_values(call, AbiRegisters::ARGUMENTS, &ty.params);
                let results = run_host_callback(call, instance, |caller| body(caller, &ty, &args))?;
                Ok(write_values(call, AbiRegisters::RESULTS, &ty.results, &results)?)
            })
        };
        Self::Host {
            accepts_signature: Arc::new(accepts_signature),
            create_function: Arc::new(create_function),
        }
    }
}
