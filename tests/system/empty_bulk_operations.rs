//! Tests zero-length bulk operations. The engine keeps an element segment's references in a heap array, which
//! an empty or dropped segment lacks.

use crate::support::Fixture;
use stillpoint::{Barrier, Config, Marking, Tier, Trap};

/// Element segments of length zero. Instantiation drops the active and the declared one.
const SEGMENTS: [&str; 4] = ["$dropped", "$empty", "$active", "$declared"];

/// Returns the instructions under test. Each reads its element count from local 0.
fn list_operations() -> Vec<String> {
    let from_segments = SEGMENTS.iter().flat_map(|segment| {
        let range = "(i32.const 0) (local.get 0)";
        [
            format!("(table.init $large_table {segment} (i32.const 0) {range})"),
            format!("(table.init $empty_table {segment} (i32.const 0) {range})"),
            format!("(global.set $result (array.new_elem $refs {segment} {range}))"),
            format!("(array.init_elem $refs {segment} (global.get $array) (i32.const 0) {range})"),
        ]
    });
    let on_tables = [
        "(table.fill $empty_table (i32.const 0) (global.get $array) (local.get 0))",
        "(table.copy $empty_table $large_table (i32.const 0) (i32.const 0) (local.get 0))",
        "(table.copy $large_table $empty_table (i32.const 0) (i32.const 0) (local.get 0))",
    ];
    from_segments.chain(on_tables.map(str::to_owned)).collect()
}

#[test]
fn zero_length_operations_succeed_before_and_during_marking() {
    let operations = list_operations();
    let format_export = |(index, body)| format!(r#"(func (export "{index}") (param i32) {body})"#);
    let source = format!(
        r#"(module
          (type $refs (array (mut anyref)))
          (table $large_table 100_000 anyref)
          (table $empty_table 0 anyref)
          (elem $dropped anyref (item (ref.i31 (i32.const 1))))
          (elem $empty anyref)
          (elem $active (table $large_table) (i32.const 0) anyref (item (ref.i31 (i32.const 1))))
          (elem $declared declare anyref (item (ref.i31 (i32.const 1))))
          (global $array (ref $refs) (array.new_default $refs (i32.const 100_000)))
          (global $result (mut anyref) (ref.null any))
          (start $drop) (func $drop (elem.drop $dropped))
          {})"#,
        operations.iter().enumerate().map(format_export).collect::<String>()
    );
    for barrier in [Barrier::Card, Barrier::Satb, Barrier::Hybrid] {
        for tier in [Tier::Baseline, Tier::Optimized] {
            let mut config = Config { tier, ..Config::default() };
            // Incremental marking advances only as the program allocates. This one allocates too little to
            // finish the cycle.
            config.heap.marking = Marking::Incremental;
            config.heap.barrier = barrier;
            config.heap.verify = true;
            let mut fixture = Fixture::new(&config, &source);
            for is_marking in [false, true] {
                if is_marking {
                    fixture.engine.begin_marking().unwrap();
                }
                for (index, operation) in operations.iter().enumerate() {
                    let context = format!("{operation}, {barrier}, {tier}, marking: {is_marking}");
                    fixture.call::<_, ()>(&index.to_string(), 0).expect(&context);
                    // A long operation is split into chunks, between which the thread can stop. The larger
                    // count would take that path, which must check the bounds too.
                    for count in [1, 100_000] {
                        let error = fixture.call::<_, ()>(&index.to_string(), count).unwrap_err();
                        assert_eq!(error.trap(), Some(Trap::TableOutOfBounds), "{context}");
                    }
                }
            }
            fixture.engine.collect().unwrap();
        }
    }
}
