//! Tests that a backtrace reports the same instructions in every tier.

use crate::support::Fixture;
use stillpoint::{Config, Tier};
use strum::VariantArray;

/// Asserts that the backtrace of `main(1)` has the instructions that follow the comments `(;0;)`, `(;1;)` and
/// so on, innermost first. It is checked before and after 20 calls of `main(0)`, which let `main` be optimized.
fn assert_backtrace(module_fields: &str) {
    let source = format!("(module (type $box (sub (struct (field (mut i32))))) (memory 1) {module_fields})");
    let expected: Vec<_> =
        (0..).map_while(|depth| find_marker_offset(&source, &format!("(;{depth};)"))).collect();
    for &tier in Tier::VARIANTS {
        let mut fixture = Fixture::new(&Config { tier, ..Config::default() }, &source);
        for argument in [1].into_iter().chain([0; 20]).chain([1; 2]) {
            let outcome = fixture.call::<_, ()>("main", argument);
            if argument == 1 {
                let error = outcome.unwrap_err();
                let actual: Vec<_> = error.backtrace().frames.iter().map(|frame| frame.offset).collect();
                assert_eq!(actual, expected, "{tier}: {error}");
            }
        }
    }
}

/// Returns the binary offset of the instruction after `marker`, or `None` if `source` lacks `marker`.
/// Replaces `marker` with two different instructions, and finds the first byte at which the binaries differ.
fn find_marker_offset(source: &str, marker: &str) -> Option<u32> {
    let [with_nop, with_unreachable] =
        [" nop ", " unreachable "].map(|filler| wat::parse_str(source.replace(marker, filler)).unwrap());
    let original = wat::parse_str(source).unwrap();
    assert!(with_nop.len() <= original.len() + 1, "the filler must not lengthen a preceding size field");
    with_nop.iter().zip(&with_unreachable).position(|(left, right)| left != right).map(|offset| offset as u32)
}

#[test]
fn a_trap_is_not_attributed_to_the_branch_to_it() {
    assert_backtrace(
        r#"(func $check (param i32) (if (i32.eqz (local.get 0)) (then unreachable)))
           (func (export "main") (param i32) (call $check (local.get 0)) (;0;) unreachable)"#,
    );
}

/// The optimizer may omit `ref.as_non_null` and let the following access fault instead.
#[test]
fn an_implicit_null_check_is_not_attributed_to_the_access() {
    for access in [
        "struct.get $box 0 global.set $out",
        "i32.const 1 struct.set $box 0",
        "ref.test (ref $leaf) global.set $out",
    ] {
        assert_backtrace(&format!(
            r#"(type $leaf (sub final $box (struct (field (mut i32)))))
               (global $box (export "box") (mut (ref null $box)) (ref.null $box))
               (global $out (mut i32) (i32.const 0))
               (func $get (result (ref $box)) global.get $box (;0;) ref.as_non_null)
               (func (export "main") (param i32) (;1;) call $get {access})"#
        ));
    }
}

#[test]
fn a_null_check_is_not_attributed_to_the_preceding_cast() {
    assert_backtrace(
        r#"(global $any (export "any") (mut anyref) (ref.null any))
           (func (export "main") (param i32)
             global.get $any ref.cast (ref null $box) i32.const 1 (;0;) struct.set $box 0)"#,
    );
}

/// Instruction selection may fuse the load and its user into one machine instruction.
#[test]
fn a_faulting_load_is_not_attributed_to_its_user() {
    for load_user in [
        "i32.const 3 i32.mul i32.const 5 i32.mul global.set $out",
        "local.get 0 i32.eq if (global.set $out (i32.const 1)) end",
        "local.get 0 i32.add local.set 0 local.get $address local.get 0 i32.store",
        "local.get $address i32.load offset=4 local.set $address local.get 0 i32.xor local.get $address i32.sub global.set $out",
    ] {
        assert_backtrace(&format!(
            r#"(global $out (mut i32) (i32.const 0))
               (func (export "main") (param i32) (local $address i32)
                 (local.tee $address (i32.shl (local.get 0) (i32.const 20))) (;0;) i32.load {load_user})"#
        ));
    }
}

#[test]
fn a_faulting_store_is_not_attributed_to_the_overwriting_store() {
    assert_backtrace(
        r#"(func (export "main") (param i32) (local $address i32)
             (local.tee $address (i32.shl (local.get 0) (i32.const 20))) i32.const 1 (;0;) i32.store
             local.get $address i32.const 2 i32.store)"#,
    );
}

#[test]
fn a_tail_call_leaves_no_frame() {
    for call in
        ["(return_call $fail (local.get 0))", "(return_call_ref $ty (local.get 0) (global.get $target))"]
    {
        assert_backtrace(&format!(
            r#"(type $ty (func (param i32)))
               (global $target (export "target") (mut (ref $ty)) (ref.func $fail))
               (func $fail (type $ty) (if (local.get 0) (then (;0;) unreachable)))
               (func $middle (param i32) {call})
               (func (export "main") (param i32) local.get 0 (;1;) call $middle)"#
        ));
    }
}

#[test]
fn an_exception_keeps_its_backtrace_past_handlers_for_other_tags() {
    assert_backtrace(
        r#"(tag $thrown) (tag $other)
           (func $inner (param i32)
             (block $caught (try_table (catch $other $caught) (if (local.get 0) (then (;0;) throw $thrown)))))
           (func $middle (param i32)
             (block $caught (try_table (catch $other $caught) local.get 0 (;1;) call $inner)))
           (func (export "main") (param i32) local.get 0 (;2;) call $middle)"#,
    );
}

#[test]
fn rethrowing_an_exception_begins_a_new_backtrace() {
    assert_backtrace(
        r#"(tag $thrown)
           (func $inner (param i32) (if (local.get 0) (then (throw $thrown))))
           (func $rethrow (param exnref) local.get 0 (;0;) throw_ref)
           (func (export "main") (param i32)
             (block $caught (result exnref) (try_table (catch_all_ref $caught) (call $inner (local.get 0))) (return))
             (;1;) call $rethrow)"#,
    );
}
