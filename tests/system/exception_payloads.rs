//! Tests references that escape through an exception's payload. A module that throws an object or a function
//! is not closed-world, even if it imports and exports only numbers.

use crate::support::Fixture;
use stillpoint::{Caller, Config, Error, ErrorKind, Linker, Module, Ref, Tier, Val};
use strum::VariantArray;

const TYPES: &str = "
  (type $number (sub (struct (field i32))))
  (type $box (struct (field (mut (ref $number)))))";

/// Every `$number` that this module allocates holds 1, which class hierarchy analysis would treat as a constant.
const THROWER: &str = r#"
  (tag $boxed (param (ref $box)))
  (tag $reader (param funcref))
  (global $box (ref $box) (struct.new $box (struct.new $number (i32.const 1))))
  (func $value (param (ref $number)) (result i32) (struct.get $number 0 (local.get 0)))
  (elem declare func $value)
  (func (export "read") (result i32) (call $value (struct.get $box 0 (global.get $box))))
  (func (export "throw_box") (throw $boxed (global.get $box)))
  (func (export "throw_reader") (throw $reader (ref.func $value)))"#;

fn read_payload(error: &Error, fixture: &mut Fixture) -> Vec<Val> {
    let ErrorKind::Exception { exception, .. } = error.kind() else { panic!("{error}") };
    let length = exception.len(&mut fixture.store).unwrap();
    (0..length).map(|index| exception.get(&mut fixture.store, index).unwrap()).collect()
}

/// Calls `check` in each tier with a warmed-up instance of [`THROWER`] and the value that `export` throws.
fn check_thrown_value(export: &str, check: impl Fn(&mut Fixture, Val)) {
    for &tier in Tier::VARIANTS {
        let mut fixture =
            Fixture::new(&Config { tier, ..Config::default() }, &format!("(module {TYPES} {THROWER})"));
        for _ in 0..20 {
            assert_eq!(fixture.call::<_, i32>("read", ()).unwrap(), 1);
        }
        let error = fixture.call::<_, ()>(export, ()).unwrap_err();
        let [thrown] = read_payload(&error, &mut fixture).try_into().expect("the payload has one member");
        check(&mut fixture, thrown);
    }
}

fn allocate_number(fixture: &mut Fixture, value: i32) -> Val {
    let number_type =
        Module::new(&fixture.engine, format!("(module {TYPES})")).unwrap().object_type(0).unwrap();
    Val::Ref(Ref::new(&mut fixture.store, &number_type, &[Val::I32(value)]).unwrap())
}

#[test]
fn the_host_may_store_its_own_object_in_a_payload() {
    check_thrown_value("throw_box", |fixture, thrown| {
        let Val::Ref(boxed) = thrown else { panic!("the payload is not an object reference") };
        let two = allocate_number(fixture, 2);
        boxed.set(&mut fixture.store, 0, &two).unwrap();
        assert_eq!(fixture.call::<_, i32>("read", ()).unwrap(), 2);
    });
}

#[test]
fn another_module_may_store_its_own_object_in_a_payload() {
    let writer_source = format!(
        r#"(module {TYPES} (func (export "write") (param (ref $box))
             (struct.set $box 0 (local.get 0) (struct.new $number (i32.const 3)))))"#
    );
    check_thrown_value("throw_box", |fixture, thrown| {
        let module = Module::new(&fixture.engine, &writer_source).unwrap();
        let writer = Linker::new().instantiate(&mut fixture.store, &module).unwrap();
        writer.get_func("write").unwrap().call(&mut fixture.store, &[thrown]).unwrap();
        assert_eq!(fixture.call::<_, i32>("read", ()).unwrap(), 3);
    });
}

#[test]
fn a_thrown_function_may_be_called_with_any_object() {
    check_thrown_value("throw_reader", |fixture, thrown| {
        let Val::Func(reader) = thrown else { panic!("the payload is not a function reference") };
        let four = allocate_number(fixture, 4);
        for _ in 0..20 {
            let results = reader.call(&mut fixture.store, std::slice::from_ref(&four)).unwrap();
            assert_eq!(results[0].to_string(), "4");
        }
    });
}

/// With `opaque_exceptions` the host cannot read references in a payload, so the module is a closed world, and
/// the load in `$value` is folded to a constant.
#[test]
fn opaque_exceptions_hide_references_and_keep_class_hierarchy_analysis() {
    for opaque_exceptions in [false, true] {
        let config = Config { opaque_exceptions, tier: Tier::Optimized, ..Config::default() };
        let source = format!("(module {TYPES} {THROWER})");
        let mut fixture = Fixture::new(&config, &source);
        // The Cranelift IR of `$value`.
        let is_hot = true;
        let code = Module::new(&fixture.engine, &source).unwrap().listing(0, is_hot).unwrap().clif;
        assert_eq!(code.contains("load"), !opaque_exceptions, "{code}");
        for export in ["throw_box", "throw_reader"] {
            let error = fixture.call::<_, ()>(export, ()).unwrap_err();
            let ErrorKind::Exception { exception, .. } = error.kind() else { panic!("{error}") };
            let access_error = exception.get(&mut fixture.store, 0).err();
            let is_hidden = access_error.is_some_and(|error| error.to_string().contains("opaque_exceptions"));
            assert_eq!(is_hidden, opaque_exceptions);
        }
    }
}

/// The module remains a closed world: it can hold another instance's exception, but cannot read its payload.
#[test]
fn numeric_payloads_are_readable_and_foreign_exceptions_propagate() {
    let source = r#"(module
      (import "host" "call_other" (func $call_other))
      (tag $numbers (param i32 f64))
      (func (export "throw") (throw $numbers (i32.const 7) (f64.const 1.5)))
      (func (export "relay")
        (block $same_instance (result i32 f64)
          (throw_ref (block $foreign (result exnref)
            (try_table (catch $numbers $same_instance) (catch_all_ref $foreign) (call $call_other))
            (return))))
        (unreachable)))"#;
    for &tier in Tier::VARIANTS {
        let mut linker = Linker::new();
        linker.func_wrap("host", "call_other", || ());
        let mut fixture = Fixture::with_linker(&Config { tier, ..Config::default() }, source, &linker);
        let throw = fixture.instance.get_func("throw").unwrap();
        let mut linker = Linker::new();
        linker.func_wrap("host", "call_other", move |caller: Caller<()>| throw.call(caller, &[]).map(drop));
        let module = Module::new(&fixture.engine, source).unwrap();
        fixture.instance = linker.instantiate(&mut fixture.store, &module).unwrap();
        for export in ["throw", "relay"] {
            let error = fixture.call::<_, ()>(export, ()).unwrap_err();
            let members: Vec<_> = read_payload(&error, &mut fixture).iter().map(Val::to_string).collect();
            assert_eq!(members, ["7", "1.5"], "{export}, {tier}");
        }
    }
}
