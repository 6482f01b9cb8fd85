//! Tests of the host API for tables, globals and memories.

use super::expect_misuse;
use crate::support::{Fixture, iter_collecting_modes, make_stress_config};
use stillpoint::{Config, ErrorKind, Ref, Store, Trap, Val};

const SOURCE: &str = r#"(module
  (type $box (struct (field i32)))
  (type $get (func (result i32)))
  (memory (export "memory") 1 2)
  (table $boxes (export "boxes") 1 300 (ref null $box))
  (table $getters (export "getters") 0 (ref null $get))
  (global $box (export "box") (mut (ref $box)) (struct.new $box (i32.const -1)))
  (global (export "constant") i32 (i32.const 5))
  (global $i32 (export "i32") (mut i32) (i32.const 0))
  (global (export "i64") (mut i64) (i64.const 0))
  (global (export "f32") (mut f32) (f32.const 0))
  (global (export "f64") (mut f64) (f64.const 0))
  (global (export "v128") (mut v128) (v128.const i64x2 0 0))
  (func (export "new") (param i32) (result (ref $box)) (struct.new $box (local.get 0)))
  (func (export "get_i32") (type $get) (global.get $i32))
  (func (export "in_global") (type $get) (struct.get $box 0 (global.get $box)))
  (func (export "in_table") (param i32) (result i32) (struct.get $box 0 (table.get $boxes (local.get 0))))
  (func (export "call") (param i32) (result i32) (call_indirect $getters (type $get) (local.get 0))))"#;

/// Returns the field of the `$box` in `value`, formatted as a string.
fn unbox(store: &mut Store<()>, value: Val) -> String {
    let Val::Ref(object) = value else { panic!("expected an object, found {value}") };
    object.get(store, 0).unwrap().to_string()
}

#[test]
fn a_global_holds_values_of_its_type() {
    let mut fixture = Fixture::new(&Config::default(), SOURCE);
    let instance = fixture.instance.clone();
    let store = &mut fixture.store;
    let get_global = |name| instance.get_global(name).unwrap();
    for (name, value) in [
        ("i32", Val::I32(-7)),
        ("i64", Val::I64(i64::MIN)),
        ("f32", Val::F32(-1.5)),
        ("f64", Val::F64(1e300)),
        ("v128", Val::V128(u128::MAX - 1)),
    ] {
        get_global(name).set(&mut *store, &value).unwrap();
        assert_eq!(
            expect_misuse(get_global(name).set(&mut *store, &Val::I31(0))),
            format!("expected {name}, found (ref i31)")
        );
        assert_eq!(format!("{:?}", get_global(name).get(&mut *store).unwrap()), format!("{value:?}"));
    }
    assert_eq!(
        expect_misuse(get_global("constant").set(&mut *store, &Val::I32(6))),
        "the global is immutable"
    );
    // Error messages print any module-defined type, here `$box`, as `$defined`.
    for mistyped_value in [Val::Null, Val::Ref(Ref::new_extern(&mut *store, ()).unwrap())] {
        assert!(
            expect_misuse(get_global("box").set(&mut *store, &mistyped_value))
                .starts_with("expected (ref $defined)")
        );
    }
    assert_eq!(["get_i32", "in_global"].map(|name| fixture.call::<_, i32>(name, ()).unwrap()), [-7, -1]);
}

#[test]
fn a_table_checks_types_and_bounds() {
    let mut fixture = Fixture::new(&Config::default(), SOURCE);
    let instance = fixture.instance.clone();
    let store = &mut fixture.store;
    let [boxes, getters] = ["boxes", "getters"].map(|name| instance.get_table(name).unwrap());
    let get_function = |name| Val::Func(instance.get_func(name).unwrap());
    for (table, index) in [(&boxes, 1), (&boxes, u64::MAX), (&getters, 0)] {
        assert_eq!(table.get(&mut *store, index).unwrap_err().trap(), Some(Trap::TableOutOfBounds));
        assert_eq!(
            table.set(&mut *store, index, &Val::Null).unwrap_err().trap(),
            Some(Trap::TableOutOfBounds)
        );
    }
    for count in [300, u64::MAX] {
        let error = boxes.grow(&mut *store, count, &Val::Null).unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::Limit(message) if message == "the table cannot grow past 300 elements")
        );
    }
    expect_misuse(boxes.set(&mut *store, 0, &Val::I31(0)));
    expect_misuse(getters.grow(&mut *store, 1, &get_function("new")));
    assert_eq!((boxes.size(), getters.size()), (1, 0));

    assert_eq!(getters.grow(&mut *store, 2, &get_function("get_i32")).unwrap(), 0);
    getters.set(&mut *store, 1, &get_function("in_global")).unwrap();
    let Val::Func(second_getter) = getters.get(&mut *store, 1).unwrap() else {
        panic!("element 1 of `getters` is not a function")
    };
    assert_eq!(second_getter.typed::<(), i32>().unwrap().call(&mut *store, ()).unwrap(), -1);
    assert_eq!([0, 1].map(|index| fixture.call::<_, i32>("call", index).unwrap()), [0, -1]);
}

#[test]
fn objects_stored_by_the_host_in_tables_and_globals_survive_collections() {
    for mode in iter_collecting_modes() {
        // Collects at every allocation, and verifies the heap each time.
        let mut fixture = Fixture::new(&make_stress_config(mode, 1), SOURCE);
        let table = fixture.instance.get_table("boxes").unwrap();
        let global = fixture.instance.get_global("box").unwrap();
        for round in 0..100 {
            let [fill_value, element_value, global_value] =
                [1, 2, 3].map(|step| fixture.call("new", 3 * round + step).unwrap());
            assert_eq!(table.grow(&mut fixture.store, 2, &fill_value).unwrap(), 2 * round as u64 + 1);
            table.set(&mut fixture.store, 2 * round as u64 + 2, &element_value).unwrap();
            global.set(&mut fixture.store, &global_value).unwrap();
        }
        fixture.engine.collect().unwrap();
        for index in 1..=200 {
            // Each round stored two of its three consecutive numbers in the table.
            let expected = index + (index - 1) / 2;
            let element = table.get(&mut fixture.store, index as u64).unwrap();
            assert_eq!(unbox(&mut fixture.store, element), expected.to_string());
            assert_eq!(fixture.call::<_, i32>("in_table", index).unwrap(), expected);
        }
        let value = global.get(&mut fixture.store).unwrap();
        assert_eq!(unbox(&mut fixture.store, value), "300");
    }
}

#[test]
fn memory_reads_and_writes_are_bounds_checked_and_thread_safe() {
    let memory = Fixture::new(&Config::default(), SOURCE).instance.get_memory("memory").unwrap();
    for offset in [65_535, u64::MAX] {
        assert_eq!(memory.write(offset, &[1; 2]).unwrap_err().trap(), Some(Trap::MemoryOutOfBounds));
        assert_eq!(memory.read(offset, &mut [0; 2]).unwrap_err().trap(), Some(Trap::MemoryOutOfBounds));
    }
    std::thread::scope(|scope| {
        for byte in [1, 2] {
            let memory = &memory;
            scope.spawn(move || {
                for length in 0..2000 {
                    let mut bytes = vec![byte; length];
                    memory.write(3, &bytes).unwrap();
                    bytes.fill(0);
                    memory.read(3, &mut bytes).unwrap();
                    assert!(bytes.iter().all(|byte| [1, 2].contains(byte)));
                }
            });
        }
    });
    let mut bytes = [9; 2003];
    memory.read(0, &mut bytes).unwrap();
    assert_eq!([bytes[2], bytes[2002]], [0, 0]);
}
