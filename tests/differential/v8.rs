//! Runs a test case in V8, to check the reference configuration: the baseline tier, with no optimizations and
//! no collector. Comparing configurations cannot find a bug in code that they all share, such as the runtime.

use crate::test_case::{Call, TestCase};
use std::process::Command;

/// Takes a list of calls and the paths of the modules, and prints the outcomes in the format of [`TestCase::run`].
const SCRIPT: &str = "
const [calls, ...paths] = process.argv.slice(1);
const moduleExports = [];
for (const path of paths) {
  const module = new WebAssembly.Module(fs.readFileSync(path));
  moduleExports.push(new WebAssembly.Instance(module, {first: moduleExports[0]}).exports);
}
for (const [moduleIndex, name, ...args] of calls.split(',').map(call => call.split(' '))) {
  try {
    console.log(`${name}: ${moduleExports[moduleIndex][name](...args)}`);
  } catch (error) {
    console.log(`${name}: ${error instanceof WebAssembly.Exception ? 'exception' : 'trap'}`);
  }
}";

/// Formats `call` for [`SCRIPT`], as `MODULE_INDEX EXPORT_NAME ARGS...`.
fn format_call(call: &Call) -> String {
    let mut text = format!("{} {}", call.module_index, call.export_name);
    for arg in &call.args {
        text += &format!(" {arg}");
    }
    text
}

pub fn run_test_case(case: &TestCase) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    let calls: Vec<_> = case.calls.iter().map(format_call).collect();
    let mut node = Command::new("node");
    node.args(["-e", SCRIPT, &calls.join(",")]);
    for (index, binary) in case.module_binaries.iter().enumerate() {
        let path = directory.path().join(format!("{index}.wasm"));
        std::fs::write(&path, binary).unwrap();
        node.arg(path);
    }
    let output = node.output().expect("Node.js 26 should be on PATH");
    assert!(output.status.success(), "seed {}: {}", case.seed, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

/// Reduces `outcomes` to each call's name, and its results or the kind of its failure. The rest cannot be compared:
/// V8 formats traps and backtraces differently, and its objects are opaque. The lines that start with `global`
/// hold the values of exported globals, which `SCRIPT` does not print.
pub fn keep_comparable_outcomes(outcomes: Vec<String>) -> Vec<String> {
    let call_outcomes = outcomes.into_iter().filter(|outcome| !outcome.starts_with("global"));
    call_outcomes.map(|outcome| outcome.split(':').take(2).collect::<Vec<_>>().join(":")).collect()
}
