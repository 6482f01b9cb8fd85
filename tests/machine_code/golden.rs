//! Compares the complete machine code of the fast paths with golden files, so that any change to them is noticed.
//!
//! Every test module also defines `$node`, a non-final struct with one mutable reference, `$next`.

use crate::listing::{Line, Listing, create_optimized_config, load_module, parse_hex};
use std::fs;
use std::path::Path;

/// Formats `listing` with labels instead of offsets, and without the parts that vary between runs and machines.
fn normalize_listing(listing: &Listing) -> String {
    let mut label_offsets: Vec<_> = listing.0.iter().filter_map(Line::get_branch_target).collect();
    label_offsets.sort_unstable();
    label_offsets.dedup();
    let mut text = String::new();
    for line in &listing.0 {
        if let Ok(label_index) = label_offsets.binary_search(&line.offset) {
            text += &format!("L{label_index}:\n");
        }
        let mut instruction = remove_call_address(&line.instruction).to_owned();
        let mut comment = line.comment.clone();
        if let Some(target_offset) = line.get_branch_target() {
            let label = format!("L{}", label_offsets.binary_search(&target_offset).unwrap());
            comment = comment.replace(&format!("at {target_offset:#x}"), &format!("at {label}"));
            if instruction.starts_with('j') {
                let mnemonic = instruction.split(' ').next().unwrap();
                instruction = format!("{mnemonic} {label}");
            }
        }
        let formatted_line = format!("    {instruction:<40} ; {comment}");
        text += formatted_line.trim_end_matches([' ', ';']);
        text += "\n";
    }
    text
}

/// Removes the operand of a direct call, which is meaningless until the code is linked.
fn remove_call_address(instruction: &str) -> &str {
    match instruction.rsplit_once(' ') {
        Some(("call", operand)) if parse_hex(operand).is_some() => "call",
        _ => instruction,
    }
}

fn assert_matches_golden_file(name: &str, definitions: &str) {
    let module = load_module(&create_optimized_config(), definitions);
    let actual = normalize_listing(&Listing::from_module(&module));
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("machine_code/golden/{name}.s"));
    if std::env::var_os("STILLPOINT_BLESS").is_some() {
        fs::write(&path, &actual).unwrap();
    }
    let expected = fs::read_to_string(&path).unwrap();
    assert!(
        actual == expected,
        "expected:\n{expected}\nactual:\n{actual}\nSTILLPOINT_BLESS=1 accepts the change"
    );
}

#[test]
fn allocation_matches_its_golden_file() {
    assert_matches_golden_file(
        "allocation",
        "(func (export \"f\") (param (ref null $node)) (result (ref $node)) (struct.new $node (local.get 0)))",
    );
}

#[test]
fn the_barrier_matches_its_golden_file() {
    assert_matches_golden_file(
        "barrier",
        "(func (export \"f\") (param (ref $node) (ref $node)) (struct.set $node $next (local.get 0) (local.get 1)))",
    );
}

#[test]
fn a_poll_matches_its_golden_file() {
    assert_matches_golden_file(
        "poll",
        "(func (export \"f\") (param $current (ref null $node))
           (block $end (loop $next
             (local.set $current (struct.get $node $next (br_on_null $end (local.get $current))))
             (br $next))))",
    );
}

#[test]
fn a_cast_matches_its_golden_file() {
    assert_matches_golden_file(
        "cast",
        "(type $open (sub $node (struct (field (mut (ref null $node))) (field i32))))
         (type $leaf (sub final $node (struct (field (mut (ref null $node))) (field i64))))
         (func (export \"f\") (param anyref (ref $node)) (result (ref $open) (ref $leaf))
           (ref.cast (ref $open) (local.get 0))
           (ref.cast (ref $leaf) (local.get 1)))",
    );
}

#[test]
fn an_access_of_a_global_matches_its_golden_file() {
    assert_matches_golden_file(
        "global",
        "(global $count (export \"count\") (mut i32) (i32.const 0))
         (func (export \"f\") (global.set $count (i32.add (global.get $count) (i32.const 1))))",
    );
}

#[test]
fn an_atomic_store_matches_its_golden_file() {
    assert_matches_golden_file(
        "atomic_store",
        "(memory 1 1 shared) (func (export \"f\") (param i32) (i32.atomic.store (i32.const 8) (local.get 0)))",
    );
}
