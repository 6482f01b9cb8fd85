//! Each optimization has its effect on the machine code when it is enabled, and not when it is disabled.
//!
//! `definitions` is the text of a module's fields. The module also defines `$node`, a struct with one mutable
//! reference, `$next`. An export `main` is first called with 100, to collect feedback. `count_comments`
//! searches the listing's annotations, which name inline sequences (`allocation`, `barrier`, `cast`), callees
//! and runtime routines (`Allocate`). `Optimization::Census` is class hierarchy and constant-field analysis.
//!
//! `count_instructions(prefix, substring)` counts the instructions that match both strings.

use crate::listing::{Listing, create_optimized_config, load_module, warm_up_module};
use stillpoint::{Config, Optimization, Tier};

/// Asserts that `has_effect` holds for the last function's code if and only if `optimization` is enabled.
pub fn assert_effect_with_config(
    config: Config,
    optimization: Optimization,
    definitions: &str,
    has_effect: impl Fn(Listing) -> bool,
) {
    for is_enabled in [true, false] {
        let mut config = config.clone();
        if !is_enabled {
            config.disabled.push(optimization);
        }
        let module = load_module(&config, definitions);
        warm_up_module(&module);
        let code = Listing::from_module(&module);
        let listing_text = format!("{code:#?}");
        assert_eq!(has_effect(code), is_enabled, "{listing_text}");
    }
}

pub fn assert_effect(optimization: Optimization, definitions: &str, has_effect: impl Fn(Listing) -> bool) {
    assert_effect_with_config(create_optimized_config(), optimization, definitions, has_effect);
}

/// Creates a configuration that runs baseline code briefly before optimizing, so that the optimizer has
/// feedback.
pub fn create_feedback_config() -> Config {
    Config { tier: Tier::Stress, ..Config::default() }
}

/// Formats a loop around `body` that decrements the first parameter to zero.
pub fn format_countdown_loop(body: &str) -> String {
    format!("(loop $next {body} (br_if $next (local.tee 0 (i32.sub (local.get 0) (i32.const 1)))))")
}

#[test]
fn osr_enters_each_loop_separately() {
    // Without OSR, a function is optimized at most once. With OSR, each of the three
    // loops gets its own optimized entry.
    let phase = format!("(local.set 0 (i32.const 100)) {}", format_countdown_loop(""));
    let count_optimized_compilations = |disabled| {
        let definitions = format!("(func (export \"main\") (param i32) {})", phase.repeat(3));
        let module = load_module(&Config { disabled, ..create_feedback_config() }, &definitions);
        warm_up_module(&module);
        module.engine().stats().functions_optimized
    };
    assert!(count_optimized_compilations(Vec::new()) > 1);
    assert!(count_optimized_compilations(vec![Optimization::Osr]) <= 1);
}

#[test]
fn inlining_expands_a_direct_call() {
    let definitions = "(func $square (param i32) (result i32) (i32.mul (local.get 0) (local.get 0)))
        (func (export \"f\") (param i32) (result i32) (call $square (local.get 0)))";
    assert_effect(Optimization::Inlining, definitions, |code| code.count_instructions("imul", "") == 1);
}

/// Outlining omits a callee's cold paths from its inlined copy.
#[test]
fn outlining_keeps_a_cold_path_out_of_the_caller() {
    let cold_statement =
        "(global.set $g (i32.mul (global.get $g) (i32.xor (global.get $g) (i32.const 0x1234))))";
    let definitions = format!(
        "(global $g (export \"g\") (mut i32) (i32.const 0))
         (func $invert (param i32) (result i32)
           (if (i32.gt_u (local.get 0) (i32.const 999)) (then {}))
           (i32.div_u (i32.const 1000) (local.get 0)))
         (func (export \"main\") (param i32) {})",
        cold_statement.repeat(6),
        format_countdown_loop("(global.set $g (call $invert (local.get 0)))")
    );
    assert_effect_with_config(create_feedback_config(), Optimization::Outlining, &definitions, |code| {
        assert!(
            code.count_instructions("div", "") > 0,
            "the hot path should be inlined in both cases: {code:#?}"
        );
        code.count_instructions("", "0x1234") == 0
    });
}

#[test]
fn speculation_inlines_an_indirect_call() {
    let definitions = format!(
        "(type $unary (func (param i32) (result i32)))
         (table (export \"table\") funcref (elem $count))
         (func $count (type $unary) (i32.mul (local.get 0) (local.get 0)))
         (func (export \"main\") (param i32) (result i32) (local $x i32) {} (local.get $x))",
        format_countdown_loop("(local.set $x (call_indirect (type $unary) (local.get $x) (i32.const 0)))")
    );
    assert_effect_with_config(create_feedback_config(), Optimization::Speculation, &definitions, |code| {
        code.count_instructions("imul", "") > 0
    });
}

#[test]
fn speculation_guards_on_the_index_if_the_table_is_never_written() {
    let definitions = format!(
        "(type $unary (func (param i32) (result i32)))
         (table 0x200 funcref) (elem (i32.const 0x123) $square)
         (global $index (export \"index\") (mut i32) (i32.const 0x123))
         (func $square (type $unary) (i32.mul (local.get 0) (local.get 0)))
         (func (export \"main\") (param i32) (result i32) (local $x i32) {} (local.get $x))",
        format_countdown_loop(
            "(local.set $x (call_indirect (type $unary) (local.get $x) (global.get $index)))"
        )
    );
    assert_effect_with_config(create_feedback_config(), Optimization::Speculation, &definitions, |code| {
        // `Table` annotates an instruction that uses the address of the table's record.
        code.count_instructions("cmp", "0x123") > 0 && code.get_inner_loop().count_comments("Table") == 0
    });
}

/// The module is not closed-world, since an outside reference can enter through the exported global.
#[test]
fn class_hierarchy_analysis_speculates_without_a_closed_world() {
    let definitions = format!(
        "(rec (type $object (struct (field (ref $methods)))) (type $methods (struct (field (ref $get))))
              (type $get (func (param (ref $object)) (result i32))))
         (global $methods (ref $methods) (struct.new $methods (ref.func $get)))
         (global $object (export \"object\") (mut (ref $object)) (struct.new $object (global.get $methods)))
         (func $get (type $get) (i32.const 1))
         (func (export \"main\") (param i32) (local $receiver (ref $object)) {})",
        format_countdown_loop(
            "(drop (call_ref $get (local.tee $receiver (global.get $object))
               (struct.get $methods 0 (struct.get $object 0 (local.get $receiver)))))"
        )
    );
    // Without the analysis, the method is loaded and compared with the address of the function `$get`.
    assert_effect_with_config(create_feedback_config(), Optimization::Census, &definitions, |code| {
        code.count_comments("get") == 0
    });
}

#[test]
fn class_hierarchy_analysis_folds_only_unwritten_mutable_fields() {
    let definitions = "(type $box (struct (field (mut i32)) (field (mut i32))))
        (global $box (mut (ref null $box)) (ref.null none))
        (func (export \"fill\") (global.set $box (struct.new $box (i32.const 0x1234) (i32.const 0x5678))))
        (func (export \"set\") (struct.set $box 1 (global.get $box) (i32.const 0)))
        (func (export \"f\") (result i32 i32)
          (struct.get $box 0 (global.get $box)) (struct.get $box 1 (global.get $box)))";
    assert_effect(Optimization::Census, definitions, |code| {
        assert_eq!(code.count_instructions("mov", "0x5678"), 0);
        code.count_instructions("mov", "0x1234") == 1
    });
}

#[test]
fn class_hierarchy_analysis_folds_a_constant_field() {
    let definitions = "(type $box (struct (field i32)))
        (global $box (mut (ref null $box)) (ref.null none))
        (func (export \"fill\") (global.set $box (struct.new $box (i32.const 0x1234))))
        (func (export \"f\") (result i32) (struct.get $box 0 (global.get $box)))";
    assert_effect(Optimization::Census, definitions, |code| code.count_instructions("mov", "0x1234") == 1);
}

#[test]
fn simplification_removes_a_redundant_cast() {
    let definitions = "(func (export \"f\") (param (ref $node)) (result (ref $node))
        (ref.cast (ref $node) (block (result anyref) (local.get 0))))";
    assert_effect(Optimization::Simplification, definitions, |code| code.count_comments("cast") == 0);
}

#[test]
fn load_elimination_reuses_a_load_across_an_unrelated_store() {
    // Cranelift assumes that the store between the two loads may alias either of them.
    let definitions = "(type $pair (struct (field (mut i64)) (field (mut i64))))
        (func (export \"f\") (param (ref $pair) (ref $pair)) (result i64)
          (struct.set $pair 1 (local.get 1) (struct.get $pair 0 (local.get 0)))
          (struct.get $pair 0 (local.get 0)))";
    assert_effect(Optimization::LoadElimination, definitions, |code| {
        // Counts the loads of field 0, which is at offset 8.
        code.count_instructions("mov r", "+8]") == 1
    });
}

#[test]
fn jump_threading_avoids_materializing_a_condition() {
    let definitions = "(func (export \"f\") (param i32 i32) (result i32)
        (if (result i32)
          (if (result i32) (local.get 0) (then (i32.const 1)) (else (i32.lt_s (local.get 1) (i32.const 9))))
          (then (i32.mul (local.get 1) (local.get 1)))
          (else (local.get 1))))";
    // A `setcc` instruction would materialize the condition.
    assert_effect(Optimization::JumpThreading, definitions, |code| code.count_instructions("set", "") == 0);
}

/// Splitting duplicates the code after a merge for the cold predecessor, so that the new object does not
/// escape.
#[test]
fn splitting_removes_an_allocation_that_merges_with_a_cold_path() {
    let definitions = format!(
        "(type $box (struct (field i32)))
         (global $other (export \"other\") (mut (ref $box)) (struct.new_default $box))
         (func (export \"main\") (param i32) (result i32) (local $sum i32) {} (local.get $sum))",
        format_countdown_loop(
            "(if (result (ref $box)) (i32.gt_u (local.get 0) (i32.const 999))
               (then (global.get $other))
               (else (struct.new $box (local.get 0))))
             (local.set $sum (i32.add (struct.get $box 0) (local.get $sum)))"
        )
    );
    // Jump threading would also duplicate a block this short.
    let config = Config { disabled: vec![Optimization::JumpThreading], ..create_feedback_config() };
    assert_effect_with_config(config, Optimization::Splitting, &definitions, |code| {
        code.count_comments("allocation") == 0
    });
}

#[test]
fn escape_analysis_removes_a_local_allocation() {
    let definitions =
        "(func (export \"f\") (param (ref $node)) (result (ref null $node)) (local $new (ref $node))
        (struct.set $node $next (local.tee $new (struct.new_default $node)) (local.get 0))
        (struct.get $node $next (local.get $new)))";
    assert_effect(Optimization::EscapeAnalysis, definitions, |code| code.count_comments("allocation") == 0);
}

#[test]
fn layout_moves_cold_blocks_out_of_a_loop() {
    // Either arm may come first by chance, so there is a cold `then` arm and a cold `else` arm.
    let store = "(global.set $g (i32.const 0x1234))";
    let false_condition = "(i32.gt_u (local.get 0) (i32.const 999))";
    let definitions = format!(
        "(global $g (export \"g\") (mut i32) (i32.const 0))
         (func (export \"main\") (param i32) {})",
        format_countdown_loop(&format!(
            "(if {false_condition} (then {store}))
             (if (i32.lt_u (local.get 0) (i32.const 500)) (then (global.set $g (local.get 0))) (else {store}))"
        ))
    );
    assert_effect_with_config(create_feedback_config(), Optimization::Layout, &definitions, |code| {
        code.count_instructions("", "0x1234") > 0
            && code.get_inner_loop().count_instructions("", "0x1234") == 0
    });
}

#[test]
fn outlining_treats_a_loop_that_is_entered_once_as_cold() {
    let definitions = format!(
        "(global $g (export \"g\") (mut i32) (i32.const 0))
         (func $initialize (local i32)
           (br_if 0 (global.get $g))
           (local.set 0 (i32.const 900))
           {})
         (func (export \"main\") (param i32) (local.set 0 (i32.const 900)) {})",
        format_countdown_loop(
            &"(global.set $g (i32.or (i32.mul (global.get $g) (local.get 0)) (i32.const 0x1234)))".repeat(6)
        ),
        format_countdown_loop("(call $initialize)")
    );
    // The adaptive tier has not optimized anything after so few iterations, so the feedback covers them all.
    assert_effect_with_config(Config::default(), Optimization::Outlining, &definitions, |code| {
        code.count_instructions("", "0x1234") == 0
    });
}

/// Formats a function that passes its parameter to a `br_table`, whose three cases yield `values`. The code after
/// it is too long to be copied into each case.
fn format_switch(values: [&str; 3]) -> String {
    let [first, second, third] = values;
    format!(
        "(func (export \"f\") (param i32 i32) (result i32)
           (i32.popcnt (i32.clz (i32.popcnt (i32.ctz (i32.popcnt (block $result (result i32)
             (block $third (block $second (block $first (br_table $first $second $first $third (local.get 0)))
               (br $result {first})) (br $result {second})) {third})))))))"
    )
}

#[test]
fn a_switch_between_constants_becomes_a_lookup() {
    let definitions = format_switch(["(i32.const 5)", "(i32.const 11)", "(i32.const 7)"]);
    assert_effect(Optimization::Switches, &definitions, |code| code.count_instructions("j", "") == 0);
}

#[test]
fn a_switch_with_few_cases_becomes_comparisons() {
    let definitions =
        format_switch(["(i32.clz (local.get 1))", "(i32.ctz (local.get 1))", "(i32.popcnt (local.get 1))"]);
    assert_effect(Optimization::Switches, &definitions, |code| code.count_instructions("jmp r", "") == 0);
}

#[test]
fn a_switch_that_assigns_many_locals_gets_no_table_for_each() {
    let format_assignments =
        |value| (1..20).map(|local| format!("(local.set {local} (i32.const {value}))")).collect::<String>();
    let uses: String = (1..20).map(|local| format!("(local.get {local}) (i32.mul)")).collect();
    let definitions = format!(
        "(func (export \"f\") (param i32) (result i32) (local {})
           (block $done (block $second (block $first (br_table {} (local.get 0))) {} (br $done)) {})
           (local.get 0) {uses})",
        "i32 ".repeat(19),
        "$first $second ".repeat(100),
        format_assignments(3),
        format_assignments(5)
    );
    let code = Listing::from_module(&load_module(&create_optimized_config(), &definitions));
    assert!(code.count_comments("constant pool") < 100, "{code:#?}");
}

#[test]
fn if_conversion_replaces_only_a_branch_that_goes_both_ways() {
    let format_definitions = |mask: i32| {
        format!(
            "(func (export \"main\") (param i32) (result i32) (local $sum i32) {} (local.get $sum))",
            format_countdown_loop(&format!(
                "(if (i32.and (local.get 0) (i32.const {mask})) (then (local.set $sum (i32.xor (local.get $sum) (local.get 0)))))"
            ))
        )
    };
    // A strip's bound would be computed with a select too.
    let config = Config { disabled: vec![Optimization::StripMining], ..Config::default() };
    let has_select = |code: Listing| code.count_instructions("cmov", "") > 0;
    assert_effect_with_config(config.clone(), Optimization::IfConversion, &format_definitions(1), has_select);
    let biased_module = load_module(&config, &format_definitions(31));
    warm_up_module(&biased_module);
    assert!(!has_select(Listing::from_module(&biased_module)));
}

#[test]
fn a_three_way_comparison_folds_into_its_test() {
    let definitions = "(func (export \"f\") (param i32 i32) (result i32)
        (i32.le_s (i31.get_s (ref.i31 (i32.sub (i32.gt_s (local.get 0) (local.get 1)) (i32.lt_s (local.get 0) (local.get 1)))))
          (i32.const 0)))";
    assert_effect(Optimization::Simplification, definitions, |code| code.count_instructions("set", "") == 1);
}

#[test]
fn allocation_merging_unboxes_a_value_that_a_loop_carries() {
    let definitions = format!(
        "(type $box (struct (field i32)))
         (func (export \"f\") (param i32) (result i32) (local $box (ref $box))
           (local.set $box (struct.new $box (i32.const 1)))
           {}
           (struct.get $box 0 (local.get $box)))",
        format_countdown_loop(
            "(local.set $box (struct.new $box (i32.mul (struct.get $box 0 (local.get $box)) (local.get 0))))"
        )
    );
    assert_effect(Optimization::AllocationMerging, &definitions, |code| code.count_comments("Allocate") == 0);
}

#[test]
fn scheduling_keeps_the_terms_of_a_sum_out_of_the_frame() {
    // Each term is added to one of two sums.
    let add_term = |index| {
        let (sum, offset) = (1 + index % 2, 4 * index);
        format!(
            "(local.set {sum} (i32.xor (i32.mul (local.get {sum}) (local.get 0)) (i32.load offset={offset} (local.get 0))))"
        )
    };
    let terms: String = (0..60).map(add_term).collect();
    let definitions = format!(
        "(memory 1) (func (export \"f\") (param i32 i32 i32) (result i32 i32) {terms} (local.get 1) (local.get 2))"
    );
    // The prologue and the epilogue may save and restore four registers.
    assert_effect(Optimization::Scheduling, &definitions, |code| code.count_instructions("", "[rsp") <= 8);
}

#[test]
fn allocation_folding_merges_adjacent_allocations() {
    let definitions =
        "(func (export \"f\") (result (ref $node)) (struct.new $node (struct.new_default $node)))";
    assert_effect(Optimization::AllocationFolding, definitions, |code| code.count_comments("Allocate") == 1);
}

#[test]
fn barrier_elision_omits_the_barrier_for_a_new_object() {
    let definitions = "(func (export \"f\") (result (ref $node)) (local $new (ref $node))
        (struct.set $node $next (local.tee $new (struct.new_default $node)) (local.get $new))
        (local.get $new))";
    assert_effect(Optimization::BarrierElision, definitions, |code| code.count_comments("barrier") == 0);
}

/// The function has too many locals for all to be SSA values, and each cold local occurs in the bytecode more
/// often than the loop's locals do.
#[test]
fn the_loop_of_a_huge_function_keeps_its_locals_in_registers() {
    const COLD_LOCAL_COUNT: usize = 600;
    let locals = "i32 ".repeat(COLD_LOCAL_COUNT);
    let update_local = |index| {
        format!("(local.set {index} (i32.add (i32.load (local.get {index})) (local.get {index})))").repeat(3)
    };
    let cold_code: String = (2..COLD_LOCAL_COUNT).map(update_local).collect();
    let definitions = format!(
        "(memory 1) (func (param $count i32) (result i32) (local $sum i32) (local {locals}) {cold_code}
          (loop $next
            (local.set $sum (i32.xor (local.get $sum) (local.get $count)))
            (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))
          (local.get $sum))"
    );
    let code = Listing::from_module(&load_module(&create_optimized_config(), &definitions)).get_inner_loop();
    assert!(code.count_instructions("xor", "") > 0, "{code:#?}");
    // The only memory operand allowed is `[r15]`, the word of the thread's context that a poll reads.
    assert_eq!(code.count_instructions("mov", "["), code.count_instructions("mov", "[r15]"), "{code:#?}");
}

/// A closure's code is a class constant, and each of these functions has a class of its own.
const CLOSURES: &str = "
    (type $code (func (param eqref) (result i32)))
    (type $closure (sub (struct (field $code (ref $code)))))
    (type $adder (sub final $closure (struct (field (ref $code)) (field $addend i32))))
    (global $current (mut eqref) (ref.null none))
    (func $add (type $code) (struct.get $adder $addend (ref.cast (ref $adder) (local.get 0))))
    (func $zero (type $code) (i32.const 0))
    (elem declare func $add $zero)
    (func $assign (param i32)
      (global.set $current (struct.new $closure (ref.func $zero)))
      (global.set $current (struct.new $adder (ref.func $zero) (local.get 0)))
      (global.set $current (struct.new $adder (ref.func $add) (local.get 0))))
    (func $initialize (call $assign (i32.const 1)))
    (start $initialize)";

#[test]
fn a_test_for_a_specialized_type_reads_only_the_header() {
    let definitions =
        format!("{CLOSURES} (func (result i32) (ref.test (ref $closure) (global.get $current)))");
    assert_effect(Optimization::ConstantFields, &definitions, |code| code.count_comments("Shapes") == 0);
}

#[test]
fn one_guard_on_a_closure_selects_its_code_and_its_type() {
    let call =
        "(local.set $sum (i32.add (local.get $sum) (call_ref $code (local.tee $closure (global.get $current))
        (struct.get $closure $code (ref.cast (ref $closure) (local.get $closure))))))";
    let definitions = format!(
        "{CLOSURES} (func (export \"main\") (param i32) (result i32) (local $closure eqref) (local $sum i32) {} (local.get $sum))",
        format_countdown_loop(call)
    );
    assert_effect_with_config(create_feedback_config(), Optimization::ConstantFields, &definitions, |code| {
        // `$add` is inlined behind a comparison of the header, so the code does not need its address.
        code.count_instructions("cmp", "dword ptr") == 1 && code.count_comments("add") == 0
    });
}
