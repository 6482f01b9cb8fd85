//! The linker, which resolves a module's imports by name.

use crate::api::error::{Error, ErrorKind, Result};
use crate::api::externals::Extern;
use crate::api::host_function::{HostReturn, ImportDefinition, IntoFunc};
use crate::api::instance::Instance;
use crate::api::instantiate::instantiate_module;
use crate::api::module::Module;
use crate::api::store::{AsContextMut, Caller};
use crate::api::values::Val;
use std::collections::HashMap;
use std::marker::PhantomData;
use stillpoint_jit::module::ExternKind;
use stillpoint_jit::types::FuncType;

/// A set of named definitions for imports, for stores whose host data is `T`. A later definition of a name
/// replaces an earlier one.
///
/// Its host functions expect exactly `T`, so a linker is invariant in `T`:
///
/// ```
/// # use stillpoint::Linker;
/// fn use_with_data<T>(_: Linker<T>, _: T) {}
/// fn run(linker: Linker<&'static str>, text: String) { use_with_data(linker, &*text.leak()) }
/// ```
/// ```compile_fail,E0597
/// # use stillpoint::Linker;
/// fn use_with_data<T>(_: Linker<T>, _: T) {}
/// fn run(linker: Linker<&'static str>, text: String) { use_with_data(linker, &*text) }
/// ```
pub struct Linker<T> {
    /// Keyed by module name and item name.
    definitions: HashMap<(String, String), ImportDefinition>,
    invariant_marker: PhantomData<fn(T) -> T>,
}

impl<T> Default for Linker<T> {
    fn default() -> Self {
        Self { definitions: HashMap::new(), invariant_marker: PhantomData }
    }
}

impl<T> Clone for Linker<T> {
    fn clone(&self) -> Self {
        Self { definitions: self.definitions.clone(), invariant_marker: PhantomData }
    }
}

/// Returns a suffix for the "unknown import" error that explains how to rebuild a `module` which imports
/// from JavaScript. The imported module names identify the toolchain. The suffix is empty for other modules.
fn get_missing_import_hint(module: &Module) -> &'static str {
    let imports_from = |matches_name: fn(&str) -> bool| {
        module.0.decoded.imports.iter().any(|(module_name, _)| matches_name(module_name))
    };
    if imports_from(|name| name == "js_code") {
        "; the module was built for JavaScript, so rebuild it for WASI (Kotlin: the target `wasmWasi`)"
    } else if imports_from(|name| name == "bindings") {
        "; the module was built for JavaScript, so rebuild it for WASI (OCaml: `--enable wasi`)"
    } else if imports_from(|name| name.contains("wbindgen") || name == "wbg" || name.ends_with("_bg.js")) {
        "; the module was built for JavaScript, so rebuild it for WASI (Rust: `--target wasm32-wasip1`, without wasm-bindgen)"
    } else if imports_from(|name| name.starts_with("wasm:") || name == "dart2wasm") {
        "; the module was built for JavaScript, so rebuild it for WASI"
    } else {
        ""
    }
}

impl<T: 'static> Linker<T> {
    /// Creates a linker with no definitions.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn insert_definition(
        &mut self,
        module: &str,
        name: &str,
        definition: ImportDefinition,
    ) -> &mut Self {
        self.definitions.insert((module.to_owned(), name.to_owned()), definition);
        self
    }

    /// Defines the import `module.name` as `item`.
    pub fn define(&mut self, module: &str, name: &str, item: Extern) -> &mut Self {
        self.insert_definition(module, name, ImportDefinition::Extern(item))
    }

    /// Defines every export of `instance` under the module name `module`.
    pub fn instance(&mut self, module: &str, instance: &Instance) -> &mut Self {
        for (name, item) in instance.exports() {
            self.define(module, name, item);
        }
        self
    }

    /// Defines the import `module.name` as the host function `body`, whose parameters and results are
    /// statically typed. `body` runs in a safe region, so it may block without delaying a collection.
    pub fn func_wrap<Params, R: HostReturn>(
        &mut self,
        module: &str,
        name: &str,
        body: impl IntoFunc<T, Params, R>,
    ) -> &mut Self {
        self.insert_definition(module, name, ImportDefinition::from_typed_closure(body))
    }

    /// Defines the import `module.name` as the host function `body`, which has the type `ty`, and takes and
    /// returns [`Val`]s. `body` runs in a safe region, so it may block without delaying a collection.
    pub fn func_new(
        &mut self,
        module: &str,
        name: &str,
        ty: FuncType,
        body: impl Fn(Caller<T>, &[Val]) -> Result<Vec<Val>> + Send + Sync + 'static,
    ) -> &mut Self {
        let definition = ImportDefinition::from_dynamic_closure(
            move |import_type| *import_type == ty,
            move |caller, _, args| body(caller, args),
        );
        self.insert_definition(module, name, definition)
    }

    /// Defines each function import of `module` that has no definition yet as a function that fails when called.
    pub fn define_unknown_imports_as_traps(&mut self, module: &Module) -> &mut Self {
        for (module_name, import) in &module.0.decoded.imports {
            if import.kind != ExternKind::Function {
                continue;
            }
            let message = format!("the unknown import `{module_name}.{}` was called", import.name);
            let fail_call = move |_: Caller<T>, _: &FuncType, _: &[Val]| Err(Error::host(message.clone()));
            let key = (module_name.clone(), import.name.clone());
            let accepts_any_signature = |_: &FuncType| true;
            self.definitions
                .entry(key)
                .or_insert_with(|| ImportDefinition::from_dynamic_closure(accepts_any_signature, fail_call));
        }
        self
    }

    /// Instantiates `module` in `store`, and runs its start function. Fails with [`ErrorKind::Link`] if an
    /// import is undefined or has the wrong type.
    pub fn instantiate(&self, mut store: impl AsContextMut<Data = T>, module: &Module) -> Result<Instance> {
        instantiate_module(store.as_context_mut(), module, self.resolve_imports(module)?)
    }

    /// Returns the definition of each import of `module`, in order.
    fn resolve_imports(&self, module: &Module) -> Result<Vec<ImportDefinition>> {
        let mut definitions = Vec::new();
        for (module_name, import) in &module.0.decoded.imports {
            let key = (module_name.clone(), import.name.clone());
            let Some(definition) = self.definitions.get(&key) else {
                let hint = get_missing_import_hint(module);
                let message = format!(
                    "unknown import: the {} `{module_name}.{}` is not defined{hint}",
                    import.kind, import.name
                );
                return Err(ErrorKind::Link(message).into());
            };
            definitions.push(definition.clone());
        }
        Ok(definitions)
    }
}
