//! The export `checksum`, which hashes everything that is reachable from the globals. It is written in Wasm, so
//! that a module need not export any reference. Such an export would disable the closed-world analysis.
//!
//! `$sN` and `$aN` are the struct and array types. Each has a *prototype*: an instance in an immutable global
//! of the same name. A *class* is a subtype of `$s0`, which has the field `$mark`. `$gN` are the mutable
//! globals.

use super::join_formatted;
use super::module::ModuleGenerator;
use super::statements::format_hash_update;
use super::types::{ARRAY_ELEMENTS, Type};

/// Only instances of classes have a mark field, so the traversal follows at most this many other objects in a
/// row.
const MAX_UNMARKED_DEPTH: u32 = 3;
/// Each object's type is hashed as a number. A struct's number is its index, and an array's is its index plus
/// this constant.
const FIRST_ARRAY_TYPE_ID: usize = 100;
const I31_TYPE_ID: usize = 200;

/// Formats code that hashes `value` if it is a number, and visits it if it is a reference.
fn format_visit(value: &str, ty: Type) -> String {
    if ty.is_reference() {
        format!("(call $visit {value} (local.get $depth))")
    } else {
        format_hash_update(value, ty)
    }
}

/// Formats code that, if `$reference` has the type `type_name`, hashes `type_id` and the contents, and returns.
/// `format_contents` receives the cast reference.
fn format_type_case(type_name: &str, type_id: usize, format_contents: impl FnOnce(&str) -> String) -> String {
    let hash_contents = format_contents(&format!("(ref.cast (ref {type_name}) (local.get $reference))"));
    let hash_type = format_hash_update(&format!("(i64.const {type_id})"), Type::I64);
    format!(
        "\n(if (ref.test (ref {type_name}) (local.get $reference)) (then {hash_type} {hash_contents} (return)))"
    )
}

fn format_struct_cases(module: &ModuleGenerator) -> String {
    // A subtype has a higher index than its parent, and must be tested first.
    join_formatted((0..module.struct_count).rev(), |index| {
        format_type_case(&format!("$s{index}"), index, |object| {
            join_formatted(module.schema.structs[index].fields.iter().enumerate(), |(field_index, field)| {
                let wasm_index = module.schema.get_wasm_field_index(index, field_index);
                let is_signed = false;
                let suffix = field.get_extension_suffix(is_signed);
                format_visit(&format!("(struct.get{suffix} $s{index} {wasm_index} {object})"), field.ty)
            })
        })
    })
}

fn format_array_cases() -> String {
    join_formatted(ARRAY_ELEMENTS.iter().enumerate(), |(index, element)| {
        format_type_case(&format!("$a{index}"), FIRST_ARRAY_TYPE_ID + index, |array| {
            let is_signed = false;
            let suffix = element.get_extension_suffix(is_signed);
            let visit_element =
                format_visit(&format!("(array.get{suffix} $a{index} {array} (local.get $i))"), element.ty);
            format!(
                "(loop $next (if (i32.lt_u (local.get $i) (array.len {array})) (then {visit_element} \
                 (local.set $i (i32.add (local.get $i) (i32.const 1))) (br $next))))"
            )
        })
    })
}

/// Formats `checksum` and its helpers. An instance of a class is marked with a sequence number when it is first
/// visited, and later visits hash only that number. Marks up to `$last_stale_mark` are from earlier calls.
pub fn format_checksum_functions(module: &ModuleGenerator) -> String {
    let struct_cases = format_struct_cases(module);
    let array_cases = format_array_cases();
    let i31_case = format_type_case("i31", I31_TYPE_ID, |reference| {
        format_hash_update(&format!("(i31.get_s {reference})"), Type::I32)
    });
    let visit_globals = join_formatted(module.global_types.iter().enumerate(), |(index, &ty)| {
        format_visit(&format!("(global.get $g{index})"), ty)
    });
    let struct_names = (0..module.struct_count).map(|index| format!("$s{index}"));
    let array_names = (0..ARRAY_ELEMENTS.len()).map(|index| format!("$a{index}"));
    let visit_prototypes = join_formatted(struct_names.chain(array_names), |name| {
        format!("(call $visit (global.get {name}) (local.get $depth))")
    });
    let mark = "(struct.get $s0 $mark (local.get $object))";
    let hash_mark = format_hash_update(mark, Type::I32);
    format!(
        "(global $mark_count (mut i32) (i32.const 0)) (global $last_stale_mark (mut i32) (i32.const 0))
;; A NaN's sign and payload are not specified.
(func $bits (param f64) (result i64)
  (select (i64.reinterpret_f64 (local.get 0)) (i64.const 1) (f64.eq (local.get 0) (local.get 0))))
(func $visit (param $reference eqref) (param $depth i32) (local $i i32) (local $object (ref null $s0))
  (if (ref.test (ref $s0) (local.get $reference)) (then
    (local.set $object (ref.cast (ref $s0) (local.get $reference)))
    (if (i32.gt_u {mark} (global.get $last_stale_mark)) (then {hash_mark} (return)))
    (global.set $mark_count (i32.add (global.get $mark_count) (i32.const 1)))
    (struct.set $s0 $mark (local.get $object) (global.get $mark_count))
    (local.set $depth (i32.const 0))))
  (br_if 0 (i32.gt_u (local.get $depth) (i32.const {MAX_UNMARKED_DEPTH})))
  (local.set $depth (i32.add (local.get $depth) (i32.const 1))) {struct_cases} {array_cases} {i31_case})
(func (export \"checksum\") (result i64) (local $depth i32)
  (global.set $last_stale_mark (global.get $mark_count)) {visit_globals} {visit_prototypes} (global.get $hash))"
    )
}
