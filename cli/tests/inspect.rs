//! `stillpoint inspect`, which prints a function's Cranelift IR (CLIF) and machine code, with annotations.

mod support;

use std::process::Output;
use support::{assert_failure, assert_success, create_command, create_temp_file};

const LIST_MODULE: &str = r#"(module
  (import "bench" "start" (func $imported))
  (type $node (struct (field $next (mut (ref null $node)))))
  (func $link (export "link") (param (ref $node) (ref $node))
    (struct.set $node $next (local.get 0) (local.get 1)))
  (func $link_forever (export "link_forever") (param $last (ref null $node))
    (loop $next
      (struct.set $node $next (local.get $last) (local.tee $last (struct.new_default $node)))
      (br $next))))"#;

fn run_inspect(options: &str, source: &str) -> Output {
    create_command()
        .arg("inspect")
        .args(options.split_whitespace())
        .arg(create_temp_file(source).path())
        .output()
        .unwrap()
}

fn get_function_headings(text: &str) -> Vec<&str> {
    text.lines().filter_map(|line| line.strip_prefix(";; function ")).collect()
}

/// Returns whether `text` has an instruction that contains `code` and whose comment contains `annotation`.
fn has_annotation(text: &str, code: &str, annotation: &str) -> bool {
    text.lines()
        .filter_map(|line| line.split_once(';'))
        .any(|(instruction, comment)| instruction.contains(code) && comment.contains(annotation))
}

#[test]
fn polls_barriers_and_stack_maps_are_annotated() {
    let text = assert_success(run_inspect("--function link_forever", LIST_MODULE));
    let clif_annotations = [("brif", "poll"), ("load.i8", "barrier"), ("call fn", "stack map [rbp-")];
    // The default poll is a load that faults when a stop is requested. `Safepoint` and `Allocate` name the
    // runtime routines that the slow paths call.
    let machine_code_annotations = [
        ("test [", "poll, a fault resumes at 0x"),
        ("byte ptr", "barrier"),
        ("call 0x", "Safepoint, stack map [rbp-"),
        ("call 0x", "Allocate, stack map [rbp-"),
    ];
    for (code, annotation) in clif_annotations.into_iter().chain(machine_code_annotations) {
        assert!(has_annotation(&text, code, annotation), "{code} ; {annotation}\n{text}");
    }
}

#[test]
fn the_listing_follows_the_options() {
    for (options, absent_text) in [
        ("--gc conservative", "stack map [rbp"),
        ("--poll flag", "a fault resumes"),
        ("--gc none --poll none", "; poll"),
        ("--no-clif", "block0"),
    ] {
        let text = assert_success(run_inspect(options, LIST_MODULE));
        assert!(assert_success(run_inspect("", LIST_MODULE)).contains(absent_text), "{absent_text}");
        assert!(text.contains("push rbp") && !text.contains(absent_text), "{options}\n{text}");
    }
}

#[test]
fn a_function_is_selected_by_name_substring_or_index() {
    let link = "1: link";
    let link_forever = "2: link_forever";
    for (options, expected) in [
        ("", &[link, link_forever][..]),
        ("-f link", &[link]),
        ("-f lin", &[link, link_forever]),
        ("-f ever", &[link_forever]),
        ("-f 2", &[link_forever]),
    ] {
        assert_eq!(
            get_function_headings(&assert_success(run_inspect(options, LIST_MODULE))),
            expected,
            "{options}"
        );
    }
}

#[test]
fn an_unknown_function_is_a_usage_error() {
    for name in ["unlink", "imported", "99"] {
        assert_failure(
            run_inspect(&format!("-f {name}"), LIST_MODULE),
            2,
            &format!("the module defines no function `{name}`"),
        );
    }
}

#[test]
fn many_functions_are_only_listed() {
    let text = assert_success(run_inspect("", &format!("(module {})", "(func)".repeat(21))));
    assert_eq!(text.lines().count(), 22, "{text}");
    assert!(get_function_headings(&text).is_empty(), "{text}");
    assert!(text.ends_with("Choose among these 21 functions with --function.\n"), "{text}");
}

/// `--run` executes the program first, so the optimizer knows the target of the indirect call. `in main >
/// callee` marks code of `callee` that is inlined into `main`.
#[test]
fn a_run_gives_the_optimizer_feedback() {
    let source = r#"(module
      (table (export "table") funcref (elem $unused $callee))
      (func $unused (param i32) (result i32) (local.get 0))
      (global $chosen (export "chosen") (mut i32) (i32.const 1))
      (func $callee (param i32) (result i32) (i32.load (local.get 0)))
      (func $main (export "_start") (local $i i32)
        (loop $next
          (i32.store (i32.const 0) (call_indirect (param i32) (result i32) (local.get $i) (global.get $chosen)))
          (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const 100)))))
      (memory 1))"#;
    for (options, is_inlined) in [("-f main", false), ("-f main --run", true)] {
        let text = assert_success(run_inspect(options, source));
        assert_eq!(text.contains("; in main > callee"), is_inlined, "{text}");
    }
}

/// Returns the offset and the text of each line of machine code, without its comment.
fn parse_machine_code(listing: &str) -> Vec<(u32, &str)> {
    let lines = listing.lines().filter_map(|line| line.split(';').next()?.trim().split_once("  "));
    lines.map(|(offset, text)| (u32::from_str_radix(offset, 16).unwrap(), text)).collect()
}

#[test]
fn a_jump_table_is_listed_as_data() {
    let source = r#"(module (func (export "select") (param i32) (result i32)
      (block (block (block (br_table 0 1 0 1 2 (local.get 0)))
        (return (i32.const 0x111))) (return (i32.const 0x222))) (i32.const 0x333)))"#;
    let listing = assert_success(run_inspect("--no-clif --disable switches", source));
    let lines = parse_machine_code(&listing);
    let table_index = lines.iter().position(|(_, text)| text.starts_with("jmp r")).unwrap() + 1;
    let entries = lines[table_index..].iter().map_while(|(_, text)| text.strip_prefix("dd 0x"));
    let get_target = |entry: &str| {
        let offset = u32::from_str_radix(entry.split(' ').next().unwrap(), 16).unwrap();
        lines.iter().find(|line| line.0 == offset).expect("an instruction begins at each target").1
    };
    let targets: Vec<_> = entries.map(get_target).collect();
    let expected = ["0x111", "0x222", "0x111", "0x222", "0x333"].map(|value| format!("mov eax, {value}"));
    assert_eq!(targets, expected, "{listing}");
}

#[test]
fn a_constant_pool_is_listed_as_data() {
    let source = r#"(module (func (export "add") (param v128 i32) (result v128 i32)
      (i8x16.add (local.get 0) (v128.const i8x16 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16))
      (i32.div_u (i32.const 7) (local.get 1))))"#;
    let listing = assert_success(run_inspect("--no-clif", source));
    let lines = parse_machine_code(&listing);
    let pool_index = lines.iter().position(|(_, text)| text.starts_with("db ")).expect(&listing);
    let last_instruction = lines[pool_index - 1].1;
    assert!(last_instruction.starts_with("ret") || last_instruction == "ud2", "{listing}");
    let constants: Vec<_> = lines[lines.len() - 2..].iter().map(|line| line.1).collect();
    let expected = [
        "db 0x01, 0x02, 0x03, 0x04, 0x05, 0x06, 0x07, 0x08",
        "db 0x09, 0x0a, 0x0b, 0x0c, 0x0d, 0x0e, 0x0f, 0x10",
    ];
    assert_eq!(constants, expected, "{listing}");
}
