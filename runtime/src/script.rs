//! Runs `.wast` scripts, the format of the WebAssembly specification's test suite.

mod values;

use crate::api::engine::Engine;
use crate::api::error::{Error, ErrorKind, Result};
use crate::api::instance::Instance;
use crate::api::linker::Linker;
use crate::api::module::Module;
use crate::api::store::Store;
use crate::api::text_format::create_syntax_error;
use crate::api::values::Val;
use crate::untrusted_text::escape_and_truncate;
use std::collections::HashMap;
use wast::lexer::Lexer;
use wast::parser::{self, ParseBuffer};
use wast::token::Id;
use wast::{QuoteWat, Wast, WastDirective, WastExecute, WastInvoke};

/// The module that every script can import as `spectest`.
const SPECTEST_MODULE: &str = r#"(module
  (func (export "print"))
  (func (export "print_i32") (param i32))
  (func (export "print_i64") (param i64))
  (func (export "print_f32") (param f32))
  (func (export "print_f64") (param f64))
  (func (export "print_i32_f32") (param i32 f32))
  (func (export "print_f64_f64") (param f64 f64))
  (global (export "global_i32") i32 (i32.const 666))
  (global (export "global_i64") i64 (i64.const 666))
  (global (export "global_f32") f32 (f32.const 666.6))
  (global (export "global_f64") f64 (f64.const 666.6))
  (table (export "table") 10 20 funcref)
  (table (export "table64") i64 10 20 funcref)
  (memory (export "memory") 1 2)
  (memory (export "shared_memory") 1 2 shared))"#;

/// The result of running a script.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The number of directives that succeeded.
    pub passed: usize,
    /// The line number, counted from 1, and the error message of each directive that failed.
    pub failures: Vec<(usize, String)>,
}

/// Items by their name in the script. The most recent item is also stored under `None`.
type NameMap<T> = HashMap<Option<String>, T>;

struct ScriptRunner {
    store: Store<()>,
    linker: Linker<()>,
    instances: NameMap<Instance>,
    modules: NameMap<Module>,
}

/// Runs the script `text` in a new store. A directive that fails is recorded in the [`Outcome`], and the script
/// continues. A syntax error in the script fails the whole call.
pub fn run(engine: &Engine, text: &str) -> Result<Outcome> {
    let source_path = None;
    let to_syntax_error = |error| create_syntax_error(&error, text, source_path);
    let mut lexer = Lexer::new(text);
    lexer.allow_confusing_unicode(true);
    let buffer = ParseBuffer::new_with_lexer(lexer).map_err(to_syntax_error)?;
    let script: Wast = parser::parse(&buffer).map_err(to_syntax_error)?;

    let mut runner = ScriptRunner {
        store: Store::new(engine, ())?,
        linker: Linker::new(),
        instances: NameMap::new(),
        modules: NameMap::new(),
    };
    let spectest = runner.instantiate_module(&Module::new(engine, SPECTEST_MODULE)?)?;
    runner.linker.instance("spectest", &spectest);

    let mut outcome = Outcome::default();
    for directive in script.directives {
        let span = directive.span();
        match runner.run_directive(directive) {
            Ok(()) => outcome.passed += 1,
            Err(error) => {
                let (line_index, _) = span.linecol_in(text);
                outcome.failures.push((line_index + 1, escape_and_truncate(error.kind())));
            }
        }
    }
    Ok(outcome)
}

fn to_name_key(name: Option<Id>) -> Option<String> {
    name.map(|name| name.name().to_owned())
}

/// Stores `item` under `name`, and as the most recent item.
fn insert_named<T: Clone>(map: &mut NameMap<T>, name: Option<Id>, item: T) {
    map.insert(to_name_key(name), item.clone());
    map.insert(None, item);
}

/// Returns the item `name`, or the most recent item if `name` is `None`.
fn get_named<T: Clone>(map: &NameMap<T>, name: Option<Id>) -> Result<T> {
    map.get(&to_name_key(name)).cloned().ok_or_else(|| Error::host("there is no such module"))
}

/// Succeeds if `result` is an error that satisfies `is_expected`. `expected` describes that error.
fn expect_error<T>(
    result: Result<T>,
    expected: &str,
    is_expected: impl Fn(&ErrorKind) -> bool,
) -> Result<()> {
    match result {
        Err(error) if is_expected(error.kind()) => Ok(()),
        Err(error) => Err(Error::host(format!("expected `{expected}`, but got: {}", error.kind()))),
        Ok(_) => Err(Error::host(format!("expected `{expected}`, but it succeeded"))),
    }
}

/// Succeeds if `result` is a trap whose text starts with `message`.
fn expect_trap<T>(result: Result<T>, message: &str) -> Result<()> {
    // Some messages in the test suite end with the accessed index, which traps here do not report.
    let prefix = message.trim_end_matches(|character: char| character.is_ascii_digit() || character == ' ');
    let is_expected =
        |error: &ErrorKind| matches!(error, ErrorKind::Trap(trap) if trap.to_string().starts_with(prefix));
    expect_error(result, message, is_expected)
}

impl ScriptRunner {
    fn compile_module(&self, module: &mut QuoteWat) -> Result<Module> {
        let binary =
            module.encode().map_err(|error| ErrorKind::Syntax(escape_and_truncate(error.message())))?;
        Module::from_binary(self.store.engine(), binary)
    }

    fn instantiate_module(&mut self, module: &Module) -> Result<Instance> {
        self.linker.instantiate(&mut self.store, module)
    }

    fn invoke_export(&mut self, call: &WastInvoke) -> Result<Vec<Val>> {
        let function = get_named(&self.instances, call.module)?.get_func(call.name);
        let mut args = Vec::new();
        for argument in &call.args {
            args.push(values::convert_argument(&mut self.store, argument)?);
        }
        let function = function.ok_or_else(|| Error::host("there is no such function"))?;
        function.call(&mut self.store, &args)
    }

    fn execute_action(&mut self, action: WastExecute) -> Result<Vec<Val>> {
        match action {
            WastExecute::Invoke(call) => self.invoke_export(&call),
            WastExecute::Wat(module) => {
                let module = self.compile_module(&mut QuoteWat::Wat(module))?;
                self.instantiate_module(&module)?;
                Ok(Vec::new())
            }
            WastExecute::Get { module, global: name, .. } => {
                let instance = get_named(&self.instances, module)?;
                let global =
                    instance.get_global(name).ok_or_else(|| Error::host("there is no such global"))?;
                Ok(vec![global.get(&mut self.store)?])
            }
        }
    }

    fn run_directive(&mut self, directive: WastDirective) -> Result<()> {
        match directive {
            WastDirective::Module(mut module) => {
                // If this module fails, later directives must not run against the previous instance.
                self.instances.remove(&None);
                let instance = self.instantiate_module(&self.compile_module(&mut module)?)?;
                insert_named(&mut self.instances, module.name(), instance);
            }
            WastDirective::ModuleDefinition(mut module) => {
                let compiled = self.compile_module(&mut module)?;
                insert_named(&mut self.modules, module.name(), compiled);
            }
            WastDirective::ModuleInstance { instance: name, module, .. } => {
                let instance = self.instantiate_module(&get_named(&self.modules, module)?)?;
                insert_named(&mut self.instances, name, instance);
            }
            WastDirective::Register { name, module, .. } => {
                self.linker.instance(name, &get_named(&self.instances, module)?);
            }
            WastDirective::Invoke(call) => {
                self.invoke_export(&call)?;
            }
            WastDirective::AssertReturn { exec, results, .. } => {
                let actual = self.execute_action(exec)?;
                if !values::matches_all_results(&mut self.store, &actual, &results)? {
                    return Err(Error::host(format!("expected {results:?}, but got {actual:?}")));
                }
            }
            WastDirective::AssertTrap { exec, message, .. } => {
                expect_trap(self.execute_action(exec), message)?
            }
            WastDirective::AssertExhaustion { call, message, .. } => {
                expect_trap(self.invoke_export(&call), message)?
            }
            WastDirective::AssertException { exec, .. } => {
                expect_error(self.execute_action(exec), "an exception", |error| {
                    matches!(error, ErrorKind::Exception { .. })
                })?;
            }
            WastDirective::AssertUnlinkable { module, message, .. } => {
                let is_expected =
                    |error: &_| matches!(error, ErrorKind::Link(cause) if cause.starts_with(message));
                expect_error(self.execute_action(WastExecute::Wat(module)), message, is_expected)?;
            }
            WastDirective::AssertMalformed { mut module, message, .. }
            | WastDirective::AssertInvalid { mut module, message, .. } => {
                expect_error(self.compile_module(&mut module), message, |error| {
                    matches!(error, ErrorKind::Module(_) | ErrorKind::Syntax(_))
                })?;
            }
            _ => return Err(Error::host("this directive is not part of WebAssembly 3.0's scripts")),
        }
        Ok(())
    }
}
