//! `stillpoint profile`, which reports CPU time, allocation sites, and the contents of the heap at its *peak*:
//! the heap walk that found the most live bytes.

mod support;

use rustix::process::Signal;
use std::process::{Command, Output, Stdio};
use support::{
    assert_failure, assert_success, collapse_whitespace, create_command, create_temp_file, send_signal,
    set_signal_ignored, wait_for_output,
};

/// Creates a module that leaks a list of 100,000 nodes, prints a newline, and then executes `final_code`.
fn create_leaking_module(final_code: &str) -> tempfile::NamedTempFile {
    create_temp_file(format!(
        r#"(module (import "spectest" "print_char" (func $print (param i32)))
          (type $"<b>Node\1b" (struct (field $next (ref null 0)) (field i64)))
          (global $list (export "list") (mut (ref null 0)) (ref.null 0))
          (func $push (global.set $list (struct.new 0 (global.get $list) (i64.const 0))))
          (func $main (export "_start") (local $count i32)
            (loop (call $push) (br_if 0 (i32.ne (local.tee $count (i32.add (local.get $count) (i32.const 1))) (i32.const 100000))))
            (call $print (i32.const 10)) {final_code}))"#
    ))
}

fn run_profile(options: &[&str], final_code: &str) -> Output {
    create_command()
        .arg("profile")
        .args(options)
        .arg(create_leaking_module(final_code).path())
        .output()
        .unwrap()
}

/// Asserts that `report` lists the leaked nodes twice: with their retainer, and with their allocation site.
#[track_caller]
fn assert_reports_leak(report: &[u8]) {
    let collapsed_text = collapse_whitespace(str::from_utf8(report).unwrap());
    // Both rows begin with the type, its object count, their size and their share of the total. One continues
    // with the retained size, and the other with the site's survival rate.
    let row = r"<b>Node\u{1b} 100000 2.3 MiB 100%";
    assert!(collapsed_text.contains(&format!("{row} 2.3 MiB held by global list")), "{collapsed_text}");
    assert!(
        collapsed_text.contains(&format!("{row} 100% in push at 0x"))
            && collapsed_text.contains(", under main at 0x"),
        "{collapsed_text}"
    );
}

#[test]
fn the_report_names_a_leak_its_allocation_site_and_its_retainer() {
    assert_reports_leak(assert_success(run_profile(&[], "")).as_bytes());
}

#[test]
fn the_report_is_printed_after_a_trap_or_a_timeout() {
    let output = run_profile(&[], "unreachable");
    assert_reports_leak(&output.stdout);
    assert_failure(output, 134, "unreachable");
    let output = run_profile(&["--timeout=2s"], "(loop (br 0))");
    assert_reports_leak(&output.stdout);
    let text = String::from_utf8_lossy(&output.stdout);
    let (_, hot_functions) = text.split_once("Hot functions").unwrap();
    // The title's line, a blank line and two header lines precede the first row.
    let first_row = hot_functions.lines().nth(4).unwrap();
    assert!(first_row.starts_with("main "), "{text}");
    assert_failure(output, 124, "timed out");
}

#[test]
fn the_report_is_printed_after_a_signal() {
    let module = create_leaking_module("(loop (br 0))");
    let mut command = create_command();
    command.arg("profile").arg(module.path()).stdout(Stdio::piped());
    let mut child = set_signal_ignored(&mut command, Signal::INT, false).spawn().unwrap();
    wait_for_output(&mut child);
    send_signal(&child, Signal::INT);
    assert_reports_leak(&child.wait_with_output().unwrap().stdout);
}

#[test]
fn the_html_page_has_flame_graphs_a_chart_and_escaped_names() {
    let page = assert_success(run_profile(&["--html=-"], ""));
    assert!(
        page.contains(r#"<div title="push: 2.3 MiB, 100%""#) && page.contains(r#"aria-label="Live data""#),
        "{page}"
    );
    assert!(page.contains("&lt;b&gt;Node") && !page.contains("<b>Node"));
}

#[test]
fn an_invalid_output_path_is_rejected_before_the_run() {
    let output = run_profile(&["--pprof=/dev/null/profile"], "");
    assert!(output.stdout.is_empty());
    assert_failure(output, 2, "cannot write");
}

/// The first list, of 100,000 nodes, is the peak. A site's survival is the live share of the bytes that it had
/// allocated by then, so the second list must not reduce it from 100%.
#[test]
fn allocation_after_the_peak_does_not_lower_survival() {
    let module = create_temp_file(
        r#"(module (import "stillpoint" "collect" (func $collect))
          (type $Node (struct (field $next (ref null $Node)) (field i64)))
          (global $list (export "list") (mut (ref null $Node)) (ref.null $Node))
          (func $build (param $count i32)
            (global.set $list (ref.null $Node))
            (loop $next
              (global.set $list (struct.new $Node (global.get $list) (i64.const 0)))
              (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))
            (call $collect))
          (func (export "_start") (local $count i32)
            (local.set $count (i32.const 100000))
            (loop $next
              (call $build (local.get $count))
              (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 50000)))))))"#,
    );
    let report = assert_success(create_command().arg("profile").arg(module.path()).output().unwrap());
    let collapsed_text = collapse_whitespace(&report);
    // The columns are type, object count, size, share and survival.
    assert!(collapsed_text.contains("Node 100000 2.3 MiB 100% 100% in build"), "{report}");
}

#[test]
fn a_pprof_file_is_gzip_compressed() {
    let pprof_file = create_temp_file(run_profile(&["--pprof=-"], "").stdout);
    let output =
        Command::new("gzip").arg("--decompress").stdin(pprof_file.reopen().unwrap()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(String::from_utf8_lossy(&output.stdout).contains("inuse_objects"));
}

/// Needs `go`, which includes the reference implementation of `pprof`.
#[test]
#[ignore = "needs Go"]
fn pprof_reads_the_samples() {
    let pprof_file = create_temp_file(run_profile(&["--pprof=-"], "").stdout);
    let mut pprof = Command::new("go");
    pprof.args(["tool", "pprof", "-top", "-sample_index=inuse_objects"]).arg(pprof_file.path());
    let text = assert_success(pprof.output().unwrap());
    let collapsed_text = collapse_whitespace(&text);
    // `push` allocated every object itself, and `main` only through its callee.
    assert!(
        collapsed_text.contains("100000 100% 100% 100000 100% push 0 0% 100% 100000 100% main"),
        "{text}"
    );
}
