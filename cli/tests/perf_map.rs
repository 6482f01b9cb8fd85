//! `--perf-map`, when its file already exists or cannot be written.
//!
//! The option writes the symbols of compiled code to `/tmp/perf-PID.map`, for Linux `perf`.

mod support;

use std::process::{Command, Stdio};
use support::{assert_success, create_temp_file};
use tempfile::TempPath;

/// Runs a module under `--perf-map`, after the shell command `setup` has run in the same process with the
/// map's path in `$map`. Returns that path.
fn run_with_perf_map(setup: &str) -> TempPath {
    let module = create_temp_file(r#"(module (func $answer (export "answer") (result i32) (i32.const 42)))"#);
    let script = format!(r#"map=/tmp/perf-$$.map; rm -f "$map"; {setup}; exec "$@""#);
    let mut shell = Command::new("sh");
    shell.args(["-c", &script, "sh", env!("CARGO_BIN_EXE_stillpoint")]);
    shell.args(["run", "--perf-map", "--invoke=answer"]).arg(module.path());
    let child = shell.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let map_path = TempPath::try_from_path(format!("/tmp/perf-{}.map", child.id())).unwrap();
    assert_eq!(assert_success(child.wait_with_output().unwrap()), "42\n");
    map_path
}

#[test]
fn a_stale_map_is_replaced() {
    let map_path = run_with_perf_map(r#"echo '1000 10 stale' > "$map""#);
    let map = std::fs::read_to_string(&map_path).unwrap();
    assert!(map.contains(" answer") && !map.contains("stale"), "{map}");
}

#[test]
fn a_link_at_the_map_path_is_not_followed() {
    for link_command in ["ln -s", "ln"] {
        // A hard link must be on the same file system as the map.
        let target = tempfile::NamedTempFile::new_in("/tmp").unwrap();
        std::fs::write(&target, "untouched").unwrap();
        let map_path = run_with_perf_map(&format!(r#"{link_command} {} "$map""#, target.path().display()));
        assert_eq!(std::fs::read_to_string(&target).unwrap(), "untouched", "{link_command}");
        assert!(std::fs::read_to_string(&map_path).unwrap().contains(" answer"), "{link_command}");
    }
}

#[test]
fn a_map_that_cannot_grow_does_not_fail_the_program() {
    for setup in ["trap '' XFSZ; ulimit -f 0", "ulimit -f 0"] {
        assert_eq!(std::fs::read_to_string(run_with_perf_map(setup)).unwrap(), "", "{setup}");
    }
}
