//! Tests that the API rejects a value that belongs to another store or engine, or has the wrong type.
//!
//! A *handle* is the host's reference to an object, function, table or global in a store. `expect_misuse`
//! asserts that a result is an `ErrorKind::Misuse` error, and returns its message.

use super::expect_misuse;
use crate::support::Fixture;
use stillpoint::{Caller, Config, Engine, Error, ErrorKind, Linker, Module, Ref, Result, Store, Val};

const ANOTHER_STORE: &str = "the value belongs to another store";
const SOURCE: &str = r#"(module
  (type $box (struct (field (mut anyref))))
  (type $list (array (mut anyref)))
  (tag (export "tag") (param i32))
  (memory (export "memory") 1)
  (table (export "table") 1 anyref)
  (table (export "functions") 1 funcref)
  (global (export "global") (mut anyref) (ref.null any))
  (func (export "make") (result anyref) (struct.new_default $box))
  (func (export "take") (param anyref funcref))
  (func (export "take_extern") (param (ref extern))))"#;

/// Returns two pairs of instances of `SOURCE`, each instance in a separate store. The first pair shares an
/// engine, and the second does not.
fn create_fixture_pairs() -> [(Fixture, Fixture); 2] {
    let create_fixture = || Fixture::new(&Config::default(), SOURCE);
    let first = create_fixture();
    let engine = first.engine.clone();
    let mut store = Store::new(&engine, ()).unwrap();
    let instance = Linker::new().instantiate(&mut store, &Module::new(&engine, SOURCE).unwrap()).unwrap();
    [(first, Fixture { engine, store, instance }), (create_fixture(), create_fixture())]
}

#[test]
fn a_handle_is_rejected_by_another_store() {
    for (mut owner, mut other) in create_fixture_pairs() {
        let object: Ref = owner.call("make", ()).unwrap();
        let local_object: Ref = other.call("make", ()).unwrap();
        let make = owner.instance.get_func("make").unwrap();
        let table = owner.instance.get_table("table").unwrap();
        let global = owner.instance.get_global("global").unwrap();
        let store = &mut other.store;
        let messages = [
            expect_misuse(object.get(&mut *store, 0)),
            expect_misuse(object.set(&mut *store, 0, &Val::Null)),
            expect_misuse(object.len(&mut *store)),
            expect_misuse(object.kind(&mut *store)),
            expect_misuse(object.data::<()>(&mut *store)),
            expect_misuse(local_object.same(&mut *store, &object)),
            expect_misuse(make.call(&mut *store, &[])),
            expect_misuse(make.typed::<(), Ref>().unwrap().call(&mut *store, ())),
            expect_misuse(table.get(&mut *store, 0)),
            expect_misuse(table.set(&mut *store, 0, &Val::Null)),
            expect_misuse(table.grow(&mut *store, 1, &Val::Null)),
            expect_misuse(global.get(&mut *store)),
            expect_misuse(global.set(&mut *store, &Val::Null)),
        ];
        assert_eq!(messages, [ANOTHER_STORE; 13]);
    }
}

#[test]
fn a_reference_cannot_be_passed_into_another_store() {
    for (mut owner, mut other) in create_fixture_pairs() {
        let object: Val = owner.call("make", ()).unwrap();
        let local_object: Ref = other.call("make", ()).unwrap();
        let function = Val::Func(owner.instance.get_func("make").unwrap());
        let module = Module::new(&other.engine, SOURCE).unwrap();
        let get_table = |name| other.instance.get_table(name).unwrap();
        let take = other.instance.get_func("take").unwrap();
        let store = &mut other.store;

        let mut linker = Linker::new();
        let returned_object = object.clone();
        linker.func_wrap("host", "get", move || returned_object.clone());
        let source = r#"(module (func $get (import "host" "get") (result anyref))
          (func $start (drop (call $get))) (start $start))"#;
        let messages = [
            expect_misuse(take.call(&mut *store, &[object.clone(), Val::Null])),
            expect_misuse(take.call(&mut *store, &[Val::Null, function.clone()])),
            expect_misuse(local_object.set(&mut *store, 0, &object)),
            expect_misuse(Ref::new(
                &mut *store,
                &module.object_type(0).unwrap(),
                std::slice::from_ref(&object),
            )),
            expect_misuse(Ref::new_array(&mut *store, &module.object_type(1).unwrap(), &object, 1)),
            expect_misuse(get_table("table").set(&mut *store, 0, &object)),
            expect_misuse(get_table("functions").grow(&mut *store, 1, &function)),
            expect_misuse(other.instance.get_global("global").unwrap().set(&mut *store, &object)),
            expect_misuse(linker.instantiate(&mut *store, &Module::new(&other.engine, source).unwrap())),
        ];
        assert_eq!(messages, [ANOTHER_STORE; 9]);
    }
}

#[test]
fn only_a_memory_can_be_imported_from_another_store() {
    for (owner, mut other) in create_fixture_pairs() {
        let mut linker = Linker::new();
        linker.instance("owner", &owner.instance);
        let mut try_import = |name, ty| {
            let module = Module::new(&other.engine, format!(r#"(module (import "owner" "{name}" ({ty})))"#));
            linker.instantiate(&mut other.store, &module.unwrap())
        };
        try_import("memory", "memory 1").unwrap();
        for (name, ty) in [
            ("make", "func (result anyref)"),
            ("table", "table 1 anyref"),
            ("global", "global (mut anyref)"),
            ("tag", "tag (param i32)"),
        ] {
            assert_eq!(expect_misuse(try_import(name, ty)), ANOTHER_STORE, "{name}");
        }
    }
}

#[test]
fn modules_and_types_are_rejected_by_another_engine() {
    let module = Module::new(&Engine::new(&Config::default()).unwrap(), SOURCE).unwrap();
    let mut store = Fixture::new(&Config::default(), SOURCE).store;
    assert_eq!(
        expect_misuse(Linker::new().instantiate(&mut store, &module)),
        "the module belongs to another engine"
    );
    let messages = [
        expect_misuse(Ref::new(&mut store, &module.object_type(0).unwrap(), &[Val::Null])),
        expect_misuse(Ref::new_array(&mut store, &module.object_type(1).unwrap(), &Val::Null, 1)),
    ];
    assert_eq!(messages, ["the type belongs to another engine"; 2]);
}

#[test]
fn null_is_rejected_for_a_non_nullable_type() {
    let mut fixture = Fixture::new(&Config::default(), SOURCE);
    assert_eq!(
        expect_misuse(fixture.call::<_, ()>("take_extern", Val::Null)),
        "expected (ref extern), found (ref null none)"
    );
    fixture.call::<_, ()>("take_extern", Val::I31(1)).unwrap();
}

#[test]
fn only_an_exception_can_be_thrown() {
    let mut linker = Linker::new();
    linker.func_wrap("host", "throw", |caller: Caller<()>| -> Result<()> {
        let exception = Ref::new_extern(caller, ())?;
        Err(Error::from(ErrorKind::Exception { exception, description: String::new() }))
    });
    let source = r#"(module (func $throw (import "host" "throw"))
      (func (export "catch") (block $caught (try_table (catch_all $caught) (call $throw)))))"#;
    let mut fixture = Fixture::with_linker(&Config::default(), source, &linker);
    assert_eq!(
        expect_misuse(fixture.call::<_, ()>("catch", ())),
        "the host threw an object that is not an exception"
    );
}
