//! Runs a sequence of calls on a set of modules, formats the outcomes as text, and reports differences.

use crate::configurations::describe_config;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use stillpoint::{Config, Engine, Error, ErrorKind, Extern, Instance, Linker, Module, Store, Trap, Val};

/// How many levels of references the host follows from a result or an exported global.
const MAX_FORMAT_DEPTH: u32 = 3;
/// How many fields or elements of each object the host reads.
const MAX_FORMATTED_MEMBERS: usize = 8;

/// A call to an export of the module at `module_index` in `TestCase::module_binaries`.
pub struct Call {
    pub module_index: usize,
    pub export_name: String,
    pub args: Vec<Val>,
}

pub struct TestCase {
    /// Identifies the test that created the case. Each test has its own, since it is part of a file name.
    pub label: &'static str,
    pub seed: u64,
    /// The later modules import from the first, under the module name `first`.
    pub module_binaries: Vec<Vec<u8>>,
    pub module_texts: Vec<String>,
    pub calls: Vec<Call>,
}

/// A guard that prints the case and its configuration if the test panics. A crash would print nothing, so they are
/// also written to a file, which is removed on success.
struct FailureReproducer<'a> {
    case: &'a TestCase,
    /// A comment line with the seed and the configuration.
    heading: String,
    path: PathBuf,
}

impl<'a> FailureReproducer<'a> {
    fn new(case: &'a TestCase, config_description: &str) -> Self {
        let heading = format!(";; STILLPOINT_SEED={} ({}): {config_description}", case.seed, case.label);
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-{}.wast", case.label, case.seed));
        let script = case.module_texts.join("(register \"first\")\n");
        fs::write(&path, format!("{heading}\n{script}")).unwrap();
        Self { case, heading, path }
    }
}

impl Drop for FailureReproducer<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}\n{}\n;; saved in {}",
                self.case.module_texts.concat(),
                self.heading,
                self.path.display()
            );
        } else {
            _ = fs::remove_file(&self.path);
        }
    }
}

impl TestCase {
    /// Returns the outcomes: one line for each call, and then one for each global and memory that the first
    /// module exports. If an instantiation fails, that is the only outcome.
    pub fn run(&self, config: &Config) -> Vec<String> {
        let _reproducer = FailureReproducer::new(self, &describe_config(config));
        let engine = Engine::new(config).unwrap();
        let mut store = Store::new(&engine, ()).unwrap();
        let mut linker = Linker::new();
        let mut instances = Vec::new();
        for binary in &self.module_binaries {
            match linker.instantiate(&mut store, &Module::new(&engine, binary).unwrap()) {
                Ok(instance) => instances.push(instance),
                Err(error) => return vec![format!("instantiation: {}", format_failure(&error))],
            }
            linker.instance("first", &instances[0]);
        }
        let mut outcomes = Vec::new();
        for Call { module_index, export_name, args } in &self.calls {
            let function = instances[*module_index].get_func(export_name).unwrap();
            let outcome = match function.call(&mut store, args) {
                Ok(results) => {
                    let texts =
                        results.iter().map(|result| format_value(&mut store, result, MAX_FORMAT_DEPTH));
                    texts.collect::<Vec<_>>().join(" ")
                }
                Err(error) => format_failure(&error),
            };
            outcomes.push(format!("{export_name}: {outcome}"));
        }
        outcomes.extend(format_exported_state(&mut store, &instances[0]));
        outcomes
    }

    pub fn assert_same_outcomes(&self, expected: &[String], actual: &[String], config_description: &str) {
        if expected != actual {
            let _reproducer = FailureReproducer::new(self, config_description);
            let index = expected.iter().zip(actual).take_while(|(left, right)| left == right).count();
            panic!("outcome {index} should be {:?}, but is {:?}", expected.get(index), actual.get(index));
        }
    }
}

/// Formats a trap or an exception, with its backtrace. Panics on any other error: a program cannot cause one, so it
/// is an engine bug even if every configuration reports it.
fn format_failure(error: &Error) -> String {
    let mut text = match (error.trap(), error.kind()) {
        // The location of these traps depends on frame sizes, and on which allocations were eliminated.
        (Some(trap @ (Trap::StackOverflow | Trap::OutOfMemory)), _) => return format!("trap: {trap}"),
        (Some(trap), _) => format!("trap: {trap}:"),
        (_, ErrorKind::Exception { .. }) => "exception:".to_owned(),
        _ => panic!("{error}"),
    };
    for frame in &error.backtrace().frames {
        text += &format!(" {}@{:#x}", frame.function, frame.offset);
    }
    text
}

/// Formats `value`, and follows up to `depth` levels of references.
fn format_value(store: &mut Store<()>, value: &Val, depth: u32) -> String {
    let object = match value {
        Val::Ref(object) if depth > 0 => object,
        _ => return value.to_string(),
    };
    let length = object.len(&mut *store).unwrap();
    let mut members = Vec::new();
    for index in 0..length.min(MAX_FORMATTED_MEMBERS) {
        let member = object.get(&mut *store, index).unwrap();
        members.push(format_value(store, &member, depth - 1));
    }
    format!("{length}[{}]", members.join(" "))
}

/// Returns a line with the value of each exported global, and with a hash of each exported memory.
fn format_exported_state(store: &mut Store<()>, instance: &Instance) -> Vec<String> {
    let mut lines = Vec::new();
    for (name, export) in instance.exports() {
        match export {
            Extern::Global(global) => {
                let value = global.get(&mut *store).unwrap();
                lines.push(format!("global {name}: {}", format_value(store, &value, MAX_FORMAT_DEPTH)));
            }
            Extern::Memory(memory) => {
                let mut bytes = vec![0; memory.data_size() as usize];
                memory.read(0, &mut bytes).unwrap();
                let mut hasher = DefaultHasher::new();
                bytes.hash(&mut hasher);
                lines.push(format!("memory {name}: {}", hasher.finish()));
            }
            _ => {}
        }
    }
    lines
}
