//! No output replaces a module, an input or another output.
//!
//! A command that would do so exits with status 2, a usage error. Its message says `named twice` if two of its
//! inputs and outputs are the same file.

mod support;

use std::fs::File;
use support::{Workspace, assert_failure, assert_success, get_program_path};

const MODULE: &str = r#"(module (func (export "_start")))"#;
/// Maps offset 34, where `traps_with_source_map` traps, to line 3 of `a.kt`.
const SOURCE_MAP: &str = r#"{"version":3,"sources":["a.kt"],"names":[],"mappings":"kCAEA"}"#;
const COMPARE: &str = "compare --runs 2 --warmup 0 --gc precise";
/// Each command ends with an option that names an output file.
const COMMANDS: [&str; 10] = [
    "run --stats",
    "run --events",
    "run --trace",
    "run --log gc --log-file",
    "profile --html",
    "profile --pprof",
    "profile --heap-snapshot",
    "safepoints --html",
    "compare --save",
    "compare --runs 2 --gc precise --html",
];

fn create_workspace() -> Workspace {
    let workspace = Workspace::new();
    workspace.write("app.wat", MODULE);
    workspace
}

/// If the user omits an option's file name, the path of a module (here `one`) becomes the output path.
#[test]
fn a_module_is_not_overwritten_when_an_option_value_is_missing() {
    let workspace = create_workspace();
    assert_success(workspace.run(&format!("{COMPARE} --out results app.wat")));
    let other_commands =
        ["report results --html one", "workloads --seeds 1 --scale 0.001 --runs 1 --json one"];
    let commands = COMMANDS.map(|command| format!("{command} one app.wat"));
    let utf16_module = Vec::from_iter("\u{feff}(module)".encode_utf16().flat_map(u16::to_le_bytes));
    for contents in [MODULE.as_bytes(), b"\0asm\x01\0\0\0", b"\n;; unfinished\n(module", &utf16_module] {
        workspace.write("one", contents);
        for command in commands.iter().map(String::as_str).chain(other_commands) {
            assert_failure(workspace.run(command), 2, "cannot write one: it is a WebAssembly module");
            assert_eq!(std::fs::read(workspace.get_path("one")).unwrap(), contents, "{command}");
        }
    }
}

#[test]
fn a_source_map_is_not_overwritten() {
    let workspace = Workspace::new();
    std::fs::copy(get_program_path("traps_with_source_map"), workspace.get_path("app.wat")).unwrap();
    workspace.write("app.map", SOURCE_MAP);
    for command in COMMANDS {
        assert_failure(workspace.run(&format!("{command} app.map --invoke main app.wat")), 2, "app.map");
        assert_eq!(workspace.read("app.map"), SOURCE_MAP, "{command}");
    }
}

#[test]
fn two_outputs_cannot_share_a_file_under_any_name() {
    let workspace = create_workspace();
    workspace.write("directory/earlier", "earlier");
    workspace.create_symlink("link", "new");
    workspace.create_symlink("here", ".");
    std::fs::hard_link(workspace.get_path("directory/earlier"), workspace.get_path("hard")).unwrap();
    let aliases =
        [["new", "new"], ["new", "link"], ["here/new", "directory/../new"], ["directory/earlier", "hard"]];
    for [first, second] in aliases {
        for command in ["profile --html {} --pprof", "run --stats {} --trace", "run --events {} --trace"] {
            let command = format!("{} {second} app.wat", command.replace("{}", first));
            assert_failure(workspace.run(&command), 2, "named twice");
            assert!(!workspace.get_path("new").exists(), "{command}");
            assert_eq!(workspace.read("hard"), "earlier", "{command}");
        }
    }
}

/// Some options take a directory and derive file names in it: `--stdout-dir` writes `0.out`, `1.out` and so on,
/// `--emit` writes `workload-SEED.wat`, and `--out` writes `results.jsonl`.
#[test]
fn derived_names_are_checked_too() {
    let workspace = create_workspace();
    workspace.write("out/0.out", MODULE);
    for command in [
        "run --stdout-dir out out/0.out",
        "run --stdout-dir out --preload lib=out/0.out app.wat",
        "run --stdout-dir out --threads 2 --stats out/1.out app.wat",
        "workloads --seeds 1 --scale 0.001 --runs 1 --emit out --json out/workload-1.wat",
        "compare --runs 2 --gc precise --out out --html out/results.jsonl app.wat",
    ] {
        assert_failure(workspace.run(command), 2, "named twice");
        assert_eq!(workspace.read("out/0.out"), MODULE, "{command}");
    }
}

#[test]
fn stored_results_are_not_overwritten() {
    let workspace = create_workspace();
    for directory in ["old", "new"] {
        assert_success(workspace.run(&format!("{COMPARE} --out {directory} app.wat")));
    }
    for name in ["old/manifest.json", "old/results.jsonl"] {
        let expected = workspace.read(name);
        for command in ["report old", "report new --against old", &format!("{COMPARE} --against old app.wat")]
        {
            assert_failure(workspace.run(&format!("{command} --html {name}")), 2, "named twice");
            assert_eq!(workspace.read(name), expected, "{command}");
        }
    }
}

#[test]
fn redirected_streams_count_as_inputs_and_outputs() {
    let workspace = create_workspace();
    workspace.write("data", "earlier\n");
    let open_data = || File::options().read(true).append(true).open(workspace.get_path("data")).unwrap();
    let mut stdin_command = workspace.build_command("run --events data app.wat");
    assert_failure(stdin_command.stdin(open_data()).output().unwrap(), 2, "named twice");
    let mut stdout_command = workspace.build_command("run --stats - --trace data app.wat");
    assert_failure(stdout_command.stdout(open_data()).output().unwrap(), 2, "named twice");
    assert_eq!(workspace.read("data"), "earlier\n");

    assert_success(
        workspace.build_command("run --trace /dev/stdout app.wat").stdout(open_data()).output().unwrap(),
    );
    // `Pauses` is a track name that every trace contains.
    assert!(workspace.read("data").starts_with("earlier\n") && workspace.read("data").contains("Pauses"));

    // The HTML page and the text report share one file offset, so neither overwrites the other.
    let truncated_file = File::create(workspace.get_path("data")).unwrap();
    assert_success(
        workspace
            .build_command("profile --html /dev/stdout app.wat")
            .stdout(truncated_file)
            .output()
            .unwrap(),
    );
    assert!(workspace.read("data").starts_with("<!DOCTYPE html>"));
}

#[test]
fn an_earlier_output_is_overwritten_whatever_its_name() {
    let workspace = create_workspace();
    // `safepoints` needs a program that runs for a while.
    for command in COMMANDS.into_iter().filter(|command| !command.starts_with("safepoints")) {
        assert_success(workspace.run(&format!("{command} out.wat app.wat")));
    }
    assert_success(workspace.run("run --stats out.wat app.wat"));
    // `run_s` is a key that all statistics contain.
    assert!(workspace.read("out.wat").contains("run_s"));
    assert_success(workspace.run("profile --html /dev/null --pprof /dev/null app.wat"));
}
