//! Tests class constants: immutable fields that are stored once for each class, and not in every object.

use crate::support::{Fixture, iter_collecting_modes, make_stress_config};
use serde_json::Value;
use stillpoint::{Config, Engine, Linker, Mode, Module, Optimization, Store, Tier};
use strum::VariantArray;

/// The declared layout of a `$Box` takes 32 bytes. Without its `$vtable` and its `$class_id`, it takes 16.
const BOXES: &str = r#"
  (type $Vtable (struct (field $call_count (mut i32))))
  (type $Any (sub (struct (field $vtable (ref $Vtable)) (field $class_id i64))))
  (type $Box (sub $Any (struct (field $vtable (ref $Vtable)) (field $class_id i64) (field $next (mut (ref null $Any))))))
  (global $box_vtable (ref $Vtable) (struct.new $Vtable (i32.const 0)))
  (global $any_vtable (ref $Vtable) (struct.new $Vtable (i32.const 1000)))
  (global $head (mut (ref null $Any)) (struct.new $Any (global.get $any_vtable) (i64.const 3)))
  (func (export "push") (param $count i32)
    (loop $next
      (global.set $head (struct.new $Box (global.get $box_vtable) (i64.const 7) (global.get $head)))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1))))))
  (func (export "count_call") (result i32) (local $vtable (ref $Vtable))
    (local.set $vtable (struct.get $Any $vtable (global.get $head)))
    (struct.set $Vtable $call_count (local.get $vtable) (i32.add (struct.get $Vtable $call_count (local.get $vtable)) (i32.const 1)))
    (struct.get $Vtable $call_count (local.get $vtable)))"#;

/// Returns the size of a `$Box` in a module that has `extra_definitions` too.
fn measure_box_bytes(config: Config, extra_definitions: &str) -> u64 {
    let mut fixture =
        Fixture::new(&Config { profile: true, ..config }, &format!("(module {BOXES} {extra_definitions})"));
    fixture.call::<u32, ()>("push", 10).unwrap();
    fixture.engine.sample_heap();
    let types = fixture.engine.profile().unwrap().peak.unwrap().types();
    let boxes = types.iter().find(|summary| summary.name == "Box").unwrap();
    assert_eq!(boxes.objects, 10);
    boxes.bytes / boxes.objects
}

#[test]
fn class_constants_take_no_space_unless_they_are_disabled() {
    for &tier in Tier::VARIANTS {
        assert_eq!(measure_box_bytes(Config { tier, ..Config::default() }, ""), 16);
        let disabled = vec![Optimization::ConstantFields];
        assert_eq!(measure_box_bytes(Config { tier, disabled, ..Config::default() }, ""), 32);
    }
}

#[test]
fn a_field_stays_in_the_object_if_one_site_gives_it_a_variable() {
    let variable_site = "(func (param i64) (drop (struct.new $Any (global.get $any_vtable) (local.get 0))))";
    assert_eq!(measure_box_bytes(Config::default(), variable_site), 24);
    let constant_site =
        "(func (drop (struct.new $Box (global.get $any_vtable) (i64.const 8) (ref.null none))))";
    assert_eq!(measure_box_bytes(Config::default(), constant_site), 16);
}

#[test]
fn a_module_that_exports_a_reference_keeps_the_declared_layout() {
    assert_eq!(measure_box_bytes(Config::default(), r#"(export "head" (global $head))"#), 32);
}

#[test]
fn each_instance_has_its_own_constants_while_they_move() {
    for mode in iter_collecting_modes() {
        for &tier in Tier::VARIANTS {
            let engine = Engine::new(&Config { tier, ..make_stress_config(mode, 3) }).unwrap();
            let module = Module::new(&engine, format!("(module {BOXES})")).unwrap();
            let mut store = Store::new(&engine, ()).unwrap();
            let instances = [(); 2].map(|()| Linker::new().instantiate(&mut store, &module).unwrap());
            for expected_count in 1..10 {
                for instance in &instances {
                    instance.get_typed_func::<u32, ()>("push").unwrap().call(&mut store, 4).unwrap();
                    let count_call = instance.get_typed_func::<(), i32>("count_call").unwrap();
                    assert_eq!(count_call.call(&mut store, ()).unwrap(), expected_count, "{mode}, {tier}");
                }
                engine.collect().unwrap();
            }
        }
    }
}

#[test]
fn a_module_from_the_code_cache_has_the_same_layout() {
    let directory = tempfile::tempdir().unwrap();
    let config = Config { cache: Some(directory.path().to_owned()), ..Config::default() };
    for is_cached in [false, true] {
        let mut fixture = Fixture::new(&config, &format!("(module {BOXES})"));
        fixture.call::<u32, ()>("push", 1).unwrap();
        assert_eq!(fixture.engine.stats().functions_from_cache > 0, is_cached);
        if is_cached {
            // This function is compiled now, and must agree with the cached code.
            assert_eq!(fixture.call::<(), i32>("count_call", ()).unwrap(), 1);
        }
    }
}

#[test]
fn an_exception_message_shows_the_class_constants_of_its_instance() {
    let source = r#"(module (import "" "id" (global $id i32))
        (type $Failure (struct (field $id i32) (field $code i8) (field $line (mut i32))))
        (tag $failure (param (ref $Failure)))
        (func (export "fail") (throw $failure (struct.new $Failure (global.get $id) (i32.const 258) (i32.const 9)))))"#;
    let engine =
        Engine::new(&Config { opaque_exceptions: true, ..Config::with_mode(Mode::Precise) }).unwrap();
    let module = Module::new(&engine, source).unwrap();
    let mut store = Store::new(&engine, ()).unwrap();
    for id in [41, 42] {
        let mut linker = Linker::new();
        let exporter =
            Module::new(&engine, format!(r#"(module (global (export "id") i32 (i32.const {id})))"#)).unwrap();
        let exporter_instance = linker.instantiate(&mut store, &exporter).unwrap();
        linker.instance("", &exporter_instance);
        let instance = linker.instantiate(&mut store, &module).unwrap();
        let error = instance.get_func("fail").unwrap().call(&mut store, &[]).unwrap_err();
        assert!(error.to_string().contains(&format!("Failure {{id: {id}, code: 2, line: 9}}")), "{error}");
    }
}

#[test]
fn a_snapshot_has_an_edge_to_the_class_constant_of_each_instance() {
    let engine = Engine::new(&Config { profile: true, ..Config::default() }).unwrap();
    let module = Module::new(&engine, format!("(module {BOXES})")).unwrap();
    let mut store = Store::new(&engine, ()).unwrap();
    for box_count in [2, 3] {
        let instance = Linker::new().instantiate(&mut store, &module).unwrap();
        instance.get_typed_func::<u32, ()>("push").unwrap().call(&mut store, box_count).unwrap();
    }
    engine.sample_heap();
    let mut text = Vec::new();
    engine.profile().unwrap().peak.unwrap().write(&mut text).unwrap();
    let file: Value = serde_json::from_slice(&text).unwrap();
    let edges: Vec<usize> = serde_json::from_value(file["edges"].clone()).unwrap();
    // An edge is its kind, the index of its name, and its target.
    let list_targets = |name: &str| {
        let mut targets = Vec::from_iter(
            edges.chunks(3).filter(|edge| file["strings"][edge[1]] == name).map(|edge| edge[2]),
        );
        targets.sort_unstable();
        targets
    };
    let mut reference_counts = Vec::from_iter(list_targets("vtable").chunk_by(usize::eq).map(<[_]>::len));
    reference_counts.sort_unstable();
    assert_eq!(reference_counts, [1, 1, 2, 3]);
    assert_eq!(list_targets("next").len(), 5);
}
