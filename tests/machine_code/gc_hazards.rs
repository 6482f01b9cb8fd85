//! Cranelift is unaware of the collector. These tests check that it makes no transformation that would break
//! the collector. The *hot path* of a listing is its instructions before the first `ret`.
//!
//! `count_instructions(prefix, substring)` counts the instructions that match both strings. `$node` is a
//! struct with one mutable reference, `$next`.

use crate::listing::{Listing, create_optimized_config, load_module};
use stillpoint::{Config, Engine, Mode, Optimization, Tier, script};

fn compile_hot_path(definitions: &str) -> Listing {
    Listing::from_module(&load_module(&create_optimized_config(), definitions)).into_hot_path()
}

/// Counts the stores at offset 8 of an object, which is the field `$next` of a `$node`. Stores to the stack
/// are subtracted.
fn count_field_stores(code: &Listing) -> usize {
    code.count_instructions("mov [", "+8],") - code.count_instructions("mov [rsp", "+8],")
}

/// The marker may clean the card between the two stores, so each store's barrier must load the card's byte
/// again.
#[test]
fn equal_stores_each_keep_their_barrier() {
    let store = "(struct.set $node $next (local.get 0) (local.get 1))";
    let code =
        compile_hot_path(&format!("(func (export \"f\") (param (ref $node) (ref $node)) {store} {store})"));
    assert_eq!(count_field_stores(&code), 2, "{code:#?}");
    // The only accesses to single bytes are those to the card.
    assert_eq!(code.count_instructions("", "byte ptr"), 2, "{code:#?}");
}

#[test]
fn an_overwritten_initializing_store_is_not_eliminated() {
    // The stores are adjacent, since any access between them would itself stop Cranelift from removing the
    // first. Escape analysis is disabled, since it would merge them.
    let config = Config { disabled: vec![Optimization::EscapeAnalysis], ..create_optimized_config() };
    let definitions =
        "(func (export \"f\") (param (ref $node) (ref $node)) (result (ref $node)) (local $new (ref $node))
        (struct.set $node $next (local.tee $new (struct.new $node (local.get 0))) (local.get 1))
        (local.get $new))";
    let code = Listing::from_module(&load_module(&config, definitions)).into_hot_path();
    assert_eq!(count_field_stores(&code), 2, "{code:#?}");
}

#[test]
fn polls_and_allocation_keep_references_in_registers() {
    let code = compile_hot_path(
        "(func (export \"f\") (param $from (ref null $node)) (result (ref null $node))
           (local $to (ref null $node))
           (loop $next
             (local.set $to (struct.new $node (local.get $to)))
             (local.set $from (struct.get $node $next (local.get $from)))
             (br_if $next (i32.eqz (ref.is_null (local.get $from)))))
           (local.get $to))",
    );
    assert_eq!(code.count_instructions("", "[rsp"), 0, "{code:#?}");
    assert_eq!(code.count_instructions("call", ""), 0, "{code:#?}");
    // This instruction is the poll.
    assert_eq!(code.count_instructions("test [", ""), 1, "{code:#?}");
}

/// Folding allocates adjacent objects with one limit check, and one slow-path call (`Allocate` in the listing).
/// If the code kept only a pointer to the first object, a conservative scan would not retain the second.
#[test]
fn a_folded_allocation_is_not_addressed_through_its_neighbor() {
    let config = Config { tier: Tier::Optimized, ..Config::with_mode(Mode::Conservative) };
    let definitions = "(import \"host\" \"collect\" (func $collect))
        (type $box (struct (field (mut i64))))
        (global $shared (export \"shared\") (mut anyref) (ref.null any))
        (global $first (export \"first\") (mut anyref) (ref.null any))
        (func (export \"f\") (result i64) (local $second (ref $box))
          (struct.new $box (i64.const 1))
          (global.set $shared (local.tee $second (struct.new $box (i64.const 2))))
          (global.set $first)
          (call $collect)
          (struct.get $box 0 (local.get $second)))";
    let code = Listing::from_module(&load_module(&config, definitions));
    assert_eq!(code.count_comments("Allocate"), 1, "the two allocations should be folded: {code:#?}");
    // Relative to the first object, the field would be at offset 0x18.
    let mut lines = code.into_hot_path().0;
    let call_index = lines.iter().rposition(|line| line.instruction.starts_with("call")).unwrap();
    let after_call = Listing(lines.split_off(call_index));
    assert_eq!(after_call.count_instructions("mov rax, [", "+8]"), 1, "{after_call:#?}");
}

/// The object may move at the safepoint, which the listing marks with `stack map`. Cranelift may sink a load
/// that has the flag `can_move`.
#[test]
fn no_load_from_an_object_may_sink_past_a_safepoint() {
    let module = load_module(
        &create_optimized_config(),
        "(import \"host\" \"collect\" (func $collect))
         (type $constant (struct (field i32)))
         (type $constants (array i32))
         (func (export \"f\") (param (ref $constant) (ref $constants) (ref struct)) (result i32 i32 i32 i32)
           (struct.get $constant 0 (local.get 0))
           (array.len (local.get 1))
           (array.get $constants (local.get 1) (i32.const 0))
           (ref.test (ref $node) (local.get 2))
           (call $collect))",
    );
    // Function 1 is `f`, and `clif` is its Cranelift IR.
    let is_hot = true;
    let clif = module.listing(1, is_hot).unwrap().clif;
    let (before_safepoint, after_safepoint) = clif.split_once("stack map").unwrap();
    assert!(
        before_safepoint.matches("load.i32").count() >= 4 && !after_safepoint.contains("load.i32"),
        "{clif}"
    );
    assert!(!clif.contains("can_move"), "{clif}");
}

/// The scripts cover tail calls with stack arguments, registers after a catch, and roots that are easily missed.
/// They are too short to become hot, so they are optimized only in a tier that forces it: `Optimized`
/// optimizes everything, and `Stress` optimizes after very few calls.
#[test]
fn the_scripts_pass_in_optimized_code() {
    let scripts = [
        include_str!("../scripts/arrays.wast"),
        include_str!("../scripts/calls.wast"),
        include_str!("../scripts/roots.wast"),
    ];
    for mode in [Mode::Precise, Mode::Conservative] {
        for tier in [Tier::Optimized, Tier::Stress] {
            let mut config = Config { tier, ..Config::with_mode(mode) };
            // Collects at every allocation.
            config.heap.stress = Some(1);
            config.heap.verify = true;
            for text in scripts {
                let outcome = script::run(&Engine::new(&config).unwrap(), text).unwrap();
                assert_eq!(outcome.failures, [], "{mode}, {tier}");
                assert_ne!(outcome.passed, 0);
            }
        }
    }
}
