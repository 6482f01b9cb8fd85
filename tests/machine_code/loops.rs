//! Each loop optimization has its effect on the machine code when it is enabled, and not when it is disabled.

use crate::listing::{Listing, create_optimized_config, load_module, warm_up_module};
use crate::optimizations::{assert_effect, assert_effect_with_config, format_countdown_loop};
use stillpoint::{Config, Optimization};

fn create_config_without_strips() -> Config {
    Config { disabled: vec![Optimization::StripMining], ..create_optimized_config() }
}

/// Formats a function that hashes the elements at `index` of an array in a mutable global, for `$i` up to a limit.
fn format_array_loop(index: &str) -> String {
    format!(
        "(type $numbers (array (mut i32)))
         (global $numbers (export \"numbers\") (mut (ref null $numbers)) (ref.null $numbers))
         (func (export \"f\") (param $limit i32) (result i32) (local $i i32) (local $hash i32)
           (block $done (loop $next
             (br_if $done (i32.ge_s (local.get $i) (local.get $limit)))
             (local.set $hash (i32.mul (local.get $hash) (array.get $numbers (global.get $numbers) {index})))
             (local.set $i (i32.add (local.get $i) (i32.const 1)))
             (br $next)))
           (local.get $hash))"
    )
}

#[test]
fn a_strip_has_no_poll_and_no_load_of_a_mutable_global() {
    assert_effect(Optimization::StripMining, &format_array_loop("(local.get $i)"), |code| {
        let inner_loop = code.get_inner_loop();
        assert!(inner_loop.count_instructions("imul", "") > 0, "{code:#?}");
        inner_loop.count_comments("poll") == 0 && inner_loop.count_comments("Global") == 0
    });
}

/// Without feedback, the flattening path seems to run in every iteration.
#[test]
fn a_lazy_initialization_does_not_prevent_a_strip() {
    let definitions = format!(
        "(type $text (struct (field $pending (mut (ref null $node))) (field $hash (mut i32))))
         (import \"host\" \"flatten\" (func $flatten (result i32)))
         (func (export \"f\") (param i32 (ref $text)) (result i32) (local $sum i32) {} (local.get $sum))",
        format_countdown_loop(
            "(if (i32.eqz (ref.is_null (struct.get $text $pending (local.get 1))))
               (then (loop $fragments (br_if $fragments (call $flatten)))
                 (struct.set $text $pending (local.get 1) (ref.null $node))))
             (local.set $sum (i32.mul (local.get $sum) (struct.get $text $hash (local.get 1))))"
        )
    );
    let code = Listing::from_module(&load_module(&create_optimized_config(), &definitions));
    // The checked iteration, the strip and the rest of the flattening iteration each have a copy.
    assert!(code.count_instructions("imul", "") >= 3, "{code:#?}");
}

#[test]
fn a_strip_has_only_the_branch_of_its_back_edge() {
    for index in [
        "(local.get $i)",
        "(i32.sub (local.get $limit) (i32.shl (local.get $i) (i32.const 1)))",
        "(i31.get_s (ref.i31 (i32.add (local.get $i) (i32.const 3))))",
    ] {
        assert_effect(Optimization::RangeCheckElimination, &format_array_loop(index), |code| {
            code.get_inner_loop().count_instructions("j", "") == 1
        });
    }
}

#[test]
fn unrolling_runs_several_iterations_for_each_back_edge() {
    assert_effect(Optimization::Unrolling, &format_array_loop("(local.get $i)"), |code| {
        code.get_inner_loop().count_instructions("imul", "") > 1
    });
}

#[test]
fn rotation_ends_an_iteration_with_a_conditional_branch() {
    let definitions = format_array_loop("(local.get $i)");
    assert_effect_with_config(create_config_without_strips(), Optimization::Rotation, &definitions, |code| {
        code.get_inner_loop().count_instructions("jmp", "") == 0
    });
}

#[test]
fn alignment_pads_the_head_of_an_inner_loop() {
    let definitions = format_array_loop("(local.get $i)");
    assert_effect_with_config(
        create_config_without_strips(),
        Optimization::Alignment,
        &definitions,
        |code| code.count_instructions("nop", "") > 0 && code.get_inner_loop().0[0].offset % 32 == 0,
    );
}

#[test]
fn unswitching_hoists_a_loop_invariant_branch() {
    let definitions = format!(
        "(func (export \"f\") (param i32 i32) (result i32) (local $x i32) {} (local.get $x))",
        format_countdown_loop(
            "(if (i32.eq (local.get 1) (i32.const 0x123))
               (then (local.set $x (i32.div_u (local.get $x) (local.get 0))))
               (else (local.set $x (i32.add (local.get $x) (local.get 0)))))"
        )
    );
    assert_effect_with_config(
        create_config_without_strips(),
        Optimization::Unswitching,
        &definitions,
        |code| code.get_inner_loop().count_instructions("cmp", "0x123") == 0,
    );
}

#[test]
fn peeling_hoists_a_loop_invariant_load() {
    let definitions = format!(
        "(type $box (struct (field i32)))
         (func (export \"f\") (param i32 (ref $box)) (result i32) (local $x i32) {} (local.get $x))",
        format_countdown_loop(
            "(local.set $x (i32.mul (i32.xor (local.get $x) (local.get 0)) (struct.get $box 0 (local.get 1))))"
        )
    );
    assert_effect_with_config(create_config_without_strips(), Optimization::Peeling, &definitions, |code| {
        // The field is at offset 4.
        code.count_instructions("", "+4]") > 0 && code.get_inner_loop().count_instructions("", "+4]") == 0
    });
}

#[test]
fn full_unrolling_removes_a_loop_with_three_iterations() {
    let definitions = format!(
        "(func (export \"f\") (param i32 i32) (result i32) (local.set 0 (i32.const 3)) {} (local.get 1))",
        "(loop $next (local.set 1 (i32.mul (local.get 1) (local.get 1)))
           (br_if $next (i32.gt_s (local.tee 0 (i32.sub (local.get 0) (i32.const 1))) (i32.const 0))))"
    );
    assert_effect(Optimization::FullUnrolling, &definitions, |code| {
        code.count_instructions("imul", "") == 3 && code.count_instructions("j", "") == 0
    });
}

/// Kotlin tests for an interface in this way.
#[test]
fn a_search_in_the_metadata_of_a_known_class_folds() {
    let definitions = "(type $ids (array i64))
        (type $class (struct (field (ref $ids))))
        (type $object (struct (field (ref $class))))
        (global $class (ref $class) (struct.new $class (array.new_fixed $ids 3 (i64.const 4) (i64.const 9) (i64.const 2))))
        (func $implements (param $object (ref $object)) (param $id i64) (result i32) (local $i i32) (local $ids (ref $ids))
          (local.set $ids (struct.get $class 0 (struct.get $object 0 (local.get $object))))
          (loop $next
            (if (i64.eq (array.get $ids (local.get $ids) (local.get $i)) (local.get $id)) (then (return (i32.const 1))))
            (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (array.len (local.get $ids)))))
          (i32.const 0))
        (func (export \"f\") (result i32) (call $implements (struct.new $object (global.get $class)) (i64.const 2)))";
    assert_effect(Optimization::ConstantLoops, definitions, |code| code.count_instructions("j", "") == 0);
}

#[test]
fn a_folded_loop_still_defines_its_constants() {
    let definitions = "(func (export \"main\") (param i32) (result i32) (local $i i32) (local $vector v128)
        (loop $next (local.set $vector (v128.const i32x4 7 7 7 7))
          (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const 3))))
        (i32x4.extract_lane 0 (local.get $vector)))";
    // The simplifier would move the constant out of the loop.
    let config = Config { disabled: vec![Optimization::Simplification], ..create_optimized_config() };
    assert_eq!(Listing::from_module(&load_module(&config, definitions)).count_instructions("j", ""), 0);
}

#[test]
fn an_infrequent_call_leaves_the_other_paths_their_registers() {
    let update_products: String = (1..8)
        .map(|index| format!("(local.set {index} (i32.mul (local.get {index}) (local.get {})))", index - 1))
        .collect();
    let definitions = format!(
        "(func $infrequent)
         (func (export \"main\") (param i32) (result i32) (local i32 i32 i32 i32 i32 i32 i32) {} (local.get 7))",
        format_countdown_loop(&format!(
            "(if (i32.eqz (i32.and (local.get 0) (i32.const 7))) (then (call $infrequent))) {update_products}"
        ))
    );
    // The adaptive tier collects feedback, which shows that the call is infrequent.
    let config =
        Config { disabled: vec![Optimization::StripMining, Optimization::Inlining], ..Config::default() };
    assert_effect_with_config(config, Optimization::CallSpills, &definitions, |code| {
        let first_index = code.0.iter().position(|line| line.instruction.starts_with("imul")).unwrap();
        code.0[first_index..][..7]
            .iter()
            .all(|line| line.instruction.starts_with("imul") && !line.instruction.contains('['))
    });
}

#[test]
fn only_the_slow_path_of_a_poll_tests_for_stale_code() {
    let definitions = format!(
        "(func $rare) (func (export \"main\") (param i32) {})",
        format_countdown_loop("(if (i32.eq (local.get 0) (i32.const 999)) (then (call $rare)))")
    );
    let config =
        Config { disabled: vec![Optimization::StripMining, Optimization::Inlining], ..Config::default() };
    let module = load_module(&config, &definitions);
    warm_up_module(&module);
    let code = Listing::from_module(&module);
    assert_eq!(code.count_comments("Counters"), 1, "{code:#?}");
    assert_eq!(code.get_inner_loop().count_comments("Counters"), 0, "{code:#?}");
}
