//! `stillpoint visualize`, on programs other than the lessons.

mod support;

use serde_json::Value;
use std::process::Command;
use support::replay_page::{parse_heap_maps, parse_step_sentences};
use support::{Workspace, assert_failure, assert_success};

const ALL_COLLECTORS: &str = "precise,conservative,precise-nonmoving,mostly-copying,semispace,mark-compact,mark-sweep,\
                              conservative-mark-sweep,refcount,none";

/// Makes an array of 1 MiB old, stores young objects on two of its cards, and collects while a local holds one of them.
const TWO_CARDS: &str = r#"(module
  (import "stillpoint" "collect" (func $collect))
  (import "stillpoint" "collect_young" (func $collect_young))
  (type $item (struct (field (mut i32))))
  (type $table (array (mut (ref null $item))))
  (global $table (mut (ref null $table)) (ref.null $table))
  (func $fill
    (global.set $table (array.new_default $table (i32.const 131071)))
    (call $collect))
  (func (export "_start") (local $item (ref $item))
    (call $fill)
    (array.set $table (global.get $table) (i32.const 100) (local.tee $item (struct.new_default $item)))
    (array.set $table (global.get $table) (i32.const 100000) (struct.new_default $item))
    (call $collect_young)
    (struct.set $item 0 (local.get $item) (i32.const 1))))"#;

/// Every name would end the page's script, or add an element, if it were not escaped.
const MARKUP_NAMES: &str = r#"(module
  (import "stillpoint" "collect_young" (func $collect_young))
  (type $"</script><img src=x>" (struct (field $"<b id=field>" (mut anyref))))
  (global $"<!--<script>" (mut anyref) (ref.null any))
  (func $"<svg onload=alert(1)>" (export "_start")
    (global.set 0 (struct.new 0 (struct.new_default 0)))
    (call $collect_young)))"#;

/// Runs `stillpoint visualize OPTIONS` on `source`, and returns the page, which is `page.html` in `workspace`.
fn visualize_module(workspace: &Workspace, options: &str, source: &str, args: &str) -> String {
    workspace.write("app.wat", source);
    assert_success(workspace.run(&format!("visualize --html page.html {options} app.wat {args}")));
    workspace.read("page.html")
}

fn visualize_builtin(workspace: &Workspace, options: &str, name: &str, size: &str) -> String {
    let program = stillpoint_bench::suite::SUITE.iter().find(|program| program.name == name).unwrap();
    visualize_module(workspace, &format!("--invoke main {options}"), program.source, size)
}

fn iter_spaces(map: &Value) -> impl Iterator<Item = &Value> {
    map["spaces"].as_array().unwrap().iter()
}

/// Returns the total length of the list `key` over the spaces of `map`.
fn count_cells(map: &Value, key: &str) -> usize {
    iter_spaces(map).map(|space| space[key].as_array().unwrap().len()).sum()
}

#[test]
fn the_map_has_the_true_occupancy_cards_and_pinned_objects() {
    let page = visualize_module(&Workspace::new(), "--gc precise,conservative", TWO_CARDS, "");
    let runs = parse_heap_maps(&page);
    assert_eq!(runs.len(), 2);
    for (maps, is_conservative) in runs.iter().zip([false, true]) {
        let [.., before, _after, _at_end] = &maps[..] else { panic!("{maps:?}") };
        assert!(before["text"].as_str().unwrap().contains("(young), because the program has requested it"));
        assert_eq!(before["allocated_bytes"], (1 << 20) + 2 * 8);
        let large_objects = iter_spaces(before).find(|space| space["name"] == "large objects").unwrap();
        let cell_bytes = large_objects["cell_bytes"].as_u64().unwrap();
        let old_percents = large_objects["old_percents"].as_array().unwrap().iter().filter_map(Value::as_u64);
        assert_eq!(old_percents.sum::<u64>() * cell_bytes / 100, 1 << 20);
        assert_eq!(large_objects["dirty_card_count"], 2);
        let expected_cells = [100, 100_000].map(|index| (8 + 8 * index) / cell_bytes);
        assert_eq!(large_objects["dirty_cells"], serde_json::json!(expected_cells));
        assert_eq!(count_cells(before, "pinned_cells") > 0, is_conservative);
        assert!(count_cells(before, "tlab_cells") > 0);
    }
}

#[test]
fn a_long_run_is_sampled_and_two_recordings_are_equal() {
    let record_page = || visualize_builtin(&Workspace::new(), "--nursery 16K", "tree_churn", "100");
    let page = record_page();
    assert!(page.len() < 20_000_000, "{}", page.len());
    assert!(page.contains("The page has a sample of"));
    assert!(page == record_page());
}

/// Each young collection moves the SATB queue to one more packet of the work list, which both threads then take from.
#[test]
fn two_threads_can_step_the_marker_while_it_is_recorded() {
    let source = r#"(module
      (import "stillpoint" "collect_young" (func $collect_young))
      (import "stillpoint" "begin_marking" (func $begin_marking))
      (import "stillpoint" "mark_step" (func $mark_step (result i32)))
      (import "stillpoint" "spawn" (func $spawn (param funcref anyref) (result i32)))
      (import "stillpoint" "join" (func $join (param i32)))
      (type $node (struct (field (mut anyref))))
      (memory 1 1 shared)
      (elem declare func $finish_marking)
      (func $finish_marking (param anyref)
        (drop (i32.atomic.rmw.add (i32.const 0) (i32.const 1)))
        (loop (br_if 0 (i32.lt_u (i32.atomic.load (i32.const 0)) (i32.const 2))))
        (loop (br_if 0 (call $mark_step))))
      (func (export "_start") (local $count i32) (local $parent (ref $node)) (local $child (ref $node))
        (local.set $parent (struct.new $node (local.tee $child (struct.new_default $node))))
        (call $begin_marking)
        (loop $next
          (struct.set $node 0 (local.get $parent) (local.get $child))
          (call $collect_young)
          (br_if $next (i32.lt_u (local.tee $count (i32.add (local.get $count) (i32.const 1))) (i32.const 300))))
        (call $spawn (ref.func $finish_marking) (ref.null none))
        (call $finish_marking (ref.null none))
        (call $join)))"#;
    let page = visualize_module(
        &Workspace::new(),
        "--gc precise,conservative,refcount --barrier satb,hybrid",
        source,
        "",
    );
    assert_eq!(parse_step_sentences(&page).len(), 6);
}

#[test]
fn names_cannot_end_the_embedded_data() {
    let page = visualize_module(&Workspace::new(), "", MARKUP_NAMES, "");
    assert_eq!(parse_step_sentences(&page)[0][0], "The program allocates A (</script><img src=x>) in eden.");
    for markup in ["<img", "<b id", "<!--", "<svg onload"] {
        assert!(!page.contains(markup), "{markup}");
    }
}

#[test]
fn invalid_commands_are_rejected_with_their_cause() {
    let workspace = Workspace::new();
    workspace.write("app.wat", MARKUP_NAMES);
    for (arguments, status, expected_text) in [
        ("app.wat", 2, "--html"),
        ("--html app.wat app.wat", 2, "named twice"),
        ("--html page.html --lesson chenie", 2, "cheney"),
        ("--html page.html --gc precise,semispace --barrier satb app.wat", 2, "semispace"),
        ("--html page.html missing.wat", 1, "missing.wat: No such file"),
    ] {
        assert_failure(workspace.run(&format!("visualize {arguments}")), status, expected_text);
    }
}

/// `step_page.mjs` fails on a console error, a blank drawing, a horizontal overflow or an element that a name has added.
#[test]
#[ignore = "needs chromium and Node.js on PATH, and playwright-core in NODE_PATH"]
fn a_browser_steps_through_every_collector() {
    let workspace = Workspace::new();
    let step_page = |expected_text: &str| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/step_page.mjs");
        let mut command = Command::new("node");
        assert_success(
            command.arg(script).arg(workspace.get_path("page.html")).arg(expected_text).output().unwrap(),
        );
    };
    visualize_module(&workspace, &format!("--gc {ALL_COLLECTORS}"), MARKUP_NAMES, "");
    step_page("</script><img src=x>");
    visualize_builtin(&workspace, &format!("--gc {ALL_COLLECTORS}"), "splay", "60");
    step_page("At the end of the run");
}
