//! Tests of the embedding API: correct use by a host, and the errors that report misuse.

mod externals;
mod interrupts;
mod misuse;
mod ownership;
mod panics;
mod plugins;

use stillpoint::{Caller, ErrorKind, Func, Result};

/// Asserts that `result` is an `ErrorKind::Misuse` error, and returns its message.
#[track_caller]
fn expect_misuse<T>(result: Result<T>) -> String {
    match result.err().expect("expected a misuse error, found `Ok`").kind() {
        ErrorKind::Misuse(message) => message.clone(),
        other => panic!("expected a misuse error, found: {other}"),
    }
}

/// Returns the function that the calling instance exports as `name`.
pub fn get_exported_func<T>(caller: &Caller<T>, name: &str) -> Func {
    caller.get_export(name).unwrap().into_func().unwrap()
}
