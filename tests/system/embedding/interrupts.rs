//! Tests of which call an interrupt terminates.
//!
//! An `InterruptHandle` fails its store's running call. If no call is running, it fails the next call only if
//! the handle is *new*: no call has *consumed* it since it was created. Every call does so, except that of a
//! start function that succeeds.

use super::get_exported_func;
use crate::support::Fixture;
use std::sync::{Arc, Mutex};
use stillpoint::{Caller, Config, Engine, InterruptHandle, Linker, Module, Result, Trap};
use stillpoint_launcher::{Invocation, Program};

const SOURCE: &str = r#"(module
  (import "host" "interrupt" (func $interrupt))
  (import "host" "ignore" (func $ignore))
  (tag $error)
  (memory 1 1 shared)
  (func (export "noop"))
  (func (export "throw") (throw $error))
  (func (export "timed_wait") (result i32) (memory.atomic.wait32 (i32.const 0) (i32.const 0) (i64.const 1000)))
  (func $spin (export "spin") (loop (br 0)))
  (func (export "interrupted") (call $interrupt) (call $spin))
  (func (export "nested") (block $caught (try_table (catch_all $caught) (call $ignore))) (call $spin)))"#;

/// Instantiates `SOURCE` with two host functions. `interrupt` uses the returned handle, which is created right
/// after instantiation. `ignore` calls `interrupted` and ignores its trap; it then throws an exception if
/// `should_host_throw` is set, and otherwise returns.
fn create_fixture(should_host_throw: bool) -> (Fixture, InterruptHandle) {
    let mut linker = Linker::new();
    let shared_handle = Arc::new(Mutex::new(None::<InterruptHandle>));
    let handle = shared_handle.clone();
    linker.func_wrap("host", "interrupt", move || handle.lock().unwrap().as_ref().unwrap().interrupt());
    linker.func_wrap("host", "ignore", move |mut caller: Caller<()>| -> Result<()> {
        let exception = get_exported_func(&caller, "throw").call(&mut caller, &[]).unwrap_err();
        assert!(is_interrupted(get_exported_func(&caller, "interrupted").call(&mut caller, &[])));
        if should_host_throw { Err(exception) } else { Ok(()) }
    });
    let fixture = Fixture::with_linker(&Config::default(), SOURCE, &linker);
    let handle = shared_handle.lock().unwrap().insert(fixture.store.interrupt_handle()).clone();
    (fixture, handle)
}

fn is_interrupted<T>(result: Result<T>) -> bool {
    result.is_err_and(|error| error.trap() == Some(Trap::Interrupt))
}

#[test]
fn an_interrupt_after_a_call_does_not_affect_the_next_call() {
    let should_host_throw = false;
    let (mut fixture, handle) = create_fixture(should_host_throw);
    for export_name in ["noop", "throw", "interrupted"] {
        assert_eq!(is_interrupted(fixture.call::<_, ()>(export_name, ())), export_name == "interrupted");
        handle.interrupt();
        // 2 means that the wait timed out, so it was not interrupted.
        assert_eq!(fixture.call::<_, i32>("timed_wait", ()).unwrap(), 2);
    }
}

#[test]
fn a_new_handle_interrupts_exactly_one_call_even_if_signaled_before_it() {
    let should_host_throw = false;
    let (mut fixture, old_handle) = create_fixture(should_host_throw);
    for round in 0..200 {
        let handle = fixture.store.interrupt_handle();
        if round % 2 == 0 {
            handle.interrupt();
            old_handle.interrupt();
        }
        let interrupter = std::thread::spawn(move || handle.interrupt());
        assert!(is_interrupted(fixture.call::<_, ()>("spin", ())));
        interrupter.join().unwrap();
        fixture.call::<_, ()>("noop", ()).unwrap();
    }
}

#[test]
fn an_interrupt_terminates_the_outermost_call() {
    for should_host_throw in [false, true] {
        let (mut fixture, _) = create_fixture(should_host_throw);
        assert!(is_interrupted(fixture.call::<_, ()>("nested", ())));
        fixture.call::<_, ()>("noop", ()).unwrap();
    }
}

#[test]
fn a_start_function_consumes_a_handle_only_if_it_fails() {
    let should_host_throw = false;
    let (mut fixture, handle) = create_fixture(should_host_throw);
    let module = Module::new(&fixture.engine, "(module (func $start) (start $start))").unwrap();
    Linker::new().instantiate(&mut fixture.store, &module).unwrap();
    handle.interrupt();
    assert!(is_interrupted(fixture.call::<_, ()>("noop", ())));

    fixture.store.interrupt_handle().interrupt();
    assert!(is_interrupted(Linker::new().instantiate(&mut fixture.store, &module)));
    fixture.call::<_, ()>("noop", ()).unwrap();
}

/// `Program::run` makes three calls here: the start function, `_initialize` and `main`. The interrupt must not
/// be lost, whenever it arrives.
#[test]
fn a_program_is_interrupted_in_and_between_all_its_calls() {
    // Finding the last of these exports is slow, which widens the interval in which no call is running.
    let exports: String =
        (0..20_000).map(|index| format!(r#"(export "{index:04x}" (func $start))"#)).collect();
    let source = format!(
        r#"(module (func $start) (start $start) (func (export "_initialize")) {exports}
          (func (export "main") (loop (br 0))))"#
    );
    let module = Module::new(&Engine::new(&Config::default()).unwrap(), source).unwrap();
    for delay_step in 0..100 {
        let invocation = Invocation { export_name: Some("main".into()), ..Invocation::default() };
        let program = Program::new(module.clone(), invocation).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_micros(30 * delay_step));
                program.interrupt();
            });
            assert!(is_interrupted(program.run()));
        });
    }
}
