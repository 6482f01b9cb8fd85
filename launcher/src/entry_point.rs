//! Selects the export that an *invocation* (the options of one run of a module) calls, and parses its
//! arguments.

use crate::error::UsageError;
use crate::invocation::Invocation;
use std::ffi::OsStr;
use stillpoint::text::escape_and_truncate;
use stillpoint::{FuncType, Module, Val, ValType};

/// The entry point of a WASI command.
pub(crate) const START_EXPORT: &str = "_start";
/// The initializer of a WASI reactor: a module that is used as a library, and has no `_start`.
pub(crate) const INITIALIZE_EXPORT: &str = "_initialize";

/// The number of exports that an error message lists.
const MAX_LISTED_EXPORTS: usize = 20;

/// An exported function, and the arguments to call it with.
pub(crate) struct EntryPoint {
    pub name: String,
    pub args: Vec<Val>,
}

/// Parses `text` as a value of type `ty`. An integer may be signed or unsigned, and a reference can only be `null`.
fn parse_argument(text: &str, ty: ValType) -> Option<Val> {
    match ty {
        ValType::I32 => text.parse().or(text.parse().map(u32::cast_signed)).ok().map(Val::I32),
        ValType::I64 => text.parse().or(text.parse().map(u64::cast_signed)).ok().map(Val::I64),
        ValType::F32 => text.parse().ok().map(Val::F32),
        ValType::F64 => text.parse().ok().map(Val::F64),
        ValType::V128 => text.parse().ok().map(Val::V128),
        ValType::Ref(ref_type) => (ref_type.nullable && text == "null").then_some(Val::Null),
    }
}

fn find_export_type<'a>(module: &'a Module, name: &str) -> Option<&'a FuncType> {
    let (_, ty) = module.function_exports().find(|(export_name, _)| *export_name == name)?;
    Some(ty)
}

/// Creates an error from `message`, followed by the names of the functions that `module` exports.
fn create_error_with_exports(module: &Module, message: &str) -> UsageError {
    let exports = module.function_exports().take(MAX_LISTED_EXPORTS);
    let names: Vec<_> = exports.map(|(name, _)| format!("`{}`", escape_and_truncate(name))).collect();
    if names.is_empty() {
        UsageError(format!("{message}; it exports no functions"))
    } else {
        UsageError(format!("{message}; it exports {}", names.join(", ")))
    }
}

/// Returns whether `argument` is `--invoke` or `--invoke=NAME`.
fn is_invoke_option(argument: &OsStr) -> bool {
    argument.to_string_lossy().split('=').next() == Some("--invoke")
}

/// Checks that `module` exports the function `name`, and parses `arguments` according to its parameter types.
fn create_entry_point(module: &Module, name: &str, arguments: &[String]) -> Result<EntryPoint, UsageError> {
    let Some(ty) = find_export_type(module, name) else {
        return Err(create_error_with_exports(module, &format!("the module exports no function `{name}`")));
    };
    if arguments.len() != ty.params.len() {
        return Err(UsageError(format!("`{name}` is {ty}, but {} arguments were given", arguments.len())));
    }
    let mut args = Vec::new();
    for (text, &param_type) in arguments.iter().zip(&ty.params) {
        let Some(value) = parse_argument(text, param_type) else {
            return Err(UsageError(format!("`{text}` is not a value of type {param_type}")));
        };
        args.push(value);
    }
    Ok(EntryPoint { name: name.to_owned(), args })
}

/// Returns the export that `invocation` names, or else `_start`. If there is neither, returns `None`
/// (nothing to call after initialization) if `module` has `_initialize` or a start function, and otherwise
/// fails.
pub(crate) fn resolve_entry_point(
    module: &Module,
    invocation: &Invocation,
) -> Result<Option<EntryPoint>, UsageError> {
    if let Some(name) = &invocation.export_name {
        return create_entry_point(module, name, &invocation.export_args).map(Some);
    }
    if find_export_type(module, START_EXPORT).is_some() {
        return create_entry_point(module, START_EXPORT, &[]).map(Some);
    }
    if invocation.wasi_args.iter().any(|argument| is_invoke_option(argument)) {
        let message = format!(
            "arguments after the file are passed to the program, so put --invoke before it, as in `--invoke NAME {}`",
            invocation.module_path.display()
        );
        return Err(create_error_with_exports(module, &message));
    }
    if find_export_type(module, INITIALIZE_EXPORT).is_some() || module.has_start_function() {
        return Ok(None);
    }
    Err(create_error_with_exports(module, "the module has no `_start`, so name a function with --invoke"))
}
