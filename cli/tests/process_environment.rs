//! What a process inherits: resource limits, the signal mask, and the setting for transparent huge pages.
//!
//! Exit status 134 is a trap, which includes running out of memory.

mod support;

use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use stillpoint::Mode;
use strum::VariantArray;
use support::{
    assert_failure, assert_success, create_temp_file, get_process_status_field, get_program_path,
    wait_for_output,
};

/// `retain(count)` builds a list of `count` 40-byte nodes. `phases(count)` builds that list, replaces it with
/// one array of the same size, and then builds the list again. The other exports trap.
const MODULE: &str = r#"(module
  (type $node (struct (field (ref null $node)) (field i64) (field i64) (field i64)))
  (memory 1 1)
  (global $list (mut (ref null $node)) (ref.null $node))
  (func (export "retain") (param $count i32) (result i32)
    (i32.store (i32.const 0) (local.get $count))
    (loop $next
      (global.set $list (struct.new $node (global.get $list) (i64.const 0) (i64.const 0) (i64.const 0)))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))
    (i32.load (i32.const 0)))
  (type $bytes (array i8))
  (global $array (mut anyref) (ref.null any))
  (func (export "phases") (param $count i32) (result i32)
    (drop (call 0 (local.get $count)))
    (global.set $list (ref.null $node))
    (global.set $array (array.new_default $bytes (i32.mul (local.get $count) (i32.const 40))))
    (global.set $array (ref.null any))
    (call 0 (local.get $count)))
  (func (export "null") (drop (struct.get $node 1 (global.get $list))))
  (func (export "divide") (param i32) (result i32) (i32.div_u (i32.const 1) (local.get 0)))
  (func (export "unreachable") unreachable))"#;

/// Builds a list of `node_count` nodes under `ulimit LIMIT`. Sizes in `limit` are in KiB.
fn retain_nodes_under_ulimit(limit: &str, options: &str, node_count: u32) -> Output {
    invoke_under_ulimit("retain", limit, options, node_count)
}

fn invoke_under_ulimit(export: &str, limit: &str, options: &str, node_count: u32) -> Output {
    let script = format!(r#"ulimit {limit} && exec "$0" run {options} --invoke {export} "$1" {node_count}"#);
    let module = create_temp_file(MODULE);
    let mut bash = Command::new("bash");
    bash.args(["-c", &script, env!("CARGO_BIN_EXE_stillpoint")]).arg(module.path());
    bash.output().unwrap()
}

#[test]
fn the_defaults_fit_within_resource_limits() {
    for limit in ["-v 16777216", "-v 2097152", "-d 4194304", "-d 524288", "-f 64"] {
        assert_eq!(assert_success(retain_nodes_under_ulimit(limit, "", 2_000_000)), "2000000\n", "{limit}");
    }
}

#[test]
fn exceeding_a_resource_limit_is_an_out_of_memory_trap() {
    for limit in ["-v 2097152", "-d 524288"] {
        for options in ["", "--gc conservative", "--gc none"] {
            assert_failure(retain_nodes_under_ulimit(limit, options, u32::MAX), 134, "out of memory");
        }
    }
}

#[test]
fn exceeding_a_resource_limit_below_the_heap_limit_is_an_out_of_memory_trap() {
    for mode in Mode::VARIANTS {
        assert_failure(
            retain_nodes_under_ulimit("-d 400000", &format!("--gc {mode} --heap 2G --stack 1M"), u32::MAX),
            134,
            "out of memory",
        );
    }
}

#[test]
fn small_and_large_objects_reuse_memory_under_a_resource_limit() {
    for mode in ["precise", "mark-sweep"] {
        let options = format!("--gc {mode} --heap 2G --stack 1M");
        assert_eq!(
            assert_success(invoke_under_ulimit("phases", "-d 500000", &options, 5_000_000)),
            "5000000\n",
            "{mode}"
        );
    }
}

/// Each option asks for 4 GiB under a 2 GiB limit on address space. The heap reserves several times its limit.
#[test]
fn a_failed_reservation_reports_its_purpose_and_its_option() {
    for (option, expected_gib, reservation_name) in
        [("--heap", 14, "the heap"), ("--stack", 4, "a stack"), ("--max-memory", 4, "a linear memory")]
    {
        let message = assert_failure(
            retain_nodes_under_ulimit("-v 2097152", &format!("{option} 4G"), 1),
            1,
            &format!("GiB for {reservation_name}: "),
        );
        assert!(
            message.contains(&format!("reserve {expected_gib}."))
                && message.contains(&format!("a smaller {option}")),
            "{message}"
        );
    }
}

#[test]
fn faults_are_handled_even_if_their_signals_were_blocked() {
    let module = create_temp_file(MODULE);
    let run_with_blocked_signals = |options: &[&str], export, args: &[&str]| {
        let mut command = support::create_command();
        command.arg("run").args(options).args(["--invoke", export]).arg(module.path()).args(args);
        // SAFETY: these calls are async-signal-safe, and the set is filled before it is used.
        unsafe {
            command.pre_exec(|| {
                let mut all_signals = std::mem::zeroed();
                libc::sigfillset(&mut all_signals);
                libc::sigprocmask(libc::SIG_BLOCK, &all_signals, std::ptr::null_mut());
                Ok(())
            })
        };
        command.output().unwrap()
    };
    assert_failure(run_with_blocked_signals(&[], "null", &[]), 134, "null structure reference");
    assert_failure(run_with_blocked_signals(&[], "divide", &["0"]), 134, "divide by zero");
    assert_failure(run_with_blocked_signals(&[], "unreachable", &[]), 134, "unreachable executed");
    // Each switch of collector stops the program, and the default kind of poll stops it by faulting.
    assert_eq!(
        assert_success(run_with_blocked_signals(&["--switch-every", "1ms"], "retain", &["2000000"])),
        "2000000\n"
    );
}

#[test]
fn the_inherited_thp_setting_is_kept() {
    for is_disabled in [false, true] {
        let mut command = support::create_command();
        command.args(["run", "--invoke=blocks_on_stdin", &get_program_path("allocates_then_terminates")]);
        let set_thp = move || Ok(rustix::thread::disable_transparent_huge_pages(is_disabled)?);
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(set_thp) };
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        wait_for_output(&mut child);
        let thp_enabled = get_process_status_field(child.id(), "THP_enabled").unwrap();
        assert_success(child.wait_with_output().unwrap());
        assert_eq!(thp_enabled, if is_disabled { "0" } else { "1" });
    }
}

#[test]
fn a_write_past_the_file_size_limit_is_an_error_and_leaves_no_temporary_file() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(
        directory.path().join("one.wat"),
        r#"(module (func (export "f") (result i32) (i32.const 1)))"#,
    )
    .unwrap();
    let run_limited = |arguments: &str| {
        let script = format!(r#"ulimit -f 0 && exec "$0" {arguments} --invoke f one.wat"#);
        let mut command = Command::new("bash");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_stillpoint")]).current_dir(&directory);
        command.output().unwrap()
    };
    let cache_output = run_limited("run --cache cache");
    assert_eq!(cache_output.stdout, b"1\n");
    assert_failure(cache_output, 0, "cannot write to the cache: File too large");
    for arguments in [
        "run --stats stats",
        "run --trace trace",
        "profile --html page",
        "compare --save experiment",
        "compare --out results",
    ] {
        assert_failure(run_limited(arguments), 1, "File too large");
    }
    let find_output =
        Command::new("find").args([".", "-type", "f"]).current_dir(&directory).output().unwrap();
    let file_list = assert_success(find_output);
    let mut paths = Vec::from_iter(file_list.lines());
    paths.sort_unstable();
    // Only the module and the two files that are written incrementally remain.
    assert_eq!(paths, ["./one.wat", "./results/results.jsonl", "./trace"]);
}
