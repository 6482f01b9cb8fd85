//! Compares copies and fills of constant length with the same operations of dynamic length.
//!
//! The optimizer expands a short operation of constant length into inline loads and stores.

use crate::support::Fixture;
use stillpoint::{Config, Tier};

/// Each element type, with a fill value of that type.
const ELEMENTS: [(&str, &str); 5] = [
    ("i8", "(i32.const 0x1a5)"),
    ("i16", "(i32.const 0x1a55a)"),
    ("f32", "(f32.const -1.25)"),
    ("i64", "(i64.const 0x0102030405060708)"),
    ("v128", "(v128.const i32x4 1 2 3 4)"),
];

/// Lengths on both sides of each access width, and of the maximum length that is expanded inline.
const COUNTS: [u32; 14] = [0, 1, 2, 3, 4, 7, 8, 9, 15, 17, 33, 64, 128, 129];

/// Returns a module in which each export performs one operation, and returns a hash of the array and the
/// memory. `element` is the array's element type. `value` and `count` are expressions for the fill value and
/// the length.
fn build_source(element: &str, value: &str, count: &str) -> String {
    let operations = [
        format!(
            "(array.copy $array $array (local.get $a) (local.get $to) (local.get $a) (i32.const 5) {count})"
        ),
        format!("(array.fill $array (local.get $a) (local.get $to) {value} {count})"),
        format!("(memory.copy (local.get $to) (i32.const 5) {count})"),
        format!("(memory.fill (local.get $to) (i32.const 0x1a5) {count})"),
    ];
    let element_bits = match element {
        "i8" | "i16" => "(i64.extend_i32_u (array.get_u $array (local.get $a) (local.get $i)))",
        "f32" => "(i64.extend_i32_u (i32.reinterpret_f32 (array.get $array (local.get $a) (local.get $i))))",
        "i64" => "(array.get $array (local.get $a) (local.get $i))",
        _ => "(i64x2.extract_lane 1 (array.get $array (local.get $a) (local.get $i)))",
    };
    let format_export = |(index, operation)| {
        format!(
            r#"(func (export "{index}") (param $to i32) (param $count i32) (result i64) (local $a (ref $array))
              (local.set $a (array.new_data $array $pattern (i32.const 0) (i32.const 150)))
              (memory.init $pattern (i32.const 0) (i32.const 0) (i32.const 150))
              {operation}
              (call $hash (local.get $a)))"#
        )
    };
    let pattern: String = (0..2400).map(|index| format!("\\{:02x}", index * 7 % 113)).collect();
    format!(
        r#"(module
          (type $array (array (mut {element})))
          (memory 1)
          (data $pattern "{pattern}")
          (func $hash (param $a (ref $array)) (result i64) (local $i i32) (local $hash i64)
            (loop $next
              (local.set $hash (i64.add (i64.mul (local.get $hash) (i64.const 1000003))
                (i64.add {element_bits} (i64.load8_u (local.get $i)))))
              (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const 150))))
            (local.get $hash))
          {})"#,
        operations.iter().enumerate().map(format_export).collect::<String>()
    )
}

#[test]
fn constant_and_dynamic_lengths_give_the_same_result() {
    let config = Config { tier: Tier::Optimized, ..Config::default() };
    for (element, value) in ELEMENTS {
        let mut dynamic = Fixture::new(&config, &build_source(element, value, "(local.get $count)"));
        for count in COUNTS {
            let mut constant =
                Fixture::new(&config, &build_source(element, value, &format!("(i32.const {count})")));
            // The destination overlaps the source from below and from above, ends at the end of the array,
            // overruns the array, and overruns the memory.
            let destinations = [2, 6, 150 - count, 151 - count, 65_537 - count];
            for operation in ["0", "1", "2", "3"] {
                for destination in destinations {
                    let args = (destination as i32, count as i32);
                    let [actual, expected] = [&mut constant, &mut dynamic]
                        .map(|fixture| fixture.call::<_, i64>(operation, args).map_err(|error| error.trap()));
                    assert_eq!(actual, expected, "operation {operation}: {count} {element} at {destination}");
                }
            }
        }
    }
}
